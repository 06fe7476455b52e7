"""Convergence diagnostics of Almanac's chains."""

from typing import TYPE_CHECKING

import numpy as np

from skymuse.inference._hmc.convergence import MixingStatistics

if TYPE_CHECKING:
    import xarray

MAX_R_HAT = 1.05


def compute_mixing_table(draws: "xarray.Dataset") -> "xarray.Dataset":
    """Return ArviZ's `ess`, `ess_tail` and `rhat`, with the variables of `draws` along "spectrum"."""
    import arviz
    import xarray

    def diagnose_variable(name: str) -> xarray.Dataset:
        # Only one variable at a time is read from the memory map.
        variable = draws[[name]].copy(deep=True)
        return xarray.Dataset(
            {
                "ess": arviz.ess(variable)[name],
                "ess_tail": arviz.ess(variable, method="tail")[name],
                "rhat": arviz.rhat(variable)[name],
            }
        )

    names = list(map(str, draws))
    labels = xarray.DataArray(names, dims="spectrum", name="spectrum")
    with np.errstate(invalid="ignore", divide="ignore"):
        return xarray.concat(map(diagnose_variable, names), labels)


def get_mixing_statistics(table: "xarray.Dataset", draw_count: int) -> MixingStatistics:
    """Return the monitored statistics of a mixing table that also has the log-density's `lp_rhat`."""
    # The tail ESS must reach half of the limit on the bulk ESS.
    ess = np.minimum(table.ess.values, 2 * table.ess_tail.values)
    # The log-density monitors the modes, which are not stored. Only its R-hat is limited.
    return MixingStatistics(draw_count, np.append(table.rhat, table.lp_rhat), np.append(ess, np.inf))


def compute_hanson_terms(offset: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Return the terms whose means `compute_hanson_ratio` needs, from a draw's offset from a fixed point."""
    return np.stack([offset, offset**2, *(offset**power * gradient for power in range(4))])


def compute_hanson_ratio(term_means: np.ndarray) -> np.ndarray:
    """Return Hanson's (2001) ratio of two estimates of each variance. It is below 1 if tails are missed."""
    mean, mean_square, *weighted = term_means
    cubic = weighted[3] - 3 * mean * weighted[2] + 3 * mean**2 * weighted[1] - mean**3 * weighted[0]
    with np.errstate(invalid="ignore", divide="ignore"):
        return -cubic / (3 * (mean_square - mean**2))


def format_convergence_advice(draw_count: int, max_draws: int, is_command_line: bool = False) -> str:
    """Return the advice for chains that stopped unconverged, naming either flags or Python arguments."""
    if is_command_line:
        limit_name, bins_name, lmin_name = "--max-draws (with --overwrite)", "--bins", "--lmin"
    else:
        limit_name, bins_name, lmin_name = "max_draws", "bins", "lmin"
    if draw_count >= max_draws:
        return f"Use a higher {limit_name} to extend the chains, or use wider {bins_name}"
    return f"Trajectories diverge even with smaller steps: use wider {bins_name} or a higher {lmin_name}"
