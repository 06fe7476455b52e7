"""Exclusive locks between processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


class LockError(RuntimeError):
    """Another process or thread holds a lock."""


@contextmanager
def hold_file_lock(lock_path: Path, conflict_message: str) -> Iterator[None]:
    """Hold the lock `lock_path`, or raise `LockError(conflict_message)` without waiting.

    The operating system releases the lock of a killed process, so a stale lock file blocks nothing.
    """
    lock = FileLock(lock_path, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise LockError(conflict_message) from None
    try:
        yield
    finally:
        # Unlink before the release: filelock rejects a lock on a file that was unlinked after it was opened.
        lock_path.unlink(missing_ok=True)
        lock.release()
