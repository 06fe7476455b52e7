"""The likelihood of bandpowers that a mask couples.

Deconvolved bandpowers need not be positive definite, so the skew is not removed from them. Multiplying them
by their precision matrix restores the coupling, and gives each bin's sum of squares of the filtered modes.
That is close to a Wishart matrix, and the coordinates of `gaussianisation` apply to it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._likelihood.bandpowers import Bandpowers
from skymuse.inference._likelihood.gaussianisation import (
    compute_inverse_cholesky,
    compute_spectrum_jacobians,
    gaussianise_cholesky_ratio,
    linearise_cholesky_ratio,
)
from skymuse.inference._statistics.triangles import pack_triangle, unpack_triangle
from skymuse.model._almanac.matrices import compose_symmetric_matrices
from skymuse.model._core.arguments import convert_arguments
from skymuse.model._geometry.flat_sky import cast_to_default_dtype

# The lower limit on the eigenvalues of a bin's measured matrix, relative to its fiducial expectation.
_MIN_EIGENVALUE = 0.03
_FINITE_DIFFERENCE_STEP = 1e-3


class _CoupledStatistics(NamedTuple):
    """The coupled matrices, in a basis in which their fiducial expectation is the identity.

    Attributes
    ----------
    mixing
        The derivative of their upper triangles with respect to the bandpowers, in units of the errors.
    measured_factors
        Shape (bins, n, n): the Cholesky factors of the measured matrices.
    centre, whitening
        The centre and the inverse Cholesky factor of the Gaussian in the coordinates of `gaussianisation`.
    """

    mixing: np.ndarray
    measured_factors: np.ndarray
    centre: np.ndarray
    whitening: np.ndarray


@dataclass(frozen=True, eq=False)
class CoupledBandpowers(Bandpowers):
    """Quadratic estimates on the sphere. Their `covariance` is that of a sky with the `fiducial` spectra.

    Attributes
    ----------
    filtered_power : numpy.ndarray, shape (bandpowers,)
        For each bin, the inverse of the fiducial covariance of an inverse-variance filtered mode. It is about
        the signal plus noise, divided by the sky fraction.
    """

    filtered_power: np.ndarray | None = None

    _columns = (*Bandpowers._columns, "filtered_power")

    @convert_arguments
    def compute_log_likelihood(self, predicted: Array) -> Array:
        """Compute -chi^2 / 2 of the coupled matrices.

        Parameters
        ----------
        predicted : jax.Array, shape (bandpowers,)
            A theory's bandpowers.

        Returns
        -------
        jax.Array, shape ()
            The log-likelihood, or -inf if the theory's coupled matrices are not positive definite.
        """
        if self.offset is None:
            return super().compute_log_likelihood(predicted)
        mixing, measured_factors, centre, whitening = map(cast_to_default_dtype, self._statistics)
        deviations = self._standardise_residuals(predicted, self._covariance_origin)
        changes = unpack_triangle((mixing @ deviations).reshape(len(measured_factors), -1))
        inverse_factors = compute_inverse_cholesky(jnp.eye(self.matrix_size)[None] + changes)
        coordinates = gaussianise_cholesky_ratio(inverse_factors @ measured_factors).ravel()
        log_likelihood = -jnp.sum((whitening @ (coordinates - centre)) ** 2) / 2
        return jnp.where(jnp.isnan(log_likelihood), -jnp.inf, log_likelihood)

    @convert_arguments
    def compute_pulls(self, predicted: Array) -> Array:
        """Compute the residuals in units of the fiducial errors.

        Parameters
        ----------
        predicted : jax.Array, shape (bandpowers,)
            A theory's bandpowers.

        Returns
        -------
        jax.Array, shape (bandpowers,)
            (`predicted` - `estimate`) / standard deviation.
        """
        return self._standardise_residuals(predicted, self.estimate)

    @property
    def _covariance_origin(self) -> np.ndarray:
        assert self.fiducial is not None
        return self.fiducial

    @cached_property
    def _statistics(self) -> _CoupledStatistics:
        from scipy.linalg import block_diag

        (rows,) = self._matrix_rows
        assert self.filtered_power is not None
        identity = np.eye(self.matrix_size)
        mode_counts = ((self.ell_max + 1) ** 2 - self.ell_min**2)[rows[:, 0], None, None]
        jacobians = compute_spectrum_jacobians(np.linalg.cholesky(unpack_triangle(self.filtered_power[rows])))
        # The linearised coordinates are root' times the whitened residuals.
        root = -self._whitening_matrix @ block_diag(*(2 / mode_counts * jacobians / self._errors[rows, None]))
        covariance = root.T @ root
        element_scales = np.tile(pack_triangle(np.where(identity, 1, 0.5**0.5)), len(rows))
        mixing = element_scales[:, None] * root.T @ self._whitening_matrix
        changes = mixing @ ((self.estimate - self.fiducial) / self._errors)
        eigenvalues, eigenvectors = np.linalg.eigh(identity + unpack_triangle(changes[rows]))
        measured = compose_symmetric_matrices(np.maximum(eigenvalues, _MIN_EIGENVALUE), eigenvectors)

        # With this centre, the log-likelihood's gradient at the truth has zero mean to second order in the
        # fluctuations. It vanishes for independent Wishart matrices, whose likelihood is exact.
        means = _compute_mean_coordinates(covariance[rows[:, :, None], rows[:, None]], self.matrix_size)
        unit_means = _compute_mean_coordinates(np.eye(rows.shape[1]), self.matrix_size)
        centre = means.ravel() - covariance @ np.tile(unit_means, len(rows))
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        return _CoupledStatistics(mixing, np.linalg.cholesky(measured), centre, whitening)


def _compute_mean_coordinates(covariances: np.ndarray, matrix_size: int) -> np.ndarray:
    """Return the coordinates' mean to second order, given the covariance of their first-order terms."""
    steps = linearise_cholesky_ratio(
        _FINITE_DIFFERENCE_STEP * np.linalg.cholesky(covariances).mT, matrix_size
    )
    matrices = np.eye(matrix_size) + np.multiply.outer([1, -1], steps + steps.mT)
    coordinates = gaussianise_cholesky_ratio(np.linalg.cholesky(matrices))
    return coordinates.sum(axis=(0, -2)) / (2 * _FINITE_DIFFERENCE_STEP**2)
