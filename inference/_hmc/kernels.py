"""Metropolis-adjusted BlackJAX trajectories, for densities in coordinates of approximately unit scale."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

Dynamics = Literal["leapfrog", "four-stage", "microcanonical"]

# Alternating momentum and position coefficients, from Blanes, Casas and Sanz-Serna (2014). On a unit normal,
# a step of 4 (1 per gradient) has a mean energy error below 1e-6. Leapfrog needs a step of 0.07 for that.
_A1, _A2, _B1 = 0.071353913450279725904, 0.268548791161230105820, 0.1916678
FOUR_STAGE = (_A1, _B1, _A2, 0.5 - _B1, 1 - 2 * _A1 - 2 * _A2, 0.5 - _B1, _A2, _B1, _A1)
# The gradient evaluations per integrator step.
STAGE_COUNTS = {"leapfrog": 1, "four-stage": 4, "microcanonical": 4}
STATISTIC_DTYPES = {
    "lp": float,
    "energy": float,
    "acceptance_rate": float,
    "diverging": bool,
    "n_steps": int,
    "step_size": float,
}


class TrajectoryEnd(NamedTuple):
    """The state after the Metropolis test, and the sample statistics of `STATISTIC_DTYPES`."""

    position: Array
    gradient: Array
    statistics: dict[str, Array]


def run_trajectory(
    dynamics: Dynamics,
    key: Array,
    log_density: Callable[[Array], Array],
    position: Array,
    step_size: Array,
    step_count: Array,
) -> TrajectoryEnd:
    """Integrate `step_count` steps, of `step_size` per gradient evaluation, and apply the Metropolis test."""
    from blackjax.mcmc import adjusted_mclmc, hmc, integrators

    initial_state = hmc.init(position, log_density)
    step_length = step_size * STAGE_COUNTS[dynamics]
    if dynamics == "microcanonical":
        kernel = adjusted_mclmc.build_kernel(integrators.generate_isokinetic_integrator(FOUR_STAGE))
        # The velocity has unit norm, where that of HMC has unit variance in each dimension.
        state, info = kernel(key, initial_state, log_density, step_length * position.size**0.5, (step_count,))
        energy = jnp.array(jnp.nan)
    else:
        integrator = integrators.velocity_verlet if dynamics == "leapfrog" else _build_four_stage_integrator
        kernel = hmc.build_kernel(integrator)
        state, info = kernel(
            key, initial_state, log_density, step_length, jnp.ones(position.size), step_count
        )
        initial_energy = jnp.vdot(info.momentum, info.momentum) / 2 - initial_state.logdensity
        energy = jnp.where(info.is_accepted, info.energy, initial_energy)
    statistics = {
        "lp": state.logdensity,
        "acceptance_rate": info.acceptance_rate,
        "diverging": info.is_divergent,
        "energy": energy,
        "n_steps": step_count * STAGE_COUNTS[dynamics] + 1,
        "step_size": step_size,
    }
    return TrajectoryEnd(state.position, state.logdensity_grad, statistics)


def _build_four_stage_integrator(
    log_density: Callable[[Array], Array], _kinetic_energy: Any
) -> Callable[[Any, Array], Any]:
    """Return the `FOUR_STAGE` integrator for an identity mass matrix.

    Its loop compiles the gradient once, where BlackJAX's integrators compile it once per stage.
    """
    momentum_weights, position_weights = jnp.array(FOUR_STAGE[:-1]).reshape(-1, 2).T

    def integrate_step(state: Any, step_length: Array) -> Any:
        def integrate_stage(index: Array, state: Any) -> Any:
            momentum = state.momentum + step_length * momentum_weights[index] * state.logdensity_grad
            position = state.position + step_length * position_weights[index] * momentum
            return type(state)(position, momentum, *jax.value_and_grad(log_density)(position))

        state = jax.lax.fori_loop(0, len(momentum_weights), integrate_stage, state)
        return state._replace(momentum=state.momentum + step_length * FOUR_STAGE[-1] * state.logdensity_grad)

    return integrate_step
