"""The HTML report of a study."""

from collections.abc import Mapping, Sequence

import numpy as np

from skymuse.analysis._reports.figures import (
    LENSING_CAPTION,
    MATRICES_CAPTION,
    FitMatrices,
    plot_lensing_bandpowers,
    plot_matrices,
    plot_spectra,
)
from skymuse.analysis._reports.offsets import BIAS_CAPTION, PTE_CAPTION
from skymuse.analysis._reports.page import HtmlPage
from skymuse.analysis.study._analyses import Analysis, AnalysisRecord
from skymuse.analysis.study._cases import StudyCase
from skymuse.analysis.study._figures import plot_contamination, plot_paired_biases
from skymuse.analysis.study._tables import build_pte_table, format_bias_table
from skymuse.analysis.study.settings import StudySettings

# The heading of each numbered case's spectra, in the order of the report.
_HEADINGS_BY_NUMERAL = {"III": "Figure 2", "II": "Figure 3", "I": "Figure 4", "IV": "Bandpowers"}
_PAIRED_BIAS_CAPTION = (
    "The paired bias is relative to the same skies with Gaussian foregrounds, so cosmic variance cancels. "
    "Biases of different bins can also cancel, so the table includes the largest paired bias of a single "
    "bin, over that bin's error."
)


def build_study_report(
    settings: StudySettings,
    records: Mapping[Analysis, AnalysisRecord],
    cases: Sequence[StudyCase],
    settings_toml: str,
) -> HtmlPage:
    """Return the page with the tables and figures of Doohan et al., and the paired biases."""
    first_record = next(iter(records.values()))
    page = HtmlPage("Foreground bias of MUSE")
    page.add_paragraph(_describe_skies(settings, first_record))
    page.add_table(
        "Table 2: bias of the lensing amplitude",
        f"{BIAS_CAPTION} {_PAIRED_BIAS_CAPTION}",
        format_bias_table(cases),
    )
    for analysis, record in records.items():
        if analysis.has_non_gaussian_simulations:
            page.add_paragraph(_describe_foreground_strengths(record))
    page.add_table("Table 3: PTEs", PTE_CAPTION, build_pte_table(cases))

    paired_offsets = {
        case.analysis_label: case.paired_offsets for case in cases if case.paired_offsets is not None
    }
    page.add_figure(
        "Paired bias, with and without mitigations",
        "Left: by lensing bin. Right: of the mean amplitude, against its error. The grey band is 0.3 sigma.",
        plot_paired_biases(paired_offsets),
    )
    page.add_figure(
        "Figure 1: foregrounds and noise", "The beams are deconvolved.", plot_contamination(first_record)
    )
    _add_bandpower_figures(page, cases)
    matrices = {
        f"lmax {analysis.lmax}": _get_matrices(record)
        for analysis, record in records.items()
        if analysis.mitigation == "none"
    }
    page.add_figure("Figure 6: matrices", MATRICES_CAPTION, plot_matrices(matrices))
    page.add_listing("Settings", "`skymuse study` reproduces this report from these settings.", settings_toml)
    return page


def _describe_skies(settings: StudySettings, record: AnalysisRecord) -> str:
    """Return the report's opening paragraph."""
    if settings.has_sky_files:
        source = "the HEALPix maps named in the settings below"
    else:
        source = "skymuse's non-Gaussian foreground model. It is not Agora, and these are not Agora's numbers"
    return (
        f"{len(record['estimates'])} skies of {record['area']:.0f} square degrees, {1 - record['kept']:.1%} "
        f"masked, from {source}. Each analysis has {len(record['simulated'])} simulations in total. Errors "
        f"are scaled to a survey of {settings.survey_deg2:g} square degrees. Tables, figures and equations "
        "are numbered as in Doohan et al."
    )


def _describe_foreground_strengths(record: AnalysisRecord) -> str:
    """Return a sentence with the mean strengths that an analysis with non-Gaussian simulations fitted."""
    log_strengths = record["estimates"][..., record["spectrum"].size :]
    clusters, sources = np.exp(log_strengths.mean(axis=(0, 1)))
    return f"Case IV finds strengths of {clusters:.2f} for clusters and {sources:.2f} for sources."


def _add_bandpower_figures(page: HtmlPage, cases: Sequence[StudyCase]) -> None:
    """Add Figures 2 to 5 for the numbered cases, or for the unmitigated ones if none is numbered."""
    selected = [case for numeral in _HEADINGS_BY_NUMERAL for case in cases if case.numeral == numeral]
    selected = selected or [case for case in cases if case.analysis.mitigation == "none"]
    for case in selected:
        heading = f"{_HEADINGS_BY_NUMERAL.get(case.numeral, 'Bandpowers')}: {case.title}"
        page.add_figure(heading, "Means over the skies, with their errors.", plot_spectra(case.offsets))
    figure = plot_lensing_bandpowers({case.title: case.offsets for case in selected})
    page.add_figure("Figure 5: lensing bandpowers", LENSING_CAPTION, figure)


def _get_matrices(record: AnalysisRecord) -> FitMatrices:
    """Return the matrices of an analysis whose parameters are all bandpowers."""
    sites = [f"A_{spectrum}" for spectrum in record["spectrum"]]
    return FitMatrices(sites, record["J"], record["H"], record["covariance"])
