"""One bin's posterior draws, and the moments from which Stein's identity gives the likelihood's peak.

The draws' density is the likelihood times three known factors: the prior, the volume of the components that
are marginalised, and a weight that vanishes where the signal matrix is singular. Their product is called the
non-likelihood factor here. With that weight the density p vanishes on its boundary, so Stein's identity
holds: the mean of f' + f (ln p)' is 0 for any function f.
"""

from typing import NamedTuple

import numpy as np

from skymuse.inference._likelihood.gaussianisation import (
    compute_inverse_cholesky,
    compute_signed_deviance,
    gaussianise_cholesky_ratio,
    get_diagonal_mask,
    linearise_cholesky_ratio,
)
from skymuse.inference._statistics.triangles import compute_regressions, pack_triangle

# The largest change of any coordinate in one step.
_MAX_STEP = 1.0
# The derivatives of the coordinates have a removable singularity at t = 0, so smaller t are replaced by this.
_MIN_LOG_RATIO = 1e-3


class SteinMoments(NamedTuple):
    """Weighted moments of the coordinates x, and of the gradient g of the log non-likelihood factor.

    The likelihood's precision matrix in x is `numerator` @ inverse(`covariance`).

    Attributes
    ----------
    mean, mean_gradient
        The means of x and of g.
    numerator
        The identity plus the covariance of g with x.
    covariance
        The covariance of x.
    """

    mean: np.ndarray
    mean_gradient: np.ndarray
    numerator: np.ndarray
    covariance: np.ndarray


class BinDraws:
    """The weighted draws of one bin's selected components, with the current estimate of their peak.

    Parameters
    ----------
    signal
        Shape (draws, components, components): the draws of C.
    noise
        Shape (components,): the diagonal of N.
    selected_count
        The number of leading components whose likelihood is required. The others are marginalised.
    prior_exponent, prior_scale, total_power_exponent
        The draws' prior is |C|^prior_exponent exp(-tr(prior_scale C^-1) / 2) |C + N|^total_power_exponent.

    Attributes
    ----------
    log_total_power_prior
        Shape (draws,): the logarithm of the prior's last factor, up to a constant.
    signal_fractions
        Shape (selected_count,): the median ratio of the signal's conditional variance to the total's.
    """

    def __init__(
        self,
        signal: np.ndarray,
        noise: np.ndarray,
        selected_count: int,
        prior_exponent: float,
        prior_scale: np.ndarray | None,
        total_power_exponent: float,
    ) -> None:
        self.selected_count = selected_count
        # All matrices are in units of each component's rms.
        self._rms = np.sqrt(np.median(np.diagonal(signal, axis1=1, axis2=2), axis=0) + noise)
        unit = np.outer(self._rms, self._rms)
        signal = signal / unit
        totals = signal + np.diag(noise / self._rms**2)
        self.log_total_power_prior = total_power_exponent * np.linalg.slogdet(totals)[1]
        signal_fractions = compute_regressions(signal)[1] / compute_regressions(totals)[1]
        self.signal_fractions = np.median(signal_fractions[:, :selected_count], axis=0)
        determinant_ratios = np.prod(signal_fractions, axis=1)
        weights = determinant_ratios / (determinant_ratios + np.median(determinant_ratios) / 2)
        self._weights = weights / weights.sum()

        signal_inverse = np.linalg.inv(signal)
        weight_gradients = (1 - weights)[:, None, None] * (signal_inverse - np.linalg.inv(totals))
        gradients = prior_exponent * signal_inverse + weight_gradients
        if prior_scale is not None:
            gradients += signal_inverse @ (prior_scale / unit) @ signal_inverse / 2
        # Project onto the selected block, at a fixed regression of the other components on it.
        factors = np.linalg.cholesky(totals)[..., :selected_count]
        determinant_exponent = len(noise) - selected_count + total_power_exponent
        block_gradients = factors.mT @ gradients @ factors + determinant_exponent * np.eye(selected_count)
        self._gradients = block_gradients @ factors[:, :selected_count].mT

        self._inverse_factors = compute_inverse_cholesky(totals[:, :selected_count, :selected_count])
        mean_precision = np.mean(self._inverse_factors.mT @ self._inverse_factors, axis=0)
        self._peak_factor = np.linalg.cholesky(np.linalg.inv(mean_precision))

    @property
    def peak_cholesky(self) -> np.ndarray:
        """The Cholesky factor of the selected signal plus noise at the estimated peak, in physical units."""
        return self._rms[: self.selected_count, None] * self._peak_factor

    def compute_coordinates(self) -> np.ndarray:
        """Return the draws in the coordinates of `gaussianisation`, centred on the estimated peak."""
        return gaussianise_cholesky_ratio(self._inverse_factors @ self._peak_factor)

    def compute_moments(self) -> SteinMoments:
        """Return the moments in the coordinates that are centred on the estimated peak."""
        coordinates = self.compute_coordinates()
        gradients = self._compute_coordinate_gradients()
        mean = self._weights @ coordinates
        weighted_deviations = (coordinates - mean) * self._weights[:, None]
        return SteinMoments(
            mean=mean,
            mean_gradient=self._weights @ gradients,
            numerator=np.eye(mean.size) + gradients.T @ weighted_deviations,
            covariance=(coordinates - mean).T @ weighted_deviations,
        )

    def shift_peak(self, step: np.ndarray) -> None:
        """Move the estimated peak to the point whose coordinates are `step`, to second order."""
        change = linearise_cholesky_ratio(np.clip(step, -_MAX_STEP, _MAX_STEP), self.selected_count)
        diagonal = np.diag(change)
        ratio = np.tril(change, -1) + np.diag(np.exp(diagonal - diagonal**2 / 3))
        self._peak_factor = self._peak_factor @ np.linalg.inv(ratio)

    def _compute_coordinate_gradients(self) -> np.ndarray:
        """Return the gradient of the log non-likelihood factor, with the coordinates' log Jacobian."""
        size = self.selected_count
        gradients = pack_triangle((-2 * self._gradients @ np.linalg.inv(self._peak_factor).T).mT) / 2**0.5
        diagonal = np.diagonal(self._inverse_factors @ self._peak_factor, axis1=1, axis2=2)
        t = 2 * np.log(diagonal)
        t = np.where(np.abs(t) < _MIN_LOG_RATIO, _MIN_LOG_RATIO, t)
        deviance = compute_signed_deviance(t)
        deviance_derivative = np.expm1(t) / deviance
        jacobian_gradient = (
            np.arange(size) / 2 - size - (np.exp(t) / np.expm1(t) - deviance_derivative / deviance)
        )
        is_diagonal = get_diagonal_mask(size)
        t_gradients = gradients[:, is_diagonal] * diagonal / 2**0.5 + jacobian_gradient
        gradients[:, is_diagonal] = t_gradients / deviance_derivative
        return gradients
