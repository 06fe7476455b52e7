"""Time `skymuse patches` for a gzipped 0.5 arcmin map on the footprint of ACT's D56 field.

The argument is the directory of its two masks, by default ../shared/data/act.
"""

import resource
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from astropy.io import fits
from timing import SKYMUSE, time_process

from skymuse.analysis.maps import read_map

DEFAULT_DIRECTORY = Path(__file__).parents[2] / "shared" / "data" / "act"


def report_cost(mask_directory: Path, work_directory: Path) -> None:
    footprint_path, source_path = (
        mask_directory / f"act_ed56_{name}Mask.fits.gz" for name in ("survey", "pointSource")
    )
    footprint, header = fits.getdata(footprint_path, header=True)
    header["BUNIT"] = "uK"
    is_observed = footprint > 0
    noise = 100 * np.random.default_rng(0).standard_normal(footprint.shape, np.float32)
    fits.writeto(work_directory / "map.fits.gz", noise * is_observed, header)
    unmasked_deg2 = np.sum(is_observed & (fits.getdata(source_path) > 0)) * header["CDELT2"] ** 2
    del footprint, noise

    flags = ["--footprint", footprint_path, "--source-mask", source_path, "--out", work_directory]
    record = time_process([SKYMUSE, "patches", work_directory / "map.fits.gz", *flags], work_directory)
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    patches = [read_map(path) for path in work_directory.glob("patch-*.fits")]
    kept_deg2 = sum(patch.mask.sum() * patch.grid.pixel_area for patch in patches) * np.degrees(1) ** 2
    print(record.output, end="")
    print(f"{len(patches)} patches keep {kept_deg2:.0f} of {unmasked_deg2:.0f} unmasked square degrees")
    print(f"{record.seconds:.1f} s, {cpu_seconds:.1f} CPU s, {record.peak_gb:.2f} GB")


if __name__ == "__main__":
    directory = Path(sys.argv[1]) if sys.argv[1:] else DEFAULT_DIRECTORY
    if directory.is_dir():
        with TemporaryDirectory() as directory_name:
            report_cost(directory, Path(directory_name))
    else:
        print(f"Skipped: ACT's masks are not in {directory}")
