"""Collective operations between the processes of `jax.distributed`. Every process must make each call."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from skymuse.inference._storage.formats import compute_digest


def allgather_rows(rows: np.ndarray) -> np.ndarray:
    """Concatenate the `rows` of all processes, in the order of their indices."""
    if jax.process_count() == 1:
        return rows
    gathered = multihost_utils.process_allgather(_to_bytes(rows))
    return gathered.view(rows.dtype).reshape(-1, *rows.shape[1:])


def allgather_trees[Tree](values: Tree) -> list[Tree]:
    """Return the pytree `values` of each process, in the order of their indices."""
    leaves, structure = jax.tree.flatten(values)
    gathered = [allgather_rows(np.asarray(leaf)[None]) for leaf in leaves]
    return [jax.tree.unflatten(structure, process_leaves) for process_leaves in zip(*gathered, strict=True)]


def broadcast_from_root(values: Any) -> Any:
    """Return the pytree `values` of process 0.

    Reductions on a GPU are not reproducible, and processes that branched on their own values could diverge.
    """

    def broadcast_leaf(leaf: Any) -> Any:
        local = np.asarray(leaf)
        received_bytes = multihost_utils.broadcast_one_to_all(_to_bytes(local))
        received = received_bytes.astype(np.uint8).view(local.dtype).reshape(local.shape)
        return jnp.asarray(received) if isinstance(leaf, jax.Array) else received

    return values if jax.process_count() == 1 else jax.tree.map(broadcast_leaf, values)


def check_same_inputs(inputs: Any) -> None:
    """Raise `ValueError` unless every process has the same `inputs`, which `compute_digest` must accept."""
    if len(set(allgather_rows(np.array([compute_digest(inputs)])))) > 1:
        raise ValueError("every process must have the same inputs, and read the same checkpoint")


def wait_for_all_processes() -> None:
    """Block until every process has made this call."""
    allgather_rows(np.zeros(1))


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Return the raw bytes of `values`, which JAX cannot round to its default precision."""
    return values.ravel().view(np.uint8)
