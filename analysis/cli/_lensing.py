"""The commands `forecast` and `cross-correlate`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from skymuse.analysis._commands.runtime import configure_jax
from skymuse.analysis._settings.cross import CrossSettings
from skymuse.analysis._settings.forecast import ForecastSettings
from skymuse.analysis.cli._errors import report_errors
from skymuse.analysis.cli._flags import add_settings_flags
from skymuse.analysis.cli._options import ConfigFile, OutputDirectory, Overwrite

app = typer.Typer()
_PRINTED_MULTIPOLES = (50, 100, 200, 500, 1000, 2000)
_BIN_COLUMNS = ["spectrum", "ell_min", "ell_max"]


@app.command("forecast")
@add_settings_flags(ForecastSettings)
def run_forecast_command(
    output_directory: Annotated[
        Path | None, Option("--out", help="Output directory. Default: only print a summary.")
    ] = None,
    config: ConfigFile = None,
    overwrite: Overwrite = False,
    **flags: Any,
) -> None:
    """Forecast bandpower errors, lensing noise and delensing efficiency for a beam, noise and area."""
    with report_errors():
        settings = ForecastSettings.from_config(config, **flags)
        configure_jax()
        from skymuse.analysis._forecast import compute_forecast, write_forecast

        if output_directory is None:
            forecast = compute_forecast(settings)
        else:
            forecast = write_forecast(settings, output_directory, overwrite)
    _print_table(forecast.bandpowers[[*_BIN_COLUMNS, "amplitude_error"]])
    for title, table in (
        ("N_L of the convergence", forecast.noise),
        ("Fraction of the lensing B power that is removed", forecast.delensing),
    ):
        if table is not None:
            typer.echo(f"\n{title}:")
            _print_table(table[table.ell.isin(_PRINTED_MULTIPOLES)])
    if output_directory is not None:
        typer.echo(f"Results are in {output_directory}")


@app.command("cross-correlate")
@add_settings_flags(CrossSettings)
def run_cross_correlation_command(
    output_directory: OutputDirectory,
    result: Annotated[Path | None, Argument(metavar="RESULT", help="Output directory of `fit`.")] = None,
    config: ConfigFile = None,
    overwrite: Overwrite = False,
    **flags: Any,
) -> None:
    """Estimate the spectra of a fit's convergence with galaxy density or shear.

    The options that describe a tracer take one value, or one for each as X,Y,Z.
    """
    with report_errors():
        settings = CrossSettings.from_config(config, result=result, **flags)
        configure_jax()
        from skymuse.analysis._cross_correlation import run_cross_correlation

        spectra = run_cross_correlation(settings, output_directory, overwrite)
    _print_table(spectra.to_table()[[*_BIN_COLUMNS, "cl", "cl_error"]])
    typer.echo(f"Results are in {output_directory}")


def _print_table(table: Any) -> None:
    table = table.astype(dict.fromkeys(table.columns.intersection(_BIN_COLUMNS[1:]), int))
    typer.echo(table.to_string(index=False, float_format="{:.3g}".format))
