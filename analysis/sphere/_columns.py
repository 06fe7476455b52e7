"""The assignment of a HEALPix file's columns to fields, and of mask and noise columns to those fields."""

from collections.abc import Sequence
from typing import cast

from skymuse.analysis._healpix.column_names import (
    SPIN_2_KINDS,
    filter_names,
    find_spin_2_names,
    get_stokes_parameter,
    is_auxiliary,
    is_density,
    is_paired,
    is_rms,
    is_temperature,
)
from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._settings.sphere import FieldSettings
from skymuse.model._defaults import Kind

type _FieldColumns = tuple[Kind, list[str]]

_GENERIC_NAMES = ("SIGNAL", "MAP")
# The pattern of a mask or noise column whose name contains the given Stokes parameter as a word.
_STOKES_WORD_TEMPLATE = r"(.*[-_ ])?(MASK|RMS|SIGMA)?({})(MASK|RMS)?([-_ ].*)?"
# The alternative sets of such words for a spin-0 field, and for a spin-2 field.
_SCALAR_WORDS = [[r"I|T|TEMP\w*"]]
_PAIR_WORDS = [["Q", "U"], [r"P|POL\w*"]]


def split_fields(field: FieldSettings) -> list[FieldSettings]:
    """Return the fields in `field.file`, with `kind` and `columns` set. Columns I, Q and U give two."""
    header = HealpixHeader.from_path(field.file)
    all_names = ", ".join(header.columns)
    names = [name.upper() for name in field.columns or ()] or _get_sky_names(header)
    if not names:
        raise ValueError(f"{field.file} holds no sky, only hits, errors or masks: {all_names}")
    if missing_names := [name for name in names if name not in header.columns]:
        raise ValueError(f"{field.file} has no column {missing_names[0]}, only {all_names}")
    if field.kind is None:
        groups = _infer_fields(names)
    else:
        groups = _select_fields(field.kind, names, is_explicit=field.columns is not None)
    if not groups or (field.columns and sum(len(columns) for _, columns in groups) != len(names)):
        advice = "set" if field.kind else "give --kind, or set"
        raise ValueError(
            f"it is unclear what {field.file} holds in its columns {', '.join(names)}: "
            f"{advice} kind and columns under [[fields]]"
        )
    for kind, columns in groups:
        header.check_sky(columns, is_temperature=kind == "temperature")
        if kind in SPIN_2_KINDS:
            _check_pair_order(header, kind, columns)
    return [field.model_copy(update={"kind": kind, "columns": columns}) for kind, columns in groups]


def match_auxiliary_columns(header: HealpixHeader, field: FieldSettings, is_mask: bool = False) -> list[str]:
    """Return the columns of the noise map or mask `header` for `field`, by name or else by order."""
    field_names = field.columns or []
    sky_names = [] if field.is_catalogue else _get_sky_names(HealpixHeader.from_path(field.file))
    if is_mask:
        candidates = header.get_mask_names()
    else:
        candidates = list(filter(is_rms, header.columns)) or list(header.columns)
    if header.path == field.file and set(field_names) & set(candidates):
        advice = "" if is_mask else ", of the rms and not of variances or hits"
        raise ValueError(
            f"{header.path} has no column of {'masks' if is_mask else 'noise rms'} beside "
            f"{', '.join(field_names)}: give a separate file{advice}"
        )
    if field_names and set(field_names) <= set(candidates):
        return field_names
    if len(candidates) == 1:
        return candidates
    uses_all_columns = len(field_names) == len(sky_names)
    if uses_all_columns or field.kind == "polarisation" or any(map(is_temperature, field_names)):
        for words in _SCALAR_WORDS if len(field_names) == 1 else _PAIR_WORDS:
            matches = [filter_names(_STOKES_WORD_TEMPLATE.format(word), candidates) for word in words]
            if all(len(names) == 1 for names in matches):
                return [names[0] for names in matches]
    # The columns of a mask file are usually alternative masks, so only noise is matched by order.
    if not is_mask and len(candidates) == len(sky_names):
        return [candidates[sky_names.index(name)] for name in field_names]
    if not is_mask and len(candidates) == len(field_names):
        return candidates
    raise ValueError(
        f"it is unclear which of {', '.join(candidates)} in {header.path} go with "
        f"{' and '.join(field_names) or 'the shears'} in {field.file}: save one column alone, "
        "or use the map's column names"
    )


def get_common_unit(header: HealpixHeader, names: Sequence[str]) -> str:
    """Return the unit that `header` states for the columns `names`, or "" if it states none."""
    units = {header.get_unit(name) for name in names} - {""}
    if len(units) > 1:
        raise ValueError(f"the columns {' and '.join(names)} of {header.path} are in different units")
    return units.pop() if units else ""


def _get_sky_names(header: HealpixHeader) -> list[str]:
    """Return the columns that are not hits, errors or masks."""
    return [name for name in header.columns if not is_auxiliary(name)]


def _check_pair_order(header: HealpixHeader, kind: Kind, columns: list[str]) -> None:
    """Raise `ValueError` if the names `columns` contradict their use as a spin-2 field's two components."""
    for name, expected in zip(columns, "QU", strict=True):
        # healpy's default names for two columns are Q and U, so those may also be shear components.
        if get_stokes_parameter(name) not in ("", expected) or is_auxiliary(name):
            raise ValueError(
                f"the columns {' and '.join(columns)} of {header.path} are not the two maps of a {kind} "
                "in order, by their names"
            )


def _find_spin_2_fields(names: list[str]) -> list[_FieldColumns]:
    """Return the first kind for which `names` has both components, with those, as a list of at most one."""
    for kind in SPIN_2_KINDS:
        columns = find_spin_2_names(kind, names)
        if len(columns) == 2:
            return [(cast(Kind, kind), columns)]
    return []


def _infer_fields(names: list[str]) -> list[_FieldColumns]:
    """Return the kinds and columns that `names` imply, or an empty list if they are ambiguous."""
    if len(names) == 1:
        if is_paired(names[0]):
            return []
        return [("density" if is_density(names[0]) else "temperature", names)]
    spin_2_fields = _find_spin_2_fields(names)
    if not spin_2_fields and any(map(is_paired, names)):
        return []
    temperature_columns = list(filter(is_temperature, names))[:1]
    if not temperature_columns and names[0] in _GENERIC_NAMES and "polarisation" in dict(spin_2_fields):
        temperature_columns = names[:1]
    return [("temperature", temperature_columns), *spin_2_fields] if temperature_columns else spin_2_fields


def _select_fields(kind: Kind, names: list[str], is_explicit: bool) -> list[_FieldColumns]:
    """Return the fields of `kind` among `names`, which the user listed if `is_explicit` is set."""
    if kind in SPIN_2_KINDS:
        spin_2_fields = _find_spin_2_fields(names)
        if len(names) == 2 and (is_explicit or not spin_2_fields):
            return [(kind, names)]
        return [(kind, columns) for _, columns in spin_2_fields]
    if is_explicit or len(names) == 1:
        return [(kind, [name]) for name in names]
    columns = list(filter(is_temperature, names))[:1] or ([] if is_paired(names[0]) else names[:1])
    return [(kind, columns)] if kind == "temperature" and columns else []
