"""A running mean and variance, by Welford's method."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from skymuse.model._core.arguments import get_array_module


@dataclass
class Moments:
    """The elementwise moments of a sequence of arrays, in the dtype and on the device of those arrays.

    Attributes
    ----------
    count
        The number of arrays that have been added.
    mean
        Their mean.
    squares
        The sum of their squared deviations from `mean`.
    """

    count: int = 0
    mean: Any = field(default_factory=lambda: np.zeros(0))
    squares: Any = field(default_factory=lambda: np.zeros(0))

    def add(self, values: Any) -> None:
        """Add one array. The arithmetic is in place in NumPy, since maps may be large."""
        module = get_array_module(values)
        if not self.count:
            self.mean, self.squares = module.zeros_like(values), module.zeros_like(values)
        self.mean, self.squares = module.asarray(self.mean), module.asarray(self.squares)
        self.count += 1
        increment = values - self.mean
        increment /= self.count
        self.mean += increment
        increment *= increment
        increment *= self.count * (self.count - 1)
        self.squares += increment

    @property
    def std(self) -> np.ndarray:
        """The sample standard deviation."""
        return np.sqrt(np.asarray(self.squares) / max(self.count - 1, 1))
