"""The ILC, on maps that healpy simulates and analyses."""

from itertools import combinations_with_replacement

import healpy
import numpy as np
import pandas as pd
import pytest
import tomli_w
from astropy.io import fits
from commands import run_expecting_error, run_expecting_success
from independent import ARCMIN

from skymuse.analysis._ilc.bands import Bands
from skymuse.analysis._ilc.weights import Combiner
from skymuse.analysis._inpainting import inpaint_healpix
from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.model import Sphere, fiducial_spectra

NSIDE = 128
LMAX = 256
BEAMS = (50.0, 35.0, 30.0)
BEAM_FLAGS = ("--beam-arcmin", "50,35,30", "--pixel-window", "none")
ELL = np.arange(LMAX + 1)
BANDPASS = np.exp(-((50 / np.maximum(ELL, 1)) ** 6))
PAIRS = [*combinations_with_replacement((95, 150, 220), 2)]
# uK for y = 1e-6 at 95, 150 and 220 GHz.
TSZ_SED = (-4.2353, -2.5982, 0.1040)


def draw_alm(spectrum, seed):
    random = np.random.default_rng(seed)
    ell, m = healpy.Alm.getlm(LMAX)
    real, imaginary = random.normal(size=(2, ell.size))
    return np.where(m > 0, (real + 1j * imaginary) / 2**0.5, real) * np.sqrt(spectrum[ell])


def observe_alm(modes, beam_arcmin, table=1.0):
    return healpy.alm2map(healpy.almxfl(modes, table * healpy.gauss_beam(beam_arcmin * ARCMIN, LMAX)), NSIDE)


def write_bands(directory, bands, names=("a", "b", "c"), unit="uK"):
    paths = [directory / f"{name}.fits" for name in names]
    for path, pixels in zip(paths, bands, strict=True):
        healpy.write_map(path, pixels, column_units=unit, dtype=np.float32, overwrite=True)
    return paths


@pytest.fixture(scope="module")
def cmb():
    return draw_alm(fiducial_spectra().tt, 0)


def test_weights_match_spt3g(reference_data):
    options = {
        "instrument": "spt3g",
        "foreground_spectra": [
            reference_data / f"agora/fl_agora_{first}_{second}.txt.gz" for first, second in PAIRS
        ],
        "deconvolved_noise_spectra": [
            reference_data / f"spt3g/nl_fromstack_{first:03d}_{second:03d}.txt.gz".replace("095", "090")
            for first, second in PAIRS
        ],
    }
    settings = IlcSettings(**options)
    combiner = Combiner(settings, Bands.from_settings(settings, 4096), np.ones(4097))
    response = combiner.fit_foreground_spectra(combiner.foreground_spectra).response
    stored = np.load(reference_data / "spt3g/ilc_weights_cmb_spt3g_2yr.npz")["tt_mv"]
    np.testing.assert_allclose(response.weights[:, 3000], stored[:, 3000], atol=0.01)
    residual = response.foreground + response.noise / np.maximum(response.transfer, 1e-9) ** 2
    np.testing.assert_allclose(residual[2950:3050].mean(), 1.10e-5, rtol=0.02)


@pytest.mark.parametrize(("gains", "tolerance"), [((1, 1, 1), 1e-4), ((1.002, 1, 0.998), 3e-3)])
def test_pure_cmb_is_preserved(cmb, tmp_path, gains, tolerance):
    paths = write_bands(
        tmp_path,
        [1e-3 * gain * observe_alm(cmb, beam) for gain, beam in zip(gains, BEAMS, strict=True)],
        unit="mK",
    )
    assert "0.00% of the sky is masked" in run_expecting_success(
        "ilc", *paths, *BEAM_FLAGS, "--out", tmp_path / "out"
    )
    expected = observe_alm(cmb, min(BEAMS), BANDPASS)
    assert np.std(healpy.read_map(tmp_path / "out/ilc.fits") - expected) < tolerance * np.std(expected)
    transfer = pd.read_csv(tmp_path / "out/ilc.csv").transfer[: LMAX + 1]
    np.testing.assert_allclose(transfer, BANDPASS * healpy.gauss_beam(30 * ARCMIN, LMAX), atol=1e-3)


def test_nulling_removes_the_tsz_and_added_noise_is_as_stated(cmb, tmp_path):
    y = draw_alm(np.full(LMAX + 1, 1e-4), 1)
    write_bands(tmp_path, [observe_alm(cmb, 0), 1e-6 * observe_alm(y, 0)], ("cmb", "y"))
    settings = {
        "maps": [["cmb.fits", {"file": "y.fits", "unit": "y"}]] * 3,
        "frequencies_ghz": [95, 150, 220],
        "beam_arcmin": BEAMS,
        "noise_uk_arcmin": [100, 80, 200],
        "ell_knee": [100, 150, 200],
        "atmosphere_correlation": 0.8,
        "holds_beam": False,
        "holds_noise": False,
        "pixel_window": "none",
    }
    (tmp_path / "ilc.toml").write_text(tomli_w.dumps(settings))
    leaks = {}
    for null in ("", "tsz"):
        run_expecting_success(
            "ilc", "--config", tmp_path / "ilc.toml", "--null", null, "--out", tmp_path / f"out{null}"
        )
        table = pd.read_csv(tmp_path / f"out{null}/ilc.csv")[: LMAX + 1]
        leaks[null] = table.filter(like="weight").to_numpy()[100:] @ TSZ_SED
        residual_modes = healpy.map2alm(
            healpy.read_map(tmp_path / f"out{null}/ilc.fits") - observe_alm(cmb, 30, BANDPASS), LMAX
        )
        expected = table.noise[100:] + 1e-4 * (leaks[null] * table.transfer[100:]) ** 2
        assert np.mean(healpy.alm2cl(residual_modes)[100:] / expected) == pytest.approx(1, abs=0.02)
    assert np.abs(leaks["tsz"]).max() < 1e-3 < 2 < np.abs(leaks[""]).mean()


def test_objects_above_cuts_are_masked_without_leakage(cmb, tmp_path):
    bands = [observe_alm(cmb, beam) for beam in BEAMS]
    (tmp_path / "sources.csv").write_text("name,RA,Dec,flux_Jy\nbright,10,20,5\nfaint,50,-20,0.0039\n")
    # 2.1e14 Msun/h is over the cut only once it is divided by h.
    (tmp_path / "clusters.txt").write_text("# ra dec M500c z\n100 0 2.1e14 0.3\n200 0 1.9e14 0.3\n")
    flags = [*BEAM_FLAGS, "--sources", tmp_path / "sources.csv", "--clusters", tmp_path / "clusters.txt"]
    paths = write_bands(tmp_path, bands)
    assert "--mass-unit" in run_expecting_error("ilc", *paths, *flags, "--out", tmp_path / "out")
    for pixels in bands:
        pixels[healpy.ang2pix(NSIDE, 10, 20, lonlat=True)] += 1e5
    bands[1][healpy.ang2pix(NSIDE, 300, 40, lonlat=True)] = healpy.UNSEEN
    run_expecting_success(
        "ilc", *write_bands(tmp_path, bands), *flags, "--mass-unit", "Msun/h", "--out", tmp_path / "out"
    )
    keep = healpy.read_map(tmp_path / "out/ilc_mask.fits") > 0
    pixel_indices = healpy.ang2pix(NSIDE, [10, 50, 100, 200, 300], [20, -20, 0, 0, 40], lonlat=True)
    assert keep[pixel_indices].tolist() == [False, True, False, True, False]
    error = healpy.read_map(tmp_path / "out/ilc.fits") - observe_alm(cmb, 30, BANDPASS)
    assert np.abs(error[keep]).max() < 30 and np.std(error[keep]) < 0.5


def test_agora_names_give_frequency_and_unit_but_not_the_noise(cmb, tmp_path):
    names = [f"agora_spt3g_{ghz}ghz_lcmbNG_lcibNG_uk" for ghz in (95, 150, 220)]
    polarisation = np.random.default_rng(0).normal(size=(2, 12 * NSIDE**2)) * 1e4
    paths = write_bands(tmp_path, [[observe_alm(cmb, 0), *polarisation]] * 3, names, unit=None)
    command = ["ilc", *paths, "--instrument", "spt3g", "--out", tmp_path / "out"]
    assert "--add-noise" in run_expecting_error(*command)
    run_expecting_success(*command, "--add-beam", "--add-noise")
    assert list(fits.getheader(tmp_path / "out/ilc.fits", "RESPONSE")["FREQ*"].values()) == [95, 150, 220]
    assert np.std(healpy.read_map(tmp_path / "out/ilc.fits") - observe_alm(cmb, 0, BANDPASS)) < 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--beam-arcmin", "1,2"], "2 values, but there are 3 bands"),
        ([*BEAM_FLAGS, "--config", "band.toml"], "passes nothing"),
        ([*BEAM_FLAGS, "--config", "kelvin.toml"], "must be C_l in uK^2"),
        (["galactic.fits", "--beam-arcmin", "1,1,1,1", "--frame", "equatorial"], "COORDSYS"),
        ([], "give --beam-arcmin"),
        ([*BEAM_FLAGS, "--unit", "K"], "right --unit"),
        ([*BEAM_FLAGS, "--null", "tsz"], "--frequencies-ghz"),
        ([*BEAM_FLAGS, "--add-noise"], "--noise-uk-arcmin"),
        (["coarse.fits", "--beam-arcmin", "1,1,1,1"], "has nside 8"),
        ([*BEAM_FLAGS, "--mask", "a.fits"], "between 0 (drop) and 1"),
        ([*BEAM_FLAGS, "--sources", "sources.csv"], "--flux-unit"),
        ([*BEAM_FLAGS, "--clusters", "sources.csv", "--mass-unit", "Msun"], "right --mass-unit"),
        ([*BEAM_FLAGS, "--null", "tsz,cib", "--frequencies-ghz", "95,95,150"], "3 different frequencies"),
    ],
)
def test_invalid_input_is_named(cmb, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    healpy.write_map("coarse.fits", np.ones(768))
    healpy.write_map("galactic.fits", np.ones(12 * NSIDE**2), coord="G")
    (tmp_path / "band.toml").write_text("bandpass = [4200, 50]")
    (tmp_path / "kelvin.toml").write_text('noise_spectra = ["noise", "noise", "noise"]')
    (tmp_path / "noise").write_text("2 1e-18\n1000 1e-18")
    (tmp_path / "sources.csv").write_text("ra,dec,flux,mass\n1,2,3,4\n")
    assert message in run_expecting_error(
        "ilc", *write_bands(tmp_path, [observe_alm(cmb, 0)] * 3), *flags, "--out", "out"
    )
    assert not list(tmp_path.glob("out/*"))


def test_inpainting_interpolates_gradient():
    truth = np.float32(healpy.pix2vec(256, np.arange(12 * 256**2))[2])
    keep = np.ones(truth.size, bool)
    keep[healpy.query_disc(256, healpy.ang2vec(5, 3, lonlat=True), np.radians(4))] = False
    pixels = np.where(keep, truth, np.nan)
    inpaint_healpix(pixels, keep)
    assert np.array_equal(pixels[keep], truth[keep])
    assert np.std((pixels - truth)[~keep]) < 0.05 * np.std(truth[~keep])


@pytest.mark.parametrize("nside", [32, 128, 2048, 8192])
def test_pixel_windows_match_healpix(reference_data, nside):
    table = fits.getdata(reference_data / f"pixwin/pixel_window_n{nside:04d}.fits")["TEMPERATURE"].ravel()
    np.testing.assert_allclose(Sphere(nside, 2 * nside).pixel_window, table[: 2 * nside + 1], rtol=2e-3)
