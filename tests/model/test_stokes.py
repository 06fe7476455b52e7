"""Stokes parameters, matrices between them, and polarised simulations."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polarised_skies import compute_e_and_b_modes

from skymuse.model import (
    FlatSky,
    Instrument,
    InstrumentPriors,
    LensingModel,
    fiducial_polarisation,
    fiducial_spectra,
    operators,
)
from skymuse.model._geometry import mode_matrices
from skymuse.model._geometry.stokes import StokesBasis

GRID = FlatSky((48, 45), 2.25)


@settings(max_examples=20)
@given(st.integers(4, 12), st.integers(4, 12), st.sampled_from(["QU", "TQU"]))
def test_rotation_to_fields_is_orthogonal_on_real_maps(rows, columns, stokes):
    basis = StokesBasis(FlatSky((rows, columns), (2.0, 3.0)), stokes)
    pixels = np.random.default_rng(0).normal(size=basis.map_shape)
    fields = np.fft.irfft2(basis.to_fields(np.fft.rfft2(pixels)), (rows, columns), (-2, -1))
    assert np.linalg.norm(fields) == pytest.approx(np.linalg.norm(pixels))
    np.testing.assert_allclose(basis.to_stokes(np.fft.rfft2(fields)), np.fft.rfft2(pixels), atol=1e-12)


@settings(max_examples=10)
@given(st.integers(2, 3), st.integers(0, 1000))
def test_matrix_algebra_matches_einsum(size, seed):
    response, root = np.random.default_rng(seed).normal(size=(2, size, size, 4, 3))
    covariance = np.einsum("ijyx,kjyx->ikyx", root, root)
    expected = np.einsum("ijyx,jkyx,lkyx->ilyx", response, covariance, response)
    np.testing.assert_allclose(mode_matrices.transform_covariance(response, covariance), expected)
    solution = mode_matrices.multiply_modes(mode_matrices.invert_matrices(covariance), root)
    np.testing.assert_allclose(np.einsum("ijyx,njyx->niyx", covariance, solution), root, atol=1e-6)


@pytest.fixture(scope="module")
def model():
    priors = InstrumentPriors(polarisation_efficiency=0.1, leakage=0.1)
    return LensingModel(
        GRID,
        Instrument(1e-3),
        stokes="TQU",
        instrument_priors=priors,
        periodic=True,
        pixel_window=False,
        foregrounds=False,
    )


def test_unlensed_simulation_has_requested_spectra_and_no_b_modes(model):
    parameters = {"A_PP": 0.0, "A_EE": 1.3, "A_TE": 1.2}
    temperature, q, u = np.moveaxis(
        [model.simulate(jax.random.key(seed), parameters)["data"] for seed in range(10)], 1, 0
    )
    e_modes, b_modes = np.moveaxis(
        [compute_e_and_b_modes(*pair, GRID.pixel) for pair in zip(q, u, strict=True)], 1, 0
    )
    tables = fiducial_spectra().tt, *fiducial_polarisation()[:2]
    is_used = (GRID.ell > 200) & (GRID.ell < 3000) & (GRID.lx > 0)
    tt, ee, te = (
        np.interp(GRID.ell[is_used], np.arange(10_001), table) / GRID.pixel_area for table in tables
    )
    t_white = np.fft.rfft2(temperature, norm="ortho")[:, is_used] / tt**0.5
    e_white, b_white = (modes[:, is_used] / ee**0.5 for modes in (e_modes, b_modes))
    error = 1.3 / np.sqrt(e_white.size)
    assert np.mean(np.abs(e_white) ** 2) == pytest.approx(1.3, abs=4 * error)
    assert np.mean(np.abs(b_white) ** 2) < 1e-4
    expected = te / np.sqrt(tt * ee) + 0.2
    assert np.mean((t_white * e_white.conj()).real * expected) / np.mean(expected**2) == pytest.approx(
        1, abs=4 * error / np.sqrt(np.mean(expected**2))
    )


def test_instrument_parameters_follow_their_documented_equation(model):
    key = jax.random.key(0)
    parameters = {"polarisation_efficiency": 0.9, "polarisation_angle_deg": 10.0, "leakage": [0.02, -0.01]}
    temperature, q, u = model.simulate(
        key, {"polarisation_efficiency": 1.0, "polarisation_angle_deg": 0.0, "leakage": [0.0, 0.0]}
    )["data"]
    observed = model.simulate(key, parameters)["data"]
    expected = 0.9 * np.exp(2j * np.radians(10)) * (q + 1j * u) + (0.02 - 0.01j) * temperature
    np.testing.assert_allclose(observed, [temperature, expected.real, expected.imag], atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stokes": "IQU"}, "stokes must be one of"),
        ({"stokes": "QU", "stokes_frame": "north"}, "needs a grid with a WCS"),
        ({"stokes": "QU", "instrument_priors": InstrumentPriors(leakage=0.01)}, "needs stokes='TQU'"),
        ({"stokes": "QU", "history": [operators.Mixing(np.eye(3))]}, "cannot act on a map of QU"),
        (
            {"stokes": "TQU", "polarisation": fiducial_polarisation()._replace(te=np.ones(9000))},
            "exceeds sqrt",
        ),
        ({"stokes": "QU", "sky": lambda fields, spectra: None}, "needs the default sky"),
    ],
)
def test_inconsistent_polarised_model_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        LensingModel(GRID, Instrument(4.0), **options)
