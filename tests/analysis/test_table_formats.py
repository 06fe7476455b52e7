"""Text dialects of tables, and the files of CAMB and CLASS."""

import gzip

import numpy as np
import pytest
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st

from skymuse.analysis.tables import read_beam, read_by_multipole, read_redshifts, read_table
from skymuse.analysis.theory_tables import read_true_spectra
from skymuse.model import fiducial_spectra


def read_column(path, name):
    (column,) = read_table(path).find_columns(name)
    return column.parse_finite_numbers().tolist()


@given(
    separator=st.sampled_from([",", ", ", ";", "\t", "   "]),
    newline=st.sampled_from(["\n", "\r\n"]),
    start=st.sampled_from(["", "\N{BYTE ORDER MARK}", "# ", "My sources\n\n", "# made in 2020, run 3\n#"]),
    compressed=st.booleans(),
)
def test_text_dialects_give_equal_tables(tmp_path_factory, separator, newline, start, compressed):
    rows = [["Name", "RA", "dec"], ["a", "1.5", "-2e1"], ["b", "3", "4"]]
    text = (start + "\n".join(map(separator.join, rows)) + "\n\n").replace("\n", newline).encode()
    path = tmp_path_factory.mktemp("table") / ("table.txt.gz" if compressed else "table.txt")
    path.write_bytes(gzip.compress(text) if compressed else text)
    assert [read_column(path, name) for name in ("ra", "dec")] == [[1.5, 3], [-20, 4]]


@pytest.mark.parametrize("note", ['"bright, variable blazar seen in all the bands"', "one; two", ""])
def test_text_cells_do_not_drop_rows(tmp_path, note):
    (path := tmp_path / "table").write_text(f"name,ra,dec,note\nA,10,-50,{note}\nB,20,-50,agn\n")
    assert read_column(path, "ra") == [10, 20]


@pytest.mark.parametrize(
    "text",
    [
        "ell,nl\n0,\n2,3\n10,5\n",
        "0 nan\n1 inf\n2 3\n10 5\n",
        "nl,ell\n3,2\n5,10\n",
        ",ell,nl\n0,2,3\n1,10,5\n",
        "My noise,\n,\nell,nl\n2,3\n10,5\n",
        "sep=,\nell,,nl,\n2,,3,\n10,,5,\n",
    ],
)
def test_spreadsheet_and_pandas_layouts_give_equal_spectra(tmp_path, text):
    (path := tmp_path / "noise.csv").write_text(text)
    assert read_by_multipole(path, 10)[[0, 2, 6, 10]].tolist() == [3, 3, 4, 5]


def test_table_errors_name_their_cause(tmp_path):
    Table({"RA": [1.0, 2.0], "shape": np.ones((2, 3))}).write(path := tmp_path / "table.fits")
    assert read_column(path, "ra") == [1, 2]
    for text, message in [
        ("2 1\n900 1\n", "to 1000, not 2 to 900"),
        ("2 1\n500 x\n1000 1\n", "'x' in data row 2"),
        ("2,1\n#DIV/0!,1\n1000,1\n", "'#DIV/0!' in data row 2"),
        ("2 1\n1000 1\n500 1\n", "increasing"),
        ("ell cl\n- text\n2 1\n1000 1\n", "neither its header"),
    ]:
        (tmp_path / "table").write_text(text)
        with pytest.raises(ValueError, match=message):
            read_by_multipole(tmp_path / "table", 1000)


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("planck2018_lenspotentialCls.dat", 0.05),
        ("planck2018_scalCls.dat", 0.05),
        ("planck2018_lensedCls.dat", "lensed"),
        ("COM_PowerSpect_CMB-base-plikHM-TTTEEE-lowl-lowE-lensing-minimum-theory_R3.01.txt", "lensed"),
    ],
)
def test_published_spectra_are_read_or_rejected(reference_data, name, outcome):
    path = reference_data / "theory" / name
    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            read_true_spectra(path, 2500)
        return
    for actual, planck in zip(read_true_spectra(path, 2500)[:2], fiducial_spectra(), strict=False):
        np.testing.assert_allclose(actual[30:2500], planck[30:2500], rtol=outcome)


def test_class_spectra_are_converted_to_microkelvin(reference_data):
    path = reference_data / "theory" / "explanatory00_cl.dat"
    ell, tt, *_, pp, _, _ = np.loadtxt(path, unpack=True)
    actual = read_true_spectra(path, 3000)
    np.testing.assert_allclose(actual.tt[2:3001] * ell * (ell + 1) / (2 * np.pi), tt * 2.7255e6**2)
    np.testing.assert_allclose(actual.pp[2:3001] * ell * (ell + 1) / (2 * np.pi), pp)


def write_spectra(path, first=2, last=5000, tail_excess=0.0, zeros_from=10**6, text="{}"):
    ell = np.arange(first, last + 1)
    tt, pp, _ = fiducial_spectra()
    tt = 0.9 * tt[ell] * (1 + tail_excess * (ell / 3500) ** 8) * ell * (ell + 1) / (2 * np.pi)
    rows = (
        f"{row[0]},{row[1]},{row[2]}" for row in zip(ell, tt, 1.2 * pp[ell] * (ell < zeros_from), strict=True)
    )
    path.write_bytes(text.format("\r\n".join(["L,TT,PP", *rows])).encode())
    return path


@pytest.mark.parametrize(
    "options", [{"first": 0}, {"text": "\N{BYTE ORDER MARK}{}"}, {"text": "# {}\r\n", "last": 3500}]
)
def test_theory_spectra_are_extended_past_last_row(tmp_path, options):
    actual = read_true_spectra(write_spectra(tmp_path / "cl.csv", **options), 3500)
    np.testing.assert_allclose(actual.tt, 0.9 * fiducial_spectra().tt)
    np.testing.assert_allclose(actual.pp, 1.2 * fiducial_spectra().pp)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tail_excess": 0.4}, "tail of a lensed spectrum"),
        ({"last": 3200}, "may be lensed"),
        ({"last": 2900}, "ends at l = 2900"),
        ({"zeros_from": 2501}, "PP .* ends at l = 2500"),
    ],
)
def test_lensed_or_short_spectra_are_rejected(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        read_true_spectra(write_spectra(tmp_path / "cl.csv", **options), 3000)


def test_beam_is_normalised_unless_ambiguous(tmp_path):
    ell = np.arange(2, 1001)
    path = tmp_path / "beam.txt"
    expected = np.exp(-(np.arange(2001) ** 2) / 1e6)
    np.savetxt(path, np.column_stack([ell, 3e-7 * expected[ell], np.full(ell.size, 1e-9)]))
    np.testing.assert_allclose(read_beam(path, 1000, extended_lmax=2000), expected, rtol=1e-4)
    np.savetxt(path, np.column_stack([ell, 1.02 * expected[ell]]))
    with pytest.raises(ValueError, match="beam_normalisation"):
        read_beam(path, 1000)
    assert [
        read_beam(path, 1000, 0, normalisation)[0].round(3) for normalisation in ("peak", "as-given")
    ] == [1, 1.02]
    np.savetxt(path, np.column_stack([ell, expected[ell], expected[ell] ** 2]))
    with pytest.raises(ValueError, match="several beams"):
        read_beam(path, 1000)


@pytest.mark.parametrize(("header", "step"), [("Source redshift", 1), ("photo z", 1), ("nz z", -1), ("", -1)])
def test_increasing_column_is_read_as_redshift(tmp_path, header, step):
    rows = np.array([[0.1, 0.2, 0.3, 0.4], [1, 3, 2, 1]])
    np.savetxt(tmp_path / "nz.txt", rows[::step].T, header=header)
    np.testing.assert_array_equal(read_redshifts(tmp_path / "nz.txt"), rows)
