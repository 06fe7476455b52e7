"""Measured bandpowers, and their likelihood given the bandpowers of a theory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.inference._likelihood.gaussianisation import (
    compute_inverse_cholesky,
    compute_spectrum_jacobians,
    gaussianise_cholesky_ratio,
    get_diagonal_mask,
)
from skymuse.inference._likelihood.row_selection import MultipoleRanges, build_row_mask
from skymuse.inference._likelihood.windows import Windows
from skymuse.inference._statistics.triangles import pack_triangle, unpack_triangle
from skymuse.model._core.arguments import convert_arguments
from skymuse.model._cosmology.components import Component
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._sky.spectra import B_MODES, CMB, CROSS, E_MODES

_T, _E, _B = (Component(field, "unlensed") for field in "TEB")
_PHI, _FOREGROUND = Component("P", "lensing"), Component("G", "foreground")
# For each spectrum of a lensing fit, its theory's name and components. The CMB's have other names, so that
# lensed spectra cannot be passed by mistake.
FIT_THEORY = {
    "TT": ("unlensed_TT", (_T, _T)),
    "EE": ("unlensed_EE", (_E, _E)),
    "TE": ("unlensed_TE", (_T, _E)),
    "BB": ("unlensed_BB", (_B, _B)),
    "PP": ("PP", (_PHI, _PHI)),
    "FG": ("FG", (_FOREGROUND, _FOREGROUND)),
}
# A bin of a fit with a larger correlation of T and E is too near to singular to be used as a matrix.
_MAX_CORRELATION = 0.9
_MATRIX_SPECTRA = (CMB, CROSS, E_MODES)
_COVARIANCES = ("covariance", "mc_covariance", "instrument_covariance")
# The quantiles of a published window's absolute value that define `ell_min`, `ell` and `ell_max`.
_WINDOW_QUANTILES = (0.001, 0.5, 0.999)
# The limits of the amplitude by which `remove_skew` rescales a theory spectrum.
_AMPLITUDE_LIMITS = (0.1, 10)


@dataclass(frozen=True, eq=False)
class Bandpowers:
    """Binned estimates of C_l, with their covariance and windows.

    Get them from `fit_bandpowers`, `sphere_bandpowers`, `chain_bandpowers` or `Bandpowers.published`, and
    pass them to a `Likelihood`. Values are in the units of C_l, such as uK^2 sr for TT.

    Attributes
    ----------
    spectrum : numpy.ndarray of str, shape (bandpowers,)
        The name of each bandpower's spectrum.
    ell, ell_min, ell_max : numpy.ndarray, shape (bandpowers,)
        Each bin's effective, first and last multipole.
    estimate : numpy.ndarray, shape (bandpowers,)
        The measured values.
    covariance : numpy.ndarray, shape (bandpowers, bandpowers)
        The covariance of `estimate`.
    windows : Windows
        The linear map from theory spectra to the expected bandpowers.
    offset : numpy.ndarray, shape (bandpowers,), optional
        The noise power. If it is given, the likelihood has the skew of a measurement of the total power
        `estimate + offset`. Otherwise it is Gaussian in the bandpowers. A fit's TE forms a matrix with the TT
        and EE of the same bin, and is Gaussian where there are none.
    matrix_size : int
        Consecutive bandpowers are the upper triangles of matrices of this many rows.
    mc_covariance : numpy.ndarray, shape (bandpowers, bandpowers), optional
        The part of `covariance` that is Monte Carlo error, which may be common to several patches.
    instrument_covariance : numpy.ndarray, shape (bandpowers, bandpowers), optional
        The part of `covariance` that is due to the priors of `instrument_parameters`.
    instrument_parameters : tuple of str
        Those of "gain", "polarisation_efficiency" and "beam_modes" that a fit has marginalised.
    fiducial : numpy.ndarray, shape (bandpowers,), optional
        The bandpowers of a fit's fiducial spectra.
    intercept : numpy.ndarray, shape (bandpowers,), optional
        The ``cl`` of a fit's table minus `estimate`. It is zero unless the fit has TE.
    """

    spectrum: np.ndarray
    ell: np.ndarray
    ell_min: np.ndarray
    ell_max: np.ndarray
    estimate: np.ndarray
    covariance: np.ndarray
    windows: Windows
    offset: np.ndarray | None = None
    matrix_size: int = 1
    mc_covariance: np.ndarray | None = None
    instrument_covariance: np.ndarray | None = None
    instrument_parameters: tuple[str, ...] = ()
    fiducial: np.ndarray | None = None
    intercept: np.ndarray | None = None

    # The fields that have one value for each bandpower.
    _columns: ClassVar[tuple[str, ...]] = (
        "spectrum",
        "ell",
        "ell_min",
        "ell_max",
        "estimate",
        "offset",
        "fiducial",
        "intercept",
    )

    @classmethod
    def published(cls, spectrum: str, estimate: ArrayLike, covariance: ArrayLike, windows: ArrayLike) -> Self:
        """Build bandpowers with a Gaussian likelihood from an experiment's data release.

        Parameters
        ----------
        spectrum : {"PP", "TT"}
            The spectrum of the lensing potential, or the unlensed temperature spectrum.
        estimate : array_like, shape (bandpowers,)
            The measured values, in any unit.
        covariance : array_like, shape (bandpowers, bandpowers)
            The covariance of `estimate`.
        windows : array_like, shape (bandpowers, multipoles)
            The matrix that converts C_l, from l = 0, to the expectation of `estimate`.

        Returns
        -------
        Bandpowers
            Each bin's `ell_min`, `ell` and `ell_max` are the 0.1%, 50% and 99.9% points of its window.

        Raises
        ------
        ValueError
            If `spectrum` is another name, or the shapes are inconsistent.

        Examples
        --------
        >>> windows = (np.arange(600) // 200 == [[1], [2]]) / 200
        >>> Bandpowers.published("PP", [2e-17, 1e-18], np.diag([2e-18, 1e-19]) ** 2, windows).ell_min
        array([200, 400])
        """
        from scipy import sparse

        if spectrum not in ("PP", "TT"):
            raise ValueError(f"spectrum must be 'PP' or 'TT', got {spectrum!r}")
        values = np.asarray(estimate, float)
        covariance_matrix = np.asarray(covariance, float)
        weights = np.asarray(windows, float)
        count = values.size
        if values.ndim != 1 or covariance_matrix.shape != (count, count) or weights.shape[:-1] != (count,):
            raise ValueError(
                "estimate, covariance and windows must have shapes (n,), (n, n) and (n, multipoles), "
                f"got {values.shape}, {covariance_matrix.shape} and {weights.shape}"
            )
        cumulative = np.cumsum(np.abs(weights), axis=1) / np.abs(weights).sum(axis=1, keepdims=True)
        ell_min, ell, ell_max = (np.argmax(cumulative > quantile, axis=1) for quantile in _WINDOW_QUANTILES)
        theory_name, pair = FIT_THEORY[spectrum]
        return cls(
            np.full(count, spectrum),
            ell,
            ell_min,
            ell_max,
            values,
            covariance_matrix,
            Windows({theory_name: sparse.csr_array(weights)}, {theory_name: pair}),
        )

    def select(self, spectra: Sequence[str] | None = None, ranges: MultipoleRanges | None = None) -> Self:
        """Select bandpowers, and marginalise over the others.

        Parameters
        ----------
        spectra : sequence of str, optional
            The names of the spectra to keep. By default all.
        ranges : (float, float) or mapping of str to (float, float), optional
            The lowest and highest multipole, for all spectra or by name. Bins entirely inside are kept.

        Returns
        -------
        Bandpowers
            The selected bandpowers.

        Raises
        ------
        ValueError
            If a name is unknown, a selected spectrum has no bin in its range, or only part of a matrix of
            spectra is selected.
        """
        is_selected = build_row_mask(
            self.spectrum, self.ell_min, self.ell_max, spectra, ranges, self.matrix_size
        )
        windows = self.windows.select_rows(is_selected)
        if B_MODES not in self.spectrum[is_selected]:
            # The other bandpowers' windows on BB sum to zero over each of its bins.
            windows = windows.drop_spectrum(FIT_THEORY[B_MODES][0])
        factors = self._compute_unpaired_error_factors(is_selected)
        submatrix = np.ix_(is_selected, is_selected)
        return (
            replace(self, windows=windows)
            ._replace_fields(self._columns, lambda column: column[is_selected])
            ._replace_fields(_COVARIANCES, lambda matrix: (matrix * np.outer(factors, factors))[submatrix])
        )

    @property
    def gaussian(self) -> Self:
        """These same bandpowers. A flow's likelihood has its Gaussian approximation under this name."""
        return self

    def remove_skew(self, predicted: np.ndarray) -> Self:
        """Convert to bandpowers whose likelihood is Gaussian in their values, as SACC's readers assume.

        The covariance becomes that of a theory, rescaled to the measured amplitudes. The covariance at each
        bin's estimate would give too much weight to bins that fluctuate low.

        Parameters
        ----------
        predicted : numpy.ndarray, shape (bandpowers,)
            The bandpowers of a theory of about the right shape.

        Returns
        -------
        Bandpowers
            The same estimates, with no `offset`.
        """
        if self.offset is None:
            return self
        moved = self.move_covariance(self._covariance_origin, self._scale_to_estimate(predicted, self.offset))
        return replace(moved, offset=None, mc_covariance=None)

    def move_covariance(self, origin: np.ndarray, destination: np.ndarray) -> Self:
        """Convert a covariance that holds for one sky to that for another, as for Wishart matrices.

        Parameters
        ----------
        origin, destination : numpy.ndarray, shape (bandpowers,)
            The bandpowers of the two skies.

        Returns
        -------
        Bandpowers
            The same estimates, with the covariance at `destination`. Without an `offset` it is unchanged.
        """
        jacobian = np.eye(self.estimate.size)
        for rows in self._matrix_rows:
            old, new = (
                compute_spectrum_jacobians(np.linalg.cholesky(unpack_triangle((values + self.offset)[rows])))
                for values in (origin, destination)
            )
            jacobian[rows[:, :, None], rows[:, None]] = new @ np.linalg.inv(old)
        return self._replace_fields(_COVARIANCES, lambda matrix: jacobian @ matrix @ jacobian.T)

    @convert_arguments
    def compute_log_likelihood(self, predicted: Array) -> Array:
        """Compute -chi^2 / 2, from `compute_pulls` and the correlations of the bandpowers.

        Parameters
        ----------
        predicted : jax.Array, shape (bandpowers,)
            A theory's bandpowers.

        Returns
        -------
        jax.Array, shape ()
            The log-likelihood, or -inf if the theory's signal plus noise is not positive definite.
        """
        whitened = cast_to_default_dtype(self._whitening_matrix) @ self.compute_pulls(predicted)
        log_likelihood = -jnp.sum(whitened**2) / 2
        return jnp.where(jnp.isnan(log_likelihood), -jnp.inf, log_likelihood)

    @convert_arguments
    def compute_pulls(self, predicted: Array) -> Array:
        """Compute the residuals, transformed so that their distribution is Gaussian.

        Parameters
        ----------
        predicted : jax.Array, shape (bandpowers,)
            A theory's bandpowers.

        Returns
        -------
        jax.Array, shape (bandpowers,)
            To first order, (`predicted` - `estimate`) / standard deviation.
        """
        errors = self._errors
        pulls = self._standardise_residuals(predicted, self.estimate)
        for rows in self._matrix_rows:
            assert self.offset is not None
            indices = jnp.asarray(rows, jnp.int32)
            totals = predicted[indices] + cast_to_default_dtype(self.offset[rows])
            measured_totals = (self.estimate + self.offset)[rows]
            pulls = pulls.at[indices].set(_compute_matrix_pulls(totals, measured_totals, errors[rows]))
        return pulls

    def _standardise_residuals(self, predicted: Array, reference: np.ndarray) -> Array:
        """Return `predicted` - `reference` in units of each bandpower's standard deviation."""
        return (predicted - cast_to_default_dtype(reference)) * cast_to_default_dtype(1 / self._errors)

    @property
    def _errors(self) -> np.ndarray:
        """The standard deviation of each bandpower."""
        return np.sqrt(np.diag(self.covariance))

    @property
    def _covariance_origin(self) -> np.ndarray:
        """The bandpowers of the sky for which `covariance` holds."""
        return self.estimate

    @cached_property
    def _matrix_rows(self) -> list[np.ndarray]:
        """For each size of the matrices that have a skew, their rows, with shape (matrices, elements)."""
        rows = np.arange(self.estimate.size)
        if self.offset is None:
            return []
        if self.matrix_size > 1:
            return [rows.reshape(-1, self.matrix_size * (self.matrix_size + 1) // 2)]
        row_by_bin = dict(zip(zip(self.spectrum, self.ell_min, self.ell_max, strict=True), rows, strict=True))
        candidates = [
            [row_by_bin.get((name, low, high), -1) for name in _MATRIX_SPECTRA]
            for spectrum, low, high in row_by_bin
            if spectrum == CROSS
        ]
        triples = np.array([triple for triple in candidates if min(triple) >= 0], int).reshape(-1, 3)
        tt, te, ee = (self.estimate + self.offset)[triples.T]
        triples = triples[te**2 < _MAX_CORRELATION**2 * tt * ee]
        singles = np.setdiff1d(rows[self.spectrum != CROSS], triples)[:, None]
        return [each for each in (singles, triples) if each.size]

    def _replace_fields(self, names: Sequence[str], transform: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Return a copy in which each field of `names` that is not None is transformed."""
        changes: dict[str, Any] = {
            name: transform(value) for name in names if (value := getattr(self, name)) is not None
        }
        return replace(self, **changes)

    def _compute_unpaired_error_factors(self, is_selected: np.ndarray) -> np.ndarray:
        """Return factors that move the error of each TE that loses its TT or EE to that of a smooth sky.

        Such a TE has a Gaussian likelihood, which an error that fluctuates with the estimate would bias.
        """
        factors = np.ones(self.estimate.size)
        if self.fiducial is None or self.offset is None:
            return factors
        for rows in self._matrix_rows:
            if rows.shape[1] == len(_MATRIX_SPECTRA):
                split_rows = rows[~is_selected[rows].all(axis=1)].T
                totals = np.add(
                    [self._scale_to_estimate(self.fiducial, self.offset), self.estimate], self.offset
                )
                tt, te, ee = totals.T[split_rows]
                smooth_variance, measured_variance = (tt * ee + te**2).T
                factors[split_rows[1]] = np.sqrt(smooth_variance / measured_variance)
        return factors

    def _scale_to_estimate(self, predicted: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """Return a theory's bandpowers, with each component scaled to its measured amplitude."""
        amplitudes = self._fit_auto_amplitudes(predicted, offset)
        for rows in self._matrix_rows:
            scales = np.sqrt(np.diagonal(unpack_triangle(amplitudes[rows]), axis1=1, axis2=2))
            amplitudes[rows] = pack_triangle(scales[:, :, None] * scales[:, None])
        return amplitudes * predicted

    def _fit_auto_amplitudes(self, predicted: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """Return for each bandpower its auto spectrum's measured amplitude relative to `predicted`, or 1."""
        amplitudes = np.ones(predicted.size)
        is_auto = np.resize(get_diagonal_mask(self.matrix_size), predicted.size) & (self.spectrum != CROSS)
        for name in set(self.spectrum[is_auto]):
            rows = np.flatnonzero((self.spectrum == name) & (predicted > 0))
            if not rows.size:
                continue
            # The variance at the theory is that in `covariance`, divided by the square of this ratio.
            total_ratios = (self._covariance_origin + offset)[rows] / (predicted + offset)[rows]
            weights = total_ratios**2 * predicted[rows] / np.diag(self.covariance)[rows]
            amplitude = weights @ self.estimate[rows] / (weights @ predicted[rows])
            amplitudes[rows] = np.clip(amplitude, *_AMPLITUDE_LIMITS)
        return amplitudes

    @cached_property
    def _whitening_matrix(self) -> np.ndarray:
        """The inverse Cholesky factor of the correlation matrix."""
        errors = self._errors
        try:
            return np.linalg.inv(np.linalg.cholesky(self.covariance / np.outer(errors, errors)))
        except np.linalg.LinAlgError:
            raise ValueError("the covariance of the bandpowers is not positive definite") from None


def _compute_matrix_pulls(predicted: Array, measured: np.ndarray, errors: np.ndarray) -> Array:
    """Return `compute_pulls` for the total power of matrices, all with shape (matrices, elements)."""
    measured_matrices = unpack_triangle(measured)
    cholesky_factors = np.linalg.cholesky(measured_matrices)
    # Products of spectra in physical units can underflow, so each component is divided by its rms.
    rms = np.sqrt(np.diagonal(measured_matrices, axis1=1, axis2=2))
    unit = pack_triangle(rms[:, :, None] * rms[:, None])
    inverse_factors = compute_inverse_cholesky(unpack_triangle(predicted * cast_to_default_dtype(1 / unit)))
    ratios = inverse_factors @ cast_to_default_dtype(cholesky_factors / rms[..., None])
    jacobians = compute_spectrum_jacobians(cholesky_factors) / errors[..., None]
    return jnp.matvec(cast_to_default_dtype(jacobians), gaussianise_cholesky_ratio(ratios))
