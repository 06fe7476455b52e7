"""Hamiltonian Monte Carlo: samplers, trajectories and the convergence loop."""

from skymuse.inference._hmc.chains import Chains
from skymuse.inference._hmc.sampler import HMC

__all__ = ["HMC", "Chains"]
