"""The uncertain parameters of an instrument, and the operators that they give."""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.model._core.arguments import convert_real_array, convert_real_number
from skymuse.model._core.sites import sample_nominal_normal
from skymuse.model._defaults import POLARISATION_ANGLE_STD_DEG
from skymuse.model._geometry.linear_operators import Filter, Mixing, Operator
from skymuse.model._geometry.mode_matrices import transform_covariance
from skymuse.model._observation.observation import MapGeometry

GAIN_SITE, EFFICIENCY_SITE, BEAM_SITE = "gain", "polarisation_efficiency", "beam_modes"
ANGLE_SITE = "polarisation_angle_deg"
# The sites that mix one field into another.
MIXING_SITES = (ANGLE_SITE, "leakage")
# The prior mean of each site.
NOMINAL_VALUES = {GAIN_SITE: 1.0, EFFICIENCY_SITE: 1.0} | dict.fromkeys((BEAM_SITE, *MIXING_SITES), 0.0)
# Finite-difference steps, which change the polarised map by far more than the solver's error.
ANGLE_STEP_DEG, _LEAKAGE_STEP = 0.3, 0.002
# A linear change of the beam, or of the calibration, is meaningless beyond this fraction.
_MAX_FRACTIONAL_STD = 0.25


@dataclass(frozen=True, eq=False)
class InstrumentPriors:
    """Normal priors on an instrument's errors, which a `LensingModel` fits together with the spectra.

    Each number is a standard deviation, and 0 fixes the parameter at its nominal value. The map is

        T' = g b T,    Q' + iU' = g b [p exp(2i psi) (Q + iU) + (e_Q + i e_U) T],

    before the nominal beam, with b = 1 + sum of a_k `beam_modes[k]`. Simulations use the nominal values,
    unless they are given others.

    Parameters
    ----------
    gain : float
        That of the site ``gain``, g, about 1. It is a factor on the map, so its error in power is twice this.
    polarisation_efficiency : float
        That of the site ``polarisation_efficiency``, p, about 1.
    polarisation_angle_deg : float
        That of the site ``polarisation_angle_deg``, psi, about 0. A positive angle turns the polarisation
        from north towards west. The default is wide, since the map's EB spectrum measures it.
    leakage : float
        That of each element of the site ``leakage``, (e_Q, e_U), about 0. It needs ``stokes="TQU"``.
        It has COSMO signs in the map's frame at its centre, and is constant along the grid's axes.
    beam_modes : array_like, shape (modes, multipoles), optional
        Fractional errors of B_l by multipole from 0. Their amplitudes a_k are the site ``beam_modes``, with
        unit normal priors.

    Raises
    ------
    ValueError
        If a standard deviation is negative, or a fractional one is over 0.25.

    Examples
    --------
    >>> priors = InstrumentPriors(gain=0.0036, polarisation_efficiency=0.01)
    >>> model = LensingModel(FlatSky((32, 32), 2.25), Instrument(4.0), stokes="QU", instrument_priors=priors)
    """

    gain: float = 0.0
    polarisation_efficiency: float = 0.0
    polarisation_angle_deg: float = POLARISATION_ANGLE_STD_DEG
    leakage: float = 0.0
    beam_modes: np.ndarray | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("gain", "polarisation_efficiency", "polarisation_angle_deg", "leakage"):
            std = convert_real_number(getattr(self, name), name)
            limit = 45.0 if name == "polarisation_angle_deg" else _MAX_FRACTIONAL_STD
            if not 0 <= std <= limit:
                raise ValueError(f"{name} is a prior's standard deviation, from 0 to {limit:g}, not {std:g}")
            object.__setattr__(self, name, std)
        if self.beam_modes is not None:
            modes = convert_real_array(self.beam_modes, "beam_modes", 2)
            if not (np.all(np.abs(modes) <= _MAX_FRACTIONAL_STD) and 0 < len(modes) < modes.shape[1]):
                raise ValueError(
                    f"beam_modes must hold fractional errors under {_MAX_FRACTIONAL_STD}, in shape (modes, "
                    f"multipoles), got shape {modes.shape} and up to {np.abs(modes).max(initial=0):.3g}"
                )
            object.__setattr__(self, "beam_modes", modes)


def check_instrument_priors(priors: InstrumentPriors, stokes: str, lmax: float) -> None:
    """Raise a `ValueError` if `priors` has a parameter that a map of `stokes` up to `lmax` cannot have."""
    if priors.leakage and stokes != "TQU":
        raise ValueError(
            f"leakage is measured against the temperature, so it needs stokes='TQU', not {stokes!r}"
        )
    if priors.polarisation_efficiency and stokes == "T":
        raise ValueError("polarisation_efficiency needs stokes='QU' or 'TQU', not 'T'")
    if priors.beam_modes is not None and priors.beam_modes.shape[1] <= int(lmax):
        raise ValueError(f"beam_modes ends at l = {priors.beam_modes.shape[1] - 1}, below lmax {lmax:g}")


def has_free_parameters(priors: InstrumentPriors, stokes: str) -> bool:
    """Return whether `sample_instrument_errors` has any site."""
    return bool(priors.gain or priors.beam_modes is not None or _has_mixing(priors, stokes))


def sample_instrument_errors(priors: InstrumentPriors, geometry: MapGeometry) -> list[Operator]:
    """Sample the free parameters, as part of a NumPyro model, and return their operators."""
    operators: list[Operator] = []
    if priors.gain:
        operators.append(Filter(sample_nominal_normal(GAIN_SITE, 1.0, priors.gain)))
    if priors.beam_modes is not None:
        labels = [str(number) for number in range(1, len(priors.beam_modes) + 1)]
        amplitudes = sample_nominal_normal(BEAM_SITE, 0.0, 1.0, labels=labels, difference_step=1.0)
        modes = jnp.asarray(priors.beam_modes, float)
        operators.append(Filter(1 + jnp.sum(amplitudes[:, None] * modes, axis=0)))
    if _has_mixing(priors, geometry.stokes):
        # The parameters refer to the map's own Q and U, but operators act on those along the grid's axes.
        matrix = _sample_mixing_matrix(priors, geometry.stokes)[..., None, None]
        rotation = jnp.asarray(geometry.central_rotation, float)
        operators.append(Mixing(transform_covariance(rotation, matrix)[..., 0, 0]))
    return operators


def _has_mixing(priors: InstrumentPriors, stokes: str) -> bool:
    return stokes != "T" and any(
        (priors.polarisation_efficiency, priors.polarisation_angle_deg, priors.leakage)
    )


def _sample_mixing_matrix(priors: InstrumentPriors, stokes: str) -> Array:
    """Return the matrix from the sky's Stokes parameters to the map's."""
    efficiency, angle_deg, leakage = jnp.ones(()), jnp.zeros(()), jnp.zeros(2)
    if priors.polarisation_efficiency:
        efficiency = sample_nominal_normal(EFFICIENCY_SITE, 1.0, priors.polarisation_efficiency)
    if priors.polarisation_angle_deg:
        angle_deg = sample_nominal_normal(
            ANGLE_SITE, 0.0, priors.polarisation_angle_deg, difference_step=ANGLE_STEP_DEG, linear=True
        )
    if priors.leakage:
        leakage = sample_nominal_normal(
            "leakage", 0.0, priors.leakage, labels=["Q", "U"], difference_step=_LEAKAGE_STEP
        )
    angle = 2 * jnp.radians(angle_deg)
    cosine, sine = efficiency * jnp.cos(angle), efficiency * jnp.sin(angle)
    matrix = jnp.array([[1, 0, 0], [leakage[0], cosine, -sine], [leakage[1], sine, cosine]])
    return matrix[-len(stokes) :, -len(stokes) :]
