"""Behaviour of the installed product: shared error messages, and what an import sets up."""

import subprocess
import sys
from pathlib import Path

import pytest
from commands import run_expecting_error

STORED_DIRECTORY = Path(__file__).parent / "stored"


@pytest.mark.parametrize(
    ("command", "module", "extra"), [("cosmology", "camb", "theory"), ("export", "cobaya.yaml", "export")]
)
def test_missing_extra_error_gives_install_command(tmp_path, monkeypatch, command, module, extra):
    (config := tmp_path / "priors.toml").write_text(
        'calibration = "fixed"\n[parameters]\nlogA = {min = 2, max = 4}'
    )
    monkeypatch.setitem(sys.modules, module, None)
    message = run_expecting_error(
        command, STORED_DIRECTORY / "fit-1", "--config", config, "--out", tmp_path / "out"
    )
    assert f"pip install 'skymuse[{extra}]'" in message


@pytest.mark.parametrize(
    ("command", "toml_text", "expected_hint"),
    [
        ("ilc", 'maps = [{file = "a", unti = "K"}]', "'maps.unit'"),
        ("ilc", 'maps = [{fiel = "a"}]', "'maps.file'"),
        ("ilc", '[columns]\nz = "a"', "redshift"),
        ("cosmology", "[parameters]\nn_s = {mean = 1, sigam = 1}", "'parameters.n_s.sigma'"),
        ("ilc", "add_beam = true", "holds_beam = false"),
        ("patches", "area = 100", "'area_deg2'"),
    ],
)
def test_misspelt_key_error_suggests_closest_key(tmp_path, command, toml_text, expected_hint):
    (config := tmp_path / "settings.toml").write_text(toml_text)
    assert expected_hint in run_expecting_error(command, "--config", config, "--out", tmp_path / "out")


def test_importing_muse_alone_registers_fast_solver():
    program = (
        "from skymuse.inference import MUSE\n"
        "from skymuse.inference._muse.solver_selection import build_solver\n"
        "assert 'ObservedMap' in [each.__name__ for each in build_solver.registry]"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
