"""The covariance of cross-spectra with a reconstructed convergence.

For Gaussian fields it has the terms (C_kk + N_kk)(C_gg + N_gg) and C_kg^2. The first is computed from the
tracers' own maps, so their noise needs no model, and is calibrated on the simulated reconstructions.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np
from scipy.ndimage import uniform_filter1d

from skymuse.inference._likelihood.cross_transforms import Transform

# A smooth curve replaces measured values only within this many of their standard errors.
_MAX_SMOOTHING_SIGMAS = 3.0
# The fractional deviation of a tracer's power from a smooth curve, besides its sample variance.
_POWER_ROUGHNESS = 0.1
_BINS_PER_DEGREE = 3


def smooth_spectrum(transform: Transform, power_sums: np.ndarray, resolution: float) -> np.ndarray:
    """Return the mean power by multipole, from its sums over modes, averaged over `resolution`."""
    counts = np.bincount(transform.multipoles, transform.multiplicity, transform.lmax + 1)
    sums, counts = (uniform_filter1d(each, 2 * int(resolution / 2) + 1) for each in (power_sums, counts))
    return np.maximum(sums, 0) / np.maximum(counts, 1 / (2 * resolution))


def compute_conditional_covariance(
    transform: Transform,
    window: np.ndarray,
    spectrum: np.ndarray,
    tracer_modes: Sequence[np.ndarray],
    filters: np.ndarray,
) -> np.ndarray:
    """Return the covariance for fixed tracers, and an independent convergence with C_l `spectrum`.

    Each bandpower is the cross-power of `window` times the convergence with one of `tracer_modes`, summed
    over modes with its row of `filters`, which has shape (tracers, bins, multipoles).
    """
    roots = np.sqrt(transform.multiplicity * spectrum[transform.multipoles])
    scales = np.abs(filters).max(axis=-1) * np.max(roots)
    gradients = np.empty((*filters.shape[:2], roots.size), np.complex64)
    for tracer, row in np.ndindex(filters.shape[:2]):
        filtered = transform.synthesize_maps(
            filters[tracer, row][transform.multipoles] * tracer_modes[tracer]
        )
        gradients[tracer, row] = roots * transform.analyse_maps(window * filtered) / scales[tracer, row]
    vectors = gradients.view(np.float32).reshape(scales.size, -1)
    return vectors @ vectors.T * np.outer(scales, scales)


def calibrate_variances(ell: np.ndarray, pulls: np.ndarray) -> np.ndarray:
    """Return a smooth factor on each bin's variance, from `pulls` of shape (simulations, bins).

    The pulls are the cross-spectra of the tracer with simulated reconstructions, over their expected errors.
    """
    ratios = np.mean(pulls**2, axis=0)
    errors = np.full(ell.size, np.sqrt(2 / len(pulls)))
    return _smooth_positive_values(ell, ratios, errors, 0.0, min(1, ell.size // (2 * _BINS_PER_DEGREE)))


def compute_smoothing_factors(ell: np.ndarray, powers: np.ndarray, mode_counts: np.ndarray) -> np.ndarray:
    """Return a smooth curve through a tracer's binned `powers`, over those powers.

    A cross-spectrum fluctuates with the tracer's power, so an error that followed it would favour low values.
    """
    degree = min(2, (ell.size + 1) // 2, ell.size - 1)
    return _smooth_positive_values(ell, powers, np.sqrt(2 / mode_counts), _POWER_ROUGHNESS, degree) / powers


def fit_smooth_curve(ell: np.ndarray, values: np.ndarray, errors: np.ndarray, degree: int) -> np.ndarray:
    """Return the weighted least-squares polynomial in ln `ell`, of at most `degree`, at `ell`."""
    design = np.vander(np.log(ell / np.median(ell)), min(degree + 1, ell.size))
    return design @ np.linalg.lstsq(design / errors[:, None], values / errors)[0]


def compute_signal_covariance(
    transform: Transform, overlaps: Sequence[np.ndarray], filters: np.ndarray
) -> np.ndarray:
    """Return the term in C_kg^2, for spectra that are smooth over the weights' coupling.

    `filters`, of shape (tracers, bins, multipoles), are those of the bandpowers times each C_kg.
    """
    weights = [transform.analyse_weights(overlap) for overlap in overlaps]
    count, bin_count = filters.shape[:2]
    covariance = np.zeros((count, bin_count, count, bin_count))
    for first, second in combinations_with_replacement(range(count), 2):
        block = (
            transform.compute_coupling(weights[first], weights[second], filters[first], 0) @ filters[second].T
        )
        covariance[first, :, second], covariance[second, :, first] = block, block.T
    matrix = covariance.reshape(count * bin_count, -1)
    # The approximation can give nearly identical tracers a negative eigenvalue.
    scales = np.sqrt(np.abs(np.diag(matrix)))
    scales = np.where(scales > 0, scales, 1)
    eigenvalues, vectors = np.linalg.eigh((matrix + matrix.T) / (2 * np.outer(scales, scales)))
    return vectors * np.maximum(eigenvalues, 0) @ vectors.T * np.outer(scales, scales)


def _smooth_positive_values(
    ell: np.ndarray, values: np.ndarray, relative_errors: np.ndarray, roughness: float, degree: int
) -> np.ndarray:
    """Return a polynomial fit to the logarithm of `values`, which are variances with `relative_errors`."""
    # The logarithm of a sample variance is biased low by half of its own variance.
    logarithms = np.log(values) + relative_errors**2 / 2
    curve = fit_smooth_curve(ell, logarithms, np.hypot(relative_errors, roughness), degree)
    limits = _MAX_SMOOTHING_SIGMAS * relative_errors
    return np.exp(np.clip(curve, logarithms - limits, logarithms + limits))
