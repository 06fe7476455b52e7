"""Cross-spectra of toy reconstructions, whose response, noise and input spectra are known."""

from dataclasses import replace

import healpy
import numpy as np
import pytest
from astropy.wcs import WCS
from independent import ARCMIN, draw_gaussian_map
from tracer_skies import (
    average_over_modes,
    compute_tracer_gain,
    convert_to_convergence_spectrum,
    draw_healpix_convergence,
    observe_flat_tracers,
    observe_healpix_tracers,
)

from skymuse.inference import ConvergencePairs, CrossSpectra, Likelihood, Tracer, cross_correlate
from skymuse.model import FlatSky, HealpixSky, fiducial_spectra

KAPPA_CL = convert_to_convergence_spectrum(fiducial_spectra().pp)
CROSS_CL = KAPPA_CL * compute_tracer_gain(np.arange(KAPPA_CL.size))
SHAPE, PIXEL_ARCMIN, NSIDE = (48, 64), 6.0, 16
ROWS, COLUMNS = np.indices(SHAPE)
FLAT_EDGES = [150, 400, 800, 1300]


def draw_flat_sky(random):
    """Return the convergence at the pixel centres, and its density and shear without noise."""
    pixel = PIXEL_ARCMIN * ARCMIN / 3
    kappa = draw_gaussian_map(random, (240, 240), pixel, KAPPA_CL[:1700])
    return kappa[1::3, 1::3][: SHAPE[0], : SHAPE[1]], *observe_flat_tracers(random, kappa, pixel, SHAPE, 3, 0)


def build_pairs(grid, true, response, window, lmax, noise=0.0):
    reconstructed = response * true + noise
    return ConvergencePairs(
        grid, reconstructed[0], window, reconstructed[1:], true[1:], np.array([[0, lmax]])
    )


@pytest.fixture(scope="module")
def flat_skies():
    return [
        np.array(each) for each in zip(*map(draw_flat_sky, np.random.default_rng(0).spawn(61)), strict=True)
    ]


@pytest.fixture(scope="module")
def flat_pairs(flat_skies):
    """The response is 0.4 at the left and 1.6 at the right, so a tracer's mask changes its mean."""
    window = np.sin(np.pi * (ROWS + 0.5) / SHAPE[0]) * np.sin(np.pi * (COLUMNS + 0.5) / SHAPE[1])
    return build_pairs(
        FlatSky(SHAPE, PIXEL_ARCMIN), flat_skies[0][:11], 0.4 + 1.2 * COLUMNS / 64, window, 1700
    )


def assert_matches_truth(results, offset):
    """The mean is within 4 standard errors of the truth, and the scatter within 4 of the error bars."""
    first, count = results[0], len(results)
    estimates = np.array([result.estimate for result in results])
    errors = np.sqrt([np.diag(result.covariance) for result in results])
    truth = first.windows @ CROSS_CL[: first.windows.shape[1]]
    edges = np.unique([first.ell_min, first.ell_max])
    np.testing.assert_allclose(truth, np.tile(average_over_modes(CROSS_CL, edges, offset), 2), rtol=0.03)
    relative_errors = np.hypot(
        estimates.std(axis=0) / truth / count**0.5, first.response_error / first.response
    )
    assert np.all(np.abs(estimates.mean(axis=0) / truth - 1) < 4 * relative_errors)
    variance_ratio = np.mean(estimates.var(axis=0, ddof=1) / np.mean(errors**2, axis=0))
    assert abs(variance_ratio - 1) < 4 * np.sqrt(2 / (count * (edges.size - 1)))


def test_flat_spectra_are_normalised_under_each_mask(flat_skies, flat_pairs):
    response = 0.4 + 1.2 * COLUMNS / 64
    results = [
        cross_correlate(
            replace(flat_pairs, estimate=response * kappa),
            [
                Tracer("density", density, mask=COLUMNS > 28),
                Tracer("shear", shear, mask=1.0 * (COLUMNS < 40) + 0.1, convention="west-north"),
            ],
            edges=FLAT_EDGES,
        )
        for kappa, density, shear in zip(*(each[11:] for each in flat_skies), strict=True)
    ]
    assert results[0].spectrum.tolist() == ["KG1"] * 3 + ["KG2"] * 3
    assert results[0].response[:3].min() > 1.1 > 0.95 > results[0].response[3:].max()
    assert_matches_truth(results, 0.0)


def test_healpix_spectra_are_normalised_under_each_mask():
    random = np.random.default_rng(0)
    alms, maps = zip(*(draw_healpix_convergence(random, KAPPA_CL, NSIDE) for _ in range(61)), strict=True)
    x, _, z = healpy.pix2vec(NSIDE, np.arange(12 * NSIDE**2))
    response, noise = 1 + 0.5 * x, 0.005 * (1.2 + z) * random.normal(size=(61, x.size))
    pairs = build_pairs(
        HealpixSky(NSIDE), np.array(maps[:11]), response, np.clip(3 * np.abs(z), 0, 1), 32, noise[:11]
    )
    results = []
    for alm, kappa, kappa_noise in zip(alms[11:], maps[11:], noise[11:], strict=True):
        density, shear = observe_healpix_tracers(random, alm, 2 * NSIDE, 1e-6)
        x, _, z = healpy.pix2vec(2 * NSIDE, np.arange(density.size))
        tracers = [
            Tracer("density", density, mask=x > 0, pixel_window=False),
            Tracer("shear", shear, mask=z < 0.5, pixel_window=False, convention="healpix"),
        ]
        results.append(
            cross_correlate(
                replace(pairs, estimate=response * kappa + kappa_noise), tracers, edges=[8, 16, 24, 32]
            )
        )
    assert_matches_truth(results, 0.5)


def test_tangential_shear_is_positive_for_a_flat_fit_and_a_rotated_healpix_map():
    """A Gaussian lens at RA 40, dec -50 is seen by a shear map in Galactic coordinates."""
    nside, width, shape = 32, np.radians(3), (40, 40)
    wcs = WCS(
        {"CTYPE1": "RA---ZEA", "CTYPE2": "DEC--ZEA", "CRVAL1": 40, "CRVAL2": -50}
        | {"CRPIX1": 20.5, "CRPIX2": 20.5, "CDELT1": -1.0, "CDELT2": 1.0}
    )
    kappa = np.exp(-np.sum((np.indices(shape) - 19.5) ** 2, axis=0) / (2 * np.degrees(width) ** 2))
    true = np.array([kappa, *np.random.default_rng(0).normal(size=(10, *shape))])
    pairs = build_pairs(FlatSky(shape, 60.0, wcs), true, 1.0, np.ones(shape), 64)

    centre = healpy.Rotator(coord="CG").mat @ healpy.ang2vec(40, -50, lonlat=True)
    vectors = np.transpose(healpy.pix2vec(nside, np.arange(12 * nside**2)))
    east = np.cross([0, 0, 1], vectors)
    angle = np.arctan2(east @ centre, np.cross(east, vectors) @ centre)
    scaled = np.arccos(vectors @ centre) ** 2 / (2 * width**2)
    tangential = -np.expm1(-scaled) / scaled - np.exp(-scaled)
    shear = -tangential * np.array([np.cos(2 * angle), np.sin(2 * angle)])
    options = {"pixel_window": False, "frame": "G"}
    tracers = [
        Tracer("density", np.exp(-scaled) - 0.01, **options),
        Tracer("shear", shear, convention="healpix", **options),
    ]
    density_cl, shear_cl = cross_correlate(pairs, tracers, edges=[12, 32]).estimate
    assert density_cl > 0 and shear_cl == pytest.approx(density_cl, rel=0.05)


def test_files_round_trip_to_a_likelihood(flat_skies, flat_pairs, tmp_path):
    (tmp_path / "pairs.npz").write_bytes(flat_pairs.to_bytes())
    tracer = Tracer("density", flat_skies[1][0])
    expected = cross_correlate(flat_pairs, tracer)
    cross_correlate(ConvergencePairs.load(tmp_path / "pairs.npz"), tracer).save(tmp_path / "cross.npz")
    loaded = CrossSpectra.load(tmp_path / "cross.npz")
    np.testing.assert_array_equal(loaded.covariance, expected.covariance)
    likelihood = Likelihood(loaded.to_bandpowers())
    assert [each.name for each in likelihood.pairs["KG"]] == ["K", "D"]
    residual = expected.estimate - expected.windows @ CROSS_CL[: likelihood.lmax + 1]
    chi_squared = residual @ np.linalg.solve(expected.covariance, residual)
    assert likelihood.compute_chi_squared({"KG": CROSS_CL}) == pytest.approx(chi_squared, rel=1e-3)


def test_bins_outside_the_measured_ranges_are_omitted(flat_skies, flat_pairs, caplog):
    pairs = replace(flat_pairs, measured_ranges=np.array([[0, 500], [700, 1700]]))
    result = cross_correlate(pairs, Tracer("density", flat_skies[1][0]), edges=FLAT_EDGES)
    assert result.ell_min.tolist() == [150, 800] and "400-800" in caplog.text


DENSITY = np.random.default_rng(0).normal(size=SHAPE)


@pytest.mark.parametrize(
    ("build_tracers", "options", "message"),
    [
        (lambda: Tracer("density", np.abs(DENSITY)), {}, "not counts"),
        (lambda: Tracer("shear", [DENSITY, DENSITY]), {}, "convention"),
        (lambda: Tracer("density", DENSITY, mask=-np.ones(SHAPE)), {}, "negative"),
        (lambda: Tracer("density", DENSITY, mask=np.zeros(SHAPE)), {}, "every pixel"),
        (lambda: Tracer("density", DENSITY, mask=(ROWS < 5) & (COLUMNS < 5)), {}, "shares only"),
        (lambda: Tracer("density", DENSITY.T), {}, "convergence has"),
        (lambda: Tracer("density", DENSITY.ravel()), {}, "no sky coordinates"),
        (lambda: [Tracer("density", DENSITY)] * 2, {}, "twice"),
        (lambda: Tracer("density", DENSITY), {"edges": [100, 110]}, "resolution"),
        (lambda: Tracer("density", DENSITY), {"lmax": 3000}, "end at 1700"),
        (lambda: Tracer("density", DENSITY), {"lmax": 900, "edges": FLAT_EDGES}, "either"),
    ],
)
def test_invalid_inputs_are_rejected(flat_pairs, build_tracers, options, message):
    with pytest.raises(ValueError, match=message):
        cross_correlate(flat_pairs, build_tracers(), **options)
