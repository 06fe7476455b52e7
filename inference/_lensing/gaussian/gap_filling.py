"""The most likely values of a map's holes and padding.

A hard edge couples the power at low multipoles into the high ones, and a solve with the mask in it then
takes hundreds of steps. The filled map has no edges, and its inverse-variance filtered form is that of the
masked one, so filling loses almost no information.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy.special import expit

from skymuse.inference._lensing.gaussian.conjugate_gradient import solve_conjugate_gradient
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.gaussian.gap_preconditioners import (
    BlockPreconditioner,
    MultiscalePreconditioner,
    filter_map,
)
from skymuse.model import LensingModel
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._geometry.mode_matrices import (
    factorise_matrices,
    invert_matrices,
    scale_values,
)
from skymuse.model._lensing.operators import map_over_stokes

_MAX_STEPS = 500
# Modes above `fill_lmax` count as this many times noisier than those at it, over this fraction of it.
_HIGH_ELL_VARIANCE_FACTOR, _TRANSITION_WIDTH = 3.0, 0.026
# The cut modes' variance is rounded to a power of this, so that rounding errors do not change it.
_CUT_VARIANCE_BASE = 4.0


class FillPlan(NamedTuple):
    """The arrays of a fill, and its stopping rule.

    Attributes
    ----------
    rms, precision
        The rms of each mode of a complete map, and the inverse variance with which the fill weights it.
        For a polarised map they are matrices, so that Q and U are filled jointly.
    gaps
        1 for the pixels of the box that are filled, and otherwise 0.
    preconditioner
        The arrays of the preconditioner.
    max_steps, tolerance
        The fill stops at either. The tolerance is on the total excess chi-squared.
    """

    rms: Array
    precision: Array
    gaps: Array
    preconditioner: Any
    max_steps: Array
    tolerance: Array


class GapFiller:
    """The conditional mean of a model's map in its gaps, by conjugate gradients.

    Parameters
    ----------
    model
        The model.
    band_count
        The number of bands that are filled jointly, for a subclass that gives their covariance.

    Attributes
    ----------
    cut_variance_factor : float
        The factor on the prior variance of the cut modes.
    box : FlatSky
        The model's box.
    keep : numpy.ndarray, shape box.shape
        True for the observed pixels.
    fill_box : callable
        A compiled function of a plan and a map on `box`. It returns the modes of the filled map, less its
        mean, and the steps taken.
    """

    def __init__(self, model: LensingModel, band_count: int = 1) -> None:
        self._model, self._observation = model, model.observation
        self.box = box = model.observation.box
        self._basis = model.observation.basis
        self.keep = model.observation.footprint.pad_weights(box) > 0
        self._plane_count = band_count * len(self._basis.stokes)
        blocks = BlockPreconditioner(box, self._plane_count, model.observation.keep)
        self._preconditioner = (
            blocks if blocks.has_small_blocks else MultiscalePreconditioner(self._basis, self.keep)
        )
        self.fill_box = jit_deterministic(self._fill_box)
        self._compiled_detrend = jit_deterministic(
            lambda pixels: map_over_stokes(self._subtract_plane, self._observation.pad_map(pixels))
        )
        self.cut_variance_factor = 1.0

    def calibrate_cut_mode_variance(self, pixels: ArrayLike) -> None:
        """Scale the prior variance of the cut modes to their power in `pixels`, for all later plans.

        Otherwise the gaps would couple that power into the fitted band.
        """
        observation = self._observation
        self.cut_variance_factor = 1.0
        cut = observation.cut & (self.box.ell > observation.lmin) & (self.box.ell < observation.lmax)
        if cut.any():
            forecast = Forecast(self._model)
            modes = np.asarray(self.fill_map(self.build_plan(forecast), jnp.asarray(pixels, float))[0])
            powers = np.abs(self._basis.to_fields(modes)) ** 2 / self._basis.extract_diagonal(
                forecast.map_variance
            )
            ratio = np.max(powers[..., cut].mean(axis=-1)) / observation.sky_fraction
            exponent = np.round(np.log(max(ratio, 1)) / np.log(_CUT_VARIANCE_BASE))
            self.cut_variance_factor = _CUT_VARIANCE_BASE**exponent

    def build_plan(self, forecast: Forecast, tolerance: float = 0.01) -> FillPlan:
        """Return a plan that leaves an excess chi-squared of `tolerance` squared for each kept pixel."""
        complete = self._basis.replace_variances(
            forecast.map_variance, lambda variance, _: np.where(self.box.ell > 0, variance, variance.max())
        )
        variance = self._basis.replace_variances(
            complete,
            lambda variance, _: self._inflate_variance(
                variance, self._observation.cut, self.cut_variance_factor
            ),
        )
        return self._assemble_plan(factorise_matrices(complete), variance, tolerance)

    def fill_map(self, plan: FillPlan, pixels: Array) -> tuple[Array, Array]:
        """Return the filled modes on `box` of a map as it was observed, and the steps taken."""
        return self.fill_box(plan, self._compiled_detrend(pixels))

    def _assemble_plan(self, rms: ArrayLike, variance: np.ndarray, tolerance: float) -> FillPlan:
        """Return the plan that weights each mode by the inverse of `variance`."""
        return FillPlan(
            rms=jnp.asarray(rms, float),
            precision=jnp.asarray(invert_matrices(variance), float),
            gaps=jnp.asarray(~self.keep, float),
            preconditioner=self._preconditioner.build_plan(variance),
            max_steps=jnp.int32(_MAX_STEPS),
            tolerance=jnp.asarray(tolerance**2 * self.keep.sum() * self._plane_count, float),
        )

    def _inflate_variance(self, variance: np.ndarray, is_cut: np.ndarray, cut_factor: float) -> np.ndarray:
        """Return a field's variance, raised in the modes from which gaps should not be filled."""
        fill_lmax = self._observation.selection.fill_lmax
        variance = np.where(is_cut, cut_factor * variance, variance)
        if fill_lmax == np.inf:
            return variance
        level = _HIGH_ELL_VARIANCE_FACTOR * variance.flat[np.argmin(np.abs(self.box.ell - fill_lmax))]
        return np.maximum(variance, level * expit((self.box.ell / fill_lmax - 1) / _TRANSITION_WIDTH))

    def _subtract_plane(self, pixels: Array) -> Array:
        """Return a map on the box, less its best-fitting plane, which would jump at the padding."""
        if self._observation.geometry.periodic:  # subtracting a plane would create a jump
            return pixels
        rows, columns = (np.linspace(-1, 1, side) for side in self.box.shape)
        terms = [np.ones((1, 1)), rows[:, None], columns[None, :]]
        overlaps = [[np.sum(self.keep * first * second) for first in terms] for second in terms]
        # No matrix product is used, since a GPU rounds those to three digits.
        sums = jnp.stack([jnp.sum(term * pixels) for term in terms])
        coefficients = jnp.sum(np.linalg.pinv(overlaps, hermitian=True) * sums[None, :], axis=1)
        return pixels - sum(coefficient * term for coefficient, term in zip(coefficients, terms, strict=True))

    def _fill_box(self, plan: FillPlan, pixels: ArrayLike) -> tuple[Array, Array]:
        gaps = plan.gaps

        def apply_precision(values: Array) -> tuple[Array, Array]:
            return scale_values(gaps, filter_map(plan.precision, values)), values

        total = jnp.sum(scale_values(1 - gaps, pixels), axis=(-2, -1), keepdims=True)
        kept = scale_values(1 - gaps, pixels - total / jnp.sum(1 - gaps))
        state = solve_conjugate_gradient(
            apply_precision,
            partial(self._preconditioner.apply, plan.preconditioner),
            lambda first, second: jnp.sum(first * second),
            kept,
            -apply_precision(kept)[0],
            plan.max_steps,
            plan.tolerance,
        )
        return self.box.to_modes(state.solution), state.steps
