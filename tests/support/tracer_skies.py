"""Galaxy densities and shears that trace a convergence, from NumPy, SciPy and healpy alone."""

import healpy
import numpy as np
from curved_skies import draw_alm
from independent import ARCMIN, compute_multipoles, draw_gaussian_map, smooth_fine_pixels
from scipy import fft, ndimage


def compute_tracer_gain(ell):
    """Return C_kg / C_kk, which falls with L as for galaxies in front of most of the lenses."""
    return 4.0 * (1 + np.asarray(ell) / 100) ** -0.4


def convert_to_convergence_spectrum(potential):
    ell = np.arange(len(potential))
    return potential * (ell * (ell + 1.0) / 2) ** 2


def average_over_modes(spectrum, edges, offset=0.5):
    """Return the mean of a table over the modes of each bin, whose wavenumbers are its index + `offset`."""
    ell = np.arange(len(spectrum))
    values = np.interp(ell + 0.5 - offset, ell, spectrum)
    return np.histogram(ell + 0.5, edges, weights=(ell + 0.5) * values)[0] / (np.diff(np.square(edges)) / 2)


def observe_flat_tracers(random, kappa, pixel, shape, fineness, noise_cl):
    """Return the density and the (x, y) shear in the first `shape` pixels of a finer periodic `kappa`.

    The pixels are averages, and have white noise of power `noise_cl`.
    """
    ly, lx = compute_multipoles(kappa.shape, pixel)
    modes = fft.rfft2(kappa) * compute_tracer_gain(np.hypot(ly, lx))
    squared = np.maximum(ly**2 + lx**2, 1e-30)
    maps = []
    for factor in (1, (lx**2 - ly**2) / squared, 2 * lx * ly / squared):
        fine = smooth_fine_pixels(fft.irfft2(modes * factor, kappa.shape), pixel, 0)
        blocks = fine[: shape[0] * fineness, : shape[1] * fineness].reshape(shape[0], fineness, shape[1], -1)
        maps.append(blocks.mean(axis=(1, 3)) + random.normal(size=shape) * noise_cl**0.5 / (pixel * fineness))
    return maps[0], np.array(maps[1:])


def observe_lensed_patch(random, shape, pixel_arcmin, spectra, beam_arcmin, noise_uk_arcmin, noise_cl):
    """Return a CMB map in uK, a density and a shear, in a corner of a sky that is twice as wide."""
    fineness, (tt, pp, fg) = 2, spectra
    pixel = pixel_arcmin * ARCMIN / fineness
    sky_shape = (fft.next_fast_len(2 * fineness * max(shape), real=True),) * 2
    ly, lx = compute_multipoles(sky_shape, pixel)
    phi = fft.rfft2(draw_gaussian_map(random, sky_shape, pixel, pp))
    deflection = np.array([fft.irfft2(1j * axis * phi, sky_shape) / pixel for axis in (ly, lx)])
    unlensed = draw_gaussian_map(random, sky_shape, pixel, tt)
    sky = ndimage.map_coordinates(unlensed, np.indices(sky_shape) + deflection, order=5, mode="grid-wrap")
    sky = smooth_fine_pixels(sky + draw_gaussian_map(random, sky_shape, pixel, fg), pixel, beam_arcmin)
    blocks = sky[: shape[0] * fineness, : shape[1] * fineness].reshape(shape[0], fineness, shape[1], -1)
    observed = blocks.mean(axis=(1, 3)) + random.normal(size=shape) * noise_uk_arcmin / pixel_arcmin
    kappa = fft.irfft2(phi * (ly**2 + lx**2) / 2, sky_shape)
    return observed, *observe_flat_tracers(random, kappa, pixel, shape, fineness, noise_cl)


def observe_healpix_tracers(random, kappa_alm, nside, noise_cl):
    """Return point samples of the density, and of the shear along (south, east), with white noise."""
    lmax = healpy.Alm.getlmax(kappa_alm.size)
    alm = healpy.almxfl(kappa_alm, compute_tracer_gain(np.arange(lmax + 1)))
    maps = healpy.alm2map([alm, alm, 0 * alm], nside)
    maps += random.normal(size=maps.shape) * np.sqrt(noise_cl / healpy.nside2pixarea(nside))
    return maps[0], maps[1:]


def draw_healpix_convergence(random, spectrum, nside):
    """Return the a_lm of a convergence up to 3 `nside` - 1, and its map."""
    alm = draw_alm(random, spectrum, 3 * nside - 1)
    return alm, healpy.alm2map(alm, nside)
