"""The components and bins of a `SpherePosterior` that a likelihood uses."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from skymuse.inference._almanac.posterior import SpherePosterior
from skymuse.inference._likelihood.bin_windows import build_bin_windows, label_rows, select_pairs
from skymuse.inference._likelihood.row_selection import MultipoleRanges, build_row_mask
from skymuse.inference._likelihood.windows import Windows
from skymuse.inference._statistics.triangles import unpack_triangle
from skymuse.model._almanac.matrices import scale_spectra
from skymuse.model._cosmology.components import Component

# The number of bins on each side of the selected range that are read for their correlation with it.
_PADDING_BIN_COUNT = 3
# A spin-2 field that is observed on a smaller fraction of the sky has its E and B modes mixed by the mask.
_MIN_UNMIXED_SKY_FRACTION = 0.98
# About this many draws of each chain are averaged for a typical signal.
_TYPICAL_SIGNAL_DRAW_COUNT = 100


class SelectedChains:
    """A view of a posterior with its selected components first. Draws are read one bin at a time.

    Attributes
    ----------
    components, selected_count
        All the components, in the order of every matrix here, and the number of them that are selected.
    pairs
        The components of each selected spectrum.
    selected_bins, padded_bins
        The indices of the bins inside `ranges`, and of those bins with their neighbours.
    padded_edges
        The first multipole of each padded bin, and the multipole after the last.
    ell, mode_counts
        Shape (bins,): each bin's effective multipole and number of modes.
    noise, aliased_power
        Shapes (bins, components) and (bins, components, components).
    prior_exponent
        The power q of the determinant in the prior.
    draw_count, ess
        The number of draws in all chains, and the median effective sample size of the selected bandpowers.
    """

    def __init__(
        self, posterior: SpherePosterior, spectra: Sequence[str] | None, ranges: MultipoleRanges | None
    ) -> None:
        if not posterior.converged:
            raise ValueError("these chains did not converge: see their diagnostics.json")
        self._tree = posterior.tree
        self._model = model = posterior.tree["model"]
        self._stored_names = posterior.names
        stored = list(map(Component, model["component"].values.tolist(), model["kind"].values.tolist()))
        stored_pairs = dict(zip(self._stored_names, combinations_with_replacement(stored, 2), strict=True))
        self.pairs, self.ranges = select_pairs(stored_pairs, spectra, ranges)
        selected = [component for component in stored if (component, component) in self.pairs.values()]
        self.components = selected + [component for component in stored if component not in selected]
        self.selected_count = len(selected)
        self._component_indices = np.array([stored.index(component) for component in self.components])

        self.ell = posterior.ell
        self._ell_min = model["ell_min"].values
        self._ell_max = model["ell_max"].values
        self.mode_counts = (self._ell_max + 1) ** 2 - self._ell_min**2
        all_bins = np.arange(self.ell.size)
        row_names, _, ell_min, ell_max = self.get_row_labels(all_bins)
        is_selected = build_row_mask(row_names, ell_min, ell_max, None, self.ranges, self.selected_count)
        self.selected_bins = all_bins[is_selected[:: len(self.pairs)]]
        first_bin, last_bin = self.selected_bins[[0, -1]]
        self.padded_bins = all_bins[
            max(first_bin - _PADDING_BIN_COUNT, 0) : last_bin + _PADDING_BIN_COUNT + 1
        ]
        self.padded_edges = np.append(
            self._ell_min[self.padded_bins], self._ell_max[self.padded_bins[-1]] + 1
        )

        self.prior_exponent = float(model.attrs["q"])
        self.draw_count = self._tree["sample_stats"]["lp"].size
        ess_table = self._tree["diagnostics"]["ess"].sel(spectrum=list(self.pairs))
        self.ess = float(ess_table[:, self.selected_bins].median())
        self.noise = posterior.noise[:, self._component_indices]
        self.aliased_power = self._reorder_matrices(unpack_triangle(model["aliased"].values.T))

    @property
    def has_e_b_mixing(self) -> bool:
        """Whether a selected component is the E or B mode of a masked field."""
        has_spin = np.array([each.name[0] in "EB" for each in self.components[: self.selected_count]])
        sky_fractions = self._model["share"].values[self._component_indices[: self.selected_count]]
        return bool(np.any(has_spin & (sky_fractions < _MIN_UNMIXED_SKY_FRACTION)))

    def read_signal_draws(self, bin_index: int, stride: int) -> np.ndarray:
        """Return one bin's sampled matrices, with aliased power, of shape (chains, draws, n, n)."""
        group = self._tree["posterior"]
        draws = [group[name].variable[:, ::stride, bin_index].values for name in self._stored_names]
        return (
            self._reorder_matrices(unpack_triangle(np.stack(draws, axis=-1))) + self.aliased_power[bin_index]
        )

    def compute_typical_signal(self, bin_index: int) -> np.ndarray:
        """Return the harmonic mean of one bin's signal plus noise, less the noise.

        It is positive definite, and robust to the heavy tails of the draws.
        """
        noise = np.diag(self.noise[bin_index])
        stride = self._tree["posterior"].sizes["draw"] // _TYPICAL_SIGNAL_DRAW_COUNT + 1
        precisions = np.linalg.inv(self.read_signal_draws(bin_index, stride) + noise)
        return np.linalg.inv(precisions.mean(axis=(0, 1))) - noise

    def get_prior_scale(self, bin_indices: Any) -> np.ndarray | None:
        """Return the scale matrices of the inverse-Wishart prior, or None if the prior has none."""
        if "prior_scale" not in self._model:
            return None
        return self._reorder_matrices(self._model["prior_scale"].values[bin_indices])

    def get_row_labels(
        self, bin_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the `spectrum`, `ell`, `ell_min` and `ell_max` of the bandpowers in these bins."""
        return label_rows(
            self.pairs, self.ell[bin_indices], self._ell_min[bin_indices], self._ell_max[bin_indices]
        )

    def build_windows(self, bin_indices: np.ndarray) -> Windows:
        """Return the windows of the bandpowers in consecutive bins."""
        size = self.selected_count
        shapes, noise = (
            self._model[name].values[:, self._component_indices[:size]] for name in ("shapes", "noise")
        )
        edges = np.append(self._ell_min[bin_indices], self._ell_max[bin_indices[-1]] + 1)
        totals = noise[..., None] * np.eye(size)
        for index, ell in zip(bin_indices, map(np.arange, edges[:-1], edges[1:]), strict=True):
            if ell.size > 1:
                signal = self.compute_typical_signal(index)[:size, :size]
                totals[ell] += scale_spectra(signal, shapes[ell] / shapes[self.ell[index]])
        return build_bin_windows(self.pairs, edges, self.ell[bin_indices], totals, shapes)

    def _reorder_matrices(self, matrices: np.ndarray) -> np.ndarray:
        """Permute the last two axes from the stored order to that of `components`."""
        return matrices[..., self._component_indices[:, None], self._component_indices]
