"""The atomic writer, and the checkpoint store."""

import errno
import os
from unittest.mock import Mock

import numpy as np
import pytest

from skymuse.inference import CheckpointError
from skymuse.inference._storage import locks
from skymuse.inference._storage.atomic import write_atomically
from skymuse.inference._storage.checkpoint_store import CheckpointStore, compute_fingerprint, move_to_backup
from skymuse.inference._storage.formats import Format


def create_store(path, state_name="", **inputs):
    return CheckpointStore(path, Format("test checkpoint", 1), compute_fingerprint(inputs), state_name)


def test_failed_write_leaves_only_old_content(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


def test_new_content_is_flushed_before_it_replaces_old_content(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_text("old")
    flushes = []
    monkeypatch.setattr(os, "fsync", lambda file: flushes.append((os.read(file, 3), path.read_bytes())))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
    assert flushes == [(b"new", b"old")]
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["new"]


def test_fingerprint_error_names_only_changed_inputs(tmp_path):
    path = tmp_path / "state.npz"
    create_store(path, seed=0, data=np.ones(3), method="a").save_state({}, {})
    store = create_store(path, seed=0, data=np.ones(3, np.float32), method="b")
    with pytest.raises(CheckpointError, match=r"made with another data and method$"):
        store.check_fingerprint(store.load_state()[0])


@pytest.mark.parametrize("state_name", ["", "state.npz"], ids=["file", "directory"])
def test_lock_excludes_second_run_until_released(tmp_path, state_name):
    first, second = (create_store(tmp_path / "checkpoint", state_name) for _ in range(2))
    with first.hold_lock():
        first.save_state({"iteration": 3}, {})
        # A rejected run must not remove the lock file.
        for _ in range(2):
            with pytest.raises(RuntimeError, match="another run is using"), second.hold_lock():
                pass
    with second.hold_lock():
        assert second.load_state()[0]["iteration"] == 3


def test_checkpoint_on_read_only_file_system_loads(tmp_path, monkeypatch):
    store = create_store(tmp_path / "state.npz")
    store.save_state({}, {"values": np.arange(3)})
    monkeypatch.setattr(locks.FileLock, "acquire", Mock(side_effect=OSError(errno.EROFS, "read-only")))
    with store.hold_lock():
        assert store.load_state()[1]["values"].tolist() == [0, 1, 2]


def test_backup_replaces_earlier_backup(tmp_path):
    path = tmp_path / "checkpoint"
    for name in ("first", "second"):
        path.mkdir()
        (path / name).touch()
        backup_path = move_to_backup(path, "backup")
    assert sorted(tmp_path.rglob("*")) == [backup_path, tmp_path / "backup/second"]
