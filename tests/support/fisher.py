"""Flat-sky Fisher forecasts for a temperature map with white noise, computed with NumPy alone."""

from typing import NamedTuple

import numpy as np
from independent import ARCMIN

_INTEGRATION_STEP = 40


class FisherForecast(NamedTuple):
    """A square-pixel map of (TT, PP, FG) `spectra`, used between `lmin` and `lmax`. `area` is in sr."""

    spectra: tuple[np.ndarray, np.ndarray, np.ndarray]
    noise_uk_arcmin: float
    beam_arcmin: float
    pixel_arcmin: float
    lmin: int
    lmax: int
    area: float

    def count_modes(self, ell):
        """Return the number of real degrees of freedom in a ring of unit width at `ell`."""
        return self.area * ell / (2 * np.pi)

    def compute_total_power(self, ell):
        """Return the beam-deconvolved power of sky and noise, which is infinite outside the fitted range."""
        tt, _, fg = self.spectra
        smoothing_variance = (self.beam_arcmin**2 / (8 * np.log(2)) + self.pixel_arcmin**2 / 12) * ARCMIN**2
        noise = (self.noise_uk_arcmin * ARCMIN) ** 2 * np.exp(ell**2 * smoothing_variance)
        total = _interpolate_table(tt, ell) + _interpolate_table(fg, ell) + noise
        return np.where((ell >= self.lmin) & (ell <= self.lmax), total, np.inf)

    def compute_lensing_noise(self, lens_ell):
        """Return N0 of the quadratic estimator of phi (Hu & Okamoto 2002) at each of `lens_ell`."""
        axis = np.arange(-self.lmax, self.lmax + 1, _INTEGRATION_STEP, dtype=float)
        ly, lx = np.meshgrid(axis, axis, indexing="ij")
        nodes = np.geomspace(lens_ell.min(), lens_ell.max(), 20)
        information = []
        for node in nodes:
            first, second = np.hypot(ly, lx), np.hypot(ly, node - lx)
            first_power, second_power = (_interpolate_table(self.spectra[0], ell) for ell in (first, second))
            coupling = node * (lx * first_power + (node - lx) * second_power)
            variance = 2 * self.compute_total_power(first) * self.compute_total_power(second)
            information.append(np.sum(coupling**2 / variance) * (_INTEGRATION_STEP / (2 * np.pi)) ** 2)
        return np.exp(-np.interp(np.log(lens_ell), np.log(nodes), np.log(information)))

    def compute_signal_fraction(self, spectrum, ell):
        """Return S / (S + N) of "TT", "PP" or "FG", which is the response of its Wiener filter."""
        signal = _interpolate_table(self.spectra[("TT", "PP", "FG").index(spectrum)], ell)
        if spectrum == "PP":
            return signal / (signal + self.compute_lensing_noise(ell))
        return signal / self.compute_total_power(ell)

    def compute_relative_error(self, spectrum, ell_min, ell_max):
        """Return the relative error of a bin's amplitude, when all other amplitudes are known."""
        ell = np.arange(ell_min, ell_max, dtype=float)
        return np.sum(self.count_modes(ell) * self.compute_signal_fraction(spectrum, ell) ** 2 / 2) ** -0.5


def _interpolate_table(table, ell):
    return np.interp(ell, np.arange(len(table)), table)
