"""The low modes of a box, on the fewest pixels that hold them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy import ndimage
from scipy.fft import next_fast_len

from skymuse.model._core.arguments import get_array_module
from skymuse.model._geometry.flat_sky import MIN_SIDE, FlatSky
from skymuse.model._geometry.ring_grid import RingGrid


class Coarsening:
    """A coarser grid over the same sky as `box`, which resolves multipoles up to `max_multipole`.

    Attributes
    ----------
    box, grid : FlatSky or RingGrid
        The fine and the coarse grid.
    scale : float
        A map's unitary modes on `grid`, over those on `box`.
    """

    def __init__(self, box: Any, max_multipole: float) -> None:
        self.box, self.grid, self.scale = box, box, 1.0
        if isinstance(box, RingGrid):  # it is already no finer than the fit needs
            return
        extent = np.multiply(box.shape, box.pixel)
        min_shape = np.clip(np.ceil(max_multipole * extent / np.pi), MIN_SIDE, box.shape).astype(int)
        rows, columns = (
            min(next_fast_len(count, real=True), side)
            for count, side in zip(min_shape, box.shape, strict=True)
        )
        height, width = np.multiply(box.pixel_arcmin, np.divide(box.shape, (rows, columns)))
        self.grid = FlatSky((rows, columns), (height, width))
        self.scale = (self.grid.size / box.size) ** 0.5

    def restrict_modes(self, values: ArrayLike) -> Array:
        """Return the values on the half plane of `grid`, from those on that of `box`."""
        return _resize_half_plane(values, self.box, self.grid)

    def average_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return a smooth map on `grid`, from one on `box`. Unlike cropping modes, this keeps its bounds."""
        ratios = np.divide(self.box.shape, self.grid.shape)
        smooth = ndimage.gaussian_filter(pixels, (ratios - 1) / 2, mode="wrap")
        return ndimage.affine_transform(
            smooth, ratios, output_shape=self.grid.shape, order=1, mode="grid-wrap"
        )

    def prolong_modes(self, values: ArrayLike) -> Array:
        """Return the transpose of `restrict_modes`, which is zero on the modes that `grid` lacks."""
        return _resize_half_plane(values, self.grid, self.box)


def _resize_half_plane(values: ArrayLike, old: FlatSky, new: FlatSky) -> Array:
    """Crop or pad modes. A coarse Nyquist row or column would represent two fine ones, so it is zeroed."""
    # NumPy arrays stay on the host, since JAX would compile each operation.
    xp = get_array_module(values)
    values = xp.asarray(values)
    leading = values.shape[:-2]
    if old.shape[1] != new.shape[1]:
        column_count = (min(old.shape[1], new.shape[1]) + 1) // 2
        values = xp.pad(
            values[..., :column_count], [(0, 0)] * (values.ndim - 1) + [(0, new.lx.size - column_count)]
        )
    if old.shape[0] != new.shape[0]:
        half = (min(old.shape[0], new.shape[0]) - 1) // 2
        gap = xp.zeros((*leading, new.shape[0] - 2 * half - 1, values.shape[-1]), values.dtype)
        values = xp.concatenate([values[..., : half + 1, :], gap, values[..., -half:, :]], axis=-2)
    return jnp.asarray(values)
