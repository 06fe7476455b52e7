"""The quadratic estimator's normalisation, mean field, N0, N1 and covariance, from simulations."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy.optimize import root_scalar

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.misfit.consistency import check_map_consistency
from skymuse.inference._lensing.quadratic.amplitudes import (
    CROSS_SCALE_SITE,
    build_spectra,
    complete_amplitudes,
)
from skymuse.inference._lensing.quadratic.reconstruction import (
    FilteredMap,
    Reconstruction,
    compute_binned_power,
)
from skymuse.inference._muse.linear import LinearFit
from skymuse.inference._muse.record import ScoreRecord
from skymuse.inference._muse.result import Result
from skymuse.inference._muse.shrinkage import estimate_shrunk_covariance
from skymuse.inference._problem.parameters import Block, get_element_names
from skymuse.inference._runtime.workers import Workers
from skymuse.model._core.random_streams import RandomStream
from skymuse.model._geometry.mode_matrices import multiply_modes
from skymuse.model._geometry.stokes import build_polarisation_rotation
from skymuse.model._observation.instrument_priors import ANGLE_SITE
from skymuse.model._sky.spectra import POTENTIAL

# The limit on the simulations with which each map is paired for its realisation-dependent N0.
_MAX_PARTNER_COUNT = 64
# A twin's N0 only reduces N1's noise, so it needs fewer partners. The twins cycle through all of them.
_MAX_TWIN_PARTNER_COUNT = 8
# The priors on the simulations' amplitudes of the map's power, and of PP. They matter only for a small map.
_POWER_PRIOR_STD, _LENSING_PRIOR_STD = 3.0, 0.7
_MIN_AMPLITUDE = 0.2
# The only amplitude that does not multiply a spectrum.
_CROSS_SHIFT_SITE = "A_TE"
# The secant search for the polarisation angle stops at a step of this many sigma, or at this many steps.
_ANGLE_TOLERANCE, _MAX_ANGLE_STEPS = 0.2, 10


class QuadraticResult(NamedTuple):
    """The quadratic estimator's results for one map.

    Attributes
    ----------
    bandpowers
        The amplitudes ``A_PP`` and their covariance.
    terms
        The raw power and its biases by PP bin, in units of the fiducial.
    kappa, mean_field
        Maps of the estimated convergence, and of the mean field that was subtracted from it.
    amplitudes
        Those of the simulations, by site, and any ``polarisation_angle_deg`` that was removed from the map.
    """

    bandpowers: Result
    terms: dict[str, np.ndarray]
    kappa: np.ndarray
    mean_field: np.ndarray
    amplitudes: dict[str, float]


class QuadraticCalibration:
    """Simulations at one amplitude for each spectrum, with which maps are fitted.

    Each simulation has a twin with the same phi and an independent CMB, so that the power of their
    cross-estimate is N0 plus N1. Binned powers are in units of the simulations' lensing signal.
    """

    def __init__(
        self,
        reconstruction: Reconstruction,
        key: Array,
        amplitudes: Mapping[str, float],
        sim_count: int,
        workers: Workers,
    ) -> None:
        self._reconstruction = reconstruction
        self._model = model = reconstruction.model
        self._sim_count = sim_count
        self._stored_noise = model.observation.map_noise.stored
        potential = model.components[POTENTIAL]
        labels = potential.bin_labels
        self._blocks = {
            potential.amplitude_site: Block.from_shape((len(labels),), labels, potential.bin_metadata)
        }
        self.amplitudes = complete_amplitudes(model, amplitudes)
        self._forecast = Forecast(model, build_spectra(model, self.amplitudes))
        self._filters, self._power_fisher = reconstruction.build_filters(self._forecast)
        self._template_sites = sorted(self._filters.templates)
        self._sky_key, self._twin_key, self._lens_key = jax.random.split(
            jax.random.fold_in(key, RandomStream.QUADRATIC_ESTIMATOR), 3
        )
        self._run_simulations(workers)

    @property
    def analytic_n0(self) -> np.ndarray:
        """N0 of the convergence as a C_L, on the half plane of `model.fields.grid`."""
        return np.asarray(self._filters.n0) * self._reconstruction.box.pixel_area

    def fit(self, data: ArrayLike) -> QuadraticResult:
        """Return the bandpowers and the convergence of a map in uK."""
        filtered, angle = self._filter_data(data)
        estimate = filtered.estimate - self._mean_field
        raw = self._bin_power(estimate, estimate)
        rdn0 = 2 * self._compute_paired_n0(filtered, np.arange(len(self._partner_legs))) - self._n0
        noise_rms = np.sqrt(np.asarray(self._filters.n0) * self._reconstruction.sky_fraction)
        terms = {
            "raw": raw,
            "rdn0": rdn0,
            "n0": self._n0,
            "analytic_n0": self._bin_power(noise_rms, noise_rms),
            "n1": self._n1,
            "residual": self._linear_fit.scores.mean(axis=0) - self._n1 - self._signal,
        }
        terms = {name: term * self.amplitudes["A_PP"] / self._signal for name, term in terms.items()}
        terms["normalisation"] = self._signal
        maps = self._convert_to_map(estimate), self._convert_to_map(self._mean_field)
        return QuadraticResult(self._build_result(raw - rdn0), terms, *maps, self.amplitudes | angle)

    def match_amplitudes(self, data: ArrayLike) -> dict[str, float]:
        """Return the amplitudes at which simulations have the power and the lensing of a map in uK."""
        excess = np.asarray(self._filter_data(data)[0].powers) - self._mean_powers
        steps = np.linalg.solve(self._power_fisher + np.eye(excess.size) / _POWER_PRIOR_STD**2, excess)
        lensing = self.fit(data).bandpowers
        weights = 1 / np.diag(lensing.covariance)
        lensing_amplitude = 1 + weights @ (lensing.values - 1) / (weights.sum() + _LENSING_PRIOR_STD**-2)
        matched = {"A_PP": max(lensing_amplitude, _MIN_AMPLITUDE)}
        for site, step in zip(self._template_sites, steps, strict=True):
            if site == _CROSS_SHIFT_SITE:
                matched[site] = self.amplitudes[site] + step
            elif site != ANGLE_SITE:
                matched[site] = max(self.amplitudes[site] * (1 + step), _MIN_AMPLITUDE)
        return complete_amplitudes(self._model, matched)

    def check_map_consistency(self, data: ArrayLike) -> None:
        """Raise a `MisfitError` if a map in uK contradicts the model at these amplitudes."""
        pixels, forecast = jnp.asarray(np.asarray(data, float)), self._forecast
        if CROSS_SCALE_SITE in self.amplitudes:
            # A matched TE would hide a wrong sign of Q and U, so the check has the fiducial correlation.
            scale = np.sqrt(self.amplitudes["A_TT"] * self.amplitudes["A_EE"])
            amplitudes = self.amplitudes | {_CROSS_SHIFT_SITE: 1.0, CROSS_SCALE_SITE: scale}
            forecast = Forecast(self._model, build_spectra(self._model, amplitudes))
        check_map_consistency(
            forecast, pixels, lambda index: self._simulate_map(index)[0], self._reconstruction.filler
        )

    def _run_simulations(self, workers: Workers) -> None:
        """Measure the mean field, the response, N0, N1 and the covariance."""
        count = self._sim_count
        partner_count = min(count, _MAX_PARTNER_COUNT)
        workers.set_progress_total("Quadratic estimator", partner_count + count)
        partners = workers.map(self._filter_simulation, range(partner_count))
        self._partner_legs = jnp.asarray(np.stack([filtered.legs for filtered, _ in partners]))

        def measure_simulation(index: int) -> tuple[ArrayLike, ...]:
            simulation = partners[index] if index < partner_count else self._filter_simulation(index)
            return self._measure_simulation(index, *simulation)

        measured = zip(*workers.map(measure_simulation, range(count)), strict=True)
        estimates, truths, powers, n0, twin_n0, twin_power = map(np.array, measured)
        self._mean_field = estimates.mean(axis=0)
        self._mean_powers = powers.mean(axis=0)
        self._n0 = n0.mean(axis=0)
        # The factor removes each simulation from its own mean field.
        estimates = (estimates - self._mean_field) * (count / (count - 1))
        raw, cross, auto = (
            np.array(list(map(self._bin_power, first, second)))
            for first, second in ((estimates, estimates), (estimates, truths), (truths, truths))
        )
        self._gain = cross.mean(axis=0) / auto.mean(axis=0)
        # A value for each simulation gives their Monte Carlo error. The means are gain^2 auto, and N1.
        signal = self._gain**2 * auto.mean(axis=0) + 2 * self._gain * (cross - self._gain * auto)
        n1 = twin_power - (n0 + twin_n0 - self._n0)
        self._signal = signal.mean(axis=0)
        self._n1 = n1.mean(axis=0)
        self._linear_fit = self._build_linear_fit(raw - (2 * n0 - self._n0), signal, n1)

    def _simulate_map(self, index: int, is_twin: bool = False) -> tuple[Array, Array]:
        """Return the map of a simulation or of its twin, and the modes of its true convergence."""
        key = jax.random.fold_in(self._twin_key if is_twin else self._sky_key, index)
        lens_key = jax.random.fold_in(self._lens_key, index)
        noise = self._stored_noise[self._get_noise_index(index, is_twin)]
        return self._reconstruction.simulate_map(key, self.amplitudes, lens_key, noise)

    def _filter_simulation(self, index: int, is_twin: bool = False) -> tuple[FilteredMap, Array]:
        pixels, kappa = self._simulate_map(index, is_twin)
        return self._reconstruction.filter_map(self._filters, pixels), kappa

    def _measure_simulation(self, index: int, filtered: FilteredMap, kappa: Array) -> tuple[ArrayLike, ...]:
        """Return the estimate, the truth, the map's powers, its N0, its twin's N0, and their cross-power."""
        twin, _ = self._filter_simulation(index, is_twin=True)
        (twin_power,) = self._reconstruction.compute_cross_powers(
            self._filters, filtered.legs, twin.legs[None], np.zeros(1, int)
        )
        correlated = [index, self._get_noise_index(index, is_twin=True)]
        partner_count = len(self._partner_legs)
        twin_count = min(partner_count, _MAX_TWIN_PARTNER_COUNT)
        twin_partners = (twin_count * index + np.arange(twin_count)) % partner_count
        n0 = self._compute_paired_n0(filtered, np.arange(partner_count), correlated)
        twin_n0 = self._compute_paired_n0(twin, twin_partners, correlated)
        return filtered.estimate, kappa, filtered.powers, n0, twin_n0, twin_power

    def _get_noise_index(self, index: int, is_twin: bool) -> int:
        """Return the index of a simulation's stored noise realisation. A twin uses the next one."""
        has_realisations = self._model.observation.map_noise.realisations is not None
        return (index + 1) % self._sim_count if is_twin and has_realisations else index

    def _compute_paired_n0(
        self, filtered: FilteredMap, indices: np.ndarray, excluded: Sequence[int] = ()
    ) -> np.ndarray:
        """Return the mean cross-power of a map with the partners in `indices` but not `excluded`."""
        powers = self._reconstruction.compute_cross_powers(
            self._filters, filtered.legs, self._partner_legs, indices
        )
        return np.asarray(powers, float)[~np.isin(indices, excluded)].mean(axis=0)

    def _filter_data(self, data: ArrayLike) -> tuple[FilteredMap, dict[str, float]]:
        """Return the filtered map, and by site any polarisation angle that was fitted and removed from it."""
        self._model.observation.check_map(data)
        pixels = np.asarray(data, float)
        if ANGLE_SITE not in self._template_sites:
            return self._reconstruction.filter_map(self._filters, jnp.asarray(pixels)), {}
        angle_deg = self._estimate_angle(pixels)
        return self._filter_derotated_map(pixels, angle_deg), {ANGLE_SITE: angle_deg}

    def _filter_derotated_map(self, pixels: np.ndarray, angle_deg: float) -> FilteredMap:
        rotation = build_polarisation_rotation(self._model.stokes, np.radians([[-2 * angle_deg]]))
        derotated = multiply_modes(rotation, np.where(self._model.observation.keep, pixels, 0))
        return self._reconstruction.filter_map(self._filters, jnp.asarray(derotated))

    def _estimate_angle(self, pixels: np.ndarray) -> float:
        """Return the posterior mode of the polarisation angle in degrees, from the map's EB and TB."""
        index = self._template_sites.index(ANGLE_SITE)
        prior_precision = self._model.instrument_priors.polarisation_angle_deg**-2
        precision = self._power_fisher[index, index] + prior_precision

        def compute_step(angle_deg: float) -> float:
            score = (
                float(self._filter_derotated_map(pixels, angle_deg).powers[index]) - self._mean_powers[index]
            )
            return (score - prior_precision * angle_deg) / precision

        tolerance = _ANGLE_TOLERANCE / np.sqrt(precision)
        return float(
            root_scalar(
                compute_step, x0=0.0, x1=compute_step(0.0), xtol=tolerance, maxiter=_MAX_ANGLE_STEPS
            ).root
        )

    def _bin_power(self, first: ArrayLike, second: ArrayLike) -> np.ndarray:
        return np.asarray(compute_binned_power(self._filters, first, second), float)

    def _build_linear_fit(self, debiased: np.ndarray, signal: np.ndarray, n1: np.ndarray) -> LinearFit:
        """Return the linear model of the debiased powers. All arguments have shape (simulations, bins).

        N1 scales with the mean amplitude, so a map with more lensing than the simulations is not biased.
        """
        weights = self._signal**2 / debiased.var(axis=0)
        identity = np.eye(self._signal.size)
        responses = [
            (signal * row + n1 * weight / weights.sum()) / self.amplitudes["A_PP"]
            for row, weight in zip(identity, weights, strict=True)
        ]
        J, shrinkage = estimate_shrunk_covariance(debiased, identity)
        H = np.mean(responses, axis=1).T
        flat_prior = np.zeros_like(weights), np.zeros_like(J)
        return LinearFit(get_element_names(self._blocks), debiased, J, H, shrinkage, *flat_prior, responses)

    def _build_result(self, debiased: np.ndarray) -> Result:
        """Return the amplitudes that a map's debiased powers imply."""
        fit = self._linear_fit
        names = tuple(fit.names)
        point = np.full(len(names), self.amplitudes["A_PP"])
        step = fit.compute_step(debiased)
        changes = sum(fit.compute_log_error_changes(*column) for column in enumerate(fit.responses))
        error_uncertainty = np.sqrt((np.var(changes, axis=0) + 0.5) / len(fit.scores))
        record = ScoreRecord(
            names, names, point, debiased, fit.scores, fit.J, fit.H, fit.shrinkage, "quadratic"
        )
        mc_covariance = fit.compute_mc_covariance(step)
        return Result(
            self._blocks, point + step, fit.covariance, mc_covariance, error_uncertainty, record, {}
        )

    def _convert_to_map(self, modes: ArrayLike) -> np.ndarray:
        """Return the map of a convergence's modes within the PP bins, divided by their measured response."""
        box, potential = self._reconstruction.box, self._model.components[POTENTIAL]
        correction = (box.ell <= potential.edges[-1]) / self._gain[potential.find_bins(box.ell)]
        return np.asarray(self._model.observation.crop_map(box.to_map(modes * correction)))
