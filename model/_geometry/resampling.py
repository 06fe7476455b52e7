"""The effect on signal and noise of resampling a survey's native pixels onto an equal-area grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.ndimage import map_coordinates

from skymuse.model._geometry.filters import build_healpix_filter, pixel_window, plane_table
from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.linear_operators import Filter, Response, evaluate_response

# Knots along each side of the grid at which the native pixels' shape is tabulated.
KNOT_COUNT = 33
# As fractions of the Nyquist multipole: where the low-pass filter is 1/e, where it starts to ring around
# inpainted holes, and the highest usable multipole.
_CUTOFF, _RINGING_ONSET, _MAX_LMAX = 0.875, 0.79, 0.85
# Modes are cut if the transfer function's standard deviation over the grid is a larger fraction of its mean.
_MAX_TRANSFER_VARIATION = 0.02
# The change in the pixel window's amplitude at lmax below which it is simulated as uniform.
_NEGLIGIBLE_WINDOW_VARIATION = 1e-3


@dataclass(frozen=True, eq=False)
class PixelResponse:
    """A function of (ly, lx) that is fixed in cycles per native pixel, as a 2-D Fourier image is.

    Its multipoles are those of `Resampling.native_grid`, so it stretches with the pixels' width.
    """

    response: Response

    def __call__(self, ly: np.ndarray, lx: np.ndarray) -> np.ndarray:
        return evaluate_response(self.response, ly, lx)


@dataclass(frozen=True, eq=False)
class Resampling:
    """How a map was resampled: by an isotropic low-pass filter, evaluated at the new pixels' centres.

    The filter ends below the Nyquist multipole of both pixelisations, so resampling aliases nothing.

    Attributes
    ----------
    grid
        The new pixels.
    steps
        Shape (2, 2, `KNOT_COUNT`, `KNOT_COUNT`): for a step of one native row and of one native column,
        the displacement along the new y and x, in radians, at knots that span `grid`.
    native_shape
        The rows and columns of the full native map.
    """

    grid: FlatSky
    steps: np.ndarray
    native_shape: tuple[int, int]

    @cached_property
    def native_grid(self) -> FlatSky:
        """The full native map, with the rms size that its pixels have on `grid`."""
        sides = np.sqrt(np.mean(np.sum(self.steps**2, axis=1), axis=(1, 2)))
        return FlatSky(self.native_shape, tuple(np.degrees(sides) * 60))

    @property
    def low_pass(self) -> Filter:
        """The resampling's transfer function."""
        return Filter(build_healpix_filter(0, _CUTOFF * self.grid.nyquist).response, in_plane=True)

    @property
    def fill_lmax(self) -> float:
        """The multipole above which `low_pass` rings around holes."""
        return _RINGING_ONSET * self.grid.nyquist

    @cached_property
    def pixel_window(self) -> Filter:
        """The native pixel window, averaged over `grid`."""
        second_moments = np.mean(np.sum(self.steps**2, axis=0), axis=(1, 2))
        mean_pixel = FlatSky(self.native_shape, tuple(np.degrees(np.sqrt(second_moments)) * 60))
        return replace(pixel_window(mean_pixel), pixel=mean_pixel.pixel)

    def check_lmax(self, lmax: float) -> None:
        """Raise a `ValueError` if `low_pass` leaves too little of the multipoles below `lmax`."""
        if lmax > (limit := _MAX_LMAX * self.grid.nyquist):
            raise ValueError(
                f"lmax is {lmax:g}, but the map was reprojected onto {self.grid.pixel_arcmin[0]:.3g} arcmin "
                f"pixels, which hold multipoles up to {int(limit)}: lower lmax, or use finer pixels"
            )

    def crop(self, rows: range, columns: range) -> "Resampling":
        """Return the resampling of these rows and columns of `grid`."""
        knots = (np.linspace(part[0], part[-1], KNOT_COUNT) for part in (rows, columns))
        grid = FlatSky((len(rows), len(columns)), self.grid.pixel_arcmin)
        return Resampling(grid, self._interpolate(self.steps, *knots), self.native_shape)

    def average_response(self, response: Response, exponent: int) -> Response:
        """Return a response along the native axes as one along the new axes, averaged over `grid`.

        Parameters
        ----------
        response
            A table by multipole, which is returned as it is, or a function of the native (ly, lx).
        exponent
            The mean is that of this power: 2 for a transfer function, and 1 for a spectrum.
        """
        if not callable(response):
            return response
        powers = [values**exponent for values in self._sample_response(response, self.grid)]
        return plane_table(self.grid, np.mean(powers, axis=0) ** (1 / exponent))

    def find_cut_modes(
        self, box: FlatSky, transfer: Response | None, lx_min: float, ly_min: float
    ) -> np.ndarray:
        """Return the modes of `box` that cannot be used, because the native axes rotate across the grid.

        Those are the modes that are below `lx_min` or `ly_min` along the native axes anywhere, and those
        whose `transfer` varies from one position to another. The result has the shape of `box.ell`.
        """
        cut = np.zeros(box.ell.shape, bool)
        for axis, minimum in enumerate((ly_min, lx_min)):
            if minimum > 0:
                is_above, is_below = np.ones((2, *box.ell.shape), bool)
                for multipoles in self._sample_multipoles(box, is_per_pixel=False):
                    is_above &= multipoles[axis] >= minimum
                    is_below &= multipoles[axis] <= -minimum
                cut |= ~(is_above | is_below)
        if callable(transfer):
            samples = np.array(list(self._sample_response(transfer, box)))
            cut |= samples.std(axis=0) > _MAX_TRANSFER_VARIATION * np.abs(samples.mean(axis=0))
        return cut

    def compute_window_variation(self, box: FlatSky, lmax: float) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the terms that turn a signal with the mean `pixel_window` into one with the local window.

        A pixel whose second moments are M multiplies a mode by 1 - l' M l / 24, to first order.

        Returns
        -------
        list of (numpy.ndarray, numpy.ndarray)
            Pairs of a map on `box` and a response on its modes. The correction is the sum of each map
            times the signal filtered by that response. It is empty if that is negligible at `lmax`.
        """
        moments = np.einsum("aiyx,ajyx->ijyx", self.steps, self.steps)
        moments -= np.eye(2)[..., None, None] * moments.mean(axis=(2, 3), keepdims=True)
        if np.abs(moments).max() * lmax**2 / 24 < _NEGLIGIBLE_WINDOW_VARIATION:
            return []
        (yy, xy), (_, xx) = self._interpolate(moments, *map(np.arange, box.shape))
        products = (box.ly**2, 2 * box.ly * box.lx, box.lx**2)
        return [(-moment / 24, product) for moment, product in zip((yy, xy, xx), products, strict=True)]

    def _interpolate(self, values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return `values`, of shape (2, 2, knots, knots), at these rows and columns of `grid`."""
        scales = (KNOT_COUNT - 1) / (np.array(self.grid.shape) - 1)
        indices = np.meshgrid(rows * scales[0], columns * scales[1], indexing="ij")
        return np.array(
            [[map_coordinates(each, indices, order=1, mode="nearest") for each in pair] for pair in values]
        )

    def _sample_multipoles(self, box: FlatSky, is_per_pixel: bool) -> Iterator[list[np.ndarray]]:
        """Yield the native (ly, lx) of the modes of `box`, at the knots on both diagonals of `grid`.

        Rotation varies along a row and pixel width along a column, so the diagonals span both ranges.
        """
        knots = np.arange(KNOT_COUNT)
        for steps in np.moveaxis(self.steps[..., np.r_[knots, knots], np.r_[knots, knots[::-1]]], -1, 0):
            lengths = self.native_grid.pixel if is_per_pixel else np.linalg.norm(steps, axis=1)
            yield [(dy * box.ly + dx * box.lx) / size for (dy, dx), size in zip(steps, lengths, strict=True)]

    def _sample_response(self, response: Response, box: FlatSky) -> Iterator[np.ndarray]:
        """Yield `response` on the modes of `box`, at each knot of `_sample_multipoles`."""
        for ly, lx in self._sample_multipoles(box, isinstance(response, PixelResponse)):
            yield evaluate_response(response, ly, lx)
