"""The weights and the analytic noise of the minimum-variance estimator, and of those on one pair of fields.

Every estimator is the divergence of a sum over Stokes parameters of a grad b, where a is an inverse-variance
filtered map and b a Wiener-filtered one. That on the fields X and Y has a from X and b from Y, and the
reverse. It filters each field separately, as Hu and Okamoto (2002) do for all pairs except TE.
"""

from typing import NamedTuple

import numpy as np

from skymuse.inference._lensing.gaussian.forecast import (
    Forecast,
    compute_lensing_information,
    compute_lensing_traces,
)
from skymuse.model._defaults import QUADRATIC_ESTIMATOR
from skymuse.model._geometry.mode_matrices import multiply_matrices, transpose_matrices
from skymuse.model._geometry.stokes import FIELDS_BY_STOKES

_FIELD_PAIRS = ("TT", "TE", "EE", "EB", "TB")


class EstimatorWeights(NamedTuple):
    """One estimator, on the modes of the model's box.

    Attributes
    ----------
    leg_matrices
        The two matrices from the jointly filtered modes to those of a and of b, each of shape (terms, stokes,
        *box.ell.shape). None stands for the identity and the lensed covariance.
    response
        The response of the unnormalised estimate to phi.
    variance
        Its variance without lensing.
    """

    leg_matrices: tuple[np.ndarray, np.ndarray] | None
    response: np.ndarray
    variance: np.ndarray


def check_estimator_name(estimator: str, stokes: str) -> None:
    """Raise a `ValueError` unless `estimator` needs only the fields that a map of `stokes` has."""
    names = [QUADRATIC_ESTIMATOR, *(pair for pair in _FIELD_PAIRS if {*pair} <= {*FIELDS_BY_STOKES[stokes]})]
    if estimator not in names:
        raise ValueError(f"estimator must be one of {names} for stokes={stokes!r}, not {estimator!r}")


def build_estimator_weights(forecast: Forecast, estimator: str) -> EstimatorWeights:
    """Return the weights of `estimator`, which is "MV" or a pair of fields such as "EB"."""
    box, basis = forecast.box, forecast.basis
    # Weights from the lensed spectra remove the estimator's bias at second order in phi.
    lensed_variance = forecast.lensed_variance
    if estimator == QUADRATIC_ESTIMATOR or not basis.is_polarised:
        information = compute_lensing_information(box, lensed_variance, forecast.sky_weight)
        return EstimatorWeights(None, information, information)

    # The covariance of the map after deconvolution of the response, or 0 outside the band.
    covariance = np.linalg.pinv(forecast.sky_weight.T, hermitian=True).T
    weights = {}
    for field in estimator:
        variance = basis.extract_variance(covariance, 2 * field)
        weights[field] = basis.embed_variance(1 / np.where(variance > 0, variance, np.inf), 2 * field)
    filters = {field: multiply_matrices(weight, covariance) for field, weight in weights.items()}
    first_legs, second_legs = [], []
    for field, other in zip(filters, reversed(filters), strict=True):
        rows = slice(0, 1) if field == "T" else slice(-2, None)
        first_legs.append(filters[field][rows])
        second_legs.append(multiply_matrices(lensed_variance, filters[other])[rows])

    responses = {
        field: compute_lensing_information(box, lensed_variance, weight) for field, weight in weights.items()
    }
    first, second = estimator[0], estimator[1]
    response = variance = responses[first]
    if first != second:
        joint = compute_lensing_information(box, lensed_variance, weights[first] + weights[second])
        response = np.maximum(joint - responses[first] - responses[second], 0)
        # The correlation of the two fields gives the variance a second Wick contraction.
        cross = multiply_matrices(filters[first], weights[second])
        variance = response + sum(
            compute_lensing_traces(box, lensed_variance, each)[0]
            for each in (cross, transpose_matrices(cross))
        )
    return EstimatorWeights((np.concatenate(first_legs), np.concatenate(second_legs)), response, variance)
