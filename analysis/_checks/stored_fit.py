"""A finished MUSE fit, read from its output directory."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import xarray

from skymuse.analysis._commands import blinding
from skymuse.analysis._commands.patch_fits import check_single_fit
from skymuse.analysis._fit.files import load_result_tree
from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._fit.run import build_muse
from skymuse.analysis._settings.bands import has_band_tables
from skymuse.analysis._settings.fit import FitSettings
from skymuse.inference import CheckpointError, Expansion, Result
from skymuse.inference._muse.storage import read_result_fields
from skymuse.inference._storage.formats import compute_digest

# Limit on the change of a repeated estimate. It exceeds the rounding differences between machines.
_MAX_SHIFT_SIGMA = 0.3


def find_fit_directory(path: Path) -> Path:
    """Return the output directory of a fit, given that directory or any file in it."""
    return path.parent if path.is_file() else path


def load_muse_tree(directory: Path) -> xarray.DataTree:
    """Return the result file of a single fit by MUSE, which may be blind."""
    check_single_fit(directory)
    has_result = blinding.is_blind(directory) or (directory / "result.nc").is_file()
    if not (has_result and (directory / "settings.toml").is_file()):
        raise FileNotFoundError(f"{directory} holds no result: give an output directory of `skymuse fit`")
    tree = load_result_tree(directory)
    if "windows" not in tree:
        raise ValueError(f"{directory} is not from MUSE: give an output directory of `skymuse fit`")
    return tree


def check_map_unchanged(inputs: FitInputs, windows: Any, directory: Path) -> None:
    """Raise `ValueError` unless the pixels of `inputs` have the digest that the group `windows` holds."""
    if windows.attrs["maps"] != compute_digest(inputs.sky.pixels):
        raise ValueError(f"the map has changed since the fit in {directory.resolve().name}: fit it again")


class StoredFit(NamedTuple):
    """A fit's directory, inputs and result, and its windows by spectrum, parameter and multipole."""

    directory: Path
    inputs: FitInputs
    result: Result
    windows: xarray.DataArray

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read a fit, which may be blind, and check that its map has not changed."""
        tree, settings_path = load_muse_tree(directory), directory / "settings.toml"
        if has_band_tables(settings_path):
            raise ValueError(f"{directory} is a fit of several bands: run the checks on a fit of one map")
        inputs = FitInputs.from_settings(FitSettings.from_config(settings_path))
        check_map_unchanged(inputs, tree["windows"], directory)
        return cls(directory, inputs, Result(**read_result_fields(tree)), tree["windows"].dataset["window"])

    @property
    def is_blind(self) -> bool:
        """Whether the results are sealed."""
        return blinding.is_blind(self.directory)

    def restore_expansion(self) -> Expansion:
        """Return the expansion from a copy of the checkpoint, or by repeating the fit if there is none."""
        checkpoint = blinding.get_checkpoint_path(self.directory, self.is_blind)
        # The null tests measure any misfit, so the solver must accept it.
        settings = self.inputs.settings.model_copy(update={"accept_misfit": True})
        inputs = self.inputs._replace(settings=settings)
        message = f"the inputs or settings of the fit in {self.directory} have changed: fit it again"
        with TemporaryDirectory() as temporary_directory:
            checkpoint_copy = (
                Path(shutil.copy(checkpoint, temporary_directory)) if checkpoint.exists() else None
            )
            try:
                muse = build_muse(inputs, checkpoint_copy)
                expansion = muse.converge(jax.random.key(settings.seed), data=inputs.sky.pixels)
            except CheckpointError:
                raise ValueError(message) from None
            expansion.stop_saving()
        if not self._is_reproduced_by(expansion.fit()):
            raise ValueError(message)
        return expansion

    def _is_reproduced_by(self, repeated: Result) -> bool:
        if repeated.names != self.result.names:
            return False
        errors = np.sqrt(np.diag(self.result.covariance))
        return not np.any(np.abs(repeated.values - self.result.values) > _MAX_SHIFT_SIGMA * errors)
