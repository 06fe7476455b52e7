"""NUTS and optimisation over cosmological parameters, compiled once for all emulators and chain lengths."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer import NUTS
from numpyro.infer.util import log_density

from skymuse.inference._hmc.chains import STATE_FIELDS, Chains
from skymuse.inference._likelihood.emulator import TheoryEmulator
from skymuse.inference._likelihood.joint import Likelihood
from skymuse.inference._problem.parameters import Block
from skymuse.inference._runtime.workers import Workers

CHAIN_COUNT = 4
MAX_DRAW_COUNT = 10_000
_WARMUP_COUNT = 150
# Warm-up is too short to estimate a dense mass matrix of more parameters than this.
_MAX_ADAPTED_DIMENSION = 8
# XLA's CPU runtime holds memory for every matrix product in a loop until the loop ends, so loops are short.
_STEPS_PER_CALL = 10
_HESSIAN_STEP = 1e-6
# The curvature of a uniform prior in unconstrained coordinates, at its centre.
_MIN_CURVATURE = 0.5


class LaplaceApproximation(NamedTuple):
    """The parameters at the peak, and a square root of the covariance in unconstrained coordinates."""

    peak: dict[str, float]
    covariance_root: np.ndarray


class ParameterSampler:
    """The posterior of the parameters in `free_priors`. A position is their unconstrained vector."""

    def __init__(self, likelihood: Likelihood, free_priors: Mapping[str, Any]) -> None:
        self._likelihood = likelihood
        self._priors = free_priors
        self._transforms = {name: dist.biject_to(prior.support) for name, prior in free_priors.items()}
        self._compiled_potential_and_gradient = jax.jit(jax.value_and_grad(self._compute_potential, 1))
        self._compiled_start = jax.jit(lambda *arguments: self._start_chain(*arguments)[1])
        self._compiled_steps = jax.jit(self._take_steps)

    def find_peak(
        self, emulator: TheoryEmulator, start: Mapping[str, float], *, is_unconstrained: bool = True
    ) -> LaplaceApproximation:
        """Maximise the density of the unconstrained position, or else that of the parameters themselves."""
        from scipy import optimize

        def compute_potential_and_gradient(position: np.ndarray) -> tuple[float, np.ndarray]:
            potential, gradient = jax.device_get(
                self._compiled_potential_and_gradient(emulator, position, float(is_unconstrained))
            )
            return (potential, gradient) if np.isfinite(potential) else (np.inf, np.zeros_like(position))

        solution = optimize.minimize(
            compute_potential_and_gradient, self._unconstrain_values(start), jac=True, method="BFGS"
        )
        if not np.isfinite(solution.fun):
            raise ValueError(
                "the theory lies outside the likelihood's support: check the units and redshifts"
            )
        hessian = optimize.approx_fprime(
            solution.x, lambda position: compute_potential_and_gradient(position)[1], _HESSIAN_STEP
        ).reshape(solution.x.size, -1)
        eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2)
        peak = dict(zip(self._priors, np.asarray(self._constrain_position(solution.x)).tolist(), strict=True))
        return LaplaceApproximation(peak, eigenvectors / np.sqrt(np.maximum(eigenvalues, _MIN_CURVATURE)))

    def refine_approximation(
        self, approximation: LaplaceApproximation, chains: Chains
    ) -> LaplaceApproximation:
        """Return `approximation` with the covariance of `chains`, unless warm-up adapts the mass matrix."""
        if len(self._priors) <= _MAX_ADAPTED_DIMENSION:
            return approximation
        covariance = np.cov(self._unconstrain_values(chains.samples))
        return approximation._replace(covariance_root=np.linalg.cholesky(covariance))

    def sample_chains(
        self,
        key: Array,
        emulator: TheoryEmulator,
        approximation: LaplaceApproximation,
        draw_count: int,
        min_ess: float,
    ) -> Chains:
        """Run `CHAIN_COUNT` chains of `draw_count` draws, in coordinates that `approximation` whitens."""
        peak_position = self._unconstrain_values(approximation.peak)
        target = (emulator, peak_position, approximation.covariance_root)

        def run_chain(chain_key: Array) -> dict[str, np.ndarray]:
            state, chunks = self._compiled_start(*target, chain_key), []
            for _ in range(0, _WARMUP_COUNT + draw_count, _STEPS_PER_CALL):
                state, chunk = self._compiled_steps(*target, state)
                chunks.append(jax.device_get(chunk))
            return jax.tree.map(lambda *arrays: np.concatenate(arrays), *chunks)

        buffers = Workers(False).map(run_chain, list(jax.random.split(key, CHAIN_COUNT)))
        records = jax.tree.map(lambda *chains: np.stack(chains)[:, : _WARMUP_COUNT + draw_count], *buffers)
        statistics = {name: values[:, _WARMUP_COUNT:] for name, values in records.items()}
        draws = statistics.pop("values")
        blocks = {name: Block.from_shape(()) for name in self._priors}
        return Chains(blocks, draws, statistics, int(records["n_steps"].sum()), min_ess, "NUTS")

    def _run_model(self, emulator: TheoryEmulator) -> None:
        """Run the NumPyro model of the parameters, the nuisance parameters and the measurements."""
        values = {name: numpyro.sample(name, self._priors[name]) for name in emulator.parameter_names}
        self._likelihood(emulator(values))

    def _compute_potential(
        self, emulator: TheoryEmulator, position: Array, jacobian_weight: float = 1.0
    ) -> Array:
        """Return minus the log posterior, with the constraints' log Jacobian times `jacobian_weight`."""
        values = dict(zip(self._priors, self._constrain_position(position), strict=True))
        log_jacobian = sum(
            transform.log_abs_det_jacobian(coordinate, transform(coordinate))
            for transform, coordinate in zip(self._transforms.values(), position, strict=True)
        )
        return -log_density(self._run_model, (emulator,), {}, values)[0] - jacobian_weight * log_jacobian

    def _unconstrain_values(self, values: Mapping[str, Any]) -> np.ndarray:
        """Return the position of `values`. A nuisance parameter that they omit is at its prior's mean."""
        values = {name: mean for name, (mean, _) in self._likelihood.nuisances.items()} | dict(values)
        return np.array([transform.inv(values[name]) for name, transform in self._transforms.items()])

    def _constrain_position(self, position: Any) -> Array:
        """Return the vector of the parameters' values."""
        pairs = zip(self._transforms.values(), position, strict=True)
        return jnp.stack([transform(coordinate) for transform, coordinate in pairs])

    def _start_chain(
        self, emulator: TheoryEmulator, peak_position: Array, covariance_root: Array, key: Array
    ) -> tuple[NUTS, Any]:
        """Return the kernel in whitened coordinates, and a first state near the peak."""
        is_adapted = len(self._priors) <= _MAX_ADAPTED_DIMENSION
        kernel = NUTS(
            potential_fn=lambda whitened: self._compute_potential(
                emulator, peak_position + covariance_root @ whitened
            ),
            dense_mass=is_adapted,
            adapt_mass_matrix=is_adapted,
            target_accept_prob=0.9,
            step_size=0.3,
        )
        start_key, chain_key = jax.random.split(key)
        start = jax.random.normal(start_key, peak_position.shape) / 2
        return kernel, kernel.init(chain_key, _WARMUP_COUNT, start)

    def _take_steps(
        self, emulator: TheoryEmulator, peak_position: Array, covariance_root: Array, state: Any
    ) -> tuple[Any, dict[str, Array]]:
        """Return the state after `_STEPS_PER_CALL` transitions, and the values and statistics of each."""
        kernel, _ = self._start_chain(emulator, peak_position, covariance_root, state.rng_key)

        def take_step(state: Any, _: None) -> tuple[Any, dict[str, Array]]:
            state = kernel.sample(state, (), {})
            record = {name: jnp.asarray(getattr(state, field)) for name, field in STATE_FIELDS.items()}
            return state, record | {
                "values": self._constrain_position(peak_position + covariance_root @ state.z)
            }

        return jax.lax.scan(take_step, state, length=_STEPS_PER_CALL)
