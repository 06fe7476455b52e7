"""Detection of inverted and misordered HEALPix masks."""

import numpy as np

from skymuse.model._healpix_checks.ordering import check_ordering
from skymuse.model._healpix_checks.sampling import get_geometry, sample_pixels

# An inverted source mask keeps small regions in many cells of nside 32, and a small fraction of each.
_CELL_COUNT = 12 * 32**2
_MIN_FRAGMENT_COUNT = 100
_MAX_FILL_FRACTION = 0.15
_FRAGMENT_SAMPLE_SIZE = 2**20
# The north Galactic pole's longitude and latitude in degrees, by frame (J2000).
_GALACTIC_POLES = {"G": (0.0, 90.0), "C": (192.859, 27.128), "E": (180.023, 29.811)}
_PLANE_LATITUDES_DEG = np.linspace(-1, 1, 4)
_POLAR_LATITUDES_DEG = np.linspace(55, 85, 7)
# Inverted, a wide Galactic mask keeps all of the plane, and near the poles only its source holes, which fill
# a third of WMAP's mask at nside 32. A narrow one keeps most of the plane, and little else.
_WIDE_PLANE_COVERAGE = 0.9
_WIDE_POLAR_COVERAGE = 0.45
_NARROW_PLANE_COVERAGE = 0.6
_NARROW_POLAR_COVERAGE = 0.1
_NARROW_SKY_FRACTION = 0.25


def check_mask(keep: np.ndarray, name: str, frame: str | None = None) -> None:
    """Reject a mask that is inverted, or in the wrong pixel ordering.

    Parameters
    ----------
    keep
        Booleans of shape (12 nside^2,).
    name
        The mask's label in error messages.
    frame
        "C", "G" or "E". By default the Galactic plane is tested in each frame.

    Raises
    ------
    ValueError
        If the mask is misordered, keeps only small islands, or keeps the Galactic plane without its poles.
    """
    check_ordering(keep, None, name)
    if _is_fragmented(keep):
        raise ValueError(f"{name} keeps only small islands, {keep.mean():.1%} of the sky: 1 must mean keep")
    for candidate in frame or _GALACTIC_POLES:
        plane, north, south = (
            _compute_coverage(keep, candidate, latitudes)
            for latitudes in (_PLANE_LATITUDES_DEG, _POLAR_LATITUDES_DEG, -_POLAR_LATITUDES_DEG)
        )
        is_wide = plane > _WIDE_PLANE_COVERAGE and max(north, south) < _WIDE_POLAR_COVERAGE
        is_narrow = plane > _NARROW_PLANE_COVERAGE and max(north, south) < _NARROW_POLAR_COVERAGE
        if is_wide or (is_narrow and np.count_nonzero(keep) < _NARROW_SKY_FRACTION * keep.size):
            raise ValueError(
                f"{name} seems inverted: it keeps {plane:.0%} of the Galactic plane and "
                f"{(north + south) / 2:.0%} of the poles, but 1 must mean keep"
                + ("" if frame else f". If its frame is not {candidate}, state it (COORDSYS, or frame=)")
            )


def _is_fragmented(keep: np.ndarray) -> bool:
    """Return whether the kept pixels lie in many cells of two degrees, and fill a small fraction of those."""
    fraction = int(np.count_nonzero(keep)) / keep.size
    if not 0 < fraction < _MAX_FILL_FRACTION:
        return False
    centres = get_geometry(keep.size).pix2vec(sample_pixels(keep, _FRAGMENT_SAMPLE_SIZE))
    cell_count = np.unique(get_geometry(_CELL_COUNT).vec2pix(centres)).size
    return cell_count >= _MIN_FRAGMENT_COUNT and fraction < _MAX_FILL_FRACTION * cell_count / _CELL_COUNT


def _compute_coverage(keep: np.ndarray, frame: str, latitudes_deg: np.ndarray) -> float:
    """Return the kept fraction of the circles at the Galactic latitudes `latitudes_deg`."""
    longitude, latitude = np.radians(_GALACTIC_POLES[frame])
    pole = np.array([*np.cos(latitude) * np.array([np.cos(longitude), np.sin(longitude)]), np.sin(latitude)])
    east = np.array([-np.sin(longitude), np.cos(longitude), 0])
    angles = np.radians(np.arange(0.5, 360))[:, None]
    latitudes = np.radians(latitudes_deg)[:, None, None]
    equator = np.cos(angles) * east + np.sin(angles) * np.cross(pole, east)
    points = np.cos(latitudes) * equator + np.sin(latitudes) * pole
    return float(keep[get_geometry(keep.size).vec2pix(points)].mean())
