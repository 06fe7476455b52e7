"""Lensed HEALPix skies from healpy and ducc0, which share no code with the product."""

import healpy
import numpy as np
from ducc0 import misc, sht

ARCMIN = np.pi / 10800


def draw_alm(random, spectrum, lmax):
    ell, order = healpy.Alm.getlm(lmax)
    values = random.normal(size=ell.size) + 1j * random.normal(size=ell.size) * (order > 0)
    return values * np.sqrt(np.pad(spectrum, (0, lmax))[ell] / np.where(order > 0, 2, 1))


def draw_unlensed(random, spectra, polarisation, lmax):
    """Return the a_lm of T, E and B, and those of phi."""
    ell = healpy.Alm.getlm(lmax)[0]
    tt, ee, te = (
        np.pad(each, (0, lmax))[: lmax + 1] for each in (spectra.tt, polarisation.ee, polarisation.te)
    )
    slope = te / np.where(tt > 0, tt, np.inf)
    temperature = draw_alm(random, tt, lmax)
    e_modes = slope[ell] * temperature + draw_alm(random, ee - slope * te, lmax)
    return np.array([temperature, e_modes, 0 * e_modes]), draw_alm(random, spectra.pp, lmax)


def lens_with_ducc(alm, phi, lmax, stokes="TQU", epsilon=1e-6):
    """Return the lensed a_lm of T, E and B up to `lmax`, by a non-uniform FFT at Gauss-Legendre points."""
    input_lmax, phi_lmax = (healpy.Alm.getlmax(each.shape[-1]) for each in (alm, phi))
    rings = max((input_lmax + phi_lmax + lmax) // 2 + 20, lmax + 1)
    grid = {"geometry": "GL", "nthreads": 0}
    gradient = sht.synthesis_2d(
        alm=phi[None], spin=1, lmax=phi_lmax, ntheta=rings, nphi=2 * rings, mode="DERIV1", **grid
    )
    angles = misc.get_deflected_angles(
        theta=misc.GL_thetas(rings),
        phi0=np.zeros(rings),
        nphi=np.full(rings, 2 * rings, np.uint64),
        ringstart=2 * rings * np.arange(rings, dtype=np.uint64),
        deflect=np.ascontiguousarray(gradient.reshape(2, -1).T),
        calc_rotation=True,
    )
    lensed = np.zeros((3, healpy.Alm.getsize(lmax)), complex)
    for letter, rows, spin in (("T", slice(0, 1), 0), ("Q", slice(1, 3), 2)):
        if letter in stokes:
            values = sht.synthesis_general(
                alm=alm[rows], spin=spin, lmax=input_lmax, loc=angles[:, :2], epsilon=epsilon, nthreads=0
            )
            if spin:
                rotated = (values[0] + 1j * values[1]) * np.exp(2j * angles[:, 2])
                values = np.array([rotated.real, rotated.imag])
            lensed[rows] = sht.analysis_2d(
                map=values.reshape(-1, rings, 2 * rings), spin=spin, lmax=lmax, **grid
            )
    return lensed


def build_mask(nside, hole_count=300, seed=0):
    """Return a mask with a wavy Galactic plane, and holes of three pixels' radius. It keeps about 78%."""
    x, y, z = healpy.pix2vec(nside, np.arange(12 * nside**2))
    keep = np.abs(z + 0.05 * np.sin(5 * np.arctan2(y, x))) > 0.15 + 0.15 * np.maximum(x, 0)
    for centre in np.random.default_rng(seed).normal(size=(hole_count, 3)):
        keep[healpy.query_disc(nside, centre / np.linalg.norm(centre), 3 / nside)] = False
    return keep


def build_depth(nside):
    """Return a relative noise rms from 0.6 at the poles to 1.4, whose median is 1."""
    depth = 1.4 - 0.8 * np.abs(healpy.pix2vec(nside, np.arange(12 * nside**2))[2])
    return depth / np.median(depth)


def simulate_sky(seed, nside, spectra, polarisation, noise_uk_arcmin, beam_arcmin, stokes, depth=1.0):
    """Return a map of point samples of `stokes` in uK, and the a_lm of its convergence.

    The spectra must end at the highest multipole that is to be lensed.
    """
    random, band_limit = np.random.default_rng(seed), 3 * nside - 1
    alm, phi = draw_unlensed(random, spectra, polarisation, len(spectra.pp) - 1)
    lensed = lens_with_ducc(alm, phi, band_limit, stokes, epsilon=1e-5)
    if spectra.fg is not None:
        lensed[0] += draw_alm(random, spectra.fg, band_limit)
    beam = healpy.gauss_beam(beam_arcmin * ARCMIN, band_limit)
    maps = healpy.alm2map([healpy.almxfl(each, beam) for each in lensed], nside)
    rms = noise_uk_arcmin / healpy.nside2resol(nside, arcmin=True) * np.sqrt([[1], [2], [2]])
    maps += rms * depth * random.normal(size=maps.shape)
    ell = np.arange(len(spectra.pp))
    return {"T": maps[0], "QU": maps[1:], "TQU": maps}[stokes], healpy.almxfl(phi, ell * (ell + 1) / 2)


def compress_spectra(spectra, polarisation, factor, lmax):
    """Return spectra to `lmax` whose multipoles are `factor` times lower, so that a small sphere is lensed.

    Its noise level in uK-arcmin is unchanged, and its beam is `factor` times as wide.
    """

    def compress(table, scale=1.0):
        return (
            None
            if table is None
            else scale * np.where(np.arange(lmax + 1) > 1, table[::factor][: lmax + 1], 0)
        )

    # The deflection grows by `factor`, and the convergence keeps its variance.
    return (
        spectra._replace(
            tt=compress(spectra.tt), pp=compress(spectra.pp, float(factor) ** 6), fg=compress(spectra.fg)
        ),
        polarisation._replace(ee=compress(polarisation.ee), te=compress(polarisation.te)),
    )
