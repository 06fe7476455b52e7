"""The images of a lensing fit's data, mask and convergence."""

from pathlib import Path

import healpy
import numpy as np
from astropy.io import fits
from astropy.wcs import WCS
from scipy import ndimage

from skymuse.analysis._fit.curved_maps import is_healpix_file
from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._plotting import format_band_labels
from skymuse.analysis._reports.images import MapImage, blank_masked_pixels, plot_images
from skymuse.analysis._reports.page import HtmlPage
from skymuse.model import MultiBandModel

# The quadratic estimate is not filtered, so it is shown smoothed by a Gaussian of this standard deviation.
_QUADRATIC_SMOOTHING_PIXELS = 4


def add_data_images(page: HtmlPage, inputs: FitInputs) -> None:
    """Add an image of each Stokes parameter in each band, and of the mask."""
    model, stokes = inputs.model, inputs.model.stokes
    keep = np.asarray(model.observation.keep, bool)
    band_labels = [""]
    if isinstance(model, MultiBandModel):
        frequencies = model.frequencies_ghz
        band_labels = [f", {label}" for label in format_band_labels(frequencies, len(frequencies))]
    pixels = np.reshape(inputs.sky.pixels, (len(band_labels), len(stokes), *keep.shape))
    images = [
        MapImage(f"{letter}{band_label} [μK]", blank_masked_pixels(values, keep))
        for band_label, band in zip(band_labels, pixels, strict=True)
        for letter, values in zip(stokes, band, strict=True)
    ]
    images.append(MapImage("Mask (1 = fitted)", keep.astype(np.float32), is_weight=True))
    caption = "The data as they were fitted, less their means. Masked pixels are grey."
    if "U" in stokes:
        caption += " U has the sign convention of HEALPix."
    page.add_figure("", caption, plot_images(images, inputs.sky.wcs), "data")


def add_convergence_images(page: HtmlPage, directory: Path) -> None:
    """Add the images of the convergence maps that `directory` holds."""
    if (path := directory / "quadratic_kappa.fits").is_file():
        pixels, wcs = _read_result_map(path)
        images = [MapImage("Convergence", ndimage.gaussian_filter(pixels, _QUADRATIC_SMOOTHING_PIXELS))]
        caption = f"{path.name}, smoothed by a Gaussian of sigma = {_QUADRATIC_SMOOTHING_PIXELS} pixels."
    elif (path := directory / "map_kappa.fits").is_file():
        pixels, wcs = _read_result_map(path)
        images = [MapImage("Convergence, Wiener-filtered", pixels)]
        caption = (
            f"{path.name}, the maximum a posteriori convergence. It is biased low and has a mean field, so "
            "cross-correlate unbiased_kappa.fits instead, under the weight kappa_window.fits."
        )
        if (window_path := directory / "kappa_window.fits").is_file():
            window, _ = _read_result_map(window_path)
            images.append(MapImage("Weight for cross-correlation", window, is_weight=True))
    else:
        page.add_paragraph("The convergence is not shown, since its FITS file is missing.")
        return
    page.add_figure("", caption, plot_images(images, wcs), "maps")


def _read_result_map(path: Path) -> tuple[np.ndarray, WCS | None]:
    """Return the pixels of a map that a fit wrote, and the WCS of an image."""
    if is_healpix_file(path):
        return healpy.read_map(path), None
    pixels, header = fits.getdata(path, header=True, memmap=False)
    return pixels.astype(np.float32), WCS(header, fix=False)
