"""The `study` command: it runs or resumes every analysis, and writes the tables and the report."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from skymuse.analysis._commands.derived_files import REPORT_NAME
from skymuse.analysis._commands.outputs import (
    locks_output_directory,
    prepare_output_directory,
    stage_outputs,
)
from skymuse.analysis._settings.ilc import POLARISATION_KEYS, IlcSettings
from skymuse.analysis.study._analyses import Analysis, AnalysisRecord, list_analyses
from skymuse.analysis.study._cases import StudyCase, build_cases
from skymuse.analysis.study._healpix_skies import HealpixSkySource
from skymuse.analysis.study._report import build_study_report
from skymuse.analysis.study._runner import AnalysisRunner
from skymuse.analysis.study._tables import (
    build_bias_table,
    build_bin_table,
    build_pte_table,
    format_bias_table,
)
from skymuse.analysis.study._work import MODEL_KEY, create_work_store, load_or_compute_arrays, resume_work
from skymuse.analysis.study.settings import StudySettings
from skymuse.analysis.study.skies import FlatSkies, SkySet
from skymuse.analysis.tables._files import split_selectors
from skymuse.inference._muse.handler import check_num_sims
from skymuse.model import Foregrounds

_SETTINGS_NAME = "study_settings.toml"
_TABLE_BUILDERS = {"bias.csv": build_bias_table, "ptes.csv": build_pte_table, "bins.csv": build_bin_table}
_OUTPUT_NAMES = (REPORT_NAME, *_TABLE_BUILDERS, _SETTINGS_NAME)
_WORK_DIRECTORY_NAME = "study_work"
_WORK_FORMAT_VERSION = 2
_MAX_LMAX_OVER_BANDPASS = 0.96
# These settings only select analyses. They are not in the fingerprint, so a resumed study can add more.
_ANALYSIS_SELECTION_KEYS = {"lmax", "cures", "cure_lmax"}


@locks_output_directory
def run_study(settings: StudySettings, output_directory: Path, overwrite: bool = False) -> pd.DataFrame:
    """Write the study's tables and report to `output_directory`, and return the bias table for display."""
    check_num_sims(settings.num_sims)
    analyses = list_analyses(settings)
    _check_lmax(max(analysis.lmax for analysis in analyses), settings.ilc)
    sky_source = HealpixSkySource(settings) if settings.has_sky_files else FlatSkies(settings)
    store = create_work_store(output_directory / _WORK_DIRECTORY_NAME, _compute_fingerprint(settings))
    is_resumed = resume_work(store, overwrite)
    # A resumed study may replace its outputs, since the work directory is enough to reproduce them.
    prepare_output_directory(output_directory, _OUTPUT_NAMES, overwrite or is_resumed, settings.list_paths())
    if not is_resumed:
        store.save_state({}, {})

    records = _run_analyses(settings, analyses, sky_source, store.path)
    cases = build_cases(settings, records)
    with stage_outputs(output_directory, _OUTPUT_NAMES, overwrite=True) as staging_directory:
        _write_outputs(settings, records, cases, staging_directory)
    return format_bias_table(cases)


def _check_lmax(lmax: int, ilc: IlcSettings) -> None:
    """Raise `ValueError` if the ILC's low-pass filter suppresses the multipoles just below `lmax`."""
    max_lmax = _MAX_LMAX_OVER_BANDPASS * ilc.bandpass[1]
    if lmax > max_lmax:
        raise ValueError(
            f"lmax {lmax} is too near the end of ilc.bandpass, {ilc.bandpass[1]:g}: "
            f"lmax and cure_lmax must be at most {max_lmax:g}"
        )


def _compute_fingerprint(settings: StudySettings) -> dict[str, object]:
    """Return the JSON values that must be unchanged for a study to resume."""
    file_statuses = [split_selectors(path)[0].stat() for path in settings.list_paths()]
    foreground_checksum = f"{np.cbrt(Foregrounds().compute_spectra()).sum():.6g}"
    # A study is unpolarised, so the ILC's `POLARISATION_KEYS` always have their defaults.
    excluded_keys: Any = dict.fromkeys(_ANALYSIS_SELECTION_KEYS, True) | {"ilc": set(POLARISATION_KEYS)}
    return {
        MODEL_KEY: [_WORK_FORMAT_VERSION, foreground_checksum],
        "input file": [[status.st_size, status.st_mtime_ns] for status in file_statuses],
        **settings.model_dump(mode="json", exclude=excluded_keys),
    }


def _run_analyses(
    settings: StudySettings,
    analyses: Sequence[Analysis],
    sky_source: Callable[[IlcSettings], SkySet],
    work_directory: Path,
) -> dict[Analysis, AnalysisRecord]:
    """Return each analysis's record, computing those that are not yet in `work_directory`."""

    # The cache key is JSON because the settings are not hashable.
    @lru_cache(maxsize=1)
    def prepare_skies(ilc_json: str, has_separate_bands: bool) -> SkySet:
        observe_skies = FlatSkies(settings).observe_bands if has_separate_bands else sky_source
        return observe_skies(IlcSettings.model_validate_json(ilc_json))

    def compute_record(analysis: Analysis) -> AnalysisRecord:
        ilc_json = analysis.build_ilc_settings(settings).model_dump_json()
        skies = prepare_skies(ilc_json, analysis.has_separate_bands)
        return AnalysisRunner(settings, analysis, skies, work_directory).fit_skies()

    return {
        analysis: load_or_compute_arrays(
            work_directory / f"{analysis.name}.npz", partial(compute_record, analysis)
        )
        for analysis in analyses
    }


def _write_outputs(
    settings: StudySettings,
    records: Mapping[Analysis, AnalysisRecord],
    cases: Sequence[StudyCase],
    directory: Path,
) -> None:
    """Write each of `_OUTPUT_NAMES` to `directory`."""
    settings.write_toml(directory / _SETTINGS_NAME)
    for name, build_table in _TABLE_BUILDERS.items():
        build_table(cases).to_csv(directory / name, index=False)
    settings_toml = (directory / _SETTINGS_NAME).read_text(encoding="utf-8")
    build_study_report(settings, records, cases, settings_toml).write_html(directory / REPORT_NAME)
