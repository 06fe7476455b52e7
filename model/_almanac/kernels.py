"""CPU kernels for squares of modes. They check no bounds.

The equivalent XLA operations would add 50% to the cost of the transforms.
"""

import numba
import numpy as np

_compile_kernel = numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})


@_compile_kernel
def mix_components(result: np.ndarray, table: np.ndarray, modes: np.ndarray) -> None:
    """Overwrite `result` with the product of each multipole's matrix and its modes.

    Parameters
    ----------
    result
        Of shape (k, lmax + 1, lmax + 1).
    table
        The matrices, of shape (k, n, lmax + 1).
    modes
        Of shape (n, lmax + 1, lmax + 1).
    """
    side = modes.shape[1]
    for row in range(side):
        for a in range(len(result)):
            result_row = result[a, row]
            result_row[:] = 0
            for b in range(len(modes)):
                factors, values = table[a, b], modes[b, row]
                row_factor = factors[row]
                for column in range(side):
                    result_row[column] += (factors[column] if column > row else row_factor) * values[column]


@_compile_kernel
def sum_mode_products(result: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    """Overwrite `result` with the sum over m of the outer product of two sets of modes.

    Parameters
    ----------
    result
        Of shape (k, n, lmax + 1).
    first, second
        Of shapes (k, lmax + 1, lmax + 1) and (n, lmax + 1, lmax + 1).
    """
    side = first.shape[1]
    result[:] = 0
    for row in range(side):
        for a in range(len(first)):
            for b in range(len(second)):
                sums, left, right, row_sum = result[a, b], first[a, row], second[b, row], 0.0
                for column in range(row + 1):
                    row_sum += left[column] * right[column]
                sums[row] += row_sum
                sums, left, right = sums[row + 1 :], left[row + 1 :], right[row + 1 :]
                for column in range(len(sums)):
                    sums[column] += left[column] * right[column]


@_compile_kernel
def gather_columns(result: np.ndarray, values: np.ndarray, index: np.ndarray, weight: np.ndarray) -> None:
    """Overwrite `result` with `values[:, index] * weight`, without a temporary array."""
    for row in range(len(result)):
        for column in range(len(index)):
            result[row, column] = values[row, index[column]] * weight[column]
