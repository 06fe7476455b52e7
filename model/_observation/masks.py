"""The conversion of masks to boolean arrays of kept pixels, on a flat grid or on the sphere."""

import numpy as np
from jax.typing import ArrayLike

from skymuse.model._observation.noise import find_deep_pixels


class PixelError(ValueError):
    """A map has pixels that must be masked. The message gives the position of the first."""


def threshold_mask(weights: np.ndarray, name: str) -> np.ndarray:
    """Return True where `weights` is at least 0.5, or raise a `ValueError` if any is outside [0, 1].

    That contour lies outside the original holes, whether they were tapered or smoothed.
    """
    if np.any((weights < -0.01) | (weights > 1.01)):
        raise ValueError(
            f"{name} has values from {np.nanmin(weights):g} to {np.nanmax(weights):g}: they must lie "
            "between 0 (drop) and 1 (keep)"
        )
    return weights >= 0.5


def check_mask_shape(shape: tuple[int, ...], mask: ArrayLike) -> None:
    """Raise a `ValueError` if `mask` does not have this `shape`."""
    if np.shape(mask) != shape:
        raise ValueError(f"the mask has shape {np.shape(mask)}, but the map has {shape}")


def find_kept_pixels(
    shape: tuple[int, ...], mask: ArrayLike | None, inverse_variance: np.ndarray | None = None
) -> np.ndarray:
    """Return True for the pixels that `mask` keeps and that have a usable `inverse_variance`."""
    keep = np.ones(shape, bool) if inverse_variance is None else find_deep_pixels(shape, inverse_variance)
    if mask is not None:
        check_mask_shape(shape, mask)
        keep &= threshold_mask(np.ma.filled(np.ma.asarray(mask, float), 0), "the mask")
    if not keep.any():
        raise ValueError("the mask keeps no pixel: 1 means keep, and weights under 0.5 are dropped")
    return keep
