"""Power above lmax: the band limit up to which it must be modelled, and the part that the pixels alias."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import jax
import numpy as np

from skymuse.model._almanac.initial_spectra import smooth_spectra
from skymuse.model._almanac.matrices import compose_symmetric_matrices, scale_spectra
from skymuse.model._almanac.modes import count_modes, sum_mode_products
from skymuse.model._almanac.observation import SphereObservation
from skymuse.model._almanac.wiener import SOLVER_TOLERANCE, compute_wiener_filter, draw_constrained_modes

# The modes up to this multiple of nside span nearly all maps.
_SPANNING_LMAX_OVER_NSIDE = 4.2
# Each map that the modes below 3 nside do not span is an alias of about this many higher modes.
_ALIAS_COUNT = 4
# Modes with a lower signal-to-noise are subtracted, below and above 3 nside. Subtracting stronger modes
# would leak information about the masked pixels into the fit.
_MIN_RESOLVED_SIGNAL_TO_NOISE = 0.3
_MIN_UNRESOLVED_SIGNAL_TO_NOISE = 1.0
# The smallest excess chi-squared per pixel that counts as unresolved power. The solver's error is far lower.
_MIN_EXCESS_CHI_SQUARED = 0.05
# The aliased power is extrapolated from the multipoles above this multiple of nside.
_PIVOT_OVER_NSIDE = 2.5
_REFINEMENT_COUNT = 3
# The rms of a probe map in units of the noise. It must be well above the solver's tolerance.
_PROBE_AMPLITUDE = 10.0

_compute_residuals = jax.jit(SphereObservation.compute_residuals)
_subtract_modes = jax.jit(SphereObservation.subtract_modes)


class ScaleSeparation(NamedTuple):
    """The data without the multipoles above the band limit, and estimates of the power on both sides.

    Attributes
    ----------
    spectra
        The initial spectra, of shape (band limit + 1, n, n).
    unresolved_power
        The noise-subtracted C_l of the part of the maps that l < 3 nside does not span, of shape (n, n).
    aliased_power
        The C_l that point samples would alias to each multipole, of shape (n, n).
    """

    observation: SphereObservation
    spectra: np.ndarray
    unresolved_power: np.ndarray
    aliased_power: np.ndarray


def separate_scales(
    observation: SphereObservation, pseudo_spectra: np.ndarray, spectra: np.ndarray, lmax: int
) -> ScaleSeparation:
    """Choose a band limit, and subtract a posterior draw of the multipoles above it.

    `pseudo_spectra` and the initial `spectra` have shape (3 nside, n, n).
    """
    signal_to_noise = _compute_max_signal_to_noise(observation, spectra)
    last_significant = np.flatnonzero(signal_to_noise > _MIN_RESOLVED_SIGNAL_TO_NOISE)[-1]
    band_limit = min(max(int(last_significant), lmax + 4), len(spectra) - 1)
    if observation.is_uniform:
        band_limit = lmax
    # Masked modes have a standard deviation that is larger by sqrt(1 + signal-to-noise), and converge slower.
    tolerance = SOLVER_TOLERANCE / np.sqrt(1 + signal_to_noise[-1])

    def draw_modes(spectra: np.ndarray, seed: int) -> jax.Array:
        root = np.linalg.cholesky(spectra)
        return draw_constrained_modes(jax.random.key(seed), observation, root, tolerance)

    modes = draw_modes(spectra, 0)
    unresolved_power = _estimate_excess_power(observation, modes)
    if unresolved_power.any():
        fractions = _estimate_unresolved_fractions(observation, np.linalg.cholesky(spectra))
        unresolved_power = scale_spectra(unresolved_power, 1 / fractions)
        level = unresolved_power / _ALIAS_COUNT + 1e-6 * np.diag(1 / observation.precision)
        extension_length = int(_SPANNING_LMAX_OVER_NSIDE * observation.nside) - len(spectra)
        spectra = np.concatenate([spectra, np.broadcast_to(level, (extension_length, *level.shape))])
        modes = draw_modes(spectra, 0)
        is_significant = _compute_max_signal_to_noise(observation, level) > _MIN_UNRESOLVED_SIGNAL_TO_NOISE
        if is_significant and not observation.is_uniform:
            band_limit = len(spectra) - 1
            # With more modes than pixels, some modes are as unconstrained as masked ones.
            observation = replace(observation, min_precision=np.zeros_like(observation.precision))

    is_truncated = band_limit < len(spectra) - 1
    if not observation.is_uniform:
        # Re-estimating the spectra from a constrained draw reduces the mask's remaining leakage.
        for iteration in range(1, _REFINEMENT_COUNT + 1):
            measured = np.asarray(sum_mode_products(modes)) / count_modes(len(spectra))[:, None, None]
            spectra = smooth_spectra(observation, measured)
            if is_truncated or iteration < _REFINEMENT_COUNT:
                modes = draw_modes(spectra, iteration)
    if is_truncated:
        observation = _subtract_modes(observation, modes.at[:, : band_limit + 1, : band_limit + 1].set(0))
    aliased_power = _extrapolate_aliased_power(observation, pseudo_spectra, unresolved_power)
    return ScaleSeparation(observation, spectra[: band_limit + 1], unresolved_power, aliased_power)


def _compute_max_signal_to_noise(observation: SphereObservation, spectra: np.ndarray) -> np.ndarray:
    """Return the largest eigenvalue of the signal-to-noise matrix of each of `spectra` (..., n, n)."""
    return np.linalg.eigvalsh(scale_spectra(spectra, observation.precision))[..., -1]


def _extrapolate_aliased_power(
    observation: SphereObservation, pseudo_spectra: np.ndarray, unresolved_power: np.ndarray
) -> np.ndarray:
    """Multiply `unresolved_power` by its ratio to the pseudo-spectra above the pivot multipole."""
    pivot = int(_PIVOT_OVER_NSIDE * observation.nside)
    pivot_power = np.diagonal(pseudo_spectra[pivot:].mean(axis=0)).copy()
    for components in observation.component_slices:
        pivot_power[components] = pivot_power[components].mean()
    return scale_spectra(unresolved_power, np.clip(np.diag(unresolved_power) / pivot_power, 0, 1))


def _estimate_unresolved_fractions(observation: SphereObservation, prior_root: np.ndarray) -> np.ndarray:
    """Return, by component, the fraction of a white map's variance in the Wiener filter's residuals.

    It is 1 / 4 on a full sky, and less near a mask.
    """
    random = np.random.default_rng(0)
    probes = tuple(
        _PROBE_AMPLITUDE
        * weights
        / np.sqrt(np.mean(weights[weights > 0] ** 2))
        * random.normal(size=data.shape)
        for data, weights in zip(observation.data, observation.inverse_noise, strict=True)
    )
    probe_observation = replace(observation, data=probes)
    residuals = _compute_residuals(probe_observation, compute_wiener_filter(probe_observation, prior_root))
    fractions = [
        np.vdot(residual, residual) / np.vdot(probe, probe)
        for residual, probe in zip(residuals, probes, strict=True)
    ]
    return np.repeat(fractions, [len(probe) for probe in probes])


def _estimate_excess_power(observation: SphereObservation, modes: jax.Array) -> np.ndarray:
    """Return the noise-subtracted C_l (n, n) of the residuals of a posterior draw, equal in E and B."""
    residuals = [np.asarray(residual) for residual in _compute_residuals(observation, modes)]
    weights = [
        np.broadcast_to(inverse_noise, residual.shape)
        for inverse_noise, residual in zip(observation.inverse_noise, residuals, strict=True)
    ]
    pixel_counts = [np.count_nonzero(weight) for weight in weights]
    fields_with_excess = [
        index
        for index, (residual, count) in enumerate(zip(residuals, pixel_counts, strict=True))
        if np.vdot(residual, residual) / count - 1 > max(_MIN_EXCESS_CHI_SQUARED, 4 * np.sqrt(2 / count))
    ]
    slices = observation.component_slices
    covariance = np.zeros((observation.component_count, observation.component_count))
    for i, j in product(fields_with_excess, repeat=2):
        if len(residuals[i]) == len(residuals[j]) and (overlap := np.vdot(weights[i], weights[j])):
            excess = np.vdot(residuals[i], residuals[j]) - (pixel_counts[i] if i == j else 0)
            covariance[slices[i], slices[j]] = np.eye(len(residuals[i])) * excess / overlap
    values, vectors = np.linalg.eigh(scale_spectra(covariance, observation.precision))
    signal_to_noise = compose_symmetric_matrices(np.maximum(values, 0), vectors)
    return scale_spectra(signal_to_noise, 1 / observation.precision) * np.pi / (3 * observation.nside**2)
