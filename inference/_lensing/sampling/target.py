"""The whitened lensing posterior, as a target for `HMC` and as a NumPyro model for other samplers."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from scipy.fft import irfft2, rfft2

from skymuse.inference._hmc.density import Target, build_sampling_problem, build_target
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.sampling.coordinates import WhitenedLensing
from skymuse.inference._problem.problem import Problem
from skymuse.inference._problem.sites import Model, ModelError
from skymuse.model import LensingModel
from skymuse.model._lensing_model.observed_map import ObservedMap, ObservedSphere

# The largest bias of any amplitude, in sigma, from noise that is not stationary.
_MAX_NOISE_BIAS = 0.3
_WARMUP_DRAWS = 50


def whitened(
    model: Callable[..., Any], /, *args: Any, init: Mapping[str, ArrayLike] | None = None, **kwargs: Any
) -> Model:
    """Reparameterise a lensing model's posterior for use with `numpyro.infer.MCMC`.

    Parameters
    ----------
    model : callable
        A `LensingModel`, or a NumPyro model that wraps one.
    *args, **kwargs
        Its arguments, such as ``data=``.
    init : mapping of str to array_like, optional
        Values of the parameters near the posterior's peak, by site.

    Returns
    -------
    callable
        A NumPyro model of no arguments. Its one site, "position", is close to a unit normal, and the
        model's own sites are deterministic.

    Raises
    ------
    ValueError
        If JAX is not in float64, the noise is not stationary, or the model is not Gaussian given phi.
    """
    if not jax.enable_x64.value:
        raise ValueError(
            "a float32 log-density cannot resolve a sampler's energies: call numpyro.enable_x64()"
        )
    problem = build_sampling_problem(model, args, kwargs, None)
    return _build_whitened_model(problem, init or {})


@build_target.register
def _build_lensing_target(_: ObservedMap, problem: Problem, init: Mapping[str, ArrayLike]) -> Target:
    model = _build_whitened_model(problem, init)
    return Target(model, model.draw_start, _WARMUP_DRAWS, is_whitened=True)


# The whitened coordinates are those of a flat map.
build_target.register(ObservedSphere, build_target.dispatch(object))


def _build_whitened_model(problem: Problem, init: Mapping[str, ArrayLike]) -> WhitenedLensing:
    for name in problem.roles.data:
        if isinstance(distribution := problem.sites[name].distribution, ObservedMap):
            if distribution.model.is_spherical:
                raise ModelError("whitened coordinates are for a flat map: sample the model itself")
            _check_noise(distribution.model)
    return WhitenedLensing(problem, init)


def _check_noise(model: LensingModel) -> None:
    """Raise a `ModelError` if the noise plus its fill is far from stationary, as it is unless white."""
    observation, box = model.observation, model.observation.box
    if not observation.map_noise.is_stationary:
        raise ModelError("a sampler needs stationary noise, stated by a level or a spectrum: use MUSE")
    overlap = irfft2(np.sum(np.abs(rfft2(observation.noise_weights)) ** 2, axis=0), box.shape) / box.size
    excess = rfft2(overlap * irfft2(observation.noise, box.shape)).real - observation.noise
    forecast, basis = Forecast(model), observation.basis
    variance = basis.extract_diagonal(forecast.map_variance)
    if basis.is_polarised:
        # Given phi, the lensing B modes are known, and do not dilute the error of the noise.
        variance[-1] = observation.noise[-1]
    relative_excess = excess / np.where(observation.band > 0, variance, np.inf)
    bias = np.sqrt(np.sum(box.multiplicity * relative_excess**2) / 2)
    if bias > _MAX_NOISE_BIAS:
        cause = (
            "is not filled in" if observation.selection.noise_fill_seed is None else "is too far from white"
        )
        raise ModelError(
            f"the noise of this masked map {cause}, which could bias a sampler by {bias:.1f} sigma: "
            "MUSE corrects for that, and `coverage` checks it"
        )
