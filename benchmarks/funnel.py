"""MUSE's general solver against NumPyro's NUTS on a funnel of 10,000 latents, at equal Monte Carlo error."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

from skymuse.inference import MUSE

LATENT_COUNT = 10_000
SIM_COUNTS = (100, 1000)
WARMUP_COUNT = 500
DRAW_COUNT = 5000


def sample_funnel(y: jax.Array) -> None:
    """Sample the funnel of Millea and Seljak (2022)."""
    theta = numpyro.sample("theta", dist.Normal(0, 3))
    with numpyro.plate("points", LATENT_COUNT):
        z = numpyro.sample("z", dist.Normal(0, jnp.exp(theta / 2)))
        numpyro.sample("y", dist.Normal(jnp.tanh(z), 1), obs=y)


def time_nuts(key: jax.Array, y: jax.Array) -> float:
    """Print the result of NUTS, and return its seconds for each effective sample."""
    start_time = time.perf_counter()
    sampler = MCMC(NUTS(sample_funnel), num_warmup=WARMUP_COUNT, num_samples=DRAW_COUNT, progress_bar=False)
    sampler.run(key, y, extra_fields=("num_steps", "~z.z"))
    draws = np.asarray(sampler.get_samples()["theta"])
    seconds = time.perf_counter() - start_time
    ess = float(effective_sample_size(draws[None]))
    print(f"NUTS: {draws.mean():.3f} +- {draws.std():.3f} in {seconds:.1f} s, ESS {ess:.0f} of {DRAW_COUNT}")
    # The warm-up is excluded, and a second chain is assumed to run on a second core.
    return seconds * DRAW_COUNT / (WARMUP_COUNT + DRAW_COUNT) / ess / 2


def main() -> None:
    """Print MUSE's result and its speed-up over NUTS, for each number of simulations."""
    random = np.random.default_rng(0)
    key = jax.random.key(0)
    y = jnp.asarray(random.normal(np.tanh(random.normal(size=LATENT_COUNT))))
    nuts_seconds_per_sample = time_nuts(key, y)
    for sim_count in SIM_COUNTS:
        jax.clear_caches()
        start_time = time.perf_counter()
        result = MUSE(sample_funnel, ["theta"], sim_count, progress_bar=False).run(key, y)
        seconds = time.perf_counter() - start_time
        equivalent_ess = (result.std["theta"] / result.mc_error["theta"]) ** 2
        print(
            f"MUSE, {sim_count} simulations: {result.values[0]:.3f} +- {result.std['theta']:.3f} "
            f"in {seconds:.1f} s, equivalent ESS {equivalent_ess:.0f}, "
            f"speed-up {equivalent_ess * nuts_seconds_per_sample / seconds:.0f}"
        )


if __name__ == "__main__":
    main()
