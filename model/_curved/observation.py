"""One observed band on the curved sky, with the attributes of the flat sky's `Observation`."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.model._core.arguments import convert_real_array
from skymuse.model._core.blank_values import is_missing
from skymuse.model._core.random_streams import RandomStream
from skymuse.model._curved.noise import CurvedNoise, draw_white_modes
from skymuse.model._curved.pixels import PixelOptions, SphericalPixels, mask_pixels
from skymuse.model._curved.small_scales import compute_small_scale_power
from skymuse.model._geometry.filters import tabulate_gaussian_beam
from skymuse.model._geometry.flat_sky import FlatSky, cast_to_default_dtype
from skymuse.model._geometry.linear_operators import (
    Filter,
    Mask,
    Operator,
    OperatorChain,
    evaluate_response,
    multiply_filter_responses,
    multiply_responses,
)
from skymuse.model._geometry.mode_matrices import factorise_matrices, multiply_modes, scale_values
from skymuse.model._geometry.ring_grid import RingGrid, resize_modes
from skymuse.model._geometry.sky_coordinates import check_same_pixels, get_celestial_wcs
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._lensing.spherical import TAPER_ROW_COUNT
from skymuse.model._observation.instrument import Instrument
from skymuse.model._observation.masks import PixelError, find_kept_pixels
from skymuse.model._observation.observation import (
    DataSelection,
    MapGeometry,
    check_history,
    find_cut_modes,
    find_pixel_wcs,
)
from skymuse.model._sky.components import Components
from skymuse.model._sky.spectra import SpectrumTables

# The density lenses the multipoles to this fraction above lmax, or to a margin if that is more. A margin
# is the lesser of a fraction of lmax and a number of multipoles.
_DENSITY_FRACTION, _MIN_DENSITY_MARGIN = 0.1, (0.25, 50)
# Those of simulations, whose rings also resolve further multipoles, so that no lensed power is aliased.
SIMULATION_MARGIN, _SIMULATION_RING_MARGIN = (0.5, 1000), (0.5, 500)
# The rings reach this far beyond the footprint, in radians, plus their taper and this many more rings.
_PADDING, _PADDING_RING_COUNT = np.radians(0.5), 8
# Simulations omit the multipoles above the last at which the sky has this fraction of the noise's power.
_MIN_SIGNAL_TO_NOISE = 0.003


class CurvedResponse(NamedTuple):
    """The operator A with its mask, from the sky's modes to the data vector."""

    observation: "CurvedObservation"
    filters: OperatorChain

    def apply(self, modes: Array) -> Array:
        """Return A `modes`."""
        band = cast_to_default_dtype(self.observation.band)
        return scale_values(band, self._apply_mask(self.filters.apply(modes)))

    def apply_adjoint(self, modes: Array) -> Array:
        """Return A' `modes`."""
        band = cast_to_default_dtype(self.observation.band)
        return self.filters.apply_adjoint(self._apply_mask(scale_values(band, modes)))

    def _apply_mask(self, modes: Array) -> Array:
        return self.observation.analyse_map(self.observation.synthesize_map(modes))


class CurvedObservation:
    """One band's response A and noise N on the sphere. Its arrays are tables by multipole.

    Parameters
    ----------
    grid, options
        The map's pixels, and what they hold.
    selection, instrument, components
        As for `Observation`.
    history
        The isotropic operators from the sky to the map, or None for the beam and any pixel window.

    Attributes
    ----------
    box, simulation_box : RingGrid
        The modes that the density lenses, and those that simulations do.
    transform : PixelTransform
        The transforms between modes and the footprint's pixels.
    noise : numpy.ndarray
        The variance of each field's noise, plus the fiducial power from the modes above `box`.
    """

    # The pixels are no exact quadrature, so even a full sky is analysed as a masked one is.
    has_gaps = True
    is_masked_before_filtering = False

    def __init__(
        self,
        grid: SphericalPixels,
        options: PixelOptions,
        selection: DataSelection,
        instrument: Instrument,
        history: Sequence[Operator] | None,
        components: Components,
    ) -> None:
        _check_options(grid, selection, instrument, history or ())
        stokes = options.stokes
        self.grid, self.selection, self._components = grid, selection, components
        self.geometry = MapGeometry(grid, periodic=False, is_flat=False, distortion=None, stokes=stokes)  # type: ignore[arg-type]
        self.lmin, self.lmax = selection.lmin, selection.lmax
        if instrument.beam_table is None:
            beam = tabulate_gaussian_beam(instrument.beam_arcmin, max(grid.band_limit, 2 * int(self.lmax)))
            instrument = replace(instrument, beam_arcmin=0.0, beam_table=beam)
        self.instrument = instrument
        self._image_grid = None if grid.wcs is None else FlatSky(grid.shape, grid.pixel_arcmin, grid.wcs)  # type: ignore[arg-type]
        if self._image_grid is not None:
            find_pixel_wcs(self._image_grid, selection, instrument)
        self.keep = find_kept_pixels(grid.shape, selection.mask, instrument.inverse_variance)
        self.transform = grid._build_transform(self.keep, options)
        self.map_noise = CurvedNoise.from_instrument(
            instrument, grid, self.transform, self.keep, stokes, self.lmax
        )
        margin = max(int(_DENSITY_FRACTION * self.lmax), compute_margin(self.lmax, _MIN_DENSITY_MARGIN))
        self.box = box = self._build_box(margin, 0)
        self.simulation_box = self._build_box(
            *(compute_margin(self.lmax, each) for each in (SIMULATION_MARGIN, _SIMULATION_RING_MARGIN))
        )
        self.basis = StokesBasis(box, stokes)
        if history is None:
            history = [instrument.beam, Filter(self.transform.tabulate_window(grid.band_limit))]
        self.history = (*history, *instrument.filters)
        check_history(self.history, instrument, box, stokes, self.lmax)

        self.cut = find_cut_modes(box, instrument, selection)
        self.band = ((box.ell >= max(self.lmin, 2)) & (box.ell <= self.lmax) & ~self.cut).astype(float)
        if not self.band.any():
            raise ValueError(f"the cuts leave no modes between lmin {self.lmin:g} and lmax {self.lmax:g}")
        self.transfer = multiply_filter_responses(self.history, box.ly, box.lx)
        small_scales = compute_small_scale_power(components, self._fiducial, stokes, box.lmax, box.lmax)
        emission = scale_values(self.transfer**2, self.basis.extract_diagonal(small_scales))
        noise = self.map_noise.evaluate_spectrum(box)
        if not np.all(noise[..., self.band > 0] > 0):
            raise ValueError("the noise spectrum must be positive between lmin and lmax")
        self.noise = (noise + emission) / box.pixel_area
        self._checked_checksum: int | None = None

    @cached_property
    def sky_fraction(self) -> float:
        """The unmasked fraction of the sphere."""
        return float(np.sum(self.keep * self.transform.areas) / (4 * np.pi))

    @property
    def area_deg2(self) -> float:
        """The unmasked area, in square degrees."""
        return 4 * np.pi * self.sky_fraction * np.degrees(1) ** 2

    @property
    def map_shape(self) -> tuple[int, ...]:
        """The shape of the map, with a leading axis of Stokes parameters if it is polarised."""
        return (*self.basis.leading_shape, *self.grid.shape)

    @cached_property
    def response(self) -> np.ndarray:
        """`transfer`, times the matrices of any `Mixing` in `history`."""
        return multiply_responses(self.history, self.box.ly, self.box.lx)

    @cached_property
    def observed_sky_power(self) -> np.ndarray:
        """The fiducial C_l of each field in the map, without noise, by multipole up to its band limit."""
        grid = RingGrid(self.grid.band_limit)
        basis = StokesBasis(grid, self.geometry.stokes)
        power = compute_small_scale_power(self._components, self._fiducial, basis.stokes, 0, grid.lmax)
        transfer = multiply_filter_responses(self.history, grid.ly, grid.lx)
        return scale_values(transfer**2, basis.extract_diagonal(power))[..., 0, :]

    def build_response(self, history: Sequence[Operator]) -> CurvedResponse:
        """Return A, from the modes of the sky on `box` to the data vector, for this `history`."""
        return CurvedResponse(self, OperatorChain(self.box, history))

    def synthesize_map(self, modes: Array, box: RingGrid | None = None) -> Array:
        """Return the map of modes on `box`, which by default is the density's."""
        return self.transform.synthesize(modes * (box or self.box).pixel_area ** 0.5)

    def analyse_map(self, pixels: ArrayLike) -> Array:
        """Return the modes on `box` of a masked map, by a sum over its pixels."""
        return self.compute_modes(mask_pixels(self.keep, jnp.asarray(pixels, float)))

    def compute_modes(self, pixels: Array) -> Array:
        """Return `analyse_map` without the mask, for a map that is 0 far from the footprint."""
        weights = cast_to_default_dtype(self.transform.areas / self.box.pixel_area**0.5)
        return self.transform.project(scale_values(weights, pixels), self.box.lmax)

    def smooth_mask(self, width: float) -> Array:
        """Return the modes of `keep`, smoothed by a Gaussian of this standard deviation in radians."""
        kernel = cast_to_default_dtype(np.exp(-self.box.squared_wavenumber * width**2 / 2))
        return kernel * self.analyse_map(jnp.ones(self.grid.shape))

    def compute_data_vector(self, pixels: ArrayLike) -> Array:
        """Return the masked and bandpassed modes of a map, with the masked noise filled in."""
        modes = self.analyse_map(pixels)
        if self.selection.noise_fill_seed is not None and not self.keep.all():
            key = jax.random.fold_in(jax.random.key(self.selection.noise_fill_seed), RandomStream.NOISE_FILL)
            rms = cast_to_default_dtype(np.sqrt(self.noise))
            noise = rms * draw_white_modes(key, self.basis.leading_shape, self.box.lmax)
            modes += noise - self.analyse_map(self.synthesize_map(noise))
        return scale_values(cast_to_default_dtype(self.band), modes)

    def draw_sky_map(
        self, key: Array, sky: Array, box: RingGrid, history: Sequence[Operator], spectra: SpectrumTables
    ) -> Array:
        """Return the map of the modes `sky` on `box`, and of a draw of the smaller scales, without noise."""
        grid, stokes = RingGrid(self._sky_band_limit), self.geometry.stokes
        power = compute_small_scale_power(self._components, spectra, stokes, box.lmax, grid.lmax)
        # The root of zero has no derivative.
        root = factorise_matrices(power if self.basis.is_polarised else power + 1e-30)
        modes = multiply_modes(root, draw_white_modes(key, self.basis.leading_shape, grid.lmax))
        modes += resize_modes(sky, grid.lmax) * box.pixel_area**0.5
        return self.transform.observe(OperatorChain(grid, history).apply(modes))

    def rotate_to_grid(self, pixels: Any) -> Any:
        """Return a map unchanged, since modes on the sphere refer to no axes."""
        return pixels

    rotate_from_grid = rotate_to_grid

    def check_map(self, pixels: ArrayLike) -> None:
        """Raise `ValueError` unless a map is an observed sky in uK. Only a traced one's shape is checked."""
        if np.shape(pixels) != self.map_shape:
            raise ValueError(
                f"the map has shape {np.shape(pixels)}, but {self.geometry.stokes} on these pixels has "
                f"{self.map_shape}"
            )
        if isinstance(pixels, jax.core.Tracer):
            return
        values = convert_real_array(pixels, "the map", dtype=np.float32)
        if self._image_grid is not None and (wcs := get_celestial_wcs(pixels)) is not None:
            check_same_pixels(wcs, self.grid.wcs, self._image_grid, "the map")
        # An engine traces its model many times with one map.
        checksum = zlib.crc32(np.ascontiguousarray(values))
        if checksum != self._checked_checksum:
            self._check_planes(values.reshape(-1, *self.grid.shape))
            self._checked_checksum = checksum

    def _check_planes(self, planes: np.ndarray) -> None:
        power = (self.observed_sky_power + self.map_noise.spectra).reshape(len(planes), -1)
        variances = power[:, 2:] @ (2 * np.arange(2, power.shape[1]) + 1) / (4 * np.pi)
        if self.basis.is_polarised:
            variances[-2:] = variances[-2:].mean()
        for letter, plane, variance in zip(self.geometry.stokes, planes, variances, strict=True):
            prefix = f"in Stokes {letter}, " if self.basis.is_polarised else ""
            if (is_invalid := self.keep & is_missing(plane)).any():
                position = self.transform.describe_pixel(int(np.argmax(is_invalid)))
                raise PixelError(
                    f"{prefix}the map has {is_invalid.sum()} NaN, infinite or missing pixels outside the "
                    f"mask, the first at {position}: mask them"
                )
            try:
                self.transform.check_values(
                    plane, self.keep, letter, self.map_noise.depth, float(np.sqrt(variance))
                )
            except ValueError as error:
                raise type(error)(f"{prefix}{error}") from None

    @property
    def _fiducial(self) -> SpectrumTables:
        return {name: component.fiducial for name, component in self._components.items()}

    @cached_property
    def _sky_band_limit(self) -> int:
        is_visible = self.observed_sky_power > _MIN_SIGNAL_TO_NOISE * self.map_noise.spectra
        return int(max(np.nonzero(is_visible)[-1].max(initial=0), min(self.box.lmax, self.grid.band_limit)))

    def _build_box(self, margin: int, ring_margin: int) -> RingGrid:
        """Return the modes to `margin` above lmax, with the rings that the footprint needs."""
        whole = RingGrid(int(self.lmax) + margin, extra_multipoles=ring_margin)
        padding = _PADDING + (TAPER_ROW_COUNT + _PADDING_RING_COUNT) * np.pi / whole.sphere_ring_count
        colatitudes = self.transform.colatitudes
        limits = float(max(colatitudes.min() - padding, 0)), float(min(colatitudes.max() + padding, np.pi))
        return replace(whole, colatitude_range=limits)


def compute_margin(lmax: float, margin: tuple[float, int]) -> int:
    """Return the lesser of a fraction of `lmax` and a number of multipoles."""
    return int(min(margin[0] * lmax, margin[1]))


def _check_options(
    grid: SphericalPixels, selection: DataSelection, instrument: Instrument, history: Sequence[Operator]
) -> None:
    """Raise `ValueError` for an lmax that `grid` cannot resolve, or a description that is not isotropic."""
    if selection.lmax > grid.max_lmax:
        raise ValueError(
            f"lmax {selection.lmax:g} is above {grid.max_lmax:.0f}, the limit for these pixels: lower lmax"
        )
    responses = {
        name: getattr(instrument, name) for name in ("transfer", "noise_cl", "noise_cl_pol", "noise_cl_bb")
    }
    responses |= {
        f"history[{index}]": each.response for index, each in enumerate(history) if isinstance(each, Filter)
    }
    names = [
        f"an anisotropic {name}"
        for name, each in responses.items()
        if not _is_isotropic(each, selection.lmax)
    ]
    names += [name for name in ("splits", "noise_realisations") if getattr(instrument, name) is not None]
    names += [name for name in ("lx_min", "ly_min") if getattr(selection, name)]
    names += ["a Mask in history"] * any(isinstance(each, Mask) for each in history)
    names += ["fill_lmax"] * (selection.fill_lmax < np.inf)
    if names:
        raise ValueError(
            f"the curved sky does not take {names[0]}: give filters and noise spectra by multipole, and any "
            "depth as inverse_variance"
        )


def _is_isotropic(response: Any, lmax: float) -> bool:
    """Return whether a table or a function of (ly, lx) depends only on the multipole."""
    if not callable(response):
        return np.ndim(response) < 2
    ell, angle = np.linspace(2, lmax, 64)[:, None], np.linspace(0, np.pi, 7)[None, :]
    values = evaluate_response(response, ell * np.cos(angle), ell * np.sin(angle))
    return bool(np.allclose(values, values[:, :1], rtol=1e-3, atol=0))
