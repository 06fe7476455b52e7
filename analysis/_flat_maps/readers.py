"""Construction of a `FlatMap` from an image, in its own projection or reprojected."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from astropy.wcs import WCS
from astropy.wcs.utils import proj_plane_pixel_area

from skymuse.analysis._flat_maps.flat_map import FlatMap
from skymuse.analysis._flat_maps.sources import MapSource
from skymuse.analysis._io.cuts import Cut
from skymuse.analysis._io.images import Image, ImageSource
from skymuse.analysis._io.paths import join_extension, split_extension
from skymuse.analysis._io.projections import MAX_PIXELS
from skymuse.analysis._io.responses import RESPONSE, read_response
from skymuse.analysis._io.writers import KEEP
from skymuse.analysis._reprojection.extensions import RESAMPLING, read_resampling
from skymuse.analysis._reprojection.reprojection import Reprojection
from skymuse.model import FlatSky, ProjectedSky
from skymuse.model._curved.projected import measure_pixel_sides
from skymuse.model._defaults import StokesConvention, StokesFrame
from skymuse.model._geometry.sky_coordinates import build_grid
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._geometry.stokes_frame import build_frame_rotation

# Blocks may exceed `coarsest_arcmin` by this factor, since pixel sizes from a WCS are not round numbers.
_BLOCK_SIZE_TOLERANCE = 1.01
# The largest negligible change of Q and U, relative to the polarised amplitude.
_MAX_ROTATION = 1e-3


def open_map_source(
    source: ImageSource,
    mask: ImageSource | None,
    unit: str | None,
    stokes: str = "T",
    convention: StokesConvention | None = None,
    stokes_frame: StokesFrame | None = None,
) -> MapSource:
    """Return the images of a map, with their units, convention and frame, given arguments of `read_map`."""
    map_source = MapSource.from_source(source, stokes, unit)
    image = map_source.image
    faults = []
    if mask is None and "MASK" in image.extensions:
        mask_path = join_extension(split_extension(Path(image.name))[0], "MASK")
        faults.append(f"{image.name} has a MASK extension: if 1 means keep in it, give --mask '{mask_path}'")
    if not all(map_source.units):
        faults.append(f"{image.name} states no unit: give --unit K, mK or uK")
    try:
        map_source = map_source.resolve_polarisation(convention, stokes_frame)
    except ValueError as error:
        faults.append(str(error))
    if faults:
        raise ValueError("; ".join(faults))
    return map_source


def open_reprojected_map(source: MapSource, reprojection: Reprojection, plane: int | None) -> FlatMap:
    """Return a map whose pixels are NaN until `FlatMap.masked` gives it a mask and resamples it."""
    planes = source.select_planes(reprojection, plane, "map")
    grid = reprojection.grid
    pixels = np.full(StokesBasis(grid, source.stokes).map_shape, np.nan)
    sky = _build_flat_map(source, pixels, grid, grid.wcs, reprojection)
    return sky._replace(read_pixels=partial(source.read_pixels, planes=planes, role="map"))


def read_native_map(
    source: MapSource,
    pixel_arcmin: float | None,
    box: Sequence[float] | None,
    plane: int | None,
    coarsest_arcmin: float,
) -> FlatMap:
    """Return a map in its own projection, with the mask and response that skymuse stored in its file.

    Raises
    ------
    ProjectionError
        If the map is too distorted for a flat grid.
    """
    image = source.image
    path, _ = split_extension(Path(image.name))
    response = read_response(path) if RESPONSE in image.extensions else None
    is_patch = RESAMPLING in image.extensions or (response is not None and not response.is_flat)
    cut, grid = _choose_cut(image, box, pixel_arcmin, coarsest_arcmin, is_patch)
    pixels = source.read_pixels(cut, source.select_planes(cut, plane, "map"), "map")
    sky = _build_flat_map(source, pixels, grid, cut.output_wcs, cut)._replace(response=response)
    if not (is_patch or response is not None) or KEEP not in image.extensions:
        return sky
    mask_path = join_extension(path, KEEP)
    if Image.from_source(mask_path).shape[-2:] != image.shape[-2:]:
        raise ValueError(
            f"{image.name} has been cropped or resampled, so its own mask and response no longer hold"
        )
    return sky.masked(sky.read_mask(mask_path))


def read_projected_map(
    source: MapSource, box: Sequence[float] | None, plane: int | None, coarsest_arcmin: float
) -> FlatMap:
    """Return a map in its own projection, whose `grid` is a `ProjectedSky`."""
    cut = Cut.from_box(source.image, box)
    if cut.output_wcs is None:
        raise ValueError(f"{source.image.name} has no sky coordinates, which the curved sky needs")
    cut = cut.with_binning(
        _choose_binning(measure_pixel_sides(cut.output_wcs, cut.output_shape), coarsest_arcmin)
    )
    grid: Any = ProjectedSky(cut.output_shape, cut.output_wcs)  # type: ignore[arg-type]
    pixels = source.read_pixels(cut, source.select_planes(cut, plane, "map"), "map")
    return _build_flat_map(source, pixels, grid, cut.output_wcs, cut)


def _choose_binning(sides_arcmin: np.ndarray, coarsest_arcmin: float) -> tuple[int, int]:
    """Return the rows and columns of the largest blocks that are no wider than `coarsest_arcmin`."""
    height, width = (
        np.maximum(coarsest_arcmin * _BLOCK_SIZE_TOLERANCE // sides_arcmin, 1).astype(int).tolist()
    )
    return height, width


def _build_flat_map(
    source: MapSource, pixels: np.ndarray, grid: FlatSky, wcs: WCS | None, cut: Cut | Reprojection
) -> FlatMap:
    """Return a map without a mask. If its `grid` lacks the `wcs`, Q and U must be along the grid's axes."""
    frame = source.stokes_frame
    if source.stokes != "T" and grid.wcs is None and wcs is not None:
        located_grid = FlatSky(grid.shape, grid.pixel_arcmin, wcs)
        rotation = build_frame_rotation(located_grid, "QU", frame, is_flat=False)
        if rotation is not None and np.abs(rotation - np.eye(2)[..., None, None]).max() > _MAX_ROTATION:
            raise ValueError(
                f"Q and U in {source.image.name} are not along the image's axes, so its sky coordinates are "
                "needed to rotate them: leave out pixel_arcmin"
            )
        frame = "grid"
    return FlatMap(
        pixels,
        None,
        grid,
        wcs,
        source.units[0],
        cut=cut,
        stokes=source.stokes,
        stokes_frame=frame,
        convention=source.convention,
    )


def _choose_cut(
    image: Image,
    box: Sequence[float] | None,
    pixel_arcmin: float | None,
    coarsest_arcmin: float,
    is_patch: bool,
) -> tuple[Cut, FlatSky]:
    """Return the cut and the grid of a map that stays in its own projection."""
    cut = Cut.from_box(image, box)
    if image.wcs is not None and is_patch:
        # A patch is equal-area, and `skymuse patches` has checked its distortion.
        sides = np.full(2, 60 * proj_plane_pixel_area(image.wcs) ** 0.5)
    elif cut.output_wcs is not None:
        sides = np.array(build_grid(cut.output_wcs, cut.output_shape, pixel_arcmin).pixel_arcmin)
    elif pixel_arcmin is not None:
        sides = np.full(2, pixel_arcmin)
    else:
        raise ValueError(f"{image.name} has no sky coordinates: give --pixel-arcmin")
    if not is_patch:
        cut = cut.with_binning(_choose_binning(sides, coarsest_arcmin))
    # With `pixel_arcmin`, the header's WCS is only nominal.
    wcs = cut.output_wcs if pixel_arcmin is None else None
    resampling = (
        read_resampling(image).crop(cut.rows, cut.columns) if RESAMPLING in image.extensions else None
    )
    grid = FlatSky(cut.output_shape, tuple(sides * cut.binning), wcs, resampling)
    if grid.size > MAX_PIXELS:
        raise ValueError(
            f"{image.name} gives a map of {grid.shape}, over the limit of {MAX_PIXELS} pixels: give a --box"
        )
    return cut, grid
