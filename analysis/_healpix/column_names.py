"""Predicates on the upper-case names of HEALPix columns."""

import re
from collections.abc import Sequence

from skymuse.analysis._io.labels import STOKES_I, MapQuantity, classify_label

SPIN_2_KINDS = ("shear", "polarisation")
_SHEAR_NAME = re.compile(r"(?:G|E|GAMMA|SHEAR)_?([12])")
# healpy calls a lone column T, whatever it holds.
_GENERIC_NAME = re.compile(r"T|SIGNAL|MAP|DATA|VALUES?|(COL(UMN)?|UNKNOWN|FIELD)?_?\d+")
# The prefix of a column whose name is that of temperature, in a table whose header lists no Stokes I.
UNUSED_PREFIX = "UNUSED_"
_AUXILIARY_QUANTITIES = (
    MapQuantity.MASK,
    MapQuantity.INVERSE_RMS,
    MapQuantity.WEIGHT,
    MapQuantity.HITS,
    MapQuantity.VARIANCE,
    MapQuantity.DEPTH,
    MapQuantity.RMS,
)


def filter_names(pattern: str, names: Sequence[str]) -> list[str]:
    """Return the `names` that match the regular expression `pattern` in full."""
    return [name for name in names if re.fullmatch(pattern, name)]


def get_stokes_parameter(name: str) -> str:
    """Return "I", "Q", "U" or "V" if `name` is just that of the Stokes parameter, and otherwise ""."""
    label = classify_label(name)
    is_plain = not (label.quantity or label.is_pair) and (not label.has_qualifier or name.startswith("TEMP"))
    return label.stokes if is_plain and label.stokes in tuple("IQUV") else ""


def find_spin_2_names(kind: str, names: Sequence[str]) -> list[str]:
    """Return the `names` of the first component, and then of the second, of "shear" or "polarisation"."""
    if kind == "shear":
        components = [match[1] if (match := _SHEAR_NAME.fullmatch(name)) else "" for name in names]
    else:
        components = list(map(get_stokes_parameter, names))
    order = "12" if kind == "shear" else "QU"
    return [
        name for key in order for name, component in zip(names, components, strict=True) if component == key
    ]


def is_paired(name: str) -> bool:
    """Return whether a column is one component of shear or of polarisation."""
    return any(find_spin_2_names(kind, [name]) for kind in SPIN_2_KINDS)


def is_generic(name: str) -> bool:
    """Return whether `name` is a default, such as SIGNAL or COL1, that states no quantity."""
    return _GENERIC_NAME.fullmatch(name) is not None


def is_temperature(name: str) -> bool:
    """Return whether `name` is that of Stokes I."""
    return get_stokes_parameter(name) == STOKES_I


def is_density(name: str) -> bool:
    """Return whether a column holds a density contrast or a convergence."""
    return classify_label(name).quantity in (MapQuantity.DENSITY, MapQuantity.CONVERGENCE)


def is_rms(name: str) -> bool:
    """Return whether a column holds the rms of each pixel's noise."""
    return classify_label(name).quantity == MapQuantity.RMS


def is_auxiliary(name: str) -> bool:
    """Return whether a column holds hits, weights, errors, covariances or a mask, and so no sky."""
    label = classify_label(name)
    return label.is_pair or label.quantity in _AUXILIARY_QUANTITIES


def can_be_temperature(name: str) -> bool:
    """Return whether a column may hold a temperature, or a Compton y that converts to one."""
    label = classify_label(name)
    return (
        label.quantity in (None, MapQuantity.COMPTON_Y)
        and label.stokes in ("", STOKES_I)
        and not (label.is_pair or is_paired(name) or name.startswith(UNUSED_PREFIX))
    )
