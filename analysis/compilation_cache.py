"""Storage for JAX's persistent compilation cache, safe against corruption and concurrent writes.

JAX's own storage writes entries in place and without a checksum, and never replaces a corrupt one.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import jax
from jax._src import compilation_cache as jax_cache
from llvmlite import binding

from skymuse.inference._runtime.workers import count_cores
from skymuse.inference._storage.atomic import TEMPORARY_PATTERN, write_atomically

__all__ = ["enable_compilation_cache"]

_MAX_BYTES = 2**30
_MAX_ENTRY_COUNT = 20_000
_SUFFIX = ".executable"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def enable_compilation_cache(default_directory: str | os.PathLike[str]) -> None:
    """Store compiled programs on disk, for all later compilations in this process.

    If the directory cannot be created, programs are compiled without a cache.

    Parameters
    ----------
    default_directory : str or os.PathLike
        Used unless JAX has a cache directory already, for example from `JAX_COMPILATION_CACHE_DIR`.
        Anyone who can write to it can run code in this process.
    """
    directory = jax.config.jax_compilation_cache_dir
    if directory is None:
        directory = os.fspath(default_directory)
    # JAX has no public interface for another storage. A URL is left to JAX, and "" disables the cache.
    if not directory or "://" in directory or not hasattr(jax_cache, "get_file_cache"):
        return
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
    except OSError:
        jax.config.update("jax_compilation_cache_dir", None)
        return
    jax.config.update("jax_compilation_cache_dir", directory)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # Even a program of one operation loads faster than it compiles.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    if jax_cache.get_file_cache is not _open_store:
        jax_cache.get_file_cache = _open_store  # type: ignore[assignment]
        jax_cache.reset_cache()


def _open_store(path: str) -> tuple["_ExecutableStore", str]:
    store, max_bytes = _ExecutableStore(Path(path)), jax.config.jax_compilation_cache_max_size
    store.evict_entries(_MAX_BYTES if max_bytes < 0 else max_bytes, _MAX_ENTRY_COUNT)
    return store, path


def _describe_host() -> str:
    """Return the properties of this host for which XLA specialises CPU code."""
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every platform.
        features = ""
    return f"{binding.get_host_cpu_name()} {features} {count_cores()}"


class _ExecutableStore:
    """Checksummed files, one for each compiled program, with the interface of JAX's `CacheInterface`.

    Threads, processes and hosts may share a directory without locks. An entry that is corrupt or
    unreadable, or was written for another CPU model or core count, is a cache miss.

    Parameters
    ----------
    directory
        An existing directory. Files that this class did not write are left unchanged.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory  # JAX reads this attribute.
        self._host_digest = hashlib.sha256(_describe_host().encode()).hexdigest()[:16]

    def get(self, key: str) -> bytes | None:
        """Return the value stored under `key`, or None if there is no valid entry."""
        path = self._get_entry_path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        checksum, value = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != _compute_checksum(path, value):
            return None
        with suppress(OSError):
            os.utime(path)  # Eviction is in order of modification time.
        return value

    def put(self, key: str, value: bytes) -> None:
        """Atomically store `value` under `key`. Nothing is stored if the disk is full or read-only."""
        path = self._get_entry_path(key)
        # The checksum detects an entry that a crash truncated, so no fsync is needed.
        with suppress(OSError), write_atomically(path, fsync=False) as temporary_path:
            temporary_path.write_bytes(_compute_checksum(path, value) + value)

    def evict_entries(self, max_bytes: int, max_entry_count: int) -> None:
        """Delete the least recently used entries, until the others are within both limits."""
        entries = []
        # The temporary files of killed processes are evicted like entries.
        for path in [*self._path.glob(f"*{_SUFFIX}"), *self._path.glob(f"*{_SUFFIX}{TEMPORARY_PATTERN}")]:
            with suppress(OSError):  # Another process may have deleted the file.
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        total_bytes = 0
        for index, (_, size, path) in enumerate(sorted(entries, reverse=True)):
            total_bytes += size
            if total_bytes > max_bytes or index >= max_entry_count:
                with suppress(OSError):
                    path.unlink()

    def _get_entry_path(self, key: str) -> Path:
        return self._path / f"{key}-{self._host_digest}{_SUFFIX}"


def _compute_checksum(path: Path, value: bytes) -> bytes:
    """Hash the file name too, so that the content of one entry is not valid for another."""
    checksum = hashlib.sha256(os.fsencode(path.name))
    checksum.update(value)
    return checksum.digest()
