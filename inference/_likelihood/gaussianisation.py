"""Coordinates, centred on its peak, in which the likelihood of a covariance matrix is Gaussian.

With T the signal plus noise, and T = L L' at the peak, define the Cholesky ratio U = chol(T)^-1 L. On a full
sky, -2 ln(likelihood) per mode is the sum of U_ij^2 below the diagonal, and of e^t - 1 - t for each
t = ln U_ii^2. The coordinates are the signed square roots of twice these terms.
"""

from typing import Any

import numpy as np

from skymuse.inference._statistics.triangles import compute_regressions, pack_triangle
from skymuse.model._core.arguments import get_array_module

_TAYLOR_SERIES_LIMIT = 0.03


def compute_signed_deviance(t: Any) -> Any:
    """Return sign(t) sqrt(2 (exp(t) - 1 - t)), by a Taylor series where abs(t) < 0.03."""
    xp = get_array_module(t)
    is_small = xp.abs(t) < _TAYLOR_SERIES_LIMIT
    # Substituting 1 keeps the gradient of the unused branch finite.
    large_t = xp.where(is_small, 1.0, t)
    series = t * (1 + t * (1 / 6 + t * (1 / 36 + t / 270)))
    return xp.where(is_small, series, xp.sign(large_t) * xp.sqrt(2 * (xp.expm1(large_t) - large_t)))


def compute_inverse_cholesky(matrices: Any) -> Any:
    """Return chol(T)^-1 for each T in an array of shape (..., n, n), in NumPy or JAX."""
    coefficients, variances = compute_regressions(matrices)
    identity = np.eye(variances.shape[-1], dtype=variances.dtype)
    identity = get_array_module(matrices).broadcast_to(identity, coefficients.shape)
    return (identity - coefficients) / variances[..., None] ** 0.5


def gaussianise_cholesky_ratio(ratio: Any) -> Any:
    """Convert U to the coordinates, packed as an upper triangle. Each has a variance of 2 / mode count."""
    xp = get_array_module(ratio)
    is_diagonal = get_diagonal_mask(ratio.shape[-1])
    elements = pack_triangle(ratio.mT)
    deviances = compute_signed_deviance(2 * xp.log(xp.where(is_diagonal, elements, 1.0)))
    return xp.where(is_diagonal, deviances, 2**0.5 * elements)


def linearise_cholesky_ratio(coordinates: np.ndarray, matrix_size: int) -> np.ndarray:
    """Return U minus the identity, to first order in the packed `coordinates`."""
    matrices = np.zeros((*coordinates.shape[:-1], matrix_size, matrix_size))
    matrices[..., *np.triu_indices(matrix_size)[::-1]] = coordinates
    return matrices * np.where(np.eye(matrix_size), 0.5, 0.5**0.5)


def compute_spectrum_jacobians(cholesky_factors: np.ndarray) -> np.ndarray:
    """Return, for each L, the Jacobian of T's upper triangle with respect to the coordinates at the peak."""
    matrix_size = cholesky_factors.shape[-1]
    tangents = linearise_cholesky_ratio(np.eye(matrix_size * (matrix_size + 1) // 2), matrix_size)
    factors = cholesky_factors[:, None]
    return -pack_triangle(factors @ (tangents + tangents.mT) @ factors.mT).mT


def get_diagonal_mask(matrix_size: int) -> np.ndarray:
    """Return whether each element of a packed upper triangle is on the diagonal."""
    return pack_triangle(np.eye(matrix_size, dtype=bool))
