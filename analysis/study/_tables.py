"""The tables of a study, numbered as in Doohan et al."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from skymuse.analysis.study._cases import (
    MITIGATION_LABELS,
    StudyCase,
    compute_lensing_shift,
    find_largest_bin_bias,
)


def build_bias_table(cases: Sequence[StudyCase]) -> pd.DataFrame:
    """Return Table 2 as numbers, with the paired biases."""
    rows = []
    for case in cases:
        biases = {"bias": case.offsets.lensing_bias}
        if case.paired_offsets is not None:
            biases["paired_bias"] = case.paired_offsets.lensing_bias
            biases["paired_shift"] = compute_lensing_shift(case.paired_offsets)
            biases["worst_bin"] = find_largest_bin_bias(case.paired_offsets)
        row = _get_label_columns(case)
        for column, bias in biases.items():
            row |= {column: bias.value, f"{column}_error": bias.error}
        row |= {"lensing_error": case.offsets.lensing_error, "scatter_over_error": case.scatter_over_error}
        rows.append(row)
    return pd.DataFrame(rows)


def format_bias_table(cases: Sequence[StudyCase]) -> pd.DataFrame:
    """Return Table 2 as text for display, with each value and its error in one cell."""
    rows = []
    for case in cases:
        paired = case.paired_offsets
        cells = {
            "bias": str(case.offsets.lensing_bias),
            "paired bias": "" if paired is None else str(paired.lensing_bias),
            "worst bin": "" if paired is None else str(find_largest_bin_bias(paired)),
            "error of A_PP": f"{case.offsets.lensing_error:.4f}",
            "paired / error": "" if paired is None else str(compute_lensing_shift(paired)),
            "scatter / error": "" if np.isnan(case.scatter_over_error) else f"{case.scatter_over_error:.2f}",
        }
        rows.append(_get_label_columns(case) | cells)
    return pd.DataFrame(rows)


def build_pte_table(cases: Sequence[StudyCase]) -> pd.DataFrame:
    """Return Table 3."""
    return pd.DataFrame([_get_label_columns(case) | case.offsets.format_ptes() for case in cases])


def build_bin_table(cases: Sequence[StudyCase]) -> pd.DataFrame:
    """Return a row for each case and bin, in which `bias` is Eq. 3.3."""
    tables = []
    for case in cases:
        columns = {"survey_error": case.offsets.survey_errors}
        for column, offsets in (("bias", case.offsets), ("paired_bias", case.paired_offsets)):
            if offsets is not None:
                columns |= {column: offsets.bin_biases, f"{column}_error": offsets.bin_bias_errors}
        tables.append(pd.DataFrame({**_get_label_columns(case), **case.offsets.bins, **columns}))
    return pd.concat(tables)


def _get_label_columns(case: StudyCase) -> dict[str, object]:
    """Return the columns that identify `case` in every table."""
    return {
        "case": case.numeral,
        "foregrounds": case.foreground_label,
        "lmax": case.analysis.lmax,
        "cure": MITIGATION_LABELS[case.analysis.mitigation],
    }
