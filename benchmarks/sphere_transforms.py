"""Synthesis and adjoint of two spin-2 fields on the default device, against ducc0 on every core.

Usage: sphere_transforms.py [NSIDE[:LMAX] ...]. The default lmax is 2 nside. Set-up is the tables and all
compilation. Exits with 1 if a result differs from ducc0's.
"""

import os
import sys
import time
from functools import partial

import jax
import numpy as np
import psutil
from ducc0 import healpix, sht
from jax import Array
from timing import measure_best_time

from skymuse.model._almanac.dense_transform import build_tables, get_free_bytes
from skymuse.model._almanac.transform import synthesize_maps
from skymuse.model._geometry.legendre import LegendreTables, compute_stage_bytes

FIELD_COUNT = 2
SPIN = 2
# Both sides have a rounding error of up to about lmax^2 machine epsilons near the poles.
MAX_RELATIVE_ERROR = 1e-9


@partial(jax.jit, static_argnums=2)
def apply_both_transforms(modes: Array, tables: LegendreTables, nside: int) -> tuple[Array, Array]:
    """Return the synthesis of `modes`, and the adjoint synthesis of those maps."""
    maps, transpose = jax.vjp(lambda modes: synthesize_maps(modes, nside, tables=tables), modes)
    return maps, transpose(maps)[0]


def convert_to_alm(modes: np.ndarray) -> np.ndarray:
    """Convert squares of real modes to a_lm in healpy's order."""
    m, ell = np.triu_indices(modes.shape[-1])
    alm = np.where(m > 0, (modes[..., ell, m] + 1j * modes[..., m - 1, ell]) / 2**0.5, modes[..., ell, m])
    return np.ascontiguousarray(alm)


def measure_transforms(nside: int, lmax: int) -> bool:
    """Print one size's timings, and return whether the results agree."""
    modes = jax.device_put(np.random.default_rng(0).normal(size=(FIELD_COUNT, 2, lmax + 1, lmax + 1)))
    available_bytes = min(get_free_bytes(modes.device), psutil.virtual_memory().available)
    start = time.perf_counter()
    tables = build_tables([SPIN] * FIELD_COUNT, lmax + 1, nside, available_bytes)[SPIN]
    maps, adjoint = jax.device_get(apply_both_transforms(modes, tables, nside))
    setup_seconds = time.perf_counter() - start
    seconds = measure_best_time(apply_both_transforms, modes, tables, nside, repeats=5)

    thread_count = os.cpu_count()
    alm = convert_to_alm(np.asarray(modes))
    options = healpix.Healpix_Base(nside, "RING").sht_info() | {"lmax": lmax, "spin": SPIN}
    expected_maps, expected_alm = np.empty_like(maps), np.empty_like(alm)

    def run_ducc() -> None:
        for source, pixels, result in zip(alm, expected_maps, expected_alm, strict=True):
            sht.synthesis(alm=source, map=pixels, nthreads=thread_count, **options)
            sht.adjoint_synthesis(map=pixels, alm=result, nthreads=thread_count, **options)

    ducc_seconds = measure_best_time(run_ducc, repeats=3)
    error = max(
        np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        for actual, expected in ((maps, expected_maps), (convert_to_alm(adjoint), expected_alm))
    )
    stored_bytes = sum(stage.nbytes for stage in tables.stages)
    total_bytes = sum(compute_stage_bytes(lmax + 1, SPIN))
    print(
        f"nside {nside}, lmax {lmax}: {1e3 * seconds:.2f} ms after {setup_seconds:.1f} s of set-up, with "
        f"{stored_bytes / 1e9:.2f} of {total_bytes / 1e9:.2f} GB of tables stored; "
        f"ducc0 on {thread_count} threads {1e3 * ducc_seconds:.1f} ms; relative error {error:.0e}",
        flush=True,
    )
    return bool(error < MAX_RELATIVE_ERROR)


def parse_size(argument: str) -> tuple[int, int]:
    """Parse NSIDE[:LMAX]."""
    nside, _, lmax = argument.partition(":")
    return int(nside), int(lmax or 2 * int(nside))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print(jax.devices()[0].device_kind)
    sizes = map(parse_size, sys.argv[1:] or ("1024", "512", "256", "128"))
    agreements = [measure_transforms(*size) for size in sizes]
    sys.exit(0 if all(agreements) else "a transform differs from ducc0's")
