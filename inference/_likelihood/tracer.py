"""A map of galaxy density or shear that is to be correlated with the CMB's convergence."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from math import isqrt
from typing import Literal, get_args

import numpy as np
from jax.typing import ArrayLike

from skymuse.model._almanac.maps import _SIGNS_BY_CONVENTION, Frame
from skymuse.model._core.arguments import convert_real_array
from skymuse.model._core.blank_values import is_missing
from skymuse.model._defaults import Convention, StokesFrame
from skymuse.model._healpix_checks import check_ordering

TracerKind = Literal["density", "shear"]
# An overdensity whose mean is above this is a ratio to the mean density, or a count.
_MAX_MEAN_OVERDENSITY = 0.5


@dataclass(frozen=True, eq=False)
class Tracer:
    """A galaxy overdensity or shear, as an image on a flat fit's pixels or as a HEALPix map in RING order.

    Parameters
    ----------
    kind : {"density", "shear"}
        A density is n / mean(n) - 1, and its weighted mean is subtracted. Any scalar tracer can be one.
    values : array_like, shape pixels or (2, *pixels)
        One map, or the two components of a shear, not multiplied by `mask`. The shape of the pixels is
        (rows, columns) or (12 nside^2,). Pixels that are NaN, UNSEEN or masked entries are excluded.
    mask : array_like, shape pixels, optional
        Non-negative weights in any normalisation, such as 1 for keep, or an inverse variance.
    pixel_window : bool
        True if the pixels are averages, as for a binned catalogue, and False if they are point samples.
    convention : {"healpix", "iau", "east-north", "west-north"}, optional
        The axes of a shear, which needs it. In an image with north up and east to the left, those along its
        rows and its columns are "west-north".
    stokes_frame : {"north", "grid"}, optional
        Whether north, for the shear of an image, is along the meridian or along the columns. It is required
        if the fit's WCS tells them apart.
    frame : {"C", "G", "E"}, optional
        The coordinates of a HEALPix map. By default those of the fit.

    Raises
    ------
    ValueError
        If an argument is invalid, no pixel is kept, a density is not an overdensity, or a HEALPix map is not
        in RING order.

    Examples
    --------
    >>> tracer = Tracer("density", np.random.default_rng(0).normal(size=768), mask=np.arange(768) < 600)
    >>> tracer.nside, int(tracer.weights.sum())
    (8, 600)
    """

    kind: TracerKind
    values: ArrayLike
    _: KW_ONLY
    mask: ArrayLike | None = None
    pixel_window: bool = True
    convention: Convention | None = None
    stokes_frame: StokesFrame | None = None
    frame: Frame | None = None

    def __post_init__(self) -> None:
        self._check_options()
        shape = np.shape(self.values)
        pixels = shape[1:] if self.spin else shape
        is_healpix = len(pixels) == 1 and pixels[0] == 12 * isqrt(pixels[0] // 12) ** 2 > 0
        if not (is_healpix or len(pixels) == 2) or (self.spin and shape[0] != 2):
            expected = (
                "(2, rows, columns) or (2, 12 nside^2)" if self.spin else "(rows, columns) or (12 nside^2,)"
            )
            raise ValueError(f"the {self.kind} must have shape {expected}, got {shape}")
        if self.mask is not None and np.shape(self.mask) != pixels:
            raise ValueError(f"the mask has shape {np.shape(self.mask)}, but the {self.kind} has {pixels}")
        if self.stokes_frame == "grid" and is_healpix:
            raise ValueError("a HEALPix shear refers to the meridian, so it takes no stokes_frame='grid'")
        self._check_values()

    @property
    def spin(self) -> int:
        """The field's spin, 0 or 2."""
        return 2 * (self.kind == "shear")

    @property
    def nside(self) -> int | None:
        """The HEALPix resolution, or None for an image."""
        return isqrt(self.weights.size // 12) if self.weights.ndim == 1 else None

    @cached_property
    def weights(self) -> np.ndarray:
        """The mask with a maximum of 1, and with 0 where a value is missing."""
        weights = np.ones(()) if self.mask is None else convert_real_array(self.mask, "the mask")
        weights = np.where(is_missing(weights) | is_missing(self._planes).any(axis=0), 0, weights)
        if weights.min() < 0:
            raise ValueError(f"the mask of the {self.kind} must not be negative, got {weights.min():g}")
        if not weights.any():
            raise ValueError(f"every pixel of the {self.kind} is masked or missing: 1 must mean keep")
        return weights / weights.max()

    def compute_weighted_maps(self) -> np.ndarray:
        """Subtract a density's mean, convert a shear to HEALPix's signs, and multiply by `weights`.

        Returns
        -------
        numpy.ndarray, shape (1 or 2, *pixels)
            The maps, with 0 in the excluded pixels.
        """
        planes = np.where(self.weights > 0, self._planes, 0)
        if self.convention is None:
            return self.weights * (planes - np.average(planes[0], weights=self.weights))
        return self.weights * (planes.T * _SIGNS_BY_CONVENTION[self.convention]).T

    @cached_property
    def _planes(self) -> np.ndarray:
        values = convert_real_array(self.values, f"the {self.kind}")
        return values if self.spin else values[None]

    def _check_options(self) -> None:
        for name, choices in (
            ("kind", get_args(TracerKind)),
            ("pixel_window", (True, False)),
            ("frame", (*get_args(Frame), None)),
            ("convention", get_args(Convention) if self.spin else (None,)),
            ("stokes_frame", (*get_args(StokesFrame), None) if self.spin else (None,)),
        ):
            if getattr(self, name) not in choices:
                raise ValueError(
                    f"{name} of a {self.kind} must be one of {choices}, got {getattr(self, name)!r}"
                )

    def _check_values(self) -> None:
        is_kept = self.weights > 0
        for plane in self._planes:
            if np.ptp(plane[is_kept]) == 0:
                raise ValueError(f"the {self.kind} is constant where its mask keeps it")
            if self.nside:
                check_ordering(np.where(is_kept, plane, np.nan), is_kept, f"the {self.kind}")
        values = self._planes[0][is_kept]
        if not self.spin and (
            values.min() >= 0 or (values.min() >= -1 and values.mean() > _MAX_MEAN_OVERDENSITY)
        ):
            raise ValueError(
                f"the density has a mean of {values.mean():.3g} and a minimum of {values.min():.3g}: give "
                "the overdensity n / mean(n) - 1, and not counts"
            )
