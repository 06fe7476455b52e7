"""The lensing fit on the curved sky.

Usage: curved.py fit [DIRECTORY], for `skymuse fit` on QU at nside 256; or curved.py map [NSIDE LMAX], for one
MAP of TQU on a footprint like the Simons Observatory's.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import healpy
import jax
import numpy as np
from curved_skies import build_depth, build_mask, simulate_sky

from skymuse.inference import DataSpaceSolver
from skymuse.inference._problem.problem import Problem
from skymuse.model import HealpixSky, Instrument, LensingModel, fiducial_polarisation, fiducial_spectra

NOISE_UK_ARCMIN, BEAM_ARCMIN = 1.5, 30.0
# Modes above this add 1% to the lensing B modes.
LENSED_LMAX = 2500


def time_fit(directory: Path) -> None:
    """Fit a sky from ducc0 through the command line, with a mask and a depth map."""
    spectra = fiducial_spectra()
    spectra = spectra._replace(pp=spectra.pp[: LENSED_LMAX + 1], fg=None)
    depth = build_depth(256)
    pixels, _ = simulate_sky(
        0, 256, spectra, fiducial_polarisation(), NOISE_UK_ARCMIN, BEAM_ARCMIN, "QU", depth
    )
    inverse_variance = (healpy.nside2resol(256, arcmin=True) / (NOISE_UK_ARCMIN * depth)) ** 2
    for name, values in {
        "map": [0 * depth, *pixels],
        "mask": build_mask(256),
        "ivar": inverse_variance,
    }.items():
        healpy.write_map(directory / f"{name}.fits", values, dtype=np.float32, overwrite=True)
    flags = "--stokes QU --unit uK --mask mask.fits --inverse-variance ivar.fits --pixel-window none"
    flags += f" --beam-arcmin {BEAM_ARCMIN} --lmin 30 --lmax 500 --sims 40 --out fit --overwrite"
    start = time.perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("skymuse"), "fit", "map.fits", *flags.split()],
        cwd=directory,
        check=True,
    )
    print(f"QU at nside 256, lmax 500 and 40 simulations: {time.perf_counter() - start:.0f} s")


def time_map(nside: int = 2048, lmax: int = 3000) -> None:
    """Time each stage of one simulation's MAP. The first call of a stage includes its compilation."""
    start = time.perf_counter()

    def report_stage(name: str, result: object = None) -> None:
        nonlocal start
        jax.block_until_ready(result)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{name}: {time.perf_counter() - start:.1f} s, peak {peak:.1f} GB", flush=True)
        start = time.perf_counter()

    x, _, z = healpy.pix2vec(nside, np.arange(12 * nside**2))
    keep = (z > np.sin(np.radians(-60))) & (z < np.sin(np.radians(20))) & (np.abs(0.87 * x + 0.49 * z) > 0.3)
    del x, z
    instrument = Instrument(6.0, 1.4 * 2048 / nside)
    model = LensingModel(
        HealpixSky(nside, "C"), instrument, stokes="TQU", mask=keep, lmax=lmax, lmin=lmax / 15
    )
    data = model.simulate(jax.random.key(0))["data"]
    report_stage(f"model and simulation, on {keep.mean():.0%} of the sky")
    problem = Problem(model, (), {"data": data})
    solver, theta = DataSpaceSolver(problem), problem.space.to_vector({})
    forecast = solver.structure.build_forecast(theta)
    fill = solver._filler.build_plan(forecast, solver.tolerance / 2)
    plan = solver.map_solver.build_plan(forecast, solver.tolerance, 0.0, (0.0,))
    report_stage(f"plans for {theta.size} parameters")
    for _ in range(1 if jax.default_backend() == "cpu" else 2):
        modes, fill_steps = solver._compute_data_vector(fill, problem.data)
        report_stage(f"gap filling, in {fill_steps} steps", modes)
        solution, steps = solver._compiled_solve(jax.numpy.asarray(theta, float), plan, modes)
        report_stage(f"MAP and score without a mean field, in {steps} steps of {plan.inner_steps}", solution)


if __name__ == "__main__":
    print(jax.devices()[0].device_kind)
    name, *arguments = sys.argv[1:] or ["fit"]
    if name == "map":
        time_map(*map(int, arguments))
    else:
        with TemporaryDirectory() as temporary_directory:
            time_fit(Path(arguments[0] if arguments else temporary_directory))
