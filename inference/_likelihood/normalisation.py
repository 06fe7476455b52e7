"""The dependence of a convergence's normalisation on the CMB spectra, which a fit only estimates."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from skymuse.inference._likelihood.linearisation import (
    get_expansion_point,
    get_window_length,
    linearise_fit,
)
from skymuse.inference._likelihood.score_response import ScoreResponse
from skymuse.inference._muse.result import Result
from skymuse.model import LensingModel
from skymuse.model._sky.spectra import POTENTIAL

_BIN_COUNT = 8


class NormalisationError(NamedTuple):
    """The log of the data's response over that of the simulations.

    Attributes
    ----------
    ell, mean : numpy.ndarray, shape (bins,)
        The multipoles L, and the expectation at each, given the fit's estimate.
    covariance : numpy.ndarray, shape (bins, bins)
        Its covariance, from that of the fit.
    """

    ell: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray

    def interpolate_to(self, ell: np.ndarray) -> "NormalisationError":
        """Return the values at other multipoles."""
        weights = np.array([np.interp(ell, self.ell, row) for row in np.eye(self.ell.size)])
        return NormalisationError(ell, self.mean @ weights, weights.T @ self.covariance @ weights)


class NormalisationDerivatives:
    """The derivatives of the log response by each parameter, at the expansion point of `result`."""

    def __init__(self, model: LensingModel, result: Result) -> None:
        edges = np.linspace(0, model.observation.lmax**0.5, _BIN_COUNT + 1) ** 2
        self.ell, self.derivatives = _compute_derivatives(model, result, edges)

    def propagate_fit(self, result: Result) -> NormalisationError:
        """Return the error for any fit with the same expansion point."""
        point = get_expansion_point(result)
        derivatives = np.array([self.derivatives.get(name, 0 * self.ell) for name in result.names])
        step = result.values - [point.get(name, 0.0) for name in result.names]
        covariance = result.covariance + result.mc_covariance
        return NormalisationError(self.ell, step @ derivatives, derivatives.T @ covariance @ derivatives)


def _compute_derivatives(
    model: LensingModel, result: Result, edges: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the mean L of each bin that measures phi, and its log response's derivatives by name."""
    linearisation = linearise_fit(model, result)
    forecast, length = linearisation.forecast, get_window_length(model)
    box, score_response = forecast.box, ScoreResponse(forecast, length)
    ell, responses = [], []
    for low, high in pairwise(edges):
        weights = forecast.signal_fractions[POTENTIAL] * ((box.ell >= low) & (box.ell < high))
        if total := np.sum(box.multiplicity * weights):
            ell.append(np.sum(box.multiplicity * weights * box.ell) / total)
            responses.append(score_response.compute_normalisation_response(weights / total))
    derivatives = np.einsum("pcl,bcl->pb", linearisation.derivatives[..., :length], responses)
    return np.array(ell), dict(zip(linearisation.names, derivatives, strict=True))
