"""Flows against densities that are known in closed form."""

from math import ceil

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from posteriors import draw_coupled_spectra, draw_wishart_blocks
from scipy import signal, stats

from skymuse.inference import Architecture, Flow, check_flow, fit_flow, reduce_chain
from skymuse.inference._flows import reduction
from skymuse.inference._flows.matrices import BartlettBijection, fit_matrices
from skymuse.inference._flows.splitting import ChainSplit
from skymuse.inference._statistics.triangles import compute_regressions, pack_triangle, unpack_triangle
from skymuse.inference._statistics.whitening import fit_sparse_whitening

KEY = jax.random.key(0)
pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(scope="module")
def skewed_spectra():
    """A flow of 12 skewed columns, its chain, and independent draws with their exact log-densities."""
    draws, compute_log_density = draw_coupled_spectra(np.random.default_rng(0), 12, 7000)
    chain, test_draws = np.split(draws, [5000])
    return fit_flow(KEY, chain), chain, test_draws, compute_log_density(test_draws)


def test_flow_matches_density_of_skewed_spectra(skewed_spectra):
    flow, _, test_draws, exact_log_densities = skewed_spectra
    assert abs(np.mean(exact_log_densities - flow.log_prob(test_draws))) < 0.01 * flow.size


def test_check_accepts_training_chain_and_rejects_rescaled_chain(skewed_spectra):
    flow, chain, _, _ = skewed_spectra
    check = check_flow(KEY, flow, chain)
    assert check.passed
    assert check.log_prob > check.gaussian_log_prob + 1
    assert not check_flow(KEY, flow, chain * 1.15).passed


def test_saved_flow_has_same_density_and_is_not_overwritten(skewed_spectra, tmp_path):
    flow, _, test_draws, _ = skewed_spectra
    path = tmp_path / "flow.npz"
    flow.save(path)
    np.testing.assert_array_equal(Flow.load(path).log_prob(test_draws), flow.log_prob(test_draws))
    with pytest.raises(FileExistsError):
        flow.save(path)


@pytest.mark.validation
def test_spline_ensemble_fits_nonlinear_dependence():
    first, second = np.random.default_rng(1).normal(size=(2, 8000))
    draws = np.column_stack([first, first**2 + second / 2])
    flow = fit_flow(KEY, draws[:6000], members=2, architecture=Architecture(width=8, epochs=25))
    exact_log_densities = stats.norm.logpdf(first) + stats.norm.logpdf(second) + np.log(2)
    # The best Gaussian has a divergence of 1.1 nats.
    assert abs(np.mean(exact_log_densities[6000:] - flow.log_prob(draws[6000:]))) < 0.08
    x, y = np.asarray(flow.sample(KEY, 2000)).T
    assert np.std(x) == pytest.approx(1, abs=0.07)
    assert stats.iqr(y - x**2) == pytest.approx(0.675, abs=0.1)


def test_support_is_restricted_only_for_column_bounded_at_zero():
    random = np.random.default_rng(6)
    flow = fit_flow(KEY, np.column_stack([random.normal(5, size=4000), random.exponential(size=4000)]))
    assert np.isfinite(flow.log_prob([[-0.1, 1.0], [5.0, -0.1]])).tolist() == [True, False]


def test_bartlett_bijection_is_invertible_with_correct_log_determinant():
    draws, _ = draw_wishart_blocks(np.random.default_rng(2), [4, 9], 50)
    bijection = BartlettBijection.from_arrays(fit_matrices(draws, 3, [0.01, 0.1, 0.0]))

    @jax.jit
    def compute_round_trip(point):
        coordinates, log_det = bijection.inverse_and_log_det(point)
        return bijection.transform(coordinates), log_det, jax.jacfwd(bijection.inverse)(point)

    restored, log_det, jacobian = compute_round_trip(draws[0])
    np.testing.assert_allclose(restored, draws[0])
    assert log_det == pytest.approx(np.linalg.slogdet(jacobian)[1])


@given(matrix_size=st.integers(1, 6), seed=st.integers(0, 99))
def test_regressions_give_inverse_cholesky_factor(matrix_size, seed):
    factors = np.random.default_rng(seed).normal(size=(2, matrix_size, matrix_size + 3))
    matrices = factors @ factors.mT
    coefficients, variances = compute_regressions(unpack_triangle(pack_triangle(matrices)))
    actual = (np.eye(matrix_size) - coefficients) / variances[..., None] ** 0.5
    np.testing.assert_allclose(actual, np.linalg.inv(np.linalg.cholesky(matrices)), atol=1e-9)


def test_sparse_whitening_keeps_weak_neighbour_correlations_with_fewer_draws_than_columns():
    draws = signal.lfilter([1], [1, 0.12], np.random.default_rng(3).normal(size=(200, 300)))
    factor = np.linalg.inv(fit_sparse_whitening(np.cov(draws.T), 200))
    assert np.sum(factor @ factor.T) / 300 == pytest.approx(1 / 1.12**2, rel=0.05)


@settings(max_examples=25)
@given(
    chain_count=st.integers(1, 3),
    draw_count=st.integers(1, 40),
    bin_count=st.integers(2, 9),
    max_values=st.integers(20, 400),
)
def test_chain_is_sliced_binned_and_thinned_in_chunks(chain_count, draw_count, bin_count, max_values):
    draws = np.random.default_rng(draw_count).normal(size=(chain_count, draw_count, 2 * bin_count + 1))
    bins = np.arange(2 * bin_count) // 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reduction, "CHUNK_SIZE", 50)
        actual = reduce_chain(draws, slice(1, None), bins, [1, 3] * bin_count, max_values)
    stride = ceil(chain_count * draw_count * bin_count / max_values)
    np.testing.assert_allclose(actual, (draws[:, ::stride, 1::2] + 3 * draws[:, ::stride, 2::2]) / 4)


def test_split_leaves_gaps_of_several_correlation_lengths():
    chains = signal.lfilter([1], [1, -0.95], np.random.default_rng(4).normal(size=(2, 20_000)))
    split = ChainSplit.from_samples(chains[..., None])
    expected_length = (1 + 0.95) / (1 - 0.95)
    assert split.correlation_length == pytest.approx(expected_length, rel=0.3)
    discarded_count = chains.size - len(split.training) - len(split.validation) - len(split.test)
    # Each of the two chains has two gaps.
    assert discarded_count / 4 > 2 * expected_length
    with pytest.raises(ValueError, match="lengthen"):
        ChainSplit.from_samples(chains[:, :1500, None])


@pytest.mark.parametrize(
    ("corrupt_samples", "message"),
    [
        (lambda samples: samples[:, 0], r"got shape \(500,\)"),
        (lambda samples: samples * [1, 0], "column 1"),
        (lambda samples: samples * np.nan, "NaN"),
    ],
)
def test_invalid_samples_are_rejected(corrupt_samples, message):
    with pytest.raises(ValueError, match=message):
        fit_flow(KEY, corrupt_samples(np.random.default_rng(5).normal(size=(500, 2))))
