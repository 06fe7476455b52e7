"""Polynomials that emulate the spectra of the terms of densities and shears.

The spectrum of two terms depends on the cosmology and on at most three nuisance parameters: two redshift
shifts and the alignments' slope. So the number of training points does not grow with the number of fields.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._likelihood.polynomials import (
    WhitenedVariables,
    compute_monomials,
    compute_pseudoinverse,
    list_degrees,
)
from skymuse.inference._statistics.triangles import pack_triangle, unpack_triangle
from skymuse.model._galaxies.terms import Term

MAX_KERNEL_PARAMETERS = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GalaxyEmulator:
    """Polynomials for the logarithm of each term's auto spectrum, and for each pair's correlation.

    Attributes
    ----------
    kernel_names, kernel_centres, kernel_scales
        The free parameters of the terms' kernels, with their means and standard deviations.
    kernel_indices
        Shape (pairs, 3): the indices in `kernel_names` of each pair's parameters, padded with its length.
    coefficients
        Shape (pairs, monomials, nodes).
    """

    variables: WhitenedVariables
    kernel_centres: Any
    kernel_scales: Any
    coefficients: Any
    kernel_names: tuple[str, ...] = field(metadata={"static": True})
    kernel_indices: tuple[tuple[int, ...], ...] = field(metadata={"static": True})

    @classmethod
    def fit_spectra(
        cls,
        variables: WhitenedVariables,
        points: Mapping[str, Any],
        term_spectra: np.ndarray,
        terms: Sequence[Term],
        posterior_draws: Mapping[str, Any],
    ) -> Self:
        """Fit `term_spectra`, of shape (points, terms, terms, nodes), at the free parameters `points`."""
        names = tuple(name for name in points if any(name in term.kernel_parameters for term in terms))
        indices = []
        for first, second in combinations_with_replacement(terms, 2):
            used_names = first.kernel_parameters + second.kernel_parameters
            used = [index for index, name in enumerate(names) if name in used_names]
            indices.append((*used, *[len(names)] * (MAX_KERNEL_PARAMETERS - len(used))))
        centres, scales = (
            np.array([moment(posterior_draws[name]) for name in names]) for moment in (np.mean, np.std)
        )
        emulator = cls(variables, centres, scales, None, names, tuple(indices))

        matrices = np.moveaxis(term_spectra, -1, 1)
        autos = np.diagonal(matrices, axis1=2, axis2=3)
        correlations = matrices / np.sqrt(autos[..., None] * autos[..., None, :])
        targets = pack_triangle(np.where(np.eye(len(terms)), np.log(autos)[..., None], correlations))
        rows = [{name: column[index] for name, column in points.items()} for index in range(len(targets))]
        shared, own = map(np.array, zip(*(emulator._compute_monomials(np, row) for row in rows), strict=True))
        variable_count = len(variables.names)
        degrees = np.concatenate(
            [
                list_degrees(variable_count),
                list_degrees(MAX_KERNEL_PARAMETERS)[1:],
                [2] * MAX_KERNEL_PARAMETERS * variable_count,
            ]
        )
        whitened = variables.transform_values(np, points)
        coefficients = [
            compute_pseudoinverse(np.hstack([shared, own[:, pair]]), degrees, whitened) @ targets[..., pair]
            for pair in range(len(indices))
        ]
        return replace(emulator, coefficients=np.array(coefficients))

    def __call__(self, values: Mapping[str, Any]) -> Array:
        """Return the spectra, with shape (terms, terms, nodes), given a scalar for each free parameter."""
        shared, own = self._compute_monomials(jnp, values)
        monomials = jnp.hstack([jnp.broadcast_to(shared, (len(own), shared.size)), own])
        targets = unpack_triangle(jnp.einsum("pm,pmn->np", monomials, self.coefficients))
        roots = jnp.exp(jnp.diagonal(targets, axis1=1, axis2=2) / 2)
        correlations = jnp.where(np.eye(roots.shape[1], dtype=bool)[None], 1, targets)
        return jnp.moveaxis(correlations * roots[:, :, None] * roots[:, None], 0, -1)

    def _compute_monomials(self, xp: Any, values: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return the monomials of the cosmology, and for each pair those that have its kernel parameters."""
        cosmology = self.variables.transform_values(xp, values)
        kernel_values = (
            xp.array([values[name] for name in self.kernel_names]) - self.kernel_centres
        ) / self.kernel_scales
        own = xp.append(kernel_values, 0.0)[np.array(self.kernel_indices)]
        products = (own[:, :, None] * cosmology[None, None]).reshape(len(own), -1)
        return compute_monomials(xp, cosmology), xp.hstack([compute_monomials(xp, own)[:, 1:], products])
