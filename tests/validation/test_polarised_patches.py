"""Fit a polarised sky near declination -57 that pixell lensed, from HEALPix bands and from a CAR map."""

import warnings
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import healpy
import jax
import numpy as np
import pytest
from checkpoints import cache_on_disk
from commands import run_expecting_success
from e_mode_skies import draw_teb_alm, draw_white_alm, filter_alm, write_cube
from pixell import curvedsky, enmap, lensing
from pixell.utils import arcmin, degree

from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._patches.healpix_layout import tile_sphere
from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis._settings.ilc import PatchLayout
from skymuse.analysis.maps import read_map
from skymuse.inference import MUSE
from skymuse.model import fiducial_polarisation, fiducial_spectra

pytestmark = pytest.mark.validation

TRUTH = {"A_TT": 1.0, "A_EE": 1.0, "A_TE": 1.0, "A_PP": 1.2, "polarisation_angle_deg": 0.0}
# The lensing B modes below FIT_LMAX come from E and phi up to higher multipoles than are observed.
UNLENSED_LMAX, SKY_LMAX = 3500, 2500
FIT_LMAX = 1500
NSIDE = 1024
PIXEL_ARCMIN = 4.5
# The declinations of the sky that is simulated, of one row of HEALPix patches, and of the CAR map.
SKY_BAND_DEG, HEALPIX_BAND_DEG, CAR_BAND_DEG = (-72, -46), (-66, -57), (-62, -52)
HEALPIX_LAYOUT = PatchLayout(count=14, area_deg2=100, pixel_arcmin=PIXEL_ARCMIN)
CAR_PATCH_COUNT = 20
HOLE_COUNT, HOLE_RADIUS = 50, 8 * arcmin
SIMULATION_COUNT = 80


@cache_on_disk
def simulate_lensed_alm():
    """Return the lensed T, E and B of a sky that is tapered to 0 in the outer 3 degrees of `SKY_BAND_DEG`."""
    random = np.random.default_rng(0)
    tt, pp, _ = fiducial_spectra()
    ee, te, _ = fiducial_polarisation()
    unlensed = draw_teb_alm(random, *(table[: UNLENSED_LMAX + 1] for table in (tt, ee, te)))
    (potential,) = filter_alm(draw_white_alm(random, UNLENSED_LMAX, 1), np.sqrt(TRUTH["A_PP"] * pp))
    shape, wcs = enmap.band_geometry(np.array(SKY_BAND_DEG) * degree, res=2.5 * arcmin, variant="fejer1")
    with warnings.catch_warnings(action="ignore"):
        (lensed,) = lensing.lens_map_curved((3, *shape), wcs, potential, unlensed)
    return curvedsky.map2alm(lensed * enmap.apod(enmap.ones(shape, wcs), (72, 0)), lmax=SKY_LMAX)


def observe_alm(beam_arcmin):
    return filter_alm(simulate_lensed_alm(), healpy.gauss_beam(beam_arcmin * arcmin, SKY_LMAX))


def draw_noise(seed, shape, pixel_area, level_uk_arcmin):
    rms = level_uk_arcmin * arcmin / np.sqrt(pixel_area)
    return (
        np.array([1, 2**0.5, 2**0.5]).reshape(-1, *[1] * len(shape))
        * rms
        * np.random.default_rng(seed).normal(size=(3, *shape))
    )


def cut_healpix_patches(directory):
    """Write the patches of an ILC of two bands, with and without holes that repeat in each patch."""
    latitudes = healpy.pix2ang(NSIDE, np.arange(12 * NSIDE**2), lonlat=True)[1]
    footprint = (latitudes > HEALPIX_BAND_DEG[0]) & (latitudes < HEALPIX_BAND_DEG[1])
    keep = footprint.copy()
    for grid, wcs in tile_sphere(HEALPIX_LAYOUT, footprint, is_galactic=False):
        positions = np.random.default_rng(0).uniform(0, grid.shape[0], (2, HOLE_COUNT))
        for centre in healpy.ang2vec(*wcs.wcs_pix2world(*positions, 0), lonlat=True):
            keep[healpy.query_disc(NSIDE, centre, HOLE_RADIUS)] = False
    for index, beam_arcmin in enumerate((5, 4)):
        maps = healpy.alm2map(observe_alm(beam_arcmin), NSIDE)
        maps += draw_noise(index + 1, keep.shape, healpy.nside2pixarea(NSIDE), 1.4)
        healpy.write_map(directory / f"{index}.fits", maps, dtype=np.float32, column_units="uK", coord="C")
    (directory / "ilc.toml").write_text(
        'maps = ["0.fits", "1.fits"]\nstokes = "TQU"\nbeam_arcmin = [5, 4]\nnoise_uk_arcmin = [1.4, 1.4]\n'
        'pixel_window = "none"\nbandpass = [50, 1800]'
    )
    layout = [
        "--count",
        HEALPIX_LAYOUT.count,
        "--area-deg2",
        HEALPIX_LAYOUT.area_deg2,
        "--pixel-arcmin",
        PIXEL_ARCMIN,
    ]
    for name, mask in (("holes", keep), ("footprint", footprint)):
        healpy.write_map(directory / f"{name}.fits", mask, dtype=np.uint8)
        flags = ["--config", directory / "ilc.toml", "--mask", directory / f"{name}.fits"]
        run_expecting_success("ilc", *flags, "--out", directory / name)
        run_expecting_success("patches", directory / name, *layout, "--out", directory / name)


def cut_car_patches(directory):
    """Write the patches of a CAR map in IAU signs, with and without holes that repeat in each patch."""
    shape, wcs = enmap.band_geometry(np.array(CAR_BAND_DEG) * degree, res=3 * arcmin, variant="fejer1")
    sky = curvedsky.alm2map(observe_alm(4), enmap.zeros((3, *shape), wcs))
    areas = np.asarray(sky.pixsizemap(broadcastable=True))
    write_cube(directory / "map.fits", np.asarray(sky) + draw_noise(1, shape, areas, 1.0), wcs)
    first_patch = sky[0, :, : shape[1] // CAR_PATCH_COUNT]
    positions = np.random.default_rng(0).uniform(size=(2, HOLE_COUNT)) * np.reshape(first_patch.shape, (2, 1))
    keep = np.asarray(first_patch.distance_from(first_patch.pix2sky(positions))) > HOLE_RADIUS
    np.save(directory / "holes.npy", np.tile(keep, CAR_PATCH_COUNT))
    flags = "--stokes QU --beam-arcmin 4 --noise-uk-arcmin 1 --pixel-window none --area-deg2 100"
    command = ["patches", directory / "map.fits", *flags.split(), "--pixel-arcmin", PIXEL_ARCMIN]
    run_expecting_success(*command, "--source-mask", directory / "holes.npy", "--out", directory / "holes")
    run_expecting_success(*command, "--out", directory / "footprint")


@cache_on_disk
def fit_patches(route):
    """Return fits of the patches whose holes were inpainted, and of those that were masked only afterwards.

    The patches have one grid, so with the intersection of their masks they share one expansion.
    """
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        {"HEALPix": cut_healpix_patches, "CAR": cut_car_patches}[route](directory)
        paths = [sorted((directory / name).glob("patch-*.fits")) for name in ("holes", "footprint")]
        stokes = "TQU" if route == "HEALPix" else "QU"
        groups = [[read_map(path, stokes=stokes) for path in group] for group in paths]
        np.save(directory / "common.npy", np.min([patch.mask for patch in groups[0]], axis=0))
        options = {"mask": directory / "common.npy", "lmax": FIT_LMAX, "foregrounds": "none"}
        inputs = FitInputs.from_settings(FitSettings(map=paths[0][0], **options))
    print(inputs.format_summary())
    truth = {site: value for site, value in TRUTH.items() if stokes == "TQU" or "T" not in site}
    muse = MUSE(inputs.model, num_sims=10, init=truth, progress_bar=False)
    expansion = muse.expand(jax.random.key(0), data=inputs.sky.pixels)
    expansion.extend_simulations(SIMULATION_COUNT, 2)
    return [[replace(expansion.fit(data=patch.pixels), latents={}) for patch in group] for group in groups]


@pytest.mark.parametrize("route", ["HEALPix", "CAR"])
def test_amplitudes_are_unbiased_and_unchanged_by_inpainting(route):
    groups = fit_patches(route)
    first, patch_count = groups[0][0], len(groups[0])
    print(f"\n{patch_count} patches from {route}: truth, mean, standard error, shift by inpainting in sigma")
    pulls, shifts = [], []
    for site in sorted(TRUTH.keys() & first.estimate.keys()):
        weights = np.ravel(first.std[site]) ** -2
        inpainted, masked = (
            np.array([np.average(np.ravel(result.estimate[site]), weights=weights) for result in group])
            for group in groups
        )
        patch_error = inpainted.std(ddof=1)
        error = patch_error * np.sqrt(1 / patch_count + 1 / SIMULATION_COUNT)
        pulls.append((inpainted.mean() - TRUTH[site]) / error)
        shifts.append(np.mean(inpainted - masked) / patch_error)
        print(f"{site:24}{TRUTH[site]:6.2f}{inpainted.mean():9.4f}{error:8.4f}{shifts[-1]:8.3f}")
    # Student's t with 13 degrees of freedom exceeds 3.5 with probability 0.004.
    assert np.max(np.abs(pulls)) < 3.5
    # A survey of 15 such patches, or 1500 square degrees, would then be biased by under 0.3 of its error.
    assert np.max(np.abs(shifts)) < 0.08
