"""Readers of the fit and the tracers that `cross-correlate` takes."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from skymuse.analysis._checks.stored_fit import StoredFit, check_map_unchanged, load_muse_tree
from skymuse.analysis._commands.blinding import check_not_blind
from skymuse.analysis._commands.outputs import log_progress
from skymuse.analysis._fit.band_inputs import read_fit_inputs
from skymuse.analysis._fit.curved_maps import is_healpix_file
from skymuse.analysis._fit.files import PAIRS_FILE, label_pairs, read_result
from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._healpix.column_names import SPIN_2_KINDS, find_spin_2_names, is_auxiliary
from skymuse.analysis._healpix.files import read_columns, read_mask
from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._io.cuts import Cut
from skymuse.analysis._io.images import Image
from skymuse.analysis._settings.bands import read_fit_settings
from skymuse.analysis._settings.cross import CrossSettings
from skymuse.analysis.products import ConvergenceCalibration
from skymuse.inference import ConvergencePairs, Tracer
from skymuse.model import FlatSky
from skymuse.model._core.blank_values import is_missing

_KINDS_BY_PLANE_COUNT = {1: "density", 2: "shear"}


class LensingFit:
    """A finished fit that is not blind. Its map is read only if its pairs or its pixels need it."""

    def __init__(self, directory: Path) -> None:
        check_not_blind(directory)
        self._directory, self._windows = directory, load_muse_tree(directory)["windows"]
        self._saved_pairs = ConvergencePairs.load(path) if (path := directory / PAIRS_FILE).exists() else None

    @property
    def grid(self) -> Any:
        """The pixels of the convergence."""
        return self._saved_pairs.grid if self._saved_pairs else self._inputs.model.grid

    def read_pairs(self) -> ConvergencePairs:
        """Return the saved pairs, or else repeat the simulations that calibrated the convergence."""
        if self._saved_pairs:
            return self._saved_pairs
        log_progress(f"{self._directory} has no {PAIRS_FILE}, so its simulations are repeated")
        with jax.enable_x64(self._inputs.settings.precision == "float64"):
            result = read_result(self._directory)
            fit = StoredFit(self._directory, self._inputs, result, self._windows.dataset["window"])
            expansion = fit.restore_expansion()
            pairs = ConvergenceCalibration(expansion, keep_simulations=True).build_pairs(expansion.fit())
        return label_pairs(pairs, self._inputs)

    def read_blocks(self, image: Image, role: str) -> np.ndarray:
        """Return an image's planes as blocks, of shape (planes, rows, block height, columns, block width).

        The image is on the pixels of the convergence, or on those of the file that was fitted.
        """
        grid = self.grid
        if not isinstance(grid, FlatSky):
            raise ValueError(f"the fit is on the curved sky, so the {role} {image.name} must be HEALPix")

        def read_planes(cut: Cut) -> np.ndarray:
            planes = range(int(np.prod(image.plane_shape)))
            return np.array([cut.read_blocks(image, plane, role) for plane in planes])

        try:
            return read_planes(Cut(grid.shape, grid.wcs, range(grid.shape[0]), range(grid.shape[1])))
        except ValueError:
            cut = self._inputs.sky.cut
            if not isinstance(cut, Cut):
                raise
        return read_planes(cut)

    @cached_property
    def _inputs(self) -> FitInputs:
        inputs = read_fit_inputs(read_fit_settings(self._directory / "settings.toml"))
        check_map_unchanged(inputs, self._windows, self._directory)
        return inputs


def read_tracers(settings: CrossSettings, fit: LensingFit) -> list[Tracer]:
    """Read and validate each tracer with its mask."""
    count = len(settings.tracers)
    kinds, masks, windows = (
        _distribute_values(key, getattr(settings, key), count, "tracer")
        for key in ("kind", "mask", "pixel_window")
    )
    maps = [
        _read_healpix_maps(path, mask, kind)
        if is_healpix_file(path)
        else _read_images(path, mask, window, fit)
        for path, mask, kind, window in zip(settings.tracers, masks, kinds, windows, strict=True)
    ]
    shear_count = sum(len(values) == 2 for values, *_ in maps)
    if not shear_count:
        settings.require_defaults(("convention", "stokes_frame"), "applies only to a shear")
    elif not settings.convention:
        raise ValueError(
            "the axes of the shear are unknown: give --convention healpix (south, east), iau (north, east), "
            "east-north or west-north"
        )
    conventions = iter(_distribute_values("convention", settings.convention, shear_count, "shear"))
    tracers = []
    for path, kind, window, (values, mask, frame) in zip(settings.tracers, kinds, windows, maps, strict=True):
        found_kind: Any = _KINDS_BY_PLANE_COUNT.get(len(values))
        if found_kind is None or kind not in (None, found_kind):
            raise ValueError(f"{path} holds {len(values)} maps, but a density is one map and a shear is two")
        options = {"mask": mask, "pixel_window": window != "none", "frame": frame}
        if found_kind == "shear":
            options |= {"convention": next(conventions), "stokes_frame": settings.stokes_frame}
        try:
            tracers.append(Tracer(found_kind, values if found_kind == "shear" else values[0], **options))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return tracers


def _distribute_values(key: str, values: Sequence[Any] | None, count: int, noun: str) -> list[Any]:
    values = values or [None]
    if len(values) not in (1, count):
        raise ValueError(
            f"{key} needs one value, or one for each of the {count} {noun}s, but has {len(values)}"
        )
    return list(values) * (count // len(values))


def _read_images(
    path: Path, mask_path: Path | None, window: str, fit: LensingFit
) -> tuple[np.ndarray, Any, Any]:
    """Return a tracer's planes and its weights on the pixels of the convergence, and no frame."""
    image = Image.from_source(path, "tracer")
    if image.weighting:
        raise ValueError(
            f"{path} has {image.weighting} set, so it was multiplied by weights: divide them out"
        )
    blocks = fit.read_blocks(image, "tracer")
    if window == "none" and blocks.shape[2] * blocks.shape[4] > 1:
        raise ValueError(
            f"the fit averaged the pixels of {path}, so pixel_window cannot be 'none': give point samples on "
            "the pixels of unbiased_kappa.fits"
        )
    values = np.where(is_missing(blocks), np.nan, blocks).mean(axis=(2, 4))
    if mask_path is None:
        return values, None, None
    weights = np.nan_to_num(fit.read_blocks(Image.from_source(mask_path, "mask"), "mask"))
    return values, weights.min(axis=(0, 2, 4)), None


def _read_healpix_maps(path: Path, mask_path: Path | None, kind: str | None) -> tuple[np.ndarray, Any, Any]:
    """Return a tracer's columns and its weights in RING order, and their frame."""
    masks = [HealpixHeader.from_mask_path(mask_path)] if mask_path else []
    header = HealpixHeader.from_path(path).inherit_frame(masks)
    names = [name for name in header.columns if not is_auxiliary(name)]
    pairs = [pair for each in SPIN_2_KINDS if len(pair := find_spin_2_names(each, names)) == 2]
    if pairs and (kind == "shear" or len(names) == 2):
        names = pairs[0]
    elif kind == "density" and pairs:
        names = [name for name in names if name not in pairs[0]]
    elif len(names) == 2 and kind is None:
        raise ValueError(
            f"{path} has the columns {' and '.join(names)}: if they are a shear, give --kind shear"
        )
    header.check_sky(names, is_temperature=False)
    weights = None
    for mask in masks:
        is_aligned = mask.nside == header.nside and mask.frame in (None, header.frame)
        weights = read_columns(mask, list(mask.columns))[0] if is_aligned else read_mask(mask, target=header)
    return read_columns(header, names), weights, header.frame
