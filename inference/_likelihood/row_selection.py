"""Select bandpowers by spectrum and by range of multipoles."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

# The lowest and highest multipole: for all spectra, or by the name of a spectrum.
type MultipoleRanges = Mapping[str, Sequence[float]] | Sequence[float]
_FULL_RANGE = (0, np.inf)


def check_spectrum_names(names: Iterable[str], known_names: Collection[str]) -> None:
    """Raise a `ValueError` if one of `names` is not in `known_names`."""
    for name in names:
        if name not in known_names:
            raise ValueError(f"unknown spectrum {name!r}: the spectra are {list(known_names)}")


def list_spectrum_names(spectra: str | Sequence[str] | None, default: Sequence[str]) -> list[str]:
    """Convert a `spectra` argument, which may be one name or None, to a list of names."""
    if spectra is None:
        return list(default)
    return [spectra] if isinstance(spectra, str) else list(spectra)


def build_row_mask(
    row_names: np.ndarray,
    ell_min: np.ndarray,
    ell_max: np.ndarray,
    spectra: Sequence[str] | None,
    ranges: MultipoleRanges | None,
    matrix_size: int,
) -> np.ndarray:
    """Return whether each row is of one of `spectra`, and entirely inside its spectrum's range.

    Consecutive rows are the upper triangles of matrices of `matrix_size`, which must be selected whole.
    """
    known_names = list(dict.fromkeys(row_names.tolist()))
    spectra = list_spectrum_names(spectra, known_names)
    if not isinstance(ranges, Mapping):
        ranges = dict.fromkeys(known_names, ranges or _FULL_RANGE)
    check_spectrum_names([*spectra, *ranges], known_names)
    lower_limits, upper_limits = np.transpose([ranges.get(name, _FULL_RANGE) for name in row_names])
    is_selected = np.isin(row_names, spectra) & (ell_min >= lower_limits) & (ell_max <= upper_limits)
    for name in spectra:
        if name not in row_names[is_selected]:
            raise ValueError(
                f"no bin of {name} lies entirely in its range of multipoles: widen the range, or set spectra"
            )
    by_matrix = is_selected.reshape(-1, matrix_size * (matrix_size + 1) // 2)
    if np.any(by_matrix.any(axis=1) != by_matrix.all(axis=1)):
        raise ValueError(
            f"{known_names} are the elements of one matrix: select them all, in one range of multipoles"
        )
    return is_selected
