"""`skymuse fit` on a simulated patch: killed and resumed, and distributed over two processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from clusters import assert_same_result, run_slurm_tasks
from manual import read_commands

from skymuse.analysis._commands.blinding import CHECKPOINT_NAME
from skymuse.analysis._fit.files import MUSE_FILES
from skymuse.inference import Result

pytestmark = pytest.mark.validation

EXECUTABLE = Path(sys.executable).with_name("skymuse")
CPU_ENVIRONMENT = {"JAX_PLATFORMS": "cpu"}


def run_skymuse(*args):
    subprocess.run(
        [EXECUTABLE, *args], check=True, env=os.environ | CPU_ENVIRONMENT, stdout=subprocess.DEVNULL
    )


@pytest.fixture(scope="module")
def single_process_fit(tmp_path_factory):
    """The arguments and the result of an uninterrupted fit."""
    directory = tmp_path_factory.mktemp("sky")
    run_skymuse("simulate", "--rows", "128", "--columns", "150", "--amplitude-tt", "0.8", "--out", directory)
    flags = ["fit", "--config", directory / "fit.toml", "--sims", "60"]
    run_skymuse(*flags, "--out", directory)
    return flags, Result.load(directory / "result.nc")


def test_two_tasks_match_single_process(single_process_fit, tmp_path):
    flags, expected = single_process_fit
    (documented_arguments,) = read_commands("docs/scale.md")
    run_slurm_tasks([EXECUTABLE, *documented_arguments, *flags[1:], "--out", tmp_path], **CPU_ENVIRONMENT)
    assert_same_result(Result.load(tmp_path / "result.nc"), expected)


def test_killed_fit_resumes_and_adds_simulations(single_process_fit, tmp_path):
    flags, expected = single_process_fit
    checkpoint = tmp_path / CHECKPOINT_NAME
    with subprocess.Popen(
        [EXECUTABLE, *flags, "--out", tmp_path], env=os.environ | CPU_ENVIRONMENT
    ) as process:
        while process.poll() is None and not (checkpoint.exists() and checkpoint.stat().st_size > 8000):
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "result.nc").exists()
    run_skymuse(*flags, "--out", tmp_path)
    assert_same_result(Result.load(tmp_path / "result.nc"), expected)
    assert {path.name for path in tmp_path.iterdir()} == {*MUSE_FILES, CHECKPOINT_NAME}

    run_skymuse(*flags, "--out", tmp_path, "--sims", "90", "--overwrite")
    scores = Result.load(tmp_path / "result.nc").record.simulated_scores
    assert len(scores) == 90
    np.testing.assert_array_equal(scores[:60], expected.record.simulated_scores)
