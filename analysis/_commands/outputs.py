"""A command's output directory and progress log."""

import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from io import BytesIO
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Concatenate

from skymuse.analysis._creator import CREATOR
from skymuse.analysis._io.paths import substitute_stokes
from skymuse.inference._storage.atomic import replace_atomically
from skymuse.inference._storage.locks import LockError, hold_file_lock

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LOCK_NAME = ".skymuse.lock"
_TRUETYPE = 42
_PDF_RASTER_DPI = 200


def log_progress(message: str) -> None:
    """Print `message` with a timestamp to standard error."""
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def render_png(figure: "Figure", dpi: int) -> bytes:
    """Return `figure` as a PNG file whose metadata name this version."""
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": CREATOR})
    return buffer.getvalue()


def render_pdf(figure: "Figure") -> bytes:
    """Return `figure` as a PDF file whose metadata name this version. Journals refuse Type 3 fonts."""
    import matplotlib

    buffer = BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": _TRUETYPE}):
        figure.savefig(
            buffer, format="pdf", dpi=_PDF_RASTER_DPI, metadata={"Creator": CREATOR, "CreationDate": None}
        )
    return buffer.getvalue()


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its lock. Directories created here are removed if they are left empty.

    Raises
    ------
    RuntimeError
        If another command holds the lock.
    OSError
        If the directory cannot be created or written.
    """
    message = f"another skymuse command is using {directory}: wait for it, or choose another directory"
    with ExitStack() as cleanup:
        try:
            for path in reversed([directory, *directory.parents]):
                if not path.exists():
                    cleanup.callback(_remove_empty_directory, path)
            directory.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(hold_file_lock(directory / _LOCK_NAME, message))
        except LockError:
            cleanup.pop_all()  # The other command still needs the directories.
            raise
        except OSError as error:
            raise OSError(f"cannot use {directory} as a directory for results: {error.strerror}") from None
        yield


def locks_output_directory[Settings, **Options, Outcome](
    command: Callable[Concatenate[Settings, Path, Options], Outcome],
) -> Callable[Concatenate[Settings, Path, Options], Outcome]:
    """Decorate `command(settings, output_directory, ...)` so that it holds the directory's lock."""

    @wraps(command)
    def run_with_lock(
        settings: Settings, output_directory: Path, *args: Options.args, **kwargs: Options.kwargs
    ) -> Outcome:
        with lock_output_directory(output_directory):
            return command(settings, output_directory, *args, **kwargs)

    return run_with_lock


def _remove_empty_directory(directory: Path) -> None:
    """Remove `directory`, unless it has entries."""
    with suppress(OSError):
        directory.rmdir()


def prepare_output_directory(
    output_directory: Path, names: Sequence[str], overwrite: bool, inputs: Iterable[Path] = ()
) -> None:
    """Raise if the outputs `names` would replace one of `inputs`, or any file without `overwrite`."""
    output_paths = {(output_directory / name).resolve() for name in names}
    for input_path in inputs:
        if any(substitute_stokes(input_path, letter).resolve() in output_paths for letter in "TQU"):
            raise ValueError(f"the results would replace the input {input_path}: choose another --out")
    if not overwrite:
        check_outputs_absent(output_directory, names, "choose another --out, or pass --overwrite")


@contextmanager
def stage_outputs(output_directory: Path, names: Sequence[str], overwrite: bool) -> Iterator[Path]:
    """Yield a staging directory, whose files replace `names` in `output_directory` if the block succeeds.

    An existing output for which the block writes no replacement is deleted.
    """
    staging_directory = Path(mkdtemp(prefix="unfinished-", dir=output_directory))
    try:
        yield staging_directory
    except BaseException:
        # Files that are already staged are kept, since they may have taken hours to compute.
        _remove_empty_directory(staging_directory)
        raise
    if not overwrite:
        check_outputs_absent(output_directory, names, f"this run's results are in {staging_directory}")
    for name in names:
        if (staging_directory / name).exists():
            replace_atomically(staging_directory / name, output_directory / name)
        else:
            (output_directory / name).unlink(missing_ok=True)
    shutil.rmtree(staging_directory)


def check_outputs_absent(output_directory: Path, names: Sequence[str], advice: str) -> None:
    """Raise `FileExistsError`, with `advice`, if any of `names` exists in `output_directory`."""
    existing_names = [name for name in names if (output_directory / name).exists()]
    if existing_names:
        raise FileExistsError(f"{output_directory} already holds {existing_names[0]}: {advice}")
