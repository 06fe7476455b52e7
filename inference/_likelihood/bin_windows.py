"""The selection, labels and windows of bandpowers that are a matrix of spectra in each bin."""

from collections.abc import Mapping, Sequence

import numpy as np

from skymuse.inference._likelihood.row_selection import (
    MultipoleRanges,
    check_spectrum_names,
    list_spectrum_names,
)
from skymuse.inference._likelihood.windows import Windows
from skymuse.inference._statistics.triangles import pack_triangle, unpack_triangle
from skymuse.model._almanac.matrices import scale_spectra
from skymuse.model._cosmology.components import ComponentPairs


def select_pairs(
    stored_pairs: ComponentPairs, spectra: Sequence[str] | None, ranges: MultipoleRanges | None
) -> tuple[ComponentPairs, MultipoleRanges | None]:
    """Return the pairs and the ranges of `spectra`, which must form a whole matrix.

    By default they omit only B modes.
    """
    without_b_modes = [
        name for name, pair in stored_pairs.items() if not any(each.is_parity_odd for each in pair)
    ]
    requested_names = list_spectrum_names(spectra, without_b_modes)
    check_spectrum_names(requested_names, stored_pairs)
    components = {component for name in requested_names for component in stored_pairs[name]}
    pairs = {name: pair for name, pair in stored_pairs.items() if components.issuperset(pair)}
    missing_names = [name for name in pairs if name not in requested_names]
    if missing_names:
        raise ValueError(
            f"the sphere's spectra are used as whole matrices: add {' and '.join(missing_names)}"
        )
    if isinstance(ranges, Mapping):
        unselected_names = stored_pairs.keys() - pairs.keys()
        ranges = {name: limits for name, limits in ranges.items() if name not in unselected_names}
    return pairs, ranges


def label_rows(
    pairs: ComponentPairs, ell: np.ndarray, ell_min: np.ndarray, ell_max: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the `spectrum`, `ell`, `ell_min` and `ell_max` of each bandpower, given those of each bin."""
    ell, ell_min, ell_max = (np.repeat(values, len(pairs)) for values in (ell, ell_min, ell_max))
    return np.resize(list(pairs), ell.size), ell, ell_min, ell_max


def build_bin_windows(
    pairs: ComponentPairs, edges: np.ndarray, ell: np.ndarray, totals: np.ndarray, shapes: np.ndarray
) -> Windows:
    """Return the windows of consecutive bins, in which each multipole is weighted by its Fisher matrix.

    Parameters
    ----------
    edges, ell
        Each bin's first multipole and then the end of the last; and the multipole of each bin's value.
    totals, shapes
        Shapes (multipoles, n, n) and (multipoles, n), from l = 0: the signal plus noise, and the assumed
        shape of each component's power within a bin.
    """
    from scipy import sparse

    blocks = [
        _compute_bin_weights(multipoles, totals[multipoles], shapes[multipoles] / shapes[centre])
        for multipoles, centre in zip(map(np.arange, edges[:-1], edges[1:]), ell, strict=True)
    ]
    leading_zeros = sparse.csr_array((len(pairs) * ell.size, edges[0]))
    matrices = {}
    for column, name in enumerate(pairs):
        diagonal = sparse.block_diag([sparse.coo_array(block[:, column]) for block in blocks])
        matrices[name] = sparse.csr_array(sparse.hstack([leading_zeros, diagonal], format="csr"))
    return Windows(matrices, pairs)


def _compute_bin_weights(ell: np.ndarray, totals: np.ndarray, relative_shapes: np.ndarray) -> np.ndarray:
    """Return one bin's windows, which mix the spectra, of shape (bandpowers, theory spectra, multipoles)."""
    size = totals.shape[-1]
    identity = np.eye(size * (size + 1) // 2)
    if ell.size == 1:
        return identity[..., None]
    responses = np.linalg.inv(scale_spectra(totals, 1 / relative_shapes))[:, None] @ unpack_triangle(identity)
    fisher = (2 * ell + 1)[:, None, None] * np.einsum("leab,lfba->lef", responses, responses)
    # Equilibrate, since the spectra's units can differ by many orders of magnitude.
    scale = np.diagonal(fisher.sum(axis=0))[:, None] ** -0.5
    weights = scale * np.linalg.solve(scale * fisher.sum(axis=0) * scale.T, scale * fisher)
    weights /= pack_triangle(np.sqrt(relative_shapes[:, :, None] * relative_shapes[:, None]))[:, None]
    return np.moveaxis(weights, 0, -1)
