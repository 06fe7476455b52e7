"""The resolution of shared settings, file headers and defaults into explicit settings for each field."""

from collections.abc import Sequence
from typing import Any

from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._healpix.units import choose_unit
from skymuse.analysis._settings.sphere import FieldSettings, SphereSettings
from skymuse.analysis.sphere._columns import get_common_unit, split_fields

# The kinds of field whose unit is a temperature.
CMB_KINDS = ("temperature", "polarisation")
_SHARED_KEYS = [
    key for key in FieldSettings.model_fields if key in SphereSettings.model_fields and key != "columns"
]
_CATALOGUE_KEYS = ("nside", "redshift_edges", "response", "subtract_mean", "columns")
# The keys of a field that do not apply to a catalogue, which gives its own noise.
_MAP_KEYS = ("columns", "unit", "noise_per_pixel", "counts", "squared_weights", "dispersion")
# The key of a field that each shared key unsets.
_EXCLUDED_KEYS = {"noise_per_pixel": "counts", "counts": "noise_per_pixel", "beam_arcmin": "beam_file"}


def resolve_fields(settings: SphereSettings) -> SphereSettings:
    """Return equivalent settings in which `fields` holds every value that describes a field."""
    if (settings.maps or settings.catalogue) and settings.fields:
        raise ValueError(f"give either {'maps' if settings.maps else 'catalogue'} or [[fields]], not both")
    files = settings.fields or [
        *(FieldSettings(file=path) for path in settings.maps or ()),
        *(FieldSettings(file=path, is_catalogue=True) for path in settings.catalogue or ()),
    ]
    if not files:
        raise ValueError(settings.describe_missing_key("maps") + "; or give --catalogue")
    if not any(file.is_catalogue for file in files):
        settings.require_defaults(_CATALOGUE_KEYS, "applies only to a --catalogue")
    fields = []
    for file in _apply_shared_settings(files, settings, ["kind"], "file"):
        fields += [_check_catalogue(file)] if file.is_catalogue else split_fields(file)
    fields = _apply_shared_settings(fields, settings, [key for key in _SHARED_KEYS if key != "kind"], "field")
    cleared_settings = dict.fromkeys([*_SHARED_KEYS, "maps", "catalogue"])
    return settings.model_copy(update=cleared_settings | {"fields": list(map(_apply_defaults, fields))})


def _check_catalogue(field: FieldSettings) -> FieldSettings:
    """Return the settings of a catalogue with its kind, or raise `ValueError` if they describe a map."""
    field.require_defaults(_MAP_KEYS, f"does not apply to the catalogue {field.file}")
    if field.kind not in (None, "shear"):
        raise ValueError(f"the catalogue {field.file} must be of shear, not {field.kind}")
    return field.model_copy(update={"kind": "shear"})


def _apply_shared_settings(
    fields: list[FieldSettings], settings: SphereSettings, keys: Sequence[str], noun: str
) -> list[FieldSettings]:
    """Return `fields`, overridden by the values of `keys` in `settings`. Errors call a field `noun`."""
    updates: list[dict[str, Any]] = [{} for _ in fields]
    for key in keys:
        if (values := getattr(settings, key)) is None:
            continue
        indices = _select_applicable_fields(key, fields, settings)
        if not indices:
            raise ValueError(f"{key} was given, but applies to none of these fields")
        if len(values) not in (1, len(indices)):
            labels = ", ".join(fields[index].kind or fields[index].file.name for index in indices)
            raise ValueError(
                f"{key} needs one value, or one for each {noun} ({labels}), but has {len(values)}"
            )
        for index, value in zip(indices, values * (len(indices) // len(values)), strict=True):
            updates[index][key] = value
            if key in _EXCLUDED_KEYS:
                updates[index].setdefault(_EXCLUDED_KEYS[key], None)
    return [field.model_copy(update=update) for field, update in zip(fields, updates, strict=True)]


def _select_applicable_fields(key: str, fields: list[FieldSettings], settings: SphereSettings) -> list[int]:
    """Return the indices of the fields to which the shared setting `key` applies."""
    kinds = {field.kind for field in fields}
    if key in ("counts", "dispersion"):
        kinds = {"shear"}
    elif key == "convention":
        # Shear requires a convention, and a single value must not also flip the sign of polarisation.
        is_shear_only = "shear" in kinds and len(settings.convention or ()) == 1
        kinds = {"shear"} if is_shear_only else {"shear", "polarisation"}
    elif key == "noise_per_pixel" and settings.counts:
        kinds -= {"shear"}
    is_for_maps = key in ("kind", *_MAP_KEYS)
    return [
        index
        for index, field in enumerate(fields)
        if field.kind in kinds and not (is_for_maps and field.is_catalogue)
    ]


def _apply_defaults(field: FieldSettings) -> FieldSettings:
    """Check `field`, and return it with an explicit unit, pixel window and convention."""
    if not field.is_catalogue and (field.noise_per_pixel is None) == (field.counts is None):
        raise ValueError(f"the {field.kind} in {field.file} needs one of --noise-per-pixel and --counts")
    if field.counts and (field.kind != "shear" or field.dispersion is None):
        raise ValueError(
            "counts are for shear, and need --dispersion: the rms of one component of the ellipticity"
        )
    if field.beam_file and field.beam_arcmin is not None:
        raise ValueError("set either beam_file or beam_arcmin")
    if field.kind == "shear" and field.convention is None:
        raise ValueError(
            f"the axes of the shear in {field.file} are unknown: give --convention healpix (south, east), "
            "iau (north, east), east-north or west-north"
        )
    update: dict[str, Any] = {"pixel_window": field.pixel_window or "healpix", "unit": None}
    if field.kind in CMB_KINDS:
        header = HealpixHeader.from_path(field.file)
        header_unit = get_common_unit(header, field.columns or [])
        update["unit"] = choose_unit(field.unit, header_unit, field.file) or None
        if field.kind == "polarisation":
            update["convention"] = header.resolve_convention(field.convention)
    return field.model_copy(update=update)
