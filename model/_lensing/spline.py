"""Lensing by interpolation on an oversampled grid."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.fft import next_fast_len

from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._lensing.interpolation import evaluate_kernel_transform, gather_spline, scatter_spline


@dataclass(frozen=True)
class SplineLensing:
    """Lensing by cubic spline interpolation at the deflected positions, on an oversampled grid.

    Parameters
    ----------
    oversample : float
        The minimum ratio of the fine grid's side to the map's. With the default, the relative error on
        2.25 arcmin pixels is under 3e-3 up to l = 3500.

    Raises
    ------
    ValueError
        If `oversample` does not exceed 1.
    """

    oversample: float = 4 / 3

    def __post_init__(self) -> None:
        if not self.oversample > 1:
            raise ValueError(f"oversample must exceed 1, not {self.oversample}")

    def apply(self, grid: FlatSky, deflection: Array, modes: Array) -> Array:
        """Lens a map.

        Parameters
        ----------
        grid : FlatSky
            The periodic grid.
        deflection : jax.Array, shape (2, rows, columns)
            The gradient of phi along y and x, in radians.
        modes : jax.Array, shape grid.ell.shape
            The modes of the unlensed map.

        Returns
        -------
        jax.Array, shape (rows, columns)
            The lensed map, in the unit of `modes`.
        """
        return gather_spline(self._compute_shift(grid, deflection), self._compute_coefficients(grid, modes))

    def _compute_coefficients(self, grid: FlatSky, modes: Array) -> Array:
        """Return the coefficients on the fine grid of the spline that interpolates `modes`."""
        rows, columns = self.compute_fine_shape(grid)
        modes = modes * self._compute_deconvolution(grid, modes.real.dtype) * (rows * columns)
        half = grid.shape[0] // 2
        # An even grid's Nyquist row is copied to both signs of ly, at half weight.
        gap = jnp.zeros((rows - 2 * half - 1, modes.shape[1]), modes.dtype)
        padded = jnp.concatenate([modes[: half + 1], gap, modes[-half:]])
        # One axis at a time, so that the columns of zeros are never transformed.
        return jnp.fft.irfft(jnp.fft.ifft(padded, axis=0), columns)

    def apply_adjoint(self, grid: FlatSky, deflection: Array, pixels: Array) -> Array:
        """Apply the transpose of `apply`, under the inner product `grid.dot`.

        Parameters
        ----------
        grid : FlatSky
            The periodic grid.
        deflection : jax.Array, shape (2, rows, columns)
            The gradient of phi along y and x, in radians.
        pixels : jax.Array, shape (rows, columns)
            A map.

        Returns
        -------
        jax.Array, shape grid.ell.shape
            Modes, in the unit of `pixels`.
        """
        fine = scatter_spline(self._compute_shift(grid, deflection), pixels, self.compute_fine_shape(grid))
        padded = jnp.fft.fft(jnp.fft.rfft(fine)[:, : grid.lx.size], axis=0)
        half = grid.shape[0] // 2
        upper, lower = padded[: half + 1], padded[-half:]
        if grid.shape[0] % 2 == 0:
            upper, lower = upper.at[-1].add(lower[0]), lower[1:]
        modes = jnp.concatenate([upper, lower])
        if grid.shape[1] % 2 == 0:
            modes = modes.at[:, -1].add(jnp.roll(modes[::-1, -1], 1).conj())
        return modes * self._compute_deconvolution(grid, pixels.dtype)

    def compute_fine_shape(self, grid: FlatSky) -> tuple[int, int]:
        """Compute the shape of the oversampled grid.

        Parameters
        ----------
        grid : FlatSky
            The map's grid.

        Returns
        -------
        tuple of int
            The rows and columns, rounded up to lengths with fast FFTs.
        """
        rows, columns = (
            next_fast_len(int(np.ceil(side * self.oversample - 1e-9)), real=True) for side in grid.shape
        )
        return rows, columns

    def _compute_shift(self, grid: FlatSky, deflection: Array) -> Array:
        """Return the deflection in units of the fine pixels."""
        fine_pixel = np.multiply(grid.pixel, grid.shape) / self.compute_fine_shape(grid)
        return deflection * (1 / fine_pixel[:, None, None]).astype(deflection.dtype)

    def _compute_deconvolution(self, grid: FlatSky, dtype: np.dtype) -> Array:
        """Return the inverse of the kernel's transform, halved at Nyquist, for unnormalised FFTs."""
        factors = []
        for axis, pixel, side, fine_side in zip(
            (grid.ly, grid.lx), grid.pixel, grid.shape, self.compute_fine_shape(grid), strict=True
        ):
            cycles = np.rint(axis * pixel * side / (2 * np.pi))
            nyquist_weight = np.where(2 * np.abs(cycles) == side, 0.5, 1.0)
            factors.append(
                jnp.asarray(
                    nyquist_weight * side**-0.5 / evaluate_kernel_transform(cycles / fine_side), dtype
                )
            )
        return factors[0] * factors[1]
