"""Each spectrum's overall amplitude relative to a theory, and the goodness of fit of its bandpowers."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np
import pandas as pd
from scipy.special import chdtrc

from skymuse.analysis._reports.page import HtmlPage
from skymuse.analysis._reports.sections import format_measurement
from skymuse.analysis._reports.statistics import Significance, compute_simulated_pte
from skymuse.inference import Bandpowers
from skymuse.inference._muse.chi_squared import compute_chi_squared
from skymuse.model._sky.spectra import POTENTIAL


@dataclass(frozen=True, eq=False)
class TheoryComparison:
    """Bandpowers and a theory's prediction of them. Its methods need JAX's float64.

    Attributes
    ----------
    bandpowers
        The measurement.
    predicted
        Shape (bandpowers,): the theory, through the windows.
    responses
        Shape (bandpowers,): the derivative of `predicted` in the amplitude of each row's own spectrum. The
        two differ where the windows mix spectra.
    cross_spectra
        The names of the spectra that correlate two different fields.
    simulation_count, shrinkage
        Those of an estimate of the covariance from simulations. The count is None for a known covariance.
    """

    bandpowers: Bandpowers
    predicted: np.ndarray
    responses: np.ndarray
    cross_spectra: Collection[str] = ()
    simulation_count: int | None = None
    shrinkage: float = 0.0

    @property
    def names(self) -> list[str]:
        """The names of the spectra, with lensing first."""
        return sorted(dict.fromkeys(self.bandpowers.spectrum.tolist()), key=lambda name: name != POTENTIAL)

    def fit_amplitude(self, name: str) -> tuple[float, float]:
        """Return the generalised least-squares factor on the theory of one spectrum, and its error."""
        rows, covariance = self._select_rows(name)
        errors = np.sqrt(np.diag(covariance))
        template = self.responses[rows] / errors
        weights = np.linalg.solve(covariance / np.outer(errors, errors), template)
        variance = 1 / (weights @ template)
        residuals = (self.bandpowers.estimate - self.predicted)[rows] / errors
        return float(1 + variance * weights @ residuals), float(np.sqrt(variance))

    def test_spectrum(self, name: str, amplitude: float = 1.0, is_fitted: bool = False) -> Significance:
        """Test one spectrum against `amplitude` times the theory. A fitted one costs a degree of freedom."""
        rows, covariance = self._select_rows(name)
        expected = (self.predicted + (amplitude - 1) * self.responses)[rows]
        if name in self.cross_spectra:
            chi_squared = float(compute_chi_squared(self.bandpowers.estimate[rows] - expected, covariance)[0])
        else:
            # A diagonal element of a Wishart matrix is itself a Wishart matrix of one row.
            marginal = replace(self.bandpowers, matrix_size=1).select([name])
            chi_squared = -2 * float(jax.jit(marginal.compute_log_likelihood)(expected))
        return self._compute_significance(chi_squared, rows.size - is_fitted)

    @cached_property
    def _smooth_covariance(self) -> np.ndarray:
        """The covariance for a sky of the theory's shape. That at the estimates would favour low bins."""
        return self.bandpowers.remove_skew(self.predicted).covariance

    def _select_rows(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of one spectrum's bandpowers, and their block of `_smooth_covariance`."""
        rows = np.flatnonzero(self.bandpowers.spectrum == name)
        return rows, self._smooth_covariance[np.ix_(rows, rows)]

    def _compute_significance(self, chi_squared: float, degrees: int) -> Significance:
        if self.simulation_count is None:
            return Significance(chi_squared, degrees, float(chdtrc(degrees, chi_squared)))
        pte = compute_simulated_pte(chi_squared, degrees, self.simulation_count, self.shrinkage)
        return Significance(chi_squared, degrees, pte)


def add_amplitudes(
    page: HtmlPage, comparison: TheoryComparison, theory: str, null_spectra: Collection[str] = ()
) -> None:
    """Add the amplitudes relative to the named `theory`. Those of `null_spectra` are tested against 0."""
    rows = []
    for name in comparison.names:
        amplitude, error = comparison.fit_amplitude(name)
        expected = int(name not in null_spectra)
        test = comparison.test_spectrum(name, expected)
        row = {
            "amplitude": f"A_{name}",
            "estimate": format_measurement(amplitude, error),
            "tested against": expected,
            "χ² / bins": f"{test.chi_squared:.1f} / {test.bin_count}",
            "PTE": f"{test.pte:.2g}",
            "PTE of the shape": "",
        }
        if test.bin_count > 1:
            row["PTE of the shape"] = f"{comparison.test_spectrum(name, amplitude, is_fitted=True).pte:.2g}"
        rows.append(row)
    page.add_highlights({str(row["amplitude"]): str(row["estimate"]) for row in rows})
    caption = (
        f"Each amplitude is one factor on {theory}, fitted to all the bins of a spectrum with their "
        "covariance. The PTE is the probability to exceed the χ² of those bins, if the tested amplitude is "
        "true. The PTE of the shape is the same at the fitted amplitude."
    )
    page.add_table("", caption, pd.DataFrame(rows))
