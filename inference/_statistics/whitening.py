"""Whitening of many columns from few draws, by sparse regression of each column on the earlier ones."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

# A subdiagonal of at least this length is included if its mean is this many standard errors from zero.
_MIN_DIAGONAL_LENGTH = 8
_DIAGONAL_THRESHOLD = 3.5
_MIN_RESIDUAL_VARIANCE = 1e-12


def fit_sparse_whitening(
    covariance: np.ndarray, ess: float, threshold: float = 3.5, lags: Sequence[int] = ()
) -> np.ndarray:
    """Return a sparse lower-triangular matrix A for which A `covariance` A' is near the identity.

    Parameters
    ----------
    covariance
        The sample covariance, of shape (n, n).
    ess
        The effective number of draws in `covariance`.
    threshold
        The significance, in standard errors, above which an element of A is included.
    lags
        Subdiagonals that are included in full, as are those whose mean is significant. Weak correlations
        between all neighbouring columns accumulate in a sum over columns.

    Raises
    ------
    ValueError
        If a column is a linear combination of the earlier ones.
    """
    size = len(covariance)
    stds = np.sqrt(np.diag(covariance))
    correlation = covariance / np.outer(stds, stds)
    z_scores = _compute_z_scores(correlation, ess)
    significance = np.abs(z_scores)
    for lag in range(1, size):
        diagonal = np.diagonal(z_scores, -lag)
        is_significant = abs(diagonal.sum()) > _DIAGONAL_THRESHOLD * diagonal.size**0.5
        if lag in lags or (diagonal.size >= _MIN_DIAGONAL_LENGTH and is_significant):
            significance[np.arange(lag, size), np.arange(size - lag)] += threshold
    whitening = np.zeros((size, size))
    for row in range(size):
        candidates = np.argsort(-significance[row, :row])[: int(ess / 4)]
        predictors = candidates[significance[row, candidates] >= threshold]
        coefficients = np.linalg.solve(
            correlation[np.ix_(predictors, predictors)], correlation[predictors, row]
        )
        in_sample_variance = 1 - coefficients @ correlation[predictors, row]
        # The factor converts it to the variance of new draws.
        residual_variance = in_sample_variance * (ess + predictors.size) / (ess - predictors.size)
        if not residual_variance > _MIN_RESIDUAL_VARIANCE:
            raise ValueError(f"column {row} is a linear combination of the earlier columns: remove it")
        whitening[row, [*predictors, row]] = np.append(-coefficients, 1) / np.sqrt(residual_variance)
    return whitening / stds


def _compute_z_scores(correlation: np.ndarray, ess: float) -> np.ndarray:
    """Return each element of the dense, ridge-regularised whitening matrix over its standard error."""
    ridge = len(correlation) / ess
    cholesky = np.linalg.cholesky(correlation + ridge * np.eye(len(correlation)))
    dense = linalg.lapack.dtrtri(cholesky, lower=True)[0]
    errors = np.sqrt(np.cumsum(dense**2, axis=0) - dense**2)
    return np.divide(dense * (1 + ridge) * ess**0.5, errors, out=np.zeros_like(dense), where=errors > 0)
