"""A lensing model that is small enough to sample with HMC."""

from typing import Any

import numpy as np

from skymuse.analysis.simulate import source_mask
from skymuse.model import Bins, FlatSky, Instrument, LensingModel, Spectra, fiducial_spectra
from skymuse.model._core.arguments import convert_arguments
from skymuse.model._defaults import Stokes

__all__ = ["toy_model"]

# The pixel size in arcmin, lmax, and the factor on the foreground. Q and U are mostly noise above l = 2300.
_TEMPERATURE_SETTINGS = (3.0, 3500, 2.0)
_POLARISATION_SETTINGS = (4.5, 2300, 10.0)
_LMIN = 50
_LENSING_FACTOR = 6.0
_LENSING_CUTOFF_MULTIPOLE = 1000
_TABLE_LENGTH = 5200  # exceeds the multipole at the corner of the Fourier plane


@convert_arguments
def toy_model(side: int = 64, holes: float = 0.0, stokes: Stokes = "T", **options: Any) -> LensingModel:
    """Build a periodic patch, with one amplitude for each spectrum.

    Its fiducial has twice the real foreground power, and 6 times the real lensing power below L = 1000, so
    that 64 x 64 pixels of 3 arcmin measure both. The lensing power is cut off above that, to keep the
    deflection invertible. A polarised patch has pixels of 4.5 arcmin, and 10 times the real foreground power.
    Its simulations are exact draws from its density.

    Parameters
    ----------
    side : int
        The number of pixels on a side.
    holes : float
        The fraction of the map that `source_mask` masks.
    stokes : {"T", "QU", "TQU"}
        The map's Stokes parameters. Its spectra are TT, PP and FG for "T", PP and EE for "QU", and all those
        and TE for "TQU". A polarised map also has a fitted angle.
    **options
        Keyword arguments of `LensingModel`, which override those of the toy model.

    Returns
    -------
    LensingModel
        The model, with the beam and noise of `Instrument.spt3g`.

    Examples
    --------
    >>> toy_model(32).grid.shape
    (32, 32)
    """
    pixel_arcmin, lmax, foreground_factor = _TEMPERATURE_SETTINGS if stokes == "T" else _POLARISATION_SETTINGS
    grid, edges = FlatSky((side, side), pixel_arcmin), (_LMIN, lmax)
    tt, pp, fg = (table[:_TABLE_LENGTH] for table in fiducial_spectra())
    lensing_factor = _LENSING_FACTOR / (1 + (np.arange(pp.size) / _LENSING_CUTOFF_MULTIPOLE) ** 4)
    defaults: dict[str, Any] = {
        "mask": source_mask(np.random.default_rng(0), grid, holes),
        "lmin": _LMIN,
        "lmax": lmax,
        "bins": Bins(edges, edges, edges),
        "fiducial": Spectra(tt, lensing_factor * pp, foreground_factor * fg),
        "foreground_shape": "fixed",
        "pixel_window": False,
        "periodic": True,
    }
    return LensingModel(grid, Instrument.spt3g(), stokes=stokes, **defaults | options)
