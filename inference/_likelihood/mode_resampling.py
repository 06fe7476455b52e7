"""Linear interpolation between the modes of a box and those of a smaller box of the same pixels."""

from typing import Any

import numpy as np
from scipy.fft import next_fast_len

from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.ring_grid import RingGrid
from skymuse.model._geometry.tangent_plane import TangentPlane


class ModeResampling:
    """A grid whose modes are about `spacing` apart in multipole, or `box` itself if its modes are sparser.

    Attributes
    ----------
    box, grid : FlatSky
        The original grid and the smaller one. They have the same Nyquist multipoles.
    interpolation : scipy.sparse.csr_array
        The matrix from flattened values on the half plane of `grid` to those on that of `box`.
    """

    def __init__(self, box: FlatSky, spacing: float) -> None:
        from scipy import sparse

        rows, columns = (
            side
            if 2 * np.pi >= spacing * pixel * side
            else min(side, 2 * next_fast_len(int(np.pi / (spacing * pixel)) + 2, real=True))
            for side, pixel in zip(box.shape, box.pixel, strict=True)
        )
        self.box, self.grid = box, FlatSky((rows, columns), box.pixel_arcmin)
        row_positions = np.rint(np.fft.fftfreq(box.shape[0]) * box.shape[0]) * rows / box.shape[0]
        column_positions = np.arange(box.lx.size) * columns / box.shape[1]
        self.interpolation = sparse.kron(
            _build_interpolation_matrix(row_positions, rows),
            _build_interpolation_matrix(column_positions, self.grid.lx.size),
            format="csr",
        )
        self._multiplicity = np.broadcast_to(box.multiplicity, box.ell.shape).ravel()

    def restrict_modes(self, values: np.ndarray) -> np.ndarray:
        """Return local averages on `grid` of `values`, whose last two axes are the half plane of `box`."""
        if self.grid == self.box:
            return values
        return self.restrict_subset(values.reshape(*values.shape[:-2], -1), slice(None))

    def restrict_subset(self, values: np.ndarray, indices: np.ndarray | slice, power: int = 0) -> np.ndarray:
        """Return `restrict_modes` of an array that is `values` at flattened `indices`, and otherwise zero.

        Where the modes of `grid` are coarse, the sphere conserves the sum of `values` times l^`power`.
        """
        weights = self._multiplicity[indices] * self.grid.size / self.box.size
        sums = (values.reshape(-1, weights.size) * weights) @ self.interpolation[indices]
        averages = sums.reshape(*values.shape[:-1], *self.grid.ell.shape) / self.grid.multiplicity
        # A self-conjugate column holds both l and -l, and has received the modes on only one side of it.
        is_self_conjugate = self.grid.multiplicity[0] == 1
        edges = averages[..., is_self_conjugate]
        averages[..., is_self_conjugate] = (edges + np.roll(edges[..., ::-1, :], 1, axis=-2)) / 2
        return averages


class SphericalResampling(ModeResampling):
    """Averages over direction between the tables of a `RingGrid` and the modes of its tangent plane."""

    def __init__(self, box: RingGrid) -> None:
        from scipy import sparse

        self._plane, self._ell = TangentPlane(box), box.ell[0]
        self.grid = grid = self._plane.grid
        spacing = grid.ly[1, 0]
        # Triangular weights of one spacing, without the origin.
        distances = np.maximum(self._ell, spacing)[:, None] - (radii := np.unique(grid.ell))[None, :]
        weights = sparse.csr_array(np.maximum(1 - np.abs(distances) / spacing, 0))
        columns = weights[:, np.searchsorted(radii, grid.ell.ravel())]
        columns = columns * np.broadcast_to(grid.multiplicity, grid.ell.shape).ravel()
        self.interpolation = sparse.csr_array(columns / columns.sum(axis=1)[:, None])

    def restrict_modes(self, values: np.ndarray) -> np.ndarray:
        return self._plane.expand_table(values)

    def restrict_subset(self, values: np.ndarray, indices: np.ndarray | slice, power: int = 0) -> np.ndarray:
        grid, ell = self.grid, self._ell[indices]
        weights = (2 * ell + 1) * ell**power * grid.area / (4 * np.pi)
        sums = (values.reshape(-1, ell.size) * weights) @ self.interpolation[indices]
        averages = sums.reshape(*values.shape[:-1], *grid.ell.shape) / grid.multiplicity
        return self._plane.rotate_to_stokes(averages / np.where(grid.ell > 0, grid.ell, np.inf) ** power)


def _build_interpolation_matrix(positions: np.ndarray, size: int) -> Any:
    """Return the sparse matrix that interpolates a periodic table of length `size` at `positions`."""
    from scipy import sparse

    below = np.floor(positions).astype(int)
    weights = np.concatenate([below + 1 - positions, positions - below])
    indices = np.tile(np.arange(positions.size), 2), np.concatenate([below, below + 1]) % size
    matrix = sparse.csr_array((weights, indices), (positions.size, size))
    matrix.eliminate_zeros()
    return matrix
