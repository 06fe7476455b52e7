"""3x2pt skies from direct integrals and healpy, through `skymuse sphere` and `skymuse cosmology`."""

import json
import time
from itertools import combinations_with_replacement

import healpy
import jax
import numpy as np
import pandas as pd
import pytest
from checkpoints import cache_on_disk, create_cache_directory
from commands import run_command, run_expecting_success
from galaxy_surveys import GalaxySample, draw_survey_maps, integrate_survey_spectra
from posteriors import simulate_full_sky_result
from scipy import stats
from spheres import build_band_mask
from theories import REDSHIFTS, compute_cobaya_log_likelihood, compute_galaxy_counts, write_redshifts

from skymuse.analysis.cosmology.inputs import read_bandpowers
from skymuse.inference import Likelihood
from skymuse.model.cosmology import Component, Theory

pytestmark = pytest.mark.validation
SKY_COUNT = 10
NSIDE = 16
LMAX = 40
SIGMA_8, OMEGA_CDM, ALIGNMENT_AMPLITUDE, ALIGNMENT_SLOPE = 0.66, 0.33, 1.5, 1.0
# Each source bin's redshift shift and shear calibration, which are about one sigma of their priors.
SOURCE_ERRORS = [(0.018, 0.005), (-0.015, -0.008), (0.011, 0.006), (-0.017, -0.004)]
# Each lens bin's mean redshift, width, galaxies per square arcmin, shift, bias and magnification.
LENS_BINS = [
    (0.30, 0.06, 0.15, 0.007, 1.5, -1.0),
    (0.62, 0.07, 0.11, -0.005, 1.8, 1.5),
    (0.46, 0.06, 0.11, -0.006, 1.7, -1.0),
    (0.77, 0.07, 0.15, 0.004, 1.8, 2.0),
    (0.89, 0.08, 0.11, 0.007, 1.9, 2.0),
    (1.05, 0.09, 0.10, -0.007, 2.0, 2.5),
]


def build_samples(reference_data, lens_count):
    """Return the lens bins and DES Y3's four source bins, by the names of their components."""
    z, *source_counts = np.loadtxt(reference_data / "shear" / "desy3_nz.txt", unpack=True)
    samples = {
        f"D{number}": GalaxySample(z, np.exp(-(((z - mean) / width) ** 2) / 2), *others)
        for number, (mean, width, *others) in enumerate(LENS_BINS[:lens_count], 1)
    }
    for number, (counts, (shift, calibration)) in enumerate(
        zip(source_counts, SOURCE_ERRORS, strict=True), 1
    ):
        samples[f"E{number}"] = GalaxySample(z, counts, 1.47, shift, shear_calibration=calibration)
    return samples


@cache_on_disk
def compute_true_spectra(reference_data, lens_count):
    """Return C_l with shape (3 nside, fields, fields), and Omega_m."""
    return integrate_survey_spectra(
        list(build_samples(reference_data, lens_count).values()),
        3 * NSIDE - 1,
        SIGMA_8,
        ALIGNMENT_AMPLITUDE,
        ALIGNMENT_SLOPE,
        omch2=OMEGA_CDM * 0.6732117**2,
        halofit_version="mead2020_feedback",
        HMCode_logT_AGN=7.9,
    )


def measure_sky(directory, samples, spectra, seed):
    """Return the output directory of `skymuse sphere` for one sky, which is computed once."""
    output_directory = directory / f"sphere-{seed}"
    if (output_directory / "bandpowers.npz").exists():
        return output_directory
    healpy.write_map(directory / "mask.fits", build_band_mask(NSIDE, 0.5), dtype=np.uint8, overwrite=True)
    maps = draw_survey_maps(np.random.default_rng([len(samples), seed]), spectra, samples.values(), NSIDE)
    paths = [directory / f"{name}.fits" for name in samples]
    for path, (values, _) in zip(paths, maps, strict=True):
        names = ["density"] if values.ndim == 1 else ["g1", "g2"]
        healpy.write_map(path, values, dtype=float, column_names=names, overwrite=True)
    start = time.process_time()
    run_expecting_success(
        "sphere",
        *paths,
        f"--mask={directory / 'mask.fits'}",
        f"--noise-per-pixel={','.join(str(rms) for _, rms in maps)}",
        *f"--convention=healpix --pixel-window=none --lmax={LMAX} --bins=2,14,22,29,35,41".split(),
        *f"--outputs=bandpowers --seed={seed} --overwrite".split(),
        f"--out={output_directory}",
    )
    print(f"Sky {seed}: {time.process_time() - start:.0f} CPU seconds", flush=True)
    return output_directory


def sample_parameters(directory, samples, results, name, *flags):
    """Return parameters.csv and cosmology.json of `skymuse cosmology`, which is run once."""
    if not (directory / name / "cosmology.json").exists():
        lines = ["[redshifts]", *(f'{field} = "{field}.txt"' for field in samples), "[parameters]"]
        lines += ["sigma_8 = {min = 0.4, max = 1.2}", "Omega_cdm = {min = 0.1, max = 0.7}"]
        lines += [f"bias_{field} = {{min = 0.8, max = 3}}" for field in samples if field.startswith("D")]
        (directory / "run.toml").write_text("\n".join(lines))
        for field, sample in samples.items():
            np.savetxt(directory / f"{field}.txt", np.transpose([sample.redshifts, sample.counts]))
        start = time.process_time()
        arguments = ["--config", directory / "run.toml", "--out", directory / name, "--overwrite", *flags]
        print(run_command("cosmology", *results, *arguments).output)
        print(f"{name}: {time.process_time() - start:.0f} CPU seconds", flush=True)
    checks = json.loads((directory / name / "cosmology.json").read_text())
    return pd.read_csv(directory / name / "parameters.csv", index_col=0), checks


def compute_pulls(table, omega_m):
    """Return the posterior means' offsets from the truth, in standard deviations."""
    truth = pd.Series(
        {"S_8": SIGMA_8 * (omega_m / 0.3) ** 0.5, "Omega_m": omega_m, "A_IA": ALIGNMENT_AMPLITUDE}
    )
    pulls = ((table["mean"] - truth) / table.sd).dropna()
    print(f"Truth {truth.round(4).to_dict()}; pulls {pulls.round(2).to_dict()}")
    return pulls


@pytest.mark.parametrize(
    ("lens_count", "sky_count"), [(2, SKY_COUNT), (6, 1)], ids=["ten skies", "ten fields"]
)
def test_surveys_recover_their_cosmology(reference_data, lens_count, sky_count):
    """One run takes all the skies, so its errors are standard errors."""
    directory = create_cache_directory(f"3x2pt-{lens_count}")
    samples = build_samples(reference_data, lens_count)
    spectra, omega_m = compute_true_spectra(reference_data, lens_count)
    results = [measure_sky(directory, samples, spectra, seed) for seed in range(sky_count)]

    tables = {a + b: spectra[:, i, j] for i, a in enumerate(samples) for j, b in enumerate(samples)}
    with jax.enable_x64(True):
        measurements = list(map(read_bandpowers, results))
        chi_squared = Likelihood(measurements).compute_chi_squared(tables)
    bandpower_count = sum(measurement.estimate.size for measurement in measurements)
    print(f"Against the true spectra: chi2 {chi_squared:.0f} for {bandpower_count}", flush=True)
    assert 0.001 < stats.chi2.sf(chi_squared, bandpower_count) < 0.999

    table, checks = sample_parameters(directory, samples, results, "default")
    print(checks)
    assert compute_pulls(table, omega_m).abs().max() < 3
    assert not checks["faults"]
    if sky_count > 1:
        # The test can fail: the skies exclude Planck's S_8, and a theory without systematic effects.
        assert abs(table["mean"]["S_8"] - 0.832) > 3 * table.sd["S_8"]
        table, checks = sample_parameters(directory, samples, results, "none", "--systematics=none")
        assert compute_pulls(table, omega_m).abs().max() > 3 or checks["faults"]


def test_cmb_lensing_separates_galaxy_bias_from_sigma_8(tmp_path, float64):
    """The spectra are skymuse's own, so this tests the commands. `test_theory.py` compares them with CCL."""
    kinds = {"K": "convergence", "D": "density"}
    components = map(Component._make, kinds.items())
    pairs = {a.name + b.name: (a, b) for a, b in combinations_with_replacement(components, 2)}
    truth = {"sigma_8": 0.7, "bias_D": 1.6}
    theory = Theory(pairs, 200, {"D": (REDSHIFTS, compute_galaxy_counts(0.9))})
    spectra = theory(truth)
    matrices = np.transpose([[spectra["KK"], spectra["KD"]], [spectra["KD"], spectra["DD"]]])
    signal = matrices[40:200].reshape(-1, 8, 2, 2).mean(axis=1)
    random = np.random.default_rng(0)
    posterior, _ = simulate_full_sky_result(random, kinds, signal, [1e-7, 1e-7], np.arange(40, 201, 8))
    posterior.save(tmp_path / "result.nc")
    write_redshifts(tmp_path / "lenses.txt", 0.9)
    (tmp_path / "run.toml").write_text(
        'results = "."\nsystematics = "none"\nmin_ess = 300\n[redshifts]\nD = "lenses.txt"\n[parameters]\n'
        "sigma_8 = {min = 0.5, max = 1.1}\nbias_D = {min = 0.8, max = 3}\n"
    )
    for command in ("cosmology", "export"):
        run_expecting_success(command, "--config", tmp_path / "run.toml", "--out", tmp_path / command)
    table = pd.read_csv(tmp_path / "cosmology" / "parameters.csv", index_col=0).loc[list(truth)]
    print(table)
    assert np.all(np.abs(table["mean"] - list(truth.values())) < 3 * table.sd)
    assert table.sd["sigma_8"] < 0.01
    expected = float(Likelihood(read_bandpowers(tmp_path)).log_prob(spectra))
    assert compute_cobaya_log_likelihood(tmp_path / "export", **truth) == pytest.approx(expected, abs=0.1)
