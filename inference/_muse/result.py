"""The result of a MUSE fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from skymuse.inference._muse import storage
from skymuse.inference._muse.chi_squared import compute_chi_squared, compute_error_scales
from skymuse.inference._muse.record import ScoreRecord
from skymuse.inference._problem.parameters import Block, get_element_names, split_vector
from skymuse.inference._storage.formats import save_tree

if TYPE_CHECKING:
    import pandas


class ChiSquared(NamedTuple):
    """A chi-squared, its degrees of freedom, and the probability to exceed it."""

    value: float
    degrees_of_freedom: int
    pte: float


@dataclass(frozen=True, eq=False)
class Result:
    """Estimates and their covariance, in the units of the model's sites and in the order of `names`.

    Attributes
    ----------
    blocks : mapping
        The shape and the labels of each parameter site.
    values : numpy.ndarray, shape (parameters,)
        The estimates.
    covariance : numpy.ndarray, shape (parameters, parameters)
        The inverse of H' J^-1 H minus the Hessian of the log prior. For a user's model it is rescaled
        where the data's information differs from that of the simulations.
    mc_covariance : numpy.ndarray, shape (parameters, parameters)
        The additional covariance of the estimates between random seeds.
    std_noise : numpy.ndarray, shape (parameters,)
        The relative Monte Carlo error of each error bar.
    record : ScoreRecord
        The expansion point, the scores, J and H.
    latents : mapping of numpy.ndarray
        The joint MAP of the data at the expansion point, and the estimates of dropped nuisance parameters.
    """

    blocks: Mapping[str, Block]
    values: np.ndarray
    covariance: np.ndarray
    mc_covariance: np.ndarray
    std_noise: np.ndarray
    record: ScoreRecord
    latents: Mapping[str, np.ndarray]

    @property
    def names(self) -> list[str]:
        """The name of each parameter, such as ``theta`` or ``A_TT[200-400]``."""
        return get_element_names(self.blocks)

    @property
    def element_sites(self) -> list[str]:
        """The name of the site to which each of `names` belongs."""
        return [site for site, block in self.blocks.items() for _ in block.labels]

    @property
    def estimate(self) -> dict[str, np.ndarray]:
        """The estimate of each site, with the site's shape."""
        return split_vector(self.blocks, self.values)

    @property
    def std(self) -> dict[str, np.ndarray]:
        """The marginal standard deviation of each site, with the site's shape."""
        return split_vector(self.blocks, np.sqrt(np.diag(self.covariance)))

    @property
    def mc_error(self) -> dict[str, np.ndarray]:
        """The Monte Carlo error of each site's estimate, with the site's shape."""
        return split_vector(self.blocks, np.sqrt(np.diag(self.mc_covariance)))

    @property
    def correlation(self) -> np.ndarray:
        """The correlation matrix, of shape (parameters, parameters)."""
        errors = compute_error_scales(self.covariance)
        return self.covariance / np.outer(errors, errors)

    @property
    def J(self) -> np.ndarray:
        """The covariance of the simulated scores, of shape (scores, scores)."""
        return self.record.J

    @property
    def H(self) -> np.ndarray:
        """The derivative of the mean score in the simulated parameters, of shape (scores, coordinates)."""
        return self.record.H

    def get_metadata(self, key: str) -> list[Any]:
        """Get one item of the model's metadata for each parameter.

        Parameters
        ----------
        key : str
            The name of the item. A bandpower has "spectrum", "ell_min" and "ell_max".

        Returns
        -------
        list
            A value for each of `names`, which is None where the parameter lacks `key`.
        """
        blocks = self.blocks.values()
        return [value for block in blocks for value in block.metadata.get(key, [None] * len(block.labels))]

    def drop(self, *names: str) -> "Result":
        """Marginalise over parameters.

        Parameters
        ----------
        *names : str
            Sites, such as "A_FG", or elements, such as "A_PP[600-3000]".

        Returns
        -------
        Result
            A result without those parameters. Its `record`, J and H are unchanged.

        Raises
        ------
        ValueError
            If a name is neither a site nor an element.
        """
        if unknown_names := sorted(set(names) - {*self.blocks, *self.names}):
            raise ValueError(f"'{unknown_names[0]}' is not among the parameters {self.names}")
        is_kept = ~(np.isin(self.names, names) | np.isin(self.element_sites, names))
        blocks = {}
        for site, site_mask in split_vector(self.blocks, is_kept).items():
            if site_mask.any():
                block = self.blocks[site]
                blocks[site] = block if site_mask.all() else block.select_elements(site_mask.ravel())
        submatrix = np.ix_(is_kept, is_kept)
        return replace(
            self,
            blocks=blocks,
            values=self.values[is_kept],
            covariance=self.covariance[submatrix],
            mc_covariance=self.mc_covariance[submatrix],
            std_noise=self.std_noise[is_kept],
        )

    def chi_squared(self, expected: Mapping[str, ArrayLike]) -> ChiSquared:
        """Test the estimates against expected values, including the Monte Carlo error.

        Parameters
        ----------
        expected : mapping of array_like
            The expected value of each site to test, which is broadcast to the site's shape. The other
            sites are marginalised.

        Returns
        -------
        ChiSquared
            A named tuple of `value`, `degrees_of_freedom` and `pte`, the probability to exceed the value.

        Raises
        ------
        ValueError
            If a key of `expected` is not a site of this result.
        """
        if unknown_names := sorted(expected.keys() - self.blocks.keys()):
            raise ValueError(f"'{unknown_names[0]}' is not among the sites {list(self.blocks)}")
        marginal = self.drop(*(self.blocks.keys() - expected.keys()))
        residuals = np.concatenate(
            [np.ravel(value - np.asarray(expected[name])) for name, value in marginal.estimate.items()]
        )
        value, rank, pte = compute_chi_squared(residuals, marginal.covariance + marginal.mc_covariance)
        return ChiSquared(float(value), rank, float(pte))

    def summary(self) -> "pandas.DataFrame":
        """Tabulate the estimates as `arviz.summary` does.

        Returns
        -------
        pandas.DataFrame
            A row for each parameter, with the Monte Carlo errors "mcse_mean" and "mcse_sd". There is no
            R-hat or effective sample size, since MUSE has no chain.
        """
        import arviz

        table: Any = arviz.summary(self.to_arviz(), kind="stats", round_to="none")
        table = table.loc[self.names]
        return table.assign(
            mcse_mean=np.sqrt(np.diag(self.mc_covariance)), mcse_sd=table["sd"] * self.std_noise
        )

    def to_arviz(self) -> Any:
        """Convert the result to ArviZ's format.

        Returns
        -------
        xarray.DataTree
            The group "posterior" holds Gaussian draws whose sample mean and covariance are exactly those of
            the result. The groups "muse" and "latents" hold the other fields.
        """
        return storage.to_tree(**vars(self))

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write a netCDF file that both `Result.load` and ArviZ read.

        Parameters
        ----------
        path : str or path-like
            The file to write.
        overwrite : bool
            Whether to replace an existing file.

        Raises
        ------
        FileExistsError
            If `path` exists, and `overwrite` is false.
        """
        save_tree(self.to_arviz(), path, overwrite)

    @staticmethod
    def load(path: str | PathLike[str]) -> "Result":
        """Read a result that `save` or ``skymuse fit`` wrote.

        Parameters
        ----------
        path : str or path-like
            The netCDF file.

        Returns
        -------
        Result
            The stored result.

        Raises
        ------
        FileNotFoundError
            If `path` does not exist.
        ValueError
            If the file is not a MUSE result, or has a newer format.
        """
        return Result(**storage.read_result_fields(storage.FORMAT.load_tree(path)))
