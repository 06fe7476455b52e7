"""The search for an expansion point from which one linear step gives the estimate."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from skymuse.inference._muse.checkpoint import Checkpoint
from skymuse.inference._muse.engine import Engine
from skymuse.inference._muse.errors import NotConvergedError
from skymuse.inference._muse.expansion import Expansion
from skymuse.inference._muse.general_solver import GeneralSolver
from skymuse.inference._muse.information import InformationCheck
from skymuse.inference._muse.simulations import SUFFICIENT_PAIR_COUNT
from skymuse.inference._runtime.processes import broadcast_from_root

_MIN_PILOT_SIM_COUNT = 20
# This many simulations locate every parameter to well within one standard deviation.
_SUFFICIENT_PILOT_SIM_COUNT = 64
_MAX_ROUNDS_AT_BOUND = 5
# After this many rounds, slow convergence is attributed to noise in H, and each round adds a pair.
_ROUNDS_BEFORE_MORE_PAIRS = 3
# A step of up to this many standard deviations is not backtracked.
_MAX_UNCHECKED_SIGMAS = 3
# An estimate this many standard deviations outside its support causes a warning.
_WARNING_SIGMAS = 4
# Within this distance of the estimate, the data's information is comparable with the simulations'.
_INFORMATION_CHECK_SIGMAS = 3
# The key of each field of `SearchState` in a checkpoint.
_STORED_KEYS = ("number", "theta", "is_near", "pairs", "num_sims", "curved", "rounds_at_edge")


class SearchState(NamedTuple):
    """The state at the start of a round, as JSON values. With the scores, it determines the round.

    Attributes
    ----------
    round_number
        The number of the round, from 1.
    theta
        The expansion point.
    is_near
        Whether `theta` is near enough to the estimate to use all the simulations.
    pair_count
        The number of pairs of simulations for each column of H.
    num_sims
        The number of simulations of the fit that chose `theta`.
    is_nonlinear
        Whether the score was found to be nonlinear in each coordinate.
    rounds_at_bound
        The number of rounds in which each nonlinear coordinate's estimate lay outside its support.
    """

    round_number: int
    theta: list[float]
    is_near: bool
    pair_count: int
    num_sims: int
    is_nonlinear: list[bool]
    rounds_at_bound: list[int]

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "SearchState":
        """Return the state that a checkpoint holds."""
        return cls(*(stored[key] for key in _STORED_KEYS))

    def to_stored(self) -> dict[str, Any]:
        """Return the fields under their keys in a checkpoint."""
        return dict(zip(_STORED_KEYS, self, strict=True))


class Search:
    """Damped Newton iteration, with up to a quarter of the simulations until it is near the estimate.

    Damping keeps a weakly constrained parameter away from the bounds of its support, where finite
    differences could not measure its error. The last step may then be long, which is exact for an amplitude
    or a variance, since scores are linear in them. A parameter in which the score is found to be nonlinear,
    such as a standard deviation, is not damped.
    """

    def __init__(self, engine: Engine, num_sims: int, checkpoint: Checkpoint) -> None:
        self._engine = engine
        self._space = engine.problem.space
        self._checkpoint = checkpoint
        self._num_sims = num_sims
        max_pilot_count = max(_SUFFICIENT_PILOT_SIM_COUNT, int(num_sims / engine.solver.linear_range**2))
        self._pilot_sim_count = min(num_sims, max(_MIN_PILOT_SIM_COUNT, min(num_sims // 4, max_pilot_count)))
        # Twice the scatter, in standard deviations, between the pilot's estimate and that of all simulations.
        self._pilot_margin = 2 * np.sqrt(1 / self._pilot_sim_count - 1 / num_sims)

    def find_expansion(self, init: Mapping[str, ArrayLike], max_rounds: int) -> Expansion:
        """Return the converged expansion, starting from the checkpoint's state, or else from `init`."""
        stored = self._checkpoint.search_state
        state = SearchState.from_stored(stored) if stored else self._build_initial_state(init)
        start = np.array(state.theta)
        self._engine.solver.check_data(start, lambda index: self._engine.simulate_data(index, start))
        with self._engine.workers.show_progress():
            return self._run_rounds(state, max_rounds)

    def _run_rounds(self, state: SearchState, max_rounds: int) -> Expansion:
        """Iterate from `state` until convergence, or raise `NotConvergedError` after `max_rounds`."""
        for _ in range(max_rounds):
            expansion = self._start_round(state)
            is_near = state.is_near
            tolerance = self._compute_tolerance(state)
            score = broadcast_from_root(expansion.compute_score())
            expansion.extend_simulations(
                self._num_sims if is_near else self._pilot_sim_count, state.pair_count
            )
            step, sigmas = self._propose_step(expansion, score)
            if self._engine.problem.fixed_effects and sigmas.max() < _INFORMATION_CHECK_SIGMAS:
                self._reject_gross_mismatch(expansion, score)
            if not is_near and sigmas.max() < max(tolerance / 2, tolerance - self._pilot_margin):
                is_near = True
                expansion.extend_simulations(self._num_sims, state.pair_count)
                step, sigmas = self._propose_step(expansion, score)
            if is_near and sigmas.max() < tolerance:
                expansion.simulations.refine_h()
                is_linear = self._verify_linearity(expansion, score)
                step, sigmas = self._propose_step(expansion, score)
                if is_linear and sigmas.max() < 1.5 * tolerance:
                    self._check_bounds(expansion, score)
                    return expansion
            next_theta = broadcast_from_root(expansion.theta + _backtrack_step(expansion, step))
            state = self._build_next_state(state, next_theta, bool(is_near or sigmas.max() < 2 * tolerance))
        index = int(np.argmax(sigmas))
        raise NotConvergedError(
            f"MUSE did not converge in {max_rounds} rounds: {self._space.names[index]} still moved by "
            f"{sigmas[index]:.2g} sigma. Check that the model can describe the data, start nearer with "
            "init=, or use more simulations"
        )

    def _build_initial_state(self, init: Mapping[str, ArrayLike]) -> SearchState:
        """Return the state of the first round. The solver may improve the parameters that `init` omits."""
        problem, space = self._engine.problem, self._space
        start = self._engine.solver.improve_start(space.to_vector(init), ~space.get_site_mask(list(init)))
        theta = broadcast_from_root(start).tolist()
        # The finite differences of discrete data are noisy.
        has_discrete_data = any(problem.sites[name].is_discrete for name in problem.data)
        pair_count = self._pilot_sim_count // 2
        if not has_discrete_data:
            pair_count = min(max(1, pair_count // len(theta)), SUFFICIENT_PAIR_COUNT)
        return SearchState(
            round_number=1,
            theta=theta,
            is_near=False,
            pair_count=pair_count,
            num_sims=self._num_sims,
            is_nonlinear=[False] * len(theta),
            rounds_at_bound=[0] * len(theta),
        )

    def _build_next_state(self, state: SearchState, theta: np.ndarray, is_near: bool) -> SearchState:
        """Return the state of the round that follows `state`, at `theta`."""
        added_pair_count = 1 if state.round_number > _ROUNDS_BEFORE_MORE_PAIRS else 0
        return SearchState(
            round_number=state.round_number + 1,
            theta=theta.tolist(),
            is_near=is_near,
            pair_count=min(state.pair_count + added_pair_count, self._pilot_sim_count // 2),
            num_sims=self._num_sims,
            is_nonlinear=self._is_nonlinear.tolist(),
            rounds_at_bound=self._rounds_at_bound.tolist(),
        )

    def _start_round(self, state: SearchState) -> Expansion:
        """Record `state` in the checkpoint, and return an expansion at its point, without simulations."""
        self._checkpoint.set_search_state(state.to_stored())
        self._is_nonlinear = np.array(state.is_nonlinear)
        self._rounds_at_bound = np.array(state.rounds_at_bound)
        theta = np.array(state.theta)
        expected_solve_count = self._num_sims + 8 * theta.size
        if not state.is_near:
            expected_solve_count += self._pilot_sim_count + 2 * state.pair_count * theta.size
        self._engine.workers.set_progress_total(f"MUSE: round {state.round_number}", expected_solve_count)
        return Expansion(self._engine, theta, self._checkpoint)

    def _compute_tolerance(self, state: SearchState) -> float:
        """Return the distance to the estimate, in standard deviations, below which the search converges."""
        current, previous = self._engine.solver.linear_range / np.sqrt([self._num_sims, state.num_sims])
        # Simulations that are added to a checkpoint move the estimate by its previous Monte Carlo error.
        # The tolerance allows for that, so that the stored simulations remain usable.
        return min(1.0, current if current >= previous else min(2 * previous, 4 * current))

    def _propose_step(self, expansion: Expansion, score: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the next step, which stays inside the support, and its length in standard deviations."""
        linear_fit, theta, space = expansion.linear_fit, expansion.theta, self._space
        bound_distance = space.compute_bound_distance(theta)
        end_bound_distance = space.compute_bound_distance(theta + linear_fit.compute_search_step(score))
        damping_widths = np.maximum(bound_distance, end_bound_distance - 2 * linear_fit.search_errors) / 2
        step = linear_fit.compute_search_step(score, np.where(self._is_nonlinear, np.inf, damping_widths))
        step = np.clip(step, 2 / 3 * (space.lower - theta), 2 / 3 * (space.upper - theta))
        sigmas = np.abs(step) / linear_fit.search_errors
        limited_step = np.clip(step, -2 * bound_distance, 2 * bound_distance)
        return np.where(self._is_nonlinear, limited_step, step), sigmas

    def _reject_gross_mismatch(self, expansion: Expansion, score: np.ndarray) -> None:
        """Raise `InformationMismatchError` early, because simulations from a wide prior converge slowly."""
        solver = self._engine.solver
        if isinstance(solver, GeneralSolver):
            # The covariance need not exist before the last round.
            with suppress(NotConvergedError):
                InformationCheck(solver, expansion.scorer, expansion.linear_fit).reject_gross_mismatch(score)

    def _verify_linearity(self, expansion: Expansion, score: np.ndarray) -> bool:
        """Mark the coordinates that are nonlinear over the final step, and return whether there is none."""
        theta, space = expansion.theta, self._space
        step = expansion.linear_fit.compute_search_step(score)
        bound_distance = space.compute_bound_distance(theta)
        is_long = (np.abs(step) > bound_distance / 2) & ~space.is_linear
        for column in np.flatnonzero(is_long & ~self._is_nonlinear):
            # The probe steps towards the farther bound, so that it stays inside the support.
            bound_offset = max((space.upper - theta)[column], (space.lower - theta)[column], key=abs)
            length = min(max(abs(step[column]), bound_distance[column]), 0.9 * abs(bound_offset))
            probe_step = np.sign(bound_offset) * length
            self._is_nonlinear[column] = expansion.simulations.is_nonlinear(int(column), probe_step)
        self._rounds_at_bound += self._is_nonlinear & (space.compute_bound_distance(theta + step) < 0)
        self._reject_peak_at_bound(self._rounds_at_bound >= _MAX_ROUNDS_AT_BOUND)
        return not np.any(is_long & self._is_nonlinear)

    def _check_bounds(self, expansion: Expansion, score: np.ndarray) -> None:
        """Reject an estimate that its prior moved outside the support, and warn of one far outside it."""
        linear_fit = expansion.linear_fit
        errors = np.sqrt(np.diag(linear_fit.covariance))
        estimate = expansion.theta + linear_fit.compute_step(score)
        sigmas_outside = -self._space.compute_bound_distance(estimate) / errors
        # The gradient of a prior cannot be extrapolated outside its support.
        prior_shift = linear_fit.covariance @ linear_fit.prior_gradient
        self._reject_peak_at_bound((sigmas_outside > 0) & (np.abs(prior_shift) > errors / 2))
        for index in np.flatnonzero(sigmas_outside > _WARNING_SIGMAS):
            logging.getLogger("skymuse").warning(
                "%s lies far outside its range, so the model does not describe the data. "
                "Is the noise overstated?",
                self._space.names[index],
            )

    def _reject_peak_at_bound(self, is_at_bound: np.ndarray) -> None:
        """Raise `NotConvergedError` for the first coordinate where `is_at_bound`, if any."""
        if is_at_bound.any():
            raise NotConvergedError(
                f"the posterior of '{self._space.names[np.argmax(is_at_bound)]}' peaks at the edge of its "
                "range, where it is far from Gaussian: fit a variance under a flat prior, or its logarithm, "
                "or sample the model instead"
            )


def _backtrack_step(expansion: Expansion, step: np.ndarray) -> np.ndarray:
    """Halve a long `step` until simulations at its end do not overshoot the predicted change in the score."""
    linear_fit = expansion.linear_fit
    predicted_change = linear_fit.H @ step
    weights = linear_fit.score_precision @ predicted_change

    def has_overshoot(index: int, trial_step: np.ndarray) -> bool:
        try:
            (score,) = expansion.compute_simulated_scores([index], trial_step)
        except NotConvergedError:
            return True
        return weights @ (score - linear_fit.scores[index]) > 1.5 * weights @ predicted_change

    sigmas = np.sqrt(weights @ predicted_change)
    while sigmas > _MAX_UNCHECKED_SIGMAS and has_overshoot(0, step) and has_overshoot(1, step):
        step = step / 2
        sigmas /= 2
    return step
