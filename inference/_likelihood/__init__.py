"""Likelihoods of theory spectra given measured spectra, and the sampling of cosmological parameters."""

from skymuse.inference._likelihood.bandpowers import Bandpowers
from skymuse.inference._likelihood.from_chains import chain_bandpowers
from skymuse.inference._likelihood.from_fit import fit_bandpowers
from skymuse.inference._likelihood.from_flow import FlowBandpowers, flow_bandpowers
from skymuse.inference._likelihood.from_sphere import sphere_bandpowers
from skymuse.inference._likelihood.joint import Likelihood
from skymuse.inference._likelihood.sampling import CosmologyPosterior, sample_cosmology

__all__ = [
    "Bandpowers",
    "CosmologyPosterior",
    "FlowBandpowers",
    "Likelihood",
    "chain_bandpowers",
    "fit_bandpowers",
    "flow_bandpowers",
    "sample_cosmology",
    "sphere_bandpowers",
]
