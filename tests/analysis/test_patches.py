"""Equal-area patches of a HEALPix map: their positions, masks, transfer functions and distortion."""

import healpy
import jax
import numpy as np
import pytest
from commands import run_expecting_error, run_expecting_success
from hypothesis import given, settings
from hypothesis import strategies as st
from independent import ARCMIN, compute_multipoles
from scipy import fft

from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._io.responses import read_response
from skymuse.analysis._patches.healpix_layout import tile_sphere
from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis._settings.ilc import PatchLayout
from skymuse.analysis.geometry import build_equal_area_wcs, distortion_of
from skymuse.analysis.maps import read_map
from skymuse.model import FlatSky, Instrument, LensingModel, Spectra, Sphere

NSIDE = 128
WHITE_POWER = 0.1
PIXEL_ARCMIN = 24.0
HOLE_CENTRE = healpy.ang2vec(3, 4, lonlat=True)


@pytest.fixture(scope="module")
def ilc_directory(tmp_path_factory):
    """Return the ILC's output directory, for a white sky whose pixels each average 64 samples."""
    directory = tmp_path_factory.mktemp("ilc")
    lmax = 3 * NSIDE - 1
    random = np.random.default_rng(0)
    fine_map = healpy.alm2map(
        healpy.almxfl(
            healpy.map2alm(random.normal(size=48 * NSIDE**2), lmax, iter=0),
            healpy.gauss_beam(30 * ARCMIN, lmax) * (WHITE_POWER / healpy.nside2pixarea(2 * NSIDE)) ** 0.5,
        ),
        8 * NSIDE,
    )
    healpy.write_map(directory / "sky.fits", healpy.ud_grade(fine_map, NSIDE), column_units="uK", coord="G")
    mask = np.ones(12 * NSIDE**2)
    mask[healpy.query_disc(NSIDE, HOLE_CENTRE, np.radians(1))] = 0
    healpy.write_map(directory / "mask.fits", mask)
    flags = ["--beam-arcmin", 30, "--noise-uk-arcmin", 1, "--mask", directory / "mask.fits"]
    run_expecting_success("ilc", directory / "sky.fits", *flags, "--out", directory)
    return directory


@pytest.fixture(scope="module")
def patch_paths(ilc_directory):
    run_expecting_success("patches", ilc_directory, "--pixel-arcmin", PIXEL_ARCMIN, "--out", ilc_directory)
    return sorted(ilc_directory.glob("patch-*.fits"))


def test_stored_transfer_function_matches_patch_power(patch_paths):
    assert len(patch_paths) == 13
    edges = [70, 130, 190, 250]
    actual = expected = 0
    for patch in map(read_map, patch_paths):
        taper = np.outer(*map(np.hanning, patch.grid.shape))
        ell = np.hypot(*compute_multipoles(patch.grid.shape, PIXEL_ARCMIN * ARCMIN))
        power = np.abs(fft.rfft2(patch.pixels * taper)) ** 2 * (PIXEL_ARCMIN * ARCMIN) ** 2 / np.sum(taper**2)
        transfer = np.interp(ell, np.arange(patch.response.transfer.size), patch.response.transfer)
        actual += np.histogram(ell, edges, weights=power)[0]
        expected += np.histogram(ell, edges, weights=WHITE_POWER * transfer**2)[0]
    # One pixel window more or less would change the last band by 25%.
    np.testing.assert_allclose(actual / expected, 1, atol=0.08)
    assert np.mean(actual / expected) == pytest.approx(1, abs=0.03)


def test_patch_matches_its_wcs_and_provides_fit_settings(ilc_directory, patch_paths):
    patch = read_map(patch_paths[0])
    coordinates = patch.wcs.pixel_to_world(*np.indices(patch.grid.shape)[::-1])
    longitude, latitude = coordinates.l.deg, coordinates.b.deg
    taper = patch.response.transfer / read_response(ilc_directory / "ilc.fits").transfer.clip(1e-99)
    fine_map = healpy.alm2map(
        healpy.almxfl(healpy.map2alm(healpy.read_map(ilc_directory / "ilc.fits")), taper), 1024
    )
    original = healpy.get_interp_val(fine_map, longitude, latitude, lonlat=True)
    assert np.std(patch.pixels - original) < 0.02 * np.std(original)
    distance = np.degrees(
        np.arccos(healpy.ang2vec(longitude.ravel(), latitude.ravel(), lonlat=True) @ HOLE_CENTRE)
    )
    assert not patch.mask.ravel()[distance < 0.9].any() and patch.mask.ravel()[distance > 2.1].all()

    observation = FitInputs.from_settings(
        FitSettings(map=patch_paths[0], lmin=60, lmax=250)
    ).model.observation
    assert np.array_equal(observation.keep, patch.mask > 0)
    assert "cuts off above" in run_expecting_error(
        "fit", patch_paths[0], "--lmax", 400, "--out", ilc_directory / "fit"
    )
    assert "beam_arcmin is carried" in run_expecting_error(
        "fit", patch_paths[0], "--beam-arcmin", 30, "--out", ilc_directory / "fit"
    )


def test_single_patch_encloses_footprint(ilc_directory, tmp_path):
    ra, dec = healpy.pix2ang(64, np.arange(12 * 64**2), lonlat=True)
    field = (np.abs((ra + 180) % 360 - 180) < 50) & (dec > -70) & (dec < -42)
    healpy.write_map(tmp_path / "field.fits", field.astype(float))
    healpy.write_map(tmp_path / "wide.fits", (dec < -30).astype(float))
    command = ["patches", ilc_directory, "--pixel-arcmin", 10, "--out", tmp_path, "--footprint"]
    assert "exceeds the maximum" in run_expecting_error(*command, tmp_path / "wide.fits")
    run_expecting_success(*command, tmp_path / "field.fits")
    patch = read_map(tmp_path / "patch-01.fits")
    area = patch.mask.sum() * patch.grid.pixel_area / (field.mean() * 4 * np.pi)
    assert 0.95 < area <= 1 and patch.mask.mean() > 0.5
    assert "only 20 patches" in run_expecting_error(
        "patches", ilc_directory, "--count", 21, "--out", tmp_path / "many"
    )


@pytest.mark.parametrize("projection", ["ZEA", pytest.param("TAN", marks=pytest.mark.validation), "CAR"])
def test_simulated_distortion_matches_projected_sphere(projection):
    """Compare the second differences along four directions, in each ninth of a wide patch."""
    grid = FlatSky((144, 144), 24.0 if projection == "ZEA" else 16.0)
    sphere = Sphere(128, 320)
    random = np.random.default_rng(0)
    wcs = build_equal_area_wcs(grid)
    ell = np.arange(4001)
    wcs.wcs.ctype = [f"RA---{projection}", f"DEC--{projection}"]
    spectrum = np.exp(-((ell / 130) ** 2)) * (ell > 1) + 1e-30
    longitude, latitude = np.radians(wcs.wcs_pix2world(*np.indices(grid.shape)[::-1].reshape(2, -1), 0))
    angles = np.column_stack([np.pi / 2 - latitude, longitude % (2 * np.pi)])
    projected_maps = [
        sphere.evaluate_modes(sphere.filter_modes(sphere.draw_white_modes(random), spectrum**0.5), angles)
        for _ in range(200)
    ]

    def compute_log_curvature_power(maps):
        maps = np.reshape(maps, (-1, *grid.shape))
        differences = [
            np.roll(maps, step, (1, 2)) + np.roll(maps, np.negative(step), (1, 2)) - 2 * maps
            for step in ((0, 1), (1, 0), (1, 1), (1, -1))
        ]
        return np.log(
            np.mean(np.square(differences)[..., 3:-3, 3:-3].reshape(4, -1, 3, 46, 3, 46), axis=(1, 3, 5))
        )

    def simulate_curvature_power(distortion):
        fiducial = Spectra(spectrum, np.full(ell.size, 1e-30))
        options = {
            "lmin": 50,
            "lmax": 300,
            "fiducial": fiducial,
            "pixel_window": False,
            "distortion": distortion,
        }
        model = LensingModel(
            grid, Instrument(1e-3), sky=lambda fields, spectra: fields.tt.sample("T", spectra.tt), **options
        )
        return compute_log_curvature_power(
            [model.simulate(jax.random.key(seed))["data"] for seed in range(200)]
        )

    expected = compute_log_curvature_power(projected_maps)
    curved_error = np.std(simulate_curvature_power(distortion_of(wcs, grid)) - expected)
    flat_error = np.std(simulate_curvature_power(None) - expected)
    assert curved_error < min(0.02, flat_error / 2)


@settings(max_examples=6)
@given(st.floats(300, 2400))
def test_patches_never_overlap(area):
    keep = np.ones(12, bool)
    with pytest.raises(ValueError, match=r"only \d+ patches") as error:
        tile_sphere(PatchLayout(count=1000, area_deg2=area), keep, is_galactic=False)
    count = int(str(error.value).split()[1])
    directions = healpy.pix2ang(64, np.arange(12 * 64**2), lonlat=True)
    patch_counts = np.zeros(12 * 64**2)
    for grid, wcs in tile_sphere(PatchLayout(count=count, area_deg2=area), keep, is_galactic=False):
        offsets = np.array(wcs.wcs_world2pix(*directions, 0)) - (grid.shape[0] - 1) / 2
        patch_counts += np.all(np.abs(offsets) <= grid.shape[0] / 2, axis=0)
    assert patch_counts.max() == 1
    assert patch_counts.mean() * 41253 == pytest.approx(count * area, rel=0.02)
