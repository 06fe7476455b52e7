"""Source and cluster catalogues: stated frames and units, and invalid values."""

import numpy as np
import pandas as pd
import pytest
from astropy.coordinates import SkyCoord
from astropy.table import Table

from skymuse.analysis._ilc.catalogues import read_clusters, read_sources
from skymuse.analysis._settings.ilc import IlcSettings

RANDOM = np.random.default_rng(0)
RA = RANDOM.uniform(0, 360, 12)
DEC = RANDOM.uniform(-80, 80, 12)
FLUX = RANDOM.uniform(5, 500, 12)
MASS = RANDOM.uniform(4e14, 9e14, 12)
REDSHIFT = RANDOM.uniform(0.1, 1, 12)
SKY = SkyCoord(RA, DEC, unit="deg")
VECTORS = SKY.cartesian.xyz.value.T
GALACTIC = SKY.galactic
POSITIONS = {"ra": RA, "dec": DEC}
FLUXES = {"flux_mjy": FLUX}


@pytest.fixture
def read_catalogue(tmp_path):
    def write_and_read(reader, contents, comment="", **settings):
        path = tmp_path / "catalogue.csv"
        path.write_text(comment + pd.DataFrame(contents).to_csv(index=False))
        return reader(path, IlcSettings(**settings), "C")

    return write_and_read


@pytest.mark.parametrize(
    "contents",
    [
        {"RAJ2000": RA, "DEJ2000": DEC, "fluxJy": FLUX / 1e3},
        {"ra_rad": np.radians(RA), "dec_rad": np.radians(DEC), "flux_uJy": FLUX * 1e3},
        {"RA (hours)": RA / 15, "Dec (deg)": DEC, "Flux [Jy/beam]": FLUX / 1e3},
        {"ra": SKY.ra.to_string("hour", sep=":"), "dec": SKY.dec.to_string(sep=":"), **FLUXES},
        {"GLON": GALACTIC.l.deg, "GLAT": GALACTIC.b.deg, "log10_flux_jy": np.log10(FLUX / 1e3)},
        {"alpha": -0.7, "log_flux": 0.0, "RAJ2000": RA, **POSITIONS, **FLUXES},
        {"l": GALACTIC.l.deg, "b": GALACTIC.b.deg, **POSITIONS, **FLUXES},
        {"ra": ["rad", *np.radians(RA)], "dec": ["rad", *np.radians(DEC)], "flux": ["Jy", *FLUX / 1e3]},
        {"name": [f"Source #{index}, # bright" for index in range(12)], **POSITIONS, **FLUXES},
        {"name": [f"Source #{index}" for index in range(12)], **POSITIONS, **FLUXES},
    ],
)
def test_source_conventions_are_converted(read_catalogue, contents):
    centres, flux = read_catalogue(read_sources, contents)
    # healpy's rotation and Astropy's differ by the frame bias of ICRS, which is under 0.2 arcsec.
    np.testing.assert_allclose(centres, VECTORS, atol=1e-6)
    np.testing.assert_allclose(flux, FLUX)


@pytest.mark.parametrize(("suffix", "frame"), [("fits", "icrs"), ("ecsv", "galactic"), ("fits", "fk4")])
def test_sky_coordinate_column_is_read(tmp_path, suffix, frame):
    table = Table({"coord": SKY.transform_to(frame), "flux": FLUX}, units={"flux": "mJy"})
    table.write(path := tmp_path / f"sources.{suffix}")
    centres, flux = read_sources(path, IlcSettings(), "C")
    np.testing.assert_allclose(centres, VECTORS, atol=1e-6)
    np.testing.assert_allclose(flux, FLUX)


@pytest.mark.parametrize("suffix", ["fits", "ecsv"])
def test_frame_and_units_come_from_metadata(tmp_path, suffix):
    contents = {"lon": GALACTIC.l.rad, "lat": GALACTIC.b.deg, "M500": MASS / 1e14}
    table = Table(contents, units=["rad", "deg", "1e14 solMass"], meta={"COORDSYS": "GALACTIC"})
    table.write(path := tmp_path / f"clusters.{suffix}")
    centres, mass, _ = read_clusters(path, IlcSettings(), "G")
    np.testing.assert_allclose(centres, GALACTIC.cartesian.xyz.value.T, atol=1e-12)
    np.testing.assert_allclose(mass, MASS)


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ({"ra": RA / 15}, {}, "in hours"),
        ({"dec": DEC + 90}, {}, "latitude in degrees must be from -90 to 90"),
        ({"flux_mjy": -FLUX}, {}, "negative"),
        ({"flux_mjy": 1e6 * FLUX}, {}, "flux in mJy"),
        ({"flux_mjy": [*FLUX[:-1], FLUX[:-1].sum()]}, {}, "total"),
        ({"name": [*"abcdefghijk", "Total"]}, {}, "summary row"),
        ({"flux_mjy": ["1,234"] * 12}, {}, "thousands separator"),
        ({}, {"flux_unit": "Jy"}, "--flux-unit mJy"),
        ({}, {"comment": "# EQUINOX = 1950\n"}, "J2000"),
        ({}, {"comment": "# COORDSYS = G\n"}, "mixes frames"),
        ({}, {"comment": "# Positions are in radians\n"}, "radians"),
        (
            {"s": FLUX},
            {"comment": "# S is in Jy at 150 GHz\n", "flux_unit": "mJy", "columns": {"flux": "s"}},
            "'jy'",
        ),
        ({"glon": RA}, {"columns": {"ra": "glon"}}, "mixes frames"),
    ],
)
def test_invalid_sources_are_rejected(read_catalogue, contents, options, message):
    with pytest.raises(ValueError, match=f"catalogue.csv.*{message}"):
        read_catalogue(read_sources, POSITIONS | FLUXES | contents, **options)


@pytest.mark.parametrize(
    ("contents", "settings"),
    [
        ({"M500c [1e14 Msun/h]": MASS * 0.6777 / 1e14}, {}),
        ({"M500 (10^14 h_70^-1 M_sun)": MASS * 0.6777 / 0.7e14}, {}),
        ({"MSZ [10^14 Msol]": MASS / 1e14}, {"mass_unit": "1e14 Msun"}),
        ({"logM500": np.log10(MASS)}, {"mass_unit": "Msun"}),
        ({"mass [log(Msun)]": np.log10(MASS)}, {}),
        ({"m200c": 1.4 * MASS, "m500c_msun": MASS}, {}),
        ({"mass_msun": MASS, "x": RA, "y": DEC}, {}),
    ],
)
def test_cluster_conventions_are_converted(read_catalogue, contents, settings):
    _, mass, redshift = read_catalogue(read_clusters, POSITIONS | {"z": REDSHIFT} | contents, **settings)
    np.testing.assert_allclose([mass, redshift], [MASS, REDSHIFT])


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ({"M200c": MASS}, {}, "another overdensity"),
        ({"logMvir": np.log10(MASS)}, {"columns": {"mass": "logMvir"}}, "another overdensity"),
        ({"mass": MASS}, {"comment": "# The masses are M200m\n"}, "m200m"),
        *(
            ({"mass": MASS}, {"comment": f"# masses in {unit}\n"}, "--mass-unit Msun/h")
            for unit in ("h^-1 Msun", "Msun/h", "M_sun h**-1", r"$h^{-1} M_\odot$", "solar masses / h")
        ),
        ({"mass": np.log10(MASS)}, {}, "logarithms"),
        ({"mass": [-1, *MASS[1:]]}, {}, "mass must be from 0"),
        ({"mass [Msun/h]": MASS}, {}, "not Msun"),
        ({"mass": MASS, "z": 1000 * REDSHIFT}, {}, "redshift must be from 0 to 6"),
        ({"mass": MASS, "z [Mpc]": REDSHIFT}, {}, "not a redshift"),
        ({"mass": MASS, **dict(zip("xyz", VECTORS.T, strict=True))}, {}, "not a redshift"),
    ],
)
def test_invalid_clusters_are_rejected(read_catalogue, contents, options, message):
    with pytest.raises(ValueError, match=f"catalogue.csv.*{message}"):
        read_catalogue(read_clusters, POSITIONS | contents, mass_unit="Msun", **options)
