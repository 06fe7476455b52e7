"""The spectrum, beam or transfer function that the name of a table's column states."""

import re
from typing import NamedTuple

from skymuse.analysis.tables._bins import ERROR_NAME
from skymuse.analysis.tables._files import Column

_SPECTRUM_FIELD = "tt|ee|bb|te|pp|kk"
_SYMBOL = re.compile(
    r"(?<![a-z])(?:([bcdnwft])(?:\^?2)?[_(]?(?:ell|l)s?(?:\b|(?=[_\d]|[tebpkd]{2}(?![a-z])|sq))"
    rf"|([cdn])_?(?=(?:{_SPECTRUM_FIELD})(?![a-z]))"
    r"|^([bcdnw])[_^](?=(?:[tebp]|tt|ee|temp|pol)(?![a-z])))"
)
_SYMBOL_BY_WORD = {"beam": "b", "noise": "n", "transfer": "t", "tf": "t", "filter": "f"}
_FIELD_WORDS = {
    "bb": "bb|b|curl",
    "te": "te|et",
    "cross": "tb|bt|eb|be|tp|ep|pt|pe|tphi|ephi|td|ed",
    "kk": "kk|kappa|kappakappa|convergence",
    "dd": "dd|deflection",
    "pp": "pp|phi|phiphi|potential",
    "ee": "ee|e|gradient|grad|pol|p|polari[sz]ation|q|u|qq|uu",
    "tt": "tt|t|i|temp|temperature|int|intensity",
}
_JOINED_WORD = "noise|beam|transfer|power|spectrum"
# These remove CLASS's numbering and LaTeX, turn CAMB's TxT into TT, and split names such as noiseTT.
_NAME_SUBSTITUTIONS = (
    (r"^\d+:|[$\\{}]", ""),
    (r"(?<![a-z])([tebpk])x([tebpk])(?![a-z])", r"\1\2"),
    (r"(?<=l)x(?=[bft]_?(ell|l))", "*"),
    (rf"({_JOINED_WORD})(?=({_SPECTRUM_FIELD}|pol|temp|[tepqu])(?![a-z]))", r"\1_"),
    (rf"(?<![a-z])({_SPECTRUM_FIELD}|pol|temp)(?={_JOINED_WORD})", r"\1_"),
)
LAPLACIAN_PREFACTOR = r"l\W{0,2}\((ell|l) ?\+ ?1\)"
SQUARE_PREFACTOR = r"l\W{1,2}2\W?[cn]_?(ell|l)"


class ColumnQuantity(NamedTuple):
    """The quantity that a column's name states.

    Attributes
    ----------
    symbol
        The letter of B_l, C_l, D_l, N_l, W_l, F_l or T_l in lower case, or "".
    field
        A key of `_FIELD_WORDS`, such as "tt" or "ee", or "".
    is_error
        Whether the column holds uncertainties.
    """

    symbol: str
    field: str
    is_error: bool


def parse_quantity(column: Column) -> ColumnQuantity:
    """Return the quantity that a name such as "nl_tt", "B_l^2", "2:TT" or "GRADIENT" states."""
    name = column.name
    for pattern, replacement in _NAME_SUBSTITUTIONS:
        name = re.sub(pattern, replacement, name)
    words = re.findall("[a-z]+", _SYMBOL.sub(" ", name))
    letters = match.groups() if (match := _SYMBOL.search(name)) else map(_SYMBOL_BY_WORD.get, words)
    symbol = next(filter(None, letters), "")
    if re.search(f"{LAPLACIAN_PREFACTOR}|{SQUARE_PREFACTOR}", name):
        symbol = "d"
    fields = (
        key for key, pattern in _FIELD_WORDS.items() if any(re.fullmatch(pattern, word) for word in words)
    )
    field = next(fields, "")
    if re.fullmatch(r"[gc]-[tg]", name):
        field = "cross"
    elif re.fullmatch(r"b(\W{0,2}2)?", name) and column.unit == "":
        symbol, field = "b", ""
    return ColumnQuantity(symbol, field, bool(re.search(ERROR_NAME, name)))


def check_untransformed(column: Column, expected: str) -> None:
    """Raise a `ValueError` if a column's name states a logarithm, a reciprocal or a square root."""
    if re.search(r"(?<![a-z])(log|ln|lg(?![a-z])|inv|ivar|sqrt|db(?![a-z]))|^1 ?/|\^\W?-[12]", column.name):
        raise ValueError(
            f"{column.path} has column {column.label!r}, a function of {expected}: give {expected}"
        )
