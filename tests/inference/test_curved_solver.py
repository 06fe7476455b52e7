"""The solver on the curved sky, against the NumPyro density, dense algebra and independent skies."""

import healpy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from curved_skies import build_depth, build_mask, compress_spectra, simulate_sky
from scipy.stats import chi2

from skymuse.inference import DataSpaceSolver
from skymuse.inference._lensing.gaussian.curved_filling import CurvedGapFiller
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.misfit.map_power import MapPower
from skymuse.inference._problem.problem import Problem
from skymuse.model import HealpixSky, Instrument, LensingModel, fiducial_polarisation, fiducial_spectra
from skymuse.model._geometry.ring_grid import convert_to_alm


def build_case(nside, stokes, noise_uk_arcmin, depth=None, **options):
    """Return a model whose multipoles stand for those up to 2048, an independent map, and its convergence."""
    factor = 1024 // nside
    spectra, polarisation = compress_spectra(fiducial_spectra(), fiducial_polarisation(), factor, 3 * nside)
    instrument = Instrument(
        noise_uk_arcmin, 2.0 * factor, inverse_variance=None if depth is None else depth**-2
    )
    model = LensingModel(
        HealpixSky(nside),
        instrument,
        stokes=stokes,
        lmin=4,
        fiducial=spectra,
        polarisation=polarisation,
        pixel_window=False,
        **options,
    )
    relative_rms = 1.0 if depth is None else depth
    return model, *simulate_sky(
        0, nside, spectra, polarisation, noise_uk_arcmin, 2.0 * factor, stokes, relative_rms
    )


def test_unfilled_map_is_the_maximum_of_the_density(float64):
    model, pixels, _ = build_case(8, "TQU", 40.0, mask=build_mask(8, 0))
    problem = Problem(model, (), {"data": pixels})
    solver = DataSpaceSolver(problem, tolerance=1e-4, fill_gaps=False)
    theta = problem.space.to_vector({})
    plan = solver.map_solver.build_plan(solver.structure.build_forecast(theta), solver.tolerance, 0.0)
    solution, _ = solver._compiled_solve(
        jnp.asarray(theta), plan, solver._compute_data_vector(None, problem.data)[0]
    )
    latents = solver._compiled_coefficients(solution.latents)
    compute_gradients = jax.jit(jax.grad(problem.compute_log_density, (0, 1)))
    score, gradients = compute_gradients(theta, latents, problem.data)
    # At zero latents, only the determinants depend on the spectra.
    zeros = jax.tree.map(jnp.zeros_like, latents)
    offset, initial = compute_gradients(theta, zeros, problem.data)
    assert all(np.linalg.norm(gradients[name]) < 1e-3 * np.linalg.norm(latents["phi"]) for name in latents)
    assert np.linalg.norm(initial["T"]) > 10
    np.testing.assert_allclose(solution.score, score - offset, rtol=1e-3, atol=1e-2)


def test_filled_map_gives_the_dense_inverse_variance_filter(float64):
    keep, depth = build_mask(8, 1), build_depth(8)
    model, pixels, _ = build_case(8, "T", 100.0, depth, mask=keep)
    filler = CurvedGapFiller(model, weight_by_depth=True)
    plan = filler.build_plan(Forecast(model), tolerance=1e-7)
    modes, _ = filler.fill_map(plan, jnp.asarray(np.where(keep, pixels, np.nan)))

    ratio, weights, noise_power = (np.asarray(each).squeeze() for each in plan.spins[0])
    vectors = np.array(healpy.pix2vec(8, np.flatnonzero(keep)))
    series = noise_power * ratio**2 * (2 * np.arange(ratio.size) + 1) / (4 * np.pi)
    covariance = np.polynomial.legendre.legval(vectors.T @ vectors, series) + np.diag(
        noise_power / weights[keep]
    )
    filtered = np.zeros(keep.size)
    filtered[keep] = np.linalg.solve(
        covariance, pixels[keep] - np.average(pixels[keep], weights=weights[keep])
    )
    alm = healpy.map2alm(filtered, ratio.size - 1, iter=0) * keep.size / (4 * np.pi)
    expected = healpy.almxfl(alm, noise_power * (1 + ratio**2))
    actual = (
        convert_to_alm(np.asarray(modes)[: ratio.size, : ratio.size]) * model.observation.box.pixel_area**0.5
    )
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)
    assert np.ptp(weights[keep]) > 0.5 * weights.max()


# The forecast ignores a mask's edges, which on so small a sphere would limit the precise estimate from QU.
@pytest.mark.parametrize(("stokes", "keep"), [("T", build_mask(16, 2)), ("QU", np.ones(3072, bool))])
def test_convergence_has_its_forecast_correlation(stokes, keep):
    model, pixels, true_alm = build_case(16, stokes, 1.0, mask=keep)
    problem = Problem(model, (), {"data": pixels})
    solver, theta = DataSpaceSolver(problem), problem.space.to_vector({})
    settings = solver.tune(jax.random.key(0), theta)
    solution = solver.solve(settings, problem.data)
    kappa = model.maps(solver.convert_latents_to_sites(settings, solution.latents))["kappa"]
    estimate, truth = (healpy.map2alm(keep * each, 10) for each in (kappa, healpy.alm2map(true_alm, 16)))
    counts = (2 * np.arange(11) + 1) * (np.arange(11) > 1)
    cross, first, second = (
        counts @ healpy.alm2cl(*pair) for pair in ((estimate, truth), (estimate,), (truth,))
    )
    forecast = Forecast(model, hardening_slopes=settings.hardening_slopes)
    power = counts * (forecast.variances.potential * forecast.box.squared_wavenumber**2)[0, :11]
    expected = np.average(forecast.signal_fractions["PP"][0, :11], weights=power) ** 0.5
    # Fisher's transformation of a correlation has a variance of 1 over the number of modes.
    deviation = np.arctanh(cross / np.sqrt(first * second)) - np.arctanh(expected)
    assert solution.converged and abs(deviation) < 3.5 / np.sqrt(counts.sum() * keep.mean()) < np.arctanh(
        expected
    )


def test_power_by_direction_follows_the_mask_and_finds_stripes():
    depth, heights = build_depth(32), healpy.pix2vec(32, np.arange(12 * 32**2))[2]
    model, pixels, _ = build_case(32, "QU", 30.0, depth, mask=heights > 0.3)
    forecast, filler = Forecast(model), CurvedGapFiller(model)
    plan, cells = filler.build_plan(forecast), MapPower(forecast).directions[1]
    rings = np.unique(heights, return_inverse=True)[1]
    # Stripes with the variance of the map multiply the power of the lowest sector by about 10.
    stripes = np.random.default_rng(1).normal(size=(2, rings.max() + 1))[:, rings] * pixels.std()
    clean, striped = (
        cells.compute_residuals(cells.measure_power(np.asarray(filler.fill_map(plan, jnp.asarray(each))[0])))
        for each in (pixels, pixels + stripes)
    )
    assert clean @ clean < chi2.isf(1e-3, cells.degrees_of_freedom)
    assert striped.max() > 5 and cells.labels[np.argmax(striped)].endswith("m / l 0-0.07")


def test_mean_field_is_removed_on_a_cap():
    """The cap's rings end far from the other pole, so the gradient of a whole sky has a mean on them."""
    heights = healpy.pix2vec(64, np.arange(12 * 64**2))[2]
    model, pixels, _ = build_case(64, "T", 4.0, mask=heights > 0.8)
    solver, forecast = DataSpaceSolver(Problem(model, (), {"data": pixels})), Forecast(model)
    plan, fill = solver.map_solver.build_plan(forecast, 0.02, 0.0), solver._filler.build_plan(forecast)
    modes, _ = solver._filler.fill_map(fill, jnp.asarray(pixels, float))
    gradient = solver._mean_field._compiled_gradient(plan, modes)
    mean_field = solver._mean_field.estimate_gradient(jax.random.key(0), plan, fill, 1)
    residual = plan.phi_std * (gradient - mean_field)
    # A Wiener filter's whitened gradient has the variance of its signal-to-noise ratio.
    fractions = forecast.signal_fractions["PP"]
    expected = 0.1 * np.sum(forecast.box.multiplicity * fractions / (1 - fractions))
    assert forecast.box.dot(residual, residual) < 2 * expected
