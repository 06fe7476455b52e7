"""Checks that a model's draws follow its density, so that they are valid simulations of its data."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from skymuse.inference._muse.errors import NotConvergedError
from skymuse.inference._problem.problem import Problem, Values
from skymuse.inference._problem.sites import ModelError
from skymuse.inference._runtime.processes import broadcast_from_root
from skymuse.model._core.random_streams import RandomStream

# The number of draws is this many elements divided by the size of the model, within the limits.
_ELEMENT_BUDGET, _MIN_DRAW_COUNT, _MAX_DRAW_COUNT = 2**20, 64, 1024
# A mean score that is this many standard errors from zero is tested again, on new draws.
_SCREENING_THRESHOLD = 4.0
_MAX_RETEST_COUNT = 3
_STEP_FACTORS = (1.0, 0.25, 0.03, 1e-3)
# Each retest of a valid site exceeds this log likelihood ratio with a probability under exp(-20) = 2e-9.
_LOG_RATIO_THRESHOLD = 20.0
# An allowance for rounding in one draw's log density, in units of machine epsilon times its magnitude.
_ROUNDING_ALLOWANCE = 10


def check_observation_structure(problem: Problem) -> None:
    """Raise `ModelError` for an observed site that depends on other sites in a way that draws cannot."""
    for name in problem.roles.data:
        if problem.sites[name].is_derived:
            raise ModelError(
                f"the obs= value of site '{name}' is computed from other sites, which MUSE supports only "
                "for a distribution on the real line, outside a scan and without a simulator: pass the "
                "data themselves as obs=, and move the computation into the distribution"
            )
        if name in problem.variable_supports and problem.simulates_itself:
            raise ModelError(
                f"the support of observed site '{name}' depends on other sites, so the likelihood has a "
                "discontinuity that its score cannot detect: fix the bounds, or sample the model with HMC"
            )


def check_simulations(problem: Problem, key: Array, theta: np.ndarray) -> None:
    """Raise `ModelError` if simulations at the expansion point `theta` do not follow the density."""
    if problem.needs_simulation_checks:
        # With latents, the solver itself requires a finite density.
        if not problem.roles.latents:
            check_data_density(problem, theta)
        check_sampler(problem, key, theta)


@contextmanager
def diagnose_failure(problem: Problem, key: Array, start: np.ndarray) -> Iterator[None]:
    """Replace the error of a failed search with a `ModelError`, if a site is at fault at `start`."""
    try:
        yield
    except (NotConvergedError, ModelError):
        if problem.needs_simulation_checks:
            check_data_density(problem, start)
            check_sampler(problem, key, start)
        raise


def check_data_density(problem: Problem, theta: np.ndarray) -> None:
    """Raise `ModelError` if an observed site's log density is not finite at `theta`, with typical latents."""

    def compute_terms(theta: Array, data: Values) -> Values:
        latents, _ = jax.eval_shape(problem.draw_latents_and_data, jax.random.key(0), theta)
        return problem.compute_log_densities(theta, jax.tree.map(jnp.zeros_like, latents), data)

    terms = jax.jit(compute_terms)(jnp.asarray(theta, float), problem.data)
    for name in problem.data:
        if not np.isfinite(terms[name]):
            raise ModelError(
                f"the log density of site '{name}' is {terms[name]}, which is not finite, at "
                f"{_format_point(problem, theta)}: look for NaN in the arguments of its distribution and "
                "for observations of zero or infinite density, or set other starting values with init="
            )


def check_sampler(problem: Problem, key: Array, theta: np.ndarray) -> None:
    """Raise `ModelError` for a site whose `sample` does not follow its `log_prob` at `theta`.

    At the drawn latents and data, the score of any normalised perturbation of the density has mean zero.
    The perturbations are a step in each parameter, and a shift and a rescaling of each latent site.
    One with a significant mean score is retested on new draws. There the likelihood ratio of a valid
    site has expectation at most 1, so Markov's inequality bounds the false-alarm rate for any tails.
    """
    if all(problem.sites[name].has_verified_sampler for name in (*problem.roles.latents, *problem.data)):
        return
    test = _SamplerTest(problem, theta)
    screening_keys, retest_keys = jax.random.split(
        jax.random.fold_in(key, RandomStream.SAMPLER_CHECK), (2, test.draw_count)
    )
    terms, scores = broadcast_from_root(jax.device_get(jax.jit(test.compute_scores)(screening_keys)))
    for name, is_finite in zip(test.site_names, np.isfinite(terms).T, strict=True):
        if is_finite.mean() < 0.5:
            raise ModelError(
                f"the log density of site '{name}' is not finite at {1 - is_finite.mean():.0%} of its "
                f"draws, at {_format_point(problem, theta)}: its `sample` must draw from its `log_prob`, "
                "and its distribution's arguments must be finite"
            )
    scores = np.where(np.isfinite(scores), scores, 0).astype(float)
    mean = scores.mean(axis=0)
    mean_square = np.maximum(np.mean(scores**2, axis=0), np.finfo(float).tiny)
    significance = np.abs(mean) * np.sqrt(test.draw_count / mean_square)
    compute_log_ratios = jax.jit(test.compute_log_ratios)
    for index in np.argsort(-significance)[:_MAX_RETEST_COUNT]:
        if significance[index] < _SCREENING_THRESHOLD:
            break
        variance = max(scores[:, index].var(), 1e-4 * mean_square[index])
        for length in (mean[index] / variance, *np.multiply(_STEP_FACTORS, mean[index] / mean_square[index])):
            step = test.create_step(index, length)
            log_ratios = np.sum(
                broadcast_from_root(np.asarray(compute_log_ratios(retest_keys, step), float)), axis=0
            )
            is_rejected = log_ratios > _LOG_RATIO_THRESHOLD
            if is_rejected.any():
                name = test.site_names[np.argmax(is_rejected)]
                raise ModelError(
                    f"the draws of site '{name}' do not follow its `log_prob` (the mean score is "
                    f"{significance[index]:.0f} standard errors from zero), as with a censored or "
                    "unnormalised distribution, so MUSE would be biased: make `sample` and `log_prob` "
                    "agree, give MUSE a simulator, or sample the model with HMC"
                )


class _SamplerTest:
    """The log density of each site at the model's draws, as a function of a flat perturbation vector."""

    def __init__(self, problem: Problem, theta: np.ndarray) -> None:
        self._problem = problem
        self._theta = jnp.asarray(theta, float)
        self.site_names = [name for name in problem.sites if name in (*problem.roles.latents, *problem.data)]
        element_count = sum(problem.sites[name].value.size for name in self.site_names)
        self.draw_count = int(np.clip(_ELEMENT_BUDGET // element_count, _MIN_DRAW_COUNT, _MAX_DRAW_COUNT))
        affine = {name: jnp.zeros(2) for name in problem.roles.latents}
        self._zero, self._unravel = ravel_pytree((jnp.zeros_like(self._theta), affine))

    def create_step(self, index: int, length: float) -> Array:
        """Return a perturbation along one axis, inside the support, where densities are normalised."""
        space, theta = self._problem.space, np.asarray(self._theta)
        if index < theta.size:
            length = np.clip(length, *(0.9 * (bound - theta)[index] for bound in (space.lower, space.upper)))
        return self._zero.at[index].set(length)

    def compute_scores(self, keys: Array) -> tuple[Array, Array]:
        """Return the log densities, (draws, sites), and their total's gradients, (draws, perturbations)."""

        def compute_score(key: Array) -> tuple[Array, Array]:
            draw = self._problem.draw_latents_and_data(key, self._theta)
            terms, pullback = jax.vjp(lambda step: self._compute_terms(step, *draw), self._zero)
            return terms, pullback(jnp.ones_like(terms))[0]

        return jax.lax.map(compute_score, keys)

    def compute_log_ratios(self, keys: Array, step: Array) -> Array:
        """Return lower bounds on the log likelihood ratios of the perturbation `step`, (draws, sites)."""
        is_discrete = np.array([self._problem.sites[name].is_discrete for name in self.site_names])

        def compute_log_ratio(key: Array) -> Array:
            draw = self._problem.draw_latents_and_data(key, self._theta)
            before, after = (self._compute_terms(point, *draw) for point in (self._zero, step))
            log_ratio = after - before - _ROUNDING_ALLOWANCE * jnp.finfo(before.dtype).eps * jnp.abs(before)
            # A probability above 1 shows an invalid argument, such as a negative rate.
            log_ratio = jnp.where(is_discrete & (after > 0), -jnp.inf, log_ratio)
            # A draw that overflowed counts as a ratio of 1/2, and a step to an invalid density as 0.
            log_ratio = jnp.where(jnp.isfinite(log_ratio), log_ratio, -jnp.inf)
            return jnp.where(jnp.isfinite(before), log_ratio, -np.log(2))

        return jax.lax.map(compute_log_ratio, keys)

    def _compute_terms(self, step: Array, latents: Values, data: Values) -> Array:
        """Return each site's log density, including its Jacobian, after the perturbation `step`."""
        theta_step, affine = self._unravel(step)
        perturbed = {
            name: latents[name] * jnp.exp(log_scale) + shift for name, (shift, log_scale) in affine.items()
        }
        terms = self._problem.compute_log_densities(self._theta + theta_step, perturbed, data)
        for name, (_, log_scale) in affine.items():
            site = self._problem.sites[name]
            terms[name] += log_scale * latents[name].size * site.unmasked_fraction
        return jnp.stack([terms[name] for name in self.site_names])


def _format_point(problem: Problem, theta: np.ndarray) -> str:
    """Return the names and values of the first five coordinates."""
    pairs = [f"{name} = {value:.3g}" for name, value in zip(problem.space.names, theta, strict=True)]
    return ", ".join([*pairs[:5], "..."] if len(pairs) > 5 else pairs)
