"""Run the code blocks of the README and the docs. The slowest ones run in the tests of their subjects."""

import os
import subprocess
import sys
from pathlib import Path

import arviz
import healpy
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from manual import read_code_blocks
from scipy.stats import invgamma
from spheres import build_band_mask, draw_alm, to_maps
from surveys import Survey, compute_knee_noise, write_survey
from theories import compute_cmb_spectra, compute_limber_spectra, write_redshifts

from skymuse.analysis.geometry import build_equal_area_wcs
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.model import FlatSky, Instrument, LensingModel, fiducial_spectra

pytestmark = pytest.mark.validation

# The amplitudes of the sky that each page simulates and fits.
TRUTH_BY_PAGE = {
    "README.md": {"A_TT": 1, "A_PP": 1.3},
    "docs/extending.md": {"A_TT": 1, "A_PP": 1},
    "docs/lensing-maps.md": {"A_TT": 1, "A_PP": 1},
    "docs/checks.md": {"A_PP": 1},
    "docs/foregrounds.md": {"A_TT": 1, "A_PP": 1},
    "docs/surveys.md": {"A_TT": 1, "A_PP": 1},
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_python_blocks(page):
    """Run the Python blocks of `page` as one script, and return its global variables."""
    namespace = {}
    exec("\n".join(read_code_blocks(page, "python")), namespace)
    return namespace


def run_shell_script(script):
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-ec", script], env=os.environ | {"PATH": search_path}, check=True)


def test_example_of_several_bands_recovers_truth():
    assert run_python_blocks("docs/bands.md")["result"].chi_squared({"A_TSZ": 1.5, "A_PP": 1.0}).pte > 1e-3


@pytest.mark.parametrize("page", TRUTH_BY_PAGE)
def test_lensing_example_recovers_truth_with_forecast_error(page):
    result = run_python_blocks(page)["result"]
    assert result.chi_squared(TRUTH_BY_PAGE[page]).pte > 1e-3

    # Every example has about this area and noise level. The forecast is not marginalised over other spectra.
    reference_model = LensingModel(FlatSky((128, 128), 2.25), Instrument.spt3g())
    forecast_error = Forecast(reference_model).compute_amplitude_information("PP").sum() ** -0.5
    lensing_covariance = result.drop(*result.blocks.keys() - {"A_PP"}).covariance
    assert 0.5 < np.linalg.inv(lensing_covariance).sum() ** -0.5 / forecast_error < 3


def test_model_example_gives_same_lensing_by_spline_and_flow():
    namespace = run_python_blocks("docs/model.md")
    assert np.std(namespace["lensed"] - namespace["by_flow"]) < 0.1 * np.std(
        namespace["lensed"] - namespace["sky"]["T"]
    )


def test_flow_example_matches_exact_mean_log_density():
    namespace = run_python_blocks("docs/flows.md")
    expected = invgamma(np.arange(2, 12)).logpdf(namespace["samples"]).sum(axis=1).mean()
    assert namespace["flow"].log_prob(namespace["samples"]).mean() == pytest.approx(expected, abs=0.1)


def test_funnel_example_matches_closed_form():
    """The data are Gaussian with variance exp(theta) + 1."""
    namespace = run_python_blocks("docs/muse.md")
    result = namespace["result"]
    data = np.asarray(namespace["y"])
    variance = np.mean(data**2)
    assert abs(result.estimate["theta"] - np.log(variance - 1)) < 4 * result.mc_error["theta"]
    expected_std = np.sqrt(2 / data.size) * variance / (variance - 1)
    assert result.std["theta"] == pytest.approx(expected_std, rel=4 * result.std_noise[0])


def test_files_example_reads_expected_grid():
    assert run_python_blocks("docs/files.md")["model"].grid == FlatSky((100, 100), 2.0)


def test_car_example_keeps_native_shape():
    assert run_python_blocks("docs/car.md")["model"].grid.resampling.native_shape == (480, 720)


def test_sphere_example_converges():
    assert run_python_blocks("docs/sphere.md")["posterior"].converged


def test_cosmology_example_has_expected_posterior_width():
    draws = run_python_blocks("docs/cosmology.md")["mcmc"].get_samples()["A"]
    assert draws.std() == pytest.approx(0.07, abs=0.01)


def test_readme_commands_write_checks():
    run_shell_script(read_code_blocks("README.md", "sh")[1])
    assert Path("results/checks.png").exists()


def test_documented_settings_file_sets_bins():
    Path("fit.toml").write_text(*read_code_blocks("docs/commands.md", "toml"))
    run_shell_script(read_code_blocks("docs/commands.md", "sh")[0])
    run_shell_script("skymuse fit --config fit.toml --out configured")
    assert "A_PP[400-3000]" in Path("configured/covariance.csv").read_text()


def test_survey_commands_unblind_only_requested_fit(tmp_path):
    survey = Survey((160, 200), compute_knee_noise())
    rng = np.random.default_rng(0)
    skies = [survey.draw_sky(rng, fiducial_spectra()) for _ in range(5)]
    write_survey(tmp_path, survey, survey.draw_splits(rng, skies[0]))
    fits.writeto("mocks.fits", np.array([sky + survey.draw_noise(rng) for sky in skies[1:]]))
    with fits.open("map.fits", "update") as hdus:
        hdus[0].header.update(build_equal_area_wcs(FlatSky(survey.shape, 2.25)).to_header())
    run_shell_script(*read_code_blocks("docs/surveys.md", "sh"))
    assert Path("all/result.nc").exists()
    assert not Path("low/result.nc").exists()


def write_shear_catalogue_maps(rng, nside, mask):
    """Write the shear maps, galaxy counts and redshift distributions of two tomographic bins."""
    redshifts = {"near": 0.6, "far": 1.2}
    shear_modes = draw_alm(
        rng, compute_limber_spectra(3 * nside - 1, tuple(redshifts.values()), H0=70, sigma_8=0.8)
    )
    for index, (name, redshift) in enumerate(redshifts.items()):
        counts = mask * rng.poisson(10_000, mask.size)
        noise = 0.3 * rng.normal(size=(2, mask.size)) / np.sqrt(np.maximum(counts, 1))
        e_modes = shear_modes[index]
        shear = healpy.ud_grade(to_maps(np.stack([e_modes, np.zeros_like(e_modes)]), 4 * nside), nside)
        healpy.write_map(f"{name}.fits", [[1], [-1]] * shear + noise, column_names=["g1", "g2"])
        healpy.write_map(f"n{index + 1}.fits", counts)
        write_redshifts(Path(f"{name}.txt"), redshift)


def test_sphere_and_cosmology_commands_recover_sigma_8():
    nside = 32
    rng = np.random.default_rng(0)
    mask = build_band_mask(nside, 0.2)
    modes = healpy.synalm(compute_cmb_spectra(3 * nside - 1)[2].T, new=True)
    noise = [[5], [7], [7]] * rng.normal(size=(3, mask.size))
    healpy.write_map("iqu.fits", healpy.alm2map(modes, nside, fwhm=np.radians(2)) + noise, column_units="uK")
    healpy.write_map("mask.fits", mask, dtype=np.uint8)
    write_shear_catalogue_maps(rng, nside, mask)
    Path("priors.toml").write_text(*read_code_blocks("docs/cosmology.md", "toml"))

    run_shell_script(*read_code_blocks("docs/sphere.md", "sh"))
    run_shell_script(*read_code_blocks("docs/cosmology.md", "sh"))

    assert set(pd.read_csv("cmb/spectra.csv").spectrum) == {"TT", "TE", "TB", "EE", "EB", "BB"}
    sigma_8 = arviz.from_netcdf("parameters/cosmology.nc").posterior["sigma_8"]
    assert abs(sigma_8.mean() - 0.8) < 3 * sigma_8.std()
    assert list(Path("exported").glob("*.sacc"))


def test_ilc_command_writes_map():
    nside = 256
    rng = np.random.default_rng(0)
    sky = to_maps(draw_alm(rng, fiducial_spectra().tt[: 3 * nside, None, None]), nside)
    for frequency_ghz in (95, 150, 220):
        healpy.write_map(f"{frequency_ghz}.fits", sky + rng.normal(size=sky.size), column_units="uK")
    healpy.write_map("mask.fits", build_band_mask(nside), dtype=np.uint8)
    run_shell_script(read_code_blocks("docs/fullsky.md", "sh")[1])
    assert Path("ilc/ilc.fits").exists()
