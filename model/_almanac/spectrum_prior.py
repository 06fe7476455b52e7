"""The prior of the spectra."""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from skymuse.model._almanac.matrices import build_diagonal_matrices, get_diagonals


class SpectrumPrior(dist.ImproperUniform):
    """The unnormalised density |A|^q exp(-tr(scale A^-1) / 2) |A + noise|^-n of each bin's n x n matrix A.

    A factor is omitted if its `scale` or `noise` is None. `sample` returns the identity.

    The last factor is the default prior. Where the signal dominates on a full sky, it gives the intervals of
    every auto spectrum exact frequentist coverage, for any n and any number of modes. Jeffreys'
    exponent, -(n + 1) / 2, does that only for one component.

    Parameters
    ----------
    q, scale, noise
        Of shapes (bin,), (bin, n, n) and (bin, n). `noise` is a diagonal, in the unit of A.
    component_count
        n.
    """

    pytree_data_fields = ("q", "scale", "noise")

    def __init__(
        self, q: ArrayLike, scale: ArrayLike | None, component_count: int, noise: ArrayLike | None = None
    ) -> None:
        self.q = q
        self.scale = scale
        self.noise = noise
        super().__init__(constraints.positive_definite, (), (*jnp.shape(q), component_count, component_count))

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.broadcast_to(jnp.eye(self.event_shape[-1]), sample_shape + self.event_shape)

    def log_prob(self, value: ArrayLike) -> Array:
        return self.compute_log_density(jnp.linalg.cholesky(value), jnp.linalg.slogdet(value)[1])

    def compute_log_density(self, root: Array, log_det: Array) -> Array:
        """Return the log-density at A = root root', given `root` (..., bin, n, n) and log |A| (..., bin)."""
        terms = jnp.broadcast_to(self.q, log_det.shape) * log_det
        if self.scale is not None:
            inverse = jnp.linalg.inv(root)
            terms -= jnp.sum(inverse @ jnp.broadcast_to(self.scale, root.shape) * inverse, axis=(-2, -1)) / 2
        if self.noise is not None:
            total = root @ root.mT + build_diagonal_matrices(jnp.broadcast_to(self.noise, root.shape[:-1]))
            total_log_det = 2 * jnp.log(get_diagonals(jnp.linalg.cholesky(total))).sum(axis=-1)
            terms -= root.shape[-1] * total_log_det
        return jnp.sum(terms, axis=-1)
