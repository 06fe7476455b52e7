"""A simulated flat map, written as the files that `fit` reads."""

from pathlib import Path

import jax
import numpy as np
from astropy.wcs import WCS

from skymuse.analysis._commands.outputs import locks_output_directory, prepare_output_directory, stage_outputs
from skymuse.analysis._fit.models import build_lensing_model
from skymuse.analysis._io.projections import MAX_PATCH_RADIUS, MAX_PIXELS
from skymuse.analysis._io.writers import write_map
from skymuse.analysis._settings.fit import (
    NOISE_LEVEL_KEYS,
    FitSettings,
    ObservationSettings,
    SimulateSettings,
)
from skymuse.analysis.geometry import build_equal_area_wcs, distortion_of
from skymuse.analysis.simulate import source_mask
from skymuse.model import FlatSky, Instrument, LensingModel
from skymuse.model._observation.instrument_priors import ANGLE_SITE
from skymuse.model._sky.spectra import (
    B_MODES,
    CMB,
    CROSS,
    E_MODES,
    POLARISED_FOREGROUNDS,
    limit_cross_spectrum,
)

# The unit and description of each true map.
_TRUE_MAPS = {
    "T": ("uK", "True unlensed temperature."),
    "kappa": ("", "True convergence."),
    "g": ("uK", "True foreground."),
    "E": ("uK", "True unlensed E modes."),
    "B": ("uK", "True unlensed B modes."),
    "fg_ee": ("uK", "True E modes of the foreground."),
    "fg_bb": ("uK", "True B modes of the foreground."),
}
_FILES = (
    "map.fits",
    "mask.fits",
    "fit.toml",
    "simulation.toml",
    *(f"true_{name}.fits" for name in _TRUE_MAPS),
)
_MAX_LMAX_OVER_NYQUIST = 0.8


@locks_output_directory
def write_simulation(settings: SimulateSettings, output_directory: Path, overwrite: bool = False) -> None:
    """Write a map, its mask, its true fields, and a fit.toml with the settings that fit it."""
    grid = FlatSky((settings.rows, settings.columns), settings.pixel_arcmin)
    if grid.size > MAX_PIXELS:
        raise ValueError(f"a map of shape {grid.shape} is over the limit of {MAX_PIXELS} pixels")
    lmax = min(FitSettings.model_fields["lmax"].default, np.floor(_MAX_LMAX_OVER_NYQUIST * grid.nyquist))
    wcs = build_equal_area_wcs(grid)
    model = _build_model(settings, grid, wcs, lmax)
    parameters = _collect_parameters(settings, model)
    prepare_output_directory(output_directory, _FILES, overwrite)
    with stage_outputs(output_directory, _FILES, overwrite) as staging_directory:
        maps = model.simulate(jax.random.key(settings.seed), parameters)
        mask = source_mask(np.random.default_rng(settings.seed), grid, settings.holes)
        description = "Simulated map, as observed."
        write_map(staging_directory / "map.fits", maps["data"], wcs, "uK", description, settings.stokes)
        write_map(staging_directory / "mask.fits", mask, wcs, "", "1 = keep.")
        for name in maps.keys() & _TRUE_MAPS.keys():
            write_map(staging_directory / f"true_{name}.fits", maps[name], wcs, *_TRUE_MAPS[name])
        settings.write_toml(staging_directory / "simulation.toml")
        shared_values = settings.model_dump(include=set(ObservationSettings.model_fields) - {"seed"})
        fit_settings = FitSettings(
            map=Path("map.fits"), mask=Path("mask.fits"), lmax=lmax, geometry="flat", **shared_values
        )
        fit_settings.write_toml(staging_directory / "fit.toml")


def _collect_parameters(settings: SimulateSettings, model: LensingModel) -> dict[str, float]:
    """Return the true value of each amplitude of `model`, and of any polarisation angle, by site."""
    components = model.components
    keys = {name: f"amplitude_{name.lower()}" for name in components}
    keys |= dict.fromkeys(POLARISED_FOREGROUNDS.values(), "amplitude_fg_pol")
    amplitudes = {name: getattr(settings, keys[name]) for name in components}
    if B_MODES not in components:
        settings.require_defaults(["amplitude_bb"], "needs tensor_to_scalar_ratio or bb_bandpowers")
    if not settings.polarised_foreground:
        settings.require_defaults(["amplitude_fg_pol"], "needs polarised_foreground")
    if CROSS in components:
        tt, ee = (amplitudes[name] * components[name].fiducial for name in (CMB, E_MODES))
        te = components[CROSS].fiducial + (amplitudes[CROSS] - 1) * components[CROSS].template
        if np.any(limit_cross_spectrum(te, tt, ee) != te):
            raise ValueError(
                "amplitude_tt, amplitude_ee and amplitude_te give T and E a correlation near or beyond 1: "
                "choose values nearer to 1"
            )
    parameters = {components[name].amplitude_site: value for name, value in amplitudes.items()}
    if settings.stokes != "T":
        parameters[ANGLE_SITE] = settings.polarisation_angle_deg
    return parameters


def _build_model(settings: SimulateSettings, grid: FlatSky, wcs: WCS, lmax: float) -> LensingModel:
    """Return the model, with the projection's distortion unless the map is periodic or too wide for it."""
    is_flat = settings.periodic or np.hypot(*np.multiply(grid.shape, grid.pixel)) > 2 * MAX_PATCH_RADIUS
    instrument = Instrument(**settings.model_dump(include={"beam_arcmin", *NOISE_LEVEL_KEYS}))
    distortion = None if is_flat else distortion_of(wcs, grid)
    return build_lensing_model(settings, grid, instrument, lmax=lmax, distortion=distortion, spherical=False)
