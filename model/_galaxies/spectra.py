"""Angular power spectra of galaxy density and shear, and their cross spectra with CMB lensing."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.interpolate import CubicSpline

from skymuse.model._core.arguments import get_array_module
from skymuse.model._cosmology.components import GALAXY_KINDS, Component, ComponentPairs, list_components
from skymuse.model._galaxies.projection import RadialProjection, choose_redshifts
from skymuse.model._galaxies.redshift_distribution import RedshiftDistribution
from skymuse.model._galaxies.terms import ProjectedField, list_terms

# The step in ln(l), which resolves the baryon acoustic oscillations.
_MULTIPOLE_STEP = 0.05


class GalaxySpectra:
    """The spectra of those `pairs` that have a density or a shear.

    They are bilinear in the weights of the fields' terms. So the costly projection gives the spectra of the
    terms, at a few multipoles, and a separate step combines and interpolates them.

    Attributes
    ----------
    pairs
        The pairs that have a density or a shear.
    fields, terms
        Each density, shear E mode and CMB lensing field in those, by name; and their terms.
    """

    def __init__(self, pairs: ComponentPairs, lmax: int, redshifts: Mapping[str, Any]) -> None:
        self.pairs = {
            name: pair for name, pair in pairs.items() if any(each.kind in GALAXY_KINDS for each in pair)
        }
        self.fields = {
            component.name: _build_field(component, redshifts)
            for component in list_components(self.pairs)
            if not component.is_parity_odd
        }
        self.terms = list_terms(self.fields)
        last_node = max(lmax, 10)
        node_count = int(np.log(last_node / 2) / _MULTIPOLE_STEP)
        self._nodes = nodes = np.unique(np.geomspace(2, last_node, node_count).round())
        self._ell = np.maximum(np.arange(lmax + 1.0), 2)
        spline = CubicSpline(np.log(nodes), np.diag(nodes))
        self._interpolation = spline(np.log(self._ell)).T * (np.arange(lmax + 1) >= 2) / self._ell

    @property
    def camb_redshifts(self) -> np.ndarray:
        """The redshifts, in decreasing order, at which CAMB must compute the matter power spectrum."""
        return choose_redshifts(self.fields)

    def project_terms(self, results: Any, values: Mapping[str, float]) -> np.ndarray:
        """Return the terms' spectra, with shape (terms, terms, nodes).

        `results` is a `camb.CAMBdata` with non-linear matter power spectra at `camb_redshifts`. `values` may
        have the terms' `kernel_parameters`, which are otherwise 0.
        """
        projection = RadialProjection(results, self.fields, values)
        return np.stack([projection.compute_matrix(ell) for ell in self._nodes], axis=-1)

    def combine_terms(self, term_spectra: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return C_l from l = 0 for each of `pairs`, in NumPy or JAX. Spectra with a B mode are zero."""
        zeros = dict.fromkeys(self.pairs, np.zeros(self._ell.size))
        if not self.terms:
            return zeros
        xp = get_array_module(term_spectra)
        names = list(self.fields)
        membership = np.equal.outer(names, [term.field_name for term in self.terms])
        weights = membership * xp.array([[term.compute_weight(values) for term in self.terms]])
        at_nodes = xp.einsum("as,bt,stn->abn", weights, weights, term_spectra)
        even_pairs = {
            name: pair for name, pair in self.pairs.items() if {each.name for each in pair} <= {*names}
        }
        rows, columns = np.array(
            [[names.index(each.name) for each in pair] for pair in even_pairs.values()]
        ).T
        spectra = dict(zip(even_pairs, at_nodes[rows, columns] @ self._interpolation, strict=True))
        for name, pair in even_pairs.items():
            if any(each.kind == "lensing" for each in pair):
                spectra[name] *= 2 / (self._ell * (self._ell + 1))
        return zeros | spectra


def _build_field(component: Component, redshifts: Mapping[str, Any]) -> ProjectedField:
    """Return the field of a component that is not a B mode, with any table of z and n(z) in `redshifts`."""
    name, kind = component
    if kind not in GALAXY_KINDS:
        return ProjectedField("convergence", None)
    if name not in redshifts:
        raise ValueError(f"the {kind} {name} needs a redshift distribution: give it under [redshifts]")
    return ProjectedField(kind, RedshiftDistribution.from_table(redshifts[name], name))
