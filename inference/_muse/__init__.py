"""MUSE: estimation of a hierarchical model's parameters from the scores of data and simulations."""

from skymuse.inference._muse.coverage import Coverage, coverage
from skymuse.inference._muse.errors import NotConvergedError
from skymuse.inference._muse.expansion import Expansion
from skymuse.inference._muse.handler import MUSE
from skymuse.inference._muse.result import Result

__all__ = ["MUSE", "Coverage", "Expansion", "NotConvergedError", "Result", "coverage"]
