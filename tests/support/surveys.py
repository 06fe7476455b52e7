"""A survey with SPT-3G's measured noise, stripes, uneven depth, a scan filter and bright sources.

It is made with NumPy and SciPy alone, on a wider sky that is then cropped.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from astropy.io import fits
from independent import ARCMIN, compute_multipoles, observe_patch
from scipy import fft, ndimage

PIXEL_ARCMIN, BEAM_ARCMIN, LX_MIN = 2.25, 1.3, 200
PIXEL = PIXEL_ARCMIN * ARCMIN
_BANDS = ("090", "150", "220")
_MARGIN = 40


def compute_beam(ell):
    """Return B_l of the survey's Gaussian beam."""
    return np.exp(-((ell * BEAM_ARCMIN * ARCMIN) ** 2) / (16 * np.log(2)))


@cache
def read_spt3g_noise(directory):
    """Return the noise C_l of the minimum-variance ILC after the beam, to l = 4096 and flat below 300."""
    weights = np.load(directory / "spt3g" / "ilc_weights_cmb_spt3g_2yr.npz")["tt_mv"]
    ell = np.arange(weights.shape[1])
    total = np.zeros(ell.size)
    for a, b in product(range(3), repeat=2):
        first, second = sorted((_BANDS[a], _BANDS[b]))
        table = np.loadtxt(directory / "spt3g" / f"nl_fromstack_{first}_{second}.txt.gz")
        total = total + weights[a] * weights[b] * table[: ell.size, 1]
    is_measured = np.isfinite(total) & (ell >= 300)
    return np.interp(ell, ell[is_measured], (total * compute_beam(ell) ** 2)[is_measured])


def compute_knee_noise():
    """Return an approximation to `read_spt3g_noise` that needs no reference data."""
    return (4 * ARCMIN) ** 2 * (1.2 + (2300 / np.maximum(np.arange(4097), 200)) ** 2)


def compute_scan_filter(ly, lx):
    """Return the high-pass filter along x, on the half plane of `ly` and `lx`."""
    response = np.exp(-((120 / np.maximum(np.abs(lx), 1)) ** 4))
    return np.tile(response, (len(ly), 1))


class Survey(NamedTuple):
    """A survey with the noise C_l `spectrum` times 1 + (`stripes` / lx)^2, and an rms ratio of `contrast`."""

    shape: tuple[int, int]
    spectrum: np.ndarray
    stripes: float = 900.0
    contrast: float = 3.0

    @property
    def padded_shape(self):
        return tuple(side + 2 * _MARGIN for side in self.shape)

    @property
    def depth(self):
        y, x = np.indices(self.shape) / np.array(self.shape)[:, None, None]
        pattern = np.sin(5 * y + 1) * np.cos(3 * x) + x
        rms = self.contrast ** ((pattern - pattern.min()) / np.ptp(pattern))
        return rms / np.median(rms)

    @property
    def transfer(self):
        return compute_scan_filter(*compute_multipoles(self.shape, PIXEL))

    @property
    def footprint(self):
        y, x = np.indices(self.shape) / np.array(self.shape)[:, None, None]
        return (x + y > 0.25).astype(float)

    def draw_sources(self):
        """Return a map in uK of sources of 10 to 1000 mJy, and its mask. The seed is fixed."""
        random = np.random.default_rng(7)
        y, x = np.indices(self.shape)
        pixels, mask = np.zeros(self.shape), np.ones(self.shape)
        for _ in range(np.prod(self.shape) // 700):
            row, column = random.integers(self.shape)
            peak = 1000 * 100 ** random.uniform()
            squares = (y - row) ** 2 + (x - column) ** 2
            pixels += peak * np.exp(-squares / (2 * 0.4**2))
            mask[squares < 2.2**2 + 2 * np.log(peak / 1000)] = 0
        return pixels, mask

    @property
    def mask(self):
        return self.footprint * self.draw_sources()[1]

    def draw_noise(self, random):
        """Return a noise map in uK."""
        ly, lx = compute_multipoles(self.padded_shape, PIXEL)
        power = np.interp(np.hypot(ly, lx), np.arange(self.spectrum.size), self.spectrum)
        power = power * (1 + (self.stripes / np.maximum(lx, 50)) ** 2)
        return self.depth * self._filter_and_crop(
            random.normal(size=self.padded_shape), np.sqrt(power) / PIXEL
        )

    def draw_sky(self, random, spectra, rotation=0.0):
        """Return the observed sky without noise. `rotation` is the rms, in pixels, of a pointing curl."""
        pixels, _ = observe_patch(
            random, self.padded_shape, PIXEL_ARCMIN, spectra, BEAM_ARCMIN, 0.0, fineness=3
        )
        if rotation:
            along_y, along_x = np.gradient(ndimage.gaussian_filter(random.normal(size=self.padded_shape), 4))
            shifts = np.array([along_x, -along_y]) * rotation / np.std(along_y)
            pixels = ndimage.map_coordinates(
                pixels, np.indices(self.padded_shape) + shifts, order=5, mode="reflect"
            )
        # The taper prevents the edges from ringing into the map.
        ramps = [
            np.minimum(np.arange(side), np.arange(side)[::-1]) / (_MARGIN / 2) for side in self.padded_shape
        ]
        taper = np.outer(*(np.sin(np.pi / 2 * np.minimum(ramp, 1)) ** 2 for ramp in ramps))
        return self._filter_and_crop(pixels * taper, 1) + self.draw_sources()[0]

    def draw_splits(self, random, sky, count=2):
        """Return `count` maps of `sky` whose mean has the survey's noise."""
        return np.array([sky + np.sqrt(count) * self.draw_noise(random) for _ in range(count)])

    def _filter_and_crop(self, pixels, response):
        modes = (
            fft.rfft2(pixels) * response * compute_scan_filter(*compute_multipoles(self.padded_shape, PIXEL))
        )
        return fft.irfft2(modes, self.padded_shape)[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]


def write_survey(directory, survey, splits):
    """Write the survey's files, and return the arguments of `fit` that do not describe the noise."""
    header = fits.Header({"BUNIT": "uK"})
    files = {"map": splits.mean(axis=0), "footprint": survey.footprint, "sources": survey.draw_sources()[1]}
    files |= {"transfer": survey.transfer} | {f"split-{n}": split for n, split in enumerate(splits)}
    for name, values in files.items():
        fits.writeto(
            directory / f"{name}.fits", values, None if name == "transfer" else header, overwrite=True
        )
    flags = {"--pixel-arcmin": PIXEL_ARCMIN, "--beam-arcmin": BEAM_ARCMIN, "--lx-min": LX_MIN}
    paths = {"--footprint": "footprint", "--source-mask": "sources", "--transfer": "transfer"}
    flags |= {flag: directory / f"{name}.fits" for flag, name in paths.items()}
    return [directory / "map.fits", *(part for pair in flags.items() for part in pair)]
