"""Time each feature in a new process with start-up and compilation, as a command and from Python."""

import re
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
from timing import SHAPES, SKYMUSE, ProcessRecord, measure_fft_time, time_process

# The fit of a map with more than LARGE_PIXEL_COUNT pixels is stopped after MAX_SOLVE_COUNT solves.
LARGE_PIXEL_COUNT = 500**2
MAX_SOLVE_COUNT = 20
QUADRATIC_SIMULATION_COUNT = 20

PREAMBLE = """
import sys, jax
from pathlib import Path
from skymuse.analysis.maps import read_map
from skymuse.inference import MUSE, QuadraticEstimator, coverage
from skymuse.model import Instrument, LensingModel
sky_directory = Path(sys.argv[1])
key = jax.random.key(0)
sky = read_map(sky_directory / "map.fits", sky_directory / "mask.fits")
model = LensingModel(sky.grid, Instrument.spt3g(), mask=sky.mask)
"""
SCRIPTS = {
    "simulate": "model.simulate(key)",
    "fit": "MUSE(model, checkpoint=sys.argv[2]).run(key, data=sky.pixels)",
    "quadratic": f"QuadraticEstimator(model, {QUADRATIC_SIMULATION_COUNT}).run(key, sky.pixels)",
    "coverage": "coverage(key, MUSE(model).expand(key, data=sky.pixels), num_skies=100).table()",
}


def has_reached_solve_limit(checkpoint_path: Path) -> bool:
    if not checkpoint_path.exists():
        return False
    with np.load(checkpoint_path) as arrays:
        return len(arrays["jobs"]) >= MAX_SOLVE_COUNT


def parse_solve_count(record: ProcessRecord) -> int:
    """Return the final count of the progress bars, which includes the solves that calibrate the maps."""
    return max(map(int, re.findall(r"(\d+)/\d+ solves", record.output)))


def report_feature_times(shape: tuple[int, int], work_directory: Path) -> None:
    sky_directory = work_directory / "sky"
    is_large = shape[0] * shape[1] > LARGE_PIXEL_COUNT
    config_flags = ["--config", sky_directory / "fit.toml"]
    command_flags = {
        "simulate": ["--rows", shape[0], "--columns", shape[1], "--amplitude-pp", 1.2],
        "fit": config_flags,
        "quadratic": [*config_flags, "--sims", QUADRATIC_SIMULATION_COUNT],
    }
    for feature in SCRIPTS if shape == SHAPES[0] else command_flags:
        records = {}
        for interface in ("command", "Python") if feature in command_flags else ("Python",):
            run_directory = Path(mkdtemp(dir=work_directory))
            checkpoint_path = run_directory / "checkpoint.npz"
            if interface == "command":
                output_directory = sky_directory if feature == "simulate" else run_directory
                command = [SKYMUSE, feature, *command_flags[feature], "--out", output_directory]
            else:
                command = [sys.executable, "-c", PREAMBLE + SCRIPTS[feature], sky_directory, checkpoint_path]
            should_stop = partial(has_reached_solve_limit, checkpoint_path) if is_large else None
            records[interface] = time_process(command, run_directory / "cache", should_stop)
        line = f"{shape!s:14}{feature:11}"
        for interface, record in records.items():
            line += f"{interface:>9}{record.seconds:7.1f} s{record.peak_gb:5.1f} GB"
        if feature == "fit" and is_large:
            line += f"  stopped after at least {MAX_SOLVE_COUNT} solves"
        elif feature == "fit":
            fft_count = records["command"].seconds / measure_fft_time(shape)
            solve_count = parse_solve_count(records["command"])
            line += f"  {solve_count} solves; the command took {fft_count:.3g} rfft2 times"
        print(line, flush=True)


if __name__ == "__main__":
    for shape in SHAPES:
        with TemporaryDirectory() as directory_name:
            report_feature_times(shape, Path(directory_name))
