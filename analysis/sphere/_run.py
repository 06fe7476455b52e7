"""The command `skymuse sphere`: it reads the inputs, infers the spectra and writes the results."""

import json
from pathlib import Path

import jax
import numpy as np

from skymuse.analysis._commands.derived_files import REPORT_FILES
from skymuse.analysis._commands.outputs import (
    log_progress,
    prepare_output_directory,
    render_png,
    stage_outputs,
)
from skymuse.analysis._commands.resuming import lock_shared_directory, resume_run
from skymuse.analysis._creator import CREATOR
from skymuse.analysis._healpix.writers import write_healpix_maps
from skymuse.analysis._io.labels import CONVENTIONS_BY_POLCCONV
from skymuse.analysis._settings.sphere import SphereSettings
from skymuse.analysis._window_table import WINDOWS_NAME, count_window_elements, render_windows
from skymuse.analysis.bandpowers import D_ELL_COLUMNS
from skymuse.analysis.cosmology._results import SPHERE_BANDPOWERS_NAME
from skymuse.analysis.sphere._field_settings import resolve_fields
from skymuse.analysis.sphere._inputs import read_fields
from skymuse.analysis.sphere.plots import plot_maps, plot_spectra, plot_traces
from skymuse.inference import Almanac, SpherePosterior
from skymuse.inference._almanac.posterior import QUANTILES
from skymuse.inference._likelihood.from_sphere import SphereEstimate
from skymuse.inference._likelihood.tables import add_d_ell_columns
from skymuse.model import SphereMap, SphereModel
from skymuse.model._almanac.sphere_model import number_duplicate_names
from skymuse.model._cosmology.components import GALAXY_KINDS

_MAP_STATISTICS = ("mean", "std", "sample")
_PLOTS = {"spectra.png": plot_spectra, "maps.png": plot_maps, "traces.png": plot_traces}
OUTPUT_NAMES = (
    "result.nc",
    "settings.toml",
    "spectra.csv",
    "diagnostics.json",
    *_PLOTS,
    *(f"{statistic}.fits" for statistic in _MAP_STATISTICS),
)
_CATALOGUE_MAPS_NAME = "shear.fits"
_BANDPOWER_TABLE_NAME = "bandpowers.csv"
# Larger tables of windows, of which most values are 0, would take minutes to write.
_MAX_WINDOW_ELEMENTS = 10**7
CHECKPOINT_NAME = "checkpoint"


def sample_sphere(
    settings: SphereSettings, output_directory: Path, overwrite: bool = False
) -> SpherePosterior | None:
    """Write the requested outputs, whether or not the chains converge, and return any posterior.

    In a distributed run, only process 0 writes, and the others return None.
    """
    with lock_shared_directory(output_directory):
        return _compute_outputs(settings, output_directory, overwrite)


def _compute_outputs(
    settings: SphereSettings, output_directory: Path, overwrite: bool
) -> SpherePosterior | None:
    settings = resolve_fields(settings)
    maps, header = read_fields(settings)
    prepare_output_directory(output_directory, _list_output_names(settings), overwrite, settings.list_paths())
    model_options = settings.model_dump(include={"lmin", "bins", "q", "band_limit"})
    model = SphereModel(maps, settings.lmax, **model_options)
    multipoles = f"l = {model.lmin} to {model.lmax} in {model.ell.size} bins"
    log_progress(f"Modelling {multipoles}, with modes up to {model.band_limit}")
    key = jax.random.key(settings.seed)
    posterior = None
    if settings.outputs != "bandpowers":
        checkpoint_path = output_directory / CHECKPOINT_NAME
        sampler_options = settings.model_dump(include={"method", "min_ess", "max_draws"})
        sampler = Almanac(model, num_chains=settings.chains, checkpoint=checkpoint_path, **sampler_options)
        posterior = resume_run(lambda: sampler.run(key), checkpoint_path, overwrite)
    # The other processes can exit while process 0 writes.
    jax.distributed.shutdown()
    if jax.process_index() > 0:
        return None
    estimate = _estimate_bandpowers(key, model, settings)
    with stage_outputs(output_directory, _list_output_names(settings), overwrite) as staging_directory:
        binning = {"lmin": model.lmin, "bins": settings.bins or model.edges.tolist()}
        settings.model_copy(update=binning).write_toml(staging_directory / "settings.toml", model.cautions)
        if posterior is not None:
            _write_posterior(staging_directory, posterior, model, header.frame)
        if estimate is not None:
            _write_estimate(staging_directory, estimate)
        if _has_catalogue(settings):
            _write_shear_maps(staging_directory / _CATALOGUE_MAPS_NAME, maps, header.frame)
    return posterior


def _has_catalogue(settings: SphereSettings) -> bool:
    return any(field.is_catalogue for field in settings.fields)


def _list_output_names(settings: SphereSettings) -> list[str]:
    """Return the files that the run writes or, since they would describe an earlier run, removes."""
    names = [*OUTPUT_NAMES, SPHERE_BANDPOWERS_NAME, _BANDPOWER_TABLE_NAME, WINDOWS_NAME, *REPORT_FILES]
    return [*names, _CATALOGUE_MAPS_NAME] if _has_catalogue(settings) else names


def _estimate_bandpowers(
    key: jax.Array, model: SphereModel, settings: SphereSettings
) -> SphereEstimate | None:
    """Return the quadratic estimate if it is requested, or by default for masked or tomographic galaxies."""
    if settings.outputs != "auto":
        return None if settings.outputs == "chains" else SphereEstimate.from_model(key, model)
    has_mixed_modes = any(sky.kind == "shear" and not sky.is_observed.all() for sky in model.maps)
    if not has_mixed_modes and sum(sky.kind in GALAXY_KINDS for sky in model.maps) < 2:
        return None
    try:
        return SphereEstimate.from_model(key, model)
    except ValueError as error:
        log_progress(f"Writing no {SPHERE_BANDPOWERS_NAME}, since {error}")
        return None


def _write_estimate(directory: Path, estimate: SphereEstimate) -> None:
    """Write the quadratic estimate, its table and its windows."""
    estimate.save(directory / SPHERE_BANDPOWERS_NAME)
    table = add_d_ell_columns(estimate.build_table(), "ell", D_ELL_COLUMNS)
    table.to_csv(directory / _BANDPOWER_TABLE_NAME, index=False)
    bandpowers = estimate.select_bandpowers(list(estimate.pairs), None)
    if (count := count_window_elements(bandpowers)) <= _MAX_WINDOW_ELEMENTS:
        (directory / WINDOWS_NAME).write_bytes(render_windows(bandpowers))
    else:
        log_progress(
            f"Writing no {WINDOWS_NAME} of {count} values: `skymuse export` writes the windows as SACC"
        )


def _write_posterior(
    directory: Path, posterior: SpherePosterior, model: SphereModel, frame: str | None
) -> None:
    """Write the draws, their tables, the maps and the figures."""
    posterior.save(directory / "result.nc")
    d_ell_columns = {f"dl_{name}": name for name in (*QUANTILES, "upper_limit")}
    add_d_ell_columns(posterior.summary(), "ell", d_ell_columns).to_csv(
        directory / "spectra.csv", index=False
    )
    diagnostics = posterior.diagnostics() | {"creator": CREATOR}
    (directory / "diagnostics.json").write_text(json.dumps(diagnostics, indent=2) + "\n")
    _write_posterior_maps(directory, posterior, model, frame)
    for name, plot_figure in _PLOTS.items():
        (directory / name).write_bytes(render_png(plot_figure(posterior), dpi=110))


def _write_shear_maps(path: Path, maps: list[SphereMap], frame: str | None) -> None:
    """Write the two components and the noise rms of every shear, with NaN in the excluded pixels."""
    shears = [sky for sky in maps if sky.kind == "shear"]
    names = number_duplicate_names(["GAMMA1", "GAMMA2", "RMS"] * len(shears), "_")
    columns = []
    for sky in shears:
        rms = np.mean(np.broadcast_to(sky.noise, np.shape(sky.values)), axis=0)
        columns += list(np.where(sky.is_observed, [*np.asarray(sky.values), rms], np.nan))
    write_healpix_maps(path, dict(zip(names, columns, strict=True)), [""] * len(names), frame)


def _write_posterior_maps(
    directory: Path, posterior: SpherePosterior, model: SphereModel, frame: str | None
) -> None:
    """Write a HEALPix file for each of `_MAP_STATISTICS`, with a column for each map."""
    conventions = {sky.convention for sky in model.maps if sky.kind == "polarisation"}
    keywords = {}
    for polcconv, convention in CONVENTIONS_BY_POLCCONV.items():
        if conventions == {convention}:
            keywords["POLCCONV"] = polcconv
    units = [sky.unit for sky in model.maps for _ in sky.traits.map_names]
    for statistic in _MAP_STATISTICS:
        path = directory / f"{statistic}.fits"
        write_healpix_maps(path, getattr(posterior, statistic), units, frame, keywords)
