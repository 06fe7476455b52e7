"""The settings of `skymuse study`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from skymuse.analysis._settings.base import CommandSettings
from skymuse.analysis._settings.ilc import FluxCut, ForegroundScaleFactors, IlcSettings, MassCut, PatchLayout
from skymuse.analysis._settings.types import BinPreset, CommaSeparated, File, Flag, Integer, Positive, Seed
from skymuse.model._defaults import LMIN

__all__ = ["StudySettings"]

_Mitigation = Literal["hardened", "simulated", "deep-mask", "null-tsz", "null-cib", "bands", "none"]
_MaxMultipole = Annotated[Integer, Field(ge=300)]
_FLAT_SKY_KEYS = ("skies", "side", "stand_in")
_SKY_FILE_KEYS = ("cmb", "true_spectra", "convergence")
_FLAT_SKY_SIMS = 500
_SKY_FILE_SIMS = 100
_SIMS_FLAG = Flag(
    "Number of simulations for each analysis and mask. "
    f"Default: {_FLAT_SKY_SIMS} for flat skies, and {_SKY_FILE_SIMS} for skies from files."
)


class StudySettings(CommandSettings):
    """The settings of a study of the bias from non-Gaussian foregrounds. They are its TOML keys.

    The skies are simulated flat patches, unless ``ilc.maps`` names HEALPix files.

    Parameters
    ----------
    lmax : list of int
        The highest multipoles of the analyses without mitigation.
    lmin : float
        The lowest multipole of all analyses.
    bins : {"auto", "paper"}
        The preset of bin edges.
    sims : int, optional
        The number of simulations for each analysis and mask. `num_sims` resolves the default.
    survey_deg2 : float
        The area to which errors are scaled, in square degrees.
    seed : int
        The random seed.
    cures : list of {"hardened", "simulated", "deep-mask", "null-tsz", "null-cib", "bands", "none"}
        The mitigations to test. "bands" is the hardened joint fit of the bands, and needs flat skies.
    cure_lmax : int
        The highest multipole of the analyses with a mitigation.
    deep_flux_cut_mjy, deep_mass_cut_msun : float
        The thresholds of "deep-mask" for sources, in mJy, and for clusters, in solar masses.
    skies, side : int
        The number of flat skies, and their side length in pixels.
    stand_in : mapping
        The factors ``tsz_amplitude``, ``source_counts`` and ``tracing`` on the flat skies' foregrounds.
    cmb : path, optional
        A HEALPix map of the lensed CMB in ``ilc.maps``, without a beam.
    true_spectra : path, optional
        A table of the true unlensed TT and PP spectra of ``ilc.maps``.
    convergence : path, optional
        A HEALPix map of their true convergence, which takes precedence for PP.
    ilc, patches : mapping
        The settings of the commands with those names.

    Raises
    ------
    ValueError
        If a key is unknown, a value is out of range, or a key does not apply to the type of sky.

    Examples
    --------
    >>> settings = StudySettings(side=128, cures="simulated,null-tsz")
    >>> settings.cures, settings.num_sims
    (['simulated', 'null-tsz'], 500)
    """

    lmax: Annotated[
        list[_MaxMultipole],
        CommaSeparated,
        Field(min_length=1),
        Flag("Comma-separated highest multipoles of the analyses without mitigation."),
    ] = [3000, 3500, 4000]
    lmin: Positive = LMIN
    bins: BinPreset = "auto"
    sims: Annotated[Integer | None, _SIMS_FLAG] = None
    survey_deg2: Positive = 1500.0
    seed: Seed = 0

    cures: Annotated[list[_Mitigation], CommaSeparated, Flag("Comma-separated mitigations to test.")] = [
        "hardened",
        "simulated",
        "deep-mask",
        "null-tsz",
        "null-cib",
    ]
    cure_lmax: _MaxMultipole = 3500
    deep_flux_cut_mjy: FluxCut = 2.0
    deep_mass_cut_msun: MassCut = 1.5e14

    skies: Annotated[Integer, Field(ge=4, le=100_000), Flag("Number of simulated flat skies.")] = 700
    side: Annotated[Integer, Field(ge=64, le=2048)] = 256
    stand_in: ForegroundScaleFactors = ForegroundScaleFactors()

    cmb: File | None = None
    true_spectra: File | None = None
    convergence: File | None = None

    ilc: IlcSettings = IlcSettings()
    patches: PatchLayout = PatchLayout()

    @property
    def has_sky_files(self) -> bool:
        """Whether the skies are read from ``ilc.maps``, and not simulated as flat patches."""
        return bool(self.ilc.maps)

    @property
    def num_sims(self) -> int:
        """The value of `sims`, or its default for the type of sky."""
        if self.sims is not None:
            return self.sims
        return _SKY_FILE_SIMS if self.has_sky_files else _FLAT_SKY_SIMS

    @model_validator(mode="after")
    def _check_sky_keys(self) -> Self:
        self.ilc.require_defaults(
            ["stokes"], "cannot be changed in a study, whose foregrounds are unpolarised"
        )
        if not self.has_sky_files:
            self.require_defaults(_SKY_FILE_KEYS, "is only for a study with ilc.maps")
            return self
        self.require_defaults(_FLAT_SKY_KEYS, "is only for a study without ilc.maps")
        if "bands" in self.cures:
            raise ValueError("the cure 'bands' is only for a study without ilc.maps")
        if self.cmb is None:
            raise ValueError("set cmb to a map of the lensed CMB, so that the foregrounds can be replaced")
        if self.true_spectra is None and self.convergence is None:
            raise ValueError(
                "set true_spectra or convergence: otherwise the difference between the cosmology of ilc.maps "
                "and the fiducial would be reported as foreground bias"
            )
        if self.ilc.holds_noise is not False or self.ilc.holds_beam is None:
            raise ValueError("a study adds the noise: under [ilc], set holds_noise = false, and holds_beam")
        if "deep-mask" in self.cures and not (self.ilc.sources or self.ilc.source_map or self.ilc.clusters):
            raise ValueError(
                "deep-mask requires ilc.sources, ilc.source_map or ilc.clusters: set one, or remove "
                "deep-mask from cures"
            )
        return self
