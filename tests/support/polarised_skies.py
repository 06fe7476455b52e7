"""Polarised skies made with NumPy, SciPy, ducc0 and Astropy alone, independently of skymuse.

Maps hold T, Q and U with the signs of HEALPix. `spectra` has C_l tables "TT", "EE", "TE", "PP" and "FG".
"""

import ducc0
import numpy as np
from astropy.wcs import WCS
from independent import (
    ARCMIN,
    compute_deflection_in_pixels,
    compute_multipoles,
    draw_gaussian_map,
    smooth_fine_pixels,
)
from scipy import fft

FINENESS = 2
# The margin of a fine map, in observed pixels, which absorbs the beam's wrap-around.
MARGIN = 8


def draw_flat_patch(random, shape, pixel_arcmin, spectra):
    """Return a lensed sky on a fine grid, with margins. It is part of a periodic one twice as wide."""
    pixel = pixel_arcmin * ARCMIN / FINENESS
    rows, columns = (FINENESS * (side + 2 * MARGIN) for side in shape)
    sky_shape = (fft.next_fast_len(2 * FINENESS * max(shape), real=True),) * 2
    ly, lx = np.meshgrid(*(2 * np.pi * fft.fftfreq(side, pixel) for side in sky_shape), indexing="ij")
    tt, ee, te = (_interpolate(spectra[name], np.hypot(ly, lx)) / pixel**2 for name in ("TT", "EE", "TE"))
    t_modes, e_modes = _correlate(fft.fft2(random.normal(size=(2, *sky_shape))), tt, ee, te)
    # An E mode is polarised along its wave vector. Angles run from north (+y) towards west (+x).
    series = np.stack([t_modes, e_modes * np.exp(2j * np.arctan2(lx, ly))]) / ly.size

    phi = draw_gaussian_map(random, sky_shape, pixel, spectra["PP"])
    positions = np.indices((rows, columns)) + compute_deflection_in_pixels(phi, pixel)[:, :rows, :columns]
    phases = np.ascontiguousarray(positions.reshape(2, -1).T * 2 * np.pi / np.array(sky_shape))
    temperature, polarisation = (
        ducc0.nufft.u2nu(grid=each, coord=phases, forward=False, epsilon=1e-5, fft_order=True).reshape(
            rows, columns
        )
        for each in series
    )
    foreground = draw_gaussian_map(random, (rows, columns), pixel, spectra["FG"])
    return np.stack([temperature.real + foreground, polarisation.real, polarisation.imag])


def build_patch_wcs(shape, pixel_arcmin, centre_deg):
    """Return an equal-area WCS with north up and east to the left at its centre (RA, dec)."""
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = ["RA---ZEA", "DEC--ZEA"]
    wcs.wcs.crval = centre_deg
    wcs.wcs.crpix = [(shape[1] + 1) / 2, (shape[0] + 1) / 2]
    wcs.wcs.cdelt = [-pixel_arcmin / 60, pixel_arcmin / 60]
    return wcs


def draw_sphere_patches(random, shape, pixel_arcmin, centres_deg, spectra, lmax=4400):
    """Return fine maps like `draw_flat_patch`'s of one sky that is lensed on the sphere.

    Their Q and U refer to the local meridian.
    """
    fine_shape = tuple(FINENESS * (side + 2 * MARGIN) for side in shape)
    rows, columns = np.indices(fine_shape).reshape(2, -1)
    longitude, latitude = np.radians(
        np.concatenate(
            [
                build_patch_wcs(fine_shape, pixel_arcmin / FINENESS, centre).wcs_pix2world(columns, rows, 0)
                for centre in centres_deg
            ],
            axis=1,
        )
    )
    colatitude = np.pi / 2 - latitude
    ell = np.concatenate([np.arange(m, lmax + 1) for m in range(lmax + 1)])
    white = (random.normal(size=(3, ell.size)) + 1j * random.normal(size=(3, ell.size))) / 2**0.5
    white[:, : lmax + 1] = 2**0.5 * white[:, : lmax + 1].real
    t_alm, e_alm = _correlate(white, *(spectra[name][ell] for name in ("TT", "EE", "TE")))
    gradient_alm = white[2] * np.sqrt(spectra["PP"][ell] * ell * (ell + 1.0))

    def synthesise(alm, spin, colatitude, longitude):
        return ducc0.sht.synthesis_general(
            alm=alm[None].astype(np.complex64),
            spin=spin,
            lmax=lmax,
            loc=np.column_stack([colatitude, longitude % (2 * np.pi)]),
            epsilon=3e-5,
            mode="GRAD_ONLY" if spin else "STANDARD",
        ).astype(float)

    deflection = synthesise(gradient_alm, 1, colatitude, longitude)
    *source, rotation = _deflect_directions(colatitude, longitude, deflection[0] + 1j * deflection[1])
    q, u = synthesise(e_alm, 2, *source)
    polarisation = (q + 1j * u) * np.exp(2j * rotation)
    maps = np.stack([synthesise(t_alm, 0, *source)[0], polarisation.real, polarisation.imag])
    patches = np.moveaxis(maps.reshape(3, len(centres_deg), *fine_shape), 1, 0)
    for patch in patches:
        patch[0] += draw_gaussian_map(random, fine_shape, pixel_arcmin * ARCMIN / FINENESS, spectra["FG"])
    return patches


def observe_sky(random, fine, pixel_arcmin, beam_arcmin, noise_uk_arcmin, angle_deg=0.0, leakage=0j):
    """Return the T, Q and U in uK that an instrument measures of a fine map.

    `noise_uk_arcmin` is the level of T, and that of Q and U is sqrt(2) times it. It may be a map. `leakage`
    is the Q + iU that a unit temperature gives.
    """
    polarisation = (fine[1] + 1j * fine[2]) * np.exp(2j * np.radians(angle_deg)) + leakage * fine[0]
    margin = FINENESS * MARGIN
    planes = []
    for plane in (fine[0], polarisation.real, polarisation.imag):
        smooth = smooth_fine_pixels(plane, pixel_arcmin * ARCMIN / FINENESS, beam_arcmin)
        rows, columns = (side // FINENESS - 2 * MARGIN for side in plane.shape)
        planes.append(
            smooth[margin:-margin, margin:-margin]
            .reshape(rows, FINENESS, columns, FINENESS)
            .mean(axis=(1, 3))
        )
    rms = np.sqrt([1, 2, 2])[:, None, None] * noise_uk_arcmin / pixel_arcmin
    return np.stack(planes) + rms * random.normal(size=(3, rows, columns))


def compute_e_and_b_modes(q, u, pixel):
    """Return the unitary `rfft2` of E and of B, from periodic maps of Q and U along the grid's axes."""
    ly, lx = compute_multipoles(q.shape, pixel)
    q_modes, u_modes = fft.rfft2(np.stack([q, u]), norm="ortho")
    angle = 2 * np.arctan2(lx, ly)
    return q_modes * np.cos(angle) + u_modes * np.sin(angle), u_modes * np.cos(angle) - q_modes * np.sin(
        angle
    )


def _interpolate(table, ell):
    return np.interp(ell, np.arange(len(table)), table, right=0)


def _correlate(white, tt, ee, te):
    """Return T and E with these spectra, from two independent unit fields."""
    shared = te / np.sqrt(np.where(tt > 0, tt, 1))
    return np.sqrt(tt) * white[0], shared * white[0] + np.sqrt(np.maximum(ee - shared**2, 0)) * white[1]


def _deflect_directions(colatitude, longitude, deflection):
    """Return the end of each geodesic, and the angle by which its bearing there is less than at its start.

    `deflection` is the geodesic's length times exp(i bearing), with bearings from south towards east.
    """

    def build_frame(theta, phi):
        radial = np.stack([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)])
        east = np.stack([-np.sin(phi), np.cos(phi), np.zeros_like(phi)])
        return radial, np.cross(east, radial, axis=0), east

    radial, south, east = build_frame(colatitude, longitude)
    length, bearing = np.abs(deflection), np.angle(deflection)
    tangent = np.cos(bearing) * south + np.sin(bearing) * east
    end = np.cos(length) * radial + np.sin(length) * tangent
    end_tangent = np.cos(length) * tangent - np.sin(length) * radial
    theta, phi = np.arccos(end[2]), np.arctan2(end[1], end[0])
    _, south, east = build_frame(theta, phi)
    return theta, phi, bearing - np.arctan2(np.sum(end_tangent * east, 0), np.sum(end_tangent * south, 0))
