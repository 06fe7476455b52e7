"""The flat grid on which a box's convolutions of spectra are computed by FFTs."""

from functools import cache
from typing import Any

import numpy as np

from skymuse.model._core.arguments import get_array_module
from skymuse.model._geometry.flat_sky import ARCMIN, FlatSky
from skymuse.model._geometry.mode_matrices import is_matrix, scale_values, transform_covariance
from skymuse.model._geometry.ring_grid import Box, RingGrid
from skymuse.model._geometry.stokes import StokesBasis

# Its modes are then about lmax / 100 apart, which resolves the acoustic peaks.
_PLANE_SIDE = 320


class Plane:
    """A flat box, which is its own plane.

    Attributes
    ----------
    grid : FlatSky
        The plane, whose pixel area is that of the box.
    """

    def __init__(self, grid: FlatSky) -> None:
        self.grid = grid

    def expand_table(self, values: Any) -> Any:
        """Return a function of the box's modes on those of `grid`. Matrices follow its Stokes parameters."""
        return values

    def reduce_to_table(self, values: Any, power: int = 0) -> Any:
        """Return the inverse of `expand_table`, for a smooth function that vanishes as l^`power`."""
        return values


class TangentPlane(Plane):
    """The flat-sky approximation to a `RingGrid`, in NumPy or JAX. Its error is of order 1 / l^2."""

    def __init__(self, box: RingGrid, side: int = _PLANE_SIDE) -> None:
        super().__init__(FlatSky((side, side), box.pixel_area**0.5 / ARCMIN))
        self._box = box

    def expand_table(self, values: Any) -> Any:
        """Interpolate a table at the plane's multipoles, with zero above lmax."""
        xp = get_array_module(values)
        padded = xp.pad(values[..., 0, :], [(0, 0)] * (values.ndim - 2) + [(0, 2)])
        expanded = _interpolate_last_axis(padded, np.minimum(self.grid.ell, self._box.lmax + 1))
        return self.rotate_to_stokes(expanded)

    def rotate_to_stokes(self, values: Any) -> Any:
        """Return any matrices between the fields of the plane's modes as those between Stokes parameters."""
        if not is_matrix(values):
            return values
        return transform_covariance(
            StokesBasis.from_covariance(self.grid, values).get_rotation(values), values
        )

    def reduce_to_table(self, values: Any, power: int = 0) -> Any:
        """Interpolate along the axis lx = 0, on which the Stokes parameters equal the fields."""
        rows = slice(1, self.grid.shape[0] // 2)
        ly = self.grid.ly[rows, 0]
        ratios = scale_values((ly / ly[0]) ** -power, values[..., rows, 0])
        wavenumber = np.sqrt(self._box.squared_wavenumber) / ly[0]
        return scale_values(wavenumber**power, _interpolate_last_axis(ratios, np.maximum(wavenumber - 1, 0)))


@cache
def get_plane(box: Box) -> Plane:
    """Return the plane of a flat or a spherical box."""
    return TangentPlane(box) if isinstance(box, RingGrid) else Plane(box)


def _interpolate_last_axis(values: Any, positions: np.ndarray) -> Any:
    below = positions.astype(np.int32)
    fractions = (positions - below).astype(values.dtype)
    return scale_values(1 - fractions, values[..., below]) + scale_values(fractions, values[..., below + 1])
