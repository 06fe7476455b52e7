"""Readers of the pages and tables that a user would read, and a copy of the stored results."""

import re
import shutil
from pathlib import Path

import pandas as pd

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def copy_release(parent):
    """Return a writable copy of the files of version 0.1.0, with their paths relocated."""
    directory = Path(shutil.copytree(STORED_DIRECTORY / "release-0.1.0", parent / "release"))
    relocate_paths(directory)
    return directory


def relocate_paths(directory):
    """Point the paths in the settings of a copy of the release to that copy."""
    for path in [*directory.rglob("*.toml"), *directory.rglob("*.yaml")]:
        path.write_text(path.read_text().replace("/example", str(directory)))


def read_page(directory):
    return (directory / "report.html").read_text(encoding="utf-8")


def read_highlights(directory):
    """Return the value and the error of each quantity at the top of a report, by its label."""
    matches = re.findall(r"<dt>(.*?)</dt><dd>(\S+) ± (\S+?)</dd>", read_page(directory))
    return {label: (float(value), float(error)) for label, value, error in matches}


def apply_windows(directory, spectra):
    """Return the bandpowers that windows.csv predicts for C_l from l = 0, by name."""
    windows = pd.read_csv(directory / "windows.csv", index_col=["spectrum", "ell"])
    theory = [1 if name == "constant" else spectra[name][ell] for name, ell in windows.index]
    return windows.T @ theory
