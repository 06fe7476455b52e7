"""The frequencies, beams and noise of a survey's bands, as tables by multipole."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from skymuse.analysis._healpix.header import parse_agora_frequency
from skymuse.analysis._settings.ilc import BAND_NOISE_KEYS, POLARISED_KEYS, IlcSettings
from skymuse.analysis.tables import read_beam, read_by_multipole
from skymuse.analysis.tables._spectra import NOISE_RANGE, SpectrumKind, read_polarised_noise
from skymuse.model import Instrument, Sphere
from skymuse.model._defaults import POLARISED_NOISE_RATIO
from skymuse.model._foregrounds.extragalactic import SPT3G_GHZ
from skymuse.model._geometry.filters import tabulate_gaussian_beam
from skymuse.model._geometry.flat_sky import ARCMIN

# Beams are clipped here to keep their inverses finite. A band with so small a beam gets no weight.
_MIN_BEAM = 1e-12
# The relative tolerance between `frequencies_ghz` and the frequency in a file's name.
_FREQUENCY_TOLERANCE = 0.1
_DEFAULT_ALPHA_KNEE = -3.0

# What a setting describes. "shared" is a setting of the temperature that is read for the polarisation.
SpectrumSource = Literal["temperature", "polarisation", "shared"]


class Bands(NamedTuple):
    """The instrument of each frequency band.

    Attributes
    ----------
    frequencies_ghz
        None if they are unknown.
    beams
        B_l, with shape (bands, lmax + 1).
    noise
        N_l of the observed maps in uK^2 sr, with shape (bands, bands, lmax + 1), or None if it is unknown.
    output_beam
        The narrowest beam of the temperature, which the ILC has in all of its Stokes parameters.
    """

    frequencies_ghz: tuple[float, ...] | None
    beams: np.ndarray
    noise: np.ndarray | None
    output_beam: np.ndarray

    @classmethod
    def from_settings(cls, settings: IlcSettings, lmax: int, required_lmax: int | None = None) -> "Bands":
        """Tabulate the bands up to `lmax`. Files must reach `required_lmax`, which defaults to `lmax`.

        If `settings.stokes` is "QU", the beams and the noise are those of E and of B.
        """
        required_lmax = required_lmax or lmax
        frequencies = _resolve_frequencies(settings)
        presets = [Instrument.spt3g(f"{ghz:g}") for ghz in frequencies] if settings.instrument else []
        band_count = len(settings.maps) or len(frequencies)
        build_beams = partial(_build_beams, settings, presets, band_count, lmax, required_lmax)
        beams = build_beams(is_polarised=False)
        output_beam = beams[np.argmax(beams.sum(axis=1))]
        settings.require_at_most_one(BAND_NOISE_KEYS)
        source: SpectrumSource = "temperature"
        if settings.stokes == "QU":
            beams = build_beams(is_polarised=True)
            presets = [preset.build_polarised() for preset in presets]
            settings, source = _select_polarised_noise(settings, band_count)
        if settings.noise_spectra or settings.deconvolved_noise_spectra:
            noise: np.ndarray | None = _read_noise(settings, beams, required_lmax, source)
        else:
            noise = _build_parametric_noise(settings, presets, band_count, lmax)
            if noise is not None and source == "shared" and settings.noise_uk_arcmin:
                noise *= POLARISED_NOISE_RATIO
        if not frequencies:
            return cls(None, beams, noise, output_beam)
        _check_value_count(frequencies, band_count, "frequencies_ghz")
        return cls(tuple(map(float, frequencies)), beams, noise, output_beam)

    def draw_noise(self, random: np.random.Generator, sphere: Sphere) -> list[np.ndarray]:
        """Draw the a_lm of each band's noise, with the correlations between bands."""
        assert self.noise is not None
        eigenvalues, eigenvectors = np.linalg.eigh(self.noise.T)
        square_root = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None] @ eigenvectors.mT).T
        noise_modes = [np.zeros(sphere.ell.size, np.complex64) for _ in square_root]
        for amplitudes in square_root:
            white_modes = sphere.draw_white_modes(random)
            for modes, amplitude in zip(noise_modes, amplitudes, strict=True):
                modes += sphere.filter_modes(white_modes, amplitude)
        return noise_modes


def read_covariance(
    paths: Sequence[Path],
    band_count: int,
    lmax: int,
    required_lmax: int,
    kind: SpectrumKind,
    source: SpectrumSource = "temperature",
) -> np.ndarray:
    """Return C_l with shape (bands, bands, lmax + 1), from a file for each band or for each pair.

    Pairs are in the order 11, 12, ..., 22, 23, ... A table stays constant past its end. For the other
    values of `source` it is the mean of EE and BB, and a "shared" file without them gives twice its TT.
    """
    rows, columns = np.triu_indices(band_count)
    if len(paths) == band_count:
        rows, columns = np.diag_indices(band_count)
    elif len(paths) != rows.size:
        raise ValueError(
            f"{band_count} bands need {band_count} spectra, or {rows.size} with their pairs, not {len(paths)}"
        )
    covariance = np.zeros((band_count, band_count, lmax + 1))
    for path, row, column in zip(paths, rows, columns, strict=True):
        arguments = (path, required_lmax, lmax, kind)
        is_cross = bool(row != column)
        if source == "temperature":
            spectrum = read_by_multipole(*arguments, is_cross)
        elif tables := read_polarised_noise(*arguments, source == "shared", is_cross):
            spectrum = np.mean([table[: min(map(len, tables))] for table in tables], axis=0)
        else:
            spectrum = POLARISED_NOISE_RATIO * read_by_multipole(*arguments, is_cross)
        covariance[row, column] = covariance[column, row] = np.pad(
            spectrum, (0, lmax + 1 - spectrum.size), "edge"
        )
    high_ell_sum = covariance[..., lmax // 2 :].sum(axis=-1)
    if not np.linalg.eigvalsh(high_ell_sum)[0] > -1e-3 * high_ell_sum.diagonal().min():
        raise ValueError(
            f"{paths[0]} and the other spectra form no positive semi-definite covariance: list the pairs "
            "as 11, 12, ..., 22, 23, ..."
        )
    return covariance


def compute_beam_fwhm(beam: np.ndarray, ell: int) -> float:
    """Return the FWHM in arcmin of the Gaussian beam that equals `beam` at the multipole `ell`."""
    exponent = abs(np.log(np.clip(beam[ell], _MIN_BEAM, 1)))
    return float(np.sqrt(16 * np.log(2) * exponent) / ell / ARCMIN)


def _resolve_frequencies(settings: IlcSettings) -> Sequence[float]:
    """Return the frequencies in GHz from the settings, the file names or the preset, or else ()."""
    file_frequencies = [
        next(filter(None, (parse_agora_frequency(component.file) for component in band)), 0.0)
        for band in settings.maps
    ]
    frequencies = settings.frequencies_ghz or (file_frequencies if all(file_frequencies) else ())
    for file_ghz, ghz in zip(file_frequencies, frequencies, strict=False):
        if file_ghz and abs(file_ghz - ghz) > _FREQUENCY_TOLERANCE * file_ghz:
            raise ValueError(
                f"frequencies_ghz is {frequencies}, but the maps are named for {file_frequencies}"
            )
    return frequencies or (SPT3G_GHZ if settings.instrument else ())


def _select_polarised_noise(settings: IlcSettings, band_count: int) -> tuple[IlcSettings, SpectrumSource]:
    """Return settings whose noise keys apply to Q and U, and whether their values are the temperature's."""
    settings.require_at_most_one(tuple(POLARISED_KEYS[key] for key in BAND_NOISE_KEYS))
    values = {key: getattr(settings, polarised_key) for key, polarised_key in POLARISED_KEYS.items()}
    for key in ("noise_uk_arcmin", "ell_knee", "alpha_knee"):
        if values[key]:
            _check_value_count(values[key], band_count, POLARISED_KEYS[key])
    # A preset has its own 1/f noise in Q and U.
    inherited_keys = [] if settings.instrument else ["ell_knee", "alpha_knee"]
    if is_shared := not any(values[key] for key in BAND_NOISE_KEYS):
        inherited_keys += BAND_NOISE_KEYS
    values |= {key: values[key] or getattr(settings, key) for key in inherited_keys}
    if (settings.ell_knee_pol or settings.alpha_knee_pol) and any(map(values.get, BAND_NOISE_KEYS[1:])):
        raise ValueError("ell_knee_pol and alpha_knee_pol have no effect on noise spectra: leave them out")
    return settings.model_copy(update=values), "shared" if is_shared else "polarisation"


def _get_band_values(
    settings: IlcSettings, presets: Sequence[Instrument], band_count: int, key: str
) -> np.ndarray | None:
    """Return the setting `key`, or else the presets' values, with shape (bands, 1), or else None."""
    values = getattr(settings, key) or [getattr(preset, key) for preset in presets]
    if not values:
        return None
    _check_value_count(values, band_count, key)
    return np.array(values)[:, None]


def _build_beams(
    settings: IlcSettings,
    presets: Sequence[Instrument],
    band_count: int,
    lmax: int,
    required_lmax: int,
    is_polarised: bool,
) -> np.ndarray:
    settings.require_at_most_one(("beam_arcmin", "beam_files"))
    if settings.beam_files:
        _check_value_count(settings.beam_files, band_count, "beam_files")
        beams = [
            read_beam(path, required_lmax, lmax, settings.beam_normalisation, is_polarised)
            for path in settings.beam_files
        ]
    elif (fwhm_arcmin := _get_band_values(settings, presets, band_count, "beam_arcmin")) is not None:
        beams = [tabulate_gaussian_beam(fwhm, lmax) for fwhm in fwhm_arcmin[:, 0]]
    else:
        raise ValueError("give --beam-arcmin for each map, or --instrument spt3g, or set beam_files")
    return np.maximum(beams, _MIN_BEAM)


def _read_noise(
    settings: IlcSettings, beams: np.ndarray, required_lmax: int, source: SpectrumSource
) -> np.ndarray:
    """Return the noise covariance of the observed maps from tables, after checking its level."""
    band_count, ell_count = beams.shape
    paths = settings.noise_spectra or settings.deconvolved_noise_spectra or []
    kind: SpectrumKind = "noise" if settings.noise_spectra else "deconvolved noise"
    noise = read_covariance(paths, band_count, ell_count - 1, required_lmax, kind, source)
    if kind == "deconvolved noise":
        noise = noise * beams * beams[:, None]
    levels = np.sqrt(np.abs(noise[..., required_lmax].diagonal())) / ARCMIN
    if not np.all((levels > NOISE_RANGE[0]) & (levels < NOISE_RANGE[1])):
        raise ValueError(
            f"{paths[0]} and the other spectra give {np.array2string(levels, precision=2)} uK-arcmin at "
            f"l = {required_lmax}: their second column must be C_l in uK^2 sr"
        )
    return noise


def _build_parametric_noise(
    settings: IlcSettings, presets: Sequence[Instrument], band_count: int, lmax: int
) -> np.ndarray | None:
    """Return the covariance of white noise and correlated 1/f noise, or None without a noise level."""
    noise_uk_arcmin = _get_band_values(settings, presets, band_count, "noise_uk_arcmin")
    if noise_uk_arcmin is None:
        return None
    alpha_knee = _get_band_values(settings, presets, band_count, "alpha_knee")
    ell_knee = _get_band_values(settings, presets, band_count, "ell_knee")
    exponent = -(_DEFAULT_ALPHA_KNEE if alpha_knee is None else alpha_knee) / 2
    ell = np.maximum(np.arange(lmax + 1.0), 1)
    white = noise_uk_arcmin * ARCMIN
    atmosphere = white * ((0.0 if ell_knee is None else ell_knee) / ell) ** exponent
    identity = np.eye(band_count)[..., None]
    correlation = np.maximum(identity, settings.atmosphere_correlation)
    return identity * white**2 + correlation * atmosphere * atmosphere[:, None]


def _check_value_count(values: Sequence[object], band_count: int, key: str) -> None:
    if len(values) != band_count:
        raise ValueError(f"{key} has {len(values)} values, but there are {band_count} bands")
