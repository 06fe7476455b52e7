"""The result files of `fit` and `quadratic`, rendered in memory so that a blind fit writes none unsealed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jax.typing import ArrayLike

from skymuse.analysis._commands import blinding
from skymuse.analysis._commands.outputs import render_png
from skymuse.analysis._fit.curved_maps import HealpixMap
from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._healpix.writers import render_alm, render_healpix_map
from skymuse.analysis._io.writers import write_map
from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis._window_table import WINDOWS_NAME, render_windows
from skymuse.analysis.bandpowers import bandpower_table
from skymuse.analysis.plots import plot_bandpowers, plot_correlations
from skymuse.analysis.products import ConvergenceCalibration, compute_b_mode_template, delens_map
from skymuse.inference import ConvergencePairs, Expansion, Result
from skymuse.inference._lensing.quadratic import QuadraticResult
from skymuse.inference._likelihood.from_fit import build_stored_bandpowers, build_window_group
from skymuse.inference._muse.storage import FORMAT, read_result_fields
from skymuse.inference._storage.formats import compute_digest, compute_footprint_digest
from skymuse.model import LensingModel, MultiBandModel
from skymuse.model._sky.foreground_shape import SHAPE_SITE
from skymuse.model._sky.spectra import B_MODES

if TYPE_CHECKING:
    import xarray

# The unit and description of each map.
_MUSE_MAPS = {
    "map_T": ("uK", "Raw MAP of the unlensed temperature: Wiener-filtered."),
    "map_kappa": (
        "",
        "Raw MAP of the convergence: biased low, with a mean field. "
        "Do not cross-correlate it: use unbiased_kappa.fits.",
    ),
    "map_g": ("uK", "Raw MAP of the foreground: Wiener-filtered."),
    "delensed_T": ("uK", "The observed map, minus the lensing of the MAP. Its power is biased."),
    "unbiased_kappa": (
        "",
        "Convergence, minus its mean field and divided by its response. Weight by kappa_window.fits.",
    ),
    "kappa_window": ("", "The weight under which unbiased_kappa.fits has unit response."),
}
_POLARISATION_MAPS = {
    "map_E": ("uK", "Raw MAP of the unlensed E modes: Wiener-filtered."),
    "map_B": ("uK", "Raw MAP of the unlensed B modes: Wiener-filtered."),
    "delensed_QU": _MUSE_MAPS["delensed_T"],
    "lensing_B": (
        "uK",
        "The B modes that the MAP lensing makes from the MAP E, without a beam. Above lmin it includes part "
        "of the map's own noise and primordial B. See delensing_efficiency.csv.",
    ),
}
_BAND_MAPS = {
    f"map_{site}": ("uK", f"Raw MAP of the {description} at 150 GHz: Wiener-filtered.")
    for site, description in {
        "tsz": "thermal SZ effect",
        "ksz": "kinetic SZ effect",
        "cib_clustered": "clustered CIB",
        "cib_poisson": "Poisson CIB",
        "radio": "radio sources",
    }.items()
}
_QUADRATIC_MAP = ("", "Quadratic estimate of the convergence: normalised, minus its mean field.")
_SHARED_FILES = ("result.nc", "settings.toml", "bandpowers.csv", "covariance.csv", "bandpowers.png")
MUSE_FILES = (
    *_SHARED_FILES,
    "parameters.csv",
    "correlations.png",
    "kappa_response.csv",
    "kappa_noise.csv",
    WINDOWS_NAME,
    *(f"{name}.fits" for name in _MUSE_MAPS),
)
# The further files of a polarised fit. A fit of QU has no maps of temperature.
POLARISATION_FILES = ("delensing_efficiency.csv", *(f"{name}.fits" for name in _POLARISATION_MAPS))
# The further files of a fit of several bands, which has neither map_g.fits nor delensed maps.
BAND_FILES = tuple(f"{name}.fits" for name in _BAND_MAPS)
# The further file of a fit on the curved sky.
ALM_FILE = "unbiased_kappa_alm.fits"
# The further file of a fit with `save_pairs`.
PAIRS_FILE = "kappa_pairs.npz"
QUADRATIC_FILES = (*_SHARED_FILES, "quadratic_kappa.fits")
_DPI = 130
_PRIOR_MEAN_DECIMALS = 6


def load_result_tree(directory: Path) -> "xarray.DataTree":
    """Return the contents of result.nc of the fit in `directory`, which may be blind."""
    return FORMAT.load_tree(directory / "result.nc", blinding.read_if_sealed(directory, "result.nc"))


def read_result(directory: Path) -> Result:
    """Return the result of the fit in `directory`, which may be blind."""
    return Result(**read_result_fields(load_result_tree(directory)))


def render_muse_files(
    inputs: FitInputs, expansion: Expansion, result: Result, true_amplitudes: Mapping[str, float] | None
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file of a MUSE fit except the settings."""
    yield from _render_bandpower_files(inputs, result, {}, true_amplitudes)
    yield render_parameter_table(inputs.settings, result, _tabulate_priors(expansion))
    yield "correlations.png", render_png(plot_correlations(result), _DPI)

    model = inputs.model
    calibration = ConvergenceCalibration(expansion, keep_simulations=inputs.settings.save_pairs)
    if inputs.settings.save_pairs:
        pairs = label_pairs(calibration.build_pairs(result), inputs)
        yield PAIRS_FILE, pairs.to_bytes()
    yield "kappa_noise.csv", calibration.noise.to_csv(index=False).encode()
    yield "kappa_response.csv", calibration.response.to_csv(index=False).encode()
    maps = {f"map_{name}": pixels for name, pixels in model.maps(result.latents).items()}
    maps["unbiased_kappa"] = calibration.unbiased(result)
    maps["kappa_window"] = calibration.window
    if model.is_spherical:
        yield ALM_FILE, render_alm(calibration.compute_unbiased_alm(result))
    if not isinstance(model, MultiBandModel):
        delensed = delens_map(model, result, inputs.sky.pixels).reshape(-1, *model.grid.shape)
        if "T" in model.stokes:
            maps["delensed_T"] = delensed[0]
        if "QU" in model.stokes:
            maps["delensed_QU"] = delensed[-2:]
    if calibration.delensing_efficiency is not None:
        yield "delensing_efficiency.csv", calibration.delensing_efficiency.to_csv(index=False).encode()
        maps["lensing_B"] = compute_b_mode_template(model, result)
    descriptions = _MUSE_MAPS | _POLARISATION_MAPS | _BAND_MAPS
    for name in maps.keys() & descriptions.keys():
        yield f"{name}.fits", _render_map(inputs, maps[name], *descriptions[name])


def render_quadratic_files(inputs: FitInputs, estimate: QuadraticResult) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each of `QUADRATIC_FILES` except the settings."""
    yield from _render_bandpower_files(inputs, estimate.bandpowers, estimate.terms)
    yield "quadratic_kappa.fits", _render_map(inputs, estimate.kappa, *_QUADRATIC_MAP)


def _render_bandpower_files(
    inputs: FitInputs,
    result: Result,
    extra_columns: Mapping[str, object],
    true_amplitudes: Mapping[str, float] | None = None,
) -> Iterator[tuple[str, bytes]]:
    tree = result.to_arviz()
    if result.record.solver != "quadratic":
        windows = build_window_group(inputs.model, result)
        sky = inputs.sky
        footprint = compute_footprint_digest(sky.grid.shape, sky.wcs)
        tree["windows"] = windows.assign_attrs(
            maps=compute_digest(sky.pixels), footprint=footprint, stokes=inputs.model.stokes
        )
        yield WINDOWS_NAME, render_windows(build_stored_bandpowers(windows, result))
    yield "result.nc", bytes(tree.to_netcdf(engine="h5netcdf"))
    yield from render_bandpower_tables(inputs.model, result, extra_columns, true_amplitudes)


def render_bandpower_tables(
    model: LensingModel,
    result: Result,
    extra_columns: Mapping[str, object] | None = None,
    true_amplitudes: Mapping[str, float] | None = None,
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of the table of bandpowers, their covariance and their plot."""
    table = bandpower_table(model, result).assign(**extra_columns or {})
    yield "bandpowers.csv", table.to_csv(index=False).encode()
    yield "covariance.csv", _build_covariance_table(result).to_csv().encode()
    figure = plot_bandpowers(table, model.fiducial, true_amplitudes, model.polarisation)
    yield "bandpowers.png", render_png(figure, _DPI)


def render_parameter_table(settings: FitSettings, result: Result, priors: pd.DataFrame) -> tuple[str, bytes]:
    """Return the name and content of the table of all parameters but the bandpowers.

    `priors` has the columns `prior_std` and `prior_mean`, and is indexed by the parameters' names.
    """
    table = pd.DataFrame(
        {"name": result.names, "value": result.values, "error": np.sqrt(np.diag(result.covariance))}
    )
    table = table[[spectrum is None for spectrum in result.get_metadata("spectrum")]]
    table = table.join(priors[["prior_std", "prior_mean"]], on="name")
    if ratio := settings.tensor_to_scalar_ratio:
        table = _append_tensor_ratio(table, result, ratio)
    return "parameters.csv", table.to_csv(index=False).encode()


def _render_map(inputs: FitInputs, pixels: ArrayLike, unit: str, description: str) -> bytes:
    """Return a FITS file of one map, or of Q and U in the frame and the sign convention of the input."""
    buffer, sky = BytesIO(), inputs.sky
    stokes = "QU" if np.ndim(pixels) > len(sky.grid.shape) else "T"
    if isinstance(sky, HealpixMap):
        return render_healpix_map(np.asarray(pixels), unit, description, sky.header.frame, sky.convention)
    write_map(buffer, pixels, sky.wcs, unit, description, stokes, sky.stokes_frame, sky.convention)
    return buffer.getvalue()


def _tabulate_priors(expansion: Expansion) -> pd.DataFrame:
    """Return the `prior_std` and `prior_mean` of each parameter, by its name."""
    linear_fit = expansion.linear_fit
    precision = pd.Series(np.diag(linear_fit.prior_precision), list(expansion.space.names))
    # The rounding removes the error of float32.
    mean = (expansion.theta + linear_fit.prior_gradient / precision).round(_PRIOR_MEAN_DECIMALS) + 0.0
    return pd.DataFrame({"prior_std": precision**-0.5, "prior_mean": mean})


def _append_tensor_ratio(parameters: pd.DataFrame, result: Result, fiducial_ratio: float) -> pd.DataFrame:
    """Return `parameters` with a row for r, if BB has a single amplitude. Its prior is flat."""
    indices = np.flatnonzero([spectrum == B_MODES for spectrum in result.get_metadata("spectrum")])
    if indices.size != 1:
        return parameters
    value, error = (
        fiducial_ratio * np.array([result.values, np.sqrt(np.diag(result.covariance))])[:, indices[0]]
    )
    row = {"name": "tensor_to_scalar_ratio", "value": value, "error": error, "prior_std": np.inf}
    return pd.DataFrame([*parameters.to_dict("records"), row], columns=parameters.columns)


def _build_covariance_table(result: Result) -> pd.DataFrame:
    """Return the labelled covariance, marginalised over the foreground's shape."""
    result = result.drop(*result.blocks.keys() & {SHAPE_SITE})
    return pd.DataFrame(result.covariance, pd.Index(result.names, name="parameter"), result.names)


def label_pairs(pairs: ConvergencePairs, inputs: FitInputs) -> ConvergencePairs:
    """Return `pairs` with the digests of the map as it was read, which the result file also has."""
    sky = inputs.sky
    footprint = compute_footprint_digest(sky.grid.shape, sky.wcs)
    return replace(pairs, map_digest=compute_digest(sky.pixels), footprint=footprint)
