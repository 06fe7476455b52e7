"""A small hierarchical model, and a script that fits it.

Usage: funnel.py OUTPUT_PREFIX CHECKPOINT [FATAL_SAVE_NUMBER]
"""

import os
import sys
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from skymuse.analysis.compilation_cache import enable_compilation_cache
from skymuse.inference import MUSE

DATA = np.random.default_rng(0).normal(0, [[2], [4]], (2, 1000))


def sample_funnel(y, noise=1.0):
    theta = numpyro.sample("theta", dist.Normal(jnp.zeros(2), 3))
    z = numpyro.sample("z", dist.Normal(jnp.zeros(y.shape), jnp.exp(theta / 2)[:, None]))
    numpyro.sample("y", dist.Normal(z, noise), obs=y)


def converge_funnel(data=DATA, seed=0, noise=1.0, **options):
    """Return the converged expansion. `options` are passed to `MUSE`."""
    options = {"num_sims": 41, "progress_bar": False} | options
    return MUSE(sample_funnel, ["theta"], **options).converge(jax.random.key(seed), data, noise)


def schedule_crash(save_number):
    """Exit without clean-up in save `save_number`, between writing the temporary file and renaming it."""
    call_numbers = count(1)
    original_fsync = os.fsync

    def sync_or_exit(descriptor):
        if next(call_numbers) >= save_number:
            os._exit(9)
        original_fsync(descriptor)

    os.fsync = sync_or_exit


if __name__ == "__main__":
    if "SLURM_PROCID" in os.environ:
        # Give the tasks unequal core counts, which the fit must tolerate.
        if os.environ["SLURM_PROCID"] == "1":
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        jax.distributed.initialize()
    enable_compilation_cache(os.environ["JAX_COMPILATION_CACHE_DIR"])
    if len(sys.argv) > 3:
        schedule_crash(int(sys.argv[3]))
    expansion = converge_funnel(checkpoint=sys.argv[2], batch_size=int(os.environ.get("BATCH_SIZE", 1)))
    expansion.fit().save(f"{sys.argv[1]}{jax.process_index()}.nc")
