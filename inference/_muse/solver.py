"""The interface of a MAP solver."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from skymuse.inference._problem.problem import Problem, Values
from skymuse.inference._runtime.memory import MemoryEstimate


class Solution(NamedTuple):
    """The score at the MAP (up to a constant), the MAP itself, and whether the solver converged."""

    score: Array
    latents: Values
    converged: Array


class Solver(ABC):
    """A MAP solver. Once tuned at a point, it applies one fixed function to real and simulated data."""

    name: str
    # The maximum distance from the last expansion point to the estimate, in Monte Carlo errors. It is never
    # over one standard deviation.
    linear_range: float

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @property
    @abstractmethod
    def memory_estimate(self) -> MemoryEstimate:
        """An upper estimate of the bytes for tuning, and for each simulation with its solve."""

    @property
    def checkpoint_inputs(self) -> dict[str, Any]:
        """The values that a checkpoint must match, besides the data and the parameters."""
        return {"solver": self.name}

    def improve_start(self, theta: np.ndarray, is_free: np.ndarray) -> np.ndarray:
        """Return a better starting point than `theta`, which differs only where `is_free`."""
        return theta

    def check_data(self, theta: np.ndarray, simulate: Callable[[int], Values]) -> None:  # noqa: B027
        """Raise if the data contradict the model. `simulate` maps an index to a simulation at `theta`."""

    @abstractmethod
    def tune(self, key: Array, theta: np.ndarray, max_concurrency: int = 1) -> Any:
        """Return the settings of `solve` at `theta`, with at most `max_concurrency` solves in progress."""

    @abstractmethod
    def solve(self, settings: Any, data: Values) -> Solution:
        """Return the solution for `data`, by a compiled function that is differentiable in them."""

    def choose_difference_steps(self, theta: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """Return the finite-difference steps for H, given each parameter's conditional error in `widths`."""
        return widths

    def choose_one_sided_steps(self, theta: np.ndarray) -> np.ndarray:
        """Return positive steps over which the mean score is known to be linear, or 0 where none is."""
        return np.zeros_like(theta)

    def export_settings(self, settings: Any) -> dict[str, Any]:
        """Return the JSON values in `settings` that a result stores, by name."""
        return {}

    def convert_latents_to_sites(self, settings: Any, latents: Values) -> Values:
        """Convert the `latents` of a solution to the values of the model's sites."""
        return latents
