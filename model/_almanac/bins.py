"""The multipole bins, each of which has one covariance matrix, and the conditions for a proper posterior."""

from collections.abc import Sequence
from math import ceil, floor

import numpy as np

from skymuse.model._almanac.modes import count_modes
from skymuse.model._core.arguments import check_integer, convert_real_array

# The width of a bin above lmax, as a fraction of its first multipole.
_BUFFER_RELATIVE_WIDTH = 1 / 16
# The minimum number of observed modes in a default bin: for each of its spectra, and in total.
_MODES_PER_SPECTRUM = 10
_MIN_MODE_COUNT = 20
# The CMB's EE falls by a factor of 100 from l = 2 to 9. One bin over that range would halve its error.
REIONISATION_EDGES = (5, 8)


def check_multipoles(
    nside: int, lmax: int, lmin: int | None, bins: int | Sequence[int] | None
) -> tuple[int, int | None, int | list[int] | None]:
    """Return `lmax`, `lmin` and `bins` as integers, or raise `ValueError` if out of range for `nside`."""
    lmax = check_integer(lmax, "lmax")
    if not 2 <= lmax < 3 * nside:
        raise ValueError(f"at nside {nside}, lmax must be from 2 to {3 * nside - 1}, not {lmax}")
    if lmin is not None:
        lmin = check_integer(lmin, "lmin")
        _check_lmin(lmin, lmax)
    if bins is None:
        return lmax, lmin, None
    edges = convert_real_array(bins, "bins")
    if edges.ndim == 0:
        width = check_integer(bins, "bins")
        if width > 3 * nside:
            raise ValueError(
                f"bins is the width of a bin, and {width} exceeds the {3 * nside} multipoles of nside {nside}"
            )
        return lmax, lmin, width
    if len(edges) > lmax:
        raise ValueError(f"bins has {len(edges)} edges, but l = 2 to {lmax} has at most {lmax - 1} bins")
    return lmax, lmin, [check_integer(edge, "each edge in bins", 0, lmax + 1) for edge in edges]


def choose_default_edges(
    component_count: int,
    sky_fraction: float,
    lmin: int | None,
    lmax: int,
    preferred_edges: Sequence[int] = (),
) -> list[int]:
    """Return the narrowest bins with enough observed modes. They do not depend on the maps' values.

    Parameters
    ----------
    sky_fraction
        The effective fraction of the sky that is observed, in (0, 1].
    preferred_edges
        Increasing multipoles, each of which ends a bin early if that bin then has
        over 2 `component_count` observed modes.

    Returns
    -------
    list of int
        Each bin's first multipole, then `lmax` + 1. The last bin includes the remainder.
    """
    spectrum_count = component_count * (component_count + 1) // 2
    mode_count = max(_MODES_PER_SPECTRUM * spectrum_count, _MIN_MODE_COUNT) / sky_fraction
    # A mask couples multipoles that are closer than this, so the data constrain only their sum.
    min_width = round(1 / sky_fraction)
    edges = [2 if lmin is None else lmin]
    _check_lmin(edges[0], lmax)
    while True:
        start = edges[-1]
        candidates = [
            end for end in preferred_edges if (end**2 - start**2) * sky_fraction > 2 * component_count
        ]
        end = min([*candidates, max(ceil((start**2 + mode_count) ** 0.5), start + min_width)])
        if end > lmax + 1:
            return [*(edges[:-1] or edges), lmax + 1]
        edges.append(end)


def resolve_edges(
    component_count: int,
    q: float | None,
    lmin: int | None,
    lmax: int,
    bins: int | Sequence[int],
    has_prior_scale: bool,
) -> np.ndarray:
    """Return each bin's first multipole and then `lmax` + 1, from the width or the edges in `bins`.

    `q` is None for the default prior, under which every bin is proper. An improper posterior raises
    `ValueError`.
    """
    if q is not None and (not np.isfinite(q) or (q <= -1 and not has_prior_scale)):
        raise ValueError(f"the prior |C|^q is not integrable at C = 0: q must be over -1, got {q:g}")
    # With this many modes or fewer, the integral of a bin's posterior diverges at large C.
    critical_count = 0 if q is None else 2 * (component_count + q)
    if isinstance(bins, int | np.integer):
        if bins < 1:
            raise ValueError(f"bins must be at least 1 multipole wide, not {bins}")
        if lmin is None:
            lmin = max(2, floor((critical_count / bins - bins) / 2) + 1)
        # The last bin includes the remainder.
        edges = np.append(np.arange(lmin, max(lmax + 2 - bins, lmin + 1), bins), lmax + 1)
    else:
        edges = np.asarray(bins)
        _check_edges(edges, lmin, lmax)
    _check_lmin(edges[0], lmax)
    improper_starts = edges[:-1][np.diff(edges**2) <= critical_count]
    if improper_starts.size:
        raise ValueError(
            f"with {component_count} components and q = {q:g} the posterior is improper at "
            f"l = {improper_starts[0]}, since a bin needs over {critical_count:g} modes: "
            f"raise lmin to {floor((critical_count - 1) / 2) + 1}, widen the bins or lower q"
        )
    return edges


def compute_buffer_edges(component_count: int, lmax: int, band_limit: int, nside: int) -> np.ndarray:
    """Return the upper edges of the nuisance bins from `lmax` + 1 to `band_limit`.

    All multipoles from 3 `nside`, which the pixels do not resolve, are in one bin.
    """
    edges = [lmax + 1]
    end = min(band_limit + 1, 3 * nside)
    while (start := edges[-1]) < end:
        width = max(4, round(_BUFFER_RELATIVE_WIDTH * start), 4 * component_count // start)
        edges.append(start + width if start + 2 * width <= end else end)
    if band_limit >= end:
        edges.append(band_limit + 1)
    if np.any(np.diff(np.square(edges)) <= 2 * component_count):
        raise ValueError(
            f"l = {lmax + 1} to {end - 1} has too few modes for {component_count} components: change lmax"
        )
    return np.array(edges[1:], int)


def compute_bin_means(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Average `values`, whose first axis is the multipole, over the modes of each bin."""
    weighted = (values[: edges[-1]].T * count_modes(edges[-1])).T
    return (np.add.reduceat(weighted, edges[:-1]).T / np.diff(edges**2)).T


def _check_edges(edges: np.ndarray, lmin: int | None, lmax: int) -> None:
    """Raise `ValueError` unless `edges` are increasing integers from `lmin` to `lmax` + 1."""
    if edges.ndim != 1 or edges.size < 2 or edges.dtype.kind not in "iu" or np.any(np.diff(edges) <= 0):
        raise ValueError(
            "bins must be a width, or increasing integers (each bin's first multipole, then lmax + 1), "
            f"got {edges.tolist()}"
        )
    if edges[-1] != lmax + 1 or lmin not in (None, edges[0]):
        raise ValueError(
            f"the edges of the bins must start at lmin and end at lmax + 1 = {lmax + 1}, "
            f"got {edges[0]} to {edges[-1]}"
        )


def _check_lmin(lmin: int, lmax: int) -> None:
    """Raise `ValueError` unless 2 <= `lmin` <= `lmax`."""
    if not 2 <= lmin <= lmax:
        raise ValueError(f"lmin is {lmin}, but must lie between 2 and lmax = {lmax}")
