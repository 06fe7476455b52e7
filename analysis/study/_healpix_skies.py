"""A study's skies from HEALPix files."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.ndimage import uniform_filter1d

from skymuse.analysis._commands.outputs import log_progress
from skymuse.analysis._healpix.files import read_weighted_sum
from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._healpix.stokes import list_temperature_terms
from skymuse.analysis._ilc.healpix import HealpixSurvey
from skymuse.analysis._patches.healpix import PatchCutter
from skymuse.analysis._settings.ilc import BandFile, IlcSettings
from skymuse.analysis.geometry import distortion_of
from skymuse.analysis.study.settings import StudySettings
from skymuse.analysis.study.skies import SkyGroup, SkySet
from skymuse.analysis.theory_tables import read_true_spectra
from skymuse.model import Spectra, Sphere, fiducial_spectra
from skymuse.model._core.random_streams import RandomStream
from skymuse.model._healpix_checks import check_map
from skymuse.model._response import combine_band_spectra

# A band's CMB coefficient is measured in these multipole ranges. The second is sensitive to a wrong beam.
_CMB_ELL_RANGES = ((100, 1000), (2000, 3000))
# This is far above the statistical error of that coefficient.
_CMB_COEFFICIENT_TOLERANCE = 0.02
_SMOOTHING_MULTIPOLE_COUNT = 51
# The allowed range of the convergence map's power over the expected power.
_MIN_CONVERGENCE_RATIO = 0.5
_MAX_CONVERGENCE_RATIO = 2.0


class HealpixSkySource:
    """A source of patches from full-sky maps, each paired with one that has Gaussian foregrounds.

    The ILC is linear, so it is applied separately to the CMB, the noise and the foregrounds.
    """

    def __init__(self, settings: StudySettings) -> None:
        assert settings.cmb is not None
        self._settings = settings
        self._survey = HealpixSurvey(settings.ilc)
        self._cmb_terms = list_temperature_terms([BandFile(file=settings.cmb)], settings.ilc.unit, None)
        for path in (settings.cmb, settings.convergence):
            if path is not None:
                HealpixHeader.from_path(path).check_matches(self._survey.header)
        self._theory_spectra = fiducial_spectra()
        if settings.true_spectra is not None:
            self._theory_spectra = read_true_spectra(settings.true_spectra, max(*settings.lmax, 4000))

    def __call__(self, ilc: IlcSettings) -> SkySet:
        """Return one group for each patch, with the mask and the weights that `ilc` gives."""
        truth = self._true_spectra
        survey = HealpixSurvey(ilc)
        sphere = survey.sphere
        keep = survey.build_mask()
        cutter = PatchCutter(self._settings.patches, sphere, keep, survey.header.frame)
        sky_fraction = np.count_nonzero(keep) / keep.size
        log_progress(f"{1 - sky_fraction:.2%} of the sky is masked")
        cmb_bands, foreground_bands = self._read_components(survey, ilc, keep)
        filters, response = survey.compute_combination(
            list(map(np.add, cmb_bands, foreground_bands)), sky_fraction
        )

        # The inpainted holes have no small-scale power.
        foreground_spectra = survey.compute_spectra(foreground_bands) / sky_fraction
        assert survey.bands.noise is not None
        contamination = survey.combiner.deconvolve_beams(foreground_spectra + survey.bands.noise).diagonal().T
        residual_spectrum = combine_band_spectra(
            survey.combiner.deconvolve_beams(foreground_spectra), response.weights
        )
        response = replace(response, foreground=_smooth_spectrum(residual_spectrum))
        rng = np.random.default_rng([self._settings.seed, RandomStream.EXTERNAL_SKY])
        gaussian_foreground = sphere.filter_modes(
            sphere.draw_white_modes(rng), response.transfer * np.sqrt(residual_spectrum)
        )

        noisy_cmb = survey.combine_bands(cmb_bands, filters) + survey.combine_bands(
            survey.draw_noise(), filters
        )
        patches = list(
            cutter.cut_patches(noisy_cmb + survey.combine_bands(foreground_bands, filters), response)
        )
        gaussian_maps = cutter.sample_maps(noisy_cmb + gaussian_foreground, response)
        groups = [
            _build_single_sky_group(np.asarray(patch.mask), np.stack([gaussian_map, patch.pixels]))
            for gaussian_map, patch in zip(gaussian_maps, patches, strict=True)
        ]
        grid, wcs = cutter.geometries[0]
        patch_response = patches[0].response
        assert patch_response is not None
        return SkySet(grid, patch_response, truth, contamination, groups, distortion_of(wcs, grid))

    def _read_components(
        self, survey: HealpixSurvey, ilc: IlcSettings, keep: np.ndarray
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return each band's a_lm of the CMB and of the foregrounds, in uK and with its beam."""
        foreground_bands = survey.read_bands(keep)
        cmb = survey.read_modes([self._cmb_terms], keep)
        cmb_bands = [survey.sphere.filter_modes(cmb, beam) for beam in survey.bands.beams]
        for band_files, modes, cmb_modes in zip(ilc.maps, foreground_bands, cmb_bands, strict=True):
            if _has_cmb(survey.sphere, modes, cmb_modes, band_files[0].file):
                modes -= cmb_modes
        return cmb_bands, foreground_bands

    @cached_property
    def _true_spectra(self) -> Spectra:
        """The theory spectra, with PP rescaled to the realised power of any convergence map."""
        path = self._settings.convergence
        if path is None:
            return self._theory_spectra
        sphere = self._survey.sphere
        modes = sphere.analyse_map(_read_convergence(path))
        ell = np.arange(2, sphere.lmax + 1)
        convergence_power = (sphere.compute_spectrum(modes, modes) / self._survey.window**2)[ell]
        potential_power = convergence_power / (ell * (ell + 1.0) / 2) ** 2
        theory = self._theory_spectra.pp
        ratio = uniform_filter1d(potential_power / theory[ell], _SMOOTHING_MULTIPOLE_COUNT)
        if not _MIN_CONVERGENCE_RATIO < np.median(ratio) < _MAX_CONVERGENCE_RATIO:
            raise ValueError(
                f"the convergence {path} has {np.median(ratio):.2g} times the CMB's convergence power, "
                f"expected {_MIN_CONVERGENCE_RATIO:g} to {_MAX_CONVERGENCE_RATIO:g} times"
            )
        return self._theory_spectra._replace(pp=theory * np.interp(np.arange(theory.size), ell, ratio))


def _build_single_sky_group(keep: np.ndarray, maps: np.ndarray) -> SkyGroup:
    """Return the group of one sky, whose two `maps` have shape (2, rows, columns)."""
    return SkyGroup(keep, 1, lambda _: maps)


def _read_convergence(path: Path) -> np.ndarray:
    """Return the pixels of the full-sky convergence map in `path`, after validating them."""
    log_progress(f"Reading {path}")
    header = HealpixHeader.from_path(path)
    header.check_sky([header.scalar_name], is_temperature=False)
    pixels = read_weighted_sum([header], [1.0])
    if not np.all(np.isfinite(pixels)):
        raise ValueError(f"the convergence {path} must cover the whole sky")
    for warning in check_map(pixels, np.ones(pixels.size, bool), f"the convergence {path}", "density"):
        log_progress(warning)
    return pixels


def _has_cmb(sphere: Sphere, band_modes: np.ndarray, cmb_modes: np.ndarray, path: Path) -> bool:
    """Return whether the band in `path` contains the CMB. Raise unless its coefficient is near 0 or 1."""
    ratio = (
        sphere.compute_spectrum(band_modes, cmb_modes)[1:] / sphere.compute_spectrum(cmb_modes, cmb_modes)[1:]
    )
    coefficients = np.array([ratio[low:high].mean() for low, high in _CMB_ELL_RANGES if low < sphere.lmax])
    nearest_integer = round(coefficients[0])
    coefficient = coefficients[np.argmax(np.abs(coefficients - nearest_integer))]
    if nearest_integer not in (0, 1) or abs(coefficient - nearest_integer) > _CMB_COEFFICIENT_TOLERANCE:
        raise ValueError(
            f"{path} contains {coefficient:.2f} times the cmb map, expected 0 or 1: "
            "check the units and ilc.holds_beam"
        )
    return nearest_integer == 1


def _smooth_spectrum(spectrum: np.ndarray) -> np.ndarray:
    """Return the moving average of l C_l, divided by l."""
    ell = np.maximum(np.arange(spectrum.size), 1)
    return uniform_filter1d(spectrum * ell, _SMOOTHING_MULTIPOLE_COUNT) / ell
