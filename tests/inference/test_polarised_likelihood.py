"""The windows and the likelihood of a polarised fit, and the instrument errors that it has marginalised."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import sacc
from scipy import sparse, stats

from skymuse.analysis.bandpowers import tabulate_bandpowers
from skymuse.analysis.cosmology._results import StoredSpectra, check_independence
from skymuse.analysis.cosmology._sacc_format import absorb_te_windows, to_sacc
from skymuse.inference import Bandpowers, Likelihood, fit_bandpowers
from skymuse.inference._lensing.gaussian.forecast import Forecast, compute_bin_ranges
from skymuse.inference._likelihood import score_response
from skymuse.inference._likelihood.bandpowers import FIT_THEORY
from skymuse.inference._likelihood.emulator import TheoryEmulator
from skymuse.inference._likelihood.mode_resampling import ModeResampling
from skymuse.inference._likelihood.windows import Windows
from skymuse.model import (
    Bins,
    FlatSky,
    Instrument,
    InstrumentPriors,
    LensingModel,
    Theory,
    fiducial_polarisation,
)
from skymuse.model.cosmology import Component, TheoryTerms

GAIN_STD = 0.03
INSTRUMENT_VALUES = {"gain": 1.0, "polarisation_angle_deg": 0.5, "leakage[Q]": 0.01, "leakage[U]": 0.0}
BINS = Bins(tt=(200, 800, 1400, 3000), pp=(100, 500, 3000), fg=(200, 3000))
# The TT, TE and EE of one bin, and the noise in each.
SIGNAL, NOISE = np.array([4.0, -1.2, 0.8]), np.array([0.5, 0.0, 0.2])


@pytest.fixture(scope="module")
def fit():
    """A TQU model, and the bandpowers and spectra of an estimate that equals its expansion point."""
    model = LensingModel(
        FlatSky((64, 64), 2.25),
        Instrument(2.0, 1.3),
        stokes="TQU",
        periodic=True,
        bins=BINS,
        foreground_shape="fixed",
        polarisation=fiducial_polarisation(0.05),
        instrument_priors=InstrumentPriors(gain=GAIN_STD, leakage=0.01),
    )
    bins = compute_bin_ranges(model)
    names = [row.name for row in bins] + list(INSTRUMENT_VALUES)
    amplitudes = np.linspace(0.9, 1.1, len(bins))
    point = np.append(amplitudes, list(INSTRUMENT_VALUES.values()))
    result = SimpleNamespace(
        names=names,
        record=SimpleNamespace(names=names, solver="data-space", expansion_point=point, solver_settings={}),
        values=point,
        covariance=0.01 * np.eye(point.size),
        mc_covariance=np.zeros((point.size, point.size)),
        get_metadata=lambda key: [row.spectrum for row in bins],
    )
    return SimpleNamespace(
        model=model,
        bins=bins,
        amplitudes=amplitudes,
        bandpowers=fit_bandpowers(model, result),
        spectra=build_spectra(model, amplitudes),
    )


def test_unit_amplitude_gives_fiducial_at_effective_multipole(fit):
    for row in fit.bins:
        fiducial = fit.model.components[row.spectrum].fiducial
        expected = np.interp(row.ell, np.arange(len(fiducial)), fiducial)
        assert row.offset + row.cl == pytest.approx(expected, rel=1e-3, abs=0)


def test_intercept_converts_estimates_to_the_table_of_the_fit(fit):
    rows = zip(fit.bins, fit.amplitudes, strict=True)
    expected = [row.offset + row.cl * amplitude for row, amplitude in rows if row.spectrum != "FG"]
    np.testing.assert_allclose(tabulate_bandpowers(fit.bandpowers).cl, expected, rtol=1e-9)
    assert not np.allclose(fit.bandpowers.estimate, expected, rtol=1e-3, atol=0)


def test_fits_of_one_sky_cannot_share_a_spectrum(fit):
    def build_stored(stokes, names, footprint="patch 1"):
        return StoredSpectra(fit.bandpowers.select(names), {stokes}, stokes, footprint)

    temperature = build_stored("T", ["TT", "PP"])
    results = [temperature, build_stored("QU", ["EE", "PP"])]
    with pytest.raises(ValueError, match="their PP would count twice"):
        check_independence(results, None)
    check_independence(results, ["TT", "EE"])
    check_independence([temperature, build_stored("QU", ["EE", "PP"], "patch 2")], None)


def build_spectra(model, amplitudes):
    """Return the theory that has one of `amplitudes` in each bin of the model."""
    spectra, start = {}, 0
    for name, component in model.components.items():
        shifts = amplitudes[start + component.find_bins(np.arange(component.fiducial.size))] - 1
        spectra[FIT_THEORY[name][0]] = component.fiducial + shifts * component.template
        start += len(component.edges) - 1
    return spectra


def bin_spectra(bandpowers, spectra):
    return sum(
        matrix @ spectra[name][: matrix.shape[1]] for name, matrix in bandpowers.windows.matrices.items()
    )


def scale_emission(spectra, factor):
    return {name: table if name == "PP" else factor * table for name, table in spectra.items()}


def build_wishart_bandpowers(totals, mode_count):
    """Return TT, TE and EE of bins whose signal plus noise is `totals`, of shape (bins, 3)."""
    tt, te, ee = totals.T
    blocks = [
        [2 * tt**2, 2 * tt * te, 2 * te**2],
        [2 * tt * te, tt * ee + te**2, 2 * ee * te],
        [2 * te**2, 2 * ee * te, 2 * ee**2],
    ]
    covariance = np.block([[np.diag(block) for block in row] for row in blocks]) / mode_count
    names, ell = np.repeat(["TT", "TE", "EE"], tt.size), np.tile(np.arange(tt.size), 3)
    theories = dict(FIT_THEORY[name] for name in ("TT", "TE", "EE"))
    matrices = {key: sparse.csr_array(np.char.endswith(key, names)[:, None] * 1.0) for key in theories}
    return Bandpowers(
        names,
        ell,
        ell,
        ell,
        (totals - NOISE[None]).T.ravel(),
        covariance,
        Windows(matrices, theories),
        offset=np.repeat(NOISE, tt.size),
        fiducial=np.repeat(SIGNAL, tt.size),
    )


def draw_totals(mode_count, bin_count):
    matrices = stats.wishart(mode_count, (SIGNAL + NOISE)[[[0, 1], [1, 2]]] / mode_count, seed=0).rvs(
        bin_count
    )
    return matrices[:, [0, 0, 1], [0, 1, 1]]


def test_windows_recover_any_binned_amplitudes(fit):
    amplitudes = np.random.default_rng(0).uniform(0.85, 1.15, len(fit.bins))
    residuals = bin_spectra(fit.bandpowers, build_spectra(fit.model, amplitudes)) - fit.bandpowers.estimate
    is_selected = [row.spectrum != "FG" for row in fit.bins]
    cl = np.array([row.cl for row in fit.bins])[is_selected]
    np.testing.assert_allclose(residuals / cl, (amplitudes - fit.amplitudes)[is_selected], atol=1e-3)


def test_omitting_bb_leaves_other_predictions_unchanged(fit):
    selected = fit.bandpowers.select(["TT", "PP", "EE", "TE"])
    assert set(Likelihood(selected).pairs) == {"unlensed_TT", "PP", "unlensed_EE", "unlensed_TE"}
    np.testing.assert_allclose(bin_spectra(selected, fit.spectra), selected.estimate, rtol=1e-3)


def test_marginalised_gain_error_equals_effect_of_calibration(fit):
    bandpowers = fit.bandpowers
    assert bandpowers.instrument_parameters == ("gain",)
    assert Likelihood(bandpowers).nuisances == {}
    likelihood = Likelihood(replace(bandpowers, instrument_parameters=()), calibration=2 * GAIN_STD)
    (predicted,) = likelihood.predict_bandpowers(fit.spectra, {"calibration": 1 + 2 * GAIN_STD})
    errors = np.sqrt(np.diag(bandpowers.covariance))
    shifts = (np.asarray(predicted, float) - bandpowers.estimate) / errors
    assert shifts.max() > 0.3
    np.testing.assert_allclose(
        bandpowers.instrument_covariance / np.outer(errors, errors), np.outer(shifts, shifts), atol=0.01
    )


def test_beam_mode_scales_every_emitted_spectrum(fit):
    log_beam = 0.1 * np.arange(4000) / 4000
    likelihood = Likelihood(fit.bandpowers, beam_modes=[log_beam])
    (predicted,) = likelihood.predict_bandpowers(fit.spectra, {"beam_1": 1.0})
    spectra = scale_emission(
        {name: table[:4000] for name, table in fit.spectra.items()}, np.exp(2 * log_beam)
    )
    np.testing.assert_allclose(predicted, bin_spectra(fit.bandpowers, spectra), rtol=1e-3)


def test_calibration_applies_to_shear_beside_marginalised_gain(fit):
    shear, bandpowers = Component("E1", "shear"), Bandpowers.published("TT", [1.0], [[0.01]], [[1.0]])
    windows = Windows({"E1E1": sparse.csr_array([[1.0]])}, {"E1E1": (shear, shear)})
    likelihood = Likelihood([fit.bandpowers, replace(bandpowers, windows=windows)], calibration=0.02)
    assert list(likelihood.nuisances) == ["calibration_E1"]


def test_common_gain_error_does_not_average_down():
    patch = Bandpowers.published("TT", [1.0], [[0.03**2 + 0.02**2]], [[1.0]])
    patch = replace(patch, instrument_covariance=np.array([[0.02**2]]), instrument_parameters=("gain",))
    expected_std = np.hypot(0.03 / 2, 0.02)
    chi_squared = Likelihood([patch] * 4).compute_chi_squared({"unlensed_TT": [1 + expected_std]})
    assert chi_squared == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(
    ("sites", "options", "message"),
    [
        ([("gain",)], {"calibration": 0.01}, "twice: omit calibration"),
        ([("gain",), ()], {"calibration": 0.01}, "only some"),
        ([("gain",), ()], {}, "only some"),
        ([("beam_modes",)], {}, "set calibration"),
        ([("beam_modes",)], {"calibration": 0.01, "beam_modes": [[0.01]]}, "twice: omit beam_modes"),
    ],
)
def test_missing_and_repeated_instrument_errors_are_rejected(sites, options, message):
    patch = Bandpowers.published("TT", [1.0], [[0.01]], [[1.0]])
    with pytest.raises(ValueError, match=message):
        Likelihood([replace(patch, instrument_parameters=names) for names in sites], **options)


def test_likelihood_of_tt_te_and_ee_is_wishart():
    totals, theory = draw_totals(30, 4), np.array([5.0, -0.7, 0.6])
    actual = jax.jit(build_wishart_bandpowers(totals, 30).compute_log_likelihood)(np.repeat(theory, 4))
    expected = 0
    for measured in totals[:, [[0, 1], [1, 2]]]:
        expected += stats.wishart.logpdf(measured, 30, (theory + NOISE)[[[0, 1], [1, 2]]] / 30)
        expected -= stats.wishart.logpdf(measured, 30, measured / 30)
    assert float(actual) == pytest.approx(expected, rel=1e-4)


def test_te_alone_is_unbiased():
    """Weights from each bin's own estimate would bias the mean by 5 / `mode_count`, which is 9 sigma."""
    bandpowers = build_wishart_bandpowers(draw_totals(10, 200), 10).select(["TE"])
    weights = 1 / np.diag(bandpowers.covariance)
    tt, te, ee = SIGNAL + NOISE
    expected_std = np.sqrt((tt * ee + te**2) / 2000)
    assert weights.sum() ** -0.5 == pytest.approx(expected_std, rel=0.1)
    assert abs(np.average(bandpowers.estimate, weights=weights) - te) < 3 * expected_std


def test_sacc_file_predicts_rescaled_sky(fit, tmp_path):
    sky = scale_emission(fit.spectra, 1.1)
    bandpowers = replace(fit.bandpowers, estimate=bin_spectra(fit.bandpowers, sky), offset=None)
    to_sacc(absorb_te_windows(bandpowers, fit.spectra)).save_fits(str(tmp_path / "fit.sacc"))
    data = sacc.Sacc.load_fits(str(tmp_path / "fit.sacc"))
    temperature, polarisation = "unlensed_temperature", "unlensed_polarisation"
    for name, data_type, tracers in [
        ("TT", "cmb_temperature_cl", (temperature, temperature)),
        ("TE", "cmb_temperaturePolarization_cl_e", (temperature, polarisation)),
        ("EE", "cmb_polarization_cl_ee", (polarisation, polarisation)),
        ("BB", "cmb_polarization_cl_bb", (polarisation, polarisation)),
    ]:
        indices = data.indices(data_type, tracers)
        window = data.get_bandpower_windows(indices)
        np.testing.assert_allclose(window.weight.sum(axis=0), 1)
        np.testing.assert_allclose(
            sky[f"unlensed_{name}"][window.values] @ window.weight, data.mean[indices], rtol=2e-3
        )


def test_emulator_is_proportional_to_small_tensor_ratio():
    pairs = dict([FIT_THEORY["BB"]])
    points = {"r": np.array([0.02, 0.05, 0.03]), "logA": np.array([3.0, 3.0, 3.1])}
    terms = [
        TheoryTerms({"unlensed_BB": np.full(3, r * np.exp(log_amplitude))}, None, {})
        for r, log_amplitude in zip(*points.values(), strict=True)
    ]
    emulator = TheoryEmulator.fit_terms(Theory(pairs, 2), {}, points, terms, points)
    np.testing.assert_allclose(
        emulator({"r": 1e-4, "logA": 3.2})["unlensed_BB"], 1e-4 * np.exp(3.2), rtol=1e-4
    )


def test_tensor_ratio_needs_bb():
    assert Theory(dict([FIT_THEORY["BB"]]), 100).fill_defaults({})["r"] == 0
    with pytest.raises(ValueError, match="r needs the BB"):
        Theory(dict([FIT_THEORY["EE"]]), 100).fill_defaults({"r": 0.1})


@pytest.mark.parametrize("shape", [(90, 121), (75, 40), (128, 128)])
def test_restriction_is_adjoint_of_interpolation(shape):
    resampling = ModeResampling(FlatSky(shape, (2.0, 3.0)), 200)
    box, grid = resampling.box, resampling.grid
    assert grid.size < box.size
    random = np.random.default_rng(0)
    fine, coarse = (np.abs(np.fft.rfft2(random.normal(size=each.shape))) for each in (box, grid))
    interpolated = (resampling.interpolation @ coarse.ravel()).reshape(fine.shape)
    assert np.sum(grid.multiplicity * coarse * resampling.restrict_modes(fine)) / grid.size == pytest.approx(
        np.sum(box.multiplicity * fine * interpolated) / box.size
    )


@pytest.mark.validation
def test_coarse_convolutions_match_those_on_all_modes(monkeypatch):
    """Averaging over 25 in l three times damps the peaks, 300 apart, by 7%, and only in the convolutions."""
    model = LensingModel(FlatSky((600, 600), 2.5), Instrument(1.0, 1.3), stokes="QU", periodic=True)
    forecast, ell = Forecast(model), np.arange(7000)
    derivatives = ((ell >= 500) & (ell < 700))[None] * 1.0
    changes = np.array([np.ones(3500), np.cos(ell[:3500] * 2 * np.pi / 300)]).T
    responses = []
    for spacing in (score_response._CONVOLUTION_SPACING, 0):
        monkeypatch.setattr(score_response, "_CONVOLUTION_SPACING", spacing)
        response = score_response.ScoreResponse(forecast, 3500)
        responses.append(
            [response.compute_responses(name, derivatives)[0] @ changes for name in model.components]
        )
    coarse, expected = np.array(responses)
    errors = np.abs(coarse - expected).max(axis=(1, 2)) / expected.max(axis=(1, 2))
    print(f"\nErrors relative to each score's largest response: {errors}")
    # The convolutions are under 30% of a response.
    assert errors.max() < 0.07 * 0.3
