"""Division of a cylindrical map's footprint into ranges of latitude and longitude."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from skymuse.analysis._reprojection.pixelisation import Pixelisation
from skymuse.analysis._reprojection.reprojection import MAX_LATITUDE

# The footprint is sampled at about this spacing.
_SAMPLE_SPACING = np.radians(0.1)
# Parts of the footprint that are further apart never share a patch.
_MAX_GAP = np.radians(3)
# The longest side of a patch, over that of a square of the requested area.
_MAX_ELONGATION = 1.5
# A smaller footprint, in square degrees, constrains nothing.
MIN_AREA_DEG2 = 4.0


class Cell(NamedTuple):
    """The native rows and columns of one patch, and the footprint's area in them in square degrees."""

    rows: range
    columns: range
    area_deg2: float


def choose_samples(pixelisation: Pixelisation) -> tuple[range, range]:
    """Return the evenly spaced rows and columns at which `divide_footprint` needs the footprint."""
    row_step, column_step = (max(round(_SAMPLE_SPACING / abs(step)), 1) for step in pixelisation.step)
    column_count = min(pixelisation.shape[1], round(pixelisation.period))
    return range(0, pixelisation.shape[0], row_step), range(0, column_count, column_step)


def divide_footprint(pixelisation: Pixelisation, footprint: np.ndarray, area_deg2: float) -> list[Cell]:
    """Return cells that share no native pixel and together cover a footprint.

    The footprint is divided into bands of latitude, and each band into equal ranges of longitude.

    Parameters
    ----------
    pixelisation
        The map's pixels.
    footprint
        True where the sky is observed, at the rows and columns of `choose_samples`.
    area_deg2
        The approximate upper limit on a cell's area.

    Returns
    -------
    list of Cell
        The cells that hold at least `MIN_AREA_DEG2` of the footprint.
    """
    rows, columns = choose_samples(pixelisation)
    latitudes = pixelisation.compute_latitudes(np.array(rows))
    side = np.radians(area_deg2**0.5)
    footprint = footprint & (np.abs(latitudes) < MAX_LATITUDE)[:, None]
    heights, widths = np.array(pixelisation.compute_pixel_sides(latitudes)) * [[rows.step], [columns.step]]
    areas = footprint * (heights * widths * np.degrees(1) ** 2)[:, None]
    # A map that spans 360 degrees has its footprint's gaps as boundaries, and not its seam.
    period = columns.stop
    is_periodic = period == round(pixelisation.period)
    cells = []
    for group in _split_at_gaps(np.flatnonzero(footprint.any(axis=1)), latitudes):
        offsets = np.abs(latitudes[group] - latitudes[group[0]])
        band_count = max(int(np.ceil(offsets[-1] / side - 0.25)), 1)
        boundaries = np.searchsorted(offsets, offsets[-1] * np.arange(1, band_count) / band_count)
        for band in filter(len, np.split(group, boundaries)):
            occupied = np.flatnonzero(footprint[band].any(axis=0)) * columns.step
            if is_periodic:
                gaps = np.diff(occupied, prepend=occupied[-1] - period)
                occupied = np.sort(
                    np.where(occupied < occupied[np.argmax(gaps)], occupied + period, occupied)
                )
            column_width = np.average(widths[band], weights=heights[band]) / columns.step
            max_width = min(side**2 / heights[band].sum(), _MAX_ELONGATION * side)
            for run in _split_at_gaps(occupied, np.arange(2 * period) * column_width):
                # The last sample represents the columns up to the next one, or up to the map's edge.
                stop = min(run[-1] + columns.step, occupied[0] + period if is_periodic else period)
                count = int(np.ceil((stop - run[0]) * column_width / max_width))
                count = max(count, int(np.ceil(3 * (stop - run[0]) / pixelisation.period)))
                edges = np.linspace(run[0], stop, count + 1).astype(int)
                for start, end in pairwise(edges):
                    inside = run[(run >= start) & (run < end)] % period // columns.step
                    row_areas = areas[np.ix_(band, inside)].sum(axis=1)
                    if row_areas.sum() >= MIN_AREA_DEG2:
                        first, last = band[np.flatnonzero(row_areas)[[0, -1]]]
                        cell_rows = range(rows[first], min(rows[last] + rows.step, rows.stop))
                        cells.append(Cell(cell_rows, range(start, end), float(row_areas.sum())))
    return cells


def _split_at_gaps(indices: np.ndarray, angles: np.ndarray) -> list[np.ndarray]:
    """Return the runs of `indices` in which the `angles` of neighbours differ by at most `_MAX_GAP`."""
    runs = np.split(indices, np.flatnonzero(np.abs(np.diff(angles[indices])) > _MAX_GAP) + 1)
    return [run for run in runs if run.size]
