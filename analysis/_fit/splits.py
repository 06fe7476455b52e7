"""A survey's splits: their weights in the map, and their consistency with a stated noise spectrum."""

from pathlib import Path

import numpy as np

from skymuse.analysis.maps import FlatMap
from skymuse.model._geometry.filters import plane_table
from skymuse.model._geometry.linear_operators import evaluate_response
from skymuse.model._observation.noise import check_map_stack, check_split_differences
from skymuse.model._observation.noise_estimation import compute_split_differences, measure_noise
from skymuse.model._observation.observation import Observation

# Limits on the variance of the map minus the splits' weighted mean, relative to the noise variance,
# for a map that was coadded with constant weights and with per-pixel weights.
_MAX_RESIDUAL_FRACTION = 0.01
_MAX_PER_PIXEL_RESIDUAL_FRACTION = 0.3
_MIN_RELATIVE_WEIGHT = 0.1
_LOG_NOISE_TOLERANCE = 0.1


def read_splits(patterns: list[Path], sky: FlatMap, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the splits, of shape (split, *sky.pixels.shape) in uK, and their weights in `sky`, of mean 1."""
    splits = check_map_stack(sky.read_maps(patterns, "split"), keep, "split")
    split_count = len(splits)
    if split_count < 2:
        raise ValueError(
            "give at least two splits: repeat --splits, with FILE[NAME] for an extension, or quote a pattern"
        )
    check_split_differences(splits, None, keep)
    if sky.stokes == "TQU":
        # T is matched separately: it may have other weights, and its noise would hide errors in Q and U.
        polarised, weights = _match_splits(sky.pixels[1:], splits[:, 1:], keep)
        temperature = _convert_weights(*_match_splits(sky.pixels[:1], splits[:, :1], keep), weights, keep)
        splits = np.concatenate([temperature, polarised], axis=1)
    else:
        splits, weights = _match_splits(sky.pixels, splits, keep)
    # Rounding makes equal weights compare equal.
    return splits, np.round(weights * split_count, 3)


def _match_splits(pixels: np.ndarray, splits: np.ndarray, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the splits, scaled to the noise of the map `pixels`, and their weights in it, of sum 1."""
    split_count = len(splits)
    weights, residual = _fit_coadd_weights(pixels[..., keep], splits[..., keep])
    coadd = np.tensordot(weights, splits, 1)
    noise_variance = _estimate_noise_variance(splits, weights, keep)
    residual_fraction = np.mean(residual**2) / noise_variance.mean()
    # Per-pixel weights leave a small residual in the pixels where the splits agree.
    is_agreeing = noise_variance <= np.percentile(noise_variance, 10)
    has_per_pixel_weights = np.mean(residual[is_agreeing] ** 2) < np.mean(residual**2) / 2
    limit = _MAX_PER_PIXEL_RESIDUAL_FRACTION if has_per_pixel_weights else _MAX_RESIDUAL_FRACTION
    if weights.min() < _MIN_RELATIVE_WEIGHT / split_count or residual_fraction > limit:
        raise ValueError(
            f"the map is no weighted mean of its {split_count} splits: give all of them, with their sky, "
            "in the map's unit and signs, and with the map's filtering"
        )
    if residual_fraction > _MAX_RESIDUAL_FRACTION:
        # Per-pixel weights are assumed optimal, so they reduce the noise variance by that of the residual.
        splits = coadd + (splits - coadd) * np.sqrt(1 - residual_fraction)
    return splits, weights


def _estimate_noise_variance(splits: np.ndarray, weights: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """Return the variance of the splits' weighted mean, for each kept pixel of each plane, flattened."""
    deviations = (splits - np.tensordot(weights, splits, 1))[..., keep].reshape(len(splits), -1)
    return np.maximum(weights, 0) @ deviations**2 / (len(splits) - 1)


def _convert_weights(
    splits: np.ndarray, weights: np.ndarray, new_weights: np.ndarray, keep: np.ndarray
) -> np.ndarray:
    """Return splits that have, under `new_weights`, the mean and noise that `splits` have under `weights`."""
    variance, new_variance = (
        _estimate_noise_variance(splits, each, keep).mean() for each in (weights, new_weights)
    )
    deviations = splits - np.tensordot(new_weights, splits, 1)
    return np.tensordot(weights, splits, 1) + deviations * np.sqrt(variance / new_variance)


def check_stated_noise(observation: Observation, splits: np.ndarray, weights: np.ndarray) -> None:
    """Raise `ValueError` if the model's noise power differs from that of the split differences.

    They are compared above lmax / 2, where an error in the noise would be fitted as foreground power.
    """
    grid, box, noise = observation.grid, observation.box, observation.map_noise
    differences = observation.rotate_to_grid(compute_split_differences(splits, weights))
    measured = measure_noise(grid, differences, observation.keep, noise.depth)
    is_compared = (observation.band > 0) & (box.ell > observation.lmax / 2)
    sampling_error = np.sqrt(box.area / measured.area / is_compared.sum())
    basis, stated_power = observation.basis, noise.evaluate_spectrum(box)
    for field in basis.fields:
        table = plane_table(grid, basis.select_field(measured.power, field))
        ratio = np.mean(
            (evaluate_response(table, box.ly, box.lx)[is_compared])
            / basis.select_field(stated_power, field)[is_compared]
        )
        if abs(np.log(ratio)) > _LOG_NOISE_TOLERANCE + 5 * sampling_error:
            raise ValueError(
                f"the splits show {ratio:.2f} times the stated noise power"
                f"{f' of {field}' if basis.is_polarised else ''}: leave out the stated noise, to measure it "
                "from the splits"
            )


def _fit_coadd_weights(pixels: np.ndarray, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of sum 1 that fit `splits` (split, ..., pixel) to `pixels`, and the residual."""
    values = np.concatenate([pixels[None], splits])
    differences = values[:-1] - values[-1]
    differences = (differences - differences.mean(axis=-1, keepdims=True)).reshape(len(splits), -1)
    target, basis = differences[0], differences[1:]
    coefficients = np.linalg.lstsq(basis.T, target)[0]
    return np.append(coefficients, 1 - coefficients.sum()), target - coefficients @ basis
