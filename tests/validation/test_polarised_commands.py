"""`simulate` and `fit` of polarised maps on the command line: accuracy, resuming and blinding."""

import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from clusters import assert_same_result
from commands import run_command, run_expecting_error, run_expecting_success
from polarised_skies import build_patch_wcs, draw_sphere_patches, observe_sky

from skymuse.inference import Result
from skymuse.inference._muse.checkpoint import Checkpoint
from skymuse.model import fiducial_polarisation, fiducial_spectra

pytestmark = pytest.mark.validation

TRUTH = {"PP": 1.2, "EE": 0.8, "BB": 1.0, "polarisation_angle_deg": 1.5, "tensor_to_scalar_ratio": 0.5}
# Each test has at most 20 estimates, with errors from 30 simulations, so its false-alarm rate is under 1%.
MAX_PULL = 4
INTERRUPTED_SOLVE_COUNT = 20


@pytest.fixture(scope="module")
def fit_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("polarised")
    run_expecting_success(
        *("simulate", "--stokes", "QU", "--rows", 80, "--columns", 96, "--out", directory / "sky"),
        *("--amplitude-pp", TRUTH["PP"], "--amplitude-ee", TRUTH["EE"]),
        *("--polarisation-angle-deg", TRUTH["polarisation_angle_deg"]),
        *("--tensor-to-scalar-ratio", TRUTH["tensor_to_scalar_ratio"]),
    )
    run_expecting_success(
        "fit", "--config", directory / "sky/fit.toml", "--sims", 30, "--out", directory / "fit"
    )
    return directory / "fit"


def test_fit_recovers_amplitudes_and_angle(fit_directory):
    bandpowers = pd.read_csv(fit_directory / "bandpowers.csv")
    parameters = pd.read_csv(fit_directory / "parameters.csv", index_col="name")
    assert {*bandpowers.spectrum, *parameters.index} == TRUTH.keys()
    pulls = [
        *(bandpowers.amplitude - bandpowers.spectrum.map(TRUTH)) / bandpowers.amplitude_error,
        *(parameters.value - parameters.index.map(TRUTH)) / parameters.error,
    ]
    assert np.abs(pulls).max() < MAX_PULL
    angle = parameters.loc["polarisation_angle_deg"]
    assert angle.value > MAX_PULL * angle.error
    (amplitude,) = bandpowers.amplitude[bandpowers.spectrum == "BB"]
    assert parameters.value["tensor_to_scalar_ratio"] == pytest.approx(0.5 * amplitude)


def test_interrupted_blind_fit_resumes_to_the_same_result(fit_directory, tmp_path, monkeypatch):
    arguments = "fit", "--config", fit_directory / "settings.toml", "--blind", "--out", tmp_path
    solve_counts = []

    def interrupt_once(checkpoint):
        solve_counts.append(len(checkpoint.rows))
        if solve_counts[-1] >= INTERRUPTED_SOLVE_COUNT > max(solve_counts[:-1], default=0):
            checkpoint.save()
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save_if_due", interrupt_once)
    assert run_command(*arguments).exit_code != 0
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.sealed"]
    first_resumed_index = len(solve_counts)
    assert "was made with another" in run_expecting_error(*arguments, "--noise-pol-uk-arcmin", 5.7)

    assert "sealed" in run_expecting_success(*arguments)
    assert solve_counts[first_resumed_index] >= INTERRUPTED_SOLVE_COUNT
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"bandpowers.csv", "checkpoint.sealed", "results.sealed", "settings.toml"}
    assert pd.read_csv(tmp_path / "bandpowers.csv").amplitude.isna().all()

    run_expecting_success("unblind", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in fit_directory.iterdir()}
    assert_same_result(*(Result.load(directory / "result.nc") for directory in (tmp_path, fit_directory)))


def test_survey_files_of_a_spherical_sky_are_fitted(tmp_path):
    """Separate files in kelvin, with IAU signs relative to north, and noise from splits of uneven depth."""
    shape, pixel_arcmin, centre_deg = (96, 96), 2.25, (30, -57)
    tables = (*fiducial_spectra(), *fiducial_polarisation()[:2])
    spectra = dict(zip(("TT", "PP", "FG", "EE", "TE"), tables, strict=True))
    random = np.random.default_rng(0)
    (fine,) = draw_sphere_patches(random, shape, pixel_arcmin, [centre_deg], spectra)
    levels = np.broadcast_to(np.linspace(4, 7, shape[1]), shape)[None]
    splits = np.array([observe_sky(random, fine, pixel_arcmin, 1.3, levels, angle_deg=1) for _ in range(2)])
    header = build_patch_wcs(shape, pixel_arcmin, centre_deg).to_header()
    header.update(BUNIT="K_CMB", POLCCONV="IAU")
    for name, maps in {"map": splits.mean(axis=0), "split1": splits[0], "split2": splits[1]}.items():
        for letter, pixels, sign in zip("IQU", maps, (1, 1, -1), strict=True):
            fits.writeto(tmp_path / f"{name}_{letter}.fits", 1e-6 * sign * pixels, header)
    ell = np.arange(3001)
    np.savetxt(tmp_path / "modes.txt", np.c_[ell, 0.005 * (ell / 3000) ** 2], header="ell mode")
    arguments = [
        *("fit", tmp_path / "map_{stokes}.fits", "--splits", tmp_path / "split*_{stokes}.fits"),
        *("--stokes", "TQU", "--beam-arcmin", 1.3, "--beam-modes", tmp_path / "modes.txt"),
        *("--gain-std", 0.004, "--sims", 30, "--out", tmp_path / "fit"),
    ]
    assert "give stokes_frame" in run_expecting_error(*arguments)
    run_expecting_success(*arguments, "--stokes-frame", "north")

    bandpowers = pd.read_csv(tmp_path / "fit/bandpowers.csv")
    assert set(bandpowers.spectrum) == spectra.keys()
    assert np.abs((bandpowers.amplitude - 1) / bandpowers.amplitude_error).max() < MAX_PULL
    parameters = pd.read_csv(tmp_path / "fit/parameters.csv", index_col="name")
    angle = parameters.loc["polarisation_angle_deg"]
    assert abs(angle.value - 1) < MAX_PULL * angle.error < 1
    assert parameters.prior_std["gain"] == pytest.approx(0.004, rel=1e-3)
