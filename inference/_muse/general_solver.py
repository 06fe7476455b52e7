"""The MAP of any model, by L-BFGS on its log density."""

from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize

from skymuse.inference._muse.lbfgs import Minimiser, find_minimum
from skymuse.inference._muse.solver import Solution, Solver
from skymuse.inference._problem.problem import Problem, Values
from skymuse.inference._runtime.memory import MemoryEstimate
from skymuse.model._core.arguments import convert_arguments
from skymuse.model._core.compilation import jit_deterministic

_TUNING_DRAW_COUNT = 64


class GeneralSolverSettings(NamedTuple):
    """The expansion point, and the starting value and the conditional width of each unconstrained latent."""

    theta: Array
    origin: Values
    width: Values


class GeneralSolver(Solver):
    """A MAP solver for any model: L-BFGS on the unconstrained latents, scaled by their conditional widths.

    Parameters
    ----------
    problem : Problem
        The model and its data. Pass ``GeneralSolver`` or a `functools.partial` of it as MUSE's `solver`.
    tolerance : float
        The norm of the scaled gradient at which to stop. Rounding may impose a higher one.
    max_steps : int
        The iteration limit of each solve.
    """

    name = "general"
    linear_range = 2.0

    @convert_arguments
    def __init__(self, problem: Problem, tolerance: float = 1e-3, max_steps: int = 10_000) -> None:
        super().__init__(problem)
        self.tolerance = tolerance
        self.max_steps = max_steps
        self._compiled_settings = jit_deterministic(self._compute_settings)
        self._compiled_solution = jit_deterministic(self._compute_solution)
        self._compiled_constraint = jax.jit(problem.constrain_latents)

    @property
    @override
    def memory_estimate(self) -> MemoryEstimate:
        """An upper estimate of the bytes for tuning, and for each simulation with its solve."""
        model_bytes = sum(site.value.size for site in self.problem.sites.values()) * jnp.zeros(()).itemsize
        # Tuning sorts its draws and their gradients. A solve holds the L-BFGS history and the model's arrays.
        return MemoryEstimate(
            shared_bytes=4 * _TUNING_DRAW_COUNT * model_bytes, bytes_per_job=80 * model_bytes
        )

    @property
    @override
    def checkpoint_inputs(self) -> dict[str, Any]:
        """The values that a checkpoint must match, besides the data and the parameters."""
        return {"solver": (self.name, self.tolerance)}

    @override
    def improve_start(self, theta: np.ndarray, is_free: np.ndarray) -> np.ndarray:
        """Satisfy any prior on a function of the parameters, which Newton steps miss from a distant start.

        Parameters
        ----------
        theta : numpy.ndarray, shape (coordinates,)
            The starting point.
        is_free : numpy.ndarray of bool, shape (coordinates,)
            The coordinates that may change.

        Returns
        -------
        numpy.ndarray, shape (coordinates,)
            The new starting point, which is `theta` if there is no such prior.
        """
        problem, space = self.problem, self.problem.space
        if not any(problem.sites[name].is_derived for name in problem.roles.prior):
            return theta

        def compute_loss(point: Array) -> Array:
            distance_penalty = jnp.sum(((point - theta) / space.prior_width) ** 2) / 2
            return distance_penalty - problem.compute_derived_log_prior(point)

        compute_loss_and_gradient = jax.jit(jax.value_and_grad(compute_loss))
        step_limits = np.where(is_free, 0.9 * np.array([space.lower - theta, space.upper - theta]), 0)
        return minimize(
            lambda point: jax.tree.map(np.float64, compute_loss_and_gradient(point)),
            theta,
            jac=True,
            bounds=(theta + step_limits).T,
        ).x

    @override
    def tune(self, key: Array, theta: np.ndarray, max_concurrency: int = 1) -> GeneralSolverSettings:
        """Estimate the starting value and the width of each latent, from draws of the model.

        Parameters
        ----------
        key : jax.Array
            The random key of the draws.
        theta : numpy.ndarray, shape (coordinates,)
            The expansion point.
        max_concurrency : int
            Unused, since the draws are sequential.

        Returns
        -------
        GeneralSolverSettings
            The settings of `solve`.
        """
        return self._compiled_settings(key, jnp.asarray(theta, float))

    @override
    def solve(self, settings: GeneralSolverSettings, data: Values) -> Solution:
        """Find the MAP of the latents, and the score there.

        Parameters
        ----------
        settings : GeneralSolverSettings
            The result of `tune`.
        data : dict of jax.Array
            The value of each observed site.

        Returns
        -------
        Solution
            The score, of shape (coordinates,), the unconstrained latents, and whether L-BFGS converged.
        """
        return self._compiled_solution(settings, data)

    def compute_score_at(self, settings: GeneralSolverSettings, theta: np.ndarray, data: Values) -> Array:
        """Compute the score at a point near the expansion point, without tuning again.

        Parameters
        ----------
        settings : GeneralSolverSettings
            The result of `tune`.
        theta : numpy.ndarray, shape (coordinates,)
            The point at which to solve.
        data : dict of jax.Array
            The value of each observed site.

        Returns
        -------
        jax.Array, shape (coordinates,)
            The score at the MAP.
        """
        return self._compiled_solution(settings._replace(theta=jnp.asarray(theta, float)), data).score

    @override
    def choose_difference_steps(self, theta: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """Choose the finite-difference steps for H.

        Discrete data are redrawn when the parameters change, so a short step gives a noisy difference.
        With more data, the score is linear over more standard deviations, and the steps are longer.

        Parameters
        ----------
        theta : numpy.ndarray, shape (coordinates,)
            The expansion point.
        widths : numpy.ndarray, shape (coordinates,)
            The error of each coordinate with the others fixed.

        Returns
        -------
        numpy.ndarray, shape (coordinates,)
            Steps of 1 to 4 times `widths`.
        """
        sites = self.problem.sites
        discrete_count = sum(data.size for name, data in self.problem.data.items() if sites[name].is_discrete)
        return widths * np.clip(np.sqrt(discrete_count) / 10, 1, 4)

    @override
    def convert_latents_to_sites(self, settings: GeneralSolverSettings, latents: Values) -> Values:
        """Transform unconstrained latents to the supports of their sites.

        Parameters
        ----------
        settings : GeneralSolverSettings
            The result of `tune`.
        latents : dict of jax.Array
            The latents of a `Solution`.

        Returns
        -------
        dict of jax.Array
            The value of each latent site.
        """
        return self._compiled_constraint(settings.theta, latents)

    def _compute_settings(self, key: Array, theta: Array) -> GeneralSolverSettings:
        """Return the settings at `theta`, from draws of the latents and of their gradients."""

        def draw_latents_and_gradients(draw_key: Array) -> tuple[Values, Values]:
            latents, data = self.problem.draw_latents_and_data(draw_key, theta)
            return latents, jax.grad(self.problem.compute_log_density, 1)(theta, latents, data)

        latents, gradients = jax.lax.map(
            draw_latents_and_gradients, jax.random.split(key, _TUNING_DRAW_COUNT)
        )
        return GeneralSolverSettings(
            theta, jax.tree.map(_choose_origin, latents), jax.tree.map(_estimate_width, gradients)
        )

    def _compute_solution(self, settings: GeneralSolverSettings, data: Values) -> Solution:
        """Return the solution for `data`. A model without latents needs no minimisation."""
        latents: Values = {}
        converged = jnp.array(True)
        if settings.origin:
            size = sum(origin.size for origin in settings.origin.values())
            minimiser = Minimiser(self._compute_objective, size, self.tolerance, self.max_steps)
            scaled_latents, converged = find_minimum(minimiser, (settings, data))
            latents = _unscale_latents(settings, scaled_latents)
        score = jax.grad(self.problem.compute_log_density)(settings.theta, latents, data)
        return Solution(score, latents, converged > 0)

    def _compute_objective(
        self, scaled_latents: Array, arguments: tuple[GeneralSolverSettings, Values]
    ) -> Array:
        """Return minus the log density, given the settings and the data in `arguments`."""
        settings, data = arguments
        latents = _unscale_latents(settings, scaled_latents)
        return -self.problem.compute_log_density(settings.theta, latents, data)


def _estimate_width(gradients: Array) -> Array:
    """Return conditional widths, since the mean square gradient at the true latents is the mean curvature."""
    curvature = jnp.mean(gradients**2, axis=0)
    return jnp.where(curvature > 0, curvature**-0.5, 1.0)


def _choose_origin(draws: Array) -> Array:
    """Return a starting value: the median of `draws`, or 0 where that is within their median deviation.

    Noise in the starting value would take many steps to remove along weakly constrained directions.
    """
    median = jnp.median(draws, axis=0)
    deviation = jnp.median(jnp.abs(draws - median[None]), axis=0)
    # A small perturbation avoids starting at a saddle point.
    perturbation = 1e-3 * jnp.clip(draws[0] - median, -deviation, deviation)
    return jnp.where(jnp.abs(median) > deviation, median, 0.0) + perturbation


def _unscale_latents(settings: GeneralSolverSettings, scaled_latents: Array) -> Values:
    """Convert the flat vector that L-BFGS optimises to unconstrained latents by site."""
    origin, unravel = ravel_pytree(settings.origin)
    return unravel(origin + ravel_pytree(settings.width)[0] * scaled_latents)
