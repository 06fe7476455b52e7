"""The gradient and curl quadratic estimators on the sphere, for null tests."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.inference._lensing.checks.quadratic_powers import QuadraticEstimates, QuadraticPowers
from skymuse.inference._lensing.gaussian.curved_filling import CurvedGapFiller
from skymuse.inference._lensing.gaussian.forecast import Forecast, compute_lensing_traces
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import (
    invert_matrices,
    multiply_matrices,
    multiply_modes,
    transpose_matrices,
)
from skymuse.model._lensing.spherical import SphericalLens
from skymuse.model._sky.spectra import POTENTIAL

# Multipoles above the last with this fraction of its bin's largest weight are not stored.
_MIN_RELATIVE_WEIGHT = 1e-3


class CurvedQuadraticPowers(QuadraticPowers):
    """The counterpart of `QuadraticPowers`, for a `forecast` on the sphere."""

    def __init__(self, forecast: Forecast) -> None:
        self._forecast, self._box = forecast, forecast.box
        box, observation = forecast.box, forecast.observation
        self._filler = CurvedGapFiller(forecast.model)
        self._fill = self._filler.build_plan(forecast)
        precision = observation.band * invert_matrices(forecast.map_variance)
        self._inverse_variance = multiply_matrices(transpose_matrices(forecast.transfer), precision)
        information = self._compute_information(forecast.sky_weight)
        self._normalisation = 1 / np.where(information > 0, information, np.inf)

        potential, signal = forecast.model.components[POTENTIAL], forecast.variances.potential[0]
        is_in_bin = np.arange(len(potential.bin_labels))[:, None] == potential.find_bins(box.ell)
        weights = is_in_bin * (signal * (information[0] / (1 + signal * information[0])) ** 2)[None]
        weights /= observation.sky_fraction * np.sum(
            weights * box.multiplicity * signal, axis=1, keepdims=True
        )
        self._table_weights = weights * box.multiplicity
        relative = weights * signal[None]
        last = np.nonzero(relative > _MIN_RELATIVE_WEIGHT * relative.max(axis=1, keepdims=True))[1].max()
        self._orders, self._multipoles = np.triu_indices(last + 1)
        self._bin_weights = weights[:, self._multipoles] * box.mode_weights[self._orders, 0][None]
        self._compiled_estimates = jit_deterministic(self._compute_estimates)

    def measure_map(self, pixels: ArrayLike) -> tuple[np.ndarray, QuadraticEstimates]:
        """Return the modes of the gap-filled map, and its estimates."""
        modes, _ = self._filler.fill_map(self._fill, jnp.asarray(pixels, float))
        estimates, power = jax.device_get(self._compiled_estimates(modes))
        noise = self._compute_information(power.astype(float)) / self._forecast.observation.sky_fraction
        n0 = (noise * self._normalisation**2) @ self._table_weights.T
        stored = estimates[:, self._orders, self._multipoles] * self._normalisation[:, self._multipoles]
        return np.asarray(modes), QuadraticEstimates(stored.astype(np.complex64), n0)

    def _compute_information(self, weight: np.ndarray) -> np.ndarray:
        """Return 1 / N0 of the gradient and of the curl, by multipole."""
        return np.maximum(compute_lensing_traces(self._box, self._forecast.lensed_variance, weight)[:, 0], 0)

    def _compute_estimates(self, modes: Array) -> tuple[Array, Array]:
        """Return the unnormalised estimates, and the power of the inverse-variance filtered map."""
        box, lens = self._box, self._forecast.model.fields._lens
        assert isinstance(lens, SphericalLens)
        filtered = multiply_modes(cast_to_default_dtype(self._inverse_variance), modes)
        wiener = multiply_modes(cast_to_default_dtype(self._forecast.lensed_variance), filtered)
        pixels = lens.to_map(filtered)
        south, east = jax.grad(
            lambda vectors: lens.compute_overlap(lens.follow_geodesics(vectors), pixels, wiener)
        )(jnp.zeros((2, *box.shape)))
        estimates = [box.project_gradient(jnp.stack(pair)) for pair in ((south, east), (east, -south))]
        first, second = (filtered, filtered) if filtered.ndim == 2 else (filtered[:, None], filtered[None])
        return jnp.stack(estimates), box.compute_cross_power(first, second)
