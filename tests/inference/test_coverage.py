"""The coverage check, and the calibration of the default lensing fit."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from independent import draw_source_mask, observe_patch
from scipy.stats import sem

from skymuse.analysis.validation_plots import plot_coverage
from skymuse.inference import MUSE, coverage
from skymuse.model import FlatSky, Instrument, LensingModel, fiducial_spectra

SIMULATION_KEY, SKY_KEY = jax.random.split(jax.random.key(0))
PATCH_SHAPE = (120, 140)


def scale_matrices(check, **factors):
    """Return `check` with J or H multiplied by a factor, in its fit and in the bootstrap samples."""
    linear_fit, *resampled_fits = (
        replace(fit, **{name: factor * getattr(fit, name) for name, factor in factors.items()})
        for fit in (check.linear_fit, *check.resampled_fits)
    )
    return replace(check, linear_fit=linear_fit, resampled_fits=resampled_fits)


@pytest.fixture(scope="module")
def linear_check():
    def sample_hierarchy(y):
        # The second prior is as informative as the data.
        centre = numpyro.sample("centre", dist.Normal(0, jnp.array([10, 0.2])))
        z = numpyro.sample("z", dist.Normal(centre[None], jnp.ones((50, 1))))
        numpyro.sample("y", dist.Normal(z, 1), obs=y)

    muse = MUSE(sample_hierarchy, "centre", 1000, progress_bar=False)
    return coverage(SKY_KEY, muse.expand(SIMULATION_KEY, np.zeros((50, 2))), 1000)


def test_linear_model_passes_with_analytic_standard_errors(linear_check):
    assert linear_check.passed
    np.testing.assert_allclose(linear_check.errors, [0.2, 0.2 / np.sqrt(2)], rtol=0.06)
    row = linear_check.table(by_element=True).iloc[0]
    np.testing.assert_allclose([row.mean_pull_error, row.rms_pull_error], np.sqrt([2e-3, 1e-3]), rtol=0.2)
    assert len(plot_coverage(linear_check).axes) == 2


def test_failures_name_affected_statistics(linear_check):
    assert "slope" in str(scale_matrices(linear_check, H=1.2).failures)
    failures = str(scale_matrices(linear_check, J=0.6).failures)
    assert all(statistic in failures for statistic in ("rms_pull", "coverage", "KS"))
    score_bias = 0.3 * np.sqrt(np.diag(linear_check.linear_fit.J))
    biased = replace(linear_check, scores=linear_check.scores + score_bias)
    assert "mean_pull" in str(biased.failures)
    assert "FAILED" in str(biased)


def observe_sky(random, spectra):
    """Return a map from the simulator that is independent of the package."""
    return observe_patch(random, PATCH_SHAPE, 2.25, spectra, 1.3, 4.0, fineness=2)[0]


@pytest.fixture(scope="module")
def masked_expansion():
    """Return the default fit of a masked patch of 23 square degrees, expanded at the fiducial."""
    mask = draw_source_mask(np.random.default_rng(0), PATCH_SHAPE)
    model = LensingModel(FlatSky(mask.shape, 2.25), Instrument.spt3g(), mask=mask)
    pixels = observe_sky(np.random.default_rng(0), fiducial_spectra())
    return MUSE(model, num_sims=400, progress_bar=False).expand(SIMULATION_KEY, pixels)


def test_default_masked_fit_passes_coverage(masked_expansion):
    check = coverage(SKY_KEY, masked_expansion, 300)
    assert check.passed, check
    for factors in ({"H": 1.2}, {"H": 0.8}, {"J": 0.7}):
        assert not scale_matrices(check, **factors).passed


@pytest.mark.parametrize(("spectrum", "change", "pair_count"), [("tt", 0.15, 8), ("pp", 0.5, 24)])
def test_default_masked_fit_has_unit_response_to_independent_skies(
    masked_expansion, spectrum, change, pair_count
):
    """Both skies of a pair have one seed, so the difference of their estimates tests H alone."""
    linear_fit = masked_expansion.linear_fit
    fiducial = fiducial_spectra()
    columns = np.flatnonzero(masked_expansion.space.get_site_mask([f"A_{spectrum.upper()}"]))
    gain = (linear_fit.covariance @ linear_fit.weights)[columns].mean(axis=0)

    def compute_score(seed, amplitude):
        spectra = fiducial._replace(**{spectrum: amplitude * getattr(fiducial, spectrum)})
        return masked_expansion.compute_score(data=observe_sky(np.random.default_rng(seed), spectra))

    responses = [
        gain @ (compute_score(seed, 1 + change) - compute_score(seed, 1 - change)) / (2 * change)
        for seed in range(pair_count)
    ]
    # The columns of H use the same simulations, so their Monte Carlo errors add coherently.
    draw_count = min(len(linear_fit.responses[column]) for column in columns)
    h_draws = sum(linear_fit.responses[column][:draw_count] for column in columns) @ gain
    error = np.hypot(sem(responses), sem(h_draws))
    # An error of 20% in H changes the response by at least 1 - 1 / 1.2.
    assert abs(np.mean(responses) - 1) < 3 * error < 1 - 1 / 1.2
