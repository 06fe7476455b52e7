"""From an independently simulated polarised map to cosmological parameters, by the commands."""

import camb
import jax
import numpy as np
import pandas as pd
import pytest
import sacc
from commands import run_expecting_error, run_expecting_success
from polarised_skies import draw_flat_patch, observe_sky
from theories import build_camb_parameters, compute_cobaya_log_likelihood

from skymuse.analysis.cosmology.inputs import read_bandpowers
from skymuse.inference import Likelihood
from skymuse.model import Theory, fiducial_spectra

pytestmark = pytest.mark.validation
LOG_AMPLITUDE, GAIN_STD = 3.25, 0.02
PRIORS = "min_ess = 300\n[parameters]\nlogA = {min = 2.5, max = 4}\nr = {min = 0, max = 1}\n"


def compute_unlensed_spectra(lmax, r=0.0):
    """Return the true spectra by name, from a direct call of CAMB."""
    parameters = build_camb_parameters(
        lmax=lmax + 500, As=1e-10 * np.exp(LOG_AMPLITUDE), lens_potential_accuracy=4, r=r, WantTensors=r > 0
    )
    parameters.max_l_tensor, parameters.max_eta_k_tensor = 2000, 8000
    tables = camb.get_results(parameters).get_cmb_power_spectra(lmax=lmax, CMB_unit="muK", raw_cl=True)
    spectra = dict(zip(("TT", "EE", "BB", "TE"), tables["unlensed_total"].T, strict=True))
    return spectra | {"PP": tables["lens_potential"][:, 0]}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory that holds the priors, and the fit of a sky that has no tensor modes."""
    directory, random = tmp_path_factory.mktemp("polarised"), np.random.default_rng(0)
    sky = draw_flat_patch(
        random, (96, 96), 4.0, compute_unlensed_spectra(4000) | {"FG": fiducial_spectra().fg}
    )
    np.save(directory / "map.npy", observe_sky(random, sky, 4.0, 4.0, 3.0))
    flags = (
        "--stokes TQU --convention healpix --unit uK --pixel-arcmin 4 --beam-arcmin 4 --noise-uk-arcmin 3 "
        f"--lmax 1800 --sims 60 --gain-std {GAIN_STD} --tensor-to-scalar-ratio 0.3"
    )
    print(run_expecting_success("fit", directory / "map.npy", *flags.split(), "--out", directory / "fit"))
    (directory / "run.toml").write_text(PRIORS)
    return directory


def test_cosmology_recovers_amplitude_and_counts_gain_once(directory):
    arguments = [
        "cosmology",
        directory / "fit",
        "--config",
        directory / "run.toml",
        "--out",
        directory / "out",
    ]
    assert "twice" in run_expecting_error(*arguments, "--calibration", 2 * GAIN_STD)
    print(run_expecting_success(*arguments))
    summary = pd.read_csv(directory / "out/parameters.csv", index_col=0)
    assert set(summary.index) == {"logA", "r"}
    assert abs(summary["mean"].logA - LOG_AMPLITUDE) < 3 * summary.sd.logA
    # The gain dominates, and only lensing measures the amplitude without it.
    assert summary.sd.logA == pytest.approx(2 * GAIN_STD, rel=0.25)
    assert summary.best_fit.r < 3 * summary.sd.r


def test_theory_and_export_match_camb(directory):
    export_directory = directory / "export"
    run_expecting_success(
        "export", directory / "fit", "--config", directory / "run.toml", "--out", export_directory
    )
    likelihood = Likelihood(read_bandpowers(directory / "fit", ["TT", "EE", "TE", "BB", "PP"]))
    point = {"logA": LOG_AMPLITUDE, "r": 0.1}
    spectra = Theory(likelihood.pairs, likelihood.lmax)(point)
    expected = compute_unlensed_spectra(likelihood.lmax, point["r"])
    for name in ("TT", "EE", "BB"):
        np.testing.assert_allclose(spectra[f"unlensed_{name}"][2:1500], expected[name][2:1500], rtol=0.01)
    assert np.all(
        np.abs(spectra["unlensed_TE"] - expected["TE"]) <= 0.01 * np.sqrt(expected["TT"] * expected["EE"])
    )
    with jax.enable_x64(True):
        log_likelihood = float(likelihood.log_prob(spectra))
    assert compute_cobaya_log_likelihood(export_directory, **point) == pytest.approx(log_likelihood, abs=0.1)
    data = sacc.Sacc.load_fits(str(export_directory / "bandpowers-1.sacc"))
    assert len(data.get_data_types()) == len(likelihood.pairs)
    assert "gain" in data.metadata["calibration"]
