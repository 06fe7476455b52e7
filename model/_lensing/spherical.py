"""Lensing on the sphere: each point moves along a geodesic, and Q and U are parallel-transported.

A band-limited field is a Fourier series in colatitude and longitude, and continues smoothly over the poles.
So a strip of rings with tapered ends is a periodic flat grid, which the flat sky's spline interpolates.
Only the change by lensing is summed over the rings. The rest of the sphere is left as it was.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.fft import next_fast_len

from skymuse.model._geometry.flat_sky import ARCMIN, FlatSky, cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import scale_values
from skymuse.model._geometry.ring_grid import RingGrid
from skymuse.model._lensing.spline import SplineLensing

# The rows of each taper, and its Kaiser parameter. It leaks under 1e-4 for l up to 0.8 lmax.
TAPER_ROW_COUNT, _TAPER_BETA = 32, 10.0
# The rows beyond a pole that the spline reads.
_STENCIL_ROW_COUNT = 3
# A flat map's Nyquist multipole is about this far above the modes that are lensed. The rings' is not.
_EXTRA_OVERSAMPLE = 4 / 3
# The limit on the squared distance from a pole, at which a point has no longitude.
_MIN_SQUARED_RADIUS = 1e-16


@dataclass(frozen=True)
class RingStrip:
    """The rings of `grid`, continued over any pole that they reach, as a periodic flat grid."""

    grid: RingGrid

    @cached_property
    def padding(self) -> tuple[int, int]:
        """The rows before and after the rings of `grid`."""
        indices, margin = self.grid.ring_indices, TAPER_ROW_COUNT + _STENCIL_ROW_COUNT
        before, after = margin * (indices.start == 0), margin * (indices.stop == self.grid.sphere_ring_count)
        return before, next_fast_len(before + len(indices) + after, real=True) - before - len(indices)

    @cached_property
    def plane(self) -> FlatSky:
        """The flat grid, whose axes are colatitude and longitude."""
        rows, columns = self.grid.shape
        spacing = math.pi / self.grid.sphere_ring_count, 2 * math.pi / columns
        return FlatSky((rows + sum(self.padding), columns), (spacing[0] / ARCMIN, spacing[1] / ARCMIN))

    @cached_property
    def ring_taper(self) -> np.ndarray:
        """The taper on the rings of `grid`, of shape (rings, 1)."""
        return self.crop_rows(self._rows[1][:, None])

    def crop_rows(self, values: Any) -> Any:
        """Return the rows of the strip that are the rings of `grid`."""
        return values[..., self.padding[0] : self.padding[0] + self.grid.shape[0], :]

    def pad_rows(self, values: Array) -> Array:
        """Return the transpose of `crop_rows`."""
        return jnp.pad(values, [(0, 0)] * (values.ndim - 2) + [self.padding, (0, 0)])

    def convert_to_plane(self, coefficients: Array) -> Array:
        """Return the modes on `plane` of one tapered map, from its Fourier coefficients along the rings."""
        modes = jnp.fft.fft(coefficients[self._rows[0]] * self._compute_factors(), axis=0)
        return jnp.pad(modes, ((0, 0), (0, self.plane.lx.size - modes.shape[1])))

    def convert_from_plane(self, modes: Array) -> Array:
        """Return the Hermitian adjoint of `convert_to_plane`."""
        rows = jnp.fft.ifft(modes[:, : self.grid.lmax + 1], axis=0, norm="forward") * self._compute_factors()
        before, after = self.padding
        outer = np.r_[:before, len(rows) - after : len(rows)]
        return self.crop_rows(rows).at[self._rows[0][outer]].add(rows[outer])

    @cached_property
    def _rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's ring of `grid`, its taper, and whether it is that ring's mirror image."""
        indices, count = self.grid.ring_indices, self.grid.sphere_ring_count
        rows = np.arange(self.plane.shape[0])
        wrapped = (rows + indices.start - self.padding[0]) % (2 * count)
        rings = np.minimum(wrapped, 2 * count - 1 - wrapped) - indices.start
        margin = (TAPER_ROW_COUNT + _STENCIL_ROW_COUNT) * (indices.stop == count)
        distance = np.minimum(rows, self.padding[0] + len(indices) + margin - 1 - rows)
        ramp = np.cumsum(np.append(0, np.kaiser(TAPER_ROW_COUNT, _TAPER_BETA)))
        taper = ramp[np.clip(distance + 1, 0, TAPER_ROW_COUNT)] / ramp[-1]
        return np.clip(rings, 0, len(indices) - 1), taper, wrapped >= count

    def _compute_factors(self) -> Array:
        """Return the taper and normalisation, times the sign (-1)^m of a half turn beyond a pole."""
        _, taper, is_mirrored = self._rows
        scale = self.plane.shape[1] * (self.grid.pixel_area / self.plane.size) ** 0.5
        is_odd = jnp.arange(self.grid.lmax + 1)[None, :] % 2 == 1
        return jnp.where(is_odd & is_mirrored[:, None], -1, 1) * cast_to_default_dtype(scale * taper[:, None])


@dataclass(frozen=True)
class SphericalLens:
    """L on a `RingGrid`, with the methods of `FlatLens`.

    A deflection has shape (4, rings, longitudes): the changes of colatitude and of longitude in radians, and
    the cosine and sine of the phase by which Q + iU is multiplied.
    """

    grid: RingGrid
    oversample: float

    def compute_deflection(self, phi: Array) -> Array:
        """Return the deflection, from the modes of phi."""
        return self.follow_geodesics(self.grid.compute_gradient(phi))

    def linearise_deflection(self, phi: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return the deflection, and the function from a gradient in it to the gradient in phi."""
        gradient = self.grid.compute_gradient(phi)

        def pull_back(cotangent: Array) -> Array:
            # The residuals are cheaper to recompute than to store.
            return self.grid.project_gradient(jax.vjp(self.follow_geodesics, gradient)[1](cotangent)[0])

        return self.follow_geodesics(gradient), pull_back

    def to_map(self, modes: Array) -> Array:
        """Return the map of the Stokes parameters."""
        return self.grid.to_stokes_map(modes)

    def apply(self, deflection: Array, modes: Array) -> Array:
        """Return the lensed modes."""
        grid = self.grid
        coefficients = grid.synthesize_stokes(modes)
        lensed = grid.analyse_rings(self._interpolate_maps(deflection, coefficients))
        return modes + grid.project_stokes(grid.weight_rings(lensed - self._apply_taper(coefficients)))

    def apply_adjoint(self, deflection: Array, modes: Array) -> tuple[Array, Array]:
        """Return the map of `modes`, which is computed on the way, and L' `modes`."""
        grid, strip = self.grid, self._strip
        coefficients = grid.synthesize_stokes(modes)
        pixels = grid.transform_rings(coefficients)
        weighted = _rotate_polarisation(deflection[2], -deflection[3], self._weight_pixels(pixels))
        shift = strip.pad_rows(deflection[:2])
        delensed = [
            strip.convert_from_plane(self._spline.apply_adjoint(strip.plane, shift, strip.pad_rows(plane)))
            for plane in weighted.reshape(-1, *grid.shape)
        ]
        change = jnp.stack(delensed).reshape(coefficients.shape)
        return pixels, modes + grid.project_stokes(
            change - grid.weight_rings(self._apply_taper(coefficients))
        )

    def compute_overlap(self, deflection: Array, pixels: Array, modes: Array) -> Array:
        """Return the inner product of a map with L `modes`, up to a term without the deflection."""
        lensed = self._interpolate_maps(deflection, self.grid.synthesize_stokes(modes))
        return jnp.sum(self._weight_pixels(pixels) * lensed)

    @cached_property
    def _strip(self) -> RingStrip:
        return RingStrip(self.grid)

    @property
    def _spline(self) -> SplineLensing:
        return SplineLensing(_EXTRA_OVERSAMPLE * self.oversample)

    def _weight_pixels(self, pixels: Array) -> Array:
        return scale_values(cast_to_default_dtype(self.grid.pixel_weights), pixels)

    def _apply_taper(self, coefficients: Array) -> Array:
        return scale_values(cast_to_default_dtype(self._strip.ring_taper), coefficients)

    def _interpolate_maps(self, deflection: Array, coefficients: Array) -> Array:
        """Return the tapered Stokes parameters at the deflected points, relative to the undeflected north."""
        strip = self._strip
        shift = strip.pad_rows(deflection[:2])
        planes = [
            strip.crop_rows(self._spline.apply(strip.plane, shift, strip.convert_to_plane(plane)))
            for plane in coefficients.reshape(-1, *coefficients.shape[-2:])
        ]
        pixels = jnp.stack(planes).reshape(*coefficients.shape[:-2], *self.grid.shape)
        return _rotate_polarisation(deflection[2], deflection[3], pixels)

    def follow_geodesics(self, gradient: Array) -> Array:
        """Return the deflection from the gradient of phi, without subtracting nearly equal angles."""
        south, east = gradient
        sine, cosine = (
            cast_to_default_dtype(each(self.grid.colatitudes)[:, None]) for each in (np.sin, np.cos)
        )
        # These series are accurate to 1e-7 for a deflection of 15 degrees.
        squared = south**2 + east**2
        sinc = 1 - squared / 6 * (1 - squared / 20)
        radial = 1 - squared / 2 * (1 - squared / 12 * (1 - squared / 30))
        # The end point, with the starting meridian in the plane y = 0.
        x, y, z = radial * sine + sinc * south * cosine, sinc * east, radial * cosine - sinc * south * sine
        x = jnp.where(x**2 + y**2 > _MIN_SQUARED_RADIUS, x, _MIN_SQUARED_RADIUS**0.5)
        is_near_side = x > 0
        larger = jnp.sqrt(x**2 + y**2) + jnp.abs(x)
        excess = jnp.where(is_near_side, y**2 / larger, larger)
        shift_sine = sinc * south + excess * cosine
        shift = shift_sine * (1 + shift_sine**2 / 6 * (1 + shift_sine**2 * 9 / 20))
        # By Napier's analogy, the tangent of half the rotation is `ratio` times that of half the longitude.
        ratio = (cosine + z) / (1 + jnp.sqrt(1 - shift_sine**2))
        half = jax.lax.complex(jnp.where(is_near_side, larger, y), ratio * jnp.where(is_near_side, y, larger))
        phase = (half**2 / (half.real**2 + half.imag**2)) ** 2
        return jnp.stack([shift, jnp.arctan2(y, x), phase.real, phase.imag])


def _rotate_polarisation(cosine: Array, sine: Array, pixels: Array) -> Array:
    """Return maps with any Q + iU multiplied by `cosine` + i `sine`."""
    if pixels.ndim == 2:
        return pixels
    *temperature, q, u = pixels
    return jnp.stack([*temperature, cosine * q - sine * u, sine * q + cosine * u])
