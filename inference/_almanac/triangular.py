"""The product of a vector with a constant upper triangular matrix, as a linear JAX primitive.

Its cost is that of reading the matrix. So the matrix is stored in float32, and a CPU reads only its upper
half. Sums are in the vector's precision.
"""

from functools import partial
from typing import Any

import jax
import numba
import numpy as np
from jax import Array
from jax.extend.core import Primitive

from skymuse.model._core.primitives import call_cpu_kernel, define_primitive


def multiply_triangular(matrix: Array, vector: Array) -> Array:
    """Return `matrix` @ `vector`, for an upper triangular `matrix`. It is differentiable in `vector`."""
    if matrix.shape != 2 * vector.shape:  # the kernel checks no bounds
        raise ValueError(f"a matrix of shape {matrix.shape} cannot multiply a vector of {vector.shape}")
    return _product_p.bind(vector, matrix, transpose=False)


@numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _multiply_rows(transpose: bool, result: np.ndarray, vector: np.ndarray, matrix: np.ndarray) -> None:
    result[:] = 0
    for row in range(len(vector)):
        values, inputs, outputs = matrix[row, row:], vector[row:], result[row:]
        if transpose:
            factor = vector[row]
            for index in range(len(values)):
                outputs[index] += values[index] * factor
        else:
            total = 0.0
            for index in range(len(values)):
                total += values[index] * inputs[index]
            result[row] = total


def _multiply_with_xla(vector: Array, matrix: Array, *, transpose: bool) -> Array:
    matrix = matrix.astype(vector.dtype)
    return vector @ matrix if transpose else matrix @ vector


def _multiply_on_cpu(vector: Array, matrix: Array, *, transpose: bool) -> Array:
    return call_cpu_kernel(partial(_multiply_rows, transpose), vector.shape, vector, matrix)


def _apply_batched(operands: Any, axes: Any, *, transpose: bool) -> tuple[Array, int]:
    return jax.vmap(lambda *each: _multiply_with_xla(*each, transpose=transpose), tuple(axes))(*operands), 0


_product_p: Primitive = define_primitive(
    "triangular_product",
    get_output_shape=lambda shape, _, *, transpose: shape,
    compute_with_xla=_multiply_with_xla,
    compute_on_cpu=_multiply_on_cpu,
    batch_rule=_apply_batched,
    transpose_rules={
        0: lambda cotangent, _, matrix, *, transpose: _product_p.bind(
            cotangent, matrix, transpose=not transpose
        )
    },
    parameter_names=("transpose",),
)
