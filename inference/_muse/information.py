"""Comparison of the data's information about the parameters with that of the simulations.

J and H are averages over simulations, whose latents are drawn from the prior. They describe the data only if
the data's score has the same derivative in the parameters as the simulations' scores.
"""

import numpy as np

from skymuse.inference._muse.errors import InformationMismatchError
from skymuse.inference._muse.general_solver import GeneralSolver
from skymuse.inference._muse.linear import LinearFit
from skymuse.inference._muse.scorer import Scorer
from skymuse.inference._problem.problem import Values
from skymuse.inference._runtime.processes import broadcast_from_root

# Information ratios, of data to simulations or the inverse. An error bar scales with the square root.
_NEGLIGIBLE_RATIO, _MAX_CORRECTABLE_RATIO, _GROSS_RATIO = 1.3, 3.0, 6.0
# The check ends early if the data agree this closely with each of the first simulations, or with the mean of
# the pilot simulations.
_EARLY_TOLERANCE = 0.15
_FIRST_SIM_COUNT, _PILOT_SIM_COUNT, _MAX_SIM_COUNT = 4, 24, 200
# Data further than this from the simulations' mean information, in standard deviations, are atypical.
_MAX_DEVIATION = 4.0
# With discrete data, a prior unlike the fixed effects also biases the estimate: by 0.4 sigma in a logistic
# model whose information differed by 10 standard deviations. Both limits must be exceeded.
_BIAS_DEVIATION, _BIAS_EXCESS = 6.0, 0.03
# Above this scatter of the information, relative to its mean, a few simulations dominate J.
_MAX_RELATIVE_SCATTER = 2.0


class InformationCheck:
    """Finite differences of scores about an expansion point, with the data or a simulation held fixed."""

    def __init__(self, solver: GeneralSolver, scorer: Scorer, linear_fit: LinearFit) -> None:
        self.linear_fit = linear_fit
        self._solver = solver
        self._scorer = scorer
        self._problem = solver.problem
        self._theta = scorer.theta
        self._reported_indices = np.flatnonzero(~self._problem.space.get_site_mask(self._problem.nuisances))
        covariance = linear_fit.covariance
        # Row j moves parameter j by one sigma, and the others to their conditional means.
        directions = (covariance / np.sqrt(np.diag(covariance))[:, None])[self._reported_indices]
        self._directions = directions
        self._step_lengths = np.array([self._choose_step_length(direction) for direction in directions])
        self._prior_information = np.sum(directions @ linear_fit.prior_precision * directions, axis=1)
        self._simulated_information = np.zeros((0, self._reported_indices.size))

    def compute_error_factors(self, data: Values, score: np.ndarray) -> np.ndarray:
        """Return the factor for each coordinate that converts the simulations' error bar to that of `data`.

        Raises
        ------
        InformationMismatchError
            If the simulations differ from the data by more than such a factor corrects.
        """
        factors = np.ones(self._theta.size)
        observed = broadcast_from_root(self._compute_information(data, score))
        has_discrete_data = any(self._problem.sites[name].is_discrete for name in data)
        may_be_biased = has_discrete_data and bool(self._problem.fixed_effects)
        if not may_be_biased and self._is_near_first_simulations(observed):
            return factors

        def detect_bias(excess: np.ndarray, scatter: np.ndarray) -> np.ndarray:
            return may_be_biased & (np.abs(excess) > np.maximum(_BIAS_DEVIATION * scatter, _BIAS_EXCESS))

        excess, scatter = self._compare_information(observed, score, _PILOT_SIM_COUNT)
        is_consistent = (np.abs(excess) < _EARLY_TOLERANCE) & (scatter < 2 * _EARLY_TOLERANCE)
        if np.all(is_consistent & ~detect_bias(excess, scatter)):
            return factors
        excess, scatter = self._compare_information(observed, score, _MAX_SIM_COUNT)
        ratios = np.maximum(1 + excess, 1e-4)
        mismatch = np.maximum(ratios, 1 / ratios)
        is_typical = (np.abs(excess) < _MAX_DEVIATION * scatter) & (scatter < _MAX_RELATIVE_SCATTER)
        # Without latents the score is exact, so atypical data do not bias the estimate.
        is_correctable = is_typical | (not self._problem.roles.latents)
        limits = np.where(is_correctable, _MAX_CORRECTABLE_RATIO, _NEGLIGIBLE_RATIO)
        self._reject_mismatch(~(mismatch < limits) | detect_bias(excess, scatter), ratios)
        factors[self._reported_indices] = np.where(mismatch < _NEGLIGIBLE_RATIO, 1, ratios**-0.5)
        return factors

    def reject_gross_mismatch(self, score: np.ndarray) -> None:
        """Raise `InformationMismatchError` if a few simulations have far more information than the data."""
        observed = broadcast_from_root(self._compute_information(self._problem.data, score))
        if self._is_near_first_simulations(observed):
            return
        simulated = self._get_simulated_information(_PILOT_SIM_COUNT)
        ratios = (observed + self._prior_information) / (simulated.mean(axis=0) + self._prior_information)
        is_gross = np.all(simulated > 0, axis=0) & (observed > 0) & (ratios < 1 / _GROSS_RATIO)
        self._reject_mismatch(is_gross, ratios)

    def compute_marginal_shift(self, data: Values) -> np.ndarray:
        """Return the step from the joint mode to the mode marginalised over the array-valued nuisances.

        This is Laplace's approximation. Without it, 50 intercepts with 20 rows each bias a noise level
        by one sigma.
        """
        space = self._problem.space
        size = self._theta.size
        shift = np.zeros(size)
        array_names = [name for name in self._problem.nuisances if self._problem.sites[name].value.size > 1]
        columns = np.flatnonzero(space.get_site_mask(array_names))
        if not columns.size:
            return shift
        widths = np.diag(self.linear_fit.search_precision)[columns] ** -0.5

        def compute_log_determinant(offset: np.ndarray) -> float:
            lengths = np.minimum(widths, space.compute_bound_distance(self._theta + offset)[columns]) / 4
            steps = np.vstack([np.zeros(size), lengths[:, None] * np.eye(size)[columns]])
            scores = self._compute_scores(data, offset + steps)[:, columns]
            hessian = (scores[0] - scores[1:]) / lengths[:, None]
            hessian = (hessian + hessian.T) / 2 + self.linear_fit.prior_precision[np.ix_(columns, columns)]
            eigenvalues = np.linalg.eigvalsh(hessian * np.outer(widths, widths))
            return float(np.log(eigenvalues).sum()) if eigenvalues[0] > 0 else np.nan

        central_value = compute_log_determinant(np.zeros(size))
        for index, direction, length in zip(
            self._reported_indices, self._directions, self._step_lengths, strict=True
        ):
            derivative = (compute_log_determinant(length * direction) - central_value) / length
            # Scales of latents have no definite profile Hessian, and keep their joint mode.
            shift[index] = np.nan_to_num(-derivative / 2) * direction[index]
        return broadcast_from_root(shift)

    def _is_near_first_simulations(self, observed: np.ndarray) -> bool:
        """Return whether the `observed` information agrees with each of the first simulations."""
        simulated = self._get_simulated_information(_FIRST_SIM_COUNT)
        tolerance = _EARLY_TOLERANCE * np.minimum(np.abs(observed), 1)
        return bool(np.all(np.abs(simulated - observed) <= tolerance))

    def _compare_information(
        self, observed: np.ndarray, score: np.ndarray, sim_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the data's excess information and the simulations' scatter, over the posterior precision."""
        simulated = self._get_simulated_information(sim_count)
        mean = simulated.mean(axis=0)
        excess = self._remove_score_trend(observed - mean, simulated - mean, score)
        # The posterior precision along each direction is 1. Where the measured information is positive
        # it is the better reference, because its Monte Carlo noise is correlated with that of `excess`.
        reference = np.where(
            np.all(simulated > 0, axis=0), np.clip(mean + self._prior_information, 0.5, 2), 1
        )
        return excess / reference, simulated.std(axis=0, ddof=1) / reference

    def _choose_step_length(self, direction: np.ndarray) -> float:
        """Return a signed length towards the farther bound: half the distance, but at most one sigma."""
        space, theta = self._problem.space, self._theta
        with np.errstate(divide="ignore"):
            limits = np.sort([(space.lower - theta) / direction, (space.upper - theta) / direction], axis=0)
        backward = max(limits[0].max() / 2, -1.0)
        forward = min(limits[1].min() / 2, 1.0)
        return float(forward if forward >= -backward else backward)

    def _compute_scores(self, data: Values, offsets: np.ndarray) -> np.ndarray:
        """Return the score of `data` at each row of `offsets` from the expansion point."""
        scores = self._scorer.engine.workers.iterate_results(
            lambda point: self._solver.compute_score_at(self._scorer.settings, point, data),
            list(self._theta + offsets),
            advances_progress=False,
        )
        return np.array(list(scores), float)

    def _compute_information(self, data: Values, score: np.ndarray) -> np.ndarray:
        """Return minus the weighted score's derivative along each direction, over the posterior precision."""
        displaced_scores = self._compute_scores(data, self._step_lengths[:, None] * self._directions)
        weighted_changes = (score - displaced_scores) @ self.linear_fit.weights.T
        return np.sum(weighted_changes * self._directions, axis=1) / self._step_lengths

    def _get_simulated_information(self, sim_count: int) -> np.ndarray:
        """Return the information of the first `sim_count` simulations, computing any that is not cached."""
        scores = self.linear_fit.scores[:sim_count]
        rows = [
            self._compute_information(self._scorer.engine.simulate_data(index, self._theta), scores[index])
            for index in range(len(self._simulated_information), len(scores))
        ]
        if rows:
            new_rows = broadcast_from_root(np.array(rows))
            self._simulated_information = np.vstack([self._simulated_information, new_rows])
        return self._simulated_information[:sim_count]

    def _remove_score_trend(
        self, excess: np.ndarray, deviations: np.ndarray, score: np.ndarray
    ) -> np.ndarray:
        """Subtract the excess that is explained by the distance from the expansion point to the estimate."""
        scores = self.linear_fit.scores[: len(deviations)]
        mean, std = scores.mean(axis=0), scores.std(axis=0)
        coefficients = np.linalg.lstsq((scores - mean) / std, np.nan_to_num(deviations), rcond=1e-3)[0]
        adjusted = excess - (score - mean) / std @ coefficients
        return np.where(np.abs(adjusted) < np.abs(excess), adjusted, excess)

    def _reject_mismatch(self, is_mismatched: np.ndarray, ratios: np.ndarray) -> None:
        """Raise `InformationMismatchError` for the first reported parameter where `is_mismatched`, if any."""
        if not is_mismatched.any():
            return
        index = np.argmax(is_mismatched)
        name = self._problem.space.names[self._reported_indices[index]]
        roles = self._problem.roles
        amount = f"{ratios[index]:.3g} times" if ratios[index] > 0.01 else "under 1% of"
        cause = (
            f"the prior of the latents {roles.latents} gives simulations unlike the data: fit its "
            "location and scale as parameters, narrow it"
            if roles.latents
            else f"the draws of {roles.data} are unlike the data: change the likelihood"
        )
        raise InformationMismatchError(
            f"the data hold {amount} the simulations' information about '{name}', "
            f"so its estimate or error would be wrong; {cause}, or sample the model with HMC"
        )
