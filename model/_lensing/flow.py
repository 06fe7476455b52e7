"""LenseFlow (Millea, Anderes and Wandelt 2019): lensing as an ordinary differential equation."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from skymuse.model._core.arguments import check_integer
from skymuse.model._geometry.flat_sky import FlatSky


@dataclass(frozen=True)
class LenseFlow:
    """Lensing by integrating df/dt = deflection . (1 + t grad deflection)^-1 . grad f from t = 0 to 1.

    Parameters
    ----------
    steps : int
        The number of fourth-order Runge-Kutta steps.

    Raises
    ------
    ValueError
        If `steps` is not a positive integer.
    """

    steps: int = 7

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", check_integer(self.steps, "steps", minimum=1))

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
        return self._integrate_flow(grid, deflection, grid.to_map(modes))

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
        _, transpose = jax.vjp(lambda field: self._integrate_flow(grid, deflection, field), pixels)
        return grid.to_modes(transpose(pixels)[0])

    def _integrate_flow(self, grid: FlatSky, deflection: Array, field: Array) -> Array:
        """Return the map `field` at t = 1."""
        along_y, along_x = deflection
        yy, yx = grid.compute_gradient(grid.to_modes(along_y))
        xx = grid.compute_gradient(grid.to_modes(along_x))[1]
        dt = 1 / self.steps

        def compute_rate(time: Array, current: Array) -> Array:
            a, b, c = 1 + time * yy, time * yx, 1 + time * xx
            d_dy, d_dx = grid.compute_gradient(grid.to_modes(current))
            return ((c * along_y - b * along_x) * d_dy + (a * along_x - b * along_y) * d_dx) / (a * c - b * b)

        def take_step(current: Array, time: Array) -> tuple[Array, None]:
            k1 = compute_rate(time, current)
            k2 = compute_rate(time + dt / 2, current + dt / 2 * k1)
            k3 = compute_rate(time + dt / 2, current + dt / 2 * k2)
            k4 = compute_rate(time + dt, current + dt * k3)
            return current + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

        return jax.lax.scan(take_step, field, jnp.arange(self.steps, dtype=field.dtype) * dt)[0]
