"""The sphere's gradient against bare transforms, and its samplers against NumPyro's NUTS and each other.

Usage: sphere.py [gradient] [nuts] [methods]. The default is all three.
"""

import logging
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from ducc0 import healpix, sht
from numpyro.distributions import biject_to, constraints
from numpyro.infer import NUTS
from numpyro.infer.util import potential_energy
from scipy import special
from sphere_skies import simulate_cmb_model, simulate_shear_model
from timing import time_call

from skymuse.inference import Almanac, SpherePosterior
from skymuse.inference._almanac.adapted import AdaptedCoordinates
from skymuse.inference._almanac.coordinates import (
    CholeskyCoordinates,
    Draw,
    compute_log_density,
    count_spectral_coordinates,
)
from skymuse.inference._almanac.diagnostics import compute_mixing_table
from skymuse.inference._almanac.record import FORMAT, STATE_NAME
from skymuse.inference._runtime.workers import Workers
from skymuse.model import SphereModel
from skymuse.model._almanac.modes import count_modes, mix_components, scale_modes, sum_mode_products
from skymuse.model._core.compilation import jit_deterministic

SIMULATORS = {"CMB": simulate_cmb_model, "shear": simulate_shear_model}
SLOWEST_SPECTRUM_COUNT = 5
NUTS_WARMUP_COUNT = 40
WORKERS = Workers(progress_bar=False)


def set_single_threaded(model: SphereModel) -> None:
    """Make each of the model's transforms use one thread."""
    observation = replace(model.hierarchy.observation, thread_count=1)
    model.hierarchy = replace(model.hierarchy, observation=observation)


def count_coordinates(model: SphereModel) -> int:
    """Return the size of a position."""
    return count_spectral_coordinates(model.hierarchy) + int(np.prod(model.hierarchy.modes_shape))


def measure_gradient_cost() -> None:
    """Time gradients and bare transforms with one job on each core, interleaved so that the load is equal."""
    for name, simulate_model in SIMULATORS.items():
        for nside, repeat_count in ((64, 12), (128, 4), (256, 2)):
            model = simulate_model(nside)
            set_single_threaded(model)
            jobs = build_gradient_jobs(model, repeat_count)
            # The first round includes compilation.
            seconds = np.array(
                [
                    [time_call(WORKERS.map, job, range(WORKERS.thread_count)) for job in jobs]
                    for _ in range(10)
                ]
            )[1:]
            cholesky_ratio, adapted_ratio = np.median(seconds[:, 1:] / seconds[:, :1], axis=0)
            bare_seconds = np.median(seconds[:, 0]) / repeat_count
            print(
                f"{name}, nside {nside}: bare {1e3 * bare_seconds:.1f} ms; "
                f"gradient {cholesky_ratio:.2f} times that in {{x, K}}, {adapted_ratio:.2f} adapted",
                flush=True,
            )


def build_gradient_jobs(model: SphereModel, repeat_count: int) -> list[Callable[[int], Any]]:
    """Return jobs that repeat the bare transforms, and the gradient in Cholesky and adapted coordinates."""
    hierarchy = jax.device_put(model.hierarchy)
    alm_count = (model.lmax + 1) * (model.lmax + 2) // 2
    options = healpix.Healpix_Base(model.nside, "RING").sht_info() | {"lmax": model.lmax, "nthreads": 1}
    fields = [(np.ones((1 + sky.spin // 2, alm_count), complex), sky.spin) for sky in model.maps]
    start = jnp.zeros(count_coordinates(model))

    def run_bare_transforms(_: int) -> None:
        for alm, spin in fields * repeat_count:
            sht.adjoint_synthesis(map=sht.synthesis(alm=alm, spin=spin, **options), spin=spin, **options)

    @jit_deterministic
    def run_gradient_ascent(hierarchy: Any, coordinates: Any, position: jax.Array) -> jax.Array:
        def update_position(position: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            value, gradient = jax.value_and_grad(compute_log_density, 2)(hierarchy, coordinates, position)
            return position + 1e-12 * gradient, value

        end, values = jax.lax.scan(update_position, position, length=repeat_count)
        return end.sum() + values

    def run_gradients(coordinates: Any, _: int) -> jax.Array:
        return run_gradient_ascent(hierarchy, coordinates, start)

    # The dense block is a mass matrix, so it is excluded here. The samplers' times include it.
    adapted = AdaptedCoordinates.from_reference(model.hierarchy, model.initial_amplitudes, np.zeros((0, 0)))
    systems = jax.device_put([CholeskyCoordinates(1.0), adapted])
    return [run_bare_transforms, *(partial(run_gradients, coordinates) for coordinates in systems)]


def run_almanac(
    model: SphereModel, draw_count: int, chain_count: int = 2, **options: Any
) -> tuple[SpherePosterior, float, float]:
    """Return the posterior, the seconds of the whole run, and the number of gradients after warm-up."""
    start = time.perf_counter()
    sampler = Almanac(
        model, num_chains=chain_count, min_ess=1e9, max_draws=draw_count, progress_bar=False, **options
    )
    posterior = sampler.run(jax.random.key(0))
    return posterior, time.perf_counter() - start, float(posterior.tree["sample_stats"]["n_steps"].sum())


def compare_with_nuts() -> None:
    """Compare ESS per second after warm-up. NUTS's chains are short for ArviZ, so it also gets a bound."""
    for name, draw_count, nuts_draw_count in (("CMB", 100, 30), ("shear", 280, 70)):
        model = SIMULATORS[name](64)
        with TemporaryDirectory() as directory:
            posterior, total_seconds, gradient_count = run_almanac(model, draw_count, 4, checkpoint=directory)
            arrays = FORMAT.load_arrays(Path(directory, STATE_NAME))[1]
        last_draws = [Draw(arrays[f"amplitudes_{chain}"], arrays[f"modes_{chain}"]) for chain in range(2)]
        diagnostics = posterior.diagnostics()
        min_ess = diagnostics["min_ess"]
        sampling_seconds = total_seconds * gradient_count / diagnostics["gradients"]
        print(
            f"{name}: minimum ESS {min_ess:.0f} in {sampling_seconds:.0f} s of {total_seconds:.0f} s, "
            f"{1e3 * min_ess / gradient_count:.2f} per 1000 gradients; R-hat {diagnostics['max_rhat']:.3f}",
            flush=True,
        )

        set_single_threaded(model)
        spectra, step_counts, nuts_seconds = run_nuts(model, posterior, last_draws, nuts_draw_count)
        print(
            f"  NUTS: 2 x {nuts_draw_count} draws in {nuts_seconds:.0f} s, "
            f"of {step_counts.mean():.0f} gradients"
        )
        table = compute_mixing_table(xr.Dataset({"C": (("chain", "draw", "name", "ell"), spectra[:, 1:])}))
        estimates = {"by ArviZ": table.ess.min().item(), "at most": compute_ess_bound(spectra, posterior)}
        for label, ess in estimates.items():
            speedup = (min_ess / sampling_seconds) / (ess / nuts_seconds)
            print(
                f"  {label} {ess:.1f}, {1e3 * ess / step_counts.sum():.3f} per 1000 gradients: "
                f"Almanac is {speedup:.0f} times as fast",
                flush=True,
            )


def estimate_nuts_variances(
    model: SphereModel, posterior: SpherePosterior, positions: list[dict[str, jax.Array]]
) -> np.ndarray:
    """Return the posterior variance of each unconstrained coordinate, as a long warm-up would estimate it."""
    rows, columns = np.triu_indices(len(model.components))
    draws = np.concatenate(np.stack(list(posterior.spectra.values()), axis=-1))
    units = model.spectra(np.ones_like(model.initial_amplitudes)).T
    amplitudes = np.zeros((*draws.shape[:2], *model.initial_amplitudes.shape[1:]))
    amplitudes[..., rows, columns] = amplitudes[..., columns, rows] = draws / units
    amplitude_variances = np.var(biject_to(constraints.positive_definite).inv(amplitudes), axis=0)
    # Two independent draws give the variance of x, averaged over m.
    differences = (positions[0]["x"] - positions[1]["x"]) / 2**0.5
    sums = np.diagonal(sum_mode_products(differences), axis1=1, axis2=2)
    mode_variances = scale_modes(sums / count_modes(len(sums))[:, None], np.ones(differences.shape))
    return np.append(amplitude_variances, mode_variances)


def run_nuts(
    model: SphereModel, posterior: SpherePosterior, initial_draws: list[Draw], draw_count: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the spectra, step counts and seconds of NUTS chains that start at `initial_draws`."""
    constrain = biject_to(constraints.positive_definite)
    positions = []
    for draw in initial_draws:
        inverse_root = jnp.linalg.inv(jnp.linalg.cholesky(draw.amplitudes))
        x = mix_components(model.hierarchy.expand_to_multipoles(inverse_root), draw.modes)
        positions.append({"amplitudes": constrain.inv(draw.amplitudes), "x": x})
    kernel = NUTS(
        potential_fn=partial(potential_energy, model, (), {}),
        inverse_mass_matrix=estimate_nuts_variances(model, posterior, positions),
        adapt_mass_matrix=False,
        step_size=0.005,
        max_tree_depth=(4, 10),
    )
    states = [
        kernel.init(jax.random.key(chain), NUTS_WARMUP_COUNT, position)
        for chain, position in enumerate(positions)
    ]
    advance_state = jit_deterministic(lambda state: kernel.sample(state, (), {}))
    for _ in range(NUTS_WARMUP_COUNT):
        states = WORKERS.map(advance_state, states)
    start = time.perf_counter()

    def run_chain(state: Any) -> tuple[list[np.ndarray], list[int], float]:
        draws = [state.z["amplitudes"]]
        step_counts = []
        for _ in range(draw_count):
            state = jax.device_get(advance_state(state))
            draws.append(state.z["amplitudes"])
            step_counts.append(state.num_steps)
        return draws, step_counts, time.perf_counter() - start

    draws, step_counts, seconds = map(np.array, zip(*WORKERS.map(run_chain, states), strict=True))
    return model.spectra(np.asarray(constrain(draws))), step_counts, seconds.mean()


def compute_ess_bound(spectra: np.ndarray, posterior: SpherePosterior) -> float:
    """Return the upper bound n (1 - r) / (1 + r) on the ESS of two reversible chains of `spectra`.

    The lag-1 correlation r comes from the squared jumps, in normal scores of `posterior`. The slowest spectra
    are selected on one chain and measured on the other, which avoids a selection bias.
    """
    reference = np.concatenate(np.stack(list(posterior.spectra.values()), axis=2))
    ranks = np.sum(reference[:, None, None] < spectra, axis=0)
    scores = special.ndtri((ranks + 0.5) / (len(reference) + 1)).reshape(*spectra.shape[:2], -1)
    decorrelations = np.mean(np.diff(scores, axis=1) ** 2, axis=1) / 2
    slowest = np.mean(
        [
            measured[np.argsort(selected)[:SLOWEST_SPECTRUM_COUNT]]
            for measured, selected in (decorrelations, decorrelations[::-1])
        ]
    )
    return 2 * (spectra.shape[1] - 1) * slowest / (2 - slowest)


def compare_methods() -> None:
    """Compare the four methods at nside 16, where "cholesky" and "logarithm" can run for long enough."""
    draw_counts = {"adapted": 300, "microcanonical": 300, "cholesky": 400, "logarithm": 400}
    for name, simulate_model in SIMULATORS.items():
        model = simulate_model(16)
        for method, draw_count in draw_counts.items():
            posterior, seconds, gradient_count = run_almanac(model, draw_count, method=method)
            diagnostics = posterior.diagnostics()
            efficiency = 1e3 * posterior.summary().ess / gradient_count
            log_density = posterior.tree["sample_stats"]["lp"].values
            centred = log_density - log_density.mean()
            correlation = np.mean(centred[:, 1:] * centred[:, :-1]) / centred.var()
            print(
                f"{name}, {method}: ESS per 1000 gradients {efficiency.min():.2f} at worst, "
                f"{efficiency.median():.2f} in the median; R-hat {diagnostics['max_rhat']:.2f}, "
                f"FMI {diagnostics['fmi'] or np.nan:.2f}, "
                f"lag-1 correlation of lp {correlation:.2f}; {seconds:.0f} s",
                flush=True,
            )


BENCHMARKS = {
    "gradient": measure_gradient_cost,
    "nuts": compare_with_nuts,
    "methods": compare_methods,
}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    logging.disable(logging.WARNING)
    for benchmark_name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[benchmark_name]()
