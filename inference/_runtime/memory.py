"""The memory that is available to a fit, and the number of concurrent jobs that it allows."""

import socket
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import jax.numpy as jnp
import numpy as np
import psutil

from skymuse.inference._runtime.processes import allgather_rows

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
# Host memory that is reserved for the XLA compiler.
_COMPILER_BYTES = 1e9


class MemoryEstimate(NamedTuple):
    """The bytes that are allocated throughout a fit, and those for each job in progress."""

    shared_bytes: float = 0
    bytes_per_job: float = 0

    def compute_max_concurrency(self, min_concurrency: int = 1) -> int:
        """Return the number of jobs that fit on the default device of every process.

        Raises
        ------
        MemoryError
            If fewer than `min_concurrency` jobs fit.
        """
        device_statistics = jnp.zeros(()).devices().pop().memory_stats()
        host_id = crc32(socket.gethostname().encode())
        local_process_count = np.sum(allgather_rows(np.array([host_id])) == host_id)
        host_bytes = get_available_host_bytes() / local_process_count
        required_bytes = self.shared_bytes + min_concurrency * self.bytes_per_job
        if device_statistics:
            _check_memory(_COMPILER_BYTES + self.shared_bytes, host_bytes, "memory")
            free_bytes = device_statistics["bytes_limit"] - device_statistics["bytes_in_use"]
            _check_memory(required_bytes, free_bytes, "GPU memory")
        else:
            _check_memory(_COMPILER_BYTES + required_bytes, host_bytes, "memory")
            free_bytes = host_bytes - _COMPILER_BYTES
        job_count = (free_bytes - self.shared_bytes) / max(self.bytes_per_job, 1)
        return int(allgather_rows(np.array([job_count])).min())


def get_available_host_bytes() -> float:
    """Return the free host memory, within the cgroup limit of a container or a SLURM job."""
    return min(psutil.virtual_memory().available, _read_cgroup_limit() - psutil.Process().memory_info().rss)


def _read_cgroup_limit() -> float:
    """Return the lowest memory limit, in bytes, of this process's cgroups and their ancestors."""
    limits = [float("inf")]
    lines = _PROCESS_CGROUP_FILE.read_text().splitlines() if _PROCESS_CGROUP_FILE.exists() else []
    for line in lines:
        _, controller, group = line.split(":", 2)
        # The controller is empty in cgroup version 2.
        file_name = "memory.limit_in_bytes" if controller else "memory.max"
        group_path = Path(group.lstrip("/"))
        for directory in (group_path, *group_path.parents):
            path = _CGROUP_ROOT / controller / directory / file_name
            if path.exists():
                limits.append(float(path.read_text().replace("max", "inf")))
    return min(limits)


def _check_memory(required_bytes: float, free_bytes: float, memory_type: str) -> None:
    """Raise `MemoryError` if `required_bytes` exceeds `free_bytes`."""
    if required_bytes > free_bytes:
        raise MemoryError(
            f"this fit needs about {required_bytes / 1e9:.1f} GB more {memory_type}, and "
            f"{max(free_bytes, 0) / 1e9:.1f} GB is free: use a larger machine or a smaller map, or lower "
            "batch_size or precision if you raised them"
        )
