"""The search for unmasked outliers in a HEALPix map: single pixels, and compact groups of them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from skymuse.model._healpix_checks.sampling import SAMPLE_SIZE, get_geometry, get_kept_values, sample_pixels

# The block widths, in pixels along a ring.
_WIDTHS = (1, 2, 4)
_FALSE_ALARM_PROBABILITY = 1e-3
# The local scale is a quantile of 256 correlated contrasts, as precise as an rms of about 80 values.
_WINDOW_HALF_SIZE = 128
_NEAR_HALF_SIZE = 12
_DEGREES_OF_FREEDOM = 80
_QUANTILE = 0.8
# That quantile of the absolute value of a unit normal.
_NORMAL_QUANTILE = 1.2816
# A chunk of this many pixels fits in the processor's cache.
_CHUNK_SIZE = 2**17
_MAX_CANDIDATES = 512
_MIN_CHUNK_CANDIDATES = 4
_MAX_LISTED = 5
_MIN_NSIDE = 4
# Averaging a larger map would cost more than reading it.
_MAX_AVERAGED_NSIDE = 512


class HealpixOutlier(NamedTuple):
    """A RING pixel, the `width` in pixels at which it is detected, and its `excess` in the map's unit."""

    significance: float
    pixel: int
    width: int
    excess: float


def find_outliers(
    values: np.ndarray, keep: np.ndarray, noise: np.ndarray | None = None, tail_factor: float = 1.0
) -> list[HealpixOutlier]:
    """Find pixels, or compact groups, that a Gaussian field would not have anywhere on the map.

    The statistic is a second difference of block means along the ring, over the larger of its global and
    local scales. The threshold is Student's t at a false alarm probability of 1e-3 for the whole map.

    Parameters
    ----------
    values, keep
        The map and the pixels to search, of shape (12 nside^2,).
    noise
        The rms of each pixel, if it is known.
    tail_factor
        Multiplies the threshold, for fields that are not Gaussian.

    Returns
    -------
    list of HealpixOutlier
        One for each group, the most significant first. At most 512 of each width are examined.
    """
    outliers = _search_rings(values, keep, noise, tail_factor)
    if values.size <= 12 * _MAX_AVERAGED_NSIDE**2:
        outliers += _search_averaged_map(values, keep, noise, tail_factor)
    geometry = get_geometry(values.size)
    distinct = []
    centres = np.empty((0, 3))
    for outlier in sorted(outliers, reverse=True):
        centre = geometry.pix2vec(np.array([outlier.pixel]))
        radius = 2 * (outlier.width + 1) / geometry.nside()
        if not np.any(np.linalg.norm(centres - centre, axis=1) < radius):
            distinct.append(outlier)
            centres = np.vstack([centres, centre])
    return distinct


def _search_rings(
    values: np.ndarray, keep: np.ndarray, noise: np.ndarray | None, tail_factor: float
) -> list[HealpixOutlier]:
    """Return the outliers at every width, with duplicates."""
    if values.size < 12 * _MIN_NSIDE**2 or not keep.any():
        return []
    sample = sample_pixels(keep, SAMPLE_SIZE // 4)
    probability = _FALSE_ALARM_PROBABILITY / (2 * len(_WIDTHS) * np.count_nonzero(keep))
    threshold = -tail_factor * special.stdtrit(_DEGREES_OF_FREEDOM, probability)
    median_noise = 1.0 if noise is None else float(np.median(noise[sample]))
    searches = [_RingSearch(values, keep, noise, median_noise, sample, width) for width in _WIDTHS]
    return [
        outlier
        for search, starts in zip(searches, _propose_candidates(searches, threshold), strict=True)
        for outlier in search.confirm_candidates(starts, threshold)
    ]


def _search_averaged_map(
    values: np.ndarray, keep: np.ndarray, noise: np.ndarray | None, tail_factor: float
) -> list[HealpixOutlier]:
    """Search the map at half its nside, where a group that spans several rings has less noise."""
    if values.size < 12 * (2 * _MIN_NSIDE) ** 2:
        return []
    parents = get_geometry(values.size // 4).ring2nest(np.arange(values.size // 4))
    children = get_geometry(values.size).nest2ring(4 * parents + np.arange(4)[:, None])
    child_values = get_kept_values(values, keep, children)
    averaged_noise = None if noise is None else np.linalg.norm(noise[children], axis=0) / 4
    outliers = _search_rings(
        child_values.mean(axis=0), keep[children].all(axis=0), averaged_noise, tail_factor
    )
    return [
        HealpixOutlier(
            significance, int(children[np.argmax(excess * child_values[:, pixel]), pixel]), 2 * width, excess
        )
        for significance, pixel, width, excess in outliers
    ]


def describe_outliers(outliers: list[HealpixOutlier], pixel_count: int, name: str) -> str:
    """Return a caution that gives the positions of the most significant `outliers`."""
    listed = outliers[:_MAX_LISTED]
    angles = np.degrees(get_geometry(pixel_count).pix2ang(np.array([outlier.pixel for outlier in listed])))
    positions = "; ".join(
        f"{outlier.excess:+.3g} ({outlier.significance:.0f} sigma) at longitude {longitude:.2f}, "
        f"latitude {90 - colatitude:.2f} (RING pixel {outlier.pixel})"
        for outlier, (colatitude, longitude) in zip(listed, angles, strict=True)
    )
    count = (
        "is an unmasked outlier" if len(outliers) == 1 else f"are at least {len(outliers)} unmasked outliers"
    )
    return (
        f"There {count} in {name}: {positions}. "
        "Sources, clusters and bad pixels add power on small scales: mask them."
    )


@dataclass(frozen=True)
class _RingSearch:
    """The search at one `width`. `sample` holds the kept pixels that give the global scale."""

    values: np.ndarray
    keep: np.ndarray
    noise: np.ndarray | None
    median_noise: float
    sample: np.ndarray
    width: int

    @cached_property
    def scale(self) -> float:
        """The global rms of the contrast, or infinity if it has none."""
        contrasts = np.abs(self.compute_contrast(self.sample))
        contrasts = contrasts[np.isfinite(contrasts)]
        if contrasts.size < _DEGREES_OF_FREEDOM:
            return np.inf
        return float(np.quantile(contrasts, _QUANTILE)) / _NORMAL_QUANTILE or np.inf

    def find_blocks(self, starts: np.ndarray) -> np.ndarray:
        """Return the pixels of the block at each of `starts` and of those beside it: (3, width, ...)."""
        rings = get_geometry(self.values.size).sht_info()
        ring_starts, ring_lengths = rings["ringstart"].astype(int), rings["nphi"].astype(int)
        ring = np.searchsorted(ring_starts, starts, side="right") - 1
        offsets = np.arange(-self.width, 2 * self.width).reshape(3, self.width)
        return ring_starts[ring] + np.add.outer(offsets, starts - ring_starts[ring]) % ring_lengths[ring]

    def compute_contrast(self, starts: np.ndarray) -> np.ndarray:
        """Return the second difference of block means, reduced where the noise is above its median."""
        blocks = self.find_blocks(starts)
        left, centre, right = get_kept_values(self.values, self.keep, blocks).mean(axis=1)
        contrast = centre - (left + right) / 2
        if self.noise is None:
            return contrast
        left, centre, right = np.mean(self.noise[blocks] ** 2, axis=1) / self.median_noise**2
        return contrast / np.sqrt(np.maximum((centre + (left + right) / 4) / 1.5, 1))

    def confirm_candidates(self, starts: np.ndarray, threshold: float) -> list[HealpixOutlier]:
        """Return the blocks at `starts` that also exceed the local scale, and are compact."""
        contrasts = np.abs(self.compute_contrast(starts))
        order = np.argsort(-contrasts)[:_MAX_CANDIDATES]
        order = order[contrasts[order] > threshold * self.scale]
        starts, contrasts = starts[order], contrasts[order]
        if not starts.size:
            return []
        offsets = np.arange(-_WINDOW_HALF_SIZE, _WINDOW_HALF_SIZE + 1)
        indices = np.abs(starts[:, None] + self.width * offsets)
        last = self.values.size - 1
        window = np.abs(self.compute_contrast(np.clip(last - np.abs(last - indices), 0, last)))
        wide_scale = np.nanquantile(window, _QUANTILE, axis=1) / _NORMAL_QUANTILE
        # A noisy region may be narrower than the window. A median of so few values is only a bound.
        near_scale = np.nanmedian(window[:, np.abs(offsets) <= _NEAR_HALF_SIZE], axis=1)
        significances = contrasts / np.maximum(np.maximum(wide_scale, near_scale), self.scale)
        located = (
            self._locate_outlier(start, contrast, significance)
            for start, contrast, significance in zip(starts, contrasts, significances, strict=True)
            if significance > threshold
        )
        return [outlier for outlier in located if outlier is not None]

    def _locate_outlier(self, start: int, contrast: float, significance: float) -> HealpixOutlier | None:
        """Return the pixel of the three blocks with the largest excess along its meridian, or None."""
        # Importing healpy takes a second, and most maps have no candidate.
        import healpy

        nside = healpy.npix2nside(self.values.size)
        pixels = self.find_blocks(np.array(start)).ravel()
        colatitude, longitude = healpy.pix2ang(nside, pixels)
        shifted = colatitude + np.array([[-1], [1]]) * 4 * self.width / (3 * nside)
        crosses_pole = (shifted < 0) | (shifted > np.pi)
        corners, weights = healpy.get_interp_weights(
            nside, np.arccos(np.cos(shifted)).ravel(), (longitude + np.pi * crosses_pole).ravel()
        )
        samples = get_kept_values(self.values, self.keep, corners).reshape(8, -1)
        weights = weights.reshape(8, -1) * np.isfinite(samples)
        # In a strip too thin to have pixels north and south, the ring gives the background.
        pixel_values = self.values[pixels].astype(float)
        weight_sums = weights.sum(axis=0)
        background = np.full(pixels.size, np.median(pixel_values))
        np.divide(np.nansum(weights * samples, axis=0), weight_sums, out=background, where=weight_sums > 1e-6)
        excess = pixel_values - background
        peak = np.argmax(np.abs(excess))
        if abs(excess[peak]) < contrast / 2:
            return None
        return HealpixOutlier(float(significance), int(pixels[peak]), self.width, float(excess[peak]))


def _propose_candidates(searches: list[_RingSearch], threshold: float) -> list[np.ndarray]:
    """Return, by width, the first pixels of blocks with a high contrast, in one pass that ignores rings."""
    values, keep = searches[0].values, searches[0].keep
    margin = 2 * _WIDTHS[-1]
    limit = max(_MIN_CHUNK_CANDIDATES, 8 * _MAX_CANDIDATES * _CHUNK_SIZE // max(values.size, _CHUNK_SIZE))
    # The polar pixels at the two ends are the centre of no second difference.
    candidates = [[np.array([0, values.size - search.width])] for search in searches]
    for start in range(0, values.size - margin, _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE + margin)
        if not keep[chunk].any():
            continue
        sums = values[chunk] if keep[chunk].all() else np.where(keep[chunk], values[chunk], np.nan)
        for search, starts in zip(searches, candidates, strict=True):
            if search.width > 1:
                sums = sums[::2] + sums[1::2]
            steps = np.diff(sums, 2)
            np.abs(steps, out=steps)
            hits = np.flatnonzero(steps > float(2 * search.width * threshold * search.scale))
            if hits.size > limit:
                hits = hits[np.argpartition(steps[hits], -limit)[-limit:]]
            starts.append(start + search.width * (hits + 1))
    return [np.concatenate(starts) for starts in candidates]
