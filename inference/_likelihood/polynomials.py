"""Polynomials in whitened parameters, and their weighted least-squares fits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations_with_replacement
from math import comb
from typing import Any, Self

import jax
import numpy as np

from skymuse.model._cosmology.parameters import FEEDBACK, TENSOR_RATIO

MAX_DEGREE = 3
_MIN_POINTS_PER_TERM = 1.15
# The spectra are close to power laws in the other parameters, so the polynomial takes their logarithms.
_LINEAR_PARAMETERS = ("logA", "n_s", "tau", TENSOR_RATIO, FEEDBACK)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WhitenedVariables:
    """An affine function of cosmological parameters, or of their logarithms, that is white in a posterior.

    Attributes
    ----------
    centre, whitening
        Shapes (parameters,) and (parameters, parameters).
    """

    centre: Any
    whitening: Any
    names: tuple[str, ...] = field(metadata={"static": True})

    @classmethod
    def from_draws(cls, names: Sequence[str], draws: Mapping[str, Any]) -> Self:
        """Whiten the `draws` of the parameters `names`, which may be empty."""
        values = _stack_parameters(np, names, draws)
        deviations = values - values.mean(axis=0)
        covariance = deviations.T @ deviations / (len(values) - 1)
        return cls(values.mean(axis=0), np.linalg.inv(np.linalg.cholesky(covariance)).T, tuple(names))

    def transform_values(self, xp: Any, values: Mapping[str, Any]) -> Any:
        """Return the variables along a new last axis. `xp` is NumPy or `jax.numpy`."""
        return (_stack_parameters(xp, self.names, values) - self.centre) @ self.whitening


def compute_monomials(xp: Any, variables: Any) -> Any:
    """Return all monomials of the last axis up to `MAX_DEGREE`, in order of increasing degree."""
    padded = xp.concatenate([xp.ones((*variables.shape[:-1], 1)), variables], axis=-1)
    first, second, third = np.transpose(
        list(combinations_with_replacement(range(padded.shape[-1]), MAX_DEGREE))
    )
    return padded[..., first] * padded[..., second] * padded[..., third]


def list_degrees(variable_count: int) -> np.ndarray:
    """Return the degree of each of `compute_monomials`."""
    term_counts = [comb(variable_count + degree, degree) for degree in range(MAX_DEGREE + 1)]
    return np.repeat(np.arange(MAX_DEGREE + 1), np.diff(term_counts, prepend=0))


def compute_pseudoinverse(terms: np.ndarray, degrees: np.ndarray, variables: np.ndarray) -> np.ndarray:
    """Return the matrix from values at points to the coefficients of the highest degree that they determine.

    Parameters
    ----------
    terms, degrees
        Shapes (points, terms) and (terms,). A term that is zero at every point is not fitted.
    variables
        Shape (points, variables): the whitened parameters. Distant points get less weight.
    """
    is_present = terms.any(axis=0)
    # Points that differ only in parameters on which these terms do not depend count once.
    point_count = len(np.unique(terms, axis=0))
    allowed_degrees = [
        degree
        for degree in range(2, MAX_DEGREE + 1)
        if _MIN_POINTS_PER_TERM * np.sum(is_present & (degrees <= degree)) <= point_count
    ]
    is_fitted = is_present & (degrees <= max(allowed_degrees, default=1))
    weights = (1 + np.sum(variables**2, axis=1, keepdims=True) / (4 * max(variables.shape[1], 1))) ** -2
    pseudoinverse = np.zeros(terms.shape[::-1])
    pseudoinverse[is_fitted] = np.linalg.pinv(weights * terms[:, is_fitted]) * weights.T
    return pseudoinverse


def _stack_parameters(xp: Any, names: Sequence[str], values: Mapping[str, Any]) -> Any:
    """Stack the parameters, or their logarithms, along a new last axis."""
    columns = [
        xp.asarray(values[name]) if name in _LINEAR_PARAMETERS else xp.log(values[name]) for name in names
    ]
    return xp.stack(columns, -1) if columns else xp.zeros((*np.shape(next(iter(values.values()))), 0))
