"""The ILC of flat maps, with weights computed as for HEALPix maps."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.fft import dctn, idctn

from skymuse.analysis._commands.outputs import locks_output_directory, prepare_output_directory, stage_outputs
from skymuse.analysis._ilc.bands import Bands
from skymuse.analysis._ilc.outputs import (
    MAP_FILE,
    MASK_FILE,
    OUTPUT_FILES,
    describe_effective_instrument,
    write_summary,
)
from skymuse.analysis._ilc.parts import IlcPart, merge_responses
from skymuse.analysis._ilc.weights import Combiner
from skymuse.analysis._inpainting import inpaint_image
from skymuse.analysis._io.writers import write_map, write_patch
from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.analysis.maps import FlatMap, read_map
from skymuse.analysis.tables._beams import BEAM_OVER_NYQUIST, extend_beam
from skymuse.model import FlatSky, MapResponse
from skymuse.model._geometry.stokes_frame import build_frame_rotation
from skymuse.model._observation.map_checks import CMB_RMS, check_pixel_values
from skymuse.model._observation.masks import find_kept_pixels
from skymuse.model._sky.spectra import FOREGROUND_LMAX

_STACK_FILES = {key: f"ilc_{key}.fits" for key in ("splits", "noise_realisations", "mocks")}
_FLAT_OUTPUT_FILES = (*OUTPUT_FILES, *_STACK_FILES.values())
_HEALPIX_ONLY_KEYS = ("frame", "source_map", "sources", "clusters", "bandpass")
# Weights that are measured on n modes cancel about 2 / n of the CMB by chance.
_MODES_PER_RATIO_BIN = 3000
_MODES_PER_LEVEL_BIN = 200
_REQUIRED_LMAX = 3000
# In uK: between the rms of the CMB's Q or U, and that of the noise in small pixels.
_POLARISED_RMS = 30.0


class _FlatCombiner:
    """The ILC of T, or of Q and U, whose maps have shape (bands, planes, rows, columns).

    Q and U are filtered along the grid's axes, where an isotropic filter does not mix E and B.

    Parameters
    ----------
    settings
        Those of one ILC, from `IlcSettings.split_by_spin`.
    sky
        The first band, with all of its Stokes parameters.
    band_maps, keep
        All bands, with a plane for each of `sky.stokes`, and the pixels that they keep.

    Attributes
    ----------
    part
        The weights, response and spectra.
    """

    def __init__(self, settings: IlcSettings, sky: FlatMap, band_maps: np.ndarray, keep: np.ndarray) -> None:
        grid = sky.grid
        self._keep = keep
        self._planes = [sky.stokes.index(letter) for letter in settings.stokes]
        self._rotation = build_frame_rotation(grid, settings.stokes, sky.stokes_frame, is_flat=False)
        lmax = int(grid.ell.max()) + 1
        required_lmax = min(_REQUIRED_LMAX, int(grid.nyquist))
        bands = Bands.from_settings(settings, lmax, required_lmax)
        # The beams are matched without a bandpass, which would spread the inpainting into the kept pixels.
        unfiltered_settings = settings.model_copy(update={"bandpass": (0, np.inf)})
        combiner = Combiner(unfiltered_settings, bands, np.ones(lmax + 1), required_lmax)

        ell = _compute_cosine_multipoles(grid)
        modes = self._compute_modes(band_maps) / _interpolate_tables(bands.beams, ell)[:, None]
        spectra = _estimate_spectra(modes * np.sqrt(grid.pixel_area / keep.mean()), ell, lmax)
        if combiner.foreground_spectra is None:
            filters, response = combiner.fit_map_spectra(spectra * bands.beams * bands.beams[:, None])
        else:
            filters, response = combiner.fit_foreground_spectra(combiner.foreground_spectra)
        self._mode_weights = _interpolate_tables(filters, ell)[:, None]
        self.part = IlcPart(settings.stokes, bands, response, spectra)

    def combine_maps(self, band_maps: np.ndarray) -> np.ndarray:
        """Return this ILC's planes of the weighted sum of the bands, in the frame of the inputs."""
        modes = np.sum(self._mode_weights * self._compute_modes(band_maps), axis=0)
        pixels = idctn(modes, axes=(-2, -1), norm="ortho")
        return pixels if self._rotation is None else np.einsum("jiyx,jyx->iyx", self._rotation, pixels)

    def _compute_modes(self, band_maps: np.ndarray) -> np.ndarray:
        """Return the cosine transform of each plane, after subtracting its mean and inpainting it."""
        maps = np.where(self._keep, band_maps[:, self._planes], np.float64(0))
        if self._rotation is not None:
            maps = np.einsum("ijyx,bjyx->biyx", self._rotation, maps)
        for band in maps:
            for pixels in band:
                pixels -= pixels[self._keep].mean()
                inpaint_image(pixels, self._keep)
        return dctn(maps, axes=(-2, -1), norm="ortho")


@locks_output_directory
def run_flat_ilc(settings: IlcSettings, out: Path, overwrite: bool = False) -> MapResponse:
    """Combine the bands, and any splits, noise realisations and mocks, and write them in `out`."""
    sky, band_maps, keep = _read_bands(settings)
    combiners = [_FlatCombiner(each, sky, band_maps, keep) for each in settings.split_by_spin()]
    stacks = {key: _read_stacks(settings, key, sky, keep) for key in _STACK_FILES if getattr(settings, key)}
    prepare_output_directory(out, _FLAT_OUTPUT_FILES, overwrite, settings.list_paths())

    def combine_bands(maps: np.ndarray) -> np.ndarray:
        return np.concatenate([each.combine_maps(maps) for each in combiners]).reshape(sky.pixels.shape)

    # Matching the beams mixes each pixel with its neighbours. Lensing is more sensitive to that in Q and U.
    output_keep = ndimage.binary_erosion(keep, iterations=1 if settings.stokes == "T" else 2)
    parts = [combiner.part for combiner in combiners]
    response = merge_responses(parts)
    pixel_window = np.ones(response.transfer.size)
    notes = [f"{1 - output_keep.mean():.2%} of the map is masked"]
    notes += [line for part in parts for line in describe_effective_instrument(part, pixel_window)]
    response = _extend_response(response, sky.grid, "none" if settings.pixel_window == "none" else "square")
    with stage_outputs(out, _FLAT_OUTPUT_FILES, overwrite) as directory:
        pixels = combine_bands(band_maps)
        write_patch(
            directory / MAP_FILE, pixels, output_keep, sky.wcs, response, sky.stokes, sky.stokes_frame
        )
        write_map(directory / MASK_FILE, output_keep, sky.wcs, "", "1 = keep.")
        for key, stack in stacks.items():
            planes = np.array([combine_bands(maps) for maps in stack])
            description = "Combined with the map's weights."
            write_map(
                directory / _STACK_FILES[key],
                planes,
                sky.wcs,
                "uK",
                description,
                sky.stokes,
                sky.stokes_frame,
            )
        write_summary(directory, settings, parts, notes)
    print(*notes, sep="\n")
    return response


def _read_bands(settings: IlcSettings) -> tuple[FlatMap, np.ndarray, np.ndarray]:
    """Return the first band's `FlatMap`, all bands in uK, and the pixels that every band keeps.

    The bands have shape (bands, Stokes parameters, rows, columns).
    """
    settings.require_defaults(_HEALPIX_ONLY_KEYS, "is for HEALPix maps, and these are flat")
    components = [component for band in settings.maps for component in band]
    if (
        False in (settings.holds_beam, settings.holds_noise)
        or len(components) > len(settings.maps)
        or any(component.unit for component in components)
    ):
        raise ValueError(
            "each flat band must be one file, with its beam and noise, in its header's unit or --unit"
        )
    paths = [component.file for component in components]
    sky = read_map(
        paths[0],
        settings.mask,
        settings.unit,
        settings.pixel_arcmin,
        stokes=settings.stokes,
        convention=settings.convention,
        stokes_frame=settings.stokes_frame,
        box=settings.box,
    )
    if sky.grid.resampling is not None:
        raise ValueError(
            f"{paths[0]} is reprojected, which `ilc` does not support: give bands in their own "
            "projection, and a --box in which their pixels vary in shape by under 5%"
        )
    band_maps = np.array([sky.read_maps([path], "band", settings.unit, is_stack=False)[0] for path in paths])
    band_maps = band_maps.reshape(len(paths), -1, *sky.grid.shape)
    keep = find_kept_pixels(sky.grid.shape, sky.mask) & np.isfinite(band_maps).all(axis=(0, 1))
    for path, planes in zip(paths, band_maps, strict=True):
        try:
            for letter, pixels in zip(sky.stokes, planes, strict=True):
                expected_rms = CMB_RMS if letter == "T" else _POLARISED_RMS
                check_pixel_values(sky.grid, pixels, keep, sky.mask, expected_rms=expected_rms)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return sky, band_maps, keep


def _read_stacks(settings: IlcSettings, key: str, sky: FlatMap, keep: np.ndarray) -> np.ndarray:
    """Return the maps of the setting `key` in uK, with shape (maps, bands, planes, rows, columns)."""
    has_sky = key != "noise_realisations"
    stacks = [
        sky.read_maps([pattern], key, settings.unit, has_sky=has_sky) for pattern in getattr(settings, key)
    ]
    if len(stacks) != len(settings.maps) or len(set(map(len, stacks))) > 1:
        raise ValueError(f"{key} needs a file or pattern for each band, with equally many maps in each")
    if not all(np.isfinite(stack[..., keep]).all() for stack in stacks):
        raise ValueError(f"{key} has NaN or infinite pixels outside the mask")
    return np.stack(stacks, axis=1).reshape(-1, len(stacks), len(sky.stokes), *sky.grid.shape)


def _compute_cosine_multipoles(grid: FlatSky) -> np.ndarray:
    """Return the multipole of each mode of the cosine transform, which does not assume a periodic map."""
    ly, lx = (
        np.pi * np.arange(side) / (side * pixel) for side, pixel in zip(grid.shape, grid.pixel, strict=True)
    )
    return np.hypot(ly[:, None], lx)


def _interpolate_tables(tables: np.ndarray, ell: np.ndarray) -> np.ndarray:
    """Return each row of `tables`, which is indexed by multipole, at the multipoles `ell`."""
    return np.array([np.interp(ell, np.arange(table.size), table) for table in tables])


def _estimate_spectra(modes: np.ndarray, ell: np.ndarray, lmax: int) -> np.ndarray:
    """Return C_l with shape (bands, bands, lmax + 1): a finely binned level times coarsely binned ratios.

    It is the mean over the planes of `modes`, which has shape (bands, planes, rows, columns).
    """
    order = np.argsort(ell, axis=None)[1:]
    sorted_ell = ell.ravel()[order]
    sorted_modes = modes.reshape(*modes.shape[:2], -1)[..., order]

    def smooth_values(values: np.ndarray, bin_size: int, output_ell: np.ndarray) -> np.ndarray:
        values = values.mean(axis=0)
        edges = np.linspace(0, sorted_ell.size, max(sorted_ell.size // bin_size, 1) + 1).astype(int)
        centres, means = (
            np.add.reduceat(array, edges[:-1]) / np.diff(edges) for array in (sorted_ell, values)
        )
        return np.interp(output_ell, centres, means)

    level = np.min(
        [smooth_values(band**2, _MODES_PER_LEVEL_BIN, sorted_ell) for band in sorted_modes], axis=0
    )
    multipoles = np.arange(lmax + 1)
    ratios = [
        [smooth_values(first * second / level, _MODES_PER_RATIO_BIN, multipoles) for first in sorted_modes]
        for second in sorted_modes
    ]
    return np.array(ratios) * np.interp(multipoles, sorted_ell, level)


def _extend_response(response: MapResponse, grid: FlatSky, flat_window: str) -> MapResponse:
    """Return `response` continued to the multipoles that are aliased into `grid`."""
    transfer = extend_beam(response.transfer, min(int(BEAM_OVER_NYQUIST * grid.nyquist), FOREGROUND_LMAX))
    padding = (0, transfer.size - response.transfer.size)
    tables: dict[str, Any] = {
        field.name: np.pad(table, [(0, 0)] * (table.ndim - 1) + [padding], "edge")
        for field in fields(response)
        if isinstance(table := getattr(response, field.name), np.ndarray)
    }
    tables |= {"transfer": transfer, "flat_window": flat_window}
    return replace(response, **tables)
