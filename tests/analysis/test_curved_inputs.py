"""The maps, masks and depths that `fit` reads for the curved sky."""

import healpy
import numpy as np
import pytest
from curved_skies import ARCMIN, build_depth, build_mask
from pixell import curvedsky, enmap

from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._healpix.weights import read_inverse_variance
from skymuse.analysis._settings.fit import FitSettings
from skymuse.model import fiducial_polarisation, fiducial_spectra


def draw_smooth_alm(lmax):
    random, ell = np.random.default_rng(0), healpy.Alm.getlm(lmax)[0]
    rms = np.sqrt([fiducial_spectra().tt[ell], fiducial_polarisation().ee[ell], 0.0 * ell]) / 2**0.5
    return rms * (random.normal(size=rms.shape) + 1j * random.normal(size=rms.shape))


def read_inputs(path, **options):
    return FitInputs.from_settings(FitSettings(map=path, beam_arcmin=10, lmin=8, **options))


def test_healpix_layouts_give_one_map(tmp_path):
    maps = healpy.alm2map(draw_smooth_alm(95), 32)
    healpy.write_map(tmp_path / "ring.fits", maps, column_units="uK", dtype=np.float32)
    nested = healpy.reorder(maps * [[1e-6], [1e-6], [-1e-6]], r2n=True)
    options = {
        "nest": True,
        "column_units": "K_CMB",
        "dtype": np.float32,
        "extra_header": [("POLCCONV", "IAU")],
    }
    healpy.write_map(tmp_path / "nested.fits", nested, **options)
    healpy.write_map(tmp_path / "mask.fits", build_mask(64, 3), dtype=np.float32)
    for name in ("ring.fits", "nested.fits"):
        inputs = read_inputs(tmp_path / name, stokes="TQU", mask=tmp_path / "mask.fits", noise_uk_arcmin=5)
        np.testing.assert_allclose(inputs.sky.pixels, maps, atol=1e-4)
        assert inputs.settings.lmax == 64 and 0.7 < inputs.model.observation.sky_fraction < 0.8
    with pytest.raises(ValueError, match="lx_min"):
        read_inputs(tmp_path / "ring.fits", noise_uk_arcmin=5, lx_min=3)


@pytest.mark.parametrize(
    ("names", "factors", "stokes"),
    [
        (None, [1], "T"),
        (None, [1, 0.5, 0.5], "TQU"),
        (None, [9, 0.5, 0.5], "QU"),
        (["WEIGHT"], [1], "QU"),
        (["Q_WEIGHT"], [0.5], "QU"),
        (["QQ", "QU", "UU"], [0.5, -0.1, 0.5], "QU"),
    ],
)
def test_inverse_variance_columns_follow_their_names(tmp_path, names, factors, stokes):
    path, expected = tmp_path / "weights.fits", build_depth(4) ** -2
    healpy.write_map(path, np.outer(factors, expected), column_names=names, dtype=float)
    actual = read_inverse_variance(path, HealpixHeader.from_path(path), stokes, "uK", is_pattern=False)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.allow_rank_promotion
def test_car_noise_levels_use_each_pixels_area(tmp_path):
    shape, wcs = enmap.fullsky_geometry(res=np.radians(2))
    sky = curvedsky.alm2map(draw_smooth_alm(80), enmap.zeros((3, *shape), wcs), spin=[0, 2])
    weights = enmap.pixsizemap(shape, wcs) / (10 * ARCMIN) ** 2 * (np.abs(sky.posmap()[0]) < 0.3)
    enmap.write_map(str(tmp_path / "map.fits"), sky, extra={"BUNIT": "uK", "POLCCONV": "COSMO"})
    enmap.write_map(
        str(tmp_path / "ivar.fits"), enmap.ndmap(np.array([weights, weights / 3, weights / 3]), wcs)
    )
    model = read_inputs(tmp_path / "map.fits", stokes="TQU", inverse_variance=tmp_path / "ivar.fits").model
    assert model.is_spherical
    np.testing.assert_allclose(
        model.observation.map_noise.white_levels / (10 * ARCMIN) ** 2, [1, 3, 3], rtol=2e-3
    )
