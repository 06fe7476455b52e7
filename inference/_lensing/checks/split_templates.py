"""Matched filters for the sky that remains in the difference of two splits that disagree."""

import numpy as np

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.misfit.field_forecast import FieldForecast, split_forecast

# Signal leakage is tested on modes with this many times the noise power, since splits may differ in depth.
_MIN_POWER_OVER_NOISE = 10.0
_GAIN_RING_COUNT = 3


class SplitTemplates:
    """The signal that a mismatch in gain, beam, pointing, polarisation angle or leakage leaves."""

    def __init__(self, forecast: Forecast) -> None:
        self._box, self._basis = forecast.box, forecast.basis
        self._fields = {each.field: each for each in split_forecast(forecast)}
        self._is_dominant = {
            letter: (forecast.observation.band > 0) & (field.variance > _MIN_POWER_OVER_NOISE * field.noise)
            for letter, field in self._fields.items()
        }
        self._is_used = np.any(list(self._is_dominant.values()), axis=0)

    def select_modes(self, modes: np.ndarray) -> np.ndarray:
        """Return the vector of a gap-filled map's modes that the filters apply to."""
        return np.concatenate([field.extract_modes(modes)[self._is_used] for field in self._fields.values()])

    def build_filters(self, modes: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Return labels, and filters of shape (labels, selected modes), from the `modes` of the map."""
        is_used = self._is_used
        filters = {}
        for letter, source in self._fields.items():
            if not self._is_dominant[letter].any():
                continue
            sky = np.conj(source.extract_modes(modes) * self._box.multiplicity) * self._is_dominant[letter]
            for label, responses in self._list_responses(source).items():
                filters[label] = np.concatenate(
                    [
                        (sky * responses.get(target.field, 0))[is_used] / target.noise[is_used]
                        for target in self._fields.values()
                    ]
                )
        return list(filters), np.array(list(filters.values())) if filters else np.zeros((0, 0))

    def _list_responses(self, source: FieldForecast) -> dict[str, dict[str, np.ndarray | float]]:
        """Return, for each mismatch by its label, the factor with which `source` enters each field."""
        box, basis, is_dominant = self._box, self._basis, self._is_dominant[source.field]
        edges = np.linspace(box.ell[is_dominant].min(), box.ell[is_dominant].max() + 1, _GAIN_RING_COUNT + 1)
        rings = np.digitize(box.ell, edges[1:])
        factors = {
            f"gain{source.location}, l {edges[ring]:.0f}-{edges[ring + 1]:.0f}": rings == ring
            for ring in np.unique(rings[is_dominant])
        }
        factors |= {f"shift in x{source.location}": 1j * box.lx, f"shift in y{source.location}": 1j * box.ly}
        responses: dict = {label: {source.field: factor} for label, factor in factors.items()}
        if source.field == "E":
            responses["polarisation angle"] = {"B": 1.0}
        if source.field == "T" and basis.is_polarised:
            patterns = {field: basis.embed_field(np.ones(box.ell.shape), field) for field in "EB"}
            for index, letter in enumerate("QU", 1):
                responses[f"leakage into {letter}"] = {field: each[index] for field, each in patterns.items()}
        return responses
