"""A study's checkpoint: a directory of intermediate results, and the fingerprint of its settings."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from skymuse.analysis._commands.resuming import resume_run
from skymuse.inference._storage.atomic import write_atomically
from skymuse.inference._storage.checkpoint_store import CheckpointError, CheckpointStore

# The fingerprint's key for the format version and the digest of the foreground model.
MODEL_KEY = "format or foreground model"


class _FingerprintFormat:
    """The `StateFormat` of study.json, which holds only the fingerprint and the package version."""

    def save_arrays(self, path: Path, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
        """Write the fingerprint in `header` to `path`, creating its directory."""
        path.parent.mkdir(exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps({**header["inputs"], "skymuse": version("skymuse")}))

    def load_arrays(self, path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return a header with the fingerprint in `path`, and no arrays."""
        fingerprint = json.loads(path.read_text())
        # Format 1 has the same arrays, but its fingerprint includes the package version.
        if version_1_entry := fingerprint.get("version of skymuse"):
            fingerprint[MODEL_KEY] = [2, version_1_entry[-1]]
        return {"inputs": fingerprint}, {}


def create_work_store(work_directory: Path, fingerprint: Mapping[str, Any]) -> CheckpointStore:
    """Return the store of a study. The lock of the command's output directory protects it."""
    return CheckpointStore(work_directory, _FingerprintFormat(), fingerprint, "study.json")


def resume_work(store: CheckpointStore, overwrite: bool) -> bool:
    """Return whether `store` belongs to this study. With `overwrite`, another study's becomes a backup."""
    return resume_run(partial(_is_resumable, store), store.path, overwrite, f"replaced_{store.path.name}")


def _is_resumable(store: CheckpointStore) -> bool:
    """Return whether the fingerprint matches. Raise `CheckpointError` if not and the store holds results."""
    try:
        store.check_fingerprint(store.load_state()[0] if store.has_state else {"inputs": {}})
    except CheckpointError:
        if any(store.path.glob("*.npz")):
            raise
        return False
    return True


def load_or_compute_arrays(
    path: Path, compute_arrays: Callable[[], Mapping[str, Any]]
) -> dict[str, np.ndarray]:
    """Return the arrays in `path`, after computing and atomically saving them if it does not exist."""
    if not path.exists():
        arrays = compute_arrays()
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **arrays)
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)
