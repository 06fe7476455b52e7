"""The fit of a map by MUSE or by the quadratic estimator, from its settings to its output directory."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from skymuse.analysis._commands import blinding
from skymuse.analysis._commands.derived_files import CHECK_FILES, REPORT_FILES
from skymuse.analysis._commands.outputs import prepare_output_directory, stage_outputs
from skymuse.analysis._commands.patch_fits import PATCH_TABLE_NAME
from skymuse.analysis._commands.resuming import lock_shared_directory, resume_run
from skymuse.analysis._fit.band_inputs import read_fit_inputs
from skymuse.analysis._fit.curved_maps import may_be_too_wide
from skymuse.analysis._fit.files import (
    ALM_FILE,
    BAND_FILES,
    MUSE_FILES,
    PAIRS_FILE,
    POLARISATION_FILES,
    QUADRATIC_FILES,
    read_result,
    render_muse_files,
    render_quadratic_files,
)
from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._settings.bands import MultiBandSettings
from skymuse.analysis._settings.fit import FitSettings, QuadraticSettings
from skymuse.inference import (
    MUSE,
    DataSpaceSolver,
    MultiBandSolver,
    QuadraticEstimator,
    Result,
    non_gaussian_foregrounds,
)
from skymuse.inference._lensing.solver.data_space import (
    CURVED_INPUT,
    HARDENING_INPUT,
    SHAPE_INPUT,
    WEIGHT_INPUT,
)
from skymuse.inference._muse.checkpoint import FORMAT as CHECKPOINT_FORMAT
from skymuse.inference._muse.handler import check_num_sims
from skymuse.inference._runtime.processes import wait_for_all_processes
from skymuse.inference._runtime.workers import keep_progress_bars_open
from skymuse.model import MultiBandModel
from skymuse.model._observation.instrument_priors import ANGLE_SITE

# A new fit also deletes the other estimator's results, and the checks and report of an earlier fit.
REPLACED_FILES = list(
    dict.fromkeys(
        (
            *MUSE_FILES,
            *POLARISATION_FILES,
            *BAND_FILES,
            ALM_FILE,
            PAIRS_FILE,
            *QUADRATIC_FILES,
            *CHECK_FILES,
            blinding.SEALED_RESULTS_NAME,
            *REPORT_FILES,
            PATCH_TABLE_NAME,
        )
    )
)
# The settings that are arguments of `DataSpaceSolver`.
_SOLVER_KEYS = {"fill_gaps", "accept_misfit", "weight_by_depth", "hardening"}


class FitOutput(NamedTuple):
    """A fit's result and its bandpowers.csv. A blind fit has no result, and a table of the bins only."""

    result: Result | None
    bandpowers: pd.DataFrame


def run_muse_fit(
    settings: FitSettings,
    output_directory: Path,
    overwrite: bool = False,
    true_amplitudes: Mapping[str, float] | None = None,
    *,
    allow_finished: bool = False,
) -> FitOutput | None:
    """Validate the inputs, run MUSE, and write the results, with any `true_amplitudes` in their plot.

    With `allow_finished`, existing results of the same simulations are kept, and None is returned.
    In a distributed run, only process 0 writes, and the others return None.
    """
    with enter_run(settings, output_directory), keep_progress_bars_open():
        if not (overwrite or isinstance(settings, MultiBandSettings)):
            settings = _inherit_checkpoint_settings(settings, output_directory)
        checkpoint = blinding.get_checkpoint_path(output_directory, settings.blind)
        result_name = blinding.SEALED_RESULTS_NAME if settings.blind else "result.nc"
        is_finished = allow_finished and checkpoint.exists() and (output_directory / result_name).exists()
        inputs = _prepare_inputs(settings, output_directory, overwrite or is_finished)
        muse = build_muse(inputs, checkpoint)
        converge = partial(muse.converge, jax.random.key(settings.seed), data=inputs.sky.pixels)
        expansion = resume_run(converge, checkpoint, overwrite)
        # The other processes can exit while process 0 computes the maps.
        jax.distributed.shutdown()
        if jax.process_index() > 0:
            return None
        if is_finished and not overwrite:
            stored_scores = read_result(output_directory).record.simulated_scores
            if np.array_equal(stored_scores, expansion.linear_fit.scores):
                return None
            prepare_output_directory(output_directory, REPLACED_FILES, overwrite)
        result = expansion.fit()
        files = render_muse_files(inputs, expansion, result, true_amplitudes)
        return _write_results(inputs, result, files, output_directory, overwrite)


def run_quadratic_fit(
    settings: QuadraticSettings, output_directory: Path, overwrite: bool = False
) -> FitOutput:
    """Validate the inputs, run the quadratic estimator, and write the results."""
    if settings.foregrounds == "non-gaussian":
        raise ValueError("the quadratic estimator simulates only Gaussian foregrounds: use `skymuse fit`")
    if any(
        getattr(settings, key)
        for key in ("gain_std", "polarisation_efficiency_std", "leakage_std", "beam_modes")
    ):
        raise ValueError(
            "the quadratic estimator fits no gain, efficiency, leakage or beam modes: use `skymuse fit`"
        )
    settings = settings.model_copy(update={"save_pairs": False})
    if settings.geometry == "curved":
        raise ValueError("the quadratic estimator needs a flat map: use `skymuse fit`")
    settings = settings.model_copy(update={"geometry": "flat"})
    if settings.foregrounds == "auto":
        settings = settings.model_copy(update={"foregrounds": "gaussian"})
    with enter_run(settings, output_directory):
        inputs = _prepare_inputs(settings, output_directory, overwrite)
        estimator = QuadraticEstimator(
            inputs.model,
            settings.sims,
            estimator=settings.estimator,
            hardening=settings.hardening,
            accept_misfit=settings.accept_misfit,
        )
        estimate = estimator.run(jax.random.key(settings.seed), inputs.sky.pixels)
        if (angle_deg := estimate.amplitudes.get(ANGLE_SITE)) is not None and not settings.blind:
            print(f"Removed a polarisation angle of {angle_deg:.3f} degrees from the map", file=sys.stderr)
        files = render_quadratic_files(inputs, estimate)
        return _write_results(inputs, estimate.bandpowers, files, output_directory, overwrite)


def build_muse(inputs: FitInputs, checkpoint: Path | None = None) -> MUSE:
    """Return the estimator that the settings of `inputs` describe."""
    settings = inputs.settings
    foreground_options = {}
    if settings.foregrounds == "non-gaussian":
        assert inputs.sky.response is not None
        foreground_options = non_gaussian_foregrounds(inputs.model, inputs.sky.response)
    return MUSE(
        inputs.model,
        num_sims=settings.sims,
        h_method=settings.h_method,
        solver=partial(
            MultiBandSolver if isinstance(inputs.model, MultiBandModel) else DataSpaceSolver,
            **settings.model_dump(include=_SOLVER_KEYS),
        ),
        checkpoint=checkpoint,
        batch_size=settings.batch_size,
        **foreground_options,
    )


@contextmanager
def enter_run(settings: FitSettings, output_directory: Path) -> Iterator[None]:
    """Lock the output directory, check its blinding state, and set the precision."""
    check_num_sims(settings.sims)
    with lock_shared_directory(output_directory), jax.enable_x64(settings.precision == "float64"):
        if settings.blind:
            blinding.check_no_unsealed_results(output_directory)
        else:
            blinding.check_not_blind(output_directory)
        yield


def _prepare_inputs(settings: FitSettings, output_directory: Path, overwrite: bool) -> FitInputs:
    """Read the inputs, check that the results can be written, and seal the checkpoint of a blind fit."""
    inputs = read_fit_inputs(settings)
    inputs.model.observation.map_noise.stored.check_count(settings.sims)
    prepare_output_directory(output_directory, REPLACED_FILES, overwrite, settings.list_paths())
    # Sealing deletes the unsealed checkpoint, so all processes must have finished reading it.
    wait_for_all_processes()
    if jax.process_index() == 0:
        print(inputs.format_summary(), file=sys.stderr)
        if settings.blind:
            blinding.convert_checkpoint(output_directory, blind=True)
    wait_for_all_processes()
    return inputs


def _inherit_checkpoint_settings(settings: FitSettings, output_directory: Path) -> FitSettings:
    """Return `settings` without those defaults that an interrupted fit of an earlier release lacked."""
    for path in (blinding.get_checkpoint_path(output_directory, blind) for blind in (True, False)):
        if not path.exists():
            continue
        header, arrays = CHECKPOINT_FORMAT.load_arrays(path)
        inputs = header["inputs"]
        stored: dict[str, object] = {}
        if settings.foregrounds != "none" and settings.stokes == "T" and SHAPE_INPUT not in inputs:
            stored["foreground_shape"] = "fixed"
        if "depth" in inputs and WEIGHT_INPUT not in inputs:
            stored["weight_by_depth"] = False
        can_harden = settings.foregrounds != "none" and settings.stokes != "QU" and settings.fill_gaps
        if can_harden and HARDENING_INPUT not in inputs:
            stored["hardening"] = "none"
        if CURVED_INPUT not in inputs and may_be_too_wide(settings):
            stored["geometry"] = "flat"
        for key in stored.keys() - settings.model_fields_set if arrays["jobs"].size else ():
            print(f"{path} was made with {key} = {stored[key]!r}, which is kept", file=sys.stderr)
            settings = settings.model_copy(update={key: stored[key]})
    return settings


def _write_results(
    inputs: FitInputs,
    result: Result,
    files: Iterable[tuple[str, bytes]],
    output_directory: Path,
    overwrite: bool,
) -> FitOutput:
    """Write `files` (names and contents) and the settings, sealed if the fit is blind."""
    is_blind = inputs.settings.blind
    write_result_files(files, inputs.format_settings, output_directory, overwrite, is_blind)
    return FitOutput(None if is_blind else result, pd.read_csv(output_directory / "bandpowers.csv"))


def write_result_files(
    files: Iterable[tuple[str, bytes]],
    format_settings: Callable[[bool], bytes],
    output_directory: Path,
    overwrite: bool,
    is_blind: bool,
    unsealed_files: Mapping[str, bytes] | None = None,
) -> None:
    """Write `files`, sealed if `is_blind`. `format_settings` gives settings.toml for a value of `blind`."""
    files = chain(files, [("settings.toml", format_settings(False))])
    with stage_outputs(output_directory, REPLACED_FILES, overwrite) as staging_directory:
        if is_blind:
            blinding.seal_results(staging_directory, dict(files))
            files = [("settings.toml", format_settings(True))]
        for name, content in chain(files, (unsealed_files or {}).items()):
            (staging_directory / name).write_bytes(content)
