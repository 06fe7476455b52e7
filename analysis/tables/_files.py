"""Reading a table file into columns of numbers, with the units and metadata that it states."""

import csv
import gzip
import re
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from astropy.utils.exceptions import AstropyWarning

from skymuse.analysis._io.fits_files import check_data_size, convert_metadata, open_fits
from skymuse.analysis._io.units import is_unit, strip_unit
from skymuse.analysis.tables._text import parse_text_table

MAX_TEXT_BYTES = 2**30
MAX_FITS_ROW_COUNT = 50_000_000
_SELECTORS = re.compile(r"(.+?)((?:\[[^\[\]]+\])+)")
_BRACKETED_UNIT = re.compile(r"(.*?\S)(?:\s*\[([^\[\]]*)\]|\s*\(([^()]*)\))")
_METADATA_COMMENT = re.compile(r"#*\s*(\w+)\s*[:=]\s*(.*\S)\s*")
_MAX_NAME_LENGTH = 200


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a table.

    Attributes
    ----------
    path
        The file, for error messages.
    label
        The header's cell in lower case, or the column's index from 0 if there is no header.
    name
        `label` without its bracketed unit.
    unit, description
        As the file states them, or "".
    cells
        Numbers or text, by row.
    """

    path: Path
    label: str
    name: str
    unit: str
    description: str
    cells: pd.Series

    def parse_numbers(self) -> np.ndarray:
        """Return floats of shape (rows,), with NaN for empty cells."""
        if self.cells.dtype.kind in "iuf":
            return self.cells.to_numpy(float, na_value=np.nan)
        text = self.cells.map(str, na_action="ignore").astype("string").str.strip().replace("", None)
        standard = text.str.replace("\N{MINUS SIGN}", "-").str.replace(r"[dD](?=[-+]?\d)", "e", regex=True)
        if (has_comma := text.str.fullmatch(r"[^,]?[\d.]*(,[\d.]+)+([eE].\d*)?").fillna(False)).any():
            is_grouped = text[has_comma].str.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+")
            if is_grouped.all() or text.str.contains(".", regex=False).any():
                raise ValueError(
                    f"{self.path} has {text[has_comma].iloc[0][:40]!r} in column {self.label!r}, with either "
                    "a decimal comma or a thousands separator: write decimal points and no separators"
                )
            standard = standard.str.replace(",", ".")
        values = pd.to_numeric(standard, errors="coerce").to_numpy(float, na_value=np.nan)
        if (row := find_first_row(np.isnan(values) & text.notna().to_numpy())) is not None:
            raise ValueError(
                f"{self.path} has {text.iloc[row][:40]!r} in data row {row + 1} of column {self.label!r}, "
                "where a number should be"
            )
        return values

    def parse_finite_numbers(self) -> np.ndarray:
        """Return floats of shape (rows,), and reject empty or non-finite cells."""
        values = self.parse_numbers()
        if (row := find_first_row(~np.isfinite(values))) is not None:
            raise ValueError(f"{self.path} has no value of {self.label!r} in data row {row + 1}")
        return values

    def check_range(self, values: np.ndarray, lower: float, upper: float, quantity: str) -> None:
        """Reject `values`, which are this column's in any unit, outside `lower` to `upper`."""
        if (row := find_first_row((values < lower) | (values > upper))) is not None:
            raise ValueError(
                f"{self.path} has {values[row]:g} in data row {row + 1} of column {self.label!r}, but "
                f"{quantity} must be from {lower:g} to {upper:g}"
            )


@dataclass(frozen=True)
class TableFile:
    """The contents of a table file.

    Attributes
    ----------
    path
        As given, with any selectors.
    columns
        In the file's order.
    metadata
        FITS keywords, ECSV metadata and comments of the form "key: value", by lower-case key.
    comments
        All free text and metadata, in lower case.
    selected
        The label of the column that `path` selects, as in "file.txt[label]".
    other_extensions
        The names of the FITS tables that were not read, unless `path` selects one.
    """

    path: Path
    columns: list[Column]
    metadata: Mapping[str, str] = field(default_factory=dict)
    comments: str = ""
    selected: str | None = None
    other_extensions: Sequence[str] = ()

    def find_columns(self, pattern: str) -> list[Column]:
        """Return the columns whose whole name matches a regular expression."""
        return [column for column in self.columns if re.fullmatch(pattern, column.name)]

    def format_labels(self) -> str:
        """Return the first labels, for error messages."""
        return str([column.label for column in self.columns[:12]])

    def check_comments(self, column: Column, conflict: str, agreement: str, advice: str) -> None:
        """Reject free text on `column` that matches the pattern `conflict` but nowhere `agreement`."""
        text = f"{column.description}\n{self.comments}"
        if (match := re.search(conflict, text)) and not re.search(agreement, text):
            raise ValueError(
                f"{self.path} contains {match[0].strip()!r} in its comments or metadata: {advice}"
            )

    def drop_empty_columns(self) -> Self:
        """Return the table without columns that have no value."""
        return replace(self, columns=[column for column in self.columns if column.cells.notna().any()])

    def rename_columns(self, names: Sequence[str]) -> Self:
        """Return the table with these `names` for its columns, which keep their labels."""
        columns = [replace(column, name=name) for column, name in zip(self.columns, names, strict=True)]
        return replace(self, columns=columns)

    def transpose(self) -> Self:
        """Return the table with its rows as unnamed columns."""
        rows = np.array([column.parse_numbers() for column in self.columns]).T
        columns = [build_column(self.path, index, pd.Series(row)) for index, row in enumerate(rows)]
        return replace(self, columns=columns)


def read_table(path: Path) -> TableFile:
    """Read a FITS table, an ECSV file or delimited UTF-8 text, gzipped or not.

    Parameters
    ----------
    path
        The file. It may end in selectors of a FITS extension and of a column, as in "nz.fits[SOURCE][BIN1]".

    Returns
    -------
    TableFile
        The `columns`, each with its `label`, `unit` and `cells`, and the file's `metadata` and `comments`.

    Raises
    ------
    ValueError
        If the file is corrupt or too large, or a selector matches no extension or column.
    FileNotFoundError
        If the file does not exist.
    """
    path = Path(path)
    file, selectors = split_selectors(path)
    if not file.is_file():
        raise FileNotFoundError(f"no such file: {file}")
    if {".fits", ".fit"} & {suffix.lower() for suffix in file.suffixes}:
        table, selectors = _read_fits(path, file, selectors)
    else:
        table = _read_text(path, file)
    for selector in selectors:
        matches = [column for column in table.columns if selector in (column.label, column.name)]
        if len(matches) != 1 or table.selected:
            raise ValueError(f"{file} has no one extension or column {selector!r}: {table.format_labels()}")
        table = replace(table, selected=matches[0].label)
    return table


def find_first_row(condition: np.ndarray) -> int | None:
    """Return the index of the first true element of `condition`, or None."""
    return int(np.argmax(condition)) if condition.any() else None


def format_metadata(metadata: Mapping[str, str]) -> str:
    """Return one lower-case line of "key: value" for each item."""
    return "\n".join(map(": ".join, metadata.items())).lower()


def split_selectors(path: Path) -> tuple[Path, list[str]]:
    """Return the file and the lower-case selectors of a path such as "nz.fits[SOURCE][BIN1]"."""
    match = _SELECTORS.fullmatch(path.name)
    if match is None or path.exists():
        return path, []
    return path.with_name(match[1]), match[2][1:-1].lower().split("][")


def _read_text(path: Path, file: Path) -> TableFile:
    try:
        if file.stat().st_size > MAX_TEXT_BYTES:
            raise ValueError(f"it is over the limit of {MAX_TEXT_BYTES} bytes")
        with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8-sig") as stream:
            text = stream.read(MAX_TEXT_BYTES + 1)
        if len(text) > MAX_TEXT_BYTES:
            raise ValueError(f"it is over the limit of {MAX_TEXT_BYTES} bytes")
        if "\0" in text:
            raise ValueError("it has NUL bytes")
        if text.startswith("# %ECSV"):
            return _read_ecsv(path, text)
        frame, units, comments = parse_text_table(text)
    except (ValueError, OverflowError, EOFError, gzip.BadGzipFile, zlib.error, csv.Error) as error:
        raise ValueError(f"{path} cannot be read as a table in UTF-8 text: {str(error).strip()}") from None
    units += [""] * (frame.shape[1] - len(units))
    columns = [
        build_column(path, label, cells, unit)
        for (label, cells), unit in zip(frame.items(), units, strict=False)
        if (isinstance(label, str) and label) or cells.notna().any()
    ]
    pairs = filter(None, map(_METADATA_COMMENT.fullmatch, comments))
    return TableFile(path, columns, {pair[1].lower(): pair[2] for pair in pairs}, "\n".join(comments).lower())


def _read_ecsv(path: Path, text: str) -> TableFile:
    try:
        with warnings.catch_warnings(action="ignore", category=AstropyWarning):
            table = Table.read(text.splitlines(), format="ascii.ecsv")
        return _convert_astropy_table(path, table, {}, table.meta)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its ECSV header is invalid: {error!r}") from None


def _read_fits(path: Path, file: Path, selectors: list[str]) -> tuple[TableFile, list[str]]:
    """Return the table, and the selectors that name no extension."""
    with open_fits(file) as hdus:
        tables = [hdu for hdu in hdus if isinstance(hdu, fits.BinTableHDU | fits.TableHDU)]
        if not tables:
            raise ValueError(f"{file} holds no FITS table: give columns, in FITS or as text")
        named = [hdu for hdu in tables if hdu.name.lower() in selectors[:1]]
        # Planck stores a map's beam after the map.
        hdu, *others = named or [hdu for hdu in tables if "ORDERING" not in hdu.header] or tables
        check_data_size(file, hdu)
        if hdu.header["NAXIS2"] > MAX_FITS_ROW_COUNT:
            raise ValueError(
                f"{file} has {hdu.header['NAXIS2']} rows, over the limit of {MAX_FITS_ROW_COUNT}"
            )
        try:
            contents = Table.read(hdu, unit_parse_strict="silent")
            for index, name in enumerate(hdu.columns.names, 1):
                if name in contents.colnames and not contents[name].info.description:
                    contents[name].info.description = hdu.header.comments[f"TTYPE{index}"]
            units = {column.name: column.unit or "" for column in hdu.columns}
            table = _convert_astropy_table(path, contents, units, {**hdus[0].header, **contents.meta})
        except (ValueError, IndexError, AssertionError) as error:
            raise ValueError(f"{file} has an invalid FITS table: {error}") from None
    return replace(table, other_extensions=[hdu.name for hdu in others]), selectors[bool(named) :]


def _convert_astropy_table(
    path: Path, table: Table, units: Mapping[str, str], metadata: Mapping[str, Any]
) -> TableFile:
    columns = [
        column
        for name in table.colnames
        if isinstance(table[name], SkyCoord) and table[name].ndim == 1
        for column in _split_sky_coordinates(path, table, name)
    ]
    names = [name for name in table.colnames if not isinstance(table[name], SkyCoord)]
    # HEALPix and Planck store a function of l as vectors, in one row or in several.
    is_flattened = len({table[name].shape for name in table.colnames}) == 1
    for name in names:
        if is_flattened or table[name].ndim == 1:
            cells = Table([table[name].ravel()]).to_pandas().iloc[:, 0]
            unit = units.get(name, str(getattr(table[name], "unit", None) or ""))
            columns.append(build_column(path, name, cells, unit, table[name].info.description or ""))
    values = convert_metadata(metadata)
    return TableFile(path, columns, values, format_metadata(values))


def _split_sky_coordinates(path: Path, table: Table, label: str) -> list[Column]:
    """Return a `SkyCoord` column in degrees: as l and b if it is Galactic, or else as ICRS ra and dec."""
    is_galactic = table[label].frame.name == "galactic"
    angles = (table[label] if is_galactic else table[label].icrs).spherical
    plain_names = {name.lower() for name in table.colnames}
    columns = []
    for axis, values in zip(
        ("l", "b") if is_galactic else ("ra", "dec"), (angles.lon, angles.lat), strict=True
    ):
        column = build_column(path, f"{label}.{axis}", pd.Series(values.degree), "deg")
        columns.append(column if axis in plain_names else replace(column, name=axis))
    return columns


def build_column(path: Path, label: Any, cells: pd.Series, unit: str = "", description: str = "") -> Column:
    """Return a column whose name and unit are parsed from a header cell such as "N_l [K^2]"."""
    name = label = str(label).strip()[:_MAX_NAME_LENGTH]
    # Parentheses also hold arguments, as in n(z).
    if (match := _BRACKETED_UNIT.fullmatch(label)) and (
        match[2] is not None or is_unit(match[3]) or label[match.end(1)] == " "
    ):
        name = match[1]
        bracketed = match[2] or match[3] or ""
        if is_unit(bracketed) or not strip_unit(bracketed) or re.search(r"(?i)k|jy|db|sun|sol|/s", bracketed):
            unit = unit or bracketed
        else:
            name = f"{name}_{bracketed}"
    unit = strip_unit(unit[:_MAX_NAME_LENGTH])
    return Column(path, label.lower(), name.lower(), unit, str(description).lower(), cells)
