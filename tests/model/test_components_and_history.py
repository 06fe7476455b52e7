"""Further sky components, and operators with sampled parameters."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from independent import ARCMIN, compute_multipoles
from scipy import fft

from skymuse.model import FlatSky, Instrument, LensingModel, SkyComponent, gaussian_sky, operators

GRID = FlatSky((24, 31), 2.25)
TEMPLATE = np.where(np.arange(8000) > 1, 3e-6, 0)


def sample_history():
    gain = numpyro.sample("gain", dist.Normal(1, 0.01))
    beam_arcmin = numpyro.sample("beam_arcmin", dist.Normal(1.3, 0.1))
    return [operators.gaussian_beam(beam_arcmin), operators.Filter(gain)]


def compute_beam(beam_arcmin):
    ly, lx = compute_multipoles(GRID.shape, GRID.pixel)
    return np.exp(-(ly**2 + lx**2) * (beam_arcmin * ARCMIN) ** 2 / (16 * np.log(2)))


@pytest.fixture(scope="module")
def model():
    components = [SkyComponent("CIB", TEMPLATE)]
    return LensingModel(GRID, Instrument(1e-3), history=sample_history, components=components, periodic=True)


@pytest.mark.parametrize(("gain", "beam_arcmin"), [(1.0, 1.3), (0.8, 3.0)])
def test_simulated_map_is_gain_times_beam_times_sum_of_components(model, gain, beam_arcmin):
    parameters = {"gain": gain, "beam_arcmin": beam_arcmin, "A_PP": 0.0, "A_TT": 1e-3}
    maps = model.simulate(jax.random.key(0), parameters)
    sky = fft.rfft2(maps["T"] + maps["g"] + maps["cib"])
    expected = fft.irfft2(gain * compute_beam(beam_arcmin) * sky, GRID.shape)
    # The spline's error is under 3e-3 of the CMB's rms of 3 uK.
    np.testing.assert_allclose(maps["data"], expected, atol=0.01)
    assert maps["cib"].std() == pytest.approx(np.sqrt(3e-6 / GRID.pixel_area), rel=4 / np.sqrt(2 * GRID.size))


def test_reference_transfer_is_at_prior_means(model):
    np.testing.assert_allclose(model.observation.transfer, compute_beam(1.3), rtol=1e-5)


@pytest.mark.parametrize("history", [lambda: None, lambda: [1.02], [np.ones(5000)]])
def test_history_without_operators_is_rejected(history):
    with pytest.raises(ValueError, match="history must give a list of operators"):
        LensingModel(GRID, Instrument(4.0), history=history)


def test_history_list_with_traced_value_is_rejected():
    def build_model(gain):
        LensingModel(GRID, Instrument(4.0), history=[operators.Filter(gain)])

    with pytest.raises(ValueError, match="sampled outside it"):
        jax.eval_shape(build_model, 1.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("warm dust", TEMPLATE), "name must be a word"),
        (("CIB", -TEMPLATE), "finite C_l >= 0"),
        (("CIB", np.zeros(8000)), "finite C_l >= 0"),
        (("CIB", np.append(TEMPLATE, np.nan)), "finite C_l >= 0"),
        (("CIB", np.ones((2, 8000))), "finite C_l >= 0"),
        (("CIB", TEMPLATE, (3000, 200)), "increasing edges"),
    ],
)
def test_invalid_component_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        SkyComponent(*arguments)


@pytest.mark.parametrize(
    ("component", "options", "message"),
    [
        (SkyComponent("FG", TEMPLATE), {}, "'FG' is taken"),
        (SkyComponent("G", TEMPLATE), {}, "'g' is taken"),
        (SkyComponent("DATA", TEMPLATE), {}, "'data' is taken"),
        (SkyComponent("CIB", np.full(8000, 10.0)), {}, "give C_l, not D_l"),
        (SkyComponent("CIB", TEMPLATE, (200, 3500, 4000)), {}, "a CIB bin lies wholly outside"),
        (
            SkyComponent("KSZ", TEMPLATE, is_lensed=True),
            {"sky": lambda fields, spectra: gaussian_sky(fields, spectra)},
            "needs the default sky",
        ),
    ],
)
def test_component_that_conflicts_with_model_is_rejected(component, options, message):
    with pytest.raises(ValueError, match=message):
        LensingModel(GRID, Instrument(4.0), components=[component], **options)
