"""The flat-sky pixel grid and its Fourier modes."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy.fft import next_fast_len

from skymuse.model._core.arguments import convert_arguments
from skymuse.model._geometry.mode_matrices import (
    scale_values,
)

if TYPE_CHECKING:
    from astropy.wcs import WCS

ARCMIN = np.pi / (180 * 60)
MIN_SIDE = 4


def cast_to_default_dtype(values: ArrayLike) -> Array:
    """Return a stored NumPy array as a JAX array in the current precision.

    JAX caches its first conversion of a NumPy operand, and fails if that is reused in the other precision.
    """
    return jnp.asarray(values, complex if np.iscomplexobj(values) else float)


@dataclass(frozen=True, init=False)
class FlatSky:
    """A periodic grid of rectangular pixels.

    "Modes" are the unitary `rfft2` of a map, so a field of spectrum C_l has variance
    C_l / `pixel_area` in each. Transforms act on the last two axes.

    Parameters
    ----------
    shape : tuple of int
        The numbers of rows (y) and of columns (x), each at least 4.
    pixel_arcmin : float or tuple of float
        The side of a pixel, or its height and width, in arcmin.
    wcs : astropy.wcs.WCS, optional
        The celestial WCS of a map of the real sky, from which a `LensingModel` takes its projection.
        `read_map` sets it. Comparisons of grids ignore it.
    resampling : Resampling, optional
        How the map was reprojected onto these pixels. `read_map` sets it, and a `LensingModel` then takes
        the pixel window, noise and filtering to be those of the native pixels.

    Raises
    ------
    ValueError
        If `shape` is not two integers of at least 4, or `pixel_arcmin` is not positive and finite.

    Examples
    --------
    >>> grid = FlatSky((64, 128), 2.25)
    >>> grid.ell.shape, round(grid.nyquist)
    ((64, 65), 4800)
    """

    shape: tuple[int, int]
    pixel_arcmin: tuple[float, float]
    wcs: "WCS | None" = field(compare=False, repr=False)
    resampling: Any = field(compare=False, repr=False)

    def __init__(
        self,
        shape: tuple[int, int],
        pixel_arcmin: float | tuple[float, float],
        wcs: "WCS | None" = None,
        resampling: Any = None,
    ) -> None:
        if np.shape(shape) != (2,) or any(side < MIN_SIDE or side != int(side) for side in shape):
            raise ValueError(
                f"a grid's shape must be two integers of at least {MIN_SIDE} pixels, got {shape}"
            )
        if hasattr(pixel_arcmin, "unit"):
            raise ValueError("pixel_arcmin must be a plain number: pass its .to_value('arcmin')")
        height, width = np.broadcast_to(np.asarray(pixel_arcmin, float), 2)
        if not (0 < height < np.inf and 0 < width < np.inf):
            raise ValueError(f"pixel_arcmin must be positive, not {pixel_arcmin}")
        object.__setattr__(self, "shape", (int(shape[0]), int(shape[1])))
        object.__setattr__(self, "pixel_arcmin", (float(height), float(width)))
        object.__setattr__(self, "wcs", wcs)
        object.__setattr__(self, "resampling", resampling)

    @property
    def pixel(self) -> tuple[float, float]:
        """The height and width of a pixel, in radians."""
        return self.pixel_arcmin[0] * ARCMIN, self.pixel_arcmin[1] * ARCMIN

    @property
    def size(self) -> int:
        """The number of pixels."""
        return self.shape[0] * self.shape[1]

    @property
    def pixel_area(self) -> float:
        """The area of a pixel, in sr."""
        return self.pixel[0] * self.pixel[1]

    @property
    def area(self) -> float:
        """The area of the grid, in sr."""
        return self.size * self.pixel_area

    @property
    def nyquist(self) -> float:
        """The highest multipole that both axes resolve."""
        return np.pi / max(self.pixel)

    @cached_property
    def ly(self) -> np.ndarray:
        """The multipoles along y, of shape (rows, 1)."""
        return 2 * np.pi * np.fft.fftfreq(self.shape[0], self.pixel[0])[:, None]

    @cached_property
    def lx(self) -> np.ndarray:
        """The multipoles along x on the half plane, of shape (1, columns // 2 + 1)."""
        return 2 * np.pi * np.fft.rfftfreq(self.shape[1], self.pixel[1])[None, :]

    @cached_property
    def ell(self) -> np.ndarray:
        """The multipole of each mode of the half plane, of shape (rows, columns // 2 + 1)."""
        return np.hypot(self.ly, self.lx)

    @cached_property
    def multiplicity(self) -> np.ndarray:
        """The number of modes of the full plane that each column represents, with the shape of `lx`."""
        columns = np.arange(self.lx.size)[None, :]
        return np.where((columns == 0) | (2 * columns == self.shape[1]), 1.0, 2.0)

    @property
    def mode_shape(self) -> tuple[int, ...]:
        """The shape of one map's modes."""
        return self.ell.shape

    @property
    def mode_weights(self) -> np.ndarray:
        """The weight of each mode in `dot`, which is `multiplicity`."""
        return self.multiplicity

    @property
    def squared_wavenumber(self) -> np.ndarray:
        """Minus the eigenvalue of the Laplacian for each mode, l^2."""
        return self.ell**2

    def pad_grid(self, margin: float) -> "FlatSky":
        """Build a larger grid of the same pixels, whose sides have fast FFTs.

        Parameters
        ----------
        margin : float
            The minimum extra length of each side, in radians.

        Returns
        -------
        FlatSky
            The padded grid, without a WCS.
        """
        rows, columns = (
            next_fast_len(side + int(np.ceil(margin / pixel - 1e-9)), real=True)
            for side, pixel in zip(self.shape, self.pixel, strict=True)
        )
        return FlatSky((rows, columns), self.pixel_arcmin)

    def compute_pad_widths(self, shape: tuple[int, ...]) -> list[tuple[int, int]]:
        """Compute the padding that puts a smaller map in the grid's first rows and columns.

        Parameters
        ----------
        shape : tuple of int
            The rows and columns of the map.

        Returns
        -------
        list of tuple of int
            The `pad_width` argument of `numpy.pad`.
        """
        return [(0, side - map_side) for side, map_side in zip(self.shape, shape, strict=True)]

    @convert_arguments
    def to_modes(self, pixels: ArrayLike) -> Array:
        """Transform maps to Fourier modes.

        Parameters
        ----------
        pixels : array_like, shape (..., rows, columns)
            Maps in any unit.

        Returns
        -------
        jax.Array, shape (..., rows, columns // 2 + 1)
            Their unitary `rfft2`, in the same unit.
        """
        return jnp.fft.rfft2(pixels) * self.size**-0.5

    @convert_arguments
    def to_map(self, modes: ArrayLike) -> Array:
        """Transform Fourier modes to maps, as the inverse of `to_modes`.

        Parameters
        ----------
        modes : array_like, shape (..., rows, columns // 2 + 1)
            Modes in any unit.

        Returns
        -------
        jax.Array, shape (..., rows, columns)
            The maps, in the same unit.
        """
        return jnp.fft.irfft2(modes * self.size**0.5, s=self.shape)

    @convert_arguments
    def dot(self, first: Array, second: Array) -> Array:
        """Compute the inner product of two maps from their modes.

        Parameters
        ----------
        first, second : jax.Array, shape (..., rows, columns // 2 + 1)
            The modes of the maps.

        Returns
        -------
        jax.Array, shape ()
            The sum over pixels of the maps' product.
        """
        products = self.compute_cross_power(first, second)
        return jnp.sum(scale_values(self.multiplicity.astype(products.dtype), products))

    def compute_cross_power(self, first: Any, second: Any) -> Any:
        """Compute the real part of the product of two maps' modes, in NumPy or JAX.

        Parameters
        ----------
        first, second : array_like, shape (..., rows, columns // 2 + 1)
            The modes of the maps.

        Returns
        -------
        array_like, shape (..., rows, columns // 2 + 1)
            The cross-power at each entry of `ell`, which is C_l / `pixel_area` on average.
        """
        return first.real * second.real + first.imag * second.imag

    @convert_arguments
    def compute_gradient(self, modes: Array) -> Array:
        """Compute the spatial gradient of a map.

        Parameters
        ----------
        modes : jax.Array, shape (..., rows, columns // 2 + 1)
            The modes of the map.

        Returns
        -------
        jax.Array, shape (2, ..., rows, columns)
            Maps of d/dy and d/dx, per radian.
        """
        factors = self._build_derivatives(modes.dtype)
        return jnp.stack([self.to_map(scale_values(factor, modes)) for factor in factors])

    @convert_arguments
    def compute_divergence(self, vectors: Array) -> Array:
        """Compute the divergence of a vector field, which is minus the adjoint of `compute_gradient`.

        Parameters
        ----------
        vectors : jax.Array, shape (2, rows, columns)
            Maps of the y and x components.

        Returns
        -------
        jax.Array, shape (rows, columns // 2 + 1)
            The modes of the divergence, per radian.
        """
        along_y, along_x = self.to_modes(vectors[0]), self.to_modes(vectors[1])
        d_dy, d_dx = self._build_derivatives(along_y.dtype)
        return d_dy * along_y + d_dx * along_x

    def compute_convergence(self, phi: ArrayLike) -> Array:
        """Compute the lensing convergence, -laplacian(phi) / 2.

        Parameters
        ----------
        phi : array_like, shape (rows, columns)
            The lensing potential, in rad^2.

        Returns
        -------
        jax.Array, shape (rows, columns)
            The dimensionless convergence.
        """
        modes = self.to_modes(phi)
        return self.to_map(modes * np.broadcast_to((self.ell**2 / 2).astype(modes.real.dtype), modes.shape))

    def tabulate_by_multipole(self, values: ArrayLike) -> np.ndarray:
        """Convert an isotropic function on the half plane to a table.

        Parameters
        ----------
        values : array_like, shape (rows, columns // 2 + 1)
            The function's value at each entry of `ell`.

        Returns
        -------
        numpy.ndarray, shape (multipoles,)
            Its linear interpolation at the integers from 0 to just above the highest multipole.
        """
        ell, first_indices = np.unique(self.ell.round(6), return_index=True)
        return np.interp(np.arange(int(ell[-1]) + 2), ell, np.asarray(values).ravel()[first_indices])

    def _build_derivatives(self, dtype: np.dtype) -> list[np.ndarray]:
        """Return i ly and i lx, with zero at Nyquist, where a wave's derivative vanishes on the pixels."""
        return [
            (1j * np.where(np.isclose(np.abs(axis) * pixel, np.pi), 0, axis)).astype(dtype)
            for axis, pixel in zip((self.ly, self.lx), self.pixel, strict=True)
        ]
