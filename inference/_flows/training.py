"""Fit a flow to a chain, with a given architecture or with a hyperparameter search."""

from dataclasses import asdict
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from skymuse.inference._flows.architecture import Architecture
from skymuse.inference._flows.flow import Flow
from skymuse.inference._flows.splitting import ChainSplit
from skymuse.model._core.arguments import convert_arguments
from skymuse.model._core.compilation import use_double_precision
from skymuse.model._core.optional_imports import import_optional_dependency


@convert_arguments
def fit_flow(
    key: Array,
    samples: Any,
    *,
    matrices: int | None = None,
    noise: ArrayLike = 0.0,
    members: int = 1,
    architecture: Architecture | None = None,
) -> Flow:
    """Fit a normalising flow to the draws of one or more Markov chains.

    The last two tenths of each chain are held out: one for early stopping, and one for `check_flow`.

    Parameters
    ----------
    key : jax.Array
        The random key for initialisation and training.
    samples : array_like, shape (draws, columns) or (chains, draws, columns)
        The draws, in the order of sampling and in any units.
    matrices : int, optional
        Give n if the columns are the upper triangles, row by row, of consecutive n x n covariance matrices.
    noise : array_like, broadcastable to (matrix count, n)
        With `matrices`: the variance that the data add to each matrix's diagonal, in the units of `samples`.
    members : int
        The number of flows in the ensemble.
    architecture : Architecture, optional
        The hyperparameters of every member.

    Returns
    -------
    Flow
        The fitted density.

    Raises
    ------
    ValueError
        If `members` is less than 1, or `samples` is not finite, has a constant column, has an effective
        sample size under about 125, or does not hold the positive definite matrices that `matrices` states.
    """
    from skymuse.inference._flows.trainer import FlowTrainer

    if members < 1:
        raise ValueError(f"members must be at least 1, got {members}")
    architecture = architecture or Architecture()
    with use_double_precision():
        trainer = FlowTrainer(ChainSplit.from_samples(samples), matrices, noise)
        member_keys = jax.random.split(key, members)
        return trainer.build_flow(
            [trainer.train_member(member_key, architecture) for member_key in member_keys]
        )


@convert_arguments
def search_flows(
    key: Array,
    samples: Any,
    *,
    trials: int = 12,
    keep: int = 3,
    matrices: int | None = None,
    noise: ArrayLike = 0.0,
) -> Flow:
    """Search over architectures with Optuna, starting from the default, and combine the best flows.

    It needs ``pip install 'skymuse[search]'``.

    Parameters
    ----------
    key : jax.Array
        The random key for the search and for training.
    samples : array_like, shape (draws, columns) or (chains, draws, columns)
        The draws, in the order of sampling and in any units.
    trials : int
        The number of flows to train.
    keep : int
        The number of flows in the ensemble.
    matrices, noise
        As in `fit_flow`.

    Returns
    -------
    Flow
        The ensemble, with its members in decreasing order of validation log-density.

    Raises
    ------
    ValueError
        If `keep` is not between 1 and `trials`, or `fit_flow` would reject `samples`.
    """
    from skymuse.inference._flows.trainer import FlowTrainer, TrainedMember

    if not 1 <= keep <= trials:
        raise ValueError(f"keep must be between 1 and trials = {trials}, got {keep}")
    optuna = import_optional_dependency("optuna", "search")
    seed = int(jax.random.bits(key, dtype="uint32"))
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=max(trials // 3, 2))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.enqueue_trial(asdict(Architecture()))
    best_members: list[TrainedMember] = []
    with use_double_precision():
        trainer = FlowTrainer(ChainSplit.from_samples(samples), matrices, noise)
        for trial_key in jax.random.split(key, trials):
            trial = study.ask()
            member = trainer.train_member(trial_key, _propose_architecture(trial))
            study.tell(trial, member.validation_log_prob)
            best_members = sorted([*best_members, member], key=lambda each: -each.validation_log_prob)[:keep]
    return trainer.build_flow(best_members)


def _propose_architecture(trial: Any) -> Architecture:
    """Return the hyperparameters that an Optuna trial suggests."""
    return Architecture(
        layers=trial.suggest_int("layers", 1, 3),
        knots=trial.suggest_int("knots", 4, 12, step=2),
        parents=trial.suggest_int("parents", 3, 15, step=3),
        width=trial.suggest_int("width", 8, 64, step=8),
        learning_rate=trial.suggest_float("learning_rate", 0.002, 0.04, log=True),
        epochs=trial.suggest_int("epochs", 6, 40, log=True),
    )
