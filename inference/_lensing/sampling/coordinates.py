"""Coordinates in which the posterior of a lensing model is nearly a unit normal.

The parameters come first, then phi, then the components in T, and then those in E and B. Each part is a shift
and a scaling given the earlier ones, so the Jacobian is exact however rough the approximations behind them
are. Those affect only the speed.
"""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer.util import potential_energy, unconstrain_fn

from skymuse.inference._hmc.density import build_sampled_density
from skymuse.inference._lensing.gaussian.structure import get_parameter_state
from skymuse.inference._lensing.sampling.mode_scales import (
    compute_posterior_growth,
    compute_root,
    sum_log_scales,
)
from skymuse.inference._lensing.sampling.polarisation import PolarisationCoordinates
from skymuse.inference._lensing.sampling.temperature import TemperatureCoordinates
from skymuse.inference._lensing.solver.data_space import DataSpaceSolver
from skymuse.inference._problem.problem import Problem, Values
from skymuse.model._lensing_model.observed_map import ParameterState
from skymuse.model._sky.components import compute_mode_variances
from skymuse.model._sky.spectra import POTENTIAL


class WhitenedLensing:
    """A NumPyro model of no arguments, with the posterior of a lensing problem.

    Parameters
    ----------
    problem
        The model and its data.
    init
        Values of the parameters near the posterior's peak, by site.

    Raises
    ------
    UnsuitableModelError
        If the problem is not Gaussian given phi, or a component has modes that the first of its kind lacks.
    """

    def __init__(self, problem: Problem, init: Mapping[str, ArrayLike]) -> None:
        self._density = handlers.seed(build_sampled_density(problem), 0)
        solver = DataSpaceSolver(problem, hardening="none")
        space = problem.space
        self._site, self._model = solver.site, solver.model
        model, observation = solver.model, solver.model.observation
        self._box, self._fields = observation.box, model.fields.by_name

        theta = solver.improve_start(space.to_vector(init), ~space.get_site_mask(list(init)))
        forecast = solver.structure.build_forecast(theta)
        coarsening = solver.map_solver.coarsening
        solution = solver.solve(solver.tune(jax.random.key(0), theta), problem.data)
        map_modes = {
            name: np.asarray(coarsening.prolong_modes(modes)) / coarsening.scale
            for name, modes in solution.latents.items()
        }
        self._sky_fraction = float(np.mean(observation.noise_weights[0] > 0.3))
        self._phi, self._phi_reference = map_modes[POTENTIAL], forecast.variances.potential
        self._phi_weight = self._sky_fraction * forecast.phi_information

        data = problem.data[self._site]
        self._temperature = (
            TemperatureCoordinates(forecast, data, self._sky_fraction) if "T" in model.stokes else None
        )
        self._polarisation = (
            PolarisationCoordinates(forecast, data, map_modes) if "Q" in model.stokes else None
        )

        unconstrained = jax.jit(lambda: self._unconstrain_parameters(space.to_values(theta)))()
        self._centre, self._unravel = ravel_pytree(unconstrained)
        values, vectors = np.linalg.eigh(jax.jit(self._compute_parameter_precision)(self._centre))
        self._parameter_scale = vectors * np.maximum(values, 1) ** -0.5
        self._sizes = [self._centre.size, *(field.ell.size for field in self._fields.values())]

    def __call__(self) -> None:
        """Sample the site "position", and record the model's own sites as deterministic."""
        position = numpyro.sample(
            "position", dist.Normal().expand([sum(self._sizes)]).to_event(1).mask(False)
        )
        offset, *parts = jnp.split(position, np.cumsum(self._sizes[:-1]))
        unconstrained = self._unravel(self._centre + self._parameter_scale @ offset)
        coordinates = dict(zip(self._fields, parts, strict=True))

        def compute_energy(latents: Values) -> Array:
            return potential_energy(self._density, (), {}, unconstrained | latents)

        with handlers.block():
            parameters, state, _ = self._evaluate_parameters(unconstrained)
            latents, log_jacobian = self._compute_latents(state, coordinates, compute_energy)
            energy = compute_energy(latents)
        for name, value in (parameters | latents).items():
            numpyro.deterministic(name, value)
        numpyro.factor("posterior", log_jacobian - energy)

    def draw_start(self, key: Array) -> Values:
        """Return a starting position for a chain."""
        return {"position": jax.random.normal(key, (sum(self._sizes),))}

    def _compute_latents(
        self, state: ParameterState, coordinates: Values, compute_energy: Callable[[Values], Array]
    ) -> tuple[Values, Array]:
        """Return the fields' coefficients by site, and the log-determinant of their Jacobian."""
        field, variance = self._fields[POTENTIAL], self._compute_phi_variance(state)
        scale = compute_root(variance / (1 + variance * self._phi_weight))
        growth = compute_posterior_growth(variance, self._phi_reference, self._phi_weight)
        phi = growth * self._phi + scale * field.to_white_modes(coordinates[POTENTIAL])
        latents = {self._model.components[POTENTIAL].site: field.from_modes(phi)}
        log_jacobian = sum_log_scales(field, scale)
        if self._temperature is not None:
            values, log_determinant = self._temperature.compute_latents(state, phi, coordinates)
            latents, log_jacobian = latents | values, log_jacobian + log_determinant
        if self._polarisation is not None:
            values, log_determinant = self._polarisation.compute_latents(
                state, phi, coordinates, lambda others: compute_energy(latents | others)
            )
            latents, log_jacobian = latents | values, log_jacobian + log_determinant
        return latents, log_jacobian

    def _compute_phi_variance(self, state: ParameterState) -> Array:
        return compute_mode_variances(self._box, self._model.components, state.spectra).potential

    def _unconstrain_parameters(self, parameters: Values) -> Values:
        values = unconstrain_fn(self._density, (), {}, parameters)
        return {name: value for name, value in values.items() if name in parameters}

    def _evaluate_parameters(self, unconstrained: Values) -> tuple[Values, ParameterState, Array]:
        """Return the parameters, the spectra and operators that they give, and the log prior."""

        def constrain_site(site: dict) -> Array | None:
            name = site["name"]
            return biject_to(site["fn"].support)(unconstrained[name]) if name in unconstrained else None

        trace = handlers.trace(handlers.substitute(self._density, substitute_fn=constrain_site)).get_trace()
        parameters = {name: trace[name]["value"] for name in unconstrained}
        log_prior = sum(jnp.sum(trace[name]["fn"].log_prob(value)) for name, value in parameters.items())
        return parameters, get_parameter_state(trace[self._site]), jnp.asarray(log_prior)

    def _compute_parameter_precision(self, centre: Array) -> Array:
        """Return the Fisher matrix of the map's power and of phi's, plus the prior's curvature."""
        stages = [stage for stage in (self._temperature, self._polarisation) if stage is not None]

        def compute_whitened_powers(point: Array) -> Array:
            state = self._evaluate_parameters(self._unravel(point))[1]
            phi_power = jnp.log1p(self._compute_phi_variance(state) * self._phi_weight)[None]
            powers = jnp.concatenate([*(stage.compute_whitened_powers(state) for stage in stages), phi_power])
            return jnp.ravel(powers * np.sqrt(self._sky_fraction * self._box.multiplicity[None] / 2))

        jacobian = jax.jacfwd(compute_whitened_powers)(centre)
        prior_hessian = jax.hessian(lambda point: self._evaluate_parameters(self._unravel(point))[2])(centre)
        return jacobian.T @ jacobian - prior_hessian
