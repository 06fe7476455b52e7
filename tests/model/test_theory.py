"""Theory spectra against direct integrals, CCL, CAMB's source windows, and CAMB at higher accuracy."""

from itertools import combinations_with_replacement
from pathlib import Path

import camb
import ccl_reference
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from theories import REDSHIFTS, build_camb_parameters, compute_galaxy_counts, integrate_galaxy_spectra

from skymuse.model import Theory, fiducial_spectra
from skymuse.model._galaxies.redshift_distribution import RedshiftDistribution
from skymuse.model.cosmology import Component

DENSITY = Component("D", "density")
SHEAR = Component("E", "shear")
BIAS = 1.5
PAIRS = {"DD": (DENSITY, DENSITY), "DE": (DENSITY, SHEAR), "EE": (SHEAR, SHEAR)}


def compute_bin_centres(low, high, row_count):
    return low + (np.arange(row_count) + 0.5) * (high - low) / row_count


def evaluate_smail_distribution(z):
    return z**2 * np.exp(-((z / 0.6) ** 1.5))


@pytest.mark.parametrize(
    ("density", "low", "high", "redshifts"),
    [
        pytest.param(np.ones_like, 0.5, 0.7, compute_bin_centres(0.5, 0.7, 5), id="coarse top hat"),
        pytest.param(np.ones_like, 0.5, 0.52, compute_bin_centres(0.5, 0.52, 5), id="narrow top hat"),
        pytest.param(np.ones_like, 0, 1, compute_bin_centres(0, 1, 20), id="non-zero at z = 0"),
        pytest.param(
            evaluate_smail_distribution, 0, 1.2, compute_bin_centres(0, 1.2, 24), id="upper end truncated"
        ),
        pytest.param(
            evaluate_smail_distribution, 0.4, 2.5, np.geomspace(0.41, 2.44, 37), id="logarithmic, truncated"
        ),
        pytest.param(np.sqrt, 0.3, 0.9, np.array([0.3, 0.301, 0.4, 0.7, 0.899, 0.9]), id="irregular"),
    ],
)
def test_truncated_redshift_tables_match_direct_integration(density, low, high, redshifts):
    table = (redshifts, density(redshifts))
    spectra = Theory(PAIRS, 2000, {"D": table, "E": table})({"bias_D": BIAS})
    for ell in (10, 100, 2000):
        expected = integrate_galaxy_spectra(ell, density, low, high, BIAS, use_limber=ell >= 1000)
        np.testing.assert_allclose([spectra[name][ell] for name in PAIRS], expected, rtol=0.01)


def test_smooth_redshift_tables_match_camb_source_windows():
    """The comparison starts at l = 10, since CAMB has Doppler and potential terms of order 1 / l^2."""
    tables = {"D": (REDSHIFTS, compute_galaxy_counts(0.9)), "E": (REDSHIFTS, compute_galaxy_counts(1.4))}
    spectra = Theory(PAIRS, 1000, tables)({"bias_D": BIAS})
    ell = np.arange(10, 1001)
    parameters = build_camb_parameters(lmax=1300, lens_potential_accuracy=4, Want_CMB=False, DoLensing=False)
    parameters.NonLinear = "NonLinear_both"
    parameters.SourceWindows = [
        camb.sources.SplinedSourceWindow(z=z, W=n / np.trapezoid(n, z), source_type=source_type, bias=BIAS)
        for (z, n), source_type in zip(tables.values(), ("counts", "lensing"), strict=True)
    ]
    expected = camb.get_results(parameters).get_source_cls_dict(raw_cl=True)
    shear_factor = np.sqrt((ell + 2) * (ell - 1) / (ell * (ell + 1)))
    for shear_count, (name, key) in enumerate(zip(PAIRS, ("W1xW1", "W1xW2", "W2xW2"), strict=True)):
        np.testing.assert_allclose(
            spectra[name][ell], expected[key][ell] * shear_factor**shear_count, rtol=0.01
        )


def test_systematic_effects_and_cmb_lensing_match_ccl():
    """CCL's galaxies trace neutrinos too, which lowers their power by 0.9%. Its shear is Limber's."""
    components = [*map(Component._make, ccl_reference.KINDS.items()), Component("P", "lensing")]
    pairs = {a.name + b.name: (a, b) for a, b in combinations_with_replacement(components, 2)}
    tables = {
        name: (ccl_reference.REDSHIFTS, ccl_reference.compute_galaxy_counts(name))
        for name in ccl_reference.MOMENTS
    }
    ell = ccl_reference.MULTIPOLES
    spectra = Theory(pairs, ell[-1], tables)(ccl_reference.PARAMETERS)
    expected = pd.read_csv(
        Path(ccl_reference.__file__).with_name("ccl_spectra.csv"), comment="#", index_col=0
    )
    np.testing.assert_allclose([spectra[name][ell] for name in expected.index], expected, rtol=0.02)
    for name in ("D2", "E1", "K"):
        np.testing.assert_allclose(spectra[f"{name}P"][ell] * ell * (ell + 1) / 2, spectra[f"{name}K"][ell])


@pytest.mark.parametrize("other", [DENSITY, Component("K", "convergence")])
def test_temperature_crossed_with_matter_is_rejected(other):
    with pytest.raises(ValueError, match="no theory for TX"):
        Theory(
            {"TX": (Component("T", "temperature"), other)}, 100, {"D": (REDSHIFTS, compute_galaxy_counts(1))}
        )


def test_only_small_negative_counts_are_accepted():
    redshifts, edges = np.linspace(0.1, 0.6, 6), np.linspace(0, 1, 50)
    actual, expected = (
        RedshiftDistribution.from_table([redshifts, [1, 2, 3, 2, 1, last]], "E") for last in (-0.02, 0)
    )
    np.testing.assert_array_equal(actual.integrate_bins(edges), expected.integrate_bins(edges))
    with pytest.raises(ValueError, match="negative"):
        RedshiftDistribution.from_table([redshifts, [1, 2, 3, 2, 1, -0.04]], "E")


def test_clustering_of_top_hat_is_smooth_in_parameters():
    """The emulator needs this. Over these values of h, each edge of n(z) moves by about one grid step."""
    theory = Theory({"DD": PAIRS["DD"]}, 1000, {"D": (compute_bin_centres(0.5, 0.7, 5), np.ones(5))})
    spectrum = [theory({"bias_D": BIAS, "h": h})["DD"][1000] for h in np.linspace(0.67, 0.68, 5)]
    assert np.abs(np.diff(np.log(spectrum), 2)).max() < 3e-4


@settings(max_examples=50)
@given(st.lists(st.tuples(st.floats(1e-3, 0.3), st.sampled_from([0, 0.01, 0.5, 1])), min_size=5, max_size=20))
def test_rows_of_zeros_do_not_change_redshift_distribution(rows):
    steps, density = np.transpose(rows)
    redshifts = 1 + np.cumsum(steps)
    density[2] = 1
    edges = np.linspace(0, 10, 500)
    padded = [[0, 2 * redshifts[0] - redshifts[1], *redshifts, 10], [0, 0, *density, 0]]
    actual, expected = (
        RedshiftDistribution.from_table(table, "D").integrate_bins(edges)
        for table in (padded, (redshifts, density))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-12)
    assert actual.min() >= 0 and actual.sum() == pytest.approx(1)


def test_cmb_spectra_are_converged():
    reference = camb.get_results(
        build_camb_parameters(lmax=6000, lens_potential_accuracy=40, AccuracyBoost=1.5)
    )
    expected = reference.get_cmb_power_spectra(lmax=5000, CMB_unit="muK", raw_cl=True)
    potential = Component("P", "lensing")
    multipoles = slice(10, 3501)
    actual = Theory({"PP": (potential, potential)}, 5000)({})["PP"]
    np.testing.assert_allclose(actual[10:], expected["lens_potential"][10:, 0], rtol=1e-3)
    actual = Theory({"PP": (potential, potential)}, 3500)({})["PP"]
    for table in (actual, fiducial_spectra().pp):
        np.testing.assert_allclose(table[multipoles], expected["lens_potential"][multipoles, 0], rtol=1e-3)

    kinds = {"T": "temperature", "E": "polarisation", "B": "polarisation"}
    components = map(Component._make, kinds.items())
    lensed = Theory({each.name + each.name: (each, each) for each in components}, 3500)({})
    actual = np.transpose(list(lensed.values()))
    np.testing.assert_allclose(actual[multipoles], expected["lensed_scalar"][multipoles, :3], rtol=3e-3)
