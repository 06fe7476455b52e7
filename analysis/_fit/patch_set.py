"""The fits of all patches in a directory, and their combination."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd

from skymuse.analysis._commands import blinding
from skymuse.analysis._commands.outputs import log_progress, prepare_output_directory
from skymuse.analysis._commands.patch_fits import PATCH_TABLE_NAME
from skymuse.analysis._fit.files import read_result, render_bandpower_tables, render_parameter_table
from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._fit.patch_inputs import read_patches
from skymuse.analysis._fit.run import REPLACED_FILES, enter_run, run_muse_fit, write_result_files
from skymuse.analysis._io.paths import PATCH_PATTERN
from skymuse.analysis._settings.fit import EXTENSION_KEYS, BinEdges, FitSettings
from skymuse.inference import Result
from skymuse.inference._muse.combination import Estimate, combine_estimates
from skymuse.model._sky.foreground_shape import SHAPE_SITE, compute_default_prior_std

# Settings that describe the pixels of one map.
_SINGLE_MAP_KEYS = ("mask", "source_mask", "box", *EXTENSION_KEYS)
_SEED_MODULUS = 2**32


def run_patch_fits(settings: FitSettings, output_directory: Path, overwrite: bool = False) -> pd.DataFrame:
    """Fit each patch in the directory `settings.map`, write their combination, and return its bandpowers."""
    settings.require_defaults(_SINGLE_MAP_KEYS, f"describes one map, but {settings.map} is a directory")
    with enter_run(settings, output_directory):
        prepare_output_directory(output_directory, REPLACED_FILES, overwrite, settings.list_paths())
        patches = read_patches(settings)
        _check_no_other_fits(output_directory, [patch.path.stem for patch in patches])
        # Until the new table is written, no command takes a mixture of old and new fits as one result.
        (output_directory / PATCH_TABLE_NAME).unlink(missing_ok=True)
        median_patch = sorted(patches, key=lambda patch: patch.area_deg2)[(len(patches) - 1) // 2]
        total_information = sum(patch.information for patch in patches)
        table = pd.DataFrame(
            {
                "patch": [patch.path.stem for patch in patches],
                "area_deg2": [patch.area_deg2 for patch in patches],
                "weight": [patch.information / total_information for patch in patches],
                # Independent simulations make the Monte Carlo errors average down with the statistical ones.
                "seed": [(settings.seed + index) % _SEED_MODULUS for index in range(len(patches))],
            }
        )
        shared_settings = settings.model_copy(update={"edges": BinEdges(**vars(median_patch.bins))})
        for number, (patch, seed) in enumerate(zip(patches, table.seed.tolist(), strict=True), 1):
            log_progress(f"Fitting {patch.path.name}, {number} of {len(patches)}")
            patch_settings = shared_settings.model_copy(update={"map": patch.path, "seed": seed})
            run_muse_fit(patch_settings, output_directory / patch.path.stem, overwrite, allow_finished=True)

        reference_inputs = FitInputs.from_settings(
            shared_settings.model_copy(update={"map": median_patch.path})
        )
        files = list(_render_combination(reference_inputs, table, output_directory))
        unsealed_files = {PATCH_TABLE_NAME: table.to_csv(index=False).encode()}
        write_result_files(
            files,
            partial(_format_given_settings, settings),
            output_directory,
            overwrite,
            settings.blind,
            unsealed_files,
        )
        return pd.read_csv(output_directory / "bandpowers.csv")


def _check_no_other_fits(output_directory: Path, names: Sequence[str]) -> None:
    """Raise `FileExistsError` if `output_directory` has the fit of a patch that is not in `names`."""
    for path in output_directory.glob(Path(PATCH_PATTERN).stem):
        if path.is_dir() and path.name not in names:
            raise FileExistsError(f"{path} is not the fit of any of these patches: delete or move it")


def _format_given_settings(settings: FitSettings, blind: bool) -> bytes:
    """Return the settings as TOML without defaults, which would override those that each patch stores."""
    return settings.model_copy(update={"blind": blind}).format_toml(exclude_unset=True).encode()


def _render_combination(
    reference_inputs: FitInputs, table: pd.DataFrame, output_directory: Path
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file of the combination of the fits that `table` lists."""
    results, priors = zip(*(_read_fit(output_directory / name) for name in table.patch), strict=True)
    prior = priors[0].copy()
    if reference_inputs.settings.foreground_shape == "fitted":
        is_shape = np.equal(results[0].element_sites, SHAPE_SITE)
        prior.loc[is_shape, "prior_std"] = compute_default_prior_std(table.area_deg2.sum())
    weights = table.weight.to_numpy()
    estimates = [
        Estimate(result.values, result.covariance, each.prior_std.to_numpy())
        for result, each in zip(results, priors, strict=True)
    ]
    values, covariance, _ = combine_estimates(
        estimates, weights, prior.prior_mean.to_numpy(), prior.prior_std.to_numpy()
    )
    combined = replace(
        results[0], values=values, covariance=covariance, std_noise=_combine_error_noise(results, weights)
    )
    yield from render_bandpower_tables(reference_inputs.model, combined)
    yield render_parameter_table(reference_inputs.settings, combined, prior)


def _read_fit(directory: Path) -> tuple[Result, pd.DataFrame]:
    """Return a fit that may be blind, and the `prior_mean` and `prior_std` of each of its parameters."""
    result, path = read_result(directory), directory / "parameters.csv"
    content = blinding.read_if_sealed(directory, path.name)
    source = path if content is None else BytesIO(content)
    priors = pd.read_csv(source, index_col="name", usecols=["name", "prior_mean", "prior_std"])
    return result, priors.astype(float).reindex(result.names).fillna({"prior_mean": 0, "prior_std": np.inf})


def _combine_error_noise(results: Sequence[Result], weights: np.ndarray) -> np.ndarray:
    """Return the relative Monte Carlo error of the error bars of the weighted mean of `results`."""
    variances = weights[:, None] ** 2 * np.array([np.diag(result.covariance) for result in results])
    return np.linalg.norm(variances * [result.std_noise for result in results], axis=0) / variances.sum(
        axis=0
    )
