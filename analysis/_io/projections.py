"""The size limits of flat maps, and the correspondence between the pixels of two maps."""

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.wcs import WCS

from skymuse.model._geometry.sky_coordinates import compute_coordinates

MAX_PIXELS = 4096**2
# The distance from the centre of an equal-area patch at which its distortion is `MAX_DISTORTION`.
MAX_PATCH_RADIUS = np.radians(36)
# The offset, in pixels, up to which two images are aligned. Header cards are rounded.
ALIGNMENT_TOLERANCE = 0.25


def convert_pixels(source: WCS, target: WCS, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the position in one map of some pixels of another.

    Parameters
    ----------
    source, target
        The two maps' celestial WCSs.
    rows, columns
        Indices in `source`, of one shape.

    Returns
    -------
    numpy.ndarray
        The fractional rows and columns in `target`, stacked on a first axis.

    Raises
    ------
    ValueError
        If the maps have different frames, and Astropy cannot convert between them.
    """
    frames = [(wcs.wcs.lngtyp, wcs.wcs.radesys, str(wcs.wcs.equinox)) for wcs in (source, target)]
    if frames[0] == frames[1]:
        world = compute_coordinates(source, rows, columns)
        return np.array(target.world_to_pixel_values(*(world[::-1] if target.wcs.lng else world)))[::-1]
    for wcs, (axis_type, system, _) in zip((source, target), frames, strict=True):
        # Astropy reads ecliptic axes as equatorial ones.
        if axis_type == "ELON" or not isinstance(wcs.pixel_to_world(0, 0), SkyCoord):
            raise ValueError(
                f"the two maps have different coordinate frames, and the frame of CTYPE {axis_type!r} and "
                f"RADESYS {system!r} cannot be converted: reproject one onto the other"
            )
    return np.array(target.world_to_pixel(source.pixel_to_world(columns, rows)))[::-1]


def has_same_pixels(first: WCS, second: WCS, shape: tuple[int, int]) -> bool:
    """Return whether three corners of two maps of this `shape` lie within half a pixel of each other."""
    corners = np.array([[0, 0, shape[0] - 1], [0, shape[1] - 1, 0]])
    return bool(np.all(np.hypot(*(convert_pixels(second, first, *corners) - corners)) < 0.5))
