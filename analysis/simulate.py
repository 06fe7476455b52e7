"""Random source masks for simulated observations."""

import numpy as np

from skymuse.analysis._holes import mask_random_hole
from skymuse.model import FlatSky

__all__ = ["source_mask"]

_HOLE_RADIUS_RANGE_ARCMIN = (3.0, 8.0)


def source_mask(random: np.random.Generator, grid: FlatSky, share: float) -> np.ndarray:
    """Draw a mask of circular holes, with radii of 3 to 8 arcmin, at random positions.

    Parameters
    ----------
    random : numpy.random.Generator
        The generator of the positions and radii.
    grid : FlatSky
        The map's pixels.
    share : float
        The fraction of the pixels to mask. Holes are added until it is reached.

    Returns
    -------
    numpy.ndarray, shape (rows, columns)
        1 for a kept pixel, and 0 inside a hole.

    Raises
    ------
    ValueError
        If `share` is not between 0 and 1.

    Examples
    --------
    >>> mask = source_mask(np.random.default_rng(0), FlatSky((128, 128), 2.25), share=0.04)
    >>> round(float(mask.mean()), 2)
    0.96
    """
    if not 0 <= share <= 1:
        raise ValueError(f"the masked fraction must be between 0 and 1, got {share}")
    mask = np.ones(grid.shape)
    masked_count = 0.0
    while masked_count < share * grid.size:
        masked_count += mask_random_hole(mask, grid, random, random.uniform(*_HOLE_RADIUS_RANGE_ARCMIN))
    return mask
