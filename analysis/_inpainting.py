"""Harmonic inpainting of masked pixels, by a multigrid solution of Laplace's equation.

Zeros would leave discontinuities of 100 uK, which a filter spreads far beyond the mask.
"""

import healpy
import numba
import numpy as np

from skymuse.inference._runtime.workers import Workers

_SWEEP_COUNT = 12
# Each face of an nside 8192 map takes about 1 GB.
_MAX_CONCURRENT_FACES = 2


def inpaint_healpix(pixels: np.ndarray, keep: np.ndarray) -> None:
    """Inpaint a RING map in place, treating each HEALPix base pixel as a square image."""
    nside = healpy.npix2nside(pixels.size)

    def inpaint_face(face: int) -> None:
        indices = healpy.xyf2pix(nside, np.arange(nside)[:, None], np.arange(nside), face)
        is_known = keep[indices]
        if not is_known.all():
            image = pixels[indices]
            inpaint_image(image, is_known)
            pixels[indices[~is_known]] = image[~is_known]

    if not keep.all():
        Workers(progress_bar=False, max_concurrency=_MAX_CONCURRENT_FACES).map(inpaint_face, range(12))


def inpaint_image(image: np.ndarray, is_known: np.ndarray) -> None:
    """Inpaint the pixels of `image` where `is_known` is false, in place."""
    if not is_known.any():
        image[:] = 0
    elif not is_known.all():
        coarse, is_coarse_known = _downsample_image(image, is_known)
        inpaint_image(coarse, is_coarse_known)
        _relax_pixels(image, np.argwhere(~is_known).astype(np.int32), coarse)


@numba.njit(nogil=True, cache=True)
def _downsample_image(image: np.ndarray, is_known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of the known pixels in each 2 x 2 block, and whether the block has any."""
    row_count, column_count = image.shape
    shape = (row_count + 1) // 2, (column_count + 1) // 2
    sums = np.zeros(shape, image.dtype)
    counts = np.zeros(shape, np.uint8)
    for row in range(row_count):
        for column in range(column_count):
            if is_known[row, column]:
                sums[row // 2, column // 2] += image[row, column]
                counts[row // 2, column // 2] += 1
    sums /= np.maximum(counts, np.uint8(1))
    return sums, counts > 0


@numba.njit(nogil=True, cache=True)
def _relax_pixels(image: np.ndarray, unknown_indices: np.ndarray, coarse: np.ndarray) -> None:
    """Initialise the pixels `unknown_indices` from `coarse`, and run Gauss-Seidel sweeps over them."""
    last_row, last_column = image.shape[0] - 1, image.shape[1] - 1
    for row, column in unknown_indices:
        image[row, column] = coarse[row // 2, column // 2]
    for _ in range(_SWEEP_COUNT):
        for index in range(len(unknown_indices)):
            row, column = unknown_indices[index, 0], unknown_indices[index, 1]
            vertical = image[max(row - 1, 0), column] + image[min(row + 1, last_row), column]
            image[row, column] = (
                vertical + image[row, max(column - 1, 0)] + image[row, min(column + 1, last_column)]
            ) / 4
