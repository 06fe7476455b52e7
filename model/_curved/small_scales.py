"""The power in a map from the modes above a box's band limit, which are not lensed one by one.

It is their own power, and what they add at every multipole by lensing or by being lensed. A fifth of the
lensing B power at low l comes from modes above l = 750. It is a sum of many pairs of modes, so it is drawn
as a Gaussian field.
"""

from typing import Any

import numpy as np

from skymuse.model._core.arguments import get_array_module
from skymuse.model._geometry.ring_grid import RingGrid
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._geometry.tangent_plane import TangentPlane
from skymuse.model._sky.components import Components, compute_mode_variances
from skymuse.model._sky.spectra import (
    CMB,
    CROSS,
    E_MODES,
    SpectrumTables,
    compute_lensing_change,
    limit_cross_spectrum,
)

# Higher modes are left out of the convolution, unless the map holds them.
_MAX_LENSED_MULTIPOLE = 5000
# Half as many would leave an error of 1% in the B modes, by sampling the lensing power too coarsely.
_PLANE_SIDE = 640


def compute_small_scale_power(
    components: Components, spectra: SpectrumTables, stokes: str, resolved_lmax: int, lmax: int
) -> Any:
    """Return the covariance in uK^2 sr of the fields, as a table up to `lmax`, in NumPy or JAX.

    It is the lensed power under `spectra`, less that from the modes up to `resolved_lmax` alone.
    """
    support = max(np.flatnonzero(each.template)[-1] for each in components.values() if each.is_lensed)
    grid = RingGrid(max(lmax, min(2 * int(support), _MAX_LENSED_MULTIPOLE)))
    plane, basis = TangentPlane(grid, _PLANE_SIDE), StokesBasis(grid, stokes)
    sky = compute_mode_variances(grid, components, spectra)
    xp = get_array_module(sky.potential)
    is_resolved = xp.asarray(grid.ell <= resolved_lmax, float)

    def compute_change(selection: Any) -> Any:
        lensed = xp.broadcast_to(selection, sky.lensed.shape) * sky.lensed
        tables = map(plane.expand_table, (lensed, selection * sky.potential))
        return plane.reduce_to_table(compute_lensing_change(plane.grid, *tables))

    is_resolved_matrix = xp.broadcast_to(is_resolved, sky.lensed.shape)
    total = (1 - is_resolved_matrix) * (sky.lensed + sky.unlensed) + compute_change(xp.ones_like(is_resolved))
    total = (total - is_resolved_matrix * compute_change(is_resolved)) * grid.pixel_area
    has_power = xp.asarray(grid.ell >= 2, float)
    powers = {
        2 * field: has_power * xp.maximum(basis.extract_variance(total, 2 * field), 0)
        for field in basis.fields
    }
    if stokes == "TQU":
        powers[CROSS] = limit_cross_spectrum(
            basis.extract_variance(total, CROSS), powers[CMB], powers[E_MODES]
        )
    return basis.build_covariance(powers)[..., : lmax + 1]
