"""The lensing operator L(phi) on the modes of a box, for any Stokes parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array

from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.ring_grid import Box, RingGrid
from skymuse.model._lensing.flow import LenseFlow
from skymuse.model._lensing.spherical import SphericalLens
from skymuse.model._lensing.spline import SplineLensing

LensingMethod = SplineLensing | LenseFlow


@dataclass(frozen=True)
class FlatLens:
    """L on a periodic grid, where each Stokes parameter is lensed as a scalar.

    A deflection is the gradient of phi in radians, of shape (2, rows, columns).
    """

    grid: FlatSky
    method: LensingMethod

    def compute_deflection(self, phi: Array) -> Array:
        """Return the deflection, from the modes of phi."""
        return self.grid.compute_gradient(phi)

    def linearise_deflection(self, phi: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return the deflection, and the function from a gradient in it to the gradient in phi."""
        return self.compute_deflection(phi), lambda gradient: -self.grid.compute_divergence(gradient)

    def to_map(self, modes: Array) -> Array:
        """Return the map of the Stokes parameters."""
        return self.grid.to_map(modes)

    def apply(self, deflection: Array, modes: Array) -> Array:
        """Return the lensed modes."""
        return self.grid.to_modes(map_over_stokes(partial(self.method.apply, self.grid, deflection), modes))

    def apply_adjoint(self, deflection: Array, modes: Array) -> tuple[Array, Array]:
        """Return the map of `modes`, which is computed on the way, and L' `modes`."""
        pixels = self.grid.to_map(modes)
        return pixels, map_over_stokes(partial(self.method.apply_adjoint, self.grid, deflection), pixels)

    def compute_overlap(self, deflection: Array, pixels: Array, modes: Array) -> Array:
        """Return the inner product of a map with L `modes`, up to a term without the deflection."""
        return jnp.sum(pixels * map_over_stokes(partial(self.method.apply, self.grid, deflection), modes))


Lens = FlatLens | SphericalLens


def build_lens(grid: Box, method: LensingMethod) -> Lens:
    """Return the operator on `grid`. Raises `ValueError` if the sphere lacks `method`."""
    if not isinstance(grid, RingGrid):
        return FlatLens(grid, method)
    if not isinstance(method, SplineLensing):
        raise ValueError("the curved sky is lensed by SplineLensing, not by LenseFlow")
    return SphericalLens(grid, method.oversample)


def map_over_stokes(function: Callable[[Array], Array], values: Array) -> Array:
    """Apply a function of one map, or of its modes, to each Stokes parameter of `values`."""
    return function(values) if values.ndim == 2 else jnp.stack([function(each) for each in values])
