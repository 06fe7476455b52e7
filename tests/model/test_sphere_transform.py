"""The sphere's harmonic transforms against healpy, and their CPU and accelerator implementations."""

from functools import partial

import healpy
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from spheres import draw_alm, to_maps

from skymuse.model import Sphere
from skymuse.model._almanac import kernels
from skymuse.model._almanac.dense_transform import build_tables, estimate_workspace_bytes
from skymuse.model._almanac.modes import mix_components_xla, sum_mode_products, sum_mode_products_xla
from skymuse.model._almanac.output_maps import MapSynthesizer
from skymuse.model._almanac.transform import synthesize_fields, synthesize_maps
from skymuse.model._geometry import legendre
from skymuse.model._geometry import sphere as sphere_module
from skymuse.model._geometry.healpix_rings import compute_deflected_angles, find_occupied_rings
from skymuse.model._geometry.legendre import LegendreTables, compute_tables

pytestmark = pytest.mark.usefixtures("float64")


def convert_to_squares(alm):
    """Convert rows of a_lm in healpy's order to squares of real modes."""
    lmax = healpy.Alm.getlmax(alm.shape[1])
    ell, m = healpy.Alm.getlm(lmax)
    square = np.zeros((len(alm), lmax + 1, lmax + 1))
    square[:, ell, m] = alm.real * np.where(m > 0, 2**0.5, 1)
    square[:, m[m > 0] - 1, ell[m > 0]] = alm.imag[:, m > 0] * 2**0.5
    return square


@partial(jax.jit, static_argnums=3)
def apply_both_transforms(modes, maps, tables, nside):
    """Return the synthesis of `modes`, and the adjoint synthesis of `maps`."""
    result, transpose = jax.vjp(lambda modes: synthesize_maps(modes, nside, tables=tables), modes)
    return result, transpose(maps)[0]


@pytest.mark.parametrize(("nside", "lmax", "component_count"), [(2, 2, 1), (2, 23, 2), (4, 8, 2), (8, 23, 1)])
@settings(max_examples=5)
@given(seed=st.integers(0, 2**32 - 1))
def test_synthesis_matches_healpy_and_has_its_adjoint(nside, lmax, component_count, seed):
    random = np.random.default_rng(seed)
    alm = draw_alm(random, np.tile(np.eye(component_count), (lmax + 1, 1, 1)))
    modes = convert_to_squares(alm)
    cotangent = random.normal(size=(component_count, 12 * nside**2))
    maps, adjoint = apply_both_transforms(modes, cotangent, None, nside)
    np.testing.assert_allclose(maps, np.atleast_2d(to_maps(alm, nside)), atol=1e-10)
    assert np.vdot(adjoint, modes) == pytest.approx(np.vdot(cotangent, maps))
    spectra = np.diagonal(np.asarray(jax.jit(sum_mode_products)(modes))[lmax]) / (2 * lmax + 1)
    assert spectra == pytest.approx([healpy.alm2cl(component)[lmax] for component in alm])


# The cases have no polar cap; lmax of 6 nside, with one of two stages stored; and an even side.
@pytest.mark.parametrize(
    ("nside", "side", "spin", "stage_count"), [(1, 3, 2, 1), (16, 97, 2, 1), (3, 32, 0, 0)]
)
@settings(max_examples=5)
@given(seed=st.integers(0, 2**32 - 1))
def test_dense_transform_matches_ducc_and_has_its_adjoint(nside, side, spin, stage_count, seed):
    random = np.random.default_rng(seed)
    shape = (2, 1 + spin // 2)
    modes = random.normal(size=(*shape, side, side))
    maps = random.normal(size=(*shape, 12 * nside**2))
    actual = apply_both_transforms(modes, maps, compute_tables(side, spin, stage_count), nside)
    expected = apply_both_transforms(modes, maps, None, nside)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=0, atol=1e-10), actual, expected)
    assert np.vdot(actual[0], maps) == pytest.approx(np.vdot(actual[1], modes), rel=1e-10)


# Mantissas are rescaled from lmax of about 400, and significant initial values underflow from about 1500.
@pytest.mark.parametrize(
    ("side", "stage_count"), [(480, 2), pytest.param(1700, 8, marks=pytest.mark.validation)]
)
def test_dense_transform_is_accurate_at_high_multipoles(monkeypatch, side, stage_count):
    # Each stage is compiled separately.
    monkeypatch.setattr(legendre, "_MAX_STAGE_COUNT", stage_count)
    modes = np.random.default_rng(0).normal(size=(1, side, side))
    expected = synthesize_maps(modes, 2)
    actual = synthesize_maps(modes, 2, tables=LegendreTables(side, 0))
    assert np.linalg.norm(actual - expected) < side**2 * np.finfo(float).eps * np.linalg.norm(expected)


@pytest.mark.parametrize("component_count", [1, 2])
@settings(max_examples=3)
@given(seed=st.integers(0, 2**16))
def test_skipping_empty_rings_changes_neither_masked_maps_nor_their_adjoint(component_count, seed):
    random = np.random.default_rng(seed)
    nside = 4
    mask = random.random(12 * nside**2) < 0.05
    rings = find_occupied_rings(mask, nside)
    assert rings == tuple(np.unique(healpy.pix2ring(nside, np.flatnonzero(mask))) - 1)
    modes = random.normal(size=(component_count, 9, 9))
    results = []
    for selection in (rings, None):
        maps, transpose = jax.vjp(partial(synthesize_maps, nside=nside, rings=selection), modes)
        masked = np.asarray(maps) * mask
        results.append(np.append(masked, transpose(masked)[0]))
    np.testing.assert_allclose(*results, atol=1e-12)


def test_dense_transform_works_without_x64():
    modes = np.random.default_rng(0).normal(size=(1, 6, 6)).astype(np.float32)
    expected = synthesize_maps(modes, 1)
    with jax.enable_x64(False):
        actual = synthesize_maps(modes, 1, tables=LegendreTables(6, 0))
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_fields_and_chains_share_one_transform_for_each_spin():
    random = np.random.default_rng(0)
    fields = [random.normal(size=(3, count, 6, 6)) for count in (2, 1, 2)]
    transform = jax.vmap(lambda fields: synthesize_fields(fields, 2, 1, {0: LegendreTables(6, 0)}))
    assert str(jax.make_jaxpr(transform)(fields)).count("healpix_transform") == 2
    for modes, maps in zip(fields, transform(fields), strict=True):
        np.testing.assert_allclose(maps[2], synthesize_maps(modes[2], 2, 1), atol=1e-12)


@pytest.mark.parametrize(("available_bytes", "is_complete"), [(70e9, True), (15e9, False)])
def test_tables_are_stored_up_to_the_available_memory(available_bytes, is_complete):
    tables = jax.eval_shape(lambda: build_tables([2, 0, 2], 2049, 1024, available_bytes))
    stored_bytes = sum(8 * leaf.size for leaf in jax.tree.leaves(tables))
    assert stored_bytes + estimate_workspace_bytes(4, 2049, 1024) < available_bytes
    assert stored_bytes > available_bytes / 3
    assert all((table.state is None) == is_complete for table in tables.values())


def test_output_maps_are_unchanged_by_tables_for_a_higher_band_limit():
    random = np.random.default_rng(0)
    synthesizer = MapSynthesizer(random.uniform(1, 2, (5, 2)), (np.array([[1.0], [-1.0]]),), ("shear",), 1, 1)
    modes = random.normal(size=(2, 8, 8))
    actual = synthesizer.compute_maps(modes, {2: LegendreTables(8, 2)})
    np.testing.assert_allclose(actual, synthesizer.compute_maps(modes), atol=1e-5)


def test_transform_exceeding_available_memory_raises():
    with pytest.raises(MemoryError, match=r"nside=4096 and lmax=12287 needs about \d+\.\d GB.* 60\.0 GB is"):
        build_tables([2, 2], 12288, 4096, 60e9)


@pytest.mark.parametrize("rms", [1e-3, 0.3])
def test_deflected_angles_follow_geodesics(rms):
    """The reference rotates unit vectors. The rings include the north cap, so some points cross the pole."""
    nside = 4
    pixel_count = 4 + 8 + 12 + 16
    deflection = np.random.default_rng(0).normal(0, rms, (2, pixel_count))
    theta, phi = healpy.pix2ang(nside, np.arange(pixel_count))
    south = np.array([np.cos(theta) * np.cos(phi), np.cos(theta) * np.sin(phi), -np.sin(theta)])
    east = np.array([-np.sin(phi), np.cos(phi), np.zeros_like(phi)])
    length = np.hypot(*deflection)
    direction = (deflection[0] * south + deflection[1] * east) / length
    expected = healpy.ang2vec(theta, phi).T * np.cos(length) + direction * np.sin(length)
    angles = compute_deflected_angles(nside, slice(0, 4), deflection)
    np.testing.assert_allclose(healpy.ang2vec(*angles.T).T, expected, atol=1e-10)
    assert np.all((angles[:, 1] >= 0) & (angles[:, 1] <= 2 * np.pi))


def test_lensed_map_is_independent_of_chunk_size(monkeypatch):
    sphere = Sphere(8, 16)
    random = np.random.default_rng(0)
    temperature = sphere.draw_white_modes(random)
    phi = 1e-3 * sphere.draw_white_modes(random)
    expected = sphere.lens_temperature(temperature, phi)
    monkeypatch.setattr(sphere_module, "_LENSING_CHUNK_SIZE", 100)
    np.testing.assert_allclose(
        sphere.lens_temperature(temperature, phi), expected, atol=1e-4 * expected.std()
    )


def test_mismatched_shapes_are_rejected():
    with pytest.raises(ValueError, match=r"not \(3, 4, 4\)"):
        synthesize_maps(np.zeros((3, 4, 4)), 2)
    with pytest.raises(ValueError, match="tables have lmax=4 and spin=0, but modes have lmax=3"):
        synthesize_maps(np.zeros((1, 4, 4)), 2, tables=LegendreTables(5, 0))


@pytest.mark.parametrize(("component_count", "side"), [(1, 1), (2, 4), (4, 9)])
@settings(max_examples=5)
@given(seed=st.integers(0, 2**32 - 1))
def test_cpu_kernels_match_xla_implementations(component_count, side, seed):
    random = np.random.default_rng(seed)
    table = random.normal(size=(component_count, component_count, side))
    first, second = random.normal(size=(2, component_count, side, side))
    mixed, summed = np.empty_like(first), np.empty_like(table)
    kernels.mix_components(mixed, table, first)
    kernels.sum_mode_products(summed, first, second)
    np.testing.assert_allclose(mixed, jax.jit(mix_components_xla)(table, first), atol=1e-12)
    np.testing.assert_allclose(summed, jax.jit(sum_mode_products_xla)(first, second), atol=1e-12)
