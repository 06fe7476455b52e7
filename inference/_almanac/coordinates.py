"""Unconstrained coordinates for the amplitudes and modes of a `SphereModel`, and Almanac's two systems.

A position is a flat vector: a lower triangle for each bin, then the coordinates of the modes. A coordinate
system supplies only its change of variables and the Jacobian. The density is that of `Hierarchy`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._almanac.hierarchy import Hierarchy, SphereLatents
from skymuse.model._almanac.matrices import build_diagonal_matrices, compose_symmetric_matrices, get_diagonals
from skymuse.model._almanac.modes import mix_components


class Draw(NamedTuple):
    """The state of a chain in any coordinate system: `amplitudes` (bin, n, n), `modes` (n, side, side)."""

    amplitudes: Any
    modes: Any


class Coordinates(Protocol):
    """A bijection between positions and the amplitudes A and whitened modes x."""

    def constrain_position(self, hierarchy: Hierarchy, position: Array) -> tuple[SphereLatents, Array]:
        """Return the latents at `position`, and log |d(A, x) / d position| up to a constant."""

    def unconstrain_draw(self, hierarchy: Hierarchy, draw: Draw) -> Array:
        """Return the position of `draw`."""


def compute_log_density(hierarchy: Hierarchy, coordinates: Coordinates, position: Array) -> Array:
    """Return the unnormalised log-posterior of `position`."""
    latents, log_jacobian = coordinates.constrain_position(hierarchy, position)
    return hierarchy.compute_log_density(latents) + log_jacobian


def compute_draw(hierarchy: Hierarchy, coordinates: Coordinates, position: Array) -> Draw:
    """Return the amplitudes and modes at `position`."""
    latents, _ = coordinates.constrain_position(hierarchy, position)
    return Draw(latents.root @ latents.root.mT, mix_components(latents.mixing, latents.coefficients))


def count_spectral_coordinates(hierarchy: Hierarchy) -> int:
    """Return the number of elements of a position that belong to the amplitudes."""
    return hierarchy.bin_count * hierarchy.component_count * (hierarchy.component_count + 1) // 2


def split_position(hierarchy: Hierarchy, position: Array) -> tuple[Array, Array, Array]:
    """Return the diagonals (bin, n), the strictly lower triangles (bin, n, n) and the modes' coordinates."""
    size = hierarchy.component_count
    spectral, coefficients = jnp.split(position, [count_spectral_coordinates(hierarchy)])
    spectral = spectral.reshape(hierarchy.bin_count, -1)
    indices = np.zeros((size, size), int)
    indices[np.tril_indices(size, -1)] = np.arange(size, spectral.shape[1])
    return spectral[:, :size], jnp.tril(spectral[:, indices], -1), coefficients.reshape(hierarchy.modes_shape)


def join_position(diagonals: Array, lower: Array, coefficients: Array) -> Array:
    """Invert `split_position`. Only the strictly lower triangles of `lower` are read."""
    rows, columns = np.tril_indices(diagonals.shape[1], -1)
    return jnp.append(jnp.hstack([diagonals, lower[:, rows, columns]]), coefficients)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CholeskyCoordinates:
    """Almanac's {x, K}, divided by `scales`.

    K is the Cholesky factor L of A with the logarithm of its diagonal, and x = L^-1 a for modes a.
    """

    scales: Any

    def constrain_position(self, hierarchy: Hierarchy, position: Array) -> tuple[SphereLatents, Array]:
        log_diagonals, lower, x = split_position(hierarchy, position * self.scales)
        root = lower + build_diagonal_matrices(jnp.exp(log_diagonals))
        log_det = 2 * log_diagonals.sum(axis=1)
        exponents = hierarchy.component_count + 1 - jnp.arange(hierarchy.component_count)
        log_jacobian = jnp.sum(log_diagonals * exponents[None, :])
        return SphereLatents(root, log_det, x, hierarchy.expand_to_multipoles(root), x), log_jacobian

    def unconstrain_draw(self, hierarchy: Hierarchy, draw: Draw) -> Array:
        root = jnp.linalg.cholesky(draw.amplitudes)
        x = mix_components(hierarchy.expand_to_multipoles(jnp.linalg.inv(root)), draw.modes)
        return join_position(jnp.log(get_diagonals(root)), root, x) / self.scales


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LogarithmCoordinates:
    """Almanac's {a, ln C}, divided by `scales`: the modes a, and the matrix logarithm of A."""

    scales: Any

    def constrain_position(self, hierarchy: Hierarchy, position: Array) -> tuple[SphereLatents, Array]:
        diagonals, lower, modes = split_position(hierarchy, position * self.scales)
        log_values, vectors = jnp.linalg.eigh(build_diagonal_matrices(diagonals) + lower + lower.mT)
        root = vectors * jnp.exp(log_values / 2)[:, None]
        inverse_root = (vectors * jnp.exp(-log_values / 2)[:, None]).mT
        log_det = log_values.sum(axis=1)
        x = mix_components(hierarchy.expand_to_multipoles(inverse_root), modes)
        identity = build_diagonal_matrices(jnp.ones_like(hierarchy.gain))

        larger, smaller = (log_values[:, indices] for indices in np.tril_indices(len(modes), -1))
        gaps = larger - smaller
        amplitudes_log_jacobian = log_det.sum() + jnp.sum(smaller + jnp.log(jnp.expm1(gaps) / gaps))
        log_jacobian = amplitudes_log_jacobian - hierarchy.mode_counts @ log_det / 2
        return SphereLatents(root, log_det, x, identity, modes), log_jacobian

    def unconstrain_draw(self, hierarchy: Hierarchy, draw: Draw) -> Array:
        values, vectors = jnp.linalg.eigh(draw.amplitudes)
        logarithm = compose_symmetric_matrices(jnp.log(values), vectors)
        return join_position(get_diagonals(logarithm), logarithm, draw.modes) / self.scales
