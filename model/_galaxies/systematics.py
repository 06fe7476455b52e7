"""The nuisance parameters of galaxy surveys. Their default priors are like those of DES Y3."""

from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist

from skymuse.model._cosmology.parameters import FEEDBACK, ParameterDefinition
from skymuse.model._galaxies.projection import MAX_REDSHIFT_SHIFT
from skymuse.model._galaxies.terms import ALIGNMENT_AMPLITUDE, ALIGNMENT_SLOPE, Term

_ALIGNMENT_LIMITS = (-5.0, 5.0)
_FEEDBACK_LIMITS = (7.3, 8.3)
_SHIFT_SIGMAS = {"shear": 0.018, "density": 0.007}
_SHEAR_CALIBRATION_SIGMA = 0.009
# The coefficient of the convergence in a density, 5 s - 2, is from -3 to 3 in DES Y3's lens samples.
_MAGNIFICATION_SIGMA = 2.0


class NuisanceParameter(NamedTuple):
    """A parameter's definition, whose default switches its effect off, and its default prior, if any."""

    definition: ParameterDefinition
    prior: dist.Distribution | None


def build_nuisance_parameters(terms: list[Term]) -> dict[str, NuisanceParameter]:
    """Return the parameters of the fields that have these `terms`, by name."""
    rows: dict[str, tuple[float, float, float, str, dist.Distribution | None]] = {}
    for name in (term.field_name for term in terms if term.effect == "clustering"):
        rows[f"bias_{name}"] = (np.nan, 0.05, 10.0, rf"b_\mathrm{{{name}}}", None)
    if any(term.kind == "shear" for term in terms):
        rows[ALIGNMENT_AMPLITUDE] = (0.0, -20.0, 20.0, r"A_\mathrm{IA}", dist.Uniform(*_ALIGNMENT_LIMITS))
        rows[ALIGNMENT_SLOPE] = (0.0, -10.0, 10.0, r"\eta_\mathrm{IA}", dist.Uniform(*_ALIGNMENT_LIMITS))
    if terms:
        rows[FEEDBACK] = (np.nan, 7.0, 8.6, r"\log_{10} T_\mathrm{AGN}", dist.Uniform(*_FEEDBACK_LIMITS))
    for term in terms:
        if term.kind not in _SHIFT_SIGMAS:
            continue
        name, subscript = term.field_name, rf"_\mathrm{{{term.field_name}}}"
        prior = dist.Normal(0.0, _SHIFT_SIGMAS[term.kind])
        rows[term.shift_name] = (0.0, -MAX_REDSHIFT_SHIFT, MAX_REDSHIFT_SHIFT, rf"\Delta z{subscript}", prior)
        if term.kind == "shear":
            rows[f"m_{name}"] = (0.0, -0.5, 0.5, f"m{subscript}", dist.Normal(0.0, _SHEAR_CALIBRATION_SIGMA))
        else:
            prior = dist.Normal(0.0, _MAGNIFICATION_SIGMA)
            rows[f"magnification_{name}"] = (0.0, -20.0, 20.0, f"(5s - 2){subscript}", prior)
    return {name: NuisanceParameter(ParameterDefinition(*row[:4]), row[4]) for name, row in rows.items()}
