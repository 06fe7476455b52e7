"""The results of null tests, as a table, a figure and a text summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skymuse.analysis._commands.outputs import render_png
from skymuse.inference._statistics.significance import NullTest

# The false-alarm rate for each map is 1% with the ten tests of T, and 2% with the twenty of T, Q and U.
PTE_THRESHOLD = 1e-3
FAILED = "FAILED"
_PANEL_COLUMN_COUNT = 3
_MAX_TICK_COUNT = 6
# The likely causes of a failure, by the test's name or its part before the colon.
_CAUSES = {
    "power by multipole": "a wrong beam, transfer function or noise spectrum, or bins too wide for this sky",
    "power by direction": "stripes or filtering that the simulations lack",
    "power by place": "uneven depth or foregrounds that the simulations lack",
    "EB": "a polarisation angle that is fixed at a wrong value or depends on the multipole",
    "TB": "leakage from T into B, as through an elliptical beam",
    "leakage from T": "leakage into Q and U that is not fitted or depends on the multipole",
    "curl": "pointing errors, or noise or foregrounds that the simulations lack",
    "MUSE - quadratic": "anisotropic noise or non-Gaussian foregrounds that the simulations lack",
    "split difference: sky": "splits that differ in gain, beam, pointing, or polarisation angle or leakage",
    "split difference: lensing": "glitches, or depth variations that the simulations lack",
    "split difference: power": "a wrong noise spectrum",
    "mocks": "an effect in the mocks that the model lacks, or wrong --mock-spectra",
    "mock amplitude": "a gain or efficiency in the mocks that the model lacks, or wrong --mock-spectra",
    "mock scatter": "wrong error bars, or mocks that share a sky or differ from the model in their noise",
}


@dataclass(frozen=True)
class Verdict:
    """The null tests that ran, and the reason for each skipped test by its name."""

    tests: Sequence[NullTest]
    skip_reasons: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_files(cls, table_path: Path, residuals_path: Path) -> Self:
        """Read the tests that ran, from the outputs of `write_files` and `write_residuals`."""
        table = pd.read_csv(table_path).dropna(subset="dof")
        residuals = pd.read_csv(residuals_path, dtype={"label": str})
        if set(table.test) != set(residuals.test):
            raise ValueError(
                f"{table_path} and {residuals_path} hold different tests: run `skymuse check` again"
            )
        tests = []
        for row in table.itertuples():
            rows = residuals[residuals.test == row.test]
            tests.append(
                NullTest(
                    row.test,
                    row.chi_squared,
                    int(row.dof),
                    row.pte,
                    rows.pull.to_numpy(),
                    rows.label.tolist(),
                )
            )
        return cls(tests)

    @property
    def failures(self) -> list[NullTest]:
        """The tests whose PTE is below `PTE_THRESHOLD`, or NaN."""
        return [test for test in self.tests if _has_failed(test)]

    def to_table(self) -> pd.DataFrame:
        """Return one row for each test, including the skipped ones."""
        rows: list[tuple] = [(*test[:4], FAILED if _has_failed(test) else "passed") for test in self.tests]
        for name, reason in self.skip_reasons.items():
            rows.append((name, np.nan, None, np.nan, f"skipped: {reason}"))
        table = pd.DataFrame(rows, columns=["test", "chi_squared", "dof", "pte", "verdict"])
        return table.astype({"dof": "Int64"})

    def plot_residuals(self) -> Figure:
        """Plot the residuals of each test in its own panel, in units of their errors."""
        row_count = ceil(len(self.tests) / _PANEL_COLUMN_COUNT)
        figure = Figure((4.2 * _PANEL_COLUMN_COUNT, 3.3 * row_count), layout="constrained")
        for number, test in enumerate(self.tests, start=1):
            _draw_residuals(figure.add_subplot(row_count, _PANEL_COLUMN_COUNT, number), test)
        return figure

    def write_files(self, table_path: Path, plot_path: Path) -> None:
        """Write the table as CSV, and the plot as PNG."""
        self.to_table().to_csv(table_path, index=False)
        plot_path.write_bytes(render_png(self.plot_residuals(), dpi=110))

    def write_residuals(self, path: Path) -> None:
        """Write a CSV row for each element of each test, with its residual over its error as `pull`."""
        rows = [
            (test.name, *element)
            for test in self.tests
            for element in zip(test.labels, test.pulls, strict=True)
        ]
        pd.DataFrame(rows, columns=["test", "label", "pull"]).to_csv(path, index=False)

    def describe_failures(self) -> list[str]:
        """Return the largest residual and the likely cause of each of `failures`."""
        return list(map(_describe_failure, self.failures))

    def __str__(self) -> str:
        lines = [f"{'test':27}{'chi2':>9}{'dof':>5}{'PTE':>10}"]
        for row in self.to_table().itertuples():
            numbers = "" if pd.isna(row.dof) else f"{row.chi_squared:9.1f}{row.dof:5}{row.pte:10.2g}"
            lines.append(f"{row.test:27}{numbers:24}  {row.verdict}")
        lines.extend(self.describe_failures())
        summary = f"FAILED {len(self.failures)} of" if self.failures else "PASSED all"
        lines.append(
            f"{summary} {len(self.tests)} tests, of which each fails below a PTE of {PTE_THRESHOLD:g}"
        )
        return "\n".join(lines)


def _has_failed(test: NullTest) -> bool:
    return not test.pte >= PTE_THRESHOLD


def _describe_failure(test: NullTest) -> str:
    """Return the largest residual of `test`, and the likely cause."""
    index = int(np.argmax(np.abs(test.pulls)))
    text = f"{test.name} is worst at {test.labels[index]}, by {test.pulls[index]:+.1f} sigma."
    cause = _CAUSES.get(test.name) or _CAUSES.get(test.name.partition(":")[0])
    return f"{text} Suspect {cause}." if cause else text


def _draw_residuals(axes: Axes, test: NullTest) -> None:
    colour = "C3" if _has_failed(test) else "C0"
    axes.axhspan(-2, 2, color="0.92")
    axes.axhline(0, color="0.5", lw=1)
    axes.plot(test.pulls, "o", ms=4, color=colour)
    ticks = range(0, len(test.labels), ceil(len(test.labels) / _MAX_TICK_COUNT))
    labels = [test.labels[tick].replace(", ", ",\n") for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=30, ha="right", fontsize="x-small")
    limit = max(4, 1.1 * np.abs(test.pulls).max())
    axes.set(ylim=(-limit, limit), xlim=(-0.7, len(test.labels) - 0.3), ylabel="sigma")
    axes.set_title(f"{test.name}, PTE {test.pte:.2g}", color=colour, fontsize="medium")
