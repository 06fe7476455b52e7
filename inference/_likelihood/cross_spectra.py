"""The cross-spectra of a convergence with its tracers, as a table, as bandpowers and as a file."""

from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from skymuse.inference._likelihood.bandpowers import Bandpowers
from skymuse.inference._likelihood.tables import MAX_RELATIVE_ERROR, build_bandpower_table
from skymuse.inference._likelihood.windows import Windows
from skymuse.inference._storage.formats import Format
from skymuse.model._cosmology.components import Component

FORMAT = Format("cross-correlation", 1)
_CONVERGENCE = Component("K", "convergence")
_KINDS_BY_LETTER = {"D": "density", "E": "shear"}
_HEADER_NAMES = ("map_digest", "footprint", "stokes")


@dataclass(frozen=True, eq=False)
class CrossSpectra:
    """The result of `cross_correlate`.

    Attributes
    ----------
    spectrum, tracer : numpy.ndarray of str, shape (bandpowers,)
        The name of each bandpower's spectrum, and of its tracer in a `Theory`. One tracer gives "KG", and "D"
        for a density or "E" for a shear. Several add their position from 1 to both, as in "KG2" and "E2".
    ell, ell_min, ell_max : numpy.ndarray, shape (bandpowers,)
        The mean multipole of each bin's modes, and its edges. It excludes `ell_max`.
    estimate : numpy.ndarray, shape (bandpowers,)
        The mean of C_L over the bin's modes, in sr, without the tracer's pixel window.
    covariance : numpy.ndarray, shape (bandpowers, bandpowers)
        That of `estimate`, with the errors of the mean field and of `response`.
    windows : numpy.ndarray, shape (bandpowers, multipoles)
        The matrix that converts a spectrum's C_L, from L = 0, to the expectation of its `estimate`.
    fiducial : numpy.ndarray, shape (bandpowers,)
        The bandpowers of Planck 2018's convergence spectrum.
    response, response_error : numpy.ndarray, shape (bandpowers,)
        The simulated response of the convergence under the tracer's mask and at the fitted CMB spectra,
        which has been divided out.
    map_digest, footprint, stokes : str
        As for `ConvergencePairs`.
    tracer_digests : numpy.ndarray of str, shape (digests,)
        Those of the tracers' values, in both floating-point precisions.
    """

    spectrum: np.ndarray
    tracer: np.ndarray
    ell: np.ndarray
    ell_min: np.ndarray
    ell_max: np.ndarray
    estimate: np.ndarray
    covariance: np.ndarray
    windows: np.ndarray
    fiducial: np.ndarray
    response: np.ndarray
    response_error: np.ndarray
    map_digest: str
    footprint: str
    stokes: str
    tracer_digests: np.ndarray

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a file from `save`, such as the cross_spectra.npz of `skymuse cross-correlate`.

        Parameters
        ----------
        path : str or os.PathLike
            The file.

        Returns
        -------
        CrossSpectra
            The stored result.
        """
        header, arrays = FORMAT.load_arrays(Path(path))
        attributes: dict[str, Any] = {name: header[name] for name in _HEADER_NAMES} | arrays
        return cls(**attributes)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a NumPy archive that `load` and `skymuse cosmology` read.

        Parameters
        ----------
        path : str or os.PathLike
            The file, whose name should end in .npz. An existing one is replaced.
        """
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        FORMAT.save_arrays(Path(path), {name: arrays.pop(name) for name in _HEADER_NAMES}, arrays)

    def to_table(self) -> pd.DataFrame:
        """Tabulate the bandpowers, as in the file bandpowers.csv.

        Returns
        -------
        pandas.DataFrame
            The columns of `bandpower_table`. ``cl`` is `estimate`, ``amplitude`` is its ratio to `fiducial`,
            and ``constrained`` is whether it is over twice its error. ``cl_kappa`` is NaN.
        """
        columns = {name: getattr(self, name) for name in ("spectrum", "ell_min", "ell_max", "ell")}
        bins = pd.DataFrame(columns).assign(cl=self.fiducial, offset=0.0)
        amplitudes, errors = self.estimate / self.fiducial, np.sqrt(np.diag(self.covariance)) / self.fiducial
        return build_bandpower_table(bins, amplitudes, errors, errors < MAX_RELATIVE_ERROR * abs(amplitudes))

    def to_bandpowers(self) -> Bandpowers:
        """Convert to bandpowers for a `Likelihood`.

        Returns
        -------
        Bandpowers
            The same estimates, with a Gaussian likelihood.
        """
        from scipy import sparse

        tracers = dict(zip(self.spectrum.tolist(), self.tracer.tolist(), strict=True))
        windows = Windows(
            {name: sparse.csr_array(self.windows * (self.spectrum == name)[:, None]) for name in tracers},
            {
                name: (_CONVERGENCE, Component(each, _KINDS_BY_LETTER[each[0]]))
                for name, each in tracers.items()
            },
        )
        return Bandpowers(
            self.spectrum, self.ell, self.ell_min, self.ell_max, self.estimate, self.covariance, windows
        )
