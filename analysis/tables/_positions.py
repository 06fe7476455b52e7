"""The columns of a catalogue, and its positions in the frames and units that it states."""

import re
import warnings

import numpy as np
from astropy.coordinates import Angle
from astropy.utils.exceptions import AstropyWarning

from skymuse.analysis._io.units import compute_unit_factor
from skymuse.analysis.tables._files import Column, TableFile

_ANGLE_UNIT = r"(deg(rees?)?|rad(ians?)?|h|hrs?|hours?)"
_SUFFIX = rf"([_ ]?([jb]?(1950|2000)|icrs))?([_ ]?{_ANGLE_UNIT})?"
# Longitude and latitude by HEALPix frame, in order of preference. "" takes the frame from the metadata.
_POSITION_NAMES = {
    "C": ("_?(ra|alpha(?=_)|right[_ ]ascension)", "_?(dec?|delta(?=_)|declination)"),
    "G": ("_?(glon|gal(actic)?_?l(on)?|l|l_?gal|lii)", "_?(glat|gal(actic)?_?(b|lat)|b|b_?gal|bii)"),
    "E": ("_?(elon|ecl(iptic)?_?lon)", "_?(elat|ecl(iptic)?_?lat)"),
    "": ("lon(gitude)?", "lat(itude)?"),
}
_FRAME_NAMES = {"C": "c|q|eq.*|cel.*|icrs|fk5|j2000", "G": "g|gal.*", "E": "e|ecl.*"}
# Of several columns of one quantity, one with such a name is read.
_PREFERRED_NAME = re.compile(r"(ra|dec)(_?deg)?|flux(_m?jy)?|mass|m500c?")
# Fewer objects may lie in a small range of coordinates by chance.
_MIN_COUNT_FOR_RANGE_CHECKS = 10


def find_column(table: TableFile, label: str | None, pattern: str, key: str) -> Column:
    """Return the one column named `label`, the setting `columns.<key>`, or else matching `pattern`."""
    matches = table.find_columns(pattern)
    matches = [column for column in matches if _PREFERRED_NAME.fullmatch(column.name)] or matches
    if label:
        matches = [column for column in table.columns if label.lower() in (column.label, column.name)]
    if len(matches) != 1:
        raise ValueError(
            f"{table.path} needs one column named {label or key}, but has {len(matches)} among "
            f"{table.format_labels()}: name it in the header, or as {key} under [columns]"
        )
    return matches[0]


def read_positions(
    table: TableFile, labels: tuple[str | None, str | None]
) -> tuple[np.ndarray, np.ndarray, str]:
    """Return the longitudes and latitudes in degrees, and HEALPix's letter for their frame.

    `labels` are the settings `columns.ra` and `columns.dec`.
    """
    names = next(
        (names for names in _POSITION_NAMES.values() if table.find_columns(names[0] + _SUFFIX)),
        _POSITION_NAMES["C"],
    )
    columns = [
        find_column(table, label, pattern + _SUFFIX, key)
        for label, key, pattern in zip(labels, ("ra", "dec"), names, strict=True)
    ]
    catalogue_frame = _find_frame(table, columns) or ("C" if labels[0] else None)
    if catalogue_frame is None:
        raise ValueError(f"{table.path} states no frame: name its columns ra and dec, or glon and glat")
    (longitude, is_stated), (latitude, _) = (
        _parse_degrees(column, index == 0 and catalogue_frame == "C") for index, column in enumerate(columns)
    )
    columns[0].check_range(longitude, -360, 360, "a longitude in degrees")
    columns[1].check_range(latitude, -90, 90, "a latitude in degrees")
    if not is_stated:
        _check_degrees(table, columns[0], longitude, latitude)
    return longitude, latitude, catalogue_frame


def _find_frame(table: TableFile, columns: list[Column]) -> str | None:
    """Return the HEALPix letter of the frame that the columns' names and the metadata state, if any."""
    frames = {
        frame
        for frame, names in _POSITION_NAMES.items()
        for column, pattern in zip(columns, names, strict=True)
        if frame and re.fullmatch(pattern + _SUFFIX, column.name)
    }
    keys = ("coordsys", "frame", "radesys", "radecsys")
    stated = {key: table.metadata[key].lower() for key in keys if key in table.metadata}
    equinox = table.metadata.get("equinox", "2000")
    if frames <= {"C"} and (
        "2000" not in equinox or re.search("1950|fk4", " ".join([columns[0].name, *stated.values()]))
    ):
        raise ValueError(f"{table.path} has positions of an equinox other than J2000: convert them to ICRS")
    for key, value in stated.items():
        matches = {frame for frame, pattern in _FRAME_NAMES.items() if re.fullmatch(pattern, value)}
        # A catalogue may have columns in several frames, of which the keyword describes one.
        describes_other_columns = any(
            table.find_columns(_POSITION_NAMES[frame][0] + _SUFFIX) for frame in matches
        )
        frames |= set() if frames and (describes_other_columns or key.startswith("rade")) else matches
    labels = [column.label for column in columns]
    if len(frames) > 1:
        raise ValueError(f"{table.path} mixes frames in its columns {labels} and metadata {stated}")
    if re.search("theta|colat", columns[1].name):
        raise ValueError(f"{table.path} has colatitudes in column {labels[1]!r}: give declinations")
    if not frames:
        table.check_comments(
            columns[0], "galactic|ecliptic", "equatorial", "name them glon and glat, or elon and elat"
        )
    return frames.pop() if frames else None


def _parse_degrees(column: Column, is_right_ascension: bool) -> tuple[np.ndarray, bool]:
    """Return the angles in degrees, and whether the file states their unit."""
    in_name = re.search(rf"(?:_| |ra|dec|000){_ANGLE_UNIT}$", column.name)
    factors = {compute_unit_factor(unit, "deg") for unit in (column.unit, in_name and in_name[1]) if unit}
    if None in factors or len(factors) > 1:
        raise ValueError(
            f"{column.path} has column {column.label!r} in {column.unit}: give degrees or radians"
        )
    factor = next(iter(factors), None)
    if column.cells.size and re.match(r"\s*[-+]?\d+[:hd ]\d+[:m ]", str(column.cells.iloc[0])):
        try:
            with warnings.catch_warnings(action="ignore", category=AstropyWarning):
                unit = "hourangle" if is_right_ascension and factor != 1 else "deg"
                return Angle(column.cells.to_numpy(str), unit=unit).degree, True
        except (ValueError, OverflowError) as error:
            raise ValueError(
                f"{column.path} has an invalid angle in column {column.label!r}: {error}"
            ) from None
    with np.errstate(over="ignore"):
        return column.parse_finite_numbers() * (factor or 1), factor is not None


def _check_degrees(table: TableFile, column: Column, longitude: np.ndarray, latitude: np.ndarray) -> None:
    """Reject positions without a stated unit that may be in radians or hours."""
    advice = "name the columns ra_deg and dec_deg, ra_rad and dec_rad, or ra_hours and dec_deg"
    table.check_comments(column, r"\bradians?\b", r"\bdeg", advice)
    table.check_comments(column, r"\b(ra|ascension)\W+(in )?(decimal )?h(ou)?rs?\b", "$^", advice)
    if longitude.size < _MIN_COUNT_FOR_RANGE_CHECKS:
        return
    if max(np.abs(longitude).max() / 4, np.abs(latitude).max()) <= np.pi / 2:
        raise ValueError(f"{table.path} may have positions in radians: {advice}")
    # In degrees, such a field would end just at 0 and 24, or be a strip along a meridian.
    is_elongated = np.ptp(longitude) > 18 or np.ptp(latitude) > 2 * np.ptp(longitude) > 0
    if longitude.min() >= 0 and longitude.max() <= 24 and is_elongated:
        raise ValueError(f"{table.path} may have right ascensions in hours: {advice}")
