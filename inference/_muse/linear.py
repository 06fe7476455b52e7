"""The MUSE equation, H' J^-1 (s(data) - <s(sims)>) + grad log prior = 0, linearised about one point."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skymuse.inference._muse.errors import NotConvergedError

# The limit for a precision matrix that is scaled to a unit diagonal.
_MIN_EIGENVALUE = 1e-12
# Smaller eigenvalues of the scores' correlation matrix, relative to the largest, mark redundant scores.
_RANK_TOLERANCE = 1e-9
# The damping width that keeps a held parameter in place.
_HELD_DAMPING_WIDTH = 1e-6


def compute_score_precision(J: np.ndarray) -> np.ndarray:
    """Return the pseudoinverse of J. Parameters with redundant scores are separated only by the prior."""
    scale = np.sqrt(np.outer(np.diag(J), np.diag(J)))
    return np.linalg.pinv(J / scale, rcond=_RANK_TOLERANCE, hermitian=True) / scale


@dataclass(frozen=True)
class LinearFit:
    """The linear map from a score to an estimate.

    Attributes
    ----------
    names
        The name of each coordinate.
    scores
        The simulated scores, of shape (simulations, scores).
    J, H, shrinkage
        As in `ScoreRecord`.
    prior_gradient, prior_precision
        The gradient of the log prior at the expansion point, and minus its Hessian.
    responses
        For each column of H, the independent draws whose mean it is, of shape (draws, scores).
    is_held
        Whether the search leaves each coordinate at its starting value.
    """

    names: Sequence[str]
    scores: np.ndarray
    J: np.ndarray
    H: np.ndarray
    shrinkage: float
    prior_gradient: np.ndarray
    prior_precision: np.ndarray
    responses: Sequence[np.ndarray]
    is_held: np.ndarray | bool = False

    @cached_property
    def score_precision(self) -> np.ndarray:
        """J^-1."""
        return compute_score_precision(self.J)

    @cached_property
    def weights(self) -> np.ndarray:
        """H' J^-1, of shape (coordinates, scores)."""
        return self.H.T @ self.score_precision

    @cached_property
    def covariance(self) -> np.ndarray:
        """The covariance of an estimate."""
        return self._invert_precision(self.weights @ self.H + self.prior_precision)

    @cached_property
    def search_precision(self) -> np.ndarray:
        """The precision, without the negative eigenvalues that the prior may have far from the estimate."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.prior_precision)
        return self.weights @ self.H + eigenvectors * np.maximum(eigenvalues, 0) @ eigenvectors.T

    @cached_property
    def search_errors(self) -> np.ndarray:
        """The marginal standard deviations under `search_precision`."""
        return np.sqrt(np.diag(self._invert_precision(self.search_precision)))

    def compute_step(self, score: np.ndarray, prior_gradient: np.ndarray | None = None) -> np.ndarray:
        """Return the step from the expansion point to the estimate, for one score or for each row."""
        return self._compute_residual(score, prior_gradient) @ self.covariance

    def compute_search_step(
        self, score: np.ndarray, damping_widths: np.ndarray | float = np.inf
    ) -> np.ndarray:
        """Return a step that is damped by a Gaussian with `damping_widths`, and is 0 where `is_held`."""
        widths = np.broadcast_to(np.where(self.is_held, _HELD_DAMPING_WIDTH, damping_widths), len(self.names))
        damped_covariance = self._invert_precision(self.search_precision + np.diag(widths**-2.0))
        return np.where(self.is_held, 0, damped_covariance @ self._compute_residual(score))

    def compute_mc_covariance(self, step: np.ndarray) -> np.ndarray:
        """Return an estimate's covariance from the noise in the mean simulated score, and in H @ `step`."""
        score_noise = self.J / len(self.scores)
        for length, draws in zip(step, self.responses, strict=True):
            score_noise = score_noise + length**2 * np.cov(draws, rowvar=False) / len(draws)
        gain = self.covariance @ self.weights
        return gain @ score_noise @ gain.T

    def compute_log_error_changes(self, column: int, responses: np.ndarray) -> np.ndarray:
        """Return the change in each log error bar when a row of `responses` is added to `column` of H."""
        gain = self.covariance @ self.weights
        return -(responses @ gain.T) * self.covariance[column] / np.diag(self.covariance)

    def _compute_residual(self, score: np.ndarray, prior_gradient: np.ndarray | None = None) -> np.ndarray:
        """Return the left side of the MUSE equation at the expansion point."""
        gradient = self.prior_gradient if prior_gradient is None else prior_gradient
        return (score - self.scores.mean(axis=0)) @ self.weights.T + gradient

    def _invert_precision(self, precision: np.ndarray) -> np.ndarray:
        """Return the inverse, or raise a `NotConvergedError` that names the degenerate parameters."""
        scales = np.sqrt(np.abs(np.diag(precision))) + np.finfo(float).tiny ** 0.25
        eigenvalues, eigenvectors = np.linalg.eigh((precision + precision.T) / (2 * np.outer(scales, scales)))
        if not eigenvalues[0] > _MIN_EIGENVALUE:
            loadings = np.abs(eigenvectors[:, 0])
            names = np.compress(loadings > loadings.max() / 3, self.names)
            raise NotConvergedError(
                f"the posterior has no peak in {' with '.join(names)}: fix it, merge bins, or give it "
                "a tighter prior"
            )
        return (eigenvectors / eigenvalues @ eigenvectors.T) / np.outer(scales, scales)
