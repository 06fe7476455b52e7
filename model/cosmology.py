"""Angular power spectra of flat LCDM, from CAMB."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from skymuse.model._core.arguments import convert_arguments
from skymuse.model._core.optional_imports import import_optional_dependency
from skymuse.model._cosmology.components import (
    CMB_LENSING_KINDS,
    GALAXY_KINDS,
    LENSED_KINDS,
    PRIMORDIAL_B,
    UNLENSED_KINDS,
    Component,
    ComponentPairs,
    list_components,
)
from skymuse.model._cosmology.parameters import (
    FEEDBACK,
    FEEDBACK_OPTIONS,
    PARAMETERS,
    PLANCK_2018,
    REPLACED_PARAMETERS,
    TENSOR_OPTIONS,
    TENSOR_PARAMETERS,
    TENSOR_RATIO,
    build_camb_arguments,
)
from skymuse.model._cosmology.spectra import assemble_cmb_spectra, select_cmb_pairs
from skymuse.model._galaxies.projection import MAX_WAVENUMBER
from skymuse.model._galaxies.spectra import GalaxySpectra
from skymuse.model._galaxies.systematics import build_nuisance_parameters

__all__ = ["Component", "Theory"]

# CAMB's spectra are accurate only up to this far below its lmax.
_LMAX_MARGIN = 300
# CAMB's lens_potential_accuracy sets the largest wavenumber. Its default is max(4, (lmax - 1500) / 500),
# which leaves PP 0.3% low at L = 3500. With lmax / 250 the truncation error is under 0.02%.
_MIN_LENSING_ACCURACY = 4.0
_LMAX_PER_LENSING_ACCURACY = 250
_CAMB_COLUMNS = ("tt", "ee", "bb", "te")


class TheoryTerms(NamedTuple):
    """The part of a theory that needs CAMB.

    Attributes
    ----------
    cmb_spectra : dict of str to numpy.ndarray, shape (lmax + 1,)
        The C_l that have no density or shear.
    galaxy_spectra : numpy.ndarray, shape (terms, terms, nodes), or None
        The spectra of the physical terms of the densities and shears, at a few multipoles.
    derived : dict of str to float
        S_8, Omega_m and sigma_8, if there is a density or a shear.
    """

    cmb_spectra: dict[str, np.ndarray]
    galaxy_spectra: np.ndarray | None
    derived: dict[str, float]


class Theory:
    """A function from the parameters of flat LCDM to the spectra that a likelihood needs.

    Call it with a dict of any of its `parameters`; the others take Planck 2018's values. It returns C_l by
    the name of the spectrum, each with shape (lmax + 1,), with the CMB's temperature and polarisation in uK.
    Calling it needs ``pip install 'skymuse[theory]'``.

    If `pairs` has a fit's BB, there is also the tensor-to-scalar ratio ``r``, which is 0 by default.
    Matter is non-linear, by HMcode 2016, or by HMcode 2020 with baryonic feedback if ``logT_AGN`` is given.

    A density D has a constant linear ``bias_D``, redshift-space distortions, and its convergence times
    ``magnification_D`` = 5 s - 2. A shear E has the factor 1 + ``m_E``, and non-linear alignments with the
    amplitude ``A_IA`` and the slope ``eta_IA`` about z = 0.62. ``shift_D`` and ``shift_E`` raise each n(z).
    In a call these systematic effects are absent by default, and `sample_cosmology` marginalises them.

    Parameters
    ----------
    pairs : mapping of str to (Component, Component)
        The two components of each spectrum, by its name: usually `Likelihood.pairs`.
    lmax : int
        The largest multipole: usually `Likelihood.lmax`.
    redshifts : mapping of str to array_like, optional
        For each density and shear E mode, by name: z at the bins' centres and dN/dz, with shape (2, rows).
    systematics : bool
        If False, `default_priors` is empty.

    Attributes
    ----------
    parameters : dict
        By name, each parameter's `default`, `lower_bound`, `upper_bound` and LaTeX `label`.
    default_priors : dict
        The NumPyro distribution of each systematic parameter, like those of DES Y3.

    Raises
    ------
    ValueError
        If a redshift distribution is missing or invalid, or a pair correlates the CMB's temperature or
        polarisation with galaxies or a convergence.

    Examples
    --------
    >>> temperature = Component("T", "temperature")
    >>> theory = Theory({"TT": (temperature, temperature)}, lmax=100)
    >>> theory.parameters["n_s"].default
    0.9660499
    """

    @convert_arguments
    def __init__(
        self,
        pairs: ComponentPairs,
        lmax: int,
        redshifts: Mapping[str, Any] | None = None,
        *,
        systematics: bool = True,
    ) -> None:
        self.pairs = pairs
        self.lmax = lmax
        for name, pair in pairs.items():
            kinds = {component.kind for component in pair}
            if kinds & {*GALAXY_KINDS, "convergence"} and not kinds <= {*GALAXY_KINDS, *CMB_LENSING_KINDS}:
                raise ValueError(
                    f"there is no theory for {name}, which correlates the CMB's temperature or "
                    "polarisation with galaxies or a convergence: select the spectra of only one of them"
                )
        self.galaxies = GalaxySpectra(pairs, lmax, redshifts or {})
        self._cmb_kinds = {component.kind for component in list_components(select_cmb_pairs(pairs))}
        self._tensor_parameters = TENSOR_PARAMETERS if PRIMORDIAL_B in list_components(pairs) else {}
        self._nuisances = build_nuisance_parameters(self.galaxies.terms)
        self.parameters = (
            PARAMETERS
            | self._tensor_parameters
            | {name: each.definition for name, each in self._nuisances.items()}
        )
        self.default_priors = {
            name: each.prior
            for name, each in self._nuisances.items()
            if systematics and each.prior is not None
        }

    def __call__(self, values: Mapping[str, float]) -> dict[str, np.ndarray]:
        """Compute the spectra.

        Parameters
        ----------
        values : mapping of str to float
            The parameters, by name. Only a galaxy bias has no default.

        Returns
        -------
        dict of str to numpy.ndarray, shape (lmax + 1,)
            C_l from l = 0 for every name in `pairs`, except a foreground's.

        Raises
        ------
        ValueError
            If `fill_defaults` rejects `values`, or CAMB fails.
        """
        return self.combine_terms(self.compute_terms(values), values)

    def compute_terms(self, values: Mapping[str, float]) -> TheoryTerms:
        """Run CAMB and the projections, which do not depend on the biases, m, ``A_IA`` or the magnifications.

        Parameters
        ----------
        values : mapping of str to float
            The parameters, by name.

        Returns
        -------
        TheoryTerms
            The argument of `combine_terms`. Its `derived` has S_8, Omega_m and sigma_8.

        Raises
        ------
        ValueError
            If `fill_defaults` rejects `values`, or CAMB fails.
        """
        camb = import_optional_dependency("camb", "theory")
        values = self.fill_defaults(values)
        try:
            results = self._run_camb(camb, values)
        except camb.CAMBError as error:
            raise ValueError(f"CAMB failed at {values}: narrow the priors. Its error was: {error}") from None
        unlensed_spectra, lensed_spectra = {}, {}
        options = {"lmax": self.lmax, "raw_cl": True}
        if self._cmb_kinds.intersection(UNLENSED_KINDS):
            table = results.get_unlensed_total_cls(**options, CMB_unit="muK")
            unlensed_spectra = dict(zip(_CAMB_COLUMNS, table.T, strict=True))
            unlensed_spectra["pp"] = results.get_lens_potential_cls(**options)[:, 0]
        if self._cmb_kinds.intersection(LENSED_KINDS):
            table = results.get_total_cls(**options, CMB_unit="muK")
            lensed_spectra = dict(zip(_CAMB_COLUMNS, table.T, strict=True))
        cmb_spectra = assemble_cmb_spectra(self.pairs, self.lmax, unlensed_spectra, lensed_spectra)
        if not self.galaxies.terms:
            return TheoryTerms(cmb_spectra, None, {})
        omega_m, sigma_8 = results.Params.omegam, results.get_sigmaR(8.0)[-1]
        derived = {"S_8": sigma_8 * (omega_m / 0.3) ** 0.5, "Omega_m": omega_m, "sigma_8": sigma_8}
        return TheoryTerms(cmb_spectra, self.galaxies.project_terms(results, values), derived)

    def combine_terms(self, terms: TheoryTerms, values: Mapping[str, float]) -> dict[str, np.ndarray]:
        """Weight the terms of each density and shear.

        Parameters
        ----------
        terms : TheoryTerms
            The result of `compute_terms`.
        values : mapping of str to float
            The biases, and any of m, ``A_IA`` and the magnifications, by name.

        Returns
        -------
        dict of str to numpy.ndarray, shape (lmax + 1,)
            C_l from l = 0 for every name in `pairs`, except a foreground's.
        """
        spectra = terms.cmb_spectra | self.galaxies.combine_terms(terms.galaxy_spectra, values)
        return {name: spectra[name] for name in self.pairs if name in spectra}

    def fill_defaults(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Add the default of every parameter that `values` does not determine.

        Parameters
        ----------
        values : mapping of str to object
            A value or a prior for some of `parameters`, by name.

        Returns
        -------
        dict
            The items of `values`, followed by the defaults.

        Raises
        ------
        ValueError
            If a name is unknown, a galaxy bias is missing, or both of two alternatives, such as logA and
            sigma_8, are given.
        """
        if TENSOR_RATIO in values and not self._tensor_parameters:
            raise ValueError(
                "r needs the BB bandpowers of a fit, among the selected spectra, and free of a foreground"
            )
        for name in values:
            if name not in self.parameters:
                raise ValueError(
                    f"unknown parameter {name!r}: the parameters are {', '.join(self.parameters)}"
                )
        for alternative, replaced in REPLACED_PARAMETERS.items():
            if alternative in values and replaced in values:
                raise ValueError(f"give either {replaced} or {alternative}, not both")
        for name, nuisance in self._nuisances.items():
            if nuisance.prior is None and name not in values:
                raise ValueError(f"the galaxy bias has no default: give {name} a value or a prior")
        determined = {REPLACED_PARAMETERS.get(name, name) for name in values}
        definitions = PLANCK_2018 | self._tensor_parameters
        defaults = {name: each.default for name, each in definitions.items() if name not in determined}
        return dict(values) | defaults

    @property
    def camb_options(self) -> dict[str, Any]:
        """The accuracy options of `camb.set_params`, none of them below CAMB's default."""
        lensing_accuracy = max(_MIN_LENSING_ACCURACY, self.lmax / _LMAX_PER_LENSING_ACCURACY)
        return {
            "lmax": self.lmax + _LMAX_MARGIN,
            "lens_potential_accuracy": lensing_accuracy,
            "kmax": max(2 * lensing_accuracy, MAX_WAVENUMBER if self.galaxies.terms else 0),
            "halofit_version": "mead2016",
        } | (TENSOR_OPTIONS if self._tensor_parameters else {})

    def _run_camb(self, camb: Any, values: Mapping[str, float]) -> Any:
        """Return a `camb.CAMBdata` with the power spectra, normalised to sigma_8 if `values` has it."""
        options = self.camb_options | (FEEDBACK_OPTIONS if FEEDBACK in values else {})
        settings = camb.set_params(**build_camb_arguments(values), **options)
        if self.galaxies.terms:
            settings.set_matter_power(self.galaxies.camb_redshifts, kmax=options["kmax"])
        settings.NonLinear = "NonLinear_both"
        settings.WantCls = settings.DoLensing = bool(self._cmb_kinds)
        results = camb.get_transfer_functions(settings, only_time_sources=True)
        if "sigma_8" in values:
            results.Params.InitPower.As *= (values["sigma_8"] / results.get_sigmaR(8.0)[-1]) ** 2
        results.power_spectra_from_transfer()
        return results
