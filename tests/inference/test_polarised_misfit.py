"""The checks of a polarised map before its fit, on skies from the independent simulator."""

from functools import cache

import numpy as np
import pytest
from independent import draw_source_mask
from pixell import enmap
from polarised_checks import BEAM_ARCMIN, PIXEL_ARCMIN, build_checker, draw_fine_sky, rotate_polarisation
from polarised_skies import build_patch_wcs, observe_sky

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.misfit.consistency import MisfitError, _check_splits
from skymuse.inference._lensing.misfit.field_forecast import split_forecast
from skymuse.inference._lensing.misfit.mixing import fit_mixing
from skymuse.inference._lensing.misfit.noise_level import estimate_noise_ratio
from skymuse.model import FlatSky, Instrument, InstrumentPriors, LensingModel

SIDE = 96
GRID = FlatSky((SIDE, SIDE), PIXEL_ARCMIN)
NOISE_UK_ARCMIN = 2.0
INSTRUMENT = Instrument(NOISE_UK_ARCMIN, BEAM_ARCMIN)
MASK = draw_source_mask(np.random.default_rng(0), GRID.shape, 0.02)


def observe_map(noise_uk_arcmin=NOISE_UK_ARCMIN, **errors):
    random = np.random.default_rng(1)
    return observe_sky(random, draw_fine_sky(SIDE), PIXEL_ARCMIN, BEAM_ARCMIN, noise_uk_arcmin, **errors)


def scale_planes(*factors):
    return observe_map() * np.reshape(factors, (3, 1, 1))


@cache
def get_checker():
    return build_checker(LensingModel(GRID, INSTRUMENT, stokes="TQU", mask=MASK))


@pytest.mark.parametrize("angle_deg", [0, -6])
def test_map_with_angle_within_prior_is_accepted(angle_deg):
    assert get_checker()(1.02 * observe_map(angle_deg=angle_deg)) is None


FAULTS = {
    "U has the wrong sign": lambda: scale_planes(1, 1, -1),
    "Q has the wrong sign": lambda: scale_planes(1, -1, 1),
    "both negated": lambda: scale_planes(1, -1, -1),
    "swapped": lambda: observe_map()[[0, 2, 1]],
    r"rotated by (19|20)\.": lambda: observe_map(angle_deg=20),
    r"rotated by -4[45]\.": lambda: observe_map(angle_deg=-45),
    r"(0\.9|1\.0)\d% of T leaks": lambda: observe_map(leakage=0.006 - 0.008j),
}


@pytest.mark.parametrize("message", FAULTS)
def test_wrong_mixing_is_rejected_with_its_cause_alone(message):
    with pytest.raises(MisfitError, match=message) as error:
        get_checker()(FAULTS[message]())
    assert "; and" not in str(error.value)


@cache
def draw_periodic_sky():
    """Return a Gaussian T, Q, U map, noise included, whose spectra are the forecast's."""
    forecast = Forecast(LensingModel(GRID, INSTRUMENT, stokes="TQU", periodic=True))
    white = np.fft.rfft2(np.random.default_rng(2).normal(size=(3, SIDE, SIDE)))
    roots = np.linalg.cholesky(forecast.map_variance.transpose(2, 3, 0, 1))
    return np.fft.irfft2(np.einsum("yxij,jyx->iyx", roots, white))


def fit_periodic_map(model, pixels, transfer=None):
    """Return `fit_mixing` of a map without gaps, which needs no compilation."""
    return fit_mixing(
        Forecast(model, transfer=transfer),
        pixels[-len(model.stokes) :],
        lambda each: np.fft.rfft2(model.observation.rotate_to_grid(each), norm="ortho"),
    )


def test_allowed_angle_and_leakage_are_removed():
    priors = InstrumentPriors(leakage=0.02)
    model = LensingModel(GRID, INSTRUMENT, stokes="TQU", periodic=True, instrument_priors=priors)
    sky = draw_periodic_sky()
    pixels = rotate_polarisation(sky, 4) + np.multiply.outer([0, 0.02, -0.01], sky[0])
    fit = fit_periodic_map(model, pixels)
    assert not fit.faults
    assert np.std((fit.pixels - sky)[1:]) < 0.05 * np.std((pixels - sky)[1:])


def test_prior_applies_to_total_angle_when_forecast_is_rotated():
    """A resumed fit is checked at the angle that it has reached."""
    model = LensingModel(GRID, INSTRUMENT, stokes="QU", periodic=True)
    transfer = rotate_polarisation(np.eye(2), 8)[..., None, None] * model.observation.transfer
    assert not fit_periodic_map(model, rotate_polarisation(draw_periodic_sky(), -4), transfer).faults
    (fault,) = fit_periodic_map(model, rotate_polarisation(draw_periodic_sky(), 14.5), transfer).faults
    assert "rotated by 14." in fault


@pytest.mark.parametrize(("declared", "actual"), [("north", "grid"), ("grid", "north")])
def test_wrong_frame_is_rejected(declared, actual):
    template = enmap.zeros(GRID.shape, build_patch_wcs(GRID.shape, PIXEL_ARCMIN, (0, -70)))
    models = {
        frame: LensingModel(template, INSTRUMENT, stokes="QU", stokes_frame=frame, periodic=True)
        for frame in (declared, actual)
    }
    pixels = models[actual].observation.rotate_from_grid(draw_periodic_sky()[1:])
    assert not fit_periodic_map(models[actual], pixels).faults
    (fault,) = fit_periodic_map(models[declared], pixels).faults
    assert f"set stokes_frame to '{actual}'" in fault


@pytest.mark.parametrize("ratio", [0.5, 2.0])
def test_wrong_polarised_noise_is_measured_in_e_and_b_only(ratio):
    stated = Instrument(
        NOISE_UK_ARCMIN, BEAM_ARCMIN, noise_pol_uk_arcmin=NOISE_UK_ARCMIN * (2 / ratio) ** 0.5
    )
    forecast = Forecast(LensingModel(GRID, stated, stokes="TQU", periodic=True))
    modes = np.fft.rfft2(draw_periodic_sky(), norm="ortho")
    ratios = [estimate_noise_ratio(field, modes) for field in split_forecast(forecast)]
    assert ratios == [None, pytest.approx(ratio, rel=0.15), pytest.approx(ratio, rel=0.15)]


@pytest.mark.parametrize("noise_uk_arcmin", [0.35, 35])
def test_unit_of_q_and_u_is_checked_at_any_depth(noise_uk_arcmin):
    model = LensingModel(GRID, Instrument(noise_uk_arcmin, BEAM_ARCMIN), stokes="QU", mask=MASK)
    pixels = observe_map(noise_uk_arcmin)[1:]
    model.observation.check_map(pixels)
    for factor in (1e-6, 1e-3, 1e3):
        with pytest.raises(ValueError, match=r"in Stokes Q, .* another unit"):
            model.observation.check_map(factor * pixels)


def test_splits_must_average_to_map_in_each_stokes_parameter():
    splits = observe_map() + np.random.default_rng(3).normal(0, 2, (2, 3, SIDE, SIDE))
    model = LensingModel(GRID, Instrument(splits=splits), stokes="TQU")
    pixels = splits.mean(axis=0)
    _check_splits(model, pixels)
    with pytest.raises(MisfitError, match="no weighted mean"):
        _check_splits(model, pixels * np.reshape([1, 1, -1], (3, 1, 1)))
