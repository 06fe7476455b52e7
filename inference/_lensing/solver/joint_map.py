"""The joint maximum a posteriori (MAP) of the fields, found in data space.

With x = S(phi)^-1 d, phi minimises d' x + phi' C_phi^-1 phi, and the other fields are linear in x. With
hardening, the gradient in phi loses the leakage of the most likely modulation of the foreground's power.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from skymuse.inference._lensing.gaussian.conjugate_gradient import solve_conjugate_gradient
from skymuse.inference._lensing.gaussian.forecast import Forecast, compute_lensing_information
from skymuse.inference._lensing.gaussian.hardening import (
    Hardening,
    build_hardening,
    compute_cross_information,
    get_max_scored_multipole,
)
from skymuse.inference._lensing.solver.coarsening import Coarsening
from skymuse.inference._lensing.solver.curved_start import compute_peak_correction
from skymuse.model import LensingModel, SplineLensing
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._geometry.linear_operators import (
    Operator,
    OperatorChain,
    convert_to_operator,
    multiply_responses,
)
from skymuse.model._geometry.mode_matrices import (
    invert_matrices,
    multiply_matrices,
    multiply_modes,
    scale_values,
    transform_covariance,
    transpose_matrices,
)
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._lensing.operators import build_lens
from skymuse.model._lensing_model.covariance import BackProjection, DepthVariation, MapCovariance
from skymuse.model._lensing_model.super_sample import compute_super_sample_log_prior
from skymuse.model._sky.components import ModeVariances

_MAX_STEPS = 300
_LBFGS_MEMORY = 5
# Conjugate-gradient steps for each step in phi. With masks S is ill-conditioned, and restarts would stall it.
_INNER_STEPS, _MASKED_INNER_STEPS = 2, 100
# Delensed B modes and uneven depth need this many times the root of S's condition number.
_STEPS_PER_ROOT_CONDITION = 1.6
# Weights gain under 1% in an error bar if the log of the noise's rms varies by less than this.
_NEGLIGIBLE_LOG_DEPTH_STD = 0.07
# With less oversampling, the spline's error makes the objective oscillate in phi, which slows low L.
_OVERSAMPLE = 16 / 9
# Below this multipole the remaining oscillation outweighs the lensing, so steps there are shortened.
_OSCILLATION_MULTIPOLE = 20.0
# On the sphere that multipole is this fraction of lmax.
_SPHERICAL_OSCILLATION_RATIO = 1e-3
# A step costs far more on the sphere, so a solve stops at this many times the tolerance, over the root of
# the typical signal-to-noise ratio of phi if that exceeds 1. It then takes one more step without a gradient.
_SPHERICAL_TOLERANCE_FACTOR = 40.0
# For that, a step without a curvature pair is shortened, and there are more inner steps, by these factors.
# With 1.3 for the latter, the error of x scatters the scores of PP by several times their sample variance.
_SPHERICAL_STEP_FACTOR, _SPHERICAL_INNER_FACTOR = 0.6, 2.3
# The largest rms change of the convergence in one step. Beyond it lensing is far from linear.
_TRUST_RADIUS = 0.05
# A solve has converged if its error is within this many times the tolerance.
_MAX_ERROR_FACTOR = 25
# One that has not, as near a heavy cluster, gets up to this many more steps to reach this fraction of that.
_MAX_EXTRA_STEPS, _EXTRA_STEP_ERROR_FRACTION = 60, 0.1
# Hardening is linear in the modulation, and diverges at a bright object. So objects are clipped to this many
# standard deviations of a matched filter, in up to this many steps.
_MAX_SIGNIFICANCE, _MAX_CLIPPING_STEPS = 5.0, 200


class MapPlan(NamedTuple):
    """The arrays of a solve, on the modes of the solver's grid, and its stopping rule.

    Attributes
    ----------
    variances, transfer, noise
        C, A without its masks, and N, for each mode.
    depth
        The rest of N, if pixels are weighted by their depth.
    preconditioner
        The inverse of the isotropic forecast of S.
    phi_std
        The forecast posterior standard deviation of phi, which preconditions its steps.
    first_step_gain
        The factor on the first step that makes it the Wiener-filtered quadratic estimate.
    super_sample_weights
        Those of the model.
    hardening, delensed_precision
        What removes the foreground's modulation, and the inverse of S at phi = 0, or None without hardening.
    score_filter
        The factor on each mode of phi in the score of PP. It is 1 without hardening.
    mean_field
        The mean gradient in phi that filled gaps cause.
    inner_steps
        The number of conjugate-gradient steps for each step in phi.
    max_steps, tolerance
        The solve stops at either.
    max_error
        The limit on the error of a converged solve. One that exceeds it at `max_steps` continues.
    """

    variances: ModeVariances
    transfer: Array
    noise: Array
    depth: DepthVariation | None
    preconditioner: Array
    phi_std: Array
    first_step_gain: Array
    super_sample_weights: Array
    hardening: Hardening | None
    score_filter: Array
    delensed_precision: Array | None
    mean_field: Array
    inner_steps: Array
    max_steps: Array
    tolerance: Array
    max_error: Array


class MapState(NamedTuple):
    """The state of the iteration.

    Attributes
    ----------
    projection, phi
        x = S^-1 d, and the modes of phi at which it was solved.
    position, update
        Phi in whitened coordinates, and its next step.
    lbfgs_state
        The optimiser's history.
    error
        The estimated distance to the MAP, relative to the MAP.
    steps, trust_radius
        The count of steps, and the limit on the next one.
    source_powers
        The maps (U y)^2, or None without hardening.
    estimate
        The best modes of phi, once the iteration has ended.
    """

    projection: BackProjection
    phi: Array
    position: Array
    update: Array
    lbfgs_state: Any
    error: Array
    steps: Array
    trust_radius: Array
    source_powers: Array | None
    estimate: Any = None


class JointMapSolver:
    """L-BFGS on phi, with a few warm-started conjugate-gradient steps on x for each step in phi.

    Parameters
    ----------
    model
        The model.
    is_masked
        Whether A keeps its masks, as in the model's density. Otherwise A is only its filters, which is right
        for a map without gaps.
    max_multipole
        The multipole that the solver's grid must resolve, if A has no masks.
    weight_by_depth
        Whether N includes the map's uneven depth, where that matters. The model's density omits it.
    """

    def __init__(
        self,
        model: LensingModel,
        is_masked: bool,
        max_multipole: float,
        weight_by_depth: bool = False,
    ) -> None:
        self.model, self.observation, self.is_masked = model, model.observation, is_masked
        box = model.observation.box
        self.lensing = model.fields.lensing
        can_coarsen = isinstance(self.lensing, SplineLensing) and not is_masked
        self.coarsening = Coarsening(box, max_multipole if can_coarsen else np.inf)
        self.grid = self.coarsening.grid
        if isinstance(self.lensing, SplineLensing) and not model.is_spherical:
            oversample = self.lensing.oversample
            ratio = np.max(np.divide(box.shape, self.grid.shape))
            self.lensing = SplineLensing(float(np.clip(_OVERSAMPLE, oversample, oversample * ratio)))
        self.lens = build_lens(self.grid, self.lensing)
        depth = self.observation.map_noise.depth
        is_uneven = (
            depth is not None and np.std(np.log(depth[self.observation.keep])) > _NEGLIGIBLE_LOG_DEPTH_STD
        )
        # On the sphere, the weights are applied when gaps are filled.
        self.depth = depth if weight_by_depth and is_uneven and not model.is_spherical else None
        self._oscillation_multipole = _OSCILLATION_MULTIPOLE
        if model.is_spherical:
            self._oscillation_multipole = _SPHERICAL_OSCILLATION_RATIO * self.observation.lmax

    def build_plan(
        self,
        forecast: Forecast,
        tolerance: float,
        lensing_noise_fraction: float,
        hardening_slopes: Sequence[float] = (),
    ) -> MapPlan:
        """Return a plan that runs to `tolerance`, and counts a fraction of the lensing power as noise.

        With `hardening_slopes`, which needs `is_masked` False, phi is hardened against those profiles.
        """
        box, variances, band = forecast.box, forecast.variances, self.observation.band
        restrict, scale = self.coarsening.restrict_modes, self.coarsening.scale
        transfer = forecast.transfer * band
        basis = forecast.basis
        extra_noise = lensing_noise_fraction * transform_covariance(transfer, forecast.added_variance)
        total = forecast.map_variance + extra_noise
        noise = basis.build_diagonal(self.observation.noise) + extra_noise
        delensed = total - transform_covariance(transfer, forecast.lensed_variance - variances.lensed)
        hardening, delensed_precision, score_filter = None, None, np.ones(box.ell.shape)
        lost_curvature = np.zeros(())
        if hardening_slopes:
            hardening, score_filter, lost_curvature = self._build_hardening(
                forecast, hardening_slopes, delensed
            )
            delensed_precision = restrict(band * invert_matrices(delensed) / scale**2)
        phi_variance = first_variance = _forecast_phi_variance(forecast, total, lost_curvature)
        inner_steps = _MASKED_INNER_STEPS if self.is_masked else _INNER_STEPS
        if basis.is_polarised:
            # At the MAP the lensing B modes are explained, so they no longer limit the curvature in phi.
            phi_variance = _forecast_phi_variance(forecast, delensed, lost_curvature)
        if basis.is_polarised or self.depth is not None:
            condition = self._estimate_condition(total, delensed if basis.is_polarised else total)
            condition *= _SPHERICAL_INNER_FACTOR**2 if self.model.is_spherical else 1
            inner_steps = max(inner_steps, round(_STEPS_PER_ROOT_CONDITION * condition**0.5))
        phi_std = np.sqrt(phi_variance)
        max_error = _MAX_ERROR_FACTOR * tolerance
        if self.model.is_spherical and not self.is_masked:
            ratios = np.maximum(
                variances.potential / np.where(phi_variance > 0, phi_variance, np.inf) - 1, 1e-30
            )
            signal_to_noise = np.average(ratios, weights=box.multiplicity * ratios)
            tolerance *= _SPHERICAL_TOLERANCE_FACTOR / max(signal_to_noise, 1) ** 0.5
            max_error = max(max_error, 2 * tolerance)
        return MapPlan(
            variances=jax.tree.map(lambda variance: restrict(variance * scale**2), variances),
            transfer=restrict(transfer),
            noise=restrict(noise * scale**2),
            depth=self._build_depth_variation(),
            preconditioner=restrict(band * invert_matrices(total) / scale**2),
            phi_std=restrict(phi_std * box.ell / np.hypot(box.ell, self._oscillation_multipole) * scale),
            first_step_gain=restrict(first_variance / np.where(phi_variance > 0, phi_variance, np.inf)),
            super_sample_weights=restrict(self.model.super_sample_weights / scale),
            hardening=hardening,
            score_filter=restrict(score_filter),
            delensed_precision=delensed_precision,
            mean_field=jnp.zeros(self.grid.mode_shape, complex),
            inner_steps=jnp.int32(inner_steps),
            max_steps=jnp.int32(_MAX_STEPS),
            tolerance=jnp.asarray(tolerance, float),
            max_error=jnp.asarray(max_error, float),
        )

    def build_covariance(self, plan: MapPlan, history: Sequence[Operator] | None = None) -> MapCovariance:
        """Return S on the solver's grid. `history` replaces the operators that the plan was made with."""
        observation = self.observation
        if self.is_masked:
            response = observation.build_response(observation.history if history is None else history)
        else:
            response = OperatorChain(self.grid, [convert_to_operator(self._compute_transfer(plan, history))])
        return MapCovariance(self.lens, plan.variances, response, plan.noise, plan.depth)

    def solve(self, plan: MapPlan, covariance: MapCovariance, data: Array) -> MapState:
        """Return the MAP, from the modes of the data vector on the model's box."""
        grid = self.grid
        band = cast_to_default_dtype(self.observation.band)
        data = self.coarsening.restrict_modes(scale_values(band, data)) * self.coarsening.scale
        if plan.hardening is not None:
            for profile in plan.hardening.profiles:
                data = self._clip_bright_objects(plan, profile, data)
        initial_powers = self._compute_initial_source_powers(plan, covariance, data)
        optimiser = optax.scale_by_lbfgs(_LBFGS_MEMORY, scale_init_precond=False)
        convert_to_phi, whiten_gradient = self._build_whitening(plan)
        prior_precision = jnp.where(plan.variances.potential > 0, 1 / plan.variances.potential, 0)

        # The first gradient is the quadratic estimator's. Delensing and weights make later ones unlike it.
        has_quadratic_start = (
            self.observation.basis.is_polarised or self.depth is not None
        ) and not self.is_masked

        def compute_prior_energy(position: Array) -> Array:
            phi = convert_to_phi(position)
            super_sample = compute_super_sample_log_prior(grid, plan.super_sample_weights, phi)
            return grid.dot(phi, prior_precision * phi) / 2 - super_sample

        def compress_peaks(update: Array) -> Array:
            variance = plan.phi_std**2
            explained = jnp.maximum(plan.variances.potential - plan.first_step_gain * variance, 0)
            correction = compute_peak_correction(grid, convert_to_phi(update), explained)
            return update + whiten_gradient(correction / jnp.where(variance > 0, variance, jnp.inf))

        def take_step(state: MapState) -> MapState:
            position = state.position + state.update
            phi = convert_to_phi(position)
            deflection, pull_back = self.lens.linearise_deflection(phi)
            # Until phi has moved, and without masks, the preconditioner has already given x.
            projection, excess = jax.lax.cond(
                (state.steps > 0) | self.is_masked,
                lambda: self._improve_solution(plan, covariance, deflection, data, state.projection.vector),
                lambda: (state.projection, jnp.ones(())),
            )
            data_gradient = -pull_back(covariance.compute_deflection_gradient(deflection, projection))
            source_powers = state.source_powers
            if plan.hardening is not None and plan.hardening.follows_phi:
                source_powers = self.compute_source_powers(plan, projection.vector)
            data_gradient += self.compute_leakage(plan, source_powers) - plan.mean_field
            gradient = whiten_gradient(data_gradient) + jax.grad(compute_prior_energy)(position)

            # Without a line search, a pair of negative curvature would make the next step ascend.
            previous_gradient = state.lbfgs_state.updates
            is_convex = jnp.sum(state.update * (gradient - previous_gradient)) > 0
            if has_quadratic_start:
                is_convex &= state.steps != 1
            lbfgs_state = optax.tree.where(is_convex, state.lbfgs_state, optimiser.init(position))
            direction, lbfgs_state = optimiser.update(gradient, lbfgs_state, position)
            if has_quadratic_start:
                direction *= jnp.where(state.steps == 0, plan.first_step_gain, 1)[None]
            if has_quadratic_start and self.model.is_spherical:
                # Without a pair of gradients, only the forecast gives the curvature, and it is too low.
                direction *= jnp.where((state.steps > 0) & ~is_convex, _SPHERICAL_STEP_FACTOR, 1)
            convergence = convert_to_phi(direction) * (grid.squared_wavenumber / 2)
            length = jnp.sqrt(grid.dot(convergence, convergence) / grid.size)
            # The trapezium rule detects an ascent without comparing float32 totals.
            has_ascended = jnp.sum(state.update * (gradient + previous_gradient)) > 0
            radius = jnp.where(
                has_ascended, state.trust_radius / 3, jnp.minimum(1.3 * state.trust_radius, _TRUST_RADIUS)
            )
            update = -direction * (1 + (length / radius) ** 8) ** -0.125
            if self.model.is_spherical and not self.is_masked:
                update = jax.lax.cond(state.steps == 0, compress_peaks, lambda same: same, update)
            error = jnp.sqrt(jnp.maximum(excess, jnp.sum(gradient**2) / (jnp.sum(position**2) + 1)))
            return MapState(
                projection, phi, position, update, lbfgs_state, error, state.steps + 1, radius, source_powers
            )

        guess = jnp.zeros_like(data) if self.is_masked else multiply_modes(plan.preconditioner, data)
        sky = multiply_modes(transpose_matrices(plan.transfer), guess)
        origin = jnp.zeros((2, *grid.mode_shape))
        start = MapState(
            projection=BackProjection(guess, self.lens.to_map(sky), sky),
            phi=jnp.zeros(grid.mode_shape, data.dtype),
            position=origin,
            update=origin,
            lbfgs_state=optimiser.init(origin),
            error=jnp.asarray(jnp.inf, float),
            steps=jnp.zeros((), jnp.int32),
            trust_radius=jnp.asarray(_TRUST_RADIUS, float),
            source_powers=initial_powers,
        )
        state = jax.lax.while_loop(partial(_needs_step, plan), take_step, start)
        if self.model.is_spherical:  # it takes so few steps that the last gradient is worth using
            return state._replace(estimate=convert_to_phi(state.position + state.update))
        return state._replace(estimate=state.phi)

    def compute_quadratic_gradient(self, plan: MapPlan, data: Array) -> Array:
        """Return the data's gradient in phi at 0, from their modes on the solver's grid."""
        vector = multiply_modes(plan.preconditioner, data)
        sky = multiply_modes(transpose_matrices(plan.transfer), vector)
        deflection, pull_back = self.lens.linearise_deflection(jnp.zeros(self.grid.mode_shape, data.dtype))
        projection = BackProjection(vector, self.lens.to_map(sky), sky)
        gradient = self.build_covariance(plan).compute_deflection_gradient(deflection, projection)
        return self.compute_leakage(plan, self.compute_source_powers(plan, vector)) - pull_back(gradient)

    def compute_source_powers(self, plan: MapPlan, vector: Array) -> Array | None:
        """Return each profile's map (U y)^2 for y = A' `vector`, or None without hardening."""
        if plan.hardening is None:
            return None
        sky = multiply_modes(transpose_matrices(plan.transfer), vector)
        return plan.hardening.filter_sources(self.grid, sky) ** 2

    def compute_leakage(self, plan: MapPlan, source_powers: Array | None) -> Array | float:
        """Return the modes that hardening adds to the gradient of d' x / 2 in phi."""
        if plan.hardening is None or source_powers is None:
            return 0.0
        return plan.hardening.compute_leakage(self.grid, source_powers)

    def compute_leaked_log_density(
        self, plan: MapPlan, state: MapState, variances: ModeVariances, history: Sequence[Operator] | None
    ) -> Array | float:
        """Return phi F(phi, s) s at the MAP, to first order in the plan's `variances` and `history`.

        Delensing couples s to the score of every spectrum, so without this term a foreground that traces phi
        would shift TT and FG, and through them PP.
        """
        if plan.hardening is None or state.source_powers is None:
            return 0.0
        transfer, precision = self._compute_transfer(plan, history), plan.delensed_precision
        signal = transform_covariance(transfer, variances.lensed + variances.unlensed)
        precision -= transform_covariance(precision, signal - jax.lax.stop_gradient(signal))
        weight = multiply_matrices(transpose_matrices(transfer), multiply_matrices(precision, plan.transfer))
        grid, hardening = self.grid, plan.hardening
        information = jnp.stack(
            [compute_cross_information(grid, each, variances.lensed, weight) for each in hardening.profiles]
        )
        modulations = hardening.estimate_modulations(grid, state.source_powers)
        return grid.dot(state.phi, jnp.sum(information * modulations, axis=0))

    def _build_hardening(
        self, forecast: Forecast, slopes: Sequence[float], delensed: np.ndarray
    ) -> tuple[Hardening, np.ndarray, np.ndarray]:
        """Return the hardening on the solver's grid, its score filter, and the curvature that it removes."""
        box, coarsening = forecast.box, self.coarsening
        hardening = build_hardening(
            box, slopes, forecast.variances.lensed, forecast.compute_sky_weight(delensed)
        )
        lost_information = hardening.lost_information
        score_filter = (box.ell < get_max_scored_multipole(self.model)).astype(float)
        if not hardening.follows_phi:
            # The MAP keeps the unhardened curvature, and this factor makes it the hardened Wiener filter.
            hardened, unhardened = (
                _forecast_phi_variance(forecast, delensed, each) for each in (lost_information, 0)
            )
            score_filter *= hardened / np.where(unhardened > 0, unhardened, np.inf)
        arrays = (
            coarsening.restrict_modes(each * coarsening.scale**power)
            for each, power in zip(hardening, (2, -2, 0, -2), strict=True)
        )
        return Hardening(*arrays), score_filter, hardening.follows_phi * lost_information

    def _compute_initial_source_powers(
        self, plan: MapPlan, covariance: MapCovariance, data: Array
    ) -> Array | None:
        """Return `compute_source_powers` at phi = 0, with any weights that the gradient in phi has."""
        if plan.hardening is None:
            return None
        vector = multiply_modes(plan.delensed_precision, data)
        if plan.depth is not None and not plan.hardening.follows_phi:
            deflection = jnp.zeros((2, *self.grid.shape))
            vector = self._improve_solution(plan, covariance, deflection, data, vector)[0].vector
        return self.compute_source_powers(plan, vector)

    def _compute_transfer(self, plan: MapPlan, history: Sequence[Operator] | None) -> Array:
        """Return A without its masks on the solver's grid, with any `history` in place of the plan's."""
        if history is None:
            return plan.transfer
        observation = self.observation
        transfer = multiply_responses(history, observation.box.ly, observation.box.lx)
        return self.coarsening.restrict_modes(scale_values(observation.band, transfer))

    def _clip_bright_objects(self, plan: MapPlan, profile: Array, data: Array) -> Array:
        """Return the modes `data`, less any part of an object of `profile` above `_MAX_SIGNIFICANCE`."""
        grid = self.grid
        basis = StokesBasis(grid, self.model.stokes)
        template = multiply_modes(plan.transfer, basis.embed_field(profile, "T"))
        matched_filter = multiply_modes(plan.preconditioner, template)

        def apply_filter(modes: Array) -> Array:
            products = matched_filter * modes
            return products.sum(axis=0) if basis.is_polarised else products

        # With the largest eigenvalue as its divisor, no step overshoots.
        step = template / jnp.max(apply_filter(template))

        def subtract_excess(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            modes, significance, count = state
            excess = significance - jnp.clip(significance, -_MAX_SIGNIFICANCE, _MAX_SIGNIFICANCE)
            modes = modes - scale_values(grid.to_modes(excess), step)
            return modes, grid.to_map(apply_filter(modes)), count + 1

        def has_excess(state: tuple[Array, Array, Array]) -> Array:
            return (jnp.max(jnp.abs(state[1])) > 1.02 * _MAX_SIGNIFICANCE) & (state[2] < _MAX_CLIPPING_STEPS)

        start = data, grid.to_map(apply_filter(data)), jnp.zeros((), jnp.int32)
        return jax.lax.while_loop(has_excess, subtract_excess, start)[0]

    def _build_depth_variation(self) -> DepthVariation | None:
        """Return the non-stationary part of N on the solver's grid. Gaps have the mean depth."""
        if self.depth is None:
            return None
        observation, coarsening = self.observation, self.coarsening
        box = observation.box
        rms = observation.basis.build_diagonal(np.sqrt(self._compute_instrument_noise())) * observation.band
        excess = np.pad(self.depth**2 - 1, box.compute_pad_widths(self.depth.shape))
        return DepthVariation(
            coarsening.restrict_modes(rms * coarsening.scale),
            jnp.asarray(coarsening.average_pixels(excess), float),
        )

    def _compute_instrument_noise(self) -> np.ndarray:
        """Return the noise variance of each field and mode of the box, without aliased power."""
        box = self.observation.box
        return np.maximum(self.observation.map_noise.evaluate_spectrum(box), 0) / box.pixel_area

    def _estimate_condition(self, lensed: np.ndarray, delensed: np.ndarray) -> float:
        """Return the condition number of the preconditioned S, from the map's variance before and after."""
        basis, in_band = self.observation.basis, self.observation.band > 0
        lensed, delensed = (basis.extract_diagonal(each)[..., in_band] for each in (lensed, delensed))
        noise = self._compute_instrument_noise()[..., in_band]
        low, high = (0, 0) if self.depth is None else np.percentile(self.depth**2 - 1, [2, 98])
        return float(np.max(1 + high * noise / lensed) * np.max(lensed / (delensed + low * noise)))

    def _improve_solution(
        self, plan: MapPlan, covariance: MapCovariance, deflection: Array, data: Array, guess: Array
    ) -> tuple[BackProjection, Array]:
        """Return a better x than `guess`, and its excess chi-squared as a fraction of the total."""
        grid = self.grid
        apply_covariance = partial(covariance.apply, deflection)

        def apply_preconditioner(residual: Array) -> Array:
            if not self.is_masked or self.observation.geometry.periodic or self.model.is_spherical:
                return multiply_modes(plan.preconditioner, residual)
            edge_weight = (self.observation.border.pad_weights(grid) ** 2 + 0.01) ** -0.5
            for response in (plan.preconditioner, cast_to_default_dtype(self.observation.band)):
                residual = multiply_modes(
                    response, grid.to_modes(scale_values(edge_weight, grid.to_map(residual)))
                )
            return residual

        product, projection = apply_covariance(guess)
        state = solve_conjugate_gradient(
            apply_covariance, apply_preconditioner, grid.dot, projection, data - product, plan.inner_steps
        )
        return state.solution, state.error / (jnp.abs(grid.dot(data, state.solution.vector)) + 1)

    def _build_whitening(self, plan: MapPlan) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
        """Return the map from real coordinates with a Hessian near 1 to phi, and its transpose."""
        root = np.sqrt(self.grid.mode_weights)

        def convert_to_real(modes: Array) -> Array:
            modes = modes * plan.phi_std * root
            return jnp.stack([modes.real, modes.imag])

        # The super-sample prior adds a rank-one term to the Hessian.
        direction = convert_to_real(plan.super_sample_weights)
        norm = jnp.sqrt(1 + jnp.sum(direction**2))

        def rescale_direction(vector: Array) -> Array:
            return vector - direction * (jnp.sum(direction * vector) / (norm * (norm + 1)))

        def convert_to_phi(position: Array) -> Array:
            return jax.lax.complex(*rescale_direction(position)) * (plan.phi_std / root)

        return convert_to_phi, lambda gradient: rescale_direction(convert_to_real(gradient))


def _needs_step(plan: MapPlan, state: MapState) -> Array:
    """Return whether the solve continues. Only one that would fail at `max_steps` goes beyond it."""
    extra_steps = state.steps - plan.max_steps
    limit = jnp.select(
        [extra_steps < 0, extra_steps == 0, extra_steps < _MAX_EXTRA_STEPS],
        [plan.tolerance, plan.max_error, _EXTRA_STEP_ERROR_FRACTION * plan.max_error],
        jnp.inf,
    )
    return state.error > limit


def _forecast_phi_variance(
    forecast: Forecast, map_variance: np.ndarray, lost_information: np.ndarray | float
) -> np.ndarray:
    """Return the posterior variance of each mode of phi, if the map has this variance given phi."""
    weight, prior = forecast.compute_sky_weight(map_variance), forecast.variances.potential
    information = compute_lensing_information(forecast.box, forecast.variances.lensed, weight)
    return prior / (1 + prior * np.maximum(information - lost_information, 0))
