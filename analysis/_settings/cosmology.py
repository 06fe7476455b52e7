"""The settings of `cosmology` and `export`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from skymuse.analysis._settings.base import CommandSettings, SettingsTable
from skymuse.analysis._settings.types import (
    CommaSeparated,
    File,
    Files,
    Flag,
    Integer,
    Number,
    Positive,
    Seed,
)
from skymuse.model._defaults import COSMOLOGY_MIN_ESS

_PRIOR_KEY_SETS = ({"min", "max"}, {"mean", "sigma"}, {"value"})
# Format 1 wrote all of these keys, which a file that a user wrote is unlikely to have.
_FORMAT_1_KEYS = {"results", "calibration", "likelihood", "flow_members", "flow_trials", "min_ess", "seed"}
_PRIOR_SYNTAX = "a parameter is a number, or {min = , max = }, or {mean = , sigma = }"


class Prior(SettingsTable):
    """A uniform prior (`min`, `max`), a normal prior (`mean`, `sigma`), or a fixed `value`."""

    min: Number | None = None
    max: Number | None = None
    mean: Number | None = None
    sigma: Positive | None = None
    value: Number | None = None

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if {key for key, value in self if value is not None} not in _PRIOR_KEY_SETS:
            raise ValueError(_PRIOR_SYNTAX)
        if self.min is not None and self.max is not None and self.min >= self.max:
            raise ValueError(f"a prior's min, {self.min:g}, must be under its max, {self.max:g}")
        return self


def _convert_to_prior_table(prior: Any) -> Any:
    """Interpret a bare number as a fixed value."""
    if isinstance(prior, list):
        raise ValueError(_PRIOR_SYNTAX)
    return prior if isinstance(prior, dict | Prior) else {"value": prior}


def _parse_calibration(value: Any) -> Any:
    try:
        return value if value in ("fixed", None) else float(str(value))
    except ValueError:
        raise ValueError("give 'fixed', or a fractional error in power such as 0.0072") from None


class CosmologySettings(CommandSettings):
    """The settings of `cosmology` and `export`."""

    results: Annotated[
        Files,
        Field(min_length=1),
        Flag(
            "Output directories of `fit`, `sphere` or `cross-correlate`, for independent skies.",
            argument="RESULT...",
        ),
    ]
    calibration: Annotated[
        Number | Literal["fixed"] | None,
        BeforeValidator(_parse_calibration),
        Flag("Fractional calibration error in power, such as 0.0072. Required for the CMB, unless fitted."),
    ] = None
    beam_modes: Annotated[File | None, Flag("Table of l and the beam's fractional error modes.")] = None
    likelihood: Annotated[Literal["gaussian", "flow"], Flag("Form of the bandpower likelihood.")] = "gaussian"
    systematics: Annotated[
        Literal["marginalised", "none"],
        Flag("Default for alignments, redshift shifts, shear calibration, magnification and feedback."),
    ] = "marginalised"
    spectra: Annotated[
        Annotated[list[str], CommaSeparated] | None,
        Flag(
            "Spectra to use, such as EE,TE,PP. Default: all except foregrounds, and B modes unless r is set."
        ),
    ] = None
    lmin: Annotated[Number | None, Flag("Exclude bins that extend below this multipole.")] = None
    lmax: Annotated[Number | None, Flag("Exclude bins that extend above this multipole.")] = None
    flow_members: Annotated[Integer, Field(ge=1, le=100)] = 1
    flow_trials: Annotated[Integer, Field(ge=0, le=10_000)] = 0
    min_ess: Positive = COSMOLOGY_MIN_ESS
    seed: Seed = 0
    ranges: dict[str, tuple[Number, Number]] = {}
    redshifts: dict[str, File] = {}
    parameters: dict[str, Annotated[Prior, BeforeValidator(_convert_to_prior_table)]] = {}

    @classmethod
    def migrate_unversioned(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Give a file that format 1 wrote the theory of its run, which had no systematic effects."""
        return {"systematics": "none"} | values if values.keys() >= _FORMAT_1_KEYS else values
