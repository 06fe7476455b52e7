"""The range of an image that is fitted, and the blocks of its pixels that are averaged."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from astropy.wcs import WCS

from skymuse.analysis._io.images import Image
from skymuse.analysis._io.projections import ALIGNMENT_TOLERANCE, convert_pixels
from skymuse.model._geometry.sky_coordinates import ProjectionError

_EDGE_SAMPLE_COUNT = 200
# As a fraction of the box. An edge may lie on the seam, so the outline is traced just inside it.
_OUTLINE_INSET = 1e-9


class Cut(NamedTuple):
    """A range of an image's rows and columns, in blocks of pixels.

    Attributes
    ----------
    shape, wcs
        The shape and the WCS of the entire image.
    rows, columns
        The selected range.
    binning
        The rows and columns of each block.
    """

    shape: tuple[int, int]
    wcs: WCS | None
    rows: range
    columns: range
    binning: tuple[int, int] = (1, 1)

    @classmethod
    def from_box(cls, image: Image, box: Sequence[float] | None = None) -> "Cut":
        """Select two longitudes and two latitudes in degrees, or, without a WCS, two columns and two rows."""
        row_count, column_count = image.shape[-2:]
        start, stop = np.zeros(2), np.array([column_count, row_count])
        if box is not None:
            x, y = (box[:2], box[2:]) if image.wcs is None else _trace_outline(image, box)
            limits = np.round([[min(x), min(y)], [max(x), max(y)]])
            start, stop = np.clip(limits, start, stop)
            if not np.prod(stop - start) > np.prod(np.ptp(limits, axis=0)) / 2:
                expected = (
                    "two columns, then two rows"
                    if image.wcs is None
                    else "two longitudes, then two latitudes"
                )
                raise ValueError(f"the box {list(box)} lies mostly outside {image.name}: give {expected}")
        columns, rows = map(range, start.astype(int), stop.astype(int))
        return cls((row_count, column_count), image.wcs, rows, columns)

    def with_binning(self, binning: tuple[int, int]) -> "Cut":
        """Return a copy with this `binning`, without the last rows and columns if they fill no block."""
        rows, columns = (
            indices[: len(indices) // side * side]
            for indices, side in zip((self.rows, self.columns), binning, strict=True)
        )
        return self._replace(rows=rows, columns=columns, binning=binning)

    @property
    def output_shape(self) -> tuple[int, int]:
        """The number of blocks along each axis."""
        return len(self.rows) // self.binning[0], len(self.columns) // self.binning[1]

    @property
    def output_wcs(self) -> WCS | None:
        """The WCS whose pixels are the blocks."""
        if self.wcs is None:
            return None
        wcs = self.wcs.deepcopy()
        sides = np.array(self.binning[::-1])
        wcs.wcs.crpix = (wcs.wcs.crpix - [self.columns.start, self.rows.start] - 0.5) / sides + 0.5
        wcs.pixel_shape = self.output_shape[::-1]
        if wcs.wcs.has_cd():
            wcs.wcs.cd = wcs.wcs.cd * sides
        elif self.binning != (1, 1):
            wcs.wcs.pc, wcs.wcs.cdelt = wcs.wcs.get_pc() * sides / sides[:, None], wcs.wcs.get_cdelt() * sides
        return wcs

    def read_blocks(self, image: Image, plane: int, role: str) -> np.ndarray:
        """Return this range of any aligned image, with shape (rows, block height, columns, block width)."""
        row_count, column_count = self.output_shape
        height, width = self.binning
        values = image.read_plane(plane, self._find_window(image, role))
        return values.reshape(row_count, height, column_count, width)

    def combine_pixels(self, blocks: np.ndarray) -> np.ndarray:
        """Return the mean of each of the `blocks`."""
        return blocks.mean(axis=(1, 3))

    def combine_weights(self, blocks: np.ndarray) -> np.ndarray:
        """Return the minimum weight in each of the `blocks`."""
        return blocks.min(axis=(1, 3))

    def combine_variances(self, blocks: np.ndarray) -> np.ndarray:
        """Return the variance of each block's mean, given the variances of its independent pixels."""
        return blocks.mean(axis=(1, 3)) / np.prod(self.binning)

    def _find_window(self, image: Image, role: str) -> tuple[slice, slice]:
        """Return the slices of this range in `image`, which may be larger than the map, or mirrored."""
        if self.wcs is None or image.wcs is None:
            if image.shape[-2:] != self.shape:
                raise ValueError(
                    f"the {role} {image.name} has shape {image.shape[-2:]}, but the map has {self.shape}"
                )
            return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)
        corners = np.array([[self.rows[0], self.columns[0]], [self.rows[-1], self.columns[-1]]])
        map_points = np.array([*corners, [corners[0, 0], corners[1, 1]], corners.sum(axis=0) // 2])
        image_points = map_points
        if image.wcs is not self.wcs:
            try:
                image_points = convert_pixels(self.wcs, image.wcs, *map_points.T).T
            except ValueError as error:
                raise ValueError(f"the {role} {image.name} cannot be matched to the map: {error}") from None
        starts = np.round(image_points[0])
        steps = np.sign(image_points[1] - image_points[0])
        if not np.all(
            np.abs(starts + steps * (map_points - map_points[0]) - image_points) < ALIGNMENT_TOLERANCE
        ):
            raise ValueError(
                f"the {role} {image.name} has other pixels than the map, by their headers: reproject it"
            )
        if image_points.min() < -0.5 or np.any(image_points > np.array(image.shape[-2:]) - 0.5):
            raise ValueError(
                f"the {role} {image.name} does not cover all of the map: give a --box that it covers"
            )
        stops = np.round(image_points[1]) + steps
        rows, columns = (
            slice(int(start), None if stop < 0 else int(stop), int(step))
            for start, stop, step in zip(starts, stops, steps, strict=True)
        )
        return rows, columns


def _trace_outline(image: Image, box: Sequence[float]) -> np.ndarray:
    """Return x and y, from the image's edge, around a box that takes the shorter arc between longitudes."""
    assert image.wcs is not None
    if max(map(abs, box[2:])) > 90:
        raise ValueError(f"the box {list(box)} must be two longitudes, then two latitudes")
    longitude_span = (box[1] - box[0] + 180) % 360 - 180
    ramp = np.linspace(0, 1, _EDGE_SAMPLE_COUNT)
    fractions = np.concatenate([ramp, np.ones_like(ramp), 1 - ramp, np.zeros_like(ramp)])
    fractions = np.clip(fractions, _OUTLINE_INSET, 1 - _OUTLINE_INSET)
    world = [
        box[0] + longitude_span * fractions,
        box[2] + (box[3] - box[2]) * np.roll(fractions, _EDGE_SAMPLE_COUNT),
    ]
    outline = np.array(image.wcs.world_to_pixel_values(*(world[::-1] if image.wcs.wcs.lng else world))) + 0.5
    if not np.all(np.abs(np.diff(outline)) <= 0.5 * np.ptp(outline, axis=1, keepdims=True)):
        raise ProjectionError(
            f"the box {list(box)} crosses the seam or the boundary of the projection of {image.name}"
        )
    return outline
