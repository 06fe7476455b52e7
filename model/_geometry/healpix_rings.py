"""The HEALPix ring geometry, and ducc0's spherical harmonic transforms on it."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
from ducc0 import healpix, misc, sht

# The `thread_count` with which ducc0 uses one thread for each core.
ALL_CORES = 0
# Ring indices from the north, or None for every ring.
RingIndices = tuple[int, ...] | None


def build_pixelisation(nside: int, ordering: str = "RING") -> healpix.Healpix_Base:
    """Return the HEALPix pixelisation of resolution `nside`, in "RING" or "NEST" order."""
    return healpix.Healpix_Base(nside, ordering)


@cache
def get_ring_geometry(nside: int) -> dict[str, np.ndarray]:
    """Return ducc0's `theta`, `phi0`, `nphi` and `ringstart`, each of shape (4 nside - 1,).

    The result is cached, so callers must not modify it.
    """
    return build_pixelisation(nside).sht_info()


def find_occupied_rings(is_kept: np.ndarray, nside: int) -> RingIndices:
    """Return the rings in which the RING map `is_kept` has a true pixel, or None if that is all of them."""
    is_occupied = np.logical_or.reduceat(is_kept, get_ring_geometry(nside)["ringstart"].astype(int))
    return None if is_occupied.all() else tuple(np.flatnonzero(is_occupied).tolist())


@lru_cache(maxsize=64)
def _select_rings(nside: int, rings: RingIndices) -> dict[str, np.ndarray]:
    """Return `get_ring_geometry` for the indices `rings`."""
    geometry = get_ring_geometry(nside)
    return geometry if rings is None else {name: values[list(rings)] for name, values in geometry.items()}


def synthesize_alm(
    alm: np.ndarray, nside: int, lmax: int, thread_count: int, rings: RingIndices = None, **options: Any
) -> np.ndarray:
    """Return RING maps of shape (component, 12 nside^2) from `alm` in healpy's order, one row a component.

    `options` are keyword arguments of `ducc0.sht.synthesis`, and must include `spin`. With `rings` they must
    include `map`, whose other rings are not written.
    """
    return sht.synthesis(alm=alm, lmax=lmax, nthreads=thread_count, **_select_rings(nside, rings), **options)


def project_onto_alm(
    maps: np.ndarray, nside: int, lmax: int, thread_count: int, rings: RingIndices = None, **options: Any
) -> np.ndarray:
    """Apply the adjoint of `synthesize_alm` to `maps` of shape (component, 12 nside^2)."""
    geometry = _select_rings(nside, rings)
    return sht.adjoint_synthesis(map=maps, lmax=lmax, nthreads=thread_count, **geometry, **options)


def compute_deflected_angles(nside: int, ring_range: slice, deflection: np.ndarray) -> np.ndarray:
    """Return the colatitude and longitude of deflected pixel centres, of shape (pixel, 2), in float64.

    Each pixel of the rings in `ring_range` moves along the geodesic in the direction of `deflection`, which
    has shape (2, pixel) and holds the south and east components in radians.
    """
    rings = {name: values[ring_range] for name, values in get_ring_geometry(nside).items()}
    rings["ringstart"] = rings["ringstart"] - rings["ringstart"][0]
    deflect = np.ascontiguousarray(deflection.T, float)
    return misc.get_deflected_angles(deflect=deflect, nthreads=ALL_CORES, **rings)
