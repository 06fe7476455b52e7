"""The figure of flat and HEALPix maps."""

from collections.abc import Sequence
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from astropy.wcs import WCS
from matplotlib.figure import Figure

from skymuse.analysis.sphere.plots import draw_map

MAX_IMAGE_COUNT = 27
_FIGURE_WIDTH_INCHES = 11
# A larger image is subsampled to this many pixels along its longer side.
_MAX_SIDE = 1200
_COLOUR_QUANTILE = 0.995
# The limits of a panel's height over its width.
_ASPECT_RANGE = (0.25, 1.3)


class MapImage(NamedTuple):
    """A map of shape (rows, columns), or (pixels,) in RING order, which is NaN where it is not shown.

    A weight has a grey scale from 0 to 1, and any other map a scale that is symmetric about 0.
    """

    title: str
    pixels: np.ndarray
    is_weight: bool = False


def plot_images(images: Sequence[MapImage], wcs: WCS | None = None) -> Figure:
    """Plot the first `MAX_IMAGE_COUNT` of `images`, on the sky coordinates of any `wcs` of flat maps."""
    images = images[:MAX_IMAGE_COUNT]
    shape = images[0].pixels.shape
    is_healpix = len(shape) == 1
    aspect = 0.5 if is_healpix else float(np.clip(shape[0] / shape[1], *_ASPECT_RANGE))
    column_count = 2 if len(images) <= 4 or aspect <= 0.5 else 3
    row_count = ceil(len(images) / column_count)
    panel_width = _FIGURE_WIDTH_INCHES / column_count
    figure_size = panel_width * min(column_count, len(images)), row_count * (0.7 * panel_width * aspect + 0.9)
    figure = Figure(figure_size)
    # The layout does not reserve space for the title of Astropy's axes.
    figure.set_layout_engine("constrained", h_pad=0.15)
    has_coordinates = wcs is not None and wcs.has_celestial
    projection: Any = "mollweide" if is_healpix else wcs.celestial if wcs and has_coordinates else None
    for number, image in enumerate(images, start=1):
        axes = figure.add_subplot(row_count, min(column_count, len(images)), number, projection=projection)
        limits, colours = ((0.0, 1.0), "gray") if image.is_weight else (_choose_limits(image), "RdBu_r")
        if is_healpix:
            draw_map(axes, image.pixels, "", limits, colours)
        else:
            stride = ceil(max(shape) / _MAX_SIDE)
            extent = (-0.5, shape[1] - 0.5, -0.5, shape[0] - 0.5)
            artist = axes.imshow(
                image.pixels[::stride, ::stride], colours, origin="lower", extent=extent, clim=limits
            )
            figure.colorbar(artist, ax=axes, shrink=0.8)
            if has_coordinates:
                _label_sky_axes(axes)
            else:
                axes.set(xlabel="column", ylabel="row")
        axes.set_facecolor("0.6")
        axes.set_title(image.title, parse_math=False)
    return figure


def _label_sky_axes(axes: Any) -> None:
    """Label Astropy's `axes` with the names of their coordinates, and with ticks in degrees."""
    for coordinate, name in zip(axes.coords, axes.wcs.wcs.ctype, strict=True):
        coordinate.set_format_unit("deg", decimal=True)
        coordinate.set_axislabel(name.partition("-")[0], parse_math=False)
        coordinate.set_ticklabel(exclude_overlapping=True)


def _choose_limits(image: MapImage) -> tuple[float, float]:
    values = np.abs(image.pixels[np.isfinite(image.pixels)])
    limit = float(np.quantile(values, _COLOUR_QUANTILE)) if values.any() else 1.0
    return -limit, limit


def blank_masked_pixels(pixels: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """Return a map minus its mean over the pixels to `keep`, with NaN in the others."""
    return np.where(keep, pixels - np.mean(pixels[keep]), np.nan)
