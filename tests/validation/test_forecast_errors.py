"""Compare the forecast's bandpower errors with those of MUSE, and its N_L with that of plancklens."""

import jax
import numpy as np
import pytest
from checkpoints import cache_on_disk
from independent import draw_source_mask

from skymuse.analysis.bandpowers import bandpower_table
from skymuse.inference import MUSE, forecast_survey
from skymuse.model import FlatSky, Instrument, LensingModel

pytestmark = pytest.mark.validation

SHAPE, PIXEL_ARCMIN = (192, 192), 2.25
# The Monte Carlo error of an error bar is then about 4%.
SIMULATION_COUNT = 300
MAX_RELATIVE_DIFFERENCE = 0.15
INSTRUMENTS = {"T": Instrument(4.0, 1.3), "QU": Instrument(2.0, 1.3), "TQU": Instrument(4.0, 1.3)}


@cache_on_disk
def fit_fiducial_sky(stokes):
    """Return the table of a fit about the fiducial spectra, and its unmasked area."""
    mask = draw_source_mask(np.random.default_rng(0), SHAPE)
    model = LensingModel(FlatSky(SHAPE, PIXEL_ARCMIN), INSTRUMENTS[stokes], stokes=stokes, mask=mask)
    data = model.simulate(jax.random.key(1))["data"]
    expansion = MUSE(model, num_sims=SIMULATION_COUNT, progress_bar=False).expand(
        jax.random.key(0), data=data
    )
    return bandpower_table(model, expansion.fit()), model.observation.area_deg2


@pytest.mark.parametrize("stokes", INSTRUMENTS)
def test_errors_match_those_of_a_fit(stokes):
    table, area_deg2 = fit_fiducial_sky(stokes)
    forecast = forecast_survey(INSTRUMENTS[stokes], area_deg2, stokes=stokes, pixel_arcmin=PIXEL_ARCMIN)
    assert forecast.bandpowers.columns.tolist() == table.columns.tolist()
    ratios = (forecast.bandpowers.amplitude_error / table.amplitude_error).groupby(table.spectrum, sort=False)
    print(f"\n{stokes}: forecast over fitted errors\n", ratios.agg(["mean", "min", "max"]).round(3))
    assert np.all(np.abs(ratios.mean() - 1) < MAX_RELATIVE_DIFFERENCE)


@pytest.mark.parametrize("noise_uk_arcmin", [1, 3, 6])
def test_noise_matches_plancklens(reference_data, noise_uk_arcmin):
    reference = np.genfromtxt(reference_data / "cmbs4" / "nlkk_white_plancklens.txt", names=True)
    noise = forecast_survey(Instrument(noise_uk_arcmin, 1.0), 100, stokes="QU", lmin=30, lmax=4000).noise
    for name, prefix in (("quadratic", "qe"), ("iterative", "it")):
        ratios = (
            np.interp(reference["ell"], noise.ell, noise[name]) / reference[f"{prefix}_Pol_{noise_uk_arcmin}"]
        )
        print(f"\n{name} N_L over plancklens's: {ratios.min():.3f} to {ratios.max():.3f}")
        np.testing.assert_allclose(ratios, 1, rtol=0.05)
