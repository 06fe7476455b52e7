"""Reading of polarised flat maps: layouts, signs, frames, weights and stacks."""

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from hypothesis import given, settings
from hypothesis import strategies as st
from pixell import enmap

from skymuse.analysis._commands.outputs import prepare_output_directory
from skymuse.analysis._io.writers import write_map
from skymuse.analysis.maps import read_map
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._geometry.stokes_frame import build_frame_rotation

TQU = np.random.default_rng(0).normal(size=(3, 20, 30)) * np.array([100, 5, 5])[:, None, None]
CARDS = {
    "CTYPE1": "RA---ZEA",
    "CTYPE2": "DEC--ZEA",
    "CRPIX1": 15.5,
    "CRPIX2": 10.5,
    "CRVAL2": -57.0,
    "CDELT1": -2 / 60,
    "CDELT2": 2 / 60,
    "BUNIT": "uK",
    "POLCCONV": "COSMO",
    "FLATPOL": True,
}
STOKES_AXIS = {"CTYPE3": "STOKES", "CRPIX3": 1, "CRVAL3": 1, "CDELT3": 1}


def build_header(**changes):
    return fits.Header({key: value for key, value in (CARDS | changes).items() if value is not None})


def write_image(path, pixels, **changes):
    fits.writeto(path, np.asarray(pixels), build_header(**changes))
    return path


def write_extensions(path, *images):
    hdus = [fits.ImageHDU(pixels, build_header(**changes)) for pixels, changes in images]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path)
    return path


def write_layout(directory, layout, maps, **cards):
    """Write T, Q and U in one of the supported layouts, and return the path to read."""
    path = directory / "map.fits"
    pairs = list(zip(maps, "TQU", strict=True))
    if layout == "separate files":
        for pixels, letter in pairs:
            write_image(directory / f"map_{letter.replace('T', 'I')}.fits", pixels, **cards)
        return directory / "map_{stokes}.fits"
    if layout == "labelled extensions":
        return write_extensions(path, *((pixels, cards | {"POLTYPE": key}) for pixels, key in pairs[::-1]))
    if layout == "named extensions":
        names = [
            (pixels, cards | {"EXTNAME": f"{key}_{band}"}) for band in (90, 150) for pixels, key in pairs
        ]
        write_extensions(path, *((0 * pixels, changes) for pixels, changes in names[:3]), *names[3:])
        return directory / "map.fits[{stokes}_150]"
    pixels, changes = {
        "unlabelled cube": (maps, {}),
        "Stokes axis": (maps, STOKES_AXIS),
        "reversed axis": (maps[::-1], STOKES_AXIS | {"CRVAL3": 3, "CDELT3": -1}),
        "fourth axis": (
            np.array([*maps, 0 * maps[0]])[:, None],
            {"CTYPE3": "FREQ", "CTYPE4": "STOKES", "CRPIX4": 1, "CRVAL4": 1},
        ),
        "listed planes": (maps[[1, 2, 0]], {"STOKES": "QUI"}),
    }[layout]
    return write_image(path, pixels, **cards | changes)


LAYOUTS = [
    "unlabelled cube",
    "Stokes axis",
    "reversed axis",
    "fourth axis",
    "listed planes",
    "labelled extensions",
    "named extensions",
    "separate files",
]


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=4)
@given(
    stokes=st.sampled_from(["TQU", "QU", "T"]),
    is_iau=st.booleans(),
    keyword=st.sampled_from(["POLCCONV", "POLCONV", None]),
    unit=st.sampled_from([("uK", 1), ("K", 1e-6)]),
    block_side=st.integers(1, 2),
)
def test_layouts_give_equal_maps(tmp_path_factory, layout, stokes, is_iau, keyword, unit, block_side):
    maps = TQU * unit[1] * np.array([1, 1, -1 if is_iau else 1])[:, None, None]
    cards = {"POLCCONV": None, "BUNIT": unit[0]} | (
        {keyword: "IAU" if is_iau else "COSMO"} if keyword else {}
    )
    path = write_layout(tmp_path_factory.mktemp("maps"), layout, maps, **cards)
    convention = None if keyword or stokes == "T" else "iau" if is_iau else "healpix"
    sky = read_map(path, stokes=stokes, convention=convention, coarsest_arcmin=2 * block_side)
    expected = TQU.reshape(3, 20 // block_side, block_side, -1, block_side).mean(axis=(2, 4))
    expected = expected[0] if stokes == "T" else expected[-len(stokes) :]
    np.testing.assert_allclose(sky.pixels, expected)
    np.testing.assert_allclose(sky.read_maps([path], "split")[0], expected, rtol=1e-6)
    assert (sky.stokes, sky.stokes_frame) == (stokes, None if stokes == "T" else "grid")


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("convention", ["healpix", "iau"])
def test_e_modes_from_pixell_are_pure_e_with_positive_te(tmp_path, convention, is_mirrored):
    shape, wcs = enmap.geometry(pos=(0, 0), shape=(33, 45), res=np.radians(2 / 60), proj="car")
    if wcs.wcs.cdelt[0] > 0:
        wcs.wcs.cdelt[0] *= -1
    temperature = enmap.enmap(np.random.default_rng(1).normal(0, 100, shape), wcs)
    modes = enmap.fft(temperature - temperature.mean())
    maps = enmap.harm2map(enmap.enmap([modes, 0.05 * modes, 0 * modes], wcs), iau=convention == "iau")
    enmap.write_map(str(tmp_path / "map.fits"), maps[..., ::-1] if is_mirrored else maps)
    sky = read_map(tmp_path / "map.fits", unit="uK", stokes="TQU", convention=convention)
    rotation = build_frame_rotation(sky.grid, "TQU", sky.stokes_frame, is_flat=False)
    pixels = sky.pixels if rotation is None else np.einsum("ijyx,jyx->iyx", rotation, sky.pixels)
    t, e, b = StokesBasis(sky.grid, "TQU").to_fields(np.fft.rfft2(pixels))
    tolerance = 1e-3 * np.abs(e).max()
    np.testing.assert_allclose(e, 0.05 * t, atol=tolerance)
    np.testing.assert_allclose(b, 0, atol=tolerance)
    np.testing.assert_allclose(read_map(maps, unit="uK", stokes="QU").pixels, maps[1:])


@pytest.mark.parametrize("stokes", ["QU", "TQU"])
@pytest.mark.parametrize("frame", ["north", "grid"])
def test_written_map_is_read_back_and_its_cards_suit_pixell(tmp_path, stokes, frame):
    path, maps = tmp_path / "map.fits", TQU[-len(stokes) :]
    write_map(path, maps, WCS(build_header()), "uK", "A test map.", stokes, frame)
    sky = read_map(path, stokes=stokes)
    assert sky.stokes_frame == frame
    np.testing.assert_allclose(sky.pixels, maps, rtol=1e-6)
    with fits.open(path) as hdus:
        assert enmap.get_stokes_flips(hdus[0]).tolist() == [-1, -1, -1]
        hdus[0].header["POLCCONV"] = "IAU"
        assert enmap.get_stokes_flips(hdus[0]).tolist() == [stokes.index("U"), -1, -1]


def test_weighted_maps_are_solved_for_q_and_u(tmp_path):
    angles = np.random.default_rng(1).uniform(0, 2 * np.pi, (9, 20, 30))
    pointing = np.array([np.ones(angles.shape), np.cos(angles), np.sin(angles)])
    weights = np.einsum("ihyx,jhyx->ijyx", pointing, pointing) * np.arange(30)
    weighted = np.einsum("ijyx,jyx->iyx", weights, TQU / 1000)
    cards = {"BUNIT": None, "UNITS": "Tcmb", "WEIGHTED": True, "POLCCONV": "IAU", "FLATPOL": False}
    images = [(pixels, cards | {"POLTYPE": letter}) for pixels, letter in zip(weighted, "TQU", strict=True)]
    for row, column in zip(*np.triu_indices(3), strict=True):
        images.append((weights[row, column], cards | {"ISWEIGHT": True, "WTYPE": "TQU"[row] + "TQU"[column]}))
    sky = read_map(write_extensions(tmp_path / "map.fits", *images), stokes="QU")
    assert sky.stokes_frame == "north" and np.isnan(sky.pixels[..., 0]).all()
    np.testing.assert_allclose(sky.pixels[..., 1:], np.array([TQU[1], -TQU[2]])[..., 1:])
    for count in (4, 8):
        with pytest.raises(ValueError, match="WEIGHTED"):
            read_map(write_extensions(tmp_path / f"{count}.fits", *images[:count]), stokes="QU")


@pytest.mark.parametrize(
    ("pixels", "cards", "options", "message"),
    [
        (TQU, {"POLCCONV": None}, {}, "no POLCCONV card, so the sign of U is unknown"),
        (TQU, {"POLCCONV": None, "BUNIT": None}, {}, "give --unit .*; .* give --convention"),
        (TQU, {"POLCCONV": "other"}, {}, "POLCCONV OTHER, so the sign of U is unknown"),
        (TQU, {}, {"convention": "iau"}, "POLCCONV COSMO, but convention is iau"),
        (TQU, {}, {"stokes_frame": "north"}, "FLATPOL = T"),
        (TQU, {"FLATPOL": False}, {"pixel_arcmin": 2}, "leave out pixel_arcmin"),
        (TQU, {"CDELT1": 2 / 60}, {"pixel_arcmin": 2}, "leave out pixel_arcmin"),
        (TQU, {}, {"stokes": "IQU"}, "stokes must be one of"),
        (TQU, {}, {"stokes": "T", "convention": "iau"}, "apply to Q and U"),
        (TQU[0], {"POLCCONV": None}, {}, "no axis of Stokes QU"),
        (TQU[1:], {}, {"stokes": "TQU"}, "no axis of Stokes TQU"),
        (TQU[1:], {"STOKES": "QU"}, {"stokes": "TQU"}, "and no temperature"),
        (TQU[:2], STOKES_AXIS, {}, "and no U"),
        (TQU[::-1], {}, {}, "too bright"),
        (TQU, {"STOKES": "E"}, {}, "and no Q"),
        (TQU, {"BUNIT": "K_RJ"}, {}, "not thermodynamic"),
        (np.array([TQU, TQU]), {}, {}, "holds 2 maps of QU"),
        (TQU, STOKES_AXIS, {"plane": 0}, "plane 0 of .* is not Stokes Q or U"),
    ],
)
def test_ambiguous_map_is_rejected(tmp_path, pixels, cards, options, message):
    with pytest.raises(ValueError, match=message):
        read_map(write_image(tmp_path / "map.fits", pixels, **cards), **{"stokes": "QU"} | options)


def test_list_of_paths_is_rejected():
    with pytest.raises(ValueError, match=r"put \{stokes\} for the letter"):
        read_map(["q.fits", "u.fits"], stokes="QU")


def test_plane_selects_one_of_several_maps(tmp_path):
    np.save(tmp_path / "maps.npy", [TQU, 2 * TQU])
    sky = read_map(tmp_path / "maps.npy", unit="uK", pixel_arcmin=2, stokes="QU", plane=4, box=[2, 12, 0, 8])
    np.testing.assert_allclose(sky.pixels, 2 * TQU[1:, :8, 2:12])


def test_stacks_follow_their_own_signs_and_must_share_the_frame(tmp_path):
    sky = read_map(write_image(tmp_path / "map.fits", TQU, POLCCONV="IAU"), stokes="QU")
    expected = np.array([sky.pixels, 2 * sky.pixels])
    for index, maps in enumerate(expected):
        for pixels, letter in zip(maps, "qu", strict=True):
            write_image(tmp_path / f"split{index}_{letter}.fits", pixels)
    np.save(tmp_path / "splits.npy", [TQU, 2 * TQU])
    for name in ("split*_{stokes}.fits", "split[01]_{stokes}.fit?", "splits.npy"):
        np.testing.assert_allclose(sky.read_maps([tmp_path / name], "split"), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="the map's stokes_frame is 'grid'"):
        sky.read_maps([write_image(tmp_path / "north.fits", TQU, FLATPOL=False)], "split")


@pytest.mark.parametrize(("stokes", "expected_factor"), [("T", 1), ("TQU", 1), ("QU", 2 / 3)])
@pytest.mark.parametrize("is_matrix", [False, True])
def test_inverse_variance_is_that_of_temperature(stokes, expected_factor, is_matrix):
    sky = read_map(TQU, unit="uK", pixel_arcmin=2, stokes=stokes)
    depth = np.broadcast_to(np.linspace(1, 4, 30), (20, 30))
    weights = np.multiply.outer(np.diag([1, 1 / 2, 1 / 4]) if is_matrix else [1, 1 / 2, 1 / 4], depth)
    np.testing.assert_allclose(sky.read_inverse_variance(weights), expected_factor * depth)
    np.testing.assert_allclose(sky.read_inverse_variance(depth), depth)


def test_different_depth_patterns_are_rejected():
    sky = read_map(TQU, unit="uK", pixel_arcmin=2, stokes="TQU")
    weights = np.ones(TQU.shape)
    weights[1:] *= np.linspace(0.3, 0.6, 30)[None, None]
    with pytest.raises(ValueError, match="one pattern of depth"):
        sky.read_inverse_variance(weights)


@pytest.mark.parametrize(("stokes", "expected_columns"), [("T", [0]), ("QU", [1, 2]), ("TQU", [0, 1, 2])])
def test_mask_cube_drops_pixels_of_any_fitted_parameter(stokes, expected_columns):
    mask = np.ones(TQU.shape)
    mask[range(3), :, range(3)] = 0
    sky = read_map(TQU, mask, unit="uK", pixel_arcmin=2, stokes=stokes)
    assert np.flatnonzero(sky.mask[0] == 0).tolist() == expected_columns


def test_results_may_not_replace_one_of_separate_files(tmp_path):
    with pytest.raises(ValueError, match="would replace the input"):
        prepare_output_directory(tmp_path, ["map_T.fits"], True, [tmp_path / "map_{stokes}.fits"])
