"""Redshift distributions."""

import re
from pathlib import Path

import numpy as np

from skymuse.analysis.tables._bins import ERROR_NAME, TableBins, find_bins, get_row_order, is_row_index
from skymuse.analysis.tables._files import Column, TableFile, read_table
from skymuse.model._galaxies.redshift_distribution import NEGATIVE_TOLERANCE

MAX_REDSHIFT = 10.0
_REDSHIFT = "z|redshift"
_OTHER_ABSCISSA = (
    r"chi|a|r|(comoving[_ ])?dist.*|scale[_ ]?factor|(log|ln).*|cz|(.*[_ ])?(age|time|lookback|vel(ocity)?).*"
)
_SHIFTED_REDSHIFT = r"plus|\+|z_?p_?(1|one)|(1|one|o)_?p_?z|^1_?z|scale"
_COUNTS = r"(?<![a-z])(counts?|n_?gal\w*|n_?obj\w*|number|num|hist\w*|weights?|frac\w*)(?![a-z])"
_DENSITY = r"dz|dens|pdf|^[np][_(]?(of_?)?z"
_PER_LOG_REDSHIFT = r"d_?(ln|log(10)?)[_( ]?z"
# Bin widths that differ by less than this fraction are equal but for rounding.
_WIDTH_TOLERANCE = 0.02


def read_redshifts(path: Path) -> np.ndarray:
    """Read a redshift distribution, tabulated at bin centres or edges.

    Parameters
    ----------
    path
        A table of redshifts and n(z). It may end in ``[NAME]`` to select a column.

    Returns
    -------
    numpy.ndarray, shape (2, rows)
        The increasing bin centres, and dN/dz in the file's normalisation.

    Raises
    ------
    ValueError
        If the table is ambiguous, or has impossible redshifts or negative values beyond 1% of the maximum.
        Smaller ones are set to 0.
    """
    table = read_table(path).drop_empty_columns()
    if len(table.columns) > 4 and table.columns[0].cells.size == 2 and table.columns[0].name == "0":
        table = table.transpose()
    bins = _find_redshift_bins(table)
    column = _select_distribution(table, bins)
    values = column.parse_finite_numbers()
    redshift_column = bins.columns[0]
    if (
        redshift_column.unit
        or re.fullmatch(_OTHER_ABSCISSA, redshift_column.name)
        or re.search(_SHIFTED_REDSHIFT, redshift_column.name)
    ):
        raise ValueError(
            f"{path} has {redshift_column.label!r} where redshifts should be: give z, without a unit"
        )
    redshift_column.check_range(bins.centres, 0, MAX_REDSHIFT, "a redshift")
    values = np.where((values < 0) & (values >= -NEGATIVE_TOLERANCE * values.max(initial=0)), 0, values)
    column.check_range(values, 0, np.inf, "n(z)")
    order = get_row_order(bins.centres, redshift_column, "redshifts")
    if not values.any():
        raise ValueError(f"{path} has only zeros in column {column.label!r}")
    if bins.widths is None:
        table.check_comments(
            redshift_column,
            r"\b(lower|upper|left|right)[ _-](bin[ _-])?(edge|bound|limit)|\bbin[ _-]?(edge|start)",
            r"cent(er|re)|mid",
            "name the column z_min or z_max for bin edges, or z_mid for centres",
        )
    with np.errstate(all="ignore"):
        density = _convert_to_density(column, values, bins)
    if not np.isfinite(density).all():
        raise ValueError(f"{path} has a bin of zero width or zero redshift, where dN/dz is undefined")
    return np.array([bins.centres[order], density[order]])


def _find_redshift_bins(table: TableFile) -> TableBins:
    columns = [column for column in table.columns if not is_row_index(column)]
    if len(columns) == 1:
        columns = table.columns
    bins = find_bins(table, _REDSHIFT)
    if bins and (bins.widths is not None or len(columns) != 2):
        return bins
    if len(columns) < 2 or (len(columns) > 2 and not table.selected):
        raise ValueError(
            f"{table.path} needs just two columns of numbers, z at each bin's centre and n(z), or a header "
            f"that names z, but has {table.format_labels()}"
        )
    # A comment such as "photo z" looks like a header, so the name alone does not determine the order.
    values = [column.parse_finite_numbers() for column in columns[:2]]
    is_first_increasing, is_second_increasing = (np.all(row[1:] > row[:-1]) for row in values)
    is_second_named = bins is not None and bins.columns[0] is columns[1]
    index = int(is_second_increasing and (is_second_named or not is_first_increasing))
    if not (is_first_increasing or is_second_increasing):
        index = int(is_second_named)
    return TableBins(values[index], None, [columns[index]])


def _select_distribution(table: TableFile, bins: TableBins) -> Column:
    columns = [
        column
        for column in table.columns
        if column not in bins.columns
        and table.selected in (None, column.label)
        and not (is_row_index(column) or re.search(ERROR_NAME, column.name))
    ]
    columns = [column for column in columns if column.cells.astype(str).str.match(r"-?\d").any()]
    if not columns:
        raise ValueError(f"{table.path} has no column of n(z): {table.format_labels()}")
    if len(columns) > 1:
        raise ValueError(
            f"{table.path} has several columns that may be n(z): select one, as in "
            f"{table.path.name}[{columns[0].label}]"
        )
    return columns[0]


def _convert_to_density(column: Column, values: np.ndarray, bins: TableBins) -> np.ndarray:
    if re.search(_PER_LOG_REDSHIFT, column.name):
        return values / bins.centres
    if re.search(r"^(log|ln)|cum|cdf|[<>]|d_?(chi|v|ln|log)|mpc", f"{column.name} {column.unit.lower()}"):
        raise ValueError(f"{column.path} has column {column.label!r}, which is not dN/dz: give dN/dz")
    widths = np.abs(np.diff(bins.centres)) if bins.widths is None else bins.widths
    is_uniform = widths.size == 0 or np.ptp(widths) <= _WIDTH_TOLERANCE * widths.max()
    is_counts = re.search(_COUNTS, column.name)
    if is_uniform or re.search(_DENSITY, column.name) or (bins.widths is None and not is_counts):
        return values
    if is_counts and bins.widths is not None:
        return values / widths
    raise ValueError(
        f"{column.path} has bins of unequal widths, and {column.label!r} may be per bin or per unit z: name "
        "it dndz, or name it counts and give z_min and z_max"
    )
