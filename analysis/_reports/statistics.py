"""The bias statistics of Doohan et al., Eqs. 3.1 and 3.2, and the PTE under a simulated covariance."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from skymuse.inference._muse.chi_squared import compute_chi_squared

# The F-distribution has a finite variance only above 4 denominator degrees of freedom.
_MIN_DENOMINATOR_DEGREES = 5


class BiasEstimate(NamedTuple):
    """A bias and its standard error, in the same units."""

    value: float
    error: float

    def __str__(self) -> str:
        return f"{self.value:+.2f} ± {self.error:.2f}"


class Significance(NamedTuple):
    """The result of a chi-squared test of the offsets in `bin_count` bins."""

    chi_squared: float
    bin_count: int
    pte: float

    @property
    def sigma(self) -> float:
        """The one-sided Gaussian significance, which is negative for a PTE above 0.5."""
        return float(stats.norm.isf(self.pte))

    def __str__(self) -> str:
        return f"{100 * self.pte:.3g}% ({self.sigma:.1f})"


def compute_mean_weights(covariance: np.ndarray) -> np.ndarray:
    """Return the normalised weights of the inverse-variance mean over bins."""
    weights = 1 / np.diag(covariance)
    return weights / weights.sum()


def compute_mean_error(covariance: np.ndarray) -> float:
    """Return the error of the inverse-variance mean, including the correlations between bins."""
    weights = compute_mean_weights(covariance)
    return float(np.sqrt(weights @ covariance @ weights))


def compute_uncorrelated_mean_error(covariance: np.ndarray) -> float:
    """Return the error that the inverse-variance mean would have if the bins were independent."""
    return float(np.sum(1 / np.diag(covariance)) ** -0.5)


def compute_mean_bias(
    offsets: np.ndarray, covariance: np.ndarray, survey_covariance: np.ndarray
) -> BiasEstimate:
    """Return Eq. 3.1: the inverse-variance mean of `offsets`, over its uncorrelated error for one survey.

    `covariance` is that of `offsets`, and `survey_covariance` that of one survey's amplitudes.
    """
    weights = compute_mean_weights(survey_covariance) / compute_uncorrelated_mean_error(survey_covariance)
    return BiasEstimate(float(weights @ offsets), float(np.sqrt(weights @ covariance @ weights)))


def compute_significance(
    offsets: np.ndarray, covariance: np.ndarray, simulation_count: int, shrinkage: float
) -> Significance:
    """Return the chi-squared of Eq. 3.2 and its PTE, for a `covariance` estimated from simulations."""
    chi_squared, bin_count, _ = compute_chi_squared(offsets, covariance)
    pte = compute_simulated_pte(float(chi_squared), bin_count, simulation_count, shrinkage)
    return Significance(float(chi_squared), bin_count, pte)


def compute_simulated_pte(
    chi_squared: float, bin_count: int, simulation_count: int, shrinkage: float
) -> float:
    """Return the probability to exceed `chi_squared`, if its covariance was estimated from simulations.

    MUSE's covariance is already scaled to give the correct mean chi-squared, as by Hartlap's factor. Without
    shrinkage this is Hotelling's test. Shrinkage reduces the sampling noise of the correlations but not of
    the variances, which increases the F-distribution's denominator degrees of freedom.
    """
    unshrunk_weight = (1 - shrinkage) ** 2
    full_degrees = max(simulation_count - bin_count, 1)
    diagonal_degrees = simulation_count * bin_count / 3
    degrees = 1 / (unshrunk_weight / full_degrees + (1 - unshrunk_weight) / diagonal_degrees)
    degrees = max(degrees, _MIN_DENOMINATOR_DEGREES)
    f_statistic = chi_squared / bin_count * degrees / (degrees - 2)
    return float(stats.f.sf(f_statistic, bin_count, degrees))
