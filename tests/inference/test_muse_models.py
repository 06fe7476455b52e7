"""Common NumPyro models, each with a feature that could make MUSE's result wrong without an error."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy.optimize import brentq, minimize

from skymuse.inference import MUSE, ModelError, NotConvergedError
from skymuse.inference._problem.problem import Problem

SIM_COUNT = 400


def run_muse(model, params, data, **options):
    return MUSE(model, params, SIM_COUNT, progress_bar=False, **options).run(jax.random.key(0), data)


def assert_matches_gaussian(result, mean, std):
    np.testing.assert_array_less(np.abs(result.values - mean), 4 * std / np.sqrt(SIM_COUNT))
    np.testing.assert_array_less(np.abs(np.sqrt(np.diag(result.covariance)) / std - 1), 4 * result.std_noise)
    assert result.std_noise.max() < 0.07


@pytest.mark.parametrize(
    "noise_prior", [pytest.param(dist.HalfNormal(5.0), marks=pytest.mark.validation), dist.Gamma(1e-3, 1e-3)]
)
def test_noise_level_omitted_from_params_is_fitted(noise_prior):
    """The data have an integer dtype, which must not truncate the simulations."""
    random = np.random.default_rng(0)
    x = random.normal(size=2000) + 1
    y = np.round(3 * x + random.normal(0, 4, x.size)).astype(np.int8)

    def sample_regression(y):
        slope = numpyro.sample("slope", dist.Normal(0, 100))
        numpyro.sample("y", dist.Normal(slope * x, numpyro.sample("noise", noise_prior)), obs=y)

    result = run_muse(sample_regression, ["slope"], y)
    expected_slope = x @ y / (x @ x)
    residual_std = np.std(y - expected_slope * x)
    assert result.names == ["slope"]
    assert_matches_gaussian(result, expected_slope, residual_std / np.sqrt(x @ x))
    np.testing.assert_allclose(result.latents["noise"], residual_std, rtol=0.01)


def test_non_centred_effects_stay_latent_while_coefficients_are_fitted():
    x = np.random.default_rng(0).normal(size=(500, 2))
    group = np.arange(500) % 10

    def sample_mixed_model(y):
        scale = numpyro.sample("scale", dist.HalfNormal())
        mean = numpyro.sample("mean", dist.Normal())
        effects = numpyro.sample("effects", dist.Normal(jnp.zeros(10)))
        slopes = numpyro.sample("slopes", dist.Normal(jnp.zeros(2)))
        numpyro.sample("y", dist.Poisson(jnp.exp(mean + scale * effects[group] + x @ slopes)), obs=y)

    problem = Problem(sample_mixed_model, (np.arange(500) % 4,), params=["mean"])
    assert problem.nuisances == ["scale", "slopes"]
    assert problem.roles.latents == ["effects"]


def build_scale_model(prior, is_variance=False):
    """Return a model whose parameter "tau" is the latents' variance, or else their standard deviation."""

    def sample_scale_model(y):
        tau = numpyro.sample("tau", prior)
        z = numpyro.sample("z", dist.Normal(jnp.zeros(y.size), jnp.sqrt(tau) if is_variance else tau))
        numpyro.sample("y", dist.Normal(z, 1), obs=y)

    return sample_scale_model


def draw_data(mean_square):
    y = np.random.default_rng(0).normal(size=200)
    return y * np.sqrt(mean_square / np.mean(y**2))


def test_standard_deviation_converges_from_near_zero():
    result = run_muse(build_scale_model(dist.Uniform(0, 20)), ["tau"], draw_data(1.25), init={"tau": 0.03})
    assert abs(result.estimate["tau"] - 0.5) < 4 * result.mc_error["tau"]


@pytest.mark.parametrize(
    ("prior", "is_variance"),
    [(dist.HalfCauchy(5.0), False), pytest.param(dist.Exponential(30.0), True, marks=pytest.mark.validation)],
)
def test_peak_at_bound_raises(prior, is_variance):
    with pytest.raises(NotConvergedError, match="'tau' peaks at the edge"):
        run_muse(build_scale_model(prior, is_variance), ["tau"], draw_data(0.9))


def test_estimate_far_outside_support_warns(caplog):
    result = run_muse(build_scale_model(dist.Uniform(0, 2), is_variance=True), ["tau"], draw_data(0.3))
    assert abs(result.estimate["tau"] + 0.7) < 0.2
    assert "does not describe the data" in caplog.text


@pytest.mark.validation
def test_poisson_regression_matches_laplace_approximation():
    random = np.random.default_rng(0)
    x = random.normal(size=(1000, 12)) / 4
    y = random.poisson(np.exp(3 + x @ random.normal(0, 0.5, 12)))

    def sample_counts(y):
        slopes = numpyro.sample("slopes", dist.Normal(jnp.zeros(12)))
        numpyro.sample("y", dist.Poisson(jnp.exp(3 + x @ slopes)), obs=y)

    def compute_loss_and_gradient(slopes):
        rate = np.exp(3 + x @ slopes)
        return np.sum(rate - y * (x @ slopes)) + slopes @ slopes / 2, x.T @ (rate - y) + slopes

    mode = minimize(compute_loss_and_gradient, np.zeros(12), jac=True).x
    covariance = np.linalg.inv(x.T * np.exp(3 + x @ mode) @ x + np.eye(12))
    assert_matches_gaussian(run_muse(sample_counts, ["slopes"], y), mode, np.sqrt(np.diag(covariance)))


@pytest.mark.validation
def test_state_space_model_in_scan_matches_least_squares():
    lags = np.subtract.outer(np.arange(100), np.arange(100))
    impulse_response = np.tril(0.7 ** np.abs(lags))
    covariance = impulse_response @ impulse_response.T + np.eye(100)
    drift_response = impulse_response.sum(axis=1)
    y = np.random.default_rng(0).multivariate_normal(2 * drift_response, covariance)

    def sample_time_series(y):
        drift = numpyro.sample("drift", dist.Uniform(-5, 5))

        def advance_state(state, observed):
            state = numpyro.sample("z", dist.Normal(0.7 * state + drift, 1))
            numpyro.sample("y", dist.Normal(state, 1), obs=observed)
            return state, None

        scan(advance_state, 0.0, y)

    weights = np.linalg.solve(covariance, drift_response)
    precision = weights @ drift_response
    result = run_muse(sample_time_series, ["drift"], y)
    assert_matches_gaussian(result, weights @ y / precision, precision**-0.5)


@pytest.mark.allow_rank_promotion  # inside NumPyro's MultivariateNormal
@pytest.mark.validation
def test_correlation_matrix_matches_maximum_likelihood():
    true_matrix = np.array([[1, 0.6], [0.6, 1]])
    y = np.random.default_rng(0).multivariate_normal([0, 0], true_matrix, 1000)

    def sample_correlated_pairs(y):
        cholesky = numpyro.sample("L", dist.LKJCholesky(2))
        numpyro.sample("y", dist.MultivariateNormal(scale_tril=cholesky), obs=y)

    result = run_muse(sample_correlated_pairs, ["L"], y)
    correlation, std = result.estimate["L"][1, 0], result.std["L"][1, 0]
    # The prior is flat, and with unit variances the likelihood equation is a cubic.
    moments = y.T @ y / len(y)
    expected = brentq(lambda r: r * (1 - r**2) + (1 + r**2) * moments[0, 1] - r * np.trace(moments), 0, 1)
    assert abs(correlation - expected) < 4 * result.mc_error["L"][1, 0]
    np.testing.assert_allclose(std, (1 - 0.6**2) / np.sqrt((1 + 0.6**2) * len(y)), rtol=0.2)
    # Of the four elements of L, one is free. The others contribute to the chi-squared at second order.
    test = result.chi_squared({"L": np.linalg.cholesky(true_matrix)})
    assert test.degrees_of_freedom == 1
    np.testing.assert_allclose(test.value, ((correlation - 0.6) / std) ** 2, rtol=0.1)
    assert test.pte > 1e-3


def test_parameter_with_variable_bounds_is_rejected():
    def sample_ordered_scales(y):
        low = numpyro.sample("low", dist.Uniform(0, 3))
        high = numpyro.sample("high", dist.Uniform(low, low + 10))
        numpyro.sample("y", dist.Normal(0, jnp.array([low, high])), obs=y)

    with pytest.raises(ModelError, match="range of 'high' depends on 'low'"):
        run_muse(sample_ordered_scales, ["low", "high"], np.ones(2))


def test_scaled_site_is_rejected():
    with pytest.raises(ModelError, match="'z' is scaled"):
        run_muse(numpyro.handlers.scale(build_scale_model(dist.HalfNormal()), 25.0), ["tau"], np.ones(5))
