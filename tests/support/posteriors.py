"""Closed-form posteriors and likelihoods of spectra, computed with SciPy alone."""

from itertools import combinations_with_replacement

import numpy as np
import xarray as xr
from scipy import linalg, stats

from skymuse.inference import SpherePosterior
from skymuse.inference._almanac.posterior import FORMAT

CORRELATION_MATRIX = np.array([[1, 0.6, 0.3], [0.6, 1, 0.5], [0.3, 0.5, 1]])


def pack_upper_triangles(matrices):
    """Return the upper triangle of each matrix, row by row."""
    return matrices[..., *np.triu_indices(matrices.shape[-1])]


def draw_coupled_spectra(random, multipole_count, draw_count):
    """Return draws that resemble the posterior of a masked sky, and their log-density function.

    The marginals are inverse-gamma, from l = 2. A Gaussian copula anticorrelates neighbouring multipoles.
    """
    ell = np.arange(2, multipole_count + 2)
    marginals = stats.invgamma(ell - 0.5, scale=(ell + 0.5) * 1e-9 / ell**2)
    correlation = linalg.toeplitz(np.pad([1, -0.2, -0.08], (0, multipole_count - 3)))
    copula = stats.multivariate_normal(cov=correlation)

    def compute_log_density(spectra):
        normal_scores = stats.norm.isf(marginals.sf(spectra))
        log_jacobians = marginals.logpdf(spectra) - stats.norm.logpdf(normal_scores)
        return copula.logpdf(normal_scores) + log_jacobians.sum(axis=1)

    return _transform_normal_scores(marginals, copula.rvs(draw_count, random)), compute_log_density


def _transform_normal_scores(marginals, normal_scores):
    """Map standard normal values to the marginals, by interpolation, since the inverse CDF is slow."""
    grid = np.linspace(-6.5, 6.5, 2001)
    log_quantiles = np.log(marginals.isf(stats.norm.sf(grid)[:, None]))
    columns = zip(normal_scores.T, log_quantiles.T, strict=True)
    return np.exp([np.interp(column, grid, table) for column, table in columns]).T


def draw_wishart_blocks(random, ells, draw_count):
    """Return posterior draws of three noiseless fields under a flat prior, and their log-density function."""
    blocks = [stats.invwishart(2 * ell - 3, (2 * ell + 1) * CORRELATION_MATRIX / ell**2) for ell in ells]
    triangle_indices = np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])

    def compute_log_density(spectra):
        return sum(
            block.logpdf(spectra[:, 6 * index + triangle_indices].T) for index, block in enumerate(blocks)
        )

    draws = np.hstack([pack_upper_triangles(block.rvs(draw_count, random)) for block in blocks])
    return draws, compute_log_density


def estimate_copula_divergence(random, ell, draw_count=100_000):
    """Return the KL divergence between one Wishart block and the best Gaussian copula of its marginals."""
    draws, compute_log_density = draw_wishart_blocks(random, [ell], draw_count)
    # The entropies are estimated from spacings, after an arcsinh transform that shortens the tails.
    scale = np.median(np.abs(draws), axis=0) / 3
    entropies = stats.differential_entropy(np.arcsinh(draws / scale), window_length=200, method="ebrahimi")
    entropies += np.log(np.hypot(draws, scale)).mean(axis=0)
    normal_scores = stats.norm.ppf(stats.rankdata(draws, axis=0) / (draw_count + 1))
    log_determinant = np.linalg.slogdet(np.corrcoef(normal_scores.T))[1]
    return entropies.sum() + log_determinant / 2 + compute_log_density(draws).mean()


def compute_wishart_log_likelihood(measured, total_spectra, mode_counts):
    """Return the log-likelihood of signal-plus-noise matrices, summed over the bins."""
    traces = np.trace(np.linalg.solve(total_spectra, measured), axis1=-2, axis2=-1)
    return -np.sum(mode_counts * (np.linalg.slogdet(total_spectra)[1] + traces), axis=-1) / 2


def simulate_full_sky_result(random, components, spectra, noise, edges, draw_count=2000, exponent=0):
    """Return the posterior that `skymuse sphere` gives for a full sky, and the measured signal plus noise.

    The draws are exact and independent, under the prior |C + N|^exponent. `components` maps each name to
    its kind. `spectra` and `noise` are constant in each bin.
    """
    edges = np.asarray(edges)
    noise_matrix = np.diag(noise)
    measured, draws = [], []
    for mode_count, signal in zip(np.diff(edges**2), spectra, strict=True):
        sample = stats.wishart.rvs(mode_count, (signal + noise_matrix) / mode_count, random_state=random)
        measured.append(np.atleast_2d(sample))
        draws.append(_draw_signal(random, measured[-1], noise_matrix, mode_count, draw_count, exponent))
    measured = np.array(measured)
    return _build_posterior(components, edges, noise, measured, np.array(draws), exponent), measured


def _draw_signal(random, measured, noise_matrix, mode_count, draw_count, exponent):
    """Return packed draws of one bin's signal, by rejecting those that are not positive definite."""
    size = len(measured)
    degrees_of_freedom = mode_count - size - 1 - 2 * exponent
    accepted = []
    while sum(map(len, accepted)) < draw_count:
        totals = stats.invwishart.rvs(degrees_of_freedom, mode_count * measured, 4 * draw_count, random)
        signals = totals.reshape(-1, size, size) - noise_matrix
        accepted.append(signals[np.linalg.eigvalsh(signals)[:, 0] > 0])
    return pack_upper_triangles(np.concatenate(accepted)[:draw_count])


def _build_posterior(components, edges, noise, measured, draws, exponent):
    """Return the `SpherePosterior` of `draws`, of shape (bins, draws, spectra), as two chains."""
    size, draw_count = len(components), draws.shape[1]
    names = [first + second for first, second in combinations_with_replacement(components, 2)]
    ell = (edges[:-1] + edges[1:]) // 2
    chains = draws.T.reshape(len(names), 2, draw_count // 2, -1)
    table_shape, multipole_shape = (len(names), ell.size), (edges[-1], size)
    model = {
        "ell_min": ("ell", edges[:-1]),
        "ell_max": ("ell", edges[1:] - 1),
        "pseudo": (("spectrum", "ell"), pack_upper_triangles(measured).T),
        "aliased": (("spectrum", "ell"), np.zeros(table_shape)),
        "kind": ("component", list(components.values())),
        "unit": ("component", ["uK"] * size),
        "share": ("component", np.ones(size)),
        "shapes": (("multipole", "component"), np.ones(multipole_shape)),
        "noise": (("multipole", "component"), np.full(multipole_shape, noise, float)),
    }
    labels = {"ell": ell, "spectrum": names}
    diagnostics = {"ess": draw_count, "ess_tail": draw_count, "rhat": 1}
    attributes = {"q": 0.0, "total_power_exponent": exponent, "maps": str(measured[0].sum())}
    groups = {
        "/": xr.Dataset(attrs=FORMAT.attributes),
        "posterior": xr.Dataset(
            {name: (("chain", "draw", "ell"), values) for name, values in zip(names, chains, strict=True)},
            {"ell": ell},
        ),
        "sample_stats": xr.Dataset({"lp": (("chain", "draw"), chains[0, ..., 0])}),
        "diagnostics": xr.Dataset(
            {
                name: (("spectrum", "ell"), np.full(table_shape, value, float))
                for name, value in diagnostics.items()
            },
            labels,
            {"converged": 1, "cautions": ""},
        ),
        "model": xr.Dataset(model, labels | {"component": list(components)}, attributes),
    }
    return SpherePosterior(xr.DataTree.from_dict(groups))


def build_theory_tables(names, matrices, edges):
    """Return a table from l = 0 for each spectrum, given matrices that are constant in each bin."""
    bin_indices = np.clip(np.digitize(np.arange(edges[-1]), edges) - 1, 0, None)
    return dict(zip(names, pack_upper_triangles(matrices).T[:, bin_indices], strict=True))


def compute_grid_moments(log_probs, *axes):
    """Return the mean and the standard deviation along each axis of a grid."""
    weights = np.exp(np.ravel(log_probs) - np.max(log_probs))
    points = np.reshape(np.meshgrid(*axes, indexing="ij"), (len(axes), -1))
    mean = np.average(points, axis=1, weights=weights)
    return mean, np.sqrt(np.average((points.T - mean) ** 2, axis=0, weights=weights))
