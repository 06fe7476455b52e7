"""ILC weights (Eqs. 2.1 and 2.2 of Doohan et al.), and the response of the combined map."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skymuse.analysis._ilc.bands import Bands, SpectrumSource, read_covariance
from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.model import MapResponse
from skymuse.model._foregrounds import emission
from skymuse.model._geometry.filters import build_healpix_filter
from skymuse.model._geometry.linear_operators import tabulate_filter
from skymuse.model._response import combine_band_spectra

_BIN_WIDTH = 50
# The low-pass filter has fallen to 1e-5 at this multiple of its cutoff.
_LMAX_OVER_CUTOFF = 1.13
_RIDGE = 1e-9


def compute_ilc_weights(covariance: np.ndarray, nulled_seds: Sequence[np.ndarray] = ()) -> np.ndarray:
    """Return the minimum-variance weights, which sum to 1, with shape (bands, multipoles).

    They are interpolated linearly between the centres of bins, since steps would ring around every hole.

    Parameters
    ----------
    covariance
        Beam-deconvolved spectra, with shape (bands, bands, multipoles).
    nulled_seds
        For each foreground that the weights cancel, its temperature in each band.
    """
    band_count = len(covariance)
    ell = np.arange(covariance.shape[-1])
    bin_starts = ell[: max(ell.size - _BIN_WIDTH // 2, 1) : _BIN_WIDTH]
    mode_counts = (2 * ell + 1.0) * (ell > 1)
    binned = np.add.reduceat(covariance * mode_counts, bin_starts, axis=-1).T
    bin_centres = np.add.reduceat(ell * mode_counts, bin_starts) / np.add.reduceat(mode_counts, bin_starts)
    mixing = np.column_stack([np.ones(band_count), *(sed / np.abs(sed).max() for sed in nulled_seds)])
    if np.linalg.matrix_rank(mixing, 1e-6) < mixing.shape[1]:
        raise ValueError(
            f"nulling {len(nulled_seds)} foregrounds takes at least {len(nulled_seds) + 1} "
            "different frequencies"
        )
    scale = np.sqrt(binned.diagonal(axis1=1, axis2=2))[..., None] + 1e-100
    correlation = binned / (scale * scale.mT) + _RIDGE * np.eye(band_count)
    weighted_mixing = np.linalg.solve(correlation, mixing / scale) / scale
    weights = (weighted_mixing @ np.linalg.inv(mixing.T @ weighted_mixing))[..., 0]
    return np.array([np.interp(ell, bin_centres, band_weights) for band_weights in weights.T])


def compute_bandpass_lmax(settings: IlcSettings) -> int:
    """Return the highest multipole that the bandpass transmits."""
    return int(_LMAX_OVER_CUTOFF * settings.bandpass[1])


class Combination(NamedTuple):
    """An ILC: the `filters` by band and multipole that sum the observed maps, and the sum's `response`."""

    filters: np.ndarray
    response: MapResponse


class Combiner:
    """The computation of ILC weights whose output has the narrowest beam and the inputs' pixel window.

    Parameters
    ----------
    settings
        Those of one ILC, from `IlcSettings.split_by_spin`. With stokes "QU", all spectra are the mean of EE
        and BB, and no foreground is nulled or modelled, since the foreground model is unpolarised.
    window
        The pixel window, with shape (lmax + 1,).
    required_lmax
        The multipole that `settings.foreground_spectra` must reach, by default lmax.

    Attributes
    ----------
    foreground_spectra
        The spectra in the settings' files, with shape (bands, bands, lmax + 1), or None.
    """

    def __init__(
        self, settings: IlcSettings, bands: Bands, window: np.ndarray, required_lmax: int | None = None
    ) -> None:
        self.settings = settings
        self.bands = bands
        self.window = window
        if settings.null and bands.frequencies_ghz is None:
            raise ValueError("nulling a foreground needs the frequencies: give --frequencies-ghz")
        ghz = np.array(bands.frequencies_ghz or ())
        seds = {
            "tsz": emission.compute_tsz_sed(ghz),
            "cib": emission.compute_greybody_sed(ghz, settings.cib_slope, settings.cib_kelvin),
        }
        self._is_polarised = settings.stokes == "QU"
        self._nulled_seds = [seds[name] for name in dict.fromkeys(settings.null) if not self._is_polarised]
        band_count = len(bands.beams)
        lmax = window.size - 1
        # This raises for degenerate constraints before any map is read.
        compute_ilc_weights(np.eye(band_count)[..., None] * np.ones(lmax + 1), self._nulled_seds)
        self._bandpass = tabulate_filter(build_healpix_filter(*settings.bandpass), lmax)
        if self._bandpass.max() < 0.5:
            raise ValueError(f"the bandpass {list(settings.bandpass)} passes nothing below l = {lmax}")
        self.foreground_spectra = None
        if paths := settings.foreground_pol_spectra if self._is_polarised else settings.foreground_spectra:
            if bands.noise is None:
                raise ValueError("weights from foreground_spectra need the noise too: give --noise-uk-arcmin")
            source: SpectrumSource = "polarisation" if self._is_polarised else "temperature"
            self.foreground_spectra = read_covariance(
                paths, band_count, lmax, required_lmax or lmax, "foreground", source
            )

    def fit_foreground_spectra(self, foregrounds: np.ndarray) -> Combination:
        """Return the ILC that minimises the noise plus these beam-deconvolved foreground spectra."""
        assert self.bands.noise is not None
        covariance = foregrounds + self.deconvolve_beams(self.bands.noise)
        return self._build_combination(compute_ilc_weights(covariance, self._nulled_seds), foregrounds)

    def fit_map_spectra(self, spectra: np.ndarray) -> Combination:
        """Return the ILC that minimises the power of maps whose observed spectra are `spectra`."""
        covariance = self.deconvolve_beams(spectra)
        # The weights would exploit differences in gain to cancel the CMB. With this ridge, that loss is
        # about as large as the error in gain itself.
        ridge = self.settings.calibration_error * covariance.diagonal().min(axis=1)
        weights = compute_ilc_weights(
            covariance + np.eye(len(covariance))[..., None] * ridge, self._nulled_seds
        )
        return self._build_combination(weights, None)

    def deconvolve_beams(self, spectra: np.ndarray) -> np.ndarray:
        """Return `spectra`, of shape (bands, bands, lmax + 1), without the beams and the pixel window."""
        transfer = self.bands.beams * self.window
        return spectra / (transfer * transfer[:, None])

    def _build_combination(self, weights: np.ndarray, foregrounds: np.ndarray | None) -> Combination:
        """Return the ILC of `weights`. Without `foregrounds`, the foreground model gives its residual."""
        settings = self.settings
        frequencies, beams, noise, narrowest_beam = self.bands
        output_beam = narrowest_beam * self._bandpass
        filters = weights * output_beam / beams
        response = MapResponse(
            transfer=output_beam * self.window,
            weights=weights,
            noise=None if noise is None else combine_band_spectra(noise, filters),
            frequencies_ghz=frequencies,
            flux_cut_mjy=settings.flux_cut_mjy,
            mass_cut_msun=settings.mass_cut_msun,
            has_known_cuts=bool(settings.clusters and (settings.sources or settings.source_map)),
        )
        if foregrounds is None and frequencies is not None and not self._is_polarised:
            model_spectra = response.build_foregrounds().compute_spectra()
            foregrounds = model_spectra.take(np.arange(self.window.size), axis=-1, mode="clip")
        if foregrounds is not None:
            response = replace(response, foreground=combine_band_spectra(foregrounds, weights))
        return Combination(filters, response)
