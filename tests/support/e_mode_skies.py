"""Skies on the sphere that have T and E but no B, and their flat spectra, independently of skymuse."""

import ducc0
import healpy
import numpy as np
from astropy.io import fits
from astropy.wcs import WCS
from independent import ARCMIN
from scipy import fft, special


def draw_white_alm(random, lmax, count):
    """Return `count` rows of a_lm with C_l = 1."""
    _, m = healpy.Alm.getlm(lmax)
    real, imaginary = random.normal(size=(2, count, m.size))
    return np.where(m > 0, (real + 1j * imaginary) / 2**0.5, real)


def draw_teb_alm(random, tt, ee, te):
    """Return the a_lm of T, E and B for tables of C_l. B is 0."""
    first, second = draw_white_alm(random, len(tt) - 1, 2)
    shared = te / np.sqrt(np.where(tt > 0, tt, 1))
    e_alm = healpy.almxfl(first, shared) + healpy.almxfl(second, np.sqrt(ee - shared**2))
    return np.array([healpy.almxfl(first, np.sqrt(tt)), e_alm, 0 * e_alm])


def filter_alm(alm, table):
    return np.array([healpy.almxfl(row, table) for row in alm])


def evaluate_alm(alm, wcs, shape):
    """Return T, Q and U at the pixel centres of `wcs`, relative to north and with COSMO signs."""
    longitude, latitude = np.radians(wcs.wcs_pix2world(*np.indices(shape)[::-1].reshape(2, -1), 0))
    options = {
        "lmax": healpy.Alm.getlmax(alm.shape[1]),
        "loc": np.column_stack([np.pi / 2 - latitude, longitude % (2 * np.pi)]),
        "epsilon": 1e-7,
    }
    planes = [
        ducc0.sht.synthesis_general(alm=rows, spin=spin, **options)
        for rows, spin in ((alm[:1], 0), (alm[1:], 2))
    ]
    return np.vstack(planes).reshape(3, *shape)


def build_car_wcs(shape, step_arcmin, latitude):
    """Return a CAR WCS about the equator whose central pixel is at (30, `latitude`) degrees."""
    wcs = WCS(naxis=2)
    step = step_arcmin / 60
    wcs.wcs.ctype = ["RA---CAR", "DEC--CAR"]
    wcs.wcs.crval = [30, 0]
    wcs.wcs.cdelt = [-step / np.cos(np.radians(latitude)), step]
    wcs.wcs.crpix = [(shape[1] + 1) / 2, (shape[0] + 1) / 2 - latitude / step]
    return wcs


def write_cube(path, maps, wcs, **cards):
    """Write maps of T, Q and U in uK, which have COSMO signs, in the IAU's convention."""
    header = wcs.to_header()
    header.remove("WCSAXES")
    header.update(
        {"BUNIT": "uK", "POLCCONV": "IAU", "CTYPE3": "STOKES", "CRPIX3": 1, "CRVAL3": 1, "CDELT3": 1} | cards
    )
    fits.writeto(path, np.float32(maps * np.reshape([1, 1, -1], (3, 1, 1))), header)
    return path


def measure_spectra(maps, pixel_arcmin, edges, margin):
    """Return the mean TT, EE, BB and TE in bins, from T, Q and U along the grid's axes.

    The outer `margin` pixels on each side are not used. E and B come from second derivatives of Q and U,
    which are local, so the edges do not mix them.
    """
    pixel = pixel_arcmin * ARCMIN
    shape = maps.shape[1:]
    distances = [np.minimum(np.arange(side), np.arange(side)[::-1]) for side in shape]
    window = np.outer(*(special.ndtr((each / margin - 0.6) * 9) for each in distances))
    ly, lx = np.meshgrid(*(2 * np.pi * fft.fftfreq(side, pixel) for side in shape), indexing="ij")
    t, q, u = fft.fft2(np.nan_to_num(maps) * window)
    cosine, sine = ly**2 - lx**2, 2 * lx * ly
    derivatives = fft.ifft2([(ly**2 + lx**2) * t, cosine * q + sine * u, cosine * u - sine * q]).real
    taper = np.outer(*(np.pad(np.hanning(side - 2 * margin), margin) for side in shape))
    ell = np.hypot(ly, lx)
    fields = dict(zip("TEB", fft.fft2(derivatives * taper) * pixel / np.linalg.norm(taper), strict=True))
    # The ratio of sums has less variance near l = 0 than the mean of ratios.
    norms = np.histogram(ell, edges, weights=ell**4)[0]
    return {
        pair: np.histogram(ell, edges, weights=(fields[pair[0]] * fields[pair[1]].conj()).real)[0] / norms
        for pair in ("TT", "EE", "BB", "TE")
    }
