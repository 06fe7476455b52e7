"""The cross-spectra with B, which vanish for a sky that has no preferred handedness or direction."""

from itertools import pairwise

import numpy as np

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.model._geometry.mode_matrices import invert_matrices, multiply_modes, transpose_matrices

_LEAKAGE_TEST = "leakage from T"
# Rings are logarithmic, since E and T dominate B at low multipoles.
_SPECTRUM_RING_COUNT, _LEAKAGE_RING_COUNT = 6, 3


class CrossSpectra:
    """The EB and TB spectra of a polarised map, and the correlation of T with the Q and U of its B modes.

    The map is inverse-variance filtered first, which removes the angle and leakage of `forecast`.
    It also removes from T the part that E predicts, so that a wrong angle shows in EB alone.

    Attributes
    ----------
    labels : dict of str to list of str
        The labels of each test's elements, by the test's name. A temperature map has no tests.
    """

    def __init__(self, forecast: Forecast) -> None:
        self._forecast = forecast
        basis, is_used = forecast.basis, forecast.observation.band > 0
        self._precision = invert_matrices(forecast.map_variance)
        variances = basis.extract_diagonal(forecast.sky_weight)
        self._normalisation = is_used / np.sqrt(np.where(variances > 0, variances, np.inf))
        # For each test, the field that is crossed with B, and each element's weights on the band's modes.
        self._tests: dict[str, tuple[str, dict[str, np.ndarray]]] = {}
        if basis.is_polarised:
            rings = self._build_rings(_SPECTRUM_RING_COUNT)
            self._tests = {f"{field}B": (field, rings) for field in basis.fields[-2::-1]}
        if basis.stokes == "TQU" and not forecast.model.is_spherical:
            patterns = dict(zip("QU", basis.embed_field(np.ones(is_used.shape), "B")[1:], strict=True))
            weights = {
                f"{letter}, {label}": ring * pattern[is_used]
                for letter, pattern in patterns.items()
                for label, ring in self._build_rings(_LEAKAGE_RING_COUNT).items()
            }
            self._tests[_LEAKAGE_TEST] = ("T", weights)
        self.labels = {name: list(weights) for name, (_, weights) in self._tests.items()}

    def measure_map(self, modes: np.ndarray) -> dict[str, np.ndarray]:
        """Return the elements of each test, from the modes of a gap-filled map."""
        forecast, basis = self._forecast, self._forecast.basis
        filtered = multiply_modes(
            transpose_matrices(forecast.transfer), multiply_modes(self._precision, modes)
        )
        whitened = self._normalisation * basis.to_fields(filtered)
        statistics = {}
        for name, (field, weights) in self._tests.items():
            pair = (basis.select_field(whitened, each) for each in (field, "B"))
            products = forecast.box.compute_cross_power(*pair)[forecast.observation.band > 0]
            statistics[name] = np.array([each @ products for each in weights.values()])
        return statistics

    def _build_rings(self, count: int) -> dict[str, np.ndarray]:
        """Return the weights of up to `count` rings that hold modes, by their labels."""
        box, observation = self._forecast.box, self._forecast.observation
        is_used = observation.band > 0
        edges = np.geomspace(observation.lmin, observation.lmax, count + 1)
        indices = np.digitize(box.ell[is_used], edges[1:-1])
        multiplicity = np.broadcast_to(box.multiplicity, is_used.shape)[is_used]
        return {
            f"l {low:.0f}-{high:.0f}": multiplicity * (indices == index)
            for index, (low, high) in enumerate(pairwise(edges))
            if index in indices
        }
