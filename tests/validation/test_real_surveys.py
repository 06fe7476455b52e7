"""Fit and null-test a survey from an independent simulator, with stripes, filtering and uneven depth."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
import pandas as pd
import pytest
from checkpoints import cache_on_disk
from commands import run_command, run_expecting_success
from scipy.stats import kstest
from surveys import BEAM_ARCMIN, LX_MIN, PIXEL_ARCMIN, Survey, read_spt3g_noise, write_survey
from unbiasedness import assert_unbiased

from skymuse.analysis._checks.verdict import PTE_THRESHOLD
from skymuse.inference import MUSE, NullTests, Result, compare_fits, mock_bias
from skymuse.inference._lensing.checks import decorrelate_band
from skymuse.model import FlatSky, Instrument, LensingModel, fiducial_spectra
from skymuse.model._geometry.filters import plane_table

pytestmark = pytest.mark.validation

KEY = jax.random.key(0)
GRID = FlatSky((200, 240), PIXEL_ARCMIN)
SKY_COUNT = 50
FAULTY_SKY_COUNT = 10
SIMULATIONS_PER_FIT = 50
REALISATION_COUNT = 400
# This moves A_TT by 7 standard errors of its mean over the mocks, which is 0.005.
MOCK_GAIN = 1.02
TRUTH = {"A_TT": 0.9, "A_PP": 1.25, "A_FG": 1.4}
SPECTRA = [amplitude * table for amplitude, table in zip(TRUTH.values(), fiducial_spectra(), strict=True)]


def build_survey(reference_data, **options):
    return Survey(GRID.shape, read_spt3g_noise(reference_data), **options)


@cache
def simulate_splits(reference_data, sky_index):
    survey = build_survey(reference_data)
    rng = np.random.default_rng([8, sky_index])
    return survey.draw_splits(rng, survey.draw_sky(rng, SPECTRA))


@cache_on_disk
def run_commands_on_sky(reference_data, sky_index):
    """Fit one sky with a white noise model and from its two splits, and check the second fit."""
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        splits = simulate_splits(reference_data, sky_index)
        input_arguments = write_survey(directory, build_survey(reference_data), splits)
        command = ["fit", *input_arguments, "--sims", SIMULATIONS_PER_FIT, "--seed", sky_index]
        white_fit = run_command(*command, "--noise-uk-arcmin", 4, "--out", directory / "white")
        run_expecting_success(*command, "--splits", directory / "split-*.fits", "--out", directory / "fit")
        run_command("check", directory / "fit")
        return {
            "is_white_rejected": white_fit.exit_code == 1
            and "cannot come from this model" in white_fit.stderr,
            "has_white_result": (directory / "white" / "result.nc").exists(),
            "result": replace(Result.load(directory / "fit" / "result.nc"), latents={}),
            "ptes": pd.read_csv(directory / "fit" / "checks.csv", index_col=0).pte.dropna(),
        }


@pytest.fixture(scope="module")
def command_outputs(reference_data):
    return [run_commands_on_sky(reference_data, sky_index) for sky_index in range(SKY_COUNT)]


def build_expansion(reference_data, simulation_count=REALISATION_COUNT, init=None, **model_options):
    """Return an expansion with a noise realisation for each simulation.

    It is at `init`, or else converged on one further sky.
    """
    survey = build_survey(reference_data)
    rng = np.random.default_rng(9)
    instrument = Instrument(
        beam_arcmin=BEAM_ARCMIN,
        transfer=plane_table(GRID, survey.transfer),
        noise_realisations=np.array([survey.draw_noise(rng) for _ in range(simulation_count)]),
    )
    model = LensingModel(GRID, instrument, **{"mask": survey.mask, "lx_min": LX_MIN} | model_options)
    pixels = simulate_splits(reference_data, SKY_COUNT).mean(axis=0)
    muse = MUSE(model, num_sims=simulation_count, init=init, progress_bar=False)
    return (muse.expand if init else muse.converge)(KEY, data=pixels)


def simulate_faulty_splits(reference_data, test_name, sky_index):
    """Return splits with the systematic error that the null test `test_name` should detect."""
    survey = build_survey(reference_data)
    rng = np.random.default_rng([10, sky_index])
    sky = survey.draw_sky(rng, SPECTRA, rotation=0.4 if test_name == "curl" else 0.0)
    splits = survey.draw_splits(rng, sky)
    match test_name:
        case "power by multipole":
            y, x = np.indices(GRID.shape)
            for angle, phase in rng.uniform(0, 2 * np.pi, (2, 30)).T:
                splits += 0.7 * np.cos(1.65 * (x * np.cos(angle) + y * np.sin(angle)) + phase)
        case "MUSE - quadratic":
            splits = build_survey(reference_data, stripes=5000.0).draw_splits(rng, sky)
        case "power by direction":
            splits = build_survey(reference_data, stripes=2500.0).draw_splits(rng, sky)
        case "power by place":
            splits = build_survey(reference_data, contrast=1 / 6).draw_splits(rng, sky)
        case "split difference: sky":
            splits += np.array([0.03, -0.03])[:, None, None] * sky
        case "split difference: lensing":
            splits[0] += (rng.uniform(size=GRID.shape) < 0.002) * rng.choice([-100, 100], GRID.shape)
        case "split difference: power":
            splits = sky + 1.1 * (splits - sky)
    return splits


@cache_on_disk
def analyse_with_realisations(reference_data):
    """Fit and null-test the clean and the faulty skies, with one set of simulations."""
    expansion = build_expansion(reference_data)
    null_tests = NullTests(expansion)

    def compute_ptes(splits):
        pixels = splits.mean(axis=0)
        tests = null_tests.of_map(pixels) + null_tests.of_splits(splits, data=pixels)
        return {test.name: test.pte for test in tests}

    clean_splits = [simulate_splits(reference_data, sky_index) for sky_index in range(SKY_COUNT)]
    clean_ptes = pd.DataFrame(map(compute_ptes, clean_splits))
    faulty_ptes = {
        test_name: [
            compute_ptes(simulate_faulty_splits(reference_data, test_name, sky_index))[test_name]
            for sky_index in range(FAULTY_SKY_COUNT)
        ]
        for test_name in clean_ptes
    }
    maps = [splits.mean(axis=0) for splits in clean_splits]
    truth = {site: TRUTH[site] for site in ("A_TT", "A_PP")}
    return {
        "results": [replace(expansion.fit(data=pixels), latents={}) for pixels in maps],
        "clean_ptes": clean_ptes,
        "faulty_ptes": pd.DataFrame(faulty_ptes),
        "mock_biases": [
            mock_bias(expansion, [gain * pixels for pixels in maps], truth) for gain in (1, MOCK_GAIN)
        ],
    }


@cache_on_disk
def compare_analysis_variants(reference_data):
    """Return the PTEs of the differences from fits with a lower lmax and with half the area.

    The second value is the PTE of the area comparison for a map with a gain error of 10% in that half.
    """
    half_mask = build_survey(reference_data).mask * (np.arange(GRID.shape[1]) < 140)
    baseline = build_expansion(reference_data, 200, TRUTH)
    variants = {
        # At another expansion point, the simulations of the low TT bins would differ more than the data do.
        "lmax": build_expansion(reference_data, 200, TRUTH, lmax=2400),
        "mask": build_expansion(reference_data, 200, mask=half_mask),
    }
    rows = []
    for sky_index in range(SKY_COUNT):
        pixels = simulate_splits(reference_data, sky_index).mean(axis=0)
        baseline_result = baseline.fit(data=pixels)
        rows.append(
            {
                f"{variant}: {test.name}": test.pte
                for variant, expansion in variants.items()
                for test in compare_fits(baseline_result, expansion.fit(data=pixels)).tests
            }
        )
    miscalibrated = pixels * np.where(half_mask > 0, 1.1, 1)
    difference = compare_fits(baseline.fit(data=miscalibrated), variants["mask"].fit(data=miscalibrated))
    return pd.DataFrame(rows), difference.tests[0].pte


@cache_on_disk
def compare_bands(reference_data):
    """Return the PTEs of the differences between fits of two maps of one sky with independent noise."""
    survey = build_survey(reference_data)
    splits = simulate_splits(reference_data, 0)
    instrument = Instrument(
        beam_arcmin=BEAM_ARCMIN, transfer=plane_table(GRID, survey.transfer), splits=splits
    )
    model = LensingModel(GRID, instrument, mask=survey.mask, lx_min=LX_MIN)
    expansions = []
    for simulator in (None, decorrelate_band(model, 1.0)):
        muse = MUSE(model, num_sims=200, init=TRUTH, simulator=simulator, progress_bar=False)
        expansions.append(muse.expand(KEY, data=splits.mean(axis=0)))
    rng = np.random.default_rng(11)
    rows = []
    for _ in range(SKY_COUNT):
        sky = survey.draw_sky(rng, SPECTRA)
        results = [expansion.fit(data=sky + survey.draw_noise(rng)) for expansion in expansions]
        rows.append(
            {f"band: {test.name}": test.pte for test in compare_fits(*results, ("A_TT", "A_PP")).tests}
        )
    return pd.DataFrame(rows)


def assert_uniform_columns(title, ptes):
    """Check that each column of `ptes` is uniform, with a Bonferroni correction."""
    ks_p_values = ptes.apply(lambda column: kstest(column, "uniform").pvalue)
    summary = pd.DataFrame({"mean": ptes.mean(), "minimum": ptes.min(), "KS p": ks_p_values})
    print(f"\n{title}\n{summary.round(4)}")
    assert ks_p_values.min() > 0.01 / len(ks_p_values)
    assert summary["minimum"].min() > 0.01 / ptes.size


def test_fits_from_splits_are_unbiased(command_outputs):
    results = [output["result"] for output in command_outputs]
    assert_unbiased("From splits", results, TRUTH, SKY_COUNT * SIMULATIONS_PER_FIT)


def test_fits_from_noise_realisations_are_unbiased(reference_data):
    results = analyse_with_realisations(reference_data)["results"]
    assert_unbiased("From realisations", results, TRUTH, REALISATION_COUNT)


def test_white_noise_model_is_rejected(command_outputs):
    assert sum(output["is_white_rejected"] for output in command_outputs) == SKY_COUNT
    assert not any(output["has_white_result"] for output in command_outputs)


def test_clean_skies_have_uniform_ptes(reference_data, command_outputs):
    assert_uniform_columns(
        "From `skymuse check`", pd.DataFrame([output["ptes"] for output in command_outputs])
    )
    assert_uniform_columns("With realisations", analyse_with_realisations(reference_data)["clean_ptes"])


def test_each_null_test_detects_its_systematic_error(reference_data):
    ptes = analyse_with_realisations(reference_data)["faulty_ptes"]
    print(f"\nLargest PTE of {FAULTY_SKY_COUNT} faulty skies\n{ptes.max()}")
    assert (ptes < PTE_THRESHOLD).all(axis=None)


def test_mock_bias_detects_gain_error(reference_data):
    clean, miscalibrated = analyse_with_realisations(reference_data)["mock_biases"]
    print(f"\n{clean.table.round(3)}")
    print([(test.name, test.pte) for test in clean.tests + miscalibrated.tests])
    assert min(test.pte for test in clean.tests) > PTE_THRESHOLD
    ptes = {test.name: test.pte for test in miscalibrated.tests}
    assert ptes["mock amplitude: A_TT"] < ptes["mocks: A_TT"] < PTE_THRESHOLD
    result = analyse_with_realisations(reference_data)["results"][0]
    temperature_names = np.compress(np.equal(result.element_sites, "A_TT"), result.names)
    ratio = miscalibrated.table["mean"] / clean.table["mean"]
    np.testing.assert_allclose(ratio[temperature_names], MOCK_GAIN**2, atol=0.003)


def test_differences_between_analysis_variants_have_uniform_ptes(reference_data):
    clean_ptes, miscalibrated_pte = compare_analysis_variants(reference_data)
    assert_uniform_columns("Differences", clean_ptes)
    assert miscalibrated_pte < PTE_THRESHOLD


def test_differences_between_bands_have_uniform_ptes(reference_data):
    assert_uniform_columns("Bands", compare_bands(reference_data))
