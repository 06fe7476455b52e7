"""Detection of the sentinel values that mark missing pixels in a map."""

import numpy as np

# HEALPix's UNSEEN is -1.6e30, and is often rescaled by a change of unit.
UNSEEN_BELOW = -1e20
# A value is common if it fills more than this fraction of the pixels.
_COMMON_FRACTION = 0.01
# An extreme value is a sentinel if it is repeated this often, this many times the rms from the median.
_MIN_REPEAT_COUNT = 3
_OUTLIER_THRESHOLD = 20.0
# The mode is a sentinel if it is this many times as frequent as any other value.
_MIN_MODE_RATIO = 10


def compute_robust_rms(pixels: np.ndarray) -> float:
    """Return half the width of the central 68% interval of the finite, non-zero `pixels`."""
    values = pixels[np.isfinite(pixels) & (pixels != 0)]
    low, high = np.percentile(values, [16, 84]) if values.size else (0, 0)
    return float(high - low) / 2


def find_blank_value(values: np.ndarray) -> float | None:
    """Return the constant that marks missing data among `values`, or None.

    It is a common 0; a repeated extreme such as -9999, if it is common or far from the other values; or any
    common value that is far more frequent than the next, as a 0 is once the mean has been subtracted.
    """
    if np.mean(values == 0) > _COMMON_FRACTION:
        return 0.0
    for extreme in (values.min(), values.max()):
        repeat_count = np.count_nonzero(values == extreme)
        if repeat_count >= _MIN_REPEAT_COUNT and (
            repeat_count > _COMMON_FRACTION * values.size
            or abs(extreme - np.median(values)) > _OUTLIER_THRESHOLD * compute_robust_rms(values)
        ):
            return float(extreme)
    unique_values, counts = np.unique(values, return_counts=True)
    second_count = np.sort(counts)[-2] if counts.size > 1 else 0
    if counts.max() > max(_COMMON_FRACTION * values.size, _MIN_MODE_RATIO * second_count):
        return float(unique_values[np.argmax(counts)])
    return None


def is_missing(values: np.ndarray) -> np.ndarray:
    """Return True where `values` are NaN, infinite, or as large in magnitude as UNSEEN is in any unit."""
    return ~(np.abs(values) < -UNSEEN_BELOW)
