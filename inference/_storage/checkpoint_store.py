"""The saved state of a resumable run: its fingerprint, lock, save schedule and backup."""

import glob
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from skymuse.inference._storage.atomic import TEMPORARY_PATTERN
from skymuse.inference._storage.formats import compute_digest
from skymuse.inference._storage.locks import hold_file_lock

_MIN_SAVE_INTERVAL_SECONDS = 2.0
# The interval grows with the duration of a save, so that periodic saves take this fraction of a run.
_MAX_SAVE_TIME_FRACTION = 0.02


class CheckpointError(ValueError):
    """The error for a checkpoint that was made with other inputs, or that lacks part of its data."""


class StateFormat(Protocol):
    """The encoding of a state file, such as a `Format`."""

    def save_arrays(self, path: Path, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
        """Atomically write JSON values and named arrays to `path`."""

    def load_arrays(self, path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the header and the arrays in `path`."""


def compute_fingerprint(inputs: Mapping[str, Any]) -> dict[str, str]:
    """Return the digest of each input of a run, by the name that error messages use."""
    return {name: compute_digest(value) for name, value in inputs.items()}


class CheckpointStore:
    """A checkpoint on disk, which only a run with the same fingerprint may resume.

    Parameters
    ----------
    path
        The state file, or the directory that contains it.
    state_format
        The encoding of the state file.
    fingerprint
        A JSON value for each input of the run. It is stored in the header, under "inputs".
    state_name
        The name of the state file, if `path` is a directory.
    """

    def __init__(
        self, path: Path, state_format: StateFormat, fingerprint: Mapping[str, Any], state_name: str = ""
    ) -> None:
        self.path = path
        self.fingerprint = fingerprint
        self._state_format = state_format
        self._state_path = path / state_name
        self._lock_path = path / "lock" if state_name else path.with_name(f"{path.name}.lock")
        self._next_save_time = -np.inf

    @property
    def has_state(self) -> bool:
        return self._state_path.exists()

    @property
    def is_save_due(self) -> bool:
        return time.monotonic() > self._next_save_time

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude other runs, and delete the temporary files that killed runs left."""
        with ExitStack() as cleanup:
            # A read-only checkpoint needs no lock to be resumed, and `save_state` reports an unwritable one.
            with suppress(OSError):
                message = f"another run is using the checkpoint {self.path}"
                cleanup.enter_context(hold_file_lock(self._lock_path, message))
                pattern = glob.escape(self._state_path.name) + TEMPORARY_PATTERN
                for stale_path in self._state_path.parent.glob(pattern):
                    stale_path.unlink()
            yield

    def load_state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the stored header and arrays. Pass the header to `check_fingerprint` before using them."""
        return self._state_format.load_arrays(self._state_path)

    def check_fingerprint(self, header: Mapping[str, Any]) -> None:
        """Raise `CheckpointError`, naming the inputs that differ from those in a stored `header`."""
        changed = [name for name, value in self.fingerprint.items() if header["inputs"].get(name) != value]
        if changed:
            raise CheckpointError(f"the checkpoint {self.path} was made with another {' and '.join(changed)}")

    def save_state(self, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
        """Atomically replace the stored state, and schedule the next periodic save."""
        start_time = time.monotonic()
        self._state_format.save_arrays(self._state_path, {"inputs": self.fingerprint, **header}, arrays)
        duration = time.monotonic() - start_time
        interval = max(_MIN_SAVE_INTERVAL_SECONDS, duration / _MAX_SAVE_TIME_FRACTION)
        self._next_save_time = start_time + interval


def move_to_backup(path: Path, backup_stem: str) -> Path:
    """Rename the checkpoint `path` to `backup_stem`, replacing an earlier backup, and return its new path."""
    backup_path = path.with_stem(backup_stem)
    if backup_path.is_dir():
        shutil.rmtree(backup_path)
    return path.replace(backup_path)
