"""The model of several bands and its solver, against the NumPyro density and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from independent import ARCMIN, compute_multipoles, draw_source_mask

from skymuse.inference import MUSE, MisfitError, MultiBandSolver
from skymuse.inference._lensing.bands.gap_filling import BandGapFiller
from skymuse.inference._muse.solver_selection import select_solver
from skymuse.inference._problem.problem import Problem
from skymuse.model import (
    Bins,
    FlatSky,
    ForegroundComponent,
    Instrument,
    MultiBandModel,
    fiducial_spectra,
)

KEY = jax.random.key(0)
BINS = Bins([200, 1500, 3000], [100, 3000], [200, 3000])
INSTRUMENTS = [
    Instrument(noise, beam, frequency_ghz=frequency)
    for noise, beam, frequency in ((12.0, 2.0, 95), (10.0, 1.4, 150), (30.0, 1.0, 220))
]
NOISE_CORRELATION = np.array([[1, 0.5, 0.2], [0.5, 1, 0.4], [0.2, 0.4, 1]])


def build_problem(model):
    return Problem(model, (model.simulate(KEY)["data"],))


@pytest.mark.parametrize(
    "stokes", ["T", *(pytest.param(stokes, marks=pytest.mark.validation) for stokes in ("QU", "TQU"))]
)
def test_density_has_zero_gradient_at_the_map_and_the_same_score(float64, stokes):
    model = MultiBandModel(
        FlatSky((15, 18), 3.5),
        INSTRUMENTS,
        bins=BINS,
        periodic=True,
        noise_correlation=NOISE_CORRELATION if "T" in stokes else None,
        stokes=stokes,
    )
    problem = build_problem(model)
    solver = MultiBandSolver(problem, tolerance=1e-5, fill_gaps=False)
    start = problem.space.to_vector({})
    theta = start + np.random.default_rng(0).uniform(-0.02, 0.02, start.size)
    settings = solver.tune(KEY, theta)

    @jax.jit
    def compute_gradients(latents, data):
        return jax.grad(problem.compute_log_density, (0, 1))(jnp.asarray(theta), latents, data)

    scores = []
    for data in (problem.data, problem.simulate_data(KEY, theta)):
        solution = solver.solve(settings, data)
        latents = solver.convert_latents_to_sites(settings, solution.latents)
        score, gradients = compute_gradients(latents, data)
        for name, gradient in gradients.items():
            # The prior's own gradient is about minus the latent, and the likelihood's must cancel it.
            assert np.linalg.norm(gradient) < 1e-2 * np.linalg.norm(latents[name]), name
        scores.append([solution.score, score])
    # The solver omits the determinants, which are the same for all data.
    actual, expected = np.diff(scores, axis=0)[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-2, atol=1e-3)


def test_simulated_cross_spectra_match_closed_form():
    """Without a pixel window nothing is aliased, and a weak potential leaves the CMB unlensed."""
    grid = FlatSky((96, 96), 2.25)
    spectrum = np.full(6000, 2e-5)
    scaling = np.array([-1.0, 0.5, 3.0])
    fiducial = fiducial_spectra()
    model = MultiBandModel(
        grid,
        INSTRUMENTS,
        bins=BINS,
        periodic=True,
        pixel_window=False,
        foregrounds=False,
        components=[ForegroundComponent("DUST", spectrum, scaling=scaling)],
        noise_correlation=NOISE_CORRELATION,
    )
    gains = np.array([1.1, 1, 0.9])
    maps = model.simulate(KEY, {"A_PP": 1e-6, "A_DUST": 2, "relative_gain": gains[::2]})["data"]
    ell = np.hypot(*compute_multipoles(grid.shape, grid.pixel))
    is_used = (ell > 1000) & (ell < 4500)
    is_used[:, 0] = False
    ell = ell[is_used]
    widths = np.array([each.beam_arcmin for each in INSTRUMENTS]) * ARCMIN / np.sqrt(8 * np.log(2))
    beams = gains * np.exp(-((ell[:, None] * widths) ** 2) / 2)
    sky = np.interp(ell, np.arange(fiducial.tt.size), fiducial.tt)[:, None, None] + 4e-5 * np.outer(
        scaling, scaling
    )
    levels = np.array([each.noise_uk_arcmin for each in INSTRUMENTS]) * ARCMIN
    covariance = beams[:, :, None] * sky * beams[:, None] + NOISE_CORRELATION * np.outer(levels, levels)
    modes = np.fft.rfft2(maps, norm="ortho")[:, is_used].T * np.sqrt(grid.pixel_area)
    white = np.linalg.solve(np.linalg.cholesky(covariance), modes[..., None])[..., 0]
    np.testing.assert_allclose(
        (white.T @ white.conj()).real / ell.size, np.eye(3), atol=4 / np.sqrt(ell.size)
    )


def test_uniform_stretch_leaves_white_noise_in_the_difference_of_bands_unchanged_per_steradian():
    """Multipoles on the sphere are exp(scale) times the map's, so white power gains a factor exp(2 scale)."""
    grid, scale = FlatSky((64, 64), 2.25), 0.01
    instruments = [Instrument(10.0, 1.5, frequency_ghz=frequency) for frequency in (95, 150)]
    distortion = np.zeros((3, *grid.shape))
    distortion[0] = scale
    variances = [
        np.var(np.diff(model.simulate(KEY)["data"], axis=0))
        for model in (
            MultiBandModel(grid, instruments, foregrounds=False, curved=True, distortion=each)
            for each in (0 * distortion, distortion)
        )
    ]
    assert variances[1] / variances[0] == pytest.approx(np.exp(2 * scale), abs=scale / 5)


def test_combination_of_equal_downgraded_bands_has_half_their_noise():
    instruments = [
        Instrument(10.0, 1.5, ell_knee=2000, binning=(3, 3), frequency_ghz=each) for each in (95, 150)
    ]
    model = MultiBandModel(FlatSky((32, 32), 2.25), instruments, foregrounds=False)
    is_used = model.observation.band > 0
    np.testing.assert_allclose(model.observation.transfer, model.bands.transfers[1])
    np.testing.assert_allclose(
        model.observation.noise[is_used], model.bands.noise["T"][0, 0][is_used] / 2, rtol=0.01
    )


@pytest.mark.parametrize("has_large_gap", [False, True])
def test_joint_fill_makes_the_filtered_maps_vanish_in_the_gaps(has_large_gap):
    mask = draw_source_mask(np.random.default_rng(0), (64, 64))
    mask[10:50, 10:45] *= not has_large_gap
    model = MultiBandModel(FlatSky(mask.shape, 2.25), INSTRUMENTS, bins=BINS, mask=mask)
    problem = build_problem(model)
    solver = select_solver(problem)
    filler = BandGapFiller(model, problem.data["data"])
    plan = filler.build_plan(solver.structure.build_forecast(problem.space.to_vector({})))
    modes, step_count = filler.fill_map(plan, problem.data["data"])
    filtered = np.fft.irfft2(
        np.einsum("abyx,byx->ayx", plan.temperature.precision, modes), model.bands.box.shape
    )
    assert step_count < plan.max_steps
    keep = model.observation.footprint.pad_weights(model.bands.box) > 0
    assert np.std(filtered[:, ~keep]) < 0.03 * np.std(filtered[:, keep])


def test_band_with_wrong_noise_level_is_named():
    grid = FlatSky((64, 64), 2.25)
    model = MultiBandModel(grid, INSTRUMENTS, bins=BINS, periodic=True)
    maps = model.simulate(KEY)["data"].copy()
    maps[0] += np.random.default_rng(0).normal(0, 30 / 2.25, grid.shape)
    with pytest.raises(MisfitError, match=r"in band 1 \(95 GHz\)"):
        MUSE(model, progress_bar=False).run(KEY, data=maps)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"instrument": INSTRUMENTS[:1]}, "list of 2 to 8"),
        ({"instrument": [Instrument(4.0)] * 2}, "needs a frequency_ghz"),
        ({"foreground_shape": "fixed"}, "does not support foreground_shape"),
        ({"noise_correlation": np.ones((3, 3))}, "positive definite"),
        ({"gain_std": [0.01]}, "gain_std must hold 3 numbers"),
        ({"gain_std": [0.01] * 3}, "gain_std must be 0 for the band that sets"),
        ({"mask": np.ones((2, 16, 16))}, "there are 3 bands"),
        ({"components": [ForegroundComponent("DUST", np.full(4000, 1e-6), scaling=[1, 2])]}, "for 3 bands"),
    ],
)
def test_invalid_bands_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        MultiBandModel(FlatSky((16, 16), 2.25), **{"instrument": INSTRUMENTS} | options)
