"""Defaults and choices that models and engines share with the settings files. It must not import JAX."""

from typing import Final, Literal

ShapeName = Literal["fitted", "fixed"]
HardeningName = Literal["auto", "none", "source", "profile", "both"]
Stokes = Literal["T", "QU", "TQU"]
StokesFrame = Literal["north", "grid"]
StokesConvention = Literal["healpix", "iau"]
Kind = Literal["temperature", "polarisation", "density", "shear", "convergence"]
Convention = Literal["healpix", "iau", "east-north", "west-north"]

LMIN = 200.0
LMAX = 3000.0
APODISATION_DEG = 1.0
FOREGROUND_SHAPE: Final = "fitted"
HARDENING: Final = "auto"
# The steepest C_l of objects that hardening allows for is l to minus this power, as for resolved clusters.
MAX_HARDENING_SLOPE = 2.0
ALPHA_KNEE = -3.0
# The noise power of Q and of U, over that of T.
POLARISED_NOISE_RATIO = 2.0
POLARISATION_ANGLE_STD_DEG = 2.0
FLUX_CUT_MJY = 4.0
MASS_CUT_MSUN = 3e14

HMethod = Literal["finite-difference", "autodiff"]
AlmanacMethod = Literal["adapted", "microcanonical", "cholesky", "logarithm"]

SIMULATION_COUNT = 100
H_METHOD: Final = "finite-difference"
ALMANAC_METHOD: Final = "adapted"
ALMANAC_CHAIN_COUNT = 4
ALMANAC_MIN_ESS = 200.0
ALMANAC_MAX_DRAWS = 5000
COSMOLOGY_MIN_ESS = 1000.0
EstimatorName = Literal["MV", "TT", "TE", "EE", "EB", "TB"]
QUADRATIC_ESTIMATOR: Final = "MV"
