"""The mean gradient in phi that gaps and uneven depth cause on the sphere."""

import jax
import numpy as np
from jax import Array

from skymuse.inference._lensing.gaussian.curved_filling import CurvedFillPlan, CurvedGapFiller
from skymuse.inference._lensing.solver.joint_map import JointMapSolver, MapPlan
from skymuse.inference._runtime.workers import Workers
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._curved.noise import draw_white_modes
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import (
    multiply_modes,
    scale_values,
)

_DRAW_COUNT = 16
# The standard deviation of the kernel that smooths the mask, times lmax.
_BLEND_PHASE = 4.0


class CurvedMeanField:
    """The counterpart of `MeanField` on the sphere.

    The gradient of an isotropic sky has no mean. Where pixels are observed it is nearly that of the same sky
    after masking and filling, so subtracting it there leaves little variance.
    """

    def __init__(self, filler: CurvedGapFiller, map_solver: JointMapSolver) -> None:
        self._filler, self._observation = filler, filler.observation
        self._compiled_maps = jit_deterministic(self._draw_maps)
        self._compiled_gradient = jit_deterministic(map_solver.compute_quadratic_gradient)
        self._compiled_blend = jit_deterministic(self._subtract_control)

    def estimate_gradient(
        self, key: Array, plan: MapPlan, fill: CurvedFillPlan, max_concurrency: int
    ) -> Array:
        """Return the mean field's modes."""
        if self._observation.keep.all() and self._observation.map_noise.is_stationary:
            return plan.mean_field

        def draw_gradients(index: int) -> list[Array]:
            complete, pixels = self._compiled_maps(jax.random.fold_in(key, index), fill.sky_rms)
            filled, _ = self._filler.fill_map(fill, pixels)
            return [self._compiled_gradient(plan, modes) for modes in (filled, complete)]

        workers = Workers(progress_bar=False, max_concurrency=max_concurrency)
        totals = sum(np.array(pair) for pair in workers.iterate_results(draw_gradients, range(_DRAW_COUNT)))
        return self._compiled_blend(totals) / _DRAW_COUNT

    def _draw_maps(self, key: Array, sky_rms: Array) -> tuple[Array, Array]:
        """Return the modes of an isotropic map, and the pixels of the same sky with the map's own depth."""
        observation = self._observation
        box, noise, basis = observation.box, observation.map_noise, observation.basis
        sky_key, noise_key = jax.random.split(key)
        sky = multiply_modes(sky_rms, draw_white_modes(sky_key, basis.leading_shape, box.lmax))
        pixels = noise.draw_map(noise_key)
        even = pixels if noise.depth is None else scale_values(cast_to_default_dtype(1 / noise.depth), pixels)
        return sky + observation.compute_modes(even), observation.synthesize_map(sky) + pixels

    def _subtract_control(self, gradients: Array) -> Array:
        observation = self._observation
        box = observation.box
        weights = box.to_map(observation.smooth_mask(_BLEND_PHASE / observation.lmax)) ** 2
        # Divided by L^2, a gradient is local, as a convergence is.
        squares = cast_to_default_dtype(np.maximum(box.squared_wavenumber, 1))
        control = box.to_map(gradients[1] / squares)
        # Where the rings or the noise end, its mean has a step. So within the footprint it is a constant.
        areas = weights * cast_to_default_dtype(box.pixel_weights)
        control -= (areas * control).sum() / areas.sum()
        return gradients[0] - squares * box.to_modes(weights * control)
