"""Hints and effect handlers through which a NumPyro model passes information to an inference method.

Hints are stored in a site's `infer` dictionary, so they are preserved when the model is wrapped:

`parameter`
    True for the sites that MUSE estimates by default.
`labels`
    A name for each element of a vector parameter.
`metadata`
    Lists with a JSON value for each element of a vector parameter, by key. Results store them.
`linear`
    True for a parameter that scores are known to be linear in, such as an amplitude.
`held`
    True for a linear parameter that MUSE expands at its starting value: only the final step moves it.
`step`
    The finite-difference step of a held parameter, and the maximum step of any other.
`difference_step`
    The finite-difference step of a parameter, in place of one that the solver chooses.
`realisations`
    On an observed site, stored draws of its noise. Simulation i passes row i to `realistic`.
`is_calibrated`
    True on the observed site of a model that validates its own data, and whose simulations are known to
    calibrate MUSE although they may differ from its density.
`check_value`
    On an observed site, a function that raises if a new value for it cannot be a real observation.
`density_only`
    True for a factor that only regularises the MAP: simulations and `HMC` ignore it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer.initialization import init_to_mean
from numpyro.primitives import Messenger, apply_stack


class mark_parameters(Messenger):
    """Mark the enclosed sample sites as parameters."""

    def process_message(self, msg: dict[str, Any]) -> None:
        """Add the hint "parameter" to a sample site."""
        if msg["type"] == "sample":
            msg["infer"] = {**msg["infer"], "parameter": True}


class SimulationRequest(NamedTuple):
    """A request for realistic data. `realisation` is a stored noise map to use instead of a new draw."""

    realisation: Array | None


class realistic(Messenger):
    """An effect handler that makes a model draw its most realistic data, as for MUSE's simulations.

    The draws may then differ from the model's density, and its latents may have other shapes.

    Parameters
    ----------
    fn : callable, optional
        The NumPyro model. Omit it to use the handler as a context manager.
    realisation : jax.Array, shape (rows, columns), optional
        A noise map, in uK, to use instead of a new draw.
    """

    def __init__(self, fn: Callable[..., Any] | None = None, realisation: Array | None = None) -> None:
        super().__init__(fn)
        self._request = SimulationRequest(realisation)

    def process_message(self, msg: dict[str, Any]) -> None:
        """Answer the model's query for a simulation request.

        Parameters
        ----------
        msg : dict
            A NumPyro message, which is modified in place.
        """
        if msg["type"] == "realistic":
            msg["value"] = self._request


def get_simulation_request() -> SimulationRequest | None:
    """Return the request of the enclosing `realistic` handler, or None if there is none."""
    query = {"type": "realistic", "fn": lambda: None, "args": (), "kwargs": {}, "value": None, "name": None}
    return apply_stack(query)["value"]


def add_density_only_factor(name: str, log_factor: Array) -> None:
    """Add `log_factor` to the log density, as a site with the hint "density_only"."""
    unit = dist.Unit(log_factor)
    numpyro.sample(name, unit, obs=unit.sample(None), infer={"is_auxiliary": True, "density_only": True})


def substitute_prior_means[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """Return a NumPyro function with each of its sites at its prior mean, as a NumPy value."""

    def get_mean(site: dict[str, Any]) -> np.ndarray | None:
        mean = init_to_mean(site)
        return None if mean is None else np.asarray(mean, float)

    return handlers.substitute(handlers.seed(function, 0), substitute_fn=get_mean)


class NominalNormal(dist.ImproperUniform):
    """A normal density whose `sample` is its mean."""

    pytree_data_fields = ("loc", "std")

    def __init__(self, loc: float, std: float, shape: tuple[int, ...]) -> None:
        self.loc, self.std = loc, std
        super().__init__(constraints.real, (), shape)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.full(sample_shape + self.shape(), self.loc, float)

    def log_prob(self, value: Array) -> Array:
        return dist.Normal(self.loc, self.std).log_prob(value).sum(axis=range(-self.event_dim, 0))


def sample_nominal_normal(
    name: str, mean: float, std: Any, labels: Sequence[str] = (), **hints: Any
) -> Array:
    """Sample a parameter with a normal prior, which simulations hold at its `mean` unless it is given.

    It is a vector if it has `labels`, and otherwise a scalar.
    """
    prior = NominalNormal(mean, std, (len(labels),) if labels else ())
    hints = {"labels": list(labels), **hints} if labels else hints
    # With its own key the site draws none from `seed`, so a seed gives the same sky with or without it.
    return numpyro.sample(name, prior, rng_key=jax.random.key(0), infer=hints)


class FlatAmplitude(dist.ImproperUniform):
    """A flat prior on positive amplitudes. It is improper, so simulations use the fiducial value 1."""

    def __init__(self, size: int) -> None:
        super().__init__(constraints.positive, (), (size,))

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        """Return the fiducial amplitudes."""
        return jnp.ones(sample_shape + self.shape())
