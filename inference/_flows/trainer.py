"""Train the members of a flow by maximum likelihood, one stage at a time."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.inference._flows.architecture import Architecture, Stage
from skymuse.inference._flows.flow import Flow
from skymuse.inference._flows.marginals import fit_marginals
from skymuse.inference._flows.matrices import fit_matrices
from skymuse.inference._flows.spline_training import fit_splines
from skymuse.inference._flows.splitting import ChainSplit
from skymuse.inference._flows.stages import cast_stages, transform_to_normal
from skymuse.inference._statistics.whitening import fit_sparse_whitening

# The significances in sigma above which whitening keeps a correlation. The validation loss selects one.
_SPARSE_THRESHOLDS = (3.5, 2.0)
# Above this effective sample size per column, a dense matrix (a threshold of 0) is also tried.
_MIN_DENSE_ESS_PER_COLUMN = 4


class TrainedMember(NamedTuple):
    """One flow of an ensemble, with its mean log-density over the validation draws in nats."""

    stages: list[Stage]
    architecture: Architecture
    validation_log_prob: float


class FlowTrainer:
    """Fits the shared stages on construction, and then any number of members.

    `matrix_size` and `noise` are the `matrices` and `noise` of `fit_flow`.
    """

    def __init__(self, split: ChainSplit, matrix_size: int | None, noise: ArrayLike) -> None:
        self._ess = split.training_ess
        self._draws = _TransformedDraws(split.training, split.validation)
        if matrix_size is None:
            subsets = (split.training, split.validation, split.test)
            is_positive = np.all([draws.min(axis=0) > 0 for draws in subsets], axis=0)
        else:
            self._draws.append_stage("matrices", fit_matrices(split.training, matrix_size, noise))
            is_positive = np.zeros(split.training.shape[1], bool)
        self._draws.append_stage("marginals", fit_marginals(self._draws.training, is_positive, self._ess))

    def train_member(self, key: Array, architecture: Architecture) -> TrainedMember:
        """Add pairs of a linear stage and a spline stage, until the splines no longer improve the fit."""
        draws = _TransformedDraws(self._draws.training, self._draws.validation, self._draws.mean_log_det)
        for layer_index, layer_key in enumerate(jax.random.split(key, architecture.layers)):
            if layer_index > 0:
                draws.append_stage("order", {"order": np.arange(draws.training.shape[1])[::-1]})
            draws.append_stage("linear", _fit_whitening(draws.training, draws.validation, self._ess))
            splines = fit_splines(layer_key, draws.training, draws.validation, self._ess, architecture)
            if splines is None:
                break
            draws.append_stage("splines", splines)
        return TrainedMember(draws.stages, architecture, draws.validation_log_prob)

    def build_flow(self, members: Sequence[TrainedMember]) -> Flow:
        """Return the ensemble of `members`."""
        metadata = [
            asdict(member.architecture) | {"validation": member.validation_log_prob} for member in members
        ]
        return Flow(self._draws.stages, [member.stages for member in members], metadata)


class _TransformedDraws:
    """Training and validation draws after `stages`, with the validation draws' mean log determinant."""

    def __init__(self, training: np.ndarray, validation: np.ndarray, mean_log_det: float = 0.0) -> None:
        self.training = training
        self.validation = validation
        self.mean_log_det = mean_log_det
        self.stages: list[Stage] = []

    def append_stage(self, kind: str, arrays: dict[str, np.ndarray]) -> None:
        """Record a stage, and apply it to the draws."""
        stage = {kind: arrays}
        training_count = len(self.training)
        draws = np.concatenate([self.training, self.validation])
        transformed, log_dets = jax.device_get(transform_to_normal(cast_stages([stage]), draws))
        if not np.all(np.isfinite(log_dets)):
            raise ValueError(f"some samples lie outside the support of the flow's fitted {kind!r} stage")
        self.stages.append(stage)
        self.mean_log_det += log_dets[training_count:].mean()
        self.training, self.validation = np.split(transformed, [training_count])

    @property
    def validation_log_prob(self) -> float:
        """The mean log-density of the original validation draws, if the transformed ones are normal."""
        return float(self.mean_log_det - np.sum(np.mean(self.validation**2, axis=0) + np.log(2 * np.pi)) / 2)


def _fit_whitening(training: np.ndarray, validation: np.ndarray, ess: float) -> dict[str, np.ndarray]:
    """Return the arrays of a linear stage, adding weaker correlations while the validation loss decreases."""
    mean = training.mean(axis=0)
    covariance = np.atleast_2d(np.cov(training, rowvar=False))
    validation_covariance = (validation - mean).T @ (validation - mean) / len(validation)
    thresholds = [*_SPARSE_THRESHOLDS]
    if ess > _MIN_DENSE_ESS_PER_COLUMN * mean.size:
        thresholds.append(0.0)
    best_matrix, best_loss = covariance, np.inf
    for threshold in thresholds:
        matrix = fit_sparse_whitening(covariance, ess, threshold)
        loss = np.sum(matrix @ validation_covariance * matrix) / 2 - np.log(np.diag(matrix)).sum()
        if loss >= best_loss:
            break
        best_matrix, best_loss = matrix, loss
    return {"shift": -best_matrix @ mean, "matrix": best_matrix}
