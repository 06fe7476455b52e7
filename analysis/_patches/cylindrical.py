"""The `patches` command for a CAR or CEA map."""

import gzip
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
from astropy.io import fits

from skymuse.analysis._commands.outputs import (
    locks_output_directory,
    log_progress,
    prepare_output_directory,
    stage_outputs,
)
from skymuse.analysis._fit.inputs import read_source_mask
from skymuse.analysis._fit.noise_options import read_depth_options
from skymuse.analysis._flat_maps.readers import open_map_source, open_reprojected_map
from skymuse.analysis._flat_maps.sources import MapSource
from skymuse.analysis._flat_maps.weights import select_weight_planes
from skymuse.analysis._io.cuts import Cut
from skymuse.analysis._io.fits_files import open_fits
from skymuse.analysis._io.images import Image
from skymuse.analysis._io.paths import (
    STOKES_PLACEHOLDER,
    expand_patterns,
    join_extension,
    split_extension,
    substitute_stokes,
)
from skymuse.analysis._io.writers import KEEP, build_map_header, write_map
from skymuse.analysis._patches.cylindrical_layout import MIN_AREA_DEG2, Cell, choose_samples, divide_footprint
from skymuse.analysis._patches.outputs import SETTINGS_FILE, describe_patch, list_patch_files
from skymuse.analysis._reprojection.extensions import build_resampling_hdu
from skymuse.analysis._reprojection.pixelisation import Pixelisation
from skymuse.analysis._reprojection.reprojection import Reprojection, find_deep_interior, find_observed_pixels
from skymuse.analysis._settings.cylindrical import FILE_KEYS, LEVEL_KEYS, VALUE_KEYS, CylindricalSettings
from skymuse.analysis.maps import FlatMap
from skymuse.model._observation.masks import threshold_mask

# For each stack of maps, the name of one map in messages, and whether it holds the sky.
_STACKS = {
    "splits": ("split", True),
    "noise_realisations": ("noise realisation", False),
    "mocks": ("mock", True),
}
_IMAGE_KEYS = ("map", "mask", "source_mask", "inverse_variance")


@locks_output_directory
def write_cylindrical_patches(
    settings: CylindricalSettings, out: Path, overwrite: bool = False
) -> Sequence[str]:
    """Reproject a map's footprint onto patches that `fit` reads without further settings.

    Parameters
    ----------
    settings
        The map, its other files and the layout.
    out
        The output directory. It also gets a copy of each beam, transfer function and noise spectrum.
    overwrite
        Whether to replace earlier patches there.

    Returns
    -------
    sequence of str
        The patches' file names.
    """
    fit_settings = settings.model_dump(include=set(VALUE_KEYS), exclude_defaults=True)
    copied_files = {}
    for key in FILE_KEYS:
        if (source := getattr(settings, key)) is not None:
            path, _ = split_extension(*expand_patterns([source])[:1])
            copied_files[f"{key}-{path.name}"] = path
            fit_settings[key] = f"{key}-{source.name}"
    with TemporaryDirectory(prefix="unfinished-", dir=out) as temporary_directory:
        log_progress(f"Reading {settings.map}")
        inputs = _decompress_inputs(settings, Path(temporary_directory))
        map_source = open_map_source(inputs.map, inputs.mask, inputs.unit, inputs.stokes, inputs.convention)
        image = map_source.image
        if (pixelisation := Pixelisation.from_image(image)) is None:
            raise ValueError(
                f"{settings.map} is not a CAR or CEA map about the equator, by its header: give it to `fit`"
            )
        footprint, depths = _sample_footprint(inputs, map_source, pixelisation)
        cells = _choose_cells(inputs, pixelisation, footprint)
        names, replaced_names = list_patch_files(out, len(cells))
        prepare_output_directory(out, [*replaced_names, *copied_files], overwrite, settings.list_paths())
        with stage_outputs(out, [*replaced_names, *copied_files], overwrite) as directory:
            for name, cell in zip(names, cells, strict=True):
                reprojection = Reprojection(pixelisation, cell.rows, cell.columns, settings.pixel_arcmin)
                for key in fit_settings.keys() & LEVEL_KEYS:
                    # Convert the level from the footprint's median depth to the patch's.
                    patch_depths = depths[_select_samples(pixelisation, cell.rows, cell.columns)]
                    ratio = np.nanmedian(depths) / np.nanmedian(patch_depths)
                    fit_settings[key] = getattr(settings, key) * float(ratio) ** 0.5
                patch = _write_patch(directory / name, inputs, map_source, reprojection, fit_settings)
                print(f"{name}: {describe_patch(patch)}")
            for name, path in copied_files.items():
                shutil.copyfile(path, directory / name)
            settings.write_toml(directory / SETTINGS_FILE)
    return names


def _decompress_inputs(settings: CylindricalSettings, directory: Path) -> CylindricalSettings:
    """Return `settings` with its gzipped images, which have no random access, unpacked in `directory`."""

    def decompress_file(source: Path) -> Path:
        path, extension = split_extension(source)
        if path.suffix.lower() != ".gz":
            return source
        copy_directory = Path(mkdtemp(dir=directory))
        # A path with a Stokes placeholder names a file for each parameter.
        originals = {letter: substitute_stokes(path, letter) for letter in settings.stokes}
        is_separate = STOKES_PLACEHOLDER in str(path)
        copy = copy_directory / (f"{STOKES_PLACEHOLDER}-" * is_separate + path.stem)
        copies = {
            Path(str(copy).replace(STOKES_PLACEHOLDER, letter)): each for letter, each in originals.items()
        }
        for target, original in copies.items():
            # Opening it verifies its checksum.
            with open_fits(original), gzip.open(original) as compressed, target.open("wb") as file:
                shutil.copyfileobj(compressed, file)
        return join_extension(copy, extension)

    paths: dict[str, Any] = {
        key: decompress_file(path) for key in _IMAGE_KEYS if (path := getattr(settings, key))
    }
    for key in _STACKS:
        if patterns := getattr(settings, key):
            paths[key] = [decompress_file(path) for path in expand_patterns(patterns)]
    return settings.model_copy(update=paths)


def _select_samples(pixelisation: Pixelisation, rows: range, columns: range) -> np.ndarray:
    """Return True for the samples of `choose_samples` that lie in these rows and columns."""
    sample_rows, sample_columns = choose_samples(pixelisation)
    wrapped = np.mod(columns, round(pixelisation.period))
    return np.outer(np.isin(sample_rows, rows), np.isin(sample_columns, wrapped))


def _list_footprint_planes(source: MapSource) -> list[tuple[Image, int]]:
    """Return the image and the plane of each Stokes parameter of the first map, whose values are required."""
    if source.stokes == "T":
        return [(source.image, 0)]
    planes = source.list_planes(Cut.from_box(source.image, None), "map", has_sky=False)[0]
    return list(zip(source.images, planes, strict=True))


def _sample_footprint(
    settings: CylindricalSettings, source: MapSource, pixelisation: Pixelisation
) -> tuple[np.ndarray, np.ndarray]:
    """Return, at `choose_samples`, the footprint and its relative inverse variance per area, or NaN."""
    rows, columns = choose_samples(pixelisation)

    def read_samples(image: Image, role: str, plane: int = 0) -> np.ndarray:
        return pixelisation.read_pixels(image, plane, rows, columns, role)

    footprint = _select_samples(pixelisation, *pixelisation.find_box(settings.box))
    for image, plane in _list_footprint_planes(source):
        footprint &= find_observed_pixels(read_samples(image, "map", plane))
    if settings.mask:
        footprint &= threshold_mask(read_samples(Image.from_source(settings.mask), "mask"), "the mask")
    depths = np.ones(footprint.shape)
    if settings.inverse_variance:
        sides = pixelisation.compute_pixel_sides(pixelisation.compute_latitudes(np.array(rows)))
        role = "inverse variance"
        image, plane = next(
            iter(select_weight_planes(settings.inverse_variance, source.stokes, role).values())
        )[0]
        depths = read_samples(image, role, plane) / np.prod(sides, 0)[:, None]
        footprint &= depths > 0
    return footprint, np.where(footprint, depths, np.nan)


def _choose_cells(
    settings: CylindricalSettings, pixelisation: Pixelisation, footprint: np.ndarray
) -> list[Cell]:
    """Return the cells that cover the footprint, or the `count` that hold the most of it."""
    cells = divide_footprint(pixelisation, footprint, settings.area_deg2)
    if not cells:
        raise ValueError(
            f"no part of the map has {MIN_AREA_DEG2:g} square degrees that are observed and unmasked: "
            "1 must mean keep"
        )
    if settings.count is not None and settings.count > len(cells):
        raise ValueError(f"the footprint gives only {len(cells)} patches: lower --count or --area-deg2")
    largest = sorted(cells, key=lambda cell: -cell.area_deg2)[: settings.count]
    return [cell for cell in cells if cell in largest]


def _write_patch(
    path: Path,
    settings: CylindricalSettings,
    source: MapSource,
    reprojection: Reprojection,
    fit_settings: dict[str, Any],
) -> FlatMap:
    """Write one patch with its extensions. `fit_settings` are stored for its fit."""
    patch = open_reprojected_map(source, reprojection, settings.plane)
    images = {}
    blocks = (
        reprojection.read_blocks(image, plane, "map") for image, plane in _list_footprint_planes(source)
    )
    mask = reprojection.combine_weights(np.all([find_observed_pixels(each) for each in blocks], axis=0))
    if settings.mask:
        mask *= patch.read_mask(settings.mask)
    if settings.inverse_variance:
        depth_options = read_depth_options(settings, patch)
        inverse_variance = depth_options.pop("inverse_variance")
        # The patch stores one inverse variance, so a level carries the planes of Q and U of a cube.
        fit_settings = fit_settings | depth_options
        mask *= find_deep_interior(patch.grid, inverse_variance)
        images["inverse_variance"] = np.where(threshold_mask(mask, "the mask"), inverse_variance, 0), "uK-2"
    if settings.source_mask:
        mask *= read_source_mask(patch._replace(mask=mask), settings.source_mask)
    patch = patch.masked(mask)
    for key, (role, has_sky) in _STACKS.items():
        if patterns := getattr(settings, key):
            images[key] = patch.read_maps(patterns, role, has_sky=has_sky), "uK"

    assert patch.wcs is not None and patch.grid.resampling is not None
    description = f"Reprojected and low-pass filtered. Its mask is {KEEP}."
    write_map(path, patch.pixels, patch.wcs, "uK", description, patch.stokes, patch.stokes_frame)
    with fits.open(path, "append") as hdus:
        for name, (values, image_unit) in ({KEEP: (mask, "")} | images).items():
            stokes = patch.stokes if name in _STACKS else "T"
            header = build_map_header(patch.wcs, image_unit, stokes, patch.stokes_frame)
            hdus.append(fits.ImageHDU(values.astype(np.float32), header, name.upper()))
        hdus.append(build_resampling_hdu(patch.grid.resampling, fit_settings))
    return patch
