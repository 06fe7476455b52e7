"""The `skymuse` command. Each subcommand imports JAX only when it runs, so that `--help` is fast."""

import os
import sys
from typing import Annotated

import typer

from skymuse.analysis._creator import CREATOR
from skymuse.analysis.cli import _checks, _cosmology, _flat, _foregrounds, _lensing, _sphere

__all__ = ["app", "main"]

_INTERRUPT_EXIT_STATUS = 130

app = typer.Typer(
    help="Power spectra and maps from masked, noisy sky data.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

for _module in (_flat, _lensing, _checks, _foregrounds, _sphere, _cosmology):
    app.add_typer(_module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(CREATOR)
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def _exit_on_interrupt(event: "sys.UnraisableHookArgs") -> None:
    """Exit on a Ctrl-C inside JAX's garbage-collection callback, which Python would otherwise ignore."""
    if issubclass(event.exc_type, KeyboardInterrupt):
        os._exit(_INTERRUPT_EXIT_STATUS)
    sys.__unraisablehook__(event)


def main() -> None:
    """Run the subcommand in `sys.argv`, and exit with its status."""
    sys.unraisablehook = _exit_on_interrupt
    app(prog_name="skymuse")
