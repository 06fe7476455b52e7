"""`skymuse cosmology` and `skymuse export`."""

import json
from itertools import combinations_with_replacement
from pathlib import Path
from types import SimpleNamespace

import arviz
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import sacc
from commands import run_expecting_error, run_expecting_success
from posteriors import simulate_full_sky_result
from scipy import sparse, stats
from theories import (
    REDSHIFTS,
    compute_cobaya_log_likelihood,
    compute_galaxy_counts,
    compute_limber_spectra,
    write_redshifts,
)

from skymuse.analysis._settings.cosmology import CosmologySettings
from skymuse.analysis.cosmology._problem import CosmologyProblem
from skymuse.analysis.cosmology._run import OUTPUT_NAMES, _list_prior_dominated
from skymuse.analysis.cosmology._sacc_format import to_sacc
from skymuse.analysis.cosmology.inputs import read_bandpowers
from skymuse.analysis.tables import read_redshifts
from skymuse.inference import Bandpowers, Likelihood
from skymuse.inference._likelihood.emulator import TheoryEmulator
from skymuse.inference._likelihood.priors import complete_priors, select_free_priors
from skymuse.inference._likelihood.windows import Windows
from skymuse.model import Theory, fiducial_spectra
from skymuse.model.cosmology import Component

SIGMA_8 = 0.7
SURVEY_SETTINGS = """
results = "."
calibration = 0.02
[redshifts]
D = "lenses.txt"
E = "sources.txt"
[parameters]
sigma_8 = {min = 0.5, max = 1.1}
bias_D = 1.5
"""


@pytest.fixture(scope="module")
def survey_directory(tmp_path_factory):
    """A result for one density and one shear in eight bins, with its redshift tables and its run.toml."""
    directory = tmp_path_factory.mktemp("survey")
    spectra = compute_limber_spectra(160, (0.6, 1.2), (1.5, None), SIGMA_8)
    binned = spectra[80:160].reshape(-1, 10, 2, 2).mean(axis=1)
    signal = np.pad(binned, ((0, 0), (0, 1), (0, 1)))
    kinds = {"D": "density", "E": "shear", "B": "shear"}
    edges = np.arange(80, 161, 10)
    posterior, _ = simulate_full_sky_result(
        np.random.default_rng(0), kinds, signal, [1e-7, 1e-9, 1e-9], edges
    )
    posterior.save(directory / "result.nc")
    write_redshifts(directory / "lenses.txt", 0.6)
    write_redshifts(directory / "sources.txt", 1.2)
    (directory / "run.toml").write_text(SURVEY_SETTINGS)
    return directory


def test_cosmology_command_recovers_temperature_amplitude(tmp_path):
    edges = np.arange(100, 200, 2)
    tt = 1.1 * fiducial_spectra().tt
    signal = ((tt[edges[:-1]] + tt[edges[:-1] + 1]) / 2)[:, None, None]
    random = np.random.default_rng(1)
    posterior, _ = simulate_full_sky_result(random, {"T": "temperature"}, signal, [0.01], edges)
    posterior.save(tmp_path / "result.nc")
    (tmp_path / "run.toml").write_text("min_ess = 300\n[parameters]\nlogA = {min = 2.5, max = 3.5}\n")
    output_directory = tmp_path / "out"
    stdout = run_expecting_success(
        "cosmology",
        tmp_path,
        "--calibration",
        0.01,
        "--config",
        tmp_path / "run.toml",
        "--out",
        output_directory,
    )
    for line in ("logA: uniform", "tau: fixed", "calibration: normal, 1 +- 0.01"):
        assert line in stdout
    assert {path.name for path in output_directory.iterdir()} == set(OUTPUT_NAMES)
    summary = pd.read_csv(output_directory / "parameters.csv", index_col=0).loc["logA"]
    assert summary.sd == pytest.approx(np.sqrt(2 / (198**2 - 100**2) + 0.01**2), rel=0.12)
    assert abs(summary["mean"] - np.log(1.1 * 21.00549)) < 3 * summary.sd
    draws = arviz.from_netcdf(output_directory / "cosmology.nc").posterior["logA"]
    assert draws.mean() == pytest.approx(summary["mean"])
    checks = json.loads((output_directory / "cosmology.json").read_text())
    assert checks["theory_error"] < 0.1 and not checks["prior_dominated"]
    best_fit = pd.read_csv(output_directory / "best_fit.csv")
    np.testing.assert_allclose(best_fit.best_fit, signal.ravel(), rtol=4 * summary.sd)
    curve = pd.read_csv(output_directory / "best_fit_spectra.csv", index_col="ell").TT
    np.testing.assert_allclose(curve[edges[:-1]], tt[edges[:-1]], rtol=4 * summary.sd)


def test_only_cosmological_parameters_as_wide_as_their_prior_are_listed():
    widths = {"logA": 0.5, "n_s": 0.9, "calibration": 1.0}
    draws = {name: np.random.default_rng(0).normal(0, width, 1000) for name, width in widths.items()}
    posterior = SimpleNamespace(chains=SimpleNamespace(samples=draws))
    priors = dict.fromkeys(widths, dist.Normal(0, 1))
    assert _list_prior_dominated(jax.random.key(0), posterior, priors) == ["n_s"]


def test_cobaya_likelihood_of_galaxies_matches_library(survey_directory, tmp_path, float64):
    run_expecting_success("export", "--config", survey_directory / "run.toml", "--out", tmp_path)
    problem = CosmologyProblem.from_settings(CosmologySettings.from_config(survey_directory / "run.toml"))
    gains = {"calibration_D": 1.01, "calibration_E": 1}
    values = {"sigma_8": SIGMA_8, "bias_D": 1.5}
    # The data were simulated from Limber's integral, so this also tests the theory.
    assert stats.chi2.sf(-2 * float(problem.likelihood.log_prob(problem.theory(values), gains)), 24) > 0.01
    systematics = {"A_IA": 1, "eta_IA": 2, "logT_AGN": 8.2, "m_E": 0.02, "magnification_D": -3}
    systematics |= {"shift_D": 0.01, "shift_E": -0.03}
    assert systematics.keys() == problem.theory.default_priors.keys()
    expected = float(problem.likelihood.log_prob(problem.theory(values | systematics), gains))
    actual = compute_cobaya_log_likelihood(tmp_path, sigma_8=SIGMA_8, **gains, **systematics)
    assert actual == pytest.approx(expected, abs=0.1)


def test_systematics_have_default_priors_unless_set_or_switched_off(survey_directory):
    def list_free_parameters(**flags):
        settings = CosmologySettings.from_config(survey_directory / "run.toml", **flags)
        problem = CosmologyProblem.from_settings(settings.model_copy(update={"calibration": None}))
        priors = complete_priors(problem.likelihood, problem.theory, problem.priors | {"eta_IA": 0.0})
        return set(select_free_priors(priors))

    systematics = {"A_IA", "logT_AGN", "m_E", "magnification_D", "shift_D", "shift_E"}
    assert list_free_parameters() == {"sigma_8", *systematics}
    assert list_free_parameters(systematics="none") == {"sigma_8"}


def test_settings_of_release_1_keep_theory_without_systematics():
    path = Path(__file__).parents[1] / "stored/release-0.1.0/cosmology/cosmology.toml"
    assert CosmologySettings.from_config(path).systematics == "none"


def test_emulator_reproduces_galaxy_spectra_and_derived_parameters(float64):
    """The spectra vary by about 10% over these ranges, so a quadratic has errors under 0.1%."""
    shear = Component("E", "shear")
    theory = Theory({"EE": (shear, shear)}, 10, {"E": (REDSHIFTS, compute_galaxy_counts(0.5))})
    limits = {"Omega_cdm": (0.25, 0.28), "shift_E": (-0.02, 0.02), "A_IA": (-2, 2)}
    random = np.random.default_rng(0)
    points = {name: random.uniform(*interval, 13) for name, interval in limits.items()}
    *rows, test_point = pd.DataFrame(points).assign(m_E=0.1, sigma_8=0.7).to_dict("records")
    points = {name: values[:-1] for name, values in points.items()}
    terms = list(map(theory.compute_terms, rows))
    emulator = TheoryEmulator.fit_terms(theory, {"m_E": 0.1, "sigma_8": 0.7}, points, terms, points)
    free_values = {name: test_point[name] for name in limits}
    np.testing.assert_allclose(
        jax.jit(emulator.__call__)(free_values)["EE"], theory(test_point)["EE"], rtol=1e-3
    )
    omega_m = test_point["Omega_cdm"] + 0.04939 + 0.0014
    expected = {"S_8": 0.7 * (omega_m / 0.3) ** 0.5, "Omega_m": omega_m}
    assert emulator.compute_derived(free_values) == pytest.approx(expected, rel=1e-3)


def test_emulator_needs_one_point_if_only_weights_are_free(float64):
    density = Component("D", "density")
    theory = Theory({"DD": (density, density)}, 10, {"D": (REDSHIFTS, compute_galaxy_counts(0.5))})
    terms = theory.compute_terms({"bias_D": 1.0})
    emulator = TheoryEmulator.fit_terms(theory, {}, {"bias_D": np.ones(1)}, [terms], {"bias_D": np.arange(2)})
    np.testing.assert_allclose(
        emulator({"bias_D": 2.0})["DD"], theory.combine_terms(terms, {"bias_D": 2.0})["DD"]
    )


def test_sacc_reads_exported_bandpowers(survey_directory, tmp_path):
    run_expecting_success("export", "--config", survey_directory / "run.toml", "--out", tmp_path)
    expected = read_bandpowers(survey_directory)
    exported = sacc.Sacc.load_fits(str(tmp_path / "bandpowers-1.sacc"))
    _, values, covariance, rows = exported.get_ell_cl(
        "galaxy_shearDensity_cl_e", "shear", "density", return_cov=True, return_ind=True
    )
    np.testing.assert_allclose(values, expected.estimate[1::3])
    # The exported covariance is evaluated at a smooth theory, and not at the estimates.
    np.testing.assert_allclose(covariance, expected.covariance[1::3, 1::3], rtol=0.2)
    np.testing.assert_allclose(exported.get_bandpower_windows(rows).weight.sum(axis=0), 1)
    np.testing.assert_allclose(exported.tracers["shear"].nz, compute_galaxy_counts(1.2))
    assert {(point.data_type, *point.tracers) for point in exported.data} == {
        ("galaxy_density_cl", "density", "density"),
        ("galaxy_shearDensity_cl_e", "shear", "density"),
        ("galaxy_shear_cl_ee", "shear", "shear"),
    }


def test_sacc_windows_of_fit_sum_to_one_and_preserve_chi_squared(tmp_path):
    bandpowers = read_bandpowers(Path(__file__).parents[1] / "stored/fit-1")
    fiducial = fiducial_spectra()
    to_sacc(bandpowers).save_fits(str(tmp_path / "fit.sacc"))
    data = sacc.Sacc.load_fits(str(tmp_path / "fit.sacc"))
    ell = np.arange(fiducial.pp.size)
    spectra = {
        "cmb_temperature_cl": fiducial.tt,
        "cmb_convergence_cl": fiducial.pp * (ell * (ell + 1) / 2) ** 2,
    }
    predicted = []
    for data_type, spectrum in spectra.items():
        window = data.get_bandpower_windows(data.indices(data_type))
        np.testing.assert_allclose(window.weight.sum(axis=0), 1)
        predicted.extend(spectrum[window.values] @ window.weight)

    def compute_chi_squared(residuals, covariance):
        errors = np.sqrt(np.diag(covariance))
        return residuals / errors @ np.linalg.solve(covariance / np.outer(errors, errors), residuals / errors)

    theory = {"unlensed_TT": fiducial.tt, "PP": fiducial.pp}
    (expected,) = Likelihood(bandpowers, calibration="fixed").predict_bandpowers(theory)
    assert compute_chi_squared(data.mean - predicted, data.covariance.dense) == pytest.approx(
        compute_chi_squared(bandpowers.estimate - np.asarray(expected, float), bandpowers.covariance),
        rel=1e-3,
    )
    np.testing.assert_allclose(
        data.get_mean("cmb_temperature_cl"), bandpowers.estimate[bandpowers.spectrum == "TT"]
    )
    assert [name for name, tracer in data.tracers.items() if tracer.type_name == "Map"] == ["convergence"]


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        (
            {"T": "temperature", "E": "polarisation", "B": "polarisation"},
            {
                "TE": ("cmb_temperaturePolarization_cl_e", "temperature", "polarisation"),
                "EB": ("cmb_polarization_cl_eb", "polarisation", "polarisation"),
            },
        ),
        (
            {"K": "convergence", "D": "density"} | dict.fromkeys(("E1", "B1", "E2", "B2"), "shear"),
            {
                "KD": ("cmbGalaxy_convergenceDensity_cl", "convergence", "density"),
                "KE1": ("cmbGalaxy_convergenceShear_cl_e", "convergence", "shear1"),
                "DB2": ("galaxy_shearDensity_cl_b", "shear2", "density"),
                "B1E2": ("galaxy_shear_cl_be", "shear1", "shear2"),
            },
        ),
    ],
)
def test_sacc_data_types_are_standard_and_match_tracer_order(kinds, expected):
    components = map(Component._make, kinds.items())
    pairs = {a.name + b.name: (a, b) for a, b in combinations_with_replacement(components, 2)}
    identity = np.eye(len(pairs))
    ell = np.full(len(pairs), 2)
    matrices = {
        name: sparse.csr_array(np.outer(row, [0, 0, 1])) for name, row in zip(pairs, identity, strict=True)
    }
    bandpowers = Bandpowers(
        np.array(list(pairs)), ell, ell, ell, np.ones(len(pairs)), identity, Windows(matrices, pairs)
    )
    data = to_sacc(bandpowers, dict.fromkeys(("D", "E1", "E2"), ([0.25, 0.75, 1.25], [0, 1, 2])))
    actual = {name: (point.data_type, *point.tracers) for name, point in zip(pairs, data.data, strict=True)}
    assert expected.items() <= actual.items()
    assert set(data.get_data_types()) <= set(sacc.data_types.required_tags_verbose)
    if "D" in kinds:
        tracer = data.tracers["density"]
        np.testing.assert_allclose([tracer.z, tracer.nz], [[0.25, 0.75, 1.25, 1.5], [0, 1, 2, 2]])


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("calibration = 0.02", 'systematics = "off"', "'marginalised' or 'none'"),
        ("bias_D", "shift_E = 0.5\nbias_D", "between -0.2 and 0.2"),
        ("calibration = 0.02", "calibration = true", "'fixed'"),
        ('"."', '[".", "result.nc"]', "count twice"),
        ('"."', '"lenses.txt"', "is not a MUSE or Almanac result"),
        ('E = "sources.txt"', "", "E needs a redshift"),
        ("bias_D = 1.5", "", "bias_D"),
        ("sigma_8", "sigma8", "unknown parameter"),
        ("bias_D", "logA = 3\nbias_D", "either logA or sigma_8"),
        ("max = 1.1", "max = 11", "between 0.2 and 1.8"),
        ("max = 1.1", "sigma = 1", "a parameter is a number"),
        ("calibration", "lmin = 155\ncalibration", "no bin"),
    ],
)
def test_invalid_settings_are_rejected(survey_directory, tmp_path, original, replacement, message):
    settings_path = survey_directory / "invalid.toml"
    settings_path.write_text(SURVEY_SETTINGS.replace(original, replacement))
    assert message in run_expecting_error("cosmology", "--config", settings_path, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("text", ["0 1\n0.5 3\n", "n,z\r\n1,0\r\n3,0.5\r\n", "\ufeffz;n;\n0;1;\n0.5;3;\n"])
def test_redshift_tables_are_read_in_common_formats(tmp_path, text):
    (tmp_path / "n.txt").write_text(text, encoding="utf-8")
    assert read_redshifts(tmp_path / "n.txt").tolist() == [[0, 0.5], [1, 3]]
