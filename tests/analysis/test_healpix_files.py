"""Reading and writing of HEALPix maps and masks, and detection of corrupt FITS files."""

import gzip
import tracemalloc

import healpy
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from hypothesis import given, settings
from hypothesis import strategies as st

from skymuse.analysis._healpix import files
from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._healpix.writers import write_healpix
from skymuse.analysis._ilc.masks import build_sky_mask
from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.analysis.maps import read_map
from skymuse.analysis.tables import read_table

SKY = np.random.default_rng(0).normal(0, 50, 192).round()
PIXELS = np.arange(192)


@settings(max_examples=25)
@given(
    nside=st.sampled_from([4, 32]),
    nested=st.booleans(),
    partial=st.booleans(),
    fields=st.sampled_from([1, 3]),
    dtype=st.sampled_from([np.float32, np.float64]),
    suffix=st.sampled_from([".fits", ".fits.gz"]),
)
def test_healpix_layouts_give_equal_maps(tmp_path_factory, nside, nested, partial, fields, dtype, suffix):
    path = tmp_path_factory.mktemp("map") / f"map{suffix}"
    maps = np.random.default_rng(nside).normal(size=(fields, 12 * nside**2))
    maps[:, 3] = healpy.UNSEEN
    healpy.write_map(path, healpy.reorder(maps, r2n=True) if nested else maps, nested, dtype, partial=partial)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "BLOCK_PIXEL_COUNT", 5000)
        actual = files.read_weighted_sum([HealpixHeader.from_path(path)], [2.0])
    np.testing.assert_allclose(actual, np.where(maps[0] == healpy.UNSEEN, np.nan, 2 * maps[0]), rtol=1e-6)


@pytest.mark.parametrize("nside", [2, 64])
def test_healpy_reads_written_maps(tmp_path, nside):
    pixels = np.random.default_rng(0).normal(size=12 * nside**2).astype(np.float32)
    for name, values in (("map", pixels), ("mask", pixels > 0)):
        write_healpix(tmp_path / name, values, "VALUE", "uK", "G")
        assert np.array_equal(healpy.read_map(tmp_path / name), values)
        header = HealpixHeader.from_path(tmp_path / name)
        assert (header.nside, header.frame, header.unit) == (nside, "G", "uK")


def test_file_of_several_masks_is_rejected(tmp_path):
    healpy.write_map(
        tmp_path / "masks.fits", np.ones((2, 48)), dtype=np.float32, column_names=["GAL020", "GAL070"]
    )
    with pytest.raises(ValueError, match="GAL020, GAL070"):
        HealpixHeader.from_mask_path(tmp_path / "masks.fits")


@pytest.mark.parametrize(("nside", "frame"), [(16, "C"), (128, "C"), (32, "G"), (128, "G"), (16, "E")])
def test_mask_is_converted_to_target_nside_and_frame(tmp_path, nside, frame):
    centre = SkyCoord(70, -30, unit="deg")
    converted_centre = centre.transform_to(
        {"C": "icrs", "G": "galactic", "E": "barycentricmeanecliptic"}[frame]
    )
    mask = np.ones(12 * nside**2)
    mask[healpy.query_disc(nside, converted_centre.cartesian.xyz.value, np.radians(20))] = 0
    healpy.write_map(
        tmp_path / "mask.fits", healpy.reorder(mask, r2n=True), nest=True, dtype=np.float32, coord=frame
    )
    header = HealpixHeader.from_path(tmp_path / "mask.fits")
    keep = files.read_mask(header, target=header._replace(nside=32, frame="C"))
    distance_deg = np.degrees(
        np.arccos(centre.cartesian.xyz.value @ np.array(healpy.pix2vec(32, np.arange(keep.size))))
    )
    assert not keep[distance_deg < (20 if nside > 32 else 17)].any() and keep[distance_deg > 24].all()


def write_healpix_table(path, columns, **cards):
    hdu = fits.table_to_hdu(Table(columns))
    hdu.header.update({"NSIDE": 4, "ORDERING": "RING"} | cards)
    hdu.writeto(path, overwrite=True)
    return path


def read_pixels(path):
    return files.read_weighted_sum([HealpixHeader.from_path(path)], [1.0])


@pytest.mark.parametrize(
    ("columns", "cards"),
    [
        ({"PIXEL": PIXELS[:9:-1], "T": SKY[:9:-1]}, {}),
        ({"SIGNAL": SKY[10:], "PIXEL": PIXELS[10:]}, {"INDXSCHM": "EXPLICIT"}),
        ({"N": PIXELS[10:], "T": SKY[10:]}, {"OBJECT": "PARTIAL"}),
        *(({"PIXEL": kind(PIXELS[10:]), "T": SKY[10:]}, {}) for kind in (np.uint16, np.uint32, np.uint64)),
        ({"T": np.where(PIXELS < 10, -9999, SKY)}, {"BAD_DATA": -9999}),
        ({"T": np.int32(np.where(PIXELS < 10, -9999, SKY))}, {"TNULL1": -9999}),
        ({"T": np.where(PIXELS < 10, 1e-6 * healpy.UNSEEN, SKY)}, {}),
        ({"Q": np.zeros_like(SKY), "U": np.zeros_like(SKY), "I": np.where(PIXELS < 10, np.nan, SKY)}, {}),
    ],
)
def test_missing_pixel_encodings_give_nan(tmp_path, columns, cards):
    actual = read_pixels(write_healpix_table(tmp_path / "map.fits", columns, **cards))
    np.testing.assert_array_equal(actual, np.where(PIXELS < 10, np.nan, SKY))


@pytest.mark.parametrize(
    ("columns", "cards", "cause"),
    [
        ({"PIXEL": PIXELS + 1, "T": SKY}, {}, "from 0 to 191"),
        ({"PIXEL": PIXELS // 2, "T": SKY}, {}, "more than once"),
        ({"Q": SKY, "U": SKY}, {}, "no column named I or T"),
        ({"T": SKY}, {"COORDSYS": "SGAL"}, "COORDSYS SGAL"),
        ({"T": SKY}, {"NSIDE": 8192}, "192 pixels"),
    ],
)
def test_invalid_healpix_tables_are_rejected(tmp_path, columns, cards, cause):
    with pytest.raises(ValueError, match=cause):
        read_pixels(write_healpix_table(tmp_path / "map.fits", columns, **cards))


@pytest.mark.parametrize(
    ("name", "frame"), [("ICRS", "C"), ("fk5", "C"), ("Galactic", "G"), ("ECLIPTIC", "E")]
)
def test_frame_names_are_parsed(tmp_path, name, frame):
    assert (
        HealpixHeader.from_path(write_healpix_table(tmp_path / "map.fits", {"T": SKY}, COORDSYS=name)).frame
        == frame
    )


@pytest.mark.parametrize("reader", [read_pixels, read_table, lambda path: read_map(path, None, "uK", 2.0)])
def test_corrupt_gzip_is_rejected(tmp_path, reader):
    path = tmp_path / "map.fits"
    values = np.random.default_rng(0).normal(size=12 * 32**2)
    if reader in (read_pixels, read_table):
        write_healpix_table(path, {"T": values}, NSIDE=32)
    else:
        fits.writeto(path, values.reshape(96, -1))
    # At compression level 0, only the checksum reveals a changed byte.
    archive = gzip.compress(path.read_bytes(), 0)
    for name, content in {
        "changed": archive[:20_000] + b"abc" + archive[20_003:],
        "truncated": archive[:50_000],
    }.items():
        (corrupt_path := tmp_path / f"{name}.fits.gz").write_bytes(content)
        with pytest.raises(ValueError, match="whole FITS"):
            reader(corrupt_path)


@pytest.mark.parametrize("reader", [read_pixels, read_table])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_truncated_table_is_rejected_before_allocation(tmp_path, reader, compress):
    path = write_healpix_table(tmp_path / "map.fits", {"T": SKY}, NSIDE=4096)
    cards = (str(fits.Card("NAXIS2", rows))[:30].encode() for rows in (192, 12 * 4096**2))
    path.write_bytes(compress(path.read_bytes().replace(*cards)))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="truncated"):
            reader(path)
        assert tracemalloc.get_traced_memory()[1] < 1e7
    finally:
        tracemalloc.stop()


def test_catalogue_units_and_headers_position_the_holes(tmp_path):
    sky = write_healpix_table(tmp_path / "map.fits", {"T": SKY}, COORDSYS="C")
    ra, dec = healpy.pix2ang(4, holes := PIXELS[::16], lonlat=True)

    def find_masked_pixels(name, **settings):
        settings = IlcSettings(sources=tmp_path / name, **settings)
        return np.flatnonzero(~build_sky_mask(settings, HealpixHeader.from_path(sky), 1.0, "T")).tolist()

    radians = {"RA": np.radians(ra), "DEC": np.radians(dec), "FLUX": np.full(ra.size, 0.1)}
    Table(radians, units=["rad", "rad", "Jy"]).write(tmp_path / "own.fits")
    assert find_masked_pixels("own.fits") == holes.tolist()
    with pytest.raises(ValueError, match="--flux-unit Jy"):
        find_masked_pixels("own.fits", flux_unit="mJy")
    Table(radians).write(tmp_path / "radians.csv")
    with pytest.raises(ValueError, match="radians"):
        find_masked_pixels("radians.csv", flux_unit="Jy")
    for header, row, columns in [
        ("ra,dec,flux_mjy", "{},{},100,", {}),
        ("# ra dec flux_mjy", "{},{},100", {}),
        ("# ra,dec,flux_mjy\n# deg,deg,mJy", "{},{},100 # bright", {}),
        ("name,ra,dec,flux_mjy", "src#1,{},{},100", {}),
        ("", "{} {} 100", {"ra": "0", "dec": "1", "flux": "2"}),
    ]:
        (tmp_path / "list").write_text("\n".join([header, *map(row.format, ra, dec)]))
        assert find_masked_pixels("list", flux_unit="mJy", columns=columns) == holes.tolist(), header


def test_inverted_source_mask_is_rejected_but_small_footprint_is_accepted(tmp_path):
    nside = 256
    random = np.random.default_rng(0)
    x, _, z = healpy.pix2vec(nside, np.arange(12 * nside**2))
    holes = random.random(z.size) < 0.03
    for keep in (~holes, z > 0.999, (np.abs(z) < 0.02) & (x > 0) & ~holes):
        healpy.write_map(path := tmp_path / "mask.fits", keep, dtype=np.uint8, overwrite=True)
        assert np.array_equal(files.read_mask(HealpixHeader.from_path(path)), keep)
    healpy.write_map(path, holes, dtype=np.uint8, overwrite=True)
    with pytest.raises(ValueError, match="1 must mean keep"):
        files.read_mask(HealpixHeader.from_path(path))
