"""The covariance of the data vector given the parameters and phi, from the objects that the density uses.

    S = A (L(phi) C_lensed L(phi)' + C_unlensed) A' + N

With x = S^-1 d, the most likely fields are C_c L' A' x and C_c A' x. With x held fixed, the gradient of
x' S x / 2 is both the data's gradient in phi and the score of every parameter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.linear_operators import OperatorChain
from skymuse.model._geometry.mode_matrices import (
    multiply_modes,
    scale_values,
)
from skymuse.model._lensing.operators import Lens
from skymuse.model._sky.components import ModeVariances


class BackProjection(NamedTuple):
    """A vector x in data space, and its images under the adjoints. All are linear in x.

    Attributes
    ----------
    vector
        The modes of x.
    sky_map
        The map of A' x.
    delensed
        The modes of L' A' x.
    """

    vector: Array
    sky_map: Array
    delensed: Array


class DepthVariation(NamedTuple):
    """What uneven depth adds to a stationary noise covariance: R (D^2 - 1) R. It is exact for white noise.

    Attributes
    ----------
    noise_rms
        R, the symmetric root of the instrument's noise covariance for each mode.
    excess_variance
        D^2 - 1, where D is each pixel's relative rms.
    """

    noise_rms: Array
    excess_variance: Array

    def apply(self, grid: FlatSky, vector: Array) -> Array:
        """Return the product with the modes `vector`."""
        pixels = scale_values(self.excess_variance, grid.to_map(multiply_modes(self.noise_rms, vector)))
        return multiply_modes(self.noise_rms, grid.to_modes(pixels))


class MapCovariance(NamedTuple):
    """The operator S on the modes of a flat or a spherical box.

    Its methods take the `deflection` that `lens` computes from phi.

    Attributes
    ----------
    lens
        L, on its `grid`.
    variances
        The components' covariances C, for each mode.
    response
        A.
    noise
        N, for each mode.
    depth
        The rest of N, if it is not stationary.
    """

    lens: Lens
    variances: ModeVariances
    response: OperatorChain
    noise: Array
    depth: DepthVariation | None = None

    @property
    def grid(self) -> Any:
        """The box."""
        return self.lens.grid

    def apply(self, deflection: Array, vector: Array) -> tuple[Array, BackProjection]:
        """Return S `vector`, and the back-projection of `vector` that is computed on the way."""
        sky = self.response.apply_adjoint(vector)
        projection = BackProjection(vector, *self.lens.apply_adjoint(deflection, sky))
        signal = self.response.apply(self._predict_sky(deflection, projection))
        total = signal + multiply_modes(self.noise, vector)
        return total if self.depth is None else total + self.depth.apply(self.grid, vector), projection

    def compute_deflection_gradient(self, deflection: Array, projection: BackProjection) -> Array:
        """Return the gradient of x' S x / 2 with respect to `deflection`."""
        field = multiply_modes(self.variances.lensed, projection.delensed)
        return jax.grad(self.lens.compute_overlap)(deflection, projection.sky_map, field)

    def linearise_quadratic_form(
        self, deflection: Array, projection: BackProjection
    ) -> Callable[["MapCovariance"], Array]:
        """Return x' S x / 2 as a function of a covariance with another C and A.

        It is exact to first order about this one, up to a constant, so its gradient there is the score.
        """
        grid, delensed = self.grid, projection.delensed
        sky = self._predict_sky(deflection, projection)
        unlensed = self.response.apply_adjoint(projection.vector)

        def compute_quadratic_form(other: MapCovariance) -> Array:
            through_fields = grid.dot(delensed, multiply_modes(other.variances.lensed, delensed))
            through_fields += grid.dot(unlensed, multiply_modes(other.variances.unlensed, unlensed))
            return through_fields / 2 + grid.dot(projection.vector, other.response.apply(sky))

        return compute_quadratic_form

    def _predict_sky(self, deflection: Array, projection: BackProjection) -> Array:
        lensed = multiply_modes(self.variances.lensed, projection.delensed)
        unlensed = multiply_modes(self.variances.unlensed, self.response.apply_adjoint(projection.vector))
        return self.lens.apply(deflection, lensed) + unlensed
