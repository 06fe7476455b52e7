"""Fiducial spectra from tables: CAMB's and CLASS's unlensed spectra, and a foreground template."""

import re
from pathlib import Path

import numpy as np

from skymuse.analysis._io.units import compute_unit_factor
from skymuse.analysis.tables._files import Column
from skymuse.analysis.tables._multipoles import MultipoleTable, read_multipole_table
from skymuse.analysis.tables._quantities import check_untransformed, parse_quantity
from skymuse.analysis.tables._spectra import find_spectrum_unit, read_by_multipole
from skymuse.model import PolarisationSpectra, Spectra, fiducial_polarisation, fiducial_spectra
from skymuse.model._sky.conventions import LENSED_TAIL_RATIOS, MAX_FOREGROUND_POWER, check_unlensed_tail
from skymuse.model._sky.spectra import FOREGROUND_LMAX

__all__ = ["read_foreground_template", "read_polarisation_spectra", "read_true_spectra"]

_T_CMB_SQUARED = 2.7255e6**2
# The columns after the multipole in CAMB's files without a header, by their count.
_CAMB_COLUMNS = {
    7: ("tt", "ee", "bb", "te", "pp", "tp", "ep"),
    5: ("tt", "ee", "te", "pp", "tp"),
    4: ("tt", "ee", "bb", "te"),
}
_LENSED_NAME = re.compile(r"(?<![a-z])(lensed|total)")
# Another cosmology differs from Planck's by far less than this, and another convention by far more.
_PLAUSIBLE_RATIO = 2.0
_COMPARED_MULTIPOLES = (100, 2000)
# The rms of TE's correlation coefficient is 0.3, so a wrong sign or unit shifts it by at least that.
_MAX_CORRELATION_SHIFT = 0.2
# C_L of the convergence is only CAMB's PP times pi / 2. This is their geometric mean.
_CONVERGENCE_THRESHOLD = np.sqrt(np.pi / 2)
# Lensing gives B modes 7e-5 of TT at l = 1000, and tensors under a hundredth of that.
_LENSED_BB = 1e-5
# D_l of a foreground at lmax, in uK^2. A table of D_l, or of C_l in K^2, falls far outside.
_FOREGROUND_RANGE = (0.01, MAX_FOREGROUND_POWER)


def read_true_spectra(path: Path, lmax: int) -> Spectra:
    """Read unlensed TT and the lensing potential's spectrum, in any convention of CAMB or CLASS.

    Parameters
    ----------
    path
        A table by multipole.
    lmax
        The multipole that the table must reach. Past its end, the fiducial spectra are scaled to meet it.

    Returns
    -------
    Spectra
        C_l by multipole from 0, in uK^2 and rad^4.

    Raises
    ------
    ValueError
        If the spectra are lensed, end below `lmax`, or match no known convention.
    """
    table = _name_camb_columns(read_multipole_table(path))
    fiducial = fiducial_spectra()
    temperature = _select_spectrum(table, ("tt",))
    b_modes = _find_b_modes(table)
    if b_modes:
        bb, tt = (np.interp(1000, table.ell, column.parse_numbers()) for column in (b_modes[0], temperature))
        if bb > _LENSED_BB * tt:
            raise ValueError(f"{path} has the B modes of lensed spectra: give the unlensed ones")
    tt_ratio, tt_convention = _match_convention(table, temperature, "tt", lmax)
    _check_tail(tt_ratio, bool(b_modes), path)
    potential = _select_spectrum(table, ("pp", "kk", "dd"))
    pp_ratio, pp_convention = _match_convention(table, potential, "pp", lmax)
    if pp_convention == "CAMB":
        pp_ratio = _resolve_convergence(table, potential, pp_ratio, tt_convention)
    tt_ratio, pp_ratio = (
        np.pad(ratio, (0, fiducial.tt.size - ratio.size), "edge") for ratio in (tt_ratio, pp_ratio)
    )
    return fiducial._replace(tt=fiducial.tt * tt_ratio, pp=fiducial.pp * pp_ratio)


def read_polarisation_spectra(path: Path, lmax: int) -> PolarisationSpectra:
    """Read unlensed EE, TE and any BB from a table that `read_true_spectra` accepts.

    Parameters
    ----------
    path
        A table by multipole. Its EE, TE and BB are in the convention and unit of its TT.
    lmax
        The multipole that the table must reach. Past its end, EE and TE continue as the fiducial ones do.

    Returns
    -------
    PolarisationSpectra
        C_l in uK^2 sr by multipole from 0. Its `bb` is None if the table has no column of BB, or only zeros.

    Raises
    ------
    ValueError
        If `read_true_spectra` rejects the table, EE or TE is missing or in another convention than TT, or TE
        has the opposite sign to CAMB's.
    """
    tt = read_true_spectra(path, lmax).tt
    table = _name_camb_columns(read_multipole_table(path))
    planck_tt, planck = fiducial_spectra().tt, fiducial_polarisation()
    # Ratios of columns do not depend on the convention.
    tt_values, ee_values, te_values = (
        _select_spectrum(table, (name,)).parse_numbers() for name in ("tt", "ee", "te")
    )
    is_valid = (table.ell >= 2) & (tt_values > 0) & (ee_values > 0)

    def interpolate_rows(values: np.ndarray) -> np.ndarray:
        return table.interpolate_values(np.where(is_valid, values, np.nan), lmax, tt.size - 1)

    def sample_at_rows(values: np.ndarray) -> np.ndarray:
        return np.interp(table.ell, np.arange(values.size), values)

    with np.errstate(all="ignore"):
        planck_correlation = np.nan_to_num(planck.te / np.sqrt(planck_tt * planck.ee))
        tt_ratio = np.nan_to_num(tt / planck_tt)
        ee_ratio = interpolate_rows(ee_values / tt_values / sample_at_rows(planck.ee / planck_tt))
        shift = interpolate_rows(
            te_values / np.sqrt(tt_values * ee_values) - sample_at_rows(planck_correlation)
        )
    if not 1 / _PLAUSIBLE_RATIO < np.median(_get_compared_range(ee_ratio)) < _PLAUSIBLE_RATIO:
        raise ValueError(f"EE over TT in {path} is far from Planck's: give both in one convention and unit")
    if not np.sqrt(np.mean(_get_compared_range(shift) ** 2)) < _MAX_CORRELATION_SHIFT:
        raise ValueError(
            f"TE over sqrt(TT EE) in {path} is far from Planck's: give TE in the convention and unit of TT, "
            "with CAMB's sign"
        )
    padding = (0, tt.size - ee_ratio.size)
    ee = planck.ee * tt_ratio * np.pad(ee_ratio, padding, "edge")
    te = np.sqrt(tt * ee) * (planck_correlation + np.pad(shift, padding))
    bb = np.zeros(tt.size)
    for column in _find_b_modes(table)[:1]:
        column.check_range(np.where(is_valid, column.parse_numbers(), 0), 0, np.inf, "BB")
        bb = tt * np.pad(interpolate_rows(column.parse_numbers() / np.where(is_valid, tt_values, 1)), padding)
    return PolarisationSpectra(ee, te, bb if bb.any() else None)


def read_foreground_template(path: Path, lmin: float, lmax: float) -> np.ndarray:
    """Read the template of the foreground's spectrum.

    Parameters
    ----------
    path
        A table of l and C_l in uK^2 sr, without beam.
    lmin, lmax
        The multipoles between which the template must be positive.

    Returns
    -------
    numpy.ndarray, shape (FOREGROUND_LMAX + 1,)
        C_l by multipole from 0. It is constant past the last positive value.

    Raises
    ------
    ValueError
        If the table ends below `lmax`, is not positive, or has an implausible amplitude.
    """
    first, last = int(lmin), int(np.ceil(lmax))
    table = read_by_multipole(path, last, FOREGROUND_LMAX, "foreground")
    invalid = np.flatnonzero(
        (table < 0) | ((table == 0) & np.isin(np.arange(table.size), range(first, last + 1)))
    )
    if invalid.size:
        raise ValueError(
            f"the foreground template {path} has C_l = {table[invalid[0]]:g} at l = {invalid[0]}: it must be "
            "positive from lmin to lmax, and nowhere negative"
        )
    d_ell = float(table[last]) * last * (last + 1) / (2 * np.pi)
    low, high = _FOREGROUND_RANGE
    if not low < d_ell < high:
        raise ValueError(
            f"the foreground template {path} implies D_l = {d_ell:.3g} uK^2 at l = {last}, outside "
            f"{low:g} to {high:g}: give C_l in uK^2 sr, not D_l"
        )
    table = np.trim_zeros(table, "b")
    template = np.pad(table, (0, FOREGROUND_LMAX + 1 - table.size), "edge")
    template[:2] = 0
    return template


def _name_camb_columns(table: MultipoleTable) -> MultipoleTable:
    """Name the columns of a table without a header, if it has as many as one of CAMB's files."""
    columns = table.file.columns
    if any(parse_quantity(column).field == "tt" for column in columns):
        return table
    if len(columns) not in _CAMB_COLUMNS or not all(column.name.isdigit() for column in columns):
        raise ValueError(
            f"{table.file.path} needs a header with ell, tt and pp, or the columns of one of CAMB's files"
        )
    return table._replace(file=table.file.rename_columns(_CAMB_COLUMNS[len(columns)]))


def _get_unlensed_columns(table: MultipoleTable) -> list[Column]:
    return [column for column in table.file.columns if not _LENSED_NAME.search(column.name)]


def _find_b_modes(table: MultipoleTable) -> list[Column]:
    return [column for column in _get_unlensed_columns(table) if parse_quantity(column).field == "bb"]


def _select_spectrum(table: MultipoleTable, fields: tuple[str, ...]) -> Column:
    """Return the unlensed column of the first of `fields` that the table has."""
    for field in fields:
        for column in _get_unlensed_columns(table):
            symbol, stated_field, is_error = parse_quantity(column)
            if stated_field == field and symbol in ("", "c", "d") and not is_error:
                check_untransformed(column, "C_l")
                return column
    raise ValueError(
        f"{table.file.path} has no column {fields[0].upper()} of unlensed spectra, but "
        f"{table.file.format_labels()}: give CAMB's lenspotentialCls file"
    )


def _list_conventions(table: MultipoleTable, column: Column) -> list[tuple[str, np.ndarray | float]]:
    """Return the name and the factor on C_l of each convention that the column's name and unit allow."""
    symbol, field, _ = parse_quantity(column)
    laplacian = table.ell * (table.ell + 1)
    weights = {"c": 1.0, "d": laplacian / (2 * np.pi)}
    weights = {key: weight for key, weight in weights.items() if symbol in ("", key)}
    scales: list[np.ndarray | float] = [{"kk": laplacian**2 / 4, "dd": laplacian}.get(field, 1.0)]
    if field == "tt":
        # In uK^2, mK^2, K^2, or dimensionless.
        scales = [1.0, 1e-6, 1e-12, 1 / _T_CMB_SQUARED]
        if unit := find_spectrum_unit(table.file, column):
            factor = compute_unit_factor(unit, "uK2") or compute_unit_factor(unit, "uK2 sr")
            if factor is None:
                raise ValueError(f"{column.path} has TT in {unit}: give uK^2")
            scales = [1 / factor]
    conventions = [(key, weight * scale) for key, weight in weights.items() for scale in scales]
    if field == "pp":
        # Whatever its name, a column of CAMB's output has CAMB's factors.
        conventions += [("CAMB", laplacian**2 / (2 * np.pi)), ("scalCls", table.ell**4 * _T_CMB_SQUARED)]
    return conventions


def _match_convention(table: MultipoleTable, column: Column, name: str, lmax: int) -> tuple[np.ndarray, str]:
    """Return the ratio to the fiducial spectrum `name` by multipole from 0, and the convention that fits."""
    ell = table.ell
    values = column.parse_numbers()
    fiducial = getattr(fiducial_spectra(), name)
    column.check_range(np.where((ell >= 2) & (ell <= lmax), values, 0), 0, np.inf, name.upper())
    # Zeros mark missing values.
    values = np.where((values > 0) & (ell >= 2), values, np.nan)
    end = int(min(ell[np.isfinite(values)].max(initial=0), fiducial.size - 1))
    if end < max(lmax, 2):
        raise ValueError(f"{name.upper()} in {column.path} ends at l = {end}, but is needed up to {lmax}")
    planck = np.interp(ell, np.arange(2, end + 1), fiducial[2 : end + 1])
    for convention, factor in _list_conventions(table, column):
        with np.errstate(over="ignore"):
            ratio = table.interpolate_values(values / factor / planck, end)
        compared = _get_compared_range(ratio)
        if np.all((compared > 1 / _PLAUSIBLE_RATIO) & (compared < _PLAUSIBLE_RATIO)):
            return ratio, convention
    raise ValueError(
        f"{name.upper()} in {column.path} is far from Planck's in every convention that its "
        f"header, {column.label!r}, allows: give columns ell, tt and pp of C_l in uK^2 and rad^4"
    )


def _get_compared_range(ratio: np.ndarray) -> np.ndarray:
    first, last = _COMPARED_MULTIPOLES
    return ratio[min(first, ratio.size // 2) : last]


def _resolve_convergence(
    table: MultipoleTable, column: Column, ratio: np.ndarray, tt_convention: str
) -> np.ndarray:
    """Correct `ratio`, which assumes CAMB's [L(L+1)]^2 C_L / 2 pi, if the column is the convergence."""
    amplitude = np.median(_get_compared_range(ratio))
    is_camb_file = table.file.find_columns("(.*:)?(tx?p|px?t)")
    if amplitude < _CONVERGENCE_THRESHOLD or is_camb_file or parse_quantity(column).symbol == "d":
        return ratio
    # CAMB's factor on PP comes with D_l in TT.
    if tt_convention == "c":
        return ratio / (np.pi / 2)
    raise ValueError(
        f"PP in {column.path} is {amplitude:.2f} times Planck's in CAMB's convention, so may be C_L of the "
        "convergence: name the column kk if it is, or else Dl_pp"
    )


def _check_tail(ratio: np.ndarray, has_bb: bool, path: Path) -> None:
    min_multipole = min(LENSED_TAIL_RATIOS)
    if ratio.size <= min_multipole and not has_bb:
        raise ValueError(
            f"{path} may be lensed: to show that it is not, give its BB, or TT up to l = {min_multipole}"
        )
    check_unlensed_tail(ratio, f"TT in {path}")
