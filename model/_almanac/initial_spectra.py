"""Pseudo-spectra, and the smooth estimate of the spectra from which the fiducial spectra are derived.

All spectra have shape (side, n, n), and include the beam and the pixel window.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._almanac.matrices import compose_symmetric_matrices, scale_spectra
from skymuse.model._almanac.modes import count_modes, scale_modes, sum_mode_products
from skymuse.model._almanac.observation import SphereObservation
from skymuse.model._almanac.wiener import compute_wiener_filter

_INPAINTING_ITERATIONS = 2
# The half-width of the smoothing window, as a fraction of its central multipole.
_RELATIVE_HALF_WIDTH = 0.08


def compute_pseudo_spectra(observation: SphereObservation, side: int) -> np.ndarray:
    """Return the noise-subtracted spectra of the weighted maps, divided by the overlap of their weights."""
    spectra = _compute_inpainted_spectra(observation, np.zeros((observation.component_count, side, side)))
    weights = [np.mean(inverse_noise**2, axis=0) for inverse_noise in observation.inverse_noise]
    overlap = np.array([[first @ second for second in weights] for first in weights])
    field_indices = np.repeat(np.arange(len(weights)), [len(maps) for maps in observation.data])
    overlap = overlap[np.ix_(field_indices, field_indices)]
    overlap = scale_spectra(overlap, observation.precision**-2.0) * weights[0].size
    return np.divide(spectra * (4 * np.pi) ** 2, overlap, out=np.zeros_like(spectra), where=overlap > 0)


def estimate_initial_spectra(observation: SphereObservation, pseudo_spectra: np.ndarray) -> np.ndarray:
    """Return smooth, positive definite spectra, with the mask's leakage reduced by Wiener inpainting."""
    spectra = smooth_spectra(observation, pseudo_spectra)
    if observation.is_uniform:
        return spectra
    for _ in range(_INPAINTING_ITERATIONS):
        modes = compute_wiener_filter(observation, np.linalg.cholesky(spectra))
        inpainted = _compute_inpainted_spectra(observation, modes)
        spectra = smooth_spectra(observation, scale_spectra(inpainted, 1 / observation.sky_fraction))
    return spectra


def smooth_spectra(observation: SphereObservation, spectra: np.ndarray) -> np.ndarray:
    """Return a positive definite moving average of `spectra`, with `dipole_power` at l = 0 and 1."""
    ell = np.arange(len(spectra))
    precision = np.asarray(observation.precision)
    half_widths = np.maximum(max(2, precision.size // 2), _RELATIVE_HALF_WIDTH * ell).astype(int)
    starts = np.maximum(ell - half_widths, 2)
    ends = np.maximum(np.minimum(ell + half_widths + 1, ell.size), 3)
    mode_counts = ends**2 - starts**2
    weighted = scale_spectra(spectra, precision) * count_modes(ell.size)[:, None, None]
    sums = np.array([weighted[start:end].sum(axis=0) for start, end in zip(starts, ends, strict=True)])
    values, vectors = np.linalg.eigh(sums / mode_counts[:, None, None])
    # The data cannot distinguish 0 from a signal-to-noise below its standard error.
    standard_errors = np.sqrt(2 / (mode_counts * np.min(observation.sky_fraction)))
    values = np.maximum(values, standard_errors[:, None])
    smoothed = scale_spectra(compose_symmetric_matrices(values, vectors), 1 / precision)
    smoothed[:2] = np.diag(observation.dipole_power)
    return smoothed


def _compute_inpainted_spectra(observation: SphereObservation, modes: Any) -> np.ndarray:
    """Return the noise-subtracted spectra of the data, with masked pixels filled from `modes`."""
    products = np.asarray(_sum_inpainted_products(observation, modes))
    noise_power = np.diag(observation.sky_fraction / observation.precision)
    return products / count_modes(modes.shape[-1])[:, None, None] - noise_power


@jax.jit
def _sum_inpainted_products(observation: SphereObservation, modes: Array) -> Array:
    """Apply `sum_mode_products` to `modes` plus the projection of their residuals."""
    side = modes.shape[-1]
    projected = observation.project_data(observation.compute_residuals(modes), side)
    noise_power = jnp.broadcast_to(1 / observation.precision, (side, observation.component_count))
    return sum_mode_products(modes + scale_modes(noise_power, projected))
