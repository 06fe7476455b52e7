"""The curved sky's transforms, lensing and simulations, against ducc0, healpy and CAMB."""

import healpy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from curved_skies import build_depth, build_mask, compress_spectra, draw_alm, draw_unlensed, lens_with_ducc
from hypothesis import given, settings
from hypothesis import strategies as st
from pixell import curvedsky, enmap

from skymuse.model import (
    FlatSky,
    HealpixSky,
    Instrument,
    InstrumentPriors,
    LenseFlow,
    LensingModel,
    ProjectedSky,
    fiducial_polarisation,
    fiducial_spectra,
    lens_alm,
)
from skymuse.model._curved.noise import draw_white_modes
from skymuse.model._curved.pixels import PixelOptions
from skymuse.model._curved.small_scales import compute_small_scale_power
from skymuse.model._geometry import ring_transform
from skymuse.model._geometry.ring_grid import RingGrid, convert_from_alm, pack_modes, unpack_modes
from skymuse.model._lensing.spherical import SphericalLens

SPECTRA, POLARISATION = compress_spectra(fiducial_spectra(), fiducial_polarisation(), 64, 49)
SMALL_SKY = {"fiducial": SPECTRA, "polarisation": POLARISATION, "lmin": 4, "lmax": 32}


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_lensed_maps_match_ducc():
    alm, phi = draw_unlensed(np.random.default_rng(0), fiducial_spectra(), fiducial_polarisation(), 200)
    actual, expected = (
        healpy.alm2map(np.array(each, complex), 128)
        for each in (lens_alm(alm, phi), lens_with_ducc(alm, phi, 200))
    )
    assert all(compute_relative_error(*pair) < 1e-4 for pair in zip(actual, expected, strict=True))
    assert compute_relative_error(healpy.alm2map(alm, 128), expected) > 0.02


@pytest.mark.parametrize("spin", [0, 1, 2])
def test_accelerator_transform_matches_ducc(spin, float64):
    colatitudes = tuple(np.linspace(0.1, 3.0, 9))
    modes = draw_white_modes(jax.random.key(spin), (2, 1 + (spin == 2)), 19)
    transform = jax.jit(
        ring_transform.transform_with_xla, static_argnames=("colatitudes", "spin", "transpose")
    )
    rings = ring_transform.synthesize_rings(modes, colatitudes, spin)
    actual = transform(modes, colatitudes=colatitudes, spin=spin, transpose=False)
    assert compute_relative_error(actual, rings) < 1e-12
    actual = transform(rings.conj(), colatitudes=colatitudes, spin=spin, transpose=True).conj()
    assert compute_relative_error(actual, ring_transform.project_rings(rings, colatitudes, spin)) < 1e-12


@given(st.integers(1, 12), st.integers(0, 99))
@settings(max_examples=4)
def test_packing_is_orthogonal(lmax, seed):
    squares = jax.random.normal(jax.random.key(seed), (2, lmax + 1, lmax + 1))
    modes = unpack_modes(squares)
    np.testing.assert_allclose(pack_modes(modes), squares, atol=1e-6)
    np.testing.assert_allclose(RingGrid(lmax).dot(modes, modes), np.sum(squares**2), rtol=1e-5)


@pytest.mark.parametrize(
    ("colatitude_range", "leading_shape"), [((0, np.pi), (3,)), ((0, 2.0), ()), ((0.2, 2.9), (2,))]
)
def test_adjoint_and_gradient_are_exact(colatitude_range, leading_shape, float64):
    grid = RingGrid(70, colatitude_range)
    lens = SphericalLens(grid, 4 / 3)
    first, second = draw_white_modes(jax.random.key(0), (2, *leading_shape), grid.lmax)
    phi, direction = 3e-3 * draw_white_modes(jax.random.key(1), (2,), grid.lmax) / (1 + grid.ell[None] ** 2)

    @jax.jit
    def compute_overlap(phi):
        return grid.dot(first, lens.apply(lens.compute_deflection(phi), second))

    @jax.jit
    def compute_adjoints(phi):
        deflection, pull_back = lens.linearise_deflection(phi)
        pixels, delensed = lens.apply_adjoint(deflection, first)
        gradient = pull_back(jax.grad(lens.compute_overlap)(deflection, pixels, second))
        return grid.dot(delensed, second), grid.dot(gradient, direction)

    overlap, derivative = compute_adjoints(phi)
    np.testing.assert_allclose(overlap, compute_overlap(phi), rtol=1e-10)
    difference = (compute_overlap(phi + 1e-4 * direction) - compute_overlap(phi - 1e-4 * direction)) / 2e-4
    np.testing.assert_allclose(derivative, difference, rtol=1e-3)


def test_strip_lenses_its_interior_as_the_whole_sphere_does():
    alm, phi = draw_unlensed(np.random.default_rng(1), fiducial_spectra(), fiducial_polarisation(), 100)
    modes, potential = (
        jnp.pad(convert_from_alm(each), [(0, 0)] * (each.ndim - 1) + [(0, 100)] * 2) for each in (alm, phi)
    )
    maps, interior = [], RingGrid(200, (0.9, 1.3))
    for grid in (RingGrid(200), RingGrid(200, (0.3, 1.9))):
        lens = SphericalLens(grid, 4 / 3)
        apply_lens = jax.jit(lambda modes, phi, lens=lens: lens.apply(lens.compute_deflection(phi), modes))
        maps.append(interior.to_stokes_map(apply_lens(modes, potential / grid.pixel_area**0.5)))
    # Each spline has its own error, of up to 1.5e-4 at l = 100.
    assert all(compute_relative_error(*pair) < 3e-4 for pair in zip(*maps, strict=True))
    assert compute_relative_error(interior.to_stokes_map(modes), maps[0]) > 5e-3


def test_small_scale_b_modes_match_camb(reference_data):
    ell, expected = np.loadtxt(
        next(reference_data.glob("theory/planck2018_*lensedCls.dat")), usecols=(0, 3)
    ).T
    model = LensingModel(HealpixSky(16), Instrument(1.0), stokes="QU", lmin=4)
    spectra = {name: each.fiducial for name, each in model.components.items()}
    power = compute_small_scale_power(model.components, spectra, "QU", 0, 1000)[1, 1, 0]
    selected = np.arange(20, 1000, 20)
    actual = power[selected] * selected * (selected + 1) / (2 * np.pi)
    # The first order in the lensing power is this accurate.
    np.testing.assert_allclose(actual, np.interp(selected, ell, expected), rtol=0.03)


@pytest.mark.parametrize(
    "transfer", [None, np.minimum(np.arange(100) / 30, 1)], ids=["unfiltered", "high-pass"]
)
def test_simulated_noise_has_its_spectrum_and_depth(transfer):
    nside, depth = 32, build_depth(32)
    instrument = Instrument(10.0, ell_knee=20, alpha_knee=-1, transfer=transfer, inverse_variance=depth**-2)
    noise = LensingModel(HealpixSky(nside), instrument, lmin=4).observation.map_noise
    maps = jax.jit(jax.vmap(noise.draw_map))(jax.random.split(jax.random.key(0), 8))
    ell = np.arange(8, 64)
    ratios = [healpy.anafast(np.asarray(each) / depth)[ell] for each in maps] / instrument.tabulate_noise(63)[
        ell
    ]
    for band in (slice(0, 16), slice(16, None)):
        counts = 2 * ell[band] + 1
        assert abs(np.average(ratios.mean(axis=0)[band], weights=counts) - 1) < 4 * np.sqrt(
            2 / (8 * counts.sum())
        )


@pytest.mark.allow_rank_promotion
@pytest.mark.parametrize("projection", ["car", "zea"])
def test_projected_pixels_match_pixell(projection):
    box = np.radians([[-70, 50], [-10, -50]]) if projection == "car" else np.radians([-80, 20])
    shape, wcs = enmap.geometry(
        box, res=np.radians(1.5), proj=projection, shape=None if box.ndim == 2 else (40, 44)
    )
    random = np.random.default_rng(0)
    alm = np.array([draw_alm(random, np.arange(41) > 1, 40) for _ in range(3)])
    keep, modes = np.ones(shape, bool), convert_from_alm(jnp.asarray(alm, complex))

    def synthesize_with_pixell(factor):
        positions = enmap.pix2sky(shape, wcs, (np.indices(np.multiply(shape, factor)) + 0.5) / factor - 0.5)
        values = curvedsky.alm2map_pos(alm, positions, spin=[0, 2])
        return np.asarray(values).reshape(3, shape[0], factor, shape[1], factor).mean(axis=(2, 4))

    transform = ProjectedSky(shape, wcs)._build_transform(keep, PixelOptions("TQU", "north", (2, 2), False))
    pixels = jax.jit(transform.synthesize)(modes)
    assert compute_relative_error(pixels, synthesize_with_pixell(1)) < 2e-3
    averaged = jax.jit(transform.observe)(modes * transform.tabulate_window(40).astype(np.float32))
    assert (
        compute_relative_error(averaged, synthesize_with_pixell(2))
        < 2e-3
        < compute_relative_error(averaged, pixels)
    )
    np.testing.assert_allclose(jax.jit(transform.average_blocks)(modes), averaged, atol=1e-3)
    adjoint = jax.jit(transform.project, static_argnums=1)(pixels, 40)
    np.testing.assert_allclose(RingGrid(40).dot(adjoint, modes), np.sum(pixels**2), rtol=1e-4)


def test_wide_maps_default_to_the_curved_sky():
    def build_model(side_deg, instrument=None, **options):
        shape, wcs = enmap.geometry(np.zeros(2), res=np.radians(side_deg / 64), shape=(64, 64), proj="zea")
        return LensingModel(
            enmap.zeros(shape, wcs), instrument or Instrument(4.0), lmin=20, lmax=150, **options
        )

    assert not build_model(40).is_spherical and build_model(40, spherical=True).is_spherical
    assert build_model(48).is_spherical and not build_model(48, spherical=False).is_spherical
    is_observed = np.indices((64, 64))[0] < 40
    assert not build_model(48, instrument=Instrument(inverse_variance=is_observed)).is_spherical
    assert not build_model(48, mask=is_observed).is_spherical


def test_small_footprint_has_only_its_rings():
    keep = healpy.pix2vec(256, np.arange(12 * 256**2))[2] > np.cos(0.3)
    observation = LensingModel(HealpixSky(256), Instrument(4.0), mask=keep).observation
    assert observation.lmax == 512 and observation.box.shape[0] < 0.2 * observation.box.sphere_ring_count


@pytest.mark.parametrize(
    ("instrument", "options", "message"),
    [
        (Instrument(4.0), {"lmax": 33}, "above 32"),
        (Instrument(4.0), {"lx_min": 5}, "lx_min"),
        (Instrument(noise_cl=lambda ly, lx: 1 + lx**2), {}, "anisotropic noise_cl"),
        (Instrument(splits=np.ones((2, 3, 3072))), {}, "splits"),
        (Instrument(inverse_variance=np.ones(768)), {}, "inverse variance has shape"),
        (Instrument(4.0), {"mask": np.ones(768)}, "mask has shape"),
        (Instrument(4.0), {"periodic": True}, "periodic"),
        (Instrument(4.0), {"lensing": LenseFlow()}, "LenseFlow"),
        (Instrument(4.0), {"stokes": "TQU", "instrument_priors": InstrumentPriors(leakage=0.01)}, "leakage"),
        (Instrument(4.0), {"stokes": "QU", "stokes_frame": "grid"}, "stokes_frame"),
        ([Instrument.spt3g(95), Instrument.spt3g(150)], {}, "curved sky"),
    ],
)
def test_unsupported_options_are_refused(instrument, options, message):
    with pytest.raises(ValueError, match=message):
        LensingModel(HealpixSky(16), instrument, **SMALL_SKY | options)


def test_equatorial_footprint_needs_its_frame():
    keep = np.abs(healpy.pix2vec(16, np.arange(3072))[2]) < 0.5
    assert LensingModel(HealpixSky(16, "C"), Instrument(4.0), mask=keep, **SMALL_SKY).is_spherical
    with pytest.raises(ValueError, match="Galactic plane"):
        LensingModel(HealpixSky(16), Instrument(4.0), mask=keep, **SMALL_SKY)


def test_flat_grid_without_coordinates_cannot_be_spherical():
    with pytest.raises(ValueError, match="WCS"):
        LensingModel(FlatSky((16, 16), 2.25), Instrument(4.0), spherical=True)


def test_bad_maps_are_refused():
    keep = build_mask(16, 2)
    model = LensingModel(HealpixSky(16), Instrument(4.0, 100), mask=keep, **SMALL_SKY)
    pixels = model.simulate(jax.random.key(0))["data"]
    model.observation.check_map(np.where(keep, pixels, np.nan))
    faults = {
        "NaN": np.where(np.arange(keep.size) == 7, np.nan, pixels),
        "unit": pixels / 1e3,
        "NESTED": healpy.reorder(pixels, r2n=True),
        "shape": pixels[None],
    }
    for message, values in faults.items():
        with pytest.raises(ValueError, match=message):
            model.observation.check_map(values)
