"""Properties of every table reader: formats preserve values, and invalid input gives a `ValueError`."""

from functools import partial
from io import BytesIO

import numpy as np
import pytest
from astropy.table import Table
from hypothesis import given, settings
from hypothesis import strategies as st

from skymuse.analysis._ilc.catalogues import read_clusters, read_sources
from skymuse.analysis._settings.base import read_toml
from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.analysis.tables import (
    read_beam,
    read_by_multipole,
    read_modes,
    read_redshifts,
    read_transfer_function,
)
from skymuse.analysis.theory_tables import read_foreground_template, read_true_spectra
from skymuse.model import fiducial_spectra

LMAX = 5
CATALOGUE_OPTIONS = {"settings": IlcSettings(flux_unit="mJy", mass_unit="Msun"), "frame": "C"}
READERS = [
    *(
        partial(reader, lmax=LMAX)
        for reader in (read_beam, read_by_multipole, read_modes, read_transfer_function, read_true_spectra)
    ),
    partial(read_foreground_template, lmin=2, lmax=LMAX),
    read_redshifts,
    partial(read_sources, **CATALOGUE_OPTIONS),
    partial(read_clusters, **CATALOGUE_OPTIONS),
]
WRITERS = {
    "table.fits": lambda table, path: table.write(path),
    "table.fits.gz": lambda table, path: table.write(path),
    "table.ecsv": lambda table, path: table.write(path),
    "table.txt": lambda table, path: table.write(path, format="ascii.commented_header"),
    "table.tsv": lambda table, path: table.write(path, format="ascii.tab"),
    "indexed.csv.gz": lambda table, path: table.to_pandas().to_csv(path),
    "spreadsheet.csv": lambda table, path: table.to_pandas().to_csv(
        path,
        sep=";",
        decimal=",",
        index=False,
        lineterminator="\r\n",
        encoding="utf-8-sig",
        float_format="%.16e",
    ),
}
NAME_LIST = (
    "ell l_min l_max tt pp bb kk Dl W_l bl nl[K^2] cl[1e999] z z_min z_max counts dN/dlnz ra dec glon glat "
    "flux log_flux mass logM500 x y index deg mJy [ ( 0 1"
)
NAMES = st.sampled_from(NAME_LIST.split())
NUMBERS = st.one_of(
    st.integers(-1, 8).map(str),
    st.floats().map(repr),
    st.sampled_from(
        ["", "1e308", "-1e308", "1e-320", "5e14", "1,5", "1D3", "1:2:3", "9" * 400, "True", '"', "#"]
    ),
)


@st.composite
def draw_table_text(draw):
    """Draw text near enough to a table that it reaches the checks after parsing."""
    header = draw(
        st.lists(NAMES, min_size=1, max_size=5)
        | st.sampled_from(
            [["ra", "dec", "flux", "mass", "z"], ["ell", "tt", "pp", "bb"], ["z_min", "counts"]]
        )
    )
    row_count = draw(st.integers(0, 7))
    delimiter = draw(st.sampled_from(",; \t"))
    rows = [[str(row)] + [str(1 / (row + 1))] * (len(header) - 1) for row in range(row_count)]
    rows = [header, *rows] if draw(st.booleans()) else [*rows, header][: row_count or 1]
    for _ in range(draw(st.integers(0, 4))):
        draw(st.sampled_from(rows))[draw(st.integers(0, len(header) - 1))] = draw(
            NUMBERS | st.text(max_size=3)
        )
    return "\n".join(map(delimiter.join, rows))


def assert_read_or_rejected(path, readers=READERS):
    """Assert that each reader returns finite values or names `path` in a `ValueError`, without a warning."""
    for reader in readers:
        try:
            result = reader(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert all(
                np.isfinite(part).all() for part in (result if isinstance(result, tuple) else [result])
            )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@settings(max_examples=40)
@given(content=st.binary() | (st.text() | draw_table_text() | draw_table_text()).map(str.encode))
def test_arbitrary_text_is_read_or_rejected(directory, content):
    (path := directory / "table.txt").write_bytes(content)
    assert_read_or_rejected(path)
    assert_read_or_rejected(path, [lambda path: len(read_toml(path))])


@settings(max_examples=20)
@given(name=st.sampled_from(["table.fits", "table.ecsv", "indexed.csv.gz"]), data=st.data())
def test_corrupt_file_is_read_or_rejected(directory, name, data):
    (path := directory / name).unlink(missing_ok=True)
    WRITERS[name](Table({"ell": np.arange(7), "tt": np.ones(7)}, units={"tt": "uK2"}), path)
    content = BytesIO(original := path.read_bytes())
    content.seek(
        data.draw(st.sampled_from([index for index, byte in enumerate(original) if byte not in b" \0"]))
    )
    content.write(data.draw(st.binary(min_size=1, max_size=3) | st.sampled_from([b"9", b"-", b"A", b" "])))
    path.write_bytes(content.getvalue())
    assert_read_or_rejected(path, READERS[1:2])


@settings(max_examples=8)
@given(name=st.sampled_from(list(WRITERS)), seed=st.integers(0, 2**32), is_reversed=st.booleans())
def test_every_format_preserves_values(tmp_path_factory, name, seed, is_reversed):
    def write_table(**columns):
        path = tmp_path_factory.mktemp("table") / name
        WRITERS[name](Table(dict(reversed(columns.items())) if is_reversed else columns), path)
        return path

    values = np.random.default_rng(seed).uniform(0.6, 0.9, LMAX + 1)
    values[0] = 1
    ell = np.arange(LMAX + 1)
    path = write_table(ell=ell, value=values)
    for reader in (read_beam, read_by_multipole, read_transfer_function):
        np.testing.assert_allclose(reader(path, LMAX), values)
    np.testing.assert_allclose(read_foreground_template(path, 2, LMAX)[2 : LMAX + 1], values[2:])
    np.testing.assert_allclose(read_modes(write_table(ell=ell, mode=values / 100), LMAX), [values / 100])
    np.testing.assert_allclose(read_redshifts(write_table(z=ell / 7, nz=values)), [ell / 7, values])
    path = write_table(ra=300 * values, dec=80 * values, flux=values, mass=1e15 * values, z=values)
    centres, flux = read_sources(path, **CATALOGUE_OPTIONS)
    np.testing.assert_allclose([flux, centres[:, 2]], [values, np.sin(np.radians(80 * values))])
    np.testing.assert_allclose(read_clusters(path, **CATALOGUE_OPTIONS)[1:], [1e15 * values, values])
    ell = np.arange(2, 3600, 100)
    tt, pp, _ = fiducial_spectra()
    spectra = read_true_spectra(write_table(ell=ell, tt=values[1] * tt[ell], pp=values[2] * pp[ell]), 3000)
    np.testing.assert_allclose(spectra[:2], [values[1] * tt, values[2] * pp])
