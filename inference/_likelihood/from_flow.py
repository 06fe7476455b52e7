"""Convert chains on the sphere to a likelihood, through a normalising flow."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations_with_replacement
from math import ceil
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._almanac.posterior import SpherePosterior
from skymuse.inference._flows import Flow, fit_flow
from skymuse.inference._flows.reduction import MAX_VALUES
from skymuse.inference._likelihood.bandpowers import Bandpowers
from skymuse.inference._likelihood.from_chains import chain_bandpowers
from skymuse.inference._likelihood.row_selection import MultipoleRanges
from skymuse.inference._likelihood.selected_chains import SelectedChains
from skymuse.inference._likelihood.windows import Windows
from skymuse.inference._statistics.triangles import compute_regressions, pack_triangle, unpack_triangle
from skymuse.model._almanac.spectrum_prior import SpectrumPrior
from skymuse.model._geometry.flat_sky import cast_to_default_dtype

# With a lower effective sample size, the gradient of the flow's log-density at the theory is too noisy.
_MIN_ESS = 1000
# A weaker signal, in units of its error, is outside the draws and is indistinguishable from zero.
_MIN_SIGNAL_SIGMAS = 0.1


@dataclass(frozen=True, eq=False)
class FlowBandpowers:
    """The likelihood of every bin's matrix of spectra: a flow's density divided by the chains' prior.

    Attributes
    ----------
    flow : Flow
        The posterior density.
    gaussian : Bandpowers
        The Gaussian likelihood of the same bins, which provides the windows and the chi-squared.
    samples : numpy.ndarray, shape (chains, draws, columns)
        The draws to which `flow` was fitted.
    labels : list of str
        The spectrum and multipole of each column.
    fixed_power : numpy.ndarray, shape (bins, components, components)
        The power that is added to the theory: aliased power, and a typical power of the B modes.
    prior : SpectrumPrior
        The chains' prior, in units of `unit`.
    unit : numpy.ndarray, shape (bins, components, components)
        The scale of each matrix element.
    min_variances : numpy.ndarray, shape (bins, components)
        The lower limit on each component's variance given the earlier components, in units of `unit`.
    """

    flow: Flow
    gaussian: Bandpowers
    samples: np.ndarray
    labels: list[str]
    fixed_power: np.ndarray
    prior: SpectrumPrior
    unit: np.ndarray
    min_variances: np.ndarray

    @property
    def windows(self) -> Windows:
        """The linear map from theory spectra to the expected bandpowers."""
        return self.gaussian.windows

    def compute_log_likelihood(self, predicted: Array) -> Array:
        """Compute the log-likelihood of a theory.

        Parameters
        ----------
        predicted : jax.Array, shape (bandpowers,)
            The theory's bandpowers.

        Returns
        -------
        jax.Array, shape ()
            The log-likelihood up to a constant, or -inf outside the flow's support.
        """
        bin_count, component_count, _ = self.fixed_power.shape
        theory = unpack_triangle(predicted.reshape(bin_count, -1))
        selected_count = theory.shape[1]
        padding = (0, component_count - selected_count)
        signal = jnp.pad(theory, ((0, 0), padding, padding)) + cast_to_default_dtype(self.fixed_power)
        signal *= cast_to_default_dtype(1 / self.unit)
        for row in range(selected_count):
            variances = compute_regressions(signal[:, : row + 1, : row + 1])[1][:, row]
            deficits = jnp.maximum(cast_to_default_dtype(self.min_variances[:, row]) - variances, 0)
            signal = signal.at[:, row, row].add(deficits)
        log_posterior = self.flow.log_prob(pack_triangle(signal * cast_to_default_dtype(self.unit)).ravel())
        log_determinants = jnp.log(compute_regressions(signal)[1]).sum(axis=1)
        log_prior = self.prior.compute_log_density(jnp.linalg.cholesky(signal), log_determinants)
        log_likelihood = log_posterior - log_prior
        return jnp.where(jnp.isnan(log_likelihood), -jnp.inf, log_likelihood)


def flow_bandpowers(
    key: Array,
    posterior: SpherePosterior,
    ranges: MultipoleRanges | None = None,
    *,
    fit: Callable[..., Flow] = fit_flow,
    **options: Any,
) -> FlowBandpowers:
    """Fit a flow to chains on the sphere, as a measurement of all spectra but those of B modes.

    Marginalising over the B modes would multiply the likelihood by their volume, which grows with the E
    modes. The flow therefore includes them, and is evaluated where they are uncorrelated with the rest.

    Parameters
    ----------
    key : jax.Array
        The random key for training.
    posterior : SpherePosterior
        A converged result of `Almanac`, with an effective sample size of at least 1000.
    ranges : (float, float) or mapping of str to (float, float), optional
        The lowest and highest multipole, which must be the same for all spectra. Bins entirely inside are
        kept.
    fit : callable
        `fit_flow` or `search_flows`.
    **options
        Keyword arguments of `fit`, such as `members` or `trials`.

    Returns
    -------
    FlowBandpowers
        A measurement for a `Likelihood`. Its `flow`, `samples` and `labels` are the arguments of `check_flow`
        and `plot_flow`.

    Raises
    ------
    ValueError
        If the effective sample size is under 1000, or `chain_bandpowers` rejects the chains.
    """
    chains = SelectedChains(posterior, None, ranges)
    if chains.ess < _MIN_ESS:
        raise ValueError(
            f"a flow needs an ESS of {_MIN_ESS}, but these chains have {chains.ess:.0f}: continue sampling "
            "with a higher --min-ess, or use the Gaussian likelihood"
        )
    gaussian = chain_bandpowers(posterior, None, ranges)
    bin_indices = chains.selected_bins
    noise = chains.noise[bin_indices]
    names = [component.name for component in chains.components]
    labels = [
        f"{first}{second} {ell}"
        for ell in chains.ell[bin_indices]
        for first, second in combinations_with_replacement(names, 2)
    ]
    stride = ceil(chains.draw_count * len(labels) / MAX_VALUES)
    samples = np.concatenate(
        [pack_triangle(chains.read_signal_draws(index, stride)) for index in bin_indices], axis=-1
    )
    flow = fit(key, samples, matrices=len(names), noise=noise, **options)

    typical_signal = np.array([chains.compute_typical_signal(index) for index in bin_indices])
    b_modes = slice(chains.selected_count, None)
    fixed_power = chains.aliased_power[bin_indices].copy()
    fixed_power[:, b_modes, b_modes] = typical_signal[:, b_modes, b_modes]
    auto_power = np.diagonal(typical_signal, axis1=1, axis2=2)
    unit = np.sqrt(auto_power[:, :, None] * auto_power[:, None])
    min_variances = (
        _MIN_SIGNAL_SIGMAS * noise / auto_power * np.sqrt(2 / chains.mode_counts[bin_indices, None])
    )
    prior_scale = chains.get_prior_scale(bin_indices)
    prior = SpectrumPrior(
        np.full(bin_indices.size, chains.prior_exponent),
        None if prior_scale is None else prior_scale / unit,
        len(names),
        noise / auto_power if posterior.total_power_exponent else None,
    )
    return FlowBandpowers(flow, gaussian, samples, labels, fixed_power, prior, unit, min_variances)
