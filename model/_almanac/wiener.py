"""The conditional distribution of the modes given their spectra: Wiener filter and constrained draws."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike

from skymuse.model._almanac.matrices import get_diagonals
from skymuse.model._almanac.modes import mix_components
from skymuse.model._almanac.observation import SphereObservation

# The solver's rms error in a mode, in units of the posterior standard deviation of an observed mode.
SOLVER_TOLERANCE = 0.1
_MAX_ITERATIONS = 1000


class ConditionalFactors(NamedTuple):
    """Factors of the modes' conditional covariance under uniform noise, for each multipole or bin.

    Attributes
    ----------
    root
        The modes are `root` z, where z has unit variance given the data.
    whitening, log_det
        `whitening` z is a unit normal under the prior, and `log_det` is log |`whitening`|.
    """

    root: Array
    whitening: Array
    log_det: Array

    @classmethod
    def from_prior(cls, prior_root: Array, noise_precision: Array) -> "ConditionalFactors":
        """Factorise the covariance for `prior_root` (row, n, n) and `noise_precision` (row or 1, n)."""
        identity = jnp.broadcast_to(jnp.eye(prior_root.shape[-1]), prior_root.shape)
        precision = identity + prior_root.mT @ (noise_precision[:, :, None] * prior_root)
        # With the components reversed, `root` is independent of the prior at high signal-to-noise.
        factor = jax.lax.linalg.cholesky(precision[:, ::-1, ::-1], symmetrize_input=False)
        whitening = solve_triangular(factor, identity, lower=True).mT[:, ::-1, ::-1]
        return cls(prior_root @ whitening, whitening, -jnp.sum(jnp.log(get_diagonals(factor)), axis=1))


def compute_wiener_filter(observation: SphereObservation, prior_root: ArrayLike) -> Array:
    """Return the conditional mean of the modes, for a covariance with the roots `prior_root` (side, n, n)."""
    return _solve_modes(observation, prior_root, jax.random.key(0), 0.0, SOLVER_TOLERANCE)


def draw_constrained_modes(
    key: Array, observation: SphereObservation, prior_root: ArrayLike, tolerance: float = SOLVER_TOLERANCE
) -> Array:
    """Draw modes given the data, for a covariance with the roots `prior_root` (side, n, n)."""
    return _solve_modes(observation, prior_root, key, 1.0, tolerance)


@jax.jit
def _solve_modes(
    observation: SphereObservation, prior_root: Array, key: Array, fluctuation_scale: float, tolerance: float
) -> Array:
    """Solve for the modes by conjugate gradients, with the random terms times `fluctuation_scale`.

    The scale is traced, so that the Wiener filter and the draws share one compiled program.
    """
    side, component_count, _ = prior_root.shape
    prior_key, *noise_keys = jax.random.split(key, len(observation.data) + 1)
    root, whitening, _ = ConditionalFactors.from_prior(prior_root, observation.precision[None, :])

    def apply_precision(z: Array) -> Array:
        projected = observation.project_data(observation.predict_data(mix_components(root, z)), side)
        return mix_components(whitening.mT @ whitening, z) + mix_components(root.mT, projected)

    perturbed_data = [
        maps + fluctuation_scale * jax.random.normal(noise_key, maps.shape)
        for maps, noise_key in zip(observation.data, noise_keys, strict=True)
    ]
    prior_fluctuation = jax.random.normal(prior_key, (component_count, side, side))
    target = mix_components(root.mT, observation.project_data(perturbed_data, side))
    target += fluctuation_scale * mix_components(whitening.mT, prior_fluctuation)
    z, _ = cg(apply_precision, target, tol=0, atol=tolerance * target.size**0.5, maxiter=_MAX_ITERATIONS)
    return mix_components(root, z)
