"""The projections of flat maps."""

from astropy.wcs import WCS

from skymuse.model import FlatSky
from skymuse.model._geometry.sky_coordinates import distortion_of

__all__ = ["build_equal_area_wcs", "distortion_of"]


def build_equal_area_wcs(
    grid: FlatSky, centre_deg: tuple[float, float] = (0, 0), is_galactic: bool = False
) -> WCS:
    """Build the zenithal equal-area (ZEA) WCS of a flat grid, with north up and east to the left.

    Parameters
    ----------
    grid : FlatSky
        The shape and size of the pixels.
    centre_deg : tuple of float
        The longitude and latitude of the grid's centre, in degrees.
    is_galactic : bool
        Whether the coordinates are Galactic. Otherwise they are equatorial.

    Returns
    -------
    astropy.wcs.WCS
        The two celestial axes.

    Examples
    --------
    >>> wcs = build_equal_area_wcs(FlatSky((65, 65), 2.0), (30, -50))
    >>> np.round(wcs.pixel_to_world_values(32, 32)).tolist()
    [30.0, -50.0]
    """
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = ["GLON-ZEA", "GLAT-ZEA"] if is_galactic else ["RA---ZEA", "DEC--ZEA"]
    wcs.wcs.crval = centre_deg
    wcs.wcs.crpix = [(side + 1) / 2 for side in grid.shape[::-1]]
    wcs.wcs.cdelt = [-grid.pixel_arcmin[1] / 60, grid.pixel_arcmin[0] / 60]
    return wcs
