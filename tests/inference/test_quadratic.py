"""The quadratic estimator, against symlens and on an independently simulated sky."""

import warnings

import jax
import numpy as np
import pytest
from independent import ARCMIN, compute_band_cross_power, draw_source_mask, observe_patch

from skymuse.inference import QuadraticEstimator
from skymuse.model import FlatSky, Instrument, LensingModel, fiducial_spectra

KEY = jax.random.key(0)


def test_analytic_n0_matches_symlens(reference_data):
    grid = FlatSky((96, 120), 2.0)
    model = LensingModel(grid, Instrument(6.0, 1.5), foregrounds=False, pixel_window=False, periodic=True)
    actual = QuadraticEstimator(model, 10, progress_bar=False).calibrate(KEY).analytic_n0

    path = next((reference_data / "theory").glob("planck2018*lensedCls.dat"))
    ell, d_ell = np.loadtxt(path, usecols=(0, 1), unpack=True)
    with warnings.catch_warnings(action="ignore"):
        import symlens
        from pixell import enmap

        shape, wcs = enmap.geometry((0, 0), 2 * ARCMIN, grid.shape, proj="plain")
        modulus = np.asarray(enmap.modlmap(shape, wcs))
        lensed = np.interp(modulus, ell, 2 * np.pi * d_ell / (ell * (ell + 1)))
        noise = (6 * ARCMIN) ** 2 * np.exp((modulus * 1.5 * ARCMIN) ** 2 / (8 * np.log(2)))
        band = ((modulus >= 200) & (modulus <= 3000)).astype(float)
        spectra = {"uC_T_T": lensed, "tC_T_T": lensed + noise}
        expected = np.asarray(symlens.N_l(shape, wcs, spectra, "hu_ok", "TT", xmask=band, ymask=band))
    is_compared = (grid.ell > 80) & (grid.ell < 3000)
    np.testing.assert_allclose(actual[is_compared], expected[:, : grid.lx.size][is_compared], rtol=0.05)


def compute_amplitude_errors(spectra, area):
    """Return the Cramer-Rao bounds on the relative errors of TT and FG from a map's power, for `area` sr."""
    ell = np.arange(200, 3001)
    noise = (4.0 * ARCMIN) ** 2 * np.exp((ell * 1.3 * ARCMIN) ** 2 / (8 * np.log(2)))
    signals = np.array([spectra[0][ell], spectra[2][ell]])
    fractions = signals / (signals.sum(axis=0) + noise)
    return np.sqrt(np.diag(np.linalg.inv(fractions * ell * area / (4 * np.pi) @ fractions.T)))


@pytest.mark.validation
def test_estimator_recovers_independent_sky_far_from_fiducial():
    shape = (160, 200)
    truth = {"A_TT": 0.7, "A_PP": 2.5, "A_FG": 2.0}
    random = np.random.default_rng(0)
    spectra = [amplitude * table for amplitude, table in zip(truth.values(), fiducial_spectra(), strict=True)]
    data, kappa = observe_patch(random, shape, 2.25, spectra, 1.3, 4.0)
    model = LensingModel(FlatSky(shape, 2.25), Instrument.spt3g(), mask=draw_source_mask(random, shape))
    estimate = QuadraticEstimator(model, 200, progress_bar=False).run(KEY, data)
    bandpowers, terms = estimate.bandpowers, estimate.terms
    assert bandpowers.chi_squared({"A_PP": 2.5}).pte > 1e-3 > bandpowers.chi_squared({"A_PP": 0}).pte
    errors = compute_amplitude_errors(spectra, model.grid.area)
    for site, relative_error in zip(("A_TT", "A_FG"), errors, strict=True):
        assert abs(estimate.amplitudes[site] / truth[site] - 1) < 3 * relative_error
    np.testing.assert_allclose(terms["n0"], terms["analytic_n0"], rtol=0.12)
    assert np.all(np.abs(terms["residual"]) < bandpowers.std["A_PP"])
    cross, auto = (
        compute_band_cross_power(pixels, kappa, model.grid.pixel, [100, 1000])
        for pixels in (estimate.kappa, kappa)
    )
    assert abs(cross / auto - 1) < 0.2


def test_custom_spectra_are_rejected():
    model = LensingModel(FlatSky((16, 16), 2.25), Instrument.spt3g(), spectra=lambda fiducial: fiducial)
    with pytest.raises(ValueError, match="bandpowers"):
        QuadraticEstimator(model)
