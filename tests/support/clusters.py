"""Helpers that start processes as Slurm does, and compare their fits."""

import os
import socket
import subprocess

import numpy as np


def assert_same_result(first, second):
    """Assert that two results have bitwise equal scores, estimates and covariances."""
    np.testing.assert_array_equal(first.record.simulated_scores, second.record.simulated_scores)
    np.testing.assert_array_equal(first.values, second.values)
    np.testing.assert_array_equal(first.covariance, second.covariance)


def run_slurm_tasks(command, count=2, **variables):
    """Run `count` processes of `command` with the environment that srun sets, and a loopback coordinator."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": str(count)}
    job |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address, "SLURM_LOCALID": "0"}
    tasks = [
        subprocess.Popen(command, env=os.environ | job | variables | {"SLURM_PROCID": str(rank)})
        for rank in range(count)
    ]
    try:
        assert [task.wait(600) for task in tasks] == [0] * count
    finally:
        for task in tasks:
            task.kill()
