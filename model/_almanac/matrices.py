"""Operations on stacks of small square matrices, such as the spectra by multipole."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


def scale_spectra(spectra: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Multiply each component's power by its entry in `factors`, preserving the correlation coefficients."""
    return spectra * np.sqrt(factors[..., :, None] * factors[..., None, :])


def compose_symmetric_matrices(values: Any, vectors: Any) -> Any:
    """Return the matrices with eigenvalues `values` (..., n) and eigenvectors `vectors` (..., n, n)."""
    return (vectors * values[..., None, :]) @ vectors.mT


def get_diagonals(matrices: ArrayLike) -> Array:
    """Return the diagonals, of shape (..., n), of `matrices` of shape (..., n, n)."""
    return jnp.diagonal(matrices, axis1=-2, axis2=-1)


def build_diagonal_matrices(diagonals: Array) -> Array:
    """Return diagonal matrices of shape (..., n, n) from `diagonals` of shape (..., n)."""
    size = diagonals.shape[-1]
    return diagonals[..., None] * jnp.broadcast_to(jnp.eye(size), (*diagonals.shape, size))
