"""Coordinates adapted to each multipole's signal-to-noise, with a dense mass matrix for the lowest ones.

Modes are centred at high signal-to-noise, and non-centred at low. Centred modes under the mask hold their
spectrum in place, so on a small footprint that transition is moved as high as the integrator allows.
Under Hamiltonian dynamics a masked mode has a lower frequency than an observed one, by the square root of the
signal-to-noise. The dense block removes that difference at the lowest multipoles, where it is largest.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt
from typing import Any, Self

import healpy
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import block_diag, cholesky, lapack

from skymuse.inference._almanac.coordinates import Draw, join_position, split_position
from skymuse.inference._almanac.triangular import multiply_triangular
from skymuse.model._almanac.hierarchy import Hierarchy, SphereLatents, compute_bin_precision
from skymuse.model._almanac.matrices import build_diagonal_matrices, get_diagonals
from skymuse.model._almanac.modes import count_modes, mix_components
from skymuse.model._almanac.observation import SphereObservation
from skymuse.model._almanac.wiener import ConditionalFactors

# The dense block's size over the square root of the pixel count.
_DENSE_SIZE_FACTOR = 9.2
_DENSE_SIZE_RANGE = (400, 4096)
# The upper bound of `min_frequency`. The frequencies vary with the spectra, so they need a margin below 1.
_MIN_FREQUENCY_BOUND = 0.35
# The frequency of the spectral coordinates over `min_frequency`, and its upper bound.
_SPECTRAL_FREQUENCY_RATIO = 4.0
_MAX_SPECTRAL_FREQUENCY = 0.7
# A bin with fewer modes than this for each component has a strongly non-Gaussian posterior.
_MIN_GAUSSIAN_MODE_COUNT = 8
# A non-centred mode's frequency rises with its spectrum. This bounds its square, for any spectrum.
_MAX_SQUARED_FREQUENCY = 1.2
# Non-centred modes lie on a ridge, which is strongly curved if the signal-to-noise is near the count of
# modes. So they are centred above this fraction of that count, times the squared masked fraction of the sky.
_MAX_TRANSITION_PER_MODE = 0.25
# In the dense block, the transition is at most this multiple of the signal-to-noise. The observed modes'
# masses rise by the second number times their non-centred fraction, which bounds their frequency too.
_DENSE_TRANSITION, _DENSE_MASS_SLOPE = 2.0, 3.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AdaptedCoordinates:
    """Coordinates in which the modes' frequencies range from `min_frequency` to about 1, for unit masses.

    Attributes
    ----------
    basis, reference
        The eigenvectors (bin, n, n) and decreasing eigenvalues (bin, n) of the reference signal-to-noise.
    inverse_mass_root
        The square root of the modes' inverse mass matrix, of shape (side, n, n).
    dense_inverse_mass_root
        The upper triangular matrix, in float32, that replaces it for the lowest multipoles.
    spectral_frequency
        The frequency of the amplitudes' coordinates, of shape (bin, n).
    centring
        For each multipole, the inverse of the signal-to-noise above which its modes are centred.
    """

    basis: Any
    reference: Any
    inverse_mass_root: Any
    dense_inverse_mass_root: Any
    spectral_frequency: Any
    min_frequency: Any
    centring: Any

    @classmethod
    def from_reference(cls, hierarchy: Hierarchy, amplitudes: np.ndarray, coupling: np.ndarray) -> Self:
        """Adapt the coordinates to `amplitudes` (bin, n, n), given `compute_low_ell_coupling`'s result."""
        observation = hierarchy.observation
        component_count = hierarchy.component_count
        dense_side = isqrt(len(coupling) // component_count)

        def factorize_precision(centring: np.ndarray) -> tuple[np.ndarray, ...]:
            """Return the basis, the reference, the response, and the least and greatest precision."""
            factors = _factorize_reference(hierarchy, amplitudes, centring)
            basis, reference, root, whitening = map(np.asarray, factors)
            response = hierarchy.apply_gain(root)
            precisions = (
                whitening.mT @ whitening + response.mT @ (noise_precision[:, None] * response)
                for noise_precision in (observation.min_precision, observation.max_precision)
            )
            return basis, reference, response, *precisions

        basis, reference, _, min_precision, max_precision = factorize_precision(
            np.ones((len(hierarchy.gain), 1))
        )
        curvatures = np.linalg.eigvals(np.linalg.solve(min_precision, max_precision)[dense_side:]).real
        min_frequency = curvatures.max(initial=_MIN_FREQUENCY_BOUND**-2) ** -0.5
        transition = _choose_transition(hierarchy, reference[:, 0], min_frequency, dense_side)
        centring = np.append(np.ones(hierarchy.lmin), 1 / transition[hierarchy.bin_indices])[:, None]
        # The derivative of a mode's log-variance by its log-spectrum at fixed coordinates, less its minimum.
        excess = 1 / (1 + reference / transition[:, None]) - 1 / (1 + reference)
        _, _, response, min_precision, _ = factorize_precision(centring)

        # The least constrained modes all get one frequency, so one trajectory length decorrelates them all.
        inverse_mass_root = min_frequency * np.linalg.inv(np.linalg.cholesky(min_precision)).mT
        inverse_mass_root[:dense_side] = np.eye(component_count)
        mass_factors = np.append(
            np.ones(hierarchy.lmin), 1 + _DENSE_MASS_SLOPE * excess[hierarchy.bin_indices, 0]
        )
        dense_root = _compute_dense_inverse_mass_root(
            coupling,
            (np.sqrt(mass_factors)[:, None, None] * response)[:dense_side],
            min_precision[:dense_side] / min_frequency**2,
        )

        # Non-Gaussian bins get a lower frequency. At high signal-to-noise, the Gibbs step mixes them.
        relative_counts = np.asarray(hierarchy.mode_counts) / (_MIN_GAUSSIAN_MODE_COUNT * component_count)
        damping = np.minimum(relative_counts, 1)[:, None] ** 2
        spectral_frequency = np.maximum(
            damping * min(_SPECTRAL_FREQUENCY_RATIO * min_frequency, _MAX_SPECTRAL_FREQUENCY),
            min_frequency / np.sqrt(1 + reference),
        )
        # The data hold non-centred modes in place, which raises the frequency of their spectrum.
        stiffness = excess * np.sqrt(observation.sky_fraction.max() * (1 + reference / 2))
        spectral_frequency /= np.maximum(1, spectral_frequency * stiffness / _MAX_SPECTRAL_FREQUENCY)
        return cls(
            basis, reference, inverse_mass_root, dense_root, spectral_frequency, min_frequency, centring
        )

    def constrain_position(self, hierarchy: Hierarchy, position: Array) -> tuple[SphereLatents, Array]:
        """Return the latents at `position`, and log |d(A, x) / d position| up to a constant."""
        diagonals, lower, coefficients = split_position(hierarchy, position)
        log_error, offset = self._compute_diagonal_scales(hierarchy)
        argument = offset + self.spectral_frequency * diagonals
        # The error of log(1 + signal-to-noise) is constant, and the softplus keeps the signal positive.
        log_total = log_error * jax.nn.softplus(argument)
        signal = jnp.expm1(log_total)
        log_signal = jnp.log(signal)
        lower_scales = self._compute_lower_scales(log_error, signal)
        root = self.basis @ (build_diagonal_matrices(jnp.sqrt(signal)) + lower_scales * lower)

        conditional = ConditionalFactors.from_prior(
            hierarchy.expand_to_multipoles(root), self.centring * hierarchy.precision
        )
        coefficients = self._transform_dense_block(coefficients, multiply_triangular)
        x = mix_components(conditional.whitening @ self.inverse_mass_root, coefficients)
        mixing = conditional.root @ self.inverse_mass_root

        exponents = hierarchy.component_count - 1 - jnp.arange(hierarchy.component_count)
        log_jacobian = (
            jnp.sum(log_total + jax.nn.log_sigmoid(argument) + log_signal * exponents[None, :] / 2)
            + jnp.sum(jnp.tril(jnp.log(lower_scales), -1))
            + conditional.log_det @ count_modes(len(mixing))
        )
        return SphereLatents(root, log_signal.sum(axis=1), x, mixing, coefficients), log_jacobian

    def unconstrain_draw(self, hierarchy: Hierarchy, draw: Draw) -> Array:
        """Return the position of `draw`."""
        inverse_basis = jnp.linalg.inv(self.basis)
        factor = jnp.linalg.cholesky(inverse_basis @ draw.amplitudes @ inverse_basis.mT)
        signal = get_diagonals(factor) ** 2
        log_error, offset = self._compute_diagonal_scales(hierarchy)
        diagonals = (_invert_softplus(jnp.log1p(signal) / log_error) - offset) / self.spectral_frequency
        root = hierarchy.expand_to_multipoles(self.basis @ factor)
        mixing = (
            ConditionalFactors.from_prior(root, self.centring * hierarchy.precision).root
            @ self.inverse_mass_root
        )
        coefficients = mix_components(jnp.linalg.inv(mixing), draw.modes)
        coefficients = self._transform_dense_block(coefficients, _solve_triangular)
        return join_position(diagonals, factor / self._compute_lower_scales(log_error, signal), coefficients)

    def _compute_diagonal_scales(self, hierarchy: Hierarchy) -> tuple[Array, Array]:
        """Return the standard error of log(1 + signal-to-noise), and the softplus argument at `reference`."""
        log_error = jnp.sqrt(2 / hierarchy.mode_counts)[:, None]
        return log_error, _invert_softplus(jnp.log1p(self.reference) / log_error)

    def _compute_lower_scales(self, log_error: Array, signal: Array) -> Array:
        """Return the scales (bin, n, n) of a Cholesky factor's lower triangle, given its squared diagonal."""
        row_scales = self.spectral_frequency * log_error * jnp.sqrt((1 + signal) / 2)
        column_scales = (1 + signal) / jnp.sqrt((signal + log_error) * (1 + self.reference))
        return row_scales[:, :, None] * column_scales[:, None, :]

    def _transform_dense_block(
        self, coefficients: Array, operation: Callable[[Array, Array], Array]
    ) -> Array:
        """Replace the lowest multipoles' `coefficients` by `operation(dense_inverse_mass_root, vector)`."""
        side = isqrt(len(self.dense_inverse_mass_root) // len(coefficients))
        if not side:
            return coefficients
        block = coefficients[:, :side, :side]
        transformed = operation(self.dense_inverse_mass_root, block.ravel())
        return coefficients.at[:, :side, :side].set(transformed.reshape(block.shape))


def _choose_transition(
    hierarchy: Hierarchy, signal_to_noise: np.ndarray, min_frequency: float, dense_side: int
) -> np.ndarray:
    """Return the signal-to-noise, at least 1, above which each bin's modes are centred."""
    is_dense = np.isin(
        np.arange(hierarchy.bin_count), hierarchy.bin_indices[: max(dense_side - hierarchy.lmin, 0)]
    )
    stable = np.where(
        is_dense,
        _DENSE_TRANSITION * signal_to_noise,
        _MAX_SQUARED_FREQUENCY / min_frequency**2 - signal_to_noise,
    )
    masked_fraction = 1 - hierarchy.observation.sky_fraction.min()
    linear = _MAX_TRANSITION_PER_MODE * masked_fraction**2 * np.asarray(hierarchy.mode_counts)
    return np.maximum(np.minimum(stable, linear), 1)


def compute_low_ell_coupling(hierarchy: Hierarchy) -> np.ndarray:
    """Return the likelihood's precision matrix of the lowest modes, or an empty one if nearly diagonal."""
    observation = hierarchy.observation
    if np.all(observation.min_precision > observation.max_precision / 2):
        return np.zeros((0, 0))
    component_count, max_side, _ = hierarchy.modes_shape
    pixel_count = component_count * 12 * observation.nside**2
    dense_size = np.clip(_DENSE_SIZE_FACTOR * np.sqrt(pixel_count), *_DENSE_SIZE_RANGE)
    side = min(int(np.sqrt(dense_size / component_count)), max_side)
    # The matrix only sets the masses, so a lower resolution is sufficient.
    nside = min(observation.nside, 2 ** int(np.ceil(np.log2(side))))
    blocks = []
    for data, inverse_noise in zip(observation.data, observation.inverse_noise, strict=True):
        coarse_inverse_noise = np.sqrt(np.atleast_2d(healpy.ud_grade(inverse_noise**2, nside, power=-2)))
        coarse_observation = replace(
            observation,
            data=(np.zeros((len(data), 12 * nside**2)),),
            inverse_noise=(coarse_inverse_noise,),
            nside=nside,
            thread_count=1,
            rings=(None,),
        )
        blocks.append(_compute_precision_matrix(coarse_observation, side))
    return block_diag(*blocks)


@partial(jax.jit, static_argnums=1)
def _compute_precision_matrix(observation: SphereObservation, side: int) -> Array:
    """Return the likelihood's precision matrix of the flattened modes with l < `side`."""

    def compute_column(basis_vector: Array) -> Array:
        data = observation.predict_data(basis_vector.reshape(-1, side, side))
        return observation.project_data(data, side).ravel()

    return jax.lax.map(compute_column, jnp.eye(observation.component_count * side**2))


@jax.jit
def _factorize_reference(hierarchy: Hierarchy, amplitudes: Array, centring: Array) -> tuple[Array, ...]:
    """Return the signal-to-noise eigenvectors and eigenvalues, and the conditional's root and whitening."""
    scale = jnp.sqrt(compute_bin_precision(hierarchy))
    values, vectors = jnp.linalg.eigh(scale[:, :, None] * amplitudes * scale[:, None, :])
    basis = vectors[..., ::-1] / scale[:, :, None]
    reference = values[:, ::-1]
    root = hierarchy.expand_to_multipoles(basis * jnp.sqrt(reference)[:, None, :])
    conditional = ConditionalFactors.from_prior(root, centring * hierarchy.precision)
    return basis, reference, conditional.root, conditional.whitening


def _compute_dense_inverse_mass_root(
    coupling: np.ndarray, response: np.ndarray, prior_precision: np.ndarray
) -> np.ndarray:
    """Return the inverse of the upper Cholesky factor of response' coupling response + prior_precision."""
    side, component_count, _ = response.shape
    if not side:
        return coupling
    ell = np.maximum(*np.indices((side, side))).ravel()
    mode_indices = np.arange(side**2)
    blocks = coupling.reshape(component_count, side**2, component_count, side**2)
    precision = np.einsum("pia,ipjq,qjb->apbq", response[ell], blocks, response[ell], optimize=True)
    precision[:, mode_indices, :, mode_indices] += prior_precision[ell]
    return np.ascontiguousarray(lapack.dtrtri(cholesky(precision.reshape(coupling.shape)))[0], np.float32)


def _solve_triangular(matrix: Array, vector: Array) -> Array:
    return jax.scipy.linalg.solve_triangular(matrix.astype(vector.dtype), vector)


def _invert_softplus(values: Array) -> Array:
    """Return log(exp(values) - 1), without overflow."""
    return values + jnp.log(-jnp.expm1(-values))
