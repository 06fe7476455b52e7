"""The fit of a study's skies under one analysis, with its intermediate results cached on disk."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from skymuse.analysis._commands.outputs import log_progress
from skymuse.analysis.bandpowers import bandpower_table
from skymuse.analysis.study._analyses import GAUSSIAN, NON_GAUSSIAN, Analysis, AnalysisRecord
from skymuse.analysis.study._work import load_or_compute_arrays
from skymuse.analysis.study.settings import StudySettings
from skymuse.analysis.study.skies import SkyGroup, SkySet
from skymuse.inference import MUSE, DataSpaceSolver, Expansion, MultiBandSolver, non_gaussian_foregrounds
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.non_gaussian import PRIOR_WIDTH
from skymuse.inference._muse.checkpoint import Checkpoint
from skymuse.inference._muse.engine import Engine
from skymuse.model import Bins, LensingModel, MultiBandModel
from skymuse.model._core.random_streams import RandomStream

_SKIES_PER_BATCH = 100
# Patches above this area use the whole survey's lensing bins.
_MIN_AREA_FOR_SURVEY_BINS_DEG2 = 60

# The pilot iteration for the foregrounds' parameters uses skies and simulations of this total area.
_PILOT_AREA_DEG2 = 5000
_MIN_PILOT_SIMULATION_COUNT = 20
_MAX_PILOT_ITERATIONS = 4
_PILOT_STEP_TOLERANCE = 0.08
_PILOT_STEP_BOUNDS = (-0.5, 0.25)
_MIN_PILOT_AMPLITUDE = 0.2
# The number of finite-difference pairs for a strength's column of H. A bandpower's has one.
_STRENGTH_PAIR_COUNT = 4


class AnalysisRunner:
    """Fits each sky by one linear step from the truth, with simulations that the skies of a group share."""

    def __init__(
        self, settings: StudySettings, analysis: Analysis, skies: SkySet, work_directory: Path
    ) -> None:
        self._settings = settings
        self._analysis = analysis
        self._skies = skies
        self._work_directory = work_directory
        self._area_deg2 = skies.grid.area * np.degrees(1) ** 2

    def fit_skies(self) -> AnalysisRecord:
        """Fit every group, and merge their records.

        Returns
        -------
        dict of str to numpy.ndarray
            The parameters are the bandpower amplitudes, followed by any foreground strengths, or by the
            foregrounds and gains of separate bands. The keys are:

            - "estimates", shape (skies, variants, parameters). The variants are Gaussian and non-Gaussian
              foregrounds, or only the latter if the simulations are non-Gaussian.
            - "simulated", shape (simulations, parameters): the offset that each simulation's score gives.
            - "covariance", "J", "H", "shrinkage", and "kept", the unmasked fraction: means over the groups.
            - "names": those of the parameters.
            - "spectrum", "ell_min", "ell_max", "ell_eff", "true_cl": a value for each bandpower.
            - "lensed_cl", and "contamination" of each band and of the ILC: C_l in uK^2 sr.
            - "frequencies" in GHz, "area" of one sky in square degrees, and the number of "groups".
        """
        group_records = [
            load_or_compute_arrays(self._get_path(f"group-{index}"), partial(self._fit_group, index))
            for index in range(len(self._skies.groups))
        ]
        merged = dict(group_records[0])
        for key in ("estimates", "simulated"):
            merged[key] = np.concatenate([record[key] for record in group_records])
        for key in ("covariance", "J", "H", "shrinkage", "kept"):
            merged[key] = np.mean([record[key] for record in group_records], axis=0)
        response = self._skies.response
        assert response.noise is not None and response.foreground is not None
        ilc_noise = response.noise / np.maximum(response.transfer, 1e-30) ** 2
        return merged | {
            "contamination": np.vstack([self._skies.contamination, response.foreground + ilc_noise]),
            "frequencies": np.array(response.frequencies_ghz or ()),
            "area": np.array(self._area_deg2),
            "groups": np.array(len(group_records)),
        }

    def _fit_group(self, group_index: int) -> AnalysisRecord:
        """Return the entries of `fit_skies` that depend on the mask, for one group."""
        log_progress(f"{self._analysis.name}: mask {group_index + 1} of {len(self._skies.groups)}")
        group = self._skies.groups[group_index]
        model = self._build_model(group)
        muse = self._build_muse(model, self._get_path(f"simulations-{group_index}"))
        # Analyses share their seeds, and groups do not, so that the groups' Monte Carlo errors average out.
        key = jax.random.fold_in(jax.random.key(self._settings.seed), RandomStream.STUDY_GROUP + group_index)
        engine = muse.build_engine(key, data=np.asarray(group.maps(0))[NON_GAUSSIAN])
        theta = engine.problem.space.to_vector({})
        if self._analysis.has_non_gaussian_simulations or self._analysis.has_separate_bands:
            fit_foregrounds = partial(self._fit_foreground_parameters, engine, theta, group)
            theta = load_or_compute_arrays(self._get_path("start"), fit_foregrounds)["theta"]
        expansion = muse.expand_at(engine, theta)
        scores = self._compute_group_scores(expansion, group_index)

        linear_fit = expansion.linear_fit
        result = expansion.fit()
        table = bandpower_table(model, result)
        # The foreground components of several bands have no true amplitudes.
        table = table[table.spectrum.isin(model.components)]
        box = model.fields.grid
        return {
            "estimates": theta + linear_fit.compute_step(scores),
            "simulated": linear_fit.compute_step(linear_fit.scores),
            "covariance": linear_fit.covariance,
            "J": linear_fit.J,
            "H": linear_fit.H,
            "shrinkage": np.array(linear_fit.shrinkage),
            "kept": np.array(group.keep.mean()),
            "names": np.array(result.names),
            "spectrum": table.spectrum.to_numpy(str),
            **{column: table[column].to_numpy() for column in ("ell_min", "ell_max", "ell_eff")},
            "true_cl": (table.cl_error / table.amplitude_error).to_numpy(),
            "lensed_cl": box.tabulate_by_multipole(Forecast(model).lensed_variance * box.pixel_area),
        }

    def _build_bins(self) -> Bins:
        """Return the paper's bins or those for one sky's area. A large sky has the survey's lensing bins."""
        ell_range = (self._settings.lmin, self._analysis.lmax)
        if self._settings.bins == "paper":
            return Bins.paper(*ell_range)
        bins = Bins.for_area(self._area_deg2, *ell_range)
        if self._area_deg2 > _MIN_AREA_FOR_SURVEY_BINS_DEG2:
            return replace(bins, pp=Bins.for_area(self._settings.survey_deg2, *ell_range).pp)
        return bins

    def _build_model(self, group: SkyGroup) -> LensingModel:
        """Return the model of the skies in `group`, whose fiducial spectra are the true ones."""
        skies = self._skies
        options: dict[str, Any] = {
            "mask": group.keep,
            "lmin": self._settings.lmin,
            "lmax": self._analysis.lmax,
            "bins": self._build_bins(),
            "fiducial": skies.truth,
            "distortion": skies.distortion,
        }
        if skies.band_options is not None:
            return MultiBandModel(skies.grid, **skies.band_options, **options)
        # The template is the skies' true spectrum.
        return skies.response.model(skies.grid, foreground_shape="fixed", **options)

    def _build_muse(self, model: LensingModel, checkpoint_path: Path) -> MUSE:
        """Return the estimator, with hardening or non-Gaussian simulations if the analysis has them."""
        options = {}
        if self._analysis.has_non_gaussian_simulations:
            # The prior applies once to the survey, so each sky gets its area's fraction of the precision.
            prior_width = PRIOR_WIDTH * (self._settings.survey_deg2 / self._area_deg2) ** 0.5
            options = non_gaussian_foregrounds(model, self._skies.response, prior_width)
        solver_type = MultiBandSolver if self._analysis.has_separate_bands else DataSpaceSolver
        solver = partial(solver_type, hardening=self._analysis.hardening)
        return MUSE(
            model, num_sims=self._settings.num_sims, solver=solver, checkpoint=checkpoint_path, **options
        )

    def _fit_foreground_parameters(
        self, engine: Engine, theta: np.ndarray, group: SkyGroup
    ) -> AnalysisRecord:
        """Return `theta`, under the key "theta", with the foregrounds' parameters estimated from `group`.

        They have no true values, and the scores are not linear in them, so they need iteration.
        """
        sky_count = int(np.ceil(_PILOT_AREA_DEG2 / self._area_deg2))
        sky_indices = range(min(sky_count, group.size))
        space = engine.problem.space
        is_free = is_strength = ~engine.problem.is_in_density
        if self._analysis.has_separate_bands:
            is_free = ~space.get_site_mask(["A_TT", "A_PP"]) & ~space.is_held
        for iteration in range(_MAX_PILOT_ITERATIONS):
            log_progress(f"{self._analysis.name}: fitting the foregrounds, iteration {iteration + 1}")
            pilot = Expansion(engine, theta, Checkpoint())
            pilot.extend_simulations(
                max(sky_count, _MIN_PILOT_SIMULATION_COUNT), np.where(is_strength, _STRENGTH_PAIR_COUNT, 1)
            )
            scores = _compute_sky_scores(pilot, group, sky_indices, [NON_GAUSSIAN])["scores"]
            step = np.where(is_free, pilot.linear_fit.compute_step(scores.mean(axis=(0, 1))), 0)
            step = np.maximum(step, space.lower + _MIN_PILOT_AMPLITUDE - theta)
            theta = theta + np.clip(step, *_PILOT_STEP_BOUNDS)
            if np.abs(step).max() < _PILOT_STEP_TOLERANCE:
                break
        return {"theta": theta}

    def _compute_group_scores(self, expansion: Expansion, group_index: int) -> np.ndarray:
        """Return the scores of a group's skies, of shape (skies, variants, scores), saving each batch."""
        group = self._skies.groups[group_index]
        variants = [NON_GAUSSIAN] if self._analysis.has_non_gaussian_simulations else [GAUSSIAN, NON_GAUSSIAN]
        batches = []
        with expansion.workers.show_progress():
            expansion.workers.set_progress_total("MUSE: skies", group.size)
            for start in range(0, group.size, _SKIES_PER_BATCH):
                sky_indices = range(start, min(start + _SKIES_PER_BATCH, group.size))
                compute_batch = partial(_compute_sky_scores, expansion, group, sky_indices, variants)
                batch_path = self._get_path(f"skies-{group_index}-{start}")
                batches.append(load_or_compute_arrays(batch_path, compute_batch)["scores"])
        return np.concatenate(batches)

    def _get_path(self, suffix: str) -> Path:
        """Return the path of one of this analysis's intermediate files."""
        return self._work_directory / f"{self._analysis.name}-{suffix}.npz"


def _compute_sky_scores(
    expansion: Expansion, group: SkyGroup, sky_indices: range, variants: list[int]
) -> AnalysisRecord:
    """Return an array of shape (skies, variants, scores), under the key "scores"."""

    def get_variants(sky_index: int) -> list[Mapping[str, ArrayLike]]:
        maps = np.asarray(group.maps(sky_index))
        return [{"data": maps[variant]} for variant in variants]

    return {
        "scores": expansion.engine.compute_data_scores(expansion.scorer.settings, sky_indices, get_variants)
    }
