"""The gradient and curl quadratic estimators, for null tests in which the biases of the maps cancel."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy.fft import rfft2

from skymuse.inference._lensing.gaussian.forecast import Forecast, compute_lensing_traces
from skymuse.inference._lensing.quadratic.reconstruction import Reconstruction
from skymuse.model._geometry.mode_matrices import multiply_matrices, multiply_modes

# Modes with less than this fraction of their bin's largest weight are not stored.
_MIN_RELATIVE_WEIGHT = 1e-3


class QuadraticEstimates(NamedTuple):
    """One map's estimates. The first axis of each array is the gradient and then the curl.

    Attributes
    ----------
    modes
        The normalised estimate on the stored modes, including the mean field.
    n0
        Its Gaussian noise bias in each PP bin, from the map's measured power in each mode.
    """

    modes: np.ndarray
    n0: np.ndarray


class QuadraticPowers:
    """The estimators' power in each PP bin, in units of the lensing in `forecast`.

    The map `data` sets the variance with which gaps are filled in the cut modes.
    """

    def __init__(self, forecast: Forecast, data: ArrayLike) -> None:
        self._box = forecast.box
        self._reconstruction = Reconstruction(forecast.model)
        self._reconstruction.calibrate_cut_mode_variance(data)
        self._filters, _ = self._reconstruction.build_filters(forecast)
        weights = np.asarray(self._filters.bin_weights)
        thresholds = _MIN_RELATIVE_WEIGHT * weights.max(axis=(1, 2), keepdims=True)
        self._is_stored = np.any(weights > thresholds, axis=0)
        self._bin_weights = weights[:, self._is_stored]
        self._lensed_variance = np.asarray(self._filters.lensed_variance, float)
        self._inverse_variance = np.asarray(self._filters.inverse_variance, float)
        information = self._compute_information(multiply_matrices(self._inverse_variance, forecast.transfer))
        self._normalisation = (
            self._box.ell[self._is_stored] ** 2 / 2 / np.where(information > 0, information, np.inf)
        )

    def measure_map(self, pixels: ArrayLike) -> tuple[np.ndarray, QuadraticEstimates]:
        """Return the modes of the gap-filled map, and its estimates."""
        box = self._box
        filtered = self._reconstruction.filter_map(self._filters, jnp.asarray(pixels, float))
        map_modes, legs = np.asarray(filtered.modes), np.asarray(filtered.legs)
        along_y, along_x = rfft2((legs[0] * legs[1:]).reshape(2, -1, *box.shape).sum(axis=1), norm="ortho")
        modes = np.stack([box.ly * along_y + box.lx * along_x, box.lx * along_y - box.ly * along_x])
        modes = modes[:, self._is_stored] * self._normalisation
        weighted = multiply_modes(self._inverse_variance, map_modes)
        power = np.abs(weighted) ** 2 if weighted.ndim == 2 else np.real(weighted[:, None] * weighted.conj())
        noise = self._compute_information(power)
        n0 = (noise / self._reconstruction.sky_fraction * self._normalisation**2) @ self._bin_weights.T
        return map_modes, QuadraticEstimates(modes.astype(np.complex64), n0)

    def compute_debiased_powers(self, estimates: Sequence[QuadraticEstimates]) -> np.ndarray:
        """Return powers of shape (2, maps, bins), less each map's N0 and the mean field of all the maps."""
        count = len(estimates)
        mean_field = sum(each.modes for each in estimates) / count
        powers = [
            count / (count - 1) * np.abs(each.modes - mean_field) ** 2 @ self._bin_weights.T - each.n0
            for each in estimates
        ]
        return np.swapaxes(powers, 0, 1)

    def compute_gaussianised_powers(self, estimates: Sequence[QuadraticEstimates]) -> np.ndarray:
        """Return the cube root of the debiased powers plus the mean N0, which is nearly Gaussian."""
        mean_n0 = np.mean([each.n0 for each in estimates], axis=0)
        return np.cbrt(self.compute_debiased_powers(estimates) + mean_n0[:, None])

    def _compute_information(self, weight: np.ndarray) -> np.ndarray:
        """Return 1 / N0 of the gradient and of the curl on the stored modes."""
        return np.maximum(
            compute_lensing_traces(self._box, self._lensed_variance, weight)[:, self._is_stored], 0
        )
