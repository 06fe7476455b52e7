"""MUSE with non-Gaussian foregrounds in its simulations."""

import jax
import numpy as np
import pytest
from independent import smooth_fine_pixels
from scipy import stats

from skymuse.inference import MUSE, non_gaussian_foregrounds
from skymuse.model import Bins, FlatSky, Instrument, LensingModel, MapResponse, fiducial_spectra

GRID = FlatSky((64, 64), 2.25)
# At 95 GHz clusters are negative and radio sources positive.
RESPONSE = MapResponse(np.ones(6000), np.ones((1, 1)), frequencies_ghz=(95.0,))


def build_model(**options):
    # A bright foreground has well-measured cumulants on a small map.
    fiducial = fiducial_spectra()._replace(fg=20 * fiducial_spectra().fg)
    bins = Bins((200, 4000), (100, 3000), (200, 4000))
    return LensingModel(
        GRID,
        Instrument(4.0),
        lmax=4000,
        bins=bins,
        fiducial=fiducial,
        foreground_shape="fixed",
        periodic=True,
        **options,
    )


@pytest.fixture(scope="module")
def model():
    return build_model()


@pytest.fixture(scope="module")
def expansion(model):
    muse = MUSE(model, num_sims=40, progress_bar=False, **non_gaussian_foregrounds(model, RESPONSE))
    return muse.expand(jax.random.key(0), np.random.default_rng(0).normal(0, 100, GRID.shape))


@pytest.mark.validation
def test_fit_recovers_parameters_of_unused_simulation(model, expansion):
    result = expansion.fit(**expansion.simulate_data(1000))
    assert result.record.solver == "data-space"
    truth = {"A_TT": 1, "A_PP": 1, "A_FG": 1, "log_clusters": 0, "log_sources": 0}
    assert result.estimate.keys() == truth.keys()
    assert result.chi_squared(truth).pte > 1e-3 > result.chi_squared({"A_FG": 0.5}).pte

    foreground = model.maps(result.latents)["g"].ravel()
    summaries = [
        result.record.data_score[result.names.index(name)] for name in ("log_clusters", "log_sources")
    ]
    np.testing.assert_allclose(summaries, [stats.skew(foreground), stats.kurtosis(foreground)], atol=1e-3)


@pytest.mark.validation
def test_negative_sources_are_attributed_to_clusters(expansion):
    random = np.random.default_rng(1)
    sources = smooth_fine_pixels(150 * (random.random(GRID.shape) < 0.003), GRID.pixel[0], beam_arcmin=0)
    sky = np.asarray(expansion.simulate_data(1000)["data"])
    negative, positive = (expansion.fit(data=sky + sign * sources).estimate for sign in (-1, 1))
    assert negative["log_clusters"] > positive["log_clusters"]
    assert negative["log_sources"] < positive["log_sources"]


@pytest.mark.parametrize(
    ("options", "response", "prior_width", "message"),
    [
        ({"foregrounds": False}, RESPONSE, 0.5, "foregrounds=True"),
        ({}, MapResponse(np.ones(6000), np.ones((1, 1))), 0.5, "frequencies are not known"),
        ({}, RESPONSE, 0.0, "prior_width must be positive"),
    ],
)
def test_invalid_arguments_are_rejected(options, response, prior_width, message):
    with pytest.raises(ValueError, match=message):
        non_gaussian_foregrounds(build_model(**options), response, prior_width)
