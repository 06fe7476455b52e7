"""Fit CAR maps at declination -50 that pixell simulated and lensed on the sphere."""

import warnings
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from checkpoints import cache_on_disk
from commands import run_expecting_success
from pixell import curvedsky, enmap, lensing
from pixell.utils import arcmin, degree

from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis.maps import read_map
from skymuse.inference import MUSE
from skymuse.model import fiducial_spectra

pytestmark = pytest.mark.validation

TRUTH = {"A_TT": 0.9, "A_PP": 1.25, "A_FG": 1.4}
BEAM_ARCMIN = 1.3
NOISE_UK_ARCMIN = 4.0
# The band of declination contains PATCH_COUNT patches of 8.5 x 8.5 degrees.
BAND_DEG = (-54.25, -45.75)
PATCH_COUNT = 27
AREA_DEG2 = 74
BAND_COUNT = 4
SIMULATION_COUNT = 400
CMB_LMAX = 5500
FOREGROUND_LMAX = 10000
FLAGS = ["--unit", "uK", "--beam-arcmin", BEAM_ARCMIN, "--noise-uk-arcmin", NOISE_UK_ARCMIN]


@cache_on_disk
def simulate_band(seed):
    """Return the noiseless sky, averaged over pixels of 1 arcmin, with a margin of 1 degree."""
    shape, wcs = enmap.band_geometry(np.add(BAND_DEG, (-1, 1)) * degree, res=arcmin, variant="fejer1")
    tt, pp, fg = (
        amplitude * table for amplitude, table in zip(TRUTH.values(), fiducial_spectra(), strict=True)
    )
    unlensed = curvedsky.rand_alm(tt, lmax=CMB_LMAX, seed=[seed, 0])
    potential = curvedsky.rand_alm(pp, lmax=CMB_LMAX, seed=[seed, 1])
    with warnings.catch_warnings(action="ignore"):
        (lensed,) = lensing.lens_map_curved(shape, wcs, potential, unlensed[None], spin=0)
    taper = enmap.apod(enmap.ones(shape, wcs), (30, 0))
    beam = np.exp(-(np.arange(FOREGROUND_LMAX + 1) ** 2) * (BEAM_ARCMIN * arcmin) ** 2 / (16 * np.log(2)))
    sky = enmap.zeros(shape, wcs)
    for modes in (
        curvedsky.map2alm(lensed * taper, lmax=CMB_LMAX + 1500, spin=0),
        curvedsky.rand_alm(fg, lmax=FOREGROUND_LMAX, seed=[seed, 2]),
    ):
        sky += curvedsky.alm2map(curvedsky.almxfl(modes, beam), enmap.zeros(shape, wcs), spin=0)
    return np.asarray(enmap.apply_window(sky * taper)), wcs


def read_enmap(path):
    """Read a map with Astropy, since pixell's reader raises a DeprecationWarning with NumPy 2.5."""
    values, header = fits.getdata(path, header=True)
    return enmap.ndmap(values.astype(float), WCS(header))


def write_band(directory, seed, pixel_arcmin, is_filtered=False):
    """Write a noisy map and a source mask that repeats in each patch, whose holes contain bright sources.

    With `is_filtered`, the noise has one variance in every pixel, and modes with |lx| < 90 are removed.
    """
    sky = enmap.downgrade(enmap.ndmap(*simulate_band(seed))[60:-60], pixel_arcmin)
    rng = np.random.default_rng([seed, pixel_arcmin])
    rms = NOISE_UK_ARCMIN * arcmin / np.sqrt(sky.pixsizemap(broadcastable=True))
    flags = FLAGS
    sky += rng.normal(size=sky.shape) * (rms.mean() if is_filtered else rms)
    if is_filtered:
        transfer = np.abs(sky.lmap()[1]) > 90
        sky = enmap.ifft(enmap.fft(sky) * transfer).real
        np.save(directory / "transfer.npy", np.asarray(transfer))
        np.save(directory / "ivar.npy", np.full(sky.shape, float(rms.mean()) ** -2))
        flags = [*FLAGS[:4], "--inverse-variance", directory / "ivar.npy"]
        flags += ["--transfer", directory / "transfer.npy", "--fourier-origin", "corner"]
    first_patch = sky[:, : sky.shape[1] // PATCH_COUNT]
    positions = first_patch.pix2sky(
        np.random.default_rng(0).uniform(size=(2, 70)) * np.reshape(first_patch.shape, (2, 1))
    )
    mask = np.tile(np.asarray(first_patch.distance_from(positions)) > 5 * arcmin, PATCH_COUNT)
    enmap.write_map(str(directory / "map.fits"), sky + np.where(mask, 0, 1e4))
    enmap.write_map(str(directory / "sources.fits"), enmap.ndmap(mask.astype(np.uint8), sky.wcs))
    return [directory / "map.fits", "--source-mask", directory / "sources.fits", *flags]


def expand_at_truth(inputs, simulation_count, pair_count):
    """Return an expansion at `TRUTH`, which keeps every sky's linear step, and so its error, small."""
    muse = MUSE(inputs.model, num_sims=10, init=TRUTH, progress_bar=False)
    expansion = muse.expand(jax.random.key(0), data=inputs.sky.pixels)
    expansion.extend_simulations(simulation_count, pair_count)
    return expansion


@cache_on_disk
def fit_patches(pixel_arcmin, is_filtered):
    """Return a fit of every patch. They have one grid and mask, so they share one expansion."""
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        paths = []
        for seed in range(BAND_COUNT):
            arguments = write_band(directory, seed, pixel_arcmin, is_filtered)
            run_expecting_success(
                "patches", *arguments, "--area-deg2", AREA_DEG2, "--out", directory / str(seed)
            )
            paths += sorted((directory / str(seed)).glob("patch-*.fits"))
        inputs = FitInputs.from_settings(FitSettings(map=paths[0]))
        patches = [read_map(path) for path in paths]
    assert len(patches) == BAND_COUNT * PATCH_COUNT
    assert all(np.array_equal(patch.mask, inputs.sky.mask) for patch in patches)
    expansion = expand_at_truth(inputs, SIMULATION_COUNT, 6)
    return [replace(expansion.fit(data=patch.pixels), latents={}) for patch in patches]


@pytest.mark.parametrize(("pixel_arcmin", "is_filtered"), [(1, False), (2, False), (2, True)])
def test_mean_amplitudes_are_within_three_standard_errors(pixel_arcmin, is_filtered):
    results = fit_patches(pixel_arcmin, is_filtered)
    pulls = []
    print(f"\n{len(results)} skies on {pixel_arcmin} arcmin CAR pixels, {is_filtered=}")
    print("      truth    mean  std error")
    for name, truth in TRUTH.items():
        weights = results[0].std[name] ** -2
        means = np.array([np.average(result.estimate[name], weights=weights) for result in results])
        error = means.std(ddof=1) * np.sqrt(1 / len(results) + 1 / SIMULATION_COUNT)
        print(f"{name}{truth:7.3f}{means.mean():8.4f}{error:11.4f}")
        pulls.append((means.mean() - truth) / error)
    assert np.max(np.abs(pulls)) < 3


def assert_consistent_with_truth(result_directory):
    table = pd.read_csv(result_directory / "bandpowers.csv")
    pulls = (table.amplitude - ("A_" + table.spectrum).map(TRUTH)) / table.amplitude_error
    print("\npulls", pulls.round(1).tolist())
    assert np.abs(pulls).max() < 4


@pytest.mark.parametrize("box", ["353.4,6.6,-54.25,-45.75", "173.4,186.6,-54.25,-45.75"])
def test_fit_reprojects_box_without_patches_command(tmp_path, box):
    """One of the boxes crosses the map's wrap-around in right ascension."""
    arguments = write_band(tmp_path, 0, 1)
    run_expecting_success("fit", *arguments, "--box", box, "--sims", 40, "--out", tmp_path / "fit")
    assert_consistent_with_truth(tmp_path / "fit")
    run_expecting_success("check", tmp_path / "fit")


def test_filtered_patch_is_fitted_from_splits(tmp_path):
    arguments = write_band(tmp_path, 1, 2, is_filtered=True)
    sky = read_enmap(tmp_path / "map.fits")
    noise = np.random.default_rng(0).normal(size=sky.shape) / np.sqrt(np.load(tmp_path / "ivar.npy"))
    difference = np.fft.ifft2(np.fft.fft2(noise) * np.load(tmp_path / "transfer.npy")).real
    enmap.write_map(str(tmp_path / "splits.fits"), enmap.enmap([sky + difference, sky - difference], sky.wcs))
    flags = ["--splits", tmp_path / "splits.fits", "--area-deg2", AREA_DEG2, "--count", 1]
    run_expecting_success("patches", *arguments, *flags, "--out", tmp_path)
    for command in ("quadratic", "fit"):
        run_expecting_success(command, tmp_path / "patch-01.fits", "--sims", 40, "--out", tmp_path / command)
        assert_consistent_with_truth(tmp_path / command)
    run_expecting_success("check", tmp_path / "fit")


def test_inpainting_does_not_shift_bandpowers(tmp_path):
    """Compare patches whose holes were inpainted before reprojection with patches masked after it."""
    arguments = write_band(tmp_path, 0, 2)
    sky, holes = (read_enmap(tmp_path / name) for name in ("map.fits", "sources.fits"))
    inner_mask = enmap.zeros(holes.shape, holes.wcs)
    inner_mask[20:-20] = holes[20:-20] * (np.abs(np.arange(holes.shape[1]) % 400 - 200) < 170)
    enmap.write_map(str(tmp_path / "map.fits"), sky - np.where(holes == 0, 1e4, 0))
    enmap.write_map(str(tmp_path / "inner.fits"), inner_mask)
    boxes = [[180 - 40 * index / 3, 180 - 40 * (index + 1) / 3, *BAND_DEG] for index in range(1, 11)]
    patch_pairs = [
        [
            read_map(arguments[0], mask, "uK", box=box, coarsest_arcmin=2.25)
            for mask in (tmp_path / "inner.fits", None)
        ]
        for box in boxes
    ]
    options = {"beam_arcmin": BEAM_ARCMIN, "noise_uk_arcmin": NOISE_UK_ARCMIN, "unit": "uK"}
    inputs = FitInputs.from_settings(
        FitSettings(map=arguments[0], mask=tmp_path / "inner.fits", box=boxes[0], **options)
    )
    expansion = expand_at_truth(inputs, 50, 2)
    shifts = []
    for pair in patch_pairs:
        inpainted, masked = (expansion.fit(data=patch.pixels) for patch in pair)
        shifts.append(
            np.concatenate(
                [(inpainted.estimate[name] - masked.estimate[name]) / inpainted.std[name] for name in TRUTH]
            )
        )
    print("\nmean shifts over the error bars", np.mean(shifts, axis=0).round(3))
    # A survey of 100 such patches would then be biased by under 0.3 of its error.
    assert np.abs(np.mean(shifts, axis=0)).max() < 0.03
