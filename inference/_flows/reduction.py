"""Slice, bin and thin a stored chain to a size on which a flow can be trained."""

from math import ceil, prod
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from skymuse.model._core.arguments import convert_arguments

MAX_DIMENSIONS = 5000
MAX_VALUES = 50_000_000
# The number of values that are read or processed at a time.
CHUNK_SIZE = 4_000_000


@convert_arguments
def reduce_chain(
    samples: Any,
    columns: Any = None,
    bins: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    max_values: int = MAX_VALUES,
) -> np.ndarray:
    """Select, bin and thin the columns of a chain, reading it in chunks.

    Parameters
    ----------
    samples : array_like, shape (draws, columns) or (chains, draws, columns)
        An array, a memory map, or an HDF5 or netCDF variable.
    columns : slice or array_like of int, optional
        The columns to keep. By default all.
    bins : array_like of int, shape (kept columns,), optional
        The bin of each kept column. The columns of a bin are averaged.
    weights : array_like, shape (kept columns,), optional
        The positive weight of each kept column in its bin's average. By default they are equal.
    max_values : int
        Draws are thinned evenly until the result has about this many values or fewer.

    Returns
    -------
    numpy.ndarray, shape (chains, thinned draws, kept columns or bins)
        The reduced draws, in float64.

    Raises
    ------
    ValueError
        If `samples`, `bins` or `weights` has the wrong shape, or more than 5000 columns remain.

    Examples
    --------
    >>> reduce_chain(np.arange(10.0).reshape(2, 5), slice(1, None), bins=[0, 0, 1, 1])
    array([[[1.5, 3.5],
            [6.5, 8.5]]])
    """
    if not hasattr(samples, "shape"):
        samples = np.asarray(samples)
    if len(samples.shape) not in (2, 3) or 0 in samples.shape:
        raise ValueError(
            "samples must be a non-empty array of shape (draws, columns) or (chains, draws, columns), "
            f"got shape {samples.shape}"
        )
    *chain_shape, draw_count, column_count = samples.shape
    kept_columns = np.arange(column_count)
    if columns is not None:
        kept_columns = np.atleast_1d(kept_columns[columns])
    binning = None if bins is None else _build_binning_matrix(bins, weights, kept_columns.size)
    dimension = kept_columns.size if binning is None else binning.shape[1]
    if not 0 < dimension <= MAX_DIMENSIONS:
        raise ValueError(f"a flow takes 1 to {MAX_DIMENSIONS} columns, got {dimension}: slice or bin them")

    chain_count = prod(chain_shape)
    stride = ceil(chain_count * draw_count * dimension / max_values)
    chunk_rows = max(CHUNK_SIZE // column_count, 1)
    reduced = np.empty((chain_count, ceil(draw_count / stride), dimension))
    for chain, chain_index in enumerate(np.ndindex(*chain_shape)):
        for start in range(0, reduced.shape[1], chunk_rows):
            stop = start + chunk_rows
            chunk = np.asarray(samples[*chain_index, start * stride : stop * stride : stride])[
                :, kept_columns
            ]
            reduced[chain, start:stop] = chunk if binning is None else chunk @ binning
    return reduced


def _build_binning_matrix(bins: ArrayLike, weights: ArrayLike | None, column_count: int) -> Any:
    """Return the sparse matrix, of shape (columns, bins), that takes each bin's weighted mean."""
    from scipy import sparse

    column_weights = np.ones(column_count) if weights is None else np.asarray(weights, float)
    if np.shape(bins) != (column_count,) or column_weights.shape != (column_count,):
        raise ValueError(
            f"bins and weights must have an entry for each of the {column_count} kept columns, "
            f"got shapes {np.shape(bins)} and {column_weights.shape}"
        )
    if not np.all(column_weights > 0):
        raise ValueError(f"weights must be positive, got a minimum of {column_weights.min():g}")
    bin_indices = np.unique(bins, return_inverse=True)[1]
    normalised_weights = column_weights / np.bincount(bin_indices, column_weights)[bin_indices]
    return sparse.csr_array((normalised_weights, (np.arange(column_count), bin_indices)))
