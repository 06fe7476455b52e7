"""Tables of bandpowers."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd

from skymuse.inference import Bandpowers, Result
from skymuse.inference._lensing.gaussian.forecast import BinRange, compute_bin_ranges
from skymuse.inference._likelihood.tables import MAX_RELATIVE_ERROR, build_bandpower_table
from skymuse.model import LensingModel, MultiBandModel
from skymuse.model._sky.spectra import interpolate_spectrum

__all__ = ["bandpower_table"]

# A bin is constrained only if its error has less relative Monte Carlo noise than this.
_MAX_ERROR_NOISE = 0.35
# The columns of `tabulate_bandpowers` that are converted to D_l, by the names of the new ones.
D_ELL_COLUMNS = {"dl": "cl", "dl_error": "error"}


def bandpower_table(model: LensingModel, result: Result) -> pd.DataFrame:
    """Tabulate the bandpowers of a fit, as in the file bandpowers.csv.

    Parameters
    ----------
    model : LensingModel
        The model that was fitted.
    result : Result
        The fit. Its parameters that are not bandpowers of `model` are omitted.

    Returns
    -------
    pandas.DataFrame
        One row for each bin, with these columns:

        - ``spectrum``: "TT", "PP", "FG", "EE", "TE", "BB" or the name of a further component.
        - ``ell_min``, ``ell_max``, ``ell_eff``: the bin's edges and its effective multipole.
        - ``amplitude``, ``amplitude_error``: the factor on the fiducial spectrum, and its standard error.
        - ``cl``, ``cl_error``: these times the fiducial C_l at ``ell_eff``, in uK^2 sr, or in sr for PP.
          For TE, amplitude - 1 is instead the shift of its correlation coefficient from the fiducial's.
        - ``constrained``: whether the error is under half of max(1, amplitude), and known to 35%.
        - ``cl_kappa``, ``cl_kappa_error``: the convergence spectrum for PP, and otherwise NaN.
        - ``dl``, ``dl_error``: l (l + 1) C_l / 2 pi in uK^2, or [L (L + 1)]^2 C_L / 2 pi for PP.
    """
    bins = {bin_range.name: bin_range for bin_range in compute_bin_ranges(model)}
    if isinstance(model, MultiBandModel):
        bins |= {bin_range.name: bin_range for bin_range in _list_foreground_bins(model)}
    rows = [index for index, name in enumerate(result.names) if name in bins]
    amplitudes, errors = result.values[rows], np.sqrt(np.diag(result.covariance))[rows]
    is_detectable = errors < MAX_RELATIVE_ERROR * np.maximum(amplitudes, 1)
    return build_bandpower_table(
        pd.DataFrame([bins[result.names[index]] for index in rows], columns=BinRange._fields),
        amplitudes,
        errors,
        is_detectable & (result.std_noise[rows] < _MAX_ERROR_NOISE),
    )


def get_intercept(bandpowers: Bandpowers) -> np.ndarray:
    """Return the constants that convert the estimates, or their predictions, to a table's column `cl`."""
    return np.zeros(bandpowers.estimate.size) if bandpowers.intercept is None else bandpowers.intercept


def tabulate_bandpowers(bandpowers: Bandpowers) -> pd.DataFrame:
    """Return the columns spectrum, ell, ell_min, ell_max, cl and error of each of `bandpowers`."""
    columns = {name: getattr(bandpowers, name) for name in ("spectrum", "ell", "ell_min", "ell_max")}
    cl = bandpowers.estimate + get_intercept(bandpowers)
    return pd.DataFrame(columns | {"cl": cl, "error": np.sqrt(np.diag(bandpowers.covariance))})


def _list_foreground_bins(model: MultiBandModel) -> Iterator[BinRange]:
    """Yield the bins of each foreground, with the mean multipole of their modes."""
    for name, component in model.foregrounds.items():
        for label, (low, high) in zip(component.bin_labels, pairwise(component.edges), strict=True):
            ell = 2 / 3 * (high**3 - low**3) / (high**2 - low**2)
            power = float(interpolate_spectrum(component.fiducial, ell))
            yield BinRange(f"{component.amplitude_site}[{label}]", name, low, high, ell, power, 0.0)
