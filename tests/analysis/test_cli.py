"""The command line's generated flags, help text and imports."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal

import pytest
import typer
from commands import run_expecting_error, run_expecting_success
from typer.testing import CliRunner

from skymuse.analysis._settings.base import CommandSettings
from skymuse.analysis._settings.types import CommaSeparated, File, Files, Flag, Integer, Number
from skymuse.analysis.cli import app
from skymuse.analysis.cli._flags import add_settings_flags

COMMANDS = typer.main.get_command(app).commands
SETTINGS_OPTIONS = "out config overwrite"
NOISE_AND_BEAM_OPTIONS = (
    "noise-uk-arcmin ell-knee alpha-knee noise-spectrum deconvolved-noise-spectrum inverse-variance splits "
    "noise-realisations beam-arcmin beam-file beam-normalisation deconvolved transfer fourier-origin"
)
MAP_OPTIONS = "mask footprint source-mask unit pixel-arcmin box plane lx-min ly-min pixel-window"
FIT_OPTIONS = (
    f"{SETTINGS_OPTIONS} {NOISE_AND_BEAM_OPTIONS} {MAP_OPTIONS} downgrade no-downgrade fiducial lmin lmax "
    "foreground-template foreground-shape sims blind accept-misfit bins foregrounds seed distributed"
)
COSMOLOGY_OPTIONS = f"{SETTINGS_OPTIONS} calibration beam-modes likelihood spectra lmin lmax seed"
# Users' scripts depend on these, so none may disappear when a settings class changes.
RELEASED_OPTIONS = {
    "demo": "out seed overwrite",
    "simulate": f"{SETTINGS_OPTIONS} rows columns pixel-arcmin noise-uk-arcmin beam-arcmin holes "
    "amplitude-tt amplitude-pp amplitude-fg foregrounds pixel-window nside frequencies-ghz tsz-amplitude "
    "source-counts seed",
    "fit": FIT_OPTIONS,
    "quadratic": FIT_OPTIONS,
    "check": "splits mocks mock-spectra",
    "compare": "out foreground-correlation overwrite",
    "report": "overwrite",
    "ilc": f"{SETTINGS_OPTIONS} beam-arcmin noise-uk-arcmin frequencies-ghz instrument frame holds-beam "
    "add-beam holds-noise add-noise mask sources flux-unit flux-cut-mjy clusters mass-unit mass-cut-msun "
    "null unit pixel-window pixel-arcmin box seed",
    "patches": f"{SETTINGS_OPTIONS} {NOISE_AND_BEAM_OPTIONS} {MAP_OPTIONS} count area-deg2 mocks",
    "study": "out overwrite lmax cures skies sims seed",
    "sphere": f"{SETTINGS_OPTIONS} noise-per-pixel lmax beam-arcmin mask unit pixel-window kind convention "
    "counts dispersion lmin bins q method chains min-ess max-draws seed",
    "cosmology": COSMOLOGY_OPTIONS,
    "export": COSMOLOGY_OPTIONS,
}


class ExampleSettings(CommandSettings):
    source: Annotated[File, Flag("Input.", argument="SOURCE")]
    count: Annotated[Integer, Flag("Count.")] = 7
    widths: Annotated[list[Number], CommaSeparated, Flag("Widths.")] = (1.0, 2.5)
    extras: Annotated[Files | None, Flag("Extras.", is_repeatable=True)] = None
    mode: Annotated[Literal["fast", "exact"], Flag("Mode.", names=("--mode", "--method"))] = "fast"
    smooth: Annotated[bool, Flag("Smooth.")] = True
    tolerance: Number = 0.1


def parse_example_flags(*arguments):
    """Return the flags that a command of `ExampleSettings` receives, or None after a usage error."""
    received = []
    example_app = typer.Typer()

    @example_app.command()
    @add_settings_flags(ExampleSettings)
    def record_flags(**flags):
        received.append(flags)

    CliRunner().invoke(example_app, list(arguments), catch_exceptions=False)
    return received[0] if received else None


def test_omitted_flags_are_none_so_that_config_values_apply():
    assert parse_example_flags() == dict.fromkeys(["source", "count", "widths", "extras", "mode", "smooth"])


def test_flags_are_parsed_by_field_type():
    arguments = "in.fits --count 3 --widths 4,5.5 --extras a,b --extras c --method exact --no-smooth"
    settings = ExampleSettings.from_config(None, **parse_example_flags(*arguments.split()))
    assert settings == ExampleSettings(
        source=Path.cwd() / "in.fits",
        count=3,
        widths=[4, 5.5],
        extras=[Path.cwd() / "a,b", Path.cwd() / "c"],
        mode="exact",
        smooth=False,
    )


def test_field_without_flag_metadata_has_no_option():
    assert parse_example_flags("--tolerance", "1") is None


@pytest.mark.parametrize(("command", "options"), RELEASED_OPTIONS.items(), ids=RELEASED_OPTIONS)
def test_released_options_exist(command, options):
    names = {name for option in COMMANDS[command].params for name in (*option.opts, *option.secondary_opts)}
    assert {f"--{option}" for option in options.split()} <= names


@pytest.mark.parametrize(
    ("command", "option", "defaults"),
    [
        ("fit", "lmax", ["3000"]),
        ("fit", "foreground-shape", ["fitted"]),
        ("simulate", "noise-uk-arcmin", ["4"]),
        ("simulate", "frequencies-ghz", ["95,150,220"]),
        ("patches", "area-deg2", ["1500", "400"]),
        ("patches", "pixel-arcmin", ["2.25"]),
        ("sphere", "lmax", []),
    ],
)
def test_help_shows_default_of_each_mode(command, option, defaults):
    entries = re.split(r"\n  --", run_expecting_success(command, "--help"))
    (entry,) = (entry for entry in entries if entry.startswith(f"{option} "))
    assert re.findall(r"\[default:\s+(\S+)\]", entry) == defaults


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit", "give MAP, or set map in the --config file"),
        ("patches", "give ILC, or set ilc in the --config file"),
        ("sphere map.fits", "give --lmax, or set lmax in the --config file"),
        ("fit map.fits --foregrounds no", "'non-gaussian' or 'none'"),
        ("patches . --beam-arcmin 1", "--beam-arcmin needs a CAR or CEA map"),
        ("quadratic map.fits --distributed", "leave out --distributed"),
    ],
)
def test_missing_or_invalid_flag_is_named(tmp_path, arguments, message):
    assert message in run_expecting_error(*arguments.split(), "--out", tmp_path)


def test_help_imports_no_numerical_library_and_imports_leave_jax_config_unchanged():
    script = """
import sys
from skymuse.analysis.cli import app
app(["fit", "--help"], standalone_mode=False)
assert not {"jax", "numpy"} & sys.modules.keys()
import jax
initial_config = dict(jax.config.values)
import skymuse.analysis._fit.run
assert all(jax.config.values[name] == value for name, value in initial_config.items())
"""
    process = subprocess.run([sys.executable, "-c", script], check=False, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
