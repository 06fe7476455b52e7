"""The lock of a resumable run that processes share, and the handling of a checkpoint of other inputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import jax

from skymuse.analysis._commands.outputs import lock_output_directory, log_progress
from skymuse.inference._runtime.processes import wait_for_all_processes
from skymuse.inference._storage.checkpoint_store import CheckpointError, move_to_backup

BACKUP_STEM = "replaced-checkpoint"


@contextmanager
def lock_shared_directory(output_directory: Path) -> Iterator[None]:
    """Hold the directory's lock on process 0. No process reads the directory before that."""
    with lock_output_directory(output_directory) if jax.process_index() == 0 else nullcontext():
        wait_for_all_processes()
        yield


def resume_run[Outcome](
    run: Callable[[], Outcome], checkpoint_path: Path, overwrite: bool, backup_stem: str = BACKUP_STEM
) -> Outcome:
    """Return `run()`. If it rejects its checkpoint and `overwrite` is set, restart it.

    The rejected checkpoint is renamed to `backup_stem`, so that a mistyped setting does not delete it.
    That replaces any earlier backup.
    """
    try:
        return run()
    except CheckpointError as error:
        if not overwrite:
            raise CheckpointError(f"{error}: choose another --out, or pass --overwrite") from None
        cause = str(error)
    wait_for_all_processes()
    if jax.process_index() == 0:
        backup_path = move_to_backup(checkpoint_path, backup_stem)
        log_progress(f"Restarting, since {cause}. The checkpoint was moved to {backup_path}")
    wait_for_all_processes()
    return run()
