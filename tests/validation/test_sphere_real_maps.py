"""Almanac on Planck and WMAP maps, against Planck's published TT spectrum."""

import time

import healpy
import jax
import numpy as np
import pandas as pd
import pytest
from checkpoints import VALIDATION_DIRECTORY, compute_source_hash
from commands import run_expecting_success
from spheres import compute_median_to_mode_ratio

from skymuse.inference import Almanac
from skymuse.model import SphereMap, SphereModel
from skymuse.model._geometry.filters import build_healpix_window
from skymuse.model._geometry.linear_operators import tabulate_filter

pytestmark = [pytest.mark.validation, pytest.mark.usefixtures("float64")]
PLANCK_MAP = "planck/map_smica_nside_128.fits"
PLANCK_MASK = "planck/com_mask_cutoff_0.9_nside_128.fits"
WMAP_MAP = "wmap/wmap_band_iqumap_r9_7yr_W_v4_udgraded32_masked.fits"


def run_sphere_command(name, *arguments):
    """Run `skymuse sphere`, resuming from any earlier run of the same source, and return `spectra.csv`."""
    output_directory = VALIDATION_DIRECTORY / f"sphere-{compute_source_hash()[:16]}" / name
    start = time.perf_counter()
    output = run_expecting_success("sphere", *arguments, "--out", output_directory, "--overwrite")
    print(output, f"{time.perf_counter() - start:.0f} s")
    return pd.read_csv(output_directory / "spectra.csv")


def read_published_spectrum(reference_data, lmax):
    """Return the multipoles from 2 to `lmax`, and Planck's D_l in uK^2."""
    path = reference_data / "planck/COM_PowerSpect_CMB-TT-full_R3.01.txt"
    return np.loadtxt(path, usecols=(0, 1))[: lmax - 1].T


def test_planck_map_gives_published_spectrum(reference_data):
    mask_path = reference_data / PLANCK_MASK
    options = "--unit uK --noise-per-pixel 3 --beam-arcmin 60 --lmax 200 --bins 1 --q 0 --min-ess 100"
    table = run_sphere_command("planck", reference_data / PLANCK_MAP, "--mask", mask_path, *options.split())
    assert table.rhat.max() < 1.05 and table.ess.min() > 100

    ell, published = read_published_spectrum(reference_data, 200)
    sky_fraction = healpy.read_map(mask_path).mean()
    mode_counts = 2 * ell + 1
    medians = table["median"].to_numpy() * ell * (ell + 1) / (2 * np.pi)
    # The published values are maximum-likelihood estimates.
    estimates = medians / compute_median_to_mode_ratio(sky_fraction * mode_counts)
    for start, stop in ((2, 30), (30, 60), (60, 100), (100, 150), (150, 201)):
        in_band = (ell >= start) & (ell < stop)
        median, actual, expected = (
            np.average(values[in_band], weights=mode_counts[in_band])
            for values in (medians, estimates, published)
        )
        variance = 2 * (1 / sky_fraction - 1) * np.sum((mode_counts * published**2)[in_band])
        error = np.sqrt(variance) / mode_counts[in_band].sum()
        print(
            f"l = {start} to {stop - 1}: ratio {actual / expected:.3f}, "
            f"z-score {(actual - expected) / error:.1f}; of medians {(median - expected) / error:.1f}"
        )
        assert abs(actual - expected) < 3 * error


def test_default_settings_give_planck_low_multipoles(reference_data):
    nside = 16
    band_limit = 3 * nside - 1
    random = np.random.default_rng(8)
    # The map has a beam of 1 degree, and its masked pixels are inpainted, so the full sky can be smoothed.
    alm = healpy.map2alm(healpy.read_map(reference_data / PLANCK_MAP), band_limit)
    transfer = healpy.gauss_beam(np.radians(9), band_limit) / healpy.gauss_beam(np.radians(1), band_limit)
    transfer /= tabulate_filter(build_healpix_window(128), band_limit)
    # The map's own noise is negligible, so a known level is added.
    values = healpy.alm2map(healpy.almxfl(alm, transfer), nside) + 2 * random.normal(size=12 * nside**2)
    mask = healpy.ud_grade(healpy.read_map(reference_data / PLANCK_MASK, dtype=float), nside)
    sky = SphereMap("temperature", values, 2.0, mask=mask, beam_arcmin=540, pixel_window=False)
    model = SphereModel(sky, 29)
    table = Almanac(model, progress_bar=False).run(jax.random.key(0)).summary()

    ell, published = read_published_spectrum(reference_data, 29)
    mode_counts = 2 * ell + 1
    bin_mode_counts = np.diff(model.edges**2)
    published *= 2 * np.pi * (ell + 0.5) ** 2 / (ell * (ell + 1))
    expected = np.add.reduceat(mode_counts * published, model.edges[:-1] - 2) / bin_mode_counts
    actual = table["median"].to_numpy() * (model.ell + 0.5) ** 2
    # The skies are the same, so sigma is only the scatter between a masked sky and a full one.
    sigma = np.sqrt(2 * (1 / sky.is_observed.mean() - 1) * (mode_counts @ published**2))
    z_score = bin_mode_counts @ (actual - expected) / sigma
    ratio = bin_mode_counts @ actual / (bin_mode_counts @ expected)
    errors = (table.q84 - table.q16).to_numpy() / 2 * (model.ell + 0.5) ** 2
    print(f"\n{sky.is_observed.mean():.0%} of the sky, bins {model.edges}")
    print(f"Ratio {ratio:.3f}, z-score {z_score:.1f}")
    print(f"Differences over the posterior errors: {np.round((actual - expected) / errors, 2)}")
    assert abs(z_score) < 3 and np.all(np.abs(actual - expected) < 2 * errors)


def test_wmap_stokes_maps_give_planck_tt(reference_data):
    options = "--unit mK --noise-per-pixel 0.005,0.007 --beam-arcmin 13 --lmax 64 --bins 4"
    table = run_sphere_command("wmap", reference_data / WMAP_MAP, *options.split())
    rows = table[(table.spectrum == "TT") & (table.ell > 20)]
    actual = np.average(rows["median"] * rows.ell * (rows.ell + 1) / (2 * np.pi), weights=rows.ell)
    ell, published = read_published_spectrum(reference_data, 64)
    in_range = ell >= rows.ell_min.min()
    ratio = actual / np.average(published[in_range], weights=ell[in_range])
    print(f"TT over Planck's: {ratio:.3f}")
    assert ratio == pytest.approx(1, abs=0.1)
