"""The coordinates of the temperature's components, given the parameters and phi.

The data fix the observed sky, and leave the lensed fields and phi on a thin, curved ridge. So that sky is a
coordinate, and the lensed fields are measured from the point on the ridge that it implies.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.sampling.mode_scales import (
    compute_inverse,
    compute_posterior_growth,
    compute_root,
    sum_log_scales,
)
from skymuse.inference._lensing.sampling.sky_posterior import SkyPosterior
from skymuse.inference._problem.problem import Values
from skymuse.inference._problem.sites import UnsuitableModelError
from skymuse.model._geometry.linear_operators import multiply_filter_responses
from skymuse.model._lensing_model.observed_map import ParameterState
from skymuse.model._sky.components import ModeVariances, compute_mode_variances
from skymuse.model._sky.spectra import CMB, POTENTIAL


class TemperatureCoordinates:
    """A triangular map from unit normals to the components in T. It uses only the map's temperature.

    Parameters
    ----------
    forecast
        The Gaussian approximations at the reference parameters.
    data
        The map, in uK.
    sky_fraction
        The observed fraction of the box.

    Raises
    ------
    UnsuitableModelError
        If a component has modes that the first of its kind, lensed or unlensed, lacks.
    """

    def __init__(self, forecast: Forecast, data: Array, sky_fraction: float) -> None:
        self._model, self._sky_fraction = forecast.model, sky_fraction
        model, observation, basis = forecast.model, forecast.observation, forecast.basis
        self._box, self._lensing = observation.box, model.fields.lensing
        emitting = [
            each for name, each in model.components.items() if name != POTENTIAL and each.field_pair == "TT"
        ]
        self._fields = {each.name: model.fields.by_name[each.name] for each in emitting}
        self._lensed_names = [each.name for each in emitting if each.is_lensed]
        self._unlensed_names = [each.name for each in emitting if not each.is_lensed]
        for first, *others in filter(None, (self._lensed_names, self._unlensed_names)):
            if any(
                self._fields[name].reference_rms[self._fields[first].reference_rms == 0].any()
                for name in others
            ):
                raise UnsuitableModelError(f"the components {others} have modes that {first} lacks")
        # The field whose coordinates describe the observed sky.
        self._sky_name = (self._unlensed_names or self._lensed_names)[0]

        self._reference = reference = self._select_temperature(forecast.variances)
        gain = observation.band * observation.transfer**2
        self._sky_weight = gain / np.where(gain > 0, basis.select_field(observation.noise, "T"), 1)
        lensed_variance = basis.extract_variance(forecast.lensed_variance, "TT")
        self._lensing_excess = lensed_variance / np.where(reference.lensed > 0, reference.lensed, np.inf) - 1
        self._sky_reference = np.asarray(jax.jit(self._compute_sky_variance)(reference))
        self._sky = SkyPosterior(observation, self._fields[self._sky_name], self._sky_reference, data)

    def compute_latents(self, state: ParameterState, phi: Array, coordinates: Values) -> tuple[Values, Array]:
        """Return the coefficients by site, and the log-determinant of their Jacobian.

        `phi` holds modes, and `coordinates` are by the name of each component.
        """
        fields, deflection = self._fields, self._box.compute_gradient(phi)
        variances, gain = self._evaluate_state(state)
        white = {name: field.to_white_modes(coordinates[name]) for name, field in fields.items()}
        scales = {}
        mean, scales[self._sky_name] = self._compute_sky_moments(variances, gain)
        fluctuation = scales[self._sky_name] * self._sky.compute_fluctuation(coordinates[self._sky_name])
        if self._unlensed_names:
            sky = mean + fluctuation
            weight = compute_inverse(variances.unlensed)
            # Uneven magnification samples the lensed field unevenly, which is then less well known.
            prior_fraction = 1 / (1 + variances.lensed * weight)
            widening = jnp.exp(self._compute_phi_moment(variances.potential, 4) * (1 - prior_fraction**2))
            scales[CMB] = compute_root(variances.lensed * prior_fraction * widening)
            lensed = (
                self._delens_modes(sky, phi, deflection, variances.lensed, weight, 0)
                + scales[CMB] * white[CMB]
            )
            totals = [
                (self._lensed_names, lensed),
                (self._unlensed_names, sky - self._lens_modes(deflection, lensed)),
            ]
        else:
            lensed = (
                self._delens_modes(mean, phi, deflection, variances.lensed, self._sky_weight, mean)
                + fluctuation
            )
            totals = [(self._lensed_names, lensed)]

        # The data constrain only the sum of the components of one kind. Given that, they follow their priors.
        modes = {}
        for (first, *others), remainder in totals:
            remaining_variance = sum(variances.by_name[name] for name in (first, *others))
            for name in others:
                variance = variances.by_name[name]
                fraction = variance * compute_inverse(remaining_variance)
                scales[name] = compute_root(variance * (1 - fraction))
                modes[name] = fraction * remainder + scales[name] * white[name]
                remainder = remainder - modes[name]
                remaining_variance = remaining_variance - variance
            modes[first] = remainder

        latents = {
            self._model.components[name].site: field.from_modes(modes[name]) for name, field in fields.items()
        }
        return latents, jnp.asarray(
            sum(sum_log_scales(field, scales[name]) for name, field in fields.items())
        )

    def compute_whitened_powers(self, state: ParameterState) -> Array:
        """Return the log of the map's variance, in shape (1, *box.ell.shape)."""
        variances, gain = self._evaluate_state(state)
        return jnp.log1p(gain**2 * self._compute_sky_variance(variances) * self._sky_weight)[None]

    def _evaluate_state(self, state: ParameterState) -> tuple[ModeVariances, Array]:
        """Return the variances in T, and the transfer function over that of the reference."""
        box, observation = self._box, self._model.observation
        gain = jnp.ones(())
        if self._model.has_sampled_history:
            is_measured = self._sky_weight > 0
            transfer = multiply_filter_responses(state.history, box.ly, box.lx)
            gain = jnp.where(
                is_measured, jnp.abs(transfer / np.where(is_measured, observation.transfer, 1)), 1
            )
        return self._select_temperature(
            compute_mode_variances(box, self._model.components, state.spectra)
        ), gain

    def _select_temperature(self, variances: ModeVariances) -> ModeVariances:
        lensed, unlensed = (
            sum(variances.by_name[name] for name in names)
            for names in (self._lensed_names, self._unlensed_names)
        )
        return variances._replace(lensed=lensed, unlensed=unlensed)

    def _compute_sky_moments(self, variances: ModeVariances, gain: Array) -> tuple[Array, Array]:
        """Return the posterior mean of the sky's modes, and the factor on their reference fluctuations."""
        reference = self._reference
        is_measured = self._sky_weight > 0
        variance = gain**2 * self._compute_sky_variance(variances)
        growth = compute_posterior_growth(variance, self._sky_reference, self._sky_weight)
        # Outside the band only leakage through masks sets the mean, whatever the prior.
        mean = jnp.where(is_measured, growth, 1) * self._sky.mean
        # In the gaps the posterior widens as the prior does. Steps between bins would leak out of them.
        level = jnp.average(
            compute_posterior_growth(variances.lensed, reference.lensed, 0), weights=self._sky_weight
        )
        smooth_variance = gain**2 * self._compute_sky_variance(
            variances._replace(lensed=level * reference.lensed)
        )
        gap_growth = compute_posterior_growth(smooth_variance, self._sky_reference, 0)
        scale = jnp.sqrt(growth * jnp.where(is_measured, gap_growth / growth, 1) ** (1 - self._sky_fraction))
        return mean / gain, scale / gain

    def _delens_modes(
        self,
        sky: Array,
        phi: Array,
        deflection: Array,
        variance: Array,
        weight: ArrayLike,
        prior_mean: Array | float,
    ) -> Array:
        """Return nearly the MAP of a field, if `sky` is its lensed form plus noise of precision `weight`."""
        wiener = 1 - 1 / (1 + jnp.multiply(variance, weight))
        unlensed = prior_mean + wiener * (self._lens_modes(-deflection, sky) - prior_mean)
        # Reversing the deflection undoes it only to first order. The adjoint undoes it exactly, if each
        # pixel is weighted by the area that it covers, but it would alias the high-power modes of `sky`.
        box = self._box
        yy, yx, xx = (box.to_map(-factor * phi) for factor in (box.ly**2, box.ly * box.lx, box.lx**2))
        residual = ((1 + yy) * (1 + xx) - yx**2) * box.to_map(sky - self._lens_modes(deflection, unlensed))
        return prior_mean + wiener * (
            unlensed + self._lensing.apply_adjoint(box, deflection, residual) - prior_mean
        )

    def _lens_modes(self, deflection: Array, modes: Array) -> Array:
        return self._box.to_modes(self._lensing.apply(self._box, deflection, modes))

    def _compute_sky_variance(self, variances: ModeVariances) -> Array:
        # Lensing adds small-scale power through a moment between those of the deflection and the convergence.
        moments = (self._compute_phi_moment(each.potential, 3) for each in (variances, self._reference))
        factor = jnp.maximum(1 + jnp.divide(*moments) * self._lensing_excess, 0.5)
        return variances.lensed * factor + variances.unlensed

    def _compute_phi_moment(self, variance: Array, power: int) -> Array:
        """Return the variance of phi, weighted by L^`power`. With 4 it is that of twice the convergence."""
        return jnp.sum(variance * (self._box.multiplicity * self._box.ell**power / self._box.size))
