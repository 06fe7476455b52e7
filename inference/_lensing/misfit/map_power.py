"""The partitions of a map's power by multipole, by direction and by position."""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.misfit.cells import PowerCells
from skymuse.inference._lensing.misfit.curved_directions import partition_by_order
from skymuse.inference._lensing.misfit.field_forecast import FieldForecast, split_forecast
from skymuse.model._sky.spectra import FOREGROUND, interpolate_spectrum

# The names of the null tests, as result files store them.
BY_MULTIPOLE = "power by multipole"
BY_DIRECTION = "power by direction"
BY_POSITION = "power by place"
_RING_WIDTH = 100.0
_TILES_PER_SIDE = 4
# The inner edges of the rings for directions, as fractions of the band. Noise matters most at its top.
_BROAD_RING_EDGES = (0.35, 0.6, 0.82)
# Degrees from the nearer axis, along which stripes and filters lie. The last sector is split by its sign.
_SECTOR_EDGES_DEG = (4, 10, 22)
_MIN_MODE_COUNT = 20


class MapPower:
    """The partitions of a gap-filled map's power, for each of its fields.

    Parameters
    ----------
    forecast
        The variances that the model gives the map.
    band
        The lowest and highest multipole. By default they are the model's `lmin` and `lmax`.

    Attributes
    ----------
    partitions : list of PowerCells
        Those that have more cells than free amplitudes.
    directions : list of PowerCells
        The partition of each field by direction.
    """

    def __init__(self, forecast: Forecast, band: tuple[float, float] | None = None) -> None:
        fields = [_FieldPower(field, band) for field in split_forecast(forecast)]
        self.directions = [field.direction for field in fields]
        self.partitions = [cells for field in fields for cells in field.partitions]

    def measure_powers(self, modes: ArrayLike) -> list[np.ndarray]:
        """Return the power in the cells of each partition, from the modes of a gap-filled map."""
        return [cells.measure_power(np.asarray(modes)) for cells in self.partitions]


class _FieldPower:
    """The `partitions` of one field's power, and that by `direction`."""

    def __init__(self, field: FieldForecast, band: tuple[float, float] | None) -> None:
        self._field = field
        self._forecast = forecast = field.forecast
        box, observation = forecast.box, forecast.observation
        self._box = box
        self._variance = field.variance
        self._ell_range = low, high = band or (observation.lmin, observation.lmax)
        self._is_in_band = (box.ell >= low) & (box.ell <= high) & ~observation.cut
        self._mode_counts = self._is_in_band * box.multiplicity
        self._gain = field.gain / self._variance
        sky_variance = field.extract_variance(forecast.lensed_variance + forecast.variances.unlensed)
        self._signal_fraction = self._gain * sky_variance
        if forecast.model.is_spherical:  # its noise includes the lensing of small scales, which has no depth
            noise = observation.basis.select_field(observation.map_noise.evaluate_spectrum(box), field.field)
            self._signal_fraction = 1 - noise / box.pixel_area / self._variance
        self.direction = self._partition_by_direction()
        partitions = (self._partition_by_multipole(), self.direction, self._partition_by_position())
        self.partitions = [cells for cells in partitions if cells.labels and cells.degrees_of_freedom > 0]

    def _partition_by_multipole(self) -> PowerCells:
        box, forecast, field = self._box, self._forecast, self._field
        variances, foreground_shape = forecast.variances, forecast.model.foreground_shape
        lmin, lmax = self._ell_range
        edges = np.linspace(lmin, lmax, max(round((lmax - lmin) / _RING_WIDTH), 1) + 1)
        # Lensing's contribution is distinguishable only where it adds power.
        templates = [self._gain * field.extract_variance(forecast.added_variance)]
        before, after = map(field.extract_variance, (variances.lensed, forecast.lensed_variance))
        damping = np.minimum(after / np.where(before > 0, before, 1), 1)
        for name, component in field.components.items():
            variance = variances.by_name[name] * (damping if component.is_lensed else 1)
            bins = component.find_bins(box.ell)
            templates += [
                self._gain * variance * (bins == index) for index in range(len(component.bin_labels))
            ]
        amplitude_count = len(templates)
        if foreground_shape is not None and FOREGROUND in field.components:
            templates += [
                self._gain * variances.by_name[FOREGROUND] * interpolate_spectrum(table, box.ell)
                for table in foreground_shape.basis
            ]
        labels = [f"l {low:.0f}-{high:.0f}" for low, high in pairwise(edges)]
        cell_indices = np.digitize(box.ell, edges[1:-1])
        cells = self._partition_modes(BY_MULTIPOLE, labels, cell_indices, templates, len(labels))
        return cells._replace(
            templates=cells.templates[:, :amplitude_count],
            signed_templates=tuple(cells.templates[:, amplitude_count:].T),
        )

    def _partition_by_direction(self) -> PowerCells:
        box = self._box
        edges = np.interp([0, *_BROAD_RING_EDGES, 1], [0, 1], self._ell_range)
        if self._forecast.model.is_spherical:
            return partition_by_order(
                BY_DIRECTION, self._field, edges, self._signal_fraction, _MIN_MODE_COUNT
            )
        rings = np.digitize(box.ell, edges[1:-1])
        angle = np.degrees(np.arctan2(box.lx, np.abs(box.ly)))
        sectors = np.digitize(np.minimum(angle, 90 - angle), _SECTOR_EDGES_DEG)
        sectors += (sectors == len(_SECTOR_EDGES_DEG)) & (box.ly < 0)
        sector_names = [f"{low}-{high}" for low, high in pairwise((0, *_SECTOR_EDGES_DEG))]
        sector_names += [f"{sign}{_SECTOR_EDGES_DEG[-1]}-45" for sign in "+-"]
        labels = [
            f"l {low:.0f}-{high:.0f}, {name} deg from {axis} = 0"
            for (low, high), axis, name in product(pairwise(edges), ("lx", "ly"), sector_names)
        ]
        cell_indices = (2 * rings + (angle > 45)) * len(sector_names) + sectors
        templates = [self._signal_fraction * (rings == ring) for ring in range(len(edges) - 1)]
        return self._partition_modes(BY_DIRECTION, labels, cell_indices, templates, 2 * len(sector_names))

    def _partition_modes(
        self,
        kind: str,
        labels: list[str],
        cell_indices: np.ndarray,
        templates: Sequence[np.ndarray],
        group_count: int,
    ) -> PowerCells:
        """Return the cells with enough modes. `cell_indices` and `templates` are on the box's modes."""
        sky_fraction = self._forecast.observation.sky_fraction

        def sum_by_cell(values: np.ndarray | float) -> np.ndarray:
            return np.bincount(cell_indices.ravel(), (self._mode_counts * values).ravel(), len(labels))

        mode_counts = sum_by_cell(sky_fraction)
        is_used = mode_counts >= _MIN_MODE_COUNT
        mode_counts = mode_counts[is_used]

        def measure_power(modes: np.ndarray) -> np.ndarray:
            modes = self._field.extract_modes(modes)
            return (
                sum_by_cell(self._box.compute_cross_power(modes, modes) / self._variance)[is_used]
                / mode_counts
            )

        return PowerCells(
            kind,
            self._field.label,
            np.compress(is_used, labels).tolist(),
            measure_power,
            np.sqrt(2 / mode_counts),
            np.column_stack([sum_by_cell(sky_fraction * each)[is_used] / mode_counts for each in templates]),
            np.flatnonzero(is_used) % group_count,
        )

    def _partition_by_position(self) -> PowerCells:
        box, observation = self._box, self._forecast.observation
        keep, depth = observation.keep, observation.map_noise.depth
        noise_fraction = self._is_in_band * self._field.noise / self._variance
        weights = self._mode_counts * noise_fraction
        box_size = keep.sum() / observation.sky_fraction
        quantiles = np.linspace(0, 1, _TILES_PER_SIDE + 1)[1:-1]
        rows, columns = (
            np.digitize(each, np.quantile(each, quantiles)) for each in _locate_pixels(observation)
        )
        tile_indices = rows * _TILES_PER_SIDE + columns
        pixel_counts = np.bincount(tile_indices, minlength=_TILES_PER_SIDE**2)
        mode_counts = np.sum(weights) ** 2 / np.sum(weights * noise_fraction) * pixel_counts / box_size
        is_used = mode_counts >= _MIN_MODE_COUNT

        def average_by_tile(values: np.ndarray) -> np.ndarray:
            sums = np.bincount(tile_indices, values[keep], _TILES_PER_SIDE**2)
            return sums[is_used] / pixel_counts[is_used]

        # The number of nominal pixels of the box, or of the whole sphere.
        nominal_size = observation.area_deg2 / np.degrees(1) ** 2 / observation.sky_fraction / box.pixel_area
        signal = np.sum(weights * self._signal_fraction) / nominal_size
        noise = np.sum(weights) / nominal_size - signal
        expected = signal + noise * average_by_tile(np.ones(keep.shape) if depth is None else depth**2)

        def measure_power(modes: np.ndarray) -> np.ndarray:
            weighted = self._field.extract_modes(modes) * np.sqrt(noise_fraction / self._variance)
            return (
                average_by_tile(np.asarray(observation.synthesize_map(jnp.asarray(weighted))) ** 2) / expected
            )

        labels = [
            f"tile row {row + 1}, column {column + 1}"
            for row, column in np.ndindex(_TILES_PER_SIDE, _TILES_PER_SIDE)
        ]
        return PowerCells(
            BY_POSITION,
            self._field.label,
            np.compress(is_used, labels).tolist(),
            measure_power,
            np.sqrt(2 / mode_counts[is_used]),
            (signal / expected)[:, None],
            np.flatnonzero(is_used),
        )


def _locate_pixels(observation: Any) -> Sequence[np.ndarray]:
    """Return the row and column of each kept pixel, or for HEALPix its colatitude and longitude."""
    if observation.keep.ndim == 2:
        return np.nonzero(observation.keep)
    return observation.transform.compute_directions(np.flatnonzero(observation.keep)).T
