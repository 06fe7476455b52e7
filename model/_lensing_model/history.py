"""The operators between the sky and a map, which may hold sampled parameters."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import numpy as np
from numpyro import handlers

from skymuse.model._core.sites import substitute_prior_means
from skymuse.model._geometry.linear_operators import (
    Filter,
    Mask,
    Mixing,
    Operator,
    evaluate_mixing,
    evaluate_response,
)

# A list of operators, or a NumPyro function of no arguments that returns one.
History = Sequence[Operator] | Callable[[], Sequence[Operator]]


def build_reference_history(history: History) -> list[Operator]:
    """Return the operators of `history`, with any parameters at their prior means.

    Raises
    ------
    ValueError
        If `history` is not a list of filters and masks, or a function that returns one.
    """
    with handlers.block(), jax.ensure_compile_time_eval():
        operators = substitute_prior_means(history)() if callable(history) else history
    if not (isinstance(operators, Sequence) and all(isinstance(each, Operator) for each in operators)):
        raise ValueError(f"history must give a list of operators.Filter, Mask and Mixing, got {operators!r}")
    return [each if isinstance(each, Mask) else _convert_to_numpy(each) for each in operators]


def _convert_to_numpy(operator: Filter | Mixing) -> Filter | Mixing:
    """Return the operator with a NumPy response, even if it is written in JAX and used under `jit`."""

    def compute_response(ly: np.ndarray, lx: np.ndarray) -> np.ndarray:
        try:
            with jax.ensure_compile_time_eval():
                if isinstance(operator, Mixing):
                    return np.asarray(evaluate_mixing(operator, ly, lx), float)
                return np.asarray(evaluate_response(operator.response, ly, lx), float)
        except jax.errors.TracerArrayConversionError:
            raise ValueError(
                "history holds a value that was sampled outside it: build the LensingModel once, and pass as "
                "history a NumPyro function that samples the operators' parameters"
            ) from None

    if isinstance(operator, Mixing):
        return Mixing(compute_response)
    return replace(operator, response=compute_response)
