"""The parameters of flat LCDM, and their conversion to CAMB's."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

NEUTRINO_MASS_EV = 0.06


class ParameterDefinition(NamedTuple):
    """A parameter's default value, the bounds of any prior on it, and its LaTeX label."""

    default: float
    lower_bound: float
    upper_bound: float
    label: str


# The best fit to Planck 2018 TT,TE,EE+lowE+lensing (Planck 2018 results VI, Table 1).
PLANCK_2018 = {
    "logA": ParameterDefinition(3.044784, 1.0, 5.0, r"\ln 10^{10} A_s"),
    "omch2": ParameterDefinition(0.1201075, 0.01, 0.6, r"\Omega_c h^2"),
    "ombh2": ParameterDefinition(0.0223828, 0.005, 0.06, r"\Omega_b h^2"),
    "h": ParameterDefinition(0.6732117, 0.4, 1.1, "h"),
    "n_s": ParameterDefinition(0.9660499, 0.6, 1.4, "n_s"),
    "tau": ParameterDefinition(0.05430842, 0.01, 0.3, r"\tau"),
    "A_lens": ParameterDefinition(1.0, 0.01, 5.0, r"A_\mathrm{lens}"),
}
PARAMETERS = PLANCK_2018 | {
    "sigma_8": ParameterDefinition(0.8120, 0.2, 1.8, r"\sigma_8"),
    "Omega_cdm": ParameterDefinition(0.26501, 0.03, 0.9, r"\Omega_\mathrm{cdm}"),
    "Omega_b": ParameterDefinition(0.04939, 0.015, 0.12, r"\Omega_b"),
}
# For each alternative parameter, the one in PLANCK_2018 that it replaces.
REPLACED_PARAMETERS = {"sigma_8": "logA", "Omega_cdm": "omch2", "Omega_b": "ombh2"}
TENSOR_RATIO = "r"
# The ratio of tensor to scalar power at 0.05 / Mpc, with the tilt of single-field inflation.
TENSOR_PARAMETERS = {TENSOR_RATIO: ParameterDefinition(0.0, 0.0, 2.0, "r")}
# The multipole up to which CAMB computes tensor modes. Their BB there is under 1e-5 of that at l = 100.
_TENSOR_LMAX = 2000
TENSOR_OPTIONS = {"max_l_tensor": _TENSOR_LMAX, "max_eta_k_tensor": 4 * _TENSOR_LMAX}
# HMcode 2020's log10 of the AGN heating temperature in K. If it has no value, there is no feedback.
FEEDBACK = "logT_AGN"
FEEDBACK_OPTIONS = {"halofit_version": "mead2020_feedback"}
CAMB_PARAMETERS = frozenset({*PARAMETERS, TENSOR_RATIO, FEEDBACK})
# S_8 is sigma_8 sqrt(Omega_m / 0.3), and Omega_m includes the neutrinos.
DERIVED_LABELS = {"S_8": "S_8", "Omega_m": r"\Omega_m"}


def build_camb_arguments(values: Mapping[str, float]) -> dict[str, float]:
    """Return the arguments of `camb.set_params`. If `values` has sigma_8, the caller must rescale As."""
    values = {name: definition.default for name, definition in PLANCK_2018.items()} | dict(values)
    h = values["h"]
    arguments = {
        "H0": 100 * h,
        "ombh2": values["Omega_b"] * h**2 if "Omega_b" in values else values["ombh2"],
        "omch2": values["Omega_cdm"] * h**2 if "Omega_cdm" in values else values["omch2"],
        "As": 1e-10 * np.exp(values["logA"]),
        "ns": values["n_s"],
        "tau": values["tau"],
        "Alens": values["A_lens"],
        "mnu": NEUTRINO_MASS_EV,
    }
    if values.get(TENSOR_RATIO):
        arguments |= {"r": values[TENSOR_RATIO], "WantTensors": True}
    if FEEDBACK in values:
        arguments["HMCode_logT_AGN"] = values[FEEDBACK]
    return arguments
