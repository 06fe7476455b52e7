"""The command `skymuse forecast`, from its settings to its output directory."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from skymuse.analysis._commands.outputs import (
    locks_output_directory,
    prepare_output_directory,
    render_png,
    stage_outputs,
)
from skymuse.analysis._fiducial import read_fiducial_options
from skymuse.analysis._settings.fit import NOISE_LEVEL_KEYS
from skymuse.inference import SurveyForecast, forecast_survey
from skymuse.model import Bins, Instrument

# No name is that of a fit's file, so a forecast cannot be taken for a measurement, or replace one.
_FILES = (
    "forecast_bandpowers.csv",
    "forecast_covariance.csv",
    "forecast_noise.csv",
    "forecast_delensing.csv",
    "forecast.png",
    "forecast.toml",
)
_ESTIMATORS = ("quadratic", "iterative")
_DPI = 130


def compute_forecast(settings: Any) -> SurveyForecast:
    """Return the forecast that a `ForecastSettings` describes."""
    if settings.stokes == "T":
        keys = [key for key in NOISE_LEVEL_KEYS if "_pol" in key]
        settings.require_defaults(keys, "has no effect with stokes = 'T'")
    options = settings.model_dump(
        include={"stokes", "lmin", "lmax", "pixel_arcmin", "foreground_shape", "hardening"}
    )
    options |= read_fiducial_options(settings.fiducial, settings.lmax, settings.stokes)
    band = settings.lmin, settings.lmax
    preset = Bins.paper(*band) if settings.bins == "paper" else Bins.for_area(settings.area_deg2, *band)
    return forecast_survey(
        Instrument(**settings.model_dump(include={"beam_arcmin", *NOISE_LEVEL_KEYS})),
        settings.area_deg2,
        bins=replace(preset, **{name: tuple(edges) for name, edges in settings.edges if edges is not None}),
        foregrounds=settings.foregrounds != "none",
        **options,
    )


@locks_output_directory
def write_forecast(settings: Any, output_directory: Path, overwrite: bool = False) -> SurveyForecast:
    """Compute a forecast, and write its tables, its plot and its settings."""
    prepare_output_directory(output_directory, _FILES, overwrite, settings.list_paths())
    forecast = compute_forecast(settings)
    with stage_outputs(output_directory, _FILES, overwrite) as staging_directory:
        for name, table in forecast._asdict().items():
            if table is not None:
                table.to_csv(staging_directory / f"forecast_{name}.csv", index=name == "covariance")
        (staging_directory / "forecast.png").write_bytes(render_png(_plot_forecast(forecast), _DPI))
        settings.write_toml(staging_directory / "forecast.toml")
    return forecast


def _plot_forecast(forecast: SurveyForecast) -> Figure:
    """Plot the amplitudes' errors, N_L, and any delensing efficiency."""
    panel_count = 2 + (forecast.delensing is not None)
    figure = Figure((4.4 * panel_count, 3.8), layout="constrained")
    error_axes, noise_axes, *others = figure.subplots(1, panel_count)
    for name, rows in forecast.bandpowers.groupby("spectrum", sort=False):
        edges = np.append(rows.ell_min, rows.ell_max.iloc[-1])
        error_axes.stairs(rows.amplitude_error, edges, baseline=None, label=name, lw=1.5)
    error_axes.set(xlabel=r"$\ell$", ylabel="error of the amplitude", yscale="log")
    noise = forecast.noise
    noise_axes.loglog(noise.ell, noise.cl_kappa, color="0.5", label=r"$C_L^{\kappa\kappa}$")
    for name in _ESTIMATORS:
        noise_axes.loglog(noise.ell, noise[name], label=f"$N_L$, {name}")
    noise_axes.set(xlabel="$L$", ylabel="convergence power", xlim=(10, noise.ell.max()))
    for axes in others:
        assert forecast.delensing is not None
        for name in _ESTIMATORS:
            axes.plot(forecast.delensing.ell, forecast.delensing[name], label=name)
        axes.set(xlabel=r"$\ell$", ylabel="fraction of lensing B power removed", ylim=(0, 1))
    for axes in figure.axes:
        axes.legend()
    return figure
