"""Split chains into independent training, validation and test sets."""

from math import ceil
from typing import Any, NamedTuple, Self

import numpy as np
from numpyro.diagnostics import effective_sample_size

from skymuse.inference._flows.reduction import CHUNK_SIZE, reduce_chain

_MIN_ESS = 100
# The fraction of each chain in the validation set, and in the test set.
_HELD_OUT_FRACTION = 0.1
_GAP_IN_CORRELATION_LENGTHS = 3
# This many draws are enough to measure a correlation length of up to a hundredth of their number.
_PILOT_DRAW_COUNT = 4000


class ChainSplit(NamedTuple):
    """Three segments of every chain, separated by gaps that make them independent.

    Attributes
    ----------
    training, validation, test : numpy.ndarray, shape (draws, columns)
        The segments of all chains, concatenated.
    correlation_length
        The median over columns, in draws.
    """

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    correlation_length: float

    @classmethod
    def from_samples(cls, samples: Any) -> Self:
        """Split samples of shape (draws, columns) or (chains, draws, columns)."""
        chains = reduce_chain(samples)
        if not np.all(np.isfinite(chains)):
            raise ValueError("samples must be finite, but contain NaN or infinity")
        chain_count, draw_count, column_count = chains.shape
        total_count = chain_count * draw_count
        lengths = estimate_correlation_lengths(chains) if total_count >= _MIN_ESS else np.ones(1)
        gap = int(_GAP_IN_CORRELATION_LENGTHS * lengths.max())
        held_out_count = int(_HELD_OUT_FRACTION * draw_count)
        training_count = draw_count - 2 * (held_out_count + gap)
        if not held_out_count or chain_count * training_count / lengths.max() < _MIN_ESS:
            raise ValueError(
                f"a flow needs an effective sample size of {_MIN_ESS} for training, and more for validation, "
                f"but these chains have {total_count / lengths.max():.0f} in total: lengthen them"
            )
        validation_start = training_count + gap
        return cls(
            training=chains[:, :training_count].reshape(-1, column_count),
            validation=chains[:, validation_start:][:, :held_out_count].reshape(-1, column_count),
            test=chains[:, -held_out_count:].reshape(-1, column_count),
            correlation_length=float(np.median(lengths)),
        )

    @property
    def training_ess(self) -> float:
        """The effective sample size of the training set, for the median column."""
        return len(self.training) / self.correlation_length


def estimate_location_and_scale(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's median and the half-width of its central 68%, which are robust to heavy tails."""
    lower, median, upper = np.quantile(draws, [0.16, 0.5, 0.84], axis=0)
    constant_columns = np.flatnonzero(upper == lower)
    if constant_columns.size:
        raise ValueError(f"column {constant_columns[0]} of samples is constant in most draws: remove it")
    return median, (upper - lower) / 2


def estimate_correlation_lengths(chains: np.ndarray) -> np.ndarray:
    """Return each column's draw count over its effective sample size, from (chains, draws, columns)."""
    for segment in (chains[:, :_PILOT_DRAW_COUNT], chains):
        location, scale = estimate_location_and_scale(np.concatenate(segment))
        standardised = np.clip((segment - location) / scale, -3, 3)
        chunks = np.array_split(standardised, ceil(segment.size / CHUNK_SIZE), axis=-1)
        ess = np.concatenate([effective_sample_size(chunk) for chunk in chunks if chunk.size])
        lengths = np.maximum(segment[..., 0].size / ess, 1)
        if lengths.max() < _PILOT_DRAW_COUNT / 100 or segment.shape == chains.shape:
            break
    return lengths
