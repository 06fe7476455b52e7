"""The ILC of HEALPix maps."""

import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np
from astropy.io import fits

from skymuse.analysis._commands.outputs import (
    locks_output_directory,
    log_progress,
    prepare_output_directory,
    stage_outputs,
)
from skymuse.analysis._healpix.files import ColumnTerm, read_column_sums, read_mask_weights
from skymuse.analysis._healpix.header import HealpixHeader, find_common_header, parse_agora_frequency
from skymuse.analysis._healpix.stokes import (
    list_mask_headers,
    list_polarisation_terms,
    list_temperature_terms,
)
from skymuse.analysis._healpix.writers import write_healpix, write_stokes_maps
from skymuse.analysis._ilc.bands import Bands, compute_beam_fwhm
from skymuse.analysis._ilc.masks import build_sky_mask
from skymuse.analysis._ilc.outputs import (
    MAP_FILE,
    MASK_FILE,
    OUTPUT_FILES,
    describe_effective_instrument,
    write_summary,
)
from skymuse.analysis._ilc.parts import IlcPart, merge_responses
from skymuse.analysis._ilc.weights import Combination, Combiner, compute_bandpass_lmax
from skymuse.analysis._inpainting import inpaint_healpix
from skymuse.analysis._io.responses import build_response_hdu
from skymuse.analysis._settings.ilc import BandFile, IlcSettings
from skymuse.model import MapResponse, Sphere
from skymuse.model._core.random_streams import RandomStream
from skymuse.model._geometry.sphere import RESOLVED_OVER_NSIDE
from skymuse.model._healpix_checks import TaperSample, check_map, sample_taper

# The number of pixels from which a map's median is estimated.
_MEDIAN_SAMPLE_SIZE = 10**6
# A band's nominal frequency differs from its effective one by less than this fraction.
_FREQUENCY_TOLERANCE = 0.15
_FLAT_ONLY_KEYS = ("pixel_arcmin", "box", "stokes_frame", "splits", "noise_realisations", "mocks")


class HealpixSurvey:
    """The validated HEALPix inputs of an ILC. Only one band's map is in memory at a time.

    Parameters
    ----------
    settings
        Those of one ILC, from `IlcSettings.split_by_spin`. With stokes "QU", modes have a leading axis of
        E and B, and spectra are the mean of EE and BB.

    Attributes
    ----------
    header
        The nside and the frame that all maps share.
    sphere
        The harmonic transform, up to the highest multipole of the bandpass.
    window
        The maps' pixel window, with shape (sphere.lmax + 1,).
    warnings
        The messages about outliers in the maps that have been read.
    """

    def __init__(self, settings: IlcSettings) -> None:
        if not settings.maps:
            raise ValueError(settings.describe_missing_key("maps"))
        settings.require_defaults(_FLAT_ONLY_KEYS, "is for flat maps, and these are HEALPix")
        has_agora_maps = any(
            parse_agora_frequency(component.file) for band in settings.maps for component in band
        )
        if has_agora_maps and None in (settings.holds_beam, settings.holds_noise):
            raise ValueError(
                "state whether Agora's maps hold the beam and the noise: give --add-beam or --holds-beam, "
                "and --add-noise or --holds-noise (holds_beam and holds_noise in TOML)"
            )
        self.settings = settings
        self.header = _read_common_header(settings)
        lmax = min(compute_bandpass_lmax(settings), int(RESOLVED_OVER_NSIDE * self.header.nside))
        self.sphere = Sphere(self.header.nside, lmax)
        self.bands = Bands.from_settings(settings, lmax)
        if settings.holds_noise is False and self.bands.noise is None:
            raise ValueError("to add noise, give --noise-uk-arcmin or --instrument, or set noise_spectra")
        self.window = np.ones(lmax + 1) if settings.pixel_window == "none" else self.sphere.pixel_window
        self.combiner = Combiner(settings, self.bands, self.window)
        self.warnings: list[str] = []
        self._band_terms = []
        frequencies = self.bands.frequencies_ghz or [None] * len(settings.maps)
        for band, ghz in zip(settings.maps, frequencies, strict=True):
            _check_frequency(band, ghz)
            self._band_terms.append(
                [list_temperature_terms(band, settings.unit, ghz)]
                if settings.stokes == "T"
                else list_polarisation_terms(band, settings.unit, ghz, settings.convention)
            )

    @cached_property
    def _taper(self) -> TaperSample | None:
        """A sample of the mask's weights, if it is apodised."""
        if self.settings.mask is None:
            return None
        header = list_mask_headers(self.settings.mask, self.settings.stokes)[0]
        weights = read_mask_weights(header, next(iter(header.columns)), self.header)
        return None if weights is None else sample_taper(weights)

    def build_mask(self, stokes: str = "T") -> np.ndarray:
        """Return True for the RING pixels that the mask file and the catalogues keep in all of `stokes`."""
        max_fwhm_arcmin = 0.0
        if self.settings.holds_beam is not False:
            max_fwhm_arcmin = max(
                compute_beam_fwhm(beam, int(np.flatnonzero(beam > 0.5)[-1]) or 1) for beam in self.bands.beams
            )
        return build_sky_mask(self.settings, self.header, max_fwhm_arcmin, stokes)

    def read_bands(self, keep: np.ndarray) -> list[np.ndarray]:
        """Return the a_lm of each band in uK, with its beam but without any noise that is to be added."""
        band_modes = []
        for index, planes in enumerate(self._band_terms):
            file_names = " + ".join(term.header.path.name for term in planes[0])
            suffix = "" if len(planes) == 1 else ", Q and U"
            log_progress(f"Band {index + 1} of {len(self.settings.maps)}: {file_names}{suffix}")
            modes = self.read_modes(planes, keep)
            if self.settings.holds_beam is False:
                modes = self.sphere.filter_modes(modes, self.bands.beams[index])
            band_modes.append(modes)
        return band_modes

    def read_modes(self, planes: Sequence[Sequence[ColumnTerm]], keep: np.ndarray) -> np.ndarray:
        """Return the a_lm of the inpainted sums of T, or of Q and U. Missing pixels are cleared in `keep`."""
        for term in planes[0]:
            term.header.check_matches(self.header)
        # The mask's weights are read first, so that they and the map are never in memory together.
        taper = self._taper
        maps = read_column_sums(planes)
        for pixels in np.atleast_2d(maps):
            keep &= np.isfinite(pixels)
        stride = keep.size // _MEDIAN_SAMPLE_SIZE + 1
        if not keep[::stride].any():
            raise ValueError(f"{planes[0][0].header.path} has no values outside the mask")
        kind = "temperature" if len(planes) == 1 else "polarisation"
        for pixels, terms in zip(np.atleast_2d(maps), planes, strict=True):
            name = " + ".join(str(term.header.path) for term in terms)
            name = name if kind == "temperature" else f"{terms[0].name} of {name}"
            for warning in check_map(pixels, keep, name, kind, microkelvin_per_unit=1.0, taper=taper):
                logging.getLogger("skymuse").warning(warning)
                self.warnings.append(warning)
            # A constant Q or U is no monopole: subtracting one would add E and B modes around the poles.
            if kind == "temperature":
                pixels -= np.median(pixels[::stride][keep[::stride]])
            inpaint_healpix(pixels, keep)
        return self.sphere.analyse_map(maps)

    def draw_noise(self) -> list[np.ndarray]:
        """Draw the a_lm of each band's noise, from a stream that is independent of any sky's seed."""
        if self.settings.stokes == "T":
            random = np.random.default_rng([self.settings.seed, RandomStream.ILC_NOISE])
            return self.bands.draw_noise(random, self.sphere)
        random = np.random.default_rng([self.settings.seed, RandomStream.ILC_POLARISED_NOISE])
        return list(np.stack([self.bands.draw_noise(random, self.sphere) for _ in "EB"], axis=1))

    def compute_spectra(self, band_modes: Sequence[np.ndarray]) -> np.ndarray:
        """Return the auto- and cross-spectra of the bands, with shape (bands, bands, lmax + 1)."""
        spectra = np.zeros((len(band_modes), len(band_modes), self.sphere.lmax + 1))
        for first, second in combinations_with_replacement(range(len(band_modes)), 2):
            spectrum = self.sphere.compute_spectrum(band_modes[first], band_modes[second])
            spectra[first, second] = spectra[second, first] = spectrum
        return spectra

    def compute_observed_spectra(self, band_modes: Sequence[np.ndarray], sky_fraction: float) -> np.ndarray:
        """Return the spectra of the unmasked sky, including any noise that is to be added."""
        spectra = self.compute_spectra(band_modes) / sky_fraction
        return spectra + self.bands.noise if self.settings.holds_noise is False else spectra

    def compute_combination(self, band_modes: Sequence[np.ndarray], sky_fraction: float) -> Combination:
        """Return the ILC for the foreground spectra in the settings, or else for the maps' own spectra."""
        if self.combiner.foreground_spectra is not None:
            return self.combiner.fit_foreground_spectra(self.combiner.foreground_spectra)
        return self.combiner.fit_map_spectra(self.compute_observed_spectra(band_modes, sky_fraction))

    def combine_bands(self, band_modes: Sequence[np.ndarray], filters: np.ndarray) -> np.ndarray:
        """Return the sum of the bands' a_lm, each multiplied by its row of `filters`."""
        total = np.zeros_like(band_modes[0])
        for modes, band_filter in zip(band_modes, filters, strict=True):
            total += self.sphere.filter_modes(modes, band_filter)
        return total

    def run_combination(self, keep: np.ndarray) -> tuple[np.ndarray, IlcPart]:
        """Read and combine the bands. Return the a_lm of the ILC, with any added noise, and its summary."""
        band_modes = self.read_bands(keep)
        log_progress("Combining")
        sky_fraction = np.count_nonzero(keep) / keep.size
        filters, response = self.compute_combination(band_modes, sky_fraction)
        modes = self.combine_bands(band_modes, filters)
        spectra = self.combiner.deconvolve_beams(self.compute_observed_spectra(band_modes, sky_fraction))
        if self.settings.holds_noise is False:
            modes += self.combine_bands(self.draw_noise(), filters)
        return modes, IlcPart(self.settings.stokes, self.bands, response, spectra)


@locks_output_directory
def run_healpix_ilc(settings: IlcSettings, out: Path, overwrite: bool = False) -> MapResponse:
    """Mask and combine the bands, and write `OUTPUT_FILES` in `out`."""
    surveys = [HealpixSurvey(part_settings) for part_settings in settings.split_by_spin()]
    survey = surveys[0]
    prepare_output_directory(out, OUTPUT_FILES, overwrite, settings.list_paths())
    log_progress("Masking")
    keep = survey.build_mask(settings.stokes)
    part_modes, parts = zip(*(each.run_combination(keep) for each in surveys), strict=True)
    response = merge_responses(parts)
    notes = [f"{1 - np.count_nonzero(keep) / keep.size:.2%} of the sky is masked"]
    notes += [line for part in parts for line in describe_effective_instrument(part, survey.window)]
    with stage_outputs(out, OUTPUT_FILES, overwrite) as directory:
        maps = [pixels for modes in part_modes for pixels in np.atleast_2d(survey.sphere.to_map(modes))]
        write_stokes_maps(directory / MAP_FILE, maps, settings.stokes, survey.header.frame)
        del maps
        hdu = build_response_hdu(response)
        fits.append(directory / MAP_FILE, hdu.data, hdu.header, verify=False)
        write_healpix(directory / MASK_FILE, keep, "KEEP", "", survey.header.frame)
        warnings = [warning for each in surveys for warning in each.warnings]
        write_summary(directory, settings, parts, notes + warnings)
    print(*notes, sep="\n")
    return response


def _read_common_header(settings: IlcSettings) -> HealpixHeader:
    """Return a header with the nside and frame on which the maps, the mask and the settings agree."""
    components = [component for band in (*settings.maps, settings.source_map or ()) for component in band]
    headers = [HealpixHeader.from_path(component.file) for component in components]
    if settings.frame:
        frame = "G" if settings.frame == "galactic" else "C"
        headers.append(headers[0]._replace(path=Path("the frame setting"), frame=frame))
    masks = [HealpixHeader.from_path(settings.mask)] if settings.mask else []
    return find_common_header(headers).inherit_frame(masks)


def _check_frequency(band: Sequence[BandFile], ghz: float | None) -> None:
    """Raise a `ValueError` if the FREQ card of a band's only file contradicts `ghz`."""
    # The components of a sum may be templates from other frequencies.
    header_ghz = HealpixHeader.from_path(band[0].file).frequency_ghz if len(band) == 1 else None
    if header_ghz and ghz and abs(header_ghz / ghz - 1) > _FREQUENCY_TOLERANCE:
        raise ValueError(f"{band[0].file} has FREQ {header_ghz:g}, but frequencies_ghz gives it {ghz:g}")
