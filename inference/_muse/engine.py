"""The state that is constant throughout a fit: the problem, the solver, the keys and the compiled code."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.inference._muse.errors import NotConvergedError
from skymuse.inference._muse.solver import Solution, Solver
from skymuse.inference._problem.problem import Problem, Values
from skymuse.inference._problem.sites import ModelError
from skymuse.inference._runtime.batches import BatchRunner, choose_batch_size
from skymuse.inference._runtime.workers import Workers
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._core.random_streams import RandomStream
from skymuse.model._defaults import HMethod

# A callback that receives results in order, a block of rows at a time.
Receiver = Callable[[np.ndarray], None]

_append_compiled = jax.jit(jnp.append)


class Engine:
    """Parallel simulation and scoring of data sets.

    Attributes
    ----------
    tuning_key
        The random key with which the solver is tuned.
    simulation_root_key
        The key into which each simulation's index is folded.
    """

    def __init__(
        self,
        key: Array,
        problem: Problem,
        solver: Solver,
        h_method: HMethod,
        num_sims: int,
        progress_bar: bool,
        batch_size: int | None,
    ) -> None:
        for name in problem.roles.data:
            if h_method == "autodiff" and problem.sites[name].is_discrete:
                raise ModelError(
                    f"site '{name}' is discrete, so its draws have no derivative: use finite differences"
                )
        problem.stored_noise.check_count(num_sims)
        self.problem = problem
        self.solver = solver
        self.h_method = h_method
        memory = solver.memory_estimate
        if h_method == "autodiff":
            # Forward-mode differentiation stores a tangent with every array.
            memory = memory._replace(bytes_per_job=2 * memory.bytes_per_job)
        max_concurrency = memory.compute_max_concurrency(batch_size or 1)
        self.workers = Workers(progress_bar, max_concurrency=max_concurrency)
        # Users may simulate their data with `key`, so the simulations use a separate stream.
        self.tuning_key, self.simulation_root_key = jax.random.split(
            jax.random.fold_in(key, RandomStream.MUSE)
        )
        self._compiled_prior_derivatives = jax.jit(self._compute_prior_derivatives)
        self._compiled_summaries = jit_deterministic(self._insert_summaries)
        batch_size = batch_size or choose_batch_size(memory.bytes_per_job, max_concurrency, num_sims)
        self._score_runner = BatchRunner(self._compute_score_row, self.workers, batch_size)
        self._data_runner = BatchRunner(self._compute_data_row, self.workers, batch_size)
        self._derivative_runner = BatchRunner(
            jit_deterministic(self._compute_derivative_row), self.workers, batch_size
        )

    def get_simulation_key(self, index: int | Array) -> Array:
        """Return the key of simulation `index`, which is the same at every `theta`."""
        return jax.random.fold_in(self.simulation_root_key, index)

    def simulate_data(self, index: int, theta: np.ndarray | Array) -> Values:
        """Return the observed sites of simulation `index` at `theta`."""
        noise = self.problem.stored_noise[index]
        return self.problem.simulate_data(self.get_simulation_key(index), jnp.asarray(theta, float), noise)

    def solve_data(self, settings: Any, data: Values) -> Solution:
        """Return the solver's solution, with the problem's summaries inserted in its score."""
        solution = self.solver.solve(settings, data)
        if not self.problem.summaries:
            return solution
        return solution._replace(score=self._compiled_summaries(settings, solution))

    def extract_score(self, solution: Solution) -> np.ndarray:
        """Return the score of `solution`, or raise `NotConvergedError` if it is invalid."""
        return self._unpack_rows(np.asarray(_pack_row(solution)))

    def compute_scores(
        self,
        settings: Any,
        root_key: Array,
        indices: np.ndarray,
        points: np.ndarray,
        receive: Receiver,
        noise_offset: int = 0,
    ) -> None:
        """Pass to `receive` the score of a simulation at each of `points`.

        A simulation's key is its index folded into `root_key`. Its stored noise realisation, if any, is
        that at `noise_offset` plus its index.
        """
        self._run_simulations(
            self._score_runner, (settings, root_key), indices, points, receive, noise_offset
        )

    def compute_data_scores(
        self,
        settings: Any,
        indices: Sequence[int],
        get_variants: Callable[[int], list[Mapping[str, ArrayLike]]],
    ) -> np.ndarray:
        """Return scores of shape (indices, variants, scores). A variant replaces some observed sites."""

        def stack_data(rows: np.ndarray) -> list[Values]:
            data = [list(map(self.problem.replace_data, get_variants(indices[row]))) for row in rows]
            return jax.tree.map(lambda *arrays: np.stack(arrays), *data)

        blocks: list[np.ndarray] = []
        self._data_runner.evaluate_rows(settings, len(indices), stack_data, blocks.append)
        row_size = len(self.problem.space.names) + 1
        return self._unpack_rows(np.concatenate(blocks).reshape(len(indices), -1, row_size))

    def compute_score_derivatives(
        self, settings: Any, theta: np.ndarray, indices: np.ndarray, directions: np.ndarray, receive: Receiver
    ) -> None:
        """Pass to `receive` each score's derivative along a direction in the simulation's parameters."""
        shared_arguments = (settings, self.simulation_root_key, jnp.asarray(theta, float))
        self._run_simulations(self._derivative_runner, shared_arguments, indices, directions, receive)

    def differentiate_prior(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient of the log prior at `theta`, and minus its Hessian."""
        gradient, hessian = self._compiled_prior_derivatives(jnp.asarray(theta, float))
        return np.asarray(gradient, float), -np.asarray(hessian, float)

    def _compute_prior_derivatives(self, theta: Array) -> tuple[Array, Array]:
        """Return the gradient and the Hessian of the log prior."""
        compute_log_prior = self.problem.compute_log_prior
        return jax.grad(compute_log_prior)(theta), jax.hessian(compute_log_prior)(theta)

    def _run_simulations(
        self,
        runner: BatchRunner,
        shared_arguments: Any,
        indices: np.ndarray,
        vectors: np.ndarray,
        receive: Receiver,
        noise_offset: int = 0,
    ) -> None:
        """Evaluate `runner` on each index, vector and noise realisation, and pass on the checked results."""
        noise = self.problem.stored_noise
        noise.check_count(noise_offset + int(indices.max()) + 1)
        runner.evaluate_rows(
            shared_arguments,
            len(indices),
            lambda batch: (indices[batch], vectors[batch], noise[noise_offset + indices[batch]]),
            lambda rows: receive(self._unpack_rows(rows)),
        )

    def _compute_score_row(
        self, shared_arguments: tuple[Any, Array], index: Array, point: Array, noise: Array | None
    ) -> Array:
        """Return the packed score of one simulation at `point`."""
        settings, root_key = shared_arguments
        key = jax.random.fold_in(root_key, index)
        data = self.problem.simulate_data(key, jnp.asarray(point, float), noise)
        return _pack_row(self.solve_data(settings, data))

    def _compute_data_row(self, settings: Any, *variants: Values) -> Array:
        """Return the packed scores of `variants`, concatenated."""
        return jnp.concatenate([_pack_row(self.solve_data(settings, data)) for data in variants])

    def _compute_derivative_row(
        self, shared_arguments: tuple[Any, Array, Array], index: Array, direction: Array, noise: Array | None
    ) -> Array:
        """Return the derivative of one simulation's score along `direction`, packed like a score."""
        settings, root_key, theta = shared_arguments
        row, derivative = jax.jvp(
            lambda point: self._compute_score_row((settings, root_key), index, point, noise),
            (theta,),
            (direction,),
        )
        return derivative.at[-1].set(row[-1])

    def _insert_summaries(self, settings: Any, solution: Solution) -> Array:
        """Return the score, with each summary of the MAP at the coordinates of its parameter."""
        score = solution.score
        latents = self.solver.convert_latents_to_sites(settings, solution.latents)
        for name, compute_summary in self.problem.summaries.items():
            indices = np.flatnonzero(self.problem.space.get_site_mask([name]))
            values = jnp.ravel(compute_summary(latents))
            if values.size != indices.size:
                raise ModelError(f"'{name}' has {indices.size} elements, but its summary has {values.size}")
            score = score.at[indices].set(values)
        return score

    def _unpack_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the scores in packed `rows`, or raise `NotConvergedError` if any is invalid."""
        scores = rows[..., :-1].astype(float)[..., self.problem.has_score]
        if not np.all(np.isfinite(scores)):
            raise NotConvergedError(
                "a score is not finite: check that the model describes the data, and its starting values"
            )
        if not np.all(rows[..., -1]):
            raise NotConvergedError(
                f"the {self.solver.name} solver did not reach the MAP: check that the model describes "
                "the data, or use float64"
            )
        return scores


def _pack_row(solution: Solution) -> Array:
    """Return the score, followed by the convergence flag."""
    return _append_compiled(solution.score, solution.converged)
