"""Test that the command and Python reject the same inconsistent maps, and that valid maps are accepted."""

import jax
import numpy as np
import pytest
from bad_maps import POWER_CORRUPTIONS, assert_same_error, taper_mask
from independent import ARCMIN, compute_multipoles, draw_source_mask, observe_patch
from scipy import fft

from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._fit.run import build_muse
from skymuse.analysis._settings.fit import FitSettings
from skymuse.inference._muse.search import Search
from skymuse.model import Spectra, fiducial_spectra

pytestmark = pytest.mark.validation


@pytest.mark.parametrize("name", POWER_CORRUPTIONS)
def test_command_and_python_raise_same_error_for_inconsistent_map(name, tmp_path):
    assert_same_error(POWER_CORRUPTIONS[name], tmp_path)


def draw_mask(rng, shape):
    """Return a full, circular or diagonal footprint, binary or tapered, with or without source holes."""
    y, x = np.indices(shape) / np.reshape(shape, (2, 1, 1)) - 0.5
    is_outside_holes = draw_source_mask(rng, shape, rng.uniform(0.005, 0.08)) > 0
    footprint = [np.hypot(y, x) < 1, np.hypot(y, x) < 0.48, abs(y - x) < 0.4][rng.integers(3)]
    is_tapered = rng.random() < 0.5 and not footprint.all()
    mask = taper_mask(footprint) if is_tapered else footprint.astype(float)
    return mask * is_outside_holes if rng.random() < 0.75 else mask


def draw_unit_noise(rng, shape, pixel_arcmin, ell_knee):
    """Return a non-periodic noise map whose white part has unit variance, with a knee of index -3."""
    padded_shape = (2 * shape[0], 2 * shape[1])
    ell = np.maximum(np.hypot(*compute_multipoles(padded_shape, pixel_arcmin * ARCMIN)), 20)
    modes = fft.rfft2(rng.normal(size=padded_shape)) * np.sqrt(1 + (ell_knee / ell) ** 3)
    return fft.irfft2(modes, padded_shape)[: shape[0], : shape[1]]


def write_valid_map(rng, directory):
    """Write a sky from the independent simulator, and return the settings that describe it."""
    shape = tuple(rng.integers(48, 220, 2).tolist())
    pixel_arcmin = rng.uniform(1.5, 2.8)
    beam_arcmin = rng.uniform(1, 3)
    noise_uk_arcmin = np.exp(rng.uniform(0, np.log(40)))
    ell_knee = float(rng.choice([0, 0, 1200]))
    amplitudes = rng.uniform([0.85, 0.7, 0.5], [1.15, 1.3, 2])
    spectra = Spectra(*map(np.multiply, amplitudes, fiducial_spectra()))
    sky, _ = observe_patch(rng, shape, pixel_arcmin, spectra, beam_arcmin, 0, 2)
    noise = draw_unit_noise(rng, shape, pixel_arcmin, ell_knee) * noise_uk_arcmin / pixel_arcmin

    paths = {"map": directory / "map.npy", "mask": directory / "mask.npy"}
    if rng.random() < 0.3:
        relative_rms = np.broadcast_to(2 ** np.linspace(-0.8, 0.8, shape[1]), shape)
        noise *= relative_rms
        paths["inverse_variance"] = directory / "weights.npy"
        np.save(paths["inverse_variance"], relative_rms**-2)
    np.save(paths["map"], sky + noise)
    np.save(paths["mask"], draw_mask(rng, shape))
    return FitSettings.from_config(
        unit="uK",
        pixel_arcmin=pixel_arcmin,
        noise_uk_arcmin=noise_uk_arcmin,
        beam_arcmin=beam_arcmin,
        ell_knee=ell_knee,
        **paths,
    )


class ChecksPassedError(Exception):
    """Stops a fit after its checks of the map, before its simulations."""


@pytest.mark.parametrize("seed", range(200))
def test_valid_map_is_accepted(seed, tmp_path, monkeypatch, caplog):
    def stop_fit(*_):
        raise ChecksPassedError

    monkeypatch.setattr(Search, "_run_rounds", stop_fit)
    inputs = FitInputs.from_settings(write_valid_map(np.random.default_rng(seed), tmp_path))
    with pytest.raises(ChecksPassedError):
        build_muse(inputs).run(jax.random.key(0), data=inputs.sky.pixels)
    if "unmasked sources" in caplog.text:
        print(caplog.text)
    jax.clear_caches()
