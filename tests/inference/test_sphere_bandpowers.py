"""The quadratic estimate on the sphere against dense matrices and the Wishart likelihood."""

import jax
import numpy as np
from posteriors import compute_wishart_log_likelihood
from scipy import linalg, sparse, stats
from spheres import build_band_mask, build_design_matrix, compute_pixel_rms

from skymuse.inference._likelihood.coupled_bandpowers import CoupledBandpowers
from skymuse.inference._likelihood.sphere_scores import SIMULATION_COUNT, build_basis, compute_scores
from skymuse.inference._likelihood.windows import Windows
from skymuse.inference._runtime.workers import Workers
from skymuse.model import SphereMap
from skymuse.model._almanac.observation import SphereObservation

UPPER = np.triu_indices(2)


def test_scores_and_fisher_matrix_match_dense_matrices(float64):
    """These bins are so small that the probes are complete, and the Fisher matrix has no random error."""
    random = np.random.default_rng(0)
    nside, edges = 4, np.array([2, 4, 5, 6])
    mask = build_band_mask(nside, 0.5)
    rms = compute_pixel_rms(nside, 1.0) * random.uniform(0.7, 1.4, mask.size)
    spectra = np.array([[9, 1], [1, 0.5]]) * np.linspace(2, 1, edges[-1])[:, None, None]
    design, ell = build_design_matrix(nside, edges[-1] - 1, 2)
    design = design * np.tile(mask / rms, 2)
    covariance = np.einsum("akp,kab,bkq->pq", design, spectra[ell], design, optimize=True) + np.eye(
        2 * mask.size
    )
    data = np.tile(mask, 2) * (np.linalg.cholesky(covariance) @ random.normal(size=len(covariance)))
    sky = SphereMap("shear", data.reshape(2, -1) * rms + ~mask, rms, mask=mask, convention="healpix")
    observation = SphereObservation.from_maps([sky])
    basis = build_basis(spectra, 1 / observation.precision, edges)
    actual = compute_scores(jax.random.key(0), observation, spectra, basis, edges, Workers(False))

    responses = np.einsum("akp,kab->bkp", design, basis[ell])
    derivatives = []
    for is_in_bin in np.digitize(ell, edges) == np.arange(1, edges.size)[:, None]:
        for row, column in zip(*UPPER, strict=True):
            product = responses[row, is_in_bin].T @ responses[column, is_in_bin]
            derivatives.append(np.linalg.solve(covariance, product if row == column else product + product.T))
    fisher = np.einsum("apq,bqp->ab", derivatives, derivatives, optimize=True) / 2
    scores = (data @ derivatives @ np.linalg.solve(covariance, data) - np.trace(derivatives, 0, 1, 2)) / 2
    scales = np.sqrt(np.diag(fisher))
    np.testing.assert_allclose((actual.fisher - fisher) / np.outer(scales, scales), 0, atol=0.01)
    errors = actual.scores.ravel() - scores
    assert stats.chi2.sf(SIMULATION_COUNT * errors @ np.linalg.solve(fisher, errors), errors.size) > 1e-3


def build_coupled_bandpowers(estimate, covariance, fiducial, filtered_power, edges, matrix_size):
    """Return bandpowers without windows, from arrays of shape (bins, elements)."""
    element_count = estimate.shape[1]
    ell_min, ell_max = np.repeat([edges[:-1], edges[1:] - 1], element_count, axis=1)
    labels = (np.full(estimate.size, "DD"), ell_min, ell_min, ell_max)
    return CoupledBandpowers(
        *labels,
        estimate.ravel(),
        covariance,
        Windows({"DD": sparse.eye_array(estimate.size)}, {}),
        offset=np.zeros(estimate.size),
        matrix_size=matrix_size,
        fiducial=fiducial.ravel(),
        filtered_power=filtered_power.ravel(),
    )


def test_uncoupled_bandpowers_have_wishart_likelihood_for_any_fiducial(float64):
    edges = np.array([3, 5, 7])
    mode_counts = np.diff(edges**2)
    truth, fiducial = np.array([[[1, 0.6], [0.6, 2]], [[3, -1], [-1, 1]]])
    measured = np.array(
        [stats.wishart.rvs(count, truth / count, random_state=count) for count in mode_counts]
    )
    rows, columns = UPPER
    wishart = fiducial[np.ix_(rows, rows)] * fiducial[np.ix_(columns, columns)]
    wishart += fiducial[np.ix_(rows, columns)] * fiducial[np.ix_(columns, rows)]
    packed = np.tile(fiducial[UPPER], (2, 1))
    covariance = linalg.block_diag(*(wishart / count for count in mode_counts))
    bandpowers = build_coupled_bandpowers(measured[:, *UPPER], covariance, packed, packed, edges, 2)
    theories = np.array([[truth] * 2, [fiducial] * 2, [np.eye(2)] * 2, measured])
    actual = jax.jit(jax.vmap(bandpowers.compute_log_likelihood))(theories[..., *UPPER].reshape(4, -1))
    expected = compute_wishart_log_likelihood(measured, theories, mode_counts)
    np.testing.assert_allclose(actual, expected - expected[-1], atol=1e-4)
