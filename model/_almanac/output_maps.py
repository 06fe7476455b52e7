"""The output maps of a draw of the modes: the fields themselves, and a shear's convergence and potential."""

from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._almanac.modes import scale_modes
from skymuse.model._almanac.sphere_model import SphereModel, number_duplicate_names
from skymuse.model._almanac.transform import synthesize_fields
from skymuse.model._geometry.legendre import LegendreTables


def list_map_names(model: SphereModel) -> list[str]:
    """Return the output maps' names, such as "T", "Q", or "KAPPA_2" for the second shear field."""
    return number_duplicate_names([name for sky in model.maps for name in sky.traits.map_names], "_")


def compute_aliased_variance(model: SphereModel) -> np.ndarray:
    """Return each output map's pixel variance from aliased power, which the posterior draws exclude."""
    ell = np.arange(2.0, model.lmax + 1)
    power = model.aliased_power * (2 * ell[:, None] + 1) / (4 * np.pi)
    variances = []
    for sky, components in zip(model.maps, model.hierarchy.observation.component_slices, strict=True):
        variances += [power[:, components].sum(axis=0).mean()] * len(sky.signs)
        variances += [
            factor**2 @ power[:, components.start] for factor in _compute_derived_factors(sky.kind, ell)
        ]
    return np.array(variances, np.float32)


def _compute_derived_factors(kind: str, ell: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the factors from a shear's E modes to kappa and to 2 kappa / l(l + 1). Other kinds have none."""
    if kind != "shear":
        return ()
    kappa_factor = np.sqrt(ell * (ell + 1) / ((ell + 2) * (ell - 1)))
    return kappa_factor, 2 * kappa_factor / (ell * (ell + 1))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MapSynthesizer:
    """The linear map from modes to output maps: l = 2 to lmax, without the beam and the pixel window.

    Attributes
    ----------
    mode_scales
        The square root of the fiducial spectra, of shape (lmax + 1, component).
    signs, kinds
        Each field's `SphereMap.signs` and `SphereMap.kind`.
    """

    mode_scales: Any
    signs: tuple[Any, ...]
    kinds: tuple[str, ...] = field(metadata={"static": True})
    nside: int = field(metadata={"static": True})
    thread_count: int = field(metadata={"static": True})

    @classmethod
    def from_model(cls, model: SphereModel, thread_count: int) -> Self:
        """Build the synthesizer of `model`, whose transforms use `thread_count` threads."""
        mode_scales = np.zeros_like(model.window)
        mode_scales[2:] = model.hierarchy.gain[2 : model.lmax + 1] / model.window[2:]
        signs = tuple(sky.signs for sky in model.maps)
        kinds = tuple(sky.kind for sky in model.maps)
        return cls(mode_scales, signs, kinds, model.nside, thread_count)

    @jax.jit
    def compute_maps(self, modes: Array, tables: dict[int, LegendreTables] | None = None) -> Array:
        """Return float32 maps (map, pixel) in the order of `list_map_names` and the input's conventions.

        `tables` are the observation's, and so must match the side of `modes`.
        """
        side = modes.shape[-1] if tables else len(self.mode_scales)
        mode_scales = jnp.pad(self.mode_scales, ((0, side - len(self.mode_scales)), (0, 0)))
        scaled_modes = scale_modes(mode_scales, modes[:, :side, :side]).astype(jnp.float32)
        field_modes = jnp.split(scaled_modes, np.cumsum([len(signs) for signs in self.signs])[:-1])
        ell = np.maximum(np.arange(side), 2.0)[:, None]
        fields, field_signs = [], []
        for kind, signs, components in zip(self.kinds, self.signs, field_modes, strict=True):
            fields.append(components)
            field_signs.append(signs.astype(jnp.float32))
            for factor in _compute_derived_factors(kind, ell):
                fields.append(scale_modes(factor.astype(np.float32), components[:1]))
                field_signs.append(1)
        maps = synthesize_fields(fields, self.nside, self.thread_count, tables or {})
        return jnp.concatenate([signs * rows for signs, rows in zip(field_signs, maps, strict=True)])
