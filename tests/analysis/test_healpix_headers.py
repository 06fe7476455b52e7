"""The units, labels and conventions of HEALPix files, in the layouts of HEALPix, WMAP and Planck."""

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from healpy import reorder

from skymuse.analysis._healpix.files import read_mask, read_weighted_sum
from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._healpix.units import compute_microkelvin_factor
from skymuse.analysis._ilc.healpix import HealpixSurvey
from skymuse.analysis._settings.ilc import BandFile, IlcSettings
from skymuse.analysis._settings.sphere import SphereSettings
from skymuse.analysis.sphere._field_settings import resolve_fields
from skymuse.analysis.sphere._inputs import read_fields

MAPS = T, Q, U = np.random.default_rng(0).normal(0, 50, size=(3, 192))
ONES = np.ones(192)
KEEP = np.arange(192) >= 40


def build_table(columns, unit=None, **cards):
    hdu = fits.table_to_hdu(Table(columns, units=None))
    hdu.header.update({"NSIDE": 4, "ORDERING": "RING"} | cards)
    for number, name in enumerate(columns, 1):
        if unit and name not in ("PIXEL", "N_OBS"):
            hdu.header[f"TUNIT{number}"] = unit
    return hdu


def write_file(path, *tables, **primary_cards):
    fits.HDUList([fits.PrimaryHDU(header=fits.Header(primary_cards)), *tables]).writeto(path, overwrite=True)
    return path


def read_sphere(path, **flags):
    flags = {"noise_per_pixel": "1", "lmax": 8, "maps": [path]} | flags
    return read_fields(resolve_fields(SphereSettings.from_config(None, **flags)))[0]


def read_band(path, unit=None):
    return read_weighted_sum(
        [HealpixHeader.from_path(path)], [compute_microkelvin_factor(BandFile(file=path), unit, 150)]
    )


def assert_fields_equal(fields, expected):
    np.testing.assert_allclose(
        np.vstack([field.compute_masked_maps() for field in fields]), expected, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("cards", "order"),
    [
        ([{"EXTNAME": name} for name in ("TEMPERATURE", "Q_POLARISATION", "U_POLARISATION")], [0, 1, 2]),
        ([{"EXTNAME": name} for name in "IQU"], [2, 0, 1]),
        ([{"STOKES": name} for name in "IQU"], [0, 2, 1]),
        ([{"POLAR": True}] * 3, [0, 1, 2]),
    ],
)
def test_cut_sky_extensions_are_read_with_their_errors(tmp_path, cards, order):
    tables = [
        build_table(
            {
                "PIXEL": np.flatnonzero(KEEP),
                "SIGNAL": values[KEEP] / 1e3,
                "N_OBS": ONES[KEEP],
                "SERROR": rms * ONES[KEEP],
            },
            "mK",
            INDXSCHM="EXPLICIT",
            **table_cards,
        )
        for values, rms, table_cards in zip(MAPS, (1e-3, 2e-3, 4e-3), cards, strict=True)
    ]
    path = write_file(tmp_path / "cut.fits", *(tables[index] for index in order), POLCCONV="IAU")
    temperature, polarisation = read_sphere(path, noise_per_pixel=str(path))
    assert_fields_equal([temperature, polarisation], MAPS * KEEP * [[1], [1], [-1]])
    np.testing.assert_allclose(temperature.compute_inverse_noise()[0], KEEP)
    np.testing.assert_allclose(polarisation.compute_inverse_noise(), np.outer([1 / 2, 1 / 4], KEEP))
    np.testing.assert_allclose(read_band(path), np.where(KEEP, T, np.nan), rtol=1e-6)


def test_wmap_layouts_are_read(tmp_path):
    stokes = dict(
        zip(["TEMPERATURE", "Q_POLARISATION", "U_POLARISATION"], reorder(MAPS / 1e3, r2n=True), strict=True)
    )
    tables = [
        build_table(stokes | {"N_OBS": ONES}, "mK,thermodynamic", EXTNAME="Stokes Maps"),
        build_table(dict.fromkeys(["N_OBS", "QQ", "QU", "UU"], ONES), "counts", EXTNAME="Weight Arrays"),
    ]
    mask = build_table(
        {"TEMPERATURE": np.zeros(192), "N_OBS": reorder(KEEP.astype(float), r2n=True)}, "mK, thermodynamic"
    )
    for table in (*tables, mask):
        del table.header["NSIDE"], table.header["ORDERING"]
    cards = {"NSIDE": 4, "ORDERING": "NESTED", "SKYCOORD": "Galactic", "FREQ": "W band"}
    path = write_file(tmp_path / "iqu.fits", *tables, STOKES="IQU", **cards)
    mask_path = write_file(tmp_path / "mask.fits", mask, **cards)
    assert_fields_equal(read_sphere(path, mask=str(mask_path)), MAPS * KEEP)
    assert HealpixHeader.from_path(path).frame == "G"
    np.testing.assert_array_equal(read_mask(HealpixHeader.from_mask_path(mask_path)), KEEP)
    tables[0].data["TEMPERATURE"] = 0
    assert_fields_equal(read_sphere(write_file(path, *tables, STOKES="QU", **cards)), MAPS[1:])


def test_planck_layouts_are_read(tmp_path):
    stokes = dict(zip(["I_Stokes", "Q_Stokes", "U_Stokes"], MAPS / 1e6, strict=True))
    extras = {
        "TMASK": KEEP.astype(float),
        "PMASK": ONES,
        "I_STOKES_INP": T,
        "TMASKINP": ONES,
        "Hits": ONES,
        "II_cov": ONES,
    }
    cards = {"COORDSYS": "GALACTIC", "POLCCONV": "COSMO", "BAD_DATA": "-1.6375E+30", "FREQ": "143"}
    beam = fits.table_to_hdu(Table({"INT_BEAM": np.ones(9)}))
    path = write_file(tmp_path / "cmb.fits", build_table(stokes | extras, "Kcmb", **cards), beam)
    assert_fields_equal(read_sphere(path, mask=str(path)), MAPS * [KEEP, ONES, ONES])
    np.testing.assert_array_equal(read_mask(HealpixHeader.from_mask_path(path)), KEEP)
    with pytest.raises(ValueError, match="no column of noise rms"):
        read_sphere(path, noise_per_pixel=str(path))
    with pytest.raises(ValueError, match="FREQ 143"):
        HealpixSurvey(IlcSettings(maps=[path], frequencies_ghz=[217], beam_arcmin=[5], bandpass=(0, 8)))


@pytest.mark.parametrize(
    ("columns", "cards", "primary_cards"),
    [
        ({"T": T / 1e3}, {"BUNIT": "mK"}, {}),
        ({"T": T / 1e3}, {}, {"BUNIT": "mK_CMB"}),
        ({"T": T / 1e3}, {"TUNIT1": "mK"}, {"UNITS": "mK, thermodynamic"}),
        ({"HITS": ONES, "SIGNAL": T}, {"BUNIT": "uK"}, {}),
        ({"SIGNAL": T, "HITS": ONES}, {"BUNIT": "uK", "EXTNAME": "MAP_AND_HITS"}, {}),
        ({"DELTA_T": T}, {"BUNIT": "uK", "EXTNAME": "Q band"}, {}),
        ({"VARIANCE": ONES, "I": T}, {"BUNIT": "uK"}, {}),
    ],
)
def test_temperature_column_and_unit_are_found(tmp_path, columns, cards, primary_cards):
    path = write_file(tmp_path / "sky.fits", build_table(columns, **cards), **primary_cards)
    assert_fields_equal(read_sphere(path), [T])
    np.testing.assert_allclose(read_band(path), T, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "cards", "primary_cards", "cause"),
    [
        *(
            (name, {}, {}, name)
            for name in (
                "Q",
                "U_STOKES",
                "V",
                "Q_150",
                "N_OBS",
                "II_COV",
                "RMS",
                "KAPPA",
                "CMB_E",
                "CMB_KAPPA",
                "HITMAP",
            )
        ),
        ("T", {"EXTNAME": "Q_POLARISATION"}, {}, "Q_POLARISATION"),
        ("SIGNAL", {}, {"STOKES": "U"}, r"\bU\b"),
        ("TEMPERATURE", {"POLTYPE": "Q"}, {}, "Stokes Q"),
        ("T", {"EXTNAME": "IVAR"}, {}, "IVAR"),
        ("T", {"STOKES": 2}, {}, r"\bQ\b"),
        ("CMB", {"POLTYPE": "U"}, {}, "CMB_U"),
        ("T", {"BTYPE": "weight"}, {}, "WEIGHT"),
        ("CMB", {}, {"BTYPE": "convergence"}, "CONVERGENCE"),
        ("T", {"WEIGHTED": True}, {}, "weights"),
        ("T", {}, {"WEIGHTED": "True"}, "weights"),
        ("T", {"TUNIT1": "uK_RJ"}, {}, "RJ"),
        ("T", {"TUNIT1": "uK", "TEMPTYPE": "ANTENNA"}, {}, "RJ"),
        ("T", {}, {"BUNIT": "MJy/sr"}, "MJy"),
        ("T", {"TUNIT1": "uK^2"}, {}, r"uK\^2"),
        ("YSZ", {}, {}, "in y"),
        ("T", {}, {"ORDERING": "NESTED"}, "ORDERING as both"),
        ("T", {"COORDSYS": "C"}, {"COORDSYS": "G"}, "COORDSYS as both"),
        ("T", {"PIXTYPE": "GLESP"}, {}, "PIXTYPE"),
    ],
)
def test_other_quantities_are_never_read_as_cmb_temperature(tmp_path, name, cards, primary_cards, cause):
    path = write_file(tmp_path / "sky.fits", build_table({name: T}, **cards), **primary_cards)
    for reader in (lambda: read_sphere(path, kind="temperature", unit="uK"), lambda: read_band(path, "uK")):
        with pytest.raises(ValueError, match=f"sky.fits.*(?:{cause})|{cause}.*sky.fits"):
            reader()


@pytest.mark.parametrize(
    ("names", "cards"),
    [
        *(([name], {}) for name in ("WHT", "EXPOSURE", "NOISEVAR", "SIGMA2", "INV_SIGMA", "DEPTH", "NGAL")),
        (["T"], {"BTYPE": "variance"}),
        (["NOISE"], {"EXTNAME": "IVAR"}),
        (["NOISE"], {"TUNIT1": "uK-2"}),
        (["TEMPERATURE", "Q_POLARISATION", "U_POLARISATION"], {"BTYPE": "variance"}),
    ],
)
def test_weights_and_variances_are_rejected_as_noise_rms(tmp_path, names, cards):
    path = write_file(tmp_path / "sky.fits", build_table({"T": T}, "uK"))
    noise_path = write_file(tmp_path / "noise.fits", build_table(dict.fromkeys(names, ONES), **cards))
    with pytest.raises(ValueError, match=r"noise\.fits seems to hold variances or weights"):
        read_sphere(path, noise_per_pixel=str(noise_path))


@pytest.mark.parametrize("cards", [{"EXTNAME": "Q_POLARISATION"}, {"POLTYPE": "U"}, {"BTYPE": "kappa"}])
def test_table_label_applies_to_all_unnamed_columns(tmp_path, cards):
    path = write_file(tmp_path / "sky.fits", build_table({"COL1": Q, "COL2": U}, "uK", **cards))
    with pytest.raises(ValueError, match="COL1"):
        read_band(path)


def test_contradictory_cards_are_rejected(tmp_path):
    path = write_file(tmp_path / "sky.fits", build_table({"T": T}, "uK"), BUNIT="mK")
    for reader in (read_sphere, read_band):
        with pytest.raises(ValueError, match="uK or mK"):
            reader(path)
    assert_fields_equal(read_sphere(path, unit="uK"), [T])
    write_file(path, build_table({"Q": Q, "U": U}, POLCONV="IAU"))
    with pytest.raises(ValueError, match="POLCCONV IAU"):
        read_sphere(path, convention="healpix")
    write_file(path, build_table({"I": T, "Q": Q}))
    with pytest.raises(ValueError, match="not the two maps"):
        read_sphere(path, kind="polarisation")


@pytest.mark.parametrize(
    ("unit", "expected"),
    # At 150 GHz, x = h nu / k T = 2.6413: (sinh(x / 2) / (x / 2))^2 = 1.7348, and dB/dT = 398.5 MJy/sr/K.
    [("uK_RJ", 1.7348), ("mK antenna", 1734.8), ("MJy/sr", 2509.5), ("kJy sr-1", 2.5095), ("y", -2.5982e6)],
)
def test_ilc_converts_other_quantities(tmp_path, unit, expected):
    path = write_file(tmp_path / "sky.fits", build_table({"T": T}, unit))
    np.testing.assert_allclose(read_band(path), expected * T, rtol=3e-4)
