"""The NumPyro model of the maps of several frequency bands."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers

from skymuse.model._bands.band_set import BandSet, FieldValues
from skymuse.model._bands.foregrounds import (
    CLUSTERED_CIB,
    THERMAL_SZ,
    Emission,
    ForegroundComponent,
    build_default_foregrounds,
    sample_emission,
)
from skymuse.model._bands.observed_bands import BandState, ObservedBands
from skymuse.model._core import sites
from skymuse.model._core.arguments import convert_arguments, convert_real_array
from skymuse.model._curved.pixels import SphericalPixels
from skymuse.model._defaults import LMAX, LMIN, POLARISATION_ANGLE_STD_DEG
from skymuse.model._foregrounds.emission import REFERENCE_GHZ
from skymuse.model._geometry.filters import plane_table
from skymuse.model._geometry.flat_sky import FlatSky, cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import factorise_matrices, whiten_modes
from skymuse.model._lensing_model.grids import resolve_grid
from skymuse.model._lensing_model.model import LensingModel, check_component_names
from skymuse.model._observation.instrument import Instrument
from skymuse.model._observation.instrument_priors import (
    ANGLE_SITE,
    ANGLE_STEP_DEG,
    InstrumentPriors,
)
from skymuse.model._observation.masks import find_kept_pixels
from skymuse.model._sky.conventions import check_fiducial_convention
from skymuse.model._sky.fields import Field, gaussian_sky
from skymuse.model._sky.spectra import (
    FOREGROUND_LMAX,
    Spectra,
    fiducial_spectra,
    interpolate_spectrum,
    shift_to_wavenumbers,
)

MAX_BAND_COUNT = 8
GAIN_SITE, EFFICIENCY_SITE = "relative_gain", "relative_efficiency"
# The CMB measures relative gains far better than this.
_RELATIVE_GAIN_STD, _MAX_GAIN_STD = 0.05, 0.25
# A longer step would leak so much CMB into the differences of bands that their response was not linear.
_GAIN_STEP, _EFFICIENCY_STEP = 0.002, 0.01
_NOISE_ARGUMENTS = {"T": "noise_cl", "E": "noise_cl_pol", "B": "noise_cl_bb"}
_SINGLE_BAND_OPTIONS = ("history", "sky", "instrument_priors", "foreground_shape")
# The foreground of a band that has none, as a fraction of the default one. It must be positive.
_NEGLIGIBLE_FOREGROUND = 1e-6


class MultiBandModel(LensingModel):
    """The NumPyro model of maps d_b = gain_b A_b (L(phi) T + sum over c of f_cb g_c) + noise_b.

    `LensingModel` builds it from a list of instruments. The band is the first axis of its data. The
    attributes that it inherits describe the minimum-variance combination of the bands, without foregrounds.
    Foregrounds are unpolarised. Each band of a polarised model has its own angle, under a prior of 2 degrees.
    For simulations of temperature, `with_sky` takes a function that returns the lensed CMB plus the
    foregrounds of every band, of shape (bands, rows, columns).

    Parameters
    ----------
    grid : FlatSky or pixell.enmap.ndmap
        The pixels of every band, or a map whose WCS gives them.
    instrument : sequence of Instrument
        That of each band, from 2 to 8, with its `frequency_ghz`. Noise is given by a level, a spectrum or an
        inverse variance.
    mask : array_like, shape (rows, columns) or (bands, rows, columns), optional
        1 for keep. A pixel that any band lacks is dropped from all.
    foregrounds : bool
        False leaves out the default components: "TSZ", "KSZ", "CIB_CLUSTERED", "CIB_POISSON" and "RADIO".
    components : sequence of ForegroundComponent
        Further foregrounds. One with the name of a default component replaces it.
    noise_correlation : array_like, shape (bands, bands) or (bands, bands, multipoles), optional
        The correlation coefficients of the bands' temperature noise. By default it is independent.
    gain_std : array_like, shape (bands,), optional
        The standard deviation of the prior on each band's ``relative_gain``, or 0 to fix it at 1. At least
        one is fixed, and sets the calibration. By default that is the band nearest to 150 GHz, and the others
        have 0.05. With "TQU", ``relative_efficiency``, that of the polarisation, has the same prior.
    **options
        Those of `LensingModel`, except `history`, `sky`, `instrument_priors` and `foreground_shape`. The
        foreground of `fiducial` is not used.

    Attributes
    ----------
    foregrounds : dict of str to ForegroundComponent
        The foreground components, by name.
    bands : BandSet
        The bands' responses and noise.
    band_models : list of LensingModel
        The model of each band alone, with its total fiducial foreground.
    reference_index : int
        The band whose beam the combination has.

    Raises
    ------
    ValueError
        If an argument is out of range, does not match the grid, or is not supported for several bands.

    Examples
    --------
    >>> model = MultiBandModel(FlatSky((32, 32), 2.25), [Instrument.spt3g(band) for band in (95, 150, 220)])
    >>> list(model.foregrounds)
    ['TSZ', 'KSZ', 'CIB_CLUSTERED', 'CIB_POISSON', 'RADIO']
    """

    @convert_arguments
    def __init__(
        self,
        grid: FlatSky | np.ndarray,
        instrument: Sequence[Instrument],
        *,
        mask: ArrayLike | None = None,
        foregrounds: bool = True,
        components: Sequence[ForegroundComponent] = (),
        noise_correlation: ArrayLike | None = None,
        gain_std: ArrayLike | None = None,
        **options: Any,
    ) -> None:
        grid, instruments = resolve_grid(grid, False, None, None), list(instrument)
        _check_bands(grid, instruments, options)
        self.frequencies_ghz = np.array([each.frequency_ghz for each in instruments], float)
        self.reference_index = int(np.argmin(np.nan_to_num(np.abs(self.frequencies_ghz - REFERENCE_GHZ))))
        self.gain_std = _check_gain_std(gain_std, len(instruments), self.reference_index)
        band_limits = options.get("lmin", LMIN), options.get("lmax") or LMAX
        has_temperature = options.get("stokes") != "QU"
        if (components or noise_correlation is not None) and not has_temperature:
            raise ValueError(
                "components and noise_correlation are of the temperature, which a map of QU lacks"
            )
        self.foregrounds = _collect_foregrounds(foregrounds and has_temperature, components, *band_limits)
        fiducial = options.pop("fiducial", None) or fiducial_spectra()
        options["mask"] = _intersect_masks(grid, mask, instruments)

        with handlers.block(), jax.ensure_compile_time_eval():
            emission = handlers.seed(sample_emission, 0)(self.foregrounds, self.frequencies_ghz)
        band_spectra = np.asarray(emission.compute_band_spectra(len(instruments)), float)
        options["spherical"] = False
        self.band_models = [
            _build_band_model(grid, each, index, fiducial, band_spectra[index, index], options)
            for index, each in enumerate(instruments)
        ]
        observations = [model.observation for model in self.band_models]
        cmb_spectra = {name: each.fiducial for name, each in self.band_models[0].components.items()}
        self.bands = BandSet(observations, noise_correlation, cmb_spectra, band_spectra)
        unfiltered = replace(instruments[self.reference_index], transfer=None, deconvolved=False)
        options["history"] = unfiltered.build_history(grid, options.get("pixel_window", True))
        options["instrument_priors"] = InstrumentPriors(polarisation_angle_deg=0)
        super().__init__(
            grid, self._build_combined_instrument(), fiducial=fiducial, foregrounds=False, **options
        )
        check_component_names([*self.components.values(), *self.foregrounds.values()])
        self.foreground_fields = {
            name: Field(self.bands.box, each.fiducial) for name, each in self.foregrounds.items()
        }

    def __call__(self, data: ArrayLike | None = None) -> None:
        """Run the NumPyro program.

        Parameters
        ----------
        data : array_like, shape (bands, ..., rows, columns), optional
            The observed maps, in uK of CMB temperature.

        Raises
        ------
        ValueError
            If `data` cannot be the bands' maps on this grid.
        """
        # The single-band program samples the CMB and phi. Its observed site is replaced.
        with (
            handlers.block(hide=["data"]),
            handlers.trace() as trace,
            handlers.substitute(data={"data": 0.0}),
        ):
            super().__call__()
        cmb = trace["data"]["fn"]
        with sites.mark_parameters():
            state = BandState(self._sample_emission(), self._sample_gains(), self._sample_phases())
        has_fields = cmb.request is None and self.foregrounds and self.sky is gaussian_sky
        foreground = self._sample_foreground_modes(state.emission) if has_fields else None
        if data is not None:
            self.bands.check_maps(data)
            data = data if isinstance(data, Array) else np.asarray(data, float)
        hints = {"is_calibrated": True, "check_value": self.bands.check_maps}
        numpyro.sample("data", ObservedBands(cmb, state, foreground), obs=data, infer=hints)

    def maps(self, latents: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """Convert the values of the latent sites to maps on the data's pixels.

        Parameters
        ----------
        latents : mapping of str to array_like
            Coefficients by site, such as `Result.latents`.

        Returns
        -------
        dict of str to numpy.ndarray, each of shape (rows, columns)
            Those of `LensingModel.maps`, and each foreground in uK, for a scaling of 1 and no beam.
        """
        maps = {
            site: np.asarray(self.observation.crop_map(field.to_map(jnp.asarray(latents[site]))))
            for name, field in self.foreground_fields.items()
            if (site := self.foregrounds[name].site) in latents
        }
        return super().maps(latents) | maps

    @property
    def has_temperature_foreground(self) -> bool:
        """Whether the temperature includes a foreground."""
        return bool(self.foregrounds)

    @cached_property
    def relative_transfers(self) -> np.ndarray:
        """Each band's transfer function over the reference band's, of shape (bands, *box.ell.shape)."""
        transfers = self.bands.transfers
        reference = np.broadcast_to(transfers[self.reference_index], transfers.shape)
        return np.divide(transfers, reference, out=np.ones_like(transfers), where=reference != 0)

    def _build_combined_instrument(self) -> Instrument:
        """Return the reference band's instrument, with the noise of the minimum-variance combination."""
        box = self.bands.box
        noise_spectra: dict[str, Any] = {}
        for field, noise in self.bands.noise.items():
            whitened = whiten_modes(factorise_matrices(noise), self.relative_transfers)
            noise_spectra[_NOISE_ARGUMENTS[field]] = plane_table(
                box, box.pixel_area / np.sum(whitened**2, axis=0)
            )
        reference = self.bands.observations[self.reference_index].instrument
        kept_names = ("beam_arcmin", "beam_table", "transfer", "deconvolved")
        return Instrument(**noise_spectra, **{name: getattr(reference, name) for name in kept_names})

    def _sample_emission(self) -> Emission:
        emission = sample_emission(self.foregrounds, self.frequencies_ghz)
        if not self.curved:
            return emission
        spectra, cross_spectrum = jax.tree.map(
            shift_to_wavenumbers, (emission.spectra, emission.cross_spectrum)
        )
        return emission._replace(spectra=spectra, cross_spectrum=cross_spectrum)

    def _sample_gains(self) -> FieldValues:
        """Sample the free gains and efficiencies, and return the factors of all bands by field."""
        gains = self._sample_factors(GAIN_SITE)
        polarised = gains * self._sample_factors(EFFICIENCY_SITE) if self.stokes == "TQU" else gains
        return {field: gains if field == "T" else polarised for field in self.bands.basis.fields}

    def _sample_factors(self, site: str) -> Array:
        """Sample `site` for the bands with a `gain_std`, and return it with 1 for the others."""
        factors, indices = jnp.ones(self.bands.count), np.flatnonzero(self.gain_std)
        if not indices.size:
            return factors
        labels = [f"band {index + 1}" for index in indices]
        step = _GAIN_STEP if site == GAIN_SITE else _EFFICIENCY_STEP
        return factors.at[indices].set(
            sites.sample_nominal_normal(site, 1.0, self.gain_std[indices], labels, difference_step=step)
        )

    def _sample_phases(self) -> Array:
        """Sample each band's polarisation angle, and return its rotation of E + iB on the grid."""
        if self.stokes == "T":
            return jnp.zeros(self.bands.count)
        labels = [f"band {index + 1}" for index in range(self.bands.count)]
        angles_deg = sites.sample_nominal_normal(
            ANGLE_SITE, 0.0, POLARISATION_ANGLE_STD_DEG, labels, difference_step=ANGLE_STEP_DEG, linear=True
        )
        return 2 * self.observation.geometry.handedness * jnp.radians(angles_deg)

    def _sample_foreground_modes(self, emission: Emission) -> Array:
        """Sample each component's field, and return the modes of their sum in each band."""
        box = self.bands.box
        modes: dict[str, Array] = {}
        total = jnp.zeros((self.bands.count, *box.ell.shape), complex)
        for name in sorted(self.foregrounds, key=CLUSTERED_CIB.__eq__):
            field, spectrum = self.foreground_fields[name], emission.spectra[name]
            mean = jnp.zeros(())
            if name == CLUSTERED_CIB and emission.cross_spectrum is not None:
                power = emission.spectra[THERMAL_SZ]
                slope = emission.cross_spectrum / jnp.where(power > 0, power, jnp.inf)
                mean = field.from_modes(interpolate_spectrum(slope, box.ell) * modes[THERMAL_SZ])
                spectrum = spectrum - slope * emission.cross_spectrum
            prior = dist.Normal(mean, field.compute_std(spectrum)).to_event(1)
            modes[name] = field.to_modes(numpyro.sample(self.foregrounds[name].site, prior))
            total += evaluate_scalings(emission.scalings[name], box) * modes[name][None]
        return total


def evaluate_scalings(scalings: Array, box: FlatSky) -> Array:
    """Return factors of shape (bands, 1 or multipoles) in a shape that broadcasts with the bands' modes."""
    if scalings.shape[1] == 1:
        return scalings[:, :, None]
    return jnp.stack([interpolate_spectrum(cast_to_default_dtype(row), box.ell) for row in scalings])


def _check_bands(grid: FlatSky, instruments: list[Instrument], options: Mapping[str, Any]) -> None:
    """Raise a `ValueError` for anything that a model of several bands does not support."""
    if not (
        2 <= len(instruments) <= MAX_BAND_COUNT and all(isinstance(each, Instrument) for each in instruments)
    ):
        raise ValueError(f"give one Instrument, or a list of 2 to {MAX_BAND_COUNT} of them")
    unsupported = [name for name in _SINGLE_BAND_OPTIONS if name in options]
    if isinstance(grid, SphericalPixels) or options.get("spherical"):
        unsupported.append("the curved sky")
    if grid.resampling is not None:
        unsupported.append("a reprojected grid")
    for instrument in instruments:
        unsupported += [
            name for name in ("splits", "noise_realisations") if getattr(instrument, name) is not None
        ]
    if unsupported:
        raise ValueError(f"a model of several bands does not support {unsupported[0]}")


def _check_gain_std(gain_std: ArrayLike | None, band_count: int, reference_index: int) -> np.ndarray:
    if gain_std is None:
        return _RELATIVE_GAIN_STD * (np.arange(band_count) != reference_index)
    stds = convert_real_array(gain_std, "gain_std")
    if stds.shape != (band_count,) or not np.all((stds >= 0) & (stds <= _MAX_GAIN_STD)):
        raise ValueError(f"gain_std must hold {band_count} numbers from 0 to {_MAX_GAIN_STD}, got {stds}")
    if stds.all():
        raise ValueError(
            "gain_std must be 0 for the band that sets the calibration: give the error of that to `cosmology`"
        )
    return stds


def _collect_foregrounds(
    has_defaults: bool, components: Sequence[ForegroundComponent], lmin: float, lmax: float
) -> dict[str, ForegroundComponent]:
    """Return the default components and `components` by name, each with its bins."""
    if not all(isinstance(each, ForegroundComponent) for each in components):
        raise ValueError("with several bands, each of components must be a ForegroundComponent")
    if len({each.name for each in components}) < len(components):
        raise ValueError("each of components needs its own name")
    defaults = build_default_foregrounds(lmin, lmax) if has_defaults else []
    collected = {
        each.name: replace(each, edges=each.edges or (lmin, lmax)) for each in (*defaults, *components)
    }
    for name, component in collected.items():
        check_fiducial_convention(name, component.fiducial, lmax)
        if not all(lmin < edge < lmax for edge in component.edges[1:-1]):
            raise ValueError(f"a {name} bin lies wholly outside lmin {lmin:g} to lmax {lmax:g}")
    return collected


def _intersect_masks(grid: FlatSky, mask: ArrayLike | None, instruments: list[Instrument]) -> np.ndarray:
    """Return 1 for the pixels that every band keeps."""
    masks: Any = [None] * len(instruments)
    if mask is not None:
        masks = np.nan_to_num(convert_real_array(mask, "the mask"))
        if masks.shape not in (grid.shape, (len(instruments), *grid.shape)):
            raise ValueError(
                f"the mask has shape {masks.shape}, but there are {len(instruments)} bands of {grid.shape}"
            )
        masks = np.broadcast_to(masks, (len(instruments), *grid.shape))
    pairs = zip(masks, instruments, strict=True)
    kept = [
        find_kept_pixels(grid.shape, weights, instrument.inverse_variance) for weights, instrument in pairs
    ]
    return np.all(kept, axis=0).astype(float)


def _build_band_model(
    grid: FlatSky,
    instrument: Instrument,
    index: int,
    fiducial: Spectra,
    foreground: np.ndarray,
    options: Mapping[str, Any],
) -> LensingModel:
    """Return the model of one band alone, whose fiducial foreground is `foreground`."""
    floor = _NEGLIGIBLE_FOREGROUND * fiducial_spectra().fg
    total = interpolate_spectrum(foreground, np.arange(FOREGROUND_LMAX + 1)) + floor
    seed = options.get("noise_fill_seed", 0)
    overrides = {"noise_fill_seed": None if seed is None else MAX_BAND_COUNT * seed + index, "spectra": None}
    return LensingModel(grid, instrument, fiducial=fiducial._replace(fg=total), **{**options, **overrides})
