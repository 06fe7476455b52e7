"""The coordinates of the components in E and B, given the parameters, phi and the temperature.

Their conditional posterior is Gaussian. Its mean is approximated by one Newton step from the MAP, and its
covariance by that of an unlensed sky.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.sampling.mode_scales import compute_inverse, compute_root, sum_log_scales
from skymuse.inference._lensing.sampling.sky_posterior import SkyPosterior
from skymuse.inference._problem.problem import Values
from skymuse.model._geometry.linear_operators import multiply_filter_responses, multiply_responses
from skymuse.model._geometry.mode_matrices import (
    factorise_matrices,
    invert_matrices,
    multiply_matrices,
    transform_covariance,
)
from skymuse.model._lensing.operators import map_over_stokes
from skymuse.model._lensing_model.observed_map import ParameterState
from skymuse.model._sky.components import compute_mode_variances
from skymuse.model._sky.spectra import CMB, CROSS, E_MODES, POTENTIAL


class PolarisationCoordinates:
    """An affine map from unit normals to the components in E and B.

    Parameters
    ----------
    forecast
        The Gaussian approximations at the reference parameters.
    data
        The map, in uK.
    map_modes
        The modes of the joint MAP at those parameters, by the name of each component.
    """

    def __init__(self, forecast: Forecast, data: Array, map_modes: dict[str, np.ndarray]) -> None:
        self._model, self._box, self._basis = forecast.model, forecast.box, forecast.basis
        model, observation = forecast.model, forecast.observation
        self._components = {name: each for name, each in model.components.items() if each.field != "T"}
        self._fields = {name: model.fields.by_name[name] for name in self._components}
        self._map_modes = map_modes
        self._inverse_noise = 1 / np.where(observation.band > 0, observation.noise, np.inf)

        variance = forecast.variances.by_name[E_MODES]
        self._e_posterior = SkyPosterior(observation, self._fields[E_MODES], variance, data, "E")
        weight = observation.transfer**2 * self._basis.select_field(self._inverse_noise, "E")
        self._inverse_unmasked_std = np.sqrt(weight + 1 / np.where(variance > 0, variance, np.inf))

        identity, in_band = np.eye(len(model.stokes))[:, :, None, None], observation.band > 0
        root = factorise_matrices(invert_matrices(np.where(in_band, forecast.delensed_weight, identity)))
        root = np.where(in_band, multiply_matrices(forecast.transfer, root), identity)
        self._data_whitening = in_band * invert_matrices(root)

    def compute_latents(
        self,
        state: ParameterState,
        phi: Array,
        coordinates: Values,
        compute_energy: Callable[[Values], Array],
    ) -> tuple[Values, Array]:
        """Return the coefficients by site, and the log-determinant of their Jacobian.

        `phi` holds modes, and `coordinates` are by the name of each component. `compute_energy` returns minus
        the log posterior of such coefficients, with all other sites fixed.
        """
        fields, box = self._fields, self._box
        sites = {name: each.site for name, each in self._components.items()}
        start = self._map_modes | {E_MODES: self._displace_e_modes(phi)}
        latents = {sites[name]: field.from_modes(jnp.asarray(start[name])) for name, field in fields.items()}
        gradients = jax.grad(compute_energy)(latents)

        white = {name: field.to_white_modes(coordinates[name]) for name, field in fields.items()}
        # The mask widens the posterior of E by an operator that is constant, as is its determinant.
        white[E_MODES] = self._inverse_unmasked_std * self._e_posterior.compute_fluctuation(
            coordinates[E_MODES]
        )
        variances = self._compute_conditional_variances(state)
        transfer = multiply_filter_responses(state.history, box.ly, box.lx)
        log_jacobian = jnp.zeros(())
        for letter in "EB":
            stds = {
                name: compute_root(variances[name])
                for name, each in self._components.items()
                if each.field == letter
            }
            weight = transfer**2 * self._basis.select_field(self._inverse_noise, letter)
            precision = 1 + weight * sum(variances[name] for name in stds)
            apply_root = partial(_apply_covariance_root, stds, weight / (precision + jnp.sqrt(precision)))
            # `from_modes` divides by the reference's rms, so this is its transpose.
            prior_gradients = {
                name: std
                * compute_inverse(fields[name].reference_rms)
                * fields[name].to_white_modes(gradients[sites[name]])
                for name, std in stds.items()
            }
            newton_step = apply_root(prior_gradients)
            offsets = apply_root({name: white[name] - newton_step[name] for name in stds})
            for name, std in stds.items():
                latents[sites[name]] += fields[name].from_modes(std * offsets[name])
                log_jacobian += sum_log_scales(fields[name], std)
            log_jacobian -= jnp.sum(box.multiplicity * jnp.log(precision)) / 2
        return latents, log_jacobian

    def compute_whitened_powers(self, state: ParameterState) -> Array:
        """Return the elements of the delensed map's whitened covariance, apart from TT.

        Their shape is (elements, *box.ell.shape).
        """
        box = self._box
        variances = compute_mode_variances(box, self._model.components, state.spectra)
        response = multiply_matrices(self._data_whitening, multiply_responses(state.history, box.ly, box.lx))
        powers = transform_covariance(response, variances.lensed + variances.unlensed)
        return powers.reshape(-1, *box.ell.shape)[self._model.stokes.count("T") :]

    def _displace_e_modes(self, phi: Array) -> Array:
        """Return the E modes that `phi` lenses to nearly the same sky as that of the MAP."""
        box, basis = self._box, self._basis
        deflection = box.compute_gradient(self._map_modes[POTENTIAL] - phi)
        stokes = jnp.asarray(basis.embed_field(self._map_modes[E_MODES], "E")[-2:])
        lensed = box.to_modes(
            map_over_stokes(partial(self._model.fields.lensing.apply, box, deflection), stokes)
        )
        padded = jnp.pad(lensed, [(len(basis.stokes) - 2, 0), (0, 0), (0, 0)])
        return basis.select_field(basis.to_fields(padded), "E")

    def _compute_conditional_variances(self, state: ParameterState) -> Values:
        """Return the prior variance of each component, given the temperature."""
        variances = compute_mode_variances(self._box, self._model.components, state.spectra).by_name
        if CROSS in variances:
            variances[E_MODES] -= variances[CROSS] ** 2 * compute_inverse(variances[CMB])
        return variances


def _apply_covariance_root(stds: Values, shrinkage: Array, white: Values) -> Values:
    """Apply 1 - `shrinkage` s s' to each mode of `white`, where s is the vector of the components' `stds`.

    If their sum has the noise precision w, and p = 1 + w s's, the shrinkage w / (p + sqrt(p)) makes this the
    root of the posterior covariance in units of the prior. Its determinant is 1 / sqrt(p).
    """
    total = sum(std * white[name] for name, std in stds.items())
    return {name: white[name] - shrinkage * std * total for name, std in stds.items()}
