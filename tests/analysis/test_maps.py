"""Reading of flat maps, masks and stacks: formats, units, boxes and averaging."""

import numpy as np
import pytest
from astropy import units
from astropy.io import fits
from astropy.wcs import WCS
from hypothesis import given, settings
from hypothesis import strategies as st
from independent import ARCMIN, compute_multipoles, draw_gaussian_map
from pixell import enmap
from scipy import fft

from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._ilc.flat import _read_stacks
from skymuse.analysis._io.writers import write_map
from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.analysis.maps import read_map
from skymuse.model import FlatSky, fiducial_spectra
from skymuse.model._core.units import get_microkelvin_factor
from skymuse.model._geometry.linear_operators import multiply_filter_responses
from skymuse.model._observation.aliasing import compute_aliased_power

PIXELS = np.random.default_rng(0).normal(0, 100, (20, 30))


def build_header(projection="ZEA", **changes):
    cards = {"CTYPE1": f"RA---{projection}", "CTYPE2": f"DEC--{projection}", "CRPIX1": 15.5, "CRPIX2": 10.5}
    return fits.Header(cards | {"CDELT1": -2 / 60, "CDELT2": 2 / 60, "BUNIT": "uK"} | changes)


@pytest.mark.parametrize(
    ("unit", "factor"),
    [
        ("K", 1e6),
        ("K_CMB", 1e6),
        ("Kcmb", 1e6),
        ("mK", 1e3),
        ("uK", 1),
        ("muK", 1),
        ("\xb5K", 1),
        ("uK_CMB ", 1),
        ("mK,thermodynamic", 1e3),
        ("mK, thermodynamic", 1e3),
        ("mK (thermodynamic)", 1e3),
        ("mK_CMB", 1e3),
        ("Tcmb", 1e3),
        ("[uK-CMB]", 1),
        (r"$\mu K_{\rm CMB}$", 1),
        ("10**-6 K", 1),
    ],
)
def test_temperature_units_are_converted(unit, factor):
    assert get_microkelvin_factor(unit) == factor


@pytest.mark.parametrize("unit", ["Jy/sr", "K_RJ", "uK^2", "nK", "y", "mK,antenna", "(K_CMB)^2", "Trj"])
def test_other_units_are_rejected(unit):
    with pytest.raises(ValueError, match="unknown unit"):
        get_microkelvin_factor(unit)


@settings(max_examples=25)
@given(
    st.sampled_from([">f4", ">f8", "<f8"]),
    st.sampled_from(["map.fits", "map.fits.gz"]),
    st.sampled_from(["ZEA", "TAN", "CAR", "CEA"]),
    st.sampled_from([("uK", 1), ("mK", 1e-3), ("K", 1e-6)]),
    st.booleans(),
    st.booleans(),
)
def test_file_formats_give_equal_maps(
    tmp_path_factory, dtype, name, projection, unit, in_extension, extra_axis
):
    path = tmp_path_factory.mktemp("maps") / name
    pixels = (PIXELS * unit[1]).astype(dtype)
    cards = build_header(projection, BUNIT=unit[0])
    pixels = pixels[None] if extra_axis else pixels
    hdus = (
        [fits.PrimaryHDU(), fits.ImageHDU(pixels, cards)]
        if in_extension
        else [fits.PrimaryHDU(pixels, cards)]
    )
    fits.HDUList(hdus).writeto(path)
    sky = read_map(path)
    np.testing.assert_allclose(sky.pixels, PIXELS, rtol=1e-6)
    np.testing.assert_allclose(sky.grid.pixel_arcmin, 2, rtol=1e-4)


def test_car_pixels_narrow_away_from_the_equator(tmp_path):
    fits.writeto(tmp_path / "map.fits", PIXELS, build_header("CAR", CRPIX2=10.5 + 60 * 30))
    np.testing.assert_allclose(read_map(tmp_path / "map.fits").grid.pixel_arcmin, (2, 1), rtol=1e-4)


def test_distorted_patch_is_rejected(tmp_path):
    fits.writeto(tmp_path / "map.fits", PIXELS, build_header("TAN", CDELT1=-2, CDELT2=2))
    with pytest.raises(ValueError, match="reproject"):
        read_map(tmp_path / "map.fits")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"CDELT1": -1 / 60}, "other pixels"),
        ({"CRPIX1": 16}, "other pixels"),
        ({"CRPIX2": 14.5}, "does not cover"),
    ],
)
def test_misaligned_mask_is_rejected(tmp_path, changes, message):
    fits.writeto(tmp_path / "map.fits", PIXELS, build_header())
    fits.writeto(tmp_path / "mask.fits", np.ones_like(PIXELS), build_header(**changes))
    with pytest.raises(ValueError, match=message):
        read_map(tmp_path / "map.fits", tmp_path / "mask.fits")


@pytest.mark.parametrize("dtype", [np.uint8, ">i2", np.float32])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_larger_or_mirrored_mask_is_matched_by_its_coordinates(tmp_path, dtype, is_mirrored):
    fits.writeto(tmp_path / "map.fits", PIXELS, build_header())
    mask = np.pad(PIXELS > 0, ((2, 3), (0, 4))).astype(dtype)
    cards = {"CRPIX2": 12.5}
    if is_mirrored:
        mask = mask[::-1, ::-1]
        cards = {"CDELT1": 2 / 60, "CDELT2": -2 / 60, "CRPIX1": 19.5, "CRPIX2": 13.5}
    fits.writeto(tmp_path / "mask.fits", mask, build_header(**cards))
    assert np.array_equal(read_map(tmp_path / "map.fits", tmp_path / "mask.fits").mask, PIXELS > 0)


def test_stacks_extensions_and_arrays_give_the_temperature(tmp_path):
    stokes = np.array([PIXELS, PIXELS[::-1] / 20, PIXELS[:, ::-1] / 20])
    fits.writeto(tmp_path / "stack.fits", stokes, build_header())
    extensions = {"Q": stokes[1], "T": PIXELS, "MASK": (PIXELS > 0).astype(float)}
    fits.HDUList(
        [
            fits.PrimaryHDU(),
            *(fits.ImageHDU(values, build_header(), name) for name, values in extensions.items()),
        ]
    ).writeto(tmp_path / "named.fits")
    fits.HDUList(
        [
            fits.PrimaryHDU(),
            fits.CompImageHDU(PIXELS, build_header(), quantize_level=0, compression_type="GZIP_2"),
        ]
    ).writeto(tmp_path / "map.fits.fz")
    np.save(tmp_path / "stack.npy", np.asfortranarray(stokes / 1e6).astype(">f8"))
    np.save(tmp_path / "mask.npy", PIXELS > 0)
    skies = [
        read_map(tmp_path / "stack.fits", np.where(PIXELS > 0, 1, np.nan)),
        read_map(tmp_path / "named.fits", tmp_path / "named.fits[MASK]"),
        read_map(tmp_path / "map.fits.fz", tmp_path / "mask.npy"),
        read_map(tmp_path / "stack.npy", tmp_path / "mask.npy", "K", 2),
        read_map(PIXELS, PIXELS > 0, "uK", 2),
        read_map(enmap.ndmap(stokes, WCS(build_header("CAR"))), PIXELS > 0, "uK"),
    ]
    for sky in skies:
        np.testing.assert_allclose(sky.pixels, PIXELS)
        np.testing.assert_allclose(sky.grid.pixel_arcmin, 2, rtol=1e-4)
        assert np.array_equal(sky.mask, PIXELS > 0)


def test_one_stokes_cube_is_one_map_of_a_set(tmp_path):
    np.save(tmp_path / "stokes.npy", [PIXELS, PIXELS / 20, PIXELS / 20])
    np.save(tmp_path / "three.npy", [PIXELS, -PIXELS, PIXELS])
    sky = read_map(PIXELS, None, "uK", 2)
    assert [len(sky.read_maps([tmp_path / name], "mock")) for name in ("stokes.npy", "three.npy")] == [1, 3]


def test_box_may_cross_180_degrees_but_must_overlap_map():
    pixels = enmap.ndmap(PIXELS, WCS(build_header("CAR", CRPIX1=15.5 + 180 * 30)))
    sky = read_map(pixels, unit="uK", box=(179.8, 180.2, -0.2, 0.2))
    np.testing.assert_allclose(sky.pixels, PIXELS[4:16, 9:21])
    np.testing.assert_allclose(sky.wcs.pixel_to_world_values(5.5, 5.5), (180, 0), atol=1e-9)
    with pytest.raises(ValueError, match="mostly outside"):
        read_map(pixels, unit="uK", box=(180, 182, 0, 2))


def test_unit_may_be_an_astropy_unit():
    np.testing.assert_allclose(read_map(PIXELS / 1e3, None, units.mK, 2).pixels, PIXELS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"box": [1, 2, 3]}, "box must be four"),
        ({"box": [1, 2, 3, np.nan]}, "box must be four"),
        ({"box": np.eye(2)}, "pixell's box"),
        ({"box": [0, 1, 0, 1] * units.deg}, "box must be a plain"),
        ({"unit": 1e6}, "unit must be"),
        ({"unit": units.Jy}, "unknown unit"),
        ({"pixel_arcmin": 2 * units.arcmin}, "pixel_arcmin must be"),
        ({"pixel_arcmin": 0}, "pixel_arcmin must be"),
        ({"coarsest_arcmin": np.inf}, "coarsest_arcmin must be"),
    ],
)
def test_invalid_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        read_map(PIXELS, **{"unit": "uK", "pixel_arcmin": 2} | options)


def test_errors_for_ambiguous_files_name_the_remedy(tmp_path):
    fits.writeto(bands := tmp_path / "bands.fits", np.array([PIXELS, PIXELS + 1, PIXELS + 2]), build_header())
    np.save(objects := tmp_path / "objects.npy", np.array([[{}] * 5] * 5))
    np.testing.assert_allclose(read_map(bands, plane=2).pixels, PIXELS + 2)
    for arguments, message in [
        ((bands,), "--plane"),
        ((PIXELS,), "--unit"),
        ((PIXELS, None, "uK"), "--pixel-arcmin"),
        ((PIXELS, 255 * (PIXELS > 0), "uK", 2), "from 0 to 255"),
        ((objects,), "file of numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_map(*arguments)


@pytest.mark.parametrize("matrix", ["CDELT", "PC", "CD"])
@pytest.mark.parametrize("box", [(359.7, 0.2, -0.2, 0.3), (0.2, -0.3, 0.3, -0.2)])
def test_cropping_and_averaging_preserve_sky_coordinates(tmp_path, matrix, box):
    cards = build_header(CDELT1=-0.5 / 60, CDELT2=1 / 60, CRPIX1=100.5, CRPIX2=50.5)
    if matrix == "PC":
        cards.update(PC1_1=0.96, PC1_2=0.56, PC2_1=-0.14, PC2_2=0.96)
    if matrix == "CD":
        cards.update(CD1_1=cards.pop("CDELT1"), CD2_2=cards.pop("CDELT2"))

    def evaluate_field(wcs, shape):
        ra, dec = wcs.pixel_to_world_values(*np.indices(shape)[::-1])
        return (ra + 180) % 360 - 180 + 3 * dec

    fits.writeto(tmp_path / "map.fits", evaluate_field(WCS(cards), (100, 200)), cards)
    sky = read_map(tmp_path / "map.fits", box=box, coarsest_arcmin=2.25)
    write_map(tmp_path / "cut.fits", sky.pixels, sky.wcs, "uK", "A cut.")
    np.testing.assert_allclose(
        sky.pixels, evaluate_field(WCS(fits.getheader(tmp_path / "cut.fits")), sky.grid.shape), atol=1e-6
    )
    np.testing.assert_allclose(sky.grid.pixel_arcmin, 2, rtol=1e-4)
    assert sky.binning == (2, 4) and all(14 <= side <= 19 for side in sky.grid.shape)
    assert abs(sky.pixels.mean() - 0.1) < 0.05


@pytest.mark.parametrize("has_window", [True, False])
def test_averaged_pixels_have_modelled_power(tmp_path, has_window):
    """Check the aliasing of red noise, a bright white foreground and a deconvolved beam."""
    random = np.random.default_rng(0)
    shape = (1200, 1200)
    native_pixel = 0.5 * ARCMIN
    ly, lx = compute_multipoles(shape, native_pixel)
    spectra = fiducial_spectra()
    window = (
        np.sinc(ly * native_pixel / 2 / np.pi) * np.sinc(lx * native_pixel / 2 / np.pi) if has_window else 1
    )
    beam = np.exp(-(ly**2 + lx**2) * ARCMIN**2 / (16 * np.log(2)))
    noise = 4 / 0.5 * np.sqrt(1 + (2000 / np.maximum(np.hypot(ly, lx), 40)) ** 2) / beam
    sky = fft.rfft2(draw_gaussian_map(random, shape, native_pixel, spectra.fg)) * window
    np.save(tmp_path / "map.npy", fft.irfft2(sky + noise * fft.rfft2(random.normal(size=shape))))
    flags = {"noise_uk_arcmin": 4, "ell_knee": 2000, "alpha_knee": -2, "beam_arcmin": 1, "deconvolved": True}
    flags |= {"unit": "uK", "pixel_arcmin": 0.5, "pixel_window": "square" if has_window else "none"}
    with pytest.raises(ValueError, match="low-pass"):
        FitInputs.from_settings(FitSettings.from_config(map=tmp_path / "map.npy", **flags))
    np.savetxt(flags.setdefault("transfer", tmp_path / "unfiltered.txt"), [[0, 1], [40000, 1]])
    _, flat_map, model = FitInputs.from_settings(FitSettings.from_config(map=tmp_path / "map.npy", **flags))
    grid = flat_map.grid
    observation = model.observation
    assert grid == FlatSky((300, 300), 2.0)
    expected = multiply_filter_responses(observation.history, grid.ly, grid.lx) ** 2 * spectra.fg[100]
    expected += observation.map_noise.evaluate_spectrum(grid) + compute_aliased_power(
        grid, observation.history, [spectra.tt, spectra.fg]
    )
    ratio = np.abs(fft.rfft2(flat_map.pixels, norm="ortho")) ** 2 * grid.pixel_area / expected
    for low, high in ((1000, 3000), (3000, 4500), (4500, 5400)):
        ring = (grid.ell > low) & (grid.ell < high)
        assert abs(ratio[ring].mean() - 1) < 3.5 / np.sqrt(ring.sum())


@pytest.mark.parametrize("value", [np.nan, np.inf, -1.6375e30, 1e300, 0.0])
def test_values_under_the_mask_have_no_effect(tmp_path, value):
    random = np.random.default_rng(0)
    y = np.arange(200) - 100
    pixels = draw_gaussian_map(random, (200, 200), ARCMIN, fiducial_spectra().tt)
    keep = np.hypot(y[:, None], y) < 75
    pixels += random.normal(size=keep.shape)
    np.save(tmp_path / "mask.npy", keep)
    vectors = []
    for values in (pixels, np.where(keep, pixels, value)):
        np.save(tmp_path / "map.npy", values)
        flags = {"unit": "uK", "pixel_arcmin": 1, "noise_uk_arcmin": 1, "beam_arcmin": 0}
        _, sky, model = FitInputs.from_settings(
            FitSettings.from_config(map=tmp_path / "map.npy", mask=tmp_path / "mask.npy", **flags)
        )
        vectors.append(model.observation.compute_data_vector(sky.pixels))
    assert np.array_equal(*vectors)


def test_act_masks_are_cropped_and_averaged(reference_data):
    paths = [reference_data / "act" / f"act_ed56_{name}Mask.fits.gz" for name in ("survey", "pointSource")]
    sky = read_map(paths[0], paths[0], "uK", box=(20, 30, -6, 3), coarsest_arcmin=2.25)
    sky = sky.masked(sky.read_mask(paths[1]))
    np.testing.assert_allclose(sky.grid.pixel_arcmin, 2, rtol=0.005)
    assert sky.grid.shape == (269, 300) and set(np.unique(sky.mask)) == {0, 1}
    ra, dec = sky.wcs.pixel_to_world_values(*np.nonzero(sky.mask)[::-1])
    with fits.open(paths[1]) as hdus:
        x, y = np.round(WCS(hdus[0].header).world_to_pixel_values(ra, dec)).astype(int)
        assert hdus[0].data[y, x].all()
        assert 0.8 < sky.mask.mean() < hdus[0].data[y.min() : y.max(), x.min() : x.max()].mean()


def test_written_maps_keep_a_rotated_wcs(tmp_path):
    fits.writeto(
        tmp_path / "map.fits", PIXELS, build_header(PC1_1=0.6, PC1_2=0.8, PC2_1=-0.8, PC2_2=0.6, CRVAL2=-57)
    )
    sky = read_map(tmp_path / "map.fits")
    write_map(tmp_path / "copy.fits", sky.pixels, sky.wcs, "uK", "A copy.")
    copy = read_map(tmp_path / "copy.fits")
    np.testing.assert_allclose(copy.wcs.calc_footprint(), sky.wcs.calc_footprint())


def test_corrupt_and_oversized_files_are_rejected(tmp_path):
    path = tmp_path / "map.fits"
    fits.writeto(path, PIXELS, build_header())
    original = path.read_bytes()
    for content in (b"", b"not FITS", original[:3500]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="a whole FITS file"):
            read_map(path)
    path.write_bytes(original.replace(b"NAXIS1  =                   30", b"NAXIS1  =           3000000000"))
    with pytest.raises(ValueError, match="--box"):
        read_map(path)
    fits.writeto(path, PIXELS, overwrite=True)
    path.write_bytes(
        path.read_bytes().replace(b"NAXIS1  =                   30", b"NAXIS1  =           3000000000")
    )
    with pytest.raises(ValueError, match="over the limit"):
        read_map(path, unit="uK", pixel_arcmin=2)


@pytest.mark.parametrize(("name", "count"), [("splits", 3), ("mocks", 3), ("noise_realisations", 1)])
def test_flat_ilc_reads_three_equal_planes_as_stokes_only_for_noise(tmp_path, name, count):
    planes = np.random.default_rng(0).normal(0, 100, (3, 20, 20))
    np.save(path := tmp_path / "stack.npy", planes)
    settings = IlcSettings(maps=[path], **{name: [path]})
    sky = read_map(planes[0], None, "uK", 2.0)
    assert len(_read_stacks(settings, name, sky, np.ones((20, 20), bool))) == count
