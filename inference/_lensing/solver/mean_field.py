"""The mean gradient in phi that filled gaps cause."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.ndimage import gaussian_filter

from skymuse.inference._lensing.gaussian.gap_filling import FillPlan, GapFiller
from skymuse.inference._lensing.solver.joint_map import JointMapSolver, MapPlan
from skymuse.inference._runtime.workers import Workers
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._geometry.mode_matrices import (
    multiply_modes,
    transpose_matrices,
)

_DRAW_COUNT = 40
_BLEND_PIXELS = 3


class MeanField:
    """A Monte Carlo estimator of the mean field.

    A complete map has none, and is the sum of two independent parts: the filled map and its error. So the
    mean field is the filled map's mean gradient, and also minus the error's. The first has little variance
    inside the gaps and the second outside them, so their blend needs few draws.
    """

    def __init__(self, filler: GapFiller, map_solver: JointMapSolver) -> None:
        self._filler, self._map_solver, self._box = filler, map_solver, filler.box
        self._gap_weight = gaussian_filter((~filler.keep).astype(float), _BLEND_PIXELS, mode="wrap") ** 2
        self._compiled_draw = jit_deterministic(self._draw_complete_map)
        self._compiled_gradient = jit_deterministic(self._compute_blended_gradient)

    def estimate_gradient(self, key: Array, plan: MapPlan, fill: FillPlan, max_concurrency: int) -> Array:
        """Return the mean field's modes on the solver's grid."""

        def draw_gradient(index: int) -> Array:
            complete = self._compiled_draw(jax.random.fold_in(key, index), fill)
            return self._compiled_gradient(plan, complete, self._filler.fill_box(fill, complete)[0])

        workers = Workers(progress_bar=False, max_concurrency=max_concurrency)
        return jnp.asarray(sum(workers.iterate_results(draw_gradient, range(_DRAW_COUNT)))) / _DRAW_COUNT

    def _draw_complete_map(self, key: Array, fill: FillPlan) -> Array:
        box, shape = self._box, self._map_solver.observation.basis.map_shape
        return box.to_map(multiply_modes(fill.rms, box.to_modes(jax.random.normal(key, shape))))

    def _compute_blended_gradient(self, plan: MapPlan, complete: Array, filled: Array) -> Array:
        solver = self._map_solver
        box, coarsening, grid = self._box, solver.coarsening, solver.grid

        def compute_gradient(modes: Array) -> Array:
            """Return the data's gradient at phi = 0."""
            filtered = multiply_modes(
                plan.preconditioner, coarsening.restrict_modes(modes) * coarsening.scale
            )
            sky = multiply_modes(transpose_matrices(plan.transfer), filtered)
            products = grid.to_map(sky)[None] * grid.compute_gradient(
                multiply_modes(plan.variances.lensed, sky)
            )
            deflection_gradient = products.reshape(2, -1, *grid.shape).sum(axis=1)
            leakage = solver.compute_leakage(plan, solver.compute_source_powers(plan, filtered))
            return coarsening.prolong_modes(grid.compute_divergence(deflection_gradient) + leakage)

        error_gradient = compute_gradient(box.to_modes(complete) - filled)
        # Divided by L^2, a gradient is local, as a convergence is.
        squares = np.maximum(box.ell, 1) ** 2
        total = box.to_map((error_gradient + compute_gradient(filled)) / squares)
        return coarsening.restrict_modes(squares * box.to_modes(self._gap_weight * total) - error_gradient)
