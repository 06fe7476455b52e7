"""Spectra and maps of 3x2pt surveys, from direct sums of Bessel functions and healpy, without skymuse."""

from typing import NamedTuple

import camb
import numpy as np
from scipy.special import spherical_jn
from spheres import draw_alm, to_maps
from theories import build_camb_parameters

# The direct sum ends at this wavenumber in 1/Mpc, and Limber's approximation gives the remainder.
MAX_WAVENUMBER = 0.2
BESSEL_STEP = 0.01
SQUARE_ARCMIN = np.radians(1 / 60) ** 2


class GalaxySample(NamedTuple):
    """A density if it has a `bias`, and otherwise a shear. `number_density` is per square arcmin."""

    redshifts: np.ndarray
    counts: np.ndarray
    number_density: float
    shift: float = 0.0
    bias: float | None = None
    magnification: float = 0.0
    shear_calibration: float = 0.0

    @property
    def noise_power(self):
        """N_l of Poisson noise, or of shape noise with 0.26 for each component."""
        return (0.26**2 if self.bias is None else 1) * SQUARE_ARCMIN / self.number_density


def integrate_survey_spectra(samples, lmax, sigma_8, alignment_amplitude, alignment_slope, **overrides):
    """Return C_l of shape (lmax + 1, samples, samples), and Omega_m. `overrides` are CAMB's arguments."""
    parameters = build_camb_parameters(redshifts=np.linspace(3.3, 0, 34), kmax=30, WantCls=False, **overrides)
    parameters.InitPower.As *= (sigma_8 / camb.get_results(parameters).get_sigma8_0()) ** 2
    parameters.NonLinear = "NonLinear_pk"
    results = camb.get_results(parameters)
    options = {"hubble_units": False, "k_hunit": False, "extrap_kmax": 1e7}
    galaxy_power, matter_power = (
        results.get_matter_power_interpolator(var1=name, var2=name, **options).P
        for name in ("delta_nonu", "delta_tot")
    )
    edges = np.expm1(np.linspace(0, np.log1p(3.1), 1501))
    z = (edges[:-1] + edges[1:]) / 2
    distance = results.comoving_radial_distance(z)
    widths = np.diff(results.comoving_radial_distance(edges))
    growth = np.sqrt(matter_power(z, 0.02) / matter_power(0, 0.02)).ravel()
    matter_density = parameters.omegam * results.h_of_z(0) ** 2
    growth_rate = (matter_density * (1 + z) ** 3 / results.h_of_z(z) ** 2) ** 0.55

    # By sample and distance: the weights of j_l, of -j_l'' and of j_l / x^2, without its factor of l.
    clustering, velocity, potential = np.zeros((3, len(samples), z.size))
    for index, sample in enumerate(samples):
        fractions = np.interp(z - sample.shift, sample.redshifts, sample.counts, 0, 0) * np.diff(edges)
        fractions /= fractions.sum()
        efficiency = np.maximum(1 - distance[:, None] / distance, 0) @ fractions
        lensing = 1.5 * matter_density * (1 + z) * distance * efficiency * widths
        if sample.bias is None:
            alignment = 0.0139 * alignment_amplitude * parameters.omegam * ((1 + z) / 1.62) ** alignment_slope
            potential[index] = (1 + sample.shear_calibration) * (lensing - alignment / growth * fractions)
        else:
            clustering[index], velocity[index] = sample.bias * fractions, growth_rate * fractions
            potential[index] = sample.magnification * lensing

    wavenumbers = np.arange(0.35, MAX_WAVENUMBER * distance[-1], 0.7) / distance[-1]
    weights = 2 / np.pi * wavenumbers**2 * (wavenumbers[1] - wavenumbers[0])
    galaxy_amplitude, matter_amplitude = (
        np.sqrt(power(z, wavenumbers)) for power in (galaxy_power, matter_power)
    )
    indices = (distance[:, None] * wavenumbers / BESSEL_STEP).astype(int)
    x = (np.arange(indices.max() + 1) + 0.5) * BESSEL_STEP
    is_shear = np.array([sample.bias is None for sample in samples])[:, None]
    spectra = np.zeros((lmax + 1, len(samples), len(samples)))
    for ell in range(2, lmax + 1):
        bessel = spherical_jn(ell, x)
        curvature = (ell * (ell + 1) / x**2 - 1) * bessel - 2 / x * spherical_jn(ell, x, derivative=True)
        factors = np.where(is_shear, np.sqrt((ell + 2) * (ell + 1) * ell * (ell - 1)), ell * (ell + 1))
        transfer = clustering @ (galaxy_amplitude * bessel[indices]) - velocity @ (
            galaxy_amplitude * curvature[indices]
        )
        transfer += factors * potential @ (matter_amplitude * (bessel / x**2)[indices])
        k = (ell + 0.5) / distance
        limber = clustering * np.sqrt(galaxy_power(z, k, grid=False))
        limber += factors * potential * np.sqrt(matter_power(z, k, grid=False)) / (ell + 0.5) ** 2
        spectra[ell] = (
            transfer * weights @ transfer.T
            + limber * (k > MAX_WAVENUMBER) / (distance**2 * widths) @ limber.T
        )
    return spectra, parameters.omegam


def draw_survey_maps(random, spectra, samples, nside):
    """Return each sample's noisy map of point samples, with HEALPix's signs, and its noise rms in a pixel."""
    maps = []
    for sample, alm in zip(samples, draw_alm(random, spectra), strict=True):
        signal = to_maps(np.stack([alm, np.zeros_like(alm)] if sample.bias is None else [alm]), nside)
        rms = np.sqrt(sample.noise_power * 3 * nside**2 / np.pi)
        maps.append((signal + rms * random.normal(size=signal.shape), rms))
    return maps
