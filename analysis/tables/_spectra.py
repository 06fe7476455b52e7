"""Power spectra of noise and foregrounds."""

import re
from pathlib import Path
from typing import Literal

import numpy as np

from skymuse.analysis._io.units import compute_unit_factor, strip_unit
from skymuse.analysis.tables._files import Column, TableFile
from skymuse.analysis.tables._multipoles import MultipoleTable, read_multipole_table
from skymuse.analysis.tables._quantities import (
    LAPLACIAN_PREFACTOR,
    SQUARE_PREFACTOR,
    ColumnQuantity,
    check_untransformed,
    parse_quantity,
)

SpectrumKind = Literal["noise", "deconvolved noise", "foreground"]
# Plausible noise levels in uK-arcmin. A table in another unit, or of D_l, falls far outside them.
NOISE_RANGE = (0.01, 5000.0)
# Lensing couples multipoles this far above lmax into the fitted band, so theory tables must include them.
LENSING_MARGIN = 500
_UNIT_IN_NAME = re.compile(
    r"(?<![a-z])(u|mu|m|n|\N{MICRO SIGN})?k(_?cmb)?(\^?2|(?=[_-]?arcmin))([_-]?arcmin(\^?2)?)?(?![a-z])"
)
_TWO_PI = r"(?<!\d)2\W{0,2}(pi|\N{GREEK SMALL LETTER PI})"
_DECONVOLVED = r"de-?(conv|beam)\w*|beam[_ -]?(free|corrected)|/ ?b_?(ell|l)"
_CONVOLVED = (
    r"(?<![a-z])(not?|non|un)[_ -]?(beam[_ -]?)?deconv\w*|deconv\w*\W+(false|no|f|0)\b"
    r"|(?<![a-z-])(beam[_ -]?)?(convolved|beamed)|with[_ ]beam"
)


def read_by_multipole(
    path: Path, lmax: int, extended_lmax: int = 0, kind: SpectrumKind = "noise", is_cross: bool = False
) -> np.ndarray:
    """Read a temperature power spectrum, converted from the convention and unit that the file states.

    Parameters
    ----------
    path
        A table by multipole.
    lmax
        The multipole that the table must reach.
    extended_lmax
        The result continues to this multipole, as far as the table does.
    kind
        The kind of spectrum that the caller expects. A file that states otherwise is rejected.
    is_cross
        Whether the spectrum is between two bands, and so may be negative.

    Returns
    -------
    numpy.ndarray, shape (lmax + 1 or more,)
        C_l in uK^2 sr by multipole from 0. The first finite value extends down.

    Raises
    ------
    ValueError
        If the table is ambiguous, ends below `lmax`, or holds another quantity.
    """
    table = read_multipole_table(path)
    column = _select_spectrum(table, ("tt", ""), kind, "the temperature's C_l")
    return _interpolate_spectrum(table, column, lmax, extended_lmax, kind, is_cross)


def read_polarised_noise(
    path: Path,
    lmax: int,
    extended_lmax: int,
    kind: SpectrumKind,
    may_be_temperature: bool,
    is_cross: bool = False,
) -> list[np.ndarray]:
    """Return the noise C_l of E, and that of B if it has its own column, as `read_by_multipole` does.

    If `may_be_temperature`, a column without a name is the temperature's, and the list may be empty.
    """
    table = read_multipole_table(path)
    columns = [column for column in table.file.columns if table.file.selected in (None, column.label)]
    fields = {parse_quantity(column).field for column in columns if not parse_quantity(column).is_error}
    if not fields & {"ee", "bb"}:
        if fields == {""} and len(columns) > 1:
            raise ValueError(
                f"{path} does not say which of its columns is the noise of Q and U: name them TT, EE and BB, "
                f"or select one as the polarised noise spectrum, as in {Path(path).name}[{columns[1].label}]"
            )
        if may_be_temperature:
            return []
    choices = [("ee",), ("bb",)] if fields >= {"ee", "bb"} else [("ee", "bb", "")]
    selected = [_select_spectrum(table, each, kind, "the polarisation's C_l") for each in choices]
    return [
        _interpolate_spectrum(table, column, lmax, extended_lmax, kind, is_cross, is_polarised=True)
        for column in selected
    ]


def _select_spectrum(
    table: MultipoleTable, fields: tuple[str, ...], kind: SpectrumKind, expected: str
) -> Column:
    """Return the column of the first of `fields` that the table has. `expected` names it in errors."""
    if table.file.find_columns(r"(.*_)?mv(pol)?|(qe|n0)_.*"):
        raise ValueError(
            f"{table.file.path} holds the noise of lensing estimators, not a temperature spectrum"
        )

    def rank_quantity(quantity: ColumnQuantity) -> int | None:
        if quantity.field not in fields or quantity.symbol not in ("", "c", "d", "n"):
            return None
        is_other_kind = quantity.symbol == "n" if kind == "foreground" else quantity.symbol in ("c", "d")
        return 2 * fields.index(quantity.field) + (is_other_kind if has_noise_column else 0)

    has_noise_column = any(parse_quantity(column).symbol == "n" for column in table.file.columns)
    return table.select_column(rank_quantity, expected)


def _interpolate_spectrum(
    table: MultipoleTable,
    column: Column,
    lmax: int,
    extended_lmax: int,
    kind: SpectrumKind,
    is_cross: bool = False,
    is_polarised: bool = False,
) -> np.ndarray:
    """Return `column` as C_l in uK^2 sr by multipole from 0."""
    values = parse_spectrum(table.file, column, kind, is_polarised)
    if not is_cross:
        is_in_band = (table.ell >= 2) & (table.ell <= lmax)
        column.check_range(np.where(is_in_band, column.parse_numbers(), 0), 0, np.inf, "C_l")
    if parse_quantity(column).symbol == "d":
        with np.errstate(all="ignore"):
            values = 2 * np.pi * values / (table.ell * (table.ell + 1))
    return table.interpolate_values(values, int(lmax), extended_lmax)


def parse_spectrum(
    table: TableFile, column: Column, kind: SpectrumKind, is_polarised: bool = False
) -> np.ndarray:
    """Return a column of C_l or D_l in uK^2 sr, and reject a file that states another `kind`."""
    _check_statements(table, column, kind, is_polarised)
    with np.errstate(all="ignore"):
        return _convert_to_square_microkelvin(table, column, column.parse_numbers())


def find_spectrum_unit(table: TableFile, column: Column) -> str:
    """Return the unit of a spectrum from its column, its name or the file's metadata, or else ""."""
    in_name = _UNIT_IN_NAME.search(column.name)
    in_metadata = (table.metadata.get(key, "") for key in ("bunit", "unit", "units"))
    return column.unit or (in_name[0] if in_name else strip_unit(next(filter(None, in_metadata), "")))


def _convert_to_square_microkelvin(table: TableFile, column: Column, values: np.ndarray) -> np.ndarray:
    unit = find_spectrum_unit(table, column)
    if not unit:
        table.check_comments(
            column,
            r"(?<![\w\\])(?<!mu )(?<!micro[ -])m?k(_?cmb)?(\^|\*\*)?[2\N{SUPERSCRIPT TWO}]",
            r"(u|\N{MICRO SIGN}|\N{GREEK SMALL LETTER MU}|micro)\W{0,2}k",
            "state the unit in the column's name, as in cl[K^2]",
        )
        return values
    if factor := compute_unit_factor(unit, "uK2") or compute_unit_factor(unit, "uK2 sr"):
        return factor * values
    if factor := compute_unit_factor(unit, "uK rad"):
        return (factor * values) ** 2
    raise ValueError(f"{table.path} has column {column.label!r} in {unit}: give C_l in uK^2 sr")


def _check_statements(table: TableFile, column: Column, kind: SpectrumKind, is_polarised: bool) -> None:
    check_untransformed(column, "C_l")
    lacks_two_pi = re.search(LAPLACIAN_PREFACTOR, column.name) and not re.search(_TWO_PI, column.name)
    if lacks_two_pi or re.search(SQUARE_PREFACTOR, column.name):
        raise ValueError(
            f"{table.path} has column {column.label!r}, whose prefactor is not l(l+1)/2pi: give C_l, or D_l "
            "in a column named Dl"
        )
    quantity = parse_quantity(column)
    if quantity.symbol not in ("c", "d"):
        table.check_comments(
            column,
            r"(?<![a-z])d_?\\?(ell|l)s?(?![a-z])|l ?\*? ?\((ell|l) ?\+ ?1\)",
            r"(not?|without)( factors? of)? (d_?(ell|l)|l ?\()",
            "name the column Dl or Cl",
        )
    if not (quantity.field or is_polarised):
        table.check_comments(
            column,
            r"(?<![a-z])(ee|bb|polari[sz]ation|kappa|convergence)(?![a-z])",
            # Temperature is mentioned, and before any EE or BB.
            r"(?s)\A((?!(?<![a-z])(ee|bb)(?![a-z])).)*?(?<![a-z])(tt|temperature|intensity)(?![a-z])",
            "give the temperature's spectrum, in a column named TT",
        )
    for text in (column.name, f"{column.description}\n{table.comments}"):
        if match := re.search(_CONVOLVED, text) or re.search(_DECONVOLVED, text):
            is_deconvolved = match.re.pattern == _DECONVOLVED
            if is_deconvolved == (kind == "noise"):
                advice = {
                    "noise": "give it as a deconvolved noise spectrum",
                    "deconvolved noise": "give it as a noise spectrum that is not deconvolved",
                    "foreground": "give the foreground's spectrum without the beam",
                }
                raise ValueError(f"{table.path} contains {match[0]!r} in its header: {advice[kind]}")
            return
