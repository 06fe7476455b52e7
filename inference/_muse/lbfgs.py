"""Minimisation by L-BFGS that tolerates float32 rounding, with an implicit derivative."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

_MAX_LINE_SEARCH_STEPS = 30


class Minimiser(NamedTuple):
    """The static arguments of `find_minimum`.

    Attributes
    ----------
    objective
        A scalar function of `(point, arguments)`.
    size
        The length of a point. The search starts at the origin.
    tolerance
        The norm of the gradient at which to stop. Rounding may impose a higher one.
    max_steps
        The iteration limit of L-BFGS, and of the conjugate gradients for the derivative.
    """

    objective: Callable[[Array, Any], Array]
    size: int
    tolerance: float
    max_steps: int


class _LbfgsState(NamedTuple):
    point: Array
    optimiser_state: Any
    value: Array
    gradient: Array


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def find_minimum(minimiser: Minimiser, arguments: Any) -> tuple[Array, Array]:
    """Return the point that minimises the objective, and a float that is 1 if it converged, or else 0."""

    def compute_objective(point: Array) -> Array:
        return minimiser.objective(point, arguments)

    start = jnp.zeros(minimiser.size)
    epsilon = float(jnp.finfo(start.dtype).eps)
    start_value, start_gradient = jax.value_and_grad(compute_objective)(start)
    rounding_floor = epsilon * (100 * start.size**0.5 + 10 * jnp.linalg.norm(start_gradient))
    tolerance = jnp.maximum(minimiser.tolerance, rounding_floor)
    # Where values agree to within rounding, the line search uses only their derivatives.
    line_search = optax.scale_by_zoom_linesearch(
        _MAX_LINE_SEARCH_STEPS, approx_dec_rtol=1000 * epsilon, initial_guess_strategy="one"
    )
    optimiser = optax.lbfgs(linesearch=line_search)

    def take_step(state: _LbfgsState) -> _LbfgsState:
        update, optimiser_state = optimiser.update(
            state.gradient,
            state.optimiser_state,
            state.point,
            value=state.value,
            grad=state.gradient,
            value_fn=compute_objective,
        )
        value, gradient = (optax.tree.get(optimiser_state, name) for name in ("value", "grad"))
        return _LbfgsState(state.point + update, optimiser_state, value, gradient)

    def should_continue(state: _LbfgsState) -> Array:
        step_count = optax.tree.get(state.optimiser_state, "count")
        return (step_count < minimiser.max_steps) & (jnp.linalg.norm(state.gradient) > tolerance)

    initial = _LbfgsState(start, optimiser.init(start), start_value, start_gradient)
    final = jax.lax.while_loop(should_continue, take_step, initial)
    is_converged = jnp.isfinite(final.value) & (jnp.linalg.norm(final.gradient) < 100 * tolerance)
    return final.point, is_converged.astype(start.dtype)


@find_minimum.defjvp
def _differentiate_minimum(minimiser: Minimiser, primals: Any, tangents: Any) -> Any:
    """Return the minimum and its tangent, by the implicit function theorem."""
    minimum, is_converged = find_minimum(minimiser, *primals)
    compute_gradient = jax.grad(minimiser.objective)
    _, gradient_tangent = jax.jvp(partial(compute_gradient, minimum), primals, tangents)
    _, apply_hessian = jax.linearize(lambda point: compute_gradient(point, *primals), minimum)
    minimum_tangent, _ = jax.scipy.sparse.linalg.cg(
        apply_hessian, -gradient_tangent, maxiter=minimiser.max_steps
    )
    return (minimum, is_converged), (minimum_tangent, jnp.zeros_like(is_converged))
