"""Gaussian approximations to the lensing problem, in float64 on the host."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple

import numpy as np
from scipy.fft import irfft2, rfft2

from skymuse.inference._lensing.gaussian.hardening import Hardening, build_hardening, get_max_scored_multipole
from skymuse.model import LensingModel
from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.mode_matrices import (
    contract_matrices,
    invert_matrices,
    multiply_matrices,
    transform_covariance,
    transpose_matrices,
)
from skymuse.model._geometry.ring_grid import Box
from skymuse.model._geometry.tangent_plane import get_plane
from skymuse.model._sky.components import compute_mode_variances
from skymuse.model._sky.spectra import (
    CROSS,
    FOREGROUND,
    POTENTIAL,
    SpectrumTables,
    compute_lensed_variance,
    interpolate_spectrum,
)

# No mode is expected to have less than this fraction of the minimum variance in the band.
_MIN_RELATIVE_VARIANCE = 1e-3
_DELENSING_ITERATIONS = 3


class Forecast:
    """The variances of a model's modes, and their information, at one value of its parameters.

    Arrays have the shape of the box's `ell`, and variances are those of its unitary modes. For a
    polarised map, variances and weights of the map are matrices between its Stokes parameters.

    Parameters
    ----------
    model
        The model.
    spectra
        The C_l of each component. By default the fiducial.
    transfer
        The product of the history's filters and matrices. By default that at the parameters' prior means.
    hardening_slopes
        Those of any profiles against which phi is hardened.

    Attributes
    ----------
    variances : ModeVariances
        Those of the components.
    """

    def __init__(
        self,
        model: LensingModel,
        spectra: SpectrumTables | None = None,
        transfer: np.ndarray | None = None,
        hardening_slopes: Sequence[float] = (),
    ) -> None:
        self.hardening_slopes = hardening_slopes
        self.model, self.observation, self.box = model, model.observation, model.observation.box
        self.basis = model.observation.basis
        spectra = spectra or {name: component.fiducial for name, component in model.components.items()}
        tables = {name: np.asarray(table, float) for name, table in spectra.items()}
        self.variances = compute_mode_variances(self.box, model.components, tables)
        self.transfer = self.observation.response if transfer is None else np.asarray(transfer, float)

    @cached_property
    def lensed_variance(self) -> np.ndarray:
        """The variance of the lensed components, after lensing."""
        return compute_lensed_variance(self.box, self.variances.lensed, self.variances.potential)

    @cached_property
    def added_variance(self) -> np.ndarray:
        """The variance that lensing adds to each field, or 0 where it removes some."""
        added = self.basis.extract_diagonal(self.lensed_variance - self.variances.lensed)
        return self.basis.build_diagonal(np.maximum(added, 0))

    @cached_property
    def map_variance(self) -> np.ndarray:
        """The variance of the map without its masks and bandpass, noise included. It is positive."""
        return self._compute_map_variance(self.lensed_variance)

    @cached_property
    def sky_weight(self) -> np.ndarray:
        """The inverse variance with which the map measures each mode of the sky."""
        return self.compute_sky_weight(self.map_variance)

    @cached_property
    def cross_template(self) -> np.ndarray:
        """The derivative of each mode's covariance of T and E with respect to the amplitude of TE."""
        return interpolate_spectrum(self.model.components[CROSS].template, self.box.ell) / self.box.pixel_area

    @cached_property
    def delensed_variance(self) -> np.ndarray:
        """The variance of the lensed components after iterative delensing. For T alone it is unlensed."""
        return self.iterate_delensing() if self.basis.is_polarised else self.variances.lensed

    @cached_property
    def delensed_weight(self) -> np.ndarray:
        """`sky_weight` after iterative delensing, which matters only for a polarised map."""
        if not self.basis.is_polarised:
            return self.sky_weight
        return self.compute_sky_weight(self._compute_map_variance(self.delensed_variance))

    @cached_property
    def hardening(self) -> Hardening | None:
        """The arrays that harden the estimate of phi, if there are `hardening_slopes`."""
        if not self.hardening_slopes:
            return None
        return build_hardening(self.box, self.hardening_slopes, self.delensed_variance, self.delensed_weight)

    @cached_property
    def phi_information(self) -> np.ndarray:
        """The inverse variance with which the map measures each mode of phi."""
        information = compute_lensing_information(self.box, self.delensed_variance, self.delensed_weight)
        if self.hardening is None:
            return information
        is_scored = self.box.ell < get_max_scored_multipole(self.model)
        return is_scored * np.maximum(information - self.hardening.lost_information, 0)

    @cached_property
    def signal_fractions(self) -> dict[str, np.ndarray]:
        """The fraction that each component contributes to the variance from which it is measured."""
        signal_to_noise = self.variances.potential * self.phi_information
        fractions = {}
        for name, variance in self.variances.by_name.items():
            component = self.model.components[name]
            if name == POTENTIAL:
                fractions[name] = signal_to_noise / (1 + signal_to_noise)
            elif name == CROSS:
                tt, ee, te = (
                    self.basis.extract_variance(self.delensed_weight, pair) for pair in ("TT", "EE", "TE")
                )
                fractions[name] = self.cross_template * np.sqrt(2 * (tt * ee + te**2))
            else:
                fractions[name] = variance * self.basis.extract_variance(
                    self.delensed_weight, component.field_pair
                )
        return fractions

    def iterate_delensing(self, slopes: Sequence[float] = ()) -> np.ndarray:
        """Return the lensed components' variance after repeated delensing, hardened with any `slopes`."""
        unlensed, potential = self.variances.lensed, self.variances.potential
        variance = self.lensed_variance
        for _ in range(_DELENSING_ITERATIONS):
            residual = potential / (1 + potential * self.compute_quadratic_information(variance, slopes))
            variance = compute_lensed_variance(self.box, unlensed, residual)
        return variance

    def compute_quadratic_information(self, variance: np.ndarray, slopes: Sequence[float] = ()) -> np.ndarray:
        """Return 1 / N0 of phi if the lensed components have `variance`, hardened with any `slopes`."""
        weight = self.compute_sky_weight(self._compute_map_variance(variance))
        information = compute_lensing_information(self.box, variance, weight)
        if not slopes:
            return information
        return np.maximum(
            information - build_hardening(self.box, slopes, variance, weight).lost_information, 0
        )

    def compute_amplitude_information(self, name: str) -> np.ndarray:
        """Return each mode's Fisher information on the log-amplitude of the component `name`."""
        return self.box.multiplicity * self.signal_fractions[name] ** 2 / 2

    def compute_sky_weight(self, map_variance: np.ndarray) -> np.ndarray:
        """Return the inverse variance of each mode of the sky, if the map has this variance."""
        precision = self.observation.band * invert_matrices(map_variance)
        return transform_covariance(transpose_matrices(self.transfer), precision)

    def _compute_map_variance(self, lensed_variance: np.ndarray) -> np.ndarray:
        box, basis, observation = self.box, self.basis, self.observation
        sky = lensed_variance + self.variances.unlensed
        in_band = observation.band > 0

        def apply_floors(total: np.ndarray, field: str) -> np.ndarray:
            noise = basis.select_field(observation.noise, field)[in_band]
            # The content of a cut mode is unknown, so gaps must not be filled as if it were empty.
            total = np.maximum(
                total, observation.cut * (basis.extract_variance(sky, 2 * field) + np.median(noise))
            )
            if observation.selection.fill_lmax == np.inf:
                return np.maximum(total, _MIN_RELATIVE_VARIANCE * total[in_band].min())
            # Without a floor, a filter that empties the modes outside the band would let the kept pixels
            # determine the masked ones.
            at_lmin = total.flat[np.argmin(np.where(in_band, box.ell, np.inf))]
            floor = np.where(box.ell < observation.lmin, at_lmin, noise.min())
            return np.where(in_band, total, np.maximum(total, floor))

        total = transform_covariance(self.transfer, sky) + basis.build_diagonal(observation.noise)
        return basis.replace_variances(total, apply_floors)


def compute_lensing_information(box: Box, unlensed: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return 1 / N0 of the minimum-variance quadratic estimator of phi.

    `unlensed` is the variance of the field that is lensed, and `weight` is transfer^2 / total variance.
    Both are scalars, or both are matrices between Stokes parameters.
    """
    return np.maximum(compute_lensing_traces(box, unlensed, weight)[0], 0)


def compute_lensing_traces(box: Box, unlensed: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return tr(F `weight` F' `weight`) / 2, with a leading axis for phi and the curl potential.

    F is the covariance's derivative by one mode of that potential. For an asymmetric `weight`, the result is
    the mean of those for it and for its transpose.
    """
    plane = get_plane(box)
    traces = _compute_flat_traces(plane.grid, plane.expand_table(unlensed), plane.expand_table(weight))
    return plane.reduce_to_table(traces, power=4)


def _compute_flat_traces(box: FlatSky, unlensed: np.ndarray, weight: np.ndarray) -> np.ndarray:
    traces = np.zeros((2, *box.ell.shape))
    weight_map = irfft2(weight, box.shape)
    wiener = multiply_matrices(unlensed, weight)
    squared = multiply_matrices(wiener, unlensed)
    axes = (box.ly, box.lx)
    gradients = [irfft2(1j * axis * wiener, box.shape) for axis in axes]
    for first, second in combinations_with_replacement(range(2), 2):
        curvature = irfft2(axes[first] * axes[second] * squared, box.shape)
        products = contract_matrices(curvature, weight_map) - contract_matrices(
            gradients[first], gradients[second]
        )
        modes = rfft2(products).real
        for trace, outer in zip(traces, (axes, (box.lx, -box.ly)), strict=True):
            trace += (1 if first == second else 2) * outer[first] * outer[second] * modes
    return traces


class BinRange(NamedTuple):
    """One bandpower of a model.

    Attributes
    ----------
    name, spectrum
        The names of its parameter, such as "A_TT[200-400]", and of its component.
    ell_min, ell_max
        Its edges, within the fitted multipoles.
    ell
        Its mean multipole, weighted by Fisher information. For a foreground whose shape is fitted, its pivot.
    cl
        The C_l at `ell` for each unit of the amplitude.
    offset
        The C_l at `ell` if the amplitude is zero. Only TE has one.
    """

    name: str
    spectrum: str
    ell_min: float
    ell_max: float
    ell: float
    cl: float
    offset: float


def compute_bin_ranges(model: LensingModel) -> list[BinRange]:
    """Return each bandpower of `model`, in the order of its parameters."""
    forecast = Forecast(model)
    rows = []
    ell = forecast.box.ell
    for name, component in model.binned_components.items():
        band = (0, np.inf) if name == POTENTIAL else (model.observation.lmin, model.observation.lmax)
        information = forecast.compute_amplitude_information(name)
        for index, (label, edges) in enumerate(
            zip(component.bin_labels, pairwise(component.edges), strict=True)
        ):
            low, high = np.clip(edges, *band)
            weights = information * ((ell >= low) & (ell < high))
            centre = np.average(ell, weights=weights) if weights.any() else (low + high) / 2
            if name == FOREGROUND and model.foreground_shape is not None:
                centre = model.foreground_shape.pivots[index]
            power = float(interpolate_spectrum(component.template, centre))
            offset = float(interpolate_spectrum(component.fiducial, centre)) - power if name == CROSS else 0.0
            rows.append(
                BinRange(f"{component.amplitude_site}[{label}]", name, low, high, centre, power, offset)
            )
    return rows
