"""The columns, frame and conventions that the headers of a HEALPix file state."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from skymuse.analysis._healpix.column_names import (
    can_be_temperature,
    filter_names,
    get_stokes_parameter,
    is_auxiliary,
    is_density,
    is_rms,
    is_temperature,
)
from skymuse.analysis._healpix.extensions import ColumnLocation, HealpixExtension
from skymuse.analysis._io.fits_files import open_fits
from skymuse.analysis._io.labels import (
    STOKES_I,
    WEIGHTING_KEYWORDS,
    MapQuantity,
    classify_label,
    parse_polcconv,
)

_AGORA_NAME = re.compile(r"agora_\w+?_(\d+)ghz_\w+_uk\.fits(\.gz)?", re.IGNORECASE)
_MAX_FREQUENCY_GHZ = 3000
_SQUARED_UNIT = re.compile(r"(\^|\*\*|K|CMB)\)?-?2\b", re.IGNORECASE)


class HealpixHeader(NamedTuple):
    """The columns of all the file's tables that have the first one's nside.

    Attributes
    ----------
    frame
        C, G or E, or None if the file states none.
    columns
        The unit of each data column, by name.
    polcconv
        The sign convention, such as "COSMO" or "IAU", or "".
    locations
        The location of each of `columns`.
    weighting
        The keyword that marks the sky as multiplied by weights, or "".
    frequency_ghz
        The band's frequency, if the file gives it.
    """

    path: Path
    nside: int
    frame: str | None
    columns: dict[str, str]
    polcconv: str
    locations: dict[str, ColumnLocation]
    weighting: str
    frequency_ghz: float | None

    @classmethod
    def from_path(cls, path: Path) -> "HealpixHeader":
        """Read the headers of `path`, and raise a `ValueError` if they are incomplete or contradictory."""
        with open_fits(path) as hdus:
            extensions = [HealpixExtension(path, hdus, index) for index in range(1, len(hdus))]
            if not extensions or not (nside := extensions[0].get_nside()):
                raise ValueError(f"{path} is not a HEALPix map: it has no table with an NSIDE")
            first, *others = extensions
            tables = [first, *(other for other in others if other.has_pixels(nside))]
            columns, locations = _merge_columns(tables, nside)
            frames = {table.get_frame() for table in tables} - {""}
            conventions = {table.get_card("POLCCONV", "POLCONV", "POL_CONV") for table in tables} - {""}
            for keyword, values in (("COORDSYS", frames), ("POLCCONV", conventions)):
                if len(values) > 1:
                    raise ValueError(f"the extensions of {path} disagree on {keyword}: {sorted(values)}")
            frequency = first.get_number("FREQ")
            weightings = filter(first.is_flag_set, WEIGHTING_KEYWORDS)
            return cls(
                path,
                nside,
                next(iter(frames), None),
                columns,
                next(iter(conventions), ""),
                locations,
                next(weightings, ""),
                frequency if frequency and 1 <= frequency <= _MAX_FREQUENCY_GHZ else None,
            )

    @property
    def scalar_name(self) -> str:
        """The first column's name if it may be a temperature or a density, or else the temperature's."""
        first, *others = self.columns
        if can_be_temperature(first) or is_density(first):
            return first
        names = [name for name in others if is_temperature(name) or name in ("SIGNAL", "MAP")]
        if not names:
            raise ValueError(f"{self.path} starts with {first}, and has no column named I or T")
        return names[0]

    @property
    def unit(self) -> str:
        """The unit of the column `scalar_name`."""
        return self.get_sky_unit(self.scalar_name)

    def get_sky_unit(self, name: str) -> str:
        """Return the unit of the sky column `name`, which is uK in a file that has one of Agora's names."""
        return "uK" if parse_agora_frequency(self.path) else self.get_unit(name)

    def resolve_convention(self, convention: str | None) -> str:
        """Return the sign convention of U, from POLCCONV or `convention`, which must agree, or "healpix"."""
        if not self.polcconv:
            return convention or "healpix"
        stated = parse_polcconv(self.polcconv, convention, str(self.path)) or convention
        if stated is None:
            raise ValueError(f"{self.path} has POLCCONV {self.polcconv}: give --convention healpix or iau")
        return stated

    def get_unit(self, name: str) -> str:
        """Return the unit of the column `name`, or "" if neither the headers nor its name give one."""
        return self.columns[name] or ("y" if classify_label(name).quantity == MapQuantity.COMPTON_Y else "")

    def check_sky(self, names: Sequence[str], is_temperature: bool) -> None:
        """Reject the columns `names` as a sky, or as a temperature, if the file states otherwise."""
        if self.weighting:
            raise ValueError(
                f"{self.path} has {self.weighting} set, so it was multiplied by weights: divide them out"
            )
        for name in names:
            if is_temperature and not can_be_temperature(name):
                raise ValueError(f"the column {name} of {self.path} is not a temperature, by its name")

    def check_rms(self, names: Sequence[str]) -> None:
        """Reject the columns `names` as the noise's rms if their names or units state otherwise."""
        for label in [*names, *map(self.get_unit, names)]:
            is_other = is_auxiliary(label) or classify_label(label).quantity == MapQuantity.COUNTS
            if (is_other and not is_rms(label)) or _SQUARED_UNIT.search(label):
                raise ValueError(
                    f"{self.path} seems to hold variances or weights, by its label {label!r}: give a map of "
                    "the noise's rms in each pixel"
                )

    def check_matches(self, other: "HealpixHeader") -> None:
        """Raise a `ValueError` if `other` has another nside or another stated frame."""
        if self.nside != other.nside:
            raise ValueError(f"{self.path} has nside {self.nside}, but {other.path} has {other.nside}")
        if self.frame and other.frame and self.frame != other.frame:
            raise ValueError(f"{self.path} has COORDSYS {self.frame}, but {other.path} has {other.frame}")

    @classmethod
    def from_mask_path(cls, path: Path) -> "HealpixHeader":
        """Read the header of a mask, with only the column that can be the temperature's mask."""
        header = cls.from_path(path)
        names = header.get_mask_names()
        if len(names) > 1:
            # A mask for each Stokes parameter, or for temperature and polarisation.
            is_by_field = len(names) <= 3 and not filter_names(r"[TI].*", names[1:])
            names = filter_names(r"[TI]_?MASK|MASK_?[TI]", names) or (
                filter_names(r"[TI].*", names[:1]) if is_by_field else []
            )
        if len(names) != 1:
            raise ValueError(
                f"{path} holds several masks, {', '.join(header.columns)}: save the one to use alone"
            )
        return header._replace(columns={names[0]: header.columns[names[0]]})

    def get_mask_names(self) -> list[str]:
        """Return the columns that may be masks: those named so, or else all but hits and errors."""
        names = list(self.columns)
        return (
            [name for name in names if "MASK" in name or classify_label(name).quantity == MapQuantity.MASK]
            or [name for name in names if not is_auxiliary(name)]
            or names
        )

    def inherit_frame(self, masks: Sequence["HealpixHeader"]) -> "HealpixHeader":
        """Return this header with the frame of `masks`, if it states none itself."""
        frames = {mask.frame for mask in masks} - {None}
        if self.frame is None and len(frames) > 1:
            raise ValueError(
                f"the masks are in different frames, and {self.path} states none: set its COORDSYS"
            )
        return self._replace(frame=self.frame or next(iter(frames), None))


def _merge_columns(
    tables: Sequence[HealpixExtension], nside: int
) -> tuple[dict[str, str], dict[str, ColumnLocation]]:
    """Return the unit and the location of every column of `tables`, by a name that is unique."""
    # HEALPix's cut-sky format has I, Q and U in this order, whatever their extensions are named.
    is_cut_sky = len(tables) == 3 and all("SIGNAL" in table.get_field_names() for table in tables)
    is_polarised = is_cut_sky and (
        tables[0].is_flag_set("POLAR") or tables[0].get_stokes_parameters() == list("IQU")
    )
    units: dict[str, str] = {}
    locations: dict[str, ColumnLocation] = {}
    for table_index, table in enumerate(tables):
        columns = table.read_columns(nside, "IQU"[table_index] if is_polarised else "")
        parameters = [get_stokes_parameter(name) for name in columns if not is_auxiliary(name)]
        for name, (location, unit) in columns.items():
            # The hits and errors of one Stokes parameter are named after it.
            if len(tables) > 1 and len(parameters) == 1 and is_auxiliary(name):
                parameter = parameters[0] or (STOKES_I if table_index == 0 else "")
                name = f"{parameter}_{name}" if parameter else name
            name = f"{name}_{table.hdu_index}" if name in units else name
            units[name], locations[name] = unit, location
    return units, locations


def parse_agora_frequency(path: Path) -> float | None:
    """Return the frequency in GHz in the name of one of Agora's maps, or None for any other file."""
    match = _AGORA_NAME.fullmatch(path.name)
    return float(match[1]) if match else None


def find_common_header(headers: Sequence[HealpixHeader]) -> HealpixHeader:
    """Check that `headers` agree in nside and frame, and return one that states the frame, if any does."""
    first = next((header for header in headers if header.frame), headers[0])
    for header in headers:
        header.check_matches(first)
    return first
