"""The polarised quadratic estimators on masked skies that are made without skymuse."""

from functools import cache

import jax
import numpy as np
import pytest
from independent import draw_source_mask
from polarised_skies import draw_flat_patch, observe_sky

from skymuse.inference import MisfitError, QuadraticEstimator
from skymuse.model import Bins, FlatSky, Instrument, LensingModel, fiducial_polarisation, fiducial_spectra

pytestmark = pytest.mark.validation

KEY = jax.random.key(0)
SHAPE = (112, 112)
PIXEL_ARCMIN, BEAM_ARCMIN, NOISE_UK_ARCMIN, ANGLE_DEG = 2.25, 1.3, 1.0, 1.0
SKY_COUNT = SIMULATION_COUNT = 100
MASK = draw_source_mask(np.random.default_rng(0), SHAPE)
CMB_AMPLITUDE, LENSING_AMPLITUDE = 0.8, 1.25


@cache
def simulate_sky(index):
    (tt, pp, fg), (ee, te, _) = fiducial_spectra(), fiducial_polarisation()
    spectra = {name: CMB_AMPLITUDE * table for name, table in {"TT": tt, "EE": ee, "TE": te}.items()}
    spectra |= {"PP": LENSING_AMPLITUDE * pp, "FG": fg}
    random = np.random.default_rng(index)
    fine = draw_flat_patch(random, SHAPE, PIXEL_ARCMIN, spectra)
    return observe_sky(random, fine, PIXEL_ARCMIN, BEAM_ARCMIN, NOISE_UK_ARCMIN, ANGLE_DEG)


def build_model(stokes):
    bins = Bins([200, 3000], [100, 400, 3000], [200, 3000])
    instrument = Instrument(NOISE_UK_ARCMIN, BEAM_ARCMIN)
    return LensingModel(FlatSky(SHAPE, PIXEL_ARCMIN), instrument, stokes=stokes, mask=MASK, bins=bins)


@pytest.mark.parametrize(
    ("stokes", "estimator"), [("TQU", "MV"), ("TQU", "TE"), ("TQU", "TB"), ("QU", "EE"), ("QU", "EB")]
)
def test_bandpowers_are_unbiased_and_scatter_as_stated(stokes, estimator):
    """The simulations have the skies' CMB spectra, but the fiducial lensing and no rotation."""
    sites = ["A_EE", "A_TT", "TE_scale"] if stokes == "TQU" else ["A_EE"]
    quadratic = QuadraticEstimator(
        build_model(stokes), SIMULATION_COUNT, estimator=estimator, progress_bar=False
    )
    calibration = quadratic.calibrate(KEY, dict.fromkeys(sites, CMB_AMPLITUDE))
    results = [calibration.fit(simulate_sky(index)[-len(stokes) :]) for index in range(SKY_COUNT)]
    values = np.array([result.bandpowers.values for result in results])
    angles = np.array([result.amplitudes["polarisation_angle_deg"] for result in results])
    relative_error = np.sqrt(1 / SKY_COUNT + 1 / SIMULATION_COUNT)
    mean, scatter, stated = values.mean(axis=0), values.std(axis=0, ddof=1), results[0].bandpowers.std["A_PP"]
    print(
        f"\n{estimator}: {mean.round(3)} +- {(scatter * relative_error).round(3)}, "
        f"scatter {scatter.round(3)}, stated {stated.round(3)}, "
        f"angle {angles.mean():.3f} with scatter {angles.std():.3f}"
    )
    assert np.all(np.abs(mean - LENSING_AMPLITUDE) < 3 * scatter * relative_error)
    # The scatter grows at most in proportion to the amplitude, which is 1 in the simulations.
    tolerance = 3 * relative_error / np.sqrt(2)
    assert np.all(
        (scatter / stated > 1 - tolerance) & (scatter / stated < LENSING_AMPLITUDE * (1 + tolerance))
    )
    assert abs(angles.mean() - ANGLE_DEG) < 3 * angles.std() * relative_error


def test_run_matches_amplitudes_and_rejects_wrong_signs():
    estimator = QuadraticEstimator(build_model("TQU"), 30, progress_bar=False)
    result = estimator.run(KEY, simulate_sky(0))
    print(f"\n{result.amplitudes}")
    assert result.bandpowers.chi_squared({"A_PP": LENSING_AMPLITUDE}).pte > 1e-3
    # Each bound is about 3 sigma, for 3500 modes of each field.
    bounds = {"A_TT": 0.1, "A_EE": 0.07, "TE_scale": 0.17}
    assert all(abs(result.amplitudes[site] - CMB_AMPLITUDE) < bound for site, bound in bounds.items())
    for signs, message in {(1, 1, -1): "U has the wrong sign", (1, -1, -1): "TE has the wrong sign"}.items():
        with pytest.raises(MisfitError, match=message):
            estimator.run(KEY, np.reshape(signs, (3, 1, 1)) * simulate_sky(0))
