"""Ordinary NumPyro models in common styles: MUSE agrees with NumPyro's NUTS, or rejects them with the cause.

Each `build_*` function draws data with NumPy, and returns a model without arguments.

The bounds follow from theory. MUSE estimates the mode, which lies half the skewness from the mean, in
standard deviations. Both methods add Monte Carlo noise. With non-Gaussian latents MUSE is a different
estimator from the posterior mode, and one with 2% wider errors scatters about it by 0.2 sigma.
An error bar is not corrected if the information of data and simulations agrees within a factor of 1.3.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checkpoints import cache_on_disk
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_median
from numpyro.infer.reparam import LocScaleReparam
from scipy.special import expit
from scipy.stats import skew

from skymuse.inference import MUSE, ModelError, NotConvergedError

pytestmark = pytest.mark.validation

SIM_COUNT = 400
DRAW_COUNT = 2000
NON_GAUSSIAN_SCATTER = 0.2
UNCORRECTED_LOG_WIDTH = np.log(1.3) / 2
FITTED_MODELS = {}
REJECTED_MODELS = {}


def register_fitted_model(*params, scatter=0.0):
    """Return a decorator for a model whose `params` must agree with NUTS, to an extra `scatter` in sigma."""
    return lambda build_model: FITTED_MODELS.setdefault(
        build_model.__name__.removeprefix("build_"), (build_model, params, scatter)
    )


def register_rejected_model(*params, cause, error=ModelError):
    """Return a decorator for a model that must raise `error`, with a message that matches `cause`."""
    return lambda build_model: REJECTED_MODELS.setdefault(
        build_model.__name__.removeprefix("build_"), (build_model, params, error, cause)
    )


@register_fitted_model("intercept", "slope", "sigma")
def build_linear_regression(random):
    weight = random.normal(45, 6, 350)
    height = 155 + 0.9 * (weight - 45) + random.normal(0, 5, 350)

    def sample_model():
        intercept = sample("intercept", dist.Normal(178, 20))
        slope = sample("slope", dist.LogNormal(0, 1))
        mean = numpyro.deterministic("mean", intercept + slope * (weight - weight.mean()))
        sample("height", dist.Normal(mean, sample("sigma", dist.Uniform(0, 50))), obs=height)

    return sample_model


@register_fitted_model("coefficients")
def build_conditioned_logistic_regression(random):
    features = random.normal(size=(1500, 3))
    labels = random.random(1500) < expit(features @ [1.0, -0.5, 0.2] - 0.4)

    def sample_model():
        coefficients = sample("coefficients", dist.Normal(0, 2.5).expand([3]).to_event(1))
        logits = features @ coefficients + sample("bias", dist.Cauchy(0, 10))
        with plate("rows", 1500):
            sample("labels", dist.Bernoulli(logits=logits))

    return handlers.condition(sample_model, {"labels": labels})


@register_fitted_model("slope", "scale", "degrees")
def build_robust_regression(random):
    x = random.normal(size=1500)
    y = 2 * x + 0.7 * random.standard_t(3, 1500)

    def sample_model():
        degrees = sample("degrees", dist.Gamma(2, 0.1))
        scale = sample("scale", dist.HalfCauchy(2.5))
        sample("y", dist.StudentT(degrees, sample("slope", dist.Normal(0, 10)) * x, scale), obs=y)

    return sample_model


@register_fitted_model("log_rate", "effect", "concentration")
def build_negative_binomial_with_exposure(random):
    x = random.normal(size=800)
    exposure = random.uniform(1, 5, 800)
    counts = random.poisson(exposure * np.exp(0.5 + 0.4 * x) * random.gamma(3, 1 / 3, 800))

    def sample_model():
        log_rate = sample("log_rate", dist.Normal(0, 5)) + sample("effect", dist.Normal(0, 1)) * x
        concentration = sample("concentration", dist.Exponential(0.2))
        sample("counts", dist.NegativeBinomial2(exposure * jnp.exp(log_rate), concentration), obs=counts)

    return sample_model


@register_fitted_model("gate", "rate")
def build_zero_inflated_poisson(random):
    counts = (random.poisson(2.5, 600) * (random.random(600) > 0.3)).astype(float)

    def sample_model():
        gate = sample("gate", dist.Beta(1, 1))
        rate = sample("rate", dist.Gamma(2, 0.5))
        sample("counts", dist.ZeroInflatedPoisson(gate, rate), obs=counts)

    return sample_model


@register_fitted_model("effect", "cutpoints")
def build_ordinal_regression(random):
    x = random.normal(size=1000)
    ratings = np.digitize(0.8 * x + random.logistic(size=1000), [-1.5, 0, 1.2])

    def sample_model():
        prior = dist.TransformedDistribution(
            dist.Normal(0, 1).expand([3]), dist.transforms.OrderedTransform()
        )
        predictor = sample("effect", dist.Normal(0, 1)) * x
        sample("ratings", dist.OrderedLogistic(predictor, sample("cutpoints", prior)), obs=ratings)

    return sample_model


@register_fitted_model("weight", "means")
def build_marginalised_mixture(random):
    y = np.where(random.random(1000) < 0.35, random.normal(-2, 1, 1000), random.normal(2, 1, 1000))

    def sample_model():
        weight = sample("weight", dist.Beta(2, 2))
        means = sample("means", dist.Normal(jnp.array([-1, 1]), 1))
        components = dist.Normal(means, sample("sigma", dist.HalfNormal(2)))
        mixing = dist.Categorical(jnp.stack([weight, 1 - weight]))
        sample("y", dist.MixtureSameFamily(mixing, components), obs=y)

    return sample_model


@register_fitted_model("location", "scale")
def build_truncated_normal(random):
    y = random.normal(1, 1, 2000)
    y = y[y > 0]

    def sample_model():
        location = sample("location", dist.Normal(0, 3))
        scale = sample("scale", dist.HalfNormal(3))
        sample("y", dist.TruncatedNormal(location, scale, low=0), obs=y)

    return sample_model


@register_fitted_model("lags", "sigma")
def build_autoregression_on_lagged_data(random):
    y = np.zeros(600)
    for time in range(2, 600):
        y[time] = 0.6 * y[time - 1] - 0.3 * y[time - 2] + random.normal()

    def sample_model():
        lags = sample("lags", dist.Normal(0, 1).expand([2]))
        sigma = sample("sigma", dist.HalfNormal(2))
        sample("y", dist.Normal(lags[0] * y[1:-1] + lags[1] * y[:-2], sigma), obs=y[2:])

    return sample_model


@register_fitted_model("length", "noise")
def build_gaussian_process(random):
    distances = np.subtract.outer(*[np.linspace(0, 20, 80)] * 2)
    y = random.multivariate_normal(np.zeros(80), np.exp(-(distances**2) / 2) + 0.09 * np.eye(80))

    def sample_model():
        length, noise = (sample(name, dist.LogNormal(0, 1)) for name in ("length", "noise"))
        covariance = jnp.exp(-((distances / length) ** 2) / 2) + noise**2 * jnp.eye(80)
        sample("y", dist.MultivariateNormal(jnp.zeros(80), covariance), obs=y)

    return sample_model


@register_fitted_model("amplitude", "decay", "sigma")
def build_residuals_with_a_prior_on_a_ratio(random):
    time = np.linspace(0, 5, 300)
    y = 3 * np.exp(-0.7 * time) + random.normal(0, 0.3, 300)

    def sample_model():
        amplitude, decay = (sample(name, dist.LogNormal(0, 1)) for name in ("amplitude", "decay"))
        sample("area", dist.LogNormal(np.log(4.5), 0.02), obs=amplitude / decay)
        residual = numpyro.deterministic("residual", y - amplitude * jnp.exp(-decay * time))
        sample("error", dist.Normal(0, sample("sigma", dist.HalfNormal(1))), obs=residual)

    return sample_model


@register_fitted_model("mean", "group_scale", "floor_effect")
def build_varying_intercepts_with_missing_rows(random):
    county = random.integers(85, size=900)
    floor = random.integers(2, size=900)
    radon = random.normal(1.5, 0.4, 85)[county] - 0.7 * floor + random.normal(0, 0.7, 900)
    radon[random.random(900) < 0.1] = np.nan

    def sample_model():
        mean = sample("mean", dist.Normal(0, 10))
        group_scale = sample("group_scale", dist.HalfCauchy(1))
        with plate("counties", 85):
            intercepts = sample("intercepts", dist.Normal(mean, group_scale))
        predictor = intercepts[county] + sample("floor_effect", dist.Normal(0, 10)) * floor
        sigma = sample("sigma", dist.Exponential(1))
        with plate("houses", 900), handlers.mask(mask=~np.isnan(radon)):
            sample("radon", dist.Normal(predictor, sigma), obs=radon)

    return sample_model


def create_poisson_mixed_model(random, group_count, true_scale):
    group = np.repeat(np.arange(group_count), 10)
    x = random.normal(size=10 * group_count)
    counts = random.poisson(np.exp(random.normal(1, true_scale, group_count)[group] + 0.3 * x))

    def sample_model():
        mean = sample("mean", dist.Normal(0, 5))
        group_scale = sample("group_scale", dist.HalfNormal(2))
        with plate("groups", group_count):
            effects = sample("effects", dist.Normal(mean, group_scale))
        rate = jnp.exp(effects[group] + sample("slope", dist.Normal(0, 1)) * x)
        sample("counts", dist.Poisson(rate), obs=counts)

    return sample_model


@register_fitted_model("mean", "group_scale", "slope", scatter=NON_GAUSSIAN_SCATTER)
def build_non_centred_poisson_mixed_model(random):
    return handlers.reparam(create_poisson_mixed_model(random, 100, 0.4), {"effects": LocScaleReparam(0)})


@register_fitted_model("mean", "group_scale", "slope", scatter=NON_GAUSSIAN_SCATTER)
def build_poisson_mixed_model_with_large_group_variance(random):
    return create_poisson_mixed_model(random, 25, 1.3)


@register_fitted_model("ability", "concentration", scatter=NON_GAUSSIAN_SCATTER)
def build_beta_binomial_hierarchy(random):
    attempts = random.integers(30, 200, 300)
    hits = random.binomial(attempts, random.beta(0.27 * 40, 0.73 * 40, 300))

    def sample_model():
        ability = sample("ability", dist.Uniform())
        concentration = sample("concentration", dist.Pareto(1, 1.5))
        with plate("players", 300):
            probability = sample(
                "probability", dist.Beta(ability * concentration, (1 - ability) * concentration)
            )
            sample("hits", dist.Binomial(attempts, probability), obs=hits)

    return sample_model


@register_fitted_model("slope", "intrinsic_scatter")
def build_errors_in_both_variables(random):
    truth = random.normal(0, 1, 500)
    errors = random.uniform(0.2, 0.5, 500)
    x = random.normal(truth, errors)
    y = random.normal(1.5 * truth - 19, 0.6)

    def sample_model():
        slope = sample("slope", dist.Normal(0, 5))
        offset = sample("offset", dist.Normal(-20, 5))
        scatter = sample("intrinsic_scatter", dist.HalfNormal())
        width = sample("width", dist.HalfNormal(2))
        with plate("objects", 500):
            true_x = sample("true_x", dist.Normal(0, width))
            sample("x", dist.Normal(true_x, errors), obs=x)
            sample("y", dist.Normal(slope * true_x + offset, scatter), obs=y)

    return sample_model


@register_fitted_model("persistence", "innovation")
def build_state_space_scan(random):
    states = np.zeros(300)
    for time in range(1, 300):
        states[time] = 0.7 * states[time - 1] + random.normal()
    y = random.normal(states, 0.5)

    def sample_model():
        persistence = sample("persistence", dist.Uniform(-1, 1))
        innovation = sample("innovation", dist.HalfNormal(2))

        def advance_state(state, _):
            state = sample("state", dist.Normal(persistence * state, innovation))
            sample("y", dist.Normal(state, 0.5))
            return state, None

        with handlers.condition(data={"y": jnp.asarray(y)}):
            scan(advance_state, 0.0, None, length=300)

    return sample_model


@register_fitted_model("scales", "means")
def build_correlated_varying_slopes(random):
    x = random.normal(size=(120, 8))
    effects = random.multivariate_normal([1, -0.5], [[1, 0.3], [0.3, 0.36]], 120)
    y = random.normal(effects[:, :1] + effects[:, 1:] * x, 0.5)

    def sample_model():
        means = sample("means", dist.Normal(0, 5).expand([2]))
        scales = sample("scales", dist.Exponential(jnp.ones(2)))
        factor = sample("L", dist.LKJCholesky(2, 2))
        with plate("subjects", 120):
            effects = sample("effects", dist.MultivariateNormal(means, scale_tril=scales[:, None] * factor))
        sigma = sample("sigma", dist.Exponential(1))
        sample("y", dist.Normal(effects[:, :1] + effects[:, 1:] * x, sigma), obs=y)

    return sample_model


@register_fitted_model("group_scale", scatter=NON_GAUSSIAN_SCATTER)
def build_item_response(random):
    answers = random.random((300, 12)) < expit(random.normal(0, 1.2, (300, 1)) - np.linspace(-1, 1, 12))

    def sample_model():
        difficulty = sample("difficulty", dist.Normal(0, 3), sample_shape=(12,))
        group_scale = sample("group_scale", dist.HalfNormal(2))
        with plate("students", 300, dim=-2):
            ability = sample("ability", dist.Normal(0, group_scale))
        sample("answers", dist.Bernoulli(logits=ability - difficulty), obs=answers.astype(int))

    return sample_model


def create_fixed_effects_model(random, group_count, row_count, family):
    group = np.repeat(np.arange(group_count), row_count)
    x = random.normal(size=group.size)
    predictor = random.normal(0, 0.5, group_count)[group] + 0.7 * x
    y = {
        "poisson": random.poisson(np.exp(predictor)),
        "logistic": (random.random(group.size) < expit(predictor)).astype(int),
        "normal": random.normal(predictor),
    }[family]

    def sample_model():
        with plate("groups", group_count):
            intercepts = sample("intercepts", dist.Normal(0, 5))
        mean = intercepts[group] + sample("slope", dist.Normal(0, 1)) * x
        if family == "normal":
            sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(2))), obs=y)
        else:
            sample(
                "y",
                dist.Poisson(jnp.exp(mean)) if family == "poisson" else dist.Bernoulli(logits=mean),
                obs=y,
            )

    return sample_model


@register_fitted_model("slope")
def build_poisson_fixed_effects(random):
    return create_fixed_effects_model(random, 12, 10, "poisson")


@register_fitted_model("slope")
def build_logistic_fixed_effects(random):
    return create_fixed_effects_model(random, 30, 15, "logistic")


@register_fitted_model("slope", "sigma")
def build_normal_fixed_effects_with_many_rows(random):
    return create_fixed_effects_model(random, 50, 20, "normal")


@register_fitted_model("slope", "sigma")
def build_normal_fixed_effects_with_two_rows(random):
    return create_fixed_effects_model(random, 400, 2, "normal")


@register_rejected_model("slope", cause="prior of the latents .'intercepts'.")
def build_many_logistic_fixed_effects(random):
    return create_fixed_effects_model(random, 300, 5, "logistic")


@register_rejected_model(
    "mean", "group_scale", cause="'group_scale' peaks at the edge", error=NotConvergedError
)
def build_meta_analysis_of_eight_studies(random):
    errors = random.uniform(9, 18, 8)
    effects = random.normal(8, 0.7 * errors)

    def sample_model():
        mean = sample("mean", dist.Normal(0, 5))
        group_scale = sample("group_scale", dist.HalfCauchy(5))
        with plate("studies", 8):
            sample(
                "effects", dist.Normal(sample("truth", dist.Normal(mean, group_scale)), errors), obs=effects
            )

    return sample_model


@register_rejected_model("scale", "shape", cause="draws of site 'times' do not follow")
def build_censored_survival(random):
    lifetimes = 2 * random.weibull(1.5, 500)

    def sample_model():
        lifetime = dist.Weibull(sample("scale", dist.LogNormal()), sample("shape", dist.LogNormal()))
        sample(
            "times", dist.RightCensoredDistribution(lifetime, lifetimes > 2.5), obs=lifetimes.clip(max=2.5)
        )

    return sample_model


@register_rejected_model("means", cause="'assignment' is discrete")
def build_mixture_with_discrete_assignments(random):
    y = random.normal(random.choice([-2, 2], 200))

    def sample_model():
        means = sample("means", dist.Normal(0, 5).expand([2]))
        with plate("rows", 200):
            assignment = sample("assignment", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
            sample("y", dist.Normal(means[assignment], 1), obs=y)

    return sample_model


@register_rejected_model("minimum", "index", cause="support of observed site 'incomes'")
def build_pareto_with_unknown_minimum(random):
    incomes = 2 * (1 + random.pareto(3, 300))

    def sample_model():
        minimum = sample("minimum", dist.Uniform(0, 3))
        index = sample("index", dist.Gamma(2, 0.5))
        sample("incomes", dist.Pareto(minimum, index), obs=incomes)

    return sample_model


@cache_on_disk
def run_nuts(name):
    build_model, params, _ = FITTED_MODELS[name]
    kernel = NUTS(build_model(np.random.default_rng(0)), init_strategy=init_to_median)
    mcmc = MCMC(kernel, num_warmup=500, num_samples=DRAW_COUNT, progress_bar=False)
    mcmc.run(jax.random.key(1))
    draws = np.column_stack([mcmc.get_samples()[site].reshape(DRAW_COUNT, -1) for site in params])
    return draws.mean(axis=0), draws.std(axis=0), skew(draws), effective_sample_size(draws[None])


def run_muse(build_model, params):
    return MUSE(build_model(np.random.default_rng(0)), params, SIM_COUNT, progress_bar=False).run(
        jax.random.key(0)
    )


@pytest.mark.parametrize("name", FITTED_MODELS)
def test_muse_agrees_with_nuts(name):
    build_model, params, scatter = FITTED_MODELS[name]
    result = run_muse(build_model, params)
    mean, std, skewness, effective_count = run_nuts(name)
    offsets = (result.values - mean) / std
    width_ratios = np.sqrt(np.diag(result.covariance)) / std
    print(f"\n{name}: {result.names}, offsets {offsets.round(2)} sigma, width ratios {width_ratios.round(2)}")
    assert effective_count.min() > 100
    offset_noise = np.sqrt(np.diag(result.mc_covariance) / std**2 + 1 / effective_count + scatter**2)
    np.testing.assert_array_less(np.abs(offsets), 3.5 * offset_noise + np.abs(skewness) / 2)
    width_noise = np.sqrt(result.std_noise**2 + 0.5 / effective_count)
    np.testing.assert_array_less(
        np.abs(np.log(width_ratios)), np.hypot(3.5 * width_noise, UNCORRECTED_LOG_WIDTH)
    )


@pytest.mark.parametrize("name", REJECTED_MODELS)
def test_muse_rejects_model_with_cause(name):
    build_model, params, error, cause = REJECTED_MODELS[name]
    with pytest.raises(error, match=cause):
        run_muse(build_model, params)
