"""A polynomial in the cosmological parameters that emulates CAMB's CMB spectra within a posterior."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._cosmology.components import PRIMORDIAL_B, ComponentPairs
from skymuse.model._cosmology.parameters import TENSOR_RATIO

# The parameters change the spectra smoothly, so that change is interpolated between knots. Their spacing is
# the lesser of these: a fraction of the multipole, and a small fraction of the acoustic peaks' period.
_RELATIVE_KNOT_SPACING, _MAX_KNOT_SPACING = 1 / 32, 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CmbEmulator:
    """Polynomials for the logarithm of each auto spectrum, and for each cross spectrum's correlation.

    Attributes
    ----------
    constants
        Shape (spectra, multipoles): the polynomials' constant terms.
    coefficients
        Shape (terms - 1, spectra * knots): those of all other terms.
    has_power
        Shape (spectra, multipoles): whether both auto spectra are positive. Elsewhere the output is zero.
    auto_indices
        For each spectrum, the indices in `spectrum_names` of the auto spectra of its two components.
    tensor_names
        The spectra that are nearly proportional to a free r. Their polynomials are for their ratios to it.
    """

    constants: Any
    coefficients: Any
    has_power: Any
    spectrum_names: tuple[str, ...] = field(metadata={"static": True})
    auto_indices: tuple[tuple[int, int], ...] = field(metadata={"static": True})
    tensor_names: tuple[str, ...] = field(metadata={"static": True})

    @classmethod
    def fit_spectra(
        cls,
        points: Mapping[str, Any],
        spectra: Sequence[Mapping[str, Any]],
        pairs: ComponentPairs,
        pseudoinverse: np.ndarray,
    ) -> Self:
        """Fit the spectra at the training points.

        Parameters
        ----------
        points
            By parameter, its values at the training points.
        spectra
            For each point, C_l by name.
        pairs
            The components of each spectrum to emulate.
        pseudoinverse
            Shape (terms, points): the matrix from values at the points to coefficients.
        """
        component_pairs = list(pairs.values())
        auto_indices = tuple(
            (component_pairs.index((first, first)), component_pairs.index((second, second)))
            for first, second in component_pairs
        )
        values = np.array([[tables[name] for name in pairs] for tables in spectra])
        tensor_names = tuple(name for name in pairs if PRIMORDIAL_B in pairs[name] and TENSOR_RATIO in points)
        for name in tensor_names:
            values[:, list(pairs).index(name)] /= np.reshape(points[TENSOR_RATIO], (-1, 1))
        targets, has_power = _compute_targets(values, auto_indices)
        knots = _choose_knots(targets.shape[-1])
        return cls(
            np.tensordot(pseudoinverse[0], targets, 1),
            pseudoinverse[1:] @ targets[..., knots].reshape(len(targets), -1),
            has_power,
            tuple(pairs),
            auto_indices,
            tensor_names,
        )

    def __call__(self, monomials: Array, values: Mapping[str, Any]) -> dict[str, Array]:
        """Return C_l by name, given the polynomials' terms and a scalar value for each parameter."""
        spectrum_count, multipole_count = self.has_power.shape
        knots = _choose_knots(multipole_count)
        changes = (monomials[1:] @ self.coefficients).reshape(spectrum_count, knots.size)
        positions = np.interp(np.arange(multipole_count), knots, np.arange(knots.size))
        lower, upper = np.floor(positions).astype(int), np.ceil(positions).astype(int)
        fractions = (positions - lower)[None]
        targets = self.constants + (1 - fractions) * changes[:, lower] + fractions * changes[:, upper]
        spectra = {}
        for index, (first, second) in enumerate(self.auto_indices):
            geometric_mean = jnp.exp((targets[first] + targets[second]) / 2)
            correlation = 1 if first == second else targets[index]
            spectra[self.spectrum_names[index]] = geometric_mean * correlation * self.has_power[index]
        return spectra | {name: values[TENSOR_RATIO] * spectra[name] for name in self.tensor_names}


def _compute_targets(
    values: np.ndarray, auto_indices: Sequence[tuple[int, int]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log spectra and correlations of C_l of shape (points, spectra, l), and `has_power`."""
    first, second = np.transpose(auto_indices)
    is_positive = np.all(values > 0, axis=0)
    has_power = is_positive[first] & is_positive[second]
    values = np.where(has_power, values, 1)
    correlations = values / np.sqrt(values[:, first] * values[:, second])
    return np.where((first == second)[:, None], np.log(np.abs(values)), correlations), has_power


def _choose_knots(multipole_count: int) -> np.ndarray:
    """Return increasing multipoles from 0 to `multipole_count` - 1."""
    knots = [0]
    while knots[-1] < multipole_count - 1:
        spacing = max(1, min(int(knots[-1] * _RELATIVE_KNOT_SPACING), _MAX_KNOT_SPACING))
        knots.append(min(knots[-1] + spacing, multipole_count - 1))
    return np.array(knots)
