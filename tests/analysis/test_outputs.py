"""Locks on output directories, and the version that outputs record."""

import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from astropy.io import fits
from commands import run_expecting_error, run_expecting_success

from skymuse.analysis._commands.outputs import lock_output_directory, stage_outputs
from skymuse.analysis._settings.fit import SimulateSettings

RELEASE_DIRECTORY = Path(__file__).parents[1] / "stored/release-0.1.0"


@pytest.mark.parametrize(
    "command",
    [
        "simulate --out {output}",
        "simulate --nside 64 --out {output}",
        "demo --out {output}",
        "fit --config {release}/sky/fit.toml --out {output}",
        "quadratic --config {release}/sky/fit.toml --out {output}",
        "check {output}",
        "report {output}",
        "unblind {output}",
        "compare a b --out {output}",
        "ilc {release}/temperature.fits --beam-arcmin 60 --out {output}",
        "ilc {release}/sky/map.fits --beam-arcmin 1 --out {output}",
        "patches {release}/ilc --out {output}",
        "study {release}/study/study_settings.toml --out {output}",
        "sphere --config {release}/sphere/settings.toml --out {output}",
        "cosmology --config {release}/export/export.toml --out {output}",
        "export --config {release}/export/export.toml --out {output}",
    ],
)
def test_command_rejects_locked_directory(tmp_path, command):
    output_directory = tmp_path / "out"
    arguments = [word.format(output=output_directory, release=RELEASE_DIRECTORY) for word in command.split()]
    with lock_output_directory(output_directory):
        assert "another skymuse command is using" in run_expecting_error(*arguments)
        assert len(list(output_directory.iterdir())) == 1
    assert not output_directory.exists()


def test_lock_of_killed_process_is_released(tmp_path):
    script = """
import sys, filelock
with filelock.FileLock(sys.argv[1]):
    print("locked", flush=True)
    input()
"""
    command = [sys.executable, "-c", script, tmp_path / ".skymuse.lock"]
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "locked\n"
        with pytest.raises(RuntimeError, match="another skymuse command"), lock_output_directory(tmp_path):
            pass
        process.kill()
        assert process.wait() == -signal.SIGKILL
    with lock_output_directory(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["replaced-checkpoint.npz", "unfinished-1/scratch/result.nc", "unfinished-1/report.html"]
)
def test_blind_fit_rejects_earlier_unsealed_results(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).touch()
    message = run_expecting_error(
        "fit", "--config", RELEASE_DIRECTORY / "sky/fit.toml", "--blind", "--out", tmp_path
    )
    assert f"{name.split('/')[0]} holds an earlier run's unsealed amplitudes" in message


def test_outputs_record_version(tmp_path):
    expected = f"skymuse {version('skymuse')}"
    assert run_expecting_success("--version") == expected + "\n"
    run_expecting_success("simulate", "--rows", 64, "--columns", 64, "--out", tmp_path)
    assert fits.getval(tmp_path / "map.fits", "CREATOR") == expected
    assert all(expected.encode() in path.read_bytes() for path in tmp_path.iterdir())


def test_settings_in_newer_format_are_rejected(tmp_path):
    (config := tmp_path / "settings.toml").write_text("format_version = 3\nrows = 64")
    with pytest.raises(ValueError, match="upgrade skymuse"):
        SimulateSettings.from_config(config)


def test_staged_files_replace_results_only_on_success(tmp_path):
    for name in ("a", "b", "notes"):
        (tmp_path / name).write_text("old")
    with pytest.raises(RuntimeError), stage_outputs(tmp_path, ["a", "b"], overwrite=True):
        raise RuntimeError
    assert (tmp_path / "a").read_text() == "old"
    with stage_outputs(tmp_path, ["a", "b"], overwrite=True) as staging_directory:
        (staging_directory / "a").write_text("new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "new", "notes": "old"}
