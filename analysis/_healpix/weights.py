"""The inverse noise variance of a HEALPix map's pixels."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from skymuse.analysis._flat_maps.weights import (
    POLARISED_LABELS,
    compute_weight_factor,
    merge_inverse_variances,
)
from skymuse.analysis._healpix.files import read_columns
from skymuse.analysis._healpix.header import HealpixHeader
from skymuse.analysis._io.labels import STOKES_I, classify_label

_HEALPY_NAMES = ("TEMPERATURE", "Q_POL", "U_POL")
# The rows of T, and of Q and U, in a file with this many columns.
_ROWS_BY_COUNT = {1: {"T": [0]}, 2: {"QU": [0, 1]}, 3: {"T": [0], "QU": [1, 2]}}


def read_inverse_variance(
    path: Path, target: HealpixHeader, stokes: str, map_unit: str, is_pattern: bool
) -> np.ndarray:
    """Return the temperature's inverse variance in uK^-2, or for QU twice that of Q and U.

    Unless their names say otherwise, one column is that of T, two are those of Q and U, and three are all.
    """
    header = HealpixHeader.from_path(path)
    header.check_matches(target)
    names = list(header.columns)
    groups = _group_rows(names)
    if len(groups) > 1 and stokes != "TQU":
        groups = {stokes: groups[stokes]}
    if not groups or ("T" in stokes and "T" not in groups):
        raise ValueError(
            f"the inverse variance {path} has the columns {', '.join(names)}: give one, or one for each "
            f"of {stokes}"
        )

    def read_variance(name: str) -> np.ndarray:
        # healpy names any column TEMPERATURE or Q_POLARISATION, so only other quantities count.
        quantity = None if name.startswith(_HEALPY_NAMES) else classify_label(name).quantity
        column: Any = SimpleNamespace(
            name=str(path), unit=header.get_unit(name), quantity=quantity, weighting=header.weighting
        )
        weights = compute_weight_factor(column, map_unit, is_pattern) * read_columns(header, [name])[0]
        return np.divide(1, weights, out=np.full_like(weights, np.inf), where=weights > 0)

    weights = {
        key: 1 / np.mean([read_variance(names[row]) for row in rows], axis=0) for key, rows in groups.items()
    }
    return merge_inverse_variances(weights, str(path))


def _group_rows(names: list[str]) -> dict[str, list[int]]:
    """Return the columns of "T" and of "QU". Cross terms, such as QU, belong to neither."""
    labels = [classify_label(name).stokes for name in names]
    if not all(labels):
        return dict(_ROWS_BY_COUNT.get(len(names), {})) if not any(labels[1:]) else {}
    accepted = {"T": (STOKES_I,), "QU": POLARISED_LABELS}
    groups = {
        key: [row for row, label in enumerate(labels) if label in each] for key, each in accepted.items()
    }
    return {key: rows for key, rows in groups.items() if 0 < len(rows) <= len(key)}
