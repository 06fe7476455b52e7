"""Lensing by waves longer than the map: its prior in the density, and its draws in simulations."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._observation.observation import Observation
from skymuse.model._sky.components import Components
from skymuse.model._sky.spectra import POTENTIAL, SpectrumTables, magnify_spectrum

CONVERGENCE_SITE = "super_sample_convergence"


def compute_super_sample_weights(observation: Observation, prior_std: float | None) -> np.ndarray:
    """Return the modes whose inner product with phi is the map's mean convergence over `prior_std`.

    The mean is weighted by the border's taper. The modes are zero if `prior_std` is None.
    """
    box = observation.box
    if prior_std is None:
        return np.zeros(box.ell.shape, complex)
    taper = observation.border.pad_weights(box)
    return np.fft.rfft2(taper / taper.sum(), norm="ortho") * box.ell**2 / 2 / prior_std


def compute_super_sample_log_prior(grid: FlatSky, weights: Array, phi: Array) -> Array:
    """Return the log of the Gaussian prior on the mean convergence, from the modes of phi."""
    return -0.5 * grid.dot(weights, phi) ** 2


def sample_magnified_spectra(box: FlatSky, components: Components, spectra: SpectrumTables) -> SpectrumTables:
    """Sample the uniform convergence of waves longer than `box`, and magnify the lensed spectra by it."""
    ell = np.arange(int(np.sqrt(4 * np.pi / box.area)) + 1)
    weights = (2 * ell + 1) / (4 * np.pi) * (ell * (ell + 1) / 2) ** 2
    variance = jnp.sum(weights * spectra[POTENTIAL][: ell.size])
    convergence = numpyro.sample(CONVERGENCE_SITE, dist.Normal()) * jnp.sqrt(variance + 1e-20)
    return {
        name: magnify_spectrum(table, convergence) if components[name].is_lensed else table
        for name, table in spectra.items()
    }
