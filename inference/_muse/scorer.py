"""The fixed function that scores data and simulations at one expansion point."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
from jax.typing import ArrayLike

from skymuse.inference._muse.checkpoint import Checkpoint
from skymuse.inference._muse.engine import Engine, Receiver
from skymuse.inference._muse.solver import Solution
from skymuse.inference._runtime.processes import broadcast_from_root

# Whether the job is a derivative, the index of its simulation, and then its point or its direction.
Job = tuple[float, ...]
# The limit on the norm of the change in a stored score, in standard deviations. Rounding changes each
# element by about 0.01.
_MAX_SCORE_CHANGE = 0.15


class Scorer:
    """A solver that is tuned at `theta`, with its simulated scores cached in a checkpoint."""

    def __init__(self, engine: Engine, theta: np.ndarray, checkpoint: Checkpoint) -> None:
        self.engine = engine
        self.theta = theta
        self._checkpoint = checkpoint
        self._cache = checkpoint.rows
        self.settings = broadcast_from_root(
            engine.solver.tune(engine.tuning_key, theta, engine.workers.max_concurrency)
        )
        if self._cache:
            self._verify_cached_scores()

    def solve_data(self, replacements: Mapping[str, ArrayLike]) -> Solution:
        """Return the solution for the model's data, with `replacements` for some observed sites."""
        if not replacements:
            return self._observed_solution
        return self.engine.solve_data(self.settings, self.engine.problem.replace_data(replacements))

    def compute_scores(self, indices: Sequence[int], offsets: ArrayLike = 0.0) -> np.ndarray:
        """Return the scores of the simulations `indices`, drawn at `offsets` from the expansion point."""
        return self._evaluate_jobs(indices, self.theta + offsets, is_derivative=False)

    def compute_derivatives(self, indices: Sequence[int], directions: np.ndarray) -> np.ndarray:
        """Return the derivative of each simulation's score along its row of `directions`."""
        return self._evaluate_jobs(indices, directions, is_derivative=True)

    @cached_property
    def _observed_solution(self) -> Solution:
        """The solution for the model's data."""
        return self.engine.solve_data(self.settings, self.engine.problem.data)

    def _evaluate_jobs(self, indices: Sequence[int], vectors: ArrayLike, is_derivative: bool) -> np.ndarray:
        """Return a row for each index and vector, computing only those that are not cached."""
        rows = np.broadcast_to(vectors, (len(indices), self.theta.size)).tolist()
        jobs = [(is_derivative, index, *row) for index, row in zip(indices, rows, strict=True)]
        missing_jobs = [job for job in jobs if job not in self._cache]
        self.engine.workers.advance_progress(len(jobs) - len(missing_jobs))
        pending_jobs = iter(missing_jobs)

        def store_results(results: np.ndarray) -> None:
            self._cache.update(zip(islice(pending_jobs, len(results)), results, strict=True))
            self._checkpoint.save_if_due()

        if missing_jobs:
            self._run_jobs(missing_jobs, store_results)
            self._checkpoint.save()
        return np.array([self._cache[job] for job in jobs])

    def _run_jobs(self, jobs: Sequence[Job], receive: Receiver) -> None:
        """Compute `jobs`, which must be either all scores or all derivatives."""
        table = np.array(jobs)
        is_derivative, indices, vectors = table[0, 0], table[:, 1].astype(int), table[:, 2:]
        engine = self.engine
        if is_derivative:
            engine.compute_score_derivatives(self.settings, self.theta, indices, vectors, receive)
        else:
            engine.compute_scores(self.settings, engine.simulation_root_key, indices, vectors, receive)

    def _verify_cached_scores(self) -> None:
        """Recompute a few cached jobs, to detect a change of the model, which cannot be hashed."""
        jobs = list(self._cache)
        results = np.array(list(self._cache.values()))
        table = np.array(jobs)
        is_displaced = table[:, 2:] != np.outer(1 - table[:, 0], self.theta)
        stds = results[~is_displaced.any(axis=1)].std(axis=0)
        # A parameter that only the simulator has may have no effect until it is displaced.
        is_simulator_only = ~self.engine.problem.is_in_density
        probe_indices = sorted({0, *np.argmax(is_displaced[:, is_simulator_only], axis=0)})
        recomputed: list[np.ndarray] = []
        for index in probe_indices:
            self._run_jobs([jobs[index]], recomputed.extend)
        changes = (recomputed - results[probe_indices]) / np.where(stds > 0, stds, np.inf)
        if np.linalg.norm(changes, axis=1).max() > _MAX_SCORE_CHANGE:
            raise self._checkpoint.create_error(
                "was made with another model or solver, since its scores differ"
            )
