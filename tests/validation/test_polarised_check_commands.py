"""`check`, `compare` and `report` on polarised fits of one independent sky."""

import numpy as np
import pandas as pd
import pytest
from commands import run_expecting_error, run_expecting_success
from polarised_checks import BEAM_ARCMIN, PIXEL_ARCMIN, build_spectra
from polarised_skies import draw_flat_patch, observe_sky
from report_pages import apply_windows, read_highlights, read_page

from skymuse.model import fiducial_polarisation, fiducial_spectra

pytestmark = pytest.mark.validation

SHAPE = (72, 72)
NOISE_UK_ARCMIN = 3.0
ANGLE_DEG = 1.0
MOCK_AMPLITUDE = 1.1
SETTINGS = f"""
unit = "uK"
pixel_arcmin = {PIXEL_ARCMIN}
noise_uk_arcmin = {NOISE_UK_ARCMIN}
beam_arcmin = {BEAM_ARCMIN}
sims = 40
[edges]
tt = [200, 1300, 3000]
pp = [20, 3000]
fg = [200, 3000]
"""


def observe_map(random, sky, noise_uk_arcmin=NOISE_UK_ARCMIN, angle_deg=ANGLE_DEG):
    return observe_sky(random, sky, PIXEL_ARCMIN, BEAM_ARCMIN, noise_uk_arcmin, angle_deg)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with a map, its splits, a second band, and mocks with their spectra."""
    directory, random = tmp_path_factory.mktemp("polarised"), np.random.default_rng(0)
    sky = draw_flat_patch(random, SHAPE, PIXEL_ARCMIN, build_spectra())
    splits = [observe_map(random, sky, NOISE_UK_ARCMIN * 2**0.5) for _ in range(2)]
    maps = {"map": np.mean(splits, axis=0), "band": observe_map(random, sky)}
    maps |= {f"split-{index}": split for index, split in enumerate(splits)}
    # A rescaled TE is no combination of its bins, so it would change all the expected amplitudes.
    spectra = build_spectra(MOCK_AMPLITUDE) | {"TE": build_spectra()["TE"]}
    for index in range(12):
        mock_sky = draw_flat_patch(random, SHAPE, PIXEL_ARCMIN, spectra)
        maps[f"mock-{index}"] = observe_map(random, mock_sky, angle_deg=0)
    for name, pixels in maps.items():
        np.save(directory / f"{name}.npy", pixels)
    ell = np.arange(2, 8000)
    columns = {f"Cl_{name}": spectra[name][ell] for name in ("TT", "EE", "TE", "PP")}
    pd.DataFrame({"ell": ell, **columns}).to_csv(directory / "spectra.csv", index=False)
    (directory / "settings.toml").write_text(SETTINGS)
    return directory


def run_fit(directory, stokes, name="map"):
    """Return the output directory of a fit, which is run only once."""
    output_directory = directory / f"{name}-{stokes}"
    if not output_directory.exists():
        flags = ["--plane", 0] if stokes == "T" else ["--convention", "healpix"]
        flags += ["--config", directory / "settings.toml", "--stokes", stokes, "--out", output_directory]
        run_expecting_success("fit", directory / f"{name}.npy", *flags)
    return output_directory


def run_comparison(first, second, output_directory):
    output = run_expecting_success("compare", first, second, "--out", output_directory)
    print(output)
    return pd.read_csv(output_directory / "differences.csv")


def test_check_passes_valid_fit_with_splits_and_mocks(directory):
    fit = run_fit(directory, "TQU")
    flags = ["--splits", directory / "split-*.npy", "--mocks", directory / "mock-*.npy"]
    print(run_expecting_success("check", fit, *flags, "--mock-spectra", directory / "spectra.csv"))
    verdicts = pd.read_csv(fit / "checks.csv", index_col=0).verdict
    assert {"EB", "TB", "power by multipole: B", "split difference: sky", "mocks: A_TE"} <= set(
        verdicts.index
    )
    assert set(verdicts) == {"passed"}
    truth = pd.read_csv(fit / "mock_bias.csv", index_col=0).truth
    np.testing.assert_allclose(truth.filter(regex="A_(TT|EE)"), MOCK_AMPLITUDE, rtol=0.005)
    np.testing.assert_allclose(truth.filter(regex="A_(PP|TE)"), 1, atol=0.005)


def test_report_has_polarised_spectra_and_angle(directory):
    for stokes, names in {"TQU": ["A_PP", "A_TT", "A_EE", "A_TE"], "QU": ["A_PP", "A_EE"]}.items():
        run_expecting_success("report", run_fit(directory, stokes))
        assert list(read_highlights(run_fit(directory, stokes))) == names
        assert "<td>polarisation_angle_deg</td>" in read_page(run_fit(directory, stokes))


def test_windows_give_the_fiducial_of_every_polarised_bin(directory):
    fit, spectra, polarisation = run_fit(directory, "TQU"), fiducial_spectra(), fiducial_polarisation()
    predicted = apply_windows(
        fit, {"TT": spectra.tt, "PP": spectra.pp, "EE": polarisation.ee, "TE": polarisation.te}
    )
    table = pd.read_csv(fit / "bandpowers.csv").query("spectrum != 'FG'")
    amplitudes = table.amplitude + (predicted.to_numpy() - table.cl) * table.amplitude_error / table.cl_error
    assert np.all(np.abs(amplitudes - 1) < 0.1 * table.amplitude_error)


@pytest.mark.parametrize(("stokes", "spectrum"), [("T", "TT"), ("QU", "EE")])
def test_cosmic_variance_cancels_between_tqu_and_its_subset(directory, tmp_path, stokes, spectrum):
    """Unpaired simulations would give a difference whose error is sqrt(2) times that of one fit."""
    table = run_comparison(run_fit(directory, stokes), run_fit(directory, "TQU"), tmp_path)
    assert {"PP", spectrum} <= set(table.spectrum)
    lowest = table[table.spectrum == spectrum].iloc[0]
    assert lowest.difference_error < 0.7 * lowest.first_error


def test_cosmic_variance_cancels_between_bands(directory, tmp_path):
    table = run_comparison(run_fit(directory, "QU"), run_fit(directory, "QU", "band"), tmp_path)
    assert set(table.spectrum) == {"PP", "EE"}
    lowest = table[table.spectrum == "EE"].iloc[0]
    assert lowest.difference_error < 0.7 * lowest.first_error


def test_cosmology_rejects_lensing_from_two_fits_of_one_sky(directory, tmp_path):
    fits = run_fit(directory, "T"), run_fit(directory, "QU")
    assert "count twice" in run_expecting_error(
        "cosmology", *fits, "--calibration", "fixed", "--out", tmp_path
    )


def test_fits_whose_simulations_cannot_be_paired_are_rejected(directory):
    temperature, other_band = run_fit(directory, "T"), run_fit(directory, "QU", "band")
    assert "compare each with" in run_expecting_error("compare", temperature, run_fit(directory, "QU"))
    assert "the same map" in run_expecting_error("compare", run_fit(directory, "TQU"), other_band)
