"""Tables by multipole and by redshift: stated conventions, invalid values and standard formats."""

import gzip

import healpy
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.table import Table

from skymuse.analysis._io.images import is_image_file
from skymuse.analysis.tables import _files as files
from skymuse.analysis.tables import (
    read_beam,
    read_by_multipole,
    read_modes,
    read_redshifts,
    read_table,
    read_transfer_function,
)
from skymuse.analysis.theory_tables import read_foreground_template, read_true_spectra
from skymuse.model import fiducial_spectra

LMAX = 300
ELL = np.arange(LMAX + 1.0)
BEAM = np.exp(-1e-5 * ELL**2)
NOISE = 1e-6 * (1 + ELL / 100)
D_FACTOR = ELL * (ELL + 1) / (2 * np.pi)


@pytest.fixture
def write_text_table(tmp_path):
    def write_columns(header, *columns, **options):
        np.savetxt(path := tmp_path / "table.txt", np.column_stack(columns), header=header, **options)
        return path

    return write_columns


def assert_rejected(reader, path, message, *arguments):
    with pytest.raises(ValueError, match=message) as caught:
        reader(path, *arguments)
    assert path.name.partition("[")[0] in str(caught.value)


@pytest.mark.parametrize("reader", [read_beam, read_transfer_function])
@pytest.mark.parametrize(
    ("header", "columns"),
    [
        *(
            (f"ell {name}", [ELL, BEAM**2])
            for name in ("B_l^2", "bl**2", "W_l", "bl2", "beam_squared", "bl_sq", "Bl*Bl", "B_lxB_l")
        ),
        ("ell, B(l)\N{SUPERSCRIPT TWO}", [ELL, BEAM**2]),
        ("ell B_l [%]", [ELL, 100 * BEAM]),
        ("ell W_l B_l", [ELL, BEAM**2, BEAM]),
        ("ell bl_err bl", [ELL, 0.2 * BEAM, BEAM]),
        ("l E T B", [ELL, BEAM**3, BEAM, BEAM**3]),
        ("ell B_E B_T", [ELL, BEAM**3, BEAM]),
        ("bl ell", [BEAM[::-1], ELL[::-1]]),
        ("Planck beam", [ELL, BEAM]),
        ("Column 2: amplitude b_l, not its square b_l^2", [ELL, BEAM, 1 - BEAM**0.2]),
        ("", [BEAM]),
    ],
)
def test_amplitude_ratio_follows_header(write_text_table, reader, header, columns):
    np.testing.assert_allclose(reader(write_text_table(header, *columns), LMAX), BEAM)


@pytest.mark.parametrize(
    ("header", "columns", "message"),
    [
        ("ell window", [ELL, BEAM], "ambiguous"),
        ("the beam squared, by multipole", [ELL, BEAM], "'squared'"),
        ("Beam window function", [ELL, BEAM], "'window'"),
        ("beam power spectrum\nell beam", [ELL, BEAM], "'power'"),
        ("ell beam_2", [ELL, BEAM], "ambiguous"),
        ("ell bl_2", [ELL, BEAM], "ambiguous"),
        ("ell log_bl", [ELL, BEAM], "log_bl"),
        ("ell bl[dB]", [ELL, BEAM], "dB"),
        ("ell cl", [ELL, BEAM], "no column of B_l"),
        ("ell bl_pol", [ELL, BEAM], "no column of B_l"),
        ("theta beam", [ELL, BEAM], "theta"),
        ("ell bl_90 bl_150", [ELL, BEAM, BEAM], r"table.txt\[bl_90\]"),
        ("ell 90 150", [ELL, BEAM, BEAM], r"table.txt\[90\]"),
        ("beam for temperature", [ELL, BEAM, 0.01 * BEAM], "may have a title"),
        ("", [ELL], "none of values"),
        ("", [ELL - 1, BEAM], "multipole must be from 0"),
        ("", [np.where(ELL == 7, 6, ELL), BEAM], "6 follows 6"),
        ("", [ELL, np.where(ELL == 7, -999, BEAM)], "-999"),
    ],
)
def test_invalid_beam_is_rejected(write_text_table, header, columns, message):
    assert_rejected(read_beam, write_text_table(header, *columns), message, LMAX)


@pytest.mark.parametrize(
    "write_beam",
    [
        lambda path: np.savetxt(path, [ELL, BEAM]),
        lambda path: np.savetxt(path, [BEAM], delimiter=","),
        lambda path: pd.DataFrame(np.c_[ELL, BEAM]).to_csv(path),
        lambda path: pd.DataFrame(np.c_[ELL, BEAM]).to_csv(path, index=False),
        lambda path: pd.DataFrame(np.c_[ELL, BEAM]).to_csv(path, sep=";", decimal=","),
        lambda path: pd.DataFrame({"bl": BEAM}).to_csv(path),
        lambda path: pd.Series(BEAM).to_csv(path),
        lambda path: np.savetxt(path, np.c_[ELL, BEAM], "%.12g", ","),
        lambda path: path.write_text(
            "".join(f"{i} {b:.12E}\n".replace("E", "D") for i, b in enumerate(BEAM))
        ),
    ],
)
def test_beam_layouts_are_equivalent(tmp_path, write_beam):
    write_beam(path := tmp_path / "beam.txt")
    np.testing.assert_allclose(read_beam(path, LMAX), BEAM)


@pytest.mark.parametrize("prefix", ["beam_", "bl"])
def test_second_beam_of_series_is_not_a_square(write_text_table, prefix):
    path = write_text_table(f"ell {prefix}1 {prefix}2", ELL, BEAM**3, BEAM)
    np.testing.assert_allclose(read_beam(path.with_name(f"{path.name}[{prefix}2]"), LMAX), BEAM)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_polarised_healpy_beam_is_read_from_text(tmp_path, is_transposed):
    beams = healpy.gauss_beam(np.radians(5), 64, pol=True)
    np.savetxt(path := tmp_path / "beam.txt", beams.T if is_transposed else beams)
    np.testing.assert_allclose(read_beam(path, 64), beams[:, 0])
    np.testing.assert_allclose(read_beam(path, 64, is_polarised=True), beams[:, 1])


def test_unrecognised_columns_need_a_selector(write_text_table):
    path = write_text_table("ell goal baseline", ELL, 2 * NOISE, NOISE)
    assert_rejected(read_by_multipole, path, "select one", LMAX)
    np.testing.assert_allclose(read_by_multipole(path.with_name(f"{path.name}[baseline]"), LMAX), NOISE)
    assert_rejected(
        read_transfer_function, write_text_table("ell value bl", ELL, BEAM, BEAM), "select one", LMAX
    )


def test_long_rows_are_read(tmp_path):
    np.savetxt(path := tmp_path / "beam.txt", [ELL, BEAM], "%500.16e")
    np.testing.assert_allclose(read_beam(path, LMAX), BEAM)


def test_healpy_beams_and_spectra_are_read(tmp_path):
    beams = healpy.gauss_beam(np.radians(5), 64, pol=True).T
    healpy.write_cl(path := tmp_path / "beam.fits", beams)
    np.testing.assert_allclose(read_beam(path, 64), beams[0])
    np.testing.assert_allclose(read_beam(path, 64, is_polarised=True), beams[1])
    healpy.write_cl(path := tmp_path / "noise.fits", [NOISE, 2 * NOISE, 2 * NOISE, np.zeros_like(NOISE)])
    np.testing.assert_allclose(read_by_multipole(path, LMAX), NOISE)


def test_planck_beam_layouts_are_read(tmp_path):
    def write_extensions(name, *tables):
        hdus = [fits.table_to_hdu(Table(columns, meta=meta)) for columns, meta in tables]
        fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(tmp_path / name)
        return tmp_path / name

    windows = {"TT_2_TT": BEAM[None] ** 2, "TT_2_EE": np.zeros_like(BEAM[None])}
    paths = [
        write_extensions("wl.fits", (windows, {"EXTNAME": "TT"}), (windows, {"EXTNAME": "EE"})),
        write_extensions(
            "map.fits",
            ({"I": np.ones(48)}, {"ORDERING": "RING"}),
            ({"INT_BEAM": BEAM, "POL_BEAM": BEAM**2}, {}),
        ),
        write_extensions("bl.fits", ({"TEMPERATURE": BEAM}, {"comments": ["B(l): multiply C(l) by B(l)^2"]})),
        tmp_path / "rimo.fits[B44]",
    ]
    rimo = write_extensions(
        "rimo.fits", ({"BL": BEAM**2}, {"EXTNAME": "B30"}), ({"BL": BEAM}, {"EXTNAME": "B44"})
    )
    for path in paths:
        assert not is_image_file(path)
        np.testing.assert_allclose(read_beam(path, LMAX), BEAM)
    assert_rejected(read_beam, rimo, "several tables", LMAX)
    path = write_extensions("lmin.fits", ({"BL": BEAM[2:]}, {"LMIN": 2}))
    np.testing.assert_allclose(read_transfer_function(path, LMAX)[2:], BEAM[2:])


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("ell nl_ee nl_tt", [ELL, 2 * NOISE, NOISE]),
        *((f"ell {names}", [ELL, 2 * NOISE, NOISE]) for names in ("ExE TxT", "noiseEE noiseTT", "N_P N_T")),
        ("ell nmodes nl", [ELL, 2 * ELL + 1, NOISE]),
        ("ell clee cltt", [ELL, 2 * NOISE, NOISE]),
        ("ell cl nl", [ELL, 2 * NOISE, NOISE]),
        *(
            (f"ell {name}", [ELL, D_FACTOR * NOISE])
            for name in ("Dl", "Dls", "D_ell", "tt_dl", "l(l+1)N_l/2pi")
        ),
        ("ell N_l [K^2 sr]", [ELL, 1e-12 * NOISE]),
        ("ell N_l (mK_CMB^2)", [ELL, 1e-6 * NOISE]),
        ("ell nl_mK2", [ELL, 1e-6 * NOISE]),
        ("ell nl\n- K2", [ELL, 1e-12 * NOISE]),
        ("units: mK^2\nell nl", [ELL, 1e-6 * NOISE]),
        ("ell nl [\N{MICRO SIGN}K\N{SUPERSCRIPT TWO}]", [ELL, NOISE]),
        ("ell noise_uK_arcmin", [ELL, np.sqrt(NOISE) * 10800 / np.pi]),
        ("ell nl [uK^2 arcmin^2]", [ELL, NOISE * (10800 / np.pi) ** 2]),
        ("lmin lmax nl", [ELL[1:] - 0.5, ELL[1:] + 0.5, NOISE[1:]]),
        ("ell_lo nl", [ELL[1:] - 0.5, NOISE[1:]]),
        ("ell_hi nl", [ELL[1:] + 0.5, NOISE[1:]]),
        ("TT noise", [ELL, NOISE]),
        ("not beam-deconvolved, in uK^2 sr", [ELL, NOISE]),
    ],
)
def test_noise_spectrum_follows_header(write_text_table, header, columns):
    np.testing.assert_allclose(read_by_multipole(write_text_table(header, *columns), LMAX)[1:], NOISE[1:])


@pytest.mark.parametrize(
    ("header", "values", "message"),
    [
        ("ell nl_ee", NOISE, "no column of the temperature"),
        ("ell l(l+1)Nl", NOISE, "prefactor"),
        ("ell l^2Cl/2pi", NOISE, "prefactor"),
        ("ell nlkk", NOISE, "no column of the temperature"),
        ("ell qe_TT", NOISE, "lensing"),
        ("ell B_l", NOISE, "no column"),
        ("ell nl [Jy^2/sr]", NOISE, "Jy"),
        ("ell nl [uK_RJ^2]", NOISE, "RJ"),
        ("ell nl_deconvolved", NOISE, "give it as a deconvolved"),
        ("Beam-deconvolved noise of the survey", NOISE, "give it as a deconvolved"),
        ("The values are D_l", NOISE, "'d_l'"),
        ("The values are in mK^2", NOISE, r"'mk\^2'"),
        ("Noise in EE at 150 GHz", NOISE, "'ee'"),
        ("The columns are l, nl_ee and nl_tt", NOISE, "'ee'"),
        ("ell nl", -NOISE, "C_l must be from 0"),
    ],
)
def test_invalid_noise_spectrum_is_rejected(write_text_table, header, values, message):
    assert_rejected(read_by_multipole, write_text_table(header, ELL, values), message, LMAX)


@pytest.mark.parametrize("suffix", ["fits", "ecsv"])
def test_metadata_is_applied(tmp_path, suffix):
    path = tmp_path / f"noise.{suffix}"
    Table({"ell": ELL, "nl": 1e-12 * NOISE}, units={"nl": "K2 sr"}, meta={"DECONV": True}).write(path)
    np.testing.assert_allclose(read_by_multipole(path, LMAX, kind="deconvolved noise"), NOISE)
    assert_rejected(read_by_multipole, path, "give it as a deconvolved", LMAX)
    Table({"ell": ELL, "nl": NOISE}, meta={"DECONV": False}).write(path, overwrite=True)
    assert_rejected(read_by_multipole, path, "not deconvolved", LMAX, 0, "deconvolved noise")
    Table({"ell": ELL, "beam": BEAM}, meta={"QUANTITY": "B_l^2"}).write(path, overwrite=True)
    assert_rejected(read_beam, path, r"b_l\^2", LMAX)


def test_foreground_template_follows_header(write_text_table):
    path = write_text_table("ell nl Dl [K^2]", ELL, NOISE, np.full(ELL.size, 2e-11))
    np.testing.assert_allclose(read_foreground_template(path, 10, LMAX)[2 : LMAX + 1], 20 / D_FACTOR[2:])


def test_beam_modes_follow_header(write_text_table):
    mode = 1e-5 * ELL
    path = write_text_table("ell first second[%] dC_l/C_l", ELL, mode, 100 * mode, 2 * mode)
    np.testing.assert_allclose(read_modes(path, LMAX), [mode] * 3)
    assert_rejected(read_modes, write_text_table("", ELL, BEAM, mode), "without the beam itself", LMAX)


THEORY_ELL = np.arange(2.0, 3600, 7)
LAPLACIAN = THEORY_ELL * (THEORY_ELL + 1)
TT, PP = (spectrum[2:3600:7] for spectrum in fiducial_spectra()[:2])
DL_TT = TT * LAPLACIAN / (2 * np.pi)
KK = PP * LAPLACIAN**2 / 4


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("tt pp", [TT / 2.7255e6**2, PP]),
        ("tt pp", [TT * 1e-12, PP]),
        ("tt pp", [TT, KK]),
        ("tt pp", [DL_TT, KK * 2 / np.pi]),
        ("Dl_TT[mK^2] clkk", [DL_TT * 1e-6, KK]),
        ("kappa cl_tt", [KK, TT]),
        ("TxT ExE PxP TxP", [DL_TT, DL_TT / 50, KK * 2 / np.pi, KK]),
        ("tt dd", [TT, PP * LAPLACIAN]),
        ("tt dd", [DL_TT, KK * 2 / np.pi]),
        ("ee tt_lensed tt_unlensed phiphi", [TT / 50, 1.5 * TT, TT, PP]),
    ],
)
def test_theory_conventions_are_converted(write_text_table, header, columns):
    path = write_text_table(f"ell {header}", THEORY_ELL, *(1.1 * values for values in columns))
    for actual, expected in zip(read_true_spectra(path, 3000)[:2], fiducial_spectra(), strict=False):
        np.testing.assert_allclose(actual, 1.1 * expected)


@pytest.mark.parametrize(
    ("header", "columns", "message"),
    [
        ("tt pp", [DL_TT, KK], "convergence"),
        ("Dl_tt pp", [TT, PP], "far from Planck's"),
        ("tt[K^2] pp", [TT, PP], "far from Planck's"),
        ("tt kk", [TT, PP], "far from Planck's"),
        ("tt_lensed pp", [TT, PP], "unlensed"),
        ("tt pp", [np.where(THEORY_ELL == 702, -1, TT), PP], "TT must be from 0"),
    ],
)
def test_invalid_theory_is_rejected(write_text_table, header, columns, message):
    assert_rejected(read_true_spectra, write_text_table(f"ell {header}", THEORY_ELL, *columns), message, 3000)


EDGES = np.linspace(0, 1.2, 7)
UNEQUAL_EDGES = np.array([0, 0.15, 0.25, 0.35, 0.65, 0.75, 1.25])
CENTRES = EDGES[1:] - 0.1
DENSITY = np.array([0.5, 2.5, 3.5, 2.5, 1.5, 0.5])


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        *((f"{name} nz", [EDGES[:-1], DENSITY]) for name in ("z_min", "zlow", "binstart", "lower_edge")),
        ("z_max nz", [EDGES[1:], DENSITY]),
        ("z_lo z_hi counts", [EDGES[:-1], EDGES[1:], DENSITY]),
        ("Z_LOW Z_MID Z_HIGH BIN1", [EDGES[:-1], CENTRES, EDGES[1:], DENSITY]),
        ("z nz_err nz", [CENTRES, 0.1 * DENSITY, DENSITY]),
        ("z dN/dlnz", [CENTRES, DENSITY * CENTRES]),
        ("z n(z)", [CENTRES[::-1], DENSITY[::-1]]),
        ("", [[CENTRES[index], DENSITY[index]] for index in range(6)]),
    ],
)
def test_redshift_distribution_follows_header(write_text_table, header, columns):
    np.testing.assert_allclose(read_redshifts(write_text_table(header, *columns)), [CENTRES, DENSITY])


def test_counts_in_unequal_bins_become_a_density(write_text_table):
    columns = UNEQUAL_EDGES[:-1], UNEQUAL_EDGES[1:], DENSITY * np.diff(UNEQUAL_EDGES)
    np.testing.assert_allclose(read_redshifts(write_text_table("zmin zmax counts", *columns))[1], DENSITY)
    assert_rejected(read_redshifts, write_text_table("zmin zmax n", *columns), "unequal widths")


@pytest.mark.parametrize("index", [False, True])
def test_pandas_default_header_is_not_data(tmp_path, index):
    pd.DataFrame(np.c_[CENTRES, DENSITY]).to_csv(path := tmp_path / "nz.csv", index=index)
    np.testing.assert_allclose(read_redshifts(path), [CENTRES, DENSITY])


@pytest.mark.parametrize(
    ("header", "columns", "message"),
    [
        ("z nz", [215 * CENTRES, DENSITY], "redshift must be from 0 to 10"),
        ("z nz", [CENTRES, DENSITY - 1], r"n\(z\) must be from 0"),
        ("z nz", [np.minimum(CENTRES, 0.6), DENSITY], "0.6 follows 0.6"),
        *(
            (f"{name} nz", [1 + CENTRES, DENSITY], "where redshifts")
            for name in ("one_plus_z", "zp1", "z+1", "opz")
        ),
        ("chi nz", [CENTRES, DENSITY], "'chi'"),
        ("z cdf", [CENTRES, DENSITY.cumsum()], "not dN/dz"),
        ("z_edges nz", [EDGES[:-1], DENSITY], "lower or upper"),
        ("The first column is the lower edge", [EDGES[:-1], DENSITY], "lower edge"),
        ("z bin_1 bin_2", [CENTRES, DENSITY, DENSITY], r"table.txt\[bin_1\]"),
    ],
)
def test_invalid_redshift_distribution_is_rejected(write_text_table, header, columns, message):
    assert_rejected(read_redshifts, write_text_table(header, *columns), message)


def test_published_tables_are_read(reference_data):
    for name in ("so/nl_ilc_goal.txt", "cmbs4/nl_ilc_wide.txt", "spt3g/nl_fromstack_150_150.txt.gz"):
        ell, tt, *_ = np.loadtxt(reference_data / name, unpack=True)
        assert read_by_multipole(reference_data / name, 3000)[3000] == pytest.approx(tt[ell == 3000][0])
    assert_rejected(read_by_multipole, reference_data / "cmbs4/nlkk_wide.txt", "lensing", 3000)
    window = reference_data / "pixwin/pixel_window_n0032.fits"
    np.testing.assert_allclose(read_beam(window, 128), fits.getdata(window)["TEMPERATURE"], rtol=1e-6)
    redshifts, density = read_redshifts(reference_data / "shear/desy3_nz.txt[bin_2]")
    assert np.average(redshifts, weights=density) == pytest.approx(0.521, abs=5e-4)


def test_oversized_tables_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 1000)
    monkeypatch.setattr(files, "MAX_FITS_ROW_COUNT", 100)
    (tmp_path / "table.txt").write_bytes(text := b"1 2\n" * 1000)
    (tmp_path / "table.txt.gz").write_bytes(gzip.compress(text))
    Table({"ell": ELL}).write(tmp_path / "table.fits")
    for path in tmp_path.iterdir():
        assert_rejected(read_table, path, "over the limit")
