"""A test of the bias and the coverage of error bars, over many simulated data sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr, ndtri

from skymuse.inference._muse.chi_squared import compute_chi_squared
from skymuse.inference._muse.expansion import Expansion
from skymuse.inference._muse.linear import LinearFit
from skymuse.inference._problem.parameters import Block, split_vector
from skymuse.model._core.arguments import convert_arguments

if TYPE_CHECKING:
    import pandas

_EXPECTED_STATISTICS = {"slope": 1.0, "mean_pull": 0.0, "rms_pull": 1.0, "coverage": 2 * ndtr(1) - 1}
_MIN_SKY_COUNT, _MAX_SKY_COUNT = 20, 100_000
_BOOTSTRAP_COUNT = 200
# A statistic fails beyond this many standard errors from its expected value.
_MAX_DEVIATION = 3.0
_MIN_KS_P_VALUE = 1e-3
# The maximum scatter of the true parameters, as a fraction of the distance to the nearer bound. The variance
# of the scores depends on the true parameters, and one expansion cannot represent that.
_MAX_BOUND_FRACTION = 0.15


@convert_arguments
def coverage(key: Array, expansion: Expansion, num_skies: int = 500) -> "Coverage":
    """Fit many simulated data sets with one expansion, and compare the estimates with the true parameters.

    Each data set has different true parameters, which scatter about the expansion point by an error bar or
    less. An informative prior is treated as a measurement, whose centre scatters about the true value.

    Parameters
    ----------
    key : jax.Array
        A random key. Data set i is simulated with ``jax.random.fold_in(key, i)``.
    expansion : Expansion
        The result of `MUSE.expand` or `MUSE.converge`.
    num_skies : int
        The number of data sets, from 20 to 100,000. Each takes one MAP solve.

    Returns
    -------
    Coverage
        The estimates and their statistics. Print it for a summary.

    Raises
    ------
    ValueError
        If `num_skies` is out of range, or the model has too few stored noise realisations.
    """
    if not _MIN_SKY_COUNT <= num_skies <= _MAX_SKY_COUNT:
        raise ValueError(f"num_skies must be from {_MIN_SKY_COUNT} to {_MAX_SKY_COUNT}, not {num_skies}")
    linear_fit, theta, space = expansion.linear_fit, expansion.theta, expansion.space
    random = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))
    truth_stds = np.minimum(
        np.sqrt(np.diag(linear_fit.covariance)), _MAX_BOUND_FRACTION * space.compute_bound_distance(theta)
    )
    # A held parameter is linear only within a few finite-difference steps of the expansion point.
    truth_stds = np.where(space.is_held, np.minimum(truth_stds, space.max_step), truth_stds)
    truths = theta + truth_stds * np.clip(random.normal(size=(num_skies, theta.size)), -3, 3)

    scores: list[np.ndarray] = []
    with expansion.workers.show_progress():
        expansion.workers.set_progress_total("MUSE: skies", num_skies)
        expansion.engine.compute_scores(
            expansion.scorer.settings,
            key,
            np.arange(num_skies),
            truths,
            scores.extend,
            noise_offset=len(linear_fit.scores),
        )

    eigenvalues, eigenvectors = np.linalg.eigh(linear_fit.prior_precision)
    prior_noise = random.normal(size=truths.shape) * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T
    return Coverage(
        blocks=space.coordinate_blocks,
        expansion_point=theta,
        truths=truths,
        scores=np.array(scores),
        prior_gradients=(truths - theta) @ linear_fit.prior_precision + prior_noise,
        linear_fit=linear_fit,
        resampled_fits=[expansion.resample_fit(random) for _ in range(_BOOTSTRAP_COUNT)],
    )


@dataclass(frozen=True, eq=False)
class Coverage:
    """The result of `coverage`.

    Attributes
    ----------
    blocks : mapping
        The shape and the labels of each parameter site.
    expansion_point : numpy.ndarray, shape (parameters,)
        The point about which the true parameters were drawn.
    truths : numpy.ndarray, shape (skies, parameters)
        The true parameters of each data set.
    scores : numpy.ndarray, shape (skies, scores)
        The score of each data set.
    prior_gradients : numpy.ndarray, shape (skies, parameters)
        The gradient of each data set's log prior at the expansion point.
    linear_fit : LinearFit
        The map from a score to an estimate.
    resampled_fits : sequence of LinearFit
        That map for bootstrap samples of the simulations.
    """

    blocks: Mapping[str, Block]
    expansion_point: np.ndarray
    truths: np.ndarray
    scores: np.ndarray
    prior_gradients: np.ndarray
    linear_fit: LinearFit
    resampled_fits: Sequence[LinearFit]

    @property
    def names(self) -> list[str]:
        """The name of each parameter."""
        return list(self.linear_fit.names)

    @property
    def estimates(self) -> np.ndarray:
        """The estimates, of shape (skies, parameters)."""
        return self.expansion_point + self.linear_fit.compute_step(self.scores, self.prior_gradients)

    @property
    def errors(self) -> np.ndarray:
        """The error bars, of shape (parameters,), which are the same for every data set."""
        return np.sqrt(np.diag(self.linear_fit.covariance))

    @property
    def pulls(self) -> np.ndarray:
        """The estimates minus the true values, in error bars, of shape (skies, parameters)."""
        return (self.estimates - self.truths) / self.errors

    @property
    def chi_squared(self) -> np.ndarray:
        """The joint chi-squared of each estimate against its true values, of shape (skies,)."""
        return self._joint_test[0]

    @property
    def pte(self) -> np.ndarray:
        """The probability to exceed each `chi_squared`, of shape (skies,)."""
        return self._joint_test[2]

    @property
    def ks_p(self) -> float:
        """The Kolmogorov-Smirnov p-value for a uniform distribution of `pte`.

        The noise in J is common to all data sets, so the sample size is that of a two-sample test against
        the simulations.
        """
        from scipy.stats import kstest, kstwo

        effective_count = 1 / (1 / len(self.truths) + 1 / len(self.linear_fit.scores))
        return float(kstwo.sf(kstest(self.pte, "uniform").statistic, round(effective_count)))

    @cached_property
    def failures(self) -> list[str]:
        """A description of each failed test.

        A site fails beyond 3 standard errors, an element beyond the same probability after a Bonferroni
        correction, and the joint test if `ks_p` is below 0.001.
        """
        messages = []
        element_limit = -ndtri(ndtr(-_MAX_DEVIATION) / len(self.names))
        for table, limit in ((self.table(), _MAX_DEVIATION), (self.table(by_element=True), element_limit)):
            for statistic, expected in _EXPECTED_STATISTICS.items():
                for name, value, error in table[[statistic, f"{statistic}_error"]].itertuples():
                    if not abs(value - expected) <= limit * error:
                        messages.append(
                            f"{name}: {statistic} is {value:.3f} +- {error:.3f}, not {expected:.3g}"
                        )
        if not self.ks_p > _MIN_KS_P_VALUE:
            messages.append(f"the PTEs of the joint chi-squared are not uniform: KS p = {self.ks_p:.1g}")
        return list(dict.fromkeys(messages))

    @property
    def passed(self) -> bool:
        """Whether `failures` is empty."""
        return not self.failures

    def table(self, by_element: bool = False) -> "pandas.DataFrame":
        """Tabulate the statistics of the estimates.

        Parameters
        ----------
        by_element : bool
            Whether to give a row for each parameter, instead of each site.

        Returns
        -------
        pandas.DataFrame
            The columns are "slope" (of the estimate on the true value), "mean_pull", "rms_pull" and
            "coverage" (of the 68% intervals). Each has an "_error" column, from a bootstrap over the data
            sets and the simulations.
        """
        import pandas

        columns = np.arange(len(self.names))
        if by_element:
            groups = dict(zip(self.names, columns[:, None], strict=True))
        else:
            groups = {name: part.ravel() for name, part in split_vector(self.blocks, columns).items()}
        group_weights = np.array([np.isin(columns, group) / group.size for group in groups.values()]).T
        sky_count = len(self.truths)
        values = self._compute_statistics(self.linear_fit, np.arange(sky_count), group_weights)
        random = np.random.default_rng(0)
        bootstrap_values = [
            self._compute_statistics(fit, random.choice(sky_count, sky_count), group_weights)
            for fit in self.resampled_fits
        ]
        errors = np.std(bootstrap_values, axis=0, ddof=1)
        table: dict[str, np.ndarray] = {}
        for name, value, error in zip(_EXPECTED_STATISTICS, values, errors, strict=True):
            table |= {name: value, f"{name}_error": error}
        return pandas.DataFrame(table, list(groups))

    def __str__(self) -> str:
        """Return the table, the joint test and the verdict."""
        joint_test = (
            f"mean chi-squared {self.chi_squared.mean():.1f} for {len(self.names)}, KS p = {self.ks_p:.2g}"
        )
        verdict = [f"FAILED {failure}" for failure in self.failures] or ["passed"]
        return "\n".join([self.table().to_string(float_format="{:.3f}".format), joint_test, *verdict])

    @cached_property
    def _joint_test(self) -> tuple[np.ndarray, int, np.ndarray]:
        """The chi-squared of each data set, the degrees of freedom, and the PTEs."""
        mc_covariance = self.linear_fit.compute_mc_covariance(np.zeros_like(self.expansion_point))
        return compute_chi_squared(self.estimates - self.truths, self.linear_fit.covariance + mc_covariance)

    def _compute_statistics(
        self, fit: LinearFit, sky_indices: np.ndarray, group_weights: np.ndarray
    ) -> np.ndarray:
        """Return the slope, mean pull, rms pull and coverage of each group, with shape (4, groups)."""

        def average_groups(values: np.ndarray) -> np.ndarray:
            return values.mean(axis=0) @ group_weights

        true_steps = (self.truths - self.expansion_point)[sky_indices]
        residuals = fit.compute_step(self.scores[sky_indices], self.prior_gradients[sky_indices]) - true_steps
        pulls = residuals / np.sqrt(np.diag(fit.covariance))
        regressors = (true_steps - true_steps.mean(axis=0)) / self.errors
        slope = 1 + average_groups(regressors * residuals / self.errors) / average_groups(regressors**2)
        return np.array(
            [
                slope,
                average_groups(pulls),
                np.sqrt(average_groups(pulls**2)),
                average_groups(np.abs(pulls) < 1),
            ]
        )
