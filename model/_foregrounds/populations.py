"""Poisson processes of objects that trace a density field, and their power spectra."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr
from jax.typing import ArrayLike

from skymuse.model._geometry.flat_sky import cast_to_default_dtype


class Geometry(Protocol):
    """Pixels of equal area and their harmonic modes: a `FlatSky` or a `Sphere`."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def size(self) -> int: ...
    @property
    def pixel_area(self) -> float: ...
    @property
    def ell(self) -> np.ndarray: ...
    def to_map(self, modes: ArrayLike) -> Any: ...
    def to_modes(self, pixels: ArrayLike) -> Any: ...


class Overdensity(NamedTuple):
    """A Gaussian matter overdensity: its C_l, and its correlation coefficient with the convergence."""

    spectrum: np.ndarray
    correlation: float

    @property
    def variance(self) -> float:
        """The variance at a point."""
        return float((2 * np.arange(self.spectrum.size) + 1) @ self.spectrum / (4 * np.pi))

    def clip_bias(self, bias: ArrayLike) -> np.ndarray:
        """Return `bias`, limited to what a relative density between 0 and 2 can have."""
        return np.minimum(bias, 0.85 * np.sqrt(2 / (np.pi * self.variance)))

    def compute_relative_density(self, bias: ArrayLike, values: Array) -> Array:
        """Return a density between 0 and 2, of mean 1, whose regression on the overdensity is `bias`."""
        return 2 * ndtr(values * bias / jnp.sqrt(2 / np.pi - jnp.square(bias) * self.variance))


class Signal(NamedTuple):
    """One term of what a population's objects add to the sky.

    Attributes
    ----------
    amplitudes
        Its integral over the sky for each type of object, in sr times the unit of its SED.
    profile
        The transform of its angular profile, by multipole.
    emission
        The name of its SED, or "kappa" for the convergence.
    """

    amplitudes: np.ndarray
    profile: np.ndarray
    emission: str


class Candidates(NamedTuple):
    """A fixed number of candidate objects, of which those with `is_accepted` are in the sky."""

    pixel_index: Array
    type_index: Array
    is_accepted: Array


class Population(NamedTuple):
    """A Poisson process over types of object.

    Attributes
    ----------
    per_steradian, bias
        The number density and the linear bias of each type.
    overdensity
        The name of the overdensity that the objects trace.
    signals
        Their emission and convergence.
    columns
        The properties of each type that a catalogue lists.
    """

    per_steradian: np.ndarray
    bias: np.ndarray
    overdensity: str
    signals: list[Signal]
    columns: dict[str, np.ndarray]

    def draw_objects(
        self, key: Array, geometry: Geometry, overdensity: Overdensity, overdensity_map: Array
    ) -> Candidates:
        """Draw the objects by thinning twice as many uniform candidates as are expected."""
        expected_count = self.per_steradian.sum() * geometry.size * geometry.pixel_area
        shape = (int(2 * expected_count) + 1,)
        pixel_key, type_key, acceptance_key = jax.random.split(key, 3)
        pixel_index = jax.random.randint(pixel_key, shape, 0, geometry.size)
        type_index = jax.random.choice(
            type_key, self.per_steradian.size, shape, p=cast_to_default_dtype(self.per_steradian)
        )
        density = overdensity.compute_relative_density(
            cast_to_default_dtype(self.bias)[type_index], jnp.ravel(overdensity_map)[pixel_index]
        )
        is_accepted = jax.random.uniform(acceptance_key, shape) < density * expected_count / shape[0]
        return Candidates(pixel_index, type_index, is_accepted)

    def compute_linear_response(self, signal: Signal) -> float:
        """Return the derivative of the mean of `signal` with respect to the overdensity."""
        return float(self.per_steradian * self.bias @ signal.amplitudes)

    def compute_shot_noise(self) -> np.ndarray:
        """Return the Poisson C_l between each pair of signals, before their profiles and SEDs."""
        amplitudes = np.array([signal.amplitudes for signal in self.signals])
        return amplitudes * self.per_steradian @ amplitudes.T


def deposit_objects(geometry: Geometry, objects: Candidates, amplitudes: np.ndarray) -> Array:
    """Return the modes of a map of the accepted `objects` as points, with `amplitudes` indexed by type."""
    values = cast_to_default_dtype(amplitudes / geometry.pixel_area)[objects.type_index] * objects.is_accepted
    pixels = jnp.zeros(geometry.size).at[objects.pixel_index].add(values)
    return geometry.to_modes(pixels.reshape(geometry.shape))
