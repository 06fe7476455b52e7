"""Cubic spline gather and scatter loops for the CPU, where XLA's scatter is ten times slower.

Pixel (i, j) of the map reads the finer, periodic grid of spline coefficients at
(i, j) * fine shape / map shape + shift[:, i, j]. `bases[axis, power, tap]` are the coefficients
of each tap's weight as a cubic in the fractional position.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending

from skymuse.model._core.threads import run_on_two_threads

# Callers omit the typing context, which the first argument of an intrinsic receives.
_intrinsic: Any = extending.intrinsic
_compile_kernel = numba.njit(nogil=True, cache=True, error_model="numpy")
# On smaller maps, starting a second thread takes longer than it saves.
_MIN_THREADED_PIXELS = 500**2
_FUSED_FLAGS = ("contract",)


class _Stencil:
    """A generator of four-wide vector code for one pixel's 4 x 4 taps, which Numba does not vectorise."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.builder = builder
        flat, bases = (context.make_array(signature.args[k])(context, builder, args[k]).data for k in (0, 1))
        corner, stride, *fractions = args[2:6]
        self.vector_type = ir.VectorType(fractions[0].type, 4)
        self.rows = [
            self._get_pointer(flat, builder.add(corner, builder.mul(stride, stride.type(k))))
            for k in range(4)
        ]
        self.y_weights, self.x_weights = (
            self._evaluate_cubic(bases, 16 * axis, t) for axis, t in enumerate(fractions)
        )

    def _get_pointer(self, data: Any, offset: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(data, [offset]), self.vector_type.as_pointer())

    def _evaluate_cubic(self, bases: Any, start: int, fraction: Any) -> Any:
        terms = [
            self.load_vector(self._get_pointer(bases, ir.IntType(64)(start + 4 * power)))
            for power in range(4)
        ]
        total = terms.pop()
        while terms:
            total = self.multiply_add(total, self.broadcast_scalar(fraction), terms.pop())
        return total

    def load_vector(self, pointer: Any) -> Any:
        return self.builder.load(pointer, align=4, typ=self.vector_type)

    def extract_lane(self, vector: Any, index: int) -> Any:
        return self.builder.extract_element(vector, ir.IntType(32)(index))

    def broadcast_scalar(self, scalar: Any) -> Any:
        first = self.builder.insert_element(self.vector_type(None), scalar, ir.IntType(32)(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), 4)(None))

    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        return self.builder.fadd(
            self.builder.fmul(left, right, flags=_FUSED_FLAGS), addend, flags=_FUSED_FLAGS
        )


@_intrinsic
def _gather_taps(_: Any, flat: Any, bases: Any, corner: Any, stride: Any, ty: Any, tx: Any) -> Any:
    """Return the weighted sum of the 16 taps that start at index `corner` of `flat`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        taps = _Stencil(context, builder, signature, args)
        total = taps.vector_type(None)
        for k, row in enumerate(taps.rows):
            total = taps.multiply_add(
                taps.load_vector(row), taps.broadcast_scalar(taps.extract_lane(taps.y_weights, k)), total
            )
        total = builder.fmul(total, taps.x_weights)
        a, b, c, d = (taps.extract_lane(total, k) for k in range(4))
        return builder.fadd(builder.fadd(a, c), builder.fadd(b, d))

    return flat.dtype(flat, bases, numba.int64, numba.int64, flat.dtype, flat.dtype), emit_code


@_intrinsic
def _scatter_taps(
    _: Any, flat: Any, bases: Any, corner: Any, stride: Any, ty: Any, tx: Any, value: Any
) -> Any:
    """Add `value`, times each tap's weight, to the 16 taps that start at index `corner` of `flat`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        taps = _Stencil(context, builder, signature, args)
        row_values = builder.fmul(taps.x_weights, taps.broadcast_scalar(args[6]))
        for k, row in enumerate(taps.rows):
            weight = taps.broadcast_scalar(taps.extract_lane(taps.y_weights, k))
            builder.store(taps.multiply_add(row_values, weight, taps.load_vector(row)), row, align=4)
        return context.get_dummy_value()

    return numba.void(flat, bases, numba.int64, numba.int64, flat.dtype, flat.dtype, flat.dtype), emit_code


@_compile_kernel
def _compute_origins(count: int, side: int, template: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first tap and the fractional position of each pixel along one axis, before the shift."""
    numerators = np.arange(count) * side
    return (numerators // count - 1).astype(np.int32), (numerators % count / count).astype(template.dtype)


@_compile_kernel
def _locate_first_tap(first: int, fraction: float, shift: float, limit: float) -> tuple[Any, float]:
    """Return the first tap and the fractional position after `shift`."""
    position = fraction + shift
    cell = np.floor(position)
    # A NaN shift must give a NaN, never an out-of-bounds index.
    return first + np.int32(cell if abs(cell) < limit else limit), position - cell


@_compile_kernel
def _locate_row_taps(
    corners: np.ndarray, fractions: np.ndarray, shift: np.ndarray, i: int, rows: tuple, columns: tuple
) -> None:
    """Fill `corners` and `fractions` for the row `i`, in separate loops that Numba vectorises."""
    top, ty = rows[0][i], rows[1][i]
    limit = shift.dtype.type(2**30)
    for j in range(shift.shape[2]):
        corners[0, j], fractions[0, j] = _locate_first_tap(top, ty, shift[0, i, j], limit)
    for j in range(shift.shape[2]):
        corners[1, j], fractions[1, j] = _locate_first_tap(
            columns[0][j], columns[1][j], shift[1, i, j], limit
        )


@numba.njit(inline="always")
def _locate_wrapped_taps(taps: np.ndarray, top: int, left: int, height: int, width: int) -> None:
    """Fill `taps` with the flat indices of a stencil that crosses an edge, with only two divisions."""
    row, first_column = top % height, left % width
    for i in range(4):
        column = first_column
        for j in range(4):
            taps[4 * i + j] = row * width + column
            column = column + 1 if column + 1 < width else 0
        row = row + 1 if row + 1 < height else 0


def gather_pixels(pixels: np.ndarray, fine: np.ndarray, shift: np.ndarray, bases: np.ndarray) -> None:
    """Overwrite `pixels` with the spline's values."""
    gather_rows = partial(_gather_rows, pixels, fine, shift, bases)
    if pixels.size < _MIN_THREADED_PIXELS:
        gather_rows(0, len(pixels))
    else:
        run_on_two_threads(gather_rows, len(pixels))


@_compile_kernel
def _gather_rows(
    pixels: np.ndarray, fine: np.ndarray, shift: np.ndarray, bases: np.ndarray, start: int, stop: int
) -> None:
    """Overwrite the rows of `pixels` from `start` to `stop` with the spline's values."""
    height, width = fine.shape
    flat = fine.ravel()
    wrapped, taps = np.empty(16, fine.dtype), np.empty(16, np.uint64)
    rows = _compute_origins(pixels.shape[0], height, fine)
    columns = _compute_origins(pixels.shape[1], width, fine)
    corners = np.empty((2, pixels.shape[1]), np.int32)
    fractions = np.empty((2, pixels.shape[1]), fine.dtype)
    for i in range(start, stop):
        _locate_row_taps(corners, fractions, shift, i, rows, columns)
        for j in range(pixels.shape[1]):
            top, left, ty, tx = corners[0, j], corners[1, j], fractions[0, j], fractions[1, j]
            if 0 <= top <= height - 4 and 0 <= left <= width - 4:
                pixels[i, j] = _gather_taps(flat, bases, top * width + left, width, ty, tx)
                continue
            _locate_wrapped_taps(taps, top, left, height, width)
            for tap in range(16):
                wrapped[tap] = flat[taps[tap]]
            pixels[i, j] = _gather_taps(wrapped, bases, 0, 4, ty, tx)


@_compile_kernel
def scatter_pixels(fine: np.ndarray, pixels: np.ndarray, shift: np.ndarray, bases: np.ndarray) -> None:
    """Overwrite `fine` with the transpose of `gather_pixels` applied to `pixels`."""
    height, width = fine.shape
    flat = fine.ravel()
    wrapped, taps = np.empty(16, fine.dtype), np.empty(16, np.uint64)
    flat[:] = 0
    rows = _compute_origins(pixels.shape[0], height, fine)
    columns = _compute_origins(pixels.shape[1], width, fine)
    corners = np.empty((2, pixels.shape[1]), np.int32)
    fractions = np.empty((2, pixels.shape[1]), fine.dtype)
    for i in range(pixels.shape[0]):
        _locate_row_taps(corners, fractions, shift, i, rows, columns)
        # Adjacent stencils overlap, and a load that straddles a pending store stalls, so the stride is 4.
        for phase in range(4):
            for j in range(phase, pixels.shape[1], 4):
                top, left, ty, tx = corners[0, j], corners[1, j], fractions[0, j], fractions[1, j]
                if 0 <= top <= height - 4 and 0 <= left <= width - 4:
                    _scatter_taps(flat, bases, top * width + left, width, ty, tx, pixels[i, j])
                    continue
                wrapped[:] = 0
                _scatter_taps(wrapped, bases, 0, 4, ty, tx, pixels[i, j])
                _locate_wrapped_taps(taps, top, left, height, width)
                for tap in range(16):
                    flat[taps[tap]] += wrapped[tap]
