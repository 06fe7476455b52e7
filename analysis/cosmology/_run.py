"""The command `skymuse cosmology`: validate the inputs, sample the parameters, and write the results."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy.special import chdtrc

from skymuse.analysis._commands.derived_files import REPORT_FILES
from skymuse.analysis._commands.outputs import (
    locks_output_directory,
    log_progress,
    prepare_output_directory,
    render_png,
    stage_outputs,
)
from skymuse.analysis._creator import CREATOR
from skymuse.analysis._settings.cosmology import CosmologySettings
from skymuse.analysis.cosmology._best_fit import (
    BEST_FIT_BANDPOWERS_NAME,
    BEST_FIT_SPECTRA_NAME,
    write_best_fit,
)
from skymuse.analysis.cosmology._problem import CosmologyProblem
from skymuse.analysis.cosmology._results import COSMOLOGY_FORMAT, COSMOLOGY_NAME, get_result_path
from skymuse.analysis.cosmology.plots import FAULT_TITLE, plot_best_fit, plot_corner, plot_flow
from skymuse.inference import Likelihood, check_flow, sample_cosmology
from skymuse.inference._likelihood import CosmologyPosterior, FlowBandpowers
from skymuse.inference._likelihood.priors import complete_priors
from skymuse.inference._likelihood.sampling import MAX_EMULATOR_ERROR
from skymuse.inference._storage.formats import save_tree
from skymuse.model._cosmology.parameters import PARAMETERS, TENSOR_PARAMETERS

OUTPUT_NAMES = (
    COSMOLOGY_NAME,
    "cosmology.toml",
    "parameters.csv",
    "cosmology.json",
    "corner.png",
    "best_fit.png",
    BEST_FIT_BANDPOWERS_NAME,
    BEST_FIT_SPECTRA_NAME,
)
_MIN_PTE = 1e-4
# Above this ratio of standard deviations, the prior has more information than the data.
_MAX_WIDTH_RATIO, _PRIOR_DRAW_COUNT = 0.5**0.5, 4000


class CosmologyReport(NamedTuple):
    """A run's posterior, the contents of parameters.csv and cosmology.json, and its failed checks."""

    posterior: CosmologyPosterior
    table: pd.DataFrame
    checks: dict[str, Any]
    faults: list[str]


@locks_output_directory
def run_cosmology(
    settings: CosmologySettings, output_directory: Path, overwrite: bool = False
) -> CosmologyReport:
    """Sample the parameters, and write `OUTPUT_NAMES` and any flows, whether or not the checks pass."""
    file_names = _list_output_names(settings, output_directory)
    if overwrite:
        file_names += REPORT_FILES
    with jax.enable_x64(True):
        problem = CosmologyProblem.from_settings(settings)
        likelihood = problem.likelihood
        priors = complete_priors(likelihood, problem.theory, problem.priors)
        prior_lines = [_format_prior(name, prior) for name, prior in priors.items()]
        input_paths = map(get_result_path, settings.list_paths())
        prepare_output_directory(output_directory, file_names, overwrite, input_paths)
        print("Priors:", *prior_lines, sep="\n  ", flush=True)
        log_progress(problem.format_bandpower_counts())

        key = jax.random.key(settings.seed)
        posterior = sample_cosmology(
            key, likelihood, problem.theory, problem.priors, min_ess=settings.min_ess
        )
        checks = _compute_checks(posterior, likelihood)
        checks["prior_dominated"] = _list_prior_dominated(key, posterior, priors)
        if checks["prior_dominated"]:
            log_progress(format_prior_note(checks["prior_dominated"]))
        with stage_outputs(output_directory, file_names, overwrite) as staging_directory:
            checks["flows"] = [
                _check_and_write_flow(key, measurement, staging_directory / f"flow-{index + 1}")
                for index, measurement in enumerate(likelihood.measurements)
                if isinstance(measurement, FlowBandpowers)
            ]
            report = CosmologyReport(
                posterior, _build_table(posterior), checks, _list_faults(posterior, checks)
            )
            _write_report(report, likelihood, prior_lines, staging_directory)
            settings.write_toml(staging_directory / "cosmology.toml", prior_lines)
    return report


def _list_output_names(settings: CosmologySettings, output_directory: Path) -> list[str]:
    """Return the names of the files to write, and of an earlier run's flows, which are to be removed."""
    flow_count = len(settings.results) if settings.likelihood == "flow" else 0
    flow_names = {f"flow-{index + 1}{suffix}" for index in range(flow_count) for suffix in (".npz", ".png")}
    existing_names = {path.name for path in output_directory.glob("flow-[0-9]*")}
    return [*OUTPUT_NAMES, *sorted(flow_names | existing_names)]


def _format_prior(name: str, prior: Any) -> str:
    """Describe a fixed value, or a uniform, normal or truncated normal prior, in one line."""
    if not isinstance(prior, dist.Distribution):
        return f"{name}: fixed at {prior:g}"
    if isinstance(prior, dist.Uniform):
        return f"{name}: uniform from {prior.low:g} to {prior.high:g}"
    if isinstance(prior, dist.Normal):
        return f"{name}: normal, {prior.loc:g} +- {prior.scale:g}"
    return f"{_format_prior(name, prior.base_dist)}, between {prior.low:g} and {prior.high:g}"


def _build_table(posterior: CosmologyPosterior) -> pd.DataFrame:
    """Return the summary statistics of each parameter, for parameters.csv."""
    draws = pd.DataFrame(posterior.chains.samples)
    diagnostics = posterior.chains.summary()
    columns = {
        "mean": draws.mean(),
        "sd": draws.std(),
        "median": draws.quantile(0.5),
        "q16": draws.quantile(0.16),
        "q84": draws.quantile(0.84),
        "best_fit": pd.Series(posterior.best_fit),
        "ess": diagnostics.ess_bulk,
        "rhat": diagnostics.r_hat,
    }
    return pd.DataFrame(columns, index=posterior.chains.names).rename_axis("parameter")


def _compute_checks(posterior: CosmologyPosterior, likelihood: Likelihood) -> dict[str, Any]:
    """Return the goodness of fit, and the diagnostics of the emulator and the sampler."""
    bandpower_count = sum(measurement.gaussian.estimate.size for measurement in likelihood.measurements)
    nuisances = {name: posterior.best_fit[name] for name in likelihood.nuisances}
    chi_squared = likelihood.compute_chi_squared(posterior.spectra, nuisances)
    return {
        "chi_squared": chi_squared,
        "bandpowers": bandpower_count,
        # Priors constrain many of the parameters, so no degree of freedom is subtracted. The PTE errs high.
        "pte": float(chdtrc(bandpower_count, chi_squared)),
        "theory_error": posterior.theory_error,
        "theory_calls": posterior.theory_calls,
        "divergences": posterior.chains.divergences,
    }


def _list_prior_dominated(key: jax.Array, posterior: CosmologyPosterior, priors: dict[str, Any]) -> list[str]:
    """Return the cosmological parameters whose posterior is nearly as wide as their prior."""
    return [
        name
        for name, draws in posterior.chains.samples.items()
        if name in PARAMETERS | TENSOR_PARAMETERS
        and isinstance(priors.get(name), dist.Distribution)
        and np.std(draws) > _MAX_WIDTH_RATIO * np.std(priors[name].sample(key, (_PRIOR_DRAW_COUNT,)))
    ]


def format_prior_note(names: list[str]) -> str:
    """Return the caution for parameters that the data hardly constrain."""
    return (
        f"The prior, more than the data, sets the error of {', '.join(names)}, and of any derived parameter."
    )


def _check_and_write_flow(key: jax.Array, measurement: FlowBandpowers, stem: Path) -> dict[str, Any]:
    """Write a flow and its figure, and return its entry in cosmology.json."""
    check = check_flow(key, measurement.flow, measurement.samples)
    measurement.flow.save(stem.with_suffix(".npz"))
    figure = plot_flow(key, measurement.flow, measurement.samples, check, measurement.labels)
    stem.with_suffix(".png").write_bytes(render_png(figure, dpi=100))
    return {
        "log_prob": float(check.log_prob),
        "gaussian_log_prob": float(check.gaussian_log_prob),
        "largest_gap": check.ks_statistic,
        "pte": check.pte,
        "passed": check.passed,
    }


def _list_faults(posterior: CosmologyPosterior, checks: dict[str, Any]) -> list[str]:
    """Return a message for each failed check. A NaN statistic fails."""
    faults = []
    if not posterior.theory_error < MAX_EMULATOR_ERROR:
        faults.append(
            "the polynomial emulator does not match CAMB over this posterior: "
            "narrow the priors, or export to Cobaya"
        )
    elif not posterior.converged:
        faults.append("the chains did not converge: narrow the priors, or export to Cobaya")
    if not checks["pte"] > _MIN_PTE:
        faults.append("the best fit does not describe the data: check the noise, units, redshifts and priors")
    if not all(flow["passed"] for flow in checks["flows"]):
        faults.append("a flow failed the distance-from-peak test: set flow_trials, or lengthen the chains")
    return faults


def _write_report(
    report: CosmologyReport, likelihood: Likelihood, prior_lines: list[str], directory: Path
) -> None:
    """Write the draws, the tables, the checks and the two figures."""
    posterior, table, checks, faults = report
    tree = posterior.chains.to_arviz()
    tree.attrs = COSMOLOGY_FORMAT.attributes | {"priors": "\n".join(prior_lines), "faults": "\n".join(faults)}
    save_tree(tree, directory / COSMOLOGY_NAME, overwrite=False)
    table.to_csv(directory / "parameters.csv")
    write_best_fit(likelihood, posterior, directory)
    summary = checks | {"faults": faults, "creator": CREATOR}
    (directory / "cosmology.json").write_text(json.dumps(summary, indent=2) + "\n")
    corner_figure = plot_corner({"": posterior}, FAULT_TITLE if faults else "")
    (directory / "corner.png").write_bytes(render_png(corner_figure, dpi=100))
    (directory / "best_fit.png").write_bytes(render_png(plot_best_fit(likelihood, posterior), dpi=110))
