"""The options and arguments of several commands that are not settings."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

OutputDirectory = Annotated[Path, Option("--out", help="Output directory.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier results in the output directory.")]
ConfigFile = Annotated[Path | None, Option(help="TOML file of settings. Flags override it.")]
FitDirectory = Annotated[Path, Argument(metavar="RESULT", help="Output directory of `fit`.")]
