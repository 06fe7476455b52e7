"""The sampling methods, each of which is a coordinate system, its dynamics and its warm-up adaptation."""

from functools import cached_property, partial
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._almanac.adapted import AdaptedCoordinates, compute_low_ell_coupling
from skymuse.inference._almanac.coordinates import (
    CholeskyCoordinates,
    Coordinates,
    Draw,
    LogarithmCoordinates,
    compute_log_density,
    count_spectral_coordinates,
)
from skymuse.inference._hmc.kernels import Dynamics
from skymuse.inference._statistics.moments import Moments
from skymuse.model._almanac.hierarchy import Hierarchy, compute_bin_precision
from skymuse.model._almanac.matrices import build_diagonal_matrices, get_diagonals
from skymuse.model._almanac.modes import count_modes, scale_modes, sum_mode_products
from skymuse.model._defaults import AlmanacMethod

# The mean trajectory length times the lowest frequency, in radians.
_TRAJECTORY_ANGLE = 1.7
_ADAPTED_PHASE_LENGTHS = (8, 14, 10)
# Below this sky fraction, trajectories and warm-up are longer, since masked modes slow the spectra's mixing.
_REFERENCE_SKY_FRACTION = 0.72


class Method(Protocol):
    """A sampling method, whose `tuning` array is updated after each warm-up phase but the last.

    Attributes
    ----------
    phase_lengths
        The number of draws in each of the three warm-up phases.
    max_step_count
        The limit on the number of integrator steps in one trajectory.
    """

    dynamics: Dynamics
    has_gibbs_step: bool
    phase_lengths: tuple[int, ...]
    initial_step_size: float
    max_step_count: int

    def compute_initial_tuning(self, initial_draw: Draw) -> np.ndarray:
        """Return the tuning of the first phase."""

    def compute_adaptation_statistic(self, draw: Draw) -> np.ndarray:
        """Return the statistic of `draw` whose moments `update_tuning` uses."""

    def update_tuning(self, tuning: np.ndarray, moments: Moments, phase: int) -> np.ndarray:
        """Return the tuning that follows `phase`, from the `moments` of the adaptation statistic."""

    def build_coordinates(self, tuning: np.ndarray) -> tuple[Coordinates, float]:
        """Return the coordinates for `tuning`, and the mean trajectory length in them."""


class AdaptedMethod:
    """Sampling in `AdaptedCoordinates`, with a Gibbs step. The tuning is the reference amplitudes."""

    has_gibbs_step = True
    initial_step_size = 0.6
    max_step_count = 2000

    def __init__(self, hierarchy: Hierarchy, initial_amplitudes: np.ndarray, dynamics: Dynamics) -> None:
        self.dynamics = dynamics
        self._hierarchy = hierarchy
        self._initial_amplitudes = initial_amplitudes
        self._noise = np.asarray(build_diagonal_matrices(1 / compute_bin_precision(hierarchy)))
        sky_fraction = hierarchy.observation.sky_fraction.min()
        self._length_factor = float(np.clip(_REFERENCE_SKY_FRACTION / sky_fraction, 1, 2))
        self.phase_lengths = tuple(round(self._length_factor * length) for length in _ADAPTED_PHASE_LENGTHS)

    def compute_initial_tuning(self, initial_draw: Draw) -> np.ndarray:
        return self._initial_amplitudes

    def compute_adaptation_statistic(self, draw: Draw) -> np.ndarray:
        # The mean precision limits the step size, and is insensitive to heavy tails.
        return np.linalg.inv(draw.amplitudes + self._noise)

    def update_tuning(self, tuning: np.ndarray, moments: Moments, phase: int) -> np.ndarray:
        return np.linalg.inv(moments.mean) - self._noise

    def build_coordinates(self, tuning: np.ndarray) -> tuple[Coordinates, float]:
        coordinates = AdaptedCoordinates.from_reference(self._hierarchy, tuning, self._coupling)
        return coordinates, self._length_factor * _TRAJECTORY_ANGLE / coordinates.min_frequency

    @cached_property
    def _coupling(self) -> np.ndarray:
        return compute_low_ell_coupling(self._hierarchy)


class DiagonalMassMethod:
    """Almanac's tuned HMC. The tuning is each coordinate's scale: from the Hessian, then from the draws."""

    dynamics: Dynamics = "leapfrog"
    has_gibbs_step = False
    phase_lengths: tuple[int, ...] = (100, 200, 100)
    initial_step_size = 0.05
    max_step_count = 200

    def __init__(
        self, hierarchy: Hierarchy, coordinates_type: type[CholeskyCoordinates | LogarithmCoordinates]
    ) -> None:
        self._hierarchy = hierarchy
        self._coordinates_type = coordinates_type
        self._unscaled_coordinates = coordinates_type(1.0)

    def compute_initial_tuning(self, initial_draw: Draw) -> np.ndarray:
        curvatures = _estimate_hessian_diagonal(self._hierarchy, self._unscaled_coordinates, initial_draw)
        return np.asarray(curvatures) ** -0.5

    def compute_adaptation_statistic(self, draw: Draw) -> np.ndarray:
        return np.asarray(_unconstrain_draw(self._hierarchy, self._unscaled_coordinates, draw))

    def update_tuning(self, tuning: np.ndarray, moments: Moments, phase: int) -> np.ndarray:
        # The first phase is burn-in. A marginal distribution is never narrower than its conditional.
        return np.maximum(moments.std, tuning / 10) if phase else tuning

    def build_coordinates(self, tuning: np.ndarray) -> tuple[Coordinates, float]:
        return self._coordinates_type(tuning), np.pi / 2


def build_method(name: AlmanacMethod, hierarchy: Hierarchy, initial_amplitudes: np.ndarray) -> Method:
    """Return the sampling method called `name` for `hierarchy`."""
    if name == "cholesky":
        return DiagonalMassMethod(hierarchy, CholeskyCoordinates)
    if name == "logarithm":
        return DiagonalMassMethod(hierarchy, LogarithmCoordinates)
    return AdaptedMethod(hierarchy, initial_amplitudes, "four-stage" if name == "adapted" else name)


@jax.jit
def _unconstrain_draw(hierarchy: Hierarchy, coordinates: Coordinates, draw: Draw) -> Array:
    """Return the position of `draw`, with one compiled program."""
    return coordinates.unconstrain_draw(hierarchy, draw)


@jax.jit
def _estimate_hessian_diagonal(hierarchy: Hierarchy, coordinates: Coordinates, draw: Draw) -> Array:
    """Estimate the absolute diagonal of the Hessian at `draw`, from its products with Rademacher vectors.

    There is one probe for each matrix element and one for each component. The modes are averaged over m.
    """
    position = coordinates.unconstrain_draw(hierarchy, draw)
    compute_gradient = jax.grad(partial(compute_log_density, hierarchy, coordinates))
    _, apply_hessian = jax.linearize(compute_gradient, position)
    component_count, side, _ = hierarchy.modes_shape
    spectral_size = count_spectral_coordinates(hierarchy)
    element_count = spectral_size // hierarchy.bin_count
    probe_indices = jnp.append(
        jnp.arange(spectral_size) % element_count,
        element_count + jnp.repeat(jnp.arange(component_count), side**2),
    )
    signs = jax.random.rademacher(jax.random.key(0), position.shape, float)

    def add_probe(index: Array, total: Array) -> Array:
        probe = jnp.where(probe_indices == index, signs, 0)
        return total - probe * apply_hessian(probe)

    probe_count = element_count + component_count
    diagonal = jnp.abs(jax.lax.fori_loop(0, probe_count, add_probe, jnp.zeros_like(position)))
    mode_roots = jnp.sqrt(diagonal[spectral_size:].reshape(hierarchy.modes_shape))
    multipole_means = get_diagonals(sum_mode_products(mode_roots)) / count_modes(side)[:, None]
    mode_curvatures = scale_modes(multipole_means, jnp.ones(hierarchy.modes_shape))
    return jnp.append(jnp.maximum(diagonal[:spectral_size], 1), mode_curvatures)
