"""The mask of a HEALPix sky, from a mask file, a map of sources, and catalogues."""

from typing import NamedTuple

import healpy
import numpy as np

from skymuse.analysis._commands.outputs import log_progress
from skymuse.analysis._healpix.files import read_mask_product, read_weighted_sum
from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._healpix.stokes import list_mask_headers
from skymuse.analysis._healpix.units import compute_microkelvin_factor
from skymuse.analysis._ilc.catalogues import read_clusters, read_sources
from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.model._foregrounds import emission, halos
from skymuse.model._geometry.flat_sky import ARCMIN
from skymuse.model._healpix_checks import check_ordering

_MAX_HOLE_COUNT = 2_000_000
# A source's hole extends to where its beam profile equals the peak of a source of this flux.
_NEGLIGIBLE_FLUX_MJY = 0.05
_MEDIAN_SAMPLE_SIZE = 10**6


class Discs(NamedTuple):
    """Circular holes: unit vectors of shape (holes, 3) in the map's frame, and radii in radians."""

    centres: np.ndarray
    radii: np.ndarray


def build_sky_mask(
    settings: IlcSettings, header: HealpixHeader, beam_arcmin: float, stokes: str
) -> np.ndarray:
    """Return True for the RING pixels of `header` that all of `stokes` keep.

    `beam_arcmin` is the maps' largest FWHM.
    """
    holes = _list_holes(settings, header, beam_arcmin)
    if settings.mask is None:
        keep = np.ones(12 * header.nside**2, bool)
    else:
        keep = read_mask_product(list_mask_headers(settings.mask, stokes), header)
    for centres, radii in holes:
        if radii.size > _MAX_HOLE_COUNT:
            raise ValueError(
                f"{radii.size} objects pass the cut, over the limit of {_MAX_HOLE_COUNT}: check their unit"
            )
        keep[healpy.vec2pix(header.nside, *centres.T)] = False
        for centre, radius in zip(centres, radii, strict=True):
            keep[healpy.query_disc(header.nside, centre, radius)] = False
    if not keep.any():
        raise ValueError("the mask keeps no pixel: 1 means keep")
    return keep


def compute_cluster_radii(settings: IlcSettings, mass: np.ndarray, redshift: np.ndarray) -> np.ndarray:
    """Return the radii in radians of the holes around clusters whose M500c is `mass`, in solar masses."""
    radii = settings.cluster_radius_r500 * halos.compute_angular_radius(mass, redshift)
    return np.maximum(radii, settings.source_radius_arcmin * ARCMIN)


def _list_holes(settings: IlcSettings, header: HealpixHeader, beam_arcmin: float) -> list[Discs]:
    """Return the holes of each catalogue, and of the source map, that the settings give."""

    def build_source_holes(centres: np.ndarray, flux_mjy: np.ndarray) -> Discs:
        is_masked = flux_mjy >= settings.flux_cut_mjy
        log_progress(f"{is_masked.sum()} of {is_masked.size} sources are masked")
        radii_arcmin = beam_arcmin * np.sqrt(np.log(flux_mjy[is_masked] / _NEGLIGIBLE_FLUX_MJY) / np.log(16))
        return Discs(centres[is_masked], np.maximum(radii_arcmin, settings.source_radius_arcmin) * ARCMIN)

    holes = []
    if settings.clusters is not None:
        centres, mass, redshift = read_clusters(settings.clusters, settings, header.frame)
        holes.append(Discs(centres, compute_cluster_radii(settings, mass, redshift)))
    if settings.sources is not None:
        holes.append(build_source_holes(*read_sources(settings.sources, settings, header.frame)))
    if settings.source_map is not None:
        holes.append(build_source_holes(*_detect_sources(settings, header.nside)))
    return holes


def _detect_sources(settings: IlcSettings, nside: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the unit vectors and fluxes in mJy of the bright pixels of `source_map`, which has no beam."""
    components = settings.source_map or []
    ghz = emission.REFERENCE_GHZ
    headers = [HealpixHeader.from_path(component.file) for component in components]
    factors = [compute_microkelvin_factor(component, settings.unit, ghz) for component in components]
    mjy_per_microkelvin = 1e3 * healpy.nside2pixarea(nside) / emission.compute_microkelvin_per_jy_sr(ghz)
    flux_mjy = read_weighted_sum(headers, np.multiply(factors, mjy_per_microkelvin).tolist())
    check_ordering(flux_mjy, np.isfinite(flux_mjy), f"the source_map {components[0].file}")
    flux_mjy -= np.nanmedian(flux_mjy[:: flux_mjy.size // _MEDIAN_SAMPLE_SIZE + 1])
    pixels = np.flatnonzero(flux_mjy >= settings.flux_cut_mjy)[: _MAX_HOLE_COUNT + 1]
    return np.transpose(healpy.pix2vec(nside, pixels)), flux_mjy[pixels]
