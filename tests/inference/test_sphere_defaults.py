"""The sphere's default bins and prior, its upper limits, and its response to divergences."""

import shutil
from pathlib import Path

import healpy
import jax
import numpy as np
import pandas as pd
import pytest
from commands import run_expecting_error, run_expecting_success
from hypothesis import given
from hypothesis import strategies as st
from posteriors import pack_upper_triangles, simulate_full_sky_result
from scipy import stats
from spheres import compute_pixel_rms, draw_alm, to_maps

from skymuse.analysis.sphere import _run as run
from skymuse.analysis.sphere.plots import plot_spectra
from skymuse.inference import SpherePosterior, chain_bandpowers
from skymuse.inference._almanac import sampler
from skymuse.inference._almanac.limits import find_noise_dominated
from skymuse.inference._almanac.posterior import QUANTILES
from skymuse.inference._hmc import convergence
from skymuse.model import SphereMap
from skymuse.model._almanac.bins import choose_default_edges
from skymuse.model._almanac.hierarchy import Hierarchy
from skymuse.model._almanac.observation import SphereObservation

pytestmark = pytest.mark.usefixtures("float64")
IQU_KINDS = {"T": "temperature", "E": "polarisation", "B": "polarisation"}
IQU_SIGNAL = np.array([[100, 12, 0], [12, 9, 0], [0, 0, 0.0]])


@given(st.integers(1, 32), st.floats(0.01, 1), st.integers(2, 50), st.integers(0, 300))
def test_default_bins_have_enough_observed_modes(component_count, sky_fraction, lmin, extent):
    edges = np.array(choose_default_edges(component_count, sky_fraction, lmin, lmin + extent))
    required = max(20, 5 * component_count * (component_count + 1)) / sky_fraction
    assert edges[0] == lmin and edges[-1] == lmin + extent + 1
    if edges.size > 2:
        assert np.all(np.diff(edges**2) >= required - 1e-6)
        assert np.all(np.diff(edges) >= 1 / sky_fraction - 0.5)
        could_be_narrower = (edges[1:-1] - 1) ** 2 - edges[:-2] ** 2 > required + 1e-6
        assert np.all(np.diff(edges)[:-1][could_be_narrower] <= 1 / sky_fraction + 0.5)


@pytest.mark.parametrize(
    ("sky_fraction", "expected"), [(0.7, [2, 5, 8]), (0.2, [2, 8, 20]), (0.05, [2, 35, 55])]
)
def test_preferred_edges_need_enough_observed_modes(sky_fraction, expected):
    assert choose_default_edges(3, sky_fraction, None, 200, (5, 8))[:3] == expected


def test_sky_fraction_depends_on_mask_and_noise():
    index = np.arange(192)
    values = np.random.default_rng(0).normal(size=192)
    masked = SphereMap("density", values, 1.0, mask=index < 144)
    uneven = SphereMap("density", values, np.where(index < 96, 1.0, 2.0))
    assert SphereObservation.from_maps([masked]).compute_effective_sky_fraction() == 0.75
    assert SphereObservation.from_maps([masked, uneven]).compute_effective_sky_fraction() == pytest.approx(
        25 / 34
    )


def test_gibbs_update_samples_the_conditional_of_the_default_prior():
    """The reference is SciPy's inverse-Wishart under a flat prior, weighted by |A + N|^-2."""
    random = np.random.default_rng(0)
    noise = np.array([0.3, 4.0])
    chain_count = 4000
    modes = np.tensordot([[1, 0], [0.6, 0.8]], random.normal(size=(2, 4, 4)), 1)
    hierarchy = Hierarchy(None, np.ones((4, 2)), np.zeros(2, int), np.zeros(1), None, 2, noise[None])

    def run_chain(key):
        def update_amplitudes(index, amplitudes):
            return hierarchy.update_amplitudes(jax.random.fold_in(key, index), amplitudes, modes)

        return jax.lax.fori_loop(0, 12, update_amplitudes, np.eye(2)[None])[0]

    actual = jax.jit(jax.vmap(run_chain))(jax.random.split(jax.random.key(0), chain_count))
    in_bin = modes[:, np.maximum(*np.indices((4, 4))) >= 2]
    reference = stats.invwishart.rvs(12 - 3, in_bin @ in_bin.T, 100_000, random)
    weights = np.linalg.det(reference + np.diag(noise)) ** -2
    levels = np.array([0.16, 0.5, 0.84])
    quantiles = np.quantile(
        pack_upper_triangles(reference), levels, axis=0, weights=weights, method="inverted_cdf"
    )
    fractions = np.mean(pack_upper_triangles(np.asarray(actual))[:, None] < quantiles, axis=0)
    assert np.abs(fractions - levels[:, None]).max() < 4 * 0.5 / np.sqrt(chain_count)
    log_priors = jax.jit(hierarchy.prior.log_prob)(reference[:2, None])
    np.testing.assert_allclose(log_priors, np.log(weights[:2]))


def test_summary_gives_limits_only_where_the_noise_dominates():
    edges = np.arange(20, 62, 2)
    random = np.random.default_rng(1)
    posterior, _ = simulate_full_sky_result(
        random, IQU_KINDS, [IQU_SIGNAL] * 20, np.ones(3), edges, 400, exponent=-3
    )
    table = posterior.summary()
    is_bb = table.spectrum == "BB"
    np.testing.assert_array_equal(table.upper_limit.notna(), is_bb)
    np.testing.assert_array_equal(table[list(QUANTILES)].isna().T, [is_bb] * len(QUANTILES))
    fraction_below = np.mean(posterior.spectra["BB"] < table.upper_limit[is_bb].to_numpy(), axis=(0, 1))
    np.testing.assert_allclose(fraction_below, 0.95)
    panels = plot_spectra(posterior).axes
    titles = [axes.get_title() for axes in panels if "95% limit" in axes.get_legend_handles_labels()[1]]
    assert titles == ["BB"]


@pytest.mark.parametrize(
    ("sigmas", "expected"),
    [
        ([4, 4, 2.2, 4, 4], [False, True, False, True, False]),
        ([1, 1, 4, 1, 1], [True] * 5),
        ([1, 6, 1, 6, 6], [True, False, True, False, False]),
        ([4], [True]),
        ([6], [False]),
    ],
)
def test_marginal_bin_is_classified_by_its_neighbours(sigmas, expected):
    quantiles = np.expm1(0.1 * (np.array(sigmas) + np.array([[-1], [0], [1]])))
    assert find_noise_dominated(quantiles, 1).tolist() == expected


def test_chain_bandpowers_remove_default_prior():
    """The full-sky likelihood peaks at the measured spectra. The prior shifts each bin by 0.5 sigma."""
    edges = np.arange(8, 32, 2)
    random = np.random.default_rng(2)
    posterior, measured = simulate_full_sky_result(
        random, IQU_KINDS, [IQU_SIGNAL] * 11, np.ones(3), edges, exponent=-3
    )
    bandpowers = chain_bandpowers(posterior)
    expected = pack_upper_triangles(measured[:, :2, :2] - np.eye(2)).ravel()
    z_scores = (bandpowers.estimate - expected) / np.sqrt(np.diag(bandpowers.covariance))
    assert np.abs(z_scores).max() < 0.2 and abs(z_scores.mean()) < 0.05


@pytest.mark.validation
def test_default_run_on_masked_sky_recovers_from_divergences(tmp_path, monkeypatch):
    random = np.random.default_rng(3)
    true_ee = 20.0
    rms = compute_pixel_rms(8, 1.0)
    alm = draw_alm(random, np.tile(np.diag([true_ee, 0]), (17, 1, 1)))
    maps = to_maps(alm, 8) + rms * random.normal(size=(2, 768))
    maps[:, healpy.pix2vec(8, np.arange(768))[2] > -0.1] = healpy.UNSEEN
    healpy.write_map(tmp_path / "qu.fits", maps, dtype=float, column_names=["Q", "U"])
    (tmp_path / "run.toml").write_text(
        f'maps = ["qu.fits"]\nnoise_per_pixel = {rms}\npixel_window = "none"\nlmax = 16\nband_limit = 16\n'
        "chains = 2\nmin_ess = 50\n"
    )
    output_directory = tmp_path / "result"
    adapt_tuning = sampler._adapt_tuning

    def adapt_to_unstable_step_size(chains, state, acceptance_rate):
        adapt_tuning(chains, state, acceptance_rate)
        if state.iteration == sum(chains.method.phase_lengths) - 1:
            state.step_size = 3.0

    monkeypatch.setattr(sampler, "_adapt_tuning", adapt_to_unstable_step_size)
    monkeypatch.setattr(run, "_PLOTS", {})
    run_expecting_success("sphere", "--config", tmp_path / "run.toml", "--out", output_directory)
    posterior = SpherePosterior.load(output_directory / "result.nc")
    assert posterior.tree["warmup_sample_stats"]["diverging"].sum() > 10
    assert posterior.tree["sample_stats"]["diverging"].mean() < 0.01

    table = pd.read_csv(output_directory / "spectra.csv")
    ee, bb = (table[table.spectrum == name] for name in ("EE", "BB"))
    # With bins = 1 and q = 0 the medians of the first multipoles are many times the truth.
    assert ee.ell_min.tolist() == [2, 5, 8, 12]
    assert np.all(np.abs(np.log(ee["median"] / true_ee)) < 3 * np.log(ee.q84 / ee.q16) / 2)
    assert bb["median"].isna().all() and np.all(bb.upper_limit < true_ee / 4)

    # The resolved settings resume the run. More draws would not remove divergences, so none are advised.
    monkeypatch.setattr(sampler, "_MAX_RESTARTS", 0)
    monkeypatch.setattr(convergence, "MAX_DIVERGENT_FRACTION", 0)
    arguments = ("--config", output_directory / "settings.toml", "--out", output_directory, "--overwrite")
    message = run_expecting_error("sphere", *arguments)
    assert "diverge even with smaller steps" in message and "max-draws" not in message
    assert SpherePosterior.load(output_directory / "result.nc").summary().equals(posterior.summary())


def test_version_1_checkpoint_error_names_required_settings(tmp_path):
    release = Path(__file__).parents[1] / "stored" / "release-0.1.0"
    shutil.copytree(release / "sphere" / "checkpoint", tmp_path / "checkpoint")
    options = "--noise-per-pixel 10 --beam-arcmin 1500 --pixel-window none --lmax 6 --chains 2"
    assert "bins = 1 and q = 0" in run_expecting_error(
        "sphere", release / "temperature.fits", *options.split(), "--out", tmp_path
    )
