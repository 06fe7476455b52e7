"""The fitted slope and curvature of the foreground spectrum, and foreground templates."""

from functools import partial

import jax
import numpy as np
import pytest
from bad_maps import observe_sky
from commands import run_expecting_error
from hypothesis import given
from hypothesis import strategies as st
from independent import draw_source_mask, observe_foreground
from numpyro import handlers
from scipy.stats import norm

from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis.theory_tables import read_foreground_template
from skymuse.inference import MUSE, Result, compare_fits
from skymuse.inference._likelihood.from_fit import build_window_group
from skymuse.inference._muse.record import ScoreRecord
from skymuse.inference._problem.parameters import Block, get_element_names
from skymuse.model import FlatSky, Instrument, LensingModel, SkyComponent, fiducial_spectra

GRID = FlatSky((64, 64), 2.25)
CONSTANT = fiducial_spectra().fg
ELL = np.maximum(np.arange(CONSTANT.size), 1)
HALF_CLUSTERED = CONSTANT * (1 + (ELL / 3000) ** -1.2) / 2


def apply_shape(model, coefficients):
    """Return `CONSTANT` times the shape factor with this slope and curvature."""
    values = {"FG_shape": np.array(coefficients)}
    return np.asarray(handlers.substitute(model.foreground_shape.apply, values)(CONSTANT))


@pytest.fixture(scope="module")
def model():
    return LensingModel(GRID, Instrument.spt3g())


def test_slope_gives_mixture_of_poisson_and_clustered_power(model):
    np.testing.assert_allclose(apply_shape(model, [-0.6, 0])[1000:], HALF_CLUSTERED[1000:], rtol=1e-5)


@given(st.lists(st.floats(-100, 100), min_size=2, max_size=2))
def test_spectrum_is_positive_and_keeps_its_pivot(model, coefficients):
    spectrum = apply_shape(model, coefficients)
    assert np.all(spectrum[2:] > 0) and spectrum[3000] == pytest.approx(CONSTANT[3000], rel=1e-5)


def test_shape_has_normal_prior_and_does_not_change_seeded_sky():
    fitted, fixed = (
        LensingModel(GRID, Instrument.spt3g(), periodic=True, foreground_shape=option)
        for option in (1.5, "fixed")
    )

    @partial(jax.jit, static_argnums=0)
    def sample_sites(model):
        trace = handlers.trace(handlers.seed(model, 0)).get_trace()
        return {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}

    with_shape, without_shape = sample_sites(fitted), sample_sites(fixed)
    assert with_shape.keys() - without_shape.keys() == {"FG_shape"}
    np.testing.assert_array_equal(with_shape["data"], without_shape["data"])
    prior = handlers.trace(fitted.foreground_shape.apply).get_trace(CONSTANT)["FG_shape"]["fn"]
    log_prior = prior.log_prob(np.array([1.0, -2.0]))
    np.testing.assert_allclose(log_prior, norm(0, 1.5).logpdf([1, -2]).sum(), rtol=1e-6)


@pytest.mark.parametrize("option", ["free", 0, -1.0, np.nan, True])
def test_invalid_shape_option_is_rejected(option):
    with pytest.raises(ValueError, match="foreground_shape must be"):
        LensingModel(GRID, Instrument.spt3g(), foreground_shape=option)


@pytest.mark.validation
def test_clustered_foreground_shifts_slope_and_not_tt():
    mask = draw_source_mask(np.random.default_rng(0), (160, 160))
    # A bright foreground makes the test precise with few simulations.
    fiducial = fiducial_spectra()._replace(fg=5 * CONSTANT)
    model = LensingModel(FlatSky(mask.shape, 2.25), Instrument.spt3g(), mask=mask, fiducial=fiducial)
    data = model.simulate(jax.random.key(100))["data"]
    expansion = MUSE(model, num_sims=100, progress_bar=False).expand(jax.random.key(0), data)

    cmb_maps = [model.simulate(jax.random.key(seed), {"A_FG": 1e-9})["data"] for seed in range(12)]

    def estimate_parameters(seed, spectrum, sign):
        foreground = observe_foreground(np.random.default_rng(seed), mask.shape, 2.25, 5 * spectrum, 1.3)
        return expansion.linear_fit.compute_step(
            expansion.compute_score(data=cmb_maps[seed] + sign * foreground)
        )

    shifts = [
        estimate_parameters(seed, HALF_CLUSTERED, sign) - estimate_parameters(seed, CONSTANT, sign)
        for seed in range(len(cmb_maps))
        for sign in (1, -1)
    ]
    shift = dict(zip(expansion.linear_fit.names, np.mean(shifts, axis=0), strict=True))
    result = expansion.fit()
    # The added power is 10% of lensed TT at l = 2500, and a fixed shape would assign about 6% to that bin.
    tail = result.names[len(result.estimate["A_TT"]) - 1]
    assert abs(shift[tail]) < 0.015 and shift["FG_shape[slope]"] == pytest.approx(-0.6, abs=0.15)

    # The likelihood's windows must be as insensitive to that change as the fit is.
    windows = build_window_group(model, result)["window"].sel(parameter=tail, spectrum="FG").values
    assert abs(windows @ (5 * (HALF_CLUSTERED - CONSTANT))[: windows.size]) < 0.015


def build_unit_result(foreground_edges, seed):
    """Return a fit with J = H = 1 at the origin, whose estimate is its score less the simulations' mean."""
    components = [SkyComponent("TT", CONSTANT, (200, 3000)), SkyComponent("FG", CONSTANT, foreground_edges)]
    blocks = {
        each.amplitude_site: Block.from_shape((1,), each.bin_labels, each.bin_metadata) for each in components
    }
    blocks["FG_shape"] = Block.from_shape((2,))
    names = tuple(get_element_names(blocks))
    data_score, *scores = np.random.default_rng(seed).normal(size=(21, 4))
    identity = np.eye(4)
    record = ScoreRecord(
        names, names, np.zeros(4), data_score, np.array(scores), identity, identity, 0.0, "data-space"
    )
    return Result(
        blocks, data_score - np.mean(scores, axis=0), identity, identity / 20, np.zeros(4), record, {}
    )


def test_foreground_amplitudes_are_compared_only_at_equal_pivots():
    first, second = (build_unit_result((200, 3000), seed) for seed in (0, 1))
    difference = compare_fits(first, second)
    assert [test.name for test in difference.tests] == ["TT", "FG"]
    np.testing.assert_allclose(difference.table["difference"], (second.values - first.values)[:2])
    assert [test.name for test in compare_fits(first, build_unit_result((200, 2500), 1)).tests] == ["TT"]


@pytest.fixture
def fit_options(tmp_path):
    np.save(tmp_path / "map.npy", observe_sky())
    return {
        "map": tmp_path / "map.npy",
        "unit": "uK",
        "pixel_arcmin": 2.25,
        "noise_uk_arcmin": 4,
        "beam_arcmin": 1.3,
    }


def test_template_file_sets_fiducial(tmp_path, fit_options):
    np.savetxt(path := tmp_path / "template.txt", np.column_stack([ELL, HALF_CLUSTERED])[10:4001:10])
    model = FitInputs.from_settings(
        FitSettings.from_config(foreground_template=path, foreground_shape="0.5", **fit_options)
    ).model
    np.testing.assert_allclose(model.fiducial.fg[200:4000], HALF_CLUSTERED[200:4000], rtol=1e-3)
    assert model.fiducial.fg[-1] == pytest.approx(HALF_CLUSTERED[4000])
    assert model.foreground_shape.prior_std == 0.5
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in fit_options.items() if key != "map"]
    flags += ["--foreground-template", path, "--foregrounds", "none", "--out", tmp_path / "out"]
    assert "has no effect" in run_expecting_error("fit", fit_options["map"], *flags)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (CONSTANT * ELL**2 / (2 * np.pi), "not D_l"),
        (CONSTANT * 1e-12, "uK\\^2 sr"),
        (CONSTANT * (ELL < 2500), "C_l = 0 at l = 2500"),
        (CONSTANT[:2000], "needs values"),
    ],
)
def test_invalid_template_is_rejected(tmp_path, values, message):
    np.savetxt(path := tmp_path / "template.txt", np.column_stack([np.arange(values.size), values])[:5000])
    with pytest.raises(ValueError, match=message):
        read_foreground_template(path, 200, 3000)
