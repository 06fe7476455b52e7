"""Time the training and evaluation of flows, against FlowJAX's spline flow, and of likelihoods.

It needs `tests/support` on its path, for posteriors that are known in closed form.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
from flowjax.bijections import RationalQuadraticSpline
from flowjax.distributions import Normal
from flowjax.flows import masked_autoregressive_flow
from flowjax.train import fit_to_data
from posteriors import (
    CORRELATION_MATRIX,
    build_theory_tables,
    draw_coupled_spectra,
    draw_wishart_blocks,
    simulate_full_sky_result,
)
from timing import measure_best_time

from skymuse.inference import Likelihood, chain_bandpowers, fit_flow, flow_bandpowers

KEY = jax.random.key(0)
TRAINING_DRAW_COUNT = 20_000
EVALUATION_COUNT = 10_000

type LogDensity = Callable[[np.ndarray], Any]


def fit_flowjax_flow(chain: np.ndarray) -> LogDensity:
    """Fit two masked autoregressive spline layers to the standardised logarithms, for five epochs."""
    logarithms = np.log(chain)
    mean, std = logarithms.mean(axis=0), logarithms.std(axis=0)
    spline = RationalQuadraticSpline(knots=6, interval=4)
    flow = masked_autoregressive_flow(
        KEY, base_dist=Normal(np.zeros_like(mean)), transformer=spline, flow_layers=2
    )
    flow, _ = fit_to_data(
        KEY, flow, (logarithms - mean) / std, learning_rate=2e-3, max_epochs=5, show_progress=False
    )
    compute_log_prob = eqx.filter_jit(lambda flow, points: flow.log_prob(points))
    return lambda points: (
        compute_log_prob(flow, (np.log(points) - mean) / std) - np.log(points * std).sum(axis=1)
    )


def fit_skymuse_flow(chain: np.ndarray, **options: Any) -> LogDensity:
    """Return the log-density of `fit_flow` with `options`."""
    return fit_flow(KEY, chain, **options).log_prob


def measure_flows(
    label: str, posterior: tuple[np.ndarray, LogDensity], fitters: dict[str, Callable[..., LogDensity]]
) -> None:
    """Print each fitter's training time, evaluation time and KL divergence from the exact density."""
    draws, compute_exact_log_density = posterior
    chain, test_draws = np.split(draws, [TRAINING_DRAW_COUNT])
    exact_log_densities = compute_exact_log_density(test_draws)
    for name, fit_density in fitters.items():
        start = time.perf_counter()
        compute_log_density = fit_density(chain)
        training_seconds = time.perf_counter() - start
        evaluation_seconds = measure_best_time(compute_log_density, test_draws, repeats=2)
        divergence = np.mean(exact_log_densities - compute_log_density(test_draws)) / draws.shape[1]
        print(
            f"{label}, {name}: trained in {training_seconds:.1f} s, "
            f"{EVALUATION_COUNT} points in {evaluation_seconds:.2f} s, {divergence:.4f} nats per dimension",
            flush=True,
        )


def measure_likelihoods(random: np.random.Generator) -> None:
    """Print the times to build and evaluate both likelihoods of three fields in 66 bins, from C_l tables."""
    edges = np.arange(4, 137, 2)
    signal = np.broadcast_to(CORRELATION_MATRIX, (66, 3, 3))
    components = dict.fromkeys(("D1", "D2", "D3"), "density")
    posterior, _ = simulate_full_sky_result(random, components, signal, [0.05] * 3, edges, 4000)
    amplitudes = random.uniform(0.9, 1.1, (EVALUATION_COUNT, 1))
    tables = build_theory_tables(posterior.names, signal, edges)
    theories = {name: amplitudes * table for name, table in tables.items()}
    for name, build_measurement in (("Gaussian", chain_bandpowers), ("flow", partial(flow_bandpowers, KEY))):
        start = time.perf_counter()
        likelihood = Likelihood(build_measurement(posterior), calibration="fixed")
        build_seconds = time.perf_counter() - start
        evaluation_seconds = measure_best_time(jax.jit(jax.vmap(likelihood.log_prob)), theories, repeats=2)
        print(
            f"{name} likelihood: built in {build_seconds:.1f} s, "
            f"{EVALUATION_COUNT} theories in {evaluation_seconds:.2f} s",
            flush=True,
        )


def run_benchmarks() -> None:
    """Run every benchmark of this file."""
    random = np.random.default_rng(21)
    draw_count = TRAINING_DRAW_COUNT + EVALUATION_COUNT
    measure_flows(
        "100 coupled spectra",
        draw_coupled_spectra(random, 100, draw_count),
        {"skymuse": fit_skymuse_flow, "FlowJAX": fit_flowjax_flow},
    )
    measure_flows(
        "400 coupled spectra", draw_coupled_spectra(random, 400, draw_count), {"skymuse": fit_skymuse_flow}
    )
    measure_flows(
        "66 inverse-Wishart blocks",
        draw_wishart_blocks(random, range(4, 70), draw_count),
        {"as matrices": partial(fit_skymuse_flow, matrices=3), "as columns": fit_skymuse_flow},
    )
    measure_likelihoods(random)


if __name__ == "__main__":
    run_benchmarks()
