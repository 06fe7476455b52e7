"""The scores and matrices from which an estimate was computed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class ScoreRecord(NamedTuple):
    """The inputs of the MUSE equation at one expansion point.

    Attributes
    ----------
    names : tuple of str
        The fitted coordinates, which label the columns of `H`.
    score_names : tuple of str
        The coordinates that have a score, which label the rows of `H`.
    expansion_point : numpy.ndarray, shape (coordinates,)
        The point at which the scores were evaluated.
    data_score : numpy.ndarray, shape (scores,)
        The score of the data, up to a constant.
    simulated_scores : numpy.ndarray, shape (simulations, scores)
        The scores of the simulations, up to the same constant.
    J : numpy.ndarray, shape (scores, scores)
        The covariance of the simulated scores, after shrinkage.
    H : numpy.ndarray, shape (scores, coordinates)
        The derivative of the mean simulated score with respect to the simulations' parameters.
    shrinkage : float
        The weight of the shrinkage target in `J`, from 0 to 1.
    solver : str
        The name of the MAP solver.
    solver_settings : mapping
        The values that the solver chose, such as "hardening_slopes".
    """

    names: tuple[str, ...]
    score_names: tuple[str, ...]
    expansion_point: np.ndarray
    data_score: np.ndarray
    simulated_scores: np.ndarray
    J: np.ndarray
    H: np.ndarray
    shrinkage: float
    solver: str
    solver_settings: Mapping[str, Any] = {}
