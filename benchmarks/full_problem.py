"""Time `skymuse fit` on the full problem of Doohan et al., on JAX's default device.

A run resumes from a checkpoint in its output directory, and then reports only the time of the remaining work.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
from features import parse_solve_count
from recipe import count_fit_operations, measure_operation_times
from timing import SKYMUSE, simulate_masked_sky, time_process

from skymuse.analysis._commands.blinding import CHECKPOINT_NAME
from skymuse.inference import Result

SHAPE = (1100, 1100)
# The paper's numbers of simulations for the mean score and for J. skymuse uses the larger for both.
MEAN_SIMULATION_COUNT = 200
J_SIMULATION_COUNT = 500
TRUTH = {"TT": 0.97, "PP": 1.1, "FG": 1.3}
MIN_PTE = 1e-3


def run_full_problem(executable: Path, shape: tuple[int, int], output_directory: Path) -> None:
    cache_directory = output_directory / "cache"
    is_resumed = (output_directory / CHECKPOINT_NAME).exists()
    output_flags = ["--out", output_directory, "--overwrite"]
    amplitude_flags = [f"--amplitude-{spectrum.lower()}={value}" for spectrum, value in TRUTH.items()]
    simulate_flags = ["--rows", shape[0], "--columns", shape[1], *amplitude_flags]
    time_process([executable, "simulate", *simulate_flags, *output_flags], cache_directory)
    fit_flags = ["--config", output_directory / "fit.toml", "--bins", "paper", "--sims", J_SIMULATION_COUNT]
    record = time_process([executable, "fit", *fit_flags, *output_flags], cache_directory)

    result = Result.load(output_directory / "result.nc")
    test = result.chi_squared({f"A_{spectrum}": value for spectrum, value in TRUTH.items()})
    solve_count = parse_solve_count(record)
    print(f"{jax.devices()[0].device_kind}: {record.seconds:.0f} s, {record.peak_gb:.1f} GB of host memory")
    print(f"{solve_count} solves, {solve_count / J_SIMULATION_COUNT:.2f} per simulation")
    print(
        f"against the truth: chi-squared {test.value:.1f} for {test.degrees_of_freedom}, PTE {test.pte:.3f}",
        flush=True,
    )

    counts = count_fit_operations(len(result.names), MEAN_SIMULATION_COUNT, J_SIMULATION_COUNT)
    recipe_seconds = measure_operation_times(*simulate_masked_sky(shape)).extrapolate_seconds(counts)
    remark = (
        "; this run was resumed" if is_resumed else f", {recipe_seconds / record.seconds:.0f} times as long"
    )
    print(f"the paper's algorithm, extrapolated: {recipe_seconds / 3600:.1f} hours{remark}")
    if not test.pte > MIN_PTE:
        sys.exit(f"the fit disagrees with the truth: PTE {test.pte:.2g} is not above {MIN_PTE}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", nargs="?", type=Path)
    parser.add_argument("--shape", nargs=2, type=int, default=SHAPE, metavar=("ROWS", "COLUMNS"))
    parser.add_argument("--baseline", type=Path, help="the `skymuse` executable of another version")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory_name:
        directory, shape = Path(directory_name), tuple(arguments.shape)
        run_full_problem(SKYMUSE, shape, arguments.output_directory or directory / "current")
        if arguments.baseline:
            print(arguments.baseline)
            run_full_problem(arguments.baseline, shape, directory / "baseline")
