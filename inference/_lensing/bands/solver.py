"""The MAP and the score of several bands, from one lensing solve of their compressed map."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._hmc.density import build_target
from skymuse.inference._lensing.bands.gap_filling import BandGapFiller
from skymuse.inference._lensing.bands.structure import (
    BandCovariance,
    BandStructure,
    Compression,
)
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.gaussian.gap_filling import FillPlan, GapFiller
from skymuse.inference._lensing.misfit.consistency import MisfitError, check_map_consistency
from skymuse.inference._lensing.solver.data_space import DataSpaceSolver
from skymuse.inference._lensing.solver.joint_map import MapPlan, MapState
from skymuse.inference._lensing.solver.mean_field import MeanField
from skymuse.inference._muse.solver import Solution
from skymuse.inference._muse.solver_selection import build_solver
from skymuse.inference._problem.problem import Problem, Values
from skymuse.inference._runtime.memory import MemoryEstimate
from skymuse.model import MultiBandModel
from skymuse.model._bands.band_set import join_fields, rotate_fields, scale_bands, split_fields
from skymuse.model._bands.model import GAIN_SITE, evaluate_scalings
from skymuse.model._bands.observed_bands import ObservedBands
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import multiply_modes, solve_factorised
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._sky.spectra import interpolate_spectrum

# Below this multipole the CMB dominates every band, so it gives the starting gains.
_CALIBRATION_LMAX = 1200


class MultiBandSolver(DataSpaceSolver):
    """The MAP solver that `MUSE` uses for a model of several bands.

    It lenses only their minimum-variance combination. Their differences, which hold no CMB, enter the scores
    of the foregrounds and the gains.

    Parameters
    ----------
    problem : Problem
        The model and its data. Pass ``functools.partial(MultiBandSolver, ...)`` as MUSE's `solver`.
    **options
        Those of `DataSpaceSolver`. Gaps are always filled, and pixels are not weighted by depth. The
        default `hardening` has both profiles.

    Raises
    ------
    ValueError
        If the maps have gaps and `fill_gaps` is False, or if `weight_by_depth` is True.
    """

    name = "multi-band"
    _structure_type = BandStructure
    structure: BandStructure
    model: MultiBandModel

    def __init__(self, problem: Problem, **options: Any) -> None:
        weight_by_depth = options.pop("weight_by_depth", None)
        super().__init__(problem, weight_by_depth=False, **options)
        if self.map_solver.is_masked or weight_by_depth:
            raise ValueError("a model of several bands needs its gaps filled, and no weight_by_depth")

    @property
    def memory_estimate(self) -> MemoryEstimate:
        """An upper estimate of the bytes for tuning, and for each simulation with its solve."""
        return MemoryEstimate(*(self.model.bands.count * size for size in super().memory_estimate))

    @property
    def checkpoint_inputs(self) -> dict[str, Any]:
        """What a checkpoint must match, by the words that its error message uses."""
        model, bands = self.model, self.model.bands
        tables = (*bands.noise.values(), bands.transfers, 0 if bands.depths is None else bands.depths)
        spectra = (band.fiducial.fg for band in model.band_models if band.fiducial.fg is not None)
        sums = [f"{np.sum(np.cbrt(table)):.6g}" for table in (*tables, *spectra)]
        return super().checkpoint_inputs | {"band": (sums, model.gain_std)}

    def improve_start(self, theta: np.ndarray, is_free: np.ndarray) -> np.ndarray:
        """Fit the relative gains to the CMB, since an error of 1% would outweigh the foregrounds.

        Parameters
        ----------
        theta : numpy.ndarray, shape (parameters,)
            The starting point.
        is_free : numpy.ndarray, shape (parameters,)
            True for the elements that may change.

        Returns
        -------
        numpy.ndarray, shape (parameters,)
            `theta`, with its free gains replaced.
        """
        model = self.model
        is_gain = self.problem.space.get_site_mask([GAIN_SITE]) & is_free
        is_used = (model.bands.selections.min(axis=0) > 0) & (model.bands.box.ell < _CALIBRATION_LMAX)
        if not (is_gain.any() and is_used.any() and "T" in model.stokes):
            return theta
        forecast = self.structure.build_forecast(theta)
        fill = self._filler.build_plan(forecast) if self._filler else None
        modes = np.asarray(self._compute_data_vector(fill, self.problem.data)[0])
        modes = split_fields(forecast.basis, modes)["T"][:, is_used]
        # The first band with a fixed gain sets the calibration.
        index = np.argmin(model.gain_std)
        others = model.observation.sky_fraction * forecast.bands["T"].covariance[:, index][:, is_used]
        powers = (modes * modes[index].conj()[None]).real - others
        responses = forecast.bands["T"].responses[:, is_used]
        variance = forecast.basis.extract_variance(forecast.band_forecasts[index].map_variance, "TT")
        weights = responses[index] / variance[is_used]
        ratios = (powers / responses) @ weights
        theta = theta.copy()
        theta[is_gain] *= (ratios / ratios[index])[model.gain_std > 0]
        return theta

    def check_data(self, theta: np.ndarray, simulate: Callable[[int], Values]) -> None:
        """Check each band's map against the model of that band, unless `accept_misfit` is set.

        Parameters
        ----------
        theta : numpy.ndarray, shape (parameters,)
            The parameters at which they are compared.
        simulate : callable
            Returns the observed sites of the simulation at `theta` with a given index.

        Raises
        ------
        MisfitError
            If a map's power or its outliers contradict the model.
        """

        def simulate_band(band: int, index: int) -> Array:
            return simulate(index)[self.site][band]

        forecasts = [] if self.accept_misfit else self.structure.build_forecast(theta).band_forecasts
        for band, forecast in enumerate(forecasts):
            pixels = self.problem.data[self.site][band]
            try:
                check_map_consistency(forecast, pixels, partial(simulate_band, band), None)
            except MisfitError as error:
                raise MisfitError(f"in {self.model.bands.format_band(band)}, {error}") from None

    def _build_gap_filling(self) -> tuple[Any, MeanField]:
        self._single_map_filler = GapFiller(self.model)
        filler = BandGapFiller(self.model, self.problem.data[self.site])
        return filler, MeanField(self._single_map_filler, self.map_solver)

    @cached_property
    def _inverse_squared_transfer(self) -> np.ndarray:
        """The factor from a variance of the compressed map to that of the sky, within the fitted band."""
        observation = self.model.observation
        return 1 / np.where(observation.band * observation.transfer != 0, observation.transfer**2, np.inf)

    def _compute_leaked_log_density(self, plan: MapPlan, state: MapState, variance: Array) -> Array | float:
        """Return the hardening's term, as a function of the `variance` of all but the compressed CMB."""
        coarsening = self.map_solver.coarsening
        sky_variance = variance * cast_to_default_dtype(self._inverse_squared_transfer * coarsening.scale**2)
        basis = StokesBasis(coarsening.grid, self.model.stokes)
        unlensed = basis.embed_variance(coarsening.restrict_modes(sky_variance), "TT")
        variances = plan.variances._replace(unlensed=unlensed)
        return self.map_solver.compute_leaked_log_density(plan, state, variances, None)

    def _get_single_map_fill(self, forecast: Forecast, fill: FillPlan) -> FillPlan:
        return self._single_map_filler.build_plan(forecast, self.tolerance / 2)

    def _convert_modes_to_coefficients(self, modes: Values) -> Values:
        model = self.model
        return super()._convert_modes_to_coefficients(modes) | {
            model.foregrounds[name].site: field.from_modes(modes[name])
            for name, field in model.foreground_fields.items()
        }

    def _solve_data_vector(self, theta: Array, plan: MapPlan, data: Array) -> tuple[Solution, Array]:
        """Return the solution for the modes of all bands, and the steps that it took."""
        model, coarsening = self.model, self.map_solver.coarsening
        box = model.bands.box
        basis, selections = model.bands.basis, cast_to_default_dtype(model.bands.selections)
        (bands, phases), pull_back = jax.vjp(self.structure.trace_band_covariances, theta)
        fields = {field: selections * modes for field, modes in split_fields(basis, data).items()}
        fields = rotate_fields(fields, -phases)
        compressions = {field: Compression.from_covariance(each) for field, each in bands.items()}
        compressed = {field: jnp.sum(compressions[field].weights * fields[field], axis=0) for field in fields}
        solution, state = self._solve_map(theta, plan, join_fields(basis, compressed))

        # These are the MAP of the lensed CMB in the compressed map, and S^-1 times the bands' maps.
        cmb, vectors = {}, {}
        solved = split_fields(basis, coarsening.prolong_modes(state.projection.vector) * coarsening.scale)
        for field, (root, weights, variance) in compressions.items():
            cmb[field] = compressed[field] - variance * solved[field]
            differences = fields[field] - bands[field].responses * compressed[field][None]
            differences *= cast_to_default_dtype(model.observation.band)[None]
            vectors[field] = solve_factorised(root, differences) + weights * solved[field][None]

        def compute_quadratic_form(bands: dict[str, BandCovariance], new_phases: Array) -> Array:
            """Return the part of x' S x / 2 that the foregrounds and instruments set, to first order."""
            signals = {field: each.responses * cmb[field][None] for field, each in bands.items()}
            signals = rotate_fields(signals, new_phases - phases)
            terms = (
                box.dot(vector, multiply_modes(bands[field].covariance, vector) / 2 + signals[field])
                for field, vector in vectors.items()
            )
            total = sum(terms, jnp.zeros(()))
            if plan.hardening is None:
                return total
            variance = compressions["T"].combine_covariance(bands["T"].covariance)
            return total - self._compute_leaked_log_density(plan, state, variance)

        (score,) = pull_back(jax.grad(compute_quadratic_form, (0, 1))(bands, phases))
        foregrounds = self._compute_foreground_modes(theta, vectors["T"]) if model.foregrounds else {}
        return Solution(
            solution.score + score, solution.latents | foregrounds, solution.converged
        ), state.steps

    def _compute_foreground_modes(self, theta: Array, vector: Array) -> Values:
        """Return the MAP of each foreground on the model's box, C M' A' x."""
        bands = self.model.bands
        emission, gains, _ = self.structure.trace_band_state(theta)
        skies = scale_bands(gains["T"], cast_to_default_dtype(bands.transfers)) * vector
        projections = {
            name: jnp.sum(evaluate_scalings(scalings, bands.box) * skies, axis=0)
            for name, scalings in emission.scalings.items()
        }
        modes: dict[str, Any] = dict.fromkeys(projections, 0)
        for first, second, table in emission.list_terms():
            modes[first] += (
                interpolate_spectrum(table, bands.box.ell) / bands.box.pixel_area * projections[second]
            )
        return modes


build_solver.register(ObservedBands, lambda _, problem: MultiBandSolver(problem))
# The sampling coordinates of a single map do not apply.
build_target.register(ObservedBands, build_target.dispatch(object))
