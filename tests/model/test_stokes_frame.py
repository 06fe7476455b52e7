"""The signs and frames of Q and U on rotated, mirrored and sheared grids, against ducc0's synthesis."""

import ducc0
import jax
import numpy as np
import numpyro
import pytest
from astropy.wcs import WCS
from independent import compute_multipoles
from polarised_skies import compute_e_and_b_modes

from skymuse.model import FlatSky, Instrument, InstrumentPriors, LensingModel
from skymuse.model._geometry.projection import Projection
from skymuse.model._geometry.sky_coordinates import distortion_of
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._geometry.stokes_frame import build_frame_rotation

SHAPE = (64, 64)
PIXEL_ARCMIN = 9.0
LMIN, LMAX = 300, 700
TAPER = np.outer(*map(np.hanning, SHAPE))


def build_wcs(handedness, rotation_deg, offset_pixels=(0, 0)):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = ["RA---ZEA", "DEC--ZEA"]
    wcs.wcs.crval = [20, -57]
    wcs.wcs.crpix = np.add(SHAPE, 1) / 2 + offset_pixels
    cosine, sine = np.cos(np.radians(rotation_deg)), np.sin(np.radians(rotation_deg))
    wcs.wcs.cd = np.array([[cosine, -sine], [sine, cosine]]) * [-handedness, 1] * PIXEL_ARCMIN / 60
    return wcs


def observe_e_modes(wcs):
    """Return the scalar E, and Q and U along the grid's axes, of a band-limited sky without B modes."""
    ell = np.concatenate([np.arange(m, LMAX + 1) for m in range(LMAX + 1)])
    alm = (np.random.default_rng(0).normal(size=(1, ell.size, 2)) @ [1, 1j]) * (ell >= LMIN)
    longitude, latitude = np.radians(wcs.wcs_pix2world(*np.indices(SHAPE)[::-1].reshape(2, -1), 0))
    options = {"alm": alm, "lmax": LMAX, "loc": np.column_stack([np.pi / 2 - latitude, longitude])}
    scalar = ducc0.sht.synthesis_general(spin=0, epsilon=1e-4, **options)
    stokes = ducc0.sht.synthesis_general(spin=2, epsilon=1e-4, mode="GRAD_ONLY", **options)
    rotation = build_frame_rotation(FlatSky(SHAPE, PIXEL_ARCMIN, wcs), "QU", "north", is_flat=False)
    return scalar.reshape(SHAPE), np.einsum("abyx,byx->ayx", rotation, stokes.reshape(2, *SHAPE))


@pytest.mark.parametrize("handedness", [1, -1])
def test_rotated_grid_recovers_e_modes_of_sphere(handedness):
    scalar, stokes = observe_e_modes(build_wcs(handedness, 35))
    e_modes, b_modes = StokesBasis(FlatSky(SHAPE, PIXEL_ARCMIN), "QU").to_fields(np.fft.rfft2(TAPER * stokes))
    expected = np.fft.rfft2(TAPER * scalar)
    # The taper has a width of about 25 in l, which mixes about 2 x 25 / 500 of E into B.
    assert np.linalg.norm(b_modes) < 0.15 * np.linalg.norm(expected)
    assert np.linalg.norm(e_modes - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("handedness", [1, -1])
def test_projection_converts_e_to_b_as_on_sphere(handedness):
    wcs = build_wcs(handedness, 35, offset_pixels=(240, 100))
    grid = FlatSky(SHAPE, PIXEL_ARCMIN, wcs)
    basis = StokesBasis(grid, "QU")
    white = np.fft.rfft2(np.random.default_rng(1).normal(size=SHAPE)) * (
        (grid.ell > LMIN) & (grid.ell < LMAX)
    )
    projection = Projection(basis, distortion_of(wcs, grid), lambda _: np.ones((2, *grid.ell.shape)))
    simulated = np.asarray(jax.jit(projection)(basis.embed_field(white, "E")))

    def measure_conversion(stokes):
        """Return the coefficients of cos 2a and of sin 2a in B / E."""
        e_modes, b_modes = compute_e_and_b_modes(*(TAPER * stokes), grid.pixel[0])
        angle = 2 * np.arctan2(*compute_multipoles(SHAPE, grid.pixel[0]))
        design = np.stack([e_modes * np.cos(angle), e_modes * np.sin(angle)]).reshape(2, -1)
        return np.linalg.lstsq(design.T, b_modes.ravel())[0].real

    expected = measure_conversion(observe_e_modes(wcs)[1])
    assert np.abs(expected).min() > 0.05
    # The taper's mixing of 0.1 averages to about 0.01 over 200 independent modes, in each map.
    np.testing.assert_allclose(measure_conversion(simulated), expected, atol=0.03)


@pytest.mark.parametrize(("handedness", "frame"), [(1, "north"), (-1, "north"), (-1, "grid")])
def test_angle_and_leakage_refer_to_stokes_parameters_of_map(handedness, frame):
    grid = FlatSky(SHAPE, PIXEL_ARCMIN, build_wcs(handedness, 35))
    priors = InstrumentPriors(leakage=0.01)
    model = LensingModel(
        grid, Instrument(1.0), stokes="TQU", stokes_frame=frame, instrument_priors=priors, lmax=1000
    )
    values = {"polarisation_angle_deg": 10.0, "leakage": np.array([0.01, 0.0])}
    state = numpyro.handlers.substitute(numpyro.handlers.seed(model._sample_parameters, 0), values)()
    rotation = model.observation.geometry.frame_rotation[..., 32, 32]
    t, q, u = rotation.T @ np.asarray(state.history[0].matrix) @ rotation @ [50.0, 1.0, 0.0]
    np.testing.assert_allclose([t, q + 1j * u], [50, np.exp(2j * np.radians(10)) + 0.5], rtol=1e-5)
