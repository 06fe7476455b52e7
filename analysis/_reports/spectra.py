"""The figure of bandpowers over a smooth theory, with their residuals."""

from collections.abc import Mapping
from math import ceil

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skymuse.analysis._plotting import compute_power_factor, format_log_multipole_axis, get_power_label
from skymuse.model._sky.spectra import POTENTIAL

MAX_PANEL_COUNT = 30
RESIDUAL_CAPTION = "Each lower panel is the measurement minus the binned theory, over the error."
_SINGLE_PANEL_INCHES, _PANEL_INCHES = (6.4, 4.8), (5.2, 3.9)
# A positive spectrum with a larger ratio of its extremes gets a logarithmic axis.
_MAX_LINEAR_RANGE = 10


def plot_spectra_over_theory(
    table: pd.DataFrame,
    curves: Mapping[str, np.ndarray],
    theory_label: str,
    titles: Mapping[str, str] | None = None,
    is_microkelvin: bool = True,
) -> Figure:
    """Plot a panel for each of the first `MAX_PANEL_COUNT` spectra of `table`.

    Parameters
    ----------
    table
        A row for each bandpower, with the columns spectrum, ell, ell_min, ell_max, cl and error. A spectrum
        has residuals if its column `theory` holds the binned C_l. Any column `constrained` is marked.
    curves
        By spectrum, the theory's C_l from l = 0. A spectrum may have none.
    theory_label
        The theory's name in the legend.
    titles
        By spectrum, a title to replace its name.
    is_microkelvin
        Whether the axes state that D_l is in uK^2.
    """
    groups = list(table.groupby("spectrum", sort=False))[:MAX_PANEL_COUNT]
    column_count = min(len(groups), 2 if len(groups) in (2, 4) else 3)
    row_count = ceil(len(groups) / column_count)
    width, height = _SINGLE_PANEL_INCHES if len(groups) == 1 else _PANEL_INCHES
    width *= min(1, 2.4 / column_count)
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    has_residuals = "theory" in table and table.theory.notna().any()
    height_ratios = [3, 1] if has_residuals else [1]
    grid = figure.add_gridspec(
        row_count * len(height_ratios), column_count, height_ratios=height_ratios * row_count
    )
    handles: dict[str, Artist] = {}
    for index, (name, rows) in enumerate(groups):
        grid_row, column = index // column_count * len(height_ratios), index % column_count
        axes = lowest_axes = figure.add_subplot(grid[grid_row, column])
        _draw_power(axes, rows, name, curves.get(name), theory_label)
        axes.set_title((titles or {}).get(name, name), parse_math=False)
        axes.set_ylabel(get_power_label(name, is_microkelvin))
        artists, labels = axes.get_legend_handles_labels()
        handles.update(zip(labels, artists, strict=True))
        if has_residuals and rows.theory.notna().all():
            lowest_axes = figure.add_subplot(grid[grid_row + 1, column], sharex=axes)
            axes.tick_params(labelbottom=False)
            _draw_residuals(lowest_axes, rows)
        if name == POTENTIAL:
            format_log_multipole_axis(lowest_axes)
        else:
            lowest_axes.set_xlabel(r"$\ell$")
    figure.legend(handles.values(), list(handles), loc="outside lower center", frameon=False, ncols=4)
    return figure


def _draw_power(axes: Axes, rows: pd.DataFrame, name: str, curve: np.ndarray | None, label: str) -> None:
    """Draw the bandpowers `rows`, the smooth `curve` and the binned theory."""
    factor = compute_power_factor(rows.ell.to_numpy(float), name)
    if curve is not None:
        ell = np.arange(max(int(rows.ell_min.min()), 2), min(int(rows.ell_max.max()) + 1, len(curve)))
        axes.plot(ell, curve[ell] * compute_power_factor(ell, name), color="0.35", lw=1, label=label)
    if "theory" in rows and rows.theory.notna().all():
        axes.plot(rows.ell, rows.theory * factor, "_", color="0.35", ms=9, label=f"{label}, binned")
    is_constrained = rows.constrained.to_numpy(bool) if "constrained" in rows else np.ones(len(rows), bool)
    for is_selected, colour, legend in (
        (is_constrained, "C0", "measured"),
        (~is_constrained, "C1", "not constrained"),
    ):
        if is_selected.any():
            bins = rows[is_selected]
            # The pivot of a foreground's bin may lie outside its edges.
            widths = np.maximum([bins.ell - bins.ell_min, bins.ell_max - bins.ell], 0)
            values, errors = bins.cl * factor[is_selected], bins.error * factor[is_selected]
            axes.errorbar(bins.ell, values, errors, widths, label=legend, fmt="o", ms=3.5, lw=1, color=colour)
    power = rows.cl * factor
    if (rows.cl > rows.error).all() and power.max() > _MAX_LINEAR_RANGE * power.min():
        axes.set_yscale("log")


def _draw_residuals(axes: Axes, rows: pd.DataFrame) -> None:
    residuals = (rows.cl - rows.theory) / rows.error
    axes.axhspan(-1, 1, color="0.92")
    axes.axhline(0, color="0.35", lw=1)
    axes.plot(rows.ell, residuals, "o", ms=3.5, color="C0")
    limit = max(3.3, 1.25 * residuals.abs().max())
    axes.set(ylim=(-limit, limit), ylabel=r"$\Delta/\sigma$")
