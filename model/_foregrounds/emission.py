"""Spectral energy distributions (SEDs), in CMB temperature. Frequencies are in GHz."""

import numpy as np
from jax.typing import ArrayLike
from scipy import constants

CMB_KELVIN = 2.7255
REFERENCE_GHZ = 150.0
# The emissivity index and temperature of the CIB's greybody, after redshift. The index is fitted to Agora.
DUST_INDEX, DUST_KELVIN = 1.9, 10.0


def compute_tsz_sed(ghz: ArrayLike) -> np.ndarray:
    """Return the non-relativistic thermal SZ effect, in uK per unit of Compton y."""
    x = _compute_energy_ratio(ghz, CMB_KELVIN)
    return 1e6 * CMB_KELVIN * (x / np.tanh(x / 2) - 4)


def compute_microkelvin_per_jy_sr(ghz: ArrayLike) -> np.ndarray:
    """Return the change in CMB temperature, in uK, that an intensity of 1 Jy/sr corresponds to."""
    x = _compute_energy_ratio(ghz, CMB_KELVIN)
    rayleigh_jeans = 2 * constants.k * (np.asarray(ghz) * 1e9 / constants.c) ** 2
    return 1e-20 / (rayleigh_jeans * (x / 2 / np.sinh(x / 2)) ** 2)


def compute_power_law_sed(ghz: ArrayLike, index: float) -> np.ndarray:
    """Return an intensity proportional to frequency^`index`, in uK per Jy/sr at 150 GHz."""
    return (np.asarray(ghz) / REFERENCE_GHZ) ** index * compute_microkelvin_per_jy_sr(ghz)


def compute_greybody_sed(
    ghz: ArrayLike, index: float = DUST_INDEX, kelvin: float = DUST_KELVIN
) -> np.ndarray:
    """Return a blackbody at `kelvin` times frequency^`index`, in uK per Jy/sr at 150 GHz."""
    reference, planck = (np.expm1(_compute_energy_ratio(each, kelvin)) for each in (REFERENCE_GHZ, ghz))
    return compute_power_law_sed(ghz, 3 + index) * reference / planck


def _compute_energy_ratio(ghz: ArrayLike, kelvin: float) -> np.ndarray:
    """Return h nu / k T."""
    return constants.h * 1e9 * np.asarray(ghz, float) / (constants.k * kelvin)
