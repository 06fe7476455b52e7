"""The noise-whitened data, and the linear map to them from modes that include the beam and pixel window."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._almanac.maps import SphereMap
from skymuse.model._almanac.transform import synthesize_fields
from skymuse.model._geometry.healpix_rings import (
    ALL_CORES,
    RingIndices,
    build_pixelisation,
    find_occupied_rings,
)
from skymuse.model._geometry.legendre import LegendreTables

# Threads do not speed up smaller transforms.
_MIN_THREADED_NSIDE = 64
# The fraction of the observed pixels below `min_precision`, and the fraction above `max_precision`.
_TAIL_FRACTION = 0.01
# The prior variance of the monopole and dipole, over the largest variance that the map's rms allows.
_DIPOLE_VARIANCE_FACTOR = 1e3
_MAX_UNIFORM_PRECISION_RATIO = 1.01


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SphereObservation:
    """Each field's maps divided by their noise rms, so that the noise is a unit normal.

    Attributes
    ----------
    data, inverse_noise
        For each field, arrays of shape (1 or 2, 12 nside^2) that are 0 in masked pixels.
    precision, min_precision, max_precision
        For each component, 1 / N_l: its mean over the observed pixels, and its range over the whole sky.
    sky_fraction
        For each component, the fraction of the pixels that is observed.
    dipole_power
        For each component, a prior C_l for l = 0 and 1 that is large enough to leave them unconstrained.
    rings
        For each field, the rings that hold data.
    tables
        By spin, the stored tables of an accelerator's transforms. They fix the side of the modes.
    """

    data: tuple[Any, ...]
    inverse_noise: tuple[Any, ...]
    precision: Any
    min_precision: Any
    max_precision: Any
    sky_fraction: Any
    dipole_power: Any
    nside: int = field(metadata={"static": True})
    thread_count: int = field(metadata={"static": True})
    rings: tuple[RingIndices, ...] = field(metadata={"static": True})
    tables: dict[int, LegendreTables]

    @classmethod
    def from_maps(cls, maps: Sequence[SphereMap]) -> Self:
        """Whiten `maps`, after subtracting the monopole and dipole of each spin-0 field."""
        data, inverse_noise, summaries = [], [], []
        for sky in maps:
            pixels = sky.compute_masked_maps()
            weights = sky.compute_inverse_noise()
            dipole_power = 0.0 if sky.spin else _subtract_dipole(pixels[0], sky)
            data.append(weights * pixels)
            inverse_noise.append(weights)
            precision = np.mean(weights**2, axis=0)[sky.is_observed] * weights.shape[1] / (4 * np.pi)
            lower, upper = np.quantile(precision, [_TAIL_FRACTION, 1 - _TAIL_FRACTION])
            summary = {
                "precision": precision.mean(),
                "min_precision": lower if sky.is_observed.all() else 0.0,
                "max_precision": upper,
                "sky_fraction": sky.is_observed.mean(),
                "dipole_power": dipole_power + 1 / lower,
            }
            summaries += [summary] * len(pixels)
        nside = maps[0].nside
        return cls(
            tuple(data),
            tuple(inverse_noise),
            **{name: np.array([summary[name] for summary in summaries]) for name in summaries[0]},
            nside=nside,
            thread_count=ALL_CORES if nside >= _MIN_THREADED_NSIDE else 1,
            rings=tuple(find_occupied_rings(sky.is_observed, nside) for sky in maps),
            tables={},
        )

    @property
    def is_uniform(self) -> bool:
        """Whether the whole sky has the same noise, so that the multipoles are uncoupled."""
        return bool(np.all(self.max_precision < _MAX_UNIFORM_PRECISION_RATIO * self.min_precision))

    @property
    def component_count(self) -> int:
        """The number of components: one for each spin-0 field, and two for each spin-2 field."""
        return sum(len(maps) for maps in self.data)

    @property
    def component_slices(self) -> list[slice]:
        """The range of each field along the component axis."""
        ends = np.cumsum([len(maps) for maps in self.data])
        return [slice(end - len(maps), end) for end, maps in zip(ends, self.data, strict=True)]

    def compute_effective_sky_fraction(self) -> float:
        """Return the minimum over the fields of <w>^2 / <w^2>, for inverse noise variances w."""
        fractions = []
        for inverse_noise in self.inverse_noise:
            weights = np.mean(inverse_noise**2, axis=0)
            weights = np.minimum(weights, np.quantile(weights[weights > 0], 1 - _TAIL_FRACTION))
            fractions.append(weights.mean() ** 2 / np.mean(weights**2))
        # Rounding errors must not move the edge of a bin.
        return round(float(min(fractions)), 12)

    def predict_data(self, modes: Array) -> tuple[Array, ...]:
        """Return the mean of `data` given `modes`, of shape (component, side, side)."""
        fields = [modes[components] for components in self.component_slices]
        maps = synthesize_fields(fields, self.nside, self.thread_count, self.tables, self.rings)
        return tuple(pixels * weights for pixels, weights in zip(maps, self.inverse_noise, strict=True))

    def project_data(self, data: Sequence[Array], side: int) -> Array:
        """Apply the transpose of `predict_data`, for modes of shape (component, `side`, `side`)."""
        modes_type = jax.ShapeDtypeStruct((self.component_count, side, side), data[0].dtype)
        return jax.linear_transpose(self.predict_data, modes_type)(tuple(data))[0]

    def compute_residuals(self, modes: Array) -> tuple[Array, ...]:
        """Return `data` minus their prediction from `modes`."""
        return jax.tree.map(jnp.subtract, self.data, self.predict_data(modes))

    def subtract_modes(self, modes: Array) -> Self:
        """Return a copy whose `data` are the residuals of `modes`."""
        return replace(self, data=self.compute_residuals(modes))


def _subtract_dipole(pixels: np.ndarray, sky: SphereMap) -> float:
    """Subtract the least-squares monopole and dipole in place, and return a wide prior variance for them."""
    indices = np.flatnonzero(sky.is_observed)
    templates = np.column_stack([np.ones(indices.size), build_pixelisation(sky.nside).pix2vec(indices)])
    coefficients, _, _, singular_values = np.linalg.lstsq(templates, pixels[indices])
    pixels[indices] -= templates @ coefficients
    # On a small footprint, large coefficients nearly cancel.
    return _DIPOLE_VARIANCE_FACTOR * 4 * np.pi * (pixels @ pixels) / singular_values[-1] ** 2
