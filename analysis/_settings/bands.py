"""The settings of `fit` for the maps of several bands."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from skymuse.analysis._settings.base import SettingsTable, read_toml
from skymuse.analysis._settings.fit import FitSettings
from skymuse.analysis._settings.types import File, NonNegative, Number, Positive, split_commas


class BandTable(SettingsTable):
    """One band. A key that it omits has the value of the same key of `FitSettings`."""

    map: File
    frequency_ghz: Positive
    unit: str | None = None
    mask: File | None = None
    source_mask: File | None = None
    noise_uk_arcmin: Number | None = None
    ell_knee: Number | None = None
    alpha_knee: Number | None = None
    noise_pol_uk_arcmin: Number | None = None
    ell_knee_pol: Number | None = None
    alpha_knee_pol: Number | None = None
    noise_spectrum: File | None = None
    deconvolved_noise_spectrum: File | None = None
    noise_pol_spectrum: File | None = None
    deconvolved_noise_pol_spectrum: File | None = None
    inverse_variance: File | None = None
    beam_arcmin: Number | None = None
    beam_file: File | None = None
    transfer: File | None = None
    gain_std: NonNegative | None = None


BAND_KEYS = tuple(BandTable.model_fields)


class MultiBandSettings(FitSettings):
    """The settings of `fit`, with a table for each band in place of `map`."""

    map: None = None  # type: ignore[assignment]
    bands: Annotated[list[BandTable], Field(min_length=2)]
    noise_correlation: list[list[Number]] | None = None

    @classmethod
    def from_config(cls, config: Path | None = None, **flags: Any) -> Self:
        """Return the settings of `config` and `flags`. A flag of a band has one value, or one for each."""
        given = {key: value for key in BAND_KEYS if (value := flags.pop(key, None)) is not None}
        stored = super().from_config(config).bands if has_band_tables(config) else []
        count = len(given.get("map", stored))
        if stored and count != len(stored):
            raise ValueError(f"{config} has {len(stored)} bands, but {count} maps were given")
        superseded_keys = set(cls.list_superseded_keys(given))
        tables = [band.model_dump(exclude_none=True, exclude=superseded_keys) for band in stored]
        tables = tables or [{} for _ in range(count)]
        for key, value in given.items():
            values = split_commas(str(value) if isinstance(value, Path) else value)
            if len(values) != count and (len(values) != 1 or key == "frequency_ghz"):
                raise ValueError(f"{key} needs a value for each of the {count} bands, but has {len(values)}")
            for table, band_value in zip(tables, values * (count // len(values)), strict=True):
                table[key] = band_value
        return super().from_config(config, bands=tables, **flags)

    @classmethod
    def describe_missing_key(cls, key: str) -> str:
        """Return the error message for a required `key` that has no value."""
        if key == "bands.frequency_ghz":
            return "give --frequency-ghz with a value for each map, or set frequency_ghz in each [[bands]]"
        return super().describe_missing_key(key)

    def select_band(self, index: int) -> FitSettings:
        """Return the settings of a fit of one band alone."""
        own = self.bands[index].model_dump(exclude_none=True, exclude={"frequency_ghz"})
        shared = {key: getattr(self, key) for key in self.model_fields_set & FitSettings.model_fields.keys()}
        for key in self.list_superseded_keys(own):
            shared.pop(key, None)
        return FitSettings(**shared | own)


def has_band_tables(config: Path | None) -> bool:
    """Return whether `config` is a TOML file with `[[bands]]`."""
    return config is not None and "bands" in read_toml(config)


def read_fit_settings(config: Path | None, **flags: Any) -> FitSettings:
    """Return the settings of `fit`, whose flag `map` is a list of any number of paths."""
    maps = flags.pop("map", None) or None
    if len(maps or ()) > 1 or has_band_tables(config):
        return MultiBandSettings.from_config(config, map=maps, **flags)
    if flags.pop("frequency_ghz", None) is not None:
        raise ValueError("--frequency-ghz is for the maps of two or more bands")
    return FitSettings.from_config(config, map=maps and maps[0], **flags)
