"""One observed map, corruptions of it, and a check that the command line and Python reject them alike."""

from functools import cache
from typing import NamedTuple

import jax
import numpy as np
import pytest
from commands import run_expecting_error
from independent import draw_source_mask, observe_patch
from pixell import enmap
from scipy import ndimage

from skymuse.inference import MUSE
from skymuse.model import Instrument, LensingModel, fiducial_spectra

SHAPE = (128, 128)
PIXEL_ARCMIN = 2.25
NOISE_UK_ARCMIN = 4.0
BEAM_ARCMIN = 1.3
ROWS, COLUMNS = np.indices(SHAPE)
RAMP = np.sin(np.pi / 2 * np.minimum((np.minimum(np.arange(128), np.arange(128)[::-1]) + 0.5) / 10, 1)) ** 2
HOLES = draw_source_mask(np.random.default_rng(1), SHAPE)
DISC = np.hypot(ROWS - 64, COLUMNS - 64) < 55


def taper_mask(keep):
    """Return weights that rise from 0 to 1 over 12 pixels inside the edges of `keep`."""
    return np.sin(np.pi / 2 * np.minimum(ndimage.distance_transform_edt(keep) / 12, 1)) ** 2


def draw_blob(row, column, fwhm_arcmin):
    """Return a map of a Gaussian profile whose peak is 1."""
    return 0.5 ** ((2 * PIXEL_ARCMIN / fwhm_arcmin) ** 2 * ((ROWS - row) ** 2 + (COLUMNS - column) ** 2))


class Corruption(NamedTuple):
    """The expected error `message` for the map times `factor` plus `offset`, when it is given `mask`."""

    message: str
    factor: np.ndarray | float = 1.0
    offset: np.ndarray | float = 0.0
    mask: np.ndarray | None = None


ONE_PIXEL = (ROWS == 40) & (COLUMNS == 70)
BLOCK = (abs(ROWS - 40) < 5) & (abs(COLUMNS - 70) < 5)
# These are rejected before anything is compiled.
PIXEL_CORRUPTIONS = {
    "kelvin": Corruption("another unit", 1e-6),
    "millikelvin": Corruption("another unit", 1e-3),
    "nanokelvin": Corruption("another unit", 1e3),
    "nan": Corruption("row 40, column 70", offset=np.where(ONE_PIXEL, np.nan, 0)),
    "unseen": Corruption("row 40, column 70", offset=-1.6375e30 * ONE_PIXEL),
    "blank": Corruption("blank values", offset=-9999 * ONE_PIXEL),
    "zeroed holes": Corruption("exactly 0", HOLES),
    "filled hole": Corruption("exactly 25", ~BLOCK, 25 * BLOCK),
    "inverted mask": Corruption("1 must mean keep", mask=1 - HOLES),
    "apodised border": Corruption("apodised", np.outer(RAMP, RAMP)),
    "two apodised sides": Corruption("apodised", RAMP),
    "times its mask": Corruption("apodised", taper_mask(DISC), mask=taper_mask(DISC)),
    "apodised in a binary mask": Corruption("apodised", taper_mask(DISC), mask=DISC.astype(float)),
}
POWER_CORRUPTIONS = {
    "hot pixel": Corruption("sigma at row 40, column 70", offset=147 * ONE_PIXEL),
    "cold pixel": Corruption("sigma at row 40, column 70", offset=-300 * ONE_PIXEL),
    "cluster": Corruption("sigma at row 90, column 30", offset=-300 * draw_blob(90, 30, 5)),
    "stripes": Corruption("direction", offset=np.random.default_rng(2).normal(0, 8, (128, 1))),
    "uneven depth": Corruption("place", offset=np.random.default_rng(3).normal(0, 8, SHAPE) * (COLUMNS > 64)),
    "more noise": Corruption("noise", offset=np.random.default_rng(4).normal(0, 4, SHAPE)),
}


@cache
def observe_sky():
    """Return the uncorrupted map, in uK."""
    random = np.random.default_rng(0)
    spectra = fiducial_spectra()
    return observe_patch(random, SHAPE, PIXEL_ARCMIN, spectra, BEAM_ARCMIN, NOISE_UK_ARCMIN, fineness=2)[0]


def assert_same_error(corruption, directory):
    """Assert that `skymuse fit` and `MUSE.run` fail with the same expected message, and write no result."""
    _, wcs = enmap.geometry(pos=(0, 0), shape=SHAPE, res=np.radians(PIXEL_ARCMIN / 60))
    pixels = enmap.enmap(observe_sky() * corruption.factor + corruption.offset, wcs)
    enmap.write_map(str(directory / "map.fits"), pixels, extra={"BUNIT": "uK"})
    flags = ["--noise-uk-arcmin", NOISE_UK_ARCMIN, "--beam-arcmin", BEAM_ARCMIN, "--sims", 20]
    if corruption.mask is not None:
        np.save(directory / "mask.npy", corruption.mask)
        flags += ["--mask", directory / "mask.npy"]
    message = run_expecting_error("fit", directory / "map.fits", *flags, "--out", directory / "result")

    model = LensingModel(pixels, Instrument(NOISE_UK_ARCMIN, BEAM_ARCMIN), mask=corruption.mask)
    with pytest.raises(ValueError, match=corruption.message) as error:
        MUSE(model, num_sims=20, progress_bar=False).run(jax.random.key(0), data=pixels)
    assert message == f"skymuse: {error.value}", f"the command gave {message!r}, and Python {error.value!r}"
    assert not (directory / "result/bandpowers.csv").exists()
