"""Extraction of the properties of a NumPyro model's sample sites."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import IdentityTransform, Transform, biject_to

from skymuse.model._core.sites import NominalNormal

Model = Callable[[], Any]
_PRIOR_DRAW_COUNT = 4001
# The median of a prior that is wider than this, in unconstrained coordinates, is a poor starting value.
_VAGUE_PRIOR_WIDTH = 5.0
# Classes whose `sample` follows their `log_prob`, as the validation tests verify. Subclasses are excluded.
VERIFIED_DISTRIBUTIONS = frozenset({
    dist.BernoulliLogits, dist.BernoulliProbs, dist.Beta, dist.BinomialLogits, dist.BinomialProbs,
    dist.CategoricalLogits, dist.CategoricalProbs, dist.Cauchy, dist.Exponential, dist.Gamma,
    dist.GaussianRandomWalk, dist.HalfNormal, dist.Laplace, dist.LogNormal, dist.MultivariateNormal,
    dist.NegativeBinomial2, dist.Normal, dist.OrderedLogistic, dist.Poisson, dist.StudentT,
    dist.ZeroInflatedPoisson,
})  # fmt: skip
_WRAPPER_DISTRIBUTIONS = frozenset({dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution})


class ModelError(ValueError):
    """The model or its data cannot be fitted. The message names the site at fault."""


class UnsuitableModelError(ValueError):
    """A specialised solver or sampler does not apply to the model. The message is the reason."""


@dataclass(frozen=True)
class Site:
    """One sample statement.

    Attributes
    ----------
    distribution
        The distribution without its wrappers. Only its type and static attributes are valid after tracing.
    transform
        The map from the coordinates in which the site is fitted, as a parameter, to its value.
    value
        The observation, or a typical value of an unobserved site.
    lower, upper
        The bounds of the coordinates.
    prior_width
        Half the width of the prior's central 68% interval, for a parameter, and otherwise infinite.
    is_derived
        Whether `obs=` is computed from unobserved sites, in which case `value` is only an example.
    """

    name: str
    observed: bool
    is_factor: bool
    is_proper: bool
    is_discrete: bool
    is_scaled: bool
    infer: dict[str, Any]
    distribution: dist.Distribution
    transform: Transform
    value: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    prior_width: np.ndarray
    is_real: bool
    is_in_scan: bool
    has_verified_sampler: bool
    unmasked_fraction: np.ndarray
    is_derived: bool = False


def read_sites(model: Model, parameters: frozenset[str] = frozenset()) -> dict[str, Site]:
    """Trace `model` once, and return its sample sites. Only the priors of `parameters` are sampled."""
    static_fields: dict[str, dict[str, Any]] = {}
    preset_names = set()

    def choose_typical_value(site: dict[str, Any]) -> Array | None:
        _check_site_is_supported(site)
        if site["type"] != "sample" or site["is_observed"]:
            return None
        if site["value"] is not None:
            preset_names.add(site["name"])
        if site["name"] in parameters:
            return _summarise_prior(site)[0]
        return _compute_origin(site)

    def compute_array_fields() -> dict[str, dict[str, Any]]:
        seeded_model = handlers.seed(handlers.substitute(model, substitute_fn=choose_typical_value), 0)
        array_fields = {}
        for name, site in handlers.trace(seeded_model).get_trace().items():
            if site["type"] == "param" and not parameters:
                logging.getLogger("skymuse").warning("numpyro.param '%s' is held at its initial value.", name)
            if site["type"] != "sample":
                continue
            distribution = site["fn"]
            layers = _list_layers(distribution)
            transform, lower, upper = choose_coordinates(distribution.support)
            is_verified = set(map(type, layers)) <= VERIFIED_DISTRIBUTIONS | _WRAPPER_DISTRIBUTIONS
            static_fields[name] = {
                "observed": site["is_observed"],
                "is_factor": isinstance(layers[-1], dist.Unit),
                "is_proper": _is_proper(distribution),
                "is_discrete": distribution.support.is_discrete,
                "is_scaled": site["scale"] is not None,
                "infer": site["infer"],
                "distribution": layers[-1],
                "transform": transform,
                "is_real": get_base_constraint(distribution.support) is constraints.real,
                "has_verified_sampler": is_verified and name not in preset_names,
                "is_in_scan": site.get("_control_flow_done", False),
            }
            array_fields[name] = {
                "value": site["value"],
                "lower": lower,
                "upper": upper,
                "prior_width": _summarise_prior(site)[1] if name in parameters else jnp.inf,
                "unmasked_fraction": jnp.mean(get_mask(distribution)),
            }
        return array_fields

    arrays = jax.device_get(jax.jit(compute_array_fields)())
    return {name: Site(name, **static_fields[name], **arrays[name]) for name in static_fields}


def choose_coordinates(support: constraints.Constraint) -> tuple[Transform, Any, Any]:
    """Return the transform from a parameter's coordinates to its value, and the lower and upper bounds.

    For a box the transform is the identity, so that an estimate may lie outside the bounds.
    """
    base = get_base_constraint(support)
    is_box = base.event_dim == 0 or support.is_discrete
    transform = IdentityTransform() if is_box else biject_to(support)
    return transform, getattr(base, "lower_bound", -jnp.inf), getattr(base, "upper_bound", jnp.inf)


def get_base_constraint(support: constraints.Constraint) -> Any:
    """Return the constraint inside any `independent` wrappers."""
    is_wrapper = isinstance(support, constraints.independent)
    return get_base_constraint(support.base_constraint) if is_wrapper else support


def get_mask(distribution: dist.Distribution) -> Array:
    """Return a mask of the elements that contribute to `log_prob`, which broadcasts against a value."""
    mask = jnp.array(True)
    for layer in _list_layers(distribution):
        if isinstance(layer, dist.MaskedDistribution):
            layer_mask = jnp.reshape(layer._mask, jnp.shape(layer._mask) + (1,) * layer.event_dim)
            mask = jnp.logical_and(*jnp.broadcast_arrays(mask, layer_mask))
    return mask


def _check_site_is_supported(site: dict[str, Any]) -> None:
    """Raise `ModelError` for a subsampling plate, a missing support or a discrete latent."""
    name = site["name"]
    if site["type"] == "plate":
        size, subsample_size = site["args"]
        if subsample_size not in (None, size):
            raise ModelError(f"plate '{name}' subsamples, but MUSE needs all the data at once")
    elif site["type"] == "sample":
        if site["fn"].support is None:
            raise ModelError(f"the distribution of site '{name}' must declare its `support`")
        if site["fn"].support.is_discrete and not site["is_observed"]:
            raise ModelError(f"site '{name}' is discrete and unobserved, but MUSE needs continuous latents")


def _compute_origin(site: dict[str, Any]) -> Array:
    """Return the site's value at the origin of its unconstrained coordinates, or its nominal value."""
    if isinstance(site["fn"], NominalNormal):
        return site["fn"].sample(None, site["kwargs"]["sample_shape"])
    to_support = biject_to(site["fn"].support)
    shape = to_support.inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"]))
    return to_support(jnp.zeros(shape))


def _summarise_prior(site: dict[str, Any]) -> tuple[Array, Array | float]:
    """Return a starting value, which is the median unless the prior is vague, and the prior's width."""
    prior = site["fn"]
    if not _is_proper(prior):
        return _compute_origin(site), jnp.inf
    to_support = biject_to(prior.support)
    sample_shape = (_PRIOR_DRAW_COUNT, *site["kwargs"]["sample_shape"])
    try:
        # NumPyro broadcasts a distribution's arguments against `sample_shape` by rank promotion.
        with jax.numpy_rank_promotion("allow"):
            draws = to_support.inv(prior.sample(jax.random.key(0), sample_shape))
    except NotImplementedError:
        return _compute_origin(site), jnp.inf
    percentages = jnp.array([0, 16, 50, 84, 100])
    minimum, low, median, high, maximum = jnp.percentile(draws, percentages, axis=0, method="nearest")
    is_vague = ~(high - low < 2 * _VAGUE_PRIOR_WIDTH) & (minimum < 0) & (maximum > 0)
    to_coordinates = choose_coordinates(prior.support)[0].inv
    width = jnp.abs(to_coordinates(to_support(high)) - to_coordinates(to_support(low))) / 2
    return to_support(jnp.where(is_vague, 0, median)), jnp.where(is_vague, jnp.maximum(width, 1), width)


def _list_layers(distribution: dist.Distribution) -> list[dist.Distribution]:
    """Return `distribution` and its nested base distributions, outermost first."""
    if hasattr(distribution, "base_dist"):
        return [distribution, *_list_layers(distribution.base_dist)]
    return [distribution]


def _is_proper(distribution: dist.Distribution) -> bool:
    """Return whether `distribution` is neither an `ImproperUniform` nor entirely masked."""
    return not any(
        isinstance(layer, dist.ImproperUniform) or getattr(layer, "_mask", True) is False
        for layer in _list_layers(distribution)
    )
