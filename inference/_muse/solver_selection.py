"""Selection of a MAP solver, by the distribution of a model's observed site."""

import logging
from functools import singledispatch

from numpyro.distributions import Distribution

from skymuse.inference._muse.general_solver import GeneralSolver
from skymuse.inference._muse.solver import Solver
from skymuse.inference._problem.problem import Problem
from skymuse.inference._problem.sites import UnsuitableModelError


@singledispatch
def build_solver(distribution: Distribution, problem: Problem) -> Solver:
    """Return the general solver. A model with a faster one registers it for its observed distribution."""
    return GeneralSolver(problem)


def select_solver(problem: Problem) -> Solver:
    """Return the solver that is registered for the problem, or the general one if that does not apply."""
    try:
        return build_solver(problem.sites[problem.roles.data[0]].distribution, problem)
    except UnsuitableModelError as reason:
        logging.getLogger("skymuse").warning("Using the general, slower solver, because %s.", reason)
        return GeneralSolver(problem)
