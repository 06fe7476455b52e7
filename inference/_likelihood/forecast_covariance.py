"""The covariance of a survey's bandpowers, from the Gaussian forecast of MUSE's H."""

from collections.abc import Sequence

import numpy as np

from skymuse.inference._likelihood.linearisation import (
    Linearisation,
    get_site_name,
    get_window_length,
    invert_responses,
    linearise_model,
)
from skymuse.model import LensingModel
from skymuse.model._observation.aliasing import compute_aliased_power
from skymuse.model._sky.foreground_shape import SHAPE_SITE
from skymuse.model._sky.spectra import CROSS, FOREGROUND, interpolate_spectrum


def forecast_covariance(
    model: LensingModel, slopes: Sequence[float], area_deg2: float, convergence_std: float
) -> tuple[list[str], np.ndarray]:
    """Return the names of the parameters, and their covariance at the fiducial spectra.

    The map covers `area_deg2`, whatever the size of the model's box, and is hardened with `slopes`.
    Its mean convergence, of standard deviation `convergence_std`, magnifies the lensed components.
    """
    linearisation = _add_aliased_shape(linearise_model(model, None, slopes))
    sky_fraction = np.radians(1) ** 2 * area_deg2 / model.observation.box.area
    responses, inverse = invert_responses(linearisation, sky_fraction, area_deg2)
    spectra, units = linearisation.spectra, linearisation.units
    # A convergence k changes C_l by k d(l^2 C_l) / dl / l, as in `magnify_spectrum`.
    changes = 2 * spectra + np.arange(spectra.shape[1]) * np.gradient(spectra, axis=1)
    changes *= np.array([[each.is_lensed or name == CROSS] for name, each in model.components.items()])
    changes = (changes / np.where(units > 0, units, np.inf))[:, : get_window_length(model)]
    shifts = convergence_std * inverse @ responses @ changes.ravel()
    return linearisation.names, (inverse + inverse.T) / (2 * sky_fraction) + np.outer(shifts, shifts)


def _add_aliased_shape(linearisation: Linearisation) -> Linearisation:
    """Add to the derivatives by the foreground's shape those of the power that the pixels alias.

    The shape's prior is wide above Nyquist, so this can double the variance of the foreground's amplitude.
    """
    forecast = linearisation.forecast
    model, box = forecast.model, forecast.box
    if model.foreground_shape is None:
        return linearisation
    derivatives, fiducial = linearisation.derivatives.copy(), model.components[FOREGROUND].fiducial
    is_in_band = model.observation.band > 0
    direct = (model.observation.transfer**2 * interpolate_spectrum(fiducial, box.ell))[is_in_band]
    annuli, indices = np.unique(np.rint(box.ell[is_in_band] / box.lx[0, 1]), return_inverse=True)
    rows = [index for index, name in enumerate(linearisation.names) if get_site_name(name) == SHAPE_SITE]
    for row, basis in zip(rows, model.foreground_shape.basis, strict=True):
        aliased = compute_aliased_power(box, model.observation.history, [fiducial * basis])[is_in_band]
        ratios = np.bincount(indices, aliased) / np.maximum(
            np.bincount(indices, direct), np.finfo(float).tiny
        )
        table = derivatives[row, list(model.components).index(FOREGROUND)]
        table += np.interp(np.arange(table.size), annuli * box.lx[0, 1], ratios)
    return linearisation._replace(derivatives=derivatives)
