"""Likelihoods of bandpowers against published results and the exact Wishart likelihood."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density
from posteriors import (
    CORRELATION_MATRIX,
    build_theory_tables,
    compute_grid_moments,
    compute_wishart_log_likelihood,
    pack_upper_triangles,
    simulate_full_sky_result,
)
from scipy import stats

from skymuse.inference import Bandpowers, Likelihood, chain_bandpowers, flow_bandpowers
from skymuse.model import fiducial_spectra

SHEAR_EDGES = np.arange(4, 45, 4)
SHEAR_NOISE = 1e-9
SHEAR_E_SPECTRA = 1e-9 * np.array([[1, 1.3], [1.3, 2]]) * np.geomspace(8, 0.7, 10)[:, None, None]


@pytest.fixture(scope="module")
def temperature_bandpowers():
    """Three bandpowers of value 1 relative to the fiducial TT, each with a variance of 3e-4."""
    is_in_bin = np.arange(1000) // 250 == np.arange(1, 4)[:, None]
    windows = is_in_bin / np.maximum(fiducial_spectra().tt[:1000], 1e-9) / 250
    return Bandpowers.published("TT", np.ones(3), 3e-4 * np.eye(3), windows)


@pytest.fixture(scope="module")
def shear_result():
    """The posterior of two shear fields with no B modes, and the measured signal plus noise."""
    signal = np.zeros((10, 4, 4))
    signal[:, ::2, ::2] = SHEAR_E_SPECTRA
    components = dict.fromkeys(("E1", "B1", "E2", "B2"), "shear")
    random = np.random.default_rng(0)
    return simulate_full_sky_result(random, components, signal, [SHEAR_NOISE] * 4, SHEAR_EDGES)


def compute_amplitude_error(likelihood):
    """Return the Fisher error of the amplitude of TT, marginalised over the nuisance parameters."""
    means, sigmas = np.reshape(list(likelihood.nuisances.values()), (-1, 2)).T

    def compute_log_likelihood(parameters):
        nuisances = dict(zip(likelihood.nuisances, parameters[1:], strict=True))
        return likelihood.log_prob({"unlensed_TT": parameters[0] * fiducial_spectra().tt[:1000]}, nuisances)

    hessian = jax.jit(jax.hessian(compute_log_likelihood))(np.append(1, means))
    return np.linalg.inv(np.diag(np.append(0, sigmas**-2)) - hessian)[0, 0] ** 0.5


def scan_amplitude(likelihood, signal, edges, amplitudes):
    """Return the log-likelihood of each multiple of `signal`, which has shape (bins, n, n)."""
    tables = build_theory_tables(likelihood.pairs, signal, edges)
    theories = {name: np.outer(amplitudes, table) for name, table in tables.items()}
    return jax.jit(jax.vmap(likelihood.log_prob))(theories)


def assert_amplitude_matches(log_likelihoods, exact_log_likelihoods, amplitudes, max_shift_sigmas):
    """Assert that the amplitude has the exact mean within `max_shift_sigmas`, and error within 10%."""
    mean, error = compute_grid_moments(log_likelihoods, amplitudes)
    exact_mean, exact_error = compute_grid_moments(exact_log_likelihoods, amplitudes)
    assert abs(mean - exact_mean) < max_shift_sigmas * exact_error
    assert error == pytest.approx(exact_error, rel=0.1)


def test_spt3g_bandpowers_reproduce_published_lensing_amplitude(reference_data, dtype):
    release = np.load(reference_data / "spt3g" / "muse_likelihood.npz")
    theory_path = reference_data / "theory" / "planck2018_lenspotentialCls.dat"
    ell, scaled_spectrum = np.loadtxt(theory_path, usecols=(0, 5), max_rows=4999, unpack=True)
    theory = np.pad(2 * np.pi * scaled_spectrum / (ell * (ell + 1)) ** 2, (2, 0)).astype(dtype)
    convergence_factor = (np.arange(5001.0) * np.arange(1, 5002) / 2) ** 2
    windows = np.pad(release["bpwf"], ((0, 0), (1, 0))) * convergence_factor
    bandpowers = Bandpowers.published("PP", release["d_kk"], release["cov_kk"], windows)
    likelihood = Likelihood(bandpowers, calibration=0.0072)

    def sample_model():
        likelihood({"PP": numpyro.sample("A", dist.Uniform(0, 2)) * theory})

    def compute_log_posterior(amplitude):
        return log_density(sample_model, (), {}, {"A": amplitude})[0]

    amplitudes = np.linspace(0.8, 1.25, 200)
    mean, error = compute_grid_moments(jax.jit(jax.vmap(compute_log_posterior))(amplitudes), amplitudes)
    assert (round(mean[0], 3), round(error[0], 3)) == (1.028, 0.027)


def test_multipole_range_removes_bins_from_amplitude_error(temperature_bandpowers, float64):
    likelihood = Likelihood(temperature_bandpowers.select(ranges=(400, 1000)), calibration="fixed")
    assert compute_amplitude_error(likelihood) == pytest.approx((3e-4 / 2) ** 0.5)


def test_calibration_and_beam_errors_add_to_amplitude_error(temperature_bandpowers, float64):
    beam_modes = np.full((1, 1000), 0.002)
    likelihood = Likelihood([temperature_bandpowers] * 2, calibration=0.0072, beam_modes=beam_modes)
    assert compute_amplitude_error(likelihood) == pytest.approx((3e-4 / 6 + 0.0072**2 + 0.004**2) ** 0.5)


def test_invalid_range_theory_and_nuisances_are_rejected(temperature_bandpowers):
    with pytest.raises(ValueError, match="no bin of TT"):
        temperature_bandpowers.select(ranges={"TT": (900, 400)})
    with pytest.raises(ValueError, match="unlensed_TT"):
        Likelihood(temperature_bandpowers, calibration="fixed").log_prob({"TT": fiducial_spectra().tt})
    with pytest.raises(ValueError, match="--calibration"):
        Likelihood(temperature_bandpowers)
    with pytest.raises(ValueError, match=r"0\.72%"):
        Likelihood(temperature_bandpowers, calibration=0.72)
    with pytest.raises(ValueError, match="from l = 0 to at least 999"):
        Likelihood(temperature_bandpowers, calibration="fixed", beam_modes=np.zeros((1, 500)))
    with pytest.raises(ValueError, match=r"fractions under 0\.3"):
        Likelihood(temperature_bandpowers, calibration="fixed", beam_modes=np.ones((1, 1000)))


def test_shear_chains_give_likelihood_of_e_modes(shear_result):
    """The flat prior, the B modes' volume and positivity shift these draws up by over two sigma."""
    posterior, measured = shear_result
    likelihood = Likelihood(chain_bandpowers(posterior), calibration="fixed")
    assert list(likelihood.pairs) == ["E1E1", "E1E2", "E2E2"]

    amplitudes = np.linspace(0.7, 1.4, 100)
    totals = np.multiply.outer(amplitudes, SHEAR_E_SPECTRA) + SHEAR_NOISE * np.eye(2)
    expected = compute_wishart_log_likelihood(measured[:, ::2, ::2], totals, np.diff(SHEAR_EDGES**2))
    actual = scan_amplitude(likelihood, SHEAR_E_SPECTRA, SHEAR_EDGES, amplitudes)
    assert_amplitude_matches(actual, expected, amplitudes, max_shift_sigmas=0.2)


def test_chain_spectra_are_selected_as_whole_matrices(shear_result):
    posterior, _ = shear_result
    with pytest.raises(ValueError, match="add E1E2"):
        chain_bandpowers(posterior, ["E1E1", "E2E2"])
    assert chain_bandpowers(posterior, ["E2E2"], (8, 20)).ell_min.tolist() == [8, 12, 16]


def test_flow_bandpowers_give_likelihood_of_e_modes(float64):
    """The prior is the default, |C + N|^-2. Leaving it in would lower the amplitude by about one sigma."""
    edges = np.arange(4, 15, 2)
    e_spectrum = np.geomspace(8, 2, 5)[:, None, None]
    signal = e_spectrum * np.diag([1, 0])
    posterior, measured = simulate_full_sky_result(
        np.random.default_rng(0), {"E": "shear", "B": "shear"}, signal, [0.5, 0.5], edges, 4000, exponent=-2
    )
    measurement = flow_bandpowers(jax.random.key(0), posterior)
    assert measurement.labels[:4] == ["EE 5", "EB 5", "BB 5", "EE 7"]

    amplitudes = np.linspace(0.5, 2, 100)
    totals = np.multiply.outer(amplitudes, e_spectrum) + 0.5
    expected = compute_wishart_log_likelihood(measured[:, :1, :1], totals, np.diff(edges**2))
    actual = scan_amplitude(Likelihood(measurement, calibration="fixed"), e_spectrum, edges, amplitudes)
    assert_amplitude_matches(actual, expected, amplitudes, max_shift_sigmas=0.2)


def test_flow_bandpowers_reject_short_chains():
    posterior, _ = simulate_full_sky_result(
        np.random.default_rng(0), {"D": "density"}, np.ones((1, 1, 1)), [0.1], [4, 8], draw_count=600
    )
    with pytest.raises(ValueError, match="ESS of 1000, but these chains have 600"):
        flow_bandpowers(jax.random.key(0), posterior)


def test_gaussian_without_skew_is_unbiased_for_single_multipoles():
    """SACC's readers use this likelihood. The covariance at the estimates would bias it by several sigma."""
    edges = np.arange(8, 69)
    signal = np.broadcast_to(CORRELATION_MATRIX, (60, 3, 3))
    components = dict.fromkeys(("D1", "D2", "D3"), "density")
    random = np.random.default_rng(1)
    posterior, measured = simulate_full_sky_result(random, components, signal, [0.01] * 3, edges, 600)
    theory = pack_upper_triangles(signal).ravel()
    bandpowers = chain_bandpowers(posterior).remove_skew(1.4 * theory)

    amplitudes = np.linspace(0.7, 1.3, 200)
    gaussian = stats.multivariate_normal(bandpowers.estimate, bandpowers.covariance)
    totals = np.multiply.outer(amplitudes, signal) + 0.01 * np.eye(3)
    expected = compute_wishart_log_likelihood(measured, totals, np.diff(edges**2))
    actual = gaussian.logpdf(np.outer(amplitudes, theory))
    assert_amplitude_matches(actual, expected, amplitudes, max_shift_sigmas=0.4)
