"""Output of HEALPix maps, in blocks, so that no map is copied."""

import math
from collections.abc import Iterator, Mapping, Sequence
from io import BytesIO
from pathlib import Path

import healpy
import numpy as np
from astropy.io import fits

from skymuse.analysis._creator import CREATOR
from skymuse.analysis._healpix.files import BLOCK_PIXEL_COUNT

_COLUMN_NAMES = {"T": "TEMPERATURE", "Q": "Q_POLARISATION", "U": "U_POLARISATION"}


def write_healpix(path: Path, pixels: np.ndarray, name: str, unit: str, frame: str | None) -> None:
    """Write one RING map, as the column `name`."""
    write_healpix_maps(path, {name: pixels}, [unit], frame)


def write_stokes_maps(path: Path, maps: Sequence[np.ndarray], stokes: str, frame: str | None) -> None:
    """Write a RING map in uK for each of `stokes`, with healpy's column names and COSMO signs."""
    columns = {_COLUMN_NAMES[letter]: pixels for letter, pixels in zip(stokes, maps, strict=True)}
    write_healpix_maps(
        path, columns, ["uK"] * len(stokes), frame, {} if stokes == "T" else {"POLCCONV": "COSMO"}
    )


def write_healpix_maps(
    path: Path,
    maps: Mapping[str, np.ndarray],
    column_units: Sequence[str],
    frame: str | None,
    keywords: Mapping[str, str] | None = None,
) -> None:
    """Write RING `maps` by column name, boolean ones as bytes and others as float32, block by block."""
    header, blocks = _build_table(maps, column_units, frame, keywords or {})
    with fits.StreamingHDU(str(path), header) as stream:
        for rows in blocks:
            stream.write(rows.view(np.uint8))


def render_healpix_map(
    pixels: np.ndarray, unit: str, description: str, frame: str | None, convention: str | None
) -> bytes:
    """Return the FITS file of one RING map, or of Q and U, which have COSMO signs, in this `convention`."""
    maps, keywords = {"SIGNAL": pixels}, {"COMMENT": description}
    if pixels.ndim > 1:
        is_iau = convention == "iau"
        maps = {_COLUMN_NAMES["Q"]: pixels[0], _COLUMN_NAMES["U"]: -pixels[1] if is_iau else pixels[1]}
        keywords["POLCCONV"] = "IAU" if is_iau else "COSMO"
    header, blocks = _build_table(maps, [unit] * len(maps), frame, keywords)
    return _render_table(fits.BinTableHDU(np.concatenate(list(blocks)), header))


def render_alm(alm: np.ndarray) -> bytes:
    """Return the FITS file of a_lm in healpy's order, as `healpy.read_alm` reads it."""
    ell, order = healpy.Alm.getlm(healpy.Alm.getlmax(alm.size))
    columns = [ell**2 + ell + order + 1, alm.real, alm.imag]
    rows = np.rec.fromarrays(columns, [("index", np.int32), ("real", np.float32), ("imag", np.float32)])
    return _render_table(fits.BinTableHDU(rows, fits.Header({"CREATOR": CREATOR})))


def _render_table(table: fits.BinTableHDU) -> bytes:
    buffer = BytesIO()
    table.writeto(buffer)
    return buffer.getvalue()


def _build_table(
    maps: Mapping[str, np.ndarray],
    column_units: Sequence[str],
    frame: str | None,
    keywords: Mapping[str, str],
) -> tuple[fits.Header, Iterator[np.ndarray]]:
    """Return the header of a HEALPix table, and blocks of its rows."""
    pixel_count = next(iter(maps.values())).size
    nside = healpy.npix2nside(pixel_count)
    row_length = math.gcd(1024, nside**2)
    row_count = pixel_count // row_length
    columns = fits.ColDefs(
        [
            fits.Column(name, f"{row_length}{'B' if pixels.dtype == bool else 'E'}", unit or None)
            for (name, pixels), unit in zip(maps.items(), column_units, strict=True)
        ]
    )
    header = fits.BinTableHDU.from_columns(columns).header
    header.update(NAXIS2=row_count, PIXTYPE="HEALPIX", ORDERING="RING", NSIDE=nside, FIRSTPIX=0)
    header.update(LASTPIX=pixel_count - 1, INDXSCHM="IMPLICIT", OBJECT="FULLSKY", CREATOR=CREATOR)
    header.update(keywords)
    if frame:
        header["COORDSYS"] = frame
    block_row_count = max(BLOCK_PIXEL_COUNT // (row_length * len(maps)), 1)

    def iterate_blocks() -> Iterator[np.ndarray]:
        for start in range(0, row_count, block_row_count):
            rows = np.empty(min(block_row_count, row_count - start), columns.dtype.newbyteorder(">"))
            for name, pixels in maps.items():
                block = pixels[start * row_length : (start + len(rows)) * row_length]
                rows[name] = block.reshape(rows[name].shape)
            yield rows

    return header, iterate_blocks()
