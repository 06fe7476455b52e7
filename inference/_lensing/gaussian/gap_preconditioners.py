"""Approximate inverses of a stationary precision matrix, restricted to a map's gaps.

Each builds a plan of arrays from the variances of the box's modes, and applies that plan to a map that is
zero outside the gaps. For a polarised map the variances are matrices between its Stokes parameters.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import ndimage
from scipy.fft import irfft2

from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.mode_matrices import (
    invert_matrices,
    is_matrix,
    multiply_modes,
    scale_values,
)
from skymuse.model._geometry.stokes import StokesBasis

# Holes are in one block if this many dilations connect them.
_DILATION_COUNT = 2
# A block includes the padding within this many pixels of its holes.
_PADDING_OVERLAP = 4
# The blocks are stored as square tiles of this side.
_TILE_SIZE = 16
# Blocks cost more than they save beyond this many pixels in one, or this many entries per pixel of the box.
_MAX_BLOCK_SIZE, _MAX_ENTRIES_PER_PIXEL = 1024, 60
# The data constrain a wave near a kept pixel. So those with multipoles below each of these are tapered to
# zero towards the gap's edge, over `_TAPER_PHASE` radians of phase.
_SCALE_MULTIPOLES = (1800.0, 800.0)
_TAPER_PHASE = 6.0
# The variance at a multipole is the median over this many modes, which excludes those of stripes.
_RING_MODE_COUNT = 51


def filter_map(response: Array, pixels: Array) -> Array:
    """Return a periodic map with its `rfft2` multiplied by `response`."""
    return jnp.fft.irfft2(multiply_modes(response, jnp.fft.rfft2(pixels)), s=pixels.shape[-2:])


class BlockPlan(NamedTuple):
    """The arrays of a `BlockPreconditioner`.

    Attributes
    ----------
    strip_inverses
        For the padding's rows and for its columns, a matrix across the strip for each wavenumber along it.
    pixel_indices
        The flat indices of the blocks' pixels, of shape (groups, tile size). A block spans all Stokes
        parameters, and is padded to whole groups with out-of-bounds indices.
    tiles, tile_rows, tile_columns
        The blocks' inverses as one block-sparse matrix: tiles of shape (tiles, tile size, tile size), and the
        group that each writes to and reads from.
    """

    strip_inverses: list[Array]
    pixel_indices: Array
    tiles: Array
    tile_rows: Array
    tile_columns: Array


class BlockPreconditioner:
    """The exact inverse on each cluster of holes, and on each strip of padding by an FFT along it.

    Parameters
    ----------
    box
        The padded grid.
    plane_count
        The number of Stokes parameters, or of bands, that are filled jointly.
    keep
        True for the observed pixels, with the shape of the map.

    Attributes
    ----------
    has_small_blocks : bool
        Whether the blocks are small enough for this to be faster than a `MultiscalePreconditioner`.
    """

    def __init__(self, box: FlatSky, plane_count: int, keep: np.ndarray) -> None:
        self._box = box
        self._plane_count = plane_count
        self._map_shape = keep.shape
        clusters = _find_hole_clusters(box, keep)
        sizes = _TILE_SIZE * np.ceil([each.size / _TILE_SIZE for each in clusters]).astype(int)
        self._pixel_indices = [
            np.array(
                [
                    np.pad(cluster, (0, size - cluster.size), constant_values=box.size)
                    for cluster, block_size in zip(clusters, sizes, strict=True)
                    if block_size == size
                ]
            )
            for size in np.unique(sizes)
        ]
        padded_rows, padded_columns = np.subtract(box.shape, keep.shape)
        entry_count = sizes @ sizes + box.shape[1] * padded_rows**2 + box.shape[0] * padded_columns**2
        max_entry_count = max(_MAX_ENTRIES_PER_PIXEL * box.size, _MAX_BLOCK_SIZE**2)
        is_small = np.all(sizes <= _MAX_BLOCK_SIZE)
        self.has_small_blocks = bool(is_small and entry_count * self._plane_count <= max_entry_count)

    def build_plan(self, variance: np.ndarray) -> BlockPlan:
        """Invert the blocks of the precision matrix whose modes have this `variance`."""
        rows, columns = self._box.shape
        count, pixel_count = self._plane_count, self._box.size
        kernel = irfft2(invert_matrices(variance), self._box.shape).reshape(count, count, rows, columns)
        tile_shape = (_TILE_SIZE, _TILE_SIZE)
        groups, tiles, tile_groups = (
            [np.empty((0, _TILE_SIZE))],
            [np.empty((0, *tile_shape))],
            [np.empty((0, 2))],
        )
        for indices in self._pixel_indices:
            stokes = np.repeat(np.arange(count), indices.shape[1])[:, None]
            indices = np.tile(indices, count)
            y, x = np.divmod(indices[..., None], columns)
            is_pixel = (indices < pixel_count)[..., None]
            blocks = kernel[stokes, stokes.T, (y - y.mT) % rows, (x - x.mT) % columns]
            blocks = np.where(is_pixel & is_pixel.mT, blocks, np.eye(indices.shape[1]))
            side = indices.shape[1] // _TILE_SIZE
            inverses = np.linalg.inv(blocks).reshape(-1, side, _TILE_SIZE, side, _TILE_SIZE)
            tiles.append(inverses.swapaxes(2, 3).reshape(-1, *tile_shape))
            block, row, column = np.indices((len(indices), side, side)).reshape(3, -1)
            tile_groups.append(sum(map(len, groups)) + np.column_stack([row, column]) + side * block[:, None])
            flat_indices = np.where(
                indices < pixel_count, indices + stokes.T * pixel_count, count * pixel_count
            )
            groups.append(flat_indices.reshape(-1, _TILE_SIZE))
        strip_inverses = []
        for oriented_kernel, side in zip((kernel, kernel.mT), self._map_shape, strict=True):
            stokes, offsets = np.indices((count, oriented_kernel.shape[-2] - side)).reshape(2, -1, 1)
            by_wavenumber = np.moveaxis(np.fft.rfft(oriented_kernel), -1, 0)
            strip_inverses.append(np.linalg.inv(by_wavenumber[:, stokes, stokes.T, offsets - offsets.T]))
        return BlockPlan(
            [jnp.asarray(inverses, complex) for inverses in strip_inverses],
            jnp.asarray(_concatenate_padded(groups, count * pixel_count), jnp.int32),
            jnp.asarray(_concatenate_padded(tiles, 0), float),
            *(jnp.asarray(column, jnp.int32) for column in _concatenate_padded(tile_groups, 0).T),
        )

    def apply(self, plan: BlockPlan, residual: Array) -> Array:
        """Return the sum of each block's inverse applied to `residual`, a map on the box."""

        def solve_strip(inverses: Array, strip: Array) -> Array:
            length = strip.shape[-1]
            modes = jnp.sum(inverses * jnp.fft.rfft(strip.reshape(-1, length)).T[:, None], axis=-1)
            return jnp.fft.irfft(modes.T, length).reshape(strip.shape)

        rows, columns = self._map_shape
        planes = residual.reshape(-1, *self._box.shape)
        total = jnp.zeros_like(planes)
        if self._map_shape != self._box.shape:
            row_strip = solve_strip(plan.strip_inverses[0], planes[:, rows:])
            column_strip = solve_strip(plan.strip_inverses[1], planes[:, :, columns:].mT).mT
            total = jnp.pad(row_strip, ((0, 0), (rows, 0), (0, 0)))
            total += jnp.pad(column_strip, ((0, 0), (0, 0), (columns, 0)))
        values = residual.ravel().at[plan.pixel_indices].get(mode="fill", fill_value=0)
        products = jnp.sum(plan.tiles * values[plan.tile_columns][:, None], axis=-1)
        sums = jnp.zeros_like(values).at[plan.tile_rows].add(products)
        return total.ravel().at[plan.pixel_indices].add(sums, mode="drop").reshape(residual.shape)


def _concatenate_padded(arrays: list[np.ndarray], fill_value: int) -> np.ndarray:
    """Concatenate `arrays` and pad to a power of two, so that similar masks share a compiled program."""
    rows = np.concatenate(arrays)
    padding = 2 ** max(len(rows) - 1, 0).bit_length() - len(rows)
    return np.pad(rows, [(0, padding)] + [(0, 0)] * (rows.ndim - 1), constant_values=fill_value)


def _find_hole_clusters(box: FlatSky, keep: np.ndarray) -> list[np.ndarray]:
    """Return the flat indices on `box` of each cluster of holes, with the padding that adjoins it."""
    # Centred in the box, the map has padding next to all four of its edges.
    margins = [
        ((box_side - side) // 2, (box_side - side + 1) // 2)
        for box_side, side in zip(box.shape, keep.shape, strict=True)
    ]
    is_hole = np.pad(~keep, margins)
    is_padding = np.pad(np.zeros_like(keep), margins, constant_values=True)
    labels = ndimage.label(ndimage.binary_dilation(is_hole, iterations=_DILATION_COUNT))[0] * is_hole
    distance, nearest = ndimage.distance_transform_edt(~is_hole, return_indices=True)
    labels = labels[tuple(nearest)] * (is_hole | (is_padding & (distance <= _PADDING_OVERLAP)))
    labels = np.roll(labels, [-before for before, _ in margins], (0, 1)).ravel()
    return [indices for (indices,) in ndimage.value_indices(labels, ignore_value=0).values()]


class MultiscalePlan(NamedTuple):
    """The arrays of a `MultiscalePreconditioner`: for each scale, a window and a part of the variance."""

    windows: Array
    variances: Array


class MultiscalePreconditioner:
    """The covariance split by scale, with longer waves windowed further from the edges of the gaps.

    It suits gaps of any shape. `keep` is True for the observed pixels, and has the shape of the box.
    """

    def __init__(self, basis: StokesBasis, keep: np.ndarray) -> None:
        self._basis = basis
        box = basis.grid
        row_margin, column_margin = (
            min(side, int(_TAPER_PHASE / min(_SCALE_MULTIPOLES) / pixel) + 1)
            for side, pixel in zip(box.shape, box.pixel, strict=True)
        )
        wrapped = np.pad(~keep, [(row_margin, row_margin), (column_margin, column_margin)], mode="wrap")
        distance = ndimage.distance_transform_edt(wrapped, sampling=box.pixel)
        distance = distance[row_margin:-row_margin, column_margin:-column_margin]
        tapers = (
            np.sin(np.pi / 2 * np.minimum(distance * ell / _TAPER_PHASE, 1)) ** 2 for ell in _SCALE_MULTIPOLES
        )
        self._windows = jnp.asarray(np.stack([~keep, *tapers]), float)

    def build_plan(self, variance: np.ndarray) -> MultiscalePlan:
        """Split `variance`, that of the box's modes, into non-negative parts by scale."""
        basis = self._basis
        rings = [
            np.argsort(np.abs(basis.grid.ell - ell), axis=None)[:_RING_MODE_COUNT]
            for ell in _SCALE_MULTIPOLES
        ]
        if is_matrix(variance) and not basis.is_polarised:
            return MultiscalePlan(self._windows, jnp.asarray(_split_band_covariance(variance, rings), float))

        def split_variance(field: str) -> np.ndarray:
            total = basis.extract_variance(variance, 2 * field)
            saturated = [1 / (1 / total + 1 / np.median(total.flat[ring])) for ring in rings]
            return np.diff(np.maximum.accumulate([np.zeros_like(total), *saturated, total]), axis=0)

        parts = np.array(
            [basis.build_diagonal(part) for part in np.moveaxis(basis.stack_fields(split_variance), -3, 0)]
        )
        return MultiscalePlan(self._windows, jnp.asarray(parts, float))

    def apply(self, plan: MultiscalePlan, residual: Array) -> Array:
        """Return the sum of each scale's windowed covariance applied to `residual`, a map on the box."""
        terms = (
            scale_values(window, filter_map(variance, scale_values(window, residual)))
            for window, variance in zip(plan.windows, plan.variances, strict=True)
        )
        return sum(terms, jnp.zeros_like(residual))


def _split_band_covariance(covariance: np.ndarray, rings: list[np.ndarray]) -> np.ndarray:
    """Return parts of a covariance between bands, which saturate at its mean over each of `rings`."""
    precision = invert_matrices(covariance)
    partial_sums = [covariance]
    # Each ring adds to the precision, so that the differences are positive semi-definite.
    for ring in rings[::-1]:
        level = np.mean(covariance.reshape(*covariance.shape[:2], -1)[..., ring], axis=-1)
        precision = precision + np.linalg.inv(level)[:, :, None, None]
        partial_sums.insert(0, invert_matrices(precision))
    return np.diff(partial_sums, axis=0, prepend=0)
