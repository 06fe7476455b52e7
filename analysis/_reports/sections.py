"""The number formats and the sections that the reports of all commands share."""

from pathlib import Path

import numpy as np
import pandas as pd

from skymuse.analysis._reports.page import HtmlPage

# Outside this range, numbers are written with a power of ten.
_FIXED_POINT_RANGE = (1e-4, 1e6)


def format_measurement(value: float, error: float) -> str:
    """Return "value ± error", rounded to two significant digits of `error`."""
    if not (np.isfinite(value) and 0 < error < np.inf):
        return f"{value:.4g} ± {error:.2g}"
    magnitude = max(abs(value), error)
    if not _FIXED_POINT_RANGE[0] < magnitude < _FIXED_POINT_RANGE[1]:
        exponent = int(np.floor(np.log10(magnitude)))
        scale = 10.0**exponent
        return f"({format_measurement(value / scale, error / scale)})e{exponent}"
    decimals = max(1 - int(np.floor(np.log10(float(f"{error:.2g}")))), 0)
    return f"{value:z.{decimals}f} ± {error:.{decimals}f}"


def format_measurements(values: pd.Series, errors: pd.Series) -> list[str]:
    """Return `format_measurement` of each row."""
    return list(map(format_measurement, values, errors))


def add_settings(page: HtmlPage, settings_path: Path, version: str) -> None:
    """Add the text of the settings file, and the `version` of skymuse that computed the result."""
    caption = f"The result was computed by skymuse {version}."
    if settings_path.is_file():
        text = settings_path.read_text(encoding="utf-8", errors="replace")
        page.add_listing("Settings and version", f"{caption} This is its {settings_path.name}.", text)
    else:
        page.add_heading("Settings and version")
        page.add_paragraph(f"{caption} Its {settings_path.name} is missing.")
