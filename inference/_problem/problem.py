"""A NumPyro model and its data, as the pure functions that MUSE and the MAP solvers need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer.util import compute_log_probs

from skymuse.inference._problem.model_checks import (
    check_roles,
    check_self_simulation,
    check_simulator,
    select_parameters,
)
from skymuse.inference._problem.observations import (
    ObservationValidator,
    find_variable_observations,
    shift_observations,
)
from skymuse.inference._problem.parameters import ParameterSpace
from skymuse.inference._problem.roles import Dependencies
from skymuse.inference._problem.sites import (
    Model,
    ModelError,
    Site,
    get_base_constraint,
    get_mask,
    read_sites,
)
from skymuse.model._core.arguments import convert_byte_order
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._core.sites import realistic
from skymuse.model._core.stored_noise import StoredNoise

Values = dict[str, Array]
Summaries = Mapping[str, Callable[[Values], Array]]


class Problem:
    """The simulation, density and prior of `model(*args, **kwargs)`.

    In every method, `theta` is a flat vector in `space`, and `latents` are in unconstrained coordinates.

    Attributes
    ----------
    model, unbound_model
        The model with its arguments bound, and as it was passed.
    nuisances
        The sites that are fitted although they are not in `params`, including `extra_nuisances`.
    space
        The coordinates of `params`, followed by those of `nuisances`.
    is_in_density, has_score
        Whether the density depends on each coordinate, and whether that or a summary gives it a score.
    data
        The value of each observed site.
    simulate_data
        A compiled function of `(key, theta, noise=None)` that returns a draw of `data` from the simulator.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        params: Sequence[str] | None = None,
        simulator: Callable[..., Any] | None = None,
        summaries: Summaries | None = None,
        extra_nuisances: Sequence[str] = (),
    ) -> None:
        self.unbound_model = model
        self.summaries = dict(summaries or {})
        native_args, native_kwargs = convert_byte_order((tuple(args), dict(kwargs or {})))
        self.model: Model = partial(_call_in_full_precision, model, *native_args, **native_kwargs)
        self._simulator: Model = partial(
            _call_in_full_precision, simulator or model, *native_args, **native_kwargs
        )
        sites = read_sites(self.model)
        # The package's models validate their data, and are calibrated by its tests.
        is_calibrated = any(site.infer.get("is_calibrated") for site in sites.values())
        self.simulates_itself = simulator is None
        # The draws of a simulator, or of a calibrated model, may deliberately differ from the density.
        self.needs_simulation_checks = self.simulates_itself and not is_calibrated
        self.variable_supports: list[str] = []
        if not is_calibrated:
            sites = self._resolve_derived_observations(sites)
        simulator_sites = read_sites(self._simulator) if simulator else sites

        requested_names = select_parameters(simulator_sites | sites, params)
        self.dependencies = Dependencies(self.model, sites)
        nuisances = self.dependencies.find_nuisances(requested_names)
        self.nuisances = [*(name for name in nuisances if name in simulator_sites), *extra_nuisances]
        names = requested_names + self.nuisances
        self.roles = self.dependencies.assign_roles(names)
        self.sites = _add_prior_summaries(self.model, sites, names)
        self._simulator_sites = (
            _add_prior_summaries(self._simulator, simulator_sites, names) if simulator else self.sites
        )
        self.space = ParameterSpace([(self._simulator_sites | self.sites)[name] for name in names])

        self._simulator_only_names = [name for name in names if name not in self.sites]
        if invalid_names := sorted(self.summaries.keys() - set(self._simulator_only_names)):
            raise ModelError(
                f"summaries takes only parameters that the simulator has and the model lacks, got "
                f"'{invalid_names[0]}'"
            )
        self.is_in_density = ~self.space.get_site_mask(self._simulator_only_names)
        self.has_score = self.is_in_density | self.space.get_site_mask(list(self.summaries))
        check_roles(self.sites, self.roles, names)
        if self.simulates_itself:
            check_self_simulation(self.sites, self.roles)
        else:
            check_simulator(self.sites, self._simulator_sites, names)

        validated_names = [
            name
            for name in self.roles.data
            if not (is_calibrated or sites[name].is_derived or name in self.variable_supports)
        ]
        self._validator = ObservationValidator(
            self.model, sites, validated_names, allow_finite_density=not self.simulates_itself
        )
        self._validator.validate_data({name: sites[name].value for name in validated_names})
        self.data = {name: _convert_observation(self.sites[name]) for name in self.roles.data}
        self.simulate_data = jit_deterministic(self._simulate_data)
        realisations = (site.infer.get("realisations") for site in self._simulator_sites.values())
        self.stored_noise = StoredNoise(next((rows for rows in realisations if rows is not None), None))

    @cached_property
    def fixed_effects(self) -> list[str]:
        """The latents with a fixed prior, except non-centred effects, if the simulations need checks."""
        if not self.needs_simulation_checks:
            return []
        return self.dependencies.find_fixed_effects(list(self.space.blocks))

    def replace_data(self, replacements: Mapping[str, ArrayLike]) -> Values:
        """Validate `replacements`, and return a copy of `data` with them substituted."""
        replacements = convert_byte_order(dict(replacements))
        shapes = {name: observed.shape for name, observed in self.data.items()}
        for name, value in replacements.items():
            if jnp.shape(value) != shapes.get(name):
                raise ModelError(
                    f"'{name}' of shape {jnp.shape(value)} matches none of the observed sites {shapes}"
                )
        self._validator.validate_data(replacements)
        return {
            name: jnp.asarray(replacements.get(name, observed), observed.dtype)
            for name, observed in self.data.items()
        }

    def check_observed_values(self, values: Mapping[str, ArrayLike]) -> None:
        """Apply the model's checks of its data to new `values` of the observed sites."""
        for name in values.keys() & self.data.keys():
            if check_value := self.sites[name].infer.get("check_value"):
                check_value(values[name])

    def draw_realisation(self, key: Array, theta: ArrayLike, noise: Array | None = None) -> Values:
        """Draw every site of the simulator, under the handler `realistic`."""
        trace = self._trace_draw(realistic(self._simulator, noise), key, theta)
        return {name: site["value"] for name, site in trace.items()}

    def trace_model(self, key: Array, theta: ArrayLike) -> dict[str, Any]:
        """Return the trace of a draw of latents and data from the model's density."""
        return self._trace_draw(self.model, key, theta)

    def draw_latents_and_data(self, key: Array, theta: ArrayLike) -> tuple[Values, Values]:
        """Draw the unconstrained latents and the data from the model's density."""
        trace = self.trace_model(key, theta)
        latents = {
            name: biject_to(trace[name]["fn"].support).inv(trace[name]["value"])
            for name in self.roles.latents
        }
        return latents, {name: trace[name]["value"] for name in self.data}

    def compute_log_densities(self, theta: ArrayLike, latents: Values, data: Values) -> Values:
        """Return each site's term in log P(data, latents | theta)."""
        terms, _ = self._evaluate_model(theta, latents, data)
        return {name: terms[name] for name in (*self.roles.latents, *self.roles.data, *self.roles.penalties)}

    def compute_log_density(self, theta: ArrayLike, latents: Values, data: Values) -> Array:
        """Return log P(data, latents | theta)."""
        return sum(self.compute_log_densities(theta, latents, data).values(), jnp.zeros(()))

    def constrain_latents(self, theta: ArrayLike, latents: Values) -> Values:
        """Transform unconstrained `latents` to the supports of their sites."""
        _, trace = self._evaluate_model(theta, latents, self.data)
        return {name: trace[name]["value"] for name in latents}

    def compute_log_prior(self, theta: ArrayLike) -> Array:
        """Return log P(theta), including the parameters that only the simulator has."""
        model_term = self._sum_prior_terms(self.model, self.sites, self.roles.prior, theta)
        simulator_term = self._sum_prior_terms(
            self._simulator, self._simulator_sites, self._simulator_only_names, theta
        )
        return model_term + simulator_term

    def compute_derived_log_prior(self, theta: ArrayLike) -> Array:
        """Return the part of the log prior from sites whose `obs=` is computed from the parameters."""
        names = [name for name in self.roles.prior if self.sites[name].is_derived]
        return self._sum_prior_terms(self.model, self.sites, names, theta)

    def _resolve_derived_observations(self, sites: dict[str, Site]) -> dict[str, Site]:
        """Make each `obs=` that depends on other sites constant where possible, and mark the others."""
        derived_names, self.variable_supports = find_variable_observations(self.model, sites)
        shifted_names = [
            name
            for name in derived_names
            if self.simulates_itself and sites[name].is_real and not sites[name].is_in_scan
        ]
        if shifted_names:
            self.model = self._simulator = shift_observations(self.model, shifted_names)
            sites = read_sites(self.model)
        return {
            name: replace(site, is_derived=name in derived_names and name not in shifted_names)
            for name, site in sites.items()
        }

    def _simulate_data(self, key: Array, theta: ArrayLike, noise: Array | None = None) -> Values:
        """Draw the observed sites from the simulator, with the shapes and dtypes of `data`."""
        values = self.draw_realisation(key, theta, noise)
        for name, observed in self.data.items():
            if name not in values:
                raise ModelError(f"the simulator has no site '{name}', which the model observes")
            if (shape := jnp.shape(values[name])) != observed.shape:
                raise ModelError(
                    f"site '{name}' is simulated with shape {shape}, but its data have shape {observed.shape}"
                )
        return {name: jnp.asarray(values[name], observed.dtype) for name, observed in self.data.items()}

    def _sum_prior_terms(
        self, model: Model, sites: dict[str, Site], names: list[str], theta: ArrayLike
    ) -> Array:
        """Return the summed log density of the sites `names` of `model`."""
        if not names:
            return jnp.zeros(())
        values = {name: jnp.asarray(site.value) for name, site in sites.items() if not site.is_derived}
        terms, _ = compute_log_probs(handlers.seed(model, 0), (), {}, values | self.space.to_values(theta))
        return sum((terms[name] for name in names), jnp.zeros(()))

    def _trace_draw(self, model: Model, key: Array, theta: ArrayLike) -> dict[str, Any]:
        """Trace `model` at `theta`, with each observation replaced by a draw."""

        def draw_observation(site: dict[str, Any]) -> Array | None:
            if site["type"] != "sample" or site["name"] not in self.data or site["value"] is None:
                return None
            distribution = site["fn"]
            shape = jnp.shape(site["value"])
            batch_shape = jnp.broadcast_shapes(
                shape[: len(shape) - distribution.event_dim], distribution.batch_shape
            )
            try:
                return distribution.expand(batch_shape).sample(numpyro.prng_key())
            except NotImplementedError as error:
                raise ModelError(
                    f"the distribution of site '{site['name']}' has no `sample`, so it cannot be simulated"
                ) from error

        # NumPyro's `scan` propagates substitution to its body, but not custom handlers.
        model = handlers.substitute(model, substitute_fn=draw_observation)
        model = handlers.substitute(model, self.space.to_values(theta))
        return handlers.trace(handlers.seed(model, key)).get_trace()

    def _evaluate_model(
        self, theta: ArrayLike, latents: Values, data: Values
    ) -> tuple[Values, dict[str, Any]]:
        """Return each site's log density, including the latents' log Jacobians, and the trace."""

        def constrain_latent(site: dict[str, Any]) -> Array | None:
            return biject_to(site["fn"].support)(latents[site["name"]]) if site["name"] in latents else None

        model = handlers.substitute(handlers.seed(self.model, 0), substitute_fn=constrain_latent)
        terms, trace = compute_log_probs(model, (), {}, self.space.to_values(theta) | data)
        for name, unconstrained in latents.items():
            distribution, value = trace[name]["fn"], trace[name]["value"]
            transform = biject_to(get_base_constraint(distribution.support))
            log_jacobian = transform.log_abs_det_jacobian(unconstrained, value)
            if self.sites[name].unmasked_fraction < 1:
                # A masked element has no density to bound its Jacobian, whose maximum may be at infinity.
                event_axes = tuple(range(-transform.codomain.event_dim, 0))
                mask = jnp.broadcast_to(get_mask(distribution), jnp.shape(value))
                log_jacobian *= mask.any(axis=event_axes)
            terms[name] += jnp.sum(log_jacobian)
        return terms, trace


def _call_in_full_precision(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `model` with exact matrix products. A GPU's default of three digits is too few to find a MAP."""
    with jax.default_matmul_precision("highest"):
        return model(*args, **kwargs)


def _add_prior_summaries(model: Model, sites: dict[str, Site], parameters: Sequence[str]) -> dict[str, Site]:
    """Return `sites` with the median and the width of each parameter that has a proper prior."""
    proper_names = frozenset(name for name in parameters if name in sites and sites[name].is_proper)
    if not proper_names:
        return sites
    return {
        name: replace(site, is_derived=sites[name].is_derived)
        for name, site in read_sites(model, proper_names).items()
    }


def _convert_observation(site: Site) -> Array:
    """Return the site's value in a dtype that holds any draw, so that integer data truncate no simulation."""
    is_count = site.is_discrete and not np.issubdtype(site.value.dtype, np.floating)
    return jnp.asarray(site.value, int if is_count else float)
