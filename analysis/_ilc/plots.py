"""The figure of an internal linear combination (ILC)."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skymuse.analysis._ilc.parts import IlcPart
from skymuse.analysis._plotting import D_ELL_LABEL, compute_binned_d_ell, format_band_labels
from skymuse.model._response import combine_band_spectra

# Multipoles are plotted where the transfer function exceeds this fraction of its peak.
_MIN_RELATIVE_TRANSFER = 0.01


def plot_ilc(parts: Sequence[IlcPart]) -> Figure:
    """Plot the weights, and the power of each band and of the ILC, in one row for each of `parts`."""
    figure = Figure((11, 4 * len(parts)), layout="constrained")
    for part, row_axes in zip(parts, figure.subplots(len(parts), 2, squeeze=False), strict=True):
        _draw_part(part, *row_axes)
    return figure


def _draw_part(part: IlcPart, weight_axes: Axes, power_axes: Axes) -> None:
    response, spectra = part.response, part.spectra
    transfer = response.transfer
    ell = np.flatnonzero(transfer[: response.max_multipole] > _MIN_RELATIVE_TRANSFER * transfer.max())
    labels = format_band_labels(response.frequencies_ghz or (), len(response.weights))
    for label, weights, spectrum in zip(labels, response.weights, spectra.diagonal().T, strict=True):
        weight_axes.plot(ell, weights[ell], label=label)
        power_axes.plot(*compute_binned_d_ell(ell, spectrum[ell]), label=label, lw=1)
    ilc_spectrum = combine_band_spectra(spectra, response.weights)
    power_axes.plot(*compute_binned_d_ell(ell, ilc_spectrum[ell]), "k", label="ILC")
    if response.noise is not None:
        noise = response.noise[ell] / transfer[ell] ** 2
        power_axes.plot(*compute_binned_d_ell(ell, noise), "k:", label="ILC noise")
    weight_axes.set(xlabel=r"$\ell$", ylabel="weight", title=f"Weights of {part.label}")
    power_axes.set(xlabel=r"$\ell$", ylabel=D_ELL_LABEL, yscale="log", ylim=(None, 2e4))
    power_axes.set_title("TT" if part.stokes == "T" else "(EE + BB) / 2")
    power_axes.legend(frameon=False)
