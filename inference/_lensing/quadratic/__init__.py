"""The quadratic estimators of lensing (Hu and Okamoto 2002), as a baseline for MUSE."""

from skymuse.inference._lensing.quadratic.calibration import QuadraticResult
from skymuse.inference._lensing.quadratic.estimator import QuadraticEstimator

__all__ = ["QuadraticEstimator", "QuadraticResult"]
