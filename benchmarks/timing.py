"""Timers for functions and subprocesses, and the masked sky that the benchmarks share."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import jax
import numpy as np

from skymuse.analysis.simulate import source_mask
from skymuse.inference._runtime.workers import Workers
from skymuse.model import FlatSky, Instrument, LensingModel

SKYMUSE = Path(sys.executable).with_name("skymuse")
SHAPES = [(128, 128), (256, 256), (301, 517), (512, 512), (1100, 1100)]
_POLL_INTERVAL_SECONDS = 0.1


class ProcessRecord(NamedTuple):
    """The wall time, peak resident memory and combined stdout and stderr of a subprocess."""

    seconds: float
    peak_gb: float
    output: str


def simulate_masked_sky(shape: tuple[int, int]) -> tuple[LensingModel, np.ndarray]:
    """Return a non-periodic model with 4% source holes, and a map drawn from it."""
    grid = FlatSky(shape, 2.25)
    mask = source_mask(np.random.default_rng(0), grid, 0.04)
    model = LensingModel(grid, Instrument.spt3g(), mask=mask)
    return model, model.simulate(jax.random.key(1))["data"]


def time_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    """Return the wall time of one call in seconds, including its asynchronous JAX computations."""
    start = time.perf_counter()
    jax.block_until_ready(function(*args, **kwargs))
    return time.perf_counter() - start


def measure_best_time(function: Callable[..., Any], *args: Any, repeats: int) -> float:
    """Return the minimum wall time in seconds of `repeats` calls, after one warm-up call."""
    jax.block_until_ready(function(*args))
    return min(time_call(function, *args) for _ in range(repeats))


def measure_amortised_time(function: Callable[..., Any], *args: Any, repeats: int) -> float:
    """Return the seconds per call, for serial calls or for one call per core, whichever is less."""
    workers = Workers(progress_bar=False)
    thread_count = workers.thread_count

    def call_on_every_thread() -> None:
        workers.map(lambda _: time_call(function, *args), range(thread_count))

    serial_seconds = measure_best_time(function, *args, repeats=repeats)
    parallel_seconds = min(time_call(call_on_every_thread) for _ in range(repeats)) / thread_count
    return min(serial_seconds, parallel_seconds)


def measure_fft_time(shape: tuple[int, int]) -> float:
    """Return the seconds of one compiled `rfft2` of a map of `shape`."""
    pixels = jax.random.normal(jax.random.key(0), shape)
    return measure_best_time(jax.jit(jax.numpy.fft.rfft2), pixels, repeats=100)


def time_process(
    command: Sequence[object],
    cache_directory: Path,
    should_stop: Callable[[], bool] | None = None,
    expected_exit_code: int = 0,
) -> ProcessRecord:
    """Run `command` until it exits or `should_stop()`, with its compilation cache in `cache_directory`."""
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_directory)}
    is_stopped = False
    start = time.perf_counter()
    with TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        # Unlike Popen.wait, wait4 returns the resource usage of this one process.
        while not (wait_result := os.wait4(process.pid, os.WNOHANG))[0]:
            if should_stop is not None and should_stop():
                os.kill(process.pid, signal.SIGKILL)
                is_stopped = True
            time.sleep(_POLL_INTERVAL_SECONDS)
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    _, status, usage = wait_result
    exit_code = os.waitstatus_to_exitcode(status)
    if exit_code != expected_exit_code and not is_stopped:
        raise RuntimeError(
            f"{command} exited with code {exit_code}, expected {expected_exit_code}:\n{output}"
        )
    return ProcessRecord(seconds, usage.ru_maxrss * 1024 / 1e9, output)
