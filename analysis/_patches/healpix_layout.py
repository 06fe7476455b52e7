"""The positions and shapes of equal-area patches on the sphere."""

from typing import NamedTuple

import healpy
import numpy as np
from astropy.wcs import WCS

from skymuse.analysis._io.projections import MAX_PATCH_RADIUS, MAX_PIXELS
from skymuse.analysis._settings.ilc import PatchLayout
from skymuse.analysis.geometry import build_equal_area_wcs
from skymuse.model import FlatSky

_MIN_KEPT_FRACTION = 0.5
# Kept fractions are compared in steps of this size. Finer ones would favour sky with few sources.
_KEPT_FRACTION_STEP = 0.15
_LATITUDE_STEP_DEG = 0.25
_EDGE_SAMPLE_COUNT = 65
_MASK_SAMPLES_PER_SIDE = 24
_FOOTPRINT_SAMPLE_COUNT = 10**6
_CENTRING_ITERATION_COUNT = 3


class PatchGeometry(NamedTuple):
    """The pixels of one patch, and their sky coordinates."""

    grid: FlatSky
    wcs: WCS


def tile_sphere(layout: PatchLayout, keep: np.ndarray, is_galactic: bool) -> list[PatchGeometry]:
    """Return the least masked `layout.count` of the squares that tile the sphere, from the equator out."""
    pixels_per_side = round(60 * layout.area_deg2**0.5 / layout.pixel_arcmin)
    grid = FlatSky((pixels_per_side, pixels_per_side), layout.pixel_arcmin)
    _check_patch_size(grid, np.radians(layout.area_deg2**0.5 / 2**0.5))
    candidates = [
        PatchGeometry(grid, build_equal_area_wcs(grid, centre, is_galactic)) for centre in _list_centres(grid)
    ]
    samples = np.meshgrid(*[np.linspace(0, pixels_per_side - 1, _MASK_SAMPLES_PER_SIDE)] * 2)
    nside = healpy.npix2nside(keep.size)
    kept_fractions = np.array(
        [
            keep[healpy.ang2pix(nside, *wcs.wcs_pix2world(*samples, 0), lonlat=True)].mean()
            for _, wcs in candidates
        ]
    )
    usable = np.flatnonzero(kept_fractions > _MIN_KEPT_FRACTION)
    if usable.size < layout.count:
        raise ValueError(
            f"only {usable.size} patches of {layout.area_deg2:g} square degrees fit and are over half "
            "unmasked: lower --count or --area-deg2, or give --footprint"
        )
    ranks = np.floor((kept_fractions.max() - kept_fractions[usable]) / _KEPT_FRACTION_STEP)
    return [candidates[index] for index in np.sort(usable[np.argsort(ranks, kind="stable")[: layout.count]])]


def enclose_footprint(footprint: np.ndarray, pixel_arcmin: float, is_galactic: bool) -> PatchGeometry:
    """Return the smallest patch with north up that contains the RING mask `footprint`."""
    nside = healpy.npix2nside(footprint.size)
    stride = np.count_nonzero(footprint) // _FOOTPRINT_SAMPLE_COUNT + 1
    pixels = np.flatnonzero(footprint[::stride]) * stride
    if pixels.size == 0:
        raise ValueError("the footprint keeps no pixel: 1 means keep")
    coordinates = healpy.pix2ang(nside, pixels, lonlat=True)
    centre = np.ravel(healpy.vec2ang(np.sum(healpy.pix2vec(nside, pixels), axis=1) + 1e-9, lonlat=True))
    trial_grid = FlatSky((5, 5), pixel_arcmin)
    for _ in range(_CENTRING_ITERATION_COUNT):
        wcs = build_equal_area_wcs(trial_grid, (centre[0], centre[1]), is_galactic)
        positions = np.array(wcs.wcs_world2pix(*coordinates, 0))
        centre = wcs.wcs_pix2world([(positions.max(axis=1) + positions.min(axis=1)) / 2], 0)[0]
    offsets = positions - (trial_grid.shape[0] - 1) / 2
    margin = healpy.nside2resol(nside, arcmin=True) * stride**0.5 / pixel_arcmin
    column_count, row_count = np.ceil(2 * (np.abs(offsets).max(axis=1) + margin + 1)).astype(int)
    grid = FlatSky((row_count, column_count), pixel_arcmin)
    _check_patch_size(grid, np.hypot(*offsets).max() * trial_grid.pixel[0])
    return PatchGeometry(grid, build_equal_area_wcs(grid, tuple(wcs.wcs.crval), is_galactic))


def _check_patch_size(grid: FlatSky, radius: float) -> None:
    """Raise a `ValueError` if `grid`, or the `radius` in radians of its furthest kept pixel, is too large."""
    if radius > MAX_PATCH_RADIUS:
        raise ValueError(
            f"the patch's radius of {np.degrees(radius):.0f} degrees exceeds the maximum of "
            f"{np.degrees(MAX_PATCH_RADIUS):.0f}, at which its distortion is 5%: reduce the area, and "
            "check that 1 means keep in any footprint"
        )
    if grid.size > MAX_PIXELS:
        raise ValueError(f"a patch of shape {grid.shape} is over the limit of {MAX_PIXELS} pixels")


def _list_centres(grid: FlatSky) -> list[tuple[float, float]]:
    """Return the longitudes and latitudes in degrees of disjoint square patches, in rows of latitude."""
    edge_positions = (-0.5, grid.shape[0] - 0.5)
    along_edge = np.linspace(*edge_positions, _EDGE_SAMPLE_COUNT)
    across_edge = np.repeat(edge_positions, _EDGE_SAMPLE_COUNT)
    x, y = np.r_[along_edge, along_edge, across_edge], np.r_[across_edge, along_edge, along_edge]
    centres = []
    max_covered_latitude = -np.inf
    for latitude in np.arange(0, 90, _LATITUDE_STEP_DEG):
        longitudes, latitudes = build_equal_area_wcs(grid, (180, latitude)).wcs_pix2world(x, y, 0)
        if latitudes.min() > max_covered_latitude:
            patch_count = int(360 / np.ptp(longitudes))
            # A patch that contains the pole extends further north than its edge does.
            max_covered_latitude = latitudes.max() if patch_count > 1 else np.inf
            rows = (latitude, -latitude) if latitude else (latitude,)
            centres += [(360 * index / patch_count, row) for index in range(patch_count) for row in rows]
    return centres
