"""The non-Gaussian foreground model, and lensing on the sphere."""

import healpy
import jax
import numpy as np
import pytest
from independent import compute_band_cross_power
from scipy import fft

from skymuse.model import (
    FlatSky,
    Foregrounds,
    Instrument,
    LensingModel,
    NonGaussianSky,
    Sphere,
    fiducial_spectra,
)
from skymuse.model._foregrounds import halos, sources

GRID = FlatSky((384, 384), 2.25)
FOREGROUNDS = Foregrounds()
EDGES = np.arange(1000, 4001, 500)


def average_in_bins(power):
    """Return the mean of `power`, which is on the modes of `GRID`, between each two of `EDGES`."""
    return np.histogram(GRID.ell, EDGES, weights=power)[0] / np.histogram(GRID.ell, EDGES)[0]


@pytest.fixture(scope="module")
def skies():
    @jax.jit
    def draw_sky(key):
        white_kappa = GRID.to_modes(jax.random.normal(key, GRID.shape)) / GRID.pixel_area**0.5
        return FOREGROUNDS.draw(jax.random.fold_in(key, 2**20), GRID, white_kappa)

    return [draw_sky(jax.random.key(seed)) for seed in range(4)]


def test_drawn_spectra_match_agora_and_analytic_spectra(reference_data, skies):
    modes = np.array([sky.emission for sky in skies])
    analytic = FOREGROUNDS.compute_spectra()
    for first, second in zip(*np.triu_indices(3), strict=True):
        drawn = average_in_bins(np.mean(modes[:, first] * modes[:, second].conj(), axis=0).real)
        drawn *= GRID.pixel_area
        name = "fl_agora_{}_{}.txt.gz".format(*np.take([95, 150, 220], [first, second]))
        ell, agora = np.loadtxt(reference_data / "agora" / name, usecols=(0, 1), unpack=True)
        np.testing.assert_allclose(drawn, average_in_bins(np.interp(GRID.ell, ell, agora)), rtol=0.15)
        np.testing.assert_allclose(
            drawn, average_in_bins(analytic[first, second, GRID.ell.astype(int)]), rtol=0.06
        )


def test_source_counts_match_published_counts(reference_data, skies):
    directory = reference_data / "counts"
    redshifts = np.loadtxt(directory / "bethermin12_z.txt")
    dusty = np.loadtxt(directory / "bethermin12_dNdSnudz_Planck143GHz.txt.gz")
    published = {
        "radio": np.loadtxt(directory / "lagache_2019_ns150_radio.dat", unpack=True),
        "dusty": (np.loadtxt(directory / "bethermin12_Snu.txt"), np.trapezoid(dusty, redshifts, axis=0)),
    }
    edges = [0.1, 0.3, 1, 2, 4, 10, 100]
    for kind, (jansky, per_jansky) in published.items():
        flux_mjy, per_steradian = sources.compute_number_counts(kind)
        density = np.exp(np.interp(np.log(flux_mjy / 1e3), np.log(jansky), np.log(per_jansky + 1e-99)))
        expected = np.histogram(flux_mjy, edges, weights=density * np.gradient(flux_mjy / 1e3))[0]
        np.testing.assert_allclose(
            np.histogram(flux_mjy, edges, weights=per_steradian)[0], expected, rtol=0.12
        )
        drawn = np.concatenate([FOREGROUNDS.catalogue(sky, kind)["flux_mjy"] for sky in skies])
        np.testing.assert_allclose(
            np.histogram(drawn, edges[2:5])[0], len(skies) * GRID.area * expected[2:4], rtol=0.15
        )


def test_halo_mass_function_matches_colossus():
    """The expected values are Colossus's tinker08 for M500c in the same cosmology, per Mpc^3 and ln M."""
    density, _ = halos.compute_mass_function(np.array([5e13, 3e14, 1e15]), np.array([0.1, 0.5, 1.0]))
    np.testing.assert_allclose(density, [2.428e-5, 6.118e-7, 2.957e-10], rtol=0.02)


def test_non_gaussian_sky_has_model_spectra_and_correlates_with_lensing():
    grid = FlatSky((256, 256), 2.25)
    sky = NonGaussianSky(FOREGROUNDS, weights=np.array([[1.0], [0], [0]]))
    model = LensingModel(grid, Instrument(4.0), periodic=True, sky=sky)
    skies = [model.simulate(jax.random.key(seed), {"A_PP": 1.5, "A_FG": 2.0}) for seed in range(8)]
    kappa, foreground = (np.array([maps[name] for maps in skies]) for name in ("kappa", "g"))
    small_scale_power = fft.irfft2(fft.rfft2(foreground) * (grid.ell > 2000)) ** 2
    edges = [300, 1500, 4000]

    def measure_power(first, second):
        pairs = zip(first, second, strict=True)
        return np.mean([compute_band_cross_power(*pair, grid.pixel, edges) for pair in pairs], axis=0)

    _, pp, fg = fiducial_spectra()
    for maps, spectrum in ((kappa, 1.5 * pp * np.arange(10_001.0) ** 4 / 4), (foreground, 2 * fg)):
        expected = np.histogram(grid.ell, edges, weights=spectrum[grid.ell.astype(int)])[0]
        np.testing.assert_allclose(
            measure_power(maps, maps), expected * grid.size / grid.pixel_area, rtol=0.06
        )
    # At 95 GHz clusters are negative, and the foreground has more power where the convergence is high.
    for maps, sign in ((foreground, -1), (small_scale_power, 1)):
        correlation = measure_power(maps, kappa) / np.sqrt(
            measure_power(maps, maps) * measure_power(kappa, kappa)
        )
        assert sign * correlation[0] > 0.05


def test_sphere_lensing_follows_gradient():
    """A dipole potential moves each point along its great circle towards one pole."""
    sphere = Sphere(32, 40)
    axis, amplitude = np.array([0.6, 0.48, 0.64]), 0.05
    points = np.transpose(healpy.pix2vec(32, np.arange(sphere.size)))
    temperature = sphere.draw_white_modes(np.random.default_rng(0))
    phi = healpy.resize_alm(healpy.map2alm(amplitude * points @ axis, 1), 1, 1, 40, 40)
    gradient = amplitude * (axis - points * (points @ axis)[:, None])
    angle = np.linalg.norm(gradient, axis=1, keepdims=True)
    deflected = points * np.cos(angle) + gradient / angle * np.sin(angle)
    fine_map = healpy.alm2map(temperature.astype(complex), 512)
    expected = healpy.get_interp_val(fine_map, *healpy.vec2ang(deflected))
    assert np.std(sphere.lens_temperature(temperature, phi) - expected) < 0.01 * np.std(expected)
    np.testing.assert_allclose(
        sphere.compute_spectrum(temperature, temperature),
        healpy.alm2cl(temperature.astype(complex)),
        rtol=1e-5,
    )
