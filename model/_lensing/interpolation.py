"""Spline gather and scatter as JAX primitives, each the other's transpose.

Both take the derivative order along y and x as a parameter. Differentiating either with respect
to the shift raises that order, so the pair is closed under every JAX transformation.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive

from skymuse.model._core.primitives import call_cpu_kernel, define_primitive
from skymuse.model._lensing import kernels

Pair = tuple[int, int]

# Row k: the weight of tap k as a cubic in the fractional position, constant term first.
_B_SPLINE = np.array([[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]]) / 6
_DIFFERENTIATE = np.diag([1.0, 2.0, 3.0], -1)
# O-MOMS (Blu, Thevenaz and Unser 2001) adds this multiple of the B-spline's second derivative. It damps
# the spectral images of low multipoles, which would otherwise alias into the damping tail.
_CURVATURE = 1 / 42
_KERNEL = _B_SPLINE + _CURVATURE * _B_SPLINE @ _DIFFERENTIATE @ _DIFFERENTIATE


def evaluate_kernel_transform(frequency: np.ndarray) -> np.ndarray:
    """Evaluate the Fourier transform of the one-dimensional spline kernel.

    Parameters
    ----------
    frequency
        In cycles per fine pixel, of any shape.

    Returns
    -------
    numpy.ndarray
        The transform, of the same shape, normalised to 1 at zero frequency.
    """
    return np.sinc(frequency) ** 4 * (1 - _CURVATURE * (2 * np.pi * frequency) ** 2)


def gather_spline(shift: Array, fine: Array, order: Pair = (0, 0)) -> Array:
    """Evaluate a periodic spline at displaced pixel positions.

    Parameters
    ----------
    shift
        Displacement of each pixel along y and x, in fine pixels, of shape (2, rows, columns).
    fine
        Spline coefficients, of shape (fine rows, fine columns), with the dtype of `shift`.
    order
        Derivative order of the spline along y and x.

    Returns
    -------
    Array
        The values, of shape (rows, columns), in the unit of `fine`.
    """
    return _gather_p.bind(shift, fine, order=order, shape=shift.shape[-2:])


def scatter_spline(shift: Array, pixels: Array, fine_shape: Pair, order: Pair = (0, 0)) -> Array:
    """Apply the transpose of `gather_spline` with respect to the spline coefficients.

    Parameters
    ----------
    shift
        Displacement of each pixel along y and x, in fine pixels, of shape (2, rows, columns).
    pixels
        Map of shape (rows, columns), with the dtype of `shift`.
    fine_shape
        Shape of the grid of spline coefficients.
    order
        Derivative order of the spline along y and x.

    Returns
    -------
    Array
        Coefficients of shape `fine_shape`, in the unit of `pixels`.

    Raises
    ------
    ValueError
        If `pixels` and `shift` differ in rows or columns.
    """
    if pixels.shape[-2:] != shift.shape[-2:]:  # the kernel checks no bounds
        raise ValueError(f"the map {pixels.shape} and its deflection {shift.shape} must have the same pixels")
    return _scatter_p.bind(shift, pixels, order=order, shape=fine_shape)


@cache
def _compute_tap_polynomials(order: Pair) -> np.ndarray:
    """Return the polynomial coefficients of the tap weights, with axes (image axis, tap, power)."""
    return np.stack([_KERNEL @ np.linalg.matrix_power(_DIFFERENTIATE, n) for n in order])


def _increment_order(order: Pair) -> list[Pair]:
    """Return the derivative orders after one more derivative along y, and along x."""
    return [(order[0] + 1, order[1]), (order[0], order[1] + 1)]


def _compute_gather_jvp(tangent: Array, shift: Array, fine: Array, *, order: Pair, shape: Pair) -> Array:
    return jnp.sum(
        tangent
        * jnp.stack([gather_spline(shift, fine, next_order) for next_order in _increment_order(order)], -3),
        -3,
    )


def _compute_scatter_jvp(tangent: Array, shift: Array, pixels: Array, *, order: Pair, shape: Pair) -> Array:
    along_y, along_x = (
        scatter_spline(shift, component * pixels, shape, next_order)
        for component, next_order in zip(jnp.moveaxis(tangent, -3, 0), _increment_order(order), strict=True)
    )
    return along_y + along_x


def _iterate_taps(shift: Array, fine_shape: Pair, order: Pair) -> Iterator[tuple[tuple[Array, Array], Array]]:
    """Yield the index into the fine grid and the weight of each of the 16 taps."""
    axes = []
    for axis, (fine_count, tap_polynomials) in enumerate(
        zip(fine_shape, _compute_tap_polynomials(order), strict=True)
    ):
        pixel_count = shift.shape[1 + axis]
        quotient, remainder = np.divmod(
            np.expand_dims(np.arange(pixel_count) * fine_count, 1 - axis), pixel_count
        )
        position = shift[axis] + (remainder / pixel_count).astype(shift.dtype)
        cell = jnp.floor(position)
        first_tap = cell.astype(jnp.int32) + quotient.astype(np.int32) - 1
        weights = [jnp.polyval(cubic[::-1].astype(shift.dtype), position - cell) for cubic in tap_polynomials]
        axes.append([((first_tap + tap) % fine_count, weight) for tap, weight in enumerate(weights)])
    for y, y_weight in axes[0]:
        for x, x_weight in axes[1]:
            yield (y, x), y_weight * x_weight


def gather_with_xla(shift: Array, fine: Array, *, order: Pair, shape: Pair) -> Array:
    """Compute `gather_spline` for one map of shape `shape` with XLA operations, for accelerators."""
    terms = (
        fine[index] * weight for index, weight in _iterate_taps(shift, (fine.shape[0], fine.shape[1]), order)
    )
    return sum(terms, jnp.zeros(shape, fine.dtype))


def scatter_with_xla(shift: Array, pixels: Array, *, order: Pair, shape: Pair) -> Array:
    """Compute `scatter_spline` onto one grid of shape `shape` with XLA operations, for accelerators."""
    fine = jnp.zeros(shape, pixels.dtype)
    for index, weight in _iterate_taps(shift, shape, order):
        fine = fine.at[index].add(pixels * weight)
    return fine


def _define_spline_primitive(
    name: str,
    kernel: Callable[..., None],
    compute_with_xla: Callable[..., Array],
    shift_jvp_rule: Callable[..., Array],
    transpose_rule: Callable[..., Array],
) -> Primitive:
    """Register a primitive of (shift, values), whose parameter `shape` is that of one output map."""

    def apply_batched(operands: Any, axes: Any, **parameters: Any) -> tuple[Array, int]:
        pairs = list(zip(operands, axes, strict=True))
        batch_size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
        shift, values = (
            jnp.broadcast_to(operand, (batch_size, *operand.shape))
            if axis is None
            else jnp.moveaxis(operand, axis, 0)
            for operand, axis in pairs
        )
        return primitive.bind(shift, values, **parameters), 0

    def compute_vectorized(shift: Array, values: Array, **parameters: Any) -> Array:
        compute_map = partial(compute_with_xla, **parameters)
        return jnp.vectorize(compute_map, signature="(d,y,x),(a,b)->(c,e)")(shift, values)

    def compute_on_cpu(shift: Array, values: Array, *, order: Pair, shape: Pair) -> Array:
        if values.ndim > 2:
            return jax.lax.map(lambda pair: compute_on_cpu(*pair, order=order, shape=shape), (shift, values))
        polynomials = np.ascontiguousarray(_compute_tap_polynomials(order).transpose(0, 2, 1), values.dtype)
        return call_cpu_kernel(lambda *arrays: kernel(*arrays, polynomials), shape, values, shift)

    primitive = define_primitive(
        name,
        get_output_shape=lambda _, values_shape, *, order, shape: (*values_shape[:-2], *shape),
        compute_with_xla=compute_vectorized,
        compute_on_cpu=compute_on_cpu,
        batch_rule=apply_batched,
        transpose_rules={1: transpose_rule},
        jvp_rules={0: shift_jvp_rule},
        parameter_names=("order", "shape"),
    )
    return primitive


_gather_p: Primitive = _define_spline_primitive(
    "spline_gather",
    kernels.gather_pixels,
    gather_with_xla,
    _compute_gather_jvp,
    lambda cotangent, shift, fine, *, order, shape: scatter_spline(shift, cotangent, fine.shape[-2:], order),
)
_scatter_p: Primitive = _define_spline_primitive(
    "spline_scatter",
    kernels.scatter_pixels,
    scatter_with_xla,
    _compute_scatter_jvp,
    lambda cotangent, shift, _, *, order, shape: gather_spline(shift, cotangent, order),
)
