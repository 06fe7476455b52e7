"""Cross-correlate fits of independently made skies with a density and a shear that have their own masks."""

from dataclasses import replace
from itertools import product

import healpy
import jax
import numpy as np
import pytest
from checkpoints import cache_on_disk
from curved_skies import build_depth, build_mask, compress_spectra, simulate_sky
from independent import compute_band_cross_power, draw_source_mask
from tracer_skies import (
    average_over_modes,
    compute_tracer_gain,
    convert_to_convergence_spectrum,
    observe_healpix_tracers,
    observe_lensed_patch,
)

from skymuse.analysis.products import ConvergenceCalibration
from skymuse.inference import MUSE, Tracer, cross_correlate
from skymuse.inference._likelihood.normalisation import NormalisationDerivatives
from skymuse.inference._problem.parameters import split_vector
from skymuse.model import (
    Bins,
    FlatSky,
    HealpixSky,
    Instrument,
    LensingModel,
    fiducial_polarisation,
    fiducial_spectra,
)

pytestmark = pytest.mark.validation

SKY_COUNT, SIMULATION_COUNT = 100, 100
# With these sizes an amplitude has a standard error of about 0.6%, a third of `MAX_BIAS`.
SHAPE, PIXEL_ARCMIN = (440, 480), 2.25
NSIDE, COMPRESSION = 128, 12
TRACER_NOISE_CL = 1e-7
MAX_BIAS, COVERAGE_RANGE = 0.02, (0.62, 0.75)


def correlate_skies(model, simulate_sky_and_tracers, pair_count):
    """Return the `CrossSpectra` of each sky, from one expansion at the true spectra."""
    first_map, _ = simulate_sky_and_tracers(SKY_COUNT)
    muse = MUSE(model, num_sims=SIMULATION_COUNT, progress_bar=False)
    expansion = muse.expand(jax.random.key(0), data=first_map)
    calibration = ConvergenceCalibration(expansion, num_sims=pair_count, keep_simulations=True)
    pairs = calibration.build_pairs(expansion.fit())
    results = []
    for data, tracers in map(simulate_sky_and_tracers, range(SKY_COUNT)):
        fit = expansion.fit(data=data)
        changes = {
            "estimate": calibration.unbiased(fit),
            "normalisation": calibration.compute_normalisation_error(fit),
        }
        results.append(cross_correlate(replace(pairs, **changes), tracers))
    return results


@cache_on_disk
def correlate_flat_skies():
    """The CMB's noise rms triples across the map, and the density covers only its noisier two thirds."""
    rows, columns = np.indices(SHAPE)
    noise_uk_arcmin = 2 + 4 * columns / SHAPE[1]
    inverse_variance = (PIXEL_ARCMIN / noise_uk_arcmin) ** 2
    mask, density_mask, shear_mask = (
        draw_source_mask(np.random.default_rng(seed), SHAPE) for seed in range(3)
    )
    density_mask *= columns + 0.3 * rows > 0.45 * SHAPE[1]
    shear_mask *= 1.2 + np.sin(rows / 15)
    instrument = Instrument(beam_arcmin=1.3, inverse_variance=inverse_variance)
    model = LensingModel(FlatSky(SHAPE, PIXEL_ARCMIN), instrument, mask=mask)

    def simulate(seed):
        data, density, shear = observe_lensed_patch(
            np.random.default_rng(seed),
            SHAPE,
            PIXEL_ARCMIN,
            fiducial_spectra(),
            1.3,
            noise_uk_arcmin,
            TRACER_NOISE_CL,
        )
        return data, [
            Tracer("density", density, mask=density_mask),
            Tracer("shear", shear, mask=shear_mask, convention="west-north"),
        ]

    return correlate_skies(model, simulate, 100), fiducial_spectra().pp, 0.0


@cache_on_disk
def correlate_curved_skies():
    """The spectra are compressed in l, so that a small sphere is lensed as a 290 square degree patch is."""
    spectra, polarisation = compress_spectra(
        fiducial_spectra(), fiducial_polarisation(), COMPRESSION, 3 * NSIDE
    )
    spectra = spectra._replace(fg=None)
    beam_arcmin, depth = 1.3 * COMPRESSION, build_depth(NSIDE)
    inverse_variance = (healpy.nside2resol(NSIDE, arcmin=True) / (2.0 * depth)) ** 2
    model = LensingModel(
        HealpixSky(NSIDE),
        Instrument(beam_arcmin=beam_arcmin, inverse_variance=inverse_variance),
        mask=build_mask(NSIDE, hole_count=75),
        lmin=16,
        bins=Bins(tt=(16, 256), pp=(2, 256), fg=(16, 256)),
        fiducial=spectra,
        foregrounds=False,
        pixel_window=False,
    )
    x, _, z = healpy.pix2vec(NSIDE, np.arange(12 * NSIDE**2))

    def simulate(seed):
        data, kappa_alm = simulate_sky(seed, NSIDE, spectra, polarisation, 2.0, beam_arcmin, "T", depth)
        random = np.random.default_rng([seed, 1])
        density, shear = observe_healpix_tracers(random, kappa_alm, NSIDE, TRACER_NOISE_CL * COMPRESSION**2)
        return data, [
            Tracer("density", density, mask=x > -0.4, pixel_window=False),
            Tracer("shear", shear, mask=z < 0.6, pixel_window=False, convention="healpix"),
        ]

    return correlate_skies(model, simulate, 50), spectra.pp, 0.5


def assert_unbiased_and_covered(results, potential, offset):
    kappa_spectrum = convert_to_convergence_spectrum(potential)
    spectrum = kappa_spectrum * compute_tracer_gain(np.arange(kappa_spectrum.size))
    first = results[0]
    estimates = np.array([result.estimate for result in results])
    covariances = np.array([result.covariance for result in results])
    errors = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
    truth = np.array(
        [
            average_over_modes(spectrum, edges, offset)[0]
            for edges in zip(first.ell_min, first.ell_max, strict=True)
        ]
    )
    windowed = first.windows @ np.pad(spectrum, (0, 500))[: first.windows.shape[1]]
    pulls = (estimates - truth) / errors
    chi_squared = np.mean(
        np.vecdot(estimates - truth, np.linalg.solve(covariances, (estimates - truth)[..., None])[..., 0])
    )
    print("\nedges", first.ell_min, "\nmean / truth", (estimates.mean(axis=0) / truth).round(3))
    print("windows / truth", (windowed / truth).round(3), "\nrms pull", pulls.std(axis=0).round(2))
    print("response", first.response.round(3), f"\nchi2 {chi_squared:.1f} for {truth.size}")
    checks = []
    for name in dict.fromkeys(first.spectrum):
        rows = first.spectrum == name
        # Each sky's amplitude is fitted with its own covariance, as a user's would be.
        weights = np.linalg.solve(covariances[:, rows][:, :, rows], truth[rows, None])[..., 0]
        amplitudes = np.vecdot(weights, estimates[:, rows]) / (weights @ truth[rows])
        amplitude_pulls = (amplitudes - 1) * np.sqrt(weights @ truth[rows])
        error = amplitudes.std() / np.sqrt(len(results))
        coverage = np.mean(np.abs(pulls[:, rows]) < 1)
        print(
            f"{name}: amplitude {amplitudes.mean():.4f} +- {error:.4f}, "
            f"its rms pull {amplitude_pulls.std():.2f}, coverage {coverage:.3f}"
        )
        checks += [abs(amplitudes.mean() - 1) < MAX_BIAS, COVERAGE_RANGE[0] < coverage < COVERAGE_RANGE[1]]
    assert all(checks)
    assert abs(chi_squared - truth.size) < 3 * np.sqrt(2 * truth.size / len(results)) + 0.05 * truth.size


def test_flat_cross_spectra_are_unbiased_and_covered():
    assert_unbiased_and_covered(*correlate_flat_skies())


def test_curved_cross_spectra_are_unbiased_and_covered():
    assert_unbiased_and_covered(*correlate_curved_skies())


@pytest.mark.parametrize("stokes", ["T", "QU"])
def test_normalisation_follows_the_spectra_that_the_map_does_not_determine(stokes):
    """Paired skies differ by the change that moves the response most, for the fit's covariance."""
    model = LensingModel(FlatSky((192, 192), PIXEL_ARCMIN), Instrument(4.0, 1.3), stokes=stokes)
    data = model.simulate(jax.random.key(1))["data"]
    expansion = MUSE(model, num_sims=40, progress_bar=False).expand(jax.random.key(0), data=data)
    result, theta = expansion.fit(), expansion.theta
    normalisation = NormalisationDerivatives(model, result)
    derivatives = np.array([normalisation.derivatives[name] for name in result.names])

    edges = [100, 400, 1000]
    gradients = np.array(
        [[np.interp(ell, normalisation.ell, row) for row in derivatives] for ell in (250, 650)]
    )
    gradient = gradients.mean(axis=0)
    step = result.covariance @ gradient / np.sqrt(gradient @ result.covariance @ gradient)
    step *= 0.5 * np.isin(result.element_sites, ["A_TT", "A_EE", "A_FG", "FG_shape"])
    powers = np.zeros((2, 2))
    for index, (row, sign) in product(range(30), enumerate((1, -1))):
        sky = model.simulate(jax.random.key(index), split_vector(result.blocks, theta + sign * step))
        kappa = model.maps(expansion.compute_latents(data=sky["data"]))["kappa"]
        powers[row] += compute_band_cross_power(kappa, sky["kappa"], model.grid.pixel, edges)
    measured, expected = np.log(powers[0] / powers[1]), 2 * gradients @ step
    print(f"\n{stokes}: the log response moves by {measured.round(4)}, for {expected.round(4)} predicted")
    np.testing.assert_allclose(measured, expected, rtol=0.25)
