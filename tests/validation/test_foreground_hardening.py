"""The bias and the error of a default fit on skies with non-Gaussian foregrounds, in one band and in three.

Skies of 92 square degrees share one expansion. Biases and errors are those of 1500 square degrees.
"""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from commands import run_expecting_error, run_expecting_success
from foreground_skies import ONE_BAND, PIXEL_ARCMIN, THREE_BANDS, observe_paired_skies

from skymuse.analysis.study.settings import StudySettings
from skymuse.analysis.study.skies import FlatSkies
from skymuse.inference import MUSE, DataSpaceSolver, MultiBandSolver, QuadraticEstimator, Result
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._problem.problem import Problem
from skymuse.model import (
    Bins,
    FlatSky,
    Foregrounds,
    Instrument,
    LensingModel,
    MultiBandModel,
    NonGaussianSky,
    fiducial_spectra,
)
from skymuse.model._foregrounds.simulator import sample_correlated_sky

pytestmark = pytest.mark.validation

GRID, SURVEY_GRID = FlatSky((256, 256), PIXEL_ARCMIN), FlatSky((1024, 1024), PIXEL_ARCMIN)
AREA_DEG2, SURVEY_DEG2 = 92.16, 1500
SIM_COUNT, SKY_COUNT, UNHARDENED_SKY_COUNT = 400, 200, 50
BAND_SIM_COUNT, BAND_SKY_COUNT, PILOT_SKY_COUNT = 200, 300, 16
# The limits on the paired bias of the mean amplitude and of each bin, in their errors.
MAX_BIAS, MAX_BIN_BIAS = 0.25, 0.5


class Summary(NamedTuple):
    """The inverse-variance weights of the bins of PP, and a survey's errors in each and in their mean."""

    weights: np.ndarray
    bin_errors: np.ndarray
    error: float


def summarise_covariance(covariance):
    covariance = covariance * AREA_DEG2 / SURVEY_DEG2
    weights = 1 / np.diag(covariance) / np.sum(1 / np.diag(covariance))
    return Summary(weights, np.sqrt(np.diag(covariance)), np.sqrt(weights @ covariance @ weights))


@cache
def build_ilc_skies():
    settings = StudySettings()
    return FlatSkies(settings)(settings.ilc)


@cache
def build_model(kind, lmax, grid=GRID):
    """Return the model of the study's masked ILC maps, or of one or three periodic bands."""
    bins = replace(Bins.for_area(AREA_DEG2, 200, lmax), pp=Bins.for_area(SURVEY_DEG2, 200, lmax).pp)
    if kind == "ilc":
        skies = build_ilc_skies()
        mask = np.tile(skies.groups[0].keep, np.floor_divide(grid.shape, GRID.shape))
        return skies.response.model(grid, mask=mask, lmax=lmax, bins=bins)
    options = {"lmax": lmax, "bins": bins, "periodic": True}
    if kind == "bands":
        instruments = [Instrument(noise, beam, frequency_ghz=ghz) for ghz, beam, noise in THREE_BANDS]
        return MultiBandModel(grid, instruments, **options)
    ((_, beam, noise),) = ONE_BAND
    fiducial = fiducial_spectra()._replace(fg=2 * fiducial_spectra().fg)
    return LensingModel(grid, Instrument(noise, beam), fiducial=fiducial, **options)


@cache
def fit_survey_slope(family):
    """Return the slope that the default solver chooses for one sky of the survey's size."""
    model = build_model("ilc" if family == "built-in" else "band", 3500, SURVEY_GRID)
    if family == "built-in":
        pixels = model.simulate(jax.random.key(2))["data"]
    else:
        pixels = observe_paired_skies(np.random.default_rng([1, 0]), 1024, fiducial_spectra(), family)[1, 0]
    problem = Problem(model, (pixels,))
    (slope,) = DataSpaceSolver(problem).tune(jax.random.key(0), problem.space.to_vector({})).hardening_slopes
    print(f"\n{family}: slope {slope:.2f}", flush=True)
    return slope


class Estimator:
    """An expansion about the true TT and PP. Several bands take their foregrounds from `pilot_maps`."""

    def __init__(self, kind, lmax, hardening, pilot_maps=()):
        model = build_model(kind, lmax)
        solver = partial(MultiBandSolver if kind == "bands" else DataSpaceSolver, hardening=hardening)
        build_muse = partial(MUSE, model, solver=solver, progress_bar=False)
        muse = build_muse(num_sims=BAND_SIM_COUNT if kind == "bands" else SIM_COUNT)
        data = pilot_maps[0] if pilot_maps else model.simulate(jax.random.key(1))["data"]
        engine = muse.build_engine(jax.random.key(0), data=data)
        space = engine.problem.space
        theta = space.to_vector({})
        for _ in range(2 if pilot_maps else 0):
            pilot = build_muse(num_sims=50).expand_at(engine, theta)
            score = np.mean([pilot.compute_score(data=maps) for maps in pilot_maps], axis=0)
            estimate = np.maximum(theta + pilot.linear_fit.compute_step(score), space.lower + 0.2)
            theta = np.where(space.is_held | space.get_site_mask(["A_TT", "A_PP"]), theta, estimate)
        self.expansion = muse.expand_at(engine, theta)
        self.is_lensing = space.get_site_mask(["A_PP"])
        covariance = self.expansion.linear_fit.covariance
        self.summary = summarise_covariance(covariance[np.ix_(self.is_lensing, self.is_lensing)])
        slope = self.expansion.scorer.settings.hardening_slopes
        print(f"\n{kind}, lmax {lmax}, slope {slope}: error {self.summary.error:.4f}", flush=True)

    def estimate_offsets(self, maps):
        """Return A_PP - 1 of the four `maps` of one sky, of shape (2, 2, bins)."""
        scores = self.expansion.workers.map(
            lambda pixels: self.expansion.compute_score(data=pixels), np.concatenate(maps)
        )
        return self.expansion.linear_fit.compute_step(np.array(scores))[:, self.is_lensing].reshape(2, 2, -1)

    def compute_tied_error(self):
        """Return the error of one amplitude of PP, if all bins of TT also have one amplitude."""
        is_temperature = self.expansion.space.get_site_mask(["A_TT"])
        others = np.eye(is_temperature.size)[:, ~(is_temperature | self.is_lensing)]
        design = np.column_stack([self.is_lensing, is_temperature, others])
        information = design.T @ np.linalg.solve(self.expansion.linear_fit.covariance, design)
        return np.sqrt(np.linalg.inv(information)[0, 0] * AREA_DEG2 / SURVEY_DEG2)


build_estimator = cache(Estimator)


def measure_bias(label, summary, offsets):
    """Return the paired biases of the mean and of each bin, and their Monte Carlo errors, in sigma."""
    differences = (offsets[:, 1] - offsets[:, 0]).mean(axis=1)
    sigmas = np.column_stack(
        [differences @ summary.weights / summary.error, differences / summary.bin_errors]
    )
    biases, errors = sigmas.mean(axis=0), sigmas.std(axis=0, ddof=1) / np.sqrt(len(sigmas))
    print(f"{label}: bias {biases.round(2)} +- {errors.round(2)}", flush=True)
    return biases, errors


def check_hardening(label, observe_maps, hardened, sky_count, unhardened=None):
    offsets, unhardened_offsets = [], []
    for index in range(sky_count):
        maps = np.asarray(observe_maps(index))
        offsets.append(hardened.estimate_offsets(maps))
        if unhardened and index < UNHARDENED_SKY_COUNT:
            unhardened_offsets.append(unhardened.estimate_offsets(maps))
    if unhardened:
        measure_bias(f"{label}, unhardened", unhardened.summary, np.array(unhardened_offsets))
    biases, errors = measure_bias(label, hardened.summary, np.array(offsets))

    summary, sim_count = hardened.summary, len(hardened.expansion.linear_fit.scores)
    pulls = np.array(offsets)[:, :, 0] @ summary.weights / (summary.error * np.sqrt(SURVEY_DEG2 / AREA_DEG2))
    print(f"Gaussian and not: mean pull {pulls.mean(axis=0).round(2)}, scatter {pulls.std(axis=0).round(2)}")
    assert errors.max() < MAX_BIN_BIAS / 2 and errors[0] < MAX_BIAS / 2
    assert np.all(np.abs(biases) < np.array([MAX_BIAS, *[MAX_BIN_BIAS] * (biases.size - 1)]) + 2 * errors)
    assert np.all(np.abs(pulls.std(axis=0) - 1) < 3 * np.sqrt(0.5 / sky_count + 0.5 / sim_count))


def compile_paired_skies(model, sample_parts):
    """Return a function like `observe_paired_skies`, from a sky's index, for the built-in foregrounds."""

    def observe_variant(key, is_gaussian, sign):
        def sample_sky(fields, spectra):
            grid = fields.grid
            lensed, foreground = sample_parts(fields, spectra)
            phases = jnp.sign(grid.to_modes(jax.random.normal(numpyro.prng_key(), grid.shape)))
            phases = jnp.where(is_gaussian, jnp.broadcast_to(phases, foreground.shape), 1)
            pixels = sign * grid.to_map(phases * foreground)
            return jnp.broadcast_to(lensed, pixels.shape) + pixels

        return model.with_sky(sample_sky).draw(key, {})["data"]

    @jax.jit
    def observe_maps(index):
        observe_signs = jax.vmap(partial(observe_variant, jax.random.key(index)), (None, 0))
        return jax.vmap(observe_signs, (0, None))(jnp.array([True, False]), jnp.array([1.0, -1.0]))

    return observe_maps


def observe_independent_maps(family, bands, index):
    random = np.random.default_rng(index)
    return observe_paired_skies(random, GRID.shape[0], fiducial_spectra(), family, bands)


def build_band_estimator(observe_maps, lmax):
    indices = range(BAND_SKY_COUNT, BAND_SKY_COUNT + PILOT_SKY_COUNT)
    return Estimator("bands", lmax, "auto", [np.asarray(observe_maps(index))[1, 0] for index in indices])


@pytest.mark.parametrize("tracing", [1.0, 0.5, 1.5])
def test_built_in_foregrounds_leave_no_bias(tracing):
    sky = NonGaussianSky(Foregrounds(tracing=tracing), build_ilc_skies().response.weights)
    observe_maps = compile_paired_skies(build_model("ilc", 3500), sky.sample_parts)
    hardened = build_estimator("ilc", 3500, fit_survey_slope("built-in"))
    unhardened = build_estimator("ilc", 3500, "none") if tracing == 1 else None
    check_hardening(f"tracing {tracing}", observe_maps, hardened, SKY_COUNT, unhardened)


@pytest.mark.parametrize("family", ["poisson", "log-normal"])
def test_independent_foregrounds_leave_no_bias(family):
    hardened, unhardened = (
        build_estimator("band", 3500, each) for each in (fit_survey_slope(family), "none")
    )
    check_hardening(
        family, partial(observe_independent_maps, family, ONE_BAND), hardened, SKY_COUNT, unhardened
    )


def test_built_in_foregrounds_leave_no_bias_at_lmax_4000():
    sky = NonGaussianSky(Foregrounds(), build_ilc_skies().response.weights)
    observe_maps = compile_paired_skies(build_model("ilc", 4000), sky.sample_parts)
    check_hardening("lmax 4000", observe_maps, build_estimator("ilc", 4000, "auto"), SKY_COUNT)


@pytest.mark.parametrize(("lmax", "tracings"), [(4000, (1.0, 0.5, 1.5)), (3000, (1.0,))])
def test_built_in_foregrounds_leave_no_bias_in_three_bands(lmax, tracings, subtests):
    estimator = None
    for tracing in tracings:
        sample_parts = partial(sample_correlated_sky, Foregrounds(tracing=tracing))
        observe_maps = compile_paired_skies(build_model("bands", lmax), sample_parts)
        estimator = estimator or build_band_estimator(observe_maps, lmax)
        with subtests.test(tracing=tracing):
            check_hardening(f"tracing {tracing}", observe_maps, estimator, BAND_SKY_COUNT)


@pytest.mark.parametrize(("family", "lmax"), [("poisson", 4000), ("log-normal", 4000), ("log-normal", 3000)])
def test_independent_foregrounds_leave_no_bias_in_three_bands(family, lmax):
    observe_maps = partial(observe_independent_maps, family, THREE_BANDS)
    check_hardening(family, observe_maps, build_band_estimator(observe_maps, lmax), BAND_SKY_COUNT)


@pytest.mark.parametrize(
    ("kind", "family"), [("band", "poisson"), ("band", "log-normal"), ("ilc", "built-in")]
)
def test_hardening_costs_less_than_cutting(kind, family):
    hardened = build_estimator(kind, 3500, fit_survey_slope(family)).summary.error
    assert hardened < build_estimator(kind, 3000, "none").summary.error
    assert hardened < 1.15 * build_estimator(kind, 3500, "none").summary.error


def test_error_is_no_larger_than_that_of_hardened_quadratic_estimator():
    """The quadratic estimator assumes the shape of TT, so MUSE's bins of TT are tied to one amplitude."""
    model, slope = build_model("band", 3500), fit_survey_slope("log-normal")
    estimator = QuadraticEstimator(model, SIM_COUNT, hardening=slope, progress_bar=False)
    result = estimator.calibrate(jax.random.key(0)).fit(model.simulate(jax.random.key(1))["data"]).bandpowers
    quadratic, muse = summarise_covariance(result.covariance), build_estimator("band", 3500, slope)
    information = Forecast(model, hardening_slopes=[slope]).compute_amplitude_information("PP").sum()
    print(f"\nerror: quadratic {quadratic.error:.4f}, MUSE with tied TT {muse.compute_tied_error():.4f}")
    print(f"forecast {np.sqrt(AREA_DEG2 / SURVEY_DEG2 / information):.4f}")
    print("errors of the bins over its own:", (muse.summary.bin_errors / quadratic.bin_errors).round(2))
    # Each error has a relative Monte Carlo noise of 1 / sqrt(2 SIM_COUNT).
    assert muse.compute_tied_error() < quadratic.error * (1 + 2 / np.sqrt(SIM_COUNT))
    assert np.mean(muse.summary.bin_errors / quadratic.bin_errors) < 1


@pytest.mark.parametrize(("command", "stokes"), [("fit", "T"), ("fit", "TQU"), ("quadratic", "TQU")])
def test_default_command_recovers_lensing(tmp_path, command, stokes):
    flags = ["--rows", 96, "--columns", 96, "--stokes", stokes, "--amplitude-pp", 1.5]
    run_expecting_success("simulate", *flags, "--out", tmp_path / "sky")
    arguments = [command, "--config", tmp_path / "sky/fit.toml", "--sims", 30]
    rejected = ["--hardening", 0.5, "--foregrounds", "none", "--out", tmp_path / "rejected"]
    assert "needs a temperature map with a foreground" in run_expecting_error(*arguments, *rejected)
    run_expecting_success(*arguments, "--out", tmp_path / "result")
    if command == "fit":
        assert (
            0 < Result.load(tmp_path / "result/result.nc").record.solver_settings["hardening_slopes"][0] < 2
        )
    lensing = pd.read_csv(tmp_path / "result/bandpowers.csv").query("spectrum == 'PP'")
    assert np.all(np.abs(lensing.amplitude - 1.5) < 3.5 * lensing.amplitude_error)
