"""The smooth spectra that weight the maps in the quadratic estimate of a `SphereModel`'s bandpowers.

Weights that followed each bin's own fluctuation would be correlated with the data that they weight.
"""

import numpy as np

from skymuse.model._almanac.matrices import scale_spectra
from skymuse.model._almanac.sphere_model import SphereModel

# The smoothing kernel spans about this many observed modes for each spectrum, within these widths in ln(l).
_MODES_PER_SPECTRUM = 300
_KERNEL_WIDTH_LIMITS = (0.03, 0.6)
# The ridge penalty of the local slope in ln(l), which keeps the model's shape if there is only one bin.
_SLOPE_PENALTY = 1e-4


def compute_fiducial_spectra(model: SphereModel) -> np.ndarray:
    """Return positive definite C_l with the beam and pixel window, of shape (band limit + 1, n, n).

    From lmin to lmax they are a local regression of the model's initial spectra: a power law for each auto
    spectrum, and a constant for each correlation coefficient. Elsewhere they are the initial spectra.
    """
    hierarchy = model.hierarchy
    power = np.asarray(hierarchy.gain) ** 2
    size = power.shape[1]
    amplitudes = np.asarray(model.initial_amplitudes)
    low_multipoles = np.broadcast_to(np.eye(size), (model.lmin, size, size))
    spectra = scale_spectra(np.concatenate([low_multipoles, amplitudes[hierarchy.bin_indices]]), power)

    shapes = model.shapes * model.window**2
    autos = np.diagonal(spectra[model.ell], axis1=1, axis2=2)
    correlations = scale_spectra(spectra[model.ell], 1 / autos)
    log_levels = np.log(autos / shapes[model.ell])

    ell = np.arange(model.lmin, model.lmax + 1)
    distances = np.log(model.ell + 0.5) - np.log(ell + 0.5)[:, None]
    mode_count = _MODES_PER_SPECTRUM * len(model.names) / np.min(hierarchy.observation.sky_fraction)
    widths = np.clip(mode_count / (5 * ell**2), *_KERNEL_WIDTH_LIMITS)
    # The kernel always reaches the second-nearest bin, which determines the slope.
    widths = np.maximum(widths, np.sort(np.abs(distances), axis=1)[:, :2].max(axis=1) / 2 + 1e-9)
    weights = np.diff(model.edges**2) * np.exp(-((distances / widths[:, None]) ** 2) / 2)
    weights /= weights.sum(axis=1, keepdims=True)
    mean_distances = np.sum(weights * distances, axis=1, keepdims=True)
    deviations = distances - mean_distances
    variances = np.sum(weights * deviations**2, axis=1, keepdims=True) + _SLOPE_PENALTY
    intercept_weights = weights * (1 - mean_distances * deviations / variances)
    smooth_autos = np.exp(intercept_weights @ log_levels) * shapes[ell]
    spectra[ell] = scale_spectra(np.tensordot(weights, correlations, 1), smooth_autos)
    return spectra
