"""Functions of the variance of each mode, which are finite where it is zero."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.model import Field


def sum_log_scales(field: Field, scales: Array) -> Array:
    """Return the log-determinant of multiplying each mode of `field` by `scales`."""
    return jnp.sum(field.grid.multiplicity * jnp.log(jnp.where(field.reference_rms > 0, scales, 1)))


def compute_posterior_growth(variance: ArrayLike, reference: np.ndarray, weight: np.ndarray | float) -> Array:
    """Return the factor on a Gaussian mode's posterior mean and variance, from a new prior variance."""
    ratio = jnp.where(reference > 0, variance / np.where(reference > 0, reference, 1), 1)
    return ratio * (1 + reference * weight) / (1 + variance * weight)


def compute_inverse(variance: ArrayLike) -> Array:
    """Return 1 / `variance`, or 0 where that is 0, with a finite gradient."""
    is_positive = jnp.greater(variance, 0)
    return jnp.where(is_positive, 1 / jnp.where(is_positive, variance, 1), 0)


def compute_root(variance: Array) -> Array:
    """Return the square root, with a finite gradient where `variance` is 0."""
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)
