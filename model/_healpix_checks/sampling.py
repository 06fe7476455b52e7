"""Bounded samples of HEALPix pixels, and their neighbours."""

from math import isqrt

import numpy as np
from ducc0 import healpix

from skymuse.model._geometry.healpix_rings import build_pixelisation

SAMPLE_SIZE = 2**16
_CHUNK_SIZE = 2**20
# In standard errors, for every test that rejects a map. The one-sided normal tail is 3e-7.
SIGNIFICANCE = 5.0
# Among the eight neighbours, those that share an edge. Unlike the others, they always exist.
EDGE_DIRECTIONS = slice(0, None, 2)


def get_geometry(pixel_count: int, ordering: str = "RING") -> healpix.Healpix_Base:
    """Return the pixelisation with `pixel_count` pixels, in "RING" or "NEST" order."""
    return build_pixelisation(isqrt(pixel_count // 12), ordering)


def sample_pixels(flags: np.ndarray, sample_size: int = SAMPLE_SIZE, value: bool = True) -> np.ndarray:
    """Return the indices of about `sample_size` of the `flags` that equal `value`, or of all if fewer do."""
    true_count = int(np.count_nonzero(flags))
    # An odd stride is not commensurate with the ring lengths, which are multiples of 4.
    stride = ((true_count if value else flags.size - true_count) // sample_size) | 1
    strided = flags[::stride]
    starts = range(0, strided.size, _CHUNK_SIZE)
    return stride * np.concatenate(
        [start + np.flatnonzero(strided[start : start + _CHUNK_SIZE] == value) for start in starts]
    )


def find_edge_neighbours(pixel_count: int, indices: np.ndarray, ordering: str = "RING") -> np.ndarray:
    """Return the south-west, north-west, north-east and south-east neighbours, of shape (4, index)."""
    return get_geometry(pixel_count, ordering).neighbors(indices)[:, EDGE_DIRECTIONS].T


def get_kept_values(values: np.ndarray, keep: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `values` at `indices` in float64, with NaN where `keep` is false."""
    return np.where(keep[indices], values[indices].astype(float), np.nan)
