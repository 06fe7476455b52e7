"""A map's power in cells of modes or pixels, and the part of it that no choice of amplitudes explains."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from skymuse.inference._statistics.significance import NullTest, compute_pte


class PowerCells(NamedTuple):
    """A partition of a map's power into cells. All powers are in units of their forecast.

    Attributes
    ----------
    kind, field
        What distinguishes the cells, and the letter of their field, which is empty for a temperature map.
    labels
        The name of each cell.
    measure_power
        Returns the power in each cell, from the modes of a gap-filled map.
    errors
        The forecast standard deviation of each power.
    templates
        Shape (cells, amplitudes): the power that each free amplitude of the sky contributes.
    group_indices
        Cells with the same index differ only in their multipoles.
    signed_templates
        Further columns, which add no power at the forecast and whose coefficients may have either sign.
    """

    kind: str
    field: str
    labels: list[str]
    measure_power: Callable[[np.ndarray], np.ndarray]
    errors: np.ndarray
    templates: np.ndarray
    group_indices: np.ndarray
    signed_templates: tuple[np.ndarray, ...] = ()

    @property
    def name(self) -> str:
        """The name of its null test."""
        return f"{self.kind}: {self.field}" if self.field else self.kind

    @property
    def degrees_of_freedom(self) -> int:
        """The number of cells, less the rank of the templates."""
        return len(self.labels) - int(np.linalg.matrix_rank(self._all_templates / self.errors[:, None], 1e-3))

    def compute_residuals(self, ratios: np.ndarray) -> np.ndarray:
        """Return the residuals in sigma of measured over expected power, after fitting all templates."""
        templates = self._all_templates
        coefficients = np.linalg.lstsq(templates / self.errors[:, None], (ratios - 1) / self.errors, 1e-6)[0]
        return _compute_relative_misfit(ratios, templates @ coefficients) / self.errors

    def compute_constrained_residuals(self, ratios: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Return the residuals in units of `errors`, after fitting `templates` with non-negative powers."""
        weights = 1 / (errors * np.clip(ratios, 0.2, None) ** (2 / 3))
        sky_power = (ratios - 1 + self.templates.sum(axis=1)) * weights
        amplitudes = nnls(self.templates * weights[:, None], sky_power, maxiter=100 * len(errors))[0]
        return _compute_relative_misfit(ratios, self.templates @ (amplitudes - 1)) / errors

    def run_test(self, power: np.ndarray, simulated: np.ndarray) -> NullTest:
        """Compare a map's `power` with that of simulations, of shape (simulations, cells)."""
        count = len(simulated)
        residuals = self.compute_residuals(power / simulated.mean(axis=0))
        null_distribution = self.compute_simulated_chi_squared(simulated) * (count + 1) / (count - 1)
        pte = compute_pte(residuals @ residuals, null_distribution)
        # The forecast errors are approximate, so the simulations calibrate them.
        residuals = residuals * np.sqrt(self.degrees_of_freedom / null_distribution.mean())
        chi_squared = float(residuals @ residuals)
        return NullTest(self.name, chi_squared, self.degrees_of_freedom, pte, residuals, self.labels)

    def compute_simulated_chi_squared(self, simulated: np.ndarray) -> np.ndarray:
        """Return each simulation's chi-squared about the simulations' mean."""
        ratios = simulated / simulated.mean(axis=0)
        return np.array([np.sum(self.compute_residuals(row) ** 2) for row in ratios])

    @property
    def _all_templates(self) -> np.ndarray:
        return np.column_stack([self.templates, *self.signed_templates])


def _compute_relative_misfit(ratios: np.ndarray, fitted_excess: np.ndarray) -> np.ndarray:
    """Return measured over fitted power less 1, through a cube root that makes it nearly Gaussian."""
    return 3 * (np.cbrt(ratios / np.maximum(1 + fitted_excess, 1e-3)) - 1)
