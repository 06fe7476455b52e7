"""Windows against simulations, and the likelihoods of chains and flows against exact densities."""

import jax
import numpy as np
import pytest
from independent import draw_source_mask
from posteriors import (
    CORRELATION_MATRIX,
    build_theory_tables,
    compute_grid_moments,
    compute_wishart_log_likelihood,
    draw_coupled_spectra,
    draw_wishart_blocks,
    estimate_copula_divergence,
    pack_upper_triangles,
    simulate_full_sky_result,
)
from scipy import stats
from spheres import (
    build_band_mask,
    build_design_matrix,
    compute_pixel_log_likelihood,
    compute_pixel_rms,
    draw_alm,
    to_maps,
)

from skymuse.inference import (
    MUSE,
    Almanac,
    Likelihood,
    chain_bandpowers,
    check_flow,
    fit_bandpowers,
    fit_flow,
    flow_bandpowers,
    search_flows,
    sphere_bandpowers,
)
from skymuse.model import (
    FlatSky,
    Instrument,
    LensingModel,
    SphereMap,
    SphereModel,
    fiducial_polarisation,
    fiducial_spectra,
)

pytestmark = pytest.mark.validation
KEY = jax.random.key(0)


def perturb_fiducial(perturbation, sign):
    """Return the fiducial spectra, with a change of shape that is far larger than a posterior allows."""
    fiducial = fiducial_spectra()
    ell = np.maximum(np.arange(fiducial.tt.size), 2.0)
    if perturbation == "peaks":
        return fiducial._replace(tt=np.interp(ell * (1 + 0.015 * sign), ell, fiducial.tt * ell**2) / ell**2)
    if perturbation == "TT tilt":
        return fiducial._replace(tt=fiducial.tt * (ell / 1500) ** (0.25 * sign))
    return fiducial._replace(pp=fiducial.pp * (ell / 400) ** (0.3 * sign))


def compare_moments(label, log_probs, exact_log_probs, *axes):
    """Return the largest shift of a mean in sigma, and the largest fractional change of an error."""
    mean, error = compute_grid_moments(log_probs, *axes)
    exact_mean, exact_error = compute_grid_moments(exact_log_probs, *axes)
    shifts = (mean - exact_mean) / exact_error
    ratios = error / exact_error
    print(f"\n{label}: means shifted by {np.round(shifts, 2)} sigma, error ratios {np.round(ratios, 2)}")
    return np.abs(shifts).max(), np.abs(ratios - 1).max()


def compute_log_likelihoods(measurement, theories):
    """Evaluate a batch of theories, given as arrays of shape (theories, multipoles) by name."""
    return np.asarray(jax.jit(jax.vmap(Likelihood(measurement, calibration="fixed").log_prob))(theories))


def test_windows_predict_response_to_shapes_within_bins():
    grid = FlatSky((256, 256), 2.25)
    mask = draw_source_mask(np.random.default_rng(0), grid.shape)
    model = LensingModel(grid, Instrument.spt3g(), mask=mask)
    data = model.simulate(jax.random.key(100))["data"]
    expansion = MUSE(model, num_sims=200, progress_bar=False).expand(KEY, data=data)
    result = expansion.fit()
    bandpowers = fit_bandpowers(model, result)
    likelihood = Likelihood(bandpowers, calibration="fixed")
    bin_count = bandpowers.estimate.size
    fiducial_cl = bandpowers.estimate / result.values[:bin_count]
    precision = np.linalg.inv(result.covariance[:bin_count, :bin_count])
    sky_count = 40

    def compute_amplitudes(spectra):
        """Return each sky's fitted amplitudes, the windows' prediction, and that from C_l at ell_eff."""
        sky_model = LensingModel(grid, Instrument.spt3g(), mask=mask, fiducial=spectra)
        maps = (sky_model.simulate(jax.random.key(seed))["data"] for seed in range(sky_count))
        fitted = np.array([expansion.fit(data=data).values[:bin_count] for data in maps])
        (windowed,) = likelihood.predict_bandpowers({"unlensed_TT": spectra.tt, "PP": spectra.pp})
        central = [
            getattr(spectra, name.lower())[round(ell)]
            for name, ell in zip(bandpowers.spectrum, bandpowers.ell, strict=True)
        ]
        return fitted, np.asarray(windowed) / fiducial_cl, np.array(central) / fiducial_cl

    for perturbation in ("peaks", "TT tilt", "PP tilt"):
        positive, negative = (compute_amplitudes(perturb_fiducial(perturbation, sign)) for sign in (1, -1))
        measured, windowed, central = (
            (plus - minus) / 2 for plus, minus in zip(positive, negative, strict=True)
        )
        mean = measured.mean(axis=0)
        shift, window_error, central_error = (
            np.sqrt(vector @ precision @ vector) for vector in (mean, mean - windowed, mean - central)
        )
        noise = np.sqrt(np.sum(precision * np.cov(measured.T)) / sky_count)
        print(
            f"\n{perturbation}: a shift of {shift:.1f} sigma; error of the windows {window_error:.2f}, "
            f"of C_l at ell_eff {central_error:.2f}; noise {noise:.2f}"
        )
        print(np.round([mean, windowed, central, stats.sem(measured)], 3))
        assert window_error < 0.1 * shift + 2 * noise


@pytest.mark.parametrize("field_count", [1, 3])
def test_low_multipoles_give_exact_contours(field_count, float64):
    edges = np.arange(1 + field_count, 13)
    noise = np.full(field_count, 0.02)
    correlation = CORRELATION_MATRIX[:field_count, :field_count]
    axes = (np.linspace(-1, 1.5, 70), np.linspace(-2, 2, 70))
    log_amplitudes, tilts = (values.reshape(-1, 1) for values in np.meshgrid(*axes, indexing="ij"))
    signals = (np.exp(log_amplitudes) * (edges[:-1] / 8) ** (tilts - 1))[..., None, None] * correlation
    true_signal = (8 / edges[:-1, None, None]) * correlation
    components = dict.fromkeys(["D1", "D2", "D3"][:field_count], "density")
    posterior, measured = simulate_full_sky_result(
        np.random.default_rng(field_count), components, true_signal, noise, edges, 20_000
    )
    exact = compute_wishart_log_likelihood(measured, signals + np.diag(noise), np.diff(edges**2))
    tables = [build_theory_tables(posterior.names, signal, edges) for signal in signals]
    theories = {name: np.array([table[name] for table in tables]) for name in posterior.names}

    measurements = {"flow": flow_bandpowers(KEY, posterior), "Gaussian": chain_bandpowers(posterior)}
    for label, measurement in measurements.items():
        log_likelihoods = compute_log_likelihoods(measurement, theories)
        shift, error_change = compare_moments(f"{field_count} fields, {label}", log_likelihoods, exact, *axes)
        assert shift < 0.15
        assert error_change < 0.08

    draws = np.stack(list(posterior.spectra.values()), axis=-1).reshape(20_000, -1)
    uncorrected = stats.multivariate_normal(draws.mean(axis=0), np.cov(draws.T)).logpdf(
        pack_upper_triangles(signals).reshape(len(signals), -1)
    )
    label = f"{field_count} fields, the chain's mean and covariance"
    assert max(compare_moments(label, uncorrected, exact, *axes)) > 0.5


@pytest.mark.parametrize(
    ("kind", "bin_width", "mask_half_width"), [("temperature", 1, 0.25), ("shear", 4, 0.5), ("shear", 2, 0.3)]
)
def test_masked_chains_give_pixel_likelihood(kind, bin_width, mask_half_width, float64):
    random = np.random.default_rng(8)
    component_count = 2 if kind == "shear" else 1
    nside, lmax = 8, 21
    mask = build_band_mask(nside, mask_half_width)
    spectrum = 80 / (np.arange(lmax + 1) + 0.5) ** 1.3
    signal = spectrum[:, None, None] * np.diag([1.0, 0])[:component_count, :component_count]
    rms = compute_pixel_rms(nside, 1.0) * random.uniform(0.7, 1.4, mask.size)
    values = to_maps(draw_alm(random, signal), nside) + rms * random.normal(size=(component_count, mask.size))
    sky_map = SphereMap(kind, values, rms, mask=mask, pixel_window=False, convention="healpix")
    model = SphereModel(sky_map, lmax, bins=bin_width, band_limit=lmax)
    posterior = Almanac(model, min_ess=1500, max_draws=30_000, progress_bar=False).run(KEY)

    if bin_width == 2:
        # Both likelihoods would be 0.5 sigma low.
        with pytest.raises(ValueError, match="wider --bins"):
            chain_bandpowers(posterior)
        return

    design_matrix, ell = build_design_matrix(nside, lmax, sky_map.spin)
    is_observed = np.tile(mask, component_count)
    design_matrix = np.ascontiguousarray(design_matrix[..., is_observed])
    data = values.ravel()[is_observed]
    noise_variance = np.tile(rms, component_count)[is_observed] ** 2
    log_amplitudes = np.linspace(-0.7, 0.7, 36)
    exact = []
    for amplitude in np.exp(log_amplitudes):
        # A large variance marginalises over the monopole and the dipole.
        spectra = np.concatenate([[1e8 * np.eye(component_count)] * 2, amplitude * signal[2:]])
        exact.append(compute_pixel_log_likelihood(data, noise_variance, design_matrix, ell, spectra))

    name = posterior.names[0]
    log_draws = np.log(np.concatenate(posterior.spectra[name]))
    uncorrected = stats.multivariate_normal(log_draws.mean(axis=0), np.cov(log_draws.T)).logpdf(
        np.log(spectrum[model.ell]) + log_amplitudes[:, None]
    )
    label = f"{kind} on {mask.mean():.0%} in bins of {bin_width}, log-normal with its prior"
    compare_moments(label, uncorrected, exact, log_amplitudes)
    theories = {name: np.outer(np.exp(log_amplitudes), spectrum)}
    measurements = {"Gaussian": chain_bandpowers(posterior), "flow": flow_bandpowers(KEY, posterior)}
    for label, measurement in measurements.items():
        log_likelihoods = compute_log_likelihoods(measurement, theories)
        shift, error_change = compare_moments(label, log_likelihoods, exact, log_amplitudes)
        assert shift < 0.3
        assert error_change < 0.15


@pytest.mark.parametrize(
    ("kind", "bin_width", "mask_half_width"), [("shear", 2, 0.3), ("shear", 1, 0.5), ("polarisation", 1, 0.3)]
)
def test_quadratic_estimate_of_narrow_e_mode_bins_gives_pixel_likelihood(
    kind, bin_width, mask_half_width, float64
):
    """The chains' likelihood is at least 0.2 sigma low for such bins. The exact one assumes no B modes."""
    random = np.random.default_rng(8)
    nside, lmax = 8, 21
    mask = build_band_mask(nside, mask_half_width)
    spectrum = 80 / (np.arange(lmax + 1) + 0.5) ** 1.3
    if kind == "polarisation":
        # The reionisation bump, in units of a noise power of 1e-4 uK^2 sr.
        spectrum = 1e4 * fiducial_polarisation().ee[: lmax + 1]
    rms = compute_pixel_rms(nside, 1.0) * random.uniform(0.7, 1.4, mask.size)
    (e_modes, _), ell = build_design_matrix(nside, lmax, 2)
    signal_root = (e_modes / np.tile(rms, 2))[:, np.tile(mask, 2)] * np.sqrt(spectrum[ell, None])
    _, singular_values, projection = np.linalg.svd(signal_root, full_matrices=False)
    log_amplitudes = np.linspace(-0.8, 0.8, 81)
    variances = 1 + np.outer(np.exp(log_amplitudes), singular_values**2)
    shifts, ratios = [], []
    for _ in range(40):
        signal = to_maps(draw_alm(random, spectrum[:, None, None] * np.diag([1.0, 0])), nside)
        values = signal + rms * random.normal(size=signal.shape)
        squares = (projection @ (values / rms)[:, mask].ravel()) ** 2
        exact = -np.sum(squares / variances + np.log(variances), axis=1) / 2
        sky_map = SphereMap(kind, values, rms, mask=mask, pixel_window=False, convention="healpix")
        model = SphereModel(sky_map, lmax, bins=bin_width, band_limit=lmax)
        likelihood = Likelihood(sphere_bandpowers(KEY, model, progress_bar=False), calibration="fixed")
        actual = jax.vmap(likelihood.log_prob)({"EE": np.outer(np.exp(log_amplitudes), spectrum)})
        mean, error = compute_grid_moments(actual, log_amplitudes)
        exact_mean, exact_error = compute_grid_moments(exact, log_amplitudes)
        shifts.extend((mean - exact_mean) / exact_error)
        ratios.extend(error / exact_error)
    print(
        f"\n{kind} on {mask.mean():.0%} in bins of {bin_width}: "
        f"shift {np.mean(shifts):.2f} +- {stats.sem(shifts):.2f} "
        f"sigma, scatter {np.std(shifts):.2f}; error ratio {np.mean(ratios):.3f}"
    )
    assert abs(np.mean(shifts)) < 0.2
    assert 1 < np.mean(ratios) < 1.1


@pytest.mark.parametrize("dimension", [100, 400])
def test_flow_matches_closed_form_density(dimension):
    draws, compute_log_density = draw_coupled_spectra(np.random.default_rng(dimension), dimension, 25_000)
    chain, test_draws = np.split(draws, [20_000])
    flow = fit_flow(KEY, chain)
    divergence = np.mean(compute_log_density(test_draws) - flow.log_prob(test_draws)) / dimension
    check = check_flow(KEY, flow, chain)
    print(
        f"\n{dimension} dimensions: {divergence:.4f} nats each; KS {check.ks_statistic:.3f}, "
        f"PTE {check.pte:.2f}"
    )
    assert abs(divergence) < 0.01
    assert check.passed


@pytest.mark.parametrize(
    ("fit", "options"),
    [(fit_flow, {"matrices": 3}), (fit_flow, {}), (search_flows, {"trials": 3, "keep": 2})],
)
def test_flow_has_lower_divergence_than_copula_on_inverse_wishart_blocks(fit, options):
    random = np.random.default_rng(9)
    multipoles = (4, 5, 6, 8)
    draws, compute_log_density = draw_wishart_blocks(random, multipoles, 45_000)
    chain, test_draws = np.split(draws, [40_000])
    flow = fit(KEY, chain, **options)
    divergence = np.mean(compute_log_density(test_draws) - flow.log_prob(test_draws))
    copula_divergence = sum(estimate_copula_divergence(random, ell) for ell in multipoles)
    print(f"\n{fit.__name__} {options}: {divergence:.3f} nats, and {copula_divergence:.2f} for the copula")
    assert -0.02 < divergence < 0.2 * copula_divergence
    validation_log_probs = [metadata["validation"] for metadata in flow.member_metadata]
    assert len(validation_log_probs) == options.get("keep", 1)
    assert validation_log_probs == sorted(validation_log_probs, reverse=True)
