"""One observed band: how the sky became its map, and how that map becomes the likelihood's data vector."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.model._core.arguments import convert_real_array
from skymuse.model._core.random_streams import RandomStream
from skymuse.model._geometry.filters import build_apodisation
from skymuse.model._geometry.flat_sky import FlatSky, cast_to_default_dtype
from skymuse.model._geometry.linear_operators import (
    CentringMask,
    Filter,
    Mask,
    Mixing,
    Operator,
    OperatorChain,
    evaluate_mixing,
    evaluate_response,
    multiply_filter_responses,
    multiply_responses,
)
from skymuse.model._geometry.mode_matrices import (
    multiply_modes,
    transpose_matrices,
)
from skymuse.model._geometry.projection import Projection
from skymuse.model._geometry.ring_grid import Box
from skymuse.model._geometry.sky_coordinates import (
    check_same_pixels,
    check_wcs_matches_grid,
    get_celestial_wcs,
)
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._observation.aliasing import compute_aliased_power
from skymuse.model._observation.instrument import Instrument
from skymuse.model._observation.map_checks import check_pixel_values
from skymuse.model._observation.masks import check_mask_shape, find_kept_pixels
from skymuse.model._observation.noise import MapNoise
from skymuse.model._sky.components import Components, compute_mode_variances
from skymuse.model._sky.spectra import POTENTIAL, SpectrumTables, compute_lensed_variance

# Far enough that the CMB on opposite edges of the map is nearly uncorrelated.
PADDING = np.radians(1.2)
SIMULATION_PADDING = np.radians(4.0)
# A mode with a smaller transfer function is too uncertain to use. A larger one is not a ratio of amplitudes.
_MIN_TRANSFER, _MAX_TRANSFER = 0.2, 2.0


@dataclass(frozen=True, eq=False)
class MapGeometry:
    """A map's pixels, and how they lie on the sky.

    Attributes
    ----------
    grid
        The pixels.
    periodic
        Whether opposite edges join.
    is_flat
        Whether the map is declared to be a flat simulation, whose WCS is only nominal.
    distortion
        How the projection stretches multipoles, of shape (3, rows, columns), as `Projection` takes it.
    stokes
        The map's Stokes parameters: "T", "QU" or "TQU".
    frame_rotation
        The matrices from them to those along the grid's axes, or None if they are the same.
    """

    grid: FlatSky
    periodic: bool
    is_flat: bool
    distortion: np.ndarray | None
    stokes: str = "T"
    frame_rotation: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.distortion is not None and (self.periodic or self.distortion.shape != (3, *self.grid.shape)):
            raise ValueError(
                f"a distortion is three maps of shape {self.grid.shape}, and is not for periodic ones"
            )

    @property
    def handedness(self) -> int:
        """-1 if the grid is a mirror image of the sky, so that B has the opposite sign on it, or else 1."""
        return 1 if self.frame_rotation is None else round(np.linalg.det(self.frame_rotation[..., 0, 0]))

    @property
    def central_rotation(self) -> np.ndarray:
        """The matrix of `frame_rotation` at the central pixel, of shape (stokes, stokes, 1, 1)."""
        if self.frame_rotation is None:
            return np.eye(len(self.stokes))[..., None, None]
        row, column = (side // 2 for side in self.grid.shape)
        return self.frame_rotation[..., row : row + 1, column : column + 1]


@dataclass(frozen=True, eq=False)
class DataSelection:
    """Which pixels and modes of a map are used, and how.

    The attributes are `LensingModel`'s parameters, and the WCS that its mask came with.
    """

    mask: np.ndarray | None
    mask_wcs: Any
    lmin: float
    lmax: float
    lx_min: float
    ly_min: float
    fill_lmax: float
    apodisation_deg: float
    noise_fill_seed: int | None

    def __post_init__(self) -> None:
        if not 0 < self.lmin < self.lmax:
            raise ValueError(f"lmin {self.lmin:g} must be positive and below lmax {self.lmax:g}")
        if not (0 <= self.lx_min < np.inf and 0 <= self.ly_min < np.inf):
            raise ValueError(
                f"lx_min and ly_min must be zero or positive, not {self.lx_min:g} and {self.ly_min:g}"
            )


class Observation:
    """One band's response A and noise N, on the periodic boxes that hold its map.

    The map is in the first rows and columns of `box`, for the density, and of the wider `simulation_box`.

    Parameters
    ----------
    geometry, selection
        The map's pixels, and which of its data are used.
    instrument
        Its noise, and the filtering that the noise went through.
    history
        The operators from the sky to the map, with any parameters at their reference values.
    components
        The sky's components. Their fiducial spectra set the aliased power in `noise`.

    Attributes
    ----------
    keep : numpy.ndarray, shape grid.shape
        True for the pixels that are used.
    band : numpy.ndarray, shape box.ell.shape
        1 for the modes that are used, and otherwise 0.
    cut : numpy.ndarray, shape box.ell.shape
        True for the modes that `lx_min` and `ly_min` remove, or that filtering has nearly emptied.
    transfer : numpy.ndarray, shape box.ell.shape
        The product of the filters in `history`.
    map_noise : MapNoise
        The noise as it is simulated.
    basis : StokesBasis
        The map's Stokes parameters, on `box`.
    noise : numpy.ndarray, shape (..., *box.ell.shape)
        The density's noise variance of each field and mode, in uK^2. It includes the fiducial aliased power.
    """

    def __init__(
        self,
        geometry: MapGeometry,
        selection: DataSelection,
        instrument: Instrument,
        history: Sequence[Operator],
        components: Components,
    ) -> None:
        self.geometry, self.selection, self.instrument = geometry, selection, instrument
        self.grid = grid = geometry.grid
        self.lmin, self.lmax = selection.lmin, selection.lmax
        if self.lmax > grid.nyquist * (1 + 1e-4):
            raise ValueError(
                f"lmax {self.lmax:g} is beyond the Nyquist multipole {grid.nyquist:.5g} of "
                f"{max(grid.pixel_arcmin):.3g} arcmin pixels: lower lmax"
            )
        self.history = tuple(history)
        self._components = components
        for operator in self.history:
            if isinstance(operator, Mask):
                check_mask_shape(grid.shape, operator.weights)
        check_history(self.history, instrument, grid, geometry.stokes, self.lmax)
        self._pixel_wcs = find_pixel_wcs(grid, selection, instrument)
        self.keep = find_kept_pixels(grid.shape, selection.mask, instrument.inverse_variance)
        self.map_noise = MapNoise.from_instrument(
            instrument, grid, self.keep, geometry.stokes, self.rotate_to_grid
        )
        self.box = box = grid if geometry.periodic else grid.pad_grid(PADDING)
        self.basis = StokesBasis(box, geometry.stokes)
        self.simulation_box = grid if geometry.periodic else grid.pad_grid(SIMULATION_PADDING)

        self.cut = find_cut_modes(box, instrument, selection)
        self.band = ((box.ell >= self.lmin) & (box.ell <= self.lmax) & ~self.cut).astype(float)
        if not self.band.any():
            raise ValueError(f"the cuts leave no modes between lmin {self.lmin:g} and lmax {self.lmax:g}")
        self.footprint = CentringMask(self.keep, outside=0.0)
        self.border = build_apodisation(grid, 0.0 if geometry.periodic else selection.apodisation_deg)
        self.has_gaps = not (geometry.periodic and self.keep.all())
        masks: list[Operator] = [self.footprint, self.border] if self.has_gaps else []
        self._preparation = [*masks, Filter(self.band)]

        self.transfer = multiply_filter_responses(self.history, box.ly, box.lx)
        aliased = self.compute_aliased_emission(box, self.history, self._fiducial)
        self.noise = (self.map_noise.evaluate_spectrum(box) + aliased) / box.pixel_area
        if not np.all(self.noise[..., self.band > 0] > 0):
            raise ValueError("the noise spectrum must be positive between lmin and lmax")
        self._checked_checksum: int | None = None

    @property
    def area_deg2(self) -> float:
        """The unmasked area, in square degrees."""
        return float(self.keep.sum() * self.grid.pixel_area * np.degrees(1) ** 2)

    @property
    def map_shape(self) -> tuple[int, ...]:
        """The shape of the map, with a leading axis of Stokes parameters if it is polarised."""
        return (*self.basis.leading_shape, *self.grid.shape)

    @cached_property
    def simulation_basis(self) -> StokesBasis:
        """The map's Stokes parameters, on `simulation_box`."""
        return StokesBasis(self.simulation_box, self.geometry.stokes)

    @cached_property
    def response(self) -> np.ndarray:
        """`transfer`, times the matrices of any `Mixing` in `history`."""
        return multiply_responses(self.history, self.box.ly, self.box.lx)

    @cached_property
    def sky_fraction(self) -> float:
        """The unmasked fraction of `box`."""
        return float(self.keep.sum() / self.box.size)

    @cached_property
    def is_masked_before_filtering(self) -> bool:
        """Whether `history` holds a mask."""
        return any(isinstance(operator, Mask) for operator in self.history)

    @cached_property
    def window_variation(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The terms of `Resampling.compute_window_variation` on `simulation_box`, if the map has any."""
        resampling = self.instrument.resampling
        if resampling is None or resampling.pixel_window not in self.history:
            return []
        return resampling.compute_window_variation(self.simulation_box, self.lmax)

    @cached_property
    def projection(self) -> Projection | None:
        """The operator that gives simulations the map's distortion, if it has any."""
        if self.geometry.distortion is None:
            return None
        return Projection(self.simulation_basis, self.geometry.distortion, self.compute_stretched_power)

    @cached_property
    def noise_weights(self) -> np.ndarray:
        """The weights of the map's noise and of the noise fill, of shape (2, *box.shape)."""
        map_weights = self.footprint.pad_weights(self.box) * self.border.pad_weights(self.box)
        has_fill = self.selection.noise_fill_seed is not None
        fill_weights = np.sqrt(1 - map_weights**2) if has_fill else np.zeros_like(map_weights)
        return np.stack([map_weights, fill_weights])

    def build_response(self, history: Sequence[Operator]) -> OperatorChain:
        """Return A, from the modes of the sky on `box` to the data vector, for this `history`."""
        return OperatorChain(self.box, [*history, *self._preparation])

    def compute_data_vector(self, pixels: ArrayLike) -> Array:
        """Return the masked, apodised and bandpassed modes of a map, with the masked noise filled in."""
        modes = OperatorChain(self.box, self._preparation).apply(self.box.to_modes(self.pad_map(pixels)))
        return modes + cast_to_default_dtype(self._noise_fill)

    def compute_simulated_variance(self, history: Sequence[Operator], spectra: SpectrumTables) -> Any:
        """Return the variance that aliasing and stationary noise add to each field on `simulation_box`."""
        box = self.simulation_box
        aliased = self.compute_aliased_emission(box, history, spectra)
        return (self._get_stationary_noise(box) + aliased) / box.pixel_area

    def pad_map(self, pixels: ArrayLike) -> Array:
        """Return a map on `box`, with zeros in the padding and under the mask.

        Stokes parameters are rotated to the grid's axes.
        """
        values = jnp.asarray(pixels, float)
        kept = jnp.where(np.broadcast_to(self.keep, values.shape), values, 0.0)
        leading = [(0, 0)] * (values.ndim - 2)
        return jnp.pad(
            self.rotate_to_grid(kept) if leading else kept,
            leading + self.box.compute_pad_widths(self.grid.shape),
        )

    def rotate_to_grid(self, pixels: Any) -> Any:
        """Return a map's Stokes parameters along the grid's axes."""
        return _rotate_pixels(self.geometry.frame_rotation, pixels)

    def rotate_from_grid(self, pixels: Any) -> Any:
        """Return the inverse of `rotate_to_grid`."""
        return _rotate_pixels(transpose_matrices(self.geometry.frame_rotation), pixels)

    def crop_map(self, pixels: Array) -> Array:
        """Return the map's own rows and columns of an array on either box."""
        return pixels[..., : self.grid.shape[0], : self.grid.shape[1]]

    def synthesize_map(self, modes: Array, box: FlatSky | None = None) -> Array:
        """Return the map of modes on `box`, which by default is the density's, in the map's Stokes frame."""
        pixels = self.crop_map((box or self.box).to_map(modes))
        return self.rotate_from_grid(pixels) if pixels.ndim > 2 else pixels

    def compute_modes(self, pixels: Array) -> Array:
        """Return the modes on `box` of a scalar map, without its mask."""
        return self.box.to_modes(jnp.pad(pixels, self.box.compute_pad_widths(pixels.shape)))

    def check_map(self, pixels: ArrayLike) -> None:
        """Check that a map is an observed sky in uK on this grid.

        Only the shape of a traced array is checked.

        Raises
        ------
        ValueError
            If its shape or WCS is not the grid's, or it fails `check_pixel_values`.
        """
        if np.shape(pixels) != self.map_shape:
            owner = f"{self.geometry.stokes} on the grid" if self.basis.is_polarised else "the grid"
            raise ValueError(f"the map has shape {np.shape(pixels)}, but {owner} has {self.map_shape}")
        if isinstance(pixels, jax.core.Tracer):
            return
        values, wcs = convert_real_array(pixels, "the map"), get_celestial_wcs(pixels)
        if wcs is not None:
            check_wcs_matches_grid(wcs, self.grid, self.geometry.distortion, self.geometry.is_flat)
            if self._pixel_wcs is not None:
                check_same_pixels(wcs, self._pixel_wcs, self.grid, "the map")
        # An engine traces its model many times with one map.
        checksum = zlib.crc32(np.ascontiguousarray(values))
        if checksum != self._checked_checksum:
            self._check_planes(values.reshape(-1, *self.grid.shape))
            self._checked_checksum = checksum

    def _check_planes(self, planes: np.ndarray) -> None:
        """Apply `check_pixel_values` to the map of each Stokes parameter."""
        for letter, plane, rms in zip(self.geometry.stokes, planes, self._expected_rms, strict=True):
            try:
                check_pixel_values(
                    self.grid, plane, self.keep, self.selection.mask, self.map_noise.depth, rms
                )
            except ValueError as error:
                if self.basis.is_polarised:
                    raise type(error)(f"in Stokes {letter}, {error}") from None
                raise

    @property
    def _fiducial(self) -> SpectrumTables:
        return {name: component.fiducial for name, component in self._components.items()}

    @cached_property
    def _expected_rms(self) -> list[float]:
        """The rms of each Stokes parameter of the map under the fiducial spectra, in uK."""
        box = self.box
        sky = compute_mode_variances(box, self._components, self._fiducial)
        variance = self.transfer**2 * self.basis.extract_diagonal(sky.lensed + sky.unlensed) + self.noise
        totals = np.sum(box.multiplicity * variance * (box.ell > 0), axis=(-2, -1)).reshape(-1) / box.size
        if self.basis.is_polarised:
            totals[-2:] = totals[-2:].mean()
        return np.sqrt(totals).tolist()

    @cached_property
    def _noise_fill(self) -> np.ndarray:
        # A separate stream, since users draw their test skies from small seeds.
        seed = [self.selection.noise_fill_seed or 0, RandomStream.NOISE_FILL]
        white = np.fft.rfft2(np.random.default_rng(seed).normal(size=self.basis.map_shape))
        noise = np.fft.irfft2(
            self.basis.to_stokes(white * np.sqrt(np.maximum(self.noise, 0))), self.box.shape, (-2, -1)
        )
        return self.band * np.fft.rfft2(self.noise_weights[1] * noise, norm="ortho")

    def compute_stretched_power(self, factor: float) -> np.ndarray:
        """Return each field's C_l on `simulation_box`, with multipoles scaled by `factor`."""
        box = self.simulation_box
        sphere = FlatSky(box.shape, (box.pixel_arcmin[0] / factor, box.pixel_arcmin[1] / factor))
        sky = compute_mode_variances(sphere, self._components, self._fiducial)
        covariance = compute_lensed_variance(sphere, sky.lensed, sky.potential) + sky.unlensed
        power = StokesBasis(sphere, self.geometry.stokes).extract_diagonal(covariance) * sphere.pixel_area
        for step in self.history:
            frame = box if getattr(step, "in_plane", False) else sphere
            power *= multiply_filter_responses([step], frame.ly, frame.lx) ** 2
        aliased = self.compute_aliased_emission(box, self.history, self._fiducial)
        return power + self._get_stationary_noise(sphere) + aliased

    def compute_aliased_emission(
        self, box: FlatSky, history: Sequence[Operator], spectra: SpectrumTables
    ) -> Any:
        """Return the aliased C_l of each field on the modes of `box`."""
        tables = {
            field: [
                spectra[name]
                for name, each in self._components.items()
                if name != POTENTIAL and each.field_pair == 2 * field
            ]
            for field in "TEB"
        }
        temperature = compute_aliased_power(box, history, tables["T"])
        total = compute_aliased_power(box, history, tables["E"] + tables["B"])
        difference = compute_aliased_power(
            box, history, tables["E"] + [-each for each in tables["B"]], spin=4
        )
        powers = {"T": temperature, "E": (total + difference) / 2, "B": (total - difference) / 2}
        return self.basis.stack_fields(powers.get)

    def _get_stationary_noise(self, box: FlatSky) -> np.ndarray | float:
        return self.map_noise.evaluate_spectrum(box) if self.map_noise.is_stationary else 0.0


def check_history(
    history: Sequence[Operator], instrument: Instrument, box: Box, stokes: str, lmax: float
) -> None:
    """Raise `ValueError` if a `Mixing` does not match `stokes`, or a table of `instrument` is too short."""
    for operator in history:
        if isinstance(operator, Mixing):
            size = len(evaluate_mixing(operator, box.ly, box.lx))
            if size != len(stokes) or size == 1:
                raise ValueError(f"a Mixing of {size} Stokes parameters cannot act on a map of {stokes}")
    for name in ("beam_table", "transfer", "noise_cl", "noise_cl_pol", "noise_cl_bb"):
        table = getattr(instrument, name)
        # One value stands for a constant.
        if isinstance(table, np.ndarray) and table.ndim == 1 and 1 < table.size <= int(lmax):
            raise ValueError(f"{name} ends at l = {table.size - 1}, but is needed up to lmax {lmax:g}")


def find_pixel_wcs(grid: FlatSky, selection: DataSelection, instrument: Instrument) -> Any:
    """Return the WCS to which a mask or a depth map ties the model, after checking that they agree."""
    if selection.mask is None and instrument.inverse_variance is None:
        return None
    expected = grid.wcs
    for name, wcs in (("the mask", selection.mask_wcs), ("inverse_variance", instrument.depth_wcs)):
        if wcs is not None:
            expected = expected or wcs
            check_same_pixels(wcs, expected, grid, name)
    return expected


def _rotate_pixels(rotation: np.ndarray | None, pixels: Any) -> Any:
    if rotation is None:
        return pixels
    return multiply_modes(cast_to_default_dtype(rotation) if isinstance(pixels, Array) else rotation, pixels)


def find_cut_modes(box: Any, instrument: Instrument, selection: DataSelection) -> np.ndarray:
    """Return True for the modes that `selection` cuts, or that filtering has nearly emptied."""
    lx_min, ly_min = selection.lx_min, selection.ly_min
    cut = (box.lx < lx_min) | (np.abs(box.ly) < ly_min)
    if instrument.resampling is not None:
        cut = instrument.resampling.find_cut_modes(box, instrument.transfer, lx_min, ly_min)
    if instrument.mean_transfer is None:
        return cut
    transfer = evaluate_response(instrument.mean_transfer, box.ly, box.lx)
    if not (np.isfinite(transfer).all() and transfer.max() > _MIN_TRANSFER):
        raise ValueError("the transfer function must be finite, and near 1 where nothing was filtered")
    if (peak := transfer[(box.ell > 0) & (box.ell <= selection.lmax)].max(initial=0)) > _MAX_TRANSFER:
        raise ValueError(f"the transfer function reaches {peak:.3g}: give a ratio of amplitudes")
    return cut | (transfer < _MIN_TRANSFER)
