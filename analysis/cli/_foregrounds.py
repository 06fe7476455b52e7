"""The commands `ilc`, `patches` and `study`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument

from skymuse.analysis._commands.runtime import configure_jax
from skymuse.analysis._settings.base import read_toml
from skymuse.analysis._settings.cylindrical import CylindricalSettings
from skymuse.analysis._settings.ilc import IlcSettings, PatchesSettings
from skymuse.analysis.cli._errors import report_errors
from skymuse.analysis.cli._flags import add_settings_flags
from skymuse.analysis.cli._options import ConfigFile, OutputDirectory, Overwrite
from skymuse.analysis.study.settings import StudySettings

app = typer.Typer()


@app.command("ilc")
@add_settings_flags(IlcSettings)
def run_ilc_command(
    output_directory: OutputDirectory, config: ConfigFile = None, overwrite: Overwrite = False, **flags: Any
) -> None:
    """Mask maps of several frequencies, and combine them into one."""
    with report_errors():
        settings = IlcSettings.from_config(config, **flags)
        from skymuse.analysis._io.images import is_image_file

        if settings.maps and is_image_file(settings.maps[0][0].file):
            from skymuse.analysis._ilc.flat import run_flat_ilc

            run_flat_ilc(settings, output_directory, overwrite)
            typer.echo(f"To fit it: skymuse fit {shlex.quote(str(output_directory / 'ilc.fits'))} --out DIR")
        else:
            from skymuse.analysis._ilc.healpix import run_healpix_ilc

            run_healpix_ilc(settings, output_directory, overwrite)
            typer.echo(f"Wrote {output_directory}. To cut patches, pass it to: skymuse patches ILC --out DIR")


@app.command("patches")
@add_settings_flags({"ILC": PatchesSettings, "CAR map": CylindricalSettings})
def run_patches_command(
    output_directory: OutputDirectory, config: ConfigFile = None, overwrite: Overwrite = False, **flags: Any
) -> None:
    """Cut flat patches from an ILC, CAR or CEA map, each with its mask, transfer function and noise."""
    source = flags.pop("ilc")
    with report_errors():
        if _is_cylindrical_source(source, config):
            from skymuse.analysis._patches.cylindrical import write_cylindrical_patches

            mask = flags.pop("footprint")
            cylindrical_settings = CylindricalSettings.from_config(config, map=source, mask=mask, **flags)
            names = write_cylindrical_patches(cylindrical_settings, output_directory, overwrite)
        else:
            _reject_cylindrical_flags(flags)
            settings = PatchesSettings.from_config(config, ilc=source, **flags)
            from skymuse.analysis._patches.healpix import write_healpix_patches

            names = write_healpix_patches(settings, output_directory, overwrite)
    typer.echo(f"To fit one: skymuse fit {shlex.quote(str(output_directory / names[0]))} --out DIR")


@app.command("study")
@add_settings_flags(StudySettings)
def run_study_command(
    output_directory: OutputDirectory,
    config: Annotated[
        Path | None,
        Argument(metavar="[FILE.toml]", help="TOML file of settings. Default: simulated flat skies."),
    ] = None,
    overwrite: Overwrite = False,
    **flags: Any,
) -> None:
    """Measure the bias from non-Gaussian foregrounds, test mitigations, and write a report."""
    with report_errors():
        settings = StudySettings.from_config(config, **flags)
        configure_jax()
        from skymuse.analysis.study._run import run_study

        table = run_study(settings, output_directory, overwrite)
    typer.echo(table.to_string(index=False))
    typer.echo(f"The report is {output_directory / 'report.html'}")


def _is_cylindrical_source(source: Path | None, config: Path | None) -> bool:
    """Return whether the argument of `patches`, or else its TOML file, names a map and not an ILC."""
    from skymuse.analysis._io.images import is_image_file

    if source is not None:
        return is_image_file(source)
    return config is not None and "map" in read_toml(config)


def _reject_cylindrical_flags(flags: dict[str, Any]) -> None:
    """Raise `ValueError` if a flag was given that does not apply to an ILC."""
    keys = [
        key for key, value in flags.items() if value is not None and key not in PatchesSettings.model_fields
    ]
    if keys:
        raise ValueError(f"--{keys[0].replace('_', '-')} needs a CAR or CEA map: leave it out")
