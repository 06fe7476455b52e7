"""The terms that hardening adds to the derivatives of `ScoreResponse`.

The hardened gradient in phi is g - r (U y)^2 / 2, with r = F(phi, s) / F(s, s). Its response to phi loses
r F(phi, s), and its variance gains r^2 F(s, s) - 2 r F(phi, s), with each F evaluated for the true sky. With
several profiles, r has a leading axis, and r^2 is its outer product.
"""

import numpy as np
from scipy.fft import irfft2, rfft2

from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.mode_matrices import is_matrix


class HardeningResponse:
    """The derivatives, with respect to the sky's covariance, of sums of those terms over the modes of phi.

    Parameters
    ----------
    grid
        The modes of all arrays.
    profiles
        Each U.
    weight, wiener
        The inverse variance W of the sky's modes, and C W for the covariance C of the lensed components.
    """

    def __init__(self, grid: FlatSky, profiles: np.ndarray, weight: np.ndarray, wiener: np.ndarray) -> None:
        self._grid, self._profiles, self._is_polarised = grid, profiles[:, None], is_matrix(weight)
        self._weight, self._wiener = (
            each if is_matrix(each) else each[None, None] for each in (weight, wiener)
        )
        self._kernels = irfft2(self._profiles * self._weight[:, 0], grid.shape)
        self._source_kernels = irfft2(self._profiles * profiles * self._weight[0, 0], grid.shape)
        self._axes = grid.ly, grid.lx
        self._gradients = [
            irfft2(1j * axis * self._profiles * self._wiener[:, 0], grid.shape) for axis in self._axes
        ]

    def transpose_normalisation(self, weights: np.ndarray) -> np.ndarray:
        """Return the term of `ScoreResponse._transpose_normalisation`, from its argument times r."""
        return -2 * self._symmetrise_product(self._transpose_cross_information(weights)[1])

    def transpose_noise(self, cross_weights: np.ndarray, auto_weights: np.ndarray) -> np.ndarray:
        """Return the term of `ScoreResponse._transpose_noise`, from its argument times r, and times r^2."""
        by_weight, by_wiener = self._transpose_cross_information(cross_weights)
        auto = rfft2(irfft2(auto_weights, self._grid.shape) * self._source_kernels).real
        auto = np.sum(self._profiles * self._profiles[:, 0] * auto, axis=(0, 1))
        cross = np.einsum("abyx,ayx->byx", self._weight, by_weight)
        cross += np.einsum("abyx,ayx->byx", self._wiener, by_wiener)
        return self._symmetrise_product(auto * self._weight[:, 0] - 2 * cross)

    def _transpose_cross_information(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives of the sum of `weights` F(phi, s) by the T columns of W and of C W."""
        by_weight, by_wiener = np.zeros((2, *self._weight.shape[1:]))
        for axis, gradients in zip(self._axes, self._gradients, strict=True):
            weight_maps = irfft2(1j * axis * weights, self._grid.shape)[:, None]
            by_weight += np.sum(self._profiles * rfft2(weight_maps * gradients).real, axis=0)
            by_wiener += axis * np.sum(self._profiles * rfft2(weight_maps * self._kernels).imag, axis=0)
        return by_weight, by_wiener

    def _symmetrise_product(self, vector: np.ndarray) -> np.ndarray:
        """Return the symmetric part of the outer product of `vector` and the T column of W."""
        product = vector[:, None] * self._weight[None, :, 0]
        return (product + product.swapaxes(0, 1)) / 2 if self._is_polarised else product[0, 0]
