"""The projection of CAMB's matter power spectrum onto the terms of density, shear and CMB lensing.

A term's amplitude sqrt(P(k, z)) is split into a separable part, its value at the term's mean distance times
the linear growth, and a remainder. The separable part is projected exactly by FFTLog, and the remainder by
Limber's approximation. No step differentiates n(z), so it may have sharp edges and be non-zero at z = 0.
CAMB's own source windows require a smooth n(z) that vanishes at both ends of its table.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.fft import fht, next_fast_len
from scipy.interpolate import CubicSpline

from skymuse.model._galaxies.terms import ALIGNMENT_SLOPE, ProjectedField, Term, list_terms

# CAMB's names for the overdensity that lenses and aligns galaxies, and for the one without neutrinos, which
# their positions and velocities trace.
MATTER_VARIABLES = ("delta_tot", "delta_nonu")
# P(k) is extrapolated as a power law above this wavenumber, in 1/Mpc.
MAX_WAVENUMBER = 30.0
MAX_REDSHIFT_SHIFT = 0.2
_REDSHIFT_COUNT = 24
# The CMB's lensing kernel is kept up to at least this redshift, and tapered over a further fraction of it.
_MIN_CMB_REDSHIFT = 4.0
_CMB_TAPER_FRACTION = 0.3
# The non-linear alignment model's C_1 rho_crit (Bridle and King 2007), and DES Y3's pivot redshift.
_ALIGNMENT_NORMALISATION = 0.013877
_ALIGNMENT_PIVOT = 0.62
# The logarithmic grid of distances runs from this many Mpc to this multiple of the largest distance.
_MIN_DISTANCE = 0.1
_PADDING_FACTOR = 10.0
# The grid's step is this fraction of the narrowest n(z)'s width in ln(distance), within these limits.
_RELATIVE_STEP = 0.01
_STEP_LIMITS = (1e-4, 4e-3)
_OVERSAMPLING = 8
# The power-law bias of FFTLog, which keeps its input finite at zero distance if n(0) > 0.
_FFTLOG_BIAS = -0.5
# The step in ln(distance) at which P(k, z) is evaluated.
_POWER_STEP = 0.02


def choose_redshifts(fields: Mapping[str, ProjectedField]) -> np.ndarray:
    """Return the redshifts, in decreasing order, at which CAMB must compute the matter power spectrum."""
    distributions = [field.distribution for field in fields.values()]
    max_redshift = max(each.redshifts[-1] for each in distributions if each) + MAX_REDSHIFT_SHIFT + 0.05
    if not all(distributions):
        max_redshift = (1 + _CMB_TAPER_FRACTION) * max(max_redshift, _MIN_CMB_REDSHIFT)
    return np.expm1(np.linspace(np.log1p(max_redshift), 0, _REDSHIFT_COUNT))


class RadialProjection:
    """Radial kernels, by term and comoving distance in Mpc, on a logarithmic grid.

    The kernel of the CMB's convergence ends behind the galaxies, so it gives only its cross spectra.
    """

    def __init__(
        self, results: Any, fields: Mapping[str, ProjectedField], values: Mapping[str, float]
    ) -> None:
        self._results = results
        nodes = np.array(results.Params.Transfer.PK_redshifts)[::-1]
        sigma_8 = results.get_sigma8()[::-1]
        log_growth = CubicSpline(np.log1p(nodes), np.log(sigma_8 / sigma_8[0]))
        table_redshifts = np.linspace(0, nodes[-1], 256)
        table_distances = results.comoving_radial_distance(table_redshifts)
        spline = CubicSpline(table_distances, table_redshifts)

        def to_redshift(distances: np.ndarray) -> np.ndarray:
            return spline(np.minimum(distances, table_distances[-1]))

        self._step = _choose_step(fields)
        log_range = np.log(table_distances[-1] / _MIN_DISTANCE)
        grid_size = next_fast_len(int((log_range + np.log(_PADDING_FACTOR)) / self._step), real=True)
        self._distances = distances = _MIN_DISTANCE * np.exp(self._step * np.arange(grid_size))
        self._redshifts = to_redshift(distances)
        self._growth = np.exp(log_growth(np.log1p(self._redshifts)))
        offsets = (np.arange(_OVERSAMPLING * grid_size + 1) - 0.5) / _OVERSAMPLING
        self._edge_redshifts = to_redshift(_MIN_DISTANCE * np.exp(self._step * offsets))

        terms = list_terms(fields)
        self._effects = np.array([term.effect for term in terms])
        kernels = np.array([self._compute_kernel(term, fields[term.field_name], values) for term in terms])
        growth_rate = -log_growth(np.log1p(self._redshifts), 1)
        self._kernels = (
            kernels / np.sqrt(distances) * np.where(self._effects[:, None] == "velocity", growth_rate, 1)
        )

        weights = kernels * distances
        self._pivots = to_redshift(weights @ distances / weights.sum(axis=1))
        self._pivot_growth = np.exp(log_growth(np.log1p(self._pivots)))
        self._sample_distances = distances[:: int(_POWER_STEP / self._step)]
        self._sample_redshifts = to_redshift(self._sample_distances)
        options = {"hubble_units": False, "k_hunit": False, "extrap_kmax": 1e6}
        self._powers = [
            results.get_matter_power_interpolator(var1=variable, var2=variable, **options)
            for variable in MATTER_VARIABLES
        ]
        self._variable_indices = np.isin(self._effects, ["clustering", "velocity"]).astype(int)

    def compute_matrix(self, ell: float) -> np.ndarray:
        """Return C_l at one multipole, with shape (terms, terms)."""
        # Each effect's radial function as a sum over the orders l - 2, l and l + 2, and its Limber limit.
        # That of velocities is -j_l''(x), and those of lensing and alignments are multiples of j_l(x) / x^2.
        order = ell + 0.5
        denominators = (2 * ell + np.array([-1, -1, 1])) * (2 * ell + np.array([1, 3, 3]))
        curvatures = (
            np.array([ell * (ell - 1), 1 - 2 * ell * (ell + 1), (ell + 1) * (ell + 2)]) / denominators
        )
        potential = np.append(np.array([1, 2, 1]) / denominators, order**-2)
        shear = np.sqrt((ell + 2) * (ell + 1) * ell * (ell - 1)) * potential
        by_effect = {
            "clustering": np.array([0, 1, 0, 1]),
            "velocity": np.append(-curvatures, 0),
            "convergence": ell * (ell + 1) * potential,
            "lensing": shear,
            "alignment": shear,
        }
        *order_weights, limber_weights = np.array([by_effect[effect] for effect in self._effects]).T[
            ..., None
        ]

        # With this offset and the axis reversed, each distance has Limber's wavenumber (l + 1/2) / distance.
        sources = self._kernels * self._growth
        transforms = sum(
            weights * fht(sources, self._step, order + shift, np.log(order), _FFTLOG_BIAS)[:, ::-1]
            for shift, weights in zip((-2, 0, 2), order_weights, strict=True)
        )
        pivot_amplitudes, amplitudes = self._compute_amplitudes(order)
        exact = transforms * pivot_amplitudes
        limber = limber_weights * self._kernels * amplitudes
        separable = limber_weights * sources * pivot_amplitudes
        return self._step * (exact @ exact.T + limber @ limber.T - separable @ separable.T)

    def _compute_kernel(self, term: Term, field: ProjectedField, values: Mapping[str, float]) -> np.ndarray:
        """Return the term's weight of the matter overdensity, per Mpc."""
        from scipy.signal import resample_poly

        results, distances, redshifts = self._results, self._distances, self._redshifts
        omega_m = results.Params.omegam
        lensing = 1.5 * omega_m * results.h_of_z(0) ** 2 * (1 + redshifts) * distances
        if field.distribution is None:
            taper = np.minimum((1 - redshifts / redshifts[-1]) * (1 + 1 / _CMB_TAPER_FRACTION), 1)
            efficiency = 1 - distances / (results.tau0 - results.tau_maxvis)
            return np.sqrt(results.Params.Alens) * lensing * efficiency * np.sin(np.pi / 2 * taper) ** 2

        histogram = field.distribution.integrate_bins(self._edge_redshifts - values.get(term.shift_name, 0.0))
        if not histogram.any():
            raise ValueError(
                f"{term.shift_name} = {values[term.shift_name]:g} leaves no galaxies above z = 0"
            )
        # Low-pass filtering keeps C_l smooth in the parameters as an edge of n(z) moves across the grid.
        fractions = _OVERSAMPLING * resample_poly(histogram / histogram.sum(), 1, _OVERSAMPLING)
        if term.effect in ("convergence", "lensing"):
            # The sum over the sources behind each lens of 1 - lens distance / source distance.
            weight_sums, inverse_sums = np.cumsum([fractions[::-1], (fractions / distances)[::-1]], axis=-1)
            return lensing * (weight_sums[::-1] - distances * inverse_sums[::-1])
        density = fractions / (self._step * distances)
        if term.effect == "alignment":
            evolution = ((1 + redshifts) / (1 + _ALIGNMENT_PIVOT)) ** values.get(ALIGNMENT_SLOPE, 0.0)
            return -_ALIGNMENT_NORMALISATION * omega_m * evolution / self._growth * density
        return density

    def _compute_amplitudes(self, order: float) -> tuple[np.ndarray, np.ndarray]:
        """Return sqrt(P) at k = order / distance: at each pivot over its growth, and on the light cone."""
        wavenumbers = order / self._sample_distances

        def interpolate_root(power: np.ndarray) -> np.ndarray:
            return np.interp(self._distances, self._sample_distances, np.sqrt(power))

        # Evaluation on a grid is faster than at scattered points, but needs increasing wavenumbers.
        at_pivots = [
            interpolate_root(self._powers[index].P(pivot, wavenumbers[::-1])[::-1])
            for index, pivot in zip(self._variable_indices, self._pivots, strict=True)
        ]
        on_light_cone = [
            interpolate_root(power.P(self._sample_redshifts, wavenumbers, grid=False))
            for power in self._powers
        ]
        return at_pivots / self._pivot_growth[:, None], np.array(on_light_cone)[self._variable_indices]


def _choose_step(fields: Mapping[str, ProjectedField]) -> float:
    """Return the step in ln(distance), from the widths in ln(z), 1 / integral((dN/dln z)^2 dln z)."""
    edges = np.exp(np.arange(-7, 3, _STEP_LIMITS[0]))
    widths = [
        _STEP_LIMITS[0] / np.sum(field.distribution.integrate_bins(edges) ** 2)
        for field in fields.values()
        if field.distribution
    ]
    return float(np.clip(_RELATIVE_STEP * min(widths), *_STEP_LIMITS))
