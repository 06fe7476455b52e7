"""A fit's convergence map, with the reconstructed and the input convergence of its simulations."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from skymuse.inference._likelihood.normalisation import NormalisationError
from skymuse.inference._storage.formats import Format
from skymuse.model import FlatSky, HealpixSky, ProjectedSky

FORMAT = Format("convergence pairs", 1)
MIN_PAIR_COUNT = 10
_ARRAY_NAMES = ("estimate", "window", "reconstructed", "true", "measured_ranges")
_HEADER_NAMES = ("is_periodic", "is_curved", "map_digest", "footprint", "stokes")
_EXACT_NORMALISATION = NormalisationError(np.zeros(1), np.zeros(1), np.zeros((1, 1)))


@dataclass(frozen=True, eq=False)
class ConvergencePairs:
    """All that `cross_correlate` needs from a fit. Get it from `ConvergenceCalibration.build_pairs`.

    Attributes
    ----------
    grid : FlatSky, HealpixSky or ProjectedSky
        The pixels of the maps, which are point samples.
    estimate : numpy.ndarray, shape grid.shape
        The data's convergence, minus its mean field and divided by its response.
    window : numpy.ndarray, shape grid.shape
        The pixel weights under which it has unit response.
    reconstructed, true : numpy.ndarray, shape (simulations, *grid.shape)
        The same estimate for each simulation, with the mean field of the others, and its input convergence.
    measured_ranges : numpy.ndarray, shape (ranges, 2)
        The lower and upper edges of the ranges of L that `estimate` includes.
    is_periodic : bool
        Whether opposite edges of the map join.
    is_curved : bool
        Whether the map is of the sphere, so that a flat grid's wavenumber is L + 1/2.
    map_digest, footprint, stokes : str
        The digests of the fitted map and of its grid, and its Stokes parameters. With these
        `skymuse cosmology` detects a repeated sky.
    normalisation : tuple of numpy.ndarray, optional
        Multipoles L, and the mean and covariance at them of the log of the data's response over that of the
        simulations, from the fit's CMB spectra. By default the two responses are equal.

    Raises
    ------
    ValueError
        If the shapes are inconsistent, a value is not finite, or there are under 10 simulations.
    """

    grid: Any
    estimate: np.ndarray
    window: np.ndarray
    reconstructed: np.ndarray
    true: np.ndarray
    measured_ranges: np.ndarray
    is_periodic: bool = False
    is_curved: bool = False
    map_digest: str = ""
    footprint: str = ""
    stokes: str = ""
    normalisation: NormalisationError = _EXACT_NORMALISATION

    def __post_init__(self) -> None:
        shape, count = self.grid.shape, len(self.true)
        shapes = {
            "estimate": shape,
            "window": shape,
            "reconstructed": (count, *shape),
            "true": (count, *shape),
        }
        for name, expected in shapes.items():
            values = getattr(self, name)
            if np.shape(values) != expected or not np.isfinite(values).all():
                raise ValueError(
                    f"{name} must be finite, with shape {expected}, got shape {np.shape(values)}"
                )
        if count < MIN_PAIR_COUNT:
            raise ValueError(f"a normalisation needs at least {MIN_PAIR_COUNT} simulations, got {count}")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read the kappa_pairs.npz of `skymuse fit --save-pairs`.

        Parameters
        ----------
        path : str or os.PathLike
            The file.

        Returns
        -------
        ConvergencePairs
            Its maps.
        """
        from astropy.io.fits import Header
        from astropy.wcs import WCS

        header, arrays = FORMAT.load_arrays(Path(path))
        wcs = WCS(Header.fromstring(header["wcs"]), fix=False) if header["wcs"] else None
        shape: Any = arrays["window"].shape
        grid: Any
        if "nside" in header:
            grid = HealpixSky(header["nside"], header["frame"])
        else:
            grid = (
                FlatSky(shape, header["pixel_arcmin"], wcs) if header["is_flat"] else ProjectedSky(shape, wcs)
            )
        attributes: dict[str, Any] = {key: header[key] for key in _HEADER_NAMES} | arrays
        normalisation = NormalisationError._make(map(np.array, header["normalisation"]))
        return cls(grid, **attributes, normalisation=normalisation)

    def to_bytes(self) -> bytes:
        """Render the file that `load` reads.

        Returns
        -------
        bytes
            A NumPy archive with each array under the name of its attribute, and a JSON ``header``.
        """
        grid = self.grid
        header = {
            "wcs": grid.wcs.to_header_string(relax=True) if grid.wcs else "",
            "is_flat": isinstance(grid, FlatSky),
            "pixel_arcmin": list(map(float, grid.pixel_arcmin)),
            "normalisation": [each.tolist() for each in self.normalisation],
        } | {name: np.asarray(getattr(self, name)).item() for name in _HEADER_NAMES}
        if isinstance(grid, HealpixSky):
            header |= {"nside": grid.nside, "frame": grid.frame}
        return FORMAT.render_arrays(header, {name: getattr(self, name) for name in _ARRAY_NAMES})
