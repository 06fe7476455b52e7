"""The statistics of a polarised fit's null tests and comparisons, against closed forms."""

import numpy as np
import pytest
from polarised_checks import rotate_polarisation
from polarised_skies import compute_e_and_b_modes

from skymuse.inference import Result, compare_fits
from skymuse.inference._lensing.checks.cross_spectra import CrossSpectra
from skymuse.inference._lensing.checks.split_templates import SplitTemplates
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.misfit.field_forecast import FieldForecast
from skymuse.inference._muse.record import ScoreRecord
from skymuse.inference._problem.parameters import Block, get_element_names
from skymuse.model import FlatSky, Instrument, LensingModel, SkyComponent

GRID = FlatSky((64, 64), 2.25)
MODEL = LensingModel(GRID, Instrument(1.0), stokes="TQU", periodic=True)
ROTATION = rotate_polarisation(np.eye(3), 3)
LEAKAGE = np.eye(3) + np.outer([0, 0, 0.02], [1, 0, 0])
ANGLE_AND_LEAKAGE = LEAKAGE @ ROTATION


def build_forecast(mixing):
    return Forecast(MODEL, transfer=mixing[..., None, None] * MODEL.observation.transfer)


def draw_modes(mixing, count):
    """Return the modes of Gaussian maps whose sky went through the matrix `mixing`."""
    white = np.fft.rfft2(np.random.default_rng(0).normal(size=(count, 3, *GRID.shape)), norm="ortho")
    roots = np.linalg.cholesky(build_forecast(mixing).map_variance.transpose(2, 3, 0, 1))
    return np.einsum("yxij,njyx->niyx", roots, white)


@pytest.mark.parametrize(
    ("true_mixing", "fitted_mixing", "expected"),
    [
        (ANGLE_AND_LEAKAGE, ANGLE_AND_LEAKAGE, set()),
        (ROTATION, np.eye(3), {"EB"}),
        (LEAKAGE, np.eye(3), {"leakage from T"}),
    ],
)
def test_cross_spectra_have_zero_mean_unless_mixing_is_unfitted(true_mixing, fitted_mixing, expected):
    spectra = CrossSpectra(build_forecast(fitted_mixing))
    measured = [spectra.measure_map(modes) for modes in draw_modes(true_mixing, 100)]
    rows = {name: np.array([each[name] for each in measured]) for name in spectra.labels}
    significances = {name: np.abs(each.mean(0) / each.std(0)).max() * 10 for name, each in rows.items()}
    assert {name for name, sigma in significances.items() if sigma > 5} == expected


def test_field_forecast_removes_its_angle_and_leakage_from_b():
    pixels = np.random.default_rng(1).normal(size=(3, *GRID.shape))
    mixed = np.fft.rfft2(np.tensordot(ANGLE_AND_LEAKAGE, pixels, 1), norm="ortho")
    field, is_used = FieldForecast(build_forecast(ANGLE_AND_LEAKAGE), "B"), MODEL.observation.band > 0
    expected = compute_e_and_b_modes(*pixels[1:], GRID.pixel[0])[1]
    np.testing.assert_allclose(field.extract_modes(mixed)[is_used], expected[is_used], atol=1e-10)
    np.testing.assert_allclose(
        field.variance[is_used], FieldForecast(Forecast(MODEL), "B").variance[is_used], 0.01
    )


@pytest.mark.parametrize(("mixing", "label"), [(ROTATION, "polarisation angle"), (LEAKAGE, "leakage into U")])
def test_mismatch_of_splits_is_strongest_in_its_own_filter(mixing, label):
    templates = SplitTemplates(Forecast(MODEL))
    (modes,) = draw_modes(np.eye(3), 1)
    labels, filters = templates.build_filters(modes)
    difference = templates.select_modes(np.tensordot(mixing - np.eye(3), modes, 1))
    assert labels[np.argmax(np.abs(np.real(filters @ difference)) / np.linalg.norm(filters, axis=1))] == label


def build_result(spectrum, seed, gain_std=0.05, expansion_gain=1.0):
    """Return a fit whose one score measures A + 2 gain to 0.01, and whose estimate is always 1."""
    component = SkyComponent(spectrum, np.ones(10), (200, 3000))
    blocks = {
        component.amplitude_site: Block.from_shape((1,), component.bin_labels, component.bin_metadata),
        "gain": Block.from_shape(()),
    }
    names, response, variance = tuple(get_element_names(blocks)), np.array([[1.0, 2.0]]), np.eye(1) * 1e-4
    scores = np.random.default_rng(seed).normal(0, 0.01, (2000, 1))
    point = np.array([3 - 2 * expansion_gain, expansion_gain])
    record = ScoreRecord(
        names, names[:1], point, scores.mean(0), scores, variance, response, 0.0, "data-space"
    )
    covariance = np.linalg.inv(response.T @ response / variance + np.diag([0, gain_std**-2]))
    return Result(blocks, np.ones(2), covariance, covariance / 2000, np.zeros(2), record, {})


@pytest.mark.parametrize(("is_same_instrument", "expected"), [(True, 0.01), (False, np.hypot(0.01, 0.1))])
def test_prior_on_gain_cancels_only_for_same_instrument(is_same_instrument, expected):
    first, second = build_result("EE", 0), build_result("EE", 1, expansion_gain=1.02)
    table = compare_fits(first, second, is_same_instrument=is_same_instrument).table
    assert table.difference_error[0] == pytest.approx(2**0.5 * expected, rel=0.07)
    assert table.difference[0] == pytest.approx(0, abs=1e-9)


def test_results_of_different_stokes_parameters_are_rejected():
    with pytest.raises(ValueError, match="different skies"):
        compare_fits(build_result("TT", 0), build_result("EE", 1))
