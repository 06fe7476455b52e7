"""Construction of the lensing model from a command's settings."""

from typing import Any

import numpy as np

from skymuse.analysis._settings.fit import ObservationSettings
from skymuse.model import (
    FlatSky,
    Instrument,
    LenseFlow,
    LensingModel,
    MapResponse,
    PolarisationSpectra,
    SkyComponent,
    SplineLensing,
    fiducial_polarisation,
)
from skymuse.model._geometry.flat_sky import ARCMIN
from skymuse.model._sky.spectra import FOREGROUND_D3000, POLARISED_FOREGROUNDS, fiducial_spectra

# The polarised foreground's fiducial D_l at l = 3000 in uK^2. It sets only the unit of the amplitudes.
_POLARISED_FOREGROUND_D3000 = 0.1


def build_lensing_model(
    settings: ObservationSettings,
    grid: FlatSky,
    instrument: Instrument,
    response: MapResponse | None = None,
    **options: Any,
) -> LensingModel:
    """Return the model of a map, which has a `response` if `ilc` made it. `options` go to `LensingModel`."""
    options["foregrounds"] = settings.foregrounds != "none"
    settings.check_stokes_keys()
    options["stokes"] = settings.stokes
    if settings.stokes != "T":
        if settings.foregrounds == "non-gaussian":
            raise ValueError("non-Gaussian foregrounds are simulated only for stokes = 'T': use 'gaussian'")
        options["polarisation"] = _add_b_modes(
            settings, options.get("polarisation") or fiducial_polarisation()
        )
    # BB bandpowers have a constant template too, so they would be degenerate with a foreground in B.
    fields = "E" if settings.bb_bandpowers else "EB"
    if settings.polarised_foreground:
        template = fiducial_spectra().fg * _POLARISED_FOREGROUND_D3000 / FOREGROUND_D3000
        options["components"] = [
            SkyComponent(POLARISED_FOREGROUNDS[field], template, field=field) for field in fields
        ]
    options["lensing"] = SplineLensing() if settings.lensing == "spline" else LenseFlow()
    if response is not None:
        return response.model(grid, instrument, residual_fields=fields, **options)
    if settings.foregrounds == "non-gaussian":
        raise ValueError("non-Gaussian foregrounds need the ILC's weights: fit a map from `skymuse patches`")
    has_window = settings.pixel_window != "none"
    return LensingModel(grid, instrument, pixel_window=has_window, periodic=settings.periodic, **options)


def _add_b_modes(settings: ObservationSettings, spectra: PolarisationSpectra) -> PolarisationSpectra:
    """Return `spectra` with the unlensed BB that `settings` describes, if any, instead of its own."""
    if settings.bb_bandpowers:
        return spectra._replace(bb=ARCMIN**2 * (np.arange(len(spectra.ee)) > 1))
    if settings.tensor_to_scalar_ratio:
        return spectra._replace(bb=fiducial_polarisation(settings.tensor_to_scalar_ratio).bb)
    return spectra
