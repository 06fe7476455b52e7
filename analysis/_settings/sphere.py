"""The settings of `sphere`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from skymuse.analysis._settings.base import CommandSettings, SettingsTable
from skymuse.analysis._settings.types import (
    BeamNormalisation,
    CommaSeparated,
    File,
    Files,
    Flag,
    Integer,
    NonNegative,
    Number,
    Positive,
    Seed,
)
from skymuse.model._defaults import (
    ALMANAC_CHAIN_COUNT,
    ALMANAC_MAX_DRAWS,
    ALMANAC_METHOD,
    ALMANAC_MIN_ESS,
    AlmanacMethod,
    Convention,
    Kind,
)

PixelWindow = Literal["healpix", "none"]
NumberOrFile = Annotated[Number | File, Field(union_mode="left_to_right")]


def _split_bin_edges(value: Any) -> Any:
    """Split a comma-separated string of bin edges, and return a bin width unchanged."""
    return value.split(",") if isinstance(value, str) and "," in value else value


class ShearColumns(SettingsTable):
    """The names of a shear catalogue's columns. An empty name leaves an optional column unread."""

    ra: str | None = None
    dec: str | None = None
    e1: str | None = None
    e2: str | None = None
    weight: str | None = None
    response: str | None = None
    r11: str | None = None
    r22: str | None = None
    m: str | None = None
    bin: str | None = None
    redshift: str | None = None


class FieldSettings(SettingsTable):
    """One spin-0 or spin-2 field, or a catalogue of shears. `noise_per_pixel` is in the unit of `file`."""

    file: File
    is_catalogue: Literal[True] | None = None
    kind: Kind | None = None
    columns: Annotated[list[str], CommaSeparated] | None = None
    unit: str | None = None
    convention: Convention | None = None
    noise_per_pixel: NumberOrFile | None = None
    counts: File | None = None
    squared_weights: File | None = None
    dispersion: Positive | None = None
    mask: File | None = None
    beam_arcmin: NonNegative | None = None
    beam_file: File | None = None
    beam_normalisation: BeamNormalisation | None = None
    pixel_window: PixelWindow | None = None


class SphereSettings(CommandSettings):
    """The settings of `sphere`.

    A key that `FieldSettings` also has overrides it, with one value for all fields or one for each.
    """

    maps: Annotated[list[File] | None, Flag("HEALPix files.", argument="MAP...")] = None
    kind: Annotated[Annotated[list[Kind], CommaSeparated] | None, Flag("Type of the field.")] = None
    unit: Annotated[
        Annotated[list[str], CommaSeparated] | None,
        Flag("Unit of the map: K, mK or uK. Default: from the header."),
    ] = None
    convention: Annotated[
        Annotated[list[Convention], CommaSeparated] | None, Flag("Sign convention of a spin-2 field.")
    ] = None
    noise_per_pixel: Annotated[
        Annotated[list[NumberOrFile], CommaSeparated] | None,
        Flag("Noise rms in the map's unit, as a number or a HEALPix map."),
    ] = None
    counts: Annotated[Files | None, Flag("Map of galaxy counts or weights, for shear.")] = None
    dispersion: Annotated[
        Annotated[list[Positive], CommaSeparated] | None,
        Flag("Standard deviation of one ellipticity component, with --counts."),
    ] = None
    mask: Annotated[Files | None, Flag("HEALPix mask: 1 = keep.")] = None
    beam_arcmin: Annotated[
        Annotated[list[NonNegative], CommaSeparated] | None,
        Flag("Full width at half maximum of a Gaussian beam, in arcmin. Default: no beam."),
    ] = None
    pixel_window: Annotated[
        Annotated[list[PixelWindow], CommaSeparated] | None,
        Flag("Pixel window: none if pixels are point samples. Default: healpix."),
    ] = None

    catalogue: Annotated[Files | None, Flag("Shear catalogues, each with one or more tomographic bins.")] = (
        None
    )
    nside: Annotated[Integer | None, Flag("Resolution of a catalogue's maps. Default: that of the maps.")] = (
        None
    )
    redshift_edges: Annotated[
        Annotated[list[Number], CommaSeparated] | None,
        Flag("Edges of a catalogue's tomographic bins. Default: from a column of bin numbers."),
    ] = None
    response: Annotated[
        Annotated[list[Positive], CommaSeparated] | None,
        Flag("Factor on a catalogue's shear response, for all tomographic bins or for each."),
    ] = None
    subtract_mean: bool | None = None
    columns: ShearColumns | None = None

    lmax: Annotated[Integer, Flag("Highest multipole to report.")]
    lmin: Annotated[
        Integer | None,
        Flag("Lowest multipole to report. Default: 2, or with --q the lowest with a proper posterior."),
    ] = None
    bins: Annotated[
        Integer | list[Integer] | None,
        BeforeValidator(_split_bin_edges),
        Flag("Bin width, or comma-separated bin edges. Default: from the mask and noise."),
    ] = None
    q: Annotated[Number | None, Flag("Use the prior |C|^q. Default: |C + N|^-n.")] = None
    band_limit: Integer | None = None
    outputs: Annotated[
        Literal["auto", "chains", "bandpowers", "both"],
        Flag("What to compute. auto is chains, with bandpowers for a masked shear or two galaxy fields."),
    ] = "auto"
    method: Annotated[AlmanacMethod, Flag("Sampling method.")] = ALMANAC_METHOD
    chains: Annotated[Integer, Field(ge=2, le=256), Flag("Number of chains.")] = ALMANAC_CHAIN_COUNT
    min_ess: Annotated[
        Positive, Flag("Effective sample size that every spectrum must reach at every multipole.")
    ] = ALMANAC_MIN_ESS
    max_draws: Annotated[Integer, Field(ge=4), Flag("Maximum number of draws in each chain.")] = (
        ALMANAC_MAX_DRAWS
    )
    seed: Seed = 0
    fields: list[FieldSettings] = []

    @classmethod
    def list_superseded_keys(cls, flags: Mapping[str, object]) -> list[str]:
        """Return `fields` if `flags` has `maps` or `catalogue`, which replace them."""
        return ["fields"] if flags.keys() & {"maps", "catalogue"} else []
