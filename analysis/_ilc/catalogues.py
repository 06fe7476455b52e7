"""Source and cluster catalogues, converted from the frames and units that they state."""

import re
from pathlib import Path

import healpy
import numpy as np

from skymuse.analysis._commands.outputs import log_progress
from skymuse.analysis._io.units import compute_unit_factor
from skymuse.analysis._settings.ilc import IlcSettings
from skymuse.analysis.tables._files import Column, TableFile, read_table
from skymuse.analysis.tables._positions import find_column, read_positions

_LOGARITHM = r"(log(10)?|lg|ln)[_ (]?"
_FLUX_NAME = rf"({_LOGARITHM})?flux([_ ]?[mu]?jy)?\)?"
_MASS_NAME = rf"({_LOGARITHM})?(mass|m(ass)?_?500_?(c|crit)?|m_?sz)([_ ]?(1e\d+)?_?msun(_h|/h)?)?\)?"
_OTHER_MASS = r"(?<![a-z])m(ass)?_?(\{?(200|2500|180)|vir|fof|500_?(m|b)(ean)?(?![a-z]))\w*"
_PER_HUBBLE = re.compile(r"/ ?h_?(70|100)?\b|\bh_?(70|100)? ?(\^|\*\*)?\(?-1\)?|_h$")
_SOLAR_MASS = (
    r"(m[_ ]?\{?\\?(sun|sol(ar)?|odot|[\N{SUN}\N{CIRCLED DOT OPERATOR}])\}?|solar[ _]?mass(es)?|solmass)"
)
_INVERSE_HUBBLE = r"h(_?\{?(70|100)\}?)?\W{0,3}(-1|\N{SUPERSCRIPT MINUS}\N{SUPERSCRIPT ONE})"
_SOLAR_MASS_PER_HUBBLE = (
    rf"{_SOLAR_MASS}\W{{0,2}}((/|per|over) ?h(?![a-z])|{_INVERSE_HUBBLE})"
    rf"|({_INVERSE_HUBBLE}|/ ?h)\W{{0,4}}{_SOLAR_MASS}"
)
_SUMMARY_LABEL = r"(?i)\s*((grand |sub)?totals?|sum|mean|average)\b.{0,20}"
_TYPICAL_REDSHIFT = 0.3
_MIN_REDSHIFT = 0.02
_MAX_REDSHIFT = 6.0
_CLUSTER_MASSES = (1e13, 1e16)
# Ten times the Crab nebula's flux at 150 GHz.
_MAX_FLUX_MJY = 2.5e6


def read_sources(path: Path, settings: IlcSettings, frame: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Read a source catalogue.

    Parameters
    ----------
    frame
        The maps' frame: "C", "G", "E", or None if they state none.

    Returns
    -------
    centres : numpy.ndarray, shape (sources, 3)
        Unit vectors in `frame`.
    flux_mjy : numpy.ndarray, shape (sources,)
    """
    table = read_table(path)
    column = find_column(table, settings.columns.flux, _FLUX_NAME, "flux")
    _check_summary_row(table, column)
    centres, _ = _read_positions(table, settings, frame)
    flux, unit = _parse_linear_values(column, r"(mu|m|u)?jy")
    if not unit:
        stated, other = (r"\bmjy\b", r"\bjy\b") if settings.flux_unit == "Jy" else (r"\bjy\b", r"\bmjy\b")
        table.check_comments(
            column, stated, other, "state the unit in the column's name, as flux_jy or flux_mjy"
        )
        if settings.flux_unit is None:
            raise ValueError(f"give the unit of {column.label!r} in {path}: --flux-unit mJy or Jy")
    factor = compute_unit_factor(unit or str(settings.flux_unit), "mJy")
    if factor is None:
        raise ValueError(f"{path} has fluxes in {unit}: give mJy or Jy")
    if settings.flux_unit and factor != compute_unit_factor(settings.flux_unit, "mJy"):
        standard = {1.0: "give --flux-unit mJy or ", 1e3: "give --flux-unit Jy or "}.get(round(factor, 6), "")
        raise ValueError(f"{path} has fluxes in {unit}, not {settings.flux_unit}: {standard}omit --flux-unit")
    with np.errstate(over="ignore"):
        flux = flux * factor
    column.check_range(flux, -_MAX_FLUX_MJY, _MAX_FLUX_MJY, "a flux in mJy")
    # Noise makes some measured fluxes negative, but not most.
    if np.sum(flux < 0) > flux.size / 2:
        raise ValueError(f"{path} has mostly negative values in {column.label!r}: name logarithms log_flux")
    return centres, flux


def read_clusters(path: Path, settings: IlcSettings, frame: str | None) -> tuple[np.ndarray, ...]:
    """Read the clusters of a catalogue that pass `settings.mass_cut_msun`.

    Parameters
    ----------
    frame
        The maps' frame: "C", "G", "E", or None if they state none.

    Returns
    -------
    centres : numpy.ndarray, shape (clusters, 3)
        Unit vectors in `frame`.
    mass, redshift : numpy.ndarray, shape (clusters,)
        M500c in solar masses, and the redshift.
    """
    table = read_table(path)
    mass = _read_masses(table, settings)
    centres, latitude = _read_positions(table, settings, frame)
    redshift = _read_redshifts(table, settings.columns.redshift, latitude)
    note = ""
    if redshift is None:
        redshift = np.zeros(mass.size)
        note = f", as if at z = {_TYPICAL_REDSHIFT}, since no column is named redshift or z"
    # Catalogues mark an unknown redshift by 0 or less.
    redshift = np.where(redshift > 0, np.maximum(redshift, _MIN_REDSHIFT), _TYPICAL_REDSHIFT)
    is_masked = mass >= settings.mass_cut_msun
    log_progress(f"{is_masked.sum()} of {is_masked.size} clusters are masked{note}")
    return centres[is_masked], mass[is_masked], redshift[is_masked]


def _check_summary_row(table: TableFile, column: Column) -> None:
    """Reject a first or last row that is labelled as a total, or whose `column` is the sum of the others."""
    row_count = column.cells.size
    for row in (0, row_count - 1) if row_count else ():
        for cell in (other.cells.iloc[row] for other in table.columns):
            if isinstance(cell, str) and re.fullmatch(_SUMMARY_LABEL, cell):
                raise ValueError(f"{table.path} has {cell!r} in data row {row + 1}: delete the summary row")
    values = column.parse_numbers()
    with np.errstate(all="ignore"):
        is_sum = row_count > 4 and values[-1] > 0 and np.isclose(values[-1], values[:-1].sum(), 1e-5, 0)
    if is_sum:
        raise ValueError(f"{table.path} ends with the total of column {column.label!r}: delete that row")


def _read_positions(
    table: TableFile, settings: IlcSettings, frame: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return unit vectors in `frame`, and the latitudes in degrees in the catalogue's own frame."""
    longitude, latitude, catalogue_frame = read_positions(table, (settings.columns.ra, settings.columns.dec))
    centres = healpy.ang2vec(longitude, latitude, lonlat=True).reshape(-1, 3)
    if frame is None:
        log_progress("No map has a COORDSYS, so they are taken as equatorial: see --frame")
    if catalogue_frame != (frame or "C"):
        centres = centres @ healpy.Rotator(coord=[catalogue_frame, frame or "C"]).mat.T
    return centres, latitude


def _parse_linear_values(column: Column, unit_pattern: str) -> tuple[np.ndarray, str]:
    """Return the values, with a stated logarithm undone, and the unit that the column or its name states."""
    values = column.parse_finite_numbers()
    unit = column.unit
    in_unit = re.fullmatch(r"(log(?:10)?|dex|ln) ?(?:[(\[](.*)[)\]])?", unit)
    unit = in_unit[2] or "" if in_unit else unit
    if logarithm := in_unit or re.search(r"(?<![a-z])(log|lg|ln)", column.name):
        with np.errstate(over="ignore"):
            values = np.exp(values) if logarithm[1] == "ln" else 10**values
    in_name = re.search(rf"({unit_pattern})\)?$", column.name)
    if (
        in_name
        and unit.lower().endswith("jy")
        and compute_unit_factor(unit, "Jy") != compute_unit_factor(in_name[1], "Jy")
    ):
        raise ValueError(f"{column.path} has column {column.label!r} in {unit}: correct its name or its unit")
    return values, unit or (in_name[1] if in_name else "")


def _read_masses(table: TableFile, settings: IlcSettings) -> np.ndarray:
    """Return M500c in solar masses."""
    label = settings.columns.mass
    advice = "give M500c, in a column named m500c"
    if not (label or table.find_columns(_MASS_NAME)):
        label = next((column.label for column in table.find_columns(f".*{_OTHER_MASS}.*")), None)
    column = find_column(table, label, _MASS_NAME, "mass")
    if re.search(_OTHER_MASS, re.sub(f"^{_LOGARITHM}", "", column.name)):
        raise ValueError(
            f"{table.path} has masses of another overdensity in column {column.label!r}: {advice}"
        )
    if "500" not in column.name:
        table.check_comments(column, _OTHER_MASS, r"m_?\{?500(?!_?m)", advice)
    _check_summary_row(table, column)
    mass, stated = _parse_linear_values(column, r"(1e\d+_?)?msun(_h|/h)?")
    unit = stated or settings.mass_unit
    if unit is None:
        raise ValueError(f"give the unit of the masses in {table.path}: --mass-unit Msun or Msun/h (Agora's)")
    factor = _compute_mass_factor(unit, settings.hubble)
    if factor is None:
        raise ValueError(f"{table.path} has masses in {unit}: give solar masses")
    if settings.mass_unit and not np.isclose(
        factor, _compute_mass_factor(settings.mass_unit, settings.hubble) or 0
    ):
        raise ValueError(f"{table.path} has masses in {unit}, not {settings.mass_unit}: omit --mass-unit")
    if not stated and unit.endswith("/h"):
        table.check_comments(column, rf"\b{_SOLAR_MASS}", _SOLAR_MASS_PER_HUBBLE, "give --mass-unit Msun")
    elif not stated:
        table.check_comments(column, _SOLAR_MASS_PER_HUBBLE, "$^", "give --mass-unit Msun/h")
    column.check_range(mass, 0, np.inf, "a mass")
    max_mass = float(mass.max(initial=0)) * factor
    if mass.size and not _CLUSTER_MASSES[0] < max_mass < _CLUSTER_MASSES[1]:
        raise ValueError(
            f"read in {unit}, the most massive cluster in {table.path} has {max_mass:.2g} solar masses: "
            "give the right --mass-unit, or name a column of logarithms log_m500c"
        )
    return mass * factor


def _compute_mass_factor(unit: str, hubble: float) -> float | None:
    """Return the solar masses in a unit such as "1e14 Msun/h", or None if it is no mass."""
    per_hubble = _PER_HUBBLE.search(unit)
    factor = compute_unit_factor(_PER_HUBBLE.sub(" ", unit), "solMass")
    return factor and factor / (1 if not per_hubble else hubble / 0.7 if "70" in per_hubble[0] else hubble)


def _read_redshifts(table: TableFile, label: str | None, latitude: np.ndarray) -> np.ndarray | None:
    pattern = next(
        (name for name in ("redshift", "z", "z_?spec", "z_?phot") if table.find_columns(name)), None
    )
    if not (label or pattern):
        return None
    column = find_column(table, label, pattern or "", "redshift")
    redshift = column.parse_finite_numbers()
    axes = table.find_columns("[xy]")
    is_cartesian = False
    if column.name == "z" and len(axes) == 2 and redshift.size:
        with np.errstate(all="ignore"):
            elevation = np.arctan2(redshift, np.hypot(*(axis.parse_numbers() for axis in axes)))
        is_cartesian = np.allclose(np.degrees(elevation), latitude, 0, 0.1)
    if column.unit or is_cartesian:
        raise ValueError(
            f"{table.path} has a coordinate or a velocity in column {column.label!r}, not a redshift: add a "
            "column named redshift"
        )
    column.check_range(np.maximum(redshift, 0), 0, _MAX_REDSHIFT, "a cluster's redshift")
    return redshift
