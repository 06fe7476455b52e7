"""The settings of `fit` that a patch or an ILC map stores in its file."""

from pathlib import Path
from typing import Any

from skymuse.analysis._io.images import Image
from skymuse.analysis._io.labels import STOKES_I
from skymuse.analysis._io.paths import STOKES_PLACEHOLDER, split_extension
from skymuse.analysis._io.responses import RESPONSE
from skymuse.analysis._reprojection.extensions import RESAMPLING, read_stored_settings
from skymuse.analysis._settings.cylindrical import LEVEL_KEYS
from skymuse.analysis._settings.fit import EXTENSION_KEYS, POLARISED_NOISE_KEYS, FitSettings


def apply_patch_settings(settings: FitSettings) -> FitSettings:
    """Return `settings` with the values that its map stores, for keys that it neither sets nor supersedes.

    Raises
    ------
    ValueError
        If `settings` contradicts the stored `pixel_window` or `deconvolved`.
    """
    stored = _read_patch_settings(settings.map)
    given = settings.model_dump(exclude_unset=True, exclude_none=True)
    for key in stored.keys() & given.keys() & {"pixel_window", "deconvolved"}:
        if stored[key] != given[key]:
            raise ValueError(f"{settings.map} was cut with {key} = {stored[key]!r}: leave out {key}")
    inherited_keys = stored.keys() - given.keys() - set(FitSettings.list_superseded_keys(given))
    if "noise_realisations" in given:
        inherited_keys -= set(POLARISED_NOISE_KEYS)
    return settings.model_copy(update={key: stored[key] for key in inherited_keys})


def remove_patch_settings(settings: FitSettings) -> FitSettings:
    """Return `settings` without the noise that its map stores, so that it is valid for another patch."""
    stored = _read_patch_settings(settings.map)
    keys = stored.keys() & {*EXTENSION_KEYS, *LEVEL_KEYS}
    return settings.model_copy(update={key: None for key in keys if getattr(settings, key) == stored[key]})


def _read_patch_settings(source: Path) -> dict[str, Any]:
    """Return the validated settings of `fit` that a map stores, which are none unless skymuse wrote it."""
    if STOKES_PLACEHOLDER in str(source):
        return {}
    image = Image.from_source(source)
    extensions = image.extensions
    if RESPONSE in extensions and "U" in image.stokes:
        return {"stokes": "TQU" if STOKES_I in image.stokes else "QU"}
    if RESAMPLING not in extensions:
        return {}
    path, _ = split_extension(source)
    values = read_stored_settings(path)
    values |= {
        key: Path(f"{path.name}[{key.upper()}]") for key in EXTENSION_KEYS if key.upper() in extensions
    }
    settings = FitSettings.model_validate(values | {"map": path.name}, context=path.parent)
    return {key: getattr(settings, key) for key in values}
