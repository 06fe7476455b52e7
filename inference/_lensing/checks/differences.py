"""The difference between two fits of one sky, whose simulations have the same seeds."""

import zlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import numpyro
from numpyro.primitives import Messenger

from skymuse.inference._muse import Result
from skymuse.inference._muse.linear import compute_score_precision
from skymuse.inference._statistics.significance import NullTest, run_null_test
from skymuse.model._core.random_streams import RandomStream
from skymuse.model._observation.instrument_priors import NOMINAL_VALUES
from skymuse.model._sky.foreground_shape import SHAPE_SITE

if TYPE_CHECKING:
    import pandas

_FOREGROUND_SITE = "A_FG"
# The bandpowers that are the same in every frequency band.
CMB_SITES = ("A_TT", "A_PP", "A_EE", "A_TE", "A_BB")


class FitDifference(NamedTuple):
    """The amplitudes of the second fit less those of the first.

    Attributes
    ----------
    table
        A row for each range of multipoles.
    covariance
        That of the differences, of shape (ranges, ranges).
    tests
        A null test for each spectrum.
    """

    table: "pandas.DataFrame"
    covariance: np.ndarray
    tests: list[NullTest]


class decorrelate_band(Messenger):
    """A NumPyro handler that makes a lensing simulator draw another frequency band of the same sky.

    For each seed the CMB and phi are unchanged, the noise is independent, and each of
    `foreground_sites` has the correlation coefficient `foreground_correlation` with the original one.
    """

    def __init__(
        self, fn: Callable[..., Any], foreground_correlation: float, foreground_sites: Sequence[str] = ("g",)
    ) -> None:
        super().__init__(fn)
        self._correlation = foreground_correlation
        self._sites = (*foreground_sites, "data")

    def process_message(self, msg: dict[str, Any]) -> None:
        """Replace the values of the foregrounds and of the site "data"."""
        if msg["type"] != "sample" or msg["name"] not in self._sites:
            return
        key = numpyro.prng_key()
        value = msg["fn"].sample(jax.random.fold_in(key, RandomStream.OTHER_BAND))
        if msg["name"] != "data":
            value = self._correlation * msg["fn"].sample(key) + (1 - self._correlation**2) ** 0.5 * value
        msg["value"] = value


def compare_fits(
    first: Result,
    second: Result,
    sites: Sequence[str] = (*CMB_SITES, _FOREGROUND_SITE),
    is_same_instrument: bool = True,
) -> FitDifference:
    """Test whether two fits of one sky differ by more than their simulations do.

    Bins are merged between the edges that both fits have. A fitted foreground shape defines ``A_FG`` at the
    bins' pivots, so that site is then compared only if both fits have the same bins.

    Parameters
    ----------
    first, second : Result
        Fits with the same key, grid and Stokes parameters, so that simulation i is the same sky in both.
    sites : sequence of str
        The bandpower sites to compare. Those that either fit lacks are skipped.
    is_same_instrument : bool
        Whether the true values of any fitted gain, beam modes and other instrument parameters are the same
        for both maps. Otherwise they are independent draws from their priors.

    Returns
    -------
    table : pandas.DataFrame
        For each range of multipoles: "spectrum", "ell_min", "ell_max", the "difference" of the second
        amplitude less the first, its "difference_error", and each fit's "first_error" and "second_error".
    covariance : numpy.ndarray, shape (ranges, ranges)
        That of the differences.
    tests : list of NullTest
        One for each spectrum, with its `name`, `chi_squared`, `degrees_of_freedom`, `pte` and `pulls`.

    Raises
    ------
    ValueError
        If the fits are of different Stokes parameters, whose simulations are of different skies.
    """
    if len({tuple(site in result.blocks for site in ("A_TT", "A_EE")) for result in (first, second)}) > 1:
        raise ValueError(
            "only one of the fits has A_TT, or only one has A_EE, so their simulations are of different "
            "skies: `skymuse compare` can simulate a fit of T or QU again, to compare it with one of TQU"
        )
    return compare_paired_fits(first, second, sites, is_same_instrument)


def compare_paired_fits(
    first: Result, second: Result, sites: Sequence[str], is_same_instrument: bool
) -> FitDifference:
    """Return `compare_fits` of two results whose simulated scores are known to be of the same skies."""
    import pandas

    results = (first, second)
    count = min(len(result.record.simulated_scores) for result in results)
    edges = {
        site: _find_common_edges(first, second, site) for site in sites if _is_comparable(first, second, site)
    }
    estimates, simulated, errors = [], [], []
    for index, result in enumerate(results):
        record = result.record
        weights = np.vstack([_compute_merging_weights(result, site, edges[site]) for site in edges])
        gain = weights @ result.covariance @ record.H.T @ compute_score_precision(record.J)
        mean_score = record.simulated_scores[:count].mean(axis=0)
        prior_step, prior_draws = _compute_prior_terms(result, count, 0 if is_same_instrument else index)
        estimates.append(
            weights @ (record.expansion_point + prior_step) + gain @ (record.data_score - mean_score)
        )
        simulated.append((record.simulated_scores[:count] - mean_score) @ gain.T + prior_draws @ weights.T)
        errors.append(np.sqrt(np.diag(weights @ result.covariance @ weights.T)))
    difference = estimates[1] - estimates[0]
    # Each fit's Monte Carlo error in H also scatters these, so it needs no separate term.
    simulated_differences = simulated[1] - simulated[0]
    covariance = np.atleast_2d(np.cov(simulated_differences, rowvar=False)) * (1 + 1 / count)

    spectra = {site: first.blocks[site].metadata["spectrum"][0] for site in edges}
    rows = [(spectra[site], low, high) for site in edges for low, high in pairwise(edges[site])]
    table = pandas.DataFrame(rows, columns=["spectrum", "ell_min", "ell_max"]).assign(
        difference=difference,
        difference_error=np.sqrt(np.diag(covariance)),
        first_error=errors[0],
        second_error=errors[1],
    )
    tests = []
    for site, spectrum in spectra.items():
        is_selected = (table.spectrum == spectrum).to_numpy()
        labels = [f"{low}-{high}" for low, high in pairwise(edges[site])]
        tests.append(
            run_null_test(spectrum, labels, difference[is_selected], simulated_differences[:, is_selected])
        )
    return FitDifference(table, covariance, tests)


def _compute_prior_terms(result: Result, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the step that the instrument's priors add to the estimate, and `count` draws of their error.

    All simulations have one instrument, so their scatter omits this error. Equal seeds give each parameter
    the same draws.
    """
    record, covariance = result.record, result.covariance
    # The covariance times the prior's precision.
    prior_gain = (
        np.eye(len(covariance)) - covariance @ record.H.T @ compute_score_precision(record.J) @ record.H
    )
    step, draws = np.zeros(len(covariance)), np.zeros((count, len(covariance)))
    for index, (name, site) in enumerate(zip(result.names, result.element_sites, strict=True)):
        if site in NOMINAL_VALUES:
            step += prior_gain[:, index] * (NOMINAL_VALUES[site] - record.expansion_point[index])
            precision = max(prior_gain[index, index], 0) / covariance[index, index]
            normals = np.random.default_rng([zlib.crc32(name.encode()), seed]).normal(size=count)
            draws += np.outer(normals - normals.mean(), covariance[index] * np.sqrt(precision))
    return step, draws


def _is_comparable(first: Result, second: Result, site: str) -> bool:
    """Return whether both fits have `site`, and it has the same meaning in both."""
    if site not in first.blocks or site not in second.blocks:
        return False
    has_shape = [SHAPE_SITE in result.blocks for result in (first, second)]
    if site != _FOREGROUND_SITE or not any(has_shape):
        return True
    return all(has_shape) and first.blocks[site] == second.blocks[site]


def _get_bin_edges(result: Result, site: str) -> list[int]:
    metadata = result.blocks[site].metadata
    return [round(edge) for edge in (metadata["ell_min"][0], *metadata["ell_max"])]


def _find_common_edges(first: Result, second: Result, site: str) -> list[int]:
    """Return the inner edges that both fits have, between the outermost edges of either.

    The outer bins extend over all lower and higher multipoles, so their ends need not agree.
    """
    first_edges, second_edges = _get_bin_edges(first, site), _get_bin_edges(second, site)
    inner = sorted(set(first_edges[1:-1]) & set(second_edges[1:-1]))
    return [min(first_edges[0], second_edges[0]), *inner, max(first_edges[-1], second_edges[-1])]


def _compute_merging_weights(result: Result, site: str, edges: list[int]) -> np.ndarray:
    """Return the weights, of shape (ranges, parameters), of the inverse-variance mean in each range."""
    range_indices = np.full(len(result.names), -1)
    lower_edges = _get_bin_edges(result, site)[:-1]
    range_indices[np.equal(result.element_sites, site)] = np.digitize(lower_edges, edges[1:-1])
    weights = (range_indices == np.arange(len(edges) - 1)[:, None]) / np.diag(result.covariance)
    return weights / weights.sum(axis=1, keepdims=True)
