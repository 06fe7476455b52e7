"""Convert a cosmology problem to the input of `cobaya-run`."""

from pathlib import Path
from typing import Any

import numpy as np
import numpyro.distributions as dist

from skymuse.analysis.cosmology._problem import CosmologyProblem
from skymuse.inference._likelihood.priors import add_default_priors
from skymuse.model._cosmology.parameters import (
    FEEDBACK,
    FEEDBACK_OPTIONS,
    NEUTRINO_MASS_EV,
    ParameterDefinition,
)

# For each parameter that CAMB takes in another form: CAMB's name, and Cobaya's expression for its value.
_CAMB_CONVERSIONS = {
    "logA": ("As", "lambda logA: 1e-10 * np.exp(logA)"),
    "sigma_8": ("sigma8", "lambda sigma_8: sigma_8"),
    "Omega_cdm": ("omch2", "lambda Omega_cdm, h: Omega_cdm * h**2"),
    "Omega_b": ("ombh2", "lambda Omega_b, h: Omega_b * h**2"),
    "h": ("H0", "lambda h: 100 * h"),
    "n_s": ("ns", "lambda n_s: n_s"),
    "A_lens": ("Alens", "lambda A_lens: A_lens"),
    FEEDBACK: ("HMCode_logT_AGN", f"lambda {FEEDBACK}: {FEEDBACK}"),
}


def build_cobaya_input(problem: CosmologyProblem, settings_path: Path) -> dict[str, Any]:
    """Return the contents of `cobaya.yaml`, whose likelihood reads the file `settings_path`."""
    parameters: dict[str, Any] = {"mnu": NEUTRINO_MASS_EV}
    theory = problem.theory
    for name, prior in add_default_priors(theory, problem.priors).items():
        parameters[name] = _build_parameter(prior, theory.parameters[name])
        if name in _CAMB_CONVERSIONS:
            camb_name, expression = _CAMB_CONVERSIONS[name]
            parameters[name]["drop"] = True
            parameters[camb_name] = {"value": expression, "derived": False}
    for name, (mean, sigma) in problem.likelihood.nuisances.items():
        parameters[name] = _build_parameter(dist.Normal(mean, sigma), None)
    if theory.galaxies.terms:
        amplitude = "sigma_8" if "sigma_8" in parameters else "sigma8"
        parameters = {"omegam": None, amplitude: None} | parameters
        parameters["S_8"] = {"derived": f"lambda {amplitude}, omegam: {amplitude} * (omegam / 0.3) ** 0.5"}
    camb_options = theory.camb_options | (FEEDBACK_OPTIONS if FEEDBACK in parameters else {})
    likelihood = {"class": "skymuse.analysis.cosmology.in_cobaya.Skymuse", "settings": str(settings_path)}
    return {
        "likelihood": {"skymuse": likelihood},
        "theory": {"camb": {"extra_args": camb_options}},
        "params": parameters,
        "sampler": {"mcmc": None},
    }


def _build_parameter(prior: Any, definition: ParameterDefinition | None) -> dict[str, Any]:
    """Return Cobaya's entry for one parameter: its value, or its prior, initial distribution and proposal."""
    if not isinstance(prior, dist.Distribution):
        return {"value": prior}
    distribution: dict[str, Any]
    if isinstance(prior, dist.Uniform):
        low, high = float(prior.low), float(prior.high)
        distribution = {"min": low, "max": high}
        default = np.nan if definition is None else definition.default
        start = default if low < default < high else (low + high) / 2
        proposal_scale = (high - low) / 100
    else:
        assert isinstance(prior, dist.Normal)
        start, sigma = float(prior.loc), float(prior.scale)
        distribution = {"dist": "norm", "loc": start, "scale": sigma}
        proposal_scale = sigma / 3
        if definition is not None:
            distribution |= {
                "dist": "truncnorm",
                "a": (definition.lower_bound - start) / sigma,
                "b": (definition.upper_bound - start) / sigma,
            }
    return {
        "prior": distribution,
        "ref": {"dist": "norm", "loc": start, "scale": proposal_scale},
        "proposal": proposal_scale,
    }
