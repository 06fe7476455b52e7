"""Recovery of a cosmology other than Planck's by the commands, from independently simulated skies."""

import json
import time

import healpy
import jax
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from checkpoints import create_cache_directory
from commands import run_expecting_success
from independent import draw_source_mask, observe_patch
from posteriors import simulate_full_sky_result
from scipy import stats
from spheres import build_band_mask, draw_alm, to_maps
from theories import compute_cmb_spectra, compute_limber_spectra, write_redshifts

from skymuse.analysis.cosmology.inputs import read_bandpowers
from skymuse.inference import Flow, Likelihood
from skymuse.model import fiducial_spectra

pytestmark = pytest.mark.validation
SKY_COUNT = 10


def assert_cosmology_recovered(directory, results, settings_text, truth, planck_values, true_spectra):
    """Test the joint posterior of all `results` against `truth`, and their chi-squared at `true_spectra`."""
    settings_path = directory / "run.toml"
    settings_path.write_text(settings_text)
    output_directory = directory / "out"
    start = time.perf_counter()
    arguments = ["--config", settings_path, "--out", output_directory, "--overwrite"]
    print(run_expecting_success("cosmology", *results, *arguments))
    checks = json.loads((output_directory / "cosmology.json").read_text())
    summary = pd.read_csv(output_directory / "parameters.csv", index_col=0).loc[list(truth)]
    pulls = (summary["mean"] - list(truth.values())) / summary.sd
    planck_pulls = (summary["mean"] - list(planck_values)) / summary.sd
    print(
        f"Pulls {pulls.round(2).to_dict()}, from Planck {planck_pulls.round(1).tolist()}; "
        f"{checks}; {time.perf_counter() - start:.0f} s"
    )
    assert pulls.abs().max() < 3 < planck_pulls.abs().max()

    with jax.enable_x64(True):
        measurements = [read_bandpowers(result) for result in results]
        chi_squared = sum(
            Likelihood(measurement, calibration="fixed").compute_chi_squared(true_spectra)
            for measurement in measurements
        )
    bandpower_count = sum(measurement.estimate.size for measurement in measurements)
    print(f"Against the true spectra: chi2 {chi_squared:.0f} for {bandpower_count}")
    assert 0.001 < stats.chi2.sf(chi_squared, bandpower_count) < 0.999


def test_ten_patches_recover_their_cosmology():
    directory = create_cache_directory("patches")
    tt, pp, _ = compute_cmb_spectra(6000, As=1e-10 * np.exp(3.15), ns=0.91, omch2=0.128)
    spectra = (tt, pp, 1.2 * fiducial_spectra().fg)
    map_path, mask_path = directory / "map.fits", directory / "mask.fits"
    flags = ["--unit=uK", "--pixel-arcmin=2.25", "--noise-uk-arcmin=4", "--beam-arcmin=1.3"]
    results = [directory / f"fit-{seed}" for seed in range(SKY_COUNT)]
    for seed, result in enumerate(results):
        if (result / "result.nc").exists():
            continue
        random = np.random.default_rng([7, seed])
        pixels, _ = observe_patch(random, (256, 256), 2.25, spectra, 1.3, 4.0)
        fits.writeto(map_path, pixels, overwrite=True)
        fits.writeto(mask_path, draw_source_mask(random, pixels.shape), overwrite=True)
        run_expecting_success("fit", map_path, "--mask", mask_path, *flags, "--seed", seed, "--out", result)
    assert_cosmology_recovered(
        directory,
        results,
        'calibration = "fixed"\n[parameters]\nlogA = {min = 2.5, max = 3.5}\n'
        "n_s = {min = 0.7, max = 1.2}\nomch2 = {min = 0.08, max = 0.17}\n",
        truth={"logA": 3.15, "n_s": 0.91, "omch2": 0.128},
        planck_values=(3.0448, 0.966, 0.1201),
        true_spectra={"unlensed_TT": tt, "PP": pp},
    )


def test_ten_shear_skies_recover_their_cosmology():
    """The skies are simulated with Limber's approximation, which is accurate to 1% from l = 20."""
    directory = create_cache_directory("shear")
    nside = 32
    noise_rms = 3e-3
    signal = compute_limber_spectra(95, (0.6, 1.2), sigma_8=0.95, omch2=0.22 * 0.6732117**2)
    mask = build_band_mask(nside, 0.3)
    healpy.write_map(directory / "mask.fits", mask, dtype=np.uint8, overwrite=True)
    map_paths = [directory / "near.fits", directory / "far.fits"]
    flags = [
        f"--mask={directory / 'mask.fits'}",
        f"--noise-per-pixel={noise_rms}",
        "--convention=healpix",
        "--pixel-window=none",
        "--lmax=67",
        "--bins=4,20,32,44,56,68",
        "--min-ess=100",
        "--chains=2",
        "--outputs=chains",
    ]
    results = [directory / f"sphere-{seed}" for seed in range(SKY_COUNT)]
    for seed, result in enumerate(results):
        if (result / "result.nc").exists():
            continue
        random = np.random.default_rng([8, seed])
        for path, e_modes in zip(map_paths, draw_alm(random, signal), strict=True):
            shear = to_maps(np.stack([e_modes, np.zeros_like(e_modes)]), nside)
            noise = noise_rms * random.normal(size=(2, mask.size))
            healpy.write_map(path, shear + noise, dtype=float, column_names=["g1", "g2"], overwrite=True)
        run_expecting_success("sphere", *map_paths, *flags, "--seed", seed, "--out", result)
    write_redshifts(directory / "near.txt", 0.6)
    write_redshifts(directory / "far.txt", 1.2)
    assert_cosmology_recovered(
        directory,
        results,
        'systematics = "none"\nlmin = 20\n[redshifts]\nE1 = "near.txt"\nE2 = "far.txt"\n[parameters]\n'
        "sigma_8 = {min = 0.5, max = 1.4}\nOmega_cdm = {min = 0.1, max = 0.5}\n",
        truth={"sigma_8": 0.95, "Omega_cdm": 0.22},
        planck_values=(0.812, 0.265),
        true_spectra={"E1E1": signal[:, 0, 0], "E1E2": signal[:, 0, 1], "E2E2": signal[:, 1, 1]},
    )


def test_gaussian_and_flow_likelihoods_agree_at_low_multipoles(tmp_path):
    tt, ee, bb, te = compute_cmb_spectra(20, tau=0.08, lens_potential_accuracy=1)[2][3:].T
    zeros = np.zeros_like(tt)
    signal = np.moveaxis([[tt, te, zeros], [te, ee, zeros], [zeros, zeros, bb]], -1, 0)
    kinds = {"T": "temperature", "E": "polarisation", "B": "polarisation"}
    posterior, _ = simulate_full_sky_result(
        np.random.default_rng(0), kinds, signal, [1e-3, 2e-3, 2e-3], np.arange(3, 22), 10_000
    )
    posterior.save(tmp_path / "result.nc")
    (tmp_path / "run.toml").write_text(
        'calibration = "fixed"\nmin_ess = 4000\n[parameters]\ntau = {min = 0.02, max = 0.15}\n'
    )

    def sample_tau(likelihood):
        arguments = ["--config", tmp_path / "run.toml", "--likelihood", likelihood]
        print(run_expecting_success("cosmology", tmp_path, *arguments, "--out", tmp_path / likelihood))
        return pd.read_csv(tmp_path / likelihood / "parameters.csv").iloc[0]

    gaussian, flow = sample_tau("gaussian"), sample_tau("flow")
    assert abs(flow["mean"] - gaussian["mean"]) < 0.25 * gaussian.sd
    assert abs(flow["mean"] - 0.08) < 3 * flow.sd
    assert flow.sd == pytest.approx(gaussian.sd, rel=0.1)
    assert Flow.load(tmp_path / "flow" / "flow-1.npz").size == 6 * 18
