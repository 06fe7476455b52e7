"""Figures of cosmological parameters and of flows."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from skymuse.analysis._corner import MAX_CORNER_PARAMETERS, plot_marginals
from skymuse.analysis.cosmology._best_fit import predict_best_bandpowers
from skymuse.inference import Flow, Likelihood, reduce_chain
from skymuse.inference._flows import FlowCheck
from skymuse.inference._flows.splitting import estimate_location_and_scale
from skymuse.inference._likelihood import CosmologyPosterior

__all__ = ["plot_best_fit", "plot_corner", "plot_flow"]

FAULT_TITLE = "Failed its checks: do not use"
_MAX_FLOW_COLUMNS = 6
_FLOW_DRAW_COUNT = 20_000
_MAX_LEGEND_ROWS = 16


def plot_corner(
    runs: Mapping[str, CosmologyPosterior],
    title: str = "",
    truth: Mapping[str, float] | None = None,
    parameters: Sequence[str] | None = None,
) -> Figure:
    """Plot the marginal posteriors, and the 68% and 95% contours of each pair of parameters.

    Parameters
    ----------
    runs : mapping of str to CosmologyPosterior
        Results of `sample_cosmology`, by legend label.
    title : str
        A title, which is drawn in red.
    truth : mapping of str to float, optional
        Values to mark, by the parameter's name.
    parameters : sequence of str, optional
        The parameters to plot. By default the first ten of the first run.

    Returns
    -------
    matplotlib.figure.Figure
        The corner plot.
    """
    first_run = next(iter(runs.values()))
    names = list(parameters or first_run.chains.names[:MAX_CORNER_PARAMETERS])
    axis_labels = [f"${first_run.labels[name]}$" if name in first_run.labels else name for name in names]
    draws = {
        label: np.column_stack([run.chains.samples[name] for name in names]) for label, run in runs.items()
    }
    truths = [truth.get(name) for name in names] if truth else None
    figure = plot_marginals(draws, axis_labels, truths=truths)
    figure.suptitle(title, color="C3")
    return figure


def plot_best_fit(likelihood: Likelihood, posterior: CosmologyPosterior) -> Figure:
    """Plot each bandpower's residual from the best fit, in units of its error.

    Parameters
    ----------
    likelihood : Likelihood
        The likelihood that was sampled.
    posterior : CosmologyPosterior
        The result of `sample_cosmology`.

    Returns
    -------
    matplotlib.figure.Figure
        The residuals against multipole, with one colour for each spectrum.
    """
    predictions = predict_best_bandpowers(likelihood, posterior)
    figure = Figure((8, 3.5), layout="constrained")
    axes = figure.subplots()
    colour_indices: dict[str, int] = {}
    for measurement, predicted in zip(likelihood.measurements, predictions, strict=True):
        bandpowers = measurement.gaussian
        residuals = -np.asarray(bandpowers.compute_pulls(predicted))
        bin_widths = bandpowers.ell_max - bandpowers.ell_min + 1
        for name in dict.fromkeys(bandpowers.spectrum):
            label = None if name in colour_indices else name
            index = colour_indices.setdefault(name, len(colour_indices))
            rows = bandpowers.spectrum == name
            # A horizontal offset for each spectrum keeps the error bars from overlapping.
            ell = (bandpowers.ell + bin_widths * (index % 10) / 50)[rows]
            axes.errorbar(ell, residuals[rows], 1, fmt="o", ms=3, lw=0.8, color=f"C{index}", label=label)
    axes.axhline(0, color="0.5", lw=1)
    axes.set(xlabel=r"$\ell$", ylabel="(measured - best fit) / error")
    column_count = len(colour_indices) // _MAX_LEGEND_ROWS + 1
    figure.legend(loc="outside right upper", frameon=False, fontsize="small", ncols=column_count)
    return figure


def plot_flow(
    key: jax.Array, flow: Flow, samples: Any, check: FlowCheck, labels: Sequence[str] | None = None
) -> Figure:
    """Plot a flow's contours over those of its chain in the first six columns, and the result of its check.

    Parameters
    ----------
    key : jax.Array
        The random key for the flow's draws.
    flow : Flow
        The trained flow.
    samples : array_like, shape (draws, columns) or (chains, draws, columns)
        The samples to which `flow` was fitted.
    check : FlowCheck
        The result of `check_flow`.
    labels : sequence of str, optional
        The name of each column. By default its index.

    Returns
    -------
    matplotlib.figure.Figure
        A corner plot, with an inset of the cumulative distributions of the distance from the peak.
    """
    chain_draws = np.concatenate(reduce_chain(samples, slice(_MAX_FLOW_COLUMNS)))
    column_count = chain_draws.shape[1]
    flow_draws = np.asarray(flow.sample(key, _FLOW_DRAW_COUNT))[:, :column_count]
    location, scale = estimate_location_and_scale(chain_draws)
    draws = {
        "chain": np.arcsinh((chain_draws - location) / scale),
        "flow": np.arcsinh((flow_draws - location) / scale),
    }
    axis_labels = labels[:column_count] if labels else [str(index) for index in range(column_count)]
    figure = plot_marginals(draws, axis_labels)
    figure.suptitle("axes: arsinh of (value - median) / width", x=0.02, y=0.998, ha="left", fontsize="medium")
    figure.legends[0].set_loc("upper center")

    inset_bounds = (0.7, 0.68, 0.27, 0.26) if column_count > 1 else (0.62, 0.55, 0.3, 0.25)
    inset = figure.add_axes(inset_bounds, xlabel="log10 distance from the peak", ylabel="cumulative fraction")
    inset.ecdf(np.log10(check.distances), color="k")
    inset.ecdf(np.log10(check.flow_distances), color="C3")
    inset.set_xlim(*np.log10(np.quantile(check.distances, [0.002, 0.99])))
    inset.set_title(f"KS {check.ks_statistic:.3f}, PTE {check.pte:.2f}", fontsize="medium")
    return figure
