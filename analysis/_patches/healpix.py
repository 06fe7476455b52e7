"""The `patches` command for a HEALPix ILC map."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import healpy
import numpy as np
from astropy.wcs import WCS
from scipy import ndimage

from skymuse.analysis._commands.outputs import (
    locks_output_directory,
    log_progress,
    prepare_output_directory,
    stage_outputs,
)
from skymuse.analysis._healpix.files import read_column_sums, read_mask
from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._healpix.stokes import list_polarisation_terms, list_temperature_terms
from skymuse.analysis._ilc.outputs import MAP_FILE, MASK_FILE
from skymuse.analysis._io.responses import read_response
from skymuse.analysis._io.writers import write_patch
from skymuse.analysis._patches.healpix_layout import PatchGeometry, enclose_footprint, tile_sphere
from skymuse.analysis._patches.outputs import SETTINGS_FILE, describe_patch, list_patch_files
from skymuse.analysis._settings.ilc import BandFile, PatchesSettings, PatchLayout
from skymuse.analysis.maps import FlatMap
from skymuse.inference._runtime.workers import Workers
from skymuse.model import MapResponse, Sphere
from skymuse.model._defaults import StokesFrame
from skymuse.model._geometry.filters import build_healpix_filter
from skymuse.model._geometry.linear_operators import tabulate_filter

# The mask is sampled at this many points along each side of a pixel, including both corners.
_SAMPLES_PER_SIDE = 3
_MAX_CONCURRENT_MASKS = 4
# A transfer function below this fraction of its peak needs no anti-aliasing filter.
_NEGLIGIBLE_TRANSFER = 1e-3
_CUTOFF_OVER_LMAX = 0.875


class PatchCutter:
    """The projection of a sphere's a_lm onto equal-area patches.

    Each pixel is the harmonic sum at its centre, which adds no pixel window and no aliasing.

    Parameters
    ----------
    keep
        The RING mask of the sphere.
    frame
        "C" or "G", or None for a map that states no frame.

    Attributes
    ----------
    geometries
        The grid and the WCS of each patch.
    """

    def __init__(self, layout: PatchLayout, sphere: Sphere, keep: np.ndarray, frame: str | None) -> None:
        if frame == "E":
            raise ValueError("the map is in ecliptic coordinates: rotate it to equatorial or Galactic ones")
        self._sphere = sphere
        self._masks = [keep]
        if layout.footprint is None:
            self.geometries = tile_sphere(layout, keep, frame == "G")
        else:
            header = HealpixHeader.from_mask_path(layout.footprint)
            frame = frame or header.frame
            footprint = read_mask(header, target=header._replace(frame=frame))
            self._masks.append(footprint)
            self.geometries = [enclose_footprint(footprint, layout.pixel_arcmin, frame == "G")]
            if not self._project_mask(self.geometries[0]).any():
                raise ValueError(f"the footprint {layout.footprint} lies wholly in the map's mask")
        self._angles = [_compute_angles(wcs, *np.indices(grid.shape)) for grid, wcs in self.geometries]

    def sample_maps(self, modes: np.ndarray, response: MapResponse) -> list[np.ndarray]:
        """Return the pixels of each patch, from the a_lm of a map with this `response`.

        `modes` are those of T, or have a leading axis of E and B, or of T, E and B. Q and U refer to north.
        """
        filtered_modes = self._sphere.filter_modes(modes, self._build_anti_aliasing_filter(response))
        evaluate_field = partial(self._sphere.evaluate_modes, angles=np.concatenate(self._angles))
        values = _transform_by_spin(evaluate_field, filtered_modes)
        return list(np.moveaxis(values.reshape(*modes.shape[:-1], -1, *self.geometries[0].grid.shape), -3, 0))

    def cut_patches(self, modes: np.ndarray, response: MapResponse) -> Iterator[FlatMap]:
        """Yield each patch with its mask, and with a response that includes the anti-aliasing filter."""
        patch_response = response.apply_filter(self._build_anti_aliasing_filter(response))
        stokes = "T" if modes.ndim == 1 else "TQU"[-len(modes) :]
        stokes_frame: StokesFrame | None = None if stokes == "T" else "north"
        workers = Workers(progress_bar=False, max_concurrency=_MAX_CONCURRENT_MASKS)
        masks = workers.map(self._project_mask, self.geometries)
        if stokes != "T":
            # Inpainting makes B modes, and deep maps take the little that spreads further for lensing.
            masks = [ndimage.binary_erosion(mask, border_value=1) for mask in masks]
        for (grid, wcs), pixels, mask in zip(
            self.geometries, self.sample_maps(modes, response), masks, strict=True
        ):
            yield FlatMap(
                pixels, mask, grid, wcs, "uK", patch_response, stokes=stokes, stokes_frame=stokes_frame
            )

    def _build_anti_aliasing_filter(self, response: MapResponse) -> np.ndarray:
        """Return a low-pass filter below Nyquist and the sphere's lmax, or ones if `response` has ended."""
        lmax = min(int(self.geometries[0].grid.nyquist), self._sphere.lmax)
        if response.transfer[lmax] < _NEGLIGIBLE_TRANSFER * response.transfer.max():
            return np.ones(response.transfer.size)
        return tabulate_filter(build_healpix_filter(0, _CUTOFF_OVER_LMAX * lmax), response.transfer.size - 1)

    def _project_mask(self, geometry: PatchGeometry) -> np.ndarray:
        """Return False for partly masked pixels, and for their neighbours, into which filters spread."""
        step_count = _SAMPLES_PER_SIDE - 1
        y, x = (np.arange(step_count * side + 1) / step_count - 0.5 for side in geometry.grid.shape)
        angles = _compute_angles(geometry.wcs, *np.meshgrid(y, x, indexing="ij"))
        samples = [mask[healpy.ang2pix(healpy.npix2nside(mask.size), *angles.T)] for mask in self._masks]
        is_sample_kept = np.all(samples, axis=0).reshape(y.size, x.size)
        centres = slice(_SAMPLES_PER_SIDE // 2, None, step_count)
        is_pixel_kept = ndimage.minimum_filter(is_sample_kept, _SAMPLES_PER_SIDE)[centres, centres]
        return ndimage.binary_erosion(is_pixel_kept, border_value=1)


@locks_output_directory
def write_healpix_patches(settings: PatchesSettings, out: Path, overwrite: bool = False) -> Sequence[str]:
    """Write the patches of an ILC map in `out`, and return their file names."""
    path = settings.ilc / MAP_FILE if settings.ilc.is_dir() else settings.ilc
    header = HealpixHeader.from_path(path)
    response = read_response(path)
    stokes = settings.stokes or response.stokes
    response.check_stokes(stokes)
    mask_header = HealpixHeader.from_path(path.with_name(MASK_FILE))
    mask_header.check_matches(header)
    sphere = Sphere(header.nside, response.transfer.size - 1)
    cutter = PatchCutter(settings, sphere, read_mask(mask_header), header.frame)
    names, replaced_names = list_patch_files(out, len(cutter.geometries))
    prepare_output_directory(out, replaced_names, overwrite)
    log_progress(f"Reading {path}")
    components = [BandFile(file=path)]
    planes = [list_temperature_terms(components, None, None)] if "T" in stokes else []
    planes += list_polarisation_terms(components, None, None, None) if "QU" in stokes else []
    modes = _transform_by_spin(sphere.analyse_map, read_column_sums(planes))
    with stage_outputs(out, replaced_names, overwrite) as directory:
        for name, patch in zip(names, cutter.cut_patches(modes, response), strict=True):
            assert patch.mask is not None and patch.response is not None
            write_patch(
                directory / name,
                patch.pixels,
                patch.mask,
                patch.wcs,
                patch.response,
                stokes,
                patch.stokes_frame,
            )
            print(f"{name}: {describe_patch(patch)}")
        settings.write_toml(directory / SETTINGS_FILE)
    return names


def _transform_by_spin(transform: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """Return `transform` of a scalar or a polarised field, or of both if `values` has three rows."""
    if values.shape[:-1] != (3,):
        return transform(values)
    return np.vstack([transform(values[0]), transform(values[1:])])


def _compute_angles(wcs: WCS, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the colatitude and longitude in radians of pixel coordinates, with shape (points, 2)."""
    longitude, latitude = np.radians(wcs.wcs_pix2world(x.ravel(), y.ravel(), 0))
    return np.column_stack([np.pi / 2 - latitude, longitude % (2 * np.pi)])
