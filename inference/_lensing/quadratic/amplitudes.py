"""The parameters through which the quadratic estimator's simulations are matched to a map."""

from collections.abc import Mapping
from copy import copy

import numpy as np
from jax import Array

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.model import LensingModel
from skymuse.model._core.sites import sample_nominal_normal
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import multiply_matrices, transform_covariance, transpose_matrices
from skymuse.model._observation.instrument_priors import ANGLE_SITE
from skymuse.model._sky.components import CrossSpectrum
from skymuse.model._sky.spectra import CMB, CROSS, E_MODES, POTENTIAL

# A factor on the fiducial TE. The response of TE and TB is proportional to it, and `A_TE` is only a shift.
CROSS_SCALE_SITE = "TE_scale"


class _ScaledCrossSpectrum(CrossSpectrum):
    """A TE spectrum with the additional site `CROSS_SCALE_SITE`."""

    def sample_spectrum(self) -> Array:
        scale = sample_nominal_normal(CROSS_SCALE_SITE, 1.0, 1.0)
        return super().sample_spectrum() + (scale - 1) * cast_to_default_dtype(self.fiducial)


def build_simulator(model: LensingModel) -> LensingModel:
    """Return a model whose `draw` accepts all the sites of `complete_amplitudes`."""
    if CROSS not in model.components:
        return model
    tables = {name: component.fiducial for name, component in model.components.items()}
    simulator = copy(model)
    simulator.components = {
        **model.components,
        CROSS: _ScaledCrossSpectrum(tables, model.components[CROSS].edges),
    }
    return simulator


def complete_amplitudes(model: LensingModel, amplitudes: Mapping[str, float]) -> dict[str, float]:
    """Return `amplitudes` with 1 for each omitted site, and without the angle, which is not simulated."""
    sites = [component.amplitude_site for component in model.components.values()]
    sites += [CROSS_SCALE_SITE] if CROSS in model.components else []
    if unknown := sorted(amplitudes.keys() - {*sites, ANGLE_SITE}):
        raise ValueError(f"amplitudes has the key {unknown[0]!r}, which is not one of {sites}")
    return {site: float(amplitudes.get(site, 1.0)) for site in sites}


def build_spectra(model: LensingModel, amplitudes: Mapping[str, float]) -> dict[str, np.ndarray]:
    """Return the C_l of each component at the result of `complete_amplitudes`."""
    spectra = {}
    for name, component in model.components.items():
        amplitude = amplitudes[component.amplitude_site]
        spectra[name] = amplitude * component.fiducial
        if name == CROSS:
            shift = (amplitude - 1) * component.template
            spectra[name] = amplitudes[CROSS_SCALE_SITE] * component.fiducial + shift
    return spectra


def build_power_templates(forecast: Forecast) -> dict[str, np.ndarray]:
    """Return the derivative of the sky's covariance by each log-amplitude except that of PP, by site.

    For ``A_TE``, it is the derivative by the amplitude itself.
    """
    basis = forecast.basis
    templates: dict[str, np.ndarray] = {}
    for name, component in forecast.model.components.items():
        site = component.amplitude_site
        if name == CROSS:
            variances = {site: forecast.cross_template, CROSS_SCALE_SITE: forecast.variances.by_name[name]}
        elif name in (CMB, E_MODES):
            variances = {site: basis.extract_variance(forecast.lensed_variance, name)}
        else:
            variances = {} if name == POTENTIAL else {site: forecast.variances.by_name[name]}
        templates |= {
            key: basis.embed_variance(each, component.field_pair) for key, each in variances.items()
        }
    return templates


def build_angle_template(forecast: Forecast) -> np.ndarray:
    """Return the derivative of a polarised sky's covariance by the polarisation angle, per degree."""
    stokes = forecast.basis.stokes
    generator = np.zeros((len(stokes), len(stokes), 1, 1))
    generator[-1, -2], generator[-2, -1] = np.radians(2), -np.radians(2)
    generator = transform_covariance(forecast.observation.geometry.central_rotation, generator)
    product = multiply_matrices(generator, forecast.lensed_variance + forecast.variances.unlensed)
    return product + transpose_matrices(product)
