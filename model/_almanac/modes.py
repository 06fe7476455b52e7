"""Real harmonic modes, each of variance C_l, in a square of side lmax + 1.

Entry [l, m] is sqrt(2) Re a_lm, or a_l0, and entry [m - 1, l] is sqrt(2) Im a_lm. So the multipole is
the larger index, a lower band limit is a corner, and nothing is padded or gathered.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from skymuse.model._almanac import kernels
from skymuse.model._core.primitives import Shape, call_cpu_kernel, define_primitive

# For fewer elements, or for one component, XLA takes less time than a Python callback's overhead.
_MIN_KERNEL_SIZE = 8000


def count_modes(side: int) -> np.ndarray:
    """Count the real modes of each multipole.

    Parameters
    ----------
    side
        lmax + 1.

    Returns
    -------
    numpy.ndarray
        The integers 2 l + 1, of shape (side,).
    """
    return 2 * np.arange(side) + 1


def scale_modes(factors: ArrayLike, modes: ArrayLike) -> Array:
    """Multiply modes by a factor for each multipole and component.

    Parameters
    ----------
    factors
        Of shape (lmax + 1, n).
    modes
        Of shape (n, lmax + 1, lmax + 1), or broadcastable to it.

    Returns
    -------
    Array
        Modes of shape (n, lmax + 1, lmax + 1).
    """
    table = jnp.asarray(factors).T
    is_real_part = jnp.tri(table.shape[1], dtype=bool)[None]
    return jnp.where(is_real_part, table[:, :, None], table[:, None, :]) * jnp.array(
        modes, ndmin=3, copy=False
    )


def mix_components(matrices: ArrayLike, modes: ArrayLike) -> Array:
    """Multiply the vector of components by a matrix for each multipole.

    Parameters
    ----------
    matrices
        Of shape (lmax + 1, k, n).
    modes
        Of shape (n, lmax + 1, lmax + 1).

    Returns
    -------
    Array
        Modes of shape (k, lmax + 1, lmax + 1).

    Raises
    ------
    ValueError
        If the shapes are inconsistent.
    """
    return _mix_p.bind(*_promote_dtypes(jnp.moveaxis(jnp.asarray(matrices), 0, -1), modes))


def sum_mode_products(modes: ArrayLike) -> Array:
    """Sum the outer product of the vector of components over m, for each multipole.

    Parameters
    ----------
    modes
        Of shape (n, lmax + 1, lmax + 1).

    Returns
    -------
    Array
        (2 l + 1) times the empirical auto and cross spectra, of shape (lmax + 1, n, n).

    Raises
    ------
    ValueError
        If `modes` has another shape.
    """
    return jnp.moveaxis(_products_p.bind(*_promote_dtypes(modes, modes)), -1, 0)


def mix_components_xla(table: Array, modes: Array) -> Array:
    """Compute `kernels.mix_components` with XLA operations, for a `table` of shape (k, n, lmax + 1)."""
    first, *others = (scale_modes(table[:, index].T, component) for index, component in enumerate(modes))
    return sum(others, first)


def sum_mode_products_xla(first: Array, second: Array) -> Array:
    """Compute `kernels.sum_mode_products` with XLA operations, with the multipole on the last axis."""
    real, imaginary = jnp.tril(first), jnp.triu(first, 1)
    return jnp.einsum("alm,blm->abl", real, second) + jnp.einsum("aml,bml->abl", imaginary, second)


def _promote_dtypes(*arrays: ArrayLike) -> list[Array]:
    """Convert `arrays` to their common dtype."""
    return [jnp.asarray(array, jnp.result_type(*arrays)) for array in arrays]


def _define_bilinear_primitive(
    kernel: Callable[..., None],
    compute_with_xla: Callable[[Array, Array], Array],
    get_output_shape: Callable[[Shape, Shape], Shape],
    *transpose_rules: Callable[..., Array],
) -> Primitive:
    """Register a primitive that is linear in each of two operands, of which the second holds modes."""

    def compute_on_cpu(first: Array, modes: Array) -> Array:
        if len(modes) == 1 or modes.size < _MIN_KERNEL_SIZE:
            return compute_with_xla(first, modes)
        return call_cpu_kernel(kernel, get_output_shape(first.shape, modes.shape), first, modes)

    return define_primitive(
        kernel.__name__,
        get_output_shape=get_output_shape,
        compute_with_xla=compute_with_xla,
        compute_on_cpu=compute_on_cpu,
        batch_rule=lambda operands, axes: (jax.vmap(compute_with_xla, tuple(axes))(*operands), 0),
        transpose_rules=dict(enumerate(transpose_rules)),
    )


def _get_mix_shape(table_shape: Shape, modes_shape: Shape) -> Shape:
    """Return the output shape, after checking the operands: the kernel checks no bounds."""
    side = modes_shape[-1]
    if modes_shape[1:] != (side, side) or table_shape[1:] != (modes_shape[0], side):
        raise ValueError(
            "matrices must have shape (lmax + 1, k, n) and modes (n, lmax + 1, lmax + 1), "
            f"got {(table_shape[-1], *table_shape[:-1])} and {modes_shape}"
        )
    return (table_shape[0], side, side)


def _get_products_shape(first_shape: Shape, second_shape: Shape) -> Shape:
    """Return the output shape, after checking the operands: the kernel checks no bounds."""
    side = first_shape[-1]
    for shape in (first_shape, second_shape):
        if shape[1:] != (side, side):
            raise ValueError(f"modes must have shape (n, lmax + 1, lmax + 1), got {shape}")
    return (first_shape[0], second_shape[0], side)


_mix_p: Primitive = _define_bilinear_primitive(
    kernels.mix_components,
    mix_components_xla,
    _get_mix_shape,
    lambda cotangent, _, modes: _products_p.bind(cotangent, modes),
    lambda cotangent, table, _: _mix_p.bind(table.swapaxes(0, 1), cotangent),
)
_products_p: Primitive = _define_bilinear_primitive(
    kernels.sum_mode_products,
    sum_mode_products_xla,
    _get_products_shape,
    lambda cotangent, _, second: _mix_p.bind(cotangent, second),
    lambda cotangent, first, _: _mix_p.bind(cotangent.swapaxes(0, 1), first),
)
