"""Figures that validate MUSE: against a sampler, and over many simulated data sets."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import norm

from skymuse.analysis._corner import MAX_CORNER_PARAMETERS, plot_marginals
from skymuse.inference import Chains, Coverage, Result
from skymuse.inference._problem.parameters import split_vector

__all__ = ["plot_corner", "plot_coverage", "plot_forest"]

_MUSE_COLOUR = "C0"
_SAMPLER_COLOUR = "C1"
# The number of draws from MUSE's Gaussian posterior that gives smooth contours.
_GAUSSIAN_DRAW_COUNT = 100_000
_PTE_BIN_COUNT = 10


def plot_forest(result: Result, chains: Chains, names: Sequence[str]) -> Figure:
    """Plot the central 68% and 95% intervals of MUSE and of a sampler.

    Parameters
    ----------
    result : Result
        The MUSE fit.
    chains : Chains
        The sampler's draws of the same parameters.
    names : sequence of str
        The parameters to plot, from ``result.names``.

    Returns
    -------
    matplotlib.figure.Figure
        A row for each parameter, in units of the sampler's standard deviation from its median.

    Raises
    ------
    ValueError
        If one of `names` is not a parameter of `result`.
    """
    estimates, covariance, draws = _select_parameters(result, chains, names)
    sigmas = np.arange(-2, 3)
    muse_quantiles = estimates + np.outer(sigmas, np.sqrt(np.diag(covariance)))
    sampler_quantiles = np.quantile(draws, norm.cdf(sigmas), axis=0)
    figure = Figure((6.5, 1.4 + 0.55 * len(names)), layout="constrained")
    axes = figure.subplots()
    rows = np.arange(len(names))
    for label, colour, positions, quantiles in (
        ("MUSE", _MUSE_COLOUR, rows - 0.13, muse_quantiles),
        (chains.kernel, _SAMPLER_COLOUR, rows + 0.13, sampler_quantiles),
    ):
        low_95, low_68, median, high_68, high_95 = (quantiles - np.median(draws, axis=0)) / draws.std(axis=0)
        axes.hlines(positions, low_95, high_95, colour, lw=1)
        axes.hlines(positions, low_68, high_68, colour, lw=4, label=label)
        axes.plot(median, positions, "o", color=colour, mfc="white")
    axes.axvline(0, color="0.8", lw=1, zorder=0)
    axes.set_yticks(rows, names, parse_math=False)
    axes.set(
        xlabel=f"standard deviations from the {chains.kernel} median (68% and 95%)",
        ylim=(len(names) - 0.5, -0.5),
    )
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_corner(result: Result, chains: Chains, names: Sequence[str]) -> Figure:
    """Plot the one- and two-dimensional marginal posteriors of MUSE and of a sampler.

    Parameters
    ----------
    result : Result
        The MUSE fit, whose posterior is Gaussian.
    chains : Chains
        The sampler's draws of the same parameters.
    names : sequence of str
        At most 10 parameters to plot, from ``result.names``.

    Returns
    -------
    matplotlib.figure.Figure
        A histogram of each parameter, and the 68% and 95% contours of each pair.

    Raises
    ------
    ValueError
        If there are more than 10 `names`, or one of them is not a parameter of `result`.
    """
    if len(names) > MAX_CORNER_PARAMETERS:
        raise ValueError(
            f"a corner plot takes up to {MAX_CORNER_PARAMETERS} parameters, got {len(names)}: "
            f"choose names from {list(names)}"
        )
    estimates, covariance, draws = _select_parameters(result, chains, names)
    muse_draws = np.random.default_rng(0).multivariate_normal(estimates, covariance, _GAUSSIAN_DRAW_COUNT)
    return plot_marginals(
        {"MUSE": muse_draws, chains.kernel: draws},
        names,
        colours=(_MUSE_COLOUR, _SAMPLER_COLOUR),
        parse_math=False,
    )


def plot_coverage(check: Coverage) -> Figure:
    """Plot the distributions of the pulls and of the joint PTEs in a coverage test.

    Parameters
    ----------
    check : Coverage
        The output of `coverage`.

    Returns
    -------
    matplotlib.figure.Figure
        On the left, a histogram of (estimate - truth) / error for each site, with a unit normal density.
        On the right, a histogram of the PTE of each data set's chi-squared, which should be uniform.
    """
    figure = Figure((9, 3.5), layout="constrained")
    pull_axes, pte_axes = figure.subplots(1, 2)
    _draw_pull_histograms(pull_axes, check)
    _draw_pte_histogram(pte_axes, check)
    for axes in (pull_axes, pte_axes):
        axes.legend(frameon=False, fontsize="small", loc="upper left")
    return figure


def _draw_pull_histograms(axes: Axes, check: Coverage) -> None:
    """Draw the density of each site's pulls, and the unit normal density."""
    for site, pulls in split_vector(check.blocks, check.pulls).items():
        label = site.replace("$", r"\$")
        axes.hist(pulls.ravel(), 24, range=(-4, 4), density=True, histtype="step", label=label)
    sigmas = np.linspace(-4, 4, 200)
    axes.plot(sigmas, norm.pdf(sigmas), "k--", lw=1, label="unit normal")
    axes.set(xlabel="(estimate - truth) / error bar", ylabel="density", title="Pulls")


def _draw_pte_histogram(axes: Axes, check: Coverage) -> None:
    """Draw the counts of the joint PTEs, and the binomial 68% band of a uniform distribution."""
    axes.hist(check.pte, _PTE_BIN_COUNT, range=(0, 1), color=_MUSE_COLOUR, alpha=0.7)
    expected_count = len(check.pte) / _PTE_BIN_COUNT
    count_std = np.sqrt(expected_count * (1 - 1 / _PTE_BIN_COUNT))
    low, high = expected_count - count_std, expected_count + count_std
    axes.axhspan(low, high, color="k", alpha=0.15, lw=0, label="uniform, 68%")
    axes.set(
        xlabel="PTE", ylabel="data sets", xlim=(0, 1), title=f"Joint chi-squared: KS p = {check.ks_p:.2g}"
    )
    axes.margins(y=0.2)


def _select_parameters(
    result: Result, chains: Chains, names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return MUSE's estimates and covariance for `names`, and the draws, of shape (draws, names)."""
    unknown_names = [name for name in names if name not in result.names]
    if unknown_names:
        raise ValueError(f"names must be among the parameters {result.names}, got {unknown_names}")
    indices = [result.names.index(name) for name in names]
    covariance = result.covariance[np.ix_(indices, indices)]
    return result.values[indices], covariance, np.concatenate(chains.values)[:, indices]
