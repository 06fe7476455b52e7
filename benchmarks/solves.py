"""Time one compiled MAP solve against its FFTs, the algorithm of Doohan et al., and CMBLensing.py."""

from typing import Any

import jax
import numpy as np
from peer import run_peer
from recipe import COLD_START_COUNTS, count_fit_operations, measure_operation_times
from timing import SHAPES, measure_amortised_time, measure_best_time, measure_fft_time, simulate_masked_sky

from skymuse.inference import DataSpaceSolver
from skymuse.inference._problem.problem import Problem
from skymuse.model import LensingModel
from skymuse.model._defaults import Stokes

KEY = jax.random.key(0)
PEER_STEP_COUNTS = (4, 7, 10)
SOLVER_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "fill_gaps=False": {"fill_gaps": False},
    "also tolerance=0.004": {"fill_gaps": False, "tolerance": 0.004},
}


def tune_solver(model: LensingModel, pixels: np.ndarray, **options: Any) -> tuple[DataSpaceSolver, Any, Any]:
    """Return a solver for `pixels`, and the settings and data that its `solve` takes."""
    problem = Problem(model, (pixels,))
    solver = DataSpaceSolver(problem, **options)
    return solver, solver.tune(KEY, problem.space.to_vector({})), problem.data


def estimate_fft_seconds(solver: DataSpaceSolver, fill_step_count: int, map_step_count: int) -> float:
    """Return the time of the FFTs in one solve, which is a lower bound on its duration."""
    grid = solver.map_solver.grid
    # Each step of the MAP after the first has three products with the lensed covariance.
    product_count = 3 * (map_step_count - 1)
    fft_counts = [
        (solver.model.observation.box.shape, 2 * fill_step_count + 3),
        (grid.shape, 2 * product_count + 4 * map_step_count),
        (solver.map_solver.lensing.compute_fine_shape(grid), 2 * product_count + map_step_count),
    ]
    return sum(count * measure_fft_time(shape) for shape, count in fft_counts)


def report_masked_solve(shape: tuple[int, int]) -> None:
    model, pixels = simulate_masked_sky(shape)
    solver, settings, data = tune_solver(model, pixels)
    seconds = measure_amortised_time(solver.solve, settings, data, repeats=3)
    fill_step_count = int(settings.fill.max_steps)
    map_step_count = int(settings.map.max_steps)
    fft_seconds = estimate_fft_seconds(solver, fill_step_count, map_step_count)
    scaled_nanoseconds = 1e9 * seconds / (model.grid.size * np.log2(model.grid.size))

    recipe_times = measure_operation_times(model, pixels)
    recipe_seconds = recipe_times.extrapolate_seconds(COLD_START_COUNTS)
    fit_counts = count_fit_operations(len(solver.problem.space.names), 100, 100)
    print(
        f"{shape!s:14}{seconds:7.3f}{fft_seconds:9.3f}{fill_step_count:6}{map_step_count:5}"
        f"{scaled_nanoseconds:12.1f}{recipe_seconds:10.0f}{recipe_seconds / seconds:9.0f}"
        f"{recipe_times.extrapolate_seconds(fit_counts):14.0f}",
        flush=True,
    )


def report_peer_comparison(stokes: Stokes) -> None:
    peer = run_peer(256, PEER_STEP_COUNTS, stokes=stokes)
    if peer is None:
        print("CMBLensing.py is not importable, so it is not timed")
        return

    def solve_convergence(solver: DataSpaceSolver, settings: Any, data: Any) -> np.ndarray:
        latents = solver.convert_latents_to_sites(settings, solver.solve(settings, data).latents)
        return peer.model.maps(latents)["kappa"]

    converged = solve_convergence(*tune_solver(peer.model, peer.data, tolerance=1e-4, fill_gaps=False))
    rows = [
        (
            f"CMBLensing.py, {solution.step_count} steps",
            solution.seconds,
            peer.model.grid.compute_convergence(solution.phi),
        )
        for solution in peer.solutions
    ]
    for label, options in SOLVER_OPTIONS.items():
        solver, settings, data = tune_solver(peer.model, peer.data, **options)
        seconds = measure_best_time(solver.solve, settings, data, repeats=10)
        rows.append((f"skymuse, {label}", seconds, solve_convergence(solver, settings, data)))
    print(f"\nUnmasked {stokes} MAP, 256 x 256. CMBLensing.py uses float64, and is slower than in Julia:")
    print(f"one lensing took it {1e3 * peer.lensing_seconds:.0f} ms, against a published 13 to 16 ms")
    for label, seconds, kappa in rows:
        error = np.linalg.norm(kappa - converged) / np.linalg.norm(converged)
        print(f"{label:30}{seconds:8.3f} s, convergence {error:.4f} from the converged MAP")


if __name__ == "__main__":
    print("Masked maps. The paper's algorithm is extrapolated from its operations, for 100 simulations.")
    print(f"{'shape':14}  MAP s   FFTs s  fill  MAP  ns/(N lg N)  paper s  speedup   paper fit s")
    for shape in SHAPES:
        report_masked_solve(shape)
        jax.clear_caches()
    report_peer_comparison("T")
    report_peer_comparison("QU")
