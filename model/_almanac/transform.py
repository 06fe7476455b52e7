"""Synthesis onto HEALPix pixels as a linear JAX primitive: ducc0 on a CPU, and matrix products elsewhere."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive

from skymuse.model._almanac import kernels
from skymuse.model._almanac.dense_transform import (
    check_workspace,
    get_free_bytes,
    project_dense,
    synthesize_dense,
)
from skymuse.model._core.primitives import Shape, call_cpu_kernel, define_primitive
from skymuse.model._core.threads import resolve_thread_count
from skymuse.model._geometry.healpix_rings import ALL_CORES, RingIndices, project_onto_alm, synthesize_alm
from skymuse.model._geometry.legendre import LegendreTables


def synthesize_maps(
    modes: Array,
    nside: int,
    thread_count: int = ALL_CORES,
    tables: LegendreTables | None = None,
    rings: RingIndices = None,
) -> Array:
    """Synthesise a RING-ordered map from one square of modes (spin 0), or Q and U from two (E and B).

    Parameters
    ----------
    modes
        Of shape (..., 1 or 2, lmax + 1, lmax + 1). Leading axes, and those of `jax.vmap`, share one pass
        over the tables.
    nside
        HEALPix resolution of the maps.
    thread_count
        Number of threads that ducc0 uses. 0 means one for each core.
    tables
        From `build_tables`, on any device. Without them a CPU calls ducc0, and an accelerator computes
        the tables in blocks on each call.
    rings
        The indices of the rings whose pixels are used. ducc0 skips the others, and sets their pixels to 0.

    Returns
    -------
    Array
        Maps of shape (..., 1 or 2, 12 nside^2), with the unit and dtype of `modes`.

    Raises
    ------
    ValueError
        If `modes` has another shape, or `tables` has another lmax or spin.
    """
    if modes.ndim < 3 or modes.shape[-3] not in (1, 2) or modes.shape[-2] != modes.shape[-1]:
        raise ValueError(f"modes must have shape (..., 1 or 2, lmax + 1, lmax + 1), not {modes.shape}")
    side = modes.shape[-1]
    spin = _get_spin(modes.shape[-3])
    if tables is not None and (tables.side, tables.spin) != (side, spin):
        raise ValueError(
            f"tables have lmax={tables.side - 1} and spin={tables.spin}, "
            f"but modes have lmax={side - 1} and spin={spin}"
        )
    leaves, structure = jax.tree.flatten(tables)
    return _transform_p.bind(
        modes,
        *leaves,
        structure=structure,
        nside=nside,
        side=side,
        thread_count=thread_count,
        rings=rings,
        transpose=False,
    )


def synthesize_fields(
    fields: Sequence[Array],
    nside: int,
    thread_count: int,
    tables: Mapping[int, LegendreTables],
    rings: Sequence[RingIndices] | None = None,
) -> list[Array]:
    """Apply `synthesize_maps` to several fields, with one pass over the tables of each spin.

    Parameters
    ----------
    fields
        Modes of each field, of shape (1 or 2, lmax + 1, lmax + 1).
    nside
        HEALPix resolution of the maps.
    thread_count
        Number of threads that ducc0 uses. 0 means one for each core.
    tables
        From `build_tables`, keyed by spin. It may be empty.
    rings
        For each field, the indices of the rings whose pixels are used. The others may be set to 0.

    Returns
    -------
    list of Array
        Maps of each field, of shape (1 or 2, 12 nside^2).
    """
    if not tables and jax.default_backend() == "cpu":
        # ducc0 gains nothing from a batch, and stacking would copy every map.
        return [
            synthesize_maps(modes, nside, thread_count, rings=rings[index] if rings else None)
            for index, modes in enumerate(fields)
        ]
    maps: dict[int, Array] = {}
    for component_count in sorted({len(modes) for modes in fields}):
        indices = [index for index, modes in enumerate(fields) if len(modes) == component_count]
        batch = jnp.stack([fields[index] for index in indices])
        spin_tables = tables.get(_get_spin(component_count))
        maps.update(zip(indices, synthesize_maps(batch, nside, thread_count, spin_tables), strict=True))
    return [maps[index] for index in range(len(fields))]


def _get_spin(component_count: int) -> int:
    """Return 0 for a field of one component, and 2 for a field of two."""
    return 2 * (component_count - 1)


class _Packing(NamedTuple):
    """Indices and weights that convert flattened squares to interleaved a_lm in healpy's order, and back."""

    synthesis_index: np.ndarray
    synthesis_weight: np.ndarray
    adjoint_index: np.ndarray
    adjoint_weight: np.ndarray


@cache
def _build_packing(side: int, dtype: np.dtype) -> _Packing:
    """Return the packing of squares of `side` = lmax + 1, with weights in `dtype`."""
    m, ell = np.triu_indices(side)
    index = np.stack([ell * side + m, np.maximum(m - 1, 0) * side + ell], axis=1).ravel()
    weight = np.where(m[:, None] > 0, 0.5**0.5, [1.0, 0.0]).ravel()
    nonzero_indices = np.flatnonzero(weight)
    adjoint_index = np.empty(side**2, np.uint32)
    adjoint_index[index[nonzero_indices]] = nonzero_indices
    # The adjoint weight of m > 0 is doubled, because the map also contains its conjugate at -m.
    adjoint_weight = (1 / weight[adjoint_index]).astype(dtype)
    return _Packing(index.astype(np.uint32), weight.astype(dtype), adjoint_index, adjoint_weight)


def _get_output_shape(
    shape: Shape, *_table_shapes: Shape, nside: int, side: int, transpose: bool, **_: Any
) -> Shape:
    """Return the shape of the maps, or with `transpose` of the modes, for an operand of `shape`."""
    return (*shape[:-1], side, side) if transpose else (*shape[:-2], 12 * nside**2)


def _transform_dense(
    values: Array, *leaves: Array, structure: Any, nside: int, side: int, transpose: bool, **_: Any
) -> Array:
    """Apply the transform by matrix products in float64. `leaves` and `structure` form the tables."""
    field_shape = values.shape[-2 if transpose else -3 :]
    fields = values.reshape(-1, *field_shape)
    tables = jax.tree.unflatten(structure, leaves)
    if tables is None:
        check_workspace(prod(fields.shape[:2]), side, nside, max(map(get_free_bytes, jax.local_devices())))
        tables = LegendreTables(side, _get_spin(field_shape[0]))
    with jax.enable_x64(True):
        result = (project_dense if transpose else synthesize_dense)(fields.astype(jnp.float64), tables, nside)
        shape = _get_output_shape(values.shape, nside=nside, side=side, transpose=transpose)
        return result.astype(values.dtype).reshape(shape)


def _run_ducc(
    output: np.ndarray,
    values: np.ndarray,
    *,
    transpose: bool,
    packing: _Packing,
    thread_count: int,
    **options: Any,
) -> None:
    """Overwrite `output` with the synthesis of `values`, or with its transpose."""
    maps, modes = (values, output) if transpose else (output, values)
    *batch_shape, component_count, _ = maps.shape
    spin = _get_spin(component_count)
    options["thread_count"] = resolve_thread_count(thread_count)
    complex_dtype = np.promote_types(values.dtype, np.complex64)
    if not transpose and options["rings"] is not None:
        maps.fill(0)
    for index in np.ndindex(*batch_shape):
        flat_modes = modes[index].reshape(component_count, -1)
        if transpose:
            alm = project_onto_alm(maps[index], spin=spin, **options)
            kernels.gather_columns(
                flat_modes, alm.view(values.dtype), packing.adjoint_index, packing.adjoint_weight
            )
        else:
            alm = np.empty((component_count, packing.synthesis_index.size), values.dtype)
            kernels.gather_columns(alm, flat_modes, packing.synthesis_index, packing.synthesis_weight)
            synthesize_alm(alm.view(complex_dtype), map=maps[index], spin=spin, **options)


def _transform_on_cpu(
    values: Array, *leaves: Array, structure: Any, nside: int, side: int, transpose: bool, **options: Any
) -> Array:
    """Apply the transform with ducc0, or by matrix products if tables are given."""
    if jax.tree.unflatten(structure, leaves) is not None:
        return _transform_dense(
            values, *leaves, structure=structure, nside=nside, side=side, transpose=transpose
        )
    kernel = partial(
        _run_ducc,
        transpose=transpose,
        packing=_build_packing(side, values.dtype),
        nside=nside,
        lmax=side - 1,
        **options,
    )
    output_shape = _get_output_shape(values.shape, nside=nside, side=side, transpose=transpose)
    return call_cpu_kernel(kernel, output_shape, values)


def _apply_transpose(cotangent: Array, _: Any, *leaves: Array, transpose: bool, **parameters: Any) -> Array:
    """Apply the opposite direction of the transform to `cotangent`."""
    return _transform_p.bind(cotangent, *leaves, transpose=not transpose, **parameters)


def _apply_batched(operands: Any, axes: Any, **parameters: Any) -> tuple[Array, int]:
    """Apply the transform with the batch axis of `jax.vmap` as a leading axis."""
    if any(axis is not None for axis in axes[1:]):
        raise ValueError("tables cannot be mapped over: pass in_axes=None for them")
    return _transform_p.bind(jnp.moveaxis(operands[0], axes[0], 0), *operands[1:], **parameters), 0


# The operands are the values and the leaves of the tables, whose tree structure is a parameter.
_transform_p: Primitive = define_primitive(
    "healpix_transform",
    get_output_shape=_get_output_shape,
    compute_with_xla=_transform_dense,
    compute_on_cpu=_transform_on_cpu,
    batch_rule=_apply_batched,
    transpose_rules={0: _apply_transpose},
    parameter_names=("structure", "nside", "side", "thread_count", "rings", "transpose"),
)
