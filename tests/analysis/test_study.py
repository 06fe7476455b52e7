"""Tests of `skymuse study`."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from commands import run_expecting_error, run_expecting_success

from skymuse.analysis.study import _runner
from skymuse.analysis.study._analyses import Analysis, list_analyses
from skymuse.analysis.study._cases import build_cases
from skymuse.analysis.study._tables import build_bias_table
from skymuse.analysis.study.settings import StudySettings
from skymuse.analysis.study.skies import FlatSkies
from skymuse.model import Foregrounds

# Sources of up to 60 mJy are left unmasked, which gives a bias that a few small skies detect.
BRIGHT_SOURCE_SETTINGS = """
side = 96
skies = 90
sims = 30
lmax = 3500
cures = "none"
survey_deg2 = 100
[ilc]
flux_cut_mjy = 60
"""


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('cmb = "c"\n[ilc]\nmaps = ["a"]', "would be reported as foreground bias"),
        ('convergence = "k"\n[ilc]\nmaps = ["a"]', "set cmb"),
        ('cmb = "c"\nconvergence = "k"\n[ilc]\nmaps = ["a"]', "holds_noise = false"),
        ("tsz_amplitude = 2", "did you mean 'stand_in.tsz_amplitude'"),
        ("[ilc]\nlmax = 3000", "must come before the [ilc] table"),
        ("lmax = 4500", "too near the end of ilc.bandpass"),
        ("[patches]\npixel_arcmin = 3", "above the pixels' Nyquist multipole 3600"),
    ],
)
def test_error_names_invalid_setting(tmp_path, toml, message):
    (tmp_path / "study.toml").write_text(toml)
    assert message in run_expecting_error("study", tmp_path / "study.toml", "--out", tmp_path / "out")


class ResumedStudy(NamedTuple):
    interruption_error: str
    changed_seed_error: str
    batch_starts: list[int]
    biases: pd.DataFrame
    report: str


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A study that fails in its second batch of skies, is rerun with another seed, and is then resumed."""
    directory = tmp_path_factory.mktemp("study")
    (directory / "study.toml").write_text(BRIGHT_SOURCE_SETTINGS)
    output_directory = directory / "out"
    command = ["study", directory / "study.toml", "--out", output_directory]
    batch_starts = []
    compute_sky_scores = _runner._compute_sky_scores

    def fail_in_second_batch(expansion, group, sky_indices, variants):
        batch_starts.append(sky_indices.start)
        if batch_starts == [0, 30]:
            raise OSError("interrupted")
        return compute_sky_scores(expansion, group, sky_indices, variants)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(_runner, "_SKIES_PER_BATCH", 30)
        monkeypatch.setattr(_runner, "_compute_sky_scores", fail_in_second_batch)
        interruption_error = run_expecting_error(*command)
        changed_seed_error = run_expecting_error(*command, "--seed", 1)
        run_expecting_success(*command)
    biases = pd.read_csv(output_directory / "bias.csv").set_index("foregrounds")
    report = (output_directory / "report.html").read_text()
    return ResumedStudy(interruption_error, changed_seed_error, batch_starts, biases, report)


def test_interrupted_study_resumes_at_failed_batch(study):
    assert "interrupted" in study.interruption_error
    assert study.batch_starts == [0, 30, 30, 60]


def test_work_from_another_seed_is_not_resumed(study):
    assert "another seed" in study.changed_seed_error


def test_gaussian_foregrounds_give_no_bias(study):
    gaussian = study.biases.loc["Gaussian"]
    assert abs(gaussian.bias) < 3 * gaussian.bias_error


def test_bright_sources_bias_lensing(study):
    unmitigated = study.biases.loc["non-Gaussian"]
    assert unmitigated.case == "I"
    assert unmitigated.paired_bias > 3 * unmitigated.paired_bias_error


def test_report_is_self_contained_and_states_its_skies(study):
    for text in ("It is not Agora", "Table 3"):
        assert text in study.report
    assert set(re.findall(r'(?:src|href)="(\w+)', study.report)) == {"data"}


def prepare_mitigated_skies(mitigation):
    settings = StudySettings()
    return FlatSkies(settings)(Analysis(mitigation, 3500).build_ilc_settings(settings))


def test_deep_mask_removes_more_pixels_and_more_foreground_power():
    baseline = prepare_mitigated_skies("none")
    mitigated = prepare_mitigated_skies("deep-mask")
    assert mitigated.groups[0].keep.mean() < baseline.groups[0].keep.mean()
    assert mitigated.response.foreground[3000] < baseline.response.foreground[3000]


def test_tsz_nulling_has_zero_response_to_tsz_and_unit_response_to_cmb():
    response = prepare_mitigated_skies("null-tsz").response
    # The non-relativistic tSZ spectrum, with x = h nu / k T_CMB.
    x = np.array(response.frequencies_ghz) / 56.79
    tsz_spectrum = x / np.tanh(x / 2) - 4
    weights = response.weights[:, 200:3500]
    np.testing.assert_allclose(tsz_spectrum @ weights, 0, atol=0.01)
    np.testing.assert_allclose(weights.sum(axis=0), 1, rtol=1e-6)


def test_separate_bands_have_the_spectra_of_their_foregrounds_and_noise():
    settings = StudySettings(side=128, ilc={"flux_cut_mjy": 1})
    skies = FlatSkies(settings).observe_bands(settings.ilc)
    grid, instruments = skies.grid, skies.band_options["instrument"]
    maps = np.array([skies.groups[0].maps(index) for index in range(4)])
    window = np.outer(*2 * [np.hanning(128)])
    modes = np.fft.rfft2(maps * window, norm="ortho") / np.sqrt(np.mean(window**2))
    ring = (grid.ell > 2800) & (grid.ell < 3200)
    beams = np.array([each.beam_table[3000] for each in instruments])
    pixel_window = np.sinc(grid.ly * grid.pixel[0] / (2 * np.pi)) * np.sinc(
        grid.lx * grid.pixel[1] / (2 * np.pi)
    )
    # The difference of the 220 and 95 GHz maps has no CMB.
    weights = np.array([-1, 0, 1])
    difference = np.einsum("b,svbm->vsm", weights / beams, modes[..., ring])
    foreground = weights @ Foregrounds(flux_cut_mjy=1).compute_spectra()[..., 3000] @ weights
    noise = np.sum([each.noise_cl[3000] for each in instruments] * (weights / beams) ** 2)
    expected = foreground * np.mean(pixel_window[ring] ** 2) + noise
    # The windowed rings hold about 1000 independent modes, and aliasing adds about 5%.
    np.testing.assert_allclose(
        np.mean(np.abs(difference) ** 2, axis=(1, 2)) * grid.pixel_area, expected, rtol=0.2
    )


def test_only_hardened_analysis_is_hardened():
    analyses = list_analyses(StudySettings())
    assert [each for each in analyses if each.hardening != "none"] == [Analysis("hardened", 3500)]


def test_case_iv_is_paired_with_gaussian_skies_of_unmitigated_analysis():
    rng = np.random.default_rng(0)
    gaussian = 1 + 0.1 * rng.normal(size=(8, 2))
    simulated = 0.1 * rng.normal(size=(30, 2))
    record = {column: np.ones(2) for column in ("ell_min", "ell_max", "ell_eff", "true_cl")}
    record |= {"spectrum": np.array(["TT", "PP"]), "area": 1500, "groups": 1, "shrinkage": 0}
    unmitigated_record = record | {
        "estimates": np.stack([gaussian, gaussian + 0.2], axis=1),
        "simulated": simulated,
        "covariance": 0.1**2 * np.eye(2),
    }
    # Its last two parameters are the foreground strengths.
    mitigated_record = record | {
        "estimates": np.pad(gaussian + 0.05, [(0, 0), (0, 2)])[:, None],
        "simulated": np.pad(simulated, [(0, 0), (0, 2)]),
        "covariance": 0.25**2 * np.eye(4),
    }
    records = {Analysis("none", 3500): unmitigated_record, Analysis("simulated", 3500): mitigated_record}
    table = build_bias_table(build_cases(StudySettings(), records)).set_index("case")
    np.testing.assert_allclose(table.paired_bias[["I", "IV"]], [0.2 / 0.1, 0.05 / 0.25])
    np.testing.assert_allclose(table.paired_bias_error[["I", "IV"]], 0, atol=1e-10)
