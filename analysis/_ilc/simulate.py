"""Simulation of HEALPix skies with foregrounds, as the files that `ilc` and `study` read."""

from pathlib import Path

import healpy
import jax
import numpy as np
import pandas as pd
import tomli_w

from skymuse.analysis._commands.outputs import (
    locks_output_directory,
    log_progress,
    prepare_output_directory,
    stage_outputs,
)
from skymuse.analysis._healpix.writers import write_healpix
from skymuse.analysis._settings.ilc import ForegroundScaleFactors, SkySettings
from skymuse.model import Foregrounds, Sphere, fiducial_spectra
from skymuse.model._defaults import FLUX_CUT_MJY
from skymuse.model._foregrounds import ForegroundSky
from skymuse.model._foregrounds.extragalactic import SPT3G_GHZ

# Lensing couples multipoles up to this one into the default bandpass.
_LMAX = 5400
_MAX_SIMULATION_NSIDE = 2048
_MIN_CATALOGUE_FLUX_MJY = 1.0
_MIN_CATALOGUE_MASS_MSUN = 5e13
_OTHER_FILES = ("cmb.fits", "kappa.fits", "sources.csv", "clusters.csv", "spectra.csv")
_SETTINGS_FILES = ("ilc.toml", "study.toml", "simulation.toml")


@locks_output_directory
def simulate_sky(settings: SkySettings, out: Path, overwrite: bool = False) -> None:
    """Write maps, catalogues and settings in `out`. The maps have a pixel window, but no beam or noise."""
    if settings.nside & (settings.nside - 1):
        raise ValueError(f"nside must be a power of 2, not {settings.nside}")
    band_files = [f"foregrounds_{ghz}.fits" for ghz in settings.frequencies_ghz]
    if len(set(band_files)) < max(len(band_files), 1):
        raise ValueError("frequencies_ghz needs one or more frequencies, all different")
    file_names = (*band_files, *_OTHER_FILES, *_SETTINGS_FILES)
    prepare_output_directory(out, file_names, overwrite)
    lmax = min(_LMAX, 8 * settings.nside // 3)
    output_sphere = Sphere(settings.nside, lmax)
    # Objects lie at the centres of this sphere's pixels, which need only resolve `lmax`.
    sphere = Sphere(min(settings.nside, _MAX_SIMULATION_NSIDE), lmax)
    scale_factors = settings.model_dump(include=set(ForegroundScaleFactors.model_fields))
    model = Foregrounds(tuple(settings.frequencies_ghz), np.inf, np.inf, **scale_factors)
    random = np.random.default_rng(settings.seed)
    fiducial = fiducial_spectra()
    ell = np.arange(lmax + 1.0)
    kappa_per_phi = np.maximum(ell * (ell + 1) / 2, 1)
    pixel_window = output_sphere.pixel_window

    def synthesise_map(modes: np.ndarray | jax.Array) -> np.ndarray:
        return output_sphere.to_map(output_sphere.filter_modes(modes, pixel_window))

    log_progress("Foregrounds")
    white_modes = sphere.draw_white_modes(random)
    sky = model.draw(jax.random.key(settings.seed), sphere, white_modes, brightest_mjy=FLUX_CUT_MJY)
    kappa_spectrum = fiducial.pp[: lmax + 1] * kappa_per_phi**2
    gaussian_spectrum = np.maximum(kappa_spectrum - model.halo_kappa_spectrum[: lmax + 1], 0)
    kappa = sphere.filter_modes(white_modes, np.sqrt(gaussian_spectrum)) + np.asarray(sky.halo_kappa)
    galaxies = {
        population: _build_catalogue(model, sky, population, sphere) for population in ("radio", "dusty")
    }
    with stage_outputs(out, file_names, overwrite) as directory:
        for band_index, name in enumerate(band_files):
            pixels = synthesise_map(sky.emission[band_index])
            for population, catalogue in galaxies.items():
                _add_bright_sources(pixels, output_sphere, catalogue, model.seds[population][band_index])
            write_healpix(directory / name, pixels, "TEMPERATURE", "uK", "C")
        del pixels
        log_progress("Lensing")
        write_healpix(directory / "kappa.fits", synthesise_map(kappa), "KAPPA", "", "C")
        unlensed = sphere.filter_modes(sphere.draw_white_modes(random), np.sqrt(fiducial.tt[: lmax + 1]))
        lensed = sphere.analyse_map(
            sphere.lens_temperature(unlensed, sphere.filter_modes(kappa, 1 / kappa_per_phi))
        )
        write_healpix(directory / "cmb.fits", synthesise_map(lensed), "TEMPERATURE", "uK", "C")

        sources = pd.concat(galaxies.values())
        clusters = _build_catalogue(model, sky, "clusters", sphere)
        for name, catalogue in (
            ("sources.csv", sources[sources.flux_mjy > _MIN_CATALOGUE_FLUX_MJY]),
            ("clusters.csv", clusters[clusters.mass > _MIN_CATALOGUE_MASS_MSUN]),
        ):
            catalogue.to_csv(directory / name, index=False, float_format="%.7g")
        pd.DataFrame({"tt": fiducial.tt, "pp": fiducial.pp}).to_csv(
            directory / "spectra.csv", index_label="ell"
        )
        _write_settings(directory, settings, band_files)


def _build_catalogue(model: Foregrounds, sky: ForegroundSky, population: str, sphere: Sphere) -> pd.DataFrame:
    """Return the objects of one `population`, with ra and dec in degrees in place of pixel indices."""
    columns = model.catalogue(sky, population)
    ra, dec = healpy.pix2ang(sphere.nside, columns.pop("pixel"), lonlat=True)
    return pd.DataFrame({"ra": ra, "dec": dec, **columns})


def _add_bright_sources(pixels: np.ndarray, sphere: Sphere, catalogue: pd.DataFrame, sed: float) -> None:
    """Add each source above the flux cut to one of `pixels`, in place. `sed` is in uK per Jy/sr."""
    bright = catalogue[catalogue.flux_mjy >= FLUX_CUT_MJY]
    indices = healpy.ang2pix(sphere.nside, bright.ra.to_numpy(), bright.dec.to_numpy(), lonlat=True)
    np.add.at(pixels, indices, 1e-3 * bright.flux_mjy.to_numpy() / sphere.pixel_area * sed)


def _write_settings(directory: Path, settings: SkySettings, band_files: list[str]) -> None:
    """Write the simulation's settings, and those with which `ilc` and `study` read its files."""
    settings.write_toml(directory / "simulation.toml")
    common: dict[str, object] = {
        "frequencies_ghz": settings.frequencies_ghz,
        "holds_beam": False,
        "holds_noise": False,
        "sources": "sources.csv",
        "clusters": "clusters.csv",
        "mass_unit": "Msun",
    }
    if set(settings.frequencies_ghz) <= set(SPT3G_GHZ):
        common["instrument"] = "spt3g"
    ilc = {"maps": [["cmb.fits", name] for name in band_files], **common}
    study = {"cmb": "cmb.fits", "true_spectra": "spectra.csv", "ilc": {"maps": band_files, **common}}
    (directory / "ilc.toml").write_text(tomli_w.dumps(ilc))
    (directory / "study.toml").write_text(tomli_w.dumps(study))
