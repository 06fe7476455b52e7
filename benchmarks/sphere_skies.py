"""The masked skies on which the sphere's samplers are timed, with Almanac's bins and prior."""

import healpy
import numpy as np

from skymuse.model import Sphere, SphereMap, SphereModel, fiducial_spectra, shear_noise

# A survey like Euclid: galaxies per square arcminute in each of two bins, and their ellipticity dispersion.
_GALAXY_DENSITY = 15.0
_DISPERSION = 0.3
# The E modes of the second redshift bin, in terms of the first bin's and of an independent field.
_SHARED_WEIGHT, _INDEPENDENT_WEIGHT = 1.45, 1.1


def _build_plane_mask(nside: int, *planes: tuple[tuple[float, float, float], float]) -> np.ndarray:
    """Return a mask that excludes a band around each plane, given as its normal and a half-width."""
    directions = np.array(healpy.pix2vec(nside, np.arange(12 * nside**2)))
    return np.all([np.abs(normal @ directions) > half_width for normal, half_width in planes], axis=0)


def simulate_cmb_map(nside: int, seed: int = 11, noise_uk: float = 10.0) -> SphereMap:
    """Return a map of temperature on 75% of the sky, with a beam of two pixels and `noise_uk` in each."""
    random = np.random.default_rng(seed)
    sphere = Sphere(nside, 2 * nside)
    beam_arcmin = 7000 / nside
    window = sphere.pixel_window * healpy.gauss_beam(np.radians(beam_arcmin / 60), sphere.lmax)
    amplitudes = window * fiducial_spectra().tt[: sphere.lmax + 1] ** 0.5
    signal = sphere.to_map(sphere.filter_modes(sphere.draw_white_modes(random), amplitudes))
    values = signal + noise_uk * random.normal(size=signal.size)
    mask = _build_plane_mask(nside, ((0.6, 0.0, 0.8), 0.25))
    return SphereMap("temperature", values, noise_uk, mask=mask, beam_arcmin=beam_arcmin)


def simulate_cmb_model(nside: int, seed: int = 11) -> SphereModel:
    """Return the model of `simulate_cmb_map`."""
    return SphereModel(simulate_cmb_map(nside, seed), 2 * nside, bins=1, q=0, band_limit=2 * nside)


def compute_shear_spectra(ell: np.ndarray) -> dict[str, np.ndarray]:
    """Return the true C_l of the E modes of `simulate_shear_maps`, by the name of the spectrum."""
    power = np.where(ell > 1, 1.2e-8, 0) / (1 + (ell / 25) ** 1.25)
    factors = {"E1E1": 1, "E1E2": _SHARED_WEIGHT, "E2E2": _SHARED_WEIGHT**2 + _INDEPENDENT_WEIGHT**2}
    return {name: factor * power for name, factor in factors.items()}


def simulate_shear_maps(nside: int, seed: int = 12) -> list[SphereMap]:
    """Return two redshift bins of pure E modes, with a correlation of 0.8, on 40% of the sky."""
    random = np.random.default_rng(seed)
    sphere = Sphere(nside, 2 * nside)
    amplitudes = sphere.pixel_window * np.sqrt(compute_shear_spectra(np.arange(sphere.lmax + 1))["E1E1"])
    shared, independent = (sphere.filter_modes(sphere.draw_white_modes(random), amplitudes) for _ in range(2))
    mask = _build_plane_mask(nside, ((0.6, 0.0, 0.8), 0.42), ((-0.4, 0.0, 0.92), 0.26))
    galaxy_count = _GALAXY_DENSITY * healpy.nside2pixarea(nside, degrees=True) * 3600
    noise = shear_noise(np.where(mask, galaxy_count, 0), _DISPERSION)
    maps = []
    for e_modes in (shared, _SHARED_WEIGHT * shared + _INDEPENDENT_WEIGHT * independent):
        values = np.float32(healpy.alm2map_spin([e_modes, np.zeros_like(e_modes)], nside, 2, sphere.lmax))
        values += np.where(mask, noise, 0) * random.normal(size=values.shape)
        maps.append(SphereMap("shear", values, noise, convention="healpix"))
    return maps


def simulate_shear_model(nside: int, seed: int = 12) -> SphereModel:
    """Return the model of `simulate_shear_maps`."""
    return SphereModel(simulate_shear_maps(nside, seed), 2 * nside, bins=1, q=0, band_limit=2 * nside)
