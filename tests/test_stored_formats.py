"""Files that released versions wrote must open without loss. Their absolute paths start with /example."""

import shutil

import arviz
import numpy as np
import pandas as pd
import pytest
import sacc
from commands import run_expecting_success
from report_pages import STORED_DIRECTORY, copy_release
from theories import compute_cmb_spectra, compute_cobaya_log_likelihood

from skymuse.analysis._io.responses import read_response, tabulate_response
from skymuse.analysis._settings.cosmology import CosmologySettings
from skymuse.analysis._settings.fit import FitSettings, SimulateSettings
from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.analysis._settings.sphere import SphereSettings
from skymuse.analysis.cosmology.inputs import read_bandpowers
from skymuse.analysis.sphere import _run as sphere_command
from skymuse.analysis.study._runner import AnalysisRunner
from skymuse.analysis.study._work import create_work_store, resume_work
from skymuse.analysis.study.settings import StudySettings
from skymuse.inference import CheckpointError, Flow, Likelihood, Result, SpherePosterior


@pytest.fixture
def release(tmp_path):
    return copy_release(tmp_path)


@pytest.mark.parametrize(
    "directory", sorted(STORED_DIRECTORY.glob("fit-*")), ids=lambda directory: directory.name
)
def test_fit_result_opens(directory):
    result = Result.load(directory / "result.nc")
    table = pd.read_csv(directory / "bandpowers.csv")
    np.testing.assert_allclose(result.values, table.amplitude)
    np.testing.assert_allclose(np.diag(result.covariance), table.amplitude_error**2)
    assert result.latents.keys() == {"T", "phi", "g"}
    assert result.record.simulated_scores.shape == (20, len(table))
    np.testing.assert_allclose(read_bandpowers(directory).estimate, table.cl[table.spectrum != "FG"])
    assert arviz.from_netcdf(directory / "result.nc").posterior["A_PP"].mean() == pytest.approx(
        result.estimate["A_PP"].mean()
    )


@pytest.mark.parametrize(
    "directory", sorted(STORED_DIRECTORY.glob("sphere-*")), ids=lambda directory: directory.name
)
def test_sphere_result_opens(directory):
    posterior = SpherePosterior.load(directory / "result.nc")
    expected = pd.read_csv(directory / "spectra.csv")
    pd.testing.assert_frame_equal(posterior.summary()[expected.columns], expected, rtol=1e-3)
    assert posterior.converged and posterior.mean["T"].shape == posterior.std["T"].shape == (192,)
    np.testing.assert_array_equal(
        arviz.from_netcdf(directory / "result.nc").posterior["TT"], posterior.spectra["TT"]
    )


@pytest.mark.parametrize(
    ("settings_class", "name", "expected"),
    [
        (
            FitSettings,
            "fit/settings.toml",
            {
                "sims": 20,
                "lmax": 3000,
                "foreground_shape": "fixed",
                "weight_by_depth": False,
                "hardening": "none",
            },
        ),
        (FitSettings, "sky/fit.toml", {"sims": 100, "noise_uk_arcmin": 4}),
        (SimulateSettings, "sky/simulation.toml", {"rows": 64, "holes": 0.04}),
        (SphereSettings, "sphere/settings.toml", {"bins": 1, "q": 0, "lmax": 6}),
        (IlcSettings, "ilc/ilc_settings.toml", {"beam_arcmin": [240, 240]}),
        (StudySettings, "study/study_settings.toml", {"skies": 4, "lmax": [3000]}),
        (CosmologySettings, "cosmology/cosmology.toml", {"calibration": "fixed"}),
    ],
)
def test_resolved_settings_open(release, settings_class, name, expected):
    settings = settings_class.from_config(release / name)
    assert {key: getattr(settings, key) for key in expected} == expected


def test_handwritten_settings_use_new_default(tmp_path):
    (config := tmp_path / "fit.toml").write_text('map = "map.fits"\nfill_gaps = true')
    settings = FitSettings.from_config(config)
    assert (settings.foreground_shape, settings.hardening) == ("fitted", "auto")


def test_muse_checkpoint_resumes(release):
    expected = pd.read_csv(release / "fit/bandpowers.csv")
    for name in ("bandpowers.csv", "settings.toml"):
        (release / "fit" / name).unlink()
    with np.load(release / "fit/checkpoint.npz") as stored:
        stored_scores = stored["outcomes"][:20]
    options = ["--noise-uk-arcmin", "4", "--beam-arcmin", "1.3", "--sims", "20"]
    run_expecting_success(
        "fit",
        release / "sky/map.fits",
        "--mask",
        release / "sky/mask.fits",
        *options,
        "--out",
        release / "fit",
    )
    actual = pd.read_csv(release / "fit/bandpowers.csv")
    assert FitSettings.from_config(release / "fit/settings.toml").foreground_shape == "fixed"
    np.testing.assert_array_equal(
        Result.load(release / "fit/result.nc").record.simulated_scores, stored_scores
    )
    # J is estimated again from those scores, and an error bar from 20 of them has a noise of 16%.
    np.testing.assert_allclose(actual.amplitude_error, expected.amplitude_error, rtol=0.16)
    assert np.all(abs(actual.amplitude - expected.amplitude) < 0.1 * expected.amplitude_error)


def test_almanac_checkpoint_resumes(release, monkeypatch):
    expected = pd.read_csv(release / "sphere/spectra.csv")
    draws_path = release / "sphere/checkpoint/draws.bin"
    monkeypatch.setattr(sphere_command, "_PLOTS", {})
    stored_draws = draws_path.read_bytes()
    run_expecting_success(
        "sphere", "--config", release / "sphere/settings.toml", "--out", release / "sphere", "--overwrite"
    )
    assert draws_path.read_bytes() == stored_draws and not (release / "sphere/replaced-checkpoint").exists()
    pd.testing.assert_frame_equal(pd.read_csv(release / "sphere/spectra.csv")[expected.columns], expected)


def test_sealed_result_and_checkpoint_open(release):
    run_expecting_success("unblind", release / "blind")
    expected = pd.read_csv(release / "fit/bandpowers.csv")
    pd.testing.assert_frame_equal(pd.read_csv(release / "blind/bandpowers.csv"), expected)
    np.testing.assert_allclose(Result.load(release / "blind/result.nc").values, expected.amplitude)
    with (
        np.load(release / "blind/checkpoint.npz") as unsealed,
        np.load(release / "fit/checkpoint.npz") as reference,
    ):
        np.testing.assert_array_equal(unsealed["outcomes"], reference["outcomes"])


def test_flow_opens(release):
    log_density = Flow.load(release / "flow.npz").log_prob(np.array([[0.5, 0.4, 0.3], [1.0, 0.2, 0.5]]))
    np.testing.assert_allclose(log_density, [1.4116464, -0.5328448], atol=1e-4)


def test_response_table_opens(release):
    response = read_response(release / "ilc/ilc.fits")
    expected = pd.read_csv(release / "ilc/ilc.csv")
    assert response.frequencies_ghz == (95, 150)
    for name, column in tabulate_response(response).items():
        np.testing.assert_allclose(column, expected[name], rtol=1e-5)


def test_study_work_is_reused(release, monkeypatch):
    expected = pd.read_csv(release / "study/bias.csv")
    monkeypatch.setattr(
        AnalysisRunner, "fit_skies", lambda _: pytest.fail("the stored analysis was repeated")
    )
    run_expecting_success("study", release / "study/study_settings.toml", "--out", release / "study")
    pd.testing.assert_frame_equal(pd.read_csv(release / "study/bias.csv"), expected)


def test_study_work_with_other_settings_is_kept_as_backup(release):
    store = create_work_store(release / "study/study_work", {"seed": 1})
    stored_names = {path.name for path in store.path.iterdir()}
    with pytest.raises(CheckpointError, match="another seed"):
        resume_work(store, overwrite=False)
    assert not resume_work(store, overwrite=True)
    assert {path.name for path in (release / "study/replaced_study_work").iterdir()} == stored_names
    store.save_state({}, {})
    assert resume_work(store, overwrite=False)


def test_cosmology_result_opens(release):
    draws = arviz.from_netcdf(release / "cosmology/cosmology.nc").posterior["logA"]
    assert draws.mean() == pytest.approx(pd.read_csv(release / "cosmology/parameters.csv")["mean"][0])


def test_cobaya_export_runs(release):
    run_expecting_success("unblind", release / "blind")
    shutil.copy(release / "blind/result.nc", release / "fit")
    bandpowers = read_bandpowers(release / "fit")
    tt, pp, _ = compute_cmb_spectra(3500, As=1e-10 * np.exp(3.5), lens_potential_accuracy=2)
    expected = Likelihood(bandpowers, calibration="fixed").log_prob({"unlensed_TT": tt, "PP": pp})
    assert compute_cobaya_log_likelihood(release / "export", logA=3.5) == pytest.approx(
        float(expected), rel=1e-3
    )
    stored = sacc.Sacc.load_fits(str(release / "export/bandpowers-1.sacc"))
    np.testing.assert_allclose(stored.mean[:3], bandpowers.estimate[:3])
