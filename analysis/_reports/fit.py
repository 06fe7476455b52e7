"""The report of `skymuse fit` or `skymuse quadratic`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import xarray

from skymuse.analysis._checks.stored_fit import check_map_unchanged
from skymuse.analysis._fit.band_inputs import read_fit_inputs
from skymuse.analysis._fit.files import load_result_tree
from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._plotting import get_spectrum_title
from skymuse.analysis._reports.amplitudes import TheoryComparison, add_amplitudes
from skymuse.analysis._reports.fit_checks import add_check_summary, add_null_tests
from skymuse.analysis._reports.fit_maps import add_convergence_images, add_data_images
from skymuse.analysis._reports.page import HtmlPage
from skymuse.analysis._reports.sections import add_settings, format_measurements
from skymuse.analysis._reports.spectra import RESIDUAL_CAPTION, plot_spectra_over_theory
from skymuse.analysis._settings.bands import MultiBandSettings, has_band_tables, read_fit_settings
from skymuse.analysis._settings.fit import QuadraticSettings
from skymuse.analysis.plots import plot_correlations
from skymuse.inference import Bandpowers, Result
from skymuse.inference._likelihood.from_fit import build_stored_bandpowers
from skymuse.inference._likelihood.tables import add_d_ell_columns
from skymuse.inference._likelihood.windows import Windows
from skymuse.inference._muse.storage import read_result_fields
from skymuse.model import MultiBandModel, fiducial_polarisation, fiducial_spectra
from skymuse.model._sky.spectra import B_MODES, CROSS, POTENTIAL, convert_to_tables, interpolate_spectrum

# A curve is drawn only if it is this close to the fiducial of every bin, relative to a unit amplitude.
_CURVE_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class _StoredResult:
    """A fit's files. `table` is bandpowers.csv with the column `theory`, the fiducial C_l of each bin."""

    directory: Path
    tree: xarray.DataTree
    result: Result
    table: pd.DataFrame

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        if not (table_path := directory / "bandpowers.csv").is_file():
            raise FileNotFoundError(
                f"{directory} has no {table_path.name}: give an output directory of `skymuse fit`"
            )
        tree, table = load_result_tree(directory), pd.read_csv(table_path)
        result = Result(**read_result_fields(tree))
        values = result.values[_find_bandpowers(result)]
        if values.size != len(table) or not np.allclose(values, table.get("amplitude", np.nan), atol=1e-4):
            raise ValueError(f"{table_path} does not hold the amplitudes of the result.nc beside it")
        unit_cl = _compute_unit_cl(table)
        table = table.assign(unit_cl=unit_cl, theory=table.cl + (1 - table.amplitude) * unit_cl)
        return cls(directory, tree, result, table)

    @property
    def is_quadratic(self) -> bool:
        return self.result.record.solver == "quadratic"

    @property
    def settings_path(self) -> Path:
        return self.directory / "settings.toml"


def build_fit_report(directory: Path) -> HtmlPage:
    """Return the page of the fit in `directory`. It omits the data if they cannot be read again."""
    fit = _StoredResult.from_directory(directory)
    inputs, input_fault = None, ""
    try:
        inputs = _read_inputs(fit)
    except (OSError, ValueError) as error:
        input_fault = str(error)
    page = HtmlPage(_format_title(fit, inputs))
    windows = fit.tree["windows"].to_dataset() if "windows" in fit.tree else None
    comparison = compare_with_fiducial(fit.result, fit.table, windows)
    _add_summary(page, fit, inputs, comparison)
    _add_spectra(page, fit, inputs, comparison.names)

    page.add_heading("Maps")
    if inputs is None:
        page.add_paragraph(f"The data and the mask are not shown: {input_fault}.")
    else:
        add_data_images(page, inputs)
    add_convergence_images(page, directory)

    has_bands = fit.settings_path.is_file() and has_band_tables(fit.settings_path)
    add_null_tests(page, directory, can_be_checked=not (fit.is_quadratic or has_bands))
    _add_parameters(page, fit)
    _add_bandpower_table(page, fit)
    add_settings(page, fit.settings_path, fit.tree.attrs["skymuse"])
    return page


def _find_bandpowers(result: Result) -> np.ndarray:
    """Return the indices of the parameters that are bandpowers."""
    return np.flatnonzero([spectrum is not None for spectrum in result.get_metadata("spectrum")])


def _read_inputs(fit: _StoredResult) -> FitInputs:
    """Read the files that the settings name, or raise `ValueError` if the map is no longer the fitted one."""
    path = fit.settings_path
    inputs = read_fit_inputs(
        QuadraticSettings.from_config(path) if fit.is_quadratic else read_fit_settings(path)
    )
    if "windows" in fit.tree:
        check_map_unchanged(inputs, fit.tree["windows"], fit.directory)
    return inputs


def _format_title(fit: _StoredResult, inputs: FitInputs | None) -> str:
    method = "Quadratic estimate" if fit.is_quadratic else "Lensing fit"
    if inputs is None:
        return f"{method} in {fit.directory.resolve().name}"
    settings = inputs.settings
    paths = (
        [band.map for band in settings.bands] if isinstance(settings, MultiBandSettings) else [settings.map]
    )
    return f"{method} of {', '.join(path.name for path in paths)}"


def compare_with_fiducial(
    result: Result, table: pd.DataFrame, windows: xarray.Dataset | None
) -> TheoryComparison:
    """Return the bandpowers of lensing and of the CMB, with the foregrounds marginalised.

    `table` holds bandpowers.csv, and `windows` the group of that name in result.nc, if it has one.
    """
    unit_cl = _compute_unit_cl(table)
    if windows is None:
        indices = _find_bandpowers(result)
        covariance = (result.covariance + result.mc_covariance)[np.ix_(indices, indices)]
        bandpowers = Bandpowers(
            table.spectrum.to_numpy(str),
            table.ell_eff.to_numpy(),
            table.ell_min.to_numpy(),
            table.ell_max.to_numpy(),
            table.cl.to_numpy(),
            covariance * np.outer(unit_cl, unit_cl),
            Windows({}, {}),
            fiducial=unit_cl,
        )
    else:
        bandpowers = build_stored_bandpowers(windows, result)
    fiducial, record = bandpowers.fiducial, result.record
    assert fiducial is not None
    # The bins of TE shift its correlation coefficient, but its overall amplitude scales the spectrum.
    responses = np.where(
        bandpowers.spectrum == CROSS, fiducial, unit_cl[table.spectrum.isin(bandpowers.spectrum)]
    )
    return TheoryComparison(
        bandpowers, fiducial, responses, [CROSS], len(record.simulated_scores), record.shrinkage
    )


def _compute_unit_cl(table: pd.DataFrame) -> np.ndarray:
    """Return the change of each bin's C_l for a unit change of its amplitude."""
    return (table.cl_error / table.amplitude_error).to_numpy()


def _add_summary(
    page: HtmlPage, fit: _StoredResult, inputs: FitInputs | None, comparison: TheoryComparison
) -> None:
    """Add the amplitudes, and all that limits their validity."""
    theory = "the fiducial spectrum"
    if inputs is not None:
        fiducial_path = inputs.settings.fiducial
        theory += f" ({fiducial_path.name if fiducial_path else 'Planck 2018'})"
    add_amplitudes(page, comparison, theory, null_spectra=[B_MODES])
    add_check_summary(page, fit.directory)
    if inputs is not None and inputs.settings.accept_misfit:
        page.add_warning("accept_misfit was set, so the map was not checked against its noise and beam.")
    is_constrained = fit.table.groupby("spectrum").constrained.any()
    if names := [name for name in comparison.names if not is_constrained[name]]:
        page.add_paragraph(
            f"No bin of {' or '.join(names)} is constrained, so its error may not describe its posterior."
        )
    noise = np.median(fit.result.std_noise[_find_bandpowers(fit.result)])
    page.add_paragraph(
        f"The errors include the Monte Carlo error of {comparison.simulation_count} simulations, which also "
        f"leave a bin's error uncertain by about {noise:.0%}. All other fitted parameters are marginalised."
    )
    if inputs is not None:
        page.add_paragraph(f"Data: {inputs.format_summary()}.")


def _add_spectra(
    page: HtmlPage, fit: _StoredResult, inputs: FitInputs | None, signal_names: list[str]
) -> None:
    """Add the figures of lensing, of the other spectra in `signal_names`, and of the foregrounds."""
    table = fit.table.rename(columns={"ell_eff": "ell", "cl_error": "error"})
    curves = _select_fiducial_curves(table, inputs)
    titles = {name: get_spectrum_title(name) for name in table.spectrum}
    is_lensing, is_signal = table.spectrum == POTENTIAL, table.spectrum.isin(signal_names)
    figures = {
        "lensing": (is_lensing, f"The spectrum of the convergence. {RESIDUAL_CAPTION}"),
        "spectra": (is_signal & ~is_lensing, "The spectra of the CMB before lensing."),
        "foregrounds": (
            ~is_signal,
            "The foregrounds, at 150 GHz in a fit of several bands. Their fiducials are only templates.",
        ),
    }
    page.add_heading("Spectra")
    for name, (is_selected, caption) in figures.items():
        if is_selected.any():
            figure = plot_spectra_over_theory(table[is_selected], curves, "fiducial", titles)
            page.add_figure("", caption, figure, name)


def _select_fiducial_curves(table: pd.DataFrame, inputs: FitInputs | None) -> dict[str, np.ndarray]:
    """Return the C_l of the model, or without it the default ones, of each spectrum that they describe."""
    if inputs is None:
        curves = convert_to_tables(fiducial_spectra()) | convert_to_tables(fiducial_polarisation())
    else:
        model = inputs.model
        components = {**model.components, **(model.foregrounds if isinstance(model, MultiBandModel) else {})}
        curves = {name: np.asarray(component.fiducial) for name, component in components.items()}

    def is_fiducial(curve: np.ndarray, rows: pd.DataFrame) -> bool:
        differences = interpolate_spectrum(curve, rows.ell.to_numpy()) - rows.theory
        return bool(np.all(np.abs(differences) <= _CURVE_TOLERANCE * rows.unit_cl))

    return {
        name: curves[name]
        for name, rows in table.groupby("spectrum")
        if name in curves and is_fiducial(curves[name], rows)
    }


def _add_parameters(page: HtmlPage, fit: _StoredResult) -> None:
    """Add the parameters that are no bandpowers, with their priors."""
    result, heading = fit.result, "Instrument and foreground parameters"
    if (path := fit.directory / "parameters.csv").is_file() and "name" in (table := pd.read_csv(path)):
        has_prior = np.isfinite(table.prior_std.astype(float))
        priors = {
            "prior": np.where(has_prior, format_measurements(table.prior_mean, table.prior_std), "flat")
        }
    else:
        errors = np.sqrt(np.diag(result.covariance))
        table = pd.DataFrame({"name": result.names, "value": result.values, "error": errors})
        table, priors = table.drop(index=_find_bandpowers(result)), {}
    caption = "A gain, a beam or a leakage that is not listed was taken as known."
    if table.empty:
        page.add_heading(heading)
        page.add_paragraph("None were fitted: the gain and the beam were taken as known.")
        return
    cells = {"parameter": table["name"], "estimate": format_measurements(table.value, table.error), **priors}
    page.add_table(heading, f"The bandpowers are marginalised over these. {caption}", pd.DataFrame(cells))


def _add_bandpower_table(page: HtmlPage, fit: _StoredResult) -> None:
    """Add the table of the bins, and their correlations."""
    table = add_d_ell_columns(fit.table, "ell_eff", {"dl": "cl", "dl_error": "cl_error"})
    cells = {
        "spectrum": table.spectrum,
        "multipoles": [
            f"{low:g} to {high:g}" for low, high in zip(table.ell_min, table.ell_max, strict=True)
        ],
        "effective": table.ell_eff.round().astype(int),
        "amplitude": format_measurements(table.amplitude, table.amplitude_error),
        "D_l": format_measurements(table.dl, table.dl_error),
        "constrained": np.where(table.constrained, "yes", "no"),
    }
    caption = (
        "The rows of bandpowers.csv, whose errors omit the Monte Carlo error. D_l is l (l + 1) C_l / 2π "
        "in μK², and [L (L + 1)]² C_L / 2π for PP. The error of a bin that is not constrained may not "
        "describe its skewed posterior."
    )
    if CROSS in set(table.spectrum):
        caption += (
            " The amplitude of a TE bin is 1 plus the shift of its correlation coefficient, unlike A_TE."
        )
    page.add_table("Bandpowers", caption, pd.DataFrame(cells))
    caption = "The correlations of the estimates, and of the scores from which they were computed."
    page.add_figure("", caption, plot_correlations(fit.result), "correlations")
