"""The hyperparameters of a flow, and the stored form of its layers."""

from dataclasses import asdict, dataclass
from typing import Any

from skymuse.model._core.arguments import convert_fields

# One bijection, as {kind: {array name: array}}. Stages are listed from the samples to the standard normal.
type Stage = dict[str, dict[str, Any]]


@convert_fields
@dataclass(frozen=True)
class Architecture:
    """The hyperparameters of one flow.

    Parameters
    ----------
    layers : int
        The maximum number of pairs of a linear layer and a spline layer.
    knots : int
        The number of knots of each spline.
    parents : int
        The maximum number of earlier columns on which each spline is conditioned.
    width : int
        The number of units in each of the two hidden layers of a spline's network.
    learning_rate : float
        AdamW's initial learning rate, which decays to zero.
    epochs : int
        The length of training. An epoch is as many draws as the effective sample size, up to 30,000.

    Raises
    ------
    ValueError
        If a value is not positive.

    Examples
    --------
    >>> Architecture(layers=2).knots
    6
    """

    layers: int = 1
    knots: int = 6
    parents: int = 6
    width: int = 24
    learning_rate: float = 0.015
    epochs: int = 12

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not value > 0:
                raise ValueError(f"{name} must be positive, got {value}")
