"""Linear operators on a flat grid. A filter may hold sampled parameters, and is then a JAX array."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.model._core.arguments import get_array_module
from skymuse.model._geometry.flat_sky import FlatSky, cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import (
    is_matrix,
    multiply_matrices,
    multiply_modes,
    scale_values,
    transpose_matrices,
)

# A function of (ly, lx), a number, a table by integer multipole, or values on the rfft2 half plane.
Response = Callable[[np.ndarray, np.ndarray], Any] | ArrayLike


@dataclass(frozen=True, eq=False)
class Filter:
    """An operator that multiplies each Fourier mode by a real factor that is even in (ly, lx).

    Parameters
    ----------
    response : callable or array_like
        A function of the arrays (ly, lx); a number; a table by multipole from 0, whose last value extends
        to all higher ones; or, for a periodic map, an array on the half plane of its `rfft2`. It may
        depend on values from `numpyro.sample`, if it is written with `jax.numpy`.
    aliases : bool
        Whether it is the average over pixels, at which power from above the Nyquist multipole folds in.
    in_plane : bool
        Whether it acts on the projected map, and not on the sphere.
    pixel : tuple of float, optional
        With `aliases`, the pixels' height and width in radians, if they are not the map's own.

    Examples
    --------
    >>> high_pass = Filter(lambda ly, lx: abs(lx) > 50)
    >>> gain = Filter(1.02)
    """

    response: Response
    aliases: bool = False
    in_plane: bool = False
    pixel: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class Mixing:
    """An operator that multiplies the Stokes parameters of each Fourier mode by a real matrix.

    Parameters
    ----------
    matrix : array_like of shape (stokes, stokes), or callable
        The matrix, with a row for each Stokes parameter of the output. A function of the arrays (ly, lx)
        returns one for each mode, along the first two axes, and is even in (ly, lx). It may depend on values
        from `numpyro.sample`, if it is written with `jax.numpy`.

    Examples
    --------
    >>> efficiency = Mixing(np.diag([1, 0.98, 0.98]))
    """

    matrix: Response


@dataclass(frozen=True, eq=False)
class Mask:
    """An operator that multiplies each pixel by a fixed weight.

    Parameters
    ----------
    weights : numpy.ndarray, shape (rows, columns)
        The weight of each pixel of the map.
    outside : float
        The weight of the sky around the map.
    """

    weights: np.ndarray
    outside: float = 1.0

    def pad_weights(self, box: FlatSky) -> np.ndarray:
        """Return the weights on a box that has the map in its first rows and columns.

        Parameters
        ----------
        box : FlatSky
            A grid that is at least as large as the map.

        Returns
        -------
        numpy.ndarray, shape box.shape
            The weights, padded with `outside`.
        """
        padding = box.compute_pad_widths(np.shape(self.weights))
        return np.pad(np.asarray(self.weights, float), padding, constant_values=self.outside)

    def apply(self, box: FlatSky, pixels: Array) -> Array:
        """Multiply a map by the weights.

        Parameters
        ----------
        box : FlatSky
            A grid that is at least as large as the map.
        pixels : jax.Array, shape (..., *box.shape)
            A map in any unit.

        Returns
        -------
        jax.Array, shape (..., *box.shape)
            The weighted map.
        """
        return scale_values(self.pad_weights(box), pixels)


class CentringMask(Mask):
    """A binary mask that also subtracts the mean of the kept pixels, which no survey measures."""

    def apply(self, box: FlatSky, pixels: Array) -> Array:
        """Return the kept pixels less their mean, and zero elsewhere."""
        keep = self.pad_weights(box)
        total = jnp.sum(scale_values(keep, pixels), axis=(-2, -1), keepdims=True)
        return scale_values(keep, pixels - total / float(keep.sum()))


Operator = Filter | Mixing | Mask


def evaluate_response(response: Response, ly: np.ndarray, lx: np.ndarray) -> Any:
    """Return a `Filter`'s response on the modes (ly, lx): in NumPy's float64, unless it is a JAX array."""
    shape = np.broadcast_shapes(ly.shape, lx.shape)
    values = response(ly, lx) if callable(response) else response
    xp = get_array_module(values)
    values = xp.asarray(values, float)
    if callable(response) or values.ndim == 0:
        return xp.broadcast_to(values, shape)
    if values.ndim == 1:
        return xp.interp(np.hypot(ly, lx), np.arange(values.size), values)
    if values.shape != shape:
        raise ValueError(
            f"an array of shape {values.shape} is not on the half plane {shape} in use: such arrays "
            "need periodic=True; otherwise pass it through `operators.plane_table`"
        )
    return values


def tabulate_filter(isotropic: Filter, lmax: int) -> np.ndarray:
    """Return an isotropic filter's response by multipole, from 0 to `lmax`."""
    return evaluate_response(isotropic.response, np.arange(lmax + 1.0), np.zeros(1))


def multiply_filter_responses(operators: Sequence[Operator], ly: np.ndarray, lx: np.ndarray) -> Any:
    """Return the product of the filters among `operators` on the modes (ly, lx). Masks are skipped."""
    responses = [evaluate_response(each.response, ly, lx) for each in operators if isinstance(each, Filter)]
    product = responses.pop(0) if responses else np.ones(np.broadcast_shapes(ly.shape, lx.shape))
    for response in responses:
        product = product * response
    return product


def evaluate_mixing(mixing: Mixing, ly: np.ndarray, lx: np.ndarray) -> Any:
    """Return the matrix of `mixing`, whose last two axes broadcast with the modes (ly, lx)."""
    values: Any = mixing.matrix(ly, lx) if callable(mixing.matrix) else mixing.matrix
    values = get_array_module(values).asarray(values, float)
    if values.ndim not in (2, 4) or values.shape[0] != values.shape[1]:
        raise ValueError(f"a Mixing needs a square matrix on its first two axes, got shape {values.shape}")
    return values if is_matrix(values) else values[:, :, None, None]


def multiply_responses(operators: Sequence[Operator], ly: np.ndarray, lx: np.ndarray) -> Any:
    """Return `multiply_filter_responses`, times the matrices of any `Mixing` among `operators`."""
    matrices = [evaluate_mixing(each, ly, lx) for each in operators if isinstance(each, Mixing)]
    transfer = multiply_filter_responses(operators, ly, lx)
    return reduce(multiply_matrices, [*matrices[::-1], transfer])


def convert_to_operator(response: Any) -> Operator:
    """Return the operator of a result of `multiply_responses`, on the modes that it was computed for."""
    return Mixing(response) if is_matrix(response) else Filter(response)


class OperatorChain:
    """A product of operators on the modes of a grid, with no FFT between neighbours of one kind.

    Parameters
    ----------
    box
        The grid, which must be flat if there are masks.
    operators
        In the order in which they are applied.
    """

    def __init__(self, box: Any, operators: Sequence[Operator]) -> None:
        self.box = box
        self._stages: list[Any] = [
            tuple(run) if is_mask else multiply_responses(list(run), box.ly, box.lx)
            for is_mask, run in groupby(operators, lambda operator: isinstance(operator, Mask))
        ]

    def apply(self, modes: Array) -> Array:
        """Return the product applied to `modes`."""
        return self._apply_stages(modes, direction=1)

    def apply_adjoint(self, modes: Array) -> Array:
        """Return the adjoint applied to `modes`. Masks are symmetric, and only their order changes."""
        return self._apply_stages(modes, direction=-1)

    def _apply_stages(self, modes: Array, direction: int) -> Array:
        for stage in self._stages[::direction]:
            if not isinstance(stage, tuple):
                matrix = cast_to_default_dtype(stage)
                modes = multiply_modes(matrix if direction > 0 else transpose_matrices(matrix), modes)
                continue
            pixels = self.box.to_map(modes)
            for mask in stage[::direction]:
                pixels = mask.apply(self.box, pixels)
            modes = self.box.to_modes(pixels)
        return modes
