"""The figures that only a study's report has."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from skymuse.analysis._plotting import D_ELL_LABEL, compute_binned_d_ell, format_band_labels
from skymuse.analysis._reports.figures import draw_lensing_bin_biases, draw_tolerance_band, get_series_style
from skymuse.analysis._reports.offsets import BandpowerOffsets
from skymuse.analysis.study._analyses import AnalysisRecord


def plot_contamination(record: AnalysisRecord) -> Figure:
    """Plot the foreground plus noise of each band and of the ILC, with the lensed CMB (Figure 1)."""
    *band_spectra, ilc_spectrum = record["contamination"]
    cmb_spectrum = record["lensed_cl"]
    ell = np.arange(100, int(0.9 * min(ilc_spectrum.size, cmb_spectrum.size)))
    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    labels = format_band_labels(record["frequencies"].tolist(), len(band_spectra))
    for label, spectrum in zip(labels, band_spectra, strict=True):
        axes.plot(*compute_binned_d_ell(ell, spectrum[ell]), "--", label=label)
    axes.plot(*compute_binned_d_ell(ell, ilc_spectrum[ell]), "k", label="ILC")
    axes.plot(*compute_binned_d_ell(ell, cmb_spectrum[ell]), color="0.6", label="lensed CMB")
    axes.set(xlabel=r"$\ell$", ylabel=D_ELL_LABEL, yscale="log", ylim=(1, 1e4))
    axes.legend(frameon=False)
    return figure


def plot_paired_biases(offsets_by_label: Mapping[str, BandpowerOffsets]) -> Figure:
    """Plot each analysis's paired bias by lensing bin, and that of the mean amplitude against its error."""
    figure = Figure((12, 4.8), layout="constrained")
    bin_axes, mean_axes = figure.subplots(1, 2, width_ratios=(3, 2))
    draw_lensing_bin_biases(bin_axes, list(offsets_by_label.values()))
    for index, (label, offsets) in enumerate(offsets_by_label.items()):
        mean_axes.errorbar(
            offsets.lensing_error, *offsets.lensing_bias, label=label, **get_series_style(index)
        )
    draw_tolerance_band(mean_axes)
    mean_axes.set(xlabel=r"error of $A^{\phi\phi}$ for one survey", ylabel=r"$\Delta A^{\phi\phi}/\sigma$")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure
