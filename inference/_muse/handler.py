"""The Marginal Unbiased Score Expansion (Millea and Seljak 2022), for any NumPyro model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn, get_args

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.inference._muse.checkpoint import Checkpoint, open_checkpoint
from skymuse.inference._muse.engine import Engine
from skymuse.inference._muse.errors import FixedEffectsError, InformationMismatchError, NotConvergedError
from skymuse.inference._muse.expansion import Expansion
from skymuse.inference._muse.requirements import (
    check_observation_structure,
    check_simulations,
    diagnose_failure,
)
from skymuse.inference._muse.result import Result
from skymuse.inference._muse.search import Search
from skymuse.inference._muse.solver import Solver
from skymuse.inference._muse.solver_selection import select_solver
from skymuse.inference._problem.problem import Problem, Summaries
from skymuse.model._core.arguments import convert_arguments
from skymuse.model._defaults import H_METHOD, SIMULATION_COUNT, HMethod

_MIN_SIM_COUNT, _MAX_SIM_COUNT = 10, 100_000
# The round limit of a first search whose fixed effects can be fitted as parameters in a second one.
_MAX_ROUNDS_BEFORE_REFIT = 10


def check_num_sims(num_sims: int) -> None:
    """Raise `ValueError` if `num_sims` is out of range."""
    if not _MIN_SIM_COUNT <= num_sims <= _MAX_SIM_COUNT:
        raise ValueError(
            f"the number of simulations must be from {_MIN_SIM_COUNT} to {_MAX_SIM_COUNT}, not {num_sims}"
        )


class MUSE:
    """An estimator of a model's parameters, marginalised over its continuous latents.

    Parameters
    ----------
    model : callable
        A NumPyro model, such as a `LensingModel`.
    params : sequence of str, optional
        The sites to estimate. The others are marginalised. A `LensingModel` declares its parameters.
    num_sims : int
        The number of simulations, from 10 to 100,000. The Monte Carlo error of an estimate is about its
        error bar over sqrt(`num_sims`).
    simulator : callable, optional
        A model with the same arguments and parameter sites, which draws the observed sites instead of
        `model`. Parameters that only it has need proper priors.
    summaries : mapping of callable, optional
        For a parameter that only `simulator` has, a function of the MAP latents that replaces its score.
        It returns a number for each element of the parameter.
    init : mapping of array_like, optional
        Starting values, by site. The default is each prior's median.
    h_method : {"finite-difference", "autodiff"}
        How H is computed. "autodiff" requires continuous data.
    solver : callable
        A function that builds the MAP solver from the problem, such as `GeneralSolver`. The default selects
        the fastest solver that applies.
    max_rounds : int
        The maximum number of expansion points.
    progress_bar : bool
        Whether to show a progress bar on standard error.
    checkpoint : str or path-like, optional
        A file in which completed solves are saved. The same fit resumes from it, or adds simulations to it.
    batch_size : int, optional
        The number of simulations that each device solves in one call. The default depends on free memory.

    Raises
    ------
    TypeError
        If `model` is not callable.
    ValueError
        If `num_sims`, `h_method`, `max_rounds` or `batch_size` is invalid.

    Examples
    --------
    >>> import jax
    >>> import numpyro
    >>> import numpyro.distributions as dist
    >>> def sample_hierarchy(y):
    ...     mean = numpyro.sample("mean", dist.Normal(0, 10))
    ...     with numpyro.plate("points", len(y)):
    ...         z = numpyro.sample("z", dist.Normal(mean, 1))
    ...         numpyro.sample("y", dist.Normal(z, 1), obs=y)
    >>> y = np.random.default_rng(0).normal(3, 2**0.5, 200)
    >>> result = MUSE(sample_hierarchy, ["mean"], progress_bar=False).run(jax.random.key(0), y)
    >>> print(f"{result.estimate['mean']:.1f} +- {result.std['mean']:.1f}")
    3.0 +- 0.1
    """

    @convert_arguments
    def __init__(
        self,
        model: Callable[..., Any],
        params: Sequence[str] | None = None,
        num_sims: int = SIMULATION_COUNT,
        *,
        simulator: Callable[..., Any] | None = None,
        summaries: Summaries | None = None,
        init: Mapping[str, ArrayLike] | None = None,
        h_method: HMethod = H_METHOD,
        solver: Callable[[Problem], Solver] = select_solver,
        max_rounds: int = 30,
        progress_bar: bool = True,
        checkpoint: str | PathLike[str] | None = None,
        batch_size: int | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"model must be a NumPyro model function, not a {type(model).__name__}")
        check_num_sims(num_sims)
        if max_rounds < 1:
            raise ValueError(f"max_rounds must be at least 1, not {max_rounds}")
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self.model = model
        self.params = [params] if isinstance(params, str) else params
        self.num_sims = num_sims
        self.simulator = simulator
        self.summaries = summaries
        self.init = dict(init or {})
        if h_method not in get_args(HMethod):
            raise ValueError(f"h_method must be one of {get_args(HMethod)}, not {h_method!r}")
        self.h_method = h_method
        self.solver = solver
        self.max_rounds = max_rounds
        self.progress_bar = progress_bar
        self.checkpoint = checkpoint
        self.batch_size = batch_size

    @property
    def sample_field(self) -> NoReturn:
        """The first attribute that `numpyro.infer.MCMC` reads from a kernel. It raises `TypeError`."""
        raise TypeError("MUSE is not an MCMC kernel: call MUSE(model, params).run(key, *args, **kwargs)")

    def run(self, key: Array, /, *args: Any, **kwargs: Any) -> Result:
        """Fit the parameters of ``model(*args, **kwargs)``.

        Parameters
        ----------
        key : jax.Array
            The random key of the simulations.
        *args, **kwargs
            The model's arguments, which include its data.

        Returns
        -------
        Result
            The estimates, their covariance, and the MAP of the latents.

        Raises
        ------
        ModelError
            If MUSE cannot fit the model or its data.
        NotConvergedError
            If the search or a MAP solve does not converge, or the posterior has no peak.
        CheckpointError
            If `checkpoint` belongs to another fit.
        MemoryError
            If one solve does not fit in memory.
        """
        return self.converge(key, *args, **kwargs).fit()

    def converge(self, key: Array, /, *args: Any, **kwargs: Any) -> Expansion:
        """Search for an expansion point near the estimate.

        Parameters
        ----------
        key : jax.Array
            The random key of the simulations.
        *args, **kwargs
            The model's arguments, which include its data.

        Returns
        -------
        Expansion
            The expansion whose `fit` method returns the result of `run`.

        Raises
        ------
        ModelError, NotConvergedError, CheckpointError, MemoryError
            As for `run`.
        """
        engine = self.build_engine(key, *args, **kwargs)
        fixed_effects = engine.problem.fixed_effects
        can_refit = engine.problem.dependencies.can_fit_as_nuisances(fixed_effects)
        max_rounds = min(self.max_rounds, _MAX_ROUNDS_BEFORE_REFIT) if can_refit else self.max_rounds
        try:
            return self._find_expansion(engine, self.checkpoint, max_rounds)
        except InformationMismatchError:
            if not can_refit:
                raise
        except NotConvergedError as error:
            if not fixed_effects:
                raise
            if not can_refit:
                raise FixedEffectsError(
                    f"{error}. If the fixed prior of the latents {fixed_effects} is wide, simulations are "
                    "unlike the data: fit its location and scale as parameters"
                ) from error
        # As parameters, the fixed effects are simulated at their estimates instead of at prior draws.
        engine.workers.log_message(f"Fitting again, with {fixed_effects} as parameters")
        engine = self._build_engine_with_nuisances(key, args, kwargs, fixed_effects)
        path = None
        if self.checkpoint is not None:
            path = Path(self.checkpoint).with_stem(f"{Path(self.checkpoint).stem}-fixed-effects")
        return self._find_expansion(engine, path, self.max_rounds)

    def expand(self, key: Array, /, *args: Any, **kwargs: Any) -> Expansion:
        """Expand about the starting values, without a search, to fit many data sets near a known truth.

        Parameters
        ----------
        key : jax.Array
            The random key of the simulations.
        *args, **kwargs
            The model's arguments, which include an example of its data.

        Returns
        -------
        Expansion
            The simulations, J and H at `init`.

        Raises
        ------
        ModelError, NotConvergedError, CheckpointError, MemoryError
            As for `run`.
        """
        engine = self.build_engine(key, *args, **kwargs)
        return self.expand_at(engine, engine.problem.space.to_vector(self.init))

    def expand_at(self, engine: Engine, theta: np.ndarray) -> Expansion:
        """Expand about a given point, reusing an engine's compiled code.

        Parameters
        ----------
        engine : Engine
            The result of `build_engine`.
        theta : numpy.ndarray, shape (coordinates,)
            The expansion point.

        Returns
        -------
        Expansion
            The simulations, J and H at `theta`.
        """
        with self._open_checkpoint(engine, "expand", self.checkpoint) as checkpoint:
            check_simulations(engine.problem, engine.tuning_key, theta)
            with engine.workers.show_progress():
                engine.workers.set_progress_total("MUSE: simulations", self.num_sims)
                expansion = Expansion(engine, theta, checkpoint)
                expansion.extend_simulations(self.num_sims, 0)
                expansion.simulations.refine_h()
        return expansion

    def build_engine(self, key: Array, /, *args: Any, **kwargs: Any) -> Engine:
        """Check the model and its data, and build the solver, for use with `expand_at`.

        Parameters
        ----------
        key : jax.Array
            The random key of the simulations.
        *args, **kwargs
            The model's arguments, which include its data.

        Returns
        -------
        Engine
            The state that is the same at every expansion point.
        """
        return self._build_engine_with_nuisances(key, args, kwargs, ())

    def _build_engine_with_nuisances(
        self, key: Array, args: Sequence[Any], kwargs: Mapping[str, Any], extra_nuisances: Sequence[str]
    ) -> Engine:
        """Return an engine that also fits the sites `extra_nuisances`."""
        _check_key(key)
        problem = Problem(
            self.model, args, kwargs, self.params, self.simulator, self.summaries, extra_nuisances
        )
        check_observation_structure(problem)
        solver = self.solver(problem)
        return Engine(key, problem, solver, self.h_method, self.num_sims, self.progress_bar, self.batch_size)

    def _find_expansion(self, engine: Engine, path: str | PathLike[str] | None, max_rounds: int) -> Expansion:
        """Run the search with the checkpoint at `path`, and check the simulations at its final point."""
        problem = engine.problem
        with self._open_checkpoint(engine, "converge", path) as checkpoint:
            with diagnose_failure(problem, engine.tuning_key, problem.space.to_vector(self.init)):
                expansion = Search(engine, self.num_sims, checkpoint).find_expansion(self.init, max_rounds)
            check_simulations(problem, engine.tuning_key, expansion.theta)
            expansion.compute_correction({})
        return expansion

    @contextmanager
    def _open_checkpoint(
        self, engine: Engine, method_name: str, path: str | PathLike[str] | None
    ) -> Iterator[Checkpoint]:
        """Yield this fit's checkpoint. The keys of its inputs are stored, and appear in error messages."""
        problem = engine.problem
        inputs = {
            "data set": problem.data,
            "seed": jax.random.key_data(engine.simulation_root_key),
            "list of parameters": problem.space.names,
            "h_method": self.h_method,
            "precision": jax.enable_x64.value,
            "init or prior median": problem.space.to_vector(self.init),
            "choice of run or expand": method_name,
            **engine.solver.checkpoint_inputs,
        }
        with open_checkpoint(path, inputs, self.num_sims) as checkpoint:
            if checkpoint.rows:
                engine.workers.log_message(f"Resuming from {len(checkpoint.rows)} solves")
            yield checkpoint


def _check_key(key: Any) -> None:
    """Raise `TypeError` unless `key` is a single JAX random key."""
    try:
        is_key = jax.random.key_data(key).ndim == 1
    except (TypeError, ValueError):
        is_key = False
    if not is_key:
        raise TypeError(
            f"the first argument must be one JAX random key, not a value of type {type(key).__name__}: "
            "call run(jax.random.key(0), *args, **kwargs)"
        )
