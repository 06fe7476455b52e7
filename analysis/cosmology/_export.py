"""The command `skymuse export`: write results as SACC files and as an input for Cobaya."""

from pathlib import Path

import jax
import numpy as np

from skymuse.analysis._commands.outputs import (
    locks_output_directory,
    log_progress,
    prepare_output_directory,
    stage_outputs,
)
from skymuse.analysis._creator import CREATOR
from skymuse.analysis._settings.cosmology import CosmologySettings
from skymuse.analysis.cosmology._cobaya_input import build_cobaya_input
from skymuse.analysis.cosmology._problem import CosmologyProblem
from skymuse.analysis.cosmology._results import get_result_path
from skymuse.analysis.cosmology._sacc_format import absorb_te_windows, to_sacc
from skymuse.inference import Bandpowers
from skymuse.inference._likelihood.priors import choose_initial_points, complete_priors, select_free_priors
from skymuse.model._core.optional_imports import import_optional_dependency

_SYSTEMATICS_NOTE = (
    "not in the covariance: marginalise alignments, redshift shifts, shear calibration, magnification "
    "and feedback"
)


@locks_output_directory
@jax.enable_x64(True)
def export_likelihood(settings: CosmologySettings, output_directory: Path, overwrite: bool = False) -> None:
    """Write a SACC file for each result, and `cobaya.yaml` with the `export.toml` that it reads."""
    yaml_dump = import_optional_dependency("cobaya.yaml", "export").yaml_dump
    problem = CosmologyProblem.from_settings(settings.model_copy(update={"likelihood": "gaussian"}))
    # This call rejects invalid priors before any file is written.
    complete_priors(problem.likelihood, problem.theory, problem.priors)
    sacc_names = [f"bandpowers-{index + 1}.sacc" for index in range(len(settings.results))]
    existing_names = [path.name for path in output_directory.glob("bandpowers-[0-9]*.sacc")]
    file_names = sorted({*sacc_names, *existing_names, "export.toml", "cobaya.yaml"})
    cobaya_input = build_cobaya_input(problem, (output_directory / "export.toml").absolute())
    input_paths = map(get_result_path, settings.list_paths())
    prepare_output_directory(output_directory, file_names, overwrite, input_paths)
    spectra = _compute_fiducial_spectra(problem)
    predictions = problem.likelihood.predict_bandpowers(spectra)
    log_progress(problem.format_bandpower_counts())
    with stage_outputs(output_directory, file_names, overwrite) as staging_directory:
        for name, measurement, predicted in zip(sacc_names, problem.measurements, predictions, strict=True):
            bandpowers = absorb_te_windows(measurement.gaussian.remove_skew(np.asarray(predicted)), spectra)
            sacc_data = to_sacc(bandpowers, problem.redshifts)
            sacc_data.metadata["calibration"] = _describe_calibration(bandpowers, settings)
            if problem.redshifts:
                sacc_data.metadata["systematics"] = _SYSTEMATICS_NOTE
            sacc_data.metadata["creator"] = CREATOR
            sacc_data.save_fits(str(staging_directory / name))
        settings.write_toml(staging_directory / "export.toml")
        cobaya_text = f"# Written by {CREATOR}\n{yaml_dump(cobaya_input)}"
        (staging_directory / "cobaya.yaml").write_text(cobaya_text, encoding="utf-8")


def _describe_calibration(bandpowers: Bandpowers, settings: CosmologySettings) -> str:
    """Return a SACC file's note of which instrument errors its covariance includes."""
    calibration = f"{settings.calibration or 'fixed'}: not in the covariance"
    if not (names := bandpowers.instrument_parameters):
        return f"{calibration}, and nor is the beam"
    fitted = f"in the covariance, and common to all results of this instrument: {', '.join(names)}"
    return fitted if "gain" in names else f"{fitted}. The gain's error is {calibration}"


def _compute_fiducial_spectra(problem: CosmologyProblem) -> dict[str, np.ndarray]:
    """Return the theory at Planck's values, clipped to the priors."""
    priors = problem.theory.fill_defaults(problem.priors)
    centre, *_ = choose_initial_points(select_free_priors(priors), problem.theory)
    return problem.theory(priors | centre)
