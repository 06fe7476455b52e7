"""Generation of a command's flags from its settings classes."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo
from typer import Argument, Option

from skymuse.analysis._settings.base import CommandSettings
from skymuse.analysis._settings.types import Flag

_SCALAR_TYPES = ({bool}, {int}, {float}, {Path})


class _FlaggedSetting(NamedTuple):
    """A field with a flag. `mode` labels its class, in a command that has several settings classes."""

    mode: str
    key: str
    field: FieldInfo
    flag: Flag


def add_settings_flags[Command: Callable[..., None]](
    settings: type[CommandSettings] | Mapping[str, type[CommandSettings]],
    list_keys: Sequence[str] = (),
) -> Callable[[Command], Command]:
    """Return a decorator that replaces `**flags`, in the signature that Typer reads, with generated flags.

    A flag that is not given is passed as None, so that it does not override the TOML file.

    Parameters
    ----------
    settings
        A settings class, or one for each mode of the command, by its label in the help text. Fields of
        different modes with the same option names share one flag, which is passed under the first one's key.
    list_keys
        The keys of which the command takes several values, although the settings have one. An argument is
        passed as a list, and a number as a string, which may have commas.
    """
    modes = settings if isinstance(settings, Mapping) else {"": settings}
    groups = defaultdict(list)
    for mode, settings_class in modes.items():
        for key, flag in settings_class.get_flags().items():
            names = () if flag.argument else flag.names or (key,)
            groups[frozenset(names)].append(
                _FlaggedSetting(mode, key, settings_class.model_fields[key], flag)
            )
    generated = [_build_parameter(group, len(modes), group[0].key in list_keys) for group in groups.values()]

    def replace_signature(command: Command) -> Command:
        declared = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        command.__signature__ = inspect.Signature([*declared, *generated])  # type: ignore[attr-defined]
        return command

    return replace_signature


def _build_parameter(group: Sequence[_FlaggedSetting], mode_count: int, is_list: bool) -> inspect.Parameter:
    """Return the Typer parameter that the settings in `group` share."""
    _, key, field, flag = group[0]
    help_text = _format_help(group[0])
    if len(group) < mode_count or any(_format_help(setting) != help_text for setting in group):
        help_text = " ".join(f"{setting.mode}: {_format_help(setting)}" for setting in group)
    value_type = _select_value_type(field, flag)
    if is_list:
        value_type = list[Path] if flag.argument else Path if value_type is Path else str
    if flag.argument:
        typer_info = Argument(
            metavar="|".join(str(setting.flag.argument) for setting in group), help=help_text
        )
    else:
        names = flag.names
        if value_type is bool and field.default is False:
            names = ("--" + key.replace("_", "-"),)
        typer_info = Option(
            *names, metavar=_format_metavar(field) if value_type is str else None, help=help_text
        )
    annotation = Annotated[value_type | None, typer_info]  # type: ignore[valid-type]
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _select_value_type(field: FieldInfo, flag: Flag) -> Any:
    """Return the type to which Typer converts a flag. Choices and lists are left as strings for pydantic."""
    is_list = _has_list(field.annotation)
    if flag.is_repeatable or (flag.argument and is_list):
        return list[Path]
    leaves = set(_list_leaves(field.annotation))
    return leaves.pop() if leaves in _SCALAR_TYPES and not is_list else str


def _has_list(annotation: Any) -> bool:
    return get_origin(annotation) is list or any(map(_has_list, get_args(annotation)))


def _list_leaves(annotation: Any) -> list[Any]:
    """Return the types and literal values in nested unions and lists, except None."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Annotated:
        return _list_leaves(arguments[0])
    if get_origin(annotation) is Literal:
        return list(arguments)
    if arguments:
        return [leaf for argument in arguments for leaf in _list_leaves(argument)]
    return [] if annotation is type(None) else [annotation]


def _format_metavar(field: FieldInfo) -> str:
    """Return the accepted choices and types, such as "<fitted|fixed|float>", with ",..." for a list."""
    names = [
        leaf if isinstance(leaf, str) else leaf.__name__.lower() for leaf in _list_leaves(field.annotation)
    ]
    metavar = f"<{'|'.join(dict.fromkeys(names))}>"
    return f"{metavar},..." if _has_list(field.annotation) else metavar


def _format_help(setting: _FlaggedSetting) -> str:
    """Return the flag's help text, followed by the field's default if it has a value to show."""
    default = setting.field.default
    if setting.field.is_required() or default is None or default is False or default == []:
        return setting.flag.help
    return f"{setting.flag.help} [default: {_format_default(default)}]"


def _format_default(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_format_default, value))
    if value is True:
        return "on"
    return f"{value:g}" if isinstance(value, float) else str(value)
