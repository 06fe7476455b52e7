"""The checkpoint of an Almanac run: the state of its chains, and a row of values for every draw."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

from skymuse.inference._almanac.coordinates import Draw
from skymuse.inference._runtime.processes import check_same_inputs
from skymuse.inference._statistics.moments import Moments
from skymuse.inference._storage.atomic import flush_file
from skymuse.inference._storage.checkpoint_store import CheckpointError, CheckpointStore, compute_fingerprint
from skymuse.inference._storage.formats import Format

FORMAT = Format("Almanac checkpoint", 2)
STATE_NAME = "state.npz"
DRAWS_NAME = "draws.bin"
# The stored key of each field of `SamplerState`.
_SCALAR_KEYS = {
    "iteration": "iteration",
    "step_size": "step",
    "next_check_draw_count": "next_check",
    "restart_count": "restart_count",
    "discarded_count": "discarded_count",
}
_MOMENT_KEYS = {"adaptation_moments": "watched", "map_moments": "maps", "hanson_moments": "hanson"}


@dataclass
class SamplerState:
    """The state from which a run resumes.

    Attributes
    ----------
    draws
        The current draw of each chain.
    tuning
        The adapted parameters of the method's coordinates.
    step_size
        The integrator's step per gradient evaluation.
    next_check_draw_count
        The draws per chain, after warm-up, at which convergence is next tested.
    iteration
        The completed draws per chain, including warm-up.
    restart_count
        The number of times that `step_size` was halved because of divergences.
    discarded_count
        The draws per chain before the last restart, which count as warm-up.
    hanson_origin
        The position about which the powers in `hanson_moments` are taken.
    adaptation_moments, map_moments, hanson_moments
        Running moments of the method's adaptation statistic, of the maps, and of Hanson's terms.
    """

    draws: list[Draw]
    tuning: np.ndarray
    step_size: float
    next_check_draw_count: int
    iteration: int = 0
    restart_count: int = 0
    discarded_count: int = 0
    hanson_origin: np.ndarray = field(default_factory=lambda: np.zeros(0))
    adaptation_moments: Moments = field(default_factory=Moments)
    map_moments: Moments = field(default_factory=Moments)
    hanson_moments: Moments = field(default_factory=Moments)


class RunRecord:
    """A run's files. `DRAWS_NAME` holds native-endian float64 values, by iteration, chain and column.

    Only process 0 writes to `store`. The others keep a copy of its rows in their own `draws_directory`.
    """

    def __init__(self, store: CheckpointStore, row_shape: tuple[int, int], draws_directory: Path) -> None:
        self.store = store
        self._draws_path = draws_directory / DRAWS_NAME
        self._row_shape = row_shape

    def resume_state(self) -> SamplerState | None:
        """Return the saved state, if there is one, and delete the rows that were written after it."""
        state = self._load_state() if self.store.has_state else None
        if state is None:
            # Unlink instead of truncating, since an earlier result may still map the file.
            self._draws_path.unlink(missing_ok=True)
        elif jax.process_index() > 0:
            with suppress(FileNotFoundError):
                shutil.copyfile(self.store.path / DRAWS_NAME, self._draws_path)
        check_same_inputs([self.store.fingerprint, state.iteration if state else 0])
        byte_count = np.dtype(float).itemsize * prod(self._row_shape) * (state.iteration if state else 0)
        with self._draws_path.open("ab") as file:
            if file.tell() < byte_count:
                raise CheckpointError(f"the checkpoint {self.store.path} has lost part of its {DRAWS_NAME}")
            file.truncate(byte_count)
        return state

    def append_row(self, row: np.ndarray) -> None:
        """Append one iteration's values, of shape (chain, column)."""
        with self._draws_path.open("ab") as file:
            file.write(row.astype(float).tobytes())

    def map_rows(self) -> np.ndarray:
        """Return a read-only memory map of all rows, of shape (iteration, chain, column)."""
        return np.memmap(self._draws_path, float, "r").reshape(-1, *self._row_shape)

    def save_if_due(self, state: SamplerState) -> None:
        """Save `state` if the store's save interval has elapsed."""
        if self.store.is_save_due:
            self.save_state(state)

    def save_state(self, state: SamplerState) -> None:
        """Save `state`, after flushing the rows that it counts to disk."""
        if jax.process_index() > 0:
            return
        flush_file(self._draws_path)
        header = {key: getattr(state, name) for name, key in _SCALAR_KEYS.items()}
        arrays = {"tuning": state.tuning, "origin": state.hanson_origin}
        for chain, draw in enumerate(state.draws):
            arrays |= {f"{name}_{chain}": values for name, values in draw._asdict().items()}
        for name, key in _MOMENT_KEYS.items():
            moments = getattr(state, name)
            header[key] = moments.count
            arrays |= {f"{key}_mean": moments.mean, f"{key}_squares": moments.squares}
        self.store.save_state(header, arrays)

    def _load_state(self) -> SamplerState:
        """Return the stored state, after checking its fingerprint and migrating format 1."""
        header, arrays = self.store.load_state()
        is_version_1 = header["format_version"] == 1
        try:
            self.store.check_fingerprint(header)
        except CheckpointError as error:
            if is_version_1 and header["inputs"]["prior"] != self.store.fingerprint["prior"]:
                raise CheckpointError(
                    f"{error} (its defaults were bins = 1 and q = 0: set those to resume it)"
                ) from None
            raise
        if is_version_1:
            header |= {"restart_count": 0, "discarded_count": 0}
        chains = range(self._row_shape[0])
        draws = [Draw(*(arrays[f"{name}_{chain}"] for name in Draw._fields)) for chain in chains]
        fields = {name: header[key] for name, key in _SCALAR_KEYS.items()}
        for name, key in _MOMENT_KEYS.items():
            fields[name] = Moments(header[key], arrays[f"{key}_mean"], arrays[f"{key}_squares"])
        return SamplerState(draws, arrays["tuning"], hanson_origin=arrays["origin"], **fields)


@contextmanager
def open_run_record(
    directory: Path | None, inputs: Mapping[str, Any], row_shape: tuple[int, int]
) -> Iterator[RunRecord]:
    """Yield the locked record of a run with these `inputs`, in `directory` or else in a temporary one."""
    with ExitStack() as stack:
        is_root = jax.process_index() == 0
        if directory is not None and is_root:
            draws_directory = directory
            directory.mkdir(parents=True, exist_ok=True)
        else:
            # The memory map in the result stays readable after its file is unlinked.
            draws_directory = Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
        store = CheckpointStore(directory or draws_directory, FORMAT, compute_fingerprint(inputs), STATE_NAME)
        if is_root:
            stack.enter_context(store.hold_lock())
        yield RunRecord(store, row_shape, draws_directory)
