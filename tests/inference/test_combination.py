"""The combination of independent estimates, against exact posteriors of linear Gaussian models."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skymuse.inference._muse.combination import Estimate, combine_estimates

PRIOR_MEAN = np.array([0, 0, 1, -2.0])
PRIOR_STD = np.array([np.inf, np.inf, 0.3, 2])


def compute_posterior(design, data, prior_std):
    """Return the posterior for data = design @ parameters + unit noise."""
    covariance = np.linalg.inv(design.T @ design + np.diag(prior_std**-2))
    values = covariance @ (design.T @ data + PRIOR_MEAN / prior_std**2)
    return Estimate(values, covariance, prior_std)


@pytest.mark.parametrize("is_degenerate", [False, True])
@given(st.integers(0, 2**32 - 1), st.integers(1, 13), st.floats(1, 4))
def test_equal_experiments_give_joint_posterior(is_degenerate, seed, count, prior_scale):
    random = np.random.default_rng(seed)
    design = random.normal(size=(8, 4))
    if is_degenerate:
        design[:, 2] = design[:, 0] + design[:, 1]
    data = random.normal(size=(count, 8))
    estimates = [compute_posterior(design, row, prior_scale * PRIOR_STD) for row in data]
    combined = combine_estimates(estimates, np.full(count, 1 / count), PRIOR_MEAN, PRIOR_STD)
    expected = compute_posterior(np.tile(design, (count, 1)), data.ravel(), PRIOR_STD)
    np.testing.assert_allclose(combined.values, expected.values, atol=1e-6)
    np.testing.assert_allclose(combined.covariance, expected.covariance, atol=1e-6)


def test_unequal_experiments_have_stated_error_covariance():
    random = np.random.default_rng(0)
    designs = random.normal(size=(3, 5, 4)) * np.array([0.3, 1, 2])[:, None, None]
    prior_stds = np.outer([3, 1, 2], PRIOR_STD)
    weights = np.array([0.2, 0.5, 0.3])

    def compute_error(inputs):
        truth = PRIOR_MEAN + np.r_[5, -3, PRIOR_STD[2:] * inputs[:2]]
        data = designs @ truth + inputs[2:].reshape(3, 5)
        estimates = list(map(compute_posterior, designs, data, prior_stds))
        combined = combine_estimates(estimates, weights, PRIOR_MEAN, PRIOR_STD)
        return combined.values - truth, combined.covariance

    # The error is linear in 17 unit normal inputs: two nuisance parameters, and the noise.
    bias, covariance = compute_error(np.zeros(17))
    jacobian = np.array([compute_error(row)[0] for row in np.eye(17)])
    np.testing.assert_allclose(bias, 0, atol=1e-9)
    np.testing.assert_allclose(jacobian.T @ jacobian, covariance, atol=1e-9)
