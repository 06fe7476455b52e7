"""The validated map and the model that the settings of a fit describe."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from skymuse.analysis._fiducial import read_fiducial_options
from skymuse.analysis._fit.curved_maps import HealpixMap, is_healpix_file, may_be_too_wide, read_wide_map
from skymuse.analysis._fit.instruments import read_instrument, read_instrument_priors
from skymuse.analysis._fit.models import build_lensing_model
from skymuse.analysis._fit.patch_settings import apply_patch_settings, remove_patch_settings
from skymuse.analysis._fit.splits import check_stated_noise, read_splits
from skymuse.analysis._io.images import is_image_file
from skymuse.analysis._reprojection.reprojection import Reprojection, find_deep_interior
from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis.maps import FlatMap, read_map
from skymuse.analysis.theory_tables import (
    read_foreground_template,
)
from skymuse.model import Bins, FlatSky, HealpixSky, LensingModel, fiducial_spectra
from skymuse.model._geometry.flat_sky import ARCMIN
from skymuse.model._lensing_model.grids import is_too_wide
from skymuse.model._observation.masks import PixelError, find_kept_pixels
from skymuse.model._sky.spectra import B_MODES

# Downgrading averages pixels up to this size, provided that their Nyquist multipole stays above lmax by
# this factor. Finer pixels would increase the run time without adding information.
_MAX_DOWNGRADED_PIXEL_ARCMIN = 2.25
_MIN_NYQUIST_OVER_LMAX = 1.25
_MIN_SOURCE_MASK_KEPT_FRACTION = 0.5
# Settings that only the flat sky has, and those that may name an image of Fourier modes there.
_FLAT_KEYS = (
    "splits",
    "noise_realisations",
    "lx_min",
    "ly_min",
    "leakage_std",
    "fourier_origin",
    "apodisation_deg",
)
_TABLE_KEYS = (
    "transfer",
    "noise_spectrum",
    "deconvolved_noise_spectrum",
    "noise_pol_spectrum",
    "deconvolved_noise_pol_spectrum",
)


class FitInputs(NamedTuple):
    """The settings of a fit with "auto" and a patch's stored values resolved, its map, and its model."""

    settings: FitSettings
    sky: FlatMap
    model: LensingModel

    @classmethod
    def from_settings(cls, settings: FitSettings) -> Self:
        """Read and validate all files that `settings` names, and build the model."""
        if not is_healpix_file(settings.map):
            settings = apply_patch_settings(settings)
        settings.check_stokes_keys()
        sky = _read_masked_map(settings)
        is_curved = not isinstance(sky.grid, FlatSky)
        if is_curved:
            settings = _check_curved_settings(settings, sky)
        if settings.foregrounds == "auto":
            settings = settings.model_copy(update={"foregrounds": _choose_foreground_model(sky)})
        model = _build_model(settings, sky)
        observation = model.observation
        try:
            observation.check_map(sky.pixels)
        except PixelError as error:
            if is_curved or sky.grid.shape == sky.native_grid.shape:
                raise
            raise ValueError(f"{error} ({sky.describe_cut()})") from None
        if settings.splits and observation.instrument.splits is None and not settings.accept_misfit:
            check_stated_noise(observation, *read_splits(settings.splits, sky, observation.keep))
        return cls(settings, sky, model)

    def format_summary(self) -> str:
        """Return one line on the map's pixels, unit, Stokes parameters, area, noise and foreground model."""
        observation = self.model.observation
        return (
            f"{self._describe_pixels()}, read in {self.sky.unit!r}{self._describe_polarisation()}; "
            f"{observation.keep.mean():.1%} kept, {observation.area_deg2:.1f} square degrees; "
            f"noise: {self._describe_noise()}; foregrounds: {self._describe_foregrounds()}"
        )

    def format_settings(self, blind: bool) -> bytes:
        """Return the resolved settings as TOML, with this value of `blind`."""
        settings = self.settings.model_copy(update={"blind": blind})
        if self.sky.grid.resampling is not None:
            settings = remove_patch_settings(settings)
        # Values derived from the map are comments, so that the file is valid for another map or lmax.
        edge_comments = [
            f"{name.lower()} edges: {list(component.edges)}"
            for name, component in self.model.components.items()
        ]
        return settings.format_toml([self.format_summary(), *edge_comments]).encode()

    def _describe_pixels(self) -> str:
        sky = self.sky
        if isinstance(sky.grid, HealpixSky):
            return f"HEALPix nside {sky.grid.nside}, on the curved sky"
        text = "{} x {} pixels of {:.4g} x {:.4g} arcmin".format(*sky.grid.shape, *sky.grid.pixel_arcmin)
        if sky.grid.resampling is not None:
            return text + ", reprojected from {:.3g} x {:.3g}".format(*sky.native_grid.pixel_arcmin)
        if sky.binning != (1, 1):
            text += ", each the mean of {} x {}".format(*sky.binning)
        if self.model.is_spherical:
            return text + ", on the curved sky"
        if sky.grid.shape != sky.native_grid.shape:
            text += f" ({sky.describe_cut()})"
        return text

    def _describe_polarisation(self) -> str:
        sky = self.sky
        if sky.stokes == "T":
            return ""
        reference = "north" if sky.stokes_frame == "north" else "the grid"
        return f"; Stokes {sky.stokes}, read with {sky.convention} signs relative to {reference}"

    def _describe_foregrounds(self) -> str:
        settings = self.settings
        if settings.stokes == "T":
            return settings.foregrounds
        polarised = f"{'Poisson' if settings.polarised_foreground else 'none'} in Q and U"
        if settings.stokes == "QU":
            return polarised
        return f"{settings.foregrounds} in T and {polarised}"

    def _describe_noise(self) -> str:
        observation = self.model.observation
        box, noise = observation.box, observation.map_noise
        is_in_band = observation.band > 0
        is_near_lmax = is_in_band & (box.ell >= 0.9 * box.ell[is_in_band].max())
        spectra = noise.evaluate_spectrum(box).reshape(-1, *box.ell.shape)[:, is_near_lmax]
        powers = {"T": spectra[0], "Q and U": spectra[-2:]}
        levels = {name: np.sqrt(power.mean()) / ARCMIN for name, power in powers.items()}
        text = f"{levels['T']:.3g} uK-arcmin near lmax"
        if self.sky.stokes != "T":
            parts = [f"{level:.3g} in {name}" for name, level in levels.items() if name[0] in self.sky.stokes]
            text = f"{' and '.join(parts)}, in uK-arcmin near lmax"
        if noise.depth is None:
            return text
        low, high = np.percentile(noise.depth[observation.keep], [1, 99])
        return f"{text}, times {low:.2f} to {high:.2f} by position"


def read_source_mask(sky: FlatMap, path: Path) -> np.ndarray:
    """Return the weights of a source mask on the map's grid, with 1 outside the map's footprint."""
    footprint = find_kept_pixels(sky.grid.shape, sky.mask)
    weights = np.where(footprint, sky.read_mask(path, "source mask"), 1)
    kept_fraction = find_kept_pixels(sky.grid.shape, weights)[footprint].mean()
    if kept_fraction < _MIN_SOURCE_MASK_KEPT_FRACTION:
        raise ValueError(
            f"the source mask {path} keeps only {kept_fraction:.0%} of the footprint: 1 must mean keep"
        )
    return weights


def _check_curved_settings(settings: FitSettings, sky: FlatMap) -> FitSettings:
    """Return `settings` with an `lmax` that the pixels allow, or raise for one that needs a flat map."""
    advice = "give tables by multipole and an inverse variance, or fit flat patches from `skymuse patches`"
    settings.require_defaults(_FLAT_KEYS, f"is not a setting of the curved sky: {advice}")
    for key in _TABLE_KEYS:
        if (path := getattr(settings, key)) and is_image_file(path):
            raise ValueError(f"the curved sky takes no image as {key}: {advice}")
    if "lmax" in settings.model_fields_set:
        return settings
    grid: Any = sky.grid
    return settings.model_copy(update={"lmax": grid.limit_lmax(settings.lmax)})


def _read_masked_map(settings: FitSettings) -> Any:
    """Return the map, cropped and downgraded, with all of its masks applied."""
    if is_healpix_file(settings.map):
        if settings.geometry == "flat":
            raise ValueError(
                f"{settings.map} is a HEALPix map, but this fit is flat: cut it with `skymuse patches`"
            )
        return HealpixMap.from_settings(settings)
    max_pixel_arcmin = 0.0
    if settings.downgrade and not settings.periodic:
        nyquist_limit_arcmin = np.pi / (_MIN_NYQUIST_OVER_LMAX * settings.lmax) / ARCMIN
        max_pixel_arcmin = min(_MAX_DOWNGRADED_PIXEL_ARCMIN, nyquist_limit_arcmin)
    if settings.geometry == "curved" or (settings.geometry == "auto" and may_be_too_wide(settings)):
        sky = read_wide_map(settings, max_pixel_arcmin)
        if settings.source_mask:
            sky = sky.masked(read_source_mask(sky, settings.source_mask))
        if settings.geometry == "curved":
            return sky
        path = settings.inverse_variance
        if is_too_wide(
            sky.grid, sky.mask, sky.read_inverse_variance(path, is_pattern=True) if path else None
        ):
            return sky
    sky = read_map(
        settings.map,
        settings.mask,
        settings.unit,
        settings.pixel_arcmin,
        stokes=settings.stokes,
        convention=settings.convention,
        stokes_frame=settings.stokes_frame,
        box=settings.box,
        plane=settings.plane,
        coarsest_arcmin=max_pixel_arcmin,
    )
    if settings.source_mask:
        sky = sky.masked(read_source_mask(sky, settings.source_mask))
    if settings.inverse_variance and isinstance(sky.cut, Reprojection):
        inverse_variance = sky.read_inverse_variance(settings.inverse_variance, is_pattern=True)
        sky = sky.masked(find_deep_interior(sky.grid, inverse_variance))
    return sky


def _choose_foreground_model(sky: FlatMap) -> str:
    """Return "non-gaussian" if the map stores the frequencies and catalogue cuts that simulating needs.

    The simulation is of temperature maps only, so a polarised map always gets "gaussian".
    """
    response = sky.response
    can_simulate = response is not None and response.has_known_cuts and response.frequencies_ghz
    return "non-gaussian" if can_simulate and sky.stokes == "T" else "gaussian"


def _build_model(settings: FitSettings, sky: FlatMap) -> LensingModel:
    options = settings.model_dump(
        include={"lmin", "lmax", "lx_min", "ly_min", "apodisation_deg", "foreground_shape"}
    )
    options |= read_fiducial_options(settings.fiducial, settings.lmax, settings.stokes)
    options["spherical"] = not isinstance(sky.grid, FlatSky)
    options["instrument_priors"] = read_instrument_priors(settings)
    instrument = read_instrument(settings, sky)
    response = sky.response
    if settings.foregrounds == "none":
        settings.require_defaults(["foreground_template"], "has no effect with foregrounds = 'none'")
    if settings.foreground_template:
        template = read_foreground_template(settings.foreground_template, settings.lmin, settings.lmax)
        options["fiducial"] = options.get("fiducial", fiducial_spectra())._replace(fg=template)
        if response is not None:
            response = replace(response, foreground=None)
    model = build_lensing_model(
        settings, sky.grid, instrument, response, mask=sky.mask, stokes_frame=sky.stokes_frame, **options
    )
    preset = Bins.paper(settings.lmin, settings.lmax) if settings.bins == "paper" else model.bins
    custom_edges = {name: tuple(edges) for name, edges in settings.edges if edges is not None}
    bins = replace(preset, **custom_edges)
    if settings.stokes != "T" and "bb" in custom_edges and B_MODES not in model.components:
        raise ValueError("edges.bb needs a BB spectrum: set bb_bandpowers or tensor_to_scalar_ratio")
    if settings.bb_bandpowers and "bb" not in custom_edges:
        bins = replace(bins, bb=tuple(bins.edges("ee").tolist()))
    return model.with_bins(bins)
