"""Evaluate a flow's stored stages as FlowJAX bijections."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flowjax.bijections import AbstractBijection, Chain, Invert, Permute, TriangularAffine
from flowjax.distributions import StandardNormal, Transformed
from jax import Array

from skymuse.inference._flows.architecture import Stage
from skymuse.inference._flows.marginals import MarginalBijection
from skymuse.inference._flows.matrices import BartlettBijection
from skymuse.inference._flows.splines import SplineBijection

# With this many values in a batch, its intermediate arrays fit in the CPU cache.
_VALUES_PER_BATCH = 40_000


def cast_stages(stages: Any) -> Any:
    """Cast a pytree of NumPy arrays to JAX's current default float and integer types."""
    return jax.tree.map(
        lambda values: np.array(values, jnp.result_type(float if values.dtype.kind == "f" else int)), stages
    )


@jax.jit
def transform_to_normal(stages: Sequence[Stage], draws: Array) -> tuple[Array, Array]:
    """Apply the stages to draws of shape (draws, columns), and also return each draw's log determinant."""
    return _map_rows(_build_bijection(stages, draws.shape[1]).inverse_and_log_det, draws)


@jax.jit
def transform_from_normal(stages: Sequence[Stage], normals: Array) -> Array:
    """Invert `transform_to_normal`."""
    return _map_rows(_build_bijection(stages, normals.shape[1]).transform, normals)


@jax.jit
def compute_mixture_log_prob(
    shared_stages: Sequence[Stage], member_stages: Sequence[Sequence[Stage]], points: Array
) -> Array:
    """Return the logarithm of the members' mean density at points of shape (points, columns)."""
    column_count = points.shape[1]
    shared_bijection = _build_bijection(shared_stages, column_count)
    members = [
        Transformed(StandardNormal((column_count,)), _build_bijection(stages, column_count))
        for stages in member_stages
    ]

    def compute_log_prob(point: Array) -> Array:
        values, log_det = shared_bijection.inverse_and_log_det(point)
        log_sum = log_det + jax.nn.logsumexp(jnp.array([member.log_prob(values) for member in members]))
        return jnp.where(jnp.isnan(log_sum), -jnp.inf, log_sum - np.log(len(members)))

    return _map_rows(compute_log_prob, points)


def _build_bijection(stages: Sequence[Stage], column_count: int) -> AbstractBijection:
    """Return the bijection from the standard normal to the samples."""
    constructors: dict[str, Callable[[Any], AbstractBijection]] = {
        "matrices": BartlettBijection.from_arrays,
        "marginals": MarginalBijection.from_arrays,
        "linear": lambda arrays: Invert(TriangularAffine(arrays["shift"], arrays["matrix"])),
        "order": lambda arrays: Permute(arrays["order"]),
        "splines": lambda arrays: SplineBijection.from_arrays(arrays, column_count),
    }
    return Chain([constructors[kind](arrays) for stage in reversed(stages) for kind, arrays in stage.items()])


def _map_rows(function: Callable[[Array], Any], rows: Array) -> Any:
    """Apply `function` to each row, in vectorised batches."""
    return jax.lax.map(function, rows, batch_size=max(_VALUES_PER_BATCH // rows.shape[1], 1))
