"""The commands `cosmology` and `export`."""

import shlex
from typing import Any

import typer

from skymuse.analysis._commands.runtime import configure_jax
from skymuse.analysis._settings.cosmology import CosmologySettings
from skymuse.analysis.cli._errors import report_errors
from skymuse.analysis.cli._flags import add_settings_flags
from skymuse.analysis.cli._options import ConfigFile, OutputDirectory, Overwrite

app = typer.Typer()


@app.command("cosmology")
@add_settings_flags(CosmologySettings)
def run_cosmology_command(
    output_directory: OutputDirectory, config: ConfigFile = None, overwrite: Overwrite = False, **flags: Any
) -> None:
    """Sample cosmological parameters from the results of fit or sphere. The --config file has the priors."""
    with report_errors():
        settings = CosmologySettings.from_config(config, **flags)
        from skymuse.analysis.cosmology._run import run_cosmology

        configure_jax()
        _, table, checks, faults = run_cosmology(settings, output_directory, overwrite)
        typer.echo(table.drop(columns="best_fit").to_string(float_format="{:.5g}".format, index_names=False))
        typer.echo(
            "Best fit: chi2 {chi_squared:.1f} for {bandpowers} bandpowers, PTE {pte:.2g}".format(**checks)
        )
        if faults:
            raise RuntimeError(f"do not use the results in {output_directory}, since {'; and '.join(faults)}")
    typer.echo(f"Results are in {output_directory}")


@app.command("export")
@add_settings_flags(CosmologySettings)
def run_export_command(
    output_directory: OutputDirectory, config: ConfigFile = None, overwrite: Overwrite = False, **flags: Any
) -> None:
    """Write SACC files and an input for Cobaya, from the same settings as cosmology."""
    with report_errors():
        settings = CosmologySettings.from_config(config, **flags)
        from skymuse.analysis.cosmology._export import export_likelihood

        export_likelihood(settings, output_directory, overwrite)
    typer.echo(f"To sample: cobaya-run {shlex.quote(str(output_directory / 'cobaya.yaml'))} --output CHAINS")
