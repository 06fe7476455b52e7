"""The first step of a solve on the sphere: the quadratic estimate, with its peaks compressed.

The quadratic estimate has one normalisation for the whole map, so it overshoots where the CMB happens to be
strong. The largest eigenvalues of S grow as the square of such a peak, and conjugate gradients then stall.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._geometry.ring_grid import RingGrid

# The convergence saturates at this many times its expected rms.
_PEAK_LIMIT = 2.6


def compute_peak_correction(grid: RingGrid, phi: Array, variance: Array) -> Array:
    """Return what compresses the peaks of the modes `phi`, whose expected `variance` is a table."""
    factor = cast_to_default_dtype(np.maximum(grid.squared_wavenumber, 1) / 2)
    mode_counts = cast_to_default_dtype(grid.multiplicity * grid.pixel_area / (4 * np.pi))
    limit = _PEAK_LIMIT * jnp.sqrt(jnp.sum(mode_counts * factor**2 * variance)) + 1e-12
    convergence = grid.to_map(factor * phi)
    return grid.to_modes(limit * jnp.tanh(convergence / limit) - convergence) / factor
