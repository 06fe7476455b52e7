"""Monte Carlo estimation of the mean score, J and H at one expansion point."""

from functools import cached_property

import jax.numpy as jnp
import numpy as np

from skymuse.inference._muse.checkpoint import Checkpoint
from skymuse.inference._muse.errors import NotConvergedError
from skymuse.inference._muse.linear import LinearFit
from skymuse.inference._muse.scorer import Scorer
from skymuse.inference._muse.shrinkage import estimate_shrunk_covariance
from skymuse.inference._problem.sites import ModelError

# The minimum number of pairs for each column of H. With many columns, H dominates the cost of a fit.
_MIN_PAIR_COUNT, _LARGE_H_MIN_PAIR_COUNT, _LARGE_H_COLUMN_COUNT = 3, 2, 40
# This many pairs measure the noise of a column of H well enough to decide whether it needs more.
SUFFICIENT_PAIR_COUNT = 25
_MAX_PAIRS_PER_SIM = 10
_CURVATURE_SIM_COUNT = 16
# The longest finite-difference step, as a fraction of the distance to the nearer bound of the support.
_MAX_BOUND_FRACTION = 0.2


class SimulationSet:
    """Simulated scores, and responses: their derivatives with respect to each simulated parameter.

    Responses come in pairs of consecutive simulations, whose finite-difference steps have opposite signs,
    unless a negative step would leave the support.
    """

    def __init__(self, scorer: Scorer, checkpoint: Checkpoint) -> None:
        self._scorer = scorer
        self._checkpoint = checkpoint
        self._engine = scorer.engine
        self._theta = scorer.theta
        self._space = scorer.engine.problem.space
        self._scores: list[np.ndarray] = []
        self._responses: list[list[np.ndarray]] = [[] for _ in self._theta]

    @cached_property
    def linear_fit(self) -> LinearFit:
        """The linearised MUSE equation from the simulations so far."""
        return self._build_linear_fit(np.array(self._scores), list(map(_remove_curvature, self._responses)))

    def resample_fit(self, random: np.random.Generator) -> LinearFit:
        """Return `linear_fit` for a bootstrap sample of the scores and of the responses."""
        scores, *responses = (
            random.choice(rows, len(rows)) for rows in (self.linear_fit.scores, *self.linear_fit.responses)
        )
        return self._build_linear_fit(scores, responses)

    def add_simulations(self, sim_count: int, pair_counts: int | np.ndarray) -> None:
        """Simulate until there are `sim_count` scores, and `pair_counts` pairs for each column of H."""
        self.__dict__.pop("linear_fit", None)
        self._scores.extend(self._scorer.compute_scores(range(len(self._scores), sim_count)))
        response_counts = 2 * np.broadcast_to(pair_counts, self._theta.size)
        jobs = [
            (column, index)
            for column, responses in enumerate(self._responses)
            for index in range(len(responses), response_counts[column])
        ]
        if jobs:
            columns, indices = np.transpose(jobs)
            for column, response in zip(columns, self._compute_responses(columns, indices), strict=True):
                self._responses[column].append(response)

    def refine_h(self) -> None:
        """Add pairs to each column of H until it contributes no more noise to an error bar than J does."""
        sim_count = len(self._scores)
        min_count = _MIN_PAIR_COUNT if self._theta.size < _LARGE_H_COLUMN_COUNT else _LARGE_H_MIN_PAIR_COUNT
        initial_count = np.clip(sim_count // (4 * self._theta.size), min_count, SUFFICIENT_PAIR_COUNT)
        counts = np.maximum(self._pair_counts, initial_count)
        while np.any(counts > self._pair_counts):
            solve_count = 2 * int(np.sum(counts - self._pair_counts))
            self._engine.workers.set_progress_total("MUSE: error bars", solve_count)
            self.add_simulations(sim_count, counts)
            # An error bar that exceeds the distance to the nearer bound need not be precise.
            errors = np.sqrt(np.diag(self.linear_fit.covariance))
            is_constrained = errors < self._space.compute_bound_distance(self._theta)
            max_variances = np.max(self._compute_log_error_variances() * is_constrained, axis=1)
            required_counts = np.ceil(2 * sim_count * counts * max_variances)
            increments = np.clip(required_counts, counts, np.minimum(3 * counts, sim_count // 2)) - counts
            remaining_budget = max(_MAX_PAIRS_PER_SIM * sim_count - counts.sum(), 0)
            counts = counts + (increments * min(1, remaining_budget / max(increments.sum(), 1))).astype(int)

    def compute_error_noise(self) -> np.ndarray:
        """Return the relative Monte Carlo error of each coordinate's error bar, from both H and J."""
        return np.sqrt(self._compute_log_error_variances().sum(axis=0) + 0.5 / len(self._scores))

    def is_nonlinear(self, column: int, step: float) -> bool:
        """Return whether the response to a long `step` in one coordinate differs from that column of H."""
        h_column = self.linear_fit.H[:, column]
        weights = self.linear_fit.score_precision @ h_column
        short_responses = np.array(self._responses[column][:_CURVATURE_SIM_COUNT]) @ weights
        count = short_responses.size
        differences = self._compute_differences(
            np.full(count, column), np.arange(count), np.full(count, step)
        )
        changes = differences @ weights - short_responses
        standard_error = changes.std(ddof=1) / np.sqrt(count)
        return bool(abs(changes.mean()) > max(3 * standard_error, 0.25 * abs(weights @ h_column)))

    @property
    def _pair_counts(self) -> np.ndarray:
        """The number of pairs of responses for each column of H."""
        return np.array([len(responses) // 2 for responses in self._responses])

    def _build_linear_fit(self, scores: np.ndarray, responses: list[np.ndarray]) -> LinearFit:
        """Return the fit with J from `scores`, and each column of H the mean of its `responses`."""
        H = np.column_stack([draws.mean(axis=0) for draws in responses])
        space, has_score = self._space, self._engine.problem.has_score
        sites = np.repeat(
            list(space.coordinate_blocks), [len(each.labels) for each in space.coordinate_blocks.values()]
        )
        J, shrinkage = estimate_shrunk_covariance(scores, H[:, has_score], sites[has_score])
        prior_gradient, prior_precision = self._engine.differentiate_prior(self._theta)
        return LinearFit(
            space.names, scores, J, H, shrinkage, prior_gradient, prior_precision, responses, space.is_held
        )

    def _choose_difference_steps(self) -> np.ndarray:
        """Return the finite-difference step of each coordinate, from the scatter of its score."""
        problem, space = self._engine.problem, self._space
        score_stds = np.std(self._scores, axis=0, ddof=1)
        if np.any(score_stds == 0):
            name = np.compress(problem.has_score, space.names)[np.argmax(score_stds == 0)]
            raise ModelError(
                f"'{name}' has no effect on the density of the data: remove it, or merge its bin"
            )
        widths = np.full(self._theta.size, np.inf)
        widths[problem.has_score] = 1 / score_stds
        # The scatter of a summary, unlike that of a score, does not determine its parameter's error.
        widths[~problem.is_in_density] = np.inf
        widths = np.minimum(np.minimum(widths, space.prior_width), space.max_step)
        steps = self._engine.solver.choose_difference_steps(self._theta, widths)
        steps = np.minimum(steps, _MAX_BOUND_FRACTION * space.compute_bound_distance(self._theta))
        # A longer step has less noise, but its curvature does not cancel, so it must be much longer.
        long_steps = self._engine.solver.choose_one_sided_steps(self._theta)
        is_long = (long_steps >= self._theta - space.lower) & (long_steps < space.upper - self._theta)
        steps = np.where(is_long, long_steps, steps)
        is_unresolved = steps < 100 * np.finfo(jnp.result_type(float)).eps * np.abs(self._theta)
        if is_unresolved.any():
            raise NotConvergedError(
                f"the error of '{space.names[np.argmax(is_unresolved)]}' is below the floating-point "
                "resolution of its value: use float64, or fit an offset"
            )
        return steps

    def _compute_responses(self, columns: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return the response of each of the simulations `indices` to its coordinate in `columns`."""
        # The steps are stored, so that a resumed fit with more simulations can reuse its differences.
        if not self._checkpoint.steps.size:
            self._checkpoint.steps = self._choose_difference_steps()
        if self._engine.h_method == "autodiff":
            return self._scorer.compute_derivatives(indices.tolist(), np.eye(self._theta.size)[columns])
        # The differences are one-sided. Their signs alternate, so the curvature cancels within a pair.
        steps = self._checkpoint.steps[columns]
        signs = np.where(steps < (self._theta - self._space.lower)[columns], (-1) ** indices, 1)
        return self._compute_differences(columns, indices, signs * steps)

    def _compute_differences(self, columns: np.ndarray, indices: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the difference quotient of each simulation's score, for a step in one coordinate."""
        offsets = steps[:, None] * np.eye(self._theta.size)[columns]
        displaced_scores = self._scorer.compute_scores(indices.tolist(), offsets)
        return (displaced_scores - np.array(self._scores)[indices]) / steps[:, None]

    def _compute_log_error_variances(self) -> np.ndarray:
        """Return the variance of the log of each error bar, with a row for the noise in each column of H."""
        return np.array(
            [
                self.linear_fit.compute_log_error_changes(column, draws).var(axis=0, ddof=1) / len(draws)
                for column, draws in enumerate(self.linear_fit.responses)
            ]
        )


def _remove_curvature(responses: list[np.ndarray]) -> np.ndarray:
    """Return `responses` without the difference between the means for the two signs of the step.

    Their mean is unchanged. Their sample variance is that within each sign, with n - 2 degrees of freedom.
    """
    pairs = np.reshape(responses, (len(responses) // 2, 2, -1))
    deviations = (pairs - pairs.mean(axis=0)).reshape(len(responses), -1)
    return pairs.mean(axis=(0, 1)) + deviations * np.sqrt((len(responses) - 1) / max(len(responses) - 2, 1))
