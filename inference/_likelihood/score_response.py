"""A Gaussian forecast of how MUSE's lensing scores respond to the sky's spectra.

A score is a weighted sum of the power in the delensed map, or in the estimate of phi. That is taken to be
the Wiener-filtered quadratic estimate for temperature alone, and the converged MAP for a polarised map.

Arrays are on the half plane, and a derivative is that of a sum over the whole plane. For a polarised map a
derivative with respect to the sky's power is a symmetric matrix between the Stokes parameters.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.fft import irfft2, rfft2
from scipy.ndimage import gaussian_filter1d

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._likelihood.hardening_response import HardeningResponse
from skymuse.inference._likelihood.mode_resampling import ModeResampling, SphericalResampling
from skymuse.model._geometry.mode_matrices import (
    contract_matrices,
    multiply_matrices,
    transform_covariance,
    transpose_matrices,
)
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._sky.spectra import CROSS, POTENTIAL, list_axis_pairs

# The width in l of the main lobe of a square's Fourier transform, times its side in radians.
_RESOLUTION = 2.4
# Modes of phi with a smaller signal fraction are left out.
_MIN_SIGNAL_FRACTION = 1e-9
# The spacing in l of the modes on which a polarised map's convolutions are evaluated. Their results vary on
# the scale of the acoustic peaks, which are 300 apart.
_CONVOLUTION_SPACING = 25.0
# The terms of the series in which noise in phi adds further noise.
_NOISE_ITERATIONS = 2


class ScoreResponse:
    """The derivatives of scores with respect to each component's C_l, for l below `multipole_count`.

    Every change of a C_l is relative to that C_l, except that one of TE is relative to its template.
    They have the resolution of a patch of `area_deg2`, which by default is that of the forecast's map.
    """

    def __init__(self, forecast: Forecast, multipole_count: int, area_deg2: float | None = None) -> None:
        if area_deg2 is None and not forecast.observation.geometry.periodic:
            area_deg2 = forecast.observation.area_deg2
        self._area_deg2 = area_deg2
        self._forecast, self._multipole_count = forecast, multipole_count
        box, variances, self._components = forecast.box, forecast.variances, forecast.model.components
        self._resampling = (
            SphericalResampling(box)
            if forecast.model.is_spherical
            else ModeResampling(box, _CONVOLUTION_SPACING * forecast.basis.is_polarised)
        )
        self._grid, restrict = self._resampling.grid, self._resampling.restrict_modes
        self._basis = StokesBasis(self._grid, forecast.basis.stokes)
        self._units = dict(variances.by_name)
        if CROSS in self._units:
            self._units[CROSS] = forecast.cross_template

        recovered = forecast.signal_fractions[POTENTIAL]
        self._n0 = 1 / np.where(recovered > _MIN_SIGNAL_FRACTION, forecast.phi_information, np.inf)
        wiener = multiply_matrices(forecast.delensed_variance, forecast.delensed_weight)
        self._weight, self._wiener = restrict(forecast.delensed_weight), restrict(wiener)
        self._filtered_variance = restrict(multiply_matrices(wiener, forecast.delensed_variance))
        # The factor of l^4, which makes it smooth, cancels one in the derivative that it multiplies.
        self._posterior_variance_squared = restrict(((1 - recovered) * variances.potential * box.ell**2) ** 2)
        self._posterior_variance_squared /= np.where(self._grid.ell > 0, self._grid.ell, np.inf) ** 4
        self._deflections, self._gradients = [], []
        for first, second, count in list_axis_pairs(box):
            deflection = self._convert_to_map(
                restrict(first * second * (1 - recovered) * variances.potential)
            )
            self._deflections.append(count * (deflection - deflection[0, 0]))
            self._gradients.append(count * self._convert_to_map(restrict(first * second * variances.lensed)))

        self._hardening = None
        if (hardening := forecast.hardening) is not None:
            self._hardening = HardeningResponse(
                self._grid, restrict(hardening.profiles), self._weight, self._wiener
            )
            self._source_factors = hardening.source_factors.reshape(len(hardening.profiles), -1)

        self._annuli = self._build_annulus_matrix()
        # Convolutions vanish as a power of l at the origin, and are interpolated without that factor.
        self._convolution_sums = {}
        for name, unit in self._units.items():
            power, factor = (4, (1 - recovered) ** 2) if name == POTENTIAL else (2, 1)
            sums = (self._annuli * (factor * unit * box.ell**power).ravel()) @ self._resampling.interpolation
            self._convolution_sums[name] = (
                sums / np.where(self._grid.ell > 0, self._grid.ell, np.inf).ravel() ** power
            )

    def compute_responses(self, name: str, derivatives: np.ndarray) -> np.ndarray:
        """Return the responses of the scores of parameters that change one component's spectrum.

        Parameters
        ----------
        name
            The component.
        derivatives : numpy.ndarray, shape (parameters, multipoles)
            The relative derivative of its C_l with respect to each parameter, up to the box's last multipole.

        Returns
        -------
        numpy.ndarray, shape (parameters, components, multipoles)
            The relative derivative of each score with respect to each C_l.
        """
        forecast = self._forecast
        if name == POTENTIAL:
            weights = (
                (forecast.phi_information * (1 - forecast.signal_fractions[name])) ** 2
                * self._units[name]
                / 2
            )
            local_terms = {name: weights}
        else:
            variance = forecast.basis.embed_variance(self._units[name], self._components[name].field_pair)
            weights = transform_covariance(forecast.delensed_weight, variance) / 2
            local_terms = self._project_on_spectra(forecast.basis, weights)
        local_terms = {key: (term * self._units[key]).ravel() for key, term in local_terms.items()}
        mode_multipoles = forecast.box.ell.astype(int).ravel()
        weights = weights.reshape(*weights.shape[:-2], -1)
        responses = np.zeros((len(derivatives), len(self._components), self._multipole_count))
        for response, derivative in zip(responses, derivatives, strict=True):
            if (
                not derivative.any()
                or not (indices := np.flatnonzero((derivative != 0)[mode_multipoles])).size
            ):
                continue
            factors, annuli = derivative[mode_multipoles[indices]], self._annuli[:, indices]
            if name == POTENTIAL:
                convolved = self._convolve_potential_weights(weights[indices] * factors, indices)
            else:
                convolved = self._convolve_sky_weights(weights[..., indices] * factors, indices)
            for table, key in zip(response, self._components, strict=True):
                if key in local_terms:
                    table += annuli @ (local_terms[key][indices] * factors)
                if key in convolved:
                    table += self._convolution_sums[key] @ convolved[key].ravel()
        return self._smooth_tables(responses)

    def compute_normalisation_response(self, weights: np.ndarray) -> np.ndarray:
        """Return how the estimate's response to phi depends on the sky's spectra, at a fixed filter.

        The result, of shape (components, multipoles), is the relative derivative of the sum over the whole
        plane of `weights` times the log response. The signal grows with the lensed power. The curvature in
        phi grows with the map's total power, and cancels a share of that equal to phi's signal fraction.
        """
        indices = np.flatnonzero(weights)
        signal, curvature = (
            self._project_on_spectra(
                self._basis, self._transpose_hardened_normalisation(each.ravel()[indices] / 2, indices)
            )
            for each in (weights * self._n0, weights * self._n0 * self._forecast.signal_fractions[POTENTIAL])
        )
        response = np.zeros((len(self._components), self._multipole_count))
        for table, (name, component) in zip(response, self._components.items(), strict=True):
            if name != POTENTIAL:
                term = component.is_lensed * signal[name] - curvature[name]
                table += self._convolution_sums[name] @ term.ravel()
        return self._smooth_tables(response)

    def _convolve_sky_weights(self, weights: np.ndarray, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the derivatives, through lensing, of a sum of delensed power on the modes `indices`."""
        lensed, potential = self._transpose_lensing(self._resampling.restrict_subset(weights, indices))
        terms = self._project_on_spectra(self._basis, lensed)
        return {key: term for key, term in terms.items() if self._components[key].is_lensed} | {
            POTENTIAL: potential
        }

    def _convolve_potential_weights(self, weights: np.ndarray, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the derivatives, through the estimator, of a sum of phi's power on the modes `indices`."""
        n0, variance = self._n0.ravel()[indices], self._units[POTENTIAL].ravel()[indices]
        restrict = partial(self._resampling.restrict_subset, indices=indices, power=4)
        signal_weights, noise_weights = weights * n0 * variance, weights * n0**2
        normalisation = self._transpose_hardened_normalisation(signal_weights, indices)
        noise_correction = np.zeros(())
        if self._hardening is not None:
            factors = self._source_factors[:, indices]
            noise_correction = self._hardening.transpose_noise(
                restrict(factors * noise_weights, power=2),
                restrict(
                    (factors[:, None] * factors * noise_weights).reshape(-1, indices.size), power=0
                ).reshape(len(factors), len(factors), *self._grid.ell.shape),
            )
        if self._basis.is_polarised:
            lensed, unlensed, potential = self._transpose_iterative_noise(
                restrict(noise_weights), noise_correction
            )
            unlensed = unlensed - normalisation
        else:
            unlensed = self._transpose_noise(restrict(noise_weights)) + noise_correction
            convolved, potential = self._transpose_lensing(normalisation + unlensed)
            lensed = normalisation + unlensed + convolved
        terms = {
            is_lensed: self._project_on_spectra(self._basis, derivative)
            for is_lensed, derivative in ((True, lensed), (False, unlensed))
        }
        return {key: terms[self._components[key].is_lensed][key] for key in terms[True]} | {
            POTENTIAL: potential
        }

    def _transpose_hardened_normalisation(self, weights: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return `_transpose_normalisation` of `weights` on the modes `indices`, with any hardening."""
        restrict = partial(self._resampling.restrict_subset, indices=indices)
        derivative = self._transpose_normalisation(restrict(weights, power=4))
        if self._hardening is not None:
            source_weights = restrict(self._source_factors[:, indices] * weights, power=2)
            derivative += self._hardening.transpose_normalisation(source_weights)
        return derivative

    def _transpose_iterative_noise(
        self, derivative: np.ndarray, correction: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `_transpose_noise` for a MAP, as derivatives for lensed power, unlensed power and phi.

        The MAP's curvature in phi follows the sky's own power. So the normalisation cancels for lensed
        power, and the lensing of its measured part raises the curvature twice as much as it does the noise.
        Noise in phi also remains in the delensed map, and adds further noise. `correction` is what hardening
        adds to `_transpose_noise`.
        """
        total = derivative
        for _ in range(_NOISE_ITERATIONS):
            noise = self._transpose_noise(total) + correction
            convolved, potential = self._transpose_lensing(noise)
            total = derivative + self._posterior_variance_squared * potential
        measured = multiply_matrices(convolved, self._wiener)
        return noise + convolved - measured - transpose_matrices(measured), noise, potential

    def _project_on_spectra(self, basis: StokesBasis, derivative: np.ndarray) -> dict[str, np.ndarray]:
        """Convert a derivative with respect to the sky's covariance to that for each emitting component."""
        pairs = {name: each.field_pair for name, each in self._components.items() if name != POTENTIAL}
        terms = {
            pair: len(set(pair)) * basis.extract_variance(derivative, pair) for pair in set(pairs.values())
        }
        return {name: terms[pair] for name, pair in pairs.items()}

    def _transpose_lensing(self, derivative: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert a derivative with respect to the power that lensing adds to those for the field and phi."""
        derivative_map = self._convert_to_map(derivative)
        field, potential = np.zeros(derivative.shape), np.zeros(self._grid.ell.shape)
        for (first, second, _), deflection, gradient in zip(
            list_axis_pairs(self._grid), self._deflections, self._gradients, strict=True
        ):
            field += first * second * rfft2(derivative_map * deflection).real
            displaced = rfft2(contract_matrices(derivative_map, gradient)).real
            potential += first * second * (displaced - displaced[0, 0])
        return field, potential

    def _transpose_normalisation(self, derivative: np.ndarray) -> np.ndarray:
        """Convert a derivative with respect to the estimator's squared response to that for the sky."""
        total = np.zeros(self._weight.shape)
        for first, second, _, weights, gradients in self._convolve_filters(derivative):
            total += first * second * multiply_matrices(weights, self._wiener)
            total -= first * multiply_matrices(transpose_matrices(gradients), self._weight)
        return total + transpose_matrices(total)

    def _transpose_noise(self, derivative: np.ndarray) -> np.ndarray:
        """Convert a derivative with respect to the unnormalised estimator's variance to that for the sky."""
        weight, wiener = self._weight, self._wiener
        total = np.zeros(weight.shape)
        for first, second, derivative_map, weights, gradients in self._convolve_filters(derivative):
            term = second * multiply_matrices(transpose_matrices(wiener), weights)
            total += first * multiply_matrices(term - 2 * multiply_matrices(weight, gradients), wiener)
            curvature = self._convert_to_map(first * second * self._filtered_variance)
            total += transform_covariance(weight, rfft2(derivative_map * curvature).real)
        return (total + transpose_matrices(total)) / 2

    def _convolve_filters(self, derivative: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Convolve `derivative` with the estimator's filters, for each ordered pair of axes.

        Yields the two axes' multipoles, the map of their product with `derivative`, and that product's
        convolutions with the inverse variance and with the gradient of the Wiener filter.
        """
        weight_map = self._convert_to_map(self._weight)
        axes = self._grid.ly, self._grid.lx
        for second in axes:
            gradient_map = self._convert_to_map(1j * second * self._wiener)
            for first in axes:
                derivative_map = self._convert_to_map(first * second * derivative)
                weights, gradients = rfft2(derivative_map * weight_map), rfft2(derivative_map * gradient_map)
                yield first, second, derivative_map, weights.real, gradients.imag

    def _build_annulus_matrix(self) -> Any:
        """Return the sparse matrix that sums the box's flattened modes by multipole, over the whole plane."""
        from scipy import sparse

        box, count = self._forecast.box, self._multipole_count
        is_shifted = self._forecast.model.curved and not self._forecast.model.is_spherical
        ell = np.minimum(np.abs(box.ell - 0.5) if is_shifted else box.ell, count - 1)
        below = np.minimum(ell.astype(int), count - 2)
        weights = np.array([below + 1 - ell, ell - below]) * box.multiplicity
        indices = np.ravel([below, below + 1]), np.tile(np.arange(ell.size), 2)
        return sparse.csc_array((weights.ravel(), indices), (count, ell.size))

    def _smooth_tables(self, tables: np.ndarray) -> np.ndarray:
        """Smooth the last axis to the patch's resolution, in place."""
        if self._area_deg2 is not None:
            # A real sky has power between the box's modes, and none below l = 2.
            width = _RESOLUTION / np.radians(np.sqrt(self._area_deg2))
            tables[..., :2] = 0
            tables[..., 2:-1] = gaussian_filter1d(tables[..., 2:-1], width)
        return tables

    def _convert_to_map(self, modes: np.ndarray) -> np.ndarray:
        return irfft2(modes, self._grid.shape)
