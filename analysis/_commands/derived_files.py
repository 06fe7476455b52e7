"""The files that `check` and `report` add to a result's directory, and that a new result deletes."""

CHECK_TABLE_NAME = "checks.csv"
CHECK_PLOT_NAME = "checks.png"
CHECK_RESIDUALS_NAME = "check_residuals.csv"
MOCK_TABLE_NAME = "mock_bias.csv"
CHECK_FILES = (CHECK_TABLE_NAME, CHECK_PLOT_NAME, CHECK_RESIDUALS_NAME, MOCK_TABLE_NAME)

REPORT_NAME = "report.html"
_FIGURES = (
    "lensing",
    "spectra",
    "foregrounds",
    "correlations",
    "data",
    "maps",
    "null-tests",
    "posterior",
    "traces",
    "corner",
)
REPORT_PDF_NAMES = {figure: f"report-{figure}.pdf" for figure in _FIGURES}
REPORT_FILES = (REPORT_NAME, *REPORT_PDF_NAMES.values())
