"""A survey's files through `fit`, `check`, `compare`, `unblind` and `ilc`."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import h5py
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from commands import run_command, run_expecting_error, run_expecting_success
from independent import ARCMIN, compute_band_cross_power, compute_multipoles, draw_gaussian_map
from scipy import fft
from surveys import PIXEL, Survey, compute_beam, compute_knee_noise, write_survey

from skymuse.analysis._commands.derived_files import CHECK_FILES
from skymuse.analysis._fit.files import MUSE_FILES
from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._fit.splits import read_splits
from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis.maps import read_map
from skymuse.inference import Result
from skymuse.model import fiducial_spectra
from skymuse.model._observation.noise_estimation import compute_split_differences

NOISE_CL = compute_knee_noise()
SURVEY = Survey((110, 128), NOISE_CL, stripes=1500.0)
MOCK_GAIN = 1.15
RESULT_SUFFIXES = {".sealed", ".toml", ".csv", ".png", ".fits", ".nc", ".npz"}


class SurveyFiles(NamedTuple):
    directory: Path
    fit_arguments: list


def interpolate_noise(ell):
    return np.interp(ell, np.arange(NOISE_CL.size), NOISE_CL)


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    directory = tmp_path_factory.mktemp("survey")
    rng = np.random.default_rng(0)
    sky = SURVEY.draw_sky(rng, fiducial_spectra())
    fit_arguments = write_survey(directory, SURVEY, SURVEY.draw_splits(rng, sky))
    full_plane_ell = np.hypot(*np.ix_(*(2 * np.pi * fft.fftfreq(side, PIXEL) for side in SURVEY.shape)))
    inverse_variance = (SURVEY.depth * 4 / 2.25) ** -2
    images = {
        "noise": [SURVEY.draw_noise(rng) for _ in range(11)],
        "mocks": [
            SURVEY.draw_sky(rng, fiducial_spectra()) * MOCK_GAIN + SURVEY.draw_noise(rng) for _ in range(10)
        ],
        "half": interpolate_noise(np.hypot(*compute_multipoles(SURVEY.shape, PIXEL))),
        "corner": interpolate_noise(full_plane_ell),
        "centre": fft.fftshift(interpolate_noise(full_plane_ell)),
        "ivar": inverse_variance,
        "inverted": 1 - SURVEY.draw_sources()[1],
    }
    for name, values in images.items():
        fits.writeto(directory / f"{name}.fits", np.array(values))
    fits.writeto(directory / "ivar_k.fits", 1e12 * inverse_variance, fits.Header({"BUNIT": "1/K^2"}))
    fits.writeto(directory / "variance.fits", 1 / inverse_variance, fits.Header({"BUNIT": "uK^2"}))
    ell = np.arange(6001)
    noise_cl = np.where(ell < 150, np.nan, interpolate_noise(ell))
    tables = {
        "nl": noise_cl,
        "deconvolved": noise_cl / compute_beam(ell) ** 2,
        "dl": noise_cl * ell**2 * 10,
        "beam": 37 * compute_beam(ell),
    }
    for name, values in tables.items():
        np.savetxt(directory / f"{name}.txt", np.column_stack([ell, values]))
    return SurveyFiles(directory, fit_arguments)


@pytest.fixture
def in_survey_directory(survey, monkeypatch):
    monkeypatch.chdir(survey.directory)


def read_observation(**flags):
    """Return the observation of the survey in the working directory."""
    if "beam_file" not in flags:
        flags["beam_arcmin"] = 1.3
    settings = FitSettings.from_config(map="map.fits", source_mask="sources.fits", pixel_arcmin=2.25, **flags)
    return FitInputs.from_settings(settings).model.observation


@pytest.mark.usefixtures("in_survey_directory")
@pytest.mark.parametrize(
    "flags",
    [
        {"deconvolved_noise_spectrum": "deconvolved.txt"},
        {"noise_spectrum": "half.fits"},
        {"noise_spectrum": "corner.fits", "fourier_origin": "corner"},
        {"noise_spectrum": "centre.fits", "fourier_origin": "centre"},
        {"noise_spectrum": "nl.txt", "beam_file": "beam.txt"},
    ],
)
def test_equivalent_noise_and_beam_files_give_equal_models(flags):
    expected, actual = read_observation(noise_spectrum="nl.txt"), read_observation(**flags)
    is_compared = (expected.band > 0) & (expected.box.ell > 700)
    np.testing.assert_allclose(actual.noise[is_compared], expected.noise[is_compared], rtol=0.01)
    np.testing.assert_allclose(actual.transfer, expected.transfer, rtol=1e-3)


@pytest.mark.usefixtures("in_survey_directory")
@pytest.mark.parametrize("name", ["ivar.fits", "ivar_k.fits"])
def test_inverse_variance_is_converted_from_header_unit(name):
    observation = read_observation(inverse_variance=name)
    noise = observation.map_noise
    rms = np.sqrt(noise.evaluate_spectrum(observation.box)[9, 9]) * noise.depth / ARCMIN
    np.testing.assert_allclose(rms[observation.keep], 4 * SURVEY.depth[observation.keep])


@pytest.mark.usefixtures("in_survey_directory")
def test_hit_counts_give_depth_pattern_but_no_noise_level(tmp_path):
    path = tmp_path / "hits.fits"
    fits.writeto(path, SURVEY.depth**-2, fits.Header({"BUNIT": "hits"}))
    depth = read_observation(inverse_variance=path, noise_uk_arcmin=4).map_noise.depth
    assert np.median(depth / SURVEY.depth) == pytest.approx(depth[50, 50] / SURVEY.depth[50, 50])
    with pytest.raises(ValueError, match="only the relative depth"):
        read_observation(inverse_variance=path)


@pytest.mark.usefixtures("in_survey_directory")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--splits or --noise-realisations"),
        (
            "--noise-realisations noise.fits",
            "100 simulations need as many noise realisations, but there are 11",
        ),
        ("--noise-realisations noise.fits --noise-uk-arcmin 4", "give only one of"),
        ("--splits split-0.fits", "at least two splits"),
        ("--splits split-*.fits --splits map.fits", "leave out any coadd"),
        ("--splits noise.fits", "no weighted mean"),
        ("--splits split-*.fits --noise-uk-arcmin 4", "times the stated noise power"),
        ("--splits split-*.fits --ell-knee 900", "leave out ell_knee"),
        ("--noise-spectrum centre.fits", "--fourier-origin"),
        ("--noise-spectrum dl.txt", "must hold C_l"),
        ("--inverse-variance variance.fits", "give the inverse variance"),
        ("--noise-uk-arcmin 4 --source-mask inverted.fits", "1 must mean keep"),
        ("--noise-uk-arcmin 4", "power by direction"),
    ],
)
def test_wrong_survey_description_is_rejected(survey, tmp_path, flags, message):
    assert message in run_expecting_error("fit", *survey.fit_arguments, *flags.split(), "--out", tmp_path)
    assert not (tmp_path / "result.nc").exists()


def test_splits_are_rescaled_to_noise_of_coadd_with_per_pixel_weights(tmp_path):
    rng = np.random.default_rng(0)
    first_weights = rng.uniform(0.2, 0.8, SURVEY.shape)
    weights = np.array([first_weights, 1 - first_weights])
    signal = draw_gaussian_map(rng, SURVEY.shape, PIXEL, fiducial_spectra().tt)
    splits = signal + rng.normal(size=weights.shape) / np.sqrt(weights)
    path = tmp_path / "splits.npy"
    np.save(path, splits)
    sky = read_map(np.sum(weights * splits, axis=0), None, "uK", 2.25)
    keep = np.ones(SURVEY.shape, bool)
    assert abs(compute_split_differences(*read_splits([path], sky, keep)).var() - 1) < 0.04
    noisier_sky = sky._replace(pixels=splits.mean(axis=0) + 0.3 * rng.normal(size=keep.shape))
    with pytest.raises(ValueError, match="no weighted mean"):
        read_splits([path], noisier_sky, keep)


@contextmanager
def record_written_files():
    """Yield a set that receives the name of every file that Python opens for writing, or that HDF5 opens."""
    names = set()

    def record_open(event, arguments):
        if is_recording and event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            names.add(Path(str(arguments[0])).name)

    def record_hdf5(name, *args, make_file_id=h5py._hl.files.make_fid, **kwargs):
        if isinstance(name, bytes) and not name.startswith(b"<"):
            names.add(Path(os.fsdecode(name)).name)
        return make_file_id(name, *args, **kwargs)

    is_recording = True
    sys.addaudithook(record_open)
    with patch("h5py._hl.files.make_fid", record_hdf5):
        try:
            yield names
        finally:
            is_recording = False


class BlindFit(NamedTuple):
    command: list
    directory: Path
    fit_output: str
    check_output: str
    written_names: set


@pytest.fixture(scope="module")
def blind_fit(survey, tmp_path_factory):
    """Run a blind fit, and check it with mocks that have a gain error."""
    directory = tmp_path_factory.mktemp("blind")
    splits = survey.directory / "split-*.fits"
    command = ["fit", *survey.fit_arguments, "--splits", splits, "--sims", 30, "--out", directory]
    with record_written_files() as written_names:
        fit = run_command(*command, "--blind")
        check = run_command("check", directory, "--mocks", survey.directory / "mocks.fits")
    assert (fit.exit_code, check.exit_code) == (0, 1), fit.output + check.output
    return BlindFit(command, directory, fit.output, check.output, written_names)


@pytest.fixture(scope="module")
def unblinded_copy(blind_fit, tmp_path_factory):
    """Return the directory of an unblinded copy of the fit, and the output of `unblind`."""
    directory = Path(shutil.copytree(blind_fit.directory, tmp_path_factory.mktemp("unblinded") / "fit"))
    return directory, run_expecting_success("unblind", directory)


def test_blind_fit_writes_no_unsealed_result_even_temporarily(blind_fit):
    # Atomic writes append suffixes to the final name.
    names = {".".join(name.split(".")[:2]) for name in blind_fit.written_names}
    expected = {"results.sealed", "checkpoint.sealed", "settings.toml", "bandpowers.csv", *CHECK_FILES}
    assert {name for name in names if Path(name).suffix in RESULT_SUFFIXES} == expected
    assert {path.name for path in blind_fit.directory.iterdir()} == expected


def test_blind_tables_omit_amplitude_dependent_columns(blind_fit):
    bandpowers = pd.read_csv(blind_fit.directory / "bandpowers.csv")
    assert list(bandpowers.dropna(axis=1, how="all").columns) == ["spectrum", "ell_min", "ell_max", "ell_eff"]
    relative_bias = pd.read_csv(blind_fit.directory / "mock_bias.csv").filter(like="over_error_bar")
    assert relative_bias.size
    assert relative_bias.isna().all(axis=None)


def test_blind_files_and_output_contain_no_amplitude(blind_fit, unblinded_copy):
    result = Result.load(unblinded_copy[0] / "result.nc")
    content = b"".join(path.read_bytes() for path in blind_fit.directory.iterdir())
    content += (blind_fit.fit_output + blind_fit.check_output).encode()
    for value in (*result.values, *result.record.expansion_point[-4:-2]):
        assert value.tobytes() not in content
        assert repr(float(value))[:9].encode() not in content
    assert f"{result.values[0]:.3f}" not in blind_fit.fit_output


def test_check_fails_only_mocks_with_gain_error(blind_fit):
    verdicts = pd.read_csv(blind_fit.directory / "checks.csv", index_col=0).verdict
    assert list(verdicts.index[verdicts == "FAILED"]) == ["mocks: A_TT", "mock amplitude: A_TT"]
    assert sum(verdicts == "passed") == 10 and verdicts["mock scatter: A_PP"] == "passed"
    assert "skipped: the noise was measured from splits" in blind_fit.check_output


def test_check_measures_gain_error_of_mocks(blind_fit):
    table = pd.read_csv(blind_fit.directory / "mock_bias.csv", index_col=0).filter(like="A_TT", axis=0)
    assert abs(np.average(table.bias, weights=table.bias_error**-2) - (MOCK_GAIN**2 - 1)) < 0.08


def test_commands_that_would_reveal_blind_fit_are_rejected(blind_fit, unblinded_copy):
    assert "unblind" in run_expecting_error("report", blind_fit.directory)
    assert "unblind" in run_expecting_error(*blind_fit.command, "--overwrite")
    assert "would open it" in run_expecting_error("compare", unblinded_copy[0], blind_fit.directory)


def test_unblind_restores_results(unblinded_copy):
    directory, output = unblinded_copy
    assert {path.name for path in directory.iterdir()} == {*MUSE_FILES, *CHECK_FILES, "checkpoint.npz"}
    result = Result.load(directory / "result.nc")
    assert result.chi_squared({"A_TT": 1, "A_PP": 1, "A_FG": 1}).pte > 1e-3
    assert f"{result.values[0]:.3f}" in output


def test_compare_rejects_identical_fits(unblinded_copy):
    directory, _ = unblinded_copy
    assert "the same fit" in run_expecting_error("compare", directory, directory / "result.nc")


def test_ilc_combines_flat_maps_and_their_splits(tmp_path):
    shape, sky_shape = (200, 220), (400, 400)
    rng = np.random.default_rng(0)
    ell = np.hypot(*compute_multipoles(sky_shape, PIXEL))
    cmb = draw_gaussian_map(rng, sky_shape, PIXEL, fiducial_spectra().tt)
    dust = draw_gaussian_map(rng, sky_shape, PIXEL, 30 * fiducial_spectra().fg)

    def smooth_and_crop(pixels, beam_arcmin):
        return fft.irfft2(fft.rfft2(pixels) * compute_beam(ell * beam_arcmin / 1.3))[: shape[0], : shape[1]]

    mask = Survey(shape, NOISE_CL).mask
    fits.writeto(tmp_path / "mask.fits", mask)
    for band, (beam_arcmin, dust_factor) in enumerate([(1.7, 0.3), (1.2, 1.0), (1.0, 4.0)]):
        splits = smooth_and_crop(cmb + dust_factor * dust, beam_arcmin) + 0.3 * rng.normal(size=(2, *shape))
        splits = np.where(mask, splits, np.nan)
        fits.writeto(tmp_path / f"{band}.fits", splits.mean(axis=0), fits.Header({"BUNIT": "uK"}))
        fits.writeto(tmp_path / f"splits{band}.fits", splits)
    config = tmp_path / "ilc.toml"
    config.write_text(
        'maps = ["0.fits", "1.fits", "2.fits"]\nsplits = ["splits0.fits", "splits1.fits", "splits2.fits"]'
    )
    directory = tmp_path / "out"
    flags = "--beam-arcmin 1.7,1.2,1 --frequencies-ghz 95,150,220 --pixel-arcmin 2.25 --pixel-window none"
    run_expecting_success(
        "ilc", "--config", config, "--mask", tmp_path / "mask.fits", *flags.split(), "--out", directory
    )

    settings = FitSettings.from_config(
        map=directory / "ilc.fits", splits=[directory / "ilc_splits.fits"], pixel_arcmin=2.25
    )
    _, sky, model = FitInputs.from_settings(settings)
    observation = model.observation
    expected = smooth_and_crop(cmb, 1.0)
    residual = (sky.pixels - expected)[observation.keep]
    assert residual.std() < 0.08 * smooth_and_crop(dust, 1.2).std()
    assert np.abs(residual - residual.mean()).max() < 6 * residual.std()
    np.testing.assert_allclose(observation.transfer, compute_beam(observation.box.ell / 1.3), rtol=1e-3)
    window = observation.keep * np.outer(*map(np.hanning, shape))
    cross_power, true_power = (
        compute_band_cross_power(window * pixels, window * expected, PIXEL, [300, 1000, 2000])
        for pixels in (sky.pixels - residual.mean(), expected)
    )
    np.testing.assert_allclose(cross_power / true_power, 1, atol=0.003)
