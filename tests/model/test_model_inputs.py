"""`LensingModel` checks its spectra, tables and coordinates as the commands check their files."""

import numpy as np
import pytest
from astropy import units
from pixell import enmap

from skymuse.model import FlatSky, Instrument, LensingModel, SkyComponent, fiducial_spectra

GRID, INSTRUMENT, FIDUCIAL = FlatSky((32, 32), 2.25), Instrument(4.0, 1.3), fiducial_spectra()
ELL = np.arange(FIDUCIAL.tt.size, dtype=float)
D_ELL_FACTOR = ELL * (ELL + 1) / (2 * np.pi)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tt": FIDUCIAL.tt * D_ELL_FACTOR}, "TT is .* times Planck's"),
        ({"tt": FIDUCIAL.tt / 1e12}, "TT is 1e-12 times Planck's"),
        ({"tt": FIDUCIAL.tt * (1 + (ELL / 3900) ** 7)}, "tail of a lensed spectrum"),
        ({"pp": FIDUCIAL.pp * (np.pi * D_ELL_FACTOR) ** 2}, "PP is .* times Planck's"),
        ({"fg": FIDUCIAL.fg[: ELL.size] * D_ELL_FACTOR}, "FG implies D_l"),
    ],
)
def test_fiducial_in_another_convention_is_rejected(changes, message):
    with pytest.raises(ValueError, match=message):
        LensingModel(GRID, INSTRUMENT, fiducial=FIDUCIAL._replace(**changes))


def test_component_given_as_d_ell_is_rejected():
    with pytest.raises(ValueError, match="CIB implies D_l"):
        LensingModel(GRID, INSTRUMENT, components=[SkyComponent("CIB", np.full(5000, 3.0))])


@pytest.mark.parametrize("name", ["beam_table", "transfer", "noise_cl"])
def test_instrument_table_must_reach_lmax(name):
    instrument = Instrument(None if name == "noise_cl" else 4.0, **{name: np.ones(2001)})
    assert LensingModel(GRID, instrument, lmax=2000).observation.lmax == 2000
    with pytest.raises(ValueError, match=f"{name} ends at l = 2000"):
        LensingModel(GRID, instrument, lmax=3000)


def test_instrument_rejects_a_quantity_by_name():
    with pytest.raises(ValueError, match="beam_arcmin"):
        Instrument(4.0, 1.3 * units.arcmin)


def build_enmap(values, ra_deg=0):
    _, wcs = enmap.geometry(pos=np.radians([0, ra_deg]), shape=GRID.shape, res=np.radians(2.25 / 60))
    return enmap.enmap(values, wcs)


@pytest.mark.parametrize(
    "transform_map", [lambda x: x[:, ::-1], lambda x: x[::-1], lambda x: build_enmap(x, 40)]
)
def test_pixell_arrays_must_cover_the_same_sky(transform_map):
    sky = build_enmap(np.random.default_rng(0).normal(0, 100, GRID.shape))
    weights = build_enmap(np.ones(GRID.shape))
    with pytest.raises(ValueError, match="the mask covers other pixels"):
        LensingModel(sky, INSTRUMENT, mask=transform_map(weights))
    with pytest.raises(ValueError, match="inverse_variance covers other pixels"):
        LensingModel(sky, Instrument(inverse_variance=transform_map(weights)))
    for model in (
        LensingModel(sky, INSTRUMENT, mask=np.ones(GRID.shape)),
        LensingModel(GRID, INSTRUMENT, mask=weights),
    ):
        model.observation.check_map(sky)
        with pytest.raises(ValueError, match="the map covers other pixels"):
            model.observation.check_map(transform_map(sky))
