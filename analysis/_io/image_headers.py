"""The unit, quantity, Stokes parameters and pixel scale in the header of a FITS image."""

import numpy as np
from astropy.io.fits import Header
from astropy.wcs import WCS

from skymuse.analysis._io.labels import (
    CONVENTION_KEYWORDS,
    FRAME_KEYWORD,
    STOKES_BY_CODE,
    STOKES_I,
    UNIT_KEYWORDS,
    MapQuantity,
    classify_label,
    is_antenna_temperature,
    is_flag_set,
    list_header_labels,
    parse_stokes_cards,
)
from skymuse.model._defaults import StokesFrame

_GENERIC_MAP_NAMES = ("MAP", "SIGNAL")
# The relative tolerance between CD and PC matrices, whose cards are rounded.
_MATRIX_TOLERANCE = 1e-4


def get_unit(header: Header, primary: Header) -> str:
    """Return the unit in an image's `header`, or else in its file's `primary` header, or ""."""
    values = (cards.get(keyword) for cards in (header, primary) for keyword in UNIT_KEYWORDS)
    unit = next((str(value) for value in values if value not in (None, "", "None", "unknown")), "")
    if unit == "Tcmb" and is_flag_set(header, "ISWEIGHT"):
        # SPT-3G's software labels a weight with the unit of its map.
        return f"1/{unit}^2"
    return f"{unit}_RJ".lstrip("_") if is_antenna_temperature(header, primary) else unit


def get_quantity(header: Header, primary: Header) -> MapQuantity | None:
    """Return the quantity that an image's labels name, or None if it may be a CMB map."""
    quantities = (classify_label(label).quantity for label in list_header_labels(header, primary))
    return next(filter(None, quantities), None)


def get_stokes_parameter(header: Header, primary: Header) -> str:
    """Return the Stokes parameter of an entire image, or "". Any label of polarisation overrides one of I."""
    labels = list_header_labels(header, primary)
    parameters = [classify_label(label).stokes for label in labels]
    if len(listed := parse_stokes_cards(header, primary)) == 1 or STOKES_I not in listed:
        parameters.append("".join(listed))
    polarisations = [parameter for parameter in parameters if parameter not in ("", STOKES_I)]
    if polarisations:
        return polarisations[0]
    return STOKES_I if STOKES_I in parameters or set(labels) & set(_GENERIC_MAP_NAMES) else ""


def get_polcconv(header: Header, primary: Header) -> str:
    """Return the upper-case sign convention in `header`, or else in the file's `primary` header, or ""."""
    values = (cards.get(keyword) for cards in (header, primary) for keyword in CONVENTION_KEYWORDS)
    return next((str(value).strip().upper() for value in values if value), "")


def get_stokes_frame(header: Header, primary: Header) -> StokesFrame | None:
    """Return the reference direction of Q and U in `header`, or else in the file's `primary` header."""
    cards = header if FRAME_KEYWORD in header else primary
    if is_flag_set(cards, FRAME_KEYWORD):
        return "grid"
    is_false = str(cards.get(FRAME_KEYWORD)).upper().strip(" .") in ("FALSE", "F", "NO", "0")
    return "north" if is_false else None


def get_plane_labels(header: Header, primary: Header, wcs: WCS, shape: tuple[int, ...]) -> tuple[str, ...]:
    """Return the Stokes parameter of each plane of an image, or () if the headers do not give them.

    Parameters
    ----------
    header, primary
        The image's header, and its file's primary header.
    wcs
        The image's WCS, with all axes.
    shape
        The image's shape. Planes are indexed through all axes but the last two.

    Raises
    ------
    ValueError
        If a STOKES axis has values that are not Stokes codes.
    """
    plane_shape = shape[:-2]
    axis_types = [name.upper() for name in wcs.wcs.ctype]
    if "STOKES" not in axis_types[2:]:
        plane_count = int(np.prod(plane_shape))
        if len(listed := parse_stokes_cards(header, primary)) == plane_count > 1:
            return tuple(listed)
        parameter = get_stokes_parameter(header, primary)
        # A cube that is named MAP or TEMPERATURE may still hold I, Q and U.
        is_unknown = not parameter or (parameter == STOKES_I and plane_count > 1)
        return () if is_unknown else (parameter,) * plane_count
    axis = axis_types.index("STOKES", 2)
    # A header may describe more axes than its array has.
    plane_shape = (1,) * (wcs.naxis - len(shape)) + plane_shape
    indices = np.indices(plane_shape)[len(plane_shape) + 1 - axis].ravel()
    positions = np.zeros((indices.size, wcs.naxis))
    positions[:, axis] = indices
    codes = wcs.wcs_pix2world(positions, 0)[:, axis]
    if not np.isin(codes, list(STOKES_BY_CODE)).all():
        raise ValueError(
            f"its STOKES axis has the values {np.unique(codes).tolist()}, where I is 1 and Q is 2"
        )
    return tuple(STOKES_BY_CODE[code] for code in codes)


def get_celestial_axes(header: Header, wcs: WCS) -> WCS | None:
    """Return the two sky axes of an image's WCS, or None if it has none or gives no pixel scale.

    Raises
    ------
    ValueError
        If the header has a CD matrix and a PC matrix that disagree.
    """
    if not (wcs.has_celestial and any(key in header for key in ("CDELT1", "CD1_1", "CD1_2", "PC1_1"))):
        return None
    wcs = wcs.celestial
    if wcs.wcs.has_cd() and wcs.wcs.has_pc():
        matrix = wcs.pixel_scale_matrix
        if np.abs(wcs.wcs.cd - matrix).max() > _MATRIX_TOLERANCE * np.abs(matrix).max():
            raise ValueError("its header has a CD matrix and a PC matrix that disagree: delete the stale one")
        del wcs.wcs.cd
    return wcs
