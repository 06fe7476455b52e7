"""The lensing model inside a `Problem`, and whether the problem's density is that model's Gaussian one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.util import compute_log_probs

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._problem.problem import Problem, Values
from skymuse.inference._problem.sites import UnsuitableModelError
from skymuse.model import LensingModel, gaussian_sky
from skymuse.model._geometry.linear_operators import multiply_responses
from skymuse.model._lensing_model.observed_map import ObservedMap, ParameterState
from skymuse.model._sky.spectra import SpectrumTables

# The relative difference of two gradients that rounding can explain.
_GRADIENT_TOLERANCE = 2e-3


class LensingStructure:
    """A problem whose one observed site is the map of a `LensingModel`, however that model is wrapped.

    Attributes
    ----------
    site : str
        The name of that site.
    model : LensingModel
        The model.

    Raises
    ------
    UnsuitableModelError
        If the problem observes anything else.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.site, *others = problem.roles.data
        distribution = problem.sites[self.site].distribution
        if others or not isinstance(distribution, ObservedMap):
            raise UnsuitableModelError(
                f"the observed sites {list(problem.roles.data)} are not one lensed map"
            )
        self.model: LensingModel = distribution.model
        self._compiled_tables = jax.jit(self._compute_tables)

    def trace_state(self, theta: Array) -> ParameterState:
        """Run the NumPyro model at `theta`, and return the spectra and operators that it builds."""
        return get_parameter_state(self.problem.trace_model(jax.random.key(0), theta)[self.site])

    def build_forecast(self, theta: np.ndarray) -> Forecast:
        """Return the Gaussian approximations at `theta`."""
        return Forecast(self.model, *self._compiled_tables(jnp.asarray(theta, float)))

    def compute_data_vector(self, pixels: Array) -> Array:
        """Return the modes that the density compares with the sky, from the value of the observed site."""
        return self.model.observation.compute_data_vector(pixels)

    def check_is_gaussian(self) -> None:
        """Check that, given the parameters and phi, the density is that of the model's `MapCovariance`.

        Raises
        ------
        UnsuitableModelError
            If a `sky` function or a wrapper has changed the latents, their prior or the likelihood.
        """
        problem, model = self.problem, self.model
        expected = {
            model.components[name].site: (field.size,) for name, field in model.fields.by_name.items()
        }
        actual = {name: problem.sites[name].value.shape for name in problem.roles.latents}
        if actual != expected:
            raise UnsuitableModelError(
                f"the latents {list(actual)} are not just the Gaussian fields {list(expected)}"
            )
        if not (type(problem.unbound_model) is LensingModel and model.sky is gaussian_sky):
            self._compare_gradients(expected)

    def _compute_tables(self, theta: Array) -> tuple[SpectrumTables, Array | None]:
        """Return the spectra, and the transfer function if it depends on `theta`."""
        spectra, history = self.trace_state(theta)
        box = self.model.observation.box
        has_parameters = self.model.has_sampled_history
        return spectra, multiply_responses(history, box.ly, box.lx) if has_parameters else None

    def _compare_gradients(self, latent_shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Compare the prior and the likelihood separately, since the latter's gradient is far larger."""
        problem = self.problem
        gaussian_model = self.model.with_sky(gaussian_sky)

        def split_terms(terms: Values) -> Array:
            prior = sum(terms.pop(name) for name in latent_shapes)
            return jnp.array([prior, sum(terms.values())])

        def compute_actual_terms(theta: Array, latents: Values) -> Array:
            return split_terms(problem.compute_log_densities(theta, latents, problem.data))

        def compute_expected_terms(theta: Array, latents: Values) -> Array:
            program = partial(gaussian_model._sample_map, self.trace_state(theta), None)
            return split_terms(
                compute_log_probs(program, (), {}, latents | {"data": problem.data[self.site]})[0]
            )

        @jax.jit
        def find_differences(weights: Array, theta: Array, latents: Values) -> dict[str, Array]:
            def compute_gradients(compute_terms: Callable[..., Array]) -> dict[str, Any]:
                gradients = jax.grad(lambda *point: weights @ compute_terms(*point), (0, 1))(theta, latents)
                return gradients[1] | {"the parameters": gradients[0]}

            return jax.tree.map(
                lambda expected, actual: (
                    ~(jnp.linalg.norm(expected - actual) <= _GRADIENT_TOLERANCE * jnp.linalg.norm(expected))
                ),
                compute_gradients(compute_expected_terms),
                compute_gradients(compute_actual_terms),
            )

        # An edit can vanish at the starting point, as a correlation does at zero, so a second point is tried.
        space = problem.space
        random = np.random.default_rng(0)
        start = space.to_vector({})
        step = np.minimum(np.minimum(space.compute_bound_distance(start), space.prior_width), 1)
        for theta in (start, start + step * random.uniform(0.2, 0.5, start.size)):
            latents = {name: 1.5 * random.normal(size=shape) for name, shape in latent_shapes.items()}
            for weights, term in zip(np.eye(2), ("prior on the fields", "likelihood"), strict=True):
                differences = find_differences(weights, theta, latents)
                if names := [name for name, is_different in differences.items() if is_different]:
                    raise UnsuitableModelError(
                        f"the {term} depends on {' and '.join(names)} in another way than for independent "
                        "Gaussian components seen through the model's history"
                    )


def get_parameter_state(site: dict[str, Any]) -> ParameterState:
    """Return the spectra and operators from the NumPyro trace of a `LensingModel`'s observed site."""
    return get_observed_map(site).state


def get_observed_map(site: dict[str, Any]) -> Any:
    """Return the `ObservedMap` of that site, without any distributions that wrap it."""
    distribution = site["fn"]
    while not isinstance(distribution, ObservedMap):
        distribution = distribution.base_dist
    return distribution
