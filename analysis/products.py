"""Maps derived from a fit: delensed maps, lensing B modes, and a convergence map for cross-correlation."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.infer import init_to_mean

from skymuse.analysis._map_statistics import BinnedPower, build_window, choose_bin_edges, estimate_power_ratio
from skymuse.inference import ConvergencePairs, Expansion, Result
from skymuse.inference._lensing.gaussian.structure import LensingStructure
from skymuse.inference._likelihood.normalisation import NormalisationDerivatives, NormalisationError
from skymuse.inference._storage.formats import compute_digest, compute_footprint_digest
from skymuse.model import LensingModel, MultiBandModel
from skymuse.model._core.arguments import check_integer
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._geometry.linear_operators import OperatorChain
from skymuse.model._geometry.ring_grid import convert_to_alm, resize_modes
from skymuse.model._sky.components import build_stokes_basis
from skymuse.model._sky.fields import SkyFields
from skymuse.model._sky.spectra import POTENTIAL

__all__ = ["ConvergenceCalibration", "compute_b_mode_template", "delens_map", "delensed_temperature"]

# With _MAX_SIMS simulations, subtracting the mean field adds 1% to the noise power.
_MIN_SIMS, _MAX_SIMS = 20, 100
_MAX_RELATIVE_RESPONSE_ERROR = 0.2


def delens_map(model: LensingModel, result: Result, data: ArrayLike) -> np.ndarray:
    """Subtract from a map the change that the MAP lensing makes to the MAP of the unlensed sky.

    The lensing was fitted to the same map, which biases the power of the result. Take spectra from the
    bandpowers instead.

    Parameters
    ----------
    model : LensingModel
        The model that was fitted.
    result : Result
        The fit of `data`, with its MAP fields.
    data : array_like, shape (..., rows, columns)
        The observed map in uK, with a leading axis of Stokes parameters if it is polarised.

    Returns
    -------
    numpy.ndarray, shape (..., rows, columns)
        The delensed map in uK, with the Stokes frame, signs, beam, filtering and noise of `data`. The
        instrument's errors, such as its polarisation angle, stay in it. Masked pixels are NaN.

    Raises
    ------
    ValueError
        If `data` cannot be an observed map of `model`, or that has several bands.
    """
    if isinstance(model, MultiBandModel):
        raise ValueError("only the fit of one map can delens it, but model has several bands")
    fields, observation = model.fields, model.observation
    observation.check_map(data)
    # On a deep map, the joint MAP inflates the gradient in modes that are not fitted, since that shrinks phi.
    is_used = (observation.band > 0) | (observation.box.ell > observation.lmax)

    @jit_deterministic
    def compute_observed_change(latents: dict[str, Array], parameters: dict[str, Array]) -> Array:
        history = observation.history
        if model.has_sampled_history:
            at_prior_means = handlers.substitute(
                handlers.seed(model._sample_parameters, 0), None, init_to_mean
            )
            history = handlers.substitute(at_prior_means, latents | parameters)().history
        change = _compute_lensing_change(fields, latents, "TEB", is_used)
        modes = OperatorChain(fields.grid, history).apply(change)
        return observation.synthesize_map(modes)

    change = compute_observed_change(dict(result.latents), dict(result.estimate))
    return np.where(observation.keep, np.asarray(data, float) - np.asarray(change), np.nan)


def delensed_temperature(model: LensingModel, result: Result, data: ArrayLike) -> np.ndarray:
    """Compute the temperature of `delens_map`.

    Parameters
    ----------
    model : LensingModel
        The model that was fitted.
    result : Result
        The fit of `data`, with its MAP fields.
    data : array_like, shape (rows, columns) or (3, rows, columns)
        The observed map of T or TQU, in uK.

    Returns
    -------
    numpy.ndarray, shape (rows, columns)
        The delensed map in uK, with the beam, filtering and noise of `data`. Masked pixels are NaN.

    Raises
    ------
    ValueError
        If `model` has no temperature, or `data` cannot be an observed map of it.
    """
    if "T" not in model.stokes:
        raise ValueError(f"a model with stokes={model.stokes!r} has no temperature: use delens_map")
    return model.observation.basis.select_field(delens_map(model, result, data), "T")


def compute_b_mode_template(model: LensingModel, result: Result) -> np.ndarray:
    """Compute the B modes that the MAP lensing makes from the MAP E modes.

    The lensing was fitted to the map's own B modes from `lmin` to `lmax`. At those multipoles the template
    includes part of their noise and of any primordial signal, so subtracting it biases their power low.
    `ConvergenceCalibration.delensing_efficiency` gives the fraction of the lensing power that it removes.

    Parameters
    ----------
    model : LensingModel
        The polarised model that was fitted.
    result : Result
        The fit, with its MAP fields.

    Returns
    -------
    numpy.ndarray, shape (rows, columns)
        The map of B on the sky in uK, without the beam, the pixel window or any filtering.

    Raises
    ------
    ValueError
        If `model` is not polarised.
    """
    if not model.observation.basis.is_polarised:
        raise ValueError("a B-mode template needs a model with stokes='QU' or 'TQU', not 'T'")
    compute = jax.jit(lambda latents: _compute_lensing_b_map(model, model.fields, latents))
    return np.asarray(compute(dict(result.latents)))


class ConvergenceCalibration:
    """The mean field and response of the MAP convergence, measured on an expansion's simulations.

    For a polarised map, the same simulations measure the delensing efficiency of the B-mode template.

    Parameters
    ----------
    expansion : Expansion
        The converged MUSE expansion of a `LensingModel`.
    num_sims : int, optional
        The number of simulations, from 20. By default half of the expansion's, within 20 to 100.
    keep_simulations : bool
        Whether to keep two maps of each simulation in memory, which `build_pairs` needs.

    Attributes
    ----------
    window : numpy.ndarray, shape (rows, columns)
        The pixel weights, from 0 to 1, under which the response and the efficiency are measured.
    response : pandas.DataFrame
        One row for each bin of L, with ``ell_min``, ``ell_max`` and ``ell_eff``. ``response`` is the fraction
        of the true convergence in the raw MAP, and ``response_error`` its standard error. ``in_map`` is False
        for a bin that `unbiased` omits, because its response is not known to 20%.
    noise : pandas.DataFrame
        One row for each of those bins that is in the map, with ``ell_min``, ``ell_max`` and ``ell_eff``.
        ``noise`` is the N_L of `unbiased` under `window`: its power minus that of the true convergence, which
        is ``cl_kappa`` in the simulations. It includes N1 and the error of the mean field.
    delensing_efficiency : pandas.DataFrame or None
        None for temperature alone. Otherwise one row for each bin, with ``ell_min``, ``ell_max`` and
        ``ell_eff``. ``efficiency`` is the fraction of the power of the true lensing B modes that subtracting
        `compute_b_mode_template` removes, and ``efficiency_error`` its standard error. ``has_internal_bias``
        is True for a bin that reaches above `lmin`, where the template was fitted to the map's own B modes.
    num_sims : int
        The number of simulations used, which is at most the number of noise realisations.
    """

    def __init__(
        self, expansion: Expansion, *, num_sims: int | None = None, keep_simulations: bool = False
    ) -> None:
        structure = LensingStructure(expansion.problem)
        self._model = model = structure.model
        self._box = box = model.fields.grid
        self.window = build_window(model)
        self._bins = bins = BinnedPower(model.observation, self.window, choose_bin_edges(model))
        self._b_mode_bins = BinnedPower(
            model.observation, self.window, choose_bin_edges(model, model.observation.lmin)
        )
        # Dividing by the forecast first leaves a flat response, which binning and the window do not distort.
        forecast = structure.build_forecast(expansion.theta).signal_fractions[POTENTIAL]
        is_binned = bins.indices < bins.count
        self._phi_to_kappa = (
            box.squared_wavenumber / 2 / np.where(is_binned & (forecast > 0), forecast, np.inf)
        )

        target_count = np.clip(len(expansion.linear_fit.scores) // 2, _MIN_SIMS, _MAX_SIMS)
        if num_sims is not None:
            target_count = check_integer(num_sims, "num_sims", _MIN_SIMS)
        self.num_sims = int(min(target_count, expansion.problem.stored_noise.count))
        self._simulations: list[tuple[np.ndarray, np.ndarray]] = []
        self._derivatives: NormalisationDerivatives | None = None
        self._map_digest = compute_digest(expansion.problem.data[structure.site])
        self._mean_phi, powers = self._run_simulations(expansion, keep_simulations)
        ratio, ratio_error = estimate_power_ratio(powers["kappa"])
        is_measured = ratio_error < _MAX_RELATIVE_RESPONSE_ERROR * ratio
        gain = np.append(1 / np.where(is_measured, ratio, np.inf), 0)[bins.indices]
        self._gain = gain
        self._compute_calibrated_map = jit_deterministic(lambda phi: self._compute_convergence(phi, gain))

        mean_forecast = bins.compute_means(forecast)
        self.response = bins.build_table().assign(
            response=ratio * mean_forecast, response_error=ratio_error * mean_forecast, in_map=is_measured
        )
        self.noise = self._build_noise_table(powers, ratio)[is_measured].reset_index(drop=True)
        self.delensing_efficiency = self._build_efficiency_table(powers["B"]) if "B" in powers else None

    @property
    def mean_field(self) -> np.ndarray:
        """The convergence map that `unbiased` subtracts, of shape (rows, columns)."""
        return np.asarray(self._compute_calibrated_map(self._mean_phi))

    def unbiased(self, result: Result) -> np.ndarray:
        """Subtract the mean field from the MAP convergence, and divide by the response.

        Parameters
        ----------
        result : Result
            A fit from the same expansion, with its MAP fields.

        Returns
        -------
        numpy.ndarray, shape (rows, columns)
            The dimensionless convergence. Its cross-spectrum with a tracer is unbiased if both maps are
            multiplied by `window`.
        """
        return np.asarray(self._compute_calibrated_map(result.latents["phi"] - self._mean_phi))

    def compute_unbiased_alm(self, result: Result) -> np.ndarray:
        """Compute the spherical harmonic coefficients of `unbiased`, for a fit on the curved sky.

        Parameters
        ----------
        result : Result
            A fit from the same expansion, with its MAP fields.

        Returns
        -------
        numpy.ndarray, shape (modes,)
            Complex a_lm in healpy's order, up to the model's `lmax`. They are not weighted by `window`.

        Raises
        ------
        ValueError
            If the model is flat.
        """
        model = self._model
        if not model.is_spherical:
            raise ValueError("only a fit on the curved sky has a_lm")
        modes = model.fields.pp.to_modes(result.latents["phi"] - self._mean_phi) * (
            self._phi_to_kappa * self._gain
        )
        return (
            convert_to_alm(np.asarray(resize_modes(modes, int(model.observation.lmax))))
            * self._box.pixel_area**0.5
        )

    def build_pairs(self, result: Result) -> ConvergencePairs:
        """Collect a fit's convergence, and the reconstructed and input convergence of each simulation.

        Parameters
        ----------
        result : Result
            A fit from the same expansion, with its MAP fields.

        Returns
        -------
        ConvergencePairs
            The first argument of `cross_correlate`. Of its attributes, only `estimate` and `normalisation`
            depend on `result`.

        Raises
        ------
        ValueError
            If `keep_simulations` was not set.
        """
        if not self._simulations:
            raise ValueError("build_pairs needs ConvergenceCalibration(expansion, keep_simulations=True)")
        model, count = self._model, self.num_sims
        reconstructed, true = np.empty((2, count, *self.window.shape), np.float32)
        for index, (phi, kappa) in enumerate(self._simulations):
            # This factor leaves each simulation out of its own mean field, as the data are.
            reconstructed[index] = self._compute_calibrated_map((phi - self._mean_phi) * count / (count - 1))
            true[index] = kappa
        is_measured = np.pad(self.response.in_map.to_numpy(), 1)
        edges = np.append(self.response.ell_min, self.response.ell_max.iloc[-1])
        return ConvergencePairs(
            model.grid,
            self.unbiased(result),
            self.window,
            reconstructed,
            true,
            edges[is_measured[1:] != is_measured[:-1]].reshape(-1, 2),
            model.observation.geometry.periodic,
            model.curved,
            self._map_digest,
            compute_footprint_digest(model.grid.shape, model.grid.wcs),
            model.stokes,
            self.compute_normalisation_error(result),
        )

    def compute_normalisation_error(self, result: Result) -> NormalisationError:
        """Propagate a fit's CMB spectra, and their errors, to the response of `unbiased`.

        Parameters
        ----------
        result : Result
            A fit from the same expansion.

        Returns
        -------
        ell, mean : numpy.ndarray, shape (bins,)
            Multipoles L, and the log of the data's response over that of the simulations at each.
        covariance : numpy.ndarray, shape (bins, bins)
            That of `mean`.
        """
        self._derivatives = self._derivatives or NormalisationDerivatives(self._model, result)
        return self._derivatives.propagate_fit(result)

    def _run_simulations(
        self, expansion: Expansion, keep_simulations: bool
    ) -> tuple[Array, dict[str, np.ndarray]]:
        """Return the mean MAP of phi, and the results of `_compute_powers`, stacked over simulations."""
        model, problem, workers = self._model, expansion.problem, expansion.workers
        theta = jnp.asarray(expansion.theta, float)
        compute_powers = jit_deterministic(self._compute_powers)

        @jit_deterministic
        def draw_true_maps(key: Array, theta: Array, noise: Array | None) -> dict[str, Array]:
            values = problem.draw_realisation(key, theta, noise)
            true_maps = {"kappa": model._build_true_maps(values)["kappa"]}
            if model.observation.basis.is_polarised:
                true_maps["B"] = _compute_lensing_b_map(model, model._simulation_fields, values)
            return true_maps

        def run_simulation(index: int) -> tuple[np.ndarray, Array, dict[str, Array]]:
            true_maps = draw_true_maps(
                expansion.get_simulation_key(index), theta, problem.stored_noise[index]
            )
            latents = expansion.compute_latents(**expansion.engine.simulate_data(index, theta))
            return latents["phi"], true_maps["kappa"], compute_powers(latents, true_maps)

        phi_sum = jnp.zeros(())
        powers = []
        with workers.show_progress():
            workers.set_progress_total("MUSE: maps", self.num_sims)
            for phi, kappa, power in workers.iterate_results(run_simulation, range(self.num_sims)):
                phi_sum += phi
                powers.append(power)
                if keep_simulations:
                    self._simulations.append((phi, np.asarray(kappa, np.float32)))
        return phi_sum / self.num_sims, jax.tree.map(lambda *each: np.array(each), *powers)

    def _compute_convergence(self, phi: Array, gain: ArrayLike) -> Array:
        """Return the convergence map of the latent `phi`, divided by the forecast response, times `gain`."""
        modes = self._model.fields.pp.to_modes(phi) * (self._phi_to_kappa * gain)
        return self._model.observation.synthesize_map(modes)

    def _compute_powers(self, latents: dict[str, Array], true_maps: dict[str, Array]) -> dict[str, Array]:
        """Return a numerator and the true power, in shape (2, bins), for each of `true_maps`.

        The numerator is the cross-power with the estimate for "kappa", and the residual's power for "B".
        The estimate's own power is under "estimate", in shape (1, bins).
        """
        kappa, estimate = true_maps["kappa"], self._compute_convergence(latents["phi"], 1)
        powers = {"kappa": self._bins.compute_powers((estimate, kappa), (kappa, kappa))}
        powers["estimate"] = self._bins.compute_powers((estimate, estimate))
        if (b_map := true_maps.get("B")) is not None:
            residual = b_map - _compute_lensing_b_map(self._model, self._model.fields, latents)
            powers["B"] = self._b_mode_bins.compute_powers((residual, residual), (b_map, b_map))
        return powers

    def _build_noise_table(self, powers: dict[str, np.ndarray], response: np.ndarray) -> pd.DataFrame:
        """Return N_L, from the results of `_run_simulations` and the `response` of their estimates."""
        bins, box, count = self._bins, self._box, self.num_sims

        @jit_deterministic
        def compute_mean_field_power(phi: Array) -> Array:
            mean_field = self._compute_convergence(phi, 1)
            return bins.compute_powers((mean_field, mean_field))[0]

        variance = powers["estimate"].mean(axis=0)[0] - np.asarray(compute_mean_field_power(self._mean_phi))
        total = variance * (count + 1) / (count - 1) / np.where(response > 0, response, np.inf) ** 2
        signal = powers["kappa"].mean(axis=0)[1]
        if self._model.is_spherical:
            fraction = np.sum(self._model.observation.transform.areas * self.window**2) / (4 * np.pi)
        else:
            fraction = np.sum(self.window**2) / box.size
        multiplicity = np.broadcast_to(box.multiplicity, box.ell.shape)
        mode_counts = fraction * np.bincount(bins.indices.ravel(), multiplicity.ravel())[: bins.count]
        scale = box.pixel_area / mode_counts
        return bins.build_table().assign(cl_kappa=scale * signal, noise=scale * (total - signal))

    def _build_efficiency_table(self, powers: np.ndarray) -> pd.DataFrame:
        residual_fraction, error = estimate_power_ratio(powers)
        table = self._b_mode_bins.build_table()
        return table.assign(
            efficiency=1 - residual_fraction,
            efficiency_error=error,
            has_internal_bias=table.ell_max > round(self._model.observation.lmin),
        )


def _compute_lensing_change(
    fields: SkyFields, latents: Mapping[str, Array], field_letters: str, is_used: ArrayLike = True
) -> Array:
    """Return the Stokes modes that lensing makes from the modes `is_used` of the fields `field_letters`."""
    basis = build_stokes_basis(fields.grid, fields.components)
    first, *others = (
        basis.embed_field(is_used * field.to_modes(latents[component.site]), component.field)
        for name, field in fields.by_name.items()
        if (component := fields.components[name]).is_lensed and component.field in field_letters
    )
    unlensed = sum(others, first)
    return fields._lens_modes(unlensed, fields.pp.to_modes(latents["phi"])) - unlensed


def _compute_lensing_b_map(model: LensingModel, fields: SkyFields, latents: Mapping[str, Array]) -> Array:
    """Return the map of the B modes that lensing makes from the E modes, both given by `latents`."""
    basis = build_stokes_basis(fields.grid, fields.components)
    modes = basis.select_field(basis.to_fields(_compute_lensing_change(fields, latents, "E")), "B")
    return model.observation.geometry.handedness * model.observation.synthesize_map(modes, fields.grid)
