"""The pixels of a wide image, such as a CAR map, on the curved sky."""

from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._curved.pixels import PixelOptions, PixelTransform, SphericalPixels
from skymuse.model._geometry.flat_sky import ARCMIN, FlatSky, cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import (
    multiply_matrices,
    multiply_modes,
    scale_values,
    transpose_matrices,
)
from skymuse.model._geometry.ring_grid import RingGrid, unpack_modes
from skymuse.model._geometry.sky_coordinates import (
    compute_directions,
    compute_pixel_steps,
    describe_pixel,
    recentre_wcs,
)
from skymuse.model._geometry.stokes_frame import build_frame_rotation
from skymuse.model._lensing.interpolation import gather_spline
from skymuse.model._lensing.spherical import TAPER_ROW_COUNT, RingStrip
from skymuse.model._lensing.spline import SplineLensing
from skymuse.model._observation.map_checks import check_pixel_values

if TYPE_CHECKING:
    from astropy.wcs import WCS

MAX_PIXELS = 2**28
# The highest multipole that is fitted, and that is simulated, over the Nyquist multipole. The
# second is not aliased below the first.
_LMAX_OVER_NYQUIST, _BAND_LIMIT_OVER_NYQUIST = 0.8, 1.2
# With these, the interpolation's relative error is under 3e-3 at the band limit, and falls as l^4.
_SPLINE, _RING_MARGIN = SplineLensing(1.6), 0.2
_SAMPLE_COUNT, _ANGLE_COUNT = 64, 8


@dataclass(frozen=True, eq=False)
class ProjectedSky(SphericalPixels):
    """The pixels of an image in any projection, which a `LensingModel` fits on the curved sky.

    Parameters
    ----------
    shape : tuple of int
        The numbers of rows and of columns, with up to 2^28 pixels.
    wcs : astropy.wcs.WCS
        The image's celestial WCS. The map may cover the whole sky.

    Attributes
    ----------
    pixel_arcmin : tuple of float
        The greatest height and width of a pixel. A model's `lmax` is at most 0.8 of their Nyquist multipole.

    Raises
    ------
    ValueError
        If the image has too many pixels, or none of them is on the sky.
    """

    shape: tuple[int, ...]
    wcs: "WCS"

    def __post_init__(self) -> None:
        shape = FlatSky(self.shape, 1.0).shape  # type: ignore[arg-type]
        if np.prod(shape) > MAX_PIXELS:
            raise ValueError(f"a map of shape {shape} is over the limit of {MAX_PIXELS} pixels")
        wcs = recentre_wcs(self.wcs, shape[1])
        height, width = measure_pixel_sides(wcs, shape).tolist()
        nyquist = np.pi / (max(height, width) * ARCMIN)
        values = {"shape": shape, "wcs": wcs, "pixel_arcmin": (height, width)}
        values |= {"pixel_area": measure_area(wcs, shape) / np.prod(shape)}
        values |= {"max_lmax": _LMAX_OVER_NYQUIST * nyquist * (1 + 1e-4)}
        for name, value in (values | {"band_limit": int(_BAND_LIMIT_OVER_NYQUIST * nyquist)}).items():
            object.__setattr__(self, name, value)

    def _build_transform(self, keep: np.ndarray, options: PixelOptions) -> PixelTransform:
        return _ProjectedTransform(self, keep, options)


class _ProjectedTransform(PixelTransform):
    """Synthesis on equidistant rings, and spline interpolation from them to the pixels."""

    def __init__(self, sky: ProjectedSky, keep: np.ndarray, options: PixelOptions) -> None:
        self._grid = FlatSky(sky.shape, sky.pixel_arcmin, sky.wcs)  # type: ignore[arg-type]
        directions, steps, areas = measure_pixels(sky)
        if not np.isfinite(areas[keep]).all():
            raise ValueError("by its WCS, some unmasked pixels of the map are not on the sky: mask them")
        # The row of a CAR map at a pole has no area.
        self.areas = np.maximum(np.nan_to_num(areas), 1e-3 * sky.pixel_area).astype(np.float32)
        self._sides = [np.linalg.norm(step[:, keep], axis=0).mean() for step in steps]
        self._vectors = np.nan_to_num(np.array([directions, *steps], np.float32))
        self._angles = np.nan_to_num(_compute_angles(directions, np)).astype(np.float32)
        self.colatitudes = np.array([self._angles[0, keep].min(), self._angles[0, keep].max()], float)
        self._stencils = [_build_stencil(count, options.has_window) for count in options.binning]
        self._block_stencils = [_build_stencil(count, has_window=False) for count in options.binning]
        self._rotation = _build_rotation_from_north(self._grid, options.stokes_frame, options.stokes)

    def synthesize(self, modes: Array) -> Array:
        strip, planes = self._compute_fine_planes(modes)
        return self._convert_planes(_interpolate_planes(strip, planes, cast_to_default_dtype(self._angles)))

    def observe(self, modes: Array) -> Array:
        window = cast_to_default_dtype(self.tabulate_window(modes.shape[-1] - 1)[None])
        return self._average_points(scale_values(1 / window, modes), self._stencils)

    def average_blocks(self, modes: Array) -> Array:
        return self._average_points(modes, self._block_stencils)

    def _average_points(self, modes: Array, stencils: list[list[tuple[float, float]]]) -> Array:
        """Return the weighted mean over points in each pixel, given by a stencil along each axis."""
        strip, planes = self._compute_fine_planes(modes)
        centres, up, across = cast_to_default_dtype(self._vectors)
        points = [(y, x, y_weight * x_weight) for (y, y_weight), (x, x_weight) in product(*stencils)]

        def add_point(total: Array, point: Array) -> tuple[Array, None]:
            angles = _compute_angles(centres + point[0] * up + point[1] * across, jnp)
            return total + point[2] * _interpolate_planes(strip, planes, angles), None

        zeros = jnp.zeros((len(planes), *self._grid.shape), centres.dtype)
        return self._convert_planes(
            jax.lax.scan(add_point, zeros, cast_to_default_dtype(np.array(points)))[0]
        )

    def project(self, pixels: Array, lmax: int) -> Array:
        squares = jax.ShapeDtypeStruct((*pixels.shape[:-2], lmax + 1, lmax + 1), pixels.dtype)
        transpose = jax.linear_transpose(lambda values: self.synthesize(unpack_modes(values)), squares)
        return unpack_modes(transpose(pixels)[0])

    def tabulate_window(self, lmax: int) -> np.ndarray:
        angles = (np.arange(_ANGLE_COUNT) + 0.5) * np.pi / (2 * _ANGLE_COUNT)
        window = np.ones((lmax + 1, _ANGLE_COUNT))
        for stencil, side, projection in zip(self._stencils, self._sides, (np.cos, np.sin), strict=True):
            phases = np.outer(np.arange(lmax + 1) * side, projection(angles))
            window *= sum(weight * np.cos(offset * phases) for offset, weight in stencil)
        return np.sqrt(np.mean(window**2, axis=1))

    def check_values(self, plane: np.ndarray, keep: np.ndarray, letter: str, depth: Any, rms: float) -> None:
        check_pixel_values(self._grid, plane, keep, None, depth, rms)

    def describe_pixel(self, index: int) -> str:
        return describe_pixel(self._grid, *divmod(index, self._grid.shape[1]))

    def compute_directions(self, indices: np.ndarray) -> np.ndarray:
        return self._angles.reshape(2, -1)[:, indices].T

    def _compute_fine_planes(self, modes: Array) -> tuple[RingStrip, list[Array]]:
        """Return the spline's coefficients for each Stokes parameter, and the strip that they cover."""
        lmax = modes.shape[-1] - 1
        whole = RingGrid(lmax, extra_multipoles=round(_RING_MARGIN * lmax))
        padding = (TAPER_ROW_COUNT + 4) * np.pi / whole.sphere_ring_count + max(self._sides)
        limits = np.clip(self.colatitudes + np.array([-padding, padding]), 0, np.pi).tolist()
        strip = RingStrip(RingGrid(lmax, tuple(limits), whole.extra_multipoles))
        coefficients = strip.grid.synthesize_stokes(modes / whole.pixel_area**0.5)
        return strip, [
            _SPLINE._compute_coefficients(strip.plane, strip.convert_to_plane(plane))
            for plane in coefficients.reshape(-1, *coefficients.shape[-2:])
        ]

    def _convert_planes(self, planes: Array) -> Array:
        """Return a scalar map without its leading axis, and Q and U in the map's own frame."""
        if len(planes) == 1:
            return planes[0]
        if self._rotation is None:
            return planes
        return jnp.concatenate(
            [planes[:-2], multiply_modes(cast_to_default_dtype(self._rotation), planes[-2:])]
        )


def measure_pixels(sky: ProjectedSky) -> tuple[np.ndarray, Any, np.ndarray]:
    """Return each pixel's unit vector, its changes along a column and along a row, and its area in sr."""
    directions = compute_directions(sky.wcs, *np.indices(sky.shape))
    steps = np.gradient(directions, axis=(1, 2), edge_order=2)
    return directions, steps, np.linalg.norm(np.cross(steps[0], steps[1], axis=0), axis=0)


def measure_pixel_sides(wcs: "WCS", shape: tuple[int, int]) -> np.ndarray:
    """Return the greatest height and width of an image's pixels, in arcmin."""
    lengths = np.linalg.norm(_sample_pixel_steps(wcs, shape), axis=1)
    if not np.isfinite(lengths).any():
        raise ValueError("by its WCS, no pixel of the map is on the sky")
    return np.nanmax(lengths, axis=(1, 2)) / ARCMIN


def measure_area(wcs: "WCS", shape: tuple[int, int]) -> float:
    """Return the approximate area of an image on the sky, in sr."""
    up, across = _sample_pixel_steps(wcs, shape)
    areas = np.linalg.norm(np.cross(up, across, axis=0), axis=0)
    return float(np.nan_to_num(areas).mean() * np.prod(shape))


def _sample_pixel_steps(wcs: "WCS", shape: tuple[int, int]) -> list[np.ndarray]:
    fractions = (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT
    return compute_pixel_steps(recentre_wcs(wcs, shape[1]), *(fractions * (side - 1) for side in shape))


def _compute_angles(vectors: Any, xp: Any) -> Any:
    """Return the colatitude and the longitude, from 0 to 2 pi, of Cartesian `vectors`."""
    x, y, z = vectors
    return xp.stack([xp.arctan2(xp.hypot(x, y), z), xp.arctan2(-y, -x) + np.pi])


def _interpolate_planes(strip: RingStrip, planes: list[Array], angles: Array) -> Array:
    """Return the splines `planes` at each pixel's `angles`."""
    first_row = strip.grid.ring_indices.start - strip.padding[0] + 0.5
    fractions = (angles[0] / strip.plane.pixel[0] - first_row) / strip.plane.shape[0], angles[1] / (2 * np.pi)
    # The kernel takes each position relative to that of a grid that evenly covers the strip.
    origins = jnp.meshgrid(*(jnp.arange(side) / side for side in angles.shape[1:]), indexing="ij")
    shift = jnp.stack(
        [
            (each - origin) * side
            for each, origin, side in zip(fractions, origins, planes[0].shape, strict=True)
        ]
    )
    return jnp.stack([gather_spline(shift, plane) for plane in planes])


def _build_stencil(binning: int, has_window: bool) -> list[tuple[float, float]]:
    """Return offsets in pixels along one axis, and weights, with the first five moments of a pixel's."""
    centres = (np.arange(binning) + 0.5) / binning - 0.5
    second, fourth = (1 / 12, 1 / 80) if has_window else (np.mean(centres**2), np.mean(centres**4))
    if not second:
        return [(0.0, 1.0)]
    offset, weight = np.sqrt(fourth / second), second**2 / (2 * fourth)
    return [(-offset, weight), (0.0, 1 - 2 * weight), (offset, weight)]


def _build_rotation_from_north(grid: FlatSky, frame: str | None, stokes: str) -> np.ndarray | None:
    """Return the matrices from Q and U relative to north to those in `frame`, or None for the identity."""
    if stokes == "T" or frame == "north":
        return None
    own, north = (build_frame_rotation(grid, "QU", each, is_flat=False) for each in (frame, "north"))
    if frame is None or north is None:
        return None
    return np.nan_to_num(multiply_matrices(1.0 if own is None else transpose_matrices(own), north))
