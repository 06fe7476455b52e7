"""The linear operators of a map's `history`: beams, pixel windows, filters, masks and Stokes mixing."""

from skymuse.model._geometry.filters import gaussian_beam, ilc_history, pixel_window, plane_table
from skymuse.model._geometry.linear_operators import Filter, Mask, Mixing

__all__ = ["Filter", "Mask", "Mixing", "gaussian_beam", "ilc_history", "pixel_window", "plane_table"]
