"""The algorithm of Doohan et al. as a baseline: its MAP solver, and the number and time of its operations.

The MAP follows Millea, Anderes and Wandelt (2020). Conjugate gradients (CG) on T and g alternate with an
L-BFGS step on phi, with the mixed field L(phi) D T fixed. Everything is compiled, and in float32.
Every operation count is below the measured or published one, so the extrapolated times are lower bounds.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike
from timing import measure_amortised_time

from skymuse.inference._lensing.gaussian.conjugate_gradient import solve_conjugate_gradient
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.model import FlatSky, LensingModel
from skymuse.model._lensing_model.super_sample import compute_super_sample_log_prior

FLOW_STEP_COUNT = 7
LBFGS_MEMORY_SIZE = 5
# The fraction of the quasi-Newton step at which the line search evaluates the directional derivative.
TRIAL_STEP_FRACTION = 0.5
# The white level in the mixing matrix D, 5 uK-arcmin, as in CMBLensing.jl.
MIXING_POWER = np.radians(5 / 60) ** 2


class OperationCounts(NamedTuple):
    cg_iterations: int
    phi_steps: int


# Measured at 48 x 48 with 4% holes, where 1500 and 5 first match skymuse's errors in phi and in the scores.
COLD_START_COUNTS = OperationCounts(cg_iterations=1250, phi_steps=4)
# Measured on that map after a 5% change in its power, where 200 and 1 bring the scores within 0.1 sigma.
WARM_START_COUNTS = OperationCounts(cg_iterations=100, phi_steps=1)
# MuseInference.jl damps steps by 0.7 and stops at 0.1 sigma. This assumes a 1 sigma start and diag(J) = H.
MUSE_ITERATION_COUNT = 4
# MuseInference.jl computes H from a tenth of the simulations.
SIMULATIONS_PER_H_SIMULATION = 10
# A one-sided difference from an existing MAP. MuseInference.jl's is central, and needs at least 2.
SOLVES_PER_DIFFERENCE = 1


def count_fit_operations(
    parameter_count: int, mean_simulation_count: int, j_simulation_count: int
) -> OperationCounts:
    """Count the operations of a fit and its covariance, with a cold start only for each seed's first MAP."""
    cold_count = 1 + max(mean_simulation_count, j_simulation_count)
    difference_count = parameter_count * max(mean_simulation_count // SIMULATIONS_PER_H_SIMULATION, 1)
    iteration_solve_count = (MUSE_ITERATION_COUNT - 1) * (1 + mean_simulation_count)
    warm_count = iteration_solve_count + SOLVES_PER_DIFFERENCE * difference_count
    return OperationCounts(
        cold_count * COLD_START_COUNTS.cg_iterations + warm_count * WARM_START_COUNTS.cg_iterations,
        cold_count * COLD_START_COUNTS.phi_steps + warm_count * WARM_START_COUNTS.phi_steps,
    )


class OperationTimes(NamedTuple):
    """The seconds of each compiled operation, with every core in use."""

    cg_iteration: float
    phi_step: float

    def extrapolate_seconds(self, counts: OperationCounts) -> float:
        """Return the time of `counts`, without compilation, simulation or the initial residual of CG."""
        return counts.cg_iterations * self.cg_iteration + counts.phi_steps * self.phi_step


def measure_operation_times(model: LensingModel, pixels: ArrayLike) -> OperationTimes:
    """Time both operations near the initial state. Their cost does not depend on the state."""
    solver = CoordinateDescentSolver(model)
    is_small = solver.box.size < 400**2
    repeats = 3 if is_small else 1
    iteration_count = 4 if is_small else 2
    data = solver.compute_data_vector(pixels)
    state = solver.update_fields(data, solver.initialise_state(), 1)
    velocities = jax.jit(lambda coordinates: solver.build_flow(coordinates).velocities)(state.phi_coordinates)

    @jax.jit
    def run_iterations(velocities: Array, fields: Array) -> Array:
        # The cost does not depend on the residual, so `fields` is also used for it.
        flow = PrecomputedLenseFlow(solver.box, velocities)
        return solver.run_conjugate_gradient(flow, fields, fields, iteration_count)

    return OperationTimes(
        measure_amortised_time(run_iterations, velocities, state.fields, repeats=repeats) / iteration_count,
        measure_amortised_time(solver.update_phi, data, state, repeats=repeats),
    )


class PrecomputedLenseFlow(NamedTuple):
    """`LenseFlow` as CMBLensing.jl runs it, with stored velocities and a separate ODE for the adjoint."""

    box: FlatSky
    velocities: Array

    @classmethod
    def from_potential(cls, box: FlatSky, phi: Array) -> Self:
        """Return the flow of the modes `phi`, whose velocity is (1 + t Hessian)^-1 gradient."""
        phi_y, phi_x = box.compute_gradient(phi)
        phi_yy, phi_yx = box.compute_gradient(box.to_modes(phi_y))
        _, phi_xx = box.compute_gradient(box.to_modes(phi_x))
        time = jnp.linspace(0, 1, 2 * FLOW_STEP_COUNT + 1)[:, None, None]
        jacobian_yy = 1 + time * phi_yy
        jacobian_yx = time * phi_yx
        jacobian_xx = 1 + time * phi_xx
        determinant = jacobian_yy * jacobian_xx - jacobian_yx * jacobian_yx
        numerators = [jacobian_xx * phi_y - jacobian_yx * phi_x, jacobian_yy * phi_x - jacobian_yx * phi_y]
        return cls(box, jnp.stack(numerators, 1) / determinant[:, None])

    def apply(self, modes: Array, inverse: bool = False) -> Array:
        def compute_derivative(velocity: Array, field: Array) -> Array:
            d_dy, d_dx = self.box.compute_gradient(field)
            return self.box.to_modes(velocity[0] * d_dy + velocity[1] * d_dx)

        return self._integrate_ode(compute_derivative, modes, is_reversed=inverse)

    def apply_adjoint(self, modes: Array) -> Array:
        def compute_derivative(velocity: Array, field: Array) -> Array:
            return self.box.compute_divergence(velocity * self.box.to_map(field))

        return self._integrate_ode(compute_derivative, modes, is_reversed=True)

    def _integrate_ode(
        self, compute_derivative: Callable[[Array, Array], Array], modes: Array, is_reversed: bool
    ) -> Array:
        """Integrate from t = 0 to 1, or in reverse, by the fourth-order Runge-Kutta method."""
        sign = -1 if is_reversed else 1
        dt = sign / FLOW_STEP_COUNT

        def advance_field(field: Array, midpoint_index: Array) -> tuple[Array, None]:
            k1 = compute_derivative(self.velocities[midpoint_index - sign], field)
            k2 = compute_derivative(self.velocities[midpoint_index], field + dt / 2 * k1)
            k3 = compute_derivative(self.velocities[midpoint_index], field + dt / 2 * k2)
            k4 = compute_derivative(self.velocities[midpoint_index + sign], field + dt * k3)
            return field + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

        midpoint_indices = jnp.arange(1, 2 * FLOW_STEP_COUNT, 2)
        return jax.lax.scan(advance_field, modes, midpoint_indices, reverse=is_reversed)[0]


class CoordinateDescentState(NamedTuple):
    fields: Array  # the stacked modes of T and g, each divided by its prior standard deviation
    phi_coordinates: Array  # a map that parameterises phi, in which the Hessian is near the identity
    optimiser_state: Any


class CoordinateDescentSolver:
    """The solver for the joint MAP of the model's masked density, at its fiducial spectra."""

    def __init__(self, model: LensingModel) -> None:
        self.model = model
        self.box = model.fields.grid
        observation = model.observation
        forecast = Forecast(model)
        variances = forecast.variances
        self._response = observation.build_response(observation.history)
        self._noise_precision = np.float32(1 / np.where(observation.band > 0, observation.noise, np.inf))
        self._field_std = np.float32(np.sqrt([variances.lensed, variances.unlensed]))
        self._phi_std = np.float32(np.sqrt(variances.potential))
        mixed_variance = variances.lensed + MIXING_POWER / self.box.pixel_area + 2 * observation.noise
        self._mixed_std = np.float32(np.sqrt(mixed_variance))

        # Masks couple modes below lmin into the band. Treating them as observed speeds up CG several times.
        is_observed = (self.box.ell <= observation.lmax) if observation.has_gaps else observation.band
        weight = is_observed * observation.transfer**2 / observation.noise
        # The preconditioner is diagonal in Fourier space, but couples the nearly degenerate T and g.
        coupling = -weight * np.sqrt(variances.lensed * variances.unlensed)
        adjugate = np.array(
            [[1 + weight * variances.unlensed, coupling], [coupling, 1 + weight * variances.lensed]]
        )
        self._preconditioner = np.float32(adjugate / (1 + weight * (variances.lensed + variances.unlensed)))

        phi_scale = (variances.potential > 0) / np.sqrt(1 + variances.potential * forecast.phi_information)
        self._phi_scale = np.float32(phi_scale)
        stiff_modes = model.super_sample_weights * phi_scale * np.sqrt(variances.potential)
        self._stiff_direction = np.float32(np.fft.irfft2(stiff_modes, self.box.shape, (0, 1), norm="ortho"))
        self._optimiser = optax.scale_by_lbfgs(LBFGS_MEMORY_SIZE, scale_init_precond=False)

        self.compute_data_vector = jax.jit(observation.compute_data_vector)
        self.update_fields = jax.jit(self._update_fields)
        self.update_phi = jax.jit(self._update_phi)

    def initialise_state(self) -> CoordinateDescentState:
        coordinates = jnp.zeros(self.box.shape)
        fields = jnp.zeros(self._field_std.shape, complex)
        return CoordinateDescentState(fields, coordinates, self._optimiser.init(coordinates))

    def solve_map(
        self,
        pixels: ArrayLike,
        phi_step_count: int = 5,
        cg_iteration_count: int = 250,
        warm_start: CoordinateDescentState | None = None,
    ) -> CoordinateDescentState:
        """Return the MAP, with `cg_iteration_count` iterations before each step on phi and after the last."""
        data = self.compute_data_vector(pixels)
        state = self.initialise_state()
        if warm_start is not None:
            state = warm_start._replace(optimiser_state=state.optimiser_state)
        for _ in range(phi_step_count):
            state = self.update_phi(data, self.update_fields(data, state, cg_iteration_count))
        return self.update_fields(data, state, cg_iteration_count)

    def compute_maps(self, state: CoordinateDescentState) -> dict[str, np.ndarray]:
        """Return T, g, phi and kappa on the observed map's pixels."""
        temperature, foreground = self.box.to_map(self._field_std * state.fields)
        phi = self.box.to_map(self._phi_std * self._compute_whitened_phi(state.phi_coordinates))
        maps = {"T": temperature, "g": foreground, "phi": phi, "kappa": self.box.compute_convergence(phi)}
        return {name: np.asarray(self.model.observation.crop_map(pixels)) for name, pixels in maps.items()}

    def build_flow(self, phi_coordinates: Array) -> PrecomputedLenseFlow:
        phi = self._phi_std * self._compute_whitened_phi(phi_coordinates)
        return PrecomputedLenseFlow.from_potential(self.box, phi)

    def run_conjugate_gradient(
        self, flow: PrecomputedLenseFlow, fields: Array, residual: Array, iteration_count: ArrayLike
    ) -> Array:
        """Return `fields` after `iteration_count` iterations. `residual` is their initial residual."""

        def apply_hessian(direction: Array) -> tuple[Array, Array]:
            return direction + self._project_residual(flow, self._predict_data(flow, direction)), direction

        def apply_preconditioner(vector: Array) -> Array:
            return self._preconditioner[0] * vector[0] + self._preconditioner[1] * vector[1]

        return solve_conjugate_gradient(
            apply_hessian, apply_preconditioner, self.box.dot, fields, residual, iteration_count
        ).solution

    def _compute_whitened_phi(self, coordinates: Array) -> Array:
        """Return the modes of phi divided by their prior standard deviation."""
        # The super-sample prior makes one direction stiff, which would otherwise limit every step.
        stiffness = float(np.sqrt(1 + np.sum(self._stiff_direction**2)))
        projection = jnp.sum(self._stiff_direction * coordinates) / (stiffness * (stiffness + 1))
        return self._phi_scale * self.box.to_modes(coordinates - self._stiff_direction * projection)

    def _predict_data(self, flow: PrecomputedLenseFlow, fields: Array) -> Array:
        temperature, foreground = self._field_std * fields
        return self._response.apply(flow.apply(temperature) + foreground)

    def _project_residual(self, flow: PrecomputedLenseFlow, residual: Array) -> Array:
        """Apply the noise precision and then the adjoint of `_predict_data` to a data residual."""
        modes = self._response.apply_adjoint(self._noise_precision * residual)
        return self._field_std * jnp.stack([flow.apply_adjoint(modes), modes])

    def _update_fields(
        self, data: Array, state: CoordinateDescentState, iteration_count: ArrayLike
    ) -> CoordinateDescentState:
        flow = self.build_flow(state.phi_coordinates)
        residual = self._project_residual(flow, data - self._predict_data(flow, state.fields)) - state.fields
        return state._replace(
            fields=self.run_conjugate_gradient(flow, state.fields, residual, iteration_count)
        )

    def _update_phi(self, data: Array, state: CoordinateDescentState) -> CoordinateDescentState:
        initial_flow = self.build_flow(state.phi_coordinates)
        unmixing = (self._field_std[0] > 0) / self._mixed_std
        mixed = initial_flow.apply(self._mixed_std * state.fields[0])
        # The reverse flow is only an approximate inverse, and the data are sensitive to its error.
        offset = state.fields[0] - unmixing * initial_flow.apply(mixed, inverse=True)

        def unmix_fields(flow: PrecomputedLenseFlow) -> Array:
            return state.fields.at[0].set(unmixing * flow.apply(mixed, inverse=True) + offset)

        def compute_objective(coordinates: Array) -> Array:
            flow = self.build_flow(coordinates)
            whitened_phi = self._compute_whitened_phi(coordinates)
            fields = unmix_fields(flow)
            residual = data - self._predict_data(flow, fields)
            chi_squared = self.box.dot(residual, self._noise_precision * residual) + self.box.dot(
                fields, fields
            )
            super_sample_log_prior = compute_super_sample_log_prior(
                self.box, self.model.super_sample_weights, self._phi_std * whitened_phi
            )
            return (chi_squared + self.box.dot(whitened_phi, whitened_phi)) / 2 - super_sample_log_prior

        gradient = jax.grad(compute_objective)(state.phi_coordinates)
        direction, optimiser_state = self._optimiser.update(
            gradient, state.optimiser_state, state.phi_coordinates
        )
        # The line search is one secant step on the directional derivative, so it compares no float32 sums.
        initial_derivative = jnp.sum(gradient * direction)
        trial_coordinates = state.phi_coordinates - TRIAL_STEP_FRACTION * direction
        _, trial_derivative = jax.jvp(compute_objective, (trial_coordinates,), (direction,))
        secant_root = initial_derivative / (initial_derivative - trial_derivative)
        step_length = TRIAL_STEP_FRACTION * jnp.clip(secant_root, -2, 2 / TRIAL_STEP_FRACTION)
        coordinates = state.phi_coordinates - step_length * direction
        return CoordinateDescentState(
            unmix_fields(self.build_flow(coordinates)), coordinates, optimiser_state
        )
