"""Random valid HEALPix observations, from healpy and NumPy alone."""

from typing import NamedTuple

import healpy
import numpy as np
from spheres import draw_alm, to_maps

KINDS = ("temperature", "polarisation", "density", "shear")


class ObservedSky(NamedTuple):
    kind: str
    values: np.ndarray
    noise: np.ndarray
    mask: np.ndarray


def compute_vectors(nside):
    """Return the unit vectors of the RING pixels, of shape (3, pixel)."""
    return np.array(healpy.pix2vec(nside, np.arange(12 * nside**2)))


def compute_taper(distance, width):
    """Return weights that rise as sin^2 from 0 at `distance` = 0 to 1 at `distance` = `width`."""
    return np.sin(np.pi / 2 * np.clip(distance / width, 0, 1)) ** 2


def draw_field(random, nside, spectral_index=-2.0, fwhm_pixels=2.0, component_count=1):
    """Return maps of unit rms, with C_l proportional to l^spectral_index before the beam."""
    ell = np.arange(3 * nside)
    beam = healpy.gauss_beam(fwhm_pixels * healpy.nside2resol(nside), ell[-1])
    spectra = ((ell + 0.5) ** spectral_index * beam**2)[:, None, None] * np.diag([1, 0.1][:component_count])
    maps = to_maps(draw_alm(random, spectra), nside)
    return maps / maps.std()


def draw_mask(random, nside):
    """Return the weights of a full sky, a Galactic cut, a cap or a box, with or without holes and a taper."""
    vectors = x, y, z = compute_vectors(nside)
    axis = random.normal(size=3)
    distances = [
        np.full(z.size, np.pi),
        np.abs(z) - random.uniform(0.05, 0.4),
        np.abs(z) - random.uniform(0.1, 0.3) * (1 + 0.8 * x**3 + 0.3 * x * y),
        axis @ vectors / np.linalg.norm(axis) - random.uniform(0, 0.8),
        np.minimum(0.2 - np.abs(z + 0.7), x / np.hypot(x, y) - 0.3),
    ]
    distance = distances[random.integers(len(distances))]
    for centre in random.normal(size=(random.choice([0, nside // 2]), 3)):
        chord = np.linalg.norm(vectors.T - centre / np.linalg.norm(centre), axis=1)
        distance = np.minimum(distance, chord - 1.5 / nside)
    return compute_taper(distance, random.choice([1e-9, 0.08, 0.2]))


def draw_observation(random, nside, kind):
    """Return a sky with a random spectrum, beam and mask, and noise from negligible to dominant."""
    component_count = 2 if kind in ("polarisation", "shear") else 1
    spectral_index = {"temperature": -2, "polarisation": 0}.get(kind, -1) + random.uniform(-0.5, 0.5)
    signal = draw_field(random, nside, spectral_index, random.choice([0, 1, 3, 8]), component_count)
    mask = draw_mask(random, nside)
    x, _, z = compute_vectors(nside)
    patterns = [np.ones_like(z), 1.1 - z**2, 1 + 2 * np.abs(z), np.where(x > 0.8, 0.1, 1), 3 - 2 * mask]
    patterns.append(np.maximum(random.poisson(4, z.size), 1) ** -0.5)
    noise = 10 ** random.uniform(-2, 1) * patterns[random.integers(len(patterns))]
    if kind == "density" and random.random() < 0.5:
        mean_count = 10 ** random.uniform(-0.3, 2.5)
        values = random.poisson(mean_count * np.exp(0.3 * signal - 0.045)) / mean_count - 1
        return ObservedSky(kind, values, np.full(z.size, mean_count**-0.5), mask)
    values = signal + noise * random.normal(size=signal.shape)
    if kind == "temperature" and random.random() < 0.3:
        values = values + 30 * z + 1e4
    fill = random.choice([None, np.nan, 0.0])
    return ObservedSky(kind, values if fill is None else np.where(mask < 0.5, fill, values), noise, mask)
