"""Harmonic transforms of weighted maps, and the coupling of multipoles by the weights, in float64.

Modes are one-dimensional arrays of orthonormal coefficients, so a field's power in each is its C_l. The maps
of a spin-2 field have the modes of E. Maps have a leading axis of 1 or 2 components.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from ducc0 import misc, sht
from scipy.fft import irfft2, next_fast_len, rfft2
from scipy.ndimage import gaussian_filter1d

from skymuse.model import FlatSky
from skymuse.model._core.threads import POOL_AWARE, resolve_thread_count

# The mean radius of a square of unit side, which the mode at the origin represents.
_ORIGIN_RADIUS = 0.38
_WINDOW_SMOOTHING_OVER_SPACING = 0.6
_NUFFT_ACCURACY = 1e-6


class Transform(ABC):
    """The transforms of one set of pixels.

    Attributes
    ----------
    lmax : int
        The highest multipole.
    multipoles, multiplicity : numpy.ndarray, shape (modes,)
        The integer multipole of each mode, and the number of real modes that it represents.
    areas : float or numpy.ndarray
        The area of each pixel, in sr.
    total_area : float
        The area over which the modes are orthonormal.
    """

    lmax: int
    multipoles: np.ndarray
    multiplicity: np.ndarray
    areas: Any
    total_area: float

    @abstractmethod
    def analyse_maps(self, maps: np.ndarray) -> np.ndarray:
        """Return the modes of `maps`, by a sum over their pixels."""

    @abstractmethod
    def synthesize_maps(self, modes: np.ndarray, spin: int = 0) -> np.ndarray:
        """Return the maps of `modes`, at the pixels' centres."""

    @abstractmethod
    def analyse_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return a map of weights as `compute_coupling` takes it."""

    @abstractmethod
    def compute_coupling(
        self, first: np.ndarray, second: np.ndarray, filters: np.ndarray, spin: int
    ) -> np.ndarray:
        """Return the derivative by each C_l of the cross-power, summed over modes with each of `filters`.

        The fields have the weights `first` and `second`, and the spins 0 and `spin`. `filters` and the result
        have shape (filters, lmax + 1).
        """

    def sum_cross_power(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the sum of the cross-power over the modes of each multipole."""
        products = self.multiplicity * (first.real * second.real + first.imag * second.imag)
        return np.bincount(self.multipoles, products, self.lmax + 1)


class FlatTransform(Transform):
    """FFTs of a flat map, which is padded to twice its size unless it is periodic.

    `offset` is the wavenumber minus the multipole of the theory.
    """

    def __init__(self, grid: FlatSky, lmax: int, is_periodic: bool, offset: float) -> None:
        rows, columns = (side if is_periodic else next_fast_len(2 * side, real=True) for side in grid.shape)
        self._box = box = FlatSky((rows, columns), grid.pixel_arcmin)
        self._shape, self._is_periodic, self._offset = grid.shape, is_periodic, offset
        self._is_used = box.ell < lmax + 1
        self.lmax, self.areas, self.total_area = lmax, box.pixel_area, box.area
        self.multipoles = box.ell[self._is_used].astype(int)
        self.multiplicity = np.broadcast_to(box.multiplicity, box.ell.shape)[self._is_used]
        phase = 2 * np.arctan2(box.lx, box.ly)[self._is_used]
        self._spin_factors = {0: np.ones((1, phase.size)), 2: np.array([np.cos(phase), np.sin(phase)])}
        self._scale = box.pixel_area / box.area**0.5

    def analyse_maps(self, maps: np.ndarray) -> np.ndarray:
        modes = rfft2(np.asarray(maps, float), self._box.shape)[:, self._is_used]
        return self._scale * np.sum(self._spin_factors[2 * (len(maps) - 1)] * modes, axis=0)

    def synthesize_maps(self, modes: np.ndarray, spin: int = 0) -> np.ndarray:
        return self._synthesize_box(modes / self._scale, spin)[:, : self._shape[0], : self._shape[1]]

    def analyse_weights(self, weights: np.ndarray) -> np.ndarray:
        return rfft2(np.asarray(weights, float), self._box.shape, norm="ortho")

    def compute_coupling(
        self, first: np.ndarray, second: np.ndarray, filters: np.ndarray, spin: int
    ) -> np.ndarray:
        correlation = irfft2(first * second.conj(), self._box.shape)
        spacing = max(self._box.ly[1, 0], self._box.lx[0, 1])
        ell = self._box.ell[self._is_used]
        if not self._is_periodic:
            ell = np.where(ell > 0, ell, _ORIGIN_RADIUS * spacing)
        ell = np.clip(ell - self._offset, 0, self.lmax)
        below = np.minimum(ell.astype(int), self.lmax - 1)
        tables = np.zeros(filters.shape)
        for table, values in zip(tables, filters, strict=True):
            kernel = self._synthesize_box(values[self.multipoles], spin) * correlation
            weights = self.multiplicity * self.analyse_maps(kernel).real / self._scale
            table += np.bincount(below, weights * (below + 1 - ell), table.size)
            table += np.bincount(below + 1, weights * (ell - below), table.size)
        if self._is_periodic:
            return tables
        # A real sky has power between the box's modes. This kernel has no second moment, so it does not
        # change the sum with a smooth spectrum.
        width = _WINDOW_SMOOTHING_OVER_SPACING * spacing
        smooth = gaussian_filter1d(tables, width)
        return 2 * smooth - gaussian_filter1d(smooth, width)

    def _synthesize_box(self, modes: np.ndarray, spin: int) -> np.ndarray:
        factors = self._spin_factors[spin]
        planes = np.zeros((len(factors), *self._is_used.shape), complex)
        planes[:, self._is_used] = factors * modes
        return irfft2(planes, self._box.shape)


class SphereTransform(Transform):
    """Spherical harmonic transforms of pixels with the shape of `areas`.

    `geometry` has ducc0's description of rings, or the colatitude and longitude of each pixel as "loc".
    """

    def __init__(self, geometry: Mapping[str, Any], areas: np.ndarray, lmax: int) -> None:
        order, self.multipoles = np.triu_indices(lmax + 1)
        self.lmax, self.areas, self.total_area = lmax, areas, 4 * np.pi
        self.multiplicity = np.where(order > 0, 2.0, 1.0)
        self._geometry = {**geometry, "epsilon": _NUFFT_ACCURACY} if "loc" in geometry else geometry

    def analyse_maps(self, maps: np.ndarray) -> np.ndarray:
        project = sht.adjoint_synthesis_general if "loc" in self._geometry else sht.adjoint_synthesis
        weighted = (self.areas * np.asarray(maps, float)).reshape(len(maps), -1)
        return project(map=weighted, **self._get_options(2 * (len(maps) - 1)), **self._geometry)[0]

    def synthesize_maps(self, modes: np.ndarray, spin: int = 0) -> np.ndarray:
        synthesize = sht.synthesis_general if "loc" in self._geometry else sht.synthesis
        maps = synthesize(alm=modes[None], **self._get_options(spin), **self._geometry)
        return maps.reshape(-1, *self.areas.shape)

    def analyse_weights(self, weights: np.ndarray) -> np.ndarray:
        return self.analyse_maps(weights[None])

    def compute_coupling(
        self, first: np.ndarray, second: np.ndarray, filters: np.ndarray, spin: int
    ) -> np.ndarray:
        # Gauss-Legendre quadrature is exact for the product of three functions of the separation.
        count = 3 * self.lmax // 2 + 2
        meridian = {
            "theta": misc.GL_thetas(count),
            "phi0": np.zeros(count),
            "nphi": np.ones(count, np.uint64),
            "ringstart": np.arange(count, dtype=np.uint64),
            "mmax": 0,
        }
        norms = np.sqrt((2 * np.arange(self.lmax + 1) + 1) / (4 * np.pi))

        def compute_correlation(table: np.ndarray, spin: int) -> np.ndarray:
            return sht.synthesis(alm=(norms * table + 0j)[None], **self._get_options(spin), **meridian)

        spectrum = self.sum_cross_power(first, second) / (4 * np.pi * norms**2)
        weights = 4 * np.pi * misc.GL_weights(count, 1) * compute_correlation(spectrum, 0)
        kernels = (weights * compute_correlation(values, spin) for values in filters)
        return norms * np.array(
            [
                sht.adjoint_synthesis(map=each, **self._get_options(spin), **meridian)[0].real
                for each in kernels
            ]
        )

    def _get_options(self, spin: int) -> dict[str, Any]:
        mode = "GRAD_ONLY" if spin else "STANDARD"
        return {"spin": spin, "lmax": self.lmax, "mode": mode, "nthreads": resolve_thread_count(POOL_AWARE)}
