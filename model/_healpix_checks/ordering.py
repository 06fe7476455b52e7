"""Detection of NESTED pixels read as RING, and of the reverse."""

from collections.abc import Callable

import numpy as np

from skymuse.model._healpix_checks.sampling import (
    SIGNIFICANCE,
    find_edge_neighbours,
    get_geometry,
    sample_pixels,
)

# In standard errors, for the two conditions that only confirm a detection.
_CORRELATION_SIGNIFICANCE = 3.0
_MIRROR_SIGNIFICANCE = 4.0
_MIN_ZONAL_NSIDE = 8
_ADVICE = "correct ORDERING in the file's header, or pass arrays in RING order (healpy.reorder)"
_NESTED_AS_RING = "{} seems to hold NESTED pixels, but was read as RING: " + _ADVICE
_RING_AS_NESTED = "{} seems to hold RING pixels, but was read as NESTED: " + _ADVICE


def check_ordering(values: np.ndarray, keep: np.ndarray | None, name: str) -> None:
    """Reject a map or mask that is smoother in the other pixel ordering.

    A pixel is at least as close in value to its true neighbour as to the pixel that the other ordering
    would put there. So in a correctly ordered map a sign test on the two differences has a mean of at most
    0, which white noise attains. White noise has no detectable ordering.

    Parameters
    ----------
    values
        A map, or a boolean mask, of shape (12 nside^2,).
    keep
        The pixels of a map to use, or None for a mask.
    name
        The label of `values` in error messages.

    Raises
    ------
    ValueError
        If the other ordering is significantly smoother.
    """
    if keep is None:
        indices = sample_pixels(values, value=bool(2 * np.count_nonzero(values) < values.size))
    else:
        indices = sample_pixels(keep)
    if indices.size == 0:
        return

    def compute_difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        difference = np.abs(values[first].astype(float) - values[second])
        return difference if keep is None else np.where(keep[first] & keep[second], difference, np.nan)

    def compute_smoothness(neighbours: np.ndarray) -> float:
        """Return by how many standard errors `neighbours` are closer in value than the stated ones."""
        # Two directions count each pair once.
        difference = compute_difference(indices, neighbours[:2])
        # Beam-deconvolved noise anticorrelates true neighbours, so unrelated pixels are a second reference.
        if keep is not None and _compute_sign_statistic(unrelated, difference[0]) < _CORRELATION_SIGNIFICANCE:
            return 0.0
        return _compute_sign_statistic(stated, difference)

    geometry = get_geometry(values.size)
    stated = compute_difference(indices, find_edge_neighbours(values.size, indices)[:2])
    unrelated = compute_difference(indices, np.random.default_rng(0).permutation(indices))
    is_nested = keep is None and _is_latitude_cut(values, geometry.ring2nest)
    neighbours = find_edge_neighbours(values.size, indices, "NEST")
    if compute_smoothness(neighbours) > SIGNIFICANCE:
        # Stripes along the rings are smoother as NESTED too. But within a ring, a pixel is as close to the
        # one n indices before it as to the one n after, whichever of them is its NESTED neighbour.
        mirrored = np.clip(2 * indices - neighbours, 0, values.size - 1)
        ring_starts = geometry.sht_info()["ringstart"].astype(int)
        first_ring, second_ring = np.searchsorted(ring_starts, [neighbours, mirrored], side="right")
        near, far = (
            compute_difference(indices, other)[first_ring == second_ring] for other in (neighbours, mirrored)
        )
        is_nested |= _compute_sign_statistic(far, near) > _MIRROR_SIGNIFICANCE
    if is_nested:
        raise ValueError(_NESTED_AS_RING.format(name))
    stored_neighbours = find_edge_neighbours(values.size, geometry.ring2nest(indices))
    if compute_smoothness(geometry.nest2ring(stored_neighbours)) > SIGNIFICANCE or (
        keep is None and _is_latitude_cut(values, geometry.nest2ring)
    ):
        raise ValueError(_RING_AS_NESTED.format(name))


def _compute_sign_statistic(first: np.ndarray, second: np.ndarray) -> float:
    """Return by how many standard errors `first` exceeds `second` more often than not. NaN is a tie."""
    larger_count, smaller_count = np.count_nonzero(first > second), np.count_nonzero(first < second)
    return float((larger_count - smaller_count) / np.sqrt(larger_count + smaller_count or 1))


def _is_latitude_cut(mask: np.ndarray, convert_indices: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Return whether `mask` is a union of whole rings, after RING indices are mapped by `convert_indices`.

    A latitude cut is a few index ranges, which are compact in both orderings, so smoothness cannot detect it.
    """
    geometry = get_geometry(mask.size)
    if geometry.nside() < _MIN_ZONAL_NSIDE:
        return False
    rings = geometry.sht_info()
    starts, lengths = rings["ringstart"].astype(int), rings["nphi"].astype(int)
    stored = mask[convert_indices(starts + np.linspace(0, 1, 33)[:, None].dot([lengths - 1]).astype(int))]
    # A union of whole rings has exactly their pixel count.
    is_union = np.all(stored == stored[0]) and lengths @ stored[0] == np.count_nonzero(mask)
    return bool(is_union and stored[0].any() and not stored[0].all())
