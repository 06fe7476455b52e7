"""Almanac on simulated skies: against closed forms, the exact likelihood, rank statistics, NUTS and MUSE."""

import healpy
import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats
from spheres import (
    QUANTILE_LEVELS,
    assert_unit_normal,
    build_band_mask,
    build_design_matrix,
    compute_cross_spectra,
    compute_median_to_mode_ratio,
    compute_pixel_log_likelihood,
    compute_pixel_rms,
    compute_quantile_z_scores,
    draw_alm,
    draw_full_sky_posterior,
    to_maps,
)

from skymuse.inference import MUSE, Almanac
from skymuse.model import SphereMap, SphereModel

pytestmark = [pytest.mark.validation, pytest.mark.usefixtures("float64")]
# The covariance of (E1, B1, E2, B2) for two correlated redshift bins without B modes.
TWO_BIN_COVARIANCE = np.array([[1, 0, 1.4, 0], [0, 0, 0, 0], [1.4, 0, 3, 0], [0, 0, 0, 0]])


def build_power_law(lmax, matrix, exponent=2):
    """Return the spectra `matrix` (8 / (l + 1))^exponent, of shape (lmax + 1, n, n)."""
    return np.atleast_2d(matrix) * (8 / (np.arange(lmax + 1)[:, None, None] + 1)) ** exponent


def build_observed_map(kind, alm, nside, unit_noise, mask=None):
    """Return point samples of `alm`, plus `unit_noise` scaled to N_l = 1."""
    rms = compute_pixel_rms(nside, 1.0)
    values = to_maps(alm, nside) + rms * unit_noise
    return SphereMap(kind, values, rms, mask=mask, pixel_window=False, convention="healpix")


def sample_posterior(model, seed=0, **options):
    return Almanac(model, num_chains=2, progress_bar=False, **options).run(jax.random.key(seed))


def stack_spectra(posterior):
    """Return the draws of all spectra, of shape (chain, draw, spectrum, bin)."""
    return np.stack(list(posterior.spectra.values()), axis=2)


@pytest.mark.parametrize(
    ("field_count", "method"),
    [(1, "adapted"), (3, "adapted"), (3, "microcanonical"), (1, "cholesky"), (1, "logarithm")],
)
def test_full_sky_matches_closed_form(field_count, method):
    random = np.random.default_rng(field_count)
    lmax = 24 if field_count == 1 else 14
    covariance = np.array([[9, 3, 2], [3, 6, 1], [2, 1, 3]])[:field_count, :field_count] / (4 - field_count)
    alm = draw_alm(random, build_power_law(lmax, covariance))
    maps = [build_observed_map("density", row[None], 16, random.normal(size=3072)) for row in alm]
    min_ess = 1500 if method == "adapted" else 300
    model = SphereModel(maps, lmax, bins=1, q=0)
    posterior = sample_posterior(model, method=method, min_ess=min_ess, max_draws=20_000)
    measured = compute_cross_spectra([healpy.map2alm(sky.values, lmax) for sky in maps])
    z_scores = []
    for ell, bin_draws in zip(posterior.ell, stack_spectra(posterior).T, strict=True):
        reference = draw_full_sky_posterior(random, measured[ell], ell, np.eye(field_count))
        z_scores += map(compute_quantile_z_scores, bin_draws.mT, reference.T)
    assert posterior.converged
    assert_unit_normal(z_scores, f"closed form, {field_count} fields, {method}")


def fit_importance_proposal(random, draws, component_count):
    """Fit a Student's t to `draws`, in Cholesky factors with the logarithm of their diagonals."""
    rows, columns = np.triu_indices(component_count)
    packed = np.concatenate(draws).mT
    matrices = np.zeros((*packed.shape[:2], component_count, component_count))
    matrices[..., columns, rows] = packed
    lower_indices = np.tril_indices(component_count)
    factors = np.linalg.cholesky(matrices)[..., *lower_indices]
    is_diagonal = np.equal(*lower_indices)
    factors[..., is_diagonal] = np.log(factors[..., is_diagonal])
    points = factors.reshape(len(factors), -1)
    return stats.multivariate_t(points.mean(axis=0), np.cov(points.T), df=6, seed=random)


def check_against_pixel_likelihood(kind, bins, mask, powers, q=0):
    """Assert that Almanac matches importance sampling of the dense pixel likelihood.

    Return the reference's quantiles, of shape (level, spectrum, bin).
    """
    random = np.random.default_rng(3)
    size = 2 if kind == "shear" else 1
    alm = draw_alm(random, build_power_law(12, np.diag(powers)[:size, :size]))
    rms = compute_pixel_rms(8, 1.0) * random.uniform(0.6, 1.6, 768)
    values = to_maps(alm, 8) + rms * random.normal(size=(size, 768))
    sky = SphereMap(kind, values, rms, mask=mask, pixel_window=False, convention="healpix")
    model = SphereModel(sky, 12, bins=bins, q=q, shapes=np.ones((13, size)), band_limit=12)
    draws = stack_spectra(sample_posterior(model, min_ess=2000))

    is_observed = np.tile(mask, size)
    data = values.ravel()[is_observed]
    variance = np.tile(rms, size)[is_observed] ** 2
    design, ell = build_design_matrix(8, 12, sky.spin)
    design = np.ascontiguousarray(design[..., is_observed])
    noise_power = healpy.nside2pixarea(8) / np.mean(rms[mask] ** -2) * np.eye(size)
    lower_indices = np.tril_indices(size)
    is_diagonal = np.equal(*lower_indices)

    proposal = fit_importance_proposal(random, draws, size)
    points = proposal.rvs(8000 // size**2)
    log_weights = -proposal.logpdf(points)
    references = []
    for index, point in enumerate(points.reshape(len(points), model.ell.size, -1)):
        root = np.zeros((model.ell.size, size, size))
        root[:, *lower_indices] = np.where(is_diagonal, np.exp(point), point)
        matrices = root @ root.mT
        log_jacobian = np.sum(point[:, is_diagonal] * (size + 1 - np.arange(size)))
        log_prior = -size * np.linalg.slogdet(matrices + noise_power)[1].sum() if q is None else 0
        # A large variance marginalises the monopole and the dipole.
        spectra = np.concatenate(
            [[1e8 * np.eye(size)] * 2, np.repeat(matrices, np.diff(model.edges), axis=0)]
        )
        log_likelihood = compute_pixel_log_likelihood(data, variance, design, ell, spectra)
        log_weights[index] += log_jacobian + log_prior + log_likelihood
        references.append(matrices[:, *np.triu_indices(size)].T)
    references = np.array(references)
    weights = np.exp(log_weights - log_weights.max())
    assert weights.sum() ** 2 / np.sum(weights**2) > 500
    z_scores = [
        compute_quantile_z_scores(draws[..., *index], references[:, *index], weights)
        for index in np.ndindex(draws.shape[2:])
    ]
    assert_unit_normal(z_scores, f"pixel likelihood, {kind}")
    return np.quantile(references, QUANTILE_LEVELS, axis=0, weights=weights, method="inverted_cdf")


@pytest.mark.parametrize(
    ("kind", "bins", "mask"),
    [
        ("temperature", 1, build_band_mask(8)),
        ("temperature", [2, 9, 13], np.arange(768) < 84),
        ("shear", [2, 7, 10, 13], build_band_mask(8)),
    ],
    ids=["band", "cap", "shear"],
)
@pytest.mark.parametrize("q", [0, None], ids=["flat", "default"])
def test_masked_sky_matches_pixel_likelihood(kind, bins, mask, q):
    check_against_pixel_likelihood(kind, bins, mask, [10.0, 2.0], q)


def test_b_modes_match_pixel_likelihood_with_strong_e_modes():
    """Stronger E modes leave fewer B modes constrained, so even the exact quantiles of BB shift slightly."""
    weak, strong = (
        check_against_pixel_likelihood("shear", [2, 8, 13], build_band_mask(8), [power, 0])[:, 2]
        for power in (60, 960)
    )
    shifts = (strong - weak) / ((weak[2] - weak[0]) / 2)
    print(f"Exact BB quantiles shift by {np.round(shifts, 2).tolist()} sigma")


def test_masked_two_bin_shear_has_uniform_ranks():
    random = np.random.default_rng(4)
    lmax = 14
    degrees_of_freedom = 9
    sky_count = 80
    covariance = 8 * TWO_BIN_COVARIANCE + np.diag([0, 0.5, 0, 0.5])
    scale = (degrees_of_freedom - 5) * build_power_law(lmax, covariance, 1)
    ranks = []
    for seed in range(sky_count):
        truth = np.array(
            [stats.invwishart.rvs(degrees_of_freedom, matrix, random_state=random) for matrix in scale]
        )
        alm = draw_alm(random, truth)
        maps = [
            build_observed_map("shear", pair, 8, random.normal(size=(2, 768)), build_band_mask(8, 0.45))
            for pair in (alm[:2], alm[2:])
        ]
        model = SphereModel(maps, lmax, q=-(degrees_of_freedom + 5) / 2, prior_scale=scale, band_limit=lmax)
        draws = stack_spectra(sample_posterior(model, seed, min_ess=1, max_draws=60))
        thinned = np.concatenate(draws[:, 5::6])
        ranks.append(np.sum(thinned < truth[2:, *np.triu_indices(4)].T, axis=0))
    uniforms = (np.array(ranks) + random.uniform(size=np.shape(ranks))) / (len(thinned) + 1)
    min_p_value = min(stats.kstest(column, "uniform").pvalue for column in uniforms.reshape(sky_count, -1).T)
    print(
        f"\nRanks by quintile: {np.histogram(uniforms, 5, (0, 1))[0] / uniforms.size}; "
        f"minimum KS p-value {min_p_value:.2g} of {uniforms[0].size}"
    )
    assert min_p_value > 0.01 / uniforms[0].size
    # The spectra of one sky are correlated, so each sky is one sample.
    for moment in (uniforms - 0.5, (uniforms - 0.5) ** 2 - 1 / 12):
        assert stats.ttest_1samp(moment.mean(axis=(1, 2)), 0).pvalue > 0.003
        assert stats.ttest_1samp(moment.mean(axis=2), 0).pvalue.min() > 0.001


def test_e_modes_do_not_leak_into_b_modes():
    random = np.random.default_rng(5)
    nside = 16
    alm = draw_alm(random, build_power_law(47, 60 * TWO_BIN_COVARIANCE, 1))
    unit_noise = random.normal(size=(2, 2, 3072))
    tables = []
    for amplitude in (1, 4):
        maps = [
            build_observed_map("shear", amplitude * pair, nside, noise, build_band_mask(nside))
            for pair, noise in zip((alm[:2], alm[2:]), unit_noise, strict=True)
        ]
        table = sample_posterior(SphereModel(maps, 32, bins=5, q=0), amplitude).summary()
        tables.append(table[table.spectrum.isin(["B1B1", "B2B2"])])
    weak, strong = tables
    errors = (weak.q84 - weak.q16) / 2
    shifts, pseudo_shifts = ((strong[name] - weak[name]) / errors for name in ("median", "pseudo"))
    print(
        f"\nShifts of BB in sigma: median {shifts.mean():.2f} (rms {shifts.std():.2f}), "
        f"pseudo-C_l {pseudo_shifts.mean():.0f}"
    )
    assert pseudo_shifts.min() > 5
    assert abs(shifts.mean()) < 3 * stats.sem(shifts)
    # The exact posterior shifts by about 0.15 sigma, and the Monte Carlo error is 0.09 sigma.
    assert shifts.std() < 1.5 * np.hypot(0.15, 0.09)


def test_power_outside_multipole_range_causes_no_bias():
    """The skies extend to l = 383, are averaged into pixels of nside 16, and have a monopole and a dipole."""
    random = np.random.default_rng(6)
    lmax = 28
    x, y, _ = healpy.pix2vec(16, np.arange(3072))
    rms = compute_pixel_rms(16, 1.0)
    shapes = build_power_law(lmax, 1.0, 1.5)[:, 0]
    shape = shapes[:, 0]
    ratios, truth_ranks, map_chi_squared = [], [], []
    for seed in range(24):
        alm = draw_alm(random, build_power_law(383, 300.0, 1.5))
        values = healpy.ud_grade(to_maps(alm, 128), 16) + 1e6 + 3e4 * (x - y)
        sky = SphereMap("density", values + rms * random.normal(size=3072), rms, mask=build_band_mask(16))
        model = SphereModel(sky, lmax, bins=[2, 12, 18, 23, lmax + 1], q=0, shapes=shapes)
        posterior = sample_posterior(model, seed, min_ess=50, max_draws=60)

        mode_counts = np.diff(model.edges**2)
        weighted = (2 * np.arange(lmax + 1) + 1) * healpy.alm2cl(alm[0])[: lmax + 1] / shape
        realised_power = np.add.reduceat(weighted, model.edges[:-1]) / mode_counts * shape[model.ell]
        expected = realised_power * compute_median_to_mode_ratio(sky.is_observed.mean() * mode_counts)
        ratios.append(posterior.summary()["median"] / expected)
        truth_ranks.append(np.mean(np.concatenate(posterior.spectra["DD"]) < 300 * shape[model.ell], axis=0))
        true_map = healpy.alm2map(healpy.almxfl(alm[0], np.ones(lmax + 1)), 16)
        z_scores = (posterior.mean["DENSITY"] - true_map) / posterior.std["DENSITY"]
        map_chi_squared.append([np.mean(z_scores[part] ** 2) for part in (sky.is_observed, ~sky.is_observed)])
    mean, error = np.mean(ratios, axis=0), stats.sem(ratios)
    map_rms = np.sqrt(np.mean(map_chi_squared, axis=0))
    print(
        f"\nRatio to the realised power: {mean} +- {error}. "
        f"Aliased: {model.aliased[0] / (300 * shape[model.ell])}"
    )
    print(f"Rms z-score of the observed and of the masked pixels: {map_rms}")
    assert np.all(np.abs(mean - 1) < 3 * error) and np.all(error < 0.03)
    assert stats.kstest(np.ravel(truth_ranks), "uniform").pvalue > 0.01
    np.testing.assert_allclose(map_rms, 1, atol=0.1)


@pytest.mark.parametrize("q", [0, None])
def test_numpyro_nuts_and_muse_agree_with_almanac(q):
    random = np.random.default_rng(7)
    alm = draw_alm(random, build_power_law(23, 5.0))
    sky = build_observed_map("temperature", alm, 8, random.normal(size=768), build_band_mask(8))
    model = SphereModel(sky, 16, bins=[2, 10, 17], q=q)
    almanac_draws = sample_posterior(model, min_ess=1500).spectra["TT"]

    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=700, progress_bar=False)
    mcmc.run(jax.random.key(0))
    nuts_draws = np.asarray(mcmc.get_samples()["spectra"])[None, :, 0]
    z_scores = [
        compute_quantile_z_scores(nuts_draws[..., index], almanac_draws[..., index].ravel())
        for index in range(model.ell.size)
    ]
    assert_unit_normal(z_scores, "NUTS")

    result = MUSE(model, num_sims=100, progress_bar=False).run(jax.random.key(0))
    estimate, error = (model.spectra(values["amplitudes"])[0] for values in (result.estimate, result.std))
    lower, median, upper = np.quantile(almanac_draws, QUANTILE_LEVELS, axis=(0, 1))
    print(f"MUSE {estimate} +- {error}, Almanac {median} +- {(upper - lower) / 2}")
    assert np.all(np.abs(estimate - median) < 0.6 * error)
    np.testing.assert_allclose(error, (upper - lower) / 2, rtol=0.3)
