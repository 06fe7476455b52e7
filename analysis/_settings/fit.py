"""The settings of `fit`, `quadratic` and `simulate`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat

from skymuse.analysis._settings.base import CommandSettings, SettingsTable
from skymuse.analysis._settings.types import (
    BeamNormalisation,
    BinPreset,
    File,
    Files,
    Flag,
    Integer,
    NonNegative,
    Number,
    OptionalBox,
    Positive,
    Seed,
)
from skymuse.model._defaults import (
    ALPHA_KNEE,
    APODISATION_DEG,
    FOREGROUND_SHAPE,
    H_METHOD,
    HARDENING,
    LMAX,
    LMIN,
    MAX_HARDENING_SLOPE,
    POLARISATION_ANGLE_STD_DEG,
    QUADRATIC_ESTIMATOR,
    SIMULATION_COUNT,
    EstimatorName,
    HardeningName,
    HMethod,
    ShapeName,
    Stokes,
    StokesConvention,
    StokesFrame,
)

NOISE_KEYS = ("noise_uk_arcmin", "noise_spectrum", "deconvolved_noise_spectrum", "noise_realisations")
POLARISED_NOISE_KEYS = ("noise_pol_uk_arcmin", "noise_pol_spectrum", "deconvolved_noise_pol_spectrum")
# Settings that are arguments of `Instrument` with the same names.
NOISE_LEVEL_KEYS = (
    "noise_uk_arcmin",
    "ell_knee",
    "alpha_knee",
    "noise_pol_uk_arcmin",
    "ell_knee_pol",
    "alpha_knee_pol",
)
# The setting that gives each argument of `InstrumentPriors` except the beam modes.
PRIOR_KEYS = {
    "gain": "gain_std",
    "polarisation_efficiency": "polarisation_efficiency_std",
    "polarisation_angle_deg": "polarisation_angle_std_deg",
    "leakage": "leakage_std",
}
_B_MODE_KEYS = ("tensor_to_scalar_ratio", "bb_bandpowers")
# Settings that have no effect on a map of these Stokes parameters.
_UNUSED_KEYS = {
    "T": (
        *POLARISED_NOISE_KEYS,
        *_B_MODE_KEYS,
        "ell_knee_pol",
        "alpha_knee_pol",
        "polarised_foreground",
        "convention",
        "stokes_frame",
        "polarisation_efficiency_std",
        "polarisation_angle_std_deg",
        "leakage_std",
        "amplitude_ee",
        "amplitude_te",
        "amplitude_bb",
        "amplitude_fg_pol",
        "polarisation_angle_deg",
    ),
    "QU": ("foreground_template", "leakage_std", "amplitude_tt", "amplitude_fg", "amplitude_te"),
    "TQU": (),
}
BEAM_KEYS = ("beam_arcmin", "beam_file")
# Settings that a patch stores as FITS extensions, under their upper-case names.
EXTENSION_KEYS = ("inverse_variance", "splits", "noise_realisations")
_MUTUALLY_EXCLUSIVE_KEYS = (NOISE_KEYS, POLARISED_NOISE_KEYS, BEAM_KEYS, _B_MODE_KEYS, ("bins", "edges"))
# Keys that format 1 always wrote. A file that a user wrote is unlikely to have them all.
_FORMAT_1_KEYS = {
    "downgrade",
    "deconvolved",
    "accept_misfit",
    "fill_gaps",
    "apodisation_deg",
    "h_method",
    "precision",
}
_FORMAT_1_SETTINGS = {
    "foreground_shape": "fixed",
    "weight_by_depth": False,
    "hardening": "none",
    "geometry": "flat",
}

_NOISE_FLAG = Flag("White noise level of T as observed, in uK-arcmin.")
_BEAM_FLAG = Flag("Full width at half maximum of a Gaussian beam, in arcmin.")
SPLITS_FLAG = Flag("Maps with independent noise. Repeat the flag, or quote a pattern.", is_repeatable=True)
MOCKS_FLAG = Flag("The survey's simulations of sky and noise, for `check`.", is_repeatable=True)


class BinEdges(SettingsTable):
    """Bin edges in multipole. The default is the preset, and for EE and TE the edges of TT."""

    tt: list[Number] | None = None
    pp: list[Number] | None = None
    fg: list[Number] | None = None
    ee: list[Number] | None = None
    te: list[Number] | None = None
    bb: list[Number] | None = None


class ObservationSettings(CommandSettings):
    """The settings of the instrument and the sky model, which `fit` and `simulate` share."""

    stokes: Annotated[Stokes, Flag("Stokes parameters of the map.")] = "T"
    noise_uk_arcmin: Annotated[Number | None, _NOISE_FLAG] = None
    beam_arcmin: Annotated[Number | None, _BEAM_FLAG] = None
    ell_knee: Annotated[Number, Flag("Knee multipole of 1/f noise, or 0 for white noise.")] = 0.0
    alpha_knee: Annotated[Number, Flag("Power-law index of 1/f noise.")] = ALPHA_KNEE
    noise_pol_uk_arcmin: Annotated[
        Number | None,
        Flag("White noise level of Q and of U, in uK-arcmin. Default: sqrt(2) times that of T."),
    ] = None
    ell_knee_pol: Annotated[Number | None, Flag("Knee multipole of Q and U. Default: that of T.")] = None
    alpha_knee_pol: Annotated[Number | None, Flag("1/f index of Q and U. Default: that of T.")] = None
    foregrounds: Annotated[
        Literal["auto", "gaussian", "non-gaussian", "none"],
        Flag("Foreground model. auto is non-gaussian for a patch masked by catalogues, and else gaussian."),
    ] = "auto"
    polarised_foreground: Annotated[bool, Flag("Add a Poisson foreground in E, and one in B.")] = False
    tensor_to_scalar_ratio: Annotated[
        NonNegative, Flag("Add the BB of tensor modes with this r, which its amplitude scales.")
    ] = 0.0
    bb_bandpowers: Annotated[
        bool, Flag("Add unlensed BB in the bins of EE, with amplitudes in (uK-arcmin)^2.")
    ] = False
    pixel_window: Annotated[
        Literal["square", "none"], Flag("Pixel window: none if pixels are point samples.")
    ] = "square"
    periodic: bool = False
    lensing: Literal["spline", "lenseflow"] = "spline"
    seed: Seed = 0

    @classmethod
    def list_superseded_keys(cls, flags: Mapping[str, object]) -> list[str]:
        """Return the keys that are mutually exclusive with one of `flags`, or unused by its `stokes`."""
        keys = [key for group in _MUTUALLY_EXCLUSIVE_KEYS if flags.keys() & group for key in group]
        return [
            key for key in (*keys, *_UNUSED_KEYS.get(str(flags.get("stokes")), ())) if key in cls.model_fields
        ]

    def check_stokes_keys(self) -> None:
        """Raise `ValueError` if a setting has no effect on a map of `stokes`, or BB is described twice."""
        keys = [key for key in _UNUSED_KEYS[self.stokes] if key in type(self).model_fields]
        self.require_defaults(keys, f"has no effect with stokes = {self.stokes!r}")
        if self.tensor_to_scalar_ratio and self.bb_bandpowers:
            raise ValueError(f"give only one of {' and '.join(_B_MODE_KEYS)}")


class FitSettings(ObservationSettings):
    """The settings of `fit`."""

    map: Annotated[
        File,
        Flag(
            "Map, as a FITS image or .npy. `fit` also takes HEALPix, or a directory of patches.",
            argument="MAP",
        ),
    ]
    mask: Annotated[
        File | None, Flag("Footprint on the map's pixels: 1 = keep.", names=("--mask", "--footprint"))
    ] = None
    source_mask: Annotated[File | None, Flag("Source holes in the footprint: 1 = keep.")] = None
    unit: Annotated[str | None, Flag("Unit of the map: K, mK or uK. Default: the header's BUNIT.")] = None
    convention: Annotated[
        StokesConvention | None, Flag("Sign convention of U. Default: the header's POLCCONV.")
    ] = None
    stokes_frame: Annotated[
        StokesFrame | None, Flag("Reference direction of Q and U. Default: from the header's FLATPOL.")
    ] = None
    box: OptionalBox = None
    plane: Annotated[
        Annotated[Integer, Field(ge=0)] | None,
        Flag("Zero-based index of the map in a cube. Default: T of T, Q and U."),
    ] = None
    geometry: Annotated[
        Literal["auto", "flat", "curved"],
        Flag("Geometry of the fit. auto is curved for HEALPix, and for over 2000 unmasked square degrees."),
    ] = "auto"
    downgrade: Annotated[bool, Flag("Average pixels that are finer than lmax requires.")] = True
    fiducial: Annotated[File | None, Flag("Unlensed spectra from CAMB or CLASS. Default: Planck 2018.")] = (
        None
    )
    foreground_template: Annotated[
        File | None, Flag("Table of l and the foreground's C_l in uK^2 sr. Default: constant C_l.")
    ] = None
    foreground_shape: Annotated[
        ShapeName | Positive,
        Flag("Slope and curvature of the foreground spectrum. A number is their prior's standard deviation."),
    ] = FOREGROUND_SHAPE
    hardening: Annotated[
        HardeningName | Annotated[Number, Field(ge=0, le=MAX_HARDENING_SLOPE)],
        Flag("The objects that are not read as lensing. A number is minus the exponent of their C_l."),
    ] = HARDENING
    noise_spectrum: Annotated[File | None, Flag("Noise C_l in the map, as a table or a 2-D image.")] = None
    deconvolved_noise_spectrum: Annotated[
        File | None, Flag("Noise C_l divided by the squares of the beam and the transfer function.")
    ] = None
    noise_pol_spectrum: Annotated[
        File | None, Flag("Noise C_l of E and B. Default: the noise spectrum's EE and BB, or twice its TT.")
    ] = None
    deconvolved_noise_pol_spectrum: Annotated[
        File | None,
        Flag("Noise C_l of E and B, divided by the squares of the beam and the transfer function."),
    ] = None
    inverse_variance: Annotated[File | None, Flag("Inverse noise variance of each pixel.")] = None
    splits: Annotated[Files | None, SPLITS_FLAG] = None
    noise_realisations: Annotated[
        Files | None, Flag("Noise-only maps, one for each simulation.", is_repeatable=True)
    ] = None
    beam_file: Annotated[File | None, Flag("Table of l and B_l.")] = None
    beam_normalisation: Annotated[
        BeamNormalisation | None, Flag("Normalisation of a beam table whose peak is near, but not at, 1.")
    ] = None
    beam_modes: Annotated[
        File | None, Flag("Table of l and the beam's fractional error modes, whose amplitudes are fitted.")
    ] = None
    gain_std: Annotated[
        NonNegative,
        Flag(
            "Prior standard deviation of the map's gain, in amplitude. 0 fixes it. Several bands "
            "take one each, for their relative gain and efficiency, and by default all but one have 0.05."
        ),
    ] = 0.0
    polarisation_efficiency_std: Annotated[
        NonNegative, Flag("Prior standard deviation of the polarisation efficiency. 0 fixes it.")
    ] = 0.0
    polarisation_angle_std_deg: Annotated[
        NonNegative, Flag("Prior standard deviation of the polarisation angle, in degrees. 0 fixes it.")
    ] = POLARISATION_ANGLE_STD_DEG
    leakage_std: Annotated[
        NonNegative, Flag("Prior standard deviation of the leakage from T to Q and to U. 0 fixes it.")
    ] = 0.0
    deconvolved: Annotated[bool, Flag("The map was divided by the beam.")] = False
    transfer: Annotated[
        File | None, Flag("Transfer function of the map's filtering, as a table or a 2-D image.")
    ] = None
    fourier_origin: Annotated[
        Literal["corner", "centre"] | None, Flag("Position of l = 0 in full-plane 2-D images.")
    ] = None
    pixel_arcmin: Annotated[
        PositiveFloat | None, Flag("Pixel size, in arcmin. Default: from the header's coordinates.")
    ] = None
    lmin: Annotated[Number, Flag("Lowest multipole of the map that is used.")] = LMIN
    lmax: Annotated[Positive, Flag("Highest multipole of the map that is used.")] = LMAX
    lx_min: Annotated[NonNegative, Flag("Exclude modes with a smaller |lx|.")] = 0.0
    ly_min: Annotated[NonNegative, Flag("Exclude modes with a smaller |ly|.")] = 0.0
    sims: Annotated[Integer, Flag("Number of simulations.")] = SIMULATION_COUNT
    blind: Annotated[bool, Flag("Seal the results until `skymuse unblind`.")] = False
    save_pairs: Annotated[
        bool,
        Flag("For `fit`: save the simulations' reconstructed and input convergence, for cross-correlation."),
    ] = False
    accept_misfit: Annotated[bool, Flag("Fit a map that is inconsistent with its model.")] = False
    bins: Annotated[BinPreset, Flag("Preset of bin edges.")] = "auto"
    fill_gaps: bool = True
    weight_by_depth: bool | None = None
    apodisation_deg: NonNegative = APODISATION_DEG
    h_method: HMethod = H_METHOD
    # Only `quadratic` uses it. It is declared here so that every command can read that one's settings.toml.
    estimator: EstimatorName | None = None
    precision: Literal["float32", "float64"] = "float32"
    batch_size: Annotated[Integer, Field(ge=1)] | None = None
    edges: BinEdges = BinEdges()

    @classmethod
    def migrate_unversioned(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Give a file of format 1 the settings that its fit had implicitly."""
        return _FORMAT_1_SETTINGS | values if values.keys() >= _FORMAT_1_KEYS else values


class QuadraticSettings(FitSettings):
    """The settings of `quadratic`."""

    estimator: Annotated[
        EstimatorName, Flag("Pair of fields, or MV for the minimum-variance sum of all that the map has.")
    ] = QUADRATIC_ESTIMATOR


class SimulateSettings(ObservationSettings):
    """The settings of `simulate` for a flat map."""

    noise_uk_arcmin: Annotated[Number, _NOISE_FLAG] = 4.0
    beam_arcmin: Annotated[Number, _BEAM_FLAG] = 1.3
    foregrounds: Annotated[Literal["gaussian", "none"], Flag("Foreground model.")] = "gaussian"
    rows: Annotated[Integer, Flag("Number of pixel rows.")] = 256
    columns: Annotated[Integer, Flag("Number of pixel columns.")] = 256
    pixel_arcmin: Annotated[Number, Field(gt=0, le=20), Flag("Pixel size, in arcmin.")] = 2.25
    holes: Annotated[Number, Field(ge=0, le=0.5), Flag("Fraction of the map in source holes.")] = 0.04
    amplitude_tt: Annotated[Positive, Flag("Factor on the fiducial TT spectrum.")] = 1.0
    amplitude_pp: Annotated[NonNegative, Flag("Factor on the fiducial lensing spectrum.")] = 1.0
    amplitude_fg: Annotated[NonNegative, Flag("Factor on the fiducial foreground spectrum.")] = 1.0
    amplitude_ee: Annotated[Positive, Flag("Factor on the fiducial EE spectrum.")] = 1.0
    amplitude_te: Annotated[Number, Flag("TE is the fiducial, plus (this - 1) sqrt(fiducial TT EE).")] = 1.0
    amplitude_bb: Annotated[NonNegative, Flag("Factor on the unlensed BB spectrum, if there is one.")] = 1.0
    amplitude_fg_pol: Annotated[NonNegative, Flag("Factor on the polarised foreground, if there is one.")] = (
        1.0
    )
    polarisation_angle_deg: Annotated[
        Number, Flag("Rotation of the polarisation from north towards west, in degrees.")
    ] = 0.0
