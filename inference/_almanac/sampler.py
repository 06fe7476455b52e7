"""Sample a `SphereModel` until its chains have mixed."""

import logging
from dataclasses import dataclass
from math import ceil
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, get_args

import jax
import numpy as np
from jax import Array

from skymuse.inference._almanac.chains import SphereChains
from skymuse.inference._almanac.diagnostics import (
    MAX_R_HAT,
    compute_hanson_terms,
    format_convergence_advice,
    get_mixing_statistics,
)
from skymuse.inference._almanac.methods import build_method
from skymuse.inference._almanac.posterior import SpherePosterior
from skymuse.inference._almanac.record import RunRecord, SamplerState, open_run_record
from skymuse.inference._almanac.trees import build_mixing_group, build_posterior_tree, build_statistics_group
from skymuse.inference._hmc.convergence import (
    MixingCriterion,
    MixingStatistics,
    has_few_divergences,
    sample_until_mixed,
)
from skymuse.inference._hmc.kernels import STATISTIC_DTYPES
from skymuse.inference._statistics.moments import Moments
from skymuse.model import SphereModel
from skymuse.model._core.arguments import check_integer, convert_real_number
from skymuse.model._core.compilation import use_double_precision
from skymuse.model._defaults import (
    ALMANAC_CHAIN_COUNT,
    ALMANAC_MAX_DRAWS,
    ALMANAC_METHOD,
    ALMANAC_MIN_ESS,
    AlmanacMethod,
)

if TYPE_CHECKING:
    import xarray

MIN_DRAWS = 4
MAX_CHAINS = 256
_FIRST_CHECK_DRAW_COUNT = 60
_TARGET_ACCEPTANCE_RATE = 0.8
# Above this step size the four-stage integrator becomes unstable too abruptly for the adaptation to follow.
_MAX_STEP_SIZE = 1.0
# Convergence tests are slow, and the ESS usually underestimates the length that chains need.
_MIN_GROWTH_FACTOR, _MAX_GROWTH_FACTOR = 1.15, 2.0
# Each restart halves the step size.
_MAX_RESTARTS = 3
# Before the chains have mixed, fewer divergences than this are not significant.
_MIN_EARLY_DIVERGENCES = 10


class Almanac:
    """A sampler of the spectra and maps of a `SphereModel`, in float64.

    Parameters
    ----------
    model : SphereModel
        The maps, their noise and the prior.
    method : {"adapted", "microcanonical", "cholesky", "logarithm"}
        The first two use coordinates adapted to the signal-to-noise ratio. The others are Almanac's tuned
        HMC in {x, K} and {a, ln C}, and need about ten times as many gradient evaluations.
    num_chains : int
        The number of chains, from 2 to 256. Under `jax.distributed` it must be a multiple of the number of
        processes, which share the chains and all return the result.
    min_ess : float
        The chains run until every bin of every spectrum has this effective sample size, half of it in the
        tails, and an R-hat of at most 1.05.
    max_draws : int
        The draws per chain, at least 4, after which sampling stops with a warning.
    checkpoint : str or path-like, optional
        A directory in which the run is saved. A run with the same inputs resumes or extends it.
    progress_bar : bool
        Whether to show progress.

    Raises
    ------
    ValueError
        If an argument has the wrong type or is out of range.
    """

    def __init__(
        self,
        model: SphereModel,
        *,
        method: AlmanacMethod = ALMANAC_METHOD,
        num_chains: int = ALMANAC_CHAIN_COUNT,
        min_ess: float = ALMANAC_MIN_ESS,
        max_draws: int = ALMANAC_MAX_DRAWS,
        checkpoint: str | PathLike[str] | None = None,
        progress_bar: bool = True,
    ) -> None:
        if method not in get_args(AlmanacMethod):
            raise ValueError(f"method must be one of {get_args(AlmanacMethod)}, not {method!r}")
        if not isinstance(model, SphereModel):
            raise ValueError(f"model must be a SphereModel, got a {type(model).__name__}")
        if not isinstance(checkpoint, str | PathLike | None):
            raise ValueError(f"checkpoint must be the path of a directory, got {checkpoint!r}")
        num_chains = check_integer(num_chains, "num_chains", 2, MAX_CHAINS)
        if num_chains % jax.process_count():
            raise ValueError(
                f"{num_chains} chains cannot be shared equally by {jax.process_count()} processes"
            )
        max_draws = check_integer(max_draws, "max_draws", MIN_DRAWS)
        if not (min_ess := convert_real_number(min_ess, "min_ess")) > 0:
            raise ValueError(f"min_ess must be positive, got {min_ess:g}")
        self.model = model
        self.method = method
        self.num_chains = num_chains
        self.min_ess = min_ess
        self.max_draws = max_draws
        self.checkpoint = checkpoint
        self.progress_bar = progress_bar

    def run(self, key: Array, /) -> SpherePosterior:
        """Sample until the chains have mixed, or have `max_draws` draws each.

        Parameters
        ----------
        key : jax.Array
            One JAX random key.

        Returns
        -------
        SpherePosterior
            The draws of the spectra and the moments of the maps. A warning is logged if its `converged`
            is false.

        Raises
        ------
        ValueError
            If `key` is not one random key.
        CheckpointError
            If `checkpoint` was made with other inputs, or has lost draws.
        RuntimeError
            If another run is using `checkpoint`.
        """
        try:
            jax.random.split(key)
        except (TypeError, ValueError):
            raise ValueError(
                f"key must be one JAX random key, as from jax.random.key(0), got {key!r}"
            ) from None
        with use_double_precision():
            posterior = self._sample_posterior(key)
        if not posterior.converged:
            diagnostics = posterior.diagnostics()
            logging.getLogger("skymuse").warning(
                "Almanac did not converge: R-hat up to %(max_rhat).3f, ESS down to %(min_ess).0f "
                "(%(min_ess_tail).0f in the tails), %(divergences)d divergences. Do not use its draws. "
                "%(advice)s.",
                diagnostics | {"advice": format_convergence_advice(diagnostics["draws"], self.max_draws)},
            )
        return posterior

    def _sample_posterior(self, key: Array) -> SpherePosterior:
        """Start or resume the chains, and extend them until they have mixed."""
        model = self.model
        method = build_method(self.method, model.hierarchy, model.initial_amplitudes)
        inputs = model.inputs | {
            "seed": jax.random.key_data(key),
            "method": self.method,
            "number of chains": self.num_chains,
        }
        directory = None if self.checkpoint is None else Path(self.checkpoint)
        row_shape = (self.num_chains, len(STATISTIC_DTYPES) + len(model.names) * model.ell.size)
        criterion = MixingCriterion(MAX_R_HAT, self.min_ess)
        with open_run_record(directory, inputs, row_shape) as record:
            state = record.resume_state()
            chains = SphereChains(model, method, key, self.num_chains, self.progress_bar)
            with chains.workers.show_progress():
                if state is None:
                    state = _initialise_state(model, chains)
                else:
                    chains.workers.log_message(
                        f"Resuming from {state.iteration} draws of each chain in {directory}"
                    )
                chains.set_tuning(state.tuning)
                run = _SamplingRun(model, chains, record, state, criterion)
                check = sample_until_mixed(
                    run.extend_chains,
                    lambda check: check.statistics,
                    criterion,
                    initial_draw_count=state.next_check_draw_count,
                    max_draw_count=self.max_draws,
                    choose_draw_count=run.schedule_check,
                    restart_chains=run.restart_diverging_chains,
                )
            tree = build_posterior_tree(
                model,
                record.map_rows(),
                state,
                check.mixing_group,
                warmup_count=run.warmup_count,
                sample_maps=chains.compute_maps(state.draws[0]),
                method_name=self.method,
                is_converged=criterion.is_satisfied(check.statistics)
                and has_few_divergences(check.is_diverging),
            )
        return SpherePosterior(tree)


class _ConvergenceCheck(NamedTuple):
    """The diagnostics of the draws after warm-up. `is_diverging` has shape (chain, draw)."""

    mixing_group: "xarray.Dataset"
    statistics: MixingStatistics
    is_diverging: np.ndarray


@dataclass
class _SamplingRun:
    """The callbacks of `sample_until_mixed` for one run, which update `state` and `record`."""

    model: SphereModel
    chains: SphereChains
    record: RunRecord
    state: SamplerState
    criterion: MixingCriterion

    @property
    def warmup_count(self) -> int:
        return sum(self.chains.method.phase_lengths) + self.state.discarded_count

    def extend_chains(self, draw_count: int) -> _ConvergenceCheck:
        """Sample until each chain has `draw_count` draws after warm-up, save, and return the diagnostics."""
        state, workers = self.state, self.chains.workers
        end_iteration = self.warmup_count + draw_count
        while state.iteration < end_iteration:
            stage = "Almanac: warm-up" if state.iteration < self.warmup_count else "Almanac"
            workers.set_progress_total(stage, end_iteration - state.iteration)
            self._run_iteration()
        self.record.save_state(state)
        rows = self.record.map_rows()[self.warmup_count :]
        table = build_mixing_group(self.model, rows)
        workers.log_message(
            f"{len(rows)} draws: R-hat up to {table.rhat.max():.3f}, ESS down to {table.ess.min():.0f}"
        )
        is_diverging = build_statistics_group(rows).diverging.values
        return _ConvergenceCheck(table, get_mixing_statistics(table, len(rows)), is_diverging)

    def schedule_check(self, check: _ConvergenceCheck) -> int:
        """Store and return the number of draws per chain at which to test convergence next."""
        growth_factor = self.criterion.compute_growth_factor(check.statistics)
        growth_factor = np.clip(growth_factor, _MIN_GROWTH_FACTOR, _MAX_GROWTH_FACTOR)
        self.state.next_check_draw_count = ceil(check.statistics.draw_count * growth_factor)
        return self.state.next_check_draw_count

    def restart_diverging_chains(self, check: _ConvergenceCheck) -> int | None:
        """Halve the step size if too many trajectories diverged, and return the new length of the chains.

        The draws so far are discarded, since they may lack the region in which trajectories diverged.
        """
        state = self.state
        is_significant = (
            self.criterion.is_satisfied(check.statistics)
            or check.is_diverging.sum() >= _MIN_EARLY_DIVERGENCES
        )
        if (
            has_few_divergences(check.is_diverging)
            or not is_significant
            or state.restart_count >= _MAX_RESTARTS
        ):
            return None
        self.chains.workers.log_message(
            f"{check.is_diverging.mean():.1%} diverged: restarting with half the step size"
        )
        state.step_size /= 2
        state.restart_count += 1
        state.discarded_count += check.statistics.draw_count
        state.next_check_draw_count = _FIRST_CHECK_DRAW_COUNT
        state.map_moments = Moments()
        state.hanson_moments = Moments()
        return state.next_check_draw_count

    def _run_iteration(self) -> None:
        """Add one draw to each chain, and update either the adaptation or the running moments."""
        state, chains = self.state, self.chains
        transitions = chains.advance_states(state.draws, state.iteration, state.step_size)
        draws, statistics, positions_and_gradients = zip(*transitions, strict=True)
        state.draws = list(draws)
        statistic_columns = np.array([[row[name] for name in STATISTIC_DTYPES] for row in statistics], float)
        spectra = self.model.spectra(np.array([draw.amplitudes for draw in draws]))
        self.record.append_row(np.hstack([statistic_columns, spectra.reshape(len(draws), -1)]))
        if state.iteration < sum(chains.method.phase_lengths):
            _adapt_tuning(chains, state, np.mean([row["acceptance_rate"] for row in statistics]))
        else:
            if not state.hanson_moments.count:
                state.hanson_origin = positions_and_gradients[0][0]
            for maps in chains.iterate_maps(state.draws):
                state.map_moments.add(maps)
            for position, gradient in positions_and_gradients:
                state.hanson_moments.add(compute_hanson_terms(position - state.hanson_origin, gradient))
        state.iteration += 1
        chains.workers.advance_progress(1)
        self.record.save_if_due(state)


def _initialise_state(model: SphereModel, chains: SphereChains) -> SamplerState:
    """Return the state of a new run, with chains dispersed about the model's initial amplitudes."""
    method = chains.method
    chains.workers.set_progress_total(
        "Almanac: starting", sum(method.phase_lengths) + _FIRST_CHECK_DRAW_COUNT
    )
    draws = chains.draw_initial_states(model.initial_amplitudes)
    return SamplerState(
        draws, method.compute_initial_tuning(draws[0]), method.initial_step_size, _FIRST_CHECK_DRAW_COUNT
    )


def _adapt_tuning(chains: SphereChains, state: SamplerState, acceptance_rate: float) -> None:
    """Adapt the step size after a warm-up iteration, and the coordinates at the end of a warm-up phase."""
    method = chains.method
    phase_ends = np.cumsum(method.phase_lengths)
    phase_index = int(np.searchsorted(phase_ends, state.iteration, side="right"))
    phase_length = method.phase_lengths[phase_index]
    phase_iteration = state.iteration - phase_ends[phase_index] + phase_length
    # A Robbins-Monro update, whose gain is reset in each phase.
    log_change = (acceptance_rate - _TARGET_ACCEPTANCE_RATE) / (1 + phase_iteration / 3) ** 0.6
    state.step_size = float(min(state.step_size * np.exp(log_change), _MAX_STEP_SIZE))
    if phase_index == len(phase_ends) - 1:
        return
    if phase_iteration >= phase_length // 3:
        for draw in state.draws:
            state.adaptation_moments.add(method.compute_adaptation_statistic(draw))
    if phase_iteration == phase_length - 1:
        state.tuning = method.update_tuning(state.tuning, state.adaptation_moments, phase_index)
        state.adaptation_moments = Moments()
        chains.set_tuning(state.tuning)
