"""The slope of the foreground's spectrum, which hardening takes as that of its objects' profile.

A slope is minus the exponent of a power law in C_l.
"""

import numpy as np
from scipy.special import softmax

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.model._defaults import MAX_HARDENING_SLOPE
from skymuse.model._sky.spectra import FOREGROUND, interpolate_spectrum

# Foregrounds bias the lensing through the multipoles above this fraction of lmax.
_MIN_RELATIVE_MULTIPOLE = 0.5
_SLOPE_GRID = np.linspace(0, MAX_HARDENING_SLOPE, 41)
_RING_WIDTH = 25


def compute_variance_slope(forecast: Forecast, variance: np.ndarray) -> float:
    """Return the slope, from 0 to 2, of a known `variance` of the temperature's modes."""
    is_used = _select_modes(forecast) & (variance > 0)
    if np.count_nonzero(is_used) < 2:
        return 0.0
    exponent = np.polyfit(np.log(forecast.box.ell[is_used]), np.log(variance[is_used]), 1)[0]
    return float(np.clip(-exponent, 0, MAX_HARDENING_SLOPE))


def fit_foreground_slope(
    forecast: Forecast, cmb_variance: np.ndarray, modes: np.ndarray, simulated_modes: np.ndarray
) -> float:
    """Return the posterior mean of the slope, under a uniform prior from 0 to 2.

    The temperature's power in the gap-filled `modes` is fitted as the noise, a multiple of the lensed
    `cmb_variance`, and a multiple of the power law. Gaps distort that power, so it is measured relative to
    that in the `simulated_modes` of a map with the spectra of `forecast`.
    """
    box, basis, observation = forecast.box, forecast.basis, forecast.observation
    is_used = _select_modes(forecast)
    rings = (box.ell[is_used] / _RING_WIDTH).astype(int)
    counts = (observation.sky_fraction * box.multiplicity * is_used)[is_used]
    total, cmb, gain = (
        basis.extract_variance(each, "TT")[is_used]
        for each in (forecast.map_variance, cmb_variance, forecast.transfer**2)
    )

    def compute_ring_means(variance: np.ndarray) -> np.ndarray:
        """Return the mean of `variance` in each ring, over the standard error of a difference of two maps."""
        return np.bincount(rings, counts * variance / total) / np.sqrt(4 * np.bincount(rings, counts) + 1e-30)

    noise = basis.select_field(observation.map_noise.evaluate_spectrum(box), "T")[is_used] / box.pixel_area
    observed, simulated = (
        basis.select_field(box.compute_cross_power(each, each), "T")[is_used]
        for each in (modes, simulated_modes)
    )
    power = total + (observed - simulated) / observation.sky_fraction
    excess, cmb_template = compute_ring_means(power - noise), compute_ring_means(gain * cmb)
    # The pixels also alias the foreground from near the mirror image of each mode.
    aliased = basis.select_field(observation.noise, "T")[is_used] - noise
    ring_ell = _RING_WIDTH * (np.arange(excess.size) + 0.5)
    mirror_ell = np.maximum(2 * box.nyquist - ring_ell, ring_ell)
    fiducial = interpolate_spectrum(forecast.model.components[FOREGROUND].fiducial, mirror_ell)
    direct_template = compute_ring_means(gain / box.pixel_area)
    aliased_template = compute_ring_means(aliased) / np.where(fiducial > 0, fiducial, np.inf)

    def compute_chi_squared(slope: float) -> float:
        template = direct_template * ring_ell**-slope + aliased_template * mirror_ell**-slope
        design = np.column_stack([each / np.linalg.norm(each) for each in (cmb_template, template)])
        return float(np.sum((excess - design @ np.linalg.lstsq(design, excess)[0]) ** 2))

    return float(_SLOPE_GRID @ softmax([-compute_chi_squared(slope) / 2 for slope in _SLOPE_GRID]))


def _select_modes(forecast: Forecast) -> np.ndarray:
    """Return True for the modes in the upper part of the fitted band."""
    observation = forecast.observation
    ell = forecast.box.ell
    return (observation.band > 0) & (ell > _MIN_RELATIVE_MULTIPOLE * ell[observation.band > 0].max())
