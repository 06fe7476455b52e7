"""The hierarchical model on the sphere, which the NumPyro model and every sampler evaluate.

A ~ SpectrumPrior,    x ~ N(0, 1),    data ~ N(Y gain A^(1/2) x / noise rms, 1)

A is a matrix of amplitudes for each bin, x are the whitened modes, and Y is the harmonic synthesis.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._almanac.matrices import build_diagonal_matrices
from skymuse.model._almanac.modes import count_modes, mix_components, sum_mode_products
from skymuse.model._almanac.observation import SphereObservation
from skymuse.model._almanac.spectrum_prior import SpectrumPrior
from skymuse.model._almanac.wiener import ConditionalFactors


class SphereLatents(NamedTuple):
    """The amplitudes and the modes, in the factorisation that a coordinate system computes directly.

    Attributes
    ----------
    root, log_det
        A square root of A, of shape (bin, n, n), and log |A|, of shape (bin,).
    whitened_modes
        x, of shape (n, side, side).
    mixing, coefficients
        Of shapes (side, n, n) and (n, side, side). Their product by `mix_components` is the modes, root x.
    """

    root: Array
    log_det: Array
    whitened_modes: Array
    mixing: Array
    coefficients: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hierarchy:
    """The arrays that define the posterior of n components, with side = band limit + 1 multipoles.

    Multipoles below `lmin` have A = 1.

    Attributes
    ----------
    gain
        The square root of the fiducial spectrum times the beam and pixel window, of shape (side, n).
    bin_indices
        The bin of each multipole from `lmin`.
    q, scale, noise
        The parameters of `SpectrumPrior`.
    """

    observation: SphereObservation
    gain: Any
    bin_indices: Any
    q: Any
    scale: Any
    lmin: int = field(metadata={"static": True})
    noise: Any = None

    @property
    def component_count(self) -> int:
        """The number of components, n."""
        return self.gain.shape[1]

    @property
    def bin_count(self) -> int:
        """The number of bins, including the nuisance bins above lmax."""
        return len(self.q)

    @property
    def modes_shape(self) -> tuple[int, int, int]:
        """The shape of the modes, (n, side, side)."""
        return self.component_count, len(self.gain), len(self.gain)

    @property
    def mode_counts(self) -> Array:
        """The number of modes of one component in each bin."""
        return self.sum_over_bins(jnp.asarray(count_modes(len(self.gain)), float))

    @property
    def precision(self) -> Array:
        """The inverse noise power in the unit of A, of shape (side, n)."""
        return self.gain**2 * self.observation.precision[None, :]

    @property
    def prior(self) -> SpectrumPrior:
        """The prior of A."""
        return SpectrumPrior(self.q, self.scale, self.component_count, self.noise)

    def predict_data(self, mixing: Array, coefficients: Array) -> tuple[Array, ...]:
        """Return the mean of each field's data, for the modes `mix_components(mixing, coefficients)`."""
        return self.observation.predict_data(mix_components(self.apply_gain(mixing), coefficients))

    def compute_log_density(self, latents: SphereLatents) -> Array:
        """Return the joint log-density of A, x and the data, without the normal densities' constants."""
        means = self.predict_data(latents.mixing, latents.coefficients)
        unit_normals = (latents.whitened_modes, *jax.tree.map(jnp.subtract, self.observation.data, means))
        chi_squared = sum(jnp.vdot(values, values) for values in unit_normals)
        return self.prior.compute_log_density(latents.root, latents.log_det) - chi_squared / 2

    def apply_gain[Matrices: (Array, np.ndarray)](self, mixing: Matrices) -> Matrices:
        """Multiply the rows of `mixing`, of shape (side, n, n), by `gain`."""
        return self.gain[:, :, None] * mixing

    def expand_to_multipoles(self, matrices: Array) -> Array:
        """Repeat `matrices` (bin, n, n) for each multipole, with the identity below `lmin`."""
        size = matrices.shape[-1]
        identity = jnp.broadcast_to(jnp.eye(size), (self.lmin, size, size))
        return jnp.concatenate([identity, matrices[self.bin_indices]])

    def sum_over_bins(self, values: Array) -> Array:
        """Sum `values`, whose first axis is the multipole, over the multipoles of each bin."""
        in_range = values[self.lmin :]
        return jax.ops.segment_sum(in_range, self.bin_indices, self.bin_count, indices_are_sorted=True)

    def compute_scatter_matrices(self, modes: Array) -> Array:
        """Return the sum of a a' over the modes of each bin, of shape (bin, n, n)."""
        return self.sum_over_bins(sum_mode_products(modes))

    def update_amplitudes(self, key: Array, amplitudes: Array, modes: Array) -> Array:
        """Draw an exact Gibbs update of `amplitudes` given `modes`.

        |A + noise|^-n is the likelihood of 2 n auxiliary modes that were observed to be 0. Given a draw
        of those, the conditional is inverse-Wishart under that factor of the prior too.
        """
        component_count = self.component_count
        mode_counts = self.mode_counts
        scatter = self.compute_scatter_matrices(modes)
        if self.scale is not None:
            scatter += self.scale
        if self.noise is not None:
            key, auxiliary_key = jax.random.split(key)
            white = jax.random.normal(auxiliary_key, (self.bin_count, component_count, 2 * component_count))
            conditional = ConditionalFactors.from_prior(jnp.linalg.cholesky(amplitudes), 1 / self.noise)
            auxiliary_modes = conditional.root @ white
            scatter += auxiliary_modes @ auxiliary_modes.mT
            mode_counts += 2 * component_count
        return _draw_inverse_wishart(key, mode_counts - 2 * self.q - component_count - 1, scatter)


@jax.jit
def compute_bin_precision(hierarchy: Hierarchy) -> Array:
    """Return the mean of `hierarchy.precision` over the modes of each bin, of shape (bin, n)."""
    mode_counts = count_modes(len(hierarchy.gain))[:, None]
    return hierarchy.sum_over_bins(hierarchy.precision * mode_counts) / hierarchy.mode_counts[:, None]


def _draw_inverse_wishart(key: Array, degrees_of_freedom: Array, scale: Array) -> Array:
    """Draw one matrix for each bin of `scale` (bin, n, n), by Bartlett's decomposition."""
    diagonal_key, lower_key = jax.random.split(key)
    row_indices = jnp.arange(scale.shape[-1])[None, :]
    diagonal = jnp.sqrt(jax.random.chisquare(diagonal_key, degrees_of_freedom[:, None] - row_indices))
    bartlett = jnp.tril(jax.random.normal(lower_key, scale.shape), -1) + build_diagonal_matrices(diagonal)
    root = jax.scipy.linalg.solve_triangular(bartlett, jnp.linalg.cholesky(scale).mT, lower=True)
    return root.mT @ root
