"""Tests of the values in the bandpower figure."""

import numpy as np
import pandas as pd

from skymuse.analysis._commands.outputs import render_png
from skymuse.analysis.plots import plot_bandpowers
from skymuse.model import fiducial_polarisation, fiducial_spectra


def test_further_component_has_panels_with_its_fiducial_power():
    ell = np.array([1000, 1000, 2500])
    fiducial_cl = np.array([fiducial_spectra().tt[1000], 4e-5, 1e-5])
    amplitudes = np.array([1, 0, 1.5])
    table = pd.DataFrame(
        {
            "spectrum": ["TT", "radio_sources", "radio_sources"],
            "ell_min": ell - 500,
            "ell_max": ell + 500,
            "ell_eff": ell,
            "amplitude": amplitudes,
            "amplitude_error": 0.2,
            "cl": amplitudes * fiducial_cl,
            "cl_error": 0.2 * fiducial_cl,
            "constrained": True,
        }
    )
    figure = plot_bandpowers(table, fiducial_spectra(), {"TT": 0.9})
    render_png(figure, dpi=30)
    temperature_axes, _, component_axes, _ = figure.axes
    assert component_axes.get_title() == "radio_sources"
    expected = fiducial_cl * ell * (ell + 1) / (2 * np.pi)
    np.testing.assert_allclose(component_axes.lines[0].get_ydata(), expected[1:])
    np.testing.assert_allclose(
        component_axes.containers[0][0].get_ydata().astype(float), [0, 1.5 * expected[2]]
    )
    assert "truth" in [line.get_label() for line in temperature_axes.lines]
    assert "truth" not in [line.get_label() for line in component_axes.lines]


def test_cross_spectrum_shows_signed_power_and_correlation_shift():
    table = pd.DataFrame(
        {"spectrum": ["TE"], "ell_min": 600, "ell_max": 900, "ell_eff": 750, "constrained": True}
        | {"amplitude": 1.1, "amplitude_error": 0.05, "cl": -8e-4, "cl_error": 1e-4}
    )
    figure = plot_bandpowers(table, fiducial_spectra(), {"TE": 1.2}, fiducial_polarisation())
    power_axes, amplitude_axes = figure.axes
    curve, binned_truth = (line.get_ydata() for line in power_axes.lines[:2])
    factor = 750 * 751 / (2 * np.pi)
    np.testing.assert_allclose(binned_truth, [-6e-4 * factor])
    np.testing.assert_allclose(curve[150], fiducial_polarisation().te[750] * factor)
    np.testing.assert_allclose([line.get_ydata()[0] for line in amplitude_axes.lines[:3]], [0, 0.2, 0.1])
