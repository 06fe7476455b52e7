"""The abundance, bias and gas of dark-matter halos in the Planck 2018 cosmology. Units: Msun and Mpc."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.special import spherical_jn

_OMEGA_MATTER = 0.315
_OMEGA_BARYON = 0.0493
_HUBBLE = 0.674
_SPECTRAL_INDEX = 0.965
_SIGMA_8 = 0.811
_CRITICAL_DENSITY = 2.775e11 * _HUBBLE**2
_LAST_SCATTERING_DISTANCE = 13870.0
_FOUR_PI_G_OVER_C2 = 6.014e-19
_COLLAPSE_OVERDENSITY = 1.686
# Tinker et al. (2008), Table 2: the overdensity relative to the mean, then A, a, b and c.
_TINKER_TABLE = np.array(
    [
        [400, 600, 800, 1200, 1600],
        [0.212, 0.218, 0.248, 0.255, 0.260],
        [1.56, 1.61, 1.87, 2.13, 2.30],
        [2.05, 1.87, 1.59, 1.51, 1.46],
        [1.34, 1.45, 1.58, 1.80, 1.97],
    ]
)
_MASS_EDGES = np.geomspace(4e13, 3e15, 151)
_REDSHIFT_EDGES = np.geomspace(1.05, 3.5, 41) - 1
# A halo's total mass and total Compton y, over those within R500c.
_TOTAL_MASS_RATIO, _TOTAL_Y_RATIO = 1.4, 1.81


class HaloTable(NamedTuple):
    """The properties of halos, with one entry for each cell of mass and redshift.

    Attributes
    ----------
    mass, redshift
        M500c in Msun, and z, at the centre of the cell.
    per_steradian, bias
        The number of halos per sr, and their linear bias.
    radius, distance
        R500c in radians, and the angular diameter distance in Mpc.
    y, kappa
        The integrals over the sky of one halo's Compton y and of its CMB lensing convergence, in sr.
    """

    mass: np.ndarray
    redshift: np.ndarray
    per_steradian: np.ndarray
    bias: np.ndarray
    radius: np.ndarray
    distance: np.ndarray
    y: np.ndarray
    kappa: np.ndarray


@cache
def build_halo_table() -> HaloTable:
    """Return the halos of 4e13 to 3e15 Msun between z = 0.05 and 2.5."""
    mass, z = np.meshgrid(
        np.sqrt(_MASS_EDGES[1:] * _MASS_EDGES[:-1]), (_REDSHIFT_EDGES[1:] + _REDSHIFT_EDGES[:-1]) / 2
    )
    density, bias = compute_mass_function(mass, z)
    volume = np.diff(compute_comoving_distance(_REDSHIFT_EDGES) ** 3 / 3)[:, None]
    chi = compute_comoving_distance(z)
    distance = chi / (1 + z)
    # Arnaud et al. (2010), whose hydrostatic masses are 0.8 of the true ones.
    y = _TOTAL_Y_RATIO * 10**-4.19 * (0.8 * mass / 6e14) ** 1.79
    y = y * _compute_expansion_rate(z) ** (2 / 3) / distance**2
    kappa = _FOUR_PI_G_OVER_C2 * _TOTAL_MASS_RATIO * mass * (1 - chi / _LAST_SCATTERING_DISTANCE) / distance
    counts = density * np.diff(np.log(_MASS_EDGES)) * volume
    radius = compute_angular_radius(mass, z)
    return HaloTable(*map(np.ravel, (mass, z, counts, bias, radius, distance, y, kappa)))


def compute_mass_function(mass: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return dn / dln M500c of Tinker et al. (2008) in Mpc^-3, and its peak-background-split bias."""
    omega_matter = _OMEGA_MATTER * (1 + z) ** 3 / _compute_expansion_rate(z) ** 2
    overdensity = 500 / omega_matter
    A, a, b, c = (np.interp(overdensity, _TINKER_TABLE[0], row) for row in _TINKER_TABLE[1:])
    alpha = 10 ** -((0.75 / np.log10(overdensity / 75)) ** 1.2)
    A, a, b = A * (1 + z) ** -0.14, a * (1 + z) ** -0.06, b * (1 + z) ** -alpha

    log_masses = np.linspace(np.log(1e12), np.log(1e16), 60)
    radii = np.cbrt(3 * np.exp(log_masses) / (4 * np.pi * _OMEGA_MATTER * _CRITICAL_DENSITY))
    log_sigmas = np.log(
        _SIGMA_8 * _compute_top_hat_rms(radii) / _compute_top_hat_rms(np.array([8 / _HUBBLE]))
    )
    sigma = np.exp(np.interp(np.log(mass), log_masses, log_sigmas))
    sigma = sigma * _compute_growth_ratio(omega_matter) / _compute_growth_ratio(_OMEGA_MATTER) / (1 + z)
    log_derivative = np.interp(np.log(mass), log_masses, -np.gradient(log_sigmas, log_masses))
    multiplicity = A * ((sigma / b) ** -a + 1) * np.exp(-c / sigma**2)
    bias = 1 + (2 * c / sigma**2 - a / (1 + (sigma / b) ** a)) / _COLLAPSE_OVERDENSITY
    return multiplicity * _OMEGA_MATTER * _CRITICAL_DENSITY / mass * log_derivative, bias


def compute_angular_radius(mass: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return R500c in radians, for halos whose M500c is `mass`."""
    radius = np.cbrt(3 * mass / (4 * np.pi * 500 * _CRITICAL_DENSITY * _compute_expansion_rate(z) ** 2))
    return radius * (1 + z) / compute_comoving_distance(z)


def compute_comoving_distance(z: np.ndarray) -> np.ndarray:
    """Return the comoving distance in Mpc, for `z` up to 10."""
    knots = np.linspace(0, 10, 4001)
    hubble_distances = 2997.9 / _HUBBLE / _compute_expansion_rate(knots)
    return np.interp(z, knots, cumulative_trapezoid(hubble_distances, knots, initial=0))


def compute_pressure_profile(ell: np.ndarray, radius: float) -> np.ndarray:
    """Return the transform of the pressure profile of Arnaud et al. (2010), normalised to 1 at l = 0.

    `radius` is R500c in radians, and the profile is truncated at 5 R500c.
    """
    wavenumbers = np.append(0, np.geomspace(0.01, 100, 200))
    x = (np.arange(2000) + 0.5) / 400
    shells = x**2 * (1.177 * x) ** -0.3081 * (1 + (1.177 * x) ** 1.051) ** ((0.3081 - 5.4905) / 1.051)
    transform = np.sinc(np.outer(wavenumbers, x) / np.pi) @ shells / shells.sum()
    return np.interp(ell * radius, wavenumbers, transform)


def _compute_expansion_rate(z: np.ndarray) -> np.ndarray:
    """Return H(z) / H0."""
    return np.sqrt(_OMEGA_MATTER * (1 + z) ** 3 + 1 - _OMEGA_MATTER)


def _compute_growth_ratio(omega: np.ndarray | float) -> np.ndarray | float:
    """Return the growth factor over the scale factor, up to a constant (Carroll, Press and Turner 1992).

    `omega` is the matter density parameter at that time.
    """
    return omega / (omega ** (4 / 7) - (1 - omega) + (1 + omega / 2) * (1 + (1 - omega) / 70))


def _compute_top_hat_rms(radii: np.ndarray) -> np.ndarray:
    """Return sigma(R) up to a constant, from the no-wiggle transfer function of Eisenstein and Hu (1998)."""
    k = np.geomspace(1e-4, 100, 1000)
    matter = _OMEGA_MATTER * _HUBBLE**2
    baryon_fraction = _OMEGA_BARYON / _OMEGA_MATTER
    horizon = 44.5 * np.log(9.83 / matter) / np.sqrt(1 + 10 * (baryon_fraction * matter) ** 0.75)
    damping = (
        1 - 0.328 * np.log(431 * matter) * baryon_fraction + 0.38 * np.log(22.3 * matter) * baryon_fraction**2
    )
    q = k * 1.019 / (matter * (damping + (1 - damping) / (1 + (0.43 * k * horizon) ** 4)))
    logarithm = np.log(2 * np.e + 1.8 * q)
    transfer = logarithm / (logarithm + (14.2 + 731 / (1 + 62.5 * q)) * q**2)
    phase = np.outer(radii, k)
    return np.sqrt((spherical_jn(1, phase) / phase) ** 2 @ (k ** (3 + _SPECTRAL_INDEX) * transfer**2))
