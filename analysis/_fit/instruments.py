"""Construction of an `Instrument` from a survey's noise, beam and transfer-function files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from skymuse.analysis._fit.fourier_files import read_filter_or_spectrum
from skymuse.analysis._fit.noise_options import read_noise_options
from skymuse.analysis._flat_maps.flat_map import build_table_grid
from skymuse.analysis._settings.fit import (
    BEAM_KEYS,
    NOISE_KEYS,
    NOISE_LEVEL_KEYS,
    POLARISED_NOISE_KEYS,
    PRIOR_KEYS,
    FitSettings,
)
from skymuse.analysis.maps import FlatMap
from skymuse.analysis.tables import read_beam, read_modes, read_transfer_function
from skymuse.analysis.tables._beams import BEAM_OVER_NYQUIST
from skymuse.analysis.tables._fourier_images import read_transfer_image
from skymuse.model import Instrument, InstrumentPriors
from skymuse.model._geometry.linear_operators import (
    Response,
    evaluate_response,
)

# Settings that the response table of an ILC map replaces.
_ILC_RESPONSE_KEYS = (
    "noise_uk_arcmin",
    *BEAM_KEYS,
    "deconvolved",
    "ell_knee",
    "alpha_knee",
    "noise_pol_uk_arcmin",
    "ell_knee_pol",
    "alpha_knee_pol",
    "pixel_window",
    "periodic",
)
# Limit on the relative difference between the filters of temperature and polarisation.
_MAX_FILTER_DIFFERENCE = 0.005


def read_instrument(settings: FitSettings, sky: FlatMap) -> Instrument:
    """Return the instrument of the map `sky`."""
    settings.require_at_most_one(NOISE_KEYS)
    settings.require_at_most_one(POLARISED_NOISE_KEYS)
    options = settings.model_dump(include={"deconvolved"})
    options |= _read_beam_options(settings, sky) | {"binning": sky.binning}
    if path := settings.transfer:
        options["transfer"] = _read_common_filter(
            path, partial(_read_transfer, path, settings, sky), settings, sky
        )
    options |= settings.model_dump(include=set(NOISE_LEVEL_KEYS)) | read_noise_options(settings, sky, options)
    has_noise_maps = "splits" in options or "noise_realisations" in options
    is_downgraded = sky.binning != (1, 1) or sky.native_grid.nyquist > 2 * build_table_grid(sky.grid).nyquist
    if settings.deconvolved and is_downgraded and not (settings.transfer or has_noise_maps):
        raise ValueError(
            "averaging a deconvolved map's pixels aliases its noise from far above lmax: give the map's "
            "low-pass filter as --transfer, or give splits or noise realisations, or pass --no-downgrade"
        )
    return Instrument(**options)


def read_instrument_priors(settings: FitSettings) -> InstrumentPriors:
    """Return the priors on the instrument's fitted parameters."""
    beam_modes = read_modes(settings.beam_modes, int(np.ceil(settings.lmax))) if settings.beam_modes else None
    return InstrumentPriors(
        **{name: getattr(settings, key) for name, key in PRIOR_KEYS.items()}, beam_modes=beam_modes
    )


def _read_beam_options(settings: FitSettings, sky: FlatMap) -> dict[str, Any]:
    """Return the arguments of `Instrument` that describe the beam, which are none for an ILC map."""
    if sky.response is not None:
        settings.require_defaults(_ILC_RESPONSE_KEYS, "is carried by a map from `skymuse ilc`")
        return {}
    settings.require_at_most_one(BEAM_KEYS)
    if settings.beam_file is not None:
        extended_lmax = int(BEAM_OVER_NYQUIST * build_table_grid(sky.grid).nyquist)
        read_table = partial(
            read_beam, settings.beam_file, int(settings.lmax), extended_lmax, settings.beam_normalisation
        )
        return {"beam_table": _read_common_filter(settings.beam_file, read_table, settings, sky)}
    if settings.beam_arcmin is None:
        raise ValueError(settings.describe_missing_key("beam_arcmin"))
    return {"beam_arcmin": settings.beam_arcmin}


def _read_transfer(path: Path, settings: FitSettings, sky: FlatMap, is_polarised: bool) -> Response:
    read_table, read_image = (
        partial(read, is_polarised=is_polarised) for read in (read_transfer_function, read_transfer_image)
    )
    return read_filter_or_spectrum(path, settings, sky.native_grid, read_table, read_image)


def _read_common_filter(
    path: Path, read_filter: Callable[[bool], Response], settings: FitSettings, sky: FlatMap
) -> Response:
    """Return `read_filter(is_polarised)` for the map's Stokes parameters, which must all have one filter."""
    response = read_filter(sky.stokes != "T")
    if sky.stokes == "TQU":
        grid = build_table_grid(sky.grid)
        is_in_band = (grid.ell >= settings.lmin) & (grid.ell <= settings.lmax)
        temperature, polarised = (
            evaluate_response(each, grid.ly, grid.lx)[is_in_band] for each in (read_filter(False), response)
        )
        if np.any(
            np.abs(polarised - temperature) > _MAX_FILTER_DIFFERENCE * np.maximum(np.abs(temperature), 0.1)
        ):
            raise ValueError(
                f"{path} differs by over {_MAX_FILTER_DIFFERENCE:.1%} between temperature and polarisation, "
                "but a fit has one beam and one transfer function: fit --stokes T and --stokes QU separately"
            )
    return response
