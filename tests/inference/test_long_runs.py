"""Checkpoints, batches, devices, processes and memory."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import funnel
import numpy as np
import pytest
from clusters import assert_same_result, run_slurm_tasks
from funnel import DATA, converge_funnel

from skymuse.inference import CheckpointError, GeneralSolver, Result
from skymuse.inference._muse.checkpoint import open_checkpoint
from skymuse.inference._runtime import memory

FIT_SCRIPT = [sys.executable, funnel.__file__]


class CountingSolver(GeneralSolver):
    solve_count = 0

    def solve(self, settings, data):
        CountingSolver.solve_count += 1
        return super().solve(settings, data)


class CountedFit(NamedTuple):
    result: Result
    solve_count: int
    checkpoint_path: Path


def run_counted_fit(checkpoint_path, **options):
    CountingSolver.solve_count = 0
    result = converge_funnel(solver=CountingSolver, batch_size=1, checkpoint=checkpoint_path, **options).fit()
    return CountedFit(result, CountingSolver.solve_count, checkpoint_path)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """An uninterrupted fit."""
    return run_counted_fit(tmp_path_factory.mktemp("fit") / "checkpoint.npz")


@pytest.fixture
def checkpoint_path(reference, tmp_path):
    """A copy of that fit's checkpoint."""
    return Path(shutil.copy(reference.checkpoint_path, tmp_path))


def test_killed_run_resumes_to_identical_result(reference, tmp_path):
    path = tmp_path / "checkpoint.npz"
    assert subprocess.run([*FIT_SCRIPT, tmp_path / "out", path, "7"], check=False).returncode == 9
    assert {entry.suffix for entry in tmp_path.iterdir()} == {".npz", ".lock", ".partial"}
    resumed = run_counted_fit(path)
    assert_same_result(resumed.result, reference.result)
    assert 2 < resumed.solve_count < reference.solve_count - 20
    assert list(tmp_path.iterdir()) == [path]


def test_full_disk_loses_only_unsaved_solves(reference, tmp_path, monkeypatch):
    path = tmp_path / "checkpoint.npz"
    disk_full_error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(os, "fsync", Mock(side_effect=[None, None, None, disk_full_error]))
        converge_funnel(checkpoint=path, batch_size=1)
    with np.load(path) as archive:
        saved_count = len(archive["jobs"])
    resumed = run_counted_fit(path)
    assert_same_result(resumed.result, reference.result)
    # One saved solve is repeated, to verify the model.
    assert saved_count > 1 and resumed.solve_count == reference.solve_count - saved_count + 1


def test_simulations_are_added_to_finished_fit(reference, checkpoint_path):
    extended = run_counted_fit(checkpoint_path, num_sims=60)
    scores = extended.result.record.simulated_scores
    np.testing.assert_array_equal(scores[:41], reference.result.record.simulated_scores)
    assert len(scores) == 60 and extended.solve_count < 41


@pytest.mark.parametrize(
    ("changed_options", "message"),
    [
        ({"data": np.where(DATA.max() == DATA, 0, DATA)}, "another data set"),
        ({"seed": 1}, "another seed"),
        ({"num_sims": 20}, "41 simulations"),
        ({"init": {"theta": 1.0}}, "another init"),
        ({"noise": 1.02}, "another model"),
    ],
)
def test_mismatched_checkpoint_is_rejected_and_unchanged(
    reference, checkpoint_path, changed_options, message
):
    with pytest.raises(CheckpointError, match=message):
        converge_funnel(checkpoint=checkpoint_path, **changed_options)
    assert checkpoint_path.read_bytes() == reference.checkpoint_path.read_bytes()


@pytest.mark.parametrize("byte_count", [0, 3, 500, -1])
def test_truncated_checkpoint_is_rejected_and_unchanged(checkpoint_path, byte_count):
    content = checkpoint_path.read_bytes()[:byte_count]
    checkpoint_path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        converge_funnel(checkpoint=checkpoint_path)
    assert checkpoint_path.read_bytes() == content


def test_checkpoint_in_use_is_rejected(tmp_path):
    path = tmp_path / "checkpoint.npz"
    with open_checkpoint(path, {}, 41), pytest.raises(RuntimeError, match="another run is using"):
        converge_funnel(checkpoint=path)


@pytest.mark.validation
def test_two_processes_match_one_bit_for_bit(reference, tmp_path):
    run_slurm_tasks([*FIT_SCRIPT, tmp_path / "out", tmp_path / "checkpoint.npz"])
    for rank in range(2):
        assert_same_result(Result.load(tmp_path / f"out{rank}.nc"), reference.result)


@pytest.mark.validation
def test_batches_on_devices_of_two_processes_match_one_process(reference, tmp_path):
    command = [*FIT_SCRIPT, tmp_path / "out", tmp_path / "checkpoint.npz"]
    run_slurm_tasks(command, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2", BATCH_SIZE="3")
    actual = Result.load(tmp_path / "out1.nc")
    expected = reference.result
    score_difference = actual.record.simulated_scores - expected.record.simulated_scores
    assert np.abs(score_difference / np.sqrt(np.diag(expected.J))).max() < 0.1
    np.testing.assert_allclose(actual.std["theta"], expected.std["theta"], rtol=0.01)


def test_batched_scores_of_data_match_single_solves():
    expansion = converge_funnel(batch_size=3)
    maps = np.random.default_rng(1).normal(0, [[2], [4]], (5, 2, 2, 1000))
    indices = range(1, 5)
    actual = expansion.engine.compute_data_scores(
        expansion.scorer.settings, indices, lambda index: [{"y": variant} for variant in maps[index]]
    )
    expected = [[expansion.compute_score(y=variant) for variant in maps[index]] for index in indices]
    assert np.abs((actual - expected) / np.sqrt(np.diag(expansion.linear_fit.J))).max() < 0.1


def test_memory_limit_error_gives_estimate(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/memory.max").write_text("50000000\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    with pytest.raises(MemoryError, match=r"needs about \d\.\d GB"):
        converge_funnel()
