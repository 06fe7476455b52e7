"""The `check` command, which runs all null tests that a fit's inputs allow."""

from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from skymuse.analysis._checks.stored_fit import StoredFit, find_fit_directory
from skymuse.analysis._checks.verdict import Verdict
from skymuse.analysis._commands.derived_files import (
    CHECK_FILES,
    CHECK_PLOT_NAME,
    CHECK_RESIDUALS_NAME,
    CHECK_TABLE_NAME,
    MOCK_TABLE_NAME,
)
from skymuse.analysis._commands.outputs import lock_output_directory, stage_outputs
from skymuse.analysis._fit.splits import read_splits
from skymuse.analysis.theory_tables import read_polarisation_spectra, read_true_spectra
from skymuse.inference import NullTests, mock_bias
from skymuse.model._sky.spectra import CMB, CROSS, E_MODES, POTENTIAL, convert_to_tables

# The true foreground and BB spectra of mocks are unknown.
_MOCK_SPECTRA = (CMB, POTENTIAL, E_MODES, CROSS)


def check_fit(
    path: Path, splits: Sequence[Path] = (), mocks: Sequence[Path] = (), mock_spectra: Path | None = None
) -> tuple[Verdict, pd.DataFrame | None]:
    """Write `CHECK_FILES` in the directory of a fit, and return the verdict and the bias of any `mocks`."""
    if mock_spectra and not mocks:
        raise ValueError("--mock-spectra needs --mocks")
    directory = find_fit_directory(path)
    with lock_output_directory(directory):
        verdict, mock_table = _run_null_tests(
            StoredFit.from_directory(directory), splits, mocks, mock_spectra
        )
        names = [name for name in CHECK_FILES if mocks or name != MOCK_TABLE_NAME]
        with stage_outputs(directory, names, overwrite=True) as staging_directory:
            verdict.write_files(staging_directory / CHECK_TABLE_NAME, staging_directory / CHECK_PLOT_NAME)
            verdict.write_residuals(staging_directory / CHECK_RESIDUALS_NAME)
            if mock_table is not None:
                mock_table.to_csv(staging_directory / MOCK_TABLE_NAME)
    return verdict, mock_table


def _run_null_tests(
    fit: StoredFit, splits: Sequence[Path], mocks: Sequence[Path], mock_spectra: Path | None
) -> tuple[Verdict, pd.DataFrame | None]:
    # Files are read first, so that an invalid one is reported before any simulation runs.
    weighted_splits = _select_splits(fit, splits)
    mock_maps = _read_mocks(fit, mocks) if mocks else []
    true_amplitudes = _compute_true_amplitudes(fit, mock_spectra)

    skip_reasons = {}
    mock_table = None
    with jax.enable_x64(fit.inputs.settings.precision == "float64"):
        expansion = fit.restore_expansion()
        null_tests = NullTests(expansion)
        tests = null_tests.of_map()
        if weighted_splits is None:
            skip_reasons["split difference"] = "no --splits were given"
        else:
            tests += null_tests.of_splits(*weighted_splits)
            if fit.inputs.model.observation.instrument.splits is not None:
                skip_reasons["split difference: power"] = "the noise was measured from splits"
        if mocks:
            mock_table, mock_tests = mock_bias(expansion, mock_maps, true_amplitudes)
            tests += mock_tests
            if len(mock_maps) == 1:
                skip_reasons["mock scatter"] = "one mock has no scatter"
            if fit.is_blind:
                # The fit's error bars depend on its amplitudes, and would reveal them.
                mock_table[mock_table.filter(like="over_error_bar").columns] = np.nan
        else:
            skip_reasons["mocks"] = "no --mocks were given"
    return Verdict(tests, skip_reasons), mock_table


def _select_splits(fit: StoredFit, patterns: Sequence[Path]) -> tuple[np.ndarray, np.ndarray | None] | None:
    """Return the splits that match `patterns`, or else those of the fit, with their weights."""
    settings, sky, model = fit.inputs
    instrument = model.observation.instrument
    if not patterns and instrument.splits is not None:
        return instrument.splits, instrument.split_weights
    patterns = patterns or settings.splits or ()
    if patterns and model.is_spherical:
        raise ValueError("splits are tested only on the flat sky: leave out --splits")
    return read_splits(list(patterns), sky, model.observation.keep) if patterns else None


def _read_mocks(fit: StoredFit, patterns: Sequence[Path]) -> list[np.ndarray]:
    """Return the validated mock maps, in uK on the fit's grid."""
    _, sky, model = fit.inputs
    keep = model.observation.keep
    maps = list(sky.read_maps(patterns, "mock"))
    for number, pixels in enumerate(maps, start=1):
        try:
            model.observation.check_map(pixels)
        except ValueError as error:
            raise ValueError(f"mock {number}: {error}") from None
        if np.allclose(pixels[..., keep], sky.pixels[..., keep], rtol=1e-4, atol=1e-2):
            raise ValueError(f"mock {number} is the fitted map itself")
    return maps


def _compute_true_amplitudes(fit: StoredFit, spectra_path: Path | None) -> dict[str, np.ndarray]:
    """Return the amplitudes that the fit's windows give for the spectra in a file, or for the fiducial."""
    model = fit.inputs.model
    components = [model.components[name] for name in _MOCK_SPECTRA if name in model.components]
    true_sites = [component.amplitude_site for component in components]
    if spectra_path is None:
        return {site: np.ones(fit.result.estimate[site].size) for site in true_sites}
    windows = fit.windows
    multipole_count = windows.sizes["multipole"]
    tables = convert_to_tables(read_true_spectra(spectra_path, multipole_count - 1))
    if model.stokes != "T":
        tables |= convert_to_tables(read_polarisation_spectra(spectra_path, multipole_count - 1))
    # The amplitudes of TE are offsets from the fiducial, so the windows act on differences from it.
    shifts = [
        windows.sel(spectrum=each.name).values
        @ (tables[each.name][:multipole_count] - each.fiducial[:multipole_count])
        for each in components
    ]
    amplitudes = 1 + np.sum(shifts, axis=0)
    sites = pd.Series(fit.result.element_sites, fit.result.names)[windows["parameter"].values].to_numpy()
    return {site: amplitudes[sites == site] for site in true_sites}
