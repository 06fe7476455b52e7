"""The linear map from theory spectra to expected bandpowers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.model._cosmology.components import ComponentPairs
from skymuse.model._geometry.flat_sky import cast_to_default_dtype

# With a larger fraction of non-zero elements, the windows are applied as a dense matrix.
_MAX_SPARSE_DENSITY = 0.05


@dataclass(frozen=True, eq=False)
class Windows:
    """Bandpower windows. The expected bandpowers are the sum over theory spectra of matrix @ C_l.

    Attributes
    ----------
    matrices
        By the name of the theory spectrum: a CSR array of shape (bandpowers, multipoles from 0).
    pairs
        By the same names, the two components that the spectrum correlates.
    default_spectra
        By name, the C_l that are used if a theory omits them.
    """

    matrices: Mapping[str, Any]
    pairs: ComponentPairs
    default_spectra: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def lmax(self) -> int:
        """The largest multipole of any window."""
        return max(matrix.shape[1] for matrix in self.matrices.values()) - 1

    def select_rows(self, is_selected: np.ndarray) -> Self:
        """Return the selected bandpowers' windows, less the spectra and last multipoles that they omit."""
        matrices = {name: matrix[np.flatnonzero(is_selected)] for name, matrix in self.matrices.items()}
        matrices = {
            name: matrix[:, : matrix.indices.max() + 1] for name, matrix in matrices.items() if matrix.nnz
        }
        return replace(self, matrices=matrices, pairs={name: self.pairs[name] for name in matrices})

    def drop_spectrum(self, name: str) -> Self:
        """Return the windows on all spectra but `name`."""
        matrices = {key: matrix for key, matrix in self.matrices.items() if key != name}
        return replace(self, matrices=matrices, pairs={key: self.pairs[key] for key in matrices})

    def bin_spectra(self, spectra: Mapping[str, ArrayLike]) -> Array:
        """Return the expected bandpowers, given C_l from l = 0 by name."""
        tables = []
        for name, matrix in self.matrices.items():
            if name not in spectra:
                raise ValueError(f"the theory must give {list(self.pairs)}, but has only {list(spectra)}")
            table = cast_to_default_dtype(spectra[name])
            multipole_count = matrix.shape[1]
            if table.ndim != 1 or table.size < multipole_count:
                raise ValueError(
                    f"{name} must hold C_l from l = 0 to {multipole_count - 1}, got shape {table.shape}"
                )
            tables.append(table[:multipole_count])
        theory = jnp.concatenate(tables)
        stacked = self._stacked_matrix
        if stacked.nnz > _MAX_SPARSE_DENSITY * np.prod(stacked.shape):
            return cast_to_default_dtype(stacked.toarray()) @ theory
        terms = cast_to_default_dtype(stacked.data) * theory[jnp.asarray(stacked.col, jnp.int32)]
        return jax.ops.segment_sum(terms, jnp.asarray(stacked.row, jnp.int32), stacked.shape[0])

    @cached_property
    def _stacked_matrix(self) -> Any:
        """All of `matrices`, concatenated along the multipole axis, in COO format."""
        from scipy import sparse

        return sparse.hstack(list(self.matrices.values()), format="coo")
