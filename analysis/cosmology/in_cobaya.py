"""The likelihood class that the `cobaya.yaml` of `skymuse export` names."""

from pathlib import Path
from typing import Any

import jax
from cobaya.likelihood import Likelihood

from skymuse.analysis._settings.cosmology import CosmologySettings
from skymuse.analysis.cosmology._problem import CosmologyProblem
from skymuse.model._cosmology.components import LENSED_KINDS, UNLENSED_KINDS, list_components
from skymuse.model._cosmology.parameters import CAMB_PARAMETERS
from skymuse.model._cosmology.spectra import assemble_cmb_spectra, select_cmb_pairs
from skymuse.model._galaxies.projection import MATTER_VARIABLES, MAX_WAVENUMBER

__all__ = ["Skymuse"]


class Skymuse(Likelihood):
    """A Cobaya likelihood of the results in a settings file of `skymuse cosmology`.

    Cobaya constructs it. The priors are Cobaya's, and those in the settings file are ignored.

    Parameters
    ----------
    info, name, timing, packages_path, initialize, standalone
        As in `cobaya.likelihood.Likelihood`.

    Attributes
    ----------
    settings : str
        The path of the settings file.
    """

    settings: str = ""

    @jax.enable_x64(True)
    def initialize(self) -> None:
        """Read the results."""
        problem = CosmologyProblem.from_settings(CosmologySettings.from_config(Path(self.settings)))
        self._likelihood = likelihood = problem.likelihood
        self._compiled_log_prob = jax.jit(likelihood.log_prob)
        self._kinds = {component.kind for component in list_components(select_cmb_pairs(likelihood.pairs))}
        self._galaxies = problem.theory.galaxies
        self._galaxy_parameters = [name for name in problem.theory.parameters if name not in CAMB_PARAMETERS]

    def get_can_support_params(self) -> list[str]:
        """List the parameters that the likelihood takes. All but the galaxy biases have defaults.

        Returns
        -------
        list of str
            The gains, the beam modes, and the galaxies' parameters other than the feedback.
        """
        return [*self._likelihood.nuisances, *self._galaxy_parameters]

    def get_requirements(self) -> dict[str, Any]:
        """List the quantities that Cobaya's theory code must compute.

        Returns
        -------
        dict
            Cobaya's options for each of "Cl", "unlensed_Cl", "Pk_grid" and "CAMBdata" that is needed.
        """
        lmax = self._likelihood.lmax
        requirements: dict[str, Any] = {}
        if self._kinds.intersection(UNLENSED_KINDS):
            requirements |= {"unlensed_Cl": dict.fromkeys(("tt", "te", "ee", "bb"), lmax), "Cl": {"pp": lmax}}
        if self._kinds.intersection(LENSED_KINDS):
            requirements["Cl"] = dict.fromkeys(("tt", "te", "ee", "bb", "pp"), lmax)
        if self._galaxies.terms:
            # The request for Pk_grid sets the redshifts and wavenumbers that CAMBdata holds.
            requirements["CAMBdata"] = None
            requirements["Pk_grid"] = {
                "z": self._galaxies.camb_redshifts,
                "k_max": MAX_WAVENUMBER,
                "nonlinear": True,
                "vars_pairs": [(variable, variable) for variable in MATTER_VARIABLES],
            }
        return requirements

    @jax.enable_x64(True)
    def logp(self, **values: Any) -> float:
        """Compute the log-likelihood of the theory code's current spectra.

        Parameters
        ----------
        **values : float
            Those of `get_can_support_params`, by name.

        Returns
        -------
        float
            The log-likelihood, up to a constant.
        """
        pairs, lmax = self._likelihood.pairs, self._likelihood.lmax
        unlensed_spectra, lensed_spectra = {}, {}
        if self._kinds:
            lensed_spectra = self.provider.get_Cl(ell_factor=False)
        if self._kinds.intersection(UNLENSED_KINDS):
            unlensed_spectra = self.provider.get_unlensed_Cl(ell_factor=False) | {"pp": lensed_spectra["pp"]}
        spectra = assemble_cmb_spectra(pairs, lmax, unlensed_spectra, lensed_spectra)
        if self._galaxies.terms:
            term_spectra = self._galaxies.project_terms(self.provider.get_CAMBdata(), values)
            spectra |= self._galaxies.combine_terms(term_spectra, values)
        nuisances = {name: values[name] for name in self._likelihood.nuisances if name in values}
        return float(self._compiled_log_prob(spectra, nuisances))
