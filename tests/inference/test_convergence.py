"""The convergence test, and the loop that extends chains, on synthetic statistics."""

import numpy as np
import pytest

from skymuse.inference._hmc.convergence import MixingCriterion, MixingStatistics, sample_until_mixed


def list_requested_counts(criterion, max_draw_count, **options):
    """Return the lengths that the loop requests, for an ESS of n / 2 and an R-hat of 1 + 3 / n."""
    draw_counts = []

    def sample_chains(draw_count):
        draw_counts.append(draw_count)
        return MixingStatistics(draw_count, np.array([1 + 3 / draw_count]), np.array([draw_count / 2]))

    sample_until_mixed(
        sample_chains,
        lambda statistics: statistics,
        criterion,
        initial_draw_count=50,
        max_draw_count=max_draw_count,
        choose_draw_count=lambda statistics: 2 * statistics.draw_count,
        **options,
    )
    return draw_counts


@pytest.mark.parametrize(
    ("criterion", "max_draw_count", "expected"),
    [
        (MixingCriterion(1.05, 10), 1000, [50, 100]),
        (MixingCriterion(1.01, 10), 1000, [50, 100, 200, 400]),
        (MixingCriterion(1.05, 90), 1000, [50, 100, 200]),
        (MixingCriterion(1.01, 10), 150, [50, 100, 150]),
        (MixingCriterion(1.01, 10), 20, [20]),
    ],
)
def test_loop_stops_at_criterion_or_max_draw_count(criterion, max_draw_count, expected):
    assert list_requested_counts(criterion, max_draw_count) == expected


def test_restart_takes_precedence_over_mixing():
    restart_counts = iter([None, 30, None, None, None])
    draw_counts = list_requested_counts(
        MixingCriterion(1.04, 10), 1000, restart_chains=lambda _: next(restart_counts)
    )
    assert draw_counts == [50, 100, 30, 60, 120]


@pytest.mark.parametrize(("r_hat", "ess"), [([1, np.nan], [99, 99]), ([1, 1], [99, np.nan]), ([], [])])
def test_undefined_statistics_are_not_mixed(r_hat, ess):
    assert not MixingCriterion(1.05, 10).is_satisfied(MixingStatistics(100, np.array(r_hat), np.array(ess)))
