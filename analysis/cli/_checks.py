"""The commands `check`, `compare` and `report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from skymuse.analysis._commands.runtime import configure_jax
from skymuse.analysis._settings.fit import MOCKS_FLAG, SPLITS_FLAG
from skymuse.analysis.cli._errors import report_errors
from skymuse.analysis.cli._options import FitDirectory, Overwrite

if TYPE_CHECKING:
    import pandas

    from skymuse.analysis._checks.verdict import Verdict

app = typer.Typer()


@app.command("check")
def run_check_command(
    result: FitDirectory,
    splits: Annotated[list[Path] | None, Option(help=SPLITS_FLAG.help)] = None,
    mocks: Annotated[list[Path] | None, Option(help=MOCKS_FLAG.help)] = None,
    mock_spectra: Annotated[
        Path | None, Option(help="Unlensed CMB and PP spectra of the mocks. Default: the fit's fiducial.")
    ] = None,
) -> None:
    """Run the null tests of a fit, and measure its bias and scatter on mocks. Exit with 1 if a test fails."""
    with report_errors():
        configure_jax()
        from skymuse.analysis._checks.check import check_fit

        verdict, mock_table = check_fit(result, splits or (), mocks or (), mock_spectra)
    _print_verdict(verdict, mock_table)


@app.command("compare")
def run_compare_command(
    first: Annotated[Path, Argument(metavar="A", help="Output directory of `fit`.")],
    second: Annotated[Path, Argument(metavar="B", help="Another fit of the same sky, with the same seed.")],
    output_directory: Annotated[
        Path | None,
        Option("--out", help="Output directory for tables and a plot. Default: none are written."),
    ] = None,
    foreground_correlation: Annotated[
        float, Option(help="Correlation between the foregrounds of the two maps, if the maps differ.")
    ] = 0.75,
    overwrite: Overwrite = False,
) -> None:
    """Test the difference between two fits of one sky. Exit with status 1 if they disagree."""
    with report_errors():
        from skymuse.analysis._checks.compare import compare_stored_fits

        verdict, table = compare_stored_fits(
            first, second, foreground_correlation, output_directory, overwrite
        )
    _print_verdict(verdict, table.set_index(["spectrum", "ell_min", "ell_max"]))


@app.command("report")
def run_report_command(
    directory: Annotated[
        Path, Argument(metavar="DIR", help="Output directory of `fit`, `quadratic`, `sphere` or `cosmology`.")
    ],
    overwrite: Overwrite = False,
) -> None:
    """Write a result's amplitudes, spectra, maps and null tests as an HTML page, with PDF figures."""
    with report_errors():
        configure_jax()
        from skymuse.analysis._reports.command import write_report

        typer.echo(f"Wrote {write_report(directory, overwrite)}")


def _print_verdict(verdict: "Verdict", table: "pandas.DataFrame | None") -> None:
    """Print `table` and `verdict`, and exit with status 1 if a test failed."""
    if table is not None:
        typer.echo(table.to_string(float_format="{:.3f}".format, na_rep="") + "\n")
    typer.echo(verdict)
    if verdict.failures:
        raise typer.Exit(1)
