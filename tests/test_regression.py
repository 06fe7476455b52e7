"""Scores, estimates, errors and densities against those stored in stored/regression.json.

A change that is meant to alter them rewrites that file:
`PYTHONPATH=tests/support python tests/test_regression.py`.
"""

import json
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from independent import draw_source_mask, observe_patch
from numpyro.infer.util import log_density

from skymuse.analysis.geometry import build_equal_area_wcs, distortion_of
from skymuse.analysis.toy import toy_model
from skymuse.inference import (
    MUSE,
    DataSpaceSolver,
    QuadraticEstimator,
    fit_bandpowers,
    whitened,
)
from skymuse.inference._problem.problem import Problem
from skymuse.model import (
    Bins,
    FlatSky,
    Instrument,
    LensingModel,
    SphereMap,
    SphereModel,
    fiducial_spectra,
    operators,
)

STORED_PATH = Path(__file__).parent / "stored" / "regression.json"
KEY = jax.random.key(0)
GRID = FlatSky((48, 56), 2.25)
BINS = Bins([200, 1500, 3000], [100, 3000], [200, 3000])
HOLES = draw_source_mask(np.random.default_rng(0), GRID.shape)
# Relative to each array's largest element. Iterations amplify float64's rounding error by under 1e9.
TOLERANCE = 1e-6
# A window's weights are looked up at integer multipoles.
WINDOW_TOLERANCE = 1e-3


def observe_sky():
    return observe_patch(np.random.default_rng(1), GRID.shape, 2.25, fiducial_spectra(), 1.3, 4.0, 2)[0]


def summarise_fit(result):
    return {
        "data_score": result.record.data_score,
        "simulated_scores": result.record.simulated_scores[:3],
        "estimate": result.values,
        "error": np.sqrt(np.diag(result.covariance)),
    }


def fit_survey_map(hardening="none"):
    """Fit a non-periodic map with holes, uneven depth, a projection and a fitted foreground shape."""
    coarse_grid = FlatSky(GRID.shape, 40.0)
    distortion = distortion_of(build_equal_area_wcs(coarse_grid), coarse_grid)
    instrument = Instrument(4.0, 1.3, inverse_variance=np.linspace(0.8, 1.2, 56) * np.ones(GRID.shape))
    model = LensingModel(GRID, instrument, mask=HOLES, bins=BINS, curved=True, distortion=distortion)
    solver = partial(DataSpaceSolver, hardening=hardening)
    result = MUSE(model, num_sims=20, solver=solver, progress_bar=False).run(KEY, data=observe_sky())
    bandpowers = fit_bandpowers(model, result)
    ell = np.arange(4000)
    tt, pp, fg = (table[ell] * (1 + ell / 3000) for table in fiducial_spectra())
    predicted = bandpowers.windows.bin_spectra({"unlensed_TT": tt, "PP": pp, "FG": fg})
    maps = {name: pixels[::12, ::14] for name, pixels in model.maps(result.latents).items()}
    return summarise_fit(result) | maps | {"window": predicted / bandpowers.estimate}


def sample_custom_spectra(fiducial):
    lensing = numpyro.sample("A_lens", dist.Uniform(0, 4))
    level = numpyro.sample("level", dist.LogNormal())
    return fiducial._replace(pp=lensing * fiducial.pp, tt=level * fiducial.tt)


def fit_custom_parameters():
    model = toy_model(24, foregrounds=False, spectra=sample_custom_spectra)
    data = model.simulate(KEY, {"A_lens": 1.0, "level": 1.0})["data"]
    return summarise_fit(MUSE(model, num_sims=10, progress_bar=False).expand(KEY, data=data).fit())


def solve_masked_history():
    """The map is periodic, since with padding the compiler's rounding moves the scores by 3e-5."""
    history = operators.ilc_history(GRID, HOLES)
    model = LensingModel(GRID, Instrument(10.0), bins=BINS, history=history, periodic=True)
    problem = Problem(model, (model.simulate(KEY)["data"],))
    solver = DataSpaceSolver(problem, tolerance=1e-7)
    return {"score": solver.solve(solver.tune(KEY, problem.space.to_vector({})), problem.data).score}


def fit_quadratic_estimator():
    estimator = QuadraticEstimator(
        LensingModel(GRID, Instrument(4.0, 1.3), bins=BINS), 10, hardening="none", progress_bar=False
    )
    return summarise_fit(estimator.calibrate(KEY).fit(observe_sky()).bandpowers)


def evaluate_whitened_density():
    model = toy_model(16, holes=0.03)
    posterior = whitened(model, data=model.simulate(KEY)["data"])
    position = np.random.default_rng(0).normal(size=3 * 16**2)
    return {"log_density": jax.jit(lambda: log_density(posterior, (), {}, {"position": position})[0])()}


def evaluate_sphere_density():
    random = np.random.default_rng(0)
    temperature = random.normal(0, 40, 192)
    polarisation = random.normal(0, 2, (2, 192))
    mask = np.arange(192) % 96 > 20
    maps = [
        SphereMap("temperature", temperature, 30.0, mask=mask),
        SphereMap("polarisation", polarisation, 2.0, mask=mask, convention="healpix"),
    ]
    model = SphereModel(maps, 8, bins=[2, 6, 9], q=0)
    trace = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace()
    x = random.normal(size=trace["x"]["value"].shape)
    amplitudes = np.broadcast_to(np.eye(3) + 0.2, trace["amplitudes"]["value"].shape)
    value, gradient = jax.jit(
        jax.value_and_grad(lambda values: log_density(model, (), {}, {"x": x, "amplitudes": values})[0])
    )(amplitudes)
    return {"log_density": value, "gradient": gradient}


# By their keys in the stored file.
CASES = {
    "fit_survey_map": fit_survey_map,
    "fit_hardened_map": partial(fit_survey_map, "auto"),
    "fit_own_parameters": fit_custom_parameters,
    "solve_masked_history": solve_masked_history,
    "fit_quadratic_estimator": fit_quadratic_estimator,
    "evaluate_whitened_density": evaluate_whitened_density,
    "evaluate_sphere_density": evaluate_sphere_density,
}
# These are slow, and other tests in CI exercise the same features.
VALIDATION_CASES = ("fit_survey_map", "solve_masked_history", "evaluate_whitened_density")


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=pytest.mark.validation if case in VALIDATION_CASES else ()) for case in CASES],
)
def test_results_are_unchanged(case, float64):
    stored = json.loads(STORED_PATH.read_text())[case]
    actual = CASES[case]()
    assert actual.keys() == stored.keys()
    for name, expected in stored.items():
        tolerance = (WINDOW_TOLERANCE if name == "window" else TOLERANCE) * np.abs(expected).max()
        np.testing.assert_allclose(actual[name], expected, rtol=0, atol=tolerance, err_msg=name)


if __name__ == "__main__":
    with jax.enable_x64(True):
        values = {case: jax.tree.map(lambda x: np.asarray(x).tolist(), run()) for case, run in CASES.items()}
    STORED_PATH.write_text(json.dumps(values, indent=1) + "\n")
