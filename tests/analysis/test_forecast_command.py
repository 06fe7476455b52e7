"""The command `forecast`, and the checks of `cross-correlate` that need no fit."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import run_expecting_error, run_expecting_success
from theories import compute_cmb_spectra

SURVEY = ["--area-deg2", 4000, "--noise-uk-arcmin", 40, "--beam-arcmin", 2]


def test_signal_dominated_errors_are_cosmic_variance(tmp_path):
    config = tmp_path / "survey.toml"
    config.write_text("[edges]\ntt = [200, 400, 600, 800]\npp = [10, 800]")
    options = ["--lmax", 800, "--foregrounds", "none", "--config", config]
    run_expecting_success("forecast", *SURVEY, *options, "--out", tmp_path)
    rows = pd.read_csv(tmp_path / "forecast_bandpowers.csv").query("spectrum == 'TT'")
    mode_counts = (rows.ell_max**2 - rows.ell_min**2) * 4000 / 41253
    np.testing.assert_allclose(rows.amplitude_error, np.sqrt(2 / mode_counts), rtol=0.15)
    assert "already holds" in run_expecting_error("forecast", *SURVEY, "--out", tmp_path)


def test_lensing_b_modes_match_camb_at_low_lmax(tmp_path):
    """Modes above Nyquist, and higher orders of lensing, each change them by under 5%."""
    config = tmp_path / "survey.toml"
    config.write_text("[edges]\nee = [200, 500]\npp = [10, 500]")
    run_expecting_success(
        "forecast", *SURVEY, "--stokes", "QU", "--lmax", 500, "--config", config, "--out", tmp_path
    )
    table = pd.read_csv(tmp_path / "forecast_delensing.csv").query("ell >= 50")
    expected = compute_cmb_spectra(2000, lens_potential_accuracy=1)[2][:, 2]
    np.testing.assert_allclose(table.cl_bb, expected[table.ell], rtol=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (SURVEY[2:], "give --area-deg2"),
        (["--area-deg2", 50000, *SURVEY[2:]], "area_deg2 must be from"),
        ([*SURVEY, "--pixel-arcmin", 5], "Nyquist"),
        ([*SURVEY, "--noise-pol-uk-arcmin", 5], "no effect"),
    ],
)
def test_invalid_surveys_are_rejected(arguments, message):
    assert message in run_expecting_error("forecast", *arguments)


def test_blind_fit_is_not_cross_correlated(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "release-0.1.0"
    message = run_expecting_error(
        "cross-correlate", stored / "blind", stored / "sky" / "map.fits", "--out", tmp_path / "cross"
    )
    assert "is blind" in message and not (tmp_path / "cross").exists()
