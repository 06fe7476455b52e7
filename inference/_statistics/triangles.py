"""Operations on stacks of small symmetric matrices, in NumPy or JAX."""

from math import isqrt
from typing import Any

import numpy as np


def pack_triangle(matrices: Any) -> Any:
    """Return the upper triangle of each matrix, row by row, which is the order of the sphere's spectra."""
    return matrices[..., *np.triu_indices(matrices.shape[-1])]


def unpack_triangle(triangles: Any) -> Any:
    """Return symmetric matrices, of shape (..., n, n), from triangles of shape (..., n (n + 1) / 2)."""
    size = isqrt(2 * triangles.shape[-1])
    rows, columns = np.triu_indices(size)
    indices = np.zeros((size, size), int)
    indices[rows, columns] = indices[columns, rows] = np.arange(triangles.shape[-1])
    return triangles[..., indices]


def compute_regressions(matrices: Any) -> tuple[Any, Any]:
    """Regress each component on the earlier ones, given covariance `matrices` of shape (..., n, n).

    Gaussian elimination on the stacked arrays is far faster than a LAPACK call for each matrix.

    Returns
    -------
    coefficients
        Strictly lower triangular, of shape (..., n, n).
    variances
        The residual variance of each component, of shape (..., n).
    """
    xp = matrices.__array_namespace__()
    size = matrices.shape[-1]
    identity = xp.broadcast_to(xp.eye(size, dtype=matrices.dtype), matrices.shape)
    residual_weights = identity
    variances = []
    for row in range(size):
        variances.append(matrices[..., row, row])
        is_later = xp.broadcast_to(xp.arange(size) > row, matrices.shape[:-1])
        multipliers = (matrices[..., row] / variances[-1][..., None] * is_later)[..., None]
        matrices = matrices - multipliers * matrices[..., None, row, :]
        residual_weights = residual_weights - multipliers * residual_weights[..., None, row, :]
    return identity - residual_weights, xp.stack(variances, axis=-1)
