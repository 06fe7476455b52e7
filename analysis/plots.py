"""Figures of a lensing fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skymuse.analysis._plotting import (
    compute_power_factor,
    draw_matrix_panel,
    get_power_label,
    get_spectrum_title,
)
from skymuse.inference import Result
from skymuse.model import PolarisationSpectra, Spectra
from skymuse.model._sky.spectra import CMB, CROSS, POTENTIAL, convert_to_tables

__all__ = ["plot_bandpowers", "plot_correlations"]

_MAX_TICK_COUNT = 30


def plot_bandpowers(
    table: pd.DataFrame,
    fiducial: Spectra,
    truth: Mapping[str, float] | None = None,
    polarisation: PolarisationSpectra | None = None,
) -> Figure:
    """Plot the power and the amplitude of each spectrum in a table of bandpowers.

    Parameters
    ----------
    table : pandas.DataFrame
        The output of `bandpower_table`, or the contents of ``bandpowers.csv``.
    fiducial : Spectra
        The C_l that the amplitudes multiply. For any other spectrum in `table`, such as that of a further
        `SkyComponent`, the curve joins the table's fiducial values at ``ell_eff``.
    truth : mapping of str to float, optional
        True amplitudes by the name of their spectrum, such as ``{"TT": 0.9, "PP": 1.4}``.
    polarisation : PolarisationSpectra, optional
        The fiducial EE, TE and BB, for curves at every multipole.

    Returns
    -------
    matplotlib.figure.Figure
        A row for each spectrum. On the left is D_l in uK^2, or 1e7 C_L of the convergence for "PP". On the
        right is the amplitude, or for "TE" the shift of its correlation coefficient, which is amplitude - 1.

    Examples
    --------
    >>> table = pd.DataFrame(
    ...     {"spectrum": ["CIB"], "ell_min": 200, "ell_max": 3000, "ell_eff": 2500, "constrained": True}
    ...     | {"amplitude": 1.2, "amplitude_error": 0.1, "cl": 1.2e-5, "cl_error": 1e-6}
    ... )
    >>> [axes.get_title() for axes in plot_bandpowers(table, fiducial_spectra()).axes]
    ['CIB', 'CIB over fiducial']
    """
    groups = table.groupby("spectrum", sort=False)
    figure = Figure((10, 2.9 * groups.ngroups), layout="constrained")
    panels = figure.subplots(groups.ngroups, 2, squeeze=False)
    fiducial_tables = convert_to_tables(fiducial) | (convert_to_tables(polarisation) if polarisation else {})
    for (spectrum, rows), (power_axes, amplitude_axes) in zip(groups, panels, strict=True):
        references = [(1.0, {"label": "fiducial", "color": "0.5", "ls": "-"})]
        if truth is not None and spectrum in truth:
            references.append((truth[spectrum], {"label": "truth", "color": "C3", "ls": "--"}))
        table_cl = fiducial_tables.get(spectrum)
        for amplitude, style in references:
            _draw_reference(power_axes, spectrum, rows, table_cl, amplitude, style)
            amplitude_axes.axhline(_convert_amplitude(spectrum, amplitude), lw=1, **style)
        _draw_estimates(power_axes, amplitude_axes, spectrum, rows)
        _label_panels(power_axes, amplitude_axes, spectrum)
    return figure


def plot_correlations(result: Result) -> Figure:
    """Plot the correlation matrices of a fit's estimates and of its scores.

    Parameters
    ----------
    result : Result
        The fit.

    Returns
    -------
    matplotlib.figure.Figure
        The correlations of ``result.covariance`` on the left, and of ``result.J`` on the right.
    """
    matrices = [
        (r"Estimates ($\Sigma$)", result.covariance, result.names),
        ("Scores ($J$)", result.J, result.record.score_names),
    ]
    figure = Figure((12, 5.6), layout="constrained")
    for axes, (title, matrix, names) in zip(figure.subplots(1, 2), matrices, strict=True):
        ticks = dict(enumerate(names))
        if len(names) > _MAX_TICK_COUNT:
            sites, starts = np.unique([name.partition("[")[0] for name in names], return_index=True)
            ticks = dict(zip(starts, sites, strict=True))
        image = draw_matrix_panel(axes, matrix, title, list(ticks), list(ticks.values()))
    figure.colorbar(image, ax=figure.axes, label="correlation", shrink=0.8)
    return figure


def _draw_reference(
    axes: Axes,
    spectrum: str,
    rows: pd.DataFrame,
    fiducial: np.ndarray | None,
    amplitude: float,
    style: dict[str, Any],
) -> None:
    """Draw the power at `amplitude` as a curve, or at the bins in `rows` if it does not scale `fiducial`."""
    if fiducial is None or (spectrum == CROSS and amplitude != 1):
        ell = rows.ell_eff.to_numpy()
        cl = (rows.cl + (amplitude - rows.amplitude) * rows.cl_error / rows.amplitude_error).to_numpy()
        marker_style: dict[str, Any] = style if fiducial is None else style | {"ls": ""}
        axes.plot(ell, cl * compute_power_factor(ell, spectrum), lw=1, marker="_", ms=14, **marker_style)
    else:
        ell = np.arange(max(int(rows.ell_min.min()), 2), min(int(rows.ell_max.max()) + 1, len(fiducial)))
        axes.plot(ell, amplitude * fiducial[ell] * compute_power_factor(ell, spectrum), lw=1, **style)


def _convert_amplitude(spectrum: str, amplitude: Any) -> Any:
    """Return the plotted value of an amplitude: for TE, the shift of its correlation coefficient."""
    return amplitude - 1 if spectrum == CROSS else amplitude


def _draw_estimates(power_axes: Axes, amplitude_axes: Axes, spectrum: str, rows: pd.DataFrame) -> None:
    """Draw the bandpowers in `rows` with their errors, with unconstrained bins in a second colour."""
    for is_constrained, bins in rows.groupby("constrained"):
        style: dict[str, Any] = {
            "fmt": "o",
            "ms": 4,
            "lw": 1,
            "color": "C0" if is_constrained else "C1",
            "label": "estimate" if is_constrained else "not constrained",
            "xerr": [bins.ell_eff - bins.ell_min, bins.ell_max - bins.ell_eff],
        }
        factor = compute_power_factor(bins.ell_eff.to_numpy(), spectrum)
        power_axes.errorbar(bins.ell_eff, bins.cl * factor, bins.cl_error * factor, **style)
        amplitude_axes.errorbar(
            bins.ell_eff, _convert_amplitude(spectrum, bins.amplitude), bins.amplitude_error, **style
        )


def _label_panels(power_axes: Axes, amplitude_axes: Axes, spectrum: str) -> None:
    """Set the titles, axis labels, scales and legend of the two panels of `spectrum`."""
    title = get_spectrum_title(spectrum)
    power_axes.set(title=title, ylabel=get_power_label(spectrum))
    power_axes.set_yscale("log" if spectrum == CMB else "linear")
    subscript = spectrum.replace("_", r"\_")
    if spectrum == CROSS:
        amplitude_axes.set(title="TE correlation coefficient minus fiducial", ylabel=r"$A_\mathrm{TE} - 1$")
    else:
        amplitude_axes.set(title=f"{title} over fiducial", ylabel=rf"$A_\mathrm{{{subscript}}}$")
    amplitude_axes.legend(frameon=False, fontsize="small", ncols=4, loc="upper center")
    amplitude_axes.margins(y=0.25)
    for axes in (power_axes, amplitude_axes):
        if spectrum == POTENTIAL:
            axes.set(xlabel="$L$", xscale="log")
        else:
            axes.set(xlabel=r"$\ell$")
