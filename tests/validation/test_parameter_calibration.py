"""The posterior of five cosmological parameters from three default patches, over many skies."""

from dataclasses import replace

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import softmax

from skymuse.analysis.simulate import source_mask
from skymuse.inference import MUSE, Likelihood, sample_cosmology
from skymuse.inference._likelihood.emulator import TheoryEmulator
from skymuse.inference._likelihood.from_fit import build_stored_bandpowers, build_window_group
from skymuse.model import FlatSky, Instrument, LensingModel, Theory, fiducial_spectra
from skymuse.model._cosmology.parameters import PLANCK_2018
from skymuse.model.cosmology import TheoryTerms

pytestmark = pytest.mark.validation
PATCH_COUNT = 3
TRIAL_COUNT = 200
SIMULATION_COUNT = 400
PRIORS = {"logA": (2.5, 3.5), "n_s": (0.7, 1.2), "omch2": (0.05, 0.2), "ombh2": (0.01, 0.04), "h": (0.45, 1)}
TRUTH = np.array([PLANCK_2018[name].default for name in PRIORS])


@pytest.fixture(scope="module")
def patches():
    """The bandpowers of independent skies, from one MUSE expansion at the true amplitudes."""
    grid = FlatSky((256, 256), 2.25)
    model = LensingModel(grid, Instrument(4, 1.3), mask=source_mask(np.random.default_rng(0), grid, 0.04))
    maps = (model.simulate(jax.random.key(seed))["data"] for seed in range(PATCH_COUNT * TRIAL_COUNT + 1))
    muse = MUSE(model, num_sims=SIMULATION_COUNT, progress_bar=False)
    expansion = muse.expand(jax.random.key(0), data=next(maps))
    group = build_window_group(model, expansion.fit())
    return [build_stored_bandpowers(group, expansion.fit(data=data)) for data in maps]


@pytest.fixture(scope="module")
def noise_free_posterior(patches):
    """The likelihood and the draws for bandpowers that equal their expectation."""
    with jax.enable_x64(True):
        patch = patches[0]
        fiducial = fiducial_spectra()
        theory = {"unlensed_TT": fiducial.tt, "PP": fiducial.pp}
        expected = np.asarray(Likelihood(patch, calibration="fixed").predict_bandpowers(theory)[0])
        scale = (expected + patch.offset) / (patch.estimate + patch.offset)
        patch = replace(patch, estimate=expected, covariance=patch.covariance * np.outer(scale, scale))
        likelihood = Likelihood(PATCH_COUNT * [patch], calibration="fixed")
    priors = {name: dist.Uniform(*limits) for name, limits in PRIORS.items()}
    theory = Theory(likelihood.pairs, likelihood.lmax)
    result = sample_cosmology(jax.random.key(0), likelihood, theory, priors, min_ess=2000, progress_bar=False)
    assert result.converged
    return likelihood, result


def test_noise_free_bandpowers_give_true_parameters(noise_free_posterior):
    """The peak tests the theory, the windows and the emulator. The mean includes the priors' volume."""
    _, result = noise_free_posterior
    draws = np.transpose([result.chains.samples[name] for name in PRIORS])
    peak = np.array([result.best_fit[name] for name in PRIORS])
    errors = draws.std(axis=0)
    peak_pulls = (peak - TRUTH) / errors
    mean_pulls = (draws.mean(axis=0) - TRUTH) / errors
    print(f"\n{list(PRIORS)}: errors {errors.round(4)}")
    print(f"Pulls of the peak {peak_pulls.round(2)}, and of the mean {mean_pulls.round(2)}")
    assert np.abs(peak_pulls).max() < 0.1 and np.abs(mean_pulls).max() < 0.3


def test_parameter_pulls_are_standard_normal(patches, noise_free_posterior, float64):
    """Each trial's posterior is found by importance sampling from one wide Gaussian."""
    likelihood, result = noise_free_posterior
    covariance = 3 * np.cov([result.chains.samples[name] for name in PRIORS])
    normals = np.random.default_rng(0).normal(size=(30_000, TRUTH.size))
    points = TRUTH + normals @ np.linalg.cholesky(covariance).T
    low, high = np.transpose(list(PRIORS.values()))
    is_inside = np.all((points > low) & (points < high), axis=1)
    points = points[is_inside]
    log_proposal = stats.norm.logpdf(normals[is_inside]).sum(axis=1)

    theory = Theory(likelihood.pairs, likelihood.lmax)
    nodes = dict(zip(PRIORS, points[:90].T, strict=True))
    tables = [theory(dict(zip(PRIORS, point, strict=True))) for point in points[:90]]
    terms = [TheoryTerms(spectra, None, {}) for spectra in tables]
    emulator = TheoryEmulator.fit_terms(theory, {}, nodes, terms, nodes)
    predictions = jax.lax.map(
        lambda point: likelihood.predict_bandpowers(emulator(dict(zip(PRIORS, point, strict=True))))[0],
        points,
        batch_size=500,
    )
    pulls = []
    for start in range(0, len(patches), PATCH_COUNT):
        trial = Likelihood(patches[start : start + PATCH_COUNT], calibration="fixed")
        log_likelihood = sum(
            jax.vmap(patch.compute_log_likelihood)(predictions) for patch in trial.measurements
        )
        weights = softmax(log_likelihood - log_proposal)
        mean = weights @ points
        pulls.append((mean - TRUTH) / np.sqrt(weights @ (points - mean) ** 2))
    mean, deviation = np.mean(pulls, axis=0), np.std(pulls, axis=0, ddof=1)
    print(f"\n{list(PRIORS)}: mean pull {mean.round(2)}, standard deviation {deviation.round(2)}")
    print(f"Pulls of h from {np.min(pulls, axis=0)[-1]:.2f} to {np.max(pulls, axis=0)[-1]:.2f}")
    # Three standard errors. All trials share the simulations, whose noise also enters the covariance.
    assert np.abs(mean).max() < 3 * np.sqrt(1 / TRIAL_COUNT + PATCH_COUNT / SIMULATION_COUNT)
    assert np.abs(deviation - 1).max() < 3 * np.sqrt(0.5 / TRIAL_COUNT + 1 / SIMULATION_COUNT)
