"""Time a first `skymuse fit`, and then one of another map and mask, which can reuse its compiled code.

Usage: repeated_fit.py [BASELINE]. BASELINE is the `skymuse` executable of another version, to time beside it.
"""

import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from features import parse_solve_count
from timing import SKYMUSE, time_process

SHAPES = [(256, 256), (190, 333)]
SEEDS = (1, 2)


def report_fit_time(executable: Path, sky_directory: Path, directory: Path) -> None:
    cache_directory = directory / "cache"
    previous_entries = set(cache_directory.rglob("*.executable"))
    fit_flags = ["--mask", sky_directory / "mask.fits", "--noise-uk-arcmin", 4, "--beam-arcmin", 1.3]
    command = [
        executable,
        "fit",
        sky_directory / "map.fits",
        *fit_flags,
        "--out",
        directory / sky_directory.name,
    ]
    record = time_process(command, cache_directory)
    new_entries = set(cache_directory.rglob("*.executable")) - previous_entries
    print(
        f"{sky_directory.name:18}{record.seconds:7.1f} s{parse_solve_count(record):5} solves"
        f"{len(new_entries):5} programs added to the cache  {executable}",
        flush=True,
    )


def report_fit_times(executables: list[Path], directory: Path) -> None:
    """Time the executables alternately, so that a drift of the machine's speed affects them equally."""
    for (rows, columns), seed in product(SHAPES, SEEDS):
        sky_directory = directory / f"{rows}x{columns}-map-{seed}"
        sky_flags = ["--rows", rows, "--columns", columns, "--seed", seed, "--out", sky_directory]
        time_process([SKYMUSE, "simulate", *sky_flags], directory)
        for index, executable in enumerate(executables):
            report_fit_time(executable, sky_directory, directory / f"{rows}x{columns}-{index}")


if __name__ == "__main__":
    with TemporaryDirectory() as directory_name:
        report_fit_times([SKYMUSE, *map(Path, sys.argv[1:])], Path(directory_name))
