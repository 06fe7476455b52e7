"""Binned powers of windowed maps, and their ratios over a set of simulations."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import ArrayLike
from scipy.ndimage import gaussian_filter

from skymuse.model import LensingModel
from skymuse.model._geometry.flat_sky import ARCMIN

_MAX_BIN_COUNT = 12
_MIN_INNER_EDGE, _MIN_SPHERICAL_INNER_EDGE, _MAX_MULTIPOLE = 100, 20, 3000
# The window stays near 1 across holes smaller than this scale, and falls to 0 inside larger gaps.
_WINDOW_SMOOTHING_ARCMIN = 10.0
# On the sphere the scale is at least this over lmax, so that the modes resolve it.
_MIN_SMOOTHING_PHASE = 3.0


class BinnedPower:
    """Cross-powers of maps times `window`, on the box of `observation`, in bins with `edges`.

    Attributes
    ----------
    count : int
        The number of bins.
    indices : numpy.ndarray, shape box.ell.shape
        The bin of each mode, or `count` for a mode above the last edge.
    """

    def __init__(self, observation: Any, window: np.ndarray, edges: np.ndarray) -> None:
        self._observation, self._box, self._window, self._edges = observation, observation.box, window, edges
        self.count = edges.size - 1
        self.indices = np.digitize(self._box.ell, edges[1:])

    def compute_powers(self, *pairs: tuple[Array, Array]) -> Array:
        """Return the summed cross-power of each pair of maps, in shape (pairs, bins)."""
        products = (self._box.compute_cross_power(*map(self._compute_modes, pair)) for pair in pairs)
        return jnp.stack([self._sum_in_bins(product) for product in products])

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Return the mean in each bin of `values` on the half plane."""
        return np.asarray(self._sum_in_bins(values) / self._sum_in_bins(np.ones_like(values)), float)

    def build_table(self) -> pd.DataFrame:
        """Return `ell_min`, `ell_max` and the mean multipole `ell_eff` of each bin."""
        means = self.compute_means(self._box.ell)
        return pd.DataFrame({"ell_min": self._edges[:-1], "ell_max": self._edges[1:], "ell_eff": means})

    def _compute_modes(self, pixels: Array) -> Array:
        return self._observation.compute_modes(self._window * pixels)

    def _sum_in_bins(self, values: ArrayLike) -> Array:
        """Return the sum over the full Fourier plane, in each bin, of `values` on the half plane."""
        weights = jnp.ravel(values * self._box.multiplicity)
        return jnp.bincount(self.indices.ravel(), weights, length=self.count)


def estimate_power_ratio(powers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ratio of two mean powers and its standard error, from shape (simulations, 2, bins)."""
    numerator, denominator = np.moveaxis(powers, 1, 0)
    ratio = numerator.sum(axis=0) / denominator.sum(axis=0)
    residual_std = np.std(numerator - ratio[None] * denominator, axis=0, ddof=1)
    return ratio, residual_std / denominator.mean(axis=0) / np.sqrt(len(powers))


def choose_bin_edges(model: LensingModel, required_edge: float = 0.0) -> np.ndarray:
    """Return logarithmic bin edges that are at least twice the map's fundamental multipole apart.

    They include `required_edge` if it is that far from both ends.
    """
    grid, min_inner_edge = model.grid, _MIN_INNER_EDGE
    if model.is_spherical:
        side, min_inner_edge = np.radians(model.observation.area_deg2**0.5), _MIN_SPHERICAL_INNER_EDGE
    else:
        side = min(np.multiply(grid.shape, grid.pixel))
    min_width = 4 * np.pi / side
    edges = [0.0, min(_MAX_MULTIPOLE, model.observation.lmax)]
    for edge in (required_edge, *np.geomspace(min_inner_edge, edges[1], _MAX_BIN_COUNT)[:-1]):
        if edge < edges[1] and np.abs(np.subtract(edges, edge)).min() > min_width:
            edges.append(edge)
    return np.round(sorted(edges))


def build_window(model: LensingModel) -> np.ndarray:
    """Return pixel weights that taper to 0 at the border and where under half of nearby pixels are kept."""
    observation = model.observation
    if model.is_spherical:
        width = max(_WINDOW_SMOOTHING_ARCMIN * ARCMIN, _MIN_SMOOTHING_PHASE / observation.lmax)
        return _compute_taper(np.asarray(observation.synthesize_map(observation.smooth_mask(width)), float))
    kept_fraction = gaussian_filter(
        observation.keep.astype(float),
        _WINDOW_SMOOTHING_ARCMIN / np.array(model.grid.pixel_arcmin),
        mode="wrap" if observation.geometry.periodic else "nearest",
    )
    return observation.border.weights * _compute_taper(kept_fraction)


def _compute_taper(kept_fraction: np.ndarray) -> np.ndarray:
    return np.sin(np.pi / 2 * np.clip(2.5 * kept_fraction - 1.25, 0, 1)) ** 2
