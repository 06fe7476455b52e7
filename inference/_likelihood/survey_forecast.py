"""The Gaussian forecast of a survey's bandpower errors, lensing noise and delensing efficiency."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import eval_legendre

from skymuse.inference._lensing.gaussian.forecast import Forecast, compute_bin_ranges
from skymuse.inference._lensing.gaussian.foreground_slope import compute_variance_slope
from skymuse.inference._lensing.gaussian.hardening import HardeningOption, resolve_hardening
from skymuse.inference._likelihood.forecast_covariance import forecast_covariance
from skymuse.inference._likelihood.tables import MAX_RELATIVE_ERROR, build_bandpower_table
from skymuse.model import Bins, FlatSky, Instrument, InstrumentPriors, LensingModel
from skymuse.model._core.arguments import convert_real_number
from skymuse.model._defaults import FOREGROUND_SHAPE, HARDENING, LMAX, LMIN, Stokes
from skymuse.model._geometry.filters import pixel_window
from skymuse.model._geometry.flat_sky import ARCMIN
from skymuse.model._geometry.mode_matrices import transform_covariance
from skymuse.model._sky.foreground_shape import ShapeOption, compute_default_prior_std
from skymuse.model._sky.spectra import (
    FOREGROUND,
    POTENTIAL,
    compute_lensed_variance,
    interpolate_spectrum,
)

MIN_AREA_DEG2, MAX_AREA_DEG2 = 1.0, 41253.0
# A product of two fields is not aliased below lmax.
_NYQUIST_OVER_LMAX = 1.5
# E and phi up to this multipole make nearly all of the lensing B modes, whatever lmax is.
_MIN_NYQUIST = 2000
# N_L needs low L, so its modes are closer than those of the costlier errors.
_NOISE_GRID_SIDE, _ERROR_GRID_SIDE = 384, 256
_MIN_LMAX = 300
# Arguments of `LensingModel` that describe one map's pixels, and not a survey.
_MAP_OPTIONS = ("mask", "history", "periodic", "curved", "spherical", "distortion", "pixel_window", "spectra")


class SurveyForecast(NamedTuple):
    """The result of `forecast_survey`.

    Attributes
    ----------
    bandpowers : pandas.DataFrame
        One row for each bin, with the columns of `bandpower_table`. Each amplitude is 1.
    covariance : pandas.DataFrame
        The covariance of the amplitudes, labelled by parameter, with all other parameters marginalised.
    noise : pandas.DataFrame
        One row for each L from 2 to `lmax`: ``ell``, the fiducial ``cl_kappa``, and the N_L of the
        convergence for the ``quadratic`` and the ``iterative`` estimator. N_L is infinite without a response.
    delensing : pandas.DataFrame or None
        None for temperature alone. Otherwise one row for each l from 2 to `lmax`: ``ell``, the lensing B
        power ``cl_bb`` in uK^2 sr, and the fraction of it that the template of the ``quadratic`` and of the
        ``iterative`` estimator removes.
    """

    bandpowers: pd.DataFrame
    covariance: pd.DataFrame
    noise: pd.DataFrame
    delensing: pd.DataFrame | None


def forecast_survey(
    instrument: Instrument,
    area_deg2: float,
    *,
    stokes: Stokes = "T",
    lmin: float = LMIN,
    lmax: float = LMAX,
    pixel_arcmin: float | None = None,
    bins: Bins | None = None,
    foreground_shape: ShapeOption = FOREGROUND_SHAPE,
    hardening: HardeningOption = HARDENING,
    **options: Any,
) -> SurveyForecast:
    """Forecast a fit from the solver's Gaussian approximations, without simulations.

    The sky is flat, the noise is uniform, and no information is lost at holes. Errors include the
    variance of the survey's mean convergence.

    Parameters
    ----------
    instrument : Instrument
        The beam and noise of one band.
    area_deg2 : float
        The unmasked area, from 1 to 41253 square degrees.
    stokes : {"T", "QU", "TQU"}
        The Stokes parameters that are fitted.
    lmin, lmax : float
        The range of the map's multipoles that is used. `lmax` is at least 300.
    pixel_arcmin : float, optional
        The side of the pixels whose window smooths and aliases the sky. By default there is no pixel window.
    bins : Bins, optional
        The bins of each spectrum. By default `Bins.for_area`, as in a fit.
    foreground_shape : {"fitted", "fixed"} or float
        As for `LensingModel`.
    hardening : {"auto", "none", "source", "profile", "both"} or float
        As for `DataSpaceSolver`. It applies to the errors, to N_L and to the delensing efficiency.
    **options
        Further arguments of `LensingModel`, such as ``foregrounds``, ``fiducial`` and ``instrument_priors``.

    Returns
    -------
    SurveyForecast
        The tables of bandpowers, their covariance, N_L and the delensing efficiency.

    Raises
    ------
    ValueError
        If an argument is out of range or describes one map's pixels, or a bin is too narrow.
    """
    area_deg2, lmax = convert_real_number(area_deg2, "area_deg2"), convert_real_number(lmax, "lmax")
    if not MIN_AREA_DEG2 <= area_deg2 <= MAX_AREA_DEG2:
        raise ValueError(f"area_deg2 must be from {MIN_AREA_DEG2:g} to {MAX_AREA_DEG2:g}, got {area_deg2:g}")
    if not _MIN_LMAX <= lmax < np.inf:
        raise ValueError(f"lmax must be finite and at least {_MIN_LMAX}, got {lmax:g}")
    if not isinstance(instrument, Instrument):
        raise ValueError("instrument must be one Instrument: for several bands, give the noise of their ILC")
    map_options = [name for name in _MAP_OPTIONS if name in options]
    map_options += [
        name
        for name in ("inverse_variance", "splits", "noise_realisations")
        if getattr(instrument, name) is not None
    ]
    if map_options:
        raise ValueError(f"a forecast is of a uniform survey of area_deg2, so it takes no {map_options[0]}")

    history = [instrument.beam]
    if pixel_arcmin is not None:
        pixels = FlatSky((_NOISE_GRID_SIDE,) * 2, pixel_arcmin)
        if lmax > pixels.nyquist:
            raise ValueError(
                f"lmax {lmax:g} is above {pixels.nyquist:.0f}, the Nyquist multipole of "
                f"pixel_arcmin {pixel_arcmin}"
            )
        history.append(replace(pixel_window(pixels), pixel=pixels.pixel))
    if foreground_shape == "fitted":
        foreground_shape = compute_default_prior_std(area_deg2)
    # The polarisation angle changes no spectrum, so it is fixed to save time.
    options.setdefault("instrument_priors", InstrumentPriors(polarisation_angle_deg=0.0))
    model, coarse_model = (
        LensingModel(
            FlatSky((side, side), np.pi / max(_NYQUIST_OVER_LMAX * lmax, _MIN_NYQUIST) / ARCMIN),
            instrument,
            stokes=stokes,
            lmin=lmin,
            lmax=lmax,
            bins=bins or Bins.for_area(area_deg2, lmin, lmax),
            foreground_shape=foreground_shape,
            history=history,
            periodic=True,
            **options,
        )
        for side in (_NOISE_GRID_SIDE, _ERROR_GRID_SIDE)
    )
    forecast = Forecast(model)
    slopes = resolve_hardening(hardening, model)
    if slopes is None:
        slopes = (compute_variance_slope(forecast, forecast.variances.by_name[FOREGROUND]),)
    delensed = forecast.iterate_delensing(slopes)
    information = {
        "quadratic": forecast.compute_quadratic_information(forecast.lensed_variance, slopes),
        "iterative": forecast.compute_quadratic_information(delensed, slopes),
    }
    return SurveyForecast(
        *_tabulate_bandpowers(coarse_model, slopes, area_deg2),
        _tabulate_noise(forecast, information),
        _tabulate_delensing(forecast, information) if forecast.basis.is_polarised else None,
    )


def _tabulate_bandpowers(
    model: LensingModel, slopes: Sequence[float], area_deg2: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the table of bandpowers, and the covariance of their amplitudes."""
    box = model.observation.box
    bins = pd.DataFrame(compute_bin_ranges(model)).set_index("name").rename_axis("parameter")
    # The grid's modes sample an annulus unevenly, so each bin's variance is scaled to its true mode count.
    lower_edges = np.where(bins.spectrum.duplicated() | (bins.spectrum != POTENTIAL), bins.ell_min, 0)
    upper_edges = np.minimum(bins.ell_max.to_numpy(), box.nyquist)
    counts = np.array(
        [
            np.sum(box.multiplicity * ((box.ell >= low) & (box.ell < high)))
            for low, high in zip(lower_edges, upper_edges, strict=True)
        ]
    )
    if (counts <= 1).any():
        raise ValueError(
            f"the bin {bins.index[counts <= 1][0]} has no modes on the forecast's grid, whose multipoles are "
            f"{box.lx[0, 1]:.0f} apart and end at {box.nyquist:.0f}: widen or remove it"
        )
    factors = np.sqrt(counts / (box.area * (upper_edges**2 - lower_edges**2) / (4 * np.pi)))
    area = np.radians(1) ** 2 * area_deg2
    convergence_std = _compute_mean_convergence_std(model.components[POTENTIAL].fiducial, area)
    names, matrix = forecast_covariance(model, slopes, area_deg2, convergence_std)
    covariance = pd.DataFrame(matrix, names, names).loc[bins.index, list(bins.index)] * np.outer(
        factors, factors
    )
    errors = np.sqrt(np.diag(covariance))
    table = build_bandpower_table(bins, np.ones(len(bins)), errors, errors < MAX_RELATIVE_ERROR)
    return table, covariance.rename_axis("parameter")


def _compute_mean_convergence_std(potential: np.ndarray, area: float) -> float:
    """Return the standard deviation of the mean convergence in a spherical cap of `area` sr."""
    ell, cosine = np.arange(2, len(potential)), 1 - min(area / (2 * np.pi), 2)
    cap = (eval_legendre(ell - 1, cosine) - eval_legendre(ell + 1, cosine)) / ((2 * ell + 1) * (1 - cosine))
    spectrum = potential[2:] * (ell * (ell + 1.0) / 2) ** 2
    return float(np.sqrt((2 * ell + 1) / (4 * np.pi) @ (spectrum * cap**2)))


def _tabulate_noise(forecast: Forecast, information: dict[str, np.ndarray]) -> pd.DataFrame:
    """Return the convergence's spectrum, and its N_L for each estimator's `information` on phi."""
    box, ell = forecast.box, _list_multipoles(forecast)
    potential = interpolate_spectrum(forecast.model.components[POTENTIAL].fiducial, ell)
    table = pd.DataFrame({"ell": ell, "cl_kappa": potential * (ell * (ell + 1.0) / 2) ** 2})
    to_kappa = 4 / (box.pixel_area * np.where(box.ell > 0, box.ell, np.inf) ** 4)
    for name, values in information.items():
        table[name] = 1 / pd.Series(_average_over_angle(box, values * to_kappa, ell))
    return table


def _tabulate_delensing(forecast: Forecast, information: dict[str, np.ndarray]) -> pd.DataFrame:
    """Return the lensing B power, and the fraction of it in each estimator's template.

    A template is the lensing of the Wiener-filtered E modes by the Wiener-filtered phi.
    """
    box, basis, ell = forecast.box, forecast.basis, _list_multipoles(forecast)
    unlensed, potential = forecast.variances.lensed, forecast.variances.potential

    def compute_b_power(e_variance: np.ndarray, phi_variance: np.ndarray) -> np.ndarray:
        lensed = compute_lensed_variance(box, basis.embed_variance(e_variance, "EE"), phi_variance)
        return _average_over_angle(box, basis.extract_variance(lensed, "BB") * box.pixel_area, ell)

    e_variance = basis.extract_variance(unlensed, "EE")
    measured_variance = basis.extract_variance(transform_covariance(unlensed, forecast.delensed_weight), "EE")
    table = pd.DataFrame({"ell": ell, "cl_bb": compute_b_power(e_variance, potential)})
    for name, values in information.items():
        recovered = potential**2 * values / (1 + potential * values)
        table[name] = compute_b_power(np.minimum(measured_variance, e_variance), recovered) / table.cl_bb
    return table


def _list_multipoles(forecast: Forecast) -> np.ndarray:
    return np.arange(2, int(forecast.observation.lmax) + 1)


def _average_over_angle(box: FlatSky, values: np.ndarray, ell: np.ndarray) -> np.ndarray:
    """Return the mean of `values` in annuli as wide as the grid's spacing, interpolated to `ell`."""
    annuli = np.rint(box.ell / box.lx[0, 1]).astype(int).ravel()
    counts, ell_sums, sums = (
        np.bincount(annuli, (box.multiplicity * each).ravel())[1:]
        for each in (np.ones_like(values), box.ell, values)
    )
    return np.interp(ell, ell_sums / counts, sums / counts)
