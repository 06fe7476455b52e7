"""Shear catalogues: the positions, ellipticities, weights, responses and tomographic bins of galaxies."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from skymuse.analysis.tables._files import Column, TableFile, find_first_row, read_table
from skymuse.analysis.tables._positions import find_column, read_positions

MAX_BIN_COUNT = 16
# Estimators such as metacalibration give ellipticities over 1. Placeholders such as -9999 are far larger.
MAX_ELLIPTICITY = 10.0
_COMPONENT = (
    r"((mcal|wmom|gauss|pgauss|i?shape_hsm_regauss)_)?(e|g|gamma|eps(ilon)?|shear|ellip(ticity)?)[_ ]?"
)
# By key under [columns], the names that are found without that setting.
_PATTERNS = {
    "e1": _COMPONENT + "1",
    "e2": _COMPONENT + "2",
    "weight": r"w|wt|wgt|(\w+_)?weights?",
    "response": r"r|resp(onse)?|responsivity|r_?g(amma)?",
    "r11": r"r_?11",
    "r22": r"r_?22",
    "m": r"m|m_?bias|\w+_bias_m|mult\w*",
    "bin": r"((tomo\w*?|z|source|redshift)[_ ]?)?bin([_ ]?(id|index|number))?|tomo|bhat",
    "redshift": r"z|redshift|z_?(b|phot|mean|best)|photo_?z",
}
COLUMN_KEYS = ("ra", "dec", *_PATTERNS)


class ShearSample(NamedTuple):
    """The galaxies of one tomographic bin that have a non-zero weight.

    Attributes
    ----------
    label
        A description of the bin, or "" if the catalogue has only one.
    longitude, latitude, e1, e2, weights, responses
        Shape (galaxies,). Angles are in degrees.
    """

    label: str
    longitude: np.ndarray
    latitude: np.ndarray
    e1: np.ndarray
    e2: np.ndarray
    weights: np.ndarray
    responses: np.ndarray


class ShearTable(NamedTuple):
    """A catalogue's samples, HEALPix's letter for its frame, and by key the label of each column read."""

    samples: list[ShearSample]
    frame: str
    labels: dict[str, str]


def read_shear_table(
    path: Path, labels: Mapping[str, str], redshift_edges: Sequence[float] | None
) -> ShearTable:
    """Read a catalogue, and split it by `redshift_edges`, or else by any column of bin numbers.

    `labels` names columns by the keys in `COLUMN_KEYS`. An empty name leaves an optional column unread.
    """
    if unknown_keys := [key for key in labels if key not in COLUMN_KEYS]:
        raise ValueError(f"unknown column key {unknown_keys[0]!r}: the keys are {', '.join(COLUMN_KEYS)}")
    table = read_table(path)
    columns = _find_columns(table, labels, has_redshift_edges=redshift_edges is not None)
    longitude, latitude, frame = read_positions(table, (labels.get("ra"), labels.get("dec")))
    weights = np.ones(longitude.size)
    if "weight" in columns:
        weights = columns["weight"].parse_finite_numbers()
        columns["weight"].check_range(weights, 0, np.inf, "a weight")
    selections = _select_bins(columns, redshift_edges, weights > 0)
    is_used = np.any(list(selections.values()), axis=0)

    def parse_used_rows(key: str) -> np.ndarray:
        """Return a column, with 0 in the rows that are in no bin."""
        values = np.where(is_used, columns[key].parse_numbers(), 0)
        if (row := find_first_row(~np.isfinite(values))) is not None:
            raise ValueError(
                f"{path} has no value of {columns[key].label!r} in data row {row + 1}: "
                "remove the row, or give it a weight of 0"
            )
        return values

    e1, e2 = map(parse_used_rows, ("e1", "e2"))
    for key, values in (("e1", e1), ("e2", e2)):
        columns[key].check_range(values, -MAX_ELLIPTICITY, MAX_ELLIPTICITY, "an ellipticity")
    responses = np.ones(weights.size)
    if "response" in columns:
        responses = parse_used_rows("response")
    if "r11" in columns:
        responses = (parse_used_rows("r11") + parse_used_rows("r22")) / 2
    if "m" in columns:
        responses = responses * (1 + parse_used_rows("m"))
    samples = [
        ShearSample(label, *(values[rows] for values in (longitude, latitude, e1, e2, weights, responses)))
        for label, rows in selections.items()
    ]
    return ShearTable(samples, frame, {key: column.label for key, column in columns.items()})


def _find_columns(table: TableFile, labels: Mapping[str, str], has_redshift_edges: bool) -> dict[str, Column]:
    """Return the required columns, and the optional ones that the table has, by key."""
    required_keys = ("e1", "e2", "redshift") if has_redshift_edges else ("e1", "e2")
    columns = {}
    for key, pattern in _PATTERNS.items():
        is_unused = labels.get(key) == "" or key == ("bin" if has_redshift_edges else "redshift")
        if key in required_keys or (not is_unused and (key in labels or table.find_columns(pattern))):
            columns[key] = find_column(table, labels.get(key), pattern, key)
    if ("r11" in columns) != ("r22" in columns):
        raise ValueError(f"{table.path} has only one of the responses R11 and R22: name both under [columns]")
    if "r11" in columns and "response" in columns:
        raise ValueError(
            f"{table.path} has both {columns['response'].label!r} and R11 and R22: "
            'under [columns], set either response = "" or r11 = "" and r22 = ""'
        )
    # Without its weights, a catalogue would give a plausible map with another redshift distribution.
    unread_names = [each.label for each in table.columns if re.search("weight|wgt", each.name)]
    if unread_names and "weight" not in columns and "weight" not in labels:
        raise ValueError(
            f"{table.path} may have weights in {unread_names[0]!r}: "
            'under [columns], set weight to that or to ""'
        )
    return columns


def _select_bins(
    columns: Mapping[str, Column], redshift_edges: Sequence[float] | None, has_weight: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the rows of each tomographic bin, by its label. A negative or missing bin number is in none."""
    path = columns["e1"].path
    selections = {"": has_weight}
    if redshift_edges is not None:
        if not (2 <= len(redshift_edges) <= MAX_BIN_COUNT + 1 and np.all(np.diff(redshift_edges) > 0)):
            raise ValueError(
                f"redshift_edges must be 2 to {MAX_BIN_COUNT + 1} increasing values, "
                f"got {list(redshift_edges)}"
            )
        redshifts = columns["redshift"].parse_numbers()
        selections = {
            f"{low:g} < z <= {high:g}": has_weight & (redshifts > low) & (redshifts <= high)
            for low, high in pairwise(redshift_edges)
        }
    elif "bin" in columns:
        numbers = columns["bin"].parse_numbers()
        distinct = np.unique(numbers[has_weight & (numbers >= 0)])
        if distinct.size > MAX_BIN_COUNT or np.any(distinct != distinct.round()):
            raise ValueError(
                f"{path} has {distinct.size} values from {distinct[0]:g} to {distinct[-1]:g} in column "
                f"{columns['bin'].label!r}, but tomographic bins must be at most {MAX_BIN_COUNT} integers"
            )
        selections = {f"bin {number:g}": has_weight & (numbers == number) for number in distinct}
    for label, rows in (selections or {"any bin": np.zeros(0)}).items():
        if not rows.any():
            raise ValueError(f"{path} has no galaxy with a positive weight{' in ' * bool(label)}{label}")
    return selections
