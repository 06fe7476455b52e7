"""The size and shape on the sphere of the pixels that a FITS world coordinate system (WCS) describes."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.interpolate import RectBivariateSpline

from skymuse.model._geometry.flat_sky import FlatSky

if TYPE_CHECKING:
    from astropy.wcs import WCS

# An equal-area patch of 1500 square degrees stretches by 3% at its corners.
MAX_DISTORTION = 0.05
_NEGLIGIBLE_DISTORTION = 0.003
# The stretch that a model without a projection may ignore.
_MAX_UNMODELLED_DISTORTION = 0.01
_SAMPLE_COUNT = 16


class ProjectionError(ValueError):
    """The map cannot be used as a flat grid in its own projection."""


def get_celestial_wcs(pixels: Any) -> "WCS | None":
    """Return the celestial WCS of a pixell map, or None for an array that has none."""
    wcs = getattr(pixels, "wcs", None)
    return recentre_wcs(wcs, np.shape(pixels)[-1]) if wcs is not None and wcs.has_celestial else None


def recentre_wcs(wcs: "WCS", column_count: int) -> "WCS":
    """Return an equivalent WCS whose reference longitude is within 180 degrees of every column.

    pixell lets a cylindrical map extend further than that from its reference, and FITS does not.
    """
    (step, skew), (tilt, _) = wcs.pixel_scale_matrix
    is_cylindrical = (
        wcs.wcs.ctype[0][-3:] in ("CAR", "CEA")
        and wcs.wcs.lng == 0
        and not (skew or tilt or wcs.wcs.crval[1])
    )
    if not is_cylindrical or np.abs((np.array([1, column_count]) - wcs.wcs.crpix[0]) * step).max() <= 180:
        return wcs
    wcs = wcs.deepcopy()
    middle = (column_count + 1) / 2
    wcs.wcs.crval[0] = (wcs.wcs.crval[0] + (middle - wcs.wcs.crpix[0]) * step) % 360
    wcs.wcs.crpix[0] = middle
    return wcs


def compute_coordinates(wcs: "WCS", rows: Any, columns: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the longitudes and latitudes of pixels, in degrees, in the frame of `wcs`."""
    world = wcs.pixel_to_world_values(columns, rows)
    return world[wcs.wcs.lng], world[wcs.wcs.lat]


def describe_pixel(grid: FlatSky, row: int, column: int) -> str:
    """Return a pixel's indices, and its sky coordinates if `grid` has a WCS, for messages."""
    text = f"row {row}, column {column}"
    if grid.wcs is None:
        return text
    longitude, latitude = compute_coordinates(grid.wcs, row, column)
    return f"{text} ({grid.wcs.wcs.lngtyp} {longitude % 360:.3f}, {grid.wcs.wcs.lattyp} {latitude:.3f})"


def build_grid(wcs: "WCS", shape: tuple[int, int], pixel_arcmin: float | None = None) -> FlatSky:
    """Return the grid of a map, with the mean size of its pixels on the sky.

    Parameters
    ----------
    wcs
        The map's celestial WCS. In most projections the pixel size on the sky is not CDELT.
    shape
        Rows and columns.
    pixel_arcmin
        The pixel size of a flat simulation whose WCS is only nominal.

    Returns
    -------
    FlatSky
        The grid. It carries `wcs`, unless `pixel_arcmin` is given.

    Raises
    ------
    ValueError
        If the pixels vary in shape, or differ from `pixel_arcmin`, by more than `MAX_DISTORTION`.
    """
    centres = ((np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT * side - 0.5 for side in shape)
    up, across = compute_pixel_steps(wcs, *centres)
    height, width = np.linalg.norm(up, axis=0), np.linalg.norm(across, axis=0)
    on_sky = np.degrees(height.mean()) * 60, np.degrees(width.mean()) * 60
    if pixel_arcmin is not None:
        if not np.allclose(pixel_arcmin, on_sky, rtol=MAX_DISTORTION):
            raise ValueError(
                f"pixel_arcmin is {pixel_arcmin:g}, but the map's header gives {on_sky[0]:.3g} by "
                f"{on_sky[1]:.3g} on the sky: leave it out, or correct the header"
            )
        return FlatSky(shape, pixel_arcmin)
    skew = np.sum(up * across, axis=0) / (height * width)
    distortion = np.max(np.abs([height / height.mean() - 1, width / width.mean() - 1, skew / 2]))
    if not distortion <= MAX_DISTORTION:
        raise ProjectionError(
            f"the map's pixels vary in shape by {np.nan_to_num(distortion, nan=1):.1%} on the sky, and a "
            f"flat grid allows {MAX_DISTORTION:.0%}: reproject it to ZEA, as `read_map` does a CAR or CEA "
            "map, or give a smaller --box"
        )
    return FlatSky(shape, on_sky, wcs)


def distortion_of(wcs: "WCS", grid: FlatSky) -> np.ndarray | None:
    """Return how a projection stretches multipoles, relative to `grid`.

    Parameters
    ----------
    wcs : astropy.wcs.WCS
        The map's celestial WCS.
    grid : FlatSky
        Its flat grid.

    Returns
    -------
    numpy.ndarray or None
        The `distortion` of a `LensingModel`, of shape (3, rows, columns), or None if it is under 0.3%.
    """
    knots, components = _sample_distortion(wcs, grid)
    if np.abs(components).max() < _NEGLIGIBLE_DISTORTION:
        return None
    return np.stack([RectBivariateSpline(*knots, part)(*map(np.arange, grid.shape)) for part in components])


def check_wcs_matches_grid(wcs: "WCS", grid: FlatSky, distortion: np.ndarray | None, is_flat: bool) -> None:
    """Check that a map's own WCS describes the pixels of a model.

    Parameters
    ----------
    wcs
        The map's celestial WCS.
    grid, distortion
        Those of the model.
    is_flat
        Whether the model is declared to be of a flat simulation, whose WCS may be only nominal.

    Raises
    ------
    ValueError
        If any pixel's size or shape differs from the model's by more than 1%.
    """
    nominal = 60 * np.linalg.norm(wcs.pixel_scale_matrix, axis=0)[::-1]
    knots, components = _sample_distortion(wcs, grid)
    if distortion is not None:
        components = components - distortion[:, *np.ix_(*np.rint(knots).astype(int))]
    if is_flat and np.allclose(nominal, grid.pixel_arcmin, rtol=_MAX_UNMODELLED_DISTORTION):
        return
    scale, plus, cross = components.mean(axis=(1, 2)) if is_flat else components
    mismatch = np.max(np.abs(scale) + np.hypot(plus, cross))
    if not mismatch <= _MAX_UNMODELLED_DISTORTION:
        raise ValueError(
            f"by its WCS, the map's pixels differ on the sky by up to {np.expm1(mismatch):.1%} from the "
            f"model's pixels of {grid.pixel_arcmin[0]:.3g} x {grid.pixel_arcmin[1]:.3g} arcmin: pass the map "
            "itself as the model's grid, or take the grid from `read_map`. For a flat simulation whose WCS "
            "is only nominal, pass curved=False"
        )


def check_same_pixels(wcs: "WCS", expected: "WCS", grid: FlatSky, name: str) -> None:
    """Raise a `ValueError` if a corner of the array `name` is over half a pixel from that of `expected`."""
    corners = np.array([[0, 0, grid.shape[0] - 1], [0, grid.shape[1] - 1, 0]])
    offsets = compute_directions(wcs, *corners) - compute_directions(expected, *corners)
    if (
        wcs.wcs.lngtyp != expected.wcs.lngtyp
        or not np.linalg.norm(offsets, axis=0).max() < min(grid.pixel) / 2
    ):
        raise ValueError(
            f"by its WCS, {name} covers other pixels than the model's grid, mask or inverse_variance: "
            "give them all one geometry, as `read_map` does"
        )


def _sample_distortion(wcs: "WCS", grid: FlatSky) -> tuple[list[np.ndarray], np.ndarray]:
    """Return a few rows and columns, and the three components of the distortion where they cross."""
    knots = [np.linspace(0, side - 1, _SAMPLE_COUNT) for side in grid.shape]
    steps = np.stack(compute_pixel_steps(wcs, *knots)) / np.reshape(grid.pixel, (2, 1, 1, 1))
    squares, axes = np.linalg.eigh(np.einsum("ivxy,jvxy->yxij", steps, steps))
    (yy, xy), (_, xx) = np.einsum("yxik,yxk,yxjk->ijyx", axes, -np.log(squares) / 2, axes)
    return knots, np.stack([(xx + yy) / 2, (xx - yy) / 2, xy])


def compute_pixel_steps(wcs: "WCS", rows: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
    """Return the 3-D vectors of one pixel up and of one across, each of shape (3, columns, rows)."""
    y, x = np.meshgrid(rows, columns)
    return [
        compute_directions(wcs, y + dy, x + dx) - compute_directions(wcs, y - dy, x - dx)
        for dx, dy in ((0, 0.5), (0.5, 0))
    ]


def compute_directions(wcs: "WCS", rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the unit vectors of pixels, with the Cartesian axis first."""
    longitude, latitude = np.radians(compute_coordinates(wcs, rows, columns))
    radius = np.cos(latitude)
    return np.stack([radius * np.cos(longitude), radius * np.sin(longitude), np.sin(latitude)])
