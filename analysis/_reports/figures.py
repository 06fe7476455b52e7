"""The figures of bandpower offsets and of MUSE's matrices, in the layout of Doohan et al."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skymuse.analysis._plotting import (
    compute_power_factor,
    draw_matrix_panel,
    format_log_multipole_axis,
    get_power_label,
    get_spectrum_title,
)
from skymuse.analysis._reports.offsets import BandpowerOffsets
from skymuse.model._sky.spectra import CMB, FOREGROUND, POTENTIAL

# In units of one survey's error.
_BIAS_TOLERANCE = 0.3
_MARKERS = "so^Dv<>P"
# The factor in L between the points of consecutive series, which keeps their error bars apart.
_SERIES_SPACING = 1.022

LENSING_CAPTION = (
    "The lower panel is Eq. 3.3, each bin's offset over one survey's error. "
    f"The grey band is {_BIAS_TOLERANCE} of that error."
)
MATRICES_CAPTION = "The covariance J of the scores, their response H, and the covariance of the estimates."


class FitMatrices(NamedTuple):
    """The square matrices of a fit, and the site of each of their rows."""

    sites: Sequence[str]
    J: np.ndarray
    H: np.ndarray
    covariance: np.ndarray


def plot_spectra(offsets: BandpowerOffsets) -> Figure:
    """Plot the power and the fractional difference of each spectrum with a known truth (Figures 2 to 4)."""
    tests = {
        spectrum: test
        for spectrum in (POTENTIAL, CMB, FOREGROUND)
        if (test := offsets.test_spectra(spectrum)) is not None
    }
    figure = Figure((10, 2.7 * len(tests)), layout="constrained")
    panels = figure.subplots(len(tests), 2, squeeze=False)
    for (spectrum, test), (power_axes, difference_axes) in zip(tests.items(), panels, strict=True):
        selected = offsets.select_spectra(spectrum)
        ell, expected = _compute_expected_power(selected, spectrum)
        power_axes.plot(ell, expected, color="0.6", marker="_", ms=14, lw=1, label="expected")
        label = rf"$\chi^2/\nu$ = {test.chi_squared / test.bin_count:.2f}"
        power_axes.errorbar(
            ell, expected * (1 + selected.values), expected * selected.errors, fmt="o", ms=3, label=label
        )
        power_axes.set(title=get_spectrum_title(spectrum), ylabel=get_power_label(spectrum))
        power_axes.set_yscale("log" if spectrum == CMB else "linear")
        _draw_fractional_differences(difference_axes, selected)
        for axes in (power_axes, difference_axes):
            if spectrum == POTENTIAL:
                format_log_multipole_axis(axes)
            else:
                axes.set(xlabel=r"$\ell$")
            axes.legend(frameon=False, fontsize="small")
    return figure


def plot_lensing_bandpowers(offsets_by_label: Mapping[str, BandpowerOffsets]) -> Figure:
    """Plot each series' lensing power, and its bias in each bin (Figure 5)."""
    figure = Figure((8, 6.5), layout="constrained")
    power_axes, bias_axes = figure.subplots(2, sharex=True)
    for index, (label, offsets) in enumerate(offsets_by_label.items()):
        lensing = offsets.select_spectra(POTENTIAL)
        ell, expected = _compute_expected_power(lensing, POTENTIAL)
        if index == 0:
            power_axes.plot(ell, expected, color="0.6", label="expected")
        power_axes.errorbar(
            _shift_multipoles(lensing, index),
            expected * (1 + lensing.values),
            expected * lensing.errors,
            label=label,
            **get_series_style(index),
        )
    power_axes.set(ylabel=get_power_label(POTENTIAL))
    power_axes.legend(frameon=False, fontsize="small")
    draw_lensing_bin_biases(bias_axes, list(offsets_by_label.values()))
    return figure


def plot_matrices(matrices_by_label: Mapping[str, FitMatrices]) -> Figure:
    """Plot J, H, the covariance and its inverse, in a row for each fit (Figure 6)."""
    figure = Figure((13, 3.4 * len(matrices_by_label)), layout="constrained")
    panels = figure.subplots(len(matrices_by_label), 4, squeeze=False)
    for (label, fit), row in zip(matrices_by_label.items(), panels, strict=True):
        sites = np.array(fit.sites)
        block_starts = np.flatnonzero(np.append(True, sites[1:] != sites[:-1]))
        block_centres = (block_starts + np.append(block_starts[1:], sites.size) - 1) / 2
        matrices = {
            "$J$": fit.J,
            "$H$": fit.H,
            r"$\Sigma$": fit.covariance,
            r"$\Sigma^{-1}$": np.linalg.pinv(fit.covariance),
        }
        for axes, (symbol, matrix) in zip(row, matrices.items(), strict=True):
            title = f"{symbol}, {label}"
            image = draw_matrix_panel(
                axes, matrix, title, block_centres.tolist(), sites[block_starts].tolist()
            )
            for start in block_starts[1:]:
                axes.axhline(start - 0.5, color="k", lw=0.4)
                axes.axvline(start - 0.5, color="k", lw=0.4)
    figure.colorbar(image, ax=figure.axes, label="normalised by the diagonal", shrink=0.8)
    return figure


def draw_lensing_bin_biases(axes: Axes, series: Sequence[BandpowerOffsets]) -> None:
    """Draw Eq. 3.3 for the lensing bins of each of `series`, over the band of tolerated biases."""
    for index, offsets in enumerate(series):
        lensing = offsets.select_spectra(POTENTIAL)
        ell = _shift_multipoles(lensing, index)
        axes.errorbar(ell, lensing.bin_biases, lensing.bin_bias_errors, **get_series_style(index))
    draw_tolerance_band(axes)
    format_log_multipole_axis(axes)
    axes.set(ylabel=r"$\Delta A_b^{\phi\phi}/\sigma_b$")


def draw_tolerance_band(axes: Axes) -> None:
    """Shade the range of tolerated biases, and mark zero."""
    axes.axhspan(-_BIAS_TOLERANCE, _BIAS_TOLERANCE, color="0.9", zorder=0)
    axes.axhline(0, color="0.5", lw=1, zorder=1)


def get_series_style(index: int) -> dict[str, Any]:
    """Return the keyword arguments of `errorbar` for the series `index`."""
    return {"fmt": _MARKERS[index % len(_MARKERS)], "color": f"C{index}", "ms": 4, "lw": 1}


def _compute_expected_power(offsets: BandpowerOffsets, spectrum: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the effective multipoles of the bins of `spectrum`, and their true power in plotted units."""
    ell = offsets.bins.ell_eff.to_numpy()
    return ell, offsets.bins.true_cl.to_numpy() * compute_power_factor(ell, spectrum)


def _shift_multipoles(offsets: BandpowerOffsets, series_index: int) -> np.ndarray:
    """Return the bins' effective multipoles, displaced so that different series do not overlap."""
    return offsets.bins.ell_eff.to_numpy() * _SERIES_SPACING ** (series_index - 1)


def _draw_fractional_differences(axes: Axes, offsets: BandpowerOffsets) -> None:
    """Draw the offsets of one spectrum over the band of one survey's errors."""
    edges = [*offsets.bins.ell_min, offsets.bins.ell_max.iloc[-1]]
    band = offsets.survey_errors
    axes.stairs(band, edges, baseline=-band, fill=True, color="0.88", label="error of one survey")
    axes.errorbar(offsets.bins.ell_eff, offsets.values, offsets.errors, fmt="o", ms=3)
    axes.axhline(0, color="0.5", lw=1)
    axes.use_sticky_edges = False
    axes.set(ylabel="fractional difference")
