"""The target density of a sampler, and its coordinates."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import singledispatch
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.infer.util import unconstrain_fn

from skymuse.inference._problem.problem import Problem, Values
from skymuse.inference._problem.sites import Model, UnsuitableModelError

_WARMUP_DRAWS = 500


class Target(NamedTuple):
    """A density to sample, with its initialisation and warm-up.

    Attributes
    ----------
    model
        A NumPyro model of no arguments.
    draw_start
        A function from a random key to a chain's unconstrained starting position.
    warmup_draws
        The number of warm-up draws per chain.
    is_whitened
        Whether the posterior is close to a unit normal, so that the mass matrix needs no adaptation.
    """

    model: Model
    draw_start: Callable[[Array], Values]
    warmup_draws: int
    is_whitened: bool


def build_sampling_problem(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], params: Sequence[str] | None
) -> Problem:
    """Return the `Problem` for a sampler. It runs no simulations, so factor sites need no simulator."""
    return Problem(model, args, kwargs, params, simulator=model)


def build_sampled_density(problem: Problem) -> Model:
    """Return the model without its "density_only" factors, which only MUSE's simulations correct for."""
    hidden_sites = [name for name, site in problem.sites.items() if site.infer.get("density_only")]
    return handlers.block(problem.model, hide=hidden_sites)


@singledispatch
def build_target(
    distribution: Distribution | None, problem: Problem, init: Mapping[str, ArrayLike]
) -> Target:
    """Return a target in the model's own coordinates. Observed distributions may register others."""
    initial_values = {
        name: jnp.asarray(site.value) for name, site in problem.sites.items() if not site.observed
    }
    initial_values |= problem.space.to_values(problem.space.to_vector(init))

    def draw_start(key: Array) -> Values:
        centre, unravel = ravel_pytree(
            unconstrain_fn(handlers.seed(problem.model, 0), (), {}, initial_values)
        )
        return unravel(centre + jax.random.uniform(key, centre.shape, minval=-1, maxval=1))

    return Target(build_sampled_density(problem), draw_start, _WARMUP_DRAWS, is_whitened=False)


def select_target(problem: Problem, init: Mapping[str, ArrayLike]) -> Target:
    """Return the target that is registered for the problem, or the default if that is unsuitable."""
    try:
        for name in problem.roles.data:
            distribution = problem.sites[name].distribution
            if build_target.dispatch(type(distribution)) is not build_target.dispatch(object):
                return build_target(distribution, problem, init)
    except UnsuitableModelError as error:
        logging.getLogger("skymuse").warning("Sampling in plain, slower coordinates, because %s.", error)
    return build_target(None, problem, init)
