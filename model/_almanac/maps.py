"""One observed HEALPix field: its values, noise, mask, beam and sign convention."""

from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from math import isqrt
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jax.typing import ArrayLike

from skymuse.model._core.arguments import convert_real_array, convert_real_number
from skymuse.model._core.blank_values import UNSEEN_BELOW
from skymuse.model._core.units import get_microkelvin_factor
from skymuse.model._defaults import Convention, Kind
from skymuse.model._geometry.filters import build_healpix_window, tabulate_gaussian_beam
from skymuse.model._geometry.linear_operators import tabulate_filter
from skymuse.model._healpix_checks import check_map, check_mask, check_ordering, sample_taper
from skymuse.model._observation.masks import threshold_mask

Frame = Literal["C", "G", "E"]

# The signs that convert a spin-2 field's maps to HEALPix's convention: x points south, and y east.
_SIGNS_BY_CONVENTION = {"healpix": (1, 1), "iau": (1, -1), "east-north": (-1, -1), "west-north": (-1, 1)}
# HEALPix files have this many pixels in each row of a column. No map has this size.
_FITS_ROW_SIZE = 1024


class FieldTraits(NamedTuple):
    """The names and the default spectral shape of one kind of field.

    Attributes
    ----------
    components, columns, derived_columns
        The names of its harmonic components, of its observed maps, and of the maps derived from those.
    spectral_index
        The default exponent of C_l against l + 1/2 within a bin.
    """

    components: tuple[str, ...]
    columns: tuple[str, ...]
    spectral_index: float
    derived_columns: tuple[str, ...] = ()

    @property
    def map_names(self) -> tuple[str, ...]:
        """The names of all output maps."""
        return self.columns + self.derived_columns


_TRAITS_BY_KIND = {
    "temperature": FieldTraits(("T",), ("T",), -2),
    "polarisation": FieldTraits(("E", "B"), ("Q", "U"), 0),
    "density": FieldTraits(("D",), ("DENSITY",), -1),
    "convergence": FieldTraits(("K",), ("CMB_KAPPA",), 0),
    "shear": FieldTraits(("E", "B"), ("GAMMA1", "GAMMA2"), -1, ("KAPPA", "PSI")),
}


@dataclass(frozen=True, eq=False)
class SphereMap:
    """An observed HEALPix field, in RING order.

    Parameters
    ----------
    kind : {"temperature", "density", "convergence", "polarisation", "shear"}
        The first three have spin 0, and the others spin 2. The convergence is that of CMB lensing.
    values : array_like, shape (12 nside^2,) or (2, 12 nside^2)
        One map, or two for spin 2. Pixels that are NaN, UNSEEN or masked entries are excluded.
    noise : float or array_like, shape (12 nside^2,) or (2, 12 nside^2)
        The noise rms in each pixel of each map, in the unit of `values`. Pixels where it is infinite or
        missing are excluded.
    mask : array_like, shape (12 nside^2,), optional
        1 for the pixels to keep. Weights of at least 0.5 count as 1.
    beam_arcmin : float
        The full width at half maximum of a Gaussian beam, in arcmin.
    beam : array_like, shape (multipoles,), optional
        b_l from l = 0, instead of `beam_arcmin`.
    pixel_window : bool
        True if the pixels are averages, and False if they are point samples.
    convention : {"healpix", "iau", "east-north", "west-north"}, optional
        The axes that Q and U, or the shears, refer to. Those of "healpix" are south and east, and those of
        "iau" north and east. Polarisation defaults to "healpix". Shear has no default.
    unit : str
        The label of the results. If it is K, mK or uK, the map's rms must be plausible in that unit.
    frame : {"C", "G", "E"}, optional
        The coordinate frame, which locates the Galactic plane for the check of `mask`.

    Attributes
    ----------
    cautions : list of str
        Warnings that give the positions of unmasked outliers.

    Raises
    ------
    ValueError
        If an argument is invalid; if the map has blank values or was multiplied by a mask; if the mask is
        inverted; or if the map, noise or mask is not in RING order.

    Examples
    --------
    >>> values = np.random.default_rng(0).normal(size=(2, 192))
    >>> sky = SphereMap("polarisation", values, noise=1.0, mask=np.arange(192) < 144)
    >>> sky.nside, sky.spin, float(sky.is_observed.mean())
    (4, 2, 0.75)
    """

    kind: Kind
    values: ArrayLike
    noise: ArrayLike
    _: KW_ONLY
    mask: ArrayLike | None = None
    beam_arcmin: float = 0.0
    beam: ArrayLike | None = None
    pixel_window: bool = True
    convention: Convention | None = None
    unit: str = ""
    frame: Frame | None = None
    cautions: list[str] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self._check_options()
        self._convert_arguments()
        self._check_shapes()
        if not 0 <= self.beam_arcmin < np.inf:
            raise ValueError(f"beam_arcmin must be finite and at least 0, got {self.beam_arcmin:g}")
        if self.beam_arcmin and self.beam is not None:
            raise ValueError("give either beam or beam_arcmin, not both")
        if self.mask is not None:
            check_mask(self._threshold_mask(self.mask), self._mask_label, self.frame)
        if not self.is_observed.any():
            raise ValueError(f"every pixel of the {self.kind} is masked, or lacks a value or a noise level")
        if np.any((_convert_to_rows(self.noise) <= 0) & self.is_observed):
            raise ValueError(
                f"the noise of the {self.kind} must be positive: mask the pixels where it is 0 or negative"
            )
        self._check_values()

    @property
    def traits(self) -> FieldTraits:
        """The names of the field's components and maps, and its default spectral index."""
        return _TRAITS_BY_KIND[self.kind]

    @property
    def spin(self) -> int:
        """The field's spin, 0 or 2."""
        return 2 * (len(self.traits.components) - 1)

    @property
    def nside(self) -> int:
        """The HEALPix resolution."""
        return isqrt((np.shape(self.values) or (0,))[-1] // 12)

    @property
    def signs(self) -> np.ndarray:
        """The signs that convert the maps to and from HEALPix's convention, of shape (1 or 2, 1)."""
        return np.array(_SIGNS_BY_CONVENTION[self.convention or "healpix"] if self.spin else (1,))[:, None]

    @cached_property
    def is_observed(self) -> np.ndarray:
        """Whether each pixel is unmasked and has a finite value and noise, of shape (12 nside^2,)."""
        is_finite = np.isfinite(_convert_to_rows(self.values)) & np.isfinite(_convert_to_rows(self.noise))
        has_data = np.all(is_finite, axis=0)
        return has_data if self.mask is None else has_data & self._threshold_mask(self.mask)

    def compute_masked_maps(self) -> np.ndarray:
        """Convert the maps to HEALPix's convention, and set the excluded pixels to 0.

        Returns
        -------
        numpy.ndarray, shape (1 or 2, 12 nside^2)
            The maps, in the unit of `values`.
        """
        return np.where(self.is_observed, self.signs * _convert_to_rows(self.values), 0)

    def compute_inverse_noise(self) -> np.ndarray:
        """Compute the reciprocal of the noise rms, with 0 in the excluded pixels.

        Returns
        -------
        numpy.ndarray, shape (1 or 2, 12 nside^2)
            One row, or two if `noise` has two, in the reciprocal of the unit of `values`.
        """
        return 1 / np.where(self.is_observed, _convert_to_rows(self.noise), np.inf)

    def compute_window(self, lmax: int) -> np.ndarray:
        """Compute the product of the beam and the pixel window.

        Parameters
        ----------
        lmax : int
            The highest multipole.

        Returns
        -------
        numpy.ndarray, shape (lmax + 1,)
            The transfer function by multipole.

        Raises
        ------
        ValueError
            If `beam` ends before `lmax`, or the beam is outside (1e-10, 2) at any multipole from 2.
        """
        if self.beam is None:
            beam = tabulate_gaussian_beam(self.beam_arcmin, lmax, self.spin)
        else:
            beam = np.asarray(self.beam)[: lmax + 1]
        if beam.size <= lmax:
            raise ValueError(f"the beam must run from l = 0 to {lmax} or more, but ends at {beam.size - 1}")
        if not np.all((beam[2:] > 1e-10) & (beam[2:] < 2)):
            raise ValueError(f"the beam of the {self.kind} must lie between 1e-10 and 2 from l = 2 to {lmax}")
        return beam * self._compute_pixel_window(lmax)

    def compute_aliased_fraction(self, lmax: int) -> np.ndarray:
        """Compute the fraction of the unresolved power that is aliased to each multipole.

        Parameters
        ----------
        lmax : int
            The highest multipole.

        Returns
        -------
        numpy.ndarray, shape (lmax + 1,)
            1 for point samples. For averages it is 1 minus the squared pixel window, since the pixel
            averages of a white field are white.
        """
        return 1 - self._compute_pixel_window(lmax) ** 2 if self.pixel_window else np.ones(lmax + 1)

    @property
    def _mask_label(self) -> str:
        return f"the mask of the {self.kind}"

    def _threshold_mask(self, mask: ArrayLike) -> np.ndarray:
        """Convert the weights in `mask` to booleans."""
        return threshold_mask(_convert_to_rows(mask)[0], self._mask_label)

    def _compute_pixel_window(self, lmax: int) -> np.ndarray:
        """Return the spin-0 pixel window, or ones. The spin-2 window differs from it by 0.19 / nside^2."""
        if not self.pixel_window:
            return np.ones(lmax + 1)
        return tabulate_filter(build_healpix_window(self.nside), lmax)

    def _check_options(self) -> None:
        """Validate the arguments that are strings or booleans."""
        if self.kind not in get_args(Kind):
            raise ValueError(f"kind must be one of {get_args(Kind)}, not {self.kind!r}")
        needs_convention = self.convention is not None or self.kind == "shear"
        if needs_convention and self.convention not in get_args(Convention):
            raise ValueError(
                f"the sign convention of {self.kind} must be one of {get_args(Convention)}, "
                f"not {self.convention!r}"
            )
        if self.frame not in (None, *get_args(Frame)):
            raise ValueError(f"frame must be one of {get_args(Frame)}, not {self.frame!r}")
        if not isinstance(self.unit, str):
            raise ValueError(f"unit must be a string, not {self.unit!r}")
        if np.shape(self.pixel_window) or np.asarray(self.pixel_window).dtype != bool:
            raise ValueError(f"pixel_window must be True or False, not {self.pixel_window!r}")

    def _convert_arguments(self) -> None:
        """Replace each numeric argument by a NumPy array or a Python scalar."""
        values = _convert_maps(self.values, "values")
        converted: dict[str, Any] = {
            "noise": _convert_maps(self.noise, "noise"),
            "beam_arcmin": convert_real_number(self.beam_arcmin, "beam_arcmin"),
            "pixel_window": bool(self.pixel_window),
        }
        # Checkpoints store a digest of `values` in their original dtype, so only FITS rows are replaced.
        if np.shape(self.values) != values.shape:
            converted["values"] = values
        if self.mask is not None:
            converted["mask"] = _convert_maps(self.mask, "mask")
        if self.beam is not None:
            converted["beam"] = convert_real_array(self.beam, "beam", ndim=1)
        for name, value in converted.items():
            object.__setattr__(self, name, value)

    def _check_shapes(self) -> None:
        """Validate the shapes of `values`, `noise` and `mask`."""
        shape = np.shape(self.values)
        map_shape = (12 * self.nside**2,)
        rows_shape = (len(self.traits.columns), *map_shape)
        expected_shape = rows_shape if self.spin else map_shape
        if shape not in (expected_shape, rows_shape) or self.nside < 2 or self.nside.bit_count() != 1:
            expected = "two maps" if self.spin else "one map"
            raise ValueError(
                f"{self.kind} needs {expected} of 12 nside^2 pixels, but values has shape {shape}"
            )
        if np.shape(self.noise) not in ((), map_shape, expected_shape):
            raise ValueError(f"the noise has shape {np.shape(self.noise)}, but the {self.kind} has {shape}")
        if self.mask is not None and np.shape(self.mask) != map_shape:
            raise ValueError(f"the mask has shape {np.shape(self.mask)}, but the {self.kind} has {shape}")

    def _check_values(self) -> None:
        """Validate each map and its noise, and collect the `cautions`."""
        taper = None if self.mask is None else sample_taper(_convert_to_rows(self.mask)[0])
        try:
            microkelvin_per_unit = get_microkelvin_factor(self.unit)
        except ValueError:
            # Any other unit is only a label.
            microkelvin_per_unit = None
        noise_maps = np.where(self.is_observed, _convert_to_rows(self.noise), np.nan)
        for index, values in enumerate(_convert_to_rows(self.values)):
            label = f"the {self.kind} ({self.traits.columns[index]})" if self.spin else f"the {self.kind}"
            noise = noise_maps[index % len(noise_maps)]
            cautions = check_map(
                values,
                self.is_observed,
                label,
                self.kind,
                microkelvin_per_unit=microkelvin_per_unit,
                noise=noise,
                taper=taper,
            )
            self.cautions.extend(cautions)
            if np.ndim(self.noise):
                check_ordering(noise, self.is_observed, f"the noise of {label}")


def shear_noise(counts: ArrayLike, dispersion: float, squared_weights: ArrayLike | None = None) -> np.ndarray:
    """Compute the shape noise of a shear map from its galaxy counts.

    Parameters
    ----------
    counts : array_like, shape (12 nside^2,)
        The number of galaxies in each pixel, or the sum of their weights.
    dispersion : float
        The rms of one component of one galaxy's ellipticity.
    squared_weights : array_like, shape (12 nside^2,), optional
        The sum of the squared weights in each pixel. By default one galaxy has a weight of 1.

    Returns
    -------
    numpy.ndarray, shape (12 nside^2,)
        The rms of each component of the mean shear, which is infinite in empty pixels.

    Raises
    ------
    ValueError
        If the shapes differ, a count or weight is negative, or `dispersion` is not positive.

    Examples
    --------
    >>> shear_noise([4, 0, 1], dispersion=0.3).tolist()
    [0.15, inf, 0.3]
    """
    dispersion = convert_real_number(dispersion, "dispersion")
    if not 0 < dispersion < np.inf:
        raise ValueError(f"dispersion must be positive and finite, got {dispersion:g}")
    sums = _convert_counts(counts, "counts")
    squares = sums if squared_weights is None else _convert_counts(squared_weights, "squared_weights")
    if squares.shape != sums.shape:
        raise ValueError(f"squared_weights has shape {squares.shape}, but counts has {sums.shape}")
    return np.divide(dispersion * np.sqrt(squares), sums, out=np.full(sums.shape, np.inf), where=sums > 0)


def _convert_counts(values: ArrayLike, name: str) -> np.ndarray:
    """Return a map of non-negative counts or weights, with 0 for missing values."""
    counts = np.nan_to_num(_convert_to_rows(_convert_maps(values, name))[0])
    if np.any(counts < 0):
        raise ValueError(f"{name} cannot be negative, got a minimum of {counts.min():g}")
    return counts


def _convert_maps(values: ArrayLike, name: str) -> np.ndarray:
    """Return maps in float64, with the rows of a FITS column concatenated."""
    maps = convert_real_array(values, name)
    return maps.reshape(*maps.shape[:-2], -1) if maps.shape[-1:] == (_FITS_ROW_SIZE,) else maps


def _convert_to_rows(values: ArrayLike) -> np.ndarray:
    """Return `values` as a 2-D float64 array, with NaN for UNSEEN and masked entries."""
    rows: np.ndarray = np.atleast_2d(convert_real_array(values, "values"))
    return np.where(rows < UNSEEN_BELOW, np.nan, rows)
