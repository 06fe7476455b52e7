"""Quadratic estimates of the convergence from maps, and their binned power."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.gaussian.gap_filling import FillPlan, GapFiller
from skymuse.inference._lensing.gaussian.hardening import Hardening, build_hardening
from skymuse.inference._lensing.quadratic.amplitudes import (
    build_angle_template,
    build_power_templates,
    build_simulator,
)
from skymuse.inference._lensing.quadratic.field_pairs import build_estimator_weights
from skymuse.model import LensingModel
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._defaults import QUADRATIC_ESTIMATOR
from skymuse.model._geometry.mode_matrices import (
    contract_matrices,
    invert_matrices,
    multiply_matrices,
    multiply_modes,
    transpose_matrices,
)
from skymuse.model._observation.instrument_priors import ANGLE_SITE
from skymuse.model._sky.spectra import POTENTIAL

# Modes of phi with a smaller ratio of signal to noise power are not estimated.
_MIN_SIGNAL_TO_NOISE = 1e-7


class QuadraticFilters(NamedTuple):
    """The arrays of the estimator, on the modes of the model's box.

    Attributes
    ----------
    fill
        The plan for any gaps.
    hardening
        What removes the foreground's modulation from the estimate, if anything does.
    inverse_variance, lensed_variance
        The transfer function over the map's variance within the band, and the variance of the lensed CMB.
        For a polarised map they are matrices between its Stokes parameters.
    leg_matrices
        As in `EstimatorWeights`.
    normalisation, n0
        The analytic normalisation of the convergence, and its noise variance.
    bin_weights
        For each PP bin, the weights that give a power in units of the signal.
    templates
        The derivative of the sky's covariance by each matched amplitude, and by any fitted angle, by site.
    """

    fill: FillPlan | None
    hardening: Hardening | None
    inverse_variance: Array
    lensed_variance: Array
    leg_matrices: tuple[Array, Array] | None
    normalisation: Array
    n0: Array
    bin_weights: Array
    templates: dict[str, Array]


class FilteredMap(NamedTuple):
    """What the estimator computes from one map.

    Attributes
    ----------
    modes
        Those of the gap-filled map.
    legs
        The inverse-variance filtered map and the gradient of the Wiener-filtered one, of shape
        (3, ..., *box.shape). For a polarised map, the estimate is a sum over the second axis. With hardening
        each further row holds the map filtered for one profile.
    estimate
        The modes of the convergence, including the mean field.
    powers
        Half the quadratic form of the filtered map with each of `templates`, in the order of their sorted
        sites. Its excess over its mean is that parameter's score.
    """

    modes: Array
    legs: Array
    estimate: Array
    powers: Array


class Reconstruction:
    """The compiled steps of the estimator for one model, at any amplitudes.

    Attributes
    ----------
    simulate_map, filter_map, compute_cross_powers : callable
        The compiled forms of the private methods of those names.
    """

    def __init__(
        self,
        model: LensingModel,
        estimator: str = QUADRATIC_ESTIMATOR,
        hardening_slopes: tuple[float, ...] = (),
    ) -> None:
        self.model, self._estimator, self._hardening_slopes = model, estimator, hardening_slopes
        self._simulator = build_simulator(model)
        self.box = model.observation.box
        self.sky_fraction = model.observation.sky_fraction
        self.filler = GapFiller(model) if model.observation.has_gaps else None
        self.simulate_map = jit_deterministic(self._simulate_map)
        self.filter_map = jit_deterministic(self._filter_map)
        self.compute_cross_powers = jit_deterministic(self._compute_cross_powers)

    def calibrate_cut_mode_variance(self, pixels: ArrayLike) -> None:
        """Make later filters fill gaps with the power that `pixels` has in the cut modes."""
        if self.filler:
            self.filler.calibrate_cut_mode_variance(pixels)

    def build_filters(self, forecast: Forecast) -> tuple[QuadraticFilters, np.ndarray]:
        """Return the filters, and the Fisher matrix of their `templates`, ordered by the sorted sites."""
        box, observation, variances = self.box, forecast.observation, forecast.variances
        potential = self.model.components[POTENTIAL]
        leg_matrices, response, variance = build_estimator_weights(forecast, self._estimator)
        hardening = None
        if self._hardening_slopes:
            hardening = build_hardening(
                box, self._hardening_slopes, forecast.lensed_variance, forecast.sky_weight
            )
            response = variance = np.maximum(response - hardening.lost_information, 0)
        is_used = (response * variances.potential > _MIN_SIGNAL_TO_NOISE) & (box.ell < 2 * observation.lmax)
        inverse_response = is_used / np.where(is_used, response, 1)
        kappa_factor = box.ell**2 / 2
        signal = is_used * variances.potential * kappa_factor**2
        n0 = variance * (inverse_response * kappa_factor) ** 2

        is_in_bin = np.arange(len(potential.bin_labels))[:, None, None] == potential.find_bins(box.ell)
        weights = is_in_bin * box.multiplicity * signal / np.where(is_used, signal + n0, 1) ** 2
        totals = self.sky_fraction * np.sum(weights * signal, axis=(1, 2), keepdims=True)
        if not totals.all():
            label = potential.bin_labels[np.argmin(totals)]
            raise ValueError(f"the map has no lensing modes in the PP bin {label}: merge it with another")
        templates = build_power_templates(forecast)
        if forecast.basis.is_polarised and self.model.instrument_priors.polarisation_angle_deg:
            templates[ANGLE_SITE] = build_angle_template(forecast)
        precision = observation.band * invert_matrices(forecast.map_variance)
        arrays: dict[str, Any] = {
            "inverse_variance": multiply_matrices(transpose_matrices(forecast.transfer), precision),
            "lensed_variance": forecast.lensed_variance,
            "leg_matrices": leg_matrices,
            "normalisation": inverse_response * kappa_factor,
            "n0": n0,
            "bin_weights": weights / totals,
            "templates": templates,
        }
        weighted = [multiply_matrices(forecast.sky_weight, templates[site]) for site in sorted(templates)]
        traces = [
            [np.sum(box.multiplicity * contract_matrices(row, column)) for column in weighted]
            for row in weighted
        ]
        fill = self.filler.build_plan(forecast) if self.filler else None
        hardening, arrays = jax.tree.map(lambda array: jnp.asarray(array, float), (hardening, arrays))
        filters = QuadraticFilters(fill, hardening, **arrays)
        return filters, self.sky_fraction * np.array(traces) / 2

    def _estimate_convergence(self, filters: QuadraticFilters, first: Array, second: Array) -> Array:
        """Return the modes of the normalised estimate, symmetrised over the legs of two maps."""
        products = first[:1] * second[1:3] + second[:1] * first[1:3]
        products = products.reshape(2, -1, *self.box.shape).sum(axis=1)
        gradient = -self.box.compute_divergence(products) / 2
        if filters.hardening is not None:
            products = (first[3:] * second[3:]).reshape(len(first) - 3, -1, *self.box.shape)[:, 0]
            gradient -= filters.hardening.compute_leakage(self.box, products)
        return filters.normalisation * gradient

    def _simulate_map(
        self, key: Array, amplitudes: dict[str, float], lens_key: Array, noise: Array | None
    ) -> tuple[Array, Array]:
        """Return a simulated map, and the modes of its true convergence in the kept pixels."""
        sky = self._simulator.draw(key, amplitudes, lens_key, noise)
        return sky["data"], self.box.to_modes(self.model.observation.pad_map(sky["kappa"]))

    def _filter_map(self, filters: QuadraticFilters, pixels: Array) -> FilteredMap:
        """Fill the gaps of a map in uK, filter it, and estimate its convergence."""
        if self.filler and filters.fill:
            modes, _ = self.filler.fill_map(filters.fill, pixels)
        else:
            modes = self.model.observation.compute_data_vector(pixels)
        filtered = multiply_modes(filters.inverse_variance, modes)
        matrices = filters.leg_matrices or (1.0, filters.lensed_variance)
        first, second = (multiply_modes(matrix, filtered) for matrix in matrices)
        legs = jnp.concatenate([self.box.to_map(first)[None], self.box.compute_gradient(second)])
        if filters.hardening is not None:
            sources = filters.hardening.filter_sources(self.box, filtered)
            legs = jnp.concatenate([legs, jax.vmap(partial(jnp.broadcast_to, shape=legs.shape[1:]))(sources)])
        powers = jnp.stack(
            [
                self.box.dot(filtered, multiply_modes(filters.templates[site], filtered)) / 2
                for site in sorted(filters.templates)
            ]
        )
        return FilteredMap(modes, legs, self._estimate_convergence(filters, legs, legs), powers)

    def _compute_cross_powers(
        self, filters: QuadraticFilters, legs: Array, partners: Array, indices: Array
    ) -> Array:
        """Return twice the binned power of the estimate from `legs` and each of `partners[indices]`.

        For independent maps its mean is N0.
        """

        def compute_power(index: Array) -> Array:
            estimate = self._estimate_convergence(filters, legs, partners[index])
            return 2 * compute_binned_power(filters, estimate, estimate)

        return jax.lax.map(compute_power, indices)


def compute_binned_power(filters: QuadraticFilters, first: ArrayLike, second: ArrayLike) -> Array:
    """Return the cross-power of two convergences' modes in each PP bin, in units of the signal."""
    return jnp.tensordot(filters.bin_weights, jnp.real(first * jnp.conj(second)), 2, precision="highest")
