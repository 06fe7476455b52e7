"""The abscissa of a binned table, from columns of centres or of edges."""

import re
from typing import NamedTuple

import numpy as np

from skymuse.analysis.tables._files import Column, TableFile, find_first_row

ERROR_NAME = r"(?<![a-z])(err(or)?s?|sig(ma)?|std(ev)?|unc(ertainty)?|var(iance)?|d[bcdn]l)(?![a-z])|err$"
_CENTRE = r"mid(dle|point)?|cent(er|re)s?|cen|c|eff|mean|bin|b"
_LOWER = "min|lo|low|lower|left|start"
_UPPER = "max|hi|high|up|upper|right|end|stop"


class TableBins(NamedTuple):
    """The bins of a table's rows.

    Attributes
    ----------
    centres
        Shape (rows,).
    widths
        Shape (rows,), or None if the table has no edges.
    columns
        The columns that describe the bins. The column of centres, if any, is first.
    """

    centres: np.ndarray
    widths: np.ndarray | None
    columns: list[Column]


def find_bins(table: TableFile, variable: str) -> TableBins | None:
    """Return the bins that the column names state, or None. `variable` is a pattern such as "z|redshift"."""

    def find_edges(side: str) -> list[Column]:
        optional_word = rf"(({variable}|bin|edge)s?[_ -]?)"
        return table.find_columns(rf"{optional_word}*({side})[_ -]?{optional_word}*")[:1]

    centre_name = rf"({variable})s?([_ -]?({_CENTRE})){{0,2}}|bin[_ -]?(mid|cent(er|re)s?)"
    centres = table.find_columns(centre_name)[:1]
    lower, upper = find_edges(_LOWER), find_edges(_UPPER)
    if centres and not (lower and upper):
        return TableBins(centres[0].parse_finite_numbers(), None, centres + lower + upper)
    if lower and upper:
        starts, ends = lower[0].parse_finite_numbers(), upper[0].parse_finite_numbers()
        if centres and not np.all(np.diff(starts) > 0):
            return TableBins(centres[0].parse_finite_numbers(), None, centres + lower + upper)
    elif (lower or upper) and not re.fullmatch(f"{_LOWER}|{_UPPER}", (lower + upper)[0].name):
        edges = (lower + upper)[0].parse_finite_numbers()
        if edges.size < 2 or not np.all(np.diff(edges) > 0):
            raise ValueError(
                f"{table.path} needs increasing bin edges in column {(lower + upper)[0].label!r}"
            )
        # The bin whose other edge is not listed is as wide as its neighbour.
        edges = np.pad(edges, (0, 1) if lower else (1, 0), "reflect", reflect_type="odd")
        starts, ends = np.maximum(edges[:-1], min(edges[1], 0)), edges[1:]
    elif ambiguous_edges := lower or upper or table.find_columns(rf"(({variable}|bin)[_ -]?)*edges?"):
        raise ValueError(
            f"{table.path} may have lower or upper bin edges in column {ambiguous_edges[0].label!r}: name it "
            "bin_min, bin_max or bin_centre"
        )
    else:
        return None
    if (row := find_first_row(ends < starts)) is not None:
        raise ValueError(f"{table.path} has an upper bin edge below the lower one in data row {row + 1}")
    values = centres[0].parse_finite_numbers() if centres else starts / 2 + ends / 2
    return TableBins(values, ends - starts, centres + lower + upper)


def get_row_order(values: np.ndarray, column: Column, quantity: str) -> slice:
    """Return the slice that makes strictly monotonic `values` increase, and reject any others."""
    if values.size > 1 and np.all(values[1:] < values[:-1]):
        return slice(None, None, -1)
    if (row := find_first_row(values[1:] <= values[:-1])) is not None:
        raise ValueError(
            f"{column.path} must have increasing {quantity} in column {column.label!r}, each once, but "
            f"{values[row + 1]:g} follows {values[row]:g} in data row {row + 2}"
        )
    return slice(None)


def is_row_index(column: Column) -> bool:
    """Return whether a column has the name that pandas gives to its index."""
    return column.name in ("", "index", "unnamed: 0")
