"""Noise, filtering and cuts in the model, and the statistics of the null tests."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from independent import ARCMIN, compute_multipoles, draw_gaussian_map, observe_patch
from scipy import fft
from scipy.stats import kstest
from surveys import PIXEL, PIXEL_ARCMIN, Survey, compute_beam, compute_knee_noise

from skymuse.inference import HMC, ModelError
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.gaussian.gap_filling import GapFiller
from skymuse.inference._lensing.misfit.field_forecast import FieldForecast
from skymuse.inference._lensing.misfit.noise_level import estimate_noise_ratio
from skymuse.inference._problem.problem import Problem
from skymuse.inference._statistics.significance import run_null_test
from skymuse.model import FlatSky, Instrument, LensingModel, fiducial_spectra
from skymuse.model._geometry.filters import plane_table
from skymuse.model._geometry.linear_operators import evaluate_response
from skymuse.model._observation.noise import MapNoise
from skymuse.model._observation.noise_estimation import compute_split_differences, measure_noise

KEY = jax.random.key(0)
SURVEY = Survey((150, 180), compute_knee_noise())
GRID = FlatSky(SURVEY.shape, PIXEL_ARCMIN)
SMALL_GRID = FlatSky((40, 48), PIXEL_ARCMIN)


@given(st.lists(st.floats(0.2, 5), min_size=2, max_size=7))
def test_split_differences_have_no_signal_and_noise_of_mean(weights):
    weights = np.array(weights) / sum(weights)
    mixing = compute_split_differences(np.eye(weights.size), weights)
    np.testing.assert_allclose(mixing.sum(axis=1), 0, atol=1e-12)
    np.testing.assert_allclose(mixing / weights @ mixing.T, np.eye(weights.size - 1), atol=1e-12)


@settings(max_examples=25)
@given(st.tuples(st.integers(4, 20), st.integers(4, 20)), st.integers(0, 99))
def test_plane_table_returns_its_values_for_either_sign_of_lx(shape, seed):
    grid = FlatSky(shape, (2.0, 3.0))
    full_plane = np.abs(fft.fft2(np.random.default_rng(seed).normal(size=shape))) ** 2
    lx = 2 * np.pi * fft.fftfreq(shape[1], grid.pixel[1])
    np.testing.assert_allclose(evaluate_response(plane_table(grid, full_plane), grid.ly, lx), full_plane)


def test_measured_noise_has_true_spectrum_and_depth():
    random = np.random.default_rng(0)
    keep = SURVEY.mask > 0
    maps = np.array([np.where(keep, SURVEY.draw_noise(random), 1e9) for _ in range(4)])
    measured = measure_noise(GRID, maps, keep)
    rms_depth = np.sqrt(np.mean(SURVEY.depth[keep] ** 2))
    assert np.std(np.log(measured.depth * rms_depth / SURVEY.depth)[keep]) < 0.05

    ly, lx = compute_multipoles(SURVEY.shape, PIXEL)
    expected = np.interp(GRID.ell, np.arange(4097), compute_knee_noise()) * rms_depth**2
    expected *= 1 + (900 / np.maximum(lx, 50)) ** 2
    for low, high in ((300, 600), (600, 1500), (1500, 4000)):
        strip = (lx > low) & (lx < high) & (np.abs(ly) > 800)
        assert abs(np.mean((measured.power / expected)[strip]) - 1) < 4 / np.sqrt(len(maps) * strip.sum())


def test_steep_atmosphere_does_not_leak_into_measured_noise():
    spectrum = 1 + (2200 / np.maximum(np.arange(7000), 50)) ** 4
    keep = SURVEY.mask > 0
    pixels = draw_gaussian_map(np.random.default_rng(0), (400, 400), PIXEL, spectrum)[:150, :180]
    measured = measure_noise(GRID, pixels[None], keep)
    ring = (GRID.ell > 800) & (GRID.ell < 2500)
    ratio = np.mean(measured.power[ring] / spectrum[GRID.ell[ring].astype(int)])
    assert measured.depth[keep].std() < 0.03
    assert abs(ratio - 1) < 4 / np.sqrt(ring.sum())


def test_noise_from_splits_includes_its_measurement_error():
    """One difference measures the power with the map's own sample variance, which doubles that variance."""
    splits = np.random.default_rng(0).normal(size=(2, *GRID.shape))
    noise = MapNoise.from_instrument(Instrument(splits=splits), GRID, np.ones(GRID.shape, bool))
    draw_powers = jax.jit(jax.vmap(lambda key: noise.draw_map(key, GRID.pad_grid(0.005)).var()))
    powers = np.array(draw_powers(jax.random.split(KEY, 600)))
    assert abs(powers.mean() - 0.5) < 0.02
    assert 1.7 < powers.var() / powers.mean() ** 2 * GRID.size / 2 < 2.6


def test_inverse_variance_sets_pixel_noise_and_drops_unobserved_pixels():
    variance = np.outer(np.ones(40), np.geomspace(1, 9, 48))
    weights = np.where(np.arange(40)[:, None] < 3, [np.nan, 0, 1e-4] * 16, 1 / variance)
    model = LensingModel(SMALL_GRID, Instrument(inverse_variance=weights))
    observation = model.observation
    assert observation.keep[3:].all() and not observation.keep[:3].any()
    draw_maps = jax.jit(jax.vmap(lambda key: observation.map_noise.draw_map(key, observation.box)))
    maps = np.asarray(draw_maps(jax.random.split(KEY, 100)))
    np.testing.assert_allclose(np.mean(np.var(maps, axis=0)[3:] / variance[3:], axis=0), 1, atol=0.1)
    with pytest.raises(ModelError, match="stationary"):
        HMC(model).run(KEY, data=np.random.default_rng(0).normal(0, 100, SMALL_GRID.shape))


def test_level_with_inverse_variance_is_that_of_median_depth():
    weights = np.where(np.arange(48) < 12, 0.25, 1.0) * np.full((40, 1), 77)
    keep = np.ones(SMALL_GRID.shape, bool)
    noise = MapNoise.from_instrument(Instrument(4, inverse_variance=weights), SMALL_GRID, keep)
    levels = np.sqrt(noise.evaluate_spectrum(SMALL_GRID)[5, 5]) * noise.depth[0, [0, -1]] / ARCMIN
    np.testing.assert_allclose(levels, [8, 4])


def test_simulations_use_each_noise_realisation_once():
    maps = np.random.default_rng(0).normal(size=(12, *SMALL_GRID.shape)).astype(np.float32)
    model = LensingModel(SMALL_GRID, Instrument(noise_realisations=maps), periodic=True)
    problem = Problem(model, kwargs={"data": 100 * maps[0]})
    theta = problem.space.to_vector({})
    first, second = (
        problem.simulate_data(KEY, theta, problem.stored_noise[index])["data"] for index in (3, 7)
    )
    np.testing.assert_allclose(first - second, maps[3] - maps[7], atol=1e-3)
    with pytest.raises(ValueError, match="13 simulations need as many noise realisations, but there are 12"):
        problem.stored_noise[12]
    with pytest.raises(ValueError, match="2 and 13 are the same map"):
        LensingModel(SMALL_GRID, Instrument(noise_realisations=np.vstack([maps, -maps[1:2]])))


def test_filters_act_on_sky_and_noise_but_cuts_on_neither():
    grid = SMALL_GRID
    transfer = Survey(grid.shape, compute_knee_noise()).transfer * (1 + grid.ell / 9000)
    filtered_instrument = Instrument(
        4, beam_table=compute_beam(np.arange(40000)), transfer=plane_table(grid, transfer), deconvolved=True
    )
    plain, filtered = (
        LensingModel(grid, instrument, periodic=True, ly_min=300)
        for instrument in (Instrument(4, 1.3), filtered_instrument)
    )
    plain_modes, filtered_modes = (fft.rfft2(model.simulate(KEY)["data"]) for model in (plain, filtered))
    expected_modes = plain_modes * transfer / compute_beam(grid.ell)
    np.testing.assert_allclose(filtered_modes, expected_modes, rtol=2e-3, atol=0.2)
    assert np.abs(plain_modes[0, 1:]).min() > 1
    band = (grid.ell >= 200) & (grid.ell <= 3000) & (np.abs(grid.ly) >= 300)
    np.testing.assert_array_equal(plain.observation.band, band)
    np.testing.assert_array_equal(filtered.observation.band, band & (grid.lx > 0))


def test_gaps_do_not_leak_cut_modes_into_band():
    model = LensingModel(GRID, Instrument(4, 1.3), mask=SURVEY.draw_sources()[1], lx_min=200)
    forecast = Forecast(model)
    filler = GapFiller(model)
    random = np.random.default_rng(0)
    pickup = 40 * random.normal(size=(GRID.shape[0], 1)) * np.cos(np.linspace(0, 4, GRID.shape[1]))
    clean, _ = observe_patch(random, GRID.shape, PIXEL_ARCMIN, fiducial_spectra(), 1.3, 4.0, fineness=2)
    is_high_ell = (model.observation.band > 0) & (forecast.box.ell > 2000)

    def measure_high_ell_power(pixels):
        modes = np.asarray(filler.fill_map(filler.build_plan(forecast), pixels)[0])
        return np.mean((np.abs(modes) ** 2 / forecast.map_variance)[is_high_ell])

    assert measure_high_ell_power(clean + pickup) > 1.1 * measure_high_ell_power(clean)
    filler.calibrate_cut_mode_variance(clean + pickup)
    assert measure_high_ell_power(clean + pickup) < 1.02 * measure_high_ell_power(clean)


@pytest.mark.parametrize(("size", "sim_count"), [(1, 10), (3, 50), (10, 50), (4, 12), (36, 50)])
def test_ptes_are_uniform_and_detect_offset(size, sim_count):
    mixing = np.eye(size) + 0.4 * np.eye(size, k=1)
    draws = np.random.default_rng(size).normal(size=(1500, sim_count + 1, size)) @ mixing + 5
    ptes = np.array([run_null_test("", [], rows[0], rows[1:]).pte for rows in draws])
    assert kstest(ptes, "uniform").statistic < 0.05
    assert np.sum(ptes < 1e-3) < 8
    assert run_null_test("", [], draws[0, 0] + 12, draws[0, 1:]).pte < 1e-3


@pytest.mark.parametrize("size", [3, 12])
def test_conditional_ptes_are_uniform_when_data_steps_are_zero(size):
    random = np.random.default_rng(size)
    steps = random.normal(size=(1500, 51, 10))
    steps[:, 0] = 0
    draws = random.normal(size=(1500, 51, size)) + steps @ random.normal(size=(10, size))
    ptes = [
        run_null_test("", [], rows[0], rows[1:], conditions).pte
        for rows, conditions in zip(draws, steps, strict=True)
    ]
    assert kstest(ptes, "uniform").statistic < 0.05


def estimate_ratio_with_excess(instrument, excess, min_ell=0):
    """Return the noise ratio of a map with `excess` times the power of 4 uK-arcmin added above `min_ell`."""
    forecast = Forecast(LensingModel(FlatSky((256, 256), PIXEL_ARCMIN), instrument, periodic=True))
    box = forecast.box
    variance = forecast.map_variance + np.where(box.ell >= min_ell, excess, 0) * (4 * ARCMIN / PIXEL) ** 2
    modes = fft.rfft2(np.random.default_rng(0).normal(size=box.shape), norm="ortho") * np.sqrt(variance)
    return estimate_noise_ratio(FieldForecast(forecast, "T"), modes)


def test_doubled_noise_is_error_if_white_and_warning_if_tabulated(caplog):
    assert estimate_ratio_with_excess(Instrument(4, 3), 1.0) == pytest.approx(2, rel=0.15)
    tabulated = Instrument(beam_arcmin=3, noise_cl=np.full(8000, (4 * ARCMIN) ** 2))
    assert estimate_ratio_with_excess(tabulated, 1.0) is None
    assert "smallest scales" in caplog.text


def test_power_above_filter_cutoff_is_not_counted_as_noise():
    filtered = Instrument(4, 3, transfer=np.interp(np.arange(8000), [3600, 4600], [1, 0.5]))
    assert estimate_ratio_with_excess(filtered, 2.0, min_ell=4000) is None
    assert estimate_ratio_with_excess(filtered, 2.0) > 2
