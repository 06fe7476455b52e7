"""Checks that a flat map is an observed CMB temperature in uK, for every engine and command."""

import numpy as np
from scipy import ndimage
from scipy.special import chdtr

from skymuse.model._core.blank_values import compute_robust_rms, is_missing
from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.sky_coordinates import describe_pixel
from skymuse.model._observation.masks import PixelError

# The rms of the CMB, in uK.
CMB_RMS = 100.0
# The range of a map's rms over the expected one. The usual units differ by factors of 1000.
_RMS_RATIO_RANGE = (0.02, 20.0)
# The limit on the map's Laplacian, in units of its rms. Fainter sources are left to a matched filter.
_MAX_SPIKE = 200
_MIN_ISLAND_RADIUS_ARCMIN = 20
# Pixels this far apart share only the CMB's largest scales.
_INDEPENDENT_ARCMIN = 30.0
# A region is apodised if its mean square is under this fraction of the variance on smaller scales ...
_MAX_FAINT_VARIANCE = 0.25
# ... and a sky whose cells each had this fraction of that variance would be so with at most this probability.
_INDEPENDENT_VARIANCE, _FAINT_PROBABILITY = 0.5, 1e-6
_MAX_TAPER_WEIGHT = 0.3


def check_footprint(grid: FlatSky, keep: np.ndarray) -> None:
    """Raise a `ValueError` if `keep` holds only small islands, as an inverted source mask does."""
    if keep.mean() >= 0.5:
        return
    if ndimage.distance_transform_edt(keep, sampling=grid.pixel_arcmin).max() < _MIN_ISLAND_RADIUS_ARCMIN:
        raise ValueError(f"the mask keeps only small islands, {keep.mean():.0%} of the map: 1 must mean keep")


def check_pixel_values(
    grid: FlatSky,
    pixels: np.ndarray,
    keep: np.ndarray,
    mask: np.ndarray | None = None,
    depth: np.ndarray | None = None,
    expected_rms: float = CMB_RMS,
) -> None:
    """Check the values of a map that would otherwise give a wrong fit without an error.

    Parameters
    ----------
    grid
        The map's pixels.
    pixels
        The map in uK, of shape `grid.shape`, as are the other arrays.
    keep
        True for the pixels that are used.
    mask
        The weights that `keep` came from. The map must not have been multiplied by them.
    depth
        The relative rms of each pixel's noise.
    expected_rms
        The rms that the model gives the map, in uK.

    Raises
    ------
    PixelError
        If kept pixels are not finite, are UNSEEN, are constant, or hold a blank value.
    ValueError
        If the mask is inverted, the unit is wrong, or the map has been apodised.
    """
    is_invalid = keep & is_missing(pixels)
    if is_invalid.any():
        raise PixelError(
            f"the map has {is_invalid.sum()} NaN, infinite or missing pixels outside the mask, the first at "
            f"{_describe_first_pixel(grid, is_invalid)}: mask them"
        )
    check_footprint(grid, keep)
    kept = np.where(keep, pixels, np.nan)
    _check_no_constant_block(grid, kept)

    check_rms(compute_robust_rms(kept), expected_rms)

    depth = np.ones(grid.shape) if depth is None else depth
    curvature = ndimage.laplace(kept) / np.maximum(depth, 1)
    is_spike = np.abs(curvature) > _MAX_SPIKE * compute_robust_rms(curvature)
    if is_spike.any():
        raise PixelError(
            f"the map jumps by over {_MAX_SPIKE} times its small-scale rms near "
            f"{_describe_first_pixel(grid, is_spike)}: mask bright sources and blank values"
        )
    _check_not_apodised(grid, pixels / np.clip(depth, 1e-3, 1), keep, mask)


def check_rms(rms: float, expected_rms: float) -> None:
    """Raise a `ValueError` if a map's `rms` shows that it is not in uK."""
    if not _RMS_RATIO_RANGE[0] < rms / expected_rms < _RMS_RATIO_RANGE[1]:
        raise ValueError(
            f"the map has an rms of {rms:.2g} uK where about {expected_rms:.0f} is expected, so it is in "
            "another unit: convert it to uK, or give the right --unit"
        )


def _describe_first_pixel(grid: FlatSky, flags: np.ndarray) -> str:
    """Return the position of the first true entry of `flags`, for messages."""
    return describe_pixel(grid, *divmod(int(np.argmax(flags)), grid.shape[1]))


def _check_no_constant_block(grid: FlatSky, kept: np.ndarray) -> None:
    """Reject a 2 x 2 block of zeros, or a 4 x 4 block of any one value, which quantisation cannot give."""
    corner = kept[:-1, :-1]
    is_constant = (corner == kept[1:, :-1]) & (corner == kept[:-1, 1:]) & (corner == kept[1:, 1:])
    if not is_constant.any():
        return
    is_blank = (is_constant & (corner == 0)) | ndimage.binary_erosion(is_constant, np.ones((3, 3)))
    if is_blank.any():
        row, column = np.argwhere(is_blank)[0]
        raise PixelError(
            f"unmasked pixels near {describe_pixel(grid, row, column)} are exactly {kept[row, column]:g}, so "
            "not observed: give a mask that drops them"
        )


def _check_not_apodised(grid: FlatSky, pixels: np.ndarray, keep: np.ndarray, mask: np.ndarray | None) -> None:
    """Reject a map that is faint along a side, along the edges of its footprint, or where `mask` tapers."""
    cell_shape = np.ceil(_INDEPENDENT_ARCMIN / np.array(grid.pixel_arcmin)).astype(int)
    lag = min(cell_shape[1], grid.shape[1] // 4)
    kept = np.where(keep, pixels, np.nan)
    variance = compute_robust_rms(kept[:, lag:] - kept[:, :-lag]) ** 2 / 2
    indices = np.arange(grid.size).reshape(grid.shape)
    regions = [indices[side][keep[side]] for side in (np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1])]
    regions.append(np.flatnonzero(keep & ~ndimage.binary_erosion(keep, border_value=1)))
    if mask is not None:
        regions.append(np.flatnonzero((mask > 0) & (mask < _MAX_TAPER_WEIGHT)))
    for region in regions:
        values = pixels.ravel()[region]
        is_observed = np.isfinite(values) & (values != 0)
        if not (variance > 0 and is_observed.any()):
            continue
        ratio = np.mean(values[is_observed] ** 2) / variance
        rows, columns = np.divmod(region[is_observed], grid.shape[1])
        # A small hole can touch four cells, so at most one in two is counted as independent.
        cell_count = np.unique(rows // cell_shape[0] * grid.size + columns // cell_shape[1]).size / 2
        probability = chdtr(cell_count, cell_count * ratio / _INDEPENDENT_VARIANCE)
        if ratio < _MAX_FAINT_VARIANCE and probability < _FAINT_PROBABILITY:
            raise ValueError(
                "the map fades to 0 at its edges or holes, so it has been apodised: give the map as observed"
            )
