"""Conversion of a command's exceptions to one-line messages."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer


@contextmanager
def report_errors() -> Iterator[None]:
    """Print an input or runtime error as one line on stderr, and exit with status 1."""
    try:
        yield
    except typer.Exit:
        raise
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        # JAX converts a Ctrl-C inside a CPU kernel's callback to an error that quotes the traceback.
        if "\nKeyboardInterrupt:" in str(error):
            raise KeyboardInterrupt from None
        print("skymuse:", *str(error).split(), file=sys.stderr)
        raise typer.Exit(1) from None
