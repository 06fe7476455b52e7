"""The chi-squared test of estimates against expected values."""

import numpy as np
from scipy.special import chdtrc

# Smaller eigenvalues of the correlation matrix, relative to the largest, are treated as constraints.
_RANK_TOLERANCE = 1e-10


def compute_error_scales(covariance: np.ndarray) -> np.ndarray:
    """Return the standard deviations, with 1 for a constant element, such as a correlation's diagonal."""
    errors = np.sqrt(np.diag(covariance))
    return np.where(errors > 0, errors, 1)


def compute_chi_squared(residuals: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, int, np.ndarray]:
    """Return the chi-squared, the degrees of freedom and the PTE of a vector of residuals, or of each row.

    The degrees of freedom are the rank of `covariance`, so constant elements do not contribute.
    """
    errors = compute_error_scales(covariance)
    pulls = (residuals / errors).T
    correlation = covariance / np.outer(errors, errors)
    weighted_pulls, _, rank, _ = np.linalg.lstsq(correlation, pulls, rcond=_RANK_TOLERANCE)
    chi_squared = np.sum(pulls * weighted_pulls, axis=0)
    return chi_squared, int(rank), chdtrc(rank, chi_squared)
