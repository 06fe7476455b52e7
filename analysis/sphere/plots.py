"""Figures of a `SpherePosterior`."""

from collections.abc import Mapping
from math import ceil

import healpy
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.markers import CARETDOWNBASE, CARETUPBASE
from matplotlib.ticker import LogLocator, NullFormatter

from skymuse.analysis._plotting import compute_power_factor, get_power_label
from skymuse.inference import SpherePosterior
from skymuse.inference._almanac.limits import CREDIBILITY
from skymuse.inference._almanac.posterior import QUANTILES

__all__ = ["draw_map", "plot_maps", "plot_spectra", "plot_traces"]

# With more spectra than this, only the auto spectra are plotted.
_MAX_SPECTRUM_COUNT = 21
_MAX_MAP_COUNT = 12
# The number of latitudes and longitudes at which a map is sampled.
_IMAGE_SHAPE = (240, 480)


def plot_spectra(
    posterior: SpherePosterior, truth: Mapping[str, np.ndarray] | None = None, truth_label: str = "truth"
) -> Figure:
    """Plot the posterior of each spectrum, as l (l + 1) C_l / 2 pi.

    A bin shows its median with 68% and 95% intervals, or its upper limit if noise dominates it.

    Parameters
    ----------
    posterior : SpherePosterior
        The result of `Almanac.run`.
    truth : mapping of str to ndarray, shape (multipoles,), optional
        C_l to overplot, by spectrum name, from l = 0 and in the unit of `posterior.spectra`.
    truth_label : str
        The name of `truth` in the legend.

    Returns
    -------
    matplotlib.figure.Figure
        A panel for each spectrum, or for each auto spectrum if there are more than 21 spectra.
    """
    auto_names = [name + name for name in posterior.tree["model"]["component"].values.tolist()]
    names = list(auto_names)
    if len(posterior.names) <= _MAX_SPECTRUM_COUNT:
        names += [name for name in posterior.names if name not in auto_names]
    column_count = min(len(names), 3 if len(names) <= 6 else 4)
    row_count = ceil(len(names) / column_count)
    figure = Figure((max(4.2 * column_count, 8), max(3 * row_count, 4.5)), layout="constrained")
    table = posterior.summary()
    ell = posterior.ell
    power_factor = compute_power_factor(ell)
    handles: dict[str, Artist] = {}
    for index, name in enumerate(names):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        rows = table[table.spectrum == name]
        _draw_spectrum(axes, rows, power_factor, is_auto=name in auto_names)
        axes.set(title=name, xlabel=r"$\ell$", xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.plot(ell, power_factor * rows.pseudo, ".", color="C1", ms=2.5, label=r"pseudo-$C_\ell$")
        if truth and name in truth:
            axes.plot(ell, power_factor * np.asarray(truth[name])[ell], "k--", lw=1, label=truth_label)
        artists, labels = axes.get_legend_handles_labels()
        handles.update(zip(labels, artists, strict=True))
    figure.legend(handles.values(), list(handles), loc="outside lower center", frameon=False, ncols=5)
    is_microkelvin = bool(np.all(posterior.tree["model"]["unit"].values == "uK"))
    figure.supylabel(get_power_label(is_microkelvin=is_microkelvin))
    _add_convergence_warning(figure, posterior)
    return figure


def _draw_spectrum(axes: Axes, rows: pd.DataFrame, power_factor: np.ndarray, is_auto: bool) -> None:
    """Draw one spectrum's `rows` of the summary, times `power_factor`, across the width of each bin."""
    edges = np.append(rows.ell_min, rows.ell_max.iloc[-1] + 1) - 0.5
    values = rows[[*QUANTILES, "upper_limit"]].mul(power_factor, axis=0)
    step_ell = np.repeat(edges, 2)[1:-1]
    steps = values.iloc[np.repeat(np.arange(len(rows)), 2)]
    for lower, upper, label, alpha in (("q025", "q975", "95%", 0.2), ("q16", "q84", "68%", 0.45)):
        axes.fill_between(step_ell, steps[lower], steps[upper], color="C0", alpha=alpha, lw=0, label=label)
    axes.plot(step_ell, steps["median"], color="C0", lw=1, label="median")
    limits = values.upper_limit
    if limits.notna().any():
        styles = [(1, CARETDOWNBASE, f"{CREDIBILITY:.0%} limit")]
        if not is_auto:
            styles.append((-1, CARETUPBASE, ""))
        for sign, marker, label in styles:
            axes.hlines(sign * limits, edges[:-1], edges[1:], color="C3", lw=1)
            axes.plot(rows.ell, sign * limits, color="C3", ls="", marker=marker, label=label)
    # The axis limits exclude the heavy tails of the low multipoles.
    if is_auto and values.q16.fillna(limits).min() > 0:
        bottom = values.q16.fillna(limits / 3).min()
        top = np.fmax(values.q84, limits).max()
        axes.set(yscale="log", ylim=(bottom / 3, top * 2))
    else:
        bottom = values.q025.fillna(-limits).quantile(0.03)
        top = values.q975.fillna(limits).quantile(0.97)
        axes.set_ylim(bottom - 0.2 * (top - bottom), top + 0.2 * (top - bottom))


def plot_maps(posterior: SpherePosterior) -> Figure:
    """Plot the posterior mean, the standard deviation and one sample of each map.

    Parameters
    ----------
    posterior : SpherePosterior
        The result of `Almanac.run`.

    Returns
    -------
    matplotlib.figure.Figure
        A row of three Mollweide projections for each of the first 12 maps, in the map's unit.
    """
    mean, std, sample = posterior.mean, posterior.std, posterior.sample
    names = list(mean)[:_MAX_MAP_COUNT]
    figure = Figure((13, 2.2 * len(names) + 0.3), layout="constrained")
    axes_grid = figure.subplots(len(names), 3, squeeze=False, subplot_kw={"projection": "mollweide"})
    for name, (mean_axes, std_axes, sample_axes) in zip(names, axes_grid, strict=True):
        limit = float(np.quantile(np.abs(sample[name]), 0.995))
        draw_map(mean_axes, mean[name], f"{name}: mean", (-limit, limit))
        draw_map(std_axes, std[name], "standard deviation", (0, float(std[name].max())), "viridis")
        draw_map(sample_axes, sample[name], "a sample", (-limit, limit))
    _add_convergence_warning(figure, posterior)
    return figure


def draw_map(
    axes: Axes, pixels: np.ndarray, title: str, limits: tuple[float, float], colours: str = "RdBu_r"
) -> None:
    """Draw a HEALPix map and its colour bar, with longitude increasing to the left.

    Parameters
    ----------
    axes : matplotlib.axes.Axes
        Axes with the projection "mollweide".
    pixels : ndarray, shape (12 * nside**2,)
        The map, in RING order.
    title : str
        The title of the axes.
    limits : tuple of float
        The lower and upper ends of the colour scale, in the unit of `pixels`.
    colours : str
        The name of a Matplotlib colormap.
    """
    latitude = np.linspace(-np.pi / 2, np.pi / 2, _IMAGE_SHAPE[0])
    longitude = np.linspace(-np.pi, np.pi, _IMAGE_SHAPE[1])
    indices = healpy.ang2pix(healpy.npix2nside(pixels.size), np.pi / 2 - latitude[:, None], -longitude)
    image = axes.pcolormesh(
        longitude, latitude, pixels[indices], cmap=colours, clim=limits, shading="gouraud", rasterized=True
    )
    axes.set(title=title, xticks=[], yticks=[])
    axes.figure.colorbar(image, ax=axes, shrink=0.7)


def plot_traces(posterior: SpherePosterior) -> Figure:
    """Plot the trace of each chain against the draw index.

    Parameters
    ----------
    posterior : SpherePosterior
        The result of `Almanac.run`.

    Returns
    -------
    matplotlib.figure.Figure
        Four panels: the negative log posterior, including warm-up; C_l in the first and last bins of the
        first spectrum; and C_l in the bin with the lowest effective sample size.
    """
    table = posterior.summary()
    lowest_ess_row = table.loc[table.ess.idxmin()]
    traces = [
        (posterior.names[0], posterior.ell[0], ""),
        (posterior.names[0], posterior.ell[-1], ""),
        (lowest_ess_row.spectrum, lowest_ess_row.ell, ", lowest ESS"),
    ]
    figure = Figure((10, 8), layout="constrained")
    density_axes, *spectrum_axes = figure.subplots(4, 1)
    warmup_log_density = posterior.tree["warmup_sample_stats"]["lp"].values
    log_density = np.hstack([warmup_log_density, posterior.tree["sample_stats"]["lp"].values])
    warmup_count = warmup_log_density.shape[1]
    density_axes.plot(np.arange(log_density.shape[1]) - warmup_count, -log_density.T, lw=0.6)
    density_axes.axvspan(-warmup_count, 0, color="0.9")
    density_axes.set(title="Negative log posterior; warm-up, in grey, changes its coordinates")
    for axes, (name, ell, title_suffix) in zip(spectrum_axes, traces, strict=True):
        draws = posterior.spectra[name][..., np.searchsorted(posterior.ell, ell)]
        axes.plot(draws.T, lw=0.6)
        axes.set(
            title=rf"{name} at $\ell$ = {ell}{title_suffix}",
            ylabel=r"$C_\ell$",
            yscale="log" if draws.min() > 0 else "linear",
        )
    spectrum_axes[-1].set_xlabel("draw")
    _add_convergence_warning(figure, posterior)
    return figure


def _add_convergence_warning(figure: Figure, posterior: SpherePosterior) -> None:
    """Add a warning title to `figure` if the chains did not converge."""
    if not posterior.converged:
        figure.suptitle("These chains did not converge", color="C3", weight="bold")
