"""The fast solver for `LensingModel`, as MUSE uses it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._lensing.gaussian.curved_filling import CurvedGapFiller
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.gaussian.foreground_slope import compute_variance_slope, fit_foreground_slope
from skymuse.inference._lensing.gaussian.gap_filling import FillPlan, GapFiller
from skymuse.inference._lensing.gaussian.hardening import HardeningOption, resolve_hardening
from skymuse.inference._lensing.gaussian.structure import LensingStructure
from skymuse.inference._lensing.misfit.consistency import check_map_consistency
from skymuse.inference._lensing.solver.curved_mean_field import CurvedMeanField
from skymuse.inference._lensing.solver.joint_map import JointMapSolver, MapPlan, MapState
from skymuse.inference._lensing.solver.mean_field import MeanField
from skymuse.inference._muse.solver import Solution, Solver
from skymuse.inference._muse.solver_selection import build_solver
from skymuse.inference._problem.problem import Problem, Values
from skymuse.inference._runtime.memory import MemoryEstimate
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._defaults import HARDENING
from skymuse.model._geometry.linear_operators import multiply_responses
from skymuse.model._geometry.mode_matrices import (
    is_matrix,
)
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._lensing_model.covariance import BackProjection, MapCovariance
from skymuse.model._lensing_model.observed_map import ObservedMap
from skymuse.model._observation.instrument_priors import has_free_parameters
from skymuse.model._sky.components import compute_mode_variances
from skymuse.model._sky.spectra import CMB, CROSS, E_MODES, FOREGROUND, POTENTIAL

# The relative change of power in a finite difference. Smaller steps are lost in the solver's own error.
_POWER_STEP = 0.15
# The relative change of the map's power in a one-sided finite difference.
_TOTAL_POWER_STEP = 0.2
# Over the root of the tolerance, this is how far above lmax the solver's grid reaches: 500 by default.
_MULTIPOLE_MARGIN = 70.0
# Arrays of the size of the simulations' box, which match the peak memory at 1100 x 1100 pixels.
_SHARED_ARRAYS, _ARRAYS_PER_SOLVE = 200, 80
# The same on the sphere, of the sizes of the simulations' modes, of their rings and of the map.
_SPHERICAL_ARRAYS = ((8, 0, 3), (14, 10, 3))
# The multipoles from which the foreground's starting level is fitted, and the minimum level.
_FOREGROUND_RANGE, _MIN_FOREGROUND_LEVEL = (2000, 4000), 0.1
# The key that a checkpoint's inputs have if the foreground shape is fitted.
SHAPE_INPUT = "foreground_shape"
# The key that they have if pixels are weighted.
WEIGHT_INPUT = "weight_by_depth"
# The key that they have if phi is hardened, and that of the profiles' slopes in a result's `solver_settings`.
HARDENING_INPUT, SLOPE_SETTING = "hardening", "hardening_slopes"
# The key that they have on the curved sky.
CURVED_INPUT = "curved sky"
# In Monte Carlo errors, for parameters in which the scores are not known to be linear.
_LINEAR_RANGE = 8.0


class _Attempt(NamedTuple):
    """The fraction of lensing power that counts as noise, a factor on the inner steps, and a step limit."""

    lensing_noise_fraction: float
    inner_step_factor: int
    steps_per_e_fold: int


# Where lensing adds far more power than the noise does, the joint posterior has many modes. Counting some of
# that power as noise merges them. The first attempt is used with which a solve meets its step limit.
_TEMPERATURE_ATTEMPTS = [_Attempt(fraction, 1, 4) for fraction in (0.0, 0.3, 1.0, 3.0)]
# For polarisation that would give up the gain from delensing, so more steps are tried first.
_POLARISED_ATTEMPTS = [_Attempt(0.0, 1, 5), *(_Attempt(fraction, 2, 7) for fraction in (0.0, 0.05, 0.3, 1.0))]


class DataSpaceSettings(NamedTuple):
    """The parameters at which the solver was tuned, its plans for the MAP and any gaps, and any profile."""

    theta: Array
    map: MapPlan
    fill: FillPlan | None
    hardening_slopes: tuple[float, ...] = ()


class DataSpaceSolver(Solver):
    """The MAP solver that `MUSE` uses for a `LensingModel`.

    Every map gets the same number of steps: those that take the data and one simulation to `tolerance`.

    Parameters
    ----------
    problem : Problem
        The model and its data. Pass ``functools.partial(DataSpaceSolver, ...)`` as MUSE's `solver`.
    tolerance : float
        The remaining distance to the MAP, relative to the MAP. About its square is lost in precision.
        The curved sky stops at up to 40 times this, and then applies its last gradient.
    fill_gaps : bool
        Whether to fill holes and padding, and subtract the mean field that they cause in phi. False finds
        the maximum of the model's own masked density, far more slowly. A map that was masked before it was
        filtered is never filled.
    accept_misfit : bool
        Whether to fit a map even if its power or its outliers contradict the model.
    weight_by_depth : bool, optional
        Whether to weight pixels by the inverse of their noise variance, which narrows the error bars of an
        uneven map. The model's density has only the mean depth, so by default this follows `fill_gaps`.
    hardening : {"auto", "none", "source", "profile", "both"} or float
        The objects whose density is fitted beside phi, so that they are not read as lensing. Their C_l falls
        as l to minus a slope: the number given, 0 for "source", 1.2 for "profile", or 0 and 2 for "both".
        "auto" takes the slope of the map's foreground, or of the model's if its shape is fixed, and is "both"
        if lmax is above 3500. Without a foreground or `fill_gaps` it is "none". Hardening widens the errors
        of PP, and the MAP is no longer that of the model's own density.

    Raises
    ------
    UnsuitableModelError
        If, given the parameters and phi, the problem is not the Gaussian one of a `LensingModel`.
    ValueError
        If `hardening` is invalid, or names a profile for a map without a temperature foreground or with gaps
        that are not filled.
    """

    name = "data-space"
    _structure_type = LensingStructure

    def __init__(
        self,
        problem: Problem,
        tolerance: float = 0.02,
        fill_gaps: bool = True,
        accept_misfit: bool = False,
        weight_by_depth: bool | None = None,
        hardening: HardeningOption = HARDENING,
    ) -> None:
        super().__init__(problem)
        self.structure = self._structure_type(problem)
        self.structure.check_is_gaussian()
        self.site, self.model = self.structure.site, self.structure.model
        self.linear_range = np.inf if problem.space.is_linear.all() else _LINEAR_RANGE
        self.tolerance = tolerance
        self.fill_gaps = fill_gaps
        self.accept_misfit = accept_misfit
        observation = self.model.observation
        is_filled = fill_gaps and observation.has_gaps and not observation.is_masked_before_filtering
        is_masked = (observation.has_gaps or observation.is_masked_before_filtering) and not is_filled
        margin = _MULTIPOLE_MARGIN / tolerance**0.5 if fill_gaps else np.inf
        is_exact = is_masked or (hardening == "auto" and not fill_gaps)
        obstacle = "fill_gaps, and a map that was not masked before filtering" if is_exact else ""
        self._hardening_slopes = resolve_hardening(hardening, self.model, obstacle)
        is_weighted = fill_gaps if weight_by_depth is None else weight_by_depth
        self.map_solver = JointMapSolver(self.model, is_masked, observation.lmax + margin, is_weighted)
        self._is_weighted = is_weighted
        self._filler: Any
        self._mean_field: Any
        self._filler, self._mean_field = self._build_gap_filling() if is_filled else (None, None)
        self._compiled_sensitivities = jax.jit(self._compute_power_sensitivities)
        self._compiled_data_vector = jit_deterministic(self.structure.compute_data_vector)
        self._compiled_solve = jit_deterministic(self._solve_data_vector)
        self._compiled_coefficients = jax.jit(self._convert_modes_to_coefficients)

    @property
    def memory_estimate(self) -> MemoryEstimate:
        """An upper estimate of the bytes for tuning, and for each simulation with its solve."""
        observation, item_bytes = self.model.observation, len(self.model.stokes) * jnp.zeros(()).itemsize
        if self.model.is_spherical:
            box = observation.simulation_box
            sizes = [np.prod(box.mode_shape), np.prod(box.shape), observation.keep.size]
            return MemoryEstimate(*(item_bytes * np.dot(counts, sizes) for counts in _SPHERICAL_ARRAYS))
        size = observation.simulation_box.size * item_bytes
        return MemoryEstimate(_SHARED_ARRAYS * size, _ARRAYS_PER_SOLVE * size)

    @property
    def checkpoint_inputs(self) -> dict[str, Any]:
        """What a checkpoint must match, by the words that its error message uses."""
        observation, shape = self.model.observation, self.model.foreground_shape
        spectra = (component.fiducial for component in self.model.components.values())
        # Sums are rounded, since another machine's last digits may differ.
        sums = [
            f"{np.sum(np.cbrt(table)):.8g}" for table in (observation.noise, observation.transfer, *spectra)
        ]
        inputs: dict[str, Any] = {
            "solver": (self.name, self.tolerance, self.fill_gaps),
            "noise, beam or fiducial spectrum": sums,
            "apodisation": "" if self.model.is_spherical else f"{observation.border.weights.sum():.8g}",
            "mask": observation.keep,
            "lmin or lmax": observation.band,
        }
        if self.model.is_spherical:
            inputs = {CURVED_INPUT: observation.transform.colatitudes[[0, -1]].round(4).tolist()} | inputs
        if observation.geometry.frame_rotation is not None:
            inputs["stokes_frame"] = f"{np.sum(np.cbrt(observation.geometry.frame_rotation)):.6g}"
        if (priors := self.model.instrument_priors) and has_free_parameters(priors, self.model.stokes):
            modes = 0 if priors.beam_modes is None else np.sum(np.cbrt(priors.beam_modes))
            inputs["instrument's priors"] = f"{priors} {modes:.6g}"
        if observation.geometry.distortion is not None:
            inputs["projection"] = f"{observation.geometry.distortion.std():.4g}"
        if shape is not None:
            inputs[SHAPE_INPUT] = f"{shape.prior_std:.6g}"
        if observation.map_noise.depth is not None:
            inputs["depth"] = f"{np.sum(np.cbrt(observation.map_noise.depth)):.6g}"
        is_weighted_on_sphere = self.model.is_spherical and self._is_weighted and "depth" in inputs
        if self.map_solver.depth is not None or is_weighted_on_sphere:
            # A run compares only its own keys, so one without weights must find a difference too.
            inputs |= {WEIGHT_INPUT: True, "depth": inputs["depth"] + " weighted"}
        if self._hardening_slopes != ():
            hardening = self._hardening_slopes or "auto"
            inputs = {HARDENING_INPUT: hardening} | inputs | {"solver": (*inputs["solver"], hardening)}
        return inputs

    def improve_start(self, theta: np.ndarray, is_free: np.ndarray) -> np.ndarray:
        """Fit the foreground's level to the map's power at high multipoles, with all else fixed.

        Parameters
        ----------
        theta : numpy.ndarray, shape (parameters,)
            The starting point.
        is_free : numpy.ndarray, shape (parameters,)
            True for the elements that may change.

        Returns
        -------
        numpy.ndarray, shape (parameters,)
            `theta`, with its free foreground amplitudes scaled.
        """
        observation = self.model.observation
        low, high = _FOREGROUND_RANGE
        foreground = self.model.binned_components.get(FOREGROUND)
        is_used = (observation.band > 0) & (observation.box.ell > low) & (observation.box.ell < high)
        if foreground is None or not is_used.any() or self.map_solver.is_masked:
            return theta
        is_scaled = self.problem.space.get_site_mask([foreground.amplitude_site]) & is_free
        forecast = self.structure.build_forecast(theta)
        fill = self._filler.build_plan(forecast) if self._filler else None
        modes = np.asarray(self._compute_data_vector(fill, self.problem.data)[0])
        power = observation.basis.select_field(observation.box.compute_cross_power(modes, modes), "T")
        variance = observation.basis.extract_variance(forecast.map_variance, "TT")
        template = forecast.signal_fractions[FOREGROUND][is_used]
        if template @ template < 1:  # the level would be all noise
            return theta
        excess = (power / observation.sky_fraction / variance - 1)[is_used]
        level = 1 + template @ excess / (template @ template)
        return np.where(is_scaled, theta * max(level, _MIN_FOREGROUND_LEVEL), theta)

    def check_data(self, theta: np.ndarray, simulate: Callable[[int], Values]) -> None:
        """Check the map against the model, unless `accept_misfit` is set.

        Parameters
        ----------
        theta : numpy.ndarray, shape (parameters,)
            The parameters at which they are compared.
        simulate : callable
            Returns the observed sites of the simulation at `theta` with a given index.

        Raises
        ------
        MisfitError
            If the map's power or its outliers contradict the model.
        """
        if not self.accept_misfit:
            forecast = self.structure.build_forecast(theta)
            data = self.problem.data[self.site]
            check_map_consistency(forecast, data, lambda index: simulate(index)[self.site], self._filler)

    def tune(self, key: Array, theta: np.ndarray, max_concurrency: int = 1) -> DataSpaceSettings:
        """Build plans whose step counts suffice for the data and for one simulation.

        Parameters
        ----------
        key : jax.Array
            The random key of that simulation and of the mean field.
        theta : numpy.ndarray, shape (parameters,)
            The parameters at which maps will be solved.
        max_concurrency : int
            The number of the mean field's draws that may run in parallel.

        Returns
        -------
        DataSpaceSettings
            The first argument of `solve`.
        """
        problem = self.problem
        forecast = self.structure.build_forecast(theta)
        point = jnp.asarray(theta, float)
        simulation_key, mean_field_key = jax.random.split(key)
        examples = problem.data, problem.simulate_data(simulation_key, point, problem.stored_noise[0])
        fill = self._filler.build_plan(forecast, self.tolerance / 2) if self._filler else None
        vectors, fill_steps = zip(*(self._compute_data_vector(fill, data) for data in examples), strict=True)
        if fill:
            fill = fill._replace(max_steps=jnp.maximum(*fill_steps), tolerance=jnp.zeros_like(fill.tolerance))
        slopes = self._hardening_slopes
        if slopes is None:
            slopes = (self._estimate_foreground_slope(forecast, vectors),)
        is_exact = self.map_solver.is_masked or not self.fill_gaps
        attempts = _TEMPERATURE_ATTEMPTS if self.model.stokes == "T" else _POLARISED_ATTEMPTS
        for fraction, inner_factor, steps_per_e_fold in attempts[:1] if is_exact else attempts:
            plan = self.map_solver.build_plan(forecast, self.tolerance, fraction, slopes)
            if self._mean_field and fill:
                map_fill = self._get_single_map_fill(forecast, fill)
                mean_field = self._mean_field.estimate_gradient(
                    mean_field_key, plan, map_fill, max_concurrency
                )
                plan = plan._replace(mean_field=mean_field)
            if not is_exact:
                max_steps = jnp.int32(steps_per_e_fold * np.log(1 / self.tolerance))
                plan = plan._replace(max_steps=max_steps, inner_steps=inner_factor * plan.inner_steps)
            steps = max(self._compiled_solve(point, plan, vector)[1] for vector in vectors)
            if steps < plan.max_steps:
                break
        plan = plan._replace(max_steps=steps, tolerance=jnp.zeros_like(plan.tolerance))
        return DataSpaceSettings(point, plan, fill, slopes)

    def solve(self, settings: DataSpaceSettings, data: Values) -> Solution:
        """Find the MAP and the score of one map.

        Parameters
        ----------
        settings : DataSpaceSettings
            A result of `tune`.
        data : dict of str to array_like
            The map in uK, of shape (..., rows, columns), under the name of its site.

        Returns
        -------
        Solution
            Its `score`, whether it `converged`, and its `latents` as modes on the solver's grid.
        """
        vector, _ = self._compute_data_vector(settings.fill, data)
        return self._compiled_solve(settings.theta, settings.map, vector)[0]

    def choose_difference_steps(self, theta: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """Choose the steps of the finite differences for H.

        Parameters
        ----------
        theta : numpy.ndarray, shape (parameters,)
            The expansion point.
        widths : numpy.ndarray, shape (parameters,)
            The steps for parameters that change neither a spectrum nor the transfer function.

        Returns
        -------
        numpy.ndarray, shape (parameters,)
            Steps that change some spectrum, or the transfer function's square, by 15%.
        """
        sensitivities = np.asarray(self._compiled_sensitivities(jnp.asarray(theta, float)), float)
        steps = np.divide(_POWER_STEP, sensitivities, out=widths.copy(), where=sensitivities > 0)
        space = self.problem.space
        steps = np.where(np.isnan(space.difference_step), steps, space.difference_step)
        return np.where(space.is_held, space.max_step, steps)

    def choose_one_sided_steps(self, theta: np.ndarray) -> np.ndarray:
        """Choose long steps for the bandpowers of weak components.

        Parameters
        ----------
        theta : numpy.ndarray, shape (parameters,)
            The expansion point.

        Returns
        -------
        numpy.ndarray, shape (parameters,)
            For each bandpower of an emitting component but the last, the step that adds at most 20% to the
            variance of any mode of the map, after delensing. For other parameters 0.
        """
        forecast = self.structure.build_forecast(theta)
        steps = np.zeros_like(theta)
        for name, component in self.model.binned_components.items():
            is_amplitude = self.problem.space.get_site_mask([component.amplitude_site])
            fractions = np.zeros(len(component.bin_labels))
            if name not in (POTENTIAL, CROSS) and is_amplitude.sum() == fractions.size:
                bins = component.find_bins(forecast.box.ell)
                np.maximum.at(fractions, bins, forecast.signal_fractions[name])
                # The last bin extends above lmax, where its component may dominate.
                ratios = np.append(np.where(fractions > 0, fractions, np.inf)[:-1], np.inf)
                steps[is_amplitude] = _TOTAL_POWER_STEP * theta[is_amplitude] / ratios
        return steps

    def convert_latents_to_sites(self, settings: DataSpaceSettings, latents: Values) -> Values:
        """Convert the latents of a solution to the values of the model's sites.

        Parameters
        ----------
        settings : DataSpaceSettings
            A result of `tune`.
        latents : dict of str to jax.Array
            The `latents` from `solve`.

        Returns
        -------
        dict of str to jax.Array
            The coefficients of each field, by site.
        """
        return self._compiled_coefficients(latents)

    def export_settings(self, settings: DataSpaceSettings) -> dict[str, Any]:
        """List the tuned values that a result stores.

        Parameters
        ----------
        settings : DataSpaceSettings
            A result of `tune`.

        Returns
        -------
        dict
            "hardening_slopes": a list with the slope of each profile that phi is hardened against.
        """
        return {SLOPE_SETTING: list(map(float, settings.hardening_slopes))}

    def _estimate_foreground_slope(self, forecast: Forecast, vectors: Sequence[Array]) -> float:
        """Return the slope of a known foreground, or fit it to the `vectors` of the data and a simulation."""
        if self.model.foreground_shape is None:
            return compute_variance_slope(forecast, forecast.variances.by_name[FOREGROUND])
        return fit_foreground_slope(forecast, self._fiducial_cmb_variance, *map(np.asarray, vectors))

    @cached_property
    def _fiducial_cmb_variance(self) -> np.ndarray:
        """The lensed variance at the fiducial. Fitted bandpowers would absorb part of the foreground."""
        return Forecast(self.model).lensed_variance

    def _build_gap_filling(self) -> tuple[Any, Any]:
        """Return the filler of the data's gaps, and the estimator of the mean field that it causes."""
        if self.model.is_spherical:
            curved_filler = CurvedGapFiller(self.model, self._is_weighted)
            return curved_filler, CurvedMeanField(curved_filler, self.map_solver)
        filler = GapFiller(self.model)
        filler.calibrate_cut_mode_variance(self.problem.data[self.site])
        return filler, MeanField(filler, self.map_solver)

    def _get_single_map_fill(self, forecast: Forecast, fill: FillPlan) -> FillPlan:
        """Return the plan with which the mean field's estimator fills the one map that is delensed."""
        return fill

    def _convert_modes_to_coefficients(self, modes: Values) -> Values:
        coarsening, components = self.map_solver.coarsening, self.model.components
        return {
            components[name].site: field.from_modes(coarsening.prolong_modes(modes[name]) / coarsening.scale)
            for name, field in self.model.fields.by_name.items()
        }

    def _compute_power_sensitivities(self, theta: Array) -> Array:
        """Return the largest derivative of any log power with respect to each parameter."""
        observation = self.model.observation
        lmax = int(observation.lmax)

        def compute_log_powers(theta: Array) -> Array:
            spectra, history = self.structure.trace_state(theta)
            if CROSS in spectra:
                template = self.model.components[CROSS].template
                spectra = {**spectra, CROSS: 1 + spectra[CROSS] / np.where(template > 0, template, np.inf)}
            powers = [table[min(100, lmax // 2) : lmax] for table in spectra.values()]
            if self.model.has_sampled_history:
                transfer = multiply_responses(history, observation.box.ly, observation.box.lx)
                # The power that U gives the map depends on neither an angle nor any leakage from T.
                power = jnp.sum(transfer[:, -1] ** 2, axis=0) if is_matrix(transfer) else transfer**2
                powers.append(power[observation.band > 0])
            return jnp.log(jnp.concatenate(powers))

        return jnp.nanmax(jnp.abs(jax.jacfwd(compute_log_powers)(theta)), axis=0)

    def _compute_data_vector(self, fill: FillPlan | None, data: Values) -> tuple[Array, Array]:
        """Return the modes that the solver takes, and the steps that filling the gaps took."""
        if self._filler is None or fill is None:
            return self._compiled_data_vector(data[self.site]), jnp.int32(0)
        return self._filler.fill_map(fill, data[self.site])

    def _solve_data_vector(self, theta: Array, plan: MapPlan, data: Array) -> tuple[Solution, Array]:
        """Return the solution, and the steps that it took."""
        solution, state = self._solve_map(theta, plan, data)
        return solution, state.steps

    def _solve_map(self, theta: Array, plan: MapPlan, data: Array) -> tuple[Solution, MapState]:
        """Return the solution for the modes of one map, and the final state of the iteration."""
        solver, grid, components = self.map_solver, self.map_solver.grid, self.model.components
        is_sampled = self.model.has_sampled_history
        covariance = solver.build_covariance(
            plan, self.structure.trace_state(theta).history if is_sampled else None
        )
        state = solver.solve(plan, covariance, data)

        variances, projection = plan.variances, state.projection
        weighted_phi = state.estimate * jnp.where(variances.potential > 0, 1 / variances.potential, 0)
        scored_phi = plan.score_filter * weighted_phi
        compute_quadratic_form = covariance.linearise_quadratic_form(
            solver.lens.compute_deflection(state.phi), projection
        )
        supports = {name: variances.by_name[E_MODES if name == CROSS else name] > 0 for name in components}

        def compute_log_density(theta: Array) -> Array:
            """Return the log-density at the MAP, to first order in `theta` and without its determinants."""
            spectra, history = self.structure.trace_state(theta)
            perturbed = solver.build_covariance(plan, history) if is_sampled else covariance
            perturbed = perturbed._replace(
                variances=compute_mode_variances(grid, components, spectra, supports)
            )
            return (
                compute_quadratic_form(perturbed)
                + grid.dot(scored_phi, perturbed.variances.potential * scored_phi) / 2
                - solver.compute_leaked_log_density(
                    plan, state, perturbed.variances, history if is_sampled else None
                )
            )

        modes = self._compute_field_modes(covariance, projection) | {
            POTENTIAL: variances.potential * weighted_phi
        }
        has_converged = state.error < plan.max_error
        return Solution(jax.grad(compute_log_density)(theta), modes, has_converged), state

    def _compute_field_modes(self, covariance: MapCovariance, projection: BackProjection) -> Values:
        """Return the MAP of each emitting component, C L' A' x or C A' x."""
        basis = StokesBasis(covariance.grid, self.model.stokes)
        variances = covariance.variances.by_name
        lensed = basis.to_fields(projection.delensed)
        unlensed = basis.to_fields(covariance.response.apply_adjoint(projection.vector))
        modes = {
            name: variances[name] * basis.select_field(lensed if each.is_lensed else unlensed, each.field)
            for name, each in self.model.components.items()
            if name not in (POTENTIAL, CROSS)
        }
        if CROSS in variances:
            modes[CMB] += variances[CROSS] * basis.select_field(lensed, "E")
            modes[E_MODES] += variances[CROSS] * basis.select_field(lensed, "T")
        return modes


build_solver.register(ObservedMap, lambda _, problem: DataSpaceSolver(problem))
