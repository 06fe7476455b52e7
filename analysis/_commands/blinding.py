"""Sealing and unsealing of a blind fit's results and checkpoint."""

from collections.abc import Mapping
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd

from skymuse.analysis._commands.outputs import lock_output_directory, stage_outputs
from skymuse.analysis._commands.patch_fits import list_patch_fits
from skymuse.analysis._commands.resuming import BACKUP_STEM
from skymuse.inference._muse import checkpoint
from skymuse.inference._storage.atomic import TEMPORARY_PATTERN
from skymuse.inference._storage.formats import SEALED_SUFFIX, Format

FORMAT = Format("blind result", 1)
SEALED_RESULTS_NAME = f"results{SEALED_SUFFIX}"
CHECKPOINT_NAME = "checkpoint.npz"
# The unsealed columns of bandpowers.csv. Errors depend on the amplitudes, so they are sealed too.
_BIN_COLUMNS = ["spectrum", "ell_min", "ell_max", "ell_eff"]
_UNSEALED_PATTERNS = ("unfinished-*/**/result.nc", "unfinished-*/report*", f"{BACKUP_STEM}.npz")


def is_blind(directory: Path) -> bool:
    """Return whether `directory` holds a finished blind fit."""
    return (directory / SEALED_RESULTS_NAME).exists()


def get_checkpoint_path(directory: Path, blind: bool) -> Path:
    """Return the path of the fit's checkpoint, which is sealed if `blind` is set."""
    path = directory / CHECKPOINT_NAME
    return path.with_suffix(SEALED_SUFFIX) if blind else path


def convert_checkpoint(directory: Path, blind: bool) -> None:
    """Seal the fit's checkpoint if `blind` is set, and otherwise unseal it."""
    source = get_checkpoint_path(directory, not blind)
    if source.exists():
        target = get_checkpoint_path(directory, blind)
        checkpoint.FORMAT.save_arrays(target, *checkpoint.FORMAT.load_arrays(source))
        source.unlink()
    # A killed run can leave a temporary copy, which may be unsealed.
    for temporary_path in directory.glob(source.name + TEMPORARY_PATTERN):
        temporary_path.unlink()


def check_not_blind(directory: Path) -> None:
    """Raise `ValueError` if `directory` holds a blind fit, finished or not."""
    if is_blind(directory):
        raise ValueError(
            f"the fit in {directory} is blind: to open it, run `skymuse unblind` on that directory"
        )
    if get_checkpoint_path(directory, blind=True).exists():
        raise ValueError(f"the fit in {directory} is blind, and unfinished: add --blind to finish it")


def check_no_unsealed_results(directory: Path) -> None:
    """Raise `ValueError` if an earlier run left amplitudes in `directory` that a blind fit would not seal."""
    unsealed_paths = [path for pattern in _UNSEALED_PATTERNS for path in directory.glob(pattern)]
    if unsealed_paths:
        path = directory / unsealed_paths[0].relative_to(directory).parts[0]
        raise ValueError(f"{path} holds an earlier run's unsealed amplitudes: delete or move it")


def seal_results(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` (contents by name) sealed in `directory`, and a bandpowers.csv with only the bins."""
    arrays = {name: np.frombuffer(content, np.uint8) for name, content in files.items()}
    FORMAT.save_arrays(directory / SEALED_RESULTS_NAME, {}, arrays)
    table = pd.read_csv(BytesIO(files["bandpowers.csv"]))
    table[_BIN_COLUMNS].reindex(columns=table.columns).to_csv(directory / "bandpowers.csv", index=False)


def read_sealed_files(directory: Path) -> dict[str, bytes]:
    """Return the contents of a blind fit's files by name, without writing any to disk."""
    path = directory / SEALED_RESULTS_NAME
    _, arrays = FORMAT.load_arrays(path)
    if any(Path(name).name != name for name in arrays):
        raise ValueError(f"{path} is damaged")
    return {name: array.tobytes() for name, array in arrays.items()}


def read_if_sealed(directory: Path, name: str) -> bytes | None:
    """Return the unsealed content of the file `name` of a blind fit, or None if the fit is not blind."""
    return read_sealed_files(directory)[name] if is_blind(directory) else None


def unblind_fit(directory: Path) -> pd.DataFrame:
    """Replace the sealed files in `directory` with their contents, and return the bandpowers."""
    with lock_output_directory(directory):
        if not is_blind(directory):
            raise ValueError(f"{directory} holds no blind fit")
        files = read_sealed_files(directory)
        for patch_directory in filter(is_blind, list_patch_fits(directory)):
            unblind_fit(patch_directory)
        with stage_outputs(directory, list(files), overwrite=True) as staging_directory:
            for name, content in files.items():
                (staging_directory / name).write_bytes(content)
        convert_checkpoint(directory, blind=False)
        (directory / SEALED_RESULTS_NAME).unlink()
        return pd.read_csv(directory / "bandpowers.csv")
