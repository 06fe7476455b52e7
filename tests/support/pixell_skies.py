"""Flat temperature maps that pixell draws, lenses and smooths, independently of skymuse."""

import numpy as np
from pixell import enmap, lensing, utils

# Each observed pixel is the mean of this many fine pixels along each axis.
FINENESS = 2
# The periodic sky is wider than the patch by this factor.
SKY_OVER_PATCH = 1.25


def observe_pixell_patch(seed, side, pixel_arcmin, spectra, beam_arcmin, noise_uk_arcmin):
    """Return the lensed CMB plus noise, and the foreground, as two square maps in uK."""
    random = np.random.default_rng(seed)
    fine_side = round(SKY_OVER_PATCH * FINENESS * side)
    shape, wcs = enmap.geometry(
        (0, 0), pixel_arcmin / FINENESS * utils.arcmin, (fine_side, fine_side), proj="plain"
    )
    unlensed, phi, foreground = (
        enmap.rand_map(shape, wcs, np.asarray(table, float), seed=int(random.integers(2**32)))
        for table in spectra
    )
    lensed = lensing.lens_map(unlensed, enmap.grad(phi), order=5)

    def observe_field(field):
        smooth = enmap.apply_window(enmap.smooth_gauss(field, beam_arcmin * utils.arcmin * utils.fwhm))
        return np.array(enmap.downgrade(smooth, FINENESS)[:side, :side])

    noise = random.normal(size=(side, side)) * noise_uk_arcmin / pixel_arcmin
    return observe_field(lensed) + noise, observe_field(foreground)
