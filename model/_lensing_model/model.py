"""The NumPyro model of a lensed CMB map with foregrounds."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers

from skymuse.model._core import sites
from skymuse.model._core.arguments import convert_arguments, convert_real_array
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._curved.observation import SIMULATION_MARGIN, CurvedObservation, compute_margin
from skymuse.model._curved.pixels import PixelOptions, SphericalPixels
from skymuse.model._defaults import APODISATION_DEG, FOREGROUND_SHAPE, LMAX, LMIN, Stokes, StokesFrame
from skymuse.model._geometry.flat_sky import FlatSky, cast_to_default_dtype
from skymuse.model._geometry.sky_coordinates import distortion_of, get_celestial_wcs
from skymuse.model._geometry.stokes import FIELDS_BY_STOKES
from skymuse.model._geometry.stokes_frame import build_frame_rotation
from skymuse.model._lensing import DEFAULT_LENSING, LensingMethod
from skymuse.model._lensing_model import super_sample
from skymuse.model._lensing_model.grids import resolve_grid
from skymuse.model._lensing_model.history import History, build_reference_history
from skymuse.model._lensing_model.observed_map import ObservedMap, ObservedSphere, ParameterState
from skymuse.model._observation.instrument import Instrument
from skymuse.model._observation.instrument_priors import (
    InstrumentPriors,
    check_instrument_priors,
    has_free_parameters,
    sample_instrument_errors,
)
from skymuse.model._observation.observation import DataSelection, MapGeometry, Observation
from skymuse.model._sky.bins import Bins
from skymuse.model._sky.components import SkyComponent, build_standard_components
from skymuse.model._sky.conventions import check_fiducial_convention
from skymuse.model._sky.fields import SkyFields, gaussian_sky
from skymuse.model._sky.foreground_shape import ShapeOption, build_foreground_shape
from skymuse.model._sky.spectra import (
    B_MODES,
    CMB,
    CROSS,
    E_MODES,
    FOREGROUND,
    POTENTIAL,
    PolarisationSpectra,
    Spectra,
    SpectrumTables,
    convert_to_spectra,
    convert_to_tables,
    fiducial_polarisation,
    fiducial_spectra,
    interpolate_spectrum,
    limit_cross_spectrum,
    shift_to_wavenumbers,
)

SkyFunction = Callable[[SkyFields, Spectra], Array]

# Lensing moves power into the band from about this many multipoles above it.
_TABLE_MARGIN = 1000
_LENSING_SITES = ("phi", super_sample.CONVERGENCE_SITE)
_RESERVED_SITES = ("data", "kappa")


class LensingModel:
    """The NumPyro model of a map d = A (L(phi) T + g + further components) + noise.

    Call it with ``data=`` a map in uK for the density, or without to simulate. Its sites are the
    parameters, then the Gaussian fields ``T``, ``phi``, ``g``, ``E`` and ``B`` that it has, and then
    ``data``.

    Parameters
    ----------
    grid : FlatSky, HealpixSky, ProjectedSky or pixell.enmap.ndmap
        The map's pixels, or a map whose WCS gives them. A `HealpixSky` selects the curved sky, and its
        (12 nside^2,) replaces (rows, columns) in every shape.
    instrument : Instrument
        Its beam, filtering and noise. A list of them gives a `MultiBandModel`.
    stokes : {"T", "QU", "TQU"}
        The map's Stokes parameters. A polarised map has shape (2 or 3, rows, columns), with the signs of
        HEALPix (COSMO): negate a U that has the IAU's sign.
    stokes_frame : {"north", "grid"}, optional
        Whether positive Q is along the local meridian, or along the grid's columns. It is required if the
        grid's WCS tells them apart.
    mask : array_like, shape (rows, columns), optional
        1 for keep. Pixels of weight under a half are dropped, and the rest count in full.
    lmin, lmax : float
        The range of the map's multipoles that is used. The default `lmax` is 3000, or on the curved sky the
        pixels' limit if that is lower.
    lx_min, ly_min : float
        Modes with a smaller absolute lx or ly are not used. The x axis runs along a row.
    bins : Bins, optional
        The bins of each spectrum. By default `Bins.for_area`, or `Bins.for_sphere` on the curved sky.
    fiducial : Spectra, optional
        The spectra that amplitudes scale. By default `fiducial_spectra()`.
    polarisation : PolarisationSpectra, optional
        The fiducial EE, TE and any BB. By default `fiducial_polarisation()`, which has no BB.
    instrument_priors : InstrumentPriors, optional
        The instrument's fitted parameters. By default there is one, the angle of a polarised map.
    foregrounds : bool
        False leaves out g, which is unpolarised.
    foreground_shape : {"fitted", "fixed"} or float
        "fitted" adds the site ``FG_shape``: the slope and curvature of the foreground spectrum relative
        to the fiducial, under a wide normal prior. A number is that prior's standard deviation, and "fixed"
        omits the site. It has no effect with `spectra`.
    components : sequence of SkyComponent
        Further Gaussian fields, such as a second foreground.
    pixel_window : bool
        Whether each pixel holds the average of the sky over it.
    history : sequence of operators, or callable, optional
        The operators between sky and map, first to last, in place of beam and pixel window. It may be a
        NumPyro function that returns them, whose sites, such as a gain, are then parameters.
    periodic : bool
        True only for a simulation whose opposite edges join.
    curved : bool, optional
        True for a map of the sphere, and False for a flat simulation. By default it is True if there is a
        `distortion`.
    spherical : bool, optional
        Whether an image with a WCS is fitted on the curved sky, as a `ProjectedSky`. By default it is if
        over 2000 square degrees are unmasked, or if it is too distorted for a flat grid.
    distortion : array_like, shape (3, rows, columns), optional
        How the projection stretches multipoles, which only simulations include. By default it follows from
        the grid's WCS, unless `periodic` is True or `curved` is False.
    fill_lmax : float
        Gaps are filled mainly from multipoles below this: for a map that was filtered after inpainting.
    apodisation_deg : float
        The width of the taper at the map's border, in degrees.
    super_sample_width : float or None
        The standard deviation of the prior on the map's mean convergence, or None for no such prior.
    noise_fill_seed : int or None
        The seed of the noise that the density adds where masks removed it, or None to add none.
    lensing : SplineLensing or LenseFlow
        How maps are lensed.
    spectra : callable, optional
        A NumPyro function from the fiducial `Spectra` to the sky's. Its sites replace the amplitudes.
    sky : callable
        A NumPyro function that samples T, phi and g and returns the sky's map, as `gaussian_sky` does.

    Attributes
    ----------
    grid : FlatSky, HealpixSky or ProjectedSky
        The map's pixels.
    bins : Bins
        The bins of each spectrum.
    fiducial : Spectra
        The fiducial TT, PP and FG.
    polarisation : PolarisationSpectra
        The fiducial EE, TE and BB.
    components : dict of str to SkyComponent
        The spectra that the map has, by name: "TT", "PP", "FG", "EE", "TE", "BB" and any others.
    observation : Observation
        The map's response and noise. Its `area_deg2` is the unmasked area.

    Raises
    ------
    ValueError
        If an argument is out of range, or does not match the grid.

    Examples
    --------
    >>> model = LensingModel(FlatSky((32, 32), 2.25), Instrument(4.0, 1.3))
    >>> list(model.components)
    ['TT', 'PP', 'FG']
    """

    @convert_arguments
    def __init__(
        self,
        grid: FlatSky | SphericalPixels | np.ndarray,
        instrument: Instrument,
        *,
        stokes: Stokes = "T",
        stokes_frame: StokesFrame | None = None,
        mask: ArrayLike | None = None,
        lmin: float = LMIN,
        lmax: float | None = None,
        lx_min: float = 0,
        ly_min: float = 0,
        bins: Bins | None = None,
        fiducial: Spectra | None = None,
        polarisation: PolarisationSpectra | None = None,
        instrument_priors: InstrumentPriors | None = None,
        foregrounds: bool = True,
        foreground_shape: ShapeOption = FOREGROUND_SHAPE,
        components: Sequence[SkyComponent] = (),
        pixel_window: bool = True,
        history: History | None = None,
        periodic: bool = False,
        curved: bool | None = None,
        spherical: bool | None = None,
        distortion: np.ndarray | None = None,
        fill_lmax: float = np.inf,
        apodisation_deg: float = APODISATION_DEG,
        super_sample_width: float | None = 1e-3,
        noise_fill_seed: int | None = 0,
        lensing: LensingMethod = DEFAULT_LENSING,
        spectra: Callable[[Spectra], Spectra] | None = None,
        sky: SkyFunction = gaussian_sky,
    ) -> None:
        if stokes not in FIELDS_BY_STOKES:
            raise ValueError(f"stokes must be one of {tuple(FIELDS_BY_STOKES)}, not {stokes!r}")
        self.stokes = stokes
        weights = None if mask is None else np.nan_to_num(convert_real_array(mask, "the mask"))
        if spherical is None and (periodic or curved is False or distortion is not None):
            spherical = False
        self.grid = grid = resolve_grid(grid, spherical, weights, instrument.inverse_variance)
        if lmax is None:
            lmax = grid.limit_lmax(LMAX) if self.is_spherical else LMAX
        if grid.resampling is not None:
            if periodic:
                raise ValueError("a map that was reprojected is not periodic: give its pixel_arcmin instead")
            grid.resampling.check_lmax(lmax)
            instrument = replace(instrument, resampling=grid.resampling)
            fill_lmax = min(fill_lmax, grid.resampling.fill_lmax)
            curved = curved is None or curved
        is_flat = periodic or (curved is not None and not curved)
        if self.is_spherical and (is_flat or distortion is not None):
            raise ValueError("the curved sky takes none of periodic, curved=False and distortion")
        if distortion is None and grid.wcs is not None and not (is_flat or self.is_spherical):
            distortion = distortion_of(grid.wcs, grid)
        self.curved = self.is_spherical or (distortion is not None if curved is None else curved)

        selection = DataSelection(
            weights,
            get_celestial_wcs(mask),
            lmin,
            lmax,
            lx_min,
            ly_min,
            fill_lmax,
            apodisation_deg,
            noise_fill_seed,
        )
        fiducial = fiducial_spectra() if fiducial is None else fiducial
        fiducial = fiducial if foregrounds and stokes != "QU" else fiducial._replace(fg=None)
        self.polarisation = polarisation or fiducial_polarisation()
        self.instrument_priors = instrument_priors or InstrumentPriors()
        check_instrument_priors(self.instrument_priors, stokes, lmax)
        self._extra_components = [replace(each, edges=each.edges or (lmin, lmax)) for each in components]
        self._spectra_function = spectra
        self._shape_option = foreground_shape
        self._lensing = lensing
        self._history_function = history if callable(history) else None
        reference_history = None if history is None else build_reference_history(history)
        # The bins depend on the observation's area, and the observation does not depend on them.
        initial_components = self._collect_components(fiducial, Bins.for_area(1.0, lmin, lmax), lmax)
        self.observation: Any
        if isinstance(grid, SphericalPixels):
            if self.instrument_priors.leakage:
                raise ValueError("leakage from T is fitted only on the flat sky")
            self.observation = CurvedObservation(
                grid,
                PixelOptions(stokes, stokes_frame, instrument.binning, pixel_window and history is None),
                selection,
                instrument,
                reference_history,
                initial_components,
            )
        else:
            frame_rotation = build_frame_rotation(grid, stokes, stokes_frame, is_flat)
            self.observation = Observation(
                MapGeometry(grid, periodic, is_flat, distortion, stokes, frame_rotation),
                selection,
                instrument,
                instrument.build_history(grid, pixel_window)
                if reference_history is None
                else [*reference_history, *instrument.filters],
                initial_components,
            )
        self.super_sample_width = None if periodic or self.is_spherical else super_sample_width
        choose_bins = Bins.for_sphere if self.is_spherical else Bins.for_area
        self._set_bins(fiducial, bins or choose_bins(self.observation.area_deg2, lmin, lmax))
        self._set_sky(sky)

    # `help` shows the signature of this method, so it takes that of the initialiser.
    @wraps(__init__)  # type: ignore[misc]
    def __new__(cls, grid: Any = None, instrument: Any = None, **_: Any) -> "LensingModel":
        if not isinstance(instrument, list | tuple):
            return super().__new__(cls)
        from skymuse.model._bands.model import MultiBandModel

        return super().__new__(cls if issubclass(cls, MultiBandModel) else MultiBandModel)

    def __call__(self, data: ArrayLike | None = None) -> None:
        """Run the NumPyro program.

        Parameters
        ----------
        data : array_like, shape (..., rows, columns), optional
            The observed map, in uK.

        Raises
        ------
        ValueError
            If `data` cannot be an observed map on this grid.
        """
        with sites.mark_parameters():
            spectra, history = self._sample_parameters()
        if self.curved and not self.is_spherical:
            spectra = {name: shift_to_wavenumbers(table) for name, table in spectra.items()}
        self._sample_map(ParameterState(spectra, history), data)

    def _sample_parameters(self) -> ParameterState:
        """Sample theta, and return the spectra, by multipole, and the operators that it gives."""
        given: dict[str, Any] = {}
        if self._spectra_function is not None:
            given = convert_to_tables(
                self._spectra_function(jax.tree.map(cast_to_default_dtype, self.fiducial))
            )
        spectra = {
            name: cast_to_default_dtype(given[name] if name in given else component.sample_spectrum())
            for name, component in self.components.items()
        }
        if self.foreground_shape is not None:
            spectra[FOREGROUND] = self.foreground_shape.apply(spectra[FOREGROUND])
        if CROSS in spectra:
            size = spectra[CROSS].size
            spectra[CROSS] = limit_cross_spectrum(
                spectra[CROSS], spectra[CMB][:size], spectra[E_MODES][:size]
            )
        history = self.observation.history
        if self._history_function is not None:
            history = (*self._history_function(), *self.observation.instrument.filters)
        return ParameterState(
            spectra, [*sample_instrument_errors(self.instrument_priors, self.observation.geometry), *history]
        )

    def _sample_map(self, state: ParameterState, data: ArrayLike | None) -> None:
        """Sample the fields given the parameters, and then the map given the fields."""
        observation = self.observation
        request = sites.get_simulation_request()
        fields, spectra = self.fields, state.spectra
        if request is not None and not observation.geometry.periodic:
            fields = self._simulation_fields
            if not self.is_spherical:
                spectra = super_sample.sample_magnified_spectra(fields.grid, self.components, spectra)
        with handlers.trace() as latents:
            sky = self._sample_sky(fields, spectra)
        if request is None and self.super_sample_width is not None and "phi" in latents:
            phi = fields.pp.to_modes(latents["phi"]["value"])
            weights = cast_to_default_dtype(self.super_sample_weights)
            log_prior = super_sample.compute_super_sample_log_prior(fields.grid, weights, phi)
            sites.add_density_only_factor("super_sample", log_prior)

        if data is not None:
            observation.check_map(data)
            data = data if isinstance(data, Array) else np.asarray(data, float)
        hints = {
            "is_calibrated": True,
            "realisations": observation.map_noise.realisations,
            "check_value": observation.check_map,
        }
        distribution_type = ObservedSphere if self.is_spherical else ObservedMap
        numpyro.sample("data", distribution_type(self, state, sky, request), obs=data, infer=hints)

    def _sample_sky(self, fields: SkyFields, spectra: SpectrumTables) -> Array:
        """Return the modes of the sky."""
        if self.sky is gaussian_sky:
            return fields.sample_sky(spectra)
        sky = fields.grid.to_modes(self.sky(fields, convert_to_spectra(spectra)))
        extra_spectra = {component.name: spectra[component.name] for component in self._extra_components}
        return sky + fields.sample_sky(extra_spectra) if extra_spectra else sky

    def with_sky(self, sky: SkyFunction) -> "LensingModel":
        """Copy the model with another `sky`, such as a simulator's.

        Parameters
        ----------
        sky : callable
            A NumPyro function like `gaussian_sky`.

        Returns
        -------
        LensingModel
            A model with the same observation and parameters.

        Raises
        ------
        ValueError
            If the model is polarised, or has a further component that is lensed.
        """
        model = copy(self)
        model._set_sky(sky)
        return model

    def with_bins(self, bins: Bins) -> "LensingModel":
        """Copy the model with other bandpowers as the parameters of the standard spectra.

        Parameters
        ----------
        bins : Bins
            The new bins.

        Returns
        -------
        LensingModel
            A model with the same observation.

        Raises
        ------
        ValueError
            If a bin of any spectrum but PP lies wholly outside the fitted multipoles.
        """
        model = copy(self)
        model._spectra_function = None
        model._set_bins(self.fiducial, bins)
        model._set_sky(self.sky)
        return model

    def simulate(
        self, key: Array, parameters: Mapping[str, ArrayLike] | None = None
    ) -> dict[str, np.ndarray]:
        """Simulate a realistic observation.

        Parameters
        ----------
        key : jax.Array
            A random key.
        parameters : mapping of str to array_like, optional
            Values by site. One number serves for all bins. Amplitudes that are left out are 1, and sites
            with a proper prior are drawn from it.

        Returns
        -------
        dict of str to numpy.ndarray, each of shape (rows, columns)
            The observed map "data" in uK, with a leading axis of Stokes parameters if it is polarised, and
            the true maps that `maps` names.

        Raises
        ------
        ValueError
            If `parameters` names no site, has a wrong shape, or gives a negative spectrum.
        """
        values = {name: np.asarray(value, float) for name, value in (parameters or {}).items()}
        maps = jax.device_get(self._compiled_draw(key, values))
        if not np.all(np.isfinite(maps["data"])):
            raise ValueError(f"the parameters {parameters} give a spectrum that is negative or not finite")
        return maps

    @convert_arguments
    def draw(
        self,
        key: Array,
        parameters: Mapping[str, ArrayLike],
        lens_key: Array | None = None,
        noise: Array | None = None,
    ) -> dict[str, Array]:
        """Simulate an observation as `simulate` does, under `jax.jit` or `jax.vmap`.

        Parameters
        ----------
        key : jax.Array
            A random key.
        parameters : mapping of str to array_like
            Values by site.
        lens_key : jax.Array, optional
            A key for the lensing potential alone. Draws that share it share their lensing.
        noise : jax.Array, shape (rows, columns), optional
            One of the instrument's noise realisations, in uK. By default Gaussian noise is drawn.

        Returns
        -------
        dict of str to jax.Array, each of shape (rows, columns)
            The maps that `simulate` returns.

        Raises
        ------
        ValueError
            If `parameters` names no site, or has a wrong shape.
        """

        def choose_value(site: dict[str, Any]) -> Array | None:
            name, distribution = site["name"], site.get("fn")
            if distribution is None:
                return None
            if lens_key is not None and name in _LENSING_SITES:
                return distribution.sample(jax.random.fold_in(lens_key, _LENSING_SITES.index(name)))
            if name not in parameters:
                return None
            value = jnp.asarray(parameters[name], float)
            if value.shape not in ((), distribution.shape()):
                raise ValueError(f"'{name}' has shape {distribution.shape()}, but was given {value.shape}")
            return jnp.broadcast_to(value, distribution.shape())

        program = handlers.substitute(sites.realistic(self, noise), substitute_fn=choose_value)
        trace = handlers.trace(handlers.seed(program, key)).get_trace()
        if unknown := sorted(parameters.keys() - trace.keys()):
            raise ValueError(f"the model has no site '{unknown[0]}'")
        values = {name: site["value"] for name, site in trace.items()}
        return {"data": values["data"], **self._build_true_maps(values)}

    @convert_arguments
    def maps(self, latents: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """Convert the values of the latent sites to maps on the data's pixels.

        Parameters
        ----------
        latents : mapping of str to array_like
            Coefficients by site, such as `Result.latents`.

        Returns
        -------
        dict of str to numpy.ndarray, each of shape (rows, columns)
            "T", "g", "E" and "B" in uK, "phi" in rad^2, the convergence "kappa", and a map for each
            further component.
        """
        return jax.device_get(jax.jit(partial(self._build_maps, self.fields))(dict(latents)))

    @property
    def is_spherical(self) -> bool:
        """Whether the model uses the curved sky."""
        return isinstance(self.grid, SphericalPixels)

    @property
    def binned_components(self) -> dict[str, SkyComponent]:
        """The components whose parameters are bandpowers, by name."""
        replaced = convert_to_tables(self.fiducial) if self._spectra_function else {}
        return {
            name: each
            for name, each in self.components.items()
            if each.spectrum is None and name not in replaced
        }

    @property
    def has_temperature_foreground(self) -> bool:
        """Whether the temperature includes an extragalactic foreground."""
        return FOREGROUND in self.components

    @property
    def has_sampled_history(self) -> bool:
        """Whether the operators between sky and map hold parameters."""
        return self.has_history_function or has_free_parameters(self.instrument_priors, self.stokes)

    @property
    def has_history_function(self) -> bool:
        """Whether `history` is a NumPyro function."""
        return self._history_function is not None

    @cached_property
    def super_sample_weights(self) -> np.ndarray:
        """The modes whose inner product with phi is the mean convergence over `super_sample_width`."""
        return super_sample.compute_super_sample_weights(self.observation, self.super_sample_width)

    @cached_property
    def _simulation_fields(self) -> SkyFields:
        return SkyFields(self.observation.simulation_box, self.components, self._lensing)

    def _build_true_maps(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """Return the maps that `maps` names, from the sites of a realistic simulation."""
        return self._build_maps(self._simulation_fields, values)

    def _build_maps(self, fields: SkyFields, latents: Mapping[str, Array]) -> dict[str, Array]:
        """Return maps by site on the data's pixels, with B in the sky's sign."""
        observation = self.observation
        signs = {
            each.site: observation.geometry.handedness
            for each in self.components.values()
            if each.field == "B"
        }
        return {
            site: signs.get(site, 1) * observation.synthesize_map(modes, fields.grid)
            for site, modes in fields._build_modes(latents).items()
        }

    def _collect_components(self, fiducial: Spectra, bins: Bins, lmax: float) -> dict[str, SkyComponent]:
        tables = convert_to_tables(fiducial) | convert_to_tables(self.polarisation)
        standard = build_standard_components(tables, bins, self.stokes)
        margin = compute_margin(lmax, SIMULATION_MARGIN) if self.is_spherical else _TABLE_MARGIN
        for component in standard:
            needed = lmax + margin if component.is_lensed else lmax
            if component.name != B_MODES and not interpolate_spectrum(component.template, needed) > 0:
                raise ValueError(
                    f"the fiducial {component.name} must have power up to l = {needed:g} for lmax {lmax:g}"
                )
        for component in self._extra_components:
            if component.field not in FIELDS_BY_STOKES[self.stokes]:
                raise ValueError(
                    f"{component.name} is in {component.field}, which a map of {self.stokes} lacks"
                )
        components = [*standard, *self._extra_components]
        for component in components:
            check_fiducial_convention(component.name, component.fiducial, lmax)
        check_component_names(components)
        return {component.name: component for component in components}

    def _set_bins(self, fiducial: Spectra, bins: Bins) -> None:
        observation = self.observation
        lmin, lmax = observation.lmin, observation.lmax
        self.bins = bins
        self.components = self._collect_components(fiducial, bins, lmax)
        for name, component in self.components.items():
            if name != POTENTIAL and not all(lmin < edge < lmax for edge in component.edges[1:-1]):
                raise ValueError(f"a {name} bin lies wholly outside lmin {lmin:g} to lmax {lmax:g}")
        tables = {name: each.fiducial for name, each in self.components.items()}
        self.fiducial = convert_to_spectra(convert_to_tables(fiducial) | tables)
        self.fields = SkyFields(observation.box, self.components, self._lensing)
        self.foreground_shape = None
        if FOREGROUND in self.components and self._spectra_function is None:
            self.foreground_shape = build_foreground_shape(
                self._shape_option, self.components[FOREGROUND], (lmin, lmax), observation.area_deg2
            )

    def _set_sky(self, sky: SkyFunction) -> None:
        if sky is not gaussian_sky and self.is_spherical:
            raise ValueError("the curved sky needs the default sky, gaussian_sky")
        if sky is not gaussian_sky and self.stokes != "T":
            raise ValueError(f"a map of {self.stokes} needs the default sky, gaussian_sky")
        if sky is not gaussian_sky and any(component.is_lensed for component in self._extra_components):
            raise ValueError("a further component that is lensed needs the default sky, gaussian_sky")
        self.sky = sky
        self._compiled_draw = jit_deterministic(self.draw)


def check_component_names(components: Sequence[SkyComponent]) -> None:
    """Raise `ValueError` if a name or site of `components` is repeated or reserved."""
    names = [*_RESERVED_SITES, *(each.name for each in components), *(each.site for each in components)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"each component needs its own name and site, but {repeated[0]!r} is taken")
