"""The priors of cosmological parameters, and the first points at which their theory is computed."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from skymuse.inference._likelihood.joint import Likelihood
from skymuse.model.cosmology import Theory


def complete_priors(likelihood: Likelihood, theory: Theory, priors: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `priors`, truncate normals to their bounds, and add the defaults and the nuisances' priors."""
    completed = {
        name: _restrict_prior(name, prior, theory)
        for name, prior in add_default_priors(theory, priors).items()
    }
    return completed | {name: dist.Normal(*moments) for name, moments in likelihood.nuisances.items()}


def add_default_priors(theory: Theory, priors: Mapping[str, Any]) -> dict[str, Any]:
    """Return `priors`, followed by the default prior or value of every other parameter of `theory`."""
    defaults = {name: prior for name, prior in theory.default_priors.items() if name not in priors}
    return theory.fill_defaults(dict(priors) | defaults)


def select_free_priors(priors: Mapping[str, Any]) -> dict[str, Any]:
    """Return the priors that are distributions and not fixed values."""
    return {name: prior for name, prior in priors.items() if isinstance(prior, dist.Distribution)}


def choose_initial_points(free_priors: Mapping[str, Any], theory: Theory) -> list[dict[str, float]]:
    """Return Planck's values clipped to each prior's central 80%, then a small step in each parameter."""
    centre, steps = {}, {}
    for name, prior in free_priors.items():
        interval = np.asarray(prior.icdf(jnp.array([0.1, 0.9])))
        default = np.nan_to_num(theory.parameters[name].default, nan=interval.mean())
        centre[name] = float(np.clip(default, *interval))
        steps[name] = np.ptp(interval) / 10
        if theory.parameters[name].lower_bound >= 0:
            steps[name] = min(steps[name], centre[name] / 50)
    return [centre, *(centre | {name: centre[name] + step} for name, step in steps.items())]


def _restrict_prior(name: str, prior: Any, theory: Theory) -> Any:
    """Return a prior that lies within its parameter's bounds, or raise a `ValueError`."""
    _, lower_bound, upper_bound, _ = theory.parameters[name]
    if isinstance(prior, dist.Normal):
        checked_values = [prior.loc]
        prior = dist.TruncatedNormal(prior.loc, prior.scale, low=lower_bound, high=upper_bound)
    elif isinstance(prior, dist.Uniform):
        checked_values = [prior.low, prior.high]
    elif isinstance(prior, dist.Distribution):
        raise ValueError(
            f"the prior of {name} must be a number, a Uniform or a Normal, got {type(prior).__name__}"
        )
    else:
        checked_values = [prior]
    for value in checked_values:
        if not lower_bound <= value <= upper_bound:
            raise ValueError(f"{name} must lie between {lower_bound:g} and {upper_bound:g}, got {value:g}")
    return prior
