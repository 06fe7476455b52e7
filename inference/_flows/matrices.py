"""Bartlett's coordinates for covariance matrices, which are independent under an inverse-Wishart."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flowjax.bijections import AbstractBijection
from jax import Array

from skymuse.inference._statistics.triangles import compute_regressions, pack_triangle, unpack_triangle

_MAX_FIT_DRAWS = 4000
# In units of each component's median variance.
_MIN_NOISE = 1e-9
# The candidates for the shrinkage, in units of the noise.
_SHRINKAGE_GRID = np.append(0, np.geomspace(0.005, 3, 20))


class BartlettBijection(AbstractBijection):
    """A bijection from unconstrained coordinates to the upper triangles of positive definite matrices.

    Each component has one coordinate for its variance conditional on the earlier components, and one for each
    of its regression coefficients on them. The first is the logarithm of that variance plus the noise, and
    tends to the logarithm of the variance alone where that is small. The others are the coefficients of
    signal plus noise, centred and divided by their errors.

    Attributes
    ----------
    unit : jax.Array, shape (matrices, components)
        Each component's rms. The other attributes are in this unit.
    noise : jax.Array, shape (matrices, components)
        The variance that the data add to the diagonal.
    mean_coefficients : jax.Array, shape (matrices, components, components)
        The centres of the regression coefficients.
    shrinkage : jax.Array, shape (matrices, components, components)
        A weak signal in an earlier component allows only a small coefficient on it. The coefficient's
        precision is multiplied by 1 + `shrinkage` / that component's conditional variance.
    transition_scale : jax.Array, shape (matrices, components)
        The value of ln(1 + variance / noise) at which the first coordinate changes between its two forms.
    """

    unit: Array
    noise: Array
    mean_coefficients: Array
    shrinkage: Array
    transition_scale: Array
    cond_shape: ClassVar[None] = None

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Build the bijection from the arrays of `fit_matrices`, whose keys are those of stored flows."""
        return cls(arrays["unit"], arrays["noise"], arrays["typical"], arrays["squeeze"], arrays["knee"])

    @property
    def shape(self) -> tuple[int, ...]:
        matrix_count, matrix_size = self.unit.shape
        return (matrix_count * matrix_size * (matrix_size + 1) // 2,)

    def inverse_and_log_det(self, y: Array, condition: Any = None) -> tuple[Array, Array]:
        matrix_count, matrix_size = self.unit.shape
        identity = jnp.eye(matrix_size)[None]
        signal = unpack_triangle(y.reshape(matrix_count, -1)) / self.unit[:, :, None] / self.unit[:, None, :]
        _, variances = compute_regressions(signal)
        coefficients, total_variances = compute_regressions(signal + self.noise[..., None] * identity)
        precision, errors = self._compute_coefficient_scales(variances)
        log_ratios = jnp.log1p(variances / self.noise) / self.transition_scale
        # Adding this to log_ratios inverts the softplus function.
        corrections = jnp.log(-jnp.expm1(-log_ratios))
        coordinates = (coefficients * precision - self.mean_coefficients) / errors
        coordinates += (log_ratios + corrections)[..., None] * identity

        earlier_counts = jnp.arange(matrix_size)[None]
        later_counts = earlier_counts[:, ::-1]
        log_dets = (
            corrections
            + jnp.log(self.transition_scale)
            + (1 + earlier_counts / 2) * jnp.log(variances + self.noise)
            + later_counts * jnp.log(total_variances)
            - jnp.log(precision).sum(axis=2) / 2
            + (matrix_size + 1) * jnp.log(self.unit)
        )
        return coordinates[:, *np.tril_indices(matrix_size)].ravel(), -jnp.sum(log_dets)

    def transform_and_log_det(self, x: Array, condition: Any = None) -> tuple[Array, Array]:
        matrix_count, matrix_size = self.unit.shape
        coordinates = jnp.zeros((matrix_count, matrix_size, matrix_size))
        coordinates = coordinates.at[:, *np.tril_indices(matrix_size)].set(x.reshape(matrix_count, -1))
        log_ratios = jax.nn.softplus(jnp.diagonal(coordinates, axis1=1, axis2=2))
        variances = self.noise * jnp.expm1(self.transition_scale * log_ratios)
        precision, errors = self._compute_coefficient_scales(variances)
        coefficients = (self.mean_coefficients + coordinates * errors) / precision

        signal = variances[..., None] * jnp.eye(matrix_size)[None]
        for row in range(1, matrix_size):
            leading_block = signal[:, :row, :row]
            row_coefficients = coefficients[:, row, :row]
            covariances = jnp.matvec(leading_block, row_coefficients) + self.noise[:, :row] * row_coefficients
            signal_coefficients = jnp.linalg.solve(leading_block, covariances[..., None])[..., 0]
            signal = signal.at[:, row, :row].set(covariances).at[:, :row, row].set(covariances)
            signal = signal.at[:, row, row].add(jnp.vecdot(covariances, signal_coefficients))
        y = pack_triangle(signal * self.unit[:, :, None] * self.unit[:, None, :]).ravel()
        return y, -self.inverse_and_log_det(y)[1]

    def _compute_coefficient_scales(self, variances: Array) -> tuple[Array, Array]:
        """Return each coefficient's precision factor, and the error of their product."""
        precision = 1 + self.shrinkage / variances[:, None]
        return precision, jnp.sqrt(precision * (variances + self.noise)[..., None])


def fit_matrices(draws: np.ndarray, matrix_size: int, noise: Any) -> dict[str, np.ndarray]:
    """Return the arrays of a `BartlettBijection`, with the shrinkage of maximum likelihood on a grid.

    Parameters
    ----------
    draws
        Shape (draws, columns): each row is the upper triangles of consecutive matrices.
    matrix_size
        The number of components.
    noise
        Broadcastable to (matrices, components): the variance that the data add to the diagonal.
    """
    triangle_size = matrix_size * (matrix_size + 1) // 2
    draw_count, column_count = draws.shape
    if matrix_size < 1 or column_count % triangle_size:
        raise ValueError(
            f"{column_count} columns are not the upper triangles of {matrix_size} x {matrix_size} matrices"
        )
    thinned = draws[:: draw_count // _MAX_FIT_DRAWS + 1]
    signal = unpack_triangle(thinned.reshape(len(thinned), -1, triangle_size))
    if not np.all(compute_regressions(signal)[1] > 0):
        raise ValueError(
            "the matrices must be positive definite, each given as its upper triangle, row by row"
        )
    median_diagonal = np.median(np.diagonal(signal, axis1=2, axis2=3), axis=0)
    unit = np.sqrt(median_diagonal)
    noise = np.maximum(noise / median_diagonal, _MIN_NOISE)
    signal = signal / unit[:, :, None] / unit[:, None, :]
    coefficients, _ = compute_regressions(signal + noise[..., None] * np.eye(matrix_size))
    _, variances = compute_regressions(signal)

    shrinkages = np.tri(matrix_size, k=-1) * noise[:, None] * _SHRINKAGE_GRID[:, None, None, None]
    weights = 1 / (variances + noise)[..., None]
    means, losses = [], []
    for shrinkage in shrinkages:
        precision = 1 + shrinkage / variances[..., None, :]
        mean = np.sum(weights * coefficients, axis=0) / np.sum(weights / precision, axis=0)
        residual_variance = np.mean(weights * (coefficients * precision - mean) ** 2 / precision, axis=0)
        means.append(mean)
        # Only the strict lower triangle has coefficients. Adding 1 elsewhere keeps the logarithm finite.
        losses.append(np.log(residual_variance + np.tri(matrix_size).T) - np.log(precision).mean(axis=0))
    best_indices = np.argmin(losses, axis=0, keepdims=True)
    return {
        "knee": np.std(np.log1p(variances / noise), axis=0),
        "unit": unit,
        "noise": noise,
        "typical": np.take_along_axis(np.array(means), best_indices, axis=0)[0],
        "squeeze": np.take_along_axis(shrinkages, best_indices, axis=0)[0],
    }
