"""A flat CMB map, and the readers of other images on its pixels."""

from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from astropy.wcs import WCS

from skymuse.analysis._flat_maps.sources import MapSource
from skymuse.analysis._flat_maps.weights import (
    compute_weight_factor,
    merge_inverse_variances,
    select_weight_planes,
)
from skymuse.analysis._io.cuts import Cut
from skymuse.analysis._io.images import Image, ImageSource
from skymuse.analysis._io.paths import expand_patterns
from skymuse.analysis._reprojection.reprojection import Reprojection
from skymuse.model import FlatSky, MapResponse
from skymuse.model._curved.pixels import SphericalPixels
from skymuse.model._defaults import StokesConvention, StokesFrame
from skymuse.model._observation.masks import threshold_mask

MAX_STACKED_PIXELS = 2**31
_TABLE_GRID_SHAPE = (128, 128)
_WEIGHT_ROLE = "inverse variance"


def build_table_grid(grid: FlatSky | SphericalPixels) -> FlatSky:
    """Return a flat `grid`, or a small flat one with the same pixel sides, to check tables on."""
    return grid if isinstance(grid, FlatSky) else FlatSky(_TABLE_GRID_SHAPE, grid.pixel_arcmin)


class FlatMap(NamedTuple):
    """A flat CMB map with its mask and geometry, as `read_map` returns it.

    Attributes
    ----------
    pixels : numpy.ndarray, shape grid.shape or (len(stokes), *grid.shape)
        The map in uK, with NaN for missing values. Q and U have the signs of HEALPix (COSMO).
    mask : numpy.ndarray, shape grid.shape, or None
        Weights from 0 (drop) to 1 (keep).
    grid : FlatSky
        The pixels, with their projection and any resampling.
    wcs : astropy.wcs.WCS or None
        The sky coordinates of `pixels`, if the source has any.
    unit : str
        The unit in which the source was read. It is the default for splits and weights.
    response : MapResponse or None
        The transfer function and noise that a map from ``skymuse ilc`` carries.
    cut : object or None
        The mapping from the source's pixels to `grid`, which the methods apply to other images.
    read_pixels : callable or None
        For a reprojected map, a function that resamples the source through another `cut`.
    stokes : {"T", "QU", "TQU"}
        The Stokes parameters of `pixels`, for `LensingModel`.
    stokes_frame : {"north", "grid"} or None
        The reference direction of Q and U, for `LensingModel`, if it is known.
    convention : {"healpix", "iau"} or None
        The sign convention in which a polarised source was read. It is the default for splits.
    """

    pixels: np.ndarray
    mask: np.ndarray | None
    grid: FlatSky
    wcs: WCS | None
    unit: str
    response: MapResponse | None = None
    cut: Cut | Reprojection | None = None
    read_pixels: Callable[[Reprojection], np.ndarray] | None = None
    stokes: str = "T"
    stokes_frame: StokesFrame | None = None
    convention: StokesConvention | None = None

    @property
    def binning(self) -> tuple[int, int]:
        """The rows and columns of the source that were averaged into each pixel, for `Instrument`."""
        return self.cut.binning if self.cut else (1, 1)

    @property
    def native_grid(self) -> FlatSky:
        """The grid of the entire source, before cropping, averaging and reprojection."""
        if self.grid.resampling is not None:
            return self.grid.resampling.native_grid
        if not isinstance(self.grid, FlatSky):
            return build_table_grid(self.grid)
        height, width = np.divide(self.grid.pixel_arcmin, self.binning)
        return FlatSky(self.cut.shape, (height, width)) if self.cut else self.grid

    def describe_cut(self) -> str:
        """Describe how the indices of `pixels` correspond to those of the source.

        Returns
        -------
        str
            A clause for log and error messages.
        """
        assert self.cut is not None
        if isinstance(self.cut, Reprojection):
            return "rows and columns are those of the reprojected map, in which blank pixels are missing"
        height, width = self.binning
        first_row, first_column = self.cut.rows.start, self.cut.columns.start
        return f"pixel (i, j) is the file's ({first_row} + {height} i, {first_column} + {width} j)"

    def read_mask(self, source: ImageSource, role: str = "mask") -> np.ndarray:
        """Read a mask that is on the source's pixels.

        Parameters
        ----------
        source : path or array
            Weights from 0 (drop) to 1 (keep). NaN counts as 0.
        role : str
            The mask's name in error messages.

        Returns
        -------
        numpy.ndarray, shape grid.shape
            The minimum weight within each pixel of `grid`, and over the planes of `stokes`.

        Raises
        ------
        ValueError
            If the mask has other pixels than the map, or values outside 0 to 1.
        """
        assert self.cut is not None
        masks = []
        for image, plane in chain(*select_weight_planes(source, self.stokes, role, is_mask=True).values()):
            weights = np.nan_to_num(self.cut.read_blocks(image, plane, role))
            threshold_mask(weights, f"the {role}")
            masks.append(self.cut.combine_weights(weights))
        return np.min(masks, axis=0)

    def read_inverse_variance(self, source: ImageSource, is_pattern: bool = False) -> np.ndarray:
        """Read the inverse noise variance of the source's pixels.

        Parameters
        ----------
        source : path or array
            Values in the unit that their header states, such as 1/uK^2, or else in 1/`unit`^2.
            One unlabelled image is that of T. A cube has a plane for each Stokes parameter, or each pair.
        is_pattern : bool
            Whether only relative values are needed, so that hit counts and exposure times are accepted.

        Returns
        -------
        numpy.ndarray, shape grid.shape
            The inverse variance of each pixel of `grid`, in uK^-2, as `Instrument` takes it. That is the
            temperature's, or for a map of QU twice that of Q and U.

        Raises
        ------
        ValueError
            If the image has other pixels than the map, or its header names another quantity, such as a
            variance or a depth in uK-arcmin.
        """
        groups = select_weight_planes(source, self.stokes, _WEIGHT_ROLE)
        weights = {}
        for key, group in groups.items():
            planes = np.array([self._read_weight_plane(*each, is_pattern) for each in group])
            with np.errstate(all="ignore"):
                is_combined = (planes.min(axis=0) > 0) & (len(group) > 1)
                weights[key] = np.where(is_combined, 1 / np.mean(1 / planes, axis=0), planes.min(axis=0))
        return merge_inverse_variances(weights, group[0][0].name)

    def read_maps(
        self,
        patterns: Sequence[Path],
        role: str,
        unit: str | None = None,
        *,
        is_stack: bool = True,
        has_sky: bool = True,
    ) -> np.ndarray:
        """Read further maps of `stokes` that are on the source's pixels, such as splits.

        Parameters
        ----------
        patterns : sequence of pathlib.Path
            Files or glob patterns, each of which may end in ``[NAME]`` for an extension.
        role : str
            The name of one map in error messages, such as "split".
        unit : str, optional
            K, mK or uK. The default is each header's unit, or else this map's.
        is_stack : bool
            Whether a single file may hold several maps, as planes.
        has_sky : bool
            Whether the maps contain the CMB. If not, three unlabelled planes are read as T, Q and U.

        Returns
        -------
        numpy.ndarray, shape (maps, *pixels.shape)
            The maps in uK, as float32, with the signs and the frame of `pixels`.

        Raises
        ------
        ValueError
            If an image is not a temperature on the map's pixels, or the maps have over 2^31 pixels in all.
        """
        assert self.cut is not None
        sources = [
            MapSource.from_source(path, self.stokes, unit and str(unit), self.unit).inherit_polarisation(
                self.convention, self.stokes_frame
            )
            for path in expand_patterns(patterns)
        ]
        if is_stack and len(sources) == 1:
            stack = [(sources[0], planes) for planes in sources[0].list_planes(self.cut, role, has_sky)]
        else:
            stack = [(source, source.select_planes(self.cut, None, role, has_sky)) for source in sources]
        if len(stack) * self.pixels.size > MAX_STACKED_PIXELS:
            raise ValueError(f"{len(stack)} {role}s are over the limit of {MAX_STACKED_PIXELS} pixels in all")
        maps = np.empty((len(stack), *self.pixels.shape), np.float32)
        for pixels, (source, planes) in zip(maps, stack, strict=True):
            pixels[:] = source.read_pixels(self.cut, planes, role)
        return maps

    def masked(self, weights: np.ndarray) -> "FlatMap":
        """Multiply the mask by further weights.

        A reprojected map is resampled again, so that values in the new holes do not spread out of them.

        Parameters
        ----------
        weights : numpy.ndarray, shape grid.shape
            From 0 (drop) to 1 (keep), as `read_mask` returns them.

        Returns
        -------
        FlatMap
            A copy with the combined mask.
        """
        mask = weights if self.mask is None else self.mask * weights
        if not isinstance(self.cut, Reprojection):
            return self._replace(mask=mask)
        assert self.read_pixels is not None
        cut = self.cut.exclude_pixels(threshold_mask(mask, "the mask"))
        return self._replace(pixels=self.read_pixels(cut), mask=mask, cut=cut)

    def _read_weight_plane(self, image: Image, plane: int, is_pattern: bool) -> np.ndarray:
        """Return one plane of inverse variances on `grid`, in uK^-2."""
        assert self.cut is not None
        factor = compute_weight_factor(image, self.unit, is_pattern)
        weights = self.cut.read_blocks(image, plane, _WEIGHT_ROLE)
        with np.errstate(all="ignore"):
            combined = 1 / self.cut.combine_variances(1 / weights)
            minima = self.cut.combine_weights(weights)
        return factor * np.where(minima > 0, combined, minima)
