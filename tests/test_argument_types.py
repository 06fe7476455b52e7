"""Public functions take arrays as FITS readers, JAX and pixell return them, and integral floats."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from astropy.io import fits
from commands import run_expecting_success
from pixell import enmap

from skymuse.analysis.maps import read_map
from skymuse.inference import HMC, MUSE, Architecture, QuadraticEstimator
from skymuse.inference._problem.problem import Problem
from skymuse.model import FlatSky, Instrument, LenseFlow, LensingModel, Sphere, lens

GRID = FlatSky((16, 16), 2.25)
# These values are exact in every dtype.
PIXELS = np.random.default_rng(0).integers(1, 200, GRID.shape).astype(float)
CONVERTERS = {
    "big-endian": lambda values: values.astype(">f4"),
    "big-endian integer": lambda values: values.astype(">i2"),
    "read-only": lambda values: np.broadcast_to(values, values.shape),
    "jax": jnp.asarray,
    "pixell": lambda values: enmap.enmap(values.astype(">f8")),
}
FUNCTIONS = {
    "to_modes": GRID.to_modes,
    "convergence": GRID.compute_convergence,
    "lens": lambda values: lens(GRID, values, 1e-10 * PIXELS),
    "read_map": lambda values: read_map(values, values > 50, "uK", 2.25).pixels,
    "inverse_variance": lambda values: (
        LensingModel(GRID, Instrument(inverse_variance=values)).observation.map_noise.depth
    ),
    "mask": lambda values: LensingModel(GRID, Instrument(4.0), mask=values // 100).observation.keep,
    "noise_cl": lambda values: Instrument(noise_cl=values.ravel()).compute_noise_spectrum(GRID),
}


@pytest.mark.parametrize("array_type", CONVERTERS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_array_type_does_not_change_result(name, array_type):
    expected = np.asarray(FUNCTIONS[name](PIXELS))
    actual = FUNCTIONS[name](CONVERTERS[array_type](PIXELS))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def observe_mean(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal()), 1), obs=y)


def test_custom_model_accepts_big_endian_data():
    values = np.arange(3.0).astype(">f8")
    problem = Problem(observe_mean, (values,), params=["mean"])
    assert problem.data["y"].tolist() == problem.replace_data({"y": values})["y"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("num_sims", lambda count: MUSE(observe_mean, num_sims=count).num_sims),
        ("batch_size", lambda count: MUSE(observe_mean, batch_size=count).batch_size),
        ("num_chains", lambda count: HMC(observe_mean, num_chains=count).num_chains),
        ("num_sims", lambda count: QuadraticEstimator(LensingModel(GRID, Instrument(4.0)), count).num_sims),
        ("steps", lambda count: LenseFlow(count).steps),
        ("nside", lambda count: Sphere(count, 8).nside),
        ("knots", lambda count: Architecture(knots=count).knots),
        ("binning", lambda count: Instrument(4.0, binning=(count, 1)).binning[0]),
    ],
)
def test_integral_floats_are_converted_to_integers(name, build):
    for count in (16.0, np.float32(16), np.int64(16), jnp.asarray(16)):
        assert type(value := build(count)) is int and value == 16
    for count in (16.5, "16", np.nan):
        with pytest.raises(ValueError, match=name):
            build(count)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("mask", lambda: read_map(PIXELS, 1, "uK", 2.25)),
        ("beam_table", lambda: Instrument(4.0, beam_table=1)),
        ("beam_table", lambda: Instrument(4.0, beam_table=np.full(9, 1e3))),
        ("noise_cl", lambda: Instrument(noise_cl="noise.txt")),
        ("splits", lambda: Instrument(splits=PIXELS)),
        ("transfer", lambda: LensingModel(GRID, Instrument(4.0, transfer=np.full(9, 50)))),
        ("grid", lambda: LensingModel(PIXELS, Instrument(4.0))),
        ("grid", lambda: FlatSky(16, 2.25)),
    ],
)
def test_error_names_invalid_argument(name, call):
    with pytest.raises(ValueError, match=name):
        call()


def test_zero_lensing_amplitude_simulates_unlensed_sky(tmp_path):
    flags = "--rows 32 --columns 32 --beam-arcmin 0 --pixel-window none --foregrounds none"
    run_expecting_success(
        "simulate", *flags.split(), "--noise-uk-arcmin", 1e-3, "--amplitude-pp", 0, "--out", tmp_path
    )
    assert not fits.getdata(tmp_path / "true_kappa.fits").any()
    # Lensing would change pixels by tens of uK. The spline is accurate to about 1e-3 of the rms.
    observed, unlensed = (fits.getdata(tmp_path / f"{name}.fits") for name in ("map", "true_T"))
    assert np.std(observed - unlensed) < 1e-3 * np.std(unlensed)
