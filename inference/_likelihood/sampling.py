"""Sample cosmological parameters, with an emulator that is refitted until it agrees with CAMB."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import comb
from typing import Any

import jax
import numpy as np
from jax import Array

from skymuse.inference._hmc.chains import MAX_R_HAT, Chains, get_mixing_statistics
from skymuse.inference._hmc.convergence import MixingCriterion, has_few_divergences, sample_until_mixed
from skymuse.inference._likelihood.emulator import TheoryEmulator
from skymuse.inference._likelihood.galaxy_emulator import MAX_KERNEL_PARAMETERS
from skymuse.inference._likelihood.joint import Likelihood
from skymuse.inference._likelihood.parameter_sampler import CHAIN_COUNT, MAX_DRAW_COUNT, ParameterSampler
from skymuse.inference._likelihood.priors import choose_initial_points, complete_priors, select_free_priors
from skymuse.inference._problem.parameters import Block
from skymuse.inference._runtime.workers import Workers
from skymuse.model._core.compilation import use_double_precision
from skymuse.model._cosmology.parameters import CAMB_PARAMETERS, DERIVED_LABELS
from skymuse.model._defaults import COSMOLOGY_MIN_ESS
from skymuse.model.cosmology import Theory, TheoryTerms

# The limit on the rms error of the log-likelihood over the posterior, which bounds any mean's shift in sigma.
MAX_EMULATOR_ERROR = 0.1
_MAX_EMULATOR_FITS = 10
_PILOT_DRAW_COUNT = 100
_CHAIN_GROWTH_FACTOR = 3


@dataclass(frozen=True, eq=False)
class CosmologyPosterior:
    """The result of `sample_cosmology`.

    Attributes
    ----------
    chains : Chains
        The draws of the free parameters and the nuisance parameters. With a density or a shear they include
        those of S_8, Omega_m and sigma_8 that vary.
    priors : mapping
        For every parameter and nuisance parameter, its distribution or its fixed value.
    best_fit : mapping of str to float
        The posterior's peak.
    spectra : mapping of str to numpy.ndarray
        The emulator's C_l from l = 0 at `best_fit`.
    theory_error : float
        The rms difference in log-likelihood between CAMB and the emulator, at draws not used to fit it.
    theory_calls : int
        The number of calls of CAMB.
    labels : mapping of str to str
        The LaTeX label of each of the theory's parameters.
    """

    chains: Chains
    priors: Mapping[str, Any]
    best_fit: Mapping[str, float]
    spectra: Mapping[str, np.ndarray]
    theory_error: float
    theory_calls: int
    labels: Mapping[str, str]

    @property
    def converged(self) -> bool:
        """Whether the chains mixed, under 1% of trajectories diverged, and `theory_error` is under 0.1."""
        return bool(
            self.chains.has_mixed
            and has_few_divergences(self.chains.statistics["diverging"])
            and self.theory_error < MAX_EMULATOR_ERROR
        )


def sample_cosmology(
    key: Array,
    likelihood: Likelihood,
    theory: Theory,
    priors: Mapping[str, Any],
    *,
    min_ess: float = COSMOLOGY_MIN_ESS,
    progress_bar: bool = True,
) -> CosmologyPosterior:
    """Sample the posterior of cosmological parameters with NUTS, in double precision.

    A polynomial emulates CAMB. It is refitted up to ten times, until its log-likelihood is within 0.1 rms of
    CAMB's at new draws of the posterior.

    Parameters
    ----------
    key : jax.Array
        The random key.
    likelihood : Likelihood
        The measurements and their nuisance parameters.
    theory : Theory
        Usually ``Theory(likelihood.pairs, likelihood.lmax, redshifts)``.
    priors : mapping
        By parameter: a fixed number, or a NumPyro `Uniform` or `Normal`. Other parameters have the
        theory's `default_priors`, or else are fixed at Planck 2018's values.
    min_ess : float
        The chains are lengthened, up to 10,000 draws each, until every parameter has this effective sample
        size.
    progress_bar : bool
        Whether to show the progress of the calls of CAMB.

    Returns
    -------
    CosmologyPosterior
        It has the draws in `chains`, the peak in `best_fit`, and the number of calls of CAMB in
        `theory_calls`. Use it only if `converged` is true.

    Raises
    ------
    ValueError
        If no parameter is free, a prior is invalid or exceeds its parameter's bounds, CAMB fails, or the
        theory is outside the likelihood's support.
    """
    workers = Workers(progress_bar, "CAMB", "spectra")
    with use_double_precision(), workers.show_progress():
        priors = complete_priors(likelihood, theory, priors)
        free_priors = select_free_priors(priors)
        theory_priors = {name: free_priors[name] for name in theory.parameters if name in free_priors}
        if not theory_priors:
            raise ValueError("give at least one parameter a prior, under [parameters] in the --config file")
        fixed_values = {name: value for name, value in priors.items() if name not in free_priors}
        sampler = ParameterSampler(likelihood, free_priors)
        compute_error = jax.jit(partial(_compute_emulator_error, likelihood))

        training_set = _TrainingSet(theory, list(theory_priors), fixed_values, workers)
        initial_points = choose_initial_points(theory_priors, theory)
        start = initial_points[0]
        kernel_names = {name for term in theory.galaxies.terms for name in term.kernel_parameters}
        camb_count = len(theory_priors.keys() & CAMB_PARAMETERS)
        variable_count = camb_count + min(len(theory_priors.keys() & kernel_names), MAX_KERNEL_PARAMETERS)
        # The other parameters weight the terms, and need no training points.
        emulated_names = [name for name in theory_priors if name in CAMB_PARAMETERS or name in kernel_names]
        training_set.add_points(
            [
                start,
                *(
                    point
                    for point in initial_points
                    if any(point[name] != start[name] for name in emulated_names)
                ),
            ]
        )
        pilot_draws = _stack_points(initial_points)
        # The number of new points in each iteration is 60% of the number of terms of a quadratic.
        batch_size = max(variable_count + 4, int(0.6 * comb(variable_count + 2, 2)))
        random = np.random.default_rng(jax.random.key_data(key).tolist())
        for pilot_key in jax.random.split(key, _MAX_EMULATOR_FITS):
            emulator = training_set.fit_emulator(pilot_draws)
            approximation = sampler.find_peak(emulator, start)
            start = approximation.peak
            pilot_chains = sampler.sample_chains(
                pilot_key, emulator, approximation, _PILOT_DRAW_COUNT, min_ess
            )
            pilot_draws = pilot_chains.samples
            rows = random.choice(CHAIN_COUNT * _PILOT_DRAW_COUNT, batch_size, replace=False)
            points = [{name: float(draws[row]) for name, draws in pilot_draws.items()} for row in rows]
            errors = [
                compute_error(emulator, point, spectra)
                for point, spectra in zip(points, training_set.add_points(points), strict=True)
            ]
            rms_error = float(np.std(errors, ddof=1))
            workers.log_message(
                f"After {training_set.size} calls of CAMB, the polynomial's error in ln L is {rms_error:.2g}"
            )
            if rms_error < MAX_EMULATOR_ERROR:
                break

        approximation = sampler.refine_approximation(approximation, pilot_chains)
        chains = sample_until_mixed(
            lambda draw_count: sampler.sample_chains(key, emulator, approximation, draw_count, min_ess),
            get_mixing_statistics,
            MixingCriterion(MAX_R_HAT, min_ess),
            initial_draw_count=int(min_ess / 2) + _PILOT_DRAW_COUNT,
            max_draw_count=MAX_DRAW_COUNT,
            choose_draw_count=lambda chains: _CHAIN_GROWTH_FACTOR * chains.values.shape[1],
        )
        best_fit = sampler.find_peak(emulator, start, is_unconstrained=False).peak
        best_spectra = jax.device_get(emulator(best_fit))
        best_fit |= {name: float(value) for name, value in emulator.compute_derived(best_fit).items()}
        labels = {name: each.label for name, each in theory.parameters.items()} | DERIVED_LABELS
        chains = _add_derived_parameters(chains, emulator)
        return CosmologyPosterior(
            chains, priors, best_fit, best_spectra, rms_error, training_set.size, labels
        )


class _TrainingSet:
    """The points at which CAMB has been called, and its spectra there."""

    def __init__(
        self, theory: Theory, free_names: Sequence[str], fixed_values: Mapping[str, float], workers: Workers
    ) -> None:
        self._theory = theory
        self._free_names = free_names
        self._fixed_values = fixed_values
        self._workers = workers
        self._points: list[Mapping[str, float]] = []
        self._terms: list[TheoryTerms] = []

    @property
    def size(self) -> int:
        """The number of points."""
        return len(self._points)

    def add_points(self, points: Sequence[Mapping[str, float]]) -> list[dict[str, np.ndarray]]:
        """Call CAMB at each point, and return the new spectra."""
        self._workers.set_progress_total("CAMB", len(points))
        spectra = []
        for point in points:
            self._points.append({name: point[name] for name in self._free_names})
            values = {**self._fixed_values, **self._points[-1]}
            self._terms.append(self._theory.compute_terms(values))
            spectra.append(self._theory.combine_terms(self._terms[-1], values))
            self._workers.advance_progress(1)
        return spectra

    def fit_emulator(self, posterior_draws: Mapping[str, np.ndarray]) -> TheoryEmulator:
        """Fit all the points, with the most weight on those near `posterior_draws`."""
        points = _stack_points(self._points)
        return TheoryEmulator.fit_terms(
            self._theory, self._fixed_values, points, self._terms, posterior_draws
        )


def _stack_points(points: Sequence[Mapping[str, float]]) -> dict[str, np.ndarray]:
    """Return the values of each parameter at `points`."""
    return {name: np.array([point[name] for point in points]) for name in points[0]}


def _add_derived_parameters(chains: Chains, emulator: TheoryEmulator) -> Chains:
    """Return `chains` with the emulator's derived parameters first."""
    draws = dict(zip(chains.names, np.moveaxis(chains.values, -1, 0), strict=True))
    if not (derived := emulator.compute_derived(draws)):
        return chains
    draws = derived | draws
    blocks = dict.fromkeys(draws, Block.from_shape(()))
    return replace(chains, blocks=blocks, values=np.stack(list(draws.values()), axis=-1))


def _compute_emulator_error(
    likelihood: Likelihood,
    emulator: TheoryEmulator,
    point: Mapping[str, float],
    exact_spectra: Mapping[str, Array],
) -> Array:
    """Return the log-likelihood of the emulator's spectra at `point`, less that of `exact_spectra`."""
    nuisances = {name: point[name] for name in likelihood.nuisances}
    return likelihood.log_prob(emulator(point), nuisances) - likelihood.log_prob(exact_spectra, nuisances)
