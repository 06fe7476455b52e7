"""Band-limited resampling of a range of a CAR or CEA map's pixels onto a ZEA grid."""

from copy import copy

import ducc0
import numpy as np
from astropy.wcs import WCS
from scipy import fft, ndimage

from skymuse.analysis._inpainting import inpaint_image
from skymuse.analysis._io.images import Image
from skymuse.analysis._io.projections import MAX_PATCH_RADIUS, MAX_PIXELS
from skymuse.analysis._reprojection.pixelisation import Pixelisation
from skymuse.analysis.geometry import build_equal_area_wcs
from skymuse.model import FlatSky
from skymuse.model._core.blank_values import is_missing
from skymuse.model._geometry.flat_sky import ARCMIN
from skymuse.model._geometry.linear_operators import evaluate_response
from skymuse.model._geometry.resampling import KNOT_COUNT, Resampling
from skymuse.model._geometry.sky_coordinates import compute_coordinates
from skymuse.model._observation.noise import find_deep_pixels

# Reprojection takes about 60 bytes for each native pixel.
MAX_NATIVE_PIXELS = 2**27
# Nearer a pole, a margin in longitude would span the whole parallel.
MAX_LATITUDE = np.radians(87)
# In new pixels: the width of the margin in which the extrapolated map is tapered to its mean.
_MARGIN_WIDTH = 12
_NUFFT_TOLERANCE = 1e-7
# Inpainting takes the map's power to fall by this exponent, as the CMB's does, to a white level at this
# fraction of the new Nyquist multipole.
_SMOOTHING_EXPONENT = 6
_SMOOTHING_KNEE = 0.65
_SMOOTHING_STEP_COUNT = 24
_OUTLINE_POINT_COUNT = 65
_NEIGHBOURHOOD = ndimage.generate_binary_structure(2, 1)
_SIZE_ADVICE = "give a smaller --box, or cut the map with `skymuse patches`"


class Reprojection:
    """A range of a cylindrical map's rows and columns, and the smallest ZEA grid that contains it.

    It has the interface of `Cut`. Each new pixel is the sum of the native pixels, times their areas, under
    the kernel of `Resampling.low_pass`. That sum is the exact convolution, because the kernel has no
    modes above the native Nyquist multipole, and a non-uniform FFT evaluates it. Masked pixels and a
    margin around the range are inpainted first, and the new pixels that touch them are dropped.

    Parameters
    ----------
    pixelisation
        The pixels of the entire map.
    rows, columns
        The native pixels to use. Rows beyond `MAX_LATITUDE` are left out.
    pixel_arcmin
        The side of the new pixels. It is raised to the longest side of any native pixel.

    Attributes
    ----------
    grid
        The new pixels, with their WCS and their `Resampling`.
    coverage
        1 for the new pixels that lie inside the range, and otherwise 0.

    Raises
    ------
    ValueError
        If the range is too large for one flat grid.
    """

    binning = (1, 1)

    def __init__(self, pixelisation: Pixelisation, rows: range, columns: range, pixel_arcmin: float) -> None:
        self._pixelisation = pixelisation
        self.shape = pixelisation.shape
        latitudes = pixelisation.compute_latitudes(np.array(rows))
        if not (is_usable := np.abs(latitudes) < MAX_LATITUDE).any():
            raise ValueError(f"latitudes beyond {np.degrees(MAX_LATITUDE):g} degrees cannot be reprojected")
        self.rows = rows[np.argmax(is_usable) :][: is_usable.sum()]
        self.columns = columns
        sides = np.array(pixelisation.compute_pixel_sides(latitudes[is_usable]))
        self._pixel = max(pixel_arcmin * ARCMIN, sides.max())
        self._margins = np.ceil(_MARGIN_WIDTH * self._pixel / sides.min(axis=1)).astype(int)
        window = [
            np.arange(indices.start - margin, indices.stop + margin)
            for indices, margin in zip((self.rows, columns), self._margins, strict=True)
        ]
        if window[1].size > pixelisation.period:
            raise ValueError(f"the map spans all longitudes, so it is no flat patch: {_SIZE_ADVICE}")
        self.grid = self._build_grid(window[0].size * window[1].size)
        self._locate_pixels(*window)
        self._is_inpainted = np.zeros(self._box.shape, bool)
        self.coverage = self.combine_weights(np.ones((len(self.rows), len(columns)), np.float32))

    def read_blocks(self, image: Image, plane: int, role: str) -> np.ndarray:
        """Return the native pixels of the range from any image on the map's pixels, with NaN outside it."""
        return self._pixelisation.read_pixels(image, plane, self.rows, self.columns, role)

    def exclude_pixels(self, keep: np.ndarray) -> "Reprojection":
        """Return a copy that ignores the native values inside the holes of `keep`, a mask on `grid`.

        The holes' outermost pixels, which `combine_weights` added, are not inpainted.
        """
        reprojection = copy(self)
        is_dropped = np.ones(self._box.shape, bool)
        is_dropped[self._patch] = ~keep
        reprojection._is_inpainted = ndimage.binary_erosion(is_dropped, _NEIGHBOURHOOD, border_value=1)
        return reprojection

    def combine_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return, on `grid`, the minimum native weight in each pixel and its four neighbours. NaN is 0."""
        padded = self._pad_margins(np.nan_to_num(weights).astype(np.float32), 0).ravel()
        minima = padded[self._nearest_native]
        np.minimum.at(minima, self._box_indices, padded)
        minima = ndimage.grey_erosion(minima.reshape(self._box.shape), footprint=_NEIGHBOURHOOD)
        return minima[self._patch].astype(float)

    def combine_variances(self, variances: np.ndarray) -> np.ndarray:
        """Return the variance on `grid` of white noise with these native variances, before the low-pass."""
        levels = (self._pad_margins(variances, 0) * self._areas).ravel()
        sums = np.bincount(self._box_indices, levels, self._box.size) + levels[self._nearest_native]
        counts = np.bincount(self._box_indices, minlength=self._box.size) + 1
        return (sums / counts).reshape(self._box.shape)[self._patch]

    def combine_pixels(self, values: np.ndarray) -> np.ndarray:
        """Return the map on `grid`, with NaN in the pixels that touch a native one without a value."""
        is_observed = find_observed_pixels(values)
        is_known = self._pad_margins(is_observed, False)
        is_known &= ~self._is_inpainted.ravel()[self._box_indices].reshape(is_known.shape)
        if not is_known.any():
            return np.full(self.grid.shape, np.nan)
        window = self._pad_margins(values, 0)
        mean = np.float32(window[is_known].mean(dtype=float))
        window = np.where(is_known, window - mean, 0)
        taper = np.outer(*map(_compute_taper, window.shape, self._margins))
        inpaint_image(window, is_known)
        window = self._smooth_inpainting(window * taper, is_known) * taper * self._areas
        modes = ducc0.nufft.nu2u(
            points=window.ravel().astype(complex),
            coord=self._positions,
            forward=True,
            epsilon=_NUFFT_TOLERANCE,
            # Threads would sum in a varying order, and a stored fit recognises its map by a digest.
            nthreads=1,
            out=np.empty(self._box.shape, complex),
            periodicity=self._box.shape,
            fft_order=True,
        )
        assert self.grid.resampling is not None
        low_pass = evaluate_response(self.grid.resampling.low_pass.response, self._box.ly, self._box.lx)
        pixels = fft.irfft2(modes[:, : self._box.lx.size] * low_pass, self._box.shape)[self._patch] + mean
        is_valid = self.coverage if is_observed.all() else self.combine_weights(is_observed)
        return np.where(is_valid > 0, pixels.astype(np.float32), np.nan).astype(float)

    def combine_polarisation(self, values: np.ndarray) -> np.ndarray:
        """Return `combine_pixels` of Q and U, which refer to north and have COSMO signs, as does the result.

        North rotates across the range, so filtering Q and U as scalars would convert E to B near the
        cutoff. They are filtered in the frame that is parallel-transported from the centre.
        """
        pixelisation = self._pixelisation
        is_observed = find_observed_pixels(values[0]) & find_observed_pixels(values[1])
        polarisation = np.where(is_observed, values[0] + 1j * values[1], np.nan).astype(np.complex64)
        polarisation *= self._compute_transport_phases(
            pixelisation.compute_latitudes(np.array(self.rows))[:, None],
            pixelisation.compute_longitudes(np.array(self.columns)),
        )
        resampled = self.combine_pixels(polarisation.real) + 1j * self.combine_pixels(polarisation.imag)
        longitudes, latitudes = np.radians(compute_coordinates(self.grid.wcs, *np.indices(self.grid.shape)))
        resampled *= self._compute_transport_phases(latitudes, longitudes).conj()
        return np.stack([resampled.real, resampled.imag]).astype(np.float32).astype(float)

    def _compute_transport_phases(self, latitudes: np.ndarray, longitudes: np.ndarray) -> np.ndarray:
        """Return the factor on Q + iU from the local meridian to the transported meridian of the centre."""
        latitude, half_offsets = self._centre[0], (longitudes - self._centre[1]) / 2
        # By Napier's analogies, this is half the change in bearing along the geodesic from the centre.
        half_angles = np.arctan2(
            np.sin(half_offsets) * np.sin((latitudes + latitude) / 2),
            np.cos(half_offsets) * np.cos((latitudes - latitude) / 2),
        )
        return np.exp(4j * half_angles.astype(np.float32))

    def _smooth_inpainting(self, window: np.ndarray, is_known: np.ndarray) -> np.ndarray:
        """Return `window` with unknown values that continue the slope and curvature of the known ones.

        Harmonic inpainting leaves a discontinuous slope, whose ringing correlates with the sky and biases
        TT. This lowers the power above a knee by Nesterov's gradient descent, which is linear in the map.
        """
        assert self.grid.resampling is not None
        row_count, column_count = (fft.next_fast_len(side, real=True) for side in window.shape)
        native = FlatSky((row_count, column_count), self.grid.resampling.native_grid.pixel_arcmin)
        knee = _SMOOTHING_KNEE * self.grid.nyquist
        gain = (1 / (1 + (native.ell / knee) ** _SMOOTHING_EXPONENT)).astype(np.float32)
        padding = native.compute_pad_widths(window.shape)
        is_unknown = ~np.pad(is_known, padding)
        padded = np.pad(window, padding)
        previous = padded[is_unknown]
        for step in range(_SMOOTHING_STEP_COUNT):
            current = fft.irfft2(fft.rfft2(padded) * gain, native.shape)[is_unknown]
            padded[is_unknown] = current + step / (step + 3) * (current - previous)
            previous = current
        padded[is_unknown] = previous
        return padded[: window.shape[0], : window.shape[1]]

    def _pad_margins(self, values: np.ndarray, fill_value: float) -> np.ndarray:
        """Return native `values` with margins of `fill_value`."""
        return np.pad(values, [(margin, margin) for margin in self._margins], constant_values=fill_value)

    def _build_grid(self, native_count: int) -> FlatSky:
        """Return the new grid, and set `_centre` to the latitude and longitude of its centre."""
        edges = [
            np.linspace(indices.start, indices.stop, _OUTLINE_POINT_COUNT) - 0.5
            for indices in (self.rows, self.columns)
        ]
        latitudes = self._pixelisation.compute_latitudes(edges[0])[:, None]
        longitudes = self._pixelisation.compute_longitudes(edges[1])
        self._centre = np.array([latitudes.mean(), longitudes.mean()])
        for _ in range(3):
            y, _ = self._project_coordinates(latitudes, longitudes)
            self._centre[0] += (y.max() + y.min()) / 2 * self._pixel
        y, x = self._project_coordinates(latitudes, longitudes)
        if not (radius := np.hypot(y, x).max() * self._pixel) <= MAX_PATCH_RADIUS:
            raise ValueError(
                f"the map reaches {np.degrees(radius):.0f} degrees from its centre, and a flat grid allows "
                f"{np.degrees(MAX_PATCH_RADIUS):.0f}: {_SIZE_ADVICE}"
            )
        # The outermost pixels on each side would be dropped in any case.
        rows, columns = (max(int(2 * np.abs(offsets).max()) - 2, 4) for offsets in (y, x))
        grid = FlatSky((rows, columns), self._pixel / ARCMIN)
        if native_count > MAX_NATIVE_PIXELS or grid.size > MAX_PIXELS:
            raise ValueError(
                f"reprojecting {native_count} pixels onto {grid.size} is over the limits of "
                f"{MAX_NATIVE_PIXELS} and {MAX_PIXELS}: {_SIZE_ADVICE}"
            )
        latitude, longitude = np.degrees(self._centre)
        wcs = build_equal_area_wcs(grid, (longitude % 360, latitude))
        native = self._pixelisation.wcs.wcs
        wcs.wcs.ctype = [name[:-3] + "ZEA" for name in native.ctype]
        wcs.wcs.radesys, wcs.wcs.equinox = native.radesys, native.equinox
        wcs.wcs.set()
        resampling = Resampling(grid, self._compute_steps(grid, wcs), self.shape)
        return FlatSky(grid.shape, grid.pixel_arcmin, wcs, resampling)

    def _compute_steps(self, grid: FlatSky, wcs: WCS) -> np.ndarray:
        """Return `Resampling.steps`, by central differences."""
        knots = np.meshgrid(*(np.linspace(0, side - 1, KNOT_COUNT) for side in grid.shape[::-1]))
        longitudes, latitudes = np.radians(wcs.wcs_pix2world(*knots, 0))
        latitudes = np.clip(latitudes, -MAX_LATITUDE, MAX_LATITUDE)
        row_step, column_step = self._pixelisation.step
        heights = np.sign(row_step) * self._pixelisation.compute_pixel_sides(latitudes)[0]
        return self._pixel * np.array(
            [
                self._project_coordinates(latitudes + north / 2, longitudes + east / 2)
                - self._project_coordinates(latitudes - north / 2, longitudes - east / 2)
                for north, east in ((heights, 0), (0, column_step))
            ]
        )

    def _locate_pixels(self, rows: np.ndarray, columns: np.ndarray) -> None:
        """Set the periodic box that holds these native rows and columns, and their positions in it."""
        pixelisation = self._pixelisation
        latitudes = pixelisation.compute_latitudes(rows)[:, None]
        offsets = self._project_coordinates(latitudes, pixelisation.compute_longitudes(columns)).reshape(
            2, -1
        )
        shape = np.array(self.grid.shape)
        padding = np.ceil(np.maximum(np.abs(offsets).max(axis=1) - shape / 2, 0)).astype(int) + 1
        row_count, column_count = (fft.next_fast_len(int(side), real=True) for side in shape + 2 * padding)
        self._box = FlatSky((row_count, column_count), self.grid.pixel_arcmin)
        self._patch = tuple(slice(start, start + side) for start, side in zip(padding, shape, strict=True))
        offsets += (padding + (shape - 1) / 2)[:, None]
        self._positions = np.ascontiguousarray(offsets.T)
        box_rows, box_columns = np.rint(offsets, out=offsets)
        self._box_indices = (box_rows * column_count + box_columns).astype(np.intp)
        self._areas = np.prod(pixelisation.compute_pixel_sides(latitudes), axis=0) / self._pixel**2
        # A margin's rows beyond a pole are clipped to it, and hold no sky.
        self._areas[np.abs(latitudes) == np.pi / 2] = 0

        # A new pixel that is no larger than the native ones may contain none of their centres.
        assert self.grid.wcs is not None
        y, x = np.indices(self._box.shape).reshape(2, -1) - padding[:, None]
        longitudes, latitudes = np.radians(self.grid.wcs.wcs_pix2world(x, y, 0))
        nearest = (
            pixelisation.find_rows(latitudes) - rows[0],
            pixelisation.find_columns(longitudes, columns.mean()) - columns[0],
        )
        self._nearest_native = np.ravel_multi_index(
            tuple(np.rint(nearest).astype(int)), (rows.size, columns.size), mode="clip"
        )

    def _project_coordinates(self, latitudes: np.ndarray, longitudes: np.ndarray) -> np.ndarray:
        """Return the ZEA y and x in new pixels from the centre, stacked.

        The trigonometry is done before broadcasting, which WCSLIB cannot do.
        """
        sine, cosine = np.sin(self._centre[0]), np.cos(self._centre[0])
        meridional = np.cos(latitudes) * np.cos(longitudes - self._centre[1])
        scale = np.sqrt(2 / np.maximum(1 + sine * np.sin(latitudes) + cosine * meridional, 1e-12))
        offsets = np.stack(
            [
                cosine * np.sin(latitudes) - sine * meridional,
                np.cos(latitudes) * np.sin(self._centre[1] - longitudes),
            ]
        )
        offsets *= scale / self._pixel
        return offsets


def find_observed_pixels(values: np.ndarray) -> np.ndarray:
    """Return False for the pixels of a map that are not finite, UNSEEN, or in a 2 x 2 block of zeros."""
    is_observed = ~is_missing(values)
    is_zero = values == 0
    is_block = is_zero[:-1, :-1] & is_zero[1:, :-1] & is_zero[:-1, 1:] & is_zero[1:, 1:]
    for rows in (np.s_[:-1], np.s_[1:]):
        for columns in (np.s_[:-1], np.s_[1:]):
            is_observed[rows, columns] &= ~is_block
    return is_observed


def find_deep_interior(grid: FlatSky, inverse_variance: np.ndarray) -> np.ndarray:
    """Return a mask without the shallow pixels and their neighbours, into which their noise would spread."""
    is_shallow = (inverse_variance > 0) & ~find_deep_pixels(grid.shape, inverse_variance)
    return (inverse_variance > 0) & ~ndimage.binary_dilation(is_shallow, _NEIGHBOURHOOD)


def _compute_taper(length: int, margin: int) -> np.ndarray:
    """Return a window that rises as sin^2 over `margin` samples at each end."""
    distances = np.minimum(np.arange(length), np.arange(length)[::-1]) + 0.5
    return np.sin(np.pi / 2 * np.minimum(distances / margin, 1), dtype=np.float32) ** 2
