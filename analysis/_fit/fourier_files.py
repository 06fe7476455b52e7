"""Filters and spectra from tables by multipole, or from images on a map's Fourier modes."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from skymuse.analysis._io.images import is_image_file
from skymuse.analysis._settings.fit import (
    FitSettings,
)
from skymuse.model import FlatSky
from skymuse.model._geometry.filters import plane_table
from skymuse.model._geometry.linear_operators import (
    Response,
)
from skymuse.model._geometry.resampling import PixelResponse

# Limit on the relative L1 difference of a full-plane image between l and -l.
_MAX_ASYMMETRY = 0.2


def read_filter_or_spectrum(
    path: Path,
    settings: FitSettings,
    grid: FlatSky,
    read_table: Callable[..., np.ndarray],
    read_image: Callable[[Path], np.ndarray],
) -> Response:
    """Read a table by multipole, or an image on the Fourier modes of `grid`."""
    if not is_image_file(path):
        return read_table(path, int(settings.lmax), extended_lmax=int(grid.ell.max()) + 1)
    return convert_fourier_image(read_image(path), path, settings, grid)


def convert_fourier_image(values: np.ndarray, path: Path, settings: FitSettings, grid: FlatSky) -> Response:
    """Return the response that an image on the Fourier modes of `grid` holds."""
    if values.shape == grid.shape:
        values = _shift_origin_to_corner(values, settings.fourier_origin, path)
    elif values.shape != grid.ell.shape:
        raise ValueError(
            f"{path} has shape {values.shape}, but the modes have {grid.shape} or {grid.ell.shape}"
        )
    # Surveys store NaN for the modes that their filter removes.
    return PixelResponse(plane_table(grid, np.where(np.isfinite(values), values, 0)))


def _shift_origin_to_corner(values: np.ndarray, origin: str | None, path: Path) -> np.ndarray:
    """Return a full-plane image in the order of `numpy.fft.fft2`, after checking its symmetry about l = 0."""
    if origin is None:
        raise ValueError(
            f"give the position of l = 0 in {path}: --fourier-origin corner, as from numpy.fft.fft2, or "
            "centre, as after fftshift"
        )
    if origin == "centre":
        values = np.fft.ifftshift(values)
    mirrored = np.roll(values[::-1, ::-1], 1, (0, 1))
    if np.nansum(np.abs(values - mirrored)) > _MAX_ASYMMETRY * np.nansum(np.abs(values)):
        raise ValueError(f"{path} differs between l and -l: check --fourier-origin")
    return values
