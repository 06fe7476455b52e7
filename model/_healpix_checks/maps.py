"""All the checks that the values of one HEALPix map must pass."""

import numpy as np

from skymuse.model._core.blank_values import compute_robust_rms, find_blank_value
from skymuse.model._healpix_checks.apodisation import TaperSample, check_fading, check_taper
from skymuse.model._healpix_checks.ordering import check_ordering
from skymuse.model._healpix_checks.outliers import describe_outliers, find_outliers
from skymuse.model._healpix_checks.sampling import find_edge_neighbours, sample_pixels

# In uK. Foregrounds alone are far fainter than the CMB, and the units differ by factors of 1000.
_MIN_RMS = {"temperature": 0.5, "polarisation": 0.005}
_MAX_RMS = 30_000.0
_BLANK_SAMPLE_SIZE = 2**19
# Above this count, with or without the mean subtracted, an extreme value is not repeated by chance.
_MAX_CHANCE_COUNT = 90
# Poisson counts and lognormal densities have heavier tails than a Gaussian field.
_DENSITY_TAIL_FACTOR = 3.0


def check_map(
    values: np.ndarray,
    keep: np.ndarray,
    name: str,
    kind: str = "temperature",
    *,
    microkelvin_per_unit: float | None = None,
    noise: np.ndarray | None = None,
    taper: TaperSample | None = None,
) -> list[str]:
    """Reject a map that would give wrong spectra, and report its outliers.

    Parameters
    ----------
    values
        The map, of shape (12 nside^2,), with NaN where it has no value.
    keep
        The pixels that will be used. At least one is true, and `values` is finite in all of those.
    name
        The map's label in messages.
    kind
        "temperature", "polarisation", "density" or "shear".
    microkelvin_per_unit
        The unit of `values`, if it is a known CMB temperature.
    noise
        The rms of each pixel, if it is known.
    taper
        A sample of the mask, if it is apodised.

    Returns
    -------
    list of str
        A caution with the positions of any outliers.

    Raises
    ------
    ValueError
        If the map was multiplied by a mask, has blank values, has an impossible rms, or is misordered.
    """
    if taper is not None:
        check_taper(values, taper, name)
    outliers = find_outliers(values, keep, noise, _DENSITY_TAIL_FACTOR if kind == "density" else 1.0)
    # A rare blank value may be missing from the sample, but is then an outlier.
    outlier_pixels = np.array([outlier.pixel for outlier in outliers], int)
    indices = np.union1d(sample_pixels(keep, _BLANK_SAMPLE_SIZE), outlier_pixels)
    _check_blanks(values, indices, name, is_count=kind == "density")
    if microkelvin_per_unit is not None and kind in _MIN_RMS:
        rms = microkelvin_per_unit * compute_robust_rms(values[indices])
        if not _MIN_RMS[kind] < rms < _MAX_RMS:
            raise ValueError(
                f"{name} has an rms of {rms:.2g} uK as read, outside {_MIN_RMS[kind]:g} to {_MAX_RMS:g}: "
                "give the right --unit (unit= in Python)"
            )
    check_ordering(values, keep, name)
    # Where the noise dominates, only the pattern of missing pixels shows the ordering.
    check_ordering(keep, None, name)
    check_fading(values, keep, noise, name)
    return [describe_outliers(outliers, values.size, name)] if outliers else []


def _check_blanks(values: np.ndarray, indices: np.ndarray, name: str, is_count: bool) -> None:
    """Raise `ValueError` if a fill value for unobserved pixels occurs among `values` at `indices`."""
    sample = values[indices]
    if (blank := find_blank_value(sample)) is None:
        return
    if is_count and abs(blank) <= _MAX_CHANCE_COUNT:
        # Counts may be 0 by chance, but not in contiguous regions.
        is_blank = sample == blank
        neighbours = values[find_edge_neighbours(values.size, indices[is_blank])]
        if np.mean(neighbours != blank) > (1 - is_blank.mean()) / 4:
            return
    raise ValueError(
        f"{name} is exactly {blank:g} where it was not observed, or was multiplied by a mask: "
        "give the map as observed, and a mask that drops those pixels"
    )
