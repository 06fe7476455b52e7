"""Polarised maps from the independent simulator, and the check that precedes their fit."""

from functools import cache

import jax
import numpy as np
from polarised_skies import draw_flat_patch

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.gaussian.gap_filling import GapFiller
from skymuse.inference._lensing.misfit.consistency import check_map_consistency
from skymuse.model import fiducial_polarisation, fiducial_spectra

PIXEL_ARCMIN = 2.25
BEAM_ARCMIN = 1.3


def build_spectra(cmb_amplitude=1.0, lensing_amplitude=1.0):
    """Return the fiducial tables for `polarised_skies`, with TT, EE and TE scaled together."""
    (tt, pp, fg), (ee, te, _) = fiducial_spectra(), fiducial_polarisation()
    cmb = {name: cmb_amplitude * table for name, table in {"TT": tt, "EE": ee, "TE": te}.items()}
    return cmb | {"PP": lensing_amplitude * pp, "FG": fg}


@cache
def draw_fine_sky(side):
    """Return one lensed sky for a map of `side` x `side` pixels."""
    return draw_flat_patch(np.random.default_rng(0), (side, side), PIXEL_ARCMIN, build_spectra())


def rotate_polarisation(pixels, angle_deg):
    """Return a map whose last two planes, Q and U, are rotated by an angle or by a map of angles."""
    rotated = (pixels[-2] + 1j * pixels[-1]) * np.exp(2j * np.radians(angle_deg))
    return np.concatenate([pixels[:-2], [rotated.real, rotated.imag]])


def build_checker(model):
    """Return a function that checks a T, Q, U map as a fit of `model` does, with shared simulations."""
    forecast = Forecast(model)
    filler = GapFiller(model) if model.observation.has_gaps else None
    simulate_map = cache(lambda index: model.simulate(jax.random.key(index))["data"])

    def check_map(pixels):
        pixels = pixels[-len(model.stokes) :]
        model.observation.check_map(pixels)
        check_map_consistency(forecast, pixels, simulate_map, filler)

    return check_map
