"""The convergence test of Markov chains, and the loop that extends chains until they pass it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# A divergence is a rejected proposal, so a few are harmless. Many indicate an unexplored region.
MAX_DIVERGENT_FRACTION = 0.01


class MixingStatistics(NamedTuple):
    """The draws per chain, and the R-hat and effective sample size of each monitored quantity."""

    draw_count: int
    r_hat: np.ndarray
    ess: np.ndarray


class MixingCriterion(NamedTuple):
    """The limits on R-hat and on the effective sample size that every monitored quantity must meet."""

    max_r_hat: float
    min_ess: float

    def compute_growth_factor(self, statistics: MixingStatistics) -> float:
        """Estimate the factor by which the chains must be lengthened. It is infinite for NaN statistics."""
        # The ESS is proportional to the length, and R-hat - 1 is inversely proportional to it.
        factors = np.maximum(self.min_ess / statistics.ess, (statistics.r_hat - 1) / (self.max_r_hat - 1))
        return np.inf if not factors.size or np.isnan(factors).any() else float(factors.max())

    def is_satisfied(self, statistics: MixingStatistics) -> bool:
        """Return whether the chains have mixed."""
        return self.compute_growth_factor(statistics) <= 1


def has_few_divergences(is_diverging: np.ndarray) -> bool:
    """Return whether fewer than `MAX_DIVERGENT_FRACTION` of the trajectories diverged."""
    return bool(is_diverging.mean() < MAX_DIVERGENT_FRACTION)


def sample_until_mixed[Samples](
    sample_chains: Callable[[int], Samples],
    get_statistics: Callable[[Samples], MixingStatistics],
    criterion: MixingCriterion,
    *,
    initial_draw_count: int,
    max_draw_count: int,
    choose_draw_count: Callable[[Samples], int],
    restart_chains: Callable[[Samples], int | None] = lambda samples: None,
) -> Samples:
    """Return the first samples that satisfy `criterion`, or that have `max_draw_count` draws per chain.

    Parameters
    ----------
    sample_chains
        Returns chains that have at least the given total number of draws each, after warm-up.
    get_statistics
        Returns the statistics to which `criterion` applies.
    choose_draw_count
        The growth rule: it returns the next total length of chains that have not mixed.
    restart_chains
        Called before each test. It may discard the draws and return a new length, or else returns None.
    """
    draw_count = initial_draw_count
    while True:
        samples = sample_chains(min(draw_count, max_draw_count))
        statistics = get_statistics(samples)
        if statistics.draw_count >= max_draw_count:
            return samples
        if (restart_draw_count := restart_chains(samples)) is not None:
            draw_count = restart_draw_count
        elif criterion.is_satisfied(statistics):
            return samples
        else:
            draw_count = choose_draw_count(samples)
