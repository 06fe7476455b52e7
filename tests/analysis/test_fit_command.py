"""A simulated map through `fit`, `quadratic`, `compare`, `export` and `report`. The tests share one fit."""

import shutil
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import sacc
from astropy.io import fits
from astropy.wcs import WCS
from commands import run_command, run_expecting_error, run_expecting_success
from fisher import FisherForecast
from independent import ARCMIN, compute_band_cross_power, observe_patch
from report_pages import apply_windows, read_highlights, read_page
from scipy.stats import chi2
from theories import compute_cmb_spectra, compute_cobaya_log_likelihood

from skymuse.analysis._commands.blinding import CHECKPOINT_NAME
from skymuse.analysis._commands.derived_files import CHECK_FILES, REPORT_FILES
from skymuse.analysis._commands.outputs import lock_output_directory
from skymuse.analysis._fit.files import MUSE_FILES, QUADRATIC_FILES
from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis.cosmology.inputs import read_bandpowers
from skymuse.analysis.products import ConvergenceCalibration
from skymuse.inference import Expansion, Likelihood, Result, compare_fits
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.model import fiducial_spectra

SHAPE = (101, 128)
PIXEL_ARCMIN = 2.25
PIXEL = PIXEL_ARCMIN * ARCMIN
NOISE_UK_ARCMIN = 4
BEAM_ARCMIN = 1.3
INSTRUMENT_FLAGS = ["--noise-uk-arcmin", NOISE_UK_ARCMIN, "--beam-arcmin", BEAM_ARCMIN]
NUM_SIMS = 40
TRUE_AMPLITUDES = {"A_TT": 0.7, "A_PP": 1, "A_FG": 1}
TRUE_SPECTRA = (TRUE_AMPLITUDES["A_TT"] * fiducial_spectra().tt, *fiducial_spectra()[1:])


class SharedFit(NamedTuple):
    arguments: list
    directory: Path
    stderr: str
    result: Result
    table: pd.DataFrame
    expansion: Expansion
    calibration: ConvergenceCalibration

    def read_map(self, name):
        return fits.getdata(self.directory / f"{name}.fits").astype(float)


@pytest.fixture(scope="module")
def sky_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sky")
    flags = ["--rows", SHAPE[0], "--columns", SHAPE[1], "--amplitude-tt", TRUE_AMPLITUDES["A_TT"]]
    run_expecting_success("simulate", *flags, "--out", directory)
    return directory


@pytest.fixture(scope="module")
def keep(sky_directory):
    return fits.getdata(sky_directory / "mask.fits") > 0


@pytest.fixture(scope="module")
def fit(sky_directory, keep, tmp_path_factory):
    """Fit a copy of the map that is in kelvin, has a monopole, and is NaN in its holes."""
    pixels, header = fits.getdata(sky_directory / "map.fits", header=True)
    header["BUNIT"] = "K_CMB"
    map_path = tmp_path_factory.mktemp("input") / "map.fits"
    fits.writeto(map_path, np.where(keep, pixels * 1e-6 + 1e-3, np.nan), header)
    arguments = [map_path, *INSTRUMENT_FLAGS, "--mask", sky_directory / "mask.fits", "--sims", NUM_SIMS]
    directory = tmp_path_factory.mktemp("fit")
    captured = []

    # Reusing the command's objects avoids compiling them again.
    def capture_calibration(expansion, **options):
        captured.extend([expansion, ConvergenceCalibration(expansion, **options)])
        return captured[-1]

    with patch("skymuse.analysis._fit.files.ConvergenceCalibration", capture_calibration):
        invocation = run_command("fit", *arguments, "--out", directory)
    assert invocation.exit_code == 0, invocation.stderr
    result, table = Result.load(directory / "result.nc"), pd.read_csv(directory / "bandpowers.csv")
    return SharedFit(arguments, directory, invocation.stderr, result, table, *captured)


@pytest.fixture
def fit_copy(fit, tmp_path):
    return Path(shutil.copytree(fit.directory, tmp_path / "copy"))


def build_forecast(window):
    """Return the forecast for the effective area, w2^2 / w4, of a map with the weights `window`."""
    area = np.sum(window**2) ** 2 / np.sum(window**4) * PIXEL**2
    return FisherForecast(TRUE_SPECTRA, NOISE_UK_ARCMIN, BEAM_ARCMIN, PIXEL_ARCMIN, 200, 3000, area)


def compute_cross_power(first, second, window, band):
    return compute_band_cross_power(window * first, window * second, PIXEL, band)[0]


def test_simulation_config_has_relative_paths(sky_directory):
    assert tomllib.loads((sky_directory / "fit.toml").read_text())["map"] == "map.fits"


def test_fit_writes_all_files_and_one_progress_bar(fit):
    assert {path.name for path in fit.directory.iterdir()} == {*MUSE_FILES, CHECKPOINT_NAME}
    assert fit.stderr.count(" solves ") == 1


def test_fit_writes_resolved_settings(fit, sky_directory):
    settings = FitSettings.from_config(fit.directory / "settings.toml")
    assert (settings.sims, settings.lmax, settings.mask) == (NUM_SIMS, 3000, sky_directory / "mask.fits")


def test_amplitudes_agree_with_truth_and_exclude_fiducial_tt(fit):
    assert fit.result.chi_squared(TRUE_AMPLITUDES).pte > 1e-3
    assert fit.result.chi_squared({"A_TT": 1}).pte < 1e-3


def compute_hardening_cost(fit):
    """Return the forecast factor by which hardening widens the error of the lensing amplitude."""
    model = fit.expansion.engine.solver.model
    unhardened, hardened = (
        Forecast(model, hardening_slopes=slopes).compute_amplitude_information("PP").sum()
        for slopes in ((), fit.result.record.solver_settings["hardening_slopes"])
    )
    return np.sqrt(unhardened / hardened)


@pytest.mark.parametrize("spectrum", ["TT", "PP", "FG"])
def test_errors_agree_with_fisher_forecast(fit, spectrum):
    forecast = build_forecast(fit.read_map("kappa_window"))
    rows = fit.table[fit.table.spectrum == spectrum]
    amplitude = TRUE_AMPLITUDES[f"A_{spectrum}"]
    if spectrum == "PP":
        # The error is that at the expansion point, whose lensing amplitude scatters by 50%.
        (amplitude,) = fit.result.record.expansion_point[rows.index]
        tt, pp, fg = forecast.spectra
        forecast = forecast._replace(spectra=(tt, amplitude * pp, fg))
    expected = [
        forecast.compute_relative_error(spectrum, row.ell_min, row.ell_max) for row in rows.itertuples()
    ]
    if spectrum == "PP":
        expected = np.multiply(expected, compute_hardening_cost(fit))
    # The forecast holds the other amplitudes fixed, which matters where TT and FG are degenerate. It lacks
    # the information on PP in the lensed TT spectrum, which marginalising over TT removes from the fit.
    conditional_errors = np.diag(np.linalg.inv(fit.result.covariance)) ** -0.5
    errors = rows.amplitude_error if spectrum == "PP" else conditional_errors[rows.index]
    log_ratios = np.log(errors / np.array(expected) / amplitude)
    # Each error has a Monte Carlo noise of 1 / sqrt(2 NUM_SIMS). The forecast's area is uncertain by 30%.
    assert abs(np.mean(log_ratios)) < 3 / np.sqrt(2 * NUM_SIMS * len(rows)) + 0.15


def test_bandpower_table_matches_result_and_covariance_table(fit):
    covariance = pd.read_csv(fit.directory / "covariance.csv", index_col=0)
    assert list(covariance.index) == list(covariance.columns) == fit.result.names[:-2]
    np.testing.assert_allclose(fit.table.amplitude, fit.result.values[:-2])
    np.testing.assert_allclose(fit.table.amplitude_error**2, np.diag(covariance))


def test_bandpowers_scale_fiducial_at_effective_multipole(fit):
    assert fit.table.ell_eff.between(fit.table.ell_min, fit.table.ell_max).all()
    row = fit.table[fit.table.spectrum == "PP"].iloc[0]
    np.testing.assert_allclose(row.cl / row.amplitude, fiducial_spectra().pp[round(row.ell_eff)], rtol=0.02)
    np.testing.assert_allclose(row.cl_kappa, row.cl * row.ell_eff**4 / 4, rtol=0.02)


def test_parameter_table_lists_foreground_shape(fit):
    parameters = pd.read_csv(fit.directory / "parameters.csv")
    assert list(parameters.name) == ["FG_shape[slope]", "FG_shape[curvature]"]
    expected = [fit.result.estimate["FG_shape"], fit.result.std["FG_shape"], [16, 16], [0, 0]]
    np.testing.assert_allclose(parameters[["value", "error", "prior_std", "prior_mean"]].T, expected)


@pytest.mark.parametrize(
    ("name", "spectrum", "band"),
    [("T", "TT", (400, 800)), ("kappa", "PP", (100, 600)), ("g", "FG", (2400, 2900))],
)
def test_maps_correlate_with_truth_as_wiener_filters(fit, sky_directory, name, spectrum, band):
    window = fit.read_map("kappa_window")
    estimate, truth = fit.read_map(f"map_{name}"), fits.getdata(sky_directory / f"true_{name}.fits")
    cross, estimate_power, true_power = (
        compute_cross_power(*pair, window, band)
        for pair in [(estimate, truth), (estimate,) * 2, (truth,) * 2]
    )
    correlation = cross / np.sqrt(estimate_power * true_power)

    forecast = build_forecast(window)
    ell = np.arange(*band, dtype=float)
    signal = TRUE_SPECTRA[("TT", "PP", "FG").index(spectrum)][slice(*band)]
    weights = forecast.count_modes(ell) * signal * (ell**4 if name == "kappa" else 1)
    response = forecast.compute_signal_fraction(spectrum, ell)
    expected = np.sqrt(np.average(response, weights=weights))
    if name == "T":
        # Without delensing, a deflection of rms d = 2.7 arcmin decorrelates T by exp(-l^2 d^2 / 4).
        tolerance = 1 - np.average(np.exp(-((ell * 2.7 * ARCMIN) ** 2) / 4), weights=weights)
    else:
        # Three times the sampling error of a correlation coefficient, and 10% for the forecast.
        tolerance = 3 * (1 - expected**2) / np.sqrt(forecast.count_modes(ell).sum()) + 0.1 * expected
    assert abs(correlation - expected) < tolerance


def test_unbiased_convergence_has_unit_response_on_independent_skies(fit):
    band, sky_count = (100, 1000), 20
    window = fit.read_map("kappa_window")
    np.testing.assert_allclose(
        fit.read_map("unbiased_kappa"), fit.calibration.unbiased(fit.result), atol=1e-5
    )
    rng = np.random.default_rng(0)
    cross_power = true_power = 0
    for _ in range(sky_count):
        pixels, kappa = observe_patch(rng, SHAPE, PIXEL_ARCMIN, TRUE_SPECTRA, BEAM_ARCMIN, NOISE_UK_ARCMIN, 2)
        estimate = fit.calibration.unbiased(fit.expansion.fit(data=pixels))
        cross_power += compute_cross_power(estimate, kappa, window, band)
        true_power += compute_cross_power(kappa, kappa, window, band)

    forecast = build_forecast(window)
    ell = np.arange(*band, dtype=float)
    signal, noise = ell**4 * TRUE_SPECTRA[1][slice(*band)], ell**4 * forecast.compute_lensing_noise(ell)
    mode_counts = forecast.count_modes(ell)
    error_per_sky = np.sqrt(np.sum(mode_counts * signal * noise)) / np.sum(mode_counts * signal)
    error = error_per_sky * np.sqrt(1 / sky_count + 1 / fit.calibration.num_sims)
    assert abs(cross_power / true_power - 1) < 3 * error


def test_raw_convergence_is_biased_low_and_has_warning(fit, sky_directory):
    window, kappa = fit.read_map("kappa_window"), fits.getdata(sky_directory / "true_kappa.fits")
    cross_power, true_power = (
        compute_cross_power(pixels, kappa, window, (100, 1000))
        for pixels in (fit.read_map("map_kappa"), kappa)
    )
    assert 0 < cross_power / true_power < 0.5
    assert "Do not cross-correlate" in "".join(fits.getheader(fit.directory / "map_kappa.fits")["COMMENT"])


def test_maps_have_input_coordinates_and_mask(fit, sky_directory, keep):
    expected = WCS(fits.getheader(sky_directory / "map.fits")).calc_footprint()
    for name in (name for name in MUSE_FILES if name.endswith(".fits")):
        np.testing.assert_allclose(WCS(fits.getheader(fit.directory / name)).calc_footprint(), expected)
    np.testing.assert_array_equal(np.isnan(fit.read_map("delensed_T")), ~keep)


def test_existing_results_are_not_replaced_without_overwrite(fit, fit_copy):
    assert "--overwrite" in run_expecting_error("fit", *fit.arguments, "--out", fit_copy)
    assert (fit_copy / "result.nc").read_bytes() == (fit.directory / "result.nc").read_bytes()


def test_checkpoint_of_another_noise_level_is_rejected(fit, tmp_path):
    shutil.copy(fit.directory / CHECKPOINT_NAME, tmp_path)
    message = run_expecting_error("fit", *fit.arguments, "--noise-uk-arcmin", 4.01, "--out", tmp_path)
    assert "another noise" in message


def test_locked_directory_is_reported_before_its_checkpoint_is_read(fit, tmp_path):
    (tmp_path / CHECKPOINT_NAME).write_bytes(b"partly written")
    with lock_output_directory(tmp_path):
        assert "another skymuse command" in run_expecting_error("fit", *fit.arguments, "--out", tmp_path)


@pytest.mark.validation
def test_report_states_true_amplitudes_and_writes_figures(fit_copy):
    run_expecting_success("report", fit_copy)
    for name, (amplitude, error) in read_highlights(fit_copy).items():
        assert abs(amplitude - TRUE_AMPLITUDES[name]) < 3.5 * error
    for name in ("lensing", "spectra", "foregrounds", "data", "maps", "correlations"):
        assert f'href="report-{name}.pdf"' in read_page(fit_copy)
        assert (fit_copy / f"report-{name}.pdf").read_bytes().startswith(b"%PDF")


def test_windows_give_the_amplitude_of_a_scaled_fiducial(fit):
    spectra = fiducial_spectra()
    predicted = apply_windows(fit.directory, {"TT": 0.8 * spectra.tt, "PP": 1.5 * spectra.pp})
    rows = fit.table[fit.table.spectrum != "FG"]
    assert list(predicted.index) == [name.removeprefix("A_") for name in fit.result.names[: len(rows)]]
    expected = rows.spectrum.map({"TT": 0.8, "PP": 1.5})
    np.testing.assert_allclose(predicted / (rows.cl / rows.amplitude).to_numpy(), expected, atol=1e-3)


def test_d_ell_has_the_conventions_of_camb(fit):
    for row in fit.table.itertuples():
        factor = (row.ell_eff * (row.ell_eff + 1)) ** (2 if row.spectrum == "PP" else 1) / (2 * np.pi)
        np.testing.assert_allclose([row.dl, row.dl_error], [factor * row.cl, factor * row.cl_error])


def test_quadratic_estimate_replaces_fit_and_agrees_with_it(fit, fit_copy):
    for name in (*REPORT_FILES, *CHECK_FILES):
        (fit_copy / name).touch()
    run_expecting_success("quadratic", *fit.arguments, "--out", fit_copy, "--overwrite")
    assert {path.name for path in fit_copy.iterdir()} == {*QUADRATIC_FILES, CHECKPOINT_NAME}
    quadratic = pd.read_csv(fit_copy / "bandpowers.csv").iloc[0]
    muse = fit.table[fit.table.spectrum == "PP"].iloc[0]
    assert quadratic.spectrum == "PP"
    assert quadratic.rdn0 > quadratic.n1
    assert abs(quadratic.amplitude - muse.amplitude) < 1.5 * quadratic.amplitude_error


@pytest.fixture(scope="module")
def low_lmax_directory(fit, tmp_path_factory):
    directory = tmp_path_factory.mktemp("low_lmax")
    run_expecting_success("fit", *fit.arguments, "--lmax", 2500, "--out", directory)
    return directory


def test_compare_passes_fits_of_nested_multipole_ranges(fit, low_lmax_directory, tmp_path):
    assert "PASSED all" in run_expecting_success(
        "compare", fit.directory, low_lmax_directory, "--out", tmp_path
    )
    table = pd.read_csv(tmp_path / "differences.csv")
    covariance = pd.read_csv(tmp_path / "difference_covariance.csv", index_col=0)
    np.testing.assert_allclose(np.diag(covariance), table.difference_error**2)
    # Both fits use the same modes in these bins, so cosmic variance cancels. If the fits were treated as
    # independent, the ratio would be sqrt(2).
    shared_bins = table[(table.spectrum == "TT") & (table.ell_max < 2000)]
    assert len(shared_bins) > 1
    assert (shared_bins.difference_error / shared_bins.first_error).between(0, 0.5, "neither").all()


def test_compare_fits_detects_offset_of_one_error_bar(fit, low_lmax_directory):
    second = Result.load(low_lmax_directory / "result.nc")
    record, offset = second.record, second.std["A_TT"][0]
    shifted_record = record._replace(data_score=record.data_score + offset * record.H[:, 0])
    original = compare_fits(fit.result, second)
    shifted = compare_fits(fit.result, replace(second, record=shifted_record))
    change = shifted.table.difference - original.table.difference
    np.testing.assert_allclose(change, offset * np.eye(len(change))[0], atol=0.01 * offset)
    assert shifted.tests[0].name == "TT"
    assert shifted.tests[0].pte < 1e-3


@pytest.fixture(scope="module")
def export_directory(fit, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    config = directory / "priors.toml"
    config.write_text('calibration = "fixed"\n[parameters]\nlogA = {min = 2, max = 4}\n')
    run_expecting_success("export", fit.directory, "--config", config, "--out", directory)
    return directory


@pytest.fixture(scope="module")
def likelihood(fit):
    return Likelihood(read_bandpowers(fit.directory), calibration="fixed")


def test_likelihood_predicts_fiducial_bandpowers_from_unlensed_spectra(fit, likelihood):
    tt, pp, _ = fiducial_spectra()
    (predicted,) = likelihood.predict_bandpowers({"unlensed_TT": tt, "PP": pp})
    rows = fit.table[fit.table.spectrum != "FG"]
    np.testing.assert_allclose(predicted, rows.cl / rows.amplitude, rtol=1e-3)


def test_sacc_export_has_unlensed_bandpowers_and_their_windows(fit, export_directory):
    rows = fit.table[fit.table.spectrum != "FG"]
    stored = sacc.Sacc.load_fits(str(export_directory / "bandpowers-1.sacc"))
    window_sums = np.array(stored.get_tag("window_sum"), float)
    np.testing.assert_allclose(stored.mean * window_sums, rows.cl_kappa.fillna(rows.cl))
    assert stored.get_tag("unlensed") == list(rows.spectrum == "TT")
    window = stored.get_bandpower_windows(stored.indices(tracers=("convergence", "convergence")))
    kappa_cl = fiducial_spectra().pp[window.values] * (window.values * (window.values + 1.0) / 2) ** 2
    expected = (rows.cl_kappa / rows.amplitude / window_sums).dropna()
    np.testing.assert_allclose(kappa_cl @ window.weight, expected, rtol=1e-3)


def test_cobaya_export_uses_unlensed_tt(export_directory, likelihood):
    log_amplitude = 3.0
    tt, pp, lensed = compute_cmb_spectra(3500, As=1e-10 * np.exp(log_amplitude), lens_potential_accuracy=2)
    expected = likelihood.log_prob({"unlensed_TT": tt, "PP": pp})
    with_lensed_tt = likelihood.log_prob({"unlensed_TT": lensed[:, 0], "PP": pp})
    actual = compute_cobaya_log_likelihood(export_directory, logA=log_amplitude)
    assert abs(actual - expected) < min(1e-3 * abs(expected), abs(with_lensed_tt - expected) / 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.fits"], "no such file"),
        (["map.fits", "--mask", "small.fits"], "has shape (8, 8)"),
        (["map.fits", "--unit", "Jy"], "unknown unit 'Jy'"),
        (["map.fits", "--lmax", 6000], "Nyquist"),
        (["map.fits", "--sims", 1], "number of simulations"),
        (["map.fits", "--config", "typo.toml"], "did you mean 'lmax'"),
        (["map.fits", "--pixel-arcmin", 2], "header gives 2.25"),
        (["map.fits", "--config", "edges.toml"], "TT bin lies wholly outside"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    sky_directory, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(sky_directory / "map.fits", tmp_path)
    fits.writeto("small.fits", np.ones((8, 8)))
    Path("edges.toml").write_text("edges.tt = [200, 3000, 4000]")
    Path("typo.toml").write_text("l_max = 2000")
    invocation = run_command("fit", *arguments, *INSTRUMENT_FLAGS, "--out", "out")
    assert invocation.exit_code == 1
    assert message in invocation.stderr
    assert invocation.stderr.count("\n") == 1
    assert not Path("out").exists()


def test_missing_beam_is_named(sky_directory, tmp_path):
    message = run_expecting_error(
        "fit", sky_directory / "map.fits", "--noise-uk-arcmin", 4, "--out", tmp_path
    )
    assert "--beam-arcmin" in message


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--beam-arcmin", 3], "times the stated noise"), (["--noise-uk-arcmin", 40], "power by multipole")],
)
def test_noise_or_beam_inconsistent_with_map_is_rejected(sky_directory, tmp_path, flags, message):
    config = sky_directory / "fit.toml"
    assert message in run_expecting_error("fit", "--config", config, *flags, "--out", tmp_path)


@pytest.mark.validation
def test_fit_agrees_with_cmblensing_jl_simulation(reference_data, tmp_path):
    flags = "--noise-uk-arcmin 3 --beam-arcmin 0 --lmax 2900 --foregrounds none --pixel-window none"
    run_expecting_success(
        "fit", reference_data / "cmblensing_jl" / "data.fits", *flags.split(), "--out", tmp_path
    )
    table = pd.read_csv(tmp_path / "bandpowers.csv")
    covariance = pd.read_csv(tmp_path / "covariance.csv", index_col=0)
    truth = np.where(table.spectrum == "TT", 0.905, np.interp(table.ell_eff, [350, 2200], [0.88, 0.81]))
    residual = table.amplitude - truth
    assert chi2.sf(residual @ np.linalg.solve(covariance, residual), len(table)) > 1e-3
    assert table.constrained.all()
