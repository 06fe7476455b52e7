"""The polarised quadratic estimators and their forecasts, against symlens, CMBLensing.jl and plancklens."""

import warnings

import jax
import numpy as np
import pytest
from astropy.wcs import WCS
from independent import ARCMIN

from skymuse.inference import QuadraticEstimator
from skymuse.inference._lensing.gaussian.forecast import Forecast, compute_lensing_information
from skymuse.inference._lensing.quadratic.field_pairs import build_estimator_weights
from skymuse.inference._lensing.quadratic.reconstruction import Reconstruction
from skymuse.model import (
    FlatSky,
    Instrument,
    InstrumentPriors,
    LensingModel,
    PolarisationSpectra,
    fiducial_spectra,
    operators,
)

with warnings.catch_warnings(action="ignore"):
    import symlens
    from pixell import enmap

GRID = FlatSky((45, 55), 2.0)
PAIRS = ("TT", "TE", "EE", "EB", "TB")


@pytest.fixture(scope="module")
def forecast():
    options = {"foregrounds": False, "pixel_window": False, "periodic": True, "lmax": 2500}
    return Forecast(LensingModel(GRID, Instrument(3.0, 1.5), stokes="TQU", **options))


def build_symlens_weights(pair):
    """Return the response of Hu and Okamoto (2002), and the weights of separately filtered fields."""

    def build_response(is_reversed):
        response = symlens.lensing_response_f(pair, rev=is_reversed)
        if pair == "EB":  # symlens omits the term of the lensed B modes
            index, product = (1, symlens.Ldl1) if is_reversed else (2, symlens.Ldl2)
            response += product * symlens.e(f"uC_B_B_l{index}") * symlens.sin2t12
        return response

    def build_weight(first, second):
        variances = symlens.e(f"tC_{pair[0]}_{pair[0]}_l{first}") * symlens.e(
            f"tC_{pair[1]}_{pair[1]}_l{second}"
        )
        return build_response(first == 2) / variances

    return build_response(False), build_weight(1, 2), build_weight(2, 1)


@pytest.mark.parametrize("pair", PAIRS)
def test_estimate_and_analytic_n0_match_symlens(forecast, pair):
    shape, wcs = enmap.geometry((0, 0), 2 * ARCMIN, GRID.shape, proj="plain")
    wcs.wcs.cdelt = np.abs(wcs.wcs.cdelt)
    ly, lx = np.asarray(enmap.lmap(shape, wcs))
    ell = np.hypot(ly, lx)
    band = ((ell >= 200) & (ell <= 2500)).astype(float)
    beam = np.exp(-((ell * 1.5 * ARCMIN) ** 2) / (16 * np.log(2)))
    spectra = {}
    for name, noise in {"TT": 9, "EE": 18, "BB": 18, "TE": 0, "TB": 0, "EB": 0}.items():
        half_plane = forecast.basis.extract_variance(forecast.lensed_variance, name) * GRID.pixel_area
        lensed = np.fft.fft2(np.fft.irfft2(half_plane, GRID.shape)).real
        spectra[f"uC_{name[0]}_{name[1]}"] = lensed
        spectra[f"tC_{name[0]}_{name[1]}"] = lensed + noise * (ARCMIN / beam) ** 2

    pixels = np.random.default_rng(0).normal(size=(3, *GRID.shape))
    t, q, u = np.fft.fft2(pixels, norm="ortho") * GRID.pixel_area**0.5 / beam
    # The angles of symlens run from x towards y, which changes the sign of B.
    cosine, sine = np.cos(2 * np.arctan2(lx, ly)), np.sin(2 * np.arctan2(lx, ly))
    fields = {"T": t, "E": q * cosine + u * sine, "B": q * sine - u * cosine}
    spectra |= {"X": fields[pair[0]], "Y": fields[pair[1]]}

    response, weight, reversed_weight = build_symlens_weights(pair)
    masks = {"xmask": band, "ymask": band}
    with warnings.catch_warnings(action="ignore"):
        norm = symlens.A_l_custom(shape, wcs, spectra, response, weight, **masks)
        expected_n0 = symlens.N_l_cross_custom(
            shape, wcs, spectra, pair, pair, weight, weight, reversed_weight, Aalpha=norm, Abeta=norm, **masks
        )
        unnormalised = symlens.unnormalized_quadratic_estimator_custom(shape, wcs, spectra, weight, **masks)
    expected = np.asarray(norm * unnormalised) / GRID.pixel_area**0.5

    reconstruction = Reconstruction(forecast.model, pair)
    filters, _ = reconstruction.build_filters(forecast)
    estimate = np.asarray(reconstruction.filter_map(filters, pixels).estimate)
    is_compared = (GRID.ell > 0) & (GRID.ell < 3000)
    expected_n0, expected = (
        np.asarray(each)[:, : GRID.lx.size][is_compared] for each in (expected_n0, expected)
    )
    np.testing.assert_allclose(np.asarray(filters.n0)[is_compared] * GRID.pixel_area, expected_n0, rtol=0.01)
    assert np.linalg.norm(estimate[is_compared] - expected) < 0.01 * np.linalg.norm(expected)


def test_minimum_variance_estimator_has_lowest_noise(forecast):
    is_compared = (GRID.ell > 0) & (GRID.ell < 3000)
    information = {}
    for name in ("MV", *PAIRS):
        _, response, variance = build_estimator_weights(forecast, name)
        information[name] = response[is_compared] ** 2 / variance[is_compared]
    assert np.all(information.pop("MV") > np.max(list(information.values()), axis=0))


def test_eb_noise_matches_cmblensing_jl(reference_data):
    tables = np.load(reference_data / "cmblensing_jl/polarisation_qu_256.npz")
    grid = FlatSky((256, 256), 2.5)
    ee, bb, pp = (
        grid.tabulate_by_multipole(tables[f"cl_{name}"]) for name in ("unlensed_ee", "unlensed_bb", "phi")
    )
    model = LensingModel(
        grid,
        Instrument(noise_cl_pol=tables["cl_noise_ee"]),
        stokes="QU",
        fiducial=fiducial_spectra()._replace(pp=pp),
        polarisation=PolarisationSpectra(ee, 0 * ee, bb),
        history=[operators.Filter(tables["transfer"])],
        lmin=2,
        periodic=True,
    )
    forecast = Forecast(model)
    # CMBLensing.jl weights by the unlensed spectra.
    forecast.__dict__ |= {"sky_weight": forecast.sky_weight, "lensed_variance": forecast.variances.lensed}
    response = build_estimator_weights(forecast, "EB").response
    # It sums the absolute value of each term in L_i L_j, so its N0 is exact only where ly or lx is 0.
    is_compared = (grid.ly * grid.lx == 0) & (grid.ell > 50) & (grid.ell < 2900)
    np.testing.assert_allclose(
        grid.pixel_area / response[is_compared], tables["qe_noise_phi"][is_compared], rtol=0.01
    )


@pytest.mark.validation
@pytest.mark.parametrize("noise_uk_arcmin", [1, 3, 6])
def test_quadratic_and_iterative_forecasts_match_plancklens(reference_data, noise_uk_arcmin):
    table = np.genfromtxt(reference_data / "cmbs4/nlkk_white_plancklens.txt", names=True)
    grid = FlatSky((256, 256), 2.0)
    options = {"stokes": "QU", "periodic": True, "pixel_window": False, "lmin": 30, "lmax": 4000}
    forecast = Forecast(LensingModel(grid, Instrument(noise_uk_arcmin, 1.0), **options))
    quadratic = compute_lensing_information(grid, forecast.lensed_variance, forecast.sky_weight)
    is_compared = (grid.ell > 80) & (grid.ell < 3000)
    ell = grid.ell[is_compared]
    for name, information in {"qe": quadratic, "it": forecast.phi_information}.items():
        noise = grid.pixel_area * ell**4 / 4 / information[is_compared]
        ratio = noise / np.interp(ell, table["ell"], table[f"{name}_Pol_{noise_uk_arcmin}"])
        print(f"\n{name} at {noise_uk_arcmin} uK-arcmin: {ratio.min():.3f} to {ratio.max():.3f}")
        # The table has another cosmology, non-perturbative lensed spectra and a curved sky.
        np.testing.assert_allclose(ratio, 1, atol=0.05)


@pytest.mark.validation
def test_polarisation_angle_is_measured_and_removed_on_mirrored_grid():
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.cdelt = ["RA---ZEA", "DEC--ZEA"], [0.05, 0.05]
    model = LensingModel(
        FlatSky((32, 32), 3.0, wcs), Instrument(1.0), stokes="QU", stokes_frame="grid", periodic=True
    )
    q, u = model.simulate(jax.random.key(1))["data"]
    rotated = (q + 1j * u) * np.exp(2j * np.radians(4))
    calibration = QuadraticEstimator(model, 10, progress_bar=False).calibrate(jax.random.key(0))
    expected, actual = map(calibration.fit, ([q, u], [rotated.real, rotated.imag]))
    # The angle's error is about 0.2 degrees, and the prior of 2 degrees lowers it by 1%.
    assert abs(actual.amplitudes["polarisation_angle_deg"] - 4) < 0.6
    assert np.all(
        np.abs(actual.bandpowers.values - expected.bandpowers.values) < 0.05 * expected.bandpowers.std["A_PP"]
    )


@pytest.mark.parametrize(
    ("stokes", "estimator", "priors", "message"),
    [
        ("T", "EB", {}, r"one of \['MV', 'TT'\]"),
        ("QU", "TE", {}, r"one of \['MV', 'EE', 'EB'\]"),
        ("TQU", "BB", {}, "not 'BB'"),
        ("TQU", "MV", {"leakage": 0.01}, "prior on leakage"),
        ("QU", "MV", {"beam_modes": np.full((1, 4000), 0.01)}, "prior on beam_modes"),
    ],
)
def test_unsupported_estimators_and_priors_are_rejected(stokes, estimator, priors, message):
    model = LensingModel(
        FlatSky((16, 16), 2.25), Instrument(4.0), stokes=stokes, instrument_priors=InstrumentPriors(**priors)
    )
    with pytest.raises(ValueError, match=message):
        QuadraticEstimator(model, estimator=estimator)
