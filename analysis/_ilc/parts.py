"""The separate ILCs of temperature and of polarisation, and the response of the map that holds both."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skymuse.analysis._ilc.bands import Bands
from skymuse.model import MapResponse


class IlcPart(NamedTuple):
    """The ILC of the temperature, or of Q and U together.

    Attributes
    ----------
    stokes
        "T" or "QU".
    response
        Its `weights`, `noise` and `foreground` are this part's, for either value of `stokes`.
    spectra
        The bands' beam-deconvolved C_l in uK^2 sr, of shape (bands, bands, multipoles).
    """

    stokes: str
    bands: Bands
    response: MapResponse
    spectra: np.ndarray

    @property
    def label(self) -> str:
        """The Stokes parameters, for messages and plots."""
        return " and ".join(self.stokes)


def merge_responses(parts: Sequence[IlcPart]) -> MapResponse:
    """Return the response of the map that holds `parts`, which have the same transfer function."""
    first, last = parts[0].response, parts[-1].response
    if parts[-1].stokes == "T":
        return first
    if parts[0].stokes == "QU":
        first = replace(first, weights=first.weights[:0], noise=None, foreground=None)
    foreground = last.foreground if last.foreground is not None and last.foreground.any() else None
    return replace(first, weights_pol=last.weights, noise_pol=last.noise, foreground_pol=foreground)
