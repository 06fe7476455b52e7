"""The peak and curvature of the likelihood of binned covariance matrices, from draws of their posterior.

The draws' mean and mode are biased estimates of the peak. The prior, the volume of the marginalised
components and the positivity constraint shift every bin in the same direction. `bin_draws` corrects each bin
for all three, and this module then corrects for the correlations between bins.
"""

from typing import NamedTuple

import numpy as np

from skymuse.inference._likelihood.bin_draws import BinDraws
from skymuse.inference._likelihood.gaussianisation import compute_spectrum_jacobians
from skymuse.inference._statistics.triangles import pack_triangle
from skymuse.inference._statistics.whitening import fit_sparse_whitening
from skymuse.model._almanac.matrices import compose_symmetric_matrices

_NEWTON_ITERATION_COUNT = 8
# A bin has converged if its last Newton step is smaller than this many sigma.
_STEP_TOLERANCE = 0.1
# The curvature is averaged over neighbouring bins until it has about this ESS for each element of a matrix.
_POOLED_ESS = 1000


class LikelihoodPeak(NamedTuple):
    """The maximum of the likelihood, and the size of the corrections that gave it.

    Attributes
    ----------
    totals
        Shape (bins, n, n): the signal plus noise.
    covariance
        The covariance of the upper triangles of `totals`.
    prior_shift_sigmas
        The total correction of the selected bins' amplitude, in sigma, under the prior |C|^q alone. The
        factor |C + N|^p is excluded, because it cancels the shift of well-measured spectra but not that of
        B modes near 0, which a mask transfers to E.
    coupling_sigmas
        The correction of that amplitude for the correlations between bins, in sigma.
    """

    totals: np.ndarray
    covariance: np.ndarray
    prior_shift_sigmas: float
    coupling_sigmas: float


class _MarginalPeaks:
    """The peak of each bin's marginal likelihood, by Newton's method. Each array has a leading axis of bins.

    Attributes
    ----------
    covariance_roots
        The symmetric square root of the likelihood's covariance, in the coordinates of `gaussianisation`.
        The attributes below are in those coordinates, whitened by it.
    mean_offsets, draw_whitening
        The draws' mean, and the inverse square root of their covariance.
    total_power_offsets
        The part of `mean_offsets` that the prior's factor |C + N|^p causes, to first order.
    whitened_draws
        Shape (bins, draws, elements): the draws, with mean 0 and identity covariance in each bin.
    """

    def __init__(self, bins: list[BinDraws], edges: np.ndarray, ess: float) -> None:
        self._bins = bins
        mode_counts = np.diff(edges**2)[:, None, None]
        pooling = _compute_pooling_weights(edges, ess, bins[0].selected_count)
        for _ in range(_NEWTON_ITERATION_COUNT):
            moments = [draws.compute_moments() for draws in bins]
            means, gradients, numerators, covariances = map(np.array, zip(*moments, strict=True))
            pooled_inverses = np.linalg.inv(np.tensordot(pooling, mode_counts * covariances, 1))
            precisions = mode_counts * np.tensordot(pooling, numerators, 1) @ pooled_inverses
            eigenvalues, eigenvectors = np.linalg.eigh((precisions + precisions.mT) / 2)
            self.covariance_roots = compose_symmetric_matrices(np.abs(eigenvalues) ** -0.5, eigenvectors)
            whitened_means = np.linalg.solve(self.covariance_roots, means[..., None])[..., 0]
            steps = whitened_means - np.matvec(self.covariance_roots, gradients)
            self.shift_peaks(steps)
        self.has_converged = (eigenvalues[:, 0] > 0) & (np.abs(steps).max(axis=1) < _STEP_TOLERANCE)

        coordinates = np.array([draws.compute_coordinates() for draws in bins])
        deviations = coordinates @ np.linalg.inv(self.covariance_roots)
        draw_count = deviations.shape[1]
        self.mean_offsets = deviations.mean(axis=1)
        deviations -= self.mean_offsets[:, None]
        log_priors = [draws.log_total_power_prior for draws in bins]
        self.total_power_offsets = np.vecmat(log_priors, deviations) / draw_count
        eigenvalues, eigenvectors = np.linalg.eigh(deviations.mT @ deviations / draw_count)
        self.draw_whitening = compose_symmetric_matrices(eigenvalues**-0.5, eigenvectors)
        self.whitened_draws = deviations @ self.draw_whitening

    def shift_peaks(self, steps: np.ndarray) -> None:
        """Move each bin's peak by `steps`, in sigma, of shape (bins, elements)."""
        for draws, step in zip(self._bins, np.matvec(self.covariance_roots, steps), strict=True):
            draws.shift_peak(step)


def find_likelihood_peak(
    bins: list[BinDraws], edges: np.ndarray, ess: float, is_selected: np.ndarray
) -> LikelihoodPeak:
    """Return the peak for consecutive bins with these `edges`. Only the selected bins must converge."""
    from scipy.linalg import block_diag

    peaks = _MarginalPeaks(bins, edges, ess)
    failed_edges = edges[:-1][is_selected & ~peaks.has_converged]
    if failed_edges.size:
        raise ValueError(
            f"the chains do not determine the likelihood's peak in the bin from l = {failed_edges[0]}: "
            "exclude it from the range, or sample again with wider bins or a higher --min-ess"
        )
    correlation = _estimate_correlation(peaks.whitened_draws, ess)

    def compute_coupling(offsets: np.ndarray) -> np.ndarray:
        """Return the correction for the shifts that each bin's prior causes in the other bins."""
        whitened = np.matvec(peaks.draw_whitening, offsets)
        correlated = (correlation @ whitened.ravel()).reshape(whitened.shape)
        return np.matvec(peaks.draw_whitening, whitened - correlated)

    coupling = compute_coupling(peaks.mean_offsets)
    peaks.shift_peaks(coupling)
    cholesky_factors = np.array([draws.peak_cholesky for draws in bins])
    jacobian = block_diag(*(compute_spectrum_jacobians(cholesky_factors) @ peaks.covariance_roots))

    # The response of the whitened coordinates to one amplitude of the signal in all selected bins.
    signal_fractions = pack_triangle(np.array([np.diag(draws.signal_fractions) for draws in bins]))
    response = np.linalg.solve(peaks.covariance_roots, signal_fractions[..., None])[is_selected].ravel()
    is_selected_row = np.repeat(is_selected, signal_fractions.shape[1])
    weights = np.linalg.solve(correlation[np.ix_(is_selected_row, is_selected_row)], response)

    def project_on_amplitude(shifts: np.ndarray) -> float:
        return abs(weights @ shifts[is_selected].ravel()) / np.sqrt(weights @ response)

    power_law_offsets = peaks.mean_offsets - peaks.total_power_offsets
    return LikelihoodPeak(
        totals=cholesky_factors @ cholesky_factors.mT,
        covariance=jacobian @ correlation @ jacobian.T,
        prior_shift_sigmas=project_on_amplitude(power_law_offsets - compute_coupling(power_law_offsets)),
        coupling_sigmas=project_on_amplitude(coupling),
    )


def _compute_pooling_weights(edges: np.ndarray, ess: float, matrix_size: int) -> np.ndarray:
    """Return the weights, of shape (bins, bins), with which each bin's curvature is averaged with others."""
    indices = np.arange(edges.size - 1)
    distances = (indices[:, None] - indices) * ess / (_POOLED_ESS * matrix_size * (matrix_size + 1) / 2)
    # On a masked sky a narrow bin has more variance per mode, so bins of different widths are not averaged.
    log_widths = np.log(np.diff(edges))
    return np.exp(-np.pi * distances**2 - 2 * (log_widths[:, None] - log_widths) ** 2)


def _estimate_correlation(whitened_draws: np.ndarray, ess: float) -> np.ndarray:
    """Return the correlation matrix of all bins' elements, through a sparse inverse Cholesky factor."""
    element_count = whitened_draws.shape[2]
    columns = np.hstack(list(whitened_draws))
    sample_correlation = columns.T @ columns / len(columns)
    whitening = fit_sparse_whitening(sample_correlation, ess, lags=(element_count, 2 * element_count))
    factor = np.linalg.inv(whitening)
    factor /= np.linalg.norm(factor, axis=1, keepdims=True)
    return factor @ factor.T
