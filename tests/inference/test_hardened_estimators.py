"""Hardening of the MAP and of the quadratic estimator, and solves of maps with a heavy cluster."""

from functools import cache, partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from independent import (
    ARCMIN,
    compute_band_cross_power,
    compute_multipoles,
    draw_gaussian_map,
)
from scipy import fft

from skymuse.inference import DataSpaceSolver, QuadraticEstimator
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.gaussian.hardening import build_hardening, compute_cross_information
from skymuse.inference._lensing.solver.joint_map import JointMapSolver
from skymuse.inference._likelihood.hardening_response import HardeningResponse
from skymuse.inference._problem.problem import Problem
from skymuse.model import Bins, FlatSky, Instrument, LensingModel, fiducial_spectra
from skymuse.model._geometry.mode_matrices import (
    contract_matrices,
    invert_matrices,
    multiply_matrices,
    transform_covariance,
)
from skymuse.model.operators import Filter

KEY = jax.random.key(0)
GRID = FlatSky((96, 96), 2.25)
PIXEL = 2.25 * ARCMIN
ELL = np.hypot(*compute_multipoles(GRID.shape, PIXEL))


def build_model(**options):
    bins = Bins((200, 3500), (100, 3000), (200, 3500))
    return LensingModel(
        GRID, Instrument(4.0), lmax=3500, bins=bins, pixel_window=False, periodic=True, **options
    )


@cache
def draw_sky():
    return build_model().simulate(KEY, {"A_FG": 1e-6})["data"]


@cache
def tune_solver(hardening):
    foreground = draw_gaussian_map(np.random.default_rng(0), GRID.shape, PIXEL, fiducial_spectra().fg)
    problem = Problem(build_model(), (draw_sky() + foreground,))
    solver = DataSpaceSolver(problem, hardening=hardening)
    return solver, solver.tune(KEY, problem.space.to_vector({}))


def solve_convergence(hardening, pixels):
    solver, settings = tune_solver(hardening)
    latents = solver.solve(settings, {"data": jnp.asarray(pixels, float)}).latents
    return solver.model.maps(solver.convert_latents_to_sites(settings, latents))["kappa"]


def measure_leakage(estimate_convergence, slope):
    """Return the response of an estimator to sources of C_l ~ l^-slope whose power is modulated."""
    random = np.random.default_rng(1)
    profile = (np.hypot(ELL, 1000) / np.hypot(3000, 1000)) ** (-slope / 2)
    total = 0
    for _ in range(8):
        modulation = fft.irfft2(fft.rfft2(random.normal(size=GRID.shape)) * (ELL < 1000))
        modulation *= 0.9 / np.abs(modulation).max()
        white = random.normal(size=GRID.shape) * np.sqrt(fiducial_spectra().fg[3000]) / PIXEL
        for sign in (1, -1):
            sources = fft.irfft2(profile * fft.rfft2(white * np.sqrt(1 + sign * modulation)))
            # The mean over both signs of the sources has no term that is linear in them.
            kappa = estimate_convergence(draw_sky() + sources) + estimate_convergence(draw_sky() - sources)
            total += sign * compute_band_cross_power(kappa, modulation, PIXEL, [100, 1000])[0]
    return total


@pytest.mark.parametrize("stokes_count", [1, 3])
def test_information_matches_dense_fisher_matrix(stokes_count, float64):
    grid = FlatSky((11, 13), 4.0)
    ly, lx = compute_multipoles(grid.shape, 4 * ARCMIN)
    decay = np.exp(-np.hypot(ly, lx) / 1500)
    first, second, third = (each @ each.T for each in np.random.default_rng(0).normal(size=(3, 3, 3)))
    kept = slice(stokes_count), slice(stokes_count), None, None
    cmb, weight = first[kept] * decay, second[kept] + third[kept] * decay
    arguments = (cmb, weight) if stokes_count > 1 else (cmb[0, 0], weight[0, 0])
    hardening = build_hardening(grid, [1.2], *arguments)

    def build_filter(response):
        impulses = fft.rfft2(np.eye(grid.size).reshape(-1, *grid.shape))
        return fft.irfft2(response * impulses, grid.shape).reshape(grid.size, -1).T

    cmb, weight = (np.block([[*map(build_filter, row)] for row in each]) for each in (cmb, weight))
    rows, columns = np.indices(grid.shape).reshape(2, -1)
    phase = 2 * np.pi * (rows / 11 + 2 * columns / 13)
    wave, deflection = np.sqrt(2 / grid.size) * np.cos(phase), -np.sqrt(2 / grid.size) * np.sin(phase)
    lensing = deflection[:, None] * build_filter(1j * (ly[1] * ly + lx[2] * lx))
    lensing = np.kron(np.eye(stokes_count), lensing) @ cmb
    profile = build_filter(hardening.profiles[0])
    modulation = np.kron(np.diag(np.arange(stokes_count) == 0), profile * wave @ profile)
    cross, auto = (
        np.trace(change @ weight @ modulation @ weight) / 2 for change in (lensing + lensing.T, modulation)
    )
    np.testing.assert_allclose(hardening.cross_information[0, 1, 2], cross, rtol=1e-8)
    # The tolerance allows for the floor on F(s, s).
    np.testing.assert_allclose(hardening.lost_information[1, 2], cross**2 / auto, rtol=1e-5)


@pytest.mark.parametrize(("hardening", "slope"), [("profile", 1.2), ("both", 0.0)])
def test_hardened_map_does_not_respond_to_modulated_foreground(hardening, slope):
    hardened, unhardened = (
        measure_leakage(lambda pixels, name=name: solve_convergence(name, pixels), slope)
        for name in (hardening, "none")
    )
    assert abs(hardened) < 0.2 * abs(unhardened)


@pytest.mark.parametrize("stokes", ["T", pytest.param("TQU", marks=pytest.mark.validation)])
def test_score_term_is_derivative_of_leakage_for_changed_sky_and_gain(stokes, float64):
    model = LensingModel(FlatSky((24, 24), 2.25), Instrument(4.0), stokes=stokes, periodic=True)
    solver = JointMapSolver(model, is_masked=False, max_multipole=np.inf)
    grid, forecast = solver.grid, Forecast(model)
    plan = solver.build_plan(forecast, 0.02, 0.0, (0.0, 2.0))
    random = np.random.default_rng(0)
    phi, vector = (
        grid.to_modes(random.normal(size=shape)) for shape in (grid.shape, forecast.basis.map_shape)
    )
    state = SimpleNamespace(phi=phi, source_powers=solver.compute_source_powers(plan, vector))

    def perturb_model(step):
        lensed, unlensed = (1 + step) * plan.variances.lensed, (1 - 3 * step) * plan.variances.unlensed
        return plan.variances._replace(lensed=lensed, unlensed=unlensed), 1 + step / 4

    def compute_term(step):
        variances, gain = perturb_model(step)
        return solver.compute_leaked_log_density(
            plan, state, variances, [Filter(gain), *model.observation.history]
        )

    def compute_exact_term(step):
        """Invert the changed covariance. The true modulation does not depend on the model's gain."""
        variances, gain = perturb_model(step)
        signal = transform_covariance(gain * plan.transfer, variances.lensed + variances.unlensed)
        precision = model.observation.band * invert_matrices(np.asarray(signal + plan.noise))
        weight = gain * transform_covariance(plan.transfer, precision)
        information = [
            compute_cross_information(grid, each, variances.lensed, weight)
            for each in plan.hardening.profiles
        ]
        return grid.dot(
            phi,
            np.sum(
                information * np.asarray(plan.hardening.estimate_modulations(grid, state.source_powers)),
                axis=0,
            ),
        )

    expected = (compute_exact_term(1e-4) - compute_exact_term(-1e-4)) / 2e-4
    np.testing.assert_allclose(jax.jit(jax.grad(compute_term))(0.0), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("hardening", "slope"), [("source", 0.0), ("auto", 1.2), (2, 2.0), ("both", 0.0), ("both", 2.0)]
)
def test_quadratic_estimate_does_not_respond_to_modulated_foreground(hardening, slope):
    def measure_response(name):
        reconstruction = QuadraticEstimator(build_model(), hardening=name)._reconstruction
        filters, _ = reconstruction.build_filters(Forecast(reconstruction.model))
        return measure_leakage(
            lambda pixels: fft.irfft2(reconstruction.filter_map(filters, pixels).estimate), slope
        )

    assert abs(measure_response(hardening)) < 0.2 * abs(measure_response("none"))


@pytest.mark.parametrize("name", ["source", "both"])
def test_hardening_lowers_mean_field_of_weighted_uneven_noise(name):
    grid = FlatSky((48, 48), 3.0)
    wave = np.cos(2 * np.pi * 4 * np.indices(grid.shape)[1] / 48)
    instrument = Instrument(20.0, inverse_variance=np.exp(-wave))
    model = LensingModel(grid, instrument, foreground_shape="fixed", periodic=True)
    maps = [model.simulate(key, {"A_PP": 1e-6})["data"] for key in jax.random.split(KEY, 40)]
    problem = Problem(model, (maps[0],))

    def measure_mean_field(hardening):
        solver = DataSpaceSolver(problem, hardening=hardening)
        settings = solver.tune(KEY, problem.space.to_vector({}))
        return abs(np.mean([solver.solve(settings, {"data": each}).latents["PP"][0, 4] for each in maps]))

    assert measure_mean_field(name) < measure_mean_field("none")


@pytest.mark.parametrize("hardening", ["profile", "both", "none"])
def test_solve_converges_beside_heavy_cluster(hardening):
    solver, settings = tune_solver(hardening)
    radius_arcmin = 2.25 * np.hypot(*(np.indices(GRID.shape) - 48))
    data = {"data": solver.problem.data["data"] - 2000 * (1 + (radius_arcmin / 2) ** 2) ** -1.5}
    assert solver.solve(settings, data).converged
    if hardening == "none":
        vector = solver._compute_data_vector(None, data)[0]
        assert solver._compiled_solve(settings.theta, settings.map, vector)[1] > settings.map.max_steps


@pytest.mark.parametrize(
    ("model_options", "options", "message"),
    [
        ({}, {"hardening": "cluster"}, "hardening must be"),
        ({}, {"hardening": 2.5}, "a slope from 0 to 2"),
        ({}, {"hardening": True}, "hardening must be"),
        ({"foregrounds": False}, {"hardening": "source"}, "with a foreground"),
        ({"stokes": "QU"}, {"hardening": "profile"}, "with a foreground"),
        ({"stokes": "TQU"}, {"hardening": "source", "estimator": "EB"}, "needs the estimator 'MV'"),
    ],
)
def test_inapplicable_hardening_is_rejected(model_options, options, message):
    with pytest.raises(ValueError, match=message):
        QuadraticEstimator(build_model(**model_options), **options)


def test_hardening_with_unfilled_gaps_is_rejected():
    problem = Problem(build_model(mask=np.indices(GRID.shape).sum(axis=0) > 20), (draw_sky(),))
    with pytest.raises(ValueError, match="needs fill_gaps"):
        DataSpaceSolver(problem, fill_gaps=False, hardening="profile")


@pytest.mark.parametrize(
    ("model_options", "options"),
    [({"foregrounds": False}, {}), ({"stokes": "QU"}, {}), ({}, {"fill_gaps": False})],
)
def test_default_is_unhardened_where_hardening_does_not_apply(model_options, options):
    model = build_model(**model_options)
    assert DataSpaceSolver(Problem(model, (model.simulate(KEY)["data"],)), **options)._hardening_slopes == ()


@pytest.mark.parametrize(("slope", "foreground_shape"), [(0.5, "fitted"), (1.5, "fitted"), (0.7, "fixed")])
def test_default_profile_has_slope_of_foreground(slope, foreground_shape):
    grid, fiducial = FlatSky((512, 512), 2.25), fiducial_spectra()
    ell = np.maximum(np.arange(fiducial.fg.size), 100)
    start, truth = (fiducial._replace(fg=4 * fiducial.fg * (ell / 3000) ** -each) for each in (0, slope))
    build_model = partial(LensingModel, grid, Instrument(4.0), lmax=3500, periodic=True)
    pixels = build_model(fiducial=truth).simulate(KEY, {"A_TT": 0.95})["data"]
    model = build_model(
        foreground_shape=foreground_shape, fiducial=truth if foreground_shape == "fixed" else start
    )
    maps = pixels, model.simulate(jax.random.key(1))["data"]
    solver = DataSpaceSolver(Problem(model, (pixels,)))
    actual = solver._estimate_foreground_slope(
        Forecast(model), [*map(model.observation.compute_data_vector, maps)]
    )
    # The fitted slope has a standard error of 0.15.
    assert actual == pytest.approx(slope, abs=0.01 if foreground_shape == "fixed" else 0.45)


@pytest.mark.parametrize("stokes", ["T", "TQU"])
def test_window_corrections_are_derivatives_of_hardening_terms(stokes):
    model = LensingModel(FlatSky((45, 47), 2.25), Instrument(4.0), stokes=stokes, periodic=True)
    forecast = Forecast(model, hardening_slopes=(0.0, 2.0))
    grid, cmb, weight = forecast.box, forecast.delensed_variance, forecast.delensed_weight
    profiles, _, _, factors = forecast.hardening
    weights = np.exp(-grid.ell / 700)
    change = cmb * np.cos(grid.ell / 300 + grid.lx**2 / 1e7)
    response = HardeningResponse(grid, profiles, weight, multiply_matrices(cmb, weight))

    def sum_modes(values):
        return np.sum(grid.multiplicity * values)

    def sum_cross_information(cmb, weight):
        terms = [compute_cross_information(grid, each, cmb, weight) for each in profiles]
        return sum_modes(weights * factors * terms)

    def compute_added_variance(step):
        covariance = weight + step * transform_covariance(weight, change)
        variance = forecast.basis.extract_variance(covariance, "TT")
        information = fft.rfft2(fft.irfft2(profiles[:, None] * profiles * variance, grid.shape) ** 2).real / 2
        return sum_modes(weights * factors[:, None] * factors * information) - 2 * sum_cross_information(
            cmb, covariance
        )

    actual = response.transpose_noise(weights * factors, weights * factors[:, None] * factors)
    expected = (compute_added_variance(0.1) - compute_added_variance(-0.1)) / 0.2
    np.testing.assert_allclose(sum_modes(contract_matrices(actual, change)), expected, rtol=1e-6)
    actual = response.transpose_normalisation(weights * factors)
    expected = -2 * sum_cross_information(change, weight)
    np.testing.assert_allclose(sum_modes(contract_matrices(actual, change)), expected, rtol=1e-6)
