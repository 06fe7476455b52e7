"""The section of a lensing fit's report on the files that `check` wrote."""

from pathlib import Path

import pandas as pd

from skymuse.analysis._checks.verdict import FAILED, PTE_THRESHOLD, Verdict
from skymuse.analysis._commands.derived_files import CHECK_RESIDUALS_NAME, CHECK_TABLE_NAME, MOCK_TABLE_NAME
from skymuse.analysis._reports.page import HtmlPage
from skymuse.analysis._reports.sections import format_measurements


def add_check_summary(page: HtmlPage, directory: Path) -> None:
    """Add one line on the outcome of the null tests, which is a warning if one failed."""
    if not (path := directory / CHECK_TABLE_NAME).is_file():
        page.add_paragraph("No null tests have been run on this fit.")
        return
    table = pd.read_csv(path)
    if failures := table.test[table.verdict == FAILED].tolist():
        page.add_warning(f"Do not rely on these results. Null tests failed: {'; '.join(failures)}.")
    else:
        page.add_paragraph(f"All {table.dof.count()} null tests that were run passed.")


def add_null_tests(page: HtmlPage, directory: Path, can_be_checked: bool) -> None:
    """Add the table of the null tests, their residuals, and the results of any mocks."""
    page.add_heading("Null tests")
    if not (table_path := directory / CHECK_TABLE_NAME).is_file():
        page.add_paragraph(
            "None have been run. Run `skymuse check` on this directory, then `skymuse report --overwrite`."
            if can_be_checked
            else "None have been run: `skymuse check` takes only a fit of one map by `skymuse fit`."
        )
        return
    table = pd.read_csv(table_path)
    cells = {
        "test": table.test,
        "χ²": table.chi_squared.map("{:.1f}".format, na_action="ignore"),
        "degrees of freedom": table.dof,
        "PTE": table.pte.map("{:.2g}".format, na_action="ignore"),
        "verdict": table.verdict,
    }
    page.add_table("", f"A test fails below a PTE of {PTE_THRESHOLD:g}.", pd.DataFrame(cells))
    if (residuals_path := directory / CHECK_RESIDUALS_NAME).is_file():
        verdict = Verdict.from_files(table_path, residuals_path)
        for description in verdict.describe_failures():
            page.add_warning(description)
        caption = "The residuals of each test. The grey band is 2 sigma."
        page.add_figure("", caption, verdict.plot_residuals(), "null-tests")
    if (mock_path := directory / MOCK_TABLE_NAME).is_file():
        _add_mocks(page, pd.read_csv(mock_path).dropna(subset="truth"))


def _add_mocks(page: HtmlPage, table: pd.DataFrame) -> None:
    cells = {
        "parameter": table.parameter,
        "truth": table.truth,
        "bias": format_measurements(table.bias, table.bias_error),
    }
    if "scatter_over_expected" in table:
        cells["scatter over expected"] = format_measurements(
            table.scatter_over_expected, table.scatter_over_expected_error
        )
    page.add_table("", "The mocks. Their bias is not subtracted from the results.", pd.DataFrame(cells))
