"""A differentiable substitute for a `Theory`, which is accurate within a posterior."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._likelihood.cmb_emulator import CmbEmulator
from skymuse.inference._likelihood.galaxy_emulator import GalaxyEmulator
from skymuse.inference._likelihood.polynomials import (
    WhitenedVariables,
    compute_monomials,
    compute_pseudoinverse,
    list_degrees,
)
from skymuse.model._cosmology.parameters import CAMB_PARAMETERS
from skymuse.model._cosmology.spectra import select_cmb_pairs
from skymuse.model.cosmology import Theory, TheoryTerms


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TheoryEmulator:
    """Polynomials for a theory's terms. Biases and the other weights of the terms are applied exactly.

    The arrays' shapes do not depend on the fitted degree, so that refitting causes no recompilation.

    Attributes
    ----------
    derived_coefficients
        Shape (monomials, derived parameters): polynomials for the logarithms of `derived_names`.
    parameter_names, fixed_values
        The free parameters; and the name and value of each fixed one.
    """

    variables: WhitenedVariables
    cmb: CmbEmulator | None
    galaxies: GalaxyEmulator | None
    derived_coefficients: Any
    theory: Theory = field(metadata={"static": True})
    parameter_names: tuple[str, ...] = field(metadata={"static": True})
    derived_names: tuple[str, ...] = field(metadata={"static": True})
    fixed_values: tuple[tuple[str, float], ...] = field(metadata={"static": True})

    @classmethod
    def fit_terms(
        cls,
        theory: Theory,
        fixed_values: Mapping[str, float],
        points: Mapping[str, Any],
        terms: Sequence[TheoryTerms],
        posterior_draws: Mapping[str, Any],
    ) -> Self:
        """Fit the highest degree that the number of points allows, by weighted least squares.

        Parameters
        ----------
        points, terms
            By free parameter, its values at the training points; and the theory's terms at each.
        posterior_draws
            By parameter, draws from the region that must be accurate. Distant points get less weight.
        """
        variables = WhitenedVariables.from_draws(
            [name for name in points if name in CAMB_PARAMETERS], posterior_draws
        )
        whitened = variables.transform_values(np, points)
        degrees = list_degrees(whitened.shape[1])
        pseudoinverse = compute_pseudoinverse(compute_monomials(np, whitened), degrees, whitened)
        cmb = galaxies = None
        if cmb_pairs := select_cmb_pairs(theory.pairs):
            cmb = CmbEmulator.fit_spectra(
                points, [each.cmb_spectra for each in terms], cmb_pairs, pseudoinverse
            )
        if galaxy_terms := theory.galaxies.terms:
            term_spectra = np.array([each.galaxy_spectra for each in terms])
            galaxies = GalaxyEmulator.fit_spectra(
                variables, points, term_spectra, galaxy_terms, posterior_draws
            )
        log_derived = {name: np.log([each.derived[name] for each in terms]) for name in terms[0].derived}
        # A derived parameter that the free ones do not change varies only by CAMB's numerical error.
        names = tuple(name for name in log_derived if name not in points and np.ptp(log_derived[name]) > 1e-4)
        coefficients = pseudoinverse @ np.reshape([log_derived[name] for name in names], (-1, len(terms))).T
        fixed_items = tuple((name, float(value)) for name, value in fixed_values.items())
        return cls(variables, cmb, galaxies, coefficients, theory, tuple(points), names, fixed_items)

    def __call__(self, values: Mapping[str, Any]) -> dict[str, Array]:
        """Return C_l by name, given a scalar value for each free parameter."""
        spectra: dict[str, Array] = {}
        if self.cmb is not None:
            monomials = compute_monomials(jnp, self.variables.transform_values(jnp, values))
            spectra |= self.cmb(monomials, values)
        if self.galaxies is not None:
            spectra |= self.theory.galaxies.combine_terms(
                self.galaxies(values), dict(self.fixed_values) | dict(values)
            )
        return spectra

    def compute_derived(self, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return each of `derived_names`, given scalars or arrays of one shape for the free parameters."""
        monomials = compute_monomials(np, self.variables.transform_values(np, values))
        derived = np.moveaxis(np.exp(monomials @ self.derived_coefficients), -1, 0)
        return dict(zip(self.derived_names, derived, strict=True))
