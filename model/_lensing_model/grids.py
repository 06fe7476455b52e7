"""The choice between the flat and the curved sky for a map."""

from typing import Any

import numpy as np

from skymuse.model._curved.pixels import SphericalPixels
from skymuse.model._curved.projected import ProjectedSky
from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.sky_coordinates import (
    ProjectionError,
    build_grid,
    get_celestial_wcs,
)
from skymuse.model._observation.masks import find_kept_pixels

# A flat fit of a larger area, in square degrees, biases PP by more than about half an error bar.
MAX_FLAT_AREA_DEG2 = 2000.0


def resolve_grid(
    grid: Any, spherical: bool | None, mask: np.ndarray | None, inverse_variance: np.ndarray | None
) -> Any:
    """Return a model's pixels, from its arguments `grid` and `spherical`, and its mask and depth."""
    if isinstance(grid, SphericalPixels):
        return grid
    wcs = grid.wcs if isinstance(grid, FlatSky) else get_celestial_wcs(grid)
    if not isinstance(grid, FlatSky):
        if wcs is None:
            raise ValueError(
                "grid must be a FlatSky, a HealpixSky or a map with a celestial WCS, got a "
                f"{type(grid).__name__}"
            )
        try:
            grid = build_grid(wcs, grid.shape[-2:])
        except ProjectionError:
            if spherical is False:
                raise
            return ProjectedSky(grid.shape[-2:], wcs)
    is_native = wcs is not None and grid.resampling is None
    if spherical and not is_native:
        raise ValueError("spherical=True needs a map with a WCS, which was not reprojected")
    if spherical is None:
        spherical = is_native and is_too_wide(grid, mask, inverse_variance)
    return ProjectedSky(grid.shape, wcs) if spherical else grid


def is_too_wide(
    grid: FlatSky | SphericalPixels, mask: np.ndarray | None, inverse_variance: np.ndarray | None
) -> bool:
    """Return whether the area that a fit keeps is over `MAX_FLAT_AREA_DEG2`."""
    pixel_count = np.count_nonzero(find_kept_pixels(grid.shape, mask, inverse_variance))
    return bool(pixel_count * grid.pixel_area * np.degrees(1) ** 2 > MAX_FLAT_AREA_DEG2)
