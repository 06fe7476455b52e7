"""The likelihood of the maps of several bands, and their draws."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.model._bands.band_set import (
    BandSet,
    FieldValues,
    join_fields,
    rotate_fields,
    scale_bands,
    split_fields,
)
from skymuse.model._bands.foregrounds import Emission
from skymuse.model._geometry.flat_sky import FlatSky, cast_to_default_dtype
from skymuse.model._geometry.linear_operators import multiply_filter_responses
from skymuse.model._geometry.mode_matrices import (
    factorise_matrices,
    multiply_modes,
    scale_values,
    whiten_modes,
)
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._lensing_model.observed_map import ObservedMap
from skymuse.model._sky.fields import gaussian_sky

_FIELDS = "TEB"


class BandState(NamedTuple):
    """What the parameters determine besides the CMB and phi.

    Attributes
    ----------
    emission
        The foregrounds.
    gains
        By field, each band's factor on the sky. Those of E and B include the polarisation efficiency.
    phases
        Each band's rotation of E + iB on the grid, in radians.
    """

    emission: Emission
    gains: FieldValues
    phases: Any


class ObservedBands(ObservedMap):
    """The distribution of each band's map, given the lensed CMB and the foregrounds.

    Parameters
    ----------
    cmb
        The distribution of one map of the lensed CMB, whose model, state, sky and request this one shares.
    band_state
        The foregrounds' spectra and the instruments' errors.
    foreground
        The modes of the foregrounds in each band, before its beam. A realistic draw has None, and draws the
        foregrounds together with the noise. That takes one random field for each band, and makes the response
        to a weak component less noisy than a field of its own would.
    """

    pytree_data_fields = ("band_state", "foreground")  # type: ignore[assignment]

    def __init__(self, cmb: ObservedMap, band_state: BandState, foreground: Array | None) -> None:
        super().__init__(cmb.model, cmb.state, cmb.sky, cmb.request)
        self.band_state, self.foreground = band_state, foreground
        self._event_shape = (cmb.model.bands.count, *cmb.event_shape)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        """Return maps in uK, of shape (*sample_shape, bands, ..., rows, columns)."""
        assert key is not None
        if sample_shape:
            keys = jax.random.split(key, sample_shape[0])
            return jax.vmap(lambda each: self.sample(each, sample_shape[1:]))(keys)
        if self.request is not None:
            return self._draw_realistic_maps(key)
        bands: BandSet = self.model.bands
        skies = self._compute_band_skies(bands.basis)
        modes = {
            field: cast_to_default_dtype(bands.transfers) * sky
            + _draw_modes(key, bands.box, field, bands.noise[field])
            for field, sky in skies.items()
        }
        observation = bands.observations[0]
        return observation.rotate_from_grid(
            observation.crop_map(bands.box.to_map(join_fields(bands.basis, modes)))
        )

    def log_prob(self, value: ArrayLike, intermediates: list | None = None) -> Array:
        """Return the log-density of maps in uK."""
        bands: BandSet = self.model.bands
        skies = join_fields(bands.basis, self._compute_band_skies(bands.basis))
        predictions = [
            observation.build_response(observation.history).apply(sky)
            for observation, sky in zip(bands.observations, skies, strict=True)
        ]
        residuals = split_fields(bands.basis, bands.compute_data_vector(value) - jnp.stack(predictions))
        total = jnp.zeros(())
        for field, residual in residuals.items():
            root = factorise_matrices(bands.select_modes(bands.noise[field], 1 / (2 * np.pi)))
            white = whiten_modes(cast_to_default_dtype(root), residual)
            log_variances = np.log(2 * np.pi * np.einsum("aayx->ayx", root) ** 2)
            total += bands.box.dot(white, white) + float(
                np.sum(scale_values(bands.box.multiplicity, log_variances))
            )
        return -total / 2

    def _compute_band_skies(self, basis: StokesBasis) -> FieldValues:
        """Return each field of the sky in each band, after its gain and rotation and before its filters."""
        fields = split_fields(basis, self.sky)
        skies = {field: modes.reshape(-1, *modes.shape[-2:]) for field, modes in fields.items()}
        if self.foreground is not None:
            skies["T"] += self.foreground
        _, gains, phases = self.band_state
        return rotate_fields({field: scale_bands(gains[field], sky) for field, sky in skies.items()}, phases)

    def _draw_realistic_maps(self, key: Array) -> Array:
        """Return maps with aliased power, uneven noise and the projection's distortion."""
        bands: BandSet = self.model.bands
        first = bands.observations[0]
        box, basis = first.simulation_box, first.simulation_basis
        spectra = jnp.asarray(self.band_state.emission.compute_band_spectra(bands.count), float)
        transfers = cast_to_default_dtype(
            np.array([multiply_filter_responses(each.history, box.ly, box.lx) for each in bands.observations])
        )
        emitted = bands.compute_aliased_covariances(box, self.spectra, spectra)
        if "T" in emitted and self.model.sky is gaussian_sky:
            emitted["T"] += bands.compute_foreground_covariance(box, transfers, spectra)
        cmb, others, uneven_noise = {}, {}, {}
        for field, sky in self._compute_band_skies(basis).items():
            gains, noise = self.band_state.gains[field], bands.compute_instrument_noise(box, field)
            covariance = (gains[:, None] * gains[None])[:, :, None, None] * emitted[field]
            if bands.depths is None:
                covariance += cast_to_default_dtype(noise)
            else:
                uneven_noise[field] = _draw_modes(jax.random.fold_in(key, len(_FIELDS)), box, field, noise)
            cmb[field], others[field] = transfers * sky, _draw_modes(key, box, field, covariance)
        cmb_modes, other_modes = join_fields(basis, cmb), join_fields(basis, others)
        if bands.projections:
            maps = jnp.stack(
                [
                    project_cmb(cmb_modes[index]) + project_others(other_modes[index])
                    for index, (project_cmb, project_others) in enumerate(bands.projections)
                ]
            )
        else:
            maps = first.crop_map(box.to_map(cmb_modes + other_modes))
        if bands.depths is not None:
            depths = bands.depths[:, None] if basis.is_polarised else bands.depths
            maps += cast_to_default_dtype(depths) * first.crop_map(
                box.to_map(join_fields(basis, uneven_noise))
            )
        return first.rotate_from_grid(maps)


def _draw_modes(key: Array, box: FlatSky, field: str, covariance: Any) -> Array:
    """Return Gaussian modes with this `covariance` between bands. Each `field` has its own random stream."""
    pixels = jax.random.normal(jax.random.fold_in(key, _FIELDS.index(field)), (len(covariance), *box.shape))
    return multiply_modes(cast_to_default_dtype(factorise_matrices(covariance)), box.to_modes(pixels))
