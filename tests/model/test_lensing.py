"""The lensing operators, their adjoints and their derivatives, against exact lensing by non-uniform FFT."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from independent import apply_exact_lensing_adjoint, compute_band_error, draw_gaussian_map, lens_map_exactly
from jax.test_util import check_grads

from skymuse.model import FlatSky, LenseFlow, SplineLensing, fiducial_spectra, lens
from skymuse.model._lensing import interpolation

# Every parity of rows and of columns, each in one precision.
SHAPES_AND_DTYPES = pytest.mark.parametrize(
    ("shape", "dtype"),
    [((16, 16), "float64"), ((15, 15), "float32"), ((12, 21), "float32"), ((17, 10), "float64")],
    indirect=["dtype"],
)
METHODS = pytest.mark.parametrize("method", [SplineLensing(), LenseFlow()], ids=["spline", "lenseflow"])
SMALL_GRID = FlatSky((16, 16), 2.25)
OBLONG_GRID = FlatSky((96, 128), (2.0, 1.5))


def draw_temperature_and_phi(grid, seed=0):
    random = np.random.default_rng(seed)
    return [draw_gaussian_map(random, grid.shape, grid.pixel, table) for table in fiducial_spectra()[:2]]


@pytest.mark.parametrize(
    ("shape", "dtype"), [((256, 256), "float32"), ((201, 317), "float64")], indirect=["dtype"]
)
def test_default_is_within_3e_3_of_exact_lensing(shape, dtype):
    grid = FlatSky(shape, 2.25)
    temperature, phi = draw_temperature_and_phi(grid)
    lensed = lens(grid, temperature, phi)
    exact = lens_map_exactly(temperature, phi, grid.pixel)
    assert lensed.dtype == dtype
    assert compute_band_error(temperature, exact, grid.pixel, 1000, 2000) > 0.1
    for low in range(0, 3500, 250):
        assert compute_band_error(lensed, exact, grid.pixel, low, low + 250) < 3e-3


@METHODS
def test_lensing_and_adjoint_match_exact_ones_on_oblong_pixels(method):
    grid = OBLONG_GRID
    temperature, phi = draw_temperature_and_phi(grid)

    @jax.jit
    def apply_operators(temperature, phi):
        deflection = grid.compute_gradient(grid.to_modes(phi))
        adjoint = grid.to_map(method.apply_adjoint(grid, deflection, temperature))
        return lens(grid, temperature, phi, method), adjoint

    lensed, adjoint = apply_operators(temperature, phi)
    exact_adjoint = apply_exact_lensing_adjoint(temperature, phi, grid.pixel)
    assert (
        compute_band_error(lensed, lens_map_exactly(temperature, phi, grid.pixel), grid.pixel, 200, 2000)
        < 1e-3
    )
    assert compute_band_error(adjoint, exact_adjoint, grid.pixel, 200, 2000) < 1e-3
    # The adjoint differs from lensing by -phi through the magnification.
    inverse = lens_map_exactly(temperature, -phi, grid.pixel)
    assert compute_band_error(inverse, exact_adjoint, grid.pixel, 200, 2000) > 0.02


@METHODS
def test_lensing_matches_cmblensing_jl(method, reference_data):
    maps = np.load(reference_data / "cmblensing_jl/temperature_256.npz")
    grid = FlatSky((256, 256), 2.5)
    lensed = lens(grid, maps["unlensed"], maps["phi"], method)
    assert compute_band_error(lensed, maps["lensed"], grid.pixel, 200, 1000) < 3e-4


def compute_adjoint_error(method, shape, seed):
    """Return the difference between <y, L x> and <L' y, x>, in units of its rounding error."""
    grid = FlatSky(shape, 2.25)
    random = np.random.default_rng(seed)
    first, second = random.normal(size=(2, *shape))
    deflection = random.normal(size=(2, *shape)) * 0.1 * grid.pixel[0]

    @jax.jit
    def compute_difference(first, second, deflection):
        modes = grid.to_modes(first)
        forward = jnp.sum(second * method.apply(grid, deflection, modes))
        return forward - grid.dot(method.apply_adjoint(grid, deflection, second), modes)

    difference = np.asarray(compute_difference(first, second, deflection))
    return abs(difference) / (np.finfo(difference.dtype).eps * grid.size)


@SHAPES_AND_DTYPES
def test_spline_adjoint_is_exact(shape, dtype):
    assert compute_adjoint_error(SplineLensing(), shape, 0) < 3


@settings(max_examples=5)
@given(st.integers(4, 40), st.integers(4, 40), st.floats(1.05, 2.5), st.integers(0, 1000))
def test_spline_adjoint_is_exact_for_any_shape_and_oversampling(rows, columns, oversample, seed):
    assert compute_adjoint_error(SplineLensing(oversample), (rows, columns), seed) < 3


@SHAPES_AND_DTYPES
def test_gradient_matches_differences_of_exact_lensing(shape, dtype):
    grid = FlatSky(shape, 2.25)
    temperature, phi = draw_temperature_and_phi(grid)
    directions = draw_temperature_and_phi(grid, seed=1)
    weights, _ = draw_temperature_and_phi(grid, seed=2)
    compute_gradients = jax.jit(jax.grad(lambda *maps: jnp.sum(weights * lens(grid, *maps)), (0, 1)))
    above, below = (
        lens_map_exactly(temperature, phi + step * directions[1], grid.pixel) for step in (1e-3, -1e-3)
    )
    changes = lens_map_exactly(directions[0], phi, grid.pixel), (above - below) / 2e-3
    gradients = jax.device_get(compute_gradients(temperature, phi))
    for gradient, direction, change in zip(gradients, directions, changes, strict=True):
        assert gradient.dtype == dtype
        error = np.sum(gradient * direction) - np.sum(weights * change)
        assert abs(error) < 3e-3 * np.sum(np.abs(weights * change))


@pytest.mark.parametrize(
    ("operator", "values_shape"),
    [
        (interpolation.gather_spline, (2, 10, 14)),
        (partial(interpolation.scatter_spline, fine_shape=(10, 14)), (2, 5, 7)),
    ],
    ids=["gather", "scatter"],
)
@pytest.mark.parametrize("order", [2, pytest.param(3, marks=pytest.mark.validation)])
def test_higher_derivatives_in_both_modes_under_vmap(operator, values_shape, order, float64):
    random = np.random.default_rng(0)
    values = random.normal(size=values_shape)
    # The positions avoid the knots, where the derivatives are discontinuous.
    shift = random.uniform(0.1, 0.9, (2, 2, 5, 7)) + random.integers(-20, 20, (2, 2, 5, 7))
    check_grads(jax.jit(jax.vmap(operator)), (shift, values), order=order, eps=1e-5, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("order", "dtype"),
    [((0, 0), "float32"), ((1, 0), "float64"), ((0, 1), "float32"), ((2, 1), "float64")],
    indirect=["dtype"],
)
def test_accelerator_path_matches_cpu_kernels(order, dtype):
    random = np.random.default_rng(0)
    shift, fine, pixels = (random.normal(size=shape).astype(dtype) for shape in ((2, 9, 6), (13, 8), (9, 6)))
    shift *= 9

    @jax.jit
    def apply_xla(shift, fine, pixels):
        gathered = interpolation.gather_with_xla(shift, fine, order=order, shape=pixels.shape)
        return gathered, interpolation.scatter_with_xla(shift, pixels, order=order, shape=fine.shape)

    gathered, scattered = apply_xla(shift, fine, pixels)
    assert_close = partial(np.testing.assert_allclose, atol=2000 * np.finfo(dtype).eps)
    assert_close(gathered, interpolation.gather_spline(shift, fine, order))
    assert_close(scattered, interpolation.scatter_spline(shift, pixels, fine.shape, order))


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_vmap_equals_loop(axes):
    stacks = np.stack([draw_temperature_and_phi(SMALL_GRID, seed) for seed in range(3)], axis=1)
    batched = [stack if axis == 0 else stack[0] for stack, axis in zip(stacks, axes, strict=True)]
    for index, lensed in enumerate(np.asarray(jax.vmap(partial(lens, SMALL_GRID), axes)(*batched))):
        single = [stack[index if axis == 0 else 0] for stack, axis in zip(stacks, axes, strict=True)]
        np.testing.assert_allclose(lensed, lens(SMALL_GRID, *single), atol=1e-4)


def test_nan_potential_gives_nan_map():
    temperature, _ = draw_temperature_and_phi(SMALL_GRID)
    assert np.isnan(lens(SMALL_GRID, temperature, np.full(SMALL_GRID.shape, np.nan))).all()


def test_big_endian_maps_give_same_result():
    maps = draw_temperature_and_phi(SMALL_GRID)
    big_endian = [pixels.astype(">f8") for pixels in maps]
    np.testing.assert_array_equal(lens(SMALL_GRID, *big_endian), lens(SMALL_GRID, *maps))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lens(SMALL_GRID, np.zeros((16, 16)), np.zeros((16, 15))), "grid's shape"),
        (lambda: LenseFlow(0), "steps must be at least 1"),
        (lambda: SplineLensing(1.0), "oversample must exceed 1"),
    ],
)
def test_invalid_argument_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
