"""The windows of polarised fits against MUSE's response to spectra that change shape within the bins."""

import jax
import numpy as np
import pytest

from skymuse.inference import MUSE, fit_bandpowers
from skymuse.inference._lensing.gaussian.forecast import compute_bin_ranges
from skymuse.inference._likelihood.bandpowers import FIT_THEORY
from skymuse.model import Bins, FlatSky, Instrument, InstrumentPriors, LensingModel

pytestmark = pytest.mark.validation
BINS = Bins(tt=(200, 800, 1400, 3000), pp=(100, 500, 3000), fg=(200, 3000))
FINE_EDGES = tuple(range(200, 3001, 10))
FINE_BINS = Bins(tt=FINE_EDGES, pp=tuple(range(20, 4001, 10)), fg=(200, 3000))
PAIR_COUNT = 12
# The windows are exact for the unlensed power in a bin. Their other terms are of first order in the residual
# lensing, which transfers about 30% of the power at these multipoles, so about 10% is omitted.
MAX_RELATIVE_ERROR = 0.1


def compute_amplitude_shifts(component, perturbation):
    """Return the change of each fine bin's amplitude, for peaks that move by 1.5% or a tilt by l^0.2."""
    edges = np.array(component.edges)
    centres, ell = (edges[:-1] + edges[1:]) / 2, np.arange(component.fiducial.size)
    if perturbation == "tilt":
        return 0.2 * np.log(centres / np.sqrt(edges[0] * edges[-1]))
    slopes = np.interp(centres, ell, np.gradient(component.fiducial * ell**2)) / centres
    return 0.015 * slopes / np.interp(centres, ell, component.template)


@pytest.mark.parametrize(
    ("stokes", "noise_uk_arcmin", "perturbations"),
    [
        ("QU", 0.7, [("EE", "peaks"), ("EE", "tilt"), ("PP", "tilt")]),
        ("TQU", 3.0, [("TT", "peaks"), ("EE", "peaks"), ("TE", "peaks"), ("TT", "tilt"), ("PP", "tilt")]),
    ],
    ids=["QU", "TQU"],
)
def test_windows_predict_response_to_shapes_within_bins(stokes, noise_uk_arcmin, perturbations):
    model = LensingModel(
        FlatSky((128, 128), 2.25),
        Instrument(noise_uk_arcmin, 1.3),
        stokes=stokes,
        periodic=True,
        bins=BINS,
        foreground_shape="fixed",
        instrument_priors=InstrumentPriors(gain=0.005),
    )
    data = model.simulate(jax.random.key(100))["data"]
    expansion = MUSE(model, num_sims=60, progress_bar=False).expand(jax.random.key(0), data=data)
    result = expansion.fit()
    bandpowers = fit_bandpowers(model, result)
    bins = [row for row in compute_bin_ranges(model) if row.spectrum != "FG"]
    rows = [result.names.index(row.name) for row in bins]
    precision = np.linalg.inv(result.covariance[np.ix_(rows, rows)])
    fine_model = model.with_bins(FINE_BINS)
    unperturbed = {
        each.amplitude_site: np.ones(len(each.edges) - 1) for each in fine_model.components.values()
    }

    def estimate_amplitudes(seed, parameters):
        data = fine_model.simulate(jax.random.key(seed), unperturbed | parameters)["data"]
        return expansion.linear_fit.compute_step(expansion.compute_score(data=data))[rows]

    failures = []
    for name, perturbation in perturbations:
        component = fine_model.components[name]
        shifts = compute_amplitude_shifts(component, perturbation)
        pairs = [
            [estimate_amplitudes(seed, {component.amplitude_site: 1 + sign * shifts}) for sign in (1, -1)]
            for seed in range(PAIR_COUNT)
        ]
        measured = np.array([(positive - negative) / 2 for positive, negative in pairs])

        change = component.template * shifts[component.find_bins(np.arange(component.template.size))]
        changes = dict.fromkeys(bandpowers.windows.pairs, 0 * change) | {FIT_THEORY[name][0]: change}
        windowed = np.asarray(bandpowers.windows.bin_spectra(changes)) / [row.cl for row in bins]
        central = np.array([(row.spectrum == name) * change[round(row.ell)] / row.cl for row in bins])
        mean = measured.mean(axis=0)
        shift, window_error, central_error = (
            np.sqrt(vector @ precision @ vector) for vector in (mean, mean - windowed, mean - central)
        )
        noise = np.sqrt(np.sum(precision * np.cov(measured.T)) / PAIR_COUNT)
        print(
            f"\n{name} {perturbation}: a shift of {shift:.2f} sigma; error of the windows "
            f"{window_error:.2f}, of C_l at ell_eff {central_error:.2f}; noise {noise:.2f}"
        )
        print(np.round([mean, windowed], 3))
        if not window_error < MAX_RELATIVE_ERROR * shift + 2 * noise:
            failures.append((name, perturbation))
    assert not failures
