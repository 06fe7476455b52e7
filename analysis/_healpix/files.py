"""Reading of HEALPix maps and masks, in blocks, so that no map is copied."""

from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import healpy
import numpy as np
from astropy.io import fits

from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._io.fits_files import open_fits
from skymuse.analysis._settings.ilc import MAX_NSIDE
from skymuse.model._core.blank_values import UNSEEN_BELOW, is_missing
from skymuse.model._healpix_checks import check_mask
from skymuse.model._observation.masks import threshold_mask

BLOCK_PIXEL_COUNT = 2**23


class ColumnTerm(NamedTuple):
    """One term of a sum of maps: the column `name` of the file `header`, times `factor`."""

    header: HealpixHeader
    name: str
    factor: float


def read_weighted_sum(headers: Sequence[HealpixHeader], factors: Sequence[float]) -> np.ndarray:
    """Return the sum of maps times `factors`, as float32 in RING order, with NaN where any is missing."""
    terms = [
        ColumnTerm(each, each.scalar_name, factor) for each, factor in zip(headers, factors, strict=True)
    ]
    return read_column_sums([terms])


def read_column_sums(planes: Sequence[Sequence[ColumnTerm]]) -> np.ndarray:
    """Return the sum of each plane's terms, as `read_weighted_sum` does. One plane has no leading axis."""
    totals = np.zeros((len(planes), 12 * planes[0][0].header.nside ** 2), np.float32)
    for total, terms in zip(totals, planes, strict=True):
        for header, name, factor in terms:
            for pixels, values in _read_blocks(header, name):
                total[pixels] += np.float32(factor) * values
    return totals[0] if len(planes) == 1 else totals


def read_mask_product(headers: Sequence[HealpixHeader], target: HealpixHeader) -> np.ndarray:
    """Return True for the RING pixels of `target` that `read_mask` keeps for all of `headers`."""
    return reduce(np.logical_and, (read_mask(header, target=target) for header in headers))


def read_columns(header: HealpixHeader, names: Sequence[str]) -> np.ndarray:
    """Return columns as float64 in RING order, with shape (columns, pixels) and NaN for missing values."""
    rows = np.full((len(names), 12 * header.nside**2), np.nan)
    for row, name in zip(rows, names, strict=True):
        for pixels, values in _read_blocks(header, name, float):
            row[pixels] = values
    return rows


def read_mask(
    header: HealpixHeader, column: str | None = None, target: HealpixHeader | None = None
) -> np.ndarray:
    """Return True for the RING pixels of `target` that lie entirely in the mask's kept pixels."""
    column = column or next(iter(header.columns))
    target = target or header
    keep = np.zeros(12 * header.nside**2, bool)
    for pixels, values in _read_blocks(header, column):
        keep[pixels] = threshold_mask(values, f"the mask {header.path}")
    if column.startswith("TEMPERATURE") and "N_OBS" in header.locations and not keep.any():
        # WMAP's earlier masks are in N_OBS, beside a TEMPERATURE of zeros.
        return read_mask(header, "N_OBS", target)
    check_mask(keep, f"the mask {header.path}", header.frame or target.frame)
    if None not in (header.frame, target.frame) and header.frame != target.frame:
        # Oversampling keeps holes from falling between the centres of the rotated pixels.
        fine_nside = min(2 * max(header.nside, target.nside), max(MAX_NSIDE // 2, target.nside))
        keep = _resample_map(keep, fine_nside, [target.frame, header.frame])
    if keep.size <= 12 * target.nside**2:
        return keep if keep.size == 12 * target.nside**2 else _resample_map(keep, target.nside)
    coarse = np.ones(12 * target.nside**2, bool)
    dropped = np.flatnonzero(~keep)
    for block in np.array_split(dropped, dropped.size // BLOCK_PIXEL_COUNT + 1):
        coarse[healpy.vec2pix(target.nside, *healpy.pix2vec(healpy.npix2nside(keep.size), block))] = False
    return coarse


def read_mask_weights(header: HealpixHeader, column: str, target: HealpixHeader) -> np.ndarray | None:
    """Return a mask's weights at the pixel centres of `target`, or None if it is stored as integers."""
    if not header.locations[column].is_float:
        return None
    weights = np.zeros(12 * header.nside**2, np.float32)
    for pixels, values in _read_blocks(header, column):
        weights[pixels] = np.nan_to_num(values, copy=False)
    is_rotated = None not in (header.frame, target.frame) and header.frame != target.frame
    if is_rotated or header.nside != target.nside:
        return _resample_map(weights, target.nside, [target.frame, header.frame] if is_rotated else None)
    return weights


def _read_blocks(
    header: HealpixHeader, column: str, dtype: type = np.float32
) -> Iterator[tuple[slice | np.ndarray, np.ndarray]]:
    """Yield RING indices and their values, or NaN, until each pixel has been yielded once."""
    pixel_count = 12 * header.nside**2
    start = 0
    hdu_index, field_index, pixel_field_index, is_nested, blank, _ = header.locations[column]
    is_explicit = pixel_field_index is not None
    is_listed = np.zeros(pixel_count if is_explicit else 0, bool)
    with open_fits(header.path) as hdus:
        fields = hdus[hdu_index].columns
        for rows in _read_rows(header.path, hdus[hdu_index]):
            values = _decode_column(rows, fields[field_index], dtype)
            values[is_missing(values)] = np.nan
            if blank is not None and blank > UNSEEN_BELOW:
                values[np.float32(values) == np.float32(blank)] = np.nan
            pixels: slice | np.ndarray = slice(start, start + values.size)
            start += values.size
            if is_explicit:
                indices = _decode_column(rows, fields[pixel_field_index], float)
                if not np.all((indices >= 0) & (indices < pixel_count) & (indices % 1 == 0)):
                    name = fields[pixel_field_index].name
                    raise ValueError(
                        f"{name} in {header.path} must hold pixel indices from 0 to {pixel_count - 1}"
                    )
                pixels = indices.astype(int)
            if is_nested:
                # np.r_ expands a slice to its indices.
                pixels = healpy.nest2ring(header.nside, np.r_[pixels])
            if is_explicit:
                is_listed[pixels] = True
            yield pixels, values
    if is_explicit and np.count_nonzero(is_listed) < start:
        raise ValueError(f"{header.path} lists some pixels more than once")
    for first in range(0, is_listed.size, BLOCK_PIXEL_COUNT):
        absent = first + np.flatnonzero(~is_listed[first : first + BLOCK_PIXEL_COUNT])
        yield absent, np.full(absent.size, np.nan, dtype)


def _read_rows(path: Path, table: fits.BinTableHDU) -> Iterator[np.ndarray]:
    """Yield blocks of the table's rows, as structured arrays of the stored values."""
    row_dtype = table.columns.dtype.newbyteorder(">")
    row_count = table.header["NAXIS2"]
    location = table.fileinfo()
    block_row_count = max(BLOCK_PIXEL_COUNT // int(np.prod(row_dtype[0].shape)), 1)
    location["file"].seek(location["datLoc"])
    for start in range(0, row_count, block_row_count):
        byte_count = min(block_row_count, row_count - start) * row_dtype.itemsize
        if len(content := location["file"].read(byte_count)) < byte_count:
            raise ValueError(f"{path} is truncated")
        yield np.frombuffer(content, row_dtype)


def _decode_column(rows: np.ndarray, field: fits.Column, dtype: type) -> np.ndarray:
    """Return one column of `rows` as `dtype`, with TSCAL and TZERO applied and NaN for TNULL."""
    stored = rows[field.name].ravel()
    scale = field.bscale or 1
    zero = field.bzero or 0
    if field.format.endswith("L"):
        return (stored == ord("T")).astype(dtype)
    if (stored.dtype.kind, scale, zero) == ("i", 1, 2 ** (8 * stored.itemsize - 1)):
        # These are unsigned integers, whose offset is added exactly, before the conversion to floats.
        values: np.ndarray = (stored.astype(np.uint64) + np.uint64(zero)).astype(dtype)
    else:
        values = stored.astype(dtype) * scale + zero if (scale, zero) != (1, 0) else stored.astype(dtype)
    if field.null is not None:
        values[stored == field.null] = np.nan
    return values


def _resample_map(source: np.ndarray, nside: int, frames: list[str | None] | None = None) -> np.ndarray:
    """Return the map `source` at the pixel centres of `nside`. `frames` are the output's and the source's."""
    result = np.empty(12 * nside**2, source.dtype)
    rotation = healpy.Rotator(coord=frames).mat
    for start in range(0, result.size, BLOCK_PIXEL_COUNT):
        pixels = np.arange(start, min(start + BLOCK_PIXEL_COUNT, result.size))
        centres = rotation @ np.array(healpy.pix2vec(nside, pixels))
        result[pixels] = source[healpy.vec2pix(healpy.npix2nside(source.size), *centres)]
    return result
