"""A shrinkage estimator of J, the covariance of the scores, for few simulations.

The sample covariance is shrunk towards its diagonal in some basis. Three bases are used: the scores
themselves; the scores whitened by H, which equals J for a Gaussian model; and the left singular vectors of H,
which separate degenerate directions. In the last, the target also keeps the few significant correlations,
since they set the errors of degenerate parameters. The remaining noise would inflate a chi-squared, so each
candidate is scaled until held-out simulations have the expected one. The candidates are then averaged with
the likelihoods of the held-out simulations as weights. Unlike a selection, the average is continuous in the
scores, so rounding cannot change the error bars.
"""

import numpy as np
from scipy.special import softmax

_FOLD_COUNT = 10
# The candidate weights of the target.
_INTENSITIES = np.linspace(0, 1, 41)
_MIN_SINGULAR_VALUE = 1e-6
# For each basis, the number of standard errors below which the target omits a correlation.
_THRESHOLDS = (np.inf, np.inf, 3.0)
# Thresholding does not preserve positive definiteness.
_MIN_TARGET_EIGENVALUE = 0.02
# Smaller groups gain little from weak correlations. With fewer simulations, the sums' covariance is noisy.
_MIN_GROUP_SIZE, _SIMS_PER_GROUP = 4, 5


def estimate_shrunk_covariance(
    scores: np.ndarray, response: np.ndarray, groups: np.ndarray | None = None
) -> tuple[np.ndarray, float]:
    """Return J and the mean shrinkage intensity.

    `scores` has shape (simulations, n). `response` is the square part of H, of shape (n, n).
    `groups` labels the site of each score. By default they have one.
    """
    sim_count, size = scores.shape
    stds = scores.std(axis=0, ddof=1)
    standardised = (scores - scores.mean(axis=0)) / stds
    # A combination of scores without variance has no response, even if H is far from symmetric.
    vectors, singular_values, _ = np.linalg.svd(response / np.outer(stds, stds))
    whitening = vectors * np.maximum(singular_values, _MIN_SINGULAR_VALUE) ** -0.5 @ vectors.T
    bases = [np.eye(size), whitening, vectors]
    statistics = [
        _cross_validate_intensities(standardised @ basis, threshold)
        for basis, threshold in zip(bases, _THRESHOLDS, strict=True)
    ]
    chi_squared, log_determinants = np.swapaxes(statistics, 0, 1)
    losses = chi_squared + log_determinants - 2 * np.linalg.slogdet(bases)[1][:, None]
    probabilities = softmax(-sim_count * losses / 2)
    # The deficit is inversely proportional to the simulation count, which is lower in a training set.
    variance_deficits = np.maximum(1 - size / chi_squared, 0) * (1 - 1 / _FOLD_COUNT)
    J = np.zeros((size, size))
    all_weights = probabilities / (1 - variance_deficits)
    for basis, threshold, weights in zip(bases, _THRESHOLDS, all_weights, strict=True):
        rotated = standardised @ basis
        correlations = np.atleast_2d(np.corrcoef(rotated, rowvar=False))
        values, vectors = _decompose_target(correlations, threshold / np.sqrt(sim_count))
        target = vectors * values @ vectors.T
        shrunk = weights @ (1 - _INTENSITIES) * correlations + weights @ _INTENSITIES * target
        to_scores = rotated.std(axis=0, ddof=1)[:, None] * np.linalg.inv(basis) * stds
        J += to_scores.T @ shrunk @ to_scores
    J = _restore_sum_variances(J, scores, np.zeros(size) if groups is None else groups)
    return J, float(np.sum(probabilities * _INTENSITIES))


def _restore_sum_variances(J: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the nearest covariance to `J` in which the sum of each large group has its sample covariance.

    Such a sum is the score of a spectrum's overall amplitude. Correlations that are too weak to survive
    shrinkage, as from super-sample lensing, add up in it.
    """
    labels, counts = np.unique(groups, return_counts=True)
    directions = (groups[:, None] == labels[counts >= _MIN_GROUP_SIZE]).astype(float)
    if not 0 < directions.shape[1] <= len(scores) / _SIMS_PER_GROUP:
        return J
    current = directions.T @ J @ directions
    regression = J @ directions @ np.linalg.pinv(current, hermitian=True)
    return (
        J + regression @ (np.atleast_2d(np.cov(scores @ directions, rowvar=False)) - current) @ regression.T
    )


def _decompose_target(correlations: np.ndarray, cutoff: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and eigenvectors of `correlations`, tapered to 0 below `cutoff`."""
    target = correlations * (1 - np.maximum(np.abs(correlations) / cutoff, 1) ** -4)
    np.fill_diagonal(target, 1)
    values, vectors = np.linalg.eigh(target)
    return np.maximum(values, _MIN_TARGET_EIGENVALUE), vectors


def _cross_validate_intensities(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Return the mean held-out chi-squared and log determinant, as an array of shape (2, intensities)."""
    chi_squared, log_determinants = np.zeros((2, _INTENSITIES.size))
    folds = np.arange(len(scores)) % _FOLD_COUNT
    for fold in np.unique(folds):
        training = scores[folds != fold]
        stds = training.std(axis=0, ddof=1)
        correlations = np.atleast_2d(np.corrcoef(training, rowvar=False))
        target_values, target_vectors = _decompose_target(correlations, threshold / np.sqrt(len(training)))
        whitening = target_vectors / np.sqrt(target_values)
        eigenvalues, eigenvectors = np.linalg.eigh(whitening.T @ correlations @ whitening)
        held_out = (scores[folds == fold] - training.mean(axis=0)) / stds @ whitening @ eigenvectors
        shrunk = np.maximum(np.outer(1 - _INTENSITIES, eigenvalues) + _INTENSITIES[:, None], 1e-14)
        chi_squared += (1 / shrunk) @ np.sum(held_out**2, axis=0) / (1 + 1 / len(training))
        log_scale = np.log(stds**2 * target_values).sum()
        log_determinants += len(held_out) * (np.log(shrunk).sum(axis=1) + log_scale)
    return np.array([chi_squared, log_determinants]) / len(scores)
