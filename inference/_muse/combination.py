"""The combination of estimates from independent data, whose nuisance parameters have one prior."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The data constrain a direction if they reduce its prior variance by more than this fraction.
_MIN_VARIANCE_REDUCTION = 1e-6


class Estimate(NamedTuple):
    """A Gaussian posterior, under a normal prior on each parameter.

    Attributes
    ----------
    values : numpy.ndarray, shape (parameters,)
        Its mean.
    covariance : numpy.ndarray, shape (parameters, parameters)
        Its covariance.
    prior_std : numpy.ndarray, shape (parameters,)
        The standard deviation of each prior, which is infinite for a flat one.
    """

    values: np.ndarray
    covariance: np.ndarray
    prior_std: np.ndarray


def combine_estimates(
    estimates: Sequence[Estimate], weights: np.ndarray, prior_mean: np.ndarray, prior_std: np.ndarray
) -> Estimate:
    """Return the posterior given the weighted mean of `estimates`, with the prior counted once.

    Parameters
    ----------
    estimates
        Posteriors of the same parameters from independent data, with priors centred on `prior_mean`.
    weights
        One for each estimate, with a sum of 1. They must not depend on the data: an error bar grows with the
        measured power, so inverse-variance weights would bias the result low.
    prior_mean, prior_std
        The prior of the result. It is flat where those of `estimates` are.
    """
    has_prior = np.isfinite(prior_std)
    # In units of the prior, the mean's error is `noise` - `shrinkage` @ (truth - prior mean).
    shrinkage = np.zeros((prior_std.size, has_prior.sum()))
    noise_covariance = np.zeros((prior_std.size, prior_std.size))
    for weight, (_, covariance, estimate_prior_std) in zip(weights, estimates, strict=True):
        prior_term = (covariance / estimate_prior_std)[:, has_prior]
        shrinkage += weight * prior_term * (prior_std[has_prior] / estimate_prior_std[has_prior])
        noise_covariance += weight**2 * (covariance - prior_term @ prior_term.T)
    mean = weights @ np.array([estimate.values for estimate in estimates])
    error_covariance = noise_covariance + shrinkage @ shrinkage.T

    # The mean's offset from the prior is known, so the part of the error that it predicts is removed.
    scale = prior_std[has_prior]
    offset = (mean - prior_mean)[has_prior] / scale
    cross_covariance = error_covariance[:, has_prior] / scale - shrinkage
    response = np.eye(scale.size) - shrinkage[has_prior] / scale[:, None]
    offset_covariance = cross_covariance[has_prior] / scale[:, None] + response.T
    variances, directions = np.linalg.eigh(offset_covariance)
    is_constrained = variances > _MIN_VARIANCE_REDUCTION
    whitening = directions[:, is_constrained] / np.sqrt(variances[is_constrained])
    gain = cross_covariance @ whitening
    return Estimate(mean - gain @ (offset @ whitening), error_covariance - gain @ gain.T, prior_std)
