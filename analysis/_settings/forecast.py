"""The settings of `forecast`."""

from typing import Annotated, Any, Literal

from pydantic import Field, create_model

from skymuse.analysis._settings.base import CommandSettings
from skymuse.analysis._settings.fit import NOISE_LEVEL_KEYS, FitSettings
from skymuse.analysis._settings.types import Flag, NonNegative, Positive

_FIT_KEYS = (
    "stokes",
    *NOISE_LEVEL_KEYS[1:],
    "foreground_shape",
    "hardening",
    "fiducial",
    "lmin",
    "lmax",
    "bins",
    "edges",
)


class _SurveySettings(CommandSettings):
    area_deg2: Annotated[Positive, Flag("Unmasked area, in square degrees.")]
    noise_uk_arcmin: Annotated[Positive, Flag("White noise level of T, in uK-arcmin.")]
    beam_arcmin: Annotated[NonNegative, Flag("Full width at half maximum of a Gaussian beam, in arcmin.")]
    pixel_arcmin: Annotated[
        Annotated[float, Field(gt=0)] | None, Flag("Pixel size, in arcmin. Default: no pixel window.")
    ] = None
    foregrounds: Annotated[Literal["gaussian", "none"], Flag("Foreground model of T.")] = "gaussian"


_FIT_FIELDS: dict[str, Any] = {
    key: (FitSettings.model_fields[key].annotation, FitSettings.model_fields[key]) for key in _FIT_KEYS
}
# The keys that `fit` has too keep its types, defaults and help.
ForecastSettings: Any = create_model(
    "ForecastSettings", __base__=_SurveySettings, __doc__="The settings of `forecast`.", **_FIT_FIELDS
)
