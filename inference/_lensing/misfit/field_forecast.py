"""The forecast of one of a map's fields T, E and B, as scalars."""

from typing import Any

import numpy as np

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.model._geometry.mode_matrices import (
    is_matrix,
    multiply_matrices,
    multiply_modes,
    transform_covariance,
)
from skymuse.model._sky.spectra import POTENTIAL


class FieldForecast:
    """The part of `forecast` that describes `field`. Arrays are on the modes of the model's box.

    The forecast's polarisation angle and leakage are removed, so that B holds no power from E or T.

    Attributes
    ----------
    label : str
        The field's letter, or nothing if the map has only a temperature.
    variance, noise : numpy.ndarray
        The variance of the field in the map, and that of its noise.
    gain : numpy.ndarray
        The fraction of its power in the sky that the map retains in the same field.
    components : dict of str to SkyComponent
        Those that emit in this field.
    """

    def __init__(self, forecast: Forecast, field: str) -> None:
        self.forecast, self.field = forecast, field
        self.label = field if forecast.basis.is_polarised else ""
        self._unmixing: Any = 1.0
        if is_matrix(forecast.transfer):
            self._unmixing = np.linalg.inv(extract_mixing_matrix(forecast))[..., None, None]
        self.variance = self.extract_variance(transform_covariance(self._unmixing, forecast.map_variance))
        self.noise = forecast.basis.select_field(forecast.observation.noise, field)
        self.gain = self.extract_variance(multiply_matrices(self._unmixing, forecast.transfer)) ** 2
        self.components = {
            name: component
            for name, component in forecast.model.components.items()
            if name != POTENTIAL and component.field_pair == 2 * field
        }

    @property
    def location(self) -> str:
        """A phrase such as " in B" for messages, which is empty if the map has only a temperature."""
        return self.label and f" in {self.label}"

    def extract_variance(self, matrix: np.ndarray) -> np.ndarray:
        """Return this field's diagonal element of a matrix between Stokes parameters."""
        return self.forecast.basis.extract_variance(matrix, 2 * self.field)

    def extract_modes(self, modes: np.ndarray) -> np.ndarray:
        """Return this field's modes, from those of the Stokes parameters."""
        basis = self.forecast.basis
        return basis.select_field(basis.to_fields(multiply_modes(self._unmixing, modes)), self.field)


def extract_mixing_matrix(forecast: Forecast) -> np.ndarray:
    """Return the rotation and leakage in the transfer function, as one matrix between Stokes parameters."""
    if not is_matrix(forecast.transfer):
        return np.eye(len(forecast.basis.stokes))
    matrix = forecast.transfer[..., forecast.observation.band > 0].mean(axis=-1)
    matrix[:, :-2] /= np.diag(matrix)[:-2]
    matrix[:, -2:] /= np.sqrt(np.abs(np.linalg.det(matrix[-2:, -2:])))
    return matrix


def split_forecast(forecast: Forecast) -> list[FieldForecast]:
    """Return the forecast of each of the map's fields."""
    return [FieldForecast(forecast, field) for field in forecast.basis.fields]
