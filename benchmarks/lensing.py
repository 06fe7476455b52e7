"""Time spline lensing and its gradient against 7-step LenseFlow.

The script fails if either speedup is below `MIN_SPEEDUP` at 1024 x 1024.
"""

import sys

import jax
import jax.numpy as jnp
from timing import measure_best_time, measure_fft_time

from skymuse.model import FlatSky, Instrument, LenseFlow, LensingModel, SplineLensing, lens

MIN_SPEEDUP = 15
SHAPES = [(256, 256), (301, 517), (1024, 1024)]


def measure_lensing_times(
    grid: FlatSky, method: SplineLensing | LenseFlow, maps: tuple[jax.Array, jax.Array], repeats: int
) -> dict[str, float]:
    """Return the seconds of one lensing and of one gradient, at the temperature and potential in `maps`."""

    def apply_lensing(temperature: jax.Array, phi: jax.Array) -> jax.Array:
        return lens(grid, temperature, phi, method)

    compute_gradient = jax.grad(lambda *inputs: jnp.sum(apply_lensing(*inputs) ** 2), (0, 1))
    return {
        "lensing": measure_best_time(jax.jit(apply_lensing), *maps, repeats=repeats),
        "gradient": measure_best_time(jax.jit(compute_gradient), *maps, repeats=repeats),
    }


def report_speedups(shape: tuple[int, int]) -> float:
    """Print the times for maps of `shape`, and return the smaller of the two speedups."""
    grid = FlatSky(shape, 2.25)
    sky = LensingModel(grid, Instrument.spt3g(), periodic=True).simulate(jax.random.key(0))
    maps = jnp.asarray(sky["T"]), jnp.asarray(sky["phi"])
    spline_seconds = measure_lensing_times(grid, SplineLensing(), maps, repeats=20)
    flow_seconds = measure_lensing_times(grid, LenseFlow(7), maps, repeats=5)
    fft_seconds = measure_fft_time(shape)
    speedups = {name: flow_seconds[name] / seconds for name, seconds in spline_seconds.items()}
    for name, seconds in spline_seconds.items():
        print(
            f"{shape!s:14}{name:10}{1e3 * seconds:9.1f}{1e3 * flow_seconds[name]:14.1f}"
            f"{speedups[name]:9.1f}{seconds / fft_seconds:13.0f}"
        )
    return min(speedups.values())


if __name__ == "__main__":
    print(f"{'shape':24}spline ms  LenseFlow ms  speedup  rfft2 times")
    speedups = [report_speedups(shape) for shape in SHAPES]
    if speedups[-1] < MIN_SPEEDUP:
        sys.exit(f"the speedup for shape {SHAPES[-1]} is {speedups[-1]:.1f}, below {MIN_SPEEDUP}")
