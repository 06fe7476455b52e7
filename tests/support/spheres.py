"""Simulated skies, closed-form posteriors and pixel-space likelihoods on the sphere, without skymuse."""

import arviz
import healpy
import numpy as np
from scipy import linalg, stats

QUANTILE_LEVELS = (0.16, 0.5, 0.84)


def build_band_mask(nside, half_width=0.3):
    """Return a boolean mask that excludes a disc, and a tilted band of `half_width` in sin(latitude)."""
    x, y, z = healpy.pix2vec(nside, np.arange(12 * nside**2))
    return (np.abs(0.6 * x + 0.8 * z) > half_width) & (y + z < 1.33)


def draw_alm(random, spectra):
    """Draw a row of a_lm for each component, from l = 2, for `spectra` of shape (multipole, n, n)."""
    ell, m = healpy.Alm.getlm(len(spectra) - 1)
    real, imaginary = random.normal(size=(2, ell.size, spectra.shape[1]))
    white = np.where(m[:, None] == 0, real, (real + 1j * imaginary) / 2**0.5)
    white[ell < 2] = 0
    values, vectors = np.linalg.eigh(spectra)
    roots = vectors * np.sqrt(np.abs(values))[:, None]
    return np.einsum("kab,kb->ak", roots[ell], white)


def to_maps(alm, nside):
    """Convert one row of `alm` to a spin-0 map, or the rows E and B to the maps Q and U."""
    alm = np.ascontiguousarray(alm)
    if len(alm) == 2:
        return np.array(healpy.alm2map_spin(alm, nside, 2, healpy.Alm.getlmax(alm.shape[1])))
    return healpy.alm2map(alm[0], nside)


def compute_pixel_rms(nside, power):
    """Return the pixel rms of white noise with N_l = `power`."""
    return np.sqrt(power / healpy.nside2pixarea(nside))


def compute_cross_spectra(alm):
    """Return the empirical spectra of the rows of `alm`, of shape (multipole, n, n)."""
    return np.array([[healpy.alm2cl(first, second) for second in alm] for first in alm]).T


def draw_full_sky_posterior(random, measured, ell, noise, draw_count=20_000):
    """Draw the upper triangle of C at one multipole of a full sky, under a flat prior.

    C + N is inverse-Wishart, truncated to positive definite C.
    """
    size = len(measured)
    mode_count = 2 * ell + 1
    accepted = []
    while sum(map(len, accepted)) < draw_count:
        totals = stats.invwishart.rvs(mode_count - size - 1, mode_count * measured, draw_count, random)
        signals = totals.reshape(-1, size, size) - noise
        accepted.append(signals[np.linalg.eigvalsh(signals)[:, 0] > 0])
    return np.concatenate(accepted)[:draw_count, *np.triu_indices(size)]


def compute_quantile_z_scores(draws, reference, weights=None):
    """Return the z-score of the fraction of `draws` (chain, draw) below each quantile of `reference`."""
    weights = np.ones(len(reference)) if weights is None else weights
    reference_ess = weights.sum() ** 2 / np.sum(weights**2)
    z_scores = []
    for level in QUANTILE_LEVELS:
        quantile = np.quantile(reference, level, weights=weights, method="inverted_cdf")
        indicators = (draws < quantile).astype(float)
        ess = float(arviz.ess(indicators, method="mean"))
        error = np.sqrt(level * (1 - level) * (1 / ess + 1 / reference_ess))
        z_scores.append((indicators.mean() - level) / error)
    return z_scores


def assert_unit_normal(z_scores, label):
    """Assert that the rms and the largest of `z_scores` are consistent with a unit normal."""
    z_scores = np.ravel(z_scores)
    rms = np.sqrt(np.mean(z_scores**2))
    largest = np.abs(z_scores).max()
    print(f"\n{label}: {z_scores.size} z-scores, rms {rms:.2f}, largest {largest:.1f}")
    # The three quantiles of one spectrum are correlated, so they count as one.
    assert rms < 1 + 3 / np.sqrt(2 * z_scores.size / 3)
    assert largest < stats.norm.isf(1e-3 / z_scores.size)


def build_design_matrix(nside, lmax, spin):
    """Return the maps (component, mode, pixel) of the real modes of unit variance, and their multipoles."""
    ell, m = healpy.Alm.getlm(lmax)
    component_count = 1 + spin // 2
    modes = [
        (index, value)
        for index in np.flatnonzero(ell >= spin)
        for value in ([1] if m[index] == 0 else [0.5**0.5, 1j * 0.5**0.5])
    ]
    rows = []
    for component in range(component_count):
        for index, value in modes:
            alm = np.zeros((component_count, ell.size), complex)
            alm[component, index] = value
            rows.append(to_maps(alm, nside).ravel())
    return np.reshape(rows, (component_count, len(modes), -1)), ell[[index for index, _ in modes]]


def compute_pixel_log_likelihood(data, variance, design, ell, spectra):
    """Return the Gaussian log-likelihood of `spectra`, from the dense covariance of the pixels in `data`."""
    weighted = np.einsum("kab,bkp->akp", spectra[ell], design)
    covariance = np.concatenate(design).T @ np.concatenate(weighted) + np.diag(variance)
    root = linalg.cholesky(covariance, lower=True)
    return -np.sum(linalg.solve_triangular(root, data, lower=True) ** 2) / 2 - np.log(np.diag(root)).sum()


def compute_median_to_mode_ratio(mode_count):
    """Return the flat-prior median of C_l over its maximum-likelihood value, for `mode_count` modes."""
    return mode_count / stats.chi2.median(mode_count - 2)
