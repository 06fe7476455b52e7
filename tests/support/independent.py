"""Skies, masks and exact lensing made with NumPy, SciPy and ducc0 alone, independently of skymuse."""

import ducc0
import numpy as np
from scipy import fft, ndimage

ARCMIN = np.pi / 10800


def compute_multipoles(shape, pixel):
    """Return ly and lx on the `rfft2` half plane, for pixels of side `pixel` in radians."""
    height, width = np.broadcast_to(pixel, 2)
    return 2 * np.pi * fft.fftfreq(shape[0], height)[:, None], 2 * np.pi * fft.rfftfreq(shape[1], width)


def draw_gaussian_map(random, shape, pixel, spectrum):
    """Return a periodic Gaussian map whose C_l is the table `spectrum`."""
    ly, lx = compute_multipoles(shape, pixel)
    power = np.interp(np.hypot(ly, lx), np.arange(len(spectrum)), spectrum, right=0)
    area = np.prod(np.broadcast_to(pixel, 2))
    return fft.irfft2(fft.rfft2(random.normal(size=shape)) * np.sqrt(power / area), shape)


def compute_deflection_in_pixels(phi, pixel):
    """Return the gradient of `phi` in pixels, of shape (2, rows, columns)."""
    components = []
    for axis, side in zip(compute_multipoles(phi.shape, pixel), np.broadcast_to(pixel, 2), strict=True):
        below_nyquist = np.abs(axis) * side < np.pi * (1 - 1e-9)
        components.append(fft.irfft2(1j * axis * below_nyquist * fft.rfft2(phi), phi.shape) / side)
    return np.stack(components)


def lens_map_exactly(temperature, phi, pixel):
    """Return the Fourier series of `temperature`, summed at the deflected positions."""
    series = fft.fft2(temperature) / temperature.size
    values = ducc0.nufft.u2nu(
        grid=series, coord=_compute_deflected_phases(phi, pixel), forward=False, epsilon=1e-10, fft_order=True
    )
    return values.real.reshape(temperature.shape)


def apply_exact_lensing_adjoint(pixels, phi, pixel):
    """Return the transpose of `lens_map_exactly` applied to `pixels`, by a type-1 non-uniform FFT."""
    series = ducc0.nufft.nu2u(
        points=pixels.ravel().astype(complex),
        coord=_compute_deflected_phases(phi, pixel),
        forward=True,
        epsilon=1e-10,
        fft_order=True,
        out=np.empty(pixels.shape, complex),
    )
    return fft.ifft2(series).real


def _compute_deflected_phases(phi, pixel):
    """Return the deflected position of each pixel, of shape (pixels, 2), with a period of 2 pi."""
    positions = np.indices(phi.shape) + compute_deflection_in_pixels(phi, pixel)
    return np.ascontiguousarray(positions.reshape(2, -1).T * 2 * np.pi / np.array(phi.shape))


def compute_band_error(estimate, truth, pixel, low, high):
    """Return the rms of the difference between the multipoles `low` and `high`, over that of `truth`."""
    ell = np.hypot(*compute_multipoles(truth.shape, pixel))
    band = (ell > low) & (ell <= high)
    difference = np.asarray(estimate, float) - truth
    return np.linalg.norm(fft.rfft2(difference)[band]) / np.linalg.norm(fft.rfft2(truth)[band])


def draw_source_mask(random, shape, masked_fraction=0.04):
    """Return a mask with circular holes at random positions, with 1 for keep."""
    mask = np.ones(shape)
    y, x = np.indices(shape)
    while 1 - mask.mean() < masked_fraction:
        row, column = random.uniform(0, shape)
        mask[np.hypot(y - row, x - column) < random.uniform(1.2, 4)] = 0
    return mask


def observe_patch(random, shape, pixel_arcmin, spectra, beam_arcmin, noise_uk_arcmin, fineness=4):
    """Return an observed map in uK, and the convergence below Nyquist at its pixels' centres.

    The map is a corner of a sky twice as wide, which is lensed and smoothed on a grid `fineness` times
    finer, and then averaged into pixels.
    """
    tt, pp, fg = spectra
    fine_pixel = pixel_arcmin * ARCMIN / fineness
    margin = 12 * fineness
    sky_shape = (fft.next_fast_len(2 * fineness * max(shape), real=True),) * 2
    rows, columns = (fineness * side + 2 * margin for side in shape)
    phi = draw_gaussian_map(random, sky_shape, fine_pixel, pp)
    deflection = compute_deflection_in_pixels(phi, fine_pixel)[:, :rows, :columns]
    ly, lx = compute_multipoles(sky_shape, fine_pixel)
    to_centres = np.exp(1j * (ly + lx) * fine_pixel * (margin + (fineness - 1) / 2))
    to_centres *= (np.abs(ly) < np.pi / (fine_pixel * fineness)) & (lx < np.pi / (fine_pixel * fineness))
    kappa = fft.irfft2(fft.rfft2(phi) * (ly**2 + lx**2) / 2 * to_centres, sky_shape)[::fineness, ::fineness]
    unlensed = draw_gaussian_map(random, sky_shape, fine_pixel, tt)
    patch = ndimage.map_coordinates(unlensed, np.indices((rows, columns)) + deflection, mode="grid-wrap")
    patch += draw_gaussian_map(random, patch.shape, fine_pixel, fg)

    smooth = smooth_fine_pixels(patch, fine_pixel, beam_arcmin)[margin:-margin, margin:-margin]
    binned = smooth.reshape(shape[0], fineness, shape[1], fineness).mean(axis=(1, 3))
    noise = random.normal(size=shape) * noise_uk_arcmin / pixel_arcmin
    return binned + noise, kappa[: shape[0], : shape[1]].copy()


def compute_band_cross_power(first, second, pixel, edges):
    """Return the cross-power of two maps, summed between each two multipoles of `edges`."""
    ell = np.hypot(*compute_multipoles(first.shape, pixel))
    return np.histogram(ell, edges, weights=np.real(fft.rfft2(first) * fft.rfft2(second).conj()))[0]


def observe_foreground(random, shape, pixel_arcmin, spectrum, beam_arcmin):
    """Return a Gaussian field, smoothed by the beam and averaged into pixels from a grid twice as fine."""
    fine_pixel = pixel_arcmin * ARCMIN / 2
    fine_shape = (2 * shape[0], 2 * shape[1])
    smooth = smooth_fine_pixels(
        draw_gaussian_map(random, fine_shape, fine_pixel, spectrum), fine_pixel, beam_arcmin
    )
    return smooth.reshape(shape[0], 2, shape[1], 2).mean(axis=(1, 3))


def smooth_fine_pixels(pixels, pixel, beam_arcmin):
    """Return a periodic map, convolved with a Gaussian beam and with its pixel window."""
    ly, lx = compute_multipoles(pixels.shape, pixel)
    beam = np.exp(-(ly**2 + lx**2) * (beam_arcmin * ARCMIN) ** 2 / (16 * np.log(2)))
    # Fine pixels are point samples: average over each, so that binning them is an exact top hat.
    window = np.sinc(ly * pixel / (2 * np.pi)) * np.sinc(lx * pixel / (2 * np.pi))
    return fft.irfft2(fft.rfft2(pixels) * beam * window, pixels.shape)
