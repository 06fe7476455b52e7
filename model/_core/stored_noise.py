"""A survey's noise realisations, of which each simulation uses one."""

import numpy as np


class StoredNoise:
    """Noise maps along the first axis of `rows`, which is None for a model that draws its noise."""

    def __init__(self, rows: np.ndarray | None) -> None:
        self.rows = rows

    @property
    def count(self) -> float:
        """The number of realisations, which is infinite if the model draws its noise."""
        return np.inf if self.rows is None else len(self.rows)

    def check_count(self, sim_count: int) -> None:
        """Raise `ValueError` if `sim_count` simulations would reuse a realisation, and understate errors."""
        if sim_count > self.count:
            raise ValueError(
                f"{sim_count} simulations need as many noise realisations, but there are {self.count}: "
                "provide more realisations, use fewer simulations, or estimate the noise from splits"
            )

    def __getitem__(self, index: int | np.ndarray) -> np.ndarray | None:
        """Return the realisations at `index`, or None if the model draws its noise."""
        self.check_count(int(np.max(index)) + 1)
        return None if self.rows is None else self.rows[index]
