"""The responses of several bands on one grid, and the covariance between them of all but the CMB.

Matrices between bands have shape (bands, bands, *box.ell.shape), as in `mode_matrices`. T, E and B each have
their own, since neither the noise nor the foregrounds correlate them.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.model._core.arguments import convert_real_array, get_array_module
from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.linear_operators import (
    Filter,
    Operator,
    evaluate_response,
    multiply_filter_responses,
)
from skymuse.model._geometry.mode_matrices import scale_values
from skymuse.model._geometry.projection import Projection
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._observation.instrument import Instrument
from skymuse.model._observation.observation import Observation
from skymuse.model._sky.spectra import FOREGROUND, SpectrumTables, interpolate_spectrum

# An array for each of "T", "E" and "B" that the maps have.
FieldValues = dict[str, Any]

# Noise that is more nearly singular than this means that one band repeats another.
_MIN_CORRELATION_EIGENVALUE = 1e-3
# In uK-arcmin. An observation must have some noise.
_NEGLIGIBLE_NOISE = 1e-6


class BandSet:
    """The observations of several bands, which share a grid and a mask.

    Parameters
    ----------
    observations
        That of each band.
    noise_correlation
        The correlation coefficients of the bands' temperature noise, of shape (bands, bands) or
        (bands, bands, multipoles). None is independent noise.
    cmb_spectra, foreground_spectra
        The fiducial C_l of the CMB, and those of the foregrounds between bands. They set the aliased power
        in `noise`.

    Attributes
    ----------
    transfers, selections : numpy.ndarray, shape (bands, *box.ell.shape)
        The product of each band's filters, and 1 for the modes of it that are used.
    noise : dict of str to numpy.ndarray
        By field, the density's noise covariance of each mode of `box`, in uK^2.
    """

    def __init__(
        self,
        observations: Sequence[Observation],
        noise_correlation: ArrayLike | None,
        cmb_spectra: SpectrumTables,
        foreground_spectra: np.ndarray,
    ) -> None:
        self.observations = tuple(observations)
        self.count = len(observations)
        self.box = box = observations[0].box
        self.noise_correlation = _check_noise_correlation(noise_correlation, self.count)
        self.transfers = np.array([each.transfer for each in observations])
        self.selections = np.array([each.band for each in observations])
        self.basis = observations[0].basis
        aliased = self.compute_aliased_covariances(box, cmb_spectra, foreground_spectra)
        self.noise = {field: self.compute_instrument_noise(box, field) + aliased[field] for field in aliased}

    @cached_property
    def depths(self) -> np.ndarray | None:
        """Each band's relative noise rms, of shape (bands, rows, columns), or None if all are uniform."""
        depths = [each.map_noise.depth for each in self.observations]
        if all(depth is None for depth in depths):
            return None
        return np.array(
            [np.ones(self.observations[0].grid.shape) if each is None else each for each in depths]
        )

    @cached_property
    def projections(self) -> list[tuple[Projection, Projection]]:
        """For each band of a projected map, the operators that distort its CMB, and all else in it.

        Each follows the slope of its own spectrum. That of their sum is wrong for the bands' differences.
        """
        return [
            _build_projections(each) for each in self.observations if each.geometry.distortion is not None
        ]

    def compute_instrument_noise(self, box: FlatSky, field: str) -> np.ndarray:
        """Return the covariance of the instruments' noise in `field`, for each mode of `box`."""
        spectra = (
            self.basis.select_field(each.map_noise.evaluate_spectrum(box), field)
            for each in self.observations
        )
        rms = [np.sqrt(spectrum / box.pixel_area) for spectrum in spectra]
        correlation = self.noise_correlation if field == "T" else np.eye(self.count)
        return self._build_matrix(
            lambda a, b: rms[a] * rms[b] * evaluate_response(correlation[a, b], box.ly, box.lx)
        )

    def compute_foreground_covariance(self, box: FlatSky, responses: Any, spectra: Any) -> Any:
        """Return the covariance of foregrounds with `spectra` between bands, seen through `responses`."""
        return self._build_matrix(
            lambda a, b: (
                responses[a] * responses[b] * interpolate_spectrum(spectra[a, b], box.ell) / box.pixel_area
            )
        )

    def compute_aliased_covariances(
        self, box: FlatSky, cmb_spectra: SpectrumTables, foreground_spectra: Any
    ) -> FieldValues:
        """Return the covariance of the power that the pixels alias into each field, for unit gains."""

        def compute_element(a: int, b: int) -> Any:
            history = _build_cross_history(self.observations[a].history, self.observations[b].history)
            spectra = {**cmb_spectra, FOREGROUND: foreground_spectra[a, b]}
            return self.observations[a].compute_aliased_emission(box, history, spectra) / box.pixel_area

        matrices = self._build_matrix(compute_element)
        if not self.basis.is_polarised:
            return {"T": matrices}
        return {field: matrices[:, :, index] for index, field in enumerate(self.basis.fields)}

    def select_modes(self, covariance: Any, variance: float = 1.0) -> Any:
        """Return `covariance`, with a band's unused modes replaced by independent ones of `variance`."""
        is_used = self.selections[:, None] * self.selections[None] > 0
        unused = variance * np.eye(self.count)[:, :, None, None]
        return get_array_module(covariance).where(is_used, covariance, unused)

    def compute_data_vector(self, maps: ArrayLike) -> Array:
        """Return `Observation.compute_data_vector` of each band's map."""
        pairs = zip(self.observations, jnp.asarray(maps, float), strict=True)
        return jnp.stack([observation.compute_data_vector(pixels) for observation, pixels in pairs])

    def check_maps(self, maps: Any) -> None:
        """Apply `Observation.check_map` to each band, and name the band in any `ValueError`."""
        expected_shape = (self.count, *self.observations[0].map_shape)
        if np.shape(maps) != expected_shape:
            raise ValueError(f"the maps have shape {np.shape(maps)}, but the bands have {expected_shape}")
        for index, observation in enumerate(self.observations):
            if isinstance(maps, np.ndarray) and any(
                np.array_equal(maps[index], other, True) for other in maps[:index]
            ):
                raise ValueError(f"{self.format_band(index)} has the same map as an earlier band")
            try:
                observation.check_map(maps[index])
            except ValueError as error:
                raise type(error)(f"in {self.format_band(index)}, {error}") from None

    def format_band(self, index: int) -> str:
        """Return the name of a band in messages, such as "band 2 (150 GHz)"."""
        frequency = self.observations[index].instrument.frequency_ghz
        return f"band {index + 1}" + ("" if frequency is None else f" ({frequency:g} GHz)")

    def _build_matrix(self, compute_element: Callable[[int, int], Any]) -> Any:
        """Return a symmetric matrix, with each element computed once."""
        indices = range(self.count)
        elements = {(a, b): compute_element(a, b) for a in indices for b in indices if a <= b}
        xp = get_array_module(elements[0, 0])
        return xp.stack([xp.stack([elements[min(a, b), max(a, b)] for b in indices]) for a in indices])


def split_fields(basis: StokesBasis, modes: Any) -> FieldValues:
    """Return each field of `modes`, whose Stokes parameters are on the third axis from the end."""
    if not basis.is_polarised:
        return {"T": modes}
    fields = basis.to_fields(modes)
    return {field: fields[..., index, :, :] for index, field in enumerate(basis.fields)}


def join_fields(basis: StokesBasis, fields: FieldValues) -> Any:
    """Return the inverse of `split_fields`."""
    if not basis.is_polarised:
        return fields["T"]
    return basis.to_stokes(jnp.stack([fields[field] for field in basis.fields], axis=-3))


def rotate_fields(fields: FieldValues, phases: Any) -> FieldValues:
    """Multiply E + iB of each band by exp(i `phases`)."""
    if "E" not in fields:
        return fields
    cosine, sine, e_modes, b_modes = jnp.cos(phases), jnp.sin(phases), fields["E"], fields["B"]
    return fields | {
        "E": scale_bands(cosine, e_modes) - scale_bands(sine, b_modes),
        "B": scale_bands(sine, e_modes) + scale_bands(cosine, b_modes),
    }


def scale_bands(gains: Any, values: Any) -> Any:
    """Multiply an array of shape (bands, rows, columns) by a number for each band."""
    return scale_values(gains[:, None, None], values)


def _build_projections(observation: Observation) -> tuple[Projection, Projection]:
    """Return the projection of a band's CMB, and that of its foregrounds and noise."""
    geometry, basis = observation.geometry, observation.simulation_basis
    assert geometry.distortion is not None
    components = {name: each for name, each in observation._components.items() if name != FOREGROUND}
    cmb = Observation(
        geometry, observation.selection, Instrument(_NEGLIGIBLE_NOISE), observation.history, components
    )
    compute_cmb_power = cache(cmb.compute_stretched_power)

    def compute_other_power(factor: float) -> np.ndarray:
        return np.maximum(observation.compute_stretched_power(factor) - compute_cmb_power(factor), 0)

    return (
        Projection(basis, geometry.distortion, compute_cmb_power),
        Projection(basis, geometry.distortion, compute_other_power),
    )


def _build_cross_history(first: Sequence[Operator], second: Sequence[Operator]) -> list[Operator]:
    """Return filters whose squares are the products of those of two bands, about their pixel window."""
    indices = [
        next((index for index, each in enumerate(history) if isinstance(each, Filter) and each.aliases), -1)
        for history in (first, second)
    ]
    if min(indices) < 0:
        return []

    def build_geometric_mean(operators: Sequence[Operator]) -> Filter:
        return Filter(lambda ly, lx: np.sqrt(np.abs(multiply_filter_responses(operators, ly, lx))))

    before = build_geometric_mean([*first[: indices[0]], *second[: indices[1]]])
    after = build_geometric_mean([*first[indices[0] + 1 :], *second[indices[1] + 1 :]])
    return [before, first[indices[0]], after]


def _check_noise_correlation(correlation: ArrayLike | None, band_count: int) -> np.ndarray:
    """Return validated correlation coefficients, of shape (bands, bands, 1 or multipoles)."""
    table = (
        np.eye(band_count) if correlation is None else convert_real_array(correlation, "noise_correlation")
    )
    if table.ndim not in (2, 3) or table.shape[:2] != (band_count, band_count):
        raise ValueError(
            f"noise_correlation must have shape ({band_count}, {band_count}), with or without a last axis of "
            f"multipoles, got {table.shape}"
        )
    matrices = np.atleast_3d(table).T
    is_symmetric = np.allclose(matrices, matrices.mT) and np.allclose(np.diagonal(matrices, 0, 1, 2), 1)
    if not (is_symmetric and np.linalg.eigvalsh(matrices).min() > _MIN_CORRELATION_EIGENVALUE):
        raise ValueError("noise_correlation must be symmetric and positive definite, with 1 on its diagonal")
    return matrices.T
