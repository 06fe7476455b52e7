"""Preconditioned conjugate gradients, with a step limit."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class ConjugateGradientState(NamedTuple):
    """The state of the iteration.

    Attributes
    ----------
    solution, residual, direction
        The current solution, its residual, and the next search direction.
    error
        The inner product of the residual with its preconditioned form: about the excess chi-squared.
    steps
        The number of steps taken.
    decrement
        The fall in chi-squared in the last step.
    """

    solution: Any
    residual: Array
    direction: Array
    error: Array
    steps: Array
    decrement: Array


def solve_conjugate_gradient(
    apply_operator: Callable[[Array], tuple[Array, Any]],
    apply_preconditioner: Callable[[Array], Array],
    dot: Callable[[Array, Array], Array],
    solution: Any,
    residual: Array,
    max_steps: ArrayLike,
    tolerance: ArrayLike = 0.0,
    estimate_error: Callable[[ConjugateGradientState], Array] = attrgetter("error"),
) -> ConjugateGradientState:
    """Improve `solution`, whose `residual` is given, for `max_steps` or until the error is under `tolerance`.

    `apply_operator` returns its product with a direction, and that direction as a pytree with the structure
    of `solution`. So any linear by-product of the operator is solved for at no further cost.
    """
    tiny = jnp.finfo(residual.dtype).tiny

    def take_step(state: ConjugateGradientState) -> ConjugateGradientState:
        product, increment = apply_operator(state.direction)
        step_size = state.error / (dot(state.direction, product) + tiny)
        solution = jax.tree.map(lambda total, part: total + step_size * part, state.solution, increment)
        residual = state.residual - step_size * product
        preconditioned = apply_preconditioner(residual)
        error = dot(residual, preconditioned)
        direction = preconditioned + error / (state.error + tiny) * state.direction
        return ConjugateGradientState(
            solution, residual, direction, error, state.steps + 1, step_size * state.error
        )

    direction = apply_preconditioner(residual)
    error = dot(residual, direction)
    start = ConjugateGradientState(solution, residual, direction, error, jnp.zeros((), jnp.int32), 0 * error)
    return jax.lax.while_loop(
        lambda state: (state.steps < max_steps) & (estimate_error(state) > tolerance), take_step, start
    )
