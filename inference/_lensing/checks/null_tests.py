"""Null tests, which compare statistics of a map with those of its fit's simulations."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from skymuse.inference._lensing.checks.cross_spectra import CrossSpectra
from skymuse.inference._lensing.checks.curved_powers import CurvedQuadraticPowers
from skymuse.inference._lensing.checks.quadratic_powers import QuadraticEstimates, QuadraticPowers
from skymuse.inference._lensing.checks.split_templates import SplitTemplates
from skymuse.inference._lensing.gaussian.structure import LensingStructure
from skymuse.inference._lensing.misfit.map_power import MapPower
from skymuse.inference._muse import Expansion
from skymuse.inference._statistics.significance import NullTest, run_null_test
from skymuse.model._core.arguments import convert_arguments
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._observation.instrument_priors import MIXING_SITES
from skymuse.model._observation.noise import check_split_differences
from skymuse.model._sky.spectra import POTENTIAL

_MAX_SIMS = 200
# A test is conditioned on at most one parameter for this many simulations.
_SIMS_PER_CONDITION = 4


class _MapStatistics(NamedTuple):
    """A map's power in each partition, its cross-spectra with B, and its quadratic estimates."""

    powers: list[np.ndarray]
    cross_spectra: dict[str, np.ndarray]
    estimates: QuadraticEstimates


class _NoiseStatistics(NamedTuple):
    """A noise map's values on the signal-dominated modes, power by direction, and quadratic estimates."""

    modes: np.ndarray
    power_by_direction: np.ndarray
    estimates: QuadraticEstimates


class NullTests:
    """The null tests of a fit of a `LensingModel`. None of them depends on the amplitudes.

    Each test has a `name`, `chi_squared`, `degrees_of_freedom`, `pte`, and `pulls` in sigma for its `labels`.

    Parameters
    ----------
    expansion : Expansion
        That of the fit. Up to 200 of its simulations give each test's null distribution.
    """

    def __init__(self, expansion: Expansion) -> None:
        structure = LensingStructure(expansion.problem)
        self._expansion = expansion
        self._site = structure.site
        self._observation = structure.model.observation
        self._potential = structure.model.components[POTENTIAL]
        self._sim_count = min(len(expansion.linear_fit.scores), _MAX_SIMS)
        self._forecast = structure.build_forecast(expansion.theta)
        self._map_power = MapPower(self._forecast)
        self._cross_spectra = CrossSpectra(self._forecast)
        self._quadratic = (
            CurvedQuadraticPowers(self._forecast)
            if structure.model.is_spherical
            else QuadraticPowers(self._forecast, self._resolve_map(None))
        )
        self._lensing_labels = [f"L {label}" for label in self._potential.bin_labels]

    def of_map(self, data: ArrayLike | None = None) -> list[NullTest]:
        """Test a map's power, EB, TB and curl, and the difference between MUSE and the quadratic estimator.

        Parameters
        ----------
        data : array_like, shape (..., rows, columns), optional
            A map in uK. By default it is the fitted one.

        Returns
        -------
        list of NullTest
            The power of each field by multipole, direction and position, where the map is large enough;
            "EB", "TB" and "leakage from T", if it has those fields; the curl; and, if ``A_PP`` was fitted,
            "MUSE - quadratic".

        Raises
        ------
        ValueError
            If `data` cannot be an observed map on the model's grid.
        """
        simulated = self._simulated_maps
        observed = self._measure_map(self._resolve_map(data))
        tests = [
            cells.run_test(observed.powers[index], np.array([each.powers[index] for each in simulated]))
            for index, cells in enumerate(self._map_power.partitions)
        ]
        steps = self._compute_steps(data)
        # The simulations have the angle and leakage of the expansion point, not the fitted ones.
        conditions = steps[:, self._expansion.space.get_site_mask(MIXING_SITES)]
        for name, labels in self._cross_spectra.labels.items():
            rows = np.array([each.cross_spectra[name] for each in (observed, *simulated)])
            tests.append(run_null_test(name, labels, rows[0], rows[1:], conditions))
        estimates = [each.estimates for each in (observed, *simulated)]
        curl = self._quadratic.compute_gaussianised_powers(estimates)[1]
        tests.append(run_null_test("curl", self._lensing_labels, curl[0], curl[1:]))
        is_lensing = self._expansion.space.get_site_mask([self._potential.amplitude_site])
        if is_lensing.any():
            gradient = self._quadratic.compute_debiased_powers(estimates)[0]
            tests.append(self._compare_estimators(steps, gradient, is_lensing))
        return tests

    @convert_arguments
    def of_splits(
        self, splits: np.ndarray, weights: np.ndarray | None = None, data: ArrayLike | None = None
    ) -> list[NullTest]:
        """Test the difference between the two halves of a map's splits, which should be only noise.

        Parameters
        ----------
        splits : array_like, shape (splits, ..., rows, columns)
            Maps of the same sky with independent noise, in uK.
        weights : array_like, shape (splits,), optional
            The weights with which they average to the map. By default they are equal.
        data : array_like, shape (..., rows, columns), optional
            That map, in uK. By default it is the fitted one.

        Returns
        -------
        list of NullTest
            Tests of the difference's correlation with the sky, of its lensing, and of its power. The last is
            omitted if the model's noise was measured from splits.

        Raises
        ------
        ValueError
            If the splits have the wrong shape, are not finite, or do not have independent noise, or the map
            is on the curved sky.
        """
        if self._forecast.model.is_spherical:
            raise ValueError("splits are tested only on the flat sky")
        difference = check_split_differences(splits, weights, self._observation.keep)[0]
        if difference.shape != self._observation.map_shape:
            raise ValueError(
                f"each split has shape {difference.shape}, but the map has {self._observation.map_shape}"
            )
        map_modes, _ = self._quadratic.measure_map(self._resolve_map(data))
        leakage_labels, templates = self._split_templates.build_filters(map_modes)
        modes, powers, estimates = zip(self._measure_noise(difference), *self._simulated_noise, strict=True)
        statistics = {
            "sky": (leakage_labels, np.real(np.array(modes) @ templates.T)),
            "lensing": (self._lensing_labels, self._quadratic.compute_gaussianised_powers(estimates)[0]),
        }
        if self._observation.instrument.splits is None:
            power_labels = [
                f"{cells.field}: {label}" if cells.field else label
                for cells in self._map_power.directions
                for label in cells.labels
            ]
            statistics["power"] = (power_labels, np.cbrt(powers))
        return [
            run_null_test(f"split difference: {name}", labels, rows[0], rows[1:])
            for name, (labels, rows) in statistics.items()
            if labels
        ]

    def _compute_steps(self, data: ArrayLike | None) -> np.ndarray:
        """Return MUSE's estimates less the expansion point, for the map and then for each simulation."""
        expansion, linear_fit = self._expansion, self._expansion.linear_fit
        score = expansion.compute_score(**({} if data is None else {self._site: data}))
        return linear_fit.compute_step(np.vstack([score, linear_fit.scores[: self._sim_count]]))

    def _compare_estimators(
        self, steps: np.ndarray, quadratic_powers: np.ndarray, is_lensing: np.ndarray
    ) -> NullTest:
        """Test MUSE's lensing amplitudes less `quadratic_powers`, whose rows are those of `steps`."""
        differences = steps[:, is_lensing] - quadratic_powers * self._expansion.theta[is_lensing]
        # The expansion point was fitted to the map, so its steps are smaller than a simulation's.
        order = np.append(np.flatnonzero(is_lensing), np.flatnonzero(~is_lensing)[::-1])
        conditions = steps[:, order[: self._sim_count // _SIMS_PER_CONDITION]]
        return run_null_test(
            "MUSE - quadratic", self._lensing_labels, differences[0], differences[1:], conditions
        )

    @cached_property
    def _split_templates(self) -> SplitTemplates:
        return SplitTemplates(self._forecast)

    @cached_property
    def _simulated_maps(self) -> list[_MapStatistics]:
        return self._map_simulations(
            lambda index: self._measure_map(self._expansion.simulate_data(index)[self._site])
        )

    @cached_property
    def _simulated_noise(self) -> list[_NoiseStatistics]:
        noise, box = self._observation.map_noise, self._observation.simulation_box
        draw_noise = jit_deterministic(
            lambda key: self._observation.rotate_from_grid(noise.draw_map(key, box))
        )

        def measure_simulation(index: int) -> _NoiseStatistics:
            if noise.realisations is not None:
                return self._measure_noise(noise.realisations[index])
            return self._measure_noise(draw_noise(self._expansion.get_simulation_key(index)))

        return self._map_simulations(measure_simulation)

    def _measure_map(self, pixels: ArrayLike) -> _MapStatistics:
        modes, estimates = self._quadratic.measure_map(pixels)
        return _MapStatistics(
            self._map_power.measure_powers(modes), self._cross_spectra.measure_map(modes), estimates
        )

    def _measure_noise(self, pixels: ArrayLike) -> _NoiseStatistics:
        modes, estimates = self._quadratic.measure_map(pixels)
        power = np.concatenate([cells.measure_power(modes) for cells in self._map_power.directions])
        return _NoiseStatistics(self._split_templates.select_modes(modes), power, estimates)

    def _resolve_map(self, data: ArrayLike | None) -> ArrayLike:
        """Return `data` after checking it, or the fitted map if it is None."""
        if data is None:
            return self._expansion.problem.data[self._site]
        self._observation.check_map(data)
        return np.asarray(data, float)

    def _map_simulations[Output](self, function: Callable[[int], Output]) -> list[Output]:
        """Return `function` of each simulation's index, computed in parallel."""
        workers = self._expansion.workers
        with workers.show_progress():
            workers.set_progress_total("Null tests", self._sim_count)
            return workers.map(function, range(self._sim_count))
