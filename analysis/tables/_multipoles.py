"""Tables by multipole: detection of the multipoles, and selection of a column."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from skymuse.analysis.tables._bins import find_bins, get_row_order, is_row_index
from skymuse.analysis.tables._files import Column, TableFile, read_table
from skymuse.analysis.tables._quantities import ColumnQuantity, parse_quantity

# A table that starts higher would leave the largest scales to extrapolation.
MAX_FIRST_MULTIPOLE = 500
_MAX_MULTIPOLE = 1e8
_MAX_TRANSPOSED_ROW_COUNT = 12
_HEALPY_BEAM_NAMES = ("temperature", "gradient", "curl", "te")
_MULTIPOLE = r"(\d+:)?\$?\\?(l|ell|el|multipole([_ ]moment)?([_ ]l)?)\$?"
_OTHER_ABSCISSA = r"(?<![a-z])(theta|angle|radius|r|arcmin|deg|k|freq(uency)?|ghz|z|log(10)?|ln)(?![a-z])"


class MultipoleTable(NamedTuple):
    """A table's increasing multipoles, with shape (rows,), and its other columns in the same row order.

    `has_ambiguous_header` is true if the name above the multipoles is unknown, so the header may be a title.
    """

    ell: np.ndarray
    file: TableFile
    has_ambiguous_header: bool

    def select_column(self, rank: Callable[[ColumnQuantity], int | None], expected: str) -> Column:
        """Return the selected column, or else the first of lowest `rank`. A rank of None excludes one."""
        file = self.file
        ranks = {
            column: value
            for column in file.columns
            if file.selected in (None, column.label)
            and not (quantity := parse_quantity(column)).is_error
            and (value := rank(quantity)) is not None
        }
        if not ranks:
            raise ValueError(
                f"{file.path} has no column of {expected} after the multipoles: {file.format_labels()}"
            )
        candidates = [column for column in ranks if ranks[column] == min(ranks.values())]
        recognised = [column for column in candidates if any(parse_quantity(column))]
        first, *others = recognised or [
            *candidates,
            *(column for column in ranks if column not in candidates),
        ]
        if self.has_ambiguous_header and not file.selected and first is not file.columns[0]:
            raise ValueError(
                f"{file.path} may have a title above its columns, or their names: name the first ell"
            )
        # A table without a header has the labels "0", "1" and so on.
        for other in [] if re.fullmatch(r"\d", first.name) else others:
            is_same_series = re.sub(r"\d", "", other.name) == re.sub(r"\d", "", first.name)
            if is_same_series or not recognised:
                raise ValueError(
                    f"{file.path} has several columns of {expected}, {first.label!r} and {other.label!r}: "
                    f"select one, as in {file.path.name}[{first.label}]"
                )
        return first

    def interpolate_values(self, values: np.ndarray, lmax: int, extended_lmax: int = 0) -> np.ndarray:
        """Return `values` by multipole from 0 to `lmax`, or up to `extended_lmax` if finite."""
        is_finite = np.isfinite(values)
        ell, values = self.ell[is_finite], values[is_finite]
        if ell.size == 0 or ell[0] > MAX_FIRST_MULTIPOLE or ell[-1] < lmax:
            actual = f"{ell[0]:g} to {ell[-1]:g}" if ell.size else "none"
            raise ValueError(
                f"{self.file.path} needs values at multipoles from l <= {MAX_FIRST_MULTIPOLE} to {lmax}, "
                f"not {actual}"
            )
        return np.interp(np.arange(max(lmax, int(min(ell[-1], extended_lmax))) + 1), ell, values)


def read_multipole_table(path: Path) -> MultipoleTable:
    """Read a table with l in a named column, as bin edges, in its first column or row, or implicit."""
    table = read_table(path).drop_empty_columns()
    if not table.columns:
        raise ValueError(f"{path} has no data: it needs a column of multipoles, then one of values")
    if _is_transposed(table):
        table = table.transpose()
    table = _name_healpy_beams(table)
    if bins := find_bins(table, _MULTIPOLE):
        ell = bins.centres
        index_columns = bins.columns + list(filter(is_row_index, table.columns))
    else:
        ell, index_columns = _infer_multipoles(table)
    source = (index_columns or table.columns)[0]
    if index_columns and source.unit:
        raise ValueError(f"{path} has column {source.label!r} in {source.unit}, but multipoles have no unit")
    source.check_range(ell, 0, _MAX_MULTIPOLE, "a multipole")
    order = get_row_order(ell, source, "multipoles")
    columns = [
        replace(column, cells=column.cells[order]) for column in table.columns if column not in index_columns
    ]
    has_ambiguous_header = bool(not bins and index_columns and not is_row_index(source))
    return MultipoleTable(ell[order], replace(table, columns=columns), has_ambiguous_header)


def _is_transposed(table: TableFile) -> bool:
    """Return whether the table was saved by rows, as by np.savetxt(path, [ell, values])."""
    row_count = table.columns[0].cells.size
    return row_count <= _MAX_TRANSPOSED_ROW_COUNT < len(table.columns) and table.columns[0].name == "0"


def _name_healpy_beams(table: TableFile) -> TableFile:
    """Name the columns of a headerless table that holds the result of healpy.gauss_beam(pol=True)."""
    if [column.name for column in table.columns] != list("0123"):
        return table
    temperature, gradient, curl, cross = (column.parse_numbers() for column in table.columns)
    with np.errstate(all="ignore"):
        is_consistent = np.allclose(gradient, curl) and np.allclose(cross**2, temperature * gradient, 1e-3)
    if not (is_consistent and temperature[0] == 1):
        return table
    return table.rename_columns(_HEALPY_BEAM_NAMES)


def _infer_multipoles(table: TableFile) -> tuple[np.ndarray, list[Column]]:
    """Return the multipoles of a table that does not name them, and the columns that hold no values."""
    first, *others = table.columns
    if is_row_index(first) and len(others) > 1 and _has_multipole_steps(others[0]):
        return others[0].parse_finite_numbers(), [others[0], first]
    if re.search(_OTHER_ABSCISSA, first.name) and not any(parse_quantity(first)):
        raise ValueError(f"{table.path} has {first.label!r} as its first column: give multipoles, named ell")
    if others and (_has_multipole_steps(first) or not any(parse_quantity(first))):
        return first.parse_finite_numbers(), [first]
    if _has_multipole_steps(first):
        raise ValueError(f"{table.path} has a column of multipoles, but none of values")
    if "ordering" in table.metadata:
        raise ValueError(f"{table.path} is a HEALPix map, not a table by multipole")
    if table.other_extensions and table.metadata.get("extname") != "TT":
        example = f"{table.path.name}[{table.other_extensions[0]}]"
        raise ValueError(f"{table.path} has several tables: select one, as in {example}")
    lmin = table.metadata.get("lmin", "0")
    if not re.fullmatch(r"[0-9]{1,6}(\.0*)?", lmin):
        raise ValueError(f"{table.path} has LMIN = {lmin!r}, which is not a multipole")
    return float(lmin) + np.arange(first.cells.size), []


def _has_multipole_steps(column: Column) -> bool:
    """Return whether a column increases in steps of 1 or more, in integers if it names a quantity."""
    values = column.parse_numbers()
    if values.size < 2 or not np.all(np.abs(values) <= _MAX_MULTIPOLE):
        return False
    return bool(np.all(np.diff(values) >= 1) and (np.all(values % 1 == 0) or not any(parse_quantity(column))))
