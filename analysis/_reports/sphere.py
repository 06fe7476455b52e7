"""The report of `skymuse sphere`."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from itertools import combinations_with_replacement
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from skymuse.analysis._checks.verdict import FAILED, PTE_THRESHOLD
from skymuse.analysis._reports.amplitudes import TheoryComparison, add_amplitudes
from skymuse.analysis._reports.images import MapImage, blank_masked_pixels, plot_images
from skymuse.analysis._reports.page import HtmlPage
from skymuse.analysis._reports.sections import add_settings
from skymuse.analysis._reports.spectra import MAX_PANEL_COUNT, RESIDUAL_CAPTION, plot_spectra_over_theory
from skymuse.analysis._settings.sphere import SphereSettings
from skymuse.analysis.bandpowers import tabulate_bandpowers
from skymuse.analysis.cosmology._results import SPHERE_BANDPOWERS_NAME, open_stored_spectra
from skymuse.analysis.sphere._field_settings import resolve_fields
from skymuse.analysis.sphere._inputs import read_fields
from skymuse.analysis.sphere.plots import plot_maps, plot_spectra, plot_traces
from skymuse.inference import Bandpowers, SpherePosterior, chain_bandpowers
from skymuse.inference._almanac import posterior as stored_posterior
from skymuse.inference._likelihood import from_sphere
from skymuse.inference._likelihood.from_sphere import SphereEstimate
from skymuse.inference._storage.formats import compute_digest, open_tree
from skymuse.model import Theory
from skymuse.model._cosmology.components import LENSED_KINDS, Component, ComponentPairs

type SphereResult = SpherePosterior | SphereEstimate


class _FiducialFit(NamedTuple):
    """Planck's C_l from l = 0, by name, and their comparison with the bandpowers if there are any."""

    curves: Mapping[str, np.ndarray]
    comparison: TheoryComparison | None


def build_sphere_report(directory: Path) -> HtmlPage:
    """Return the page of the chains, the bandpowers or both in `directory`."""
    with ExitStack() as stack:
        stored = stack.enter_context(open_stored_spectra(directory))
        result = stored.result
        assert not isinstance(result, Bandpowers)
        posterior = None
        if (path := directory / "result.nc").is_file():
            posterior = SpherePosterior(stack.enter_context(open_tree(path, stored_posterior.FORMAT)))
            version = posterior.tree.attrs["skymuse"]
        else:
            version = from_sphere.FORMAT.load_arrays(directory / SPHERE_BANDPOWERS_NAME)[0]["skymuse"]

        page = HtmlPage(f"Fields on the sphere in {directory.resolve().name}")
        if posterior is not None and not posterior.converged:
            page.add_warning("The chains did not converge, so do not use their spectra or maps.")
        for caution in stored.cautions:
            page.add_warning(caution)
        pairs = _list_pairs(result)
        units = [unit for _, unit in stored.units]
        fiducial_fit = _add_fiducial_amplitudes(page, result, pairs, units)
        null_table, null_fault = run_null_tests(result)
        if failures := null_table.spectrum[null_table.verdict == FAILED].tolist():
            page.add_warning(f"Null tests failed: {', '.join(failures)} are not consistent with zero.")
        _add_spectra(page, result, posterior, fiducial_fit, is_microkelvin=set(units) == {"uK"})
        _add_maps(page, directory, stored.map_digests, posterior)
        _add_null_tests(page, null_table, null_fault)
        if posterior is not None:
            _add_diagnostics(page, posterior)
    add_settings(page, directory / "settings.toml", version)
    return page


def _list_pairs(result: SphereResult) -> ComponentPairs:
    """Return the components of every spectrum, by its name."""
    if isinstance(result, SphereEstimate):
        return result.pairs
    model = result.tree["model"]
    components = map(Component, model["component"].values.tolist(), model["kind"].values.tolist())
    return dict(zip(result.names, combinations_with_replacement(components, 2), strict=True))


def _select_bandpowers(result: SphereResult, names: list[str]) -> Bandpowers:
    if isinstance(result, SphereEstimate):
        return result.select_bandpowers(names, None)
    return chain_bandpowers(result, names)


def _list_cross_spectra(pairs: ComponentPairs) -> list[str]:
    return [name for name, (first, second) in pairs.items() if first != second]


def compare_with_theory(bandpowers: Bandpowers, spectra: Mapping[str, np.ndarray]) -> TheoryComparison:
    """Return the comparison of the sphere's `bandpowers` with C_l from l = 0, by name."""
    windows = bandpowers.windows
    terms = {name: matrix @ spectra[name][: matrix.shape[1]] for name, matrix in windows.matrices.items()}
    responses = np.sum([term * (bandpowers.spectrum == name) for name, term in terms.items()], axis=0)
    return TheoryComparison(
        bandpowers, np.sum(list(terms.values()), axis=0), responses, _list_cross_spectra(windows.pairs)
    )


def _add_fiducial_amplitudes(
    page: HtmlPage, result: SphereResult, pairs: ComponentPairs, units: list[str]
) -> _FiducialFit:
    """Add the amplitudes of the spectra that Planck's cosmology predicts, or say why there are none."""
    components = [first for first, second in pairs.values() if first == second]
    known = {
        component
        for component, unit in zip(components, units, strict=True)
        if not component.is_parity_odd
        and (component.kind == "convergence" or (component.kind in LENSED_KINDS and unit == "uK"))
    }
    if len(known) < sum(not component.is_parity_odd for component in components):
        page.add_paragraph(
            "Only the CMB in a known unit and its convergence have a fiducial theory. For galaxies, run "
            "`skymuse cosmology`, whose report has the best fit, its PTE and the residuals."
        )
    # There is no theory for the correlation of the CMB with its convergence.
    known = {component for component in known if component.kind in LENSED_KINDS} or known
    known_pairs = {name: pair for name, pair in pairs.items() if known.issuperset(pair)}
    if not known_pairs:
        return _FiducialFit({}, None)
    lmax = (
        result.edges[-1] - 1 if isinstance(result, SphereEstimate) else result.tree["model"]["ell_max"].max()
    )
    try:
        curves = Theory(known_pairs, int(lmax))({})
    except RuntimeError as error:
        page.add_paragraph(f"There is no fiducial theory, since {error}.")
        return _FiducialFit({}, None)

    # Chains on a masked sky may give accurate bandpowers of the temperature, but not of E modes.
    temperature_names = [
        name for name, pair in known_pairs.items() if {each.kind for each in pair} == {"temperature"}
    ]
    comparison, faults = None, {}
    for names in filter(None, (list(known_pairs), temperature_names)):
        try:
            comparison = compare_with_theory(_select_bandpowers(result, names), curves)
        except ValueError as error:
            faults[", ".join(names)] = error
        else:
            add_amplitudes(page, comparison, "the lensed spectrum of Planck 2018")
            page.add_paragraph(
                "The gain, the beam and the noise were taken as known, and no foreground was removed."
            )
            break
    for label, fault in faults.items():
        page.add_paragraph(f"The amplitudes of {label} were not fitted together: {fault}.")
    return _FiducialFit(curves, comparison)


def run_null_tests(result: SphereResult) -> tuple[pd.DataFrame, str]:
    """Return a row for each spectrum that must vanish, and the reason if they could not be tested."""
    pairs = _list_pairs(result)
    # The CMB has B modes from lensing, so only its parity-odd spectra vanish.
    names = [
        name
        for name, (first, second) in pairs.items()
        if first.is_parity_odd != second.is_parity_odd
        or (first.is_parity_odd and "shear" in (first.kind, second.kind))
    ]
    rows, fault = [], "" if names else "these fields have no B modes"
    if names:
        try:
            bandpowers = _select_bandpowers(result, list(pairs))
            null_sky = _compute_null_sky(bandpowers, pairs)
            comparison = TheoryComparison(bandpowers, null_sky, null_sky, _list_cross_spectra(pairs))
            for name in names:
                test = comparison.test_spectrum(name, 0)
                verdict = "passed" if test.pte >= PTE_THRESHOLD else FAILED
                rows.append(
                    (name, round(test.chi_squared, 1), test.bin_count, float(f"{test.pte:.2g}"), verdict)
                )
        except ValueError as error:
            fault = str(error)
    return pd.DataFrame(rows, columns=["spectrum", "χ²", "bins", "PTE", "verdict"]), fault


def _compute_null_sky(bandpowers: Bandpowers, pairs: ComponentPairs) -> np.ndarray:
    """Return the bandpowers of a sky like the measured one, without its parity-odd spectra."""
    is_even = [pairs[name][0].is_parity_odd == pairs[name][1].is_parity_odd for name in bandpowers.spectrum]
    return np.where(is_even, bandpowers.estimate if bandpowers.fiducial is None else bandpowers.fiducial, 0)


def _add_spectra(
    page: HtmlPage,
    result: SphereResult,
    posterior: SpherePosterior | None,
    fiducial_fit: _FiducialFit,
    is_microkelvin: bool,
) -> None:
    """Add the bandpowers over any theory, and the posterior of the chains."""
    page.add_heading("Spectra")
    curves, comparison = fiducial_fit
    tables = []
    if comparison is not None:
        tables.append(tabulate_bandpowers(comparison.bandpowers).assign(theory=comparison.predicted))
    if isinstance(result, SphereEstimate):
        table = result.build_table()
        tables.append(table[~table.spectrum.isin(comparison.names if comparison else [])])
    if tables:
        table = pd.concat(tables)
        caption = "The bandpowers that `skymuse cosmology` uses, which have no prior."
        if comparison is not None:
            caption += f" {RESIDUAL_CAPTION}"
        if table.spectrum.nunique() > MAX_PANEL_COUNT:
            caption += f" These are the first {MAX_PANEL_COUNT} spectra."
        figure = plot_spectra_over_theory(table, curves, "Planck 2018", is_microkelvin=is_microkelvin)
        page.add_figure("", caption, figure, "spectra")
    if posterior is not None:
        page.add_figure(
            "",
            "The posterior of the spectra, as in spectra.csv.",
            plot_spectra(posterior, curves, "Planck 2018"),
            "posterior",
        )


def _add_maps(
    page: HtmlPage, directory: Path, map_digests: Collection[str], posterior: SpherePosterior | None
) -> None:
    page.add_heading("Maps")
    try:
        images = _read_data_images(directory / "settings.toml", map_digests)
    except (OSError, ValueError) as error:
        page.add_paragraph(f"The data and the masks are not shown: {error}.")
    else:
        caption = "The data, less their means, and each field's mask. Masked pixels are grey."
        page.add_figure("", caption, plot_images(images), "data")
    if posterior is not None:
        caption = "The posterior of the maps, without the beam and the pixel window."
        page.add_figure("", caption, plot_maps(posterior), "maps")


def _read_data_images(settings_path: Path, map_digests: Collection[str]) -> list[MapImage]:
    """Read the fields that the settings name, or raise `ValueError` if they are not the sampled ones."""
    maps, _ = read_fields(resolve_fields(SphereSettings.from_config(settings_path)))
    images = []
    for number, sky in enumerate(maps, start=1):
        values = np.ma.getdata(sky.values)
        if compute_digest(values) not in map_digests:
            raise ValueError(f"field {number} has changed since it was sampled")
        field = f"{sky.kind} {number}" if len(maps) > 1 else sky.kind
        unit = " [μK]" if sky.unit == "uK" else ""
        for name, pixels in zip(sky.traits.columns, np.atleast_2d(values), strict=True):
            images.append(MapImage(f"{field}: {name}{unit}", blank_masked_pixels(pixels, sky.is_observed)))
        images.append(MapImage(f"{field}: mask", sky.is_observed.astype(np.float32), is_weight=True))
    return images


def _add_null_tests(page: HtmlPage, table: pd.DataFrame, fault: str) -> None:
    page.add_heading("Null tests")
    if fault:
        page.add_paragraph(f"None were run: {fault}.")
        return
    caption = (
        "The parity-odd spectra, and the B modes of shear, against zero. "
        f"A test fails below a PTE of {PTE_THRESHOLD:g}."
    )
    page.add_table("", caption, table)


def _add_diagnostics(page: HtmlPage, posterior: SpherePosterior) -> None:
    diagnostics = {
        name: f"{value:.4g}" if isinstance(value, float) else str(value)
        for name, value in posterior.diagnostics().items()
        if name != "cautions" and value is not None
    }
    table = pd.DataFrame(diagnostics.items(), columns=["diagnostic", "value"])
    page.add_table("Convergence of the chains", "The entries of diagnostics.json.", table)
    page.add_figure("", "The traces of the chains.", plot_traces(posterior), "traces")
