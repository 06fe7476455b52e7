"""The settings of `cross-correlate`."""

from typing import Annotated, Literal

from pydantic import Field

from skymuse.analysis._settings.base import CommandSettings
from skymuse.analysis._settings.types import CommaSeparated, File, Files, Flag, Integer
from skymuse.model._defaults import Convention, StokesFrame


class CrossSettings(CommandSettings):
    """The settings of `cross-correlate`. A list has one value for all tracers, or one for each."""

    result: File
    tracers: Annotated[
        Files,
        Field(min_length=1),
        Flag("Maps of galaxy overdensity or shear: HEALPix files, or images.", argument="TRACER..."),
    ]
    kind: Annotated[
        Annotated[list[Literal["density", "shear"]], CommaSeparated] | None,
        Flag("Type of the tracer. Default: density for one map in a file, and shear for two."),
    ] = None
    mask: Annotated[
        Files | None, Flag("The tracer's mask or weights: 1 = keep. Default: the pixels that have values.")
    ] = None
    convention: Annotated[
        Annotated[list[Convention], CommaSeparated] | None,
        Flag("Axes of the shear, for all shear tracers or for each."),
    ] = None
    stokes_frame: Annotated[
        StokesFrame | None, Flag("Whether an image's shear refers to the meridian or to the image's columns.")
    ] = None
    pixel_window: Annotated[
        Annotated[list[Literal["average", "none"]], CommaSeparated],
        Flag("The tracer's pixel window: none if its pixels are point samples."),
    ] = ["average"]
    lmin: Annotated[Integer | None, Flag("First bin edge. Default: from the shared area.")] = None
    lmax: Annotated[Integer | None, Flag("Last bin edge. Default: the highest that the maps allow.")] = None
    edges: Annotated[
        Annotated[list[Integer], CommaSeparated] | None,
        Flag("Bin edges in L, in place of --lmin and --lmax."),
    ] = None

    @classmethod
    def describe_missing_key(cls, key: str) -> str:
        """Return the error message for a required `key` that has no value."""
        if key == "result":
            return "give RESULT and TRACER..., or set result and tracers in the --config file"
        return super().describe_missing_key(key)
