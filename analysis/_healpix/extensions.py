"""The HEALPix tables of a FITS file, with the keywords of their own and of the primary header."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from astropy.io import fits

from skymuse.analysis._healpix.column_names import (
    UNUSED_PREFIX,
    can_be_temperature,
    filter_names,
    is_auxiliary,
    is_generic,
    is_temperature,
)
from skymuse.analysis._io.fits_files import check_data_size
from skymuse.analysis._io.labels import (
    STOKES_I,
    UNIT_KEYWORDS,
    classify_label,
    is_antenna_temperature,
    is_flag_set,
    list_header_labels,
    parse_stokes_cards,
)
from skymuse.analysis._settings.ilc import MAX_NSIDE
from skymuse.model._core.units import get_microkelvin_factor

_PIXEL_INDEX_NAME = r"I?PIX(EL)?_?(S|ID|INDEX|NUMBER)?|HPX(_?\d+)?|HE?A?L?PIX(_?ID)?"
_FRAME_NAMES = {"C": r"C|Q|EQ.*|CEL.*|ICRS|FK5|J2000|RA\W?DEC", "G": r"G|GAL.*", "E": r"E|ECL.*"}
_PLACEHOLDERS = ("", "UNKNOWN", "NONE", "N/A")


class ColumnLocation(NamedTuple):
    """The location of a column in its file.

    Attributes
    ----------
    hdu_index, field_index
        The index of its table in the file, and of the column in the table.
    pixel_field_index
        The index of the column of pixel indices, if the table has one.
    blank
        The table's BAD_DATA.
    """

    hdu_index: int
    field_index: int
    pixel_field_index: int | None
    is_nested: bool
    blank: float | None
    is_float: bool


class HealpixExtension:
    """One binary table. Keywords that it lacks come from the primary header, and the two must agree."""

    def __init__(self, path: Path, hdus: fits.HDUList, hdu_index: int) -> None:
        self.path = path
        self.hdu_index = hdu_index
        self._hdu = hdus[hdu_index]
        self._headers = (self._hdu.header, hdus[0].header)

    def get_values(self, *keywords: str) -> list[str]:
        """Return the values of `keywords`, those of the table before those of the primary header."""
        values = (str(header.get(keyword, "")).strip() for header in self._headers for keyword in keywords)
        return [value for value in values if value.upper() not in _PLACEHOLDERS]

    def get_card(self, *keywords: str, normalise: Callable[[str], str] = str) -> str:
        """Return the one value of the synonymous `keywords` in upper case, or "" if none has any."""
        values = sorted({normalise(value.upper()) for value in self.get_values(*keywords)})
        if len(values) > 1:
            raise ValueError(f"{self.path} gives {keywords[0]} as both {' and '.join(values)}: correct one")
        return values[0] if values else ""

    def is_flag_set(self, keyword: str) -> bool:
        """Return whether the logical `keyword` is true in either header."""
        return any(is_flag_set(header, keyword) for header in self._headers)

    def get_number(self, keyword: str) -> float | None:
        """Return the value of `keyword` if it is a number, even in a string."""
        with suppress(ValueError, IndexError):
            return float(self.get_values(keyword)[0])
        return None

    def get_nside(self) -> int:
        """Return NSIDE, or 0 if this is not a table of HEALPix pixels."""
        nside = self.get_number("NSIDE")
        if not isinstance(self._hdu, fits.BinTableHDU) or nside is None:
            return 0
        if (pixel_type := self.get_card("PIXTYPE")) not in ("", "HEALPIX"):
            raise ValueError(f"{self.path} has PIXTYPE {pixel_type}, so it is not a HEALPix map")
        if nside not in 2 ** np.arange(MAX_NSIDE.bit_length()):
            raise ValueError(
                f"{self.path} has nside {nside:g}, but it must be a power of 2 up to {MAX_NSIDE}"
            )
        return int(nside)

    def has_pixels(self, nside: int) -> bool:
        """Return whether this is a further table of pixels at `nside`, as opposed to a beam."""
        if not isinstance(self._hdu, fits.BinTableHDU) or self.get_number("NSIDE") not in (nside, None):
            return False
        return self._get_sizes() == {12 * nside**2} or self._find_pixel_field() is not None

    def get_frame(self) -> str:
        """Return "C", "G" or "E", or "" if none is stated."""

        def find_frame(name: str) -> str:
            for frame, pattern in _FRAME_NAMES.items():
                if re.fullmatch(pattern, name):
                    return frame
            raise ValueError(f"{self.path} has COORDSYS {name}: set that to C, G or E in its header")

        return self.get_card("COORDSYS", "SKYCOORD", "COORD", normalise=find_frame)

    def get_stokes_parameters(self) -> list[str]:
        """Return the Stokes parameters that the headers list for the sky columns."""
        return parse_stokes_cards(*self._headers)

    def get_field_names(self) -> list[str]:
        """Return each column's name in upper case, or its number from 1 if it has none."""
        header = self._hdu.header
        return [
            str(header.get(f"TTYPE{number}", "")).upper().strip() or str(number)
            for number in range(1, header["TFIELDS"] + 1)
        ]

    def read_columns(self, nside: int, default_label: str = "") -> dict[str, tuple[ColumnLocation, str]]:
        """Return each data column's location and unit, by a name that reflects the headers' labels.

        `default_label` is the Stokes parameter of a lone sky column that nothing else labels.
        """
        check_data_size(self.path, self._hdu)
        ordering = self.get_card("ORDERING", normalise=lambda value: value[:4])
        if ordering not in ("RING", "NEST"):
            raise ValueError(
                f"{self.path} does not specify whether it is RING or NESTED: set ORDERING in its header"
            )
        if (self.get_number("GRAIN") or 0) > 1:
            raise ValueError(f"{self.path} has GRAIN above 1: save it with one index for each pixel")
        pixel_field = self._find_pixel_field()
        sizes = self._get_sizes()
        names = {index: name for index, name in enumerate(self.get_field_names()) if index != pixel_field}
        if not names:
            raise ValueError(f"{self.path} holds only pixel indices")
        if len(sizes) > 1 or (pixel_field is None and sizes != {12 * nside**2}):
            raise ValueError(
                f"{self.path} has {' and '.join(map(str, sizes))} pixels, which is not nside {nside}"
            )
        labelled = self._label_names(list(names.values()), default_label)
        if len(set(labelled)) < len(labelled):
            raise ValueError(f"{self.path} has columns of the same name: {', '.join(labelled)}")
        layout = self._hdu.columns.dtype
        blank = self.get_number("BAD_DATA")
        return {
            name: (
                ColumnLocation(
                    self.hdu_index,
                    index,
                    pixel_field,
                    ordering == "NEST",
                    blank,
                    layout[index].base.kind == "f",
                ),
                self._get_unit(index, name),
            )
            for index, name in zip(names, labelled, strict=True)
        }

    def _get_sizes(self) -> set[int]:
        """Return the distinct numbers of values that the columns hold."""
        layout = self._hdu.columns.dtype
        return {self._hdu.header["NAXIS2"] * int(np.prod(layout[name].shape)) for name in layout.names}

    def _find_pixel_field(self) -> int | None:
        """Return the index of the column of pixel indices, if the table has one."""
        names = self.get_field_names()
        scheme, coverage = (str(self._hdu.header.get(key, "")).upper() for key in ("INDXSCHM", "OBJECT"))
        if named := filter_names(_PIXEL_INDEX_NAME, names):
            return names.index(named[0])
        return 0 if scheme == "EXPLICIT" or (coverage == "PARTIAL" and not scheme) else None

    def _label_names(self, names: Sequence[str], default_label: str) -> list[str]:
        """Rename the sky columns so that their names include the contents that the headers state."""
        sky_names = [name for name in names if not is_auxiliary(name)]
        parameters = self.get_stokes_parameters()
        quantities = {classify_label(name).quantity for name in names} - {None}
        # A label such as MAP_AND_HITS describes the column that is named for that quantity.
        labels = [
            label
            for label in list_header_labels(*self._headers)
            if classify_label(label).quantity not in quantities
        ]
        other_labels = [
            label for label in labels if not can_be_temperature(label) or classify_label(label).quantity
        ]
        if len(sky_names) == 1:
            stated = other_labels + (parameters if len(parameters) == 1 else [])
            stated += [STOKES_I] if any(map(is_temperature, labels)) else list(default_label)
            renamed = {name: self._label_lone_name(name, stated[0]) for name in sky_names if stated}
        else:
            renamed = {
                name: self._label_generic_name(name, parameter)
                for name, parameter in zip(sky_names, parameters, strict=False)
                if is_generic(name) and len(parameters) == len(sky_names)
            }
            # A label such as POL may describe a table of I, Q and U, whose names then take precedence.
            is_unnamed = not renamed and all(map(is_generic, sky_names))
            table_labels = [label for label in other_labels if is_unnamed or classify_label(label).quantity]
            if label := next(iter(table_labels), ""):
                renamed |= {
                    name: f"{renamed.get(name, name)}_{label}"
                    for name in sky_names
                    if is_auxiliary(label) or can_be_temperature(name)
                }
        if parameters and STOKES_I not in parameters:
            # WMAP's polarisation maps have a TEMPERATURE column of zeros.
            renamed |= {
                name: f"{UNUSED_PREFIX}{name}"
                for name in sky_names
                if name not in renamed and (is_temperature(name) or is_generic(name))
            }
        return [renamed.get(name, name) for name in names]

    def _label_generic_name(self, name: str, label: str) -> str:
        """Return `label`, except for the first table's temperature, which stored settings may name."""
        is_default = label == STOKES_I and self.hdu_index == 1 and name in ("T", "SIGNAL", "MAP")
        return name if is_default else label

    def _label_lone_name(self, name: str, label: str) -> str:
        """Return the name of a table's only sky column, given the `label` in the headers."""
        if is_generic(name):
            return self._label_generic_name(name, label)
        named, stated = classify_label(name), classify_label(label)
        if named.stokes and stated.stokes not in ("", named.stokes, "P" if named.stokes in "QU" else ""):
            raise ValueError(f"{self.path} labels its column {name} as Stokes {stated.stokes}: correct one")
        if is_auxiliary(label) or (label != STOKES_I and can_be_temperature(name)):
            return f"{name}_{label}"
        return name

    def _get_unit(self, field_index: int, name: str) -> str:
        """Return a column's unit. Units that disagree are joined by " or ", which no reader accepts."""
        units = self.get_values(f"TUNIT{field_index + 1}")
        # A unit for the whole file is not that of the hits or the mask beside its sky.
        if not is_auxiliary(name) or all(map(is_auxiliary, self.get_field_names())):
            units += self.get_values(*UNIT_KEYWORDS)
        distinct: dict[float | str, str] = {}
        for unit in units:
            try:
                distinct.setdefault(get_microkelvin_factor(unit), unit)
            except ValueError:
                distinct.setdefault(re.sub(r"\W", "", unit), unit)
        is_antenna = is_antenna_temperature(*self._headers)
        suffix = "_RJ" if is_antenna and not any(isinstance(key, str) for key in distinct) else ""
        return " or ".join(distinct.values()) + suffix
