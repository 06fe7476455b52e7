"""The maps that are fitted on the curved sky: HEALPix files, and wide images."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from astropy.io import fits

from skymuse.analysis._flat_maps.flat_map import FlatMap, build_table_grid
from skymuse.analysis._flat_maps.readers import open_map_source, read_projected_map
from skymuse.analysis._healpix.files import ColumnTerm, read_column_sums, read_mask_product
from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._healpix.stokes import (
    list_mask_headers,
    list_polarisation_terms,
    list_temperature_terms,
)
from skymuse.analysis._healpix.weights import read_inverse_variance
from skymuse.analysis._io.cuts import Cut
from skymuse.analysis._io.fits_files import open_fits
from skymuse.analysis._io.images import Image
from skymuse.analysis._io.paths import STOKES_PLACEHOLDER, expand_patterns, split_extension, substitute_stokes
from skymuse.analysis._io.responses import RESPONSE
from skymuse.analysis._reprojection.extensions import RESAMPLING
from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis._settings.ilc import BandFile
from skymuse.model import FlatSky, HealpixSky
from skymuse.model._curved.projected import measure_area
from skymuse.model._defaults import StokesConvention
from skymuse.model._geometry.sky_coordinates import ProjectionError
from skymuse.model._lensing_model.grids import MAX_FLAT_AREA_DEG2

# Settings that describe the rows and columns of an image.
_IMAGE_KEYS = ("box", "plane", "pixel_arcmin", "stokes_frame", "periodic")


@dataclass(frozen=True, eq=False)
class HealpixMap:
    """A HEALPix map in uK and RING order, with the attributes of a `FlatMap` that a fit uses."""

    pixels: np.ndarray
    mask: np.ndarray | None
    header: HealpixHeader
    unit: str
    stokes: str
    convention: StokesConvention | None

    wcs: ClassVar[None] = None
    response: ClassVar[None] = None
    stokes_frame: ClassVar[str] = "north"
    binning: ClassVar[tuple[int, int]] = (1, 1)

    @classmethod
    def from_settings(cls, settings: FitSettings) -> Self:
        """Read the map and its masks. Masks at another nside or in another frame are converted."""
        settings.require_defaults(_IMAGE_KEYS, "has no effect on a HEALPix map")
        paths = filter(None, (settings.mask, settings.source_mask))
        masks = [header for path in paths for header in list_mask_headers(path, settings.stokes)]
        header = HealpixHeader.from_path(settings.map).inherit_frame(masks)
        terms = _list_terms(settings.map, settings.stokes, settings.unit, settings.convention)
        convention: Any = None if settings.stokes == "T" else header.resolve_convention(settings.convention)
        unit = settings.unit or header.get_sky_unit(terms[0][0].name)
        mask = read_mask_product(masks, header) if masks else None
        return cls(read_column_sums(terms), mask, header, unit, settings.stokes, convention)

    @property
    def grid(self) -> HealpixSky:
        """The pixels."""
        return HealpixSky(self.header.nside, self.header.frame)

    @property
    def native_grid(self) -> FlatSky:
        """The grid on which tables by multipole are checked."""
        return build_table_grid(self.grid)

    def read_inverse_variance(self, source: Path, is_pattern: bool = False) -> np.ndarray:
        """Return each pixel's inverse variance in uK^-2, as `FlatMap.read_inverse_variance` does."""
        return read_inverse_variance(source, self.header, self.stokes, self.unit, is_pattern)

    def read_maps(self, patterns: list[Path], role: str) -> np.ndarray:
        """Return further maps of `stokes` on the same pixels, in uK. `role` names one in messages."""
        maps = []
        for path in expand_patterns(patterns):
            header = HealpixHeader.from_path(path)
            header.check_matches(self.header)
            unit = None if any(header.columns.values()) else self.unit
            convention = None if header.polcconv else self.convention
            maps.append(read_column_sums(_list_terms(path, self.stokes, unit, convention)))
        return np.array(maps)

    def _replace(self, **changes: Any) -> Self:
        return replace(self, **changes)


def is_healpix_file(path: Path) -> bool:
    """Return whether `path` is a FITS file without an image, whose first extension is a binary table."""
    if path.suffix == ".npy" or STOKES_PLACEHOLDER in str(path) or split_extension(path)[1]:
        return False
    with open_fits(path) as hdus:
        is_table = len(hdus) > 1 and type(hdus[1]) is fits.BinTableHDU
        return is_table and not any(hdu.is_image and hdu.shape for hdu in hdus)


def read_wide_map(settings: FitSettings, coarsest_arcmin: float) -> FlatMap:
    """Return an image on a `ProjectedSky`, with its footprint."""
    settings.require_defaults(("pixel_arcmin", "periodic"), "is only for a flat simulation")
    source = open_map_source(
        settings.map,
        settings.mask,
        settings.unit,
        settings.stokes,
        settings.convention,
        settings.stokes_frame,
    )
    if _is_patch(source.image):
        raise ValueError(f"{settings.map} is from `skymuse patches` or `ilc`, so its fit must be flat")
    sky = read_projected_map(source, settings.box, settings.plane, coarsest_arcmin)
    return sky.masked(sky.read_mask(settings.mask)) if settings.mask else sky


def may_be_too_wide(settings: FitSettings) -> bool:
    """Return whether the map is an image of the sky, other than a patch, that is too large without a mask."""
    if settings.pixel_arcmin is not None or settings.periodic or is_healpix_file(settings.map):
        return False
    image = Image.from_source(substitute_stokes(settings.map, settings.stokes[0]))
    if image.wcs is None or _is_patch(image):
        return False
    try:
        cut = Cut.from_box(image, settings.box)
    except ProjectionError:  # only the flat sky's reader joins a box across the seam
        return False
    assert cut.output_wcs is not None
    return measure_area(cut.output_wcs, cut.output_shape) * np.degrees(1) ** 2 > MAX_FLAT_AREA_DEG2


def _is_patch(image: Image) -> bool:
    """Return whether `image` carries a response or a resampling, which only the flat sky models."""
    return bool({RESPONSE, RESAMPLING} & set(image.extensions))


def _list_terms(path: Path, stokes: str, unit: str | None, convention: str | None) -> list[list[ColumnTerm]]:
    files = [BandFile(file=path)]
    terms = [list_temperature_terms(files, unit, None)] if "T" in stokes else []
    return terms + (list_polarisation_terms(files, unit, None, convention) if "Q" in stokes else [])
