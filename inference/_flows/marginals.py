"""Normalise each column's marginal distribution: an optional logarithm, then a sinh-arcsinh transform."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flowjax.bijections import AbstractBijection
from jax import Array
from scipy import stats

from skymuse.model._core.arguments import get_array_module

_PARAMETER_COUNT = 6
_QUANTILE_COUNT = 61
_ITERATION_COUNT = 60
_FINITE_DIFFERENCE_STEP = 1e-6
# A column's logarithm is taken only if that lowers the fit's chi-squared by this much.
_MIN_CHI_SQUARED_REDUCTION = 4.0


class MarginalBijection(AbstractBijection):
    """An elementwise bijection from standard normals to the columns.

    Attributes
    ----------
    log_unit : jax.Array, shape (columns,)
        The unit in which a column's logarithm is taken, or 0 for no logarithm.
    location, scale : jax.Array, shape (columns,)
        The standardisation that follows the logarithm.
    parameters : jax.Array, shape (6, columns)
        The parameters of `_apply_sinh_arcsinh`.
    """

    log_unit: Array
    location: Array
    scale: Array
    parameters: Array
    cond_shape: ClassVar[None] = None

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Build the bijection from the arrays of `fit_marginals`, whose keys are those of stored flows."""
        return cls(arrays["unit"], arrays["centre"], arrays["width"], arrays["form"])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.location.shape

    def inverse_and_log_det(self, y: Array, condition: Any = None) -> tuple[Array, Array]:
        is_logarithmic = self.log_unit > 0
        unit = jnp.where(is_logarithmic, self.log_unit, 1)
        logarithms = jnp.log(jnp.where(is_logarithmic, y / unit, 1))
        standardised = (jnp.where(is_logarithmic, logarithms, y) - self.location) / self.scale
        normals, derivatives = _apply_sinh_arcsinh(standardised, self.parameters)
        return normals, jnp.sum(jnp.log(derivatives) - logarithms - jnp.log(self.scale) - jnp.log(unit))

    def transform_and_log_det(self, x: Array, condition: Any = None) -> tuple[Array, Array]:
        is_logarithmic = self.log_unit > 0
        values = self.location + self.scale * _invert_sinh_arcsinh(x, self.parameters)
        y = jnp.where(is_logarithmic, self.log_unit * jnp.exp(jnp.where(is_logarithmic, values, 0)), values)
        return y, -self.inverse_and_log_det(y)[1]


def fit_marginals(draws: np.ndarray, is_positive: np.ndarray, ess: float) -> dict[str, np.ndarray]:
    """Return the arrays of the `MarginalBijection` that best maps each column's quantiles to normal scores.

    Parameters
    ----------
    draws
        Shape (draws, columns).
    is_positive
        Shape (columns,): whether the column's logarithm may be taken.
    ess
        The effective sample size of `draws`.
    """
    normal_scores = np.linspace(-1, 1, _QUANTILE_COUNT) * stats.norm.isf(1 / len(draws))
    quantiles = np.quantile(draws, stats.norm.cdf(normal_scores), axis=0)
    linear_arrays, linear_chi_squared = _fit_quantiles(
        normal_scores, quantiles, np.zeros(draws.shape[1]), ess
    )
    if not is_positive.any():
        return linear_arrays
    log_unit = np.where(is_positive, quantiles[_QUANTILE_COUNT // 2], 0)
    log_arrays, log_chi_squared = _fit_quantiles(normal_scores, quantiles, log_unit, ess)
    # A cross spectrum can be positive in every draw by chance, and must keep its support below zero.
    is_logarithmic = log_chi_squared < linear_chi_squared - _MIN_CHI_SQUARED_REDUCTION
    return {name: np.where(is_logarithmic, log_arrays[name], linear_arrays[name]) for name in linear_arrays}


def _fit_quantiles(
    normal_scores: np.ndarray, quantiles: np.ndarray, log_unit: np.ndarray, ess: float
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the bijection's arrays for this `log_unit`, and each column's chi-squared."""
    ratios = np.divide(quantiles, log_unit, out=np.ones_like(quantiles), where=log_unit > 0)
    quantiles = np.where(log_unit > 0, np.log(ratios), quantiles)
    lower, location, upper = quantiles[np.searchsorted(normal_scores, [-1, -1e-9, 1])]
    scale = (upper - lower) / 2
    standardised = (quantiles - location) / scale
    densities = stats.norm.pdf(normal_scores)
    weights = np.sqrt(ess * densities / densities.sum())[:, None]

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        """Return the weighted residuals, then those of a Normal(0, 2) prior around the identity."""
        normals, _ = _apply_sinh_arcsinh(standardised, parameters)
        return np.concatenate([weights * (normals - normal_scores[:, None]), parameters / 2])

    parameters = _solve_least_squares(compute_residuals, log_unit.size)
    arrays = {"unit": log_unit, "centre": location, "width": scale, "form": parameters}
    return arrays, np.sum(compute_residuals(parameters) ** 2, axis=0)


def _apply_sinh_arcsinh(values: Any, parameters: Any) -> tuple[Any, Any]:
    """Return the transformed values and the derivatives, in NumPy or JAX.

    Parameters of zero give the identity, and an exponent near zero normalises power-law tails.
    """
    xp = get_array_module(values)
    input_shift, log_input_scale, log_exponent, skew, output_shift, log_gain = parameters
    scaled = (values - input_shift) * xp.exp(-log_input_scale)
    exponent = xp.exp(log_exponent)
    angle = exponent * xp.arcsinh(scaled) - skew
    normals = output_shift + xp.exp(log_gain + log_input_scale) * xp.sinh(angle) / exponent
    return normals, xp.exp(log_gain) * xp.cosh(angle) / xp.hypot(1, scaled)


def _invert_sinh_arcsinh(normals: Array, parameters: Array) -> Array:
    """Return the values that `_apply_sinh_arcsinh` maps to `normals`."""
    input_shift, log_input_scale, log_exponent, skew, output_shift, log_gain = parameters
    exponent = jnp.exp(log_exponent)
    angle = jnp.arcsinh((normals - output_shift) * exponent / jnp.exp(log_gain + log_input_scale))
    return input_shift + jnp.exp(log_input_scale) * jnp.sinh((angle + skew) / exponent)


@np.errstate(all="ignore")
def _solve_least_squares(
    compute_residuals: Callable[[np.ndarray], np.ndarray], column_count: int
) -> np.ndarray:
    """Return parameters of shape (6, columns), by the Levenberg-Marquardt method.

    Vectorising over columns is about a hundred times faster than solving for each in turn.
    """
    parameters = np.zeros((_PARAMETER_COUNT, column_count))
    damping = np.full(column_count, 0.1)
    identity = np.eye(_PARAMETER_COUNT)
    for _ in range(_ITERATION_COUNT):
        residuals = compute_residuals(parameters)
        differences = [
            compute_residuals(parameters + _FINITE_DIFFERENCE_STEP * direction[:, None]) - residuals
            for direction in identity
        ]
        jacobians = np.array(differences).T / _FINITE_DIFFERENCE_STEP
        hessians = jacobians.mT @ jacobians * (1 + damping[:, None, None] * identity)
        proposal = parameters - np.linalg.solve(hessians, jacobians.mT @ residuals.T[..., None])[..., 0].T
        is_accepted = np.sum(compute_residuals(proposal) ** 2, axis=0) < np.sum(residuals**2, axis=0)
        parameters = np.where(is_accepted, proposal, parameters)
        damping = damping * np.where(is_accepted, 0.3, 4)
    return parameters
