"""The sphere's conventions, log-density, integrator and argument checks."""

from dataclasses import replace
from functools import partial

import healpy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blackjax.mcmc.integrators import new_integrator_state
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer.util import log_density
from spheres import build_band_mask, compute_pixel_rms

from skymuse.inference._almanac.adapted import AdaptedCoordinates, compute_low_ell_coupling
from skymuse.inference._almanac.coordinates import (
    CholeskyCoordinates,
    LogarithmCoordinates,
    compute_draw,
    compute_log_density,
)
from skymuse.inference._hmc.kernels import _build_four_stage_integrator
from skymuse.model import SphereMap, SphereModel, shear_noise
from skymuse.model._almanac import initial_spectra
from skymuse.model._almanac.bins import resolve_edges
from skymuse.model._almanac.modes import mix_components, mix_components_xla
from skymuse.model._almanac.observation import SphereObservation
from skymuse.model._almanac.output_maps import MapSynthesizer

pytestmark = pytest.mark.usefixtures("float64")
WHITE_MAPS = np.random.default_rng(0).normal(size=(2, 192))


def test_mix_components_has_second_derivatives_of_xla_implementation():
    random = np.random.default_rng(0)
    point = random.normal(size=(64, 2, 2)), random.normal(size=(2, 64, 64))

    def compute_hessian_product(function):
        gradient = jax.grad(lambda matrices, modes: jnp.sum(jnp.sin(function(matrices, modes))), (0, 1))
        return jax.jit(lambda *point: jax.jvp(gradient, point, point))(*point)

    actual = compute_hessian_product(mix_components)
    expected = compute_hessian_product(
        lambda matrices, modes: mix_components_xla(jnp.moveaxis(matrices, 0, -1), modes)
    )
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-9), actual, expected)


def test_four_stage_integrator_meets_published_energy_error_bound():
    """On a unit normal, a step is a 2 x 2 matrix [[a, b], [c, a]] that acts on position and momentum."""

    def compute_normal_log_density(position):
        return -jnp.vdot(position, position) / 2

    def compute_step_matrix(step_size):
        start = new_integrator_state(compute_normal_log_density, jnp.array([1.0, 0]), jnp.array([0, 1.0]))
        end = _build_four_stage_integrator(compute_normal_log_density, None)(start, step_size)
        return jnp.stack([end.position, end.momentum])

    step_sizes = np.linspace(0.1, 4, 40)
    (a, b), (c, d) = np.moveaxis(np.asarray(jax.jit(jax.vmap(compute_step_matrix))(step_sizes)), 0, -1)
    # Blanes, Casas and Sanz-Serna (2014) bound the mean energy error of any number of steps by this ratio.
    assert np.all((b + c) ** 2 / (2 - 2 * a**2) < 1e-6)
    # The step is reversible and preserves volume.
    np.testing.assert_allclose(a, d, atol=1e-12)
    np.testing.assert_allclose(a * d - b * c, 1, atol=1e-12)
    # Its error is below that of one leapfrog step, h^3 / 6.
    assert np.all(np.abs(b - np.sin(step_sizes)) < step_sizes**3 / 6)


@pytest.fixture(scope="module")
def iqu_model():
    random = np.random.default_rng(1)
    maps = [
        SphereMap(
            "temperature", 9 * random.normal(size=48), random.uniform(1, 2, 48), mask=build_band_mask(2)
        ),
        SphereMap("polarisation", 2 * random.normal(size=(2, 48)), 1.0, beam_arcmin=600),
    ]
    prior_scale = np.tile(np.eye(3) + 0.3, (6, 1, 1))
    return SphereModel(maps, 5, bins=[3, 4, 6], q=-1.5, prior_scale=prior_scale, band_limit=5)


@pytest.fixture(scope="module")
def compute_numpyro_log_density(iqu_model):
    return jax.jit(lambda sites: log_density(iqu_model, (), {}, sites)[0])


@pytest.mark.parametrize("system", ["cholesky", "logarithm", "adapted"])
def test_coordinates_have_numpyro_density_times_jacobian(iqu_model, compute_numpyro_log_density, system):
    random = np.random.default_rng(1)
    hierarchy = iqu_model.hierarchy
    if system == "adapted":
        coupling = compute_low_ell_coupling(hierarchy)
        coordinates = AdaptedCoordinates.from_reference(hierarchy, iqu_model.initial_amplitudes, coupling)
        coordinates = replace(coordinates, centring=random.uniform(0.1, 1, (6, 1)))
    else:
        coordinates_type = CholeskyCoordinates if system == "cholesky" else LogarithmCoordinates
        coordinates = coordinates_type(random.uniform(0.5, 1, 120))

    def compute_sites(position):
        amplitudes, modes = draw = compute_draw(hierarchy, coordinates, position)
        inverse_root = jnp.linalg.inv(jnp.linalg.cholesky(amplitudes))
        x = mix_components(hierarchy.expand_to_multipoles(inverse_root), modes)
        return jnp.append(amplitudes[:, *np.triu_indices(3)], x), ({"amplitudes": amplitudes, "x": x}, draw)

    @jax.jit
    def evaluate_position(position):
        jacobian, (sites, draw) = jax.jacfwd(compute_sites, has_aux=True)(position)
        round_trip = coordinates.unconstrain_draw(hierarchy, draw)
        return compute_log_density(hierarchy, coordinates, position), sites, jacobian, round_trip

    differences = []
    for position in random.normal(size=(3, 120)) / 2:
        actual, sites, jacobian, round_trip = jax.device_get(evaluate_position(position))
        expected = float(compute_numpyro_log_density(sites)) + np.linalg.slogdet(jacobian)[1]
        differences.append(actual - expected)
        np.testing.assert_allclose(round_trip, position, atol=1e-8)
    assert np.ptp(differences) < 1e-6


def compute_gaussian_lens(nside, axes):
    """Return the convergence and the shear of a Gaussian lens, for `axes` written as south + i east."""
    width = 0.15
    centre = healpy.ang2vec(1.0, 2.0)
    theta, phi = healpy.pix2ang(nside, np.arange(12 * nside**2))
    south = np.array([np.cos(theta) * np.cos(phi), np.cos(theta) * np.sin(phi), -np.sin(theta)])
    direction = centre @ south + 1j * (centre[:2] @ [-np.sin(phi), np.cos(phi)])
    angle = np.arctan2(*((direction * np.conj(axis)).real for axis in axes[::-1]))
    cosine = healpy.ang2vec(theta, phi) @ centre
    kappa = np.exp((cosine - 1) / width**2) - width**2 / 2
    enclosed_mass = -(width**2) * np.expm1((cosine - 1) / width**2) - width**2 / 2 * (1 - cosine)
    tangential_shear = 2 * enclosed_mass * cosine / (1 - cosine**2) - kappa
    return kappa, -tangential_shear * np.array([np.cos(2 * angle), np.sin(2 * angle)])


@pytest.mark.parametrize(
    ("convention", "axes"),
    [("healpix", (1, 1j)), ("iau", (-1, 1j)), ("east-north", (1j, -1)), ("west-north", (-1j, -1))],
)
def test_tangential_shear_gives_positive_convergence(convention, axes):
    nside, lmax = 16, 32
    kappa, shear = compute_gaussian_lens(nside, axes)
    sky = SphereMap("shear", shear, 1e-3, pixel_window=False, convention=convention)
    model = SphereModel(sky, lmax, band_limit=lmax)
    observation = model.hierarchy.observation
    projected = jax.jit(SphereObservation.project_data, static_argnums=2)(
        observation, observation.data, lmax + 1
    )
    gain = model.hierarchy.gain.T[:, np.maximum(*np.indices((lmax + 1, lmax + 1)))]
    modes = np.asarray(projected) / observation.precision[0] / gain
    maps = np.array(MapSynthesizer.from_model(model, 1).compute_maps(modes), float)
    *actual_shear, actual_kappa, potential = maps
    np.testing.assert_allclose(actual_shear, shear, atol=5e-3)
    np.testing.assert_allclose(actual_kappa, healpy.remove_dipole(kappa), atol=5e-3)
    ell = np.arange(lmax + 1)
    laplacian = healpy.almxfl(healpy.map2alm(potential, lmax), ell * (ell + 1) / 2)
    np.testing.assert_allclose(healpy.alm2map(laplacian, nside), actual_kappa, atol=5e-3)


@pytest.mark.parametrize(
    ("component_count", "q", "lmin"), [(1, 0, 2), (3, 0, 3), (4, 0, 4), (4, -0.6, 3), (4, 0.5, 5)]
)
def test_default_lmin_is_lowest_proper_multipole(component_count, q, lmin):
    assert resolve_edges(component_count, q, None, 20, 1, False)[0] == lmin
    with pytest.raises(ValueError, match=r"improper|between 2"):
        resolve_edges(component_count, q, lmin - 1, 20, 1, False)


@given(st.integers(1, 12), st.floats(-0.9, 2), st.integers(1, 9))
def test_uniform_bins_start_at_lowest_proper_multipole(component_count, q, width):
    edges = resolve_edges(component_count, q, None, 40, width, False)
    critical_count = 2 * (component_count + q)
    assert np.all(np.diff(edges**2) > critical_count) and edges[-1] == 41
    assert edges[0] == 2 or (edges[0] - 1 + width) ** 2 - (edges[0] - 1) ** 2 <= critical_count


@pytest.mark.parametrize(("kind", "column"), [("temperature", 0), ("polarisation", 1)])
def test_gaussian_beam_matches_healpy(kind, column):
    sky = SphereMap(kind, WHITE_MAPS[: 1 + column], 1.0, beam_arcmin=300, pixel_window=False)
    expected = healpy.gauss_beam(np.radians(5), 64, pol=True)[:, column]
    np.testing.assert_allclose(sky.compute_window(64), expected)


def test_pseudo_spectra_correct_for_inhomogeneous_noise_and_different_masks(monkeypatch):
    # Pseudo-spectra do not depend on the inpainting, whose solver is slow to compile.
    monkeypatch.setattr(initial_spectra, "_INPAINTING_ITERATIONS", 0)
    values = np.random.default_rng(3).normal(size=3072)
    z = healpy.pix2vec(16, np.arange(3072))[2]
    maps = [
        SphereMap("density", values, 1e-3 * (1.5 + z), mask=mask, pixel_window=False)
        for mask in (z < 0.2, z > -0.4)
    ]
    model = SphereModel(maps, 32, bins=31, shapes=np.ones((33, 2)), band_limit=32)
    np.testing.assert_allclose(model.pseudo_spectra, 4 * np.pi / 3072, rtol=0.3)


def test_shear_noise_masks_empty_pixels():
    counts = np.tile([4.0, 0, healpy.UNSEEN, 1], 48)
    assert shear_noise(counts, 0.3)[:4].tolist() == [0.15, np.inf, np.inf, 0.3]
    assert shear_noise(3 * counts, 0.3, 9 * counts)[0] == pytest.approx(0.15)
    sky = SphereMap("shear", WHITE_MAPS, shear_noise(counts, 0.3), convention="iau")
    assert sky.is_observed.mean() == 0.5


@pytest.mark.parametrize(
    ("construct", "pattern"),
    [
        (lambda: SphereMap("shear", WHITE_MAPS, 1.0), "sign convention"),
        (lambda: SphereMap("temperature", WHITE_MAPS, 1.0), "one map"),
        (lambda: SphereMap("temperature", WHITE_MAPS[0], 0.0), "positive"),
        (lambda: SphereMap("temperature", WHITE_MAPS[0], 1.0, mask=np.ones(48)), "shape"),
        (lambda: SphereMap("temperature", WHITE_MAPS[0], 1.0, mask=np.zeros(192)), "every pixel"),
        (lambda: SphereMap("density", np.where(np.arange(192) < 99, WHITE_MAPS[0], 0), 1.0), "exactly 0"),
        (lambda: SphereModel(SphereMap("density", WHITE_MAPS[0], 1.0), 12), "2 to 11"),
        (lambda: SphereModel(SphereMap("density", WHITE_MAPS[0], 1.0), 8, q=-1), "over -1"),
        (lambda: SphereModel(SphereMap("density", WHITE_MAPS[0], 1e3), 8), "own unit"),
        (lambda: SphereModel(SphereMap("density", WHITE_MAPS[0], 1.0, beam=np.ones(8)), 8), "ends at 7"),
        (lambda: shear_noise(-np.ones(192), 0.3), "counts cannot be negative"),
        (lambda: shear_noise(np.ones(192), 0), "dispersion must be positive"),
    ],
)
def test_invalid_input_is_rejected(construct, pattern):
    with pytest.raises(ValueError, match=pattern):
        construct()


@pytest.mark.parametrize(("stated_power", "caution_count"), [(1.0, 0), (1.5, 1)])
def test_overstated_noise_gives_caution(stated_power, caution_count):
    noise = compute_pixel_rms(16, 1.0) * np.random.default_rng(2).normal(size=(2, 3072))
    sky = SphereMap("polarisation", noise, compute_pixel_rms(16, stated_power))
    assert len(SphereModel(sky, 32, band_limit=32).cautions) == caution_count
