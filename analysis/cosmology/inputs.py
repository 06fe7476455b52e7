"""Read bandpowers from a result file."""

from os import PathLike
from pathlib import Path

from skymuse.analysis.cosmology._results import list_default_spectra, open_stored_spectra
from skymuse.inference import Bandpowers, chain_bandpowers
from skymuse.inference._likelihood.from_sphere import SphereEstimate
from skymuse.inference._likelihood.row_selection import MultipoleRanges

__all__ = ["read_bandpowers"]


def read_bandpowers(
    path: str | PathLike[str], spectra: list[str] | None = None, ranges: MultipoleRanges | None = None
) -> Bandpowers:
    """Read the result of `skymuse fit`, `sphere` or `cross-correlate` as bandpowers for a `Likelihood`.

    Parameters
    ----------
    path : str or os.PathLike
        The command's output directory, or its `result.nc`. If `sphere` wrote a `bandpowers.npz`, that is
        used instead of its chains.
    spectra : list of str, optional
        The spectra to keep. By default all but B modes and foregrounds. On the sphere they
        must be all the auto and cross spectra of some components.
    ranges : (float, float) or mapping of str to (float, float), optional
        The lowest and highest multipole, for all spectra or by name. Bins entirely inside are kept.

    Returns
    -------
    Bandpowers
        The estimates of C_l, with their covariance and windows.

    Raises
    ------
    ValueError
        If the result is blind or has no windows, the selection is invalid, or `chain_bandpowers` rejects the
        chains.
    """
    with open_stored_spectra(Path(path)) as (result, *_):
        if isinstance(result, Bandpowers):
            return result.select(list_default_spectra(result) if spectra is None else spectra, ranges)
        if isinstance(result, SphereEstimate):
            return result.select_bandpowers(spectra, ranges)
        return chain_bandpowers(result, spectra, ranges)
