"""Harmonic modes on the sphere, with the rings on which their products are taken."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from ducc0 import sht
from jax import Array, lax
from scipy.fft import next_fast_len

from skymuse.model._core.arguments import get_array_module
from skymuse.model._geometry.flat_sky import FlatSky, cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import scale_values
from skymuse.model._geometry.ring_transform import Colatitudes, project_rings, synthesize_rings

_MIN_EXTRA_MULTIPOLES = 12
# The Nyquist multipole of the tangent plane over lmax, at which a product of two fields is not aliased.
_PLANE_OVER_LMAX = 1.5


@dataclass(frozen=True)
class RingGrid:
    """The spherical counterpart of a periodic `FlatSky`: modes up to `lmax`, and equidistant rings.

    Modes have the axes (m, l) and are a_lm / sqrt(`pixel_area`), so that a field of spectrum C_l has variance
    C_l / `pixel_area` in each. They are zero where l < m. An isotropic function is a table of shape
    (1, lmax + 1), which broadcasts against them. The modes of a polarised map are those of T, E and B.

    Maps have the axes (ring, longitude), and only the rings within `colatitude_range`. `to_modes` is the
    adjoint of `to_map` under Fejer's quadrature. It is not its inverse near the poles, or outside that range.

    Attributes
    ----------
    lmax
        The highest multipole.
    colatitude_range
        In radians.
    extra_multipoles
        The rings resolve this many multipoles above `lmax`, so that a product's are not aliased.
    """

    lmax: int
    colatitude_range: tuple[float, float] = (0.0, math.pi)
    extra_multipoles: int = 0

    # No multipole of the sky folds onto another.
    nyquist = math.inf

    @property
    def mode_shape(self) -> tuple[int, int]:
        """The shape of one field's modes."""
        return self.lmax + 1, self.lmax + 1

    @cached_property
    def ell(self) -> np.ndarray:
        """The multipoles, of shape (1, lmax + 1)."""
        return np.arange(self.lmax + 1.0)[None, :]

    @property
    def ly(self) -> np.ndarray:
        """The first argument with which an isotropic filter gives its table."""
        return self.ell

    @property
    def lx(self) -> np.ndarray:
        """Its second argument."""
        return np.zeros_like(self.ell)

    @property
    def squared_wavenumber(self) -> np.ndarray:
        """Minus the eigenvalue of the Laplacian, l (l + 1)."""
        return self.ell * (self.ell + 1)

    @property
    def multiplicity(self) -> np.ndarray:
        """The number of real modes that each entry of a table represents."""
        return 2 * self.ell + 1

    @property
    def mode_weights(self) -> np.ndarray:
        """The weight of each m in `dot`, of shape (lmax + 1, 1)."""
        return np.where(self.ell.T > 0, 2.0, 1.0)

    @property
    def pixel_area(self) -> float:
        """The nominal area of a pixel in sr, which is that of the tangent plane's."""
        return (math.pi / (_PLANE_OVER_LMAX * (self.lmax + 1))) ** 2

    @property
    def sphere_ring_count(self) -> int:
        """The number of rings from pole to pole."""
        return self.lmax + 1 + max(self.extra_multipoles, _MIN_EXTRA_MULTIPOLES)

    @cached_property
    def ring_indices(self) -> range:
        """The indices from the north of the rings that maps have."""
        count = self.sphere_ring_count
        north, south = (count * each / math.pi for each in self.colatitude_range)
        return range(max(math.floor(north), 0), min(math.ceil(south), count))

    @cached_property
    def colatitudes(self) -> Colatitudes:
        """That of each ring, in radians."""
        return tuple((index + 0.5) * math.pi / self.sphere_ring_count for index in self.ring_indices)

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The shape of a map."""
        return len(self.ring_indices), 2 * next_fast_len(self.sphere_ring_count, real=True)

    @cached_property
    def pixel_weights(self) -> np.ndarray:
        """The area of each ring's pixels over `pixel_area`, of shape (rings, 1)."""
        weights = sht.get_gridweights("F1", self.sphere_ring_count)[self.ring_indices, None]
        return weights / (self.shape[1] * self.pixel_area)

    @property
    def size(self) -> float:
        """The area of the rings over `pixel_area`."""
        return float(self.pixel_weights.sum() * self.shape[1])

    def dot(self, first: Array, second: Array) -> Array:
        """Return the inner product of two sets of modes, over all m from -l to l."""
        products = first.real * second.real + first.imag * second.imag
        return jnp.sum(scale_values(self.mode_weights.astype(products.dtype), products))

    def compute_cross_power(self, first: Any, second: Any) -> Any:
        """Return the table of the mean product of two sets of modes, in NumPy or JAX."""
        products = scale_values(self.mode_weights, first.real * second.real + first.imag * second.imag)
        return scale_values(1 / self.multiplicity, products.sum(axis=-2, keepdims=True))

    def to_map(self, modes: Array) -> Array:
        """Return the maps of scalar `modes`, which may have leading axes and up to twice `lmax`."""
        return self.transform_rings(synthesize_rings(modes[..., None, :, :], self.colatitudes, 0))[
            ..., 0, :, :
        ]

    def to_modes(self, pixels: Array) -> Array:
        """Return the modes of scalar maps, which may have leading axes."""
        coefficients = self.weight_rings(self.analyse_rings(pixels))
        return project_rings(coefficients[..., None, :, :], self.colatitudes, 0)[..., 0, :, :]

    def to_stokes_map(self, modes: Array) -> Array:
        """Return the map of T, of Q and U, or of all three, from the modes of T, E and B."""
        return self.transform_rings(self.synthesize_stokes(modes))

    def compute_gradient(self, modes: Array) -> Array:
        """Return the south and east components of a scalar's gradient, per radian."""
        return self.transform_rings(synthesize_rings(modes[None], self.colatitudes, 1))

    def project_gradient(self, vectors: Array) -> Array:
        """Return the transpose of `compute_gradient`, for the plain sum over pixels and for `dot`."""
        coefficients = self.analyse_rings(vectors) * (self.shape[1] * self.pixel_area)
        return project_rings(coefficients, self.colatitudes, 1)[0]

    def synthesize_stokes(self, modes: Array) -> Array:
        """Return the Stokes parameters' Fourier coefficients along each ring."""
        return map_over_spins(lambda values, spin: synthesize_rings(values, self.colatitudes, spin), modes)

    def project_stokes(self, coefficients: Array) -> Array:
        """Return the adjoint of `synthesize_stokes`."""
        return map_over_spins(
            lambda values, spin: project_rings(values, self.colatitudes, spin), coefficients
        )

    def transform_rings(self, coefficients: Array) -> Array:
        """Return maps from their Fourier coefficients along each ring."""
        step = math.ceil(2 * coefficients.shape[-1] / self.shape[1])
        length = step * self.shape[1]
        return jnp.fft.irfft(coefficients * (length * self.pixel_area**0.5), length)[..., ::step]

    def analyse_rings(self, pixels: Array) -> Array:
        """Return the inverse of `transform_rings`."""
        return jnp.fft.rfft(pixels)[..., : self.lmax + 1] / (self.shape[1] * self.pixel_area**0.5)

    def weight_rings(self, coefficients: Array) -> Array:
        """Return Fourier coefficients times the solid angle of their rings."""
        areas = self.pixel_weights * (self.shape[1] * self.pixel_area)
        return scale_values(areas.astype(coefficients.real.dtype), coefficients)


# The modes of a lensing model's fields.
Box = FlatSky | RingGrid


def map_over_spins(function: Any, values: Array, scalar_ndim: int = 2) -> Array:
    """Apply `function(components, spin)` to the temperature and to the polarisation among `values`.

    A temperature alone has `scalar_ndim` axes, and gets a leading one for the call.
    """
    if values.ndim == scalar_ndim:
        return function(values[None], 0)[0]
    if len(values) == 2:
        return function(values, 2)
    return jnp.concatenate([function(values[:1], 0), function(values[1:], 2)])


def resize_modes(modes: Array, lmax: int) -> Array:
    """Crop `modes` to `lmax`, or pad them with zeros."""
    padding = max(lmax + 1 - modes.shape[-1], 0)
    return jnp.pad(modes[..., : lmax + 1, : lmax + 1], [(0, 0)] * (modes.ndim - 2) + [(0, padding)] * 2)


def pack_modes(modes: Array) -> Array:
    """Return the real squares of Almanac's layout, which have the same norm as `modes` under `dot`."""
    factors = cast_to_default_dtype(np.where(np.arange(modes.shape[-1]) > 0, 2**0.5, 1)[:, None])
    scaled = scale_values(factors, modes)
    padding = [(0, 0)] * (modes.ndim - 2) + [(0, 1), (0, 0)]
    return jnp.triu(scaled.real).mT + jnp.triu(jnp.pad(scaled.imag[..., 1:, :], padding), 1)


def unpack_modes(squares: Array) -> Array:
    """Return the inverse of `pack_modes`."""
    factors = cast_to_default_dtype(np.where(np.arange(squares.shape[-1]) > 0, 0.5**0.5, 1)[:, None])
    padding = [(0, 0)] * (squares.ndim - 2) + [(1, 0), (0, 0)]
    imaginary = jnp.pad(jnp.triu(squares, 1)[..., :-1, :], padding)
    return scale_values(factors, lax.complex(jnp.triu(squares.mT), imaginary))


def convert_to_alm(modes: Any) -> Any:
    """Return the entries of `modes` in healpy's order, in NumPy or JAX."""
    return modes[..., *np.triu_indices(modes.shape[-1])]


def convert_from_alm(alm: Array) -> Array:
    """Return the inverse of `convert_to_alm`. Raises `ValueError` if the size of `alm` fits no lmax."""
    side = math.isqrt(2 * alm.shape[-1])
    if side * (side + 1) // 2 != alm.shape[-1]:
        raise ValueError(f"a_lm must have (lmax + 1) (lmax + 2) / 2 entries, not {alm.shape[-1]}")
    order, ell = np.ogrid[:side, :side]
    index = order * (2 * side - 1 - order) // 2 + np.maximum(ell, order)
    return get_array_module(alm).triu(alm[..., index])
