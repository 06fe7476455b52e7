"""A short Almanac run on a masked sky. As a script, it saves each process's result.

Usage: sphere_chains.py RESULT_PREFIX CHECKPOINT MAX_DRAWS
"""

import os
import sys

import healpy
import jax
import numpy as np

from skymuse.analysis.compilation_cache import enable_compilation_cache
from skymuse.inference import Almanac
from skymuse.model import SphereMap, SphereModel

NSIDE = 4


def build_model():
    """Return a model of a density field with white power, observed only north of latitude -20 degrees."""
    size = 12 * NSIDE**2
    mask = healpy.pix2vec(NSIDE, np.arange(size))[2] > -0.35
    sky = SphereMap("density", np.random.default_rng(0).normal(size=size), noise=0.5, mask=mask)
    return SphereModel(sky, lmax=8, bins=[2, 6, 9], band_limit=8)


def run_chains(max_draws, checkpoint=None):
    sampler = Almanac(build_model(), max_draws=max_draws, checkpoint=checkpoint, progress_bar=False)
    return sampler.run(jax.random.key(0))


if __name__ == "__main__":
    jax.distributed.initialize()
    enable_compilation_cache(os.environ["JAX_COMPILATION_CACHE_DIR"])
    run_chains(int(sys.argv[3]), sys.argv[2]).save(f"{sys.argv[1]}{jax.process_index()}.nc")
