"""The pixels of a CAR or CEA map, whose rows are parallels and whose columns are meridians."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from astropy.wcs import WCS

from skymuse.analysis._io.images import Image
from skymuse.analysis._io.projections import ALIGNMENT_TOLERANCE

# The number of pixels in the full-width rows of one read.
_CHUNK_SIZE = 2**26


class Pixelisation(NamedTuple):
    """The coordinates of a cylindrical map's rows and columns, which continue past its edges.

    Attributes
    ----------
    shape
        Rows and columns of the map.
    wcs
        Its celestial WCS.
    origin, step
        The ordinate and the longitude of pixel (0, 0), and their increments, in radians. The ordinate is
        the latitude for CAR, and its sine for CEA.
    is_equal_area
        True for CEA.
    """

    shape: tuple[int, int]
    wcs: WCS
    origin: tuple[float, float]
    step: tuple[float, float]
    is_equal_area: bool

    @classmethod
    def from_image(cls, image: Image) -> "Pixelisation | None":
        """Return the pixelisation of `image`, or None unless it is CAR or CEA about the equator."""
        if image.wcs is None:
            return None
        parameters = image.wcs.wcs
        (column_step, skew), (tilt, row_step) = image.wcs.pixel_scale_matrix
        projection = parameters.ctype[0][-3:]
        is_oblique = skew or tilt or parameters.crval[1] or parameters.lonpole % 360
        if projection not in ("CAR", "CEA") or parameters.lng != 0 or is_oblique:
            return None
        if projection == "CEA":
            row_step *= {(axis, index): value for axis, index, value in parameters.get_pv()}.get((2, 1), 1)
        step = np.radians([row_step, column_step])
        origin = np.radians(parameters.crval[::-1]) + (1 - parameters.crpix[::-1]) * step
        shape = image.shape[-2], image.shape[-1]
        return cls(shape, image.wcs, (origin[0], origin[1]), (step[0], step[1]), projection == "CEA")

    @property
    def period(self) -> float:
        """The number of columns in 360 degrees."""
        return 2 * np.pi / abs(self.step[1])

    def compute_latitudes(self, rows: np.ndarray) -> np.ndarray:
        """Return the latitudes of `rows` in radians, clipped at the poles."""
        ordinates = self.origin[0] + self.step[0] * rows
        if self.is_equal_area:
            return np.arcsin(np.clip(ordinates, -1, 1))
        return np.clip(ordinates, -np.pi / 2, np.pi / 2)

    def compute_longitudes(self, columns: np.ndarray) -> np.ndarray:
        """Return the longitudes of `columns` in radians, without wrapping them."""
        return self.origin[1] + self.step[1] * columns

    def compute_pixel_sides(self, latitudes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the height and the width on the sky of pixels at `latitudes`, all in radians."""
        cosines = np.cos(latitudes)
        heights = abs(self.step[0]) / (cosines if self.is_equal_area else np.ones_like(cosines))
        return heights, abs(self.step[1]) * cosines

    def find_rows(self, latitudes: np.ndarray) -> np.ndarray:
        """Return the fractional rows of `latitudes`, which are in radians."""
        return ((np.sin(latitudes) if self.is_equal_area else latitudes) - self.origin[0]) / self.step[0]

    def find_columns(self, longitudes: np.ndarray, reference_column: float) -> np.ndarray:
        """Return the fractional columns of `longitudes` within half a `period` of `reference_column`."""
        offsets = (longitudes - self.origin[1]) / self.step[1] - reference_column
        return reference_column + (offsets + self.period / 2) % self.period - self.period / 2

    def find_box(self, box: Sequence[float] | None) -> tuple[range, range]:
        """Return the rows and columns in two longitudes and two latitudes, in degrees, or all for None.

        The box takes the shorter arc between its longitudes. Its columns may run past the seam of a map
        that spans 360 degrees.

        Raises
        ------
        ValueError
            If at least half of the box is outside the map.
        """
        if box is None:
            return range(self.shape[0]), range(self.shape[1])
        span = np.radians((box[1] - box[0] + 180) % 360 - 180)
        middle = self.find_columns(np.radians(box[0]) + span / 2, (self.shape[1] - 1) / 2)
        limits = self.find_rows(np.radians(box[2:])), middle + np.array([-0.5, 0.5]) * span / self.step[1]
        edges = np.round(np.sort(limits) + 0.5)
        clipped = np.clip(edges, 0, np.reshape(self.shape, (2, 1)))
        if self.shape[1] > self.period - 1:
            clipped[1] = edges[1]
        if max(map(abs, box[2:])) > 90 or not np.prod(np.diff(clipped)) > np.prod(np.diff(edges)) / 2:
            raise ValueError(
                f"the box {list(box)} lies mostly outside the map: give two longitudes, then two latitudes"
            )
        rows, columns = clipped.astype(int).tolist()
        return range(*rows), range(*columns)

    def read_pixels(self, image: Image, plane: int, rows: range, columns: range, role: str) -> np.ndarray:
        """Return the values of `image` at these rows and columns of this map, with NaN where it has none.

        An image with a WCS may cover more or less sky, or be mirrored. `role` names it in error messages.

        Raises
        ------
        ValueError
            If `image` has other pixels than this map.
        """
        image_rows, image_columns = self._match_indices(image, np.array(rows), np.array(columns), role)
        values = np.full((len(rows), len(columns)), np.nan, np.float32)
        valid_rows = np.flatnonzero((image_rows >= 0) & (image_rows < image.shape[-2]))
        valid_columns = np.flatnonzero((image_columns >= 0) & (image_columns < image.shape[-1]))
        if valid_columns.size == 0:
            return values
        selected = image_columns[valid_columns]
        chunk_length = max(_CHUNK_SIZE // (image.shape[-1] * rows.step), 1)
        for start in range(0, valid_rows.size, chunk_length):
            chunk = valid_rows[start : start + chunk_length]
            first, last = image_rows[chunk[[0, -1]]]
            window = slice(min(first, last), max(first, last) + 1, rows.step)
            block = image.read_plane(plane, (window, selected))[:: 1 if last >= first else -1]
            with np.errstate(over="ignore"):
                values[chunk[0] : chunk[-1] + 1, valid_columns] = block
        return values

    def _match_indices(
        self, image: Image, rows: np.ndarray, columns: np.ndarray, role: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices in `image` of these rows and columns of the map."""
        if image.wcs is None and image.shape[-2:] != self.shape:
            raise ValueError(
                f"the {role} {image.name} has shape {image.shape[-2:]}, but the map has {self.shape}"
            )
        other = self if image.wcs is None else Pixelisation.from_image(image)
        if other is not None and other.wcs.wcs.ctype[0] == self.wcs.wcs.ctype[0]:
            indices = (
                (self.origin[0] + self.step[0] * rows - other.origin[0]) / other.step[0],
                other.find_columns(self.compute_longitudes(columns), (other.shape[1] - 1) / 2),
            )
            is_aligned = all(np.all(np.abs(axis - np.rint(axis)) < ALIGNMENT_TOLERANCE) for axis in indices)
            if is_aligned and np.allclose(np.abs(other.step), np.abs(self.step), rtol=1e-4, atol=0):
                return np.rint(indices[0]).astype(int), np.rint(indices[1]).astype(int)
        raise ValueError(
            f"the {role} {image.name} has other pixels than the map, by their headers: reproject it"
        )
