"""The base classes that validate, read and write a command's settings."""

import tomllib
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self, get_args

import tomli_w
from pydantic import BaseModel, ConfigDict, ValidationError

from skymuse.analysis._creator import CREATOR
from skymuse.analysis._settings.types import Flag

FORMAT_VERSION = 2


class SettingsTable(BaseModel):
    """An immutable TOML table that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    @classmethod
    def list_keys(cls) -> list[str]:
        """Return all keys, including the dotted keys of nested tables."""
        keys = []
        for name, field in cls.model_fields.items():
            keys.append(name)
            for table in _find_tables(field.annotation):
                keys.extend(f"{name}.{key}" for key in table.list_keys())
        return keys

    def list_paths(self) -> list[Path]:
        """Return all paths in the settings, including those of nested tables."""
        return [value for value in _flatten_values(self.model_dump()) if isinstance(value, Path)]

    def require_at_most_one(self, keys: tuple[str, ...]) -> None:
        """Raise `ValueError` if several of `keys` are set."""
        given_keys = [key for key in keys if getattr(self, key) not in (None, [], ())]
        if len(given_keys) > 1:
            raise ValueError(f"give only one of {' and '.join(given_keys)}")

    def require_defaults(self, keys: Sequence[str], reason: str) -> None:
        """Raise `ValueError`, stating `reason`, if any of `keys` differs from its default."""
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} {reason}: leave it out")


class CommandSettings(SettingsTable):
    """The top-level table of a command's TOML file."""

    @classmethod
    def from_config(cls, config: Path | None = None, **flags: Any) -> Self:
        """Return the settings of the TOML file `config`, overridden by the `flags` that are not None.

        Paths in the file are relative to its directory, and paths in `flags` to the working directory.
        Both are made absolute, so that written settings are valid in any directory.

        Raises
        ------
        ValueError
            With a one-line message, if a key is unknown or missing, or a value is invalid.
        """
        flags = {key: value for key, value in flags.items() if value is not None}
        if config is None:
            return cls._validate_values(flags, Path())
        superseded_keys = cls.list_superseded_keys(flags)
        values = {key: value for key, value in cls._read_values(config).items() if key not in superseded_keys}
        relative_to_file = cls._validate_values(values | flags, config.parent)
        relative_to_cwd = cls._validate_values(values | flags, Path())
        return relative_to_file.model_copy(update={key: getattr(relative_to_cwd, key) for key in flags})

    @classmethod
    def get_flags(cls) -> dict[str, Flag]:
        """Return the `Flag` of each key that has one."""
        keys = cls.list_keys()
        return {
            key: metadata
            for key, field in cls.model_fields.items()
            for metadata in field.metadata
            if isinstance(metadata, Flag) and key in keys
        }

    @classmethod
    def list_superseded_keys(cls, flags: Mapping[str, object]) -> list[str]:
        """Return the keys of a TOML file that are ignored when `flags` are given."""
        return []

    @classmethod
    def migrate_unversioned(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return the values of a file without `format_version`, which a user or format 1 wrote."""
        return values

    @classmethod
    def describe_missing_key(cls, key: str) -> str:
        """Return the error message for a required `key` that has no value."""
        flag = cls.get_flags().get(key)
        if flag is None:
            return f"set {key} in the TOML file"
        name = flag.argument or "--" + key.replace("_", "-")
        return f"give {name}, or set {key} in the --config file"

    def write_toml(self, path: Path, comments: Sequence[str] = ()) -> None:
        """Write the text of `format_toml` to `path`."""
        path.write_text(self.format_toml(comments), encoding="utf-8")

    def format_toml(self, comments: Sequence[str] = (), *, exclude_unset: bool = False) -> str:
        """Return all settings, or only those given, as TOML below the package version and `comments`."""
        values = {
            key: value
            for key, value in self.model_dump(
                mode="json", exclude_none=True, exclude_unset=exclude_unset
            ).items()
            if value != {}
        }
        header = "".join(f"# {comment}\n" for comment in (f"Written by {CREATOR}", *comments))
        return header + tomli_w.dumps({"format_version": FORMAT_VERSION} | values)

    @classmethod
    def _read_values(cls, config: Path) -> dict[str, Any]:
        values = read_toml(config)
        format_version = values.pop("format_version", None)
        if format_version is None:
            return cls.migrate_unversioned(values)
        if format_version != FORMAT_VERSION:
            raise ValueError(
                f"{config} has format_version = {format_version!r}, but {CREATOR} reads {FORMAT_VERSION}: "
                "upgrade skymuse"
            )
        return values

    @classmethod
    def _validate_values(cls, values: dict[str, Any], directory: Path) -> Self:
        try:
            return cls.model_validate(values, context=directory)
        except ValidationError as error:
            # A misspelt key can also cause a missing one, so unknown keys are reported first.
            first_error = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
            raise ValueError(cls._describe_error(first_error)) from None

    @classmethod
    def _describe_error(cls, details: Mapping[str, Any]) -> str:
        # The omitted parts of the location are list indices and the members of unions.
        key = ".".join(part for part in details["loc"] if isinstance(part, str) and "[" not in part)
        if details["type"] == "missing":
            return cls.describe_missing_key(key)
        if details["type"] == "extra_forbidden":
            return cls._describe_unknown_key(key)
        message = details["msg"].removeprefix("Value error, ")
        if isinstance(details["input"], dict):
            return f"{key}: {message}" if key else message
        return f"{key} = {details['input']!r}: {message}"

    @classmethod
    def _describe_unknown_key(cls, key: str) -> str:
        *table_names, name = key.lower().split(".")
        if table_names and name in cls.model_fields:
            return f"{name!r} must come before the [{table_names[0]}] table"
        table: type[SettingsTable] = cls
        for table_name in table_names:
            if table_name in table.model_fields:
                table = _find_tables(table.model_fields[table_name].annotation)[0]
        valid_keys = table.list_keys()
        suggestions = (
            [valid for valid in valid_keys if valid.endswith(f".{name}")]
            or get_close_matches(name, valid_keys, n=1, cutoff=0.65)
            or [valid for valid in valid_keys if valid.startswith(name)]
        )
        if suggestions:
            return f"unknown setting {key!r}: did you mean {'.'.join([*table_names, suggestions[0]])!r}?"
        if table_names:
            return f"unknown setting {key!r}: the valid keys are {', '.join(table.model_fields)}"
        return f"unknown setting {key!r}"


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, which may start with a byte-order mark."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None


def _find_tables(annotation: Any) -> list[type[SettingsTable]]:
    """Return the table classes in a type annotation, at any depth of unions and containers."""
    if isinstance(annotation, type) and issubclass(annotation, SettingsTable):
        return [annotation]
    return [table for argument in get_args(annotation) for table in _find_tables(argument)]


def _flatten_values(value: Any) -> list[Any]:
    """Return the leaves of nested dictionaries and lists."""
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for item in value for leaf in _flatten_values(item)] if isinstance(value, list) else [value]
