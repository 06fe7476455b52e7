"""The report of `skymuse cosmology`."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray

from skymuse.analysis._corner import MAX_CORNER_PARAMETERS, plot_marginals
from skymuse.analysis._reports.page import HtmlPage
from skymuse.analysis._reports.sections import add_settings, format_measurements
from skymuse.analysis._reports.spectra import MAX_PANEL_COUNT, RESIDUAL_CAPTION, plot_spectra_over_theory
from skymuse.analysis.cosmology._best_fit import BEST_FIT_BANDPOWERS_NAME, BEST_FIT_SPECTRA_NAME
from skymuse.analysis.cosmology._results import COSMOLOGY_FORMAT, COSMOLOGY_NAME
from skymuse.analysis.cosmology._run import format_prior_note
from skymuse.analysis.cosmology.plots import FAULT_TITLE
from skymuse.model._cosmology.parameters import DERIVED_LABELS, PARAMETERS, TENSOR_PARAMETERS

_LATEX_LABELS = {name: each.label for name, each in (PARAMETERS | TENSOR_PARAMETERS).items()} | DERIVED_LABELS


def build_cosmology_report(directory: Path) -> HtmlPage:
    """Return the page of the cosmological parameters in `directory`."""
    tree = COSMOLOGY_FORMAT.load_tree(directory / COSMOLOGY_NAME)
    checks_path = directory / "cosmology.json"
    checks = json.loads(checks_path.read_text()) if checks_path.is_file() else {}
    table = _read_parameter_table(directory / "parameters.csv")
    # The cosmological parameters precede the nuisance parameters.
    table = table.loc[sorted(table.index, key=lambda name: name not in _LATEX_LABELS)]
    is_cosmological = table.index.isin(list(_LATEX_LABELS))
    faults = tree.attrs["faults"].splitlines()

    page = HtmlPage(f"Cosmological parameters in {directory.resolve().name}")
    for fault in faults:
        page.add_warning(f"Do not use these results, since {fault}.")
    headline = table[is_cosmological] if is_cosmological.any() else table
    page.add_highlights(
        dict(zip(headline.index, format_measurements(headline["mean"], headline.sd), strict=True))
    )
    if checks.get("prior_dominated"):
        page.add_warning(format_prior_note(checks["prior_dominated"]))
    if checks:
        page.add_paragraph(
            "The best fit has χ² = {chi_squared:.1f} for {bandpowers} bandpowers, and a PTE of {pte:.2g}. No "
            "degrees of freedom are subtracted for the parameters, so that PTE errs high.".format(**checks)
        )
    caption = "The posterior's mean and standard deviation, its central 68% interval, and its peak."
    page.add_table("", caption, _format_parameters(headline))
    _add_spectra(page, directory)
    _add_contours(page, tree, list(table.index[:MAX_CORNER_PARAMETERS]), bool(faults))
    if checks:
        _add_checks(page, checks)
    if len(headline) < len(table):
        caption = "The results above are marginalised over these."
        page.add_table(
            "Instrument and nuisance parameters", caption, _format_parameters(table[~is_cosmological])
        )
    page.add_listing(
        "Priors", "A parameter that the data do not constrain returns its prior.", tree.attrs["priors"]
    )
    add_settings(page, directory / "cosmology.toml", tree.attrs["skymuse"])
    return page


def _read_parameter_table(path: Path) -> pd.DataFrame:
    if not path.is_file() or "parameter" not in (table := pd.read_csv(path)):
        raise FileNotFoundError(f"{path.parent} lacks the {path.name} that `skymuse cosmology` wrote")
    return table.set_index("parameter")


def _format_parameters(table: pd.DataFrame) -> pd.DataFrame:
    decimals = np.maximum(1 - np.floor(np.log10(table.sd.where(table.sd > 0, 1))), 0).astype(int)

    def format_column(name: str) -> pd.Series:
        return table[name].combine(decimals, lambda value, count: f"{value:z.{count}f}")

    cells = {
        "parameter": table.index,
        "estimate": format_measurements(table["mean"], table.sd),
        "68% interval": format_column("q16") + " to " + format_column("q84"),
        "best fit": format_column("best_fit"),
        "effective draws": table.ess.map("{:.0f}".format),
        "R-hat": table.rhat.map("{:.3f}".format),
    }
    return pd.DataFrame(cells)


def _add_spectra(page: HtmlPage, directory: Path) -> None:
    """Add the bandpowers over the best fit."""
    page.add_heading("Spectra")
    paths = directory / BEST_FIT_BANDPOWERS_NAME, directory / BEST_FIT_SPECTRA_NAME
    if not all(path.is_file() for path in paths):
        page.add_paragraph(
            f"They are not shown: run `skymuse cosmology` again, which writes {paths[0].name}."
        )
        return
    table, spectra = map(pd.read_csv, paths)
    curves = {name: spectra[name].to_numpy() for name in spectra.columns.drop("ell")}
    titles = {name: name.replace("unlensed_", "Unlensed ") for name in curves}
    figure = plot_spectra_over_theory(
        table.rename(columns={"best_fit": "theory"}), curves, "best fit", titles, is_microkelvin=False
    )
    caption = (
        "The fitted bandpowers, with temperatures in μK. The binned theory includes the best gains and beam "
        f"errors, and the curve does not. {RESIDUAL_CAPTION}"
    )
    if table.spectrum.nunique() > MAX_PANEL_COUNT:
        caption += f" These are the first {MAX_PANEL_COUNT} spectra of {paths[0].name}."
    page.add_figure("", caption, figure, "spectra")


def _add_contours(page: HtmlPage, tree: xarray.DataTree, names: list[str], has_faults: bool) -> None:
    draws = np.column_stack([np.ravel(tree["posterior"].dataset[name]) for name in names])
    labels = [f"${_LATEX_LABELS[name]}$" if name in _LATEX_LABELS else name for name in names]
    figure = plot_marginals({"": draws}, labels)
    figure.suptitle(FAULT_TITLE if has_faults else "", color="C3")
    page.add_figure("Posterior", "The marginal distributions, with 68% and 95% contours.", figure, "corner")


def _add_checks(page: HtmlPage, checks: dict[str, Any]) -> None:
    rows = {
        "rms error of the emulator's log-likelihood": f"{checks['theory_error']:.2g}",
        "calls of CAMB": checks["theory_calls"],
        "divergent trajectories": checks["divergences"],
    }
    for number, flow in enumerate(checks["flows"], start=1):
        rows[f"PTE of flow {number}"] = f"{flow['pte']:.2g}, {'passed' if flow['passed'] else 'FAILED'}"
    caption = "For the maps, and any null tests, make the report of each fit or sphere result."
    page.add_table("Checks", caption, pd.DataFrame(rows.items(), columns=["diagnostic", "value"]))
