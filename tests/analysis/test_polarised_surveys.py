"""Q and U through `ilc`, `patches` and reprojection, for skies without B that healpy and ducc0 make."""

from dataclasses import replace

import healpy
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from commands import run_expecting_error, run_expecting_success
from e_mode_skies import (
    build_car_wcs,
    draw_teb_alm,
    draw_white_alm,
    evaluate_alm,
    filter_alm,
    measure_spectra,
    write_cube,
)
from independent import ARCMIN
from polarised_skies import build_patch_wcs

from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._ilc.bands import Bands
from skymuse.analysis._io.responses import build_response_hdu, read_response
from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.analysis.maps import read_map
from skymuse.model import FlatSky, MapResponse, Sphere

NSIDE = 128
LMAX = 256
ELL = np.arange(LMAX + 1)
BANDPASS = np.exp(-((50 / np.maximum(ELL, 1)) ** 6))
# White spectra in uK^2 sr, whose correlation coefficient is 0.6.
TT, EE, TE = 0.25, 0.01, 0.03
BEAMS = (40.0, 30.0)
BAND = {"lmin": 80, "lmax": 240}
# Each band's amplitude of a foreground in T, and of another in E and B.
TEMPERATURE_SED, POLARISED_SED = np.array([1.0, 3.0]), np.array([4.0, 1.0])


def build_beam(fwhm_arcmin):
    return healpy.gauss_beam(fwhm_arcmin * ARCMIN, LMAX)


@pytest.fixture(scope="module")
def cmb():
    return draw_teb_alm(np.random.default_rng(0), *(level * (ELL > 1) for level in (TT, EE, TE)))


@pytest.fixture(scope="module")
def band_alm(cmb):
    """Return each band's a_lm, with foregrounds that have 100 times the power of the CMB's T and E."""
    foreground = filter_alm(draw_white_alm(np.random.default_rng(1), LMAX, 3), 10.0 * (ELL > 1))
    amplitudes = np.sqrt([TT, EE, EE]) * np.transpose([TEMPERATURE_SED, POLARISED_SED, POLARISED_SED])
    return [
        filter_alm(cmb + amplitude[:, None] * foreground, build_beam(beam))
        for amplitude, beam in zip(amplitudes, BEAMS, strict=True)
    ]


@pytest.fixture(scope="module")
def ilc_directory(band_alm, tmp_path_factory):
    """Return the TQU ILC of one band in COSMO signs and uK, and one in IAU signs and mK."""
    directory = tmp_path_factory.mktemp("ilc")
    for name, alm, unit, factors in zip(
        ("COSMO", "IAU"), band_alm, ("uK", "mK"), ([1, 1, 1], [1e-3, 1e-3, -1e-3]), strict=True
    ):
        maps = healpy.alm2map(alm, NSIDE) * np.reshape(factors, (3, 1))
        options = {"column_units": unit, "coord": "C", "extra_header": [("POLCCONV", name)]}
        healpy.write_map(directory / f"{name}.fits", maps, dtype=np.float32, **options)
    (directory / "ilc.toml").write_text(
        'maps = ["COSMO.fits", "IAU.fits"]\nstokes = "TQU"\nbeam_arcmin = [40, 30]\npixel_window = "none"\n'
        "calibration_error = 0\nnoise_uk_arcmin = [3, 4]\nnoise_pol_uk_arcmin = [9, 6]"
    )
    run_expecting_success("ilc", "--config", directory / "ilc.toml", "--out", directory)
    return directory


def assert_is_e_mode_sky(inputs, transfer, margin, max_b_fraction):
    """Assert that a fit's map has the spectra of `cmb`, times the squared `transfer`, from l = 80 to 240."""
    maps = inputs.model.observation.rotate_to_grid(inputs.sky.pixels)
    edges = list(BAND.values())
    spectra = measure_spectra(maps, inputs.sky.grid.pixel_arcmin[0], edges, margin)
    gain = np.average(transfer[slice(*edges)] ** 2, weights=ELL[slice(*edges)] ** 5.0)
    # A Hann taper leaves a quarter of the modes. The bound is 4 standard errors.
    area = np.prod(np.subtract(inputs.sky.grid.shape, 2 * margin)) * inputs.sky.grid.pixel_area
    tolerance = 4 * np.sqrt(2 / (area * np.diff(np.square(edges))[0] / (4 * np.pi) / 4 * 0.6))
    assert spectra["EE"] / gain == pytest.approx(EE, rel=tolerance)
    assert spectra["TE"] / np.sqrt(spectra["TT"] * spectra["EE"]) == pytest.approx(0.6, abs=tolerance / 2)
    assert spectra["BB"] < max_b_fraction * spectra["EE"]


def test_spin_2_transforms_match_healpy(cmb):
    sphere = Sphere(NSIDE, LMAX)
    alm = np.array([cmb[1], 0.1 * cmb[0]])
    expected = healpy.alm2map([cmb[0], *alm], NSIDE)[1:]
    np.testing.assert_allclose(sphere.to_map(alm), expected, atol=1e-4 * expected.std())
    assert np.linalg.norm(sphere.analyse_map(expected) - alm) < 1e-3 * np.linalg.norm(alm)
    with pytest.raises(ValueError, match=r"\(2, size\)"):
        sphere.to_map(cmb)


@pytest.mark.parametrize("nside", [32, 2048])
def test_pixel_window_matches_that_of_polarisation(reference_data, nside):
    table = fits.getdata(reference_data / f"pixwin/pixel_window_n{nside:04d}.fits")["POLARIZATION"].ravel()
    np.testing.assert_allclose(Sphere(nside, 2 * nside).pixel_window[2:], table[2 : 2 * nside + 1], rtol=2e-3)


def test_temperature_and_polarisation_have_their_own_weights(cmb, ilc_directory):
    table = pd.read_csv(ilc_directory / "ilc.csv")[100 : LMAX + 1]
    # Two weights that sum to 1 and cancel one foreground are unique.
    for prefix, (first, second) in (("weight", TEMPERATURE_SED), ("pol_weight", POLARISED_SED)):
        np.testing.assert_allclose(table[f"{prefix}_1"], second / (second - first), atol=0.003)
    filters = np.array([table.pol_weight_1 * (build_beam(30) / build_beam(40))[100:], table.pol_weight_2])
    expected_noise = (np.array([9, 6]) * ARCMIN) ** 2 @ (filters * BANDPASS[100:]) ** 2
    np.testing.assert_allclose(table.noise_pol, expected_noise, rtol=1e-4)

    expected = healpy.alm2map(filter_alm(cmb, BANDPASS * build_beam(30)), NSIDE)
    residuals = healpy.read_map(ilc_directory / "ilc.fits", field=None) - expected
    # Chance correlations with the foreground, among 7500 or more modes in a bin, leave about 1%.
    assert np.all(residuals.std(axis=1) < 0.03 * expected.std(axis=1))


def test_healpix_patch_has_no_b_modes_and_gives_its_model(ilc_directory, cmb, tmp_path):
    """Use a patch at declination -57, from an ILC whose map is exactly the CMB."""
    for name in ("ilc.fits", "ilc_mask.fits"):
        (tmp_path / name).write_bytes((ilc_directory / name).read_bytes())
    transfer = BANDPASS * build_beam(30)
    with fits.open(tmp_path / "ilc.fits", "update") as hdus:
        for index, pixels in enumerate(healpy.alm2map(filter_alm(cmb, transfer), NSIDE)):
            hdus[1].data.field(index)[:] = pixels.reshape(-1, 1024)
    footprint = np.zeros(12 * 32**2)
    footprint[healpy.query_disc(32, healpy.ang2vec(30, -57, lonlat=True), np.radians(15))] = 1
    healpy.write_map(tmp_path / "footprint.fits", footprint)
    command = ["patches", tmp_path, "--pixel-arcmin", 20, "--footprint", tmp_path / "footprint.fits"]
    run_expecting_success(*command, "--out", tmp_path / "patches")
    path = tmp_path / "patches/patch-01.fits"
    inputs = FitInputs.from_settings(FitSettings(map=path, **BAND))
    assert inputs.model.stokes == "TQU"
    # ZEA shears by s = r^2 / 8, which gives BB / EE = 2 s^2: 3e-5 at r = 10 degrees.
    assert_is_e_mode_sky(inputs, inputs.sky.response.transfer, 16, 1e-4)

    model = FitInputs.from_settings(FitSettings(map=path, stokes="QU", **BAND)).model
    box, table = model.observation.box, inputs.sky.response.noise_pol
    for noise in model.observation.map_noise.evaluate_spectrum(box):
        in_band = model.observation.band > 0
        np.testing.assert_allclose(
            noise[in_band], np.interp(box.ell[in_band], np.arange(table.size), table), 0.01
        )
    flags = ["--lmin", 80, "--lmax", 240, "--out", tmp_path / "fit"]
    assert "only for stokes" in run_expecting_error("fit", path, "--foregrounds", "non-gaussian", *flags)
    assert "is carried" in run_expecting_error("fit", path, "--noise-pol-uk-arcmin", 3, *flags)

    with fits.open(path, "update") as hdus:
        hdus["RESPONSE"].header.update(CUTSDONE=True, FREQ1=95, FREQ2=150)
    for stokes, expected in (("T", "non-gaussian"), ("TQU", "gaussian")):
        settings = FitSettings(map=path, stokes=stokes, **BAND)
        assert FitInputs.from_settings(settings).settings.foregrounds == expected


def test_added_noise_is_as_stated_and_the_polarisation_mask_is_used(cmb, tmp_path):
    nside = 64
    maps = healpy.alm2map(filter_alm(cmb, 2 * nside >= ELL), nside)
    healpy.write_map(tmp_path / "cmb.fits", maps, column_units="uK")
    healpy.write_map(tmp_path / "y.fits", 1e-6 * maps[0], column_units="y")
    masks = np.ones((2, maps.shape[1]))
    masks[0, 10_000] = masks[1, 20_000] = 0
    healpy.write_map(tmp_path / "masks.fits", masks, column_names=["TMASK", "PMASK"])
    (tmp_path / "ilc.toml").write_text(
        'maps = [["cmb.fits", "y.fits"]]\nstokes = "QU"\nbeam_arcmin = [0]\nnoise_uk_arcmin = [100]\n'
        'holds_noise = false\nmask = "masks.fits"\nbandpass = [0, 4200]'
    )
    run_expecting_success("ilc", "--config", tmp_path / "ilc.toml", "--out", tmp_path)
    assert np.flatnonzero(healpy.read_map(tmp_path / "ilc_mask.fits") == 0).tolist() == [20_000]
    noise = healpy.read_map(tmp_path / "ilc.fits", field=None) - maps[1:]
    _, ee, bb, _, eb, _ = healpy.anafast([0 * noise[0], *noise], lmax=2 * nside, iter=0)[:, 50:].mean(axis=1)
    # There are 14,000 modes.
    np.testing.assert_allclose(np.array([ee, bb, eb]) / (100 * ARCMIN) ** 2, [2, 2, 0], atol=0.1)
    assert read_response(tmp_path / "ilc.fits").stokes == "QU"
    assert "made with stokes = 'QU'" in run_expecting_error(
        "patches", tmp_path, "--stokes", "TQU", "--out", tmp_path / "out"
    )


@pytest.mark.parametrize(
    ("options", "level", "knee", "index"),
    [
        ({"noise_uk_arcmin": [3], "ell_knee": [100]}, 3 * 2**0.5, 100, -3),
        (
            {"noise_uk_arcmin": [3], "ell_knee": [100], "ell_knee_pol": [0], "noise_pol_uk_arcmin": [5]},
            5,
            0,
            -3,
        ),
        ({"instrument": "spt3g"}, 3.95 * 2**0.5, 300, -1),
        ({"instrument": "spt3g", "noise_uk_arcmin": [3], "alpha_knee_pol": [-2]}, 3 * 2**0.5, 300, -2),
    ],
)
def test_polarised_noise_defaults(options, level, knee, index):
    settings = IlcSettings(stokes="QU", frequencies_ghz=[150], beam_arcmin=[1], **options)
    expected = (level * ARCMIN) ** 2 * (1 + (knee / ELL[1:]) ** -index)
    np.testing.assert_allclose(Bands.from_settings(settings, LMAX).noise[0, 0, 1:], expected)


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        (["T"], "--stokes QU", "has no columns Q and U"),
        (["T", "Q"], "--stokes TQU", "one column named Q and one named U"),
        (["T", "Q", "U"], "--stokes QU --convention healpix", "has POLCCONV IAU"),
        (["T", "Q", "U"], "--stokes QU --stokes-frame grid", "is for flat maps"),
        (["T", "Q", "U"], "--stokes QU --null tsz", "applies to T"),
        (["T", "Q", "U"], "--noise-pol-uk-arcmin 3", "needs stokes QU or TQU"),
        (["T", "Q", "U"], "--stokes QU --noise-pol-uk-arcmin 3,4", "noise_pol_uk_arcmin has 2 values"),
    ],
)
def test_invalid_polarised_input_is_named(tmp_path, columns, flags, message):
    maps = np.random.default_rng(0).normal(size=(len(columns), 12 * 32**2))
    options = {"column_names": columns, "column_units": "uK", "extra_header": [("POLCCONV", "IAU")]}
    healpy.write_map(tmp_path / "map.fits", maps, **options)
    command = ["ilc", tmp_path / "map.fits", "--beam-arcmin", 1, *flags.split(), "--out", tmp_path / "out"]
    assert message in run_expecting_error(*command)


def test_response_round_trip_and_polarised_foreground(tmp_path):
    ones = np.ones(5000)
    temperature = MapResponse(ones, ones[None], noise=1e-6 * ones, flat_window="square")
    response = replace(temperature, weights_pol=ones[None], noise_pol=3e-6 * ones, foreground_pol=1e-7 * ones)
    build_response_hdu(response.apply_filter(ones / 2 + 0.4)).writeto(tmp_path / "response.fits")
    stored = read_response(tmp_path / "response.fits")
    np.testing.assert_allclose(stored.noise_pol, 0.81 * 3e-6)
    grid = FlatSky((16, 16), 2.25)
    components = stored.model(grid, stokes="QU").components
    assert [components[f"FG_{2 * field}"].fiducial[3000] for field in "EB"] == [1e-7, 1e-7]
    assert "FG_EE" not in stored.model(grid, stokes="QU", foregrounds=False).components
    assert list(stored.model(grid, stokes="QU", residual_fields="E").components)[-2:] == ["EE", "FG_EE"]
    with pytest.raises(ValueError, match="made with stokes = 'T'"):
        temperature.model(grid, stokes="QU")


def test_flat_ilc_keeps_the_frame_and_adds_no_b_modes(cmb, band_alm, tmp_path):
    shape, pixel_arcmin = (96, 96), 20.0
    wcs = build_patch_wcs(shape, pixel_arcmin, (30, -57))
    for index, alm in enumerate(band_alm):
        maps = evaluate_alm(alm, wcs, shape)
        write_cube(tmp_path / f"{index}.fits", maps, wcs, FLATPOL=False)
        write_cube(tmp_path / f"mock-{index}.fits", 2 * maps, wcs, FLATPOL=False)
    # The mean of EE and BB of the foreground in each pair of bands, and likewise TT.
    for name, sed, level in (("t", TEMPERATURE_SED, TT), ("p", POLARISED_SED, EE)):
        for pair, power in enumerate(1e-4 * level * np.outer(sed, sed)[np.triu_indices(2)]):
            np.savetxt(tmp_path / f"{name}{pair}.txt", [[2, power], [2000, power]], header="ell cl")
    (tmp_path / "ilc.toml").write_text(
        'maps = ["0.fits", "1.fits"]\nstokes = "TQU"\nbeam_arcmin = [40, 30]\npixel_window = "none"\n'
        'noise_uk_arcmin = [0.01, 0.01]\nmocks = ["mock-0.fits", "mock-1.fits"]\n'
        'foreground_spectra = ["t0.txt", "t1.txt", "t2.txt"]\n'
        'foreground_pol_spectra = ["p0.txt", "p1.txt", "p2.txt"]'
    )
    run_expecting_success("ilc", "--config", tmp_path / "ilc.toml", "--out", tmp_path)
    sky = read_map(tmp_path / "ilc.fits", stokes="TQU")
    assert sky.stokes_frame == "north" and sky.response.stokes == "TQU"
    np.testing.assert_allclose(
        sky.read_maps([tmp_path / "ilc_mocks.fits"], "mock")[0], 2 * sky.pixels, atol=1e-3
    )
    expected = evaluate_alm(filter_alm(cmb, build_beam(30)), wcs, shape)
    errors = (sky.pixels - expected)[:, 32:-32, 32:-32].std(axis=(1, 2)) / expected.std(axis=(1, 2))
    # The projection's shear of 1e-3 changes the ratio of the beams by 1e-3, and the foreground is 10 times
    # the CMB. Filtering Q and U in the frame of north would leave 5%.
    assert np.all(errors < 0.02), errors


@pytest.mark.parametrize("latitude", [-57, 70])
def test_reprojection_filters_polarisation_as_a_spin_2_field(cmb, tmp_path, latitude):
    """Use new pixels whose low-pass filter is 1/e at l = 236, inside the band."""
    shape = (90, 90)
    wcs = build_car_wcs(shape, 16, latitude)
    path = write_cube(tmp_path / "car.fits", evaluate_alm(cmb, wcs, shape), wcs)
    sky = read_map(path, stokes="TQU", coarsest_arcmin=40)
    expected = evaluate_alm(filter_alm(cmb, np.exp(-((ELL / 236.25) ** 20))), sky.wcs, sky.grid.shape)
    centre = tuple(slice(side // 2 - 6, side // 2 + 6) for side in sky.grid.shape)
    errors = (sky.pixels - expected)[:, *centre].std(axis=(1, 2)) / expected[:, *centre].std(axis=(1, 2))
    # T shows the errors from the edges and the projection. Scalar filtering would triple them in Q and U.
    assert errors[0] < 0.02 and np.all(errors[1:] < 1.5 * errors[0]), errors


def test_cylindrical_patch_has_no_b_modes_and_carries_its_noise(cmb, tmp_path):
    shape = (110, 110)
    wcs = build_car_wcs(shape, 16, -57)
    maps = evaluate_alm(cmb, wcs, shape)
    maps[2, 3:6, 50:53] = -healpy.UNSEEN
    write_cube(tmp_path / "car.fits", maps, wcs)
    noise = np.random.default_rng(0).normal(size=maps.shape) * 1e-3
    for index, sign in enumerate((1, -1)):
        write_cube(tmp_path / f"split-{index}.fits", maps + sign * noise, wcs)
    flags = "--stokes TQU --pixel-arcmin 22 --area-deg2 1200 --beam-arcmin 0 --pixel-window none"
    run_expecting_success(
        "patches",
        tmp_path / "car.fits",
        *flags.split(),
        "--splits",
        tmp_path / "split-*.fits",
        "--out",
        tmp_path,
    )
    path = tmp_path / "patch-01.fits"
    inputs = FitInputs.from_settings(FitSettings(map=path, **BAND))
    assert inputs.model.observation.instrument.splits.shape == (2, 3, *inputs.sky.grid.shape)
    assert inputs.sky.stokes_frame == "north"
    assert_is_e_mode_sky(inputs, np.ones(ELL.size), 22, 1e-4)
    splits = FitInputs.from_settings(
        FitSettings(map=path, stokes="T", **BAND)
    ).model.observation.instrument.splits
    np.testing.assert_allclose(splits, inputs.model.observation.instrument.splits[:, 0], rtol=1e-5)
