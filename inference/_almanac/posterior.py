"""The result of sampling a `SphereModel`."""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from skymuse.inference._almanac.limits import CREDIBILITY, find_noise_dominated
from skymuse.inference._storage.arviz_groups import build_tree
from skymuse.inference._storage.formats import Format, save_tree

if TYPE_CHECKING:
    import pandas

# Version 2 added `total_power_exponent` to the attributes of the group "model".
FORMAT = Format("Almanac", 2)
QUANTILES = {"median": 0.5, "q16": 0.16, "q84": 0.84, "q025": 0.025, "q975": 0.975}
_LEADING_COLUMNS = ("spectrum", "ell", "median", "q16", "q84", "ess", "rhat")


@dataclass(frozen=True, eq=False)
class SpherePosterior:
    """The draws of the spectra, the moments of the maps and the diagnostics of an `Almanac` run.

    Maps are in the unit and sign convention of the input, and C_l in that unit squared times steradians.

    Attributes
    ----------
    tree : xarray.DataTree
        All results, in the layout of ``result.nc``.
    """

    tree: Any

    @property
    def ell(self) -> np.ndarray:
        """Each bin's mean multipole, of shape (bins,)."""
        return self.tree["posterior"]["ell"].values

    @property
    def names(self) -> list[str]:
        """The spectra's names, such as "TT" or "E1B2"."""
        return list(map(str, self.tree["posterior"].data_vars))

    @property
    def spectra(self) -> dict[str, np.ndarray]:
        """The draws of C_l by name, each of shape (chains, draws, bins)."""
        return {name: self.tree["posterior"][name].values for name in self.names}

    @property
    def mean(self) -> dict[str, np.ndarray]:
        """The posterior mean RING maps by name, from l = 2 to lmax, without the beam and the pixel window."""
        return self._get_maps("mean")

    @property
    def std(self) -> dict[str, np.ndarray]:
        """The posterior standard deviation of each pixel of `mean`, including the aliased power."""
        return self._get_maps("std")

    @property
    def sample(self) -> dict[str, np.ndarray]:
        """The maps of the first chain's last draw, in the layout of `mean`."""
        return self._get_maps("sample")

    @property
    def converged(self) -> bool:
        """Whether R-hat < 1.05, ESS > `min_ess`, tail ESS > `min_ess` / 2, and under 1% of draws diverged."""
        return bool(self.tree["diagnostics"].attrs["converged"])

    @property
    def total_power_exponent(self) -> float:
        """The exponent of ``|C + N|`` in the prior: minus the number of components, or 0 if `q` was given."""
        # In format version 1 the prior is always |C|^q.
        return float(self.tree["model"].attrs.get("total_power_exponent", 0))

    @property
    def noise(self) -> np.ndarray:
        """N_l without the beam and pixel window, in the unit of `spectra`, of shape (bins, components)."""
        model = self.tree["model"]
        shapes = model["shapes"].values
        noise = model["noise"].values
        return shapes[self.ell] / [
            np.average(shapes[ell] / noise[ell], axis=0, weights=2 * ell + 1)
            for ell in map(np.arange, model["ell_min"].values, model["ell_max"].values + 1)
        ]

    def summary(self) -> "pandas.DataFrame":
        """Tabulate the quantiles and diagnostics of C_l.

        Where the noise dominates, ``upper_limit`` is the 95% limit on ``|C_l|``, and elsewhere it is NaN.
        Under the default prior, the quantiles of the rows that have a limit are NaN.

        Returns
        -------
        pandas.DataFrame
            A row for each spectrum and bin, with the columns of ``spectra.csv``.
        """
        return self._summary_table.copy()

    def diagnostics(self) -> dict[str, Any]:
        """Summarise the convergence diagnostics.

        Returns
        -------
        dict
            The entries of ``diagnostics.json``, each the worst value over the spectra or chains unless its
            name says otherwise. ``fmi`` is None for microcanonical chains, which have no energy.
        """
        table = self.tree["diagnostics"]
        statistics = self.tree["sample_stats"]
        min_ess = float(np.min(table["ess"].values))
        min_fmi = float(np.min(table["fmi"].values))
        return {
            "converged": self.converged,
            "chains": statistics.sizes["chain"],
            "draws": statistics.sizes["draw"],
            "gradients": int(statistics["n_steps"].sum() + self.tree["warmup_sample_stats"]["n_steps"].sum()),
            "max_rhat": float(np.append(table["rhat"].values, table["lp_rhat"].values).max()),
            "min_ess": min_ess,
            "min_ess_tail": float(np.min(table["ess_tail"].values)),
            "max_correlation_length": statistics["lp"].size / min_ess,
            "divergences": int(statistics["diverging"].sum()),
            "acceptance_rate": float(statistics["acceptance_rate"].mean()),
            "fmi": None if np.isnan(min_fmi) else min_fmi,
            "median_hanson": float(np.median(table["hanson"].values)),
            "cautions": table.attrs["cautions"].splitlines(),
        }

    def to_arviz(self) -> Any:
        """Convert the draws for ArviZ.

        Returns
        -------
        xarray.DataTree
            The groups ``posterior``, ``sample_stats`` and ``warmup_sample_stats``.
        """
        groups = ("posterior", "sample_stats", "warmup_sample_stats")
        return build_tree({name: self.tree[name].to_dataset() for name in groups})

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the result to a netCDF file.

        Parameters
        ----------
        path : str or path-like
            The file's path.
        overwrite : bool
            Whether to replace an existing file.

        Raises
        ------
        FileExistsError
            If `path` exists and `overwrite` is False.
        """
        save_tree(self.tree, path, overwrite)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "SpherePosterior":
        """Read a file from `save`, or the ``result.nc`` of ``skymuse sphere``.

        Parameters
        ----------
        path : str or path-like
            The file's path.

        Returns
        -------
        SpherePosterior
            The stored result.

        Raises
        ------
        ValueError
            If the file is not an Almanac result, or has a newer format version.
        """
        return cls(FORMAT.load_tree(path))

    @cached_property
    def _summary_table(self) -> "pandas.DataFrame":
        import pandas

        table = pandas.concat(
            pandas.DataFrame(
                {"spectrum": name, "ell": self.ell}
                | dict(zip(QUANTILES, np.quantile(draws, list(QUANTILES.values()), axis=(0, 1)), strict=True))
            )
            for name, draws in self.spectra.items()
        ).reset_index(drop=True)
        diagnostics = self.tree["diagnostics"]
        for name in ("ess", "rhat", "ess_tail"):
            table[name] = diagnostics[name].values.ravel()
        table["correlation_length"] = self.tree["sample_stats"]["lp"].size / table.ess
        for name in ("ell_min", "ell_max", "pseudo", "aliased"):
            table[name] = np.broadcast_to(self.tree["model"][name], diagnostics["ess"].shape).ravel()
        table["upper_limit"] = self._compute_upper_limits(table).ravel()
        if self.total_power_exponent:
            table.loc[table.upper_limit.notna(), list(QUANTILES)] = np.nan
        return table[[*_LEADING_COLUMNS, *(name for name in table if name not in _LEADING_COLUMNS)]]

    def _compute_upper_limits(self, table: "pandas.DataFrame") -> np.ndarray:
        """Return the limits (spectrum, bin), with NaN unless the noise dominates both auto spectra."""
        noise = self.noise
        rows, columns = np.triu_indices(noise.shape[1])
        # The sampled matrix, which is positive definite, includes the aliased power.
        quantiles = table[["q16", "median", "q84"]].to_numpy().T + table.aliased.to_numpy()
        auto_quantiles = quantiles.reshape(3, rows.size, -1)[:, rows == columns].mT
        is_dominated = find_noise_dominated(auto_quantiles / noise, noise.shape[1]).T
        limits = [np.quantile(np.abs(draws), CREDIBILITY, axis=(0, 1)) for draws in self.spectra.values()]
        return np.where(is_dominated[rows] & is_dominated[columns], limits, np.nan)

    def _get_maps(self, statistic: str) -> dict[str, np.ndarray]:
        """Return the maps of `statistic` ("mean", "std" or "sample") by name."""
        maps = self.tree["maps"]
        return dict(zip(maps["map"].values.tolist(), maps[statistic].values, strict=True))
