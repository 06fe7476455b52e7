"""The likelihood of a map, and its draws."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from skymuse.model._core.sites import SimulationRequest
from skymuse.model._curved.observation import CurvedObservation
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._geometry.linear_operators import Operator, OperatorChain
from skymuse.model._geometry.mode_matrices import (
    scale_values,
)
from skymuse.model._observation.observation import Observation
from skymuse.model._sky.spectra import SpectrumTables

# The square root has no derivative at zero, to which a filter can bring a variance.
_MIN_VARIANCE = 1e-20


class ParameterState(NamedTuple):
    """All that a lensing model's parameters determine.

    Attributes
    ----------
    spectra
        The C_l of each component, by flat-sky wavenumber.
    history
        The operators from the sky to the map.
    """

    spectra: SpectrumTables
    history: Sequence[Operator]


class ObservedMap(dist.Distribution):
    """The distribution of a map d given the sky s: the data vector is A s plus noise of variance N.

    A draw is the map as a telescope delivers it. The density is Eq. 2.6 of Doohan et al., in which the
    noise is stationary within the band. Engines read the model's structure from this distribution.

    Parameters
    ----------
    model
        The `LensingModel` that built it.
    state
        The spectra and operators at the current parameters.
    sky
        The modes of the sky: on the simulations' box if there is a `request`, and otherwise on the density's.
    request
        Asks for a realistic draw, with its aliased power, uneven noise and projection.
    """

    reparametrized_params = ("sky",)  # type: ignore[assignment]
    pytree_data_fields = ("sky", "spectra", "request")
    pytree_aux_fields = ("model", "history")

    def __init__(
        self, model: Any, state: ParameterState, sky: Array, request: SimulationRequest | None
    ) -> None:
        self.model, self.sky, self.request = model, sky, request
        self.spectra, self.history = dict(state.spectra), tuple(state.history)
        super().__init__(event_shape=model.observation.map_shape, validate_args=False)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        """All real maps."""
        return constraints.independent(constraints.real, len(self.event_shape))

    @property
    def state(self) -> ParameterState:
        """The spectra and operators at the current parameters."""
        return ParameterState(self.spectra, self.history)

    @property
    def has_rsample(self) -> bool:
        """True, since a draw is a differentiable function of the sky."""
        return True

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        """Return maps in uK, of shape (*sample_shape, ..., rows, columns)."""
        assert key is not None
        observation: Observation = self.model.observation
        if self.request is None or observation.map_noise.is_stationary:
            return self._draw_stationary_map(key, sample_shape)
        if sample_shape:
            keys = jax.random.split(key, sample_shape[0])
            return jax.vmap(lambda each: self.sample(each, sample_shape[1:]))(keys)
        noise = self.request.realisation
        if noise is None:
            noise = observation.rotate_from_grid(
                observation.map_noise.draw_map(key, observation.simulation_box)
            )
        return self._draw_stationary_map(jax.random.fold_in(key, 1), ()) + noise

    def log_prob(self, value: ArrayLike, intermediates: list | None = None) -> Array:
        """Return the log-density of a map in uK."""
        observation: Observation = self.model.observation
        box = observation.box
        response = observation.build_response(self.history)
        residual = observation.compute_data_vector(value) - response.apply(self.sky)
        variance = cast_to_default_dtype(np.where(observation.band > 0, observation.noise, 1 / (2 * np.pi)))
        normalisation = jnp.sum(scale_values(box.multiplicity, jnp.log(2 * np.pi * variance)))
        residual = observation.basis.to_fields(residual)
        return -0.5 * (box.dot(residual, residual / variance) + normalisation)

    def _draw_stationary_map(self, key: Array, sample_shape: tuple[int, ...]) -> Array:
        """Return the observed sky plus the stationary part of the noise."""
        observation: Observation = self.model.observation
        is_realistic = self.request is not None
        basis, variance = observation.basis, observation.noise
        if is_realistic:
            basis = observation.simulation_basis
            variance = observation.compute_simulated_variance(self.history, self.spectra)
        box = basis.grid
        signal = OperatorChain(box, self.history).apply(self.sky)
        if is_realistic and observation.window_variation:
            terms = (
                scale_values(
                    cast_to_default_dtype(weights),
                    box.to_map(scale_values(cast_to_default_dtype(response), signal)),
                )
                for weights, response in observation.window_variation
            )
            signal = signal + box.to_modes(sum(terms))
        white = box.to_modes(jax.random.normal(key, (*sample_shape, *basis.map_shape)))
        rms = jnp.sqrt(jnp.maximum(cast_to_default_dtype(variance), _MIN_VARIANCE))
        modes = jnp.broadcast_to(signal, white.shape) + basis.to_stokes(scale_values(rms, white))
        if is_realistic and observation.projection is not None:
            signature = "(s,a,b)->(s,c,d)" if basis.is_polarised else "(a,b)->(c,d)"
            return observation.rotate_from_grid(
                jnp.vectorize(observation.projection, signature=signature)(modes)
            )
        return observation.rotate_from_grid(observation.crop_map(box.to_map(modes)))


class ObservedSphere(ObservedMap):
    """The distribution of a map on the curved sky. Its density is that of `ObservedMap`, on the sphere."""

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        """Return maps in uK, of shape (*sample_shape, *map_shape). They may be 0 far from the footprint."""
        assert key is not None
        if sample_shape:
            keys = jax.random.split(key, sample_shape[0])
            return jax.vmap(lambda each: self.sample(each, sample_shape[1:]))(keys)
        observation: CurvedObservation = self.model.observation
        box = observation.box if self.request is None else observation.simulation_box
        sky_key, noise_key = jax.random.split(key)
        sky = observation.draw_sky_map(sky_key, self.sky, box, self.history, self.spectra)
        if self.request is None or self.request.realisation is None:
            return sky + observation.map_noise.draw_map(noise_key)
        return sky + self.request.realisation
