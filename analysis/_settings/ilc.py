"""The settings of `ilc`, of `patches` for its result, and of `simulate --nside`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from skymuse.analysis._settings.base import CommandSettings, SettingsTable
from skymuse.analysis._settings.types import (
    BeamNormalisation,
    CommaSeparated,
    File,
    Flag,
    Integer,
    NonNegative,
    Number,
    OptionalBox,
    Positive,
    Seed,
)
from skymuse.model._defaults import FLUX_CUT_MJY, MASS_CUT_MSUN, Stokes, StokesConvention, StokesFrame

MAX_NSIDE = 8192
PATCH_PIXEL_ARCMIN = 2.25
# The mutually exclusive descriptions of the bands' noise.
BAND_NOISE_KEYS = ("noise_uk_arcmin", "noise_spectra", "deconvolved_noise_spectra")
# For each key that describes the temperature, the key that describes Q and U.
POLARISED_KEYS = {
    "noise_uk_arcmin": "noise_pol_uk_arcmin",
    "ell_knee": "ell_knee_pol",
    "alpha_knee": "alpha_knee_pol",
    "noise_spectra": "noise_pol_spectra",
    "deconvolved_noise_spectra": "deconvolved_noise_pol_spectra",
    "foreground_spectra": "foreground_pol_spectra",
}
POLARISATION_KEYS = ("stokes", "convention", "stokes_frame", *POLARISED_KEYS.values())

FluxCut = Annotated[Number, Field(ge=1)]
MassCut = Annotated[Number, Field(ge=5e13)]
PatchPixelSize = Annotated[Number, Field(ge=0.5, le=60), Flag("Pixel size of the patches, in arcmin.")]
PATCH_AREA_FLAG = Flag("Area of each patch, in square degrees.")


class BandFile(SettingsTable):
    """One of the files whose sum is a band's map. `unit` is a unit's name, or a factor to uK."""

    file: File
    unit: str | Number | None = None


def _convert_to_band_files(band: object) -> object:
    """Return a list of `BandFile` tables, from a path, a table, or a list of either."""
    entries = band if isinstance(band, list) else [band]
    return [{"file": entry} if isinstance(entry, str | Path) else entry for entry in entries]


Band = Annotated[list[BandFile], BeforeValidator(_convert_to_band_files), Field(min_length=1)]


class CatalogueColumns(SettingsTable):
    """Column names of the source and cluster catalogues, for those that are not recognised by default."""

    ra: str | None = None
    dec: str | None = None
    flux: str | None = None
    mass: str | None = None
    redshift: str | None = None


class IlcSettings(CommandSettings):
    """The settings of `ilc`. Lists of instrument properties have one item for each band."""

    maps: Annotated[list[Band], Flag("A HEALPix or flat map for each band.", argument="MAP...")] = []
    unit: Annotated[
        str | None, Flag("Unit of the maps: K, mK, uK, Jy/sr or MJy/sr. Default: from the headers.")
    ] = None
    stokes: Annotated[Stokes, Flag("Stokes parameters to combine.")] = "T"
    convention: Annotated[
        StokesConvention | None, Flag("Sign convention of U. Default: each header's POLCCONV.")
    ] = None
    stokes_frame: Annotated[
        StokesFrame | None, Flag("Reference direction of Q and U in flat maps. Default: from FLATPOL.")
    ] = None
    frequencies_ghz: Annotated[
        Annotated[list[Annotated[Number, Field(ge=1, le=3000)]], CommaSeparated] | None,
        Flag("Frequency of each map, as X,Y,Z in GHz. Default: from Agora's file names."),
    ] = None
    frame: Annotated[
        Literal["equatorial", "galactic"] | None,
        Flag("Coordinate frame, if no file states it. Default: equatorial."),
    ] = None
    holds_beam: Annotated[
        bool | None,
        Flag("Whether the maps include their beams. Default: they do.", names=("--holds-beam/--add-beam",)),
    ] = None
    holds_noise: Annotated[
        bool | None,
        Flag("Whether the maps include their noise. Default: they do.", names=("--holds-noise/--add-noise",)),
    ] = None
    pixel_window: Annotated[
        Literal["healpix", "square", "none"] | None,
        Flag("Pixel window: none if pixels are point samples. Default: that of the maps' pixels."),
    ] = None
    pixel_arcmin: Annotated[
        Positive | None, Flag("Pixel size of flat maps without coordinates, in arcmin.")
    ] = None
    box: OptionalBox = None
    splits: list[File] | None = None
    noise_realisations: list[File] | None = None
    mocks: list[File] | None = None

    instrument: Annotated[Literal["spt3g"] | None, Flag("Preset of beams and noise.")] = None
    beam_arcmin: Annotated[
        Annotated[list[NonNegative], CommaSeparated] | None,
        Flag("Full width at half maximum of each map's beam, as X,Y,Z in arcmin."),
    ] = None
    beam_files: list[File] | None = None
    beam_normalisation: BeamNormalisation | None = None
    noise_uk_arcmin: Annotated[
        Annotated[list[Positive], CommaSeparated] | None,
        Flag("White noise level of T in each map, as X,Y,Z in uK-arcmin. A later fit requires the noise."),
    ] = None
    ell_knee: Annotated[list[NonNegative], CommaSeparated] | None = None
    alpha_knee: Annotated[list[Annotated[Number, Field(lt=0)]], CommaSeparated] | None = None
    atmosphere_correlation: Annotated[Number, Field(ge=0, le=1)] = 0.0
    noise_spectra: list[File] | None = None
    deconvolved_noise_spectra: list[File] | None = None
    noise_pol_uk_arcmin: Annotated[
        Annotated[list[Positive], CommaSeparated] | None,
        Flag("White noise level of Q and U, as X,Y,Z in uK-arcmin. Default: sqrt(2) times that of T."),
    ] = None
    ell_knee_pol: Annotated[list[NonNegative], CommaSeparated] | None = None
    alpha_knee_pol: Annotated[list[Annotated[Number, Field(lt=0)]], CommaSeparated] | None = None
    noise_pol_spectra: list[File] | None = None
    deconvolved_noise_pol_spectra: list[File] | None = None

    mask: Annotated[File | None, Flag("Mask: 1 = keep. For flat maps, it is on their pixels.")] = None
    source_map: Band | None = None
    sources: Annotated[File | None, Flag("Source catalogue of ra, dec and flux at 150 GHz.")] = None
    clusters: Annotated[File | None, Flag("Cluster catalogue of ra, dec, M500c and redshift.")] = None
    flux_unit: Annotated[Literal["mJy", "Jy"] | None, Flag("Unit of the source fluxes.")] = None
    mass_unit: Annotated[
        Literal["Msun", "Msun/h", "1e14 Msun", "1e14 Msun/h"] | None,
        Flag("Unit of the cluster masses. Agora's is Msun/h."),
    ] = None
    hubble: Annotated[Number, Field(ge=0.4, le=1)] = 0.6777
    flux_cut_mjy: Annotated[FluxCut, Flag("Mask sources above this flux, in mJy.")] = FLUX_CUT_MJY
    mass_cut_msun: Annotated[MassCut, Flag("Mask clusters above this M500c, in solar masses.")] = (
        MASS_CUT_MSUN
    )
    source_radius_arcmin: Annotated[Positive, Field(le=120)] = 2.0
    cluster_radius_r500: Annotated[Positive, Field(le=10)] = 2.0

    foreground_spectra: list[File] | None = None
    foreground_pol_spectra: list[File] | None = None
    null: Annotated[
        list[Literal["tsz", "cib"]], CommaSeparated, Flag("Comma-separated foregrounds to null in T.")
    ] = []
    cib_slope: Number = 2.1
    cib_kelvin: Positive = 10.0
    calibration_error: Annotated[Number, Field(ge=0, le=0.1)] = 0.003
    bandpass: tuple[NonNegative, Annotated[Number, Field(gt=0, le=8000)]] = (50.0, 4200.0)
    seed: Annotated[Seed, Flag("Random seed of the added noise.")] = 0
    columns: CatalogueColumns = CatalogueColumns()

    def split_by_spin(self) -> list[Self]:
        """Return the settings of each separate ILC: one with stokes "T", one with "QU", or both."""
        return [self.model_copy(update={"stokes": part}) for part in ("T", "QU") if part in self.stokes]

    @model_validator(mode="after")
    def _check_stokes_keys(self) -> Self:
        if self.stokes == "T":
            self.require_defaults(POLARISATION_KEYS, "needs stokes QU or TQU")
        if self.stokes == "QU":
            self.require_defaults(("null", "foreground_spectra"), "applies to T, which stokes QU lacks")
        return self

    @model_validator(mode="before")
    @classmethod
    def _reject_negated_keys(cls, values: Any) -> Any:
        """Reject `add_beam` and `add_noise`, for which the closest valid key has the opposite meaning."""
        for name in ("beam", "noise"):
            if isinstance(values, dict) and f"add_{name}" in values:
                raise ValueError(f"in TOML, --add-{name} is holds_{name} = false")
        return values


class PatchLayout(SettingsTable):
    """The number, size and pixels of the flat patches of a HEALPix map."""

    count: Annotated[Integer, Field(ge=1), Flag("Number of patches.")] = 13
    area_deg2: Annotated[Number, Field(ge=4), PATCH_AREA_FLAG] = 1500.0
    pixel_arcmin: PatchPixelSize = PATCH_PIXEL_ARCMIN
    footprint: Annotated[
        File | None,
        Flag("HEALPix mask around which one patch is cut: 1 = keep.", names=("--footprint", "--mask")),
    ] = None


class PatchesSettings(CommandSettings, PatchLayout):
    """The settings of `patches` for the result of `ilc`."""

    ilc: Annotated[File, Flag("Output directory of `ilc`.", argument="ILC")]
    stokes: Annotated[Stokes | None, Flag("Stokes parameters to cut. Default: all that the map has.")] = None


class ForegroundScaleFactors(SettingsTable):
    """Factors on the foreground model's Compton y, its galaxy counts, and the bias of both to the lensing."""

    tsz_amplitude: Annotated[Number, Field(ge=0, le=5), Flag("Factor on the Compton y parameter.")] = 1.0
    source_counts: Annotated[Number, Field(gt=0, le=5), Flag("Factor on the galaxy number counts.")] = 1.0
    tracing: Annotated[Number, Field(ge=0, le=2)] = 1.0


class SkySettings(CommandSettings, ForegroundScaleFactors):
    """The settings of `simulate` for a HEALPix sky."""

    nside: Annotated[
        Integer,
        Field(ge=32, le=MAX_NSIDE),
        Flag("Resolution parameter. It selects a full sky with non-Gaussian foregrounds."),
    ]
    frequencies_ghz: Annotated[
        list[Annotated[Integer, Field(ge=20, le=1000)]],
        CommaSeparated,
        Flag("Comma-separated frequencies, in GHz."),
    ] = [95, 150, 220]
    seed: Seed = 0
