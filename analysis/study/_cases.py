"""The cases of a study: the mean offsets of its skies' estimates from the truth."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from skymuse.analysis._reports.offsets import BandpowerOffsets
from skymuse.analysis._reports.statistics import (
    BiasEstimate,
    compute_mean_error,
    compute_mean_weights,
    compute_uncorrelated_mean_error,
)
from skymuse.analysis.study._analyses import GAUSSIAN, Analysis, AnalysisRecord
from skymuse.analysis.study.settings import StudySettings
from skymuse.model._sky.spectra import CMB, POTENTIAL

MITIGATION_LABELS = {
    "none": "none",
    "hardened": "hardening",
    "simulated": "non-Gaussian simulations",
    "deep-mask": "deeper mask",
    "null-tsz": "tSZ nulled",
    "null-cib": "CIB nulled",
    "bands": "joint fit of bands",
}
# The cases of Doohan et al., by analysis and by whether the foregrounds are Gaussian.
_PAPER_NUMERALS = {
    (Analysis("none", 3500), False): "I",
    (Analysis("none", 3000), False): "II",
    (Analysis("none", 3000), True): "III",
}
# A sample variance from fewer skies is too noisy to report.
_MIN_SKY_COUNT_FOR_SCATTER = 5
_BIN_COLUMNS = ("spectrum", "ell_min", "ell_max", "ell_eff", "true_cl")


@dataclass(frozen=True, eq=False)
class StudyCase:
    """One analysis of the skies with Gaussian or with non-Gaussian foregrounds.

    Attributes
    ----------
    analysis
        The mitigation and the maximum multipole.
    offsets
        The mean estimates minus the truth.
    paired_offsets
        The mean estimates minus those of the same skies with Gaussian foregrounds, or None if the
        foregrounds are Gaussian.
    scatter_over_error
        The skies' standard deviation in the mean lensing amplitude over its error bar, or NaN for few skies.
    """

    analysis: Analysis
    offsets: BandpowerOffsets
    paired_offsets: BandpowerOffsets | None
    scatter_over_error: float

    @property
    def has_gaussian_foregrounds(self) -> bool:
        return self.paired_offsets is None

    @property
    def numeral(self) -> str:
        """The case's number in Doohan et al., "IV" for non-Gaussian simulations, and otherwise empty."""
        if self.analysis.has_non_gaussian_simulations:
            return "IV"
        return _PAPER_NUMERALS.get((self.analysis, self.has_gaussian_foregrounds), "")

    @property
    def foreground_label(self) -> str:
        return "Gaussian" if self.has_gaussian_foregrounds else "non-Gaussian"

    @property
    def analysis_label(self) -> str:
        mitigation, lmax = self.analysis
        return f"lmax {lmax}" if mitigation == "none" else f"lmax {lmax}, {MITIGATION_LABELS[mitigation]}"

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.numeral, self.foreground_label, self.analysis_label)))


def compute_lensing_shift(offsets: BandpowerOffsets) -> BiasEstimate:
    """Return the mean lensing offset over `lensing_error`, which unlike Eq. 3.1 includes bin correlations."""
    uncorrelated_error = compute_uncorrelated_mean_error(offsets.select_spectra(POTENTIAL).survey_covariance)
    factor = uncorrelated_error / offsets.lensing_error
    bias = offsets.lensing_bias
    return BiasEstimate(factor * bias.value, factor * bias.error)


def find_largest_bin_bias(offsets: BandpowerOffsets) -> BiasEstimate:
    """Return Eq. 3.3 for the lensing bin where its magnitude is largest. Bins may cancel in their mean."""
    lensing = offsets.select_spectra(POTENTIAL)
    index = np.argmax(np.abs(lensing.bin_biases))
    return BiasEstimate(lensing.bin_biases[index], lensing.bin_bias_errors[index])


def build_cases(settings: StudySettings, records: Mapping[Analysis, AnalysisRecord]) -> list[StudyCase]:
    """Return a case for each analysis and each kind of foreground that it fitted."""
    cases = []
    for analysis, record in records.items():
        if analysis.has_non_gaussian_simulations:
            # Skies with Gaussian foregrounds are fitted only with Gaussian simulations.
            gaussian_record = records[Analysis("none", analysis.lmax)]
        else:
            gaussian_record = record
            estimates = _get_amplitudes(record, GAUSSIAN)
            offsets = _compute_offsets(settings, record, estimates)
            cases.append(StudyCase(analysis, offsets, None, _compute_scatter_ratio(record, estimates)))
        estimates = _get_amplitudes(record, -1)
        offsets = _compute_offsets(settings, record, estimates)
        mean, covariance = _compute_paired_differences(record, gaussian_record)
        paired_offsets = replace(offsets, values=mean, covariance=covariance)
        cases.append(StudyCase(analysis, offsets, paired_offsets, _compute_scatter_ratio(record, estimates)))
    return cases


def _get_amplitudes(record: AnalysisRecord, variant: int) -> np.ndarray:
    """Return the estimates of shape (skies, bandpowers). The last variant has non-Gaussian foregrounds."""
    return record["estimates"][:, variant, : record["spectrum"].size]


def _get_amplitude_covariance(record: AnalysisRecord) -> np.ndarray:
    """Return one sky's covariance of the bandpower amplitudes."""
    bin_count = record["spectrum"].size
    return record["covariance"][:bin_count, :bin_count]


def _compute_offsets(
    settings: StudySettings, record: AnalysisRecord, estimates: np.ndarray
) -> BandpowerOffsets:
    """Return the mean of `estimates`, of shape (skies, bandpowers), minus the true amplitudes."""
    truth = np.ones(record["spectrum"].size)
    if settings.has_sky_files and settings.true_spectra is None:
        truth[record["spectrum"] == CMB] = np.nan
    covariance = _get_amplitude_covariance(record)
    simulation_count = len(record["simulated"])
    return BandpowerOffsets(
        bins=pd.DataFrame({column: record[column] for column in _BIN_COLUMNS}),
        values=estimates.mean(axis=0) - truth,
        covariance=covariance * (1 / len(estimates) + 1 / simulation_count),
        survey_covariance=covariance * record["area"] / settings.survey_deg2,
        simulation_count=simulation_count,
        shrinkage=float(record["shrinkage"]),
    )


def _compute_paired_differences(
    record: AnalysisRecord, gaussian_record: AnalysisRecord
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean change in the amplitudes from Gaussian to non-Gaussian skies, and its covariance."""
    differences = _get_amplitudes(record, -1) - _get_amplitudes(gaussian_record, GAUSSIAN)
    sky_count, bin_count = differences.shape
    if sky_count >= _MIN_SKY_COUNT_FOR_SCATTER:
        covariance = np.cov(differences, rowvar=False) / sky_count
    else:
        # The covariance of the difference of two independent skies is an upper bound.
        covariance = 2 * _get_amplitude_covariance(record) / sky_count
    # With several groups, the scatter of the differences already includes the Monte Carlo error.
    if record["groups"] == 1:
        simulated_differences = (
            record["simulated"][:, :bin_count] - gaussian_record["simulated"][:, :bin_count]
        )
        covariance += np.cov(simulated_differences, rowvar=False) / len(simulated_differences)
    return differences.mean(axis=0), covariance


def _compute_scatter_ratio(record: AnalysisRecord, estimates: np.ndarray) -> float:
    """Return the skies' standard deviation in the mean lensing amplitude, over its error bar."""
    if len(estimates) < _MIN_SKY_COUNT_FOR_SCATTER:
        return np.nan
    indices = np.flatnonzero(record["spectrum"] == POTENTIAL)
    covariance = record["covariance"][np.ix_(indices, indices)]
    mean_amplitudes = estimates[:, indices] @ compute_mean_weights(covariance)
    return float(mean_amplitudes.std(ddof=1) / compute_mean_error(covariance))
