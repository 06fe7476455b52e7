"""The effect of a map projection on the local power spectrum, for simulations.

No remapping of a flat sky reproduces it, since the sphere is curved. Instead each pixel gets the spectrum
that the projection gives it, by a Taylor series in the local stretch of multipoles.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import (
    scale_values,
)
from skymuse.model._geometry.stokes import StokesBasis

# The finite-difference step in ln l.
_LOG_STEP = 0.015
# The limit on d ln(amplitude) / d ln l. The series diverges at a filter's cutoff, outside the fitted band.
_MAX_LOG_DERIVATIVE = 12.0


class Projection:
    """An operator from the modes of an undistorted sky on a periodic grid to the projected map.

    Parameters
    ----------
    basis
        The Stokes parameters on the periodic grid, which has the map in its first rows and columns.
    distortion
        Shape (3, rows, columns). On the sphere, ln l of a wave at angle a to the x axis is greater by the
        first map, plus the second times cos 2a, plus the third times sin 2a.
    compute_power
        Returns each field's spectrum on the modes of the grid, with all multipoles scaled by its argument.
    """

    def __init__(
        self, basis: StokesBasis, distortion: np.ndarray, compute_power: Callable[[float], np.ndarray]
    ) -> None:
        self._basis, box = basis, basis.grid
        self._shape = distortion.shape[1:]
        below, centre, above = (
            np.log(compute_power(np.exp(step)) + 1e-30) / 2 for step in (-_LOG_STEP, 0, _LOG_STEP)
        )
        # The derivatives of the amplitude with respect to ln l, over the amplitude.
        limit = _MAX_LOG_DERIVATIVE
        first_order = np.clip((above - below) / (2 * _LOG_STEP), -limit, limit)
        second_order = np.clip((above + below - 2 * centre) / _LOG_STEP**2, -(limit**2), limit**2)
        second_order += first_order**2

        scale, plus, cross = distortion
        shear_squared = plus**2 + cross**2
        angle = 2 * np.arctan2(box.ly, box.lx)
        # At Nyquist the sign of ly or lx, and so that of sin 2a, is undefined.
        is_below_nyquist = (np.abs(box.ly) * box.pixel[0] < 3.141) & (box.lx * box.pixel[1] < 3.141)
        # Terms of second order are averaged over the direction of the wave.
        self._terms = [
            (np.ones(self._shape), np.ones(box.ell.shape)),
            (scale + shear_squared / 2, first_order),
            (plus, first_order * np.cos(angle)),
            (cross, first_order * np.sin(angle) * is_below_nyquist),
            (scale**2 + shear_squared / 2, second_order / 2),
        ]
        # The projection turns each wave vector, but not its polarisation, which converts some E to B.
        self._rotation_terms = [(plus, 2 * np.sin(angle) * is_below_nyquist), (cross, -2 * np.cos(angle))]
        self._jacobian = np.exp(scale)

    def __call__(self, modes: Array) -> Array:
        """Return the projected map, from the modes of its Stokes parameters on the grid."""
        basis = self._basis
        rows, columns = self._shape
        fields = basis.to_fields(modes)
        terms = [(weights, response, fields) for weights, response in self._terms]
        if basis.is_polarised:
            turned = jnp.concatenate([jnp.zeros_like(fields[:-2]), -fields[-1:], fields[-2:-1]])
            terms += [(weights, response, turned) for weights, response in self._rotation_terms]
        total = jnp.zeros(())
        for weights, response, source in terms:
            pixels = basis.grid.to_map(basis.to_stokes(scale_values(cast_to_default_dtype(response), source)))
            total += scale_values(cast_to_default_dtype(weights), pixels[..., :rows, :columns])
        return scale_values(cast_to_default_dtype(self._jacobian), total)
