"""An autoregressive layer of rational-quadratic splines, each conditioned on a few earlier columns.

Every column has a separate small network, so the cost is linear in the number of columns.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from flowjax.bijections import AbstractBijection, RationalQuadraticSpline
from flowjax.utils import get_ravelled_pytree_constructor
from jax import Array

# A spline is the identity beyond this many standard deviations.
_SPLINE_INTERVAL = 4.0
# The arrays of a `Network`, in order, as stored flows name them.
NETWORK_KEYS = ("weights_1", "biases_1", "weights_2", "biases_2", "weights_3", "biases_3")
type Network = tuple[Array, ...]


class SplineBijection(AbstractBijection):
    """A bijection from standard normals to whitened columns.

    Attributes
    ----------
    targets : jax.Array, shape (targets,)
        The indices of the columns that are transformed, in increasing order.
    parents : jax.Array, shape (targets, inputs)
        The indices of the columns on which each is conditioned, padded with -1.
    networks
        The weights and biases, each with a leading axis of targets.
    """

    shape: tuple[int, ...]
    targets: Array
    parents: Array
    networks: Network
    cond_shape: ClassVar[None] = None

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], column_count: int) -> Self:
        """Build the bijection from the arrays of `fit_splines`."""
        networks = tuple(arrays[key] for key in NETWORK_KEYS)
        return cls((column_count,), arrays["targets"], arrays["parents"], networks)

    def inverse_and_log_det(self, y: Array, condition: Any = None) -> tuple[Array, Array]:
        inputs = gather_parents(y, self.parents)
        normals, log_dets = jax.vmap(normalise_value)(self.networks, inputs, y[self.targets])
        return y.at[self.targets].set(normals, unique_indices=True), log_dets.sum()

    def transform_and_log_det(self, x: Array, condition: Any = None) -> tuple[Array, Array]:
        def transform_column(y: Array, column: tuple[Network, Array, Array]) -> tuple[Array, Array]:
            network, parents, target = column
            shift, log_scale, spline = _evaluate_network(network, gather_parents(y, parents))
            value, log_det = spline.inverse_and_log_det(x[target])
            return y.at[target].set(shift + value * jnp.exp(log_scale)), log_det + log_scale

        y, log_dets = jax.lax.scan(transform_column, x, (self.networks, self.parents, self.targets))
        return y, log_dets.sum()


def gather_parents(values: Array, parents: Array) -> Array:
    """Index the last axis of `values` with `parents`, and return 0 where the index is -1."""
    return jnp.where(parents >= 0, values[..., parents], 0)


def normalise_value(network: Network, inputs: Array, value: Array) -> tuple[Array, Array]:
    """Return one column's standard normal given its parents' `inputs`, and the log derivative."""
    shift, log_scale, spline = _evaluate_network(network, inputs)
    normal, log_det = spline.transform_and_log_det((value - shift) * jnp.exp(-log_scale))
    return normal, log_det - log_scale


def _evaluate_network(network: Network, inputs: Array) -> tuple[Array, Array, RationalQuadraticSpline]:
    """Return one column's shift, log scale and spline."""
    hidden = jnp.arcsinh(inputs / 2) * 2
    for weights, biases in (network[:2], network[2:4]):
        hidden = jax.nn.silu(hidden @ weights + biases)
    outputs = hidden @ network[4] + network[5]
    template = RationalQuadraticSpline(knots=outputs.size // 3 - 2, interval=_SPLINE_INTERVAL)
    build_spline, _ = get_ravelled_pytree_constructor(template, eqx.is_inexact_array)
    return outputs[0], outputs[1], build_spline(outputs[2:] / 2)
