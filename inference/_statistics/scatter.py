"""The significance of a sample's scatter, relative to an expected one that simulations measured."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from skymuse.inference._statistics.significance import NullTest


def compute_log_variance_noise(sample_count: int, simulated: np.ndarray) -> np.ndarray:
    """Return the variance of the log of each element's sample variance, for `sample_count` draws.

    `simulated` has shape (simulations, elements), and gives the excess kurtosis. A sample's is too low
    whenever its variance is, so it is raised to that of a gamma distribution, as a bandpower has, whose
    skewness is one standard error above the sample's.
    """
    standardised = (simulated - simulated.mean(axis=0)) / simulated.std(axis=0)
    skewness = np.abs(np.mean(standardised**3, axis=0)) + np.sqrt(6 / len(simulated))
    excess_kurtosis = np.maximum(np.mean(standardised**4, axis=0) - 3, 1.5 * skewness**2)
    return 2 / (sample_count - 1) + excess_kurtosis / sample_count


def run_scatter_test(
    name: str,
    labels: Sequence[str],
    variance_ratios: np.ndarray,
    sample_noise: np.ndarray,
    expected_noise: np.ndarray,
    correlation: np.ndarray,
) -> NullTest:
    """Test whether sample variances are larger or smaller than expected, by a two-sided F-test of each.

    Parameters
    ----------
    variance_ratios
        Shape (elements,): the sample variances over their expected values.
    sample_noise, expected_noise
        Shape (elements,): the variance of the log of each ratio's numerator, and of its denominator.
    correlation
        Shape (elements, elements): that of the sampled values. Their variances have its square.
    """
    degrees = 2 / sample_noise, 2 / expected_noise
    lower, upper = special.fdtr(*degrees, variance_ratios), special.fdtrc(*degrees, variance_ratios)
    # The smaller tail keeps its precision. The limit keeps a pull finite if the sample has no scatter.
    tails = np.maximum(np.minimum(lower, upper), np.finfo(float).tiny)
    pulls = np.sign(upper - lower) * special.ndtri(tails)
    chi_squared = float(pulls @ np.linalg.solve(correlation**2, pulls))
    pte = float(special.chdtrc(pulls.size, chi_squared))
    return NullTest(name, chi_squared, pulls.size, pte, pulls, labels)
