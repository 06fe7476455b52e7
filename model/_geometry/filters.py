"""The beams, pixel windows, passbands and tapers that maps go through."""

from collections.abc import Callable

import numpy as np
from jax.typing import ArrayLike
from scipy.ndimage import map_coordinates
from scipy.special import diric

from skymuse.model._core.arguments import convert_arguments, get_array_module
from skymuse.model._geometry.flat_sky import ARCMIN, FlatSky
from skymuse.model._geometry.linear_operators import Filter, Mask, Operator


def plane_table(grid: FlatSky, values: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Interpolate values on a grid's Fourier modes, so that they can be used on a padded grid.

    Parameters
    ----------
    grid : FlatSky
        The map's pixels.
    values : array_like, shape (rows, columns) or (rows, columns // 2 + 1)
        A transfer function or a spectrum, in the layout of `numpy.fft.fft2` or `numpy.fft.rfft2`.

    Returns
    -------
    callable
        The bilinear interpolant, as a function of (ly, lx).

    Raises
    ------
    ValueError
        If `values` has neither shape.
    """
    if np.shape(values) not in (grid.shape, grid.ell.shape):
        raise ValueError(f"a 2-D table needs shape {grid.shape} or {grid.ell.shape}, not {np.shape(values)}")
    half_plane = np.asarray(values, float)[:, : grid.lx.size]

    def interpolate_values(ly: np.ndarray, lx: np.ndarray) -> np.ndarray:
        rows = np.where(lx < 0, -ly, ly) / grid.ly[1, 0]
        columns = np.minimum(np.abs(lx) / grid.lx[0, 1], grid.lx.size - 1)
        return map_coordinates(half_plane, np.broadcast_arrays(rows, columns), order=1, mode="grid-wrap")

    return interpolate_values


def gaussian_beam(fwhm_arcmin: ArrayLike) -> Filter:
    """Build the filter of a Gaussian beam.

    Parameters
    ----------
    fwhm_arcmin : float
        Its full width at half maximum, in arcmin. It may be a value from `numpyro.sample`.

    Returns
    -------
    Filter
        exp(-l^2 sigma^2 / 2).
    """
    return Filter(lambda ly, lx: _compute_gaussian_response(fwhm_arcmin, ly**2 + lx**2))


def tabulate_gaussian_beam(fwhm_arcmin: float, lmax: int, spin: int = 0) -> np.ndarray:
    """Return b_l = exp(-(l (l + 1) - spin^2) sigma^2 / 2) of a Gaussian beam on the sphere, from l = 0."""
    ell = np.arange(lmax + 1)
    return _compute_gaussian_response(fwhm_arcmin, ell * (ell + 1.0) - spin**2)


def _compute_gaussian_response(fwhm_arcmin: ArrayLike, squared_wavenumber: np.ndarray) -> np.ndarray:
    """Return exp(-squared_wavenumber sigma^2 / 2), which is a JAX array if `fwhm_arcmin` is one."""
    xp = get_array_module(fwhm_arcmin)
    variance = (xp.asarray(fwhm_arcmin, float) * ARCMIN) ** 2 / (8 * np.log(2))
    return xp.exp(-squared_wavenumber * variance / 2)


def pixel_window(grid: FlatSky) -> Filter:
    """Build the filter that averages the sky over each pixel.

    Parameters
    ----------
    grid : FlatSky
        The map's pixels.

    Returns
    -------
    Filter
        The product of two sinc functions, marked as the step at which power is aliased.
    """
    height, width = np.divide(grid.pixel, 2 * np.pi)
    return Filter(lambda ly, lx: np.sinc(ly * height) * np.sinc(lx * width), aliases=True, in_plane=True)


@convert_arguments
def ilc_history(grid: FlatSky, source_mask: np.ndarray, nside: int = 8192) -> list[Operator]:
    """Build the history of the ILC patches of Doohan et al. (their Eq. 2.4).

    Parameters
    ----------
    grid : FlatSky
        The map's pixels.
    source_mask : array_like, shape (rows, columns)
        The mask that was applied on the sphere, with 1 for keep.
    nside : int
        The resolution of the HEALPix maps.

    Returns
    -------
    list of Filter or Mask
        The mask, the smooth bandpass, two HEALPix pixel windows and the flat pixel window.
    """
    window = build_healpix_window(nside)
    return [Mask(source_mask), build_healpix_filter(), window, window, pixel_window(grid)]


def build_block_average(grid: FlatSky, binning: tuple[int, int]) -> Filter:
    """Return the filter that averages `binning` rows and columns of point samples in each pixel."""
    height, width = np.divide(grid.pixel, binning)
    return Filter(
        lambda ly, lx: np.abs(diric(ly * height, binning[0]) * diric(lx * width, binning[1])),
        aliases=True,
        in_plane=True,
    )


def build_healpix_window(nside: int) -> Filter:
    """Return a fit to the HEALPix temperature pixel window, accurate to 0.1% up to l = 3 `nside`."""

    def compute_response(ly: np.ndarray, lx: np.ndarray) -> np.ndarray:
        ell = np.hypot(ly, lx)
        scaled = ell * (ell + 1) / nside**2
        return np.exp(-scaled * (0.04659 + 2.1e-4 * scaled))

    return Filter(compute_response)


def build_healpix_filter(low: float = 50.0, high: float = 4200.0) -> Filter:
    """Return the smooth bandpass that precedes an ILC. It is 1/e at the multipoles `low` and `high`."""

    def compute_response(ly: np.ndarray, lx: np.ndarray) -> np.ndarray:
        ell = np.maximum(np.hypot(ly, lx), 1e-3)
        return np.exp(-((low / ell) ** 6) - (ell / high) ** 20)

    return Filter(compute_response)


def build_apodisation(grid: FlatSky, width_deg: float) -> Mask:
    """Return a cosine taper from the map's border inwards, over at most a fifth of each side."""
    tapers = []
    for side, pixel in zip(grid.shape, grid.pixel_arcmin, strict=True):
        distance = np.minimum(np.arange(side), np.arange(side)[::-1]) + 0.5
        width = np.clip(width_deg * 60 / pixel, 0.5, side / 5)
        tapers.append(np.sin(np.pi / 2 * np.minimum(distance / width, 1)) ** 2)
    return Mask(np.outer(*tapers), outside=0.0)
