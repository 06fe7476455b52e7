"""A fit of three bands beside the fit of one, with default settings, in a new process each.

Usage: bands.py [ROWS COLUMNS]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
from astropy.io import fits
from features import parse_solve_count
from timing import SKYMUSE, time_process

from skymuse.analysis.simulate import source_mask
from skymuse.model import FlatSky, Instrument, MultiBandModel

SHAPE = (230, 300)
# The frequency in GHz, noise in uK-arcmin and beam in arcmin of each band. The second is also fitted alone.
BANDS = ((95, 4.7, 1.7), (150, 4.0, 1.2), (220, 14.0, 1.0))


def compare_fits(shape: tuple[int, int], directory: Path) -> None:
    """Print the time and the solves of each fit, with an empty and with a filled compilation cache."""
    grid = FlatSky(shape, 2.25)
    mask = source_mask(np.random.default_rng(0), grid, 0.04)
    instruments = [Instrument(noise, beam, frequency_ghz=frequency) for frequency, noise, beam in BANDS]
    maps = MultiBandModel(grid, instruments, mask=mask).simulate(jax.random.key(0))["data"]
    paths = [directory / f"{frequency}.fits" for frequency, _, _ in BANDS]
    for path, pixels in zip([*paths, directory / "mask.fits"], [*maps, mask], strict=True):
        fits.writeto(path, pixels)
    frequencies, noises, beams = (",".join(map(str, column)) for column in zip(*BANDS, strict=True))
    arguments = {
        "one band": [paths[1], "--noise-uk-arcmin", BANDS[1][1], "--beam-arcmin", BANDS[1][2]],
        "three bands": [
            *paths,
            "--frequency-ghz",
            frequencies,
            "--noise-uk-arcmin",
            noises,
            "--beam-arcmin",
            beams,
        ],
    }
    shared = ["--mask", directory / "mask.fits", "--unit", "uK", "--pixel-arcmin", 2.25]
    for name, flags in arguments.items():
        for run in ("first", "second"):
            command = [SKYMUSE, "fit", *flags, *shared, "--out", directory / f"{name} {run}"]
            record = time_process(command, directory / "cache")
            solve_count = parse_solve_count(record)
            print(
                f"{name}, {run} run: {record.seconds:.0f} s, {solve_count} solves, {record.peak_gb:.1f} GB",
                flush=True,
            )


if __name__ == "__main__":
    rows, columns = map(int, sys.argv[1:] or SHAPE)
    with TemporaryDirectory() as directory_name:
        compare_fits((rows, columns), Path(directory_name))
