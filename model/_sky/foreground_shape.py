"""The slope and curvature of the foreground spectrum, relative to its fiducial template."""

from dataclasses import dataclass
from numbers import Real

import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._core.sites import sample_nominal_normal
from skymuse.model._defaults import ShapeName
from skymuse.model._sky.components import SkyComponent

SHAPE_SITE = "FG_shape"
SHAPE_LABELS = ("slope", "curvature")
ShapeOption = ShapeName | float

# Clustered CIB has C_l ~ l^-1.2, so any mixture of it with Poisson sources is one value of the slope.
_CLUSTERED_INDEX = 1.2
_MAX_REFERENCE_ELL = 3000.0
# Below this fraction of the reference multipole the foreground is under 1% of the CMB.
_CONSTANT_BELOW = 1 / 3
# Smaller patches get a wider prior, up to the maximum scale, so that their joint prior is that of the survey.
_SURVEY_PRIOR_STD, _SURVEY_AREA_DEG2, _MAX_PRIOR_SCALE = 4.0, 1500.0, 4.0
# The factor on the spectrum is linear in the coefficients down to this value, and positive below it.
_MIN_LINEAR_FACTOR = 0.25
# The largest finite difference that keeps that factor linear, with a margin.
_DIFFERENCE_STEP = 0.25


@dataclass(frozen=True, eq=False)
class ForegroundShape:
    """The factor ``1 + coefficients @ basis`` on the foreground spectrum.

    To second order in x = ln(l / reference) it is 1 + slope (x - 0.6 x^2) + curvature x^2 / 2, apart from an
    offset in each bin that makes it 1 at that bin's pivot. The reference is the lower of 3000 and `lmax`.

    Attributes
    ----------
    basis : numpy.ndarray, shape (2, multipoles)
        The factor's derivatives with respect to slope and curvature, by multipole from 0.
    pivots : numpy.ndarray, shape (bins,)
        The multipole at which each foreground amplitude is defined: the top of the first bin, where a map
        measures it best, and the centre of the others.
    prior_std : float
        Standard deviation of the normal prior on each coefficient.
    """

    basis: np.ndarray
    pivots: np.ndarray
    prior_std: float

    def apply(self, spectrum: Array) -> Array:
        """Sample the site `FG_shape`, and return `spectrum` (C_l by multipole) times the factor."""
        coefficients = sample_nominal_normal(
            SHAPE_SITE, 0.0, self.prior_std, SHAPE_LABELS, linear=True, held=True, step=_DIFFERENCE_STEP
        )
        factor = 1 + jnp.sum(coefficients[:, None] * jnp.asarray(self.basis, float), axis=0)
        tail = _MIN_LINEAR_FACTOR**2 / (2 * _MIN_LINEAR_FACTOR - jnp.minimum(factor, _MIN_LINEAR_FACTOR))
        return spectrum * jnp.where(factor > _MIN_LINEAR_FACTOR, factor, tail)


def build_foreground_shape(
    option: ShapeOption, foreground: SkyComponent, band: tuple[float, float], area_deg2: float
) -> ForegroundShape | None:
    """Return the shape model for the `foreground_shape` option of `LensingModel`, or None if it is fixed.

    `band` is the map's `lmin` and `lmax`, and `area_deg2` its unmasked area.
    """
    if option == "fixed":
        return None
    if option == "fitted":
        prior_std = compute_default_prior_std(area_deg2)
    elif isinstance(option, Real) and not isinstance(option, bool) and 0 < float(option) < np.inf:
        prior_std = float(option)
    else:
        raise ValueError(
            f"foreground_shape must be 'fitted', 'fixed' or a positive prior std, got {option!r}"
        )
    edges = np.clip(foreground.edges, *band)
    reference = min(_MAX_REFERENCE_ELL, band[1])
    pivots = np.append(min(edges[1], reference), (edges[1:-1] + edges[2:]) / 2)
    ell = np.arange(foreground.fiducial.size)
    basis = (
        _evaluate_basis(ell / reference) - _evaluate_basis(pivots / reference)[:, foreground.find_bins(ell)]
    )
    return ForegroundShape(basis, pivots, prior_std)


def compute_default_prior_std(area_deg2: float) -> float:
    """Return the standard deviation of the prior on the slope and curvature, for this unmasked area."""
    return _SURVEY_PRIOR_STD * float(np.clip(np.sqrt(_SURVEY_AREA_DEG2 / area_deg2), 1, _MAX_PRIOR_SCALE))


def _evaluate_basis(relative_ell: np.ndarray) -> np.ndarray:
    log_ell = np.log(np.maximum(relative_ell, _CONSTANT_BELOW))
    slope = -np.expm1(-_CLUSTERED_INDEX * log_ell) / _CLUSTERED_INDEX
    return np.stack([slope, (log_ell - slope) / _CLUSTERED_INDEX])
