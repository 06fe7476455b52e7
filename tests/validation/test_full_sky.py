"""Test the pipeline from HEALPix maps to bandpowers, at nside 2048.

Set PATCH_DEG2=1500 for the patch area of Doohan et al., which takes an hour more on two cores.
"""

import os
import tomllib
from contextlib import chdir
from dataclasses import replace

import healpy
import jax
import numpy as np
import pandas as pd
import pytest
from checkpoints import VALIDATION_DIRECTORY, cache_on_disk, compute_source_hash
from commands import run_expecting_success
from manual import read_code_blocks, read_commands

from skymuse.analysis._healpix.files import read_mask, read_weighted_sum
from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._ilc.bands import Bands, read_covariance
from skymuse.analysis._ilc.healpix import HealpixSurvey
from skymuse.analysis._ilc.weights import Combiner
from skymuse.analysis._inpainting import inpaint_healpix
from skymuse.analysis._io.responses import read_response
from skymuse.analysis._patches.healpix import PatchCutter
from skymuse.analysis._reports.statistics import compute_mean_error, compute_mean_weights
from skymuse.analysis._settings.ilc import IlcSettings, PatchLayout
from skymuse.analysis.geometry import distortion_of
from skymuse.inference import MUSE, Result
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.model import Bins, Foregrounds, Sphere, fiducial_spectra
from skymuse.model._response import combine_band_spectra

pytestmark = pytest.mark.validation

SPHERE = Sphere(2048, 4746)
FREQUENCIES_GHZ = (95, 150, 220)
PATCH_AREA_DEG2 = os.environ.get("PATCH_DEG2", "200")
PATCH_COUNT_BY_AREA_DEG2 = {1500: 18, 2500: 7}
SIMULATE_COMMAND, ILC_COMMAND, PATCHES_COMMAND, FIT_COMMAND = read_commands("docs/fullsky.md")


def run_cached_command(name, *command):
    """Run `command` unless it has finished before with this source, and return its output directory."""
    output_directory = VALIDATION_DIRECTORY / f"sky-{compute_source_hash()[:16]}" / name
    if not (output_directory / "done").exists():
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        with chdir(output_directory.parent):
            print(run_expecting_success(*command, "--out", output_directory, "--overwrite"))
        (output_directory / "done").touch()
        jax.clear_caches()
    return output_directory


def simulate_sky():
    return run_cached_command("sky", *SIMULATE_COMMAND)


def run_ilc():
    simulate_sky()
    return run_cached_command("ilc", *ILC_COMMAND)


def build_unmasked_cutter(patch_count, area_deg2):
    return PatchCutter(PatchLayout(count=patch_count, area_deg2=area_deg2), SPHERE, np.ones(12, bool), "C")


@cache_on_disk
def measure_masked_foreground_spectra():
    """Return the beam-deconvolved C_l of the masked foregrounds, of shape (bands, bands, multipoles)."""
    sky_directory = simulate_sky()
    paths = [sky_directory / f"foregrounds_{frequency}.fits" for frequency in FREQUENCIES_GHZ]
    survey = HealpixSurvey(IlcSettings.from_config(sky_directory / "ilc.toml", maps=paths))
    keep = survey.build_mask()
    return survey.combiner.deconvolve_beams(survey.compute_spectra(survey.read_bands(keep))) / keep.mean()


def average_amplitudes(result, values, covariance):
    """Return the inverse-variance mean of each spectrum's bins and its error, in the layout of `result`."""
    rows = {}
    for spectrum in ("TT", "PP", "FG"):
        indices = np.flatnonzero(np.equal(result.element_sites, f"A_{spectrum}"))
        block = covariance[np.ix_(indices, indices)]
        rows[spectrum] = values[indices] @ compute_mean_weights(block), compute_mean_error(block)
    return pd.DataFrame(rows, ["mean", "error"]).T


def test_masked_spectra_match_agora(reference_data):
    pairs = ["95_95", "95_150", "95_220", "150_150", "150_220", "220_220"]
    paths = [reference_data / f"agora/fl_agora_{pair}.txt.gz" for pair in pairs]
    agora_spectra = read_covariance(paths, 3, 4000, 4000, "foreground")
    actual, expected = (
        spectra[..., 1000:4000].reshape(3, 3, -1, 250).sum(axis=-1)
        for spectra in (measure_masked_foreground_spectra(), agora_spectra)
    )
    print(f"\nratio to Agora's spectra: {np.min(actual / expected):.3f} to {np.max(actual / expected):.3f}")
    np.testing.assert_allclose(actual, expected, rtol=0.15)


def compute_true_foreground_amplitude(response):
    """Return the information-weighted ratio of the ILC's residual foreground to the fiducial FG."""
    model = response.model(build_unmasked_cutter(1, 100).geometries[0].grid)
    residual = combine_band_spectra(measure_masked_foreground_spectra(), response.weights)
    ratio = residual / response.foreground.clip(1e-99)
    return np.average(
        ratio.take(model.fields.grid.ell.astype(int), mode="clip"),
        weights=Forecast(model).compute_amplitude_information("FG"),
    )


def test_thirteen_patches_recover_input_amplitudes():
    response = read_response(run_ilc() / "ilc.fits")
    patch_directory = run_cached_command(
        f"patches-{PATCH_AREA_DEG2}", *PATCHES_COMMAND, "--area-deg2", PATCH_AREA_DEG2
    )
    results = []
    for seed, path in enumerate(sorted(patch_directory.glob("patch-*.fits"))):
        command = [FIT_COMMAND[0], path, *FIT_COMMAND[2:], "--sims", 50, "--seed", seed]
        results.append(
            Result.load(run_cached_command(f"fit-{PATCH_AREA_DEG2}-{seed}", *command) / "result.nc")
        )
    assert len(results) == 13

    values = np.mean([result.values for result in results], axis=0)
    covariance = sum(result.covariance + result.mc_covariance for result in results) / len(results) ** 2
    table = average_amplitudes(results[0], values, covariance)
    table["truth"] = [1, 1, compute_true_foreground_amplitude(response)]
    print(f"\n{len(results)} patches of {PATCH_AREA_DEG2} square degrees\n{table}")
    print("strengths of clusters and sources", np.exp(values[-2:]))
    assert np.all(np.abs(table["mean"] - table.truth) < 3 * table.error)


def test_study_of_healpix_files_recovers_truth():
    sky_directory = simulate_sky()
    spectra_setting = 'true_spectra = "spectra.csv"'
    config = (sky_directory / "study.toml").read_text()
    config = config.replace(spectra_setting, f'{spectra_setting}\nconvergence = "kappa.fits"')
    (sky_directory / "small.toml").write_text(config + "[patches]\ncount = 3\narea_deg2 = 300")
    flags = ["--lmax", 3500, "--cures", "none", "--sims", 50]
    bins = pd.read_csv(
        run_cached_command("study", "study", sky_directory / "small.toml", *flags) / "bins.csv"
    )
    bins = bins[(bins.foregrounds == "Gaussian") | (bins.spectrum != "PP")]
    offsets = bins.assign(offset=bins.bias * bins.survey_error).query("spectrum == 'FG'")
    print(offsets[["foregrounds", "ell_min", "offset"]])
    assert np.all(np.abs(bins.bias) < 3.5 * bins.bias_error)


def test_documented_agora_study_runs(tmp_path):
    """Simulated maps are linked under the names of Agora's files."""
    (config,) = read_code_blocks("docs/study.md", "toml")
    settings = tomllib.loads(config)
    cib_name, radio_name = settings["ilc"]["source_map"]
    link_targets = {
        name: f"foregrounds_{frequency}.fits"
        for name, frequency in zip(settings["ilc"]["maps"], FREQUENCIES_GHZ, strict=True)
    }
    link_targets |= {
        cib_name: "foregrounds_150.fits",
        settings["cmb"]: "cmb.fits",
        settings["ilc"]["clusters"]: "clusters.csv",
        settings["true_spectra"]: "spectra.csv",
    }
    for name, target in link_targets.items():
        (tmp_path / name).symlink_to(simulate_sky() / target)
    healpy.write_map(tmp_path / radio_name, np.zeros(12 * 2048**2, np.float32), column_units="uK")
    (tmp_path / "agora.toml").write_text(config + "[patches]\ncount = 1\narea_deg2 = 300")
    command = read_commands("docs/study.md")[1]
    with chdir(tmp_path):
        run_expecting_success(*command, "--lmax", 3000, "--cures", "none", "--sims", 30)
    assert np.isfinite(pd.read_csv(tmp_path / "agora" / "bias.csv").bias).sum() == 2


def build_expansion(response, grid, data, simulation_count, **model_options):
    bins = replace(Bins.for_area(10, 200, 3500), pp=(100, 200, 400, 850, 3000))
    model = response.model(grid, lmax=3500, bins=bins, **model_options)
    return MUSE(model, num_sims=simulation_count).expand(jax.random.key(0), data=data)


@cache_on_disk
def measure_inpainting_bias():
    """Return the change of one patch's amplitudes under inpainting, with errors for 1500 square degrees."""
    response = read_response(run_ilc() / "ilc.fits")
    rng = np.random.default_rng(0)
    keep = read_mask(HealpixHeader.from_path(run_ilc() / "ilc_mask.fits"))
    pixels = read_weighted_sum([HealpixHeader.from_path(simulate_sky() / "cmb.fits")], [1])
    pixels += SPHERE.to_map(
        SPHERE.filter_modes(SPHERE.draw_white_modes(rng), response.foreground**0.5 * SPHERE.pixel_window)
    )
    noise = SPHERE.filter_modes(SPHERE.draw_white_modes(rng), response.noise**0.5)
    cutter = PatchCutter(PatchLayout(count=1, area_deg2=400), SPHERE, keep, "C")

    def cut_patch(sky):
        modes = SPHERE.filter_modes(SPHERE.analyse_map(sky), response.transfer / SPHERE.pixel_window) + noise
        (patch,) = cutter.cut_patches(modes, response)
        return patch

    original_patch = cut_patch(pixels)
    inpaint_healpix(pixels, keep)
    inpainted_patch = cut_patch(pixels)
    grid = cutter.geometries[0].grid
    expansion = build_expansion(response, grid, original_patch.pixels, 30, mask=original_patch.mask)
    original = expansion.fit(data=original_patch.pixels)
    inpainted = expansion.fit(data=inpainted_patch.pixels)
    return average_amplitudes(original, inpainted.values - original.values, original.covariance * 400 / 1500)


def test_inpainting_does_not_bias_amplitudes():
    table = measure_inpainting_bias()
    print(f"\n{table}")
    assert np.all(np.abs(table["mean"]) < 0.3 * table.error)


def build_spt3g_response():
    settings = IlcSettings(instrument="spt3g")
    combiner = Combiner(settings, Bands.from_settings(settings, SPHERE.lmax), np.ones(SPHERE.lmax + 1))
    return combiner.fit_foreground_spectra(Foregrounds().compute_spectra()[..., : SPHERE.lmax + 1]).response


@cache_on_disk
def simulate_curved_patches(seed):
    """Return unmasked patches by area, of a sky that is lensed on the sphere and has Gaussian foregrounds."""
    lensing_sphere = Sphere(2048, 5400)
    rng = np.random.default_rng(seed)
    response = build_spt3g_response()
    unlensed, potential = (
        lensing_sphere.filter_modes(
            lensing_sphere.draw_white_modes(rng), spectrum[: lensing_sphere.lmax + 1] ** 0.5
        )
        for spectrum in (fiducial_spectra().tt, fiducial_spectra().pp)
    )
    cmb = SPHERE.filter_modes(
        SPHERE.analyse_map(lensing_sphere.lens_temperature(unlensed, potential)), response.transfer
    )
    contamination_spectrum = response.noise + response.transfer**2 * response.foreground
    modes = cmb + SPHERE.filter_modes(SPHERE.draw_white_modes(rng), np.sqrt(contamination_spectrum))
    return {
        area_deg2: build_unmasked_cutter(patch_count, area_deg2).sample_maps(modes, response)
        for area_deg2, patch_count in PATCH_COUNT_BY_AREA_DEG2.items()
    }


@cache_on_disk
def measure_projection_bias(area_deg2, is_projection_simulated):
    """Return the mean offsets of the amplitudes and their uncertainty, in units of one patch's errors."""
    simulation_count = 50
    geometry = build_unmasked_cutter(PATCH_COUNT_BY_AREA_DEG2[area_deg2], area_deg2).geometries[0]
    maps = [pixels for seed in range(2) for pixels in simulate_curved_patches(seed)[area_deg2]]
    if is_projection_simulated:
        model_options = {"distortion": distortion_of(geometry.wcs, geometry.grid)}
    else:
        model_options = {"curved": False}
    expansion = build_expansion(
        build_spt3g_response(), geometry.grid, maps[0], simulation_count, **model_options
    )
    scores = expansion.workers.map(lambda pixels: expansion.compute_score(data=pixels), maps)
    offsets = expansion.linear_fit.compute_step(np.mean(scores, axis=0))
    covariance = expansion.linear_fit.covariance
    result = expansion.fit()
    table = average_amplitudes(result, offsets, covariance)
    index = result.element_sites.index("A_PP")
    table.loc["first PP bin"] = offsets[index], covariance[index, index] ** 0.5
    return table["mean"] / table.error, np.sqrt(1 / len(maps) + 1 / simulation_count)


@pytest.mark.parametrize(
    ("area_deg2", "is_projection_simulated"), [(1500, True), (2500, True), (1500, False)]
)
def test_amplitudes_are_unbiased_only_with_simulated_projection(area_deg2, is_projection_simulated):
    offsets, error = measure_projection_bias(area_deg2, is_projection_simulated)
    print(f"\n{area_deg2} square degrees, {is_projection_simulated=}")
    print(f"in units of one patch's errors, +- {error:.2f}\n{offsets.round(2)}")
    assert np.all(np.abs(offsets) < 3 * error) == is_projection_simulated
