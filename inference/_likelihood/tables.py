"""The table of bandpowers that fits, forecasts and cross-correlations share."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skymuse.model._sky.spectra import POTENTIAL

# The largest relative error of a bandpower that is flagged as constrained.
MAX_RELATIVE_ERROR = 0.5


def build_bandpower_table(
    bins: pd.DataFrame, amplitudes: np.ndarray, errors: np.ndarray, is_constrained: ArrayLike
) -> pd.DataFrame:
    """Return the columns of `bandpower_table`. `bins` has a column for each field of `BinRange`."""
    kappa_cl = (bins.cl * (bins.ell * (bins.ell + 1) / 2) ** 2).where(bins.spectrum == POTENTIAL)
    table = bins[["spectrum", "ell_min", "ell_max"]].assign(
        ell_eff=bins.ell,
        amplitude=amplitudes,
        amplitude_error=errors,
        cl=bins.offset + amplitudes * bins.cl,
        cl_error=errors * bins.cl,
        constrained=is_constrained,
        cl_kappa=amplitudes * kappa_cl,
        cl_kappa_error=errors * kappa_cl,
    )
    return add_d_ell_columns(table.reset_index(drop=True), "ell_eff", {"dl": "cl", "dl_error": "cl_error"})


def add_d_ell_columns(table: pd.DataFrame, ell_column: str, columns: Mapping[str, str]) -> pd.DataFrame:
    """Return `table` with D_l in each key of `columns`, from the column of C_l that is its value."""
    ell = table[ell_column].to_numpy(float)
    factor = (ell * (ell + 1)) ** np.where(table.spectrum == POTENTIAL, 2, 1) / (2 * np.pi)
    return table.assign(**{name: table[source] * factor for name, source in columns.items()})
