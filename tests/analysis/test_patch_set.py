"""`skymuse fit` of a directory of patches, whose skies were made without skymuse."""

import shutil

import healpy
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from commands import run_expecting_error, run_expecting_success
from independent import ARCMIN, observe_patch
from scipy.stats import chi2

from skymuse.analysis._io.writers import write_patch
from skymuse.analysis._settings.cosmology import CosmologySettings
from skymuse.analysis.cosmology._problem import CosmologyProblem
from skymuse.analysis.geometry import build_equal_area_wcs
from skymuse.inference import Result
from skymuse.model import FlatSky, MapResponse, fiducial_spectra

SHAPE = (80, 80)
MASKED_ROW_COUNTS = (0, 30)
NAMES = ["patch-01", "patch-02"]
FLAGS = ["--sims", 30]


@pytest.fixture(scope="module")
def patch_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("patches")
    random = np.random.default_rng(0)
    beam = healpy.gauss_beam(1.3 * ARCMIN, 8000)
    noise = np.full(beam.size, (4 * ARCMIN) ** 2)
    response = MapResponse(beam, np.ones((1, beam.size)), noise, flat_window="square")
    for name, row_count in zip(NAMES, MASKED_ROW_COUNTS, strict=True):
        pixels, _ = observe_patch(random, SHAPE, 2.25, fiducial_spectra(), 1.3, 4)
        wcs = build_equal_area_wcs(FlatSky(SHAPE, 2.25), (row_count, 0))
        keep = np.indices(SHAPE)[0] >= row_count
        write_patch(directory / f"{name}.fits", pixels, keep, wcs, response, "T", None)
    return directory


@pytest.fixture(scope="module")
def blind_directory(patch_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("blind")
    run_expecting_success("fit", patch_directory, *FLAGS, "--blind", "--out", directory)
    return directory


@pytest.fixture(scope="module")
def output_directory(blind_directory, tmp_path_factory):
    directory = shutil.copytree(blind_directory, tmp_path_factory.mktemp("unblinded") / "fit")
    run_expecting_success("unblind", directory)
    return directory


def test_blind_fit_seals_combination_and_every_patch(blind_directory):
    tables = list(blind_directory.rglob("bandpowers.csv"))
    assert len(tables) == 3
    assert all(pd.read_csv(path).amplitude.isna().all() for path in tables)
    suffixes = {path.suffix for path in blind_directory.rglob("[!.]*") if path.is_file()}
    assert not suffixes & {".nc", ".npz", ".png", ".fits"}
    assert not [*blind_directory.rglob("covariance.csv"), *blind_directory.rglob("parameters.csv")]


def test_combination_agrees_with_truth_and_is_more_precise_than_each_patch(output_directory):
    table = pd.read_csv(output_directory / "bandpowers.csv")
    covariance = pd.read_csv(output_directory / "covariance.csv", index_col=0).to_numpy()
    residuals = table.amplitude.to_numpy() - 1
    assert chi2.sf(residuals @ np.linalg.solve(covariance, residuals), len(table)) > 1e-3
    for name in NAMES:
        patch_table = pd.read_csv(output_directory / name / "bandpowers.csv")
        assert patch_table.ell_max.equals(table.ell_max)
        assert (table.amplitude_error < patch_table.amplitude_error).all()


def test_weights_follow_area_and_seeds_differ(output_directory):
    table = pd.read_csv(output_directory / "patches.csv")
    assert table.patch.tolist() == NAMES
    assert table.seed.tolist() == [0, 1]
    assert table.area_deg2[1] / table.area_deg2[0] == pytest.approx(50 / 80)
    assert table.weight.tolist() == pytest.approx([80 / 130, 50 / 130])


def test_interrupted_run_resumes_but_keeps_fits_of_other_inputs(patch_directory, output_directory, tmp_path):
    directory = shutil.copytree(output_directory, tmp_path / "fit")
    assert "already holds" in run_expecting_error("fit", patch_directory, *FLAGS, "--out", directory)
    for path in directory.glob("*.*"):
        path.unlink()
    assert "--overwrite" in run_expecting_error(
        "fit", patch_directory, *FLAGS, "--seed", 5, "--out", directory
    )
    kept, original = (Result.load(path / "patch-01/result.nc") for path in (directory, output_directory))
    np.testing.assert_array_equal(kept.values, original.values)
    (directory / "patch-01/checks.csv").touch()
    run_expecting_success("fit", "--config", output_directory / "settings.toml", "--out", directory)
    assert (directory / "patch-01/checks.csv").exists()
    # A default such as stokes = "T" would override the value that a patch stores.
    assert "stokes" not in (directory / "settings.toml").read_text()
    assert (directory / "bandpowers.csv").read_text() == (output_directory / "bandpowers.csv").read_text()


def test_cosmology_reads_every_patch_and_other_commands_name_one(output_directory):
    settings = CosmologySettings.from_config(results=[output_directory], calibration="fixed")
    assert len(CosmologyProblem.from_settings(settings).measurements) == 2
    for command in ("check", "report"):
        assert "combines 2 patches" in run_expecting_error(command, output_directory)


def test_invalid_directories_are_rejected_before_any_fit(patch_directory, tmp_path):
    inputs, output = tmp_path / "patches", tmp_path / "fit"
    inputs.mkdir()
    arguments = ["fit", inputs, *FLAGS, "--out", output]
    assert "no patch-NN.fits" in run_expecting_error(*arguments)
    for name in NAMES:
        shutil.copy(patch_directory / "patch-01.fits", inputs / f"{name}.fits")
    assert "count twice" in run_expecting_error(*arguments)
    with fits.open(inputs / "patch-02.fits", "update") as hdus:
        hdus[0].data = hdus[0].data[::-1].copy()
    assert "count twice" in run_expecting_error(*arguments)
    fits.setval(inputs / "patch-02.fits", "BUNIT", value="Jy")
    assert "patch-02.fits" in run_expecting_error(*arguments)
    assert "describes one map" in run_expecting_error(*arguments, "--mask", inputs / "patch-01.fits")
    assert "is a directory" in run_expecting_error(*arguments, "--distributed")
    assert not output.exists()
    (output / "patch-03").mkdir(parents=True)
    assert "delete or move it" in run_expecting_error("fit", patch_directory, *FLAGS, "--out", output)
