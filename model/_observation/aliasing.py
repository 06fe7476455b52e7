"""The power that pixelisation folds into a map from beyond its Nyquist multipole."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np
from jax import Array

from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.linear_operators import Filter, Operator, multiply_filter_responses
from skymuse.model._sky.spectra import interpolate_spectrum

# A mode's image is skipped if the filters pass less than this fraction of its power everywhere.
_NEGLIGIBLE_GAIN = 1e-6
# The orders of the images beyond the nearest eight.
_FAR_ORDERS = np.arange(2.0, 1000)


def compute_aliased_power(
    box: FlatSky, history: Sequence[Operator], spectra: Iterable[Any], spin: int = 0
) -> Any:
    """Return the aliased C_l on the modes of `box`, in uK^2 sr.

    Parameters
    ----------
    box
        The grid whose modes receive the power.
    history
        The operators from the sky to the map. Power folds in at the first filter that `aliases`.
    spectra
        The C_l tables of all that the sky emits.
    spin
        Each image is weighted by the cosine of this times its angle to the mode. With 4, EE - BB gives
        the aliased EE - BB.

    Returns
    -------
    numpy.ndarray or jax.Array, shape box.ell.shape
        A JAX array if any filter or spectrum is one.
    """
    total = np.zeros(box.ell.shape)
    tables = list(spectra)
    windows = [step for step in history if isinstance(step, Filter) and step.aliases]
    if not (windows and tables):
        return total
    window = windows[0]
    index = history.index(window)
    before, after = history[:index], history[index + 1 :]
    period_y, period_x = 2 * np.pi / np.array(window.pixel or box.pixel)
    # The window's squares sum to 1 over all images of a mode.
    far_fraction = np.ones(box.ell.shape)
    for row_order, column_order in product((-1, 0, 1), repeat=2):
        ly, lx = box.ly + row_order * period_y, box.lx + column_order * period_x
        fraction = multiply_filter_responses([window], ly, lx) ** 2
        far_fraction -= fraction
        gain = fraction * multiply_filter_responses(before, ly, lx) ** 2
        if (row_order or column_order) and (isinstance(gain, Array) or gain.max() > _NEGLIGIBLE_GAIN):
            if spin:
                gain = gain * np.cos(spin * (np.arctan2(ly, lx) - np.arctan2(box.ly, box.lx)))
            total = total + gain * sum(interpolate_spectrum(table, np.hypot(ly, lx)) for table in tables)

    # Far images matter only without a beam. They fall as 1 / order^2 along the axes, for a flat C_l.
    far_ell = period_x * _FAR_ORDERS
    weights = _FAR_ORDERS**-2 / np.sum(_FAR_ORDERS**-2)
    far_gain = (weights * multiply_filter_responses(before, np.zeros(1), far_ell) ** 2).sum()
    far_power = sum(interpolate_spectrum(table, min(far_ell[0], len(table) - 1)) for table in tables)
    if not spin:
        total = total + np.maximum(far_fraction, 0) * far_gain * far_power
    return total * multiply_filter_responses(after, box.ly, box.lx) ** 2
