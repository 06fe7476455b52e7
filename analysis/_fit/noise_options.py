"""The arguments of `Instrument` that a survey's noise spectra, weights and noise maps give."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from skymuse.analysis._fit.fourier_files import convert_fourier_image, read_filter_or_spectrum
from skymuse.analysis._fit.splits import read_splits
from skymuse.analysis._flat_maps.flat_map import build_table_grid
from skymuse.analysis._io.images import Image, is_image_file
from skymuse.analysis._settings.fit import (
    NOISE_KEYS,
    POLARISED_NOISE_KEYS,
    FitSettings,
)
from skymuse.analysis.maps import FlatMap
from skymuse.analysis.tables import read_by_multipole
from skymuse.analysis.tables._fourier_images import read_noise_image
from skymuse.analysis.tables._spectra import NOISE_RANGE, SpectrumKind, read_polarised_noise
from skymuse.model import Instrument, ProjectedSky
from skymuse.model._curved.projected import measure_pixels
from skymuse.model._defaults import POLARISED_NOISE_RATIO
from skymuse.model._geometry.flat_sky import ARCMIN
from skymuse.model._geometry.linear_operators import (
    Filter,
    Response,
    evaluate_response,
    multiply_filter_responses,
)
from skymuse.model._observation.masks import find_kept_pixels
from skymuse.model._observation.noise import find_deep_pixels

_POLARISED_SPECTRUM_NAMES = ("noise_cl_pol", "noise_cl_bb")


def read_noise_options(settings: FitSettings, sky: FlatMap, filter_options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Instrument` that noise files give, given those of its beam and filters.

    The noise level comes from the first that exists of: a setting in `NOISE_KEYS`, the splits, the response
    table of an ILC map, and the inverse variance.
    """
    has_stated_noise = _has_stated_noise(settings, sky)
    has_ilc_noise = _has_ilc_noise(sky)
    options = read_depth_options(settings, sky)
    options |= _read_noise_spectra(settings, sky, filter_options)
    if settings.noise_realisations:
        options["noise_realisations"] = sky.read_maps(
            settings.noise_realisations, "noise realisation", has_sky=False
        )
    elif settings.splits and not has_stated_noise:
        keep = find_kept_pixels(sky.grid.shape, sky.mask, options.get("inverse_variance"))
        options["splits"], options["split_weights"] = read_splits(settings.splits, sky, keep)
    elif not has_stated_noise and (has_ilc_noise or not settings.inverse_variance):
        if sky.response is None:
            raise ValueError(
                "give --noise-uk-arcmin, --noise-spectrum, --inverse-variance, --splits or "
                "--noise-realisations"
            )
        filters = Instrument(**filter_options, noise_cl=np.ones(1)).filters
        tables = sky.response.build_noise_tables(sky.stokes)
        options = {name: _filter_spectrum(table, filters) for name, table in tables.items()} | options
    return options


def read_depth_options(settings: FitSettings, sky: FlatMap) -> dict[str, Any]:
    """Return `inverse_variance` for `Instrument`, and `noise_pol_uk_arcmin` if only that file gives it."""
    if not (path := settings.inverse_variance):
        return {}
    is_pattern = bool(_has_stated_noise(settings, sky) or settings.splits or _has_ilc_noise(sky))
    options: dict[str, Any] = {"inverse_variance": sky.read_inverse_variance(path, is_pattern)}
    has_polarised_noise = any(getattr(settings, key) is not None for key in POLARISED_NOISE_KEYS)
    if sky.stokes == "TQU" and not (is_pattern or has_polarised_noise):
        options["noise_pol_uk_arcmin"] = _read_polarised_level(path, sky)
    return options


def _has_stated_noise(settings: FitSettings, sky: FlatMap) -> bool:
    """Return whether a setting gives the noise of the first Stokes parameter of `sky`."""
    keys = (*NOISE_KEYS, *POLARISED_NOISE_KEYS) if sky.stokes == "QU" else NOISE_KEYS
    return any(getattr(settings, key) is not None for key in keys)


def _has_ilc_noise(sky: FlatMap) -> bool:
    return sky.response is not None and sky.response.has_noise(sky.stokes)


def _read_polarised_level(path: Path, sky: FlatMap) -> float:
    """Return the white noise of Q and U at the median depth, in uK-arcmin, from inverse variances."""
    weights = sky._replace(stokes="QU").read_inverse_variance(path) / POLARISED_NOISE_RATIO
    grid: Any = sky.grid
    areas = measure_pixels(grid)[2] if isinstance(grid, ProjectedSky) else grid.pixel_area
    return float(np.nanmedian((weights / areas)[find_deep_pixels(grid.shape, weights)]) ** -0.5 / ARCMIN)


def _read_noise_spectra(
    settings: FitSettings, sky: FlatMap, filter_options: dict[str, Any]
) -> dict[str, Response]:
    """Return the arguments of `Instrument` that files of noise spectra give, as they are in the map."""
    file = _select_noise_file(settings.noise_spectrum, settings.deconvolved_noise_spectrum)
    own_file = _select_noise_file(settings.noise_pol_spectrum, settings.deconvolved_noise_pol_spectrum)
    spectra = {}
    if (polarised_file := own_file or file) and sky.stokes != "T" and settings.noise_pol_uk_arcmin is None:
        polarised = _read_polarised_spectra(*polarised_file, settings, sky, may_be_temperature=not own_file)
        for name, spectrum in zip(_POLARISED_SPECTRUM_NAMES, polarised, strict=False):
            spectra[name] = spectrum, *polarised_file
    if file and not (sky.stokes == "QU" and spectra):
        path, kind = file
        read_table, read_image = partial(read_by_multipole, kind=kind), partial(read_noise_image, kind=kind)
        spectra["noise_cl"] = (
            read_filter_or_spectrum(path, settings, sky.native_grid, read_table, read_image),
            *file,
        )
    options = {}
    for name, (spectrum, path, kind) in spectra.items():
        _check_noise_level(spectrum, path, settings, sky)
        options[name] = spectrum
        if kind == "deconvolved noise":
            instrument = Instrument(**filter_options, noise_cl=spectrum)
            beam = instrument.beam if sky.response is None else Filter(sky.response.transfer)
            options[name] = _filter_spectrum(spectrum, [beam, *instrument.filters])
    return options


def _select_noise_file(path: Path | None, deconvolved_path: Path | None) -> tuple[Path, SpectrumKind] | None:
    """Return the path that is set, if any, and the kind of spectrum that it holds."""
    if path:
        return path, "noise"
    return (deconvolved_path, "deconvolved noise") if deconvolved_path else None


def _read_polarised_spectra(
    path: Path, kind: SpectrumKind, settings: FitSettings, sky: FlatMap, may_be_temperature: bool
) -> Sequence[Response]:
    """Return the noise of E and any separate one of B, or nothing if the file has only that of T."""
    grid = sky.native_grid
    if not is_image_file(path):
        return read_polarised_noise(
            path, int(settings.lmax), int(grid.ell.max()) + 1, kind, may_be_temperature
        )
    if not may_be_temperature:
        return [convert_fourier_image(read_noise_image(path, kind, is_polarised=True), path, settings, grid)]
    if Image.from_source(path).plane_shape:
        raise ValueError(
            f"{path} has several planes: give the noise of E and B as one image, in noise_pol_spectrum"
        )
    return []


def _check_noise_level(spectrum: Response, path: Path, settings: FitSettings, sky: FlatMap) -> None:
    """Raise a `ValueError` unless the level of `spectrum` near lmax is plausible in uK^2 sr."""
    grid = build_table_grid(sky.grid)
    is_near_lmax = (grid.ell > 0.9 * settings.lmax) & (grid.ell <= max(settings.lmax, grid.ly[1, 0]))
    median_power = np.median(evaluate_response(spectrum, grid.ly, grid.lx)[is_near_lmax])
    level_uk_arcmin = np.sqrt(abs(median_power)) / ARCMIN
    if not NOISE_RANGE[0] < level_uk_arcmin < NOISE_RANGE[1]:
        raise ValueError(
            f"{path} gives {level_uk_arcmin:.2g} uK-arcmin near lmax: it must hold C_l in uK^2 sr"
        )


def _filter_spectrum(spectrum: Response, filters: list[Filter]) -> Response:
    """Return `spectrum` times the squared response of `filters`, as a function of (ly, lx)."""
    return lambda ly, lx: (
        evaluate_response(spectrum, ly, lx) * multiply_filter_responses(filters, ly, lx) ** 2
    )
