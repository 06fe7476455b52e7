"""Gap filling and its mean field, against dense linear algebra."""

import jax
import numpy as np
import pytest
from independent import compute_multipoles, draw_source_mask
from scipy import fft

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.gaussian.gap_filling import GapFiller
from skymuse.inference._lensing.solver.joint_map import JointMapSolver
from skymuse.inference._lensing.solver.mean_field import MeanField
from skymuse.model import FlatSky, Instrument, LensingModel

GRID = FlatSky((25, 31), 2.25)
MASK = draw_source_mask(np.random.default_rng(0), GRID.shape, masked_fraction=0.1)
KEEP = MASK.ravel() > 0


@pytest.fixture(scope="module")
def forecast():
    return Forecast(LensingModel(GRID, Instrument.spt3g(), mask=MASK, periodic=True))


@pytest.fixture(scope="module")
def filler(forecast):
    return GapFiller(forecast.model)


def build_pixel_covariance(variance):
    """Return the dense covariance of a periodic map on `GRID` whose modes have this `variance`."""
    basis = np.eye(GRID.size).reshape(-1, *GRID.shape)
    return fft.irfft2(fft.rfft2(basis) * np.asarray(variance), GRID.shape).reshape(GRID.size, -1)


def compute_conditional_mean(covariance, kept_values):
    """Return the mean of all pixels given the kept ones, less their mean, for each column of values."""
    centred = kept_values - kept_values.mean(axis=0)
    return covariance[:, KEEP] @ np.linalg.solve(covariance[np.ix_(KEEP, KEEP)], centred)


def test_filled_map_is_conditional_mean(forecast, filler, float64):
    plan = filler.build_plan(forecast, tolerance=1e-8)
    data = fft.irfft2(
        fft.rfft2(np.random.default_rng(1).normal(size=GRID.shape)) * np.asarray(plan.rms), GRID.shape
    )
    filled = fft.irfft2(np.asarray(filler.fill_box(plan, data)[0]), GRID.shape, norm="ortho")
    expected = compute_conditional_mean(build_pixel_covariance(1 / plan.precision), data.ravel()[KEEP])
    np.testing.assert_allclose(filled.ravel(), expected, atol=1e-4)


def test_mean_field_matches_exact_mean_gradient_of_filled_maps(forecast, filler, float64):
    """The gradient is quadratic in the map, so its mean is its sum over a square root of the covariance."""
    solver = JointMapSolver(forecast.model, is_masked=False, max_multipole=np.inf)
    plan = solver.build_plan(forecast, tolerance=0.02, lensing_noise_fraction=0.0)
    fill = filler.build_plan(forecast, tolerance=1e-8)
    covariance = build_pixel_covariance(1 / fill.precision)
    filled = compute_conditional_mean(covariance, np.linalg.cholesky(covariance[np.ix_(KEEP, KEEP)]))
    weight = forecast.observation.band * forecast.transfer / forecast.map_variance
    filtered = weight * fft.rfft2(filled.T.reshape(-1, *GRID.shape))
    expected = np.zeros(GRID.ell.shape, complex)
    for axis in compute_multipoles(GRID.shape, GRID.pixel):
        gradient = fft.irfft2(1j * axis * forecast.variances.lensed * filtered, GRID.shape)
        expected += (
            1j * axis * fft.rfft2(np.sum(fft.irfft2(filtered, GRID.shape) * gradient, axis=0), norm="ortho")
        )

    mean_field = MeanField(filler, solver)
    keys = jax.random.split(jax.random.key(0), 8)
    estimates = np.array([mean_field.estimate_gradient(key, plan, fill, max_concurrency=1) for key in keys])
    # The norm of a gradient in these units is the shift of phi in sigma.
    sigma = np.asarray(plan.phi_std) * np.sqrt(GRID.multiplicity)
    errors = (estimates - expected) * sigma
    standard_error = np.linalg.norm(errors.std(axis=0, ddof=1)) / np.sqrt(len(keys))
    assert np.linalg.norm(errors.mean(axis=0)) < 2 * standard_error
    assert np.linalg.norm(expected * sigma) > 8 * standard_error


@pytest.mark.parametrize(("gap_side", "max_steps"), [(0, 6), (50, 40)], ids=["holes", "footprint"])
def test_fill_reaches_peak_of_density_in_few_steps(gap_side, max_steps, float64):
    mask = draw_source_mask(np.random.default_rng(1), (90, 101))
    mask[:gap_side, :gap_side] = 0
    model = LensingModel(FlatSky(mask.shape, 2.25), Instrument.spt3g(), mask=mask)
    filler = GapFiller(model)
    forecast = Forecast(model)
    data = np.random.default_rng(2).normal(0, 20, mask.shape)
    plan = filler.build_plan(forecast)
    assert filler.fill_map(plan, data)[1] <= max_steps
    modes, _ = filler.fill_map(plan._replace(tolerance=np.float64(1e-12)), data)
    gradient = fft.irfft2(np.asarray(plan.precision) * np.asarray(modes), filler.box.shape)
    assert np.abs(gradient[~filler.keep]).max() < 1e-5 * gradient[filler.keep].std()
