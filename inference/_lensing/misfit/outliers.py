"""Unmasked point sources, clusters and glitches, found with matched filters."""

from itertools import product
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import ndimage
from scipy.fft import irfft2
from scipy.special import ndtri

from skymuse.inference._lensing.gaussian.forecast import Forecast, compute_lensing_information
from skymuse.inference._lensing.misfit.field_forecast import split_forecast
from skymuse.model._core.blank_values import compute_robust_rms
from skymuse.model._geometry.filters import gaussian_beam
from skymuse.model._geometry.linear_operators import evaluate_response
from skymuse.model._geometry.mode_matrices import invert_matrices, multiply_modes, transpose_matrices
from skymuse.model._geometry.sky_coordinates import describe_pixel
from skymuse.model._geometry.tangent_plane import get_plane
from skymuse.model._sky.spectra import POTENTIAL

# The FWHM of the Gaussian profiles, before the beam.
_PROFILES_ARCMIN = {"point": 0.0, "compact": 3.0, "extended": 8.0}
# Modes with less than this fraction of the band's noise power have been emptied by a filter.
_MIN_POWER = 0.2
# The probability that a Gaussian map has any outlier.
_FALSE_ALARM_PROBABILITY = 1e-3
# The side of the window of the local rms, and the minimum distance between two outliers.
_LOCAL_ARCMIN, _SEPARATION_ARCMIN = 90.0, 20.0
# Values are clipped at this many times the rms, so that an outlier does not raise its own threshold.
_CLIP = 4.0
_MAX_LISTED = 10


class Outlier(NamedTuple):
    """A peak of a matched filter, with its signed significance, its profile and its Stokes parameter."""

    row: int
    column: int
    sigma: float
    profile: str
    stokes: str


class OutlierFinder:
    """Matched filters for one pixel, a point source and two sizes of cluster, in each Stokes parameter.

    Parameters
    ----------
    forecast
        The variances that the model gives the map.
    """

    def __init__(self, forecast: Forecast) -> None:
        self._forecast, self._model, self._box = forecast, forecast.model, forecast.box
        observation = forecast.observation
        self._precision = invert_matrices(forecast.map_variance)
        # Compact sources are detected best above lmax, wherever filtering has left the noise.
        is_usable = (self._box.ell >= observation.lmin) & (self._box.ell < observation.selection.fill_lmax)
        for field in split_forecast(forecast):
            is_usable &= field.variance > _MIN_POWER * np.median(field.noise[observation.band > 0])
        is_usable = (observation.band > 0) | (is_usable & ~observation.cut)
        self._profiles = {"glitch": is_usable.astype(float)}
        for name, fwhm_arcmin in _PROFILES_ARCMIN.items():
            profile = evaluate_response(gaussian_beam(fwhm_arcmin).response, self._box.ly, self._box.lx)
            self._profiles[name] = is_usable * forecast.transfer * profile
        self._keep, self._depth, self._pixel_arcmin = self._get_layout()
        trial_count = len(self._profiles) * self._keep.sum() * len(self._model.stokes)
        self.threshold = float(-ndtri(_FALSE_ALARM_PROBABILITY / (2 * trial_count)))

    def find_outliers(self, modes: np.ndarray) -> list[Outlier]:
        """Return the peaks over `threshold`, strongest first, from the modes of a gap-filled map."""
        weighted = multiply_modes(self._precision, modes)
        maps = np.array(
            [
                self._compute_significance(plane)
                for profile in self._profiles.values()
                for plane in self._compute_maps(multiply_modes(transpose_matrices(profile), weighted))
            ]
        )
        labels = list(product(self._profiles, self._model.stokes))
        strength = np.abs(maps).max(axis=0)
        if strength.max() < self.threshold:
            return []
        neighbourhood = ndimage.maximum_filter(strength, self._count_pixels(2 * _SEPARATION_ARCMIN))
        outliers = []
        for row, column in np.argwhere((strength >= self.threshold) & (strength == neighbourhood)).tolist():
            best = int(np.argmax(np.abs(maps[:, row, column])))
            outliers.append(Outlier(row, column, float(maps[best, row, column]), *labels[best]))
        return sorted(outliers, key=lambda outlier: -abs(outlier.sigma))

    def estimate_lensing_shift(self, outlier: Outlier) -> float:
        """Return the largest shift of a PP bandpower, in sigma, from the trispectrum of `outlier`.

        It is computed for the quadratic estimator, which equals MUSE to leading order.
        """
        forecast, observation, plane = self._forecast, self._model.observation, get_plane(self._box)
        box, expand = plane.grid, plane.expand_table
        is_emitting = np.equal(list(self._model.stokes), outlier.stokes).reshape(
            *forecast.basis.leading_shape, 1, 1
        )
        source = multiply_modes(expand(self._profiles[outlier.profile]), is_emitting)
        weighted = multiply_modes(expand(self._precision), source)
        amplitude = outlier.sigma / np.sqrt(np.sum(box.multiplicity * source * weighted))
        filtered = multiply_modes(
            transpose_matrices(expand(forecast.transfer * observation.band)), amplitude * weighted
        ).astype(complex)
        legs = filtered, multiply_modes(expand(forecast.lensed_variance), filtered)
        products = sum(
            box.to_map(first)[None] * box.compute_gradient(second)
            for first, second in zip(*(each.reshape(-1, *box.ell.shape) for each in legs), strict=True)
        )
        score = np.asarray(box.compute_divergence(jnp.asarray(products)))
        potential = expand(forecast.variances.potential)
        signal_to_noise = potential * compute_lensing_information(
            box, expand(forecast.variances.lensed), expand(forecast.sky_weight)
        )
        weights = box.multiplicity / (2 * (1 + signal_to_noise) ** 2)
        bins = self._model.components[POTENTIAL].find_bins(box.ell).ravel()
        shifts = np.bincount(bins, (weights * potential * np.abs(score) ** 2).ravel())
        fisher = np.bincount(bins, (weights * signal_to_noise**2).ravel())
        fisher *= observation.area_deg2 / (box.area * np.degrees(1) ** 2)
        return float(np.max(shifts[fisher > 0] / np.sqrt(fisher[fisher > 0])))

    def describe_outliers(self, outliers: list[Outlier]) -> str:
        """Return the count of `outliers` and the positions of the strongest, for messages."""
        is_polarised = self._forecast.basis.is_polarised
        listed = [
            f"{outlier.sigma:+.0f} sigma{f' in {outlier.stokes}' if is_polarised else ''} at "
            + self._describe_position(outlier.row, outlier.column)
            for outlier in outliers[:_MAX_LISTED]
        ]
        if len(outliers) > _MAX_LISTED:
            listed.append(f"and {len(outliers) - _MAX_LISTED} fainter ones")
        return "; ".join(listed)

    def _count_pixels(self, arcmin: float) -> list[int]:
        """Return the odd numbers of rows and columns that span `arcmin`."""
        return [2 * round(arcmin / pixel / 2) + 1 for pixel in self._pixel_arcmin]

    def _get_layout(self) -> tuple[np.ndarray, np.ndarray | None, tuple[float, float]]:
        """Return the kept pixels of the filtered maps, their relative noise, and their sides in arcmin."""
        observation = self._model.observation
        return observation.keep, observation.map_noise.depth, self._box.pixel_arcmin

    def _compute_maps(self, modes: np.ndarray) -> np.ndarray:
        """Return the map of `modes`, with a leading axis of Stokes parameters even if there is only one."""
        return self._model.observation.crop_map(
            irfft2(modes.reshape(-1, *self._box.ell.shape), self._box.shape)
        )

    def _describe_position(self, row: int, column: int) -> str:
        return describe_pixel(self._model.grid, row, column)

    def _compute_significance(self, pixels: np.ndarray) -> np.ndarray:
        """Return a filtered map over its measured rms, or over its local rms where that is greater."""
        keep, depth = self._keep, self._depth
        filtered = keep * pixels
        rms = compute_robust_rms(filtered)
        window = self._count_pixels(_LOCAL_ARCMIN)
        local_sum, local_count = (
            ndimage.uniform_filter(values, window, mode="constant")
            for values in (np.minimum((filtered / rms) ** 2, _CLIP**2), keep.astype(float))
        )
        variance = np.maximum(local_sum / np.where(keep, local_count, 1), 1)
        if depth is not None:
            variance = np.maximum(variance, ndimage.uniform_filter((keep * depth) ** 2, 3))
        return filtered / (rms * np.sqrt(variance))
