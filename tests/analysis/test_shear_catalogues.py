"""Shear maps and noise from catalogues, in Python and through `skymuse sphere`."""

import healpy
import numpy as np
import pandas as pd
import pytest
from astropy.table import Table
from commands import run_expecting_error, run_expecting_success
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from spheres import draw_alm, to_maps

from skymuse.analysis._settings.sphere import SphereSettings
from skymuse.analysis.cosmology.inputs import read_bandpowers
from skymuse.analysis.sphere._field_settings import resolve_fields
from skymuse.analysis.sphere._inputs import read_fields
from skymuse.analysis.sphere.catalogues import bin_shear, read_shear_catalogue

SIGNS = {"healpix": (1, 1), "iau": (1, -1), "east-north": (-1, -1), "west-north": (-1, 1)}


def draw_positions(random, count, min_sin_dec=-1.0):
    """Return uniform right ascensions and declinations, in degrees."""
    return random.uniform(0, 360, count), np.degrees(np.arcsin(random.uniform(min_sin_dec, 1, count)))


def build_catalogue(count=600):
    """Return a catalogue of noise in two bins."""
    random = np.random.default_rng(0)
    ra, dec = draw_positions(random, count)
    e1, e2 = random.normal(0, 0.2, (2, count))
    columns = {"ra": ra, "dec": dec, "e1": e1, "e2": e2, "weight": random.uniform(1, 9, count)}
    return pd.DataFrame(columns | {"R": random.uniform(0.4, 1, count), "bin": np.arange(count) % 2}).round(6)


def project_tensor(tensor, ra, dec):
    """Return the components (Q, U) of a Cartesian tensor along HEALPix's axes, south and east."""
    theta, phi = np.radians([90 - dec, ra])
    south = np.array([np.cos(theta) * np.cos(phi), np.cos(theta) * np.sin(phi), -np.sin(theta)])
    east = np.array([-np.sin(phi), np.cos(phi), 0 * phi])
    first, second = tensor @ south, tensor @ east
    return np.array([np.sum(south * first - east * second, axis=0), 2 * np.sum(south * second, axis=0)])


@pytest.mark.parametrize("convention", SIGNS)
def test_ellipticities_are_rotated_to_pixel_centres(convention):
    """Across each of the four pixels at the pole, the axes turn by 90 degrees."""
    random = np.random.default_rng(1)
    tensor = np.array([[0.05, 0.03, 0], [0.03, -0.05, 0], [0, 0, 0]])
    ra, dec = draw_positions(random, 20_000, min_sin_dec=0.97)
    ellipticities = project_tensor(tensor, ra, dec) + random.normal(0, 0.01, (2, ra.size))
    e1, e2 = np.array(SIGNS[convention])[:, None] * ellipticities
    sky = bin_shear(ra, dec, e1, e2, 16, convention=convention, subtract_mean=False)
    expected = project_tensor(tensor, *healpy.pix2ang(16, np.arange(12), lonlat=True))
    np.testing.assert_allclose(sky.compute_masked_maps()[:, :12], expected, atol=2e-3)


def test_noise_describes_scatter_for_each_weight_without_signal():
    """The south has twice the shape noise, and weights that are not inverse variances."""
    random = np.random.default_rng(2)
    ra, dec = draw_positions(random, 30_000)
    response, tensor = 0.7, np.diag([0.1, -0.1, 0])
    noise = np.where(dec < 0, 0.2, 0.1) * random.normal(size=(2, ra.size))
    e1, e2 = response * project_tensor(tensor, ra, dec) + noise
    weights = np.where(dec < 0, 1, 3) * random.uniform(0.5, 1.4, ra.size)
    responses = response + random.normal(0, 0.1, ra.size)
    options = {"weights": weights, "response": responses, "subtract_mean": False}
    sky = bin_shear(ra, dec, e1, e2, 16, convention="healpix", **options)
    longitude, latitude = healpy.pix2ang(16, np.arange(3072), lonlat=True)
    pulls = (sky.values - project_tensor(tensor, longitude, latitude)) / sky.noise
    for is_in_hemisphere in (latitude < -5, latitude > 5):
        values = pulls[:, is_in_hemisphere & sky.is_observed]
        assert 1e-3 < stats.chi2.sf(np.sum(values**2), values.size) < 1 - 1e-3


def test_additive_bias_is_subtracted_by_default():
    catalogue = build_catalogue()
    first, second = (
        bin_shear(catalogue.ra, catalogue.dec, catalogue.e1 + bias, catalogue.e2, 2, convention="iau")
        for bias in (0, 0.05)
    )
    np.testing.assert_allclose(first.values, second.values, atol=1e-12)


@settings(max_examples=15)
@given(
    suffix=st.sampled_from([".csv", ".txt", ".fits", ".ecsv", ".csv.gz"]),
    component=st.sampled_from(["e", "g", "E_", "mcal_g_", "gamma"]),
    positions=st.sampled_from([("RA", "DEC"), ("ALPHA_J2000", "DELTA_J2000"), ("ra_deg", "dec_deg")]),
    bin_name=st.sampled_from(["zbin", "TOMO_BIN", "bhat"]),
    response_form=st.sampled_from(["R", "m", "matrix"]),
    seed=st.integers(0, 9),
)
def test_saved_catalogues_give_maps_of_their_columns(
    tmp_path_factory, suffix, component, positions, bin_name, response_form, seed
):
    catalogue = build_catalogue()
    unused_rows = catalogue[:2].assign(e1=[-9999, np.nan], weight=[0, 1], bin=[0, -1])
    frame = pd.concat([catalogue, unused_rows]).sample(frac=1, random_state=seed)
    response = frame.pop("R")
    forms = {
        "R": {"R": response},
        "m": {"m": response - 1},
        "matrix": {"R11": response + 0.1, "R22": response - 0.1},
    }
    names = {
        "ra": positions[0],
        "dec": positions[1],
        "e1": f"{component}1",
        "e2": f"{component}2",
        "bin": bin_name,
    }
    frame = (
        frame.assign(**forms[response_form]).rename(columns=names).sample(frac=1, axis=1, random_state=seed)
    )
    path = tmp_path_factory.mktemp("catalogue") / f"galaxies{suffix}"
    if suffix in (".fits", ".ecsv"):
        Table.from_pandas(frame).write(path)
    else:
        frame.to_csv(path, sep=" " if suffix == ".txt" else ",", index=False, na_rep="nan")
    maps = read_shear_catalogue(path, 2, convention="iau")
    for sky, (_, rows) in zip(maps, catalogue.groupby("bin"), strict=True):
        expected = bin_shear(
            rows.ra, rows.dec, rows.e1, rows.e2, 2, convention="iau", weights=rows.weight, response=rows.R
        )
        np.testing.assert_allclose([*sky.values, sky.noise], [*expected.values, expected.noise], rtol=1e-9)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"e1": -9999}, {}, "data row 1 of column 'e1'"),
        ({"e2": np.nan}, {}, "no value of 'e2' in data row 1"),
        ({"weight": -1}, {}, "a weight must be"),
        ({"weight": 0}, {}, "no galaxy with a positive weight"),
        ({"R": 0.01}, {}, "mean response is 0.01"),
        ({"R11": 1}, {}, "only one of the responses"),
        ({"R11": 1, "R22": 1}, {}, "has both 'r'"),
        ({"g1": 0}, {}, "needs one column named e1"),
        ({"bin": 0.5}, {}, "at most 16 integers"),
        ({"bin": np.arange(600) % 10}, {}, "bin 0: the shape noise needs at least 100"),
        ({"e1": 0.1, "e2": 0.1}, {}, "no shape noise"),
        ({"z": 0.5}, {"redshift_edges": [0, 1, 2]}, "weight in 1 < z <= 2"),
        ({}, {"response": [1, 1, 1]}, "each of the 2 bins"),
        ({}, {"columns": {"shear": "e1"}}, "unknown column key"),
        ({}, {"nside": 3}, "power of 2"),
        ({}, {"convention": None}, "sign convention"),
    ],
)
def test_invalid_catalogues_are_rejected(tmp_path, changes, options, message):
    build_catalogue().assign(**changes).to_csv(tmp_path / "galaxies.csv", index=False)
    with pytest.raises(ValueError, match=message):
        read_shear_catalogue(tmp_path / "galaxies.csv", **{"nside": 2, "convention": "iau"} | options)


def test_command_line_combines_catalogues_with_maps_and_masks(tmp_path):
    catalogue = build_catalogue(6000)
    catalogue.assign(z=catalogue.pop("bin") + 0.5).to_csv(tmp_path / "galaxies.csv", index=False)
    mask = np.arange(192) < 150
    healpy.write_map(tmp_path / "mask.fits", mask, dtype=np.uint8)
    density = np.random.default_rng(0).normal(size=192)
    for frame in "CG":
        healpy.write_map(tmp_path / f"{frame}.fits", density, coord=frame, dtype=float)
    flags = {"catalogue": [tmp_path / "galaxies.csv"], "kind": "density", "noise_per_pixel": "0.5", "lmax": 8}
    flags |= {
        "convention": "iau",
        "mask": [tmp_path / "mask.fits"],
        "redshift_edges": "0,1,2",
        "response": "1,2",
    }
    resolve_fields(SphereSettings.from_config(maps=[tmp_path / "C.fits"], **flags)).write_toml(
        tmp_path / "run.toml"
    )
    (first, *shears), _ = read_fields(resolve_fields(SphereSettings.from_config(tmp_path / "run.toml")))
    options = {"redshift_edges": [0, 1, 2], "response": [1, 2], "mask": mask}
    expected = read_shear_catalogue(tmp_path / "galaxies.csv", 4, convention="iau", **options)
    assert first.kind == "density"
    np.testing.assert_array_equal(
        *([sky.compute_masked_maps() for sky in maps] for maps in (shears, expected))
    )
    with pytest.raises(ValueError, match="rotate the maps"):
        read_fields(resolve_fields(SphereSettings.from_config(maps=[tmp_path / "G.fits"], **flags)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--convention iau", "give --nside"),
        ("--nside 4", "give --convention"),
        ("--nside 4 --convention iau --dispersion 0.3", "applies to none"),
        ("--nside 8192 --convention iau", "nside must be"),
    ],
)
def test_invalid_flags_are_rejected(tmp_path, flags, message):
    build_catalogue().to_csv(tmp_path / "galaxies.csv", index=False)
    command = ["sphere", "--catalogue", tmp_path / "galaxies.csv", "--lmax", 8, "--out", tmp_path / "out"]
    assert message in run_expecting_error(*command, *flags.split())
    assert not (tmp_path / "out").exists()


def test_command_recovers_e_modes_of_catalogue(tmp_path):
    random = np.random.default_rng(3)
    power, lmax = 2e-4, 8
    alm = draw_alm(random, np.diag([power, 0]) * np.ones((lmax + 1, 1, 1)))
    ra, dec = draw_positions(random, 40_000, min_sin_dec=-0.5)
    shear = to_maps(alm, 64)[:, healpy.ang2pix(64, ra, dec, lonlat=True)]
    e1, e2 = 0.7 * (np.array(SIGNS["west-north"])[:, None] * shear + random.normal(0, 0.2, shear.shape))
    Table({"ra": ra, "dec": dec, "e1": e1, "e2": e2}).write(tmp_path / "galaxies.fits")
    (tmp_path / "run.toml").write_text(f"band_limit = {lmax}\nsubtract_mean = false\n")
    flags = f"--nside 8 --convention west-north --response 0.7 --lmax {lmax} --bins 2,9 --outputs bandpowers"
    arguments = ["--catalogue", tmp_path / "galaxies.fits", "--config", tmp_path / "run.toml", *flags.split()]
    run_expecting_success("sphere", *arguments, "--out", tmp_path / "out")
    table = pd.read_csv(tmp_path / "out" / "bandpowers.csv", index_col="spectrum")
    assert np.all(np.abs(table.cl - [power, 0, 0]) < 3 * table.error)
    assert table.error["BB"] < 0.05 * power
    assert read_bandpowers(tmp_path / "out").estimate == pytest.approx([table.cl["EE"]])
    assert healpy.read_map(tmp_path / "out" / "shear.fits", field=None).shape == (3, 768)
    assert "no chain" in run_expecting_error(
        "cosmology", tmp_path / "out", "--likelihood", "flow", "--out", tmp_path / "flow"
    )
