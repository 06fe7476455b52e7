"""How often the HEALPix checks reject a valid map, and how often they accept an invalid one."""

from collections import Counter

import healpy
import numpy as np
import pytest
from healpix_skies import KINDS, compute_taper, compute_vectors, draw_field, draw_observation
from scipy import stats

from skymuse.analysis._settings.sphere import SphereSettings
from skymuse.analysis.sphere._field_settings import resolve_fields
from skymuse.analysis.sphere._inputs import read_fields
from skymuse.model import SphereMap
from skymuse.model._healpix_checks import check_map, check_mask, sample_taper

pytestmark = pytest.mark.validation
SKY_COUNT = 1200


def run_map_checks(kind, values, noise, mask):
    """Return the error or the cautions of a `SphereMap`, or "" if there are none."""
    try:
        return " ".join(SphereMap(kind, values, noise, mask=mask, convention="healpix").cautions)
    except ValueError as error:
        return f"rejected: {error}"


def test_valid_maps_are_accepted():
    """Each map has a nominal probability of 1e-3 of a reported outlier, and under 1e-4 of a rejection."""
    messages = {}
    map_count = 0
    for seed in range(SKY_COUNT):
        random = np.random.default_rng([1, seed])
        sky = draw_observation(random, int(random.choice([4, 8, 16, 32, 32, 64, 128])), KINDS[seed % 4])
        messages[seed] = run_map_checks(*sky)
        map_count += np.atleast_2d(sky.values).shape[0]
        if sky.kind == "temperature":
            # `ilc` has no noise map.
            try:
                cautions = check_map(sky.values, sky.mask >= 0.5, "the map", taper=sample_taper(sky.mask))
            except ValueError as error:
                cautions = [f"rejected: {error}"]
            messages[seed, "without noise"] = " ".join(cautions)
            map_count += 1
    false_positives = {key: message for key, message in messages.items() if message}
    print(f"\n{len(false_positives)} false positives in {map_count} maps", *false_positives.items(), sep="\n")
    assert not any(message.startswith("rejected") for message in false_positives.values())
    assert len(false_positives) <= stats.poisson.isf(1e-3, 1e-3 * map_count)


def test_footprints_in_any_orientation_are_accepted():
    """Check caps up to a hemisphere, and skies without a band of up to 45 degrees in half-width."""
    random = np.random.default_rng(0)
    for nside in random.choice([8, 16, 32], 500):
        axis = random.normal(size=3)
        height = axis @ compute_vectors(nside) / np.linalg.norm(axis)
        check_mask(height > random.uniform(0, 0.95), "the cap")
        check_mask(np.abs(height) > random.uniform(0, 0.7), "the cut sky")


@pytest.mark.parametrize("nside", [8, 16, 64])
def test_invalid_maps_are_detected(nside):
    """Require detection in 18 of 20 skies from nside 16, at a signal-to-noise of 10 in each pixel."""
    detections = Counter()
    height = np.abs(compute_vectors(nside)[2])
    for seed in range(20):
        random = np.random.default_rng([nside, seed])
        values = draw_field(random, nside) + 0.1 * random.normal(size=height.size)
        weights = compute_taper(height - 0.15, random.uniform(0.3, 0.7))
        spike = np.zeros(height.size)
        spike[random.integers(height.size)] = 15 * np.std(np.diff(values, 2)) / 2
        corruptions = {
            "weights given": (values * weights, weights, "multiplied"),
            "no mask given": (values * weights, None, "multiplied"),
            "support given": (values * weights, weights > 0, "multiplied"),
            "half-weight contour given": (values * weights, weights >= 0.5, "multiplied"),
            "nested map": (healpy.reorder(values, r2n=True), None, "NESTED"),
            "ring map": (healpy.reorder(values, n2r=True), None, "NESTED"),
            "nested mask": (values, healpy.reorder(weights, r2n=True), "NESTED"),
            "ring mask": (values, healpy.reorder(weights, n2r=True), "NESTED"),
            "inverted mask": (values, 1 - weights, "inverted"),
            "15 sigma pixel": (values + spike, None, "outlier"),
        }
        for name, (corrupted, mask, expected_text) in corruptions.items():
            detections[name] += expected_text in run_map_checks("temperature", corrupted, 0.1, mask)
    print(f"\nnside {nside}, of 20: {dict(detections)}")
    # Below nside 64 the contour has too few pixels: each has an error of 1.1 in log amplitude.
    expected = set(detections) - ({"half-weight contour given"} if nside < 64 else set())
    assert all(detections[name] >= 18 for name in (expected if nside > 8 else ["weights given"]))


@pytest.mark.parametrize(
    ("name", "mask", "unit"),
    [
        ("planck/map_smica_nside_128.fits", None, "uK"),
        ("planck/map_smica_nside_128.fits", "planck/com_mask_cutoff_0.9_nside_128.fits", "uK"),
        ("wmap/wmap_band_iqumap_r9_7yr_W_v4_udgraded32.fits", None, "mK"),
        ("wmap/wmap_band_iqumap_r9_7yr_W_v4_udgraded32_masked.fits", None, "mK"),
        (
            "wmap/wmap_band_iqumap_r9_7yr_W_v4_udgraded32.fits",
            "wmap/wmap_temperature_analysis_mask_r9_7yr_v4_udgraded32.fits",
            "mK",
        ),
    ],
)
def test_real_maps_are_accepted_and_their_corruptions_rejected(reference_data, name, mask, unit):
    flags = {"maps": [reference_data / name], "mask": mask and str(reference_data / mask), "unit": unit}
    fields, _ = read_fields(
        resolve_fields(SphereSettings.from_config(None, lmax=8, noise_per_pixel="1e-3", **flags))
    )
    print("", name, mask, *(caution for field in fields for caution in field.cautions), sep="\n")
    values, keep = fields[0].values[0], fields[0].is_observed
    assert "NESTED" in run_map_checks("temperature", healpy.reorder(values, r2n=True), 1.0, None)
    if mask:
        weights = np.clip(healpy.smoothing(keep.astype(float), fwhm=np.radians(6)), 0, 1)
        assert not run_map_checks("temperature", values, 1.0, weights).startswith("rejected")
        assert "multiplied" in run_map_checks("temperature", values * weights, 1.0, weights)
        assert "inverted" in run_map_checks("temperature", values, 1.0, ~keep)
        for direction in ("r2n", "n2r"):
            assert "NESTED" in run_map_checks(
                "temperature", values, 1.0, healpy.reorder(keep.astype(float), **{direction: True})
            )
