"""Time `skymuse ilc` and `skymuse patches` in new processes, and a minimal ILC written with healpy."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import healpy
import numpy as np
import pandas as pd
from timing import SKYMUSE, time_process

from skymuse.analysis._healpix.writers import write_healpix
from skymuse.model import Sphere, fiducial_spectra

NSIDES = (1024, 8192)
MAX_HEALPY_NSIDE = 1024
SOURCE_COUNT = 150_000
# This baseline sets masked pixels to zero, adds no noise, and uses healpy's default of three iterations.
HEALPY_SCRIPT = """
import sys, healpy as hp, numpy as np
directory, nside, *paths = sys.argv[1:]
nside = int(nside)
lmax = min(4746, 5 * nside // 2)
mask = hp.read_map(directory + "/ilc/ilc_mask.fits")
modes = [hp.map2alm(hp.read_map(path) * mask, lmax) for path in paths]
spectra = np.array([[hp.alm2cl(row, column) for row in modes] for column in modes]).T + 1e-9 * np.eye(3)
weights = np.linalg.solve(spectra, np.ones(3))
weights /= weights.sum(axis=1, keepdims=True)
hp.write_map(directory + "/healpy.fits", hp.alm2map(sum(map(hp.almxfl, modes, weights.T)), nside), dtype="f4")
"""


def write_inputs(nside: int, directory: Path) -> list[Path]:
    """Write three bands under Agora's file names, a catalogue and settings, and return the bands' paths.

    The bands differ only by a gain, which does not affect the timing.
    """
    sphere = Sphere(nside, 2 * min(nside, 1024))
    rng = np.random.default_rng(0)
    pixels = sphere.to_map(sphere.filter_modes(sphere.draw_white_modes(rng), fiducial_spectra().tt ** 0.5))
    paths = [directory / f"agora_spt3g_{frequency}ghz_lcmbNG_uk.fits" for frequency in (95, 150, 220)]
    for path in paths:
        pixels *= 1.0001
        write_healpix(path, pixels, "T", "", None)
    ra, dec = healpy.pix2ang(nside, rng.integers(sphere.size, size=SOURCE_COUNT), lonlat=True)
    pd.DataFrame({"ra": ra, "dec": dec, "flux_mjy": 5}).to_csv(directory / "sources.csv")
    (directory / "ilc.toml").write_text('sources = "sources.csv"\nsource_radius_arcmin = 3.6')
    return paths


def report_command_times(nside: int, directory: Path) -> None:
    paths = write_inputs(nside, directory)
    flags = ["--config", directory / "ilc.toml", "--instrument", "spt3g", "--add-beam", "--add-noise"]
    commands = {
        "ilc": [SKYMUSE, "ilc", *paths, *flags, "--out", directory / "ilc"],
        "patches": [SKYMUSE, "patches", directory / "ilc", "--out", directory / "patches"],
    }
    if nside <= MAX_HEALPY_NSIDE:
        commands["plain healpy"] = [sys.executable, "-c", HEALPY_SCRIPT, directory, nside, *paths]
    for name, command in commands.items():
        record = time_process(command, directory)
        print(f"nside {nside}, {name}: {record.seconds:.0f} s, {record.peak_gb:.1f} GB", flush=True)


if __name__ == "__main__":
    for nside in NSIDES:
        with TemporaryDirectory() as directory_name:
            report_command_times(nside, Path(directory_name))
