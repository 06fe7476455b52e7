"""The comparison of MUSE with a sampler, on one model and one data set."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from matplotlib.figure import Figure
from scipy.stats import gaussian_kde, skew

from skymuse.analysis.validation_plots import plot_corner, plot_forest
from skymuse.inference import HMC, MUSE, Chains, DataSpaceSolver, Result
from skymuse.inference._muse.solver import Solver
from skymuse.inference._muse.solver_selection import select_solver
from skymuse.inference._problem.problem import Problem

__all__ = ["Comparison", "compare_with_hmc"]

_DEFAULT_SIMULATION_COUNT = 1000
_MAX_SHIFT = 0.3
_MAX_WIDTH_DIFFERENCE = 0.15
# The distance from the mode to the mean is about half the skewness, in standard deviations.
_MAX_SKEWNESS = 2 * _MAX_SHIFT
# In standard deviations. A narrower kernel makes the mode noisy, and a wider one biases it towards the mean.
_KERNEL_BANDWIDTH = 0.4


@dataclass(frozen=True, eq=False)
class Comparison:
    """The fits of one data set by MUSE and by a sampler, as `compare_with_hmc` returns them.

    Attributes
    ----------
    muse : Result
        The MUSE fit.
    chains : Chains
        The sampler's draws.
    muse_seconds, hmc_seconds : float
        The wall time of each, including compilation.
    """

    muse: Result
    chains: Chains
    muse_seconds: float
    hmc_seconds: float

    @property
    def speedup(self) -> float:
        """The sampler's time per effective draw over MUSE's time per simulation.

        This is the ratio of their wall times at equal Monte Carlo error in the estimates.
        """
        seconds_per_draw = self.hmc_seconds / self.chains.summary().ess_bulk.min()
        seconds_per_simulation = self.muse_seconds / len(self.muse.record.simulated_scores)
        return float(seconds_per_draw / seconds_per_simulation)

    def table(self) -> pd.DataFrame:
        """Tabulate both posteriors and their differences.

        Returns
        -------
        pandas.DataFrame
            A row for each parameter that is not constant, with these columns:

            - ``muse``, ``muse_sd``: MUSE's estimate and error.
            - ``hmc_mode``, ``hmc_mean``, ``hmc_sd``, ``skewness``: the statistics of the sampler's marginal.
            - ``shift``: (muse - hmc_mode) / hmc_sd.
            - ``width_ratio``: muse_sd / hmc_sd.
            - ``r_hat``, ``ess``, ``divergences``, ``gradients``: the sampler's diagnostics.
            - ``hmc_seconds``, ``muse_seconds``: the wall times.
            - ``verdict``: "unconverged" if the chains have not converged, else "skewed" if the skewness is
              beyond 0.6, else "differs" if the shift is beyond 0.3 or the widths differ by over 15%, else
              "agrees".
        """
        is_varying = self.chains.is_varying
        draws = np.concatenate(self.chains.values)[:, is_varying]
        summary = self.chains.summary()
        table = pd.DataFrame(index=self._varying_names).assign(
            muse=self.muse.values[is_varying],
            muse_sd=np.sqrt(np.diag(self.muse.covariance))[is_varying],
            hmc_mode=[_estimate_mode(column) for column in draws.T],
            hmc_mean=summary["mean"],
            hmc_sd=summary["sd"],
        )
        table = table.assign(
            shift=(table.muse - table.hmc_mode) / table.hmc_sd,
            width_ratio=table.muse_sd / table.hmc_sd,
            skewness=skew(draws),
            r_hat=summary.r_hat,
            ess=summary.ess_bulk,
            divergences=self.chains.divergences,
            gradients=self.chains.gradients,
            hmc_seconds=self.hmc_seconds,
            muse_seconds=self.muse_seconds,
        )
        is_shifted = table["shift"].abs() > _MAX_SHIFT
        has_other_width = (table.width_ratio - 1).abs() > _MAX_WIDTH_DIFFERENCE
        conditions = {
            "unconverged": np.full(len(table), not self.chains.converged),
            "skewed": table.skewness.abs() > _MAX_SKEWNESS,
            "differs": is_shifted | has_other_width,
        }
        return table.assign(verdict=np.select(list(conditions.values()), list(conditions), "agrees"))

    def to_arviz(self) -> dict[str, Any]:
        """Convert both posteriors to ArviZ data.

        Returns
        -------
        dict of str to xarray.DataTree
            Under the keys "MUSE" and the sampler's kernel, such as "NUTS".
        """
        return {"MUSE": self.muse.to_arviz(), self.chains.kernel: self.chains.to_arviz()}

    def plot_forest(self) -> Figure:
        """Plot the central 68% and 95% intervals of both posteriors.

        Returns
        -------
        matplotlib.figure.Figure
            A row for each parameter that is not constant.
        """
        return plot_forest(self.muse, self.chains, self._varying_names)

    def plot_corner(self, names: Sequence[str] | None = None) -> Figure:
        """Plot the one- and two-dimensional marginals of both posteriors.

        Parameters
        ----------
        names : sequence of str, optional
            At most 10 parameters to plot. By default, all that are not constant.

        Returns
        -------
        matplotlib.figure.Figure
            A histogram of each parameter, and the 68% and 95% contours of each pair.

        Raises
        ------
        ValueError
            If there are more than 10 parameters, or one of `names` is unknown.
        """
        return plot_corner(self.muse, self.chains, list(names or self._varying_names))

    @property
    def _varying_names(self) -> list[str]:
        return np.compress(self.chains.is_varying, self.muse.names).tolist()


def compare_with_hmc(
    key: Array,
    model: Callable[..., Any],
    /,
    *args: Any,
    params: Sequence[str] | None = None,
    muse_options: Mapping[str, Any] | None = None,
    hmc_options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Comparison:
    """Fit ``model(*args, **kwargs)`` with both `HMC` and `MUSE`.

    Parameters
    ----------
    key : jax.Array
        A random key.
    model : callable
        A NumPyro model.
    *args
        The model's positional arguments.
    params : sequence of str, optional
        The sites to estimate. By default, those that the model marks as parameters.
    muse_options : mapping, optional
        Keyword arguments of `MUSE`. The default `num_sims` is 1000 here, and the default `solver` does not
        harden, since the density that `HMC` samples has Gaussian foregrounds.
    hmc_options : mapping, optional
        Keyword arguments of `HMC`.
    **kwargs
        The model's keyword arguments, such as ``data``.

    Returns
    -------
    Comparison
        Both fits, and their wall times.
    """
    defaults: dict[str, Any] = {"num_sims": _DEFAULT_SIMULATION_COUNT, "solver": _select_unhardened_solver}
    muse = MUSE(model, params, **{**defaults, **(muse_options or {})})
    hmc = HMC(model, params, **(hmc_options or {}))
    muse_key, hmc_key = jax.random.split(key)
    # HMC runs first, because it rejects more models than MUSE does.
    hmc_start = time.perf_counter()
    chains = hmc.run(hmc_key, *args, **kwargs)
    muse_start = time.perf_counter()
    result = muse.run(muse_key, *args, **kwargs)
    return Comparison(
        result, chains, muse_seconds=time.perf_counter() - muse_start, hmc_seconds=muse_start - hmc_start
    )


def _select_unhardened_solver(problem: Problem) -> Solver:
    """Return MUSE's default solver, without hardening."""
    solver = select_solver(problem)
    return type(solver)(problem, hardening="none") if isinstance(solver, DataSpaceSolver) else solver


def _estimate_mode(draws: np.ndarray) -> float:
    """Return the maximum of a kernel density estimate of the one-dimensional `draws`."""
    low, high = np.percentile(draws, [0.5, 99.5])
    grid = np.linspace(low, high, 500)
    return float(grid[np.argmax(gaussian_kde(draws, _KERNEL_BANDWIDTH)(grid))])
