"""Test that models with sampled operators or further components use the fast solver and agree with NUTS."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from skymuse.analysis.comparison import compare_with_hmc
from skymuse.analysis.toy import toy_model
from skymuse.model import SkyComponent, operators

pytestmark = pytest.mark.validation

ELL = np.arange(5200)
TEMPLATE = np.where(ELL > 1, 1e-5 * (np.maximum(ELL, 100) / 3000) ** -1.2, 0)


def sample_history():
    gain = numpyro.sample("gain", dist.Normal(1, 0.1))
    return [
        operators.gaussian_beam(numpyro.sample("beam_arcmin", dist.Normal(2, 0.4))),
        operators.Filter(gain),
    ]


def sample_lensing_amplitude(fiducial):
    return fiducial._replace(pp=numpyro.sample("A_lens", dist.Normal(1, 0.15)) * fiducial.pp)


# The other spectra are fixed, so that the data, and not the priors, constrain the new parameters.
VARIANTS = {
    "history": ({"history": sample_history}, {"gain": 1.05, "beam_arcmin": 2.2}),
    "component": ({"components": [SkyComponent("CIB", 2 * TEMPLATE)]}, {"A_CIB": 1.3}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_extended_model_agrees_with_nuts(variant):
    options, truth = VARIANTS[variant]
    model = toy_model(48, spectra=sample_lensing_amplitude, **options)
    data = model.simulate(jax.random.key(1), truth | {"A_lens": 1.0})["data"]
    comparison = compare_with_hmc(
        jax.random.key(0),
        model,
        data=data,
        muse_options={"progress_bar": False},
        hmc_options={"min_ess": 600, "progress_bar": False},
    )
    table = comparison.table()
    print(table.round(3).to_string())
    assert comparison.muse.record.solver == "data-space"
    assert comparison.chains.converged
    assert table["shift"].abs().max() < 0.3
    assert (table.width_ratio - 1).abs().max() < 0.15
