"""Delensed maps and the B-mode template, against exact lensing of skies that are made without skymuse."""

from types import SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np
import pytest
from independent import (
    ARCMIN,
    compute_band_cross_power,
    compute_band_error,
    compute_multipoles,
    draw_gaussian_map,
    draw_source_mask,
    lens_map_exactly,
)
from polarised_skies import build_patch_wcs, compute_e_and_b_modes
from scipy import fft

from skymuse.analysis.products import (
    ConvergenceCalibration,
    compute_b_mode_template,
    delens_map,
    delensed_temperature,
)
from skymuse.inference import MUSE
from skymuse.model import FlatSky, Instrument, LensingModel, fiducial_polarisation, fiducial_spectra

PIXEL_ARCMIN = 3.0
PIXEL = PIXEL_ARCMIN * ARCMIN
# The spline's error is under 1% of the lensing below half of the Nyquist multipole.
SPLINE_BAND, SPLINE_TOLERANCE = (0, 1800), 0.02


class PeriodicSky(NamedTuple):
    e_map: np.ndarray
    phi: np.ndarray
    unlensed: np.ndarray
    lensed: np.ndarray
    lensing_b_map: np.ndarray


def convert_to_q_and_u(e_map, b_map):
    ly, lx = compute_multipoles(e_map.shape, PIXEL)
    angle = 2 * np.arctan2(lx, ly)
    e_modes, b_modes = fft.rfft2([e_map, b_map])
    cosine, sine = np.cos(angle), np.sin(angle)
    return fft.irfft2([cosine * e_modes - sine * b_modes, sine * e_modes + cosine * b_modes], e_map.shape)


def draw_periodic_sky(random, shape, lmax):
    e_map = draw_gaussian_map(random, shape, PIXEL, fiducial_polarisation().ee[:lmax])
    phi = draw_gaussian_map(random, shape, PIXEL, fiducial_spectra().pp[:lmax])
    unlensed = convert_to_q_and_u(e_map, 0 * e_map)
    lensed = np.stack([lens_map_exactly(plane, phi, PIXEL) for plane in unlensed])
    b_map = fft.irfft2(compute_e_and_b_modes(*lensed, PIXEL)[1], shape, norm="ortho")
    return PeriodicSky(e_map, phi, unlensed, lensed, b_map)


def rotate_polarisation(pixels, angle_deg):
    rotated = (pixels[0] + 1j * pixels[1]) * np.exp(2j * np.radians(angle_deg))
    return np.stack([rotated.real, rotated.imag])


@pytest.mark.parametrize("is_mirrored", [False, True], ids=["east-left", "east-right"])
def test_true_latents_give_unlensed_map_and_lensing_b_modes(is_mirrored):
    shape, angle_deg = (24, 30), 5.0
    sky = draw_periodic_sky(np.random.default_rng(0), shape, lmax=1700)
    wcs = build_patch_wcs(shape, PIXEL_ARCMIN, (0, 0))
    if is_mirrored:
        sky = PeriodicSky(*(pixels[..., ::-1] for pixels in sky))
        wcs.wcs.cdelt *= [-1, 1]
    grid = FlatSky(shape, PIXEL_ARCMIN, wcs=wcs)
    model = LensingModel(
        grid, Instrument(4.0, 0.0), stokes="QU", stokes_frame="north", periodic=True, pixel_window=False
    )
    latents = {
        site: jax.jit(model.fields.by_name[name].from_modes)(fft.rfft2(pixels, norm="ortho"))
        for name, site, pixels in [("EE", "E", sky.e_map), ("PP", "phi", sky.phi)]
    }
    result = SimpleNamespace(latents=latents, estimate={"polarisation_angle_deg": np.array(angle_deg)})
    data, unlensed = (rotate_polarisation(pixels, angle_deg) for pixels in (sky.lensed, sky.unlensed))

    removed = data - delens_map(model, result, data)
    pairs = [
        *zip(removed, data - unlensed, strict=True),
        (compute_b_mode_template(model, result), sky.lensing_b_map),
    ]
    for actual, expected in pairs:
        assert compute_band_error(actual, expected, PIXEL, *SPLINE_BAND) < SPLINE_TOLERANCE


def test_maps_of_missing_stokes_parameters_are_rejected():
    grid, instrument = FlatSky((16, 16), PIXEL_ARCMIN), Instrument(4.0)
    with pytest.raises(ValueError, match="has no temperature"):
        delensed_temperature(LensingModel(grid, instrument, stokes="QU"), None, np.ones((2, 16, 16)))
    with pytest.raises(ValueError, match="needs a model with stokes='QU'"):
        compute_b_mode_template(LensingModel(grid, instrument), None)


@pytest.mark.validation
def test_delensing_efficiency_matches_independent_skies():
    side, noise_uk_arcmin, sky_count = 128, 2.0, 20
    random = np.random.default_rng(0)
    model = LensingModel(
        FlatSky((side, side), PIXEL_ARCMIN),
        Instrument(noise_uk_arcmin, 0.0, noise_pol_uk_arcmin=noise_uk_arcmin),
        stokes="QU",
        mask=draw_source_mask(random, (side, side)),
        lmax=2500,
        pixel_window=False,
    )

    def draw_patch():
        """Return the data, the lensing B map, and the Q, U and B maps of a further signal in B."""
        sky = draw_periodic_sky(random, (2 * side, 2 * side), lmax=3500)
        noise = random.normal(0, noise_uk_arcmin / PIXEL_ARCMIN, sky.lensed.shape)
        signal = random.normal(0, 1 / PIXEL_ARCMIN, sky.phi.shape)
        maps = (sky.lensed + noise, sky.lensing_b_map, convert_to_q_and_u(0 * signal, signal), signal)
        return [pixels[..., :side, :side] for pixels in maps]

    # The efficiency depends on the lensing amplitude, so the simulations must have that of the skies.
    expansion = MUSE(model, num_sims=40, progress_bar=False).expand(jax.random.key(0), data=draw_patch()[0])
    calibration = ConvergenceCalibration(expansion)
    table = calibration.delensing_efficiency
    edges = [0, *table.ell_max]

    powers = []
    for _ in range(sky_count):
        data, true_b_map, signal_q_and_u, signal = draw_patch()
        template, shifted_template = (
            compute_b_mode_template(model, expansion.fit(data=pixels))
            for pixels in (data, data + signal_q_and_u)
        )
        pairs = [
            (true_b_map - template,) * 2,
            (true_b_map,) * 2,
            (shifted_template - template, signal),
            (signal,) * 2,
        ]
        powers.append(
            [compute_band_cross_power(*(calibration.window * np.array(pair)), PIXEL, edges) for pair in pairs]
        )
    residual_power, true_power, absorbed_power, signal_power = np.sum(powers, axis=0)
    table = table.assign(independent=1 - residual_power / true_power, absorbed=absorbed_power / signal_power)
    print(table.round(3).to_string())

    error = table.efficiency_error * np.sqrt(1 + calibration.num_sims / sky_count)
    assert np.all(np.abs(table.efficiency - table.independent) < 3.5 * error)
    # Only the window's coupling between multipoles carries the internal bias below lmin.
    assert list(table.has_internal_bias[:2]) == [False, True]
    assert abs(table.absorbed[0]) < table.absorbed[1] / 2
