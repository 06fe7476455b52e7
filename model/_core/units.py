"""Parsing of the units of CMB temperature in FITS headers."""

import re

_MICROKELVIN_BY_PREFIX = {
    "": 1e6,
    "m": 1e3,
    "milli": 1e3,
    "u": 1.0,
    "mu": 1.0,
    "\N{GREEK SMALL LETTER MU}": 1.0,
    "micro": 1.0,
    "1e-3": 1e3,
    "10-3": 1e3,
    "1e-6": 1.0,
    "10-6": 1.0,
}
# Headers vary in case and punctuation: "mK,thermodynamic" (WMAP), "K_CMB" and "Kcmb" (Planck), "uK" (ACT).
_PUNCTUATION = re.compile(r"[\s_,()\[\]{}$\\^*]|mathrm|\brm\b")
_TEMPERATURE = re.compile(r"(.*?)-?k(?:elvin)?(?:-?(?:cmb|thermo(?:dynamic)?))*")
# SPT-3G's software writes this for its internal unit, which is mK.
_SPT_UNIT = "tcmb"
_OTHER_QUANTITY = re.compile(r".*(?:rj|rayleigh|antenna|kant|jy|compton).*|y(?:sz)?|.*k(?:cmb)?-?2")


def _normalise_unit(unit: str) -> str:
    return _PUNCTUATION.sub("", unit.casefold())


def is_other_quantity(unit: str) -> bool:
    """Return whether `unit` is recognised as that of a quantity other than thermodynamic temperature.

    These are antenna temperature, surface brightness, Compton y, and a variance or its inverse.
    """
    return _OTHER_QUANTITY.fullmatch(_normalise_unit(unit)) is not None


def get_microkelvin_factor(unit: str) -> float:
    """Return the number of uK of thermodynamic temperature in one `unit`.

    Raises
    ------
    ValueError
        If `unit` is not K, mK or uK in any spelling.
    """
    text = _normalise_unit(unit)
    match = _TEMPERATURE.fullmatch("mk" if text == _SPT_UNIT else text)
    if match is not None and match[1] in _MICROKELVIN_BY_PREFIX:
        return _MICROKELVIN_BY_PREFIX[match[1]]
    if is_other_quantity(unit):
        raise ValueError(
            f"unknown unit {unit!r}, which is not thermodynamic temperature: convert the values to uK_CMB"
        )
    raise ValueError(f"unknown unit {unit!r}: give --unit K, mK or uK (thermodynamic temperature)")


def get_inverse_variance_factor(unit: str) -> float | None:
    """Return the number of uK^-2 in one `unit`, such as 1/K^2 or K-2, or None for any other kind of unit."""
    match = re.fullmatch(r"1?/(.+)2|(.+)-2", _normalise_unit(unit))
    try:
        return get_microkelvin_factor(match[1] or match[2]) ** -2 if match else None
    except ValueError:
        return None
