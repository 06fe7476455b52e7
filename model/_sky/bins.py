"""The multipole bins of the standard spectra."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from skymuse.model._core.arguments import convert_real_array

# Above this multipole the damping tail shares one amplitude, since its shape separates it from foregrounds.
_TAIL_START = 2000
_FOREGROUND_START = 3000
# A map with fewer multipoles measures lensing too poorly for narrow bins.
_MIN_FINE_LENSING_LMAX = 1500
# The limit for each spectrum. Doohan et al. have 56 TT bins.
MAX_BIN_COUNT = 500


def check_edges(edges: Sequence[float], name: str) -> tuple[float, ...]:
    """Return the bin edges of the spectrum `name` as floats, if they increase and are not too many."""
    values = convert_real_array(edges, f"the {name} edges")
    if values.size > MAX_BIN_COUNT + 1:
        raise ValueError(f"{values.size - 1} {name} bins are over the limit of {MAX_BIN_COUNT}")
    if values.ndim != 1 or values.size < 2 or not np.all(np.diff(values) > 0):
        raise ValueError(f"{name} bins need two or more increasing edges, not {values.tolist()}")
    return tuple(values.tolist())


def format_bin_labels(edges: Sequence[float]) -> list[str]:
    """Return a label such as "200-400" for each bin."""
    return [f"{low:.0f}-{high:.0f}" for low, high in pairwise(edges)]


@dataclass(frozen=True)
class Bins:
    """The bin edges of each spectrum. The outer bins extend over all lower and higher multipoles.

    Parameters
    ----------
    tt, pp, fg : sequence of float
        Increasing multipoles, for up to 500 bins each.
    ee, te, bb : sequence of float, optional
        Those of a polarised model. By default EE and TE have the bins of TT, and BB has one bin.

    Raises
    ------
    ValueError
        If any edges do not increase, or are too many.

    Examples
    --------
    >>> Bins(tt=(200, 1500, 3000), pp=(100, 3000), fg=(200, 3000)).labels("tt")
    ['200-1500', '1500-3000']
    """

    tt: Sequence[float]
    pp: Sequence[float]
    fg: Sequence[float]
    ee: Sequence[float] | None = None
    te: Sequence[float] | None = None
    bb: Sequence[float] | None = None

    def __post_init__(self) -> None:
        for name in vars(self):
            check_edges(self._get_edges(name), name.upper())

    @classmethod
    def for_area(cls, area_deg2: float, lmin: float, lmax: float) -> "Bins":
        """Choose bins that a map constrains at a noise level of about 4 uK-arcmin.

        Parameters
        ----------
        area_deg2 : float
            The unmasked area, in square degrees.
        lmin, lmax : float
            The range of the map's multipoles that is fitted.

        Returns
        -------
        Bins
            Narrower bins for a larger area.
        """
        width = float(np.clip(50 * np.round(4 * np.sqrt(90 / area_deg2)), 50, 1000))
        inner = list(np.arange(lmin + width, _TAIL_START + 1, width))
        if area_deg2 > 700:
            inner += list(np.arange(_TAIL_START + 100, 2401, 100.0))
        # The tail keeps a fifth of the range even when lmax is low.
        tt = [lmin, *(edge for edge in inner if lmin < edge <= lmax - (lmax - lmin) / 5), lmax]
        if area_deg2 < 25:
            pp = [100, 3000]
        elif area_deg2 < 60:
            pp = [100, 400, 3000]
        elif area_deg2 < 200:
            pp = [100, 300, 600, 3000]
        elif area_deg2 < 700:
            pp = [100, 200, 300, 450, 700, 3000]
        else:
            pp = [100, 150, 200, 275, 375, 500, 650, 850, 1200, 3000]
        # Once the foreground outweighs the CMB, its own shape is measured and need not be assumed.
        fg = [lmin, *(edge for edge in np.arange(_FOREGROUND_START, lmax - 250, 500) if edge > lmin), lmax]
        return cls(*(tuple(map(float, edges)) for edges in (tt, pp, fg)))

    @classmethod
    def for_sphere(cls, area_deg2: float, lmin: float, lmax: float) -> "Bins":
        """Choose the bins of a fit on the curved sky.

        Parameters
        ----------
        area_deg2 : float
            The unmasked area, in square degrees.
        lmin, lmax : float
            The range of the map's multipoles that is fitted.

        Returns
        -------
        Bins
            Those of `for_area`, with PP from L = 2 to `lmax`, and in fewer bins if `lmax` is low.
        """
        bins = cls.for_area(area_deg2, lmin, lmax)
        inner = list(bins.pp[1:-1])
        if area_deg2 > 700:
            inner = [40.0, 100.0, *(inner if lmax >= _MIN_FINE_LENSING_LMAX else inner[1::2])]
        return replace(bins, pp=(2.0, *(edge for edge in inner if edge < 0.6 * lmax), float(lmax)))

    @classmethod
    def paper(cls, lmin: float = 200, lmax: float = 3000) -> "Bins":
        """Build the bins of Doohan et al., which leave TT and FG nearly degenerate.

        Parameters
        ----------
        lmin, lmax : float
            The range of the map's multipoles that is fitted.

        Returns
        -------
        Bins
            TT bins of width 50, 12 logarithmic PP bins, and FG bins of width 200 above l = 1800.
        """
        foreground = [edge for edge in np.arange(1800.0, lmax, 200) if edge > lmin]
        return cls(
            (*np.arange(float(lmin), lmax, 50).tolist(), float(lmax)),
            tuple(np.geomspace(100, 3000, 13).tolist()),
            tuple(map(float, (lmin, *foreground, lmax))),
        )

    def edges(self, spectrum: str) -> np.ndarray:
        """Get one spectrum's bin edges.

        Parameters
        ----------
        spectrum : {"tt", "pp", "fg", "ee", "te", "bb"}
            Which spectrum.

        Returns
        -------
        numpy.ndarray, shape (bins + 1,)
            The edges, as floats.
        """
        return np.asarray(self._get_edges(spectrum), float)

    def labels(self, spectrum: str) -> list[str]:
        """Get one spectrum's bin labels.

        Parameters
        ----------
        spectrum : {"tt", "pp", "fg", "ee", "te", "bb"}
            Which spectrum.

        Returns
        -------
        list of str
            A label such as "200-400" for each bin.
        """
        return format_bin_labels(self._get_edges(spectrum))

    def _get_edges(self, spectrum: str) -> Sequence[float]:
        edges = getattr(self, spectrum)
        if edges is not None or spectrum not in ("ee", "te", "bb"):
            return edges
        return (self.tt[0], self.tt[-1]) if spectrum == "bb" else self.tt
