"""The differences between measured and expected bandpower amplitudes, and their tests."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from skymuse.analysis._reports.statistics import (
    BiasEstimate,
    Significance,
    compute_mean_bias,
    compute_mean_error,
    compute_significance,
)
from skymuse.model._sky.spectra import CMB, FOREGROUND, POTENTIAL

BIAS_CAPTION = (
    "The bias is Eq. 3.1: the inverse-variance mean of the lensing amplitudes minus 1, divided by the error "
    "that one survey would have in that mean if the bins were independent. The error of A_PP includes "
    "their correlations."
)
PTE_CAPTION = (
    "The probability to exceed the chi-squared of Eq. 3.2 under an F-distribution, with its one-sided "
    "Gaussian sigma in brackets. A spectrum whose truth is unknown is left blank."
)
# The columns of Table 3 in Doohan et al.
_TESTED_SPECTRA = ((POTENTIAL,), (CMB,), (FOREGROUND,), (POTENTIAL, CMB), (POTENTIAL, CMB, FOREGROUND))


@dataclass(frozen=True, eq=False)
class BandpowerOffsets:
    """Measured minus expected amplitudes, of one fit or averaged over many.

    Attributes
    ----------
    bins
        A row for each amplitude, with the columns spectrum, ell_min, ell_max, ell_eff and true_cl.
    values
        The offsets, which are NaN where the expected amplitude is unknown.
    covariance
        The covariance of `values`.
    survey_covariance
        The covariance of one survey's amplitudes, which sets the unit of a bias.
    simulation_count, shrinkage
        Those of MUSE's estimate of the covariance.
    """

    bins: pd.DataFrame
    values: np.ndarray
    covariance: np.ndarray
    survey_covariance: np.ndarray
    simulation_count: int
    shrinkage: float

    @property
    def errors(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))

    @property
    def survey_errors(self) -> np.ndarray:
        return np.sqrt(np.diag(self.survey_covariance))

    @property
    def bin_biases(self) -> np.ndarray:
        """Eq. 3.3: each offset over one survey's error."""
        return self.values / self.survey_errors

    @property
    def bin_bias_errors(self) -> np.ndarray:
        return self.errors / self.survey_errors

    @property
    def lensing_bias(self) -> BiasEstimate:
        """Eq. 3.1, for the lensing bins."""
        lensing = self.select_spectra(POTENTIAL)
        return compute_mean_bias(lensing.values, lensing.covariance, lensing.survey_covariance)

    @property
    def lensing_error(self) -> float:
        """One survey's error in the mean lensing amplitude, including the correlations between bins."""
        return compute_mean_error(self.select_spectra(POTENTIAL).survey_covariance)

    def select_spectra(self, *spectra: str) -> "BandpowerOffsets":
        """Return the offsets of the bins of `spectra`."""
        indices = np.flatnonzero(self.bins.spectrum.isin(spectra))
        block = np.ix_(indices, indices)
        return BandpowerOffsets(
            self.bins.iloc[indices],
            self.values[indices],
            self.covariance[block],
            self.survey_covariance[block],
            self.simulation_count,
            self.shrinkage,
        )

    def test_spectra(self, *spectra: str) -> Significance | None:
        """Test the bins of `spectra` against zero. Return None if one is absent or has an unknown truth."""
        selected = self.select_spectra(*spectra)
        if set(selected.bins.spectrum) != set(spectra) or not np.all(np.isfinite(selected.values)):
            return None
        return compute_significance(
            selected.values, selected.covariance, self.simulation_count, self.shrinkage
        )

    def format_ptes(self) -> dict[str, str]:
        """Return a row of Table 3 in Doohan et al., with an empty cell for each test that is not possible."""
        tests = {" & ".join(spectra): self.test_spectra(*spectra) for spectra in _TESTED_SPECTRA}
        return {column: "" if test is None else str(test) for column, test in tests.items()}
