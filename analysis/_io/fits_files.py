"""Access to FITS files that may be truncated or corrupt."""

import gzip
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from io import SEEK_END
from pathlib import Path
from typing import Any

from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

_BLOCK_SIZE = 2880


@contextmanager
def open_fits(path: Path) -> Iterator[fits.HDUList]:
    """Open a FITS file, and convert the errors of reading it to a `ValueError` that names `path`."""
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    try:
        # Astropy warns about the deprecated keywords that it repairs, and raises for any others.
        with warnings.catch_warnings(action="ignore", category=AstropyWarning), fits.open(path) as hdus:
            _measure_file_size(path, hdus[0])
            yield hdus
    except (OSError, TypeError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read as a whole FITS file: {str(error).split('. ')[0]}") from None
    except (KeyError, AttributeError, fits.VerifyError) as error:
        # Astropy raises these if a mandatory keyword is missing or corrupt.
        raise ValueError(f"{path} has an invalid FITS header: {str(error).split(', fix')[0]}") from None


def check_data_size(path: Path, hdu: Any) -> None:
    """Raise a `ValueError` if the file ends before the data of `hdu` do, without allocating them."""
    location = hdu.fileinfo()
    # Some writers leave the last block unpadded.
    if location["datLoc"] + location["datSpan"] - _BLOCK_SIZE >= _measure_file_size(path, hdu):
        raise ValueError(f"{path} is truncated: it holds less data than its header declares")


def convert_metadata(cards: Mapping[str, Any]) -> dict[str, str]:
    """Return header cards or table metadata, without HISTORY, as strings by lower-case key."""
    return {str(key).lower(): str(cards[key]) for key in cards if key != "HISTORY"}


def _measure_file_size(path: Path, hdu: Any) -> float:
    """Return the decompressed size in bytes, or infinity for a compression other than gzip."""
    status = path.stat()
    compression = hdu.fileinfo()["file"].compression
    if compression == "gzip":
        return _measure_gzip_size(path.resolve(), (status.st_mtime_ns, status.st_size))
    return float("inf") if compression else status.st_size


@lru_cache
def _measure_gzip_size(path: Path, _cache_key: tuple[int, int]) -> int:
    """Decompress the entire file, which verifies the checksum that Astropy ignores, and return its size."""
    with gzip.open(path) as file:
        return file.seek(0, SEEK_END)
