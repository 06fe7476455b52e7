"""`skymuse fit` with the maps of several bands."""

import jax
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from commands import run_expecting_error, run_expecting_success
from independent import draw_source_mask

from skymuse.analysis._fit.band_inputs import read_fit_inputs
from skymuse.analysis._settings.bands import read_fit_settings
from skymuse.inference import Result
from skymuse.model import FlatSky, Instrument, LensingModel, MultiBandModel

INSTRUMENTS = [
    Instrument(noise, beam, frequency_ghz=frequency)
    for noise, beam, frequency in ((4.7, 1.7, 95), (4.0, 1.2, 150), (14.0, 1.0, 220))
]
FLAGS = {
    "frequency_ghz": "95,150,220",
    "beam_arcmin": "1.7,1.2,1",
    "noise_uk_arcmin": "4.7,4,14",
    "unit": "uK",
    "pixel_arcmin": 2.25,
}
TRUTH = {"A_TT": 0.9, "A_PP": 1.3, "A_TSZ": 1.5, "A_CIB_POISSON": 0.8, "relative_gain": [1.02, 0.97]}


def format_flags(**changes):
    return [f"--{key.replace('_', '-')}={value}" for key, value in (FLAGS | changes).items() if value]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bands")
    model = LensingModel(FlatSky((96, 112), 2.25), INSTRUMENTS)
    assert isinstance(model, MultiBandModel)
    paths = [directory / f"{each.frequency_ghz:g}.fits" for each in INSTRUMENTS]
    for path, pixels in zip(paths, model.simulate(jax.random.key(0), TRUTH)["data"], strict=True):
        fits.writeto(path, pixels)
    return paths


def test_written_settings_give_the_same_model_and_flags_override_them(paths, tmp_path):
    inputs = read_fit_inputs(read_fit_settings(None, map=paths, **FLAGS))
    assert [each.instrument for each in inputs.model.bands.observations] == INSTRUMENTS
    config = tmp_path / "settings.toml"
    config.write_bytes(inputs.format_settings(False))
    assert read_fit_settings(config).model_dump() == inputs.settings.model_dump()
    overridden = read_fit_settings(config, beam_arcmin="2", lmax=2500)
    assert [(band.beam_arcmin, band.noise_uk_arcmin) for band in overridden.bands] == [
        (2, 4.7),
        (2, 4),
        (2, 14),
    ]
    assert overridden.select_band(2).lmax == 2500


@pytest.mark.parametrize(
    ("indices", "changes", "message"),
    [
        ((0, 1, 2), {"frequency_ghz": None}, "give --frequency-ghz"),
        ((0, 1, 2), {"beam_arcmin": "1,2"}, "beam_arcmin needs a value for each of the 3 bands"),
        ((0, 1, 2), {"noise_uk_arcmin": "4,-1,4"}, "in band 2, 150.fits"),
        ((0, 1, 2), {"foreground_shape": "fixed"}, "is not a setting of a fit of several bands"),
        ((0, 1, 1), {}, "the same map as an earlier band"),
        ((0,), {}, "two or more bands"),
    ],
)
def test_invalid_bands_are_rejected(paths, tmp_path, indices, changes, message):
    maps = [paths[index] for index in indices]
    assert message in run_expecting_error("fit", *maps, *format_flags(**changes), "--out", tmp_path)


@pytest.mark.validation
def test_fit_recovers_the_truth_and_writes_each_component(paths, tmp_path):
    run_expecting_success("fit", *paths, *format_flags(), "--out", tmp_path)
    assert Result.load(tmp_path / "result.nc").chi_squared(TRUTH).pte > 1e-3
    names = ["TSZ", "KSZ", "CIB_CLUSTERED", "CIB_POISSON", "RADIO"]
    assert list(pd.read_csv(tmp_path / "bandpowers.csv").spectrum.unique()) == ["TT", "PP", *names]
    assert "cib_poisson_index" in set(pd.read_csv(tmp_path / "parameters.csv").name)
    assert all(np.std(fits.getdata(tmp_path / f"map_{name.lower()}.fits")) > 0 for name in names)
    run_expecting_success("report", tmp_path)
    assert "a fit of one map" in run_expecting_error("check", tmp_path)
    run_expecting_success("export", tmp_path, "--calibration", "fixed", "--out", tmp_path / "export")


@pytest.mark.validation
def test_polarised_fit_recovers_the_angle_and_efficiency_of_each_band(tmp_path):
    """The errors, the mask and the uneven noise are applied without skymuse."""
    grid, random = FlatSky((128, 128), 2.25), np.random.default_rng(0)
    sky_model = LensingModel(grid, Instrument(1e-3, 1.5), stokes="TQU", foregrounds=False)
    temperature, q, u = sky_model.simulate(jax.random.key(0))["data"]
    rms = np.broadcast_to(np.linspace(1.2, 2.4, grid.shape[1]), grid.shape)
    fits.writeto(tmp_path / "weights.fits", rms**-2)
    fits.writeto(tmp_path / "mask.fits", draw_source_mask(random, grid.shape))
    paths = [tmp_path / "95.fits", tmp_path / "150.fits"]
    for path, gain, efficiency, angle_deg in zip(paths, (1.02, 1), (0.95, 1), (1.0, -0.5), strict=True):
        polarisation = efficiency * np.exp(2j * np.radians(angle_deg)) * (q + 1j * u)
        noise = rms * random.normal(size=(3, *grid.shape)) * np.sqrt([1, 2, 2])[:, None, None]
        fits.writeto(path, gain * np.array([temperature, polarisation.real, polarisation.imag]) + noise)
    flags = format_flags(
        frequency_ghz="95,150",
        beam_arcmin=1.5,
        noise_uk_arcmin=None,
        inverse_variance=tmp_path / "weights.fits",
        mask=tmp_path / "mask.fits",
        stokes="TQU",
        convention="healpix",
        foregrounds="none",
    )
    run_expecting_success("fit", *paths, *flags, "--out", tmp_path / "fit")
    result = Result.load(tmp_path / "fit/result.nc")
    truth = {"relative_gain": 1.02, "relative_efficiency": 0.95, "polarisation_angle_deg": [1.0, -0.5]}
    print(result.summary())
    assert result.chi_squared(truth).pte > 1e-3
    assert result.chi_squared(dict.fromkeys(("A_TT", "A_EE", "A_TE", "A_PP"), 1.0)).pte > 1e-3
    assert result.std["polarisation_angle_deg"].max() < 0.25
