"""Pseudo-C_l cross-spectra of a fit's convergence with galaxies, normalised by the fit's simulations."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skymuse.inference._likelihood import cross_covariance
from skymuse.inference._likelihood.convergence_pairs import ConvergencePairs
from skymuse.inference._likelihood.cross_bins import CrossBins, choose_cross_edges
from skymuse.inference._likelihood.cross_geometry import CrossGeometry
from skymuse.inference._likelihood.cross_spectra import CrossSpectra
from skymuse.inference._likelihood.tracer import Tracer
from skymuse.inference._storage.formats import compute_digest

_MAX_RELATIVE_RESPONSE_ERROR = 0.2
_MIN_SHARED_AREA_DEG2 = 1.0
_SIGNAL_DEGREE = 2


class _SimulatedSpectra(NamedTuple):
    """Decoupled bandpowers of shape (simulations, tracers, bins), and the reconstructions' mean power.

    Attributes
    ----------
    reconstructed, true
        The spectra of the reconstructed and of the input convergence with a tracer of the input.
    null
        That of the reconstructed convergence with the observed tracer.
    power_sums
        The power of the weighted reconstruction, summed over the modes of each multipole.
    """

    reconstructed: np.ndarray
    true: np.ndarray
    null: np.ndarray
    power_sums: np.ndarray


def cross_correlate(
    pairs: ConvergencePairs,
    tracers: Tracer | Sequence[Tracer],
    *,
    lmin: int | None = None,
    lmax: int | None = None,
    edges: Sequence[float] | None = None,
) -> CrossSpectra:
    """Estimate the cross-spectrum of a fit's convergence with each tracer, and their joint covariance.

    The coupling by both masks is inverted in bins. The response of the reconstruction under each tracer's
    mask is measured on the fit's simulations. A bin where it is not known to 20% is omitted, with a warning.
    The response is then moved to the fit's estimate of the CMB spectra, whose errors are propagated.

    Parameters
    ----------
    pairs : ConvergencePairs
        The fit's convergence and simulations.
    tracers : Tracer or sequence of Tracer
        Images on the pixels of a flat fit, or HEALPix maps for any fit that has sky coordinates.
    lmin, lmax : int, optional
        The first and last edge of logarithmic bins. By default twice the resolution in L of the shared area,
        or 8 if that is more, and the end of the convergence or 2 nside of a tracer.
    edges : sequence of int, optional
        The bin edges, in place of `lmin` and `lmax`.

    Returns
    -------
    CrossSpectra
        The bandpowers, with their windows and covariance.

    Raises
    ------
    ValueError
        If a tracer is on other pixels or shares under 1 square degree with the fit, a tracer is repeated, the
        bins are invalid or too narrow, or no bin has a measured response.
    """
    tracers = [tracers] if isinstance(tracers, Tracer) else list(tracers)
    if not (
        isinstance(pairs, ConvergencePairs) and tracers and all(isinstance(each, Tracer) for each in tracers)
    ):
        raise ValueError("pairs must be a ConvergencePairs, and tracers one Tracer or a list of them")
    digests = list(map(_compute_tracer_digests, tracers))
    weighted_digests = {
        compute_digest([each, tracer.weights]) for each, tracer in zip(digests, tracers, strict=True)
    }
    if len(weighted_digests) < len(tracers):
        raise ValueError("a tracer is given twice, so the covariance would be singular")
    if not len(pairs.measured_ranges):
        raise ValueError(
            "the fit's convergence has no measured response: fit with more sims, or a larger map"
        )
    estimator = _CrossEstimator(pairs, tracers, lmin, lmax, edges)
    bins, simulated = estimator.bins, estimator.run_simulations()

    response = simulated.reconstructed.sum(axis=0) / simulated.true.sum(axis=0)
    residuals = (simulated.reconstructed / response - simulated.true) / simulated.true.mean(axis=0)
    response_covariance = np.atleast_2d(np.cov(residuals.reshape(len(residuals), -1).T)) / len(residuals)
    relative_errors = np.sqrt(np.diag(response_covariance)).reshape(response.shape)
    lower, upper = bins.edges[:-1], bins.edges[1:]
    ranges = pairs.measured_ranges
    is_in_map = np.any((lower >= ranges[:, :1]) & (upper <= ranges[:, 1:]), axis=0)
    is_kept = is_in_map & (response > 0) & (relative_errors < _MAX_RELATIVE_RESPONSE_ERROR)

    suffixes = [str(index + 1) * (len(tracers) > 1) for index in range(len(tracers))]
    names = [f"KG{suffix}" for suffix in suffixes]
    for name, row in zip(names, is_kept, strict=True):
        labels = ", ".join(f"{low}-{high}" for low, high in zip(lower[~row], upper[~row], strict=True))
        message = f"the simulations do not measure the response of {name} to 20% at L = {labels}"
        if not row.any():
            raise ValueError(f"{message}: choose wider bins, or fit with more sims")
        if labels:
            logging.getLogger("skymuse").warning("%s, which is omitted", message)

    normalisation = pairs.normalisation.interpolate_to(np.tile(estimator.ell, len(tracers)))
    response *= np.exp(normalisation.mean).reshape(response.shape)
    response_covariance += normalisation.covariance
    response_errors = response * np.sqrt(np.diag(response_covariance)).reshape(response.shape)
    estimate = estimator.compute_bandpowers(estimator.analyse_convergence(pairs.estimate), estimator.modes)
    covariance, signal = estimator.compute_covariance(estimate, response, simulated, is_kept)
    covariance += response_covariance * np.outer(signal, signal)
    tracer_indices, bin_indices = np.nonzero(is_kept)
    return CrossSpectra(
        spectrum=np.array(names)[tracer_indices],
        tracer=np.array(
            ["DE"[bool(each.spin)] + suffix for each, suffix in zip(tracers, suffixes, strict=True)]
        )[tracer_indices],
        ell=estimator.ell[bin_indices],
        ell_min=lower[bin_indices],
        ell_max=upper[bin_indices],
        estimate=(estimate / response)[is_kept],
        covariance=covariance[np.ix_(is_kept.ravel(), is_kept.ravel())],
        windows=estimator.windows[is_kept],
        fiducial=bins.means[bin_indices],
        response=response[is_kept],
        response_error=response_errors[is_kept],
        map_digest=pairs.map_digest,
        footprint=pairs.footprint,
        stokes=pairs.stokes,
        tracer_digests=np.unique(digests),
    )


def _compute_tracer_digests(tracer: Tracer) -> list[str]:
    """Return the digest of the tracer's values in each shape and dtype that a `SphereMap` may have."""
    values = np.asarray(tracer.values)
    return [
        compute_digest(each.astype(dtype))
        for each in (values, np.atleast_2d(values))
        for dtype in (np.float32, np.float64)
    ]


class _CrossEstimator:
    """The decoupled bandpowers of a convergence with unit response.

    Attributes
    ----------
    bins : CrossBins
        The bins.
    ell : numpy.ndarray, shape (bins,)
        The mean multipole of each bin's modes.
    modes : list of numpy.ndarray
        The modes of each weighted tracer.
    filters, windows : numpy.ndarray, shape (tracers, bins, multipoles)
        The weights of each bandpower on the modes' cross-power, and on the sky's C_l.
    """

    def __init__(
        self,
        pairs: ConvergencePairs,
        tracers: Sequence[Tracer],
        lmin: int | None,
        lmax: int | None,
        edges: Sequence[float] | None,
    ) -> None:
        self._pairs, self._tracers = pairs, tracers
        self._geometry = geometry = CrossGeometry(pairs, tracers)
        shared_areas = [_compute_effective_area(overlap, geometry.areas) for overlap in geometry.overlaps]
        if (area_deg2 := min(shared_areas) * np.degrees(1) ** 2) < _MIN_SHARED_AREA_DEG2:
            raise ValueError(
                f"tracer {np.argmin(shared_areas) + 1} shares only {area_deg2:.2g} square degrees with the "
                "fit: check its mask and its frame"
            )
        self._resolution = 2 * np.pi / np.sqrt(min(shared_areas))
        limit = int(min(geometry.max_multipole, pairs.measured_ranges.max()))
        self.bins = bins = CrossBins.from_edges(
            choose_cross_edges(edges, lmin, lmax, self._resolution, limit), self._resolution, geometry.offset
        )
        lower, upper = bins.edges[:-1].astype(float), bins.edges[1:].astype(float)
        self.ell = 2 / 3 * (upper**3 - lower**3) / (upper**2 - lower**2) - geometry.offset

        self._transform = transform = geometry.build_convergence_transform(bins.lmax)
        self._maps = [geometry.build_tracer_maps(tracer, transform) for tracer in tracers]
        self.modes = [each.transform.analyse_maps(each.maps) for each in self._maps]
        window_modes = transform.analyse_weights(pairs.window)
        filters, windows = [], []
        for tracer, maps in zip(tracers, self._maps, strict=True):
            weight_modes = maps.transform.analyse_weights(tracer.weights)
            coupling = transform.compute_coupling(window_modes, weight_modes, bins.filters, tracer.spin)
            coupling *= maps.pixel_window * (np.arange(bins.lmax + 1) > 1)
            decoupling = np.linalg.inv(coupling @ bins.shapes.T)[: bins.bin_count]
            filters.append(decoupling @ bins.filters)
            windows.append(decoupling @ coupling)
        self.filters, self.windows = np.array(filters), np.array(windows)

    def analyse_convergence(self, kappa: np.ndarray) -> np.ndarray:
        """Return the modes of a convergence map times its window."""
        return self._transform.analyse_maps((self._pairs.window * kappa)[None])

    def compute_bandpowers(self, kappa_modes: np.ndarray, tracer_modes: Sequence[np.ndarray]) -> np.ndarray:
        """Return the bandpowers of each tracer, with shape (tracers, bins)."""
        return np.matvec(
            self.filters, [self._transform.sum_cross_power(kappa_modes, each) for each in tracer_modes]
        )

    def run_simulations(self) -> _SimulatedSpectra:
        """Correlate each simulation with its input convergence as each tracer would observe it."""
        transform, spectra, power_sums = self._transform, [], np.zeros(self.bins.lmax + 1)
        for reconstructed_map, true_map in zip(self._pairs.reconstructed, self._pairs.true, strict=True):
            reconstructed, true = map(self.analyse_convergence, (reconstructed_map, true_map))
            sky = transform.analyse_maps(true_map[None])
            observed = [
                maps.transform.analyse_maps(tracer.weights * maps.transform.synthesize_maps(sky, tracer.spin))
                for tracer, maps in zip(self._tracers, self._maps, strict=True)
            ]
            combinations = (reconstructed, observed), (true, observed), (reconstructed, self.modes)
            spectra.append([self.compute_bandpowers(*each) for each in combinations])
            power_sums += transform.sum_cross_power(reconstructed, reconstructed)
        return _SimulatedSpectra._make([*np.moveaxis(np.array(spectra), 1, 0), power_sums / len(spectra)])

    def compute_covariance(
        self, estimate: np.ndarray, response: np.ndarray, simulated: _SimulatedSpectra, is_kept: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the covariance of `estimate` / `response` in the bins `is_kept`, and a smooth fit to it."""
        transform, bins, window = self._transform, self.bins, self._pairs.window
        spectrum = cross_covariance.smooth_spectrum(transform, simulated.power_sums, self._resolution)
        spectrum *= transform.total_area / np.sum(transform.areas * window**2)
        covariance = cross_covariance.compute_conditional_covariance(
            transform, window, spectrum, self.modes, self.filters
        )
        variances = np.diag(covariance).reshape(estimate.shape)
        factors, amplitudes = np.zeros(estimate.shape), np.zeros(estimate.shape)
        counts = np.diff(bins.edges**2.0) / (4 * np.pi)
        for index, rows in enumerate(is_kept):
            ell, means, errors = (
                self.ell[rows],
                bins.means[: bins.bin_count][rows],
                np.sqrt(variances[index, rows]),
            )
            powers = bins.filters[: bins.bin_count] @ transform.sum_cross_power(
                self.modes[index], self.modes[index]
            )
            area = _compute_effective_area(
                self._tracers[index].weights ** 2, self._maps[index].transform.areas
            )
            factor = cross_covariance.calibrate_variances(ell, simulated.null[:, index, rows] / errors)
            factor *= cross_covariance.compute_smoothing_factors(
                ell, (powers / counts)[rows], area * counts[rows]
            )
            factors[index, rows] = np.sqrt(factor) / response[index, rows]
            amplitudes[index, rows] = cross_covariance.fit_smooth_curve(
                ell,
                (estimate / response)[index, rows] / means,
                errors * factors[index, rows] / means,
                _SIGNAL_DEGREE,
            )
        shapes = np.array([each.pixel_window for each in self._maps]) * (bins.means @ bins.shapes)
        signal_filters = amplitudes[..., None] * self.filters * shapes[:, None]
        covariance *= np.outer(factors, factors)
        covariance += cross_covariance.compute_signal_covariance(
            transform, self._geometry.overlaps, signal_filters
        )
        return covariance, amplitudes * bins.means[: bins.bin_count]


def _compute_effective_area(weights: np.ndarray, areas: np.ndarray | float) -> float:
    """Return the area, in sr, of a uniform weight that averages as many modes as `weights` does."""
    return float(np.sum(areas * weights) ** 2 / np.sum(areas * weights**2)) if weights.any() else 0.0
