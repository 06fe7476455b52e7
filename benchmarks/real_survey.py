"""Time a fit with measured survey noise and its null tests, and a white-noise fit of the same size."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from surveys import Survey, compute_knee_noise, write_survey
from timing import SKYMUSE, time_call, time_process

from skymuse.model import FlatSky, fiducial_spectra
from skymuse.model._observation.noise_estimation import measure_noise

SHAPES = [(128, 128), (301, 517)]
NULL_TEST_SCRIPT = """
import sys, time
from pathlib import Path
from skymuse.analysis._checks.stored_fit import StoredFit
from skymuse.inference import NullTests
expansion = StoredFit.from_directory(Path(sys.argv[1])).restore_expansion()
start = time.perf_counter()
NullTests(expansion).of_map()
print(f"{time.perf_counter() - start:.1f}")
"""


def report_command_times(shape: tuple[int, int], directory: Path) -> None:
    survey = Survey(shape, compute_knee_noise())
    rng = np.random.default_rng(1)
    splits = survey.draw_splits(rng, survey.draw_sky(rng, fiducial_spectra()))
    fit_command = ["fit", *write_survey(directory, survey, splits)]
    shape_flags = ["--rows", shape[0], "--columns", shape[1]]
    time_process([SKYMUSE, "simulate", *shape_flags, "--out", directory / "sky"], directory)
    # The label, the arguments and the expected exit code.
    commands = [
        ("plain fit", ["fit", "--config", directory / "sky" / "fit.toml", "--out", directory / "plain"], 0),
        ("rejected white fit", [*fit_command, "--noise-uk-arcmin", 4, "--out", directory / "white"], 1),
        (
            "fit from splits",
            [*fit_command, "--splits", directory / "split-*.fits", "--out", directory / "fit"],
            0,
        ),
        ("check", ["check", directory / "fit"], 0),
    ]
    for label, arguments, exit_code in commands:
        record = time_process([SKYMUSE, *arguments], directory, expected_exit_code=exit_code)
        print(f"{shape!s:14}{label:20}{record.seconds:7.1f} s{record.peak_gb:5.1f} GB", flush=True)
    record = time_process([sys.executable, "-c", NULL_TEST_SCRIPT, directory / "fit"], directory)
    print(f"{shape!s:14}{'NullTests.of_map':20}{record.output.split()[-1]:>7} s", flush=True)


def report_noise_measurement_time(shape: tuple[int, int]) -> None:
    survey = Survey(shape, compute_knee_noise())
    noise = survey.draw_noise(np.random.default_rng(0))[None]
    seconds = time_call(measure_noise, FlatSky(shape, 2.25), noise, survey.footprint > 0)
    print(f"{shape!s:14}{'measuring noise':20}{seconds:7.1f} s")


if __name__ == "__main__":
    help_seconds = min(time_process([SKYMUSE, "--help"], Path()).seconds for _ in range(5))
    print(f"skymuse --help: {help_seconds:.2f} s")
    for shape in SHAPES:
        with TemporaryDirectory() as directory_name:
            report_command_times(shape, Path(directory_name))
    report_noise_measurement_time((1100, 1100))
