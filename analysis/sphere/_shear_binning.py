"""The conversion of galaxy ellipticities to a shear map and its noise."""

import healpy
import numpy as np

# The mirror images of HEALPix's axes, in which a rotation has the opposite sign.
_MIRRORED_CONVENTIONS = ("iau", "west-north")
# The variance of an ellipticity is estimated in classes of similar weight, of at least this many galaxies.
_MIN_CLASS_SIZE = 2000
_MAX_CLASS_COUNT = 20


def compute_shear_maps(
    nside: int,
    longitude: np.ndarray,
    latitude: np.ndarray,
    shear: np.ndarray,
    weights: np.ndarray,
    convention: str,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean shear of each RING pixel, and the rms of its noise in each component.

    Parameters
    ----------
    longitude, latitude, shear, weights
        Shape (galaxies,): degrees, the complex calibrated ellipticity, and positive weights.

    Returns
    -------
    values, noise
        Shapes (2, pixels) and (pixels,). Empty pixels are NaN and infinite.
    """
    pixels = healpy.ang2pix(nside, longitude, latitude, lonlat=True)
    angles = _compute_transport_angles(longitude, latitude, *healpy.pix2ang(nside, pixels, lonlat=True))
    shear = shear * np.exp((2j if convention in _MIRRORED_CONVENTIONS else -2j) * angles)
    weights = weights / weights.max()

    def sum_by_pixel(values: np.ndarray) -> np.ndarray:
        return np.bincount(pixels, values, 12 * nside**2)

    weight_sums = sum_by_pixel(weights)
    shear_sums = np.array([sum_by_pixel(weights * shear.real), sum_by_pixel(weights * shear.imag)])
    squares = np.abs(weights * shear) ** 2
    # The mean product of two galaxies of one pixel is the variance of the signal, which is not noise. With
    # fewer pairs than galaxies its estimate is noisier than it is large.
    pair_weight = np.sum(weight_sums**2) - np.sum(weights**2)
    has_enough_pairs = pair_weight > np.sum(weights**2)
    signal_variance = (np.sum(shear_sums**2) - squares.sum()) / pair_weight if has_enough_pairs else 0.0

    class_count = np.clip(weights.size // _MIN_CLASS_SIZE, 1, _MAX_CLASS_COUNT)
    class_edges = np.quantile(weights, np.arange(1, class_count) / class_count)
    classes = np.unique(np.searchsorted(class_edges, weights), return_inverse=True)[1]
    variances = (np.bincount(classes, squares) / np.bincount(classes, weights**2) - signal_variance) / 2
    if not np.all(variances > 0):
        raise ValueError(
            "the ellipticities do not scatter within pixels, so they have no shape noise to measure"
        )
    is_empty = weight_sums == 0
    weight_sums[is_empty] = np.nan
    noise = np.sqrt(sum_by_pixel(weights**2 * variances[classes])) / weight_sums
    return shear_sums / weight_sums, np.where(is_empty, np.inf, noise)


def _compute_transport_angles(
    longitude: np.ndarray, latitude: np.ndarray, centre_longitude: np.ndarray, centre_latitude: np.ndarray
) -> np.ndarray:
    """Return the axes' rotation in radians, along the geodesic from each galaxy to its pixel's centre."""
    half_longitude = np.radians(centre_longitude - longitude) / 2
    mean_latitude, half_latitude = np.radians([centre_latitude + latitude, centre_latitude - latitude]) / 2
    return 2 * np.arctan2(
        np.sin(half_longitude) * np.sin(mean_latitude), np.cos(half_longitude) * np.cos(half_latitude)
    )
