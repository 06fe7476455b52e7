"""Reading flat temperature and polarisation maps from files and arrays."""

from collections.abc import Sequence
from typing import get_args

import numpy as np
from astropy.units import UnitBase

from skymuse.analysis._flat_maps.flat_map import FlatMap
from skymuse.analysis._flat_maps.readers import open_map_source, open_reprojected_map, read_native_map
from skymuse.analysis._io.images import ImageSource
from skymuse.analysis._io.responses import RESPONSE
from skymuse.analysis._reprojection.pixelisation import Pixelisation
from skymuse.analysis._reprojection.reprojection import Reprojection
from skymuse.model._core.arguments import convert_arguments, convert_real_array, convert_real_number
from skymuse.model._defaults import Stokes, StokesConvention, StokesFrame
from skymuse.model._geometry.sky_coordinates import ProjectionError

__all__ = ["FlatMap", "read_map"]


@convert_arguments
def read_map(
    source: ImageSource,
    mask: ImageSource | None = None,
    unit: str | UnitBase | None = None,
    pixel_arcmin: float | None = None,
    *,
    stokes: Stokes = "T",
    convention: StokesConvention | None = None,
    stokes_frame: StokesFrame | None = None,
    box: Sequence[float] | None = None,
    plane: int | None = None,
    coarsest_arcmin: float = 0.0,
) -> FlatMap:
    """Read a flat temperature or polarisation map and its mask.

    A CAR or CEA map that is too distorted for a flat grid is reprojected onto ZEA pixels, and its `grid`
    records the resampling.

    Parameters
    ----------
    source : path or array, shape (..., rows, columns)
        A FITS file, which may end in ``[NAME]`` for an extension; a ``.npy`` file; or a pixell, NumPy or
        JAX array. Q and U are planes of a cube, labelled extensions, or separate files or extensions whose
        names have ``{stokes}`` for the letter. An unlabelled cube holds T, Q and U, or Q and U.
    mask : path or array, optional
        Weights from 0 (drop) to 1 (keep), on the pixels of `source`.
    unit : str or astropy.units.Unit, optional
        K, mK or uK of CMB temperature. It overrides the scale in the header.
    pixel_arcmin : float, optional
        The side of the pixels of `source`. It is required without a WCS, and must agree with any to 5%.
    stokes : {"T", "QU", "TQU"}
        The Stokes parameters to read.
    convention : {"healpix", "iau"}, optional
        The sign of U in `source`, which must agree with any POLCCONV card. A FITS image with sky coordinates
        needs one of the two. The default for other sources is "healpix" (COSMO), as in pixell.
    stokes_frame : {"north", "grid"}, optional
        Whether Q and U refer to the local meridian or to the image's axes, which must agree with any FLATPOL
        card. In a CAR or CEA map the two are the same.
    box : sequence of 4 floats, optional
        The range to read: two longitudes and then two latitudes, in degrees, or, without a WCS, two
        columns and then two rows.
    plane : int, optional
        The index of the temperature in a cube whose header does not identify it. In a cube of several
        polarised maps, it is the index of any plane that is read.
    coarsest_arcmin : float
        Pixels are averaged in the largest blocks that are no wider. A reprojected map has pixels of this
        size, or of its own if they are larger.

    Returns
    -------
    FlatMap
        The pixels in uK, with their mask, grid and WCS.

    Raises
    ------
    ValueError
        If a file is corrupt or ambiguous, its header names a quantity other than temperature, the sign of U
        is unknown, or the mask is on other pixels.
    FileNotFoundError
        If a file does not exist.

    Examples
    --------
    >>> sky = read_map(np.full((40, 60), 1e-4), unit="K", pixel_arcmin=0.5, coarsest_arcmin=2.25)
    >>> sky.pixels.shape, sky.binning, round(sky.pixels.mean())
    ((10, 15), (4, 4), 100)
    """
    if not isinstance(unit, str | UnitBase | None):
        raise ValueError(f"unit must be 'K', 'mK', 'uK' or an Astropy unit, got {unit!r}")
    if pixel_arcmin is not None:
        pixel_arcmin = convert_real_number(pixel_arcmin, "pixel_arcmin")
        if not 0 < pixel_arcmin < np.inf:
            raise ValueError(f"pixel_arcmin must be positive and finite, got {pixel_arcmin}")
    coarsest_arcmin = convert_real_number(coarsest_arcmin, "coarsest_arcmin")
    if not 0 <= coarsest_arcmin < np.inf:
        raise ValueError(f"coarsest_arcmin must be non-negative and finite, got {coarsest_arcmin}")
    box = None if box is None else _convert_box(box)
    for name, value, choices in (
        ("stokes", stokes, get_args(Stokes)),
        ("convention", convention, (*get_args(StokesConvention), None)),
        ("stokes_frame", stokes_frame, (*get_args(StokesFrame), None)),
    ):
        if not isinstance(value, str | None) or value not in choices:
            raise ValueError(f"{name} must be one of {choices}, got {value!r}")
    unit = None if unit is None else str(unit)
    map_source = open_map_source(source, mask, unit, stokes, convention, stokes_frame)
    image = map_source.image
    try:
        sky = read_native_map(map_source, pixel_arcmin, box, plane, coarsest_arcmin)
    except ProjectionError:
        pixelisation = Pixelisation.from_image(image)
        if pixelisation is None or pixel_arcmin is not None or RESPONSE in image.extensions:
            raise
        reprojection = Reprojection(pixelisation, *pixelisation.find_box(box), coarsest_arcmin)
        sky = open_reprojected_map(map_source, reprojection, plane)
        return sky.masked(reprojection.coverage if mask is None else sky.read_mask(mask))
    return sky if mask is None else sky.masked(sky.read_mask(mask))


def _convert_box(box: Sequence[float]) -> list[float]:
    """Return `box` as four finite floats."""
    limits = convert_real_array(box, "box")
    if limits.shape != (4,) or not np.isfinite(limits).all():
        hint = ". For pixell's box, pass np.degrees(box).T[::-1].ravel()" if limits.shape == (2, 2) else ""
        raise ValueError(
            "box must be four finite numbers: two longitudes and then two latitudes in degrees, or, without "
            f"a WCS, two columns and then two rows. Got {limits.tolist()}{hint}"
        )
    return limits.tolist()
