"""The pixels of a curved map, and the transforms between them and a `RingGrid`'s modes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._almanac.transform import synthesize_maps
from skymuse.model._core.arguments import check_integer
from skymuse.model._core.blank_values import compute_robust_rms
from skymuse.model._core.threads import POOL_AWARE
from skymuse.model._geometry.filters import build_healpix_window
from skymuse.model._geometry.flat_sky import ARCMIN
from skymuse.model._geometry.healpix_rings import (
    build_pixelisation,
    find_occupied_rings,
    get_ring_geometry,
)
from skymuse.model._geometry.linear_operators import tabulate_filter
from skymuse.model._geometry.ring_grid import map_over_spins, pack_modes, unpack_modes
from skymuse.model._healpix_checks import check_map, check_mask
from skymuse.model._observation.map_checks import check_rms

MAX_NSIDE = 8192


class PixelOptions(NamedTuple):
    """A map's Stokes parameters and their frame, its `Instrument.binning`, and whether it has a window."""

    stokes: str
    stokes_frame: str | None
    binning: tuple[int, int]
    has_window: bool


class SphericalPixels(ABC):
    """Pixels on the sphere, for a `LensingModel` that uses the curved sky.

    Attributes
    ----------
    shape : tuple of int
        The shape of one map.
    pixel_area : float
        The mean area of a pixel, in sr.
    max_lmax : float
        The highest multipole that can be fitted.
    band_limit : int
        The highest multipole of the sky that a map is taken to hold.
    """

    shape: tuple[int, ...]
    pixel_area: float
    max_lmax: float
    band_limit: int
    pixel_arcmin: tuple[float, float]
    wcs: Any
    resampling = None

    def limit_lmax(self, lmax: float) -> float:
        """Lower a multipole to the highest that can be fitted.

        Parameters
        ----------
        lmax : float
            A multipole.

        Returns
        -------
        float
            `lmax`, or the whole part of `max_lmax` if that is less.
        """
        return min(lmax, float(int(self.max_lmax)))

    @abstractmethod
    def _build_transform(self, keep: np.ndarray, options: PixelOptions) -> "PixelTransform":
        """Return the transforms for the pixels `keep`."""


class PixelTransform(ABC):
    """Synthesis onto the pixels of a footprint, and its adjoint. Modes are a_lm with the axes (m, l).

    Attributes
    ----------
    colatitudes : numpy.ndarray
        Those that the footprint spans, in radians.
    areas : float or numpy.ndarray
        The area of each pixel, in sr.
    """

    colatitudes: np.ndarray
    areas: float | np.ndarray

    @abstractmethod
    def synthesize(self, modes: Array) -> Array:
        """Return the Stokes parameters at the pixel centres. They may be 0 far from the footprint."""

    @abstractmethod
    def project(self, pixels: Array, lmax: int) -> Array:
        """Return the adjoint of `synthesize`, under `RingGrid.dot`."""

    @abstractmethod
    def tabulate_window(self, lmax: int) -> np.ndarray:
        """Return the pixel window by multipole, averaged over direction and position."""

    def observe(self, modes: Array) -> Array:
        """Return `synthesize` with the exact pixel window, from modes with that of `tabulate_window`."""
        return self.synthesize(modes)

    def average_blocks(self, modes: Array) -> Array:
        """Return `synthesize` at the native pixels, averaged over any blocks into which they were binned."""
        return self.synthesize(modes)

    @abstractmethod
    def check_values(self, plane: np.ndarray, keep: np.ndarray, letter: str, depth: Any, rms: float) -> None:
        """Raise `ValueError` if the finite `plane` of Stokes `letter` is no sky of about this `rms`."""

    @abstractmethod
    def describe_pixel(self, index: int) -> str:
        """Return the position of a pixel by its flat index, for messages."""

    @abstractmethod
    def compute_directions(self, indices: np.ndarray) -> np.ndarray:
        """Return the colatitude and longitude in radians, of shape (pixels, 2), by flat index."""


@dataclass(frozen=True)
class HealpixSky(SphericalPixels):
    """The HEALPix pixels of a map that a `LensingModel` fits on the curved sky.

    Maps are in RING order, and have shape (12 nside^2,), or (2 or 3, 12 nside^2) if they are polarised. Q and
    U refer to the local meridian, with the signs of HEALPix (COSMO).

    Parameters
    ----------
    nside : int
        A power of 2, up to 8192. A model's `lmax` is at most twice this.
    frame : {"C", "G", "E"}, optional
        The map's coordinates: equatorial, Galactic or ecliptic. Without it, a mask is refused as inverted if
        it keeps the Galactic plane but not its poles in any of the three.

    Raises
    ------
    ValueError
        If `nside` is no such number, or `frame` is unknown.

    Examples
    --------
    >>> HealpixSky(16).shape
    (3072,)
    """

    nside: int
    frame: str | None = None

    def __post_init__(self) -> None:
        if self.frame not in (None, "C", "G", "E"):
            raise ValueError(f"frame must be 'C', 'G', 'E' or None, not {self.frame!r}")
        nside = check_integer(self.nside, "nside", 2, MAX_NSIDE)
        if nside.bit_count() != 1:
            raise ValueError(f"nside must be a power of 2, not {nside}")
        values = {"nside": nside, "shape": (12 * nside**2,), "pixel_area": np.pi / (3 * nside**2)}
        values |= {"wcs": None, "pixel_arcmin": (np.sqrt(np.pi / 3) / nside / ARCMIN,) * 2}
        for name, value in (values | {"max_lmax": 2 * nside, "band_limit": 3 * nside - 1}).items():
            object.__setattr__(self, name, value)

    def _build_transform(self, keep: np.ndarray, options: PixelOptions) -> PixelTransform:
        if options.stokes_frame == "grid" or options.binning != (1, 1):
            raise ValueError("a HEALPix map takes neither stokes_frame='grid' nor an Instrument's binning")
        check_mask(keep, "the mask", self.frame)
        return _HealpixTransform(self.nside, keep, options.has_window)


class _HealpixTransform(PixelTransform):
    """Almanac's transforms, on the rings that hold kept pixels."""

    def __init__(self, nside: int, keep: np.ndarray, has_window: bool) -> None:
        self._nside, self._has_window = nside, has_window
        self._rings = find_occupied_rings(keep, nside)
        self.colatitudes = get_ring_geometry(nside)["theta"][
            list(self._rings) if self._rings else slice(None)
        ]
        self.areas = 4 * np.pi / keep.size

    def synthesize(self, modes: Array) -> Array:
        return map_over_spins(lambda squares, _: self._synthesize_squares(squares), pack_modes(modes))

    def project(self, pixels: Array, lmax: int) -> Array:
        def project_field(values: Array, _: int) -> Array:
            squares = jax.ShapeDtypeStruct((len(values), lmax + 1, lmax + 1), values.dtype)
            return jax.linear_transpose(self._synthesize_squares, squares)(values)[0]

        return unpack_modes(map_over_spins(project_field, pixels, scalar_ndim=1))

    def tabulate_window(self, lmax: int) -> np.ndarray:
        window = tabulate_filter(build_healpix_window(self._nside), lmax)
        return window if self._has_window else np.ones_like(window)

    def check_values(self, plane: np.ndarray, keep: np.ndarray, letter: str, depth: Any, rms: float) -> None:
        kind = "temperature" if letter == "T" else "polarisation"
        check_map(np.where(keep, plane, np.nan), keep, "the map", kind, microkelvin_per_unit=1.0)
        check_rms(compute_robust_rms(plane[keep]), rms)

    def describe_pixel(self, index: int) -> str:
        colatitude, longitude = np.degrees(self.compute_directions(np.array([index]))[0])
        return f"pixel {index} (longitude {longitude:.2f}, latitude {90 - colatitude:.2f} degrees)"

    def compute_directions(self, indices: np.ndarray) -> np.ndarray:
        return build_pixelisation(self._nside).pix2ang(indices)

    def _synthesize_squares(self, squares: Array) -> Array:
        return synthesize_maps(squares, self._nside, POOL_AWARE, rings=self._rings)


def mask_pixels(keep: np.ndarray, pixels: Array) -> Array:
    """Return a map with 0 outside `keep`, where it may have been NaN."""
    return jnp.where(keep[(None,) * (pixels.ndim - keep.ndim)], pixels, 0)
