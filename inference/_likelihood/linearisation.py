"""A lensing model's spectra and scores, linearised in its parameters."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import block_diag

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.solver.data_space import SLOPE_SETTING
from skymuse.inference._likelihood.band_information import compute_band_information
from skymuse.inference._likelihood.fitted_sites import FittedSites
from skymuse.inference._likelihood.score_response import ScoreResponse
from skymuse.inference._muse.result import Result
from skymuse.model import LensingModel, MultiBandModel, SkyComponent
from skymuse.model._geometry.linear_operators import multiply_responses
from skymuse.model._geometry.mode_matrices import is_matrix
from skymuse.model._sky.spectra import CMB, CROSS, FOREGROUND, POTENTIAL

# This far past lmax, all multipoles are taken to change as the last one does.
_MULTIPOLE_MARGIN = 500
# A smaller relative derivative of a spectrum is rounding error.
_MIN_DERIVATIVE = 1e-5


class Linearisation(NamedTuple):
    """A model's spectra, and their derivatives, at a fit's expansion point.

    Attributes
    ----------
    names, point
        The model's fitted parameters, and their values.
    forecast
        The Gaussian approximations there.
    spectra : numpy.ndarray, shape (components, multipoles)
        The C_l there.
    units : numpy.ndarray, shape (components, multipoles)
        What a change of each C_l is relative to: itself, or for TE its template.
    derivatives : numpy.ndarray, shape (parameters, components, multipoles)
        The relative derivatives. A parameter of the history counts as scaling the spectra before lensing.
    prior_precision : numpy.ndarray, shape (parameters, parameters)
        Minus the Hessian of the log prior.
    extra_information : numpy.ndarray, shape (parameters, parameters)
        The Fisher matrix, for the whole box, of any data besides the map that is delensed.
    """

    names: list[str]
    point: np.ndarray
    forecast: Forecast
    spectra: np.ndarray
    units: np.ndarray
    derivatives: np.ndarray
    prior_precision: np.ndarray
    extra_information: np.ndarray


def linearise_fit(model: LensingModel, result: Result) -> Linearisation:
    """Return `linearise_model` at the expansion point of `result`, with its hardening."""
    slopes = result.record.solver_settings.get(SLOPE_SETTING, ())
    return linearise_model(model, get_expansion_point(result), slopes)


def get_expansion_point(result: Result) -> dict[str, float]:
    """Return the value of each parameter at which `result` was simulated, by name."""
    return dict(zip(result.record.names, result.record.expansion_point, strict=True))


def get_window_length(model: LensingModel) -> int:
    """Return the number of multipoles, from 0, that a window spans."""
    return int(max(model.observation.lmax, model.components[POTENTIAL].edges[-2])) + _MULTIPOLE_MARGIN + 1


def get_site_name(element_name: str) -> str:
    """Return the site of a parameter's element, such as "beam_modes" for "beam_modes[1]"."""
    return element_name.partition("[")[0]


def invert_responses(
    linearisation: Linearisation, sky_fraction: float, area_deg2: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores' responses to each C_l, and the inverse of H with the prior, for the whole box."""
    names, _, forecast, _, _, derivatives, prior_precision, extra_information = linearisation
    window_length = get_window_length(forecast.model)
    score_response = ScoreResponse(forecast, window_length, area_deg2)
    by_component = [
        score_response.compute_responses(name, derivatives[:, index])
        for index, name in enumerate(forecast.model.components)
    ]
    responses = np.sum(by_component, axis=0).reshape(len(names), -1)
    information = responses @ derivatives[..., :window_length].reshape(len(names), -1).T
    # A parameter such as an angle changes no spectrum, and under a uniform prior would make this singular.
    is_decoupled = (np.abs(derivatives).max(axis=(1, 2)) < _MIN_DERIVATIVE) & (np.diag(prior_precision) == 0)
    # Responses are those of the whole box, of which the map measures only a fraction.
    information += extra_information + prior_precision / sky_fraction + np.diag(is_decoupled)
    scale = np.diag(information)[:, None]
    return responses, np.linalg.inv(information / scale) / scale.T


def linearise_model(
    model: LensingModel, expansion_point: Mapping[str, float] | None, slopes: Sequence[float]
) -> Linearisation:
    """Differentiate the model's own NumPyro program. Sites that were not fitted stay at their prior means."""
    sites = FittedSites(model._sample_parameters, expansion_point)
    box = model.observation.box
    ell = np.arange(max(get_window_length(model), int(box.ell.max()) + 2))
    annulus_indices = np.rint(box.ell).astype(int).ravel()
    mode_counts = np.bincount(annulus_indices)
    annuli = np.flatnonzero(mode_counts)

    def average_over_angle(values: Array) -> Array:
        sums = jnp.bincount(annulus_indices, values.ravel(), length=mode_counts.size)
        return jnp.interp(ell, annuli, sums[annuli] / mode_counts[annuli])

    def pad_table(table: Array) -> Array:
        return jnp.pad(table, (0, ell.size))[: ell.size]

    def evaluate_model(point: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        """Return the relative observed spectra, then the spectra, units and transfer."""
        (tables, history), _ = sites.evaluate_program(point)
        transfer = jnp.asarray(multiply_responses(history, box.ly, box.lx))
        log_gains = dict.fromkeys("TEB", jnp.zeros(()))
        if model.has_sampled_history:
            for fields, power in _compute_field_powers(transfer).items():
                average = average_over_angle(power)
                log_gains |= dict.fromkeys(fields, jnp.log(jnp.where(average > 0, average, 1)) / 2)
        spectra, units, changes = [], [], []
        for name, component in model.components.items():
            spectrum = pad_table(tables[name])
            unit = pad_table(jnp.asarray(component.template, float)) if name == CROSS else spectrum
            divisor = jax.lax.stop_gradient(jnp.where(unit > 0, unit, jnp.inf))
            log_gain = 0 if name == POTENTIAL else sum(log_gains[field] for field in component.field_pair)
            # Dividing the tangent by the spectrum first keeps it within the range of float32.
            changes.append(spectrum / divisor + jax.lax.stop_gradient(spectrum / divisor) * log_gain)
            spectra.append(spectrum)
            units.append(unit)
        return jnp.stack(changes), (jnp.stack(spectra), jnp.stack(units), transfer)

    @jax.jit
    def differentiate_model(point: Array) -> tuple[Array, ...]:
        _, apply_jacobian, tables = jax.linearize(evaluate_model, point, has_aux=True)
        # One parameter at a time, since each has a tangent of the size of the transfer function.
        derivatives = jax.lax.map(apply_jacobian, jnp.eye(point.size))
        return *tables, derivatives, sites.compute_prior_precision(point)

    spectra, units, transfer, derivatives, prior_precision = (
        np.asarray(each, float) for each in differentiate_model(jnp.asarray(sites.point, float))
    )
    forecast = Forecast(model, dict(zip(model.components, spectra, strict=True)), transfer, slopes)
    linearisation = Linearisation(
        sites.names, sites.point, forecast, spectra, units, derivatives, prior_precision, 0 * prior_precision
    )
    if (
        isinstance(model, MultiBandModel)
        and "T" in model.stokes
        and (model.foregrounds or model.gain_std.any())
    ):
        return _add_bands(linearisation, model, expansion_point)
    return linearisation


def _add_bands(
    cmb: Linearisation, model: MultiBandModel, expansion_point: Mapping[str, float] | None
) -> Linearisation:
    """Return the linearisation of the compressed map, with the bands' residual as a further component."""
    bands = compute_band_information(model, expansion_point, cmb.spectra[list(model.components).index(CMB)])
    compressed_model = copy(model)
    residual = SkyComponent(FOREGROUND, bands.residual, spectrum=lambda fiducial: fiducial)
    compressed_model.components = {**model.components, FOREGROUND: residual}
    spectra, units = (np.vstack([tables, bands.residual]) for tables in (cmb.spectra, cmb.units))
    # A gain scales every spectrum of the CMB.
    gain_factors = np.divide(cmb.spectra, cmb.units, out=np.zeros_like(cmb.units), where=cmb.units > 0)
    gain_factors[list(model.components).index(POTENTIAL)] = 0
    band_derivatives = [bands.cmb_derivatives[:, None] * gain_factors, bands.residual_derivatives[:, None]]
    tables = dict(zip(compressed_model.components, spectra, strict=True))
    return Linearisation(
        cmb.names + bands.names,
        np.append(cmb.point, bands.point),
        Forecast(compressed_model, tables, hardening_slopes=cmb.forecast.hardening_slopes),
        spectra,
        units,
        np.vstack(
            [np.pad(cmb.derivatives, ((0, 0), (0, 1), (0, 0))), np.concatenate(band_derivatives, axis=1)]
        ),
        block_diag(cmb.prior_precision, bands.prior_precision),
        block_diag(cmb.extra_information, bands.extra_information),
    )


def _compute_field_powers(transfer: Array) -> dict[str, Array]:
    """Return the factor of `transfer` on the power of T, and on that of E and B, by the fields' letters.

    A rotation of the polarisation and leakage from T change neither: to first order, they change no
    isotropic spectrum of even parity.
    """
    if not is_matrix(transfer):
        return {"TEB": transfer**2}
    determinant = transfer[-2, -2] * transfer[-1, -1] - transfer[-2, -1] * transfer[-1, -2]
    return {"EB": jnp.abs(determinant)} | ({"T": transfer[0, 0] ** 2} if len(transfer) == len("TQU") else {})
