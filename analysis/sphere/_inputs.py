"""Readers of the maps, noise, masks and beams of a `SphereModel`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from skymuse.analysis._commands.outputs import log_progress
from skymuse.analysis._healpix.files import read_columns, read_mask, read_mask_weights
from skymuse.analysis._healpix.header import HealpixHeader, find_common_header
from skymuse.analysis._settings.sphere import FieldSettings, SphereSettings
from skymuse.analysis.sphere._columns import get_common_unit, match_auxiliary_columns
from skymuse.analysis.sphere._field_settings import CMB_KINDS
from skymuse.analysis.sphere.catalogues import bin_shear_table, check_nside
from skymuse.analysis.tables import read_beam
from skymuse.analysis.tables._shear import ShearTable, read_shear_table
from skymuse.model import SphereMap, shear_noise
from skymuse.model._almanac.bins import check_multipoles
from skymuse.model._almanac.sphere_model import MAX_NSIDE
from skymuse.model._core.units import get_microkelvin_factor


def read_fields(settings: SphereSettings) -> tuple[list[SphereMap], HealpixHeader]:
    """Return the maps of settings from `resolve_fields`, and a header with their common nside and frame."""
    header = _find_map_header(settings)
    if header.nside > MAX_NSIDE:
        raise ValueError(
            f"{header.path} has nside {header.nside}, over the limit of {MAX_NSIDE}: downgrade it"
        )
    check_multipoles(header.nside, settings.lmax, settings.lmin, settings.bins)
    labels = settings.columns.model_dump(exclude_none=True) if settings.columns else {}
    tables = {}
    for path in (field.file for field in settings.fields if field.is_catalogue):
        if path in tables:
            raise ValueError(f"the catalogue {path} is given twice, so its noise would not be independent")
        tables[path] = table = read_shear_table(path, labels, settings.redshift_edges)
        if header.frame not in (None, table.frame):
            raise ValueError(
                f"{path} is in the frame {table.frame}, but {header.path} is in {header.frame}: "
                "rotate the maps, since the axes of the ellipticities belong to the catalogue's frame"
            )
        header = header._replace(frame=table.frame)
    responses = iter(_distribute_responses(settings.response, list(tables.values())))
    mask_headers = [HealpixHeader.from_path(field.mask) for field in settings.fields if field.mask]
    header = header.inherit_frame(mask_headers)
    maps = []
    for field in settings.fields:
        if field.is_catalogue:
            maps += _bin_catalogue(field, tables[field.file], next(responses), header, settings)
        else:
            maps.append(_read_field(field, header, settings.lmax))
            log_progress(f"{_describe_field(field)}, {maps[-1].is_observed.mean():.1%} of the sky")
    _log_unused_columns([field for field in settings.fields if not field.is_catalogue])
    return maps, header


def _find_map_header(settings: SphereSettings) -> HealpixHeader:
    """Return a header with the maps' nside and frame, or with `settings.nside` if there are none."""
    # Beam files are tables, and masks may have another nside or frame.
    exempt_paths = {path for field in settings.fields for path in (field.beam_file, field.mask)}
    exempt_paths -= {field.file for field in settings.fields}
    exempt_paths |= {field.file for field in settings.fields if field.is_catalogue}
    headers = [HealpixHeader.from_path(path) for path in settings.list_paths() if path not in exempt_paths]
    if not headers:
        if settings.nside is None:
            raise ValueError(settings.describe_missing_key("nside"))
        return HealpixHeader(settings.fields[0].file, check_nside(settings.nside), None, {}, "", {}, "", None)
    header = find_common_header(headers)
    if settings.nside not in (None, header.nside):
        raise ValueError(f"nside is {settings.nside}, but {header.path} has nside {header.nside}")
    return header


def _distribute_responses(factors: list[float] | None, tables: list[ShearTable]) -> list[np.ndarray]:
    """Split one factor for all tomographic bins, or one for each, among the catalogues."""
    ends = np.cumsum([0] + [len(table.samples) for table in tables])
    factors = factors or [1.0]
    if len(factors) not in (1, ends[-1]):
        raise ValueError(
            f"response needs one value, or one for each of the {ends[-1]} bins, but has {len(factors)}"
        )
    return np.split(np.resize(factors, ends[-1]), ends[1:-1])


def _bin_catalogue(
    field: FieldSettings,
    table: ShearTable,
    factors: np.ndarray,
    header: HealpixHeader,
    settings: SphereSettings,
) -> list[SphereMap]:
    """Return the shear of each tomographic bin, and log how the catalogue was interpreted."""
    options = _read_map_options(field, header, settings.lmax)
    subtract_mean = settings.subtract_mean is not False
    maps = bin_shear_table(
        field.file, table, header.nside, factors.tolist(), subtract_mean=subtract_mean, **options
    )
    columns = ", ".join(f"{key} from {label!r}" for key, label in table.labels.items())
    log_progress(f"{field.file.name}: {columns}; {field.convention} signs")
    for sample, factor, sky in zip(table.samples, factors, maps, strict=True):
        response = factor * np.average(sample.responses, weights=sample.weights)
        log_progress(
            f"{field.file.name}: {sample.label or 'shear'} has {sample.weights.size} galaxies, "
            f"a mean response of {response:.4f} and {sky.is_observed.mean():.1%} of the sky"
        )
    return maps


def _read_map_options(field: FieldSettings, common_header: HealpixHeader, lmax: int) -> dict[str, Any]:
    """Return the arguments of `SphereMap` that maps and catalogues share."""
    mask = _read_field_mask(HealpixHeader.from_path(field.mask), field, common_header) if field.mask else None
    beam = None
    if field.beam_file:
        is_polarised = field.kind == "polarisation"
        beam = read_beam(
            field.beam_file, lmax, normalisation=field.beam_normalisation, is_polarised=is_polarised
        )
    return {
        "mask": mask,
        "beam_arcmin": field.beam_arcmin or 0.0,
        "beam": beam,
        "pixel_window": field.pixel_window != "none",
        "convention": field.convention,
        "frame": common_header.frame,
    }


def _read_field(field: FieldSettings, common_header: HealpixHeader, lmax: int) -> SphereMap:
    """Return the map of `field`, in uK if it has a unit."""
    assert field.kind and field.columns
    with _prefix_errors(field.file):
        microkelvin_factor = get_microkelvin_factor(field.unit) if field.unit else 1.0
    noise_rms: Any = field.noise_per_pixel
    if isinstance(noise_rms, Path):
        noise_rms = _read_noise_map(HealpixHeader.from_path(noise_rms), field, microkelvin_factor)
    elif field.counts and field.dispersion:
        squared_weights = _read_single_column(field.squared_weights) if field.squared_weights else None
        noise_rms = shear_noise(_read_single_column(field.counts), field.dispersion, squared_weights)
    values = microkelvin_factor * read_columns(HealpixHeader.from_path(field.file), field.columns)
    options = _read_map_options(field, common_header, lmax)
    with _prefix_errors(field.file):
        return SphereMap(
            field.kind, values, microkelvin_factor * noise_rms, unit="uK" if field.unit else "", **options
        )


def _log_unused_columns(fields: list[FieldSettings]) -> None:
    """Log which columns of the HEALPix files are in none of `fields`."""
    for path in dict.fromkeys(field.file for field in fields):
        used_names = {name for field in fields if field.file == path for name in field.columns or ()}
        if unused_names := [name for name in HealpixHeader.from_path(path).columns if name not in used_names]:
            log_progress(f"{path.name}: not sampling {', '.join(unused_names)}")


def _describe_field(field: FieldSettings) -> str:
    """Return the file, kind, columns, unit and sign convention of `field` as one line."""
    columns = field.columns or []
    description = f"{field.file.name}: {field.kind} from {' and '.join(columns)}"
    if field.kind in CMB_KINDS:
        description += f" in {field.unit}" if field.unit else " (it states no unit, so none is converted)"
    if len(columns) == 2:
        description += f", {field.convention} signs"
    return description


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    """Start the message of any `ValueError` with `path`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_field_mask(header: HealpixHeader, field: FieldSettings, common_header: HealpixHeader) -> np.ndarray:
    """Return the weights of the field's mask, which are at least 0.5 exactly where it keeps a pixel."""
    columns = match_auxiliary_columns(header, field, is_mask=True)
    is_kept = np.all([read_mask(header, column, common_header) for column in columns], axis=0)
    weights = read_mask_weights(header, columns[0], common_header)
    if weights is None:
        return is_kept
    # A binary mask of another nside may keep the centre of a pixel, but not all of it.
    return np.where(is_kept == (weights >= 0.5), weights, is_kept)


def _read_noise_map(header: HealpixHeader, field: FieldSettings, microkelvin_factor: float) -> np.ndarray:
    """Return the noise rms per pixel in the unit of `field.file`, which is `microkelvin_factor` uK."""
    names = match_auxiliary_columns(header, field)
    unit = get_common_unit(header, names)
    header.check_rms(names)
    noise_rms = np.squeeze(read_columns(header, names))
    if not unit or field.kind not in CMB_KINDS:
        return noise_rms
    if not field.unit:
        raise ValueError(f"{header.path} is in {unit}, but {field.file} states no unit: give --unit")
    try:
        return noise_rms * get_microkelvin_factor(unit) / microkelvin_factor
    except ValueError:
        raise ValueError(f"{header.path} is in {unit}: give the rms of one pixel, in K, mK or uK") from None


def _read_single_column(path: Path) -> np.ndarray:
    """Return the RING map in `path`, which must have exactly one column."""
    header = HealpixHeader.from_path(path)
    if len(header.columns) != 1:
        raise ValueError(f"{path} must have one column, but has {', '.join(header.columns)}")
    return read_columns(header, list(header.columns))[0]
