"""MUSE against closed-form results."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy.optimize import minimize

from skymuse.inference import MUSE

KEY = jax.random.key(0)
SIM_COUNT = 1500
# 3.5 standard errors of a standard deviation that is estimated from the simulations.
STD_TOLERANCE = 3.5 / np.sqrt(2 * SIM_COUNT)

NOISE_STD = 0.7
RANDOM = np.random.default_rng(0)
DESIGN = RANDOM.normal(size=(12, 3))
MIXING = RANDOM.normal(size=(15, 12)) / 3
SKEWED_DESIGN = DESIGN @ np.array([[1.0, 0.8, 0.0], [-0.3, 1.5, 0.4], [0.0, -0.6, 0.7]])
DATA = MIXING @ (DESIGN @ [1, -2, 0.5] + RANDOM.normal(size=12)) + NOISE_STD * RANDOM.normal(size=15)
FLAT_PRIOR = dist.ImproperUniform(constraints.real, (), (3,))


def build_linear_model(prior=FLAT_PRIOR, design=DESIGN, noise_std=NOISE_STD, offset_prior=None):
    def sample_linear_model(y):
        theta = numpyro.sample("theta", prior)
        z = numpyro.sample("z", dist.Normal(design @ theta, 1).to_event(1))
        offset = 0 if offset_prior is None else numpyro.sample("offset", offset_prior)
        numpyro.sample("y", dist.Normal(MIXING @ z + offset, noise_std).to_event(1), obs=y)

    return sample_linear_model


def compute_data_covariance(noise_std=NOISE_STD):
    return MIXING @ MIXING.T + noise_std**2 * np.eye(15)


# The score is this matrix times the data, minus a constant.
SCORE_MATRIX = np.linalg.solve(compute_data_covariance(), MIXING @ DESIGN).T
FISHER_MATRIX = SCORE_MATRIX @ MIXING @ DESIGN
# The derivative of the mean data in theta and in the offset.
DESIGN_WITH_OFFSET = np.column_stack([MIXING @ DESIGN, np.ones(15)])


def assert_solves_muse_equation(result, H, J, prior_precision=0, prior_gradient=0):
    weights = np.linalg.solve(J, H).T
    covariance = np.linalg.inv(weights @ H + prior_precision)
    estimate = covariance @ (weights @ SCORE_MATRIX @ DATA + prior_gradient)
    np.testing.assert_allclose(result.H, H, atol=3e-3 * np.abs(H).max())
    for actual, expected in ((result.J, J), (result.covariance, covariance)):
        scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
        np.testing.assert_allclose(actual / scale, expected / scale, atol=2 * STD_TOLERANCE)
    errors = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(result.values / errors, estimate / errors, atol=4 / np.sqrt(SIM_COUNT))


def run_muse(model, params=("theta",), data=DATA, **options):
    return MUSE(model, params, SIM_COUNT, progress_bar=False, **options).run(KEY, data)


# This test and the next cover each combination of h_method and precision once.
@pytest.mark.parametrize(
    ("h_method", "dtype"),
    [("finite-difference", "float32"), pytest.param("autodiff", "float64", marks=pytest.mark.validation)],
    indirect=["dtype"],
)
def test_linear_model_gives_least_squares(h_method, dtype):
    result = run_muse(build_linear_model(), h_method=h_method)
    assert_solves_muse_equation(result, FISHER_MATRIX, FISHER_MATRIX)
    np.testing.assert_allclose(result.mc_error["theta"], result.std["theta"] / np.sqrt(SIM_COUNT))


@pytest.mark.parametrize(
    ("h_method", "dtype"),
    [pytest.param("finite-difference", "float64", marks=pytest.mark.validation), ("autodiff", "float32")],
    indirect=["dtype"],
)
def test_h_is_asymmetric_with_different_simulator(h_method, dtype):
    H = SCORE_MATRIX @ MIXING @ SKEWED_DESIGN
    assert np.abs(H - H.T).max() > 0.5 * np.abs(H).max()
    result = run_muse(
        build_linear_model(), simulator=build_linear_model(design=SKEWED_DESIGN), h_method=h_method
    )
    assert_solves_muse_equation(result, H, FISHER_MATRIX)


def test_informative_prior_is_weighted_correctly_when_h_differs_from_j():
    prior_mean, prior_std = np.array([1.5, -0.5, 0.0]), 0.6
    prior = dist.Normal(prior_mean, prior_std)
    simulator = build_linear_model(prior, SKEWED_DESIGN, noise_std=2.0)
    result = run_muse(build_linear_model(prior), simulator=simulator)
    H = SCORE_MATRIX @ MIXING @ SKEWED_DESIGN
    J = SCORE_MATRIX @ compute_data_covariance(2.0) @ SCORE_MATRIX.T
    assert_solves_muse_equation(result, H, J, np.eye(3) / prior_std**2, prior_mean / prior_std**2)


def test_simulator_only_parameter_makes_h_rectangular():
    simulator = build_linear_model(offset_prior=dist.Normal(0, 3.0))
    result = run_muse(build_linear_model(), ["theta", "offset"], simulator=simulator)
    H = SCORE_MATRIX @ DESIGN_WITH_OFFSET
    assert_solves_muse_equation(result, H, FISHER_MATRIX, np.diag([0, 0, 0, 1 / 9]))


def test_summary_replaces_missing_score():
    result = run_muse(
        build_linear_model(),
        ["theta", "offset"],
        simulator=build_linear_model(offset_prior=dist.Normal(0, 3.0)),
        summaries={"offset": lambda latents: latents["z"][0]},
    )
    wiener_filter = MIXING.T @ np.linalg.inv(compute_data_covariance())
    expected_h = np.vstack([SCORE_MATRIX, wiener_filter[0]]) @ DESIGN_WITH_OFFSET
    np.testing.assert_allclose(result.H, expected_h, atol=0.02)
    assert result.record.score_names[-1] == "offset"


@pytest.mark.validation
def test_dropped_and_omitted_parameters_are_marginalised():
    model = build_linear_model(offset_prior=dist.Normal(0, 1.0))
    weights = np.linalg.solve(compute_data_covariance() + 1, MIXING @ DESIGN).T
    covariance = np.linalg.inv(weights @ MIXING @ DESIGN)
    errors = np.sqrt(np.diag(covariance))
    for result in (run_muse(model, ["theta", "offset"]).drop("offset"), run_muse(model, ["theta"])):
        np.testing.assert_allclose(result.std["theta"], errors, rtol=STD_TOLERANCE)
        assert np.all(np.abs(result.values - covariance @ weights @ DATA) < 4 * errors / np.sqrt(SIM_COUNT))


@pytest.mark.validation
@pytest.mark.parametrize("true_theta", [-1.0, 6.0])
def test_funnel_converges_from_distant_start(true_theta):
    size = 2000
    data = np.random.default_rng(1).normal(size=size) * np.sqrt(1 + np.exp(true_theta))

    def sample_funnel(y):
        theta = numpyro.sample("theta", dist.Normal(0, 3))
        with numpyro.plate("points", size):
            z = numpyro.sample("z", dist.Normal(0, jnp.exp(theta / 2)))
            numpyro.sample("y", dist.Normal(z, 1), obs=y)

    def compute_negative_log_posterior(theta):
        variance = 1 + np.exp(theta[0])
        return (np.sum(data**2) / variance + size * np.log(variance) + theta[0] ** 2 / 9) / 2

    mode = minimize(compute_negative_log_posterior, [true_theta]).x[0]
    error = (size / 2 / (1 + np.exp(-mode)) ** 2 + 1 / 9) ** -0.5
    result = run_muse(sample_funnel, data=data)
    assert abs(result.estimate["theta"] - mode) < 4 * error / np.sqrt(SIM_COUNT)
    np.testing.assert_allclose(result.std["theta"], error, rtol=STD_TOLERANCE)


@pytest.mark.validation
def test_estimate_may_lie_outside_support():
    """Clipping a variance at zero would bias it."""
    data = np.random.default_rng(2).normal(size=(2, 500))
    data *= np.sqrt([[0.95], [3.0]]) / np.sqrt(np.mean(data**2, axis=1, keepdims=True))

    def sample_variances(y):
        power = numpyro.sample("power", dist.ImproperUniform(constraints.positive, (), (2,)))
        z = numpyro.sample("z", dist.Normal(jnp.zeros((2, 500)), jnp.sqrt(power)[:, None]))
        numpyro.sample("y", dist.Normal(z, 1), obs=y)

    result = run_muse(sample_variances, ["power"], data)
    assert np.all(np.abs(result.values - [-0.05, 2]) < 4 * result.mc_error["power"])
    np.testing.assert_allclose(result.std["power"], np.array([1, 3]) * np.sqrt(2 / 500), rtol=0.1)


@pytest.mark.validation
def test_masked_observations_are_ignored():
    """Each way of masking applies to a separate site, which has a separate mean."""
    is_observed = np.arange(60) % 3 > 0
    data = np.where(is_observed, np.random.default_rng(3).normal(2, 1.4, 60), 1e3)

    def sample_masked_sites(y):
        means = numpyro.sample("means", dist.Normal(jnp.zeros(3), 10))
        with numpyro.plate("points", 60):
            z = [numpyro.sample(f"z_{index}", dist.Normal(means[index], 1)) for index in range(3)]
            with numpyro.handlers.mask(mask=is_observed):
                numpyro.sample("masked_by_handler", dist.Normal(z[0], 1), obs=y)
            numpyro.sample("masked_by_distribution", dist.Normal(z[1], 1).mask(is_observed), obs=y)
            numpyro.sample("masked_by_argument", dist.Normal(z[2], 1), obs=y, obs_mask=is_observed)

    result = run_muse(sample_masked_sites, ["means"], data)
    precision = 40 / 2 + 0.01
    expected_mean = data[is_observed].sum() / 2 / precision
    np.testing.assert_array_less(np.abs(result.values - expected_mean), 4 * result.mc_error["means"])
    np.testing.assert_allclose(result.std["means"], precision**-0.5, rtol=STD_TOLERANCE)


def test_constrained_latents_give_closed_form():
    """The logarithm of a log-normal latent is Gaussian."""
    data = np.random.default_rng(4).normal(1, 1.4, 50)

    def sample_log_normal_latents(y):
        mean = numpyro.sample("mean", dist.Uniform(-5, 5))
        z = numpyro.sample("z", dist.LogNormal(mean, jnp.ones(50)))
        numpyro.sample("y", dist.Normal(jnp.log(z), 1), obs=y)

    result = run_muse(sample_log_normal_latents, ["mean"], data)
    assert abs(result.estimate["mean"] - data.mean()) < 4 * result.mc_error["mean"]
    np.testing.assert_allclose(result.std["mean"], np.sqrt(2 / 50), rtol=STD_TOLERANCE)
    assert np.all(result.latents["z"] > 0)


@pytest.mark.allow_rank_promotion  # inside NumPyro's Categorical
@pytest.mark.validation
def test_simplex_without_latents_gives_multinomial_errors():
    counts = np.array([200, 300, 500])

    def sample_categories(y):
        numpyro.sample("y", dist.Categorical(numpyro.sample("p", dist.Dirichlet(jnp.ones(3)))), obs=y)

    result = run_muse(sample_categories, ["p"], np.repeat(np.arange(3), counts))
    fractions = counts / 1000
    expected_std = np.sqrt(fractions * (1 - fractions) / 1000)
    assert np.all(np.abs(result.estimate["p"] - fractions) < 4 * result.mc_error["p"])
    assert np.all(np.abs(result.std["p"] / expected_std - 1) < 3.5 * result.std_noise)
    assert result.chi_squared({"p": fractions}).degrees_of_freedom == 2
