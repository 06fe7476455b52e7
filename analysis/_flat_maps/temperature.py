"""Selection and reading of the temperature planes of flat images."""

import numpy as np

from skymuse.analysis._io.cuts import Cut
from skymuse.analysis._io.images import STOKES_COUNT, Image
from skymuse.analysis._reprojection.reprojection import Reprojection
from skymuse.model._core.blank_values import compute_robust_rms, is_missing
from skymuse.model._core.units import is_other_quantity

# The rms of Q and U over that of T is 0.05 for the CMB, and 1.4 for noise.
_MAX_POLARISATION_RATIO = 0.7


def check_is_temperature(image: Image) -> None:
    """Raise a `ValueError` if the header names another quantity, whatever unit the user gives."""
    if image.quantity:
        raise ValueError(
            f"{image.name} holds {image.quantity}: give a temperature, as FILE[NAME] if necessary"
        )
    if image.weighting:
        raise ValueError(
            f"{image.name} has {image.weighting} set, so it was multiplied by weights, and its file lacks "
            "the weights: give the map as observed"
        )
    if is_other_quantity(image.unit):
        raise ValueError(
            f"{image.name} is in {image.unit}, which is not thermodynamic temperature: convert it to uK_CMB, "
            "and correct its header"
        )


def select_temperature_plane(
    image: Image, cut: Cut | Reprojection, plane: int | None, role: str, has_sky: bool = True
) -> int:
    """Return `plane` if it may be the temperature, or the plane that the header or the values indicate."""
    plane_count = int(np.prod(image.plane_shape))
    if plane is not None and not 0 <= plane < plane_count:
        raise ValueError(f"{image.name} has no plane {plane}: it has {plane_count}, counted from 0")
    if image.stokes:
        planes = image.find_planes("T")
        if plane is not None and plane not in planes:
            raise ValueError(f"plane {plane} of {image.name} is Stokes {image.stokes[plane]}, by its header")
        if len(planes) == 1:
            return planes[0]
    if plane is None and plane_count > 1 and (image.stokes or not is_stokes_cube(image, cut, role, has_sky)):
        advice = "select the temperature with --plane" if role == "map" else "give its temperature alone"
        raise ValueError(f"{image.name} has shape {image.shape}, and is not T, Q and U: {advice}")
    return plane or 0


def list_stack_planes(image: Image, cut: Cut | Reprojection, role: str, has_sky: bool) -> list[int]:
    """Return the temperature planes of an image that may hold several maps, each with or without Q and U."""
    if image.stokes:
        return image.find_planes("T")
    shape = image.plane_shape
    if shape and shape[1:] in ((), (STOKES_COUNT,)) and not is_stokes_cube(image, cut, role, has_sky):
        return list(range(0, int(np.prod(shape)), int(np.prod(shape[1:]))))
    return [select_temperature_plane(image, cut, None, role, has_sky)]


def read_temperature(
    image: Image, cut: Cut | Reprojection, plane: int, role: str, microkelvin_factor: float = 1.0
) -> np.ndarray:
    """Return one plane on the output pixels of `cut`, in uK, with NaN for missing values."""
    with np.errstate(all="ignore"):
        pixels = cut.combine_pixels(cut.read_blocks(image, plane, role)) * microkelvin_factor
    return np.where(is_missing(pixels), np.nan, pixels)


def is_stokes_cube(
    image: Image, cut: Cut | Reprojection, role: str, has_sky: bool, is_stack: bool = False
) -> bool:
    """Return whether `image` has three planes, and, with sky, the last two are as faint as Q and U.

    If `is_stack`, the three planes may be the last axis of several, and the first map is tested.
    """
    if image.plane_shape[-1 if is_stack else 0 :] != (STOKES_COUNT,):
        return False
    if not has_sky:
        return True
    temperature_rms, *polarisation_rms = (
        compute_robust_rms(read_temperature(image, cut, plane, role)) for plane in range(STOKES_COUNT)
    )
    return max(polarisation_rms) < _MAX_POLARISATION_RATIO * temperature_rms
