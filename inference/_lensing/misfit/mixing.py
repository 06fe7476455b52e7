"""The signs, reference frame, angle and leakage of a map's Q and U, by likelihood ratios.

Each of them is a linear map of unit determinant between the Stokes parameters of a pixel. So the likelihood
of a hypothesis is given by the chi-squared of the map after its inverse has been applied. Gap filling is
linear too, so a few filled maps give that chi-squared for every angle and leakage.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.misfit.field_forecast import extract_mixing_matrix
from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.linear_operators import Mixing
from skymuse.model._geometry.mode_matrices import invert_matrices, multiply_modes
from skymuse.model._geometry.stokes_frame import build_frame_rotation
from skymuse.model._observation.observation import Observation

# Each fault in a hypothesis must lower the chi-squared by this. A free parameter adds the second number.
_FAULT_PENALTY, _PARAMETER_PENALTY = 25.0, 2.0
# Chi-squared is divided by this, since lensed B modes are not Gaussian and their amplitude is not yet known.
_VARIANCE_INFLATION = 2.0
# The standard deviations of the angle in degrees and of the leakage: the smallest that are tested ...
_MIN_PRIOR_STDS = (0.03, 2e-4)
# ... and those assumed for a `Mixing` in the model's history, whose own priors are not known here.
_HISTORY_PRIOR_STDS = (5.0, 0.05)
_TRIAL_ANGLES_DEG = np.arange(-9000, 9000) / 100
# An angle this near to 45 or 90 degrees is reported as a swap or a change of sign.
_ANGLE_TOLERANCE_DEG = 12.0
# The leakage of the templates, which keeps their chi-squared within the range of single precision.
_LEAKAGE_UNIT = 0.01
_FRAME_TOLERANCE = 1e-3


class MixingFit(NamedTuple):
    """A map without the mixing that fits it best, and a description of each fault that this corrects."""

    pixels: np.ndarray
    faults: list[str]


class _Convention(NamedTuple):
    """Whether U is negated, and the name and matrices of the frame. The declared frame has no name."""

    is_u_negated: bool
    frame: str | None
    rotation: np.ndarray | None


class _Hypothesis(NamedTuple):
    """The best fit under one set of faults. `coefficients` multiply the maps from `_build_templates`."""

    loss: float
    convention: _Convention
    is_angle_free: bool
    is_leakage_free: bool
    angle_deg: float
    leakage: float
    coefficients: np.ndarray

    @property
    def penalised_loss(self) -> float:
        """`loss`, plus the penalties for the faults."""
        parameter_count = self.is_angle_free + self.is_leakage_free
        fault_count = parameter_count + self.convention.is_u_negated + (self.convention.frame is not None)
        return self.loss + _FAULT_PENALTY * fault_count + _PARAMETER_PENALTY * parameter_count


def fit_mixing(
    forecast: Forecast, pixels: np.ndarray, compute_modes: Callable[[np.ndarray], np.ndarray]
) -> MixingFit:
    """Remove the angle and leakage that the model's priors allow, and find any that they do not.

    Parameters
    ----------
    forecast
        The variances that the model gives the map.
    pixels
        The map in uK. A temperature map is returned unchanged.
    compute_modes
        Returns the modes of a map after gap filling.
    """
    observation = forecast.observation
    if not forecast.basis.is_polarised:
        return MixingFit(pixels, [])
    pixels = np.where(observation.keep[None], pixels, 0.0)
    precision = observation.band * invert_matrices(forecast.map_variance)

    def compute_gram_matrix(convention: _Convention) -> np.ndarray:
        templates = _build_templates(observation, pixels, convention)
        modes = np.array([compute_modes(template) for template in templates])
        weighted = forecast.box.mode_weights * multiply_modes(precision, modes)
        return (modes.conj().reshape(len(modes), -1) @ weighted.reshape(len(modes), -1).T).real

    grams = [(convention, compute_gram_matrix(convention)) for convention in _list_conventions(observation)]
    min_chi_squared = min(_fit_hypothesis(forecast, *each, True, True).loss for each in grams)
    mode_count = np.sum(observation.band * forecast.box.multiplicity) * observation.sky_fraction * len(pixels)
    scale = _VARIANCE_INFLATION * max(min_chi_squared / mode_count, 1)
    hypotheses = (
        _fit_hypothesis(forecast, convention, gram / scale, *is_free)
        for (convention, gram), is_free in product(grams, product((False, True), repeat=2))
    )
    best = min(hypotheses, key=lambda hypothesis: hypothesis.penalised_loss)
    corrected = np.tensordot(best.coefficients, _build_templates(observation, pixels, best.convention), 1)
    return MixingFit(corrected, _describe_faults(best, forecast))


def _list_conventions(observation: Observation) -> list[_Convention]:
    """Return both signs of U in the declared frame, and in any other that the grid's WCS defines."""
    geometry = observation.geometry
    declared = geometry.frame_rotation
    rotations: dict[str | None, np.ndarray | None] = {None: declared}
    if isinstance(geometry.grid, FlatSky) and geometry.grid.wcs is not None:
        identity = np.eye(len(geometry.stokes))[..., None, None]
        for frame in ("north", "grid"):
            rotation = build_frame_rotation(geometry.grid, geometry.stokes, frame, geometry.is_flat)
            first, second = (identity if each is None else each for each in (rotation, declared))
            if np.abs(first - second).max() > _FRAME_TOLERANCE:
                rotations[frame] = rotation
    return [_Convention(is_negated, *each) for each in rotations.items() for is_negated in (False, True)]


def _build_templates(observation: Observation, pixels: np.ndarray, convention: _Convention) -> np.ndarray:
    """Return the maps whose linear combinations are `pixels` with any angle and leakage removed.

    They are Q + iU and -i times it, and then, if there is a temperature, T alone, -T as Q, and -T as U.
    """
    if convention.is_u_negated:
        pixels = np.concatenate([pixels[:-1], -pixels[-1:]])
    *temperature, q, u = (
        pixels if convention.rotation is None else multiply_modes(convention.rotation, pixels)
    )
    zeros = np.zeros_like(q)
    templates = [(zeros, q, u), (zeros, u, -q)]
    for plane in temperature:
        leaked = -_LEAKAGE_UNIT * plane
        templates += [(plane, zeros, zeros), (zeros, leaked, zeros), (zeros, zeros, leaked)]
    return observation.rotate_from_grid(np.array(templates)[:, -len(pixels) :])


def _fit_hypothesis(
    forecast: Forecast, convention: _Convention, gram: np.ndarray, is_angle_free: bool, is_leakage_free: bool
) -> _Hypothesis:
    """Minimise chi-squared over the angle and leakage, each with its prior unless it is free.

    `gram` holds the inverse-variance weighted inner products of the templates.
    """
    angle_std_deg, leakage_std = _get_prior_stds(forecast)
    start_angle_deg, start_leakage = _extract_mixing(forecast)
    phases = 2 * np.radians(_TRIAL_ANGLES_DEG - start_angle_deg)
    coefficients = np.stack([np.cos(phases), np.sin(phases)])
    penalty = np.zeros_like(phases) if is_angle_free else (_TRIAL_ANGLES_DEG / angle_std_deg) ** 2
    leakage = np.zeros_like(phases)
    if len(gram) > len(coefficients):
        coefficients = np.vstack([coefficients, np.ones_like(phases)])
        prior_precision = 0.0 if is_leakage_free else (_LEAKAGE_UNIT / leakage_std) ** 2
        start = start_leakage[:, None] / _LEAKAGE_UNIT
        change = -np.linalg.solve(
            gram[3:, 3:] + prior_precision * np.eye(2), gram[3:, :3] @ coefficients + prior_precision * start
        )
        coefficients = np.vstack([coefficients, change])
        penalty = penalty + prior_precision * np.sum((start + change) ** 2, axis=0)
        leakage = _LEAKAGE_UNIT * np.hypot(*(start + change))
    else:
        # Without a temperature, the sign of Q + iU cannot be measured.
        penalty = np.where(np.abs(_TRIAL_ANGLES_DEG) <= 45, penalty, np.inf)
    losses = np.sum(coefficients * (gram @ coefficients), axis=0) + penalty
    index = np.argmin(losses)
    fitted = _TRIAL_ANGLES_DEG[index], leakage[index], coefficients[:, index]
    return _Hypothesis(losses[index], convention, is_angle_free, is_leakage_free, *fitted)


def _get_prior_stds(forecast: Forecast) -> np.ndarray:
    """Return the standard deviations that the model allows for the angle, in degrees, and the leakage."""
    priors = forecast.model.instrument_priors
    has_mixing = any(isinstance(operator, Mixing) for operator in forecast.observation.history)
    return np.hypot(
        (priors.polarisation_angle_deg, priors.leakage),
        _HISTORY_PRIOR_STDS if has_mixing else _MIN_PRIOR_STDS,
    )


def _extract_mixing(forecast: Forecast) -> tuple[float, np.ndarray]:
    """Return the angle in degrees and the leakage (e_Q, e_U) that `forecast` already includes."""
    matrix = extract_mixing_matrix(forecast)
    leakage = matrix[1:, 0] if len(matrix) == 3 else np.zeros(2)
    return np.degrees(np.arctan2(matrix[-1, -2], matrix[-1, -1])) / 2, leakage


def _describe_faults(hypothesis: _Hypothesis, forecast: Forecast) -> list[str]:
    """Return the cause and the remedy of each fault in `hypothesis`."""
    priors, convention = forecast.model.instrument_priors, hypothesis.convention
    angle_deg = hypothesis.angle_deg * forecast.observation.geometry.handedness
    is_near_45, is_near_90 = (
        hypothesis.is_angle_free and abs(abs(angle_deg) - target) < _ANGLE_TOLERANCE_DEG
        for target in (45, 90)
    )
    faults = []
    if convention.is_u_negated and is_near_45:
        faults.append("Q and U are swapped: give them in the order Q, U")
    elif convention.is_u_negated and is_near_90:
        faults.append("Q has the wrong sign, or else both T and U do: check the map's sign convention")
    elif is_near_90:
        faults.append("TE has the wrong sign, so Q and U are both negated, or T is: negate them")
    else:
        if convention.is_u_negated:
            faults.append(
                "U has the wrong sign, as when IAU and COSMO are confused or the image is mirrored: "
                "state the other convention, or negate U"
            )
        if hypothesis.is_angle_free:
            faults.append(
                f"the polarisation is rotated by {angle_deg:.2f} degrees, but the prior on "
                f"polarisation_angle_deg has a standard deviation of {priors.polarisation_angle_deg:g}: "
                "correct the map's angle, or widen that prior"
            )
    if convention.frame is not None:
        reference = "the local meridian" if convention.frame == "north" else "the grid's axes"
        faults.append(f"Q and U refer to {reference}: set stokes_frame to {convention.frame!r}")
    if hypothesis.is_leakage_free:
        faults.append(
            f"{hypothesis.leakage:.2%} of T leaks into Q and U, but the prior on leakage has a standard "
            f"deviation of {priors.leakage:g}: subtract it from the map, or widen that prior"
        )
    return faults
