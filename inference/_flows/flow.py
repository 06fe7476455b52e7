"""A trained flow, or an ensemble of flows."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from os import PathLike
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.inference._flows.architecture import Stage
from skymuse.inference._storage.formats import Format
from skymuse.model._core.arguments import convert_arguments

FORMAT = Format("flow", 1)


@dataclass(frozen=True, eq=False)
class Flow:
    """A normalised density: the equal-weight mixture of an ensemble of normalising flows.

    Get one from `fit_flow`, `search_flows` or `Flow.load`. Its density works under `jax.jit` and `jax.grad`.

    Attributes
    ----------
    shared_stages : sequence of dict
        The arrays of the bijections that every member applies first to a point.
    member_stages : sequence of sequence of dict
        For each member, the arrays of the bijections that then lead to a standard normal.
    member_metadata : sequence of dict
        For each member, the fields of its `Architecture`, and under "validation" its mean log-density over
        the validation draws, in nats.
    """

    shared_stages: Sequence[Stage]
    member_stages: Sequence[Sequence[Stage]]
    member_metadata: Sequence[dict[str, Any]]

    @property
    def size(self) -> int:
        """The number of columns, which is the dimension of a point."""
        return self.shared_stages[-1]["marginals"]["centre"].size

    @convert_arguments
    def log_prob(self, x: ArrayLike) -> Array:
        """Evaluate the log-density.

        Parameters
        ----------
        x : array_like, shape (..., size)
            One point or a batch of points, in the units of the training samples.

        Returns
        -------
        jax.Array, shape (...)
            The log-density in nats, or -inf outside the support.

        Raises
        ------
        ValueError
            If the last axis of `x` does not have length `size`.
        """
        from skymuse.inference._flows.stages import cast_stages, compute_mixture_log_prob

        points = jnp.asarray(x, float)
        if points.shape[-1:] != (self.size,):
            raise ValueError(f"x must have shape (..., {self.size}) for this flow, got {points.shape}")
        shared_stages, member_stages = cast_stages((self.shared_stages, self.member_stages))
        log_probs = compute_mixture_log_prob(shared_stages, member_stages, points.reshape(-1, self.size))
        return log_probs.reshape(points.shape[:-1])

    @convert_arguments
    def sample(self, key: Array, n: int) -> Array:
        """Draw points, in equal numbers from each member and in random order.

        Parameters
        ----------
        key : jax.Array
            The random key.
        n : int
            The number of draws.

        Returns
        -------
        jax.Array, shape (n, size)
            The draws, in the units of the training samples.
        """
        from skymuse.inference._flows.stages import cast_stages, transform_from_normal

        normal_key, permutation_key = jax.random.split(key)
        shared_stages, member_stages = cast_stages((self.shared_stages, self.member_stages))
        member_count = len(member_stages)
        normals = jax.random.normal(normal_key, (member_count, ceil(n / member_count), self.size))
        draws = jnp.concatenate(list(map(transform_from_normal, member_stages, normals)))
        return transform_from_normal(shared_stages, jax.random.permutation(permutation_key, draws)[:n])

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the flow as a NumPy archive, without pickled objects.

        Parameters
        ----------
        path : str or os.PathLike
            The file to write, such as "flow.npz".
        overwrite : bool
            Whether to replace an existing file.

        Raises
        ------
        FileExistsError
            If `path` exists and `overwrite` is false.
        """
        if Path(path).exists() and not overwrite:
            raise FileExistsError(f"{path} exists: pass overwrite=True to replace it")
        leaves, structure = jax.tree.flatten([self.shared_stages, self.member_stages])
        arrays = {str(index): leaf for index, leaf in enumerate(leaves)}
        header = {"stages": jax.tree.unflatten(structure, list(arrays)), "designs": self.member_metadata}
        FORMAT.save_arrays(Path(path), header, arrays)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a flow.

        Parameters
        ----------
        path : str or os.PathLike
            A file that `save` or `skymuse cosmology` wrote.

        Returns
        -------
        Flow
            The stored flow.
        """
        header, arrays = FORMAT.load_arrays(Path(path))
        shared_stages, member_stages = jax.tree.map(lambda name: np.asarray(arrays[name]), header["stages"])
        return cls(shared_stages, member_stages, header["designs"])
