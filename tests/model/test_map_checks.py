"""The checks of a map's pixel values, WCS, outliers and splits."""

import jax.numpy as jnp
import numpy as np
import pytest
from astropy import units
from bad_maps import (
    DISC,
    HOLES,
    PIXEL_CORRUPTIONS,
    assert_same_error,
    draw_blob,
    observe_sky,
    taper_mask,
)
from independent import ARCMIN, draw_gaussian_map
from pixell import enmap

from skymuse.analysis.geometry import build_equal_area_wcs, distortion_of
from skymuse.analysis.maps import read_map
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.misfit.consistency import MisfitError, _check_splits
from skymuse.inference._lensing.misfit.outliers import OutlierFinder
from skymuse.model import FlatSky, Instrument, LensingModel, fiducial_spectra
from skymuse.model._observation.map_checks import check_pixel_values

GRID = FlatSky((128, 128), 2.25)
INSTRUMENT = Instrument(4.0, 1.3)


@pytest.mark.parametrize("name", PIXEL_CORRUPTIONS)
def test_command_and_python_reject_corrupted_map_with_same_message(name, tmp_path):
    assert_same_error(PIXEL_CORRUPTIONS[name], tmp_path)


def test_unapodised_maps_pass_with_any_tapered_mask():
    """One small hole samples a single value of the CMB, which is often near 0."""
    random = np.random.default_rng(0)
    grid = FlatSky((64, 64), 2.0)
    rows, columns = np.indices(grid.shape)
    for _ in range(200):
        pixels = draw_gaussian_map(random, grid.shape, 2 * ARCMIN, fiducial_spectra().tt)
        mask = taper_mask(np.hypot(rows - random.uniform(0, 64), columns - 30) > random.uniform(1, 15))
        assert check_pixel_values(grid, pixels, mask >= 0.5, mask) is None


def test_every_array_type_gets_same_checks():
    observation = LensingModel(GRID, INSTRUMENT, mask=HOLES).observation
    sky = observe_sky()
    for convert in (jnp.asarray, np.ndarray.tolist, lambda x: x.astype(">f4"), np.asfortranarray):
        observation.check_map(convert(sky))
        with pytest.raises(ValueError, match="another unit"):
            observation.check_map(convert(sky / 1000))
    observation.check_map(np.ma.array(sky, mask=HOLES == 0))
    with pytest.raises(ValueError, match="missing pixels"):
        observation.check_map(np.ma.array(sky, mask=~DISC))
    with pytest.raises(ValueError, match="to_value"):
        observation.check_map(sky * units.uK)


def test_wcs_of_map_sets_grid_and_projection():
    grid = FlatSky((160, 160), 12.0)
    wcs = build_equal_area_wcs(grid, (30, -57))
    pixels = enmap.ndmap(np.random.default_rng(0).normal(0, 100, grid.shape), wcs)
    for source in (pixels, read_map(pixels, unit="uK").grid):
        model = LensingModel(source, INSTRUMENT, lmax=800)
        model.observation.check_map(pixels)
        assert model.curved and np.allclose(model.grid.pixel_arcmin, 12, rtol=1e-3)
        np.testing.assert_allclose(model.observation.geometry.distortion, distortion_of(wcs, model.grid))
    # A ZEA projection stretches tangentially by 1 / cos(radius / 2), and conserves area.
    corner = np.arcsin(np.radians(159 / 2 * 0.2) * 2**0.5 / 2)
    assert np.hypot(*model.observation.geometry.distortion[1:, 0, 0]) == pytest.approx(
        -np.log(np.cos(corner)), 0.01
    )

    flat = LensingModel(pixels, INSTRUMENT, lmax=800, curved=False)
    assert flat.observation.geometry.distortion is None
    flat.observation.check_map(pixels)
    with pytest.raises(ValueError, match=r"pixels differ on the sky by up to 2\.0%"):
        LensingModel(grid, INSTRUMENT, lmax=800).observation.check_map(pixels)


@pytest.mark.parametrize("options", [{}, {"curved": False}, {"periodic": True}])
@pytest.mark.parametrize("pixel_arcmin", [2.0, 2.2, (2.25, 2.1)])
def test_map_with_other_pixel_size_than_grid_is_rejected(options, pixel_arcmin):
    pixels = enmap.ndmap(observe_sky(), build_equal_area_wcs(FlatSky(GRID.shape, pixel_arcmin)))
    with pytest.raises(ValueError, match="the map's pixels differ"):
        LensingModel(GRID, INSTRUMENT, **options).observation.check_map(pixels)


def test_outliers_are_found_at_injected_positions():
    model = LensingModel(GRID, Instrument(4.0), periodic=True, pixel_window=False)
    random = np.random.default_rng(0)
    spectra = fiducial_spectra()
    sky = draw_gaussian_map(random, GRID.shape, 2.25 * ARCMIN, spectra.tt + spectra.fg[: spectra.tt.size])
    sky += random.normal(0, 4 / 2.25, GRID.shape)
    finder = OutlierFinder(Forecast(model))
    assert finder.find_outliers(np.fft.rfft2(sky, norm="ortho")) == []

    sky += 147 * draw_blob(20, 30, 0.1) - 150 * draw_blob(90, 100, 6)
    outliers = finder.find_outliers(np.fft.rfft2(sky, norm="ortho"))
    by_position = {(outlier.row, outlier.column): outlier for outlier in outliers}
    assert by_position.keys() == {(20, 30), (90, 100)}
    point, cluster = by_position[20, 30], by_position[90, 100]
    assert point.sigma > 0 > cluster.sigma and cluster.profile in ("compact", "extended")
    # A trispectrum is proportional to the fourth power of the flux.
    shifts = [finder.estimate_lensing_shift(point._replace(sigma=sigma)) for sigma in (10, 20)]
    assert shifts[1] / shifts[0] == pytest.approx(16, 1e-3)


def test_splits_must_average_to_map():
    splits = observe_sky() + np.random.default_rng(0).normal(0, 4, (4, *GRID.shape))
    pixels = splits.mean(axis=0)
    _check_splits(LensingModel(GRID, Instrument(splits=splits)), pixels)
    for rescaled in (splits / 1000, 1.2 * splits):
        with pytest.raises(MisfitError, match="no weighted mean"):
            _check_splits(LensingModel(GRID, Instrument(splits=rescaled)), pixels)
