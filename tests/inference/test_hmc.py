"""The whitened coordinates against dense linear algebra, and the sampler against closed forms and MUSE."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from independent import draw_source_mask
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy.stats import invgamma

from skymuse.analysis.comparison import compare_with_hmc
from skymuse.analysis.toy import toy_model
from skymuse.inference import HMC, MUSE, ModelError, whitened
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.sampling.sky_posterior import SkyPosterior
from skymuse.model import (
    FlatSky,
    Instrument,
    InstrumentPriors,
    LensingModel,
    SkyComponent,
    fiducial_polarisation,
)

KEY = jax.random.key(0)
NO_PROGRESS_BAR = {"progress_bar": False}
# At the default of 0.8, about one trajectory in 5000 diverges on the masked toy, which counts as unconverged.
COMPARISON_OPTIONS = {
    "muse_options": NO_PROGRESS_BAR,
    "hmc_options": NO_PROGRESS_BAR | {"target_accept_prob": 0.9},
}
SHORT_COMPARISON_OPTIONS = {
    "muse_options": NO_PROGRESS_BAR | {"num_sims": 400},
    "hmc_options": NO_PROGRESS_BAR | {"min_ess": 400, "num_chains": 2},
}


def build_single_hole_mask(shape):
    mask = np.ones(shape)
    mask[shape[0] // 2, shape[1] // 2 :][:2] = 0
    return mask


def draw_white_map(shape):
    """Return data of a plausible rms in uK, for tests that hold for any data."""
    return np.random.default_rng(0).normal(0, 100, shape)


DUST_CL = 1e-4 * (np.arange(2000) > 400)
# B modes, a polarised foreground that lacks some modes, and every instrument parameter.
FULL_POLARISATION_OPTIONS = {
    "stokes": "TQU",
    "periodic": True,
    "polarisation": fiducial_polarisation(1.0),
    "components": [SkyComponent(f"dust_{field}", DUST_CL, field=field) for field in "EB"],
    "instrument_priors": InstrumentPriors(0.02, 0.02, 2.0, 0.01, np.linspace(0, 0.05, 1000)[None]),
}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"periodic": True}, marks=pytest.mark.validation, id="holes"),
        pytest.param({"foregrounds": False}, id="edges"),
        pytest.param({"stokes": "QU"}, marks=pytest.mark.validation, id="QU-edges"),
        pytest.param(FULL_POLARISATION_OPTIONS, marks=pytest.mark.validation, id="TQU-holes"),
    ],
)
def test_whitening_preserves_posterior_density(options, float64):
    is_polarised = "stokes" in options
    instrument = Instrument(3.0 if is_polarised else 30.0)
    model = LensingModel(
        FlatSky((8, 9), 12.0),
        instrument,
        mask=build_single_hole_mask((8, 9)),
        lmax=900,
        pixel_window=not is_polarised,
        **options,
    )
    data = model.simulate(KEY)["data"] if is_polarised else draw_white_map((8, 9))
    posterior = whitened(model, data)

    def compute_sites(position):
        trace = handlers.trace(handlers.condition(posterior, {"position": position})).get_trace()
        return {name: site["value"] for name, site in trace.items() if site["type"] == "deterministic"}

    @jax.jit
    def compute_log_density_difference(position):
        jacobian = jnp.concatenate(
            [rows.reshape(-1, position.size) for rows in jax.jacfwd(compute_sites)(position).values()]
        )
        original_model = handlers.block(model, hide=["super_sample"])
        expected = (
            log_density(original_model, (data,), {}, compute_sites(position))[0]
            + jnp.linalg.slogdet(jacobian)[1]
        )
        return log_density(posterior, (), {}, {"position": position})[0] - expected

    first, second = (
        compute_log_density_difference(posterior.draw_start(key)["position"]) for key in jax.random.split(KEY)
    )
    assert abs(first - second) < 1e-6


@pytest.mark.parametrize(
    ("periodic", "stokes"),
    [(True, "T"), (False, "T"), (True, "TQU"), pytest.param(False, "QU", marks=pytest.mark.validation)],
    ids=["holes", "edges", "E-holes", "E-edges"],
)
def test_sky_posterior_matches_dense_solution(periodic, stokes, float64):
    grid = FlatSky((12, 15), 6.0)
    model = LensingModel(
        grid,
        Instrument(20.0),
        mask=build_single_hole_mask(grid.shape),
        lmax=1700,
        periodic=periodic,
        stokes=stokes,
    )
    observation = model.observation
    letter = "T" if stokes == "T" else "E"
    field = model.fields.by_name[2 * letter]
    data = draw_white_map(observation.map_shape)
    basis = np.eye(field.ell.size)
    sky = SkyPosterior(observation, field, Forecast(model).variances.by_name[2 * letter], data, letter)

    def whiten_noise(modes):
        return model.fields.grid.to_map(
            observation.basis.to_fields(modes) / np.sqrt(observation.noise)
        ).ravel()

    design = jax.jit(
        jax.vmap(
            lambda row: whiten_noise(
                observation.build_response(observation.history).apply(
                    observation.basis.embed_field(field.to_modes(row), letter)
                )
            )
        )
    )(basis)
    precision = basis + design @ design.T
    mean = np.linalg.solve(precision, design @ whiten_noise(observation.compute_data_vector(data)))
    np.testing.assert_allclose(jax.jit(field.from_modes)(sky.mean), mean, atol=1e-6)
    covariance_factor = jax.jit(jax.vmap(lambda row: field.from_modes(sky.compute_fluctuation(row))))(basis)
    assert np.abs(np.log(np.linalg.eigvalsh(covariance_factor @ precision @ covariance_factor.T))).max() < (
        0.31 if periodic else 1e-6
    )


def test_noise_fill_restores_masked_noise_power():
    random = np.random.default_rng(0)
    mask = draw_source_mask(random, (128, 128), 0.2)
    noise = random.normal(0, 10 / 2.25, (128, 128))

    def compute_relative_power(seed):
        observation = LensingModel(
            FlatSky(mask.shape, 2.25), Instrument(10.0), mask=mask, pixel_window=False, noise_fill_seed=seed
        ).observation
        power = np.abs(jax.jit(observation.compute_data_vector)(noise)) ** 2 / observation.noise
        return power[observation.band > 0].mean()

    assert compute_relative_power(None) < 0.4 and abs(compute_relative_power(0) - 1) < 0.05


@pytest.mark.parametrize(
    ("instrument", "seed", "message"),
    [(Instrument.spt3g(150), 0, "far from white"), (Instrument(30.0), None, "not filled in")],
)
def test_noise_that_would_bias_sampler_is_rejected(instrument, seed, message):
    model = LensingModel(
        FlatSky((32, 32), 3.0), instrument, mask=build_single_hole_mask((32, 32)), noise_fill_seed=seed
    )
    with pytest.raises(ModelError, match=message):
        HMC(model, **NO_PROGRESS_BAR).run(KEY, draw_white_map((32, 32)))


def compute_shift_error(comparison):
    """Return the Monte Carlo error of each `shift`, in posterior standard deviations.

    The mode of a Gaussian kernel estimate of bandwidth h, from n draws of a unit normal, has the variance
    (1 + h^2)^3 / (n h^3 (2 + h^2)^1.5), which is 7.7 / n for the comparison's h = 0.4.
    """
    table = comparison.table()
    return np.sqrt(7.7 / table.ess + np.diag(comparison.muse.mc_covariance) / table.hmc_sd**2)


def compute_width_ratio_error(comparison):
    """Return the relative Monte Carlo error of each `width_ratio`."""
    summary = comparison.chains.summary()
    return np.hypot(comparison.muse.std_noise, summary.mcse_sd / summary.sd)


@pytest.mark.validation
@pytest.mark.parametrize(
    ("stokes", "options"), [("T", COMPARISON_OPTIONS), ("TQU", SHORT_COMPARISON_OPTIONS)], ids=["T", "TQU"]
)
def test_muse_agrees_with_nuts_on_small_masked_patch(stokes, options):
    model = toy_model(32, holes=0.04, stokes=stokes)
    comparison = compare_with_hmc(KEY, model, model.simulate(KEY)["data"], **options)
    table = comparison.table()
    print(table.round(3).to_string())
    assert comparison.chains.converged
    # MUSE is approximate on one sky. Allow the documented tolerances, plus three Monte Carlo errors.
    assert np.all(table["shift"].abs() < 0.3 + 3 * compute_shift_error(comparison))
    assert np.all(np.abs(table.width_ratio - 1) < 0.15 + 3 * compute_width_ratio_error(comparison))


def sample_unknown_variance(y):
    variance = numpyro.sample("variance", dist.ImproperUniform(dist.constraints.positive, (), ()))
    z = numpyro.sample("z", dist.Normal(0, jnp.sqrt(variance)).expand(y.shape))
    numpyro.sample("y", dist.Normal(z, 0.01), obs=y)


@pytest.mark.parametrize(
    ("size", "kernel", "verdict"),
    [(16, "NUTS", "skewed"), pytest.param(400, "HMC", "agrees", marks=pytest.mark.validation)],
)
def test_comparison_matches_inverse_gamma_posterior(size, kernel, verdict, float64):
    y = np.random.default_rng(0).normal(size=size)
    options = COMPARISON_OPTIONS | {"hmc_options": NO_PROGRESS_BAR | {"kernel": kernel, "min_ess": 3000}}
    comparison = compare_with_hmc(KEY, sample_unknown_variance, y, params=["variance"], **options)
    exact = invgamma(size / 2 - 1, scale=y @ y / 2)
    exact_mode = np.mean(y**2)
    row = comparison.table().loc["variance"]
    quantiles = np.quantile(comparison.chains.samples["variance"], [0.16, 0.5, 0.84])
    np.testing.assert_allclose(exact.cdf(quantiles), [0.16, 0.5, 0.84], atol=0.03)
    assert abs(row.hmc_mode - exact_mode) < 0.25 * exact.std()
    assert row.verdict == verdict
    if verdict == "agrees":
        # MUSE is exact for a Gaussian model: it gives the mode and the Fisher error.
        exact_width_ratio = exact_mode * np.sqrt(2 / size) / exact.std()
        assert abs(row["shift"]) < 3 * compute_shift_error(comparison).item()
        assert abs(row.width_ratio / exact_width_ratio - 1) < 3 * compute_width_ratio_error(comparison).item()
    assert all("variance" in tree.posterior for tree in comparison.to_arviz().values())
    assert len(comparison.plot_forest().axes) == len(comparison.plot_corner().axes) == 1


def test_unconverged_run_logs_warning(caplog, float64):
    sampler = HMC(sample_unknown_variance, "variance", min_ess=1e5, max_draws=100, **NO_PROGRESS_BAR)
    chains = sampler.run(KEY, np.ones(16))
    assert not chains.converged and "did not converge" in caplog.text


def test_model_with_numpy_constants_runs_in_float32_muse_and_float64_hmc():
    x = np.linspace(-1, 1, 30)

    def sample_line(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("slope", dist.Normal(0, 100)) * x, 1), obs=y)

    result = MUSE(sample_line, "slope", **NO_PROGRESS_BAR).run(KEY, 2 * x)
    draws = HMC(sample_line, "slope", **NO_PROGRESS_BAR).run(KEY, 2 * x).samples["slope"]
    assert abs(draws.mean() - 2) < 0.04 and abs(draws.std() * np.sqrt(x @ x) - 1) < 0.1
    assert MUSE(sample_line, "slope", **NO_PROGRESS_BAR).run(KEY, 2 * x).values == result.values


def test_whitening_needs_float64():
    with pytest.raises(ValueError, match="enable_x64"):
        whitened(toy_model(16), np.zeros((16, 16)))
