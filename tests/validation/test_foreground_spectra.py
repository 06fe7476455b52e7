"""Test that TT and PP of a 1500 square degree survey do not depend on the foreground spectrum's shape."""

import jax
import numpy as np
import pandas as pd
import pytest
from checkpoints import cache_on_disk
from independent import observe_foreground, observe_patch

from skymuse.analysis.simulate import source_mask
from skymuse.inference import MUSE
from skymuse.model import FlatSky, Instrument, LensingModel, fiducial_spectra

pytestmark = pytest.mark.validation

GRID = FlatSky((1056, 1056), 2.25)
SKY_COUNT = 3


def build_foreground_spectra(reference_data):
    """Return foreground C_l by name, normalised to be equal at l = 3000. The first is constant."""
    constant = fiducial_spectra().fg
    ell = np.maximum(np.arange(constant.size), 100)
    shapes = {"constant": np.ones(ell.size), "half clustered": 1 + (ell / 3000) ** -1.2}
    for frequency_ghz in (95, 150):
        table = np.loadtxt(reference_data / f"agora/fl_agora_{frequency_ghz}_{frequency_ghz}.txt.gz")[:5000]
        shapes[f"Agora {frequency_ghz} GHz"] = np.interp(ell, table[:, 0], table[:, 1])
    return {name: constant * shape / shape[2950:3051].mean() for name, shape in shapes.items()}


def measure_score_changes(expansion, spectra):
    """Return the mean scores under each of `spectra` but the first, minus those under the first."""
    cmb_spectra = fiducial_spectra()._replace(fg=np.zeros(2))
    scores = []
    for seed in range(SKY_COUNT):
        cmb, _ = observe_patch(np.random.default_rng(seed), GRID.shape, 2.25, cmb_spectra, 1.3, 4.0, 2)
        foregrounds = [
            observe_foreground(np.random.default_rng([seed, 1]), GRID.shape, 2.25, spectrum, 1.3)
            for spectrum in spectra
        ]
        # The two signs cancel the foreground's chance correlation with the CMB and the noise.
        for sign in (1, -1):
            scores.append(
                [expansion.compute_score(data=cmb + sign * foreground) for foreground in foregrounds]
            )
    mean_scores = np.mean(scores, axis=0)
    return mean_scores[1:] - mean_scores[0]


@cache_on_disk
def measure_shifts(reference_data):
    """Return the TT and PP bins' shifts over their errors, and the errors, for a fitted and a fixed shape."""
    mask = source_mask(np.random.default_rng(0), GRID, 0.04)
    model = LensingModel(GRID, Instrument.spt3g(), mask=mask)
    data = model.simulate(jax.random.key(1))["data"]
    expansion = MUSE(model, num_sims=200, progress_bar=False).expand(jax.random.key(0), data)
    spectra = build_foreground_spectra(reference_data)
    score_changes = measure_score_changes(expansion, spectra.values())
    linear = expansion.linear_fit
    result = expansion.fit()
    parameters = pd.MultiIndex.from_arrays([result.element_sites, result.names], names=["site", "name"])
    sites = np.array(result.element_sites)

    shifts = {}
    errors = {}
    for variant, is_free in (("fitted", np.ones(sites.size, bool)), ("fixed", sites != "FG_shape")):
        block = np.ix_(is_free, is_free)
        weights = np.linalg.solve(linear.J[block], linear.H[block]).T
        covariance = np.linalg.inv(weights @ linear.H[block] + linear.prior_precision[block])
        error = pd.Series(np.sqrt(np.diag(covariance)), parameters[is_free])
        shift = pd.DataFrame(
            covariance @ weights @ score_changes[:, is_free].T, error.index, list(spectra)[1:]
        )
        shifts[variant] = shift.div(error, axis=0).loc[["A_TT", "A_PP"]]
        is_lensing = sites[is_free] == "A_PP"
        errors[variant] = error.droplevel("site")
        errors[variant]["mean A_PP"] = np.linalg.inv(covariance[np.ix_(is_lensing, is_lensing)]).sum() ** -0.5
    return shifts, pd.DataFrame(errors)


def test_bandpowers_are_insensitive_to_foreground_spectrum(reference_data):
    shifts, errors = measure_shifts(reference_data)
    print(errors.round(4).to_string())
    for variant, table in shifts.items():
        print(f"\nLargest shifts in sigma, {variant} shape:\n", table.abs().groupby("site").max())
    assert shifts["fitted"].abs().max(axis=None) < 0.3
    assert shifts["fixed"].abs().max().min() > 1
