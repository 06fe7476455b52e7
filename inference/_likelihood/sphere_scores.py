"""The score and the Fisher matrix of binned spectra, given masked maps on the sphere.

With A the map from modes to whitened data d, and S = 1 + A C A' their covariance under fiducial spectra C,
define x = A' S^-1 d and W = A' S^-1 A. A bin's score is half the sum of x x' over its modes, less its mean.
The Fisher matrix of two bins is half the sum of the products of W's elements between their modes. Each
product with S^-1 is one Wiener filter.
"""

from dataclasses import replace
from functools import partial
from math import ceil
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._runtime.workers import Workers
from skymuse.inference._statistics.triangles import pack_triangle, unpack_triangle
from skymuse.model._almanac.matrices import scale_spectra
from skymuse.model._almanac.modes import mix_components
from skymuse.model._almanac.observation import SphereObservation
from skymuse.model._almanac.wiener import SOLVER_TOLERANCE, ConditionalFactors, compute_wiener_filter

# The error of the score's mean adds the reciprocal of this to the fractional variance of the bandpowers.
SIMULATION_COUNT = 64
# The fractional standard deviation of each bin's Fisher information, due to the random probes.
_FISHER_TOLERANCE = 0.045
# The upper limit on the fractional error of x that is due to the Wiener filter's solver.
_FILTER_TOLERANCE = 0.02


class SphereScores(NamedTuple):
    """Derivatives of the log-likelihood at the fiducial spectra.

    The parameters are the upper triangle of a matrix P for each bin, which adds B P B' to C_l for a given
    basis B at each multipole.

    Attributes
    ----------
    scores
        Shape (bins, elements).
    fisher
        Shape (bins * elements, bins * elements).
    mean_precisions
        Shape (bins, n, n): the expectation of B' x x' B for one mode.
    """

    scores: np.ndarray
    fisher: np.ndarray
    mean_precisions: np.ndarray


def compute_scores(
    key: Array,
    observation: SphereObservation,
    spectra: np.ndarray,
    basis: np.ndarray,
    edges: np.ndarray,
    workers: Workers,
) -> SphereScores:
    """Compute the scores of the observed data, their mean from simulations, and the Fisher matrix.

    `spectra` and `basis` have shape (multipoles, n, n). The basis must roughly whiten signal plus noise.
    """
    estimator = _ScoreEstimator(observation, spectra, basis, edges)
    size = spectra.shape[1]
    simulation_seed, probe_seed = np.random.SeedSequence(jax.random.key_data(key).tolist()).spawn(2)
    # The relative variance of one probe's estimate is about this number over the bin's number of modes.
    variance_factor = 2 * (1 / observation.compute_effective_sky_fraction() - 1)
    mode_counts = np.diff(edges**2)
    probe_counts = [
        int(np.clip(ceil(variance_factor / (count * _FISHER_TOLERANCE**2)), 1, count))
        for count in mode_counts
    ]
    workers.set_progress_total("Bandpowers", SIMULATION_COUNT + size * sum(probe_counts))

    estimator.check_solver()
    observed_scatter = estimator.compute_scatter(observation.data)
    mean_scatter = np.mean(
        workers.map(estimator.simulate_scatter, simulation_seed.spawn(SIMULATION_COUNT)), 0
    )
    tangents = unpack_triangle(np.eye(size * (size + 1) // 2)).reshape(-1, size**2)
    scores = (observed_scatter - mean_scatter).reshape(-1, size**2) @ tangents.T / 2

    random = np.random.default_rng(probe_seed)
    fisher = np.zeros((*scores.shape, *scores.shape))
    for bin_index, (mode_count, probe_count) in enumerate(zip(mode_counts, probe_counts, strict=True)):
        # With one probe for each mode, a complete basis gives the exact sum.
        is_complete = probe_count == mode_count
        probes = (
            np.sqrt(mode_count) * np.eye(mode_count)
            if is_complete
            else random.choice([-1.0, 1.0], (probe_count, mode_count))
        )
        for probe in probes:
            responses = np.array(workers.map(partial(estimator.apply_probe, bin_index, probe), range(size)))
            for row, block in enumerate(estimator.split_bins(responses.reshape(size**2, -1))):
                products = (block @ block.T).reshape((size,) * 4).transpose(1, 3, 0, 2).reshape(size**2, -1)
                fisher[row, :, bin_index] += tangents @ products @ tangents.T / (2 * probe_count)
    fisher = fisher.reshape(scores.size, -1)
    return SphereScores(scores, (fisher + fisher.T) / 2, mean_scatter / mode_counts[:, None, None])


def build_basis(spectra: np.ndarray, noise: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the basis B of `SphereScores`, for `spectra` (multipoles, n, n) and `noise` (n,).

    Within a bin, its rows are proportional to the square roots of the auto spectra.
    """
    autos = np.diagonal(spectra, axis1=1, axis2=2)
    totals = scale_spectra(spectra + np.diag(noise), 1 / autos)
    basis = np.zeros_like(spectra)
    for ell in map(np.arange, edges[:-1], edges[1:]):
        precision = np.average(np.linalg.inv(totals[ell]), axis=0, weights=2 * ell + 1)
        basis[ell] = np.sqrt(autos[ell, :, None]) * np.linalg.cholesky(np.linalg.inv(precision))
    return basis


def compute_congruence_jacobians(matrices: np.ndarray) -> np.ndarray:
    """Return, for each B, the Jacobian of the upper triangle of B P B' with respect to that of P."""
    size = matrices.shape[-1]
    tangents = unpack_triangle(np.eye(size * (size + 1) // 2))
    return pack_triangle(matrices[:, None] @ tangents @ matrices[:, None].mT).mT


class _ScoreEstimator:
    """The filter from data to B' x, whose modes are returned in order of increasing multipole."""

    def __init__(
        self, observation: SphereObservation, spectra: np.ndarray, basis: np.ndarray, edges: np.ndarray
    ) -> None:
        self._observation = jax.device_put(observation)
        self._root = np.linalg.cholesky(spectra)
        self._basis = basis
        self._edges = edges
        self._shape = (spectra.shape[1], len(spectra), len(spectra))
        multipoles = np.maximum.outer(*[np.arange(len(spectra))] * 2)
        self._order = np.argsort(multipoles.ravel(), kind="stable")
        signal_to_noise = np.linalg.eigvalsh(scale_spectra(spectra, np.asarray(observation.precision)))
        # The solver's tolerance is absolute, so multiplying the data by this factor tightens it.
        self._data_scale = (
            SOLVER_TOLERANCE / _FILTER_TOLERANCE * np.sqrt(1 + signal_to_noise[edges[0] :].max())
        )

    def split_bins(self, modes: np.ndarray) -> list[np.ndarray]:
        """Split the last axis of `modes`, which is in order of multipole, into bins."""
        return np.split(modes, self._edges**2, axis=-1)[1:-1]

    def compute_scatter(self, data: tuple[Array, ...]) -> np.ndarray:
        """Return the sum of B' x x' B over each bin, with shape (bins, n, n)."""
        return np.array([block @ block.T for block in self.split_bins(self._filter_data(data))])

    def simulate_scatter(self, seed: np.random.SeedSequence) -> np.ndarray:
        """Return `compute_scatter` of one simulation of the fiducial spectra."""
        random = np.random.default_rng(seed)
        modes = random.normal(size=self._shape)
        # The filter projects out these multipoles. Their variance is far above the sky's, and would slow it.
        modes[:, : self._edges[0], : self._edges[0]] = 0
        means = _predict_data(self._observation, self._root, modes)
        return self.compute_scatter(
            tuple(np.asarray(mean) + random.normal(size=mean.shape) for mean in means)
        )

    def apply_probe(self, bin_index: int, probe: np.ndarray, component: int) -> np.ndarray:
        """Return B' W B z, for modes z that are `probe` in one component and bin, and otherwise zero."""
        # This factor gives z an rms of 1 over all modes, like the data.
        scale = np.sqrt(self._order.size / probe.size)
        modes = np.zeros((self._shape[0], self._order.size))
        modes[component, self.split_bins(self._order)[bin_index]] = scale * probe
        data = _predict_data(self._observation, self._basis, modes.reshape(self._shape))
        return self._filter_data(data) / scale

    def check_solver(self) -> None:
        """Raise `ValueError` unless the Wiener filter of the observed data reaches its tolerance."""
        observation, modes = self._solve_modes(self._observation.data)
        residual = float(_compute_solver_residual(observation, self._root, modes))
        if not residual < 2 * SOLVER_TOLERANCE:
            raise ValueError(
                f"the Wiener filter's residual is {residual / SOLVER_TOLERANCE:.2g} times its tolerance, so "
                "the bandpowers cannot be estimated: the signal-to-noise is too high for this mask"
            )

    def _solve_modes(self, data: tuple[Array, ...]) -> tuple[SphereObservation, Array]:
        """Return an observation of `data` times `_data_scale`, and its Wiener-filtered modes."""
        observation = replace(self._observation, data=tuple(self._data_scale * maps for maps in data))
        return observation, compute_wiener_filter(observation, self._root)

    def _filter_data(self, data: tuple[Array, ...]) -> np.ndarray:
        """Return B' x, with shape (n, modes)."""
        observation, modes = self._solve_modes(data)
        filtered = np.asarray(_project_residuals(observation, self._basis, modes))
        return filtered.reshape(self._shape[0], -1)[:, self._order] / self._data_scale


@jax.jit
def _predict_data(observation: SphereObservation, matrices: Array, modes: Array) -> tuple[Array, ...]:
    """Return A times `modes`, whose components are first mixed by `matrices`."""
    return observation.predict_data(mix_components(matrices, modes))


@jax.jit
def _project_residuals(observation: SphereObservation, matrices: Array, modes: Array) -> Array:
    """Return x, mixed by the transposes of `matrices`, given the Wiener-filtered `modes`."""
    projected = observation.project_data(observation.compute_residuals(modes), modes.shape[-1])
    return mix_components(matrices.mT, projected)


@jax.jit
def _compute_solver_residual(observation: SphereObservation, prior_root: Array, modes: Array) -> Array:
    """Return the rms of the preconditioned gradient of the log-posterior at `modes`."""
    root, whitening, _ = ConditionalFactors.from_prior(prior_root, observation.precision[None, :])
    prior_gradient = mix_components(whitening.mT @ jnp.linalg.inv(prior_root), modes)
    return jnp.mean((_project_residuals(observation, root, modes) - prior_gradient) ** 2) ** 0.5
