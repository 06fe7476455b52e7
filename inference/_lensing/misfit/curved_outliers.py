"""The matched filters for outliers, on the rings of the sphere."""

import jax.numpy as jnp
import numpy as np

from skymuse.inference._lensing.misfit.outliers import OutlierFinder
from skymuse.model._geometry.flat_sky import ARCMIN

# The standard deviation of the kernel that carries the mask to the rings, times lmax.
_SMOOTHING_PHASE = 2.0


class CurvedOutlierFinder(OutlierFinder):
    """An `OutlierFinder` whose rows and columns are the rings and longitudes of the model's box."""

    def _get_layout(self) -> tuple[np.ndarray, np.ndarray | None, tuple[float, float]]:
        observation, box = self._model.observation, self._box
        keep = np.asarray(box.to_map(observation.smooth_mask(_SMOOTHING_PHASE / observation.lmax))) > 0.5
        return keep, None, (np.pi / box.sphere_ring_count / ARCMIN, 2 * np.pi / box.shape[1] / ARCMIN)

    def _compute_maps(self, modes: np.ndarray) -> np.ndarray:
        return np.asarray(self._box.to_stokes_map(jnp.asarray(modes, complex))).reshape(-1, *self._box.shape)

    def _describe_position(self, row: int, column: int) -> str:
        latitude = 90 - np.degrees(self._box.colatitudes[row])
        return f"longitude {360 * column / self._box.shape[1]:.2f}, latitude {latitude:.2f} degrees"
