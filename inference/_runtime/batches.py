"""Application of one JAX function to many rows, in batches across threads, devices and processes."""

from collections.abc import Callable
from contextlib import closing
from itertools import islice
from math import ceil
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from skymuse.inference._runtime.processes import allgather_rows
from skymuse.inference._runtime.workers import Workers
from skymuse.model._core.compilation import jit_deterministic

# One batch is queued while another runs.
_ACCELERATOR_THREAD_COUNT = 2
# A batch of this size saturates a GPU. A larger one only adds padding.
_SATURATING_BATCH_BYTES = 5e8
_MAX_BATCH_SIZE = 32
# With fewer simulations, compiling a batched program takes longer than it saves.
_MIN_BATCHED_SIM_COUNT = 400
# The number of calls on each thread between two exchanges with the other processes.
_CALLS_PER_EXCHANGE = 4


def get_local_devices() -> list[Any]:
    """Return this process's devices, or only the one that `jax.default_device` selects."""
    return jax.local_devices() if jax.default_device.value is None else [jnp.zeros(()).device]


def choose_batch_size(bytes_per_row: float, max_concurrency: int, num_sims: int) -> int:
    """Return the rows for each device in one call. A CPU is fastest with one, which fits in its cache."""
    if get_local_devices()[0].platform == "cpu" or num_sims < _MIN_BATCHED_SIM_COUNT:
        return 1
    limit = min(
        _SATURATING_BATCH_BYTES / bytes_per_row, max_concurrency / _ACCELERATOR_THREAD_COUNT, _MAX_BATCH_SIZE
    )
    return 2 ** int(np.log2(max(limit, 1)))


class BatchRunner:
    """A parallel map of `function(shared_arguments, *row)`, which returns a vector.

    The result for a row does not depend on the other rows of its batch.
    """

    def __init__(self, function: Callable[..., Array], workers: Workers, batch_size: int) -> None:
        devices = get_local_devices()
        self._workers = workers
        self._rows_per_call = batch_size * len(devices)
        if devices[0].platform == "cpu":
            max_thread_count = workers.thread_count // len(devices)
            concurrent_call_count = workers.max_concurrency // self._rows_per_call
        else:
            max_thread_count = _ACCELERATOR_THREAD_COUNT
            concurrent_call_count = workers.max_concurrency // batch_size
        self._thread_count = max(1, min(max_thread_count, concurrent_call_count))
        # Processes may differ in their thread counts, but must exchange blocks of equal size.
        thread_counts = allgather_rows(np.array([self._thread_count]))
        self._calls_per_block = _CALLS_PER_EXCHANGE * int(thread_counts.max())

        def evaluate_on_device(shared_arguments: Any, columns: Any) -> Array:
            if batch_size == 1:
                return function(shared_arguments, *jax.tree.map(lambda column: column[0], columns))
            return jax.vmap(lambda *row: function(shared_arguments, *row))(*columns).ravel()

        # A single row reuses the programs that `function` has already compiled.
        self._evaluate_batch = evaluate_on_device
        self._replicated_sharding = None
        if self._rows_per_call > 1:
            # Automatic sharding would gather each FFT onto every device.
            mesh = Mesh(np.array(devices), ("rows",))
            replicated, sharded = PartitionSpec(), PartitionSpec("rows")
            self._replicated_sharding = NamedSharding(mesh, replicated)
            self._evaluate_batch = jit_deterministic(
                jax.shard_map(
                    evaluate_on_device,
                    mesh=mesh,
                    in_specs=(replicated, sharded),
                    out_specs=sharded,
                    check_vma=False,
                )
            )

    def evaluate_rows(
        self,
        shared_arguments: Any,
        row_count: int,
        get_columns: Callable[[np.ndarray], Any],
        receive_results: Callable[[np.ndarray], None],
    ) -> None:
        """Pass the results to `receive_results` on every process, in order, a block of rows at a time.

        `get_columns` returns the arguments of the rows with the given indices.
        """
        process_count = jax.process_count()
        if self._replicated_sharding is not None:
            shared_arguments = jax.device_put(shared_arguments, self._replicated_sharding)
        # The last row is repeated as padding, so that only one shape is compiled.
        call_count = ceil(row_count / (process_count * self._rows_per_call))
        indices = np.minimum(np.arange(call_count * process_count * self._rows_per_call), row_count - 1)
        local_batches = indices.reshape(call_count, process_count, self._rows_per_call)[
            :, jax.process_index()
        ]
        results = self._workers.iterate_results(
            lambda batch: self._evaluate_batch(shared_arguments, get_columns(batch)),
            list(local_batches),
            self._thread_count,
            advances_progress=False,
        )
        remaining_count = row_count
        with closing(results):
            while block := list(islice(results, self._calls_per_block)):
                gathered = allgather_rows(np.array(block)[None]).swapaxes(0, 1)
                rows = gathered.reshape(len(block) * process_count * self._rows_per_call, -1)[
                    :remaining_count
                ]
                remaining_count -= len(rows)
                self._workers.advance_progress(len(rows))
                receive_results(rows)
