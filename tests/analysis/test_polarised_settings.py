"""The model that the settings and tables of a polarised fit describe."""

import numpy as np
import pytest
from astropy.io import fits
from independent import ARCMIN

from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._fit.simulation import write_simulation
from skymuse.analysis._settings.fit import FitSettings, SimulateSettings
from skymuse.analysis.theory_tables import read_polarisation_spectra
from skymuse.model import fiducial_polarisation, fiducial_spectra

SHAPE, PIXEL_ARCMIN = (48, 48), 2.25
SKY = np.random.default_rng(0).normal(size=(3, *SHAPE)) * np.array([100, 5, 5])[:, None, None]
ELL = np.arange(8001)


def write_table(path, header, *columns, ell=ELL):
    np.savetxt(path, np.column_stack(np.broadcast_arrays(ell, *columns)), header=header)
    return path


@pytest.fixture
def read_inputs(tmp_path):
    def read(pixels=SKY, **flags):
        np.save(tmp_path / "map.npy", pixels)
        defaults = {"unit": "uK", "pixel_arcmin": PIXEL_ARCMIN, "beam_arcmin": 1.3, "stokes": "TQU"}
        return FitInputs.from_settings(FitSettings.from_config(map=tmp_path / "map.npy", **defaults | flags))

    return read


def measure_noise_levels(inputs, ell=2000):
    """Return the noise of each field in uK-arcmin, averaged within 500 of the multipole `ell`."""
    observation = inputs.model.observation
    spectra = observation.map_noise.evaluate_spectrum(observation.box)
    return np.sqrt(spectra[:, np.abs(observation.box.ell - ell) < 500].mean(axis=1)) / ARCMIN


@pytest.mark.parametrize(
    ("header", "levels", "flags", "expected"),
    [
        ("ell TT EE BB", [4, 5, 6], {}, [4, 5, 6]),
        ("ell EE BB", [5, 6], {"stokes": "QU"}, [5, 6]),
        ("ell nl", [4], {}, [4, 32**0.5, 32**0.5]),
        ("ell TT EE BB", [4, 5, 6], {"noise_pol_uk_arcmin": 7}, [4, 7, 7]),
    ],
)
def test_noise_table_gives_each_field(read_inputs, tmp_path, header, levels, flags, expected):
    path = write_table(tmp_path / "nl.txt", header, *(np.array(levels) * ARCMIN) ** 2)
    np.testing.assert_allclose(measure_noise_levels(read_inputs(noise_spectrum=path, **flags)), expected)


def test_separate_polarised_noise_is_convolved_with_the_beam(read_inputs, tmp_path):
    beam = np.exp(-(ELL**2) * (1.3 * ARCMIN) ** 2 / (16 * np.log(2)))
    path = write_table(tmp_path / "nl.txt", "ell nl", (6 * ARCMIN / beam) ** 2)
    inputs = read_inputs(noise_uk_arcmin=4, deconvolved_noise_pol_spectrum=path)
    np.testing.assert_allclose(measure_noise_levels(inputs), [4, 6, 6], rtol=1e-3)
    assert "Stokes TQU" in inputs.format_summary()
    assert "noise: 4 in T and 6 in Q and U" in inputs.format_summary()


@pytest.mark.parametrize("stokes", ["QU", "TQU"])
def test_inverse_variance_cube_gives_both_levels(read_inputs, tmp_path, stokes):
    levels = np.array([4.0, 7.0, 7.0])
    np.save(tmp_path / "ivar.npy", np.multiply.outer((PIXEL_ARCMIN / levels) ** 2, np.ones(SHAPE)))
    inputs = read_inputs(stokes=stokes, inverse_variance=tmp_path / "ivar.npy")
    np.testing.assert_allclose(measure_noise_levels(inputs), levels[-len(stokes) :])


def test_splits_may_have_other_weights_in_temperature(read_inputs, tmp_path):
    levels, weights = np.array([4.0, 8.0, 8.0]), np.array([[0.15, 0.6, 0.6], [0.85, 0.4, 0.4]])
    noise = np.random.default_rng(1).normal(size=(2, *SKY.shape))
    splits = SKY + noise * (levels[None] / PIXEL_ARCMIN / np.sqrt(weights))[..., None, None]
    coadd = np.einsum("si,siyx->iyx", weights, splits)
    np.save(path := tmp_path / "splits.npy", splits)
    # About 300 independent modes give each level to 4%. The weights of Q and U would give T 37% more.
    np.testing.assert_allclose(measure_noise_levels(read_inputs(coadd, splits=[path])), levels, rtol=0.12)
    with pytest.raises(ValueError, match="stated noise power of E"):
        read_inputs(coadd, splits=[path], noise_uk_arcmin=4, noise_pol_uk_arcmin=4)
    splits[:, 2] *= -1
    np.save(path, splits)
    with pytest.raises(ValueError, match="no weighted mean"):
        read_inputs(coadd, splits=[path])


def test_written_settings_reproduce_the_model(read_inputs, tmp_path):
    inputs = read_inputs(
        noise_uk_arcmin=4,
        bb_bandpowers=True,
        polarised_foreground=True,
        gain_std=0.01,
        leakage_std=0.02,
        beam_modes=write_table(tmp_path / "modes.txt", "ell mode", 1e-6 * ELL),
        edges={"ee": [200, 1000, 3000]},
    )
    (path := tmp_path / "settings.toml").write_bytes(inputs.format_settings(blind=False))
    assert FitSettings.from_config(path) == inputs.settings
    components, priors = inputs.model.components, inputs.model.instrument_priors
    assert list(components) == ["TT", "PP", "FG", "EE", "TE", "BB", "FG_EE"]
    assert components["BB"].edges == components["EE"].edges == (200, 1000, 3000)
    assert (priors.gain, priors.leakage, priors.polarisation_angle_deg) == (0.01, 0.02, 2)
    np.testing.assert_allclose(priors.beam_modes, 1e-6 * ELL[None, :3001])
    # The flag drops the keys that a temperature fit would reject.
    temperature = FitInputs.from_settings(FitSettings.from_config(path, stokes="T")).model
    assert list(temperature.components) == ["TT", "PP", "FG"] and temperature.instrument_priors.gain == 0.01


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"stokes": "T", "noise_pol_uk_arcmin": 5}, "noise_pol_uk_arcmin has no effect"),
        ({"stokes": "QU", "leakage_std": 0.01}, "leakage_std has no effect"),
        ({"tensor_to_scalar_ratio": 0.1, "bb_bandpowers": True}, "only one of"),
        ({"edges": {"bb": [200, 3000]}}, "needs a BB spectrum"),
        ({"foregrounds": "non-gaussian"}, "only for stokes = 'T'"),
    ],
)
def test_contradictory_settings_are_rejected(read_inputs, flags, message):
    with pytest.raises(ValueError, match=message):
        read_inputs(noise_uk_arcmin=4, **flags)


def test_ambiguous_instrument_files_are_rejected(read_inputs, tmp_path):
    power = (4 * ARCMIN) ** 2
    with pytest.raises(ValueError, match="name them TT, EE and BB"):
        read_inputs(noise_spectrum=write_table(tmp_path / "nl.txt", "", power, power, power))
    fits.writeto(tmp_path / "nl.fits", np.full((3, 48, 25), power))
    with pytest.raises(ValueError, match="several planes"):
        read_inputs(noise_spectrum=tmp_path / "nl.fits")
    beams = np.exp(-((ELL / 8000) ** 2)), np.exp(-((ELL / 7000) ** 2))
    flags = {"beam_arcmin": None, "beam_file": write_table(tmp_path / "bl.txt", "ell B_T B_E", *beams)}
    with pytest.raises(ValueError, match="between temperature and polarisation"):
        read_inputs(noise_uk_arcmin=4, **flags)
    instrument = read_inputs(noise_uk_arcmin=4, stokes="QU", **flags).model.observation.instrument
    np.testing.assert_allclose(instrument.beam_table[:3000], beams[1][:3000])


def test_theory_table_gives_polarisation_spectra(tmp_path):
    ell = np.arange(2, 5001)
    scalar, polarisation = fiducial_spectra(), fiducial_polarisation(0.1)
    spectra = np.array([scalar.tt, 1.1 * polarisation.ee, 0.9 * polarisation.te, polarisation.bb, scalar.pp])

    def read_scaled(factors):
        columns = spectra[:, ell] * np.outer(factors, ell * (ell + 1) / (2 * np.pi))
        return read_polarisation_spectra(
            write_table(tmp_path / "cl.txt", "ell TT EE TE BB PP", *columns, ell=ell), 3500
        )

    np.testing.assert_allclose(np.array(read_scaled([1, 1, 1, 1, 1]))[:, ell], spectra[1:4, ell], rtol=1e-6)
    assert read_scaled([1, 1, 1, 0, 1]).bb is None
    with pytest.raises(ValueError, match="CAMB's sign"):
        read_scaled([1, 1, -1, 1, 1])
    with pytest.raises(ValueError, match="EE over TT"):
        read_scaled([1, 1e-12, 1, 1, 1])


@pytest.mark.parametrize("name", ["lenspotentialCls", "scalCls"])
def test_camb_files_match_the_default_spectra(reference_data, name):
    actual = read_polarisation_spectra(reference_data / f"theory/planck2018_{name}.dat", 3500)
    expected, band = fiducial_polarisation(), slice(200, 2500)
    np.testing.assert_allclose(actual.ee[band], expected.ee[band], rtol=0.02)
    scale = np.sqrt(fiducial_spectra().tt * expected.ee)[band]
    np.testing.assert_allclose(actual.te[band] / scale, expected.te[band] / scale, atol=0.02)
    assert actual.bb is None


@pytest.mark.parametrize(
    ("flags", "message"), [({"amplitude_te": 1.5}, "correlation"), ({"amplitude_bb": 2}, "needs tensor")]
)
def test_impossible_simulation_is_rejected(tmp_path, flags, message):
    with pytest.raises(ValueError, match=message):
        write_simulation(SimulateSettings(stokes="TQU", rows=32, columns=32, **flags), tmp_path)


def test_noise_realisations_are_read_with_the_maps_signs(read_inputs, tmp_path):
    noise = np.random.default_rng(2).normal(size=(3, *SKY.shape))
    np.save(path := tmp_path / "noise.npy", noise)
    inputs = read_inputs(stokes="QU", convention="iau", noise_realisations=[path])
    expected = np.stack([noise[:, 1], -noise[:, 2]], axis=1)
    np.testing.assert_allclose(inputs.model.observation.map_noise.realisations, expected, rtol=1e-6)
