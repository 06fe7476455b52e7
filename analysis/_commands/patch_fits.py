"""The layout of an output directory that holds the fits of several patches."""

from pathlib import Path

import pandas as pd

PATCH_TABLE_NAME = "patches.csv"


def list_patch_fits(directory: Path) -> list[Path]:
    """Return the directories of the fits that `directory` combines, which are none for a single fit."""
    table_path = directory / PATCH_TABLE_NAME
    if not table_path.is_file():
        return []
    return [directory / Path(name).name for name in pd.read_csv(table_path)["patch"]]


def check_single_fit(directory: Path) -> None:
    """Raise `ValueError` if `directory` combines the fits of several patches."""
    if patch_fits := list_patch_fits(directory):
        raise ValueError(
            f"{directory} combines {len(patch_fits)} patches: give one of their fits, such as {patch_fits[0]}"
        )
