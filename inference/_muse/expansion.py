"""The MUSE estimator about one point, which maps any data set to an estimate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.inference._muse.checkpoint import Checkpoint
from skymuse.inference._muse.engine import Engine
from skymuse.inference._muse.general_solver import GeneralSolver
from skymuse.inference._muse.information import InformationCheck
from skymuse.inference._muse.linear import LinearFit
from skymuse.inference._muse.record import ScoreRecord
from skymuse.inference._muse.result import Result
from skymuse.inference._muse.scorer import Scorer
from skymuse.inference._muse.simulations import SimulationSet
from skymuse.inference._muse.solver import Solution
from skymuse.inference._problem.problem import Values
from skymuse.model._core.arguments import convert_arguments


class Expansion:
    """The simulations, J and H at one point, with which `fit` estimates the parameters of many data sets.

    Obtain one from `MUSE.converge` or `MUSE.expand`.

    Parameters
    ----------
    engine : Engine
        The problem, its solver and the random keys.
    theta : numpy.ndarray, shape (coordinates,)
        The expansion point.
    checkpoint : Checkpoint
        The cache of simulated scores.

    Attributes
    ----------
    problem : Problem
        The model and its data.
    space : ParameterSpace
        The coordinates of `theta`.
    workers : Workers
        The thread pool and the progress bar.
    """

    def __init__(self, engine: Engine, theta: np.ndarray, checkpoint: Checkpoint) -> None:
        self.engine = engine
        self.theta = theta
        self.problem = engine.problem
        self.space = engine.problem.space
        self.workers = engine.workers
        self.scorer = Scorer(engine, theta, checkpoint)
        self.simulations = SimulationSet(self.scorer, checkpoint)
        self._checkpoint = checkpoint
        self._information_check: InformationCheck | None = None
        self._observed_correction: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def linear_fit(self) -> LinearFit:
        """The linear map from a score to an estimate, with J, H and the covariance."""
        return self.simulations.linear_fit

    def fit(self, **data: ArrayLike) -> Result:
        """Estimate the parameters by one linear step from the expansion point.

        This is accurate for data whose parameters lie within a few standard deviations of that point.

        Parameters
        ----------
        **data : array_like
            New values of observed sites, by name, with the shapes of the model's data, which are the default.

        Returns
        -------
        Result
            The estimate, its covariance and the MAP of the latents.

        Raises
        ------
        ModelError
            If `data` are invalid, or their information differs too much from that of the simulations.
        NotConvergedError
            If the solver does not reach the MAP, or the posterior has no peak.
        """
        self.problem.check_observed_values(data)
        linear_fit = self.linear_fit
        solution = self.scorer.solve_data(data)
        score = self.engine.extract_score(solution)
        step = linear_fit.compute_step(score)
        shift, error_factors = self.compute_correction(data)
        values, jacobian = self.space.linearise_values(self.theta + step * error_factors**2 + shift)
        error_jacobian = jacobian * error_factors
        step_jacobian = jacobian * error_factors**2
        variance_terms = jacobian**2 * np.diag(linear_fit.covariance)
        total_variances = np.maximum(variance_terms.sum(axis=1), np.finfo(float).tiny)
        result = Result(
            blocks=self.space.blocks,
            values=values,
            covariance=error_jacobian @ linear_fit.covariance @ error_jacobian.T,
            mc_covariance=step_jacobian @ linear_fit.compute_mc_covariance(step) @ step_jacobian.T,
            std_noise=variance_terms @ self.simulations.compute_error_noise() / total_variances,
            record=self._build_record(score),
            latents=self._convert_latents(solution),
        )
        nuisances = {name: result.estimate[name] for name in self.problem.nuisances}
        return replace(result.drop(*nuisances), latents={**result.latents, **nuisances})

    def compute_score(self, **data: ArrayLike) -> np.ndarray:
        """Compute the score at the MAP of the latents.

        Parameters
        ----------
        **data : array_like
            New values of observed sites, as for `fit`.

        Returns
        -------
        numpy.ndarray, shape (scores,)
            The score, up to a constant that is the same for the simulations.
        """
        return self.engine.extract_score(self.scorer.solve_data(data))

    def compute_latents(self, **data: ArrayLike) -> dict[str, np.ndarray]:
        """Compute the MAP of the latents at the expansion point.

        Parameters
        ----------
        **data : array_like
            New values of observed sites, as for `fit`.

        Returns
        -------
        dict of numpy.ndarray
            The value of each latent site.
        """
        return self._convert_latents(self.scorer.solve_data(data))

    def compute_correction(self, data: Mapping[str, ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
        """Compute the correction for data whose information differs from that of the simulations.

        There is none for the package's models, or with a simulator.

        Parameters
        ----------
        data : mapping of array_like
            New values of observed sites, by name. It is empty for the model's data.

        Returns
        -------
        shift : numpy.ndarray, shape (coordinates,)
            The shift of the estimate from marginalising over array-valued nuisances.
        error_factors : numpy.ndarray, shape (coordinates,)
            The factor on each error bar.

        Raises
        ------
        ModelError
            If the difference in information is too large to correct.
        """
        solver = self.engine.solver
        if not (self.problem.needs_simulation_checks and isinstance(solver, GeneralSolver)):
            return np.zeros(self.theta.size), np.ones(self.theta.size)
        check = self._information_check
        if check is None or check.linear_fit is not self.linear_fit:
            check = self._information_check = InformationCheck(solver, self.scorer, self.linear_fit)
            self._observed_correction = None
        if not data and self._observed_correction is not None:
            return self._observed_correction
        values = self.problem.replace_data(data)
        error_factors = check.compute_error_factors(values, self.compute_score(**data))
        correction = check.compute_marginal_shift(values), error_factors
        if not data:
            self._observed_correction = correction
        return correction

    def get_simulation_key(self, index: int | Array) -> Array:
        """Get the random key of one simulation.

        Parameters
        ----------
        index : int
            The index of the simulation.

        Returns
        -------
        jax.Array
            A key that is the same at every expansion point.
        """
        return self.engine.get_simulation_key(index)

    @convert_arguments
    def simulate_data(self, index: int) -> Values:
        """Draw one of the simulations at the expansion point.

        Parameters
        ----------
        index : int
            The index of the simulation.

        Returns
        -------
        dict of jax.Array
            The value of each observed site.
        """
        return self.engine.simulate_data(index, self.theta)

    def compute_simulated_scores(self, indices: Sequence[int], offsets: ArrayLike = 0.0) -> np.ndarray:
        """Compute the scores of simulations, or read them from the cache.

        Parameters
        ----------
        indices : sequence of int
            The indices of the simulations.
        offsets : array_like, shape (coordinates,) or (len(indices), coordinates)
            The parameters of the simulations, relative to the expansion point.

        Returns
        -------
        numpy.ndarray, shape (len(indices), scores)
            The scores at the expansion point.
        """
        return self.scorer.compute_scores(indices, offsets)

    def extend_simulations(self, num_sims: int, num_pairs: int | np.ndarray) -> None:
        """Add simulations until there are at least the given numbers.

        Parameters
        ----------
        num_sims : int
            The number of simulations for the mean score and J.
        num_pairs : int or numpy.ndarray, shape (coordinates,)
            The number of pairs of simulations for each column of H.
        """
        self.simulations.add_simulations(num_sims, num_pairs)

    def resample_fit(self, random: np.random.Generator) -> LinearFit:
        """Recompute `linear_fit` from a bootstrap sample of the simulations.

        Parameters
        ----------
        random : numpy.random.Generator
            The source of the sample's indices.

        Returns
        -------
        LinearFit
            The fit with the resampled mean score, J and H.
        """
        return self.simulations.resample_fit(random)

    def stop_saving(self) -> None:
        """Detach the checkpoint file, so that later simulations are cached only in memory."""
        self._checkpoint.store = None

    def _convert_latents(self, solution: Solution) -> dict[str, np.ndarray]:
        """Return the values of the latent sites in `solution`, on the host."""
        return jax.device_get(
            self.engine.solver.convert_latents_to_sites(self.scorer.settings, solution.latents)
        )

    def _build_record(self, data_score: np.ndarray) -> ScoreRecord:
        """Return the record of a fit of the data with `data_score`."""
        return ScoreRecord(
            names=tuple(self.space.names),
            score_names=tuple(np.compress(self.problem.has_score, self.space.names).tolist()),
            expansion_point=self.theta,
            data_score=data_score,
            simulated_scores=self.linear_fit.scores,
            J=self.linear_fit.J,
            H=self.linear_fit.H,
            shrinkage=self.linear_fit.shrinkage,
            solver=self.engine.solver.name,
            solver_settings=self.engine.solver.export_settings(self.scorer.settings),
        )
