"""Conversion of the unit of a HEALPix map to uK of CMB temperature."""

import re
from pathlib import Path

from astropy import units

from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._settings.ilc import BandFile
from skymuse.model._core.units import get_microkelvin_factor, is_other_quantity
from skymuse.model._foregrounds import emission

_RAYLEIGH_JEANS = re.compile(r"[\W_]*(RJ|Rayleigh\W?Jeans|ant(enna)?)\W*$", re.IGNORECASE)


def choose_unit(given: str | None, stated: str, path: Path) -> str:
    """Return the unit `given` for the file `path`, or else the one `stated` in it, or "".

    The given unit may correct the scale of a temperature, but not turn another quantity into one.
    """
    if given and is_other_quantity(stated) and not is_other_quantity(given):
        raise ValueError(f"{path} is in {stated}, by its header, which is not a CMB temperature in {given}")
    if not given and " or " in stated:
        raise ValueError(f"{path} is in {stated}, by its headers, which disagree: give the right --unit")
    return given or stated


def compute_microkelvin_factor(
    component: BandFile, default_unit: str | None, ghz: float | None, column: str | None = None
) -> float:
    """Return the number of uK of CMB temperature in one unit of the file of `component`, at `ghz`.

    `column` is the name of its Q or U, or None for its temperature.
    """
    path = component.file
    header = HealpixHeader.from_path(path)
    name = column or header.scalar_name
    header.check_sky([name], is_temperature=column is None and not isinstance(component.unit, float))
    unit = component.unit or choose_unit(default_unit, header.get_sky_unit(name), path)
    if isinstance(unit, float):
        return unit
    if not unit:
        raise ValueError(f"{path} states no unit: give --unit K, mK or uK")
    try:
        if not is_other_quantity(unit):
            return get_microkelvin_factor(unit)
        if ghz is None:
            raise ValueError(f"it is in {unit}, so its frequency is needed: give --frequencies-ghz")
        return _convert_emission_unit(unit, ghz)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _convert_emission_unit(unit: str, ghz: float) -> float:
    """Return the uK of CMB temperature in one `unit` of Compton y, antenna temperature or brightness."""
    if re.fullmatch(r"y(_?sz)?|compton.*|y.?compton", unit, re.IGNORECASE):
        return float(emission.compute_tsz_sed(ghz))
    is_antenna = _RAYLEIGH_JEANS.search(unit) is not None
    try:
        brightness = units.Unit(
            get_microkelvin_factor(_RAYLEIGH_JEANS.sub("", unit)) * units.uK if is_antenna else unit
        )
        equivalencies = units.brightness_temperature(ghz * units.GHz) if is_antenna else []
        jy_per_sr = brightness.to(units.Jy / units.sr, equivalencies=equivalencies)
    except ValueError:
        raise ValueError(f"unknown unit {unit!r}: give K_CMB, K_RJ, Jy/sr or y") from None
    return float(jy_per_sr * emission.compute_microkelvin_per_jy_sr(ghz))
