"""A lensing fit as bandpowers, with windows from a Gaussian forecast of how MUSE's scores respond.

The windows combine the scores' responses so that each bin of the fiducial gives exactly its own amplitude.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from skymuse.inference._lensing.gaussian.forecast import Forecast, compute_bin_ranges
from skymuse.inference._likelihood.bandpowers import FIT_THEORY, Bandpowers
from skymuse.inference._likelihood.linearisation import (
    get_site_name,
    get_window_length,
    invert_responses,
    linearise_fit,
)
from skymuse.inference._likelihood.windows import Windows
from skymuse.inference._muse.result import Result
from skymuse.model import LensingModel
from skymuse.model._cosmology.components import Component
from skymuse.model._observation.instrument_priors import BEAM_SITE, EFFICIENCY_SITE, GAIN_SITE
from skymuse.model._sky.spectra import B_MODES, CROSS, FOREGROUND, POTENTIAL

if TYPE_CHECKING:
    import xarray

# Signal plus noise stays this many sigma above zero.
_MIN_TOTAL_SIGMAS = 4.0
# The instrument's parameters whose priors widen the bandpowers' errors.
_INSTRUMENT_SITES = (GAIN_SITE, EFFICIENCY_SITE, BEAM_SITE)


def fit_bandpowers(model: LensingModel, result: Result) -> Bandpowers:
    """Convert a MUSE fit to bandpowers for a `Likelihood`.

    Parameters
    ----------
    model : LensingModel
        The model that was fitted.
    result : Result
        Its result, with all of its bandpowers.

    Returns
    -------
    Bandpowers
        Those of PP, and of the unlensed TT, EE, TE and BB that the model has. Foregrounds and the
        instrument's parameters are marginalised. So is BB, if it includes a foreground's B modes.

    Raises
    ------
    ValueError
        If the model has its own `spectra`, or `result` is not its fit by MUSE.
    """
    return build_stored_bandpowers(build_window_group(model, result), result)


def build_window_group(model: LensingModel, result: Result) -> "xarray.Dataset":
    """Return all that a likelihood needs from the model, as the group "windows" of a result file."""
    import xarray

    bins = {row.name: row for row in compute_bin_ranges(model)}
    if (
        POTENTIAL not in model.binned_components
        or result.record.solver == "quadratic"
        or bins.keys() - set(result.names)
    ):
        raise ValueError("windows need the result of MUSE for all the bandpowers of this same model")
    linearisation = linearise_fit(model, result)
    names, point, forecast, spectra, units, _, prior_precision, _ = linearisation
    model, window_length = forecast.model, get_window_length(model)
    sky_fraction = model.observation.sky_fraction
    responses, inverse = invert_responses(linearisation, sky_fraction)
    rows = [names.index(name) for name in bins]
    inverse = inverse[rows]
    spectra, units = spectra[:, :window_length], units[:, :window_length]
    windows = (inverse @ responses).reshape(-1, *spectra.shape) / np.where(units > 0, units, np.inf)
    # The fit has already subtracted a component that has its own spectrum function, and marginalised its
    # parameters. Without a free amplitude its window would not sum to zero, and would add it again.
    windows[:, [name not in model.binned_components for name in model.components]] = 0

    totals, variances = _forecast_bin_moments(forecast)
    columns: dict[str, Any] = {
        name: [getattr(row, name) for row in bins.values()]
        for name in ("ell_min", "ell_max", "ell", "cl", "offset")
    }
    columns |= {
        "total": point[rows] * totals,
        "variance": point[rows] ** 2 * variances,
        "expansion_point": point[rows],
        # TE is not proportional to its amplitudes, so an amplitude is its window's sum plus a constant.
        "intercept": (point[rows] - np.tensordot(windows, spectra, 2)) * (CROSS in model.components),
    }
    group = xarray.Dataset(
        {name: ("parameter", values) for name, values in columns.items()}
        | {"window": (("parameter", "spectrum", "multipole"), windows)}
        | {"expansion_spectra": (("spectrum", "multipole"), spectra)},
        {"parameter": list(bins), "spectrum": list(model.components)},
    )
    if indices := [index for index, name in enumerate(names) if get_site_name(name) in _INSTRUMENT_SITES]:
        # The change of each amplitude if one of these parameters is one prior sigma from its prior's mean.
        errors = inverse[:, indices] * np.maximum(np.diag(prior_precision)[indices], 0) ** 0.5 / sky_fraction
        group["instrument_error"] = (("parameter", "instrument_parameter"), errors)
        group.coords["instrument_parameter"] = [names[index] for index in indices]
    foreground_fields = {each.field for name, each in model.components.items() if name not in FIT_THEORY}
    if B_MODES in model.components and "E" in foreground_fields and "B" not in foreground_fields:
        group.attrs["bb_includes_foreground"] = 1
    return group


def build_stored_bandpowers(group: "xarray.Dataset", result: Result) -> Bandpowers:
    """Return the bandpowers of the CMB and of PP, from a result and its `build_window_group`."""
    from scipy import sparse

    rows, cl = [result.names.index(name) for name in group["parameter"].values], group["cl"].values
    amplitudes, mc_covariance = result.values[rows], result.mc_covariance[np.ix_(rows, rows)]
    covariance = result.covariance[np.ix_(rows, rows)] + mc_covariance
    # An error grows with the power at which it was measured, so a low estimate would get too much weight.
    variance, shift = np.diag(covariance), amplitudes - group["expansion_point"].values
    total = group["total"].values * np.maximum(variance / group["variance"].values, 1)
    total = np.maximum(total, _MIN_TOTAL_SIGMAS * np.sqrt(variance) - np.minimum(shift, 0))
    estimate = cl * (amplitudes - np.asarray(group.get("intercept", 0)))
    spectrum = np.array(result.get_metadata("spectrum"))[rows].astype(str)

    instrument_names, instrument_covariance = [], None
    if "instrument_error" in group:
        instrument_names = group["instrument_parameter"].values.tolist()
        instrument_errors = cl[:, None] * group["instrument_error"].values
        instrument_covariance = instrument_errors @ instrument_errors.T

    matrices, pairs, assumed = {}, {}, {}
    for name in group["spectrum"].values.tolist():
        foreground = Component(name, "foreground")
        key, pair = FIT_THEORY.get(name, (name, (foreground, foreground)))
        pairs[key] = pair
        matrices[key] = sparse.csr_array(cl[:, None] * group["window"].sel(spectrum=name).values)
        if name == FOREGROUND or name not in FIT_THEORY:
            assumed[key] = group["expansion_spectra"].sel(spectrum=name).values
    bandpowers = Bandpowers(
        spectrum,
        group["ell"].values,
        group["ell_min"].values,
        group["ell_max"].values,
        estimate=estimate,
        covariance=covariance * np.outer(cl, cl),
        windows=Windows(matrices, pairs, assumed),
        offset=np.where(spectrum == CROSS, 0, cl * (total + shift) - estimate),
        mc_covariance=mc_covariance * np.outer(cl, cl),
        instrument_covariance=instrument_covariance,
        instrument_parameters=tuple(dict.fromkeys(map(get_site_name, instrument_names))),
        fiducial=estimate + cl * (1 - amplitudes),
        intercept=np.asarray(group.get("offset", 0)) + cl * amplitudes - estimate,
    )
    bandpowers = bandpowers.move_covariance(estimate - cl * shift, estimate)
    excluded = [*assumed, *([B_MODES] if group.attrs.get("bb_includes_foreground") else [])]
    return bandpowers.select([name for name in dict.fromkeys(spectrum) if name not in excluded])


def _forecast_bin_moments(forecast: Forecast) -> tuple[np.ndarray, np.ndarray]:
    """Return each bin's signal plus noise over its signal, and the variance of its log-amplitude."""
    totals, variances = [], []
    for name, component in forecast.model.binned_components.items():
        bins = component.find_bins(forecast.box.ell).ravel()
        weights = forecast.compute_amplitude_information(name)
        information = np.bincount(bins, weights.ravel())
        totals.append(information / np.bincount(bins, (weights * forecast.signal_fractions[name]).ravel()))
        variances.append(1 / (forecast.observation.sky_fraction * information))
    return np.concatenate(totals), np.concatenate(variances)
