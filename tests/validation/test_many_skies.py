"""Test coverage over 500 masked skies, and that `skymuse fit` gives the same estimates for single skies."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
import pytest
from astropy.io import fits
from checkpoints import VALIDATION_DIRECTORY, cache_on_disk
from commands import run_expecting_success
from independent import draw_source_mask
from scipy.stats import kstest, sem

from skymuse.analysis.validation_plots import plot_coverage
from skymuse.inference import MUSE, Result, coverage
from skymuse.inference._problem.problem import Problem
from skymuse.model import Bins, FlatSky, Instrument, LensingModel

pytestmark = pytest.mark.validation

SIMULATION_KEY, SKY_KEY = jax.random.split(jax.random.key(0))
GRID = FlatSky((256, 256), 2.25)
MASK = draw_source_mask(np.random.default_rng(0), GRID.shape)
SKY_COUNT = 500
SIMULATION_COUNT = 1000
PAIR_COUNT = 200
SINGLE_FIT_COUNT = 8
COVERAGE_FIT_COUNT = 40


def build_model_and_map(**options):
    model = LensingModel(GRID, Instrument.spt3g(), mask=MASK, **options)
    return model, model.simulate(jax.random.key(1))["data"]


@cache_on_disk
def measure_coverage(foreground_shape):
    model, data = build_model_and_map(foreground_shape=foreground_shape)
    expansion = MUSE(model, num_sims=SIMULATION_COUNT, progress_bar=False).expand(SIMULATION_KEY, data)
    return coverage(SKY_KEY, expansion, SKY_COUNT if foreground_shape == "fitted" else 20)


@cache_on_disk
def measure_paper_bins():
    """Return three checks of a default fit with Doohan et al.'s bins.

    They are its coverage, that with J from more simulations, and its responses in the degenerate direction.
    """
    model, data = build_model_and_map(bins=Bins.paper())
    expansion = MUSE(model, progress_bar=False).expand(SIMULATION_KEY, data)
    default_fit, responses = expansion.linear_fit, measure_degenerate_responses(expansion)
    expansion.extend_simulations(SIMULATION_COUNT, 0)
    check = coverage(SKY_KEY, expansion, SKY_COUNT)
    return replace(check, linear_fit=default_fit, resampled_fits=()), check, responses


def measure_degenerate_responses(expansion):
    """Return the error of the first FG bin if the other FG bins are known, and that estimate's responses.

    Each response is from a pair of unused simulations. In one, that bin is higher by a quarter of its
    error, and TT and PP have their conditional means.
    """
    fit = expansion.linear_fit
    column = list(fit.names).index("A_FG[200-1800]")
    is_free = expansion.space.get_site_mask(["A_TT", "A_PP"]) | (np.arange(len(fit.names)) == column)
    covariance = np.linalg.pinv(fit.weights @ fit.H * np.outer(is_free, is_free), hermitian=True)
    error = np.sqrt(covariance[column, column])
    step = is_free * covariance[column] / error / 4
    indices = range(SIMULATION_COUNT - PAIR_COUNT, SIMULATION_COUNT)
    changes = expansion.compute_simulated_scores(indices, step) - expansion.compute_simulated_scores(indices)
    return error, changes @ (covariance[column] @ fit.weights) / step[column]


@cache_on_disk
def fit_single_sky(index, foreground_shape):
    """Return the result of `skymuse fit` for sky `index` of `measure_coverage`."""
    model, data = build_model_and_map(foreground_shape=foreground_shape)
    truth = measure_coverage(foreground_shape).truths[index]
    sky = Problem(model, (data,)).simulate_data(jax.random.fold_in(SKY_KEY, index), truth)
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        fits.writeto(directory / "map.fits", np.asarray(sky["data"]))
        fits.writeto(directory / "mask.fits", MASK)
        paths = [directory / "map.fits", "--mask", directory / "mask.fits", "--out", directory]
        flags = ["--noise-uk-arcmin", 4, "--beam-arcmin", 1.3, "--unit", "uK", "--pixel-arcmin", 2.25]
        flags += ["--foreground-shape", foreground_shape]
        run_expecting_success("fit", *paths, *flags, "--seed", index + 1)
        return replace(Result.load(directory / "result.nc"), latents={})


def assert_uniform_ptes(check):
    """Apply a plain KS test, which unlike `check.ks_p` does not allow for the shared Monte Carlo error."""
    p_value = kstest(check.pte, "uniform").pvalue
    print(f"KS p without allowance for shared Monte Carlo error: {p_value:.2g}")
    assert p_value > 1e-3


def test_error_bars_have_nominal_coverage():
    check = measure_coverage("fitted")
    print(f"\n{check}\n{check.table(by_element=True).round(3).to_string()}")
    plot_coverage(check).savefig(VALIDATION_DIRECTORY / "coverage.png", dpi=110)
    assert check.passed
    assert_uniform_ptes(check)


def test_coverage_check_fails_for_rescaled_h():
    check = measure_coverage("fitted")
    linear, *resampled = (replace(fit, H=1.2 * fit.H) for fit in (check.linear_fit, *check.resampled_fits))
    rescaled = replace(check, linear_fit=linear, resampled_fits=resampled)
    print(f"\nH scaled by 1.2:\n{rescaled}")
    assert not rescaled.passed


def test_joint_ptes_are_uniform_with_paper_bins():
    _, check, _ = measure_paper_bins()
    print(f"\nthe paper's bins: mean chi-squared {check.chi_squared.mean():.1f} for {len(check.names)}")
    print(f"KS p = {check.ks_p:.2g}, rms pull {np.sqrt(np.mean(check.pulls**2)):.3f}")
    assert_uniform_ptes(check)


def test_paper_bins_have_unit_pulls_with_default_simulation_count():
    check, _, _ = measure_paper_bins()
    rms_pull = np.sqrt(np.mean(check.pulls**2))
    print(f"\nrms pull with 100 simulations {rms_pull:.3f}")
    assert abs(rms_pull - 1) < 0.1


def test_degenerate_bins_have_unit_response():
    """The response would be 0 if noise in H were the source of the information."""
    _, _, (error, responses) = measure_paper_bins()
    print(f"\nfirst FG bin: error {error:.1f}, response {responses.mean():.2f} +- {sem(responses):.2f}")
    # H's own noise adds about 10%.
    assert abs(responses.mean() - 1) < 3 * np.hypot(sem(responses), 0.1) < 0.5


def test_single_fits_do_not_understate_their_errors():
    truths = measure_coverage("fitted").truths
    results = [fit_single_sky(index, "fitted") for index in range(COVERAGE_FIT_COUNT)]
    pulls = np.array(
        [
            (result.values - truth) / np.sqrt(np.diag(result.covariance + result.mc_covariance))
            for result, truth in zip(results, truths, strict=False)
        ]
    )
    mean_squares = np.mean(pulls**2, axis=1)
    print(f"\nrms pull {np.sqrt(mean_squares.mean()):.3f}, coverage {np.mean(np.abs(pulls) < 1):.3f}")
    assert mean_squares.mean() < 1 + 3 * mean_squares.std(ddof=1) / np.sqrt(COVERAGE_FIT_COUNT)


def test_single_fits_match_shared_expansion():
    """The shape is fixed, so that both use one estimator.

    A fitted shape's prior scales with the expansion point, and the hardening then follows each map.
    """
    check = measure_coverage("fixed")
    results = [fit_single_sky(index, "fixed") for index in range(SINGLE_FIT_COUNT)]
    shared_estimates = check.estimates[:SINGLE_FIT_COUNT]
    differences = np.array([result.values for result in results]) - shared_estimates
    mc_variances = [
        np.diag(
            result.mc_covariance + check.linear_fit.compute_mc_covariance(estimate - check.expansion_point)
        )
        for result, estimate in zip(results, shared_estimates, strict=True)
    ]
    rms_over_mc_error = np.sqrt(np.mean(differences**2 / mc_variances))
    rms_over_error = np.sqrt(np.mean((differences / check.errors) ** 2))
    error_ratios = np.sqrt([np.diag(result.covariance) for result in results]) / check.errors
    print(f"\nrms difference: {rms_over_mc_error:.2f} Monte Carlo errors, {rms_over_error:.3f} sigma")
    print(f"error bars over the shared ones: {error_ratios.mean():.3f}, scatter {error_ratios.std():.3f}")
    assert abs(rms_over_mc_error - 1) < 3 / np.sqrt(2 * differences.size)
    assert abs(error_ratios.mean() - 1) < 0.05
