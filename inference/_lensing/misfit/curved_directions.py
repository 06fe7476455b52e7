"""The partition of a curved map's power by m / l, which stands for the direction of a mode.

Stripes along the parallels add power at m near 0, and those along the meridians at m near l sin(colatitude).
"""

from itertools import pairwise, product

import numpy as np

from skymuse.inference._lensing.misfit.cells import PowerCells
from skymuse.inference._lensing.misfit.field_forecast import FieldForecast
from skymuse.model._curved.observation import CurvedObservation

_SECTOR_EDGES = (0, 0.07, 0.17, 0.37, 0.6, 0.8, 0.93, 1)
# The bins of sin(latitude), the phases along a great circle, and the pixels from which a coverage is found.
_MAX_ZONE_COUNT, _PHASE_COUNT, _MAX_PIXEL_COUNT = 200, 256, 1_000_000
# Modes that are observed less than this, relative to the mean, hold mostly what filled the gaps.
_MIN_RELATIVE_COVERAGE = 0.3


def partition_by_order(
    kind: str, field: FieldForecast, edges: np.ndarray, signal_fraction: np.ndarray, min_mode_count: int
) -> PowerCells:
    """Return cells between the multipoles `edges`, for a field whose table `signal_fraction` is not noise."""
    observation, box = field.forecast.observation, field.forecast.box
    ratios = box.ell.T / np.maximum(box.ell, 1)
    coverage, noise_coverage = (np.interp(ratios, *each) for each in _compute_coverages(observation))
    is_used = (box.ell >= edges[0]) & (box.ell <= edges[-1]) & ~observation.cut & (ratios <= 1)
    counts = box.mode_weights * (is_used & (coverage > _MIN_RELATIVE_COVERAGE * observation.sky_fraction))
    sector_count, rings = len(_SECTOR_EDGES) - 1, np.digitize(box.ell, edges[1:-1])
    cell_indices = (rings * sector_count + np.digitize(ratios, _SECTOR_EDGES[1:-1])).ravel()
    labels = [
        f"l {low:.0f}-{high:.0f}, m / l {first}-{last}"
        for (low, high), (first, last) in product(pairwise(edges), pairwise(_SECTOR_EDGES))
    ]

    def sum_by_cell(values: np.ndarray) -> np.ndarray:
        return np.bincount(cell_indices, (counts * values).ravel(), len(labels))

    mode_counts = sum_by_cell(coverage)
    cells = np.flatnonzero(mode_counts >= min_mode_count)
    signal = sum_by_cell(signal_fraction * coverage)[cells]
    expected = signal + sum_by_cell((1 - signal_fraction) * noise_coverage)[cells]
    return PowerCells(
        kind,
        field.label,
        [labels[cell] for cell in cells],
        lambda modes: sum_by_cell(np.abs(field.extract_modes(modes)) ** 2 / field.variance)[cells] / expected,
        np.sqrt(2 / mode_counts[cells]),
        (signal / expected)[:, None] * (cells[:, None] // sector_count == np.arange(len(edges) - 1)),
        cells % sector_count,
    )


def _compute_coverages(observation: CurvedObservation) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return m / l with the mean of the mask, and with that of the relative noise variance.

    A harmonic's power is spread like the great circles whose inclination has the cosine m / l.
    """
    # A zone spans several rings of pixels.
    zone_count = min(_MAX_ZONE_COUNT, int(0.5 / observation.grid.pixel_area**0.5) + 1)
    keep, depth, transform = observation.keep, observation.map_noise.depth, observation.transform
    indices = np.flatnonzero(keep)
    indices = indices[:: indices.size // _MAX_PIXEL_COUNT + 1]
    heights = np.cos(transform.compute_directions(indices)[:, 0])
    areas = np.broadcast_to(transform.areas, keep.shape).flat[indices]
    fractions = areas * (zone_count * observation.sky_fraction / areas.sum())
    ratios = np.linspace(0, 1, zone_count)
    circles = np.sqrt(1 - ratios[:, None] ** 2) * np.cos(
        np.pi * (np.arange(_PHASE_COUNT) + 0.5) / _PHASE_COUNT
    )
    zones = ((circles + 1) * (zone_count / 2)).astype(int)
    return [
        (ratios, np.histogram(heights, zone_count, (-1, 1), weights=weights)[0][zones].mean(axis=1))
        for weights in (fractions, fractions * (1 if depth is None else depth.flat[indices] ** 2))
    ]
