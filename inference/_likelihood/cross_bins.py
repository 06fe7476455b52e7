"""The bins of a cross-spectrum, and the spectral shape that is assumed inside each."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from skymuse.model import fiducial_spectra
from skymuse.model._core.arguments import check_integer, convert_real_array
from skymuse.model._sky.spectra import interpolate_spectrum

# A default bin ends at this multiple of its start, and is at least this many resolutions and multipoles wide.
_EDGE_RATIO, _MIN_DEFAULT_RESOLUTIONS, _MIN_DEFAULT_WIDTH = 1.4, 2, 8
# Windows extend above the last edge by the larger of this fraction of it and this many resolutions.
_MARGIN_FRACTION, _MARGIN_RESOLUTIONS = 0.25, 4
_MAX_BIN_COUNT = 200


class CrossBins(NamedTuple):
    """The reported bins, between guard bins that absorb the coupling to all other multipoles.

    Attributes
    ----------
    edges : numpy.ndarray, shape (bins + 1,)
        The integer edges of the reported bins, each of which excludes its upper edge.
    filters : numpy.ndarray, shape (bins + guards, lmax + 1)
        1 at the multipoles of each reported bin, and then of each guard bin.
    shapes : numpy.ndarray, shape (bins + guards, lmax + 1)
        The fiducial convergence spectrum in each of those, over its mean. Their sum covers all l from 2.
    means : numpy.ndarray, shape (bins + guards,)
        That mean over the bin's modes.
    """

    edges: np.ndarray
    filters: np.ndarray
    shapes: np.ndarray
    means: np.ndarray

    @classmethod
    def from_edges(cls, edges: np.ndarray, resolution: float, offset: float) -> Self:
        """Add the guard bins. `offset` is the wavenumber minus the multipole of the theory."""
        end = edges[-1] + int(max(_MARGIN_FRACTION * edges[-1], _MARGIN_RESOLUTIONS * resolution))
        has_lower_guard = bool(edges[0] - 2 >= resolution)
        lower, upper = np.array([*edges, *[2] * has_lower_guard]), np.append(edges[1:], [end, edges[0]])
        ell = np.arange(end)
        filters = (ell >= lower[:, None]) & (ell < upper[: lower.size, None])
        supports = filters.copy()
        supports[0, 2 : edges[0]] = not has_lower_guard
        spectrum = compute_fiducial_convergence(ell)
        means = filters @ ((ell + 0.5) * compute_fiducial_convergence(ell + 0.5 - offset))
        means /= filters @ (ell + 0.5)
        return cls(edges, filters.astype(float), supports * spectrum / means[:, None], means)

    @property
    def bin_count(self) -> int:
        """The number of reported bins."""
        return self.edges.size - 1

    @property
    def lmax(self) -> int:
        """The last multipole of the windows."""
        return self.filters.shape[1] - 1


def compute_fiducial_convergence(ell: np.ndarray) -> np.ndarray:
    """Return Planck 2018's C_L of the convergence."""
    potential = fiducial_spectra().pp
    multipoles = np.arange(potential.size)
    return interpolate_spectrum(potential * (multipoles * (multipoles + 1.0) / 2) ** 2, ell)


def choose_cross_edges(
    edges: Sequence[float] | None, lmin: int | None, lmax: int | None, resolution: float, limit: int
) -> np.ndarray:
    """Return validated `edges`, or logarithmic ones. The maps resolve `resolution`, and end at `limit`."""
    if edges is None:
        width = int(np.ceil(max(_MIN_DEFAULT_RESOLUTIONS * resolution, _MIN_DEFAULT_WIDTH)))
        starts = [width if lmin is None else check_integer(lmin, "lmin", 2)]
        end = limit if lmax is None else check_integer(lmax, "lmax", 3)
        while (edge := max(round(_EDGE_RATIO * starts[-1]), starts[-1] + width)) <= end - max(
            width, end // 8
        ):
            starts.append(edge)
        edges = [*starts, end]
    elif lmin is not None or lmax is not None:
        raise ValueError("give either edges, or lmin and lmax")
    values = convert_real_array(edges, "edges", ndim=1)
    if not (1 < values.size <= _MAX_BIN_COUNT + 1 and np.all(values % 1 == 0) and values[0] >= 2):
        raise ValueError(f"edges must be 2 to {_MAX_BIN_COUNT + 1} integers from 2, got {values.tolist()}")
    if values.max() > limit:
        raise ValueError(
            f"the bins reach L = {values.max():g}, but the convergence and the tracers' pixels end at "
            f"{limit}: lower lmax or the last edge"
        )
    if np.diff(values).min() < resolution:
        raise ValueError(
            f"the edges {values.astype(int).tolist()} must increase by at least {np.ceil(resolution):.0f}, "
            "which is the resolution in L of the area that the convergence and a tracer share"
        )
    return values.astype(int)
