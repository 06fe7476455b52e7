"""The classification of the bins in which an upper limit replaces a measurement."""

import numpy as np

CREDIBILITY = 0.95
# Thresholds in sigma, above the significance that positivity alone gives a spectrum of 0. A bin must exceed
# `_SUPPORTED_THRESHOLD` if both neighbours exceed `_NEIGHBOUR_THRESHOLD`, and else `_ISOLATED_THRESHOLD`.
_ISOLATED_THRESHOLD = 3.5
_NEIGHBOUR_THRESHOLD = 1.5
_SUPPORTED_THRESHOLD = 0.5


def find_noise_dominated(signal_to_noise: np.ndarray, component_count: int) -> np.ndarray:
    """Find the bins in which an auto spectrum is consistent with 0.

    A threshold on a bin's own significance would select upward fluctuations, and so bias the measurements
    near it by 1 to 2 sigma. A marginal bin is therefore classified by its neighbours' significance.

    Parameters
    ----------
    signal_to_noise
        The posterior's 16%, 50% and 84% quantiles of C / N, of shape (3, bin, ...).
    component_count
        The size of the matrix C. The larger it is, the further positivity moves its diagonal from 0.

    Returns
    -------
    numpy.ndarray
        Booleans of shape (bin, ...).
    """
    # The error of log(C + N) does not depend on C, so a strong signal in few modes is significant too.
    lower, median, upper = np.log1p(signal_to_noise)
    with np.errstate(invalid="ignore", divide="ignore"):
        significance = 2 * median / (upper - lower) - np.sqrt(component_count + 1)
    padded = significance[np.pad(np.arange(len(significance)), 1, mode="reflect")]
    is_supported = (np.minimum(padded[:-2], padded[2:]) > _NEIGHBOUR_THRESHOLD) & (len(significance) > 1)
    return ~(significance > np.where(is_supported, _SUPPORTED_THRESHOLD, _ISOLATED_THRESHOLD))
