"""The `report` command, which chooses the report for a result's directory and writes it."""

from collections.abc import Callable
from pathlib import Path

import jax

from skymuse.analysis._checks.stored_fit import find_fit_directory
from skymuse.analysis._commands.blinding import check_not_blind
from skymuse.analysis._commands.derived_files import REPORT_FILES, REPORT_NAME
from skymuse.analysis._commands.outputs import check_outputs_absent, lock_output_directory, stage_outputs
from skymuse.analysis._commands.patch_fits import check_single_fit
from skymuse.analysis._reports.cosmology import build_cosmology_report
from skymuse.analysis._reports.fit import build_fit_report
from skymuse.analysis._reports.page import HtmlPage
from skymuse.analysis._reports.sphere import build_sphere_report
from skymuse.analysis.cosmology._results import COSMOLOGY_NAME, CROSS_SPECTRA_NAME, SPHERE_BANDPOWERS_NAME
from skymuse.inference._almanac import posterior
from skymuse.inference._muse import storage
from skymuse.inference._storage.formats import open_tree


def write_report(path: Path, overwrite: bool = False) -> Path:
    """Write the report of a result to its directory, given that or a file in it, and return its path."""
    if not path.exists():
        raise FileNotFoundError(f"no such directory: {path}")
    directory = find_fit_directory(path)
    with lock_output_directory(directory):
        check_single_fit(directory)
        check_not_blind(directory)
        build_page = _choose_report(directory, path)
        if not overwrite:
            check_outputs_absent(directory, REPORT_FILES, "pass --overwrite")
        with jax.enable_x64(True):
            page = build_page(directory)
        with stage_outputs(directory, REPORT_FILES, overwrite) as staging_directory:
            page.write_html(staging_directory / REPORT_NAME)
    return directory / REPORT_NAME


def _choose_report(directory: Path, path: Path) -> Callable[[Path], HtmlPage]:
    """Return the builder of the page. Beside another result, that of `cosmology` needs its file as `path`."""
    if path.name == COSMOLOGY_NAME and path.is_file():
        return build_cosmology_report
    if (result_path := directory / "result.nc").is_file():
        with open_tree(result_path, storage.FORMAT, posterior.FORMAT) as tree:
            return build_fit_report if "muse" in tree else build_sphere_report
    if (directory / SPHERE_BANDPOWERS_NAME).is_file():
        return build_sphere_report
    if (directory / COSMOLOGY_NAME).is_file():
        return build_cosmology_report
    if (directory / CROSS_SPECTRA_NAME).is_file():
        raise ValueError(f"{directory} holds cross-spectra, which have no report: see its bandpowers.png")
    raise FileNotFoundError(
        f"{directory} holds no result: give an output directory of fit, quadratic, sphere or cosmology"
    )
