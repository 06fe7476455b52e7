"""MUSE against NUTS on toy patches, whose data are drawn from the model's density."""

import jax
import numpy as np
import pandas as pd
import pytest
from checkpoints import cache_on_disk

from skymuse.analysis.comparison import compare_with_hmc
from skymuse.analysis.toy import toy_model

pytestmark = pytest.mark.validation

NO_PROGRESS_BAR = {"progress_bar": False}


@cache_on_disk
def run_comparison(side, masked_fraction, seed):
    model = toy_model(side, masked_fraction, noise_fill_seed=seed)
    sky_key, fit_key = jax.random.split(jax.random.key(seed))
    data = model.simulate(sky_key)["data"]
    return compare_with_hmc(fit_key, model, data, muse_options=NO_PROGRESS_BAR, hmc_options=NO_PROGRESS_BAR)


def tabulate_comparisons(side, masked_fractions):
    """Return the comparison tables of one sky for each of `masked_fractions`, concatenated."""
    comparisons = [run_comparison(side, fraction, seed) for seed, fraction in enumerate(masked_fractions)]
    table = pd.concat(
        comparison.table().assign(masked_fraction=fraction, speedup=comparison.speedup)
        for comparison, fraction in zip(comparisons, masked_fractions, strict=True)
    )
    print(f"\n{side} x {side}\n{table.round(3).to_string()}")
    assert all(comparison.chains.converged for comparison in comparisons)
    return table


def test_muse_agrees_with_nuts():
    table = tabulate_comparisons(64, [0.0, 0.0, 0.0, 0.0, 0.04])
    means = table.assign(abs_shift=table["shift"].abs()).groupby(level=0, sort=False).mean(numeric_only=True)
    print(means[["hmc_sd", "shift", "abs_shift", "width_ratio", "skewness", "speedup"]].round(3).to_string())
    assert np.all(means.hmc_sd < 0.2)
    assert np.all(means["shift"].abs() < 0.3)
    assert np.all(np.abs(means.width_ratio - 1) < 0.15)


def test_small_patch_is_reported_as_skewed():
    assert "skewed" in tabulate_comparisons(32, [0.0, 0.04]).verdict.to_numpy()
