"""The fast solver, against the model's NumPyro density and against CMBLensing.jl."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from independent import compute_band_error, draw_gaussian_map, draw_source_mask, observe_patch

from skymuse.analysis.products import delensed_temperature
from skymuse.inference import MUSE, DataSpaceSolver, GeneralSolver, MisfitError
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.solver.coarsening import Coarsening
from skymuse.inference._lensing.solver.data_space import DataSpaceSettings
from skymuse.inference._lensing.solver.joint_map import JointMapSolver
from skymuse.inference._muse.solver_selection import select_solver
from skymuse.inference._problem.problem import Problem
from skymuse.model import (
    Bins,
    FlatSky,
    Instrument,
    InstrumentPriors,
    LenseFlow,
    LensingModel,
    PolarisationSpectra,
    SkyComponent,
    Spectra,
    SplineLensing,
    fiducial_polarisation,
    fiducial_spectra,
    gaussian_sky,
    operators,
)
from skymuse.model._geometry.mode_matrices import (
    multiply_modes,
)

KEY = jax.random.key(0)
GRID = FlatSky((15, 18), 3.5)
HOLES = draw_source_mask(np.random.default_rng(0), GRID.shape)
BINS = Bins([200, 1500, 3000], [100, 3000], [200, 3000])


def draw_periodic_map():
    """Return an unlensed CMB map on `GRID`, with noise of 10 uK-arcmin."""
    random = np.random.default_rng(1)
    cmb = draw_gaussian_map(random, GRID.shape, GRID.pixel, fiducial_spectra().tt)
    return cmb + random.normal(0, 10 / GRID.pixel_arcmin[0], GRID.shape)


def draw_periodic_polarisation():
    """Return Q and U on `GRID`, from unlensed E modes and noise of 14 uK-arcmin."""
    random = np.random.default_rng(3)
    e_modes = np.fft.rfft2(draw_gaussian_map(random, GRID.shape, GRID.pixel, fiducial_polarisation().ee))
    angle = 2 * np.arctan2(GRID.lx, GRID.ly)
    cmb = np.fft.irfft2([np.cos(angle), np.sin(angle)] * e_modes, GRID.shape, (-2, -1))
    return cmb + random.normal(0, 14 / GRID.pixel_arcmin[0], cmb.shape)


def sample_history():
    gain = numpyro.sample("gain", dist.Normal(1, 0.01))
    beam = operators.gaussian_beam(numpyro.sample("beam_arcmin", dist.Normal(1.3, 0.1)))
    return [beam, operators.pixel_window(GRID), operators.Filter(gain)]


def sample_power_law(fiducial):
    index = numpyro.sample("index", dist.Normal(-1, 0.1))
    return fiducial * (np.maximum(np.arange(fiducial.size), 100) / 3000) ** index


TEMPLATE = np.where(np.arange(8000) > 1, 3e-6, 0)
COMPONENTS = [
    SkyComponent("CIB", TEMPLATE, spectrum=sample_power_law),
    SkyComponent("KSZ", TEMPLATE[:2500], edges=(200, 2000, 3000), is_lensed=True),
]
ALL_POLARISED_OPTIONS = {
    "periodic": True,
    "stokes": "TQU",
    "polarisation": fiducial_polarisation(0.3),
    "components": [SkyComponent("DUST", TEMPLATE / 10, field="B")],
    "instrument_priors": InstrumentPriors(0.01, 0.01, 1.0, 0.01, np.linspace(0, 0.02, 5000)[None]),
}
VARIANTS = {
    "periodic": {"periodic": True},
    "lenseflow": {"periodic": True, "lensing": LenseFlow(3), "foregrounds": False},
    "masked": {"mask": HOLES},
    "masked before filtering": {"history": operators.ilc_history(GRID, HOLES)},
    "sampled history": {"periodic": True, "history": sample_history},
    "masked sampled history": {"periodic": True, "mask": HOLES, "history": sample_history},
    "further components": {"periodic": True, "components": COMPONENTS},
    "QU": {"periodic": True, "stokes": "QU"},
    "TQU": ALL_POLARISED_OPTIONS,
    "masked TQU": {"mask": HOLES, **ALL_POLARISED_OPTIONS},
}
SLOW_VARIANTS = ("lenseflow", "masked before filtering", "sampled history", "QU", "masked TQU")


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(name, marks=pytest.mark.validation) if name in SLOW_VARIANTS else name
        for name in VARIANTS
    ],
)
def test_map_and_score_match_numpyro_density(variant, float64):
    model = LensingModel(GRID, Instrument(10.0, 1.3), bins=BINS, **VARIANTS[variant])
    data = draw_periodic_map()
    if model.stokes != "T":
        data = np.concatenate([data[None], draw_periodic_polarisation()])[-len(model.stokes) :]
    if model.observation.is_masked_before_filtering:
        data = np.where(HOLES, data, np.random.default_rng(2).normal(0, 3, GRID.shape))
    problem = Problem(model, (data,))
    # The density's gradient in the gain amplifies the MAP's error by the signal-to-noise ratio.
    solver = DataSpaceSolver(problem, tolerance=1e-9 if model.has_sampled_history else 1e-7, fill_gaps=False)
    theta = 1.1 * problem.space.to_vector({}) + 0.01 * problem.space.get_site_mask(
        ["polarisation_angle_deg", "leakage"]
    )
    if variant == "periodic":
        settings = solver.tune(KEY, theta)
    else:
        # Tuning only sets the step count, at the cost of a simulation and two more solves.
        plan = solver.map_solver.build_plan(solver.structure.build_forecast(theta), solver.tolerance, 0.0)
        settings = DataSpaceSettings(jnp.asarray(theta), plan, fill=None)
    solution = solver.solve(settings, problem.data)
    assert solution.converged
    latents = jax.device_get(solver.convert_latents_to_sites(settings, solution.latents))
    compute_gradients = jax.jit(jax.grad(problem.compute_log_density, (0, 1)))
    score, latent_gradients = compute_gradients(theta, latents, problem.data)
    # The gradient of each prior alone has about the norm of its latent.
    for name, gradient in latent_gradients.items():
        assert np.linalg.norm(gradient) < 1e-3 * np.linalg.norm(latents[name])
    constant, _ = compute_gradients(theta, jax.tree.map(np.zeros_like, latents), problem.data)
    np.testing.assert_allclose(solution.score, score - constant, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "stokes", "lensing", "max_error"),
    [
        ("temperature", "T", SplineLensing(), 0.03),
        pytest.param("polarisation_qu", "QU", SplineLensing(), 0.01, marks=pytest.mark.validation),
        # The reference uses LenseFlow, whose error on these pixels moves the MAP of the temperature by 2%.
        pytest.param("polarisation_iqu", "TQU", LenseFlow(), 0.01, marks=pytest.mark.validation),
    ],
)
def test_map_matches_cmblensing_jl(reference_data, name, stokes, lensing, max_error):
    maps = np.load(reference_data / f"cmblensing_jl/{name}_256.npz")
    grid = FlatSky((256, 256), 2.5)

    def tabulate(*keys):
        return next((grid.tabulate_by_multipole(maps[key]) for key in keys if key in maps), None)

    model = LensingModel(
        grid,
        Instrument(
            noise_cl=maps.get("cl_noise", maps.get("cl_noise_tt")), noise_cl_pol=maps.get("cl_noise_ee")
        ),
        stokes=stokes,
        fiducial=Spectra(tabulate("cl_unlensed", "cl_unlensed_tt"), tabulate("cl_phi")),
        polarisation=PolarisationSpectra(*(tabulate(f"cl_unlensed_{pair}") for pair in ("ee", "te", "bb"))),
        history=[operators.Filter(maps["transfer"])],
        lensing=lensing,
        lmin=2,
        periodic=True,
    )
    # Its Q and U have the opposite sign to HEALPix's.
    signs = 1 if stokes == "T" else np.array([1, -1, -1])[-len(stokes) :, None, None]
    problem = Problem(model, (signs * maps["data"],))
    solver = DataSpaceSolver(problem, tolerance=0.02 if stokes == "T" else 1e-3)
    settings = solver.tune(KEY, problem.space.to_vector({}))
    latents = solver.convert_latents_to_sites(settings, solver.solve(settings, problem.data).latents)
    expected = np.asarray(grid.compute_convergence(maps["map_phi"]), float)
    error = compute_band_error(model.maps(latents)["kappa"], expected, grid.pixel, 100, 2000)
    print(f"\nMAP convergence of {stokes} against CMBLensing.jl: {error:.2%}")
    assert error < max_error


def test_depth_weighted_covariance_is_that_of_pixel_noise(float64):
    rms = np.exp(np.sin(2 * np.pi * np.indices(GRID.shape)[1] / GRID.shape[1]))
    model = LensingModel(
        GRID, Instrument(inverse_variance=rms**-2), stokes="QU", periodic=True, pixel_window=False
    )
    solver = JointMapSolver(model, is_masked=False, max_multipole=np.inf, weight_by_depth=True)
    plan, band = solver.build_plan(Forecast(model), 0.02, 0.0), model.observation.band
    vector = band * np.fft.rfft2(np.random.default_rng(0).normal(size=(2, *GRID.shape)), norm="ortho")
    product = multiply_modes(np.asarray(plan.noise), vector) + np.asarray(
        jax.jit(partial(plan.depth.apply, GRID))(vector)
    )
    expected = band * np.fft.rfft2(2 * rms**2 * np.fft.irfft2(vector, GRID.shape, (-2, -1)))
    np.testing.assert_allclose(product, expected, atol=1e-10)


@settings(max_examples=8)
@given(st.integers(8, 40), st.integers(8, 40), st.floats(1500, 6000))
def test_coarsening_preserves_low_multipole_waves(rows, columns, max_multipole):
    coarsening = Coarsening(FlatSky((rows, columns), 2.25), max_multipole)
    box, grid = coarsening.box, coarsening.grid
    assert grid.nyquist >= min(max_multipole, box.nyquist) * (1 - 1e-9)
    assert np.isclose(grid.area, box.area)

    def compute_wave_modes(shape):
        y, x = (np.arange(side) / side for side in shape)
        return np.fft.rfft2(np.cos(2 * np.pi * (x - y[:, None]) + 0.3), norm="ortho")

    fine, coarse = compute_wave_modes(box.shape), compute_wave_modes(grid.shape)
    restricted, prolonged = jax.device_get(
        jax.jit(lambda fine, coarse: (coarsening.restrict_modes(fine), coarsening.prolong_modes(coarse)))(
            fine, coarse
        )
    )
    np.testing.assert_allclose(restricted * coarsening.scale, coarse, atol=1e-4)
    np.testing.assert_allclose(prolonged / coarsening.scale, fine, atol=1e-4)


def sample_student_foreground(fields, spectra):
    lensed = fields.lens(fields.tt.sample("T", spectra.tt), fields.pp.sample("phi", spectra.pp))
    g = numpyro.sample("g", dist.StudentT(30, 0, fields.fg.compute_std(spectra.fg)).to_event(1))
    return lensed + fields.fg.to_map(g)


def sample_lensed_foreground(fields, spectra):
    unlensed = fields.tt.sample("T", spectra.tt) + fields.fg.sample("g", spectra.fg)
    return fields.lens(unlensed, fields.pp.sample("phi", spectra.pp))


def sample_correlated_foreground(fields, spectra):
    phi = fields.pp.sample("phi", spectra.pp)
    g = fields.fg.sample("g", spectra.fg) + 20 * fields.grid.compute_convergence(phi)
    return fields.lens(fields.tt.sample("T", spectra.tt), phi) + g


def sample_extra_latent(fields, spectra):
    return fields.fg.sample("dust", spectra.fg) + gaussian_sky(fields, spectra)


def sample_scaled_sky(fields, spectra):
    return numpyro.sample("gain", dist.Normal(1, 0.01)) * gaussian_sky(fields, spectra)


@pytest.mark.parametrize(
    ("sky", "reason"),
    [
        (sample_student_foreground, "prior on the fields depends on g"),
        pytest.param(sample_lensed_foreground, "likelihood depends on", marks=pytest.mark.validation),
        (sample_correlated_foreground, "likelihood depends on"),
        (sample_extra_latent, "'dust'"),
        (sample_scaled_sky, "the parameters"),
    ],
)
def test_non_gaussian_structure_selects_general_solver(sky, reason, caplog):
    model = LensingModel(GRID, Instrument.spt3g(), periodic=True, foreground_shape="fixed", sky=sky)
    assert isinstance(select_solver(Problem(model, (draw_periodic_map(),))), GeneralSolver)
    assert reason in caplog.text


def sample_custom_spectra(fiducial):
    lensing = numpyro.sample("A_lens", dist.Uniform(0, 5))
    level = numpyro.sample("level", dist.LogNormal())
    index = numpyro.sample("index", dist.Normal(0, 1))
    ell = np.maximum(np.arange(fiducial.fg.size), 1)
    return fiducial._replace(pp=lensing * fiducial.pp, fg=level * (ell / 3000) ** index * fiducial.fg)


@pytest.mark.validation
def test_custom_parameters_keep_fast_solver():
    mask = draw_source_mask(np.random.default_rng(0), (100, 121))
    truth = {"A_lens": 1.5, "level": 3.0, "index": -0.5}
    model = LensingModel(
        FlatSky(mask.shape, 2.25), Instrument.spt3g(), mask=mask, lmax=4000, spectra=sample_custom_spectra
    )
    data = model.simulate(KEY, truth)["data"]
    # The wrapper makes the solver compare the gradients, which it skips for a bare LensingModel.
    expansion = MUSE(lambda data: model(data), num_sims=40, progress_bar=False).converge(KEY, data)
    result = expansion.fit()
    assert result.record.solver == "data-space"
    assert result.chi_squared(truth).pte > 1e-3 > result.chi_squared({"level": 1.0}).pte
    # A GPU's scatter adds in no fixed order.
    tolerance = 0 if jax.default_backend() == "cpu" else 1e-5
    score = expansion.compute_score(**expansion.simulate_data(3))
    np.testing.assert_allclose(score, result.record.simulated_scores[3], rtol=tolerance)


@pytest.mark.validation
def test_both_solvers_and_both_h_methods_agree():
    model = LensingModel(
        FlatSky((32, 32), 3.0), Instrument(10.0), bins=BINS, periodic=True, foreground_shape="fixed"
    )
    data = model.simulate(KEY)["data"]

    def fit_map(**options):
        expansion = MUSE(model, num_sims=10, progress_bar=False, **options).expand(KEY, data)
        # Each H then comes from the same simulations.
        expansion.extend_simulations(10, 5)
        return expansion.fit()

    # The general solver finds the MAP of the model's own density, which is not hardened.
    unhardened = partial(DataSpaceSolver, hardening="none")
    fast = fit_map(solver=unhardened)
    score_std = np.sqrt(np.diag(fast.J))
    scale = np.outer(score_std, score_std)
    for other in (fit_map(solver=unhardened, h_method="autodiff"), fit_map(solver=GeneralSolver)):
        centred = [result.record.data_score - result.record.simulated_scores for result in (fast, other)]
        np.testing.assert_allclose(centred[0] / score_std, centred[1] / score_std, atol=0.1)
        np.testing.assert_allclose(fast.H / scale, other.H / scale, atol=0.05)


def test_long_step_of_weak_foreground_bin_agrees_with_central_differences_and_has_less_noise():
    bins = Bins([200, 1500, 3000], [100, 3000], [200, 1800, 3000])
    model = LensingModel(
        FlatSky((48, 48), 3.0), Instrument(10.0), bins=bins, periodic=True, foreground_shape="fixed"
    )
    count = 40
    expansion = MUSE(model, num_sims=count, progress_bar=False).expand(KEY, model.simulate(KEY)["data"])
    expansion.extend_simulations(count, count // 2)
    column = expansion.space.names.index("A_FG[200-1800]")
    offset = 0.15 * np.eye(expansion.theta.size)[column]
    upper, lower = (expansion.compute_simulated_scores(range(count), sign * offset) for sign in (1, -1))
    expected = (upper - lower) / 0.3
    actual = expansion.linear_fit.responses[column]
    differences = actual - expected
    assert np.all(np.abs(differences.mean(axis=0)) < 4 * differences.std(axis=0) / np.sqrt(count))
    # A step h scales the variance from chance correlations by (2 (sqrt(1 + h) - 1) / h)^2, and h exceeds 5.
    assert actual[:, column].var() < 0.5 * expected[:, column].var()


@pytest.mark.validation
def test_one_model_works_in_both_precisions():
    mask = draw_source_mask(np.random.default_rng(0), (33, 40))
    model = LensingModel(FlatSky(mask.shape, 2.25), Instrument.spt3g(), mask=mask)
    data = model.simulate(KEY)["data"]
    # The list keeps the float32 traces alive while the float64 ones are made.
    problems, scores = [], []
    for is_double in (False, True):
        with jax.enable_x64(is_double):
            problem = Problem(lambda: model(data))
            problems.append(problem)
            solver = DataSpaceSolver(problem, tolerance=1e-3)
            settings = solver.tune(KEY, problem.space.to_vector({}))
            # The mean field's draws differ between precisions.
            plan = settings.map._replace(mean_field=jnp.zeros_like(settings.map.mean_field))
            scores.append(solver.solve(settings._replace(map=plan), problem.data).score)
    assert [score.dtype for score in scores] == ["float32", "float64"]
    np.testing.assert_allclose(*scores, rtol=0.02)


class TestMaskedMap:
    """A map with holes, edges and 8 times the fiducial foreground."""

    @pytest.fixture(scope="class")
    @classmethod
    def solver(cls):
        random = np.random.default_rng(0)
        mask = draw_source_mask(random, (128, 128))
        model = LensingModel(FlatSky(mask.shape, 2.25), Instrument.spt3g(), mask=mask)
        spectra = model.fiducial._replace(fg=8 * model.fiducial.fg)
        data, _ = observe_patch(random, mask.shape, 2.25, spectra, 1.3, 4.0, fineness=2)
        return select_solver(Problem(model, (data,)))

    @pytest.fixture(scope="class")
    @classmethod
    def start(cls, solver):
        theta = solver.problem.space.to_vector({})
        return solver.improve_start(theta, is_free=theta > 0)

    @pytest.fixture(scope="class")
    @classmethod
    def tuned(cls, solver, start):
        return solver.tune(KEY, start)

    def test_start_has_foreground_level_of_map(self, start):
        np.testing.assert_allclose(start, [*np.ones(start.size - 3), 8, 0, 0], rtol=0.15)

    def test_score_ignores_linear_gradient_across_map(self, solver, tuned):
        data = np.asarray(solver.problem.data["data"])
        scores = [solver.solve(tuned, {"data": data + tilt * np.arange(128.0)}).score for tilt in (0, 30)]
        np.testing.assert_allclose(*scores, rtol=0.01)

    def test_lensing_noise_fraction_is_zero_at_survey_depth(self, solver, tuned):
        assert measure_lensing_noise_fraction(solver, tuned) == pytest.approx(0, abs=1e-3)


def measure_lensing_noise_fraction(solver, settings):
    """Return the noise that the solver adds within the band, over the power that lensing adds."""
    forecast = solver.structure.build_forecast(np.asarray(settings.theta))
    observation, coarsening = forecast.observation, solver.map_solver.coarsening
    noise = np.asarray(coarsening.prolong_modes(settings.map.noise)) / coarsening.scale**2
    lensing = forecast.transfer**2 * forecast.added_variance
    return np.sum(observation.band * (noise - observation.noise)) / np.sum(observation.band * lensing)


class TestDeepMap:
    """A map whose noise is far below the power that lensing adds."""

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls):
        grid = FlatSky((96, 96), 1.5)
        return LensingModel(grid, Instrument(0.5, 1.0), lmax=5000, foregrounds=False, periodic=True)

    @pytest.fixture(scope="class")
    @classmethod
    def sky(cls, model):
        return model.simulate(KEY, {"A_PP": 1.5})

    @pytest.fixture(scope="class")
    @classmethod
    def expansion(cls, model, sky):
        return MUSE(model, num_sims=20, progress_bar=False).converge(KEY, sky["data"])

    def test_fit_recovers_amplitudes_and_delenses(self, model, sky, expansion):
        result = expansion.fit()
        assert result.chi_squared({"A_TT": 1, "A_PP": 1.5}).pte > 1e-3 > result.chi_squared({"A_PP": 0.5}).pte
        lensed_error, delensed_error = (
            compute_band_error(pixels, sky["T"], model.grid.pixel, 200, 1500)
            for pixels in (sky["data"], delensed_temperature(model, result, sky["data"]))
        )
        assert delensed_error < 0.6 * lensed_error

    def test_solver_converges_only_with_lensing_noise_fraction(self, expansion):
        solver = expansion.engine.solver
        settings = solver.tune(KEY, expansion.theta)
        assert measure_lensing_noise_fraction(solver, settings) > 0.29
        assert solver.solve(settings, solver.problem.data).converged
        forecast = solver.structure.build_forecast(expansion.theta)
        plan = solver.map_solver.build_plan(forecast, solver.tolerance, lensing_noise_fraction=0.0)
        plan = plan._replace(max_steps=settings.map.max_steps)
        assert not solver.solve(settings._replace(map=plan), solver.problem.data).converged


def test_accept_misfit_fits_map_that_default_rejects():
    grid = FlatSky((48, 48), 2.25)
    model = LensingModel(grid, Instrument(4.0, 1.3), bins=BINS, foreground_shape="fixed", periodic=True)
    data = np.array(model.simulate(KEY)["data"])
    data[20, 30] += 150
    build_muse = partial(MUSE, model, num_sims=10, params=["A_FG"], progress_bar=False)
    with pytest.raises(MisfitError, match="sigma at row 20, column 30"):
        build_muse().run(KEY, data)
    result = build_muse(solver=partial(DataSpaceSolver, accept_misfit=True, hardening="none")).run(KEY, data)
    # The pixel adds white power of about 0.7 times the fiducial foreground, after the beam and window.
    assert result.estimate["A_FG"] > 1 + result.std["A_FG"]
