"""The solves that a MUSE fit has completed at its current expansion point."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np

from skymuse.inference._runtime.processes import check_same_inputs
from skymuse.inference._storage.checkpoint_store import CheckpointError, CheckpointStore, compute_fingerprint
from skymuse.inference._storage.formats import Format

FORMAT = Format("MUSE checkpoint", 1)
# The header key of `Checkpoint.search_state`.
_SEARCH_STATE_KEY = "place"
# Fewer stored rows are discarded: they give no standard deviation with which to verify the model.
_MIN_ROW_COUNT = 10


class Checkpoint:
    """A cache of solves, which is saved in `store`, or held only in memory if that is None.

    Attributes
    ----------
    search_state
        The state of the search when it reached this expansion point, as JSON values.
    steps
        The finite-difference step of each parameter at this point, or an empty array.
    rows
        The outcome of each `Job` at this point.
    """

    def __init__(self, store: CheckpointStore | None = None) -> None:
        self.store = store
        self.search_state: dict[str, Any] = {}
        self.steps = np.zeros(0)
        self.rows: dict[tuple[float, ...], np.ndarray] = {}

    def set_search_state(self, search_state: dict[str, Any]) -> None:
        """Record `search_state`, and discard the cached solves if its "theta" has changed."""
        if search_state["theta"] != self.search_state.get("theta"):
            self.steps = np.zeros(0)
            self.rows = {}
        self.search_state = search_state

    def create_error(self, cause: str) -> CheckpointError:
        """Return an error whose message is the checkpoint's path followed by `cause`."""
        return CheckpointError(f"the checkpoint {self.store.path if self.store else 'in memory'} {cause}")

    def save_if_due(self) -> None:
        """Save if the store's save interval has elapsed."""
        if self.store is not None and self.store.is_save_due:
            self.save()

    def save(self) -> None:
        """Write the state to the store. Only process 0 writes."""
        if self.store is None or jax.process_index() > 0:
            return
        arrays = {
            "steps": self.steps,
            "jobs": np.array(list(self.rows)),
            "outcomes": np.array(list(self.rows.values())),
        }
        self.store.save_state({_SEARCH_STATE_KEY: self.search_state}, arrays)

    def load(self, num_sims: int) -> None:
        """Read the stored state, if it holds any solves, and check that this run can resume it."""
        if self.store is None or not self.store.has_state:
            return
        header, arrays = self.store.load_state()
        rows = dict(zip(map(tuple, arrays["jobs"].tolist()), arrays["outcomes"], strict=True))
        if len(rows) < _MIN_ROW_COUNT:
            rows = {}
        if not rows and header[_SEARCH_STATE_KEY].get("number", 1) == 1:
            return
        self.store.check_fingerprint(header)
        simulation_count = len({job[1] for job in rows})
        if simulation_count > num_sims:
            raise self.create_error(f"holds {simulation_count} simulations, more than num_sims = {num_sims}")
        self.search_state = header[_SEARCH_STATE_KEY]
        self.steps = arrays["steps"]
        self.rows = rows


@contextmanager
def open_checkpoint(
    path: str | PathLike[str] | None, inputs: Mapping[str, Any], num_sims: int
) -> Iterator[Checkpoint]:
    """Yield the checkpoint of a run with these `inputs`, resumed from `path`, while holding its lock."""
    fingerprint = compute_fingerprint(inputs)
    store = None if path is None else CheckpointStore(Path(path), FORMAT, fingerprint)
    with store.hold_lock() if store is not None and jax.process_index() == 0 else nullcontext():
        checkpoint = Checkpoint(store)
        checkpoint.load(num_sims)
        check_same_inputs([fingerprint, num_sims, checkpoint.search_state, list(checkpoint.rows)])
        if not checkpoint.rows:
            checkpoint.save()  # Report an unwritable path before the first solve.
        yield checkpoint
