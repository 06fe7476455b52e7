"""Linear algebra between the Stokes parameters of each Fourier mode, in NumPy or JAX.

The modes of a polarised map have shape (stokes, rows, columns), and a covariance or a response has shape
(stokes, stokes, rows, columns). An array with fewer axes is a scalar, which stands for that multiple of the
identity. So temperature alone, whose arrays are all scalars, takes the same code.
"""

from typing import Any

import numpy as np

from skymuse.model._core.arguments import get_array_module

_SCALAR_NDIM, _MATRIX_NDIM = 2, 4
# A smaller pivot is rounding error in float32. The square root has no derivative at zero.
_MIN_RELATIVE_PIVOT, _MIN_PIVOT = 1e-6, 1e-20


def is_matrix(values: Any) -> bool:
    """Return whether `values` has the two axes of a matrix."""
    return np.ndim(values) == _MATRIX_NDIM


def scale_values(factor: Any, values: Any) -> Any:
    """Return `values` times `factor`, which is broadcast over their leading axes."""
    return (
        factor[(None,) * (np.ndim(values) - np.ndim(factor))] * values if np.ndim(factor) else factor * values
    )


def multiply_modes(matrix: Any, modes: Any) -> Any:
    """Return the product of a matrix or a scalar with `modes`, which may have leading batch axes."""
    if not is_matrix(matrix):
        return scale_values(matrix, modes)
    # A sum of terms fuses into one loop, which a reduction over so short an axis does not.
    first, *others = (
        scale_values(matrix[:, index], modes[..., index : index + 1, :, :])
        for index in range(matrix.shape[1])
    )
    return sum(others, first)


def multiply_matrices(first: Any, second: Any) -> Any:
    """Return the matrix product of each mode. Either factor may be a scalar."""
    if not is_matrix(first):
        return scale_values(first, second)
    if not is_matrix(second):
        return scale_values(second, first)
    term, *others = (first[:, index, None] * second[None, index] for index in range(len(first)))
    return sum(others, term)


def transpose_matrices(matrix: Any) -> Any:
    """Return the transpose of each mode's matrix."""
    return matrix.swapaxes(0, 1) if is_matrix(matrix) else matrix


def transform_covariance(response: Any, covariance: Any) -> Any:
    """Return `response` @ `covariance` @ `response`.T for each mode."""
    if not is_matrix(response):
        return scale_values(response**2, covariance)
    return multiply_matrices(multiply_matrices(response, covariance), transpose_matrices(response))


def contract_matrices(first: Any, second: Any) -> Any:
    """Return the trace of `first` @ `second` for each mode, if both are matrices or both are scalars."""
    products = first * transpose_matrices(second)
    return products.sum(axis=(0, 1)) if is_matrix(products) else products


def invert_matrices(matrix: np.ndarray) -> np.ndarray:
    """Return the inverse of each mode's matrix."""
    return (
        _move_matrix_axes_first(np.linalg.inv(_move_matrix_axes_last(matrix)))
        if is_matrix(matrix)
        else 1 / matrix
    )


def factorise_matrices(covariance: Any) -> Any:
    """Return the Cholesky factor of each mode's positive semi-definite covariance, or a scalar's root.

    It uses elementwise operations, which JAX fuses and differentiates.
    """
    xp, size = get_array_module(covariance), len(covariance)
    if np.ndim(covariance) == _SCALAR_NDIM:
        return xp.sqrt(covariance)
    root = [[xp.zeros_like(covariance[0, 0])] * size for _ in range(size)]
    for column in range(size):
        for row in range(column, size):
            rest = covariance[row, column] - sum(root[row][k] * root[column][k] for k in range(column))
            if row == column:
                floor = _MIN_RELATIVE_PIVOT * covariance[row, row] + _MIN_PIVOT
                root[row][row] = xp.sqrt(xp.maximum(rest, floor))
            else:
                root[row][column] = rest / root[column][column]
    return xp.stack([xp.stack(row) for row in root])


def whiten_modes(root: Any, modes: Any) -> Any:
    """Return the inverse of each mode's lower triangular `root` times `modes`."""
    rows: list[Any] = []
    for index, values in enumerate(modes):
        rows.append((values - sum(root[index, k] * row for k, row in enumerate(rows))) / root[index, index])
    return get_array_module(rows[0]).stack(rows)


def solve_factorised(root: Any, modes: Any) -> Any:
    """Return the inverse of each mode's `root` @ `root`.T times `modes`."""
    return whiten_modes(transpose_matrices(root)[::-1, ::-1], whiten_modes(root, modes)[::-1])[::-1]


def _move_matrix_axes_last(matrix: Any) -> Any:
    return get_array_module(matrix).moveaxis(matrix, (0, 1), (-2, -1))


def _move_matrix_axes_first(matrix: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(matrix, (-2, -1), (0, 1)))
