"""Classification of the column names and header cards of flat and HEALPix maps."""

import re
from enum import StrEnum
from typing import NamedTuple

from astropy.io.fits import Header

from skymuse.model._defaults import StokesConvention


class MapQuantity(StrEnum):
    """A quantity other than CMB temperature or polarisation. Values are phrases for error messages."""

    MASK = "a mask"
    INVERSE_RMS = "an inverse rms"
    WEIGHT = "a weight"
    HITS = "hit counts or exposure times"
    VARIANCE = "a variance"
    DEPTH = "a noise level per unit area"
    RMS = "an rms"
    CONVERGENCE = "a lensing field (the convergence)"
    POTENTIAL = "a lensing field (the potential)"
    SHEAR = "a lensing field (the shear)"
    DENSITY = "a density"
    COUNTS = "object counts"
    COMPTON_Y = "Compton y"


STOKES_I = "I"
# The FITS standard's codes of a STOKES axis.
STOKES_BY_CODE = dict(enumerate("IQUV", 1)) | {
    -code: name for code, name in enumerate(("RR", "LL", "RL", "LR", "XX", "YY", "XY", "YX"), 1)
}
CONVENTION_KEYWORDS = ("POLCCONV", "POLCONV", "POL_CONV")
CONVENTIONS_BY_POLCCONV: dict[str, StokesConvention] = {"COSMO": "healpix", "IAU": "iau"}
# SPT-3G's keyword, which is true if Q and U refer to the grid's axes, and false if they refer to north.
FRAME_KEYWORD = "FLATPOL"
WEIGHTING_KEYWORDS = ("WEIGHTED", "APODIZED", "APODISED")
UNIT_KEYWORDS = ("BUNIT", "UNITS", "UNIT")
# In order of precedence: KAPPA_RMS is an rms, and RMS_MASK is a mask.
_QUANTITY_WORDS = {
    MapQuantity.MASK: r"MASKS?|KEEP|FOOTPRINT|GAL0\d\d",
    MapQuantity.INVERSE_RMS: "INVRMS",
    MapQuantity.WEIGHT: "WEIGHTS?|WHT|WGT|IVAR",
    MapQuantity.HITS: "N?HITS?(?:COUNTS?)?|NOBS|NSAMP(?:LES)?|COVERAGE|EXPOSURE|EXPTIME",
    MapQuantity.VARIANCE: "VAR(?:IANCES?)?|COV(?:AR(?:IANCES?)?)?|(?:SIGMA|RMS)(?:2|SQ(?:UARED)?)",
    MapQuantity.DEPTH: "DEPTH|SENSITIVITY",
    MapQuantity.RMS: "RMS|SIGMA|STD(?:D?EV)?|S?ERR(?:ORS?)?|UNCERT[A-Z]*",
    MapQuantity.CONVERGENCE: "KAPPA[A-Z]*|CONVERGENCE",
    MapQuantity.POTENTIAL: "PHI|PSI|POTENTIAL",
    MapQuantity.SHEAR: "SHEAR|GAMMA|[GE][12]",
    MapQuantity.DENSITY: "DELTA[A-Z]*|(?:OVER)?DENSITY",
    MapQuantity.COUNTS: "COUNTS?|NGAL",
    MapQuantity.COMPTON_Y: r"Y(?:SZ|MAP)?$|COMPTON[A-Z]*",
}
# A quantity's word may be joined to affixes, as in TMASK, HITMAP and NOISERMS. Group 1 is a Stokes parameter.
_COMPOUND_WORD = r"(?:NOISE|VAL|CMB|MAP)?([ITQUP])??(?:{})(?:MAP|INP)?\d*"
# Only I, Q and U may be followed by a frequency, since V2 is a version.
_STOKES_WORD = re.compile(
    r"(?:STOKES|MAP|CMB)?([TIQUVEBP])(?:STOKES|POL(?:ARI[SZ]ATION)?|MODES?|MAP|ML|MEAN|CMB|(?<=[TIQU])\d+)?"
)
_STOKES_PAIR = re.compile(r"II|TT|[IT][QU]|QQ|QU|UU|EE|BB|TE|TB|EB")
_STOKES_BY_WORD = {"TEMP": "I", "TEMPERATURE": "I", "INTENSITY": "I"} | dict.fromkeys(
    ("POL", "POLARISATION", "POLARIZATION", "POLARISED", "POLARIZED"), "P"
)
# The letter B of T_B names a split, and the P of Q_POL only repeats that it is polarisation.
_STOKES_PRECEDENCE = "QUVIEBP"
_NEUTRAL_WORDS = ("STOKES", "MAP")
# Phrases of several words, and letters that name a band, a split or a function of multipole.
_PHRASE_SUBSTITUTIONS = (
    (r"\bN (OBS|GAL|SAMP)", r"N\1"),
    (r"\bINV(ERSE)? ?(NOISE )?(VAR(IANCE)?|COV(ARIANCE)?|SIGMA ?2|NOISE)", "IVAR"),
    (r"\bINV(ERSE)? ?(RMS|SIGMA|STD)", "INVRMS"),
    (r"\b(RMS|SIGMA) (?=SQ)", r"\1"),
    (r"\bDELTA ?T\b", "T"),
    (r"\b[A-Z] BAND\b|\b(BAND|SPLIT|HALF|SET|BUNDLE|PATCH|SIDE) [A-Z]\b|\b[A-Z] (L|ELL)\b", "QUALIFIER"),
)
_STOKES_KEYWORDS = ("POLTYPE", "STOKES")
_QUANTITY_KEYWORDS = ("BTYPE", "MAPTYPE", "QUANTITY")


class Label(NamedTuple):
    """The meaning of a column name or a header card.

    Attributes
    ----------
    quantity
        None if the label names none.
    stokes
        I, Q, U, V, E, B or P, a pair such as QQ, or "". T and TT give I.
    is_pair
        Whether the label names an element of a matrix, such as TT or QU.
    has_qualifier
        Whether the label has further words, as Q_STOKES_INP and Q_150 do.
    """

    quantity: MapQuantity | None = None
    stokes: str = ""
    is_pair: bool = False
    has_qualifier: bool = False


def classify_label(text: str) -> Label:
    """Return the quantity and the Stokes parameter that the words of `text` name, in any case and order."""
    text = re.sub(r"[\W_]+", " ", text.upper())
    for pattern, replacement in _PHRASE_SUBSTITUTIONS:
        text = re.sub(pattern, replacement, text)
    labels = [_classify_word(word) for word in text.split()]
    quantities = {label.quantity for label in labels}
    pairs = [label.stokes for label in labels if label.is_pair]
    parameters = {label.stokes for label in labels}
    return Label(
        quantity=next((quantity for quantity in _QUANTITY_WORDS if quantity in quantities), None),
        stokes=next(iter(pairs + [letter for letter in _STOKES_PRECEDENCE if letter in parameters]), ""),
        is_pair=bool(pairs),
        has_qualifier=any(label.has_qualifier for label in labels),
    )


def list_header_labels(header: Header, primary: Header) -> list[str]:
    """Return the upper-case values of the cards that name an HDU's contents, other than its Stokes cards.

    The HDU inherits any of these cards, except EXTNAME, from the `primary` header.
    """
    if is_flag_set(header, "ISWEIGHT"):
        # SPT-3G's software names the element of the weight matrix in WTYPE.
        return [f"WEIGHT_{header['WTYPE']}" if "WTYPE" in header else "WEIGHT"]
    values = [header.get("EXTNAME"), *(header.get(key, primary.get(key)) for key in _QUANTITY_KEYWORDS)]
    return [value.upper().strip(" '") for value in values if isinstance(value, str) and value.strip()]


def parse_stokes_cards(header: Header, primary: Header) -> list[str]:
    """Return the Stokes parameters that POLTYPE or STOKES lists, in `header` or else in `primary`."""
    for value in (cards.get(key) for cards in (header, primary) for key in _STOKES_KEYWORDS):
        if isinstance(value, bool) or value is None:
            continue
        text = str(value).strip().upper()
        if re.fullmatch(r"[-+]?\d+(\.0*)?", text) and int(float(text)) in STOKES_BY_CODE:
            return [STOKES_BY_CODE[int(float(text))]]
        if re.fullmatch("[ITQUV]+", letters := re.sub(r"\W", "", text)):
            return list(letters.replace("T", STOKES_I))
        if text in STOKES_BY_CODE.values():
            return [text]
        if parameter := classify_label(text).stokes:
            return [parameter]
    return []


def is_flag_set(header: Header, keyword: str) -> bool:
    """Return whether a logical keyword is true, even if it was written as a string or a number."""
    return str(header.get(keyword, "")).upper().strip(" .") in ("TRUE", "T", "YES", "1")


def is_antenna_temperature(header: Header, primary: Header) -> bool:
    """Return whether TEMPTYPE, in either header, states antenna (Rayleigh-Jeans) temperature."""
    values = (str(cards.get("TEMPTYPE", "")).strip().upper() for cards in (header, primary))
    return any(value.startswith(("ANT", "RJ", "RAYLEIGH", "BRIGHT")) for value in values)


def _classify_word(word: str) -> Label:
    for quantity, pattern in _QUANTITY_WORDS.items():
        if match := re.fullmatch(_COMPOUND_WORD.format(pattern), word):
            return Label(quantity, (match[1] or "").replace("T", STOKES_I))
    if _STOKES_PAIR.fullmatch(word):
        return Label(stokes=STOKES_I if word in ("II", "TT") else word, is_pair=True)
    if match := _STOKES_WORD.fullmatch(word):
        return Label(stokes=match[1].replace("T", STOKES_I), has_qualifier=word[-1].isdigit())
    if word in _STOKES_BY_WORD:
        return Label(stokes=_STOKES_BY_WORD[word])
    return Label(has_qualifier=word not in _NEUTRAL_WORDS)


def parse_polcconv(polcconv: str, convention: str | None, file_name: str) -> StokesConvention | None:
    """Return the convention that `polcconv` states, if any, after checking that `convention` agrees."""
    stated = CONVENTIONS_BY_POLCCONV.get(polcconv)
    if stated and convention not in (None, stated):
        raise ValueError(
            f"{file_name} has POLCCONV {polcconv}, but convention is {convention}: "
            "omit convention, or correct the header"
        )
    return stated
