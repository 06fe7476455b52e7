"""Tests of the statistics and the HTML page that the reports share."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from skymuse.analysis._reports.offsets import BandpowerOffsets
from skymuse.analysis._reports.page import HtmlPage
from skymuse.analysis._reports.statistics import Significance, compute_significance
from skymuse.inference._muse.shrinkage import estimate_shrunk_covariance

# Table 3 of Doohan et al.: the PTE in percent, and the magnitude of its significance in sigma.
TABLE_3 = [
    [(4e-6, 5.3), (33.76, 0.4), (5.27, 1.6), (0.22, 2.9), (4e-4, 4.5)],
    [(12.78, 1.1), (39.68, 0.3), (43.95, 0.2), (25.25, 0.7), (0.14, 3.0)],
    [(32.47, 0.5), (45.15, 0.1), (26.24, 0.6), (53.07, 0.1), (0.53, 2.6)],
]


def test_sigma_matches_published_table():
    percentages, expected = np.reshape(TABLE_3, (-1, 2)).T
    actual = [Significance(np.nan, 1, percentage / 100).sigma for percentage in percentages]
    np.testing.assert_allclose(np.abs(actual), expected, atol=0.1)


@pytest.mark.parametrize("is_shrunk", [False, True])
def test_ptes_are_uniform_with_estimated_covariance(is_shrunk):
    rng = np.random.default_rng(0)
    simulation_count = 30
    bin_count = 15
    ptes = []
    for _ in range(150):
        scores = rng.normal(size=(simulation_count, bin_count))
        if is_shrunk:
            covariance, shrinkage = estimate_shrunk_covariance(scores, np.eye(bin_count))
        else:
            covariance = (simulation_count - 1) / (simulation_count - bin_count - 2) * np.cov(scores.T)
            shrinkage = 0
        for offsets in rng.normal(size=(20, bin_count)):
            ptes.append(compute_significance(offsets, covariance, simulation_count, shrinkage).pte)
    levels = [0.05, 0.5]
    np.testing.assert_allclose([np.mean(np.less(ptes, level)) for level in levels], levels, rtol=0.35)


@pytest.fixture
def offsets():
    """A TT bin of unknown truth, and two lensing bins with errors 0.03 and 0.04 and correlation -0.5."""
    errors = np.array([1, 0.03, 0.04])
    survey_covariance = np.outer(errors, errors) * [[1, 0, 0], [0, 1, -0.5], [0, -0.5, 1]]
    bins = pd.DataFrame({"spectrum": ["TT", "PP", "PP"]})
    values = np.array([np.nan, 0.012, 0.012])
    return BandpowerOffsets(bins, values, survey_covariance / 13, survey_covariance, 100, 0)


def test_lensing_bias_is_in_units_of_uncorrelated_survey_error(offsets):
    # With weights 0.64 and 0.36 the uncorrelated error is 0.024. The correlation cuts the variance by 48%.
    assert offsets.lensing_error == pytest.approx(0.024 * 0.52**0.5)
    np.testing.assert_allclose(offsets.lensing_bias, (0.5, (0.52 / 13) ** 0.5))
    np.testing.assert_allclose(offsets.bin_biases[1:], [0.4, 0.3])


def test_pte_is_blank_for_absent_spectrum_or_unknown_truth(offsets):
    assert [column for column, cell in offsets.format_ptes().items() if cell] == ["PP"]


def test_named_figure_is_also_written_as_pdf(tmp_path):
    figure, page = Figure((1, 1)), HtmlPage("title")
    figure.text(0, 0, "text")
    page.add_figure("heading", "caption", figure, "spectra")
    page.write_html(tmp_path / "report.html")
    assert 'href="report-spectra.pdf"' in (tmp_path / "report.html").read_text()
    content = (tmp_path / "report-spectra.pdf").read_bytes()
    assert content.startswith(b"%PDF") and b"/Type3" not in content


def test_page_escapes_all_text(tmp_path):
    markup = "</pre><script>"
    page = HtmlPage(markup)
    page.add_paragraph(markup)
    page.add_listing(markup, markup, markup)
    page.add_table(markup, markup, pd.DataFrame({markup: [markup]}))
    page.write_html(tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    assert "<script>" not in html
    assert html.count("&lt;script&gt;") == 10
