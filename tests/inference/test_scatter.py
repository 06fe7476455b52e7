"""The test of a sample's scatter against one that simulations measured."""

import numpy as np
import pytest
from scipy import stats

from skymuse.inference._statistics.scatter import compute_log_variance_noise, run_scatter_test

MOCK_COUNT, SIM_COUNT, TRIAL_COUNT = 24, 100, 1500
CORRELATION = np.array([[1, 0.8, 0.3], [0.8, 1, 0.5], [0.3, 0.5, 1]])


def run_trial(random, scale=1.0, mode_count=np.inf):
    """Test mocks against simulations. With a finite `mode_count`, the values are skewed as bandpowers are."""

    def draw_values(count):
        if mode_count < np.inf:
            return random.chisquare(mode_count, (count, 3))
        return random.multivariate_normal(np.zeros(3), CORRELATION, count)

    mocks, simulated = scale * draw_values(MOCK_COUNT), draw_values(SIM_COUNT)
    return run_scatter_test(
        "scatter",
        "abc",
        mocks.var(axis=0, ddof=1) / simulated.var(axis=0, ddof=1),
        compute_log_variance_noise(MOCK_COUNT, simulated),
        compute_log_variance_noise(SIM_COUNT, simulated),
        np.corrcoef(simulated.T),
    )


@pytest.mark.parametrize("mode_count", [np.inf, 10])
def test_false_alarm_rate_is_nominal(mode_count):
    random = np.random.default_rng(0)
    ptes = np.array([run_trial(random, mode_count=mode_count).pte for _ in range(TRIAL_COUNT)])
    for level in (0.01, 0.1):
        low, high = stats.binom.interval(0.999, TRIAL_COUNT, level)
        # The kurtosis is an upper estimate, so the test may be conservative.
        assert low / 2 <= np.sum(ptes < level) <= high


@pytest.mark.parametrize(("scale", "sign"), [(0.4, -1), (2.5, 1)])
def test_too_little_or_too_much_scatter_fails(scale, sign):
    test = run_trial(np.random.default_rng(0), scale)
    assert test.pte < 1e-3 and np.all(np.sign(test.pulls) == sign)


def test_one_element_is_the_two_sided_f_test():
    noises = np.array([[2 / 23], [2 / 99]])
    test = run_scatter_test("scatter", "a", np.array([0.55**2]), *noises, np.eye(1))
    assert test.pte == pytest.approx(2 * stats.f.cdf(0.55**2, 23, 99))


def test_identical_mocks_fail_with_finite_pulls():
    test = run_trial(np.random.default_rng(0), scale=0)
    assert test.pte < 1e-3 and np.all(np.isfinite(test.pulls))
