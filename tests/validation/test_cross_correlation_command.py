"""Run `cross-correlate` from files, and pass its result to `cosmology` and `export`."""

import shutil

import healpy
import numpy as np
import pandas as pd
import pytest
import sacc
from astropy.io import fits
from astropy.wcs import WCS
from commands import run_expecting_error, run_expecting_success
from independent import ARCMIN, compute_multipoles
from scipy import fft

from skymuse.analysis.cosmology.inputs import read_bandpowers
from skymuse.inference import ConvergencePairs

pytestmark = pytest.mark.validation

SIDE = 128
OPTIONS = ["--convention", "west-north", "--stokes-frame", "grid", "--pixel-window", "none"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A blind fit with pairs that is then opened, and the sky's own convergence and shear as tracers."""
    directory = tmp_path_factory.mktemp("cross")
    run_expecting_success("simulate", "--rows", SIDE, "--columns", SIDE, "--out", directory)
    options = ["--sims", 40, "--save-pairs", "--blind", "--out", directory / "fit"]
    run_expecting_success("fit", "--config", directory / "fit.toml", *options)
    assert not list((directory / "fit").glob("kappa_*"))
    run_expecting_success("unblind", directory / "fit")
    kappa, header = fits.getdata(directory / "true_kappa.fits", header=True)
    ly, lx = compute_multipoles((2 * SIDE, 2 * SIDE), 2.25 * ARCMIN)
    factors = np.array([lx**2 - ly**2, 2 * lx * ly]) / np.maximum(lx**2 + ly**2, 1)
    shear = fft.irfft2(factors * fft.rfft2(kappa.astype(float), (2 * SIDE, 2 * SIDE)))[:, :SIDE, :SIDE]
    fits.writeto(
        directory / "shear.fits", shear + 0.02 * np.random.default_rng(0).normal(size=shear.shape), header
    )
    tracers = directory / "true_kappa.fits", directory / "shear.fits"
    run_expecting_success(
        "cross-correlate", directory / "fit", *tracers, *OPTIONS, "--out", directory / "cross"
    )
    return directory


def test_own_convergence_and_shear_have_unit_amplitude(directory):
    table = pd.read_csv(directory / "cross" / "bandpowers.csv")
    assert table.columns.tolist() == pd.read_csv(directory / "fit" / "bandpowers.csv").columns.tolist()
    covariance = pd.read_csv(directory / "cross" / "covariance.csv", index_col=0).to_numpy()
    for name in ("KG1", "KG2"):
        rows = (table.spectrum == name).to_numpy()
        weights = np.linalg.inv(covariance[np.ix_(rows, rows)]).sum(axis=0)
        amplitude, error = weights @ table.amplitude[rows] / weights.sum(), weights.sum() ** -0.5
        assert abs(amplitude - 1) < 3 * error < 0.6


def test_saved_noise_is_the_power_of_the_pairs_difference(directory):
    pairs = ConvergencePairs.load(directory / "fit" / "kappa_pairs.npz")
    noise = pd.read_csv(directory / "fit" / "kappa_noise.csv").query("ell_min > 300 and ell_max < 2500")
    modes = fft.rfft2(pairs.window * (pairs.reconstructed - pairs.true))
    power = np.mean(np.abs(modes) ** 2, axis=0) * pairs.grid.pixel_area / np.sum(pairs.window**2)
    ell = pairs.grid.ell
    expected = [power[(ell >= row.ell_min) & (ell < row.ell_max)].mean() for row in noise.itertuples()]
    assert expected
    np.testing.assert_allclose(noise.noise, expected, rtol=0.15)


def test_fit_without_pairs_gives_the_same_spectra(directory, tmp_path):
    shutil.copytree(directory / "fit", tmp_path / "fit", ignore=shutil.ignore_patterns("kappa_pairs.npz"))
    config = directory / "cross" / "cross_correlation.toml"
    run_expecting_success(
        "cross-correlate", tmp_path / "fit", "--config", config, "--out", tmp_path / "cross"
    )
    repeated, expected = (read_bandpowers(each / "cross") for each in (tmp_path, directory))
    assert np.all(
        np.abs(repeated.estimate - expected.estimate) < 0.02 * np.sqrt(np.diag(expected.covariance))
    )


def test_healpix_tracer_agrees_with_the_image(directory, tmp_path):
    kappa, header = fits.getdata(directory / "true_kappa.fits", header=True)
    pixels = healpy.ang2pix(
        256, *WCS(header).pixel_to_world_values(*np.indices(kappa.shape)[::-1]), lonlat=True
    ).ravel()
    counts = np.bincount(pixels, minlength=12 * 256**2)
    values = np.bincount(pixels, kappa.ravel(), counts.size) / np.where(counts > 25, counts, np.nan)
    healpy.write_map(tmp_path / "density.fits", values, coord="C", dtype=np.float32)
    arguments = "cross-correlate", directory / "fit", "--edges", "200,500"
    run_expecting_success(*arguments, tmp_path / "density.fits", "--out", tmp_path / "sphere")
    run_expecting_success(
        *arguments, directory / "true_kappa.fits", "--pixel-window", "none", "--out", tmp_path / "flat"
    )
    sphere, flat = (pd.read_csv(tmp_path / name / "bandpowers.csv").iloc[0] for name in ("sphere", "flat"))
    assert sphere.spectrum == "KG" and abs(sphere.cl - flat.cl) < 0.3 * flat.cl_error
    assert sphere.cl_error == pytest.approx(flat.cl_error, rel=0.15)


def test_fit_is_not_overwritten(directory):
    arguments = directory / "fit", directory / "true_kappa.fits", "--out", directory / "fit", "--overwrite"
    assert "another --out" in run_expecting_error("cross-correlate", *arguments)


def test_result_goes_to_sacc_and_cosmology(directory, tmp_path):
    z = np.arange(0.1, 3, 0.1)
    np.savetxt(tmp_path / "nz.txt", np.transpose([z, z**2 * np.exp(-2 * z)]), header="z dndz")
    config = tmp_path / "priors.toml"
    config.write_text(
        'systematics = "none"\n[redshifts]\nD1 = "nz.txt"\nE2 = "nz.txt"\n'
        "[parameters]\nbias_D1 = {min = 0.05, max = 5.0}\n"
    )
    run_expecting_success("export", directory / "cross", "--config", config, "--out", tmp_path / "export")
    data = sacc.Sacc.load_fits(str(tmp_path / "export" / "bandpowers-1.sacc"))
    assert set(data.get_data_types()) == {
        "cmbGalaxy_convergenceDensity_cl",
        "cmbGalaxy_convergenceShear_cl_e",
    }
    sums = np.array(data.get_tag("window_sum"))
    np.testing.assert_allclose(data.mean * sums, pd.read_csv(directory / "cross" / "bandpowers.csv").cl)
    arguments = "cosmology", directory / "cross", "--config", config, "--out", tmp_path / "chains"
    assert "share a map" in run_expecting_error(*arguments, directory / "fit")
    assert "bias_D1" in run_expecting_success(*arguments, "--spectra", "KG1", "--lmax", 1000)
