"""The null tests of a polarised fit: uniform PTEs on valid skies, and a fault that each one detects."""

from collections import defaultdict
from functools import cache

import jax
import numpy as np
import pytest
from independent import ARCMIN, compute_multipoles, draw_gaussian_map, draw_source_mask
from pixell import enmap
from polarised_checks import BEAM_ARCMIN, PIXEL_ARCMIN, build_spectra, rotate_polarisation
from polarised_skies import build_patch_wcs, draw_flat_patch, observe_sky
from scipy import fft, ndimage
from scipy.stats import kstest

from skymuse.analysis._checks.verdict import PTE_THRESHOLD
from skymuse.inference import MUSE, NullTests, mock_bias
from skymuse.model import Bins, Instrument, InstrumentPriors, LensingModel

pytestmark = pytest.mark.validation

SHAPE = (96, 96)
NOISE_UK_ARCMIN = 2.0
ANGLE_DEG, LEAKAGE = 2.0, 0.005
SKY_COUNT, FAULTY_SKY_COUNT = 40, 3
LY, LX = compute_multipoles(SHAPE, PIXEL_ARCMIN * ARCMIN)
ELL = np.hypot(LY, LX)
# The rms of each Stokes parameter's noise in a pixel.
NOISE_RMS = NOISE_UK_ARCMIN / PIXEL_ARCMIN * np.sqrt([1, 2, 2])[:, None, None]


@cache
def build_model():
    """Return a model whose Q and U refer to north, which is up to 8 degrees from the grid's axis."""
    return LensingModel(
        enmap.zeros(SHAPE, build_patch_wcs(SHAPE, PIXEL_ARCMIN, (0, -75))),
        Instrument(NOISE_UK_ARCMIN, BEAM_ARCMIN),
        stokes="TQU",
        stokes_frame="north",
        curved=False,
        mask=draw_source_mask(np.random.default_rng(0), SHAPE, 0.02),
        bins=Bins(tt=(200, 1200, 3000), pp=(20, 400, 3000), fg=(200, 3000)),
        foreground_shape="fixed",
        instrument_priors=InstrumentPriors(leakage=0.01),
    )


@cache
def draw_sky(seed):
    return draw_flat_patch(np.random.default_rng([1, seed]), SHAPE, PIXEL_ARCMIN, build_spectra())


def observe_map(seed, angle_deg=ANGLE_DEG, leakage=LEAKAGE, noise_uk_arcmin=NOISE_UK_ARCMIN):
    """Return a map with Q and U along the grid's axes."""
    random = np.random.default_rng([2, seed])
    return observe_sky(random, draw_sky(seed), PIXEL_ARCMIN, BEAM_ARCMIN, noise_uk_arcmin, angle_deg, leakage)


def rotate_to_north(pixels):
    return build_model().observation.rotate_from_grid(pixels)


@cache
def build_expansion():
    initial = {"polarisation_angle_deg": ANGLE_DEG, "leakage": np.array([LEAKAGE, 0])}
    muse = MUSE(build_model(), num_sims=80, init=initial, progress_bar=False)
    return muse.expand(jax.random.key(0), data=rotate_to_north(observe_map(0)))


@cache
def build_null_tests():
    return NullTests(build_expansion())


def compute_map_ptes(pixels):
    return {test.name: test.pte for test in build_null_tests().of_map(rotate_to_north(pixels))}


def compute_split_ptes(seed, corrupt=lambda split, _: split):
    """Return the PTEs of two splits, the first of which goes through `corrupt`."""
    random = np.random.default_rng([3, seed])
    splits = observe_map(seed, noise_uk_arcmin=0) + 2**0.5 * NOISE_RMS * random.normal(size=(2, 3, *SHAPE))
    splits = rotate_to_north(np.stack([corrupt(splits[0], random), splits[1]]))
    return {test.name: test.pte for test in build_null_tests().of_splits(splits, data=splits.mean(axis=0))}


def test_ptes_of_valid_skies_are_uniform():
    """Each sky's angle and leakage are a few error bars from those of the simulations."""
    random = np.random.default_rng(4)
    ptes = defaultdict(list)
    for seed in range(SKY_COUNT):
        pixels = observe_map(seed, random.normal(ANGLE_DEG, 0.3), random.normal(LEAKAGE, 0.001))
        for name, pte in (compute_map_ptes(pixels) | compute_split_ptes(seed)).items():
            ptes[name].append(pte)
    uniformity = {name: kstest(values, "uniform").pvalue for name, values in ptes.items()}
    for name, values in ptes.items():
        print(
            f"\n{name}: KS p {uniformity[name]:.2g}, mean {np.mean(values):.2f}, least {min(values):.2g}",
            end="",
        )
    assert len(ptes) == 17
    # A chance of 1% for all tests together, and of 0.5% for more than three failures where 0.7 are expected.
    assert min(uniformity.values()) > 0.01 / len(ptes)
    assert np.sum(np.less(list(ptes.values()), PTE_THRESHOLD)) <= 3


def filter_map(pixels, response):
    return fft.irfft2(fft.rfft2(pixels) * response, SHAPE)


def add_polarisation(pixels, q, u):
    return pixels + np.stack([np.zeros(SHAPE), q, u])


def add_b_modes(pixels, b_map):
    angle = 2 * np.arctan2(LX, LY)
    return add_polarisation(pixels, filter_map(b_map, -np.sin(angle)), filter_map(b_map, np.cos(angle)))


def add_line(pixels, random):
    return add_polarisation(pixels, *filter_map(random.normal(0, 4, (2, *SHAPE)), np.abs(ELL - 2450) < 50))


def add_stripes(pixels, random):
    return add_polarisation(pixels, *filter_map(random.normal(0, 4, (2, *SHAPE)), np.abs(LX) < 150))


def add_shallow_half(pixels, random):
    return add_polarisation(pixels, *random.normal(0, 2, (2, *SHAPE)) * (np.arange(SHAPE[1]) < 48))


def rotate_small_scales(pixels, _):
    return pixels + filter_map(rotate_polarisation(pixels, 4) - pixels, ELL > 1000)


def add_curl(pixels, random):
    """Displace the map by a curl of 2 arcmin rms."""
    potential = filter_map(random.normal(size=SHAPE), (ELL < 500) / np.maximum(ELL, 100))
    shifts = np.stack([filter_map(potential, 1j * LX), filter_map(potential, -1j * LY)])
    positions = np.indices(SHAPE) + shifts * 2 / PIXEL_ARCMIN / np.sqrt(2 * np.mean(shifts**2))
    return np.stack([ndimage.map_coordinates(plane, positions, order=5, mode="reflect") for plane in pixels])


def add_lensing_like_noise(pixels, random):
    """Add Gaussian B modes with about twice the power of lensing's, which MUSE counts as lensing."""
    spectrum = 4e-6 / (1 + (np.arange(4000) / 1100) ** 3)
    return add_b_modes(pixels, draw_gaussian_map(random, SHAPE, PIXEL_ARCMIN * ARCMIN, spectrum))


def add_glitches(split, random):
    return add_polarisation(split, *60 * (random.random((2, *SHAPE)) < 0.002))


MAP_FAULTS = {
    "power by multipole: B": add_line,
    "power by direction: B": add_stripes,
    "power by place: B": add_shallow_half,
    "EB": rotate_small_scales,
    # An elliptical beam leaks the second derivatives of T, and here 1% of it at l = 1000.
    "TB": lambda pixels, _: add_b_modes(
        pixels, filter_map(pixels[0], 0.01 * (ELL / 1000) ** 2 * (ELL < 3000))
    ),
    "leakage from T": lambda pixels, _: add_polarisation(
        pixels, filter_map(pixels[0], 0.02 * (ELL > 1200)), 0 * pixels[0]
    ),
    "curl": add_curl,
    "MUSE - quadratic": add_lensing_like_noise,
}
SPLIT_FAULTS = {
    "angle": ("sky", lambda split, _: rotate_polarisation(split, 3)),
    "efficiency": ("sky", lambda split, _: split * np.reshape([1, 1.1, 1.1], (3, 1, 1))),
    "leakage": ("sky", lambda split, _: add_polarisation(split, 0 * split[0], 0.005 * split[0])),
    "glitches": ("lensing", add_glitches),
    "noise": ("power", lambda split, random: add_polarisation(split, *random.normal(0, 1.5, (2, *SHAPE)))),
}


@pytest.mark.parametrize("name", MAP_FAULTS)
def test_fault_in_map_is_detected(name):
    ptes = [
        compute_map_ptes(MAP_FAULTS[name](observe_map(seed), np.random.default_rng([5, seed])))[name]
        for seed in range(FAULTY_SKY_COUNT)
    ]
    print(f"\n{name}: largest PTE {max(ptes):.1g}")
    assert max(ptes) < PTE_THRESHOLD


@pytest.mark.parametrize("fault", SPLIT_FAULTS)
def test_fault_in_split_is_detected(fault):
    name, corrupt = SPLIT_FAULTS[fault]
    ptes = [
        compute_split_ptes(seed, corrupt)[f"split difference: {name}"] for seed in range(FAULTY_SKY_COUNT)
    ]
    print(f"\n{fault}: largest PTE {max(ptes):.1g}")
    assert max(ptes) < PTE_THRESHOLD


@pytest.mark.parametrize("efficiency", [1.0, 1.03])
def test_mocks_without_angle_or_leakage_fail_only_with_wrong_efficiency(efficiency):
    factors = np.reshape([1, efficiency, efficiency], (3, 1, 1))
    mocks = [rotate_to_north(factors * observe_map(seed, 0, 0)) for seed in range(SKY_COUNT)]
    table, tests = mock_bias(build_expansion(), mocks, dict.fromkeys(("A_TT", "A_PP", "A_EE", "A_TE"), 1.0))
    print(f"\n{table.round(3).to_string()}\n", {test.name: f"{test.pte:.2g}" for test in tests})
    failures = [test.name for test in tests if test.pte < PTE_THRESHOLD]
    # The scatter of 40 mocks is known to 11%, and the error bar from 80 simulations to 8%.
    assert np.all(np.abs(np.log(table.scatter_over_error_bar)) < 3.5 * np.hypot(0.11, 0.08))
    assert abs(table["mean"]["polarisation_angle_deg"]) < 4 * table.bias_error["polarisation_angle_deg"]
    assert failures == [] if efficiency == 1 else "mocks: A_EE" in failures
