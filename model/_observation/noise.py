"""A map's noise: a stationary field times a relative rms for each pixel, or the survey's realisations."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._core.stored_noise import StoredNoise
from skymuse.model._geometry.filters import plane_table
from skymuse.model._geometry.flat_sky import ARCMIN, FlatSky, cast_to_default_dtype
from skymuse.model._geometry.linear_operators import evaluate_response
from skymuse.model._geometry.mode_matrices import (
    scale_values,
)
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._observation.instrument import NOISE_SOURCES, Instrument
from skymuse.model._observation.noise_estimation import compute_split_differences, measure_noise

# Pixels with this many times the median variance would dominate the mean noise power, and are dropped.
_MAX_RELATIVE_VARIANCE = 30.0
# The number of realisations from which the density's noise spectrum is measured. More do not improve it.
_MEASURED_REALISATION_COUNT = 10
# The error of a measured spectrum is drawn in blocks of modes large enough to have this relative variance.
_BLOCK_VARIANCE = 0.03
# The minimum ratio of the smallest to the largest eigenvalue of the split differences' covariance.
_MIN_EIGENVALUE_RATIO = 0.05


@dataclass(frozen=True, eq=False)
class MapNoise:
    """The noise of a map, as simulations draw it.

    Attributes
    ----------
    grid
        The map's pixels.
    evaluate_spectrum
        Returns N_l in uK^2 sr on the modes of a box, averaged over the kept pixels. For a polarised map it
        has a leading axis of fields.
    depth
        Each pixel's rms relative to that average, of shape `grid.shape`, or None for stationary noise.
    realisations
        The survey's noise maps in uK, of shape (realisations, ..., rows, columns), if it has any.
    measured_area
        The area in sr on which the spectrum was measured, summed over the differences of splits.
        It is infinite if the spectrum has no sampling error.
    stokes
        The map's Stokes parameters.
    """

    grid: FlatSky
    evaluate_spectrum: Callable[[FlatSky], np.ndarray]
    depth: np.ndarray | None = None
    realisations: np.ndarray | None = None
    measured_area: float = np.inf
    stokes: str = "T"

    @classmethod
    def from_instrument(
        cls,
        instrument: Instrument,
        grid: FlatSky,
        keep: np.ndarray,
        stokes: str = "T",
        rotate_to_grid: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> "MapNoise":
        """Return the noise of the pixels in `keep`, which must be a subset of `find_deep_pixels`.

        `rotate_to_grid` converts the Stokes parameters of the instrument's maps to the grid's axes.
        """
        basis = StokesBasis(grid, stokes)
        depth = None
        mean_variance = 1.0
        if (weights := instrument.inverse_variance) is not None:
            median = np.median(weights[find_deep_pixels(grid.shape, weights)])
            variance = median / np.where(keep, weights, np.inf)
            mean_variance = float(variance[keep].mean())
            depth = np.sqrt(np.where(keep, variance / mean_variance, 1))
            if all(getattr(instrument, name) is None for name in NOISE_SOURCES):
                instrument = replace(instrument, noise_uk_arcmin=np.sqrt(grid.pixel_area / median) / ARCMIN)
        for name in ("noise_realisations", "splits"):
            if (maps := getattr(instrument, name)) is not None and maps.shape[1:-2] != basis.leading_shape:
                raise ValueError(
                    f"{name} has shape {maps.shape}, which is no stack of {stokes} maps of {basis.map_shape}"
                )
        if instrument.noise_realisations is not None:
            maps = check_map_stack(instrument.noise_realisations, keep, "noise realisation")
            power, depth, _ = measure_noise(
                grid, rotate_to_grid(maps[:_MEASURED_REALISATION_COUNT]), keep, depth
            )
            return cls(grid, _build_spectrum_interpolator(basis, power), depth, maps, stokes=stokes)
        if instrument.splits is not None:
            maps = check_split_differences(instrument.splits, instrument.split_weights, keep)
            power, depth, area = measure_noise(grid, rotate_to_grid(maps), keep, depth)
            return cls(grid, _build_spectrum_interpolator(basis, power), depth, None, area, stokes)

        def evaluate_spectrum(box: FlatSky) -> np.ndarray:
            return mean_variance * basis.stack_fields(
                lambda field: (
                    instrument if field == "T" else instrument.build_polarised(field)
                ).compute_noise_spectrum(box)
            )

        return cls(grid, evaluate_spectrum, depth, stokes=stokes)

    @property
    def is_stationary(self) -> bool:
        """Whether every pixel has the same noise rms."""
        return self.depth is None

    @property
    def stored(self) -> StoredNoise:
        """The realisations, indexed by simulation."""
        return StoredNoise(self.realisations)

    def draw_map(self, key: Array, box: FlatSky) -> Array:
        """Return a Gaussian noise map in uK along the grid's axes, cropped from a periodic one on `box`."""
        rows, columns = self.grid.shape
        basis = StokesBasis(box, self.stokes)
        variance = cast_to_default_dtype(self.evaluate_spectrum(box) / box.pixel_area)
        variance = variance * self._draw_spectrum_error(key, basis)
        modes = box.to_modes(jax.random.normal(key, basis.map_shape)) * jnp.sqrt(variance)
        pixels = box.to_map(basis.to_stokes(modes))[..., :rows, :columns]
        return pixels if self.depth is None else scale_values(cast_to_default_dtype(self.depth), pixels)

    def _draw_spectrum_error(self, key: Array, basis: StokesBasis) -> Array | float:
        """Return a factor on N_l with the measurement's sampling variance, so that error bars include it."""
        if self.measured_area == np.inf:
            return 1.0
        box = basis.grid
        mode_variance = box.area / self.measured_area
        rows, columns = box.ell.shape
        side = int(np.ceil(np.sqrt(mode_variance / _BLOCK_VARIANCE)))
        blocks = jax.random.normal(
            jax.random.fold_in(key, 2), (*basis.leading_shape, rows // side + 1, columns // side + 1)
        )
        errors = blocks.repeat(side, -2).repeat(side, -1)[..., :rows, :columns] * mode_variance**0.5 / side
        return jnp.maximum(1 + errors, 0)


def find_deep_pixels(shape: tuple[int, ...], inverse_variance: np.ndarray) -> np.ndarray:
    """Return True for the observed pixels with under `_MAX_RELATIVE_VARIANCE` times the median variance."""
    if np.shape(inverse_variance) != shape:
        raise ValueError(
            f"the inverse variance has shape {np.shape(inverse_variance)}, but the map has {shape}"
        )
    is_observed = np.isfinite(inverse_variance) & (inverse_variance > 0)
    if not is_observed.any() or np.mean(inverse_variance < 0) > is_observed.mean() / 3:
        raise ValueError("the inverse variance must be positive wherever the map was observed")
    threshold = np.median(inverse_variance[is_observed]) / _MAX_RELATIVE_VARIANCE
    return is_observed & (inverse_variance > threshold)


def check_map_stack(maps: np.ndarray, keep: np.ndarray, kind: str) -> np.ndarray:
    """Return `maps` in float32 with zeros outside `keep`, after checking that they are finite and distinct.

    `kind` is what error messages call each map.
    """
    if np.ndim(maps) < 3 or np.shape(maps)[-2:] != keep.shape:
        raise ValueError(
            f"the {kind}s have shape {np.shape(maps)}, which is no stack of maps of {keep.shape}"
        )
    maps = np.where(keep, np.asarray(maps, np.float32), np.float32(0))
    numbers_by_hash: dict[int, int] = {}
    for number, pixels in enumerate(maps, 1):
        if not (np.isfinite(pixels).all() and pixels.any()):
            raise ValueError(f"{kind} {number} is blank, NaN or infinite outside the mask")
        if (first := numbers_by_hash.setdefault(hash(np.abs(pixels).tobytes()), number)) != number:
            raise ValueError(f"{kind}s {first} and {number} are the same map, up to its sign")
    return maps


def check_split_differences(splits: np.ndarray, weights: np.ndarray | None, keep: np.ndarray) -> np.ndarray:
    """Return `compute_split_differences`, after checking that no split is a combination of the others."""
    differences = compute_split_differences(check_map_stack(splits, keep, "split"), weights)
    gradients = np.diff(differences)[..., keep[:, 1:] & keep[:, :-1]].reshape(len(differences), -1)
    eigenvalues = np.linalg.eigvalsh(gradients @ gradients.T)
    if not eigenvalues[0] > _MIN_EIGENVALUE_RATIO * eigenvalues[-1]:
        raise ValueError(
            "the splits do not have independent noise: leave out any coadd, and give one set alone"
        )
    return differences


def _build_spectrum_interpolator(basis: StokesBasis, power: np.ndarray) -> Callable[[FlatSky], np.ndarray]:
    """Return a function that interpolates each field's `power` from the map's modes onto those of any box."""
    tables = {field: plane_table(basis.grid, basis.select_field(power, field)) for field in basis.fields}
    return lambda box: basis.stack_fields(lambda field: evaluate_response(tables[field], box.ly, box.lx))
