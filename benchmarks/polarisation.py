"""Time `skymuse fit` on polarised maps beside temperature maps, each in a new process with no cached code."""

from pathlib import Path
from tempfile import TemporaryDirectory

from features import parse_solve_count
from timing import SKYMUSE, ProcessRecord, time_process

# The side of each map in pixels, its noise in uK-arcmin, and the Stokes parameters that are compared with T.
CASES = [(256, 4, ("QU", "TQU")), (256, 1, ("QU",))]
# 1100 pixels a side keep 1630 square degrees. Only the peak memory is needed, so there are few solves.
LARGE_SIDE = 1100
FEW_SOLVES_SETTINGS = "sims = 10\n[edges]\npp = [100, 3000]\nee = [200, 3000]\n"


def time_fit(side: int, noise_uk_arcmin: float, stokes: str, settings: str = "") -> ProcessRecord:
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        shared_flags = ["--noise-uk-arcmin", noise_uk_arcmin, "--stokes", stokes]
        sky_flags = ["--rows", side, "--columns", side, *shared_flags]
        time_process([SKYMUSE, "simulate", *sky_flags, "--out", directory], directory)
        (directory / "settings.toml").write_text(f"beam_arcmin = 1.3\n{settings}")
        fit_flags = [directory / "map.fits", "--mask", directory / "mask.fits", *shared_flags]
        fit_flags += ["--config", directory / "settings.toml"]
        record = time_process([SKYMUSE, "fit", *fit_flags, "--out", directory / "fit"], directory / "cache")
    print(
        f"{side} x {side}, {noise_uk_arcmin} uK-arcmin, {stokes}: {record.seconds:.0f} s, "
        f"{record.peak_gb:.1f} GB, {parse_solve_count(record)} solves",
        flush=True,
    )
    return record


if __name__ == "__main__":
    for side, noise_uk_arcmin, polarised_stokes in CASES:
        baseline = time_fit(side, noise_uk_arcmin, "T")
        for stokes in polarised_stokes:
            ratio = time_fit(side, noise_uk_arcmin, stokes).seconds / baseline.seconds
            print(f"    {ratio:.1f} times the temperature fit")
    time_fit(LARGE_SIDE, 4, "QU", FEW_SOLVES_SETTINGS)
