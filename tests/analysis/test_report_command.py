"""`skymuse report` on the results that release 0.1.0 stored, and the statistics of its amplitudes."""

import shutil

import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from commands import run_expecting_error, run_expecting_success
from report_pages import STORED_DIRECTORY, copy_release, read_highlights, read_page, relocate_paths
from scipy import stats

from skymuse.analysis._checks.verdict import Verdict
from skymuse.analysis._reports import page
from skymuse.analysis._reports.amplitudes import TheoryComparison
from skymuse.analysis._reports.sections import format_measurement
from skymuse.inference import Bandpowers
from skymuse.inference._likelihood.windows import Windows
from skymuse.inference._statistics.significance import NullTest

MARKUP = "<img src=x onerror=alert(1)>$^$"


@pytest.fixture(autouse=True)
def skip_rendering(monkeypatch):
    """Figures are built but not drawn, which takes most of the time. `test_fit_command` draws them."""
    monkeypatch.setattr(page, "render_png", lambda *_: b"")
    monkeypatch.setattr(page, "render_pdf", lambda _: b"")


@pytest.fixture
def release(tmp_path):
    return copy_release(tmp_path)


@pytest.fixture
def fit_directory(release):
    run_expecting_success("unblind", release / "blind")
    relocate_paths(release)
    return release / "blind"


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (1.2345, 0.0567, "1.234 ± 0.057"),
        (1.0, 0.0998, "1.00 ± 0.10"),
        (-0.001, 0.31, "0.00 ± 0.31"),
        (2711.4, 232.2, "2711 ± 232"),
        (6.91e-8, 2.24e-8, "(6.9 ± 2.2)e-8"),
        (1.0, 2e-7, "1.00000000 ± 0.00000020"),
        (3.0, np.inf, "3 ± inf"),
    ],
)
def test_measurement_is_rounded_to_its_error(value, error, expected):
    assert format_measurement(value, error) == expected


def test_amplitude_is_unbiased_although_errors_grow_with_estimates():
    random = np.random.default_rng(0)
    true_amplitude, noise, mode_count, bin_count, trial_count = 1.3, 0.5, 30, 12, 400
    ell, ones = np.arange(bin_count), np.ones(bin_count)
    fits_by_trial, weighted_means = [], []
    for _ in range(trial_count):
        totals = (true_amplitude + noise) * random.chisquare(mode_count, bin_count) / mode_count
        variances = 2 * totals**2 / mode_count
        bandpowers = Bandpowers(
            np.full(bin_count, "PP"),
            ell,
            ell,
            ell,
            totals - noise,
            np.diag(variances),
            Windows({}, {}),
            noise * ones,
        )
        fits_by_trial.append(TheoryComparison(bandpowers, ones, ones).fit_amplitude("PP"))
        weighted_means.append(np.average(totals - noise, weights=1 / variances))
    amplitudes, errors = np.transpose(fits_by_trial)
    expected_error = (true_amplitude + noise) * np.sqrt(2 / (mode_count * bin_count))
    standard_error = expected_error / np.sqrt(trial_count)
    assert abs(amplitudes.mean() - true_amplitude) < 3.5 * standard_error
    assert abs(errors.mean() - expected_error) < 3.5 * standard_error * expected_error / (
        true_amplitude + noise
    )
    assert np.mean(weighted_means) < true_amplitude - expected_error


def test_stored_fit_states_lensing_amplitude_first(fit_directory):
    run_expecting_success("report", fit_directory)
    lensing = pd.read_csv(fit_directory / "bandpowers.csv").set_index("spectrum").loc["PP"]
    (name, (amplitude, error)), *_ = read_highlights(fit_directory).items()
    assert name == "A_PP" and amplitude == pytest.approx(lensing.amplitude, abs=0.05 * error)
    # The table's error omits the Monte Carlo error, and holds at the expansion point instead of the estimate.
    assert error == pytest.approx(lensing.amplitude_error, rel=0.1)
    html = read_page(fit_directory)
    assert "No null tests" in html and "computed by skymuse 0.1.0" in html and "report-data.pdf" in html
    assert "--overwrite" in run_expecting_error("report", fit_directory)


def test_failed_null_test_is_a_warning_and_text_is_escaped(release, fit_directory):
    (release / "sky/map.fits").rename(release / f"sky/{MARKUP}.fits")
    settings_path = fit_directory / "settings.toml"
    settings_path.write_text(settings_path.read_text().replace("map.fits", f"{MARKUP}.fits"))
    pulls = np.array([1.0, -6.0])
    verdict = Verdict(
        [NullTest("curl", 37.0, 2, stats.chi2.sf(37, 2), pulls, ["1", "<b>"])], {"mocks": MARKUP}
    )
    verdict.to_table().to_csv(fit_directory / "checks.csv", index=False)
    verdict.write_residuals(fit_directory / "check_residuals.csv")
    run_expecting_success("report", fit_directory / "result.nc")
    html = read_page(fit_directory)
    assert html.index("Null tests failed: curl") < html.index("<h2>")
    assert "worst at &lt;b&gt;, by -6.0 sigma" in html
    assert "<h1>Lensing fit of &lt;img src=x" in html and "<img src=x" not in html


def test_changed_map_is_not_shown_and_its_old_figure_is_deleted(release, fit_directory):
    (fit_directory / "report-data.pdf").touch()
    with fits.open(release / "sky/map.fits", "update") as hdus:
        hdus[0].data *= 1.01
    run_expecting_success("report", fit_directory, "--overwrite")
    assert "the map has changed since the fit" in read_page(fit_directory)
    assert not (fit_directory / "report-data.pdf").exists()


def test_fit_without_its_inputs_has_a_report(tmp_path):
    shutil.copytree(STORED_DIRECTORY / "fit-1", tmp_path, dirs_exist_ok=True)
    run_expecting_success("report", tmp_path)
    assert list(read_highlights(tmp_path)) == ["A_PP", "A_TT"]
    assert "settings.toml is missing" in read_page(tmp_path)


def test_stored_cosmology_states_its_parameter(release):
    run_expecting_success("report", release / "cosmology")
    assert read_highlights(release / "cosmology") == {"logA": (3.035, 0.058)}
    assert "logA: uniform from 2 to 4" in read_page(release / "cosmology")


def test_invalid_directories_are_rejected_without_writing(release):
    names = set(release.rglob("*"))
    assert "unblind" in run_expecting_error("report", release / "blind")
    assert "unblind" in run_expecting_error("report", release / "blind/results.sealed")
    assert "holds no result" in run_expecting_error("report", release / "sky")
    assert "no such directory" in run_expecting_error("report", release / "absent")
    assert set(release.rglob("*")) == names


def test_table_of_another_fit_is_rejected(fit_directory):
    table = pd.read_csv(fit_directory / "bandpowers.csv")
    table.assign(amplitude=table.amplitude + 0.1).to_csv(fit_directory / "bandpowers.csv", index=False)
    assert "does not hold the amplitudes" in run_expecting_error("report", fit_directory)
