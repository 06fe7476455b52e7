"""The draws and diagnostics of a Hamiltonian Monte Carlo run."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from skymuse.inference._hmc.convergence import MixingCriterion, MixingStatistics
from skymuse.inference._problem.parameters import Block, get_element_names, split_vector
from skymuse.inference._storage.arviz_groups import build_draw_group, build_posterior_group, build_tree

if TYPE_CHECKING:
    import pandas
    import xarray

MAX_R_HAT = 1.01
# The field of NumPyro's `HMCState` for each of ArviZ's sample statistics.
STATE_FIELDS = {
    "diverging": "diverging",
    "n_steps": "num_steps",
    "energy": "energy",
    "acceptance_rate": "accept_prob",
}


@dataclass(frozen=True, eq=False)
class Chains:
    """Posterior draws of the parameters after warm-up, as `HMC.run` returns them. Latents are not stored.

    Attributes
    ----------
    blocks : mapping of str to Block
        The shape and element labels of each site.
    values : ndarray, shape (chains, draws, elements)
        The draws, in the order of `names` and in the units of the model's sites.
    statistics : mapping of str to ndarray, shape (chains, draws)
        ArviZ's sample statistics: "diverging", "n_steps", "energy", "acceptance_rate" and "step_size".
    gradients : int
        The number of gradient evaluations, including warm-up.
    min_ess : float
        The requested effective sample size.
    kernel : {"NUTS", "HMC"}
        The transition kernel.
    """

    blocks: Mapping[str, Block]
    values: np.ndarray
    statistics: Mapping[str, np.ndarray]
    gradients: int
    min_ess: float
    kernel: str

    @property
    def names(self) -> list[str]:
        """The name of each element, such as "A_PP[20-600]"."""
        return get_element_names(self.blocks)

    @property
    def samples(self) -> dict[str, np.ndarray]:
        """The draws of all chains by site, each of shape (chains * draws, ...)."""
        return split_vector(self.blocks, np.concatenate(self.values))

    @property
    def divergences(self) -> int:
        """The number of divergent trajectories after warm-up."""
        return int(self.statistics["diverging"].sum())

    @property
    def is_varying(self) -> np.ndarray:
        """A mask of shape (elements,), false where a constraint fixes the value and R-hat is undefined."""
        draws = np.concatenate(self.values)
        return np.ptp(draws, axis=0) > 1e-14 * np.abs(draws).max(axis=0)

    @property
    def has_mixed(self) -> bool:
        """Whether every R-hat is at most 1.01, and every bulk effective sample size at least `min_ess`."""
        return MixingCriterion(MAX_R_HAT, self.min_ess).is_satisfied(get_mixing_statistics(self))

    @property
    def converged(self) -> bool:
        """Whether the chains have mixed and no trajectory diverged."""
        return self.has_mixed and not self.divergences

    def to_arviz(self) -> "xarray.DataTree":
        """Convert the draws to ArviZ's format.

        Returns
        -------
        xarray.DataTree
            The groups "posterior" and "sample_stats", with the dimensions "chain" and "draw".
        """
        posterior = build_posterior_group(self.blocks, self.values, self.kernel)
        return build_tree({"posterior": posterior, "sample_stats": build_draw_group(self.statistics)})

    def summary(self) -> "pandas.DataFrame":
        """Compute ArviZ's summary of the draws.

        Returns
        -------
        pandas.DataFrame
            A row for each of `names`, with its mean, standard deviation, credible interval, effective
            sample sizes, R-hat and Monte Carlo errors.
        """
        return self._summary.copy()

    @cached_property
    def _summary(self) -> Any:
        import arviz

        with np.errstate(invalid="ignore", divide="ignore"):
            table: Any = arviz.summary(self.to_arviz(), round_to="none")
        return table.loc[self.names]


def get_mixing_statistics(chains: Chains) -> MixingStatistics:
    """Return the R-hat and bulk effective sample size of the elements that vary."""
    table = chains.summary()[chains.is_varying]
    return MixingStatistics(chains.values.shape[1], table.r_hat.to_numpy(), table.ess_bulk.to_numpy())
