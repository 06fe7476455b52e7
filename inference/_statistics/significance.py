"""The significance of a map's statistics, relative to those of simulations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

# With fewer simulations for each element, the correlation matrix is too noisy to invert.
_MIN_SIMS_PER_ELEMENT = 5


class NullTest(NamedTuple):
    """The result of one null test.

    Attributes
    ----------
    name : str
        The name of the test.
    chi_squared : float
        The test statistic.
    degrees_of_freedom : int
        The number of elements that were tested.
    pte : float
        The probability to exceed `chi_squared` under the null hypothesis.
    pulls : numpy.ndarray, shape (elements,)
        The residual of each element, in standard deviations.
    labels : sequence of str
        The label of each element.
    """

    name: str
    chi_squared: float
    degrees_of_freedom: int
    pte: float
    pulls: np.ndarray
    labels: Sequence[str]


def run_null_test(
    name: str,
    labels: Sequence[str],
    observed: np.ndarray,
    simulated: np.ndarray,
    covariates: np.ndarray | None = None,
) -> NullTest:
    """Test `observed`, of shape (elements,), against `simulated`, of shape (simulations, elements).

    The test is conditional on `covariates`, which has a row for `observed` and then one for each simulation.
    """
    sim_count, element_count = simulated.shape
    intercept = np.ones((sim_count + 1, 1))
    design = intercept if covariates is None else np.column_stack([intercept, covariates])
    observed_design, simulated_design = design[0], design[1:]
    pseudoinverse = np.linalg.pinv(simulated_design)
    residuals = simulated - simulated_design @ pseudoinverse @ simulated
    residual_degrees = sim_count - design.shape[1]
    prediction_weights = observed_design @ pseudoinverse
    covariance = residuals.T @ residuals / residual_degrees * (1 + np.sum(prediction_weights**2))
    errors = np.sqrt(np.diag(covariance))
    pulls = (observed - prediction_weights @ simulated) / errors
    if element_count * _MIN_SIMS_PER_ELEMENT <= sim_count:
        # Hotelling's T-squared test.
        chi_squared = pulls @ np.linalg.solve(covariance / np.outer(errors, errors), pulls)
        denominator_degrees = residual_degrees - element_count + 1
        f_statistic = chi_squared * denominator_degrees / (element_count * residual_degrees)
        pte = special.fdtrc(element_count, denominator_degrees, f_statistic)
    else:
        # Each simulation is tested against the others, so that it is out of sample, as `observed` is.
        leverages = np.sum(simulated_design * pseudoinverse.T, axis=1, keepdims=True)
        squares = residuals**2 / (1 - leverages)
        leave_one_out_variances = (np.sum(residuals**2, axis=0) - squares) / (residual_degrees - 1)
        chi_squared = pulls @ pulls
        pte = compute_pte(chi_squared, np.sum(squares / leave_one_out_variances, axis=1))
    return NullTest(name, float(chi_squared), element_count, float(pte), pulls, labels)


def compute_pte(chi_squared: float, simulated: np.ndarray) -> float:
    """Return the probability to exceed `chi_squared`, given its `simulated` values.

    The cube root is nearly Gaussian, so Student's t applies, and the PTE can be below 1 / len(simulated).
    """
    cube_roots = np.cbrt(simulated)
    sim_count = len(simulated)
    prediction_std = cube_roots.std(ddof=1) * np.sqrt(1 + 1 / sim_count)
    return float(special.stdtr(sim_count - 1, (cube_roots.mean() - np.cbrt(chi_squared)) / prediction_std))
