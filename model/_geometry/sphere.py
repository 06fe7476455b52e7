"""The HEALPix sphere and its harmonic modes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from ducc0 import sht
from jax.typing import ArrayLike

from skymuse.model._core.arguments import convert_arguments, convert_fields
from skymuse.model._geometry.filters import build_healpix_window
from skymuse.model._geometry.healpix_rings import (
    ALL_CORES,
    compute_deflected_angles,
    get_ring_geometry,
    project_onto_alm,
    synthesize_alm,
)
from skymuse.model._geometry.linear_operators import tabulate_filter

# Above this ratio of lmax to nside, the pixels do not determine the modes.
RESOLVED_OVER_NSIDE = 2.5
_EVALUATION_TOLERANCE = 3e-6
# `analyse_map` adds an iteration above each of these ratios of lmax to nside. An iteration divides the
# relative error, initially about 1e-3, by 10.
_ITERATION_THRESHOLDS = (1.25, 2.4)
# Below this ratio of lmax to nside, it is faster to transform on fewer rings and interpolate in colatitude.
_INTERPOLATION_THRESHOLD = 2.5
_LENSING_CHUNK_SIZE = 2**25


@convert_fields
@dataclass(frozen=True)
class Sphere:
    """A HEALPix pixelisation with its harmonic transforms, in single precision.

    Maps are in RING order. Modes are complex a_lm in healpy's order, of which there are
    (lmax + 1) (lmax + 2) / 2. A polarised field has a leading axis of length 2: E and B for modes, and
    Q and U for maps, relative to the local meridian and with the signs of HEALPix (COSMO).

    Parameters
    ----------
    nside : int
        The HEALPix resolution.
    lmax : int
        The highest multipole of the modes.

    Examples
    --------
    >>> sphere = Sphere(nside=8, lmax=8)
    >>> modes = sphere.draw_white_modes(np.random.default_rng(0))
    >>> sphere.to_map(modes).shape
    (768,)
    """

    nside: int
    lmax: int

    @property
    def size(self) -> int:
        """The number of pixels, 12 nside^2."""
        return 12 * self.nside**2

    @property
    def shape(self) -> tuple[int]:
        """The shape of a map."""
        return (self.size,)

    @property
    def pixel_area(self) -> float:
        """The area of one pixel, in steradians."""
        return 4 * np.pi / self.size

    @cached_property
    def ell(self) -> np.ndarray:
        """The multipole of each mode, of shape (modes,)."""
        return np.concatenate([np.arange(m, self.lmax + 1, dtype=np.int32) for m in range(self.lmax + 1)])

    @property
    def pixel_window(self) -> np.ndarray:
        """The HEALPix pixel window by multipole, of shape (lmax + 1,).

        That of polarisation is greater by the negligible fraction 0.19 / nside^2.
        """
        return tabulate_filter(build_healpix_window(self.nside), self.lmax)

    def to_map(self, modes: ArrayLike) -> np.ndarray:
        """Evaluate a field at the pixel centres.

        Parameters
        ----------
        modes : array_like, shape (modes,) or (2, modes)
            The field's a_lm.

        Returns
        -------
        numpy.ndarray, shape (12 nside^2,) or (2, 12 nside^2)
            The map, in the unit of `modes`.
        """
        return _transform_field(partial(synthesize_alm, **self._transform_options), modes, np.complex64)

    def to_modes(self, pixels: ArrayLike) -> np.ndarray:
        """Compute a_lm by summing over the pixels.

        The sum is exact for point masses at the pixel centres. `analyse_map` is the inverse of `to_map`.

        Parameters
        ----------
        pixels : array_like, shape (12 nside^2,) or (2, 12 nside^2)
            The map.

        Returns
        -------
        numpy.ndarray, shape (modes,) or (2, modes)
            The a_lm, in the unit of `pixels`.
        """
        modes = _transform_field(partial(project_onto_alm, **self._transform_options), pixels, np.float32)
        return modes * np.float32(self.pixel_area)

    @convert_arguments
    def analyse_map(self, pixels: np.ndarray) -> np.ndarray:
        """Invert `to_map`, by iterating `to_modes` if `lmax` exceeds 1.25 `nside`.

        Parameters
        ----------
        pixels : array_like, shape (12 nside^2,) or (2, 12 nside^2)
            The map.

        Returns
        -------
        numpy.ndarray, shape (modes,) or (2, modes)
            The a_lm, in the unit of `pixels`.
        """
        modes = self.to_modes(pixels)
        for _ in range(np.searchsorted(_ITERATION_THRESHOLDS, self.lmax / self.nside)):
            residual = self.to_map(modes)
            residual -= pixels
            modes -= self.to_modes(residual)
        return modes

    @convert_arguments
    def evaluate_modes(self, modes: np.ndarray, angles: np.ndarray) -> np.ndarray:
        """Evaluate a field at arbitrary points.

        Parameters
        ----------
        modes : array_like, shape (modes,) or (2, modes)
            The field's a_lm.
        angles : array_like, shape (points, 2)
            The colatitude and longitude of each point, in radians.

        Returns
        -------
        numpy.ndarray, shape (points,) or (2, points)
            The field's values, in the unit of `modes`.
        """

        def synthesise_points(alm: np.ndarray, spin: int) -> np.ndarray:
            return sht.synthesis_general(
                alm=alm,
                spin=spin,
                lmax=self.lmax,
                loc=angles,
                epsilon=_EVALUATION_TOLERANCE,
                nthreads=ALL_CORES,
            )

        return _transform_field(synthesise_points, modes, np.complex64)

    def filter_modes(self, modes: ArrayLike, table: ArrayLike) -> np.ndarray:
        """Multiply modes by an isotropic filter.

        Parameters
        ----------
        modes : array_like, shape (..., modes)
            The a_lm.
        table : array_like, shape (multipoles,)
            The filter by multipole, from 0 to at least `lmax`.

        Returns
        -------
        numpy.ndarray, shape (..., modes)
            The filtered a_lm.
        """
        return np.asarray(modes) * np.asarray(table, np.float32)[self.ell]

    @convert_arguments
    def compute_spectrum(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Compute the cross spectrum of two fields.

        Parameters
        ----------
        first, second : array_like, shape (modes,) or (2, modes)
            The fields' a_lm. Polarised fields give the mean of EE and BB.

        Returns
        -------
        numpy.ndarray, shape (lmax + 1,)
            C_l, in the product of the fields' units times steradians.
        """
        products = first.real * second.real + first.imag * second.imag
        if products.ndim > 1:
            products = products.mean(axis=0)
        sums = 2 * np.bincount(self.ell, products) - products[: self.lmax + 1]
        return sums / (2 * np.arange(self.lmax + 1) + 1)

    def draw_white_modes(self, random: np.random.Generator) -> np.ndarray:
        """Draw a Gaussian field with C_l = 1.

        Parameters
        ----------
        random : numpy.random.Generator
            The source of random numbers.

        Returns
        -------
        numpy.ndarray, shape (modes,)
            The field's a_lm.
        """
        modes = random.standard_normal(2 * self.ell.size, np.float32).view(np.complex64)
        modes[: self.lmax + 1] = modes[: self.lmax + 1].real * 2**0.5
        return modes * np.float32(0.5**0.5)

    def lens_temperature(self, temperature: np.ndarray, phi: np.ndarray) -> np.ndarray:
        """Evaluate a field at the end of the geodesic along grad phi from each pixel centre.

        Parameters
        ----------
        temperature, phi : numpy.ndarray, shape (modes,)
            The a_lm of the unlensed field and of the lensing potential.

        Returns
        -------
        numpy.ndarray, shape (12 nside^2,)
            The lensed map, in the unit of `temperature`.
        """
        deflection = synthesize_alm(
            np.asarray(phi, np.complex64)[None], spin=1, mode="DERIV1", **self._transform_options
        )
        ring_starts = np.append(get_ring_geometry(self.nside)["ringstart"].astype(int), self.size)
        chunk_edges = np.searchsorted(ring_starts, [*range(0, self.size, _LENSING_CHUNK_SIZE), self.size])
        lensed = np.empty(self.size, np.float32)
        for start, stop in pairwise(np.unique(chunk_edges)):
            pixel_range = slice(ring_starts[start], ring_starts[stop])
            angles = compute_deflected_angles(self.nside, slice(start, stop), deflection[:, pixel_range])
            lensed[pixel_range] = self.evaluate_modes(temperature, angles)
        return lensed

    @property
    def _transform_options(self) -> dict[str, Any]:
        return {
            "nside": self.nside,
            "lmax": self.lmax,
            "thread_count": ALL_CORES,
            "theta_interpol": self.lmax < _INTERPOLATION_THRESHOLD * self.nside,
        }


def _transform_field(transform: Callable[..., np.ndarray], values: ArrayLike, dtype: type) -> np.ndarray:
    """Apply a transform of ducc0 to `values` in `dtype`: with spin 0 to one row, and with spin 2 to two."""
    rows: np.ndarray = np.asarray(values, dtype)
    if rows.ndim == 1:
        return transform(rows[None], spin=0)[0]
    if rows.shape[:-1] != (2,):
        raise ValueError(
            f"a field must have shape (size,), or (2, size) if it is polarised, not {rows.shape}"
        )
    return transform(rows, spin=2)
