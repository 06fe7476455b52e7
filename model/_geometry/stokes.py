"""The Stokes parameters T, Q and U of a flat map, and their relation to the fields T, E and B.

With a the angle of a wave vector from the y axis towards the x axis,

    Q + iU = (E + iB) exp(2ia).

These are the signs of HEALPix (COSMO) in an image that has north up and east to the left.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from skymuse.model._core.arguments import get_array_module
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import is_matrix, multiply_modes, transpose_matrices
from skymuse.model._geometry.ring_grid import Box

FIELDS_BY_STOKES = {"T": "T", "QU": "EB", "TQU": "TEB"}


def build_polarisation_rotation(stokes: str, phase: np.ndarray) -> np.ndarray:
    """Return the matrices, of shape (stokes, stokes, *phase.shape), that multiply Q + iU by exp(i phase)."""
    cosine, sine = np.cos(phase), np.sin(phase)
    rotation = np.zeros((len(stokes), len(stokes), *phase.shape))
    rotation[0, 0] = 1
    rotation[-2:, -2:] = [[cosine, -sine], [sine, cosine]]
    return rotation


@dataclass(frozen=True)
class StokesBasis:
    """The rotation between the fields and the Stokes parameters of each mode of `grid`.

    If `stokes` is "T", arrays have no Stokes axes, and each conversion is the identity.

    Attributes
    ----------
    grid
        The periodic grid, or the sphere, whose modes are already those of the fields.
    stokes
        "T", "QU" or "TQU".
    """

    grid: Any
    stokes: str

    @classmethod
    def from_covariance(cls, grid: Box, covariance: Any) -> "StokesBasis":
        """Return the basis of a covariance on the modes of `grid`."""
        count = len(covariance) if is_matrix(covariance) else 1
        return cls(grid, next(stokes for stokes in FIELDS_BY_STOKES if len(stokes) == count))

    @property
    def fields(self) -> str:
        """The letters of the fields: "T", "EB" or "TEB"."""
        return FIELDS_BY_STOKES[self.stokes]

    @property
    def is_polarised(self) -> bool:
        """Whether there are Q and U."""
        return self.stokes != "T"

    @property
    def leading_shape(self) -> tuple[int, ...]:
        """The shape of the axes that precede a map's rows and columns."""
        return (len(self.stokes),) if self.is_polarised else ()

    @property
    def map_shape(self) -> tuple[int, ...]:
        """The shape of a map."""
        return (*self.leading_shape, *self.grid.shape)

    def stack_fields(self, build_values: Callable[[str], Any]) -> Any:
        """Return `build_values` of each field, stacked along the leading axis if there is one."""
        values = [build_values(field) for field in self.fields]
        if not self.is_polarised:
            return values[0]
        xp = get_array_module(next((each for each in values if isinstance(each, Array)), None))
        return xp.stack(xp.broadcast_arrays(*values))

    def select_field(self, values: Any, field: str) -> Any:
        """Return the part of an array from `stack_fields` or `to_fields` that belongs to `field`."""
        return values[self.fields.index(field)] if self.is_polarised else values

    def to_stokes(self, modes: Any) -> Any:
        """Return the modes of the Stokes parameters, from those of the fields."""
        return multiply_modes(self.get_rotation(modes), modes) if self.is_polarised else modes

    def to_fields(self, modes: Any) -> Any:
        """Return the modes of the fields, from those of the Stokes parameters."""
        return (
            multiply_modes(transpose_matrices(self.get_rotation(modes)), modes)
            if self.is_polarised
            else modes
        )

    def embed_field(self, modes: Any, field: str) -> Any:
        """Return the modes of the Stokes parameters of a sky that has only this field."""
        if not self.is_polarised:
            return modes
        return self.get_rotation(modes)[:, self.fields.index(field)] * modes[None]

    def embed_variance(self, variance: Any, pair: str) -> Any:
        """Return the covariance of the Stokes parameters from the spectrum of a pair of fields, as "TE"."""
        if not self.is_polarised:
            return variance
        rotation = self.get_rotation(variance)
        first, second = (rotation[:, self.fields.index(field)] for field in pair)
        matrix = (variance[None] * first)[:, None] * second[None]
        return matrix if pair[0] == pair[1] else matrix + transpose_matrices(matrix)

    def build_covariance(self, variances: Mapping[str, Any]) -> Any:
        """Return the sum of `embed_variance` over spectra by their pairs of fields."""
        first, *others = (self.embed_variance(variance, pair) for pair, variance in variances.items())
        return sum(others, first)

    def build_diagonal(self, variances: Any) -> Any:
        """Return the covariance of independent fields, whose `variances` are as from `stack_fields`."""
        return self.build_covariance(
            {2 * field: self.select_field(variances, field) for field in self.fields}
        )

    def extract_variance(self, matrix: Any, pair: str) -> Any:
        """Return one element of a matrix in the basis of the fields, such as "EE" of a covariance."""
        if not is_matrix(matrix):
            return matrix * (pair[0] == pair[1])
        rotation = self.get_rotation(matrix)
        first, second = (rotation[:, self.fields.index(field)] for field in pair)
        return (first * multiply_modes(matrix, second)).sum(axis=0)

    def extract_diagonal(self, matrix: Any) -> Any:
        """Return the variance of each field under a covariance, as from `stack_fields`."""
        return self.stack_fields(lambda field: self.extract_variance(matrix, 2 * field))

    def replace_variances(self, covariance: Any, replace: Callable[[np.ndarray, str], np.ndarray]) -> Any:
        """Return `covariance`, with each field's variance changed by a function of it and of its letter."""
        if not self.is_polarised:
            return replace(covariance, "T")
        variances = {field: self.extract_variance(covariance, 2 * field) for field in self.fields}
        changes = {2 * field: replace(variance, field) - variance for field, variance in variances.items()}
        return covariance + self.build_covariance(changes)

    @cached_property
    def _rotation(self) -> np.ndarray:
        """The orthogonal matrix from the fields to the Stokes parameters."""
        grid = self.grid
        # A self-conjugate column holds both l and -l, which need the same angle if maps are to be real.
        angle = 2 * np.arctan2(grid.lx, np.where(grid.multiplicity == 1, np.abs(grid.ly), grid.ly))
        return build_polarisation_rotation(self.stokes, angle)

    def get_rotation(self, operand: Any) -> Any:
        """Return `_rotation` as the kind of array that `operand` is."""
        if not isinstance(operand, Array):
            return self._rotation
        # XLA would slice and multiply the constant while it compiles, which takes seconds.
        return jax.lax.optimization_barrier(cast_to_default_dtype(self._rotation))
