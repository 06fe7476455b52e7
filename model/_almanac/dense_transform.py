"""HEALPix synthesis and its adjoint in plain JAX, for accelerators, and the memory that they need."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._almanac.rings import evaluate_series
from skymuse.model._geometry import legendre
from skymuse.model._geometry.legendre import LegendreTables

# The allocator cannot use all free memory for arrays of several GB.
_USABLE_FRACTION = 0.85


def synthesize_dense(modes: Array, tables: LegendreTables, nside: int) -> Array:
    """Return maps (field, component, pixel) from float64 `modes` (field, component, side, side)."""
    return _evaluate_maps(legendre.sum_degrees(tables, _convert_to_columns(modes)), tables, nside)


def project_dense(maps: Array, tables: LegendreTables, nside: int) -> Array:
    """Apply the transpose of `synthesize_dense`."""
    field_count, component_count, _ = maps.shape
    size = legendre.get_padded_side(tables.side)
    series_shape = (2, size, 2 * field_count * component_count, component_count, size // 2)
    modes_shape = (field_count, component_count, tables.side, tables.side)
    series_type, modes_type = (
        jax.ShapeDtypeStruct(shape, maps.dtype) for shape in (series_shape, modes_shape)
    )
    (series,) = jax.linear_transpose(partial(_evaluate_maps, tables=tables, nside=nside), series_type)(maps)
    return jax.linear_transpose(_convert_to_columns, modes_type)(legendre.project_degrees(tables, series))[0]


def _convert_to_columns(modes: Array) -> Array:
    """Return a column for each map's real and imaginary part. The table is 0 for entries with l < m."""
    side = modes.shape[-1]
    squares = modes.reshape(-1, side, side)
    parts = jnp.stack([squares.mT, jnp.pad(squares[:, :-1], ((0, 0), (1, 0), (0, 0)))], axis=1)
    return legendre.convert_to_columns(
        parts * jnp.where(jnp.arange(side) > 0, 0.5**0.5, 1).reshape(1, 1, -1, 1)
    )


def _evaluate_maps(series: Array, tables: LegendreTables, nside: int) -> Array:
    """Return maps (field, component, pixel) from the `series` of `legendre.sum_degrees`."""
    maps = evaluate_series(legendre.combine_series(series, tables.spin), tables.side, nside)
    return maps.reshape(-1, series.shape[3], 12 * nside**2)


def estimate_workspace_bytes(map_count: int, side: int, nside: int) -> int:
    """Return the temporary memory of one transform of `map_count` real maps, without stored tables."""
    size = legendre.get_padded_side(side)
    per_map = max(160 * size**2, 64 * nside * (3 * size + 4 * nside))
    return map_count * per_map + legendre.estimate_block_bytes(side)


def check_workspace(map_count: int, side: int, nside: int, available_bytes: float) -> None:
    """Raise `MemoryError` if a transform needs more than `available_bytes`."""
    required_bytes = estimate_workspace_bytes(map_count, side, nside)
    if required_bytes > available_bytes:
        raise MemoryError(
            f"a transform of {map_count} maps at nside={nside} and lmax={side - 1} needs about "
            f"{required_bytes / 1e9:.1f} GB of GPU memory, and {max(available_bytes, 0) / 1e9:.1f} GB is "
            "available: lower nside, band_limit or the number of maps, or set JAX_PLATFORMS=cpu"
        )


def build_tables(
    spins: Sequence[int], side: int, nside: int, available_bytes: float
) -> dict[int, LegendreTables]:
    """Store as much of the Legendre tables as fits, on the default device.

    Parameters
    ----------
    spins
        The spin, 0 or 2, of each field that is transformed.
    side
        lmax + 1.
    available_bytes
        The memory for the tables and for one transform. Raises `MemoryError` if the latter exceeds it.

    Returns
    -------
    The tables by spin, for `synthesize_maps`. Pass them to compiled functions as arguments: a closure would
    copy them into the program.
    """
    map_count = max(count * (2 if spin else 1) for spin, count in Counter(spins).items())
    check_workspace(map_count, side, nside, available_bytes)
    budget = _USABLE_FRACTION * (available_bytes - estimate_workspace_bytes(map_count, side, nside))
    tables = {}
    # Spin 0 is first, since its recurrence costs as much as spin 2's and its table is half the size.
    for spin in sorted(set(spins)):
        sizes = legendre.compute_stage_bytes(side, spin)
        stage_count = int(np.searchsorted(np.cumsum(sizes), budget, side="right"))
        budget -= sum(sizes[:stage_count])
        with jax.enable_x64(True):
            tables[spin] = legendre.compute_tables(side, spin, stage_count)
    return tables


def get_free_bytes(device: Any) -> float:
    """Return the memory that JAX can still allocate on `device`, or infinity if it reports no limit."""
    statistics = device.memory_stats() or {}
    return statistics.get("bytes_limit", np.inf) - statistics.get("bytes_in_use", 0)
