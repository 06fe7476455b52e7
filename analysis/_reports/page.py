"""A builder of self-contained HTML pages, and of a PDF file for each of their figures."""

from base64 import b64encode
from collections.abc import Mapping
from html import escape
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from skymuse.analysis._commands.derived_files import REPORT_PDF_NAMES
from skymuse.analysis._commands.outputs import render_pdf, render_png
from skymuse.analysis._creator import CREATOR

_DPI = 130
_CSS_PIXELS_PER_INCH = 96
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
h1, p { overflow-wrap: anywhere; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #bbb; }
.caption { color: #444; font-size: 0.9rem; }
.warning { background: #fdecea; border-left: 4px solid #c62828; padding: 0.6rem 1rem; }
.highlights { display: flex; flex-wrap: wrap; gap: 0.8rem; }
.highlights div { background: #eef3f9; padding: 0.5rem 1.2rem; }
.highlights dd { margin: 0; font-size: 1.4rem; font-weight: 600; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.2rem 0.7rem; text-align: right; border-bottom: 1px solid #ddd; }
th:first-child, td:first-child { text-align: left; }
td { white-space: nowrap; }
img { display: block; max-width: 100%; }
pre { background: #f4f4f4; padding: 1rem; white-space: pre-wrap; overflow-wrap: anywhere; }
"""


class HtmlPage:
    """A page with embedded images and no external resources. All text is escaped.

    An element with an empty `heading` continues the previous section.
    """

    def __init__(self, title: str) -> None:
        self._elements = [
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<style>{_STYLE}</style><h1>{escape(title)}</h1>",
        ]
        self._pdf_files: dict[str, bytes] = {}

    def add_heading(self, heading: str) -> None:
        self._elements.append(f"<h2>{escape(heading)}</h2>")

    def add_paragraph(self, text: str) -> None:
        self._elements.append(f"<p>{escape(text)}</p>")

    def add_warning(self, text: str) -> None:
        self._elements.append(f'<p class="warning">{escape(text)}</p>')

    def add_highlights(self, values_by_label: Mapping[str, str]) -> None:
        items = "".join(
            f"<div><dt>{escape(label)}</dt><dd>{escape(value)}</dd></div>"
            for label, value in values_by_label.items()
        )
        self._elements.append(f'<dl class="highlights">{items}</dl>')

    def add_table(self, heading: str, caption: str, table: pd.DataFrame) -> None:
        html = table.to_html(index=False, border=0, na_rep="", float_format="{:.4g}".format)
        self._add_section(heading, caption, f'<div class="table">{html}</div>')

    def add_figure(self, heading: str, caption: str, figure: Figure, name: str | None = None) -> None:
        """Embed `figure`. With a `name` from `REPORT_PDF_NAMES`, also link to its PDF file."""
        encoded_png = b64encode(render_png(figure, _DPI)).decode()
        width = round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH)
        html = (
            f'<img alt="{escape(heading or caption)}" width="{width}" '
            f'src="data:image/png;base64,{encoded_png}">'
        )
        if name is not None:
            pdf_name = REPORT_PDF_NAMES[name]
            # The layout is already solved, and solving it again would double the time.
            figure.set_layout_engine("none")
            self._pdf_files[pdf_name] = render_pdf(figure)
            html += f'<p class="caption"><a href="{pdf_name}">{pdf_name}</a></p>'
        self._add_section(heading, caption, html)

    def add_listing(self, heading: str, caption: str, text: str) -> None:
        self._add_section(heading, caption, f"<pre>{escape(text)}</pre>")

    def write_html(self, path: Path) -> None:
        """Write the page to `path`, and the PDF files that it links to beside it."""
        footer = f"<p>This page was written by {CREATOR}.</p></html>\n"
        path.write_text("\n".join([*self._elements, footer]), encoding="utf-8")
        for name, content in self._pdf_files.items():
            path.with_name(name).write_bytes(content)

    def _add_section(self, heading: str, caption: str, html: str) -> None:
        if heading:
            self.add_heading(heading)
        self._elements.append(f'<p class="caption">{escape(caption)}</p>{html}')
