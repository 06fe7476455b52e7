"""The rotation of Q and U from a map's own reference direction to the axes of its grid."""

from typing import Any

import numpy as np

from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.sky_coordinates import compute_directions
from skymuse.model._geometry.stokes import build_polarisation_rotation

# Frames that differ by less than this in Q and U, over the polarised amplitude, need not be told apart.
_NEGLIGIBLE_CHANGE = 1e-3


def build_frame_rotation(grid: FlatSky, stokes: str, frame: str | None, is_flat: bool) -> np.ndarray | None:
    """Return the matrices from a map's Stokes parameters to those along the grid's axes.

    Parameters
    ----------
    grid
        The map's pixels. Its WCS gives the direction of north, and the handedness of its axes.
    stokes
        "T", "QU" or "TQU".
    frame
        "north" if positive Q is along the meridian, "grid" if it is along a column, or None if unstated.
    is_flat
        Whether the map is a flat simulation, whose WCS is only nominal.

    Returns
    -------
    numpy.ndarray or None
        Orthogonal matrices of shape (stokes, stokes, rows, columns), or None for the identity.

    Raises
    ------
    ValueError
        If `frame` is unknown, is "north" without a WCS, or is None where the two frames differ.
    """
    if frame not in (None, "north", "grid"):
        raise ValueError(f"stokes_frame must be 'north' or 'grid', not {frame!r}")
    if frame == "north" and stokes != "T" and grid.wcs is None:
        raise ValueError("stokes_frame='north' needs a grid with a WCS: pass the map itself as the grid")
    if stokes == "T" or grid.wcs is None or (is_flat and frame is None):
        return None
    angle, handedness = _compute_grid_orientation(grid)
    if frame is None and 2 * np.abs(np.sin(angle)).max() > _NEGLIGIBLE_CHANGE:
        raise ValueError(
            f"north is up to {np.degrees(np.abs(angle).max()):.2g} degrees from the grid's y axis: give "
            "stokes_frame, as 'north' if Q and U refer to the local meridian, as in HEALPix and CAR maps, "
            "or 'grid' if they were rotated to the grid's axes"
        )
    if frame != "north":
        angle = np.zeros_like(angle)
    if handedness > 0 and not angle.any():
        return None
    rotation = build_polarisation_rotation(stokes, -2 * angle)
    rotation[-1] *= handedness
    return rotation


def _compute_grid_orientation(grid: FlatSky) -> tuple[np.ndarray, float]:
    """Return the angle of the y axis from north towards west, and 1 if x points west there or else -1.

    A projection skews the axes, so the angle is that of the rotation that is nearest to both.
    """
    directions: Any = compute_directions(grid.wcs, *np.indices(grid.shape))
    up, across = np.gradient(directions, *grid.pixel, axis=(1, 2), edge_order=2)
    west = np.cross(directions, [0, 0, 1], axisa=0, axisc=0)
    north = np.cross(west, directions, axis=0)
    (up_north, up_west), (across_north, across_west) = (
        [np.sum(step * axis, axis=0) for axis in (north, west)] for step in (up, across)
    )
    handedness = float(np.sign(np.sum(up_north * across_west - up_west * across_north)))
    return np.arctan2(up_west - handedness * across_north, up_north + handedness * across_west), handedness
