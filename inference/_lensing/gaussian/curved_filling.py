"""The modes of a masked map on the sphere, with its gaps filled.

The map is taken to be an isotropic field plus noise that is independent between pixels. The field's Wiener
filter fills the gaps, and the residuals are added back with inverse-variance weights. The result is the
whole sky's variance times the inverse-variance filtered map, as the flat sky's filled map is.

The preconditioner is that of a whole sky. It leaves the modes deep in a gap near 0, where they have no
effect. One that also resolves those, by needlets, has a larger error at the gap's edge after as many steps.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._lensing.gaussian.conjugate_gradient import (
    ConjugateGradientState,
    solve_conjugate_gradient,
)
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.model import LensingModel
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._curved.observation import CurvedObservation
from skymuse.model._curved.pixels import mask_pixels
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import factorise_matrices, scale_values, transform_covariance
from skymuse.model._geometry.ring_grid import RingGrid, resize_modes

_MAX_STEPS = 300
# The rows of a map that have one spin, by their first Stokes parameter.
_SPIN_ROWS = {"T": slice(0, 1), "Q": slice(-2, None)}
# The field's power over the noise's is kept within these limits.
_SIGNAL_TO_NOISE_RANGE = (0.01, 1e6)
# Above lmax, the field extends while it has this ratio to the noise, and then by this fraction of lmax.
_MIN_SIGNAL_TO_NOISE, _MARGIN_FRACTION = 10.0, 0.05
# The tolerance over the flat sky's. A step costs far more, and the excess power is still under 1%.
_TOLERANCE_FACTOR = 5.0
# The most by which the preconditioned residual is taken to understate the excess chi-squared.
_RESIDUAL_FACTOR = 20.0


class SpinPlan(NamedTuple):
    """The arrays with which the temperature, or the polarisation, is filled.

    Attributes
    ----------
    amplitude_ratio
        The rms of the field over that of the noise, as a table of shape (1 or 2, 1, multipoles).
    weights
        The inverse variance of each pixel times the noise's C_l, which is its area for an even depth.
    noise_power
        That C_l, in uK^2 sr.
    """

    amplitude_ratio: Array
    weights: Array
    noise_power: Array


class CurvedFillPlan(NamedTuple):
    """The rms of the observed sky's modes, a plan for each spin, and their stopping rules."""

    sky_rms: Array
    spins: list[SpinPlan]
    max_steps: Array
    tolerance: Array


class CurvedGapFiller:
    """The counterpart of `GapFiller` on the sphere. With `weight_by_depth` it weights the pixels too."""

    def __init__(self, model: LensingModel, weight_by_depth: bool = False) -> None:
        self.observation: CurvedObservation = model.observation
        observation = self.observation
        self.depth = observation.map_noise.depth if weight_by_depth else None
        self.rows = [rows for letter, rows in _SPIN_ROWS.items() if letter in model.stokes]
        power = self._compute_power(Forecast(model))
        self._grids = [RingGrid(self._choose_band_limit(power[rows])) for rows in self.rows]
        self.fill_map = jit_deterministic(self._fill_map)

    def build_plan(self, forecast: Forecast, tolerance: float = 0.01) -> CurvedFillPlan:
        """Return a plan that leaves an excess chi-squared of `tolerance` squared for each observed mode."""
        observation, power = self.observation, self._compute_power(forecast)
        white_levels = observation.map_noise.spectra[..., self._fitted_multipoles].min(axis=-1).reshape(-1)
        plans, mode_counts = [], []
        for rows, grid in zip(self.rows, self._grids, strict=True):
            noise_power = power[rows][:, self._fitted_multipoles].min()
            ratio = power[rows][:, None, : grid.lmax + 1] / noise_power - 1
            # The monopole and the dipole are unknown.
            ratio[..., :2] = np.inf if len(ratio) == 1 else 0
            ratio = np.clip(ratio, *_SIGNAL_TO_NOISE_RANGE)
            weights = observation.keep.astype(np.float32)
            if self.depth is not None:
                weights /= 1 + min(white_levels[rows].min() / noise_power, 1) * (self.depth**2 - 1)
            relative_weights = jnp.asarray(weights, float)
            plans.append(
                SpinPlan(
                    jnp.asarray(np.sqrt(ratio), float),
                    relative_weights * cast_to_default_dtype(observation.transform.areas),
                    jnp.asarray(noise_power, float),
                )
            )
            mode_counts.append(observation.sky_fraction * len(ratio) * observation.lmax**2)
        limits = (_TOLERANCE_FACTOR * tolerance) ** 2 * np.array(mode_counts)
        sky = transform_covariance(forecast.transfer, forecast.lensed_variance + forecast.variances.unlensed)
        small_scales = (
            observation.noise
            - observation.map_noise.evaluate_spectrum(forecast.box) / forecast.box.pixel_area
        )
        sky_rms = factorise_matrices(sky + forecast.basis.build_diagonal(np.maximum(small_scales, 0)))
        return CurvedFillPlan(
            jnp.asarray(sky_rms, float),
            plans,
            jnp.full(len(plans), _MAX_STEPS, jnp.int32),
            jnp.asarray(limits, float),
        )

    @property
    def _fitted_multipoles(self) -> np.ndarray:
        return np.flatnonzero(self.observation.band)

    def _compute_power(self, forecast: Forecast) -> np.ndarray:
        """Return each field's C_l in the map, of shape (fields, multipoles). Above the box it is fiducial."""
        observation, box = self.observation, self.observation.box
        fiducial = observation.observed_sky_power + observation.map_noise.spectra
        power = fiducial.reshape(-1, fiducial.shape[-1])
        side = min(int(observation.lmax) + 1, power.shape[1])
        variances = observation.basis.extract_diagonal(forecast.map_variance).reshape(len(power), -1)
        power[:, :side] = variances[:, :side] * box.pixel_area
        return power

    def _choose_band_limit(self, power: np.ndarray) -> int:
        noise_power = power[:, self._fitted_multipoles].min()
        # Power that rises again, as deconvolved noise does, is not part of the field.
        envelope = np.minimum.accumulate(power.max(axis=0)[int(self.observation.lmax) :])
        count = int(np.count_nonzero(envelope > (1 + _MIN_SIGNAL_TO_NOISE) * noise_power))
        limit = int((1 + _MARGIN_FRACTION) * self.observation.lmax) + count
        return min(limit, power.shape[1] - 1, int(np.pi / self.observation.grid.pixel_area**0.5))

    def _fill_map(self, plan: CurvedFillPlan, pixels: Array) -> tuple[Array, Array]:
        """Return the filled modes on the model's box, and the steps that each spin took."""
        observation = self.observation
        planes = mask_pixels(observation.keep, pixels).reshape(-1, *observation.grid.shape)
        modes, steps = zip(
            *(self._fill_field(index, plan, planes[rows]) for index, rows in enumerate(self.rows)),
            strict=True,
        )
        filled = jnp.concatenate([resize_modes(each, observation.box.lmax) for each in modes])
        shape = (*observation.basis.leading_shape, *observation.box.mode_shape)
        return filled.reshape(shape) / observation.box.pixel_area**0.5, jnp.stack(steps)

    def _fill_field(self, index: int, plan: CurvedFillPlan, pixels: Array) -> tuple[Array, Array]:
        """Return the filled a_lm of one spin, and the steps taken."""
        transform, grid = self.observation.transform, self._grids[index]
        ratio, weights, noise_power = plan.spins[index]
        is_scalar = len(pixels) == 1

        def project_pixels(values: Array, pixel_weights: Array = weights) -> Array:
            modes = transform.project(scale_values(pixel_weights, values), grid.lmax)
            return ratio * (modes[None] if is_scalar else modes)

        def synthesize_field(white: Array) -> Array:
            modes = ratio * white
            return transform.synthesize(modes[0] if is_scalar else modes)

        def apply_preconditioner(values: Array) -> Array:
            return values / (1 + ratio**2)

        if is_scalar:
            pixels = pixels[0] - jnp.sum(weights * pixels[0]) / jnp.sum(weights)
        pixels /= jnp.sqrt(noise_power)
        # A start with even weights is within the noise of the solution, except near gaps.
        even_weights = jnp.where(weights > 0, cast_to_default_dtype(transform.areas), 0)
        start = apply_preconditioner(project_pixels(pixels, even_weights))
        state = solve_conjugate_gradient(
            lambda white: (white + project_pixels(synthesize_field(white)), white),
            apply_preconditioner,
            grid.dot,
            start,
            project_pixels(pixels - synthesize_field(start)) - start,
            plan.max_steps[index],
            plan.tolerance[index],
            _estimate_excess,
        )
        filled = ratio * state.solution + (state.solution + state.residual) / ratio
        return filled * jnp.sqrt(noise_power), state.steps


def _estimate_excess(state: ConjugateGradientState) -> Array:
    """Return a quarter of the excess chi-squared, if that falls as the inverse square of the steps.

    The residual misses most of it for a steep spectrum, whose modes at a gap's edge converge slowly.
    """
    extrapolated = jnp.maximum(state.error, state.decrement * state.steps / 8)
    return jnp.where(state.steps > 0, extrapolated, _RESIDUAL_FACTOR * state.error)
