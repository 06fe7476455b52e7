"""The commands `demo`, `simulate`, `fit`, `quadratic` and `unblind`."""

import shlex
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from skymuse.analysis._commands.runtime import configure_jax
from skymuse.analysis._settings.bands import BAND_KEYS, read_fit_settings
from skymuse.analysis._settings.base import read_toml
from skymuse.analysis._settings.fit import FitSettings, QuadraticSettings, SimulateSettings
from skymuse.analysis._settings.ilc import SkySettings
from skymuse.analysis.cli._errors import report_errors
from skymuse.analysis.cli._flags import add_settings_flags
from skymuse.analysis.cli._options import ConfigFile, FitDirectory, OutputDirectory, Overwrite

if TYPE_CHECKING:
    import pandas

app = typer.Typer()
_DEMO_AMPLITUDES = {"TT": 0.9, "PP": 1.4, "FG": 1.5}
_DEMO_DIRECTORY_NAME = "skymuse-demo"
_PRINTED_COLUMNS = ["spectrum", "ell_min", "ell_max", "truth", "amplitude", "amplitude_error", "constrained"]


@app.command("demo")
def run_demo_command(
    output_directory: Annotated[
        Path | None,
        Option("--out", help=f"Output directory. Default: a new one named {_DEMO_DIRECTORY_NAME}."),
    ] = None,
    seed: Annotated[int, Option(help="Random seed of the sky.")] = SimulateSettings().seed,
    overwrite: Overwrite = False,
) -> None:
    """Simulate a masked patch of 92 square degrees, fit it, and compare with the truth."""
    configure_jax()
    from skymuse.analysis._fit.run import run_muse_fit
    from skymuse.analysis._fit.simulation import write_simulation

    output_directory = output_directory or _choose_demo_directory()
    flags = {f"amplitude_{name.lower()}": value for name, value in _DEMO_AMPLITUDES.items()}
    with report_errors():
        write_simulation(SimulateSettings.from_config(None, seed=seed, **flags), output_directory, overwrite)
        settings = FitSettings.from_config(output_directory / "fit.toml")
        output = run_muse_fit(settings, output_directory, overwrite, _DEMO_AMPLITUDES)
    assert output is not None and output.result is not None
    table = output.bandpowers
    _print_bandpowers(table.assign(truth=table.spectrum.map(_DEMO_AMPLITUDES)), output_directory)
    test = output.result.chi_squared({f"A_{name}": value for name, value in _DEMO_AMPLITUDES.items()})
    typer.echo(
        f"Against the truth: chi2 {test.value:.1f} for {test.degrees_of_freedom} bins, PTE {test.pte:.2f}"
    )


@app.command("simulate")
@add_settings_flags({"Flat map": SimulateSettings, "HEALPix sky": SkySettings})
def run_simulate_command(
    output_directory: OutputDirectory, config: ConfigFile = None, overwrite: Overwrite = False, **flags: Any
) -> None:
    """Simulate a flat map with its mask and true fields, or with --nside a multi-frequency HEALPix sky."""
    with report_errors():
        if flags["nside"] is not None or (config is not None and "nside" in read_toml(config)):
            from skymuse.analysis._ilc.simulate import simulate_sky

            simulate_sky(SkySettings.from_config(config, **flags), output_directory, overwrite)
            next_step = "Pass its ilc.toml to `skymuse ilc --config`, or its study.toml to `study`"
        else:
            from skymuse.analysis._fit.simulation import write_simulation

            write_simulation(SimulateSettings.from_config(config, **flags), output_directory, overwrite)
            next_step = "To fit it, pass its fit.toml to: skymuse fit --config FILE --out DIR"
    typer.echo(f"Wrote {output_directory}. {next_step}")


@app.command("fit")
@add_settings_flags(FitSettings, BAND_KEYS)
def run_fit_command(
    output_directory: OutputDirectory,
    config: ConfigFile = None,
    overwrite: Overwrite = False,
    distributed: Annotated[
        bool, Option("--distributed", help="Distribute the simulations over the tasks of srun or mpirun.")
    ] = False,
    frequency_ghz: Annotated[
        str | None, Option(metavar="<float>,...", help="Effective frequency of each of several maps, in GHz.")
    ] = None,
    **flags: Any,
) -> None:
    """Fit CMB, lensing and foreground bandpowers to a map of T, QU or TQU.

    Several maps are fitted jointly, as frequency bands. The options of their noise, beam, unit,
    masks and gain then take one value, or one for each band as X,Y,Z.
    """
    with report_errors():
        settings = read_fit_settings(config, frequency_ghz=frequency_ghz, **flags)
        is_patch_set = settings.map is not None and settings.map.is_dir()
        if distributed and is_patch_set:
            raise ValueError(f"--distributed shares the fit of one map, but {settings.map} is a directory")
        configure_jax(distributed)
        from skymuse.analysis._fit.patch_set import run_patch_fits
        from skymuse.analysis._fit.run import run_muse_fit

        if is_patch_set:
            _print_bandpowers(run_patch_fits(settings, output_directory, overwrite), output_directory)
        elif output := run_muse_fit(settings, output_directory, overwrite):
            _print_bandpowers(output.bandpowers, output_directory)


@app.command("quadratic")
@add_settings_flags(QuadraticSettings)
def run_quadratic_command(
    output_directory: OutputDirectory,
    config: ConfigFile = None,
    overwrite: Overwrite = False,
    distributed: Annotated[bool, Option("--distributed", hidden=True)] = False,
    **flags: Any,
) -> None:
    """Estimate lensing bandpowers with the quadratic estimator, from the same inputs as fit."""
    with report_errors():
        settings = QuadraticSettings.from_config(config, **flags)
        if distributed:
            raise ValueError("the quadratic estimator runs in one process: leave out --distributed")
        configure_jax()
        from skymuse.analysis._fit.run import run_quadratic_fit

        _print_bandpowers(
            run_quadratic_fit(settings, output_directory, overwrite).bandpowers, output_directory
        )


@app.command("unblind")
def run_unblind_command(result: FitDirectory) -> None:
    """Unseal the results of a fit made with --blind."""
    with report_errors():
        from skymuse.analysis._commands.blinding import unblind_fit

        _print_bandpowers(unblind_fit(result), result)


def _choose_demo_directory() -> Path:
    """Return the first of skymuse-demo, skymuse-demo-2, skymuse-demo-3, ... that does not exist."""
    names = chain([_DEMO_DIRECTORY_NAME], (f"{_DEMO_DIRECTORY_NAME}-{number}" for number in count(2)))
    return next(path for path in map(Path, names) if not path.exists())


def _print_bandpowers(table: "pandas.DataFrame", directory: Path) -> None:
    """Print the main columns of a bandpower table, whose amplitudes are all NaN if the fit is blind."""
    table = table.astype({"ell_min": int, "ell_max": int}).dropna(axis=1, how="all")
    typer.echo(table.filter(_PRINTED_COLUMNS).to_string(index=False, float_format="{:.3f}".format))
    if "amplitude" in table:
        typer.echo(f"Amplitudes scale the fiducial spectra. Results are in {directory}")
    else:
        typer.echo(f"The results are sealed. To open them: skymuse unblind {shlex.quote(str(directory))}")
