"""The sum over multipoles of a spherical harmonic synthesis, as batched matrix products in float64.

A harmonic of degree l and order m is a Fourier series in colatitude with wavenumbers k <= l. Its
coefficients are products of two Wigner d-functions at pi / 2: d[l, k, m] d[l, k, spin]. Their table has
lmax^3 / 3 entries and does not depend on the pixels. For spin 0 the entries with odd l + k vanish.

Degrees are split into stages, each with the orders and wavenumbers up to its last degree. A stage is either
stored, or computed in blocks of `_BLOCK_SIZE` degrees on each call. The axes are:

- table: (parity of l, m, l // 2, (parity of k, k // 2)), without the parity of k for spin 0;
- columns: (parity of l, m, column, l // 2);
- series: (parity of l, m, column, parity of k, k // 2), with one parity of k for spin 0.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_BLOCK_SIZE = 32
# More stages store fewer zeros, but write more partial sums and take longer to compile.
_MAX_STAGE_COUNT = 8
_MIN_STAGE_SIZE = 64
# Mantissas grow by less than 2 lmax with each degree, so they stay far below 2^1023.
_RESCALE_BITS = 256


class _Recurrence(NamedTuple):
    """(-1)^(l + m) d[l, k, m] at two consecutive degrees, as mantissas with a shared binary exponent.

    The axes are (m, parity of k, k // 2). Until l reaches max(m, k), an entry holds its initial value.
    """

    previous: Array
    current: Array
    exponent: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LegendreTables:
    """The stored stages for one `spin` and `side` = lmax + 1, and the recurrence's state after them."""

    side: int = field(metadata={"static": True})
    spin: int = field(metadata={"static": True})
    stages: tuple[Array, ...] = ()
    state: _Recurrence | None = None


def get_padded_side(side: int) -> int:
    """Round `side` up to a multiple of the block size."""
    return _BLOCK_SIZE * math.ceil(side / _BLOCK_SIZE)


def compute_stage_bytes(side: int, spin: int) -> list[int]:
    """Return the size in bytes of each stage's table."""
    return [8 * math.prod(_get_table_shape(start, stop, spin)) for start, stop in _list_stages(side)]


def estimate_block_bytes(side: int) -> int:
    """Return the temporary memory of a stage that is not stored: two blocks and two states."""
    return 8 * (2 * _BLOCK_SIZE + 6) * get_padded_side(side) ** 2


@partial(jax.jit, static_argnums=(0, 1, 2))
def compute_tables(side: int, spin: int, stage_count: int) -> LegendreTables:
    """Compute the first `stage_count` stages. It must be called under `jax.enable_x64`."""
    bounds = _list_stages(side)
    stages = []
    state = None
    for start, stop in bounds[:stage_count]:
        table = jnp.zeros(_get_table_shape(start, stop, spin))
        table, state = _reduce_blocks(
            partial(lax.dynamic_update_slice_in_dim, axis=2), table, state, start, stop, spin
        )
        stages.append(table)
    return LegendreTables(side, spin, tuple(stages), state if stage_count < len(bounds) else None)


def sum_degrees(tables: LegendreTables, columns: Array) -> Array:
    """Return the series in colatitude of `columns`, whose m and l run to `get_padded_side(tables.side)`."""
    _, size, column_count, _ = columns.shape
    state = tables.state
    terms = []
    for index, (start, stop) in enumerate(_list_stages(tables.side)):
        stage_columns = columns[:, :stop, :, start // 2 : stop // 2]
        if index < len(tables.stages):
            series = stage_columns @ tables.stages[index]
        else:
            series = jnp.zeros((2, stop, column_count, _get_table_shape(start, stop, tables.spin)[-1]))
            series, state = _reduce_blocks(
                partial(_add_block, stage_columns), series, state, start, stop, tables.spin
            )
        series = series.reshape(2, stop, column_count, -1, stop // 2)
        terms.append(jnp.pad(series, ((0, 0), (0, size - stop), (0, 0), (0, 0), (0, (size - stop) // 2))))
    return sum(terms[1:], terms[0])


def project_degrees(tables: LegendreTables, series: Array) -> Array:
    """Apply the transpose of `sum_degrees`."""
    _, size, column_count, _, _ = series.shape
    state = tables.state
    parts = []
    for index, (start, stop) in enumerate(_list_stages(tables.side)):
        stage_series = series[:, :stop, :, :, : stop // 2].reshape(2, stop, column_count, -1)
        if index < len(tables.stages):
            columns = _project_table(stage_series, tables.stages[index])
        else:
            columns = jnp.zeros((2, stop, column_count, (stop - start) // 2))
            columns, state = _reduce_blocks(
                partial(_project_block, stage_series), columns, state, start, stop, tables.spin
            )
        parts.append(jnp.pad(columns, ((0, 0), (0, size - stop), (0, 0), (0, 0))))
    return jnp.concatenate(parts, axis=-1)


def convert_to_columns(parts: Array) -> Array:
    """Return a column for each map's real and imaginary part, from `parts` with axes (..., 2, m, l)."""
    side = parts.shape[-1]
    size = get_padded_side(side)
    padded = jnp.pad(parts.reshape(-1, side, side), ((0, 0), (0, size - side), (0, size - side)))
    return padded.reshape(-1, size, size // 2, 2).transpose(3, 1, 0, 2)


def combine_series(series: Array, spin: int) -> Array:
    """Return each map's series from that of `sum_degrees`, with axes (parity of k, m, map, part, k // 2).

    An entry multiplies exp(i m phi), and cos(k theta) for even m or sin(k theta) for odd m.
    """
    _, size, _, component_count, half_size = series.shape
    series = series.reshape(2, size, -1, component_count, 2, component_count, half_size)
    if spin:
        # Terms with even l + k map E to Q and B to U. The others map i B to Q and -i E to U.
        even, odd = (
            jnp.stack([series[(parity + shift) % 2, ..., parity, :] for parity in range(2)])
            for shift in (0, 1)
        )
        series = even + jnp.flip(odd, (3, 4)) * np.array([[1.0, -1.0], [-1.0, 1.0]]).reshape(1, 1, 1, 2, 2, 1)
    sign = 1 - 2 * ((jnp.arange(size)[None, :, None, None, None] + 1) // 2 % 2)
    # The term of each k > 0 is doubled to include -k.
    wavenumber = jnp.arange(2)[:, None, None, None, None] + 2 * jnp.arange(half_size).reshape(1, 1, 1, 1, -1)
    return series.reshape(2, size, -1, 2, half_size) * sign * jnp.where(wavenumber > 0, 2, 1)


def _project_table(series: Array, table: Array) -> Array:
    """Contract `series` with `table` over the wavenumber."""
    return jnp.einsum("pmck,pmlk->pmcl", series, table)


def _add_block(columns: Array, series: Array, block: Array, offset: Array) -> Array:
    """Add to `series` the product of `block` and the `columns` at `offset` along l // 2."""
    return series + lax.dynamic_slice_in_dim(columns, offset, _BLOCK_SIZE // 2, axis=3) @ block


def _project_block(series: Array, columns: Array, block: Array, offset: Array) -> Array:
    """Write the projection of `series` onto `block` into `columns`, at `offset` along l // 2."""
    return lax.dynamic_update_slice_in_dim(columns, _project_table(series, block), offset, axis=3)


def _list_stages(side: int) -> list[tuple[int, int]]:
    """Return each stage's range of degrees. The exponent 2 / 3 minimises the number of stored zeros."""
    size = get_padded_side(side)
    fractions = np.linspace(0, 1, min(math.ceil(size / _MIN_STAGE_SIZE), _MAX_STAGE_COUNT) + 1)
    return list(pairwise(get_padded_side(round(size * fraction ** (2 / 3))) for fraction in fractions))


def _get_table_shape(start: int, stop: int, spin: int) -> tuple[int, ...]:
    """Return the shape of the table of the degrees from `start` to `stop`."""
    return 2, stop, (stop - start) // 2, stop if spin else stop // 2


def _reduce_blocks(
    update: Callable[[Array, Array, Array], Array],
    result: Array,
    state: _Recurrence | None,
    start: int,
    stop: int,
    spin: int,
) -> tuple[Array, _Recurrence]:
    """Apply `update(result, block, offset)` to each block of a stage's table, at `offset` along l // 2."""
    initial = _initialize_recurrence(stop)
    if state is not None:
        initial = jax.tree.map(partial(lax.dynamic_update_slice, start_indices=(0, 0, 0)), initial, state)

    def process_block(
        carry: tuple[Array, _Recurrence], degrees: Array
    ) -> tuple[tuple[Array, _Recurrence], None]:
        result, state = carry
        coefficients = _compute_coefficients(degrees, jnp.arange(stop))
        state, values = lax.scan(_advance_pair, state, (degrees, *coefficients))
        rows = []
        for parity, value in enumerate(values):
            value = value.reshape(-1, stop, stop) if spin else value[:, :, parity]
            norm = jnp.sqrt((2 * degrees[:, parity, None, None] + 1) / (4 * jnp.pi))
            rows.append((value * (norm * value[:, spin, None])).swapaxes(0, 1))
        return (update(result, jnp.stack(rows), (degrees[0, 0] - start) // 2), state), None

    return lax.scan(
        process_block, (result, initial), jnp.arange(start, stop).reshape(-1, _BLOCK_SIZE // 2, 2)
    )[0]


def _compute_coefficients(degrees: Array, orders: Array) -> tuple[Array, Array]:
    """Return alpha and beta of following = alpha[m] alpha[k] current - beta[m] beta[k] previous."""
    ell = degrees[:, :, None].astype(float)
    orders = orders[None, None, :]
    denominator = jnp.maximum(ell * ((ell + 1) ** 2 - orders**2), 1)
    alpha = orders * jnp.sqrt((2 * ell + 1) / denominator)
    return alpha, jnp.sqrt((ell + 1) * jnp.maximum(ell**2 - orders**2, 0) / denominator)


def _split_parities(values: Array) -> Array:
    """Reshape a vector by wavenumber k to (1, parity of k, k // 2)."""
    return values.reshape(1, -1, 2).mT


def _advance_pair(state: _Recurrence, inputs: tuple[Array, ...]) -> tuple[_Recurrence, list[Array]]:
    """Return the state after an even and an odd degree, and the values at both."""
    previous, current, exponent = state
    values = []
    orders = jnp.arange(len(current))
    first_degree = jnp.maximum(orders[:, None, None], _split_parities(orders))
    # The scale is exactly 2^exponent, or 0 where that underflows.
    scale = lax.bitcast_convert_type(jnp.maximum(exponent + 1023, 0).astype(jnp.int64) << 52, jnp.float64)
    for degree, alpha, beta in zip(*inputs, strict=True):
        has_started = degree >= first_degree
        values.append(jnp.where(has_started, current * scale, 0))
        following = alpha[:, None, None] * _split_parities(alpha) * current
        following -= beta[:, None, None] * _split_parities(beta) * previous
        previous, current = current, jnp.where(has_started, following, current)
    is_large = jnp.abs(current) > 2.0**_RESCALE_BITS
    factor = jnp.where(is_large, 2.0**-_RESCALE_BITS, 1)
    exponent = jnp.where(is_large, exponent + _RESCALE_BITS, exponent)
    return _Recurrence(previous * factor, current * factor, exponent), values


def _initialize_recurrence(size: int) -> _Recurrence:
    """Return the initial values sqrt(binomial(2 l, l + n)) / 2^l, for l = max(m, k) and n = min(m, k)."""
    order = jnp.arange(size)[:, None, None]
    wavenumber = _split_parities(jnp.arange(size))
    degree = jnp.maximum(order, wavenumber)
    total = order + wavenumber
    difference = abs(order - wavenumber)
    mantissas, exponents = map(jnp.asarray, _compute_factorial_roots(2 * size))
    value = mantissas[2 * degree] / (mantissas[total] * mantissas[difference])
    exponent = exponents[2 * degree] - exponents[total] - exponents[difference] - degree
    return _Recurrence(value, value, exponent.astype(jnp.int32))


@cache
def _compute_factorial_roots(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return mantissas and binary exponents of sqrt(n!) for n < `count`. Logarithms lose four digits."""
    mantissas, exponents = np.ones(count), np.zeros(count, np.int32)
    for n in range(1, count):
        mantissas[n], shift = math.frexp(mantissas[n - 1] * math.sqrt(n))
        exponents[n] = exponents[n - 1] + shift
    return mantissas, exponents
