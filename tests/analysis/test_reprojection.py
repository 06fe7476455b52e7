"""Reprojection of CAR and CEA maps, against plane waves and noise that are known in closed form."""

import jax
import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from commands import run_expecting_error, run_expecting_success
from hypothesis import given, settings
from hypothesis import strategies as st
from independent import ARCMIN
from pixell import enmap
from scipy import fft, ndimage

from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._io.images import Image
from skymuse.analysis._patches.cylindrical_layout import choose_samples, divide_footprint
from skymuse.analysis._reprojection.pixelisation import Pixelisation
from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis.maps import read_map
from skymuse.model import Instrument, LensingModel
from skymuse.model._geometry.linear_operators import evaluate_response

SHAPE = (150, 220)
STEP_ARCMIN = 4.0
PIXEL_ARCMIN = 8.0
BAND = {"lmin": 200, "lmax": 800}


def build_wcs(projection="CAR", longitude=30.0, latitude=-50.0, signs=(1, -1), shape=SHAPE, step=STEP_ARCMIN):
    wcs = WCS(naxis=2)
    ordinate = latitude
    wcs.wcs.ctype = [f"RA---{projection}", f"DEC--{projection}"]
    row_step = signs[0] * step / 60
    if projection == "CEA":
        scale = np.cos(np.radians(latitude))
        wcs.wcs.set_pv([(2, 1, scale)])
        ordinate = np.degrees(np.sin(np.radians(latitude))) / scale
    wcs.wcs.crval = [longitude, 0]
    wcs.wcs.cdelt = [signs[1] * step / 60, row_step]
    wcs.wcs.crpix = [(shape[1] + 1) / 2, (shape[0] + 1) / 2 - ordinate / row_step]
    return wcs


def evaluate_waves(wcs, shape):
    """Return a sum of plane waves in three dimensions, whose multipoles are below 900."""
    directions = wcs.pixel_to_world(*np.indices(shape)[::-1]).cartesian.xyz.value
    wavevectors = np.random.default_rng(0).uniform(-500, 500, (12, 3))
    return 40 * np.sum(np.cos(np.tensordot(wavevectors, directions, 1)), axis=0)


def read_array(values, wcs, mask=None, **options):
    return read_map(enmap.ndmap(values, wcs), mask, "uK", coarsest_arcmin=PIXEL_ARCMIN, **options)


def write_image(path, values, wcs, unit="uK"):
    fits.writeto(path, np.asarray(values, ">f4"), fits.Header([*wcs.to_header().cards, ("BUNIT", unit)]))
    return path


def compute_pixel_areas(wcs, shape=SHAPE):
    """Return the area of offset CAR pixel in square arcmin."""
    latitudes = wcs.pixel_to_world_values(*np.indices(shape)[::-1])[1]
    return np.prod(np.abs(wcs.wcs.cdelt)) * 3600 * np.cos(np.radians(latitudes))


def compute_interior_rms(sky, residual, distance):
    return np.sqrt(np.mean(residual[ndimage.binary_erosion(sky.mask, iterations=distance)] ** 2))


@settings(max_examples=5)
@given(
    st.sampled_from(["CAR", "CEA"]),
    st.sampled_from([0.0, 180.0, 301.7]),
    st.sampled_from([-70.0, -50.0, 45.0]),
    st.tuples(st.sampled_from([1, -1]), st.sampled_from([1, -1])),
)
def test_reprojected_pixels_equal_field_at_their_coordinates(projection, longitude, latitude, signs):
    wcs = build_wcs(projection, longitude, latitude, signs)
    sky = read_array(evaluate_waves(wcs, SHAPE), wcs)
    assert sky.wcs.wcs.ctype[0] == "RA---ZEA" and sky.grid.pixel_arcmin == pytest.approx((8, 8))
    # The field's rms is 100. Only the ringing of the map's edges is left.
    assert compute_interior_rms(sky, sky.pixels - evaluate_waves(sky.wcs, sky.grid.shape), 10) < 0.3


def test_box_may_cross_seam_of_full_sky_map():
    shape = (150, 5400)
    wcs = build_wcs(longitude=0, shape=shape)
    values = np.zeros(shape)
    for columns in (np.s_[:150], np.s_[-150:]):
        values[:, columns] = evaluate_waves(wcs[:, slice(*columns.indices(shape[1])[:2])], (150, 150))
    sky = read_array(values, wcs, box=(173, 187, -54, -46))
    assert sky.wcs.wcs.crval[0] == pytest.approx(180)
    assert compute_interior_rms(sky, sky.pixels - evaluate_waves(sky.wcs, sky.grid.shape), 10) < 0.3
    with pytest.raises(ValueError, match="skymuse patches"):
        read_array(values, wcs)


@pytest.mark.parametrize("value", [np.nan, 0.0, 1e5, -1.6375e30])
def test_values_in_holes_do_not_reach_kept_pixels(value):
    wcs = build_wcs()
    keep = np.ones(SHAPE, bool)
    keep[70:74, 100:107] = keep[:30, :40] = False
    values = evaluate_waves(wcs, SHAPE)
    expected = read_array(values, wcs, keep)
    blanked = np.where(keep, values, value)
    unmasked_sky = read_array(blanked, wcs)
    for sky in (read_array(blanked, wcs, keep), unmasked_sky.masked(unmasked_sky.read_mask(keep))):
        assert np.array_equal(sky.mask, expected.mask)
        assert np.array_equal(sky.pixels[sky.mask > 0], expected.pixels[sky.mask > 0])


@pytest.mark.parametrize("value", [np.nan, 0.0, -1.6375e30])
def test_blank_pixels_outside_the_mask_are_rejected(tmp_path, value):
    values = evaluate_waves(wcs := build_wcs(), SHAPE)
    values[70:72, 100:102] = value
    path = write_image(tmp_path / "map.fits", values, wcs)
    with pytest.raises(ValueError, match="missing pixels outside the mask"):
        FitInputs.from_settings(FitSettings(map=path, noise_uk_arcmin=10, beam_arcmin=5, **BAND))


@pytest.mark.parametrize("coarsest_arcmin", [0, PIXEL_ARCMIN])
def test_noise_has_the_modelled_spectrum_and_depth(coarsest_arcmin):
    """Use equal variances in all CAR pixels, so that the noise level varies by 20% with declination."""
    wcs = build_wcs()
    random = np.random.default_rng(0)
    skies = [
        read_map(enmap.ndmap(random.normal(0, 3, SHAPE), wcs), None, "uK", coarsest_arcmin=coarsest_arcmin)
        for _ in range(6)
    ]
    grid, mask = skies[0].grid, skies[0].mask
    instrument = Instrument(inverse_variance=skies[0].read_inverse_variance(np.full(SHAPE, 1 / 9)))
    noise = LensingModel(grid, instrument, mask=mask, **BAND).observation.map_noise
    taper = ndimage.gaussian_filter(ndimage.binary_erosion(mask, iterations=6).astype(float), 2, truncate=2.5)
    maps = np.nan_to_num([sky.pixels for sky in skies]) * taper / noise.depth
    power = np.mean(np.abs(fft.rfft2(maps)) ** 2, axis=0) * grid.pixel_area / np.sum(taper**2)
    for low, high in ((0.1, 0.5), (0.5, 0.75), (0.75, 0.87)):
        ring = (grid.ell > low * grid.nyquist) & (grid.ell < high * grid.nyquist)
        error = (len(skies) * ring.sum() * np.mean(taper**2)) ** -0.5
        assert power[ring].mean() / noise.evaluate_spectrum(grid)[ring].mean() == pytest.approx(
            1, abs=4 * error
        )
    latitudes = np.radians(grid.wcs.pixel_to_world_values(*np.indices(grid.shape)[::-1])[1])
    ratios = (noise.depth**2 / np.cos(latitudes))[mask > 0]
    assert np.ptp(ratios) < 0.005 * ratios.mean()


@pytest.mark.validation
def test_simulations_have_the_local_pixel_window():
    """Compare a plane wave's amplitude with the product of sinc functions along the local north and east."""
    wcs = build_wcs()
    grid = read_array(evaluate_waves(wcs, SHAPE), wcs).grid
    box = LensingModel(grid, Instrument(1e-6), **BAND).observation.simulation_box
    ly, lx = (axis.flat[np.argmin(np.abs(axis - 600))] for axis in (box.ly, box.lx))
    y, x = np.indices(box.shape) * grid.pixel[0]
    wave = np.cos(ly * y + lx * x)
    model = LensingModel(grid, Instrument(1e-6), sky=lambda *_: 1e6 * wave, curved=False, **BAND)
    simulated = model.simulate(jax.random.key(0))["data"] / 1e6

    y, x = np.indices(grid.shape)
    columns, rows = wcs.world_to_pixel_values(*grid.wcs.pixel_to_world_values(x, y))
    window = 1
    for step in np.eye(2) / 2:
        ends = [wcs.pixel_to_world_values(columns + offset[0], rows + offset[1]) for offset in (step, -step)]
        dx, dy = np.subtract(*(grid.wcs.world_to_pixel_values(*end) for end in ends)) * grid.pixel[0]
        window = window * np.sinc((ly * dy + lx * dx) / (2 * np.pi))
    expected = (
        model.observation.crop_map(wave)
        * window
        * evaluate_response(grid.resampling.low_pass.response, ly, lx)
    )
    assert np.ptp(window) > 0.004
    assert np.abs(simulated - expected).max() < 0.05 * np.ptp(window)


@pytest.mark.parametrize("is_transfer", [False, True])
def test_stripes_along_parallels_stay_in_the_cut_modes(tmp_path, is_transfer):
    wcs = build_wcs()
    random = np.random.default_rng(0)
    stripes = np.broadcast_to(random.normal(0, 100, (SHAPE[0], 1)), SHAPE)
    path = write_image(tmp_path / "map.fits", stripes + random.normal(0, 1, SHAPE), wcs)
    np.save(tmp_path / "transfer.npy", np.ones((SHAPE[0], 1)) * (np.arange(SHAPE[1] // 2 + 1) > 1))
    options = {"transfer": tmp_path / "transfer.npy"} if is_transfer else {"lx_min": 60}
    _, sky, model = FitInputs.from_settings(
        FitSettings(map=path, noise_uk_arcmin=10, beam_arcmin=5, **BAND, **options)
    )
    box, cut = model.observation.box, model.observation.cut
    taper = ndimage.gaussian_filter(
        ndimage.binary_erosion(sky.mask, iterations=60).astype(float), 22, truncate=2
    )
    power = np.abs(fft.rfft2(np.nan_to_num(sky.pixels) * taper, box.shape)) ** 2
    ring = (box.ell > 1000) & (box.ell < 2000)
    assert power[ring & ~cut].sum() < 0.002 * power[ring].sum() < power[ring & (box.lx > 60)].sum() / 10
    assert cut[ring].mean() < 0.12


@settings(max_examples=15)
@given(st.sampled_from(["CAR", "CEA"]), st.floats(100, 1600), st.integers(0, 100))
def test_cells_cover_a_footprint_once(projection, area_deg2, seed):
    shape = (180 if projection == "CAR" else 114, 360)
    wcs = build_wcs(projection, latitude=0, shape=shape, step=60)
    pixelisation = Pixelisation.from_image(Image.from_source(enmap.ndmap(np.zeros(shape), wcs)))
    assert choose_samples(pixelisation) == tuple(map(range, shape))
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 15, mode="wrap")
    latitudes = pixelisation.compute_latitudes(np.arange(shape[0]))
    footprint = (field > np.median(field)) & (np.abs(latitudes) < np.radians(75))[:, None]
    counts = np.zeros(shape)
    cells = divide_footprint(pixelisation, footprint, area_deg2)
    for cell in cells:
        counts[np.ix_(cell.rows, np.mod(cell.columns, shape[1]))] += 1
    assert counts.max() == 1 and counts[footprint].mean() > 0.98
    assert max(cell.area_deg2 for cell in cells) < 1.3 * area_deg2


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """Write a gzipped IQU map in K whose eastern half is twice as noisy, and a mirrored source mask."""
    directory = tmp_path_factory.mktemp("survey")
    shape = (150, 440)
    random = np.random.default_rng(0)
    wcs = build_wcs(shape=shape)
    rms = np.where(np.arange(shape[1]) < 220, 20, 10) / np.sqrt(compute_pixel_areas(wcs, shape))
    splits = evaluate_waves(wcs, shape) + random.normal(size=(2, *shape)) * rms * 2**0.5
    keep = np.ones((160, 460))
    keep[80:84, 100:106] = 0
    splits[:, keep[::-1][5:-5, 10:-10] == 0] = 1e5
    write_image(
        directory / "map.fits.gz", [splits.mean(0) / 1e6, *random.normal(0, 1e-6, (2, *shape))], wcs, "K"
    )
    write_image(directory / "splits.fits", splits, wcs)
    write_image(directory / "ivar.fits", 1e12 / rms**2, wcs, "K-2")
    write_image(directory / "sources.fits", keep, build_wcs(signs=(-1, -1), shape=keep.shape), "")
    np.savetxt(directory / "beam.txt", [(ell, np.exp(-((ell / 3000) ** 2))) for ell in range(0, 5000, 50)])
    return directory


def cut_patches(survey, output_directory, *flags):
    files = [survey / "map.fits.gz", "--source-mask", survey / "sources.fits"]
    run_expecting_success(
        "patches", *files, "--area-deg2", 100, "--pixel-arcmin", 8, *flags, "--out", output_directory
    )
    return sorted(output_directory.glob("patch-*.fits"))


def get_noise_level(path, **options):
    observation = FitInputs.from_settings(FitSettings(map=path, **BAND, **options)).model.observation
    return (
        np.sqrt(observation.map_noise.evaluate_spectrum(observation.box)[observation.band > 0].mean())
        / ARCMIN
    )


def test_moved_patches_keep_their_settings(survey, tmp_path):
    flags = ["--inverse-variance", survey / "ivar.fits", "--beam-file", survey / "beam.txt", "--lx-min", 90]
    cut_patches(survey, tmp_path / "first", *flags, "--pixel-window", "none")
    paths = sorted((tmp_path / "first").rename(tmp_path / "second").glob("patch-*.fits"))
    assert [get_noise_level(path) for path in paths] == pytest.approx([20, 10], rel=0.005)
    inherited, sky, model = FitInputs.from_settings(FitSettings(map=paths[0], **BAND))
    assert (inherited.pixel_window, inherited.lx_min) == ("none", 90)
    assert sky.grid.resampling.pixel_window not in model.observation.history
    assert compute_interior_rms(sky, sky.pixels - evaluate_waves(sky.wcs, sky.grid.shape), 1) < 4
    overridden = FitInputs.from_settings(FitSettings(map=paths[0], beam_arcmin=2, lx_min=0, **BAND)).settings
    assert (overridden.beam_file, overridden.lx_min) == (None, 0)
    with pytest.raises(ValueError, match="was cut with pixel_window = 'none'"):
        FitInputs.from_settings(FitSettings(map=paths[0], pixel_window="square", **BAND))
    (tmp_path / "settings.toml").write_bytes(FitInputs(inherited, sky, model).format_settings(blind=False))
    reused = FitInputs.from_settings(
        FitSettings.from_config(tmp_path / "settings.toml", map=paths[1])
    ).settings
    assert reused.inverse_variance.name == "patch-02.fits[INVERSE_VARIANCE]"
    assert "up to 1147" in run_expecting_error("fit", paths[0], "--out", tmp_path / "fit")
    assert "is reprojected" in run_expecting_error(
        "ilc", paths[0], "--beam-arcmin", 2, "--out", tmp_path / "ilc"
    )


def test_noise_setting_applies_at_median_depth_of_footprint(survey, tmp_path):
    flags = ["--inverse-variance", survey / "ivar.fits", "--beam-arcmin", 5, "--noise-uk-arcmin", 30]
    paths = cut_patches(survey, tmp_path, *flags, "--box", "16,40,-55,-45", "--area-deg2", 90)
    # Most of the box lies in the deeper half.
    levels = [
        get_noise_level(path, box=box) for path, box in zip(paths, ["32,39,-53,-47", None], strict=True)
    ]
    assert levels == pytest.approx([60, 30], rel=0.01)


def test_splits_are_reprojected_with_the_map(survey, tmp_path):
    paths = cut_patches(survey, tmp_path, "--splits", survey / "splits.fits", "--beam-arcmin", 5)
    # About 1000 independent modes give the level to 2%.
    assert [get_noise_level(path) for path in paths] == pytest.approx([20, 10], rel=0.08)


def test_unsuitable_inputs_are_rejected(survey, tmp_path):
    command = ["patches", survey / "map.fits.gz", "--out", tmp_path / "patches"]
    shifted = write_image(tmp_path / "shifted.fits", np.ones(SHAPE), build_wcs(latitude=-50.03), "")
    assert "other pixels" in run_expecting_error(*command, "--footprint", shifted)
    assert "only 1 patches" in run_expecting_error(*command, "--count", 2)
    empty = write_image(tmp_path / "empty.fits", np.zeros(SHAPE), build_wcs(), "")
    assert "1 must mean keep" in run_expecting_error(*command, "--footprint", empty)
    assert "needs a CAR" in run_expecting_error(
        "patches", tmp_path, "--beam-arcmin", 1, "--out", tmp_path / "patches"
    )
    assert not (tmp_path / "patches").exists()
