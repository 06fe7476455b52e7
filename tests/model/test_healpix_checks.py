"""Invalid HEALPix maps raise the same error in `sphere`, `ilc` and `SphereMap`."""

import re

import healpy
import jax.numpy as jnp
import numpy as np
import pytest
from astropy.io import fits
from commands import run_expecting_error, run_expecting_success
from healpix_skies import KINDS, compute_taper, compute_vectors, draw_field, draw_observation

from skymuse.inference import Almanac
from skymuse.model import SphereMap, SphereModel, shear_noise
from skymuse.model._healpix_checks import check_mask

NSIDE = 32
VECTORS = X, Y, Z = compute_vectors(NSIDE)
RANDOM = np.random.default_rng(0)
SKY = 70 * draw_field(RANDOM, NSIDE) + RANDOM.normal(0, 5, Z.size)
WEIGHTS = compute_taper(np.abs(Z) - 0.2 - 0.1 * X, 0.4)
SUPPORT = (WEIGHTS > 0).astype(float)
# By case: the map, its mask, and a pattern of the error message.
INVALID_INPUTS = {
    "weights": (SKY * WEIGHTS, WEIGHTS, "multiplied by an apodised mask"),
    "squared weights": (SKY * WEIGHTS**2, WEIGHTS, "multiplied by an apodised mask"),
    "mean subtracted": (SKY * WEIGHTS - 9, WEIGHTS, "multiplied by an apodised mask"),
    "support": (SKY * WEIGHTS, SUPPORT, "multiplied by an apodised mask"),
    "support, large mean": ((SKY + 2e4) * WEIGHTS**0.5, SUPPORT, "multiplied by an apodised"),
    "no mask": (SKY * WEIGHTS, None, "multiplied by a mask"),
    "no mask, mean subtracted": (SKY * WEIGHTS - 9, None, "multiplied by a mask"),
    "no mask, no zeros": (SKY * (WEIGHTS + 1e-4), None, "multiplied by an apodised mask"),
    "kelvin": (SKY * 1e-6, None, "right --unit"),
    "nested map": (healpy.reorder(SKY, r2n=True), None, "hold NESTED"),
    "ring map": (healpy.reorder(SKY, n2r=True), None, "hold RING"),
    "nested mask": (SKY, healpy.reorder(WEIGHTS, r2n=True), "mask.* hold NESTED"),
    "ring mask": (SKY, healpy.reorder(WEIGHTS, n2r=True), "mask.* hold RING"),
    "ring latitude cut": (SKY, healpy.reorder((np.abs(Z) > 0.3).astype(float), n2r=True), "mask.* hold RING"),
    "inverted mask": (SKY, 1 - WEIGHTS, "inverted"),
}


def add_outlier(values, pixel):
    result = values.copy()
    result[pixel] += 400
    return result


@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_commands_and_sphere_map_report_same_error(tmp_path, case):
    values, mask, pattern = INVALID_INPUTS[case]
    with pytest.raises(ValueError, match=pattern):
        SphereMap("temperature", values, 5.0, mask=mask, unit="uK")
    path = tmp_path / "sky.fits"
    healpy.write_map(path, values, dtype=np.float32, column_units="uK")
    flags = []
    if mask is not None:
        healpy.write_map(tmp_path / "mask.fits", mask, dtype=np.float32)
        flags = ["--mask", tmp_path / "mask.fits"]
    for command in (["sphere", "--noise-per-pixel", 5, "--lmax", 8], ["ilc", "--beam-arcmin", 100]):
        message = run_expecting_error(*command, path, *flags, "--out", tmp_path / command[0])
        assert re.search(pattern, message) and str(tmp_path) in message, message


@pytest.mark.parametrize("unit", ["uK_CMB", "microkelvin", "mK,thermodynamic"])
def test_sphere_map_checks_rms_in_header_units(unit):
    with pytest.raises(ValueError, match="right --unit"):
        SphereMap("temperature", SKY * 1e-6, 5e-6, unit=unit)


def test_sphere_map_accepts_other_units_as_labels():
    assert SphereMap("temperature", SKY * 1e-6, 5e-6, unit="MJy/sr").unit == "MJy/sr"


@pytest.mark.parametrize("kind", ["polarisation", "shear"])
def test_spin_2_maps_and_noise_maps_are_checked(kind):
    values = draw_field(np.random.default_rng(1), NSIDE, -1, component_count=2)
    for invalid_values, noise, pattern in [
        (values * WEIGHTS, 0.1, "multiplied"),
        (healpy.reorder(values, r2n=True), 0.1, "NESTED"),
        (values, healpy.reorder(0.2 + 0.1 * X, r2n=True), "noise.*NESTED"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            SphereMap(kind, invalid_values, noise, mask=WEIGHTS, convention="iau")


@pytest.mark.parametrize("seed", range(12))
def test_valid_maps_are_accepted(seed):
    kind, values, noise, mask = draw_observation(np.random.default_rng(seed), 16, KINDS[seed % 4])
    assert SphereMap(kind, values, noise, mask=mask, convention="iau").cautions == []


def test_inpainted_and_striped_maps_are_accepted():
    inpainted = np.where(WEIGHTS < 0.5, healpy.smoothing(SKY, fwhm=0.3), SKY)
    rings = np.unique(Z, return_inverse=True)[1]
    striped = SKY + np.random.default_rng(0).normal(0, 200, rings.max() + 1)[rings]
    for values in (inpainted, striped):
        assert SphereMap("temperature", values, 5.0, mask=WEIGHTS).cautions == []


def test_frame_distinguishes_inverted_mask_from_footprint():
    galactic_height = np.abs(healpy.Rotator(coord=["C", "G"]).mat @ VECTORS)[2]
    for frame in ("C", None):
        with pytest.raises(ValueError, match="inverted"):
            check_mask(galactic_height < 0.3, "the mask", frame)
    equatorial_band = np.abs(Z) < 0.3
    assert SphereMap("temperature", SKY, 5.0, mask=equatorial_band, frame="C").is_observed.mean() < 0.31
    with pytest.raises(ValueError, match="COORDSYS"):
        check_mask(equatorial_band, "the mask")


@pytest.mark.parametrize(
    ("pixel", "radius_deg"), [(0, 0), (Z.size - 1, 0), (1000, 0), (1984, 0), (3000, 2.5), (9500, 4)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_outliers_are_reported_with_their_positions(pixel, radius_deg, sign):
    is_inside = VECTORS[:, pixel] @ VECTORS > np.cos(np.radians(radius_deg)) - 1e-9
    values = SKY + np.where(is_inside, sign * 400, 0)
    (caution,) = SphereMap("temperature", values, 5.0).cautions
    longitude, latitude = map(float, re.search(r"longitude (\S+), latitude (\S+)", caution).groups())
    assert is_inside[healpy.ang2pix(NSIDE, longitude, latitude, lonlat=True)]
    assert SphereMap("temperature", values, 5.0, mask=~is_inside).cautions == []


def test_cluster_of_subthreshold_pixels_is_reported():
    pixels = healpy.query_disc(NSIDE, [1, 0.2, 0.3], np.radians(4))
    values = np.random.default_rng(0).normal(size=Z.size)
    values[pixels] += 5
    (caution,) = SphereMap("temperature", values, 1.0).cautions
    assert int(re.search(r"RING pixel (\d+)", caution)[1]) in pixels


def test_outlier_at_mask_edge_is_located():
    keep = Y > -0.5
    pixel = np.flatnonzero(keep[1:] & ~keep[:-1])[30] + 1
    (caution,) = SphereMap("temperature", add_outlier(SKY, pixel), 5.0, mask=keep).cautions
    assert f"RING pixel {pixel})" in caution


def test_ilc_records_outliers(tmp_path):
    values = add_outlier(SKY, 1000)
    healpy.write_map(tmp_path / "sky.fits", values, dtype=np.float32, column_units="uK")
    run_expecting_success("ilc", tmp_path / "sky.fits", "--beam-arcmin", 100, "--out", tmp_path / "ilc")
    assert "RING pixel 1000" in (tmp_path / "ilc/ilc_settings.toml").read_text()


def test_arrays_of_any_type_give_the_same_field(tmp_path):
    values = SKY.round()
    keep = WEIGHTS > 0.5
    healpy.write_map(tmp_path / "sky.fits", [values, np.full_like(Z, 5), keep], dtype=np.float32)
    columns = [fits.getdata(tmp_path / "sky.fits").field(index) for index in range(3)]
    expected = SphereMap("temperature", values, 5.0, mask=keep, beam_arcmin=60)
    for converted_values, noise, mask in [
        columns,
        (values.tolist(), 5, keep.tolist()),
        (jnp.asarray(values), jnp.asarray(5), jnp.asarray(keep)),
        (np.ma.array(values.astype(">i2"), mask=~keep), np.broadcast_to(np.uint8(5), Z.shape), None),
    ]:
        actual = SphereMap(
            "temperature",
            converted_values,
            noise,
            mask=mask,
            beam_arcmin=jnp.asarray(60),
            pixel_window=np.True_,
        )
        np.testing.assert_array_equal(actual.compute_masked_maps(), expected.compute_masked_maps())
        np.testing.assert_array_equal(actual.compute_inverse_noise(), expected.compute_inverse_noise())
        np.testing.assert_array_equal(actual.compute_window(8), expected.compute_window(8))
    assert shear_noise(columns[1], np.float32(0.5)).shape == Z.shape


@pytest.fixture(scope="module")
def small_map():
    return SphereMap("density", np.random.default_rng(0).normal(size=192), 0.5)


@pytest.fixture(scope="module")
def small_model(small_map):
    return SphereModel(small_map, 8.0, lmin=np.float32(2), bins=jnp.array([2.0, 5, 9]), band_limit=8.0)


def test_integer_arguments_accept_integral_floats(small_model):
    assert small_model.edges.tolist() == [2, 5, 9] and type(small_model.lmax) is int
    sampler = Almanac(small_model, num_chains=2.0, max_draws=1e3)
    assert (repr(sampler.num_chains), repr(sampler.max_draws)) == ("2", "1000")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("values", value) for value in ("map.fits", None, SKY * 1j, 1.0)),
        *(("noise", value) for value in ("5", None, [1, 2])),
        *(("mask", value) for value in (1, "mask.fits")),
        *(("beam_arcmin", value) for value in (None, [1, 2])),
        ("beam", 1),
        ("pixel_window", "none"),
        ("unit", 1),
        ("frame", "galactic"),
    ],
)
def test_invalid_map_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        SphereMap("temperature", **{"values": SKY, "noise": 5.0, name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("bins", value) for value in (10**6, range(2, 10**6), 2.5, "4", [2, 4.5, 9], [[2, 9]], [])),
        *(("maps", value) for value in (SKY, [], None)),
        ("lmax", 8.5),
        ("lmin", "2"),
        ("band_limit", np.nan),
        ("q", "flat"),
        ("shapes", 1),
        ("prior_scale", 1),
    ],
)
def test_invalid_model_arguments_are_named(small_map, name, value):
    with pytest.raises(ValueError, match=name):
        SphereModel(**{"maps": small_map, "lmax": 8, name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("model", None), ("num_chains", 2.5), ("max_draws", "9"), ("min_ess", None), ("checkpoint", 1)],
)
def test_invalid_sampler_arguments_are_named(small_model, name, value):
    with pytest.raises(ValueError, match=name):
        Almanac(**{"model": small_model, name: value})


def test_integer_seed_is_rejected_as_key(small_model):
    with pytest.raises(ValueError, match="key must"):
        Almanac(small_model).run(0)
