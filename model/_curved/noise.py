"""The noise of a curved map: an isotropic field times a relative rms for each pixel."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._core.stored_noise import StoredNoise
from skymuse.model._curved.pixels import PixelTransform, SphericalPixels
from skymuse.model._geometry.flat_sky import ARCMIN, cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import scale_values
from skymuse.model._geometry.ring_grid import RingGrid, unpack_modes
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._observation.instrument import NOISE_SOURCES, Instrument
from skymuse.model._observation.noise import find_deep_pixels

# A smaller difference from the white level is not simulated.
_MIN_RELATIVE_EXCESS = 1e-4


@dataclass(frozen=True, eq=False)
class CurvedNoise:
    """The noise as simulations draw it: white in each pixel, plus an isotropic field where N_l is greater.

    Where N_l is less, as below a high-pass filter, the white noise is filtered.

    Attributes
    ----------
    transform, stokes
        The map's pixels and Stokes parameters.
    shape
        That of one map.
    spectra
        N_l in uK^2 sr by multipole up to the map's band limit, at the harmonic mean of the kept pixels'
        variances. For a polarised map it has a leading axis of fields.
    white_lmin
        The white level is the least N_l from this multipole up.
    depth
        Each pixel's rms per unit area relative to that mean, or None if they are all the same.
    """

    transform: PixelTransform
    stokes: str
    shape: tuple[int, ...]
    spectra: np.ndarray
    white_lmin: int
    depth: np.ndarray | None

    # The flat sky's noise may come from maps, and this cannot.
    realisations = None
    measured_area = np.inf
    stored = StoredNoise(None)

    @classmethod
    def from_instrument(
        cls,
        instrument: Instrument,
        grid: SphericalPixels,
        transform: PixelTransform,
        keep: np.ndarray,
        stokes: str,
        lmax: float,
    ) -> "CurvedNoise":
        """Return the noise of the pixels in `keep`, which must be a subset of `find_deep_pixels`."""
        depth, mean_variance = None, 1.0
        if instrument.inverse_variance is not None:
            is_deep = find_deep_pixels(grid.shape, instrument.inverse_variance)
            weights = instrument.inverse_variance / transform.areas
            median, mean = np.median(weights[is_deep]), weights[keep].mean()
            depth, mean_variance = np.sqrt(mean / np.where(keep, weights, mean)), median / mean
            if all(getattr(instrument, name) is None for name in NOISE_SOURCES):
                instrument = replace(instrument, noise_uk_arcmin=median**-0.5 / ARCMIN)
        spectra = StokesBasis(RingGrid(grid.band_limit), stokes).stack_fields(
            lambda field: (instrument if field == "T" else instrument.build_polarised(field)).tabulate_noise(
                grid.band_limit
            )
        )
        return cls(
            transform,
            stokes,
            grid.shape,
            mean_variance * np.maximum(spectra, 0),
            max(int(lmax) // 2, 2),
            depth,
        )

    @property
    def is_stationary(self) -> bool:
        """Whether the noise has the same power everywhere."""
        return self.depth is None

    @property
    def white_levels(self) -> np.ndarray:
        """The white level of each Stokes parameter, with the leading axis of `spectra`."""
        levels = self.spectra[..., self.white_lmin :].min(axis=-1)
        if self.stokes != "T":
            levels[-2:] = levels[-2:].min()
        return levels

    def evaluate_spectrum(self, box: RingGrid) -> np.ndarray:
        """Return `spectra` as tables on `box`."""
        return self.spectra[..., np.minimum(box.ell.astype(int), self.spectra.shape[-1] - 1)]

    def draw_map(self, key: Array) -> Array:
        """Return a noise map in uK."""
        levels = self.white_levels
        white = jax.random.normal(key, (*levels.shape, *self.shape))
        pixels = white * cast_to_default_dtype(
            np.sqrt(levels).reshape(*levels.shape, *(1,) * len(self.shape))
        )
        pixels = scale_values(cast_to_default_dtype(self.transform.areas**-0.5), pixels)
        excess = self.spectra - levels[..., None]
        if side := _find_support(-excess, self.spectra):
            gains = np.sqrt(np.minimum(self.spectra[..., :side] / levels.clip(1e-30)[..., None], 1))
            weighted = scale_values(cast_to_default_dtype(self.transform.areas), pixels)
            modes = self.transform.project(weighted, side - 1)
            pixels -= self.transform.synthesize(modes * cast_to_default_dtype(1 - gains[..., None, :]))
        if side := _find_support(excess, self.spectra):
            modes = draw_white_modes(jax.random.fold_in(key, 1), levels.shape, side - 1)
            rms = np.sqrt(np.maximum(excess[..., None, :side], 0))
            pixels += self.transform.average_blocks(modes * cast_to_default_dtype(rms))
        return pixels if self.depth is None else scale_values(cast_to_default_dtype(self.depth), pixels)


def _find_support(differences: np.ndarray, spectra: np.ndarray) -> int:
    """Return 1 more than the last multipole from 2 at which any of `differences` matters, or else 0."""
    multipoles = np.nonzero(differences > _MIN_RELATIVE_EXCESS * spectra)[-1]
    return int(multipoles[multipoles > 1].max(initial=-1)) + 1


def draw_white_modes(key: Array, leading_shape: tuple[int, ...], lmax: int) -> Array:
    """Return modes of unit variance, with the axes (..., m, l)."""
    return unpack_modes(jax.random.normal(key, (*leading_shape, lmax + 1, lmax + 1), jnp.result_type(float)))
