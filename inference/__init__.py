"""Inference methods: MUSE, HMC, Almanac, the quadratic estimator, flows and likelihoods."""

from skymuse.inference._almanac import Almanac, SpherePosterior
from skymuse.inference._flows import Architecture, Flow, check_flow, fit_flow, reduce_chain, search_flows
from skymuse.inference._hmc import HMC, Chains
from skymuse.inference._lensing.bands.solver import MultiBandSolver
from skymuse.inference._lensing.checks import NullTests, compare_fits, mock_bias
from skymuse.inference._lensing.misfit.consistency import MisfitError
from skymuse.inference._lensing.non_gaussian import non_gaussian_foregrounds
from skymuse.inference._lensing.quadratic import QuadraticEstimator
from skymuse.inference._lensing.sampling.target import whitened
from skymuse.inference._lensing.solver.data_space import DataSpaceSolver
from skymuse.inference._likelihood import (
    Bandpowers,
    Likelihood,
    chain_bandpowers,
    fit_bandpowers,
    flow_bandpowers,
    sample_cosmology,
    sphere_bandpowers,
)
from skymuse.inference._likelihood.convergence_pairs import ConvergencePairs
from skymuse.inference._likelihood.cross_spectra import CrossSpectra
from skymuse.inference._likelihood.from_tracers import cross_correlate
from skymuse.inference._likelihood.survey_forecast import SurveyForecast, forecast_survey
from skymuse.inference._likelihood.tracer import Tracer
from skymuse.inference._muse import (
    MUSE,
    Coverage,
    Expansion,
    NotConvergedError,
    Result,
    coverage,
)
from skymuse.inference._muse.general_solver import GeneralSolver
from skymuse.inference._problem.sites import ModelError
from skymuse.inference._storage.checkpoint_store import CheckpointError

__all__ = [
    "HMC",
    "MUSE",
    "Almanac",
    "Architecture",
    "Bandpowers",
    "Chains",
    "CheckpointError",
    "ConvergencePairs",
    "Coverage",
    "CrossSpectra",
    "DataSpaceSolver",
    "Expansion",
    "Flow",
    "GeneralSolver",
    "Likelihood",
    "MisfitError",
    "ModelError",
    "MultiBandSolver",
    "NotConvergedError",
    "NullTests",
    "QuadraticEstimator",
    "Result",
    "SpherePosterior",
    "SurveyForecast",
    "Tracer",
    "chain_bandpowers",
    "check_flow",
    "compare_fits",
    "coverage",
    "cross_correlate",
    "fit_bandpowers",
    "fit_flow",
    "flow_bandpowers",
    "forecast_survey",
    "mock_bias",
    "non_gaussian_foregrounds",
    "reduce_chain",
    "sample_cosmology",
    "search_flows",
    "sphere_bandpowers",
    "whitened",
]
