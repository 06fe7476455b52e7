"""The annotated types of settings, and the marker that gives a setting a command-line flag."""

from dataclasses import dataclass
from os.path import isfile
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo


@dataclass(frozen=True)
class Flag:
    """Field metadata from which the command line generates a flag. Other fields are TOML keys only.

    It must be in the outermost `Annotated` of the field, whose type and default are those of the flag.

    Parameters
    ----------
    help
        The help text. It describes the default only if that is None.
    names
        The option's declarations, if they are not just the key with hyphens.
    argument
        The metavar of a positional argument, if the setting is one.
    is_repeatable
        Whether a list of paths is given by repeating the option. Other lists are comma-separated.
    """

    help: str
    names: tuple[str, ...] = ()
    argument: str | None = None
    is_repeatable: bool = False


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


def _make_absolute(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` against the directory in the validation context, if there is one."""
    return path if info.context is None else (info.context / path.expanduser()).absolute()


def split_commas(value: Any) -> Any:
    """Return a list from one value, a list, or a string of comma-separated values."""
    # A file name may contain a comma.
    if isinstance(value, str) and not isfile(value):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value if isinstance(value, list | tuple) else [value]


# A list with this validator also accepts one value, or a string of comma-separated values.
CommaSeparated = BeforeValidator(split_commas)
Number = Annotated[float, BeforeValidator(_reject_boolean)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Integer = Annotated[int, BeforeValidator(_reject_boolean)]
File = Annotated[Path, AfterValidator(_make_absolute)]
# Each may be a glob pattern, such as "split-*.fits".
Files = Annotated[list[File], CommaSeparated]
Seed = Annotated[Integer, Field(ge=0, lt=2**32), Flag("Random seed.")]
OptionalBox = Annotated[
    Annotated[list[Number], CommaSeparated, Field(min_length=4, max_length=4)] | None,
    Flag("Region of a flat map to use, as RA,RA,DEC,DEC in degrees. Default: the entire map."),
]
BeamNormalisation = Literal["peak", "as-given"]
BinPreset = Literal["auto", "paper"]
