"""Detection of maps that were multiplied by an apodised mask, whether or not its weights are known."""

from typing import NamedTuple

import numpy as np

from skymuse.model._healpix_checks.sampling import (
    SAMPLE_SIZE,
    SIGNIFICANCE,
    find_edge_neighbours,
    get_geometry,
    get_kept_values,
    sample_pixels,
)

_MIN_WEIGHT = 0.02
_FULL_WEIGHT = 0.98
# Standard errors come from the scatter between this many compact regions, as pixels are correlated.
# Student's t with 47 degrees of freedom exceeds `SIGNIFICANCE` with probability 4e-6.
_REGION_COUNT = 48
# Bounds on the amplitude at the mask's edge over that in the interior. The ratio is 1 in an observed map,
# and 0.5 to 0.6 at the half-weight contour of a multiplied one.
_MAX_EDGE_RATIO = 0.75
_FADED_EDGE_RATIO = 0.3
# In units of the rms. The whole edge must then lie 2.5 rms below the mean, which even a dipole does not.
_DOMINANT_MEAN = 10
_EDGE_SEARCH_SIZE = 2**24
# A Gaussian field is this close to 0, in value and in gradient, in under 1e-4 of its pixels. The shear of a
# single lens is in 2%, around its antipode.
_FADED_AMPLITUDE = 0.03
_MAX_FADED_FRACTION = 0.03
_MIN_FADED_COUNT = 8
_ADVICE = "so it was multiplied by an apodised mask: give the map as observed"


class TaperSample(NamedTuple):
    """A sample of an apodised mask, which lets the full array of weights be freed.

    Attributes
    ----------
    indices, weights
        Of shape (5, sample): pixels of the taper and of full weight, then the four neighbours of each.
    zero_indices
        Pixels of weight 0.
    """

    indices: np.ndarray
    weights: np.ndarray
    zero_indices: np.ndarray


def sample_taper(weights: np.ndarray) -> TaperSample | None:
    """Sample the mask `weights`, of shape (12 nside^2,). Return None if it tapers no kept pixel."""
    taper = sample_pixels((weights > _MIN_WEIGHT) & (weights < _FULL_WEIGHT), SAMPLE_SIZE // 2)
    if not np.any(weights[taper] >= 0.5):
        return None
    centres = np.append(taper, sample_pixels(weights >= _FULL_WEIGHT, SAMPLE_SIZE // 2))
    indices = np.vstack([centres, find_edge_neighbours(weights.size, centres)])
    return TaperSample(indices, weights[indices].astype(float), sample_pixels(weights == 0, 1000))


def check_taper(values: np.ndarray, taper: TaperSample, name: str) -> None:
    """Reject a map whose amplitude is proportional to the weight w of its mask.

    Two slopes against log w distinguish the cases. That of log |map| is 0 for an observed or inpainted map,
    and 1 for a multiplied one. That of the small-scale part of map / w is -1 or less, and 0.
    """
    samples = values[taper.indices].astype(float)
    # The mean may have been subtracted after the multiplication.
    offsets = np.unique(values[taper.zero_indices])
    centred = samples - offsets[0] if offsets.size == 1 and np.isfinite(offsets[0]) else samples
    # A constant that fills the mask's holes is excluded.
    is_usable = (taper.weights > 0) & (centred != 0)
    is_usable &= np.any(samples[1:] != samples[0], axis=0)
    quotients = np.where(is_usable, centred, np.nan) / np.where(is_usable, taper.weights, 1)
    log_weight = np.log(taper.weights[0])
    regions = _assign_regions(values.size, taper.indices[0])
    log_amplitude = _compute_log_amplitude(quotients[0]) + log_weight
    slope, error = _fit_slope(log_weight, log_amplitude, regions)
    small_scales = _compute_log_amplitude(quotients[0] - quotients[1:].mean(axis=0))
    quotient_slope, quotient_error = _fit_slope(log_weight, small_scales, regions)
    # Uneven noise can make a whole taper fainter than the rest, but does not follow the weights within it.
    in_taper = taper.weights[0] < _FULL_WEIGHT
    inner_slope, inner_error = _fit_slope(log_weight[in_taper], log_amplitude[in_taper], regions[in_taper])
    is_significant = slope > SIGNIFICANCE * error or quotient_slope + 1 > SIGNIFICANCE * quotient_error
    if slope > 0.5 and quotient_slope > -0.5 and is_significant and inner_slope > max(0.5, 3 * inner_error):
        raise ValueError(f"the amplitude of {name} scales as its mask's weight^{slope:.1f}, {_ADVICE}")


def check_fading(values: np.ndarray, keep: np.ndarray, noise: np.ndarray | None, name: str) -> None:
    """Reject a map that fades towards the edge of `keep`, or to 0 within it.

    Where the rms `noise` is below its median, the map may be fainter in proportion. If `noise` is None
    it is unknown, so a faint edge counts only in a map that the signal dominates.
    """
    interior = sample_pixels(keep)
    geometry = get_geometry(values.size)
    median_noise = 1.0 if noise is None else np.median(noise[interior])

    def compute_noise_ratio(indices: np.ndarray) -> np.ndarray:
        return np.ones(indices.shape) if noise is None else median_noise / noise[indices]

    centres = values[interior].astype(float)
    steps = get_kept_values(values, keep, find_edge_neighbours(values.size, interior)) - centres
    amplitudes = np.abs(centres)
    gradients = np.abs(steps).max(axis=0)
    is_varying = gradients > 0
    if not is_varying.any():
        return
    # The noise fraction of a pixel is unknown. So the noise ratio may only scale a tested pixel up,
    # and a reference pixel down.
    gain = np.maximum(compute_noise_ratio(interior), 1)
    reference_gain = np.minimum(compute_noise_ratio(interior), 1)
    is_faded = is_varying.copy()
    for quantity in (amplitudes, gradients):
        typical = np.quantile((reference_gain * quantity)[is_varying], 0.68)
        is_faded &= gain * quantity < _FADED_AMPLITUDE * typical
    if is_faded.sum() >= max(_MIN_FADED_COUNT, _MAX_FADED_FRACTION * interior.size):
        raise ValueError(f"{name} fades to 0 in {is_faded.mean():.0%} of its unmasked pixels, {_ADVICE}")

    edge, edge_partners, directions = _sample_edge_pairs(keep)
    # A mean that is far above the fluctuations, such as 2.7 K or a galaxy count, fades with the weights.
    median, upper = np.quantile(amplitudes, [0.5, 0.84])
    if edge.size >= _REGION_COUNT and median > _DOMINANT_MEAN * (upper - median):
        ratio = np.median(np.abs(values[edge])) / median
        if ratio < _MAX_EDGE_RATIO:
            raise ValueError(f"{name} fades to {ratio:.0%} of its mean at the mask's edge, {_ADVICE}")
    # For white noise, the largest of four steps has a median of over twice that of the values.
    is_smooth = np.median(gradients[is_varying]) < 2 * np.median(np.abs(centres - np.median(centres)))
    if edge.size < _REGION_COUNT or (noise is None and not is_smooth):
        return
    # Differences depend on the direction, so the reference pairs take those of the edge's pairs.
    random = np.random.default_rng(0)
    partners = geometry.neighbors(interior)[
        np.arange(interior.size), random.choice(directions, interior.size)
    ]
    first = np.append(edge, interior)
    second = np.append(edge_partners, np.where(partners < 0, interior, partners))
    templates = np.column_stack([np.ones(first.size), geometry.pix2vec(first)])
    dipole = templates @ np.linalg.lstsq(templates[edge.size :], centres)[0]
    gains = np.append(np.maximum(compute_noise_ratio(edge), 1), reference_gain)
    log_amplitude, log_difference = (
        _compute_log_amplitude((values[first] - reference) * gains)
        for reference in (dipole, get_kept_values(values, keep, second))
    )
    is_edge = (np.arange(first.size) < edge.size).astype(float)
    regions = np.append(_assign_regions(values.size, edge), _assign_regions(values.size, interior))
    (amplitude, error), (difference, _), (total, total_error) = (
        _fit_slope(is_edge, response, regions)
        for response in (log_amplitude, log_difference, log_amplitude + log_difference)
    )
    has_faded = amplitude < min(np.log(_FADED_EDGE_RATIO), -SIGNIFICANCE * error) and difference < 0
    is_reduced = max(amplitude, difference) < np.log(_MAX_EDGE_RATIO) and total < -SIGNIFICANCE * total_error
    if has_faded or is_reduced:
        raise ValueError(f"{name} fades to {np.exp(amplitude):.0%} of its rms at the mask's edge, {_ADVICE}")


def _sample_edge_pairs(keep: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return kept pixels that border a dropped one, a neighbour of each that does too, and its direction."""
    geometry = get_geometry(keep.size)
    stride = (keep.size // _EDGE_SEARCH_SIZE) | 1
    candidates = []
    # The next pixel in the ring, and one that is at least a ring further south.
    for lag in (1, 4 * geometry.nside()):
        starts = stride * sample_pixels(keep[:-lag:stride] != keep[lag::stride], SAMPLE_SIZE // 4)
        candidates += [starts, starts + lag]

    def is_on_edge(indices: np.ndarray) -> np.ndarray:
        return keep[indices] & ~keep[find_edge_neighbours(keep.size, indices)].all(axis=0)

    edge = np.unique(np.concatenate(candidates))
    if edge.size:
        edge = edge[is_on_edge(edge)]
    if not edge.size:
        return edge, edge, edge
    neighbours = geometry.neighbors(edge)
    is_partner = (neighbours >= 0) & is_on_edge(np.maximum(neighbours, 0).ravel()).reshape(neighbours.shape)
    rows = np.flatnonzero(is_partner.any(axis=1))
    directions = is_partner[rows].argmax(axis=1)
    return edge[rows], neighbours[rows, directions], directions


def _assign_regions(pixel_count: int, indices: np.ndarray) -> np.ndarray:
    """Return a region index for each of `indices`, for compact regions with equal pixel counts."""
    ranks = np.argsort(np.argsort(get_geometry(pixel_count).ring2nest(indices)))
    return ranks * _REGION_COUNT // indices.size


def _compute_log_amplitude(values: np.ndarray) -> np.ndarray:
    """Return log |values|, with NaN for 0."""
    return np.log(np.where(values == 0, np.nan, np.abs(values)))


def _fit_slope(predictor: np.ndarray, response: np.ndarray, regions: np.ndarray) -> tuple[float, float]:
    """Return the least-squares slope and its cluster-robust standard error, or NaN without enough data."""
    is_finite = np.isfinite(response)
    predictor, response, regions = predictor[is_finite], response[is_finite], regions[is_finite]
    if response.size < _REGION_COUNT or np.ptp(predictor) == 0:
        return np.nan, np.nan
    predictor, response = predictor - predictor.mean(), response - response.mean()
    slope = predictor @ response / (predictor @ predictor)
    residuals = response - slope * predictor
    clustered = np.linalg.norm(np.bincount(regions, predictor * residuals)) / (predictor @ predictor)
    # The clustered error is too small if a few regions hold all the leverage.
    return float(slope), float(max(clustered, residuals.std() / np.linalg.norm(predictor)))
