"""Periodic skies whose non-Gaussian foregrounds trace the convergence, made with NumPy and SciPy alone.

At 150 GHz each foreground has D_l = 24 uK^2 at l = 3000, of which half is Gaussian with a constant C_l.
"""

import numpy as np
from independent import (
    ARCMIN,
    compute_deflection_in_pixels,
    compute_multipoles,
    draw_gaussian_map,
    smooth_fine_pixels,
)
from scipy import fft, ndimage

PIXEL_ARCMIN = 2.25
# The frequency in GHz, the beam in arcmin and the white noise in uK-arcmin of each band.
ONE_BAND = ((150, 1.3, 4.0),)
THREE_BANDS = ((95, 1.7, 4.7), (150, 1.2, 4.0), (220, 1.0, 14.0))
FINE_PIXEL = PIXEL_ARCMIN * ARCMIN / 2
HALF_POWER = 12 * 2 * np.pi / (3000 * 3001)
# The integral over the sky of a source of 3 mJy at 150 GHz, in uK sr.
SOURCE_FLUX = 3e-3 / 399
# The core radius in arcmin, the number in a square degree and the relative flux of each class of cluster.
CLUSTER_CLASSES = ((0.5, 20.0, 1.0), (1.0, 4.0, 4.0), (2.0, 0.5, 16.0))


def draw_poisson_sources(random, kappa):
    """Return a map in uK of 3 mJy radio sources, whose density is proportional to 1 + 4 `kappa`."""
    mean_count = HALF_POWER / SOURCE_FLUX**2 * FINE_PIXEL**2
    counts = random.poisson(mean_count * np.maximum(1 + 4 * kappa, 0))
    return {"radio": (counts - counts.mean()) * SOURCE_FLUX / FINE_PIXEL**2}


def draw_log_normal_clusters(random, kappa):
    """Return maps in uK of a log-normal density's own emission, and of extended clusters that sample it.

    The logarithm of the density has 5 times the rms of `kappa`, and correlates with it by 0.7. Clusters are
    negative, with the profile (1 + r^2 / core^2)^-1.5. The two parts have equal power at l = 3000.
    """
    ell = np.hypot(*compute_multipoles(kappa.shape, FINE_PIXEL))
    logarithm = 5 * (0.7 * kappa + np.sqrt(1 - 0.7**2) * randomise_phases(random, kappa))
    density = np.exp(logarithm - logarithm.var() / 2)
    modes, power = 0, 0
    for core_arcmin, count_per_deg2, flux in CLUSTER_CLASSES:
        number_density = count_per_deg2 * np.degrees(1) ** 2
        counts = random.poisson(number_density * FINE_PIXEL**2 * density)
        modes = modes - flux * np.exp(-ell * core_arcmin * ARCMIN) * fft.rfft2(counts) / FINE_PIXEL**2
        power += number_density * (flux * np.exp(-3000 * core_arcmin * ARCMIN)) ** 2
    diffuse = fft.rfft2(density)
    diffuse_power = np.mean(np.abs(diffuse[np.abs(ell - 3000) < 300]) ** 2) * FINE_PIXEL**2 / kappa.size
    parts = {"tsz": modes / np.sqrt(power), "dust": diffuse / np.sqrt(diffuse_power)}
    return {name: fft.irfft2(np.sqrt(HALF_POWER / 2) * each * (ell > 0)) for name, each in parts.items()}


FAMILIES = {"poisson": draw_poisson_sources, "log-normal": draw_log_normal_clusters}


def randomise_phases(random, pixels):
    """Return a map with the same power in each mode, and independent phases."""
    phases = np.sign(fft.rfft2(random.normal(size=pixels.shape)))
    return fft.irfft2(np.abs(fft.rfft2(pixels)) * phases, pixels.shape)


def compute_seds(frequency_ghz):
    """Return the CMB temperature of each kind of emission, relative to that at 150 GHz."""
    ghz = np.array([frequency_ghz, 150.0])
    x = ghz / 56.78
    temperature_per_intensity = np.expm1(x) ** 2 / (x**4 * np.exp(x))
    seds = {
        "radio": ghz**-0.6 * temperature_per_intensity,
        "dust": ghz**4.6 / np.expm1(ghz / 400) * temperature_per_intensity,
        "tsz": x / np.tanh(x / 2) - 4,
    }
    return {name: sed[0] / sed[1] for name, sed in seds.items()}


def observe_paired_skies(random, side, spectra, family, bands=ONE_BAND):
    """Return maps in uK with one CMB and noise, of shape (2, 2, side, side) or (2, 2, bands, side, side).

    The first axis is the foreground with random phases, and then as drawn. The second is its sign. The CMB
    and the noise are symmetric, so both signs have the same bias, and their mean has far less scatter.
    """
    shape = (2 * side, 2 * side)
    phi = draw_gaussian_map(random, shape, FINE_PIXEL, spectra.pp)
    ell = np.hypot(*compute_multipoles(shape, FINE_PIXEL))
    kappa = fft.irfft2(fft.rfft2(phi) * ell**2 / 2, shape)
    positions = np.indices(shape) + compute_deflection_in_pixels(phi, FINE_PIXEL)
    unlensed = draw_gaussian_map(random, shape, FINE_PIXEL, spectra.tt)
    cmb = ndimage.map_coordinates(unlensed, positions, mode="grid-wrap")
    gaussian_dust = random.normal(size=shape) * np.sqrt(HALF_POWER) / FINE_PIXEL
    parts = FAMILIES[family](random, kappa)
    phases = np.sign(fft.rfft2(random.normal(size=shape)))

    def observe_band(frequency_ghz, beam_arcmin, noise_uk_arcmin):
        def observe_pixels(pixels):
            smooth = smooth_fine_pixels(pixels, FINE_PIXEL, beam_arcmin)
            return smooth.reshape(side, 2, side, 2).mean(axis=(1, 3))

        seds = compute_seds(frequency_ghz)
        foreground = sum(seds[name] * pixels for name, pixels in parts.items())
        noise = random.normal(size=(side, side)) * noise_uk_arcmin / PIXEL_ARCMIN
        common = observe_pixels(cmb + seds["dust"] * gaussian_dust) + noise
        variants = map(observe_pixels, (fft.irfft2(phases * fft.rfft2(foreground)), foreground))
        return [[common + variant, common - variant] for variant in variants]

    maps = np.stack([observe_band(*band) for band in bands], axis=2)
    return maps if len(bands) > 1 else maps[:, :, 0]
