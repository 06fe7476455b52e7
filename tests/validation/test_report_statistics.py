"""The report's amplitudes and PTEs, and the test of the mocks' scatter, on skies made without skymuse."""

import shutil
from dataclasses import replace
from functools import cache

import healpy
import jax
import numpy as np
import pandas as pd
import pytest
from commands import run_expecting_success
from pixell_skies import observe_pixell_patch
from posteriors import build_theory_tables, simulate_full_sky_result
from report_pages import STORED_DIRECTORY, apply_windows, read_highlights, read_page
from scipy import stats
from spheres import assert_unit_normal, build_band_mask, compute_pixel_rms, draw_alm, to_maps

from skymuse.analysis._checks.verdict import PTE_THRESHOLD
from skymuse.analysis._reports.fit import compare_with_fiducial
from skymuse.analysis._reports.sphere import compare_with_theory, run_null_tests
from skymuse.analysis.bandpowers import bandpower_table
from skymuse.analysis.cosmology.inputs import read_bandpowers
from skymuse.inference import MUSE, chain_bandpowers, mock_bias
from skymuse.inference._likelihood.from_fit import build_window_group
from skymuse.inference._likelihood.from_sphere import SphereEstimate
from skymuse.inference._muse.shrinkage import estimate_shrunk_covariance
from skymuse.model import FlatSky, Instrument, LensingModel, SphereMap, SphereModel, fiducial_spectra

pytestmark = pytest.mark.validation

SIDE, PIXEL_ARCMIN, BEAM_ARCMIN, NOISE_UK_ARCMIN = 256, 2.25, 1.3, 4.0
SKY_COUNT, SIM_COUNT = 145, 100
TRUTH = {"A_TT": 1, "A_PP": 1}
MIN_KS_P = 1e-3


@cache
def observe_skies():
    arguments = SIDE, PIXEL_ARCMIN, fiducial_spectra(), BEAM_ARCMIN, NOISE_UK_ARCMIN
    return [sum(observe_pixell_patch(seed, *arguments)) for seed in range(SKY_COUNT)]


@cache
def fit_first_sky():
    model = LensingModel(FlatSky((SIDE, SIDE), PIXEL_ARCMIN), Instrument(NOISE_UK_ARCMIN, BEAM_ARCMIN))
    muse = MUSE(model, num_sims=SIM_COUNT)
    return model, muse.converge(jax.random.key(0), data=observe_skies()[0])


def test_independent_mocks_scatter_as_expected():
    table, tests = mock_bias(fit_first_sky()[1], observe_skies()[1:], TRUTH)
    print(f"\n{table.round(3).to_string()}\n", {test.name: f"{test.pte:.2g}" for test in tests})
    assert min(test.pte for test in tests) > PTE_THRESHOLD


def test_error_bars_of_100_simulations_describe_further_simulations():
    """The scatter also lacks the part of an error bar that is due to the prior on the foreground's shape."""
    model, _ = fit_first_sky()
    expansion = MUSE(model, num_sims=SIM_COUNT).expand(jax.random.key(100), data=observe_skies()[0])
    linear_fit, random = expansion.linear_fit, np.random.default_rng(0)
    scores = expansion.compute_simulated_scores(range(7 * SIM_COUNT))
    mock_scores = np.array([expansion.compute_score(data=sky) for sky in observe_skies()])
    sites = np.array([name.partition("[")[0] for name in linear_fit.names])
    ratios = []
    for _ in range(60):
        used, held_out = np.split(random.permutation(scores), [SIM_COUNT])
        fit = replace(linear_fit, scores=used, J=estimate_shrunk_covariance(used, linear_fit.H, sites)[0])
        gain = fit.covariance @ fit.weights
        scatters = [np.std(each @ gain.T, axis=0, ddof=1) for each in (held_out, mock_scores)]
        ratios.append([np.sqrt(np.diag(gain @ fit.J @ gain.T)), *scatters] / np.sqrt(np.diag(fit.covariance)))
    table = pd.DataFrame(np.mean(ratios, axis=0).T, linear_fit.names, ["expected", "simulations", "pixell"])
    print(f"\nScatter over the error bar\n{table.round(2)}")
    # An error bar is wrong if it is off by more than its stated Monte Carlo noise.
    assert np.all(np.abs(np.log(table.simulations / table.expected)) < 1 / np.sqrt(2 * SIM_COUNT))


def test_mocks_that_share_a_sky_fail():
    sky, random = observe_skies()[1], np.random.default_rng(0)
    mocks = sky + 0.5 * NOISE_UK_ARCMIN / PIXEL_ARCMIN * random.normal(size=(24, *sky.shape))
    ptes = {test.name: test.pte for test in mock_bias(fit_first_sky()[1], list(mocks), TRUTH).tests}
    assert max(ptes["mock scatter: A_TT"], ptes["mock scatter: A_PP"]) < PTE_THRESHOLD


def test_amplitudes_of_fits_are_calibrated():
    model, expansion = fit_first_sky()
    results = [expansion.fit(data=sky) for sky in observe_skies()[1:]]
    windows = build_window_group(model, results[0])
    with jax.enable_x64(True):
        comparisons = [compare_with_fiducial(each, bandpower_table(model, each), windows) for each in results]
        for name in ("PP", "TT"):
            amplitudes, errors = np.transpose([each.fit_amplitude(name) for each in comparisons])
            pulls = (amplitudes - 1) / errors
            ptes = np.array([each.test_spectrum(name).pte for each in comparisons])
            print(
                f"\nA_{name}: pulls {pulls.mean():.2f} +- {pulls.std():.2f}",
                "PTEs under 0.05:",
                np.sum(ptes < 0.05),
            )
            # All the skies share the Monte Carlo errors of one set of simulations.
            noise = np.sqrt(1 / len(results) + 1 / SIM_COUNT)
            assert abs(pulls.mean()) < 3.5 * noise
            assert abs(np.log(pulls.std())) < 3.5 * noise / np.sqrt(2)


def test_amplitudes_and_null_tests_on_the_sphere_are_calibrated(float64):
    random, edges = np.random.default_rng(0), np.arange(10, 51, 8)
    kinds = {"T": "temperature", "E": "polarisation", "B": "polarisation"}
    signal = np.tile([[1, 0.4, 0], [0.4, 1, 0], [0, 0, 0.3]], (edges.size - 1, 1, 1))
    theory = build_theory_tables(["TT", "TE", "EE"], signal[:, :2, :2], edges)
    pulls, ptes = [], []
    for _ in range(60):
        posterior, _ = simulate_full_sky_result(random, kinds, signal, [0.1] * 3, edges)
        comparison = compare_with_theory(chain_bandpowers(posterior), theory)
        pulls.append([(value - 1) / error for value, error in map(comparison.fit_amplitude, theory)])
        null_table, fault = run_null_tests(posterior)
        assert list(null_table.spectrum) == ["TB", "EB"], fault
        ptes.append([*(comparison.test_spectrum(name).pte for name in theory), *null_table.PTE])
    assert_unit_normal(pulls, "amplitudes of TT, TE and EE")
    ks_p = [stats.kstest(column, "uniform").pvalue for column in np.transpose(ptes)]
    print("KS p of the PTEs of TT, TE, EE, TB and EB", np.round(ks_p, 3))
    assert min(ks_p) > MIN_KS_P


def test_masked_shear_has_calibrated_amplitudes_and_null_tests(float64):
    nside, lmax, random = 8, 16, np.random.default_rng(0)
    signal = np.zeros((lmax + 1, 2, 2))
    signal[:, 0, 0] = 1e-6 / (np.arange(lmax + 1) + 5)
    noise = compute_pixel_rms(nside, 1e-8)
    pulls, ptes = [], []
    for _ in range(40):
        maps = to_maps(draw_alm(random, signal), nside) + noise * random.normal(size=(2, 12 * nside**2))
        sky = SphereMap(
            "shear", maps, noise, mask=build_band_mask(nside), pixel_window=False, convention="healpix"
        )
        estimate = SphereEstimate.from_model(jax.random.key(0), SphereModel([sky], lmax), progress_bar=False)
        comparison = compare_with_theory(estimate.select_bandpowers(["EE"], None), {"EE": signal[:, 0, 0]})
        amplitude, error = comparison.fit_amplitude("EE")
        pulls.append((amplitude - 1) / error)
        ptes.append([comparison.test_spectrum("EE").pte, *run_null_tests(estimate)[0].PTE])
    assert_unit_normal(pulls, "amplitude of EE")
    ks_p = [stats.kstest(column, "uniform").pvalue for column in np.transpose(ptes)]
    print("KS p of the PTEs of EE, EB and BB", np.round(ks_p, 3), "least", np.min(ptes, axis=0))
    assert min(ks_p) > MIN_KS_P


def test_windows_of_the_sphere_give_the_bandpowers_of_a_theory(tmp_path):
    nside, lmax, random = 8, 16, np.random.default_rng(0)
    healpy.write_map(tmp_path / "map.fits", random.normal(size=12 * nside**2), dtype=float)
    flags = f"--noise-per-pixel 0.3 --pixel-window none --lmax {lmax} --bins 3 --outputs bandpowers".split()
    run_expecting_success("sphere", tmp_path / "map.fits", *flags, "--out", tmp_path)
    theory = {"TT": random.uniform(size=lmax + 1)}
    expected = read_bandpowers(tmp_path).windows.bin_spectra(theory)
    np.testing.assert_allclose(apply_windows(tmp_path, theory), expected, rtol=1e-4)
    table = pd.read_csv(tmp_path / "bandpowers.csv")
    np.testing.assert_allclose(table.dl, table.cl * table.ell * (table.ell + 1) / (2 * np.pi))


def test_b_modes_of_shear_fail_their_null_test(float64):
    edges = np.arange(10, 51, 8)
    signal = np.tile([[1, 0], [0, 0.1]], (edges.size - 1, 1, 1))
    posterior, _ = simulate_full_sky_result(
        np.random.default_rng(0), {"E": "shear", "B": "shear"}, signal, [0.1] * 2, edges
    )
    verdicts = run_null_tests(posterior)[0].set_index("spectrum").verdict
    assert verdicts.to_dict() == {"EB": "passed", "BB": "FAILED"}


def test_stored_sphere_has_a_report(tmp_path):
    shutil.copytree(STORED_DIRECTORY / "sphere-1", tmp_path, dirs_exist_ok=True)
    run_expecting_success("report", tmp_path)
    assert list(read_highlights(tmp_path)) == ["A_TT"]
    assert "report-posterior.pdf" in read_page(tmp_path)
    assert (tmp_path / "report-maps.pdf").read_bytes().startswith(b"%PDF")
