"""Corner plots of one or more sets of draws."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import corner
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

MAX_CORNER_PARAMETERS = 10
# The fraction of each set's draws that may lie beyond each end of an axis.
_TAIL_PROBABILITY = 0.001
_CONTOUR_PROBABILITIES = (0.68, 0.95)
_DEFAULT_COLOURS = ("k", "C3", "C0", "C2", "C1", "C4", "C5", "C6", "C8", "C9")


def plot_marginals(
    draws: Mapping[str, np.ndarray],
    axis_labels: Sequence[str],
    *,
    truths: Sequence[float | None] | None = None,
    colours: Sequence[str] = _DEFAULT_COLOURS,
    parse_math: bool = True,
) -> Figure:
    """Plot each parameter's histogram, and the 68% and 95% contours of each pair of parameters.

    Parameters
    ----------
    draws
        By legend label: an array of shape (draws, parameters). A single set of draws has no legend.
    axis_labels
        One for each parameter.
    truths
        For each parameter, a value to mark, or None.
    colours
        One for each set of draws. They repeat if there are more sets.
    parse_math
        Whether text between dollar signs in `axis_labels` is mathtext.
    """
    probabilities = [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY]
    quantiles = np.array([np.quantile(values, probabilities, axis=0) for values in draws.values()])
    limits = np.column_stack([quantiles.min(axis=(0, 1)), quantiles.max(axis=(0, 1))])
    side_inches = max(2 + 1.6 * len(axis_labels), 5.5)
    figure = Figure((side_inches, side_inches), dpi=110)
    legend_handles = []
    for values, colour in zip(draws.values(), cycle(colours)):
        corner.corner(
            values,
            fig=figure,
            labels=list(axis_labels),
            label_kwargs={"parse_math": parse_math},
            range=limits.tolist(),
            color=colour,
            truths=truths,
            truth_color="0.4",
            levels=_CONTOUR_PROBABILITIES,
            bins=30,
            smooth=1.0,
            plot_datapoints=False,
            plot_density=False,
            no_fill_contours=True,
            hist_kwargs={"density": True},
            max_n_ticks=4,
            quiet=True,
        )
        legend_handles.append(Line2D([], [], color=colour))
    if len(draws) > 1:
        figure.legend(legend_handles, list(draws), loc="upper right", frameon=False)
    return figure
