"""The checks on users' models: their rates of false alarms and of missed errors."""

from contextlib import suppress
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy.special import expit, logsumexp
from scipy.stats import norm

from skymuse.inference import MUSE, ModelError
from skymuse.inference._muse.requirements import check_sampler
from skymuse.inference._problem.problem import Problem
from skymuse.inference._problem.sites import VERIFIED_DISTRIBUTIONS

pytestmark = pytest.mark.validation

KEY = jax.random.key(0)
# Each function takes two positive numbers.
VALID_DISTRIBUTIONS = {
    "BernoulliLogits": lambda a, b: dist.Bernoulli(logits=a - b),
    "BernoulliProbs": lambda a, b: dist.Bernoulli(a / (a + b)),
    "Beta": dist.Beta,
    "BinomialLogits": lambda a, b: dist.Binomial(40, logits=a - b),
    "BinomialProbs": lambda a, b: dist.Binomial(7, a / (a + b)),
    "CategoricalLogits": lambda a, b: dist.Categorical(logits=jnp.stack([a, b, 0])),
    "CategoricalProbs": lambda a, b: dist.Categorical(jnp.stack([a, b, 1]) / (a + b + 1)),
    "Cauchy": dist.Cauchy,
    "Exponential": lambda a, b: dist.Exponential(a * b),
    "Gamma": dist.Gamma,
    "GaussianRandomWalk": lambda a, b: dist.GaussianRandomWalk(a * b, 4),
    "HalfNormal": lambda a, b: dist.HalfNormal(a * b),
    "Laplace": dist.Laplace,
    "LogNormal": dist.LogNormal,
    "MultivariateNormal": lambda a, b: dist.MultivariateNormal(a, jnp.eye(2) + b),
    "NegativeBinomial2": dist.NegativeBinomial2,
    "Normal": dist.Normal,
    "OrderedLogistic": lambda a, b: dist.OrderedLogistic(a, jnp.stack([0, b])),
    "Poisson": lambda a, b: dist.Poisson(10 * a * b),
    "StudentT": lambda a, b: dist.StudentT(3 * a, b, b),
    "ZeroInflatedPoisson": lambda a, b: dist.ZeroInflatedPoisson(a / (a + b), b),
    "rare events": lambda a, b: dist.Poisson(1e-6 * a * b),
    "large counts": lambda a, b: dist.Poisson(1e4 * a * b),
    "skewed gamma": lambda a, b: dist.Gamma(0.1 * a, b),
    "point mass": lambda a, b: dist.HurdleGamma(0.3, a, b),
    "beta-binomial": lambda a, b: dist.BetaBinomial(a, b, 20),
    "simplex": lambda a, b: dist.Dirichlet(jnp.stack([a, b, 2])),
    "circular": dist.VonMises,
}


class NarrowInDensityOnly(dist.Normal):
    def log_prob(self, value):
        return dist.Normal(self.loc, 0.9 * self.scale).log_prob(value)


INVALID_DISTRIBUTIONS = {
    "left-censored": lambda a, b: dist.LeftCensoredDistribution(dist.Normal(a, b), np.arange(100) < 20),
    "right-censored": lambda a, b: dist.RightCensoredDistribution(dist.Weibull(a, b), np.arange(100) < 20),
    "narrow": NarrowInDensityOnly,
}


def run_sampler_check(create_distribution, is_latent):
    """Run the check on a site named "x", even if its class is among `VERIFIED_DISTRIBUTIONS`."""
    theta = np.array([0.8, 1.5])
    example = create_distribution(*jnp.asarray(theta)).expand([100]).sample(KEY)

    def sample_model():
        distribution = create_distribution(*sample("theta", dist.LogNormal(jnp.zeros(2)))).expand([100])
        x = sample("x", distribution, obs=None if is_latent else example)
        if is_latent:
            sample("y", dist.Normal(jnp.tanh(x)), obs=jnp.zeros(x.shape))

    problem = Problem(sample_model, params=["theta"])
    problem.sites = {name: replace(site, has_verified_sampler=False) for name, site in problem.sites.items()}
    check_sampler(problem, KEY, theta)


def test_every_class_that_skips_the_sampler_check_is_tested():
    assert {
        type(create(jnp.ones(()), jnp.ones(()))) for create in VALID_DISTRIBUTIONS.values()
    } >= VERIFIED_DISTRIBUTIONS


@pytest.mark.parametrize("name", VALID_DISTRIBUTIONS)
def test_valid_distribution_passes_the_sampler_check(name):
    create_distribution = VALID_DISTRIBUTIONS[name]
    is_continuous = not create_distribution(jnp.ones(()), jnp.ones(())).support.is_discrete
    run_sampler_check(create_distribution, is_latent=is_continuous and name != "point mass")


@pytest.mark.parametrize("is_latent", [False, True])
@pytest.mark.parametrize("name", INVALID_DISTRIBUTIONS)
def test_invalid_distribution_fails_the_sampler_check(name, is_latent):
    with pytest.raises(ModelError, match="draws of site 'x' do not follow"):
        run_sampler_check(INVALID_DISTRIBUTIONS[name], is_latent)


def test_censored_site_that_depends_only_on_latents_is_rejected():
    def sample_model(y):
        z = sample("z", dist.Normal(sample("theta", dist.Normal()), jnp.ones(200)))
        sample("y", dist.RightCensoredDistribution(dist.Normal(z), y > 1), obs=y.clip(max=1))

    with pytest.raises(ModelError, match="draws of site 'y' do not follow"):
        check_sampler(
            Problem(sample_model, (np.random.default_rng(0).normal(size=200),), params=["theta"]),
            KEY,
            np.zeros(1),
        )


@pytest.mark.parametrize("group_count", [20, 200])
def test_data_from_the_model_are_not_rejected_for_their_information(group_count):
    x = np.random.default_rng(0).normal(size=(group_count, 5))

    def sample_model(y):
        mean = sample("mean", dist.Normal(1, 5))
        scale = sample("scale", dist.LogNormal(np.log(0.7), 2))
        effects = sample("effects", dist.Normal(mean * jnp.ones((group_count, 1)), scale))
        sample("y", dist.Poisson(jnp.exp(effects + sample("slope", dist.Normal()) * x)), obs=y)

    random = np.random.default_rng(1)
    truth = {"mean": 1.0, "scale": 0.7, "slope": 0.3}
    data_sets = random.poisson(np.exp(random.normal(1, 0.7, (500, group_count, 1)) + 0.3 * x))
    expansion = MUSE(sample_model, list(truth), 200, init=truth, progress_bar=False).expand(KEY, data_sets[0])
    pulls = []
    for y in data_sets:
        with suppress(ModelError):
            result = expansion.fit(y=y)
            pulls.append((result.estimate["slope"] - 0.3) / result.std["slope"])
    print(f"\n{group_count} groups: {500 - len(pulls)} of 500 rejected, rms pull {np.std(pulls):.3f}")
    assert len(pulls) >= 495
    assert abs(np.std(pulls) - 1) < 3.5 * np.sqrt(0.5 / 500 + result.std_noise[2] ** 2)


def integrate_slope_posterior(x, y, family, prior_width):
    """Return the mean and standard deviation of the slope, by quadrature over each group's intercept."""
    slopes = np.linspace(0.1, 1.6, 151)
    intercepts = np.linspace(-1, 1, 201) * min(4 * prior_width, 12)
    log_posterior = norm.logpdf(slopes)
    for index, slope in enumerate(slopes):
        predictor = intercepts[:, None, None] + slope * x
        partition = np.exp(predictor) if family == "poisson" else np.logaddexp(0, predictor)
        terms = np.sum(y * predictor - partition, axis=2) + norm.logpdf(intercepts, 0, prior_width)[:, None]
        log_posterior[index] += logsumexp(terms, axis=0).sum()
    weights = np.exp(log_posterior - log_posterior.max())
    return np.average(slopes, weights=weights), np.sqrt(np.cov(slopes, aweights=weights, ddof=0))


@pytest.mark.parametrize("prior_width", [0.5, 1.0, 2.5])
@pytest.mark.parametrize(("group_count", "row_count"), [(15, 12), (100, 10), (500, 3)])
@pytest.mark.parametrize("family", ["poisson", "logistic"])
def test_fixed_effects_are_correct_or_rejected(family, group_count, row_count, prior_width):
    """The intercepts scatter by 0.5. The bounds are those of the model gallery."""
    random = np.random.default_rng(0)
    x = random.normal(size=(group_count, row_count))
    predictor = random.normal(0, 0.5, (group_count, 1)) + 0.7 * x
    y = random.poisson(np.exp(predictor)) if family == "poisson" else random.binomial(1, expit(predictor))

    def sample_model():
        intercepts = sample("intercepts", dist.Normal(jnp.zeros((group_count, 1)), prior_width))
        mean = intercepts + sample("slope", dist.Normal()) * x
        sample(
            "y", dist.Poisson(jnp.exp(mean)) if family == "poisson" else dist.Bernoulli(logits=mean), obs=y
        )

    try:
        result = MUSE(sample_model, ["slope"], 200, progress_bar=False).run(KEY)
    except ModelError as error:
        print(f"\nrejected: {error}")
        assert "'intercepts'" in str(error) and prior_width > 0.5 and group_count > 50
        return
    mean, std = integrate_slope_posterior(x, y, family, prior_width)
    offset = (result.values[0] - mean) / std
    width_ratio = result.std["slope"] / std
    print(f"\noffset {offset:.2f} sigma, width ratio {width_ratio:.2f}")
    assert abs(offset) < 3.5 * np.hypot(result.mc_error["slope"] / std, 0.2)
    assert abs(np.log(width_ratio)) < np.hypot(3.5 * result.std_noise[0], np.log(1.3) / 2)
