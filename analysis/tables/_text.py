"""Delimited text. This module finds the delimiter, header and units row; pandas parses the data rows."""

import csv
import re
from io import StringIO
from itertools import islice, product
from statistics import mode

import pandas as pd

from skymuse.analysis._io.units import is_unit, strip_unit

MAX_COLUMN_COUNT = 50_000
_MAX_HEADER_LINE_COUNT = 1000
_SAMPLE_ROW_COUNT = 20
# A spreadsheet's #N/A or #DIV/0! is a cell.
_COMMENT_LINE = re.compile(r"\s*#(?!N/A|[A-Z/0]++[!?])")
# Group 1 is a quoted cell, which is kept. So is the "#1" of "Source #1".
_INLINE_COMMENT = re.compile(r'("[^"\n]*+")|(?<![^\s,;])#(?!N/A|[A-Z/0]++[!?]|\d).*')
_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?(\d++([.,]\d*+)*+|[.,]\d++)([ed][-+\N{MINUS SIGN}]?\d++)?|nan|[-+]?inf"
    r"|[-+]?\d++[:hd ]\d++[:m ][\d.]++s?",
    re.IGNORECASE,
)
_GROUPED_NUMBER = re.compile(r"(?:^|;)([1-9]\d{0,2}\.\d{3})(?=;|$)", re.MULTILINE)
# A name with the bracketed unit that follows it, as in "N_l [uK^2 sr]".
_NAME_WITH_UNIT = re.compile(r"(?:[^\s,;\[(]|\s?\[[^\[\]]*+\]|\s?\([^()]*+\))++")


def parse_text_table(text: str) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Parse a table whose last rows give the delimiter and the column count.

    Returns
    -------
    table : pandas.DataFrame
        With the header's cells as column names, or integers from 0 if there is no header.
    units : list of str
        The cells of the units row, or empty.
    comments : list of str
        The lines above the data, other than the units row.
    """
    lines = [line for line in text.split("\n") if line.strip(" \t,;")]
    sample = list(
        islice((line for line in reversed(lines) if not _COMMENT_LINE.match(line)), _SAMPLE_ROW_COUNT)
    )
    if not sample:
        return _parse_empty_table(lines)
    widths = {
        separator: mode(len(_split_cells(line, separator)) for line in sample)
        for separator in (";", "\t", ",", " ")
    }
    delimiter = next((separator for separator, width in widths.items() if width > 1), " ")
    width = widths[delimiter]
    if width > MAX_COLUMN_COUNT:
        raise ValueError(f"it has {width} columns, over the limit of {MAX_COLUMN_COUNT}")
    start = _find_first_data_row(lines, delimiter, width)
    preamble, body = lines[:start][-_MAX_HEADER_LINE_COUNT:], lines[start:]
    if "#" in text:
        body = [
            _INLINE_COMMENT.sub(r"\1", line) if "#" in line else line
            for line in body
            if "#" not in line or not _COMMENT_LINE.match(line)
        ]
    if delimiter == ";" and re.search(r"\d,\d", text) and (grouped := _GROUPED_NUMBER.search(text)):
        raise ValueError(f"it has decimal commas, so {grouped[1]!r} may have a thousands separator")
    has_trailing_delimiter = bool(body) and all(
        line.rstrip(" ").endswith(delimiter) for line in body[:_SAMPLE_ROW_COUNT]
    )
    names, units, comments = _parse_header(preamble, delimiter, width, has_trailing_delimiter)
    if names is None and _has_pandas_header(body, delimiter):
        names = [int(cell) if cell else "" for cell in _split_cells(body[0], delimiter)]
        body = body[1:]
    if not body:
        return pd.DataFrame(columns=names), units if names else [], comments
    table = pd.read_csv(
        StringIO("\n".join(body)),
        sep=r"\s+" if delimiter == " " else delimiter,
        header=None,
        skipinitialspace=True,
        low_memory=False,
    )
    return table if names is None else table.set_axis(names, axis=1), units, comments


def _parse_empty_table(lines: list[str]) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Return a table without rows, whose header is the last comment, as in an empty catalogue."""
    names = _NAME_WITH_UNIT.findall(lines[-1].lstrip("# ")) if lines else []
    return pd.DataFrame(columns=names[:MAX_COLUMN_COUNT]), [], []


def _find_first_data_row(lines: list[str], delimiter: str, width: int) -> int:
    """Return the index of the first line with two numbers, or with a number followed by empty cells."""
    rows = (index for index, line in enumerate(lines) if not _COMMENT_LINE.match(line))
    for count, index in enumerate(rows):
        cells = _split_cells(lines[index], delimiter)
        is_number = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
        is_series_header = cells == ["", "0"]
        if len(cells) == width and (
            sum(is_number) >= 2 or (is_number[0] and not any(cells[1:])) or is_series_header
        ):
            return index
        if count == _MAX_HEADER_LINE_COUNT:
            raise ValueError(f"none of its first {count} rows has {width} cells with two or more numbers")
    return len(lines)


def _parse_header(
    lines: list[str], delimiter: str, width: int, has_trailing_delimiter: bool
) -> tuple[list | None, list[str], list[str]]:
    """Return the names, units and comments. The header is the first uncommented line of `width` cells.

    Without one, it is the last comment of `width` cells.
    """
    # VizieR and reStructuredText draw a rule under the header.
    lines = [line for line in lines if line.strip("-=#;,\t ")]
    units: list[str] = []
    for index, separator in product(reversed(range(len(lines))), (delimiter, " ")):
        cells = _split_cells(lines[index], separator)
        is_below_header = index > 0 and len(_split_cells(lines[index - 1], separator)) == width
        if len(cells) == width and _is_units_row(cells, is_below_header):
            units = cells
            lines = lines[:index] + lines[index + 1 :]
            break
    uncommented = [index for index, line in enumerate(lines) if not _COMMENT_LINE.match(line)]
    comments = [index for index in reversed(range(len(lines))) if index not in uncommented]
    # np.savetxt writes its header as it was given, whatever the delimiter.
    for index, separator in [*product(uncommented + comments, [delimiter]), *product(comments, " ")]:
        names = _split_names(lines[index], separator)
        if has_trailing_delimiter and len(names) == width - 1:
            names.append("")
        # A spreadsheet pads a title to the table's width, and pandas leaves its index unnamed.
        if len(names) == width and (sum(map(bool, names)) >= min(width, 2) or (width == 2 and names[1])):
            if extra_rows := [lines[row].strip() for row in uncommented if row > index]:
                raise ValueError(
                    f"the row {extra_rows[0][:60]!r} is neither its header nor two or more numbers"
                )
            return names, units, lines
    return None, units, lines


def _is_units_row(cells: list[str], is_below_header: bool) -> bool:
    """Return whether `cells` are units. Directly below a header, half may be unknown ones, such as mag."""
    stated = [cell for cell in cells if strip_unit(cell)]
    if not stated or any(cell.endswith((":", "=")) for cell in stated):
        return False
    return sum(map(is_unit, stated)) >= len(stated) / (2 if is_below_header else 1)


def _has_pandas_header(rows: list[str], delimiter: str) -> bool:
    """Return whether the first row is the "0,1" that pandas writes for unnamed columns."""
    first_row = _split_cells(rows[0], delimiter) if rows else []
    labels = first_row[1:] if first_row[:1] == [""] else first_row
    if not labels or labels != [str(index) for index in range(len(labels))]:
        return False
    later_rows = [
        _split_cells(row, delimiter) for row in rows[1 : _MAX_HEADER_LINE_COUNT // len(first_row) + 4]
    ]
    if labels != first_row or (later_rows and re.fullmatch(r"0(\.0*)?", later_rows[0][0])):
        return True
    if len(later_rows) < 3:
        return False
    # pandas writes every float with a decimal point or an exponent, so it would have written "0.0,1.0".
    if all(re.search(r"[.e]|^$", cell) for cells in later_rows for cell in cells):
        return True
    # In a beam or a transfer function, l = 0 and a value of 1 continue the later rows.
    if (
        delimiter == ","
        and len(first_row) == 2
        and not 0.25 <= pd.to_numeric(later_rows[0][-1], errors="coerce") <= 4
    ):
        raise ValueError("its first row, '0,1', may be data or pandas' default header: name the columns")
    return False


def _split_names(line: str, delimiter: str) -> list[str]:
    if delimiter != " " or '"' in line:
        return _split_cells(line, delimiter)
    text = " ".join(line.lstrip("# \t").partition(" #")[0].split())
    return [name.strip() for name in _NAME_WITH_UNIT.findall(re.sub(r"(?i)^col(umn)?s ?[:=]", "", text))]


def _split_cells(line: str, delimiter: str) -> list[str]:
    text = _INLINE_COMMENT.sub(r"\1", line.lstrip("# "))
    text = text.replace("\t", " ").strip() if delimiter == " " else text.strip(" ")
    # A table saved as rows has lines over the csv module's limit on the size of a cell.
    if '"' not in text:
        cells = text.split(None if delimiter == " " else delimiter)
    else:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells] or [""]
