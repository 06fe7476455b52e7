"""The continuous redshift distribution that a table of bin centres and dN/dz represents.

Each run of consecutive positive rows is interpolated, and keeps its end values to the outer edges of its end
bins. Elsewhere n(z) is zero, so rows of zeros around a table do not change it.
"""

from typing import NamedTuple, Self

import numpy as np
from jax.typing import ArrayLike
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import CubicSpline, PchipInterpolator

_MIN_ROW_COUNT = 5
_MAX_REDSHIFT = 10.0
# Rows below this fraction of the maximum of n(z) count as zero.
_ZERO_THRESHOLD = 1e-6
# Calibrated tables, such as DES Y3's, are noisy. Negative rows within this fraction of the maximum are 0.
NEGATIVE_TOLERANCE = 0.01
_SAMPLES_PER_ROW = 16
# A cubic spline overshoots where adjacent steps in redshift differ by more than this factor.
_MAX_STEP_RATIO = 2.5


class RedshiftDistribution(NamedTuple):
    """A cumulative distribution, which is linear between its samples.

    Attributes
    ----------
    redshifts, fractions
        Shape (samples,): the fraction of the galaxies below each redshift, from 0 to 1.
    """

    redshifts: np.ndarray
    fractions: np.ndarray

    @classmethod
    def from_table(cls, table: ArrayLike, name: str) -> Self:
        """Validate and integrate a table.

        Parameters
        ----------
        table
            Shape (2, rows): increasing bin centres of any spacing, and dN/dz in any normalisation.
        name
            The field's name, for error messages.
        """
        redshifts, density = np.asarray(table, float)
        if redshifts.size < _MIN_ROW_COUNT or not (
            redshifts[0] >= 0 and np.all(np.diff(redshifts) > 0) and redshifts[-1] <= _MAX_REDSHIFT
        ):
            raise ValueError(
                f"the redshifts of {name} must be at least {_MIN_ROW_COUNT} increasing values "
                f"between 0 and {_MAX_REDSHIFT:g}"
            )
        if not (0 < density.max() < np.inf and np.all(density >= -NEGATIVE_TOLERANCE * density.max())):
            raise ValueError(
                f"n(z) of {name} is {density.min():g} to {density.max():g}: "
                "set negative or missing values to 0"
            )
        density = density / density.max()
        edges = _compute_bin_edges(redshifts)
        boundaries = np.flatnonzero(np.diff(density > _ZERO_THRESHOLD, prepend=False, append=False))
        grids, integrals = [], []
        total = 0.0
        for start, stop in boundaries.reshape(-1, 2):
            nodes = np.unique([edges[0, start], *redshifts[start:stop], edges[1, stop - 1]])
            indices = np.linspace(0, nodes.size - 1, _SAMPLES_PER_ROW * (nodes.size - 1) + 1)
            grid = np.interp(indices, np.arange(nodes.size), nodes)
            values = _interpolate_rows(redshifts[start:stop], density[start:stop], grid)
            grids.append(grid)
            integrals.append(total + cumulative_trapezoid(values, grid, initial=0))
            total = integrals[-1][-1]
        return cls(np.concatenate(grids), np.concatenate(integrals) / total)

    def integrate_bins(self, edges: np.ndarray) -> np.ndarray:
        """Return the fraction of the galaxies between each pair of consecutive redshifts in `edges`."""
        return np.diff(np.interp(edges, self.redshifts, self.fractions))


def extend_to_bin_edges(table: ArrayLike) -> np.ndarray:
    """Repeat each non-zero end row at the outer edge of its bin, for readers that take n(z) as 0 outside.

    Parameters
    ----------
    table
        Shape (2, rows): bin centres and dN/dz. The result has up to two more rows.
    """
    redshifts, density = np.asarray(table, float)
    end_rows = np.array([_compute_bin_edges(redshifts)[[0, 1], [0, -1]], density[[0, -1]]])
    extended = np.hstack([[redshifts, density], end_rows[:, end_rows[1] > _ZERO_THRESHOLD * density.max()]])
    return np.unique(extended, axis=1)


def _compute_bin_edges(redshifts: np.ndarray) -> np.ndarray:
    """Return each row's lower and upper edge, with shape (2, rows).

    A bin's width is the shorter adjacent step, so a distant row of zero does not widen its neighbour.
    """
    steps = np.pad(np.diff(redshifts), 1, "edge")
    half_widths = np.minimum(steps[:-1], steps[1:]) / 2
    return np.array([np.maximum(redshifts - half_widths, 0), redshifts + half_widths])


def _interpolate_rows(redshifts: np.ndarray, density: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Evaluate a non-negative interpolant on `grid`, constant outside the range of `redshifts`."""
    if redshifts.size == 1:
        return np.full(grid.size, density[0])
    is_regular = np.all(np.abs(np.diff(np.log(np.diff(redshifts)))) < np.log(_MAX_STEP_RATIO))
    interpolant = (CubicSpline if is_regular else PchipInterpolator)(redshifts, density)
    return np.maximum(interpolant(np.clip(grid, redshifts[0], redshifts[-1])), 0)
