"""Import of the optional dependencies."""

from importlib import import_module
from typing import Any


def import_optional_dependency(module: str, extra: str) -> Any:
    """Import `module`, or raise a `RuntimeError` that names the `extra` that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise RuntimeError(f"this feature needs {error.name}: pip install 'skymuse[{extra}]'") from None
