"""False alarms and detections of the checks that precede a polarised fit, on independent skies."""

import jax
import numpy as np
import pytest
from independent import draw_source_mask
from pixell import enmap
from polarised_checks import BEAM_ARCMIN, PIXEL_ARCMIN, build_checker, build_spectra, draw_fine_sky
from polarised_skies import build_patch_wcs, draw_flat_patch, draw_sphere_patches, observe_sky

from skymuse.inference import MUSE, MisfitError
from skymuse.model import FlatSky, Instrument, InstrumentPriors, LensingModel

pytestmark = pytest.mark.validation

SHAPE = (128, 128)
GRID = FlatSky(SHAPE, PIXEL_ARCMIN)
HOLES = draw_source_mask(np.random.default_rng(0), SHAPE)
PRIORS = InstrumentPriors(gain=0.02, leakage=0.005)
SKY_COUNT = 25


@pytest.mark.parametrize("noise_uk_arcmin", [0.35, 1, 4, 35])
@pytest.mark.parametrize("stokes", ["QU", "TQU"])
def test_valid_polarised_maps_are_accepted(stokes, noise_uk_arcmin, caplog):
    """Amplitudes differ from the fiducial, and the instrument's errors are drawn from their priors."""
    random = np.random.default_rng([len(stokes), round(100 * noise_uk_arcmin)])
    is_deep = noise_uk_arcmin in (0.35, 4)
    relative_rms = (
        np.broadcast_to(2 ** np.linspace(-0.8, 0.8, SHAPE[1]), SHAPE) if is_deep else np.ones(SHAPE)
    )
    mask = HOLES * (is_deep or np.hypot(*(np.indices(SHAPE) - 64)) < 62)
    instrument = Instrument(
        noise_uk_arcmin, BEAM_ARCMIN, inverse_variance=relative_rms**-2 if is_deep else None
    )
    priors = PRIORS if stokes == "TQU" else InstrumentPriors(gain=PRIORS.gain)
    check_map = build_checker(
        LensingModel(GRID, instrument, stokes=stokes, mask=mask, instrument_priors=priors)
    )
    errors = []
    for _ in range(SKY_COUNT):
        spectra = build_spectra(random.uniform(0.85, 1.15), random.uniform(0.5, 1.6))
        sky = random.normal(1, priors.gain) * draw_flat_patch(random, SHAPE, PIXEL_ARCMIN, spectra)
        angle_deg = random.normal(0, priors.polarisation_angle_deg)
        leakage = complex(*random.normal(0, priors.leakage, 2))
        noise = noise_uk_arcmin * relative_rms
        try:
            check_map(observe_sky(random, sky, PIXEL_ARCMIN, BEAM_ARCMIN, noise, angle_deg, leakage))
        except ValueError as error:
            errors.append(str(error))
    print(caplog.text)
    assert not errors


@pytest.mark.parametrize("stokes", ["QU", "TQU"])
def test_frame_of_sky_lensed_on_sphere_is_identified(stokes):
    random, centre_deg = np.random.default_rng(0), (0, -57)
    (sky,) = draw_sphere_patches(random, SHAPE, PIXEL_ARCMIN, [centre_deg], build_spectra())
    pixels = observe_sky(random, sky, PIXEL_ARCMIN, BEAM_ARCMIN, 4.0)
    template = enmap.zeros(SHAPE, build_patch_wcs(SHAPE, PIXEL_ARCMIN, centre_deg))
    north, grid = (
        LensingModel(template, Instrument(4.0, BEAM_ARCMIN), stokes=stokes, stokes_frame=frame, mask=HOLES)
        for frame in ("north", "grid")
    )
    build_checker(north)(pixels)
    with pytest.raises(MisfitError, match="set stokes_frame to 'north'"):
        build_checker(grid)(pixels)
    with pytest.raises(MisfitError, match="set stokes_frame to 'grid'"):
        build_checker(north)(north.observation.rotate_to_grid(pixels[-len(stokes) :]))


def test_fit_rejects_flipped_u_wrong_noise_and_polarised_source():
    random = np.random.default_rng(0)

    def observe_map(noise_uk_arcmin):
        return observe_sky(random, draw_fine_sky(SHAPE[0]), PIXEL_ARCMIN, BEAM_ARCMIN, noise_uk_arcmin)[1:]

    source = np.zeros((2, *SHAPE))
    source[1, 40, 70] = 100
    corrupted = {
        "U has the wrong sign": observe_map(4) * np.reshape([1, -1], (2, 1, 1)),
        "polarised noise": observe_map(4 * 2**0.5),
        "noise level": observe_map(4 / 2**0.5),
        "sigma in U at row 40, column 70": observe_map(4) + source,
    }
    model = LensingModel(GRID, Instrument(4.0, BEAM_ARCMIN), stokes="QU", mask=HOLES)
    for message, pixels in corrupted.items():
        with pytest.raises(MisfitError, match=message):
            MUSE(model, num_sims=20, progress_bar=False).run(jax.random.key(0), data=pixels)
