"""Estimators of the 2-D spectrum and the relative rms of noise, from masked noise-only maps."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.fft import irfft2, rfft2

from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.stokes import StokesBasis

# The width of the taper at the mask's edges is the larger of these.
_TAPER_ARCMIN, _TAPER_PIXELS = 8.0, 3
_ITERATION_COUNT = 6
# The candidate knee multipoles of the prewhitening filter.
_KNEE_MULTIPOLES = (np.inf, 3000, 1500, 700, 300, 150)
# Rings, and strips along each axis, widen by these fractions of their multipole.
_RING_GROWTH, _STRIP_GROWTH = 0.03, 0.12
_BLOCK_SIDE_MODES = 14
# The depth is measured from the modes whose power is at least the median over this factor.
_MAX_POWER_DEFICIT = 10.0
_CELL_SIDE_PIXELS = 4
_SMOOTHING_WIDTHS_CELLS = 2 ** np.arange(0, 7.5, 0.5)


class NoiseEstimate(NamedTuple):
    """The noise of a map, as `measure_noise` finds it.

    Attributes
    ----------
    power
        N_l in uK^2 sr on the grid's modes, for a pixel whose `depth` is 1. That of polarised maps has a
        leading axis of fields.
    depth
        The relative rms of each pixel.
    area
        The effective area in sr on which `power` was measured, summed over the maps.
    """

    power: np.ndarray
    depth: np.ndarray
    area: float


def compute_split_differences(splits: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return independent combinations of `splits` with no signal, each with the noise of their mean.

    There is one fewer than there are splits. The first is the difference between the two halves.
    """
    count = len(splits)
    weights = np.ones(count) if weights is None else np.asarray(weights, float)
    if count < 2 or weights.shape != (count,) or not np.all(weights > 0):
        raise ValueError(f"give at least two splits, each with a positive weight, not {count}")
    roots = np.sqrt(weights / weights.sum())
    basis = np.linalg.qr(np.column_stack([roots, roots * (np.arange(count) < count // 2), np.eye(count)]))[0]
    return np.tensordot(basis.T[1:] * roots, splits, 1)


def compute_coadd_residual(
    pixels: np.ndarray, splits: np.ndarray, weights: np.ndarray | None, keep: np.ndarray
) -> tuple[float, float]:
    """Compare a map with the weighted mean of its splits, by the differences of neighbouring pixels.

    Parameters
    ----------
    pixels, keep
        The map in uK and its usable pixels, of shape (rows, columns).
    splits, weights
        Maps of shape (splits, rows, columns), and their weights: by default equal.

    Returns
    -------
    correlation : float
        The correlation coefficient of the map and the mean.
    residual : float
        The variance of their difference, over that of the mean's noise.
    """
    is_pair = keep[:, 1:] & keep[:, :-1]
    gradient, split_gradients = (np.diff(np.where(keep, maps, 0))[..., is_pair] for maps in (pixels, splits))
    gradient, split_gradients = gradient.ravel(), split_gradients.reshape(len(splits), -1)
    coadd = np.average(split_gradients, axis=0, weights=weights)
    residual = np.var(gradient - coadd) / np.var(compute_split_differences(split_gradients, weights))
    return float(np.corrcoef(gradient, coadd)[0, 1]), float(residual)


def measure_noise(
    grid: FlatSky, maps: np.ndarray, keep: np.ndarray, depth: np.ndarray | None = None
) -> NoiseEstimate:
    """Measure the spectrum, and the depth unless it is given, of noise `maps` of shape (n, rows, columns).

    Polarised maps have shape (n, stokes, rows, columns). Their depth is measured from Q and U.
    """
    if maps.ndim == 4 and maps.shape[1] == 3:
        polarised = measure_noise(grid, maps[:, 1:], keep, depth)
        temperature = measure_noise(grid, maps[:, 0], keep, polarised.depth)
        return polarised._replace(power=np.concatenate([temperature.power[None], polarised.power]))
    basis = StokesBasis(grid, "QU" if maps.ndim == 4 else "T")
    width = max(_TAPER_ARCMIN, _TAPER_PIXELS * max(grid.pixel_arcmin))
    # The prewhitening filter reads each pixel's neighbours.
    interior = np.pad(ndimage.binary_erosion(keep), 1)
    distance = ndimage.distance_transform_edt(interior, sampling=grid.pixel_arcmin)[1:-1, 1:-1]
    taper = np.sin(np.pi / 2 * np.minimum(distance / width, 1)) ** 2
    whitened, response = _prewhiten_maps(grid, np.where(keep, maps, 0.0).reshape(-1, *grid.shape), taper)
    if depth is None:
        depth = np.ones(grid.shape)
        # Whitening spreads the noise of shallow regions into deep ones, which a second pass corrects.
        for _ in range(2):
            modes = rfft2(whitened * (taper / depth), norm="ortho")
            depth = depth * _estimate_depth(modes, _estimate_mode_variances(grid, modes, taper), taper)
        depth = depth / np.sqrt(np.mean(depth[keep] ** 2))
    modes = basis.to_fields(rfft2(whitened.reshape(maps.shape) * (taper / depth), norm="ortho"))
    variance = basis.stack_fields(
        lambda field: _estimate_mode_variances(
            grid, basis.select_field(np.moveaxis(modes, 0, -3), field), taper
        )
    )
    area = len(maps) * grid.pixel_area * np.sum(taper**2) ** 2 / np.sum(taper**4)
    return NoiseEstimate(variance * grid.pixel_area / response**2, depth, area)


def assign_widening_bins(ell: np.ndarray, resolution: float, growth: float) -> np.ndarray:
    """Return the bin index of each multipole, for bins `resolution` wide at low l and `growth` l at high."""
    return np.rint(np.arcsinh(np.abs(ell) / resolution * growth) / growth).astype(int)


def _prewhiten_maps(grid: FlatSky, maps: np.ndarray, taper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `maps` after the filter 1 + (l / knee)^2 that leaves them whitest, and that filter's response.

    A taper alone would leak the atmosphere's large-scale power into small scales.
    """
    curvature = -ndimage.laplace(maps, axes=(1, 2))
    curvature_response = 4 - 2 * np.cos(grid.ly * grid.pixel[0]) - 2 * np.cos(grid.lx * grid.pixel[1])
    centred = maps - np.sum(maps * taper, axis=(1, 2), keepdims=True) / taper.sum()

    def compute_loss(gain: float) -> float:
        """Return minus the log-likelihood that the filtered maps are white, up to constants."""
        log_variance = np.log(np.sum(((centred + gain * curvature) * taper) ** 2))
        return log_variance - 2 * np.mean(np.log1p(gain * curvature_response))

    gain = min((1 / (grid.pixel_area * knee**2) for knee in _KNEE_MULTIPOLES), key=compute_loss)
    return centred + gain * curvature, 1 + gain * curvature_response


def _estimate_mode_variances(grid: FlatSky, modes: np.ndarray, taper: np.ndarray) -> np.ndarray:
    """Return the variances that, after tapering, match the power of `modes` in each ring, strip and block.

    Rings resolve the atmosphere, strips the scan's stripes and filters, and blocks any other anisotropy.
    """
    observed = np.mean(np.abs(modes) ** 2, axis=0)
    taper_correlation = irfft2(np.abs(rfft2(taper)) ** 2, grid.shape) / grid.size
    rows, columns = np.indices(observed.shape) // _BLOCK_SIDE_MODES
    ly_step, lx_step = grid.ly[1, 0], grid.lx[0, 1]
    rings = assign_widening_bins(grid.ell, max(ly_step, lx_step), _RING_GROWTH)
    partitions = [
        rings,
        assign_widening_bins(grid.lx, lx_step, _STRIP_GROWTH),
        assign_widening_bins(grid.ly, ly_step, _STRIP_GROWTH),
        rows * (columns.max() + 1) + columns,
    ]
    variance = np.full(observed.shape, observed.mean())
    for partition in [rings] * _ITERATION_COUNT + partitions * _ITERATION_COUNT:
        expected = rfft2(taper_correlation * irfft2(variance, grid.shape)).real
        ratio = observed / np.maximum(expected, 1e-14 * expected.max())
        labels = np.broadcast_to(partition, observed.shape).ravel()
        mean_ratios = np.bincount(labels, ratio.ravel()) / np.maximum(np.bincount(labels), 1)
        variance = variance * mean_ratios[partition]
    return variance


def _estimate_depth(modes: np.ndarray, variance: np.ndarray, taper: np.ndarray) -> np.ndarray:
    """Return the local rms of the whitened maps, smoothed by a width that cross-validation selects."""
    floor = np.median(variance[variance > 1e-4 * np.percentile(variance, 80)]) / _MAX_POWER_DEFICIT
    whitening = (variance > floor) / np.sqrt(np.maximum(variance, floor))
    squares = np.mean(irfft2(modes * whitening, taper.shape) ** 2, axis=0)
    starts = [np.arange(0, side, _CELL_SIDE_PIXELS) for side in taper.shape]
    sums, weights = (
        np.add.reduceat(np.add.reduceat(values * (taper > 0.5), starts[0], 0), starts[1], 1)
        for values in (squares, taper**2)
    )
    global_mean = sums.sum() / weights.sum()
    best_variance, best_loss = sums, np.inf
    for width in _SMOOTHING_WIDTHS_CELLS[max(sums.shape) > _SMOOTHING_WIDTHS_CELLS]:
        # The kernel's central weight. As much of the global mean regularises cells without neighbours.
        central_weight = 1 / (2 * np.pi * width**2)
        numerator = ndimage.gaussian_filter(sums, width, mode="constant") + central_weight * global_mean
        denominator = ndimage.gaussian_filter(weights, width, mode="constant") + central_weight
        leave_one_out = (numerator - central_weight * sums) / (denominator - central_weight * weights)
        loss = np.sum(sums / leave_one_out + weights * np.log(leave_one_out))
        if loss < best_loss:
            best_variance, best_loss = numerator / denominator, loss
    coordinates = (np.indices(taper.shape) + 0.5) / _CELL_SIDE_PIXELS - 0.5
    return np.sqrt(ndimage.map_coordinates(best_variance, coordinates, order=1, mode="nearest"))
