"""The `compare` command, which tests the difference of two fits against that of their simulations."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

from skymuse.analysis._checks.pairing import (
    resimulate_independent_band,
    resimulate_stokes_subset,
    select_stokes,
)
from skymuse.analysis._checks.stored_fit import StoredFit, find_fit_directory
from skymuse.analysis._checks.verdict import Verdict
from skymuse.analysis._commands.outputs import (
    lock_output_directory,
    log_progress,
    prepare_output_directory,
    stage_outputs,
)
from skymuse.analysis._io.projections import has_same_pixels
from skymuse.inference import Result
from skymuse.inference._lensing.checks.differences import CMB_SITES, compare_paired_fits

_FILES = ("differences.csv", "difference_covariance.csv", "comparison.csv", "comparison.png")
# A change of any of these settings changes the simulated skies.
_SIMULATION_KEYS = ("seed", "foregrounds", "periodic", "precision")
_POLARISATION_KEYS = ("polarised_foreground", "bb_bandpowers", "tensor_to_scalar_ratio")
_MIN_MAP_CORRELATION = 0.3
_SMOOTHING_ARCMIN = 5.0
_MAX_SAME_MAP_RELATIVE_RMS = 1e-4
_BLINDED_COLUMNS = ("difference", "difference_error", "first_error", "second_error")


def compare_stored_fits(
    first_path: Path,
    second_path: Path,
    foreground_correlation: float,
    output_directory: Path | None = None,
    overwrite: bool = False,
) -> tuple[Verdict, pd.DataFrame]:
    """Return the verdict and the table of second minus first, and write them in any `output_directory`."""
    if not 0 <= foreground_correlation <= 1:
        raise ValueError(f"--foreground-correlation must be from 0 to 1, not {foreground_correlation}")
    with nullcontext() if output_directory is None else lock_output_directory(output_directory):
        first, second = (
            StoredFit.from_directory(find_fit_directory(path)) for path in (first_path, second_path)
        )
        _check_comparability(first, second)
        is_same_map = _is_same_map(first, second)
        first_settings, second_settings = first.inputs.settings, second.inputs.settings
        if first_settings.stokes != second_settings.stokes:
            _check_stokes_subset(first, second, is_same_map)
        elif is_same_map and first_settings.noise_realisations != second_settings.noise_realisations:
            raise ValueError(
                "the fits are of one map, so they must have the same noise realisations, or none"
            )
        if output_directory is not None:
            prepare_output_directory(output_directory, _FILES, overwrite)
        verdict, table, covariance = _compute_difference(first, second, is_same_map, foreground_correlation)
        if output_directory is not None:
            with stage_outputs(output_directory, _FILES, overwrite) as staging_directory:
                _write_files(staging_directory, verdict, table, covariance)
    return verdict, table


def _check_comparability(first: StoredFit, second: StoredFit) -> None:
    """Raise `ValueError` unless the fits are distinct, and share their blinding, simulations and pixels."""
    if first.inputs.model.is_spherical or second.inputs.model.is_spherical:
        raise ValueError("only fits on the flat sky can be compared")
    if first.is_blind != second.is_blind:
        raise ValueError("only one of the fits is blind, and their difference would open it")
    stokes = {fit.inputs.settings.stokes for fit in (first, second)}
    if stokes == {"T", "QU"}:
        raise ValueError(
            "the simulations of a fit of T and of a fit of QU are of different skies: compare each with a "
            "fit of TQU"
        )
    # A fit of fewer Stokes parameters is run on the other's simulations, whatever its own seed.
    keys = _SIMULATION_KEYS if len(stokes) == 1 else ("periodic", "precision")
    for key in keys if "T" in stokes else (*keys, *_POLARISATION_KEYS):
        if getattr(first.inputs.settings, key) != getattr(second.inputs.settings, key):
            raise ValueError(
                f"the fits differ in {key}, so their simulations are of different skies: fit one again"
            )
    if np.array_equal(first.result.record.data_score, second.result.record.data_score):
        raise ValueError("these are the same fit: change its multipoles, mask or band")
    first_sky, second_sky = first.inputs.sky, second.inputs.sky
    shape = first_sky.grid.shape
    if shape != second_sky.grid.shape or (
        first_sky.wcs and second_sky.wcs and not has_same_pixels(first_sky.wcs, second_sky.wcs, shape)
    ):
        raise ValueError("the maps have different pixels: fit both on one grid, and choose areas with --mask")


def _check_stokes_subset(first: StoredFit, second: StoredFit, is_same_map: bool) -> None:
    """Raise `ValueError` unless the simulations of the fit of TQU can stand for the other fit's map."""
    subset, full = sorted((first.inputs, second.inputs), key=lambda inputs: len(inputs.settings.stokes))
    if not is_same_map or np.any(subset.model.observation.keep & ~full.model.observation.keep):
        raise ValueError(
            f"a fit of {subset.settings.stokes} can be compared only with a fit of TQU that has the same "
            "map, and keeps all of its pixels"
        )
    if subset.settings.foregrounds == "non-gaussian":
        raise ValueError(
            "a fit of TQU simulates only Gaussian foregrounds: fit T with foregrounds = 'gaussian'"
        )


def _is_same_map(first: StoredFit, second: StoredFit) -> bool:
    """Return whether the Stokes parameters that the fits share have equal values.

    Raise `ValueError` if these are uncorrelated.
    """
    first_settings, first_sky, first_model = first.inputs
    second_settings, second_sky, second_model = second.inputs
    is_same_source = (
        first_settings.map == second_settings.map and first_settings.plane == second_settings.plane
    )
    if first_sky.grid.resampling and is_same_source:
        # Reprojected pixels depend slightly on the mask.
        return True
    overlap = first_model.observation.keep & second_model.observation.keep
    shared = min(first_sky.stokes, second_sky.stokes, key=len)
    first_planes, second_planes = (
        select_stokes(sky.pixels, sky.stokes, shared) for sky in (first_sky, second_sky)
    )
    if overlap.sum() < 2:
        return np.array_equal(first_planes, second_planes, equal_nan=True)
    first_pixels, second_pixels = first_planes[..., overlap], second_planes[..., overlap]
    compared = first_pixels, second_pixels
    if shared == "QU":
        # The noise of Q and U can exceed the sky in each pixel, but not on the scale of the EE peaks.
        width = _SMOOTHING_ARCMIN / np.array(first_sky.grid.pixel_arcmin)
        compared = tuple(
            gaussian_filter(np.where(overlap, planes, 0), width, axes=(1, 2))[:, overlap]
            for planes in (first_planes, second_planes)
        )
    if not np.corrcoef(compared[0].ravel(), compared[1].ravel())[0, 1] > _MIN_MAP_CORRELATION:
        raise ValueError("the maps are not of the same sky")
    differences = np.std(first_pixels - second_pixels, axis=-1)
    return bool(np.all(differences < _MAX_SAME_MAP_RELATIVE_RMS * np.std(first_pixels, axis=-1)))


def _compute_difference(
    first: StoredFit, second: StoredFit, is_same_map: bool, foreground_correlation: float
) -> tuple[Verdict, pd.DataFrame, np.ndarray]:
    """Return the verdict, the table of differences and their covariance, blinded if the fits are."""
    skip_reasons = {}
    if is_same_map:
        results = (_pair_simulations(first, second), _pair_simulations(second, first))
        sites = [component.amplitude_site for component in first.inputs.model.binned_components.values()]
        difference = compare_paired_fits(*results, sites, is_same_instrument=True)
        if all("A_FG" in result.blocks for result in results) and "FG" not in set(difference.table.spectrum):
            skip_reasons["FG"] = "the amplitudes are defined at different multipoles"
    else:
        log_progress(f"The maps differ, so {second.directory} is simulated again with independent noise")
        resimulated = resimulate_independent_band(second, foreground_correlation)
        difference = compare_paired_fits(first.result, resimulated, CMB_SITES, is_same_instrument=False)
        if "T" in first.inputs.settings.stokes:
            skip_reasons["FG"] = "the maps differ"
    table, covariance = difference.table, difference.covariance
    bin_counts = [
        np.isin(fit.result.get_metadata("spectrum"), table.spectrum).sum() for fit in (first, second)
    ]
    if len(table) < min(bin_counts):
        log_progress(
            "The fits' bins differ, and are merged. To compare them all, give both fits the same [edges]"
        )
    if first.is_blind:
        # Errors depend on the amplitudes, so differences are given only in units of their errors.
        pulls = table.difference / table.difference_error
        table = table.assign(**dict.fromkeys(_BLINDED_COLUMNS, np.nan), pull=pulls)
        covariance = np.full_like(covariance, np.nan)
    return Verdict(difference.tests, skip_reasons), table, covariance


def _pair_simulations(fit: StoredFit, other: StoredFit) -> Result:
    """Return the result of `fit`, with simulations of the same skies as those of `other`."""
    if len(fit.inputs.settings.stokes) >= len(other.inputs.settings.stokes):
        return fit.result
    log_progress(f"The Stokes parameters differ, so {fit.directory} is run on the other fit's simulations")
    return resimulate_stokes_subset(fit, other)


def _write_files(directory: Path, verdict: Verdict, table: pd.DataFrame, covariance: np.ndarray) -> None:
    table_path, covariance_path, verdict_path, plot_path = (directory / name for name in _FILES)
    table.to_csv(table_path, index=False)
    labels = [f"A_{row.spectrum}[{row.ell_min}-{row.ell_max}]" for row in table.itertuples()]
    pd.DataFrame(covariance, pd.Index(labels, name="parameter"), labels).to_csv(covariance_path)
    verdict.write_files(verdict_path, plot_path)
