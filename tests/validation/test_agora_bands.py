"""Three bands with Agora's foreground spectra, on masked skies that are made without skymuse."""

from itertools import combinations_with_replacement

import jax
import numpy as np
import pytest
from checkpoints import cache_on_disk
from independent import ARCMIN, compute_multipoles, draw_gaussian_map, draw_source_mask, lens_map_exactly
from scipy import fft

from skymuse.inference import MUSE
from skymuse.inference._likelihood.from_fit import build_window_group
from skymuse.model import FlatSky, Instrument, LensingModel, MultiBandModel, fiducial_spectra

pytestmark = pytest.mark.validation

FREQUENCIES = (95, 150, 220)
INSTRUMENTS = [Instrument.spt3g(frequency) for frequency in FREQUENCIES]
GRID = FlatSky((256, 256), 2.25)
MASK = draw_source_mask(np.random.default_rng(0), GRID.shape)
NOISE_CORRELATION = np.array([[1, 0.3, 0.2], [0.3, 1, 0.4], [0.2, 0.4, 1]])
GAINS = np.array([1.01, 1, 0.98])
TRUTH = {"A_TT": 0.95, "A_PP": 1.2}
SKY_COUNT = 100
SIMULATION_COUNT = 400
FINE_SHAPE, FINENESS = (768, 768), 2
ELL = np.arange(10_001)


def load_foreground_spectra(directory):
    """Return Agora's C_l between the bands, of shape (multipoles, 3, 3), constant above the tables' ends."""
    spectra = np.zeros((ELL.size, 3, 3))
    for a, b in combinations_with_replacement(range(3), 2):
        table = np.loadtxt(directory / f"agora/fl_agora_{FREQUENCIES[a]}_{FREQUENCIES[b]}.txt.gz")[:6000]
        spectra[:, a, b] = spectra[:, b, a] = np.interp(ELL, table[:, 0], table[:, 1])
    return spectra


def compute_beams(ell):
    widths = np.array([each.beam_arcmin for each in INSTRUMENTS]) * ARCMIN / np.sqrt(8 * np.log(2))
    return np.exp(-((ell[..., None] * widths) ** 2) / 2)


def compute_noise_spectra():
    """Return N_l between the bands, of shape (multipoles, 3, 3)."""
    ell = np.maximum(ELL, 20)
    rms = np.transpose(
        [
            each.noise_uk_arcmin * ARCMIN * np.sqrt(1 + (ell / each.ell_knee) ** each.alpha_knee)
            for each in INSTRUMENTS
        ]
    )
    return rms[:, :, None] * NOISE_CORRELATION * rms[:, None]


def draw_band_modes(random, shape, pixel, spectra):
    """Return the `rfft2` of three correlated Gaussian maps."""
    values, vectors = np.linalg.eigh(spectra)
    roots = vectors * np.sqrt(np.maximum(values, 0))[:, None] @ vectors.mT
    indices = np.minimum(np.hypot(*compute_multipoles(shape, pixel)).round().astype(int), ELL[-1])
    return np.einsum("yxab,byx->ayx", roots[indices], fft.rfft2(random.normal(size=(3, *shape)))) / pixel


def observe_sky(index, foreground_spectra):
    """Return the three maps of one sky, averaged into pixels from a finer and wider grid."""
    random, fiducial = np.random.default_rng([22, index]), fiducial_spectra()
    pixel = GRID.pixel[0] / FINENESS
    cmb = draw_gaussian_map(random, FINE_SHAPE, pixel, TRUTH["A_TT"] * fiducial.tt)
    phi = draw_gaussian_map(random, FINE_SHAPE, pixel, TRUTH["A_PP"] * fiducial.pp)
    modes = fft.rfft2(lens_map_exactly(cmb, phi, pixel))[None]
    modes = modes + draw_band_modes(random, FINE_SHAPE, pixel, foreground_spectra)
    ly, lx = compute_multipoles(FINE_SHAPE, pixel)
    window = np.sinc(ly * GRID.pixel[0] / (2 * np.pi)) * np.sinc(lx * GRID.pixel[1] / (2 * np.pi))
    modes *= np.moveaxis(GAINS * compute_beams(np.hypot(ly, lx)), -1, 0) * window
    sky = fft.irfft2(modes, FINE_SHAPE)[:, ::FINENESS, ::FINENESS]
    noise = draw_band_modes(random, sky.shape[1:], GRID.pixel[0], compute_noise_spectra())
    return (sky + fft.irfft2(noise, sky.shape[1:]))[:, : GRID.shape[0], : GRID.shape[1]]


def build_model():
    return MultiBandModel(GRID, INSTRUMENTS, mask=MASK, noise_correlation=NOISE_CORRELATION)


@cache_on_disk
def fit_skies(directory):
    """Return one sky's fit and every sky's estimate, expanded at the mean estimate of other skies."""
    spectra = load_foreground_spectra(directory)

    def estimate_parameters(expansion, indices):
        scores = [expansion.compute_score(data=observe_sky(index, spectra)) for index in indices]
        return expansion.theta + expansion.linear_fit.compute_step(np.array(scores))

    model, data = build_model(), observe_sky(SKY_COUNT, spectra)
    pilot = MUSE(model, progress_bar=False).converge(jax.random.key(0), data=data)
    mean = estimate_parameters(pilot, range(SKY_COUNT + 1, SKY_COUNT + 21)).mean(axis=0)
    point = np.where(pilot.space.is_held, pilot.theta, np.maximum(mean, pilot.space.lower + 0.2))
    muse = MUSE(model, num_sims=SIMULATION_COUNT, progress_bar=False)
    expansion = muse.expand_at(muse.build_engine(jax.random.key(1), data=data), point)
    return expansion.fit(), estimate_parameters(expansion, range(SKY_COUNT))


@cache_on_disk
def expand_ilc_model(directory, amplitudes):
    """Return the fit of the minimum-variance ILC map, with a fitted foreground, at the same amplitudes."""
    beams = compute_beams(ELL) / compute_beams(ELL)[:, 1:2]
    noise = compute_noise_spectra() / beams[:, :, None] / beams[:, None]
    foregrounds = load_foreground_spectra(directory)
    weights = np.linalg.inv(noise + foregrounds * compute_beams(ELL)[:, 1, None, None] ** 2).sum(axis=2)
    weights /= weights.sum(axis=1, keepdims=True)
    noise_cl, residual = (np.einsum("la,lab,lb->l", weights, each, weights) for each in (noise, foregrounds))
    instrument = Instrument(beam_arcmin=INSTRUMENTS[1].beam_arcmin, noise_cl=noise_cl)
    fiducial = fiducial_spectra()._replace(fg=residual * (ELL > 1))
    model = LensingModel(GRID, instrument, mask=MASK, fiducial=fiducial)
    data = model.simulate(jax.random.key(1), dict(amplitudes))["data"]
    muse = MUSE(model, num_sims=SIMULATION_COUNT, init=dict(amplitudes), progress_bar=False)
    return muse.expand(jax.random.key(0), data=data).fit()


@pytest.mark.parametrize("site", TRUTH)
def test_bandpowers_are_unbiased_and_their_errors_cover(reference_data, site):
    result, estimates = fit_skies(reference_data)
    columns = [index for index, name in enumerate(result.names) if name.startswith(site)]
    residuals = estimates[:, columns] - TRUTH[site]
    covariance, mc_covariance = (
        each[np.ix_(columns, columns)] for each in (result.covariance, result.mc_covariance)
    )
    mean_covariance = covariance / SKY_COUNT + mc_covariance
    weights = np.linalg.inv(covariance).sum(axis=1)
    weights /= weights.sum()
    bias, error = weights @ residuals.mean(axis=0), np.sqrt(weights @ mean_covariance @ weights)
    significances = residuals.mean(axis=0) / np.sqrt(np.diag(mean_covariance))
    scatter = np.sqrt(np.mean(residuals.var(axis=0, ddof=1) / np.diag(covariance)))
    print(f"\n{site}: bias {bias:.4f} +- {error:.4f}; by bin in errors {significances.round(1)}")
    print(f"scatter over error bar {scatter:.2f}")
    assert abs(bias) < 3 * error
    assert np.abs(significances).max() < 3.5
    assert abs(scatter - 1) < 3 * np.sqrt((1 / SKY_COUNT + 1 / SIMULATION_COUNT) / 2)


def test_last_temperature_bin_is_at_least_as_precise_as_with_an_ilc(reference_data):
    result, _ = fit_skies(reference_data)
    point = dict(zip(result.record.names, result.record.expansion_point, strict=True))
    amplitudes = tuple(
        (site, tuple(value for name, value in point.items() if name.startswith(site))) for site in TRUTH
    )
    joint, ilc = (each.std["A_TT"][-1] for each in (result, expand_ilc_model(reference_data, amplitudes)))
    print(f"\nerror of the last TT bin: {joint:.4f} jointly, {ilc:.4f} with an ILC")
    assert joint <= ilc


def test_windows_predict_the_response_to_a_change_of_shape_within_bins():
    """The windows are a Gaussian forecast, so they are allowed an error of 10% of the largest shift."""
    grid, pair_count = FlatSky((192, 192), 2.25), 30
    fiducial = fiducial_spectra()
    ell = np.arange(fiducial.tt.size)
    changed = fiducial._replace(tt=fiducial.tt * (1 + 0.3 * np.clip((ell - 2000) / 1000, 0, 1) ** 2))
    model, changed_model = (MultiBandModel(grid, INSTRUMENTS, fiducial=each) for each in (fiducial, changed))
    expansion = MUSE(model, progress_bar=False).expand(
        jax.random.key(0), data=model.simulate(jax.random.key(1))["data"]
    )
    result = expansion.fit()
    windows = build_window_group(model, result)["window"].sel(spectrum="TT")
    expected = windows.values @ (changed.tt - fiducial.tt)[: windows.shape[1]]
    linear_fit, shifts = expansion.linear_fit, []
    for key in jax.random.split(jax.random.key(2), pair_count):
        scores = [expansion.compute_score(data=each.simulate(key)["data"]) for each in (model, changed_model)]
        shifts.append(np.diff(linear_fit.compute_step(np.array(scores)), axis=0)[0])
    shift = np.mean(shifts, axis=0)
    h_covariance = linear_fit.compute_mc_covariance(shift) - linear_fit.compute_mc_covariance(0 * shift)
    variances = np.var(shifts, axis=0, ddof=1) / pair_count + np.diag(h_covariance)
    actual, errors = shift[: expected.size], np.sqrt(variances[: expected.size])
    print(f"\npredicted {expected.round(4)}\nmeasured {actual.round(4)}\nerrors {errors.round(4)}")
    assert np.all(np.abs(actual - expected) < 3 * errors + 0.1 * np.abs(expected).max())
