"""Gravitational lensing of flat-sky maps, and of modes on the sphere."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from skymuse.model._core.arguments import convert_arguments
from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.ring_grid import RingGrid, convert_from_alm, convert_to_alm, resize_modes
from skymuse.model._lensing.flow import LenseFlow
from skymuse.model._lensing.operators import LensingMethod
from skymuse.model._lensing.spherical import SphericalLens
from skymuse.model._lensing.spline import SplineLensing

__all__ = ["DEFAULT_LENSING", "LenseFlow", "LensingMethod", "SplineLensing", "lens", "lens_alm"]

DEFAULT_LENSING = SplineLensing()
# The rings of `lens_alm` resolve this many times the multipoles that would leave its result without aliases.
_RING_MARGIN = 1.25


@convert_arguments
def lens(
    grid: FlatSky, temperature: ArrayLike, phi: ArrayLike, method: LensingMethod = DEFAULT_LENSING
) -> Array:
    """Lens a map on a periodic grid. The result is differentiable in both maps.

    Parameters
    ----------
    grid : FlatSky
        The pixels.
    temperature : array_like, shape (rows, columns)
        The unlensed map, in any unit.
    phi : array_like, shape (rows, columns)
        The lensing potential, in rad^2.
    method : SplineLensing or LenseFlow
        The algorithm.

    Returns
    -------
    jax.Array, shape (rows, columns)
        T(x + grad phi(x)), in the unit of `temperature`.

    Raises
    ------
    ValueError
        If either map does not have the grid's shape.

    Examples
    --------
    >>> grid = FlatSky((16, 16), 2.25)
    >>> wave = np.cos(2 * np.pi * np.indices(grid.shape)[1] / 16)
    >>> np.allclose(lens(grid, wave, np.zeros(grid.shape)), wave, atol=1e-4)
    True
    """
    return _lens_map(grid, temperature, phi, method=method)


@partial(jax.jit, static_argnames=("grid", "method"))
def _lens_map(grid: FlatSky, temperature: ArrayLike, phi: ArrayLike, method: LensingMethod) -> Array:
    dtype = jnp.result_type(temperature, phi, float)
    temperature, phi = jnp.asarray(temperature, dtype), jnp.asarray(phi, dtype)
    if temperature.shape != grid.shape or phi.shape != grid.shape:
        raise ValueError(
            f"temperature {temperature.shape} and phi {phi.shape} must have the grid's shape {grid.shape}"
        )
    return method.apply(grid, grid.compute_gradient(grid.to_modes(phi)), grid.to_modes(temperature))


@convert_arguments
def lens_alm(
    alm: ArrayLike, phi: ArrayLike, lmax: int | None = None, method: SplineLensing = DEFAULT_LENSING
) -> Array:
    """Lens a field on the whole sphere. The result is differentiable in both sets of modes.

    Parameters
    ----------
    alm : array_like, shape (modes,), (2, modes) or (3, modes)
        The complex a_lm in healpy's order of the unlensed T, of E and B, or of all three.
    phi : array_like, shape (modes,)
        Those of the lensing potential, in rad^2. They may have another band limit.
    lmax : int, optional
        The band limit of the result. By default it is that of `alm`.
    method : SplineLensing
        A larger `oversample` lowers the interpolation's error, as its fourth power.

    Returns
    -------
    jax.Array, shape (..., (lmax + 1) (lmax + 2) / 2)
        The lensed a_lm, in the unit of `alm`.

    Raises
    ------
    ValueError
        If either array has another shape.

    Examples
    --------
    >>> alm = np.zeros(66, complex)
    >>> alm[5] = 1
    >>> np.allclose(lens_alm(alm, np.zeros(66)), alm, atol=1e-3)
    True
    """
    alm, phi = jnp.asarray(alm, complex), jnp.asarray(phi, complex)
    if phi.ndim != 1 or alm.ndim == 0 or alm.shape[:-1] not in ((), (2,), (3,)):
        raise ValueError(
            f"alm must have shape (modes,), (2, modes) or (3, modes) and phi (modes,), got {alm.shape} and "
            f"{phi.shape}"
        )
    return _lens_alm(alm, phi, lmax=lmax, oversample=method.oversample)


@partial(jax.jit, static_argnames=("lmax", "oversample"))
def _lens_alm(alm: Array, phi: Array, lmax: int | None, oversample: float) -> Array:
    modes, potential = convert_from_alm(alm), convert_from_alm(phi)
    lmax = modes.shape[-1] - 1 if lmax is None else lmax
    limits = lmax, modes.shape[-1] - 1, potential.shape[-1] - 1
    grid = RingGrid(
        max(limits), extra_multipoles=round(_RING_MARGIN * max(*limits, sum(limits) / 2)) - max(limits)
    )
    operator = SphericalLens(grid, oversample)
    deflection = operator.compute_deflection(resize_modes(potential, grid.lmax) / grid.pixel_area**0.5)
    return convert_to_alm(resize_modes(operator.apply(deflection, resize_modes(modes, grid.lmax)), lmax))
