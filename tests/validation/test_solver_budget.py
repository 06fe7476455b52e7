"""Measure the effect of the fast solver's approximations on the error bars, with the same simulations."""

from functools import partial

import jax
import numpy as np
import pytest
from checkpoints import cache_on_disk
from independent import draw_source_mask

from skymuse.inference import MUSE, DataSpaceSolver
from skymuse.model import Bins, FlatSky, Instrument, LensingModel

pytestmark = pytest.mark.validation

KEY = jax.random.key(0)
SIMULATION_COUNT = 100
PAIR_COUNT = 12
# The side in pixels, the instrument and the further model options.
CONFIGURATIONS = {
    "default": (192, Instrument.spt3g(), {}),
    "fixed shape": (192, Instrument.spt3g(), {"foreground_shape": "fixed"}),
    "deep": (128, Instrument(2.0, 1.3), {"foregrounds": False}),
    "few bins": (128, Instrument.spt3g(), {"bins": Bins([200, 2000, 3000], [100, 300, 3000], [200, 3000])}),
}


@cache_on_disk
def compute_error_bars(configuration, solver_options, has_holes=True):
    side, instrument, model_options = CONFIGURATIONS[configuration]
    mask = draw_source_mask(np.random.default_rng(0), (side, side)) if has_holes else None
    model = LensingModel(FlatSky((side, side), 2.25), instrument, mask=mask, **model_options)
    muse = MUSE(model, num_sims=10, solver=partial(DataSpaceSolver, **solver_options), progress_bar=False)
    expansion = muse.expand(KEY, data=model.simulate(KEY)["data"])
    expansion.extend_simulations(SIMULATION_COUNT, PAIR_COUNT)
    return np.sqrt(np.diag(expansion.fit().covariance))


def compare_with_converged_solver(configuration, **solver_options):
    ratio = compute_error_bars(configuration, solver_options) / compute_error_bars(
        configuration, solver_options | {"tolerance": 1e-3}
    )
    print(f"\n{configuration}: error bars over those of converged MAPs:", ratio.round(3))
    return ratio


@pytest.mark.parametrize("configuration", ["fixed shape", "deep"])
def test_default_tolerance_gives_error_bars_of_converged_solver(configuration):
    np.testing.assert_allclose(compare_with_converged_solver(configuration, hardening="none"), 1, atol=0.03)


def test_default_tolerance_costs_no_precision_with_hardening_and_fitted_shape():
    """A hardened MAP maximises no density, so converging it need not narrow the errors.

    That the default's errors are not too small is tested against the scatter of skies, in test_many_skies.py.
    """
    assert np.all(compare_with_converged_solver("default") < 1.03)


def test_gap_filling_gives_error_bars_between_unmasked_and_masked_fits():
    filled = compute_error_bars("few bins", {"hardening": "none"})
    masked = compute_error_bars("few bins", {"fill_gaps": False})
    unmasked = compute_error_bars("few bins", {"hardening": "none"}, False)
    print("\nerror bars, filled over masked:", (filled / masked).round(3))
    print("error bars, filled over those without holes:", (filled / unmasked).round(3))
    # The last parameter is the foreground's curvature, whose error is over 0.85 of its prior's.
    assert np.all((filled / masked)[:-1] < 1.03)
    # Holes only remove information. The margin is three times the sampling error of one standard deviation.
    assert np.all(filled / unmasked > 1 - 3 / np.sqrt(2 * SIMULATION_COUNT))
