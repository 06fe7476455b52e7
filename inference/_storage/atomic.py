"""Atomic replacement of files: after a crash, a path holds either its old content or its new content."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Appended to the name of a file, this glob pattern matches the temporary files of `write_atomically`.
TEMPORARY_PATTERN = ".*.partial"


def replace_atomically(source: Path, target: Path, *, fsync: bool = True) -> None:
    """Rename `source` to `target` on the same file system, after flushing it to disk if `fsync` is set."""
    if fsync and source.is_file():
        flush_file(source)
    source.replace(target)


def flush_file(path: Path) -> None:
    """Block until the content of `path` is on disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path, *, fsync: bool = True) -> Iterator[Path]:
    """Yield a unique temporary path, which replaces `path` if the block succeeds and is deleted otherwise."""
    temporary_path = path.with_name(path.name + TEMPORARY_PATTERN.replace("*", secrets.token_hex(6)))
    try:
        yield temporary_path
        replace_atomically(temporary_path, path, fsync=fsync)
    finally:
        with suppress(OSError):
            temporary_path.unlink()
