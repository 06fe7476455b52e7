"""The lensing model's fields, operators, density and simulations."""

import jax
import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given, settings
from hypothesis import strategies as st
from independent import ARCMIN, compute_multipoles, draw_gaussian_map, draw_source_mask, lens_map_exactly
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, init_to_value
from numpyro.infer.util import log_density
from scipy import fft

from skymuse.model import Bins, Field, FlatSky, Instrument, LensingModel, Spectra, fiducial_spectra, operators
from skymuse.model._geometry import filters, linear_operators

KEY = jax.random.key(0)
MASK = draw_source_mask(np.random.default_rng(0), (24, 31))


@pytest.fixture(scope="module")
def masked_model():
    return LensingModel(FlatSky(MASK.shape, 2.25), Instrument.spt3g(), mask=MASK, super_sample_width=2e-3)


@pytest.mark.parametrize("shape", [(4, 4), (9, 14), (12, 7), (15, 23)])
def test_hartley_coefficients_are_orthonormal_basis(shape):
    grid = FlatSky(shape, 2.0)
    field = Field(grid, np.full(20_000, grid.pixel_area))

    def convert_and_invert(coefficients):
        pixels = field.to_map(coefficients)
        return pixels.ravel(), field.from_modes(grid.to_modes(pixels))

    identity = np.eye(grid.size)
    basis, recovered = jax.device_get(jax.jit(jax.vmap(convert_and_invert))(identity))
    np.testing.assert_allclose(basis @ basis.T, identity, atol=1e-5)
    np.testing.assert_allclose(recovered, identity, atol=1e-5)


@settings(max_examples=6)
@given(st.integers(8, 24), st.integers(8, 24), st.permutations(range(6)))
def test_operator_chain_has_exact_adjoint(rows, columns, order):
    grid = FlatSky((rows, columns), 2.25)
    box = grid.pad_grid(0.003)
    random = np.random.default_rng(0)
    mask = random.random(grid.shape) > 0.1
    steps = [
        operators.Mask(mask),
        linear_operators.CentringMask(mask, outside=0.0),
        filters.build_healpix_filter(),
        operators.pixel_window(grid),
        filters.build_apodisation(grid, 0.1),
        operators.Filter(lambda ly, lx: np.hypot(ly, lx) < 3000),
    ]
    chain = linear_operators.OperatorChain(box, [steps[index] for index in order])

    @jax.jit
    def compute_products(first, second):
        return box.dot(second, chain.apply(first)), box.dot(chain.apply_adjoint(second), first)

    modes = fft.rfft2(random.normal(size=(2, *box.shape)), norm="ortho")
    np.testing.assert_allclose(*compute_products(*modes), atol=1e-4)


def test_density_matches_numpy_implementation(float64):
    """Compare differences of the log-density with those of Eq. 2.6 of Doohan et al., written in NumPy."""
    shape, pixel = (30, 41), 2.25 * ARCMIN
    random = np.random.default_rng(0)
    grid = FlatSky(shape, 2.25)
    mask = draw_source_mask(random, shape)
    fiducial = fiducial_spectra()
    history = [operators.Mask(mask), filters.build_healpix_filter()]
    bins = Bins([200, 1000, 3000], [100, 3000], [200, 3000])
    model = LensingModel(grid, Instrument(20.0, ell_knee=800), history=history, bins=bins, periodic=True)
    data = draw_gaussian_map(random, shape, pixel, fiducial.tt) + random.normal(0, 9, shape)
    ly, lx = (2 * np.pi * fft.fftfreq(side, pixel) for side in shape)
    ell = np.hypot(ly[:, None], lx)
    band = (ell >= 200) & (ell <= 3000)
    compute_actual = jax.jit(lambda values: log_density(model, (data,), {}, values)[0])
    build_maps = jax.jit(model.fields.build_maps)

    def compute_expected(values):
        maps = jax.device_get(build_maps(values))
        amplitudes = values["A_TT"][np.digitize(ell, [1000])], values["A_PP"], values["A_FG"]
        total = 0
        for name, table, amplitude in zip(("T", "phi", "g"), fiducial, amplitudes, strict=True):
            power = (amplitude * np.interp(ell, np.arange(table.size), table))[ell > 0] / pixel**2
            total += np.sum(np.abs(fft.fft2(maps[name], norm="ortho")[ell > 0]) ** 2 / power + np.log(power))
        sky = lens_map_exactly(maps["T"], maps["phi"], pixel) + maps["g"]
        signal = fft.fft2(mask * sky, norm="ortho")[band]
        signal *= np.exp(-((50 / ell[band]) ** 6) - (ell[band] / 4200) ** 20)
        noise = (20 / 2.25) ** 2 * (1 + (ell[band] / 800) ** -3)
        total += np.sum(np.abs(fft.fft2(data, norm="ortho")[band] - signal) ** 2 / noise)
        return -total / 2

    def draw_fields():
        return {name: random.normal(size=grid.size - 1) for name in ("T", "phi", "g")}

    def draw_amplitudes():
        return {name: random.uniform(0.5, 2, size) for name, size in (("A_TT", 2), ("A_PP", 1), ("A_FG", 1))}

    reference = draw_fields() | draw_amplitudes()
    # With the fields fixed, the spline's interpolation error cancels.
    for values, tolerance in (
        (draw_fields() | draw_amplitudes(), 1e-3),
        (reference | draw_amplitudes(), 1e-8),
    ):
        np.testing.assert_allclose(
            compute_actual(values) - compute_actual(reference),
            compute_expected(values) - compute_expected(reference),
            rtol=tolerance,
        )


def test_simulations_have_closed_form_power():
    """Lensing is negligible here, and a white foreground stays white when it is averaged over pixels."""
    grid = FlatSky((300, 300), 2.25)
    tt, _, fg = fiducial_spectra()
    model = LensingModel(grid, Instrument(10.0, ell_knee=1200), periodic=True)
    data = model.simulate(KEY, {"A_TT": 0.5, "A_PP": 1e-6, "A_FG": 3})["data"]
    ly, lx = compute_multipoles(grid.shape, grid.pixel)
    ell = np.maximum(np.hypot(ly, lx), 1)
    window = np.sinc(ly * grid.pixel[0] / (2 * np.pi)) * np.sinc(lx * grid.pixel[1] / (2 * np.pi))
    expected = 0.5 * np.interp(ell, np.arange(tt.size), tt) * window**2 + 3 * fg[3000]
    expected += (10 * ARCMIN) ** 2 * (1 + (ell / 1200) ** -3)
    ratio = np.abs(fft.rfft2(data, norm="ortho")) ** 2 * grid.pixel_area / expected
    for low in (200, 1200, 2200, 3200):
        band = ratio[(ell > low) & (ell < low + 1000)]
        assert abs(band.mean() - 1) < 3.5 / np.sqrt(band.size)


def test_simulations_are_not_periodic(masked_model):
    maps = np.array([masked_model.simulate(jax.random.key(seed))["data"] for seed in range(20)])
    assert np.std(maps[:, 0] - maps[:, -1]) > 3 * np.std(maps[:, 0] - maps[:, 1])


def test_super_sample_prior_is_on_tapered_mean_convergence(masked_model):
    @jax.jit
    def sample_phi_and_prior(key):
        sites = handlers.trace(handlers.seed(masked_model, key)).get_trace()
        return sites["phi"]["value"], sites["super_sample"]["fn"].log_factor

    phi, log_prior = sample_phi_and_prior(KEY)
    taper = filters.build_apodisation(masked_model.grid, 1.0).weights
    mean = np.average(masked_model.maps({"phi": phi})["kappa"], weights=taper)
    np.testing.assert_allclose(log_prior, -0.5 * (mean / 2e-3) ** 2, rtol=1e-3)


def test_density_ignores_values_under_mask(masked_model):
    data = masked_model.simulate(KEY)["data"]
    compute_density = jax.jit(lambda data: log_density(handlers.seed(masked_model, 1), (data,), {}, {})[0])
    assert compute_density(data) == compute_density(np.where(MASK, data, np.nan))


@pytest.mark.validation
def test_nuts_samples_closed_form_posterior_of_amplitude():
    """Each mode is Gaussian of variance A C_l + N if phi = 0, which gives the posterior of A."""
    grid = FlatSky((12, 12), 4.0)
    # A white spectrum at the noise level keeps the centred posterior well conditioned.
    noise_variance = (30 / 4.0) ** 2
    tt = np.where(np.arange(5000) > 1, noise_variance * grid.pixel_area, 0)
    model = LensingModel(
        grid,
        Instrument(30.0),
        lmax=2600,
        bins=Bins((200, 2600), (100, 3000), (200, 2600)),
        fiducial=Spectra(tt, fiducial_spectra().pp),
        pixel_window=False,
        periodic=True,
    )
    data = np.random.default_rng(0).normal(0, np.sqrt(4 * noise_variance), grid.shape)
    unlensed = handlers.condition(model, {"A_PP": np.ones(1), "phi": np.zeros(grid.size - 1)})
    kernel = NUTS(unlensed, init_strategy=init_to_value(values={"A_TT": np.ones(1)}))
    mcmc = MCMC(kernel, num_warmup=200, num_samples=2000, progress_bar=False)

    @jax.jit
    def draw_samples(key):
        mcmc.run(key, data=data)
        return mcmc.get_samples()

    samples = jax.device_get(draw_samples(KEY))
    assert set(samples) == {"A_TT", "T"}

    ell = np.hypot(*np.meshgrid(*2 * [2 * np.pi * fft.fftfreq(12, grid.pixel[0])]))
    powers = np.abs(fft.fft2(data, norm="ortho")[(ell >= 200) & (ell <= 2600)]) ** 2 / noise_variance
    amplitudes = np.linspace(0, 20, 2001)
    posterior = np.exp(-(powers.sum() / (1 + amplitudes) + powers.size * np.log1p(amplitudes)) / 2)
    mean = np.average(amplitudes, weights=posterior)
    std = np.sqrt(np.average((amplitudes - mean) ** 2, weights=posterior))
    # Each bound is about 4 standard errors for 200 effective draws.
    assert abs(samples["A_TT"].mean() - mean) < 0.3 * std
    assert samples["A_TT"].std() == pytest.approx(std, rel=0.2)


def test_paper_bins_have_published_counts_and_centres():
    bins = Bins.paper()
    assert [len(bins.labels(name)) for name in ("pp", "tt", "fg")] == [12, 56, 7]
    centres = (bins.edges("pp")[1:] + bins.edges("pp")[:-1]) / 2
    assert {205, 272, 637, 846, 1124} <= set(centres.round())


@given(st.floats(1, 5000), st.floats(2, 1500), st.floats(1600, 5000))
def test_default_bins_span_fitted_multipoles(area_deg2, lmin, lmax):
    edges = Bins.for_area(area_deg2, lmin, lmax).edges("tt")
    assert (edges[0], edges[-1]) == (lmin, lmax)


@pytest.mark.parametrize("spectrum", ["tt", "pp", "fg"])
@pytest.mark.parametrize("edge_count", [502, 10**6])
def test_too_many_bins_are_rejected(spectrum, edge_count):
    edges = dict.fromkeys(("tt", "pp", "fg"), (200, 3000)) | {spectrum: np.linspace(200, 3000, edge_count)}
    with pytest.raises(ValueError, match=f"{edge_count - 1} {spectrum.upper()} bins are over the limit"):
        Bins(**edges)


def test_spt3g_noise_doubles_at_knee():
    grid = FlatSky((64, 64), 2 * np.pi / (100 * 64) / ARCMIN)
    noise = Instrument.spt3g(150).compute_noise_spectrum(grid)
    np.testing.assert_allclose(noise[0, 22], 2 * (3.95 * ARCMIN) ** 2)
    assert Instrument.spt3g() == Instrument(4.0, 1.3)


def test_fiducial_matches_external_camb_run(reference_data):
    table = np.loadtxt(next((reference_data / "theory").glob("planck2018*lenspotentialCls.dat")))[28:3500]
    ell = table[:, 0].astype(int)
    tt, pp, _ = fiducial_spectra()
    np.testing.assert_allclose(tt[ell] * ell * (ell + 1) / (2 * np.pi), table[:, 1], rtol=5e-3)
    np.testing.assert_allclose(pp[ell] * (ell * (ell + 1.0)) ** 2 / (2 * np.pi), table[:, 5], rtol=5e-3)


def test_healpix_window_matches_healpix(reference_data):
    expected = fits.getdata(next((reference_data / "pixwin").glob("*0128*")))["TEMPERATURE"].ravel()[:385]
    actual = filters.build_healpix_window(128).response(np.arange(385.0), 0)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lmax": 5000}, "Nyquist"),
        ({"lmin": 3000}, "below lmax"),
        ({"mask": np.ones((8, 9))}, "shape"),
        ({"mask": np.zeros((16, 16))}, "keeps no pixel"),
        ({"mask": np.full((16, 16), 255)}, "between 0"),
        ({"fiducial": Spectra(np.ones(3001), np.ones(5000))}, "TT must have power up to"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        LensingModel(FlatSky((16, 16), 2.25), Instrument.spt3g(), **options)
