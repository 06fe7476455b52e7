"""Fit skies from an independent simulator, and a model that needs the general solver."""

from dataclasses import replace

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checkpoints import cache_on_disk
from independent import compute_band_cross_power, draw_source_mask, observe_patch
from unbiasedness import assert_unbiased

from skymuse.analysis.products import ConvergenceCalibration
from skymuse.inference import MUSE, QuadraticEstimator
from skymuse.model import Bins, FlatSky, Instrument, LensingModel, fiducial_spectra

pytestmark = pytest.mark.validation

KEY = jax.random.key(0)
TRUTH = {"A_TT": 0.9, "A_PP": 1.25, "A_FG": 1.4}
SHAPE = (180, 270)
SKY_COUNT = 200
SIMULATION_COUNT = 1000
QUADRATIC_SIMULATION_COUNT = 250
KAPPA_EDGES = [40, 150, 300, 600, 1200, 2500]

CUSTOM_SKY_TRUTH = {"A_TT": 0.9, "A_PP": 1.2, "A_FG": 3.0}
CUSTOM_SKY_COUNT = 100
CUSTOM_SIMULATION_COUNT = 200


@cache_on_disk
def simulate_independent_skies():
    """Return `SKY_COUNT` + 1 pairs of an observed map and its true convergence."""
    spectra = [amplitude * table for amplitude, table in zip(TRUTH.values(), fiducial_spectra(), strict=True)]
    return [
        observe_patch(np.random.default_rng([*SHAPE, seed]), SHAPE, 2.25, spectra, 1.3, 4.0)
        for seed in range(SKY_COUNT + 1)
    ]


def build_masked_model():
    mask = draw_source_mask(np.random.default_rng(0), SHAPE)
    return LensingModel(FlatSky(SHAPE, 2.25), Instrument.spt3g(), mask=mask)


@cache_on_disk
def fit_with_muse():
    (first_map, _), *skies = simulate_independent_skies()
    muse = MUSE(build_masked_model(), num_sims=SIMULATION_COUNT, progress_bar=False)
    expansion = muse.converge(KEY, data=first_map)
    return [replace(expansion.fit(data=data), latents={}) for data, _ in skies]


@cache_on_disk
def measure_convergence_spectra():
    """Return cross-spectra with the true convergence, and the calibration's number of simulations.

    The spectra have shape (skies, 3, bins), for the unbiased map, the raw MAP and the truth itself.
    """
    model = build_masked_model()
    skies = simulate_independent_skies()
    # Expand at the truth, since an error in one sky's amplitudes would shift the response for all skies.
    expansion = MUSE(model, num_sims=10, init=TRUTH, progress_bar=False).expand(KEY, data=skies[0][0])
    expansion.extend_simulations(SKY_COUNT, 0)
    calibration = ConvergenceCalibration(expansion)

    def compute_cross_spectra(sky):
        data, true_kappa = sky
        result = expansion.fit(data=data)
        phi = model.fields.pp.to_map(result.latents["phi"])
        raw_kappa = np.asarray(model.observation.crop_map(model.fields.grid.compute_convergence(phi)))
        window = calibration.window
        return [
            compute_band_cross_power(window * kappa, window * true_kappa, model.grid.pixel, KAPPA_EDGES)
            for kappa in (calibration.unbiased(result), raw_kappa, true_kappa)
        ]

    spectra = expansion.workers.map(compute_cross_spectra, skies[: SKY_COUNT // 2])
    return np.array(spectra), calibration.num_sims


@cache_on_disk
def fit_with_quadratic_estimator():
    """Return each sky's bandpowers, and the amplitudes that the estimator matches to one further sky."""
    (first_map, _), *skies = simulate_independent_skies()
    estimator = QuadraticEstimator(build_masked_model(), QUADRATIC_SIMULATION_COUNT, progress_bar=False)
    # The simulations have less lensing than the skies, so that normalisation and N1 are tested.
    calibration = estimator.calibrate(KEY, TRUTH | {"A_PP": 1.0})
    return [calibration.fit(data).bandpowers for data, _ in skies], estimator.run(KEY, first_map).amplitudes


def test_muse_is_unbiased():
    assert_unbiased(f"MUSE on {SKY_COUNT} independent skies", fit_with_muse(), TRUTH, SIMULATION_COUNT)


def test_convergence_map_has_unit_response():
    spectra, simulation_count = measure_convergence_spectra()
    unbiased, raw, truth = np.moveaxis(spectra, 1, 0)
    response = unbiased.sum(axis=0) / truth.sum(axis=0)
    scatter = np.std(unbiased - response * truth, axis=0) / truth.mean(axis=0)
    error = scatter * np.sqrt(1 / len(truth) + 1 / simulation_count)
    print("\nL edges", KAPPA_EDGES, "\nresponse", response.round(3), "+-", error.round(3))
    print("raw MAP", (raw.sum(axis=0) / truth.sum(axis=0)).round(3))
    assert np.all(np.abs(response - 1) < 3 * error)


def test_quadratic_estimator_is_unbiased():
    results, matched_amplitudes = fit_with_quadratic_estimator()
    print("\namplitudes matched to one sky:", matched_amplitudes)
    title = f"Quadratic estimator on {SKY_COUNT} independent skies"
    assert_unbiased(title, results, {"A_PP": TRUTH["A_PP"]}, QUADRATIC_SIMULATION_COUNT)


def sample_custom_sky(fields, spectra):
    """Sample a sky whose foreground is heavy-tailed, lensed, and correlated with the convergence."""
    phi = fields.pp.sample("phi", spectra.pp)
    foreground = numpyro.sample("g", dist.StudentT(6, 0, fields.fg.compute_std(spectra.fg)).to_event(1))
    unlensed = fields.tt.sample("T", spectra.tt) + fields.fg.to_map(foreground)
    return fields.lens(unlensed, phi) + 20 * fields.grid.compute_convergence(phi)


@cache_on_disk
def fit_custom_skies():
    bins = Bins([200, 3000], [100, 3000], [200, 3000])
    grid = FlatSky((64, 64), 3.0)
    model = LensingModel(grid, Instrument(10.0), bins=bins, periodic=True, sky=sample_custom_sky)
    keys = jax.random.split(KEY, CUSTOM_SKY_COUNT + 1)
    first_map, *maps = (model.simulate(key, CUSTOM_SKY_TRUTH)["data"] for key in keys)
    expansion = MUSE(model, num_sims=CUSTOM_SIMULATION_COUNT, progress_bar=False).converge(
        KEY, data=first_map
    )
    return expansion.workers.map(lambda data: replace(expansion.fit(data=data), latents={}), maps)


def test_general_solver_is_unbiased_for_custom_sky():
    results = fit_custom_skies()
    assert results[0].record.solver == "general"
    title = f"{CUSTOM_SKY_COUNT} skies of a custom model"
    assert_unbiased(title, results, CUSTOM_SKY_TRUTH, CUSTOM_SIMULATION_COUNT)
