"""Run NumPyro's Hamiltonian kernels until their chains have mixed."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import ceil
from typing import Any, Literal, get_args

import jax
import numpy as np
import numpyro.infer
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from numpyro.infer.hmc import HMCState
from numpyro.infer.util import constrain_fn, potential_energy

from skymuse.inference._hmc.chains import MAX_R_HAT, STATE_FIELDS, Chains, get_mixing_statistics
from skymuse.inference._hmc.convergence import MixingCriterion, sample_until_mixed
from skymuse.inference._hmc.density import Target, build_sampling_problem, select_target
from skymuse.inference._problem.problem import Problem, Values
from skymuse.inference._runtime.workers import Workers
from skymuse.model._core.arguments import convert_arguments
from skymuse.model._core.compilation import use_double_precision

Kernel = Literal["NUTS", "HMC"]

_BATCH_SIZE = 25
_MIN_DRAWS = 100
_MIN_GROWTH_FACTOR, _MAX_GROWTH_FACTOR = 1.1, 2
# About half an oscillation period in whitened coordinates. Longer trajectories add little to the ESS.
_WHITENED_TREE_DEPTH = 5
_WHITENED_STEP_SIZE = 0.05
# A third of the period of a unit normal. NumPyro's default, one period, returns to the initial position.
_TRAJECTORY_LENGTH = 2.0


class HMC:
    """A sampler of a model's posterior that runs NumPyro's kernels in float64, with parallel chains.

    Parameters
    ----------
    model : callable
        A NumPyro model, such as a `LensingModel`.
    params : sequence of str, optional
        The sites whose draws are stored. For a `LensingModel` the default is its parameters.
    kernel : {"NUTS", "HMC"}
        The transition kernel. "HMC" has trajectories of fixed length.
    min_ess : float
        The chains run until every R-hat is at most 1.01 and every effective sample size is at least this.
    num_chains : int
        The number of chains, at least 2.
    max_draws : int
        The draws per chain, at least 100, after which sampling stops with a warning.
    init : mapping of str to array_like, optional
        Initial values by site, instead of the prior medians.
    target_accept_prob : float
        The acceptance probability to which the step size is adapted. Raise it if trajectories diverge.
    progress_bar : bool
        Whether to show progress.

    Raises
    ------
    ValueError
        If `kernel` is unknown, or `num_chains`, `max_draws` or `target_accept_prob` is out of range.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> def model(y):
    ...     mean = numpyro.sample("mean", dist.Normal(0, 10))
    ...     numpyro.sample("y", dist.Normal(mean, 0.1), obs=y)
    >>> sampler = HMC(model, ["mean"], min_ess=100, progress_bar=False)
    >>> chains = sampler.run(jax.random.key(0), np.full(25, 3.0))
    >>> round(float(chains.samples["mean"].mean()), 1)
    3.0
    """

    @convert_arguments
    def __init__(
        self,
        model: Callable[..., Any],
        params: Sequence[str] | None = None,
        *,
        kernel: Kernel = "NUTS",
        min_ess: float = 1000,
        num_chains: int = 4,
        max_draws: int = 5000,
        init: Mapping[str, ArrayLike] | None = None,
        target_accept_prob: float = 0.8,
        progress_bar: bool = True,
    ) -> None:
        if kernel not in get_args(Kernel):
            raise ValueError(f"kernel must be one of {get_args(Kernel)}, not {kernel!r}")
        if num_chains < 2:
            raise ValueError(f"R-hat needs num_chains of at least 2, got {num_chains}")
        if max_draws < _MIN_DRAWS:
            raise ValueError(f"R-hat needs max_draws of at least {_MIN_DRAWS}, got {max_draws}")
        if not 0 < target_accept_prob < 1:
            raise ValueError(f"target_accept_prob must lie between 0 and 1, not {target_accept_prob}")
        self.model = model
        self.params = [params] if isinstance(params, str) else params
        self.kernel = kernel
        self.min_ess = min_ess
        self.num_chains = num_chains
        self.max_draws = max_draws
        self.init = init or {}
        self.target_accept_prob = target_accept_prob
        self.progress_bar = progress_bar

    def run(self, key: Array, /, *args: Any, **kwargs: Any) -> Chains:
        """Sample the posterior until the chains have mixed, or have `max_draws` draws each.

        Parameters
        ----------
        key : jax.Array
            One JAX random key.
        *args, **kwargs
            The arguments of the model, including its data.

        Returns
        -------
        Chains
            The draws after warm-up. A warning is logged if their `converged` is false.

        Raises
        ------
        ModelError
            If `params` does not name sample sites of the model.
        """
        workers = Workers(self.progress_bar, self.kernel, f"batches of {_BATCH_SIZE} draws")
        with use_double_precision(), workers.show_progress():
            problem = build_sampling_problem(self.model, args, kwargs, self.params)
            chains = sample_until_mixed(
                self._build_chain_sampler(key, problem, workers),
                get_mixing_statistics,
                MixingCriterion(MAX_R_HAT, self.min_ess),
                initial_draw_count=_MIN_DRAWS,
                max_draw_count=self.max_draws,
                choose_draw_count=_choose_draw_count,
            )
        if not chains.converged:
            summary = chains.summary()
            logging.getLogger("skymuse").warning(
                "%s did not converge: R-hat up to %.3f, ESS down to %.0f, %d divergences. Do not use its "
                "draws: raise max_draws, or raise target_accept_prob if trajectories diverged.",
                self.kernel,
                summary.r_hat.max(),
                summary.ess_bulk.min(),
                chains.divergences,
            )
        return chains

    def _build_kernel(self, target: Target) -> Any:
        """Return NumPyro's kernel for the potential energy of `target`."""
        options: dict[str, Any] = {}
        if target.is_whitened:
            # The identity is already a good mass matrix, so adaptation would only add noise.
            options = {"adapt_mass_matrix": False, "step_size": _WHITENED_STEP_SIZE}
            if self.kernel == "NUTS":
                options["max_tree_depth"] = _WHITENED_TREE_DEPTH
        return getattr(numpyro.infer, self.kernel)(
            potential_fn=partial(potential_energy, target.model, (), {}),
            target_accept_prob=self.target_accept_prob,
            trajectory_length=_TRAJECTORY_LENGTH if self.kernel == "HMC" else None,
            **options,
        )

    def _build_chain_sampler(self, key: Array, problem: Problem, workers: Workers) -> Callable[[int], Chains]:
        """Initialise the chains, and return a function that extends them to a given number of draws."""
        target = select_target(problem, self.init)
        kernel = self._build_kernel(target)
        blocks = {
            name: block for name, block in problem.space.blocks.items() if name not in problem.nuisances
        }

        @jax.jit
        def initialise_chain(key: Array) -> HMCState:
            position_key, chain_key = jax.random.split(key)
            return kernel.init(chain_key, target.warmup_draws, target.draw_start(position_key))

        def draw_sample(state: HMCState, _: None) -> tuple[HMCState, Values]:
            state = kernel.sample(state, (), {})
            values = constrain_fn(target.model, (), {}, state.z, return_deterministic=True)
            return state, {
                "values": ravel_pytree([values[name] for name in blocks])[0],
                "step_size": state.adapt_state.step_size,
                **{name: getattr(state, field) for name, field in STATE_FIELDS.items()},
            }

        def draw_batch(state: HMCState) -> tuple[HMCState, Values]:
            return jax.lax.scan(draw_sample, state, length=_BATCH_SIZE)

        states = [initialise_chain(chain_key) for chain_key in jax.random.split(key, self.num_chains)]
        draw_compiled_batch = jax.jit(draw_batch).lower(states[0]).compile()
        batches: list[Any] = []

        def extend_chains(draw_count: int) -> Chains:
            nonlocal states
            new_batch_count = ceil((target.warmup_draws + draw_count) / _BATCH_SIZE) - len(batches)
            workers.set_progress_total(self.kernel, new_batch_count * self.num_chains)
            for _ in range(new_batch_count):
                outcomes = workers.map(draw_compiled_batch, states)
                states = [state for state, _ in outcomes]
                chain_batches = [batch for _, batch in outcomes]
                batches.append(jax.tree.map(lambda *arrays: np.stack(arrays), *chain_batches))
            traces = jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=1), *batches)
            statistics = {name: values[:, target.warmup_draws :] for name, values in traces.items()}
            values = statistics.pop("values")
            return Chains(blocks, values, statistics, int(traces["n_steps"].sum()), self.min_ess, self.kernel)

        return extend_chains


def _choose_draw_count(chains: Chains) -> int:
    """Return the next length of the chains, assuming that the ESS is proportional to the length."""
    growth_factor = chains.min_ess / np.fmax(chains.summary().ess_bulk.min(), 1)
    return int(chains.values.shape[1] * np.clip(growth_factor, _MIN_GROWTH_FACTOR, _MAX_GROWTH_FACTOR))
