"""A 3x2pt survey with CMB lensing, and its spectra from CCL (Chisari et al. 2019).

Running this file where pyccl and CAMB are installed prints `ccl_spectra.csv`.
"""

from itertools import combinations_with_replacement

import numpy as np

KINDS = {"D1": "density", "D2": "density", "E1": "shear", "E2": "shear", "K": "convergence"}
REDSHIFTS = np.linspace(0, 2.5, 501)
# The mean and the width of each Gaussian n(z).
MOMENTS = {"D1": (0.4, 0.06), "D2": (0.9, 0.08), "E1": (0.45, 0.1), "E2": (1.0, 0.2)}
PARAMETERS = {
    "sigma_8": 0.78,
    "Omega_cdm": 0.28,
    "Omega_b": 0.048,
    "h": 0.69,
    "n_s": 0.97,
    "logT_AGN": 8.1,
    "A_IA": 1.5,
    "eta_IA": -2.0,
    "bias_D1": 1.4,
    "bias_D2": 2.0,
    "magnification_D1": -1.0,
    "magnification_D2": 2.5,
    "m_E1": 0.03,
    "m_E2": -0.04,
    "shift_D1": -0.02,
    "shift_D2": 0.03,
    "shift_E1": 0.04,
    "shift_E2": -0.05,
}
MULTIPOLES = np.array([20, 60, 200, 600, 2000])


def compute_galaxy_counts(name, shift=0.0):
    """Return the n(z) of a field at `REDSHIFTS`."""
    mean, width = MOMENTS[name]
    return np.exp(-(((REDSHIFTS - mean - shift) / width) ** 2) / 2)


def print_ccl_spectra():
    """Print a row for each pair of fields, with C_l at `MULTIPOLES`."""
    import pyccl

    values = PARAMETERS
    camb_options = {"halofit_version": "mead2020_feedback", "HMCode_logT_AGN": values["logT_AGN"], "kmax": 30}
    cosmology = pyccl.Cosmology(
        Omega_c=values["Omega_cdm"],
        Omega_b=values["Omega_b"],
        h=values["h"],
        n_s=values["n_s"],
        sigma8=values["sigma_8"],
        m_nu=0.06,
        mass_split="single",
        matter_power_spectrum="camb",
        extra_parameters={"camb": camb_options},
    )
    ones = np.ones(REDSHIFTS.size)
    tracers = {"K": pyccl.CMBLensingTracer(cosmology, z_source=1090)}
    for name in MOMENTS:
        counts = (REDSHIFTS, compute_galaxy_counts(name, values[f"shift_{name}"]))
        if KINDS[name] == "shear":
            alignments = values["A_IA"] * ((1 + REDSHIFTS) / 1.62) ** values["eta_IA"]
            tracers[name] = pyccl.WeakLensingTracer(cosmology, dndz=counts, ia_bias=(REDSHIFTS, alignments))
        else:
            tracers[name] = pyccl.NumberCountsTracer(
                cosmology,
                has_rsd=True,
                dndz=counts,
                bias=(REDSHIFTS, values[f"bias_{name}"] * ones),
                mag_bias=(REDSHIFTS, (values[f"magnification_{name}"] + 2) / 5 * ones),
            )
    print(f"# Computed by ccl_reference.py with pyccl {pyccl.__version__}")
    print("spectrum", *MULTIPOLES, sep=",")
    for first, second in combinations_with_replacement(KINDS, 2):
        options = {"l_limber": 300, "fkem_Nchi": 4000, "fkem_chi_min": 0.1} if first.startswith("D") else {}
        spectrum = pyccl.angular_cl(cosmology, tracers[first], tracers[second], MULTIPOLES, **options)
        gains = [1 + values.get(f"m_{name}", 0) for name in (first, second)]
        print(first + second, *(f"{value:.5e}" for value in np.prod(gains) * spectrum), sep=",")


if __name__ == "__main__":
    print_ccl_spectra()
