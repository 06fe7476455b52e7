"""The fiducial spectra that the settings of a fit or a forecast name."""

from pathlib import Path
from typing import Any

from skymuse.analysis.tables._spectra import LENSING_MARGIN
from skymuse.analysis.theory_tables import read_polarisation_spectra, read_true_spectra


def read_fiducial_options(path: Path | None, lmax: float, stokes: str) -> dict[str, Any]:
    """Return the arguments `fiducial` and `polarisation` of `LensingModel` that a table at `path` gives."""
    if not path:
        return {}
    table_lmax = int(lmax) + LENSING_MARGIN
    options: dict[str, Any] = {"fiducial": read_true_spectra(path, table_lmax)}
    if stokes != "T":
        options["polarisation"] = read_polarisation_spectra(path, table_lmax)
    return options
