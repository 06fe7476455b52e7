"""Versioned file formats: NumPy archives with a JSON header, and netCDF trees."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from zipfile import BadZipFile

import jax
import numpy as np

from skymuse.inference._storage.atomic import write_atomically

if TYPE_CHECKING:
    import xarray

SEALED_SUFFIX = ".sealed"


def compute_digest(values: Any) -> str:
    """Return the SHA-256 digest of a pytree of arrays, numbers and strings, with their dtypes and shapes."""
    digest = hashlib.sha256()
    for leaf in map(np.asarray, jax.tree.leaves(values)):
        digest.update(f"{leaf.dtype}{leaf.shape}".encode() + leaf.tobytes())
    return digest.hexdigest()


def compute_footprint_digest(shape: tuple[int, ...], wcs: Any) -> str:
    """Return the digest of a map's shape and of its WCS, which may be None."""
    return compute_digest([shape, wcs.to_header_string() if wcs else ""])


def _xor_sealed_bytes(path: Path, content: bytes | memoryview) -> bytes | memoryview:
    """Seal or unseal `content` if `path` ends in `SEALED_SUFFIX`.

    The key is fixed and public, so this prevents accidental viewing only.
    """
    if path.suffix != SEALED_SUFFIX:
        return content
    key_stream = np.frombuffer(hashlib.shake_128(b"skymuse").digest(len(content)), np.uint8)
    return (np.frombuffer(content, np.uint8) ^ key_stream).tobytes()


class Format(NamedTuple):
    """A file type, such as "MUSE checkpoint", and the newest version of it, which is the one written."""

    kind: str
    version: int

    @property
    def identifier(self) -> str:
        return f"skymuse {self.kind}"

    @property
    def attributes(self) -> dict[str, Any]:
        """The metadata that identify a file of this format."""
        return {"format": self.identifier, "format_version": self.version, "skymuse": version("skymuse")}

    def render_arrays(self, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> bytes:
        """Return JSON values and named arrays as the NumPy archive that `load_arrays` reads."""
        archive = BytesIO()
        np.savez(archive, header=json.dumps({**header, **self.attributes}), **arrays)
        return archive.getvalue()

    def save_arrays(self, path: Path, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
        """Atomically write JSON values and named arrays to `path`, as a NumPy archive."""
        archive = self.render_arrays(header, arrays)
        try:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(_xor_sealed_bytes(path, archive))
        except OSError as error:
            raise OSError(
                f"cannot write the {self.kind} {path}: {error.strerror}. Fix that and run again: "
                "the previously saved file is unchanged"
            ) from error

    def load_arrays(self, path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the header and the arrays that `save_arrays` wrote to `path`."""
        invalid_message = f"{path} is damaged, or is no {self.kind}: move or delete it"
        try:
            with np.load(BytesIO(_xor_sealed_bytes(path, path.read_bytes())), allow_pickle=False) as archive:
                arrays = dict(archive)
            header = json.loads(str(arrays.pop("header")))
            stored_identifier = header["format"]
            stored_version = header["format_version"]
        except (ValueError, KeyError, TypeError, EOFError, IsADirectoryError, BadZipFile):
            raise ValueError(invalid_message) from None
        if stored_identifier != self.identifier:
            raise ValueError(invalid_message)
        if stored_version > self.version:
            raise ValueError(f"the {self.kind} {path} is in a newer format: upgrade skymuse")
        return header, arrays

    def load_tree(self, path: str | PathLike[str], content: bytes | None = None) -> "xarray.DataTree":
        """Read a netCDF result of this format into memory. `content` is as for `open_tree`."""
        with open_tree(path, self, content=content) as tree:
            return tree.load()


@contextmanager
def open_tree(
    path: str | PathLike[str], *formats: Format, content: bytes | None = None
) -> Iterator["xarray.DataTree"]:
    """Yield a netCDF result in any of `formats`, with lazily loaded arrays.

    If `content` is given, it is read instead of the file, and `path` appears only in error messages.
    """
    import xarray

    invalid_message = f"{path} is not a {' or '.join(file_format.kind for file_format in formats)} result"
    if content is None and not Path(path).is_file():
        raise FileNotFoundError(f"no such file: {path}")
    try:
        tree = xarray.open_datatree(path if content is None else BytesIO(content), engine="h5netcdf")
    except OSError:
        raise ValueError(invalid_message) from None
    with tree:
        versions = {file_format.identifier: file_format.version for file_format in formats}
        if tree.attrs.get("format") not in versions:
            raise ValueError(invalid_message)
        if tree.attrs["format_version"] > versions[tree.attrs["format"]]:
            raise ValueError(
                f"{path} was written by skymuse {tree.attrs['skymuse']} in a newer format: upgrade skymuse"
            )
        yield tree


def save_tree(tree: "xarray.DataTree", path: str | PathLike[str], overwrite: bool) -> None:
    """Atomically write `tree` to `path`, as a netCDF file."""
    path = Path(path)
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists: pass overwrite=True to replace it")
    with write_atomically(path) as temporary_path:
        tree.to_netcdf(temporary_path, engine="h5netcdf")
