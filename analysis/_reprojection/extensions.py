"""The FITS extensions in which a patch of a cylindrical map stores its resampling and its settings."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from skymuse.analysis._io.fits_files import open_fits
from skymuse.analysis._io.images import Image
from skymuse.analysis._io.paths import split_extension
from skymuse.model import FlatSky
from skymuse.model._geometry.resampling import Resampling

RESAMPLING = "RESAMPLING"
FORMAT_VERSION = 1


def build_resampling_hdu(resampling: Resampling, settings: dict[str, Any]) -> fits.ImageHDU:
    """Return the extension that holds `resampling`, and the `settings` that a fit of the patch inherits.

    Paths in `settings` are relative to the patch's directory.
    """
    hdu = fits.ImageHDU(resampling.steps, name=RESAMPLING)
    hdu.header["SKYMUSE"] = FORMAT_VERSION, "format version"
    hdu.header["PIXEL"] = resampling.grid.pixel_arcmin[0], "arcmin"
    hdu.header["NATROWS"] = resampling.native_shape[0], "rows of the native map"
    hdu.header["NATCOLS"] = resampling.native_shape[1], "columns of the native map"
    hdu.header["SETTINGS"] = json.dumps(settings)
    return hdu


def read_resampling(image: Image) -> Resampling:
    """Return the resampling of an image in a file that has the extension `RESAMPLING`."""
    header, steps = _read_extension(Path(image.name))
    grid = FlatSky((image.shape[-2], image.shape[-1]), header["PIXEL"])
    return Resampling(grid, steps, (header["NATROWS"], header["NATCOLS"]))


def read_stored_settings(path: Path) -> dict[str, Any]:
    """Return the unvalidated settings of `fit` in the extension `RESAMPLING` of the file at `path`."""
    return json.loads(_read_extension(path)[0]["SETTINGS"])


def _read_extension(source: Path) -> tuple[fits.Header, np.ndarray]:
    path, _ = split_extension(source)
    with open_fits(path) as hdus:
        header = hdus[RESAMPLING].header
        if header.get("SKYMUSE") != FORMAT_VERSION:
            raise ValueError(
                f"the {RESAMPLING} extension of {path} has format version {header.get('SKYMUSE')}, and "
                f"not {FORMAT_VERSION}: upgrade skymuse"
            )
        return header, np.array(hdus[RESAMPLING].data, float)
