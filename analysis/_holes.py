"""Random circular holes in a simulated source mask."""

import numpy as np

from skymuse.model import FlatSky


def mask_random_hole(
    mask: np.ndarray, grid: FlatSky, rng: np.random.Generator, radius_arcmin: float
) -> float:
    """Zero a disc of `mask` in place, at a random position, and return the number of newly masked pixels."""
    y, x = (np.arange(side) * pixel for side, pixel in zip(grid.shape, grid.pixel_arcmin, strict=True))
    dy = y - rng.uniform(0, y[-1])
    dx = x - rng.uniform(0, x[-1])
    rows, columns = np.abs(dy) < radius_arcmin, np.abs(dx) < radius_arcmin
    bounding_box = np.ix_(rows, columns)
    hole = mask[bounding_box] * (np.hypot(dy[rows, None], dx[columns]) < radius_arcmin)
    mask[bounding_box] -= hole
    return hole.sum()
