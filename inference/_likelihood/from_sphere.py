"""Bandpowers of a `SphereModel` from one Newton step on its exact likelihood, without chains.

The step is the quadratic maximum-likelihood estimate. It has no prior, and no positivity constraint.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import combinations_with_replacement
from pathlib import Path
from typing import TYPE_CHECKING, Self

import jax
import numpy as np
from jax import Array

from skymuse.inference._flows.reduction import MAX_DIMENSIONS
from skymuse.inference._likelihood.bandpowers import Bandpowers
from skymuse.inference._likelihood.bin_windows import build_bin_windows, label_rows, select_pairs
from skymuse.inference._likelihood.coupled_bandpowers import CoupledBandpowers
from skymuse.inference._likelihood.row_selection import MultipoleRanges
from skymuse.inference._likelihood.smooth_fiducial import compute_fiducial_spectra
from skymuse.inference._likelihood.sphere_scores import (
    SIMULATION_COUNT,
    build_basis,
    compute_congruence_jacobians,
    compute_scores,
)
from skymuse.inference._runtime.workers import Workers
from skymuse.inference._statistics.triangles import pack_triangle, unpack_triangle
from skymuse.inference._storage.formats import Format, compute_digest
from skymuse.model._almanac.bins import compute_bin_means
from skymuse.model._almanac.matrices import scale_spectra
from skymuse.model._almanac.sphere_model import SphereModel
from skymuse.model._core.compilation import use_double_precision
from skymuse.model._cosmology.components import Component

if TYPE_CHECKING:
    import pandas

FORMAT = Format("sphere bandpowers", 1)
# The least number of observed modes in a bin is this, plus 2 for each component.
_MIN_MODE_COUNT = 6
# The lower limit on the eigenvalues of the Fisher matrix, scaled to a unit diagonal. The probes do not
# resolve lower ones, which belong to differences between bins that the mask cannot separate.
_MIN_FISHER_EIGENVALUE = 0.01
_NUISANCE_BIN_COUNT = 2


@dataclass(frozen=True, eq=False)
class SphereEstimate:
    """The quadratic estimate of all spectra of n components, without the beam and pixel window.

    Attributes
    ----------
    names, kinds, units
        Shape (n,): each component's name, kind of field and unit.
    map_digests, cautions
        The digest of each field's values, and the model's warnings.
    edges
        Each bin's first multipole, then lmax + 1.
    fiducial, noise
        Shape (lmax + 1, n, n): the signal at which the estimate is made, and the noise with aliased power.
    deviations
        Shape (bins, spectra): the estimates less the fiducial bandpowers.
    covariance
        That of the flattened `deviations`, for a sky with the fiducial spectra.
    filtered_power
        Shape (bins, n, n): as in `CoupledBandpowers`.
    shapes
        Shape (lmax + 1, n): the shape of each component's power within a bin.
    """

    names: np.ndarray
    kinds: np.ndarray
    units: np.ndarray
    map_digests: np.ndarray
    cautions: np.ndarray
    edges: np.ndarray
    fiducial: np.ndarray
    noise: np.ndarray
    deviations: np.ndarray
    covariance: np.ndarray
    filtered_power: np.ndarray
    shapes: np.ndarray

    @classmethod
    def from_model(cls, key: Array, model: SphereModel, progress_bar: bool = True) -> Self:
        """Estimate the spectra of the model's maps. The multipoles outside its bins are marginalised."""
        from scipy.linalg import block_diag

        edges = _merge_bins(model)
        # The first nuisance bin above lmax is as wide as the last bin, and the second has the remainder.
        upper_edges = np.minimum([2 * edges[-1] - edges[-2], np.inf], model.band_limit + 1).astype(int)
        all_edges = np.union1d(edges, upper_edges)
        observation = model.hierarchy.observation
        noise = 1 / np.asarray(observation.precision)
        spectra = compute_fiducial_spectra(model)
        basis = build_basis(spectra, noise, all_edges)
        map_digests = [compute_digest(np.ma.getdata(sky.values)) for sky in model.maps]
        workers = Workers(progress_bar, "Bandpowers")
        with use_double_precision(), workers.show_progress():
            # Results of different maps get independent simulations, even from one seed.
            key = jax.random.fold_in(key, int(compute_digest(map_digests)[:7], 16))
            scores, fisher, mean_precisions = compute_scores(
                key, observation, spectra, basis, all_edges, workers
            )

        covariance = _invert_fisher(fisher)
        ell = _compute_mean_multipoles(edges)
        physical_basis = basis[ell] / model.window[ell, :, None]
        jacobian = block_diag(*compute_congruence_jacobians(physical_basis))
        count = len(jacobian)
        # The window may vanish below l = 2, where no bin lies.
        deconvolution = np.maximum(model.window, 1e-30) ** -2
        signal = scale_spectra(spectra[: model.lmax + 1], deconvolution)
        aliased_power = _expand_aliased_power(model)
        return cls(
            np.array(model.components),
            np.array([sky.kind for sky in model.maps for _ in sky.traits.components]),
            np.array([sky.unit for sky in model.maps for _ in sky.traits.components]),
            np.array(map_digests),
            np.array(model.cautions, str),
            edges,
            fiducial=signal - aliased_power,
            noise=(noise * deconvolution)[..., None] * np.eye(noise.size) + aliased_power,
            deviations=(jacobian @ (covariance[:count] @ scores.ravel())).reshape(ell.size, -1),
            covariance=(1 + 1 / SIMULATION_COUNT) * jacobian @ covariance[:count, :count] @ jacobian.T,
            filtered_power=physical_basis @ np.linalg.inv(mean_precisions[: ell.size]) @ physical_basis.mT,
            shapes=np.diagonal(signal, axis1=1, axis2=2),
        )

    @property
    def pairs(self) -> dict[str, tuple[Component, Component]]:
        """The components of every spectrum, by its name."""
        components = map(Component, self.names.tolist(), self.kinds.tolist())
        return {a.name + b.name: (a, b) for a, b in combinations_with_replacement(components, 2)}

    def select_bandpowers(self, spectra: Sequence[str] | None, ranges: MultipoleRanges | None) -> Bandpowers:
        """Return the bandpowers of `spectra` within `ranges`, with all others marginalised."""
        all_pairs = self.pairs
        pairs, ranges = select_pairs(all_pairs, spectra, ranges)
        is_selected = np.isin(list(all_pairs), list(pairs))
        indices = np.flatnonzero(np.diag(unpack_triangle(is_selected)))
        fiducial, noise, filtered_power = (
            matrices[:, indices[:, None], indices]
            for matrices in (self.fiducial, self.noise, self.filtered_power)
        )
        ell = _compute_mean_multipoles(self.edges)
        windows = build_bin_windows(pairs, self.edges, ell, fiducial + noise, self.shapes[:, indices])
        tables = zip(pairs, pack_triangle(fiducial).T, strict=True)
        fiducial_bandpowers = np.sum([windows.matrices[name] @ table for name, table in tables], axis=0)
        rows = np.flatnonzero(np.tile(is_selected, ell.size))
        return CoupledBandpowers(
            *label_rows(pairs, ell, self.edges[:-1], self.edges[1:] - 1),
            estimate=fiducial_bandpowers + self.deviations.ravel()[rows],
            covariance=self.covariance[np.ix_(rows, rows)],
            windows=windows,
            offset=pack_triangle((fiducial + noise)[ell]).ravel() - fiducial_bandpowers,
            matrix_size=indices.size,
            fiducial=fiducial_bandpowers,
            filtered_power=pack_triangle(filtered_power).ravel(),
        ).select(None, ranges)

    def build_table(self) -> "pandas.DataFrame":
        """Return a row for each spectrum and bin, with the estimate and its error for the fiducial sky."""
        import pandas

        bandpowers = self.select_bandpowers(list(self.pairs), None)
        columns = {name: getattr(bandpowers, name) for name in ("spectrum", "ell", "ell_min", "ell_max")}
        columns |= {"cl": bandpowers.estimate, "error": np.sqrt(np.diag(bandpowers.covariance))}
        order = np.arange(bandpowers.ell.size).reshape(self.deviations.shape).T.ravel()
        return pandas.DataFrame(columns).iloc[order]

    def save(self, path: Path) -> None:
        """Write the estimate as a NumPy archive."""
        FORMAT.save_arrays(path, {}, {field.name: getattr(self, field.name) for field in fields(self)})

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file from `save`."""
        return cls(**FORMAT.load_arrays(path)[1])


def sphere_bandpowers(
    key: Array,
    model: SphereModel,
    spectra: Sequence[str] | None = None,
    ranges: MultipoleRanges | None = None,
    *,
    progress_bar: bool = True,
) -> Bandpowers:
    """Estimate bandpowers for a `Likelihood` directly from the maps of a `SphereModel`.

    This is the quadratic maximum-likelihood estimate. It needs no chains and has no prior, so it is unbiased
    for masked E modes in narrow bins, and for many correlated fields, where `chain_bandpowers` is not.

    Parameters
    ----------
    key : jax.Array
        The random key, for the simulations and the probes of the Fisher matrix.
    model : SphereModel
        The maps and their bins. Adjacent bins are merged until each has 2 n + 6 observed modes for n
        components, and all spectra together have at most 5000 bandpowers.
    spectra : sequence of str, optional
        All the auto and cross spectra of some components, such as ``["TT", "TE", "EE"]``. By default all but
        those of B modes. The other components are marginalised.
    ranges : (float, float) or mapping of str to (float, float), optional
        The lowest and highest multipole, which must be the same for all spectra. Bins entirely inside are
        kept.
    progress_bar : bool
        Whether to show the progress of the Wiener filters.

    Returns
    -------
    Bandpowers
        The estimates and their covariance, in the maps' units squared times steradians.

    Raises
    ------
    ValueError
        If the selection is invalid, the maps have too few modes, or the Wiener filter does not converge.
    """
    return SphereEstimate.from_model(key, model, progress_bar).select_bandpowers(spectra, ranges)


def _merge_bins(model: SphereModel) -> np.ndarray:
    """Return the subset of the model's edges that gives each bin enough modes, and few enough bandpowers."""
    min_observed_count = _MIN_MODE_COUNT + 2 * len(model.components)
    min_count = min_observed_count / model.hierarchy.observation.compute_effective_sky_fraction()
    edges = [model.lmin]
    for edge in model.edges[1:]:
        if edge**2 - edges[-1] ** 2 >= min_count:
            edges.append(edge)
    if len(edges) == 1:
        raise ValueError(
            f"l = {model.lmin} to {model.lmax} has fewer than the {min_observed_count} observed modes that "
            f"bandpowers of {len(model.components)} components need: raise lmax"
        )
    edges[-1] = model.lmax + 1
    max_bin_count = MAX_DIMENSIONS // len(model.names) - _NUISANCE_BIN_COUNT
    indices = np.linspace(0, len(edges) - 1, min(len(edges), max_bin_count + 1)).round().astype(int)
    return np.array(edges)[indices]


def _compute_mean_multipoles(edges: np.ndarray) -> np.ndarray:
    """Return the multipole nearest to each bin's mean over its modes."""
    return np.round(compute_bin_means(np.arange(edges[-1]), edges)).astype(int)


def _invert_fisher(fisher: np.ndarray) -> np.ndarray:
    """Return the positive definite inverse of `fisher`, with its lowest eigenvalues raised."""
    scales = np.abs(np.diag(fisher)) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(fisher * np.outer(scales, scales))
    root = scales[:, None] * eigenvectors / np.sqrt(np.maximum(eigenvalues, _MIN_FISHER_EIGENVALUE))
    return root @ root.T


def _expand_aliased_power(model: SphereModel) -> np.ndarray:
    """Return the model's aliased power by multipole, with shape (lmax + 1, n, n)."""
    amplitudes = scale_spectra(unpack_triangle(model.aliased.T), 1 / model.shapes[model.ell])
    by_multipole = scale_spectra(
        np.repeat(amplitudes, np.diff(model.edges), axis=0), model.shapes[model.lmin :]
    )
    return np.pad(by_multipole, ((model.lmin, 0), (0, 0), (0, 0)))
