"""Reference spectra from direct calls of CAMB and from projection integrals, independent of `Theory`."""

import logging
from functools import cache
from unittest.mock import patch

import camb
import numpy as np
from scipy.special import spherical_jn

REDSHIFTS = np.linspace(0, 3, 151)
PLANCK_ARGUMENTS = {
    "H0": 67.32117,
    "ombh2": 0.0223828,
    "omch2": 0.1201075,
    "tau": 0.05430842,
    "As": 2.100549e-9,
    "ns": 0.9660499,
    "mnu": 0.06,
    "halofit_version": "mead2016",
}


def compute_galaxy_counts(mean_redshift):
    """Return a Gaussian n(z) of width 0.2 at `REDSHIFTS`."""
    return np.exp(-(((REDSHIFTS - mean_redshift) / 0.2) ** 2) / 2)


def write_redshifts(path, mean_redshift):
    """Write the table of `compute_galaxy_counts`."""
    np.savetxt(path, np.column_stack([REDSHIFTS, compute_galaxy_counts(mean_redshift)]), header="z n")


def build_camb_parameters(**overrides):
    """Return CAMB's parameters for Planck 2018's best fit, with `overrides`."""
    return camb.set_params(**PLANCK_ARGUMENTS | overrides)


def compute_cmb_spectra(lmax, **overrides):
    """Return the unlensed TT, PP, and the lensed TT, EE, BB and TE as four columns."""
    parameters = build_camb_parameters(lmax=lmax + 500, **{"lens_potential_accuracy": 8} | overrides)
    tables = camb.get_results(parameters).get_cmb_power_spectra(lmax=lmax, CMB_unit="muK", raw_cl=True)
    return tables["unlensed_scalar"][:, 0], tables["lens_potential"][:, 0], tables["lensed_scalar"]


def compute_limber_spectra(lmax, mean_redshifts, biases=(None, None), sigma_8=None, **overrides):
    """Return C_l of shape (lmax + 1, fields, fields). A field is a density if it has a bias, else a shear."""
    parameters = build_camb_parameters(**overrides)
    if sigma_8 is not None:
        parameters.set_matter_power(redshifts=[0.0], kmax=2)
        parameters.InitPower.As *= (sigma_8 / camb.get_results(parameters).get_sigma8_0()) ** 2
    matter_power = camb.get_matter_power_interpolator(
        parameters, zmax=3.1, kmax=20, hubble_units=False, k_hunit=False, extrap_kmax=1e4
    )
    background = camb.get_background(parameters)
    z = np.linspace(0.005, 3, 600)
    ell = np.arange(lmax + 1.0)
    distance = background.comoving_radial_distance(z)
    hubble_rate = background.h_of_z(z)
    shear_factor = np.sqrt(np.abs((ell + 2) * (ell + 1) * ell * (ell - 1))) / (ell + 0.5) ** 2
    kernels = []
    for mean_redshift, bias in zip(mean_redshifts, biases, strict=True):
        density = np.interp(z, REDSHIFTS, compute_galaxy_counts(mean_redshift))
        density /= np.trapezoid(density, z)
        if bias is None:
            efficiency = np.trapezoid(density * np.maximum(1 - distance[:, None] / distance, 0), z)
            lensing = 1.5 * parameters.omegam * background.h_of_z(0) ** 2 * (1 + z) * distance * efficiency
            kernels.append(np.outer(shear_factor, lensing))
        else:
            kernels.append(np.outer(np.ones_like(ell), bias * density * hubble_rate))
    weights = matter_power.P(z, (ell[:, None] + 0.5) / distance, grid=False) / distance**2 / hubble_rate
    return np.trapezoid(np.einsum("alz,blz,lz->labz", kernels, kernels, weights), z)


@cache
def compute_matter_powers():
    """Return the background, and P(z, k) of the galaxies' matter (no neutrinos) and of all matter."""
    parameters = build_camb_parameters(
        redshifts=np.linspace(3, 0, 31), kmax=50, nonlinear=True, WantCls=False
    )
    results = camb.get_results(parameters)
    options = {"hubble_units": False, "k_hunit": False, "extrap_kmax": 1e7}
    return results, *(
        results.get_matter_power_interpolator(var1=name, var2=name, **options).P
        for name in ("delta_nonu", "delta_tot")
    )


def integrate_galaxy_spectra(ell, density, min_redshift, max_redshift, bias, use_limber):
    """Return DD, DE and EE at one multipole, for n(z) = density(z) between two redshifts.

    Without Limber's approximation, this sums the Bessel functions directly, with redshift-space distortions.
    """
    results, galaxy_power, matter_power = compute_matter_powers()
    edges = np.unique([np.linspace(0, min_redshift, 500), np.linspace(min_redshift, max_redshift, 500)])
    z = (edges[:-1] + edges[1:]) / 2
    distance_edges = results.comoving_radial_distance(edges)
    distance = (distance_edges[:-1] + distance_edges[1:]) / 2
    widths = np.diff(distance_edges)
    fractions = np.where(z > min_redshift, density(z) * np.diff(edges), 0)
    fractions /= fractions.sum()
    matter_density = results.Params.omegam * results.h_of_z(0) ** 2
    efficiency = np.maximum(1 - distance[:, None] / distance, 0) @ fractions
    spin_factor = np.sqrt((ell + 2.0) * (ell + 1) * ell * (ell - 1))
    lensing = spin_factor * 1.5 * matter_density * (1 + z) * distance * efficiency * widths
    k = (ell + 0.5) / distance
    clustering = bias * fractions * np.sqrt(galaxy_power(z, k, grid=False))
    shear = lensing / (ell + 0.5) ** 2 * np.sqrt(matter_power(z, k, grid=False))
    limber_terms = np.array([clustering**2, clustering * shear, shear**2]) / (distance**2 * widths)
    if use_limber:
        return limber_terms.sum(axis=1)

    # Wavenumbers above the last of the direct sum keep Limber's approximation.
    wavenumbers = np.arange(ell / 2, ell + 1200, 0.7) / distance[-1]
    remainder = limber_terms @ (k > wavenumbers[-1])
    x = np.arange(0.01, ell + 1201, 0.02)
    bessel = spherical_jn(ell, x)
    second_derivative = (ell * (ell + 1) / x**2 - 1) * bessel - 2 / x * spherical_jn(ell, x, derivative=True)
    index = (distance[:, None] * wavenumbers / 0.02).astype(int)
    growth_rate = (matter_density * (1 + z) ** 3 / results.h_of_z(z) ** 2)[:, None] ** 0.55
    clustering = fractions @ (
        np.sqrt(galaxy_power(z, wavenumbers))
        * (bias * bessel[index] - growth_rate * second_derivative[index])
    )
    shear = lensing @ (np.sqrt(matter_power(z, wavenumbers)) * (bessel / x**2)[index])
    weights = 2 / np.pi * wavenumbers**2 * (wavenumbers[1] - wavenumbers[0])
    return np.array([clustering**2, clustering * shear, shear**2]) @ weights + remainder


def compute_cobaya_log_likelihood(export_directory, **point):
    """Evaluate in Cobaya the likelihood that `skymuse export` wrote in `export_directory`."""
    from cobaya.model import get_model

    input_path = str(export_directory / "cobaya.yaml")
    # Cobaya replaces the root logger's handlers, which later tests need.
    with (
        patch.object(logging.getLogger(), "handlers", []),
        get_model(input_path, stop_at_error=True, debug=logging.WARNING) as model,
    ):
        return model.loglike(point, return_derived=False)
