"""Models whose simulations could differ from their density: MUSE must fit them correctly, or reject them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from scipy.stats import norm

from skymuse.inference import MUSE, GeneralSolver, ModelError
from skymuse.inference._problem.problem import Problem

KEY = jax.random.key(0)
SIM_COUNT = 100
X, NOISE = np.random.default_rng(0).normal(size=(2, 200))


def run_muse(model, params, *args, **options):
    return MUSE(model, params, SIM_COUNT, progress_bar=False, **options).run(KEY, *args)


def assert_matches_gaussian(result, mean, std):
    np.testing.assert_array_less(np.abs(result.values - mean), 4 * std / np.sqrt(SIM_COUNT))
    np.testing.assert_allclose(np.sqrt(np.diag(result.covariance)), std, rtol=3.5 / np.sqrt(2 * SIM_COUNT))


def create_model(likelihood):
    def sample_model(y):
        sample("y", likelihood(sample("theta", dist.Normal())), obs=y)

    return sample_model


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (
            lambda theta: dist.Bernoulli(logits=theta),
            [1, -1, -1],
            r"2 of the 3 .* 'y' are outside .* -1 at index \[1\]",
        ),
        (lambda theta: dist.Poisson(jnp.exp(theta), validate_args=False), [1, 2.5], "'y' are outside .* 2.5"),
        (lambda theta: dist.LogNormal(theta), [1.0, 0.0], "'y' are outside"),
        (
            lambda theta: dist.Dirichlet(jnp.exp(theta) * jnp.ones((2, 2))),
            [[0.5, 0.5], [0.5, 0.6]],
            r"index \[1, 0\]",
        ),
        (dist.Normal, [0, np.nan], r"'y' are NaN or infinite.*index \[1\]"),
        (
            lambda theta: dist.Normal(theta).mask(np.array([True, False])),
            [np.inf, np.nan],
            "1 of the 2 .* NaN",
        ),
        (lambda theta: dist.Uniform(theta - 5, theta + 5), [0.0, 1.0], "support of observed site 'y'"),
        (lambda theta: dist.Normal(theta * np.array([1, np.nan])), [0.0, 1.0], "site 'y' is nan"),
    ],
)
def test_invalid_observations_are_rejected(likelihood, y, message):
    with pytest.raises(ModelError, match=message):
        run_muse(create_model(likelihood), ["theta"], np.array(y))


def test_replacement_data_are_validated_before_their_conversion_to_integers():
    problem = Problem(
        create_model(lambda theta: dist.Poisson(jnp.exp(theta))), (np.arange(3),), params=["theta"]
    )
    with pytest.raises(ModelError, match="'y' are outside"):
        problem.replace_data({"y": np.array([0, 1.5, 2])})


def test_masked_nan_observations_of_positive_distribution_are_ignored():
    is_observed = np.arange(200) % 4 > 0

    def sample_model(y):
        theta = sample("theta", dist.Normal())
        with numpyro.plate("rows", 200):
            sample("y", dist.LogNormal(theta, 1), obs=y, obs_mask=is_observed)

    result = run_muse(sample_model, ["theta"], np.where(is_observed, np.exp(NOISE + 1), np.nan))
    assert_matches_gaussian(result, np.sum(NOISE[is_observed] + 1) / 151, 151**-0.5)


def test_observations_computed_from_parameters_and_latents_give_closed_form():
    y = 3 + 2 * X + np.sqrt(2) * NOISE

    def sample_model():
        a, b = sample("a", dist.Normal(0, 10)), sample("b", dist.Normal(0, 10))
        sample("difference", dist.Normal(0.7, 0.1), obs=a - b)
        z = sample("z", dist.Normal(a, jnp.ones(200)))
        with handlers.condition(data={"error": numpyro.deterministic("residual", y - z - b * X)}):
            sample("error", dist.Normal())

    design = np.column_stack([np.ones(200), X])
    constraint = np.array([1, -1])
    covariance = np.linalg.inv(
        design.T @ design / 2 + np.outer(constraint, constraint) * 100 + np.eye(2) / 100
    )
    mean = covariance @ (design.T @ y / 2 + 70 * constraint)
    assert_matches_gaussian(run_muse(sample_model, ["a", "b"]), mean, np.sqrt(np.diag(covariance)))


def test_positive_observation_of_parameters_is_part_of_their_prior():
    def sample_model(y):
        theta = sample("theta", dist.Normal())
        sample("square", dist.Exponential(3), obs=theta**2)
        sample("y", dist.Normal(theta), obs=y)

    problem = Problem(sample_model, (X,), params=["theta"])
    np.testing.assert_allclose(
        problem.compute_log_prior(np.array([2.0])), norm.logpdf(2) + np.log(3) - 12, rtol=1e-6
    )


def test_start_satisfies_prior_on_ratio_of_parameters():
    def sample_model(y):
        numerator = sample("numerator", dist.LogNormal())
        denominator = sample("denominator", dist.LogNormal())
        sample("ratio", dist.LogNormal(np.log(4.5), 0.02), obs=numerator / denominator)
        sample("y", dist.Normal(numerator), obs=y)

    problem = Problem(sample_model, (X,), params=["numerator", "denominator"])
    start = GeneralSolver(problem).improve_start(np.ones(2), is_free=np.array([False, True]))
    np.testing.assert_allclose(start, [1, 1 / 4.5], rtol=0.02)


def sample_scaled_observations(y):
    sample("y", dist.Exponential(), obs=y * jnp.exp(sample("theta", dist.Normal())))


def sample_scanned_residuals(y):
    theta = sample("theta", dist.Normal())
    scan(lambda carry, value: (carry, sample("y", dist.Normal(), obs=value - theta)), 0.0, y)


@pytest.mark.parametrize("model", [sample_scaled_observations, sample_scanned_residuals])
def test_other_computed_observations_are_rejected(model):
    with pytest.raises(ModelError, match="obs= value of site 'y' is computed"):
        run_muse(model, ["theta"], np.abs(X))


class TruncatedInDensityOnly(dist.Exponential):
    def log_prob(self, value):
        return super().log_prob(value) + self.rate


def test_density_that_differs_from_its_sampler_is_rejected():
    with pytest.raises(ModelError, match="draws of site 'y' do not follow"):
        run_muse(create_model(lambda theta: TruncatedInDensityOnly(jnp.exp(theta))), ["theta"], 1 + np.abs(X))


def test_fixed_effects_with_wide_prior_give_conditional_likelihood():
    """Under a flat prior, Poisson intercepts integrate out and leave a multinomial for each group."""
    x = X[:120].reshape(12, 10)
    counts = np.random.default_rng(1).poisson(np.exp(0.3 * x))

    def sample_model():
        intercepts = sample("intercepts", dist.Normal(jnp.zeros((12, 1)), 2.5))
        sample("y", dist.Poisson(jnp.exp(intercepts + sample("slope", dist.Normal(0, 10)) * x)), obs=counts)

    slopes = np.linspace(-0.5, 1, 1000)
    predictors = slopes[:, None, None] * x
    log_probabilities = predictors - np.log(np.exp(predictors).sum(axis=2, keepdims=True))
    log_likelihood = np.sum(counts * log_probabilities, axis=(1, 2))
    weights = np.exp(log_likelihood - log_likelihood.max())
    mean = np.average(slopes, weights=weights)
    std = np.sqrt(np.cov(slopes, aweights=weights, ddof=0))
    result = run_muse(sample_model, ["slope"])
    assert abs(result.values - mean) < 4 * std / np.sqrt(SIM_COUNT)
    assert abs(np.log(result.std["slope"] / std)) < 3.5 * result.std_noise < 0.5


def test_error_bar_is_scaled_to_information_in_data():
    """These data are narrower than logistic draws, and hold 1.5 times their information."""
    y = 0.05 * NOISE
    result = run_muse(create_model(dist.Logistic), ["theta"], y - y.mean())
    assert_matches_gaussian(result, 0, (200 / 2 + 1) ** -0.5)


def test_invalid_calls_raise_with_correct_usage():
    muse = MUSE(create_model(dist.Normal), ["theta"])
    with pytest.raises(TypeError, match=r"not an MCMC kernel.*\.run\(key"):
        numpyro.infer.MCMC(muse, num_warmup=1, num_samples=1)
    for invalid_key in (X, 0, np.arange(2), jax.random.split(KEY)):
        with pytest.raises(TypeError, match=r"run\(jax.random.key\(0\)"):
            muse.run(invalid_key)
    with pytest.raises(TypeError, match="model function, not a NUTS"):
        MUSE(numpyro.infer.NUTS(muse.model))
