"""Settings from TOML files and flags, and their agreement with the Python interface."""

import inspect

import pytest

from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.analysis._settings.sphere import SphereSettings
from skymuse.analysis.study.settings import StudySettings
from skymuse.inference import MUSE, Almanac, DataSpaceSolver, QuadraticEstimator
from skymuse.model import FlatSky, Foregrounds, Instrument, LensingModel, SphereModel

# An entry is a shared name, or "key=parameter".
MIRRORED_DEFAULTS = [
    (FitSettings, LensingModel, "lmin lx_min ly_min apodisation_deg foreground_shape periodic"),
    (FitSettings, Instrument, "ell_knee alpha_knee deconvolved"),
    (FitSettings, MUSE, "sims=num_sims h_method batch_size"),
    (FitSettings, QuadraticEstimator, "sims=num_sims accept_misfit hardening"),
    (FitSettings, DataSpaceSolver, "fill_gaps accept_misfit weight_by_depth hardening"),
    (SphereSettings, SphereModel, "lmin bins q band_limit"),
    (SphereSettings, Almanac, "chains=num_chains method min_ess max_draws"),
    (IlcSettings, Foregrounds, "flux_cut_mjy mass_cut_msun"),
    (StudySettings, LensingModel, "lmin"),
]


@pytest.mark.parametrize(("settings_class", "python_class", "entries"), MIRRORED_DEFAULTS)
def test_defaults_equal_python_defaults(settings_class, python_class, entries):
    parameters = inspect.signature(python_class).parameters
    for entry in entries.split():
        key, _, parameter = entry.partition("=")
        assert settings_class.model_fields[key].default == parameters[parameter or key].default, entry


def test_default_lmax_equals_that_of_a_flat_model():
    model = LensingModel(FlatSky((64, 64), 2.25), Instrument.spt3g())
    assert model.observation.lmax == FitSettings.model_fields["lmax"].default


def test_flags_override_config_values(tmp_path):
    config = tmp_path / "fit.toml"
    config.write_text('map = "map.fits"\nlmax = 2800\nsims = 50.0\nnoise_uk_arcmin = 4')
    settings = FitSettings.from_config(config, lmax=2500, sims=None, noise_spectrum=tmp_path / "noise.txt")
    assert (settings.lmax, settings.sims, settings.noise_uk_arcmin) == (2500, 50, None)


def test_config_paths_are_relative_to_file_and_flag_paths_to_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = tmp_path / "configs" / "sphere.toml"
    config.parent.mkdir()
    config.write_text('maps = ["map.fits"]\nlmax = 8')
    settings = SphereSettings.from_config(config, mask="a.fits,b.fits", noise_per_pixel="3,rms.fits")
    assert settings.maps == [config.parent / "map.fits"]
    assert settings.mask == [tmp_path / "a.fits", tmp_path / "b.fits"]
    assert settings.noise_per_pixel == [3, tmp_path / "rms.fits"]


def test_written_settings_read_back_equal_from_another_directory(tmp_path):
    settings = FitSettings.from_config(map="map.fits", splits="a.fits,b.fits", edges={"pp": [100, 900]})
    settings.write_toml(tmp_path / "settings.toml")
    assert FitSettings.from_config(tmp_path / "settings.toml") == settings
