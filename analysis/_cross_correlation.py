"""The command `skymuse cross-correlate`, from its settings to its output directory."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from skymuse.analysis._checks.stored_fit import find_fit_directory
from skymuse.analysis._commands.blinding import check_not_blind
from skymuse.analysis._commands.outputs import (
    locks_output_directory,
    log_progress,
    prepare_output_directory,
    render_png,
    stage_outputs,
)
from skymuse.analysis._commands.patch_fits import PATCH_TABLE_NAME
from skymuse.analysis._cross_inputs import LensingFit, read_tracers
from skymuse.analysis._settings.cross import CrossSettings
from skymuse.analysis._window_table import WINDOWS_NAME, render_windows
from skymuse.analysis.cosmology._results import CROSS_SPECTRA_NAME
from skymuse.inference import CrossSpectra, cross_correlate

_FILES = (
    CROSS_SPECTRA_NAME,
    "bandpowers.csv",
    "covariance.csv",
    "cl_covariance.csv",
    WINDOWS_NAME,
    "response.csv",
    "bandpowers.png",
    "cross_correlation.toml",
)
# Each marks a directory whose tables belong to another command.
_FOREIGN_FILES = ("result.nc", "bandpowers.npz", PATCH_TABLE_NAME)
_DPI = 130


@locks_output_directory
def run_cross_correlation(
    settings: CrossSettings, output_directory: Path, overwrite: bool = False
) -> CrossSpectra:
    """Validate the inputs, estimate the cross-spectra, and write them."""
    fit = LensingFit(find_fit_directory(settings.result))
    check_not_blind(output_directory)
    if any((output_directory / name).exists() for name in _FOREIGN_FILES):
        raise ValueError(f"{output_directory} holds a result of `fit` or `sphere`: choose another --out")
    prepare_output_directory(output_directory, _FILES, overwrite, settings.list_paths())
    tracers = read_tracers(settings, fit)
    pairs = fit.read_pairs()
    log_progress(f"Correlating with {len(pairs.true)} simulations")
    spectra = cross_correlate(pairs, tracers, lmin=settings.lmin, lmax=settings.lmax, edges=settings.edges)
    labels = dict(zip(spectra.spectrum, spectra.tracer, strict=True))
    comments = [
        f"{name}: the {tracer.kind} {label}, from {path.name}"
        for (name, label), tracer, path in zip(labels.items(), tracers, settings.tracers, strict=True)
    ]
    for comment in comments:
        log_progress(comment)
    with stage_outputs(output_directory, _FILES, overwrite) as staging_directory:
        spectra.save(staging_directory / CROSS_SPECTRA_NAME)
        _write_tables(spectra, staging_directory)
        (staging_directory / "bandpowers.png").write_bytes(render_png(_plot_spectra(spectra), _DPI))
        settings.write_toml(staging_directory / "cross_correlation.toml", comments)
    return spectra


def _write_tables(spectra: CrossSpectra, directory: Path) -> None:
    table = spectra.to_table()
    names = pd.Index(
        [f"{row.spectrum}[{row.ell_min}-{row.ell_max}]" for row in table.itertuples()], name="parameter"
    )
    covariance = pd.DataFrame(spectra.covariance, names, list(names))
    table.to_csv(directory / "bandpowers.csv", index=False)
    covariance.to_csv(directory / "cl_covariance.csv")
    (covariance / np.outer(spectra.fiducial, spectra.fiducial)).to_csv(directory / "covariance.csv")
    (directory / WINDOWS_NAME).write_bytes(render_windows(spectra.to_bandpowers()))
    response = table[["spectrum", "ell_min", "ell_max", "ell_eff"]].assign(
        response=spectra.response, response_error=spectra.response_error
    )
    response.to_csv(directory / "response.csv", index=False)


def _plot_spectra(spectra: CrossSpectra) -> Figure:
    """Plot L C_L of each spectrum."""
    groups = spectra.to_table().assign(tracer=spectra.tracer).groupby(["spectrum", "tracer"], sort=False)
    figure = Figure((7, 0.4 + 2.8 * groups.ngroups), layout="constrained")
    panels = figure.subplots(groups.ngroups, sharex=True, squeeze=False)[:, 0]
    for ((name, tracer), rows), axes in zip(groups, panels, strict=True):
        ell = rows.ell_eff
        axes.axhline(0, color="0.5", lw=1)
        axes.errorbar(
            ell, ell * rows.cl, ell * rows.cl_error, [ell - rows.ell_min, rows.ell_max - ell], "o", lw=1
        )
        axes.set(xscale="log", ylabel=r"$L\,C_L^{\kappa g}$", title=f"{name}: convergence with {tracer}")
        axes.ticklabel_format(axis="y", scilimits=(0, 0), useMathText=True)
    panels[-1].set_xlabel("$L$")
    return figure
