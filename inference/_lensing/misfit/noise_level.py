"""A test of the stated noise level against a map's highest multipoles, to the corners of its Fourier plane.

A foreground's C_l is constant, decreasing, or proportional to the fiducial, and the beam acts on it but not
on the noise. That bounds the noise. Where the model has no foreground, as in E and B by default, the
noise is measured directly.
"""

import logging

import numpy as np
from scipy.optimize import nnls

from skymuse.inference._lensing.misfit.field_forecast import FieldForecast
from skymuse.model._geometry.linear_operators import evaluate_response
from skymuse.model._observation.aliasing import compute_aliased_power
from skymuse.model._observation.observation import Observation
from skymuse.model._sky.spectra import FOREGROUND_LMAX

_MIN_ELL = 2500
_RING_COUNT, _MIN_MODES_PER_RING = 12, 50
# The relative misfit that a real sky may have in a ring.
_TOLERANCE = 0.03
# The accepted range of measured over stated noise power.
_MIN_RATIO, _MAX_RATIO = 0.6, 1.5
# A map with its own noise spectrum may be an ILC, whose foreground can rise with l as its weights change.
_MAX_RATIO_WITH_SPECTRUM = 4.0
# The limit for a polarised field that has no foreground to absorb an excess.
_MAX_RATIO_WITHOUT_FOREGROUND = 1.15
# Modes with a smaller fraction of the noise power have been removed by a low-pass filter.
_FILTERED_RATIO = 0.2
# Modes with a smaller transfer function are not used.
_MIN_TRANSFER = 0.8
_MIN_SIGNIFICANCE = 4


def estimate_noise_ratio(field: FieldForecast, modes: np.ndarray) -> float | None:
    """Return a field's measured over stated noise power if they conflict, from a gap-filled map's modes.

    Otherwise return None, and log a warning if the conflict may be due to a filter or to the foreground.
    """
    forecast = field.forecast
    observation, box = forecast.observation, forecast.box
    stated = (
        forecast.basis.select_field(observation.map_noise.evaluate_spectrum(box), field.field)
        / box.pixel_area
    )
    is_used = _select_modes(observation, stated)
    ring_count = min(_RING_COUNT, int(is_used.sum()) // _MIN_MODES_PER_RING)
    if ring_count < _RING_COUNT / 2:
        return None
    ell = box.ell[is_used]
    rings = np.digitize(ell, np.quantile(ell, np.linspace(0, 1, ring_count + 1)[1:-1]))
    mode_counts = np.bincount(rings)

    def average_by_ring(variances: np.ndarray) -> np.ndarray:
        """Return the mean in each ring of `variances` over the stated noise."""
        return np.bincount(rings, variances[is_used] / stated[is_used]) / mode_counts

    power = average_by_ring(np.abs(field.extract_modes(modes)) ** 2) / observation.sky_fraction
    if power.min() < _FILTERED_RATIO:
        return None
    templates = [stated, field.gain * field.extract_variance(forecast.lensed_variance)]
    has_foreground = field.field == "T" or not all(each.is_lensed for each in field.components.values())
    if has_foreground:
        templates.append(field.gain * field.extract_variance(forecast.variances.unlensed))
        templates.append(
            field.gain + compute_aliased_power(box, observation.history, [np.ones(FOREGROUND_LMAX)])
        )
    if field.field != "T":
        # E has no foreground whose aliased power would cover that of the CMB.
        templates.append(np.maximum(field.noise - stated, 0))
    errors = power * np.sqrt(1 / (observation.sky_fraction * mode_counts) + _TOLERANCE**2)
    design = np.column_stack([average_by_ring(template) for template in templates]) / errors[:, None]
    design[:, 1:] /= np.linalg.norm(design[:, 1:], axis=0) + 1e-300
    (ratio, *_), free_residual = nnls(design, power / errors)
    _, fixed_residual = nnls(design[:, 1:], power / errors - design[:, 0])
    if fixed_residual**2 - free_residual**2 < _MIN_SIGNIFICANCE**2:
        return None
    if np.any(power + _MIN_SIGNIFICANCE * errors < 1):
        return float(power.min())
    instrument = observation.instrument if field.field == "T" else observation.instrument.build_polarised()
    is_white = instrument.noise_cl is None and observation.map_noise.realisations is None
    max_ratio = _MAX_RATIO if is_white else _MAX_RATIO_WITH_SPECTRUM
    if ratio > (max_ratio if has_foreground else _MAX_RATIO_WITHOUT_FOREGROUND):
        return ratio
    if not _MIN_RATIO < ratio < _MAX_RATIO:
        logging.getLogger("skymuse").warning(
            "The map's smallest scales suggest %.2f times the stated noise power%s. Unless it was smoothed, "
            "or its foreground's C_l is far from flat there, the noise or the beam is wrong.",
            ratio,
            field.location,
        )
    return None


def _select_modes(observation: Observation, stated: np.ndarray) -> np.ndarray:
    """Return True for the unfiltered modes above `_MIN_ELL`. `stated` is each mode's noise variance."""
    box = observation.box
    is_used = (box.ell > _MIN_ELL) & ~observation.cut
    is_used &= stated > _FILTERED_RATIO * np.median(stated[observation.band > 0])
    # Near a filter's cutoff, gaps and inpainting couple in more power than the noise has.
    is_used &= box.ell < observation.selection.fill_lmax
    if observation.instrument.mean_transfer is not None:
        is_used &= evaluate_response(observation.instrument.mean_transfer, box.ly, box.lx) > _MIN_TRANSFER
    return is_used
