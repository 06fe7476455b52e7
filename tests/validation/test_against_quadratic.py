"""Compare the scatter of MUSE's lensing bandpowers with the quadratic estimator's, on the same skies."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from checkpoints import VALIDATION_DIRECTORY, cache_on_disk
from independent import draw_source_mask
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from skymuse.inference import MUSE, DataSpaceSolver, QuadraticEstimator
from skymuse.model import Bins, FlatSky, Instrument, LensingModel

pytestmark = pytest.mark.validation

KEY = jax.random.key(0)
SKY_COUNT = 200
SIMULATION_COUNT = 200
BOOTSTRAP_COUNT = 200
MASK = draw_source_mask(np.random.default_rng(0), (160, 160))


@cache_on_disk
def measure_scatter(noise_uk_arcmin, lmax, has_foregrounds):
    """Return each lensing bin's standard deviation under both estimators, and the error of their ratio."""
    bins = Bins([200, 1000, 2000, lmax], [100, 400, 3000], [200, lmax])
    model = LensingModel(
        FlatSky(MASK.shape, 2.25),
        Instrument(noise_uk_arcmin, 1.3),
        mask=MASK,
        lmax=lmax,
        bins=bins,
        foregrounds=has_foregrounds,
        foreground_shape="fixed",  # the quadratic estimator is given the true spectra
    )
    skies = [model.simulate(key)["data"] for key in jax.random.split(KEY, SKY_COUNT)]
    solver = partial(DataSpaceSolver, hardening="none")
    expansion = MUSE(model, num_sims=SIMULATION_COUNT, solver=solver, progress_bar=False).expand(
        KEY, skies[0]
    )
    calibration = QuadraticEstimator(model, SIMULATION_COUNT, hardening="none", progress_bar=False).calibrate(
        KEY
    )
    is_lensing = np.equal(expansion.fit().element_sites, "A_PP")
    workers = expansion.workers
    scores = np.array(workers.map(lambda sky: expansion.compute_score(data=sky), skies))
    quadratic = np.array(workers.map(lambda sky: calibration.fit(sky).bandpowers.values, skies))

    def compute_muse_scatter(linear, sky_indices):
        estimates = scores[sky_indices] @ (linear.covariance @ linear.weights)[is_lensing].T
        return estimates.std(axis=0, ddof=1)

    rng = np.random.default_rng(0)
    ratios = [
        compute_muse_scatter(expansion.resample_fit(rng), indices) / quadratic[indices].std(axis=0, ddof=1)
        for indices in rng.choice(SKY_COUNT, (BOOTSTRAP_COUNT, SKY_COUNT))
    ]
    response_variance = calibration.fit(skies[0]).bandpowers.std_noise ** 2 - 0.5 / SIMULATION_COUNT
    return pd.DataFrame(
        {
            "noise_uk_arcmin": noise_uk_arcmin,
            "bin": bins.labels("pp"),
            "muse": compute_muse_scatter(expansion.linear_fit, slice(None)),
            "quadratic": quadratic.std(axis=0, ddof=1),
            "ratio_error": np.sqrt(np.var(ratios, axis=0) + response_variance * np.mean(ratios, axis=0) ** 2),
        }
    )


def plot_lensing_errors(table):
    """Plot the tables of `measure_scatter` against the noise level."""
    figure = Figure((9, 3.7), layout="constrained")
    error_axes, ratio_axes = figure.subplots(1, 2, sharex=True)
    muse_style = {"ls": "-", "marker": "o", "ms": 4}
    quadratic_style = {"ls": "--", "marker": "s", "ms": 4, "mfc": "white"}
    for index, (label, rows) in enumerate(table.groupby("bin", sort=False)):
        error_axes.plot(rows.noise_uk_arcmin, rows.muse, color=f"C{index}", **muse_style)
        error_axes.plot(rows.noise_uk_arcmin, rows.quadratic, color=f"C{index}", **quadratic_style)
        shifted_noise = rows.noise_uk_arcmin * 1.03**index
        ratio_axes.errorbar(
            shifted_noise, rows.muse / rows.quadratic, rows.ratio_error, label=label, **muse_style
        )
    handles = [Line2D([], [], color="k", **style) for style in (muse_style, quadratic_style)]
    error_axes.legend(handles, ["MUSE", "quadratic estimator"], frameon=False)
    error_axes.set(xscale="log", ylabel="error of the lensing amplitude", ylim=(0, None))
    ratio_axes.legend(frameon=False, title="L")
    ratio_axes.axhline(1, color="0.6", lw=1)
    ratio_axes.set(ylabel="MUSE over quadratic estimator")
    noise_levels = sorted(set(table.noise_uk_arcmin))
    for axes in (error_axes, ratio_axes):
        axes.set_xticks(noise_levels, [f"{level:g}" for level in noise_levels])
        axes.set_xticks([], minor=True)
        axes.set_xlabel(r"noise [$\mu$K arcmin]")
    return figure


def assert_muse_scatter_is_no_larger(title, table):
    table = table.assign(ratio=table.muse / table.quadratic)
    print(f"\n{title}\n{table.round(3).to_string(index=False)}")
    assert np.all(table.ratio < 1 + 2 * table.ratio_error)


def test_muse_scatter_is_no_larger_at_default_noise_level():
    assert_muse_scatter_is_no_larger("with foregrounds, lmax 3000", measure_scatter(4.0, 3000, True))


def test_muse_scatter_is_no_larger_at_any_noise_level():
    table = pd.concat([measure_scatter(noise, 4500, False) for noise in (16.0, 8.0, 4.0, 2.0, 1.0)])
    plot_lensing_errors(table).savefig(VALIDATION_DIRECTORY / "lensing_errors.png", dpi=110)
    assert_muse_scatter_is_no_larger("without foregrounds, lmax 4500", table)


@cache_on_disk
def measure_quadratic_response():
    """Return the derivative of each bin's quadratic estimate by the true amplitude, and its error."""
    model = LensingModel(FlatSky(MASK.shape, 2.25), Instrument.spt3g(), mask=MASK)
    calibration = QuadraticEstimator(model, 2 * SIMULATION_COUNT, progress_bar=False).calibrate(KEY)

    def fit_skies(amplitude):
        skies = (model.simulate(key, {"A_PP": amplitude})["data"] for key in jax.random.split(KEY, SKY_COUNT))
        return [calibration.fit(sky).bandpowers for sky in skies]

    low_results = fit_skies(0.5)
    high_results = fit_skies(1.5)
    responses = np.array(
        [high.values - low.values for low, high in zip(low_results, high_results, strict=True)]
    )
    calibration_variance = low_results[0].std_noise ** 2 - 0.25 / SIMULATION_COUNT
    return responses.mean(axis=0), np.sqrt(responses.var(axis=0) / SKY_COUNT + calibration_variance)


def test_quadratic_estimator_has_unit_response():
    """The scatters of two estimators are comparable only if both have unit response."""
    response, error = measure_quadratic_response()
    print("\nresponse of the quadratic estimate to the truth:", response.round(3), "+-", error.round(3))
    assert np.all(np.abs(response - 1) < 3 * error)
