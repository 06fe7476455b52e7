"""The settings of `patches` for a CAR or CEA map."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from skymuse.analysis._settings.fit import (
    BEAM_KEYS,
    EXTENSION_KEYS,
    MOCKS_FLAG,
    NOISE_KEYS,
    NOISE_LEVEL_KEYS,
    POLARISED_NOISE_KEYS,
    FitSettings,
)
from skymuse.analysis._settings.ilc import PATCH_AREA_FLAG, PATCH_PIXEL_ARCMIN, PatchPixelSize
from skymuse.analysis._settings.types import File, Files, Flag, Integer, Number

# Settings of `fit` that apply at a map's median depth, and so differ between patches.
LEVEL_KEYS = ("noise_uk_arcmin", "noise_pol_uk_arcmin")
# Settings of `fit` whose values each patch stores.
VALUE_KEYS = (
    "stokes",
    *NOISE_LEVEL_KEYS,
    "beam_arcmin",
    "beam_normalisation",
    "deconvolved",
    "fourier_origin",
    "pixel_window",
    "lx_min",
    "ly_min",
)
_SPECTRUM_KEYS = (
    "noise_spectrum",
    "deconvolved_noise_spectrum",
    "noise_pol_spectrum",
    "deconvolved_noise_pol_spectrum",
)
# Settings of `fit` whose files are copied to the directory of the patches.
FILE_KEYS = (*_SPECTRUM_KEYS, "beam_file", "transfer")
_READER_KEYS = ("map", "mask", "source_mask", "unit", "convention", "box", "plane")
_PATCH_KEYS = ("pixel_arcmin", "count", "area_deg2", "mocks")


class CylindricalSettings(FitSettings):
    """The keys of `fit` that describe a map, and the layout. `pixel_arcmin` is that of the patches."""

    map: Annotated[File, Flag("Map in a CAR or CEA projection.", argument="MAP")]
    pixel_arcmin: PatchPixelSize = PATCH_PIXEL_ARCMIN
    count: Annotated[Annotated[Integer, Field(ge=1)] | None, Flag("Number of patches. Default: all.")] = None
    area_deg2: Annotated[Number, Field(ge=10, le=1600), PATCH_AREA_FLAG] = 400.0
    mocks: Annotated[Files | None, MOCKS_FLAG] = None

    @classmethod
    def list_keys(cls) -> list[str]:
        """Return the keys that `patches` accepts."""
        return [*_READER_KEYS, *VALUE_KEYS, *FILE_KEYS, *EXTENSION_KEYS, *_PATCH_KEYS]

    def model_dump(self, **options: object) -> dict[str, object]:  # type: ignore[override]
        """Return the values of `list_keys` only."""
        return super().model_dump(**{"include": set(self.list_keys())} | options)  # type: ignore[arg-type]

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        fit_only_keys = sorted(self.model_fields_set.difference(self.list_keys()))
        self.require_defaults(fit_only_keys, "is a setting of `fit` alone")
        self.require_at_most_one(NOISE_KEYS)
        self.require_at_most_one(POLARISED_NOISE_KEYS)
        self.require_at_most_one(BEAM_KEYS)
        self.check_stokes_keys()
        if self.inverse_variance and any(getattr(self, key) for key in _SPECTRUM_KEYS):
            raise ValueError(
                "with inverse_variance, a noise spectrum applies at the median depth, which differs between "
                "patches: give each patch's spectrum to `fit`, or give ell_knee or splits to `patches`"
            )
        return self
