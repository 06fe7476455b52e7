"""Fits on the curved sky, of skies that ducc0 and healpy made."""

from dataclasses import replace

import healpy
import jax
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from checkpoints import cache_on_disk, create_cache_directory
from commands import run_expecting_error, run_expecting_success
from curved_skies import (
    ARCMIN,
    build_depth,
    build_mask,
    compress_spectra,
    draw_alm,
    draw_unlensed,
    lens_with_ducc,
    simulate_sky,
)
from unbiasedness import assert_unbiased

from skymuse.inference import HMC, MUSE
from skymuse.model import (
    Bins,
    HealpixSky,
    Instrument,
    InstrumentPriors,
    LensingModel,
    PolarisationSpectra,
    Spectra,
    fiducial_polarisation,
    fiducial_spectra,
    lens_alm,
)
from skymuse.model._geometry.ring_grid import convert_to_alm

pytestmark = pytest.mark.validation

KEY = jax.random.key(0)
SKY_COUNT = SIMULATION_COUNT = 100
NOISE_UK_ARCMIN = 1.5
TRUTH = {"A_TT": 0.95, "A_EE": 1.05, "A_TE": 1.0, "A_PP": 1.15, "A_FG": 1.0}
# The Stokes parameters and the footprint's highest sine of latitude. The last spans only part of the rings.
MASKED_CASES = [("T", 1), ("QU", 1), ("TQU", 1), ("T", -0.4)]


def truncate_spectra(lmax):
    spectra, polarisation = fiducial_spectra(), fiducial_polarisation()
    return Spectra(*(each[: lmax + 1] for each in spectra[:2])), PolarisationSpectra(
        *(each[: lmax + 1] for each in polarisation[:2])
    )


def test_lensed_b_modes_match_camb(reference_data):
    """One sky's bands have sample variances of 0.1 to 0.3%."""
    ell, table = np.loadtxt(next(reference_data.glob("theory/planck2018_*lensedCls.dat")), usecols=(0, 3)).T
    alm, phi = draw_unlensed(np.random.default_rng(0), fiducial_spectra(), fiducial_polarisation(), 4000)
    power = healpy.alm2cl(np.asarray(lens_alm(alm[1:], phi, 1500)[1], complex))
    multipoles = np.arange(2, 1501)
    ratios = power[2:] * multipoles * (multipoles + 1) / (2 * np.pi) / np.interp(multipoles, ell, table)
    bands = np.digitize(multipoles, [500, 1000])
    means = np.bincount(bands, ratios * multipoles) / np.bincount(bands, multipoles)
    print(f"\nlensed BB over CAMB's: {means.round(4)}")
    np.testing.assert_allclose(means, 1, atol=0.01)


def build_case(name):
    """Return nside, the beam, the fiducial spectra and the model's other options."""
    if name == "QU":
        bins = Bins(tt=(30, 300, 500), pp=(2, 20, 150, 500), fg=(30, 500))
        return 256, 30.0, *truncate_spectra(767), {"lmin": 30, "lmax": 500, "bins": bins}
    # These multipoles stand for those up to 3100 or 3200, where foregrounds matter.
    if name == "T":
        bins = Bins(tt=(16, 120, 256), pp=(2, 12, 40, 256), fg=(16, 256))
        options = {"lmin": 16, "lmax": 256, "bins": bins, "foreground_shape": "fixed"}
        return 128, 18.0, *compress_spectra(fiducial_spectra(), fiducial_polarisation(), 12, 384), options
    bins = Bins(tt=(4, 30, 64), pp=(2, 6, 64), fg=(4, 64))
    options = {"lmin": 4, "lmax": 64, "bins": bins, "foreground_shape": "fixed"}
    return 32, 75.0, *compress_spectra(fiducial_spectra(), fiducial_polarisation(), 50, 99), options


@cache_on_disk
def fit_masked_skies(stokes, max_z):
    """Return the true amplitudes, and fits of masked skies. Polarised ones have uneven depth."""
    nside, beam_arcmin, spectra, polarisation, options = build_case(stokes)
    true_spectra = spectra._replace(tt=TRUTH["A_TT"] * spectra.tt, pp=TRUTH["A_PP"] * spectra.pp)
    true_polarisation = polarisation._replace(ee=TRUTH["A_EE"] * polarisation.ee)
    depth = build_depth(nside) ** (stokes != "T")

    def simulate_map(seed):
        return simulate_sky(
            seed, nside, true_spectra, true_polarisation, NOISE_UK_ARCMIN, beam_arcmin, stokes, depth
        )[0]

    model = LensingModel(
        HealpixSky(nside),
        Instrument(NOISE_UK_ARCMIN, beam_arcmin, inverse_variance=depth**-2),
        stokes=stokes,
        mask=build_mask(nside, nside**2 // 218)
        * (healpy.pix2vec(nside, np.arange(12 * nside**2))[2] < max_z),
        fiducial=spectra,
        polarisation=polarisation,
        instrument_priors=InstrumentPriors(polarisation_angle_deg=0),
        pixel_window=False,
        **options,
    )
    truth = {site: value for site, value in TRUTH.items() if site[2:] in model.components}
    muse = MUSE(model, num_sims=SIMULATION_COUNT, init=truth, progress_bar=False)
    expansion = muse.expand(KEY, data=simulate_map(SKY_COUNT))
    return truth, expansion.workers.map(
        lambda seed: replace(expansion.fit(data=simulate_map(seed)), latents={}), range(SKY_COUNT)
    )


@pytest.mark.parametrize(("stokes", "max_z"), MASKED_CASES)
def test_masked_skies_are_unbiased(stokes, max_z):
    truth, results = fit_masked_skies(stokes, max_z)
    lowest = np.array([result.estimate["A_PP"][0] for result in results])
    error = lowest.std(ddof=1) * np.sqrt(1 / SKY_COUNT + 1 / SIMULATION_COUNT)
    print(f"\nlowest PP bin: {lowest.mean():.3f} +- {error:.3f}; errors {results[0].std}")
    assert_unbiased(stokes, results, truth, SIMULATION_COUNT)
    assert abs(lowest.mean() - truth["A_PP"]) < 3 * error


@pytest.mark.parametrize(("stokes", "max_z"), MASKED_CASES)
def test_masked_skies_are_covered(stokes, max_z):
    truth, results = fit_masked_skies(stokes, max_z)
    pulls = [
        (result.estimate[site] - value) / result.std[site]
        for result in results
        for site, value in truth.items()
    ]
    coverage = np.mean(np.abs(np.concatenate(pulls)) < 1)
    print(f"\n68% intervals cover {coverage:.1%}")
    assert 0.62 < coverage < 0.75


def test_a_cap_has_no_projection_bias():
    """Each simulation is paired with its own unlensed sky and phi, which ducc0 lenses and healpy observes.

    Multipoles are divided by 3, which triples the error bars. So the bound of 0.2 sigma is divided too.
    """
    nside, sky_count, beam_arcmin = 512, 12, 5.1
    spectra, _ = compress_spectra(fiducial_spectra(), fiducial_polarisation(), 3, 1500)
    keep = np.zeros(12 * nside**2, bool)
    radius = np.arccos(1 - 2500 / (2 * np.pi * np.degrees(1) ** 2))
    keep[healpy.query_disc(nside, healpy.ang2vec(20, -85, lonlat=True), radius)] = True
    model = LensingModel(
        HealpixSky(nside, "C"),
        Instrument(4.0, beam_arcmin),
        mask=keep,
        lmin=67,
        lmax=1000,
        bins=Bins(tt=(67, 1000), pp=(2, 50, 1000), fg=(67, 1000)),
        fiducial=spectra,
        foreground_shape="fixed",
        pixel_window=False,
    )
    muse = MUSE(model, num_sims=20, checkpoint=create_cache_directory("cap") / "fit.npz", progress_bar=False)
    expansion = muse.expand(KEY, data=model.simulate(jax.random.key(1))["data"])
    problem, fields, band_limit = expansion.problem, model._simulation_fields, 3 * nside - 1
    without_cmb = np.where(problem.space.get_site_mask(["A_TT"]), 1e-12, expansion.theta)
    offsets = []
    for index in range(sky_count):
        sites = problem.draw_realisation(expansion.get_simulation_key(index), expansion.theta)
        temperature, phi = (
            convert_to_alm(np.asarray(field.to_modes(sites[name]), complex)) * fields.grid.pixel_area**0.5
            for name, field in (("T", fields.tt), ("phi", fields.pp))
        )
        lensed = lens_with_ducc(temperature[None], phi, band_limit, "T", epsilon=1e-5)[0]
        sky = healpy.alm2map(
            healpy.almxfl(lensed, healpy.gauss_beam(beam_arcmin * ARCMIN, band_limit)), nside
        )
        score = expansion.compute_score(data=expansion.engine.simulate_data(index, without_cmb)["data"] + sky)
        fit = expansion.linear_fit
        offsets.append(fit.compute_step(score) - fit.compute_step(fit.scores[index]))
    pulls = np.array(offsets) / np.sqrt(np.diag(fit.covariance))
    mean, error = pulls.mean(axis=0), pulls.std(axis=0, ddof=1) / sky_count**0.5
    print(f"\n{problem.space.names}\nerrors {np.sqrt(np.diag(fit.covariance)).round(4)}")
    print(f"offsets {mean.round(3)} +- {error.round(3)} sigma")
    # A solver that lost the lensing signal would meet any bound in sigma.
    assert np.sqrt(np.diag(fit.covariance))[problem.space.get_site_mask(["A_PP"])].max() < 0.5
    assert np.all(np.abs(mean) + 3 * error < 0.2 / 3)


def test_muse_matches_nuts_on_a_tiny_sphere():
    """The limits are those of the flat sky's comparison: half an error bar, and 30% in its width."""
    spectra, polarisation = compress_spectra(fiducial_spectra(), fiducial_polarisation(), 64, 20)
    pixels, _ = simulate_sky(0, 8, spectra, polarisation, 3.0, 128.0, "QU")
    with jax.enable_x64(True):
        model = LensingModel(
            HealpixSky(8),
            Instrument(3.0, 128.0),
            stokes="QU",
            lmin=2,
            lmax=13,
            bins=Bins(tt=(2, 13), pp=(2, 13), fg=(2, 13)),
            fiducial=spectra,
            polarisation=polarisation,
            instrument_priors=InstrumentPriors(polarisation_angle_deg=0),
            pixel_window=False,
        )
        result = MUSE(model, num_sims=400, progress_bar=False).run(KEY, data=pixels)
        chains = HMC(model, min_ess=100, num_chains=2, max_draws=3000, progress_bar=False).run(
            KEY, data=pixels
        )
    for site in ("A_EE", "A_PP"):
        low, median, high = np.percentile(chains.samples[site], [16, 50, 84])
        estimate, error = result.estimate[site].item(), result.std[site].item()
        print(f"\n{site}: MUSE {estimate:.3f} +- {error:.3f}, NUTS {median:.3f} +- {(high - low) / 2:.3f}")
        assert abs(estimate - median) < 0.5 * error and abs((high - low) / 2 / error - 1) < 0.3


def test_commands_fit_check_and_unblind_a_healpix_map(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spectra = fiducial_spectra()._replace(pp=fiducial_spectra().pp[:1000])
    for seed, name in enumerate(("map", "mock-1", "mock-2")):
        pixels, _ = simulate_sky(seed, 32, spectra, fiducial_polarisation(), 20.0, 150.0, "TQU")
        healpy.write_map(
            f"{name}.fits",
            healpy.reorder(pixels / 1e6, r2n=True),
            nest=True,
            column_units="K_CMB",
            dtype=np.float32,
        )
    healpy.write_map("mask.fits", build_mask(64, 20), dtype=np.float32)
    flags = "map.fits --stokes TQU --mask mask.fits --noise-uk-arcmin 20 --beam-arcmin 150"
    flags += " --pixel-window none --lmin 8 --sims 20"
    assert "flat" in run_expecting_error("quadratic", *flags.split(), "--out", "quadratic")
    assert "lx_min" in run_expecting_error("fit", *flags.split(), "--lx-min", 5, "--out", "refused")
    assert "sealed" in run_expecting_success("fit", *flags.split(), "--blind", "--out", "fit")
    assert "curl" in run_expecting_success("check", "fit", "--mocks", "mock-*.fits")
    run_expecting_success("unblind", "fit")
    run_expecting_success("report", "fit")
    table = pd.read_csv("fit/bandpowers.csv")
    assert np.all(np.abs(table.amplitude - 1) < 4.5 * table.amplitude_error) and table.ell_min.min() == 2
    assert healpy.read_map("fit/delensed_QU.fits", None).shape == (2, 12 * 32**2)
    kappa = healpy.alm2map(healpy.read_alm("fit/unbiased_kappa_alm.fits").astype(complex), 32)
    is_kept = healpy.read_map("fit/kappa_window.fits") > 0.5
    np.testing.assert_allclose(
        healpy.read_map("fit/unbiased_kappa.fits")[is_kept], kappa[is_kept], atol=1e-3 * kappa.std() + 1e-12
    )


def test_fit_takes_a_wide_car_map(tmp_path, monkeypatch):
    from pixell import curvedsky, enmap

    monkeypatch.chdir(tmp_path)
    shape, wcs = enmap.geometry(np.radians([[-60, 90], [20, -90]]), res=np.radians(0.5), proj="car")
    random = np.random.default_rng(0)
    alm = lens_with_ducc(*draw_unlensed(random, *truncate_spectra(1000), 1000), 300)
    alm[0] += draw_alm(random, fiducial_spectra().fg, 300)
    smoothed = np.array([healpy.almxfl(each, healpy.gauss_beam(90 * ARCMIN, 300)) for each in alm])
    sky = enmap.downgrade(
        curvedsky.alm2map(smoothed, enmap.upgrade(enmap.zeros((3, *shape), wcs), 4), spin=[0, 2]), 4
    )
    inverse_variance = enmap.pixsizemap(shape, wcs) / (20 * ARCMIN) ** 2
    sky += np.sqrt([[[1]], [[2]], [[2]]] / inverse_variance) * random.normal(size=sky.shape)
    enmap.write_map("map.fits", sky, extra={"BUNIT": "uK", "POLCCONV": "COSMO"})
    enmap.write_map("ivar.fits", inverse_variance)
    flags = "--stokes TQU --inverse-variance ivar.fits --beam-arcmin 90 --lmin 20 --lmax 140"
    flags += " --sims 20 --foregrounds none"
    run_expecting_success("fit", "map.fits", *flags.split(), "--out", "fit")
    table = pd.read_csv("fit/bandpowers.csv")
    print(table.iloc[:, :6])
    assert np.all(np.abs(table.amplitude - 1) < 4.5 * table.amplitude_error)
    assert (
        fits.getdata("fit/map_kappa.fits").shape == shape
        and (tmp_path / "fit/unbiased_kappa_alm.fits").exists()
    )
