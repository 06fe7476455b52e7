"""Time `check`, `quadratic`, `study`, `cosmology` and a fit of many patches, each in a new process.

Usage: commands.py [BASELINE]. BASELINE is the `skymuse` executable of another version, to time beside it.
The commands of one version share a compilation cache, as a user's do.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import arviz
import healpy
import jax
import numpy as np
import pandas as pd
import yaml
from timing import SKYMUSE, time_process

from skymuse.analysis._io.writers import write_patch
from skymuse.analysis.geometry import build_equal_area_wcs
from skymuse.analysis.simulate import source_mask
from skymuse.model import FlatSky, MapResponse
from skymuse.model._geometry.flat_sky import ARCMIN

SHAPE = (270, 340)
PATCH_COUNT = 13
PATCH_SIDE = 150
# A baseline is timed for this many patches, one process each.
BASELINE_PATCH_COUNT = 2
COBAYA_SAMPLE_COUNT = 400
SIX_PARAMETERS = """
calibration = 0.0072
[parameters]
logA = {min = 2.5, max = 3.5}
omch2 = {min = 0.08, max = 0.16}
ombh2 = {mean = 0.0224, sigma = 0.0005}
h = {min = 0.55, max = 0.85}
n_s = {min = 0.85, max = 1.1}
tau = {mean = 0.054, sigma = 0.007}
"""


def report_time(label: str, command: list[object], directory: Path) -> None:
    record = time_process(command, directory / "cache")
    print(f"{label:34}{record.seconds:7.1f} s{record.peak_gb:5.1f} GB", flush=True)


def report_command_times(executable: Path, directory: Path) -> None:
    sky, fit, priors = directory / "sky", directory / "fit", directory / "priors.toml"
    priors.write_text(SIX_PARAMETERS)
    time_process([executable, "simulate", "--rows", SHAPE[0], "--columns", SHAPE[1], "--out", sky], directory)
    config_flags = ["--config", sky / "fit.toml"]
    study_flags = ["--skies", 100, "--lmax", 3500, "--cures", "simulated"]
    commands = {
        f"fit, {SHAPE[0]} x {SHAPE[1]}": ["fit", *config_flags, "--out", fit],
        "check": ["check", fit],
        "quadratic": ["quadratic", *config_flags, "--out", directory / "quadratic"],
        "quadratic, again": ["quadratic", *config_flags, "--seed", 1, "--out", directory / "again"],
        "cosmology, six parameters": ["cosmology", fit, "--config", priors, "--out", directory / "cosmology"],
        "study, 100 skies and two analyses": ["study", *study_flags, "--out", directory / "study"],
    }
    for label, arguments in commands.items():
        report_time(label, [executable, *arguments], directory)


def report_cobaya_time(directory: Path) -> None:
    """Run a short Metropolis chain on the exported likelihood, with skymuse's covariance as its proposal."""
    export = directory / "export"
    time_process(
        [SKYMUSE, "export", directory / "fit", "--config", directory / "priors.toml", "--out", export],
        directory,
    )
    draws = pd.DataFrame(
        {
            name: values.values.ravel()
            for name, values in arviz.from_netcdf(directory / "cosmology/cosmology.nc").posterior.items()
        }
    )
    info = yaml.safe_load((export / "cobaya.yaml").read_text())
    for name in draws:
        info["params"][name]["ref"] = float(draws[name].mean())
    info["sampler"]["mcmc"] = {
        "covmat": draws.cov().to_numpy().tolist(),
        "covmat_params": list(draws),
        "max_samples": COBAYA_SAMPLE_COUNT,
        "seed": 0,
    }
    (export / "short.yaml").write_text(yaml.safe_dump(info, sort_keys=False))
    record = time_process(
        [SKYMUSE.with_name("cobaya-run"), export / "short.yaml", "--output", export / "chain"], directory
    )
    chain = np.genfromtxt(export / "chain.1.txt", names=True)
    ess = min(float(arviz.ess(np.repeat(chain[name], chain["weight"].astype(int))[None])) for name in draws)
    print(
        f"Cobaya: an ESS of {ess:.0f} in {record.seconds:.0f} s, "
        f"so by extrapolation {1000 * record.seconds / ess:.0f} s for 1000"
    )


def write_patches(directory: Path) -> list[Path]:
    """Write `PATCH_COUNT` simulated patches with different masks, and return their paths."""
    grid, beam = FlatSky((PATCH_SIDE, PATCH_SIDE), 2.25), healpy.gauss_beam(1.3 * ARCMIN, 8000)
    response = MapResponse(
        beam, np.ones((1, beam.size)), np.full(beam.size, (4 * ARCMIN) ** 2), flat_window="square"
    )
    model = response.model(grid)
    paths = [directory / f"patch-{index + 1:02d}.fits" for index in range(PATCH_COUNT)]
    for index, path in enumerate(paths):
        keep = source_mask(np.random.default_rng(index), grid, 0.04)
        pixels = np.asarray(model.simulate(jax.random.key(index))["data"])
        write_patch(path, pixels, keep, build_equal_area_wcs(grid, (20 * index, 0)), response, "T", None)
    return paths


def report_patch_times(baselines: list[Path], directory: Path) -> None:
    paths = write_patches(directory)
    report_time(
        f"fit, {PATCH_COUNT} patches", [SKYMUSE, "fit", directory, "--out", directory / "all"], directory
    )
    for index, executable in enumerate(baselines):
        for path in paths[:BASELINE_PATCH_COUNT]:
            command = [executable, "fit", path, "--out", directory / f"{index}-{path.stem}"]
            report_time(f"baseline {index + 1}, {path.stem} alone", command, directory / f"baseline-{index}")


if __name__ == "__main__":
    baselines = list(map(Path, sys.argv[1:]))
    for executable in [SKYMUSE, *baselines]:
        print(executable)
        with TemporaryDirectory() as directory_name:
            report_command_times(executable, Path(directory_name))
            if executable == SKYMUSE:
                report_cobaya_time(Path(directory_name))
    with TemporaryDirectory() as directory_name:
        report_patch_times(baselines, Path(directory_name))
