"""Beams, their error modes, and transfer functions: ratios of amplitudes by multipole."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from skymuse.analysis._io.units import compute_unit_factor
from skymuse.analysis.tables._files import Column, TableFile
from skymuse.analysis.tables._multipoles import MAX_FIRST_MULTIPOLE, read_multipole_table
from skymuse.analysis.tables._quantities import ColumnQuantity, check_untransformed, parse_quantity

# A peak within this distance of 1 counts as 1.
_PEAK_TOLERANCE = 0.002
# A peak within this distance of 1 may be that of a beam that was normalised at a higher l.
_CALIBRATION_TOLERANCE = 0.25
# Further columns of a beam's table are its errors if they are under this fraction of its peak.
_MAX_BEAM_ERROR = 0.1
_MAX_MODE_AMPLITUDE = 0.5
# Power up to this multiple of the Nyquist multipole is aliased into a map, so a fit needs the beam up to it.
BEAM_OVER_NYQUIST = 8
_SQUARE = r"(\^|\*\*) ?\{?2|\N{SUPERSCRIPT TWO}"
_SQUARED_NAME = (
    rf"{_SQUARE}|sq(uared?|r|d)?(?![a-z])|power|tt_2_tt|^([bft]_?\(?(?:ell|l)?\)?) ?[*x] ?\3(?![a-z])"
)
# The 2 of bl2 is an exponent unless the table also has a bl1. That of beam2 or bl_2 is ambiguous.
_NAME_WITH_EXPONENT = re.compile(r"[bft]_?(ell|l)2(?!\d)|[bft]2(?!\d)")
_NAME_WITH_TWO = re.compile(r"([bft]|beam|transfer|tf)_?(ell|l)?_?2(?!\d)")
# HEALPix and Planck use these names for B_l, which their headers call the window function.
_HEALPIX_BEAM_NAME = re.compile(r"temperature|polari[sz]ation|gradient|curl|(int|pol)_beam")


def read_beam(
    path: Path,
    lmax: int,
    extended_lmax: int = 0,
    normalisation: str | None = None,
    is_polarised: bool = False,
) -> np.ndarray:
    """Read a beam, from a column of B_l or of its square.

    Parameters
    ----------
    path
        A table by multipole.
    lmax
        The multipole that the table must reach.
    extended_lmax
        The result continues to this multipole. Past the table's end it falls as a Gaussian.
    normalisation
        "peak" or "as-given". None means "peak", but rejects a peak that is near 1 and not 1.
    is_polarised
        Whether to prefer a column of the polarisation's beam to that of the temperature's.

    Returns
    -------
    numpy.ndarray, shape (max(lmax, extended_lmax) + 1,)
        B_l by multipole from 0.

    Raises
    ------
    ValueError
        If the table is ambiguous, ends below `lmax`, or holds no beam.
    """
    table = read_multipole_table(path)
    lmax = int(lmax)
    fields = _list_fields(is_polarised)
    column = table.select_column(partial(_rank_quantity, symbols="bwt", fields=fields), "B_l")
    values = parse_amplitudes(table.file, column)
    beam = table.interpolate_values(values, lmax, extended_lmax)
    peak = beam[: lmax + 1].max()
    if not (peak > 0 and beam[:MAX_FIRST_MULTIPOLE].max() > peak / 2):
        raise ValueError(f"the beam {path} must be positive and fall with l: give B_l, not its inverse")
    column.check_range(np.where(table.ell <= lmax, values, 0), -peak / 2, np.inf, "B_l")
    quantities = {other: parse_quantity(other) for other in table.file.columns if other is not column}
    for other, quantity in quantities.items():
        if quantity.field == "tt" and parse_quantity(column).field == "ee":
            # A spin-2 beam exceeds 1 at l = 0, and shares the temperature's normalisation.
            peak = table.interpolate_values(parse_amplitudes(table.file, other), lmax).max() or peak
            break
        is_unidentified = not (table.file.selected or quantity.field or quantity.is_error)
        if is_unidentified and not parse_quantity(column).field and other.cells.dtype.kind in "iuf":
            is_large = np.abs(other.parse_numbers()[values > 0.9 * peak]) > _MAX_BEAM_ERROR * peak
            if is_large.any() and not _is_squared(table.file, other):
                raise ValueError(
                    f"{path} seems to hold several beams: select one, as in {Path(path).name}[{column.label}]"
                )
    if normalisation is None and _PEAK_TOLERANCE < abs(peak - 1) < _CALIBRATION_TOLERANCE:
        raise ValueError(
            f"the beam {path} peaks at {peak:.4g}: set beam_normalisation to 'as-given' if the map was "
            "calibrated where it is 1, or else to 'peak'"
        )
    with np.errstate(over="ignore"):
        return extend_beam(beam if normalisation == "as-given" else beam / peak, extended_lmax)


def extend_beam(beam: np.ndarray, extended_lmax: int) -> np.ndarray:
    """Return B_l, given by multipole from 0, continued to `extended_lmax` as a Gaussian."""
    relative_ell = np.arange(beam.size, extended_lmax + 1) / (beam.size - 1)
    return np.append(beam, np.clip(beam[-1], 0, 1) ** relative_ell**2)


def read_transfer_function(
    path: Path, lmax: int, extended_lmax: int = 0, is_polarised: bool = False
) -> np.ndarray:
    """Read a transfer function, from a column of a ratio of amplitudes or of its square.

    Parameters
    ----------
    path
        A table by multipole.
    lmax
        The multipole that the table must reach.
    extended_lmax
        The result continues to this multipole, as far as the table does.
    is_polarised
        Whether to prefer a column of the polarisation's transfer function to that of the temperature's.

    Returns
    -------
    numpy.ndarray, shape (lmax + 1 or more,)
        The ratio of amplitudes by multipole from 0.

    Raises
    ------
    ValueError
        If the table is ambiguous, or ends below `lmax`.
    """
    table = read_multipole_table(path)
    rank = partial(_rank_quantity, symbols="tfwb", fields=_list_fields(is_polarised))
    column = table.select_column(
        rank, f"the {'polarisation' if is_polarised else 'temperature'}'s transfer function"
    )
    return table.interpolate_values(parse_amplitudes(table.file, column), int(lmax), extended_lmax)


def read_modes(path: Path, lmax: int) -> np.ndarray:
    """Read the error modes of a beam, one per column.

    Parameters
    ----------
    path
        A table by multipole of fractional changes in B_l, or in C_l or B_l^2 if the columns are named so.
    lmax
        The multipole that the table must reach.

    Returns
    -------
    numpy.ndarray, shape (modes, lmax + 1)
        Fractional changes in B_l by multipole from 0.

    Raises
    ------
    ValueError
        If the table ends below `lmax`, or includes the beam itself.
    """
    table = read_multipole_table(path)
    modes = []
    for column in table.file.columns:
        if table.file.selected not in (None, column.label):
            continue
        # A small fractional change in B_l^2 or C_l is twice that in B_l.
        is_power = _is_squared(table.file, column) or parse_quantity(column).symbol in ("c", "d")
        values = column.parse_numbers() * _compute_ratio_factor(column) / (2 if is_power else 1)
        modes.append(table.interpolate_values(values, int(lmax)))
        if np.mean(np.abs(modes[-1][:MAX_FIRST_MULTIPOLE]) > _MAX_MODE_AMPLITUDE) > 0.5:
            raise ValueError(
                f"{path} has values over {_MAX_MODE_AMPLITUDE} at low l in column {column.label!r}: give "
                "only fractional changes in B_l, without the beam itself"
            )
    if not modes:
        raise ValueError(f"{path} needs a column of multipoles, and then one for each mode")
    return np.array(modes)


def _list_fields(is_polarised: bool) -> tuple[str, ...]:
    """Return the fields whose column may be read, in order of preference."""
    return ("ee", "tt", "") if is_polarised else ("tt", "")


def _rank_quantity(quantity: ColumnQuantity, symbols: str, fields: tuple[str, ...]) -> int | None:
    """Return a rank by the order of `fields` and then of `symbols`, in which no symbol ranks first."""
    if quantity.field not in fields or quantity.symbol not in symbols:
        return None
    return len(symbols) * fields.index(quantity.field) + symbols.index(quantity.symbol)


def _is_squared(table: TableFile, column: Column) -> bool:
    """Return whether a column's name states a ratio of powers."""
    has_exponent = _NAME_WITH_EXPONENT.match(column.name) and not _is_in_series(table, column)
    return bool(re.search(_SQUARED_NAME, column.name) or has_exponent) or parse_quantity(column).symbol == "w"


def _is_in_series(table: TableFile, column: Column) -> bool:
    """Return whether a column with a 2 in its name has a sibling with a 1 there."""
    return "2" in column.name and bool(table.find_columns(re.escape(column.name.replace("2", "1", 1))))


def parse_amplitudes(table: TableFile, column: Column) -> np.ndarray:
    """Return a column of `table` as a ratio of amplitudes, and raise a `ValueError` if it may be a square."""
    check_untransformed(column, "a ratio of amplitudes")
    with np.errstate(over="ignore"):
        values = column.parse_numbers() * _compute_ratio_factor(column)
    if _is_squared(table, column):
        # A measured square may scatter just below zero.
        column.check_range(values, -1e-3 * values[np.isfinite(values)].max(initial=0), np.inf, "a square")
        return np.sqrt(np.maximum(values, 0))
    advice = "name the column B_l for a ratio of amplitudes, or B_l^2 for a ratio of powers"
    is_window = "window" in column.name and "pix" not in column.name
    if is_window or (_NAME_WITH_TWO.match(column.name) and not _is_in_series(table, column)):
        raise ValueError(f"{column.path} has column {column.label!r}, which is ambiguous: {advice}")
    if re.fullmatch(r"[bft]_?(ell|l)", column.name):
        return values
    conflict = rf"\b([bft]_?\(?(ell|l)?\)?|beam) ?({_SQUARE})|\bsquared\b|\bw_?(ell|l)\b|ratio of powers?"
    if not _HEALPIX_BEAM_NAME.fullmatch(column.name):
        conflict += r"|(?<!pixel )(?<!pixel-)\bwindow|(?<!half )(?<!half-)\bpower\b"
    agreement = (
        rf"amplitude|(not|to be) squared|squared: false|\bb[_(]?(ell|l)\b\)?+(?! ?({_SQUARE}|squared))"
    )
    table.check_comments(column, conflict, agreement, advice)
    return values


def _compute_ratio_factor(column: Column) -> float:
    """Return the factor that makes a column dimensionless. An unnormalised beam may be in steradians."""
    if not column.unit or compute_unit_factor(column.unit, "sr"):
        return 1.0
    if factor := compute_unit_factor(column.unit, ""):
        return factor
    raise ValueError(
        f"{column.path} has column {column.label!r} in {column.unit}: give a dimensionless ratio"
    )
