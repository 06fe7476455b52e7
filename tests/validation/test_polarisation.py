"""Fits of polarised skies that were made without skymuse, and their precision."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from checkpoints import cache_on_disk
from independent import ARCMIN, draw_source_mask
from polarised_skies import build_patch_wcs, draw_flat_patch, draw_sphere_patches, observe_sky
from unbiasedness import assert_unbiased

from skymuse.inference import MUSE, DataSpaceSolver, QuadraticEstimator
from skymuse.model import (
    Bins,
    FlatSky,
    Instrument,
    InstrumentPriors,
    LensingModel,
    fiducial_polarisation,
    fiducial_spectra,
)
from skymuse.model._geometry.sky_coordinates import build_grid

pytestmark = pytest.mark.validation

KEY = jax.random.key(0)
TRUTH = {"A_TT": 0.9, "A_PP": 1.2, "A_FG": 1.4, "A_EE": 1.1, "A_TE": 1.04}
SHAPE, PIXEL_ARCMIN, BEAM_ARCMIN = (128, 128), 2.25, 1.3
EDGES = (200, 700, 1200, 1800, 3000)
BINS = Bins(EDGES, (100, 400, 1000, 3000), (200, 3000))
SPHERE_COUNT, PATCHES_PER_SPHERE, DECLINATION = 7, 30, -57
SIMULATION_COUNT = 400
MASK = draw_source_mask(np.random.default_rng(0), SHAPE)


def build_true_spectra():
    (tt, pp, fg), (ee, te, _) = fiducial_spectra(), fiducial_polarisation()
    spectra = {name: TRUTH[f"A_{name}"] * table for name, table in dict(TT=tt, PP=pp, FG=fg, EE=ee).items()}
    return spectra | {"TE": te + (TRUTH["A_TE"] - 1) * np.sqrt(tt * ee)}


def select_truth(model):
    return {site: value for site, value in TRUTH.items() if site[2:] in model.components}


def expand_at(model, init, data, simulation_count, **options):
    muse = MUSE(model, num_sims=simulation_count, init=init, progress_bar=False, **options)
    return muse.expand(KEY, data=data)


def fit_maps(expansion, maps):
    return expansion.workers.map(lambda data: replace(expansion.fit(data=data), latents={}), maps)


@cache_on_disk
def draw_patches_of_sphere(index):
    centres = [(360 * patch / PATCHES_PER_SPHERE, DECLINATION) for patch in range(PATCHES_PER_SPHERE)]
    random = np.random.default_rng([1, index])
    return draw_sphere_patches(random, SHAPE, PIXEL_ARCMIN, centres, build_true_spectra()).astype("f4")


def observe_sphere_patches(stokes, noise_uk_arcmin):
    """Return the model of the projected patches, and their maps, with Q and U relative to north."""
    grid = build_grid(build_patch_wcs(SHAPE, PIXEL_ARCMIN, (0, DECLINATION)), SHAPE)
    instrument = Instrument(noise_uk_arcmin, BEAM_ARCMIN)
    model = LensingModel(
        grid, instrument, stokes=stokes, stokes_frame="north", curved=True, mask=MASK, bins=BINS
    )
    random = np.random.default_rng([2, len(stokes), noise_uk_arcmin])
    return model, [
        observe_sky(random, fine, PIXEL_ARCMIN, BEAM_ARCMIN, noise_uk_arcmin)[-len(stokes) :]
        for index in range(SPHERE_COUNT)
        for fine in draw_patches_of_sphere(index)
    ]


@cache_on_disk
def fit_sphere_patches(stokes, noise_uk_arcmin):
    model, maps = observe_sphere_patches(stokes, noise_uk_arcmin)
    return select_truth(model), fit_maps(
        expand_at(model, select_truth(model), maps[0], SIMULATION_COUNT), maps
    )


@pytest.mark.parametrize(("stokes", "noise_uk_arcmin"), [("TQU", 4), ("QU", 1)])
def test_projected_skies_are_unbiased_and_covered(stokes, noise_uk_arcmin):
    truth, results = fit_sphere_patches(stokes, noise_uk_arcmin)
    truth = truth | {"polarisation_angle_deg": 0.0}
    pulls = {
        site: np.array([(result.estimate[site] - value) / result.std[site] for result in results]).reshape(
            len(results), -1
        )
        for site, value in truth.items()
    }
    print()
    for site, values in pulls.items():
        print(
            site,
            "mean pulls",
            values.mean(axis=0).round(2),
            "coverage",
            np.mean(np.abs(values) < 1, axis=0).round(2),
        )
    coverage = np.mean(np.abs(np.hstack(list(pulls.values()))) < 1)
    print(f"coverage {coverage:.3f}")
    assert_unbiased(f"{stokes} at {noise_uk_arcmin} uK-arcmin", results, truth, SIMULATION_COUNT)
    assert 0.63 < coverage < 0.74


def test_deep_lensing_error_is_below_quadratic_estimators():
    truth, results = fit_sphere_patches("QU", 1)
    model, maps = observe_sphere_patches("QU", 1)
    calibration = QuadraticEstimator(model, 200, progress_bar=False).calibrate(KEY, truth)
    quadratic = [calibration.fit(data).bandpowers for data in maps]
    errors, scatters = (
        [measure(fits) for fits in (results, quadratic)]
        for measure in (
            lambda fits: fits[0].std["A_PP"],
            lambda fits: np.std([fit.estimate["A_PP"] for fit in fits], axis=0, ddof=1),
        )
    )
    print("\nA_PP of MUSE and the quadratic estimator: errors", *errors, "scatters", *scatters)
    assert scatters[0][1] < 0.85 * scatters[1][1]


def test_unmasked_error_matches_iterative_forecast(reference_data):
    table = np.genfromtxt(reference_data / "cmbs4/nlkk_white_plancklens.txt", names=True)
    grid = FlatSky((128, 128), 2.0)
    bins = Bins((30, 1000, 4000), BINS.pp, (30, 4000))
    model = LensingModel(
        grid,
        Instrument(1.0, 1.0),
        stokes="QU",
        lmin=30,
        lmax=4000,
        bins=bins,
        periodic=True,
        pixel_window=False,
    )
    result = expand_at(model, {}, model.simulate(KEY)["data"], SIMULATION_COUNT).fit()

    signal = np.interp(grid.ell, np.arange(10_001), fiducial_spectra().pp) * grid.ell**4 / 4
    noise = np.interp(grid.ell, table["ell"], table["it_Pol_1"])
    information = grid.multiplicity * (signal / (signal + noise)) ** 2 / 2
    forecast = np.bincount(np.digitize(grid.ell, BINS.pp[1:-1]).ravel(), information.ravel()) ** -0.5
    print("\nA_PP errors", result.std["A_PP"].round(4), "forecast", forecast.round(4))
    assert result.std["A_PP"][1] == pytest.approx(forecast[1], rel=0.1)


def test_instrument_errors_are_recovered():
    true_beam_arcmin = 1.6
    # The one mode is the exact ratio of the two beams, so its true amplitude is 1.
    ell = np.arange(10_001)
    mode = np.expm1(-(ell**2) * (true_beam_arcmin**2 - BEAM_ARCMIN**2) * ARCMIN**2 / (16 * np.log(2)))
    priors = InstrumentPriors(leakage=0.05, beam_modes=np.maximum(mode, -0.25)[None])
    # Only the shape of a spectrum within its bins can tell a beam error from the sky.
    bins = Bins((200, 3000), BINS.pp, (200, 3000))
    model = LensingModel(
        FlatSky(SHAPE, PIXEL_ARCMIN),
        Instrument(4.0, BEAM_ARCMIN),
        stokes="TQU",
        mask=MASK,
        bins=bins,
        instrument_priors=priors,
        foreground_shape="fixed",
    )
    random = np.random.default_rng(3)
    spectra = build_true_spectra()
    first_map, *maps = (
        observe_sky(
            random,
            draw_flat_patch(random, SHAPE, PIXEL_ARCMIN, spectra),
            PIXEL_ARCMIN,
            true_beam_arcmin,
            4.0,
            1.0,
            0.01 - 0.005j,
        )
        for _ in range(101)
    )
    # The search starts from the nominal instrument.
    expansion = MUSE(model, num_sims=200, progress_bar=False).converge(KEY, data=first_map)
    results = fit_maps(expansion, maps)

    names = results[0].names
    truth = TRUTH | {"beam_modes": 1.0, "polarisation_angle_deg": 1.0, "leakage": [0.01, -0.005]}
    true_values = np.concatenate(
        [np.broadcast_to(truth[site], block.shape).ravel() for site, block in results[0].blocks.items()]
    )
    # Each estimate is pulled towards the priors' means, by the covariance times their gradient.
    prior_precision = expansion.linear_fit.prior_precision
    expected = true_values - results[0].covariance @ prior_precision @ true_values
    values = np.array([result.values for result in results])
    errors = values.std(axis=0, ddof=1) * np.sqrt(1 / len(maps) + 1 / 200)
    print()
    for row in zip(
        names,
        true_values,
        expected,
        values.mean(axis=0),
        errors,
        np.sqrt(np.diag(results[0].covariance)),
        strict=True,
    ):
        print("{:26} true {:8.4f} expected {:8.4f} mean {:8.4f} +- {:.4f}, one sky {:.4f}".format(*row))
    assert np.all(np.abs(values.mean(axis=0) - expected) < 3 * errors)


@pytest.mark.parametrize("noise_uk_arcmin", [1, 4])
def test_filled_gaps_and_depth_cost_little_precision(noise_uk_arcmin):
    """Compare with the solver that keeps the mask and the depth in its covariance, on the same draws."""
    shape = (64, 64)
    rms = 3 ** (0.5 + 0.5 * np.tanh(3 * np.sin(2 * np.pi * np.indices(shape)[1] / shape[1])) / np.tanh(3))
    model = LensingModel(
        FlatSky(shape, PIXEL_ARCMIN),
        Instrument(noise_uk_arcmin, BEAM_ARCMIN, inverse_variance=rms**-2),
        stokes="QU",
        mask=draw_source_mask(np.random.default_rng(0), shape),
        bins=Bins((200, 3000), (100, 3000), (200, 3000)),
        instrument_priors=InstrumentPriors(polarisation_angle_deg=0),
        periodic=True,
    )
    data = model.simulate(KEY)["data"]
    solvers = {
        "exact": partial(DataSpaceSolver, fill_gaps=False, weight_by_depth=True),
        "default": DataSpaceSolver,
        "unweighted": partial(DataSpaceSolver, weight_by_depth=False),
    }
    errors = {}
    for name, solver in solvers.items():
        expansion = expand_at(model, {}, data, 100, solver=solver)
        expansion.extend_simulations(100, 20)
        errors[name] = np.sqrt(np.diag(expansion.linear_fit.covariance))
        print(f"\n{name}: errors of A_PP and A_EE", errors[name].round(4))
    assert np.all(errors["default"] < 1.1 * errors["exact"])
