"""Units of table columns: their spellings in headers, and their conversion by Astropy."""

import re
import warnings

from astropy import units

_SPELLINGS = {
    "K": "k|kelvin",
    "mK": "mk|millik(elvin)?",
    "uK": "(u|mu|micro)k(elvin)?",
    "nK": "nk",
    "Jy": "jy|jansky",
    "mJy": "mjy|millijy",
    "uJy": "(u|mu|micro)jy",
    "deg": "deg(ree)?s?|dms",
    "rad": "rad(ian)?s?",
    "hourangle": "h|hrs?|hours?|hourangle|hms",
    "arcmin": "arcmin(ute)?s?",
    "arcsec": "arcsec(ond)?s?",
    "sr": "sr|ster(adian)?s?",
    "solMass": "m(sun|sol|solar|odot)|solmass|solarmass(es)?",
    "Mpc": "mpc",
    "%": "percent|pct",
}
_NO_UNIT = re.compile(r"[-\s]*|1|none|n/?a|unknown(\^2)?|unitless|dimensionless", re.IGNORECASE)
_WORD = re.compile(r"[A-Za-z]+")
_REPLACEMENTS = (
    (r"[$\\{}]|(?<=k)[_ ]?cmb|/ ?beam", ""),
    ("[\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}] ?|\\bmu ", "u"),
    ("\N{SUPERSCRIPT TWO}", "2"),
    ("\N{DEGREE SIGN}", "deg"),
    (r"\b([hd]):m:s", r"\1ms"),
    (r"(?<=m)[_ ](?=sun|sol|odot)|(?<=solar) ", ""),
    (r"_|(?<=[a-z2])-(?=[a-z])", " "),
)


def is_unit(text: str) -> bool:
    """Return whether a header cell spells a unit that is usual in spectra or catalogues."""
    words = _WORD.findall(re.sub(r"\d[eE]\+?\d", "", _normalise_symbols(text)))
    return text.strip("[]()") == "%" or (bool(words) and all(map(_find_standard_name, words)))


def strip_unit(text: str) -> str:
    """Return a unit without enclosing brackets, or "" for a placeholder such as "-" or "unknown"."""
    text = re.sub(r"^\[(.*)\]$|^\(([^()]*)\)$", r"\1\2", text.strip())
    return "" if _NO_UNIT.fullmatch(text) else text


def compute_unit_factor(text: str, target: str) -> float | None:
    """Return the value in the unit `target` of one unit `text`, or None if it is unknown or incompatible."""
    standard = _WORD.sub(lambda word: _find_standard_name(word[0]) or word[0], _normalise_symbols(text))
    try:
        with warnings.catch_warnings(action="ignore", category=units.UnitsWarning):
            factor = float(units.Unit(standard).to(target))
    except (ValueError, TypeError, ArithmeticError):
        return None
    return factor if 0 < factor < float("inf") else None


def _normalise_symbols(text: str) -> str:
    for pattern, replacement in _REPLACEMENTS:
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    return text


def _find_standard_name(word: str) -> str | None:
    if word == "MJy":
        return word
    return next((name for name, pattern in _SPELLINGS.items() if re.fullmatch(pattern, word.lower())), None)
