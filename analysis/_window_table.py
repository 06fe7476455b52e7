"""The plain-text table of bandpower windows."""

import numpy as np
import pandas as pd

from skymuse.analysis.bandpowers import get_intercept
from skymuse.inference import Bandpowers
from skymuse.inference._likelihood.bandpowers import FIT_THEORY

WINDOWS_NAME = "windows.csv"
_FIT_SPECTRA_BY_THEORY = {theory_name: name for name, (theory_name, _) in FIT_THEORY.items()}


def count_window_elements(bandpowers: Bandpowers) -> int:
    """Return an upper limit on the number of values in the table of `render_windows`."""
    return sum(int(np.prod(matrix.shape)) for matrix in bandpowers.windows.matrices.values())


def render_windows(bandpowers: Bandpowers) -> bytes:
    """Return a CSV table with a column for each bandpower, and a row for each theory spectrum and multipole.

    Its first row, "constant", holds any `intercept` plus the contribution of the spectra that are assumed.
    """
    windows = bandpowers.windows
    bins = zip(bandpowers.spectrum, bandpowers.ell_min, bandpowers.ell_max, strict=True)
    labels = [f"{spectrum}[{low:g}-{high:g}]" for spectrum, low, high in bins]
    constants = get_intercept(bandpowers)
    blocks = {}
    for name, matrix in windows.matrices.items():
        if name in windows.default_spectra:
            constants = constants + matrix @ windows.default_spectra[name][: matrix.shape[1]]
        else:
            blocks[_FIT_SPECTRA_BY_THEORY.get(name, name)] = pd.DataFrame(matrix.toarray().T, columns=labels)
    table = pd.concat(
        {"constant": pd.DataFrame([constants], columns=labels)} | blocks, names=["spectrum", "ell"]
    )
    return table.to_csv(float_format="%.6g").encode()
