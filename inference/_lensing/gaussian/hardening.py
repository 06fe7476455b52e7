"""Hardening: the removal of a modulation of the foreground's power from the likelihood of phi.

Sources of profile U whose density varies as s(x) add U diag(s) U to the covariance of the sky's temperature.
With y the inverse-variance filtered map, the gradient of the log-likelihood in s is (U y)^2 / 2. With F the
Fisher matrix of one mode, that over F(s, s) is the most likely s, without a prior. The modulation adds
phi F(phi, s) s to the mean log-likelihood. Subtracting that term at the most likely s leaves gradients, in
phi and in the parameters, that have no linear response to s. Each of several profiles has its own s.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.fft import irfft2, rfft2

from skymuse.model import LensingModel, MultiBandModel
from skymuse.model._core.arguments import get_array_module
from skymuse.model._defaults import MAX_HARDENING_SLOPE, HardeningName
from skymuse.model._geometry.mode_matrices import (
    invert_matrices,
    is_matrix,
    multiply_matrices,
    multiply_modes,
    scale_values,
)
from skymuse.model._geometry.ring_grid import Box
from skymuse.model._geometry.tangent_plane import get_plane
from skymuse.model._sky.spectra import POTENTIAL

HardeningOption = HardeningName | float

# U^2 falls as l to minus a slope. That of "profile" lies between those of point sources and of clusters.
PROFILE_SLOPES = {"none": (), "source": (0.0,), "profile": (1.2,), "both": (0.0, MAX_HARDENING_SLOPE)}
# Above this lmax, and in a combination of bands, no one profile removes the trispectra of both sources and
# clusters.
_MAX_SINGLE_PROFILE_LMAX = 3500
# A profile is flat below this multipole, where the CMB outweighs any foreground.
_CORE_MULTIPOLE = 1000.0
# Relative to the largest, a smaller F(s, s) is rounding error.
_MIN_RELATIVE_INFORMATION = 1e-6
# Above this L the leakage of a cluster is unlike that of the profile, so those modes are not scored. The last
# bin of PP keeps at least this ratio of multipoles.
_MAX_HARDENED_MULTIPOLE, _MIN_LAST_BIN_RATIO = 2200.0, 1.3


class Hardening(NamedTuple):
    """The arrays that harden a gradient in phi, on the modes of a grid, with a leading axis of profiles.

    Attributes
    ----------
    profiles
        Each U, scaled so that the map of U y has unit variance.
    noise
        The inverse of the matrix F(s, s).
    cross_information
        F(phi, s).
    source_factors
        `noise` times `cross_information`: the multiple of each (U y)^2 / 2 that the gradient loses.
    """

    profiles: Any
    noise: Any
    cross_information: Any
    source_factors: Any

    @property
    def lost_information(self) -> Any:
        """The information on each mode of phi that hardening costs."""
        return (self.source_factors * self.cross_information).sum(axis=0)

    @property
    def follows_phi(self) -> bool:
        """Whether a solver updates s as it delenses. With two profiles that diverges near bright objects."""
        return len(self.profiles) == 1

    def filter_sources(self, grid: Box, filtered: Array) -> Array:
        """Return the map of each U y, from the modes of y. If they are polarised, T is first."""
        return grid.to_map(self.profiles * (filtered[None] if filtered.ndim == 2 else filtered[:1]))

    def estimate_modulations(self, grid: Box, products: Array) -> Array:
        """Return the modes of each most likely s, from the maps (U y)^2."""
        return multiply_modes(self.noise, grid.to_modes(products)) / 2

    def compute_leakage(self, grid: Box, products: Array) -> Array:
        """Return the modes of F(phi, s) s at the most likely s, from the maps (U y)^2."""
        return jnp.sum(self.source_factors * grid.to_modes(products), axis=0) / 2


def resolve_hardening(
    option: HardeningOption, model: LensingModel, obstacle: str = ""
) -> tuple[float, ...] | None:
    """Return the slope of each profile, or None for one profile that the caller chooses.

    "auto" gives no profile where hardening does not apply. `obstacle` is what the caller lacks for hardening,
    if anything. Raises `ValueError` for any other option that is invalid or does not apply.
    """
    is_slope = isinstance(option, Real) and not isinstance(option, bool)
    if not (0 <= float(option) <= MAX_HARDENING_SLOPE if is_slope else option in get_args(HardeningName)):
        raise ValueError(
            f"hardening must be one of {get_args(HardeningName)} or a slope from 0 to "
            f"{MAX_HARDENING_SLOPE:g}, not {option!r}"
        )
    if not model.has_temperature_foreground:
        obstacle = "a temperature map with a foreground"
    if option == "none" or (obstacle and option == "auto"):
        return ()
    if obstacle:
        raise ValueError(f"hardening = {option!r} needs {obstacle}")
    if option == "auto":
        needs_both = model.observation.lmax > _MAX_SINGLE_PROFILE_LMAX or isinstance(model, MultiBandModel)
        return PROFILE_SLOPES["both"] if needs_both else None
    return PROFILE_SLOPES[option] if isinstance(option, str) else (float(option),)


def get_max_scored_multipole(model: LensingModel) -> float:
    """Return the L above which the modes of a hardened phi are left out of the score of PP."""
    return max(_MAX_HARDENED_MULTIPOLE, _MIN_LAST_BIN_RATIO * model.components[POTENTIAL].edges[-2])


def build_hardening(
    box: Box, slopes: Sequence[float], cmb_variance: np.ndarray, weight: np.ndarray
) -> Hardening:
    """Return the hardening for each U^2 ~ l^-slope.

    `cmb_variance` and `weight` are as in `compute_lensing_information`.
    """
    plane = get_plane(box)
    temperature_weight = weight[0, 0] if is_matrix(weight) else weight

    def compute_kernels(products: np.ndarray) -> np.ndarray:
        tables = (products * temperature_weight).reshape(-1, *box.ell.shape)
        return irfft2(plane.expand_table(tables), plane.grid.shape)

    profiles = np.array([np.hypot(box.ell, _CORE_MULTIPOLE) ** (-slope / 2) for slope in slopes])
    profiles /= np.sqrt(compute_kernels(profiles**2)[:, :1, :1])
    information = plane.reduce_to_table(rfft2(compute_kernels(profiles[:, None] * profiles) ** 2).real / 2)
    information = information.reshape(len(slopes), len(slopes), *box.ell.shape)
    information += _MIN_RELATIVE_INFORMATION * information.max() * np.eye(len(slopes))[:, :, None, None]
    noise = invert_matrices(information) if len(slopes) > 1 else 1 / information
    cross_information = np.array(
        [compute_cross_information(box, each, cmb_variance, weight) for each in profiles]
    )
    return Hardening(profiles, noise, cross_information, multiply_modes(noise, cross_information))


def compute_cross_information(box: Box, profile: Any, cmb_variance: Any, weight: Any) -> Any:
    """Return F(phi, s) of each mode, in NumPy or JAX. Any matrices have T first."""
    fft, plane = get_array_module(weight).fft, get_plane(box)
    grid = plane.grid
    profile, cmb_variance, weight = map(plane.expand_table, (profile, cmb_variance, weight))
    # Each is the column of a matrix that multiplies a source in T.
    weighted, wiener = (
        scale_values(profile, each[:, 0] if is_matrix(each) else each[None])
        for each in (weight, multiply_matrices(cmb_variance, weight))
    )
    kernels = fft.irfft2(weighted, grid.shape)

    def compute_term(axis: np.ndarray) -> Any:
        gradients = fft.irfft2(scale_values(1j * axis, wiener), grid.shape)
        return axis * fft.rfft2((gradients * kernels).sum(axis=0)).imag

    total = sum(compute_term(np.broadcast_to(axis, grid.ell.shape)) for axis in (grid.ly, grid.lx))
    return plane.reduce_to_table(total, power=2)
