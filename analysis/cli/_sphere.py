"""The command `sphere`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer
from typer import Option

from skymuse.analysis._commands.runtime import configure_jax
from skymuse.analysis._settings.sphere import SphereSettings
from skymuse.analysis.cli._errors import report_errors
from skymuse.analysis.cli._flags import add_settings_flags
from skymuse.analysis.cli._options import ConfigFile, OutputDirectory, Overwrite

app = typer.Typer()


@app.command("sphere")
@add_settings_flags(SphereSettings)
def run_sphere_command(
    output_directory: OutputDirectory,
    config: ConfigFile = None,
    overwrite: Overwrite = False,
    distributed: Annotated[
        bool, Option("--distributed", help="Distribute the chains over the tasks of srun or mpirun.")
    ] = False,
    **flags: Any,
) -> None:
    """Sample full-sky maps and all spectra of spin-0 and spin-2 fields.

    The options that describe a map take one value, or one for each field as X,Y,Z. A file of I, Q and U
    is two fields, and a catalogue is one.
    """
    with report_errors():
        settings = SphereSettings.from_config(config, **flags)
        configure_jax(distributed)
        from skymuse.analysis.sphere._run import sample_sphere
        from skymuse.inference._almanac.diagnostics import format_convergence_advice

        posterior = sample_sphere(settings, output_directory, overwrite)
        if posterior is not None:
            diagnostics = posterior.diagnostics()
            _print_diagnostics(diagnostics)
            if not posterior.converged:
                advice = format_convergence_advice(
                    diagnostics["draws"], settings.max_draws, is_command_line=True
                )
                raise RuntimeError(
                    f"the chains did not converge, so do not use the results in {output_directory}. {advice}"
                )
    typer.echo(f"Results are in {output_directory}")


def _print_diagnostics(diagnostics: Mapping[str, Any]) -> None:
    """Print one line for each diagnostic, or for each item of one that is a list."""
    for name, value in diagnostics.items():
        for item in value if isinstance(value, list) else [value]:
            typer.echo(f"{name:23}{item:.4g}" if isinstance(item, float) else f"{name:23}{item}")
