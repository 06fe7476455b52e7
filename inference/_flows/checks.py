"""Test a flow on the draws that were held out from its training."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from skymuse.inference._flows.flow import Flow
from skymuse.inference._flows.splitting import (
    ChainSplit,
    estimate_correlation_lengths,
    estimate_location_and_scale,
)
from skymuse.model._core.compilation import use_double_precision

_MIN_PTE = 0.01
_FLOW_DRAW_COUNT = 20_000
# The search for the peak is limited to this many standard deviations of each normalised column.
_PEAK_SEARCH_SIGMAS = 4.0


class FlowCheck(NamedTuple):
    """The result of `check_flow`.

    Attributes
    ----------
    log_prob : float
        The flow's mean log-density over the test draws, in nats.
    gaussian_log_prob : float
        The same for the Gaussian with the mean and covariance of the training draws.
    peak : numpy.ndarray, shape (columns,)
        The flow's mode.
    distances, flow_distances : numpy.ndarray, shape (draws,)
        The distances from `peak` of the test draws and of the flow's draws, in units of each column's scale.
    ks_statistic : float
        The Kolmogorov-Smirnov statistic between those two samples.
    pte : float
        The probability that a correct flow exceeds `ks_statistic`.
    """

    log_prob: float
    gaussian_log_prob: float
    peak: np.ndarray
    distances: np.ndarray
    flow_distances: np.ndarray
    ks_statistic: float
    pte: float

    @property
    def passed(self) -> bool:
        """Whether `pte` is above 0.01, and every test draw is inside the flow's support."""
        return self.pte > _MIN_PTE and bool(np.isfinite(self.log_prob))


def check_flow(key: Array, flow: Flow, samples: Any) -> FlowCheck:
    """Compare a flow with the last tenth of each chain, which its training did not use.

    Parameters
    ----------
    key : jax.Array
        The random key for the flow's draws.
    flow : Flow
        The trained flow.
    samples : array_like, shape (draws, columns) or (chains, draws, columns)
        The samples to which `flow` was fitted.

    Returns
    -------
    FlowCheck
        `log_prob` and `gaussian_log_prob` are the mean log-densities of the test draws, in nats, under the
        flow and under a Gaussian. `ks_statistic` and `pte` compare the distances from the flow's `peak` of
        the test draws and of the flow's draws. `passed` is false for 1% of correct flows.
    """
    from scipy import stats

    split = ChainSplit.from_samples(samples)
    stride = len(split.training) // _FLOW_DRAW_COUNT + 1
    location, scale = estimate_location_and_scale(split.training[::stride])
    with use_double_precision():
        peak = _find_peak(flow)
        flow_draws = np.asarray(flow.sample(key, _FLOW_DRAW_COUNT))
        log_prob = float(flow.log_prob(split.test).mean())
    training_distances, test_distances, flow_distances = (
        np.linalg.norm((draws - peak) / scale, axis=1) for draws in (split.training, split.test, flow_draws)
    )
    ks_statistic = float(stats.ks_2samp(test_distances, flow_distances, method="asymp").statistic)
    # The sampling noise of the training draws is in the flow, so it adds to the statistic's variance.
    length = estimate_correlation_lengths(training_distances[None, :, None])[0]
    effective_count = 1 / (length / len(split.test) + length / len(split.training) + 1 / _FLOW_DRAW_COUNT)
    standardised_log_prob = _compute_gaussian_log_prob(
        (split.training - location) / scale, (split.test - location) / scale
    )
    return FlowCheck(
        log_prob=log_prob,
        gaussian_log_prob=standardised_log_prob - np.log(scale).sum(),
        peak=peak,
        distances=test_distances,
        flow_distances=flow_distances,
        ks_statistic=ks_statistic,
        pte=float(stats.kstwo.sf(ks_statistic, round(effective_count))),
    )


def _compute_gaussian_log_prob(training: np.ndarray, test: np.ndarray) -> float:
    """Return the mean log-density of `test` under the Gaussian that is fitted to `training`."""
    from scipy import stats

    if len(training) <= training.shape[1]:
        return -np.inf
    covariance = stats.Covariance.from_cholesky(np.linalg.cholesky(np.atleast_2d(np.cov(training.T))))
    return float(stats.multivariate_normal(training.mean(axis=0), covariance).logpdf(test).mean())


def _find_peak(flow: Flow) -> np.ndarray:
    """Maximise the flow's density, in the unit-variance coordinates that its shared stages define."""
    from scipy import optimize

    from skymuse.inference._flows.stages import cast_stages, transform_from_normal

    def convert_to_point(coordinates: Any) -> Array:
        return transform_from_normal(cast_stages(flow.shared_stages), coordinates[None])[0]

    compute_loss_and_gradient = jax.jit(
        jax.value_and_grad(lambda coordinates: -flow.log_prob(convert_to_point(coordinates)))
    )
    solution = optimize.minimize(
        lambda coordinates: jax.device_get(compute_loss_and_gradient(coordinates)),
        np.zeros(flow.size),
        jac=True,
        bounds=[(-_PEAK_SEARCH_SIGMAS, _PEAK_SEARCH_SIGMAS)] * flow.size,
        options={"maxiter": 200},
    )
    return np.asarray(convert_to_point(solution.x))
