"""The table of a default run on masked skies, against the spectra that healpy simulated them from."""

import healpy
import jax
import numpy as np
import pandas as pd
import pytest
from checkpoints import cache_on_disk
from scipy import stats
from spheres import build_band_mask

from skymuse.inference import Almanac
from skymuse.model import SphereMap, SphereModel

pytestmark = [pytest.mark.validation, pytest.mark.usefixtures("float64")]
SKY_COUNT = 40
# By case: nside, lmax, the half-width of the masked band in sin(latitude), and the beam's width in degrees.
# The beam attenuates every spectrum from far above the noise to about its level, or below.
SURVEYS = {"temperature": (16, 32, 0.3, 8), "iqu": (8, 19, 0.3, 12), "shear": (16, 32, 0.4, 8)}


def compute_true_spectra(case, ell):
    """Return C_l (multipole, component, component), without a bin's default slope, and each field's N_l."""
    ell = np.maximum(ell, 2)[:, None, None]
    tt = 2 * np.pi * 900 * (1 + ell / 60) / (ell * (ell + 1))
    if case == "temperature":
        return tt, [0.15]
    if case == "iqu":
        # EE approximates the CMB's, including the reionisation bump.
        ee = 0.032 * np.exp(-0.65 * (ell - 2)) + 1.3e-4
        te = 0.4 * np.sqrt(tt * ee)
        zero = np.zeros_like(tt)
        return np.block([[tt, te, zero], [te, ee, zero], [zero, zero, zero]]), [0.8, 1e-5]
    pattern = np.array([[1, 0, 1.45, 0], [0, 0, 0, 0], [1.45, 0, 3.3, 0], [0, 0, 0, 0]])
    return pattern * 1.2e-8 * (ell / 10) ** -0.8, [7e-10, 7e-10]


def simulate_maps(case, seed):
    """Return the `SphereMap` objects of one masked sky with inhomogeneous noise."""
    nside, _, half_width, beam_degrees = SURVEYS[case]
    band_limit = 3 * nside - 1
    spectra, noise_powers = compute_true_spectra(case, np.arange(band_limit + 1))
    spectra[:2] = 0
    component_count = spectra.shape[1]
    mask = build_band_mask(nside, half_width)
    y = healpy.pix2vec(nside, np.arange(12 * nside**2))[1]
    # healpy draws from NumPy's global generator.
    np.random.seed([list(SURVEYS).index(case), seed])
    # Its Cholesky factorisation needs a positive definite matrix.
    spectra += 1e-12 * min(noise_powers) * np.eye(component_count)
    alm = list(np.atleast_2d(healpy.synalm(list(spectra[:, *np.triu_indices(component_count)].T), new=False)))
    kinds = {"temperature": ["temperature"], "iqu": ["temperature", "polarisation"], "shear": ["shear"] * 2}
    beams = healpy.gauss_beam(np.radians(beam_degrees), band_limit, pol=True)
    maps = []
    for kind, noise_power in zip(kinds[case], noise_powers, strict=True):
        if kind == "temperature":
            values = healpy.alm2map(healpy.almxfl(alm.pop(0), beams[:, 0]), nside)
        else:
            pair = [healpy.almxfl(alm.pop(0), beams[:, 1]) for _ in "EB"]
            values = np.array(healpy.alm2map_spin(pair, nside, 2, band_limit))
        rms = np.sqrt(noise_power / healpy.nside2pixarea(nside)) * (1 + 0.2 * y)
        values += rms * np.random.normal(size=values.shape)
        options = {"beam_arcmin": 60 * beam_degrees, "pixel_window": False, "convention": "healpix"}
        maps.append(SphereMap(kind, values, rms, mask=mask, **options))
    return maps


def sample_sky(case, seed):
    """Return the summary of one run, with the truth binned as docs/sphere.md prescribes."""
    model = SphereModel(simulate_maps(case, seed), SURVEYS[case][1])
    posterior = Almanac(model, progress_bar=False).run(jax.random.key(seed))
    ell = np.arange(model.lmax + 1)
    shapes = np.sqrt(model.shapes[:, :, None] * model.shapes[:, None])
    weighted = (2 * ell + 1)[:, None, None] * compute_true_spectra(case, ell)[0] / shapes
    truth = np.add.reduceat(weighted, model.edges[:-1]) / np.diff(model.edges**2)[:, None, None]
    truth = (truth * shapes[model.ell])[:, *np.triu_indices(len(model.components))]
    diagnostics = {name: posterior.diagnostics()[name] for name in ("converged", "divergences", "draws")}
    return posterior.summary().assign(truth=truth.T.ravel(), seed=seed, **diagnostics)


@cache_on_disk
def sample_skies(case, first_seed):
    """Sample ten skies in one call, so that they share compiled code."""
    return pd.concat(sample_sky(case, seed) for seed in range(first_seed, first_seed + 10))


def compute_scores(rows):
    """Return the 68% intervals' coverage and the mean z-score, with standard errors clustered by sky."""
    offsets = rows["median"] - rows.truth
    # Each offset is divided by the error bar on the side of the truth.
    z_scores = offsets / np.where(offsets > 0, rows["median"] - rows.q16, rows.q84 - rows["median"])
    values = pd.DataFrame({"coverage": z_scores.abs() < 1, "z_score": z_scores}).astype(float)
    means = values.mean()
    errors = np.sqrt(((values - means).groupby(rows.seed).sum() ** 2).sum()) / len(rows)
    return pd.concat([means, errors.add_suffix("_error"), pd.Series({"row_count": len(rows)})])


def check_calibration(table):
    """Assert the coverage of the intervals and of the upper limits in `table`."""
    table = table.reset_index(drop=True)
    measured, limits = table[table.upper_limit.isna()], table[table.upper_limit.notna()]
    is_auto = measured.spectrum.str.fullmatch(r"(.+)\1")
    groups = {"all": measured, "not zero": measured[measured.truth != 0]}
    scores = pd.DataFrame(
        {
            name: compute_scores(rows)
            for name, rows in (groups | dict(list(measured.groupby("spectrum")))).items()
        }
    ).T
    limit_coverage = np.mean(limits.truth.abs() < limits.upper_limit)
    false_detection_count = np.sum(is_auto & (measured.truth == 0))
    print(f"\n{scores.round(3)}\n{len(limits)} limits cover {limit_coverage:.1%}")
    print(f"{false_detection_count} auto spectra of 0 are given as measured")
    assert table.converged.all()
    for name in groups:
        assert 0.61 < scores.coverage[name] < 0.75 and abs(scores.z_score[name]) < 0.2
    # The calibration must not come from giving limits instead of measurements.
    assert len(groups["not zero"]) > 0.6 * np.sum(table.truth != 0)
    assert np.sum(limits.truth.abs() > limits.upper_limit) <= stats.binom.isf(0.001, len(limits), 0.05)
    assert false_detection_count <= 0.01 * len(limits)


@pytest.mark.parametrize("case", SURVEYS)
def test_default_intervals_cover_the_truth(case):
    check_calibration(pd.concat(sample_skies(case, seed) for seed in range(0, SKY_COUNT, 10)))
