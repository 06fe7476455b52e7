"""Validation of observed values, and handling of `obs=` values that are computed from other sites."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions.transforms import AffineTransform, biject_to
from numpyro.ops.provenance import eval_provenance
from numpyro.primitives import Messenger

from skymuse.inference._problem.sites import (
    Model,
    ModelError,
    Site,
    choose_coordinates,
    get_base_constraint,
    get_mask,
)

# Standard deviations of the unconstrained values at which a suspected dependence is tested.
_PROBE_SCALES = np.geomspace(0.1, 1000, 9)


class VariableObservations(NamedTuple):
    """The observed sites whose `obs=` value, or whose support, depends on unobserved sites."""

    values: list[str]
    supports: list[str]


def find_variable_observations(model: Model, sites: Mapping[str, Site]) -> VariableObservations:
    """Return the observed sites that depend on others through their value or their support.

    Provenance tracking finds candidates. It merges the sites of a `scan`, so they are confirmed numerically.
    """
    observed = [name for name, site in sites.items() if site.observed and not site.is_factor]
    unobserved = {name: jnp.asarray(site.value) for name, site in sites.items() if not site.observed}

    def read_observations(substituted_model: Model) -> dict[tuple[str, str], Array]:
        trace = handlers.trace(handlers.seed(substituted_model, 0)).get_trace()
        arrays = {}
        for name in observed:
            _, arrays[name, "lower"], arrays[name, "upper"] = choose_coordinates(trace[name]["fn"].support)
            arrays[name, "value"] = trace[name]["value"]
        return {label: jnp.asarray(array, float) for label, array in arrays.items()}

    provenance = eval_provenance(
        lambda **values: read_observations(handlers.substitute(model, values)), **unobserved
    )
    candidates = [label for label, names in provenance.items() if names]

    @jax.jit
    def probe_candidates(noise: dict[str, Array]) -> list[Array]:
        def constrain_noise(site: dict[str, Any]) -> Array | None:
            if site["type"] != "sample" or site["name"] not in noise:
                return None
            transform = biject_to(site["fn"].support)
            shape = transform.inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"]))
            return transform(jnp.resize(noise[site["name"]], shape))

        arrays = read_observations(handlers.substitute(model, substitute_fn=constrain_noise))
        return [arrays[label] for label in candidates]

    variable_labels = set()
    if candidates:
        random = np.random.default_rng(0)
        probes = [
            probe_candidates(
                {name: random.normal(0, scale, value.size) for name, value in unobserved.items()}
            )
            for scale in _PROBE_SCALES
        ]
        for label, *arrays in zip(candidates, *probes, strict=True):
            finite = np.where(np.isfinite(arrays), arrays, np.nan)
            if np.any(np.fmax.reduce(finite) > np.fmin.reduce(finite)):
                variable_labels.add(label)
    return VariableObservations(
        [name for name in observed if (name, "value") in variable_labels],
        [name for name in observed if {(name, "lower"), (name, "upper")} & variable_labels],
    )


class shift_observations(Messenger):
    """Rewrite `sample(name, fn, obs=value)` as `sample(name, fn - value, obs=0)` at the sites in `names`.

    The density is the same. The observation is now a constant, so a simulation can replace it
    without removing the dependence of `value` on other sites. The support of `fn` must be the real line.
    """

    def __init__(self, fn: Model, names: Collection[str]) -> None:
        super().__init__(fn)
        self._names = names

    def process_message(self, msg: dict[str, Any]) -> None:
        """Shift the distribution of a selected site by its observed value."""
        if msg["type"] == "sample" and msg["name"] in self._names:
            value = msg["unshifted_value"] = jnp.asarray(msg["value"], float)
            msg["fn"] = dist.TransformedDistribution(msg["fn"], AffineTransform(-value, 1.0))
            msg["value"] = jnp.zeros(msg["fn"].shape())

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        """Restore the original value for the model, after outer handlers have recorded the shifted one."""
        if "unshifted_value" in msg:
            msg["value"] = msg.pop("unshifted_value")


class ObservationValidator:
    """A check that unmasked observations are finite, and lie inside their site's support.

    Parameters
    ----------
    names
        The observed sites to validate.
    allow_finite_density
        Accept such values if the site's `log_prob` is finite at them. That is safe only where
        the data are not compared with draws from the site's `sample`.
    """

    def __init__(
        self, model: Model, sites: Mapping[str, Site], names: Collection[str], allow_finite_density: bool
    ) -> None:
        self._model = model
        self._sites = sites
        self._names = names
        self._allow_finite_density = allow_finite_density
        self._support_names: dict[str, str] = {}
        self._compiled_invalid_flags = jax.jit(self._compute_invalid_flags)

    def validate_data(self, data: Mapping[str, ArrayLike]) -> None:
        """Raise `ModelError` for the first site in `data` with an invalid value."""
        arrays = {name: np.asarray(data[name]) for name in self._names if name in data}
        if not arrays:
            return
        for name, (is_non_finite, is_outside) in jax.device_get(self._compiled_invalid_flags(arrays)).items():
            support = f"its support, {self._support_names[name]}"
            for flags, fault, remedy in (
                (is_non_finite, "NaN or infinite", "remove them, or exclude them with handlers.mask"),
                (is_outside, f"outside {support}", "recode them, or change the distribution"),
            ):
                if flags.any():
                    index = tuple(np.argwhere(flags)[0].tolist())
                    value = np.broadcast_to(arrays[name], flags.shape)[index]
                    raise ModelError(
                        f"{flags.sum()} of the {flags.size} observations of site '{name}' are {fault}, "
                        f"the first being {value} at index {list(index)}: {remedy}"
                    )

    def _compute_invalid_flags(self, data: dict[str, Array]) -> dict[str, tuple[Array, Array]]:
        """Return, for each site, masks of the values that are not finite and that are outside the support."""
        typical = {name: jnp.asarray(site.value) for name, site in self._sites.items() if not site.observed}
        trace = handlers.trace(handlers.substitute(handlers.seed(self._model, 0), typical | data)).get_trace()
        flags = {}
        for name, value in data.items():
            distribution = trace[name]["fn"]
            support = get_base_constraint(distribution.support)
            self._support_names[name] = type(support).__name__.lstrip("_")
            is_checked = get_mask(distribution)
            if self._allow_finite_density:
                is_checked &= ~jnp.all(jnp.isfinite(distribution.log_prob(value)))
            is_inside = jnp.expand_dims(support(value), tuple(range(-support.event_dim, 0)))
            is_checked, is_finite, is_inside = jnp.broadcast_arrays(
                is_checked, jnp.isfinite(value), is_inside
            )
            flags[name] = is_checked & ~is_finite, is_checked & ~is_inside
        return flags
