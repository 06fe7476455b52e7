"""MUSE's reproducibility, its error messages, and the methods of its result."""

import shutil
from copy import copy

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.distributions import constraints
from scipy.stats import chi2

from skymuse.inference import MUSE, GeneralSolver, ModelError, NotConvergedError, Result
from skymuse.inference._muse.checkpoint import Checkpoint
from skymuse.inference._muse.search import Search
from skymuse.inference._muse.shrinkage import estimate_shrunk_covariance

KEY = jax.random.key(0)
SIM_COUNT = 40
DATA = np.random.default_rng(0).normal([[1], [3]], 2.5, (2, 200))


def sample_two_groups(y):
    centre = numpyro.sample("centre", dist.Normal(jnp.zeros(2), 10), infer={"labels": ["low", "high"]})
    width = numpyro.sample("width", dist.LogNormal())
    z = numpyro.sample("z", dist.StudentT(5, centre[:, None], width * jnp.ones((2, 200))))
    numpyro.sample("y", dist.Normal(z, 1), obs=y)


def build_muse(model=sample_two_groups, params=("centre", "width"), progress_bar=False, **options):
    return MUSE(model, params, SIM_COUNT, progress_bar=progress_bar, **options)


@pytest.fixture(scope="module")
def expansion():
    return build_muse().converge(KEY, DATA)


@pytest.fixture(scope="module")
def result(expansion):
    return expansion.fit()


def test_simulation_passed_as_data_has_its_recorded_score(expansion, result):
    score = expansion.compute_score(**expansion.simulate_data(7))
    np.testing.assert_array_equal(score, result.record.simulated_scores[7])


def test_seed_determines_result_and_progress_is_shown(result, capsys):
    repeated = build_muse(progress_bar=True).run(jax.random.PRNGKey(0), y=DATA)
    np.testing.assert_array_equal(repeated.values, result.values)
    np.testing.assert_array_equal(repeated.covariance, result.covariance)
    assert "left:" in capsys.readouterr().err


def test_mc_covariance_is_covariance_between_seeds(expansion):
    """The bounds are the central 99.9% of a chi-squared distribution: factors of 0.50 and 1.73."""
    seed_count = 20
    results = []
    for root_key in jax.random.split(jax.random.key(1), seed_count):
        # A copy of the engine reuses its compiled functions.
        engine = copy(expansion.engine)
        engine.simulation_root_key = root_key
        results.append(build_muse().expand_at(engine, expansion.theta).fit())
    measured = np.cov([result.values for result in results], rowvar=False)
    predicted = np.mean([result.mc_covariance for result in results], axis=0)
    chi_squared = (seed_count - 1) * np.trace(np.linalg.solve(predicted, measured))
    lower, upper = chi2.interval(0.999, (seed_count - 1) * len(measured))
    assert lower < chi_squared < upper


def test_search_raises_after_max_rounds(expansion):
    search = Search(expansion.engine, SIM_COUNT, Checkpoint())
    with pytest.raises(NotConvergedError, match="did not converge in 1 rounds"):
        search.find_expansion({}, max_rounds=1)


def test_unconverged_map_raises():
    with pytest.raises(NotConvergedError, match="did not reach the MAP"):
        build_muse(solver=lambda problem: GeneralSolver(problem, max_steps=1)).run(KEY, DATA)


def build_hierarchy(add_site=None):
    """Return a Gaussian hierarchy that also calls `add_site` with its latents."""

    def sample_hierarchy(y):
        theta = numpyro.sample("theta", dist.Normal())
        z = numpyro.sample("z", dist.Normal(theta, jnp.ones(5)))
        if add_site is not None:
            add_site(z)
        numpyro.sample("y", dist.Normal(z, 1), obs=y)

    return sample_hierarchy


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (["thetta"], "'thetta' is not"),
        (["y"], "'y' is not an unobserved"),
        (None, "params=.*'theta'"),
        (["z"], "prior of 'z' depends on 'theta'"),
        (["theta", "z"], "leave 'z' out of params"),
    ],
)
def test_invalid_params_are_rejected(params, message):
    with pytest.raises(ModelError, match=message):
        build_muse(build_hierarchy(), params).run(KEY, np.ones(5))


def test_model_without_data_is_rejected():
    with pytest.raises(ModelError, match=r"no observed site.*'y'"):
        build_muse(build_hierarchy(), ["theta"]).run(KEY, None)


@pytest.mark.parametrize(
    ("add_site", "message"),
    [
        (lambda _: numpyro.sample("k", dist.Bernoulli(0.5)), "'k' is discrete"),
        (lambda _: numpyro.sample("f", dist.Normal(jnp.zeros(5)).mask(False)), "'f' has a flat"),
        (lambda z: numpyro.factor("penalty", -jnp.sum(z**2)), "factor 'penalty'"),
        (lambda _: numpyro.plate("rows", 10, subsample_size=5), "plate 'rows'"),
    ],
)
def test_unsupported_sites_are_rejected(add_site, message):
    with pytest.raises(ModelError, match=message):
        build_muse(build_hierarchy(add_site), ["theta"]).run(KEY, np.ones(5))


def test_unused_parameter_is_rejected():
    def sample_with_unused_site(y):
        numpyro.sample("unused", dist.Normal())
        numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal())), obs=y)

    with pytest.raises(ModelError, match="'unused' has no effect"):
        build_muse(sample_with_unused_site, ["theta", "unused"]).run(KEY, np.ones(5))


def test_degenerate_parameters_are_named():
    def sample_sum(y):
        a, b = (numpyro.sample(name, dist.ImproperUniform(constraints.real, (), ())) for name in "ab")
        numpyro.sample("y", dist.Normal(a + b, 1), obs=y)

    with pytest.raises(NotConvergedError, match="a with b"):
        build_muse(sample_sum, ["a", "b"]).run(KEY, np.ones(5))


def test_arviz_output_has_labels_and_exact_moments(result):
    assert list(result.to_arviz().posterior["centre"].coords["centre_dim_0"].values) == ["low", "high"]
    table = result.summary()
    assert list(table.index) == ["centre[low]", "centre[high]", "width"]
    assert not any("r_hat" in column or "ess" in column for column in table.columns)
    np.testing.assert_allclose(table["mean"], result.values)
    np.testing.assert_allclose(table["sd"], np.sqrt(np.diag(result.covariance)), rtol=2e-4)


def test_drop_accepts_sites_and_elements(result):
    marginal = result.drop("centre[low]")
    assert marginal.names == ["centre[high]", "width"]
    np.testing.assert_array_equal(marginal.covariance, result.covariance[1:, 1:])
    assert result.drop("centre").estimate == {"width": result.values[2]}
    with pytest.raises(ValueError, match="'center'"):
        result.drop("center")


def test_saved_result_loads_unchanged(result, tmp_path):
    path = tmp_path / "result.nc"
    marginal = result.drop("centre[low]")
    marginal.save(path)
    np.testing.assert_equal(vars(Result.load(path)), vars(marginal))
    # ArviZ keeps its file open, so it reads a copy.
    assert arviz.from_netcdf(shutil.copy(path, tmp_path / "copy.nc")).posterior["width"].shape == (1, 4000)
    with pytest.raises(FileExistsError):
        result.save(path)
    xr.Dataset(attrs={"format_version": 99}).to_netcdf(path, mode="a", engine="h5netcdf")
    with pytest.raises(ValueError, match="newer format"):
        Result.load(path)


@pytest.mark.parametrize("h_equals_j", [True, False])
def test_shrinkage_preserves_coverage_with_few_simulations(h_equals_j):
    """For 40 correlated scores and 100 simulations, the sample covariance inflates chi-squared by 1.7."""
    random = np.random.default_rng(0)
    size = 40
    lags = np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
    stds = np.geomspace(0.1, 100, size)
    J = 0.8**lags * np.outer(stds, stds)
    H = J if h_equals_j else np.diag(stds**2)
    reduced_chi_squared, variance_ratios = [], []
    for _ in range(30):
        estimate, _ = estimate_shrunk_covariance(random.normal(size=(100, size)) @ np.linalg.cholesky(J).T, H)
        reduced_chi_squared.append(np.trace(np.linalg.solve(estimate, J)) / size)
        variance_ratios.append(np.diag(estimate) / np.diag(J))
    assert abs(np.mean(reduced_chi_squared) - 1) < 0.1
    assert abs(np.mean(variance_ratios) - 1) < 0.05


def test_shrinkage_preserves_the_variance_of_a_weak_common_mode():
    """A correlation of 0.05 between 40 scores is insignificant, but triples the variance of their sum."""
    random = np.random.default_rng(0)
    J = 0.95 * np.eye(40) + 0.05
    samples = (random.normal(size=(100, 40)) @ np.linalg.cholesky(J).T for _ in range(30))
    ratios = [estimate_shrunk_covariance(scores, np.eye(40))[0].sum() / J.sum() for scores in samples]
    assert abs(np.mean(ratios) - 1) < 0.08


def test_shrinkage_preserves_errors_of_degenerate_parameters_with_asymmetric_h():
    """The last two scores are nearly combinations of the others, as the foreground's are of those of TT."""
    random = np.random.default_rng(0)
    size = 24
    root = np.eye(size)
    ramp = np.linspace(0, 1, size - 2)
    root[-2:, :-2] = ramp, ramp**2
    root[-2:, -2:] *= 0.1
    sensitivity = root.T.copy()
    sensitivity[:-2, -1] += 3 * ramp**4
    H = root @ sensitivity
    gain = np.linalg.inv(H)
    variance_ratios = []
    for _ in range(30):
        estimate, _ = estimate_shrunk_covariance(random.normal(size=(100, size)) @ root.T, H)
        variance_ratios.append(np.diag(gain @ estimate @ gain.T) / np.sum((gain @ root) ** 2, axis=1))
    # A sample variance has a relative error of sqrt(2 / 100), which is 0.026 in the mean of 30.
    assert abs(np.mean(variance_ratios) - 1) < 0.08
