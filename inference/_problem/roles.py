"""Classification of a model's sites, from the dependencies of their densities."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.infer.util import compute_log_probs
from numpyro.ops.provenance import eval_provenance

from skymuse.inference._problem.sites import Model, ModelError, Site, choose_coordinates

_MAX_NUISANCE_SIZE = 50
_MIN_DATA_PER_NUISANCE = 20
_MIN_DATA_PER_FIXED_EFFECT = 8


@dataclass(frozen=True)
class Roles:
    """The names of the sites in each role.

    Attributes
    ----------
    prior
        The parameters, and the factors that depend on them alone.
    latents
        The unobserved sites that are marginalised.
    data
        The observed sites that depend on the parameters or the latents.
    penalties
        The factors that depend on the latents or the data.
    """

    prior: list[str]
    latents: list[str]
    data: list[str]
    penalties: list[str]


class Dependencies:
    """The graph of the sites on which each site's density, and the bounds of its support, depend."""

    def __init__(self, model: Model, sites: dict[str, Site]) -> None:
        self._model = handlers.seed(model, 0)
        self._sites = sites
        self._values = {name: jnp.asarray(site.value) for name, site in sites.items() if not site.is_derived}

        def compute_densities_and_bounds(**values: Any) -> tuple[dict[str, Any], dict[str, Any]]:
            terms, trace = compute_log_probs(self._model, (), {}, values)
            return terms, {name: choose_coordinates(trace[name]["fn"].support)[1:] for name in sites}

        density_inputs, bound_inputs = eval_provenance(compute_densities_and_bounds, **self._values)
        self._unobserved = {name for name, site in sites.items() if not site.observed}
        self._observed = [name for name, site in sites.items() if site.observed and not site.is_factor]
        self._observation_count = sum(sites[name].value.size for name in self._observed)
        self._parents = {name: set(density_inputs[name]) - {name} for name in sites}
        self._bound_parents = {
            name: (lower | upper) & self._unobserved for name, (lower, upper) in bound_inputs.items()
        }

    def find_nuisances(self, parameters: Collection[str]) -> list[str]:
        """Return the other global unknowns, such as a noise level, which are fitted and then dropped.

        As latents they would be redrawn for each simulation, so the error bars would be averages over
        their priors instead of those of this data set.
        """
        max_size = np.clip(self._observation_count // _MIN_DATA_PER_NUISANCE, 1, _MAX_NUISANCE_SIZE)
        roots = self._find_root_sites(parameters)
        required = [
            site.name
            for site in roots
            if site.value.size == 1 or not site.is_proper or site.infer.get("parameter")
        ]
        arrays = [site.name for site in roots if site.name not in required and site.value.size <= max_size]
        scale_candidates = [name for name in (*parameters, *required) if name in self._sites]
        return required + [name for name in arrays if not self._is_non_centred(name, scale_candidates)]

    def find_fixed_effects(self, parameters: Collection[str]) -> list[str]:
        """Return the latents whose prior depends on no other site, and which no parameter scales."""
        roots = self._find_root_sites(parameters)
        return [site.name for site in roots if not self._is_non_centred(site.name, parameters)]

    def can_fit_as_nuisances(self, names: Collection[str]) -> bool:
        """Return whether these sites have few enough elements, and enough data for each, to be parameters."""
        size = sum(self._sites[name].value.size for name in names)
        return 0 < size <= min(_MAX_NUISANCE_SIZE, self._observation_count / _MIN_DATA_PER_FIXED_EFFECT)

    def assign_roles(self, parameters: Collection[str]) -> Roles:
        """Return the sites in each role. An observed site with a constant density has none."""
        roles = Roles([], [], [], [])
        for name, site in self._sites.items():
            simulated_parents = self._parents[name] & {*roles.latents, *roles.data}
            if name in parameters:
                self._check_prior(name, parameters, simulated_parents)
            if name in parameters or (site.is_factor and not simulated_parents):
                roles.prior.append(name)
            elif site.is_factor:
                roles.penalties.append(name)
            elif not site.observed:
                roles.latents.append(name)
            elif simulated_parents or self._parents[name] & set(parameters):
                roles.data.append(name)
        # A derived observation of the parameters alone is a prior on them, if there are other data.
        if any(not self._sites[name].is_derived for name in roles.data):
            simulated_sites = {*roles.latents, *roles.data}
            for name in list(roles.data):
                if self._sites[name].is_derived and not self._parents[name] & simulated_sites:
                    roles.data.remove(name)
                    roles.prior.append(name)
        return roles

    def _find_root_sites(self, parameters: Collection[str]) -> list[Site]:
        """Return the unobserved sites, except `parameters`, that affect the data and have a fixed prior."""
        ancestors = set(self._observed)
        for name in reversed(self._sites):
            if name in ancestors and name not in parameters:
                ancestors |= self._parents[name]
        candidates = (ancestors & self._unobserved) - set(parameters)
        return [
            site
            for name, site in self._sites.items()
            if name in candidates and not self._parents[name] & self._unobserved
        ]

    def _check_prior(self, name: str, parameters: Collection[str], simulated_parents: set[str]) -> None:
        """Raise `ModelError` if the prior of the parameter `name` has an unsupported dependency."""
        if self._bound_parents[name]:
            raise ModelError(
                f"the range of '{name}' depends on '{min(self._bound_parents[name])}': fit their difference "
                "or ratio instead"
            )
        likelihood_inputs = set().union(
            *(parents for site, parents in self._parents.items() if site not in parameters)
        )
        hyperparameters = (self._parents[name] & set(parameters)) - likelihood_inputs
        if unsupported_parents := simulated_parents | hyperparameters:
            parent = min(unsupported_parents)
            raise ModelError(
                f"the prior of '{name}' depends on '{parent}': fix '{parent}', or estimate it and "
                f"leave '{name}' out of params, as a latent"
            )

    def _is_non_centred(self, name: str, parameters: Collection[str]) -> bool:
        """Return whether a parameter only scales the site `name`, and so has no effect where that is 0."""
        values = dict(self._values)
        random = np.random.default_rng(0)
        for other_name in sorted(self._unobserved):
            site = self._sites[other_name]
            # Other sites may also start at 0, which would cancel the gradients of their scales.
            if not np.any(site.value) and np.all(np.isinf(site.lower) & np.isinf(site.upper)):
                values[other_name] = jnp.asarray(random.normal(0, 0.1, site.value.shape))
        values[name] = jnp.zeros_like(values[name])

        def compute_log_likelihood(parameter_values: dict[str, Array]) -> Array:
            terms, _ = compute_log_probs(self._model, (), {}, values | parameter_values)
            return sum((term for site, term in terms.items() if site not in parameters), jnp.zeros(()))

        gradients = jax.jit(jax.grad(compute_log_likelihood))({site: values[site] for site in parameters})
        return any(np.any(gradient == 0) for gradient in gradients.values())
